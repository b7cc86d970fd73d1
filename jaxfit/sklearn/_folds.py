"""Dealing rows into the folds that a booster's pilots hold out."""

from typing import Any

import numpy as np

from jaxfit._boosting.automatic import N_FOLDS
from jaxfit._data.dataset import Dataset
from jaxfit._data.samples import FEW_ROWS
from jaxfit._data.sparse import is_sparse
from jaxfit._data.targets import is_structure
from jaxfit._parallel.devices import array_module
from jaxfit.losses import Cox, Ranking

_RARE_ROWS = 10_000
_HANDS = 2**16
"""The random folds at which the hands begin repeat after this many."""


def fold_shares(
    rows: Dataset, loss: Any, generator: np.random.RandomState, n_folds: int = N_FOLDS
) -> np.ndarray:
    """`(n_folds, n)`: the share of each row's copies in the first folds. A query stays whole."""
    if isinstance(loss, Ranking):
        queries, index = np.unique(rows.y[1], return_inverse=True)
        is_present = np.bincount(index, rows.counts, len(queries)) > 0
        return _dealt(is_present.astype(float), generator, n_folds)[:, index]
    if (order := _order(rows.X, rows.y[1] if isinstance(loss, Cox) else rows.y)) is None:
        return _dealt(rows.counts, generator, n_folds)
    shares = np.empty_like(dealt := _dealt(rows.counts[order], generator, n_folds))
    shares[:, order] = dealt
    return shares


def _order(X: Any, labels: Any) -> np.ndarray | None:
    """The order in which to deal the rows, or None for that in which they came.

    Each fold then has its share of every class, and the rows' given order hardly matters.
    """
    strata = None if is_structure(labels) else labels.reshape(len(labels), -1)[:, 0]
    if X.shape[0] > FEW_ROWS:
        # Among so many rows, chance can leave a fold short only of a rare class. NumPy sorts
        # 16-bit integers in linear time.
        if strata is None or strata.dtype.kind not in "biu":
            return None
        sizes = np.bincount(codes := strata.astype(np.uint16))
        return np.argsort(codes, kind="stable") if sizes[sizes > 0].min() < _RARE_ROWS else None
    first = X[:, :3].toarray() if is_sparse(X) else X[:, :3]
    order = np.asarray(array_module(first).lexsort(first.T))
    return order if strata is None else order[np.argsort(strata[order], kind="stable")]


def _dealt(counts: np.ndarray, generator: np.random.RandomState, n_folds: int) -> np.ndarray:
    """The copies are dealt in turn, and each hand begins at a random fold."""
    firsts = generator.randint(N_FOLDS, size=_HANDS, dtype=np.int8)
    turns = (firsts[None] + np.arange(n_folds)[:, None]) % N_FOLDS
    # Whether each fold gets each copy, until the hands repeat.
    is_held = (turns[..., None] == np.arange(N_FOLDS)).reshape(n_folds, -1)
    if counts.max() <= 1:
        shares, present = np.zeros((n_folds, len(counts)), bool), counts > 0
        for fold, pattern in zip(shares, is_held, strict=True):
            fold[present] = np.resize(pattern, np.count_nonzero(present))
        return shares
    n_cycles, n_left = np.divmod(np.append(0, counts.cumsum()), N_FOLDS * _HANDS)
    n_held = n_cycles * _HANDS + np.pad(is_held.cumsum(1), ((0, 0), (1, 0)))[:, n_left.astype(int)]
    return np.diff(n_held) / np.maximum(counts, 1)
