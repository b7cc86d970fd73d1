"""What `sample_weight` and `frequency` mean: the first is relative, and the second counts rows."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._data.arrays import as_vector, n_rows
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
from jaxfit._parallel.hosts import holders, pooled
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_WHOLE = Range(
    lambda v: (v >= 0) & (v < np.inf) & (v == v.round()),
    "a whole number of rows (other weights belong in sample_weight)",
)
_ZERO = Range(lambda v: v == 0, "zero")
_MODERATE = Range(lambda v: (v == 0) | (v > 1e-15) & (v < 1e15), "safe to round to float32")
_HEAVIEST = 100
"""In typical weights. A row counts as no heavier than this towards what is typical."""


class Weights(NamedTuple):
    """The weights of a problem's `(..., n)` rows, at the working precision."""

    total: Any
    """`frequency` times `sample_weight`, in units of the typical `sample_weight`."""
    counts: Any
    """`frequency`, and zero for a row without weight. None where it would equal `total`."""
    factor: Any
    """`(...)`. It takes a number in the units of `sample_weight` to those of `total`."""

    @property
    def rows(self) -> Any:
        """How many rows of the sample each row is."""
        return self.total if self.counts is None else self.counts


def as_weights(sample_weight: Any, frequency: Any, rows_of: tuple[str, Data]) -> Weights:
    """The checked weights of one problem."""
    if holders() is None and not is_sparse(rows_of[1]):
        sample_weight, frequency = sent_ahead(sample_weight), sent_ahead(frequency)
    return weigh(*read_weights(sample_weight, frequency, rows_of))


def sent_ahead(weights: Any) -> Any:
    """Long NumPy weights on the accelerator, which checks and scales them in far less time."""
    is_long = type(weights) is np.ndarray and weights.dtype.kind in "iuf" and crosses_whole(weights)
    if not (is_long and holds_everywhere(weights, _MODERATE)):
        return weights
    return place_rows(weights.astype(float_dtype(), copy=False), None)


def read_weights(
    sample_weight: Any, frequency: Any, rows_of: tuple[str, Data]
) -> tuple[Data | None, Data]:
    """Both as `(n,)` arrays. Concrete ones keep 64 bits, so that tiny ones survive."""
    table, relative = rows_of[1], None
    if sample_weight is not None:
        relative = _checked(sample_weight, "sample_weight", NON_NEGATIVE_FINITE, rows_of)
    if frequency is not None:
        counts = _checked(frequency, "frequency", _WHOLE, rows_of)
        with jax.core.eval_context():
            is_known = not is_traced((relative, counts))
            if relative is not None and is_known and not _any((relative > 0) & (counts > 0)):
                raise ValueError("sample_weight or frequency is zero in every row.")
            if not is_traced(counts):
                require_representable(np.asarray(counts.sum()), "the total of frequency")
        return relative, counts
    return relative, one_each(table)


def one_each(table: Any) -> Data:
    """`(n,)` ones, which take no memory on the host."""
    if is_spread(table):
        return jnp.ones_like(table.reshape(len(table), -1)[:, 0], float_dtype())
    return np.broadcast_to(np.ones((), float_dtype()), n_rows(table))


def _checked(value: Any, name: str, allowed: Range, rows_of: tuple[str, Data]) -> Data:
    given = as_vector(value, name, rows_of)
    if is_traced(given):
        # NaN fails every core's check.
        return jnp.where(allowed.holds(given := given.astype(float_dtype())), given, jnp.nan)
    with jax.core.eval_context():
        values = given.astype(float) if is_resident(given) else np.asarray(given, np.float64)
    require(values, name, allowed)
    if not _any(values):
        raise ValueError(f"{name} is zero in every row, which leaves nothing to fit.")
    return values


def _any(values: Data) -> bool:
    return any(pooled(not holds_everywhere(values, _ZERO)))


def weigh(relative: Data | None, counts: Data) -> Weights:
    """From the results of `read_weights`, or several problems' rows of them."""
    dtype = float_dtype()
    if relative is None:
        return Weights(counts.astype(dtype, copy=False), None, np.ones(counts.shape[:-1], dtype))
    if is_traced((relative, counts)) or is_spread((relative, counts)):
        return _weigh_on_device(relative, counts)
    with np.errstate(over="ignore"), jax.core.eval_context():
        if is_resident((relative, counts)):
            if isinstance(relative, np.ndarray):
                # NumPy's float64 weights may lie beyond the range of the working precision.
                return weigh(relative, np.asarray(counts))
            weights = _weigh_on_device(relative, place_rows(counts, None))
        else:
            weights = _weigh(np, relative, counts.astype(np.float64))
        is_uneven = any(pooled(bool((weights.total != weights.counts).any())))
    return weights if is_uneven else weights._replace(counts=None)


def _weigh(xp: Any, relative: Any, counts: Any) -> Weights:
    each: dict[str, Any] = {"axis": -1, "keepdims": True}
    relative = xp.where(counts == 0, 0 * relative, relative)
    largest = functools.reduce(xp.maximum, pooled(relative.max(**each, initial=0)))
    largest = xp.where(largest > 0, largest, 1)
    counts, relative = counts * (relative != 0), relative / largest
    n_rows, unit = xp.maximum(sum(pooled(counts.sum(**each))), 1), xp.ones_like(largest)
    # The mean, but one that a few enormous weights cannot raise above all the others.
    for _ in range(10):
        capped = xp.minimum(relative, xp.clip(n_rows / 4, 2, _HEAVIEST) * unit)
        last, unit = unit, xp.maximum(sum(pooled((counts * capped).sum(**each))) / n_rows, 1e-12)
        if xp is np and (unit == last).all():
            break
    total = counts * xp.maximum(relative / unit, 1e-20)
    factor = xp.minimum(1 / unit / largest, np.finfo(float_dtype()).max)[..., 0]
    return Weights(*(xp.asarray(part, float_dtype()) for part in (total, counts, factor)))


@program()
def _weigh_on_device(relative: Data, counts: Data) -> Weights:
    return _weigh(jnp, relative, counts)


def relative_weights(total: Any, counts: Any) -> Any:
    """The weight of each single copy of `(n,)` rows."""
    return total / jnp.where(counts > 0, counts, 1)


def in_typical_weights(amount: Any, factor: Any) -> Any:
    """A penalty or a limit that the user gave in the units of `sample_weight`."""
    return jnp.minimum(amount * factor, jnp.finfo(factor.dtype).max / 1e4)
