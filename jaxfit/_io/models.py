"""Each kind of model as the arrays and the metadata of a file, and the checks that they must pass.

The names in the tables below are the file format, which docs/reference/format.md describes. They
stay as they are when a model's fields are renamed.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.linear_part import ColumnScales, LinearPart
from jaxfit._boosting.model import Ensemble, Origin, Stage
from jaxfit._data.bins import Binning, Ragged
from jaxfit._descent.descend import Params
from jaxfit._descent.line import Line
from jaxfit._io import values
from jaxfit._io.values import Arrays, ArraysAndObjects, Metadata, require
from jaxfit._kernels import Splits, n_words
from jaxfit._linear.curve_model import CurveFit
from jaxfit._linear.effects import Absorbed, FixedEffects
from jaxfit._linear.inference import Method
from jaxfit._linear.labels import Labels
from jaxfit._linear.model import LinearFit
from jaxfit._model import on_host
from jaxfit._status import Status, is_converged
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss
from jaxfit.losses._baseline import Baseline

SavedModel: TypeAlias = Line | LinearFit | CurveFit | Ensemble


class _ArraySpec(NamedTuple):
    """Where one array of a file lies in the model, and the shape and dtype that it must have."""

    path: str
    """The attributes that lead to it from the model, joined by dots."""
    axes: str = ""
    """A letter for each axis. Axes with the same letter have the same length in all the arrays. A
    batch of fits puts the axes of `status` before these."""
    dtypes: tuple[type, ...] = (np.float32, np.float64)


_Layout: TypeAlias = dict[str, _ArraySpec]
_INTEGER, _BOOL = (np.int32, np.int64), (np.bool,)

_COUNT = (*_INTEGER, np.float32, np.float64)

_BASELINE = {
    "baseline_times": _ArraySpec("_baseline.times", axes="b2"),
    "baseline_log_hazards": _ArraySpec("_baseline.log_hazards", axes="b"),
}
_LINEAR_PART = {
    "linear_centres": _ArraySpec("_linear.columns.centres", axes="p"),
    "linear_middles": _ArraySpec("_linear.columns.middles", axes="p"),
    "linear_units": _ArraySpec("_linear.columns.units", axes="p"),
    "linear_means": _ArraySpec("_linear.columns.means", axes="p"),
    "linear_slopes": _ArraySpec("_linear.slopes", axes="kp"),
    "linear_intercepts": _ArraySpec("_linear.intercepts", axes="k"),
    "linear_limits": _ArraySpec("_linear.limits", axes="2k"),
    "linear_spreads": _ArraySpec("_linear.spreads", axes="kp"),
}
_LINE = {
    "status": _ArraySpec("status", dtypes=_INTEGER),
    "slope": _ArraySpec("slope"),
    "intercept": _ArraySpec("intercept"),
    "n_steps": _ArraySpec("n_steps", dtypes=_INTEGER),
    "path_slopes": _ArraySpec("path.0", axes="s"),
    "path_intercepts": _ArraySpec("path.1", axes="s"),
    "delta": _ArraySpec("delta"),
    "x_centre": _ArraySpec("_x_centre"),
    "y_at_centre": _ArraySpec("_y_at_centre"),
}
# The axes are q: the estimated numbers, r: q or 0, p: the columns, w: those of `clusters`, k: the
# outputs, and l: the levels of an absorbed column.
_CURVE_FIT = {
    "status": _ArraySpec("status", dtypes=_INTEGER),
    "scale": _ArraySpec("scale"),
    "positive_scale": _ArraySpec("_positive_scale"),
    "n_steps": _ArraySpec("n_steps", dtypes=_INTEGER),
    "rank": _ArraySpec("rank", dtypes=_INTEGER),
    "r_squared": _ArraySpec("r_squared"),
    "deviance": _ArraySpec("deviance"),
    "errors": _ArraySpec("_errors", axes="q"),
    "root": _ArraySpec("_root", axes="rr"),
    "middle": _ArraySpec("_middle", axes="rr"),
    "n_rows": _ArraySpec("_n_rows"),
    "n_clusters": _ArraySpec("_n_clusters", axes="w"),
    "dof": _ArraySpec("_dof"),
    "error_dofs": _ArraySpec("_error_dofs", axes="q"),
    "dispersion": _ArraySpec("dispersion"),
    "on_bound": _ArraySpec("_on_bound", dtypes=_BOOL),
}
_LINEAR_FIT = _CURVE_FIT | {
    "coef": _ArraySpec("coef", axes="p"),
    "l1": _ArraySpec("l1"),
    "base": _ArraySpec("_base"),
    "x_centres": _ArraySpec("_x_centres", axes="2p"),
    "y_centre": _ArraySpec("_y_centre"),
    "y_spread": _ArraySpec("_y_spread"),
    "penalised": _ArraySpec("_penalised", dtypes=_BOOL),
    "group": _ArraySpec("_group", dtypes=_INTEGER),
    "is_fitted": _ArraySpec("_is_fitted", axes="q", dtypes=_BOOL),
    "absorbed_rank": _ArraySpec("_absorbed.rank", dtypes=_COUNT),
    "n_singletons": _ArraySpec("_absorbed.n_singletons", dtypes=_COUNT),
    "n_separated": _ArraySpec("_absorbed.n_separated", dtypes=_COUNT),
    "absorbed_columns": _ArraySpec("_absorbed.takes_column", axes="p", dtypes=_BOOL),
    **_BASELINE,
}
_EFFECTS = {"values": _ArraySpec("values", axes="l"), "counts": _ArraySpec("counts", "l", _COUNT)}
"""The arrays of each absorbed column."""
_BY_OUTPUT = ("coef", "base", "y_centre", "values")
"""The arrays of a `LinearFit` that gain a first axis if its loss has several outputs."""
# The axes are t: rounds, k: outputs, m: a tree's nodes, l: its leaves, p: columns, c: categorical
# columns, e: a column's bin edges, v: columns with more levels than bins, x: the levels of those,
# w: the 32-bit words of a set of levels, s: those of a random key, and b: a baseline's steps.
_ENSEMBLE = {
    "status": _ArraySpec("status", dtypes=_INTEGER),
    "n_trees": _ArraySpec("n_trees", dtypes=_INTEGER),
    "base": _ArraySpec("_base", axes="k"),
    "base_remainder": _ArraySpec("_base_remainder", axes="k"),
    "y_centre": _ArraySpec("_origin.centre"),
    "y_offset": _ArraySpec("_origin.median"),
    "x_centres": _ArraySpec("_columns.centres", axes="p"),
    "levels": _ArraySpec("_columns.levels", axes="ce"),
    "edges": _ArraySpec("_columns.edges", axes="pe"),
    "spreads": _ArraySpec("_columns.spreads", axes="p"),
    "all_levels": _ArraySpec("_columns.all_levels", axes="vx"),
    "level_bins": _ArraySpec("_trees.level_bins", axes="tkvx", dtypes=(np.uint8,)),
    "feature": _ArraySpec("_trees.splits.feature", axes="tkm", dtypes=_INTEGER),
    "cut": _ArraySpec("_trees.splits.cut", axes="tkm", dtypes=_INTEGER),
    "missing_left": _ArraySpec("_trees.splits.missing_left", axes="tkm", dtypes=_BOOL),
    "left_levels": _ArraySpec("_trees.splits.left_levels", axes="tkmw", dtypes=(np.uint32,)),
    "children": _ArraySpec("_trees.children", axes="tkm2", dtypes=_INTEGER),
    "root_gain": _ArraySpec("_trees.root_gain", axes="tkm"),
    "weight": _ArraySpec("_trees.weight", axes="tkl"),
    "value": _ArraySpec("_trees.value", axes="tkl"),
    "train_loss": _ArraySpec("train_loss", axes="t"),
    "validation_loss": _ArraySpec("validation_loss", axes="t"),
    "validation_metric": _ArraySpec("validation_metric", axes="t"),
    "first_scale": _ArraySpec("_first_scale"),
    "scale": _ArraySpec("_scale"),
    "seed": _ArraySpec("_seed", axes="s", dtypes=(np.uint32,)),
    "learning_rates": _ArraySpec("_learning_rates", axes="t"),
    **_BASELINE,
    **_LINEAR_PART,
}
_RAGGED_EDGES = {
    "edges": _ArraySpec("_columns.edges.values", axes="g"),
    "edge_starts": _ArraySpec("_columns.edges.starts", axes="h", dtypes=_INTEGER),
}
"""In place of `edges`, for a stage that was fitted on a sparse table."""
_PER_TARGET_COLUMN = {
    name: _ENSEMBLE[name]._replace(axes="k")
    for name in ("y_centre", "y_offset", "first_scale", "scale")
}
"""The scalars that become vectors in an `Ensemble` of several columns of targets."""
_OF_EACH_STAGE = ("n_trees", "x_centres", "levels", "edges", "spreads", "all_levels", "level_bins")

_LAYOUTS: dict[type[SavedModel], _Layout] = {
    Line: _LINE,
    LinearFit: _LINEAR_FIT,
    CurveFit: _CURVE_FIT,
    Ensemble: _ENSEMBLE,
}
KINDS = {kind.__name__: kind for kind in _LAYOUTS}
"""The class of each `kind` in the metadata."""
_UNLISTED_SETS = (
    *({name} for name in ("error_dofs", "dispersion", "n_clusters", "is_fitted")),
    {"absorbed_rank", "n_singletons", "n_separated", "absorbed_columns"},
    set(_BASELINE),
    set(_LINEAR_PART),
)
_OPTIONAL_ARRAYS = (
    {"validation_metric"},
    {"validation_loss", "validation_metric"},
    {"path_slopes", "path_intercepts"},
    {"x_centre", "y_at_centre"},
    *_UNLISTED_SETS,
)
"""The sets of arrays that a model may lack. It lacks all of a set, or none."""
_FINITE_ARRAYS = {
    *("slope", "intercept", "x_centre", "y_at_centre", "coef", "x_centres", "y_centre", "y_offset"),
    *("base", "base_remainder", "value", "weight", "baseline_times", *_LINEAR_PART),
}
"""Those that a prediction or its explanation adds up, which only a failed fit leaves as NaN."""
_UNLISTED_ARRAYS = set().union(*_UNLISTED_SETS)
"""The optional arrays that a file does not list as absent when it lacks them."""


def encode(model: SavedModel, arrays: Arrays, prefix: str = "") -> Metadata:
    """A model's metadata. Its arrays are added to `arrays`, with `prefix` before their names."""
    model._require_all_digits()
    model, is_pickled = on_host(model), isinstance(arrays, ArraysAndObjects)
    layout = _LAYOUTS[type(model)]
    if isinstance(model, Ensemble):
        layout = layout | _stage_layout(isinstance(model._columns.edges, Ragged))
    parts = {name: _follow(model, spec.path) for name, spec in layout.items()}
    arrays |= {prefix + name: np.asarray(part) for name, part in parts.items() if part is not None}

    absent = [name for name in parts if parts[name] is None and name not in _UNLISTED_ARRAYS]
    facts: dict[str, object] = {"absent": absent}
    match model:
        case LinearFit():
            facts |= {
                "loss": model.loss,
                "column_names": model._column_names,
                "method": model._method.name,
                "has_offset": model._has_offset,
                "groups": None if model._labels is None else model._labels.values,
                "has_outputs": model._has_outputs,
            }
            if model._has_sigma:
                facts["has_sigma"] = True
            if model._output_names is not None:
                facts["output_names"] = model._output_names
            if model._absorbed is not None:
                facts["absorbed"] = [
                    _encode_effects(column, arrays, f"{prefix}effects{i}.")
                    for i, column in enumerate(model._absorbed.effects)
                ]
        case CurveFit():
            facts |= {
                "loss": model.loss,
                "method": model._method.name,
                "has_offset": model._has_offset,
                "params": model.params if is_pickled else _in_plain_containers(model.params),
            }
            if is_pickled:
                facts["function"] = model._model
        case Ensemble():
            facts |= {
                "loss": model.loss,
                "column_names": model._column_names,
                "categorical": model._columns.categorical,
                "monotone": model._monotone,
                "has_offset": model._has_offset,
                "wide": [stage.columns.high_cardinality for stage in model._stages],
                "ragged": [isinstance(stage.columns.edges, Ragged) for stage in model._stages],
                "config": jax.tree.map(np.asarray, model._config),
            }
            for i, stage in enumerate(model._earlier):
                arrays |= _arrays_of_stage(stage, f"{prefix}stage{i}.")
    return {"kind": type(model).__name__} | values.encode_each(facts, arrays)


