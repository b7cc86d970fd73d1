"""What follows from a solution while the rows are at hand: derivatives, errors and its quality."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._linear import quality
from jaxfit._linear.design import Design
from jaxfit._linear.implicit import with_derivatives
from jaxfit._linear.inference import Covariance, Method, covariance_of, method_of, root_sum_square
from jaxfit._linear.labels import Clusters
from jaxfit._linear.objective import Objective, Point, as_objective
from jaxfit._linear.problem import Form, Frame
from jaxfit._linear.solver import Solution
from jaxfit._parallel.programs import program
from jaxfit._status import Status
from jaxfit.losses import Loss


class Findings(NamedTuple):
    """All that a fit learns, in the design's coefficients."""

    solution: Solution
    """Its `basis` and `metric` are `Metric`s, or None unless the form `is_factorised`."""
    rank: Array
    covariance: Covariance
    has_collapsed: Array
    """Whether the scale is 0 though there is noise, so that errors would measure only rounding."""
    r_squared: Array
    deviance: Array
    loss: Loss
    """At the fitted scale."""


@program("form", "is_differentiable")
def conclude(
    design: Design,
    frame: Frame,
    loss: Loss,
    solution: Solution,
    clusters: Clusters | None,
    form: Form,
    is_differentiable: bool,
) -> Findings:
    """The findings of a linear model."""
    objective = as_objective(loss, design)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution)
    at = objective.at(solution.coef, design.fitted(solution.coef), solution.scale)
    return findings_at(at, design, objective, frame, loss, solution, clusters, form)


def findings_at(
    at: Point,
    design: Design,
    objective: Objective,
    frame: Frame,
    loss: Loss,
    solution: Solution,
    clusters: Clusters | None,
    form: Form,
) -> Findings:
    """The findings of a model that is linear in the design's columns near `at`."""
    method = method_of(loss, form.is_classical, clusters is not None)
    if not form.is_factorised:
        assert design.constraints is not None
        rank = (~design.constraints.holds(at.coef)).sum(dtype=jnp.int32)
        solution = solution._replace(basis=None, metric=None)
    else:
        solution = solution if solution.basis else _with_metrics(design, objective, at, solution)
        rank = solution.basis.rank

    covariance: Any = Covariance(None, None, frame.n_rows - rank, method)
    if form.is_factorised and method is not Method.INTERACTING:
        covariance = covariance_of(method, design, objective, at, solution, frame, clusters)
    collapsed = has_collapsed(design, at, solution) & (loss.needs_scale or loss.is_kinked)
    if loss.is_least_squares:
        solution = solution._replace(spread=_deviation(design, at, solution, rank))
    r_squared = quality.r_squared(loss, design, objective, at, solution.spread, form.intercept)
    deviance = quality.deviance(loss, design, at) / frame.weight_factor
    loss = loss.with_scale(1.0 if loss.is_kinked else fitted_scale(frame, solution))
    return Findings(solution, rank, covariance, collapsed, r_squared, deviance, loss)


def _with_metrics(design: Design, objective: Objective, at: Point, solution: Solution) -> Solution:
    basis, metric = (
        design.factorise(design.weights * factors) for factors in (1, objective.curvatures(at))
    )
    return solution._replace(basis=basis, metric=metric)


def _deviation(design: Design, at: Point, solution: Solution, rank: Array) -> Array:
    """The residuals' standard deviation, and zero if it is only rounding."""
    dof = design.spare_weight(rank)
    deviation = root_sum_square(at.residuals, design.weights) / jnp.sqrt(jnp.where(dof > 0, dof, 1))
    return jnp.where((solution.spread == 0) & (deviation < solution.scale), 0, deviation)


def has_collapsed(design: Design, at: Point, solution: Solution) -> Array:
    """Whether the scale is 0 though some rows are not exact."""
    return (solution.spread == 0) & (design.sum(jnp.abs(at.residuals) > 100 * solution.scale) > 0)


def fitted_scale(frame: Frame, solution: Solution) -> Array:
    """The scale that a fit reports."""
    return jnp.where(frame.valid & (solution.status != Status.DIVERGED), solution.spread, jnp.nan)
