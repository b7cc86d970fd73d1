"""`fit_boosting` beside LightGBM, XGBoost and CatBoost, from NumPy input with binning included."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from benchmarks import tables
from benchmarks.jobs import boost, mean_error, table
from benchmarks.peers import LEADERS, Job
from benchmarks.timing import Result, race, verdict

FLIGHTS_HELD_OUT = 0.1
BOOTSTRAP_ROWS, BOOTSTRAP_COLUMNS = 500, 8


def run(rows: int, repeats: int) -> None:
    training, held_out = table(rows, 0), table(rows // 5, 1)
    _fit(Job(is_robust=True), "Synthetic", training, held_out, repeats, 1)
    models = _fit(Job(), "Synthetic", training, held_out, repeats, 1.2)
    _fit(Job(500, 1), "Synthetic", training, held_out, repeats, 1.2)
    _fit(Job(), "Flights", *_flights(rows), repeats, 1.2)
    _predict(models, *table(rows, 2), max(repeats, 5))
    _bootstrap(min(256, rows // 1000), repeats)


def _fit(
    job: Job, name: str, training: tuple, held_out: tuple, repeats: int, target: float
) -> dict[str, Any]:
    X, y = training
    fits: dict[str, Callable[[], Any]] = {"jaxfit": partial(boost, job, X, y)}
    fits |= {peer: lambda make=make: make(job).fit(X, y) for peer, make in LEADERS.items()}
    title = f"{name}, {len(X):,} x {X.shape[1]}, {job}"
    results = race(title, fits, partial(mean_error, *held_out), repeats)
    _judge(results, target)
    return {library: result.output for library, result in results.items()}


def _judge(results: dict[str, Result], target: float) -> None:
    ours, *peers = results.values()
    time = ours.warm / min(peer.warm for peer in peers)
    excess = ours.error / min(peer.error for peer in peers) - 1
    verdict(f"{time:.2f}x the fastest peer's time", f"at most {target}x", time <= target)
    verdict(f"error {excess:+.1%} on the best peer's", "at most +2%", excess <= 0.02)


def _flights(rows: int) -> tuple[tuple, tuple]:
    """Every library takes the category codes as numbers, so that all search the same splits."""
    _, _, X, y, _ = tables.load("flights", rows)
    n = round(len(y) * (1 - FLIGHTS_HELD_OUT))
    X = np.ascontiguousarray(X, np.float32)
    return (X[:n], y[:n]), (X[n:], y[n:])


def _predict(models: dict[str, Any], X: np.ndarray, y: np.ndarray, repeats: int) -> None:
    results = race(
        f"Predicting {len(X):,} rows, {Job()}",
        {name: partial(model.predict, X) for name, model in models.items()},
        lambda predictions: np.abs(np.asarray(predictions) - y).mean(),
        repeats,
    )
    gain = results["XGBoost"].warm / results["jaxfit"].warm
    verdict(f"{gain:.2f}x XGBoost's speed", "2x", gain >= 2)


def _bootstrap(n_fits: int, repeats: int) -> None:
    job, (X, y) = Job(50, 3), table(BOOTSTRAP_ROWS, 0, BOOTSTRAP_COLUMNS)
    X_new, y_new = table(2000, 1, BOOTSTRAP_COLUMNS)
    draws = np.random.default_rng(0).integers(0, len(y), (n_fits, len(y)))
    counts = np.float32([np.bincount(rows, minlength=len(y)) for rows in draws])
    together = jax.jit(jax.vmap(lambda weights: boost(job, X, y, sample_weight=weights)))

    def loop(make: Callable[[Job], Any]) -> list:
        return [make(job).fit(X[rows], y[rows]) for rows in draws]

    def error(models: Any) -> float:
        if isinstance(models, list):
            return np.mean([mean_error(X_new, y_new, model) for model in models])
        return np.abs(np.asarray(jax.vmap(lambda m: m.predict(X_new))(models)) - y_new).mean()

    fits = {"jaxfit": partial(together, counts)}
    fits |= {f"A loop of {name}": partial(loop, make) for name, make in LEADERS.items()}
    title = f"{n_fits} bootstrap fits of {len(y)} x {BOOTSTRAP_COLUMNS}, {job}"
    _judge(race(title, fits, error, repeats), 0.5)
