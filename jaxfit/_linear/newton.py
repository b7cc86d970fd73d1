"""One Newton step for the coefficients: the Hessian, the direction, and the line search.

The Hessian takes one of three forms. Without constraints it is factorised. With an L1 penalty or
bounds it is a matrix, and an active-set kernel minimises the quadratic exactly. With too many
columns for a matrix, projected conjugate gradients minimise the quadratic approximately.

Absorbed effects are eliminated, which leaves a Hessian of the first or second form for the columns.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxfit._kernels import (
    Constraints,
    InverseGramFactor,
    dot,
    minimise_quadratic,
    step_from_factor,
    sum_coefficients,
    weighted_sum,
)
from jaxfit._kernels.rows import device_mean
from jaxfit._linear.design import Design
from jaxfit._linear.levels import LevelsHessian, reciprocal
from jaxfit._linear.objective import LEAST_DAMPING, Iterate, Objective
from jaxfit._numerics import Probe, conjugate_gradients, find_minimum

_MOST_CG_ITERATIONS = 200
_CG_REDUCTION = 0.05
"""Conjugate gradients stop once the gradient has shrunk by this factor. The quadratic is only an
approximation, so the next Newton step does the rest."""
EFFECTS_TOL = 1e-3
"""The relative error that is allowed in the effects' part of a step, for the same reason."""
_SAFE_STEP = 2
"""The longest first step of an effect under a link, in the units of the raw predictions."""


class DenseHessian(NamedTuple):
    """The Hessian of a constrained fit. `sizes` and `weight` are as in a factorised one."""

    matrix: Array
    """`(k, k)`, with the L2 penalty, and made positive definite."""
    sizes: Array
    """`(k,)`, the weighted root mean square of each column."""
    weight: Array
    """The sum of the rows' weighted curvatures."""


class MatrixFreeHessian(NamedTuple):
    """The Hessian `A.T @ diag(weights) @ A` of a design with too many columns to form it."""

    weights: Array
    """`(n,)`, the rows' weighted curvatures."""
    diagonal: Array
    """`(k,)` and positive: the preconditioner. It is the diagonal with the intercept eliminated."""
    sizes: Array
    """`(k,)`, each column's mean absolute value. Unlike root mean squares, these add up to the size
    of a sparse row."""
    weight: Array
    """The sum of `weights`."""


class AbsorbingHessian(NamedTuple):
    """The Hessian of a design with `L` effects, in coordinates in which it has two blocks.

    In those, a move of the coefficients of the columns comes with `-loadings.T` times it in the
    effects, which is their best response. The block of the effects is cheap, and is not kept.
    """

    of_columns: InverseGramFactor | DenseHessian
    """The Hessian of the columns less their regression on the levels: the Schur complement."""
    loadings: Array
    """`(k, L)`, the effects in that regression."""

    @property
    def weight(self) -> Array:
        return self.of_columns.weight

    @property
    def sizes(self) -> Array:
        return jnp.pad(self.of_columns.sizes, (0, self.loadings.shape[1]))


Hessian = InverseGramFactor | DenseHessian | MatrixFreeHessian | AbsorbingHessian
SolveForEffects = Callable[[Array], Array]
"""From the effects' `(L,)` negative gradient to their Newton step, with the columns held fixed."""


def factor_of(hessian: Hessian | None) -> InverseGramFactor | None:
    """The factorised Hessian of the columns, or None if it has another form."""
    hessian = hessian.of_columns if isinstance(hessian, AbsorbingHessian) else hessian
    return hessian if isinstance(hessian, InverseGramFactor) else None


class NewtonStep(NamedTuple):
    """The step to the minimum of the quadratic approximation.

    A length is the root mean square change of the fitted values, weighted by their curvatures.
    """

    direction: Array
    """`(k,)`, of length 1."""
    length: Array
    significant_length: Array
    """The part of `length` that rounding in the gradient does not explain."""
    end: Array | None
    """The `(k,)` coefficients after a constrained step, with exact zeros and bounds, or None."""


