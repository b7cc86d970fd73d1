"""`RobustRegressor(l1="cv")`: choose the lasso's penalty by cross-validation.

A path of 50 penalties is fitted to all rows, and again without each fold. The penalty whose
held-out predictions have the least loss is chosen. While that is the last one, the path goes on.
`fit_path` absorbs no effects, so with those each penalty has a fit of its own, and there are fewer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxfit._auto.folds import N_FOLDS, Split, units_of
from jaxfit._auto.predictions import raw_predictions
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data
from jaxfit._data.samples import Sample, quantile
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.model import LinearFit
from jaxfit._linear.path import fit_path
from jaxfit._linear.sparse import less_medians
from jaxfit._parallel.devices import array_module
from jaxfit._parallel.programs import program
from jaxfit.losses import Huber, Loss, Squared

_N_PENALTIES, _N_ABSORBING_PENALTIES = 50, 13
_HUBER_THRESHOLD = 1.345
"""In robust standard deviations. It keeps 95% of squared loss's efficiency on normal noise."""


class LassoChoice(NamedTuple):
    """The arguments of `fit_linear` that `choose_lasso` finds."""

    l1: float
    l1_weights: np.ndarray
    """The columns' `(p,)` standard deviations, so that no column's units matter."""


def choose_lasso(
    rows: Dataset,
    loss: Loss | Callable,
    folds: list[Split] | None,
    generator: np.random.RandomState,
    fit: Callable[..., LinearFit],
    **options: Any,
) -> LassoChoice:
    """The penalty that best predicts held-out rows. `options` are passed to `fit_path`.

    Without `folds` they are random, as they are for a sample of the table that those divide.
    `fit(rows, l1=, l1_weights=, bounds=)` is `fit_linear` with the same loss and options.
    """
    present = rows if rows.counts.all() else rows.take(rows.counts > 0)
    deviations = _standard_deviations(present.X, present.total_weights)
    options |= {"l1_weights": deviations, "offset": rows.offset}
    n_penalties = _N_PENALTIES
    if rows.absorb is not None:
        # With the effects of the null fit as an offset, a path starts at the right penalty.
        options["offset"] = raw_predictions(fit(rows, bounds=(0, 0)), rows)
        n_penalties = _N_ABSORBING_PENALTIES
    whole = fit_path(rows.X, rows.y, loss, n_penalties=n_penalties, **rows.weighting, **options)
    fitting = [fold for fold in folds or () if len(fold.held) == rows.n_rows]
    folds = [fold for fold in fitting if rows.counts @ fold.fitted > 0]
    folds = folds or _random_folds(rows, generator)

    # Every row is fitted, but a sample of a long table is enough to score the penalties.
    sample = Sample.of(rows.counts)
    sampled = jax.device_get(rows.take(sample.rows))
    held_counts = [sample.counts * fold.held[sample.rows] for fold in folds]
    places = [np.flatnonzero(counts) for counts in held_counts]
    scored = sampled.take(np.concatenate(places))._replace(
        frequency=np.concatenate([counts[counts > 0] for counts in held_counts])
    )

    def predictions(penalties: np.ndarray, fold: Split, held: np.ndarray) -> np.ndarray:
        training = rows._replace(frequency=np.round(rows.counts * fold.fitted))
        # The loss is a sum over the rows, so fewer rows are balanced by a smaller penalty.
        l1 = penalties * float(training.total_weights.sum() / rows.total_weights.sum())
        if rows.absorb is not None:
            fits = (fit(training, l1=amount, l1_weights=deviations) for amount in l1)
            return np.stack([raw_predictions(model, sampled.take(held)) for model in fits], axis=1)
        path = fit_path(rows.X, rows.y, loss, l1=l1, **training.weighting, **options)
        return _path_predictions(path, sampled.take(held))

    penalties = latest = np.asarray(whole.l1)
    raw = np.zeros((scored.n_rows, 0))
    while True:
        pairs = zip(folds, places, strict=True)
        raw = np.hstack([raw, np.vstack([predictions(latest, *pair) for pair in pairs])])
        best = np.nanargmin(scored.total_weights @ _excess_losses(whole, scored, raw))
        # A penalty that is lost in the rounding of the largest gradient is as good as none.
        is_lost = penalties[-1] < penalties[0] * np.finfo(penalties.dtype).eps
        if best < len(penalties) - 1 or is_lost:
            return LassoChoice(l1=penalties[best], l1_weights=deviations)
        latest = latest * (latest[-1] / latest[0]) * (latest[1] / latest[0])
        penalties = np.append(penalties, latest)


