"""Refusing a boosting fit that its device cannot hold, before anything is allocated."""

import math
from typing import Any

import jax

from jaxfit._boosting import inputs
from jaxfit._boosting.options import Layout
from jaxfit._data.precision import float_dtype
from jaxfit._parallel.devices import device_bytes
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.table import n_histograms, shared_capacity, tree_bytes
from jaxfit.losses import Loss

_ROW_VECTORS = 10
"""Targets, weights, gradients and the like, as counted in a program compiled for a GPU."""


def require_memory(
    layout: Layout, n_trees: int, loss: Loss, table: Any, n: int, init: Any, given: Any
) -> None:
    """For `n` rows like the `table`'s. A derivative for any array in `given` needs more."""
    row_bytes, n_cells = inputs.sizes(table, layout)
    p, size, outputs = table.shape[1], float_dtype().itemsize, loss.n_outputs
    rounds, room, n_levels = n_trees, layout.room, len(layout.high_cardinality) * layout.n_levels
    if init is not None:
        rounds, room = rounds + len(init.train_loss), shared_capacity(room, init._trees.capacity)
    own = n // (1 if layout.mesh is None else layout.mesh.size)
    parts = {
        "rows": own * (math.ceil(row_bytes) + _ROW_VECTORS * size),
        "histograms": n_histograms(layout.room) * n_cells * 4 * size,
        "trees": rounds * outputs * tree_bytes(room, layout.n_words, n_levels),
        "predictions": 2 * own * outputs * size,
    }

    def require(parts: dict[str, int]) -> None:
        if sum(parts.values()) <= (limit := device_bytes()):
            return
        needs = ", ".join(f"{count / 2**30:.1f} GiB of {part}" for part, count in parts.items())
        raise ValueError(
            f"{rounds} rounds of {room.n_leaves} leaves with {outputs} output(s), on {n} rows of "
            f"{p} columns, need {needs}, and the device has {limit / 2**30:.1f} GiB. Lower "
            "max_depth, max_leaves, max_bins, n_trees or the number of outputs. With mesh=, the "
            "devices share the rows."
        )

    # Under `jit`, whether there will be a derivative is known only once this rule is called.
    @jax.custom_jvp
    def watch(*traced: Any) -> tuple:
        return traced

    @watch.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        require(parts | {"rounds kept for a gradient": 3 * size * n_trees * own * outputs})
        return primals, tangents

    require(parts)
    if traced := [leaf for leaf in jax.tree.leaves(given) if is_traced(leaf)]:
        watch(*traced)
