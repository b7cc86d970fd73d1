"""Exact SHAP values of a booster's trees, computed on the host.

SHAP values add up over trees. The shap package's TreeExplainer takes the trees that it explains
exactly, and the rest are explained here, leaf by leaf. A row reaches a leaf if each column on the
leaf's branch passes all its splits. For such a product the Shapley values are integrals of
polynomials (Owen's multilinear extension), which Gauss-Legendre quadrature gives exactly.

`Nodes` lists only the nodes in use, as TreeExplainer and the ONNX export both need.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Self, cast

import jax
import numpy as np

from jaxfit._data.bins import Binned
from jaxfit._extras import needing
from jaxfit._kernels import Splits
from jaxfit._parallel.programs import program
from jaxfit._trees.predict import turns
from jaxfit._trees.table import Trees

_DEEPEST = 16
"""The deepest tree that TreeExplainer is given. Its recurrence loses digits along a branch: as a
share of a leaf's value, its error can be 1e-14 at this depth, 1e-8 at 60 and over 1 at 150."""
_BLOCK_CELLS = 2**22
"""About this many pairs of a row and a node are held at once."""
_turns = program()(turns)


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
    weight: np.ndarray
    """`(M,)` float64, the training weight that reached each leaf."""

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
        value, weight = (
            np.asarray(field[leaves], np.float64) for field in (trees.value, trees.weight)
        )
        return cls(
            roots=roots,
            tree=tree,
            splits=splits,
            children=children,
            leaf_tree=leaves[0],
            value=value,
            weight=weight,
        )

    def by_depth(self) -> list[np.ndarray]:
        """The indices of the roots, then those of the nodes one level down, and so on."""
        levels = [self.roots]
        while True:
            children = self.children[levels[-1]]
            if not (children >= 0).any():
                return levels
            levels.append(children[children >= 0])

    def node_weights(self) -> np.ndarray:
        """`(N,)`, the training weight that reached each node."""
        # With the leaves' weights reversed at the end, a child of either kind is an index.
        weights = np.concatenate([np.zeros(len(self.tree)), self.weight[::-1]])
        for level in reversed(self.by_depth()):
            weights[level] = weights[self.children[level]].sum(axis=1)
        return weights[: len(self.tree)]


class _Leaf(NamedTuple):
    """A leaf, and the branch that leads to it."""

    value: float
    features: list[int]
    """The distinct columns that its branch splits on."""
    shares: np.ndarray
    """For each of those columns, the share of the training weight that its splits let through."""
    turns: list[tuple[int, int, int]]
    """For each split on the branch: its node, the side taken, and its column's index in
    `features`."""


