"""Sharing one fit, or one prediction, among the devices of a mesh.

A fitter reads its `mesh=` with `as_mesh`, shards its arrays by row with `place_rows`, and wraps its
numerical core in `over_rows`. The core then runs unchanged on each device's rows. It makes every
reduction over rows with `_kernels/rows.py`, which combines the devices' results.

For an independent fit on each device, inside the user's own `shard_map`, see `per_device.py`.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import ArrayLike

from jaxfit._kernels.rows import AXIS
from jaxfit._parallel.devices import crosses_whole, is_spread
from jaxfit._parallel.hosts import row_holders
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_Tree = TypeVar("_Tree")
Specs: TypeAlias = Any
"""A `PartitionSpec`, or a pytree of them. One may stand in any field of a typed tuple."""
ROWS: Specs = PartitionSpec(AXIS)
"""The spec of an array whose first axis is the rows. `over_rows` splits it over the whole mesh."""
ROWS_SECOND: Specs = PartitionSpec(None, AXIS)
"""The spec of an array whose second axis is the rows, such as `(K, n)` predictions."""
WHOLE: Specs = PartitionSpec()
"""The spec of an array that every device holds in full."""


def as_mesh(mesh: object, X: object, name: str = "X") -> Mesh | None:
    """Check a fitter's `mesh` argument, and give a mesh of its devices with jaxfit's axis names.

    Without a mesh, the table `X`, which errors call `name`, must not be sharded.
    """
    if mesh is None:
        is_sharded_tracer = (
            isinstance(X, Array) and is_traced(X) and any(jax.typeof(X).sharding.spec)
        )
        if is_sharded_tracer or (
            isinstance(X, Array) and is_spread(X) and not X.is_fully_replicated
        ):
            raise ValueError(f"{name} is sharded over several devices. Pass their mesh as mesh=.")
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, not {mesh!r}.")
    # The mesh keeps its shape. Were it flattened, JAX could not express the sharding of a result
    # that follows the user's own axes.
    return Mesh(mesh.devices, (AXIS, *(f"{AXIS}_{i}" for i in range(1, mesh.devices.ndim))))


def place_rows(values: Any, mesh: Mesh | None, n_rows: int | None = None) -> Any:
    """Pad an array with rows of zeros to at least `n_rows`, and shard its rows over `mesh`.

    A weight of zero removes a row, so padding all of a fit's arrays does not change the fit. Where
    each process holds its own rows, every device is padded to the length of the longest shard.
    """
    hosts = row_holders()
    if hosts is not None:
        return hosts.placed(np.asarray(values))
    n_rows = len(values) if n_rows is None else n_rows
    if mesh is None and crosses_whole(values):
        return _uploaded(values, n_rows)
    n_padding = n_rows + -n_rows % (1 if mesh is None else mesh.size) - len(values)
    widths = ((0, n_padding), *[(0, 0)] * (values.ndim - 1))
    # Under `vmap`, `device_put` would split the batch. `over_rows` places what is traced.
    target = None
    if mesh is not None and not is_traced(values):
        target = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        source: Any = getattr(values, "sharding", None)
        if _is_on(source, mesh) and (n_padding or not target.is_equivalent_to(source, values.ndim)):
            return _moved(values, widths, source, target)
    # Padding also copies a host array, which JAX could otherwise read after its owner refills it.
    if n_padding or isinstance(values, np.ndarray):
        values = (np.pad if isinstance(values, np.ndarray) else jnp.pad)(values, widths)
    if target is None:
        return values
    with jax.sharding.use_abstract_mesh(target.mesh.abstract_mesh):
        return jax.device_put(values, target)


def over_rows(core: Callable, mesh: Mesh | None, inputs: Specs, outputs: Specs) -> Callable:
    """Wrap `core` so that it runs on each device's rows. Without a mesh, it is left as it is.

    `inputs` and `outputs` are prefix pytrees of its arguments and results, whose leaves are `ROWS`,
    `ROWS_SECOND` or `WHOLE`.
    """
    if mesh is None:
        return core

    def extend(spec: PartitionSpec) -> PartitionSpec:
        return PartitionSpec(*(mesh.axis_names if axis == AXIS else axis for axis in spec))

    inputs, outputs = jax.tree.map(extend, (inputs, outputs))

    def split(*arguments: object) -> object:
        # The core sums over devices by itself. With `check_vma`, the first carry of each of its
        # loops would have to be marked as varying.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.shard_map(
                core, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
            )(*arguments)

    return split


def released(model: _Tree) -> _Tree:
    """Copy a `model` that is replicated over a mesh into plain arrays, which belong to no mesh.

    Each process can then use it without the others.
    """
    return jax.tree.map(
        lambda leaf: leaf if is_traced(leaf) else jnp.asarray(np.asarray(leaf)), model
    )


def outside_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager:
    """A context that suspends the user's `jax.set_mesh`, whose axes would clash with `mesh`'s."""
    if mesh is None:
        return contextlib.nullcontext()
    # `set_mesh` takes effect when it is called, which a transform would refuse.
    with jax.core.eval_context():
        return jax.set_mesh(None)


def typed_mesh(tree: object) -> AbstractMesh | None:
    """The caller's mesh: that of `jax.set_mesh`, or one with explicit axes in a tracer's type."""
    context = jax.sharding.get_abstract_mesh()
    if not context.empty:
        return context
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if is_traced(leaf))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def retyped(tree: _Tree, mesh: AbstractMesh | None) -> _Tree:
    """`tree`, with its traced leaves moved to `mesh` where their own mesh would clash with it.

    An array on a mesh with explicit axes cannot be combined with arrays on any other mesh. A move
    to automatic axes sends no data. A move to explicit axes replicates the array, so it suits only
    small ones.
    """

    def retype(leaf: Array) -> Array:
        if mesh is None or mesh.empty or not is_traced(leaf):
            return leaf
        old = jax.typeof(leaf).sharding.mesh
        if old.empty or old == mesh or not (old.explicit_axes or mesh.explicit_axes):
            return leaf
        return jax.sharding.reshard(leaf, NamedSharding(mesh, WHOLE))

    return tree if mesh is None else jax.tree.map(retype, tree)


def row_by_row(
    predict: Callable[..., Array], model: object, X: object, *options: object, axis: int = 0
) -> Array:
    """`predict(model, X, *options)`, run on each device's own rows if `X` is sharded by row.

    `axis` is the axis of the result that holds the rows. Left to itself, XLA would gather the rows
    on every device in order to cut them into blocks.
    """
    table = jax.tree.leaves(X)[0]
    sharding = jax.typeof(table).sharding if is_traced(table) else getattr(table, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not sharding.spec or sharding.spec[0] is None:
        return predict(model, X, *options)
    return _row_by_row(predict, sharding.mesh, sharding.spec[0], axis, model, X, options)


def on_mesh_of(X: object, results: Array) -> Array:
    """Move the `results` for the rows of `X` to its mesh, so that the two can be combined."""
    if not isinstance(X, Array) or not is_spread(X) or is_traced(results):
        return results
    source, present = X.sharding, results.sharding
    if not isinstance(source, NamedSharding) or not isinstance(present, NamedSharding):
        return results
    return jax.device_put(results, NamedSharding(source.mesh, present.spec))


@program("predict", "mesh", "names", "axis")
def _row_by_row(
    predict: Callable[..., Array],
    mesh: Mesh | AbstractMesh,
    names: str | tuple[str, ...],
    axis: int,
    model: object,
    X: object,
    options: tuple[object, ...],
) -> Array:
    inputs, outputs = (WHOLE, PartitionSpec(names), WHOLE), PartitionSpec(*[None] * axis, names)
    if mesh.explicit_axes:
        # An array that goes with the table, such as an offset, may not be sharded yet.
        split = NamedSharding(mesh, PartitionSpec(names))
        X = jax.tree.map(lambda rows: jax.sharding.reshard(rows, split), X)
    return jax.shard_map(
        lambda model, X, options: predict(model, X, *options),
        mesh=mesh,
        in_specs=inputs,
        out_specs=outputs,
        check_vma=False,
    )(retyped(model, jax.typeof(jax.tree.leaves(X)[0]).sharding.mesh), X, options)


def _uploaded(values: np.ndarray, n_rows: int) -> Array:
    """Send `values` to the default device in one transfer, and pad them there to `n_rows`.

    An array in Fortran order is sent as it lies in memory, and the device transposes it.
    """
    if values.strides == (0,):
        # Default weights are one number, broadcast.
        return _repeated(values[0], len(values), n_rows)
    by_column = values.flags.f_contiguous and not values.flags.c_contiguous
    sent = jax.device_put(values.T if by_column else values, may_alias=False)
    if by_column or n_rows > len(values):
        sent = _padded(sent, n_rows, by_column)
    # Once the transfer has ended, the caller is free to overwrite its array.
    return jax.block_until_ready(sent)


@program("n_rows")
def _repeated(value: ArrayLike, count: int, n_rows: int) -> Array:
    """A vector of `count` copies of `value`, followed by zeros up to `n_rows`."""
    return jnp.where(jnp.arange(n_rows) < count, value, jnp.zeros_like(value))


@program("n_rows", "by_column")
def _padded(values: Array, n_rows: int, by_column: bool) -> Array:
    rows = values.T if by_column else values
    return jnp.pad(rows, ((0, n_rows - len(rows)), *[(0, 0)] * (rows.ndim - 1)))


def _is_on(sharding: Sharding | None, mesh: Mesh) -> bool:
    """Whether `sharding` uses the devices of `mesh`, in the same order."""
    devices = sharding.mesh.devices if isinstance(sharding, NamedSharding) else None
    return devices is not None and list(devices.flat) == list(mesh.devices.flat)


@program("widths", "source", "target")
def _moved(
    values: Array, widths: tuple[tuple[int, int], ...], source: Sharding, target: Sharding
) -> Array:
    """Pad a sharded array and reshard it, without gathering it anywhere."""
    # `device_put` could go by way of the host, and XLA gathers if it pads and moves in one step.
    padded = lax.with_sharding_constraint(jnp.pad(values, widths), source)
    return lax.with_sharding_constraint(padded, target)
