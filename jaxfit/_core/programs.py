"""Keeping a long run of compilations from killing the process."""

import gc
from pathlib import Path

import jax

_MOST_MAPPINGS = 35_000


def release_programs_if_crowded() -> None:
    """Drop JAX's compiled programs before they use up Linux's 65,530 memory mappings.

    XLA aborts at that limit. Each of its CPU kernels holds a few mappings for as long as JAX caches
    it, which makes one or two thousand for a fit, so one wide search over shapes would get there.
    """
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()
