"""Growing one tree level by level, a batch of nodes at a time.

Rows wait at candidates for a split. The root is candidate 0, and the children of node `i` are
candidates `2*i + 1` and `2*i + 2`. Those that split become the next nodes. So the program is the
same size at any depth, and branches that have stopped cost nothing.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.reference.branches import Branches
from jaxfit._kernels.tables import Features, Splits


class _Growth(NamedTuple):
    n_searched: Array
    n_nodes: Array
    splits: Splits
    gains: Array
    branches: Branches
    """By candidate."""
    places: Array
    """By candidate: its place in a complete tree, where 1 is the root and `2*i` is left of `i`."""
    nodes: Array
    """By candidate: the node that it became, or -1."""
    rows: Array
    """Each row's candidate."""


def grow_by_level(
    search: Callable,
    partition: Callable,
    features: Features,
    max_depth: Array,
    blank: tuple,
    n_slots: int,
) -> tuple:
    """Fill in the `blank` splits, gains and rows' leaves, and give the children too."""
    no_splits, no_gains, zeros = blank
    m, depth = len(no_gains), len(no_gains).bit_length()

    def is_open(tree: _Growth, candidate: Array) -> Array:
        has_room = tree.branches.level[candidate] < jnp.minimum(max_depth, depth)
        return (candidate <= 2 * tree.n_nodes) & has_room

    def split_batch(tree: _Growth) -> _Growth:
        batch = tree.n_searched + jnp.arange(n_slots, dtype=jnp.int32)
        slots, searched = tree.rows - tree.n_searched, is_open(tree, batch)
        splits, gains = search(slots, tree.branches.take(batch))
        divides = searched & (gains > 0)
        # What a candidate that does not split would write lies past the end, and is dropped.
        new = jnp.where(divides, tree.n_nodes + jnp.cumsum(divides, dtype=jnp.int32) - 1, m)
        nodes = tree.nodes.at[batch].set(jnp.where(divides, new, -1), mode="drop")
        sides = jnp.arange(2, dtype=jnp.int32)[None]
        below, places = 2 * new[:, None] + 1 + sides, 2 * tree.places[batch][:, None] + sides
        right = partition(splits, slots)

        def written(old: Array, own: Array) -> Array:
            return old.at[new].set(own, mode="drop")

        return _Growth(
            n_searched=tree.n_searched + searched.sum(dtype=jnp.int32),
            n_nodes=tree.n_nodes + divides.sum(dtype=jnp.int32),
            splits=jax.tree.map(written, tree.splits, splits),
            gains=written(tree.gains, gains),
            branches=tree.branches.extended(batch, splits.feature, below, features),
            places=tree.places.at[below].set(places, mode="drop"),
            nodes=nodes,
            rows=jnp.where(nodes[tree.rows] < 0, tree.rows, 2 * nodes[tree.rows] + 1 + right),
        )

    zero, ones = jnp.int32(0), jnp.ones(2 * m + 1, jnp.int32)
    branches = Branches.of_roots(len(ones), features)
    root = _Growth(zero, zero, no_splits, no_gains, branches, ones, -ones, zeros)
    tree = lax.while_loop(lambda tree: is_open(tree, tree.n_searched), split_batch, root)
    leaves = (tree.places << (depth - tree.branches.level)) - 2**depth
    children = jnp.where(tree.nodes < 0, ~leaves, tree.nodes)[1:].reshape(m, 2)
    return tree.splits, children, tree.gains, leaves[tree.rows]
