"""Running a fit inside the user's `jax.shard_map`, as an independent fit on each device.

By default `shard_map` records in each array's type the mesh axes along which it varies. That
obstructs a fit in two ways. A loop is refused if its carry starts as a constant and then varies.
And the gradient of a varying loss with respect to a constant, such as a fit's starting point, is
summed over the devices, which would mix their fits.

So the fit is shown its inputs *unlabelled*: with the same values, but typed as if they did not
vary. It then traces just as it does on one device. Its results are labelled again, as varying
along every axis along which some input varies. Labels exist only in types, so changing them
computes and sends nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding
from jax.tree_util import Partial

from jaxfit._parallel.pytree import is_traced, is_tracing

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Tree = TypeVar("_Tree")

Axes = frozenset[str]
"""The names of some axes of the user's mesh."""

VARYING_FUNCTION = (
    "Inside jax.shard_map, a loss, metric or model function cannot close over an array "
    "that differs between devices, or call an operation such as psum or axis_index. Pass "
    "the array to the fit, in X or as a field of the loss, or give shard_map "
    "check_vma=False."
)


def tracks_varying_axes() -> bool:
    """Whether the caller runs inside a `shard_map` with `check_vma=True`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    # JAX has no public flag for this, but the cast does nothing while the check is off.
    return bool(axes) and is_tracing() and bool(varying_axes(lax.pcast(0, axes, to="varying")))


def call_per_device(
    function: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `function` on each device by itself, inside a `shard_map` that tracks varying axes.

    As under `jit`, `function` must return all that it computes, and not store it. Arguments that
    are not traced reach it unchanged. If any argument varies, every numeric leaf of the result
    becomes a varying array, so that a state which is passed in and returned keeps its types.
    """
    axes = varying_axes((args, kwargs))
    inputs, with_inputs = _extract((args, kwargs), is_traced)
    result_builders: list[Callable[[Sequence[Array]], _Result]] = []

    def of_arrays(arrays: list[Array]) -> list[Array]:
        args, kwargs = with_inputs(arrays)
        result = function(*args, **kwargs)
        outputs, with_outputs = _extract(result, _is_numeric if axes else is_traced)
        result_builders.append(with_outputs)
        return [jnp.asarray(output) for output in outputs]

    # Tracing first reveals the arrays that a user's loss or model closes over.
    types = [_labelled_type(jax.typeof(array), axes=Axes()) for array in inputs]
    traced = jax.make_jaxpr(of_arrays)(types)
    captured, with_captured = _extract(list(traced.consts), is_traced)
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    uses_mesh = any(getattr(effect, "name", None) in mesh_axes for effect in traced.effects)
    if uses_mesh or varying_axes(captured):
        raise TypeError(VARYING_FUNCTION)

    def run(captured: list[Array], inputs: list[Array]) -> list[Array]:
        constants, inputs = jax.tree.map(_guarded, (with_captured(captured), inputs))
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *inputs)

    outputs = run_unlabelled(run, axes, *_varying((captured, inputs), axes))
    return result_builders[-1](outputs)


def run_unlabelled(function: Callable[..., _Result], axes: Axes, *arguments: object) -> _Result:
    """Call `function` on unlabelled arrays, and label the arrays that it returns with `axes`."""
    if not axes and not varying_axes(arguments):
        return function(*arguments)

    # No unlabelled array may leave this function, since JAX would take it to be the same on every
    # device. The `jit` sees to that in an eager `shard_map`. The checkpoint makes a backward pass
    # keep only the arguments, at the price of calling `function` again.
    @jax.jit
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run(*arguments: object) -> _Result:
        return _labelled(function(*unlabelled(arguments)), axes)

    return run(*arguments)


