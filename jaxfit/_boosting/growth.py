"""Choosing one tree's splits: what the kernel is given, and a second try if it is blind."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfit._boosting.cuts import Thinning
from jaxfit._boosting.levels import group_levels
from jaxfit._boosting.options import Layout
from jaxfit._boosting.state import Tables
from jaxfit._boosting.steps import SEARCHED
from jaxfit._data.binning import FEW_COLUMNS
from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import Bins, Compact, Features, Grown, SparseBins, grow_tree, segment_sum
from jaxfit._kernels.rows import max_rows, sum_rows
from jaxfit._numerics import norm, scrambled
from jaxfit._trees.options import memberships
from jaxfit._trees.table import has_stopped_short

_TILT = 1e-3
"""Of the typical step: far above rounding, and far below any pattern that matters."""


class Goal(NamedTuple):
    """What a tree fits."""

    gradients: Array
    hessians: Array | None
    gain_factors: Array
    """`(r, p)`. A node at level `l` takes row `l % r`."""
    min_leaf_weight: Array
    max_depth: Array | int
    """At most the layout's."""
    is_oblivious: Array | None = None
    thinning: Thinning | None = None


def grow(
    tables: Tables, rows: Rows, goal: Goal, number: Array, layout: Layout
) -> tuple[Grown, Array]:
    """Tree `number`, and the `(w, L)` bins that it gave to the levels of the wide columns."""
    thinning = goal.thinning
    # A depth that is known stays so, which saves a GPU a launch.
    rows, fixed = lax.stop_gradient((rows, goal._replace(thinning=None)))
    goal = fixed._replace(max_depth=goal.max_depth)
    weights, (gradients, hessians, *_) = rows.weights, goal
    level_bins = jnp.zeros(layout.level_shape, jnp.uint8)
    if layout.high_cardinality:
        level_bins = group_levels(tables.training.places, rows, gradients, hessians, layout)
    bins = tables.training.for_tree(level_bins)
    if (by_row := tables.by_row) is not None:
        high_cardinality = jnp.array(layout.high_cardinality, int)
        bins = Bins(
            by_row.at[:, high_cardinality].set(bins[high_cardinality].T)
            if layout.high_cardinality
            else by_row,
            bins,
        )
    bins = thinning.of(bins) if thinning else bins
    if layout.limits_rows and rows.counts is not None:
        # The same least squares, in which the limit on a leaf sees rows.
        weights, relative = rows.counts, relative_weights(rows.weights, rows.counts)
        hessians = relative * (1 if hessians is None else hessians)
        goal = goal._replace(gradients=gradients * relative, hessians=hessians)
    if layout.max_depth == 1:
        grown = _grow(bins, weights, goal, layout)
    else:
        grown = _grow_past_symmetry(bins, weights, goal, number, layout, bool(thinning))
    grown = grown._replace(splits=thinning.undone(grown.splits)) if thinning else grown
    if not layout.is_traced:
        return grown, level_bins
    # Under `vmap`, a gradient replays the rounds that a fit skipped, from zeros. Inverted, those
    # are a tree of one leaf.
    kept = grown._replace(children=~grown.children), level_bins
    grown, level_bins = jax.tree.map(lambda array: checkpoint_name(array, SEARCHED), kept)
    return grown._replace(children=~grown.children), level_bins


def _grow(bins: Bins | Compact, weights: Array, goal: Goal, layout: Layout) -> Grown:
    monotone = jnp.array(layout.monotone, jnp.int32)
    groups = jax.tree.map(jnp.asarray, memberships(layout.interactions, len(monotone)))
    features = Features(goal.gain_factors, monotone, jnp.asarray(layout.is_categorical), groups)
    gradients, hessians, _, least, depth, is_oblivious, _ = goal
    given = bins, gradients, hessians, weights, features, least, depth, is_oblivious
    return grow_tree(*given, capacity=layout.room, n_bins=layout.max_bins, n_words=layout.n_words)


