"""`RobustRegressor(method="auto")`: set aside the rows that hold a mistyped value of `X`.

A robust loss limits the harm of a wrong `y`, but not of a wrong `x`: one mistyped value far along
a column can set that column's slope. A far value that is right is the most informative row in the
table, though. Nor is a poor fit evidence against it, since the largest firms or countries are
noisier than the rest and seldom lie on their line. `fit_without_bad_leverage` takes three steps.

1. It finds the rows of high leverage, one column at a time.
2. It fits the other rows, which are called central here.
3. Of the rows that contradict that fit, it sets aside those whose value is foreign to its column,
   or has left no trace in the target.

Rows that are unusual only in their combination of columns are not found. `fit_mm` resists those.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxfit._auto.gross_errors import CODES, MIN_POPULATION, separated_by_gap
from jaxfit._auto.predictions import raw_predictions
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, narrow
from jaxfit._data.samples import Sample, quantile
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.model import LinearFit
from jaxfit._parallel.devices import array_module
from jaxfit.losses import Loss
from jaxfit.losses._user import as_loss, as_loss_object

_SAMPLE_ROWS = 20_000
"""Medians, spreads and the central rows' noise come from at most this many rows."""
_MAX_CENTRAL_FIT_ROWS = 5 * _SAMPLE_ROWS
"""Of a longer table, the fit of the central rows takes only the sample, unless it absorbs effects,
for most of which a sample would have too few rows."""
_MIN_NONZERO_SHARE = 0.1
"""A column counts as dense if this share of its rows is not zero."""
_MAX_STANDARD_ERRORS = 3


class ScreenedFit(NamedTuple):
    """A linear fit, and the rows that were left out of it."""

    model: LinearFit
    outliers: np.ndarray
    """`(n,)` flags for the rows that were set aside."""


def is_robust(loss: object, n_rows: int) -> bool:
    """Whether `loss` has the identity link and a bounded gradient, so that it resists a wrong `y`.

    A user's loss is taken to have one if its gradient at most doubles from a residual of 1e12 to
    one of 1e15, on either side. It is given `n_rows` rows, since it may hold an array of that many.
    """
    own: Loss = as_loss_object(loss)
    if not own.has_identity_link:
        return False
    if not own.is_users:
        return own.is_residual and not own.is_least_squares
    own = as_loss(own, n_rows)
    if own.output_shape:
        return own.output_quantile_levels is not None
    own, zeros = own.with_scale(1.0), narrow(np.zeros(n_rows))
    near, far = (
        np.abs([own.gradient(zeros, zeros + sign * size) for sign in (1, -1)])
        for size in (1e12, 1e15)
    )
    return bool((np.isfinite(far) & (far / 2 <= near)).all())


def fit_without_bad_leverage(rows: Dataset, fit: Callable[[Dataset], LinearFit]) -> ScreenedFit:
    """Call `fit` on `rows`, without those that hold a mistyped value.

    A placeholder such as 9999 is always set aside. Other suspects may only show that the central
    rows are a poor guide so far out. They are set aside if keeping them moves the raw predictions
    of the central rows by

        sum(shift**2) > (9 + 2 * m) * noise**2,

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
    is_high = leverage.is_high
    # With many columns, most rows may lie in the tail of one column or another.
    half = counts.sum() / 2
    if has_many_columns or counts[is_high].sum() >= half:
        is_high = leverage.is_separated
    is_placeholder, is_suspect = np.zeros((2, rows.n_rows), bool)
    if not 0 < counts[is_high].sum() < half:
        return ScreenedFit(model=fit(rows), outliers=is_placeholder)

    # A short table keeps its shape, so that all its fits share one compiled program.
    trimmed = rows.without(is_high)
    is_sampled = rows.n_rows > _MAX_CENTRAL_FIT_ROWS and rows.absorb is None
    central_model = fit(trimmed.take(sample) if is_sampled else trimmed)
    central = rows.take(sample[~is_high[sample]])
    positions = np.arange(rows.X.shape[1])[columns]
    tails = {int(positions[j]): tail for j, tail in leverage.tails.items()}
    is_placeholder[is_high], is_suspect[is_high] = _judge(
        central_model, central, rows.take(is_high), tails, counts.sum()
    )

    model = fit(rows.without(is_placeholder))
    if (is_suspect & ~is_placeholder).any():
        stricter = fit(rows.without(is_suspect))
        shifts = raw_predictions(model, central) - raw_predictions(stricter, central)
        allowance = _MAX_STANDARD_ERRORS**2 + 2 * len(tails)
        if central.counts @ shifts**2 > allowance * _noise(central_model, central) ** 2:
            return ScreenedFit(model=stricter, outliers=is_suspect)
    return ScreenedFit(model=model, outliers=is_placeholder)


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
_MAX_FENCE_REACH = 7
"""For a few values beyond a gap, the fence is at most this many times as far out as the others."""
_TIED_SPREAD_FACTOR, _TIED_SPREAD_QUANTILE = 3, 0.2
_ROWS_SIDE_BY_SIDE = 64


class Tail(NamedTuple):
    """Where the far values of one column begin. Distances are from its median."""

    median: float
    spread: float
    """The column's robust standard deviation."""
    start: float
    """Values beyond this distance have high leverage."""
    gap: float
    """Values beyond this distance are separated by a gap. It is infinite if none is."""
    fence: float
    """The column's own spread and skew explain values up to this distance."""