def _encode_effects(column: FixedEffects, arrays: Arrays, prefix: str) -> list[object]:
    """An absorbed column's name and labels. Its arrays are added to `arrays`."""
    arrays |= {prefix + name: np.asarray(getattr(column, name)) for name in _EFFECTS}
    if column._labels is None:
        arrays[prefix + "labels"] = np.asarray(column.labels)
    return [column.name, None if column._labels is None else column.labels]


def _with_output_axis(layout: _Layout) -> _Layout:
    """The `layout` of a `LinearFit` or of its effects, for a loss of several outputs."""
    return {
        name: spec._replace(axes="k" + spec.axes) if name in _BY_OUTPUT else spec
        for name, spec in layout.items()
    }


def _follow(part: Any, path: str) -> Any:
    """What lies at an `_ArraySpec.path`, or None if anything on the way is None."""
    for name in path.split("."):
        if part is not None:
            part = part[int(name)] if name.isdigit() else getattr(part, name)
    return part


def _stage_layout(is_ragged: bool) -> _Layout:
    """The arrays that each stage of an `Ensemble` has to itself."""
    return {name: _ENSEMBLE[name] for name in _OF_EACH_STAGE} | (_RAGGED_EDGES if is_ragged else {})


def _arrays_of_stage(stage: Stage, prefix: str) -> Arrays:
    arrays = {}
    for name, spec in _stage_layout(isinstance(stage.columns.edges, Ragged)).items():
        # A `Stage` has `columns` for the model's `_columns`, and `level_bins` with no `_trees`.
        path = spec.path.removeprefix("_trees.").removeprefix("_")
        arrays[prefix + name] = np.asarray(_follow(stage, path))
    return arrays


