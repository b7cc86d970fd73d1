"""`LinearPart`: the linear model that a booster may start from, and its predictions.

For the columns `x` of a row, it adds to each raw output

    intercept + clip(sum(slopes * (clip((x - middles) / units, -4, 4) - means)), floor, ceiling)

A missing value adds nothing to the sum. Both clips lie a little beyond the training rows, so a
trend carries on for a while, and a mistyped value cannot carry a prediction far. The outer one is
needed where columns move together and their terms cancel. `linear_start.py` fits it.
"""

from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data.precision import Data, FloatPair
from jaxfit._data.rows import Entries
from jaxfit._kernels import dot

REACH = 4.0
"""A standardised value is clipped at this many units, each about a standard deviation."""
_BLOCK_CELLS = 2**16
"""The host works on blocks of this size, which stay in its cache."""


class ColumnScales(NamedTuple):
    """How the `p` columns are standardised. Each array is `(p,)`."""

    centres: Any
    """Subtracted from the values before they are rounded, as in `Binning`."""
    middles: Any
    """Relative to the centres."""
    units: Any
    """Zero for a column without a term, such as one of categories."""
    means: Any
    """Those of the clipped values in the training rows."""

    def standardised(self, values: Data, xp: ModuleType = jnp) -> Any:
        """Centred `values`, which broadcast against these arrays, as the slopes take them."""
        is_known, reach = values == values, REACH * self.units
        distances = _clipped(xp.where(is_known, values, 0) - self.middles, -reach, reach, xp)
        return xp.where(is_known, distances / xp.where(reach > 0, self.units, 1) - self.means, 0)

    def of_table(self, X: FloatPair) -> Array:
        """The `(p, n)` standardised columns of `(n, p)` rows."""
        return self._as_columns().standardised(X.minus(self.centres).T)

    @np.errstate(over="ignore", invalid="ignore")
    def on_host(self, X: np.ndarray) -> np.ndarray:
        """`of_table` in NumPy's float64."""
        columns = self._as_columns()
        return columns.standardised(np.subtract(X.T, columns.centres, dtype=float, order="C"), np)

    def _as_columns(self) -> Self:
        return type(self)(*(array[:, None] for array in self))


class LinearPart(NamedTuple):
    """A linear model of `K` outputs on `p` columns."""

    columns: ColumnScales
    slopes: Any
    """`(K, p)`."""
    intercepts: Any
    """`(K,)`."""
    limits: Any
    """`(2, K)`: the floor and the ceiling of the sum. Zero lies between them."""
    spreads: Any
    """`(K, p)`: the root of each term's variance, or of its mean over a blend's two models."""

    def values(self, X: FloatPair | Entries) -> Array:
        """What it adds to the `(K, n)` raw predictions of `(n, p)` rows."""
        if isinstance(X, FloatPair):
            return self._from_sums(dot(self.slopes, self.columns.of_table(X)), jnp)
        slopes, columns = jnp.asarray(self.slopes), jax.tree.map(jnp.asarray, self.columns)
        of_entries = jax.tree.map(lambda array: array[X.pattern.columns], columns)
        zeros = columns.standardised(-columns.centres)
        changes = of_entries.standardised(X.values.minus(of_entries.centres))
        changes = slopes[:, X.pattern.columns] * (changes - zeros[X.pattern.columns])[None]
        sums = jax.ops.segment_sum(changes.T, X.pattern.rows(), X.pattern.n_rows).T
        return self._from_sums(sums + dot(slopes, zeros)[:, None], jnp)

    def on_host(self) -> Self:
        """In NumPy's float64, as the next two methods need it."""
        return jax.tree.map(lambda array: np.asarray(array, np.float64), self)

    def values_on_host(self, X: np.ndarray) -> np.ndarray:
        """`values` in NumPy."""
        sums, size = np.empty((len(self.slopes), len(X))), _BLOCK_CELLS // X.shape[1] + 1
        for first in range(0, len(X), size):
            rows = slice(first, first + size)
            sums[:, rows] = self.slopes @ self.columns.on_host(X[rows])
        return self._from_sums(sums, np)

    def contributions(self, X: np.ndarray) -> np.ndarray:
        """The `(K, p, n)` terms, which are the SHAP values around the `intercepts`.

        Where their sum is clipped, they all shrink by one factor.
        """
        terms = self.slopes[..., None] * self.columns.on_host(X)
        sums = terms.sum(axis=1)
        kept = self._within_limits(sums, np)
        return terms * np.divide(kept, sums, out=np.ones_like(sums), where=kept != sums)[:, None]

    def with_columns(self, n_columns: int) -> Self:
        """Cut down to `n_columns`, or padded to them with columns that have no term."""
        n_more = n_columns - self.slopes.shape[-1]
        if not n_more:
            return self

        def resized(array: Data) -> np.ndarray:
            kept = np.asarray(array)[..., :n_columns]
            return np.pad(kept, [(0, 0)] * (kept.ndim - 1) + [(0, max(n_more, 0))])

        columns, slopes, spreads = jax.tree.map(resized, (self.columns, self.slopes, self.spreads))
        return self._replace(columns=columns, slopes=slopes, spreads=spreads)

    def _from_sums(self, sums: Data, xp: ModuleType) -> Any:
        return self.intercepts[:, None] + self._within_limits(sums, xp)

    def _within_limits(self, sums: Data, xp: ModuleType) -> Any:
        floors, ceilings = self.limits[..., None]
        return _clipped(sums, floors, ceilings, xp)


def _clipped(values: Data, lower: Any, upper: Any, xp: ModuleType) -> Any:
    """`clip`, without the microseconds that NumPy's spends on its arguments."""
    return xp.minimum(xp.maximum(values, lower), upper)
