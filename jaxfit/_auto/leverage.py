"""`RobustRegressor(method="auto")`: set aside rows of high leverage that the others contradict.

A robust loss limits the harm of a wrong `y`, but not of a wrong `x`: one mistyped value far along
a column can set that column's slope. A far value that is right is the most informative row in the
table, though, so distance alone drops nothing. `fit_without_bad_leverage` takes three steps.

1. It finds the rows of high leverage, one column at a time.
2. It fits the other rows, which are called central here.
3. It sets a row of high leverage aside only if its target contradicts that fit.

Rows that are unusual only in their combination of columns are not found. `fit_mm` resists those.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxfit._auto.gross_errors import separated_by_gap
from jaxfit._auto.predictions import point_predictions
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, narrow
from jaxfit._data.samples import Sample, quantile
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.model import LinearFit
from jaxfit._parallel.devices import array_module

_SAMPLE_ROWS = 20_000
"""Medians, spreads and the central rows' covariance come from at most this many rows."""
_MAX_CENTRAL_FIT_ROWS = 5 * _SAMPLE_ROWS
"""Of a longer table, the fit of the central rows takes only the sample."""
_MIN_NONZERO_SHARE = 0.1
"""A column counts as dense if this share of its rows is not zero."""
_SHIFT_ALLOWANCE, _SHIFT_ALLOWANCE_PER_COLUMN = 4, 2


class ScreenedFit(NamedTuple):
    """A linear fit, and the rows that were left out of it."""

    model: LinearFit
    outliers: np.ndarray
    """`(n,)` flags for the rows that were set aside."""


def fit_without_bad_leverage(rows: Dataset, fit: Callable[[Dataset], LinearFit]) -> ScreenedFit:
    """Call `fit` on `rows`, without the rows of high leverage that contradict the central ones.

    Such a row is always set aside if a gap separates its value from the rest of the column. If it
    is only the end of an unbroken tail, it may just be noisier than the others. Those rows are set
    aside only if keeping them moves the raw predictions of the central rows by

        sum(shift**2) > (4 + 2 * m) * noise**2,

    where `m` columns have a value of high leverage. This is a form of Cook's distance.
    """
    counts, sample = rows.counts, np.flatnonzero(rows.counts > 0)
    if len(sample) > _SAMPLE_ROWS:
        sample = np.random.default_rng(0).choice(sample, _SAMPLE_ROWS, replace=False)
    # Among very many columns, a rare one has too few values to judge, and harms few rows.
    has_many_columns = rows.X.shape[1] > MOST_COLUMNS
    columns = _dense_columns(rows.X, counts) if has_many_columns else slice(None)
    search = _find_sparse_high_leverage if is_sparse(rows.X) else find_high_leverage
    leverage = search(rows.X[:, columns], counts, sample)
    is_high, is_separated = leverage.is_high, leverage.is_separated
    # With many columns, most rows may lie in the tail of one column or another.
    half = counts.sum() / 2
    if has_many_columns or counts[is_high].sum() >= half:
        is_high = is_separated
    if not 0 < counts[is_high].sum() < half:
        return ScreenedFit(model=fit(rows), outliers=np.zeros_like(is_high))

    # A short table keeps its shape, so that all its fits share one compiled program.
    trimmed = rows.without(is_high)
    central_model = fit(trimmed.take(sample) if rows.n_rows > _MAX_CENTRAL_FIT_ROWS else trimmed)
    central = rows.take(sample[~is_high[sample]])
    is_bad = is_high.copy()
    is_bad[is_high] = _contradicts(
        central_model, central, rows.take(is_high), is_separated[is_high], columns
    )

    model = fit(rows.without(is_bad & is_separated))
    if (is_bad & ~is_separated).any():
        shifts = _raw_predictions(model, central) - _raw_predictions(central_model, central)
        allowance = _SHIFT_ALLOWANCE + _SHIFT_ALLOWANCE_PER_COLUMN * leverage.n_columns
        if central.counts @ shifts**2 > allowance * _noise(central_model, central) ** 2:
            return ScreenedFit(model=fit(rows.without(is_bad)), outliers=is_bad)
    return ScreenedFit(model=model, outliers=is_bad & is_separated)


def _dense_columns(X: Matrix, counts: np.ndarray) -> np.ndarray:
    """The positions of the columns in which at least a tenth of the rows are not zero."""
    return np.flatnonzero(counts @ (X != 0) >= _MIN_NONZERO_SHARE * counts.sum())


# Step 1: finding the rows of high leverage.

