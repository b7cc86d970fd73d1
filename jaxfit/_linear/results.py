"""From a solution to a fitted model.

`fit_statistics` needs the rows, and adds derivatives, the covariance and the goodness of fit.
`linear_model` then needs only small arrays, and returns them to the user's units. NumPy does that
unless they are traced, so that nothing is compiled for it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, Self, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.precision import LEAST_RESOLUTION
from jaxfit._kernels import dot, maximum
from jaxfit._kernels.rows import sum_rows
from jaxfit._linear.absorption import fitted_effects
from jaxfit._linear.arguments import FitFlags, Lasso, LinearPenalty
from jaxfit._linear.derivatives import with_derivatives
from jaxfit._linear.design import Absorption, Design, Standardisation
from jaxfit._linear.effects import Absorbed
from jaxfit._linear.inference import (
    Covariance,
    Method,
    choose_method,
    estimate_covariance,
    has_dispersion,
    pearson_dispersion,
    root_sum_square,
)
from jaxfit._linear.labels import Clusters
from jaxfit._linear.model import LinearFit
from jaxfit._linear.newton import as_hessian
from jaxfit._linear.objective import (
    Iterate,
    Objective,
    as_objective,
    in_scales,
    psi_beside_kink,
    weighted_quantile,
)
from jaxfit._linear.solver import Factors, Solution
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, is_converged
from jaxfit.losses import Loss
from jaxfit.losses._baseline import Baseline

_Model = TypeVar("_Model")
_MOST_ROUNDING = 3e-3
"""A float32 fit has lost its digits if rounding passes this share of what it should see."""


class Determined(NamedTuple):
    """Which directions of the coefficients a fit has determined, as in an `InverseGramFactor`."""

    rank: Array
    projector: Array

    @classmethod
    def of(cls, factors: Factors) -> Self:
        """Those of the Gram matrix, or of the Hessian if that has a lower rank.

        It has if a loss that ignores outliers is left with no rows for some column.
        """
        gram, hessian = factors.gram, factors.hessian
        projector = jnp.where(hessian.rank < gram.rank, hessian.projector, gram.projector)
        return cls(rank=jnp.minimum(hessian.rank, gram.rank), projector=projector)


class FitStatistics(NamedTuple):
    """All that a fit has learned, still in the coefficients of the design."""

    solution: Solution
    """It holds no matrices."""
    rank: Array
    """That of the Gram matrix, or else the number of coefficients that are free."""
    determined: Determined | None
    """None unless the fit `is_factorised`."""
    covariance: Covariance
    has_collapsed: Array
    """Whether the scale is 0 though there is noise, so that errors would measure only rounding."""
    r_squared: Array
    deviance: Array
    loss: Loss
    """The loss, with the fitted scale bound."""
    dispersion: Array | None = None
    absorbed: Absorbed | None = None
    is_fitted: Array | None = None
    """In a joint fit, flags for the coefficients that are not held at zero."""
    baseline: Baseline | None = None
    is_swamped: Array | None = None
    """With effects, whether their rounding is not small beside what varies within levels."""


@program("flags", "is_differentiable")
def fit_statistics(
    design: Design,
    scaling: Standardisation,
    loss: Loss,
    solution: Solution,
    clusters: Clusters | None,
    flags: FitFlags,
    is_differentiable: bool,
    absorption: Absorption | None = None,
) -> FitStatistics:
    """The statistics of a linear model, with derivatives if it `is_differentiable`."""
    objective = as_objective(loss, design)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution)
    at = objective.at(solution.coef, design.fitted(solution.coef), solution.scale)
    statistics = statistics_at(
        at, design, objective, scaling, loss, solution, clusters, flags, absorption
    )
    if absorption is None:
        return statistics
    coef, effects = jnp.split(solution.coef, [design.columns.shape[0]])
    effects -= dot(coef, absorption.loadings)
    intercept, absorbed = fitted_effects(design, scaling, absorption, effects)
    solution = statistics.solution._replace(coef=coef.at[0].set(intercept))
    within = design.mean(jnp.abs(design.of_columns().fitted(coef))) + solution.residual_scale
    rounding = jnp.finfo(coef.dtype).eps * maximum(jnp.abs(at.fitted) * (design.weights > 0))
    is_swamped = objective.aims_at_targets & (rounding > _MOST_ROUNDING * within)
    return statistics._replace(solution=solution, absorbed=absorbed, is_swamped=is_swamped)


def statistics_at(
    at: Iterate,
    design: Design,
    objective: Objective,
    scaling: Standardisation,
    loss: Loss,
    solution: Solution,
    clusters: Clusters | None,
    flags: FitFlags,
    absorption: Absorption | None = None,
) -> FitStatistics:
    """The statistics of any model that is linear in the design's columns near the solution `at`."""
    method = choose_method(loss, flags.is_classical, clusters is not None)
    if flags.is_factorised:
        if solution.gram_factor is None:
            solution = solution._replace(
                gram_factor=design.of_columns().factorise(design.weights),
                hessian=as_hessian(
                    design._replace(constraints=None), design.weights * objective.curvatures(at)
                ),
            )
        rank = solution.factors.gram.rank
    else:
        assert design.constraints is not None
        is_free = ~design.constraints.holds(at.coef)[: design.columns.shape[0]]
        rank = is_free.sum(dtype=jnp.int32) - (absorption is not None)
    n_rows = scaling.n_rows
    if absorption is not None:
        rank += absorption.rank_with_singletons
        n_rows -= absorption.n_separated

    if flags.is_factorised and method is not Method.INTERACTING:
        factors = solution.factors
        covariance = estimate_covariance(
            method, design, loss, objective, at, factors, scaling, clusters, absorption
        )
    else:
        covariance = Covariance(root=None, middle=None, dof=n_rows - rank, method=method)
    has_collapsed = is_scale_collapsed(design, at, solution) & (loss.needs_scale or loss.is_kinked)
    if loss.is_least_squares:
        solution = solution._replace(residual_scale=_standard_deviation(design, at, solution, rank))
    dispersion = None
    if has_dispersion(loss):
        dispersion = pearson_dispersion(design, loss, at, n_rows - rank)
        dispersion = jnp.where(n_rows > rank, dispersion / scaling.weight_factor, jnp.nan)
    return FitStatistics(
        dispersion=dispersion,
        solution=solution.without_matrices(),
        rank=rank,
        determined=Determined.of(solution.factors) if flags.is_factorised else None,
        covariance=covariance,
        has_collapsed=has_collapsed,
        r_squared=_r_squared(loss, design, objective, at, solution, flags.fit_intercept),
        deviance=_deviance(loss, design, at) / scaling.weight_factor,
        loss=loss.with_scale(1.0 if loss.is_kinked else reported_scale(scaling, solution)),
    )


