"""Choosing one tree's splits.

The kernel `grow_tree` fits the gradients by least squares. This module decides the bins and the
depth that it sees, and has it try again if it stalls. Splits have no derivatives.
"""

from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.line_search import SEARCHED
from jaxfit._boosting.state import Problem, Tables
from jaxfit._data.binning import FEW_COLUMNS
from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import (
    Bins,
    Compact,
    Features,
    Grown,
    SparseBins,
    Thinning,
    grow_tree,
    maximum,
    n_words,
    segment_sum,
    weighted_sum,
)
from jaxfit._kernels.rows import sum_rows
from jaxfit._numerics import scrambled
from jaxfit._trees.options import as_interactions, memberships
from jaxfit._trees.table import has_stopped_short

_LEARNING_PER_LEVEL = 5
"""Under `first_depth`, trees gain a level each time the rounds' learning rates add up to this."""
_PERTURBATION = 1e-3
"""In typical steps: far above rounding, and far below any pattern that matters."""
_LEVELS_DIFFER = 3
"""Rare levels are told apart if they differ by this many standard errors."""


def grow(
    problem: Problem,
    tables: Tables,
    rows: Rows,
    gradients: Array,
    curvatures: Array | None,
    gain_factors: Array,
    key: Array,
    n_rounds: Array,
    index: Array,
) -> tuple[Grown, Array]:
    """The tree of output `index` after `n_rounds` rounds, fitted to the `(n,)` gradients.

    `curvatures` weigh the rows if there are any, and the `(p,)` factors multiply the columns'
    gains. Also returns the `(w, levels)` bins that the tree gives to the levels of the
    high-cardinality columns.
    """
    rows, gradients, curvatures, gain_factors, config, min_leaf_weight = lax.stop_gradient(
        (rows, gradients, curvatures, gain_factors, problem.config, problem.min_leaf_weight)
    )
    level_bins = _group_levels(tables, rows, gradients, curvatures, config.max_bins)
    bins = _bins_for_tree(tables, level_bins)
    thinning = None
    if config.cuts_per_tree is not None:
        seed = jax.random.key_data(key)[0] + index.astype(jnp.uint32)
        thinning = _draw_thinning(config, tables, seed)

    weights = rows.weights
    if config.min_leaf_unit == "rows" and rows.counts is not None:
        # The same least squares, in which the kernel's limit on a leaf's weight counts rows.
        weights, relative = rows.counts, relative_weights(rows.weights, rows.counts)
        gradients = gradients * relative
        curvatures = relative * (1 if curvatures is None else curvatures)
    depth, features = _depth(config, n_rounds), _features(config, tables, gain_factors, index)

    def fit(gradients: Array) -> Grown:
        return grow_tree(
            bins,
            gradients,
            curvatures,
            weights,
            features,
            min_leaf_weight,
            depth,
            None if problem.is_oblivious is None else jnp.asarray(problem.is_oblivious),
            thinning,
            capacity=config._tree_capacity,
            n_bins=config.max_bins,
            n_words=tables.n_words,
        )

    grown = fit(gradients)
    if config.retry_stalled_trees:
        has_stalled = _has_stalled(problem, tables, grown, weights, min_leaf_weight, depth)
        number = n_rounds * problem.loss.n_outputs + index

        def random_steps(size: Array) -> Array:
            return _random_steps(bins, thinning, config.max_bins, weights, size, number)

        grown = _retry(fit, grown, has_stalled, random_steps, gradients, curvatures, weights, depth)
    return _stored_for_gradients(grown, level_bins) if problem.is_traced else (grown, level_bins)


def n_level_words(config: BoostingConfig) -> int:
    """How many 32-bit words each split needs for the set of levels that it sends left."""
    return n_words(config.max_bins) if config.categorical else 0


def monotone_signs(config: BoostingConfig, index: Array) -> Array:
    """The `(p,)` constraints of output `index`."""
    signs = config._signs
    return jnp.asarray(signs[0]) if len(signs) == 1 else jnp.asarray(signs)[index]


def _features(
    config: BoostingConfig, tables: Tables, gain_factors: Array, index: Array
) -> Features:
    p = len(gain_factors)
    groups = memberships(as_interactions(config.interactions, p), p)
    # A projection of the gradients has no order to keep. Vector leaves are clipped afterwards.
    has_signs = config.monotone is not None and not config.vector_leaves
    return Features(
        gain_factors[None],
        monotone_signs(config, index) if has_signs else jnp.zeros(p, jnp.int32),
        jnp.asarray(tables.is_categorical),
        None if groups is None else jnp.asarray(groups),
    )


def _depth(config: BoostingConfig, n_rounds: Array) -> Array | int:
    """The rule `first_depth`. Without it the depth is a constant, which saves a GPU a launch."""
    assert config.max_depth is not None
    if config.first_depth is None:
        return config.max_depth
    n_added = jnp.floor(n_rounds * config._top_rate / _LEARNING_PER_LEVEL)
    return jnp.clip(config.first_depth + n_added, 1, config.max_depth).astype(jnp.int32)


