"""`fit_mm`: Yohai's (1987) MM-estimate, which resists bad rows of `X` as well as of `y`.

It has three stages. A search among exact fits to random subsets of the rows finds a start, as in
Salibian-Barrera and Yohai's Fast-S (2006). The solver refines that to the S-estimate, which is the
fit with the smallest robust scale. An M-estimate at that fixed scale then regains efficiency.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_key
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import float_dtype
from jaxfit._data.rows import padded_size
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import InverseGramFactor, dot, select_median
from jaxfit._kernels.rows import all_rows, from_each, holds_all_rows, is_split, n_devices, sum_rows
from jaxfit._linear.arguments import (
    FitFlags,
    LinearPenalty,
    Options,
    Settings,
    SolverStopping,
    read_settings,
)
from jaxfit._linear.clusters import ClusterHessians, by_cluster
from jaxfit._linear.data import (
    DATA_SPECS,
    LinearData,
    ScaledTable,
    centred_data,
    placed_unscaled,
    require_dense,
    scale_on_device,
)
from jaxfit._linear.derivatives import with_derivatives
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.faults import CheckedFit, check_fit
from jaxfit._linear.fit import RowArguments, run_fitter
from jaxfit._linear.inference import Covariance, Method, hc3_scores
from jaxfit._linear.labels import Clusters
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import Objective, ScaleRole, as_objective, in_scales
from jaxfit._linear.results import (
    Determined,
    FitStatistics,
    is_scale_collapsed,
    linear_model,
    reported_scale,
    robust_r_squared,
)
from jaxfit._linear.solver import Solution, solve
from jaxfit._linear.standardise import prepare
from jaxfit._linear.summary import LINEAR_ADVICE
from jaxfit._numerics import Probe, find_minimum
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.hosts import require_agreement
from jaxfit._parallel.mesh import WHOLE, over_rows, released
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import is_converged
from jaxfit.losses import Huber, Tukey

_S_THRESHOLD = 1.54764
"""With this bisquare, a mean loss of 1/2 gives the standard deviation of normal noise."""
_M_THRESHOLD = 4.685061
"""This bisquare is 95% efficient on normal noise."""
_MOST_COLUMNS = 256
_N_FINALISTS = 10
_BATCH_CELLS = 2**20
_ADVICE = dict.fromkeys(
    LINEAR_ADVICE, "The fit did not settle on a minimum. Try another key, or enable jax_enable_x64."
)


@in_standard_modes
def fit_mm(
    X: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    key: Array | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """MM regression, which resists bad values of `X` as well as of `y`, in up to half the rows.

    A search among random subsets of the rows finds the fit with the smallest robust scale. A
    bisquare fit at that scale then regains 95% efficiency. The constants are those of R's `lmrob`.

    Works under `jit`, `vmap` and `grad`, and raises and warns, as `fit_linear` does.

    Args:
        X: shape `(n, p)` with `p` up to 256, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        sample_weight: shape `(n,)`, relative weights of the rows. Zero removes a row.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        sigma, offset, fit_intercept, clusters, mesh: as in `fit_linear`.
        covariance: `"classical"` is that of `lmrob`, and `"robust"` corrects it for leverage.
        key: a JAX random key for the subsets. None gives the same ones in every run.
    """
    arguments = RowArguments(
        X=X,
        y=y,
        sample_weight=sample_weight,
        frequency=frequency,
        sigma=sigma,
        offset=offset,
        clusters=clusters,
    )
    options = Options(
        loss=None, fit_intercept=fit_intercept, covariance=covariance, max_steps=5000, key=key
    )
    return run_fitter(_fit_mm, arguments, options, mesh)


def _fit_mm(dataset: Dataset, options: Options, mesh: Mesh | None) -> CheckedFit:
    require_dense(dataset, "MM regression", "use Huber's or Tukey's loss", _MOST_COLUMNS)
    key = as_key(options.key)
    # Any loss of the residual reads the rows in the same way.
    settings = read_settings(options, Huber(), dataset.X.shape[1], dataset.column_names)
    data = centred_data(dataset, settings)
    require_agreement(mesh, dataset.X, key=key, **settings.by_argument())
    n_rows = dataset.padded_size(settings.loss, is_hidden(data)) if mesh is None else dataset.n_rows
    ready = placed_unscaled(data, dataset, settings.flags.fit_intercept, n_rows, mesh)
    if mesh is None:
        fit = _mm_estimate(ready, key, settings.stopping, settings.flags)
    else:
        fit = released(_mm_on_mesh(ready, key, settings.stopping, settings.flags, mesh))
    return check_fit(fit, data, settings, mesh, "fit_mm", _ADVICE)


def _mm_estimate(
    data: LinearData, key: Array, stopping: SolverStopping, flags: FitFlags
) -> LinearFit:
    """The pure core. Bad values give a status and NaN predictions."""
    table, distances = _scale_robustly(cast(Array, data.X), data.rows.weights, flags.fit_intercept)
    penalty = LinearPenalty(l2=np.zeros((), float_dtype()))
    settings = Settings(loss=Tukey(), penalty=penalty, stopping=stopping, flags=flags)
    design, scaling = prepare(data._replace(X=table), settings)
    is_differentiable = is_traced(design)
    problem = lax.stop_gradient((design, scaling)) if is_differentiable else (design, scaling)
    s_fit, m_fit = _solve_both(*problem, distances, key, stopping)
    statistics = _statistics(design, scaling, s_fit, m_fit, data.clusters, flags, is_differentiable)
    return linear_model(scaling, penalty, statistics, flags)


@program("flags", "mesh")
def _mm_on_mesh(
    data: LinearData, key: Array, stopping: SolverStopping, flags: FitFlags, mesh: Mesh
) -> LinearFit:
    """`_mm_estimate`, with each device of `mesh` working on its own rows."""
    core = functools.partial(_mm_estimate, flags=flags)
    return over_rows(core, mesh, (DATA_SPECS, WHOLE, WHOLE), WHOLE)(data, key, stopping)


@program("fit_intercept")
def _scale_robustly(X: Array, weights: Array, fit_intercept: bool) -> tuple[ScaledTable, Array]:
    """The table centred on its medians, and the root mean square of each row's robust z-scores.

    A value so far out that rounding alone makes its row an outlier is clipped, since the squares
    of the other values would vanish beside it.
    """
    weights = lax.stop_gradient(weights)

    def centre_and_spread(column: Array) -> tuple[Array, Array]:
        centre = select_median(column, weights) if fit_intercept else jnp.zeros_like(column[0])
        untied_weights = weights * (column != centre)
        spread = select_median(jnp.abs(column - centre), untied_weights)
        return centre, jnp.where(all_rows(untied_weights == 0), 1, spread)

    finite = jnp.where(jnp.isfinite(X), lax.stop_gradient(X), 0)
    centres, spreads = (values[None] for values in lax.map(centre_and_spread, finite.T))
    furthest = jnp.finfo(X.dtype).eps ** -2
    z_scores = (finite - centres) / spreads
    is_too_far = jnp.abs(z_scores) > furthest
    z_scores = jnp.clip(z_scores, -furthest, furthest)
    distances = jnp.sqrt(jnp.square(z_scores).mean(axis=1))
    X = jnp.where(is_too_far, centres + z_scores * spreads, X)
    return scale_on_device(X, weights, fit_intercept, centres[0]), distances


@program()
def _solve_both(
    design: Design, scaling: Standardisation, distances: Array, key: Array, stopping: SolverStopping
) -> tuple[Solution, Solution]:
    """The S-estimate, and the M-estimate that starts from it."""
    stopping = stopping._replace(max_steps=jnp.where(scaling.is_valid, stopping.max_steps, 0))
    # High-leverage rows count less in the Gram matrix, where one would hide all the others' rank.
    distances = jnp.where(scaling.is_valid & (design.weights > 0), jnp.maximum(distances, 1), 1)
    s_design = design.for_scale()
    gram_weights = s_design.weights / jnp.square(distances)
    basis = design.factorise(gram_weights)
    coef = dot(basis.projector, _best_start(s_design, basis, distances, key))
    objective = _s_objective(s_design, basis.rank)
    scale = objective.residual_scale(design.targets - design.fitted(coef))
    scale = jnp.where(scale > 0, scale, jnp.finfo(scale.dtype).eps * scaling.y_scale)
    s_fit = solve(s_design, objective, coef, scale, stopping, gram_weights)
    objective = _m_objective(design, s_fit.scale)
    gram_weights = design.weights / jnp.square(distances)
    m_fit = solve(design, objective, s_fit.coef, s_fit.scale, stopping, gram_weights)
    status = jnp.where(is_converged(s_fit.status), m_fit.status, s_fit.status)
    return s_fit, m_fit._replace(status=status, n_steps=s_fit.n_steps + m_fit.n_steps)


def _s_objective(design: Design, rank: Array) -> Objective:
    """The bisquare, with the M-scale in place of the median of the residuals."""
    m_scale = functools.partial(_m_scale, weights=design.weights, dof=design.residual_dof(rank))
    objective = as_objective(Tukey(k=_S_THRESHOLD), design)
    return objective._replace(residual_scale=m_scale, scale_role=ScaleRole.CRITERION)


def _m_objective(design: Design, scale: Array) -> Objective:
    """The efficient bisquare at a fixed `scale`."""
    objective = as_objective(Tukey(k=_M_THRESHOLD), design)
    return objective._replace(
        psi=lambda fitted, shift, _: objective.psi(fitted, shift, scale),
        hessian=lambda fitted, shift, _: objective.hessian(fitted, shift, scale),
        residual_scale=lambda _: scale,
        scale_role=ScaleRole.UNIT,
    )


def _bisquare_base(standardised: Array) -> Array:
    """`1 - (r / threshold)**2`, or 0 beyond the threshold. Its square is the weight in IRLS."""
    return 1 - jnp.square(jnp.clip(standardised / _S_THRESHOLD, -1, 1))


def _s_loss(standardised: Array) -> Array:
    """The S-estimate's bisquare, which rises from 0 to 1."""
    return 1 - _bisquare_base(standardised) ** 3


