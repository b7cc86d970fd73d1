"""Which of two pilots predicts the rows that their folds hold out the better."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxfit._boosting import stopping
from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.state import Problem, State
from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels.rows import from_each, sum_rows
from jaxfit._numerics import norm
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss


class Fold(NamedTuple):
    """The training rows twice, with their weights shared out between the two."""

    fitted: Rows
    held: Rows
    metric: Metric | None


class Trial(NamedTuple):
    """A pilot of every fold, after the same number of rounds."""

    problem: Problem
    states: list[State]
    n_rounds: int


def improves(
    new: Trial, old: Trial, folds: list[Fold], mesh: Mesh | None, margin: float = 0
) -> bool:
    """By more than `margin` standard errors, where the score is a mean over rows."""
    loss, scales = new.problem.loss, new.problem.first_scale
    found = [
        _changes(loss, (scales, b.now.scale), (a.predictions, b.predictions), *fold[1:], mesh)
        for a, b, fold in zip(old.states, new.states, folds, strict=True)
    ]
    by_metric, by_loss, errors = np.array(jax.device_get(found), np.float64).T
    return bool((by_metric.sum() or by_loss.sum() + margin * np.hypot.reduce(errors)) < 0)


@program("mesh")
def _changes(
    loss: Loss, scales: tuple, raws: tuple, held: Rows, metric: Metric | None, mesh: Mesh | None
) -> tuple[Array, Array, Array]:
    """From the first `(K, n)` predictions to the second: in the metric, in the loss, and the
    standard error of that. `scales` are the first and the latest."""

    def core(loss: Loss, scales: tuple, raws: tuple, held: Rows, metric: Metric | None) -> tuple:
        by_metric = metric.worsening(*(metric(loss, raw, held) for raw in raws)) if metric else 0.0
        first, scale = scales
        if _has_no_units(loss):
            # Squares then stay within range, and no column of targets outweighs the others.
            unit = jnp.where(first > 0, first, 1)
            raws, scale = tuple(raw / unit.reshape(-1, 1) for raw in raws), scale / unit
            held = held._replace(targets=held.targets / unit[None])
        mean, by_row = stopping.change(loss.with_scale(scale), raws[0], raws[1], held)
        if loss.rows_interact:
            return by_metric, mean, 0.0
        shares = relative_weights(held.weights, jnp.sqrt(held.sizes)) / sum_rows(held.weights)
        terms = jnp.where(held.weights > 0, shares * by_row, 0)
        return by_metric, mean, norm(from_each(norm(terms)))

    specs = WHOLE, WHOLE, ROWS_SECOND, ROWS, ROWS
    return over_rows(core, mesh, specs, WHOLE)(loss, scales, raws, held, metric)


def _has_no_units(loss: Loss) -> bool:
    """Whether scaling the residuals and their scale only multiplies the loss."""
    each = loss.column_loss
    is_power = not each.is_users and (each.is_least_squares or each.is_kinked)
    return each.is_residual and (each.needs_scale or is_power)
