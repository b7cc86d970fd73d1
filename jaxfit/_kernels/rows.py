"""Reductions over rows that may be split among the devices of a mesh.

Inside `over_rows` each of these combines the devices' results. On one device they add nothing.
"""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_Sums = TypeVar("_Sums")

AXIS = "jaxfit_rows"
"""The mesh axis along which jaxfit splits rows. Its name tells jaxfit's own `shard_map` from a
user's, in which each device runs a separate fit."""


holds_all_rows = jax.make_user_context(default_value=False)
"""Within `holds_all_rows(True)`, each device has whole problems, and nothing is combined."""


def is_split() -> bool:
    """Whether this code runs on one device's share of the rows."""
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes and not holds_all_rows.value


def _axes() -> tuple[str, ...]:
    return jax.sharding.get_abstract_mesh().axis_names


def n_devices() -> int:
    """How many devices share the rows."""
    return lax.axis_size(_axes()) if is_split() else 1


def row_numbers(n: int) -> Array:
    """The `(n,)` indices in the whole table of this device's `n` rows."""
    return jnp.arange(n, dtype=jnp.int32) + (n * lax.axis_index(_axes()) if is_split() else 0)


def total(sums: _Sums) -> _Sums:
    """The sum over devices of a pytree of sums, which each has taken over its own rows."""
    return lax.psum(sums, _axes()) if is_split() else sums


def device_mean(values: Array) -> Array:
    """The mean over devices, which changes nothing where all hold the same values.

    In a reverse derivative, each device holds a share of a value that they all had in common. An
    iterative solver needs the same input on all, or they would stop after different iterations.
    """
    return total(values) / n_devices() if is_split() else values


def from_each(summary: Array) -> Array:
    """Every device's small `summary`, stacked along a new first axis."""
    return lax.all_gather(summary, _axes()) if is_split() else summary[None]


def sum_rows(values: Array) -> Array:
    """The sum along the first axis, over all devices."""
    return total(values.sum(axis=0))


def total_weight(weights: Array) -> Array:
    """The sum of the positive entries of the `(n,)` weights, over all devices."""
    return sum_rows(jnp.where(weights > 0, weights, 0))


def max_rows(values: Array) -> Array:
    """The maximum along the first axis, over all devices. `lax.pmax` would have no derivative."""
    return from_each(values.max(axis=0)).max(axis=0)


def min_rows(values: Array) -> Array:
    """The minimum along the first axis, over all devices."""
    return from_each(values.min(axis=0)).min(axis=0)


def all_rows(flags: Array | np.ndarray) -> Array:
    """Whether every flag is true, on every device."""
    holds = cast(Array, flags.all())
    return total((~holds).astype(jnp.int32)) == 0 if is_split() else holds
