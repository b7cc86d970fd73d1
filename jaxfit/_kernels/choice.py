"""Which kernels run: those in C++, those in CUDA, or the reference."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.backend import backends

from jaxfit._kernels import library, platforms
from jaxfit._kernels.gpu import check
from jaxfit._kernels.platforms import Variants, default_device, reference_of
from jaxfit._kernels.rows import is_split

cuda_on_cpu = jax.make_user_context(default_value=False)
"""`with cuda_on_cpu(True)` takes the CPU's devices for CUDA's. A stand-in driver must be loaded."""


class Kernels(NamedTuple):
    """Which kernels jaxfit uses on JAX's default device, and why.

    Attributes:
        name: `"native"` for the C++ kernels, `"cuda"` for the CUDA ones, or `"jax"` for their
            reference in plain JAX.
        reason: one or two sentences, with the cure if the native ones are missing.
    """

    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name} kernels. {self.reason}"


def kernels() -> Kernels:
    """Which kernels are in use, and why. On an NVIDIA GPU this runs their checks.

    Setting the environment variable `JAXFIT_KERNELS=jax` before the first fit forces the reference.
    """
    if (platform := _platform()) not in ("cpu", "cuda"):
        return Kernels("jax", f"jaxfit has no others for JAX's platform, {platform}.")
    if isinstance(built := _built(), str):
        return Kernels("jax", built)
    if not (faults := cuda_faults(on_all_devices=False)):
        return Kernels("native", f"They use {built.jaxfit_vector_bits()}-bit vectors.")
    if fault := next(filter(None, faults), None):
        return Kernels("jax", fault)
    return Kernels("cuda", "They passed their checks on each device in use.")


def _platform() -> str:
    """A device's own `platform` does not tell CUDA from other GPUs."""
    return next(name for name, own in backends().items() if own is default_device().client)


def cuda_faults(on_all_devices: bool) -> list[str | None]:
    """Each CUDA kernel's fault or None. The list is empty if none of them would be used."""
    if not is_native() or not (_platform() == "cuda" or cuda_on_cpu.value):
        return []
    dtype = jnp.result_type(float)
    return check.faults(tuple(check.TRIALS), dtype, _platform(), on_all_devices)


@functools.cache
def _built() -> Any:
    """The library, or why it is not used."""
    wanted = os.environ.get("JAXFIT_KERNELS") or "native"
    if wanted not in ("jax", "native"):
        raise ValueError(f"JAXFIT_KERNELS must be 'jax' or 'native', not {wanted!r}.")
    return "JAXFIT_KERNELS=jax asks for them." if wanted == "jax" else library.load()


def warn_if_not_built() -> None:
    """Tell the caller of a large fit that it could be many times faster."""
    if isinstance(_built(), str) and (reason := kernels().reason).endswith(
        (library.CURE, library.UPGRADE)
    ):
        warnings.warn(f"This fit runs on jaxfit's slow fallback. {reason}", stacklevel=5)


def plain_jax() -> contextlib.AbstractContextManager:
    """A context that traces only the reference, so that the result exports and differentiates."""
    return reference_of(reference_of.value or "any")


def is_native() -> bool:
    """Whether a program for a CPU or for CUDA would call the library's kernels."""
    return reference_of.value is None and not isinstance(_built(), str)


class Kernel(NamedTuple):
    """The implementations of one contract. Calling it runs that for the platform."""

    reference: Callable
    cpu: Callable
    cuda: Callable | None = None
    cpu_on_mesh: Callable | None = None
    """If `cpu` cannot combine the devices' rows."""

    def __call__(self, *arguments: Any, **sizes: Any) -> Any:
        on_cpu = self.cpu_on_mesh if self.cpu_on_mesh and is_split() else self.cpu
        on_cuda = self.cuda or self.reference
        reference, shapes, cpu, cuda = (
            functools.partial(own, **sizes) for own in (self.reference, self.cpu, on_cpu, on_cuda)
        )
        if not is_native():
            return reference(*arguments)

        has_mesh = not jax.sharding.get_abstract_mesh().empty

        def checked(platform: str, *arguments: Any) -> Any:
            dtype = next(own.dtype for own in jax.tree.leaves(arguments) if own.dtype.kind == "f")
            has_fault = self.cuda and check.fault(self.cuda.__name__, dtype, platform, has_mesh)
            return (reference if has_fault else cuda)(*arguments)

        cpu = functools.partial(checked, "cpu") if cuda_on_cpu.value else cpu
        each = Variants(shapes, cpu, functools.partial(checked, "cuda"), reference, reference)
        return platforms.call(each, *arguments)
