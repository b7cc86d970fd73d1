"""The arrays and metadata of each model, and what they must satisfy.

The names here are the file format. They stay when a model's fields are renamed.
"""

import functools
from typing import Any

import jax
import numpy as np

from jaxfit._boosting.model import Ensemble, Origin
from jaxfit._boosting.stages import Stage
from jaxfit._data.bins import Binning, Ragged
from jaxfit._descent.line import Line
from jaxfit._io import values
from jaxfit._io.values import Arrays
from jaxfit._kernels import Splits, n_words
from jaxfit._linear.curve_model import CurveFit
from jaxfit._linear.inference import Method
from jaxfit._linear.labels import Labels
from jaxfit._linear.model import LinearFit
from jaxfit._model import Model, on_device
from jaxfit._status import Status
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss
from jaxfit.losses._columns import PerColumn

# Each array's name in the file, its place in the model, its dtype's kind and its axes. A batch of
# fits puts the axes of `status` before these.
_ESTIMATE = {
    "status": ("status", "i", ""),
    "scale": ("scale", "f", ""),
    "positive_scale": ("_positive_scale", "f", ""),
    "n_steps": ("n_steps", "i", ""),
    "rank": ("rank", "i", ""),
    "r_squared": ("r_squared", "f", ""),
    "deviance": ("deviance", "f", ""),
    "errors": ("_errors", "f", "q"),
    "correlation": ("_correlation", "f", "rr"),
    "dof": ("_dof", "f", ""),
    "on_bound": ("_on_bound", "b", ""),
}
_ARRAYS: dict[type, dict[str, tuple[str, str, str]]] = {
    Line: {
        "status": ("status", "i", ""),
        "slope": ("slope", "f", ""),
        "intercept": ("intercept", "f", ""),
        "n_steps": ("n_steps", "i", ""),
        "path_slopes": ("path.0", "f", "s"),
        "path_intercepts": ("path.1", "f", "s"),
    },
    LinearFit: _ESTIMATE
    | {
        "coef": ("coef", "f", "p"),
        "l1": ("l1", "f", ""),
        "base": ("_base", "f", ""),
        "x_centres": ("_x_centres", "f", "2p"),
        "y_centre": ("_y_centre", "f", ""),
        "y_spread": ("_y_spread", "f", ""),
        "penalised": ("_penalised", "b", ""),
        "group": ("_group", "i", ""),
    },
    CurveFit: _ESTIMATE,
    Ensemble: {
        "status": ("status", "i", ""),
        "n_trees": ("n_trees", "i", ""),
        "base": ("_base", "f", "k"),
        "base_remainder": ("_base_remainder", "f", "k"),
        "y_centre": ("_origin.centre", "f", ""),
        "y_offset": ("_origin.median", "f", ""),
        "x_centres": ("_columns.centres", "f", "p"),
        "levels": ("_columns.levels", "f", "ce"),
        "edges": ("_columns.edges", "f", "pe"),
        "spreads": ("_columns.spreads", "f", "p"),
        "all_levels": ("_columns.all_levels", "f", "vx"),
        "level_bins": ("_trees.level_bins", "B", "tkvx"),
        "feature": ("_trees.splits.feature", "i", "tkm"),
        "cut": ("_trees.splits.cut", "i", "tkm"),
        "missing_left": ("_trees.splits.missing_left", "b", "tkm"),
        "left_levels": ("_trees.splits.left_levels", "u", "tkmw"),
        "children": ("_trees.children", "i", "tkm2"),
        "root_gain": ("_trees.root_gain", "f", "tkm"),
        "weight": ("_trees.weight", "f", "tkl"),
        "value": ("_trees.value", "f", "tkl"),
        "train_loss": ("train_loss", "f", "t"),
        "validation_loss": ("validation_loss", "f", "t"),
        "validation_metric": ("validation_metric", "f", "t"),
        "first_scale": ("_first_scale", "f", ""),
        "scale": ("_scale", "f", ""),
        "seed": ("_seed", "u", "s"),
    },
}
_STAGE = ("n_trees", "x_centres", "levels", "edges", "spreads", "all_levels", "level_bins")
"""The arrays of each earlier stage of an `Ensemble`."""
_RAGGED = {
    "edges": ("_columns.edges.values", "f", "g"),
    "edge_starts": ("_columns.edges.starts", "i", "h"),
}
"""The edges of a stage that was fitted on a sparse table."""
_BY_COLUMN = {
    name: (*_ARRAYS[Ensemble][name][:2], "k")
    for name in ("y_centre", "y_offset", "first_scale", "scale")
}
"""What an `Ensemble` of several columns of targets has one of for each."""
_MAY_BE_ABSENT = [
    [],
    ["validation_metric"],
    ["validation_loss", "validation_metric"],
    ["path_slopes", "path_intercepts"],
]
KINDS = {kind.__name__: kind for kind in _ARRAYS}


