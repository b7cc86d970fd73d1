"""The mathematics that fitters share: norms, hashing, a line search and implicit derivatives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike


def norm(vector: Array) -> Array:
    """The Euclidean norm, where the squares would overflow or vanish too."""
    size = jnp.abs(vector).max()
    return size * jnp.sqrt(jnp.square(vector / jnp.where(size > 0, size, 1)).sum())


def scrambled(first: Array, second: ArrayLike, dtype: np.dtype) -> Array:
    """A number in [0, 1) from two integers, elementwise."""
    bits = first.astype(jnp.uint32) * 65_537 + jnp.asarray(second, jnp.uint32) + 1
    return (mixed(bits) >> 8).astype(dtype) / 2**24


def mixed(bits: Array) -> Array:
    """A one-to-one map of uint32 values, under which close ones end far apart."""
    for _ in range(2):
        bits = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1)
    return bits


_MAX_PROBES = 200


class Probe(NamedTuple):
    slope: Array
    curvature: Array


class _Search(NamedTuple):
    """Distances downhill from the start, one for each independent search."""

    position: Array
    at_position: Probe
    low: Array
    """The furthest point known to lie before the minimum."""
    high: Array
    """The nearest point known not to."""
    last_move: Array
    done: Array
    n_probes: Array


def find_minimum(
    probe: Callable[[Array], Probe], start: Probe, noise: Array, unit: Array, sure_step: float = 0
) -> Array:
    """Walk downhill from zero to where the slope is within `noise` of zero, elementwise.

    Newton steps are used while they behave. Otherwise the search widens until it has passed the
    minimum and then bisects, which is all that a loss with kinks allows. Where a whole interval
    is minimal, the result is its nearest end, and where the descent never ends it is NaN. A last
    Newton step of up to `sure_step` is taken without a probe.
    """
    downhill = -jnp.sign(start.slope)
    eps = jnp.finfo(noise.dtype).eps

    def newton(state: _Search, early: Array | int) -> tuple[Array, Array]:
        slope, curvature = state.at_position
        target = state.position - (downhill * slope + early) / curvature
        return target, (curvature > 0) & (target > state.low) & (target < state.high)

    def is_level(at: Probe) -> Array:
        # A plateau is level too, but may be the top of a bounded loss or far along a flat minimum.
        near = jnp.maximum(noise, sure_step * at.curvature) if sure_step else noise
        return (jnp.abs(at.slope) <= near) & (at.curvature > 0)

    def advance(state: _Search) -> _Search:
        # Aiming at zero itself could settle on the far end of a flat minimum.
        target, usable = newton(state, noise / 2)
        # Where the curvature is nearly zero, Newton's step is far too long.
        reach = jnp.maximum(state.low, unit) * 2.0 ** jnp.minimum(state.n_probes + 1, 16)
        # And where its steps are lost in rounding, they would never pass the minimum.
        trusted = usable & (state.n_probes < _MAX_PROBES // 4)
        outward = jnp.where(trusted, jnp.minimum(target, reach), reach)
        shrinking = jnp.abs(target - state.position) <= state.last_move / 2
        inward = jnp.where(usable & shrinking, target, state.low / 2 + state.high / 2)
        position = jnp.where(jnp.isinf(state.high), outward, inward)
        position = jnp.where(state.done, state.position, position)

        at = probe(downhill * position)
        before = downhill * at.slope < jnp.where(is_level(at), 0, -noise)
        low = jnp.where(before & ~state.done, position, state.low)
        high = jnp.where(before | state.done, state.high, position)
        done = state.done | is_level(at) | (high - low <= eps * jnp.maximum(low, unit))
        move = jnp.abs(position - state.position)
        return _Search(position, at, low, high, move, done, state.n_probes + 1)

    zero, infinity = jnp.zeros_like(noise), jnp.full_like(noise, jnp.inf)
    resting = ~(jnp.abs(start.slope) > noise)
    state = _Search(zero, start, zero, infinity, infinity, resting, jnp.int32(0))
    state = lax.while_loop(lambda s: ~s.done.all() & (s.n_probes < _MAX_PROBES), advance, state)

    target, usable = newton(state, 0)
    # On a nearly flat stretch a last, unchecked Newton step could land anywhere.
    usable &= ~resting & (target <= 2 * state.position)
    polished = jnp.where(usable, target, state.position)
    steps = downhill * jnp.where(is_level(state.at_position), polished, state.low)
    bounded = state.done | jnp.isfinite(state.high)
    return jnp.where(jnp.isfinite(start.slope) & bounded, steps, jnp.nan)


def differentiable_minimum(objective: Callable[[Any], Array], solution: Any, found: Array) -> Any:
    """Return `solution`, with derivatives for whatever `objective` closes over.

    They are NaN unless a minimum was `found` and its Hessian can be solved with.
    """
    flat, unravel = ravel_pytree(lax.stop_gradient(solution))

    def solve(hessian: Callable[[Array], Array], vector: Array) -> Array:
        # Conjugate gradients need no matrix, so a pytree of any size works. They square the
        # vector, hence the scaling, and fail without notice, hence the residual.
        eps = float(jnp.finfo(vector.dtype).eps)
        size = jnp.abs(vector).max()
        unit = vector / jnp.where(size > 0, size, 1)
        answer, _ = cg(hessian, unit, tol=eps, maxiter=10 * unit.size + 20)
        solved = jnp.abs(hessian(answer) - unit).max() <= eps**0.25
        return jnp.where(found & solved, answer * size, jnp.nan)

    return unravel(
        lax.custom_root(
            jax.grad(lambda point: objective(unravel(point))),
            flat,
            lambda _, point: point,
            lambda hessian, vector: lax.custom_linear_solve(hessian, vector, solve, symmetric=True),
        )
    )


def with_value(value: Array, formula: Array) -> Array:
    """Exactly `value`, with the derivatives of a finite `formula` that equals it up to rounding."""
    return lax.stop_gradient(value) + (formula - lax.stop_gradient(formula))


@jax.custom_jvp
def known(value: Array, formula: Array) -> Array:
    """`value`, which `formula` equals. Only a derivative then pays for the formula."""
    # JAX 0.10 needs the result batched wherever its tangent is. XLA drops the unused side.
    return jnp.where(True, value, formula)


@known.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Not `known` again: in a scan, JAX 0.10 forgets this rule before a second derivative.
    return primals[1], tangents[1]
