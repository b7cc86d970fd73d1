"""Finding the bins of a table that is in memory, and binning its rows.

A dense table goes through `bin_dense`, which works under any transform and on a mesh. A sparse one
goes through `sparse_binning` on the host and then `bin_sparse`, and gets the bins that its dense
form would get. `bins` defines the results and the letters in their shapes.
"""

from typing import Any, NamedTuple, cast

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
    heaviest_levels,
    heaviest_levels_on_host,
    level_edges,
    level_places,
    take_columns,
)
from jaxfit._data.precision import (
    Data,
    FloatPair,
    as_float_pair,
    centre_of,
    float_dtype,
    loses_digits,
)
from jaxfit._data.rows import (
    SMALL_COLUMNS,
    Entries,
    padded_size,
    padded_to,
    place_pair,
    with_full_columns,
)
from jaxfit._kernels import Bins, ColumnBins, SparseBins
from jaxfit._kernels.rows import all_rows
from jaxfit._parallel.devices import crosses_whole
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

FEW_COLUMNS = 512
"""A small sparse table with at most this many columns is fitted with dense bins."""
_SLAB_CELLS = 2**22
"""A host table with more cells than this is sent to the device in slabs of columns."""
_MAX_SLABS = 4
_MAX_BATCH_COLUMNS, _BATCH_CELLS = 1024, 2**18
"""The limits on one batch of a sparse table's columns, whose edges are found together."""


class DenseBins(NamedTuple):
    """The result of `bin_dense`."""

    by_row: Array
    """As `Bins.by_row`."""
    binned: Binned
    binning: Binning
    """The binning that was passed in, completed if it was unfitted."""
    is_valid: Array
    """Whether the categorical columns hold only codes, in the rows of positive weight."""


class _Slab(NamedTuple):
    """`DenseBins` for some adjacent columns."""

    by_column: Array
    binning: Binning
    is_valid: Array


