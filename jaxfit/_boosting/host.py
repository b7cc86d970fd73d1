"""Predicting for rows on the host of a CPU, with no program that depends on the table or the trees.

The native kernel adds up the leaves, NumPy adds the constants and any offsets, and a program
inverts the link. The results have the bits that one program for all three steps gives, except that
NumPy sums any linear part in float64.
"""

import functools
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._boosting.linear_part import LinearPart
from jaxfit._data.precision import Data
from jaxfit._data.rows import SMALL_ROWS, aligned
from jaxfit._kernels import HostForest
from jaxfit._parallel.devices import eagerly
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit.losses import Loss

_LINK_ROWS = 64
"""`_inverse_link` converts this many rows at a time."""


class Start(NamedTuple):
    """What a model with `K` outputs predicts before its first tree, in two `(K, 1)` parts."""

    base: Data
    centres: Data
    has_output_axis: bool

    @classmethod
    def of(cls, loss: Loss, base: Data, centre: Data, xp: ModuleType = jnp) -> Self:
        """From the `(K,)` constants, and the centre of the targets that they are relative to."""
        centres = xp.asarray(centre) * loss.shifts_with_targets
        return cls(xp.asarray(base)[:, None], centres[:, None], bool(loss.output_shape))

    def add(self, totals: Data, offsets: Data | None) -> Any:
        """The raw predictions, from the `(K, n)` sums of the leaves and any `(n, K)` offsets."""
        centres = self.centres if offsets is None else self.centres + offsets.T
        # The centre may dwarf the rest, so it comes last.
        raw = centres + (self.base + totals)
        return raw.T if self.has_output_axis else raw[0]


class HostModel(NamedTuple):
    """All that an `Ensemble` needs in order to predict."""

    stages: list[HostForest]
    linear: LinearPart | None
    start: Start
    loss: Loss | None
    """None if its link changes nothing."""

    def predict(self, X: np.ndarray, offsets: Data | None, *, is_raw: bool) -> np.ndarray:
        """The predictions for `(n, p)` checked rows, with any `(n, K)` offsets."""
        totals = functools.reduce(np.add, [stage.total_value(X) for stage in self.stages])
        with np.errstate(over="ignore", invalid="ignore"):
            if self.linear is not None:
                totals += self.linear.values_on_host(X).astype(totals.dtype)
            raw = self.start.add(totals, offsets)
        return raw if is_raw or self.loss is None else _predictions(self.loss, raw)


@eagerly
@in_standard_modes
def _predictions(loss: Loss, raw: np.ndarray) -> np.ndarray:
    """The loss's `inverse_link`, at the precision of `raw`."""
    block, parts = aligned((SMALL_ROWS, *raw.shape[1:]), raw.dtype, np.empty), []
    # The rows are the host's, so a mesh that the caller has set has no part in them.
    with jax.enable_x64(raw.dtype == np.float64), jax.set_mesh(None):
        for first in range(0, max(len(raw), 1), SMALL_ROWS):
            n = min(SMALL_ROWS, len(raw) - first)
            block[:n], block[n : n + _LINK_ROWS] = raw[first : first + n], 0
            parts.append(np.asarray(_inverse_link(loss, block, np.int32(n)))[:n])
    return np.concatenate(parts)


@program()
def _inverse_link(loss: Loss, raw: Data, n: Any) -> Array:
    """The predictions for the first `n` rows of `raw`. It spends no time on the others."""

    def convert(i: Array, results: Array) -> Array:
        part = loss.inverse_link(lax.dynamic_slice_in_dim(raw, i * _LINK_ROWS, _LINK_ROWS))
        return lax.dynamic_update_slice_in_dim(results, part, i * _LINK_ROWS, 0)

    result = jax.eval_shape(loss.inverse_link, raw)
    return lax.fori_loop(0, -(-n // _LINK_ROWS), convert, jnp.zeros(result.shape, result.dtype))
