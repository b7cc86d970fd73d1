"""What held-out rows say of a trial: whether it beats another, and its calibration."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.round import loss_change
from jaxfit._boosting.state import Problem, State
from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels.rows import from_each, sum_rows
from jaxfit._numerics import norm
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss


class Fold(NamedTuple):
    """The training rows twice: with the weights that a fold fits, and those that it holds out."""

    fitted: Rows
    held: Rows
    metric: Metric | None


class Trial(NamedTuple):
    """A fit of every fold, after the same number of rounds."""

    problem: Problem
    states: list[State]
    n_rounds: int | np.ndarray
    """Or `(K,)`, if each target's predictions are those of its own best round."""


def improves(new: Trial, old: Trial, folds: list[Fold], margin: float = 0) -> bool:
    """Whether `new` predicts the held-out rows better, by the metric or else by the loss.

    The loss must fall by more than `margin` standard errors.
    """
    by_metric, by_loss, errors = _fold_changes(new, old, folds, by_target=False).T
    return bool((by_metric.sum() or by_loss.sum() + margin * np.hypot.reduce(errors)) < 0)


def best_by_target(new: Trial, old: Trial, folds: list[Fold]) -> Trial:
    """For each of `K` targets, the predictions and the rounds of the trial that suits it better."""
    _, by_loss, _ = _fold_changes(new, old, folds, by_target=True).sum(axis=0)
    is_better = by_loss < 0
    states = [
        after._replace(predictions=_chosen(is_better, after.predictions, before.predictions))
        for before, after in zip(old.states, new.states, strict=True)
    ]
    return Trial(new.problem, states, np.where(is_better, new.n_rounds, old.n_rounds))


@program()
def _chosen(flags: ArrayLike, new: Array, old: Array) -> Array:
    return jnp.where(jnp.asarray(flags)[:, None], new, old)


def _fold_changes(new: Trial, old: Trial, folds: list[Fold], by_target: bool) -> np.ndarray:
    """The results of `_changes` in each fold, as `(folds, 3)`, or `(folds, 3, K)` `by_target`."""
    problem = new.problem
    changes = [
        _changes(
            problem.loss,
            problem.first_scale,
            after.latest.scale,
            before.predictions,
            after.predictions,
            fold.held,
            fold.metric,
            problem.mesh,
            by_target,
        )
        for before, after, fold in zip(old.states, new.states, folds, strict=True)
    ]
    return np.array(jax.device_get(changes), np.float64)


@program("mesh", "by_target")
def _changes(
    loss: Loss,
    first_scale: Array,
    scale: Array,
    before: Array,
    after: Array,
    held: Rows,
    metric: Metric | None,
    mesh: Mesh | None,
    by_target: bool,
) -> tuple[Array, Array, Array]:
    """From one `(K, n)` prediction to another: the worsening of the metric, the rise of the mean
    loss at `scale`, and the standard error of that rise. `by_target` gives `(K,)` of each."""

    def core(
        shared: tuple[Loss, Array, Array],
        before: Array,
        after: Array,
        held: Rows,
        metric: Metric | None,
    ) -> tuple[ArrayLike, Array, ArrayLike]:
        loss, first_scale, scale = shared
        by_metric: ArrayLike = 0.0
        if metric is not None:
            by_metric = metric.worsening(metric(loss, before, held), metric(loss, after, held))
        if _is_scale_free(loss):
            # Squares then stay within range, and no column of targets outweighs the others.
            unit = jnp.where(first_scale > 0, first_scale, 1)
            before, after, scale = (
                before / unit.reshape(-1, 1),
                after / unit.reshape(-1, 1),
                scale / unit,
            )
            held = held._replace(targets=held.targets / unit[None])
        rise, by_row = loss_change(loss.with_scale(scale), before, after, held)
        if loss.rows_interact:
            return by_metric, rise, 0.0
        shares = relative_weights(held.weights, jnp.sqrt(held.sizes)) / sum_rows(held.weights)
        terms = jnp.where(held.weights > 0, shares * by_row, 0)
        return by_metric, rise, norm(from_each(norm(terms)))

    def of_each_target(
        shared: tuple[Loss, Array, Array], before: Array, after: Array, held: Rows, _: None
    ) -> tuple[Array, ...]:
        loss, *scales = shared

        def of_target(k: Array) -> tuple[Array, ...]:
            first_scale, scale = (jnp.broadcast_to(s, len(before))[k] for s in scales)
            rows = held._replace(targets=held.targets[:, k])
            column = loss.column_loss, first_scale, scale
            return tuple(
                map(jnp.asarray, core(column, before[k][None], after[k][None], rows, None))
            )

        return lax.map(of_target, jnp.arange(len(before)))

    specs = WHOLE, ROWS_SECOND, ROWS_SECOND, ROWS, ROWS
    split = over_rows(of_each_target if by_target else core, mesh, specs, WHOLE)
    return split((loss, first_scale, scale), before, after, held, metric)


def _is_scale_free(loss: Loss) -> bool:
    """Whether scaling the residuals and their scale alike only multiplies the loss."""
    column = loss.column_loss
    is_power = not column.is_users and (column.is_least_squares or column.is_kinked)
    return column.is_residual and (column.needs_scale or is_power)


def calibration(loss: Loss, trial: Trial, folds: list[Fold]) -> np.ndarray:
    """`BoostingConfig.calibration`, from the trial's predictions for the rows that it held out."""
    parts = []
    for state, fold in zip(trial.states, folds, strict=True):
        by_row = state.predictions.T, fold.held.targets, fold.held.weights
        mesh = trial.problem.mesh
        raw, targets, weights = jax.device_get(by_row if mesh is None else _gathered(by_row, mesh))
        parts.append(
            jax.tree.map(lambda array, held=weights > 0: array[held], (raw, targets, weights))
        )
    raw, targets, weights = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    shifts = loss._weighted_calibration(raw, targets, weights)
    return np.asarray(shifts, raw.dtype).reshape(loss.output_shape)


@program("mesh")
def _gathered(by_row: tuple[Any, ...], mesh: Mesh) -> tuple[Any, ...]:
    """Arrays of rows, whole on every device, so that every process can read them."""

    def gather(array: Array) -> Array:
        return jnp.concatenate(from_each(array))

    return over_rows(functools.partial(jax.tree.map, gather), mesh, (ROWS,), WHOLE)(by_row)
