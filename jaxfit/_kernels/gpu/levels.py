"""The launches that split one level of a tree, without the host waiting for the device.

While a level's histograms fit in the room for them, only the lighter child of each node is summed.
Its sibling is their parent less that child. Wider levels are summed and searched in batches.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.gpu.launch import blocks_for, launch, records
from jaxfit._kernels.platforms import n_lanes
from jaxfit._kernels.reference.grower import in_unit_size
from jaxfit._kernels.reference.search import Branches
from jaxfit._kernels.rows import is_split, n_devices, total, total_weight
from jaxfit._kernels.tables import Bins, Features, Grown, Splits

_NODE_BYTES, _RULES_BYTES, _HISTOGRAM_SHARED_BYTES = 16, 72, 2**16
_LEAST_ROOM = 2**27
"""The bytes of a level's histograms, over all lanes and devices. A large table's may take half a
byte for each of its cells."""
_NOTHING: Any = np.zeros(0, np.int32)


class Heap(NamedTuple):
    """A tree while it grows. A level of `count` nodes begins at node `count`, and the children of
    node `i` are `2*i` and `2*i + 1`."""

    nodes: Array
    """The `Node`s of nodes.h."""
    splits: Splits
    gains: Array
    """Zero for a node that does not split."""
    branches: Branches | None
    """Where the features' groups limit them."""
    order: Array
    """`(n,)` row numbers, in which each node of the latest level has a range."""
    cleared: Array
    """The table that the next histograms are summed in."""


