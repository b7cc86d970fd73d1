"""`l1="cv"`: choosing the lasso's penalty by cross-validation."""

from typing import Any

import jax
import numpy as np

from jaxfit._data.samples import Sample, quantile
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.fit import fit_path
from jaxfit._linear.model import LinearFit
from jaxfit._linear.sparse import less_medians
from jaxfit._parallel.devices import array_module
from jaxfit._parallel.programs import program
from jaxfit.losses import Huber, Loss
from jaxfit.sklearn._base import Dataset

_N_FOLDS, _N_PENALTIES = 5, 50


def cross_validated(
    rows: Dataset, loss: Any, generator: np.random.RandomState, options: dict[str, Any]
) -> dict[str, Any]:
    """The arguments `l1` and `l1_weights` that best predict held-out rows.

    The weights are the columns' standard deviations, so that no column's units matter.
    """
    present = rows if rows.counts.all() else rows.where(rows.counts > 0)
    spreads = _deviations(present.X, present.total)
    options = options | {"l1_weights": spreads, "offset": rows.offset}
    whole = fit_path(rows.X, rows.y, loss, n_penalties=_N_PENALTIES, **rows.weighting, **options)
    penalties, folds = np.asarray(whole.l1), _folds(rows, generator)

    # Every row is fitted, but a sample of a long table is enough to score the penalties.
    drawn, repeats, _ = Sample.of(rows.counts)
    scored = jax.device_get(rows.where(drawn))._replace(counts=repeats)
    raw = np.zeros((len(drawn), _N_PENALTIES))
    for fold in range(folds.max() + 1):
        kept = rows.without(held := folds == fold)
        # The loss is a sum over rows, so fewer of them are balanced by a smaller penalty.
        l1 = penalties * float(kept.total.sum() / rows.total.sum())
        path = fit_path(rows.X, rows.y, loss, l1=l1, **kept.weighting, **options)
        raw[held[drawn]] = _raw_predictions(path, scored.where(held[drawn]))
    scores = scored.total @ _excess_losses(whole, scored, raw)
    return {"l1": penalties[np.nanargmin(scores)], "l1_weights": spreads}


def _deviations(X: Any, weights: np.ndarray) -> np.ndarray:
    """The columns' `(p,)` standard deviations."""
    if not is_sparse(X):
        xp, shares = array_module(X), weights / weights.max()
        centre = xp.average(X, axis=0, weights=shares)[None]
        return np.asarray(xp.average(xp.square(X - centre), axis=0, weights=shares)) ** 0.5
    # Less its median, no column has a mean that dwarfs its deviation.
    moved, shares = less_medians(X, weights > 0)[0], weights / weights.sum()
    return np.maximum(shares @ moved.power(2) - np.square(shares @ moved), 0) ** 0.5


def _folds(rows: Dataset, generator: np.random.RandomState) -> np.ndarray:
    """Each row's `(n,)` fold. A cluster stays together."""
    units = np.arange(len(rows.y)) if rows.clusters is None else rows.clusters
    counted = np.flatnonzero(np.bincount(units, rows.counts))
    if len(counted) < 2:
        raise ValueError("l1='cv' needs more than one sample or cluster. Pass a number as l1.")
    folds = np.zeros(units.max() + 1, int)
    folds[generator.permutation(counted)] = np.arange(len(counted)) % _N_FOLDS
    return folds[units]


def _raw_predictions(path: LinearFit, rows: Dataset) -> np.ndarray:
    """`(n, m)`, in float64."""
    centres, coef, base, y_centre = (
        np.asarray(own, np.float64)
        for own in (path._x_centres, path.coef, path._base, path._y_centre)
    )
    centre = centres[0].sum(axis=0)
    raw = rows.X @ coef.T - coef @ centre if is_sparse(rows.X) else (rows.X - centre) @ coef.T
    raw = raw + base + y_centre
    return raw if rows.offset is None else raw + rows.offset[:, None]


def _excess_losses(path: LinearFit, rows: Dataset, raw: np.ndarray) -> np.ndarray:
    """Each row's `(n, m)` held-out losses less its least, so that a far row drowns no other."""
    loss, scale = jax.tree.map(lambda leaf: leaf[0], path.loss), 1.0
    if loss.is_residual and not loss.is_kinked:
        # Every penalty is judged by one threshold, and no row by more than Huber's slope.
        sizes = np.abs(rows.y[:, None] - raw)
        scale = np.nanmin(quantile(sizes, rows.total, 0.5)) / NORMAL_MAD or sizes.mean() or 1.0
        loss = Huber(1.345)
    with jax.enable_x64(True):
        losses = np.asarray(_each(loss, raw / scale, rows.y.astype(np.float64) / scale))
    return losses - np.fmin.reduce(losses, axis=1, keepdims=True)


@program()
def _each(loss: Loss, raw: Any, targets: Any) -> Any:
    return jax.vmap(lambda own: loss(own, targets), 1, 1)(raw)
