"""Timing rival fits fairly, and reporting them."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class Result(NamedTuple):
    first: float
    warm: float
    error: float


def race(
    title: str, fits: dict[str, Callable[[], Any]], error: Callable[[Any], float], repeats: int
) -> dict[str, Result]:
    """Time each fit's first call and the median of its later ones, and print them."""
    seconds: dict[str, list[float]] = {name: [] for name in fits}
    models = {}
    # Taking turns spreads any drift in the machine's speed over all the fits.
    for _ in range(1 + repeats):
        for name, fit in fits.items():
            start = time.perf_counter()
            models[name] = jax.block_until_ready(fit())
            seconds[name].append(time.perf_counter() - start)

    print(f"\n{title}\n\n| Fit | First call, s | Warm, s | Held-out MAE |\n|---|--:|--:|--:|")
    results = {}
    for name, (first, *warm) in seconds.items():
        result = results[name] = Result(first, statistics.median(warm), error(models[name]))
        print(f"| {name} | {first:.3g} | {result.warm:.3g} | {result.error:.4f} |")
    print(flush=True)
    return results


def verdict(figure: str, target: str, met: bool) -> None:
    print(f"- {figure} (target: {target}): {'met' if met else 'MISSED'}", flush=True)