def as_hessian(design: Design, weights: Array) -> Hessian:
    """The Hessian of the whole loss, given the rows' `(n,)` weighted curvatures."""
    if design.levels is not None:
        columns, loadings = design.levels.partial_out(design.dense_columns, weights, EFFECTS_TOL)
        of_columns = as_hessian(design.of_columns()._replace(columns=columns), weights)
        return absorbing(design, of_columns, loadings)
    if design.constraints is None:
        return design.factorise(weights)
    if design.is_matrix_free:
        return matrix_free_hessian(design, weights)
    matrix, weight = design.gram(weights), weighted_sum(1, weights)
    squares, eps = jnp.diag(matrix), jnp.finfo(matrix.dtype).eps
    # The jitter only shortens steps, so the solution does not depend on it.
    jitter = 4 * eps * len(matrix) ** 0.5 * jnp.where(squares > 0, squares, _positive(weight))
    sizes = jnp.sqrt(squares / _positive(weight))
    return DenseHessian(matrix=matrix + jnp.diag(design.ridge + jitter), sizes=sizes, weight=weight)


def absorbing(design: Design, of_columns: Hessian, loadings: Array | None = None) -> Hessian:
    """The Hessian of the whole design from that of its columns. No `loadings` stand for zeros."""
    if design.levels is None:
        return of_columns
    assert isinstance(of_columns, InverseGramFactor | DenseHessian)
    if loadings is None:
        loadings = jnp.zeros((design.n_of_columns, design.levels.size), design.ridge.dtype)
    return AbsorbingHessian(of_columns=of_columns, loadings=loadings)


def matrix_free_hessian(design: Design, weights: Array) -> MatrixFreeHessian:
    """`as_hessian` for a design with too many columns for a matrix."""
    weight = weighted_sum(1, weights)
    total = _positive(weight)
    squares, sums = design.power_sums(weights, 2), design.combine_rows(weights * design.ones)
    centred_squares = squares - design.has_intercept * sums * (sums / _positive(sums[0]))
    diagonal = jnp.maximum(centred_squares, squares / 1e3) + design.ridge
    return MatrixFreeHessian(
        weights=weights,
        diagonal=jnp.where(diagonal > 0, diagonal, total),
        sizes=design.power_sums(weights, 1) / total,
        weight=weight,
    )


def blank_hessian(design: Design) -> Hessian:
    """Zeros in the form that `as_hessian` returns, for the first state of a loop."""
    if design.levels is not None:
        return absorbing(design, blank_hessian(design.of_columns()))
    vector, zero = jnp.zeros_like(design.ridge), jnp.zeros((), design.ridge.dtype)
    if design.is_matrix_free:
        weights = jnp.zeros_like(design.weights)
        return MatrixFreeHessian(weights=weights, diagonal=vector, sizes=vector, weight=zero)
    matrix = jnp.zeros(2 * vector.shape, vector.dtype)
    if design.constraints is None:
        return InverseGramFactor(
            root=matrix, projector=matrix, sizes=vector, weight=zero, rank=jnp.int32(0)
        )
    return DenseHessian(matrix=matrix, sizes=vector, weight=zero)