def is_scale_collapsed(design: Design, at: Iterate, solution: Solution) -> Array:
    """Whether the residuals' robust scale is 0 though some rows are not fitted exactly."""
    has_noise = design.sum(jnp.abs(at.residuals) > 100 * solution.scale) > 0
    return (solution.residual_scale == 0) & has_noise


def reported_scale(scaling: Standardisation, solution: Solution) -> Array:
    """The residuals' scale, or NaN if the input was bad or the fit diverged."""
    is_usable = scaling.is_valid & (solution.status != Status.DIVERGED)
    return jnp.where(is_usable, solution.residual_scale, jnp.nan)


def _standard_deviation(design: Design, at: Iterate, solution: Solution, rank: Array) -> Array:
    """`sqrt(sum(residuals**2) / (n - rank))`, or zero if that is only rounding."""
    dof = design.residual_dof(rank)
    deviation = root_sum_square(at.residuals, design.weights) / jnp.sqrt(jnp.where(dof > 0, dof, 1))
    return jnp.where((solution.residual_scale == 0) & (deviation < solution.scale), 0, deviation)


def _r_squared(
    loss: Loss,
    design: Design,
    objective: Objective,
    at: Iterate,
    solution: Solution,
    fit_intercept: bool,
) -> Array:
    """The share of the targets' variation that the fit explains, or NaN if `loss` has a link."""
    if not loss.has_identity_link:
        return jnp.full_like(solution.residual_scale, jnp.nan)
    if loss.is_kinked:
        return _pseudo_r_squared(design, objective, at, fit_intercept)
    if loss.is_least_squares:
        return _ordinary_r_squared(design, at, fit_intercept)
    robust = robust_r_squared(design, at, solution.residual_scale, fit_intercept)
    return jnp.where(objective.aims_at_targets, robust, jnp.nan)


