"""Choosing the implementation of each kernel: C++, CUDA, or the reference in plain JAX."""

import ctypes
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
from jaxfit._kernels.rows import holds_all_rows, is_split

cuda_on_cpu = jax.make_user_context(default_value=False)
"""For tests: within `cuda_on_cpu(True)`, CPU devices run the CUDA kernels. A stand-in for NVIDIA's
driver must have been loaded."""


class Kernel(NamedTuple):
    """The implementations of one kernel. Calling it runs the one for the platform.

    Its positional arguments are arrays, and its keywords are static sizes.
    """

    reference: Callable
    cpu: Callable
    cuda: Callable | None = None
    """None means the reference. So does a failed check, which is looked up by this function's
    name."""
    cpu_on_mesh: Callable | None = None
    """Used in place of `cpu` when rows are split over a mesh, if `cpu` cannot combine them."""

    def __call__(self, *arguments: object, **sizes: object) -> Any:
        on_cpu = self.cpu_on_mesh if self.cpu_on_mesh and is_split() else self.cpu
        on_cuda = self.cuda or self.reference
        reference, shapes, cpu, cuda = (
            functools.partial(function, **sizes)
            for function in (self.reference, self.cpu, on_cpu, on_cuda)
        )
        if not is_native():
            return reference(*arguments)

        has_mesh = not jax.sharding.get_abstract_mesh().empty

        def checked(platform: str, *arguments: object) -> Any:
            dtype = next(
                leaf.dtype for leaf in jax.tree.leaves(arguments) if leaf.dtype.kind == "f"
            )
            has_fault = self.cuda and check.fault(self.cuda.__name__, dtype, platform, has_mesh)
            return (reference if has_fault else cuda)(*arguments)

        cpu = functools.partial(checked, "cpu") if cuda_on_cpu.value else cpu
        variants = Variants(
            shapes=shapes,
            cpu=cpu,
            cuda=functools.partial(checked, "cuda"),
            tpu=reference,
            other=reference,
        )
        return platforms.call(variants, *arguments)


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
    platform = _platform()
    if platform not in ("cpu", "cuda"):
        return Kernels("jax", f"jaxfit has no others for JAX's platform, {platform}.")
    built = _built()
    if isinstance(built, str):
        return Kernels("jax", built)
    faults = cuda_faults(on_all_devices=False)
    if not faults:
        return Kernels("native", f"They use {built.jaxfit_vector_bits()}-bit vectors.")
    if any(faults):
        return Kernels("jax", next(filter(None, faults)))
    return Kernels("cuda", "They passed their checks on each device in use.")


def is_native() -> bool:
    """Whether a program for a CPU or for CUDA would call the library's kernels."""
    return reference_of.value is None and not isinstance(_built(), str)


def settings() -> tuple[object, ...]:
    """All that decides which kernels a program is traced with, apart from its platform."""
    return is_native(), reference_of.value, cuda_on_cpu.value, holds_all_rows.value


def skips_padding() -> bool:
    """Whether the default device's kernels spend no time on the padding that `counts` leave out."""
    return is_native() and not cuda_on_cpu.value and default_device().platform == "cpu"


def cuda_faults(on_all_devices: bool) -> list[str | None]:
    """For each CUDA kernel, why it failed its check, or None. Empty if none would be used."""
    if not is_native() or not (_platform() == "cuda" or cuda_on_cpu.value):
        return []
    dtype = jnp.result_type(float)
    return check.faults(tuple(check.TRIALS), dtype, _platform(), on_all_devices)


def warn_if_not_built() -> None:
    """Warn the caller of a large fit if the native kernels are missing, and say how to get them."""
    reason = kernels().reason if isinstance(_built(), str) else ""
    if reason.endswith((library.CURE, library.UPGRADE)):
        warnings.warn(f"This fit runs on jaxfit's slow fallback. {reason}", stacklevel=5)


def _platform() -> str:
    """The name of the default device's backend. Its `platform` says only "gpu" for any GPU."""
    return next(name for name, backend in backends().items() if backend is default_device().client)


@functools.cache
def _built() -> ctypes.CDLL | str:
    """The loaded native library, or a sentence that says why it is not used."""
    wanted = os.environ.get("JAXFIT_KERNELS") or "native"
    if wanted not in ("jax", "native"):
        raise ValueError(f"JAXFIT_KERNELS must be 'jax' or 'native', not {wanted!r}.")
    return "JAXFIT_KERNELS=jax asks for them." if wanted == "jax" else library.load()