def newton_step(
    design: Design,
    hessian: Hessian,
    coef: Array,
    negative_gradient: Array,
    total_abs_psi: Array,
    warm_start: NewtonStep | None = None,
    solve_for_effects: SolveForEffects | None = None,
) -> NewtonStep:
    """The step from `coef` to the minimum of the quadratic, within any constraints.

    `total_abs_psi`, the weighted sum of `|psi|`, sets the rounding error of the gradient.
    `warm_start` is the step for a similar gradient, from which conjugate gradients begin.
    """
    if isinstance(hessian, AbsorbingHessian):
        assert solve_for_effects is not None
        return _step_with_effects(
            design, hessian, coef, negative_gradient, total_abs_psi, solve_for_effects
        )
    weight, rounding = _positive(hessian.weight), 2 * jnp.finfo(coef.dtype).eps * total_abs_psi
    if isinstance(hessian, InverseGramFactor):
        return NewtonStep(
            **step_from_factor(hessian, negative_gradient, rounding)._asdict(), end=None
        )

    assert design.constraints is not None
    if isinstance(hessian, MatrixFreeHessian):
        start = None if warm_start is None else warm_start.end
        end = _conjugate_gradients(design, hessian, negative_gradient, coef, start)
    else:
        end = minimise_quadratic(hessian.matrix, negative_gradient, coef, design.constraints)
    largest_change = jnp.abs(end - coef).max()
    change = (end - coef) / _positive(largest_change)
    change_length = jnp.sqrt(_curvature_along(design, hessian, change) / weight)
    direction = change / _positive(change_length)
    # The kernel passes over a gradient that is NaN, which must still end the fit.
    length = largest_change * change_length + 0 * negative_gradient.sum()
    noise = rounding * (hessian.sizes * jnp.abs(direction)).sum() / weight
    return NewtonStep(
        direction=direction,
        length=length,
        significant_length=jnp.maximum(length - noise, 0),
        end=end,
    )


def _step_with_effects(
    design: Design,
    hessian: AbsorbingHessian,
    coef: Array,
    negative_gradient: Array,
    total_abs_psi: Array,
    solve_for_effects: SolveForEffects,
) -> NewtonStep:
    """`newton_step` for the two blocks of `hessian`, whose lengths add as squares."""
    k, weight = len(hessian.loadings), _positive(hessian.weight)
    reduced = negative_gradient[:k] - dot(hessian.loadings, negative_gradient[k:])
    step = newton_step(design.of_columns(), hessian.of_columns, coef[:k], reduced, total_abs_psi)
    # At size 1, the squares that conjugate gradients take cannot overflow.
    size = _positive(jnp.abs(negative_gradient[k:]).max())
    descent = negative_gradient[k:] / size
    own_change = solve_for_effects(descent)
    own_length = size * jnp.sqrt(jnp.abs((own_change * descent).sum()) / weight)
    change = step.length * step.direction
    change = jnp.append(change, size * own_change - dot(change, hessian.loadings))
    length = jnp.hypot(step.length, own_length)
    return NewtonStep(
        direction=change / _positive(length),
        length=length,
        significant_length=jnp.hypot(step.significant_length, own_length),
        end=None if step.end is None else (coef + change).at[:k].set(step.end),
    )


class EffectsDamping(NamedTuple):
    """How far each of `L` effects is held back. One line search cannot guard them all.

    A level has few rows, and may by chance have no curvature. So it gets at least `share` times
    one with which its step is safe. That share halves for as long as its gradient keeps its sign.
    """

    shares: Array
    signs: Array

    @classmethod
    def start(cls, size: int, dtype: DTypeLike) -> Self:
        return cls(shares=jnp.ones(size, dtype), signs=jnp.zeros(size, dtype))

    def after(self, negative_gradient: Array) -> Self:
        """The damping for a step from this `(L,)` gradient."""
        signs = jnp.sign(negative_gradient)
        halved = jnp.maximum(self.shares / 2, LEAST_DAMPING)
        return self._replace(shares=jnp.where(signs * self.signs > 0, halved, 1), signs=signs)


