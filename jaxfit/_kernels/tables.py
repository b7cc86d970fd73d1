"""The arrays that kernels take and give, and the constants that both kinds share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NORMAL_MAD = 0.6744897501960817
"""The median absolute value of a standard normal variable."""


def rounding_level(dtype: Any) -> float:
    """The relative size below which a difference between long sums is put down to rounding.

    6e-6 in float32 and 2e-12 in float64.
    """
    return float(jnp.finfo(dtype).eps) ** 0.75


def flush_subnormals(values: Array) -> Array:
    """With zero for each value that is too small to be a normal float.

    XLA takes those for zero on a CPU and a TPU, but not on a GPU.
    """
    return jnp.where(jnp.abs(values) < jnp.finfo(values.dtype).tiny, 0, values)


def n_words(n_bins: int) -> int:
    """How many uint32 words hold a set of bins. Bin `i` is bit `i % 32` of word `i // 32`."""
    return -(-n_bins // 32)


class Bins(NamedTuple):
    """The uint8 bins of `n` rows and `p` columns. The last of `n_bins` holds the missing values."""

    by_row: Array
    """`(n, p)`, padded to a multiple of 8 columns. Histograms read whole rows."""
    by_column: Array
    """`(p, n)`. A split reads one column."""

    @classmethod
    def of(cls, by_column: Array) -> Self:
        return cls(jnp.pad(by_column.T, ((0, 0), (0, -len(by_column) % 8))), by_column)


class Splits(NamedTuple):
    """How nodes divide their rows. The leading axes are those of the nodes."""

    feature: Array
    cut: Array
    """The last bin that goes left, or -1 for a categorical feature."""
    missing_left: Array
    left_levels: Array
    """`(..., words)`: the set of bins that go left, for a categorical feature. A table without any
    has no words."""

    @classmethod
    def blank(cls, shape: tuple[int, ...], words: int, xp: Any = jnp) -> Self:
        """Splits that send every row left, as arrays of the module `xp`."""
        feature, cut = xp.zeros(shape, np.int32), xp.full(shape, 255, np.int32)
        return cls(feature, cut, xp.ones(shape, bool), xp.zeros((*shape, words), np.uint32))


class Features(NamedTuple):
    """How each of `p` features may be split."""

    gain_factors: Array
    """`(r, p)`. Row `l % r` multiplies the gains when a node at level `l` compares its features.
    Zero rules a feature out."""
    monotone: Array
    """int32. 1 where the right child's step must not lie below the left's, -1 for the reverse."""
    is_categorical: Array
    groups: Array | None = None
    """`(g, p)` flags. The features of a branch must all be in one group, or all be the same."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TreeCapacity:
    """The size of a tree's arrays, and the shapes of tree that they may hold."""

    n_leaves: int
    best_first: bool = False
    """Whether the tree may have any shape. If not, it lies within a complete tree of that size."""

    @property
    def depth(self) -> int:
        """The most splits that a branch can have."""
        return self.n_leaves - 1 if self.best_first else self.n_leaves.bit_length() - 1


class Limits(NamedTuple):
    """What a split must reach."""

    leaf_weight: Array
    gain: Array
    noise: Array
    """What a blind split would gain on average, were there no signal."""


class Grown(NamedTuple):
    """One tree, with room for `m = n_leaves - 1` nodes in breadth-first order."""

    splits: Splits
    children: Array
    """`(m, 2)`: a later node, or `~leaf`. Leaves are numbered from the left: without gaps if it
    grew best first, and otherwise as in a complete tree, where a node that does not split is its
    leftmost leaf. A spare node has two of `~0`."""
    root_gain: Array
    """`(m,)` square roots of the gains, which themselves would overflow in extreme units."""
    leaves: Array
    """`(n,)` uint16, each row's leaf."""


class Metric(NamedTuple):
    """The inverse of `G = columns @ diag(weights) @ columns.T + diag(ridge)`."""

    root: Array
    """`(k, k)`, with `root @ root.T` that inverse. Directions that `G` lacks are zero columns."""
    projector: Array
    """`(k, k)`. It maps coefficients to the smallest, on standardised columns, that fit alike."""
    sizes: Array
    """`(k,)`, the weighted root mean square of each column."""
    weight: Array
    """The total of the weights."""

    @property
    def kept(self) -> Array:
        """`(k,)`, which columns of `root` are directions."""
        return self.root.any(axis=0)

    @property
    def rank(self) -> Array:
        return self.kept.sum(dtype="int32")


class Constraints(NamedTuple):
    """The penalty `sum(l1 * |x|)`, and bounds on `x`. All three are `(k,)`."""

    l1: Array
    lower: Array
    upper: Array

    def holds(self, x: Array) -> Array:
        """Which entries of `x` lie on a bound, or on the penalty's kink."""
        return (x <= self.lower) | (x >= self.upper) | ((x == 0) & (self.l1 > 0))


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
