"""Newton's method for a linear model and its scale, in one `while_loop`.

Each step solves with the loss's curvature, propped up by a share of the weights of iteratively
reweighted least squares, and then searches along its direction. Nothing compares summed losses.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import Metric, dot, weighted_sum
from jaxfit._kernels.rows import n_devices
from jaxfit._linear.design import Design
from jaxfit._linear.moves import Move, Quadratic, as_metric, follow, newton_move
from jaxfit._linear.objective import LEAST_DAMPING, Objective, Point, Role
from jaxfit._linear.scale import Gap, Progress, Rescaled, change_of_psi, rescale
from jaxfit._linear.wide import Curvature
from jaxfit._status import Status

RUNNING = -1
_SMALL_GRAM = 2**22
"""Up to this many products, a new factorisation costs less than the steps that it saves."""


class Limits(NamedTuple):
    max_steps: Array
    tol: Array


class Solution(NamedTuple):
    coef: Array
    scale: Array
    """The scale that the loss was given, which is never below rounding level."""
    spread: Array
    """The residuals' scale, and zero if it is below rounding level."""
    basis: Any
    """The `Metric` of the first step. None under constraints, and for a curve."""
    metric: Any
    """The `Metric` of the last step, or its `Quadratic` or `Curvature` under constraints."""
    status: Array
    n_steps: Array


class _Task(NamedTuple):
    """What stays the same from step to step."""

    design: Design
    objective: Objective
    first_weights: Array | None
    """The curvatures of the first step, unless it was given a metric."""
    least_scale: Array
    tol: Array


class _State(NamedTuple):
    solution: Solution
    damping: Array
    gap: Gap
    is_stale: Array
    """Whether the last step gained so little that the metric should be renewed."""
    first_force: Array


def solve(
    design: Design,
    objective: Objective,
    coef: Array,
    scale: Array,
    limits: Limits,
    basis_weights: Array | None = None,
    nearby: Quadratic | Curvature | None = None,
) -> Solution:
    """Minimise from `coef` and a positive `scale`.

    The first step's metric shows which directions the data determines. It takes the rows' own
    weights, unless there are `basis_weights`, or the metric of a `nearby` solution.
    """
    zero, blank = jnp.zeros_like(scale), _blank_metric(design)
    metrics: Any = blank, blank
    if design.constraints is not None:
        coef = jnp.clip(coef, design.constraints.lower, design.constraints.upper)
        metrics = None, nearby or blank
    first = design.weights if basis_weights is None else basis_weights
    least = jnp.finfo(scale.dtype).eps * scale
    task = _Task(design, objective, None if nearby else first, least, limits.tol)
    start = Solution(coef, scale, scale, metrics[0], metrics[1], jnp.int32(RUNNING), jnp.int32(0))
    damping = zero + (1e-3 if nearby else 1)
    end = lax.while_loop(
        lambda s: (s.solution.status == RUNNING) & (s.solution.n_steps < limits.max_steps),
        functools.partial(_step, task),
        _State(start, damping, Gap.first(scale), jnp.bool(not nearby), zero),
    ).solution
    return end._replace(status=jnp.where(end.status == RUNNING, Status.MAX_STEPS, end.status))


def _blank_metric(design: Design) -> Metric | Quadratic | Curvature:
    line, zero = jnp.zeros_like(design.ridge), jnp.zeros((), design.ridge.dtype)
    if design.is_wide:
        return Curvature(jnp.zeros_like(design.weights), line, line, zero)
    square = jnp.zeros(2 * line.shape, line.dtype)
    if design.constraints is None:
        return Metric(square, square, line, zero)
    return Quadratic(square, line, zero)


