"""Growing one tree: depthwise, leaf-wise or oblivious.

Each kind of growth is one loop, so its program is the same size at any depth. A step sums the
histograms of some nodes, chooses their splits with `search.py`, and sends their rows left or right.
"""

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
    RowBins,
    RowTerms,
    SparseBins,
    SplitLimits,
    Splits,
    TreeCapacity,
    rounding_level,
)

_MOST_CELLS = 2**25
"""A step of depthwise growth holds at most this many bins of histograms."""
_Search = Callable[[Array, Branches], tuple[Splits, Array]]
"""Gives `k` nodes' best splits and gains, from each row's node among them, and their paths."""
_Partition = Callable[[Splits, Array], Array]
"""Gives whether each row goes right, from `k` splits and each row's node among them."""


class _Tree(NamedTuple):
    """The `(m,)` splits and gains of a tree's nodes, and the `(n,)` leaves of the rows."""

    splits: Splits
    gains: Array
    leaves: Array


class _DepthwiseGrowth(NamedTuple):
    """The state of depthwise growth."""

    n_searched: Array
    """How many candidates have been searched. They are taken in order."""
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


class _LeafwiseGrowth(NamedTuple):
    """The state of leaf-wise growth. The fields from `splits` to `turns` are by candidate."""

    n_steps: Array
    n_nodes: Array
    splits: Splits
    gains: Array
    branches: Branches
    leaves: Array
    """The number of the candidate's leftmost leaf, in the tree so far."""
    turns: Array
    """How many candidates split before this one did, or -1 if it has not split."""
    rows: Array
    """Each row's candidate."""


class _ObliviousGrowth(NamedTuple):
    """The state of oblivious growth. The splits and gains are by place in the complete tree."""

    level: Array
    has_split: Array
    """Whether any node of the last level split."""
    splits: Splits
    gains: Array
    rows: Array
    """Each row's node, counted from the left of the present level."""


def histogram(
    bins: Bins | SparseBins,
    rows: RowTerms,
    slots: Array,
    *,
    n_slots: int,
    n_bins: int,
) -> Array:
    """The `(n_slots, p, n_bins, 3)` weighted sums of the gradients, of ones and of the hessians.

    Row `i` counts towards the node `slots[i]`, and towards none if that is out of range.
    """
    gradients, hessians, weights = rows.gradients, rows.hessians, rows.weights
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
    """The histograms of a sparse table, from its stored entries.

    What the entries leave of a node's total belongs to each column's bin for absent cells.
    """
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
    """Whether the split `slots[i]` sends row `i` right. It is False for a slot out of range."""
    is_inside = (slots >= 0) & (slots < len(splits.cut))
    return is_inside & goes_right(
        bins.by_column if isinstance(bins, Bins) else bins, splits, slots, n_bins
    )


class Stages(NamedTuple):
    """The three stages of a step. A mesh of CPUs runs the loops here around native stages."""

    histogram: Callable = histogram
    best_split: Callable = best_split
    partition: Callable = partition


def in_unit_size(
    gradients: Array, hessians: Array | None, weights: Array, min_leaf_weight: Array
) -> tuple[RowTerms, Array, SplitLimits]:
    """Scale the gradients so that the largest is 1, and work out what a split must reach.

    Gains are squares, so in extreme units they would overflow or vanish. This gives the scaled
    rows, the size that their gradients were divided by, and the limits.
    """
    hessians = jnp.where(weights > 0, 1 if hessians is None else hessians, 1).astype(weights.dtype)
    gradients = jnp.where(weights > 0, gradients, 0)
    size = max_rows(jnp.abs(gradients))
    gradients /= jnp.where(size > 0, size, 1)
    squares = sum_rows(weights * jnp.square(gradients) / hessians)
    least_gain = rounding_level(size.dtype) ** 2 * squares
    limits = SplitLimits(
        leaf_weight=min_leaf_weight, gain=least_gain, noise=squares / total_weight(weights)
    )
    return RowTerms(gradients=gradients, hessians=hessians, weights=weights), size, limits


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
    """Grow a depthwise or a leaf-wise tree, as `interface.grow_tree` describes."""
    if isinstance(bins, RowBins):
        bins = Bins(by_row=bins.by_row, by_column=bins.by_row[:, : bins.p].T)
    terms, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    m = capacity.n_leaves - 1

    def search(slots: Array, branches: Branches) -> tuple[Splits, Array]:
        sums = stages.histogram(bins, terms, slots, n_slots=len(branches.level), n_bins=n_bins)
        return stages.best_split(total(sums), branches.narrowed(features), limits, n_words=n_words)

    n_slots = min(
        capacity.n_leaves // 2, 64, max(1, _MOST_CELLS // (len(features.monotone) * n_bins))
    )
    grow = (
        _grow_leafwise
        if capacity.best_first
        else functools.partial(_grow_depthwise, n_slots=n_slots)
    )
    blank = _Tree(
        splits=Splits.blank((m,), n_words),
        gains=jnp.zeros(m, size.dtype),
        leaves=jnp.zeros_like(weights, "int32"),
    )
    divide = functools.partial(stages.partition, bins, n_bins=n_bins)
    tree, children = grow(search, divide, features, max_depth, blank)
    return Grown(
        splits=tree.splits,
        children=children,
        root_gain=size * jnp.sqrt(tree.gains),
        leaves=tree.leaves.astype(jnp.uint16),
    )