def _in_plain_containers(tree: Params) -> Params:
    """`tree` with a tuple for any container of the user's own, and its leaves in the same order."""
    if hasattr(tree, "dtype"):
        return np.asarray(tree)
    children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    plain = map(_in_plain_containers, children)
    return jax.tree.unflatten(structure, plain) if type(tree) in (dict, list) else tuple(plain)


class _Contents(NamedTuple):
    """One model's part of a file, once its arrays have been checked against each other."""

    facts: dict[str, Any]
    """The decoded metadata."""
    arrays: Arrays
    """By their names in the layout. The absent ones are left out."""
    sizes: dict[str, int]
    """The length of each axis, by its letter."""

    def fields(self, parent: str = "") -> dict[str, Any]:
        """The arrays that are attributes of the model, or of its part at the path `parent`."""
        fields: dict[str, Any] = {}
        for name, spec in _LAYOUTS[KINDS[self.facts["kind"]]].items():
            owner, _, attribute = spec.path.rpartition(".")
            if owner == parent:
                fields[attribute] = self.arrays.get(name)
        if not parent:
            fields["_is_float64"] = any(array.dtype == np.float64 for array in self.arrays.values())
        return fields

    def loss(self) -> Loss:
        loss, batch = self.facts["loss"], self.arrays["status"].shape
        has_outputs = loss.n_outputs == self.sizes.get("k", 1) and loss.n_outputs is not True
        require(has_outputs, "the loss has another number of outputs")
        for leaf in jax.tree.leaves(loss):
            fits = np.shape(leaf)[: len(batch)] == batch
            fits &= not isinstance(leaf, int) or abs(leaf) < 2**31
            require(fits, "a constant of the loss does not match the fit")
        return loss

    def flag(self, name: str) -> bool:
        require(isinstance(self.facts[name], bool), f"{name} is neither true nor false")
        return self.facts[name]

    def column_names(self) -> tuple[Any, ...] | None:
        names = self.facts["column_names"]
        is_complete = names is None or (
            not isinstance(names, str) and len(set(names)) == self.sizes["p"]
        )
        require(is_complete, "column_names has the wrong length")
        return names and tuple(names)


