"""Boosting and penalised linear fits on wide sparse tables."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

import jaxfit
from benchmarks import peers
from benchmarks.jobs import boost, log_loss, mean_error
from benchmarks.peers import Job
from benchmarks.report import Contest, Size, at_sizes, shape
from jaxfit import losses

ROW_ENTRIES = 20


def _table(n: int, seed: int, are_words: bool = True) -> tuple[sparse.csr_matrix, np.ndarray]:
    """A table of `n / 4` columns, and the true raw predictions.

    Counts of words are common in some columns and rare in most. Real values are spread evenly.
    """
    rng, p, size = np.random.default_rng(seed), n // 4, n * ROW_ENTRIES
    columns = p ** rng.random(size) if are_words else p * rng.random(size)
    values = np.ones(size) if are_words else rng.random(size)
    starts = np.arange(n + 1, dtype=np.int32) * ROW_ENTRIES
    X = sparse.csr_matrix((values, columns.astype(np.int32), starts), (n, p))
    X.sum_duplicates()
    return X, X @ (np.sin(np.arange(p)) * (np.arange(p) < 200)) * (1 if are_words else 10)


def _boosting(n_trees: int, size: Size, are_words: bool = True) -> Iterator[Contest]:
    job, (X, truth) = Job(size.rounds(n_trees)), _table(size.rows, 0, are_words)
    X, y = X.astype(np.float32), np.random.default_rng(2).normal(truth)
    models = peers.boosters(job, ["hessboost", "LightGBM", "XGBoost"], size.is_small)
    if "LightGBM" in models and not are_words:
        # Bundling takes minutes where no column is common.
        models["LightGBM"].set_params(enable_bundle=False)
    yield Contest(
        f"{job.n_trees} trees on {'counts of words' if are_words else 'real values'}",
        shape(X),
        partial(boost, job, X, y, l2=0, min_leaf_weight=20),
        {name: partial(model.fit, X, y) for name, model in models.items()},
        partial(mean_error, *_table(size.rows, 1, are_words)),
    )


def _linear(size: Size) -> Iterator[Contest]:
    """Each peer has the same objective, and its default tolerance."""
    rng = np.random.default_rng(2)
    (X, truth), (X_new, truth_new) = _table(size.rows, 0), _table(size.rows, 1)
    y, error = rng.normal(truth, 0.5), partial(mean_error, X_new, truth_new)
    for work, penalty, peer in (
        ("Ridge", {"l2": 2.0}, Ridge(alpha=1.0)),
        ("Lasso, after the ridge", {"l1": 5.0}, Lasso(alpha=2.5 / len(y))),
    ):
        ours = partial(jaxfit.fit_linear, X, y, losses.Squared(), **penalty)
        yield Contest(work, shape(X), ours, {"scikit-learn": partial(peer.fit, X, y)}, error)
    labels, labels_new = (1 * (rng.logistic(raw) > 0) for raw in (truth, truth_new))
    yield Contest(
        "Logistic, after the ridge",
        shape(X),
        partial(jaxfit.fit_linear, X, labels, losses.Logistic(), l2=1.0),
        {"scikit-learn": partial(LogisticRegression(max_iter=1000).fit, X, labels)},
        partial(log_loss, X_new, labels_new),
        "Log loss",
    )


_row = partial(at_sizes, "Sparse tables")
ROWS = {
    "sparse-boosting": _row(partial(_boosting, 30), {2000: 1, 20_000: 1}),
    "sparse-linear": _row(_linear, {2000: 1, 20_000: 1}),
}
LONG_ROWS = {
    "large-sparse-boosting": [
        *_row(partial(_boosting, 100), {200_000: 1}),
        *_row(partial(_boosting, 100, are_words=False), {200_000: 1}),
    ],
    "large-sparse-linear": _row(_linear, {200_000: 1}),
}
