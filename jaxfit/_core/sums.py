"""Sums that stay accurate over many rows and in any units."""

import jax.numpy as jnp
from jax import Array

from jaxfit._core.mesh import total

IN_BOUNDS: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""Options for `.at[...]` in the hot loops, whose indices are valid by construction."""


def norm(vector: Array) -> Array:
    """The Euclidean norm, where the squares would overflow or vanish too."""
    size = jnp.abs(vector).max()
    return size * jnp.sqrt(jnp.square(vector / jnp.where(size > 0, size, 1)).sum())


def take(table: Array, index: Array) -> Array:
    """`table[index]` without the bounds handling."""
    return table.at[index].get(**IN_BOUNDS)


def computed_once(table: Array) -> Array:
    """Return a small `table` by way of a scatter, which XLA cannot fuse into what reads it.

    On CPU it would otherwise evaluate the table's formula again for every row that looks it up.
    `lax.optimization_barrier` does not help, since it is removed before fusion.
    """
    return table.at[jnp.zeros(2, jnp.int32)].set(table[0], **IN_BOUNDS)


def sum_by_group(values: Array, group: Array, n_groups: int) -> Array:
    """Sum `(n, ...)` values into `(n_groups, ...)` by each row's `group`, over all devices.

    A scatter adds one row at a time, so its error grows with the rows and a float32 count stops
    at 2**24. Each block of rows therefore gets its own accumulators.
    """
    n = len(group)
    if n_groups == 1:
        return total(values.sum(axis=0, keepdims=True))
    block = max(1024, 4 * n_groups)
    n_blocks = -(-n // block)
    index = jnp.arange(n, dtype=jnp.int32) // block * n_groups + group
    sums = jnp.zeros((n_blocks * n_groups, *values.shape[1:]), values.dtype)
    sums = sums.at[index].add(values, **IN_BOUNDS)
    return total(sums.reshape(n_blocks, n_groups, *values.shape[1:]).sum(axis=0))
