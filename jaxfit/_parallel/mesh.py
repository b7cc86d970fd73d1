"""Splitting a fit's rows over devices.

A core runs unchanged on each device's rows, inside `over_rows`. It makes every reduction over rows
with `_kernels/rows.py`, which then combines the devices' results.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxfit._kernels.rows import AXIS
from jaxfit._parallel.devices import crosses_whole, is_spread
from jaxfit._parallel.hosts import holders
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

ROWS: Any = PartitionSpec(AXIS)
"""For arrays whose first axis is the rows. `over_rows` extends it to all axes of the mesh."""
ROWS_SECOND: Any = PartitionSpec(None, AXIS)
WHOLE: Any = PartitionSpec()


def as_mesh(mesh: Any, X: Any, name: str = "X") -> Mesh | None:
    """The devices of a fitter's `mesh` argument under our own axis names, for the table `X`."""
    if mesh is None:
        is_typed_so = isinstance(X, Array) and is_traced(X) and any(jax.typeof(X).sharding.spec)
        if is_typed_so or (isinstance(X, Array) and is_spread(X) and not X.is_fully_replicated):
            raise ValueError(f"{name} is sharded over several devices. Pass their mesh as mesh=.")
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, not {mesh!r}.")
    # On a flattened mesh, JAX could not name the shardings of results that follow the user's.
    return Mesh(mesh.devices, (AXIS, *(f"{AXIS}_{i}" for i in range(1, mesh.devices.ndim))))


def outside_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """For a fit on `mesh`, a context free of `jax.set_mesh`, whose axes would clash with ours."""
    if mesh is None:
        return contextlib.nullcontext()
    # `set_mesh` takes effect as it is made, and cannot be made under a transform.
    with jax.core.eval_context():
        return jax.set_mesh(None)


def typed_mesh(tree: Any) -> AbstractMesh | None:
    """The mesh of `jax.set_mesh`, or else one with explicit axes in the type of a traced leaf."""
    if not (context := jax.sharding.get_abstract_mesh()).empty:
        return context
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if is_traced(leaf))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def retyped(tree: Any, mesh: AbstractMesh | None) -> Any:
    """`tree`, with `mesh` in the types of its traced leaves where another would clash with it.

    Arrays with explicit axes mix with those of no other mesh. A change to automatic axes moves
    no data, and a change to explicit ones is for small arrays, since it replicates them.
    """

    def retype(leaf: Any) -> Any:
        if mesh is None or mesh.empty or not is_traced(leaf):
            return leaf
        old = jax.typeof(leaf).sharding.mesh
        if old.empty or old == mesh or not (old.explicit_axes or mesh.explicit_axes):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(mesh, WHOLE))

    return tree if mesh is None else jax.tree.map(retype, tree)


