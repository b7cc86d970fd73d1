"""Sparse rows to predict."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxfit._data.precision import FloatPair, as_float_pair
from jaxfit._data.rows import padded_size
from jaxfit._data.sparse import entry_rows
from jaxfit._kernels import by_platform
from jaxfit._linear.sparse.layout import column_counts
from jaxfit._parallel.pytree import Pytree, static


class SparseRows(Pytree):
    """An `(n, p)` table as a padded list of entries. Spare ones lie in a row past the last."""

    high: Any
    low: Any
    """The values, as in `FloatPair`."""
    rows: Any
    columns: Any
    is_full: Any
    """`(p,)`. These columns list their zeros too, so that each value meets its centre alone."""
    n_rows: int = static()

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int) -> Self:
        """`table`, with `n_rows` or fewer."""
        is_full = 2 * column_counts(table) > table.shape[0]
        full, is_rare = np.flatnonzero(is_full), ~is_full[table.indices]
        block = table[:, full].toarray()
        rows, places = np.indices(block.shape, np.int32).reshape(2, -1)
        size = is_rare.sum() + block.size
        spare = 0, padded_size(int(size)) - size
        return cls(
            *as_float_pair(np.pad(np.append(table.data[is_rare], block), spare)),
            np.pad(np.append(entry_rows(table)[is_rare], rows), spare, constant_values=n_rows),
            np.pad(np.append(table.indices[is_rare], full[places]), spare).astype(np.int32),
            is_full,
            n_rows,
        )

    def centred_products(self, centres: Array, coef: Array, index: Any) -> Array:
        """The `(n,)` products of the rows, less `(2, p)` centres, with `(p,)` coefficients.

        With an `(n,)` index, both have a leading axis of fits, from which each row takes one.
        """
        if index is None:
            centres, coef, index = centres[None], coef[None], jnp.zeros(self.n_rows, jnp.int32)
        fits = jnp.asarray(index).at[self.rows].get(mode="clip")
        own = jnp.where(self.is_full[None, None], centres, 0)
        values = FloatPair(self.high, self.low).minus(own[fits, 0, self.columns])
        terms = (values - own[fits, 1, self.columns]) * coef[fits, self.columns]
        others = ((centres - own) * coef[:, None]).sum(axis=(1, 2))
        terms = by_platform(terms, cpu=lambda terms: terms, gpu=self._run_totals)
        return jax.ops.segment_sum(terms, self.rows, self.n_rows) - others[index]

    def _run_totals(self, terms: Array) -> Array:
        """The sum of each run of one row's entries in its last place, and zeros in the others.

        A GPU's scatter adds in an order that varies. A row has at most two runs, of rare columns
        and of full ones, and the sum of two numbers has the same bits in either order.
        """
        places, is_last = jnp.arange(len(terms)), jnp.diff(self.rows, append=-1) != 0
        starts = lax.cummax(jnp.where(jnp.roll(is_last, 1), places, 0))

        def double(step: Array, sums: Array) -> Array:
            earlier = places - (1 << step)
            return sums + jnp.where(earlier >= starts, sums[jnp.maximum(earlier, 0)], 0)

        return jnp.where(
            is_last, lax.fori_loop(0, len(self.is_full).bit_length(), double, terms), 0
        )


def in_one_block(function: Callable, table: sparse.csr_array, *more: Any) -> Array:
    """As `in_blocks`, for a table whose entries need no bound on their memory."""
    n = table.shape[0]
    size = padded_size(max(n, 1))
    padded = jax.tree.map(lambda own: np.pad(own, (0, size - n)), more)
    # All is known, even if a transform is tracing the caller.
    with jax.core.eval_context():
        return jax.device_put(np.asarray(function(SparseRows.of(table, size), *padded))[:n])


def filled_columns(table: sparse.csr_array, weights: np.ndarray, share: float) -> np.ndarray:
    """Densely, the columns that have entries in `share` or more of the rows' `(n,)` weight.

    After them comes one of zeros, with NaN in any row that is not finite.
    """
    chosen = np.flatnonzero(column_counts(table, weights) >= share * weights.sum())
    block = table[:, chosen].toarray()
    last = np.zeros(table.shape[0], np.float32)
    last[entry_rows(table)[~np.isfinite(table.data)]] = np.nan
    return np.column_stack([block, last])
