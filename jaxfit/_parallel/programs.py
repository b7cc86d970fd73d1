"""The decorators through which jaxfit's functions meet JAX, and hashes of what they compute.

`in_standard_modes` wraps each public entry point, and `program` compiles each numerical core. Both
make their function work inside a user's `shard_map`, by way of `per_device.py`.
"""

import functools
import gc
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxfit._parallel.per_device import call_per_device, tracks_varying_axes
from jaxfit._parallel.pytree import is_traced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
ADDRESS = r" at 0x\w+"
"""A pattern for the memory address in an object's `repr`, which differs from run to run."""
_BLOCK_BYTES = 2**26
"""`digest` copies at most this much of an array to the host at a time."""
_MOST_MAPPINGS = 35_000
"""Compiled programs are dropped once the process has this many memory mappings. Each cached fit
holds hundreds, and XLA aborts the process at Linux's limit of 65,530."""
_HEADROOM = 5000
_programs: list[Any] = []
"""Every function that `program` has jitted."""
_have_grown = False
"""Whether any of them has been traced since the mappings were last counted."""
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
    """Like `jax.jit`, with `static` and `donated` arguments by name.

    A fit is compiled anew for each shape of data, so a long process could run out of memory
    mappings. Near that limit, the functions with this decorator drop their compiled code. The
    user's own jitted functions keep theirs.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def traced(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            global _have_grown
            _have_grown = True
            return function(*args, **kwargs)

        jitted = jax.jit(traced, static_argnames=static, donate_argnames=donated)
        _programs.append(jitted)

        @functools.wraps(function)
        def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            require_no_fork()
            if _have_grown:
                _release_if_crowded()
            if tracks_varying_axes():
                return call_per_device(jitted, *args, **kwargs)
            return jitted(*args, **kwargs)

        return call

    return decorate


def _release_if_crowded() -> None:
    """Drop the compiled code of every `program`, if the process is near its limit of mappings."""
    global _have_grown, _others_mappings
    _have_grown = False
    if _n_mappings() > max(_MOST_MAPPINGS, _others_mappings + _HEADROOM):
        for jitted in _programs:
            jitted.clear_cache()
        gc.collect()
        _others_mappings = _n_mappings()


def _n_mappings() -> int:
    """How many memory mappings this process has, or 0 where the system does not say."""
    mappings = Path("/proc/self/maps")
    return mappings.read_bytes().count(b"\n") if mappings.exists() else 0


def fingerprint(traced: ClosedJaxpr) -> object:
    """A key that is equal for two jaxprs if they compute the same, constants included.

    `jit` tells functions apart by identity alone, so it would reuse an old program after a change
    to a variable that the function reads. A jaxpr that closes over a tracer gets a new `object()`,
    which equals nothing else.
    """
    constants, text = _constants(traced), str(traced)
    if is_traced(constants):
        return object()
    # The addresses of functions, such as callbacks, follow the digest and do not enter it, so that
    # the digest is the same in another run.
    addresses = re.findall(ADDRESS, text)
    return digest(re.sub(ADDRESS, "", text), *constants) + "".join(addresses)


def _constants(traced: ClosedJaxpr) -> list[object]:
    """The arrays that a jaxpr closes over, with those of the jaxprs inside it."""
    constants = list(getattr(traced, "consts", ()))
    for equation in traced.eqns:
        for value in equation.params.values():
            for part in value if isinstance(value, tuple) else [value]:
                if hasattr(part, "eqns"):
                    constants += _constants(part)
    return constants


def digest(*values: object) -> str:
    """A hash of strings and arrays. Of a sharded array, it covers this process's shards."""
    hashed = hashlib.sha256()
    for value in map(_key_data, values):
        for block in _blocks(value) if isinstance(value, jax.Array) else [value]:
            array = np.asarray(block.encode() if isinstance(block, str) else block)
            hashed.update(f"{array.dtype}{array.shape}".encode())
            hashed.update(array.ravel().view(np.uint8).data)
    return hashed.hexdigest()


def _blocks(array: jax.Array) -> Iterator[jax.Array]:
    """This process's shards of `array`, cut into blocks.

    An array on a GPU would keep any copy that the host took of the whole of it.
    """
    for shard in array.addressable_shards[: 1 if array.is_fully_replicated else None]:
        data = shard.data
        if data.nbytes <= _BLOCK_BYTES:
            yield data
            continue
        axis, length = int(np.argmax(data.shape)), max(data.shape)
        size = max(1, length * _BLOCK_BYTES // data.nbytes)
        for first in range(0, length, size):
            with jax.core.eval_context():
                block = jax.lax.dynamic_slice_in_dim(data, first, size, axis)
            yield block


def _key_data(value: object) -> object:
    """The integers behind a random key. Any other value is returned as it is."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(value)
    return value
