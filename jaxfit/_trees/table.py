"""The node table. Only this package and the kernels know its layout."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data.precision import float_dtype
from jaxfit._jax.programs import program
from jaxfit._kernels import Room, Splits
from jaxfit._trees.branches import outermost_leaves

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
    room: Room

    @classmethod
    def blank(
        cls, shape: tuple[int, ...], room: Room, n_words: int, level_shape: tuple, xp: Any
    ) -> Self:
        """Trees that do not split and add nothing, as arrays of the module `xp`."""
        nodes, zeros = (*shape, room.n_leaves - 1), xp.zeros((*shape, room.n_leaves), float_dtype())
        children, gains = xp.full((*nodes, 2), ~0, np.int32), xp.zeros(nodes, float_dtype())
        splits, level_bins = (
            Splits.blank(nodes, n_words, xp),
            xp.zeros(shape + level_shape, "uint8"),
        )
        return cls(splits, children, gains, zeros, zeros, level_bins, room)

    @classmethod
    def read(cls, splits: Splits, **arrays: Any) -> Self:
        """From NumPy arrays, which may not be sound, with the room that their branches need."""
        children, room = arrays["children"], Room(arrays["value"].shape[-1])
        # In breadth-first order, the nodes down to one level name those down to the next.
        n_named = np.insert((children >= 0).sum(axis=-1).cumsum(axis=-1), 0, 0, axis=-1)
        n_above = np.zeros_like(n_named[..., :1])
        for _ in range(room.depth):
            n_above = 1 + np.take_along_axis(n_named, n_above.clip(max=children.shape[-2]), -1)
        fits = room.n_leaves == 2**room.depth and (n_above > n_named[..., -1:]).all()
        return cls(splits, **arrays, room=Room(room.n_leaves, best_first=not fits))

    @property
    def n_words(self) -> int:
        return self.splits.left_levels.shape[-1]

    def enlarged(self, room: Room, xp: Any) -> Self:
        """The same trees, in a room that `shared_room` gave."""
        if room == self.room:
            return self
        shape, old = self.value.shape[:-1], self.room.n_leaves
        # A deeper complete tree has as many leaves under each of the old ones.
        stride = 1 if room.best_first else room.n_leaves // old
        blank = self.blank(shape, room, self.n_words, (), xp)
        spare = (slice(None),) * len(shape) + (slice(old - 1, None),)
        children = xp.where(self.children < 0, ~(~self.children * stride), self.children)
        splits, children, gains = jax.tree.map(
            lambda own, more: xp.concatenate([own, more[spare]], len(shape)),
            (self.splits, children, self.root_gain),
            blank[:3],
        )
        source, gap = np.divmod(np.arange(room.n_leaves), stride)
        is_old = ((gap == 0) & (source < old)).reshape(*[1] * len(shape), -1)
        weight, value = (xp.where(is_old, own[..., source % old], 0) for own in self[3:5])
        return type(self)(splits, children, gains, weight, value, self.level_bins, room)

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
        first, last = (outermost_leaves(children, side, self.room, np) for side in (0, 1))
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


def shared_room(first: Room, second: Room) -> Room:
    """The least that holds the trees of both."""
    return Room(max(first.n_leaves, second.n_leaves), first.best_first or second.best_first)


def n_histograms(room: Room) -> int:
    """How many are held at once on a wide table: for each level of a branch, or each large leaf."""
    return min(room.n_leaves // 2, _HELD_HISTOGRAMS) if room.best_first else room.depth


def tree_bytes(room: Room, n_words: int, n_levels: int) -> int:
    """The memory that one tree takes."""
    return room.n_leaves * (17 + 4 * n_words + 3 * float_dtype().itemsize) + n_levels


@program("p")
def _gain_shares(feature: Array, root_gain: Array, p: int) -> Array:
    def shares(values: Array, axis: tuple[int, ...]) -> Array:
        total = values.sum(axis, keepdims=True)
        return values / jnp.where(total > 0, total, 1)

    # Each output counts equally.
    gains = shares(jnp.square(shares(root_gain, (0, 2))), (0, 2))
    return shares(jnp.zeros(p, gains.dtype).at[feature].add(gains), (0,))
