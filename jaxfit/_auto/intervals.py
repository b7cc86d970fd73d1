"""`predict_interval`: split conformal prediction.

Each held-out row gets the score `residual / spread`. A new row's score is equally likely to take
any rank among theirs, so two of the sorted scores bound it with a known probability. Its interval
is the prediction plus its own spread times those two scores.

A row's spread is the product of two parts, either of which may be 1: what its exposure explains,
and what a small booster learns from the training residuals. The coverage holds however poor the
spreads are. They only decide which rows get the wider intervals.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from jaxfit._auto.predictions import RegressionModel, point_predictions
from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.model import Ensemble
from jaxfit._data.dataset import Dataset
from jaxfit._data.sparse import Matrix
from jaxfit.losses import Quantile

_RANGE_OF_LINK = {"log": (0, np.inf), "logit": (0, 1)}
_SPREAD_QUANTILE = 0.8
"""A high quantile follows the tails, which are what an interval has to reach."""
_MEDIAN_PER_FLOOR = 10
"""Residuals are raised to a tenth of their median size, lest exact rows dominate the logarithms."""


class Calibration(NamedTuple):
    """What `predict_limits` needs to know about the `m` held-out rows."""

    scores: np.ndarray
    """`(m,)`: their residuals divided by their spreads, sorted."""
    ranks: np.ndarray
    """`(m,)`: their cumulative weights, in the same order."""
    spread: Ensemble | None
    """The model of the logarithm of a row's spread, or None if all rows have the same."""
    support: tuple[float, float] = (-np.inf, np.inf)
    """The range of the targets, to which the limits are clipped."""

    @classmethod
    def of(
        cls, X: Matrix, residuals: np.ndarray, weights: np.ndarray, spread: Ensemble | None
    ) -> Self:
        """Score and sort the held-out rows `X`, which have these `(m,)` residuals and weights."""
        scores = residuals / _learned_spreads(spread, X)
        order = np.argsort(scores, kind="stable")
        ranks = np.cumsum(weights[order], dtype=np.float64)
        return cls(scores=scores[order], ranks=ranks, spread=spread)

    def margins(self, X: Matrix, level: float) -> np.ndarray:
        """The `(n, 2)` distances from the predictions for `X` to their lower and upper limits.

        They are the spreads times the `k`-th score from each end, where
        `k = floor((m + 1) * (1 - level) / 2)`. The new row is the one that is added to `m`.
        """
        m = self.ranks[-1]
        # Rounding keeps a product such as 0.9999999999999998 from losing a whole rank.
        k = math.floor(round((m + 1) * (1 - level) / 2, 9))
        if k < 1:
            raise ValueError(
                f"level={level:g} needs {math.ceil(round(2 / (1 - level) - 1, 9))} held-out rows, "
                f"but there are {m:g}. Lower level, or hold out more."
            )
        lower = np.searchsorted(self.ranks, k - 1, side="right")
        upper = np.searchsorted(self.ranks, m + 1 - k)
        return _learned_spreads(self.spread, X)[:, None] * self.scores[[lower, upper]]


def calibrate(
    model: RegressionModel, training: Dataset, held_out: Dataset, spread: Ensemble | None = None
) -> Calibration:
    """Score the `held_out` rows, for a `model` that was fitted on the `training` rows."""
    counts, relative = held_out.counts, held_out.relative_weights
    relative = relative / relative.max()
    # Unequal weights make a sample worth fewer rows. These add up to Kish's effective sample
    # size, `sum(w)**2 / sum(w**2)`.
    weights = counts * relative * (counts @ relative / (counts @ relative**2))
    calibration = Calibration.of(held_out.X, scaled_residuals(model, held_out), weights, spread)
    targets = np.append(training.y[training.counts > 0], held_out.y)
    return calibration._replace(support=_support_of(targets))


def predict_limits(
    model: RegressionModel, calibration: Calibration, rows: Dataset, level: float
) -> np.ndarray:
    """`(n, 2)` lower and upper limits, which hold a share `level` of new targets on average."""
    means = point_predictions(model, rows.X, rows.offset, rows.absorb)[:, None]
    limits = means + _exposure_spreads(model, means) * calibration.margins(rows.X, level)
    range_of_link = _RANGE_OF_LINK.get(model.loss.link, (-np.inf, np.inf))
    return limits.clip(*range_of_link).clip(*calibration.support)


def fit_spread(
    X: Matrix, residuals: np.ndarray, counts: np.ndarray, categorical: Sequence[int]
) -> Ensemble | None:
    """A booster for the 80% quantile of `log |residual|`, or None if all residuals are zero.

    Training residuals are smaller than those of new rows. The held-out scores make up for that.
    """
    sizes = np.abs(residuals)
    positive = sizes[(counts > 0) & (sizes > 0)]
    if not positive.size:
        return None
    return fit_boosting(
        X,
        np.log(np.maximum(sizes, np.median(positive) / _MEDIAN_PER_FLOOR)),
        Quantile(_SPREAD_QUANTILE),
        max_depth=3,
        min_leaf_weight=30,
        frequency=counts,
        categorical=categorical,
        progress=False,
    )


def scaled_residuals(model: RegressionModel, rows: Dataset) -> np.ndarray:
    """The `(n,)` residuals, divided by the part of their spread that exposures explain."""
    means = point_predictions(model, rows.X, rows.offset, rows.absorb)
    with np.errstate(invalid="ignore", divide="ignore"):
        return (rows.y - means) / _exposure_spreads(model, means)


def _exposure_spreads(model: RegressionModel, means: np.ndarray) -> np.ndarray | float:
    """`mean ** (variance_power / 2)` for a model with the log link and an offset, and else 1.

    Such an offset is the log of an exposure, so the rows differ in size by design.
    """
    if not (model._has_offset and model.loss.link == "log"):
        return 1.0
    return means ** (float(np.asarray(model.loss.log_link_variance_power)) / 2)


def _learned_spreads(spread: Ensemble | None, X: Matrix) -> np.ndarray:
    """The `(n,)` spreads that the result of `fit_spread` predicts."""
    return np.ones(X.shape[0]) if spread is None else np.exp(np.asarray(spread.predict(X), float))


def _support_of(targets: np.ndarray) -> tuple[float, float]:
    """The range that such targets appear to have: 0 to 1, one side of 0, or any number."""
    low, high = targets.min(), targets.max()
    if low >= 0:
        return 0.0, 1.0 if high <= 1 else np.inf
    return -np.inf, 0.0 if high <= 0 else np.inf
