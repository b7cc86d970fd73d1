"""`to_onnx`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxfit._boosting.model import Ensemble
from jaxfit._descent.line import Line
from jaxfit._io.onnx_trees import tree_sums
from jaxfit._linear.curve_model import CurveFit
from jaxfit._linear.model import LinearFit
from jaxfit._model import at_own_precision, is_estimator
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.shapley import kept_trees
from jaxfit.losses import Loss, Quantile
from jaxfit.losses._likelihoods import LocationScale

if TYPE_CHECKING:
    import onnx

    from jaxfit._io.onnx_graph import Graph
    from jaxfit.sklearn._encoding import Column, Encoding


def to_onnx(model: Any) -> onnx.ModelProto:
    """A model's `predict` as an ONNX graph, which runs without JAX. Needs the `onnx` extra.

    The input is `X`, of `(n, p)` doubles. An estimator that was fitted on a dataframe has instead
    one `(n, 1)` input for each column, by name: strings with `''` for a gap, or doubles with NaN.
    Booleans are 0 and 1, and times are seconds, since 1970 in UTC. A model that was fitted with
    offsets has a last input, `offset`, of `(n, 1)` doubles, or `(n, K)` for a booster's `K`
    outputs.

    Unlike `predict`, the graph matches levels exactly, as the fit stored them: without stray
    spaces, and in Unicode's composed form. Any other spelling is an unseen level.

    The output is `predictions`: doubles in the shape that `predict` gives. A classifier's outputs
    are `labels` and then `probabilities`. Any of these names that a column has gets an underscore
    after it. ONNX Runtime must be 1.23 or later: earlier ones run out of memory on categories.

    Args:
        model: an `Ensemble`, a `LinearFit`, a `Line`, or a fitted estimator from `jaxfit.sklearn`.

    Raises:
        TypeError, ValueError: for a curve, a batch of fits, a failed fit, a loss with its own
            `inverse_link`, or a column or class that a graph cannot hold. The message names it.
    """

    if not is_estimator(model):
        _require_exportable(model)
        return of_model(model)
    if not type(model).__module__.startswith("jaxfit."):
        raise TypeError(
            f"to_onnx cannot tell how {type(model).__name__}, a subclass, predicts. Export its "
            "model_, or fit the estimator that it derives from."
        )
    _require_exportable(model._fitted_model())
    return of_estimator(model)


def _require_exportable(model: Any) -> None:
    if isinstance(model, CurveFit):
        raise TypeError(
            "to_onnx cannot export a CurveFit, whose function is your own code. Use jax.export."
        )
    if not isinstance(model, Ensemble | LinearFit | Line):
        raise TypeError(
            "to_onnx takes an Ensemble, a LinearFit, a Line or an estimator from jaxfit.sklearn, "
            f"not {type(model).__name__}. Of a search, pass its best_estimator_."
        )
    if is_traced(model):
        raise TypeError("to_onnx cannot run under jit, vmap or grad. Return the model first.")
    if model.status.ndim and not getattr(model, "_n_outputs", 0):
        raise ValueError(
            f"to_onnx takes one fit, and this {type(model).__name__} is a batch, as from "
            "fit_groups, fit_path or vmap. Take fit i with jax.tree.map(lambda a: a[i], fits)."
        )
    model._require_all_digits()
    numbers = model._base if isinstance(model, Ensemble) else model.params
    if not all(np.isfinite(np.asarray(own)).all() for own in jax.tree.leaves(numbers)):
        raise ValueError(f"This model predicts NaN, which leaves nothing to export: {model!r}.")


def of_model(model: Any) -> onnx.ModelProto:
    """The graph of a model's `predict`."""
    from jaxfit._io.onnx_graph import Graph

    graph = Graph(["X"])
    X = graph.input("X", [getattr(model, "_n_columns", 1)])
    raw = raw_predictions(graph, model, X)
    _give_predictions(graph, predictions(graph, model, raw), output_shape(model))
    return graph.model


def of_estimator(estimator: Any) -> onnx.ModelProto:
    """The graph of an estimator's `predict`, and of a classifier's `predict_proba`."""

    model, names = estimator.model_, input_names(estimator._encoding)
    from jaxfit._io.onnx_graph import Graph

    graph = Graph(names or ["X"])
    raw = raw_predictions(graph, model, encoded(graph, estimator._encoding, names))
    if hasattr(estimator, "classes_"):
        _give_classes(graph, raw, estimator)
    else:
        shape = () if isinstance(model.loss, LocationScale) else output_shape(model)
        _give_predictions(graph, predictions(graph, model, raw), shape)
    return graph.model


def _give_predictions(graph: Graph, values: str, shape: tuple[int, ...]) -> None:
    graph.output("predictions", values if shape else graph.columns(values, 0), shape)


