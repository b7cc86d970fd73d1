"""From a dense, sparse or binned table to the `Tables` of bins that the rounds read.

It also refuses a fit that its device could not hold, before anything is allocated.
"""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxfit import _kernels
from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.grow import n_level_words
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.state import Tables
from jaxfit._data import checks
from jaxfit._data.binned_table import AnyTable, BinnedTable
from jaxfit._data.binning import (
    bin_dense,
    bin_small,
    bin_sparse,
    sparse_binning,
    suits_dense_kernels,
)
from jaxfit._data.bins import (
    MAX_BINS,
    Binned,
    Binning,
    Ragged,
    as_categorical,
    high_cardinality_columns,
    require_codes,
)
from jaxfit._data.precision import Data, choose_centres, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import RowBins, n_words
from jaxfit._parallel.devices import device_bytes
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, over_rows, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.table import n_histograms, shared_capacity, tree_bytes
from jaxfit.losses import Loss

_MOST_CELLS_TWICE = 2**28
"""A larger binned table is fitted as it is, though a second copy by column would be quicker."""
_ROW_VECTORS = 10
"""The targets, weights, gradients and the like of a round, as counted in a program for a GPU."""


class Source(NamedTuple):
    """A table that is to be binned."""

    table: AnyTable
    counts: Array
    """How much each row counts towards the edges, padded and placed as the bins are to be."""


class Cardinality(NamedTuple):
    """The categorical columns that may have more levels than bins, and the most levels of any."""

    columns: tuple[int, ...]
    n_levels: int


def require_shareable(X: object, mesh: Mesh | None) -> None:
    """Refuse a table whose rows the `mesh` cannot share."""
    if mesh is not None and is_sparse(X):
        raise TypeError("A sparse X cannot be shared over devices. Leave out mesh=.")
    if mesh is not None and mesh.is_multi_process and isinstance(X, BinnedTable):
        raise TypeError(
            "Each process's BinnedTable has bins of its own, so mesh cannot span processes. Pass "
            "each one's rows."
        )


def binned_like(config: BoostingConfig, binning: Binning, source: str) -> BoostingConfig:
    """`config` with the categories and `max_bins` of `binning`, unless it asks for others."""
    if binning.centres.dtype != float_dtype():
        raise ValueError(
            f"X was binned in {binning.centres.dtype}, but JAX now works in {float_dtype()}. "
            "Set jax_enable_x64 as it was."
        )
    if as_categorical(config.categorical, len(binning.centres)) not in ((), binning.categorical):
        raise ValueError(f"categorical must be that of {source}, {list(binning.categorical)}.")
    if config.max_bins not in (MAX_BINS, binning.max_bins):
        raise ValueError(f"max_bins must be that of {source}, {binning.max_bins}.")
    return config._replace(categorical=binning.categorical, max_bins=binning.max_bins)


def cardinality_of(table: AnyTable, categorical: tuple[int, ...], max_bins: int) -> Cardinality:
    """Count the levels of the `categorical` columns."""
    if isinstance(table, BinnedTable):
        return Cardinality(table._columns.high_cardinality, table._columns.all_levels.shape[1])
    return Cardinality(*high_cardinality_columns(table, categorical, max_bins - 1))


def require_values(table: AnyTable, categorical: tuple[int, ...], weights: Data | None) -> None:
    """Refuse a concrete value that cannot be binned, except in a row of weight zero."""
    if not isinstance(table, BinnedTable):
        checks.require_representable(table, "X", weights)
        require_codes(table, categorical, weights)


def begin_binning(
    table: AnyTable,
    rows: Rows,
    categorical: tuple[int, ...],
    max_bins: int,
    cardinality: Cardinality,
) -> Binning:
    """What the host can tell of the table's binning. Of a dense one, that is only the centres."""
    if isinstance(table, BinnedTable):
        return table._columns
    checks.require_no_underflow(table, "X")
    binning = Binning.unfitted(None, categorical, cardinality.columns)
    if is_sparse(table):
        return sparse_binning(table, rows.sizes, binning, max_bins, cardinality.n_levels)
    centres = choose_centres(table, rows.weights)
    centres[list(categorical)] = 0
    return binning._replace(centres=centres)