def effects_solver(
    design: Design,
    objective: Objective,
    at: Iterate,
    weights: Array,
    negative_gradient: Array,
    shares: Array,
) -> SolveForEffects:
    """The Newton step of the effects at `at`, given the rows' `(n,)` weighted curvatures.

    `negative_gradient` is the effects', and `shares` are those of their `EffectsDamping`.
    """
    levels = design.levels
    assert levels is not None
    hessian = levels.hessian(weights)
    if not objective.is_quadratic:
        # Up to twice the step of IRLS always descends. With a level's sums `H` of its curvatures
        # and `W` of its weights in IRLS, `max(H, W - H)` is at least `W / 2`, and mostly Newton's
        # own `H`. Under a link, `|gradient| / _SAFE_STEP` caps the step's length instead.
        irls = jnp.abs(at.psi) * reciprocal(jnp.abs(at.residuals) / at.scale) / at.scale
        safe = levels.hessian(design.weights * irls).diagonal - hessian.diagonal
        safe = jnp.where(objective.aims_at_targets, safe, jnp.abs(negative_gradient) / _SAFE_STEP)
        hessian = hessian.at_least(shares * safe)
    if objective.joint is not None:
        return coupled_effects_solver(design, objective, at, hessian, EFFECTS_TOL)
    return lambda descent: levels.solve(hessian, descent, lambda gain: EFFECTS_TOL**2 * gain)


def coupled_effects_solver(
    design: Design, objective: Objective, at: Iterate, diagonal: LevelsHessian, tol: float
) -> SolveForEffects:
    """As `effects_solver`, for a joint curvature whose diagonal gives the Hessian `diagonal`.

    `tol` is the relative error that is allowed. The solution has derivatives.
    """
    levels, no_shift = design.levels, jnp.zeros_like(at.fitted)
    assert levels is not None
    inverse = reciprocal(diagonal.diagonal)

    def times(effects: Array) -> Array:
        changes = objective.hessian_times(at, no_shift, levels.fitted(effects))
        return levels.sums(design.weights * changes) + diagonal.ridge * effects

    def solve(times: SolveForEffects, right: Array) -> Array:
        right = device_mean(right)
        effects = conjugate_gradients(times, right, inverse, lambda gain: tol**2 * gain)
        # Far from its minimum, a likelihood may curve downwards in the very first direction.
        return jnp.where(effects.any(), effects, inverse * right)

    return lambda right: lax.custom_linear_solve(times, right, solve, symmetric=True)


def _curvature_along(
    design: Design, hessian: DenseHessian | MatrixFreeHessian, change: Array
) -> Array:
    """`change @ H @ change`."""
    if isinstance(hessian, DenseHessian):
        return jnp.abs(dot(change, dot(hessian.matrix, change)))
    of_loss = weighted_sum(jnp.square(design.fitted(change)), hessian.weights)
    return of_loss + (design.ridge * jnp.square(change)).sum()


def line_search(
    design: Design, objective: Objective, at: Iterate, step: NewtonStep, longest: Array
) -> tuple[Array, Array]:
    """Follow `step` until the slope of the objective has fallen to a tenth, or for `longest`.

    Only slopes are compared, since one huge residual would hide any change in a sum of losses.
    A quadratic objective takes the whole step. Under constraints it does not, since the jitter of
    their Hessian shortens the step where columns nearly cancel.

    Returns:
        The new `(k,)` coefficients, and the length that was taken.
    """
    if objective.is_quadratic and design.constraints is None:
        return at.coef + step.length * step.direction, step.length
    fitted_change, ridge_change = design.fitted(step.direction), design.ridge * step.direction
    constraints, typical_length = design.constraints, jnp.minimum(step.length, 2 * at.scale)
    weighted_change = design.weights * fitted_change
    ridge_slope = sum_coefficients(ridge_change * at.coef)
    ridge_curvature = sum_coefficients(ridge_change * step.direction)
    l1_slope = 0 if constraints is None else _l1_slope(constraints, at.coef, step)

    def psi_and_probe(length: Array) -> tuple[Array, Probe]:
        shift = length * fitted_change
        psi = objective.psi(at.fitted, shift, at.scale)
        descent = weighted_sum(psi, weighted_change)
        curvature = weighted_sum(objective.hessian_times(at, shift, fitted_change), weighted_change)
        slope = ridge_slope + length * ridge_curvature + l1_slope - descent
        return psi, Probe(slope=slope, curvature=ridge_curvature + curvature)

    def probe(length: Array) -> Probe:
        return psi_and_probe(length)[1]

    psi, start = psi_and_probe(jnp.zeros_like(at.scale))
    rounding = jnp.finfo(at.scale.dtype).eps * design.sum(jnp.abs(psi * fitted_change))
    tolerance = jnp.maximum(jnp.abs(start.slope) / 10, rounding)
    if constraints is None:
        length = jnp.clip(find_minimum(probe, start, tolerance, typical_length), -longest, longest)
        return at.coef + length * step.direction, length

    assert step.end is not None
    limit = jnp.minimum(_feasible_length(constraints, at.coef, step), longest)
    length = _search_up_to(probe, start, tolerance, typical_length, limit, limit <= 2 * step.length)
    coef = jnp.clip(at.coef + length * step.direction, constraints.lower, constraints.upper)
    return jnp.where(length == step.length, step.end, coef), length


