"""`BoostingRegressor(loss="auto")`: set gross errors in `y` aside, and predict the others' mean.

A gross error is a target that is wrong, such as a misplaced decimal point or a code like 9999. A
large target from a heavy tail is not one, and dropping it would bias the mean. What tells the two
apart is a gap: a tail thins out gradually, while errors lie well beyond its end. Skewed amounts
may have a real second population beyond a gap, though, such as a shop's few trade customers.

For each column of targets, `screen_targets` takes four steps.

1. It fits a short Huber booster, which follows the bulk of the rows and not the errors. A
   `rough_fit` comes first, and takes its place if it shows no error.
2. It flags the residuals that are separated by a gap, or that form a scattered second population,
   unless they are the large amounts of a skewed target.
3. It keeps flagged rows that `X` can pick out, since those are a real group.
4. It chooses Huber's loss if the remaining noise is symmetric with heavy tails, and otherwise
   squared loss. Either one then estimates the mean.

The test for a gap comes last in this file. `leverage.py` applies it to the columns of `X`.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from jaxfit._auto.predictions import point_predictions
from jaxfit._auto.rough_fit import LEARNING_RATE, N_ROUNDS, rough_fit
from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.model import Ensemble
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import Dataset
from jaxfit._data.samples import Sample, quantile, select_quantile
from jaxfit._data.sparse import Matrix
from jaxfit._data.targets import is_structure
from jaxfit._kernels import NORMAL_MAD
from jaxfit._status import warn
from jaxfit.losses import Huber, Loss, Squared

_SCREEN = BoostingConfig(n_trees=N_ROUNDS, learning_rate=LEARNING_RATE)
"""The screening fit ignores the user's own rounds and rate."""
_ROUGH_STRICTNESS = 0.4
"""The rough fit's residuals differ a little from the booster's, so this share of the evidence
against a row is enough to call for the booster."""
_MAX_ERROR_SHARE = 0.3
"""A population of errors may hold at most this share of the rows."""
MIN_POPULATION = 5
"""It takes this many far rows, or distinct far values, to be more than an accident."""


_NINES = 10.0 ** np.arange(3, 13) - 1
CODES = np.concatenate([_NINES, _NINES - 1, _NINES - 2, _NINES / 9 * 8, _NINES / 9 * 7])
"""The usual stand-ins for a missing value, of either sign: 999, 998, 997, 888, 777, 9999, ..."""


class Screening(NamedTuple):
    """The result of `screen_targets`."""

    loss: Loss
    """The loss with which to fit the rows that are kept."""
    outliers: np.ndarray
    """`(n,)` flags for the training rows to set aside."""
    validation: Dataset | None
    """The validation rows without their own gross errors."""


def screen_targets(rows: Dataset, validation: Dataset | None, **options: Any) -> Screening:
    """Find the gross errors among the targets, warn of them, and choose a loss for the other rows.

    With `(n, K)` targets, an error in any column sets its row aside, and Huber's loss is chosen
    only if it suits every column. `options` are passed to each call of `fit_boosting`.
    """
    if is_structure(rows.y):
        raise ValueError(
            "A tuple or dict of targets needs a loss that takes it, such as 'cox' or 'ranking'."
        )
    columns = [
        _screen_column(
            _with_one_target(rows, k),
            None if validation is None else _with_one_target(validation, k),
            options,
        )
        for k in range(rows.y[0].size)
    ]
    outliers, n_held = np.any([column.errors for column in columns], axis=0), 0
    if validation is not None:
        is_error = np.any([column.validation_errors for column in columns], axis=0)
        if not is_error.all():
            validation, n_held = validation.take(~is_error), int(is_error.sum())
    announce(rows, outliers, "their targets look like gross errors", "loss='squared'", n_held)
    return Screening(
        loss=Huber() if all(column.suits_huber for column in columns) else Squared(),
        outliers=outliers,
        validation=validation,
    )


