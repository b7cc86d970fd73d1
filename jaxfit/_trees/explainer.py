"""Giving the node table to `shap.TreeExplainer`, for the trees that it explains exactly."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxfit._data.bins import Binned
from jaxfit._extras import needing
from jaxfit._trees.nodes import Nodes

_DEEPEST = 16
"""TreeSHAP's recurrence loses digits along a branch: as a share of a leaf's value, its error can be
1e-14 at this depth, 1e-8 at 60 and over 1 at 150."""


def are_exact(nodes: Nodes) -> np.ndarray:
    """`(T,)` flags. TreeExplainer takes no set of levels, and divides by each branch's weight."""
    faults = [nodes.tree[level] for level in nodes.by_depth()[_DEEPEST:]]
    faults += [nodes.tree[nodes.splits.cut < 0], nodes.leaf_tree[nodes.weight <= 0]]
    return ~np.isin(np.arange(len(nodes.roots)), np.concatenate(faults))


def add_contributions(values: np.ndarray, nodes: Nodes, rows: Binned) -> float:
    """Add the rows' shares in these trees to the `(p, n)` values, and give the trees' mean sum."""
    with needing("shap"):
        import shap

    # It compares bins with cuts, so every row turns as it does in `predict`.
    used, features = np.unique(nodes.splits.feature, return_inverse=True)
    bins = rows.by_column[used].T
    explainer = shap.TreeExplainer({"trees": list(_as_dicts(nodes, features))})
    table = np.where(bins == rows.max_bins - 1, np.nan, bins)
    values[used] += explainer.shap_values(table, check_additivity=False).T
    return float(np.sum(explainer.expected_value))


def _as_dicts(nodes: Nodes, features: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Each tree's nodes and then its leaves, in one numbering."""
    weights = nodes.node_weights()
    for i, (first, end) in enumerate(itertools.pairwise([*nodes.roots, len(nodes.tree)])):
        # Each tree has one more leaf than it has nodes.
        own, leaves, size = slice(first, end), slice(first + i, end + i + 1), end - first
        children = nodes.children[own]
        left, right = np.where(children < 0, size + ~children - leaves.start, children - first).T
        of_nodes = {
            "children_left": left,
            "children_right": right,
            "children_default": np.where(nodes.splits.missing_left[own], left, right),
            "features": features[own],
            "thresholds": nodes.splits.cut[own].astype(np.float64),
        }
        none = np.full(size + 1, -1)
        yield {name: np.concatenate([field, none]) for name, field in of_nodes.items()} | {
            "values": np.concatenate([np.zeros(size), nodes.value[leaves]])[:, None],
            "node_sample_weight": np.concatenate([weights[own], nodes.weight[leaves]]),
        }
