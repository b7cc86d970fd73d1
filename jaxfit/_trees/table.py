"""`Trees`, the arrays that hold a booster's trees, and functions of their layout.

Only this package and the kernels know that layout.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data.precision import Data, float_dtype
from jaxfit._kernels import Splits, TreeCapacity
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_HELD_HISTOGRAMS = 64
"""The most histograms that the native kernel keeps for leaves that wait to be split."""


class Trees(NamedTuple):
    """Trees as arrays of a fixed size, with a capacity of `L` leaves and `L - 1` nodes.

    The shapes below are those of one tree, and a model's begin with `(rounds, K)`. Node 0 is the
    root. An unused node sends every row to leaf 0, and so does the root of a tree that does not
    split.
    """

    splits: Splits
    """The split at each of the `L - 1` nodes."""
    children: Array
    """`(L - 1, 2)`, left and right: a later node, or `~leaf`. Nodes are in breadth-first order.
    Leaves are numbered from the left, with the gaps that `Grown` describes."""
    root_gain: Array
    """`(L - 1,)` square roots of the splits' gains, which would overflow in extreme units."""
    weight: Array
    """`(L,)`. The training weight that reached each leaf."""
    value: Array
    """`(L,)`, with the learning rate applied. Leaves that no row can reach hold zero."""
    level_bins: Array
    """`(w, levels)` uint8. For each of the `w` categorical columns that have more levels than there
    are bins, the bin into which this tree puts each level."""
    capacity: TreeCapacity

    @classmethod
    def blank(
        cls,
        shape: tuple[int, ...],
        capacity: TreeCapacity,
        n_words: int,
        level_shape: tuple[int, ...],
        xp: ModuleType,
    ) -> Self:
        """Trees that do not split and add nothing, as arrays of the module `xp`."""
        nodes = *shape, capacity.n_leaves - 1
        by_leaf = xp.zeros((*shape, capacity.n_leaves), float_dtype())
        return cls(
            splits=Splits.blank(nodes, n_words, xp),
            children=xp.full((*nodes, 2), ~0, np.int32),
            root_gain=xp.zeros(nodes, float_dtype()),
            weight=by_leaf,
            value=by_leaf,
            level_bins=xp.zeros(shape + level_shape, "uint8"),
            capacity=capacity,
        )

    @classmethod
    def read(cls, splits: Splits, **arrays: Any) -> Self:
        """Trees from a file's NumPy arrays, with the capacity that their branches need.

        The arrays are not yet known to be valid: see `is_sound`.
        """
        children, capacity = arrays["children"], TreeCapacity(arrays["value"].shape[-1])
        # In breadth-first order, the nodes down to one level have as their children all the nodes
        # down to the next. So counting children shows whether any node lies too deep for a complete
        # tree.
        n_named = np.insert((children >= 0).sum(axis=-1).cumsum(axis=-1), 0, 0, axis=-1)
        n_above = np.zeros_like(n_named[..., :1])
        for _ in range(capacity.depth):
            n_above = 1 + np.take_along_axis(n_named, n_above.clip(max=children.shape[-2]), -1)
        fits = capacity.n_leaves == 2**capacity.depth and (n_above > n_named[..., -1:]).all()
        return cls(splits, **arrays, capacity=TreeCapacity(capacity.n_leaves, best_first=not fits))

    @property
    def n_words(self) -> int:
        """The number of uint32 words in a categorical split's set of bins."""
        return self.splits.left_levels.shape[-1]

    def enlarged(self, capacity: TreeCapacity, xp: ModuleType) -> Self:
        """The same trees in a larger `capacity`, as from `shared_capacity`, in arrays of `xp`."""
        if capacity == self.capacity:
            return self
        shape, old = self.value.shape[:-1], self.capacity.n_leaves
        # In a deeper complete tree, each old leaf becomes the first of `stride` places.
        stride = 1 if capacity.best_first else capacity.n_leaves // old
        blank = self.blank(shape, capacity, self.n_words, (), xp)
        spare = (slice(None),) * len(shape) + (slice(old - 1, None),)
        children = xp.where(self.children < 0, ~(~self.children * stride), self.children)
        splits, children, gains = jax.tree.map(
            lambda field, more: xp.concatenate([field, more[spare]], len(shape)),
            (self.splits, children, self.root_gain),
            (blank.splits, blank.children, blank.root_gain),
        )
        source, gap = np.divmod(np.arange(capacity.n_leaves), stride)
        is_old = ((gap == 0) & (source < old)).reshape(*[1] * len(shape), -1)
        weight, value = (
            xp.where(is_old, field[..., source % old], 0) for field in (self.weight, self.value)
        )
        return self._replace(
            splits=splits,
            children=children,
            root_gain=gains,
            weight=weight,
            value=value,
            capacity=capacity,
        )

    def is_sound(self) -> bool:
        """Whether NumPy arrays have the layout described above, so every row reaches a leaf."""
        (*_, m), children, cut = self.root_gain.shape, self.children, self.splits.cut
        has_types = children.dtype == cut.dtype == self.splits.feature.dtype == np.int32
        if not (has_types and 1 <= m < 2**16 and self.value.shape[-1] == m + 1):
            return False
        # Breadth-first order numbers the children 1, 2, 3 and so on, each after its parent.
        flat = children.reshape(-1, 2 * m)
        is_node, parents = flat >= 0, np.arange(2 * m) // 2
        is_next = (flat == is_node.cumsum(axis=1)) & (parents < flat) & (flat < m)
        if not (np.where(is_node, is_next, ~flat <= m).all()):
            return False
        children = children.reshape(-1, m, 2)
        first, last = (outermost_leaves(children, side, self.capacity, np) for side in (0, 1))
        n_used = is_node.sum(axis=1) + (children[:, 0] != ~0).any(axis=1)
        is_used = np.arange(m) < n_used[:, None]
        in_order = np.where(is_used, last[..., 0] < first[..., 1], (children == ~0).all(axis=2))
        return bool(in_order.all() and ((cut >= -1) & (cut < 256)).all())

    def gain_shares(self, p: int, *, by_output: bool) -> Array:
        """Each of `p` features' share of the total gain of `(..., rounds, K)` trees.

        The shares are `(..., K, p)` if `by_output`, and otherwise `(..., p)`.
        """
        feature, root_gain = self.splits.feature, self.root_gain
        if by_output:
            feature, root_gain = (a.swapaxes(-2, -3)[..., None, :] for a in (feature, root_gain))
        shares = jnp.vectorize(
            functools.partial(_gain_shares, p=p), signature="(t,k,m),(t,k,m)->(p)"
        )
        return shares(feature, root_gain)

    def for_each_output(self, values: Array) -> Self:
        """One tree as `K` trees with the same splits, whose leaves have these `(K, L)` values.

        So nothing that reads a model needs to know of vector leaves. Each split's gain becomes the
        weighted sum of squares that it explains in the values.
        """
        first, last = (outermost_leaves(self.children, side, self.capacity) for side in (0, 1))

        def by_child(terms: Array) -> Array:
            sums = jnp.pad(jnp.cumsum(terms, axis=1), ((0, 0), (1, 0)))
            return sums[:, last + 1] - sums[:, first]

        weights, fixed = jax.lax.stop_gradient((self.weight[None], values))
        sizes = jnp.maximum(by_child(weights), jnp.finfo(values.dtype).tiny ** 0.5)
        means = by_child(weights * fixed) / sizes
        gains = jnp.abs(means[..., 0] - means[..., 1]) / jnp.sqrt((1 / sizes).sum(axis=-1))
        trees = jax.tree.map(lambda a: jnp.broadcast_to(a, (len(values), *a.shape)), self)
        return trees._replace(value=values, root_gain=jnp.where(self.root_gain[None] > 0, gains, 0))


