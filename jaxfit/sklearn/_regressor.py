"""What the two regressors share: named losses, predictions in float64, and their intervals."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import d2_pinball_score, r2_score

from jaxfit import losses
from jaxfit._boosting.model import Ensemble, predict_binned
from jaxfit._data import arrays, checks
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import as_offset
from jaxfit._data.targets import is_vector
from jaxfit.losses._functions import PROBABILITY
from jaxfit.losses._likelihoods import LocationScale
from jaxfit.sklearn._base import Dataset, Estimator, Given
from jaxfit.sklearn._encoding import Encoding
from jaxfit.sklearn._intervals import Calibration, support_of

_NAMES = (
    "huber pseudo_huber log_cosh cauchy tukey squared absolute quantile poisson gamma tweedie "
    "normal student_t cox ranking"
)
_LOSSES = {name: getattr(losses, name.title().replace("_", "")) for name in _NAMES.split()}
_LOSSES |= {"squared_error": losses.Squared, "absolute_error": losses.Absolute}
_CONSTANTS = {"quantile": ("quantile", 0.5), "tweedie": ("power", 1.5)}
"""For a named loss that has a constant, the option that gives it, and its default."""


class Regressor(RegressorMixin, Estimator):
    loss: Any
    calibration_fraction: float | None
    outliers_: np.ndarray
    _calibration: Calibration | None

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """`(n,)` float64 predictions, or `(n, K)` for `K` quantiles or targets."""
        return predictions(self._fitted_model(), self._numbers(X), offset=offset)

    def predict_interval(self, X: Any, level: float = 0.9, *, offset: Any = None) -> np.ndarray:
        """`(n, 2)` lower and upper limits that hold a share `level` of new labels.

        The share is an average over rows drawn like the held-out ones, which the fit must have
        been given by `calibration_fraction` or `X_cal`. The rest fall equally on each side.
        """
        model = self._fitted_model()
        if self._calibration is None:
            raise ValueError(
                "predict_interval needs rows that the fit did not see. Set "
                "calibration_fraction=0.2, or pass X_cal and y_cal, and fit again."
            )
        arrays.as_scalar(level, "level", PROBABILITY)
        table = self._numbers(X)
        means = predictions(model, table, offset=offset)[:, None]
        limits = means + _exposure_spreads(model, means) * self._calibration.margins(
            table, float(level)
        )
        by_link = {"log": (0, np.inf), "logit": (0, 1)}.get(model.loss.link, (-np.inf, np.inf))
        return limits.clip(*by_link).clip(*self._calibration.support)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The ordinary R-squared, or for several quantiles the mean of their pinball D-squared."""
        found, loss = self.predict(X, offset=offset), self._fitted_model().loss
        if found.ndim == 1 or not isinstance(loss, losses.Quantile):
            return float(r2_score(y, found, sample_weight=sample_weight))
        pairs = zip(found.T, np.asarray(loss.q).tolist(), strict=True)
        shares = [
            d2_pinball_score(y, own, sample_weight=sample_weight, alpha=q) for own, q in pairs
        ]
        return float(np.mean(shares))

    def _loss(self, *other_names: str) -> Any:
        constants = []
        for name, (option, default) in _CONSTANTS.items():
            if isinstance(self.loss, str) and self.loss == name:
                constants.append(default if (own := getattr(self, option)) is None else own)
            elif getattr(self, option) is not None:
                raise ValueError(f"{option} belongs to loss={name!r}, but loss is {self.loss!r}.")
        if not isinstance(self.loss, str) or self.loss in other_names:
            return self.loss
        if self.loss not in _LOSSES:
            raise ValueError(
                f"loss must be one of {[*other_names, *_LOSSES]}, an object such as "
                f"jaxfit.losses.Huber(2.0), or a function, not {self.loss!r}."
            )
        return _LOSSES[self.loss](*constants)

    def _amounts(self, labels: Any, weights: np.ndarray, name: str = "y") -> Any:
        """The targets as numbers, checked before any are held out."""
        targets = np.asarray(arrays.as_numbers(labels, name))
        checks.require(targets, name, checks.FINITE, weights)
        return targets

    def _held_out(self, rows: Dataset, drawn: np.ndarray, given: Given, encoding: Encoding) -> Any:
        held = super()._held_out(rows, drawn, given, encoding)
        return held and held._replace(y=self._amounts(held.y, held.weights, f"y_{given.suffix}"))

    def _calibration_rows(self, rows: Dataset, given: Given) -> np.ndarray:
        """`(n,)` flags for the rows that `calibration_fraction` holds out."""
        loss, is_drawn = self._loss("auto"), not given and self.calibration_fraction is not None
        has_several = getattr(loss, "output_shape", ()) and not isinstance(loss, LocationScale)
        if (has_several or not is_vector(rows.y)) and (is_drawn or given):
            raise ValueError(
                f"Intervals need one label and one prediction for each row, which loss={loss!r} "
                "with this y lacks."
            )
        counted = rows.counts > 0
        return self._draw(counted, "calibration_fraction") if is_drawn else np.zeros_like(counted)

    def _calibrated(
        self, model: Any, fitted: Dataset, held: Dataset, spread: Any = None
    ) -> Calibration:
        """The calibration of a `model` of the `fitted` rows, from the `held` ones."""
        relative, counts = held.weights / held.weights.max(), held.counts
        # Unequal weights leave a smaller sample, by Kish's formula.
        weights = counts * relative * (counts @ relative / (counts @ relative**2))
        support = support_of(np.append(fitted.y[fitted.counts > 0], held.y))
        found = Calibration.of(held.X, scaled_residuals(model, held), weights, spread)
        return found._replace(support=support)


def scaled_residuals(model: Any, rows: Dataset) -> np.ndarray:
    """`(n,)`, over the part of their spread that exposures explain."""
    means = predictions(model, rows.X, offset=rows.offset)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (rows.y - means) / _exposure_spreads(model, means)


def _exposure_spreads(model: Any, means: np.ndarray) -> Any:
    """How the noise grows with the mean, where exposures make rows differ in size by design."""
    if not (getattr(model, "_has_offset", False) and model.loss.link == "log"):
        return 1.0
    power = 2 if isinstance(model.loss, losses.Gamma) else getattr(model.loss, "power", 1)
    return means ** (float(power) / 2)


def predictions(model: Any, X: Any, staged: bool = False, offset: Any = None) -> np.ndarray:
    """A regression model's predictions, with the targets' centre added in float64."""
    relative, centre = model._less_centre()
    method = relative.staged_predict if staged else relative.predict
    if offset is not None and model.loss.has_identity_link and not isinstance(model, Ensemble):
        shift = np.asarray(as_offset(offset, ("X", X)))
        return (predictions(model._replace(_has_offset=False), X).T + shift).T
    if isinstance(X, BinnedTable):
        found = np.asarray(predict_binned(relative, X._by_row, X._places))[: len(X)]
    else:
        found = np.asarray(method(X) if offset is None else method(X, offset=offset))
    values = np.add(found, centre, dtype=float)
    return values[..., 0] if isinstance(model.loss, LocationScale) else values
