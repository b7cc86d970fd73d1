"""`fit_path`: lasso fits for a falling sequence of penalties, each started from the one before.

The path begins with the null fit, in which every penalised coefficient is zero. Its gradient gives
the largest penalty that is of any use, and one `lax.scan` then walks down from there.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_scalar, as_size, as_vector
from jaxfit._data.checks import POSITIVE_FINITE, require
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import on_host
from jaxfit._linear.arguments import Lasso, Options, Settings, SolverStopping, read_settings
from jaxfit._linear.data import LinearData, centred_data, placed
from jaxfit._linear.derivatives import with_derivatives
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.faults import CheckedFit, check_fit
from jaxfit._linear.fit import RowArguments, run_fitter
from jaxfit._linear.inference import root_sum_square
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import ScaleRole, as_objective
from jaxfit._linear.results import fit_statistics, linear_model
from jaxfit._linear.solver import Solution, find_solution, solve, untied_scale, verify_kink
from jaxfit._linear.standardise import as_constraints, prepare
from jaxfit._linear.summary import LINEAR_ADVICE
from jaxfit._parallel.devices import array_module
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit.losses import Huber, Loss
from jaxfit.losses._functions import PROBABILITY
from jaxfit.losses._user import as_loss

_MOST_VARIANCE_INFLATION = 1e3
"""Beyond this variance inflation factor a Gram matrix has too few digits to replace the rows."""


class _PenaltyGrid(NamedTuple):
    """The `(m,)` L1 penalties of a path."""

    values: Data
    are_relative: bool
    """Whether `values` are shares of the largest useful penalty, which only the fit can find."""


@in_standard_modes
def fit_path(
    X: ArrayLike,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    n_penalties: int = 100,
    min_ratio: ArrayLike | None = None,
    l1: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[object, object] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> LinearFit:
    """`fit_linear` for a falling sequence of lasso penalties, each started from the one before.

    Every array of the result has a leading axis of penalties, which are its `.l1`. The first is
    the least that makes every penalised coefficient zero, and the rest fall by equal factors.

    Args:
        X: shape `(n, p)`, dense or sparse, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        n_penalties: how many fits to make.
        min_ratio: the last penalty over the first. None means 1e-3, or 1e-2 if `p >= n`.
        l1: shape `(m,)`, falling penalties of your own in place of the automatic ones.
        loss, sample_weight, frequency, sigma, offset, fit_intercept: as in `fit_linear`.
        l1_weights, l2, bounds, max_steps, tol: likewise.
    """
    arguments = RowArguments(
        X=X, y=y, sample_weight=sample_weight, frequency=frequency, sigma=sigma, offset=offset
    )
    # Any positive `l1` selects the lasso's solver, and the grid then replaces it.
    options = Options(
        loss=loss,
        fit_intercept=fit_intercept,
        l1=1.0,
        l1_weights=l1_weights,
        l2=l2,
        bounds=bounds,
        max_steps=max_steps,
        tol=tol,
    )
    fitter = functools.partial(_fit_path, l1=l1, n_penalties=n_penalties, min_ratio=min_ratio)
    return run_fitter(fitter, arguments, options, None)


def _fit_path(
    dataset: Dataset,
    options: Options,
    mesh: Mesh | None,
    *,
    l1: object,
    n_penalties: object,
    min_ratio: object,
) -> CheckedFit:
    loss, n_columns = as_loss(options.loss, dataset.n_rows), dataset.X.shape[1]
    settings = read_settings(options, loss, n_columns, dataset.column_names)
    data = centred_data(dataset, settings)
    grid = _read_grid(l1, n_penalties, min_ratio, data.rows.sizes, n_columns)
    fits = _fit_grid(placed(data, dataset, settings, mesh), settings, grid)
    return check_fit(fits, data, settings, mesh, "fit_path", LINEAR_ADVICE)


def _read_grid(
    l1: object, n_penalties: object, min_ratio: object, row_counts: Data, n_columns: int
) -> _PenaltyGrid:
    if l1 is not None:
        penalties = as_vector(l1, "l1")
        require(penalties, "l1", POSITIVE_FINITE)
        if not len(penalties) or not (is_traced(penalties) or (np.diff(penalties) <= 0).all()):
            raise ValueError("l1 must hold one or more penalties, from the largest to the least.")
        return _PenaltyGrid(values=penalties.astype(float_dtype()), are_relative=False)
    powers = np.linspace(0, 1, as_size(n_penalties, "n_penalties", 1, 10_000), dtype=float_dtype())
    if min_ratio is None:
        # 1e-2 with no more rows than columns, and otherwise 1e-3. The counts may be traced.
        min_ratio = 1e-3 + 9e-3 * (row_counts.sum() <= n_columns)
    ratios = as_scalar(min_ratio, "min_ratio", PROBABILITY) ** powers
    return _PenaltyGrid(values=ratios, are_relative=True)


def _fit_grid(data: LinearData, settings: Settings, grid: _PenaltyGrid) -> LinearFit:
    """The pure core: a batch of one fit for each penalty of the grid."""
    loss, lasso = settings.loss, cast(Lasso, settings.penalty.lasso)
    design, scaling = prepare(data, settings)
    is_differentiable = is_traced((design, grid)) or loss.holds_tracers
    if loss.is_least_squares and not is_differentiable:
        design = _compressed(design) or design
    null_design = _with_huge_penalty(design, lasso)
    problem = null_design, scaling, loss
    if is_differentiable:
        problem = lax.stop_gradient(problem)
    null_fit = find_solution(*problem, settings.stopping)
    return _walk_path(null_design, scaling, settings, grid, null_fit, is_differentiable)


def _with_huge_penalty(design: Design, lasso: Lasso) -> Design:
    """The design under an L1 penalty that holds every penalised coefficient at zero."""
    assert design.constraints is not None
    dtype = design.ridge.dtype
    xp = array_module(lasso.l1_weights)
    is_penalised = xp.concatenate([xp.zeros(1, bool), lasso.l1_weights > 0])
    l1 = is_penalised.astype(dtype) * (np.finfo(dtype).max / 1e4)
    return design._replace(constraints=design.constraints._replace(l1=l1))


@program("is_differentiable")
def _walk_path(
    null_design: Design,
    scaling: Standardisation,
    settings: Settings,
    grid: _PenaltyGrid,
    null_fit: Solution,
    is_differentiable: bool,
) -> LinearFit:
    loss, lasso, flags = settings.loss, cast(Lasso, settings.penalty.lasso), settings.flags
    fresh_scale = lax.stop_gradient(untied_scale(null_design, scaling, loss))
    largest = _largest_useful_l1(
        null_design, scaling, loss, lasso, null_fit, fresh_scale, is_differentiable
    )
    is_valid = scaling.is_valid & POSITIVE_FINITE.holds(grid.values).all()
    scaling = scaling._replace(is_valid=is_valid)

    def fit_next(last: Solution, l1: Array) -> tuple[Solution, LinearFit]:
        next_lasso = lasso._replace(l1=l1)
        constraints = as_constraints(jnp, next_lasso, scaling, flags.fit_intercept)
        design = null_design._replace(constraints=constraints)
        # If the unpenalised columns have no minimum, no fit of the path has one.
        is_null = (l1 >= largest) | (null_fit.status == Status.UNBOUNDED)
        max_steps = jnp.where(is_null | ~is_valid, 0, settings.stopping.max_steps)
        stopping = settings.stopping._replace(max_steps=max_steps)
        solution = _solve_from(last, fresh_scale, *lax.stop_gradient((design, loss, stopping)))
        solution = jax.tree.map(functools.partial(jnp.where, is_null), null_fit, solution)
        solution = lax.stop_gradient(solution)
        statistics = fit_statistics(design, scaling, loss, solution, None, flags, is_differentiable)
        penalty = settings.penalty._replace(lasso=next_lasso)
        return solution, linear_model(scaling, penalty, statistics, flags)

    penalties = jnp.asarray(grid.values) * jnp.where(grid.are_relative, largest, 1)
    return lax.scan(fit_next, null_fit, penalties)[1]


def _solve_from(
    last: Solution, fresh_scale: Array, design: Design, loss: Loss, stopping: SolverStopping
) -> Solution:
    """Solve from the `last` fit of the path. If its scale was 0, start that at `fresh_scale`."""
    objective = as_objective(loss, design)
    scale = last.residual_scale / 10 if objective.scale_role is ScaleRole.SMOOTHING else last.scale
    scale = jnp.where(last.residual_scale > 0, scale, fresh_scale)
    solution = solve(design, objective, last.coef, scale, stopping, warm_hessian=last.hessian)
    return verify_kink(design, loss, objective, solution)


def _largest_useful_l1(
    design: Design,
    scaling: Standardisation,
    loss: Loss,
    lasso: Lasso,
    null_fit: Solution,
    fresh_scale: Array,
    is_differentiable: bool,
) -> Array:
    """The least `l1` at which the null fit is the minimum: its largest weighted gradient."""
    objective, constraints = as_objective(loss, design), design.constraints
    assert constraints is not None
    if is_differentiable:
        null_fit = with_derivatives(design, objective, null_fit)
    coef, scale = null_fit.coef, null_fit.scale
    if objective.scale_role is ScaleRole.THRESHOLD:
        scale = jnp.where(null_fit.residual_scale > 0, scale, fresh_scale)
    descent = design.negative_gradient(objective.at(coef, design.fitted(coef), scale).psi, coef)
    is_within_bounds = jnp.where(descent > 0, coef < constraints.upper, coef > constraints.lower)
    would_grow = (is_within_bounds & (descent * coef >= 0))[1:] & (lasso.l1_weights > 0)
    gradients = jnp.abs(descent[1:]) * scaling.units / jnp.where(would_grow, lasso.l1_weights, 1)
    largest = jnp.where(would_grow, gradients, 0).max() / scaling.weight_factor
    return jnp.where(largest > 0, largest, 1)


def _compressed(design: Design) -> Design | None:
    """The same least-squares problem in `k + 1` rows, or None if that would cost digits.

    The new rows are a square root of the Gram matrix of the columns and the targets, like the R of
    a QR decomposition. Every fit of the path then costs the same, however many rows there were.
    """
    k, n = design.columns.shape
    if n < 4 * k or design.is_matrix_free:
        return None
    gram, moments = (np.asarray(part, np.float64) for part in _normal_equations(design))
    is_used = np.diag(gram) > 0
    gram = gram[np.ix_(is_used, is_used)]
    unit = np.diag(gram) ** -0.5
    values, vectors = np.linalg.eigh(unit[:, None] * gram * unit)
    is_definite = is_used.any() and values.min() > 0
    if not is_definite or (vectors**2 @ (1 / values)).max() > _MOST_VARIANCE_INFLATION:
        return None
    root, inverse_root = (vectors * values**0.5) / unit[:, None], (vectors / values**0.5).T * unit

    # Sums of the residuals of a rough fit keep the digits that sums of the targets would lose.
    rough_coef = np.zeros(k, design.ridge.dtype)
    rough_coef[is_used] = inverse_root.T @ (inverse_root @ moments[is_used])
    moments, residual_norm = (
        np.asarray(part, np.float64) for part in _residual_sums(design, rough_coef)
    )
    explained = inverse_root @ moments[is_used]
    # The first `k` lines of this matrix are the new columns, and the last is the new targets.
    lines = np.zeros((k + 1, k + 1))
    lines[:k, : is_used.sum()][is_used] = root
    lines[k, : is_used.sum()] = root.T @ rough_coef[is_used] + explained
    lines[k, k] = np.sqrt(np.maximum(residual_norm**2 - explained @ explained, 0))

    # The new rows share the old totals of weight and count equally.
    weight = float(on_host(design.weights).sum(dtype=float)) / (k + 1)
    count = float(on_host(design.counts).sum(dtype=float)) / (k + 1)
    rows = cast(Array, (lines / weight**0.5).astype(float_dtype()))
    weights, counts = (cast(Array, np.full(k + 1, each, float_dtype())) for each in (weight, count))
    return design._replace(
        columns=rows[:k],
        targets=rows[k],
        original_targets=rows[k],
        ones=rows[0],
        weights=weights,
        scale_weights=weights,
        counts=counts,
    )


@program()
def _normal_equations(design: Design) -> tuple[Array, Array]:
    """The matrix and the right-hand side of weighted least squares."""
    return design.gram(design.weights), design.combine_weighted_rows(design.targets)


@program()
def _residual_sums(design: Design, coef: Data) -> tuple[Array, Array]:
    """The weighted products of the residuals with the columns, and the residuals' norm."""
    residuals = design.targets - design.fitted(jnp.asarray(coef))
    return design.combine_weighted_rows(residuals), root_sum_square(residuals, design.weights)
