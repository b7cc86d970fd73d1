"""Derivatives of a linear fit and its scale, from the equations that they solve together."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg

from jaxfit._kernels import dot, rounding_level
from jaxfit._kernels.rows import n_devices, total
from jaxfit._linear.design import Design
from jaxfit._linear.objective import Objective, Role
from jaxfit._linear.solver import Solution
from jaxfit._linear.wide import as_curvature
from jaxfit._status import is_converged

_MOST_PRODUCTS = 5000


def with_derivatives(
    design: Design,
    objective: Objective,
    solution: Solution,
    linearise: Callable[[Array], tuple[Design, Array]] | None = None,
) -> Solution:
    """`solution`, with derivatives for `design` and for whatever the functions close over.

    They are NaN unless it converged. Directions that the data does not determine are held fixed,
    and so are zeros of the L1 penalty. For a curve, `linearise` gives the design and the fitted
    values at any coefficients.
    """
    solution = lax.stop_gradient(solution)
    linearise = linearise or (lambda coef: (design, design.fitted(coef)))
    metric, unit, base = solution.metric, solution.scale, solution.coef
    l1_pull = jnp.zeros_like(base)
    if solution.basis is None:
        local, fitted = linearise(base)
        local = local if design.constraints is None else local.only(~design.constraints.holds(base))
        curvatures = objective.curvatures(objective.at(base, fitted, unit))
        local, curvatures = lax.stop_gradient((local, curvatures))
        metric = (as_curvature if design.is_wide else Design.factorise)(
            local, local.weights * curvatures
        )
    if (limits := design.constraints) is not None:
        l1_pull = -limits.l1 * jnp.sign(base)
        base = jnp.where(base <= limits.lower, limits.lower, base)
        base = jnp.where(base >= limits.upper, limits.upper, base)
    # In these coordinates the equations' Jacobian is near minus the identity.
    weight = jnp.where(metric.weight > 0, metric.weight, 1)
    if design.is_wide:
        kept = metric.sizes + local.ridge > 0
        squares = local.power_sums(metric.weights, 2) + local.ridge
        root = jnp.where(kept, jnp.sqrt(weight / squares), 0)
    else:
        kept, root = metric.kept, metric.root * jnp.sqrt(weight)
    times = jnp.multiply if design.is_wide else dot
    has_spread = solution.spread > 0

    def moved(change: Array) -> Solution:
        growth = 1 + change[-1]
        return solution._replace(
            coef=base + times(root, change[:-1]) * unit,
            scale=unit if objective.role in (Role.UNIT, Role.SMOOTHING) else unit * growth,
            spread=solution.spread * growth,
        )

    def equations(change: Array) -> Array:
        coef, scale, *_ = moved(change)
        local, fitted = linearise(coef)
        still = jnp.zeros_like(fitted)
        if objective.role is Role.SMOOTHING and not design.is_wide:
            rough = local.pull(objective.psi(fitted, still, unit), solution.coef) + l1_pull
            step = dot(metric.root, dot(rough, metric.root))
            psi = _balanced_psi(objective, fitted, local.fitted(step), unit)
        else:
            psi = objective.psi(fitted, still, scale)
        balance = times(local.pull(psi, coef) + l1_pull, root) / weight / unit
        spread = objective.spread(objective.residuals(fitted))
        growth = jnp.where(has_spread, spread, 0) / jnp.where(has_spread, solution.spread, 1)
        return jnp.append(balance - ~kept * change[:-1], growth - 1 - change[-1])

    def invert(linear: Callable[[Array], Array], vector: Array) -> Array:
        answer = (_solve_by_products if design.is_wide else _solve)(linear, vector)
        # A fit that nothing depends on must not spoil the gradient of the rest of its batch.
        failure = jnp.where(vector.any(), jnp.nan, 0)
        return jnp.where(is_converged(solution.status) & vector.any(), answer, failure)

    # Under `vmap`, JAX 0.10 needs a root to be batched wherever its tangent is, and a constant
    # would not be. The status depends on every input and is never NaN.
    no_change = jnp.full(len(root) + 1, 0 * solution.status, root.dtype)
    change = lax.custom_root(
        equations,
        no_change,
        lambda _, zero: zero,
        lambda linear, vector: lax.custom_linear_solve(linear, vector, invert, invert),
    )
    return moved(change)


def _solve(linear: Callable[[Array], Array], vector: Array) -> Array:
    # Transposed, `linear` takes the sum of the devices' vectors and gives each device a share
    # of the result. The mean is the true matrix then, and changes nothing otherwise.
    return jnp.linalg.solve(total(jax.jacfwd(linear)(vector)) / n_devices(), vector)


def _solve_by_products(linear: Callable[[Array], Array], vector: Array) -> Array:
    """`_solve` by conjugate gradients, or NaN if they fail.

    The matrix is symmetric and negative definite but for the scale's row and column, the last.
    """
    size = jnp.where(vector.any(), jnp.abs(vector).max(), 1)
    vector, border = vector / size, linear(jnp.zeros_like(vector).at[-1].set(1))
    tol = rounding_level(vector.dtype)

    def solve(right: Array) -> tuple[Array, Array]:
        def inner(part: Array) -> Array:
            return -linear(jnp.append(part, 0))[:-1]

        found = cg(inner, -right[:-1], tol=tol, maxiter=_MOST_PRODUCTS)[0]
        image = linear(jnp.append(found, 0))
        is_solved = jnp.linalg.norm((image - right)[:-1]) <= tol**0.5 * jnp.linalg.norm(right[:-1])
        return jnp.where(is_solved, found, jnp.nan), image[-1]

    parts, lasts = lax.map(solve, jnp.stack([vector, border]))
    last = (vector[-1] - lasts[0]) / (border[-1] - lasts[1])
    return size * jnp.append(parts[0] - last * parts[1], last)


def _balanced_psi(objective: Objective, fitted: Array, step: Array, width: Array) -> Array:
    """Each row's psi at a rounded-off kink, where only the interpolated rows bend.

    A change in `X` acts through their psi, which are residuals near rounding level divided by a
    tiny width. A Newton `step` that is kept apart from `fitted` restores the digits.
    """
    balanced = objective.psi(fitted, step, width)
    # Rounding must not push an interpolated row out of the bend.
    wider = objective.psi(fitted, jnp.zeros_like(fitted), 1.5 * width)
    return wider + lax.stop_gradient(balanced - wider)
