"""Converting a file of an earlier format version to the current one.

Each step changes the metadata and the arrays in place, from the version before to its own.
"""

from collections.abc import Iterator

import numpy as np

from jaxfit._io import values
from jaxfit._io.values import Arrays, Metadata, require


def migrate(metadata: Metadata, arrays: Arrays) -> None:
    """Change `metadata` and `arrays` into those that this release would have written."""
    for version, step in _STEPS.items():
        if metadata["version"] < version:
            step(metadata, arrays)


def _models(metadata: Metadata, kind: str) -> Iterator[tuple[str, Metadata]]:
    """The prefix of the arrays, and the metadata, of each model of this `kind` in the file."""
    spread = (metadata.get("calibration") or {}).get("spread")
    for prefix, model in ("", metadata.get("model", metadata)), ("spread.", spread):
        if model and model["kind"] == kind:
            yield prefix, model


def _to_version_2(metadata: Metadata, arrays: Arrays) -> None:
    """Trees became a table of nodes."""
    for prefix, model in _models(metadata, "Ensemble"):
        old = {k.removeprefix(prefix): a for k, a in arrays.items() if k.startswith(prefix)}
        nodes = _node_table(old, values.decode(model["categorical"], arrays))
        arrays |= {prefix + name: array for name, array in nodes.items()}


def _to_version_3(metadata: Metadata, arrays: Arrays) -> None:
    """Boosters gained columns with more levels than bins, and estimators began to fill gaps."""
    for _ in _models(metadata, "LinearFit"):
        arrays["y_spread"] = arrays["scale"]
    for prefix, model in _models(metadata, "Ensemble"):
        batch, trees = arrays[prefix + "status"].shape, arrays[prefix + "value"].shape[:-1]
        arrays[prefix + "all_levels"] = np.zeros((*batch, 0, 0), arrays[prefix + "edges"].dtype)
        arrays[prefix + "level_bins"] = np.zeros((*trees, 0, 0), np.uint8)
        model["wide"] = [[]]
    if "columns" in metadata:
        metadata |= {"fills": None, "flagged": {"tuple": []}}
    if metadata.get("calibration"):
        metadata["calibration"]["support"] = [{"float": "-inf"}, {"float": "inf"}]


def _to_version_4(metadata: Metadata, arrays: Arrays) -> None:
    """Linear fits gained offsets, the lasso, bounds and measures of fit."""
    for _, model in _models(metadata, "LinearFit"):
        model |= {"has_offset": False, "has_outputs": False}
        zero = np.zeros_like(arrays["scale"])
        arrays |= dict.fromkeys(("r_squared", "deviance"), np.full_like(zero, np.nan))
        arrays |= {"l1": zero, "on_bound": np.zeros_like(zero, bool)}


def _to_version_5(metadata: Metadata, arrays: Arrays) -> None:
    """Boosters gained offsets and metrics, and their estimators began to choose the rate."""
    for _, model in _models(metadata, "Ensemble"):
        model |= {"has_offset": False, "absent": [*model["absent"], "validation_metric"]}
    if "params" in metadata and metadata["kind"].startswith("Boosting"):
        metadata["learning_rate"] = metadata["params"]["learning_rate"]


def _to_version_6(metadata: Metadata, arrays: Arrays) -> None:
    """Boosters of sparse tables began to store ragged bin edges."""
    for _, model in _models(metadata, "Ensemble"):
        model["ragged"] = [False] * len(values.decode(model["wide"], arrays))


def _to_version_7(metadata: Metadata, arrays: Arrays) -> None:
    """Lines gained a threshold and a centre, and boosters their config and each round's rate."""
    for _, model in _models(metadata, "Line"):
        arrays["delta"] = np.full_like(arrays["intercept"], np.nan)
        model["absent"] = [*model["absent"], "x_centre", "y_at_centre"]
    for prefix, model in _models(metadata, "Ensemble"):
        arrays[prefix + "learning_rates"] = np.full_like(arrays[prefix + "train_loss"], np.nan)
        model["config"] = None


