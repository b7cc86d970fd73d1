"""From a dense table to its bins."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from scipy import sparse

from jaxfit import _kernels
from jaxfit._data.bins import (
    Binned,
    Binning,
    Ragged,
    are_codes,
    codes,
    heaviest_levels,
    level_edges,
    listed_levels,
    places_among,
)
from jaxfit._data.precision import Data, FloatPair, centre_of, float_dtype, loses_digits
from jaxfit._data.rows import Entries, padded_size, place_pair, with_full_columns
from jaxfit._kernels import Bins
from jaxfit._kernels.rows import all_rows
from jaxfit._parallel.devices import crosses_whole
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_SLAB_CELLS = 2**22
_MOST_SLABS = 4


def bin_dense(
    table: Data, weights: Array, columns: Binning, max_bins: int, n_levels: int, mesh: Mesh | None
) -> tuple[Array, Binned, Binning, Array]:
    """An `(n, p)` table's bins by row and by column, its completed `columns`, and whether its
    categories are codes. There is room for `n_levels` in each wide column.

    `weights` have been placed, and may be longer. A large table on the host crosses to the device
    in slabs of columns, so that there is never a copy of the whole, unless an accelerator has room
    to spare: gathering a slab takes the host longer than sending it.
    """
    p, slabs = table.shape[1], []
    is_large = isinstance(table, np.ndarray) and len(weights) * p > _SLAB_CELLS
    is_large &= not (mesh is None and crosses_whole(table))
    width = -(-p // _MOST_SLABS) if is_large and not is_traced((weights, columns)) else p
    for first in range(0, p, width):
        own = slice(first, first + width)
        slab = place_pair(table if width == p else table[:, own], mesh, len(weights))
        known = columns._replace(all_levels=None, high_cardinality=())
        known = known if width == p else _some_of(known, own)
        slabs.append(_bin_slab(slab, weights, known, max_bins, mesh))
        # Slabs would otherwise queue up in memory.
        del slab
        jax.block_until_ready(slabs)
    bins, found, valid = _join(slabs, columns.categorical, mesh)
    places: Any = np.zeros((0, len(weights)), np.int32)
    all_levels: Any = np.zeros((0, 0), weights.dtype)
    if columns.high_cardinality:
        given = place_pair(codes(table, columns.high_cardinality), mesh, len(weights)).high
        all_levels, places = _list_levels(given, weights, columns.all_levels, n_levels, mesh)
    binned = Binned(bins.by_column, places, columns.high_cardinality, max_bins)
    return (
        bins.by_row,
        binned,
        found._replace(all_levels=all_levels, high_cardinality=columns.high_cardinality),
        valid,
    )


@program("n_levels", "mesh")
def _list_levels(
    given: Array, weights: Array, known: Array | None, n_levels: int, mesh: Mesh | None
) -> tuple[Array, Array]:
    def core(given: Array, weights: Array, levels: Any) -> tuple[Array, Array]:
        if levels is None:
            levels = lax.map(lambda own: heaviest_levels(own, weights, n_levels), given.T)
        return levels, places_among(given, levels)

    split = over_rows(core, mesh, (ROWS, ROWS, WHOLE), (WHOLE, ROWS_SECOND))
    return split(*lax.stop_gradient((given, weights, known)))


def _some_of(columns: Binning, own: slice) -> Binning:
    centres, levels, edges, spreads = jax.device_get(
        (columns.centres, columns.levels, columns.edges, columns.spreads)
    )
    inside = [i for i, j in enumerate(columns.categorical) if own.start <= j < own.stop]
    categorical = tuple(columns.categorical[i] - own.start for i in inside)
    if edges is None:
        return Binning(centres[own], None, None, None, categorical)
    return Binning(centres[own], levels[inside], edges[own], spreads[own], categorical)


@program("max_bins", "mesh")
def _bin_slab(
    slab: FloatPair, weights: Array, columns: Binning, max_bins: int, mesh: Mesh | None
) -> tuple[Array, Binning, Array]:
    def core(slab: FloatPair, weights: Array, columns: Binning) -> tuple[Array, Binning, Array]:
        given = codes(slab.minus(columns.centres), columns.categorical)
        if columns.edges is None:
            levels = jnp.zeros((0, max_bins - 1), weights.dtype)
            if columns.categorical:
                levels = lax.map(lambda own: heaviest_levels(own, weights, max_bins - 1), given.T)
            columns = columns._replace(levels=levels)
        values = columns.read(slab)
        if columns.edges is None:
            edges, spreads = _kernels.bin_edges(values, weights, max_bins)
            columns = columns._replace(edges=edges, spreads=spreads)
        valid = all_rows(are_codes(given) | (weights == 0)[:, None])
        return columns.bins_of(values), columns, valid

    split = over_rows(core, mesh, (ROWS, ROWS, WHOLE), (ROWS_SECOND, WHOLE, WHOLE))
    return split(*lax.stop_gradient((slab, weights, columns)))


@program("categorical", "mesh")
def _join(
    slabs: list[tuple[Array, Binning, Array]], categorical: tuple[int, ...], mesh: Mesh | None
) -> tuple[Bins, Binning, Array]:
    bins, parts, flags = zip(*slabs, strict=True)
    parts = tuple(part._replace(categorical=categorical) for part in parts)
    joined = over_rows(
        lambda own: Bins.of(jnp.concatenate(own)), mesh, (ROWS_SECOND,), Bins(ROWS, ROWS_SECOND)
    )
    return joined(bins), jax.tree.map(lambda *a: jnp.concatenate(a), *parts), jnp.stack(flags).all()


FEW_COLUMNS = 512
_MOST_LANES, _BATCH_CELLS = 1024, 2**18


def suits_dense_kernels(table: sparse.csr_array) -> bool:
    """Whether a byte for every cell takes no more than the entries do, or little in any case."""
    n, p = table.shape
    return n * p <= max(8 * table.nnz, 2**24 * (p <= FEW_COLUMNS))


def sparse_columns(
    table: sparse.csr_array, weights: Data, known: Binning, max_bins: int, n_levels: int
) -> Binning:
    """`known`, which says only what is categorical and wide, completed as for the dense table.

    The sizes of the arrays depend on the `(n,)` weights, so traced ones count as equal.
    """
    weights = np.ones(table.shape[0]) if is_traced(weights) else np.asarray(weights, np.float64)
    is_narrow, is_present = suits_dense_kernels(table), weights > 0
    by_column = (table if is_present.all() else table[is_present]).tocsc()
    weights, lengths = weights[is_present], np.diff(by_column.indptr)
    masses = weights[by_column.indices]
    stored = np.bincount(np.arange(len(lengths)).repeat(lengths), masses, len(lengths))
    of_zero = (weights.sum() - stored).clip(weights.min()) * (lengths < len(weights))

    def levels_of(columns: tuple[int, ...], room: int) -> np.ndarray:
        found = np.empty((len(columns), room), float_dtype())
        for row, j in zip(found, columns, strict=True):
            own = slice(*by_column.indptr[j : j + 2])
            codes, held = np.append(by_column.data[own], 0), np.append(masses[own], of_zero[j])
            is_code = codes == codes
            row[:] = listed_levels(np.bincount(codes[is_code].astype(int), held[is_code]), room)
        return found

    centres, levels = _centres(by_column), levels_of(known.categorical, max_bins - 1)
    centres[list(known.categorical)] = 0
    lengths[list(known.categorical)] = 0
    spreads = np.zeros_like(centres)
    parts = [_in_use(np.array(known.categorical, int), level_edges(levels))]
    # Columns of about one length go to the kernel together, with their zeros as one more row.
    classes = (np.frexp(lengths)[1] + 1) // 2
    for size in np.unique(classes[lengths > 0]):
        columns, length = np.flatnonzero(classes == size), 4 ** int(size)
        n_lanes = max(1, min(_MOST_LANES, _BATCH_CELLS // length, 1 << len(columns).bit_length()))
        for first in range(0, len(columns), n_lanes):
            own = columns[first : first + n_lanes]
            lanes = np.resize(own, n_lanes)[:, None]
            at, is_stored = (
                by_column.indptr[lanes] + np.arange(length),
                np.arange(length) < lengths[lanes],
            )
            values = np.where(is_stored, by_column.data.take(at, mode="clip"), 0)
            held = masses.take(at, mode="clip") * is_stored
            held[:, -1:] = of_zero[lanes]
            values = (values - np.float64(centres[lanes])).astype(centres.dtype)
            with jax.core.eval_context():
                edges, found = jax.device_get(_edges(values, held.astype(values.dtype), max_bins))
            spreads[own] = found[: len(own)]
            parts.append(_in_use(own, edges[: len(own)]))
    owners, values = map(np.concatenate, zip(*parts, strict=True))
    starts = np.append(0, np.bincount(owners, minlength=len(centres)).cumsum()).astype(np.int32)
    values = np.append(values[owners.argsort(kind="stable")], centres.dtype.type(np.inf))
    edges = Ragged(values, starts, max_bins - 1)
    return known._replace(
        centres=centres,
        levels=levels,
        edges=edges[:] if is_narrow else edges,
        spreads=spreads,
        all_levels=levels_of(known.high_cardinality, n_levels),
    )


def _in_use(columns: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The column and the value of each edge."""
    is_used = edges < np.inf
    return columns.repeat(is_used.sum(axis=1)), edges[is_used]


