"""Scoring rounds, for the histories and for early stopping, and judging how a fit stands."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._boosting.state import Checkpoint, Outcome, Problem, State
from jaxfit._data.rows import Rows
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit._status import Status
from jaxfit.losses import Loss


def mean_losses(problem: Problem, state: State) -> tuple[Array, Array]:
    """The training loss, and the validation loss or else NaN, both at the first scale."""
    loss, held_out = problem.loss.with_scale(problem.first_scale), state.now.held_out
    values = _row_losses(loss, state.predictions, problem.training)
    training = _mean(values, problem.training.weights, problem.total_weight)
    if problem.validation is None or held_out is None:
        return training, jnp.full_like(training, jnp.nan)
    weights = problem.validation.weights
    values = _row_losses(loss, held_out, problem.validation)
    return training, _mean(values, weights, sum_rows(weights))


def scored(problem: Problem, now: Checkpoint) -> Checkpoint:
    """`now` with its metric, if there is one."""
    if problem.metric is None or problem.validation is None or now.held_out is None:
        return now
    return now._replace(score=problem.metric(problem.loss, now.held_out, problem.validation))


def better(problem: Problem, kept: Checkpoint, now: Checkpoint) -> Checkpoint:
    """The checkpoint to keep: with `patience` the better of the two, and otherwise the latest."""
    rows, before, after = problem.validation, kept.held_out, now.held_out
    if problem.settings.patience is None or rows is None or before is None or after is None:
        return now
    # Both are judged at the latest threshold. At their own, the later round would always win.
    rise, _ = change(problem.loss.with_scale(now.scale), before, after, rows)
    if problem.metric is not None and now.score is not None and kept.score is not None:
        by_metric = problem.metric.worsening(kept.score, now.score)
        rise = jnp.where(by_metric == 0, rise, by_metric)
    has_improved = rise < 0
    return jax.tree.map(lambda new, old: jnp.where(has_improved, new, old), now, kept)


def change(loss: Loss, before: Array, after: Array, rows: Rows) -> tuple[Array, Array]:
    """In the mean loss between two `(K, m)` predictions, and in each row's if it has its own."""
    old, new = (_row_losses(loss, raw, rows) for raw in (before, after))
    # A huge row's losses cancel to rounding error, but its slope is exact. Wherever the slope
    # explains the difference as well as rounding allows, it is the better measure.
    move = after - before
    _, by_slope = jax.jvp(lambda raw: _row_losses(loss, raw, rows), (before + move / 2,), (move,))
    rounding = 4 * jnp.finfo(old.dtype).eps * (jnp.abs(old) + jnp.abs(new))
    changes = jnp.where(jnp.abs(new - old - by_slope) > rounding, new - old, by_slope)
    return _mean(changes, rows.weights, sum_rows(rows.weights)), changes


def is_out_of_patience(problem: Problem, state: State) -> Array:
    patience = problem.settings.patience
    if patience is None:
        return jnp.bool(False)
    return state.now.n_rounds - state.kept.n_rounds >= patience


def outcome(problem: Problem, state: State) -> Outcome:
    # A prediction that has overflowed stays so, and need not be looked for in every round.
    diverged = state.diverged | ~all_rows(jnp.isfinite(state.predictions))
    is_early = state.now.n_rounds < problem.last_round
    status = jnp.where(is_early, Status.STOPPED_EARLY, Status.COMPLETED)
    status = jnp.where(diverged, Status.DIVERGED, status)
    status = jnp.where(problem.valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    n_kept, scale, *_ = state.kept
    return Outcome(state.now.n_rounds, n_kept, scale, problem.loss.with_scale(scale), status)


def _row_losses(loss: Loss, raw: Array, rows: Rows) -> Array:
    """The `(n,)` losses, or if the rows interact, their weighted total."""
    predictions = raw.T if loss.output_shape else raw[0]
    if loss.rows_interact:
        return loss.total(predictions, rows.targets, rows.weights)
    return loss(predictions, rows.targets)


def _mean(values: Array, weights: Array, total_weight: Array) -> Array:
    if not values.ndim:
        return values / total_weight
    return sum_rows(weights * (jnp.where(weights > 0, values, 0) / total_weight))
