"""The CUDA versions of every kernel but the growth of trees. Each is a few passes over the rows.

A function here has the signature of its namesake in `reference/`, and launches the kernels of
`binning.h`, `predictor.h`, `median.h`, `segments.h` or `products.h`. The sizes in bytes are those
of the structs in those headers.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.gpu.launch import blocks_for, launch, records, zeros
from jaxfit._kernels.reference import algebra, quantiles
from jaxfit._kernels.rows import from_each, is_split, sum_rows, total_weight
from jaxfit._kernels.tables import Splits, TreeCapacity

_COLUMN_BYTES = 10264
_MOST_SPANS, _LEAST_SPAN = 128, 4096
"""To find bin edges, each task takes a span of one column's rows, and then adds its table of counts
to the column's. More spans would spend more time on that adding."""
_DIGIT_BITS, _ENDS_BYTES, _MOST_QUANTITIES = 11, 48, 3
_FEW_ROWS = 2048
"""A median of fewer rows takes one block and no tables of counts. The tables would be larger than
the rows, and a `vmap` of a million small fits could not hold them."""
_MOST_COLUMNS = 32
"""A row of more columns would not fit in registers, and XLA's matrix product is efficient by
then."""
_GRAM_THREADS, _TILES_PER_SPAN = 128, 32


def bin_edges(values: Array, weights: Array, *, n_bins: int) -> tuple[Array, Array]:
    """Find the cuts by radix selection, twice as the reference does, and put edges between bins."""
    (n, p), dtype, n_edges = values.shape, values.dtype, n_bins - 1
    # The result is the same for digits of any size. More bits mean fewer passes, but larger tables.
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


def select_median(values: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted median, and the two ends of the middle unit of weight."""
    if len(values) < _FEW_ROWS and is_split():
        return quantiles.select_median(values, weights)
    select = _ends_in_one_block if len(values) < _FEW_ROWS else _ends_in_passes
    middle = select(values, weights, total_weight(weights))
    lower, upper, upper_share, window = middle
    between = jnp.where((weights > 0) & (values > lower) & (values < upper), values - lower, 0)
    return lower + (sum_rows(weights * between) / window + upper_share * (upper - lower)), middle[
        :2
    ]


def _ends_in_one_block(values: Array, weights: Array, total: Array) -> Array:
    """The middle unit of weight as `(4,)`: its two ends, the upper end's share, and its width."""
    reads, middle = (values, weights, total), Shape((4,), values.dtype)
    # The fewer threads wait at each barrier, the more lanes of a vmap run at once.
    n_warps = -(-len(values) // 128)
    return launch(
        "small_median",
        values.dtype,
        1,
        reads=reads,
        writes=middle,
        sizes=(),
        n_threads=32 * n_warps,
    )[0]


def _ends_in_passes(values: Array, weights: Array, total: Array) -> Array:
    """The same as `_ends_in_one_block`, by radix selection with a pass for each digit."""
    dtype = values.dtype
    table = records(8, 2, 2**_DIGIT_BITS)
    writes = records(_ENDS_BYTES), table, Shape((4,), dtype)
    n_passes = -(-8 * dtype.itemsize // _DIGIT_BITS)
    # The first pass ignores `before`, so any arrays will do. After the last digit, one more launch
    # only reads the counts.
    before: tuple[Array, Array] = total, total
    cleared = zeros(table)
    for done in range(n_passes + 1):
        n_blocks = blocks_for(len(values)) if done < n_passes else 1
        counts, ends, cleared, middle = launch(
            "median_pass",
            dtype,
            n_blocks,
            reads=(values, weights, total, before),
            updates=cleared,
            writes=writes,
            sizes=(done,),
        )
        before = from_each(counts), ends
    return middle


def segment_sum(segments: Array, weights: Array, values: list[Array], *, n: int) -> list[Array]:
    """Add each segment's terms exactly, as fixed-point integers, and then round the sums."""
    dtype, info, shape = weights.dtype, jnp.finfo(weights.dtype), (len(values) + 1, n)
    # Each sum is a row of 64-bit words, of which two count infinities. In float32 a word begins at
    # every 8th bit of the exponent's range, and a term adds to one word. In float64 a word begins
    # at every 32nd bit, and a term adds to three.
    n_exponents = info.maxexp - info.minexp
    n_words = 2 + (n_exponents // 8 + 1 if dtype == np.float32 else n_exponents // 32 + 3)
    reads = segments, weights, values, [weights] * (_MOST_QUANTITIES - len(values))
    table = launch(
        "add_segments",
        dtype,
        blocks_for(len(weights)),
        reads=reads,
        updates=zeros(records(8, n_words, *shape)),
        sizes=(len(values), n),
    )
    return list(
        launch(
            "round_segments",
            dtype,
            -(-math.prod(shape) // 128),
            reads=table,
            writes=Shape(shape, dtype),
            sizes=(n_words,),
        )[0]
    )


def gram(columns: Array, weights: Array, basis: Array | None = None) -> Array:
    """Each block sums a span of rows, a tile at a time, and XLA adds up the spans."""
    (k, n), dtype = columns.shape, columns.dtype
    if k > _MOST_COLUMNS or not n:
        return algebra.gram(columns, weights, basis)
    rows_held, n_groups = 8 // dtype.itemsize, -(-k // 4)
    tile_rows = min(_rounded_up(n, rows_held), _GRAM_THREADS * rows_held)
    n_pairs, n_threads = n_groups * (n_groups + 1) // 2, _rounded_up(tile_rows // rows_held, 32)
    n_slices, span = max(n_threads // n_pairs, 1), _TILES_PER_SPAN * tile_rows
    # The `Layout` of products.h: two copies of a tile, each thread's sums, and the basis.
    n_shared = 2 * 4 * n_groups * (tile_rows + 1) + 16 * n_pairs * n_slices + _rounded_up(k, 8) ** 2
    (spans,) = launch(
        "gram",
        dtype,
        -(-n // span),
        reads=(columns, weights, np.zeros(0, dtype) if basis is None else basis),
        writes=Shape((-(-n // span), k, k), dtype),
        sizes=(k, tile_rows, span, n_slices),
        shared_bytes=n_shared * dtype.itemsize,
        n_threads=n_threads,
    )
    return spans.sum(axis=0)


def row_lengths(columns: Array, basis: Array, middle: Array) -> Array:
    (k, n), dtype = columns.shape, columns.dtype
    if k > _MOST_COLUMNS or not n:
        return algebra.row_lengths(columns, basis, middle)
    return launch(
        "row_lengths",
        dtype,
        blocks_for(n),
        reads=(columns, basis, middle),
        writes=Shape((n,), dtype),
        sizes=(k,),
        shared_bytes=2 * _rounded_up(k, 8) ** 2 * dtype.itemsize,
        n_threads=_rounded_up(n, 64) // 2,
    )[0]


def _rounded_up(count: int, step: int) -> int:
    return count + -count % step
