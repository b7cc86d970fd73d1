"""Correcting quantiles and spreads, which training residuals make too narrow for new rows."""

import numpy as np
from scipy import stats

from jaxfit._data.samples import select_quantile
from jaxfit.losses import Loss, Quantile, StudentT
from jaxfit.losses._likelihoods import LocationScale

_COVERAGE = 0.9
"""That of the central interval which a spread is matched by. Outliers would decide a variance."""


def needs_calibration(loss: Loss) -> bool:
    return isinstance(loss.column_loss, Quantile | LocationScale)


def calibrating_shifts(
    loss: Loss, raw: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """What to add to each of `K` outputs, from the `(m, K)` raw predictions for held-out rows."""

    def quantile(values: np.ndarray, share: float) -> float:
        return float(select_quantile(values, weights.astype(np.float64), share))

    residuals = targets.reshape(len(raw), -1) - raw
    if isinstance(each := loss.column_loss, Quantile):
        shares = np.broadcast_to(np.asarray(each.q, float), raw.shape[1])
        return np.array(list(map(quantile, residuals.T, shares)))
    noise = stats.t(float(np.asarray(loss.df))) if isinstance(loss, StudentT) else stats.norm()
    sizes = np.abs(residuals[:, 0]) / np.exp(np.float64(raw[:, 1]))
    return np.array([0, np.log(quantile(sizes, _COVERAGE) / noise.interval(_COVERAGE)[1] or 1)])
