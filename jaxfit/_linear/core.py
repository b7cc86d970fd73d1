"""The pure core of `fit_linear`.

Each stage is a program of its own, so that a new loss or row count compiles only those it changes.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._data.precision import rounding_level
from jaxfit._data.rows import on_host
from jaxfit._kernels import NORMAL_MAD, select_median
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.assembly import assemble
from jaxfit._linear.design import Design
from jaxfit._linear.findings import conclude
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import Objective, as_objective
from jaxfit._linear.problem import TRAINING_SPECS, Form, Frame, Training, prepare
from jaxfit._linear.solver import Limits, Solution, solve
from jaxfit._parallel.mesh import WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss


def fit_one(data: Training, loss: Loss, penalty: Penalty, limits: Limits, form: Form) -> LinearFit:
    """Fit one linear model, or one for each quantile. Bad values give a status and NaN."""
    design, frame = prepare(data, loss, penalty, limits, form.intercept)
    is_differentiable = is_traced(design) or loss.holds_tracers

    def fit(loss: Loss) -> LinearFit:
        fixed = design, frame, loss
        solution = find_solution(*lax.stop_gradient(fixed) if is_differentiable else fixed, limits)
        found = conclude(design, frame, loss, solution, data.clusters, form, is_differentiable)
        return assemble(frame, penalty, found, form)

    if not loss.output_shape:
        return fit(loss)
    return _each_quantile(fit, loss)._replace(_has_outputs=True)


def _each_quantile(fit: Any, loss: Any) -> LinearFit:
    def one(q: Any) -> LinearFit:
        return fit(loss._replace(q=q, _fitted_shape=()))

    if is_traced(loss):
        return lax.map(one, loss.q)
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *map(one, loss.q))


@program("form", "mesh")
def fit_split(
    data: Training, loss: Loss, penalty: Penalty, limits: Limits, form: Form, mesh: Mesh
) -> LinearFit:
    """`fit_one`, with each device of `mesh` working on its own rows."""
    specs = TRAINING_SPECS, WHOLE, WHOLE, WHOLE
    core = over_rows(functools.partial(fit_one, form=form), mesh, specs, WHOLE)
    return core(data, loss, penalty, limits)


def needs_convex_start(loss: Loss) -> bool:
    """Whether the fit starts from Huber's."""
    return loss.has_identity_link and not (loss.is_convex or loss.is_kinked)


def find_solution(design: Design, frame: Frame, loss: Loss, limits: Limits) -> Solution:
    """The minimum, without derivatives, and a status that says if there is none."""
    convex = None
    if needs_convex_start(loss):
        rough = rough_limits(design, loss, limits)
        convex, _ = _minimise(design, frame, as_loss(Huber(), 0), rough, None)
    solution, spent = _minimise(design, frame, loss, limits, convex)
    if spent is not None and (is_traced(spent) or on_host(spent).any()):
        solution = solution._replace(status=_status_if_unbounded(design, solution, spent))
    return solution


