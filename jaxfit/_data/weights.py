"""Reading `sample_weight` and `frequency`, and combining them into one weight for each row.

`frequency` counts identical rows, so it adds to the size of the sample. `sample_weight` only says
how much a row matters beside the others. It is divided by its typical value, so that multiplying
all weights by one number changes no automatic choice, and so that float32 can hold them.
"""

import functools
from collections.abc import Sized
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import RowsOf, as_vector, n_rows
from jaxfit._data.checks import (
    NON_NEGATIVE_FINITE,
    Range,
    holds_everywhere,
    require,
    require_representable,
)
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.sparse import is_sparse
from jaxfit._parallel.devices import crosses_whole, is_resident, is_spread
from jaxfit._parallel.hosts import pooled, row_holders
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_WHOLE_NUMBER = Range(
    lambda v: (v >= 0) & (v < np.inf) & (v == v.round()),
    "a whole number of rows (other weights belong in sample_weight)",
)
_ZERO = Range(lambda v: v == 0, "zero")
_SAFE_IN_FLOAT32 = Range(lambda v: (v == 0) | (v > 1e-15) & (v < 1e15), "safe to round to float32")
_MAX_WEIGHT_RATIO = 100
"""The typical weight is a mean in which no weight counts as more than this many typical ones."""


class Weights(NamedTuple):
    """The weights of `n` rows, at the working precision. Leading axes stand for several problems.

    The arrays are NumPy's if the user's were.
    """

    total: Array
    """`(..., n)`: `frequency * sample_weight`, divided by the typical `sample_weight`."""
    counts: Array | None
    """`(..., n)`: `frequency`, or zero for a row of weight zero. None if it would equal `total`."""
    factor: Array
    """`(...)`: one over the typical `sample_weight`. See `in_typical_weights`."""

    @property
    def rows(self) -> Array:
        """How many observations each row stands for: `counts`, or `total` in its absence."""
        return self.total if self.counts is None else self.counts


def as_weights(sample_weight: object, frequency: object, rows_of: RowsOf) -> Weights:
    """Read, check and combine the weights of one problem."""
    _, table = rows_of
    if row_holders() is None and not is_sparse(table):
        sample_weight, frequency = (
            move_to_accelerator(sample_weight),
            move_to_accelerator(frequency),
        )
    return weigh(*read_weights(sample_weight, frequency, rows_of))


def move_to_accelerator(weights: object) -> object:
    """Move long NumPy weights to the accelerator, which checks and scales them far faster.

    Anything else is returned as it is, and so are weights too extreme to round to float32.
    """
    is_long = type(weights) is np.ndarray and weights.dtype.kind in "iuf" and crosses_whole(weights)
    array = cast(np.ndarray, weights)
    if not (is_long and holds_everywhere(array, _SAFE_IN_FLOAT32)):
        return weights
    return place_rows(array.astype(float_dtype(), copy=False), None)


def read_weights(
    sample_weight: object, frequency: object, rows_of: RowsOf
) -> tuple[Data | None, Data]:
    """Read both as `(n,)` arrays. Those on the host are float64, so that tiny weights survive.

    An absent `sample_weight` stays None, and an absent `frequency` becomes ones.
    """
    relative = None
    if sample_weight is not None:
        relative = _read_one(sample_weight, "sample_weight", NON_NEGATIVE_FINITE, rows_of)
    if frequency is None:
        _, table = rows_of
        return relative, ones_for_rows(table)
    counts = _read_one(frequency, "frequency", _WHOLE_NUMBER, rows_of)
    with jax.core.eval_context():
        is_concrete = not is_traced((relative, counts))
        if relative is not None and is_concrete and not _any((relative > 0) & (counts > 0)):
            raise ValueError("sample_weight or frequency is zero in every row.")
        if not is_traced(counts):
            require_representable(np.asarray(counts.sum()), "the total of frequency")
    return relative, counts


def ones_for_rows(table: Sized) -> Data:
    """`(n,)` ones for the rows of `table`: sharded like it, or else a view that takes no memory."""
    if isinstance(table, Array) and is_spread(table):
        return jnp.ones_like(table.reshape(len(table), -1)[:, 0], float_dtype())
    # This is `np.broadcast_to`, which is several times as slow. Bytes make the view read-only.
    one = np.ones((), float_dtype())
    return np.ndarray(n_rows(table), one.dtype, one.tobytes(), strides=(0,))