def _standard_deviations(X: Matrix, weights: np.ndarray) -> np.ndarray:
    """The columns' `(p,)` weighted standard deviations."""
    if not is_sparse(X):
        xp, shares = array_module(X), weights / weights.max()
        means = xp.average(X, axis=0, weights=shares)[None]
        return np.asarray(xp.average(xp.square(X - means), axis=0, weights=shares)) ** 0.5
    # `E[x**2] - E[x]**2` keeps a table sparse, but cancels if a mean dwarfs its deviation. No mean
    # does once the column's median has been subtracted.
    centred, shares = less_medians(X, weights > 0)[0], weights / weights.sum()
    return np.maximum(shares @ centred.power(2) - np.square(shares @ centred), 0) ** 0.5


def _random_folds(rows: Dataset, generator: np.random.RandomState) -> list[Split]:
    """Up to five folds, in which copies or clusters stay whole: those of the first way, of two."""
    if rows.groups is not None:
        rows = rows._replace(groups=rows.groups[:, 0])
    units = units_of(rows, Squared())
    units = np.arange(rows.n_rows) if units is None else units
    present = np.flatnonzero(np.bincount(units, rows.counts))
    if len(present) < 2:
        raise ValueError("l1='cv' needs more than one sample or cluster. Pass a number as l1.")
    by_unit = np.zeros(units.max() + 1, int)
    by_unit[generator.permutation(present)] = np.arange(len(present)) % N_FOLDS
    folds = by_unit[units]
    return [Split(fitted=folds != fold, held=folds == fold) for fold in range(folds.max() + 1)]


def _path_predictions(path: LinearFit, rows: Dataset) -> np.ndarray:
    """The `(n, m)` raw predictions of a path of `m` penalties, in float64."""
    x_centres, coef, base, y_centre = (
        np.asarray(array, np.float64)
        for array in (path._x_centres, path.coef, path._base, path._y_centre)
    )
    centre = x_centres[0].sum(axis=0)
    raw = rows.X @ coef.T - coef @ centre if is_sparse(rows.X) else (rows.X - centre) @ coef.T
    raw = raw + base + y_centre
    return raw if rows.offset is None else raw + rows.offset[:, None]


def _excess_losses(path: LinearFit, rows: Dataset, raw: np.ndarray) -> np.ndarray:
    """Each row's loss at its `(n, m)` held-out raw predictions, minus the least of its `m` losses.

    Subtracting the least changes no comparison, and keeps one huge loss from swamping the sum.

    A smooth loss of the residual is replaced by Huber's, so that outliers do not choose the
    penalty. All penalties share its threshold, which comes from the smallest of their robust
    scales. A loss with a link or a kink is its own score.
    """
    loss, scale = jax.tree.map(lambda leaf: leaf[0], path.loss), 1.0
    if loss.is_residual and not loss.is_kinked:
        sizes = np.abs(rows.y[:, None] - raw)
        robust_scale = np.nanmin(quantile(sizes, rows.total_weights, 0.5)) / NORMAL_MAD
        loss, scale = Huber(_HUBER_THRESHOLD), robust_scale or sizes.mean() or 1.0
    with jax.enable_x64(True):
        losses = np.asarray(_losses_by_column(loss, raw / scale, rows.y.astype(np.float64) / scale))
    return losses - np.fmin.reduce(losses, axis=1, keepdims=True)


@program()
def _losses_by_column(loss: Loss, raw: Data, targets: Data) -> Array:
    return jax.vmap(lambda column: loss(column, targets), in_axes=1, out_axes=1)(raw)
