"""`fit_boosting` beside LightGBM, XGBoost and CatBoost, from NumPy input with binning included."""

import os
from collections.abc import Callable
from typing import Any

import catboost
import lightgbm
import numpy as np
import xgboost

import jaxfit
from benchmarks.timing import race, verdict
from jaxfit import losses

COLUMNS, TREES, DEPTH, RATE = 28, 100, 6, 0.1

# The peers' Huber losses need a threshold in the target's units, so their robust loss is absolute.
CONTESTS = {
    "squared loss": (losses.Squared(), "l2", "reg:squarederror", "RMSE"),
    "Huber beside the peers' absolute loss": (losses.Huber(), "l1", "reg:absoluteerror", "MAE"),
}


def run(rows: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    X, y = table(rng, rows)
    X_held_out, y_held_out = table(rng, rows // 5)

    def error(model: Any) -> float:
        return np.abs(np.asarray(model.predict(X_held_out)) - y_held_out).mean()

    for name, objectives in CONTESTS.items():
        title = f"Boosting, {rows:,} x {COLUMNS}, {TREES} trees of depth {DEPTH}, {name}"
        peers = race(title, _fits(X, y, *objectives), error, repeats)
        ours = peers.pop("jaxfit")
        time = ours.warm / min(peer.warm for peer in peers.values())
        excess = ours.error / min(peer.error for peer in peers.values()) - 1
        verdict(f"{time:.2f}x the fastest peer's time", "at most 2x", time <= 2)
        verdict(f"error {excess:+.1%} on the best peer's", "at most +3%", excess <= 0.03)


def table(rng: np.random.Generator, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Curves, steps and interactions in half of the columns, under heavy-tailed noise."""
    X = rng.standard_normal((rows, COLUMNS), np.float32)
    curves = (
        np.sin(2 * X[:, :4]).sum(axis=1) + np.abs(X[:, 4]) + X[:, 5:10] @ np.linspace(1, 0.2, 5)
    )
    interactions = X[:, 0] * X[:, 10] + 2 * (X[:, 11] > 0) * (X[:, 12] > 0.5) + np.tanh(X[:, 13])
    return X, (curves + interactions + 0.5 * rng.standard_t(3, rows)).astype(np.float32)


def _fits(
    X: np.ndarray, y: np.ndarray, loss: losses.Loss, light: str, extreme: str, cat: str
) -> dict[str, Callable[[], Any]]:
    shared: dict[str, Any] = {"learning_rate": RATE, "max_depth": DEPTH}
    cores = os.cpu_count()
    return {
        "jaxfit": lambda: jaxfit.fit_boosting(X, y, loss, n_trees=TREES, **shared),
        "LightGBM": lambda: lightgbm.LGBMRegressor(
            objective=light,
            n_estimators=TREES,
            num_leaves=2**DEPTH,
            n_jobs=cores,
            verbose=-1,
            **shared,
        ).fit(X, y),
        "XGBoost": lambda: xgboost.XGBRegressor(
            objective=extreme, n_estimators=TREES, n_jobs=cores, **shared
        ).fit(X, y),
        "CatBoost": lambda: catboost.CatBoostRegressor(
            loss_function=cat,
            iterations=TREES,
            thread_count=cores,
            allow_writing_files=False,
            verbose=0,
            **shared,
        ).fit(X, y),
    }
