"""A model's trees on the host: those that were kept, and a list of only the nodes in use."""

from typing import NamedTuple, Self

import jax
import numpy as np

from jaxfit._kernels import Splits
from jaxfit._trees.table import Trees


class Nodes(NamedTuple):
    """The `N` nodes and `M` leaves of `T` trees, tree after tree, in NumPy arrays.

    A tree that does not split has one node, whose two leaves are alike.
    """

    roots: np.ndarray
    """`(T,)`, the first node of each tree."""
    tree: np.ndarray
    """`(N,)`, the tree that each node is in."""
    splits: Splits
    children: np.ndarray
    """`(N, 2)`, left and right: a later node, or `~leaf`."""
    leaf_tree: np.ndarray
    """`(M,)`, the tree that each leaf is in."""
    value: np.ndarray
    """`(M,)` float64."""

    @classmethod
    def of(cls, trees: Trees) -> Self:
        """The nodes in use of `Trees` that hold NumPy arrays with one leading axis of trees."""
        # In breadth-first order the nodes in use come first, and all but the root are children.
        table = np.asarray(trees.children)
        sizes = 1 + (table >= 0).sum(axis=(1, 2))
        tree, node = np.nonzero(np.arange(table.shape[1]) < sizes[:, None])
        roots, children = sizes.cumsum() - sizes, table[tree, node]
        is_leaf = children < 0
        leaves = tree[is_leaf.nonzero()[0]], ~children[is_leaf]
        numbers = is_leaf.cumsum().reshape(is_leaf.shape) - 1
        children = np.where(is_leaf, ~numbers, roots[tree, None] + children)
        splits = jax.tree.map(lambda field: field[tree, node], trees.splits)
        return cls(
            roots=roots,
            tree=tree,
            splits=splits,
            children=children,
            leaf_tree=leaves[0],
            value=np.asarray(trees.value[leaves], np.float64),
        )

    @property
    def depth(self) -> int:
        """The number of splits on the longest branch."""
        level, depth = self.roots, 0
        while len(level):
            children = self.children[level]
            level, depth = children[children >= 0], depth + 1
        return depth


def one_axis(trees: Trees) -> Trees:
    """`(rounds, K)` trees with one axis of trees, in which tree `i` adds to output `i % K`."""
    return jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), trees)


def some_trees(trees: Trees, chosen: slice | tuple[slice, slice]) -> Trees:
    """The trees that `chosen` picks along the first axes."""
    return jax.tree.map(lambda field: field[chosen], trees)