def announce(rows: Dataset, outliers: np.ndarray, fault: str, cure: str, n_held: int = 0) -> None:
    """Warn that the `outliers` among `rows` are set aside, and `n_held` validation rows, if any.

    `fault` says what is wrong with them, and `cure` is the argument that keeps them.
    """
    if not (outliers.any() or n_held):
        return
    weights = rows.total_weights
    sizes = np.abs(np.asarray(rows.y, np.float64)).reshape(rows.n_rows, -1)
    totals = weights[:, None] * np.where(weights[:, None] > 0, sizes, 0)
    # Each of several targets has its own units, so the largest of their shares is given.
    share = (totals[outliers].sum(axis=0) / np.maximum(totals.sum(axis=0), 1e-300)).max()
    validation = f" {n_held:,} validation row(s) were set aside too." if n_held else ""
    warn(
        f"{outliers.sum():,} of {rows.n_rows:,} rows were set aside, since {fault}. They hold "
        f"{100 * share:.3g}% of the total of |y|, and outliers_ flags them.{validation} To fit "
        f"every row, pass {cure}."
    )


def _with_one_target(rows: Dataset, k: int) -> Dataset:
    """`rows` with `y` replaced by its column `k` minus the offset."""
    targets = rows.y.reshape(len(rows.y), -1)
    if rows.offset is not None:
        with np.errstate(invalid="ignore"):
            targets = targets - rows.offset.reshape(len(targets), -1)
    # Validation targets with too few columns are refused later, by the fit.
    return rows._replace(y=targets[:, k % targets.shape[1]], offset=None)


class _ColumnScreening(NamedTuple):
    """What `_screen_column` finds. The errors are flags, one for each row."""

    suits_huber: bool
    errors: np.ndarray
    validation_errors: np.ndarray


