"""Turning a CSR table into the solver's columns, on the host."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import padded_size
from jaxfit._data.sparse import entry_rows
from jaxfit._linear.columns import Columns
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.sparse.columns import WIDTH, Chunks, SparseColumns
from jaxfit._parallel.pytree import is_traced

_RUN_CHUNKS = 256
_LEAST_BLOCK = 2048


def column_counts(table: sparse.csr_array, weights: Any = None) -> np.ndarray:
    """`(p,)`: how many rows have an entry in each column, or the total of their `(n,)` weights."""
    each = None if weights is None else np.repeat(weights, np.diff(table.indptr))
    return np.bincount(table.indices, each, table.shape[1])


def less_medians(
    table: sparse.csr_array, present: np.ndarray, is_wanted: bool = True
) -> tuple[Any, np.ndarray]:
    """The `present` rows in float64 less `(p,)` centres, with the others empty; and the centres.

    Only a column that is over half full has a median other than zero. Centring it, as a column of
    years needs, at most doubles its entries, so no product has a centre to cancel.
    """
    table, centres = _in_rows(table, present), np.zeros(table.shape[1])
    full = np.flatnonzero(2 * column_counts(table) > present.sum())
    if not (is_wanted and full.size):
        return table, centres
    block = table[:, full][present].toarray()
    centres[full] = np.quantile(block, 0.5, axis=0, method="lower")
    return table - sparse.csr_array(present[:, None]) @ sparse.csr_array(centres[None]), centres


def _in_rows(table: sparse.csr_array, present: np.ndarray) -> sparse.csr_array:
    table = table.astype(np.float64)
    table.data[~(present[entry_rows(table)] & np.isfinite(table.data))] = 0
    table.eliminate_zeros()
    return table


def as_columns(
    table: sparse.csr_array, weights: Data, intercept: bool, n_rows: int
) -> tuple[Columns, np.ndarray]:
    """The columns, padded to `n_rows`, and the `(p,)` leading part of their centres."""
    (n, p), dtype = table.shape, float_dtype()
    present = np.ones(n, bool) if is_traced(weights) else np.asarray(weights) > 0
    moved, centres = less_medians(table, present, intercept)
    np.maximum.at(largest := np.zeros(p), moved.indices, np.abs(moved.data))
    units: Any = np.where(largest == 0, 1, largest).astype(dtype)
    moved.data /= units[moved.indices]
    design = sparse.hstack([sparse.csr_array(np.ones((n, 1))), moved], "csr", dtype)
    design.data[design.indptr[:-1]] = intercept

    if is_traced(weights) and (bad := entry_rows(table)[~np.isfinite(table.data)]).size:
        units = jnp.where((weights[bad] > 0).any(), jnp.inf, units)
    high = centres.astype(dtype)
    return Columns(_laid_out(design, n_rows), (centres - high).astype(dtype), units), high


def _laid_out(design: sparse.csr_array, n_rows: int) -> SparseColumns:
    k = design.shape[1]
    by_column, counts = _chunks(design.tocsc())
    n_runs = -(-counts // _RUN_CHUNKS)
    owners = _ranges(counts) // _RUN_CHUNKS + np.repeat(n_runs.cumsum() - n_runs, counts)
    by_column.owners[: len(owners)] = owners
    runs = np.repeat(np.arange(k, dtype=np.int32), n_runs)
    runs = np.pad(runs, (0, padded_size(len(runs)) - len(runs)))
    if k > MOST_COLUMNS + 1:
        return SparseColumns(_chunks(design)[0], by_column, runs, None, 0, (k, n_rows))

    # The longest rows go first, so that the rows of a block have much the same number of pairs.
    order = np.argsort(-np.diff(design.indptr), kind="stable")
    by_row, counts = _chunks(design[order])
    by_row.owners[:] = order[by_row.owners]
    # Each block clears and adds a whole matrix, which its pairs must outweigh.
    block = min(max(_LEAST_BLOCK, k * k // 64), len(by_row.owners))
    reaches = np.repeat(counts, counts)[::block]
    meetings = np.c_[np.repeat(np.arange(len(reaches)) * block, reaches), _ranges(reaches)]
    step = max(4, 1 << len(meetings).bit_length() >> 4)
    spare = np.tile([len(by_row.owners), 0], (-len(meetings) % step, 1))
    meetings = np.vstack([meetings, spare]).astype(np.int32)
    return SparseColumns(by_row, by_column, runs, meetings, block, (k, n_rows))


def _chunks(table: Any) -> tuple[Chunks, np.ndarray]:
    """The lines of a CSR or CSC table in a padded number of chunks, and how many each takes."""
    lengths = np.diff(table.indptr).astype(np.int64)
    counts = -(-lengths // WIDTH)
    size = padded_size(int(counts.sum()))
    shifts = (counts.cumsum() - counts) * WIDTH - table.indptr[:-1]
    slots = np.arange(table.nnz) + np.repeat(shifts, lengths)
    values, indices = (np.zeros(size * WIDTH, dtype) for dtype in (table.dtype, np.int32))
    values[slots], indices[slots] = table.data, table.indices
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    values, indices = (own.reshape(size, WIDTH).T.copy() for own in (values, indices))
    return Chunks(values, indices, np.pad(owners, (0, size - len(owners)))), counts


def _ranges(counts: np.ndarray) -> np.ndarray:
    """`arange` of each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def rank(table: sparse.csr_array, present: np.ndarray, intercept: bool) -> int:
    """How many coefficients the `present` rows determine, beyond the rounding of their dtype."""
    moved, _ = less_medians(table, present, intercept)
    # Units that a far row cannot set, and then rows of one size, so that it hides no other.
    sizes = abs(moved).tocsc()
    parts = np.split(sizes.data, sizes.indptr[1:-1])
    units = np.array([np.median(own) if own.size else np.inf for own in parts])
    first = sparse.csr_array(present[:, None] * float(intercept))
    design = sparse.hstack([first, moved.multiply(1 / units)], "csr")
    shrink = 1 / np.maximum(abs(design).max(axis=1).toarray().ravel(), 1)
    design = design.multiply(shrink[:, None]).tocsr()
    values = np.linalg.eigvalsh((design.T @ design).toarray())

    eps = np.finfo(table.dtype if table.dtype.kind == "f" else float).eps
    raw = _in_rows(table, present)
    blur = 4 * float(eps) * raw.data / units[raw.indices] * shrink[entry_rows(raw)]
    # A Gram matrix resolves only half the digits.
    return int((values > blur @ blur + 1e-13 * values[-1]).sum())
