"""A booster's trees as ONNX `TreeEnsemble` operators, which send each row where `predict` does.

A numeric split compares the centred value with its bin's edge. A categorical split asks whether the
level's bin is in a set. A high-cardinality column has more levels than bins, and each tree has its
own table from those levels to bins.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from jaxfit._data.bins import Binning
from jaxfit._data.precision import Data
from jaxfit._trees.nodes import Nodes, some_trees
from jaxfit._trees.table import Trees

if TYPE_CHECKING:
    from jaxfit._io.onnx_graph import Graph

_BRANCH_LEQ, _BRANCH_MEMBER = 0, 6
"""ONNX's codes for the tests `value <= threshold` and `value in set`."""
_MAX_PER_TREE_COLUMNS = 64
"""The most columns of per-tree bins that one operator reads. Each tree needs one for each
high-cardinality column, which is too many to hold for all trees at once."""
_SPARE_LEAVES = 2
"""Unused leaves that come first. ONNX Runtime 1.23, unlike 1.32, takes a root for a leaf if its two
children have the same number, even if only one is a leaf. With these in front, a root's leaf has a
higher number than its next node."""


def tree_sums(
    graph: Graph, X: str, binning: Binning, trees: Trees, n_outputs: int
) -> Iterator[str]:
    """`(n, K)` values that add up to the sum of the trees, for the `(n, p)` doubles `X`.

    `trees` are those of one stage, on `one_axis`, and `binning` has that stage's bins.
    """
    n_trees = len(trees.value)
    if not n_trees:
        return
    binning = jax.device_get(binning)
    inputs = _tree_inputs(graph, X, binning, np.unique(Nodes.of(trees).splits.feature))
    n_high_cardinality = len(inputs.level_indices)
    n_at_once = -(-_MAX_PER_TREE_COLUMNS // n_high_cardinality) if n_high_cardinality else n_trees
    for first in range(0, n_trees, n_at_once):
        batch = some_trees(trees, slice(first, first + n_at_once))
        nodes = Nodes.of(batch)
        table, node_columns = _with_per_tree_bins(graph, inputs, binning, nodes, batch.level_bins)
        is_leaf = nodes.children < 0
        children = np.where(is_leaf, ~nodes.children + _SPARE_LEAVES, nodes.children)
        integer_attributes = {
            "tree_roots": nodes.roots,
            "nodes_featureids": node_columns,
            "nodes_missing_value_tracks_true": np.asarray(nodes.splits.missing_left),
            "nodes_truenodeids": children[:, 0],
            "nodes_falsenodeids": children[:, 1],
            "nodes_trueleafs": is_leaf[:, 0],
            "nodes_falseleafs": is_leaf[:, 1],
            "leaf_targetids": np.pad((first + nodes.leaf_tree) % n_outputs, (_SPARE_LEAVES, 0)),
        }
        yield graph.apply(
            "TreeEnsemble",
            table,
            n_results=1,
            n_targets=n_outputs,
            leaf_weights=np.pad(nodes.value, (_SPARE_LEAVES, 0)),
            **_split_attributes(inputs, nodes),
            **{name: numbers.astype(int).tolist() for name, numbers in integer_attributes.items()},
        )


class _TreeInputs(NamedTuple):
    """The columns of `X` that the trees of a stage split on, in the form that they compare."""

    table: str
    """`(n, len(columns))` doubles: a number less its centre, or the bin of a category."""
    columns: np.ndarray
    """The index in `X` of each column of `table`."""
    edges: np.ndarray
    """`(len(columns), max_bins - 1)`, their bins' edges."""
    level_indices: dict[int, str]
    """For each high-cardinality column, the `(n,)` index of each row's level among all its levels.
    An unseen level has the index after the last."""

    def positions(self, columns: Data) -> np.ndarray:
        """The index in `table` of each of these columns of `X`."""
        order = np.argsort(self.columns)
        return order[np.searchsorted(self.columns, columns, sorter=order)]


def _tree_inputs(graph: Graph, X: str, binning: Binning, used: np.ndarray) -> _TreeInputs:
    is_category = np.isin(used, binning.categorical)
    numeric, categorical = used[~is_category], used[is_category]
    columns = np.concatenate([numeric, categorical])
    edges, missing_bin = np.asarray(binning.edges[columns]), binning.max_bins - 1
    blocks, level_indices = [], {}
    if len(numeric):
        blocks.append(_centred(graph, graph.columns(X, numeric), binning.centres[numeric]))
    for j, column_edges in zip(categorical.tolist(), edges[len(numeric) :], strict=True):
        levels = _without_padding(binning.levels[binning.categorical.index(j)])
        bins = np.searchsorted(column_edges, np.arange(len(levels))).astype(np.float64)
        blocks.append(graph.look_up(graph.columns(X, [j]), levels, bins, default=missing_bin))
        if j in binning.high_cardinality:
            levels = _without_padding(binning.all_levels[binning.high_cardinality.index(j)])
            indices = np.arange(len(levels), dtype=np.int64)
            level_indices[j] = graph.look_up(graph.columns(X, j), levels, indices, len(levels))
    table = graph.side_by_side(blocks)
    return _TreeInputs(table=table, columns=columns, edges=edges, level_indices=level_indices)


def _without_padding(levels: Data) -> np.ndarray:
    """A column's levels as doubles, without the infinities that fill up their array."""
    doubles = np.asarray(levels, np.float64)
    return doubles[np.isfinite(doubles)]


def _centred(graph: Graph, values: str, centres: Data) -> str:
    """`values - centres`, with the same roundings as `as_float_pair` and `FloatPair.minus`.

    In float32 those roundings do not quite keep the order of doubles, so no threshold on the
    original values could send every row the same way.
    """
    dtype = centres.dtype
    zero = np.zeros((), dtype)

    def flushed(value: str) -> str:
        # XLA treats a denormal as zero, and ONNX Runtime does not.
        is_tiny = graph.apply("Less", graph.apply("Abs", value), np.finfo(dtype).tiny)
        return graph.apply("Where", is_tiny, zero, value)

    high = values if dtype == np.float64 else graph.cast(values, dtype)
    difference = flushed(graph.apply("Sub", flushed(high), centres))
    if dtype == np.float64:
        return difference
    low = graph.cast(graph.apply("Sub", values, graph.cast(high, np.float64)), dtype)
    low = graph.apply("Where", graph.apply("IsInf", high), zero, flushed(low))
    return graph.cast(flushed(graph.apply("Add", difference, low)), np.float64)


def _with_per_tree_bins(
    graph: Graph, inputs: _TreeInputs, binning: Binning, nodes: Nodes, level_bins: Data
) -> tuple[str, np.ndarray]:
    """The input table, followed by each tree's own bins of the high-cardinality columns it reads.

    Also returns the `(N,)` column of that table that each node reads.
    """
    blocks, width = [inputs.table], len(inputs.columns)
    node_columns = inputs.positions(nodes.splits.feature)
    for j, level_indices in inputs.level_indices.items():
        reads_column = np.asarray(nodes.splits.feature == j)
        if not reads_column.any():
            continue
        trees, tree_of_node = np.unique(nodes.tree[reads_column], return_inverse=True)
        index = binning.high_cardinality.index(j)
        bins = level_bins[trees, index, : len(_without_padding(binning.all_levels[index]))].T
        # The last row sends an unseen level to the bin of the missing values.
        bins = np.pad(bins, ((0, 1), (0, 0)), constant_values=binning.max_bins - 1)
        blocks.append(graph.cast(graph.apply("Gather", bins, level_indices), np.float64))
        node_columns[reads_column] = width + tree_of_node
        width += len(trees)
    return graph.side_by_side(blocks), node_columns


def _split_attributes(inputs: _TreeInputs, nodes: Nodes) -> dict[str, np.ndarray]:
    """The operator's attributes that say which rows go left, apart from missing numbers."""
    splits, missing_bin = nodes.splits, inputs.edges.shape[1]
    is_categorical = splits.cut < 0
    edges = inputs.edges[inputs.positions(splits.feature), np.clip(splits.cut, 0, missing_bin - 1)]
    # No value is at most NaN, so that threshold also serves for an empty set of levels.
    thresholds = np.where(is_categorical, np.nan, edges).astype(np.float64)
    modes = np.full(len(thresholds), _BRANCH_LEQ, np.uint8)
    (with_set,) = np.nonzero(
        is_categorical & (splits.missing_left | splits.left_levels.any(axis=1))
    )
    modes[with_set] = _BRANCH_MEMBER
    attributes: dict[str, np.ndarray] = {"nodes_splits": thresholds, "nodes_modes": modes}
    if len(with_set):
        words = np.asarray(splits.left_levels[with_set], "<u4").view(np.uint8)
        goes_left = np.unpackbits(words, axis=1, count=missing_bin + 2, bitorder="little").view(
            bool
        )
        goes_left[:, missing_bin] = splits.missing_left[with_set]
        # ONNX takes all the sets in one list, with a NaN after each.
        goes_left[:, -1] = True
        candidates = np.append(np.arange(missing_bin + 1), np.nan)
        attributes["membership_values"] = np.broadcast_to(candidates, goes_left.shape)[goes_left]
    return attributes
