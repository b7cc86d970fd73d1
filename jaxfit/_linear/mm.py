"""The pure core of `fit_mm`: an S-estimate for the scale, then an efficient fit at that scale."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._data.precision import float_dtype
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import dot, factorise, gram, select_median
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.assembly import assemble
from jaxfit._linear.columns import Columns, on_device
from jaxfit._linear.design import Design
from jaxfit._linear.findings import Findings, fitted_scale, has_collapsed
from jaxfit._linear.implicit import with_derivatives
from jaxfit._linear.inference import Covariance, Method, left_out
from jaxfit._linear.labels import Clusters
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import Objective, Role, as_objective, in_scales
from jaxfit._linear.problem import TRAINING_SPECS, Form, Frame, Training, prepare
from jaxfit._linear.quality import robust_r_squared
from jaxfit._linear.solver import Limits, Solution, solve
from jaxfit._linear.subsets import S_THRESHOLD, best_candidate, bounded_loss, m_scale
from jaxfit._parallel.mesh import WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import is_converged
from jaxfit.losses import Tukey

_M_THRESHOLD = 4.685061


def fit_high_breakdown(data: Training, key: Array, limits: Limits, form: Form) -> LinearFit:
    """Yohai's (1987) MM-estimate. Bad values give a status and NaN predictions."""
    columns, distances = _standardise(data.X, data.weights, form.intercept)
    penalty = Penalty(np.zeros((), float_dtype()))
    design, frame = prepare(data._replace(X=columns), Tukey(), penalty, limits, form.intercept)
    fixed = lax.stop_gradient((design, frame)) if is_traced(design) else (design, frame)
    rough, final = _search(*fixed, distances, key, limits)
    found = _conclude(design, frame, rough, final, data.clusters, form, is_traced(design))
    return assemble(frame, penalty, found, form)


@program("form", "mesh")
def fit_split(data: Training, key: Array, limits: Limits, form: Form, mesh: Mesh) -> LinearFit:
    """`fit_high_breakdown`, with each device of `mesh` working on its own rows."""
    core = functools.partial(fit_high_breakdown, form=form)
    return over_rows(core, mesh, (TRAINING_SPECS, WHOLE, WHOLE), WHOLE)(data, key, limits)


def _s_objective(design: Design, rank: Array) -> Objective:
    spread = functools.partial(m_scale, weights=design.weights, dof=design.spare_weight(rank))
    return as_objective(Tukey(k=S_THRESHOLD), design)._replace(spread=spread, role=Role.CRITERION)


def _m_objective(design: Design, scale: Array) -> Objective:
    free = as_objective(Tukey(k=_M_THRESHOLD), design)
    return free._replace(
        psi=lambda fitted, shift, _: free.psi(fitted, shift, scale),
        hessian=lambda fitted, shift, _: free.hessian(fitted, shift, scale),
        spread=lambda _: scale,
        role=Role.UNIT,
    )


@program()
def _search(
    design: Design, frame: Frame, distances: Array, key: Array, limits: Limits
) -> tuple[Solution, Solution]:
    """The S-estimate, and the M-estimate that starts from it."""
    limits = limits._replace(max_steps=jnp.where(frame.valid, limits.max_steps, 0))
    # One far row would otherwise make all the others look alike.
    remoteness = jnp.where(frame.valid & (design.weights > 0), jnp.maximum(distances, 1), 1)
    tamed = design.weights / jnp.square(remoteness)
    basis = factorise(design.columns, tamed, design.ridge)
    coef = dot(basis.projector, best_candidate(design, basis, remoteness, key))
    objective = _s_objective(design, basis.rank)
    scale = objective.spread(design.targets - design.fitted(coef))
    scale = jnp.where(scale > 0, scale, jnp.finfo(scale.dtype).eps * frame.scale)
    rough = solve(design, objective, coef, scale, limits, tamed)
    final = solve(design, _m_objective(design, rough.scale), rough.coef, rough.scale, limits, tamed)
    status = jnp.where(is_converged(rough.status), final.status, rough.status)
    return rough, final._replace(status=status, n_steps=rough.n_steps + final.n_steps)