def robust_r_squared(
    design: Design, at: Iterate, residual_scale: Array, fit_intercept: bool
) -> Array:
    """`v / (v + scale**2)`, for the variance `v` of the fitted values in rows within 3 scales."""
    inliers = design._replace(weights=design.weights * (jnp.abs(at.residuals) <= 3 * at.scale))
    centre = inliers.constant_fit(at.fitted) if fit_intercept else 0
    explained = inliers.mean(jnp.square(in_scales(at.fitted - centre, at.scale)))
    return explained / (explained + jnp.square(residual_scale / at.scale))


def _ordinary_r_squared(design: Design, at: Iterate, fit_intercept: bool) -> Array:
    deviations = design.targets - (design.constant_fit(design.targets) if fit_intercept else 0)
    unexplained = design.mean(in_scales(at.residuals, at.scale) ** 2)
    return 1 - unexplained / design.mean(in_scales(deviations, at.scale) ** 2)


def _pseudo_r_squared(
    design: Design, objective: Objective, at: Iterate, fit_intercept: bool
) -> Array:
    """Koenker and Machado's (1999): the share of the best constant's loss that the fit saves."""
    above, below = psi_beside_kink(design, objective)
    level = design.mean(above) / design.mean(above - below)
    constant: Array | int = 0
    if fit_intercept:
        ones = design.ones / design.mean(jnp.asarray(design.ones)) if jnp.ndim(design.ones) else 1
        constant = ones * weighted_quantile(design.targets / ones, design.weights * ones, level)

    def mean_loss(residuals: Array) -> Array:
        return design.mean(residuals * jnp.where(residuals > 0, above, below))

    return 1 - mean_loss(at.residuals) / mean_loss(design.targets - constant)


def _deviance(loss: Loss, design: Design, at: Iterate) -> Array:
    """Twice the weighted loss beyond that of a perfect fit, or NaN if `loss` has no link."""
    if loss.has_identity_link:
        return jnp.full_like(at.scale, jnp.nan)
    targets, raw = design.original_targets, design.raw(at.fitted)
    perfect = loss.apply_link(targets)
    is_infinite = jnp.isinf(perfect)
    finite_perfect = loss.apply_link(jnp.where(is_infinite, 0.5, targets))
    perfect = jnp.where(is_infinite, jnp.sign(perfect) * 1e30, finite_perfect)
    # With large counts the two losses agree in all their digits. So near the perfect prediction,
    # their difference is the integral of the gradient, by Simpson's rule.
    is_near = jnp.abs(raw - perfect) < 0.1
    gap = jnp.where(is_near, raw - perfect, 0)
    integral = gap * (4 * loss.gradient(raw - gap / 2, targets) + loss.gradient(raw, targets)) / 6
    excess = jnp.where(is_near, integral, loss(raw, targets) - loss(perfect, targets))
    return 2 * sum_rows(jnp.where(design.weights > 0, design.weights * excess, 0))


def in_numpy_unless_traced(
    function: Callable[
        [ModuleType, Standardisation, LinearPenalty, FitStatistics, FitFlags], _Model
    ],
) -> Callable[[Standardisation, LinearPenalty, FitStatistics, FitFlags], _Model]:
    """Supply the first argument of `function`: NumPy, or `jax.numpy` if any other is traced."""

    @program("flags")
    def in_jax(
        scaling: Standardisation, penalty: LinearPenalty, statistics: FitStatistics, flags: FitFlags
    ) -> _Model:
        with jax.default_matmul_precision("highest"):
            return function(jnp, scaling, penalty, statistics, flags)

    def call(
        scaling: Standardisation, penalty: LinearPenalty, statistics: FitStatistics, flags: FitFlags
    ) -> _Model:
        if is_traced((scaling, penalty, statistics)):
            return in_jax(scaling, penalty, statistics, flags)
        scaling, penalty, statistics = jax.tree.map(np.asarray, (scaling, penalty, statistics))
        with np.errstate(all="ignore"):
            model = function(np, scaling, penalty, statistics, flags)
        return _on_device(model)

    return call


