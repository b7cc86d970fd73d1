"""What a model remembers of its columns, and how a table is read in those terms."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._boosting.binning import bin_table
from jaxfit._core.inputs import class_codes
from jaxfit._core.precision import Data, Wide
from jaxfit._core.pytree import Pytree, is_traced, static


class Columns(Pytree):
    """The coordinates of `p` columns, `c` of them categorical."""

    centres: Array
    """`(p,)`. Zero for a categorical column."""
    levels: Array
    """`(c, max_bins - 1)`. The codes that have a bin of their own, in order, and then +inf."""
    edges: Array
    """`(p, max_bins - 1)`, as in `bin_table`."""
    spreads: Array
    """`(p,)`. The unit of `smoothing`."""
    categorical: tuple[int, ...] = static()

    @classmethod
    def fit(
        cls, X: Wide, centres: Array, weights: Array, categorical: tuple[int, ...], max_bins: int
    ) -> tuple[Self, Array]:
        """The columns of an `(n, p)` training table, and its `(p, n)` bins."""
        table = X.minus(centres)
        levels = lax.map(
            lambda column: _heaviest_levels(column, weights, max_bins - 1),
            codes(table, categorical).T,
        )
        bins, edges, spreads = bin_table(_numbered(table, levels, categorical), weights, max_bins)
        return cls(centres, levels, edges, spreads, categorical), bins

    def read(self, X: Wide) -> Array:
        """`(n, p)` centred values. A category becomes its bin, or NaN if it has none."""
        return _numbered(X.minus(self.centres), self.levels, self.categorical)

    @property
    def max_bins(self) -> int:
        return self.edges.shape[-1] + 1


def codes(table: Any, categorical: tuple[int, ...]) -> Any:
    """The `(n, c)` categorical columns of a table."""
    return table[:, np.array(categorical, int)]


def are_codes(values: Data) -> Data:
    """Which values are category codes or missing."""
    return class_codes().holds(values) | (values != values)


def require_codes(table: Data, categorical: tuple[int, ...], weights: Data) -> None:
    """Refuse a concrete value that is no category code, except in a row of weight zero."""
    if is_traced((table, weights)) or not categorical:
        return
    values = np.asarray(codes(table, categorical), np.float64)
    with np.errstate(invalid="ignore"):
        bad = np.argwhere(~are_codes(values) & (np.asarray(weights) > 0)[:, None])
    if len(bad):
        row, column = bad[0]
        raise ValueError(
            f"X[{row}, {categorical[column]}] is {values[row, column]:g}, but a category "
            f"code must be {class_codes().words}. Number the levels from 0, and use NaN for a "
            "missing one, which pandas codes as -1."
        )


def _heaviest_levels(codes: Array, weights: Array, n_levels: int) -> Array:
    """Of equally heavy levels, the lowest codes are kept."""
    order = jnp.argsort(codes)
    codes, weights = codes[order], weights[order]
    level = jnp.cumsum(codes != jnp.roll(codes, 1).at[0].set(jnp.nan), dtype=jnp.int32) - 1
    empty = jnp.zeros(max(len(codes), n_levels), codes.dtype)
    mass = empty.at[level].add(jnp.where(jnp.isnan(codes), 0, weights))
    mass, kept = lax.top_k(mass, n_levels)
    return jnp.sort(jnp.where(mass > 0, empty.at[level].max(codes)[kept], jnp.inf))


def _numbered(table: Array, levels: Array, categorical: tuple[int, ...]) -> Array:
    def number(codes: Array, known: Array) -> Array:
        place = jnp.searchsorted(known, codes)
        found = (known.at[place].get(mode="clip") == codes) & jnp.isfinite(codes)
        return jnp.where(found, place.astype(codes.dtype), jnp.nan)

    if not categorical:
        return table
    numbers = jax.vmap(number, in_axes=(1, 0), out_axes=1)(codes(table, categorical), levels)
    return table.at[:, np.array(categorical)].set(numbers)
