"""`train_huber` beside the same loop in NumPy and in C++."""

import ctypes
import shutil
import subprocess
import tempfile
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np

import jaxfit
from benchmarks.timing import race, verdict

DELTA, STEPS = 1.0, 200
RATE = 0.05
"""Small enough that no fit converges, and so each takes every step."""


def run(rows: int, repeats: int) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=2 * rows)
    y = 2 * x + 1 + rng.normal(size=2 * rows)
    y[:rows:10] += 50

    def error(line: tuple[float, float]) -> float:
        slope, intercept = map(float, line)
        return np.abs(y[rows:] - (slope * x[rows:] + intercept)).mean()

    library = _compile()
    for dtype in "float32", "float64":
        data = x[:rows].astype(dtype), y[:rows].astype(dtype)
        fits: dict = {"jaxfit": partial(_jaxfit, *data), "NumPy": partial(_numpy, *data)}
        if dtype == "float64":
            fits["jaxfit, narrowing to its default float32"] = partial(_jaxfit_narrowed, *data)
        if library:
            fits["C++ -O3"] = partial(_cpp, library, *data)
        with jax.enable_x64(dtype == "float64"):
            title = f"Huber line, {rows:,} rows, {STEPS} steps, in {dtype}"
            results = race(title, fits, error, repeats)
        for name in (name for name in results if name.startswith("jaxfit")):
            gain = results["NumPy"].warm / results[name].warm
            verdict(f"{name}: {gain:.1f}x NumPy's speed", "10x", gain >= 10)


def _jaxfit(x: np.ndarray, y: np.ndarray) -> tuple[jax.Array, jax.Array]:
    with warnings.catch_warnings(action="ignore", category=jaxfit.ConvergenceWarning):
        line = jaxfit.train_huber(x, y, DELTA, RATE, STEPS)
    assert line.n_steps == STEPS
    return line.params


def _jaxfit_narrowed(x: np.ndarray, y: np.ndarray) -> tuple[jax.Array, jax.Array]:
    with jax.enable_x64(False):
        return _jaxfit(x, y)


def _numpy(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    slope = intercept = 0.0
    for _ in range(STEPS):
        pull = np.clip(y - (slope * x + intercept), -DELTA, DELTA)
        tilt, lift = float(np.mean(pull * x)), float(np.mean(pull))
        slope, intercept = slope + RATE * tilt, intercept + RATE * lift
        if np.hypot(tilt, lift) < 1e-8:
            break
    return slope, intercept


def _compile() -> ctypes.CDLL | None:
    if not shutil.which("c++"):
        print("\nNo c++ is on the PATH, so the C++ loop is left out.")
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/line.so"
        subprocess.run(["c++", "-O3", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library)


def _cpp(library: ctypes.CDLL, x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    line = np.zeros(2)
    numbers = ctypes.c_long(len(x)), ctypes.c_double(DELTA), ctypes.c_double(RATE), STEPS
    library[f"train_{x.dtype}"](x.ctypes, y.ctypes, *numbers, line.ctypes)
    return line[0], line[1]
