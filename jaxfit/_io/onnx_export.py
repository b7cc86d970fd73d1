"""`to_onnx`: a model's or an estimator's `predict`, as an ONNX graph.

The graph follows the steps of `predict`: encode the columns, compute the raw predictions, add any
absorbed effects and offset, and apply the inverse link. `onnx_trees.py` builds the trees, and
`onnx_graph.py` holds the builder. A `str` that these functions take or return is the name of a
value in the graph.
"""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxfit._boosting.linear_part import REACH, LinearPart
from jaxfit._boosting.model import Ensemble
from jaxfit._data import spelling
from jaxfit._data.frames import Cells
from jaxfit._descent.line import Line
from jaxfit._io.onnx_trees import tree_sums
from jaxfit._linear.curve_model import CurveFit
from jaxfit._linear.effects import FixedEffects
from jaxfit._linear.model import LinearFit
from jaxfit._model import at_own_precision, is_estimator
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.nodes import one_axis
from jaxfit.losses import Distribution, Loss, Normal, Quantile
from jaxfit.losses._base import overrides

if TYPE_CHECKING:
    import onnx

    from jaxfit._io.onnx_graph import Graph
    from jaxfit.sklearn._base import Estimator
    from jaxfit.sklearn._encoding import Column, Encoding

_Exportable: TypeAlias = Ensemble | LinearFit | Line

_INVERSE_LINKS = {"identity": "Identity", "log": "Exp", "logit": "Sigmoid", "softmax": "Softmax"}
"""The ONNX operator that undoes each link."""
_INPUT_DESCRIPTIONS = {
    "number": "A number, or NaN for a gap. A boolean is 0 or 1.",
    "date": "Seconds since 1970, as if the date were in UTC, or NaN for a gap.",
    "instant": "Seconds since 1970 in UTC, or NaN for a gap.",
    "duration": "Seconds, or NaN for a gap.",
    "category": "A level as a number, or NaN for a gap.",
    "text": "A level, spelled in any way that the fit saw, or '' for a gap.",
}


def to_onnx(model: Ensemble | LinearFit | Line | Estimator) -> onnx.ModelProto:
    """A model's `predict` as an ONNX graph, which runs without JAX. Needs the `onnx` extra.

    The input is `X`, of `(n, p)` doubles. An estimator that was fitted on a dataframe has instead
    one `(n, 1)` input for each column, by name: strings with `''` for a missing value, or doubles
    with NaN. Booleans are 0 and 1, and times are seconds since 1970 in UTC. A model that was fitted
    with offsets has a last input, `offset`, of `(n, 1)` doubles, or `(n, K)` for `K` outputs.

    A `LinearFit` with absorbed effects has, after `X`, an input of that form for each column of
    `absorb`. It has the column's name, or else is `absorb0`, `absorb1` and so on.

    The graph knows each level in every spelling that the training table had, and also without stray
    spaces. Unlike `predict`, it takes any other spelling for an unseen level.

    The output is `predictions`: doubles in the shape that `predict` gives. A classifier's outputs
    are `labels` and then `probabilities`. If a column has one of these names, the output's name
    gets an underscore after it. ONNX Runtime must be 1.23 or later: earlier ones run out of memory
    on categories.

    Args:
        model: an `Ensemble`, a `LinearFit`, a `Line`, or a fitted estimator from `jaxfit.sklearn`.

    Raises:
        TypeError, ValueError: for a curve, a batch of fits, a failed fit, a loss with its own
            `inverse_link`, or a column or class that a graph cannot hold. The message names it.
    """
    return _graph_of_estimator(model) if is_estimator(model) else _graph_of_model(model)


def _graph_of_model(model_or_other: object) -> onnx.ModelProto:
    from jaxfit._io.onnx_graph import Graph

    model = _as_exportable(model_or_other)
    names = [
        f"absorb{place}" if column.name == place else str(column.name)
        for place, column in enumerate(_effects_of(model))
    ]
    _require_distinct(["X", *names])
    graph = Graph(reserved=["X", *names])
    X = graph.input("X", [1 if isinstance(model, Line) else model._n_columns])
    labels = []
    for name, column in zip(names, _effects_of(model), strict=True):
        kind, keys = _label_keys(column)
        labels.append(graph.input(name, [1], keys.dtype, _INPUT_DESCRIPTIONS[kind]))
    predictions = _predictions(graph, model, _raw_predictions(graph, model, X, labels))
    _output_predictions(graph, predictions, _output_shape(model))
    return graph.model