_FAR_SPREADS = 3.5
"""A value is far if it lies over this many robust standard deviations from its column's median."""
_SEARCHED_SPREADS = 2 * _FAR_SPREADS
_SQUARES_PER_FAR_SQUARE = 10
_EXACT_TAIL_SHARE = 0.005
"""In a long table, this share of a column's farthest values is examined one by one."""
_TIED_SPREAD_FACTOR, _TIED_SPREAD_QUANTILE = 3, 0.2
_ROWS_SIDE_BY_SIDE = 64


class Leverage(NamedTuple):
    """Which rows of a table have high leverage."""

    is_high: np.ndarray
    """`(n,)` flags for all such rows."""
    is_separated: np.ndarray
    """`(n,)` flags for those of them with a value that a gap separates from its column."""
    n_columns: int
    """How many columns hold a value of high leverage."""


def find_high_leverage(X: Data, counts: np.ndarray, sample: np.ndarray) -> Leverage:
    """Search each column of a dense `(n, p)` table for values of high leverage.

    A value has high leverage if it is `separated_by_gap` from the rest of its column. It also has
    if it lies over 3.5 robust standard deviations from the median, and such values together hold
    over a tenth of the column's sum of squares.

    `counts` says how many rows each of the `n` stands for. `sample` holds the numbers of the rows
    from which the medians and spreads are taken.
    """
    sampled, sample_counts = np.asarray(X[sample], np.float64), counts[sample]
    medians = quantile(sampled, sample_counts, 0.5)
    sample_distances = np.abs(sampled - medians)
    spreads = _robust_spreads(sample_distances, sample_counts)

    # Sorting every column of a large table would take longer than the fit. So a column is skipped
    # if all of it lies within 7 spreads, and its far values do not dominate the sample.
    xp, is_present = array_module(X), counts > 0
    reach = _largest_distances(X if is_present.all() else X[np.flatnonzero(is_present)], medians)
    is_dominated = _far_values_dominate(sample_distances, sample_counts, spreads)
    is_skipped = (reach < _SEARCHED_SPREADS * spreads) & ~is_dominated

    is_high, is_separated, n_columns = xp.zeros(len(X), bool), xp.zeros(len(X), bool), 0
    bulk = Sample(rows=sample, counts=sample_counts, is_whole=len(sample) < _SAMPLE_ROWS)
    for j in np.flatnonzero(~is_skipped & (reach > 0)):
        column = X[:, j].astype(float)
        all_distances = xp.where(is_present, abs(column - medians[j]), 0)
        examined = bulk.with_tail(all_distances, counts, _EXACT_TAIL_SHARE)
        values = np.asarray(column[examined.rows], np.float64)
        distances = np.asarray(all_distances[examined.rows], np.float64)
        is_beyond_gap = separated_by_gap(values, medians[j], examined.counts, is_final=False)
        flags = all_distances >= distances[is_beyond_gap].min(initial=np.inf)
        is_separated |= flags
        if spreads[j] > 0 and _far_values_dominate(distances, examined.counts, spreads[j]):
            flags = flags | (all_distances > _FAR_SPREADS * spreads[j])
        is_high |= flags
        n_columns += bool(flags.any())
    return Leverage(
        is_high=np.array(is_high), is_separated=np.array(is_separated), n_columns=n_columns
    )


def _find_sparse_high_leverage(
    X: sparse.csr_array, counts: np.ndarray, sample: np.ndarray
) -> Leverage:
    """`find_high_leverage` for a sparse table, in time proportional to its stored entries."""
    dense = _dense_columns(X, counts)
    X = X.astype(np.result_type(X.dtype, np.float32))
    in_dense = find_high_leverage(X[:, dense].toarray(), counts, sample)
    is_high, is_separated, n_columns = in_dense.is_high, in_dense.is_separated, in_dense.n_columns
    present, total_count = np.flatnonzero(counts), counts.sum()
    by_column = X[present].tocsc()
    for j in np.setdiff1d(np.flatnonzero(np.diff(by_column.indptr)), dense):
        entries = slice(by_column.indptr[j], by_column.indptr[j + 1])
        values, rows = by_column.data[entries], present[by_column.indices[entries]]
        if np.ptp(np.abs(values)) == 0:
            continue  # An indicator has no far values.
        # One last row stands for all the zeros.
        column = np.append(values, 0)
        repeats = np.append(counts[rows], total_count - counts[rows].sum())
        in_column = find_high_leverage(column[:, None], repeats, np.arange(len(column)))
        is_high[rows] |= in_column.is_high[:-1]
        is_separated[rows] |= in_column.is_separated[:-1]
        n_columns += in_column.n_columns
    return Leverage(is_high=is_high, is_separated=is_separated, n_columns=n_columns)


