"""The Hessian of a `JointProblem`, and the objective that gives it to the solver.

The Hessian comes from products with the loss's own, by autodiff. It is formed in a basis in which
the columns are orthonormal, so that columns which nearly cancel cost it no digits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels import InverseGramFactor, dot, gram, rounding_level
from jaxfit._linear.joint import JointProblem
from jaxfit._linear.levels import reciprocal
from jaxfit._linear.newton import (
    EFFECTS_TOL,
    DenseHessian,
    Hessian,
    absorbing,
    coupled_effects_solver,
)
from jaxfit._linear.objective import Iterate, JointCurvature, Objective, ScaleRole
from jaxfit._numerics import matrix_function

_LEAST_EIGENVALUE = 0.01
"""The floor on the eigenvalues of a Hessian whose diagonal is 1, at full damping. It falls as the
square of that, or a fit of separated classes would creep along its flattest direction."""


def joint_objective(problem: JointProblem) -> Objective:
    """The loss as the solver sees it. It has no residuals, and its scale is 1."""
    return Objective(
        psi=lambda fitted, shift, _: problem.psi(fitted + shift),
        hessian=lambda fitted, shift, _: problem.diagonal(fitted + shift),
        value=None,
        residuals=jnp.zeros_like,
        residual_scale=lambda residuals: jnp.ones((), residuals.dtype),
        scale_role=ScaleRole.UNIT,
        is_residual=False,
        is_convex=False,
        aims_at_targets=False,
        joint=JointCurvature(
            times=problem.hessian_times,
            hessian=functools.partial(_damped_hessian, problem),
            factor=functools.partial(_factor_among, problem),
        ),
    )


class Basis(NamedTuple):
    """Coordinates for the `K * k` coefficients of the columns."""

    of_columns: Array
    """`(k, k)`, which all outputs share."""
    is_free: Array
    """`(K, k)` flags for the coordinates that may move."""
    squares: Array
    """`(k,)`, the weighted sum of squares of each coordinate's column."""

    @classmethod
    def of(cls, problem: JointProblem, is_chosen: Array | None = None) -> Self:
        """Orthonormal columns, of which one is the constant.

        With constraints or effects, the coordinates are the coefficients themselves. `(K * k,)`
        flags can then hold more of them fixed.
        """
        table, whitening, is_free = lax.stop_gradient(
            (problem.table, problem.whitening, problem.is_fitted)
        )
        root, identity = whitening.root, jnp.eye(len(whitening.root), dtype=whitening.root.dtype)
        if problem.design.constraints is not None or problem.design.levels is not None:
            squares = jnp.square(whitening.sizes.at[0].set(1)) * whitening.weight
            is_free &= (squares + table.ridge > 0)[None]
            is_free &= True if is_chosen is None else is_chosen.reshape(is_free.shape)
            return cls(of_columns=identity, is_free=is_free, squares=squares)
        if problem.is_centred:
            # Householder's reflection turns the first column into the constant one.
            constant = dot(table.combine_rows(table.weights), root) * lax.rsqrt(whitening.weight)
            normal = constant.at[0].add(jnp.where(constant[0] < 0, -1, 1))
            root -= 2 * jnp.outer(dot(root, normal), normal) / dot(normal, normal)
            is_constant = identity[0] > 0
        else:
            # No output then has both slopes and an intercept, which takes an unused column.
            is_constant = identity[whitening.kept.argmin()] > 0
        has_slopes = is_free[:, 1:2] & whitening.kept[None]
        return cls(
            of_columns=jnp.where(
                is_constant[None], identity[:, :1] * lax.rsqrt(whitening.weight), root
            ),
            is_free=jnp.where(is_constant[None], is_free[:, :1], has_slopes),
            squares=jnp.ones_like(whitening.sizes),
        )

    @property
    def matrix(self) -> Array:
        """`(K * k, K * k)`, from the coordinates to the coefficients."""
        identity = jnp.eye(len(self.is_free), dtype=self.of_columns.dtype)
        return jnp.kron(identity, self.of_columns) * self.is_free.reshape(1, -1)


