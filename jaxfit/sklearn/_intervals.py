"""Split conformal prediction: held-out errors, in units of their spread, bound the next error."""

import math
from typing import NamedTuple, Self

import numpy as np

from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.model import Ensemble
from jaxfit.losses import Quantile


class Calibration(NamedTuple):
    """What `predict_interval` needs from the held-out rows."""

    scores: np.ndarray
    """`(m,)`. Their residuals over their spreads, sorted."""
    ranks: np.ndarray
    """`(m,)`. Their cumulative weights."""
    spread: Ensemble | None
    """Predicts the logarithm of a row's spread. None means that all rows have the same."""
    support: tuple[float, float] = (-np.inf, np.inf)

    @classmethod
    def of(
        cls, X: np.ndarray, residuals: np.ndarray, weights: np.ndarray, spread: Ensemble | None
    ) -> Self:
        scores = residuals / _spreads(spread, X)
        order = np.argsort(scores, kind="stable")
        return cls(scores[order], np.cumsum(weights[order], dtype=np.float64), spread)

    def margins(self, X: np.ndarray, level: float) -> np.ndarray:
        """`(n, 2)`, to add to the predictions. Each limit is passed by `(1 - level)/2` of rows."""
        total = self.ranks[-1]
        # The new row counts as one more, which may fall at either end.
        tail = math.floor(round((total + 1) * (1 - level) / 2, 9))
        if tail < 1:
            raise ValueError(
                f"level={level:g} needs {math.ceil(round(2 / (1 - level) - 1, 9))} held-out rows, "
                f"but there are {total:g}. Lower level, or hold out more."
            )
        lower = np.searchsorted(self.ranks, tail - 1, side="right")
        upper = np.searchsorted(self.ranks, total + 1 - tail)
        return _spreads(self.spread, X)[:, None] * self.scores[[lower, upper]]


def support_of(labels: np.ndarray) -> tuple[float, float]:
    """The range of labels of this kind: shares, amounts of one sign, or any number."""
    low, high = labels.min(), labels.max()
    if low >= 0:
        return 0.0, 1.0 if high <= 1 else np.inf
    return -np.inf, 0.0 if high <= 0 else np.inf


def fit_spread(
    X: np.ndarray, residuals: np.ndarray, counts: np.ndarray, categorical: list[int]
) -> Ensemble | None:
    """A model of how large the training residuals run.

    They are smaller than new ones, which the held-out rows make up for. Coverage holds however
    poor this model is: only the widths depend on it.
    """
    sizes = np.abs(residuals)
    if not (positive := sizes[(counts > 0) & (sizes > 0)]).size:
        return None
    # The logarithm keeps spreads positive, and the floor keeps exact rows from dominating it. A
    # high quantile follows the tails, which are what an interval has to reach.
    return fit_boosting(
        X,
        np.log(np.maximum(sizes, np.median(positive) / 10)),
        Quantile(0.8),
        max_depth=3,
        min_leaf_weight=30,
        frequency=counts,
        categorical=categorical,
        progress=False,
    )


def _spreads(spread: Ensemble | None, X: np.ndarray) -> np.ndarray:
    return np.ones(X.shape[0]) if spread is None else np.exp(np.asarray(spread.predict(X), float))