class Leverage(NamedTuple):
    """Which rows of a table have high leverage."""

    is_high: np.ndarray
    """`(n,)` flags for all such rows."""
    is_separated: np.ndarray
    """`(n,)` flags for those of them with a value that a gap separates from its column."""
    tails: dict[int, Tail]
    """The columns that hold a value of high leverage, by position."""


def find_high_leverage(X: Data, counts: np.ndarray, sample: np.ndarray) -> Leverage:
    """Search each column of a dense `(n, p)` table for values of high leverage.

    A value has high leverage if it is `separated_by_gap` from the rest of its column. It also has
    if it lies over 3.5 robust standard deviations from the median, and such values together hold
    over a tenth of the column's sum of squares.

    `counts` says how many rows each of the `n` stands for. `sample` holds the numbers of the rows
    from which the medians and spreads are taken.
    """
    sampled, sample_counts = np.asarray(X[sample], np.float64), counts[sample]
    medians = _medians(sampled, sample_counts) + 0.0  # This turns -0.0 into 0.0.
    sample_distances = np.abs(sampled - medians)
    spreads = _robust_spreads(sample_distances, sample_counts)

    # Sorting every column of a large table would take longer than the fit. So a column is skipped
    # if all of it lies within 7 spreads, and its far values do not dominate the sample.
    xp, is_present = array_module(X), counts > 0
    reach = _largest_distances(X if is_present.all() else X[np.flatnonzero(is_present)], medians)
    is_dominated = _far_values_dominate(sample_distances, sample_counts, spreads)
    is_skipped = (reach < _SEARCHED_SPREADS * spreads) & ~is_dominated

    is_high, is_separated, tails = xp.zeros(len(X), bool), xp.zeros(len(X), bool), {}
    bulk = Sample(rows=sample, counts=sample_counts, is_whole=len(sample) < _SAMPLE_ROWS)
    for j in np.flatnonzero(~is_skipped & (reach > 0)):
        column = X[:, j].astype(float)
        all_distances = xp.where(is_present, abs(column - medians[j]), 0)
        examined = bulk.with_tail(all_distances, counts, _EXACT_TAIL_SHARE)
        values = np.asarray(column[examined.rows], np.float64)
        distances = np.asarray(all_distances[examined.rows], np.float64)
        is_beyond_gap = separated_by_gap(values, medians[j], examined.counts, is_final=False)
        start = gap = np.inf
        if is_beyond_gap.any():
            # Just short of the nearest such value, so that rounding cannot put it on the near side.
            start = gap = distances[is_beyond_gap].min() * (1 - 1e-6)
        if spreads[j] > 0 and _far_values_dominate(distances, examined.counts, spreads[j]):
            start = min(gap, _FAR_SPREADS * spreads[j])
        if start < np.inf:
            is_high |= all_distances > start
            is_separated |= all_distances > gap
            fence = _fence(sampled[:, j] - medians[j], start)
            are_lone = 0 < examined.counts @ is_beyond_gap < MIN_POPULATION
            if are_lone and (near := distances[~is_beyond_gap].max()) > 0:
                fence = min(fence, _MAX_FENCE_REACH * near)
            tails[int(j)] = Tail(
                median=medians[j], spread=spreads[j], start=start, gap=gap, fence=fence
            )
    return Leverage(is_high=np.array(is_high), is_separated=np.array(is_separated), tails=tails)


