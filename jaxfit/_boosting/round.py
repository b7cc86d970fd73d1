"""One round of boosting."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting import automatic, stopping, strides, totals
from jaxfit._boosting.cuts import Thinning
from jaxfit._boosting.growth import Goal, grow
from jaxfit._boosting.interacting import interacting_steps
from jaxfit._boosting.leaves import Leaves
from jaxfit._boosting.options import Layout
from jaxfit._boosting.output import Output
from jaxfit._boosting.scale import residual_scales
from jaxfit._boosting.state import Checkpoint, Problem, Record, State, Tables
from jaxfit._boosting.steps import leaf_steps
from jaxfit._data.rows import Rows
from jaxfit._kernels.rows import row_numbers
from jaxfit._trees.monotone import make_monotone
from jaxfit._trees.predict import round_values
from jaxfit._trees.table import Trees


def boost_once(
    problem: Problem, tables: Tables, state: State, layout: Layout
) -> tuple[State, Record]:
    """Add a tree for each output."""
    settings, (n_rounds, scale, held_out, _) = problem.settings, state.now
    least = settings.min_leaf_weight
    if problem.loss.needs_scale:
        scale = residual_scales(problem.training, state.predictions, least, scale)
    key = jax.random.fold_in(jax.random.wrap_key_data(problem.seed, impl="threefry2x32"), n_rounds)
    row_key, column_key, gain_key = jax.random.split(key, 3)
    loss, rows = problem.loss.with_scale(scale), _sample_rows(problem, row_key)

    # Each output sees the steps of those before it. Steps that were all found from one point would
    # overshoot together: with two classes, by a factor of two.
    def add_tree(raw: Array, index: Array) -> tuple[Array, Trees]:
        unit = automatic.step_unit(scale, problem.on_target_scale)[index]
        output = Output.of(loss, raw, rows, index).settled(unit)
        if state.strides is not None:
            common = scale[index] if scale.ndim else scale
            widths = strides.widths(state.strides[index], common)
            output = strides.at_scales(problem, output, common + widths)
        output = automatic.with_even_rows(problem, output, index)
        penalty = automatic.penalty(problem, output, index)
        allowed = _sample_columns(problem, layout, jax.random.fold_in(column_key, index))
        factors = automatic.gain_factors(allowed, penalty, jax.random.fold_in(gain_key, index))
        targets = automatic.tree_targets(problem, output, penalty, unit, layout.by_leaf)
        goal = Goal(*targets, factors[None], least, layout.max_depth)
        goal = _in_style(goal, problem, n_rounds, gain_key, index, layout)
        grown, level_bins = grow(tables, rows, goal, n_rounds * loss.n_outputs + index, layout)
        leaves = Leaves(output, grown.leaves, layout.room.n_leaves)
        if state.strides is not None:
            leaves, widths = strides.by_leaf(problem, leaves, common, state.strides[index])
        steps, weights = (interacting_steps if loss.rows_interact else leaf_steps)(
            leaves, penalty, unit, is_joint=not layout.by_leaf, is_traced=layout.is_traced
        )
        if problem.style is not None and state.strides is not None:
            steps = strides.bounded(problem, steps, weights, unit, widths)
        tree = Trees(*grown[:3], weights, settings.learning_rate * steps, level_bins, layout.room)
        if any(layout.monotone):
            tree = make_monotone(tree, jnp.array(layout.monotone, jnp.int32), layout.max_bins)
        if problem.mean_links is not None:
            shift = totals.restoring_shift(problem, output, raw, index, leaves.by_row(tree.value))
            is_textbook = not layout.by_leaf and penalty.l2 == 0
            tree = tree._replace(
                value=tree.value + jnp.where(is_textbook | (weights == 0), 0, shift)
            )
        tree = tree._replace(value=_stored(tree.value))
        return raw.at[index].set(raw[index] + leaves.by_row(tree.value)), tree

    indices = jnp.arange(loss.n_outputs, dtype=jnp.int32)
    predictions, trees = lax.scan(add_tree, state.predictions, indices)
    if held_out is not None and tables.validation is not None:
        held_out += round_values(trees, tables.validation)
    now = stopping.scored(problem, Checkpoint(n_rounds + 1, scale, held_out))
    diverged = state.diverged | ~jnp.isfinite(trees.value).all()
    after = State(
        predictions,
        now,
        stopping.better(problem, state.kept, now),
        diverged,
        strides.after_round(state, predictions, settings.learning_rate),
    )
    return after, Record(trees, *stopping.mean_losses(problem, after), now.score)


def _in_style(
    goal: Goal, problem: Problem, n_rounds: Array, key: Array, index: Array, layout: Layout
) -> Goal:
    if (style := problem.style) is None:
        return goal
    seed = jax.random.key_data(key)[0] + index.astype(jnp.uint32)
    return goal._replace(
        gain_factors=goal.gain_factors * style.gain_factors[None],
        max_depth=automatic.depth(problem, n_rounds, layout),
        is_oblivious=style.is_oblivious,
        thinning=Thinning.drawn(style.kept_cuts, seed, layout.max_bins),
    )


def _sample_rows(problem: Problem, key: Array) -> Rows:
    rows, share = problem.training, problem.settings.subsample
    if share is None:
        return rows

    # Each row draws by its own number, so that neither padding nor a mesh changes the sample.
    def draw(row: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(key, row))[0] >> 8

    numbers = row_numbers(len(rows.weights)) if problem.row_numbers is None else problem.row_numbers
    chosen = jax.vmap(draw)(numbers) < share * 2**24
    return rows.where(chosen)


def _sample_columns(problem: Problem, layout: Layout, key: Array) -> Array:
    p = len(layout.monotone)
    if (share := problem.settings.colsample) is None:
        return jnp.ones(p, bool)
    return jax.random.permutation(key, p) < jnp.maximum(jnp.round(share * p), 1)


def _stored(values: Array) -> Array:
    """The same values by way of a scatter, which XLA cannot fuse into the sum that reads them.

    A fused multiplication would add other bits to the predictions than the model stores.
    `lax.optimization_barrier` does not help, since it is removed before fusion.
    """
    return values.at[jnp.zeros(2, jnp.int32)].set(values[0], mode="promise_in_bounds")
