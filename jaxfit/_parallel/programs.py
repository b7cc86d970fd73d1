"""The decorators through which jaxfit's functions meet JAX.

`in_standard_modes` wraps each public entry point, and `program` compiles each numerical core. Both
make their function work inside a user's `shard_map`, by way of `per_device.py`.
"""

import functools
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax

from jaxfit._parallel.cache import CachedProgram
from jaxfit._parallel.per_device import call_per_device, tracks_varying_axes

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MOST_MAPPINGS = 35_000
"""Compiled programs are dropped once the process has this many memory mappings. Each cached fit
holds hundreds, and XLA aborts the process at Linux's limit of 65,530."""
_HEADROOM = 5000
_programs: list[CachedProgram] = []
"""Every function that `program` has jitted."""
_have_grown = False
"""Whether any of them has been traced or loaded since the mappings were last counted."""
_others_mappings = 0
"""The mappings that remained after the last release, and so are not jaxfit's. Another release waits
for `_HEADROOM` more than this, since it could not help before then."""
_first_process: int | None = None
"""The id of the process in which jaxfit first used JAX. A forked child inherits it."""


def is_forked() -> bool:
    """Whether this process was forked from one that had used JAX. Ask just before using JAX."""
    global _first_process
    _first_process = _first_process or os.getpid()
    return _first_process != os.getpid()


def require_no_fork() -> None:
    """Raise in a forked child, which lacks JAX's threads and would wait for them for ever."""
    if is_forked():
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX would hang in it. Start it "
            "with multiprocessing.get_context('spawn') or joblib, or fork before the first fit or "
            "jaxfit.load. In a server, load the model in each worker."
        )


def in_standard_modes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a public function independent of the JAX modes that its caller has chosen.

    `jax.debug_nans`, `jax.debug_infs` and strict dtype promotion are turned off, because jaxfit
    uses NaN for a missing value and infinity for an unused bin edge, and multiplies by boolean
    masks.

    Inside a `shard_map`, the function runs on each device by itself, and must return its results.
    An `__init__` stores them instead, so there only the programs that it calls run in that way.
    """

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        require_no_fork()
        with jax.debug_nans(False), jax.debug_infs(False), jax.numpy_dtype_promotion("standard"):
            if function.__name__ != "__init__" and tracks_varying_axes():
                return call_per_device(function, *args, **kwargs)
            return function(*args, **kwargs)

    return call


def program(
    *static: str, donated: tuple[str, ...] = ()
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Like `jax.jit`, with `static` and `donated` arguments by name, and with a cache on disk.

    A fit is compiled anew for each shape of data, so a long process could run out of memory
    mappings. Near that limit, the functions with this decorator drop their compiled code. The
    user's own jitted functions keep theirs.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def traced(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            _note_growth()
            return function(*args, **kwargs)

        jitted = jax.jit(traced, static_argnames=static, donate_argnames=donated)
        cached = CachedProgram(function, jitted, static, donated, on_miss=_note_growth)
        _programs.append(cached)

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            require_no_fork()
            if _have_grown:
                _release_if_crowded()
            if tracks_varying_axes():
                return call_per_device(jitted, *args, **kwargs)
            return cached(*args, **kwargs)

        return call

    return decorate


def _note_growth() -> None:
    global _have_grown
    _have_grown = True


def _release_if_crowded() -> None:
    """Drop the compiled code of every `program`, if the process is near its limit of mappings."""
    global _have_grown, _others_mappings
    _have_grown = False
    if _n_mappings() > max(_MOST_MAPPINGS, _others_mappings + _HEADROOM):
        for cached in _programs:
            cached.cache_clear()
        gc.collect()
        _others_mappings = _n_mappings()


def _n_mappings() -> int:
    """How many memory mappings this process has, or 0 where the system does not say."""
    mappings = Path("/proc/self/maps")
    return mappings.read_bytes().count(b"\n") if mappings.exists() else 0
