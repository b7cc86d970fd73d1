"""`fit_curve`: non-linear regression by the Levenberg-Marquardt method.

Near any parameters a curve is a linear model whose columns are its derivatives. So each step
measures convergence and updates the scale as the linear solver would on that tangent, and the
standard errors are the tangent's at the solution. Only the step itself differs: it is damped, and
kept only if the loss falls.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._data import checks
from jaxfit._data.arrays import as_vector
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, float_dtype, has_lost_digits
from jaxfit._data.rowwise import with_rows_repeated
from jaxfit._kernels import NORMAL_MAD, select_median
from jaxfit._linear.arguments import (
    MOST_COLUMNS,
    FitFlags,
    LinearPenalty,
    Options,
    Settings,
    SolverStopping,
    read_settings,
)
from jaxfit._linear.curve_model import (
    CURVE_ADVICE,
    Curve,
    CurveFit,
    FlatCurve,
    PyTree,
    as_curve_input,
    as_params,
    flat_bounds,
    parameter_names,
    ravel,
)
from jaxfit._linear.data import (
    LinearData,
    ScaledTable,
    checked_rows,
    checked_sigma,
    with_rows_placed,
)
from jaxfit._linear.derivatives import Linearise, with_derivatives
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.inference import root_sum_square
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.newton import Hessian, as_hessian, newton_step
from jaxfit._linear.objective import (
    LEAST_DAMPING,
    Convergence,
    Iterate,
    Objective,
    ScaleRole,
    ScaleSearch,
    ScaleUpdate,
    as_objective,
    change_of_psi,
    update_scale,
)
from jaxfit._linear.results import (
    FitStatistics,
    estimate_fields,
    in_numpy_unless_traced,
    statistics_at,
    unscaled_coefficients,
)
from jaxfit._linear.solver import (
    Solution,
    is_running,
    measure_convergence,
    needs_convex_start,
    rough_stopping_rule,
    should_use_irls,
    starting_solution,
    status_after_step,
)
from jaxfit._linear.standardise import prepare
from jaxfit._linear.tangent import TracedCurve
from jaxfit._numerics import norm
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import ConvergenceWarning, Status, is_converged, warn, warn_on_failure
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1e15
_LEAST_GAIN_RATIO = 1e-3
"""A step is kept if the loss falls by this share of what the tangent predicted."""


@in_standard_modes
def fit_curve(
    model: Curve,
    params: PyTree,
    X: PyTree,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    bounds: tuple[object, object] | None = None,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> CurveFit:
    """Fit `model(params, X)` to `y`, with the scale and the standard errors of `fit_linear`.

    The result is the minimum nearest to the start. Works under `jit`, `vmap` and `grad`, with the
    derivatives of the solution itself, which also reach arrays that `model` closes over.

    Args:
        model: a JAX function with forward-mode derivatives, which gives `(n,)` raw predictions.
        params: where to start: any pytree of up to 4,096 numbers.
        X: any pytree of arrays, which reaches `model` neither centred nor reshaped. A dataframe
            reaches it as a dict of its numeric columns, and integers as floats unless they index.
        y: shape `(n,)` or `(n, 1)`.
        bounds: `(lower, upper)`. Each is None, one number, or a pytree like `params`, in which a
            dict may leave keys out. A start outside them is moved onto them.
        loss, sample_weight, frequency, sigma, offset: as in `fit_linear`.
        covariance, clusters, max_steps, tol: likewise.

    Raises:
        TypeError, ValueError: for input that cannot be fitted, such as a curve that is NaN at its
            start. Under a transform, bad values give `Status.INVALID_INPUT` instead.

    Warns:
        ConvergenceWarning: if no single minimum was reached. Under a transform, read `.status`.
    """
    params, targets = as_params(params), as_vector(y, "y")
    X = as_curve_input(model, params, X)
    checks.require_rows(targets, "y")
    if not callable(model):
        raise TypeError(f"model must be a JAX function of (params, X), not {model!r}.")
    start = ravel(jax.tree.leaves(params))
    if len(start) > MOST_COLUMNS:
        raise ValueError(f"params has {len(start)} numbers, and the limit is {MOST_COLUMNS}.")
    options = Options(
        loss=loss,
        covariance=covariance,
        bounds=None if bounds is None else flat_bounds(bounds, params),
        max_steps=max_steps,
        tol=tol,
    )
    loss = as_loss(loss, len(targets))
    settings = read_settings(options, loss, len(start), parameter_names(params))
    if (lasso := settings.penalty.lasso) is not None:
        start = (jnp if is_traced((start, lasso)) else np).clip(start, lasso.lower, lasso.upper)
    # `X` may be any pytree, so the targets stand in for the table that sets the number of rows.
    dataset = Dataset.of_table(
        targets[:, None],
        targets,
        sample_weight=sample_weight,
        frequency=frequency,
        offset=offset,
        groups=clusters,
        sigma=sigma,
    )
    data = _curve_data(dataset, loss, len(start))
    n_rows = dataset.padded_size(loss, loss.holds_tracers or is_hidden((start, X, data, settings)))
    curve = FlatCurve.of(model, params, X, len(targets))
    if n_rows > len(targets) and (padded := curve.padded(X, len(targets), n_rows)):
        curve, X = padded, with_rows_repeated(X, len(targets), n_rows)
    else:
        n_rows = len(targets)
    data = with_rows_placed(data, n_rows, None)

    holds_tracers = loss.holds_tracers or curve.holds_tracers
    is_differentiable = holds_tracers or is_traced((start, X, data, settings))
    scaling, statistics = _fit_curve(curve, start, X, data, settings, is_differentiable)
    fit = _curve_model(scaling, settings.penalty, statistics, settings.flags)
    if not is_traced(fit.status):
        _report_failure(fit.status, curve, start, X, data.rows.weights)
    return fit._replace(
        params=curve.unravel(fit.params), _model=model, _has_offset=offset is not None
    )


def _curve_data(dataset: Dataset, loss: Loss, n_params: int) -> LinearData:
    """The checked rows. Nothing is centred, since a curve need not have a constant term."""
    dtype, zeros = float_dtype(), np.zeros(n_params, float_dtype())
    rows, weight_factor = checked_rows(dataset, loss, fit_intercept=False)
    rows = rows._replace(targets=rows.targets.astype(dtype))
    return LinearData(
        X=ScaledTable(values=None, centres=zeros, units=zeros + 1),
        rows=rows,
        clusters=as_clusters(dataset.groups, ("y", dataset.y), rows.weights),
        weight_factor=weight_factor,
        x_centres=zeros,
        y_centre=np.zeros((), dtype),
        sigma=checked_sigma(dataset.sigma, loss, rows.weights),
    )


@program("curve", "is_differentiable")
def _fit_curve(
    curve: FlatCurve,
    start: Data,
    X: PyTree,
    data: LinearData,
    settings: Settings,
    is_differentiable: bool,
) -> tuple[Standardisation, FitStatistics]:
    """The pure core: fit `curve` from the `(k,)` parameters `start`."""
    loss, weights = settings.loss, data.rows.weights
    if is_differentiable:
        X = jax.tree.map(functools.partial(_fill_absent_rows, weights), X)
    traced = TracedCurve.of(lambda at: jnp.where(weights > 0, curve(at, X), 0), start)
    values, jacobian = traced.tangent(start, is_constant=True)
    # The units are powers of two, which change no digit of a parameter.
    units = _power_of_two_above(jnp.abs(jacobian).max(axis=1))
    units = jnp.where(jnp.isfinite(values).all(), units, jnp.nan)
    table = ScaledTable(values=None, centres=jnp.zeros_like(units), units=units)
    design, scaling = prepare(data._replace(X=table), settings)
    # `prepare` leaves room for an intercept, which a curve does not have.
    ridge, constraints = jax.tree.map(lambda part: part[1:], (design.ridge, design.constraints))
    design = design._replace(ridge=ridge, constraints=constraints)

    def linearise(coef: Array, is_constant: bool = not is_differentiable) -> tuple[Design, Array]:
        values, jacobian = traced.tangent(coef / scaling.units, is_constant)
        if data.sigma is not None:
            precisions = design.ones * scaling.intercept_unit
            values, jacobian = values * precisions, jacobian * jnp.expand_dims(precisions, 0)
        return design._replace(columns=jacobian / scaling.units[:, None]), values

    if data.sigma is not None:
        values = values * design.ones * scaling.intercept_unit
    max_steps = jnp.where(scaling.is_valid, settings.stopping.max_steps, 0)
    stopping = settings.stopping._replace(max_steps=max_steps)
    problem = design, jnp.asarray(start) * scaling.units, values, scaling.y_scale, loss, stopping
    solution = _minimise_curve(
        lambda coef: lax.stop_gradient(linearise(coef, is_constant=True)),
        *lax.stop_gradient(problem),
    )
    objective = _curve_objective(loss, design)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution, linearise)
    for leaf in jax.tree.leaves(X):
        if leaf.shape[:1] == weights.shape and jnp.issubdtype(leaf.dtype, jnp.floating):
            is_blurred = is_converged(solution.status) & has_lost_digits(leaf)
            solution = solution._replace(
                status=jnp.where(is_blurred, Status.LOST_DIGITS, solution.status)
            )
    tangent, fitted = linearise(solution.coef)
    at = objective.at(solution.coef, fitted, solution.scale)
    # R-squared is about the mean, whether or not the curve has a constant term.
    flags = settings.flags._replace(fit_intercept=True)
    statistics = statistics_at(
        at, tangent, objective, scaling, loss, solution, data.clusters, flags
    )
    return scaling, statistics


def _curve_objective(loss: Loss, design: Design) -> Objective:
    """`as_objective`, with a scale that does not collapse if the curve is exact in most rows."""
    objective = as_objective(loss, design)
    if loss.is_least_squares:
        return objective._replace(
            residual_scale=lambda r: root_sum_square(r, design.weights) / jnp.sqrt(design.sum(1))
        )
    if loss.needs_scale:
        scale_of = functools.partial(_scale_of_nonempty, design, _plateau(design))
        return objective._replace(residual_scale=scale_of)
    return objective


def _plateau(design: Design) -> Array:
    """The median of the targets that are not zero, if over a quarter of all equal it, or else 0."""
    targets, weights = lax.stop_gradient((design.targets, design.scale_weights))
    median = select_median(targets, weights * ((targets != 0) | ~targets.any()))
    return jnp.where(design.mean(targets == median) > 1 / 4, median, 0)


def _scale_of_nonempty(design: Design, plateau: Array, residuals: Array) -> Array:
    """`median(|r|) / 0.6745`, without the empty rows, whose targets are zero or the `plateau`.

    Any fit of a peak is exact in the empty bins around it. They would shrink the scale to nothing,
    and every count would pass for an outlier. If there are such rows, stray counts where the curve
    has died away are left out with them, since those could outnumber the peak's own bins.
    """
    weights = design.scale_weights
    sizes, heights = (
        jnp.minimum(jnp.abs(values), jnp.abs(values - plateau))
        for values in (design.targets, design.targets - residuals)
    )
    is_empty = sizes <= jnp.finfo(sizes.dtype).eps * heights.max()
    one_count = jnp.where(is_empty, jnp.inf, sizes).min()
    kept, empty_share = weights * (~is_empty & (heights > one_count / 1e3)), design.mean(is_empty)
    leaves_out = (empty_share > 0) & kept.any()
    scale = select_median(jnp.abs(residuals), jnp.where(leaves_out, kept, weights)) / NORMAL_MAD
    # A curve can pass through half of a few bins, but noise in counts is not less than one count.
    return jnp.maximum(scale, jnp.where(leaves_out & (empty_share > 0.5), one_count, 0))


def _fill_absent_rows(weights: Array, leaf: Array) -> Array:
    """Replace NaN in the rows without weight, since zero times NaN would spoil a gradient."""
    if leaf.shape[:1] != weights.shape:
        return leaf
    is_absent = jnp.expand_dims(weights == 0, range(1, leaf.ndim))
    return jnp.where(is_absent & ~jnp.isfinite(leaf), leaf[weights.argmax()][None], leaf)


def _power_of_two_above(sizes: Array) -> Array:
    return jnp.where(sizes < jnp.inf, jnp.ldexp(jnp.ones_like(sizes), jnp.frexp(sizes)[1]), sizes)


def _minimise_curve(
    linearise: Linearise,
    design: Design,
    coef: Array,
    values: Array,
    y_scale: Array,
    loss: Loss,
    stopping: SolverStopping,
) -> Solution:
    """Solve from `coef`, where the curve has these `values`, by way of Huber's fit if need be."""
    objective, n_steps = _curve_objective(loss, design), jnp.int32(0)
    least_scale = jnp.finfo(y_scale.dtype).eps * y_scale
    scale = objective.residual_scale(objective.residuals(values))
    scale = jnp.where(scale > least_scale, scale, y_scale)
    is_linear = _are_linear(linearise, coef, scale)
    solve = functools.partial(_levenberg_marquardt, linearise, is_linear)
    if needs_convex_start(loss):
        huber = _curve_objective(as_loss(Huber(), 0), design)
        rough = rough_stopping_rule(design, loss, stopping)
        huber_fit = solve(huber, coef, scale, least_scale, rough)
        coef, scale, n_steps = huber_fit.coef, huber_fit.scale, huber_fit.n_steps
    stopping = stopping._replace(max_steps=stopping.max_steps - n_steps)
    solution = solve(objective, coef, scale, least_scale, stopping)
    return solution._replace(n_steps=n_steps + solution.n_steps)


