"""Closed-form derivatives, to compare with autodiff. No fitter uses them.

Each `name_grad` is the derivative of `jaxfit.losses.name` with respect to the residual `r`, and
has the broadcast shape of its arguments.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_vector
from jaxfit._data.precision import as_floating
from jaxfit.losses._functions import ratio, with_quantile, with_threshold

__all__ = [
    "absolute_grad",
    "cauchy_grad",
    "huber_grad",
    "line_grad",
    "log_cosh_grad",
    "pinball_grad",
    "pseudo_huber_grad",
    "squared_grad",
    "squared_line_grad",
    "tukey_grad",
]

_Pair = tuple[ArrayLike, ArrayLike]


def squared_grad(r: ArrayLike) -> Array:
    """`2*r`."""
    return 2 * as_floating(r)


def absolute_grad(r: ArrayLike) -> Array:
    """`sign(r)`, which is 0 at 0."""
    return jnp.sign(as_floating(r))


def pinball_grad(r: ArrayLike, q: ArrayLike) -> Array:
    """`q` above 0, `q - 1` below, and 0 at 0."""
    r, q = with_quantile(r, q)
    return jnp.sign(r) * jnp.where(r > 0, q, 1 - q)


def huber_grad(r: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`clip(r, -delta, delta)`."""
    r, delta = with_threshold(r, delta)
    return jnp.clip(r, -delta, delta)


def pseudo_huber_grad(r: ArrayLike, delta: ArrayLike) -> Array:
    """`r / sqrt(1 + (r/delta)**2)`."""
    r, delta = with_threshold(r, delta)
    return ratio(r, jnp.hypot(r, delta)) * delta


def tukey_grad(r: ArrayLike, delta: ArrayLike) -> Array:
    """`r * (1 - (r/delta)**2)**2` for `|r| < delta`, and 0 beyond."""
    r, delta = with_threshold(r, delta)
    return jnp.where(jnp.abs(r) >= delta, 0, r * jnp.square(1 - jnp.square(r / delta)))


def cauchy_grad(r: ArrayLike, delta: ArrayLike) -> Array:
    """`r / (1 + (r/delta)**2)`."""
    r, delta = with_threshold(r, delta)
    # This is the product of two bounded factors, so that no square can overflow.
    cosine = ratio(delta, jnp.hypot(r, delta))
    return pseudo_huber_grad(r, delta) * cosine


def log_cosh_grad(r: ArrayLike, delta: ArrayLike = 1.0) -> Array:
    """`delta * tanh(r/delta)`."""
    r, delta = with_threshold(r, delta)
    return jnp.tanh(ratio(r, delta)) * delta


def line_grad(params: _Pair, x: ArrayLike, y: ArrayLike, delta: ArrayLike) -> tuple[Array, Array]:
    """The gradient of `mean(huber(y - (m*x + b), delta))`.

    Args:
        params: the scalars `(m, b)`.
        x, y: shape `(n,)`.
        delta: the Huber threshold.

    Returns:
        The scalars `(-mean(psi*x), -mean(psi))`, where `psi` is the clipped residual.
    """
    return _line_grad(params, x, y, lambda r: huber_grad(r, delta))


def squared_line_grad(params: _Pair, x: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
    """The gradient of `mean((y - (m*x + b))**2)`, with shapes as in `line_grad`."""
    return _line_grad(params, x, y, squared_grad)


def _line_grad(
    params: _Pair, x: ArrayLike, y: ArrayLike, derivative: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """The gradient for `(m, b)` of a line's mean loss, whose `derivative` takes the residuals."""
    m, b = params
    x = as_floating(as_vector(x, "x"))
    y = as_floating(as_vector(y, "y", ("x", x)))
    psi = derivative(y - (x * m + b))
    return -jnp.mean(psi * x), -jnp.mean(psi)
