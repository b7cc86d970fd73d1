"""Reading `y`: a vector, a table of several columns, or a structure of arrays."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._data import checks
from jaxfit._data.arrays import as_numbers, as_vector, n_rows
from jaxfit._data.checks import Range
from jaxfit._data.precision import Data, float_dtype, loses_digits, owned
from jaxfit._data.rows import on_host
from jaxfit._parallel.devices import is_hidden

Structure: TypeAlias = tuple[Any, ...] | dict[Any, Any]
"""A tuple or a dict of arrays with `n` rows each, such as `(time, event)`. It may be nested."""
Targets: TypeAlias = Data | Structure
"""`y` once it has been read: an `(n,)` array, an `(n, K)` array or a `Structure`."""

_PRESENT = Range(lambda values: values == values, "free of NaN")


def is_structure(y: Any) -> bool:
    """Whether `y` is a dict or a tuple of arrays. A flat tuple of numbers is one vector."""
    if not isinstance(y, tuple):
        return isinstance(y, dict)
    return any(isinstance(part, tuple | list | dict) or np.ndim(part) for part in y)


def is_vector(targets: Any) -> bool:
    """Whether targets that have been read are one number for each row."""
    return not is_structure(targets) and targets.ndim < 2


def read_structure(y: Any) -> Any:
    """A structure with arrays as its leaves, at the width they came in."""
    return jax.tree.map_with_path(
        lambda path, leaf: on_host(owned(as_numbers(leaf, _name(path)))),
        y,
        is_leaf=lambda node: not is_structure(node),
    )


def read_targets(y: Any, rows_of: tuple[str, Data]) -> Any:
    """`y` as an `(n,)` array, an `(n, K)` array with `K > 1`, or a structure of `n` rows."""
    n = n_rows(rows_of[1])
    if is_structure(y):
        if not (leaves := jax.tree.leaves_with_path(targets := read_structure(y))):
            raise ValueError("y holds no arrays.")
        for path, leaf in leaves:
            if leaf.shape[:1] != (n,):
                raise ValueError(
                    f"{_name(path)} has shape {leaf.shape}, but {rows_of[0]} has {n} rows. Each "
                    "array in a tuple or a dict of targets needs an entry for every row."
                )
        return targets
    if (array := as_numbers(y, "y")).ndim and array.shape[1:] in ((), (1,)):
        return on_host(as_vector(array, "y", rows_of))
    if array.ndim != 2 or len(array) != n or not array.shape[1]:
        raise ValueError(
            f"y must have shape ({n},), or ({n}, K) for K targets, not {array.shape}. Arrays that "
            "a loss takes together belong in a tuple or a dict."
        )
    return on_host(owned(array))


def with_ranges(targets: Any, allowed: Any) -> list[tuple[str, Any, Range]]:
    """Each array's name, itself and its range. `allowed` is one for all, or a like structure.

    By default a structure may hold infinities, as the open end of an interval is.
    """
    leaves = jax.tree.leaves_with_path(targets)
    if allowed is checks.FINITE and is_structure(targets):
        allowed = _PRESENT
    ranges = jax.tree.leaves(allowed, is_leaf=lambda node: isinstance(node, Range))
    ranges *= len(leaves) if isinstance(allowed, Range) else 1
    return [(_name(path), leaf, own) for (path, leaf), own in zip(leaves, ranges, strict=True)]


def working_dtype(leaf: Any) -> np.dtype:
    """The dtype in which an array of a structure reaches a loss. Integers stay integers."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return float_dtype() if is_float else jax.dtypes.canonicalize_dtype(leaf.dtype)


def narrowed(structure: Any, weights: Data | None = None) -> Any:
    """A structure in its working dtypes, unless that would wrap or overflow a number."""

    def narrow(path: Any, leaf: Data) -> Data:
        if (dtype := working_dtype(leaf)).kind in "iu" and dtype != leaf.dtype:
            ends, words = np.iinfo(dtype), f"within {dtype} (renumber it, or enable jax_enable_x64)"
            fits = Range(lambda values: (values >= ends.min) & (values <= ends.max), words)
            checks.require(leaf, _name(path), fits, weights)
        checks.require_representable(leaf, _name(path), weights)
        with np.errstate(over="ignore"):
            return leaf.astype(dtype)

    return jax.tree.map_with_path(narrow, structure)


def ranks(values: Data) -> Data:
    """For `(n,)` values that are only compared: others that narrowing leaves in the same order."""
    if is_hidden(values) or not loses_digits(values):
        return values
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def _name(path: Any) -> str:
    return f"y{jax.tree_util.keystr(path)}"