def _graph_of_estimator(estimator: Any) -> onnx.ModelProto:
    from jaxfit._io.onnx_graph import Graph

    if not type(estimator).__module__.startswith("jaxfit."):
        raise TypeError(
            f"to_onnx cannot tell how {type(estimator).__name__}, a subclass, predicts. Export its "
            "model_, or fit the estimator that it derives from."
        )
    model, encoding = _as_exportable(estimator._fitted_model()), estimator._encoding
    names = _input_names(encoding)
    graph = Graph(reserved=names or ["X"])
    raw = _raw_predictions(graph, model, *_encoded_table(graph, encoding, names))
    if hasattr(estimator, "classes_"):
        n_logits = estimator.model_.loss.n_outputs
        _output_classes(graph, raw, n_logits, estimator.classes_, estimator._is_multilabel)
        return graph.model
    predictions, shape = _predictions(graph, model, raw), _output_shape(model)
    is_one_fit = not isinstance(model, Line) and not _n_quantile_fits(model)
    if is_one_fit and (shape or overrides(estimator.model_.loss, "point_prediction")):
        columns, shape = _point_columns(estimator.model_.loss), estimator.model_.loss.point_shape
        predictions = graph.columns(predictions, columns)
    _output_predictions(graph, predictions, shape)
    return graph.model


def _as_exportable(model: object) -> _Exportable:
    """`model`, or an error that says why it has no graph."""
    if isinstance(model, CurveFit):
        raise TypeError(
            "to_onnx cannot export a CurveFit, whose function is your own code. Use jax.export."
        )
    if not isinstance(model, Ensemble | LinearFit | Line):
        raise TypeError(
            "to_onnx takes an Ensemble, a LinearFit, a Line or an estimator from jaxfit.sklearn, "
            f"not {type(model).__name__}. For a search, pass its best_estimator_."
        )
    if is_traced(model):
        raise TypeError("to_onnx cannot run under jit, vmap or grad. Return the model first.")
    if model.status.ndim and not _n_quantile_fits(model):
        raise ValueError(
            f"to_onnx takes one fit, and this {type(model).__name__} is a batch, as from "
            "fit_groups, fit_path or vmap. Take fit i with jax.tree.map(lambda a: a[i], fits)."
        )
    model._require_all_digits()
    numbers = model._base if isinstance(model, Ensemble) else model.params
    if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(numbers)):
        raise ValueError(f"This model predicts NaN, which leaves nothing to export: {model!r}.")
    return model


def _n_quantile_fits(model: _Exportable) -> int:
    """The size of a linear model's batch of quantiles, which predict together. Otherwise 0."""
    return (model._n_outputs or 0) if isinstance(model, LinearFit) else 0


def _output_shape(model: _Exportable) -> tuple[int, ...]:
    """The shape of the model's prediction for one row."""
    if isinstance(model, Line):
        return ()
    return model.loss.output_shape if isinstance(model, Ensemble) else model._base.shape


def _effects_of(model: _Exportable) -> list[FixedEffects]:
    return list(model.effects.values()) if isinstance(model, LinearFit) else []


# The inputs of an estimator.


def _input_names(encoding: Encoding) -> list[str]:
    """The name of each column's input, or no names if the input is one array of numbers."""
    if not encoding.is_named:
        has_text = any(_is_text(encoding.columns[j], encoding) for j in encoding.categorical)
        return [f"x{column.name}" for column in encoding.columns] if has_text else []
    names = [str(column.name) for column in encoding.columns]
    _require_distinct(names)
    return names


def _require_distinct(names: list[str]) -> None:
    clashes = [name for name, count in Counter(names).items() if count > 1 or not name]
    if clashes:
        raise ValueError(
            f"to_onnx cannot name an input {clashes[0]!r}: the columns' labels, as text, must "
            "differ and not be empty. Rename the column, and fit again."
        )


def _encoded_table(graph: Graph, encoding: Encoding, names: list[str]) -> tuple[str, list[str]]:
    """Declare the inputs, and turn them into the `X` and the `absorb` that `model_` takes."""
    blocks = _named_inputs(graph, encoding, names) if names else _array_input(graph, encoding)
    codes = [block for block, is_absorbed in blocks if is_absorbed]
    if not encoding.width:
        zeros = graph.apply("ConstantOfShape", graph.apply("Shape", codes[0]), value=np.zeros(1))
        return zeros, codes
    table = graph.side_by_side([block for block, is_absorbed in blocks if not is_absorbed])
    if encoding.fills is None:
        return table, codes
    is_missing = graph.apply("IsNaN", table)
    table = graph.apply("Where", is_missing, np.array(encoding.fills, np.float64), table)
    if encoding.flagged:
        indicators = graph.cast(graph.columns(is_missing, encoding.flagged), np.float64)
        table = graph.side_by_side([table, indicators])
    return table, codes