@program()
def rough_limits(design: Design, loss: Loss, limits: Limits) -> Limits:
    """The limits of a start from Huber's fit, which is no use if `loss` has another scale."""
    is_direct = loss.aims_at_targets(design.uncentred, design.weights)
    steps = jnp.where(is_direct, limits.max_steps // 2, 0)
    return Limits(steps, jnp.maximum(lax.stop_gradient(limits.tol), 1e-3))


@program()
def _minimise(
    design: Design, frame: Frame, loss: Loss, limits: Limits, convex: Solution | None
) -> tuple[Solution, Array | None]:
    """The solution from `convex` or a constant, and the `_spent` rows if there can be any."""
    objective = as_objective(loss, design)
    constant = frame.median if loss.has_identity_link else _linked_constant(design, loss)
    coef = jnp.pad(constant[None], (0, len(design.ridge) - 1))
    scale = frame.scale if design.constraints is None else generous_scale(design, frame, loss)
    n_steps = jnp.int32(0)
    if convex is not None:
        direct, n_steps = loss.aims_at_targets(design.uncentred, design.weights), convex.n_steps
        coef, scale = jnp.where(direct, convex.coef, 0), jnp.where(direct, convex.scale, 1)
    limits = limits._replace(max_steps=jnp.where(frame.valid, limits.max_steps - n_steps, 0))
    solution = checked(design, loss, objective, solve(design, objective, coef, scale, limits))
    may_fall = not (loss.is_residual or loss.is_kinked)
    spent = _spent(design, loss, coef, solution.coef) if may_fall else None
    return lax.stop_gradient(solution._replace(n_steps=n_steps + solution.n_steps)), spent


def generous_scale(design: Design, frame: Frame, loss: Loss) -> Array:
    """A scale to start from that ties among the targets do not shrink.

    A robust loss pulls in proportion to its scale, so from a tiny one any penalty would win.
    """
    if not loss.has_identity_link:
        return frame.scale
    sizes = jnp.abs(design.targets - frame.median)
    weights = design.weights * (sizes > 0)
    return jnp.where(
        design.sum(sizes > 0) > 0, select_median(sizes, weights) / NORMAL_MAD, frame.scale
    )


def _linked_constant(design: Design, loss: Loss) -> Array:
    """The intercept at which the predictions add up to the targets, or nearly so with an offset."""
    shares = design.weights / sum_rows(design.weights)
    constant = loss.apply_link(sum_rows(shares * design.uncentred))
    if design.offset is not None:
        middle = sum_rows(shares * design.offset)
        excess = loss.apply_link(sum_rows(shares * loss.inverse_link(design.offset - middle)))
        constant -= middle + excess
    return jnp.where(jnp.isfinite(constant) & design.has_intercept, constant, 0)


def checked(design: Design, loss: Loss, objective: Objective, end: Solution) -> Solution:
    """Stalled, if a user's loss is not straight here as it was where it was probed."""
    if not (loss.is_kinked and loss.is_users):
        return end
    targets, at = design.uncentred, objective.at(end.coef, design.fitted(end.coef), end.scale)
    actual = -loss.with_scale(1.0).gradient(targets - at.residuals, targets)
    alike = jnp.abs(actual - at.psi) <= rounding_level(targets.dtype) * jnp.abs(at.psi)
    blur = end.scale + jnp.finfo(targets.dtype).eps * jnp.abs(targets)
    is_straight = all_rows(alike | (jnp.abs(at.residuals) <= 2 * blur) | ~(design.weights > 0))
    return end._replace(status=jnp.where(is_straight, end.status, Status.STALLED))


def _spent(design: Design, loss: Loss, start: Array, coef: Array) -> Array:
    """The `(n,)` rows that are far out on a loss that falls for ever, unless l2 holds them."""
    targets, far = design.uncentred, jnp.full_like(design.targets, 1e4)
    first, last, below, above = (
        jnp.where(design.weights == 0, 0, loss.gradient(raw, targets))
        for raw in (design.raw(design.fitted(start)), design.raw(design.fitted(coef)), -far, far)
    )
    spent = ((below == 0) ^ (above == 0)) & (jnp.abs(last) < design.mean(jnp.abs(first)) / 1e3)
    # A penalty holds every direction but the intercept's.
    is_free = all_rows(below == 0) | all_rows(above == 0) | ~design.ridge.any()
    return spent & is_free & ~loss.aims_at_targets(targets, design.weights)


@program()
def _status_if_unbounded(design: Design, solution: Solution, spent: Array) -> Array:
    """There is no minimum if some direction is held only by `spent` rows."""
    if (limits := design.constraints) is not None:
        design = design.only((limits.l1 == 0) & ~limits.holds(solution.coef))

    def rank(weights: Array) -> Array:
        if design.is_wide:
            # Without a matrix, only the directions of single columns can be seen.
            return (design.power_sums(weights, 1) + design.ridge > 0).sum()
        return design.factorise(weights).rank

    whole = solution.basis.rank if solution.basis else rank(design.weights)
    is_lost = rank(design.weights * ~spent) < whole
    return jnp.where(~all_rows(~spent) & is_lost, Status.UNBOUNDED, solution.status)
