"""Each column's share in each prediction of a booster.

Shapley values add up over trees, so shap's TreeExplainer takes those that it explains exactly. The
rest go leaf by leaf. A leaf asks only whether each column on its branch passes all its splits. For
such a product the values are integrals of polynomials (Owen's multilinear extension), which Gauss's
rule gives exactly.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxfit._data.bins import Binned
from jaxfit._jax.programs import program
from jaxfit._trees import explainer
from jaxfit._trees.nodes import Nodes, some_trees
from jaxfit._trees.predict import turns
from jaxfit._trees.table import Trees

_BLOCK_CELLS = 2**22
_turns = program()(turns)


def contributions(trees: Trees, rows: Binned, n_outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """The `(K,)` mean of the sum of `kept_trees`, and the `(n, p, K)` shares of the rows."""
    means, values = np.zeros(n_outputs), np.zeros((n_outputs, *rows.by_column.shape))
    for output in range(n_outputs):
        own = some_trees(trees, slice(output, None, n_outputs))
        is_exact = explainer.are_exact(Nodes.of(own))
        if is_exact.any():
            nodes = Nodes.of(some_trees(own, is_exact))
            means[output] += explainer.add_contributions(values[output], nodes, rows)
        for index in np.flatnonzero(~is_exact).tolist():
            means[output] += _add_integrals(values[output], some_trees(own, index), rows)
    return means, values.T


def _add_integrals(values: np.ndarray, tree: Trees, rows: Binned) -> float:
    """Add the rows' shares in one tree to the `(p, n)` values, and give the tree's mean."""
    leaves, n_rows = list(_leaves(tree)), max(1, _BLOCK_CELLS // tree.room.n_leaves)
    for first in range(0, values.shape[1] if leaves[0].features else 0, n_rows):
        block = slice(first, first + n_rows)
        goes_right = np.asarray(_turns(tree, jax.tree.map(lambda a, b=block: a[:, b], rows)))
        for leaf in leaves:
            values[leaf.features, block] += _by_row(leaf, goes_right)
    return float(sum(leaf.value * np.prod(leaf.shares) for leaf in leaves))


class _Leaf(NamedTuple):
    value: float
    features: list[int]
    """The distinct columns that are split on above it."""
    shares: np.ndarray
    """For each, the share of the training weight that its splits let through."""
    turns: list[tuple[int, int, int]]
    """For each split: its node, the side that is taken, and its column's place in `features`."""


def _leaves(tree: Trees) -> Iterator[_Leaf]:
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
        yield _Leaf(float(tree.value[~at]), features, shares, taken)


def _by_row(leaf: _Leaf, goes_right: np.ndarray) -> np.ndarray:
    """The `(q, n)` contributions of a leaf's `q` columns, given each node's turn for each row."""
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
    """What knowing each column adds, averaged over the chance `t` that each other one is known."""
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
