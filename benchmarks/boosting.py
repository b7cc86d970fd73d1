"""`fit_boosting` beside LightGBM, XGBoost and CatBoost, from NumPy input with binning included."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd

from benchmarks import peers, tables
from benchmarks.jobs import COLUMNS, boost, labelled, log_loss, mean_error, table
from benchmarks.peers import LEADERS, RATE, Job
from benchmarks.timing import Result, is_ours, race, verdict
from jaxfit.sklearn import BoostingRegressor

FLIGHTS_HELD_OUT = 0.1
CLASSES_SHARE = 0.4
"""Of the rows. Ten classes take ten trees a round, and the slowest peer then about a minute."""
N_BOOTSTRAPS, BOOTSTRAP_ROWS, BOOTSTRAP_COLUMNS = 200, 600, 7
SINGLE_CALLS = 1000
FULL_ROWS = 1_000_000


def _synthetic(
    job: Job, target: float, rows: int, repeats: int, share: float = 1, columns: int = COLUMNS
) -> None:
    n = round(rows * share)
    training = labelled(n, 0, columns, job.n_classes)
    held_out = labelled(max(n // 5, 1000), 1, columns, job.n_classes)
    _fit("Synthetic", _shortened(job, rows), training, held_out, repeats, target)


def _flights(rows: int, repeats: int) -> None:
    """Every library takes the category codes as numbers, so that all search the same splits."""
    table = tables.load("flights", rows)
    X, y = np.ascontiguousarray(table.numbers(), np.float32), table.y
    n = round(len(y) * (1 - FLIGHTS_HELD_OUT))
    _fit("Flights", _shortened(Job(), rows), (X[:n], y[:n]), (X[n:], y[n:]), repeats, 1.3)


def _fit(
    name: str, job: Job, training: tuple, held_out: tuple, repeats: int, target: float
) -> None:
    X, y = training
    fits: dict[str, Callable[[], Any]] = {"jaxfit": partial(boost, job, X, y)}
    fits |= {peer: partial(make(job).fit, X, y) for peer, make in LEADERS.items()}
    error, metric = (log_loss, "log loss") if job.n_classes else (mean_error, "MAE")
    title = f"{name}, {len(X):,} x {X.shape[1]}, {job}"
    _judge(race(title, fits, partial(error, *held_out), repeats, metric), target)


def _predict(rows: int, repeats: int) -> None:
    """A tenth of the rows fills trees of this depth, and their shape is all that matters here."""
    job, training, (X, y) = _shortened(Job(), rows), table(rows // 10, 0), table(rows, 1)
    models = {"jaxfit": boost(job, *training)}
    models |= {name: LEADERS[name](job).fit(*training) for name in ("XGBoost", "CatBoost")}
    results = race(
        f"Predicting {rows:,} x {COLUMNS}, {job}",
        {name: lambda model=model: np.asarray(model.predict(X)) for name, model in models.items()},
        lambda predictions: np.abs(predictions - y).mean(),
        max(repeats, 5),
    )
    _judge(results, 2, rival="XGBoost")
    gain = results["CatBoost"].warm / results["jaxfit"].warm
    print(f"- jaxfit: {gain:.2f}x the speed of CatBoost (aim: 1x)")


def _one_row(rows: int, repeats: int) -> None:
    job, n, n_calls = _shortened(Job(), rows), max(rows // 10, 1000), _scaled(SINGLE_CALLS, rows)
    X, y = table(2 * n, 0)
    numbers = pd.DataFrame(X, dtype=np.float64).add_prefix("x")
    levels = list("abcdefghijkl")
    cut = {name: pd.qcut(numbers[name], len(levels), levels) for name in ("x1", "x5", "x12")}
    for frame, kind in (numbers, "all floats"), (numbers.assign(**cut), "3 of them categories"):
        ours = BoostingRegressor(
            "squared", n_trees=job.n_trees, max_depth=job.depth, learning_rate=RATE
        )
        models = {"jaxfit, BoostingRegressor": ours} | peers.lightgbms(job)
        models = {name: model.fit(frame[:n], y[:n]) for name, model in models.items()}
        if frame is numbers:
            models = {"jaxfit, Ensemble": boost(job, frame[:n], y[:n])} | models
        singles = [frame[row : row + 1] for row in range(n, n + n_calls)]
        results = race(
            f"{n_calls:,} predictions of one row from a frame of {COLUMNS} columns, {kind}, {job}",
            {name: partial(_serve, model, singles) for name, model in models.items()},
            partial(mean_error, frame[n:], y[n:]),
            max(repeats, 3),
        )
        _judge(results, 1)


def _serve(model: Any, requests: list[pd.DataFrame]) -> Any:
    for request in requests:
        np.asarray(model.predict(request))
    return model


def _bootstraps(rows: int, repeats: int) -> None:
    job, (X, y) = _shortened(Job(50, 3), rows), table(BOOTSTRAP_ROWS, 0, BOOTSTRAP_COLUMNS)
    X_new, y_new = table(2000, 1, BOOTSTRAP_COLUMNS)
    draws = np.random.default_rng(0).integers(0, len(y), (_scaled(N_BOOTSTRAPS, rows), len(y)))
    counts = np.float32([np.bincount(drawn, minlength=len(y)) for drawn in draws])
    together = jax.jit(jax.vmap(lambda own: boost(job, X, y, frequency=own)))

    def loop(model: Any) -> list:
        return [model.fit(X[drawn], y[drawn]).booster_ for drawn in draws]

    def error(models: Any) -> float:
        if isinstance(models, list):
            return np.mean([mean_error(X_new, y_new, model) for model in models])
        return np.abs(np.asarray(jax.vmap(lambda m: m.predict(X_new))(models)) - y_new).mean()

    fits = {"jaxfit": partial(together, counts)}
    fits |= {f"a loop of {name}": partial(loop, m) for name, m in peers.lightgbms(job).items()}
    title = f"{len(draws)} bootstrap fits of {len(y)} x {BOOTSTRAP_COLUMNS} in one vmap, {job}"
    _judge(race(title, fits, error, repeats), 3)


def _judge(results: dict[str, Result], target: float, rival: str | None = None) -> None:
    """Hold jaxfit to the speed of `rival`, or else the fastest peer, and to the lowest error."""
    others = {name: result for name, result in results.items() if not is_ours(name)}
    rival = rival or min(others, key=lambda name: others[name].warm)
    for name in filter(is_ours, results):
        gain = others[rival].warm / results[name].warm
        excess = results[name].error / min(peer.error for peer in others.values()) - 1
        verdict(f"{name}: {gain:.2f}x the speed of {rival}", f"{target}x", gain >= target)
        verdict(f"{name}: error {excess:+.1%} on the best peer's", "at most +2%", excess <= 0.02)


def _scaled(count: int, rows: int) -> int:
    """`count` at the full size, and less in proportion below it."""
    return min(count, max(2, math.ceil(count * rows / FULL_ROWS)))


def _shortened(job: Job, rows: int) -> Job:
    """Fewer trees for a trial below 50,000 rows, where the peers' time is mostly per tree."""
    return job._replace(n_trees=_scaled(job.n_trees, 20 * rows))


ROWS: dict[str, Callable[[int, int], None]] = {
    "huber": partial(_synthetic, Job(is_robust=True), 2.5),
    "squared": partial(_synthetic, Job(), 1.5),
    "logistic": partial(_synthetic, Job(n_classes=2), 1.5),
    "stumps": partial(_synthetic, Job(500, 1), 1.5),
    "flights": _flights,
    "classes": partial(_synthetic, Job(n_classes=10), 1.3, share=CLASSES_SHARE),
    "deep": partial(_synthetic, Job(depth=10), 1.3),
    "wide": partial(_synthetic, Job(), 1.3, share=0.1, columns=500),
    "predict": _predict,
    "one-row": _one_row,
    "bootstraps": _bootstraps,
}
"""Each takes the training rows of the full run, and the count of warm calls."""
