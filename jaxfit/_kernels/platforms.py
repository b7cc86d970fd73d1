"""Running different code on each platform, which is known only when a program is lowered.

`by_platform` picks among functions in plain JAX, which keep their derivatives. It traces them all.
`call` picks among a kernel's `Variants` and traces only the one in use. Tracing all of those would
slow every first fit, and would run the checks of CUDA kernels that are never needed.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxfit._kernels.rows import holds_all_rows

_Result = TypeVar("_Result")

reference_of = jax.make_user_context(default_value=None)
"""Within `reference_of("gpu")`, the reference kernels run with that platform's methods on any
device, and within `reference_of("any")` with the device's own. `jit` compiles anew for each
value."""
portable = jax.make_user_context(default_value=False)
"""A kernel that is traced within `portable(True)` is lowered as its reference if the program is
exported, or if XLA may have to split the program's arrays over devices, which a call into the
library would gather."""


def by_platform(
    *arguments: object,
    cpu: Callable[..., _Result],
    gpu: Callable[..., _Result],
    tpu: Callable[..., _Result] | None = None,
) -> _Result:
    """Call the function for the platform that this is compiled for. `tpu` defaults to `gpu`."""
    methods = {"cpu": cpu, "gpu": gpu, "tpu": tpu or gpu}
    if reference_of.value in methods:
        return methods[reference_of.value](*arguments)
    for_tpu = {"tpu": tpu} if tpu else {}
    return lax.platform_dependent(*arguments, cpu=cpu, **for_tpu, default=gpu)


def default_device() -> jax.Device:
    """The device that JAX puts new arrays on."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class Variants(NamedTuple):
    """A kernel's function for each platform. All take the same arrays, and none has derivatives."""

    shapes: Callable
    """Any version that is quick to trace. Only the shapes of its results are used."""
    cpu: Callable
    cuda: Callable
    tpu: Callable
    other: Callable


n_lanes = contextvars.ContextVar("n_lanes", default=1)
"""While a variant is traced, how many calls of it the enclosing `vmap`s make at once."""
_primitive = Primitive("jaxfit_kernel")
_primitive.multiple_results = True


def call(variants: Variants, *arguments: object) -> Any:
    """Call the variant for the platform that this is compiled for."""
    leaves, structure = jax.tree.flatten(arguments)
    traced, shapes = jax.make_jaxpr(variants.shapes, return_shape=True)(*arguments)
    is_x64, has_all_rows = jax.config.jax_enable_x64, holds_all_rows.value
    is_portable = portable.value

    def flattened(variant: Callable) -> Callable:
        def run(*leaves: Array) -> list[Array]:
            # A user's `jit` is lowered after the fit has returned, so the fit's settings are
            # restored.
            with (
                jax.enable_x64(is_x64),
                jax.numpy_dtype_promotion("standard"),
                holds_all_rows(has_all_rows),
                portable(is_portable),
            ):
                return jax.tree.leaves(variant(*jax.tree.unflatten(structure, leaves)))

        return run

    flat = Variants(*map(flattened, variants))
    types = tuple(traced.out_avals)
    results = _primitive.bind(*leaves, variants=flat, types=types, is_portable=is_portable)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*leaves: Array, **params: object) -> Any:
    """Evaluate the primitive outside any transform, by compiling it."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*leaves)


def _batched(
    leaves: list, axes: list, *, variants: Variants, types: tuple, is_portable: bool
) -> tuple:
    """The rule for `vmap`: the same primitive, with every variant mapped."""
    size = next(
        leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None
    )

    def mapped(variant: Callable, *leaves: Array) -> list[Array]:
        outer = n_lanes.set(n_lanes.get() * size)
        try:
            return jax.vmap(variant, tuple(axes))(*leaves)
        finally:
            n_lanes.reset(outer)

    mapped_variants = Variants(*(functools.partial(mapped, variant) for variant in variants))
    with portable(is_portable):
        return call(mapped_variants, *leaves), [0] * len(types)


def _lowered(
    field: str,
    context: mlir.LoweringRuleContext,
    *leaves: object,
    variants: Variants,
    types: tuple,
    is_portable: bool,
) -> Any:
    module = context.module_context
    if is_portable and (module.lowering_parameters.for_export or _is_partitioned(module)):
        field = "other"
    return mlir.lower_fun(getattr(variants, field), multiple_results=True)(context, *leaves)


def _is_partitioned(module: mlir.ModuleContext) -> bool:
    """Whether the code runs on several devices, other than inside a `shard_map` of all the axes."""
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, types, **__: types)
batching.primitive_batchers[_primitive] = _batched
for _field, _platform in ("cpu", "cpu"), ("cuda", "cuda"), ("tpu", "tpu"), ("other", None):
    mlir.register_lowering(_primitive, functools.partial(_lowered, _field), platform=_platform)