def decode(metadata: Metadata, arrays: Arrays, prefix: str = "") -> SavedModel:
    """The inverse of `encode`, in NumPy arrays. It checks all, so a damaged file never predicts."""
    kind, facts = KINDS[metadata["kind"]], values.decode_each(metadata, arrays)
    absent = {*facts["absent"], *(name for name in _UNLISTED_ARRAYS if prefix + name not in arrays)}
    may_be_absent = {name for names in _OPTIONAL_ARRAYS if names <= absent for name in names}
    require(absent == may_be_absent, "a required array is marked absent")
    require(kind is Line or isinstance(facts["loss"], Loss), "loss is no loss")
    layout = _LAYOUTS[kind]
    if kind is Ensemble:
        layout = layout | _stage_layout(facts["ragged"][-1])
        layout |= _PER_TARGET_COLUMN if facts["loss"].is_per_column else {}
    if kind is LinearFit and arrays[prefix + "coef"].ndim > arrays[prefix + "status"].ndim + 1:
        layout = _with_output_axis(layout)
    present = {name: arrays[prefix + name] for name in layout if name not in absent}
    contents = _Contents(facts=facts, arrays=present, sizes=_checked_sizes(present, layout))
    require(np.isin(present["status"], list(Status)).all(), "status is unknown")
    _require_finite({n: a for n, a in present.items() if n in _FINITE_ARRAYS}, present["status"])
    if kind is Ensemble:
        earlier_stages = [
            {name: arrays[f"{prefix}stage{i}.{name}"] for name in _stage_layout(is_ragged)}
            for i, is_ragged in enumerate(facts["ragged"][:-1])
        ]
        return _ensemble(contents, earlier_stages)
    if kind is Line:
        return _line(contents)
    return _linear_fit(contents, arrays, prefix) if kind is LinearFit else _curve_fit(contents)


