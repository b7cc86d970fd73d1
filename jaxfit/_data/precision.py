"""The working precision, and how 64-bit data enters it without losing its digits.

A fit runs in float32 unless `jax_enable_x64` is set. Rounding a timestamp or a large ID straight to
float32 would merge neighbouring values. So such a column first has a centre subtracted, either on
the host (`centred`) or inside a compiled program, to which it travels as a `FloatPair`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._kernels import rounding_level as rounding_level
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._parallel.hosts import local_span, pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

Data: TypeAlias = np.ndarray | Array
"""An array as it arrived: on the host with all its bits, or already in JAX."""

_Value = TypeVar("_Value")

_SAMPLE_ROWS = 2048
"""The number of rows from which the centre of a column is chosen."""
LEAST_RESOLUTION = 16
"""A column must reach this many floats either side of its centre. Rounding then shrinks its slope
by under 1%."""


def float_dtype() -> np.dtype:
    """The working precision: float32, or float64 if the user has enabled it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def copy_if_numpy(values: _Value) -> _Value:
    """A copy of a NumPy array, or any other value as it is.

    JAX may share a NumPy array's memory, and read it after the caller has refilled it. So a user's
    array must be copied before JAX gets it, unless the call waits for its results.
    """
    return values.copy("K") if isinstance(values, np.ndarray) else values


def narrow(values: Data) -> Array:
    """Round to the working precision. The cast comes first, as JAX would wrap int64 to int32."""
    return jnp.asarray(values.astype(float_dtype()))


def as_floating(values: object) -> Array:
    """Convert to a JAX array. Floats keep their dtype, and the rest take the working precision."""
    if isinstance(values, float):
        return jnp.asarray(values)
    if isinstance(values, Array):
        array: Data = values
    else:
        array = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return jnp.asarray(copy_if_numpy(array))
    return narrow(array)


def loses_digits(values: Data) -> bool:
    """Whether `values` are concrete, and have a dtype that the working precision would round."""
    return _exceeds_float32(values.dtype) and float_dtype() == np.float32 and not is_traced(values)


@functools.cache
def _exceeds_float32(dtype: np.dtype) -> bool:
    # float32 has 24 bits for digits, so it cannot hold every integer of its own size.
    return dtype.itemsize + jnp.issubdtype(dtype, jnp.integer) > 4


def host_median(values: np.ndarray) -> np.ndarray:
    """`np.median` along the first axis, for floats without NaN, in a fraction of its time."""
    ordered, middle = np.sort(values.T).T, len(values) // 2
    return ordered[middle] / 2 + ordered[~middle] / 2


def combine_in_jax(*vectors: Data) -> bool:
    """Whether to add or subtract these arrays with JAX, and not with NumPy.

    Traced and sharded arrays leave no choice. Arrays on one accelerator stay there too, unless one
    of them has digits that only NumPy would keep.
    """
    if is_traced(vectors) or is_spread(vectors):
        return True
    return is_resident(vectors) and not any(map(loses_digits, vectors))


def is_blurred(centre: ArrayLike, spread: ArrayLike) -> bool:
    """Whether float32 is too coarse for values that vary by `spread` around a float32 `centre`.

    That is so if its rounding error there exceeds a thousandth of the spread, in any entry.
    """
    centre, spread = np.asarray(centre), np.asarray(spread)
    resolution = np.abs(centre) * np.finfo(np.float32).eps
    is_coarse = resolution > np.where(spread > 0, spread, 1) / 1e3
    return centre.dtype == np.float32 and bool(is_coarse.any())


class FloatPair(NamedTuple):
    """Values held as the sum `high + low`, which gives two float32 arrays about 48 bits.

    The arrays may be NumPy's until they are passed to a compiled program.
    """

    high: Array
    """The values, rounded to the working precision."""
    low: Array | None
    """What that rounding dropped, or None if the dtype had no more digits."""

    def with_low(self) -> "FloatPair":
        """With zeros for a missing `low`, so that one program takes values of any dtype."""
        if self.low is not None:
            return self
        return self._replace(low=cast(Array, np.zeros(self.high.shape, self.high.dtype)))

    def minus(self, centre: Data) -> Array:
        """The values less `centre`, which has one entry per column, with the low digits kept."""
        difference = self.high - jnp.broadcast_to(centre, self.high.shape)
        if self.low is None:
            return jnp.asarray(difference)
        # Without the barrier XLA adds two constant operands first, which drops `low`.
        return lax.optimization_barrier(difference) + self.low


def has_lost_digits(columns: Array) -> Array:
    """Whether rounding has left some column of `(n, ...)` floats only a few distinct values."""
    low, high = columns.min(axis=0), columns.max(axis=0)
    spacing = jnp.finfo(columns.dtype).eps * jnp.abs(high)
    return ((low < high) & (high - low < 2 * LEAST_RESOLUTION * spacing)).any()


