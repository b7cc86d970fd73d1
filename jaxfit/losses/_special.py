"""The special functions behind `Distribution`, made of elementary ones.

JAX's own will not do. Differences of its `gammaln` cancel in float32, and its incomplete gamma and
beta functions have no second derivatives in their shapes. These have derivatives of every order.
As in `_functions.py`, a branch gets a harmless input wherever it is unused.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, logsumexp

Tails: TypeAlias = tuple[Array, Array]
"""`log P(Y <= y)` and `log P(Y > y)`."""

LOG_ROOT_2PI = math.log(2 * math.pi) / 2
_STIRLING_SERIES = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """The polynomial with these coefficients, the constant first."""
    highest = jnp.full_like(x, coefficients[-1])
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], highest)


def bounded_exp(x: Array) -> Array:
    """`exp(x)`, continued along its tangent from where its square would come near overflow."""
    limit = 0.4 * math.log(jnp.finfo(x.dtype).max)
    capped = jnp.where(x > limit, limit, x)
    return jnp.exp(capped) * (1 + (x - capped))


def exp_remainder(x: Array) -> Array:
    """`exp(x) - 1 - x`. Near zero that cancels, so its Taylor series is used there."""
    is_small, n_terms = jnp.abs(x) < 0.25, 10 if x.dtype == np.float64 else 6
    small = jnp.where(is_small, x, 0)
    series = _polynomial([1 / math.factorial(k + 2) for k in range(n_terms)], small)
    return jnp.where(is_small, jnp.square(small) * series, bounded_exp(x) - 1 - x)


def stirling_remainder(log_a: Array) -> Array:
    """`log(gamma(a))` less Stirling's approximation, `(a - 1/2)*log(a) - a + log(2*pi)/2`.

    Below 8, the series is taken at `a + 8` and brought down by `gamma(a + 1) = a * gamma(a)`.
    """
    is_small = log_a < math.log(8)
    a = jnp.exp(jnp.where(is_small, log_a, 0))
    log_large = jnp.where(is_small, jnp.log(a + 8), log_a)
    inverse = jnp.exp(-log_large)
    product = functools.reduce(jnp.multiply, (a + k for k in range(1, 8)))
    descent = (a + 7.5) * log_large - 8 - (a + 0.5) * log_a - jnp.log(product)
    return inverse * _polynomial(_STIRLING_SERIES, inverse**2) + jnp.where(is_small, descent, 0)


def _with_complement(log_tail: Array, is_upper: Array) -> Tails:
    """Both tails, from the one that is known to be far enough from 1 to give the other."""
    other = jnp.log1p(-jnp.exp(jnp.minimum(log_tail, -jnp.finfo(log_tail.dtype).eps)))
    return jnp.where(is_upper, other, log_tail), jnp.where(is_upper, log_tail, other)


def normal_tails(z: Array) -> Tails:
    """The tails of the standard normal distribution.

    Far out they come from Laplace's continued fraction. The second derivative of JAX's `log_ndtr`
    cancels there, and has no correct digit at `z = -100` in float32.
    """
    is_upper = z > 0
    size = jnp.minimum(jnp.where(is_upper, z, -z), jnp.finfo(z.dtype).max ** 0.25)
    switch = 15 if z.dtype == np.float64 else 5
    is_far = size > switch
    near, far = jnp.where(is_far, 0, size), jnp.where(is_far, size, switch)
    fraction = functools.reduce(lambda rest, k: far + k / rest, range(8, 0, -1), far)
    log_far = -jnp.square(far) / 2 - LOG_ROOT_2PI - jnp.log(fraction)
    log_near = jnp.log(erfc(near / math.sqrt(2)) / 2)
    return _with_complement(jnp.where(is_far, log_far, log_near), is_upper)


def integrated_tails(
    log_kernel: Callable[..., Array], log_peak: Array, x: Array, *parameters: Array
) -> Tails:
    """The tails at `x` of a log-concave density with its mode at 0, by Gauss-Legendre quadrature.

    The density is `exp(log_peak + log_kernel(x, *parameters))`. It is integrated from `x` away from
    the mode, for as far as it matters. The nodes are at `sinh` of evenly weighted distances, which
    resolves both the start of a long tail and its end.
    """
    is_upper, is_float64 = x > 0, x.dtype == np.float64
    sign = jnp.where(is_upper, 1, -1).astype(x.dtype)
    n_nodes, negligible_fall = (40, 40) if is_float64 else (16, 22)

    # A bisection finds the logarithm of the distance at which the density has become negligible.
    start, *fixed = lax.stop_gradient((x, *parameters))
    negligible = log_kernel(start, *fixed) - negligible_fall

    def bisect(log_reach: Array, step: Array) -> tuple[Array, None]:
        is_beyond = log_kernel(start + sign * jnp.exp(log_reach - step), *fixed) <= negligible
        return jnp.where(is_beyond, log_reach - step, log_reach), None

    steps = jnp.asarray(16 / 2 ** np.arange(10), x.dtype)
    log_reach, _ = lax.scan(bisect, jnp.full_like(negligible, 12), steps)
    length = jnp.arcsinh(jnp.exp(log_reach))
    at_x = log_kernel(x, *parameters)

    def log_term(node: Array, weight: Array) -> Array:
        distance, stretch = jnp.sinh(node * length), jnp.cosh(node * length) * length
        # Less the value at `x`, the derivatives are small, and their moments do not cancel.
        return log_kernel(x + sign * distance, *parameters) - at_x + jnp.log(weight * stretch)

    nodes, weights = np.polynomial.legendre.leggauss(n_nodes)
    terms = jax.vmap(log_term)(
        jnp.asarray((nodes + 1) / 2, x.dtype), jnp.asarray(weights / 2, x.dtype)
    )
    return _with_complement(log_peak + at_x + logsumexp(terms, axis=0), is_upper)