def _are_linear(linearise: Linearise, coef: Array, scale: Array) -> Array:
    """`(k,)` flags for parameters such as a height, for which a long step follows the tangent."""
    design, values = linearise(coef)
    # The step changes the curve by as much as its own size and its misfit.
    steepest = jnp.abs(design.dense_columns).max(axis=1)
    ends = coef + jnp.where(steepest > 0, (scale + jnp.abs(values).max()) / steepest, 0)
    if design.constraints is not None:
        ends = jnp.minimum(ends, design.constraints.upper)

    def is_linear(is_moved: Array, change: Array) -> Array:
        moved = linearise(jnp.where(is_moved, ends, coef))[1]
        return norm(moved - values - change) < norm(change) / 100

    changes = design.dense_columns * (ends - coef)[:, None]
    return jax.vmap(is_linear)(jnp.eye(len(coef), dtype=bool), changes)


class _MarquardtState(NamedTuple):
    solution: Solution
    damping: Array
    damping_growth: Array
    """The factor by which a rejected step raises the damping. It doubles while rejections go on."""
    sizes: Array
    """`(k,)`, the largest sizes that the parameters have had lately."""
    scale_search: ScaleSearch
    first_abs_psi: Array
    """The weighted sum of `|psi|` at the start."""


def _levenberg_marquardt(
    linearise: Linearise,
    is_linear: Array,
    objective: Objective,
    coef: Array,
    scale: Array,
    least_scale: Array,
    stopping: SolverStopping,
) -> Solution:
    """Minimise from `coef` and a positive `scale`, which stays above `least_scale`."""
    zero = jnp.zeros_like(scale)
    start = _MarquardtState(
        solution=starting_solution(coef, scale),
        damping=zero + _FIRST_DAMPING,
        damping_growth=zero + 2,
        sizes=0 * coef,
        scale_search=ScaleSearch.start(scale),
        first_abs_psi=zero,
    )
    tol = jnp.asarray(stopping.tol)
    step = functools.partial(_step, linearise, is_linear, objective, least_scale, tol)
    end = lax.while_loop(lambda state: is_running(state.solution, stopping), step, start)
    return end.solution


