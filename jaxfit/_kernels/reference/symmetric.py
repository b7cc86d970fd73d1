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
from jaxfit._kernels.tables import Bins, Features, Grown, Room, Splits


def grow_symmetric(
    bins: Bins,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: Array,
    *,
    room: Room,
    n_bins: int,
    n_words: int,
) -> Grown:
    gradients, hessians, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    slots = jnp.arange(room.n_leaves // 2, dtype=jnp.int32)

    def split_level(state: tuple) -> tuple:
        level, _, table, rows = state
        terms = gradients, hessians, weights
        sums = total(histogram(bins, terms, rows, n_slots=len(slots), n_bins=n_bins))
        factors = features.gain_factors[level % len(features.gain_factors)]
        found = shared_split(sums, features._replace(gain_factors=factors), limits, n_words)
        places = jnp.where(slots < 1 << level, (1 << level) + slots, room.n_leaves)
        table = jax.tree.map(lambda old, own: old.at[places].set(own, mode="drop"), table, found)
        rows = 2 * rows + partition(bins, found[0], rows, n_bins=n_bins)
        return level + 1, found[1].any(), table, rows

    blank = Splits.blank((room.n_leaves,), n_words), jnp.zeros(room.n_leaves, weights.dtype)
    level, _, (splits, gains), rows = lax.while_loop(
        lambda state: state[1] & (state[0] < jnp.minimum(max_depth, room.depth)),
        split_level,
        (jnp.int32(0), jnp.bool(True), blank, jnp.zeros(len(weights), jnp.int32)),
    )
    order, children = _node_table(gains > 0, room.depth)
    splits, gains = jax.tree.map(lambda own: own[order], (splits, gains))
    leaves = rows << (room.depth - level)
    return Grown(splits, children, size * jnp.sqrt(gains), leaves.astype(jnp.uint16))


def _node_table(divides: Array, depth: int) -> tuple[Array, Array]:
    """The places in breadth-first order of those that divide, and their children."""
    size = 2**depth
    places = np.arange(1, size, dtype=np.int32)
    heights = depth + 1 - np.frexp(places)[1]
    n_above = sum(divides[places >> up].astype(jnp.int32) for up in range(1, depth + 1))
    ranks = jnp.where(divides[1:], n_above * size + (places << heights), size * (depth + 2))
    order = 1 + jnp.argsort(ranks).astype(jnp.int32)
    numbers = jnp.zeros(size, jnp.int32).at[order].set(places - 1)
    ends = jnp.append(numbers, ~jnp.arange(size, dtype=jnp.int32))
    for level in reversed(range(depth)):
        own = slice(2**level, 2 ** (level + 1))
        ends = ends.at[own].set(jnp.where(divides[own], ends[own], ends[::2][own]))
    return order, jnp.where(divides[order, None], ends.reshape(size, 2)[order], ~0)