def _read_one(value: object, name: str, allowed: Range, rows_of: RowsOf) -> Data:
    weights = as_vector(value, name, rows_of)
    if is_traced(weights):
        # No error can be raised here, but a NaN weight gives any fit the status INVALID_INPUT.
        weights = weights.astype(float_dtype())
        return jnp.where(allowed.holds(weights), weights, jnp.nan)
    with jax.core.eval_context():
        weights = weights.astype(float) if is_resident(weights) else np.asarray(weights, np.float64)
    require(weights, name, allowed)
    if not _any(weights):
        raise ValueError(f"{name} is zero in every row, which leaves nothing to fit.")
    return weights


def _any(values: Data) -> bool:
    """Whether any value is not zero, on any process."""
    return any(pooled(not holds_everywhere(values, _ZERO)))


def weigh(relative: Data | None, counts: Data) -> Weights:
    """Combine the results of `read_weights`. Both may have leading axes, for several problems."""
    dtype = float_dtype()
    if relative is None:
        total, factor = counts.astype(dtype, copy=False), np.ones(counts.shape[:-1], dtype)
        return Weights(total=cast(Array, total), counts=None, factor=cast(Array, factor))
    if is_traced((relative, counts)) or is_spread((relative, counts)):
        return _weigh_on_device(relative, counts)
    with np.errstate(over="ignore"), jax.core.eval_context():
        if is_resident((relative, counts)):
            if isinstance(relative, np.ndarray):
                # NumPy's float64 weights may lie beyond the range of the working precision.
                return weigh(relative, np.asarray(counts))
            weights = _weigh_on_device(relative, place_rows(counts, None))
        else:
            weights = _normalise(np, relative, counts.astype(np.float64))
        is_uneven = any(pooled(bool((weights.total != weights.rows).any())))
    return weights if is_uneven else weights._replace(counts=None)


@program()
def _weigh_on_device(relative: Data, counts: Data) -> Weights:
    return _normalise(jnp, relative, counts)


def _normalise(xp: ModuleType, relative: Data, counts: Data) -> Weights:
    """Divide the weights by their typical value, with `xp` as NumPy or `jax.numpy`.

    The typical weight `t` solves `t = mean(min(weight, cap * t))`. That is the plain mean, unless a
    few enormous weights would raise it above all the others.
    """
    # The product keeps a NaN, which marks a traced weight as invalid.
    weights = xp.where(counts == 0, 0 * relative, relative)
    largest = functools.reduce(xp.maximum, pooled(weights.max(axis=-1, keepdims=True, initial=0)))
    largest = xp.where(largest > 0, largest, 1)
    counts, weights = counts * (weights != 0), weights / largest

    def sum_over_rows(values: Data) -> ArrayLike:
        return sum(pooled(values.sum(axis=-1, keepdims=True)))

    n, typical = xp.maximum(sum_over_rows(counts), 1), xp.ones_like(largest)
    for _ in range(10):
        capped = xp.minimum(weights, xp.clip(n / 4, 2, _MAX_WEIGHT_RATIO) * typical)
        previous, typical = typical, xp.maximum(sum_over_rows(counts * capped) / n, 1e-12)
        if xp is np and (typical == previous).all():
            break
    dtype = float_dtype()
    total = counts * xp.maximum(weights / typical, 1e-20)
    factor = xp.minimum(1 / typical / largest, np.finfo(dtype).max)[..., 0]
    return Weights(
        total=xp.asarray(total, dtype),
        counts=xp.asarray(counts, dtype),
        factor=xp.asarray(factor, dtype),
    )


def relative_weights(total: Data, counts: Data) -> Array:
    """The weight of one observation in each row: `total / counts`, or zero for an absent row."""
    return cast(Array, total / jnp.where(counts > 0, counts, 1))


def in_typical_weights(amount: ArrayLike, factor: Data, xp: ModuleType = jnp) -> Array:
    """Convert a penalty or a limit from the units of `sample_weight` to those of `Weights.total`.

    `factor` is `Weights.factor`. The result is capped, so that sums of it cannot overflow.
    """
    return xp.minimum(amount * factor, xp.finfo(factor.dtype).max / 1e4)
