"""From a sparse table to its bins, in time and memory that follow its entries."""

from typing import Any

import jax
import numpy as np
from jax import Array
from scipy import sparse

from jaxfit import _kernels
from jaxfit._data.batch import padded_size
from jaxfit._data.bins import Binned, Columns
from jaxfit._data.categories import level_edges, listed_levels
from jaxfit._data.entries import Entries, with_full_columns
from jaxfit._data.precision import Data, centre_of, float_dtype, loses_digits
from jaxfit._data.ragged import Ragged
from jaxfit._jax.programs import program
from jaxfit._jax.pytree import is_traced
from jaxfit._kernels import Bins

FEW_COLUMNS = 512
_MOST_LANES, _BATCH_CELLS = 1024, 2**18


def suits_dense_kernels(table: sparse.csr_array) -> bool:
    """Whether a byte for every cell takes no more than the entries do, or little in any case."""
    n, p = table.shape
    return n * p <= max(8 * table.nnz, 2**24 * (p <= FEW_COLUMNS))


def sparse_columns(
    table: sparse.csr_array, weights: Data, known: Columns, max_bins: int, n_levels: int
) -> Columns:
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
        all_levels=levels_of(known.wide, n_levels),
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
    table: sparse.csr_array, n_rows: int, columns: Columns, is_fitted: bool
) -> tuple[Array | None, Binned]:
    """The bins of a table that is padded to `n_rows`, and any `Bins.by_row`, if it `is_fitted`."""
    is_dense = is_fitted and suits_dense_kernels(table)
    table = with_full_columns(table, columns.wide)
    return _bins(Entries.of(table, n_rows, padded_size(table.nnz + 1)), columns, is_dense)


@program("is_dense")
def _bins(entries: Entries, columns: Columns, is_dense: bool) -> tuple[Array | None, Binned]:
    rows = jax.lax.stop_gradient(columns).bins(entries)
    if not is_dense:
        return None, rows
    bins = Bins.of(rows.by_column.dense())
    return bins.by_row, rows._replace(by_column=bins.by_column)