def as_float_pair(values: Data) -> FloatPair:
    """Split `values` into their rounding to the working precision and the remainder.

    NumPy arrays stay on the host, for the caller to pad or shard. They may share the input's
    memory: see `copy_if_numpy`.
    """
    if not loses_digits(values):
        return FloatPair(high=cast(Array, values.astype(float_dtype(), copy=False)), low=None)
    if is_resident(values):
        return _split_integers(values)
    values = np.asarray(values)
    with np.errstate(over="ignore", invalid="ignore"):
        high = values.astype(np.float32)
        low = np.subtract(values, high, out=np.empty_like(high), casting="unsafe")
    low[~np.isfinite(high)] = 0
    return FloatPair(high=cast(Array, high), low=cast(Array, low))


@program()
def _split_integers(values: Data) -> FloatPair:
    """`as_float_pair` for 32-bit integers on a device, where there is no float64 to subtract in."""
    # float32 holds the upper 24 bits exactly, and the lowest 8.
    parts = values, values >> 8 << 8, values & 255
    high, upper, lowest = (cast(Array, part).astype(np.float32) for part in parts)
    return FloatPair(high=high, low=(upper - high) + lowest)


def centred(table: Data, centres: np.ndarray) -> Data:
    """Subtract its `choose_centres` from an `(n, p)` table, and only then round it."""
    if not loses_digits(table):
        return table.astype(float_dtype(), copy=False)
    if is_resident(table):
        return as_float_pair(table).minus(centres)
    rounded = np.empty(table.shape, np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.subtract(np.asarray(table), centres, out=rounded, casting="unsafe")


def choose_centres(table: Data, weights: Data) -> np.ndarray:
    """For each column of an `(n, p)` table, a centre around which float32 tells its values apart.

    The centres are zero if rounding loses nothing. Only the precision of a fit depends on them, so
    a sample of the rows is enough.
    """
    if not loses_digits(table):
        return np.zeros(table.shape[1], float_dtype())

    def draw(n_local: int) -> np.ndarray:
        # Every process draws the same sample of all processes' rows, and keeps those that it has.
        first, n = local_span(n_local)
        if n <= _SAMPLE_ROWS:
            return np.arange(n_local)
        drawn = _sample_of(n) - first
        return drawn[(drawn >= 0) & (drawn < n_local)]

    sample = np.concatenate(pooled(_fetch_rows(table, weights, draw).astype(np.float64)))
    if not len(sample):
        return np.zeros(table.shape[1], np.float32)
    # The median is the first choice of `centre_of`, so it is right wherever it merges no values.
    columns = np.sort(np.ascontiguousarray(sample.T))
    with np.errstate(over="ignore", invalid="ignore"):
        centres = columns[:, len(sample) // 2].astype(np.float32)
        rounded = (columns - centres[:, None]).astype(np.float32)
    merges = (rounded[:, 1:] == rounded[:, :-1]) & (columns[:, 1:] != columns[:, :-1])
    is_in_range = np.maximum(-columns[:, 0], columns[:, -1]) < np.finfo(np.float32).max / 2
    for j in np.flatnonzero(merges.any(axis=1) | ~is_in_range):
        centres[j] = centre_of(columns[j])
    return centres


@functools.lru_cache(maxsize=8)
def _sample_of(n: int) -> np.ndarray:
    """Random numbers of rows, since evenly spaced ones could fall in step with periodic data."""
    return np.sort(np.random.default_rng(0).choice(n, _SAMPLE_ROWS, replace=False))


def centre_of(column: np.ndarray) -> float:
    """Of three candidate centres, the one around which float32 keeps most values distinct."""
    column = np.sort(column[np.abs(column) < np.finfo(np.float32).max / 2])
    if column.size == 0:
        return 0.0
    distinct = np.unique(column)
    # The median suits most columns, zero suits values over many magnitudes, and the median of the
    # distinct values suits timestamps among which one placeholder is the majority.
    candidates = np.array([column[column.size // 2], 0, distinct[distinct.size // 2]], np.float32)
    return max(candidates, key=lambda c: np.unique((distinct - c).astype(np.float32)).size)


def spaced_rows(table: Data, weights: Data, most: int) -> np.ndarray:
    """Fetch up to `most` evenly spaced rows to the host, from among those of positive weight."""
    return _fetch_rows(table, weights, lambda n: np.arange(0, n, -(-n // most) if n else 1))


def _fetch_rows(table: Data, weights: Data, choose: Callable[[int], np.ndarray]) -> np.ndarray:
    """Number the `m` rows of positive weight from 0, and fetch those that `choose(m)` lists.

    No other row leaves its device. Traced or sharded weights are all taken to be positive.
    """
    if isinstance(table, np.ndarray) and isinstance(weights, np.ndarray):
        return np.asarray(table)[_chosen_on_host(weights, choose)]
    with jax.core.eval_context():
        if is_traced(weights) or is_spread(weights):
            rows: Data = choose(len(table))
        elif is_resident(weights):
            ranks = jnp.cumsum(weights > 0)
            rows = jnp.searchsorted(ranks, choose(int(ranks[-1])) + 1)
        else:
            rows = _chosen_on_host(np.asarray(weights), choose)
        return np.asarray((table if is_resident(table) else np.asarray(table))[np.asarray(rows)])


def _chosen_on_host(weights: np.ndarray, choose: Callable[[int], np.ndarray]) -> np.ndarray:
    n_present = int(np.count_nonzero(weights))
    rows = choose(n_present)
    return rows if n_present == len(weights) else np.flatnonzero(weights)[rows]
