"""Bins in less memory than a `(p, n)` array, which they stand in for.

Each has that `shape`, and gives `bins[features, rows]` for arrays of indices.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowBins:
    """`Bins.by_row` alone, for a table that is too large to hold twice. Splits read it slower."""

    by_row: Array
    p: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.p, len(self.by_row)

    def __getitem__(self, index: tuple) -> Array:
        return self.by_row[index[::-1]]

    def with_columns(self, features: Array, bins: Array) -> Self:
        """With these `(w, n)` bins in `w` of the columns."""
        return dataclasses.replace(self, by_row=self.by_row.at[:, features].set(bins.T))


class Pattern(NamedTuple):
    """Where the entries of compressed rows are. Any past the last row's end are padding."""

    row_starts: Array
    """`(n + 1,)` int32."""
    columns: Array
    """`(m,)` int32, rising within each row."""

    @property
    def n_rows(self) -> int:
        return len(self.row_starts) - 1

    def rows(self) -> Array:
        """The `(m,)` rows of the entries, and `n` for padding."""
        ends = jnp.zeros_like(self.columns).at[self.row_starts[1:]].add(1, mode="drop")
        return ends.cumsum(dtype=jnp.int32)

    def find(self, features: Array, rows: Array, p: int) -> Array:
        """The entry of each cell among `p` columns, or `m` where it has none."""
        features, rows = jnp.broadcast_arrays(features, rows)
        ends = self.row_starts[rows + 1]

        def advance(done: Array, at: Array) -> Array:
            after = at + (jnp.int32(1 << p.bit_length() >> 1) >> done.astype(jnp.int32))
            return jnp.where((after <= ends) & (self.columns[after - 1] < features), after, at)

        at = lax.fori_loop(jnp.int32(0), p.bit_length(), advance, self.row_starts[rows])
        return jnp.where((at < ends) & (self.columns[at] == features), at, len(self.columns))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseBins:
    """The bins of a sparse table."""

    pattern: Pattern
    bins: Array
    """`(m,)`."""
    absent: Array
    """`(p,)`, the bin of a cell without an entry."""
    n_used: Array
    """`(p,)` uint8. A column's bins are lower, apart from that of the missing values."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.absent), self.pattern.n_rows

    def __getitem__(self, index: tuple) -> Array:
        at = self.pattern.find(index[0], index[1], len(self.absent))
        return jnp.where(at < len(self.bins), self.bins[at], self.absent[index[0]])

    def with_columns(self, features: Array, bins: Array) -> Self:
        """With these `(w, n)` bins in `w` of the columns, which have an entry in every row."""
        at = self.pattern.find(features[:, None], jnp.arange(bins.shape[1])[None], len(self.absent))
        return dataclasses.replace(self, bins=self.bins.at[at].set(bins, mode="drop"))

    def mapped(self, function: Callable[[Array, Array], Array]) -> Self:
        """With `function(bins, columns)` in place of the bins. It must raise none."""
        absent = function(self.absent, jnp.arange(len(self.absent)))
        bins = function(self.bins, self.pattern.columns)
        return dataclasses.replace(self, bins=bins, absent=absent)

    def dense(self) -> Array:
        """The `(p, n)` array."""
        full = jnp.broadcast_to(self.absent[:, None], self.shape)
        return full.at[self.pattern.columns, self.pattern.rows()].set(self.bins, mode="drop")


Compact = RowBins | SparseBins
