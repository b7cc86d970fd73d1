"""The working precision, and how 64-bit data enters it without losing its digits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels import rounding_level as rounding_level
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.hosts import own_span, pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

Data = np.ndarray | Array
"""Input as it arrives: on the host at its full width, or already in JAX."""

_SAMPLE_ROWS = 2048


def float_dtype() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def owned(values: Any) -> Any:
    """`values`, or a copy if they are NumPy's.

    JAX may share a NumPy array's memory, and read it after the caller has refilled it. So what is
    handed over must be a copy, unless the call waits for its results.
    """
    return values.copy("K") if isinstance(values, np.ndarray) else values


def narrow(values: Data) -> Array:
    """Round to the working precision. Host integers skip JAX's int32, where they would wrap."""
    return jnp.asarray(values.astype(float_dtype()))


def as_floating(values: Any) -> Array:
    """As a JAX array that keeps a floating dtype, and otherwise takes the working one."""
    if not isinstance(values, jax.Array | float):
        values = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    floating = isinstance(values, float) or jnp.issubdtype(values.dtype, jnp.floating)
    return jnp.asarray(owned(values)) if floating else narrow(values)


class FloatPair(NamedTuple):
    """Values held as `high + low`: about 48 bits in two float32 arrays."""

    high: Any
    low: Any
    """None where `high` has every digit."""

    def minus(self, centre: Data) -> Array:
        """The values relative to `centre`, one per column, rounded once the offset is gone."""
        difference = self.high - jnp.broadcast_to(centre, self.high.shape)
        if self.low is None:
            return jnp.asarray(difference)
        # Without the barrier XLA adds two constant operands first, which drops `low`.
        return lax.optimization_barrier(difference) + self.low


def loses_digits(values: Data) -> bool:
    """Whether `values` are concrete, and wider than the working precision."""
    integer = jnp.issubdtype(values.dtype, jnp.integer)
    wider = values.dtype.itemsize + integer > float_dtype().itemsize
    return wider and float_dtype() == np.float32 and not is_traced(values)


def combine_in_jax(*vectors: Data) -> bool:
    """Whether JAX must add or subtract these. If one has more digits than JAX keeps, NumPy does."""
    if is_traced(vectors) or is_spread(vectors):
        return True
    return is_resident(vectors) and not any(map(loses_digits, vectors))


def is_blurred(centre: Any, spread: Any) -> bool:
    """Whether float32 would hide a thousandth of the targets' `spread` at their `centre`."""
    centre, spread = np.asarray(centre), np.asarray(spread)
    resolution = np.abs(centre) * np.finfo(np.float32).eps
    return centre.dtype == np.float32 and (resolution > np.where(spread > 0, spread, 1) / 1e3).any()


def as_float_pair(values: Data) -> FloatPair:
    """`values` at the working precision, with the digits that plain rounding would drop.

    Host arrays stay on the host and may not be `owned`, for the caller to pad or to share out.
    """
    if not loses_digits(values):
        return FloatPair(values.astype(float_dtype(), copy=False), None)
    if is_resident(values):
        return _widen_integers(values)
    values = np.asarray(values)
    with np.errstate(over="ignore", invalid="ignore"):
        high = values.astype(np.float32)
        low = np.subtract(values, high, out=np.empty_like(high), casting="unsafe")
    low[~np.isfinite(high)] = 0
    return FloatPair(high, low)


@program()
def _widen_integers(values: Data) -> FloatPair:
    # float32 holds the upper 24 bits exactly, and the lowest 8.
    high, upper, lowest = (v.astype(np.float32) for v in (values, values >> 8 << 8, values & 255))
    return FloatPair(high, (upper - high) + lowest)


def centred(table: Data, centres: np.ndarray) -> Data:
    """An `(n, p)` table less its `choose_centres`, rounded only once they are gone."""
    if not loses_digits(table):
        return table.astype(float_dtype(), copy=False)
    if is_resident(table):
        return as_float_pair(table).minus(centres)
    rounded = np.empty(table.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.subtract(np.asarray(table), centres, out=rounded, casting="unsafe")


def choose_centres(table: Data, weights: Data) -> np.ndarray:
    """A centre for each column of an `(n, p)` table, at which float32 tells its values apart.

    The centre is zero where rounding loses nothing. Only the precision depends on the choice,
    so a sample of the rows is enough.
    """
    if not loses_digits(table):
        return np.zeros(table.shape[1], float_dtype())

    def draw(n_present: int) -> np.ndarray:
        first, n = own_span(n_present)
        # Evenly spaced rows could fall in step with periodic data.
        drawn = np.random.default_rng(0).choice(n, min(n, _SAMPLE_ROWS), replace=False) - first
        return drawn[(drawn >= 0) & (drawn < n_present)]

    sample = np.concatenate(pooled(_present_rows(table, weights, draw).astype(np.float64)))
    return np.array([centre_of(column) for column in sample.T], np.float32)


def spaced_rows(table: Data, weights: Data, most: int) -> np.ndarray:
    """On the host, up to `most` evenly spaced rows among those of positive weight."""
    return _present_rows(table, weights, lambda n: np.arange(0, n, -(-n // most) if n else 1))


@eagerly
def _present_rows(table: Data, weights: Data, choose: Callable[[int], np.ndarray]) -> np.ndarray:
    """Of the `m` rows of positive weight, those numbered `choose(m)`. No others leave a device."""
    if is_traced(weights) or is_spread(weights):
        rows: Data = choose(len(table))
    elif is_resident(weights):
        ranks = jnp.cumsum(weights > 0)
        rows = jnp.searchsorted(ranks, choose(int(ranks[-1])) + 1)
    else:
        n_present = int(np.count_nonzero(weights))
        rows = choose(n_present)
        rows = rows if n_present == len(table) else np.flatnonzero(weights)[rows]
    return np.asarray((table if is_resident(table) else np.asarray(table))[np.asarray(rows)])


def centre_of(column: np.ndarray) -> float:
    """That of some values at which float32 tells the most of them apart."""
    column = np.sort(column[np.abs(column) < np.finfo(np.float32).max / 2])
    if column.size == 0:
        return 0.0
    distinct = np.unique(column)
    # The median suits most columns, zero suits values over many magnitudes, and the median of the
    # distinct values suits timestamps among which one placeholder is the majority.
    candidates = np.array([column[column.size // 2], 0, distinct[distinct.size // 2]], np.float32)
    return max(candidates, key=lambda c: np.unique((distinct - c).astype(np.float32)).size)
