"""Losses as pure, elementwise functions of the residual `r = y - prediction`.

`jnp.where` differentiates both of its branches, and an infinity in the unused one would make the
derivative NaN. So each branch gets a harmless input wherever it is unused. A NaN residual always
takes a branch that passes it on to the derivative.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.checks import NON_NEGATIVE, Range, require
from jaxfit._data.precision import as_floating, copy_if_numpy

PROBABILITY = Range(lambda q: (q > 0) & (q < 1), "strictly between 0 and 1")


def with_threshold(r: ArrayLike, delta: ArrayLike) -> tuple[Array, Array]:
    """Check `delta`, and return `r` and `delta` as arrays of the floating dtype of `r`."""
    require(delta, "delta", NON_NEGATIVE)
    r = as_floating(r)
    return r, jnp.asarray(copy_if_numpy(delta), r.dtype)


def with_quantile(r: ArrayLike, q: ArrayLike) -> tuple[Array, Array]:
    """Check `q`, and return `r` and `q` as arrays of the floating dtype of `r`."""
    require(q, "q", PROBABILITY)
    r = as_floating(r)
    return r, jnp.asarray(copy_if_numpy(q), r.dtype)


def ratio(numerator: Array, denominator: Array) -> Array:
    """Divide, with 1 in place of a zero denominator. A perfect fit has a threshold of zero."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def squared(r: ArrayLike) -> Array:
    """`r**2`, with derivative `2*r`. The result has the shape of `r`."""
    return jnp.square(as_floating(r))


def absolute(r: ArrayLike) -> Array:
    """`|r|`, with derivative `sign(r)`, which is 0 at 0. The result has the shape of `r`."""
    r = as_floating(r)
    # JAX gives `abs` a slope of 1 at 0, which would push rows that are already exact.
    return r * jnp.sign(r)


def pinball(r: ArrayLike, q: ArrayLike) -> Array:
    """`q*r` above 0 and `(q - 1)*r` below: minimised by the `q`-quantile.

    The derivative at 0 is 0. The result has the broadcast shape of `r` and `q`.
    """
    r, q = with_quantile(r, q)
    return absolute(r) * jnp.where(r > 0, q, 1 - q)


def huber(r: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`r**2/2` for `|r| <= delta`, and `delta*(|r| - delta/2)` beyond.

    The derivative is exactly `clip(r, -delta, delta)`, and the second derivative at the threshold
    is 1. The result has the broadcast shape of `r` and `delta`.
    """
    r, delta = with_threshold(r, delta)
    outside = jnp.abs(r) > delta
    slope = jnp.where(outside, delta, 0)
    return jnp.square(jnp.where(outside, 0, r)) / 2 + slope * (jnp.abs(r) - slope / 2)


def pseudo_huber(r: ArrayLike, delta: ArrayLike) -> Array:
    """`delta**2 * (sqrt(1 + (r/delta)**2) - 1)`, a smooth Huber loss.

    The result has the broadcast shape of `r` and `delta`.
    """
    r, delta = with_threshold(r, delta)
    outside = jnp.abs(r) > delta
    near, far = jnp.where(outside, 0, r), jnp.where(outside, jnp.abs(r), 1)
    slope = jnp.where(outside, delta, 0)
    # The textbook form cancels for small residuals and overflows for large ones.
    inner = jnp.square(near) / (1 + jnp.sqrt(1 + jnp.square(ratio(near, delta))))
    return inner + slope * (far * jnp.sqrt(1 + jnp.square(slope / far)) - slope)


def tukey(r: ArrayLike, delta: ArrayLike) -> Array:
    """Tukey's bisquare: `delta**2/6 * (1 - (1 - (r/delta)**2)**3)`, constant beyond `delta`.

    The result has the broadcast shape of `r` and `delta`.
    """
    r, delta = with_threshold(r, delta)
    capped = jnp.where(jnp.abs(r) >= delta, delta, r)
    # This uses `1 - v**3 = (1 - v) * (1 + v + v**2)`, whose left side cancels for small residuals.
    v = 1 - jnp.square(ratio(capped, delta))
    return jnp.square(capped) / 6 * (1 + v + jnp.square(v))


def cauchy(r: ArrayLike, delta: ArrayLike) -> Array:
    """`delta**2/2 * log(1 + (r/delta)**2)`.

    The result has the broadcast shape of `r` and `delta`.
    """
    r, delta = with_threshold(r, delta)
    outside = jnp.abs(r) > 100 * delta
    near, far = jnp.where(outside, 0, r), jnp.where(outside, jnp.abs(r), 1)
    inner = jnp.log1p(jnp.square(ratio(near, delta))) / 2
    # Far out even `r/delta` can overflow, so the logarithms are taken apart.
    width = jnp.where(outside & (delta > 0), delta, 1)
    outer = jnp.log(far) - jnp.log(width) + jnp.log1p(jnp.square(width / far)) / 2
    return jnp.square(delta) * jnp.where(outside, outer, inner)


def log_cosh(r: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`delta**2 * log(cosh(r/delta))`, which is `log(cosh(r))` by default.

    The result has the broadcast shape of `r` and `delta`.
    """
    r, delta = with_threshold(r, delta)
    outside = jnp.abs(r) > delta
    near, far = jnp.where(outside, 0, r), jnp.where(outside, jnp.abs(r), 0)
    inner = delta * jnp.log1p(2 * jnp.square(jnp.sinh(ratio(near, delta) / 2)))
    # The tail has vanished long before the cap, which keeps the ratio from overflowing.
    tail = jnp.exp(-2 * ratio(jnp.minimum(far, 400 * delta), delta))
    outer = far + delta * (jnp.log1p(tail) - math.log(2))
    return delta * jnp.where(outside, outer, inner)