def contributions(trees: Trees, rows: Binned, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The `(K,)` expected values and `(n, p, K)` SHAP values of the trees from `kept_trees`."""
    means, values = np.zeros(n_outputs), np.zeros((n_outputs, *rows.by_column.shape))
    for output in range(n_outputs):
        of_output = some_trees(trees, slice(output, None, n_outputs))
        is_exact = are_exact(Nodes.of(of_output))
        if is_exact.any():
            nodes = Nodes.of(some_trees(of_output, is_exact))
            means[output] += _add_by_tree_explainer(values[output], nodes, rows)
        for index in np.flatnonzero(~is_exact).tolist():
            means[output] += _add_integrals(values[output], some_trees(of_output, index), rows)
    return means, values.T


def kept_trees(trees: Trees, n_rounds: int) -> Trees:
    """The first `n_rounds` of `(rounds, K)` trees, as NumPy arrays with one axis of trees.

    Tree `i` adds to output `i % K`.
    """
    n_trees = n_rounds * trees.value.shape[1]
    return jax.tree.map(lambda a: np.asarray(a)[:n_rounds].reshape(n_trees, *a.shape[2:]), trees)


def some_trees(trees: Trees, chosen: np.ndarray | slice | int) -> Trees:
    """The trees that `chosen` picks along the first axis."""
    return jax.tree.map(lambda field: field[chosen], trees)


def are_exact(nodes: Nodes) -> np.ndarray:
    """The `(T,)` flags of the trees that TreeExplainer explains exactly.

    It cannot take a tree that is very deep, has a categorical split, or has a leaf of zero weight.
    """
    faults = [nodes.tree[level] for level in nodes.by_depth()[_DEEPEST:]]
    faults += [nodes.tree[nodes.splits.cut < 0], nodes.leaf_tree[nodes.weight <= 0]]
    return ~np.isin(np.arange(len(nodes.roots)), np.concatenate(faults))


def _add_by_tree_explainer(values: np.ndarray, nodes: Nodes, rows: Binned) -> float:
    """Add TreeExplainer's SHAP values to the `(p, n)` values, and give the trees' expected sum."""
    with needing("shap"):
        import shap

    # TreeExplainer is given bins and cuts in place of values and thresholds, so that every row goes
    # the same way as in `predict`.
    used, features = np.unique(nodes.splits.feature, return_inverse=True)
    bins = cast(np.ndarray, rows.by_column)[used].T
    explainer = shap.TreeExplainer({"trees": list(_as_dicts(nodes, features))})
    table = np.where(bins == rows.max_bins - 1, np.nan, bins)
    values[used] += explainer.shap_values(table, check_additivity=False).T
    return float(np.sum(explainer.expected_value))


def _as_dicts(nodes: Nodes, features: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Each tree in TreeExplainer's format, with its nodes and then its leaves in one numbering."""
    weights = nodes.node_weights()
    for i, (first, end) in enumerate(itertools.pairwise([*nodes.roots, len(nodes.tree)])):
        # Each tree has one more leaf than it has nodes.
        span, leaves, size = slice(first, end), slice(first + i, end + i + 1), end - first
        children = nodes.children[span]
        left, right = np.where(children < 0, size + ~children - leaves.start, children - first).T
        of_nodes = {
            "children_left": left,
            "children_right": right,
            "children_default": np.where(nodes.splits.missing_left[span], left, right),
            "features": features[span],
            "thresholds": nodes.splits.cut[span].astype(np.float64),
        }
        none = np.full(size + 1, -1)
        yield {name: np.concatenate([field, none]) for name, field in of_nodes.items()} | {
            "values": np.concatenate([np.zeros(size), nodes.value[leaves]])[:, None],
            "node_sample_weight": np.concatenate([weights[span], nodes.weight[leaves]]),
        }


def _add_integrals(values: np.ndarray, tree: Trees, rows: Binned) -> float:
    """Add one tree's SHAP values to the `(p, n)` values, and give its expected value."""
    leaves, n_rows = list(_leaves(tree)), max(1, _BLOCK_CELLS // tree.capacity.n_leaves)
    for first in range(0, values.shape[1] if leaves[0].features else 0, n_rows):
        block = slice(first, first + n_rows)
        goes_right = np.asarray(_turns(tree, jax.tree.map(lambda a, b=block: a[:, b], rows)))
        for leaf in leaves:
            values[leaf.features, block] += _by_row(leaf, goes_right)
    return float(sum(leaf.value * np.prod(leaf.shares) for leaf in leaves))


def _leaves(tree: Trees) -> Iterator[_Leaf]:
    """The leaves of one tree of NumPy arrays, from left to right."""
    children, feature = tree.children.tolist(), tree.splits.feature.tolist()
    # With the leaves' weights reversed at the end, a child of either kind is an index.
    weights = [0.0] * len(children) + tree.weight[::-1].tolist()
    for node in reversed(range(len(children))):
        weights[node] = sum(weights[child] for child in children[node])

    # A tree may be deeper than Python can recurse.
    stack: list[tuple[int, tuple]] = [(~0 if children[0] == [~0, ~0] else 0, ())]
    while stack:
        at, path = stack.pop()
        if at >= 0:
            stack += [(children[at][side], (*path, (at, side))) for side in (1, 0)]
            continue
        features = list(dict.fromkeys(feature[node] for node, _ in path))
        taken = [(node, side, features.index(feature[node])) for node, side in path]
        shares = np.ones(len(features))
        for node, side, place in taken:
            shares[place] *= weights[children[node][side]] / (weights[node] or 1)
        yield _Leaf(value=float(tree.value[~at]), features=features, shares=shares, turns=taken)


def _by_row(leaf: _Leaf, goes_right: np.ndarray) -> np.ndarray:
    """The `(q, n)` SHAP values that a leaf gives its `q` columns, from the rows' `turns`."""
    q, n = len(leaf.features), goes_right.shape[1]
    passes = np.ones((q, n), bool)
    for node, side, place in leaf.turns:
        passes[place] &= goes_right[node] == side
    if 2**q >= n:
        return _shapley_values(leaf, passes)
    # Many rows share few patterns, and each needs explaining only once.
    bits = np.arange(q, dtype=np.min_scalar_type(2**q))[:, None]
    patterns = np.bitwise_or.reduce(passes << bits)
    return _shapley_values(leaf, np.arange(2**q) >> bits & 1).take(patterns, axis=1)


def _shapley_values(leaf: _Leaf, passes: np.ndarray) -> np.ndarray:
    """The same, from the `(q, n)` flags of whether each column passes its splits.

    A column's value is the integral, over `t` from 0 to 1, of what knowing it adds to the leaf's
    expected value when each other column is known with probability `t`.
    """
    t, weights = _gauss_rule(len(passes) // 2 + 1)
    shares = np.maximum(leaf.shares, 1e-300)[:, None]
    # The chance that a column lets a row through, if its value would fail or pass.
    failing = shares * (1 - t)
    passing = failing + t
    logs = np.log(passing / failing).T @ passes + np.log(failing).sum(axis=0)[:, None]
    means = leaf.value * weights[:, None] * np.exp(logs)
    return np.where(passes, (1 - shares) / passing @ means, -1 / (1 - t) @ means)


@functools.cache
def _gauss_rule(n: int) -> tuple[np.ndarray, np.ndarray]:
    """The points and weights that integrate a polynomial of degree below `2*n` from 0 to 1."""
    points, weights = np.polynomial.legendre.leggauss(n)
    return (points + 1) / 2, weights / 2