def encode(model: Any, arrays: Arrays, prefix: str = "") -> dict[str, Any]:
    """A model's metadata. Its arrays are added to `arrays`, with `prefix` before their names."""
    model._require_all_digits()
    absent = []
    is_ragged = isinstance(model, Ensemble) and isinstance(model._columns.edges, Ragged)
    for name, (place, _, _) in (_ARRAYS[type(model)] | (_RAGGED if is_ragged else {})).items():
        if (array := functools.reduce(_part, place.split("."), model)) is None:
            absent.append(name)
        else:
            arrays[prefix + name] = np.asarray(array)
    extras: dict[str, Any] = {"absent": absent}
    if isinstance(model, LinearFit | Ensemble):
        extras |= {"loss": model.loss, "column_names": model._column_names}
    if isinstance(model, LinearFit | CurveFit):
        extras |= {
            "loss": model.loss,
            "method": model._method.name,
            "has_offset": model._has_offset,
        }
    if isinstance(model, LinearFit):
        extras["groups"] = model._labels and model._labels.values
        extras["has_outputs"] = model._has_outputs
    if isinstance(model, CurveFit):
        extras["params"] = _in_plain_containers(model.params)
    if isinstance(model, Ensemble):
        extras |= {"categorical": model._columns.categorical, "monotone": model._monotone}
        extras["has_offset"] = model._has_offset
        extras["wide"] = [stage.columns.high_cardinality for stage in model._stages]
        extras["ragged"] = [isinstance(stage.columns.edges, Ragged) for stage in model._stages]
        for i, stage in enumerate(model._earlier):
            for name, (place, *_) in _of_stage(extras["ragged"][i]).items():
                place = place.removeprefix("_").removeprefix("trees.")
                array = functools.reduce(_part, place.split("."), stage)
                arrays[f"{prefix}stage{i}.{name}"] = np.asarray(array)
    return {"kind": type(model).__name__} | {k: values.encode(v, arrays) for k, v in extras.items()}


def _of_stage(is_ragged: bool) -> dict[str, tuple[str, str, str]]:
    return {name: _ARRAYS[Ensemble][name] for name in _STAGE} | (_RAGGED if is_ragged else {})


def _in_plain_containers(tree: Any) -> Any:
    """With a tuple for any container that is the user's own, and the leaves in the same order."""
    children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if hasattr(tree, "dtype"):
        return np.asarray(tree)
    plain = map(_in_plain_containers, children)
    return jax.tree.unflatten(structure, plain) if type(tree) in (dict, list) else tuple(plain)


def _part(whole: Any, name: str) -> Any:
    if whole is None:
        return None
    return whole[int(name)] if name.isdigit() else getattr(whole, name)


def decode(metadata: dict[str, Any], arrays: Arrays, prefix: str = "") -> Model:
    """The inverse of `encode`. All is checked here, so that a damaged file never predicts."""
    kind = KINDS[metadata["kind"]]
    extras = {name: values.decode(value, arrays) for name, value in metadata.items()}
    require(extras["absent"] in _MAY_BE_ABSENT, "a required array is marked absent")
    layout = _ARRAYS[kind] | (_of_stage(extras["ragged"][-1]) if kind is Ensemble else {})
    own = {name: arrays[prefix + name] for name in layout if name not in extras["absent"]}
    has_columns = kind is Ensemble and isinstance(extras["loss"], PerColumn)
    sizes = _axis_sizes(own, layout | (_BY_COLUMN if has_columns else {}))
    require(np.isin(own["status"], list(Status)).all(), "status is unknown")

    fields: dict[str, Any] = {"_is_wide": any(a.dtype == np.float64 for a in own.values())}
    for name, (place, _, _) in _ARRAYS[kind].items():
        whole, _, part = place.rpartition(".")
        (fields.setdefault(whole, {}) if whole else fields)[part] = own.get(name)
    if kind is Line:
        path = tuple(fields.pop("path").values())
        return on_device(Line(**fields, path=path if "path_slopes" in own else None))

    loss, names = extras["loss"], extras.get("column_names")
    require(isinstance(loss, Loss), "loss is no loss")
    require(loss.n_outputs == sizes.get("k", 1), "the loss has another number of outputs")
    require(names is None or len(set(names)) == sizes["p"], "column_names has the wrong length")
    if kind is not Ensemble:
        require(sizes["r"] in (0, sizes["q"]), "correlation does not match errors")
        fields["_method"] = Method[extras["method"]]
    fields["_has_offset"] = bool(extras["has_offset"])
    if kind is CurveFit:
        return on_device(_curve_fit(fields | {"loss": loss}, extras["params"]))
    fields |= {"loss": loss, "_column_names": names and tuple(names)}
    if kind is LinearFit:
        return on_device(_linear_fit(fields, extras, sizes))
    earlier = [
        {name: arrays[f"{prefix}stage{i}.{name}"] for name in _of_stage(is_ragged)}
        for i, is_ragged in enumerate(extras["ragged"][:-1])
    ]
    return on_device(_ensemble(fields, extras, sizes, [*earlier, own]))


