"""The robust scale of a booster's residuals."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._data.rows import Rows
from jaxfit._kernels import NORMAL_MAD, select_median
from jaxfit._kernels.rows import sum_rows


def medians(values: Array, weights: Array) -> Array:
    """The median of `(n,)` values, or of each of `(n, K)` columns."""
    if values.ndim == 1:
        return select_median(values, weights)
    return lax.map(lambda column: select_median(column, weights), values.T)


def residual_scales(rows: Rows, raw: Array, min_weight: Array, previous: Array) -> Array:
    """`residual_scale` at `(K, n)` predictions: one, or `(K,)` for as many columns of targets."""
    if rows.targets.ndim == 1:
        return residual_scale(rows, raw[0], min_weight, previous)

    def of_column(own: tuple[Array, Array, Array]) -> Array:
        return residual_scale(rows._replace(targets=own[0]), own[1], min_weight, own[2])

    return lax.map(of_column, (rows.targets.T, raw, previous))


def residual_scale(rows: Rows, predictions: Array, min_weight: Array, previous: Array) -> Array:
    """`median(|r|) / 0.6745` over `(n,)` rows, an estimate of the noise's standard deviation.

    With over half the rows exact that would be zero, and the others could never be learned. The
    median is then taken over those others, provided they could fill a leaf of `min_weight`. It
    is capped by the `previous` scale, since what a finished fit leaves inexact are its outliers.
    """
    targets, weights = rows.targets, rows.tempered
    sizes, eps = jnp.abs(targets - predictions), jnp.finfo(targets.dtype).eps
    is_exact = sizes <= 4 * eps * jnp.abs(predictions)
    sizes = jnp.where(is_exact, 0, sizes)

    def of_the_rest() -> Array:
        inexact = jnp.where(sizes > 0, weights, 0)
        total = sum_rows(inexact)
        scale = select_median(sizes, jnp.where(total > 0, inexact, weights)) / NORMAL_MAD
        return jnp.where(total >= min_weight, jnp.minimum(scale, previous), 0)

    median = select_median(sizes, weights)
    return lax.cond(median == 0, of_the_rest, lambda: median / NORMAL_MAD)