def _m_scale(residuals: Array, weights: Array, dof: Array) -> Array:
    """The scale `s` with `sum(_s_loss(residuals / s)) == dof / 2`, or 0 if most rows are exact."""
    inexact_weights = jnp.where(residuals != 0, lax.stop_gradient(weights), 0)
    goal = jnp.maximum(dof, 1) / 2
    exists = sum_rows(inexact_weights) > goal
    logs = jnp.log(jnp.abs(jnp.where(inexact_weights > 0, lax.stop_gradient(residuals), 1)))
    total_weight = jnp.where(exists, sum_rows(inexact_weights), jnp.inf)
    guess = jnp.exp(sum_rows(inexact_weights * logs) / total_weight)

    def shortfall(log_ratio: Array) -> Array:
        standardised = in_scales(residuals, guess * jnp.exp(jnp.clip(log_ratio, -80, 80)))
        return jnp.where(exists, goal - sum_rows(weights * _s_loss(standardised)), log_ratio)

    def find_root(function: Callable[[Array], Array], zero: Array) -> Array:
        def probe(at: Array) -> Probe:
            value, derivative = jax.jvp(function, (at,), (zero + 1,))
            return Probe(slope=value, curvature=derivative)

        return find_minimum(probe, probe(zero), jnp.finfo(zero.dtype).eps ** 0.5 * goal, zero + 1)

    log_ratio = lax.custom_root(
        shortfall, jnp.zeros_like(guess), find_root, lambda linear, y: y / linear(jnp.ones_like(y))
    )
    return jnp.where(exists, guess * jnp.exp(log_ratio), 0)