def shared_capacity(first: TreeCapacity, second: TreeCapacity) -> TreeCapacity:
    """The smallest capacity that holds the trees of both."""
    return TreeCapacity(max(first.n_leaves, second.n_leaves), first.best_first or second.best_first)


def n_histograms(capacity: TreeCapacity) -> int:
    """How many nodes' histograms the growth of a tree holds at once, on a table of many columns.

    Depthwise growth holds one for each level of a branch, and leaf-wise growth one for each large
    leaf.
    """
    return min(capacity.n_leaves // 2, _HELD_HISTOGRAMS) if capacity.best_first else capacity.depth


def tree_bytes(capacity: TreeCapacity, n_words: int, n_levels: int) -> int:
    """The bytes that one tree takes, if its `level_bins` have `n_levels` entries in all."""
    return capacity.n_leaves * (17 + 4 * n_words + 3 * float_dtype().itemsize) + n_levels


def outermost_leaves(
    children: Data, side: int, capacity: TreeCapacity, xp: ModuleType = jnp
) -> Array:
    """The leftmost leaf under each of the `(..., m, 2)` children, or with `side=1` the rightmost.

    Each pass doubles the length of the paths that have been followed.
    """

    def followed(at: Data, ends: Data) -> Array:
        return xp.where(at < 0, at, xp.take_along_axis(ends, xp.maximum(at, 0), axis=-1))

    ends = children[..., side]
    for _ in range((capacity.depth - 1).bit_length()):
        ends = followed(ends, ends)
    return ~xp.stack([followed(children[..., child], ends) for child in (0, 1)], axis=-1)


def along_branches(
    children: Array, terms: Array, combine: Callable[[Array, Array], Array], unit: int
) -> Array:
    """Combine the `(m, 2, n)` terms on one tree's edges along the path from the root to each leaf.

    `unit` is the identity of `combine`, such as 0 for a sum. The result has the shape of `terms`,
    and is zero wherever a child is not a leaf in use.
    """
    m, flat = len(children), children.ravel()
    places = jnp.arange(2 * m, dtype=jnp.int32)
    named_at = jnp.full(m, -1, jnp.int32).at[jnp.where(flat < 0, m, flat)].set(places, mode="drop")
    totals = jnp.where(named_at[:, None] < 0, unit, terms.reshape(2 * m, -1)[named_at])
    above = jnp.maximum(named_at, 0) // 2
    for _ in range((m - 1).bit_length()):
        totals, above = combine(totals, totals[above]), above[above]
    is_leaf = (children < 0) & (named_at >= 0).at[0].set(True)[:, None]
    return jnp.where(is_leaf[..., None], combine(totals[:, None], terms), 0)


def has_stopped_short(
    children: Array, weights: Array, least: Array, max_depth: Array | int, capacity: TreeCapacity
) -> Array:
    """Whether some leaf with a weight of `least` or more could have been split two levels deeper.

    That is, the depth and the capacity allowed four leaves in its place. `weights` are the `(L,)`
    weights of the leaves.
    """
    if not capacity.best_first:
        if is_traced(max_depth) or max_depth < capacity.depth:
            leaves = jnp.arange(capacity.n_leaves) << jnp.maximum(capacity.depth - max_depth, 0)
            weights = weights.at[leaves].get(mode="fill", fill_value=0)
        # Leaves are numbered as in a complete tree of `max_depth`, so such a leaf is followed by
        # three unused numbers.
        first, *others = weights.reshape(-1, 4).T
        return ((sum(others) == 0) & (first >= least)).any() & (max_depth >= 2)
    levels = along_branches(children, jnp.ones((*children.shape, 1), jnp.int32), jnp.add, 0)[..., 0]
    is_split = children[0, 0] != children[0, 1]
    can_grow = (levels > 0) & (levels * is_split + 2 <= max_depth) & (weights[~children] >= least)
    return can_grow.any() & ((~children).max() + 3 < capacity.n_leaves)


def as_shares(amounts: Array, axis: int | tuple[int, ...] = -1) -> Array:
    """`amounts` over their sum along `axis`. Where they are all zero, so are the shares."""
    total = amounts.sum(axis, keepdims=True)
    return amounts / jnp.where(total > 0, total, 1)


@program("p")
def _gain_shares(feature: Array, root_gain: Array, p: int) -> Array:
    # Each output counts equally.
    gains = as_shares(jnp.square(as_shares(root_gain, (0, 2))), (0, 2))
    return as_shares(jnp.zeros(p, gains.dtype).at[feature].add(gains))
