"""Checking the options that limit a tree: its depth, its leaves and its interaction constraints."""

import operator
from typing import Any

import numpy as np

from jaxfit._data.arrays import as_size
from jaxfit._kernels import TreeCapacity
from jaxfit._parallel.pytree import is_traced

_DEFAULT_DEPTH = 6
_MOST_LEVELS = 16
"""A row's leaf is stored as a uint16, so a tree has at most `2**16` leaves."""

Groups = tuple[tuple[int, ...], ...]
"""Interaction constraints: the sets of columns that may share a branch."""


def as_capacity(max_depth: object, max_leaves: object) -> tuple[TreeCapacity, int]:
    """The capacity of a tree with these limits, and the depth that the tree may reach.

    With `max_leaves` it grows leaf-wise, and otherwise depthwise.
    """
    if max_leaves is None:
        depth = _DEFAULT_DEPTH if max_depth is None else max_depth
        capacity = TreeCapacity(2 ** as_size(depth, "max_depth", 1, _MOST_LEVELS))
        return capacity, capacity.depth
    capacity = TreeCapacity(as_size(max_leaves, "max_leaves", 2, 2**_MOST_LEVELS), best_first=True)
    depth = capacity.depth if max_depth is None else as_size(max_depth, "max_depth", 1)
    return capacity, min(depth, capacity.depth)


def as_interactions(interactions: Any, n_columns: int) -> Groups | None:
    """Check the `interactions` option, and give its groups sorted and without repeats.

    Negative column indices are counted from the end.
    """
    if interactions is None:
        return None
    if is_traced(interactions):
        raise TypeError("interactions decides a code path, so it cannot be traced. Close over it.")
    try:
        groups = [[_as_index(index) for index in group] for group in interactions]
    except TypeError:
        raise TypeError(
            "interactions must be a list of lists of column indices, such as [[0, 1], [1, 2, 3]], "
            f"not {interactions!r}."
        ) from None
    if outside := {j for group in groups for j in group if not -n_columns <= j < n_columns}:
        raise ValueError(
            f"interactions names the columns {sorted(outside)}, but X has {n_columns}."
        )
    return tuple(sorted({tuple(sorted({j % n_columns for j in group})) for group in groups}))


def _as_index(value: Any) -> int:
    """An integer index. A bool is refused, since a mask would pass for the columns 0 and 1."""
    if isinstance(value, bool):
        raise TypeError
    return operator.index(value)


def memberships(groups: Groups | None, n_columns: int) -> np.ndarray | None:
    """The `(g, p)` flags that say which columns each group holds, for `Features.groups`."""
    if groups is None:
        return None
    flags = np.zeros((len(groups), n_columns), bool)
    for row, group in zip(flags, groups, strict=True):
        row[list(group)] = True
    return flags