def _checked_sizes(arrays: Arrays, layout: _Layout) -> dict[str, int]:
    """The length of each axis by its letter, if the shapes and dtypes are as the layout says."""
    batch, sizes = arrays["status"].shape, {"2": 2}
    for name, array in arrays.items():
        axes = layout[name].axes
        fits = array.shape[: len(batch)] == batch and array.ndim == len(batch) + len(axes)
        for axis, size in zip(axes, array.shape[len(batch) :], strict=False):
            fits &= sizes.setdefault(axis, size) == size
        require(fits, f"the shape of {name}, {array.shape}, does not match the other arrays")
        require(array.dtype in layout[name].dtypes, f"{name} has the dtype {array.dtype}")
    floats = {array.dtype for array in arrays.values() if array.dtype.kind == "f"}
    require(len(floats) == 1, "it mixes float32 and float64")
    return sizes


def _has_succeeded(status: np.ndarray) -> np.ndarray:
    return is_converged(status) | np.isin(status, (Status.COMPLETED, Status.STOPPED_EARLY))


def _require_finite(arrays: Arrays, status: np.ndarray) -> None:
    """Refuse NaN or an infinity in each fit of the batch that says it has succeeded."""
    for name, array in arrays.items():
        is_finite = np.isfinite(array)[_has_succeeded(status)].all()
        require(is_finite, f"{name} holds NaN or an infinity, though the fit succeeded")


def _line(contents: _Contents) -> Line:
    path = tuple(contents.fields("path").values()) if "path_slopes" in contents.arrays else None
    return Line(**contents.fields(), path=path)


def _fields_of_estimate(contents: _Contents) -> dict[str, Any]:
    """The constructor's arguments that a `LinearFit` and a `CurveFit` read in the same way."""
    require(contents.sizes["r"] in (0, contents.sizes["q"]), "root does not match errors")
    return contents.fields() | {
        "loss": contents.loss(),
        "_method": Method[contents.facts["method"]],
        "_has_offset": contents.flag("has_offset"),
    }


def _linear_fit(contents: _Contents, arrays: Arrays, prefix: str) -> LinearFit:
    sizes, output_names = contents.sizes, contents.facts.get("output_names")
    require(sizes["q"] == sizes.get("k", 1) * (sizes["p"] + 1), "errors does not match coef")
    has_names = output_names is None or len(output_names) == sizes.get("k", 2)
    require(has_names, "output_names has the wrong length")
    groups = contents.facts["groups"]
    if groups is not None:
        require(not contents.flag("has_outputs"), "has_outputs does not go with groups")
        require(groups.ndim == 1 and (groups[:-1] < groups[1:]).all(), "groups is not sorted")
        require(
            _are_indices(contents.arrays["group"], len(groups)), "group points outside the groups"
        )
    return LinearFit(
        **_fields_of_estimate(contents),
        _column_names=contents.column_names(),
        _labels=None if groups is None else Labels(groups),
        _has_outputs=contents.flag("has_outputs"),
        _has_sigma="has_sigma" in contents.facts and contents.flag("has_sigma"),
        _output_names=output_names and tuple(output_names),
        _absorbed=_absorbed(contents, arrays, prefix),
        _baseline=_baseline(contents),
    )


