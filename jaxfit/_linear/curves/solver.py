"""The Levenberg-Marquardt method for a curve and its scale, in one `while_loop`.

Each step measures the fit as the linear solver would on the curve's tangent, and then tries a
damped move. Whether that helped is summed from each row's own change.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._linear.design import Design
from jaxfit._linear.moves import as_metric, newton_move
from jaxfit._linear.objective import LEAST_DAMPING, Objective, Point, Role
from jaxfit._linear.scale import Gap, Progress, Rescaled, change_of_psi, rescale
from jaxfit._linear.solver import RUNNING, Limits, Solution, judge, measure, should_reweight
from jaxfit._numerics import norm
from jaxfit._status import Status

_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1e15
_LEAST_RATIO = 1e-3

Linearise = Callable[[Array], tuple[Design, Array]]
"""From coefficients to a design whose columns are the curve's derivatives, and its values."""


class _State(NamedTuple):
    solution: Solution
    damping: Array
    growth: Array
    """The factor by which a failure raises the damping. It doubles while they go on."""
    lengths: Array
    """`(k,)`, the largest that the columns have had lately. Damping is in proportion."""
    gap: Gap
    first_force: Array


def solve_curve(
    linearise: Linearise,
    objective: Objective,
    coef: Array,
    scale: Array,
    least: Array,
    limits: Limits,
) -> Solution:
    """Minimise from `coef` and a positive `scale`, which stays above `least`."""
    zero = jnp.zeros_like(scale)
    start = Solution(coef, scale, scale, None, None, jnp.int32(RUNNING), jnp.int32(0))
    step = functools.partial(_step, linearise, objective, least, limits.tol)
    end = lax.while_loop(
        lambda s: (s.solution.status == RUNNING) & (s.solution.n_steps < limits.max_steps),
        # The curve may close over arrays that are being differentiated.
        lambda state: lax.stop_gradient(step(state)),
        _State(start, zero + _FIRST_DAMPING, zero + 2, 0 * coef, Gap.first(scale), zero),
    ).solution
    return end._replace(status=jnp.where(end.status == RUNNING, Status.MAX_STEPS, end.status))


def _step(
    linearise: Linearise, objective: Objective, least: Array, tol: Array, state: _State
) -> _State:
    old, eps = state.solution, jnp.finfo(least.dtype).eps
    design, fitted = linearise(old.coef)
    at = objective.at(old.coef, fitted, old.scale)
    reweights = should_reweight(objective, state.gap, old.n_steps)
    prop = jnp.clip(state.damping / _FIRST_DAMPING, LEAST_DAMPING, 1)
    weights = design.weights * objective.curvatures(at, prop, reweights)
    metric = as_metric(design, weights)

    pull, force = design.total(at.psi), design.sum(jnp.abs(at.psi))
    first_force = jnp.where(old.n_steps == 0, force, state.first_force)
    move = newton_move(design, metric, at.coef, pull, force)
    is_stale, blur = move.length > state.gap.doubt / 3, eps * design.mean(jnp.abs(fitted))
    progress = measure(objective, at, metric, move, (force, first_force), is_stale, tol, blur)
    new = rescale(objective, at, progress, state.gap, least, tol, reweights)
    if objective.role is not Role.UNIT:
        pull += design.total(change_of_psi(objective, at, new.scale, move.length, reweights))

    lengths = jnp.maximum(metric.sizes * jnp.sqrt(metric.weight), state.lengths / 2)
    damped = design._replace(ridge=state.damping * jnp.square(lengths))
    move = newton_move(damped, as_metric(damped, weights), at.coef, pull, force)
    trial = at.coef + move.length * move.direction if move.target is None else move.target
    change = trial - at.coef
    expected = ((pull + damped.ridge * change) * (change / new.scale)).sum() / 2
    ahead, values = linearise(trial)
    ratio = _gain(design, objective, at._replace(scale=new.scale), values) / expected
    if design.constraints is not None:
        # A curve is often infinitely steep on its bound, and there would be no step from there.
        ratio = jnp.where(jnp.isfinite(ahead.columns).all(), ratio, jnp.nan)
    # Rounding in the curve's values hides a smaller gain, and then only the gradient can tell.
    is_blind = expected <= 8 * eps * norm(design.weights * at.psi * (fitted / new.scale))
    is_nearer = progress.distance < state.gap.doubt
    ratio = jnp.where(is_blind & ~jnp.isnan(ratio), jnp.where(is_nearer, 1, 0.2), ratio)
    is_better = ratio > _LEAST_RATIO

    eased = state.damping * jnp.maximum(1 - (2 * ratio - 1) ** 3, 0.1)
    damping = jnp.where(is_better, jnp.maximum(eased, eps**2), state.damping * state.growth)
    status = _judge(at, progress, new, tol, damping > _MOST_DAMPING)
    coef = jnp.where(is_better, trial, at.coef)
    solution = Solution(coef, new.scale, new.spread, None, None, status, old.n_steps + 1)
    growth = jnp.where(is_better, 2, 2 * state.growth)
    return _State(solution, damping, growth, lengths, new.gap, first_force)


def _judge(at: Point, progress: Progress, new: Rescaled, tol: Array, is_stuck: Array) -> Array:
    """A curve's own rounding is unknown, so being stuck this near the minimum is put down to it."""
    is_near = progress.distance <= at.scale / 1e3 + 64 * progress.rounding
    progress = progress._replace(is_resolved=progress.is_resolved | (is_stuck & is_near))
    return judge(at, progress, new, tol, jnp.bool(True), is_stuck, jnp.zeros_like(tol))


def _gain(design: Design, objective: Objective, at: Point, fitted: Array) -> Array:
    """How much lower the loss is at the `(n,)` fitted values, over the scale. NaN if they are."""
    shift = fitted - at.fitted
    before, after = (objective.value(at.fitted, own, at.scale) for own in (0 * shift, shift))
    # A far row's two losses would agree in all their digits.
    is_small = jnp.abs(shift) < jnp.maximum(jnp.abs(at.residuals), at.scale) / 100
    by_slope = objective.psi(at.fitted, shift / 2, at.scale) * (shift / at.scale)
    return design.sum(jnp.where(is_small, by_slope, before - after))
