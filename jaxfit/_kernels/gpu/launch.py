"""One launch of a CUDA kernel, as an operation of JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike

_ITEMS_PER_BLOCK = 2048


def launch(
    name: str,
    dtype: DTypeLike,
    n_blocks: int,
    *,
    reads: object,
    updates: object = (),
    writes: object = (),
    sizes: tuple[int, ...],
    shared_bytes: int = 0,
    n_threads: int = 1024,
) -> list[Array]:
    """Launch the kernel `name` of `kernels.cu`, in its version for `dtype`.

    The kernel's struct of arguments holds the leaves of `reads`, `updates` and `writes`, and then
    the `sizes`, in that order.

    Args:
        name: the kernel's name, without its dtype.
        dtype: the precision that it works in.
        n_blocks: the most blocks to launch. There are fewer if the device cannot run so many at
            once.
        reads: a pytree of the arrays that it only reads.
        updates: a pytree of the arrays that it changes in place.
        writes: a pytree of the shapes of the new arrays that it fills.
        sizes: its integer parameters.
        shared_bytes: the dynamic shared memory of a block.
        n_threads: the most threads in a block. `kernels.cu` may set a lower limit.

    Returns:
        The updated arrays, followed by the written ones.
    """
    read, updated, written = map(jax.tree.leaves, (reads, updates, writes))
    attributes = {
        "kernel": f"{name}_{np.dtype(dtype).name}",
        "n_blocks": np.int64(n_blocks),
        "n_threads": np.int64(n_threads),
        "shared_bytes": np.int64(shared_bytes),
        "n_reads": np.int64(len(read)),
        "sizes": np.array(sizes, np.int64),
    }
    shapes = [Shape(leaf.shape, leaf.dtype) for leaf in updated + written]
    one_lane = jax.tree.map(lambda array: jnp.asarray(array)[None], (read, updated))
    return [result[0] for result in _in_lanes(1, shapes, attributes)(*one_lane)]


def _in_lanes(
    n: int, shapes: list[Shape], attributes: dict[str, Any]
) -> Callable[..., list[Array]]:
    """The launch for `n` lanes of a `vmap` at once, which lie along each array's first axis.

    That axis has length 1 in an array that all the lanes read.
    """

    @custom_vmap
    def call(reads: list[Array], updates: list[Array]) -> list[Array]:
        results = [Shape((n, *result.shape), result.dtype) for result in shapes]
        # XLA would launch a copy of an empty array in order to update it.
        updated = [i for i, array in enumerate(updates) if array.size]
        aliases = {len(reads) + place: i for place, i in enumerate(updated)}
        target = jax.ffi.ffi_call("jaxfit_launch", results, input_output_aliases=aliases)
        operands = *reads, *(updates[i] for i in updated)
        return list(target(*operands, n_lanes=np.int64(n), **attributes))

    @call.def_vmap
    def _(size: int, are_batched: list, reads: list[Array], updates: list[Array]) -> tuple:
        def folded(array: Array, is_batched: bool) -> Array:
            shape = array.shape[1 + is_batched :]
            return jnp.broadcast_to(array, (size, n, *shape)).reshape(size * n, *shape)

        def shared(array: Array, is_batched: bool) -> Array:
            return folded(array, is_batched) if is_batched or len(array) > 1 else array

        arrays = (
            list(map(shared, reads, are_batched[0])),
            list(map(folded, updates, are_batched[1])),
        )
        results = _in_lanes(size * n, shapes, attributes)(*arrays)
        return [result.reshape(size, n, *result.shape[1:]) for result in results], [True] * len(
            results
        )

    return call


def records(n_bytes: int, *shape: int) -> Shape:
    """The shape of an array of structs or 64-bit numbers of `n_bytes` each.

    JAX may have no dtype for them, so they are held as uint32 words.
    """
    return Shape((*shape, n_bytes // 4), np.uint32)


def zeros(shape: Shape) -> Array:
    return jnp.zeros(shape.shape, shape.dtype)


def blocks_for(n_items: int) -> int:
    """The most blocks that a pass over `n_items` can keep busy."""
    return -(-n_items // _ITEMS_PER_BLOCK)
