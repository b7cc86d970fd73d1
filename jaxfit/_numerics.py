"""Numerical tools that several fitters share.

They are a line search, conjugate gradients, derivatives of a solution that do not go through its
solver, functions of symmetric matrices, a norm that cannot overflow, and a hash that gives
repeatable random numbers without a key.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxfit._kernels import norm as norm
from jaxfit._kernels import rounding_level

_Params = TypeVar("_Params")

_MAX_PROBES = 200
"""The most evaluations of the derivatives in one line search."""
_MOST_ITERATIONS = 5000
"""The most iterations of `conjugate_gradients`."""


class Probe(NamedTuple):
    """The first and second derivatives of an objective along a line, at one step size."""

    slope: Array
    curvature: Array


class _Search(NamedTuple):
    """The state of `find_minimum`. Positions are distances downhill from zero, one per search."""

    position: Array
    """The point that was probed last."""
    at_position: Probe
    low: Array
    """The furthest point that is known to lie before the minimum."""
    high: Array
    """The nearest point that is known to lie at or past it, or infinity until there is one."""
    last_move: Array
    """The distance between the last two points."""
    done: Array
    n_probes: Array


def find_minimum(
    probe: Callable[[Array], Probe], start: Probe, noise: Array, unit: Array, sure_step: float = 0
) -> Array:
    """Run independent line searches, elementwise, each for the nearest minimum downhill from zero.

    Newton steps are used while they make progress. Otherwise a search widens until it has passed
    the minimum and then bisects, which is all that a loss with kinks allows. It never reads the
    objective itself, whose rounding error would hide small improvements.

    Args:
        probe: gives the derivatives at an array of step sizes.
        start: the derivatives at zero.
        noise: the rounding error of a slope. A slope within this of zero counts as zero.
        unit: a typical step size, which sets the first reach and the tolerance of a search.
        sure_step: a last Newton step of up to this length is taken without being checked.

    Returns:
        The step sizes. If a whole interval is minimal, the step is its nearest end. It is NaN if
        the descent never ends, or the first slope is not finite.
    """
    downhill = -jnp.sign(start.slope)
    eps = jnp.finfo(noise.dtype).eps

    def newton(state: _Search, margin: Array | int) -> tuple[Array, Array]:
        """Where the slope should reach `-margin`, and whether that lies inside the bracket."""
        slope, curvature = state.at_position.slope, state.at_position.curvature
        target = state.position - (downhill * slope + margin) / curvature
        return target, (curvature > 0) & (target > state.low) & (target < state.high)

    def is_minimum(at: Probe) -> Array:
        # A zero slope without curvature may be the top of a bounded loss, or far along a flat
        # minimum, so it does not end the search.
        tolerance = jnp.maximum(noise, sure_step * at.curvature) if sure_step else noise
        return (jnp.abs(at.slope) <= tolerance) & (at.curvature > 0)

    def advance(state: _Search) -> _Search:
        # Aiming at a slope of exactly zero could settle on the far end of a flat minimum.
        target, is_usable = newton(state, noise / 2)
        # Until the minimum has been passed, go outward. Newton's step is capped, since it is far
        # too long where the curvature is nearly zero.
        reach = jnp.maximum(state.low, unit) * 2.0 ** jnp.minimum(state.n_probes + 1, 16)
        # Newton steps that are lost in rounding would never pass it, so they are given up in time.
        is_trusted = is_usable & (state.n_probes < _MAX_PROBES // 4)
        outward = jnp.where(is_trusted, jnp.minimum(target, reach), reach)
        # After that, bisect unless Newton's steps are at least halving.
        is_shrinking = jnp.abs(target - state.position) <= state.last_move / 2
        inward = jnp.where(is_usable & is_shrinking, target, state.low / 2 + state.high / 2)
        position = jnp.where(jnp.isinf(state.high), outward, inward)
        position = jnp.where(state.done, state.position, position)

        at = probe(downhill * position)
        is_before = downhill * at.slope < jnp.where(is_minimum(at), 0, -noise)
        low = jnp.where(is_before & ~state.done, position, state.low)
        high = jnp.where(is_before | state.done, state.high, position)
        done = state.done | is_minimum(at) | (high - low <= eps * jnp.maximum(low, unit))
        return _Search(
            position=position,
            at_position=at,
            low=low,
            high=high,
            last_move=jnp.abs(position - state.position),
            done=done,
            n_probes=state.n_probes + 1,
        )

    zero, infinity = jnp.zeros_like(noise), jnp.full_like(noise, jnp.inf)
    starts_level = ~(jnp.abs(start.slope) > noise)
    state = _Search(
        position=zero,
        at_position=start,
        low=zero,
        high=infinity,
        last_move=infinity,
        done=starts_level,
        n_probes=jnp.int32(0),
    )
    state = lax.while_loop(lambda s: ~s.done.all() & (s.n_probes < _MAX_PROBES), advance, state)

    target, is_usable = newton(state, 0)
    # On a nearly flat stretch a last, unchecked Newton step could land anywhere.
    is_usable &= ~starts_level & (target <= 2 * state.position)
    polished = jnp.where(is_usable, target, state.position)
    steps = downhill * jnp.where(is_minimum(state.at_position), polished, state.low)
    is_bounded = state.done | jnp.isfinite(state.high)
    return jnp.where(jnp.isfinite(start.slope) & is_bounded, steps, jnp.nan)


class _Conjugate(NamedTuple):
    """The state of `conjugate_gradients`."""

    x: Array
    residual: Array
    direction: Array
    squared_residual: Array
    gain: Array
    n_left: Array


def conjugate_gradients(
    times: Callable[[Array], Array],
    right: Array,
    inverse_diagonal: Array,
    goal: Callable[[Array], Array],
) -> Array:
    """Solve `times(x) == right` for a positive semi-definite matrix, with Jacobi's preconditioner.

    JAX's `cg` diverges on a singular matrix once the residual is down to rounding. This stops at a
    direction that has no curvature beyond rounding.

    Args:
        times: the product with the matrix.
        right: the right-hand side.
        inverse_diagonal: one over the matrix's diagonal, or 0 to hold an entry of `x` at zero.
        goal: from the gain so far, `x @ right`, to the `sum(residual**2 * inverse_diagonal)` at
            which to stop.
    """
    diagonal = jnp.where(inverse_diagonal > 0, 1 / inverse_diagonal, 0)

    def iterate(state: _Conjugate) -> _Conjugate:
        direction, image = state.direction, times(state.direction)
        curvature = (direction * image).sum()
        is_curved = curvature > rounding_level(right.dtype) * (diagonal * direction**2).sum()
        length = jnp.where(is_curved, state.squared_residual / curvature, 0)
        residual = state.residual - length * image
        squared = (inverse_diagonal * residual * residual).sum()
        return _Conjugate(
            x=state.x + length * direction,
            residual=residual,
            direction=inverse_diagonal * residual + squared / state.squared_residual * direction,
            squared_residual=squared,
            gain=state.gain + length * state.squared_residual,
            n_left=jnp.where(is_curved, state.n_left - 1, 0),
        )

    def is_unfinished(state: _Conjugate) -> Array:
        return (state.n_left > 0) & (state.squared_residual > goal(state.gain))

    squared = (inverse_diagonal * right * right).sum()
    start = _Conjugate(
        x=jnp.zeros_like(right),
        residual=right,
        direction=inverse_diagonal * right,
        squared_residual=squared,
        gain=jnp.zeros_like(squared),
        n_left=jnp.int32(_MOST_ITERATIONS),
    )
    return lax.while_loop(is_unfinished, iterate, start).x


def differentiable_minimum(
    objective: Callable[[_Params], Array], solution: _Params, is_minimum: Array
) -> _Params:
    """Return `solution`, with derivatives for the values that `objective` closes over.

    They come from the implicit function theorem, applied to `grad(objective)(solution) = 0`. They
    are NaN unless `is_minimum` holds and the Hessian can be inverted.
    """
    flat, unravel = ravel_pytree(lax.stop_gradient(solution))

    def solve(hessian: Callable[[Array], Array], vector: Array) -> Array:
        # Conjugate gradients need no matrix, so a pytree of any size works. They square the vector,
        # so it is scaled first. They fail without notice, so the residual is checked.
        eps = float(jnp.finfo(vector.dtype).eps)
        size = jnp.abs(vector).max()
        unit = vector / jnp.where(size > 0, size, 1)
        answer, _ = cg(hessian, unit, tol=eps, maxiter=10 * unit.size + 20)
        is_solved = jnp.abs(hessian(answer) - unit).max() <= eps**0.25
        return jnp.where(is_minimum & is_solved, answer * size, jnp.nan)

    return unravel(
        lax.custom_root(
            jax.grad(lambda point: objective(unravel(point))),
            flat,
            lambda _, point: point,
            lambda hessian, vector: lax.custom_linear_solve(hessian, vector, solve, symmetric=True),
        )
    )


def with_value(value: Array, formula: Array) -> Array:
    """Exactly `value`, with the derivatives of `formula`, which is finite and about equal to it."""
    return lax.stop_gradient(value) + (formula - lax.stop_gradient(formula))


@jax.custom_jvp
def known(value: Array, formula: Array) -> Array:
    """Return `value`, a result of `formula` that is known already, with the formula's derivatives.

    Unlike in `with_value`, XLA computes `formula` only if a derivative is taken.
    """
    # JAX 0.10 needs the result batched wherever its tangent is. XLA drops the unused side.
    return jnp.where(True, value, formula)


@known.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # This must not call `known`: in a scan, JAX 0.10 forgets this rule before a second derivative.
    return primals[1], tangents[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def matrix_function(function: Callable[[Array], Array], matrices: Array) -> Array:
    """Symmetric `(..., k, k)` matrices, with an elementwise `function` of their eigenvalues.

    Unlike that of `eigh`, its derivative is finite where eigenvalues are equal.
    """
    values, vectors = jnp.linalg.eigh(matrices)
    return _product(vectors * function(values)[..., None, :], vectors.mT)


@matrix_function.defjvp
def _(function: Callable, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The formula of Daleckii and Krein: among the eigenvectors, entry (i, j) of the change is
    # multiplied by the slope of `function` from eigenvalue i to eigenvalue j.
    values, vectors = jnp.linalg.eigh(primals[0])
    results, slopes = jax.jvp(function, (values,), (jnp.ones_like(values),))
    gaps, rises = (array[..., None] - array[..., None, :] for array in (values, results))
    are_apart = jnp.abs(gaps) > jnp.finfo(gaps.dtype).eps ** 0.4 * jnp.abs(values)[..., None]
    mean_slopes = (slopes[..., None] + slopes[..., None, :]) / 2
    factors = jnp.where(are_apart, rises / jnp.where(are_apart, gaps, 1), mean_slopes)
    change = factors * _product(_product(vectors.mT, tangents[0]), vectors)
    return (
        _product(vectors * results[..., None, :], vectors.mT),
        _product(_product(vectors, change), vectors.mT),
    )


_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def scrambled(first: Array, second: ArrayLike, dtype: np.dtype) -> Array:
    """Hash two integers, elementwise, to a pseudo-random number in [0, 1)."""
    bits = first.astype(jnp.uint32) * 65_537 + jnp.asarray(second, jnp.uint32) + 1
    return (mixed(bits) >> 8).astype(dtype) / 2**24


def mixed(bits: Array) -> Array:
    """Hash uint32 values one to one, so that close values end far apart."""
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1)
    return bits
