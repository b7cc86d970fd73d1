"""Damped Newton's method for the coefficients of a linear model and its scale.

`find_solution` chooses a start, calls `solve`, and checks the result. `solve` is one
`lax.while_loop`, in which each step updates the scale, takes a Newton step and searches along it.
The damping blends in iteratively reweighted least squares (IRLS), which is slower but always
descends. Nothing here is differentiated: see `derivatives.py`.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._data.precision import rounding_level
from jaxfit._data.rows import on_host
from jaxfit._kernels import (
    NORMAL_MAD,
    InverseGramFactor,
    dot,
    select_median,
    sum_coefficients,
    weighted_sum,
)
from jaxfit._kernels.rows import all_rows, n_devices, sum_rows
from jaxfit._linear.arguments import SolverStopping
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.levels import reciprocal, within_levels
from jaxfit._linear.newton import (
    EffectsDamping,
    Hessian,
    NewtonStep,
    absorbing,
    as_hessian,
    blank_hessian,
    effects_solver,
    factor_of,
    line_search,
    newton_step,
)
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
    flat_sides,
    in_scales,
    update_scale,
)
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

RUNNING = int(Status.MAX_STEPS)
"""The status of a fit that has not stopped yet, which it keeps if it runs out of steps."""
_RUN_OFF_LENGTH = 1e-6
_CHEAP_GRAM_PRODUCTS = 2**24
"""Up to this value of `n * k * k`, a new Hessian costs less than the steps that it saves."""


class Factors(NamedTuple):
    """Factors of two inverse matrices, from which the rank and the covariance follow."""

    gram: InverseGramFactor
    """Of the weighted Gram matrix. It shows which directions the data determines."""
    hessian: InverseGramFactor
    """Of the Hessian at the solution."""


class Solution(NamedTuple):
    """Where the solver stopped, in the coefficients of the design."""

    coef: Array
    scale: Array
    """The scale that the loss was given, which is never below rounding level."""
    residual_scale: Array
    """The robust standard deviation of the residuals, or zero if it is below rounding level."""
    status: Array
    n_steps: Array
    gram_factor: InverseGramFactor | None = None
    """The factorised Gram matrix of the first step. None under constraints, and for a curve."""
    hessian: Hessian | None = None
    """The Hessian of the last step. None for a curve."""

    @property
    def factors(self) -> Factors:
        """The factors of a linear fit without constraints."""
        assert self.gram_factor is not None
        hessian = factor_of(self.hessian)
        assert hessian is not None
        return Factors(gram=self.gram_factor, hessian=hessian)

    def without_matrices(self) -> Self:
        return self._replace(gram_factor=None, hessian=None)


class Start(NamedTuple):
    """Coefficients and a scale to start from. A scale of zero or NaN means that they are no use."""

    coef: Array
    scale: Array


def find_solution(
    design: Design, scaling: Standardisation, loss: Loss, stopping: SolverStopping
) -> Solution:
    """Minimise the loss. If there is no minimum, the status says so."""
    huber_fit = None
    if needs_convex_start(loss):
        rough = rough_stopping_rule(design, loss, stopping)
        huber_fit, _ = start_and_minimise(design, scaling, as_loss(Huber(), 0), rough, None, None)
    solution, is_saturated = start_and_minimise(design, scaling, loss, stopping, huber_fit, None)
    if is_saturated is not None and (is_traced(is_saturated) or on_host(is_saturated).any()):
        solution = solution._replace(status=_status_if_unbounded(design, solution, is_saturated))
    return solution


def needs_convex_start(loss: Loss) -> bool:
    """Whether the loss may have several minima, so that its fit should start from Huber's."""
    return loss.has_identity_link and not (loss.is_convex or loss.is_kinked)