@program("max_bins")
def _edges(values: Any, weights: Any, max_bins: int) -> tuple[Array, Array]:
    edges, spreads = jax.vmap(_kernels.bin_edges, (0, 0, None))(
        values[..., None], weights, max_bins
    )
    return edges[:, 0], spreads[:, 0]


def _centres(table: sparse.csc_array) -> np.ndarray:
    """Zero, but for the columns in which rounding would merge two values."""
    centres = np.zeros(table.shape[1], float_dtype())
    if not loses_digits(table.data):
        return centres
    with np.errstate(over="ignore"):
        rounded = table.data.astype(np.float32)
    if np.array_equal(rounded, table.data, equal_nan=True):
        return centres
    columns = np.arange(len(centres)).repeat(np.diff(table.indptr))
    keys = columns << 32 | rounded.view(np.uint32)
    keys, values = keys[order := keys.argsort()], table.data[order]
    are_merged = (keys[1:] == keys[:-1]) & (values[1:] != values[:-1]) & np.isfinite(values[1:])
    for j in np.unique(keys[1:][are_merged] >> 32):
        centres[j] = centre_of(np.append(table.data[slice(*table.indptr[j : j + 2])], 0.0))
    return centres


def bin_sparse(
    table: sparse.csr_array, n_rows: int, columns: Binning, is_fitted: bool
) -> tuple[Array | None, Binned]:
    """The bins of a table that is padded to `n_rows`, and any `Bins.by_row`, if it `is_fitted`."""
    is_dense = is_fitted and suits_dense_kernels(table)
    table = with_full_columns(table, columns.high_cardinality)
    return _bins(Entries.of(table, n_rows, padded_size(table.nnz + 1)), columns, is_dense)


@program("is_dense")
def _bins(entries: Entries, columns: Binning, is_dense: bool) -> tuple[Array | None, Binned]:
    rows = jax.lax.stop_gradient(columns).bins(entries)
    if not is_dense:
        return None, rows
    bins = Bins.of(rows.by_column.dense())
    return bins.by_row, rows._replace(by_column=bins.by_column)