def _absorbed(contents: _Contents, arrays: Arrays, prefix: str) -> Absorbed | None:
    columns = contents.facts.get("absorbed")
    require(bool(columns) == ("absorbed_rank" in contents.arrays), "absorbed lacks its arrays")
    if not columns:
        return None
    layout = _LINEAR_FIT | _EFFECTS
    layout = _with_output_axis(layout) if "k" in contents.sizes else layout
    shared = {name: contents.arrays[name] for name in ("status", "base")}
    effects = []
    for i, (name, labels) in enumerate(columns):
        parts = {key: arrays[f"{prefix}effects{i}.{key}"] for key in _EFFECTS}
        n_levels = _checked_sizes(shared | parts, layout)["l"]
        _require_finite({f"effects{i}.values": parts["values"]}, shared["status"])
        traced = arrays[f"{prefix}effects{i}.labels"] if labels is None else None
        if traced is None:
            is_sound = labels.shape == (n_levels,) and (labels[:-1] < labels[1:]).all()
        else:
            is_sound = traced.shape == parts["counts"].shape and traced.dtype.kind in "biuf"
            is_sound = is_sound and not (traced[..., :-1] > traced[..., 1:]).any()
        require(n_levels and is_sound, f"the labels of effects{i} do not match it, in order")
        known = None if labels is None else Labels(labels)
        leaves: dict[str, Any] = {**parts, "_traced_labels": traced}
        effects.append(FixedEffects(**leaves, _labels=known, name=name))
    return Absorbed(effects=tuple(effects), **contents.fields("_absorbed"))


def _curve_fit(contents: _Contents) -> CurveFit:
    errors, batch = contents.arrays["errors"], contents.arrays["status"].shape
    params = contents.facts["params"]
    leaves = jax.tree.leaves(params)
    matches = all(
        leaf.dtype == errors.dtype and leaf.shape[: len(batch)] == batch for leaf in leaves
    )
    matches &= sum(leaf.size for leaf in leaves) == errors.size
    require(matches, "params does not match errors")
    for leaf in leaves:
        _require_finite({"params": leaf}, contents.arrays["status"])
    function = contents.facts.get("function")
    require(function is None or callable(function), "function is no function")
    return CurveFit(**_fields_of_estimate(contents), params=params, _model=function)


def _ensemble(contents: _Contents, earlier_stages: list[Arrays]) -> Ensemble:
    facts, sizes = contents.facts, contents.sizes
    loss, names = contents.loss(), contents.column_names()
    categorical, monotone = tuple(facts["categorical"]), tuple(facts["monotone"])
    n_columns, max_bins = sizes["p"], sizes["e"] + 1
    trees = Trees.read(Splits(**contents.fields("_trees.splits")), **contents.fields("_trees"))
    require(3 <= max_bins <= 256 and sizes["s"] == 2, "edges or seed has the wrong length")
    require(
        _are_indices(contents.arrays["feature"], n_columns), "feature points outside the columns"
    )
    require(trees.is_sound(), "the nodes do not form trees")
    require(
        categorical == tuple(j for j in range(n_columns) if j in categorical)
        and sizes["c"] == len(categorical)
        and sizes["w"] == (n_words(max_bins) if categorical else 0),
        "categorical does not match the columns",
    )
    by_output = monotone if all(type(signs) is tuple for signs in monotone) else (monotone,)
    is_one_sign_each = len(by_output) in (1, loss.n_outputs) and all(
        len(signs) == n_columns and set(signs) <= {-1, 0, 1} for signs in by_output
    )
    require(is_one_sign_each, "monotone does not match the columns")
    *earlier, last = _stages(contents, [*earlier_stages, contents.arrays])
    return Ensemble(
        _config=_config(contents),
        _baseline=_baseline(contents),
        _linear=_linear_part(contents),
        **contents.fields(),
        loss=loss,
        _trees=trees,
        _columns=last.columns,
        _origin=Origin(**contents.fields("_origin")),
        _monotone=monotone,
        _has_offset=None if facts["has_offset"] is None else contents.flag("has_offset"),
        _earlier=tuple(earlier),
        _column_names=names,
    )


def _linear_part(contents: _Contents) -> LinearPart | None:
    if "linear_slopes" not in contents.arrays:
        return None
    part = LinearPart(
        ColumnScales(**contents.fields("_linear.columns")), **contents.fields("_linear")
    )
    floors, ceilings = np.moveaxis(part.limits, -2, 0)
    is_sound = not ((part.columns.units < 0).any() or (floors > 0).any() or (ceilings < 0).any())
    require(is_sound, "linear_units or linear_limits has the wrong sign")
    return part


