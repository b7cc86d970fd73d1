"""A fitted estimator in a file: its options, its encoding of the columns, and its models."""

from typing import Any

import numpy as np

from jaxfit import sklearn
from jaxfit._auto.intervals import Calibration
from jaxfit._boosting.model import Ensemble
from jaxfit._data.frames import KINDS
from jaxfit._io import models, values
from jaxfit._io.models import require
from jaxfit._io.values import Arrays
from jaxfit._linear.model import LinearFit
from jaxfit.sklearn._encoding import Column, Encoding

_KINDS = {name: getattr(sklearn, name) for name in sklearn.__all__}


def encode(estimator: Any, arrays: Arrays) -> dict[str, Any]:
    """An estimator's metadata. Its arrays are added to `arrays`."""
    if type(estimator) not in _KINDS.values():
        raise TypeError(f"load could not rebuild {type(estimator).__name__}, a subclass.")
    model, encoding = estimator._fitted_model(), estimator._encoding

    def each(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: values.encode(value, arrays) for name, value in fields.items()}

    calibration = None
    if (held := getattr(estimator, "_calibration", None)) is not None:
        arrays |= {"calibration.scores": held.scores, "calibration.ranks": held.ranks}
        calibration = {"spread": held.spread and models.encode(held.spread, arrays, "spread.")}
        calibration["support"] = values.encode(list(held.support), arrays)
    if hasattr(estimator, "outliers_"):
        arrays["outliers"] = estimator.outliers_
    return {
        "kind": type(estimator).__name__,
        "params": each(estimator.get_params(deep=False)),
        "model": models.encode(model, arrays),
        "columns": [each(column._asdict()) for column in encoding.columns],
        **each(
            {"is_named": encoding.is_named, "fills": encoding.fills, "flagged": encoding.flagged}
        ),
        "classes": values.encode(getattr(estimator, "classes_", None), arrays),
        "calibration": calibration,
        "learning_rate": getattr(estimator, "learning_rate_", None),
    }


def decode(metadata: dict[str, Any], arrays: Arrays) -> Any:
    """The inverse of `encode`."""

    def each(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: values.decode(value, arrays) for name, value in fields.items()}

    estimator = _KINDS[metadata["kind"]](**each(metadata["params"]))
    columns = tuple(Column(**each(column)) for column in metadata["columns"])
    encoding = Encoding(columns, **each({name: metadata[name] for name in Encoding._fields[1:]}))
    if encoding.fills is not None:
        is_complete = len(encoding.fills) + len(encoding.flagged) == len(encoding.labels)
        require(
            is_complete and np.isfinite(encoding.fills).all(), "fills does not match the columns"
        )
    if "outliers" in arrays:
        estimator.outliers_ = arrays["outliers"]
    for name, kind, levels, shares, n_dropped in columns:
        is_whole = len(set(levels)) == len(shares) and n_dropped in (None, 0, 1)
        require(kind in KINDS and is_whole, f"the column {name!r} is malformed")

    def model_of(contents: dict[str, Any], prefix: str, kind: Any) -> Any:
        model: Any = models.decode(contents, arrays, prefix)
        is_one = not model.status.ndim or getattr(model, "_n_outputs", False)
        require(type(model) is kind and is_one, "it holds the wrong kind of model")
        matches = bool(prefix) or model.column_names == encoding.labels
        if kind is Ensemble:
            matches &= model._n_columns == len(columns)
            matches &= list(model._columns.categorical) == encoding.categorical
        require(matches, "the model does not match the columns")
        return model

    is_linear = isinstance(estimator, sklearn.RobustRegressor)
    model = model_of(metadata["model"], "", LinearFit if is_linear else Ensemble)
    estimator.model_, estimator._encoding = model, encoding
    if not is_linear:
        estimator.learning_rate_ = float(metadata["learning_rate"])
    if isinstance(estimator, sklearn.BoostingClassifier):
        estimator.classes_ = values.decode(metadata["classes"], arrays)
        n_classes = max(2, model.loss.n_outputs)
        require(estimator.classes_.shape == (n_classes,), "classes does not match the model")
    elif (calibration := metadata["calibration"]) is None:
        estimator._calibration = None
    else:
        scores, ranks = arrays["calibration.scores"], arrays["calibration.ranks"]
        is_paired = scores.ndim == 1 and scores.shape == ranks.shape and scores.size
        require(is_paired and (np.diff([scores, ranks]) >= 0).all(), "calibration is not in order")
        spread = calibration["spread"] and model_of(calibration["spread"], "spread.", Ensemble)
        low, high = map(float, values.decode(calibration["support"], arrays))
        estimator._calibration = Calibration(scores, ranks, spread, (low, high))
    return estimator
