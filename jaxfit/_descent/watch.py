"""Telling from a descent's steps alone why it is not reaching its tolerance.

Nothing here takes the objective's value as proof of a minimum, since one huge term would blind
it. Vectors are the parameters of any pytree, flattened.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from jaxfit._numerics import norm

NOISE_ULPS = 64
"""Rounding in a gradient can move a parameter by about this many units in the last place."""

_SHORTEST_WINDOW = 16


class Headway(NamedTuple):
    """Notices, a window of steps at a time, when only rounding moves the parameters."""

    opened: Array
    """The step at which this window began."""
    anchor: Array
    """The parameters at that step."""
    travelled: Array
    """How far the optimizer has since asked each to move, back and forth."""
    last_pace: Array
    """The mean update in the window before."""
    idle: Array
    """The steps before the first update: a warm-up, or the period of gradient accumulation."""
    size: Array
    """The magnitude against which rounding is judged."""
    lost: Array

    @classmethod
    def start(cls, point: Array, size: Array | float) -> Self:
        size = jnp.maximum(jnp.abs(point).max(), size).astype(point.dtype)
        step, pace = jnp.int32(0), jnp.zeros_like(size)
        return cls(step, point, jnp.zeros_like(point), pace, step, size, jnp.array(False))

    def after(self, step: Array, point: Array, update: Array, eps: Array) -> Self:
        """Take in the `update` that brought step number `step`, from 1, to `point`."""
        idle = self.idle + ((self.idle == step - 1) & ~update.any())
        travelled = self.travelled + jnp.abs(update)
        size = jnp.maximum(self.size, jnp.abs(point).max())
        length = step - self.opened
        # Windows lengthen with the run, so that slow convergence still shows within one.
        closes = length >= _SHORTEST_WINDOW + idle + self.opened // 8

        net = jnp.abs(point - self.anchor)
        in_place = (net <= 2 * eps * jnp.abs(point)) | (net <= travelled / 2)
        tiny = travelled / length <= NOISE_ULPS * eps * size
        # Shrinking updates are still converging, and growing ones are still warming up.
        pace = travelled.max() / length
        steady = (pace >= self.last_pace / 2) & (pace <= self.last_pace * 1.1)
        return self._replace(
            opened=jnp.where(closes, step, self.opened),
            anchor=jnp.where(closes, point, self.anchor),
            travelled=jnp.where(closes, 0, travelled),
            last_pace=jnp.where(closes, pace, self.last_pace),
            idle=idle,
            size=size,
            lost=closes & steady & (in_place & tiny).all(),
        )


class Overshoot(NamedTuple):
    """Notices a run that bounces across the minimum.

    A bounded gradient such as Huber's never overflows, so this is how its divergence looks.
    """

    direction: Array
    """The last gradient, of unit length."""
    reversals: Array
    """How often it swung back in the second half of the run, less how often it did not."""
    first: Array
    """The norm of the first gradient."""
    best: Array
    """The smallest norm in the first half."""
    latest: Array
    """The largest norm in the last quarter."""

    @classmethod
    def start(cls, point: Array) -> Self:
        zero = jnp.zeros((), point.dtype)
        return cls(jnp.zeros_like(point), jnp.int32(0), zero, zero + jnp.inf, zero)

    def after(self, step: Array, max_steps: Array, gradient: Array) -> Self:
        """Take in the `gradient` of step number `step`, from 1."""
        length = norm(gradient)
        direction = gradient / length
        half = max_steps // 2
        late, last = step > half, step > half + (max_steps - half) // 2
        # Far smaller swings than the first gradient are jitter at the bottom, as Adam's are.
        turned = ((direction * self.direction).sum() < -0.5) & (length >= self.first / 1e3)
        return self._replace(
            direction=direction,
            reversals=self.reversals + jnp.where(late, 2 * turned.astype(jnp.int32) - 1, 0),
            first=jnp.where(step == 1, length, self.first),
            best=jnp.where(late, self.best, jnp.minimum(self.best, length)),
            latest=jnp.maximum(self.latest, jnp.where(last, length, 0)),
        )

    @property
    def persists(self) -> Array:
        """Whether most steps bounce, and the bounces do not die down."""
        return (self.reversals > 0) & (self.latest >= 0.95 * self.best)


def is_stationary(gradient: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether each partial derivative at `point` is below what a move of `radius` makes of it.

    That holds beside a minimum, smooth or not, and fails where the steps merely became too small.
    """
    here = gradient(point)
    # Coupled parameters can cancel each other's effect along one direction, but hardly along all.
    mixtures = jax.random.uniform(jax.random.key(0), (2, len(point)), point.dtype, -1, 1)
    directions = jnp.concatenate([-jnp.sign(here)[None], mixtures])
    changes = jax.lax.map(lambda d: jnp.abs(gradient(point + radius * d) - here), directions)
    return (jnp.abs(here) <= changes.max(axis=0)).all()


def valley_leads_lower(objective: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether the objective is clearly lower well beyond `radius`, along Newton's direction.

    The floor of a narrow valley passes `is_stationary`, because the walls swamp its slope. Rounding
    leaves Newton's step pointing along such a floor, but with any length and either sign.
    """
    gradient, hessian = jax.linearize(jax.grad(objective), point)
    step, _ = cg(hessian, gradient / norm(gradient), tol=0, maxiter=min(2 * len(point), 100))
    step /= jnp.abs(step / radius).max()
    lengths = 4 ** jnp.arange(2, 12, dtype=point.dtype)
    values = jax.lax.map(lambda t: objective(point + t * step), jnp.append(lengths, -lengths))
    here = objective(point)
    return (values < here - jnp.finfo(here.dtype).eps ** 0.5 * jnp.abs(here)).any()
