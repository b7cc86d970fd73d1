"""Refusing bad values, with an error that names the argument, the first bad entry and the cure.

These checks see concrete values only. Under a transform they pass, and the compiled fit tests the
same `Range` and reports `Status.INVALID_INPUT`. A row of weight zero may hold anything. An array on
an accelerator, or on several devices, is checked where it is.
"""

import functools
from collections.abc import Callable, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from jaxfit._data.precision import Data, float_dtype, host_median, loses_digits, spaced_rows
from jaxfit._data.sparse import Matrix, entry_rows, is_sparse
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_MAX_ROWS = 2**31 - 2**27
"""The largest padded number of rows that int32 can index."""
_SAMPLE_ROWS = 2048
"""The number of rows that `require_resolved` fetches from an accelerator."""
_BLOCK_CELLS = 2**16
"""The host tests this many values at a time, so that its temporary arrays stay in the cache."""


class Range(NamedTuple):
    """The values that an argument may take, such as `Range(lambda y: y >= 0, "a count")`.

    Attributes:
        holds: an elementwise test that works on both NumPy and JAX arrays.
        words: the end of the sentence "y must be ...", for the error message.
    """

    holds: Callable[[Any], Any]
    words: str


FINITE = Range(lambda v: abs(v) < np.inf, "finite")
POSITIVE = Range(lambda v: v > 0, "positive")
POSITIVE_FINITE = Range(lambda v: (v > 0) & (v < np.inf), "positive and finite")
NON_NEGATIVE = Range(lambda v: v >= 0, "zero or more")
NON_NEGATIVE_FINITE = Range(lambda v: (v >= 0) & (v < np.inf), "finite and not negative")


# A range's test is a static argument of compiled programs, so a new one would compile again.
@functools.cache
def class_codes(n_classes: int = 2**24) -> Range:
    """The whole numbers from 0 to `n_classes - 1`. The default is all that float32 can count."""
    words = f"a whole number from 0 to {n_classes - 1}"
    return Range(lambda v: (v >= 0) & (v < n_classes) & (v == v.round()), words)


def require(
    values: ArrayLike | sparse.csr_array, name: str, allowed: Range, weights: Data | None = None
) -> None:
    """Refuse values outside `allowed`. Of a sparse table, only the stored entries are tested."""
    if is_traced((values, weights)):
        return
    array: Matrix = values if is_resident(values) or is_sparse(values) else np.asarray(values)
    stored = _stored(array)
    if not holds_everywhere(stored, allowed):
        with np.errstate(invalid="ignore"), jax.core.eval_context():
            is_bad = ~allowed.holds(stored.astype(float) if is_resident(stored) else stored)
        _raise_for_first(is_bad, array, name, weights, f"must be {allowed.words}")


def holds_everywhere(values: Data, allowed: Range, columns: tuple[int, ...] = ()) -> bool:
    """Whether all concrete `values` are `allowed`. `columns` limits the test to those of a table.

    On a device this is one program, which allocates no array of flags.
    """
    if is_resident(values):
        with jax.core.eval_context():
            return bool(_holds_everywhere(values, allowed.holds, columns))
    values = values[:, columns] if columns else values
    n_blocks = 1 + values.size // _BLOCK_CELLS
    blocks = np.array_split(values, n_blocks) if n_blocks > 1 else [values]
    with np.errstate(invalid="ignore"):
        return all(np.asarray(allowed.holds(np.atleast_1d(block))).all() for block in blocks)


@program("holds", "columns")
def _holds_everywhere(values: Data, holds: Callable, columns: tuple[int, ...]) -> jax.Array:
    # In a small integer type, JAX would wrap the limits of the range.
    return jnp.all(holds((values[:, np.array(columns)] if columns else values).astype(float)))


def require_rows(values: Sized | sparse.csr_array, name: str) -> None:
    """Refuse a table with no rows, or with more than int32 can index, over all processes."""
    n = sum(pooled(values.shape[0] if hasattr(values, "shape") else len(values)))
    if n == 0:
        raise ValueError(f"{name} has no rows.")
    if n > _MAX_ROWS:
        raise ValueError(
            f"{name} has {n:,} rows, and the limit is {_MAX_ROWS:,}. Fit a sample, or "
            "merge equal rows and pass their counts as frequency."
        )


def require_targets(targets: Data, allowed: Range, weights: Data) -> None:
    """Refuse `(n,)` or `(n, K)` targets that the loss or the working precision does not take."""
    require(targets, "y", allowed, weights)
    require_representable(targets, "y", weights)
    require_no_underflow(targets if targets.ndim > 1 else targets[:, None], "y")


def require_representable(
    values: Matrix, name: str, weights: Data | None = None, dtype: np.dtype | None = None
) -> None:
    """Refuse finite values that would overflow to infinity in `dtype`, or the working precision."""
    dtype = float_dtype() if dtype is None else dtype
    if not _has_larger_floats(values, dtype) or is_traced(weights):
        return
    numbers, largest = np.asarray(_stored(values)), float(np.finfo(dtype).max)
    # One pass clears a table without gaps, and two more nearly any, with no temporary array.
    axes = list(range(numbers.ndim))
    if np.einsum(numbers, axes, numbers, axes, []) ** 0.5 <= largest:
        return
    if _largest_magnitude(numbers, None) > largest:
        is_bad = (np.abs(numbers) > largest) & np.isfinite(numbers)
        rule = f"must lie within the range of {dtype} (rescale it, or enable jax_enable_x64)"
        _raise_for_first(is_bad, values, name, weights, rule)