def _give_classes(graph: Graph, logits: str, estimator: Any) -> None:
    shape = estimator.classes_.shape
    if estimator._is_multilabel:
        flags = graph.cast(graph.apply("Greater", logits, 0.0), np.int64)
        graph.output("labels", flags, shape, np.int64)
        graph.output("probabilities", graph.apply("Sigmoid", logits), shape)
        return
    if estimator.model_.loss.n_outputs == 1:
        logits = graph.apply("Pad", logits, np.array([0, 1, 0, 0], np.int64))
    classes = _as_labels(estimator.classes_)
    labels = graph.apply("Gather", classes, graph.apply("ArgMax", logits, axis=1, keepdims=0))
    graph.output("labels", labels, (), classes.dtype)
    graph.output("probabilities", graph.apply("Softmax", logits), shape)


def _as_labels(classes: np.ndarray) -> np.ndarray:
    if classes.dtype.kind in "biuf":
        return classes
    if not all(isinstance(label, str) for label in classes):
        raise TypeError(
            f"to_onnx cannot export the class {classes[0]!r}. Fit on labels that are numbers, "
            "booleans or text."
        )
    return np.array(classes.tolist(), object)


_INVERSE_LINKS = {"identity": "Identity", "log": "Exp", "logit": "Sigmoid", "softmax": "Softmax"}


def output_shape(model: Any) -> tuple[int, ...]:
    """Of one row of `predict`."""
    return model.loss.output_shape if isinstance(model, Ensemble) else model.status.shape


def raw_predictions(graph: Graph, model: Any, X: str) -> str:
    """`(n, K)`, even for one output. A model that has offsets gets an input for them."""
    if isinstance(model, Line):
        slope, intercept = _doubles(model.slope, model.intercept)
        return graph.apply("Add", graph.apply("Mul", X, slope), intercept)
    raw = (_boosted if isinstance(model, Ensemble) else _linear)(model, graph, X)
    return graph.apply("Add", raw, _offsets(graph, model)) if model._has_offset else raw


def predictions(graph: Graph, model: Any, raw: str) -> str:
    """The `(n, K)` values of `predict`."""
    if isinstance(model, Line):
        return raw
    if isinstance(model, LinearFit) and model._n_outputs:
        return _sorted(graph, raw, model._n_outputs)
    loss = model.loss.column_loss
    match type(loss).inverse_link:
        case Loss.inverse_link:
            return graph.apply(_INVERSE_LINKS[loss.link], raw)
        case Quantile.inverse_link:
            return _sorted(graph, raw, loss.n_outputs) if loss.output_shape else raw
        case LocationScale.inverse_link:
            scale = graph.apply("Exp", graph.columns(raw, [1]))
            return graph.side_by_side([graph.columns(raw, [0]), scale])
    raise TypeError(
        f"to_onnx cannot export {loss!r}, which predicts through its own inverse_link. Declare a "
        f"link in its place, one of {list(_INVERSE_LINKS)}."
    )


def _sorted(graph: Graph, raw: str, n_outputs: int) -> str:
    # A spare row, because TopK of none ends the process in ONNX Runtime 1.23. In 1.32 it does not.
    padded = graph.apply("Pad", raw, np.array([0, 0, 1, 0], np.int64))
    rows = graph.apply("TopK", padded, np.array([n_outputs], np.int64), largest=0, n_results=2)
    return graph.apply("Slice", rows, *np.array([[0], [-1]], np.int64))


def _doubles(*arrays: Any) -> list[np.ndarray]:
    return [np.asarray(array, np.float64) for array in arrays]


@at_own_precision
def _boosted(model: Ensemble, graph: Graph, X: str) -> str:
    n_outputs = model.loss.n_outputs
    base, centre = _doubles(model._base, model._less_centre()[1])
    # A fit that stopped early may have kept no tree to give the result its rows.
    n_rows = graph.apply("Shape", X, end=1)
    total = graph.apply("Expand", base, graph.apply("Concat", n_rows, np.r_[n_outputs], axis=0))
    for columns, trees, n_kept in model._by_stage():
        for part in tree_sums(graph, X, columns, kept_trees(trees, int(n_kept)), n_outputs):
            total = graph.apply("Add", total, part)
    return graph.apply("Add", total, centre)


def _linear(model: LinearFit, graph: Graph, X: str) -> str:
    centres, coef, base, y_centre = _doubles(
        model._x_centres, model.coef, model._base, model._y_centre
    )
    centres, coef = centres.reshape(-1, 2, model._n_columns), np.atleast_2d(coef)
    # Each quantile has its own centres. Those of the first are near enough to keep the digits.
    shared = centres[0, 0]
    base = base + ((shared - centres[:, 0] - centres[:, 1]) * coef).sum(axis=1)
    terms = graph.apply("MatMul", graph.apply("Sub", X, shared), coef.T)
    return graph.apply("Add", graph.apply("Add", terms, base), y_centre)