def _fence(offsets: np.ndarray, start: float) -> float:
    """The reach of a shifted lognormal distribution through the deciles of the distinct `offsets`.

    From the median to a decile is a step of 1.28 standard deviations, and the fence is three steps
    out on the longer side. Each step is `r` times the last, where `r` is the first step over that
    of the shorter side. So China's population is within the fence of the other countries', and an
    age of 999 is not within that of the other ages.

    Errors must not widen their own fence. So the deciles are first those of the offsets up to
    `start`, and are taken again for as long as the fence lets more in.
    """
    distinct, limit = np.unique(offsets), start
    distances = np.abs(distinct)
    while True:
        low, median, high = np.quantile(distinct[distances <= limit], [0.1, 0.5, 0.9])
        short, long = sorted([median - low, high - median])
        ratio = long / short if short > 0 else 1
        fence = abs(median) + long * (1 + ratio + ratio**2)
        if not ((limit < distances) & (distances <= fence)).any():
            return fence
        limit = fence


def _find_sparse_high_leverage(
    X: sparse.csr_array, counts: np.ndarray, sample: np.ndarray
) -> Leverage:
    """`find_high_leverage` for a sparse table, in time proportional to its stored entries."""
    dense = _dense_columns(X, counts)
    X = X.astype(np.result_type(X.dtype, np.float32))
    in_dense = find_high_leverage(X[:, dense].toarray(), counts, sample)
    is_high, is_separated = in_dense.is_high, in_dense.is_separated
    tails = {int(dense[j]): tail for j, tail in in_dense.tails.items()}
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
        tails |= {int(j): tail for tail in in_column.tails.values()}
    return Leverage(is_high=is_high, is_separated=is_separated, tails=tails)


