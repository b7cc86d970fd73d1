"""Where an array's memory lies, which decides whether NumPy or JAX works on it.

Data on an accelerator or on several devices stays there, so JAX checks and prepares it. Data on the
host is prepared by NumPy, which compiles nothing.
"""

import functools
import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._kernels import default_device
from jaxfit._parallel.pytree import is_traced, is_tracing

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LARGE_CELLS = 2**22
"""NumPy prepares a smaller array in less time than XLA takes to compile a program for it."""
_WORKING_COPIES = 6
"""A device needs this many times a table's size to pad, centre and transpose it."""


def is_hidden(tree: object) -> bool:
    """Whether NumPy must not read some leaf, because it is traced or `is_resident`."""
    return is_traced(tree) or is_resident(tree)


def is_resident(tree: object) -> bool:
    """Whether any leaf is a concrete array on an accelerator, or on several devices.

    Such an array is not copied to the host. JAX checks it, inside `eagerly`, and the host reads
    only the result of the check.
    """
    devices = (device for array in _concrete_arrays(tree) for device in array.devices())
    return is_spread(tree) or any(map(_is_accelerator, devices))


def is_spread(tree: object) -> bool:
    """Whether any leaf is a concrete array on several devices, which must not be gathered."""
    return any(array.sharding.num_devices > 1 for array in _concrete_arrays(tree))


def array_module(tree: object) -> ModuleType:
    """The module that should compute on `tree`: `jax.numpy` if it `is_hidden`, or else NumPy."""
    return jnp if is_hidden(tree) else np


def eagerly(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let `function` compute with concrete JAX arrays, even while `jit` is tracing its caller."""

    @functools.wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.core.eval_context():
            return function(*args, **kwargs)

    return call


def has_accelerator() -> bool:
    """Whether JAX's default device is a GPU or TPU, with memory of its own."""
    return _is_accelerator(default_device())


def device_bytes() -> float:
    """The bytes that JAX may use on its default device. For a CPU, that is the machine's memory."""
    if limit := (default_device().memory_stats() or {}).get("bytes_limit"):
        return limit
    return (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") if os.name == "posix" else math.inf
    )


def crosses_whole(values: object) -> bool:
    """Whether this is a large NumPy array that should go to the accelerator unprepared.

    The device then pads and centres it, faster than the host could, if it has the memory to do so.
    """
    if not isinstance(values, np.ndarray) or values.size <= _LARGE_CELLS:
        return False
    if not has_accelerator() or is_tracing():
        return False
    return _WORKING_COPIES * values.nbytes <= device_bytes()


def _is_accelerator(device: jax.Device) -> bool:
    return device.platform != "cpu"


def _concrete_arrays(tree: object) -> list[Array]:
    """The leaves that are concrete JAX arrays, other than scalars."""
    return [
        leaf
        for leaf in jax.tree.leaves(tree)
        if isinstance(leaf, Array) and not is_traced(leaf) and leaf.ndim
    ]
