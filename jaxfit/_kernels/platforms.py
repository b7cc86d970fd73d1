"""Choosing among methods in plain JAX, by the platform that a program is compiled for."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxfit._kernels.rows import holds_all_rows

reference_of = jax.make_user_context(default_value=None)
"""`with reference_of("gpu")` runs the reference with that platform's methods on any device, and
`"any"` with the device's own. `jit` compiles anew for each value."""


def by_platform(*arguments: Any, cpu: Callable, gpu: Callable, tpu: Callable | None = None) -> Any:
    """Call the platform's method. Only that one is compiled. A TPU's is by default the GPU's."""
    methods = {"cpu": cpu, "gpu": gpu, "tpu": tpu or gpu}
    if reference_of.value in methods:
        return methods[reference_of.value](*arguments)
    own = {"tpu": tpu} if tpu else {}
    return lax.platform_dependent(*arguments, cpu=cpu, **own, default=gpu)


def default_device() -> Any:
    """The device that JAX puts new arrays on."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


class Variants(NamedTuple):
    """Functions of the same arrays, without derivatives."""

    shapes: Callable
    """One that is quick to trace, which gives the results' shapes."""
    cpu: Callable
    cuda: Callable
    tpu: Callable
    other: Callable


n_lanes = contextvars.ContextVar("n_lanes", default=1)
"""While a variant is traced, how many calls of it the enclosing `vmap`s make at once."""
_primitive = Primitive("jaxfit_kernel")
_primitive.multiple_results = True


def call(variants: Variants, *arguments: Any) -> Any:
    """The result of the variant for the platform that this is compiled for."""
    leaves, structure = jax.tree.flatten(arguments)
    traced, shapes = jax.make_jaxpr(variants.shapes, return_shape=True)(*arguments)
    is_wide, is_alone = jax.config.jax_enable_x64, holds_all_rows.value

    def flattened(variant: Callable) -> Callable:
        def run(*leaves: Array) -> list[Array]:
            # An outer `jit` is lowered after the fit's own settings have ended.
            with (
                jax.enable_x64(is_wide),
                jax.numpy_dtype_promotion("standard"),
                holds_all_rows(is_alone),
            ):
                return jax.tree.leaves(variant(*jax.tree.unflatten(structure, leaves)))

        return run

    flat = Variants(*map(flattened, variants))
    results = _primitive.bind(*leaves, variants=flat, types=tuple(traced.out_avals))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*leaves: Array, variants: Variants, types: tuple) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, variants=variants, types=types))(*leaves)


def _batched(leaves: list, axes: list, *, variants: Variants, types: tuple) -> tuple:
    size = next(own.shape[axis] for own, axis in zip(leaves, axes, strict=True) if axis is not None)

    def mapped(variant: Callable, *leaves: Array) -> list[Array]:
        outer = n_lanes.set(n_lanes.get() * size)
        try:
            return jax.vmap(variant, tuple(axes))(*leaves)
        finally:
            n_lanes.reset(outer)

    each = Variants(*(functools.partial(mapped, variant) for variant in variants))
    return call(each, *leaves), [0] * len(types)


def _lowered(field: str, context: Any, *leaves: Any, variants: Variants, types: tuple) -> Any:
    return mlir.lower_fun(getattr(variants, field), multiple_results=True)(context, *leaves)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, variants, types: types)
batching.primitive_batchers[_primitive] = _batched
for _field, _platform in ("cpu", "cpu"), ("cuda", "cuda"), ("tpu", "tpu"), ("other", None):
    mlir.register_lowering(_primitive, functools.partial(_lowered, _field), platform=_platform)
