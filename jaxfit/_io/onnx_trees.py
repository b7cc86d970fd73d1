"""A booster's trees as `TreeEnsemble` operators, which send each row where `predict` does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxfit._data.bins import Binning
from jaxfit._trees.shapley import Nodes, some_trees
from jaxfit._trees.table import Trees

if TYPE_CHECKING:
    from jaxfit._io.onnx_graph import Graph

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
_MOST_WIDE_BINS = 64
"""For one operator. A row has a bin for each tree and wide column, too many to hold at once."""
_SPARE_LEAVES = 2
"""ONNX Runtime 1.23, unlike 1.32, takes a root for a leaf if its children have one number, even if
only one is a leaf. With these in front, a root's leaf has a higher number than its next node."""


class _Features(NamedTuple):
    """What the trees of a stage read."""

    table: str
    """`(n, len(columns))` doubles: a number less its centre, or the bin of a category."""
    columns: np.ndarray
    edges: np.ndarray
    """`(len(columns), max_bins - 1)`."""
    places: dict[int, str]
    """By wide column: each row's `(n,)` place among its levels, or one past them."""

    def positions(self, wanted: Any) -> np.ndarray:
        """Where each of the `wanted` columns is among these."""
        order = np.argsort(self.columns)
        return order[np.searchsorted(self.columns, wanted, sorter=order)]


def tree_sums(
    graph: Graph, X: str, columns: Binning, trees: Trees, n_outputs: int
) -> Iterator[str]:
    """`(n, K)` parts of the sum of a stage's `kept_trees`, given the `(n, p)` doubles `X`."""
    if not (n_trees := len(trees.value)):
        return
    columns = jax.device_get(columns)
    features = _features(graph, X, columns, np.unique(Nodes.of(trees).splits.feature))
    size = -(-_MOST_WIDE_BINS // len(features.places)) if features.places else n_trees
    for first in range(0, n_trees, size):
        own = some_trees(trees, slice(first, first + size))
        nodes = Nodes.of(own)
        table, positions = _with_wide_bins(graph, features, columns, nodes, own.level_bins)
        is_leaf = nodes.children < 0
        children = np.where(is_leaf, ~nodes.children + _SPARE_LEAVES, nodes.children)
        lists: dict[str, Any] = {
            "tree_roots": nodes.roots,
            "nodes_featureids": positions,
            "nodes_missing_value_tracks_true": nodes.splits.missing_left,
            "nodes_truenodeids": children[:, 0],
            "nodes_falsenodeids": children[:, 1],
            "nodes_trueleafs": is_leaf[:, 0],
            "nodes_falseleafs": is_leaf[:, 1],
            "leaf_targetids": np.pad((first + nodes.leaf_tree) % n_outputs, (_SPARE_LEAVES, 0)),
        }
        yield graph.apply(
            "TreeEnsemble",
            table,
            n_targets=n_outputs,
            leaf_weights=np.pad(nodes.value, (_SPARE_LEAVES, 0)),
            **_conditions(features, nodes),
            **{name: numbers.astype(int).tolist() for name, numbers in lists.items()},
        )


def _features(graph: Graph, X: str, columns: Binning, used: np.ndarray) -> _Features:
    is_category = np.isin(used, columns.categorical)
    numeric, categorical = used[~is_category], used[is_category]
    used, blocks, places = np.r_[numeric, categorical], [], {}
    edges = columns.edges[used]
    if len(numeric):
        blocks.append(_centred(graph, graph.columns(X, numeric), columns.centres[numeric]))
    for j, own in zip(categorical.tolist(), edges[len(numeric) :], strict=True):
        levels = _finite(columns.levels[columns.categorical.index(j)])
        bins = np.searchsorted(own, np.arange(len(levels))).astype(np.float64)
        blocks.append(graph.look_up(graph.columns(X, [j]), levels, bins, columns.max_bins - 1))
        if j in columns.high_cardinality:
            levels = _finite(columns.all_levels[columns.high_cardinality.index(j)])
            numbers = np.arange(len(levels), dtype=np.int64)
            places[j] = graph.look_up(graph.columns(X, j), levels, numbers, len(levels))
    return _Features(graph.side_by_side(blocks), used, edges, places)


def _finite(levels: np.ndarray) -> np.ndarray:
    return levels[np.isfinite(levels)].astype(np.float64)


def _centred(graph: Graph, values: str, centres: np.ndarray) -> str:
    """`as_float_pair` and `FloatPair.minus`, rounding for rounding.

    In float32 they do not quite keep the order of doubles, so no threshold could stand for them.
    """
    dtype = centres.dtype
    zero = np.zeros((), dtype)

    def flushed(value: str) -> str:
        # XLA takes a denormal for zero, and ONNX Runtime does not.
        is_tiny = graph.apply("Less", graph.apply("Abs", value), np.finfo(dtype).tiny)
        return graph.apply("Where", is_tiny, zero, value)

    high = values if dtype == np.float64 else graph.cast(values, dtype)
    difference = flushed(graph.apply("Sub", flushed(high), centres))
    if dtype == np.float64:
        return difference
    low = graph.cast(graph.apply("Sub", values, graph.cast(high, np.float64)), dtype)
    low = graph.apply("Where", graph.apply("IsInf", high), zero, flushed(low))
    return graph.cast(flushed(graph.apply("Add", difference, low)), np.float64)


def _with_wide_bins(
    graph: Graph, features: _Features, columns: Binning, nodes: Nodes, level_bins: Any
) -> tuple[str, np.ndarray]:
    """The table with each tree's own bins of the wide columns, and the column each node reads."""
    blocks, width = [features.table], len(features.columns)
    positions = features.positions(nodes.splits.feature)
    for j, places in features.places.items():
        if (reads := nodes.splits.feature == j).any():
            readers, index = np.unique(nodes.tree[reads], return_inverse=True)
            n_levels = len(_finite(columns.all_levels[w := columns.high_cardinality.index(j)]))
            bins = level_bins[readers, w, :n_levels].T
            bins = np.pad(bins, ((0, 1), (0, 0)), constant_values=columns.max_bins - 1)
            blocks.append(graph.cast(graph.apply("Gather", bins, places), np.float64))
            positions[reads], width = width + index, width + len(readers)
    return graph.side_by_side(blocks), positions


def _conditions(features: _Features, nodes: Nodes) -> dict[str, Any]:
    """The attributes that say which rows go left, but for a missing number."""
    feature, cut, missing_left, left_levels = nodes.splits
    missing = features.edges.shape[1]
    edges = features.edges[features.positions(feature), np.clip(cut, 0, missing - 1)]
    # Nothing is at most NaN, which serves for an empty set of levels too.
    thresholds = np.where(cut < 0, np.nan, edges)
    modes = np.full(len(cut), _BRANCH_LEQ, np.uint8)
    found = {"nodes_splits": thresholds.astype(np.float64), "nodes_modes": modes}
    (sets,) = np.nonzero((cut < 0) & (missing_left | left_levels.any(axis=1)))
    if not len(sets):
        return found
    words = left_levels[sets].astype("<u4").view(np.uint8)
    goes_left = np.unpackbits(words, axis=1, count=missing + 2, bitorder="little").view(bool)
    # A NaN ends each node's members.
    goes_left[:, missing], goes_left[:, -1] = missing_left[sets], True
    members = np.broadcast_to(np.r_[: missing + 1, np.nan], goes_left.shape)[goes_left]
    modes[sets] = _BRANCH_MEMBER
    return found | {"membership_values": members}