def bin_tables(
    training: Source,
    validation: Source | None,
    binning: Binning,
    config: BoostingConfig,
    cardinality: Cardinality,
    mesh: Mesh | None,
    pads_columns: bool = False,
) -> tuple[Tables, Binning, list[Array]]:
    """The bins of both tables, the completed `binning`, and whether each one's codes are valid.

    `pads_columns` asks for the columns that small tables share.
    """
    p = training.table.shape[1]
    pads_columns &= binning.is_plain

    def bins_of(source: Source, binning: Binning) -> tuple[Array | None, Binned, Binning, Any]:
        table, n_rows = source.table, len(source.counts)
        if isinstance(table, BinnedTable):
            return *_placed(table, n_rows, binning, mesh), binning, np.True_
        if is_sparse(table):
            return *bin_sparse(table, n_rows, binning, source is training), binning, np.True_
        if pads_columns and isinstance(table, np.ndarray):
            return bin_small(table, source.counts, binning, config.max_bins)
        return bin_dense(table, source.counts, binning, config.max_bins, cardinality.n_levels, mesh)

    by_row, fitted, binning, has_codes = bins_of(training, binning)
    if config.oblivious and by_row is None:
        raise ValueError(
            "oblivious trees need a byte for every cell of X twice over, which this table is too "
            "sparse or too large for. Set oblivious=False."
        )
    held_out, are_valid = None, [has_codes]
    if validation is not None:
        _, held_out, _, has_codes = bins_of(validation, binning)
        are_valid.append(has_codes)
    columns = np.arange(fitted.by_column.shape[0])
    n_bins = None if config.cuts_per_tree is None else _n_bins(binning)
    if pads_columns and n_bins is not None:
        n_bins = np.pad(n_bins, (0, len(columns) - p), constant_values=1)
    tables = Tables(
        by_row=by_row,
        training=fitted,
        validation=held_out,
        n_bins=n_bins,
        is_column=(columns < p).astype(float_dtype()),
        is_categorical=np.isin(columns, binning.categorical),
        n_words=n_words(config.max_bins) if pads_columns or binning.categorical else 0,
        level_shape=(len(cardinality.columns), cardinality.n_levels),
    )
    return tables, binning, are_valid


def _n_bins(binning: Binning) -> Data:
    """`(p,)`: how many bins each column has for its values."""
    edges = binning.edges if is_traced(binning) else jax.device_get(binning.edges)
    n_edges = edges.lengths if isinstance(edges, Ragged) else (abs(edges) < np.inf).sum(axis=1)
    return (n_edges + 1).astype(np.int32)


def _placed(
    table: BinnedTable, n_rows: int, binning: Binning, mesh: Mesh | None
) -> tuple[Array | None, Binned]:
    """The bins of a `BinnedTable` on the devices, as `Tables.by_row` and `Tables.training`."""
    if not binning.equals(table._columns):
        raise ValueError(
            "A BinnedTable has lost its values, so it cannot be given other bins. It continues "
            "only an init that was fitted on it, and validates only a fit of itself. Pass the rows "
            "themselves."
        )
    by_row, places, p = table._by_row[:n_rows], table._places[:, :n_rows], table.shape[1]
    if mesh is not None:
        by_row, places = place_rows(by_row, mesh, n_rows), place_rows(places.T, mesh, n_rows).T
    elif not is_traced(table):
        if n_more := n_rows - len(by_row):
            by_row = cast(Array, np.pad(by_row, ((0, n_more), (0, 0))))
            places = cast(Array, np.pad(places, ((0, 0), (0, n_more))))
        with jax.core.eval_context():
            by_row, places = jax.device_put((by_row, places), may_alias=True)
    if _stays_by_row(table, mesh):
        return None, Binned(RowBins(by_row, p), places, binning.high_cardinality, binning.max_bins)
    by_column = _by_column(by_row, p, mesh)
    return by_row, Binned(by_column, places, binning.high_cardinality, binning.max_bins)