def _on_device(model: _Model) -> _Model:
    """`jax.device_put`, but quicker: a program takes in a number in a fifth of that one's time.

    Only the scalars pass through it, since their shapes are the same for every table.
    """
    leaves, structure = jax.tree.flatten(model)
    scalars = iter(_unchanged([leaf for leaf in leaves if not leaf.ndim]))
    arrays = iter(jax.device_put([leaf for leaf in leaves if leaf.ndim]))
    return jax.tree.unflatten(
        structure, [next(arrays if leaf.ndim else scalars) for leaf in leaves]
    )


@program()
def _unchanged(scalars: list[Array]) -> list[Array]:
    return scalars


def without_padding(
    scaling: Standardisation, statistics: FitStatistics, n_columns: int
) -> tuple[Standardisation, FitStatistics]:
    """Keep the first `n_columns` columns of a table that was padded."""
    if len(scaling.units) == n_columns:
        return scaling, statistics
    if not is_traced(statistics.solution.coef):
        scaling, statistics = jax.tree.map(np.asarray, (scaling, statistics))
    k, solution, covariance = n_columns + 1, statistics.solution, statistics.covariance
    if (determined := statistics.determined) is not None:
        determined = determined._replace(projector=determined.projector[:k, :k])
    if covariance.root is not None and covariance.middle is not None:
        # The columns of a root that are not zero come first.
        covariance = covariance._replace(
            root=covariance.root[:k, :k], middle=covariance.middle[:k, :k]
        )
    scaling = scaling._replace(
        x_centres=scaling.x_centres[:, :n_columns], units=scaling.units[:n_columns]
    )
    return scaling, statistics._replace(
        solution=solution._replace(coef=solution.coef[:k]),
        determined=determined,
        covariance=covariance,
    )


@in_numpy_unless_traced
def linear_model(
    xp: ModuleType,
    scaling: Standardisation,
    penalty: LinearPenalty,
    statistics: FitStatistics,
    flags: FitFlags,
) -> LinearFit:
    """The fitted linear model, in the units of the user's data.

    In a joint fit, the coefficients and the units of `scaling` have a leading axis of outputs.
    """
    solution, absorbed, shape = (
        statistics.solution,
        statistics.absorbed,
        statistics.loss.output_shape,
    )
    units, intercept_units = xp.atleast_2d(scaling.units), xp.atleast_1d(scaling.intercept_unit)
    to_user = _to_user(xp, scaling, units, intercept_units) if flags.is_factorised else None
    # In an exact fit, a coefficient that should be zero comes out at about the solver's last scale.
    has_converged, coef = is_converged(solution.status), xp.atleast_2d(solution.coef)
    is_exact = scaling.is_valid & has_converged & (solution.residual_scale == 0)
    # But a few huge fitted values can raise that scale until it hides all the noise.
    is_swamped = is_exact & (solution.scale > 10 * _MOST_ROUNDING * scaling.y_scale)
    is_swamped |= False if statistics.is_swamped is None else statistics.is_swamped
    is_swamped &= coef.dtype == np.float32
    is_exact &= ~is_swamped
    coef = coef - _stop_gradient(
        xp, xp.where(is_exact & (xp.abs(coef) <= 2 * solution.scale), coef, 0)
    )
    slopes, is_on_bound = unscaled_coefficients(xp, coef[:, 1:], units, penalty.lasso)

    is_blurred = _has_lost_digits(xp, scaling, units[0], intercept_units[0]) | is_swamped
    is_blurred &= has_converged
    status = xp.where(is_blurred, Status.LOST_DIGITS, solution.status)
    statistics = statistics._replace(solution=solution._replace(status=status))

    is_fitted = statistics.is_fitted
    if is_fitted is None:
        is_fitted = xp.arange(coef.size) >= (not flags.fit_intercept or absorbed is not None)
    else:
        slopes = xp.where(is_fitted.reshape(coef.shape)[:, 1:], slopes, 0)
    is_on_bound = xp.hstack([xp.zeros((len(coef), 1), bool), is_on_bound]).ravel() & is_fitted
    fields = estimate_fields(xp, scaling, statistics, to_user, is_on_bound, ~is_fitted)
    is_penalised = (penalty.l2 > 0) | (not flags.is_factorised)
    is_usable, has_no_error = ~xp.isnan(fields["scale"]), is_penalised
    if absorbed is not None:
        # An intercept that is the mean of the effects would need their errors.
        has_no_error = has_no_error | (~is_fitted & (xp.arange(coef.size) % coef.shape[1] == 0))
    fields["_errors"] = xp.where(has_no_error, xp.nan, xp.where(is_fitted, fields["_errors"], 0))
    is_plain = flags.fit_intercept and absorbed is None and statistics.is_fitted is None
    base = scaling.y_shift + coef[:, 0] / intercept_units
    return LinearFit(
        **fields,
        coef=xp.where(is_usable, slopes, xp.nan).reshape(*shape, -1),
        l1=xp.zeros_like(penalty.l2) if penalty.lasso is None else xp.asarray(penalty.lasso.l1),
        _base=xp.where(is_usable, base, xp.nan).reshape(shape),
        _y_centre=scaling.y_centre.reshape(shape),
        _y_spread=scaling.y_scale / intercept_units[0],
        _x_centres=scaling.x_centres,
        _penalised=xp.asarray(is_penalised),
        _group=xp.zeros((), xp.int32),
        _absorbed=absorbed,
        _is_fitted=None if is_plain else is_fitted,
        _baseline=statistics.baseline,
    )