def _bins_for_tree(tables: Tables, level_bins: Array) -> Bins | Compact:
    """The training bins, in which the high-cardinality columns have this tree's `level_bins`."""
    by_column, by_row = tables.training.for_tree(level_bins), tables.by_row
    if by_row is None:
        return cast(Compact, by_column)
    by_column = cast(Array, by_column)
    for j in tables.training.high_cardinality:
        by_row = lax.dynamic_update_slice_in_dim(by_row, by_column[j][:, None], j, axis=1)
    return Bins(by_row, by_column)


def _stored_for_gradients(grown: Grown, level_bins: Array) -> tuple[Grown, Array]:
    """The same arrays, marked so that a gradient stores them and need not grow the tree again."""
    # Under `vmap`, a gradient replays the rounds that a fit skipped, from zeros. With the children
    # stored inverted, zeros are a sound tree of one leaf.
    stored = grown._replace(children=~grown.children), level_bins
    grown, level_bins = jax.tree.map(lambda array: checkpoint_name(array, SEARCHED), stored)
    return grown._replace(children=~grown.children), level_bins


def _draw_thinning(config: BoostingConfig, tables: Tables, seed: Array) -> Thinning:
    """The rule `cuts_per_tree`, with a random start in each numeric column."""
    assert tables.n_bins is not None
    n_cuts = jnp.clip(jnp.asarray(config.cuts_per_tree), 1, 256).astype(jnp.int32)
    kept = jnp.minimum(-(-256 * n_cuts // tables.n_bins), 256)
    kept = jnp.where(tables.is_categorical, 256, kept).astype(jnp.uint16)
    draws = scrambled(seed, jnp.arange(len(kept)), np.dtype(np.float32))
    return Thinning(kept=kept, phase=(256 * draws).astype(jnp.uint16))


def _has_stalled(
    problem: Problem,
    tables: Tables,
    tree: Grown,
    weights: Array,
    min_leaf_weight: Array,
    depth: Array | int,
) -> Array:
    """Whether some branch of `tree` stopped with enough rows and depth left to split twice."""
    config, capacity = problem.config, problem.config._tree_capacity
    (leaf_weights,) = segment_sum(tree.leaves, weights, [], capacity.n_leaves)
    least = 4 * jnp.maximum(min_leaf_weight, 1)
    if config.cuts_per_tree is not None or len(tables.is_categorical) > FEW_COLUMNS:
        # Few cuts, or many columns that are mostly zero, leave many light branches with nothing
        # to split on, and nothing to find.
        least = jnp.maximum(least, leaf_weights.sum() / 8)
    is_short = has_stopped_short(tree.children, leaf_weights, least, depth, capacity)
    if problem.is_oblivious is None:
        return is_short
    # An oblivious tree's nodes may wait for a later level, so it has stalled only if its last two
    # levels are empty.
    in_last_two = jnp.arange(len(leaf_weights)) >> (capacity.depth - depth) & 3
    return is_short & ~((leaf_weights * in_last_two).any() & problem.is_oblivious)


def _retry(
    fit: Callable[[Array], Grown],
    first: Grown,
    has_stalled: Array,
    random_steps: Callable[[Array], Array],
    gradients: Array,
    curvatures: Array | None,
    weights: Array,
    depth: Array | int,
) -> Grown:
    """The rule `retry_stalled_trees`: the better of the `first` tree and, if it stalled, a second.

    The second fits gradients with a small step added at a random cut of every column. It is kept
    if the splits that those steps draw lead on to real ones.
    """

    def total(values: Array) -> Array:
        return weighted_sum(jnp.where(weights > 0, values, 0), weights)

    def try_again(carry: tuple[Grown, Array]) -> tuple[Grown, Array]:
        old, is_wanted = carry
        # XLA would move out of the loop whatever does not depend on its carry.
        wanted = gradients * is_wanted
        hessian_sum = sum_rows(weights) if curvatures is None else total(curvatures)
        size = _PERTURBATION * total(jnp.abs(wanted)) / hessian_sum
        new = fit(wanted + (1 if curvatures is None else curvatures) * random_steps(size))
        gain_of_steps = 4 * size * jnp.sqrt(hessian_sum * depth)
        # In that unit, no square overflows.
        ratios = jnp.stack([new.root_gain, old.root_gain]) / gain_of_steps
        new_gain, old_gain = jnp.sqrt(jnp.square(ratios).sum(axis=1))
        better = lax.cond(new_gain > old_gain + 1, lambda: new, lambda: old)
        return better, jnp.bool(False)

    # Under vmap a `cond` would run for every fit, and a loop runs only if one needs it.
    return lax.while_loop(lambda carry: carry[1], try_again, (first, has_stalled))[0]


def _random_steps(
    bins: Bins | Compact,
    thinning: Thinning | None,
    n_bins: int,
    weights: Array,
    size: Array,
    seed: Array,
) -> Array:
    """`(n,)`: for each column in which a row lies beyond a random cut, it gains about `size`."""

    def step_and_place(column: Array) -> tuple[Array, Array]:
        height, place = (scrambled(seed, 2 * column + k, weights.dtype) for k in (0, 1))
        return size * (1 + height) / 2, place

    if thinning is not None:
        # XLA would move the merging out of the retry's loop, unless it depends on `size`.
        bins = thinning._replace(phase=thinning.phase * (size > 0)).merge(bins, n_bins)
    if isinstance(bins, SparseBins):
        (p, n), rows, columns = bins.shape, bins.pattern.rows(), bins.pattern.columns
        is_counted = (weights > 0).at[rows].get(mode="fill", fill_value=False)
        n_stored = jnp.zeros(p, int).at[columns].add(is_counted.astype(int))
        has_zeros = n_stored < (weights > 0).sum()
        top_bins = (bins.absent * has_zeros).at[columns].max(bins.bins * is_counted)
        steps, places = step_and_place(jnp.arange(p))
        of_zeros = steps * (bins.absent > places * top_bins)
        changes = steps[columns] * (bins.bins > (places * top_bins)[columns]) - of_zeros[columns]
        return of_zeros.sum() + jax.ops.segment_sum(changes, rows, n, indices_are_sorted=True)

    by_column = bins.by_column if isinstance(bins, Bins) else bins

    def add_column(column: Array, totals: Array) -> Array:
        step, place = step_and_place(column)
        values = jnp.where(weights > 0, by_column[column, :], 0).astype(totals.dtype)
        return totals + step * (values > place * maximum(values))

    return lax.fori_loop(0, by_column.shape[0], add_column, jnp.zeros_like(weights))


def _group_levels(
    tables: Tables, rows: Rows, gradients: Array, curvatures: Array | None, max_bins: int
) -> Array:
    """`(w, levels)`: this tree's bin for each level of the columns with more levels than bins.

    The commonest levels fill half the bins. The rare ones share the rest in the order of their
    steps if they differ by more than chance, and otherwise go with the missing values.
    """
    if not tables.training.high_cardinality:
        return jnp.zeros(tables.level_shape, jnp.uint8)
    weights, n_levels, n_bins = rows.weights, tables.level_shape[1], max_bins - 1
    gradients = jnp.where(weights > 0, gradients, 0)
    hessians = weights if curvatures is None else jnp.where(weights > 0, weights * curvatures, 0)
    largest = maximum(jnp.abs(gradients))
    gradients = weights * (gradients / jnp.where(largest > 0, largest, 1))

    def of_column(levels: Array) -> Array:
        def by_level(*values: Array) -> list[Array]:
            ones = jnp.ones_like(weights)
            return segment_sum(levels.astype(jnp.uint16), ones, values, n_levels)[:-1]

        counts, hessian, gradient = by_level(rows.sizes, hessians, gradients)
        is_present = counts > 0
        n_common = jnp.where(is_present.sum() > n_bins, n_bins // 2, n_bins)
        _, commonest = lax.top_k(counts, min(n_bins, n_levels))
        is_kept = jnp.arange(len(commonest)) < n_common
        is_common = is_present & jnp.zeros(n_levels, bool).at[commonest].set(is_kept)
        is_rare = is_present & ~is_common
        n_rare = jnp.maximum(is_rare.sum(), 1)
        mean = (is_rare * gradient).sum() / jnp.maximum((is_rare * hessian).sum(), 1e-30)
        excess = gradient - mean * hessian
        deviations = jnp.square(gradients - mean * hessians)
        (squares,) = by_level(relative_weights(deviations, rows.sizes))

        # This sums the products of two rows of one level, to which a column of ids adds nothing.
        per_hessian = is_rare / jnp.where(is_rare, hessian, 1)
        agreement = (per_hessian * (jnp.square(excess) - squares) * (counts > 1)).sum()
        pairs = 1 - 1 / jnp.maximum(counts, 1)
        standard_error = jnp.sqrt(2 * (jnp.square(per_hessian * squares) * pairs).sum())
        differ = agreement > _LEVELS_DIFFER * standard_error

        # The steps are shrunk by a prior: the hessian sum at which a level's own rows say as much
        # as the spread among levels does.
        noise = (per_hessian * squares).sum() / n_rare
        prior = noise * (is_rare * hessian * pairs).sum() / jnp.where(differ, agreement, 1)
        order = _ranks(jnp.where(is_rare, excess / (hessian + prior), jnp.inf))
        shared = jnp.where(
            is_rare & differ, n_common + order * (n_bins - n_common) // n_rare, n_bins
        )
        return jnp.where(is_common, jnp.cumsum(is_common) - 1, shared).astype(jnp.uint8)

    return lax.map(of_column, tables.training.places)


def _ranks(values: Array) -> Array:
    return jnp.zeros(len(values), int).at[jnp.argsort(values)].set(jnp.arange(len(values)))
