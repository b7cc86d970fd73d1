"""One round of boosting, from top to bottom.

For each output in turn, a round grows a tree on the gradients (`grow`), finds each leaf's step by
a line search (`line_search`), and adds `learning_rate` times that step to the predictions. The
rules that hold the steps back are in `regularization`. Last, it scores the new predictions.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting import regularization
from jaxfit._boosting.grow import grow
from jaxfit._boosting.line_search import SEARCHED, find_steps
from jaxfit._boosting.output import Leaves, Output, residual_scales, scan_outputs
from jaxfit._boosting.state import Problem, Record, Snapshot, State, Tables
from jaxfit._data.rows import Rows
from jaxfit._kernels import computed_once
from jaxfit._kernels.rows import row_numbers, sum_rows
from jaxfit._trees.monotone import make_monotone
from jaxfit._trees.predict import round_values
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss


def boost_round(problem: Problem, tables: Tables, state: State) -> tuple[State, Record]:
    """Add a tree for each output. Returns the new state, and what the round adds to the model."""
    config, n_rounds, scale = problem.config, state.latest.n_rounds, state.latest.scale
    rate = jnp.asarray(config.learning_rate)
    if problem.loss.needs_scale:
        scale = residual_scales(problem.training, state.predictions, problem.min_leaf_weight, scale)
    # The key depends only on the round's number, so a resumed fit equals an unbroken one.
    key = jax.random.wrap_key_data(jnp.asarray(problem.seed), impl="threefry2x32")
    row_key, column_key, split_key = jax.random.split(jax.random.fold_in(key, n_rounds), 3)
    loss, rows = problem.loss.with_scale(scale), _sample_rows(problem, row_key)

    # Each output sees the steps of those before it. Steps that were all found from one point would
    # overshoot together: with two classes, by a factor of two.
    def add_tree(predictions: Array, index: Array, output: Output) -> tuple[Array, Trees]:
        unit = regularization.step_unit(scale, problem.outputs.is_on_target_scale)[index]
        output = output.ready_to_search(unit)
        widening = regularization.Widening.of(problem, state, scale, index)
        if widening is not None:
            output = widening.by_row(output)
        output = regularization.balance_precision(problem, output, index)
        penalty = regularization.leaf_penalty(problem, output, index)

        gradients, curvatures = regularization.tree_targets(problem, output, penalty, unit)
        gain_factors = regularization.gain_factors(problem, penalty, column_key, split_key, index)
        grown, level_bins = grow(
            problem, tables, rows, gradients, curvatures, gain_factors, split_key, n_rounds, index
        )

        leaves = Leaves(output, grown.leaves, config._tree_capacity.n_leaves)
        if widening is not None:
            leaves = widening.by_leaf(leaves)
        steps, weights = find_steps(
            leaves,
            regularization.scale_by_noise(problem, penalty, leaves, index),
            unit,
            is_joint=config.line_search == "tree",
            is_traced=problem.is_traced,
        )

        tree = Trees(
            splits=grown.splits,
            children=grown.children,
            root_gain=grown.root_gain,
            weight=weights,
            value=rate * steps,
            level_bins=level_bins,
            capacity=config._tree_capacity,
        )
        if any(config.monotone or ()):
            tree = make_monotone(tree, jnp.array(config.monotone, jnp.int32), config.max_bins)
        values = regularization.correct_total(problem, leaves, predictions, index, tree)
        tree = tree._replace(value=values)
        tree = regularization.mute_after_last_round(problem, tree, n_rounds, index)
        # The predictions must gain the very bits that the model stores.
        tree = tree._replace(value=computed_once(tree.value))
        return predictions.at[index].set(predictions[index] + leaves.by_row(tree.value)), tree

    predictions, trees = scan_outputs(add_tree, loss, state.predictions, rows)

    held_out = state.latest.held_out
    if held_out is not None and tables.validation is not None:
        held_out += round_values(trees, tables.validation)
    latest = with_score(problem, Snapshot(n_rounds + 1, scale, held_out))
    after = State(
        predictions=predictions,
        recent_steps=regularization.recent_steps(state, predictions, rate),
        latest=latest,
        kept=_snapshot_to_keep(problem, state.kept, latest),
        has_diverged=state.has_diverged | ~jnp.isfinite(trees.value).all(),
    )
    return after, Record(trees, *_mean_losses(problem, after), latest.score)


rematerialised = functools.partial(
    jax.checkpoint,
    prevent_cse=False,
    policy=jax.checkpoint_policies.save_only_these_names(SEARCHED),
)
"""A decorator for a round under a transform. A gradient then stores only the round's predictions,
leaves and steps, and computes the rest again."""


def _sample_rows(problem: Problem, key: Array) -> Rows:
    """The training rows, with weight zero for those that `subsample` leaves out of this round."""
    rows, share = problem.training, problem.config.subsample
    if share is None:
        return rows

    # Each row draws by its own number, so that neither padding nor a mesh changes the sample.
    def draw(row: Array) -> Array:
        return jax.random.key_data(jax.random.fold_in(key, row))[0] >> 8

    numbers = row_numbers(len(rows.weights)) if problem.row_numbers is None else problem.row_numbers
    # A config that is an argument of `jit` hides a share of 1, which should cost no draws.
    is_drawn = lax.cond(
        jnp.less(share, 1),
        lambda: jax.vmap(draw)(numbers) < share * 2**24,
        lambda: jnp.ones(len(numbers), bool),
    )
    return rows.where(is_drawn)


def with_score(problem: Problem, snapshot: Snapshot) -> Snapshot:
    """`snapshot` with the metric of its validation rows, if the fit has a metric."""
    if problem.metric is None or problem.validation is None or snapshot.held_out is None:
        return snapshot
    score = problem.metric(problem.loss, snapshot.held_out, problem.validation)
    return snapshot._replace(score=score)


def _snapshot_to_keep(problem: Problem, kept: Snapshot, latest: Snapshot) -> Snapshot:
    """With `patience`, the one that predicts the validation rows better. Otherwise the latest."""
    rows, before, after = problem.validation, kept.held_out, latest.held_out
    if problem.config.patience is None or rows is None or before is None or after is None:
        return latest
    # Both are judged at the latest threshold. At their own, the later round would always win.
    rise, _ = loss_change(problem.loss.with_scale(latest.scale), before, after, rows)
    if problem.metric is not None and latest.score is not None and kept.score is not None:
        by_metric = problem.metric.worsening(kept.score, latest.score)
        rise = jnp.where(by_metric == 0, rise, by_metric)
    return jax.tree.map(functools.partial(jnp.where, rise < 0), latest, kept)


def is_out_of_patience(problem: Problem, state: State) -> Array:
    """Whether `patience` rounds have passed since the best one."""
    if problem.config.patience is None:
        return jnp.bool(False)
    return state.latest.n_rounds - state.kept.n_rounds >= problem.config.patience


def loss_change(loss: Loss, before: Array, after: Array, rows: Rows) -> tuple[Array, Array]:
    """How the mean loss, and each row's loss, change from one `(K, m)` prediction to another."""
    old, new = (_row_losses(loss, raw, rows) for raw in (before, after))
    # A huge row's losses cancel to rounding error, but its slope is exact. Wherever the slope
    # explains the difference as well as rounding allows, it is the better measure.
    move = after - before
    _, by_slope = jax.jvp(lambda raw: _row_losses(loss, raw, rows), (before + move / 2,), (move,))
    rounding = 4 * jnp.finfo(old.dtype).eps * (jnp.abs(old) + jnp.abs(new))
    changes = jnp.where(jnp.abs(new - old - by_slope) > rounding, new - old, by_slope)
    return _mean(changes, rows.weights, sum_rows(rows.weights)), changes


def _mean_losses(problem: Problem, state: State) -> tuple[Array, Array | None]:
    """The training loss and any validation loss, at the first scale so that rounds compare."""
    loss, held_out = problem.loss.with_scale(problem.first_scale), state.latest.held_out
    values = _row_losses(loss, state.predictions, problem.training)
    training = _mean(values, problem.training.weights, problem.total_weight)
    if problem.validation is None or held_out is None:
        return training, None
    weights = problem.validation.weights
    values = _row_losses(loss, held_out, problem.validation)
    return training, _mean(values, weights, sum_rows(weights))


def _row_losses(loss: Loss, raw: Array, rows: Rows) -> Array:
    """The `(n,)` losses of `(K, n)` predictions, or their weighted total if the rows interact."""
    predictions = raw.T if loss.output_shape else raw[0]
    if loss.rows_interact:
        return loss.total(predictions, rows.targets, rows.weights)
    return loss(predictions, rows.targets)


def _mean(losses: Array, weights: Array, total_weight: Array) -> Array:
    """The weighted mean of what `_row_losses` gave."""
    if not losses.ndim:
        return losses / total_weight
    return sum_rows(weights * (jnp.where(weights > 0, losses, 0) / total_weight))