def _baseline(contents: _Contents) -> Baseline | None:
    if "baseline_times" not in contents.arrays:
        return None
    baseline = Baseline(**contents.fields("_baseline"))
    has_succeeded = _has_succeeded(contents.arrays["status"])
    is_sorted = (np.diff(baseline.times[has_succeeded][..., 0]) >= 0).all()
    require(contents.sizes["b"] and is_sorted, "baseline_times is not in order")
    is_bounded = (baseline.log_hazards[has_succeeded] < np.inf).all()
    require(is_bounded, "baseline_log_hazards holds NaN or an infinity")
    return baseline


def _config(contents: _Contents) -> BoostingConfig | None:
    """The checked config of an `Ensemble`, each of whose numbers has the axes of the batch."""
    config = contents.facts["config"]
    if config is None:
        return None
    require(isinstance(config, BoostingConfig), "config is no config")
    status, dtype = contents.arrays["status"], contents.arrays["base"].dtype
    # A field that the file lacks has been given one Python float for the whole batch.
    config = jax.tree.map(
        lambda number: np.full(status.shape, number, dtype) if type(number) is float else number,
        config,
    )
    has_succeeded = _has_succeeded(status)
    fields = {field.name: field for field in dataclasses.fields(config)}
    for name, number in config._numbers.items():
        shapes, allowed = [status.shape], fields[name].metadata["range"]
        if fields[name].metadata.get("by_output"):
            shapes.append(status.shape + contents.loss().output_shape)
        require(number.shape in shapes, f"config.{name} has the shape {number.shape}")
        require(allowed.holds(number[has_succeeded]).all(), f"config.{name} is out of range")
    return config


def _stages(contents: _Contents, arrays_by_stage: list[dict[str, Any]]) -> list[Stage]:
    """The checked stages of an `Ensemble`. A stage is a run of rounds that share their bins."""
    facts, max_bins = contents.facts, contents.sizes["e"] + 1
    categorical = tuple(facts["categorical"])
    shared = {name: contents.arrays[name] for name in ("status", "base")}
    stages: list[Stage] = []
    trees_before: np.ndarray | int = 0
    capacity_before = 0
    for arrays, high_cardinality, is_ragged in zip(
        arrays_by_stage, map(tuple, facts["wide"]), facts["ragged"], strict=True
    ):
        layout = _stage_layout(is_ragged)
        sizes = _checked_sizes(shared | {name: arrays[name] for name in layout}, _ENSEMBLE | layout)
        require(
            all(sizes[axis] == contents.sizes[axis] for axis in "pcek")
            and high_cardinality == tuple(j for j in categorical if j in high_cardinality)
            and sizes["v"] == len(high_cardinality),
            "a stage has other columns",
        )
        edges: np.ndarray | Ragged
        if is_ragged:
            edges = Ragged(values=arrays["edges"], starts=arrays["edge_starts"], width=max_bins - 1)
            is_sorted = edges.is_sound()
        else:
            edges = arrays["edges"]
            is_sorted = bool((edges[..., :-1] <= edges[..., 1:]).all())
        require(is_sorted and edges.shape[-2] == sizes["p"], "edges is not in order")
        _require_finite({"x_centres": arrays["x_centres"]}, shared["status"])
        for name in "levels", "all_levels":
            is_sorted = (arrays[name][..., :-1] <= arrays[name][..., 1:]).all()
            require(is_sorted, f"{name} is not in order")
        level_bins, n_trees = arrays["level_bins"], arrays["n_trees"]
        require(_are_indices(level_bins.astype(int), max_bins), "level_bins is out of range")
        has_room = _are_indices(n_trees - trees_before, sizes["t"] - capacity_before + 1)
        require(has_room, "n_trees exceeds the trees")
        columns = Binning(
            centres=arrays["x_centres"],
            levels=arrays["levels"],
            edges=edges,
            spreads=arrays["spreads"],
            categorical=categorical,
            all_levels=arrays["all_levels"],
            high_cardinality=high_cardinality,
        )
        stages.append(Stage(columns=columns, level_bins=level_bins, n_trees=n_trees))
        trees_before, capacity_before = n_trees, sizes["t"]
    return stages


def _are_indices(indices: np.ndarray, size: int) -> bool:
    return bool(((indices >= 0) & (indices < size)).all())