def _named_inputs(graph: Graph, encoding: Encoding, names: list[str]) -> list[tuple[str, bool]]:
    """Declare an input for each column. Return its encoded block, and whether it is absorbed."""
    blocks = []
    for name, column in zip(names, encoding.columns, strict=True):
        is_text = _is_text(column, encoding)
        description = _INPUT_DESCRIPTIONS["text" if is_text else column.kind]
        value = graph.input(name, [1], object if is_text else np.float64, description)
        block = _encoded_category(graph, value, column, is_text) if column.levels else value
        blocks.append((block, column.is_absorbed))
    return blocks


def _array_input(graph: Graph, encoding: Encoding) -> list[tuple[str, bool]]:
    """`_named_inputs` for the one input `X`. A block is a category, or a run of numbers."""
    n_columns = len(encoding.columns)
    X, blocks, first = graph.input("X", [n_columns]), [], 0
    for j in [*encoding.categorical, n_columns]:
        if first < j:
            blocks.append((graph.slice(X, first, j, axis=1), False))
        if j < n_columns:
            column = encoding.columns[j]
            block = _encoded_category(graph, graph.columns(X, [j]), column, is_text=False)
            blocks.append((block, column.is_absorbed))
        first = j + 1
    return blocks


def _is_text(column: Column, encoding: Encoding) -> bool:
    # The levels are all text or all numbers. A frame's category with no values counts as text.
    is_empty = encoding.is_named and column.levels == (None,)
    return is_empty or any(isinstance(level, str) for level in column.levels[:1])


def _encoded_category(graph: Graph, value: str, column: Column, is_text: bool) -> str:
    """A category as `(n, levels)` indicators, or as `(n, 1)` codes for a booster or to absorb."""
    keys = _level_keys(column, is_text)
    if column.n_dropped is None and not column.is_absorbed and column.levels[-1] is None:
        keys = keys[:-1]
    spelled = np.append(keys, np.array(column.spellings, keys.dtype))
    places = np.append(np.arange(len(keys), dtype=np.float64), column.find(column.spellings))
    codes = graph.look_up(value, spelled, places, default=np.nan)
    if column.n_dropped is None or column.is_absorbed:
        return codes
    kept = np.arange(column.n_dropped, len(keys))
    indicators = graph.cast(graph.apply("Equal", codes, kept.astype(np.float64)), np.float64)
    # An unseen level gets the average effect of the known ones.
    shares = np.array(column.shares, np.float32)[kept].astype(np.float64)
    return graph.apply("Where", graph.apply("IsNaN", codes), shares, indicators)


def _level_keys(column: Column, is_text: bool) -> np.ndarray:
    """Each level as the graph's input spells it: a string, or a double."""
    if is_text:
        if "" in column.levels and None in column.levels:
            raise ValueError(
                f"Column {column.name!r} was fitted with both gaps and blank text, but a graph "
                "takes '' for a gap. Replace the blanks, with None or a word, and fit again."
            )
        return np.array([level or "" for level in column.levels], object)
    inexact = [level for level in column.levels if level is not None and float(level) != level]
    if inexact:
        raise ValueError(
            f"Column {column.name!r} has the level {inexact[0]}, which a graph's doubles cannot "
            "hold. Convert the column to text, and fit again."
        )
    return np.array(column.levels, np.float64)


def _label_keys(effects: FixedEffects) -> tuple[str, np.ndarray]:
    """The kind of an absorbed column's input, and each label as that spells it."""
    labels = np.asarray(effects.labels)
    cells = Cells(name=effects.name, present=np.ones(len(labels), bool), values=labels)
    kind, numbers = cells.quantities()
    if numbers is None:
        return "text", labels.astype(object)
    if kind == "number" and numbers.tolist() != labels.tolist():
        raise ValueError(
            f"The absorbed column {effects.name!r} has labels such as {labels[-1]}, which a "
            "graph's doubles cannot hold. Convert them to text, and fit again."
        )
    return "category" if kind == "number" else kind, numbers.astype(np.float64)