def _axis_sizes(arrays: Arrays, layout: dict[str, tuple[str, str, str]]) -> dict[str, int]:
    batch, sizes = arrays["status"].shape, {"2": 2}
    for name, array in arrays.items():
        _, kind, axes = layout[name]
        fits = array.shape[: len(batch)] == batch and array.ndim == len(batch) + len(axes)
        for axis, size in zip(axes, array.shape[len(batch) :], strict=False):
            fits &= sizes.setdefault(axis, size) == size
        require(fits, f"the shape of {name}, {array.shape}, does not match the other arrays")
        is_wide = array.dtype.itemsize in {"b": (1,), "B": (1,), "u": (4,)}.get(kind, (4, 8))
        require(
            array.dtype.kind == kind.replace("B", "u") and is_wide,
            f"{name} has the dtype {array.dtype}",
        )
    floats = {array.dtype for array in arrays.values() if array.dtype.kind == "f"}
    require(len(floats) == 1, "it mixes float32 and float64")
    return sizes


def _linear_fit(fields: dict[str, Any], extras: dict[str, Any], sizes: dict[str, int]) -> LinearFit:
    require(sizes["q"] == sizes["p"] + 1, "errors does not match coef")
    labels = None
    if (groups := extras["groups"]) is not None:
        require(groups.ndim == 1 and (groups[:-1] < groups[1:]).all(), "groups is not sorted")
        require(_is_index(fields["_group"], len(groups)), "group points outside the groups")
        labels = Labels(groups)
    return LinearFit(**fields, _labels=labels, _has_outputs=bool(extras["has_outputs"]))


def _curve_fit(fields: dict[str, Any], params: Any) -> CurveFit:
    errors, batch, leaves = fields["_errors"], fields["status"].shape, jax.tree.leaves(params)
    is_alike = all(own.dtype == errors.dtype and own.shape[: len(batch)] == batch for own in leaves)
    require(
        is_alike and sum(own.size for own in leaves) == errors.size, "params does not match errors"
    )
    return CurveFit(**fields, params=params, _model=None)


def _ensemble(
    fields: dict[str, Any], extras: dict[str, Any], sizes: dict[str, int], by_stage: list[dict]
) -> Ensemble:
    categorical, monotone = tuple(extras["categorical"]), tuple(extras["monotone"])
    splits, p = Splits(**fields.pop("_trees.splits")), sizes["p"]
    trees, max_bins = Trees.read(splits, **fields["_trees"]), sizes["e"] + 1
    words = n_words(max_bins) if categorical else 0
    require(3 <= max_bins <= 256 and sizes["s"] == 2, "edges or seed has the wrong length")
    require(_is_index(splits.feature, p), "feature points outside the columns")
    require(trees.is_sound(), "the nodes do not form trees")
    require(
        categorical == tuple(j for j in range(p) if j in categorical)
        and (len(categorical), words) == (sizes["c"], sizes["w"]),
        "categorical does not match the columns",
    )
    require(len(monotone) == p and {*monotone} <= {-1, 0, 1}, "monotone does not match the columns")

    stages, n_before, capacity = [], 0, 0
    for arrays, wide, is_ragged in zip(by_stage, extras["wide"], extras["ragged"], strict=True):
        shared = {name: by_stage[-1][name] for name in ("status", "base")}
        layout = _of_stage(is_ragged)
        own = _axis_sizes(
            shared | {name: arrays[name] for name in layout}, _ARRAYS[Ensemble] | layout
        )
        is_alike = all(own[axis] == sizes[axis] for axis in "pcek")
        is_listed = tuple(wide) == tuple(j for j in categorical if j in wide)
        require(is_alike and is_listed and len(wide) == own["v"], "a stage has other columns")
        edges, n_trees = arrays["edges"], arrays["n_trees"]
        if is_ragged:
            edges = Ragged(edges, arrays["edge_starts"], max_bins - 1)
        is_sound = edges.is_sound() if is_ragged else (edges[..., :-1] <= edges[..., 1:]).all()
        require(is_sound and edges.shape[-2] == p, "edges is not in order")
        require(_is_index(arrays["level_bins"].astype(int), max_bins), "level_bins is out of range")
        require(_is_index(n_trees - n_before, own["t"] - capacity + 1), "n_trees exceeds the trees")
        centres, levels, spreads = (arrays[name] for name in ("x_centres", "levels", "spreads"))
        all_levels = arrays["all_levels"]
        columns = Binning(centres, levels, edges, spreads, categorical, all_levels, tuple(wide))
        stages.append(Stage(columns, arrays["level_bins"], n_trees))
        n_before, capacity = n_trees, own["t"]
    fields |= {"_trees": trees, "_columns": columns, "_origin": Origin(**fields["_origin"])}
    return Ensemble(**fields, _monotone=monotone, _earlier=tuple(stages[:-1]))


def _is_index(indices: Any, size: int) -> bool:
    return bool(((indices >= 0) & (indices < size)).all())


def require(holds: Any, fault: str) -> None:
    """Refuse a file whose parts disagree."""
    if not holds:
        raise ValueError(fault)