def _to_user(
    xp: ModuleType, scaling: Standardisation, units: Array, intercept_units: Array
) -> Array:
    """The matrix from the design's coefficients to the user's, with a block for each output."""
    own = scaling._replace(units=units[0], intercept_unit=intercept_units[0])
    to_intercept = own.intercept_row(xp)
    block = xp.vstack([to_intercept, xp.diag(xp.append(to_intercept[0], 1 / units[0]))[1:]])
    # The outputs differ only by a factor.
    return (
        block if len(units) == 1 else xp.kron(xp.diag(intercept_units[0] / intercept_units), block)
    )


def _has_lost_digits(
    xp: ModuleType, scaling: Standardisation, units: Array, intercept_unit: Array
) -> Array:
    """Whether some column was rounded, before it could be centred, to only a few distinct floats.

    The host centres 64-bit columns first, so that little is left for the second part of a centre.
    """
    centres = _stop_gradient(xp, scaling.x_centres[1])
    spacing = xp.abs(centres) * xp.finfo(centres.dtype).eps * intercept_unit
    # A constant column has the intercept's unit.
    return ((units < LEAST_RESOLUTION * spacing) & (units != intercept_unit)).any()


def unscaled_coefficients(
    xp: ModuleType, coef: Array, units: Array, lasso: Lasso | None
) -> tuple[Array, Array]:
    """`coef / units`, with exactly the user's bound where it lies on one; and flags for those."""
    if lasso is None:
        return coef / units, xp.zeros(coef.shape, bool)
    lower, upper = (xp.broadcast_to(bound, coef.shape) for bound in (lasso.lower, lasso.upper))
    is_low, is_high = coef <= lower * units, coef >= upper * units
    unscaled = xp.where(is_low, lower, xp.where(is_high, upper, coef / units))
    return unscaled, is_low | is_high


class EstimateFields(TypedDict):
    """The fields of `Estimate`, which a linear model and a curve share."""

    scale: Array
    loss: Loss
    status: Array
    n_steps: Array
    rank: Array
    r_squared: Array
    deviance: Array
    dispersion: Array | None
    _positive_scale: Array
    _errors: Array
    _root: Array
    _middle: Array
    _n_rows: Array
    _n_clusters: Array | None
    _dof: Array
    _error_dofs: Array | None
    _on_bound: Array
    _method: Method


