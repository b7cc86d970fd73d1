"""Boosting on a wide sparse table, and on a table in files that is never held as floats."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import jaxfit
from benchmarks.timing import in_new_process, peak_bytes, race, seconds, verdict
from jaxfit import losses

ROW_ENTRIES, N_COLUMNS, FILE_ROWS = 20, 28, 1_000_000


def run_sparse(rows: int, repeats: int) -> None:
    n = rows // 5
    for kind in "Word counts", "Real values":
        (X, y, _), (X_new, _, truth) = _sparse_table(n, kind, 0), _sparse_table(n, kind, 1)
        fits = {"jaxfit": _jaxfit, "LightGBM, without bundling": partial(_lightgbm, bundles=False)}
        # Bundling takes minutes where no column is common.
        fits |= {"LightGBM": _lightgbm} if kind == "Word counts" else {}
        results = race(
            f"{kind}, {n:,} x {X.shape[1]:,} with {ROW_ENTRIES} entries a row",
            {name: partial(fit, X, y) for name, fit in fits.items()},
            lambda model, X=X_new, truth=truth: np.abs(model.predict(X) - truth).mean(),
            repeats,
        )
        ours, *others = results.values()
        ratio = ours.first / min(other.warm for other in others)
        verdict(f"A first call takes {ratio:.2f} of LightGBM's time", "1", ratio <= 1)
        for name, fit in list(fits.items())[:2]:
            extra = in_new_process(_extra_memory, fit, n, kind)
            spent, _ = seconds(partial(results[name].output.predict, X_new))
            print(f"- {name}: {extra / 1e6:.0f} MB more at the peak, and {spent:.2f} s to predict")


def _sparse_table(n: int, kind: str, seed: int) -> tuple[sparse.csr_matrix, np.ndarray, np.ndarray]:
    """Words are common or rare, and real values are spread evenly over the columns."""
    rng, p, size = np.random.default_rng(seed), n // 4, n * ROW_ENTRIES
    are_words = kind == "Word counts"
    columns = p ** rng.random(size) if are_words else p * rng.random(size)
    values = np.ones(size, np.float32) if are_words else rng.random(size, np.float32)
    starts = np.arange(n + 1, dtype=np.int32) * ROW_ENTRIES
    X = sparse.csr_matrix((values, columns.astype(np.int32), starts), (n, p))
    X.sum_duplicates()
    truth = X @ (np.sin(np.arange(p)) * (np.arange(p) < 200)) * (1 if are_words else 10)
    return X, truth + rng.standard_normal(n), truth


def _jaxfit(X: Any, y: np.ndarray) -> jaxfit.Ensemble:
    return jaxfit.fit_boosting(X, y, losses.Squared(), l2=0, min_leaf_weight=20)


def _lightgbm(X: Any, y: np.ndarray, bundles: bool = True) -> Any:
    import lightgbm

    options = {"max_depth": 6, "num_leaves": 64, "enable_bundle": bundles, "verbose": -1}
    return lightgbm.train(options, lightgbm.Dataset(X, y), 100)


def _extra_memory(fit: Any, n: int, kind: str) -> int:
    """Compiler included."""
    X, y, _ = _sparse_table(n, kind, 0)
    before = peak_bytes()
    fit(X, y)
    return peak_bytes() - before


def run_files(rows: int, repeats: int) -> None:
    n = 50 * rows
    with tempfile.TemporaryDirectory() as folder:
        rng, labels = np.random.default_rng(0), []
        for i, first in enumerate(range(0, n, FILE_ROWS)):
            X = rng.standard_normal((min(FILE_ROWS, n - first), N_COLUMNS), np.float32)
            np.save(Path(folder, f"rows{i:04}.npy"), X)
            labels.append(_signal(X) + rng.standard_normal(len(X), np.float32))
        np.save(Path(folder, "labels.npy"), np.concatenate(labels))
        print(f"\n{n:,} x {N_COLUMNS} in files of {n * N_COLUMNS * 4 / 1e9:.1f} GB in all\n")
        steps = in_new_process(_from_files, Path(folder))
    print("| Step | Time, s | Peak of the process so far, GB |\n|---|--:|--:|")
    for name, spent, peak in steps:
        print(f"| {name} | {spent:.3g} | {peak / 1e9:.2f} |")
    print()
    for name, _, peak in steps:
        verdict(f"{name} peaks at {peak / 1e9:.2f} GB", "4", peak <= 4e9)


def _signal(X: np.ndarray) -> np.ndarray:
    return np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2]


def _from_files(folder: Path) -> list[tuple[str, float, int]]:
    spent, table = seconds(
        lambda: jaxfit.bin_table(lambda: map(np.load, sorted(folder.glob("rows*"))), progress=True)
    )
    steps, y = [("bin_table", spent, peak_bytes())], np.load(folder / "labels.npy")
    for loss in losses.Squared(), losses.Huber():
        spent, _ = seconds(partial(jaxfit.fit_boosting, table, y, loss, n_trees=10))
        steps.append((f"10 rounds of {type(loss).__name__}", spent, peak_bytes()))
    return steps


ROWS = {"sparse": run_sparse, "files": run_files}
