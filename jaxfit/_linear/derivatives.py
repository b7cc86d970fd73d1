"""Derivatives of a fit and its scale with respect to the data, by the implicit function theorem.

The solution satisfies `k + 1` equations: the gradient is zero, and the scale is that of the
residuals. Differentiating those costs one linear solve, and never goes through the solver's loop.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import InverseGramFactor, dot, rounding_level
from jaxfit._kernels.rows import device_mean
from jaxfit._linear.design import Design
from jaxfit._linear.levels import finest_tol, reciprocal
from jaxfit._linear.newton import (
    AbsorbingHessian,
    as_hessian,
    factor_of,
    matrix_free_hessian,
)
from jaxfit._linear.objective import Objective, ScaleRole
from jaxfit._linear.solver import Solution
from jaxfit._numerics import conjugate_gradients
from jaxfit._status import is_converged

Linearise = Callable[[Array], tuple[Design, Array]]
"""From `(k,)` coefficients to a design whose columns are the model's derivatives there, and the
`(n,)` fitted values."""
_LinearMap = Callable[[Array], Array]


def with_derivatives(
    design: Design, objective: Objective, solution: Solution, linearise: Linearise | None = None
) -> Solution:
    """The same `solution`, with derivatives for `design` and for all that the functions close over.

    They are NaN unless the fit converged. Directions that the data does not determine are held
    fixed, and so are the zeros of an L1 penalty. A curve passes its `linearise`.
    """
    solution = lax.stop_gradient(solution)
    linearise = linearise or (lambda coef: (design, design.fitted(coef)))
    coordinates = _coordinates(design, objective, solution, linearise)
    has_matrix = not (design.is_matrix_free or design.levels or objective.joint)
    unit, base, constraints = solution.scale, solution.coef, design.constraints
    l1_descent = jnp.zeros_like(base)
    if constraints is not None:
        l1_descent = -constraints.l1 * jnp.sign(base)
        # A coefficient on its bound follows the bound.
        base = jnp.where(base <= constraints.lower, constraints.lower, base)
        base = jnp.where(base >= constraints.upper, constraints.upper, base)
    has_noise = solution.residual_scale > 0
    is_scale_fixed = objective.scale_role in (ScaleRole.UNIT, ScaleRole.SMOOTHING)

    def moved(change: Array) -> Solution:
        """`change` holds `k` preconditioned coefficients, and the scale's relative growth."""
        growth = 1 + change[-1]
        return solution._replace(
            coef=base + coordinates.to_coef(change[:-1]) * unit,
            scale=unit if is_scale_fixed else unit * growth,
            residual_scale=solution.residual_scale * growth,
        )

    def equations(change: Array) -> Array:
        trial = moved(change)
        local, fitted = linearise(trial.coef)
        no_shift = jnp.zeros_like(fitted)
        if objective.scale_role is ScaleRole.SMOOTHING and coordinates.inverse_hessian:
            rough_psi = objective.psi(fitted, no_shift, unit)
            rough = local.negative_gradient(rough_psi, solution.coef) + l1_descent
            step = coordinates.inverse_hessian(lax.stop_gradient(rough))
            psi = _refined_psi(objective, fitted, local.fitted(step), unit)
        else:
            psi = objective.psi(fitted, no_shift, trial.scale)
        descent = local.negative_gradient(psi, trial.coef) + l1_descent
        stationarity = coordinates.of_gradient(descent) / coordinates.weight / unit
        residual_scale = objective.residual_scale(objective.residuals(fitted))
        growth = jnp.where(has_noise, residual_scale, 0)
        growth /= jnp.where(has_noise, solution.residual_scale, 1)
        return jnp.append(
            stationarity - ~coordinates.is_free * change[:-1], growth - 1 - change[-1]
        )

    def invert(linear: _LinearMap, vector: Array) -> Array:
        vector, solve = device_mean(vector), _solve if has_matrix else _solve_matrix_free
        answer = solve(lambda part: device_mean(linear(part)), vector)
        # A failed fit that nothing depends on must not spoil the gradient of the rest of its batch.
        failure = jnp.where(vector.any(), jnp.nan, 0)
        return jnp.where(is_converged(solution.status) & vector.any(), answer, failure)

    # Under `vmap`, JAX 0.10 needs a root to be batched wherever its tangent is, and a constant
    # would not be. The status depends on every input and is never NaN.
    no_change = jnp.full(len(base) + 1, 0 * solution.status, base.dtype)
    change = lax.custom_root(
        equations,
        no_change,
        lambda _, zero: zero,
        lambda linear, vector: lax.custom_linear_solve(linear, vector, invert, invert),
    )
    return moved(change)


class _Coordinates(NamedTuple):
    """Coordinates in which the Jacobian of the equations is close to minus the identity."""

    to_coef: _LinearMap
    """From a change in the coordinates to that in the coefficients."""
    is_free: Array
    """Flags for the coordinates that move any coefficient."""
    weight: Array
    """The sum of the rows' weighted curvatures."""
    inverse_hessian: _LinearMap | None
    """The product with that matrix, if it is at hand."""

    def of_gradient(self, gradient: Array) -> Array:
        """A gradient for the coefficients as one for the coordinates."""
        return jax.linear_transpose(self.to_coef, gradient)(gradient)[0]


