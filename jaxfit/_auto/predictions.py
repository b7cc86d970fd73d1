"""A regression model's predictions in float64, from which this package takes residuals."""

from typing import Any

import numpy as np
from jax import Array

from jaxfit._boosting.model import Ensemble, predict_binned
from jaxfit._data.binned_table import AnyTable, BinnedTable
from jaxfit._data.dataset import Dataset, as_offset
from jaxfit._data.sparse import Matrix
from jaxfit._linear.effects import FixedEffects
from jaxfit._linear.labels import Labels
from jaxfit._linear.model import LinearFit
from jaxfit._model import at_own_precision
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss

RegressionModel = Ensemble | LinearFit


def knowing_codes(model: LinearFit, codes: np.ndarray | None) -> LinearFit:
    """`model` with an effect for each of the `(n, m)` codes, which are an estimator's `absorb`.

    A code that was not fitted gets the average effect, which is 0. The model would do so itself,
    but with a warning, which is out of place for a held-out row and could only show the code.
    """
    if codes is None or model._absorbed is None:
        return model

    def completed(effects: FixedEffects, wanted: np.ndarray) -> FixedEffects:
        fitted, known = np.asarray(effects.values), np.asarray(effects.labels)
        labels = np.arange(max(known.max(), wanted.max(initial=0)) + 1)
        values = np.zeros((*fitted.shape[:-1], len(labels)), fitted.dtype)
        values[..., known] = fitted
        return effects._replace(values=values, counts=np.ones(len(labels)), _labels=Labels(labels))

    effects = tuple(map(completed, model._absorbed.effects, codes.T))
    return model._replace(_absorbed=model._absorbed._replace(effects=effects))


def point_predictions(
    model: RegressionModel, X: AnyTable, offset: Any = None, absorb: np.ndarray | None = None
) -> np.ndarray:
    """The loss's `point_prediction` for each row of `X`, as `(n, *point_shape)` float64 values.

    The model predicts relative to the centre of its targets, and the centre is added here in
    float64. So targets far from zero keep their digits when the model works in float32.

    A `BinnedTable` must be the one that the model was fitted on, and takes no offset.
    `absorb` is as in `knowing_codes`.
    """
    centred_model, centre = model._less_centre()
    if isinstance(X, BinnedTable):
        assert isinstance(centred_model, Ensemble)
        centred = np.asarray(predict_binned(centred_model, X._by_row, X._places))[: len(X)]
    elif isinstance(model, LinearFit) and offset is not None and model.loss.has_identity_link:
        # The offset may be far from zero too, so it is also added in float64.
        shift = np.asarray(as_offset(offset, ("X", X)))
        return (point_predictions(model._replace(_has_offset=False), X, None, absorb).T + shift).T
    elif isinstance(centred_model, Ensemble):
        centred = centred_model._predict_encoded(X, offset, is_raw=False)
    else:
        knowing = knowing_codes(centred_model, absorb)
        centred = np.asarray(knowing.predict(X, offset=offset, absorb=absorb))
    return np.asarray(model.loss.point_prediction(np.add(centred, centre, dtype=float)))


def raw_predictions(model: LinearFit, rows: Dataset) -> np.ndarray:
    """The `(n,)` predictions before the inverse link, in float64."""
    if model.loss.has_identity_link:
        return point_predictions(model, rows.X, rows.offset, rows.absorb)
    raw = knowing_codes(model, rows.absorb).predict_raw(
        rows.X, offset=rows.offset, absorb=rows.absorb
    )
    return np.asarray(raw, np.float64)


def staged_point_predictions(model: Ensemble, X: Matrix, offset: Any = None) -> np.ndarray:
    """`point_predictions` after each round, with shape `(rounds, n, *point_shape)`."""
    centred_model, centre = model._less_centre()
    centred = np.asarray(centred_model.staged_predict(X, offset=offset))
    return np.asarray(model.loss.point_prediction(np.add(centred, centre, dtype=float)))


@at_own_precision
def mean_log_likelihood(model: Ensemble, rows: Dataset, offset: Any = None) -> float:
    """Minus the weighted mean loss of `rows`, whose targets are the limits `(lower, upper)`."""
    (centred_model, centre), weights = model._less_centre(), rows.total_weights
    model.loss._require_form(rows.y)
    limits = model.loss._read_targets(rows.y, weights) - np.float64(np.ravel(centre)[0])
    raw = centred_model.predict_raw(rows.X, offset=offset)
    values = np.asarray(_row_losses(model.loss, raw, limits), np.float64)
    return -float(np.average(values[weights > 0], weights=weights[weights > 0]))


@program()
def _row_losses(loss: Loss, raw: Array, targets: Array) -> Array:
    return loss(raw, targets)
