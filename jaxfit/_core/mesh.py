"""Splitting a fit's rows over devices.

A core runs unchanged on each device's rows, inside `over_rows`. It makes every reduction over rows
with the functions here, which then combine the devices' results. On one device they add nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfit._core.pytree import is_traced

# A name of our own tells our split from the user's, who may run one fit on each device.
_AXIS = "jaxfit_rows"
ROWS = PartitionSpec(_AXIS)
"""For arrays whose first axis is the rows."""
ROWS_SECOND = PartitionSpec(None, _AXIS)
WHOLE = PartitionSpec()


def as_mesh(mesh: Any, X: Any) -> Mesh | None:
    """The devices of a fitter's `mesh` argument along one axis, for the table `X`."""
    if mesh is None:
        if isinstance(X, Array) and is_spread(X) and not X.is_fully_replicated:
            raise ValueError("X is sharded over several devices. Pass their mesh as mesh=.")
        return None
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, not {mesh!r}.")
    if mesh.is_multi_process and not is_hidden(X):
        raise ValueError(
            "mesh spans several processes, so X must be one global array. Join each process's "
            "rows with jax.make_array_from_process_local_data."
        )
    return Mesh(mesh.devices.ravel(), (_AXIS,))


def is_spread(tree: Any) -> bool:
    """Whether any leaf is a concrete array on several devices, which must not be gathered."""
    arrays = [a for a in jax.tree.leaves(tree) if isinstance(a, Array) and not is_traced(a)]
    return any(array.sharding.num_devices > 1 and array.ndim > 0 for array in arrays)


def is_hidden(tree: Any) -> bool:
    """Whether the host cannot read some leaf."""
    return is_traced(tree) or is_spread(tree)


def rounded_rows(n: int) -> int:
    """A row count to pad up to, so that tables of nearly one size share a compiled program.

    It adds under 3% to a large table. A small one takes no time to speak of, and gets more.
    """
    step = max(2 ** (n.bit_length() - 6), min(2 ** (n.bit_length() - 2), 256), 64)
    return n + -n % int(step)


def place_rows(values: Any, mesh: Mesh | None, n_rows: int | None = None) -> Any:
    """An array's rows, followed by zeros up to `n_rows` or more, and shared out over `mesh`.

    Zero is also the weight that removes a row, so padding a whole problem changes no fit.
    """
    n_rows = len(values) if n_rows is None else n_rows
    spare = n_rows + -n_rows % (1 if mesh is None else mesh.size) - len(values)
    if spare:
        pad = np.pad if isinstance(values, np.ndarray) else jnp.pad
        values = pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1))
    if mesh is None:
        return values
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.device_put(values, NamedSharding(mesh, ROWS))


def over_rows(core: Callable, mesh: Mesh | None, inputs: Any, outputs: Any) -> Callable:
    """`core`, run on each device's rows. `inputs` and `outputs` are prefix trees of the specs."""
    if mesh is None:
        return core

    def split(*arguments: Any) -> Any:
        # The check would need every loop's first carry marked as varying by device.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.shard_map(
                core, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False
            )(*arguments)

    return split


def is_split() -> bool:
    """Whether this code runs inside `over_rows`, with a mesh."""
    return _AXIS in jax.sharding.get_abstract_mesh().manual_axes


def n_devices() -> int:
    """How many devices share the rows."""
    return lax.axis_size(_AXIS) if is_split() else 1


def row_numbers(n: int) -> Array:
    """The places in the whole table of this device's `n` rows."""
    return jnp.arange(n, dtype=jnp.int32) + (n * lax.axis_index(_AXIS) if is_split() else 0)


def total(sums: Any) -> Any:
    """The sum over devices of what each has summed from its own rows."""
    return lax.psum(sums, _AXIS) if is_split() else sums


def from_each(summary: Array) -> Array:
    """Every device's small `summary`, along a new first axis."""
    return lax.all_gather(summary, _AXIS) if is_split() else summary[None]


def sum_rows(values: Array) -> Array:
    """The sum along the first axis, over all devices."""
    return total(values.sum(axis=0))


def max_rows(values: Array) -> Array:
    """The maximum along the first axis, over all devices. `lax.pmax` would have no derivative."""
    largest = values.max(axis=0)
    return from_each(largest).max(axis=0) if is_split() else largest


def min_rows(values: Array) -> Array:
    """As `max_rows`."""
    least = values.min(axis=0)
    return from_each(least).min(axis=0) if is_split() else least


def all_rows(flags: Array) -> Array:
    """Whether every entry holds, on every device."""
    return total((~flags.all()).astype(jnp.int32)) == 0 if is_split() else flags.all()
