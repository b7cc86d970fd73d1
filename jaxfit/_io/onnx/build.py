"""A whole graph: the inputs, the model and the outputs."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit._io.onnx import models
from jaxfit._io.onnx.graph import Graph
from jaxfit.losses._likelihoods import LocationScale

if TYPE_CHECKING:
    import onnx


def of_model(model: Any) -> "onnx.ModelProto":
    """The graph of a model's `predict`."""
    graph = Graph(["X"])
    X = graph.input("X", [getattr(model, "_n_columns", 1)])
    raw = models.raw_predictions(graph, model, X)
    _give_predictions(graph, models.predictions(graph, model, raw), models.output_shape(model))
    return graph.model


def of_estimator(estimator: Any) -> "onnx.ModelProto":
    """The graph of an estimator's `predict`, and of a classifier's `predict_proba`."""
    from jaxfit._io.onnx import encoding

    model, names = estimator.model_, encoding.input_names(estimator._encoding)
    graph = Graph(names or ["X"])
    raw = models.raw_predictions(graph, model, encoding.encoded(graph, estimator._encoding, names))
    if hasattr(estimator, "classes_"):
        _give_classes(graph, raw, estimator)
    else:
        shape = () if isinstance(model.loss, LocationScale) else models.output_shape(model)
        _give_predictions(graph, models.predictions(graph, model, raw), shape)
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
