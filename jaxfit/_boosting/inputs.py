"""The three kinds of table that a fit takes, dense, sparse and binned, and how each gives bins."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxfit import _kernels
from jaxfit._boosting.options import Layout, as_monotone
from jaxfit._boosting.state import Tables
from jaxfit._data import checks
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.binning import bin_dense, bin_sparse, sparse_columns, suits_dense_kernels
from jaxfit._data.bins import MAX_BINS, Binned, Binning, high_cardinality_columns
from jaxfit._data.precision import choose_centres, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import RowBins
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, over_rows, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced

_MOST_CELLS_TWICE = 2**28
"""A larger binned table is fitted as it is, though a second copy by column would be quicker."""


def require_shareable(X: Any, mesh: Mesh | None) -> None:
    """Refuse a table whose rows the `mesh` cannot share."""
    if mesh is not None and is_sparse(X):
        raise TypeError("A sparse X cannot be shared over devices. Leave out mesh=.")
    if mesh is not None and mesh.is_multi_process and isinstance(X, BinnedTable):
        raise TypeError(
            "Each process's BinnedTable has bins of its own, so mesh cannot span processes. Pass "
            "each one's rows."
        )


def layout_for(table: Any, layout: Layout) -> Layout:
    """`layout` with what the table decides: its wide columns, and any bins that it has already."""
    if not isinstance(table, BinnedTable):
        high_cardinality, n_levels = high_cardinality_columns(
            table, layout.categorical, layout.max_bins - 1
        )
        return layout._replace(high_cardinality=high_cardinality, n_levels=n_levels)
    columns = table._columns
    if columns.centres.dtype != float_dtype():
        raise ValueError(
            f"X was binned in {columns.centres.dtype}, but JAX now works in {float_dtype()}. "
            "Set jax_enable_x64 as it was."
        )
    layout = binned_as(columns, layout, "bin_table")
    # Only now are the categorical columns known.
    as_monotone(layout.monotone, table.shape[1], layout.categorical)
    return layout._replace(
        high_cardinality=columns.high_cardinality, n_levels=columns.all_levels.shape[1]
    )


def binned_as(columns: Binning, layout: Layout, source: str) -> Layout:
    """`layout` with the categories and `max_bins` of `columns`, unless it asks for others."""
    if layout.categorical not in ((), columns.categorical):
        raise ValueError(f"categorical must be that of {source}, {list(columns.categorical)}.")
    if layout.max_bins not in (MAX_BINS, columns.max_bins):
        raise ValueError(f"max_bins must be that of {source}, {columns.max_bins}.")
    return layout._replace(categorical=columns.categorical, max_bins=columns.max_bins)


def sizes(table: Any, layout: Layout) -> tuple[float, int]:
    """The bytes of a row's bins, and the cells of a histogram."""
    (n, p), is_native = table.shape, _is_native_cpu()
    if is_sparse(table) and not suits_dense_kernels(table):
        # No two nodes share an entry, so the native kernel's histograms count with the rows.
        return table.nnz / n * (5 + 64 * is_native), 0 if is_native else p * layout.max_bins
    return p * (1 if _stays_by_row(table, layout) else 2), p * layout.max_bins


def _is_native_cpu() -> bool:
    return _kernels.default_device().platform == "cpu" and _kernels.kernels().name == "native"


def _stays_by_row(table: Any, layout: Layout) -> bool:
    is_large = isinstance(table, BinnedTable) and table._by_row.size > _MOST_CELLS_TWICE
    return is_large and not table._is_whole and layout.mesh is None and _is_native_cpu()


def as_columns(table: Any, rows: Rows, layout: Layout) -> Binning:
    """The table's columns. Of dense ones only the centres are known until `as_tables`."""
    if isinstance(table, BinnedTable):
        return table._columns
    checks.require_no_underflow(table, "X")
    columns = Binning(
        None, None, None, None, layout.categorical, high_cardinality=layout.high_cardinality
    )
    if is_sparse(table):
        return sparse_columns(table, rows.sizes, columns, layout.max_bins, layout.n_levels)
    centres = choose_centres(table, rows.weights)
    centres[list(layout.categorical)] = 0
    return columns._replace(centres=centres)


def as_tables(
    training: tuple[Any, Array],
    validation: tuple[Any, Array] | None,
    columns: Binning,
    layout: Layout,
) -> tuple[Tables, Binning, list[Array]]:
    """The bins of tables with their placed weights, the completed `columns`, and whether each
    table's categories are codes."""

    def binned(table: Any, weights: Array, columns: Binning, is_fitted: bool) -> tuple:
        if isinstance(table, BinnedTable):
            return *_placed(table, len(weights), columns, layout), columns, np.True_
        if is_sparse(table):
            return *bin_sparse(table, len(weights), columns, is_fitted), columns, np.True_
        return bin_dense(table, weights, columns, layout.max_bins, layout.n_levels, layout.mesh)

    by_row, own, columns, valid = binned(*training, columns, True)
    if validation is None:
        return Tables(by_row, own, None), columns, [valid]
    _, other, _, also_valid = binned(*validation, columns, False)
    return Tables(by_row, own, other), columns, [valid, also_valid]


def _placed(
    table: BinnedTable, n_rows: int, columns: Binning, layout: Layout
) -> tuple[Array | None, Binned]:
    if not columns.equals(table._columns):
        raise ValueError(
            "A BinnedTable has lost its values, so it cannot be given other bins. It continues "
            "only an init that was fitted on it, and validates only a fit of itself. Pass the rows "
            "themselves."
        )
    by_row, places, p = table._by_row[:n_rows], table._places[:, :n_rows], table.shape[1]
    if layout.mesh is not None:
        by_row, places = (place_rows(own, layout.mesh, n_rows) for own in (by_row, places.T))
        places = places.T
    elif not is_traced(table):
        with jax.core.eval_context():
            by_row, places = jax.device_put((by_row, places), may_alias=True)
    if _stays_by_row(table, layout):
        return None, Binned(RowBins(by_row, p), places, columns.high_cardinality, columns.max_bins)
    by_column = _by_column(by_row, p, layout.mesh)
    return by_row, Binned(by_column, places, columns.high_cardinality, columns.max_bins)


@program("p", "mesh")
def _by_column(by_row: Array, p: int, mesh: Mesh | None) -> Array:
    return over_rows(lambda own: own[:, :p].T, mesh, (ROWS,), ROWS_SECOND)(by_row)
