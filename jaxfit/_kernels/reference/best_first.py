"""Growing one tree leaf by leaf: each step searches the two newest leaves, and splits the best.

Rows wait at candidates for a split. The children of the `i`-th to split are candidates `2*i + 2`
and `2*i + 3`. The root is candidate 1, so that it too is one of a pair.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.reference.branches import Branches
from jaxfit._kernels.tables import Features, Splits, rounding_level


class _Growth(NamedTuple):
    """From `splits` to `turns`, by candidate."""

    n_steps: Array
    n_nodes: Array
    splits: Splits
    gains: Array
    branches: Branches
    leaves: Array
    """The number of its leftmost leaf, in the tree so far."""
    turns: Array
    """How many split before it did, or -1."""
    rows: Array
    """Each row's candidate."""


def grow_best_first(
    search: Callable, partition: Callable, features: Features, max_depth: Array, blank: tuple
) -> tuple:
    """Fill in the `blank` splits, gains and rows' leaves, and give the children too."""
    no_splits, no_gains, zeros = blank
    m, sides = len(no_gains), jnp.arange(2, dtype=jnp.int32)

    def split_best(tree: _Growth) -> _Growth:
        pair = 2 * tree.n_nodes + sides
        above = tree.branches.take(pair)
        splits, gains = search(tree.rows - pair[0], above)
        splits = jax.tree.map(lambda old, new: old.at[pair].set(new), tree.splits, splits)
        gains = tree.gains.at[pair].set(jnp.where(above.level < max_depth, gains, 0))

        waiting = jnp.where(tree.turns < 0, gains, 0)
        best, divides = _best(waiting, splits), waiting.max() > 0
        # If nothing gains, the children lie past the end and are dropped.
        below, first = jnp.where(divides, pair + 2, 2 * m + 2), tree.leaves[best]
        split = jax.tree.map(lambda field: field[best, None], splits)
        right = partition(split, tree.rows - best)
        leaves = tree.leaves + (divides & (tree.leaves > first))
        return _Growth(
            n_steps=tree.n_steps + 1,
            n_nodes=tree.n_nodes + divides,
            splits=splits,
            gains=gains,
            branches=tree.branches.extended(best[None], split.feature, below[None], features),
            leaves=leaves.at[below].set(first + sides, mode="drop"),
            turns=tree.turns.at[best].set(jnp.where(divides, tree.n_nodes, tree.turns[best])),
            rows=jnp.where(divides & (tree.rows == best), below[0] + right, tree.rows),
        )

    zero, each = jnp.int32(0), jnp.zeros(2 * m + 2, jnp.int32)
    splits, gains = jax.tree.map(lambda field: field[each], (no_splits, no_gains))
    branches = Branches.of_roots(len(each), features)
    root = _Growth(zero, zero, splits, gains, branches, each, each - 1, zeros + 1)
    tree = lax.while_loop(lambda t: (t.n_nodes == t.n_steps) & (t.n_nodes < m), split_best, root)

    # The candidates that split come first, in breadth-first order.
    order = jnp.lexsort((tree.leaves, tree.branches.level, tree.turns < 0))
    names = jnp.where(tree.turns < 0, ~tree.leaves, jnp.argsort(order).astype(jnp.int32))
    nodes = order[:m]
    is_used = tree.turns[nodes] >= 0
    children = jnp.where(is_used[:, None], names.reshape(-1, 2)[tree.turns[nodes] + 1], ~0)
    splits, gains = jax.tree.map(
        lambda own, spare: jnp.where(is_used.reshape(m, *[1] * (own.ndim - 1)), own[nodes], spare),
        (tree.splits, tree.gains),
        (no_splits, no_gains),
    )
    return splits, children, gains, tree.leaves[tree.rows]


def _best(gains: Array, splits: Splits) -> Array:
    """Of the candidates that tie, that with the lowest feature, then bin, and then the oldest."""
    is_tied = gains >= gains.max() * (1 - rounding_level(gains.dtype))
    for field in splits.feature, splits.cut:
        is_tied &= field == jnp.where(is_tied, field, field.max()).min()
    return jnp.argmax(is_tied).astype(jnp.int32)