def _l1_slope(constraints: Constraints, coef: Array, step: NewtonStep) -> Array:
    """The mean slope of the L1 penalty over the step. By convexity that line lies above it."""
    assert step.end is not None
    return (constraints.l1 * (jnp.abs(step.end) - jnp.abs(coef))).sum() / _positive(step.length)


def _feasible_length(constraints: Constraints, coef: Array, step: NewtonStep) -> Array:
    """How long the step can be made before a coefficient meets a bound or changes sign."""
    assert step.end is not None
    bound = jnp.where(step.direction > 0, constraints.upper, constraints.lower)
    extra = (bound - step.end) / step.direction
    to_zero = jnp.maximum(-step.end / step.direction, 0)
    is_shrinking = (constraints.l1 > 0) & (jnp.sign(coef) * step.direction < 0)
    extra = jnp.where(is_shrinking, jnp.minimum(extra, to_zero), extra)
    return step.length + jnp.where(step.direction == 0, jnp.inf, extra).min()


def _search_up_to(
    probe: Callable[[Array], Probe],
    start: Probe,
    tolerance: Array,
    typical_length: Array,
    limit: Array,
    is_limit_near: Array,
) -> Array:
    """`find_minimum` up to `limit`. A near limit is preferred, since it settles a coefficient."""

    def probe_within(length: Array) -> Probe:
        result = probe(jnp.minimum(length, limit))
        is_end = (length >= limit) & (result.slope < 0)
        return Probe(
            slope=jnp.where(is_end, 0, result.slope),
            curvature=jnp.where(is_end, 1, result.curvature),
        )

    slope_at_limit = probe(jnp.where(is_limit_near, limit, 0)).slope
    takes_limit = is_limit_near & (slope_at_limit <= 3 * tolerance) & (start.slope < 0)
    start = start._replace(slope=jnp.where(takes_limit, 0, jnp.minimum(start.slope, 0)))
    length = find_minimum(probe_within, start, tolerance, typical_length)
    return jnp.where(takes_limit, limit, jnp.minimum(length, limit))


class _ConjugateState(NamedTuple):
    x: Array
    negative_gradient: Array
    step: Array
    """The last change in `x`, or zeros at the start."""
    hessian_step: Array
    """The Hessian times `step`."""
    n_iterations: Array