def _grow_past_symmetry(
    bins: Bins | Compact,
    weights: Array,
    goal: Goal,
    number: Array,
    layout: Layout,
    is_thinned: bool,
) -> Grown:
    """`_grow`, and again if a branch stopped with room to spare.

    In a balanced design, such as that of an exclusive or, no first split gains. So the second tree
    fits gradients that are tilted a little at a random cut of every column, and is kept if the
    splits that this draws lead on to real ones.
    """
    hessians = jnp.ones_like(weights) if goal.hessians is None else goal.hessians

    def total(values: Array) -> Array:
        return sum_rows(jnp.where(weights > 0, weights * values, 0))

    def has_room(tree: Grown) -> Array:
        (held,) = segment_sum(tree.leaves, weights, [], layout.room.n_leaves)
        least = 4 * jnp.maximum(goal.min_leaf_weight, 1)
        if is_thinned or len(layout.monotone) > FEW_COLUMNS:
            # Few cuts, or many columns that are mostly zero, leave many light branches with nothing
            # to split on, and nothing to find.
            least = jnp.maximum(least, held.sum() / 8)
        is_short = has_stopped_short(tree.children, held, least, goal.max_depth, layout.room)
        if goal.is_oblivious is None:
            return is_short
        # Its nodes may wait, so it is short only if its last two levels are empty.
        last_two = jnp.arange(len(held)) >> (layout.room.depth - goal.max_depth) & 3
        return is_short & ~(goal.is_oblivious & (held * last_two).any())

    def try_again(state: tuple[Grown, Array]) -> tuple[Grown, Array]:
        # XLA would move out of the loop whatever does not depend on its state.
        old, gradients = state[0], goal.gradients * state[1]
        mass = total(hessians)
        tilt = _TILT * total(jnp.abs(gradients)) / mass
        steps = _tilts(bins, weights, tilt, number)
        new = _grow(bins, weights, goal._replace(gradients=gradients + hessians * steps), layout)
        by_tilts = 4 * tilt * jnp.sqrt(mass * goal.max_depth)
        is_better = norm(new.root_gain) > norm(old.root_gain) + by_tilts
        return jax.tree.map(functools.partial(jnp.where, is_better), new, old), jnp.bool(False)

    # Under vmap a `cond` would run for every fit, and a loop runs only if one needs it.
    tree = _grow(bins, weights, goal, layout)
    return lax.while_loop(lambda state: state[1], try_again, (tree, has_room(tree)))[0]


def _tilts(bins: Bins | Compact, weights: Array, tilt: Array, number: Array) -> Array:
    """`(n,)` sums over the columns, of about `tilt` for each row that is beyond a random cut."""

    def drawn(j: Array) -> tuple[Array, Array]:
        size, cut = (scrambled(number, 2 * j + k, weights.dtype) for k in (0, 1))
        return tilt * (1 + size) / 2, cut

    if isinstance(bins, SparseBins):
        (p, n), rows, columns = bins.shape, bins.pattern.rows(), bins.pattern.columns
        counts = (weights > 0).at[rows].get(mode="fill", fill_value=False)
        n_stored = jnp.zeros(p, int).at[columns].add(counts.astype(int))
        tops = (bins.absent * (n_stored < (weights > 0).sum())).at[columns].max(bins.bins * counts)
        sizes, cuts = drawn(jnp.arange(p))
        of_absent = sizes * (bins.absent > cuts * tops)
        changes = sizes[columns] * (bins.bins > (cuts * tops)[columns]) - of_absent[columns]
        return of_absent.sum() + jax.ops.segment_sum(changes, rows, n, indices_are_sorted=True)

    table = bins.by_column if isinstance(bins, Bins) else bins

    def add_column(j: Array, steps: Array) -> Array:
        size, cut = drawn(j)
        own = jnp.where(weights > 0, table[j, :], 0).astype(steps.dtype)
        return steps + size * (own > cut * max_rows(own))

    return lax.fori_loop(0, table.shape[0], add_column, jnp.zeros_like(weights))