def _to_version_8(metadata: Metadata, arrays: Arrays) -> None:
    """Linear fits and curves began to hold their covariance as a factor, and to count their rows.

    The factor is the diagonal matrix of the errors, around the correlations. A linear fit's first
    row is that of its prediction at the centres of the columns.
    """
    for kind in "LinearFit", "CurveFit":
        for _, model in _models(metadata, kind):
            middle, errors, dof = arrays.pop("correlation"), arrays["errors"], arrays["dof"]
            size = middle.shape[-1]
            sizes = np.nan_to_num(errors[..., :size], posinf=0)
            root = sizes[..., None] * np.eye(size, dtype=errors.dtype)
            if kind == "LinearFit" and size:
                root[..., 0, 1:] = arrays["x_centres"].sum(axis=-2) * sizes[..., 1:]
            is_clustered = "CR" in model["method"]
            n_rows = (dof + arrays["rank"]).astype(dof.dtype)
            arrays["n_rows"] = np.full_like(dof, np.nan) if is_clustered or not size else n_rows
            arrays |= {"root": root, "middle": np.nan_to_num(middle, posinf=0, neginf=0)}
            if is_clustered:
                arrays["n_clusters"] = dof[..., None] + 1


_STEPS = {
    2: _to_version_2,
    3: _to_version_3,
    4: _to_version_4,
    5: _to_version_5,
    6: _to_version_6,
    7: _to_version_7,
    8: _to_version_8,
}


def _node_table(old: Arrays, categorical: list[int]) -> Arrays:
    """Version 2's table of nodes, from version 1's complete trees of `m` leaves.

    In those, node 1 was the root, node `i` had the children `2i` and `2i + 1`, and node `m + j` was
    leaf `j`. A node that did not split sent all its rows left.
    """
    feature, threshold, edges = old["feature"], old["threshold"], old["edges"]
    (*trees, m), (*batch, p, n_edges) = feature.shape, edges.shape
    is_complete = m > 1 and m.bit_count() == 1 and old["weight"].shape == (*trees, 2 * m)
    require(is_complete and threshold.shape == feature.shape, "the trees are not complete")
    require(n_edges >= 2 and p and batch == trees[:-2], "edges does not match the trees")
    require(feature.dtype == np.int32, f"feature has the dtype {feature.dtype}")
    require(((feature >= 0) & (feature < p)).all(), "feature points outside the columns")

    # Every finite threshold was an edge of its column. Infinity split off the missing values.
    cut = np.empty_like(feature)
    for *lane, column in np.ndindex(*batch, p):
        on_column = feature[*lane] == column
        cut[*lane][on_column] = np.searchsorted(edges[*lane, column], threshold[*lane][on_column])
    by_levels = np.isin(feature, categorical) & (threshold < np.inf)
    cut = np.where(by_levels, -1, np.where(threshold < np.inf, cut, n_edges - 1)).astype(np.int32)

    # The nodes that split get new numbers in order. Any other child becomes its leftmost leaf.
    is_split = ((threshold < np.inf) | ~old["missing_left"]) & (np.arange(m) > 0)
    old_children = np.arange(2, 2 * m)
    leftmost_leaves = (old_children << (m.bit_length() - np.frexp(old_children)[1])) - m
    new_numbers = np.concatenate(
        [np.where(is_split, is_split.cumsum(-1) - 1, -1), np.full_like(cut, -1)], -1
    )[..., 2:]
    children = np.where(new_numbers < 0, ~leftmost_leaves, new_numbers).reshape(*trees, m - 1, 2)
    # The nodes that split come first, and their old order is already breadth-first.
    order = np.argsort(~is_split[..., 1:], axis=-1, kind="stable")
    is_used = np.take_along_axis(is_split[..., 1:], order, -1)

    def packed(array: np.ndarray, blank: int) -> np.ndarray:
        """`array` by node in the new order, with `blank` for the nodes that are left over."""
        expand = (..., *[None] * (array.ndim - order.ndim))
        return np.where(
            is_used[expand], np.take_along_axis(array, order[expand], len(trees)), blank
        )

    return {
        "feature": packed(feature[..., 1:], 0),
        "cut": packed(cut[..., 1:], 255),
        "missing_left": packed(old["missing_left"][..., 1:], True),
        "left_levels": packed(old["left_levels"][..., 1:, :], 0),
        "children": packed(children.astype(np.int32), ~0),
        "root_gain": packed(old["root_gain"][..., 1:], 0),
        "weight": old["weight"][..., m:],
    }
