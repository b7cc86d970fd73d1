"""The wait for a first answer in a new process, and what compiles again after it.

Times are the CPU time of all threads. JAX's own cache of compiled programs is off.
"""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxfit
from benchmarks import peers
from benchmarks.jobs import boost, mean_error, table
from benchmarks.peers import Job
from benchmarks.report import Line, Options, Size, Table, figure
from benchmarks.timing import Target, in_new_process

SHAPES = {"On a new machine": (2500, 12), "A later process": (1900, 15)}
"""The later process finds the first one's programs, but has other rows and other columns."""
TARGETS = {"fit_boosting": (0.6, 0.15), "fit_linear": (0.5, 0.1), "BoostingRegressor()": (1.3, 0.5)}
SEARCH_SHAPE = 7000, 12
NEARBY_ROWS = 1400, 1370, 1430


def _first_answers(options: Options) -> list[Line]:
    sizes = [(Size(rows, options), columns) for rows, columns in SHAPES.values()]
    units = [in_new_process(_cpu_seconds, "CatBoost", *size) for size in sizes]
    headings = [
        f"{when}, {size.rows:,} x {p}" for when, (size, p) in zip(SHAPES, sizes, strict=True)
    ]
    title = "The first answer, over CatBoost's default fit, with seconds of CPU in brackets"
    heading, lines = Table(title, ("Fit and predict",), tuple(headings)), []
    for name, limits in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            run = partial(in_new_process, _cpu_seconds, name, cache=folder, spawn=True)
            spent = np.array([run(*size) for size in sizes])
        ratios = spent / units
        cells = [f"{ratio:.2f} ({figure(cpu)})" for ratio, cpu in zip(ratios, spent, strict=True)]
        targets = [
            Target(f"`{name}`, {when.lower()}: {ratio:.2f}x CatBoost's", f"{most}x", ratio <= most)
            for when, ratio, most in zip(SHAPES, ratios, limits, strict=True)
        ]
        lines.append(Line(heading, (f"`{name}`", *cells), targets))
    return [*lines, Line(heading, ("CatBoost", *(f"1 ({figure(cpu)})" for cpu in units)), [])]


def _cpu_seconds(name: str, size: Size, columns: int) -> float:
    """Of one fit and prediction. The start of JAX's backend counts, and imports do not."""
    X, y = table(size.rows, columns, columns)
    if name == "CatBoost":
        rounds = size.rounds(1000)
        fit = peers.default_catboost(**{"iterations": rounds} if rounds < 1000 else {}).fit
    elif name == "BoostingRegressor()":
        fit = jaxfit.sklearn.BoostingRegressor().fit
    else:
        fit = getattr(jaxfit, name)
    start = time.process_time()
    np.asarray(fit(X, y).predict(X))
    return time.process_time() - start


def _grid_search(options: Options) -> list[Line]:
    size = Size(SEARCH_SHAPE[0], options)
    work = f"`GridSearchCV` of 30 fits with `n_jobs=2`, {size.rows:,} x {SEARCH_SHAPE[1]}"
    title = "A grid search, in seconds of CPU of all processes, with the workers' imports"
    heading = Table(title, (work,), ("jaxfit", "LightGBM", "jaxfit over LightGBM"))
    theirs, their_error = in_new_process(_search_seconds, "LightGBM", size)
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for when in SHAPES:
            ours, error = in_new_process(_search_seconds, "jaxfit", size, cache=folder)
            times = f"{figure(ours)} ({error:.4g})", f"{figure(theirs)} ({their_error:.4g})"
            found = f"A grid search, {when.lower()}: {ours / theirs:.2f}x LightGBM's CPU time"
            target = Target(found, "at most 1x", ours <= theirs)
            lines.append(Line(heading, (when, *times, f"{ours / theirs:.2f}"), [target]))
    return lines


def _search_seconds(library: str, size: Size) -> tuple[float, float]:
    """The CPU time of this process and its workers, and the held-out error of the best model."""
    from joblib.externals.loky import get_reusable_executor
    from sklearn.model_selection import GridSearchCV

    # Two workers fill two cores, so LightGBM is quickest with one thread in each.
    job, (X, y) = Job(size.rounds(100), threads=1), table(size.rows, 0, SEARCH_SHAPE[1])
    if library == "LightGBM":
        model = peers.lightgbm(job)
    else:
        model = jaxfit.sklearn.BoostingRegressor(n_trees=job.n_trees)
    grid = {"learning_rate": [0.05, 0.1, 0.2], "max_depth": [4, 6]}
    start = sum(os.times()[:4])
    search = GridSearchCV(model, grid, cv=5, n_jobs=2, error_score="raise").fit(X, y)
    # A worker's time is added to its parent's once it has ended.
    get_reusable_executor(reuse=True).shutdown(wait=True)
    return sum(os.times()[:4]) - start, mean_error(*table(20_000, 1, X.shape[1]), search)


def _descend(X: np.ndarray, y: np.ndarray) -> Any:
    """Its objective holds the rows, so the same number of them is new data of the same shape."""
    X, y = X[: min(NEARBY_ROWS)], y[: min(NEARBY_ROWS)]
    start = np.zeros(X.shape[1])
    return jaxfit.descend(
        lambda coef: jnp.mean((X @ coef - y) ** 2), start, optax.sgd(0.1), max_steps=200
    )


CALLS: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "`fit_mm`": jaxfit.fit_mm,
    "`fit_groups`": lambda X, y: jaxfit.fit_groups(X, y, np.arange(len(y)) % 10),
    "`fit_curve`": lambda X, y: jaxfit.fit_curve(
        lambda at, x: at[0] * jnp.sin(at[1] * x), np.array([1.0, 2.0]), X[:, 1], y
    ),
    "`train_huber`": lambda X, y: jaxfit.train_huber(X[:, 0], y),
    "`descend`, on as many rows": _descend,
    "`fit_boosting` with a user's own loss": partial(boost, Job(10, loss="own")),
    "`fit_linear` with a user's own loss": lambda X, y: jaxfit.fit_linear(X, y, optax.huber_loss),
}


def _compiling_again(options: Options) -> list[Line]:
    title = f"Programs compiled for new data of {', '.join(f'{n:,}' for n in NEARBY_ROWS)} rows"
    heading = Table(title, ("Call",), ("First", "Second", "Third"))
    return [
        Line(
            heading,
            (name, *map(str, counts)),
            [
                Target(
                    f"{name}: {sum(counts[1:])} programs compiled again", "0", not any(counts[1:])
                )
            ],
        )
        for name, counts in in_new_process(_count_programs).items()
    ]


def _count_programs() -> dict[str, list[int]]:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    warnings.simplefilter("ignore")

    def count(call: Callable, rows: int) -> int:
        events.clear()
        jax.block_until_ready(call(*table(rows, rows, 5)))
        return events.count("/jax/core/compile/backend_compile_duration")

    return {name: [count(call, rows) for rows in NEARBY_ROWS] for name, call in CALLS.items()}


ROWS = {"first-fits": [_first_answers], "grid-search": [_grid_search], "again": [_compiling_again]}