def as_callback(function: Callable[[_Tree], Array], example: _Tree, axes: Axes) -> Partial:
    """Prepare a user's function of an argument like `example`, to be passed to `run_unlabelled`.

    The result is a pytree whose leaves are the arrays that `function` closes over, so they are
    unlabelled with the other arguments. It can be called and differentiated there. `function`
    itself still runs on the true types, with its argument varying along `axes`.
    """
    traced = jax.make_jaxpr(function)(_labelled(example, axes))
    captured, with_captured = _extract(list(traced.consts), is_traced)
    captured_axes = [varying_axes(array) for array in captured]

    # The checkpoint keeps labelled arrays out of the caller's derivatives.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def call(captured: list[Array], argument: _Tree) -> Array:
        constants = with_captured(list(map(_labelled, captured, captured_axes)))
        inputs = jax.tree.leaves(_labelled(argument, axes))
        (result,) = jax.core.eval_jaxpr(traced.jaxpr, constants, *inputs)
        return unlabelled(result)

    return Partial(call, captured)


def varying_axes(tree: object) -> Axes:
    """The mesh axes along which any leaf of `tree` varies."""
    types = (jax.typeof(leaf) for leaf in jax.tree.leaves(tree) if is_traced(leaf))
    return Axes().union(*(array_type.manual_axis_type.varying for array_type in types))


def unlabelled(tree: _Tree) -> _Tree:
    """The same values on each device, typed as if they did not vary."""
    return _labelled(tree, Axes())


def _labelled(tree: _Tree, axes: Axes) -> _Tree:
    """The same values on each device, typed as varying along exactly these `axes`.

    Unlike `lax.pcast`, this can drop an axis, and its transpose sums nothing over the devices.
    """
    return jax.tree.map(
        lambda leaf: leaf if varying_axes(leaf) == axes else _relabel.bind(leaf, axes=axes), tree
    )


def _varying(tree: _Tree, axes: Axes) -> _Tree:
    """Cast the leaves to vary along `axes`. A replicated leaf's gradient is summed over them."""
    return jax.tree.map(
        lambda leaf: lax.pcast(leaf, tuple(axes - varying_axes(leaf)), to="varying"), tree
    )


def _labelled_type(array_type: ShapedArray, *, axes: Axes) -> ShapedArray:
    # The type of a constant has no mesh yet, and so could not name an axis.
    sharding = NamedSharding(jax.sharding.get_abstract_mesh(), array_type.sharding.spec)
    return array_type.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))


def _guarded(array: Array) -> Array:
    """The same array, in a form that avoids two faults of XLA on several devices in JAX 0.11.2.

    The compiler can crash if an empty array enters a `shard_map` from outside, so an empty one is
    made anew. And its constant folding gave a boosting fit wrong values under `grad` when the
    table was a constant, so any other array goes behind a barrier.
    """
    if not jnp.size(array):
        return jnp.zeros(jnp.shape(array), jax.typeof(array).dtype)
    return lax.optimization_barrier(array)


def _extract(
    tree: _Tree, is_wanted: Callable[[object], bool]
) -> tuple[list[Array], Callable[[Sequence[Array]], _Tree]]:
    """The wanted leaves of `tree`, and a function that rebuilds it with others in their place."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if is_wanted(leaf)]
    # `rebuild` may outlive a trace, so it must not hold the wanted leaves.
    others = {place: leaf for place, leaf in enumerate(leaves) if not is_wanted(leaf)}

    def rebuild(arrays: Sequence[Array]) -> _Tree:
        by_place = others | dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, [by_place[place] for place in sorted(by_place)])

    return [leaves[place] for place in places], rebuild


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biuf"
    return isinstance(leaf, Array | int | float)


# The identity, with a new type. Its transpose gives the cotangent the type of the input.
_relabel = Primitive("jaxfit_relabel")
_relabel.def_abstract_eval(_labelled_type)
ad.deflinear2(
    _relabel,
    lambda cotangent, array, *, axes: [_labelled(cotangent, array.aval.manual_axis_type.varying)],
)
batching.primitive_batchers[_relabel] = lambda arrays, batch_axes, *, axes: (
    _labelled(arrays[0], axes),
    batch_axes[0],
)
mlir.register_lowering(_relabel, lambda context, array, *, axes: [array])