def _conjugate_gradients(
    design: Design,
    hessian: MatrixFreeHessian,
    negative_gradient: Array,
    coef: Array,
    start: Array | None,
) -> Array:
    """Nearly minimise the quadratic around `coef` under the constraints, from `start` or `coef`.

    Each iteration follows a conjugate direction, and stops coefficients at zero and at their
    bounds. While none is stopped, this is the ordinary linear method. The intercept is eliminated,
    which centres the columns without making a sparse table dense.
    """
    constraints = design.constraints
    assert constraints is not None
    l1, lower, upper = constraints.l1, constraints.lower, constraints.upper
    sums = design.combine_rows(hessian.weights * design.ones)
    total = _positive(sums[0])
    means = design.has_intercept * sums / total
    # The jitter only shortens steps in directions in which no row has curvature.
    ridge = design.ridge + 4 * jnp.finfo(coef.dtype).eps * hessian.diagonal

    def centred_fitted(change: Array) -> Array:
        return design.fitted(change) - design.ones * (means * change).sum()

    def hessian_times(change: Array, fitted: Array) -> Array:
        return design.combine_rows(hessian.weights * fitted).at[0].set(0) + ridge * change

    def curvature_along(change: Array, fitted: Array) -> Array:
        return weighted_sum(fitted, hessian.weights * fitted) + (ridge * change * change).sum()

    def steepest_descent(x: Array, negative_gradient: Array) -> Array:
        """Minus the smallest subgradient."""
        up = jnp.where(x < upper, negative_gradient - jnp.where(x >= 0, l1, -l1), 0)
        down = jnp.where(x > lower, -negative_gradient - jnp.where(x <= 0, l1, -l1), 0)
        return jnp.maximum(up, 0) - jnp.maximum(down, 0)

    def squared_norm(x: Array, negative_gradient: Array) -> Array:
        return (jnp.square(steepest_descent(x, negative_gradient)) / hessian.diagonal).sum()

    def iterate(state: _ConjugateState) -> _ConjugateState:
        x, descent = state.x, steepest_descent(state.x, state.negative_gradient)
        is_held, preconditioned = constraints.holds(x), descent / hessian.diagonal
        beta = -_ratio(
            (preconditioned * state.hessian_step).sum(), (state.step * state.hessian_step).sum()
        )
        direction = preconditioned + jnp.maximum(beta, 0) * state.step
        direction = jnp.where(is_held & (jnp.sign(direction) != jnp.sign(descent)), 0, direction)
        fitted = centred_fitted(direction)
        length = _ratio((descent * direction).sum(), curvature_along(direction, fitted))
        length = jnp.maximum(length, 0)

        free_end = x + length * direction
        crosses_zero = (l1 > 0) & (jnp.sign(x) * free_end < 0)
        end = jnp.clip(jnp.where(crosses_zero, 0, free_end), lower, upper)
        is_cut = (end != free_end).any()
        step = jnp.where(end != free_end, end - x, length * direction)
        fitted = lax.cond(is_cut, lambda: centred_fitted(step), lambda: length * fitted)
        share = jnp.clip(_ratio((descent * step).sum(), curvature_along(step, fitted)), 0, 2)
        # Up to twice the best step still descends, and only a whole one leaves exact zeros.
        share = jnp.where(share > 0.6, 1, share)
        step, hessian_step = share * step, share * hessian_times(step, fitted)
        return _ConjugateState(
            x=jnp.where(share == 1, end, x + step),
            negative_gradient=state.negative_gradient - hessian_step,
            step=step,
            hessian_step=hessian_step,
            n_iterations=state.n_iterations + 1,
        )

    def is_unfinished(state: _ConjugateState) -> Array:
        has_time = state.n_iterations < _MOST_CG_ITERATIONS
        return has_time & (squared_norm(state.x, state.negative_gradient) > goal)

    reduced = (negative_gradient - means * negative_gradient[0]).at[0].set(0)
    goal, zeros = _CG_REDUCTION**2 * squared_norm(coef, reduced), jnp.zeros_like(coef)
    x = coef if start is None else start.at[0].set(coef[0])
    if start is not None:
        reduced -= hessian_times(x - coef, centred_fitted(x - coef))
    first = _ConjugateState(
        x=x, negative_gradient=reduced, step=zeros, hessian_step=zeros, n_iterations=jnp.int32(0)
    )
    x = lax.while_loop(is_unfinished, iterate, first).x
    intercept_step = design.has_intercept * negative_gradient[0] / total
    return x.at[0].add(intercept_step - (means * (x - coef)).sum())


def _ratio(numerator: Array, denominator: Array) -> Array:
    return jnp.where(denominator > 0, numerator / denominator, 0)


def _positive(value: Array) -> Array:
    """`value`, or 1 where it is not positive, so that it is safe to divide by."""
    return jnp.where(value > 0, value, 1)
