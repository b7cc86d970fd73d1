"""The CUDA launches that split one level of a tree, without the host waiting for the device.

If a level's histograms fit in their memory budget, only the lighter child of each node is summed,
and its sibling is their parent less that child. A larger level is summed and searched in batches.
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
from jaxfit._kernels.tables import Bins, Features, Grown, RowTerms, Splits

_NODE_BYTES, _RULES_BYTES, _HISTOGRAM_SHARED_BYTES = 16, 72, 2**16
_HISTOGRAM_BYTES = 2**27
"""The memory budget for a level's histograms, over all lanes and devices. For a large table it
grows to half a byte for each cell."""
_NOTHING: Any = np.zeros(0, np.int32)
"""An empty array, which tells a kernel that an optional argument is absent."""


class Heap(NamedTuple):
    """A tree while it grows, laid out as a complete binary tree.

    A level of `count` nodes begins at node `count`, and node `i` has the children `2*i` and `2*i +
    1`.
    """

    nodes: Array
    """The `Node` structs of `nodes.h`."""
    splits: Splits
    gains: Array
    """Zero for a node that does not split."""
    branches: Branches | None
    """The path to each node, if there are interaction constraints."""
    order: Array
    """`(n,)` row numbers, ordered so that the rows of each node of the latest level are
    together."""
    cleared: Array
    """A table of zeros, into which the next histograms will be summed."""


class Levels(NamedTuple):
    """What stays the same for all the levels of one tree, and the launches that work on a level."""

    bins: Bins
    rows: RowTerms
    """The gradients are divided by `largest_gradient`. Without hessians, the weights stand in."""
    largest_gradient: Array
    features: Features
    shape: tuple[int, int, int]
    """The size of one node's histograms: its numbers of terms, of bins and of columns."""
    n_words: int
    is_oblivious: bool
    rules: Array
    """The `Rules` struct of `nodes.h`."""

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
        """Begin a tree, from the arguments of `grow_tree`.

        The heap has `n_nodes` nodes, of which the first `n_splits` may split. Node `root` holds all
        the rows.
        """
        rows, largest, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
        weight = total_weight(weights)
        hessian = weight if hessians is None else total_weight(weights * jnp.abs(rows.hessians))
        # Rows of equal weight are packed more tightly. Each device decides that for its own rows,
        # so these are not reduced over the mesh.
        extremes = jnp.where(weights > 0, weights, jnp.inf).min(), weights.max()
        if hessians is None:
            rows = rows._replace(hessians=weights)
        shape = 2 if hessians is None else 3, n_bins, len(bins.by_column)
        levels = cls(
            bins=bins,
            rows=rows,
            largest_gradient=largest,
            features=features,
            shape=shape,
            n_words=n_words,
            is_oblivious=is_oblivious,
            rules=_NOTHING,
        )
        heap_shapes = (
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
            writes=(records(_RULES_BYTES), heap_shapes, levels.table_for(root)),
            sizes=(root,),
        )
        branches = None if features.groups is None else Branches.of_roots(n_nodes, features)
        heap = Heap(
            nodes=nodes,
            splits=Splits(*splits),
            gains=gains,
            branches=branches,
            order=order,
            cleared=cleared,
        )
        return levels._replace(rules=rules), heap

    @property
    def dtype(self) -> np.dtype:
        return self.largest_gradient.dtype

    def batch_size(self, count: int) -> int:
        """How many of a level's `count` nodes are searched at once."""
        # The nodes of an oblivious tree choose their split together.
        if self.is_oblivious:
            return count
        n_bytes = max(_HISTOGRAM_BYTES // n_devices(), self.bins.by_column.size // 2)
        n_fitting = n_bytes // (8 * math.prod(self.shape) * max(n_lanes.get(), 1))
        return min(count, 1 << max(n_fitting.bit_length() - 1, 0))

    def keeps_parents(self, count: int) -> bool:
        """Whether a level of `count` nodes gets half of its histograms by subtraction."""
        return 1 < count == self.batch_size(count)

    def table_for(self, count: int) -> Shape:
        """The shape of the table into which a level of `count` nodes is summed."""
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
        """Choose the splits of a level of `count` nodes, and clear a table for `next_count`.

        It also gives the level's histograms. `parents` are those of the level above, which are used
        if this one `keeps_parents`. Nodes past the first `n_used` are blank, and may be left with
        their old splits.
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
            n_batches: Array | int = count // size - 1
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
            reads=(self.bins.by_column, self.rows.weights, heap.order, heap.splits),
            updates=heap.nodes,
            writes=heap.order,
            sizes=(count, self.shape[1], self.n_words),
        )
        return heap._replace(nodes=nodes, order=order)

    def grown(self, splits: Splits, children: Array, gains: Array) -> Grown:
        """The finished tree, with each row's leaf."""
        n = len(self.rows.weights)
        (leaves,) = launch(
            "find_leaves",
            np.uint8,
            blocks_for(n),
            reads=(self.bins.by_column, splits, children),
            writes=Shape((n,), np.uint16),
            sizes=(self.shape[1], self.n_words),
        )
        return Grown(
            splits=splits,
            children=children,
            root_gain=self.largest_gradient * jnp.sqrt(gains),
            leaves=leaves,
        )

    def _split_batch(
        self,
        heap: Heap,
        first: Array | np.integer,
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
        n_gains = n_bins - 1 if self.is_oblivious else 1
        histograms, penalised_gains = launch(
            "compare_features",
            self.dtype,
            count * p,
            reads=(
                search,
                _over_devices(summed),
                _NOTHING if parents is None else parents,
                heap.nodes,
            ),
            writes=(records(8, count, p, n_terms, n_bins), records(8, count, p, n_gains)),
            sizes=sizes,
        )
        shared_cuts = _NOTHING
        if self.is_oblivious:
            penalised_gains, shared_cuts = launch(
                "pool_cuts",
                np.float64,
                p,
                reads=(penalised_gains, self.rules),
                writes=(records(8, p), Shape((p,), np.int32)),
                sizes=(count, n_gains),
            )
        nodes, *splits, gains, cleared = launch(
            "choose_splits",
            self.dtype,
            max(count, blocks_for(next_table.size)),
            reads=(search, histograms, penalised_gains, shared_cuts),
            updates=(heap.nodes, heap.splits, heap.gains),
            writes=next_table,
            sizes=(*sizes, self.n_words),
        )
        heap = heap._replace(nodes=nodes, splits=Splits(*splits), gains=gains, cleared=cleared)
        return heap, histograms


def _over_devices(words: Array) -> Array:
    """The sums over the mesh of 64-bit integers, each held as a low and a high uint32 word."""
    if not is_split():
        return words
    low, high = words[..., 0], words[..., 1]
    # The low word is summed in 16-bit halves, which can hold the carries of 65,536 devices.
    lower, upper, high = total(jnp.stack([low & 0xFFFF, low >> 16, high]))
    return jnp.stack([lower + (upper << 16), high + (upper + (lower >> 16) >> 16)], axis=-1)
