"""Bringing a file of an earlier format version up to the current one."""

from typing import Any

import numpy as np

from jaxfit._io import values
from jaxfit._io.models import require
from jaxfit._io.values import Arrays


def migrate(metadata: dict[str, Any], arrays: Arrays) -> Arrays:
    """The arrays that this release would have written. `metadata` is brought up to date too."""
    version = metadata["version"]
    arrays = _to_version_3(metadata, arrays) if version < 3 else arrays
    arrays = _to_version_4(metadata, arrays) if version < 4 else arrays
    arrays = _to_version_5(metadata, arrays) if version < 5 else arrays
    return _to_version_6(metadata, arrays) if version < 6 else arrays


def _ensembles(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    models = metadata.get("model", metadata), (metadata.get("calibration") or {}).get("spread")
    return [model for model in models if model and model["kind"] == "Ensemble"]


def _to_version_6(metadata: dict[str, Any], arrays: Arrays) -> Arrays:
    for model in _ensembles(metadata):
        model["ragged"] = [False] * len(values.decode(model["wide"], arrays))
    return arrays


def _to_version_5(metadata: dict[str, Any], arrays: Arrays) -> Arrays:
    for model in _ensembles(metadata):
        model |= {"has_offset": False, "absent": [*model["absent"], "validation_metric"]}
    if "params" in metadata and metadata["kind"].startswith("Boosting"):
        metadata["learning_rate"] = metadata["params"]["learning_rate"]
    return arrays


def _to_version_4(metadata: dict[str, Any], arrays: Arrays) -> Arrays:
    if (model := metadata.get("model", metadata))["kind"] != "LinearFit":
        return arrays
    model |= {"has_offset": False, "has_outputs": False}
    zero = np.zeros_like(arrays["scale"])
    unknown = dict.fromkeys(("r_squared", "deviance"), np.full_like(zero, np.nan))
    return arrays | unknown | {"l1": zero, "on_bound": np.zeros_like(zero, bool)}


def _to_version_3(metadata: dict[str, Any], arrays: Arrays) -> Arrays:
    version, calibration = metadata["version"], metadata.get("calibration") or {}
    models = {"": metadata.get("model", metadata), "spread.": calibration.get("spread")}
    for prefix, model in models.items():
        own = {k.removeprefix(prefix): a for k, a in arrays.items() if k.startswith(prefix)}
        new = {}
        if model and model["kind"] == "LinearFit":
            new["y_spread"] = own["scale"]
        elif model and model["kind"] == "Ensemble":
            if version == 1:
                new = _node_table(own, values.decode(model["categorical"], arrays))
            new["all_levels"] = np.zeros((*own["status"].shape, 0, 0), own["edges"].dtype)
            new["level_bins"] = np.zeros((*own["value"].shape[:-1], 0, 0), np.uint8)
            model["wide"] = [[]]
        arrays = arrays | {prefix + name: array for name, array in new.items()}
    if "columns" in metadata:
        metadata |= {"fills": None, "flagged": {"tuple": []}}
    if calibration:
        calibration["support"] = [{"float": "-inf"}, {"float": "inf"}]
    return arrays


def _node_table(old: Arrays, categorical: list[int]) -> Arrays:
    """From version 1's complete trees, in which node `i` had the children `2i` and `2i + 1`.

    Node 1 was the root, and node `m + j` was leaf `j`. One that did not split sent all rows left.
    """
    feature, threshold, edges = old["feature"], old["threshold"], old["edges"]
    (*trees, m), (*batch, p, n_edges) = feature.shape, edges.shape
    is_complete = m > 1 and m.bit_count() == 1 and old["weight"].shape == (*trees, 2 * m)
    require(is_complete and threshold.shape == feature.shape, "the trees are not complete")
    require(n_edges >= 2 and p and batch == trees[:-2], "edges does not match the trees")
    require(feature.dtype == np.int32, f"feature has the dtype {feature.dtype}")
    require(((feature >= 0) & (feature < p)).all(), "feature points outside the columns")

    # Every threshold was an edge of its column. Infinity set the missing values apart.
    cut = np.empty_like(feature)
    for *lane, column in np.ndindex(*batch, p):
        own = feature[*lane] == column
        cut[*lane][own] = np.searchsorted(edges[*lane, column], threshold[*lane][own])
    by_levels = np.isin(feature, categorical) & (threshold < np.inf)
    cut = np.where(by_levels, -1, np.where(threshold < np.inf, cut, n_edges - 1)).astype(np.int32)

    splits = ((threshold < np.inf) | ~old["missing_left"]) & (np.arange(m) > 0)
    places = np.arange(2, 2 * m)
    leaves = (places << (m.bit_length() - np.frexp(places)[1])) - m
    numbers = np.concatenate(
        [np.where(splits, splits.cumsum(-1) - 1, -1), np.full_like(cut, -1)], -1
    )
    children = np.where(numbers[..., 2:] < 0, ~leaves, numbers[..., 2:]).reshape(*trees, m - 1, 2)
    # The nodes that split come first, and the order of the heap is already breadth-first.
    order = np.argsort(~splits[..., 1:], axis=-1, kind="stable")
    is_used = np.take_along_axis(splits[..., 1:], order, -1)

    def packed(array: np.ndarray, blank: Any) -> np.ndarray:
        wide = (..., *[None] * (array.ndim - order.ndim))
        return np.where(is_used[wide], np.take_along_axis(array, order[wide], len(trees)), blank)

    return {
        "feature": packed(feature[..., 1:], 0),
        "cut": packed(cut[..., 1:], 255),
        "missing_left": packed(old["missing_left"][..., 1:], True),
        "left_levels": packed(old["left_levels"][..., 1:, :], 0),
        "children": packed(children.astype(np.int32), ~0),
        "root_gain": packed(old["root_gain"][..., 1:], 0),
        "weight": old["weight"][..., m:],
    }
