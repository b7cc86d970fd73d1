"""Refusing bad concrete values. Each core checks traced ones, and reports them in its status."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._data.precision import Data, float_dtype, loses_digits, spaced_rows
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_MOST_ROWS = 2**31 - 2**27
"""The last padded size below 2**31."""
_SAMPLE_ROWS = 2048
_BLOCK_CELLS = 2**16
"""The temporary arrays of a test on so many values stay in the cache."""


class Range(NamedTuple):
    """The values that an argument may take, as a test for host and device, and in words."""

    holds: Callable[[Any], Any]
    words: str


FINITE = Range(lambda v: abs(v) < np.inf, "finite")
POSITIVE = Range(lambda v: v > 0, "positive")
POSITIVE_FINITE = Range(lambda v: (v > 0) & (v < np.inf), "positive and finite")
NON_NEGATIVE = Range(lambda v: v >= 0, "zero or more")
NON_NEGATIVE_FINITE = Range(lambda v: (v >= 0) & (v < np.inf), "finite and not negative")


# A range's test is a static argument, so a new one would compile again.
@functools.cache
def class_codes(n_classes: int = 2**24) -> Range:
    """The whole numbers below `n_classes`. By default, all that float32 holds exactly."""
    words = f"a whole number from 0 to {n_classes - 1}"
    return Range(lambda v: (v >= 0) & (v < n_classes) & (v == v.round()), words)


def require_rows(values: Any, name: str) -> None:
    """Refuse an empty training set, and one whose rows int32 cannot number."""
    if (n := sum(pooled(values.shape[0] if is_sparse(values) else len(values)))) == 0:
        raise ValueError(f"{name} has no rows.")
    if n > _MOST_ROWS:
        raise ValueError(
            f"{name} has {n:,} rows, and the limit is {_MOST_ROWS:,}. Fit a sample, or "
            "merge equal rows and pass their counts as frequency."
        )


def require(values: Any, name: str, allowed: Range, weights: Data | None = None) -> None:
    """Refuse concrete values outside `allowed`, except absent ones and in rows of weight zero."""
    if is_traced((values, weights)):
        return
    values = values if is_resident(values) or is_sparse(values) else np.asarray(values)
    if not holds_everywhere(stored := _stored(values), allowed):
        with np.errstate(invalid="ignore"), jax.core.eval_context():
            bad = ~allowed.holds(stored.astype(float) if is_resident(stored) else stored)
        _refuse(bad, values, name, weights, f"must be {allowed.words}")


def holds_everywhere(values: Data, allowed: Range, columns: tuple[int, ...] = ()) -> bool:
    """Whether all concrete `values`, or those in some `columns` of a table, are `allowed`.

    On a device this is one program, which stores nothing for each value.
    """
    if is_resident(values):
        with jax.core.eval_context():
            return bool(_holds_everywhere(values, allowed.holds, columns))
    values = np.atleast_1d(values[:, columns] if columns else values)
    blocks = np.array_split(values, 1 + values.size // _BLOCK_CELLS)
    with np.errstate(invalid="ignore"):
        return all(np.all(allowed.holds(block)) for block in blocks)


@program("holds", "columns")
def _holds_everywhere(values: Data, holds: Callable, columns: tuple[int, ...]) -> jax.Array:
    # In a narrow integer type, JAX would wrap the limits of the range.
    return jnp.all(holds((values[:, np.array(columns)] if columns else values).astype(float)))


def require_representable(values: Data, name: str, weights: Data | None = None) -> None:
    """Refuse finite values that would turn infinite at the working precision."""
    if not _is_wider(values, dtype := float_dtype()) or is_traced(weights):
        return
    numbers, largest = np.asarray(_stored(values)), float(np.finfo(dtype).max)
    # The two extremes clear nearly every table, without a temporary array.
    if _largest_size(numbers, None) > largest:
        rule = f"must lie within the range of {dtype} (rescale it, or enable jax_enable_x64)"
        _refuse((np.abs(numbers) > largest) & np.isfinite(numbers), values, name, weights, rule)


def _stored(values: Any) -> Any:
    return values.data if is_sparse(values) else values


def _is_wider(values: Data, dtype: np.dtype) -> bool:
    return values.dtype.kind == "f" and values.dtype > dtype and not is_traced(values)


def _largest_size(values: np.ndarray, axis: int | None) -> Any:
    return np.fmax(*(abs(end.reduce(values, axis, initial=0)) for end in (np.fmax, np.fmin)))


def require_no_underflow(table: Any, name: str) -> None:
    """Refuse a column of an `(n, p)` table that the working precision would turn into zeros."""
    if not _is_wider(table, dtype := float_dtype()):
        return
    tiny = np.finfo(dtype).tiny
    if is_sparse(table):
        np.fmax.at(size := np.zeros(table.shape[1]), table.indices, np.abs(table.data))
    elif (_largest_size((table := np.asarray(table))[:64], 0) >= tiny).all():
        return
    else:
        size = _largest_size(table, 0)
    if (lost := np.flatnonzero((size > 0) & (size < tiny))).size:
        raise ValueError(
            f"{name}[:, {lost[0]}] is too small for {dtype}: its largest value is "
            f"{size[lost[0]]:.3g} in size. Rescale it, or enable jax_enable_x64."
        )


def require_targets(targets: Data, allowed: Range, weights: Data) -> None:
    """Refuse `(n,)` or `(n, K)` targets that the loss or the working precision does not take."""
    require(targets, "y", allowed, weights)
    require_representable(targets, "y", weights)
    require_no_underflow(targets if targets.ndim > 1 else targets[:, None], "y")


def require_resolved(targets: Data, weights: Data, name: str = "y") -> None:
    """Refuse targets that cannot be centred, if rounding would blur a column of them."""
    if is_traced((targets, weights)) or is_spread((targets, weights)) or not loses_digits(targets):
        return
    table = spaced_rows(targets, weights, _SAMPLE_ROWS if is_resident(targets) else len(targets))
    for column in np.atleast_2d(table.astype(np.float64).T):
        _require_resolved(column[np.isfinite(column)], name)


def _require_resolved(values: np.ndarray, name: str) -> None:
    if not values.size:
        return
    blur = np.median(np.abs(values - values.astype(float_dtype())))
    spread = np.median(np.abs(values - np.median(values)))
    if blur > spread / 1e3 > 0:
        raise ValueError(
            f"{name} varies by about {spread:.3g} around {np.median(values):.3g}, which "
            f"{float_dtype()} cannot resolve. jaxfit centres it only for a residual loss, in a "
            "model with an intercept. Subtract the offset, use losses.Residual, or enable "
            "jax_enable_x64."
        )


@eagerly
def _refuse(bad: Any, values: Any, name: str, weights: Any, rule: str) -> None:
    """`bad` has a flag for each value that is stored."""
    rows = entry_rows(values) if is_sparse(values) else None
    if weights is not None:
        weights = weights if rows is None else np.asarray(weights)[rows]
        is_present = (weights if is_resident(weights) else np.asarray(weights)) > 0
        bad = bad & is_present.reshape(-1, *[1] * (bad.ndim - 1))
    if np.any(bad):
        first = first_place(bad)
        value = entry(_stored(values), first)
        if rows is not None:
            first = [int(rows[first[0]]), int(values.indices[first[0]])]
        place = f"{name}{first}" if first else "it"
        is_gap = weights is not None and value != value
        cure = " Drop the rows where it is missing, or give them weight 0." if is_gap else ""
        raise ValueError(f"{name} {rule}, but {place} is {value}.{cure}")


def first_place(flags: Data) -> list[int]:
    """The index of the first flag that is set, found without moving an array off its devices."""
    if not flags.ndim:
        return []
    row = int(flags.any(axis=tuple(range(1, flags.ndim))).argmax())
    return [row, *first_place(entry(flags, [row]))]


def entry(values: Data, index: list[int]) -> Any:
    """`values[*index]` on the host."""
    if not is_resident(values):
        return np.asarray(values)[tuple(index)]
    return np.asarray(_row(values, index[0]))[tuple(index[1:])]


@jax.jit
def _row(values: jax.Array, row: int) -> jax.Array:
    # XLA would gather a sharded array in order to index it.
    chosen = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0) == row
    return jnp.where(chosen, values, 0).sum(axis=0).astype(values.dtype)
