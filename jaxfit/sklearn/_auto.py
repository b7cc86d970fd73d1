"""`loss="auto"`: the mean of the rows that are no gross errors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfit._boosting.fit import fit_boosting
from jaxfit._data.targets import is_structure
from jaxfit._kernels import NORMAL_MAD
from jaxfit.losses import Huber, Loss, Squared
from jaxfit.sklearn._base import Dataset
from jaxfit.sklearn._detached import MOST_ERRORS, detached, quantile
from jaxfit.sklearn._regressor import predictions

_SCREENING: dict[str, Any] = {"n_trees": 40, "learning_rate": 0.3, "progress": False}
"""Whatever the user's own options, this learns the bulk of the rows, and hardly any error."""


def choose_loss(
    rows: Dataset, validation: Dataset | None, **options: Any
) -> tuple[Loss, np.ndarray, Dataset | None]:
    """The loss, `(n,)` flags for the rows to set aside, and `validation` less any like them."""
    if is_structure(rows.y):
        raise ValueError(
            "A tuple or dict of targets needs a loss that takes it, such as 'cox' or 'ranking'."
        )
    kinds, outliers, doubted = zip(
        *(
            _screened(_column(rows, k), validation and _column(validation, k), **options)
            for k in range(rows.y[0].size)
        ),
        strict=True,
    )
    if validation is not None and not (flags := np.any(doubted, axis=0)).all():
        validation = validation.where(~flags)
    return Huber() if all(kinds) else Squared(), np.any(outliers, axis=0), validation


def _column(rows: Dataset, k: int) -> Dataset:
    """With one of the targets, less its offset."""
    targets = rows.y.reshape(len(rows.y), -1)
    if rows.offset is not None:
        with np.errstate(invalid="ignore"):
            targets = targets - rows.offset.reshape(len(targets), -1)
    return rows._replace(y=targets[:, k % targets.shape[1]])


def _screened(
    rows: Dataset, validation: Dataset | None, **options: Any
) -> tuple[bool, np.ndarray, np.ndarray | None]:
    """Whether Huber's loss suits `(n,)` targets, their errors, and those of the validation rows."""
    flags, screen = (
        None,
        fit_boosting(rows.X, rows.y, Huber(), **rows.weighting, **_SCREENING, **options),
    )
    expected = predictions(screen, rows.X)
    outliers = _errors(rows.y, expected, rows.counts)
    grouped = _in_groups(rows, outliers, **options)
    outliers &= ~grouped(rows.X)
    if validation is not None:
        # They may be too few to show a gap by themselves.
        labels, counts = np.append(rows.y, validation.y), np.append(rows.counts, validation.counts)
        joined = np.append(expected, predictions(screen, validation.X))
        flags = _errors(labels, joined, counts)[len(rows.y) :] & ~grouped(validation.X)
    kept = (rows.counts > 0) & ~outliers
    is_fair = _suits_huber(rows.where(kept), (rows.y - expected)[kept])
    return is_fair and not grouped(rows.X).any(), outliers, flags


def _errors(labels: np.ndarray, expected: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The rows beyond a gap, and any second population that is strewn far around the first."""
    flags = detached(labels, expected, counts, is_final=True)
    counts = counts * ~flags
    if _piles_at_an_end(labels, counts):
        return flags
    residuals = labels - expected
    residuals -= quantile(residuals, counts, 0.5)
    sizes, scale = np.abs(residuals), quantile(np.abs(residuals), counts, 0.5) / NORMAL_MAD
    far, middling = (counts * (sizes > k * scale) for k in (7, 4))
    # Even Cauchy's noise has few more rows past the second mark than between the two.
    is_apart = 3 * (middling - far).sum() + 10 < far.sum() <= MOST_ERRORS * counts.sum()
    if scale == 0 or not is_apart:
        return flags
    low, middle, high = quantile(residuals, counts - middling, [0.05, 0.5, 0.95])
    is_even = abs(high + low - 2 * middle) < (high - low) / 5
    # A spread that grows with the mean puts the far rows at one end.
    place = counts @ (expected < quantile(expected, far, 0.5)) / counts.sum()
    return flags | (middling > 0) if is_even and 0.2 < place < 0.8 else flags


def _in_groups(rows: Dataset, flags: np.ndarray, **options: Any) -> Callable:
    """Says which rows of a table lie where all are flagged: a real group, too small for a leaf."""
    n_flagged, n_columns = rows.counts @ flags, rows.X.shape[1]
    # So many rows would hardly lie side by side at the end of a column or two by chance.
    share = max(n_flagged, 1) / max(rows.counts.sum(), 2)
    least = max(np.log(1e-5 / n_columns**2) / np.log(share), 5)
    if n_flagged < least:
        return lambda X: np.zeros(X.shape[0], bool)
    options |= {"n_trees": 1, "learning_rate": 1, "max_depth": 2, "l2": 0, "min_leaf_weight": least}
    tree = fit_boosting(rows.X, flags, Squared(), frequency=rows.counts, **options)
    return lambda X: predictions(tree, X) > 0.9


def _piles_at_an_end(labels: np.ndarray, counts: np.ndarray) -> bool:
    """Noise that ends at a bound is skewed in each row, even where it is not over all."""
    ends = labels[counts > 0].min(), labels[counts > 0].max()
    return max(counts @ (labels == end) for end in ends) > max(counts.sum() / 50, 4)


def _suits_huber(rows: Dataset, residuals: np.ndarray) -> bool:
    """Whether the noise has long tails, and so evenly that Huber's loss predicts the mean."""
    if _piles_at_an_end(rows.y, rows.counts):
        return False
    residuals = residuals - quantile(residuals, rows.counts, 0.5)
    shares = rows.total / rows.total.sum()
    # Labels of one sign have a mean at least this far from zero.
    room = min(shares @ (rows.y - rows.y.min()), shares @ (rows.y.max() - rows.y))
    middle = np.ptp(quantile(rows.y, rows.counts, [0.25, 0.75]))
    low, inner_low, inner_high, high = quantile(residuals, rows.counts, [0.01, 0.25, 0.75, 0.99])
    tail, inner = min(-low, high), inner_high - inner_low
    # Normal noise has a ratio of 1.7, and t noise with 3 degrees of freedom one of 3.
    if room <= 2 * middle or tail <= 2.5 * inner:
        return False
    # With still longer tails, squared loss does so badly that it needs more evidence.
    is_wild = room > 3 * middle and tail > 4 * inner
    by_chance = is_wild * 2 * np.sqrt(shares @ residuals**2 / rows.counts.sum())
    if abs(shares @ residuals) > room / 100 + by_chance:
        return False
    # The largest would otherwise hide a skew in their own variance.
    limit = quantile(np.abs(residuals), rows.counts, 0.98)
    clipped = np.clip(residuals, -limit, limit) / (limit or 1)
    return abs(rows.counts @ clipped) <= (4 if is_wild else 2.5) * np.sqrt(rows.counts @ clipped**2)
