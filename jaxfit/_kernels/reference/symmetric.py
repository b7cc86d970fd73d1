"""Growing a symmetric tree, in which all the nodes of a level share their split.

It is laid out as a complete tree, where place 1 is the root and `2*i` is left of `i`. A node that
cannot take its level's split goes left, and may take a later one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels.reference.grower import histogram, in_unit_size, partition
from jaxfit._kernels.reference.search import shared_split
from jaxfit._kernels.rows import total
from jaxfit._kernels.tables import Bins, Features, Grown, Splits, TreeCapacity


def grow_symmetric(
    bins: Bins,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: Array,
    *,
    capacity: TreeCapacity,
    n_bins: int,
    n_words: int,
) -> Grown:
    gradients, hessians, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    slots = jnp.arange(capacity.n_leaves // 2, dtype=jnp.int32)

    def split_level(state: tuple) -> tuple:
        level, _, table, rows = state
        terms = gradients, hessians, weights
        sums = total(histogram(bins, terms, rows, n_slots=len(slots), n_bins=n_bins))
        factors = features.gain_factors[level % len(features.gain_factors)]
        found = shared_split(sums, features._replace(gain_factors=factors), limits, n_words)
        places = jnp.where(slots < 1 << level, (1 << level) + slots, capacity.n_leaves)
        table = jax.tree.map(lambda old, own: old.at[places].set(own, mode="drop"), table, found)
        rows = 2 * rows + partition(bins, found[0], rows, n_bins=n_bins)
        return level + 1, found[1].any(), table, rows

    blank = Splits.blank((capacity.n_leaves,), n_words), jnp.zeros(capacity.n_leaves, weights.dtype)
    level, _, (splits, gains), rows = lax.while_loop(
        lambda state: state[1] & (state[0] < jnp.minimum(max_depth, capacity.depth)),
        split_level,
        (jnp.int32(0), jnp.bool(True), blank, jnp.zeros(len(weights), jnp.int32)),
    )
    splits, children, gains = from_heap(splits, gains)
    leaves = rows << (capacity.depth - level)
    return Grown(splits, children, size * jnp.sqrt(gains), leaves.astype(jnp.uint16))


def from_heap(splits: Splits, gains: Array) -> tuple[Splits, Array, Array]:
    """The splits, children and gains as `Grown` holds them, from those at each place of a heap.

    A place that gains nothing has a blank split, which sends its rows to its left child.
    """
    size, divides = len(gains), gains > 0
    depth, places = size.bit_length() - 1, np.arange(1, size, dtype=np.int32)
    heights = depth + 1 - np.frexp(places)[1]
    n_above = sum(divides[places >> up].astype(jnp.int32) for up in range(1, depth + 1))
    ranks = jnp.where(divides[1:], n_above * size + (places << heights), size * (depth + 2))
    order = 1 + jnp.argsort(ranks).astype(jnp.int32)
    numbers = jnp.argsort(order).astype(jnp.int32)
    # A child stands for the first place down its left side that divides, or else for a leaf.
    below = 2 * order[:, None] + np.arange(2, dtype=np.int32)[None]
    for _ in range(depth - 1):
        below = jnp.where((below >= size) | divides[below], below, 2 * below)
    children = jnp.where(below < size, numbers[below - 1], ~(below - size))
    splits, gains = jax.tree.map(lambda field: field[order], (splits, gains))
    return splits, jnp.where(gains[:, None] > 0, children, ~0), gains
