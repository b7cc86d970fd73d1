"""Reading arrays and options from the user's arguments, or raising an error that names the cause.

Each `as_...` function takes an unchecked value, and the argument's name for its messages. Arrays
keep their dtype and their device, so that no digits are lost before `precision` has centred them.
"""

import operator
from collections.abc import Sized
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxfit._data.checks import Range, require, require_representable
from jaxfit._data.precision import Data, copy_if_numpy, float_dtype, loses_digits
from jaxfit._data.sparse import is_sparse
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._parallel.pytree import is_traced

RowsOf: TypeAlias = tuple[str, Sized]
"""The name and the value of an argument whose number of rows another must match: `("X", X)`."""

_Params = TypeVar("_Params")

_EXACT_IN_FLOAT32 = Range(
    lambda v: abs(v) <= 2**24,
    "within 2**24 of zero while it is sharded (subtract its offset, and make it float32)",
)


def as_numbers(value: object, name: str) -> Data:
    """Read an array of real numbers, of any shape. Masked and missing entries become NaN."""
    array = _as_array(value, name)
    kind = array.dtype.kind
    if kind in "UST" or (kind == "O" and any(isinstance(v, str | bytes) for v in array.ravel())):
        raise TypeError(
            f"{name} holds text, such as {first_text(np.asarray(array))}. Remove any units and "
            "separators and use pandas.to_numeric, or encode labels as integers."
        )
    # NumPy turns dates with a time zone into objects, so the original dtype is asked too.
    if kind in "Mm" or getattr(getattr(value, "dtype", None), "kind", None) == "M":
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers of one unit.")
    if kind == "O" and value is not None:
        try:
            if hasattr(value, "isna"):
                # pandas' own missing value does not convert to a float.
                array = np.where(np.asarray(value.isna()), np.nan, array)
            # A float would round an id of 18 digits.
            cells = np.asarray(array).flat
            is_whole = all(isinstance(v, int | np.integer) and abs(int(v)) < 2**63 for v in cells)
            return array.astype(np.int64 if is_whole and array.size else np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must be a dense array of numbers, with NaN for a missing one: {error}"
            ) from error
    if kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        dtype = None if value is None else array.dtype
        raise TypeError(f"{name} must hold real numbers, not {dtype}.")
    return array


def first_text(cells: np.ndarray) -> str:
    """The first cell that spells no number, or else the first text, with its place, in words."""
    first = ""
    for index, cell in np.ndenumerate(cells.astype(object)):
        if isinstance(cell, str | bytes):
            words = f"{cell!r} at position {list(index)}" if index else repr(cell)
            first = first or words
            try:
                float(cell)
            except ValueError:
                return words
    return first or "none"


def require_dense(value: object, name: str) -> None:
    """Refuse a sparse matrix, which NumPy would take for one object."""
    if is_sparse(value):
        raise TypeError(
            f"{name} must be a dense array here, and it is sparse. Pass {name}.toarray()."
        )


def _as_array(value: object, name: str) -> Data:
    """Convert to a NumPy or JAX array, of any dtype."""
    require_dense(value, name)
    if isinstance(value, jax.Array):
        array = _read_sharded(value, name) if is_spread(value) else value
        if is_resident(array) and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            # Without jax_enable_x64, only NumPy can work on 64-bit values and keep their digits.
            return np.asarray(array)
        return array
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(np.float64), np.nan)
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers.") from error


def _read_sharded(array: jax.Array, name: str) -> jax.Array:
    """Prepare an array on several devices, so that no later stage needs its values on the host."""
    sharding = array.sharding
    may_reshard = not jax.sharding.get_abstract_mesh().explicit_axes
    if may_reshard and isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        # Explicit axes refuse every operation whose result could be sharded in several ways.
        automatic = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        array = jax.device_put(array, NamedSharding(automatic, sharding.spec))
    if not loses_digits(array):
        return array
    require(array, name, _EXACT_IN_FLOAT32)
    return array.astype(float_dtype())


def as_vector(value: object, name: str, rows_of: RowsOf | None = None) -> Data:
    """Read an `(n,)` array, which may come as `(n, 1)`. A NumPy array is copied."""
    array = as_numbers(value, name)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must have shape (n,) or (n, 1), not {array.shape}. "
            "To fit several problems at once, use jax.vmap."
        )
    if rows_of is not None:
        other_name, other = rows_of
        if n_rows(array) != n_rows(other):
            raise ValueError(
                f"{name} has {n_rows(array)} rows, but {other_name} has {n_rows(other)}."
            )
    return copy_if_numpy(array.reshape(n_rows(array)))


def n_rows(table: Sized) -> int:
    """The number of rows. Unlike `len`, it works for sparse tables and for symbolic shapes."""
    return table.shape[0] if hasattr(table, "shape") else len(table)


def as_scalar(value: object, name: str, allowed: Range) -> Data:
    """Read a number that may be traced. Its dtype is fixed, so a new value compiles nothing."""
    # Nearly every option is a plain number, and the general checks take longer than a small fit.
    if type(value) is float and abs(value) < 1e38 and allowed.holds(np.float64(value)):
        return np.asarray(value, float_dtype())
    array = as_numbers(value, name)
    if array.ndim:
        raise ValueError(
            f"{name} must be one number, not an array of shape {array.shape}. "
            "To try several values, use jax.vmap."
        )
    require(array, name, allowed)
    require_representable(array, name)
    return (array if is_traced(array) else np.asarray(array)).astype(float_dtype())


def as_size(value: object, name: str, lowest: int, highest: int = 2**31 - 2) -> int:
    """Read an integer that decides a shape, and so cannot be traced. Both limits are allowed."""
    if is_traced(value):
        raise TypeError(
            f"{name} decides the shape of the result, so it cannot be traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    try:
        size = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not lowest <= size <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, but it is {size}.")
    return size


def as_flag(value: object, name: str) -> bool:
    """Read an option that is True or False. It decides a code path, and so cannot be traced."""
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_key(key: object) -> jax.Array:
    """Read a JAX random key. None stands for a fixed key, so that a fit is repeatable."""
    if key is None:
        return jax.random.key(0)
    if not isinstance(key, jax.Array) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")
    return key


def like(params: object, template: _Params) -> _Params:
    """Read new `params` for a model, with the structure, shapes and dtypes of its current ones."""
    structure: Any = jax.tree.structure(template)
    old = jax.tree.leaves(template)
    try:
        new = [jnp.asarray(copy_if_numpy(leaf)) for leaf in structure.flatten_up_to(params)]
    except ValueError as error:
        raise ValueError(f"params must have the structure of .params, {structure}.") from error
    shapes, expected = [leaf.shape for leaf in new], [leaf.shape for leaf in old]
    if shapes != expected:
        raise ValueError(f"params must have the shapes of .params, {expected}, not {shapes}.")
    return structure.unflatten(a.astype(b.dtype) for a, b in zip(new, old, strict=True))
