"""The pure core of `fit_curve`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._linear.assembly import estimate_fields, on_either, within_bounds
from jaxfit._linear.columns import Columns
from jaxfit._linear.core import needs_convex_start, rough_limits
from jaxfit._linear.curves.formula import Formula
from jaxfit._linear.curves.model import CurveFit
from jaxfit._linear.curves.solver import Linearise, solve_curve
from jaxfit._linear.design import Design
from jaxfit._linear.findings import Findings, findings_at
from jaxfit._linear.implicit import with_derivatives
from jaxfit._linear.objective import as_objective
from jaxfit._linear.penalties import Penalty
from jaxfit._linear.problem import Form, Frame, Training, prepare
from jaxfit._linear.solver import Limits, Solution
from jaxfit._parallel.programs import program
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss


@program("formula")
def tangent(formula: Formula, flat: Any, X: Any, weights: Any) -> tuple[Array, Array]:
    """The curve's `(n,)` values and `(k, n)` derivatives, which are zero in rows without weight."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda at: jnp.where(weights > 0, formula(at, X), 0), (flat,), (direction,))

    values, slopes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(flat), dtype=flat.dtype))
    # At a dose of zero, autodiff multiplies zero by infinity where the curve does not move.
    return values, jnp.where(jnp.isnan(slopes), 0, slopes)


@program("formula", "form", "is_differentiable")
def fit_one(
    formula: Formula,
    start: Any,
    data: Training,
    options: tuple[Loss, Penalty, Limits],
    form: Form,
    is_differentiable: bool,
) -> tuple[Frame, Findings]:
    """Fit a curve of `data.X` from the `(k,)` parameters `start`."""
    loss, penalty, limits = options
    if is_differentiable:
        data = data._replace(X=jax.tree.map(functools.partial(_filled, data.weights), data.X))
    values, slopes = lax.stop_gradient(tangent(formula, start, data.X, data.weights))
    units = jnp.where(
        jnp.isfinite(values).all(), _power_of_two(jnp.abs(slopes).max(axis=1)), jnp.nan
    )
    columns = Columns(None, jnp.zeros_like(units), units)
    design, frame = prepare(data._replace(X=columns), loss, penalty, limits, intercept=False)
    ridge, bounds = jax.tree.map(lambda own: own[1:], (design.ridge, design.constraints))
    design = design._replace(ridge=ridge, constraints=bounds)

    def linearise(coef: Array) -> tuple[Design, Array]:
        values, slopes = tangent(formula, coef / frame.units, data.X, data.weights)
        return design._replace(columns=slopes / frame.units[:, None]), values

    limits = limits._replace(max_steps=jnp.where(frame.valid, limits.max_steps, 0))
    fixed = lax.stop_gradient((design, start * frame.units, values, frame.scale, loss, limits))
    solution = _minimise(lambda coef: lax.stop_gradient(linearise(coef)), *fixed)
    objective = as_objective(loss, design)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution, linearise)
    local, fitted = linearise(solution.coef)
    at = objective.at(solution.coef, fitted, solution.scale)
    # R-squared is about the mean, whether or not the curve has a constant term.
    centred = form._replace(intercept=True)
    return frame, findings_at(at, local, objective, frame, loss, solution, data.clusters, centred)


def _filled(weights: Any, leaf: Array) -> Array:
    """Without gaps in the rows that have no weight, where zero times NaN would spoil a gradient."""
    if leaf.shape[:1] != weights.shape:
        return leaf
    is_absent = jnp.expand_dims(weights == 0, range(1, leaf.ndim))
    return jnp.where(is_absent & ~jnp.isfinite(leaf), leaf[weights.argmax()][None], leaf)


def _power_of_two(sizes: Array) -> Array:
    """Units that change no digit of a parameter."""
    return jnp.where(sizes < jnp.inf, jnp.ldexp(jnp.ones_like(sizes), jnp.frexp(sizes)[1]), sizes)


def _minimise(
    linearise: Linearise,
    design: Design,
    coef: Array,
    values: Array,
    size: Array,
    loss: Loss,
    limits: Limits,
) -> Solution:
    """`values` are the curve's at the start, and `size` is that of the targets."""
    objective, n_steps = as_objective(loss, design), jnp.int32(0)
    least = jnp.finfo(size.dtype).eps * size
    residuals = objective.residuals(values)
    scale = objective.spread(residuals)
    scale = jnp.where(scale > 0, scale, size)
    if needs_convex_start(loss):
        huber = as_objective(as_loss(Huber(), 0), design)
        convex = solve_curve(
            linearise, huber, coef, scale, least, rough_limits(design, loss, limits)
        )
        coef, scale, n_steps = convex.coef, convex.scale, convex.n_steps
    limits = limits._replace(max_steps=limits.max_steps - n_steps)
    solution = solve_curve(linearise, objective, coef, scale, least, limits)
    return solution._replace(n_steps=n_steps + solution.n_steps)


@on_either
def assemble(xp: Any, frame: Any, penalty: Penalty, found: Any, form: Form) -> CurveFit:
    """The fit, with one vector as its parameters, and no function."""
    flat, on_bound = within_bounds(xp, found.solution.coef, frame.units, penalty)
    to_user = xp.diag(1 / frame.units)
    fields = estimate_fields(xp, frame, found, to_user, on_bound, xp.zeros_like(on_bound))
    return CurveFit(**fields, params=xp.where(xp.isnan(fields["scale"]), xp.nan, flat), _model=None)
