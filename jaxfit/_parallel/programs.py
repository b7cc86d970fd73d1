"""jaxfit's compiled programs, which must not kill a long process by their number."""

import functools
import gc
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxfit._parallel.pytree import is_traced

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

ADDRESS = r" at 0x\w+"
"""How Python shows where an object lies, which differs from run to run."""
_BLOCK_BYTES = 2**26
_MOST_MAPPINGS = 35_000
"""XLA aborts at Linux's limit of 65,530, and a compiled fit holds hundreds while it is cached."""
_HEADROOM = 5000
_programs: list[Any] = []
_have_grown = False
_others_mappings = 0
"""What the last release left. If that is itself too many, releasing again at once cannot help."""


def program(
    *static: str, donated: tuple[str, ...] = ()
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """`jax.jit` with `static` arguments, for a function that is compiled for each shape of data.

    Once the process nears its limit of memory mappings, these programs are dropped, and no others.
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
            if _have_grown:
                _release_if_crowded()
            return jitted(*args, **kwargs)

        return call

    return decorate


def fingerprint(traced: Any) -> object:
    """What a traced function computes, or a new object if it closes over something traced.

    `jit` tells functions apart by identity alone, so it would reuse an old program after a change
    to a variable that the function reads.
    """
    if is_traced(constants := _constants(traced)):
        return object()
    # The addresses of functions, such as callbacks, stay apart: another run has the same digest.
    addresses = re.findall(ADDRESS, text := str(traced))
    return digest(re.sub(ADDRESS, "", text), *constants) + "".join(addresses)


def digest(*values: Any) -> str:
    """A hash of texts and arrays. Of a global array, it covers this process's share."""
    hashed = hashlib.sha256()
    for value in map(_plain, values):
        for block in _blocks(value) if isinstance(value, jax.Array) else [value]:
            array = np.asarray(block.encode() if isinstance(block, str) else block)
            hashed.update(f"{array.dtype}{array.shape}".encode())
            hashed.update(array.ravel().view(np.uint8).data)
    return hashed.hexdigest()


def _blocks(array: jax.Array) -> Iterator[jax.Array]:
    """This process's share. An array on a GPU would keep any copy that the host took of it."""
    for shard in array.addressable_shards[: 1 if array.is_fully_replicated else None]:
        if (own := shard.data).nbytes <= _BLOCK_BYTES:
            yield own
            continue
        axis, length = int(np.argmax(own.shape)), max(own.shape)
        size = max(1, length * _BLOCK_BYTES // own.nbytes)
        for first in range(0, length, size):
            with jax.core.eval_context():
                block = jax.lax.dynamic_slice_in_dim(own, first, size, axis)
            yield block


def _constants(traced: Any) -> list[Any]:
    """The arrays that a jaxpr holds. A function that is itself jitted keeps its own."""
    found = list(getattr(traced, "consts", ()))
    for equation in traced.eqns:
        for value in equation.params.values():
            parts = value if isinstance(value, tuple) else [value]
            found += [own for part in parts if hasattr(part, "eqns") for own in _constants(part)]
    return found


def _plain(array: Any) -> Any:
    is_key = isinstance(array, jax.Array) and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return jax.random.key_data(array) if is_key else array


def _n_mappings() -> int:
    mappings = Path("/proc/self/maps")
    return mappings.read_bytes().count(b"\n") if mappings.exists() else 0


def _release_if_crowded() -> None:
    global _have_grown, _others_mappings
    _have_grown = False
    if _n_mappings() > max(_MOST_MAPPINGS, _others_mappings + _HEADROOM):
        for jitted in _programs:
            jitted.clear_cache()
        gc.collect()
        _others_mappings = _n_mappings()


def in_standard_modes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Here NaN stands for a missing value, inf for an unused edge, and masks are multiplied."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.debug_nans(False), jax.debug_infs(False), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call
