"""A fitted estimator in a file: its parameters, its encoding of the columns, and its models.

This module needs scikit-learn, so it is imported only when an estimator is saved or loaded.
"""

from typing import TypeVar

import numpy as np

from jaxfit import sklearn
from jaxfit._auto.intervals import Calibration
from jaxfit._boosting.model import Ensemble
from jaxfit._data.frames import KINDS as COLUMN_KINDS
from jaxfit._io import models, values
from jaxfit._io.values import Arrays, Metadata, require
from jaxfit._linear.effects import FixedEffects
from jaxfit._linear.model import LinearFit
from jaxfit.losses import Distribution
from jaxfit.sklearn._base import Estimator
from jaxfit.sklearn._classes import Classifier
from jaxfit.sklearn._encoding import Column, Encoding
from jaxfit.sklearn._linear_base import LinearEstimator

_Model = TypeVar("_Model", LinearFit, Ensemble)

KINDS: dict[str, type[Estimator]] = {name: getattr(sklearn, name) for name in sklearn.__all__}
"""The class of each `kind` in the metadata."""
_ENCODING_FACTS = ("is_named", "fills", "flagged")


def encode(estimator: Estimator, arrays: Arrays) -> Metadata:
    """An estimator's metadata. Its arrays are added to `arrays`."""
    if type(estimator) not in KINDS.values():
        raise TypeError(
            f"A model file holds no code, so load could not rebuild {type(estimator).__name__}, a "
            "subclass. Save its model_, or use pickle."
        )
    model, encoding = estimator._fitted_model(), estimator._encoding
    is_users_family = isinstance(model.loss, Distribution) and callable(model.loss.family)
    if is_users_family and not isinstance(arrays, values.ArraysAndObjects):
        raise TypeError(
            f"A model file holds no code, and this estimator predicts the mean of {model.loss!r}. "
            "Save its model_, which predicts the parameters, or use pickle."
        )
    calibration = _encode_calibration(getattr(estimator, "_calibration", None), arrays)
    if hasattr(estimator, "outliers_"):
        arrays["outliers"] = estimator.outliers_
    return {
        "kind": type(estimator).__name__,
        "params": values.encode_each(estimator.get_params(deep=False), arrays),
        "model": models.encode(model, arrays),
        "columns": [_encode_column(column, arrays) for column in encoding.columns],
        **values.encode_each({name: getattr(encoding, name) for name in _ENCODING_FACTS}, arrays),
        "classes": values.encode(getattr(estimator, "classes_", None), arrays),
        "calibration": calibration,
        "learning_rate": getattr(estimator, "learning_rate_", None),
    }


def _encode_column(column: Column, arrays: Arrays) -> Metadata:
    optional = "spellings", "is_absorbed"
    fields = {name: v for name, v in column._asdict().items() if v or name not in optional}
    return values.encode_each(fields, arrays)


def _encode_calibration(calibration: Calibration | None, arrays: Arrays) -> Metadata | None:
    """What `predict_interval` needs, if the estimator held out rows for it."""
    if calibration is None:
        return None
    arrays |= {"calibration.scores": calibration.scores, "calibration.ranks": calibration.ranks}
    spread = calibration.spread
    return {
        "spread": None if spread is None else models.encode(spread, arrays, "spread."),
        "support": values.encode([float(end) for end in calibration.support], arrays),
    }


def decode(metadata: Metadata, arrays: Arrays) -> Estimator:
    """The inverse of `encode`, with the checks that the parts belong together."""
    estimator = KINDS[metadata["kind"]](**values.decode_each(metadata["params"], arrays))
    encoding = estimator._encoding = _decode_encoding(metadata, arrays)
    model: LinearFit | Ensemble
    if isinstance(estimator, LinearEstimator):
        model = _decode_model(metadata["model"], arrays, LinearFit, encoding)
    else:
        model = _decode_model(metadata["model"], arrays, Ensemble, encoding)
        estimator.learning_rate_ = float(metadata["learning_rate"])
    require(model.column_names == encoding.labels, "the model does not match the columns")
    estimator.model_ = model
    if "outliers" in arrays:
        estimator.outliers_ = arrays["outliers"]
    if isinstance(estimator, Classifier):
        estimator.classes_ = values.decode(metadata["classes"], arrays)
        n_classes = max(2, model.loss.n_outputs)
        require(estimator.classes_.shape == (n_classes,), "classes does not match the model")
    else:
        estimator._calibration = _decode_calibration(metadata["calibration"], arrays, encoding)
    return estimator


def _decode_encoding(metadata: Metadata, arrays: Arrays) -> Encoding:
    encoding = Encoding(
        columns=tuple(Column(**values.decode_each(c, arrays)) for c in metadata["columns"]),
        **values.decode_each({name: metadata[name] for name in _ENCODING_FACTS}, arrays),
    )
    if encoding.fills is not None:
        is_complete = len(encoding.fills) + len(encoding.flagged) == len(encoding.labels)
        is_finite = np.isfinite(encoding.fills).all()
        require(is_complete and is_finite, "fills does not match the columns")
    for column in encoding.columns:
        require(
            column.kind in COLUMN_KINDS
            and len(set(column.levels)) == len(column.levels) == len(column.shares)
            and len({isinstance(level, str) for level in column.levels if level is not None}) < 2
            and all(isinstance(share, float) and 0 <= share <= 1 for share in column.shares)
            and column.n_dropped in (None, 0, 1)
            and column.is_absorbed in (False, column.kind == "category")
            and column.with_spellings(()) == column,
            f"the column {column.name!r} is malformed",
        )
    return encoding


def _decode_model(
    metadata: Metadata, arrays: Arrays, kind: type[_Model], encoding: Encoding, prefix: str = ""
) -> _Model:
    """One of the estimator's models, which must be a single fit of the class `kind`."""
    model = models.decode(metadata, arrays, prefix)
    # The quantiles of a linear model are a batch that predicts as one model.
    is_one_model = not model.status.ndim or (isinstance(model, LinearFit) and model._n_outputs)
    if not (isinstance(model, kind) and is_one_model):
        raise ValueError("it holds the wrong kind of model")
    if isinstance(model, Ensemble):
        require(
            model._n_columns == len(encoding.columns)
            and list(model._columns.categorical) == encoding.categorical,
            "the model does not match the columns",
        )
    effects: tuple[FixedEffects, ...] = ()
    if isinstance(model, LinearFit) and model._absorbed:
        effects = model._absorbed.effects
    is_matched = len(effects) == len(encoding.absorbed) and all(
        np.isin(of_column.labels, np.arange(len(column.levels))).all()
        for of_column, column in zip(effects, encoding.absorbed, strict=True)
    )
    require(is_matched, "the absorbed effects do not match the columns")
    return model


def _decode_calibration(
    metadata: Metadata | None, arrays: Arrays, encoding: Encoding
) -> Calibration | None:
    if metadata is None:
        return None
    scores, ranks = arrays["calibration.scores"], arrays["calibration.ranks"]
    is_paired = scores.ndim == 1 and scores.shape == ranks.shape and scores.size
    require(is_paired and (np.diff([scores, ranks]) >= 0).all(), "calibration is not in order")
    spread = None
    if metadata["spread"] is not None:
        spread = _decode_model(metadata["spread"], arrays, Ensemble, encoding, "spread.")
    low, high = map(float, values.decode(metadata["support"], arrays))
    require(
        low <= high and np.isfinite(np.append(scores, ranks)).all(), "calibration is out of range"
    )
    return Calibration(scores=scores, ranks=ranks, spread=spread, support=(low, high))