def _step(
    linearise: Linearise,
    is_linear: Array,
    objective: Objective,
    least_scale: Array,
    tol: Array,
    state: _MarquardtState,
) -> _MarquardtState:
    old, search, eps = state.solution, state.scale_search, jnp.finfo(least_scale.dtype).eps
    design, fitted = linearise(old.coef)
    at = objective.at(old.coef, fitted, old.scale)
    is_irls = should_use_irls(objective, search, old.n_steps)
    row_damping = jnp.clip(state.damping / _FIRST_DAMPING, LEAST_DAMPING, 1)
    weights = design.weights * objective.curvatures(at, row_damping, is_irls)
    hessian = as_hessian(design, weights)

    # The undamped step measures the distance to the minimum.
    descent, abs_psi = design.combine_weighted_rows(at.psi), design.sum(jnp.abs(at.psi))
    first_abs_psi = jnp.where(old.n_steps == 0, abs_psi, state.first_abs_psi)
    step = newton_step(design, hessian, at.coef, descent, abs_psi)
    is_slow, rounding = step.length > search.distance / 3, eps * design.mean(jnp.abs(fitted))
    convergence = measure_convergence(
        objective, at, hessian, step, abs_psi, first_abs_psi, is_slow, tol, rounding
    )
    if objective.scale_role is ScaleRole.THRESHOLD and objective.is_convex:
        # The scale may not fall below the distance that is left. If the flat parts of a curve fit
        # early, the rows of its steep part would pass for outliers, and the fit would crawl.
        least_scale = jnp.maximum(least_scale, step.length)
    # Under very uneven weights the scale comes from other rows than the step, with other rounding.
    rounding = eps * design.for_scale().mean(jnp.abs(fitted))
    convergence = convergence._replace(rounding=jnp.maximum(convergence.rounding, rounding))
    update = update_scale(objective, at, convergence, search, least_scale, tol, is_irls)
    is_held_up = (update.residual_scale == 0) & ~convergence.is_resolved
    if objective.scale_role is not ScaleRole.UNIT:
        psi_change = change_of_psi(objective, at, update.scale, step.length, is_irls)
        descent += design.combine_weighted_rows(psi_change)

    # The damped step is tried, and its gain is compared with what the tangent predicts.
    sizes, stiffness = _damping_scales(at, hessian, state.sizes, is_linear)
    damped = design._replace(ridge=jnp.square(jnp.sqrt(state.damping) * stiffness))
    step = newton_step(damped, as_hessian(damped, weights), at.coef, descent, abs_psi)
    trial = at.coef + step.length * step.direction if step.end is None else step.end
    change = trial - at.coef
    predicted = ((descent + damped.ridge * change) * (change / update.scale)).sum() / 2
    gain = _gain(design, objective, at._replace(scale=update.scale), linearise(trial)[1])

    # Rounding in the curve's values hides a smaller gain, and then only the gradient can tell. If
    # the undamped step would gain more, and no step has failed lately, the damping is to blame.
    noise = 8 * eps * norm(design.weights * at.psi * (fitted / update.scale))
    is_hidden = (predicted <= noise) & (gain >= -noise)
    distance = convergence.distance
    undamped_gain = hessian.weight * distance * (distance / update.scale) / 2
    is_overdamped = (undamped_gain > noise) & (state.damping_growth == 2)
    by_gradient = jnp.where(is_overdamped | (distance < search.distance), 1, 0.2)
    gain_ratio = jnp.where(is_hidden, by_gradient, gain / jnp.abs(predicted))
    is_accepted = gain_ratio > _LEAST_GAIN_RATIO

    eased = jnp.maximum(state.damping * jnp.maximum(1 - (2 * gain_ratio - 1) ** 3, 0.1), eps**3)
    damping = jnp.where(is_accepted, eased, state.damping * state.damping_growth)
    growth = jnp.where(is_accepted, 2, 2 * state.damping_growth)
    return _MarquardtState(
        solution=Solution(
            coef=jnp.where(is_accepted, trial, at.coef),
            scale=update.scale,
            residual_scale=jnp.where(is_held_up, update.scale, update.residual_scale),
            status=_status(at, convergence, update, tol, is_stuck=damping > _MOST_DAMPING),
            n_steps=old.n_steps + 1,
        ),
        damping=damping,
        damping_growth=jnp.where(is_hidden, state.damping_growth, growth),
        sizes=sizes,
        scale_search=update.search,
        first_abs_psi=first_abs_psi,
    )