def _step(task: _Task, state: _State) -> _State:
    design, objective, old = task.design, task.objective, state.solution
    at, is_first = objective.at(old.coef, design.fitted(old.coef), old.scale), old.n_steps == 0
    reweights = should_reweight(objective, state.gap, old.n_steps)
    metric = _renew(task, state, objective.curvatures(at, state.damping, reweights))
    basis = old.basis and jax.tree.map(functools.partial(jnp.where, is_first), metric, old.basis)

    pull, force = design.pull(at.psi, at.coef), design.sum(jnp.abs(at.psi))
    first_force = jnp.where(is_first, force, state.first_force)
    move = newton_move(design, metric, at.coef, pull, force)
    is_stale = move.length > state.gap.doubt / 3
    progress = measure(objective, at, metric, move, (force, first_force), is_stale, task.tol)
    new = rescale(objective, at, progress, state.gap, task.least_scale, task.tol, reweights)
    if objective.role is not Role.UNIT:
        pull += design.total(change_of_psi(objective, at, new.scale, move.length, reweights))
        move = newton_move(design, metric, at.coef, pull, force, move)
    if basis:
        move = move._replace(direction=dot(basis.projector, move.direction))
    longest = jnp.where(reweights & ~is_first, move.length, jnp.inf)
    coef, step = follow(design, objective, at._replace(scale=new.scale), move, longest)

    # Too little damping can hide a direction in which every row is beyond the threshold.
    is_hidden = metric.rank < basis.rank if basis else jnp.bool(False)
    is_damped = state.damping == 1
    is_idle = (coef == at.coef).all() & (new.scale == at.scale) & is_damped & is_stale
    status = judge(at, progress, new, task.tol, ~is_hidden | is_damped, is_idle, step)
    if design.constraints is not None:
        is_settled = design.constraints.holds(move.target) & (status != RUNNING)
        coef = jnp.where(is_settled, move.target, coef)
    damping = jnp.where(step >= move.length / 2, state.damping / 10, state.damping * 10)
    damping = jnp.where(is_hidden, 1, jnp.clip(damping, LEAST_DAMPING, 1))
    solution = Solution(coef, new.scale, new.spread, basis, metric, status, old.n_steps + 1)
    return _State(solution, damping, new.gap, is_stale, first_force)


def measure(
    objective: Objective,
    at: Point,
    metric: Metric | Quadratic | Curvature,
    move: Move,
    forces: tuple[Array, Array],
    is_stale: Array,
    tol: Array,
    least_rounding: Array | float = 0,
) -> Progress:
    """How near the minimum is. `forces` are the sums of the pulls' sizes, now and at the start."""
    force, first_force = forces
    # Where the classes separate, every psi vanishes together with the gradient.
    force = force if objective.is_residual else jnp.maximum(force, first_force / 1e3)
    goal = tol * force / jnp.where(metric.weight > 0, metric.weight, 1)
    size = (metric.sizes * jnp.abs(at.coef)).sum() + at.scale
    rounding = jnp.finfo(size.dtype).eps * size + least_rounding
    # Rounding is only estimated, so a fit that has stopped gaining gets the benefit of the doubt.
    slack = jnp.where(is_stale, 4 * rounding, rounding / 2)
    return Progress(move.length, goal, rounding, move.clear <= goal + slack)


def judge(
    at: Point,
    progress: Progress,
    new: Rescaled,
    tol: Array,
    is_trusted: Array,
    is_idle: Array,
    step: Array,
) -> Array:
    """The status after a `step` from `at`, or `RUNNING`."""
    at_limit = progress.is_resolved & (new.drift <= tol * at.scale + 2 * progress.rounding)
    is_done = (progress.distance <= progress.goal) & (new.drift <= tol * at.scale)
    status = jnp.where(is_idle, Status.STALLED, RUNNING)
    status = jnp.where(is_trusted & at_limit, Status.PRECISION_LIMIT, status)
    status = jnp.where(is_trusted & is_done, Status.CONVERGED, status)
    is_finite = jnp.isfinite(progress.distance + step + new.scale)
    return jnp.where(is_finite, status, Status.DIVERGED).astype(jnp.int32)


def should_reweight(objective: Objective, gap: Gap, n_steps: Array) -> Array:
    """Whether to take a plain step of reweighted least squares.

    With a loss that is not convex the scale and the fit can have several solutions, and bold
    steps hop between them. Plain ones find the solution that other libraries do.
    """
    if objective.is_convex or objective.role is not Role.THRESHOLD:
        return jnp.bool(False)
    far = jnp.maximum(gap.doubt, jnp.abs(gap.value)) > gap.scale / 300
    # Bold steps can also circle a solution, and plain ones creep towards it.
    return far | (n_steps // 100 % 2 == 1)


def _renew(task: _Task, state: _State, curvatures: Array) -> Any:
    """The metric for these `(n,)` curvatures. A large table keeps the last one while it serves."""
    design, objective, old = task.design, task.objective, state.solution.metric
    weights = design.weights * curvatures
    if task.first_weights is not None:
        weights = jnp.where(state.solution.n_steps == 0, task.first_weights, weights)
    k, n = design.columns.shape
    # With a link, the curvature can vanish along one direction without changing the total.
    is_steady = objective.is_residual or task.first_weights is None
    is_cheap = design.is_wide or n * n_devices() * k * k <= _SMALL_GRAM
    if is_cheap or not is_steady or objective.role is Role.SMOOTHING:
        return as_metric(design, weights)
    has_drifted = jnp.abs(weighted_sum(1, weights) - old.weight) > old.weight / 2
    return lax.cond(state.is_stale | has_drifted, lambda: as_metric(design, weights), lambda: old)
