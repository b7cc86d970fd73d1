"""Dealing rows into the folds that a booster's pilots hold out."""

from typing import Any

import numpy as np

from jaxfit._boosting.automatic import N_FOLDS
from jaxfit._data.sparse import is_sparse
from jaxfit._data.targets import is_structure
from jaxfit.losses import Cox, Ranking
from jaxfit.sklearn._base import Dataset


def fold_shares(rows: Dataset, loss: Any, generator: np.random.RandomState) -> np.ndarray:
    """`(N_FOLDS, n)`: the share of each row's copies in each fold. A query stays whole."""
    if isinstance(loss, Ranking):
        queries, index = np.unique(rows.y[1], return_inverse=True)
        is_present = np.bincount(index, rows.counts, len(queries)) > 0
        return _dealt(is_present.astype(float), generator)[:, index]
    labels = rows.y[1] if isinstance(loss, Cox) else rows.y
    strata = [] if is_structure(labels) else [labels.reshape(len(labels), -1)[:, 0]]
    # Each fold then has its share of every class, and the rows' own order hardly matters.
    first = rows.X[:, :3]
    order = np.lexsort([*(first.toarray() if is_sparse(first) else first).T, *strata])
    return _dealt(rows.counts[order], generator)[:, np.argsort(order)]


def _dealt(counts: np.ndarray, generator: np.random.RandomState) -> np.ndarray:
    """The copies are dealt in turn, and each hand begins at a random fold."""
    hands, n_dealt = np.divmod(np.append(0, counts.cumsum()), N_FOLDS)
    firsts = generator.randint(N_FOLDS, size=2**16, dtype=np.int8)[(hands % 2**16).astype(int)]
    held = (hands + ((firsts + fold) % N_FOLDS < n_dealt) for fold in range(N_FOLDS))
    return np.array([np.diff(own) / np.maximum(counts, 1) for own in held])