def outer_sums(
    problem: JointProblem,
    basis: Basis,
    weights: Array,
    factors_of: Callable[[Array], Array],
    is_averaged: Array | None = None,
) -> Array:
    """The weighted sum over the rows of `kron(F, outer(x, x))` in a basis, for symmetric `F`.

    `x` is a row of the table, and `factors_of(j)` gives the `(K, n)` row `j` of every `F`. If it
    `is_averaged`, their mean stands for each `F`, which takes one Gram matrix in place of dozens.
    """
    table, n_outputs = problem.table, len(problem.units)
    gram_of = functools.partial(table.gram, basis=basis.of_columns)
    if isinstance(table.columns, Array):
        gram_of = functools.partial(gram, dot(basis.of_columns.T, table.columns))
    # Each output is paired with the half of the others that follow it in a circle.
    outputs, gaps = np.arange(n_outputs), np.arange(n_outputs // 2 + 1)
    is_used = basis.is_free.any(axis=1)
    if is_averaged is not None:
        shared = gram_of(weights * is_averaged)

    @jax.checkpoint
    def blocks_of(output: Array) -> Array:
        factors = factors_of(output)

        def block(gap: Array) -> Array:
            other = (output + gap) % n_outputs
            is_repeat = (2 * gap == n_outputs) & (other < output)
            # The kernel takes no time over weights of zero, so those skip a block.
            is_needed = is_used[output] & is_used[other] & ~is_repeat
            if is_averaged is None:
                return gram_of(weights * factors[other] * is_needed)
            own = gram_of(weights * factors[other] * (is_needed & ~is_averaged))
            return own + shared * table.mean(factors[other])

        return lax.map(block, gaps)

    # Block `(i, j)` was computed by whichever of the two has the other less far ahead.
    ahead = (outputs[None] - outputs[:, None]) % n_outputs
    is_first = (ahead < ahead.T) | ((ahead == ahead.T) & (outputs[:, None] <= outputs[None]))
    first = np.where(is_first, outputs[:, None], outputs[None])
    blocks = lax.map(blocks_of, outputs)[first, np.minimum(ahead, ahead.T)]
    matrix = blocks.transpose(0, 2, 1, 3).reshape(basis.is_free.size, -1)
    return jnp.where(jnp.outer(basis.is_free, basis.is_free), matrix, 0)


def hessian_matrix(
    problem: JointProblem, at: Iterate, basis: Basis, tol: float, is_averaged: Array | None = None
) -> tuple[Array, Array | None]:
    """The Hessian in a basis, with the L2 penalty, and with any effects eliminated to within `tol`.

    `is_averaged` is that of `outer_sums`.

    Returns:
        The `(K * k, K * k)` matrix, and with effects the `(K * k, L)` loadings of the basis.
    """
    design, weights, vectors = problem.design, problem.rows.weights, basis.matrix
    ridge = dot(vectors.T * design.ridge[None, : len(vectors)], vectors)
    if design.levels is None and not problem.loss.rows_interact:
        hessians = problem.row_hessians(at.fitted)
        return ridge + outer_sums(problem, basis, weights, hessians, is_averaged), None

    levels, of_columns = design.levels, design.of_columns()
    if levels is not None:
        objective = joint_objective(problem)
        diagonal = levels.hessian(lax.stop_gradient(design.weights * objective.curvatures(at)))
        solve_for_effects = coupled_effects_solver(design, objective, at, diagonal, tol)

    def times(fitted: Array) -> Array:
        return design.weights * problem.hessian_times(at.fitted, fitted)

    @jax.checkpoint
    def column_along(vector: Array) -> tuple[Array, Array | None]:
        fitted, loading = of_columns.fitted(vector), None
        if levels is not None:
            loading = solve_for_effects(levels.sums(times(fitted)))
            fitted -= levels.fitted(loading)
        return dot(of_columns.combine_rows(times(fitted)), vectors), loading

    matrix, loadings = lax.map(column_along, vectors.T)
    return ridge + (matrix + matrix.T) / 2, loadings


def inverse_root(matrix: Array, is_free: Array, damping: Array | float = 0) -> tuple[Array, Array]:
    """A root of the inverse of a symmetric matrix, once its eigenvalues are made positive.

    Away from its minimum a likelihood need not be convex. Without damping, the root leaves out each
    direction that has no curvature.

    Returns:
        The root, and as columns those directions among the free ones, or else zeros.
    """
    unit = is_free * jnp.sqrt(reciprocal(jnp.abs(jnp.diag(matrix))))
    # A coordinate that is held gets an eigenvalue of its own, which a convex loss cannot have.
    held = jnp.diag(jnp.where(unit > 0, 0, -1))
    values, vectors = jnp.linalg.eigh(unit[:, None] * matrix * unit[None] + held)
    is_own = jnp.square(vectors * (unit > 0)[:, None]).sum(axis=0) > 0.5
    is_flat = jnp.abs(values) <= _curvature_sizes(0, jnp.zeros_like(values))
    is_kept = is_own & (~is_flat | (damping > 0))
    vectors = unit[:, None] * vectors
    root = vectors * (is_kept * lax.rsqrt(_curvature_sizes(damping, values)))[None]
    return root, jnp.hstack([vectors * is_flat[None], jnp.diag(is_free & (unit == 0))])


def _curvature_sizes(damping: Array | float, eigenvalues: Array) -> Array:
    least = jnp.maximum(damping**2 * _LEAST_EIGENVALUE, 4 * rounding_level(eigenvalues.dtype))
    return jnp.maximum(jnp.abs(eigenvalues), least)


def _damped_hessian(problem: JointProblem, at: Iterate, damping: Array, is_first: Array) -> Hessian:
    """A positive definite Hessian for a step from `at`, in the form that the solver takes.

    At the constants from which the fit starts, the rows have much the same curvature.
    """
    basis = Basis.of(problem)
    matrix, loadings = hessian_matrix(problem, at, basis, EFFECTS_TOL, is_averaged=is_first)
    # As in `Objective.curvatures`, a loss that is straight gets a share of its gradient.
    mean_psi = jax.vmap(problem.table.mean)(jnp.abs(at.psi).reshape(len(problem.units), -1))
    least = damping * jnp.outer(mean_psi, basis.squares).ravel()
    matrix += jnp.diag(jnp.maximum(least - jnp.abs(jnp.diag(matrix)), 0))
    factor = _as_factor(problem, basis, matrix, damping)
    if problem.design.constraints is None:
        return absorbing(problem.design, factor, loadings)
    # The active-set kernel takes the matrix itself, with the same eigenvalues as the factor.
    squares = jnp.abs(jnp.diag(matrix))
    is_free = basis.is_free.ravel() & (squares > 0)
    roots = jnp.sqrt(jnp.where(is_free, squares, 1))
    scales = jnp.outer(roots, roots)
    scaled = jnp.where(jnp.outer(is_free, is_free), matrix / scales, jnp.diag(~is_free))
    definite = scales * matrix_function(functools.partial(_curvature_sizes, damping), scaled)
    dense = DenseHessian(matrix=definite, sizes=factor.sizes, weight=factor.weight)
    return absorbing(problem.design, dense, loadings)


def _factor_among(problem: JointProblem, at: Iterate, is_chosen: Array) -> Hessian:
    basis = Basis.of(problem, is_chosen)
    matrix, loadings = hessian_matrix(problem, at, basis, EFFECTS_TOL)
    return absorbing(problem.design, _as_factor(problem, basis, matrix, 0), loadings)


def _as_factor(
    problem: JointProblem, basis: Basis, matrix: Array, damping: Array | float
) -> InverseGramFactor:
    """A Hessian in `basis` as a factor for the coefficients, whose projector changes nothing."""
    root, _ = inverse_root(matrix, basis.is_free.ravel(), damping)
    # Each output's typical curvature in a row, which the solver's tolerances need.
    diagonal = jnp.abs(jnp.diag(matrix)).reshape(basis.is_free.shape) * basis.is_free
    curvatures = diagonal.sum(axis=1) * reciprocal(
        (basis.is_free * basis.squares[None]).sum(axis=1)
    )
    shares = curvatures * reciprocal(curvatures.sum())
    return InverseGramFactor(
        root=dot(basis.matrix, root),
        projector=jnp.eye(len(matrix), dtype=matrix.dtype),
        sizes=jnp.outer(jnp.sqrt(shares), problem.whitening.sizes).ravel(),
        weight=curvatures.sum() * problem.whitening.weight,
        rank=basis.is_free.sum(dtype=jnp.int32),
    )
