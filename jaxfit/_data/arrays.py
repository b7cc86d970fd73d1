"""Turning what users hold into arrays, or into an error that names the cause."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxfit._data.checks import Range, require, require_representable
from jaxfit._data.precision import Data, float_dtype, loses_digits, owned
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._parallel.pytree import is_traced

_EXACT = Range(
    lambda v: abs(v) <= 2**24,
    "within 2**24 of zero while it is sharded (subtract its offset, and make it float32)",
)


def as_numbers(value: Any, name: str) -> Data:
    """`value` as an array of real numbers, at the width it came in."""
    if isinstance(value, jax.Array):
        array: Data = _as_spread(value, name) if is_spread(value) else value
        if is_resident(array) and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            # Without jax_enable_x64, only NumPy can work on 64-bit values and keep their digits.
            array = np.asarray(array)
    elif isinstance(value, np.ma.MaskedArray):
        array = np.ma.filled(value.astype(np.float64), np.nan)
    else:
        try:
            array = np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            array = jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must be a rectangular array of numbers.") from error
    kind = array.dtype.kind
    if kind in "US" or (kind == "O" and any(isinstance(v, str | bytes) for v in array.ravel())):
        raise TypeError(f"{name} holds text. Convert it to numbers, or encode it as integers.")
    # A time zone turns dates into objects.
    if kind in "Mm" or getattr(getattr(value, "dtype", None), "kind", None) == "M":
        raise TypeError(f"{name} holds dates or durations. Convert them to numbers of one unit.")
    if kind == "O" and value is not None:
        try:
            if hasattr(value, "isna"):
                # pandas' own missing value does not convert to a float.
                array = np.where(np.asarray(value.isna()), np.nan, array)
            return array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} must be a dense array of numbers, with NaN for a missing one: {error}"
            ) from error
    if kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        found = None if value is None else array.dtype
        raise TypeError(f"{name} must hold real numbers, not {found}.")
    return array


def _as_spread(array: jax.Array, name: str) -> jax.Array:
    """An array on several devices, as floats that need nothing from the host."""
    sharding, is_free = array.sharding, not jax.sharding.get_abstract_mesh().explicit_axes
    if is_free and isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        # Explicit axes refuse every operation whose result could be sharded in several ways.
        automatic = Mesh(sharding.mesh.devices, sharding.mesh.axis_names)
        array = jax.device_put(array, NamedSharding(automatic, sharding.spec))
    if not loses_digits(array):
        return array
    require(array, name, _EXACT)
    return array.astype(float_dtype())


def as_vector(value: Any, name: str, rows_of: tuple[str, Data] | None = None) -> Data:
    """`value` with shape `(n,)`, where `n` matches the named array `rows_of`."""
    array = as_numbers(value, name)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must have shape (n,) or (n, 1), not {array.shape}. "
            "To fit several problems at once, use jax.vmap."
        )
    if rows_of is not None and n_rows(array) != n_rows(rows_of[1]):
        raise ValueError(
            f"{name} has {n_rows(array)} rows, but {rows_of[0]} has {n_rows(rows_of[1])}."
        )
    return owned(array.reshape(n_rows(array)))


def n_rows(table: Any) -> int:
    """`len`, which refuses a sparse table and the symbolic size of an exported program."""
    return table.shape[0] if hasattr(table, "shape") else len(table)


def as_scalar(value: Any, name: str, allowed: Range) -> Data:
    """An option that may be traced, in one dtype so that a new value compiles nothing."""
    array = as_numbers(value, name)
    if array.ndim:
        raise ValueError(
            f"{name} must be one number, not an array of shape {array.shape}. "
            "To try several values, use jax.vmap."
        )
    require(array, name, allowed)
    require_representable(array, name)
    return (array if is_traced(array) else np.asarray(array)).astype(float_dtype())


def as_size(value: Any, name: str, lowest: int, highest: int = 2**31 - 2) -> int:
    """An option that decides a shape, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(
            f"{name} decides the shape of the result, so it cannot be traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}.") from None
    if not lowest <= size <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, but it is {size}.")
    return size


def as_flag(value: Any, name: str) -> bool:
    """An option that decides a code path."""
    if not isinstance(value, bool | np.bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def as_key(key: Any) -> jax.Array:
    """A JAX random key. None stands for a fixed one, so that a fit repeats."""
    if key is None:
        return jax.random.key(0)
    if not isinstance(key, jax.Array) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")
    return key


def like(params: Any, template: Any) -> Any:
    """`params` as arrays in the structure, shapes and dtypes of a model's own `template`."""
    structure: Any = jax.tree.structure(template)
    old = jax.tree.leaves(template)
    try:
        new = [jnp.asarray(owned(leaf)) for leaf in structure.flatten_up_to(params)]
    except ValueError as error:
        raise ValueError(f"params must have the structure of .params, {structure}.") from error
    found, expected = [leaf.shape for leaf in new], [leaf.shape for leaf in old]
    if found != expected:
        raise ValueError(f"params must have the shapes of .params, {expected}, not {found}.")
    return structure.unflatten(a.astype(b.dtype) for a, b in zip(new, old, strict=True))
