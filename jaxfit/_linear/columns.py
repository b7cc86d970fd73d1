"""Turning the user's table into the solver's columns: centred, scaled and transposed."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.precision import Data, centred, float_dtype
from jaxfit._data.rows import aligned_zeros
from jaxfit._kernels.rows import from_each, is_split, max_rows
from jaxfit._parallel.programs import program

_BLOCK_CELLS = 2**18


class Columns(NamedTuple):
    """`(X - centres) / units`, transposed, under a row for the intercept."""

    values: Any
    """`(p + 1, n)`, within [-1, 1]. Rows of weight zero hold zeros."""
    centres: Data
    units: Data
    """`(p,)`, and not finite for a column that is not."""


def _typical_rows(xp: Any, weights: Data) -> Data:
    rows = xp.asarray([(2 * (10 * i % 27) + 1) * len(weights) // 54 for i in range(27)])
    return xp.where(weights[rows] > 0, rows, weights.argmax())


def _typical(xp: Any, sample: Data) -> Data:
    """A value from the midst of each column of 27 rows: a median of medians.

    Only precision depends on a centre. One taken from the data leaves a constant column exactly
    zero, and unlike the mean it does not follow a sentinel such as 999999.
    """
    while len(sample) > 1:
        a, b, c = xp.split(sample, 3)
        sample = xp.clip(c, xp.minimum(a, b), xp.maximum(a, b))
    return sample[0]


def _typical_on_device(X: Array, weights: Array) -> Data:
    """`_typical` of a table, or the median of those of the devices that hold any of its rows."""
    typical = _typical(jnp, X[_typical_rows(jnp, weights)])
    if not is_split():
        return typical
    offers = from_each(jnp.where((weights > 0).any(), typical, jnp.nan))
    return jnp.nanquantile(offers, 0.5, axis=0, method="lower")


@program("intercept")
def on_device(X: Any, weights: Any, intercept: bool, medians: Array | None = None) -> Columns:
    """The columns of an `(n, p)` table, which may be traced."""
    typical = _typical_on_device(*lax.stop_gradient((X, weights))) if medians is None else medians
    centres = jnp.asarray(lax.stop_gradient(typical)) if intercept else jnp.zeros_like(typical)
    moved = jnp.where(weights[:, None] > 0, X - centres[None], 0)
    # On CPU the maximum of many values can pass over a NaN.
    largest = max_rows(lax.stop_gradient(jnp.where(jnp.isnan(moved), jnp.inf, jnp.abs(moved))))
    units = jnp.where(largest == 0, 1, largest)
    usable = jnp.isfinite(units)
    centres = jnp.where(usable, centres, 0)
    # XLA would store the transposed table before adding a row to it. So the first column comes
    # twice, and the intercept then replaces it.
    wide, shifts, divisors, is_usable = (
        jnp.concatenate([part[..., :1], part], axis=-1)
        for part in (X, centres[None], jnp.where(usable, units, 1)[None], usable[None])
    )
    scaled = (jnp.where((weights[:, None] > 0) & is_usable, wide - shifts, 0) / divisors).T
    values = jnp.where(jnp.arange(len(scaled))[:, None] == 0, intercept, scaled)
    return Columns(values, centres, units)


@np.errstate(over="ignore", invalid="ignore")
def on_host(
    X: np.ndarray, weights: np.ndarray, intercept: bool, offsets: np.ndarray, n_rows: int
) -> Columns:
    """`on_device` for `X - offsets` padded to `n_rows`, in the one copy that is needed anyway.

    On a million rows that saves three more copies, which take as long as the fit.
    """
    (n, p), dtype = X.shape, float_dtype()
    centres = np.zeros(p, dtype)
    if intercept:
        centres[:] = _typical(np, centred(X[_typical_rows(np, weights)], offsets))
    values = aligned_zeros((p + 1, n_rows), dtype)
    values[0] = intercept
    size = max(_BLOCK_CELLS // p, 64)

    @np.errstate(over="ignore", invalid="ignore")
    def fill(start: int) -> np.ndarray:
        rows = slice(start, min(start + size, n))
        block = values[1:, rows]
        np.subtract(X[rows].T, offsets[:, None], out=block, casting="unsafe", order="C")
        block -= centres[:, None]
        block[:, weights[rows] == 0] = 0
        return np.maximum(block.max(axis=1), -block.min(axis=1))

    with ThreadPoolExecutor(2) as pool:
        largest = np.max(list(pool.map(fill, range(0, n, size))), axis=0)
    units = np.where(largest == 0, 1, largest)
    values[1:] /= units[:, None]
    return Columns(values, centres, units)
