"""Where an array lies, which decides whether NumPy or JAX works on it."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._kernels import default_device
from jaxfit._parallel.pytree import is_traced, is_tracing

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_LARGE_CELLS = 2**22
"""The host copies a smaller array in less time than XLA takes to compile a program for it."""
_WORKING_COPIES = 6
"""The room that a device needs to pad, centre and transpose a table, in units of the table."""


def _is_accelerator(device: Any) -> bool:
    return device.platform != "cpu"


def has_accelerator() -> bool:
    """Whether JAX puts new arrays in memory other than the host's."""
    return _is_accelerator(default_device())


def device_bytes() -> float:
    """The memory that JAX may use on its default device. A CPU's is the machine's."""
    if limit := (default_device().memory_stats() or {}).get("bytes_limit"):
        return limit
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") if os.name == "posix" else math.inf
    )


def _concrete_arrays(tree: Any) -> list[Array]:
    return [
        a for a in jax.tree.leaves(tree) if isinstance(a, Array) and not is_traced(a) and a.ndim
    ]


def is_spread(tree: Any) -> bool:
    """Whether any leaf is a concrete array on several devices, which must not be gathered."""
    return any(array.sharding.num_devices > 1 for array in _concrete_arrays(tree))


def is_resident(tree: Any) -> bool:
    """Whether any leaf is a concrete array that stays on its devices: several, or an accelerator.

    JAX checks such an array, `eagerly`, and only the verdict reaches the host.
    """
    devices = (device for array in _concrete_arrays(tree) for device in array.devices())
    return is_spread(tree) or any(map(_is_accelerator, devices))


def is_hidden(tree: Any) -> bool:
    """Whether the host cannot read some leaf, or should not."""
    return is_traced(tree) or is_resident(tree)


def array_module(tree: Any) -> Any:
    """`jax.numpy` if some leaf `is_hidden`, and otherwise NumPy."""
    return jnp if is_hidden(tree) else np


def crosses_whole(values: Any) -> bool:
    """Whether this is a large NumPy array that an accelerator should take as it is, and prepare."""
    is_large = isinstance(values, np.ndarray) and values.size > _LARGE_CELLS
    if not (is_large and has_accelerator()) or is_tracing():
        return False
    return _WORKING_COPIES * values.nbytes <= device_bytes()


def eagerly(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let `function` compute with concrete JAX arrays, even while `jit` is tracing its caller."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.core.eval_context():
            return function(*args, **kwargs)

    return call
