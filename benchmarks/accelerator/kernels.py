"""Each kernel, and each of the reference's methods, timed and compared with the CPU's result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit
from benchmarks.accelerator.figures import failing_alone, record, recorded, timed
from benchmarks.accelerator.first_use import BANDWIDTH
from benchmarks.jobs import COLUMNS, boost, mean_error, table
from benchmarks.peers import Job
from jaxfit._kernels import (
    Bins,
    Features,
    TreeCapacity,
    bin_edges,
    grow_tree,
    segment_sum,
    select_median,
)
from jaxfit._kernels.choice import cuda_on_cpu, reference_of
from jaxfit._kernels.reference.grower import histogram
from jaxfit._kernels.tables import RowTerms

TOLERANCE = 1e-3
"""Of each result's size plus the mean size, in float32. Rounding may change a tied split, so a
booster is judged by its held-out error."""


def _on_cpu(work: Callable[[], Any]) -> np.ndarray:
    with jax.default_device(jax.devices("cpu")[0]), cuda_on_cpu(False):
        return np.asarray(work())


def _compare(name: str, work: Callable[[], Any], expected: np.ndarray, n_bytes: int = 0) -> None:
    """`n_bytes` is what any method would have to read."""
    with failing_alone(name):
        figure, found = timed(name, work)
        sizes = np.abs(expected) + np.abs(expected).mean()
        gap = float(np.max(np.abs(np.asarray(found) - expected) / sizes))
        result = f"{'matches' if gap <= TOLERANCE else 'differs from'} the CPU: {gap:.0e}"
        if n_bytes:
            result += (
                f"; {n_bytes / figure.warm / recorded()[BANDWIDTH].value:.1%} of the bandwidth"
            )
        record(figure._replace(result=result, has_failed=not gap <= TOLERANCE))


def whole_fits(title: str, rows: int) -> None:
    (X, y), held_out = table(rows, 0), table(rows, 1)
    fits = {
        "linear coefficients": lambda: jaxfit.fit_linear(X, y).coef,
        "boosting's error": lambda: mean_error(*held_out, boost(Job(10, loss="huber"), X, y)),
    }
    for name, fit in fits.items():
        _compare(f"{title}: {name}", fit, _on_cpu(fit))


def methods(title: str, rows: int) -> None:
    rng = np.random.default_rng(0)
    X, y = table(rows, 0)
    ones, slots = np.ones_like(y), rng.integers(0, 32, rows, np.int32)
    even = rng.integers(0, 256, (COLUMNS, rows), np.uint8)
    crowded = even * (rng.random(even.shape, np.float32) < 0.1)

    def sums(n_slots: int, bins: Any, y: Any, ones: Any, slots: Any) -> Any:
        rows = RowTerms(gradients=y, hessians=ones, weights=ones)
        return histogram(Bins(bins.T, bins), rows, slots, n_slots=n_slots, n_bins=256)

    def gains(bins: Any, y: Any, ones: Any) -> Any:
        features = Features(
            ones[None, :COLUMNS], np.zeros(COLUMNS, np.int32), np.zeros(COLUMNS, bool)
        )
        sizes = {"capacity": TreeCapacity(64), "n_bins": 256, "n_words": 0}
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
        expected = _on_cpu(partial(jax.jit(kernel), *arguments))
        work = partial(jax.jit(kernel), *jax.device_put(arguments))
        n_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(arguments))
        for platform in ("cpu", "gpu", "tpu") if name in histograms else (None, "any"):
            method = {None: "default", "any": "reference"}.get(platform, platform)
            with reference_of(platform):
                _compare(f"{title}: {name}, {method} method", work, expected, n_bytes)