def _damping_scales(
    at: Iterate, hessian: Hessian, sizes: Array, is_linear: Array
) -> tuple[Array, Array]:
    """The parameters' new `(k,)` sizes, and the stiffness that damps each by its relative change.

    Marquardt's stiffness is the norm of each column. That leaves a parameter of little effect, such
    as the rate of a decay whose height is still too small, free to run to where the curve is flat.
    """
    norms = hessian.sizes * jnp.sqrt(hessian.weight)
    misfit = at.scale * jnp.sqrt(hessian.weight)
    largest_effect = jnp.maximum((norms * jnp.abs(at.coef)).max(), misfit)
    # A parameter that crosses zero keeps some of its size, and one at zero has none of its own.
    # A linear one can safely move as far as the residuals ask.
    effect = jnp.where(at.coef == 0, largest_effect, is_linear * misfit)
    sizes = jnp.maximum(jnp.abs(at.coef), sizes / 2)
    sizes = jnp.maximum(sizes, jnp.where(norms > 0, effect / norms, 0))
    # A parameter whose effect is below rounding must still be able to grow.
    stiffness = jnp.minimum(largest_effect / sizes, norms / jnp.finfo(norms.dtype).eps)
    return sizes, jnp.where(sizes > 0, stiffness, 0)


def _gain(design: Design, objective: Objective, at: Iterate, fitted: Array) -> Array:
    """How much lower the loss is at the `(n,)` values `fitted` than `at`, divided by the scale.

    It is the sum of each row's own change, and NaN if any of `fitted` is.
    """
    shift = fitted - at.fitted
    assert objective.value is not None
    before = objective.value(at.fitted, 0 * shift, at.scale)
    after = objective.value(at.fitted, shift, at.scale)
    # An outlier's two losses would agree in all their digits, so its change comes from its slope.
    is_small = jnp.abs(shift) < jnp.maximum(jnp.abs(at.residuals), at.scale) / 100
    by_slope = objective.psi(at.fitted, shift / 2, at.scale) * (shift / at.scale)
    return design.sum(jnp.where(is_small, by_slope, before - after))