def _medians(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The lower median of each column of an `(m, p)` table. Equal counts need only a plain sort."""
    if (counts == counts[0]).all():
        return np.sort(np.ascontiguousarray(table.T))[:, (len(table) - 1) // 2]
    return quantile(table, counts, 0.5)


def _robust_spreads(distances: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each column's robust standard deviation, from its `(m, p)` distances to the median.

    It is the median distance over 0.6745. That is zero if one value fills most of the rows, and
    the spread is then 3 times the 20% quantile of the distances that are not zero.
    """
    spreads = _medians(distances, counts) / NORMAL_MAD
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


# Step 3: testing them against the fit of the central rows, which is step 2.

_FOREIGN_FENCES = 2
_MAX_FOREIGN_SHARE = 0.2
_ABSURD_SPREADS = 100
_MIN_NOISE_PER_SPREAD = 0.5
_MIN_SHOWN, _MAX_SHOWN = -0.5, 0.25


class _Verdict(NamedTuple):
    """`(m,)` flags for the rows of high leverage."""

    is_placeholder: np.ndarray
    is_suspect: np.ndarray
    """These include the placeholders."""


def _judge(
    model: LinearFit, central: Dataset, far: Dataset, tails: dict[int, Tail], total_count: float
) -> _Verdict:
    """Find the `far` rows that contradict the `model` of the `central` ones, and look mistyped.

    A row looks mistyped in any of three ways.

    - It holds one of the `CODES`, beyond every other value on that side of its column. That makes
      it a placeholder.
    - It holds a foreign value: one beyond its column's gap, and twice as far out as the fence. If
      over a fifth of the table's `total_count` rows do, they are a population of their own, and
      only absurd values count: those over 100 spreads out. A placeholder is one of fewer than 5
      foreign rows, or of fewer than 5 distinct absurd values.
    - Its far values have left no trace. Their effect, `sum(coef * (x - median))`, should be plain,
      at over `noise / 2` for each spread of distance, yet the target shows only -50% to 25% of it.
      So that this is not the noise of a long tail, it must hold for most of the column's
      outermost rows, and one of those must lie outside the fence. If they are 5 or more, that
      one must be far in no other column: a slip spoils one value, but a large firm has several.
    """
    coef = np.asarray(model.coef, np.float64)
    table = sparse.csc_array(far.X) if is_sparse(far.X) else np.asarray(far.X)
    is_placeholder, is_foreign = np.zeros((2, far.n_rows), bool)
    effects, spreads_out, n_far_values = np.zeros((3, far.n_rows))
    ends = []
    for j, tail in tails.items():
        column = table[:, [j]].toarray()[:, 0] if is_sparse(table) else table[:, j]
        offsets = column.astype(np.float64) - tail.median
        distances = np.abs(offsets)
        foreign = distances > max(tail.gap, _FOREIGN_FENCES * tail.fence)
        absurd = foreign & (distances > _ABSURD_SPREADS * tail.spread)
        n_foreign = far.counts @ foreign
        is_foreign |= foreign if n_foreign <= _MAX_FOREIGN_SHARE * total_count else absurd
        is_placeholder |= foreign & (n_foreign < MIN_POPULATION)
        is_placeholder |= absurd & (len(np.unique(column[absurd])) < MIN_POPULATION)
        is_code = np.isin(np.abs(column), CODES)
        others = np.append(offsets[~is_code], [-tail.start, tail.start])
        is_placeholder |= is_code & ((offsets < others.min()) | (offsets > others.max()))
        for sign in (1, -1) if tail.spread > 0 else ():
            end = np.flatnonzero(sign * offsets > tail.start)
            n_far_values[end] += 1
            effects[end] += coef[j] * offsets[end]
            spreads_out[end] = np.maximum(spreads_out[end], distances[end] / tail.spread)
            if (is_outside := distances[end] > tail.fence).any():
                ends.append((end, distances[end], is_outside))

    raw = raw_predictions(model, far)
    contradicts = _contradicts(model, central, far, raw)
    raw_targets = far.y if model.loss.has_identity_link else model.loss.apply_link(narrow(far.y))
    is_plain = np.abs(effects) > _MIN_NOISE_PER_SPREAD * _noise(model, central) * spreads_out
    shown = 1 - (raw - np.asarray(raw_targets)) / np.where(is_plain, effects, 1)
    has_no_trace = contradicts & is_plain & (shown > _MIN_SHOWN) & (shown < _MAX_SHOWN)
    is_suspect = contradicts & (is_foreign | is_placeholder)
    for end, distances, is_outside in ends:
        flags = has_no_trace[end]
        flags &= _outermost_majority(flags, distances, far.counts[end])
        if far.counts[end] @ flags >= MIN_POPULATION:
            is_outside &= n_far_values[end] == 1
        is_suspect[end] |= flags & (flags & is_outside).any()
    return _Verdict(is_placeholder=contradicts & is_placeholder, is_suspect=is_suspect)


def _outermost_majority(flags: np.ndarray, distances: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Flags for the rows beyond the distance past which flagged rows most outnumber the others.

    All shapes are `(m,)`. No row is flagged if there is no such distance.
    """
    ranks = np.unique(-distances, return_inverse=True)[1]
    leads = np.bincount(ranks, np.where(flags, counts, -counts)).cumsum()
    return ranks < np.append(0, leads).argmax()


def _contradicts(model: LinearFit, central: Dataset, far: Dataset, raw: np.ndarray) -> np.ndarray:
    """Flags for the `far` rows that lie over 3 standard deviations from their `raw` predictions.

    Under a link the rule is `|gradient| > 3 * sqrt(dispersion * curvature)`, a Pearson residual
    over 3. The dispersion is `sum(gradient**2) / sum(curvature)` over the `central` rows.
    """
    # The comparisons are negated, so that a row whose prediction is NaN contradicts the model.
    if model.loss.has_identity_link:
        return ~(np.abs(far.y - raw) <= _MAX_STANDARD_ERRORS * float(model.scale))
    at_far = _derivatives(model, raw, far.y)
    at_central = _derivatives(model, raw_predictions(model, central), central.y)
    limits = _MAX_STANDARD_ERRORS * np.sqrt(
        at_far.curvatures * np.square(at_central.gradients).sum() / at_central.curvatures.sum()
    )
    return ~(np.isfinite(at_far.gradients) & (np.abs(at_far.gradients) <= limits))


def _noise(model: LinearFit, rows: Dataset) -> float:
    """The standard deviation of one row's noise, on the scale of the raw predictions.

    It is the model's robust scale, or under a link `sqrt(mean(gradient**2)) / mean(curvature)`.
    """
    if model.loss.has_identity_link:
        return float(model.scale)
    derivatives = _derivatives(model, raw_predictions(model, rows), rows.y)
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