@program()
def rough_stopping_rule(design: Design, loss: Loss, stopping: SolverStopping) -> SolverStopping:
    """When to stop the Huber fit that serves as a start.

    It gets no steps if `loss` predicts on another scale than the targets, since it is then no use.
    """
    is_useful = loss.aims_at_targets(design.original_targets, design.weights)
    return SolverStopping(
        max_steps=jnp.where(is_useful, stopping.max_steps // 2, 0),
        tol=jnp.maximum(lax.stop_gradient(stopping.tol), 1e-3),
    )


@program()
def start_and_minimise(
    design: Design,
    scaling: Standardisation,
    loss: Loss,
    stopping: SolverStopping,
    huber_fit: Solution | None,
    start: Start | None,
) -> tuple[Solution, Array | None]:
    """Solve from `huber_fit`, `start` or a constant. Also flag any saturated rows."""
    objective = as_objective(loss, design)
    intercept = scaling.y_median if loss.has_identity_link else _linked_intercept(design, loss)
    coef = design.constant_model(intercept)
    scale = scaling.y_scale if design.constraints is None else untied_scale(design, scaling, loss)
    n_steps = jnp.int32(0)
    if start is not None:
        is_usable = start.scale > 0
        coef, scale = (
            jnp.where(is_usable, start.coef, coef),
            jnp.where(is_usable, start.scale, scale),
        )
    if huber_fit is not None:
        is_useful = loss.aims_at_targets(design.original_targets, design.weights)
        coef = jnp.where(is_useful, huber_fit.coef, 0)
        scale, n_steps = jnp.where(is_useful, huber_fit.scale, 1), huber_fit.n_steps
    steps_left = jnp.where(scaling.is_valid, stopping.max_steps - n_steps, 0)
    solution = solve(design, objective, coef, scale, stopping._replace(max_steps=steps_left))
    solution = verify_kink(design, loss, objective, solution)
    can_saturate = not (loss.is_residual or loss.is_kinked)
    is_saturated = _saturated_rows(design, loss, coef, solution.coef) if can_saturate else None
    return lax.stop_gradient(solution._replace(n_steps=n_steps + solution.n_steps)), is_saturated


def untied_scale(design: Design, scaling: Standardisation, loss: Loss) -> Array:
    """A starting scale for a penalised fit: that of the targets that differ from their median.

    A robust loss's gradient is proportional to its scale. If ties among the targets made the scale
    tiny, any penalty would hold all the coefficients at zero.
    """
    if not loss.has_identity_link:
        return scaling.y_scale
    deviations = jnp.abs(design.targets - design.ones * scaling.y_median)
    weights = design.scale_weights * (deviations > 0)
    varies = design.sum(deviations > 0) > 0
    return jnp.where(varies, select_median(deviations, weights) / NORMAL_MAD, scaling.y_scale)


def _linked_intercept(design: Design, loss: Loss) -> Array:
    """The intercept at which the predictions add up to the targets, or nearly so with an offset."""
    shares = design.weights / sum_rows(design.weights)
    intercept = loss.apply_link(sum_rows(shares * design.original_targets))
    if design.offset is not None:
        mean_offset = sum_rows(shares * design.offset)
        excess = loss.apply_link(sum_rows(shares * loss.inverse_link(design.offset - mean_offset)))
        intercept -= mean_offset + excess
    return jnp.where(jnp.isfinite(intercept) & design.has_intercept, intercept, 0)


def verify_kink(design: Design, loss: Loss, objective: Objective, solution: Solution) -> Solution:
    """Mark the solution as stalled if a user's kinked loss is not straight at its residuals.

    The solver minimised two straight lines in place of the loss, on the word of a few probes.
    """
    if not (loss.is_kinked and loss.is_users):
        return solution
    targets = design.original_targets
    at = objective.at(solution.coef, design.fitted(solution.coef), solution.scale)
    true_psi = -loss.with_scale(1.0).gradient(targets - at.residuals, targets)
    agrees = jnp.abs(true_psi - at.psi) <= rounding_level(targets.dtype) * jnp.abs(at.psi)
    kink_width = solution.scale + jnp.finfo(targets.dtype).eps * jnp.abs(targets)
    is_at_kink = jnp.abs(at.residuals) <= 2 * kink_width
    is_straight = all_rows(agrees | is_at_kink | ~(design.weights > 0))
    return solution._replace(status=jnp.where(is_straight, solution.status, Status.STALLED))


def _saturated_rows(design: Design, loss: Loss, start: Array, coef: Array) -> Array:
    """`(n,)` flags for rows that lie far out on a side where their loss falls for ever.

    The rows of perfectly separated classes do so under logistic loss. None is flagged if an L2
    penalty guarantees a minimum.
    """
    at_start, at_end = (
        jnp.where(design.weights == 0, 0, loss.gradient(raw, design.original_targets))
        for raw in (design.raw(design.fitted(start)), design.raw(design.fitted(coef)))
    )
    sides, is_absent = flat_sides(design, loss), design.weights == 0
    is_saturated = (sides != 0) & (jnp.abs(at_end) < design.mean(jnp.abs(at_start)) / 1e3)
    # A penalty holds every direction but the intercept's, which needs all rows flat on one side.
    is_one_sided = all_rows((sides < 0) | is_absent) | all_rows((sides > 0) | is_absent)
    return is_saturated & (is_one_sided | ~design.ridge.any())


@program()
def _status_if_unbounded(design: Design, solution: Solution, is_saturated: Array) -> Array:
    """The status, or `UNBOUNDED` if some direction is determined only by saturated rows."""
    if design.constraints is not None:
        is_free = (design.constraints.l1 == 0) & ~design.constraints.holds(solution.coef)
        design = design.only(is_free)

    def rank(weights: Array) -> Array:
        if design.is_matrix_free:
            # Without a matrix, only the directions of single columns can be seen.
            return (design.power_sums(weights, 1) + design.ridge > 0).sum()
        if design.levels is None:
            return design.factorise(weights).rank
        columns, *_ = within_levels(design.levels, design.dense_columns, weights, weights > 0)
        return design.of_columns()._replace(columns=columns).factorise(weights).rank

    full_rank = rank(design.weights) if solution.gram_factor is None else solution.gram_factor.rank
    loses_rank = rank(design.weights * ~is_saturated) < full_rank
    return jnp.where(~all_rows(~is_saturated) & loses_rank, Status.UNBOUNDED, solution.status)


class _NewtonProblem(NamedTuple):
    """What stays the same from step to step."""

    design: Design
    objective: Objective
    first_weights: Array | None
    """The rows' weights in the first step's Hessian, or None if it is like any other step."""
    least_scale: Array
    tol: Array


class _NewtonState(NamedTuple):
    solution: Solution
    damping: Array
    scale_search: ScaleSearch
    is_slow: Array
    """Whether the last step gained so little that the Hessian should be computed again."""
    first_abs_psi: Array
    """The weighted sum of `|psi|` at the start."""
    effects_damping: EffectsDamping | None
    kept_weights: Array | None
    """Where `_current_hessian` watches them, the `(n,)` weights of the Hessian in `solution`."""


def solve(
    design: Design,
    objective: Objective,
    coef: Array,
    scale: Array,
    stopping: SolverStopping,
    gram_weights: Array | None = None,
    warm_hessian: Hessian | None = None,
) -> Solution:
    """Minimise `objective` from the `(k,)` coefficients `coef` and a positive `scale`.

    The first step uses the Gram matrix as its Hessian, and so finds which directions the data
    determines. `gram_weights` replace the design's weights in it. A constrained fit can instead
    start from the `warm_hessian` of a similar fit.
    """
    is_warm = warm_hessian is not None
    gram_factor, hessian = None, warm_hessian
    if not is_warm:
        gram_factor, hessian = _first_factors(design, objective, scale, stopping)
    if design.constraints is not None:
        coef = jnp.clip(coef, design.constraints.lower, design.constraints.upper)
    first_weights = design.weights if gram_weights is None else gram_weights
    problem = _NewtonProblem(
        design=design,
        objective=objective,
        first_weights=None if is_warm or objective.joint else first_weights,
        least_scale=jnp.finfo(scale.dtype).eps * scale,
        tol=jnp.asarray(stopping.tol),
    )
    zero, levels = jnp.zeros_like(scale), design.levels
    watches_weights = objective.joint is not None or not (levels is None or objective.is_residual)
    start = _NewtonState(
        solution=starting_solution(coef, scale)._replace(gram_factor=gram_factor, hessian=hessian),
        damping=zero + (1e-3 if is_warm else 1),
        scale_search=ScaleSearch.start(scale),
        is_slow=jnp.bool(not is_warm),
        first_abs_psi=zero,
        effects_damping=None if levels is None else EffectsDamping.start(levels.size, zero.dtype),
        kept_weights=0 * first_weights if watches_weights else None,
    )
    end = lax.while_loop(
        lambda state: is_running(state.solution, stopping), functools.partial(_step, problem), start
    )
    return end.solution


def _first_factors(
    design: Design, objective: Objective, scale: Array, stopping: SolverStopping
) -> tuple[InverseGramFactor | None, Hessian]:
    """The `gram_factor` and the `hessian` with which the loop begins.

    They are blanks for the first step to fill, unless the Hessian is the same everywhere.
    """
    hessian, curvature = blank_hessian(design), jnp.ones_like(scale)
    if objective.is_quadratic:
        curvature = objective.hessian(design.targets, design.targets, scale)[0]
        # A bad problem takes no step, and has rank zero.
        weights = design.weights * curvature * (stopping.max_steps > 0)
        # With these weights, the columns are orthogonal to any effects already.
        hessian = absorbing(design, as_hessian(design.of_columns(), weights))
    if (factor := factor_of(hessian)) is None:
        return None, hessian
    root, weight = factor.root * jnp.sqrt(curvature), factor.weight / curvature
    return factor._replace(root=root, weight=weight), hessian


def starting_solution(coef: Array, scale: Array) -> Solution:
    """A `Solution` that has taken no step yet."""
    status, n_steps = jnp.int32(RUNNING), jnp.int32(0)
    return Solution(coef=coef, scale=scale, residual_scale=scale, status=status, n_steps=n_steps)


def is_running(solution: Solution, stopping: SolverStopping) -> Array:
    """Whether the loop should take another step."""
    return (solution.status == RUNNING) & (solution.n_steps < stopping.max_steps)


def _step(problem: _NewtonProblem, state: _NewtonState) -> _NewtonState:
    design, objective, tol, old = problem.design, problem.objective, problem.tol, state.solution
    at, is_first = objective.at(old.coef, design.fitted(old.coef), old.scale), old.n_steps == 0
    is_irls = should_use_irls(objective, state.scale_search, old.n_steps)
    weights = _hessian_weights(problem, state, objective.curvatures(at, state.damping, is_irls))
    hessian, kept_weights = _current_hessian(problem, state, at, weights)
    gram_factor, factor = old.gram_factor, factor_of(hessian)
    if gram_factor is not None and not objective.is_quadratic:
        gram_factor = jax.tree.map(functools.partial(jnp.where, is_first), factor, gram_factor)

    # Newton's step at the old scale measures the distance to the minimum.
    negative_gradient = design.negative_gradient(at.psi, at.coef)
    abs_psi = design.sum(jnp.abs(at.psi))
    first_abs_psi = jnp.where(is_first, abs_psi, state.first_abs_psi)
    k, effects_damping, solve_for_effects = design.n_of_columns, state.effects_damping, None
    if effects_damping is not None:
        effects_damping = effects_damping.after(negative_gradient[k:])
        shares = effects_damping.shares * ~(is_first & (problem.first_weights is not None))
        solve_for_effects = effects_solver(
            design, objective, at, weights, negative_gradient[k:], shares
        )
    step = newton_step(
        design, hessian, at.coef, negative_gradient, abs_psi, None, solve_for_effects
    )
    is_slow = step.length > state.scale_search.distance / 3
    slack = 0 if design.levels is None else _slack_of_effects(objective, at, weights, is_slow)
    convergence = measure_convergence(
        objective, at, hessian, step, abs_psi, first_abs_psi, is_slow, tol, slack
    )

    # The step that is taken aims at the minimum for the new scale.
    update = update_scale(
        objective, at, convergence, state.scale_search, problem.least_scale, tol, is_irls
    )
    if objective.scale_role is not ScaleRole.UNIT:
        psi_change = change_of_psi(objective, at, update.scale, step.length, is_irls)
        negative_gradient += design.combine_weighted_rows(psi_change)
        step = newton_step(
            design, hessian, at.coef, negative_gradient, abs_psi, step, solve_for_effects
        )
    if gram_factor is not None:
        projected = dot(gram_factor.projector, step.direction[:k])
        step = step._replace(direction=jnp.append(projected, step.direction[k:]))
    longest = jnp.where(is_irls & ~is_first, step.length, jnp.inf)
    coef, length = line_search(design, objective, at._replace(scale=update.scale), step, longest)

    # With little damping the Hessian misses a direction whose rows are all beyond the threshold.
    has_lost_rank = jnp.bool(False)
    if gram_factor is not None and factor is not None:
        has_lost_rank = factor.rank < gram_factor.rank
    is_fully_damped = objective.is_quadratic or state.damping == 1
    is_stuck = _are_equal(coef, at.coef) & (update.scale == at.scale) & is_fully_damped & is_slow
    is_trusted = ~has_lost_rank | is_fully_damped
    status = status_after_step(at, convergence, update, tol, is_trusted, is_stuck, length)
    if design.constraints is not None and step.end is not None:
        # The last step leaves exact zeros and bounds, however short its line search was.
        is_settled = design.constraints.holds(step.end) & (status != RUNNING)
        coef = jnp.where(is_settled, step.end, coef)
    damping = jnp.where(length >= step.length / 2, state.damping / 10, state.damping * 10)
    return _NewtonState(
        solution=Solution(
            coef=coef,
            scale=update.scale,
            residual_scale=update.residual_scale,
            status=status,
            n_steps=old.n_steps + 1,
            gram_factor=gram_factor,
            hessian=hessian,
        ),
        damping=jnp.where(has_lost_rank, 1, jnp.clip(damping, LEAST_DAMPING, 1)),
        scale_search=update.search,
        is_slow=is_slow,
        first_abs_psi=first_abs_psi,
        effects_damping=effects_damping,
        kept_weights=kept_weights,
    )


def _slack_of_effects(objective: Objective, at: Iterate, weights: Array, is_slow: Array) -> Array:
    """The length of step that absorbed effects may be left with. `weights` are the Hessian's.

    Each effect is rounded by itself, so those errors add up as squares. And under a link, several
    together may run off to infinity, ever more slowly. The other coefficients are then off by only
    the square of that step's length.
    """
    squares = weighted_sum(jnp.square(in_scales(at.fitted, at.scale)), weights)
    size = at.scale * jnp.sqrt(squares * reciprocal(weighted_sum(1, weights)))
    may_run_off = is_slow & ~jnp.asarray(objective.aims_at_targets)
    return jnp.finfo(size.dtype).eps * size + jnp.where(may_run_off, _RUN_OFF_LENGTH, 0)


def _are_equal(coef: Array, other: Array) -> Array:
    return sum_coefficients((coef != other).astype(jnp.int32)) == 0


def should_use_irls(objective: Objective, search: ScaleSearch, n_steps: Array) -> Array:
    """Whether to take a plain step of iteratively reweighted least squares.

    With a loss that is not convex the scale and the fit can have several joint solutions, and
    Newton's steps hop between them. IRLS finds the one that other libraries find, so it is used
    until the fit is close.
    """
    if objective.is_convex or objective.scale_role is not ScaleRole.THRESHOLD:
        return jnp.bool(False)
    is_far = jnp.maximum(search.distance, jnp.abs(search.gap)) > search.scale / 300
    # Newton's steps can also circle a solution, so every second hundred of steps is IRLS too.
    return is_far | (n_steps // 100 % 2 == 1)


def _hessian_weights(problem: _NewtonProblem, state: _NewtonState, curvatures: Array) -> Array:
    """The rows' `(n,)` weights in this step's Hessian, given their curvatures."""
    # Under `vmap` a finished fit steps on beside the others. The kernels skip rows of no weight.
    weights = jnp.where(state.solution.status == RUNNING, problem.design.weights * curvatures, 0)
    if problem.first_weights is None or problem.objective.is_quadratic:
        return weights
    return jnp.where(state.solution.n_steps == 0, problem.first_weights, weights)


def _current_hessian(
    problem: _NewtonProblem, state: _NewtonState, at: Iterate, weights: Array
) -> tuple[Hessian, Array | None]:
    """The Hessian for these `(n,)` weights, and the next `kept_weights`.

    A large table keeps the last Hessian while it works.
    """
    design, objective, old = problem.design, problem.objective, state.solution.hessian
    kept_weights, (k, n) = state.kept_weights, design.columns.shape
    assert old is not None
    if objective.is_quadratic:
        return old, None

    def new() -> Hessian:
        if objective.joint is None:
            return as_hessian(design, weights)
        return objective.joint.hessian(at, state.damping, state.solution.n_steps == 0)

    # With a link, the curvature can vanish along one direction without changing its total. Where a
    # new Hessian is costly enough, each row's weight is watched instead.
    can_keep = objective.is_residual or problem.first_weights is None or kept_weights is not None
    is_cheap = design.is_matrix_free or n * n_devices() * k * k <= _CHEAP_GRAM_PRODUCTS
    is_cheap &= design.levels is None and objective.joint is None
    if is_cheap or not can_keep or objective.scale_role is ScaleRole.SMOOTHING:
        return new(), kept_weights
    if kept_weights is None:
        is_stale = state.is_slow | (jnp.abs(weighted_sum(1, weights) - old.weight) > old.weight / 2)
    else:
        # The probabilities of a softmax decide its gradients and its curvature alike.
        watched = weights if objective.joint is None else design.weights * jnp.abs(at.psi)
        is_stale = state.is_slow | ~all_rows(jnp.abs(watched - kept_weights) <= kept_weights / 2)
        kept_weights = jnp.where(is_stale, watched, kept_weights)
    return lax.cond(is_stale, new, lambda: old), kept_weights


def measure_convergence(
    objective: Objective,
    at: Iterate,
    hessian: Hessian,
    step: NewtonStep,
    abs_psi: Array,
    first_abs_psi: Array,
    is_slow: Array,
    tol: Array,
    extra_rounding: Array | float = 0,
) -> Convergence:
    """Compare Newton's step with the tolerance and with rounding.

    The tolerance is `tol * sum(|psi|) / sum(curvatures)`, which for squared loss is `tol` times
    the mean absolute residual. `abs_psi` is that first sum, and `first_abs_psi` was at the start.
    """
    if not objective.is_residual:
        # Where the classes separate, every psi vanishes together with the gradient.
        abs_psi = jnp.maximum(abs_psi, first_abs_psi / 1e3)
    tolerance = tol * abs_psi / jnp.where(hessian.weight > 0, hessian.weight, 1)
    fitted_size = sum_coefficients(hessian.sizes * jnp.abs(at.coef)) + at.scale
    rounding = jnp.finfo(fitted_size.dtype).eps * fitted_size + extra_rounding
    # Rounding is only estimated, so a fit that has stopped gaining gets a wider allowance.
    allowance = jnp.where(is_slow, 4 * rounding, rounding / 2)
    return Convergence(
        distance=step.length,
        tolerance=tolerance,
        rounding=rounding,
        is_resolved=step.significant_length <= tolerance + allowance,
    )


def status_after_step(
    at: Iterate,
    convergence: Convergence,
    update: ScaleUpdate,
    tol: Array,
    is_trusted: Array,
    is_stuck: Array,
    length: Array,
) -> Array:
    """The `Status` after a step of this `length` from `at`, or `RUNNING`.

    The fit converges only if its Hessian `is_trusted`, and stalls if it `is_stuck` short of that.
    """
    is_scale_resolved = update.remaining <= tol * at.scale + 2 * convergence.rounding
    is_at_precision = convergence.is_resolved & is_scale_resolved
    is_done = (convergence.distance <= convergence.tolerance) & (update.remaining <= tol * at.scale)
    status = jnp.where(is_stuck, Status.STALLED, RUNNING)
    status = jnp.where(is_trusted & is_at_precision, Status.PRECISION_LIMIT, status)
    status = jnp.where(is_trusted & is_done, Status.CONVERGED, status)
    is_finite = jnp.isfinite(convergence.distance + length + update.scale)
    return jnp.where(is_finite, status, Status.DIVERGED).astype(jnp.int32)
