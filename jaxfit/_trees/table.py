"""The node table. Only this package and the kernels know its layout."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data.precision import float_dtype
from jaxfit._kernels import Splits, TreeCapacity
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced


def outermost_leaves(children: Any, side: int, capacity: TreeCapacity, xp: Any = jnp) -> Any:
    """The leftmost leaf under each of `(..., m, 2)` children, or with `side=1` the rightmost."""

    def followed(at: Any, ends: Any) -> Any:
        return xp.where(at < 0, at, xp.take_along_axis(ends, xp.maximum(at, 0), axis=-1))

    ends = children[..., side]
    for _ in range((capacity.depth - 1).bit_length()):
        ends = followed(ends, ends)
    return ~xp.stack([followed(children[..., own], ends) for own in (0, 1)], axis=-1)


def along_branches(children: Array, terms: Array, combine: Callable, unit: int) -> Array:
    """The `(m, 2, n)` terms of one tree's children, combined from the root down to each leaf.

    `unit` is what `combine` takes for no term. The other children, nodes and spare ones, get zero.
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
    """Whether a tree had room to make four of a leaf whose weight is `least` or more."""
    if not capacity.best_first:
        if is_traced(max_depth) or max_depth < capacity.depth:
            leaves = jnp.arange(capacity.n_leaves) << jnp.maximum(capacity.depth - max_depth, 0)
            weights = weights.at[leaves].get(mode="fill", fill_value=0)
        # Numbered as in a complete tree of `max_depth`, such a leaf is followed by three gaps.
        first, *others = weights.reshape(-1, 4).T
        return ((sum(others) == 0) & (first >= least)).any() & (max_depth >= 2)
    levels = along_branches(children, jnp.ones((*children.shape, 1), jnp.int32), jnp.add, 0)[..., 0]
    is_split = children[0, 0] != children[0, 1]
    can_grow = (levels > 0) & (levels * is_split + 2 <= max_depth) & (weights[~children] >= least)
    return can_grow.any() & ((~children).max() + 3 < capacity.n_leaves)


_HELD_HISTOGRAMS = 64


class Trees(NamedTuple):
    """Trees with room for `L` leaves and `L - 1` nodes.

    Shapes are for one tree, and a model's begin with `(rounds, K)`. Node 0 is the root. A spare
    node sends every row to leaf 0, and so does the root of a tree that does not split.
    """

    splits: Splits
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
    """`(w, levels)` uint8: the bin that this tree gives to each level of each wide column."""
    capacity: TreeCapacity

    @classmethod
    def blank(
        cls,
        shape: tuple[int, ...],
        capacity: TreeCapacity,
        n_words: int,
        level_shape: tuple,
        xp: Any,
    ) -> Self:
        """Trees that do not split and add nothing, as arrays of the module `xp`."""
        nodes, zeros = (
            (*shape, capacity.n_leaves - 1),
            xp.zeros((*shape, capacity.n_leaves), float_dtype()),
        )
        children, gains = xp.full((*nodes, 2), ~0, np.int32), xp.zeros(nodes, float_dtype())
        splits, level_bins = (
            Splits.blank(nodes, n_words, xp),
            xp.zeros(shape + level_shape, "uint8"),
        )
        return cls(splits, children, gains, zeros, zeros, level_bins, capacity)

    @classmethod
    def read(cls, splits: Splits, **arrays: Any) -> Self:
        """From NumPy arrays, which may not be sound, with the room that their branches need."""
        children, capacity = arrays["children"], TreeCapacity(arrays["value"].shape[-1])
        # In breadth-first order, the nodes down to one level name those down to the next.
        n_named = np.insert((children >= 0).sum(axis=-1).cumsum(axis=-1), 0, 0, axis=-1)
        n_above = np.zeros_like(n_named[..., :1])
        for _ in range(capacity.depth):
            n_above = 1 + np.take_along_axis(n_named, n_above.clip(max=children.shape[-2]), -1)
        fits = capacity.n_leaves == 2**capacity.depth and (n_above > n_named[..., -1:]).all()
        return cls(splits, **arrays, capacity=TreeCapacity(capacity.n_leaves, best_first=not fits))

    @property
    def n_words(self) -> int:
        return self.splits.left_levels.shape[-1]

    def enlarged(self, capacity: TreeCapacity, xp: Any) -> Self:
        """The same trees, in a room that `shared_capacity` gave."""
        if capacity == self.capacity:
            return self
        shape, old = self.value.shape[:-1], self.capacity.n_leaves
        # A deeper complete tree has as many leaves under each of the old ones.
        stride = 1 if capacity.best_first else capacity.n_leaves // old
        blank = self.blank(shape, capacity, self.n_words, (), xp)
        spare = (slice(None),) * len(shape) + (slice(old - 1, None),)
        children = xp.where(self.children < 0, ~(~self.children * stride), self.children)
        splits, children, gains = jax.tree.map(
            lambda own, more: xp.concatenate([own, more[spare]], len(shape)),
            (self.splits, children, self.root_gain),
            blank[:3],
        )
        source, gap = np.divmod(np.arange(capacity.n_leaves), stride)
        is_old = ((gap == 0) & (source < old)).reshape(*[1] * len(shape), -1)
        weight, value = (xp.where(is_old, own[..., source % old], 0) for own in self[3:5])
        return type(self)(splits, children, gains, weight, value, self.level_bins, capacity)

    def is_sound(self) -> bool:
        """Whether NumPy arrays hold what this class describes, so that every descent ends."""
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

    def gain_shares(self, p: int) -> Array:
        """The `(..., p)` features' shares of the gain of `(..., rounds, K)` trees."""
        shares = jnp.vectorize(
            functools.partial(_gain_shares, p=p), signature="(t,k,m),(t,k,m)->(p)"
        )
        return shares(self.splits.feature, self.root_gain)


def shared_capacity(first: TreeCapacity, second: TreeCapacity) -> TreeCapacity:
    """The least that holds the trees of both."""
    return TreeCapacity(max(first.n_leaves, second.n_leaves), first.best_first or second.best_first)


def n_histograms(capacity: TreeCapacity) -> int:
    """How many are held at once on a wide table: for each level of a branch, or each large leaf."""
    return min(capacity.n_leaves // 2, _HELD_HISTOGRAMS) if capacity.best_first else capacity.depth


def tree_bytes(capacity: TreeCapacity, n_words: int, n_levels: int) -> int:
    """The memory that one tree takes."""
    return capacity.n_leaves * (17 + 4 * n_words + 3 * float_dtype().itemsize) + n_levels


@program("p")
def _gain_shares(feature: Array, root_gain: Array, p: int) -> Array:
    def shares(values: Array, axis: tuple[int, ...]) -> Array:
        total = values.sum(axis, keepdims=True)
        return values / jnp.where(total > 0, total, 1)

    # Each output counts equally.
    gains = shares(jnp.square(shares(root_gain, (0, 2))), (0, 2))
    return shares(jnp.zeros(p, gains.dtype).at[feature].add(gains), (0,))
