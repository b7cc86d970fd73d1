"""Boosting's fits beside the other boosters', from NumPy input and with binning included."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import peers, tables
from benchmarks.jobs import COLUMNS, boost, labelled, mean_error, measure, table
from benchmarks.peers import FASTEST, QUANTILE, RATE, Job
from benchmarks.report import Contest, Size, at_sizes, shape
from jaxfit import losses
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor

HELD_OUT = 20_000
DEFAULT_COLUMNS = 12
"""Of the table on which the estimators run at their defaults."""
SMALL, LARGE = 4000, 100_000


def _synthetic(
    work: str,
    job: Job,
    size: Size,
    names: tuple[str, ...] = FASTEST,
    columns: int = COLUMNS,
    rivals: tuple[str, ...] = (),
) -> Iterator[Contest]:
    job = job._replace(n_trees=size.rounds(job.n_trees))
    X, y = labelled(job, size.rows, 0, columns)
    held_out, (name, error) = labelled(job, HELD_OUT, 1, columns), measure(job)
    models = peers.boosters(job, names, size.is_small)
    if job.loss == "huber" and not size.is_small:
        # Absolute loss needs no threshold, and is often more accurate than a peer's Huber loss.
        absolute = peers.boosters(job._replace(loss="absolute"), ["hessboost", "LightGBM"])
        models |= {f"{peer}, absolute loss": model for peer, model in absolute.items()}
    fits = {peer: partial(model.fit, X, y) for peer, model in models.items()}
    ours = partial(boost, job, X, y)
    yield Contest(work, shape(X), ours, fits, partial(error, *held_out), name, rivals=rivals)


def _flights(size: Size) -> Iterator[Contest]:
    """Every library takes the frame as it is, and handles its categories in its own way."""
    job, flights = Job(size.rounds(60)), tables.load("flights", size.rows + HELD_OUT)
    n = len(flights.y) - HELD_OUT
    X, y = flights.X[:n], flights.y[:n]
    models = peers.boosters(job, ["hessboost", "LightGBM", "XGBoost"], size.is_small)
    for name in (name for name in models if name.startswith("XGBoost")):
        models[name].set_params(enable_categorical=True)
    yield Contest(
        f"`BoostingRegressor(n_trees={job.n_trees})` on flights",
        shape(X),
        partial(BoostingRegressor(n_trees=job.n_trees).fit, X, y),
        {name: partial(model.fit, X, y) for name, model in models.items()},
        partial(mean_error, flights.X[n:], flights.y[n:]),
    )


def at_defaults(size: Size, has_classes: bool = False) -> tuple[Any, Any]:
    """jaxfit's estimator, which tunes itself, and CatBoost's. A trial cuts their rounds short."""
    make, rounds = BoostingClassifier if has_classes else BoostingRegressor, size.rounds(1000)
    if rounds == 1000:
        return make(), peers.default_catboost(has_classes)
    catboost = peers.default_catboost(has_classes, iterations=rounds, learning_rate=RATE)
    return make(n_trees=rounds, learning_rate=RATE), catboost


def _estimator(n_classes: int, size: Size) -> Iterator[Contest]:
    job = Job(n_classes=n_classes)
    (X, y), (name, error) = labelled(job, size.rows, 0, DEFAULT_COLUMNS), measure(job)
    ours, catboost = at_defaults(size, n_classes > 0)
    yield Contest(
        f"`{type(ours).__name__}()`, at the defaults",
        shape(X),
        partial(ours.fit, X, y),
        {"CatBoost": partial(catboost.fit, X, y)},
        partial(error, *labelled(job, HELD_OUT, 1, DEFAULT_COLUMNS)),
        name,
    )


def _targets(size: Size) -> Iterator[Contest]:
    job = Job(size.rounds(30))

    def four_targets(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        X, y = table(rows, seed)
        return X, y[:, None] + X[:, -4:]

    X, Y = four_targets(size.rows, 0)
    models = peers.boosters(job, ["hessboost", "XGBoost"], size.is_small)
    yield Contest(
        f"4 targets, {job.n_trees} rounds of `vector_leaves`",
        shape(X),
        partial(boost, job, X, Y, vector_leaves=True),
        {
            name: partial(model.set_params(multi_strategy="multi_output_tree").fit, X, Y)
            for name, model in models.items()
        },
        partial(mean_error, *four_targets(HELD_OUT, 1)),
    )


def _bootstraps(size: Size) -> Iterator[Contest]:
    job, (X, y), (X_new, y_new) = Job(size.rounds(50), 3), table(size.rows, 0, 7), table(2000, 1, 7)
    n_fits = size.scaled(200 if size.is_small else 20)
    n_looped = max(1, n_fits // 5)
    draws = np.random.default_rng(0).integers(0, len(y), (n_fits, len(y)))
    counts = np.float32([np.bincount(drawn, minlength=len(y)) for drawn in draws])
    together = jax.jit(jax.vmap(lambda count: boost(job, X, y, frequency=count)))

    def loop(model: Any) -> Any:
        for drawn in draws[:n_looped]:
            model.fit(X[drawn], y[drawn])
        return model

    def error(fitted: Any) -> float:
        """That of the last bootstrap in the peers' loop."""
        if isinstance(fitted, jaxfit.Ensemble):
            fitted = jax.tree.map(lambda leaf: np.asarray(leaf)[n_looped - 1], fitted)
        return mean_error(X_new, y_new, fitted)

    models = peers.boosters(job, FASTEST, size.is_small)
    yield Contest(
        f"{n_fits} bootstraps in one `vmap`, {job.n_trees} trees of depth 3",
        shape(X),
        partial(together, counts),
        {name: partial(loop, model) for name, model in models.items()},
        error,
        loop_share=n_looped / n_fits,
    )


