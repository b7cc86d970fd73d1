"""The types that kernels take and give, and the constants that all implementations share.

Shapes are for a table of `n` rows and `p` columns. The C++ and CUDA kernels receive the fields of
each type in the order in which they stand here.
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

NORMAL_MAD = 0.6744897501960817
"""The median absolute value of a standard normal variable."""


def rounding_level(dtype: DTypeLike) -> float:
    """The relative difference between two long sums that is put down to rounding.

    It is `eps**0.75`: 6e-6 in float32 and 2e-12 in float64.
    """
    return float(jnp.finfo(dtype).eps) ** 0.75


def flush_subnormals(values: Array, xp: ModuleType = jnp) -> Array:
    """The values, with zero in place of each subnormal number.

    XLA treats subnormal numbers as zero on a CPU and a TPU, but not on a GPU.
    """
    return xp.where(xp.abs(values) < xp.finfo(values.dtype).tiny, 0, values)


@jax.custom_jvp
def computed_once(values: Array) -> Array:
    """The same `(n,)` values, with the same bits for every operation that reads them.

    XLA copies a cheap formula into each loop that needs it, and each copy may fuse its own
    multiplications and round in its own way. It cannot copy a scatter. `lax.optimization_barrier`
    does not help, since it is removed before fusion.
    """
    return values.at[jnp.zeros(2, jnp.int32)].set(values[0], mode="promise_in_bounds")


computed_once.defjvps(lambda tangent, *_: tangent)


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
        """Both layouts, from `(p, n)` bins."""
        return cls(
            by_row=jnp.pad(by_column.T, ((0, 0), (0, -len(by_column) % 8))), by_column=by_column
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowBins:
    """`Bins.by_row` alone, for a table that is too large to hold in both layouts.

    Partitioning the rows is slower, since it reads one column out of whole rows.
    """

    by_row: Array
    p: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return self.p, len(self.by_row)

    def __getitem__(self, index: tuple[Any, Any]) -> Array:
        return self.by_row[index[::-1]]

    def with_columns(self, features: Array, bins: Array) -> Self:
        """A copy in which the `(w,)` features have these `(w, n)` bins."""
        return dataclasses.replace(self, by_row=self.by_row.at[:, features].set(bins.T))


class Pattern(NamedTuple):
    """Where the `m` entries of a CSR matrix lie. Any after the end of the last row are padding."""

    row_starts: Array
    """`(n + 1,)` int32, the index of each row's first entry."""
    columns: Array
    """`(m,)` int32, each entry's column. They rise within a row."""

    @property
    def n_rows(self) -> int:
        return len(self.row_starts) - 1

    def rows(self) -> Array:
        """The `(m,)` rows of the entries, and `n` for padding."""
        ends = jnp.zeros_like(self.columns).at[self.row_starts[1:]].add(1, mode="drop")
        return ends.cumsum(dtype=jnp.int32)

    def find(self, features: Array, rows: Array, p: int) -> Array:
        """The index of the entry at each feature and row, or `m` where there is none.

        It is a binary search within the row, in a table of `p` columns.
        """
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
    """`(m,)`, the bin of each entry."""
    absent: Array
    """`(p,)`, the bin of a cell without an entry."""
    n_used: Array
    """`(p,)` uint8. Every bin of a column lies below this, except that of the missing values."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.absent), self.pattern.n_rows

    def __getitem__(self, index: tuple[Any, Any]) -> Array:
        at = self.pattern.find(index[0], index[1], len(self.absent))
        return jnp.where(at < len(self.bins), self.bins[at], self.absent[index[0]])

    def with_columns(self, features: Array, bins: Array) -> Self:
        """A copy in which the `(w,)` features, which have no absent cell, have `(w, n)` bins."""
        at = self.pattern.find(features[:, None], jnp.arange(bins.shape[1])[None], len(self.absent))
        return dataclasses.replace(self, bins=self.bins.at[at].set(bins, mode="drop"))

    def mapped(self, function: Callable[[Array, Array], Array]) -> Self:
        """A copy with the bins `function(bins, columns)`. No bin may be higher than before."""
        absent = function(self.absent, jnp.arange(len(self.absent)))
        bins = function(self.bins, self.pattern.columns)
        return dataclasses.replace(self, bins=bins, absent=absent)

    def dense(self) -> Array:
        """The `(p, n)` array."""
        full = jnp.broadcast_to(self.absent[:, None], self.shape)
        return full.at[self.pattern.columns, self.pattern.rows()].set(self.bins, mode="drop")


Compact = RowBins | SparseBins
"""Bins in less memory than a `(p, n)` array. Like that array, each has a `shape` and gives
`bins[features, rows]` for arrays of indices."""


class ColumnBins(NamedTuple):
    """How the values of `p` columns become bins."""

    centres: Array
    """`(p,)`, which are taken from the values first."""
    edges: Array
    """`(p, n_bins - 1)`, padded with +inf. A value's bin is the number of edges below it."""
    is_categorical: Array | None
    """`(p,)` flags, or None if no column is. The edges of such a column are its levels, and any
    other value is missing."""