def _grow_depthwise(
    search: _Search,
    partition: _Partition,
    features: Features,
    max_depth: Array,
    blank: _Tree,
    n_slots: int,
) -> tuple[_Tree, Array]:
    """Grow a tree depthwise, searching up to `n_slots` candidates in each step.

    A candidate is a place where rows wait to be split. The root is candidate 0, and the children of
    node `i` are candidates `2*i + 1` and `2*i + 2`. A candidate that splits becomes the next node,
    so branches that have stopped cost nothing. It gives the filled `blank`, and the children.
    """
    no_splits, no_gains, zeros = blank.splits, blank.gains, blank.leaves
    m, depth = len(no_gains), len(no_gains).bit_length()

    def is_open(tree: _DepthwiseGrowth, candidate: Array) -> Array:
        is_shallow = tree.branches.level[candidate] < jnp.minimum(max_depth, depth)
        return (candidate <= 2 * tree.n_nodes) & is_shallow

    def split_batch(tree: _DepthwiseGrowth) -> _DepthwiseGrowth:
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

        def written(old: Array, values: Array) -> Array:
            return old.at[new].set(values, mode="drop")

        return _DepthwiseGrowth(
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
    root = _DepthwiseGrowth(
        n_searched=zero,
        n_nodes=zero,
        splits=no_splits,
        gains=no_gains,
        branches=branches,
        places=ones,
        nodes=-ones,
        rows=zeros,
    )
    tree = lax.while_loop(lambda tree: is_open(tree, tree.n_searched), split_batch, root)
    leaves = (tree.places << (depth - tree.branches.level)) - 2**depth
    children = jnp.where(tree.nodes < 0, ~leaves, tree.nodes)[1:].reshape(m, 2)
    return _Tree(splits=tree.splits, gains=tree.gains, leaves=leaves[tree.rows]), children


def _grow_leafwise(
    search: _Search, partition: _Partition, features: Features, max_depth: Array, blank: _Tree
) -> tuple[_Tree, Array]:
    """Grow a tree leaf-wise: each step searches the two newest leaves, and splits the best of all.

    A candidate is a place where rows wait to be split. The children of the `i`-th to split are
    candidates `2*i + 2` and `2*i + 3`. The root is candidate 1, so that it too is one of a pair.
    """
    no_splits, no_gains, zeros = blank.splits, blank.gains, blank.leaves
    m, sides = len(no_gains), jnp.arange(2, dtype=jnp.int32)

    def split_best(tree: _LeafwiseGrowth) -> _LeafwiseGrowth:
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
        return _LeafwiseGrowth(
            n_steps=tree.n_steps + 1,
            n_nodes=tree.n_nodes + divides,
            splits=splits,
            gains=gains,
            branches=tree.branches.extended(best[None], split.feature, below[None], features),
            leaves=leaves.at[below].set(first + sides, mode="drop"),
            turns=tree.turns.at[best].set(jnp.where(divides, tree.n_nodes, tree.turns[best])),
            rows=jnp.where(divides & (tree.rows == best), below[0] + right, tree.rows),
        )

    zero, zero_each = jnp.int32(0), jnp.zeros(2 * m + 2, jnp.int32)
    splits, gains = jax.tree.map(lambda field: field[zero_each], (no_splits, no_gains))
    branches = Branches.of_roots(len(zero_each), features)
    root = _LeafwiseGrowth(
        n_steps=zero,
        n_nodes=zero,
        splits=splits,
        gains=gains,
        branches=branches,
        leaves=zero_each,
        turns=zero_each - 1,
        rows=zeros + 1,
    )
    tree = lax.while_loop(lambda t: (t.n_nodes == t.n_steps) & (t.n_nodes < m), split_best, root)

    # The candidates that split come first, in breadth-first order.
    order = jnp.lexsort((tree.leaves, tree.branches.level, tree.turns < 0))
    names = jnp.where(tree.turns < 0, ~tree.leaves, jnp.argsort(order).astype(jnp.int32))
    nodes = order[:m]
    is_used = tree.turns[nodes] >= 0
    children = jnp.where(is_used[:, None], names.reshape(-1, 2)[tree.turns[nodes] + 1], ~0)
    splits, gains = jax.tree.map(
        lambda field, spare: jnp.where(
            is_used.reshape(m, *[1] * (field.ndim - 1)), field[nodes], spare
        ),
        (tree.splits, tree.gains),
        (no_splits, no_gains),
    )
    return _Tree(splits=splits, gains=gains, leaves=tree.leaves[tree.rows]), children


def _best(gains: Array, splits: Splits) -> Array:
    """The candidate that gains most. Ties go to the lowest feature, then bin, then the oldest."""
    is_tied = gains >= gains.max() * (1 - rounding_level(gains.dtype))
    for field in splits.feature, splits.cut:
        is_tied &= field == jnp.where(is_tied, field, field.max()).min()
    return jnp.argmax(is_tied).astype(jnp.int32)


def grow_oblivious(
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
    """Grow an oblivious tree, in which all the nodes of a level share their split.

    It is laid out as a complete tree, where place 1 is the root and `2*i` is left of `i`. A node
    that cannot take its level's split sends its rows left, and may take a later one.
    """
    terms, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    slots = jnp.arange(capacity.n_leaves // 2, dtype=jnp.int32)

    def split_level(tree: _ObliviousGrowth) -> _ObliviousGrowth:
        sums = total(histogram(bins, terms, tree.rows, n_slots=len(slots), n_bins=n_bins))
        factors = features.gain_factors[tree.level % len(features.gain_factors)]
        splits, gains = shared_split(sums, features._replace(gain_factors=factors), limits, n_words)
        places = jnp.where(slots < 1 << tree.level, (1 << tree.level) + slots, capacity.n_leaves)
        all_splits, all_gains = jax.tree.map(
            lambda old, new: old.at[places].set(new, mode="drop"),
            (tree.splits, tree.gains),
            (splits, gains),
        )
        rows = 2 * tree.rows + partition(bins, splits, tree.rows, n_bins=n_bins)
        return _ObliviousGrowth(
            level=tree.level + 1,
            has_split=gains.any(),
            splits=all_splits,
            gains=all_gains,
            rows=rows,
        )

    root = _ObliviousGrowth(
        splits=Splits.blank((capacity.n_leaves,), n_words),
        gains=jnp.zeros(capacity.n_leaves, weights.dtype),
        level=jnp.int32(0),
        has_split=jnp.bool(True),
        rows=jnp.zeros(len(weights), jnp.int32),
    )
    tree = lax.while_loop(
        lambda tree: tree.has_split & (tree.level < jnp.minimum(max_depth, capacity.depth)),
        split_level,
        root,
    )
    splits, children, gains = from_heap(tree.splits, tree.gains)
    leaves = tree.rows << (capacity.depth - tree.level)
    return Grown(
        splits=splits,
        children=children,
        root_gain=size * jnp.sqrt(gains),
        leaves=leaves.astype(jnp.uint16),
    )


def from_heap(splits: Splits, gains: Array) -> tuple[Splits, Array, Array]:
    """Convert the splits and gains at the places of a complete tree to the layout of `Grown`.

    It gives the splits, the children and the gains. A place that gains nothing has a blank split,
    which sends its rows to its left child.
    """
    size, divides = len(gains), gains > 0
    depth, places = size.bit_length() - 1, np.arange(1, size, dtype=np.int32)
    heights = depth + 1 - np.frexp(places)[1]
    n_above = sum(divides[places >> up].astype(jnp.int32) for up in range(1, depth + 1))
    ranks = jnp.where(divides[1:], n_above * size + (places << heights), size * (depth + 2))
    order = 1 + jnp.argsort(ranks).astype(jnp.int32)
    numbers = jnp.argsort(order).astype(jnp.int32)
    # A child that does not split is replaced by the first place down its left side that does, or
    # else by a leaf.
    below = 2 * order[:, None] + np.arange(2, dtype=np.int32)[None]
    for _ in range(depth - 1):
        below = jnp.where((below >= size) | divides[below], below, 2 * below)
    children = jnp.where(below < size, numbers[below - 1], ~(below - size))
    splits, gains = jax.tree.map(lambda field: field[order], (splits, gains))
    return splits, jnp.where(gains[:, None] > 0, children, ~0), gains