def _best_start(design: Design, basis: InverseGramFactor, distances: Array, key: Array) -> Array:
    """The `(k,)` coefficients with the smallest M-scale that the search among subsets finds.

    `distances` are the rows' `(n,)` distances from the middle of the table.
    """
    pool_key, subset_key = jax.random.split(key)
    pool, distances = _draw_pool(design, basis, distances, pool_key)
    dof = design.residual_dof(basis.rank)
    with holds_all_rows(True):
        return dot(basis.root, _search_pool(pool, distances, dof, basis.kept, subset_key))


def _draw_pool(
    design: Design, basis: InverseGramFactor, distances: Array, key: Array
) -> tuple[Design, Array]:
    """The rows to search among, in the coordinates of `basis`, and their distances.

    They are all the rows, or a weighted sample of a long table. On a mesh each device draws from
    its own rows, and every device gets the whole pool.
    """
    k, n = design.columns.shape
    columns, weights = dot(basis.root.T, design.dense_columns), design.weights
    table, targets, size = columns.T, design.targets, -(-max(2000, 50 * k) // n_devices())
    # Padding must not turn a table that is searched whole into one that is sampled.
    if n > (size if is_split() else padded_size(size)):
        # Sampling by leverage as well as by weight keeps the few rows of a rare level.
        leverage = weights * jnp.square(columns / distances[None]).sum(axis=0)
        chance = weights / sum_rows(weights) + leverage / jnp.maximum(basis.rank, 1)
        drawn = jax.random.choice(key, n, (size,), p=chance)
        shares = jnp.where(chance[drawn] > 0, weights[drawn] / chance[drawn], 0)
        table, targets, distances = table[drawn], targets[drawn], distances[drawn]
        weights = shares * (weights.sum() / jnp.where(shares.any(), shares.sum(), 1))
    table, targets, distances, weights = (
        lax.collapse(from_each(part), 0, 2) for part in (table, targets, distances, weights)
    )
    pool = Design(
        columns=table.T,
        targets=targets,
        original_targets=targets,
        weights=weights,
        scale_weights=weights,
        counts=weights,
        ridge=design.ridge,
    )
    return pool, distances


def _search_pool(pool: Design, distances: Array, dof: Array, is_kept: Array, key: Array) -> Array:
    """Improve the exact fit of every subset a little, and the best few of them a lot."""
    # High-leverage rows are the likeliest to be bad, so half of the subsets avoid them if they can.
    order = jnp.argsort(distances)
    weight_within = jnp.zeros_like(distances).at[order].set(pool.weights[order].cumsum())
    handicap = jnp.where(weight_within > pool.weights.sum() / 2, 100, 0)

    def candidate(index: Array) -> tuple[Array, Array]:
        order_key, direction_key = jax.random.split(jax.random.fold_in(key, index))
        # Gumbel noise on the log weights orders the rows as a weighted draw without replacement.
        noise = jax.random.gumbel(order_key, pool.weights.shape, pool.weights.dtype)
        priority = jnp.log(pool.weights) + noise - index % 2 * handicap
        return _improve(pool, dof, _exact_fit(pool, is_kept, priority, direction_key), 2)

    batch_size = max(1, min(_BATCH_CELLS // pool.dense_columns.size, 500))
    indices = jnp.arange(-(-_n_subsets(len(is_kept)) // batch_size) * batch_size)
    coefs, scales = lax.map(candidate, indices, batch_size=batch_size)
    finalists = jnp.vstack([coefs[lax.top_k(-scales, _N_FINALISTS)[1]], _least_absolute(pool)])
    coefs, scales = jax.vmap(lambda coef: _improve(pool, dof, coef, 50))(finalists)
    # If a subset's fit has a scale of 0, the L1 fit, which is exact in fewer rows, must not win
    # by rounding.
    target_size = select_median(jnp.abs(pool.targets), pool.weights * (pool.targets != 0))
    rounding = jnp.finfo(target_size.dtype).eps ** 0.5 * jnp.where(target_size > 0, target_size, 0)
    return coefs[scales.at[-1].add(rounding).argmin()]


def _n_subsets(k: int) -> int:
    """Enough subsets of `k` rows that one is clean, 999 times in 1,000, if 30% of rows are bad."""
    # Past 30 coefficients no affordable number would do, and the search relies on central rows.
    return 500 if k > 30 else min(max(math.ceil(7 / 0.7**k), 500), 5000)


def _exact_fit(design: Design, is_kept: Array, priority: Array, key: Array) -> Array:
    """Interpolate rows in order of `priority`, passing over any that depend on earlier ones.

    So no subset is singular, however rare a column's non-zero values are. `is_kept` flags the
    `(k,)` coordinates that the data determines.
    """
    k, dtype, columns = len(is_kept), priority.dtype, design.dense_columns
    negligible = jnp.finfo(dtype).eps ** 0.5 * jnp.linalg.norm(columns, axis=0)

    def add_row(carry: tuple[Array, Array], random: Array) -> tuple[tuple[Array, Array], None]:
        # `free` projects onto the directions that leave the rows so far exact. A row is
        # independent of those if a random free direction changes its fitted value.
        coef, free = carry
        is_independent = jnp.abs(design.fitted(dot(free, random))) > negligible
        eligible = jnp.where(is_independent, priority, -jnp.inf)
        best = eligible.argmax()
        row = columns[:, best]
        direction = dot(free, dot(free, row))
        length = jnp.where(eligible[best] > -jnp.inf, jnp.linalg.norm(direction), jnp.inf)
        direction = direction / length
        coef = coef + direction * ((design.targets[best] - dot(coef, row)) / length)
        return (coef, free - jnp.outer(direction, direction)), None

    start = jnp.zeros(k, dtype), jnp.diag(is_kept.astype(dtype))
    (coef, _), _ = lax.scan(add_row, start, jax.random.normal(key, (k, k), dtype))
    return coef


def _improve(design: Design, dof: Array, coef: Array, n_steps: int) -> tuple[Array, Array]:
    """`coef` and its M-scale after steps of IRLS, which never raise that scale."""

    def step(coef: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        residuals = design.targets - design.fitted(coef)
        scale = _m_scale(residuals, design.weights, dof)
        weights = design.weights * jnp.square(_bisquare_base(residuals / scale))
        scale = jnp.where(jnp.isfinite(residuals).all() & (scale >= 0), scale, jnp.inf)
        return _weighted_least_squares(design, coef, residuals, weights), (coef, scale)

    _, (coefs, scales) = lax.scan(step, coef, length=n_steps + 1)
    return coefs[-1], scales[-1]


def _least_absolute(design: Design) -> Array:
    """Nearly the L1 fit. It is a candidate because among many indicators no subset is clean."""

    def step(_: Array, coef: Array) -> Array:
        residuals = design.targets - design.fitted(coef)
        least = select_median(jnp.abs(residuals), design.weights) / 10
        weights = design.weights * least / jnp.maximum(jnp.abs(residuals), least)
        return _weighted_least_squares(design, coef, residuals, weights)

    return lax.fori_loop(0, 30, step, jnp.zeros(design.columns.shape[0], design.targets.dtype))


def _weighted_least_squares(design: Design, coef: Array, residuals: Array, weights: Array) -> Array:
    """The least-squares fit with these `(n,)` weights, given the residuals of `coef`."""
    matrix = design.gram(weights)
    # The rows that keep some weight may not determine every direction.
    jitter = 16 * jnp.finfo(coef.dtype).eps * jnp.trace(matrix)
    factor = lax.linalg.cholesky(matrix + jitter * jnp.eye(len(coef), dtype=coef.dtype))
    new_coef = coef + cho_solve((factor, True), dot(design.dense_columns, weights * residuals))
    return jnp.where(jnp.isfinite(new_coef).all(), new_coef, coef)


@program("flags", "is_differentiable")
def _statistics(
    design: Design,
    scaling: Standardisation,
    s_fit: Solution,
    m_fit: Solution,
    clusters: Clusters | None,
    flags: FitFlags,
    is_differentiable: bool,
) -> FitStatistics:
    """The statistics of the M-estimate, with the scale of the S-estimate."""
    if is_differentiable:
        s_design = design.for_scale()
        s_fit = with_derivatives(s_design, _s_objective(s_design, s_fit.factors.gram.rank), s_fit)
        m_fit = with_derivatives(design, _m_objective(design, s_fit.scale), m_fit)
    m_fit = m_fit._replace(scale=s_fit.scale, residual_scale=s_fit.residual_scale)
    at = _m_objective(design, m_fit.scale).at(m_fit.coef, design.fitted(m_fit.coef), m_fit.scale)
    return FitStatistics(
        solution=m_fit.without_matrices(),
        determined=Determined.of(m_fit.factors),
        rank=m_fit.factors.gram.rank,
        covariance=_covariance(design, s_fit, m_fit, clusters, scaling, flags.is_classical),
        has_collapsed=is_scale_collapsed(design, at, m_fit),
        r_squared=robust_r_squared(design, at, m_fit.residual_scale, flags.fit_intercept),
        deviance=jnp.full_like(m_fit.scale, jnp.nan),
        loss=Tukey(k=_M_THRESHOLD).with_scale(reported_scale(scaling, m_fit)),
    )


def _covariance(
    design: Design,
    s_fit: Solution,
    m_fit: Solution,
    clusters: Clusters | None,
    scaling: Standardisation,
    is_classical: bool,
) -> Covariance:
    """Croux, Dhaene and Hoorelbeke's (2003) first covariance: a sandwich with an estimated scale.

    A row acts on the coefficients through its psi, and also through its S-loss, which moves the
    scale. This is the default of `lmrob` if `is_classical`, and otherwise corrected for leverage.
    """
    scale, basis = m_fit.scale, m_fit.factors.hessian
    fitted, objective = design.fitted(m_fit.coef), _m_objective(design, scale)
    no_shift = jnp.zeros_like(fitted)
    psi = objective.psi(fitted, no_shift, scale)
    hessians = objective.hessian(fitted, no_shift, scale)

    def standardised(coef: Array) -> Array:
        return in_scales(design.targets - design.fitted(coef), scale)

    # `scale_effect` is the change in the `(k,)` gradient for each unit of total S-loss.
    s_design, s_residuals = design.for_scale(), standardised(s_fit.coef)
    s_losses, s_slopes = jax.jvp(_s_loss, (s_residuals,), (s_residuals,))
    total_slope = sum_rows(s_design.weights * s_slopes)
    scale_effect = design.combine_weighted_rows(hessians * standardised(m_fit.coef))
    is_estimated = (total_slope > 0) & (s_fit.residual_scale > 0)
    scale_effect = scale_effect / jnp.where(is_estimated, total_slope, jnp.inf)
    bread, error_dofs, n_clusters = design.inverse_gram(hessians, basis), None, None
    if clusters is not None:
        method = Method.CR1 if is_classical else Method.CR2
        gradients = design.dense_columns * (design.weights * psi / scale)[None]
        excess_losses = s_design.weights * (s_losses - s_design.mean(s_losses))
        terms = (gradients - jnp.outer(scale_effect, excess_losses)).T
        meat, n_clusters, error_dofs = by_cluster(
            clusters,
            [way.sums(terms) for way in clusters],
            ClusterHessians.of_rows(design, hessians, basis),
            scaling.gradients_of(basis.root),
            basis.rank,
            is_cr2=not is_classical,
        )
        dof = n_clusters.min() - 1
    else:
        method, dof = Method.MM, scaling.n_rows - m_fit.factors.gram.rank
        scale_effect = dot(scale_effect, basis.root)
        relative = relative_weights(design.weights, design.counts)
        scores = relative * psi / scale
        if not is_classical:
            corrected = hc3_scores(design, psi / scale, hessians, basis, bread, is_noisy=True)
            scores = corrected.values * corrected.unit
        with_losses = dot(s_design.combine_weighted_rows(scores * s_losses), basis.root)
        cross = jnp.outer(scale_effect, with_losses)
        meat = design.gram(design.counts * scores**2, basis.root) - cross - cross.T
        s_relative = relative_weights(s_design.weights, design.counts)
        loss_variance = sum_rows(s_design.weights * s_relative * (s_losses**2 - 0.25))
        meat += loss_variance * jnp.outer(scale_effect, scale_effect)
    middle = dot(bread, dot(meat, bread))
    return Covariance(
        root=scale * basis.root,
        middle=middle,
        dof=dof,
        method=method,
        error_dofs=error_dofs,
        n_clusters=n_clusters,
    )