def with_unlisted_missing(
    bins: Any, values: Any, edges: Any, is_categorical: Any, xp: ModuleType = jnp
) -> Array:
    """The `(p, n)` bins of `(n, p)` values, where a code that is no listed level is missing."""
    if is_categorical is None:
        return bins
    n_edges = edges.shape[1]
    levels = xp.take_along_axis(edges, xp.minimum(bins, n_edges - 1), axis=1)
    is_unlisted = (levels != flush_subnormals(values, xp).T) | xp.isinf(levels)
    return xp.where(is_categorical[:, None] & is_unlisted, np.uint8(n_edges), bins)


class Splits(NamedTuple):
    """How nodes divide their rows. The leading axes are those of the nodes."""

    feature: Array
    """int32, the column that the node splits on."""
    cut: Array
    """The last bin that goes left, or -1 for a categorical feature."""
    missing_left: Array
    """Whether a missing value goes left."""
    left_levels: Array
    """`(..., words)` uint32: for a categorical feature, the set of bins that go left. If the table
    has no categorical feature, there are no words."""

    @classmethod
    def blank(cls, shape: tuple[int, ...], words: int, xp: ModuleType = jnp) -> Self:
        """Splits that send every row left, as arrays of the module `xp`."""
        feature, cut = xp.zeros(shape, np.int32), xp.full(shape, 255, np.int32)
        return cls(
            feature=feature,
            cut=cut,
            missing_left=xp.ones(shape, bool),
            left_levels=xp.zeros((*shape, words), np.uint32),
        )