# The models.


def _raw_predictions(graph: Graph, model: _Exportable, X: str, labels: list[str]) -> str:
    """The `(n, K)` predictions before the link. A model with offsets gets an input for them.

    `labels` are the `(n, 1)` labels of each absorbed column.
    """
    if isinstance(model, Line):
        return _line(model, graph, X)
    raw = _boosted(model, graph, X) if isinstance(model, Ensemble) else _linear(model, graph, X)
    for column, value in zip(_effects_of(model), labels, strict=True):
        raw = graph.apply("Add", raw, _effects(column, graph, value))
    return graph.apply("Add", raw, _offset_input(graph, model)) if model._has_offset else raw


def _doubles(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.float64)


def _line(model: Line, graph: Graph, X: str) -> str:
    height = model.intercept
    if model._x_centre is not None and model._y_at_centre is not None:
        X, height = graph.apply("Sub", X, _doubles(model._x_centre)), model._y_at_centre
    return graph.apply("Add", graph.apply("Mul", X, _doubles(model.slope)), _doubles(height))


def _linear(model: LinearFit, graph: Graph, X: str) -> str:
    centres = _doubles(model._x_centres).reshape(-1, 2, model._n_columns)
    coef = np.atleast_2d(_doubles(model.coef))
    # Each quantile has its own centres. Those of the first are near enough to keep the digits.
    shared = centres[0, 0]
    base = _doubles(model._base) + ((shared - centres[:, 0] - centres[:, 1]) * coef).sum(axis=1)
    terms = graph.apply("MatMul", graph.apply("Sub", X, shared), coef.T)
    return graph.apply("Add", graph.apply("Add", terms, base), _doubles(model._y_centre))


def _effects(column: FixedEffects, graph: Graph, labels: str) -> str:
    """The `(n, K)` effects of `(n, 1)` labels. One that was not fitted has the average, 0."""
    kind, keys = _label_keys(column)
    places = dict(zip(keys.tolist(), range(len(keys)), strict=True))
    if kind == "text":
        places = {spelling.tidied(key): place for key, place in places.items()} | places
    elif column.labels.dtype == np.float32:
        labels = graph.cast(graph.cast(labels, np.float32), np.float64)
    found = graph.look_up(
        labels,
        np.array(list(places), keys.dtype),
        _doubles(np.array(list(places.values()))),
        len(keys),
    )
    table = np.pad(np.atleast_2d(_doubles(column.values)).T, ((0, 1), (0, 0)))
    return graph.apply("Gather", table, graph.cast(graph.columns(found, 0), np.int64))


@at_own_precision
def _boosted(model: Ensemble, graph: Graph, X: str) -> str:
    n_outputs = model.loss.n_outputs
    _, y_centre = model._less_centre()
    # The constant is expanded to `n` rows, since a fit that stopped early may have kept no tree.
    shape = graph.apply("Concat", graph.apply("Shape", X, end=1), np.array([n_outputs]), axis=0)
    total = graph.apply("Expand", _doubles(model._base), shape)
    for binning, trees in model._stages_on_host():
        for part in tree_sums(graph, X, binning, one_axis(trees), n_outputs):
            total = graph.apply("Add", total, part)
    if model._linear is not None:
        total = graph.apply("Add", total, _linear_part(model._linear, graph, X))
    return graph.apply("Add", total, _doubles(y_centre))


def _linear_part(part: LinearPart, graph: Graph, X: str) -> str:
    """`LinearPart.values`, as `(n, K)`."""
    (centres, middles, units, means), slopes, intercepts, limits, _ = part.on_host()

    def clipped(values: str, lower: np.ndarray, upper: np.ndarray) -> str:
        return graph.apply("Min", graph.apply("Max", values, lower), upper)

    distances = clipped(graph.apply("Sub", X, centres + middles), -REACH * units, REACH * units)
    values = graph.apply("Sub", graph.apply("Div", distances, np.where(units > 0, units, 1)), means)
    values = graph.apply("Where", graph.apply("IsNaN", X), 0.0, values)
    sums = graph.apply("MatMul", values, slopes.T)
    return graph.apply("Add", clipped(sums, *limits), intercepts)


