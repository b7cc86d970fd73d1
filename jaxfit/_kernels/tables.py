"""The arrays that kernels take and give, and the constants that both kinds share."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