class Thinning(NamedTuple):
    """Fewer cuts for one tree: bin `b` of each column counts as `(b * kept + phase) // 256`."""

    kept: Array
    """`(p,)` uint16: how many of every 256 cuts remain."""
    phase: Array
    """`(p,)` uint16, below 256."""

    def merge(self, bins: Bins | Compact, n_bins: int) -> Bins | Compact:
        """The coarser bins. Missing values keep theirs."""

        def merged(fine: Array, kept: Array, phase: Array) -> Array:
            coarse = (fine.astype(jnp.uint16) * kept + phase >> 8).astype(fine.dtype)
            return jnp.where(fine == n_bins - 1, fine, coarse)

        def merged_rows(by_row: Array) -> Array:
            # XLA vectorises only a long last axis, so many rows are taken as one.
            width, n_joined = by_row.shape[1], math.gcd(len(by_row), 64)
            kept, phase = (
                jnp.tile(jnp.pad(values, (0, width - len(values))), (1, n_joined))
                for values in self
            )
            return merged(by_row.reshape(-1, n_joined * width), kept, phase).reshape(by_row.shape)

        if isinstance(bins, SparseBins):
            return bins.mapped(lambda fine, j: merged(fine, self.kept[j], self.phase[j]))
        if not isinstance(bins, Bins):
            return dataclasses.replace(bins, by_row=merged_rows(bins.by_row))
        by_column = merged(bins.by_column, self.kept[:, None], self.phase[:, None])
        return Bins(merged_rows(bins.by_row), by_column)

    def in_original_bins(self, splits: Splits, n_bins: int) -> Splits:
        """Splits of the merged bins, as the equal splits of the original ones."""
        kept = self.kept[splits.feature].astype(jnp.int32)
        phase = self.phase[splits.feature].astype(jnp.int32)
        cut = jnp.minimum((256 * splits.cut + 255 - phase) // kept, n_bins - 2)
        return splits._replace(cut=jnp.where(kept < 256, cut, splits.cut))


class Features(NamedTuple):
    """How each of `p` features may be split."""

    gain_factors: Array
    """`(r, p)`. A node at depth `d` multiplies its features' gains by row `d % r` before it
    compares them. Zero rules a feature out."""
    monotone: Array
    """`(p,)` int32. 1 if the right child's value must not lie below the left's, -1 for the reverse,
    and 0 for no constraint."""
    is_categorical: Array
    groups: Array | None = None
    """`(g, p)` flags of the interaction constraints. The features on a branch must all be in one
    group, or all be the same feature."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class TreeCapacity:
    """The size of a tree's arrays, and the shapes of tree that they may hold."""

    n_leaves: int
    best_first: bool = False
    """Whether the tree grows leaf-wise, and so may have any shape. If not, it grows depthwise, and
    fits within the complete tree of `n_leaves` leaves."""

    @property
    def depth(self) -> int:
        """The most splits that a branch can have."""
        return self.n_leaves - 1 if self.best_first else self.n_leaves.bit_length() - 1


class RowTerms(NamedTuple):
    """The `(n,)` arrays that a histogram sums."""

    gradients: Array
    hessians: Array
    weights: Array


class SplitLimits(NamedTuple):
    """What a split must reach in order to be made."""

    leaf_weight: Array
    """The least sum of weights in each child."""
    gain: Array
    """A gain up to this is rounding error."""
    noise: Array
    """The mean gain of a random split of pure noise. It scales the cardinality penalty."""


class Grown(NamedTuple):
    """A tree that has just been grown, in `m = n_leaves - 1` nodes in breadth-first order."""

    splits: Splits
    children: Array
    """`(m, 2)`, left and right: a later node, or `~leaf`. Leaves are numbered from the left. In a
    leaf-wise tree the numbers have no gaps. Otherwise they are those of a complete tree, where a
    node that does not split takes the number of its leftmost leaf. An unused node holds `~0`
    twice."""
    root_gain: Array
    """`(m,)` square roots of the gains, which themselves would overflow in extreme units."""
    leaves: Array
    """`(n,)` uint16, each row's leaf."""


class InverseGramFactor(NamedTuple):
    """A factor of the inverse of the Gram matrix `G` of `k` columns, which may be singular.

    `G = columns @ diag(weights) @ columns.T + diag(ridge)`.
    """

    root: Array
    """`(k, k)`, such that `root @ root.T` is that inverse. It has `k - rank` columns of zeros."""
    projector: Array
    """`(k, k)`. It maps coefficients to those that give the same fit and have the least norm,
    measured on standardised columns."""
    sizes: Array
    """`(k,)`, the weighted root mean square of each column."""
    weight: Array
    """The total of the weights."""
    rank: Array
    """An int32: how many of the columns are linearly independent."""

    @property
    def kept(self) -> Array:
        """`(k,)` flags of the columns of `root` that are not zero."""
        return (self.root[0] != 0) | self.root[1:].any(axis=0)


class FactoredStep(NamedTuple):
    """Newton's step under an `InverseGramFactor`. A length is the root mean square change of the
    fitted values."""

    direction: Array
    """`(k,)`, of length 1."""
    length: Array
    significant_length: Array
    """The part of `length` that rounding in the gradient does not explain."""


def sum_coefficients(values: Array) -> Array:
    """The sum of `(k,)` values, one for each coefficient.

    XLA compiles one loop to reduce up to 32 values, and three for more. A small table has 33
    coefficients, so the first is taken apart.
    """
    return values[0] + values[1:].sum()


class Constraints(NamedTuple):
    """The penalty `sum(l1 * |x|)`, and bounds on `x`. All three are `(k,)`."""

    l1: Array
    lower: Array
    upper: Array

    def holds(self, x: Array) -> Array:
        """Which entries of `x` lie on a bound, or at the kink of the penalty at zero."""
        return (x <= self.lower) | (x >= self.upper) | ((x == 0) & (self.l1 > 0))