def _robust_spreads(distances: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each column's robust standard deviation, from its `(m, p)` distances to the median.

    It is the median distance over 0.6745. That is zero if one value fills most of the rows, and
    the spread is then 3 times the 20% quantile of the distances that are not zero.
    """
    spreads = quantile(distances, counts, 0.5) / NORMAL_MAD
    for j in np.flatnonzero((spreads == 0) & distances.any(axis=0)):
        untied = counts * (distances[:, j] > 0)
        spreads[j] = _TIED_SPREAD_FACTOR * quantile(distances[:, j], untied, _TIED_SPREAD_QUANTILE)
    return spreads


def _largest_distances(X: Data, medians: np.ndarray) -> np.ndarray:
    """`max |x - median|` for each column of an `(n, p)` table."""
    (n, p), width = X.shape, _ROWS_SIDE_BY_SIDE
    if isinstance(X, np.ndarray) and X.flags.c_contiguous and n > _SAMPLE_ROWS:
        # NumPy is slow to reduce short rows, so many are first laid side by side as one long row.
        long_rows = X[: n - n % width].reshape(n // width, width * p)
        extremes = np.stack([long_rows.min(axis=0), long_rows.max(axis=0)])
        X = np.vstack([extremes.reshape(2 * width, p), X[-width:]])
    return np.maximum(np.asarray(X.max(axis=0)) - medians, medians - np.asarray(X.min(axis=0)))


def _far_values_dominate(
    distances: np.ndarray, counts: np.ndarray, spreads: np.ndarray
) -> np.ndarray:
    """Whether far values hold over a tenth of a column's sum of squares, and so sway its slope.

    `distances` from the median have shape `(m,)` for one column, or `(m, p)`.
    """
    squares = np.square(distances)
    far_squares = counts @ (squares * (distances > _FAR_SPREADS * spreads))
    return far_squares > counts @ squares / _SQUARES_PER_FAR_SQUARE


# Step 3: testing them against the fit of the central rows.

_MAX_STANDARD_ERRORS = 3
_ABSURD_DEVIATIONS = 100
_MIN_SUPPORT = 5
"""It takes this many far rows, or distinct absurd values, to be more than an accident."""
_MIN_EIGENVALUE_RATIO = 1e-10
_MAX_SHARE_OUTSIDE_SPAN = 1e-6
_BLOCK_CELLS = 2**22


def _contradicts(
    model: LinearFit,
    central: Dataset,
    far: Dataset,
    is_separated: np.ndarray,
    columns: np.ndarray | slice,
) -> np.ndarray:
    """Flags for the `far` rows whose targets contradict a `model` of the `central` rows.

    With the identity link, the rule is `|y - prediction| > 3 * (standard_error + noise)`. With any
    other, the raw prediction first moves towards the target by up to 3 standard errors, and the
    rule is `|gradient| > 3 * sqrt(dispersion * curvature)`. That is a Pearson residual over 3. The
    dispersion is `sum(gradient**2) / sum(curvature)` over the central rows.
    """
    noise, raw = _noise(model, central), _raw_predictions(model, far)
    errors = _extrapolation_errors(noise, central, far, is_separated, columns)
    # The comparisons are negated, so that a row whose prediction is NaN contradicts the model.
    if model.loss.has_identity_link:
        return ~(np.abs(far.y - raw) <= _MAX_STANDARD_ERRORS * (errors + noise))
    raw_targets, slack = model.loss.apply_link(narrow(far.y)), _MAX_STANDARD_ERRORS * errors
    nearest = np.clip(np.asarray(raw_targets), raw - slack, raw + slack)
    at_far = _derivatives(model, nearest, far.y)
    at_central = _derivatives(model, _raw_predictions(model, central), central.y)
    limits = _MAX_STANDARD_ERRORS * np.sqrt(
        at_far.curvatures * np.square(at_central.gradients).sum() / at_central.curvatures.sum()
    )
    agrees = np.isfinite(at_far.gradients) & (np.abs(at_far.gradients) <= limits)
    return ~agrees & np.isfinite(errors)


def _extrapolation_errors(
    noise: float,
    central: Dataset,
    far: Dataset,
    is_separated: np.ndarray,
    columns: np.ndarray | slice,
) -> np.ndarray:
    """The standard error that is allowed for each `far` row's raw prediction.

    It is `noise * sqrt(leverage)`, which grows with the distance. So a mistyped value would excuse
    any target, and then set the slope by itself. There are three exceptions.

    - The error is 0 for a placeholder such as 9999: a value over 100 standard deviations out, if
      there are fewer than 5 distinct ones.
    - It is 0 for the rows beyond a gap, if there are fewer than 5.
    - It is infinite for other rows that leave the span of the central rows, if there are 5 or
      more. They are like a level that no central row has, which nothing can contradict.
    """
    extrapolation = _extrapolation(central, far.X, columns)
    errors = noise * np.sqrt(extrapolation.leverage)
    is_absurd = extrapolation.largest_deviation > _ABSURD_DEVIATIONS
    n_absurd_values = len(np.unique(extrapolation.largest_deviation[is_absurd]))
    is_placeholder = is_absurd & (n_absurd_values < _MIN_SUPPORT)
    errors[is_placeholder | (is_separated & (far.counts @ is_separated < _MIN_SUPPORT))] = 0
    is_new_level = extrapolation.leaves_span & ~is_placeholder
    errors[is_new_level & (far.counts @ is_new_level >= _MIN_SUPPORT)] = np.inf
    return errors


class _Extrapolation(NamedTuple):
    """How far each of `m` rows lies from the central rows.

    Below, `z` is a row and `Z` the central rows, both standardised by the central rows' means and
    standard deviations.
    """

    leverage: np.ndarray
    """`(m,)`: `z @ pinv(Z.T @ Z) @ z`, the variance of the row's prediction for a noise of 1."""
    largest_deviation: np.ndarray
    """`(m,)`: `max |z|`."""
    leaves_span: np.ndarray
    """`(m,)`: whether over a millionth of `z @ z` lies outside the span of `Z`'s rows."""


def _extrapolation(central: Dataset, far: Matrix, columns: np.ndarray | slice) -> _Extrapolation:
    """Measure the rows of the table `far` against the `central` rows, along these `columns`."""
    table = central.X[:, columns]
    n, p = table.shape
    means = sum(block.sum(axis=0) for _, block in _blocks(table)) / n
    variances = sum(np.square(block - means).sum(axis=0) for _, block in _blocks(table)) / n
    deviations = np.where(variances > 0, np.sqrt(variances), 1)
    root_counts = np.sqrt(central.counts)[:, None]
    blocks = ((block - means) / deviations * root_counts[span] for span, block in _blocks(table))
    if p > max(n, MOST_COLUMNS):
        # The `(p, p)` Gram matrix would be larger than the table.
        axes, singular_values, _ = np.linalg.svd(np.vstack(list(blocks)).T, full_matrices=False)
        eigenvalues = singular_values**2
    else:
        eigenvalues, axes = np.linalg.eigh(sum(block.T @ block for block in blocks))
    is_spanned = eigenvalues > _MIN_EIGENVALUE_RATIO * eigenvalues.max()
    eigenvalues, axes = eigenvalues[is_spanned], axes[:, is_spanned]

    m = far.shape[0]
    leverage, largest, leaves_span = np.empty(m), np.empty(m), np.empty(m, bool)
    for span, block in _blocks(far[:, columns]):
        z = (block - means) / deviations
        along_axes, squared_norms = np.square(z @ axes), np.square(z).sum(axis=1)
        outside = squared_norms - along_axes.sum(axis=1)
        leverage[span] = along_axes @ (1 / eigenvalues)
        largest[span] = np.abs(z).max(axis=1)
        leaves_span[span] = outside > _MAX_SHARE_OUTSIDE_SPAN * squared_norms
    return _Extrapolation(leverage=leverage, largest_deviation=largest, leaves_span=leaves_span)


def _blocks(X: Matrix) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of the rows, each with a dense float64 copy of them that fits in memory."""
    step = max(_BLOCK_CELLS // X.shape[1], 1)
    for first in range(0, X.shape[0], step):
        span = slice(first, first + step)
        block = sparse.csr_array(X[span]).toarray() if is_sparse(X) else X[span]
        yield span, np.asarray(block, np.float64)


def _noise(model: LinearFit, rows: Dataset) -> float:
    """The standard deviation of one row's noise, on the scale of the raw predictions.

    It is the model's robust scale, or under a link `sqrt(mean(gradient**2)) / mean(curvature)`.
    """
    if model.loss.has_identity_link:
        return float(model.scale)
    derivatives = _derivatives(model, _raw_predictions(model, rows), rows.y)
    return np.sqrt(np.square(derivatives.gradients).mean()) / derivatives.curvatures.mean()


class _RowDerivatives(NamedTuple):
    """The `(n,)` first and second derivatives of each row's loss by its raw prediction."""

    gradients: np.ndarray
    curvatures: np.ndarray


def _derivatives(model: LinearFit, raw: np.ndarray, y: np.ndarray) -> _RowDerivatives:
    predictions, targets = narrow(np.asarray(raw)), narrow(y)
    return _RowDerivatives(
        gradients=np.asarray(model.loss.gradient(predictions, targets), float),
        curvatures=np.asarray(model.loss.hessian(predictions, targets), float),
    )


def _raw_predictions(model: LinearFit, rows: Dataset) -> np.ndarray:
    """The `(n,)` predictions before the inverse link, in float64."""
    if model.loss.has_identity_link:
        return point_predictions(model, rows.X, rows.offset)
    return np.asarray(model.predict_raw(rows.X, offset=rows.offset), np.float64)