def _screen_column(
    rows: Dataset, validation: Dataset | None, options: dict[str, Any]
) -> _ColumnScreening:
    """Take the module's four steps for `(n,)` targets."""

    def flags_by(model: Ensemble, strictness: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The training rows' predictions, their errors, and the validation rows' errors."""
        predicted = point_predictions(model, rows.X)
        errors = _flag_errors(rows.y, predicted, rows.counts, strictness)
        if validation is None:
            return predicted, errors, np.zeros(0, bool)
        # The validation rows may be too few to show a gap, so they join the training rows.
        joint_errors = _flag_errors(
            np.append(rows.y, validation.y),
            np.append(predicted, point_predictions(model, validation.X)),
            np.append(rows.counts, validation.counts),
            strictness,
        )
        return predicted, errors, joint_errors[rows.n_rows :]

    # A rough fit of a sample is enough to show that a table has no errors. It may miss a small real
    # group, though, so no row is set aside on its word.
    rough = rough_fit(_sample_to_fit(rows), options["categorical"], options["max_bins"])
    if rough is not None:
        predicted, errors, validation_errors = flags_by(rough, _ROUGH_STRICTNESS)
    if rough is None or errors.any() or validation_errors.any():
        model = fit_boosting(
            rows.X, rows.y, Huber(), config=_SCREEN, progress=False, **rows.weighting, **options
        )
        predicted, errors, validation_errors = flags_by(model, 1)
    group_tree = _fit_group_tree(rows, errors, options)
    is_in_group = _lies_in_group(group_tree, rows.X)
    errors &= ~is_in_group
    if validation is not None:
        validation_errors &= ~_lies_in_group(group_tree, validation.X)
    # Huber's loss would treat a real group as the outliers that it first appeared to be.
    suits_huber = not is_in_group.any() and _suits_huber(rows.without(errors), predicted)
    return _ColumnScreening(
        suits_huber=suits_huber, errors=errors, validation_errors=validation_errors
    )


def _sample_to_fit(rows: Dataset) -> Dataset:
    """A `Sample` of a long table, in which each row counts once. A short table is kept whole."""
    if (sample := Sample.of(rows.counts)).is_whole:
        return rows
    X = rows.X._take(sample.rows) if isinstance(rows.X, BinnedTable) else rows.X[sample.rows]
    return Dataset(X=X, y=rows.y[sample.rows])


# Step 2: flagging the errors.

_TAIL_SCALES = 4
_FAR_SCALES = 7
_FAR_PER_TAIL_ROW = 3
_MIN_FAR_ROWS = 10
_RANGE_PER_ASYMMETRY = 5
_MIN_PREDICTION_RANK, _MAX_PREDICTION_RANK = 0.2, 0.8
_PILE_ONE_IN = 50
_MIN_PILE_ROWS = 4
_MIN_TARGET_SKEW, _MIN_NOISE_SKEW = 0.2, 0.1
_MIN_NOISE_GROWTH = 3
_MAX_SHORT_SIDE_SHARE = 0.1
_MIN_AMOUNT_SPREAD = 1.5
_MAX_AMOUNT_RATIO = 1000


def _flag_errors(
    targets: np.ndarray, predicted: np.ndarray, counts: np.ndarray, strictness: float = 1
) -> np.ndarray:
    """`(n,)` flags for the residuals beyond a gap and `_scattered_errors`, less `_real_amounts`.

    `strictness` multiplies the least logarithmic width of a gap, and the fewest scattered errors.
    """
    errors = separated_by_gap(targets, predicted, counts, is_final=True, strictness=strictness)
    remaining = counts * ~errors if errors.any() else counts
    scattered = _scattered_errors(targets, predicted, remaining, strictness)
    is_far = errors if scattered is None else errors | scattered
    real = _real_amounts(targets, predicted, counts, is_far)
    return is_far if real is None else errors & ~real


def _real_amounts(
    targets: np.ndarray, predicted: np.ndarray, counts: np.ndarray, is_far: np.ndarray
) -> np.ndarray | None:
    """`(n,)` flags for the far rows that are large amounts of a skewed target, or None if none is.

    Codes are never among them: the `CODES`, and values that are 5 times as common as the typical
    far or ordinary one. Nor are values that a further gap separates from the far ones. The rest are
    real if:

    - The other targets are skewed to one side, by over 0.2.
    - Their noise is skewed that way by over 0.1, or is 3 times as wide in the outer third of the
      predictions as in the inner third.
    - At most a tenth of the far targets lie beyond the other rows' short side.
    - They have a spread of their own: 5 distinct values, and residuals with `q90 > 1.5 * q10`.
      Labels that were all raised by one large number have none.
    - Their median residual is at most 1,000 times the range of the other targets.
    """
    far = np.flatnonzero(is_far)
    if len(far) < MIN_POPULATION:
        return None
    bulk = Sample.of(counts * ~is_far)
    ordinary = targets[bulk.rows]
    skew = _skew(ordinary, bulk.counts)
    side = np.sign(skew)
    means = side * predicted[bulk.rows]
    noise = side * ordinary - means
    low, high = quantile(means, bulk.counts, [1 / 3, 2 / 3])
    inner, outer = (
        quantile(np.abs(noise), bulk.counts * third, 0.5) for third in (means <= low, means >= high)
    )
    is_of_amounts = _skew(noise, bulk.counts) > _MIN_NOISE_SKEW or outer > _MIN_NOISE_GROWTH * inner
    if abs(skew) <= _MIN_TARGET_SKEW or not is_of_amounts:
        return None

    index = np.unique(targets[far], return_inverse=True)[1]
    repeats = np.bincount(index, counts[far])
    ordinary_repeats = np.bincount(np.unique(ordinary, return_inverse=True)[1], counts[bulk.rows])
    usual = min(np.median(repeats), np.median(ordinary_repeats))
    far = far[(repeats[index] < MIN_POPULATION * usual) & ~np.isin(np.abs(targets[far]), CODES)]
    if len(far) < MIN_POPULATION:
        return None
    far = far[~separated_by_gap(targets[far], predicted[far], counts[far], is_final=True)]
    is_short = side * targets[far] < (side * ordinary).min()
    if counts[far] @ is_short > _MAX_SHORT_SIDE_SHARE * counts[far].sum():
        return None
    far = far[~is_short]
    if len(np.unique(targets[far])) < MIN_POPULATION:
        return None
    q10, q50, q90 = quantile(np.abs(targets[far] - predicted[far]), counts[far], [0.1, 0.5, 0.9])
    if q90 <= _MIN_AMOUNT_SPREAD * q10 or q50 > _MAX_AMOUNT_RATIO * np.ptp(ordinary):
        return None
    is_real = np.zeros(len(targets), bool)
    is_real[far] = True
    return is_real


def _skew(values: np.ndarray, counts: np.ndarray) -> float:
    """`(q98 + q02 - 2*q50) / (q98 - q02)`, from -1 to 1. It is 0 for symmetric values."""
    low, median, high = quantile(values, counts, [0.02, 0.5, 0.98])
    return (high + low - 2 * median) / (high - low) if high > low else 0


def _scattered_errors(
    targets: np.ndarray, predicted: np.ndarray, counts: np.ndarray, strictness: float
) -> np.ndarray | None:
    """`(n,)` flags for a second population that is scattered widely around the first, or None.

    Such errors leave no gap, because some of them fall near the truth by chance. Let a row's size
    be `|residual - median residual|` in robust standard deviations. Call the row far if its size
    is over 7, and part of the tail if it is from 4 to 7. All rows over 4 are flagged if:

    - `n_far > 3 * n_tail + 10`. Even Cauchy noise has only about 1.3 far rows for each in the tail.
    - The far rows are at most 30% of all rows.
    - The rows under 4 are symmetric: their quantiles have `|q95 + q05 - 2*q50| < (q95 - q05) / 5`.
    - The far rows' median prediction lies between the 20% and 80% quantiles of all predictions.
      Noise that grows with the mean would put them at one end.
    - The targets do not pile up at a bound.
    """
    sample = Sample.of(counts)
    if _piles_at_a_bound(targets[sample.rows], sample.counts):
        return None
    all_sizes = targets - predicted
    all_sizes -= quantile(all_sizes[sample.rows], sample.counts, 0.5)
    np.abs(all_sizes, out=all_sizes)

    sample = sample.with_tail(all_sizes, counts)
    sizes, repeats = all_sizes[sample.rows], sample.counts
    scale = quantile(sizes, repeats, 0.5) / NORMAL_MAD
    far = repeats * (sizes > _FAR_SCALES * scale)
    far_or_tail = repeats * (sizes > _TAIL_SCALES * scale)
    explained_by_tail = strictness * (_FAR_PER_TAIL_ROW * (far_or_tail - far).sum() + _MIN_FAR_ROWS)
    if scale == 0 or not explained_by_tail < far.sum() <= _MAX_ERROR_SHARE * repeats.sum():
        return None

    means = predicted[sample.rows]
    residuals = targets[sample.rows] - means
    low, median, high = quantile(residuals, repeats - far_or_tail, [0.05, 0.5, 0.95])
    is_symmetric = abs(high + low - 2 * median) < (high - low) / _RANGE_PER_ASYMMETRY
    prediction_rank = repeats @ (means < quantile(means, far, 0.5)) / repeats.sum()
    if not (is_symmetric and _MIN_PREDICTION_RANK < prediction_rank < _MAX_PREDICTION_RANK):
        return None
    return (all_sizes > _TAIL_SCALES * scale) & (counts > 0)


def _piles_at_a_bound(targets: np.ndarray, counts: np.ndarray) -> bool:
    """Whether over one row in 50, and over 4 rows, hold the smallest target or the largest.

    Noise that is cut off at a bound is skewed in each row, even if all rows together look
    symmetric.
    """
    largest_pile = max(counts @ (targets == bound) for bound in (targets.min(), targets.max()))
    return largest_pile > max(counts.sum() / _PILE_ONE_IN, _MIN_PILE_ROWS)


# Step 3: keeping real groups.

_GROUP_CHANCE = 1e-5
_MIN_GROUP_PURITY = 0.9


def _fit_group_tree(rows: Dataset, flags: np.ndarray, options: dict[str, Any]) -> Ensemble | None:
    """A tree of depth 2 that predicts the `(n,)` flags from `X`, or None if too few are set.

    Errors fall anywhere in `X`. If the tree finds a leaf of flagged rows, they are a real group
    that was too small for the screening fit to learn. With a share `s` of the rows flagged, `m`
    of them fill a corner of some two of `p` columns with a chance of about `p**2 * s**m`. A leaf
    needs the `m` rows that bring this down to 1e-5, and at least 5.

    Errors may also crowd into one region, and fill a corner of it far more easily. So if a mixed
    leaf has a larger share than the table, the tree is grown again with that share as `s`.
    """

    def min_rows_at(share: float) -> float:
        return max(np.log(_GROUP_CHANCE / rows.X.shape[1] ** 2) / np.log(share), MIN_POPULATION)

    def grow(min_rows: float) -> Ensemble:
        return fit_boosting(
            rows.X,
            flags,
            Squared(),
            frequency=rows.frequency,
            n_trees=1,
            learning_rate=1,
            max_depth=2,
            l2=0,
            min_leaf_weight=min_rows,
            **options,
        )

    n_flagged = rows.counts[flags].sum()
    share = max(n_flagged, 1) / max(rows.counts.sum(), 2)
    if n_flagged < (min_rows := min_rows_at(share)):
        return None
    tree = grow(min_rows)
    predicted = point_predictions(tree, rows.X)
    if predicted.max() <= _MIN_GROUP_PURITY:
        return None
    shares, leaves = np.unique(predicted, return_inverse=True)
    # A real group's edge may spill into the next leaf, so `min_rows` flags there are overlooked.
    excess = shares - min_rows / np.maximum(np.bincount(leaves, rows.counts), 1)
    local_share = excess[shares <= _MIN_GROUP_PURITY].max(initial=0)
    return grow(min_rows_at(local_share)) if local_share > share else tree


def _lies_in_group(group_tree: Ensemble | None, X: Matrix) -> np.ndarray:
    """`(n,)` flags for the rows of `X` in a leaf whose training rows were over 90% flagged."""
    if group_tree is None:
        return np.zeros(X.shape[0], bool)
    return point_predictions(group_tree, X) > _MIN_GROUP_PURITY


# Step 4: choosing the loss.

_HEAVY_TAIL_RATIO = 2.5
_VERY_HEAVY_TAIL_RATIO = 4
_MIN_MARGIN_RANGES = 2
_WIDE_MARGIN_RANGES = 3
_MARGIN_PER_BIAS = 100
_BIAS_STANDARD_ERRORS = 2
_CLIP_QUANTILE = 0.98
_MAX_SKEW_Z = 2.5
_MAX_SKEW_Z_IF_VERY_HEAVY = 4


def _suits_huber(rows: Dataset, predicted: np.ndarray) -> bool:
    """Whether the noise has heavy tails, and is so symmetric that Huber's loss finds its mean.

    Let `r` be the residuals minus their median. Let the margin be the distance from the targets'
    mean to their nearer extreme: targets of one sign have a mean at least that far from zero.
    All of these must hold.

    - The tails are heavy: `min(-q01, q99) > 2.5 * (q75 - q25)` for the quantiles of `r`. The ratio
      is 1.7 for normal noise, and 3 for Student's t with 3 degrees of freedom.
    - The targets do not pile up at a bound, and the margin is over twice their interquartile range.
    - The bias `|mean(r)|` is at most a hundredth of the margin.
    - With `r` clipped at the 98% quantile of `|r|`, its mean is within 2.5 standard errors of zero.

    Squared loss does so badly on very heavy tails that it then needs more evidence. If the tail
    ratio is over 4 and the margin is over 3 ranges, the bias may be larger by 2 standard errors,
    and the clipped mean may be 4 standard errors from zero.
    """
    sample = Sample.of(rows.counts)
    sampled = rows.y[sample.rows] - predicted[sample.rows]
    sampled -= quantile(sampled, sample.counts, 0.5)
    q01, q25, q75, q99 = quantile(sampled, sample.counts, [0.01, 0.25, 0.75, 0.99])
    tail, residual_range = min(-q01, q99), q75 - q25
    is_bounded = _piles_at_a_bound(rows.y[sample.rows], sample.counts)
    if is_bounded or tail <= _HEAVY_TAIL_RATIO * residual_range:
        return False

    # A skew that is too slight to show in the sample may still matter, so all rows are used. Those
    # that do not count may hold NaN, and get harmless values.
    counts, weights, targets = rows.counts, rows.total_weights, rows.y.copy()
    is_absent, total_weight = counts == 0, weights.sum()
    targets[is_absent] = targets[sample.rows[0]]
    residuals = targets - predicted
    residuals[is_absent] = 0
    residuals -= select_quantile(residuals, counts, 0.5)

    mean = np.einsum("i,i", weights, targets) / total_weight
    margin = min(mean - targets.min(), targets.max() - mean)
    target_range = np.ptp(quantile(targets[sample.rows], sample.counts, [0.25, 0.75]))
    if margin <= _MIN_MARGIN_RANGES * target_range:
        return False
    is_very_heavy = (
        margin > _WIDE_MARGIN_RANGES * target_range
        and tail > _VERY_HEAVY_TAIL_RATIO * residual_range
    )
    max_bias = margin / _MARGIN_PER_BIAS
    if is_very_heavy:
        standard_error = np.sqrt(weights @ residuals**2 / total_weight / counts.sum())
        max_bias = max_bias + _BIAS_STANDARD_ERRORS * standard_error
    if abs(weights @ residuals) / total_weight > max_bias:
        return False

    # Unclipped, the largest residuals would inflate the standard error and hide a skew.
    limit = quantile(np.abs(sampled), sample.counts, _CLIP_QUANTILE)
    if limit == 0:
        return True
    clipped = np.clip(residuals, -limit, limit, out=residuals)
    variance_of_sum = sample.counts @ (np.clip(sampled, -limit, limit) / limit) ** 2
    max_z = _MAX_SKEW_Z_IF_VERY_HEAVY if is_very_heavy else _MAX_SKEW_Z
    return abs(counts @ clipped) / limit <= max_z * np.sqrt(variance_of_sum)


# The test for a gap.

_MIN_GAP_RATIO = 3
_SURE_GAP_RATIO = 50
_FINAL_EVIDENCE, _PRELIMINARY_EVIDENCE = 7, 4
"""A step in an unbroken tail is taken for a gap about once in `exp(evidence)` times."""
_MAX_PRELIMINARY_SHARE = 0.4
_ROWS_PER_STRAGGLER = 10
_TAIL_INDEX_ROWS = 50
_TAIL_INDEX_PRIOR_ROWS = 5
_COMMON_VALUE_SHARE = 1 / 5
_MAJORITY_SHARE = 1 / 2
_SPREAD_OUT_RATIO = 2
_MIN_DEVIATIONS = 25


def separated_by_gap(
    values: np.ndarray,
    expected: np.ndarray,
    counts: np.ndarray,
    *,
    is_final: bool,
    strictness: float = 1,
) -> np.ndarray:
    """`(n,)` flags for the values whose distance `|value - expected|` lies beyond a gap.

    The distances are sorted, and the rows above the widest gap are removed. That is repeated
    until no gap is left. In a long table the largest distances are taken one by one, and a
    sample stands for the others.

    Args:
        values: shape `(n,)`.
        expected: shape `(n,)`, or one number for all rows.
        counts: shape `(n,)`, how many rows each stands for. A row of count 0 is never flagged.
        is_final: whether flagged rows are dropped without a further test. A gap then needs more
            evidence, and may cut off 30% of the rows in place of 40%.
        strictness: a factor on the least logarithmic width of a gap.
    """
    max_share = _MAX_ERROR_SHARE if is_final else _MAX_PRELIMINARY_SHARE
    evidence = _FINAL_EVIDENCE if is_final else _PRELIMINARY_EVIDENCE
    distances, sample = values - expected, Sample.of(counts)
    np.abs(distances, out=distances)
    resolution = _resolution(values, counts, sample)
    sample = sample.with_tail(distances, counts)
    sizes, repeats = np.maximum(distances[sample.rows], resolution.step), sample.counts

    kept = np.flatnonzero(sizes > 0)
    kept = kept[np.argsort(-sizes[kept])]
    gap, max_rows = None, max_share * repeats.sum()
    n_above_gap = functools.partial(_n_above_gap, evidence=evidence, strictness=strictness)
    while n_far := n_above_gap(np.log(sizes[kept]), repeats[kept].cumsum(), max_rows):
        far, kept = kept[:n_far], kept[n_far:]
        if is_final and resolution.has_majority_value:
            far_quantiles = quantile(distances[sample.rows[far]], repeats[far], [0.1, 0.5, 0.9])
            variance = np.cov(values[sample.rows[kept]], aweights=repeats[kept], ddof=0)
            if _is_natural_gap(far_quantiles, sizes[kept[0]], np.sqrt(variance).item()):
                break
        gap, max_rows = sizes[[kept[0], far[-1]]], max_rows - repeats[far].sum()
    return np.zeros(len(values), bool) if gap is None else _rows_beyond(gap, distances, counts)


def _n_above_gap(
    log_sizes: np.ndarray, ranks: np.ndarray, max_rows: float, evidence: float, strictness: float
) -> int:
    """How many of the sorted sizes lie above the widest gap, or 0 if there is no gap.

    Write `L(k)` for the logarithm of the `k`-th largest size. In a power-law tail of index `g`,
    the step `L(k) - L(k + 1)` is exponential with mean `g / k`. A few stragglers may lie inside a
    gap, so it is measured down to rank `b = k + 1 + k // 10`. There is a gap after rank `k` if

        L(k) - L(b) > max(log(3), min(evidence * g / k, log(50)) + g * log(b / (k + 1))).

    The index `g` is the slope of `-L` against the log of the rank, over up to 50 rows below `b`.
    It is shrunk towards 1, that of Cauchy's tail, as if by 5 more rows.

    Args:
        log_sizes: shape `(m,)`, in falling order.
        ranks: shape `(m,)`, how many rows are at least as large as each.
        max_rows: how many rows may lie above the gap.
        evidence: minus the log of the chance of a false gap.
        strictness: a factor on the right side.
    """
    k = ranks[:-1][ranks[:-1] <= max_rows]
    if not len(k):
        return 0

    def log_size_at(rank: np.ndarray) -> np.ndarray:
        return log_sizes[np.minimum(np.searchsorted(ranks, rank), len(log_sizes) - 1)]

    below = k + 1 + k // _ROWS_PER_STRAGGLER
    # The rows that tie for the smallest size say nothing about the tail.
    n_informative = ranks[log_sizes > log_sizes[-1]].max(initial=0)
    n_tail = np.clip((n_informative - below) // 2, 1, _TAIL_INDEX_ROWS)
    slope = (log_size_at(below) - log_size_at(below + n_tail)) / np.log1p(n_tail / below)
    tail_index = (n_tail * slope + _TAIL_INDEX_PRIOR_ROWS) / (n_tail + _TAIL_INDEX_PRIOR_ROWS)
    by_chance = np.minimum(evidence * tail_index / k, np.log(_SURE_GAP_RATIO))
    by_chance += tail_index * np.log(below / (k + 1))
    least_width = strictness * np.maximum(by_chance, np.log(_MIN_GAP_RATIO))
    is_gap = log_size_at(k) - log_size_at(below) > least_width
    steps = np.where(is_gap, -np.diff(log_sizes[: len(k) + 1]), 0)
    return int(steps.argmax()) + 1 if steps.any() else 0


class _Resolution(NamedTuple):
    """How coarse some values are."""

    step: float
    """Smaller distances are raised to this one, so that they make no gap."""
    has_majority_value: bool
    """Whether one value fills over half of the rows."""


def _resolution(values: np.ndarray, counts: np.ndarray, sample: Sample) -> _Resolution:
    """The distance at which `(n,)` values lie apart without any error among them.

    Whole numbers lie 1 apart, so the step is the smallest difference between two values. Amounts
    such as insurance claims also lie apart from their many zeros. So if one value fills a fifth
    of the rows, the step is the distance from it within which a third of the other values lie.
    """
    distinct, index = np.unique(values[sample.rows].astype(np.float64), return_inverse=True)
    shares = np.bincount(index, sample.counts) / sample.counts.sum()
    if shares.max() < _COMMON_VALUE_SHARE:
        return _Resolution(step=np.diff(distinct).min(), has_majority_value=False)
    mode = distinct[shares.argmax()]
    # The other values may be too rare for the first sample to hold any.
    others = np.unique(values[Sample.of(counts * (values != mode)).rows].astype(np.float64))
    if not len(others):
        return _Resolution(step=0, has_majority_value=False)
    step = np.sort(np.abs(others - mode))[(len(others) - 1) // 3]
    return _Resolution(step=step, has_majority_value=shares.max() > _MAJORITY_SHARE)


def _is_natural_gap(far_quantiles: np.ndarray, largest_kept: float, deviation: float) -> bool:
    """Whether a gap may be genuine, among values that mostly equal one number.

    Counts, price lists and a few rare amounts have gaps of their own. With `q10`, `q50` and `q90`
    the `far_quantiles` of the distances above the gap, it is taken as one of those if `q50` is
    under 25 standard deviations of the values below the gap. It also is if the far rows are spread
    out, `q90 > 2 * q10`, and `q50` is under 50 times the largest distance below the gap.
    """
    q10, q50, q90 = far_quantiles
    is_spread_out = q90 > _SPREAD_OUT_RATIO * q10 and q50 < _SURE_GAP_RATIO * largest_kept
    return is_spread_out or q50 < _MIN_DEVIATIONS * deviation


def _rows_beyond(gap: np.ndarray, distances: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`(n,)` flags for the distances above a gap, which is given as its two ends.

    The gap was found in a sample, so other rows may lie inside it. They are divided at the
    largest ratio between two neighbours.
    """
    low, high = gap
    flags = (distances > low) & (counts > 0)
    inside = np.flatnonzero(flags & (distances < high))
    ordered = np.sort(np.append(gap, distances[inside]))
    flags[inside] = distances[inside] > ordered[np.diff(np.log(ordered)).argmax()]
    return flags
