"""Check and time jaxfit on JAX's default device. It needs no network, and only NumPy and JAX."""

import argparse
import importlib.util
import math
import multiprocessing
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks import peers
from benchmarks.jobs import COLUMNS, boost, mean_error, table
from benchmarks.peers import Job
from benchmarks.timing import seconds
from jaxfit._kernels import Bins, Features, Room, bin_edges, grow_tree, segment_sum, select_median
from jaxfit._kernels.choice import reference_of
from jaxfit._kernels.reference.grower import histogram

LINE_STEPS = 200
LINEAR_COLUMNS, SMALL_ROWS, SMALL_COLUMNS = 20, 100, 5
TOLERANCE = 1e-3
"""Of each result's size plus the mean size, in float32. Rounding may change a tied split, so a
booster is judged by its held-out error."""


class Report:
    """Prints each row at once, and starts nothing after the deadline."""

    def __init__(self, budget: float, n_floats: int) -> None:
        self.deadline, self.failures = time.monotonic() + budget, 0
        block, copy = jnp.ones(n_floats, jnp.float32), jax.jit(lambda block: block + 1)
        self.bandwidth = 2 * block.nbytes / min(seconds(partial(copy, block))[0] for _ in range(9))
        print(f"Memory bandwidth, reading and writing: {self.bandwidth / 1e9:.0f} GB/s\n")
        print("| Work | First call, s | Warm, s | Least traffic, share of bandwidth | Result |")
        print("|---|--:|--:|--:|---|", flush=True)

    def row(
        self,
        name: str,
        work: Callable[[], Any],
        judge: Callable[[Any], str],
        n_bytes: float | Callable[[Any], float] = math.nan,
        repeats: int = 3,
    ) -> None:
        """`n_bytes` is what any method would have to read, or a function from the output to it."""
        if time.monotonic() > self.deadline:
            print(f"| {name} | | | | skipped: out of time |")
            return
        first, output = seconds(work)
        n_bytes = n_bytes(output) if callable(n_bytes) else n_bytes
        fits_in = time.monotonic() + repeats * first < self.deadline
        warm = min((seconds(work)[0] for _ in range(repeats * fits_in)), default=math.nan)
        figures = f"{first:.3g} | {warm:.3g} | {n_bytes / warm / self.bandwidth:.1%}"
        figures = figures.replace("nan%", "").replace("nan", "")
        print(f"| {name} | {figures} | {judge(output)} |", flush=True)

    def against_cpu(self, work: Callable[[], Any]) -> Callable[[Any], str]:
        """A judge that compares its argument with what `work` gives on the CPU."""
        with jax.default_device(jax.devices("cpu")[0]):
            expected = np.asarray(work())

        def judge(found: Any) -> str:
            sizes = np.abs(expected) + np.abs(expected).mean()
            gap = np.max(np.abs(np.asarray(found) - expected) / sizes)
            self.failures += not gap <= TOLERANCE
            return f"{'matches' if gap <= TOLERANCE else 'DIFFERS FROM'} the CPU: {gap:.0e}"

        return judge

    def within(self, name: str, found: float, least: float, most: float) -> str:
        """The verdict on a fit that is too large to repeat on the CPU."""
        self.failures += not least <= found <= most
        return f"{name} {found:.4f}" + ("" if least <= found <= most else ": WRONG")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000, help="boosting rows; all scales")
    parser.add_argument("--seconds", type=float, default=360, help="start nothing after this long")
    options = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, with {jaxfit.kernels()}")
    report, rows = Report(options.seconds, 25 * options.rows), options.rows

    _check_fits(report, rows // 100)
    _boosting(report, rows)
    _kernels(report, rows // 10)
    _line(report, 10 * rows)
    _linear(report, 10 * rows)
    _small_fits(report, rows // 10)
    _peers(report, rows)
    raise SystemExit(report.failures > 0)


def _check_fits(report: Report, rows: int) -> None:
    (X, y), held_out = table(rows, 0), table(rows, 1)
    fits = {
        "Linear coefficients": lambda: jaxfit.fit_linear(X, y).coef,
        "Boosting's error": lambda: mean_error(*held_out, boost(Job(10, is_robust=True), X, y)),
    }
    for name, fit in fits.items():
        report.row(f"{name}, {rows:,} x {COLUMNS}", fit, report.against_cpu(fit), repeats=1)


def _kernels(report: Report, rows: int) -> None:
    rng = np.random.default_rng(0)
    X, y = table(rows, 0)
    ones, slots = np.ones_like(y), rng.integers(0, 32, rows, np.int32)
    even = rng.integers(0, 256, (COLUMNS, rows), np.uint8)
    crowded = even * (rng.random(even.shape, np.float32) < 0.1)

    def sums(n_slots: int, bins: Any, y: Any, ones: Any, slots: Any) -> Any:
        return histogram(Bins(bins.T, bins), (y, ones, ones), slots, n_slots=n_slots, n_bins=256)

    def gains(bins: Any, y: Any, ones: Any) -> Any:
        features = Features(
            ones[None, :COLUMNS], np.zeros(COLUMNS, np.int32), np.zeros(COLUMNS, bool)
        )
        sizes = {"room": Room(64), "n_bins": 256, "n_words": 0}
        tree = grow_tree(
            bins, y + bins.by_column[0] / 64, None, ones, features, ones[0], 6, **sizes
        )
        return jnp.linalg.norm(tree.root_gain)

    histograms: dict[str, tuple] = {
        "Root histogram": (partial(sums, 1), even, y, ones, 0 * slots),
        "16 histograms of half the rows": (partial(sums, 16), crowded, y, ones, slots),
    }
    model = jax.device_get(boost(Job(), X[:5000], y[:5000]))
    others: dict[str, tuple] = {
        "Spreads of the bins": (lambda X, ones: bin_edges(X, ones, 256)[1], X, ones),
        "Tree of depth 6": (gains, jax.device_get(Bins.of(even)), y, ones),
        "Tree, 90% in one bin": (gains, jax.device_get(Bins.of(crowded)), y, ones),
        "Sums by leaf": (partial(segment_sum, n=32), slots.astype(np.uint16), ones, [y]),
        "Median": (select_median, y, ones),
        "Traced prediction by 100 trees": (lambda model, X: model.predict(X), model, X),
    }
    for name, (kernel, *arguments) in (histograms | others).items():
        judge = report.against_cpu(partial(jax.jit(kernel), *arguments))
        work = partial(jax.jit(kernel), *jax.device_put(arguments))
        n_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
        for platform in ("cpu", "gpu", "tpu") if name in histograms else (None, "any"):
            method = {None: "default", "any": "reference"}.get(platform, platform)
            with reference_of(platform):
                report.row(f"{name}, {rows:,} rows, {method} method", work, judge, n_bytes)


def _line(report: Report, rows: int) -> None:
    x, noise = jax.random.normal(jax.random.key(0), (2, rows), jnp.float32)
    y = 2 * x + 1 + noise

    def fit() -> jaxfit.Line:
        # The rate is too small to converge, so that every step is taken.
        with warnings.catch_warnings(action="ignore", category=jaxfit.ConvergenceWarning):
            return jaxfit.train_huber(x, y, 1.0, 0.05, LINE_STEPS)

    name, n_bytes = f"Line, {rows:,} rows, {LINE_STEPS} steps", 2 * x.nbytes * LINE_STEPS
    report.row(name, fit, lambda line: report.within("slope", line.slope, 1.95, 2.05), n_bytes, 1)


def _linear(report: Report, rows: int) -> None:
    X = jax.random.normal(jax.random.key(0), (rows, LINEAR_COLUMNS), jnp.float32)
    y = X.sum(axis=1) + jax.random.normal(jax.random.key(1), (rows,), jnp.float32)
    report.row(
        f"Huber regression, {rows:,} x {LINEAR_COLUMNS}",
        partial(jaxfit.fit_linear, X, y),
        lambda fit: report.within("slope", fit.coef.mean(), 0.95, 1.05),
        lambda fit: int(fit.n_steps) * X.nbytes,
        repeats=1,
    )


def _small_fits(report: Report, n_fits: int) -> None:
    shape = n_fits, SMALL_ROWS, SMALL_COLUMNS + 1
    draws = jax.random.normal(jax.random.key(0), shape, jnp.float32)
    X, y = draws[..., 1:], draws.sum(axis=-1)
    fit = partial(jax.jit(jax.vmap(lambda X, y: jaxfit.fit_linear(X, y).coef)), X, y)
    name = f"{n_fits:,} linear fits of {SMALL_ROWS} x {SMALL_COLUMNS}"
    report.row(
        name, fit, lambda coef: report.within("slope", coef.mean(), 0.95, 1.05), draws.nbytes, 1
    )


def _boosting(report: Report, rows: int) -> None:
    job, (X, y), held_out = Job(), table(rows, 0), table(rows // 10, 1)

    def judge(model: Any) -> str:
        # The noise alone gives 0.55, and the best constant 2.
        return report.within("held-out MAE", mean_error(*held_out, model), 0.5, 0.8)

    # Each level reads a byte for every feature, a gradient and a node, of at least half the rows.
    n_bytes = job.n_trees * (job.depth + 1) / 2 * rows * (COLUMNS + 8)
    name = f"{rows:,} x {COLUMNS}, {job}"
    report.row(f"jaxfit, {name}", partial(boost, job, *jax.device_put((X, y))), judge, n_bytes, 1)


def _peers(report: Report, rows: int) -> None:
    """Each fits in a process of its own, which can be ended at the deadline."""
    on_gpu = jax.default_backend() == "gpu"
    for make in peers.xgboost, peers.catboost, peers.sklearn, peers.lightgbm:
        if not importlib.util.find_spec(make.__name__):
            continue
        name = f"{make.__name__}, {rows:,} x {COLUMNS}, {Job()}"
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            fit = pool.apply_async(_fit_peer, (make, rows, on_gpu))
            fit.wait(max(report.deadline - time.monotonic(), 0))
            if fit.ready():
                print("| {} | {:.3g} | | | held-out MAE {:.4f} |".format(name, *fit.get()))
            else:
                print(f"| {name} | | | | ended: out of time |")


def _fit_peer(make: Callable[[Job, bool], Any], rows: int, on_gpu: bool) -> tuple[float, float]:
    X, y = table(rows, 0)
    spent, model = seconds(partial(make(Job(), on_gpu).fit, X, y))
    return spent, mean_error(*table(rows // 10, 1), model)


if __name__ == "__main__":
    main()