def require_no_underflow(table: Matrix, name: str) -> None:
    """Refuse a column of an `(n, p)` table that the working precision would round to all zeros."""
    dtype = float_dtype()
    if not _has_larger_floats(table, dtype):
        return
    tiny = np.finfo(dtype).tiny
    if is_sparse(table):
        if (np.abs(table.data) >= tiny).all():
            return
        magnitudes = np.zeros(table.shape[1])
        np.fmax.at(magnitudes, table.indices, np.abs(table.data))
    else:
        table = np.asarray(table)
        # The first rows clear nearly every table.
        if (np.abs(table[:64]) >= tiny).any(axis=0).all():
            return
        magnitudes = _largest_magnitude(table, 0)
    lost = np.flatnonzero((magnitudes > 0) & (magnitudes < tiny))
    if lost.size:
        raise ValueError(
            f"{name}[:, {lost[0]}] is too small for {dtype}: its largest value is "
            f"{magnitudes[lost[0]]:.3g} in size. Rescale it, or enable jax_enable_x64."
        )


def require_resolved(targets: Data, weights: Data, name: str = "y") -> None:
    """Refuse targets whose variation would be lost in rounding. Use it if they cannot be centred.

    A column is refused if its median rounding error exceeds a thousandth of its median absolute
    deviation.
    """
    if is_traced((targets, weights)) or is_spread((targets, weights)) or not loses_digits(targets):
        return
    table = spaced_rows(targets, weights, _SAMPLE_ROWS if is_resident(targets) else len(targets))
    for column in np.atleast_2d(table.astype(np.float64).T):
        values = column[np.isfinite(column)]
        if not values.size:
            continue
        rounding_error = host_median(np.abs(values - values.astype(float_dtype())))
        spread = host_median(np.abs(values - host_median(values)))
        if rounding_error > spread / 1e3 > 0:
            raise ValueError(
                f"{name} varies by about {spread:.3g} around {np.median(values):.3g}, which "
                f"{float_dtype()} cannot resolve. jaxfit centres it only for a residual loss, in a "
                "model with an intercept. Subtract the offset, use losses.Residual, or enable "
                "jax_enable_x64."
            )


def _stored(values: Matrix) -> Data:
    """All values of a dense array, or the stored entries of a sparse one."""
    return values.data if is_sparse(values) else values


def _has_larger_floats(values: Matrix, dtype: np.dtype) -> bool:
    """Whether `values` are concrete floats with more bits than `dtype`."""
    return values.dtype.kind == "f" and values.dtype > dtype and not is_traced(values)


def _largest_magnitude(values: np.ndarray, axis: int | None) -> np.ndarray:
    """`abs(values).max(axis)`, ignoring NaN and without a copy of `values`."""
    highest = np.fmax.reduce(values, axis, initial=0)
    lowest = np.fmin.reduce(values, axis, initial=0)
    return np.fmax(abs(highest), abs(lowest))


@eagerly
def _raise_for_first(
    is_bad: Data, values: Matrix, name: str, weights: Data | None, rule: str
) -> None:
    """Raise for the first bad value in a row of positive weight, if there is one.

    `is_bad` has a flag for each of the `_stored` values.
    """
    if weights is not None:
        if is_sparse(values):
            weights = np.asarray(weights)[entry_rows(values)]
        is_present = (weights if is_resident(weights) else np.asarray(weights)) > 0
        is_bad = is_bad & is_present.reshape(-1, *[1] * (is_bad.ndim - 1))
    if not np.any(is_bad):
        return
    index = first_place(is_bad)
    value = entry(_stored(values), index)
    if is_sparse(values):
        index = [int(entry_rows(values)[index[0]]), int(values.indices[index[0]])]
    subject = f"{name}{index}" if index else "it"
    is_missing = weights is not None and value != value
    cure = " Drop the rows where it is missing, or give them weight 0." if is_missing else ""
    raise ValueError(f"{name} {rule}, but {subject} is {value}.{cure}")


def first_place(flags: Data) -> list[int]:
    """The index of the first flag that is set, found without moving an array off its devices."""
    if not flags.ndim:
        return []
    row = int(flags.any(axis=tuple(range(1, flags.ndim))).argmax())
    return [row, *first_place(entry(flags, [row]))]


def entry(values: Data, index: list[int]) -> np.ndarray:
    """`values[*index]` on the host. From a device, only that one row is transferred."""
    if not is_resident(values):
        return np.asarray(values)[tuple(index)]
    return np.asarray(_row(values, index[0]))[tuple(index[1:])]


@jax.jit
def _row(values: jax.Array, row: int) -> jax.Array:
    # XLA would gather a sharded array in order to index it.
    chosen = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0) == row
    return jnp.where(chosen, values, 0).sum(axis=0).astype(values.dtype)
