"""Walking along the branches of trees of any shape, in a number of steps that their room fixes.

Each step doubles the distance covered, so even a chain of `L` leaves takes only `log2(L)`.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit._jax.pytree import is_traced
from jaxfit._kernels import Room


def outermost_leaves(children: Any, side: int, room: Room, xp: Any = jnp) -> Any:
    """The leftmost leaf under each of `(..., m, 2)` children, or with `side=1` the rightmost."""

    def followed(at: Any, ends: Any) -> Any:
        return xp.where(at < 0, at, xp.take_along_axis(ends, xp.maximum(at, 0), axis=-1))

    ends = children[..., side]
    for _ in range((room.depth - 1).bit_length()):
        ends = followed(ends, ends)
    return ~xp.stack([followed(children[..., own], ends) for own in (0, 1)], axis=-1)


def along_branches(children: Array, terms: Array, combine: Callable, unit: int) -> Array:
    """The `(m, 2, n)` terms of one tree's children, combined from the root down to each leaf.

    `unit` is what `combine` takes for no term. The other children, nodes and spare ones, get zero.
    """
    m, flat = len(children), children.ravel()
    places = jnp.arange(2 * m, dtype=jnp.int32)
    named_at = jnp.full(m, -1, jnp.int32).at[jnp.where(flat < 0, m, flat)].set(places, mode="drop")
    totals = jnp.where(named_at[:, None] < 0, unit, terms.reshape(2 * m, -1)[named_at])
    above = jnp.maximum(named_at, 0) // 2
    for _ in range((m - 1).bit_length()):
        totals, above = combine(totals, totals[above]), above[above]
    is_leaf = (children < 0) & (named_at >= 0).at[0].set(True)[:, None]
    return jnp.where(is_leaf[..., None], combine(totals[:, None], terms), 0)


def has_stopped_short(
    children: Array, weights: Array, least: Array, max_depth: Array | int, room: Room
) -> Array:
    """Whether a tree had room to make four of a leaf whose weight is `least` or more."""
    if not room.best_first:
        if is_traced(max_depth) or max_depth < room.depth:
            leaves = jnp.arange(room.n_leaves) << jnp.maximum(room.depth - max_depth, 0)
            weights = weights.at[leaves].get(mode="fill", fill_value=0)
        # Numbered as in a complete tree of `max_depth`, such a leaf is followed by three gaps.
        first, *others = weights.reshape(-1, 4).T
        return ((sum(others) == 0) & (first >= least)).any() & (max_depth >= 2)
    levels = along_branches(children, jnp.ones((*children.shape, 1), jnp.int32), jnp.add, 0)[..., 0]
    is_split = children[0, 0] != children[0, 1]
    can_grow = (levels > 0) & (levels * is_split + 2 <= max_depth) & (weights[~children] >= least)
    return can_grow.any() & ((~children).max() + 3 < room.n_leaves)
