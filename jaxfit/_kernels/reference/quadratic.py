"""The minimum of a quadratic with an L1 penalty and bounds, by the active-set method.

A coordinate is free, or held at a bound or at zero. Each turn moves the free ones towards their
minimum. It then holds those that got in the way, or else frees those that are pulled hardest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxfit._kernels.reference.products import dot
from jaxfit._kernels.tables import Constraints


class _State(NamedTuple):
    x: Array
    pull: Array
    sign: Array
    """The side of zero that a free coordinate is on, or 0 if it is held."""
    turns_left: Array


def minimise_quadratic(matrix: Array, pull: Array, start: Array, limits: Constraints) -> Array:
    l1, lower, upper = limits
    unit = lax.rsqrt(jnp.diag(matrix))
    scaled = unit[:, None] * matrix * unit[None]

    def turn(state: _State) -> _State:
        x, pull, sign, turns_left = state
        free = sign != 0
        factor = lax.linalg.cholesky(scaled * (free[:, None] & free[None]) + jnp.diag(~free))
        move = unit * cho_solve((factor, True), jnp.where(free, unit * (pull - l1 * sign), 0))
        stop = jnp.where(move > 0, upper, lower)
        stop = jnp.where((l1 > 0) & (move * sign < 0) & (stop * sign < 0), 0, stop)
        capacity = jnp.where(move == 0, 1, (stop - x) / move)
        share = jnp.clip(capacity.min(), 0, 1)
        blocked = (capacity <= share) & (share < 1)
        x, pull = jnp.where(blocked, stop, x + share * move), pull - dot(matrix, share * move)

        up = jnp.where(x < upper, pull - jnp.where(x >= 0, l1, -l1), 0)
        down = jnp.where(x > lower, -pull - jnp.where(x <= 0, l1, -l1), 0)
        excess = jnp.maximum(up, down)
        is_real = ~free & (share == 1) & (excess > 4 * jnp.finfo(x.dtype).eps * jnp.abs(pull))
        strain = jnp.where(is_real, excess * unit, 0)
        freed = strain > strain.max() / 2
        sign = jnp.where(freed, jnp.sign(jnp.where(x == 0, up - down, x)), sign * ~blocked)
        return _State(x, pull, sign, jnp.where((blocked | freed).any(), turns_left - 1, 0))

    sign = jnp.where(limits.holds(start), 0, jnp.where(start < 0, -1, 1)).astype(start.dtype)
    first = _State(start, pull, sign, jnp.int32(10 * len(start) + 50))
    return lax.while_loop(lambda state: state.turns_left > 0, turn, first).x
