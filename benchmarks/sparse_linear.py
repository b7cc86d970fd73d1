"""Penalised fits of a wide sparse table beside scikit-learn's, in time and peak memory."""

from functools import partial

import numpy as np
from scipy import sparse
from sklearn.linear_model import Lasso, LogisticRegression, Ridge

import jaxfit
from benchmarks.timing import in_new_process, peak_bytes, race
from jaxfit import losses

ROW_ENTRIES = 20
KINDS = {
    "Ridge": (losses.Squared(), {"l2": 2.0}),
    "Lasso": (losses.Squared(), {"l1": 5.0}),
    "LogisticRegression": (losses.Logistic(), {"l2": 1.0}),
}


def run(rows: int, repeats: int) -> None:
    n = rows // 5
    X_new, _, truth = _table(n, 1)
    for kind, (loss, penalty) in KINDS.items():
        X, y, _ = _table(n, 0, kind)
        fits = {"jaxfit": partial(_jaxfit, kind), kind: partial(_sklearn, kind)}
        race(
            f"{n:,} x {X.shape[1]:,} with {ROW_ENTRIES} entries a row, {loss!r}, {penalty}",
            {name: partial(fit, X, y) for name, fit in fits.items()},
            lambda coef: np.abs(coef[0] + X_new @ coef[1:] - truth).mean(),
            repeats,
            metric="MAE of the raw predictions",
        )
        for name, fit in fits.items():
            extra = in_new_process(_extra_memory, fit, n, kind)
            print(f"- {name}: a first fit raises the peak of memory by {extra / 1e6:.0f} MB")


def _table(n: int, seed: int, kind: str = "") -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Counts of words that are common or rare, their labels, and the true raw predictions."""
    rng, p = np.random.default_rng(seed), n // 4
    columns = (p ** rng.random(n * ROW_ENTRIES)).astype(np.int32)
    starts = np.arange(n + 1, dtype=np.int32) * ROW_ENTRIES
    X = sparse.csr_array((np.ones(len(columns)), columns, starts), (n, p))
    X.sum_duplicates()
    truth = X @ (np.sin(np.arange(p)) * (np.arange(p) % 5 == 0))
    if kind == "LogisticRegression":
        return X, 1.0 * (rng.logistic(size=n) < truth), truth
    return X, truth + rng.standard_normal(n) / 2, truth


def _extra_memory(fit: partial, n: int, kind: str) -> int:
    """Compiler included."""
    X, y, _ = _table(n, 0, kind)
    before = peak_bytes()
    fit(X, y)
    return peak_bytes() - before


def _jaxfit(kind: str, X: sparse.csr_array, y: np.ndarray) -> np.ndarray:
    loss, penalty = KINDS[kind]
    fit = jaxfit.fit_linear(X, y, loss, **penalty)
    return np.append(fit.intercept, fit.coef)


def _sklearn(kind: str, X: sparse.csr_array, y: np.ndarray) -> np.ndarray:
    # The same objectives as in KINDS. The held-out error shows what looser tolerances cost.
    fit = {
        "Ridge": Ridge(alpha=1.0),
        "Lasso": Lasso(alpha=2.5 / len(y)),
        "LogisticRegression": LogisticRegression(max_iter=1000),
    }[kind].fit(X, y)
    return np.append(fit.intercept_, fit.coef_)