def estimate_fields(
    xp: ModuleType,
    scaling: Standardisation,
    statistics: FitStatistics,
    to_user: Array | None,
    is_on_bound: Array,
    is_absent: Array,
) -> EstimateFields:
    """The final status, the standard errors and the other fields of an `Estimate`.

    Args:
        to_user: the `(k, k)` matrix from the design's coefficients to the user's, or None if the
            fit is not factorised.
        is_on_bound: `(k,)` flags for the user's coefficients that lie on a bound.
        is_absent: `(k,)` flags for those that were not fitted, as the intercept may not be.
    """
    solution, covariance, rank = statistics.solution, statistics.covariance, statistics.rank
    is_usable = scaling.is_valid & (solution.status != Status.DIVERGED)
    is_minimum, status = scaling.is_valid & is_converged(solution.status), solution.status
    errors = xp.full(len(is_on_bound), xp.nan, solution.scale.dtype)
    root = middle = xp.zeros((0, 0), errors.dtype)
    if to_user is not None:
        assert statistics.determined is not None
        rank, projector = statistics.determined.rank, statistics.determined.projector
        is_undetermined = is_deficient = rank < (~is_absent).sum()
        if xp is not np or is_deficient:
            is_undetermined = _is_undetermined(xp, projector, _stop_gradient(xp, to_user))
            is_undetermined &= ~is_absent
            status = xp.where(is_minimum & is_deficient, Status.RANK_DEFICIENT, status)
        if statistics.absorbed is not None:
            rank = rank + statistics.absorbed.rank
        if covariance.root is not None and covariance.middle is not None:
            errors = _standard_errors(xp, to_user @ covariance.root, covariance.middle)
            root, middle = xp.diag(to_user)[:, None] * covariance.root, covariance.middle
            has_errors = is_minimum & (covariance.dof > 0) & (scaling.n_rows > statistics.rank)
            is_invalid = is_undetermined | is_on_bound | statistics.has_collapsed
            if covariance.error_dofs is not None:
                is_invalid |= covariance.error_dofs == 0
            errors = xp.where(has_errors & ~is_invalid, errors, xp.nan)
    dispersion = statistics.dispersion
    return EstimateFields(
        scale=xp.where(is_usable, solution.residual_scale, xp.nan),
        loss=statistics.loss,
        status=xp.where(scaling.is_valid, status, Status.INVALID_INPUT).astype(xp.int32),
        n_steps=solution.n_steps,
        rank=rank,
        r_squared=xp.where(is_usable, statistics.r_squared, xp.nan),
        deviance=xp.where(is_usable, statistics.deviance, xp.nan),
        dispersion=None if dispersion is None else xp.where(is_usable, dispersion, xp.nan),
        _positive_scale=solution.scale,
        _errors=errors,
        _root=root,
        _middle=middle,
        _n_rows=scaling.n_rows,
        _n_clusters=covariance.n_clusters,
        _dof=covariance.dof,
        _error_dofs=covariance.error_dofs,
        _on_bound=is_on_bound.any(),
        _method=covariance.method,
    )


def _standard_errors(xp: ModuleType, root: Array, middle: Array) -> Array:
    """The `(k,)` square roots of the diagonal of `root @ middle @ root.T`."""
    # Each row is scaled to size 1, so that variances in extreme units cannot overflow.
    sizes = _stop_gradient(xp, xp.abs(root).max(axis=1))
    root = root / xp.where(sizes == 0, 1, sizes)[:, None]
    return sizes * xp.sqrt(xp.where(sizes == 0, 1, ((root @ middle) * root).sum(axis=1)))


def _is_undetermined(xp: ModuleType, projector: Array, to_user: Array) -> Array:
    """`(k,)` flags for the entries of `to_user @ coef` that can change without changing the fit."""
    is_constant = xp.diag(projector) == 0
    identity = xp.eye(len(is_constant), dtype=to_user.dtype)
    null_space = (identity - projector) * ~is_constant[None]
    shares = xp.abs(to_user @ null_space).max(axis=1) / xp.abs(to_user).max(axis=1)
    rounding = xp.finfo(shares.dtype).eps ** 0.5 * xp.maximum(xp.linalg.norm(null_space), 1)
    return (shares > rounding) | is_constant


def _stop_gradient(xp: ModuleType, values: Array) -> Array:
    return values if xp is np else lax.stop_gradient(values)
