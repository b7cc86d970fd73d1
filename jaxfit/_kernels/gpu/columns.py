"""The launches that bin a table, and that take its bins down trees."""

import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.gpu.launch import blocks_for, launch, records, zeros
from jaxfit._kernels.rows import from_each, total_weight
from jaxfit._kernels.tables import Splits, TreeCapacity

_COLUMN_BYTES = 10264
_MOST_SPANS, _LEAST_SPAN = 128, 4096
"""A task takes a span of one column's rows, and then flushes a table. More would flush more."""


def bin_edges(values: Array, weights: Array, *, n_bins: int) -> tuple[Array, Array]:
    (n, p), dtype, n_edges = values.shape, values.dtype, n_bins - 1
    # The result is the same for any digit. Wide ones mean fewer passes, but larger tables.
    digit_bits = 8 if n >= 2**19 else 4
    span, table = max(-(-n // _MOST_SPANS), _LEAST_SPAN), records(8, p, 2**digit_bits, n_edges)
    n_tasks, total = -(-n // span) * p, total_weight(weights)
    columns, counts = zeros(records(_COLUMN_BYTES, p)), zeros(table)
    for done in 2 * [*range(8 * dtype.itemsize // digit_bits)]:
        sizes = n_edges, digit_bits, done
        reads = values, weights, total, columns
        (counts,) = launch(
            "count_digits", dtype, n_tasks, reads=reads, updates=counts, sizes=(*sizes, span)
        )
        columns, counts = launch(
            "narrow_cuts",
            dtype,
            p,
            reads=from_each(counts),
            updates=columns,
            writes=table,
            sizes=sizes,
        )
    (extremes,) = launch(
        "find_extremes",
        dtype,
        n_tasks,
        reads=(values, weights, columns),
        updates=zeros(records(8, p, n_edges, 2)),
        sizes=(n_edges, span),
    )
    edges, spreads = launch(
        "place_edges",
        dtype,
        blocks_for(p),
        reads=from_each(extremes),
        writes=[Shape((p, n_edges), dtype), Shape((p,), dtype)],
        sizes=(n_edges,),
    )
    return edges, spreads


def bin_values(values: Array, edges: Array) -> Array:
    (n, p), dtype = values.shape, values.dtype
    bins, sizes = Shape((p, n), np.uint8), (n, p, edges.shape[1])
    return launch(
        "bin_values", dtype, -(-n // 512), reads=(values, edges), writes=bins, sizes=sizes
    )[0]


def predict(
    bins: Array,
    splits: Splits,
    children: Array,
    values: Array,
    *,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    (p, n), dtype = bins.shape, values.dtype
    reads, sums = (bins, splits, children, values), Shape((values.shape[1], n), dtype)
    sizes = n, p, *splits.cut.shape, n_bins, splits.left_levels.shape[-1]
    return launch("predict", dtype, -(-sums.size // 512), reads=reads, writes=sums, sizes=sizes)[0]