def row_by_row(predict: Callable, model: Any, X: Any, *options: Any, axis: int = 0) -> Array:
    """Call `predict`, on each device's own rows if `X` is sharded. `axis` is the result's rows.

    XLA would gather the rows in order to cut them into blocks.
    """
    table = jax.tree.leaves(X)[0]
    sharding = jax.typeof(table).sharding if is_traced(table) else getattr(table, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.spec or sharding.spec[0] is None:
        return predict(model, X, *options)
    return _row_by_row(predict, sharding.mesh, sharding.spec[0], axis, model, X, options)


@program("predict", "mesh", "names", "axis")
def _row_by_row(
    predict: Callable, mesh: Any, names: Any, axis: int, model: Any, X: Any, options: tuple
) -> Array:
    inputs, outputs = (WHOLE, PartitionSpec(names), WHOLE), PartitionSpec(*[None] * axis, names)
    if mesh.explicit_axes:
        # What goes with the table, such as an offset, may be whole on each device.
        split = NamedSharding(mesh, PartitionSpec(names))
        X = jax.tree.map(lambda own: jax.sharding.reshard(own, split), X)
    return jax.shard_map(
        lambda model, X, options: predict(model, X, *options),
        mesh=mesh,
        in_specs=inputs,
        out_specs=outputs,
        check_vma=False,
    )(retyped(model, jax.typeof(jax.tree.leaves(X)[0]).sharding.mesh), X, options)


def on_mesh_of(X: Any, results: Array) -> Array:
    """The `results` for the rows of the caller's `X`, on its mesh, so that the two can be mixed."""
    if not isinstance(X, Array) or not is_spread(X) or is_traced(results):
        return results
    source, found = X.sharding, results.sharding
    if not isinstance(source, NamedSharding) or not isinstance(found, NamedSharding):
        return results
    return jax.device_put(results, NamedSharding(source.mesh, found.spec))


def released(model: Any) -> Any:
    """A `model` that every device holds, tied to none, so that each process can use it alone."""
    return jax.tree.map(lambda a: a if is_traced(a) else jnp.asarray(np.asarray(a)), model)


def place_rows(values: Any, mesh: Mesh | None, n_rows: int | None = None) -> Any:
    """An array's rows, followed by zeros up to `n_rows` or more, and shared out over `mesh`.

    Zero is also the weight that removes a row, so padding a whole problem changes no fit. Where
    processes hold their own rows, the longest share sets the padding of all.
    """
    if (hosts := holders()) is not None:
        return hosts.placed(np.asarray(values))
    n_rows = len(values) if n_rows is None else n_rows
    if mesh is None and crosses_whole(values):
        return _uploaded(values, n_rows)
    spare = n_rows + -n_rows % (1 if mesh is None else mesh.size) - len(values)
    widths = ((0, spare), *[(0, 0)] * (values.ndim - 1))
    # Under `vmap`, `device_put` would split the batch. `over_rows` places what is traced.
    target = None
    if mesh is not None and not is_traced(values):
        target = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        source: Any = getattr(values, "sharding", None)
        if _is_on(source, mesh) and (spare or not target.is_equivalent_to(source, values.ndim)):
            return _moved(values, widths, source, target)
    # Padding also copies a host array, which JAX could otherwise read after its owner refills it.
    if spare or isinstance(values, np.ndarray):
        values = (np.pad if isinstance(values, np.ndarray) else jnp.pad)(values, widths)
    if target is None:
        return values
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        return jax.device_put(values, target)


def _uploaded(values: np.ndarray, n_rows: int) -> Array:
    """`values` in one transfer of their memory as it lies. The device pads and transposes them."""
    if values.strides == (0,):
        # Default weights are one number, broadcast.
        return _repeated(values[0], len(values), n_rows)
    by_column = values.flags.f_contiguous and not values.flags.c_contiguous
    sent = jax.device_put(values.T if by_column else values, may_alias=False)
    if by_column or n_rows > len(values):
        sent = _padded(sent, n_rows, by_column)
    # The wait lets the caller refill its array.
    return jax.block_until_ready(sent)


@program("n_rows")
def _repeated(value: Any, count: int, n_rows: int) -> Array:
    return jnp.where(jnp.arange(n_rows) < count, value, jnp.zeros_like(value))


@program("n_rows", "by_column")
def _padded(values: Array, n_rows: int, by_column: bool) -> Array:
    rows = values.T if by_column else values
    return jnp.pad(rows, ((0, n_rows - len(rows)), *[(0, 0)] * (rows.ndim - 1)))


def _is_on(sharding: Any, mesh: Mesh) -> bool:
    devices = sharding.mesh.devices if isinstance(sharding, NamedSharding) else None
    return devices is not None and list(devices.flat) == list(mesh.devices.flat)


@program("widths", "source", "target")
def _moved(values: Array, widths: tuple, source: Sharding, target: Sharding) -> Array:
    # `device_put` could go by way of the host, and XLA gathers if it pads and moves in one step.
    padded = lax.with_sharding_constraint(jnp.pad(values, widths), source)
    return lax.with_sharding_constraint(padded, target)


def over_rows(core: Callable, mesh: Mesh | None, inputs: Any, outputs: Any) -> Callable:
    """`core`, run on each device's rows. `inputs` and `outputs` are prefix trees of the specs."""
    if mesh is None:
        return core

    def extend(spec: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*(mesh.axis_names if axis == AXIS else axis for axis in spec))

    inputs, outputs = jax.tree.map(extend, (inputs, outputs))

    def split(*arguments: Any) -> Any:
        # The check would need every loop's first carry marked as varying by device.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.shard_map(
                core, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
            )(*arguments)

    return split