def bin_dense(
    table: Data, weights: Array, columns: Binning, max_bins: int, n_levels: int, mesh: Mesh | None
) -> DenseBins:
    """Bin a dense table, and first find its edges and levels if they are not known.

    A large table on the host is sent in slabs of columns, so that the device never holds all its
    floats. An accelerator with room to spare takes it whole, since the host would spend longer
    gathering a slab than sending it.

    Args:
        table: `(n, p)`.
        weights: the rows' weights, already padded and placed. The bins get the same padding.
        columns: a fitted binning, or `Binning.unfitted`.
        max_bins: the most bins in a column.
        n_levels: `L`, from `high_cardinality_columns`.
        mesh: the devices over which the rows are sharded, or None.
    """
    p = table.shape[1]
    is_large = isinstance(table, np.ndarray) and len(weights) * p > _SLAB_CELLS
    is_large &= not (mesh is None and crosses_whole(table))
    width = -(-p // _MAX_SLABS) if is_large and not is_traced((weights, columns)) else p
    plain = columns._replace(all_levels=None, high_cardinality=())
    slabs = []
    for first in range(0, p, width):
        span = slice(first, first + width)
        values = place_pair(table if width == p else table[:, span], mesh, len(weights))
        binning = plain if width == p else _slice_columns(plain, span)
        slabs.append(_bin_slab(values, weights, binning, max_bins, mesh))
        # Without the wait, the slabs' floats would queue up in the device's memory.
        del values
        jax.block_until_ready(slabs)
    bins, binning, is_valid = _join(slabs, columns.categorical, mesh)

    high_cardinality = columns.high_cardinality
    if high_cardinality:
        codes = place_pair(take_columns(table, high_cardinality), mesh, len(weights)).high
        all_levels, places = _list_levels(codes, weights, columns.all_levels, n_levels, mesh)
    else:
        all_levels = cast(Array, np.zeros((0, 0), weights.dtype))
        places = cast(Array, np.zeros((0, len(weights)), np.int32))
    binned = Binned(
        by_column=bins.by_column,
        places=places,
        high_cardinality=high_cardinality,
        max_bins=max_bins,
    )
    binning = binning._replace(all_levels=all_levels, high_cardinality=high_cardinality)
    return DenseBins(by_row=bins.by_row, binned=binned, binning=binning, is_valid=is_valid)


def bin_small(table: np.ndarray, weights: Array, columns: Binning, max_bins: int) -> DenseBins:
    """`bin_dense` in the one program that small tables share, whatever their columns hold.

    The bins are padded to `SMALL_COLUMNS`. The host centres the values, and lists the levels of the
    categorical columns, none of which may have high cardinality.
    """
    (n, p), columns, dtype = table.shape, jax.device_get(columns), float_dtype()
    values, finds_edges = columns.centred_on_host(as_float_pair(table)), columns.edges is None
    if finds_edges:
        levels = np.full((len(columns.categorical), max_bins - 1), np.inf, dtype)
        for listed, codes in zip(levels, take_columns(values, columns.categorical).T, strict=True):
            present = np.unique(codes[(np.asarray(weights)[:n] > 0) & ~np.isnan(codes)])
            listed[: len(present)] = present
        edges, no_levels = np.zeros((p, max_bins - 1), dtype), np.zeros((0, 0), dtype)
        columns = columns._replace(levels=levels, edges=edges, all_levels=no_levels)

    is_categorical: Any = np.isin(range(p), columns.categorical)
    known = columns.for_kernel(np)._replace(is_categorical=is_categorical)
    known = jax.tree.map(lambda array: padded_to(array, (SMALL_COLUMNS, *array.shape[1:])), known)
    values = padded_to(values, (len(weights), SMALL_COLUMNS))
    by_column, found = _bin_padded(values, weights, known, finds_edges)
    if found is not None:
        edges, spreads = (np.array(array)[:p] for array in found)
        edges[list(columns.categorical)] = level_edges(columns.levels)
        columns = columns._replace(edges=edges, spreads=spreads)
    # NumPy transposes so few bins sooner than XLA compiles a program for it.
    by_row = jax.device_put(padded_to(np.asarray(by_column).T, values.shape))
    places = cast(Array, np.zeros((0, len(weights)), np.int32))
    binned = Binned(by_column=by_column, places=places, high_cardinality=(), max_bins=max_bins)
    return DenseBins(by_row=by_row, binned=binned, binning=columns, is_valid=cast(Array, np.True_))


@program("finds_edges")
def _bin_padded(
    values: Any, weights: Array, known: ColumnBins, finds_edges: bool
) -> tuple[Array, tuple[Array, Array] | None]:
    """The `(p, n)` bins of centred values, and if it `finds_edges`, those and the spreads."""
    edges, is_categorical, found = known.edges, cast(Array, known.is_categorical), None
    if finds_edges:
        found = _kernels.bin_edges(values, weights, edges.shape[1] + 1)
        edges = jnp.where(is_categorical[:, None], edges, found[0])
    return _kernels.bin_values(values, edges, is_categorical), found


def _slice_columns(binning: Binning, span: slice) -> Binning:
    """The binning of some adjacent columns, on the host and without `all_levels`."""
    binning = jax.device_get(binning)
    inside = [i for i, j in enumerate(binning.categorical) if span.start <= j < span.stop]
    categorical = tuple(binning.categorical[i] - span.start for i in inside)
    if binning.edges is None:
        return Binning.unfitted(binning.centres[span], categorical)
    return Binning(
        centres=binning.centres[span],
        levels=binning.levels[inside],
        edges=binning.edges[span],
        spreads=binning.spreads[span],
        categorical=categorical,
    )


@program("max_bins", "mesh")
def _bin_slab(
    slab: FloatPair, weights: Array, binning: Binning, max_bins: int, mesh: Mesh | None
) -> _Slab:
    def on_shard(slab: FloatPair, weights: Array, binning: Binning) -> _Slab:
        values = slab.minus(binning.centres)
        codes = take_columns(values, binning.categorical)
        if binning.edges is None:
            levels = jnp.zeros((0, max_bins - 1), weights.dtype)
            edges, spreads = _kernels.bin_edges(values, weights, max_bins)
            if binning.categorical:
                levels = _levels_by_column(codes, weights, max_bins - 1)
                edges = edges.at[np.array(binning.categorical)].set(level_edges(levels, jnp))
            binning = binning._replace(levels=levels, edges=edges, spreads=spreads)
        is_valid = all_rows(are_codes(codes) | (weights == 0)[:, None])
        return _Slab(by_column=binning.bins_of(values), binning=binning, is_valid=is_valid)

    layout = _Slab(by_column=ROWS_SECOND, binning=WHOLE, is_valid=WHOLE)
    sharded = over_rows(on_shard, mesh, (ROWS, ROWS, WHOLE), layout)
    return sharded(*lax.stop_gradient((slab, weights, binning)))


@program("categorical", "mesh")
def _join(
    slabs: list[_Slab], categorical: tuple[int, ...], mesh: Mesh | None
) -> tuple[Bins, Binning, Array]:
    """Put the slabs side by side: their bins in both layouts, their binning and their validity."""
    layout = Bins(by_row=ROWS, by_column=ROWS_SECOND)
    join = over_rows(lambda parts: Bins.of(jnp.concatenate(parts)), mesh, (ROWS_SECOND,), layout)
    bins = join([slab.by_column for slab in slabs])
    binnings = [slab.binning._replace(categorical=categorical) for slab in slabs]
    binning = jax.tree.map(lambda *parts: jnp.concatenate(parts), *binnings)
    return bins, binning, jnp.stack([slab.is_valid for slab in slabs]).all()


@program("n_levels", "mesh")
def _list_levels(
    codes: Array, weights: Array, all_levels: Array | None, n_levels: int, mesh: Mesh | None
) -> tuple[Array, Array]:
    """`Binning.all_levels`, found now if it is None, and `Binned.places`, for `(n, h)` codes."""

    def on_shard(codes: Array, weights: Array, levels: Array | None) -> tuple[Array, Array]:
        if levels is None:
            levels = _levels_by_column(codes, weights, n_levels)
        return levels, level_places(codes, levels)

    sharded = over_rows(on_shard, mesh, (ROWS, ROWS, WHOLE), (WHOLE, ROWS_SECOND))
    return sharded(*lax.stop_gradient((codes, weights, all_levels)))


def _levels_by_column(codes: Array, weights: Array, n_levels: int) -> Array:
    return lax.map(lambda column: heaviest_levels(column, weights, n_levels), codes.T)


def suits_dense_kernels(table: sparse.csr_array) -> bool:
    """Whether dense bins, at a byte a cell, take no more memory than the entries, or little."""
    n, p = table.shape
    return n * p <= max(8 * table.nnz, 2**24 * (p <= FEW_COLUMNS))


def sparse_binning(
    table: sparse.csr_array, weights: Data, known: Binning, max_bins: int, n_levels: int
) -> Binning:
    """Find the binning of a sparse table, on the host.

    `known` says only which columns are categorical and which have high cardinality. The `(n,)`
    weights decide the sizes of the result's arrays, so traced weights are taken to be equal.
    """
    columns = _WeightedColumns.of(table, weights)
    categorical = np.array(known.categorical, int)
    centres = _sparse_centres(columns.table)
    centres[categorical] = 0
    levels = columns.levels(known.categorical, max_bins - 1)

    lengths = np.diff(columns.table.indptr)
    lengths[categorical] = 0
    spreads = np.zeros_like(centres)
    parts = [_finite_edges(categorical, level_edges(levels))]
    # Numeric columns are grouped by the power of four above their number of entries. Those of one
    # group are padded to that length, and go to the kernel in batches.
    powers = (np.frexp(lengths)[1] + 1) // 2
    for power in np.unique(powers[lengths > 0]):
        group, length = np.flatnonzero(powers == power), 4 ** int(power)
        size = max(1, min(_MAX_BATCH_COLUMNS, _BATCH_CELLS // length, 1 << len(group).bit_length()))
        for first in range(0, len(group), size):
            batch = group[first : first + size]
            # The last batch is filled up with repeats, so that it needs no program of its own.
            values, value_weights = columns.padded(np.resize(batch, size), length, centres)
            with jax.core.eval_context():
                batch_edges, batch_spreads = jax.device_get(_edges(values, value_weights, max_bins))
            spreads[batch] = batch_spreads[: len(batch)]
            parts.append(_finite_edges(batch, batch_edges[: len(batch)]))

    owners, values = map(np.concatenate, zip(*parts, strict=True))
    starts = np.append(0, np.bincount(owners, minlength=len(centres)).cumsum()).astype(np.int32)
    values = np.append(values[owners.argsort(kind="stable")], centres.dtype.type(np.inf))
    edges = Ragged(values=cast(Array, values), starts=cast(Array, starts), width=max_bins - 1)
    return known._replace(
        centres=centres,
        levels=levels,
        edges=edges[:] if suits_dense_kernels(table) else edges,
        spreads=spreads,
        all_levels=columns.levels(known.high_cardinality, n_levels),
    )


class _WeightedColumns(NamedTuple):
    """The rows of positive weight of a sparse table, by column."""

    table: sparse.csc_array
    entry_weights: np.ndarray
    """The weight of each entry's row."""
    zero_weights: np.ndarray
    """`(p,)`: the total weight of the rows in which a column has no entry."""

    @classmethod
    def of(cls, table: sparse.csr_array, weights: Data) -> "_WeightedColumns":
        weights = np.ones(table.shape[0]) if is_traced(weights) else np.asarray(weights, np.float64)
        is_present = weights > 0
        by_column = (table if is_present.all() else table[is_present]).tocsc()
        weights, lengths = weights[is_present], np.diff(by_column.indptr)
        entry_weights = weights[by_column.indices]
        stored = np.bincount(np.arange(len(lengths)).repeat(lengths), entry_weights, len(lengths))
        # The difference may cancel to nothing, though the zeros weigh at least as much as one row.
        zero_weights = (weights.sum() - stored).clip(weights.min()) * (lengths < len(weights))
        return cls(table=by_column, entry_weights=entry_weights, zero_weights=zero_weights)

    def levels(self, columns: tuple[int, ...], n_levels: int) -> np.ndarray:
        """The `heaviest_levels` of each of these categorical columns."""
        levels = np.empty((len(columns), n_levels), float_dtype())
        for i, j in enumerate(columns):
            entries = slice(*self.table.indptr[j : j + 2])
            codes = np.append(self.table.data[entries], 0)
            weights = np.append(self.entry_weights[entries], self.zero_weights[j])
            is_present = codes == codes
            totals = np.bincount(codes[is_present].astype(int), weights[is_present])
            levels[i] = heaviest_levels_on_host(totals, n_levels)
        return levels

    def padded(
        self, columns: np.ndarray, length: int, centres: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The centred values of `m` columns and their weights, both of shape `(m, length)`.

        The last value of each column is a zero, which stands for all its absent entries.
        """
        columns, indptr = columns[:, None], self.table.indptr
        entries = indptr[columns] + np.arange(length)
        is_stored = entries < indptr[columns + 1]
        values = np.where(is_stored, self.table.data.take(entries, mode="clip"), 0)
        weights = self.entry_weights.take(entries, mode="clip") * is_stored
        weights[:, -1:] = self.zero_weights[columns]
        values = values - centres[columns].astype(np.float64)
        return values.astype(centres.dtype), weights.astype(centres.dtype)


def _sparse_centres(table: sparse.csc_array) -> np.ndarray:
    """A centre for each column in which rounding would merge two values, and zero for the rest."""
    centres = np.zeros(table.shape[1], float_dtype())
    if not loses_digits(table.data):
        return centres
    with np.errstate(over="ignore"):
        rounded = table.data.astype(np.float32)
    if np.array_equal(rounded, table.data, equal_nan=True):
        return centres
    # Sorting by the column and then by the rounded bits makes neighbours of values that merge.
    columns = np.arange(len(centres)).repeat(np.diff(table.indptr))
    keys = columns << 32 | rounded.view(np.uint32)
    order = keys.argsort()
    keys, values = keys[order], table.data[order]
    are_merged = (keys[1:] == keys[:-1]) & (values[1:] != values[:-1]) & np.isfinite(values[1:])
    for j in np.unique(keys[1:][are_merged] >> 32):
        centres[j] = centre_of(np.append(table.data[slice(*table.indptr[j : j + 2])], 0.0))
    return centres


@program("max_bins")
def _edges(values: Data, weights: Data, max_bins: int) -> tuple[Array, Array]:
    """The edges and the spread of each row of `values`, under the same row of `weights`."""
    of_each = jax.vmap(_kernels.bin_edges, (0, 0, None))
    edges, spreads = of_each(cast(Array, values)[..., None], cast(Array, weights), max_bins)
    return edges[:, 0], spreads[:, 0]


def _finite_edges(columns: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the padding of these columns' edges. Return the column and the value of each edge."""
    is_finite = edges < np.inf
    return columns.repeat(is_finite.sum(axis=1)), edges[is_finite]


def bin_sparse(
    table: sparse.csr_array, n_rows: int, columns: Binning, is_fitted: bool
) -> tuple[Array | None, Binned]:
    """Bin a sparse table by the binning `columns`, and pad it to `n_rows` rows.

    `is_fitted` says that trees will be grown on these rows. If the table also
    `suits_dense_kernels`, its bins are dense.

    Returns:
        `Bins.by_row`, or None if the bins are sparse, and the `Binned` rows.
    """
    is_dense = is_fitted and suits_dense_kernels(table)
    table = with_full_columns(table, columns.high_cardinality)
    return _bins(Entries.of(table, n_rows, padded_size(table.nnz + 1)), columns, is_dense)


@program("is_dense")
def _bins(entries: Entries, binning: Binning, is_dense: bool) -> tuple[Array | None, Binned]:
    binned = lax.stop_gradient(binning).bins(entries)
    if not is_dense:
        return None, binned
    bins = Bins.of(cast(SparseBins, binned.by_column).dense())
    return bins.by_row, binned._replace(by_column=bins.by_column)