@program("form", "is_differentiable")
def _conclude(
    design: Design,
    frame: Frame,
    rough: Solution,
    final: Solution,
    clusters: Clusters | None,
    form: Form,
    is_differentiable: bool,
) -> Findings:
    if is_differentiable:
        rough = with_derivatives(design, _s_objective(design, rough.basis.rank), rough)
        final = with_derivatives(design, _m_objective(design, rough.scale), final)
    final = final._replace(scale=rough.scale, spread=rough.spread)
    at = _m_objective(design, final.scale).at(final.coef, design.fitted(final.coef), final.scale)
    return Findings(
        final,
        final.basis.rank,
        _covariance(design, rough, final, clusters, frame.n_rows, form.is_classical),
        has_collapsed(design, at, final),
        robust_r_squared(design, at, final.spread, form.intercept),
        jnp.full_like(final.scale, jnp.nan),
        Tukey(k=_M_THRESHOLD).with_scale(fitted_scale(frame, final)),
    )


@program("fit_intercept")
def _standardise(X: Any, weights: Any, fit_intercept: bool) -> tuple[Columns, Array]:
    """The columns, centred on their medians, and each row's `(n,)` distance in robust units.

    A value so far out that rounding alone makes its row an outlier is drawn in, since the squares
    of the other values would vanish beside it.
    """
    weights = lax.stop_gradient(weights)

    def describe(column: Array) -> tuple[Array, Array]:
        centre = select_median(column, weights) if fit_intercept else jnp.zeros_like(column[0])
        others = weights * (column != centre)
        spread = select_median(jnp.abs(column - centre), others)
        return centre, jnp.where(all_rows(others == 0), 1, spread)

    usable = jnp.where(jnp.isfinite(X), lax.stop_gradient(X), 0)
    centres, spreads = (values[None] for values in lax.map(describe, usable.T))
    furthest = jnp.finfo(X.dtype).eps ** -2
    standard = (usable - centres) / spreads
    far = jnp.abs(standard) > furthest
    standard = jnp.clip(standard, -furthest, furthest)
    distances = jnp.sqrt(jnp.square(standard).mean(axis=1))
    X = jnp.where(far, centres + standard * spreads, X)
    return on_device(X, weights, fit_intercept, centres[0]), distances


def _covariance(
    design: Design,
    rough: Solution,
    final: Solution,
    clusters: Clusters | None,
    n_rows: Array,
    is_classical: bool,
) -> Covariance:
    """Croux, Dhaene and Hoorelbeke's (2003) first covariance.

    That is the default of `lmrob` if `is_classical`, and otherwise corrected for leverage.
    """
    scale, root = final.scale, final.metric.root
    fitted, objective = design.fitted(final.coef), _m_objective(design, scale)
    still = jnp.zeros_like(fitted)
    psi, hessian = objective.psi(fitted, still, scale), objective.hessian(fitted, still, scale)

    def standardised(coef: Array) -> Array:
        return in_scales(design.targets - design.fitted(coef), scale)

    first = standardised(rough.coef)
    loss, growth = jax.jvp(bounded_loss, (first,), (first,))
    total_growth = sum_rows(design.weights * growth)
    shift = design.total(hessian * standardised(final.coef))
    is_estimated = (total_growth > 0) & (rough.spread > 0)
    shift = shift / jnp.where(is_estimated, total_growth, jnp.inf)
    bread = design.inverse_gram(hessian, final.metric)
    if clusters is not None:
        rows = design.columns * (psi / scale)[None] - jnp.outer(shift, loss - design.mean(loss))
        rows, method = rows * design.weights[None], Method.CR1 if is_classical else Method.CR2
        sums = clusters.sums(rows.T)
        filling, dof = clusters.filling(design, sums, hessian, final.metric, not is_classical)
        return Covariance(scale * root, dot(bread, dot(filling, bread)), dof, method)

    through_scale = dot(shift, root)
    relative = relative_weights(design.weights, design.counts)
    scores = relative * psi / scale
    if not is_classical:
        size, scores = left_out(design, psi / scale, hessian, final.metric, bread, True)
        scores *= size
    crossed = jnp.outer(through_scale, dot(design.total(scores * loss), root))
    filling = gram(design.columns, design.counts * scores**2, root) - crossed - crossed.T
    variance = sum_rows(design.weights * relative * (loss**2 - 0.25))
    filling += variance * jnp.outer(through_scale, through_scale)
    return Covariance(
        scale * root, dot(bread, dot(filling, bread)), n_rows - final.basis.rank, Method.MM
    )