def _offset_input(graph: Graph, model: Ensemble | LinearFit) -> str:
    """Declare the `(n, 1)` offsets. For a loss of `K` outputs they may be `(n, K)`."""
    name, description = graph.unreserved("offset"), "Added to the raw prediction."
    if _n_quantile_fits(model) or not _output_shape(model):
        return graph.input(name, [1], description=description)
    description += " One column, or one for each output."
    offsets = graph.input(name, ["offsets"], description=description)
    has_one_each = graph.apply("Greater", graph.apply("Shape", offsets, start=1), np.int64(1))
    # A single column moves only some outputs, such as a mean but not its spread.
    is_moved = graph.apply("Or", has_one_each, model.loss._offsets_by_output(np.ones(1)) == 1)
    return graph.apply("Where", is_moved, offsets, 0.0)


# The outputs.


def _predictions(graph: Graph, model: _Exportable, raw: str) -> str:
    """The `(n, K)` values of the model's `predict`, from the raw ones."""
    if isinstance(model, Line):
        return raw
    if _n_quantile_fits(model):
        return _sorted(graph, raw, _n_quantile_fits(model))
    loss = model.loss.column_loss
    # A graph cannot run Python, so it serves the methods that are written out here, whichever
    # class has inherited them.
    match type(loss).inverse_link:
        case Loss.inverse_link:
            return graph.apply(_INVERSE_LINKS[loss.link], raw)
        case Quantile.inverse_link:
            return _sorted(graph, raw, loss.n_outputs) if loss.output_shape else raw
        case Normal.inverse_link:
            scale = graph.apply("Exp", graph.columns(raw, [1]))
            return graph.side_by_side([graph.columns(raw, [0]), scale])
        case Distribution.inverse_link if isinstance(loss, Distribution):
            operators = enumerate(_INVERSE_LINKS[link] for _, link in loss._family.links)
            return graph.side_by_side(
                [graph.apply(operator, graph.columns(raw, [k])) for k, operator in operators]
            )
    raise TypeError(
        f"to_onnx cannot export {loss!r}, which predicts through its own inverse_link. Declare a "
        f"link in its place, one of {list(_INVERSE_LINKS)}."
    )


def _sorted(graph: Graph, raw: str, n_outputs: int) -> str:
    """Each row in increasing order, so that quantiles do not cross."""
    # A spare row is added, because TopK of no rows crashes ONNX Runtime 1.23. 1.32 does not.
    padded = graph.apply("Pad", raw, np.array([0, 0, 1, 0], np.int64))
    rows = graph.apply("TopK", padded, np.array([n_outputs], np.int64), largest=0, n_results=2)
    return graph.slice(rows, 0, -1, axis=0)


def _point_columns(loss: Loss) -> list[int]:
    """The outputs that a regressor's `predict` keeps, such as the mean of a mean and a spread."""
    # No sum, product or power of some of these numbers is another of them.
    outputs = np.random.default_rng(0).normal(size=(2, loss.n_outputs)).astype(np.float32)
    points = np.reshape(loss.point_prediction(outputs), (2, -1))
    matches = (points[:, :, None] == outputs[:, None, :]).all(axis=0)
    if not matches.any(axis=1).all():
        raise TypeError(
            f"to_onnx cannot export {loss!r}, whose point_prediction is more than a choice among "
            "its outputs. Export the estimator's model_, which gives them all."
        )
    return matches.argmax(axis=1).tolist()


def _output_predictions(graph: Graph, values: str, shape: tuple[int, ...]) -> None:
    graph.output("predictions", values if shape else graph.columns(values, 0), shape)


def _output_classes(
    graph: Graph, logits: str, n_logits: int, classes: np.ndarray, is_multilabel: bool
) -> None:
    if is_multilabel:
        flags = graph.cast(graph.apply("Greater", logits, 0.0), np.int64)
        graph.output("labels", flags, classes.shape, np.int64)
        graph.output("probabilities", graph.apply("Sigmoid", logits), classes.shape)
        return
    if n_logits == 1:
        # Log-odds are the second class's logit, when the first's is 0.
        logits = graph.apply("Pad", logits, np.array([0, 1, 0, 0], np.int64))
    if classes.dtype.kind not in "biuf":
        if not all(isinstance(label, str) for label in classes):
            raise TypeError(
                f"to_onnx cannot export the class {classes[0]!r}. Fit on labels that are numbers, "
                "booleans or text."
            )
        classes = np.array(classes.tolist(), object)
    labels = graph.apply("Gather", classes, graph.apply("ArgMax", logits, axis=1, keepdims=0))
    graph.output("labels", labels, (), classes.dtype)
    graph.output("probabilities", graph.apply("Softmax", logits), classes.shape)