def _offsets(graph: Graph, model: Ensemble | LinearFit) -> str:
    """An `(n, 1)` input. For a booster with `K` outputs it may be `(n, K)`, as in `predict`."""
    name, about = graph.unreserved("offset"), "Added to the raw prediction."
    if isinstance(model, LinearFit) or model.loss.n_outputs == 1:
        return graph.input(name, [1], about=about)
    given = graph.input(name, ["offsets"], about=f"{about} One column, or one for each output.")
    has_each = graph.apply("Greater", graph.apply("Shape", given, start=1), np.int64(1))
    is_moved = graph.apply("Or", has_each, model.loss._offsets_by_output(np.ones(1)) == 1)
    return graph.apply("Where", is_moved, given, 0.0)


_ABOUT = {
    "number": "A number, or NaN for a gap. A boolean is 0 or 1.",
    "date": "Seconds since 1970, as if the date were in UTC, or NaN for a gap.",
    "instant": "Seconds since 1970 in UTC, or NaN for a gap.",
    "duration": "Seconds, or NaN for a gap.",
    "category": "A level as a number, or NaN for a gap.",
    "text": "A level in the case that was fitted, with no stray spaces, or '' for a gap.",
}


def input_names(encoding: Encoding) -> list[str]:
    """A name for each column, or none if the table is one array of numbers."""
    if not encoding.is_named:
        has_text = any(_is_text(encoding.columns[j], encoding) for j in encoding.categorical)
        return [f"x{column.name}" for column in encoding.columns] if has_text else []
    names = [str(column.name) for column in encoding.columns]
    if clashes := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise ValueError(
            f"to_onnx cannot name an input {clashes[0]!r}: the columns' labels, as text, must "
            "differ and not be empty. Rename the column, and fit again."
        )
    return names


def encoded(graph: Graph, encoding: Encoding, names: list[str]) -> str:
    """Declare the inputs that have these `input_names`, and give the table that `model_` takes."""
    blocks = _of_inputs(graph, encoding, names) if names else _of_array(graph, encoding)
    table = graph.side_by_side(blocks)
    if encoding.fills is None:
        return table
    gaps = graph.apply("IsNaN", table)
    table = graph.apply("Where", gaps, np.array(encoding.fills, np.float64), table)
    if not encoding.flagged:
        return table
    return graph.side_by_side([table, graph.cast(graph.columns(gaps, encoding.flagged), "f8")])


def _of_inputs(graph: Graph, encoding: Encoding, names: list[str]) -> list[str]:
    blocks = []
    for name, column in zip(names, encoding.columns, strict=True):
        is_text = _is_text(column, encoding)
        about = _ABOUT["text" if is_text else column.kind]
        value = graph.input(name, [1], object if is_text else np.float64, about)
        blocks.append(_levels(graph, value, column, is_text) if column.levels else value)
    return blocks


def _of_array(graph: Graph, encoding: Encoding) -> list[str]:
    """The numbers between two categories pass as one block, however many they are."""
    X, blocks, first = graph.input("X", [p := len(encoding.columns)]), [], 0
    for place in [*encoding.categorical, p]:
        if first < place:
            blocks.append(graph.apply("Slice", X, *np.array([[first], [place], [1]], np.int64)))
        if place < p:
            blocks.append(_levels(graph, graph.columns(X, [place]), encoding.columns[place], False))
        first = place + 1
    return blocks


def _is_text(column: Column, encoding: Encoding) -> bool:
    # The levels are all text or all numbers. A frame's category that held only gaps counts as text.
    is_blank = encoding.is_named and column.levels == (None,)
    return is_blank or any(isinstance(level, str) for level in column.levels[:1])


def _levels(graph: Graph, value: str, column: Column, is_text: bool) -> str:
    """The `(n, 1)` codes of a category, or its `(n, levels)` indicators."""
    keys = _keys(column, is_text)
    if column.n_dropped is None:
        keys = keys[: len(keys) - (column.levels[-1] is None)]
    codes = graph.look_up(value, keys, np.arange(len(keys), dtype=np.float64), np.nan)
    if column.n_dropped is None:
        return codes
    kept = np.arange(column.n_dropped, len(keys))
    indicators = graph.cast(graph.apply("Equal", codes, kept.astype(np.float64)), np.float64)
    shares = np.array(column.shares, np.float32)[kept].astype(np.float64)
    return graph.apply("Where", graph.apply("IsNaN", codes), shares, indicators)


def _keys(column: Column, is_text: bool) -> np.ndarray:
    """Each level as the graph is given it."""
    if is_text:
        if "" in column.levels and None in column.levels:
            raise ValueError(
                f"Column {column.name!r} was fitted with both gaps and blank text, but a graph "
                "takes '' for a gap. Replace the blanks, with None or a word, and fit again."
            )
        return np.array([level or "" for level in column.levels], object)
    if rounded := [level for level in column.levels if level is not None and float(level) != level]:
        raise ValueError(
            f"Column {column.name!r} has the level {rounded[0]}, which a graph's doubles cannot "
            "hold. Convert the column to text, and fit again."
        )
    return np.array(column.levels, np.float64)