class Levels(NamedTuple):
    """What the levels of one tree share."""

    bins: Bins
    rows: tuple[Array, Array, Array]
    """The gradients over the `largest_gradient`, the hessians and the weights."""
    largest_gradient: Array
    features: Features
    shape: tuple[int, int, int]
    """Of one node's histograms: terms, bins and columns."""
    n_words: int
    is_oblivious: bool
    rules: Array
    """The `Rules` of nodes.h."""

    @classmethod
    def planted(
        cls,
        bins: Bins,
        gradients: Array,
        hessians: Array | None,
        weights: Array,
        features: Features,
        min_leaf_weight: Array,
        max_depth: Array,
        *,
        root: int,
        n_nodes: int,
        n_splits: int,
        n_bins: int,
        n_words: int,
        is_oblivious: bool = False,
    ) -> tuple[Self, Heap]:
        """From the arguments of `grow_tree`. The heap's node `root` holds all the rows, and the
        first `n_splits` of its `n_nodes` may split."""
        scaled, usable, largest, limits = in_unit_size(
            gradients, hessians, weights, min_leaf_weight
        )
        weight = total_weight(weights)
        hessian = weight if hessians is None else total_weight(weights * jnp.abs(usable))
        # These are one device's, since each can pack its own rows or not.
        extremes = jnp.where(weights > 0, weights, jnp.inf).min(), weights.max()
        rows = scaled, weights if hessians is None else usable, weights
        shape = 2 if hessians is None else 3, n_bins, len(bins.by_column)
        levels = cls(bins, rows, largest, features, shape, n_words, is_oblivious, _NOTHING)
        heap = (
            records(_NODE_BYTES, n_nodes),
            jax.eval_shape(lambda: Splits.blank((n_splits,), n_words)),
            Shape((n_splits,), weights.dtype),
            Shape(weights.shape, np.uint32),
        )
        rules, nodes, *splits, gains, order, cleared = launch(
            "plant_tree",
            weights.dtype,
            blocks_for(len(weights)),
            reads=(weight, hessian, extremes, limits, max_depth),
            writes=(records(_RULES_BYTES), heap, levels.table_for(root)),
            sizes=(root,),
        )
        branches = None if features.groups is None else Branches.of_roots(n_nodes, features)
        return levels._replace(rules=rules), Heap(
            nodes, Splits(*splits), gains, branches, order, cleared
        )

    @property
    def dtype(self) -> np.dtype:
        return self.largest_gradient.dtype

    def batch_size(self, count: int) -> int:
        """How many of a level's `count` nodes are searched at once."""
        # The nodes of a symmetric tree choose their split together.
        if self.is_oblivious:
            return count
        n_bytes = max(_LEAST_ROOM // n_devices(), self.bins.by_column.size // 2)
        n_fitting = n_bytes // (8 * math.prod(self.shape) * max(n_lanes.get(), 1))
        return min(count, 1 << max(n_fitting.bit_length() - 1, 0))

    def keeps_parents(self, count: int) -> bool:
        """Whether a level of `count` nodes is found from its parents' histograms."""
        return 1 < count == self.batch_size(count)

    def table_for(self, count: int) -> Shape:
        """The room in which the rows of a level of `count` nodes are summed."""
        n_slots = count // 2 if self.keeps_parents(count) else self.batch_size(count)
        return records(8, n_slots, *self.shape)

    def split(
        self,
        heap: Heap,
        count: int,
        parents: Array | None,
        next_count: int,
        n_used: Array | None = None,
    ) -> tuple[Heap, Array]:
        """Give a level of `count` nodes their splits and children, ready for one of `next_count`.

        Also gives its histograms. `parents` are those of the level above, if it `keeps_parents`.
        Nodes past the first `n_used` are blank, and may be left with their old splits.
        """
        level, factors = jnp.arange(count, 2 * count), self.features.gain_factors
        if heap.branches is not None:
            factors = heap.branches.take(level).narrowed(self.features).gain_factors
        size, last = self.batch_size(count), _NOTHING

        def split_batch(index: Array, heap: Heap) -> Heap:
            first = jnp.asarray(count + index * size, jnp.int32)
            return self._split_batch(heap, first, size, factors, None, self.table_for(count))[0]

        if size < count:
            # The last batch comes after the loop, since it clears a table of another size.
            n_batches: Any = count // size - 1
            if n_used is not None:
                n_batches = jnp.minimum(-(-n_used // size), n_batches)
            heap, last = lax.fori_loop(0, n_batches, split_batch, heap), np.int32(2 * count - size)
        parents = parents if self.keeps_parents(count) else None
        heap, histograms = self._split_batch(
            heap, last, size, factors, parents, self.table_for(next_count)
        )
        if heap.branches is not None:
            children = 2 * level[:, None] + jnp.arange(2)[None]
            below = heap.branches.extended(
                level, heap.splits.feature[level], children, self.features
            )
            heap = heap._replace(branches=below)
        return heap, histograms

    def partition(self, heap: Heap, count: int) -> Heap:
        """Hand the rows of a level of `count` nodes to their children."""
        nodes, order = launch(
            "partition_rows",
            self.dtype,
            blocks_for(len(heap.order)),
            reads=(self.bins.by_column, self.rows[2], heap.order, heap.splits),
            updates=heap.nodes,
            writes=heap.order,
            sizes=(count, self.shape[1], self.n_words),
        )
        return heap._replace(nodes=nodes, order=order)

    def grown(self, splits: Splits, children: Array, gains: Array) -> Grown:
        """The finished tree, with each row's leaf."""
        n = len(self.rows[0])
        (leaves,) = launch(
            "find_leaves",
            np.uint8,
            blocks_for(n),
            reads=(self.bins.by_column, splits, children),
            writes=Shape((n,), np.uint16),
            sizes=(self.shape[1], self.n_words),
        )
        return Grown(splits, children, self.largest_gradient * jnp.sqrt(gains), leaves)

    def _split_batch(
        self,
        heap: Heap,
        first: Any,
        count: int,
        factors: Array,
        parents: Array | None,
        next_table: Shape,
    ) -> tuple[Heap, Array]:
        """Split `count` nodes from `first`, or a whole level if `first` is an empty array."""
        (n_terms, n_bins, p), n = self.shape, len(heap.order)
        (summed,) = launch(
            "sum_histograms",
            self.dtype,
            (blocks_for(n) + count) * -(-n_terms * p // 32),
            reads=(self.bins.by_row, self.rows, heap.order, heap.nodes, self.rules, first),
            updates=heap.cleared,
            sizes=(count, parents is not None, *self.shape),
            shared_bytes=_HISTOGRAM_SHARED_BYTES,
        )
        search = self.rules, first, factors, self.features.monotone, self.features.is_categorical
        sizes = count, *self.shape, heap.branches is not None, self.is_oblivious
        n_merits = n_bins - 1 if self.is_oblivious else 1
        histograms, merits = launch(
            "compare_features",
            self.dtype,
            count * p,
            reads=(
                search,
                _over_devices(summed),
                _NOTHING if parents is None else parents,
                heap.nodes,
            ),
            writes=(records(8, count, p, n_terms, n_bins), records(8, count, p, n_merits)),
            sizes=sizes,
        )
        shared_cuts = _NOTHING
        if self.is_oblivious:
            merits, shared_cuts = launch(
                "pool_cuts",
                np.float64,
                p,
                reads=(merits, self.rules),
                writes=(records(8, p), Shape((p,), np.int32)),
                sizes=(count, n_merits),
            )
        nodes, *splits, gains, cleared = launch(
            "choose_splits",
            self.dtype,
            max(count, blocks_for(next_table.size)),
            reads=(search, histograms, merits, shared_cuts),
            updates=(heap.nodes, heap.splits, heap.gains),
            writes=next_table,
            sizes=(*sizes, self.n_words),
        )
        return heap._replace(
            nodes=nodes, splits=Splits(*splits), gains=gains, cleared=cleared
        ), histograms


def _over_devices(words: Array) -> Array:
    """The mesh's sums of 64-bit integers, each a low and a high word along the last axis."""
    if not is_split():
        return words
    low, high = words[..., 0], words[..., 1]
    # Halves of the low word have room for the carries of 65,536 devices.
    lower, upper, high = total(jnp.stack([low & 0xFFFF, low >> 16, high]))
    return jnp.stack([lower + (upper << 16), high + (upper + (lower >> 16) >> 16)], axis=-1)
