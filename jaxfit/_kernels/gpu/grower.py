"""Growing a tree with the CUDA kernels: depthwise, oblivious or leaf-wise.

Every kind grows a level at a time, with the launches in `levels.py`. The three functions take the
arguments of the reference's `grow_tree`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.gpu.launch import launch, records, zeros
from jaxfit._kernels.gpu.levels import Heap, Levels
from jaxfit._kernels.reference.grower import from_heap
from jaxfit._kernels.tables import Grown, Splits, TreeCapacity


def grow_tree(*arguments: Any, capacity: TreeCapacity, **sizes: Any) -> Grown:
    """Grow a depthwise tree. The loop over levels is unrolled, since each has its own size."""
    levels, heap = Levels.planted(
        *arguments, **sizes, root=1, n_nodes=capacity.n_leaves, n_splits=capacity.n_leaves
    )
    histograms = None
    for count in (2**level for level in range(capacity.depth)):
        next_count = 2 * count if 2 * count < capacity.n_leaves else 0
        heap, histograms = levels.split(heap, count, histograms, next_count)
        if next_count:
            heap = levels.partition(heap, count)
    return levels.grown(*from_heap(heap.splits, heap.gains))


def grow_oblivious(*arguments: Any, **sizes: Any) -> Grown:
    """Grow an oblivious tree."""
    return grow_tree(*arguments, **sizes, is_oblivious=True)


class _Kept(NamedTuple):
    """The best tree among the splits so far: `m` nodes in breadth-first order, then blanks."""

    splits: Splits
    gains: Array
    children: Array
    """`(m, 2)`: a later node, or -1 for a leaf."""
    leaves: Array
    """`(m,)`: each node's rank from the left, which is the number of its left subtree's last
    leaf."""


class _PrunedGrowth(NamedTuple):
    """The state of leaf-wise growth, between levels."""

    kept: _Kept
    heap: Heap
    parents: Array | None
    """The histograms of the parents of the level's nodes, or None if they are not kept."""
    parent_numbers: Array
    """Those parents' indices in `kept`, or `m` for none."""
    n_used: Array
    """How many of the level's nodes are not blank. They come first."""


def grow_best_first(*arguments: Any, capacity: TreeCapacity, **sizes: Any) -> Grown:
    """Grow a leaf-wise tree, by searching whole levels and pruning to the best `n_leaves`.

    More splits can only put off a node's turn, so one that is pruned never comes back, and only the
    children of those that are kept need searching. The result is the tree that splitting one leaf
    at a time would give, in as many passes over the rows as it has levels.
    """
    m = capacity.n_leaves - 1
    # Every level gets the capacity of the largest that a tree can have, as a power of two.
    width = 1 << (capacity.n_leaves // 2 * 2 - 1).bit_length()
    levels, heap = Levels.planted(
        *arguments, **sizes, root=width, n_nodes=4 * width, n_splits=2 * width
    )

    def add_level(growth: _PrunedGrowth) -> _PrunedGrowth:
        heap, histograms = levels.split(growth.heap, width, growth.parents, width, growth.n_used)
        splits = jax.tree.map(lambda field: field[width:], heap.splits)
        gains = jnp.where(jnp.arange(width) < growth.n_used, heap.gains[width:], 0)
        kept, numbers = _pruned(growth.kept, growth.parent_numbers, splits, gains)
        # The children of the new nodes become the level. Nodes past the heap's end are blank.
        (slots,) = jnp.nonzero(numbers < m, size=width // 2, fill_value=width)
        children = (2 * (width + slots[:, None]) + jnp.arange(2)[None]).ravel()
        heap = levels.partition(heap, width)
        nodes, branches = jax.tree.map(
            lambda field: field.at[width : 2 * width].set(_taken(field, children, 0)),
            (heap.nodes, heap.branches),
        )
        parents = None if growth.parents is None else histograms[slots]
        heap = heap._replace(nodes=nodes, branches=branches)
        return _PrunedGrowth(
            kept=kept,
            heap=heap,
            parents=parents,
            parent_numbers=_taken(numbers, slots, m),
            n_used=2 * (slots < width).sum(dtype=jnp.int32),
        )

    none = jnp.full(m, -1, jnp.int32)
    blank = _Kept(
        splits=Splits.blank((m,), levels.n_words),
        gains=jnp.zeros(m, levels.dtype),
        children=jnp.stack([none, none], 1),
        leaves=none,
    )
    n_terms, n_bins, p = levels.shape
    parents = (
        zeros(records(8, width // 2, p, n_terms, n_bins)) if levels.keeps_parents(width) else None
    )
    start = _PrunedGrowth(
        kept=blank,
        heap=heap,
        parents=parents,
        parent_numbers=jnp.full(width // 2, m, jnp.int32),
        n_used=jnp.int32(1),
    )
    kept = lax.while_loop(lambda growth: growth.n_used > 0, add_level, start).kept
    leaves = jnp.where(kept.gains[:, None] > 0, kept.leaves[:, None] + _sides(), 0)
    return levels.grown(
        kept.splits, jnp.where(kept.children < 0, ~leaves, kept.children), kept.gains
    )


def _pruned(kept: _Kept, parents: Array, splits: Splits, gains: Array) -> tuple[_Kept, Array]:
    """Add a new level to the `kept` tree, and keep the `m` nodes that leaf-wise growth would split.

    `splits` and `gains` are those of the `2*k` children of the `(k,)` parents. It also gives those
    children's indices in the new tree, or `m` for one that is not kept.
    """
    m, width = len(kept.gains), len(gains)
    new = jnp.where(gains > 0, m + jnp.arange(width, dtype=jnp.int32), -1).reshape(-1, 2)
    children = kept.children.at[parents].set(new, mode="drop")
    children = jnp.pad(children, ((0, width), (0, 0)), constant_values=-1)
    # A new node takes the place of a leaf, and so lies between the cuts of two old ones.
    replaced = (kept.leaves[parents][:, None] + _sides()).ravel()
    from_left = jnp.append(2 * kept.leaves + 1, 2 * replaced)
    splits, gains = jax.tree.map(
        lambda *both: jnp.concatenate(both), (kept.splits, kept.gains), (splits, gains)
    )
    is_kept, _ = launch(
        "prune_tree",
        gains.dtype,
        1,
        reads=(gains, splits.feature, splits.cut, children),
        writes=(Shape((m + width,), bool), Shape((2 * m + 1,), np.int32)),
        sizes=(m,),
    )
    numbers = jnp.where(is_kept, jnp.cumsum(is_kept, dtype=jnp.int32) - 1, m)
    children = jnp.where((children >= 0) & is_kept[children], numbers[children], -1)
    (nodes,) = jnp.nonzero(is_kept, size=m, fill_value=m + width)
    leaves = jnp.argsort(jnp.argsort(_taken(from_left, nodes, 4 * m))).astype(jnp.int32)
    blank = Splits.blank((1,), splits.left_levels.shape[1])
    splits = jax.tree.map(lambda *both: jnp.concatenate(both)[nodes], splits, blank)
    pruned = _Kept(
        splits=splits,
        gains=_taken(gains, nodes, 0),
        children=_taken(children, nodes, -1),
        leaves=leaves,
    )
    return pruned, numbers[m:]


def _taken(array: Array, rows: Array, past_the_end: int) -> Array:
    """`array[rows]`, with `past_the_end` wherever an index is out of range."""
    return array.at[rows].get(mode="fill", fill_value=past_the_end)


def _sides() -> Array:
    return jnp.arange(2, dtype=jnp.int32)[None]