def _status(
    at: Iterate, convergence: Convergence, update: ScaleUpdate, tol: Array, is_stuck: Array
) -> Array:
    """The status after a step.

    The rounding error of a user's curve is unknown. So a fit that is stuck very near its minimum
    counts as having reached the limit of precision.
    """
    is_near = convergence.distance <= at.scale / 1e3 + 64 * convergence.rounding
    convergence = convergence._replace(is_resolved=convergence.is_resolved | (is_stuck & is_near))
    return status_after_step(
        at,
        convergence,
        update,
        tol,
        is_trusted=jnp.bool(True),
        is_stuck=is_stuck,
        length=jnp.zeros_like(tol),
    )


@in_numpy_unless_traced
def _curve_model(
    xp: ModuleType,
    scaling: Standardisation,
    penalty: LinearPenalty,
    statistics: FitStatistics,
    flags: FitFlags,
) -> CurveFit:
    """The fit in the user's units, with its parameters still one vector, and no function yet."""
    coef = statistics.solution.coef
    params, is_on_bound = unscaled_coefficients(xp, coef, scaling.units, penalty.lasso)
    to_user, is_absent = xp.diag(1 / scaling.units), xp.zeros_like(is_on_bound)
    fields = estimate_fields(xp, scaling, statistics, to_user, is_on_bound, is_absent)
    params = xp.where(xp.isnan(fields["scale"]), xp.nan, params)
    return CurveFit(**fields, params=params, _model=None)


def _report_failure(status: Array, curve: FlatCurve, start: Data, X: PyTree, weights: Data) -> None:
    """Raise an error if the curve was not finite at its start, and warn of any other failure."""
    if int(status) == Status.INVALID_INPUT:
        values = curve(jnp.asarray(start), jax.tree.map(jnp.asarray, X))
        is_bad = ~jnp.isfinite(values) & (weights > 0)
        if is_bad.any():
            row = int(is_bad.argmax())
            raise ValueError(
                f"model(params, X) is {float(values[row])} in row {row} at the start. Start from "
                "other params, or if that row of X is missing a value, drop it or give it weight 0."
            )
    if int(status) == Status.RANK_DEFICIENT:
        warn(f"fit_curve: {CURVE_ADVICE[Status.RANK_DEFICIENT]}", ConvergenceWarning)
    warn_on_failure(status, "fit_curve", CURVE_ADVICE)