@program("p", "mesh")
def _by_column(by_row: Array, p: int, mesh: Mesh | None) -> Array:
    return over_rows(lambda bins: bins[:, :p].T, mesh, (ROWS,), ROWS_SECOND)(by_row)


def _is_native_cpu() -> bool:
    return _kernels.default_device().platform == "cpu" and _kernels.kernels().name == "native"


def _stays_by_row(table: AnyTable, mesh: Mesh | None) -> bool:
    """Whether a table is too large for a second copy of its bins."""
    if not isinstance(table, BinnedTable) or table._is_whole:
        return False
    return table._by_row.size > _MOST_CELLS_TWICE and mesh is None and _is_native_cpu()


def table_sizes(table: AnyTable, max_bins: int, mesh: Mesh | None) -> tuple[int, int]:
    """The bytes that a row's bins take, and the cells of one histogram."""
    (n, p), is_native = table.shape, _is_native_cpu()
    if is_sparse(table) and not suits_dense_kernels(table):
        # No two nodes share an entry, so the native kernel's histograms count with the rows.
        return math.ceil(table.nnz / n * (5 + 64 * is_native)), 0 if is_native else p * max_bins
    return p * (1 if _stays_by_row(table, mesh) else 2), p * max_bins


def require_memory(
    config: BoostingConfig,
    loss: Loss,
    n_rows: int,
    sizes: tuple[int, int],
    cardinality: Cardinality,
    inputs: object,
    init: Ensemble | None = None,
    mesh: Mesh | None = None,
) -> None:
    """Refuse a fit of `n_rows` that would not fit on its device.

    `sizes` are from `table_sizes`. A derivative with respect to any array among the `inputs`
    needs more memory, and is refused when it is asked for.
    """
    assert config.n_trees is not None
    (row_bytes, n_cells), float_bytes, n_outputs = sizes, float_dtype().itemsize, loss.n_outputs
    n_rounds, capacity = config.n_trees, config._tree_capacity
    if init is not None:
        n_rounds += len(init.train_loss)
        capacity = shared_capacity(capacity, init._trees.capacity)
    n_local = n_rows // (1 if mesh is None else mesh.size)
    n_held = capacity.n_leaves if config.oblivious else n_histograms(config._tree_capacity)
    n_levels = len(cardinality.columns) * cardinality.n_levels
    predictions = n_local * n_outputs * float_bytes
    needs = {
        "rows": n_local * (row_bytes + _ROW_VECTORS * float_bytes),
        "histograms": n_held * n_cells * 4 * float_bytes,
        "trees": n_rounds * n_outputs * tree_bytes(capacity, n_level_words(config), n_levels),
        "predictions": 2 * predictions,
    }
    for_gradient = {"rounds kept for a gradient": 3 * config.n_trees * predictions}

    def require(needs: dict[str, int]) -> None:
        limit = device_bytes()
        if sum(needs.values()) <= limit:
            return
        listed = ", ".join(f"{count / 2**30:.1f} GiB of {part}" for part, count in needs.items())
        raise ValueError(
            f"{n_rounds} rounds of {capacity.n_leaves} leaves with {n_outputs} output(s), on "
            f"{n_rows} rows of {config._n_columns} columns, need {listed}, and the device has "
            f"{limit / 2**30:.1f} GiB. Lower max_depth, max_leaves, max_bins, n_trees or the "
            "number of outputs. With mesh=, the devices share the rows."
        )

    # Under `jit`, whether there will be a derivative is known only once this rule is called.
    @jax.custom_jvp
    def watch(traced: list[Array]) -> list[Array]:
        return traced

    @watch.defjvp
    def _(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[list, list]:
        require(needs | for_gradient)
        return primals[0], tangents[0]

    require(needs)
    if traced := [leaf for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]:
        # Under `jit`, `custom_jvp` fails on a NumPy array that `vmap` has batched and nothing has
        # yet computed with. A copy makes it JAX's, and XLA drops the copy.
        watch([jnp.copy(leaf) for leaf in traced])
