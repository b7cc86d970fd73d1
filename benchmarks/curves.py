"""`fit_curve`, `descend` and `train_huber` beside SciPy, and beside the same loops by hand."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize

import jaxfit
from benchmarks.jobs import linear_table
from benchmarks.report import Contest, Size, at_sizes, shape
from jaxfit import losses

START, NOISE, CURVE_POINTS = np.array([1.0, 1.0, 0.0]), 0.05, 50
DELTA, STEPS = 1.0, 200
RATE = 0.05
"""Small enough that no descent converges, and so each takes every step."""


def _decay(xp: Any, params: Any, times: Any) -> Any:
    return params[0] * xp.exp(-params[1] * times) + params[2]


def _decays(n_curves: int, n_points: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The times, the true curves, and those with noise and a tenth of their points spoiled."""
    rng, times = np.random.default_rng(0), np.linspace(0, 5, n_points)
    clean = _decay(np, rng.uniform([2, 0.5, 0], [4, 1.5, 1], (n_curves, 3)).T[..., None], times)
    y = clean + NOISE * rng.standard_normal(clean.shape)
    y[:, 5::10] += 2
    return times, clean, y


def _fit_curve(times: np.ndarray, y: Any) -> jax.Array:
    return jaxfit.fit_curve(partial(_decay, jnp), START, times, y).params


def _least_squares(times: np.ndarray, y: np.ndarray) -> np.ndarray:
    # SciPy estimates no scale, so it is told the true one.
    options = {"loss": "huber", "f_scale": 1.345 * NOISE}
    return optimize.least_squares(lambda at: _decay(np, at, times) - y, START, **options).x


def _curve_error(times: np.ndarray, clean: np.ndarray, params: Any) -> float:
    """Against new noisy points, of as many of the curves as `clean` holds."""
    fitted = _decay(np, np.atleast_2d(params)[: len(clean)].T[..., None], times)
    return np.abs(fitted - np.random.default_rng(1).normal(clean, NOISE)).mean()


def _one_curve(size: Size) -> Iterator[Contest]:
    times, clean, (y,) = _decays(1, size.rows)
    yield Contest(
        "`fit_curve` of 3 parameters",
        f"{len(y):,} points",
        partial(_fit_curve, times, y),
        {"SciPy's least_squares": partial(_least_squares, times, y)},
        partial(_curve_error, times, clean),
    )


def _many_curves(size: Size) -> Iterator[Contest]:
    times, clean, y = _decays(size.rows // CURVE_POINTS, CURVE_POINTS)
    n_looped = min(len(y), 200)
    yield Contest(
        "`fit_curve` under `jit` and `vmap`",
        f"{len(y):,} of {CURVE_POINTS} points",
        partial(jax.jit(jax.vmap(partial(_fit_curve, times))), y),
        {"a loop of least_squares": lambda: [_least_squares(times, one) for one in y[:n_looped]]},
        partial(_curve_error, times, clean[:n_looped]),
        loop_share=n_looped / len(y),
    )


def _line(size: Size) -> Iterator[Contest]:
    (x, y), (x_new, y_new) = linear_table(size.rows, 0, 1), linear_table(20_000, 1, 1, False)
    x, y = np.float32(x[:, 0]), np.float32(y)

    def with_numpy() -> tuple[float, float]:
        slope = intercept = 0.0
        for _ in range(STEPS):
            psi = np.clip(y - (slope * x + intercept), -DELTA, DELTA)
            slope += RATE * float(psi @ x) / len(x)
            intercept += RATE * float(psi.mean())
        return slope, intercept

    def with_cpp(library: ctypes.CDLL) -> np.ndarray:
        line = np.zeros(2)
        numbers = ctypes.c_long(len(x)), ctypes.c_double(DELTA), ctypes.c_double(RATE), STEPS
        library.train_float32(x.ctypes, y.ctypes, *numbers, line.ctypes)
        return line

    loops = {"NumPy": with_numpy}
    if shutil.which("c++"):
        loops["C++ at -O3"] = partial(with_cpp, _compiled_line())
    yield Contest(
        f"`train_huber`, {STEPS} steps",
        f"{len(x):,} points",
        lambda: jaxfit.train_huber(x, y, DELTA, RATE, STEPS).params,
        loops,
        lambda line: np.abs(y_new - float(line[0]) * x_new[:, 0] - float(line[1])).mean(),
    )


def _compiled_line() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("line.cpp"), f"{folder}/line.so"
        subprocess.run(["c++", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _huber_objective(X: np.ndarray, y: np.ndarray, coef: jax.Array) -> jax.Array:
    return losses.huber(y - X @ coef, DELTA).mean()


def _huber_gradient(X: Any, y: Any, coef: Any) -> Any:
    return -(y - X @ coef).clip(-DELTA, DELTA) @ X / len(y)


def _descent(size: Size) -> Iterator[Contest]:
    (X, y), (X_new, y_new) = linear_table(size.rows, 0, 10), linear_table(20_000, 1, 10, False)
    X, y, y_new, start = np.float32(X), np.float32(y - 3), y_new - 3, np.zeros(10, np.float32)

    def with_jaxfit() -> jax.Array:
        objective = partial(_huber_objective, X, y)
        return jaxfit.descend(objective, start, optax.sgd(RATE), max_steps=STEPS).params

    def with_numpy() -> np.ndarray:
        coef = start
        for _ in range(STEPS):
            coef = coef - RATE * _huber_gradient(X, y, coef)
        return coef

    yield Contest(
        f"`descend`, {STEPS} steps",
        shape(X),
        with_jaxfit,
        {"NumPy": with_numpy},
        lambda coef: np.abs(y_new - X_new @ np.asarray(coef)).mean(),
    )
    # SciPy's `check_grad` does a small part of this check, and so is no peer.
    functions = partial(_huber_objective, X, y), partial(_huber_gradient, X, y)
    check = partial(jaxfit.check_gradients, *functions, start)
    yield Contest("`check_gradients`", shape(X), check, {})


_row = partial(at_sizes, "Curves and descent")
ROWS = {
    "curve": _row(_one_curve, {CURVE_POINTS: 1, 100_000: 1}),
    "many-curves": _row(_many_curves, {1000: 1, 500_000: 50}),
    "line": _row(_line, {1000: 1, 100_000: 1}),
    "descend": _row(_descent, {1000: 1, 100_000: 1}),
}
