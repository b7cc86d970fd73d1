"""The synthetic tables that the benchmarks share, jaxfit's boosting fit, and the errors."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks.peers import QUANTILE, RATE, Job
from jaxfit import losses

COLUMNS = 28
_BLOCK_ROWS = 100_000


def _signal(x: Any, xp: ModuleType) -> Any:
    """The target without its noise, from `(14, n)` columns. `xp` is NumPy or `jax.numpy`."""
    curves = xp.sin(2 * x[:4]).sum(axis=0) + xp.abs(x[4]) + xp.linspace(1, 0.2, 5) @ x[5:10]
    interactions = x[0] * x[10] + 2 * (x[11] > 0) * (x[12] > 0.5) + xp.tanh(x[13])
    return curves + interactions


def table(rows: int, seed: int, columns: int = COLUMNS) -> tuple[np.ndarray, np.ndarray]:
    """Curves, steps and interactions in up to 14 of the columns, under heavy-tailed noise."""
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((rows, columns), np.float32), np.empty(rows, np.float32)
    # In blocks, so that making the table sets no peak of memory that would hide a fit's.
    for first in range(0, rows, _BLOCK_ROWS):
        x = X[first : first + _BLOCK_ROWS, np.arange(14) % columns].T
        y[first : first + _BLOCK_ROWS] = _signal(x, np) + 0.5 * rng.standard_t(3, len(x[0]))
    return X, y


@partial(jax.jit, static_argnames=("rows", "has_classes"))
def device_table(rows: int, seed: int, has_classes: bool = False) -> tuple[jax.Array, jax.Array]:
    """A table like `table`'s, drawn on JAX's device. Its two classes are about equally common."""
    table_key, noise_key = jax.random.split(jax.random.key(seed))
    X = jax.random.normal(table_key, (rows, COLUMNS), jnp.float32)
    # Student's t by its definition, since JAX's sampler loops until every row is accepted.
    normals = jax.random.normal(noise_key, (4, rows), jnp.float32)
    y = _signal(X[:, :14].T, jnp) + 0.5 * normals[0] / jnp.sqrt((normals[1:] ** 2).mean(axis=0))
    return X, (y > 1 if has_classes else y).astype(jnp.float32)


def linear_table(
    rows: int, seed: int, columns: int, outliers: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal columns and noise, in float64. Every tenth label is an outlier, 50 higher."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    y = X @ np.linspace(-2, 2, columns) + 3 + rng.standard_normal(rows)
    y[::10] += 50 * outliers
    return X, y


def labelled(
    job: Job, rows: int, seed: int, columns: int = COLUMNS
) -> tuple[np.ndarray, np.ndarray]:
    """`table`, with targets that suit the job: amounts, counts, or equally common classes."""
    X, y = table(rows, seed, columns)
    if job.n_classes:
        shares = np.arange(1, job.n_classes) / job.n_classes
        cuts = np.quantile(table(20_000, 0, columns)[1], shares)
        return X, np.digitize(y, cuts).astype(np.int32)
    if job.loss == "poisson":
        return X, np.random.default_rng(seed).poisson(np.exp(y.clip(-8, 8) / 4)).astype(np.float32)
    return X, y


def boost(job: Job, X: Any, y: Any, **options: Any) -> jaxfit.Ensemble:
    loss = _LOSSES[job.loss]
    if job.n_classes:
        loss = losses.Logistic() if job.n_classes == 2 else losses.Softmax(job.n_classes)
    options |= {"n_trees": job.n_trees, "learning_rate": RATE}
    options |= {"max_leaves": job.leaves} if job.leaves else {"max_depth": job.depth}
    return jaxfit.fit_boosting(X, y, loss, **options)


def _pseudo_huber(predictions: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.sqrt(1 + (predictions - targets) ** 2)


_LOSSES = {
    "squared": losses.Squared(),
    "huber": losses.Huber(),
    "quantile": losses.Quantile(QUANTILE),
    "poisson": losses.Poisson(),
    "own": _pseudo_huber,
}


def measure(job: Job) -> tuple[str, Callable[[np.ndarray, np.ndarray, Any], float]]:
    """The name of the job's error, and the function of `(X, y, model)` that gives it."""
    if job.n_classes:
        return "Log loss", log_loss
    special = {"poisson": ("Deviance", _deviance), "quantile": ("Pinball loss", _pinball_loss)}
    return special.get(job.loss, ("MAE", mean_error))


def _deviance(X: np.ndarray, y: np.ndarray, model: Any) -> float:
    means = np.asarray(model.predict(X))
    return 2 * np.mean(y * np.log(np.maximum(y, 1) / means) - y + means)


def _pinball_loss(X: np.ndarray, y: np.ndarray, model: Any) -> float:
    residuals = y - np.asarray(model.predict(X))
    return np.mean(residuals * (QUANTILE - (residuals < 0)))


def mean_error(X: np.ndarray, y: np.ndarray, model: Any) -> float:
    return np.abs(np.asarray(model.predict(X)) - y).mean()


def log_loss(X: np.ndarray, y: np.ndarray, model: Any) -> float:
    predict = getattr(model, "predict_proba", model.predict)
    chances = np.asarray(predict(X), np.float64)
    if chances.ndim == 1:
        chances = np.column_stack([1 - chances, chances])
    return -np.log(chances[np.arange(len(y)), y]).mean()