def _coordinates(
    design: Design, objective: Objective, solution: Solution, linearise: Linearise
) -> _Coordinates:
    """The coordinates of the coefficients that are free to move."""
    if solution.gram_factor is not None and design.levels is None and objective.joint is None:
        return _of_factor(solution.factors.hessian)
    local, fitted = linearise(solution.coef)
    is_chosen = jnp.ones(len(solution.coef), bool)
    if design.constraints is not None:
        is_chosen = ~design.constraints.holds(solution.coef)
        local = local if objective.joint else local.only(is_chosen)
    at = objective.at(solution.coef, fitted, solution.scale)
    curvatures = objective.curvatures(at)
    local, weights = lax.stop_gradient((local, local.weights * curvatures))
    if design.is_matrix_free:
        hessian = matrix_free_hessian(local, weights)
        is_free, weight = hessian.sizes + local.ridge > 0, _positive(hessian.weight)
        roots = jnp.where(
            is_free, jnp.sqrt(weight / (local.power_sums(weights, 2) + local.ridge)), 0
        )
        return _Coordinates(lambda change: roots * change, is_free, weight, None)
    if objective.joint is None:
        whole = as_hessian(local._replace(constraints=None), weights)
    else:
        whole = lax.stop_gradient(objective.joint.factor(at, is_chosen[: design.n_of_columns]))
    factor, levels = factor_of(whole), local.levels
    assert factor is not None
    if levels is None or not isinstance(whole, AbsorbingHessian):
        return _of_factor(factor)

    # An effect whose rows all lie where the loss is straight is one of many, and is held fixed.
    of_columns, k, of_levels = _of_factor(factor), len(factor.root), levels.hessian(weights)
    is_curved = lax.stop_gradient(levels.sums(local.weights * (objective.hessians(at) > 0))) > 0
    roots = is_curved * jnp.sqrt(of_columns.weight * reciprocal(of_levels.diagonal))

    def to_coef(change: Array) -> Array:
        coef = of_columns.to_coef(change[:k])
        return jnp.append(coef, roots * change[k:] - is_curved * dot(coef, whole.loadings))

    def inverse_hessian(gradient: Array) -> Array:
        reduced = gradient[:k] - dot(whole.loadings, gradient[k:])
        coef = dot(factor.root, dot(reduced, factor.root))
        effects = levels.solve(
            of_levels, gradient[k:], lambda gain: finest_tol(gain.dtype) ** 2 * gain
        )
        return jnp.append(coef, effects - dot(coef, whole.loadings))

    is_free = jnp.append(of_columns.is_free, roots > 0)
    return _Coordinates(to_coef, is_free, of_columns.weight, inverse_hessian)


def _of_factor(factor: InverseGramFactor) -> _Coordinates:
    weight = _positive(factor.weight)
    return _Coordinates(
        to_coef=functools.partial(dot, factor.root * jnp.sqrt(weight)),
        is_free=factor.kept,
        weight=weight,
        inverse_hessian=lambda gradient: dot(factor.root, dot(gradient, factor.root)),
    )


def _positive(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)


def _refined_psi(objective: Objective, fitted: Array, step: Array, width: Array) -> Array:
    """Each row's psi at a smoothed kink, where only the rows that the fit passes through curve.

    A change in `X` acts through those rows' psi, which are residuals near rounding level divided
    by a tiny `width`. The fitted values of one more Newton `step`, kept apart from `fitted`,
    restore their digits.
    """
    refined = objective.psi(fitted, step, width)
    # The derivative comes from a wider kink, so that rounding cannot push such a row out of it.
    wider = objective.psi(fitted, jnp.zeros_like(fitted), 1.5 * width)
    return wider + lax.stop_gradient(refined - wider)


def _solve(linear: _LinearMap, vector: Array) -> Array:
    """Solve `linear(x) == vector` by forming the matrix."""
    return jnp.linalg.solve(jax.jacfwd(linear)(vector), vector)


def _solve_matrix_free(linear: _LinearMap, vector: Array) -> Array:
    """Solve `linear(x) == vector` by conjugate gradients, or return NaN if they fail.

    The matrix is symmetric and negative definite but for its last row and column, which belong to
    the scale. Block elimination removes those, at the price of a second solve.
    """
    size = jnp.where(vector.any(), jnp.abs(vector).max(), 1)
    vector, last_column = vector / size, linear(jnp.zeros_like(vector).at[-1].set(1))
    tol = rounding_level(vector.dtype)

    def definite_block(part: Array) -> Array:
        return -linear(jnp.append(part, 0))[:-1]

    def solve_block(right: Array) -> tuple[Array, Array]:
        """The solution within the block, and its product with the last row."""
        goal, ones = tol**2 * jnp.square(right[:-1]).sum(), jnp.ones_like(right[:-1])
        x = conjugate_gradients(definite_block, -right[:-1], ones, lambda _: goal)
        image = linear(jnp.append(x, 0))
        is_solved = jnp.linalg.norm((image - right)[:-1]) <= tol**0.5 * jnp.linalg.norm(right[:-1])
        return jnp.where(is_solved, x, jnp.nan), image[-1]

    parts, last_row_products = lax.map(solve_block, jnp.stack([vector, last_column]))
    last = (vector[-1] - last_row_products[0]) / (last_column[-1] - last_row_products[1])
    return size * jnp.append(parts[0] - last * parts[1], last)
