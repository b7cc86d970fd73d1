"""Trees without their spare room, as other programs take them."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxfit._kernels import Splits
from jaxfit._trees.table import Trees


class Nodes(NamedTuple):
    """The `N` nodes and `M` leaves of `T` trees, tree after tree, in NumPy arrays.

    A tree that does not split has one node, whose two leaves are alike.
    """

    roots: np.ndarray
    """`(T,)`."""
    tree: np.ndarray
    """`(N,)`, the tree that each node is in."""
    splits: Splits
    children: np.ndarray
    """`(N, 2)`, left and right: a later node, or `~leaf`."""
    leaf_tree: np.ndarray
    """`(M,)`."""
    value: np.ndarray
    weight: np.ndarray
    """Each is `(M,)` float64."""

    @classmethod
    def of(cls, trees: Any) -> Self:
        """From `Trees` of NumPy arrays that begin with one axis of trees."""
        # In breadth-first order the nodes in use come first, and all but the root are children.
        sizes = 1 + (trees.children >= 0).sum(axis=(1, 2))
        tree, node = np.nonzero(np.arange(trees.children.shape[1]) < sizes[:, None])
        roots, children = sizes.cumsum() - sizes, trees.children[tree, node]
        is_leaf = children < 0
        leaves = tree[is_leaf.nonzero()[0]], ~children[is_leaf]
        numbers = is_leaf.cumsum().reshape(is_leaf.shape) - 1
        children = np.where(is_leaf, ~numbers, roots[tree, None] + children)
        splits = jax.tree.map(lambda field: field[tree, node], trees.splits)
        value, weight = (own[leaves].astype(np.float64) for own in (trees.value, trees.weight))
        return cls(roots, tree, splits, children, leaves[0], value, weight)

    def by_depth(self) -> list[np.ndarray]:
        """The roots, then the nodes just below those, and so on."""
        levels = [self.roots]
        while len(level := (below := self.children[levels[-1]])[below >= 0]):
            levels.append(level)
        return levels

    def node_weights(self) -> np.ndarray:
        """`(N,)`, the training weight that reached each node."""
        # With the leaves' weights reversed at the end, a child of either kind is an index.
        weights = np.concatenate([np.zeros(len(self.tree)), self.weight[::-1]])
        for level in reversed(self.by_depth()):
            weights[level] = weights[self.children[level]].sum(axis=1)
        return weights[: len(self.tree)]


def kept_trees(trees: Trees, n_rounds: int) -> Trees:
    """The first rounds of `(rounds, K)` trees on the host, in a row. Tree `i` adds to `i % K`."""
    n_trees = n_rounds * trees.value.shape[1]
    return jax.tree.map(lambda a: np.asarray(a)[:n_rounds].reshape(n_trees, *a.shape[2:]), trees)


def some_trees(trees: Trees, chosen: np.ndarray | slice | int) -> Trees:
    """An index into the first axis."""
    return jax.tree.map(lambda field: field[chosen], trees)
