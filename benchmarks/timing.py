"""Timing rival fits fairly, and reporting them."""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax

SHORT_CALL = 0.2
"""A call of fewer seconds is repeated for this long, and its median counts."""


class Result(NamedTuple):
    first: float
    warm: float
    error: float
    output: Any


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    """How long `work` takes to finish on its device, and its result."""
    start = time.perf_counter()
    output = jax.block_until_ready(work())
    return time.perf_counter() - start, output


def seconds_in_queue(work: Callable[[], Any], n_calls: int = 10) -> float:
    """The time of one warm call among many, whose dispatch overlaps with the device's work."""

    def queue() -> Any:
        for _ in range(n_calls - 1):
            work()
        return work()

    jax.block_until_ready(work())
    return seconds(queue)[0] / n_calls


def take_turns(
    fits: dict[str, Callable[[], Any]], error: Callable[[Any], float], repeats: int
) -> dict[str, Result]:
    """Time each fit's first call, and the median of `repeats` warm turns.

    Only jaxfit compiles, so the first turn of any other counts as a warm one.
    """
    first = {name: seconds(fits[name])[0] for name in filter(is_ours, fits)}
    times: dict[str, list[float]] = {name: [] for name in fits}
    outputs = {}
    # Taking turns spreads any drift in the machine's speed over all the fits.
    for name in list(fits) * repeats:
        spent, outputs[name] = _turn(fits[name])
        times[name].append(spent)
    return {
        name: Result(
            first=first.get(name, times[name][0]),
            warm=statistics.median(times[name]),
            error=float(error(outputs[name])),
            output=outputs[name],
        )
        for name in fits
    }


def _turn(fit: Callable[[], Any]) -> tuple[float, Any]:
    """The time of a call, and its result. A short call only warms up, and is then repeated."""
    _wait_for_idle_threads()
    spent, output = seconds(fit)
    times: list[float] = []
    while spent < SHORT_CALL and sum(times) < SHORT_CALL:
        times.append(seconds(fit)[0])
    return statistics.median(times or [spent]), output


def _wait_for_idle_threads() -> None:
    """A library's threads spin for a while after its call, and would slow the next library."""
    deadline, pause = time.perf_counter() + SHORT_CALL, 0.01
    while time.perf_counter() < deadline:
        start = time.process_time()
        time.sleep(pause)
        if time.process_time() - start < pause / 4:
            return


def race(
    title: str,
    fits: dict[str, Callable[[], Any]],
    error: Callable[[Any], float],
    repeats: int,
    metric: str = "MAE",
) -> dict[str, Result]:
    """`take_turns`, printed as a table with a line for each fit."""
    results = take_turns(fits, error, repeats)
    print(f"\n{title}\n\n| Fit | First call, s | Warm, s | Held-out {metric} |\n|---|--:|--:|--:|")
    for name, result in results.items():
        print(f"| {name} | {result.first:.3g} | {result.warm:.3g} | {result.error:.4f} |")
    print(flush=True)
    return results


def is_ours(name: str) -> bool:
    return name.startswith("jaxfit")


def in_new_process(
    function: Callable[..., Any], *arguments: Any, cache: str | None = None, spawn: bool = False
) -> Any:
    """Call `function` where nothing has been compiled, and no peak of memory has been set.

    Args:
        cache: the folder in which jaxfit keeps its programs. None means a new and empty one.
        spawn: whether to start a new interpreter, as a user does. Otherwise a fork server makes the
            process, which is quicker, and which keeps it from inheriting this one's peak of memory.
    """
    context = multiprocessing.get_context("spawn" if spawn else "forkserver")
    with (
        tempfile.TemporaryDirectory() as empty,
        ProcessPoolExecutor(1, context, _use_cache, (cache or empty,)) as pool,
    ):
        return pool.submit(function, *arguments).result()


def _use_cache(folder: str) -> None:
    """Give this process and its children jaxfit's cache in `folder`, and none of JAX's."""
    os.environ |= {"JAXFIT_CACHE_DIR": folder, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    jax.config.update("jax_enable_compilation_cache", False)


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


class Target(NamedTuple):
    figure: str
    target: str
    is_met: bool

    def __str__(self) -> str:
        return f"- {self.figure} (target: {self.target}): {'met' if self.is_met else 'MISSED'}"


def verdict(figure: str, target: str, met: bool) -> None:
    print(Target(figure, target, met), flush=True)
