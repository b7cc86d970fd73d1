"""What each kind of model makes of a table of doubles."""

from typing import Any

import numpy as np

from jaxfit._boosting import offsets
from jaxfit._boosting.model import Ensemble
from jaxfit._descent.line import Line
from jaxfit._io.onnx.graph import Graph
from jaxfit._io.onnx.trees import tree_sums
from jaxfit._linear.model import LinearFit
from jaxfit._model import at_own_precision
from jaxfit._trees.shapley import kept_trees
from jaxfit.losses import Loss, Quantile
from jaxfit.losses._likelihoods import LocationScale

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
    is_moved = graph.apply("Or", has_each, offsets.by_output(np.ones(1), model.loss) == 1)
    return graph.apply("Where", is_moved, given, 0.0)
