"""The stages of growing one tree, which either order of growth runs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.layouts import Compact, RowBins, SparseBins
from jaxfit._kernels.reference.best_first import grow_best_first
from jaxfit._kernels.reference.branches import Branches
from jaxfit._kernels.reference.by_level import grow_by_level
from jaxfit._kernels.reference.predictor import goes_right
from jaxfit._kernels.reference.search import best_split
from jaxfit._kernels.reference.sums import cell_sums
from jaxfit._kernels.rows import max_rows, sum_rows, total, total_weight
from jaxfit._kernels.tables import (
    Bins,
    Features,
    Grown,
    Limits,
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
