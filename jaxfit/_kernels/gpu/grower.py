"""The launches that grow one tree, a level at a time, with no word from the device.

While a level's histograms fit in the room for them, only the lighter child of each node is summed.
Its sibling is their parent less that child. Deeper levels are summed and searched in batches.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.gpu.launch import blocks_for, launch, records, span_for
from jaxfit._kernels.reference.grower import in_unit_size
from jaxfit._kernels.rows import is_split, n_devices, total, total_weight
from jaxfit._kernels.tables import Bins, Features, Grown, Room, Splits
from jaxfit._kernels.variants import n_lanes

_NODE_BYTES, _UNITS_BYTES, _GROUP_COLUMNS = 72, 48, 16
_LEAST_ROOM = 2**27
"""The bytes of a level's histograms, over all lanes and devices. A large table's may take half a
byte for each of its cells."""


class _Problem(NamedTuple):
    bins: Bins
    rows: tuple[Array, Array, Array]
    """The gradients, hessians and weights."""
    features: Features
    units: Array
    shape: tuple[int, int, int]
    """Of one node's sums: terms, bins and columns."""


class _Growth(NamedTuple):
    nodes: Array
    cleared: Array
    """The table that the next histograms are summed in."""


def grow_tree(
    bins: Bins,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: Array,
    *,
    room: Room,
    n_bins: int,
    n_words: int,
    may_stop_short: bool = True,
) -> Grown:
    (p, n), dtype, depth = bins.by_column.shape, weights.dtype, room.depth
    shape, weight = (2 if hessians is None else 3, n_bins, p), total_weight(weights)
    gradients, own, size, limits = in_unit_size(gradients, hessians, weights, min_leaf_weight)
    mass = weight if hessians is None else total_weight(weights * jnp.abs(own))
    least = _LEAST_ROOM // max(n_lanes.get() * n_devices(), 1)
    n_fitting = max(least, n * p // 2) // (8 * int(np.prod(shape)))
    most = 1 << max(n_fitting.bit_length() - 1, 0)

    def table_for(level: int) -> Shape:
        n_slots = 0 if level == depth else most if 2**level > most else max(2**level // 2, 1)
        return records(8, n_slots, *shape)

    writes = records(_UNITS_BYTES), records(_NODE_BYTES, 2**depth), Shape((n,), np.uint32)
    units, nodes, order, cleared = launch(
        "plant_tree",
        dtype,
        blocks_for(n),
        reads=(weight, mass, limits),
        writes=(*writes, table_for(0)),
        sizes=(n,),
    )
    rows = gradients, weights if hessians is None else own, weights
    problem, parents = _Problem(bins, rows, features, units, shape), None
    for level in range(depth):
        count, growth = min(2**level, most), _Growth(nodes, cleared)
        factors = features.gain_factors[level % len(features.gain_factors)]
        if may_stop_short:
            factors = jnp.where(level < max_depth, factors, 0)
        split = functools.partial(_split_nodes, problem, factors, order, count)
        batch: Any = np.zeros(0, np.int32)
        if 2**level > most:
            growth = _in_batches(split, growth, 2**level, most)
            batch, parents = np.int32(2 ** (level + 1) - most), None
        (nodes, cleared), parents = split(growth, batch, parents, table_for(level + 1))
        if level + 1 < depth:
            nodes, order = launch(
                "partition_rows",
                dtype,
                blocks_for(n),
                reads=(bins.by_column, weights, order),
                updates=nodes,
                writes=order,
                sizes=(level, n_bins),
            )
    return _finished(problem, nodes, size, depth, n_words)


def _in_batches(split: Any, growth: _Growth, n_nodes: int, room: int) -> _Growth:
    """After all but the last batch of a level, which clears the next level's table instead."""

    def advance(growth: _Growth, first: Any) -> tuple[_Growth, None]:
        return split(growth, first, None, growth.cleared)[0], None

    return lax.scan(advance, growth, np.arange(n_nodes, 2 * n_nodes - room, room, dtype=np.int32))[
        0
    ]


def _split_nodes(
    problem: _Problem,
    factors: Array,
    order: Array,
    count: int,
    growth: _Growth,
    first: Any,
    parents: Array | None,
    next_table: Any,
) -> tuple[_Growth, Array]:
    """Split `count` nodes from `first`, or a level if that is empty, and give their sums."""
    (bins, rows, features, units, shape), (nodes, cleared) = problem, growth
    (n_terms, n_bins, p), dtype, span = shape, rows[0].dtype, span_for(len(order))
    sizes = count, parents is not None, *shape
    (summed,) = launch(
        "sum_histograms",
        dtype,
        -(-len(order) // span) * -(-p // _GROUP_COLUMNS),
        reads=(bins.by_row, rows, order, nodes, units, first),
        updates=cleared,
        sizes=(*sizes, span),
        shared_bytes=8 * n_terms * n_bins * _GROUP_COLUMNS,
    )
    # A feature's histograms are kept only while its factor is positive, and a later level that may
    # use it needs them.
    varies = len(features.gain_factors) > 1
    compared = jnp.where(factors > 0, factors, 1) if varies else factors
    features = features._replace(gain_factors=compared)
    histograms, merits = launch(
        "compare_features",
        dtype,
        count * p,
        reads=(
            _over_devices(summed),
            units if parents is None else parents,
            nodes,
            units,
            first,
            features,
        ),
        writes=(records(8, count, p, n_terms, n_bins), records(8, count, p)),
        sizes=sizes,
    )
    if varies:
        merits = jnp.where(factors[None, :, None] > 0, merits, 0)
    nodes, cleared = launch(
        "choose_splits",
        dtype,
        max(count, blocks_for(next_table.size)),
        reads=(histograms, merits, units, first, features),
        updates=nodes,
        writes=next_table,
        sizes=(count, *shape),
    )
    return _Growth(nodes, cleared), histograms


def _over_devices(words: Array) -> Array:
    """The mesh's sums of 64-bit integers, each a low and a high word along the last axis."""
    if not is_split():
        return words
    low, high = words[..., 0], words[..., 1]
    # Halves of the low word have room for the carries of 65,536 devices.
    lower, upper, high = total(jnp.stack([low & 0xFFFF, low >> 16, high]))
    return jnp.stack([lower + (upper << 16), high + (upper + (lower >> 16) >> 16)], axis=-1)


def _finished(problem: _Problem, nodes: Array, size: Array, depth: int, n_words: int) -> Grown:
    (n, row_bytes), m = problem.bins.by_row.shape, 2**depth - 1
    splits = jax.eval_shape(lambda: Splits.blank((m,), n_words))
    rest = Shape((m, 2), np.int32), Shape((m,), size.dtype), Shape((n,), np.uint16)
    *splits, children, root_gain, leaves, _ = launch(
        "finish_tree",
        size.dtype,
        blocks_for(n),
        reads=(problem.bins.by_row, nodes, problem.units, size),
        writes=(splits, rest, Shape((m + 1,), np.int32)),
        sizes=(depth, problem.shape[1], n_words, row_bytes),
    )
    return Grown(Splits(*splits), children, root_gain, leaves)