def _gradient(size: Size) -> Iterator[Contest]:
    """The peer is the fit itself, so a ratio of 0.5 is a gradient in twice the fit's time."""
    job, (X, y) = Job(size.rounds(100)), table(size.rows, 0)
    arguments = jax.device_put((np.ones_like(y), X, y, table(len(y) // 5, 1)))

    def validation_loss(weights: jax.Array, X: jax.Array, y: jax.Array, held_out: tuple) -> Any:
        return boost(job, X, y, sample_weight=weights, validation=held_out).validation_loss[-1]

    fit = partial(jax.jit(validation_loss), *arguments)
    fit().block_until_ready()
    yield Contest(
        "The gradient of a fit for its weights",
        shape(X),
        partial(jax.jit(jax.grad(validation_loss)), *arguments),
        {"the fit alone": fit},
    )


def _steps(size: Size) -> Iterator[Contest]:
    job, (X, y) = Job(size.rounds(100)), table(size.rows, 0)
    config = jaxfit.BoostingConfig(n_trees=job.n_trees, learning_rate=RATE, max_depth=job.depth)

    @jax.jit
    def in_steps(X: jax.Array, y: jax.Array) -> jaxfit.Ensemble:
        booster = jaxfit.Booster(X, losses.Squared(), config)
        state = jax.lax.fori_loop(0, job.n_trees, lambda _, s: booster.step(s, y), booster.init(y))
        return booster.finish(state)

    models = peers.boosters(job, ["hessboost", "LightGBM"], size.is_small)
    yield Contest(
        "`Booster.step` in a compiled loop",
        shape(X),
        lambda: in_steps(jnp.asarray(X), jnp.asarray(y)),
        {name: partial(model.fit, X, y) for name, model in models.items()},
        partial(mean_error, *table(HELD_OUT, 1)),
    )


def _binning(size: Size) -> Iterator[Contest]:
    X, y = table(size.rows, 0)

    def with_hessboost() -> Any:
        from hessboost import BinnedMatrix, DMatrix

        return BinnedMatrix(DMatrix(X), 256)

    def with_bonsai() -> Any:
        from bonsai import Dataset

        return Dataset(X, y)

    def with_lightgbm() -> Any:
        from lightgbm import Dataset

        return Dataset(X, params={"verbose": -1}).construct()

    calls = {"hessboost": with_hessboost, "bonsai": with_bonsai, "LightGBM": with_lightgbm}
    calls = {name: call for name, call in calls.items() if peers.is_installed(name)}
    yield Contest("`bin_table`", shape(X), lambda: jaxfit.bin_table(lambda: [X]), calls)


_row = partial(at_sizes, "Boosting")
_squared = partial(_synthetic, "Squared", Job())
_huber = partial(_synthetic, "Huber", Job(loss="huber"))
_beside_the_common = partial(_synthetic, rivals=("LightGBM", "XGBoost"))
_own_loss = partial(
    _beside_the_common,
    "A user's own loss",
    Job(loss="own"),
    names=("hessboost", "LightGBM", "XGBoost"),
)

ROWS = {
    "squared": [
        *_row(_squared, {3000: 2, 5000: 2}),
        *_row(partial(_squared, names=tuple(peers.BOOSTERS)), {LARGE: 2}),
        *_row(partial(_squared, names=FASTEST[:3]), {1_000_000: 2}),
    ],
    "huber": _row(_huber, {SMALL: 1, LARGE: 2.5}),
    "quantile": _row(
        partial(_synthetic, f"The {QUANTILE} quantile", Job(loss="quantile")),
        {SMALL: 1, LARGE: 2.5},
    ),
    "logistic": _row(
        partial(_beside_the_common, "Logistic", Job(n_classes=2)), {SMALL: 1, LARGE: 2}
    ),
    "poisson": _row(
        partial(_beside_the_common, "Poisson", Job(loss="poisson")), {SMALL: 1, LARGE: 2}
    ),
    "leaves": _row(
        partial(_beside_the_common, "255 leaves, 30 trees", Job(30, leaves=255)),
        {SMALL: 1, LARGE: 2},
    ),
    "own-loss": _row(_own_loss, {SMALL: 1, LARGE: 2}),
    "classes": _row(
        partial(_synthetic, "10 classes, 10 rounds", Job(10, n_classes=10)), {SMALL: 1, LARGE: 1}
    ),
    "targets": _row(_targets, {SMALL: 1, LARGE: 1}),
    "flights": _row(_flights, {SMALL: 1, 300_000: 2}),
    "regressor": _row(partial(_estimator, 0), {1000: 1, 10_000: 1}),
    "classifier": _row(partial(_estimator, 2), {1000: 1, 10_000: 1}),
    "bootstraps": _row(_bootstraps, {600: 5, 20_000: 1}),
    "gradient": _row(_gradient, {SMALL: 0.5, LARGE: 0.5}),
    "steps": _row(_steps, {SMALL: 1, LARGE: 1}),
    "binning": _row(_binning, {SMALL: 1, LARGE: 1}),
}
LONG_ROWS = {
    "stumps": _row(partial(_synthetic, "500 stumps", Job(500, 1)), {1_000_000: 1}),
    "deep": _row(partial(_synthetic, "Depth 10", Job(depth=10)), {1_000_000: 1}),
    "wide": _row(partial(_squared, names=tuple(peers.BOOSTERS), columns=500), {LARGE: 1}),
}
