"""Reading `y`, which is a vector, a table with a column for each target, or a structure.

A structure is a tuple or a dict of arrays that a loss takes together, such as `(time, event)`.
"""

from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxfit._data import checks
from jaxfit._data.arrays import RowsOf, as_numbers, as_vector, n_rows
from jaxfit._data.checks import Range
from jaxfit._data.precision import Data, copy_if_numpy, float_dtype, loses_digits
from jaxfit._data.rows import on_host
from jaxfit._parallel.devices import is_hidden

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Structure: TypeAlias = tuple[Any, ...] | dict[Any, Any]
"""A tuple or a dict of arrays with `n` rows each, such as `(time, event)`. It may be nested."""
Targets: TypeAlias = Data | Structure
"""`y` once it has been read: an `(n,)` array, an `(n, K)` array or a `Structure`."""
TargetRanges: TypeAlias = Range | tuple[Range, ...] | dict[str, Range]
"""One `Range` for all of the targets, or one for each array of a `Structure`."""

_Tree = TypeVar("_Tree")

_NOT_NAN = Range(lambda values: values == values, "free of NaN")


def read_targets(y: object, rows_of: RowsOf) -> Targets:
    """Read `y` as an `(n,)` array, an `(n, K)` array with `K > 1`, or a structure of `n` rows."""
    table_name, table = rows_of
    n = n_rows(table)
    if is_structure(y):
        targets = read_structure(y)
        leaves = jax.tree.leaves_with_path(targets)
        if not leaves:
            raise ValueError("y holds no arrays.")
        for path, leaf in leaves:
            if leaf.shape[:1] != (n,):
                raise ValueError(
                    f"{_name(path)} has shape {leaf.shape}, but {table_name} has {n} rows. Each "
                    "array in a tuple or a dict of targets needs an entry for every row."
                )
        return targets
    array = as_numbers(y, "y")
    if array.ndim and array.shape[1:] in ((), (1,)):
        return on_host(as_vector(array, "y", rows_of))
    if array.ndim != 2 or len(array) != n or not array.shape[1]:
        raise ValueError(
            f"y must have shape ({n},), or ({n}, K) for K targets, not {array.shape}. Arrays that "
            "a loss takes together belong in a tuple or a dict."
        )
    return on_host(copy_if_numpy(array))


def read_structure(y: object) -> Targets:
    """Read each member of a tuple or a dict as an array, which keeps the dtype that it came in."""
    return jax.tree.map_with_path(
        lambda path, leaf: on_host(copy_if_numpy(as_numbers(leaf, _name(path)))),
        y,
        is_leaf=lambda node: not is_structure(node),
    )


def is_structure(y: object) -> "TypeIs[Structure]":
    """Whether `y` is a dict or a tuple of arrays. A flat tuple of numbers is one vector."""
    if not isinstance(y, tuple):
        return isinstance(y, dict)
    return any(isinstance(part, tuple | list | dict) or np.ndim(part) for part in y)


def is_vector(targets: Targets | jax.ShapeDtypeStruct) -> bool:
    """Whether targets that have been read are one number for each row."""
    return not is_structure(targets) and targets.ndim < 2


def is_range(node: object) -> bool:
    """The `is_leaf` of `jax.tree` for `TargetRanges`, since a `Range` is itself a tuple."""
    return isinstance(node, Range)


def with_ranges(targets: Targets, allowed: TargetRanges) -> list[tuple[str, Data, Range]]:
    """List `(name, array, range)` for each array of the targets. A name is such as `y[0]`.

    The default range, `FINITE`, lets a structure hold infinities, such as the open end of an
    interval.
    """
    leaves = jax.tree.leaves_with_path(targets)
    if allowed is checks.FINITE and is_structure(targets):
        allowed = _NOT_NAN
    if isinstance(allowed, Range):
        ranges = [allowed] * len(leaves)
    else:
        ranges = jax.tree.leaves(allowed, is_leaf=is_range)
    pairs = zip(leaves, ranges, strict=True)
    return [(_name(path), leaf, leaf_range) for (path, leaf), leaf_range in pairs]


def working_dtype(leaf: Data | jax.ShapeDtypeStruct) -> np.dtype:
    """The dtype in which an array of a structure reaches a loss. Integers stay integers."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
    return float_dtype() if is_float else jax.dtypes.canonicalize_dtype(leaf.dtype)


def narrowed(structure: _Tree, weights: Data | None = None) -> _Tree:
    """Cast each array to its `working_dtype`. Refuse a value that would wrap or overflow."""

    def narrow(path: KeyPath, leaf: Data) -> Data:
        dtype = working_dtype(leaf)
        if dtype.kind in "iu" and dtype != leaf.dtype:
            limits = np.iinfo(dtype)
            fits = Range(
                lambda values: (values >= limits.min) & (values <= limits.max),
                f"within {dtype} (renumber it, or enable jax_enable_x64)",
            )
            checks.require(leaf, _name(path), fits, weights)
        checks.require_representable(leaf, _name(path), weights)
        with np.errstate(over="ignore"):
            return leaf.astype(dtype)

    return jax.tree.map_with_path(narrow, structure)


def ranks(values: Data) -> Data:
    """Replace `(n,)` values by their dense ranks, if rounding to float32 could merge them.

    This suits values that a loss only compares, such as survival times and query IDs.
    """
    if is_hidden(values) or not loses_digits(values):
        return values
    return np.unique(values, return_inverse=True)[1].astype(np.int32)


def _name(path: KeyPath) -> str:
    return f"y{jax.tree_util.keystr(path)}"
