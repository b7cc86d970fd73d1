"""The stages of growing one tree, which either order of growth runs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels.reference.predictor import goes_right
from jaxfit._kernels.reference.search import Branches, best_split, shared_split
from jaxfit._kernels.reference.sums import cell_sums
from jaxfit._kernels.rows import max_rows, sum_rows, total, total_weight
from jaxfit._kernels.tables import (
    Bins,
    Compact,
    Features,
    Grown,
    Limits,
    RowBins,
    SparseBins,
    Splits,
    TreeCapacity,
    rounding_level,
)

_MOST_CELLS = 2**25


def histogram(
    bins: Bins | SparseBins,
    rows: tuple[Array, Array, Array],
    slots: Array,
    *,
    n_slots: int,
    n_bins: int,
) -> Array:
    """The `(n_slots, p, n_bins, 3)` weighted sums of the gradients, of ones and of the hessians.

    `rows` holds the `(n,)` gradients, hessians and weights. A row counts towards the node in its
    entry of `slots`, and towards none if that is out of range.
    """
    gradients, hessians, weights = rows
    terms = jnp.stack([weights * gradients, weights, weights * hessians], axis=1)
    terms = jnp.where(weights[:, None] > 0, terms, 0)
    slots = jnp.where(slots < 0, n_slots, slots)
    if isinstance(bins, SparseBins):
        return _of_entries(bins, terms, jnp.where(weights > 0, slots, n_slots), n_slots, n_bins)
    first = slots * n_bins
    sums = lax.map(
        lambda column: cell_sums(terms, first + column, n_slots * n_bins),
        bins.by_column,
        batch_size=4,
    )
    return sums.reshape(-1, n_slots, n_bins, 3).swapaxes(0, 1)


def _of_entries(bins: SparseBins, terms: Array, slots: Array, n_slots: int, n_bins: int) -> Array:
    """The entries are summed, and what they leave of each node's total is in the absent bin."""
    (p, _), rows = bins.shape, bins.pattern.rows()
    slots = jnp.minimum(slots, n_slots)
    pairs = slots.at[rows].get(mode="fill", fill_value=n_slots) * p + bins.pattern.columns
    sums = cell_sums(terms[rows], pairs * n_bins + bins.bins, n_slots * p * n_bins)
    sums = sums.reshape(n_slots, p, n_bins, 3)
    rest = cell_sums(terms, slots, n_slots)[:, None] - sums.sum(axis=2)
    # Rounding must not leave a weight where there is no row.
    n_stored = jnp.bincount(pairs, length=n_slots * p).reshape(n_slots, p, 1)
    rest *= jnp.bincount(slots, length=n_slots)[:, None, None] > n_stored
    return sums.at[:, jnp.arange(p), bins.absent].add(rest)


def partition(bins: Bins | SparseBins, splits: Splits, slots: Array, *, n_bins: int) -> Array:
    """Whether the split in each row's entry of `slots` sends it right."""
    is_inside = (slots >= 0) & (slots < len(splits.cut))
    return is_inside & goes_right(
        bins.by_column if isinstance(bins, Bins) else bins, splits, slots, n_bins
    )


def in_unit_size(
    gradients: Array, hessians: Array | None, weights: Array, min_leaf_weight: Array
) -> tuple[Array, Array, Array, Limits]:
    """The gradients over the largest of them, the hessians, that largest, and a split's limits.

    Gains are squares, which would overflow or vanish in extreme units.
    """
    hessians = jnp.where(weights > 0, 1 if hessians is None else hessians, 1).astype(weights.dtype)
    gradients = jnp.where(weights > 0, gradients, 0)
    size = max_rows(jnp.abs(gradients))
    gradients /= jnp.where(size > 0, size, 1)
    squares = sum_rows(weights * jnp.square(gradients) / hessians)
    least_gain = rounding_level(size.dtype) ** 2 * squares
    limits = Limits(min_leaf_weight, least_gain, squares / total_weight(weights))
    return gradients, hessians, size, limits


class Stages(NamedTuple):
    histogram: Callable = histogram
    best_split: Callable = best_split
    partition: Callable = partition


def grow_tree(
    bins: Bins | Compact,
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
    stages: Stages = Stages(),  # noqa: B008
) -> Grown:
    if isinstance(bins, RowBins):
        bins = Bins(bins.by_row, bins.by_row[:, : bins.p].T)
    gradients, hessians, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    rows, m = (gradients, hessians, weights), capacity.n_leaves - 1

    def search(slots: Array, branches: Branches) -> tuple[Splits, Array]:
        sums = stages.histogram(bins, rows, slots, n_slots=len(branches.level), n_bins=n_bins)
        return stages.best_split(total(sums), branches.narrowed(features), limits, n_words=n_words)

    n_slots = min(
        capacity.n_leaves // 2, 64, max(1, _MOST_CELLS // (len(features.monotone) * n_bins))
    )
    grow = (
        grow_best_first
        if capacity.best_first
        else functools.partial(grow_by_level, n_slots=n_slots)
    )
    blank = Splits.blank((m,), n_words), jnp.zeros(m, size.dtype), jnp.zeros_like(weights, "int32")
    divide = functools.partial(stages.partition, bins, n_bins=n_bins)
    splits, children, gains, leaves = grow(search, divide, features, max_depth, blank)
    return Grown(splits, children, size * jnp.sqrt(gains), leaves.astype(jnp.uint16))


class _LevelGrowth(NamedTuple):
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

    def is_open(tree: _LevelGrowth, candidate: Array) -> Array:
        has_room = tree.branches.level[candidate] < jnp.minimum(max_depth, depth)
        return (candidate <= 2 * tree.n_nodes) & has_room

    def split_batch(tree: _LevelGrowth) -> _LevelGrowth:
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

        return _LevelGrowth(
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
    root = _LevelGrowth(zero, zero, no_splits, no_gains, branches, ones, -ones, zeros)
    tree = lax.while_loop(lambda tree: is_open(tree, tree.n_searched), split_batch, root)
    leaves = (tree.places << (depth - tree.branches.level)) - 2**depth
    children = jnp.where(tree.nodes < 0, ~leaves, tree.nodes)[1:].reshape(m, 2)
    return tree.splits, children, tree.gains, leaves[tree.rows]


class _LeafGrowth(NamedTuple):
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

    def split_best(tree: _LeafGrowth) -> _LeafGrowth:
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
        return _LeafGrowth(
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
    root = _LeafGrowth(zero, zero, splits, gains, branches, each, each - 1, zeros + 1)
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
