"""From a `Dataset` to the rows and the table that a linear fit's compiled programs take.

This stage runs on the host. `centred_data` checks the rows against the loss, and `placed` pads them
and moves them to the devices. Both take centres from 64-bit values before those are rounded to the
working precision. The table ends as a `ScaledTable`: centred, scaled and transposed.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from scipy import sparse

from jaxfit._boosting.constants import centre_of
from jaxfit._data import checks
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, centred, choose_centres, float_dtype, loses_digits
from jaxfit._data.rows import SMALL_COLUMNS, SMALL_ROWS, Rows, aligned, is_small, padded_to
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._data.targets import is_structure
from jaxfit._kernels import centre_columns
from jaxfit._kernels.rows import from_each, is_split, max_rows
from jaxfit._linear.arguments import MOST_COLUMNS, Settings
from jaxfit._linear.labels import Clusters, Factor, as_clusters
from jaxfit._linear.sparse import SparseColumns, less_medians
from jaxfit._parallel.devices import (
    crosses_whole,
    eagerly,
    has_accelerator,
    is_hidden,
    is_resident,
    is_spread,
)
from jaxfit._parallel.mesh import ROWS, WHOLE, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss
from jaxfit.losses._baseline import event_times

_Result = TypeVar("_Result")
_BLOCK_CELLS = 2**19
"""The host scales a table in blocks of this many cells, which stay in the cache."""
MOST_THREADS = 8
"""More threads than this on the host would only wait for the memory, or for one another."""
_SAMPLE_PLACES = np.array([2 * (10 * i % 27) + 1 for i in range(27)])
"""The odd numbers below 54, shuffled."""


class ScaledTable(NamedTuple):
    """`(X - centres) / units`, transposed, below a first row for the intercept."""

    values: Data | SparseColumns | None
    """`(p + 1, n)`, within [-1, 1], and zero where the weight is. None for a curve, whose columns
    change with its parameters."""
    centres: Data
    """`(p,)`."""
    units: Data
    """`(p,)`. The unit of a column that holds NaN or an infinity is not finite. In a small table,
    this `p` and the others above include the columns of zeros that pad it."""


class LinearData(NamedTuple):
    """The training set of one linear fit."""

    X: Data | ScaledTable
    """`(n, p)`. `placed` chooses `x_centres` and subtracts them, and may scale it too."""
    rows: Rows
    """The `(n,)` targets less `y_centre`, with their weights and any `(n, 1)` offsets."""
    clusters: Clusters | None
    weight_factor: Data
    """Multiplying by this takes a number from the units of `sample_weight` to `rows.weights`."""
    x_centres: Data
    """`(p,)`, and zero unless rounding `X` to the working precision would lose digits."""
    y_centre: Data
    sigma: Data | None = None
    """`(n,)`, by which each row's residual is divided."""
    factors: tuple[Factor, ...] | None = None
    """The columns of `absorb`."""
    event_times: Array | None = None
    """`(n, 2)`, for a loss whose model needs a baseline hazard."""


DATA_SPECS = LinearData(
    X=ROWS,
    rows=ROWS,
    clusters=ROWS,
    weight_factor=WHOLE,
    x_centres=WHOLE,
    y_centre=WHOLE,
    sigma=ROWS,
    factors=ROWS,
)
"""How a `LinearData` is split over the devices of a mesh."""


def require_numeric_table(dataset: Dataset) -> None:
    """Refuse a table whose values a linear fit cannot see: binned, or too small to round."""
    if isinstance(dataset.X, BinnedTable):
        raise TypeError("A linear fit needs the values of X, and a BinnedTable holds only bins.")
    checks.require_no_underflow(dataset.X, "X")


def require_dense(
    dataset: Dataset, fitter: str, alternative: str, max_columns: int = MOST_COLUMNS
) -> None:
    """Refuse a sparse table, or one of too many columns, for a `fitter` that cannot take it."""
    if is_sparse(dataset.X):
        raise TypeError(f"{fitter} takes no sparse X. Pass X.toarray(), or {alternative}.")
    n_columns = dataset.X.shape[1]
    if n_columns > max_columns:
        raise ValueError(f"X has {n_columns} columns, and the limit of {fitter} is {max_columns}.")


def checked_rows(dataset: Dataset, loss: Loss, fit_intercept: bool) -> tuple[Rows, Data]:
    """`Dataset.rows` for one target in each row.

    For a loss of the residual, the offsets are taken from the targets, and none remain.
    """
    for name, values in (("y", dataset.y), ("offset", dataset.offset)):
        if is_structure(values) or (values is not None and values.ndim > 1):
            shape = getattr(values, "shape", "a tuple or a dict of arrays")
            raise ValueError(
                f"{name} must have shape (n,) or (n, 1), not {shape}. "
                "To fit several problems at once, use jax.vmap."
            )
    if loss.output_shape:
        # All the quantiles of one call share their rows.
        loss = one_quantile(loss, 0.5)
    rows, weight_factor = dataset.rows(loss, can_centre=fit_intercept and loss.is_residual)
    if loss.is_residual and rows.offsets is not None:
        rows = rows._replace(targets=rows.targets.astype(float_dtype())).less_offsets(loss)
    return rows, weight_factor


def checked_sigma(sigma: Data | None, loss: Loss, weights: Data | None) -> Data | None:
    """The `(n,)` `sigma` at the working precision. A row of weight zero may hold anything."""
    if sigma is None:
        return None
    if not loss.has_identity_link:
        raise ValueError(
            f"sigma divides the residuals, and {loss!r} has none: its noise follows from its "
            "predictions. Leave sigma out, and pass any exposures or trials as sample_weight."
        )
    checks.require(sigma, "sigma", checks.POSITIVE_FINITE, weights)
    checks.require_representable(sigma, "sigma", weights)
    checks.require_no_underflow(sigma[:, None], "sigma")
    with np.errstate(over="ignore"):
        return sigma.astype(float_dtype())


def one_quantile(loss: Loss, level: Data | float) -> Loss:
    """From a loss of several quantiles, the loss of the one at `level`."""
    return loss._replace(q=level, _fitted_shape=())


def centred_data(dataset: Dataset, settings: Settings) -> LinearData:
    """Check the rows and centre the targets. The table stays as it came."""
    table, loss, fit_intercept = dataset.X, settings.loss, settings.flags.fit_intercept
    x_centres, y_centre = np.zeros(table.shape[1], float_dtype()), np.zeros(1, float_dtype())
    if settings.flags.varying:
        rows, weight_factor = dataset.rows(loss, can_centre=fit_intercept)
        y_centre = np.asarray(centre_of(rows, loss))[None] if fit_intercept else y_centre
    else:
        rows, weight_factor = checked_rows(dataset, loss, fit_intercept)
        if fit_intercept and loss.is_residual:
            y_centre = choose_centres(rows.targets[:, None], rows.weights)
    if not is_structure(rows.targets):
        targets = centred(rows.targets.reshape(-1, 1), y_centre).reshape(rows.targets.shape)
        rows = rows._replace(targets=targets)
    # The rows of one query of a ranking depend on one another.
    labels = dataset.groups
    if labels is None and loss.rows_interact:
        labels = loss.fold_groups(rows.targets)
    return LinearData(
        X=table,
        rows=rows,
        clusters=as_clusters(labels, ("X", table), rows.weights),
        weight_factor=weight_factor,
        x_centres=x_centres,
        y_centre=y_centre[0],
        sigma=checked_sigma(dataset.sigma, loss, rows.weights),
        event_times=event_times(loss, dataset.y, dataset.n_rows),
    )


def placed(
    data: LinearData,
    dataset: Dataset,
    settings: Settings,
    mesh: Mesh | None,
    may_widen: bool = False,
) -> LinearData:
    """Check and centre the table, pad the rows, and share them out over any `mesh`.

    The host also scales a sparse table, and a dense one where that saves copies. `design.prepare`
    scales any other on the device. If the caller `may_widen` it, a small table is padded to the
    shape that all such tables share.
    """
    table, weights, fit_intercept = dataset.X, data.rows.weights, settings.flags.fit_intercept
    is_concrete = not (is_hidden(data) or settings.loss.holds_tracers)
    n_rows = dataset.padded_size(settings.loss, not is_concrete)
    if is_sparse(table):
        require_finite_table(dataset, weights)
        needs_gram = not settings.flags.is_matrix_free
        scaled, x_centres = scale_sparse(table, weights, fit_intercept, n_rows, needs_gram)
        return with_rows_placed(data, n_rows, None)._replace(X=scaled, x_centres=x_centres)
    is_for_host = mesh is None and isinstance(table, np.ndarray) and not crosses_whole(table)
    if is_for_host and (is_concrete or not (is_traced(weights) or is_spread(weights))):
        shape = n_rows, table.shape[1]
        if may_widen and is_concrete and _can_share_shape(data, settings):
            shape = SMALL_ROWS, SMALL_COLUMNS
        scaled, x_centres = _scale_on_host(table, np.asarray(weights), fit_intercept, shape)
        # A unit that is not finite reveals a bad value, which `placed_unscaled` then names.
        if np.isfinite(np.asarray(scaled.units)).all():
            return with_rows_placed(data, shape[0], None)._replace(X=scaled, x_centres=x_centres)
    return placed_unscaled(data, dataset, fit_intercept, n_rows, mesh)


def _can_share_shape(data: LinearData, settings: Settings) -> bool:
    """Whether a fit of rows on the host may take the shape of all small tables."""
    # Sums by cluster, level or output are no kernels, and so would work through the padding.
    if data.clusters or data.factors or settings.flags.varying or not settings.loss._takes_padding:
        return False
    return is_small(*cast(Data, data.X).shape) and not is_hidden(settings)


def placed_unscaled(
    data: LinearData, dataset: Dataset, fit_intercept: bool, n_rows: int, mesh: Mesh | None
) -> LinearData:
    """As `placed`, for a dense table that stays `(n, p)` and is padded to `n_rows` or more."""
    if fit_intercept:
        data = data._replace(x_centres=choose_centres(dataset.X, data.rows.weights))
    table = place_rows(centred(dataset.X, np.asarray(data.x_centres)), mesh, n_rows)
    # An accelerator checks its copy in a fraction of the host's time. Only if that fails does the
    # host look at the original, to name the bad value.
    is_uploaded = mesh is None and crosses_whole(dataset.X)
    if not (is_uploaded and checks.holds_everywhere(table, checks.FINITE)):
        require_finite_table(dataset, data.rows.weights)
    return with_rows_placed(data, n_rows, mesh)._replace(X=table)


def with_rows_placed(data: LinearData, n_rows: int, mesh: Mesh | None) -> LinearData:
    """Pad all but the table to `n_rows` with rows of weight zero, and share them over `mesh`."""
    is_for_host = mesh is None and not has_accelerator()

    def place(values: Data) -> Data:
        if not (is_for_host and isinstance(values, np.ndarray)):
            return place_rows(values, mesh, n_rows)
        # JAX takes this copy as it is, and would copy one from `np.pad` again.
        return padded_to(values, (n_rows, *values.shape[1:]))

    by_row = {
        name: getattr(data, name)
        for name in ("rows", "clusters", "sigma", "factors", "event_times")
    }
    return data._replace(**jax.tree.map(place, by_row))


@eagerly
def require_finite_table(dataset: Dataset, weights: Data) -> None:
    """Refuse a value of `X`, in a row that has weight, that is not finite once it is rounded."""
    table = dataset.X
    if is_traced((table, weights)):
        return
    if is_sparse(table):
        checks.require(table, "X", checks.FINITE, weights)
        checks.require_representable(table, "X", weights)
        return
    values, row_weights = (a if is_resident(a) else np.asarray(a) for a in (table, weights))
    if isinstance(values, np.ndarray):
        extremes = np.array([values.min(initial=0), values.max(initial=0)], float)
        if np.abs(extremes).max() < np.finfo(np.float32).max:
            return
        is_bad: Data = ~np.isfinite(values) & (row_weights > 0)[:, None]
    elif checks.holds_everywhere(values, checks.FINITE):
        return
    else:
        is_bad = _is_bad_cell(values, row_weights)
    if is_bad.any():
        row, column = checks.first_place(is_bad)
        name = (dataset.column_names or range(values.shape[1]))[column]
        value = checks.entry(values, [row, column])
        raise ValueError(
            f"X must be finite, but column {name!r} holds {value} in row {row}. "
            "Fill it in, drop the row, or give the row weight 0."
        )
    checks.require_representable(table, "X", weights)


@program()
def _is_bad_cell(table: Array, weights: Data) -> Array:
    return ~jnp.isfinite(table) & (weights > 0)[:, None]


@program("fit_intercept")
def scale_on_device(
    X: Array, weights: Array, fit_intercept: bool, medians: Array | None = None
) -> ScaledTable:
    """Scale an `(n, p)` table, which may be traced. `(p,)` `medians` serve as its centres."""
    typical = _typical_on_device(*lax.stop_gradient((X, weights))) if medians is None else medians
    centres = jnp.asarray(lax.stop_gradient(typical)) if fit_intercept else jnp.zeros_like(typical)
    deviations = jnp.where(weights[:, None] > 0, X - centres[None], 0)
    # On a CPU the maximum of many values can pass over a NaN.
    sizes = jnp.where(jnp.isnan(deviations), jnp.inf, jnp.abs(deviations))
    largest = max_rows(lax.stop_gradient(sizes))
    units = jnp.where(largest == 0, 1, largest)
    is_finite = jnp.isfinite(units)
    centres = jnp.where(is_finite, centres, 0)
    # XLA would store the transposed table before adding a row to it. So the first column comes
    # twice, and the intercept then replaces it.
    extended, shifts, divisors, is_usable = (
        jnp.concatenate([part[..., :1], part], axis=-1)
        for part in (X, centres[None], jnp.where(is_finite, units, 1)[None], is_finite[None])
    )
    scaled = (jnp.where((weights[:, None] > 0) & is_usable, extended - shifts, 0) / divisors).T
    values = jnp.where(jnp.arange(len(scaled))[:, None] == 0, fit_intercept, scaled)
    return ScaledTable(values=values, centres=centres, units=units)


@np.errstate(over="ignore", invalid="ignore")
def _scale_on_host(
    X: np.ndarray, weights: np.ndarray, fit_intercept: bool, shape: tuple[int, int]
) -> tuple[ScaledTable, np.ndarray]:
    """`scale_on_device` for `X` padded to `shape`, in a single copy of the table.

    The device would make three more copies, which on a million rows take as long as the fit.

    Returns:
        The table, and the `(p,)` `x_centres`. The table's own `centres` hold what they leave.
    """
    (n, p), (n_rows, n_columns), dtype = X.shape, shape, float_dtype()
    centres, units = np.zeros((2, n_columns), dtype), np.ones(n_columns, dtype)
    if fit_intercept:
        typical = _ninther(np, X[_sample_rows(np, weights)])
        centres[0, :p] = typical if loses_digits(X) else 0
        centres[1, :p] = typical - centres[0, :p]
    values = aligned((n_columns + 1, n_rows), dtype)
    block_rows = max(_BLOCK_CELLS // p, 64)
    blocks = [slice(start, min(start + block_rows, n)) for start in range(0, n, block_rows)]

    def centre(rows: slice) -> np.ndarray:
        values[0, rows] = fit_intercept
        return centre_columns(X[rows], weights[rows], centres[:, :p], values[1 : p + 1, rows])

    @np.errstate(over="ignore", invalid="ignore")
    def divide(rows: slice) -> None:
        values[1 : p + 1, rows] /= units[:p, None]

    largest = functools.reduce(np.maximum, _in_threads(centre, blocks))
    units[:p] = np.where(largest == 0, 1, largest)
    _in_threads(divide, blocks)
    return ScaledTable(values=values, centres=centres[1], units=units), centres[0, :p]


def _in_threads(function: Callable[[slice], _Result], blocks: list[slice]) -> list[_Result]:
    """`function` of each block. A thread takes a run of blocks, and so has pages of its own."""
    if len(blocks) == 1:
        return [function(blocks[0])]
    n_threads = min(len(blocks), os.cpu_count() or 1, MOST_THREADS)
    size = -(-len(blocks) // n_threads)
    runs = [blocks[first : first + size] for first in range(0, len(blocks), size)]
    with ThreadPoolExecutor(n_threads) as pool:
        results = pool.map(lambda run: [function(block) for block in run], runs)
        return [result for of_run in results for result in of_run]


def scale_sparse(
    table: sparse.csr_array, weights: Data, fit_intercept: bool, n_rows: int, needs_gram: bool
) -> tuple[ScaledTable, np.ndarray]:
    """Scale a sparse table on the host, and pad it to `n_rows`.

    Returns:
        The table, and the `(p,)` centres rounded to the working precision. The table's own
        `centres` hold what that rounding left.
    """
    (n, p), dtype = table.shape, float_dtype()
    is_present = np.ones(n, bool) if is_traced(weights) else np.asarray(weights) > 0
    scaled, centres = less_medians(table, is_present, fit_intercept)
    largest, lengths = np.zeros(p), np.diff(scaled.indptr)
    largest[lengths > 0] = np.maximum.reduceat(np.abs(scaled.data), scaled.indptr[:-1][lengths > 0])
    units: Data = np.where(largest == 0, 1, largest).astype(dtype)
    entries = np.concatenate([np.full(n, fit_intercept), scaled.data / units.repeat(lengths)])
    rows = np.concatenate([np.arange(n, dtype=np.int32), scaled.indices])
    starts = np.concatenate([[0, n], n + scaled.indptr[1:].astype(np.int64)])
    design = sparse.csc_array((entries.astype(dtype), rows, starts), (n, p + 1))

    if is_traced(weights):
        # The host could not tell whether the rows with bad values count.
        bad_rows = entry_rows(table)[~np.isfinite(table.data)]
        if bad_rows.size:
            units = jnp.where((weights[bad_rows] > 0).any(), jnp.inf, units)
    rounded = centres.astype(dtype)
    values = SparseColumns.of(design, n_rows, needs_gram)
    remainders = (centres - rounded).astype(dtype)
    return ScaledTable(values=values, centres=remainders, units=units), rounded


def _typical_on_device(X: Array, weights: Array) -> Array:
    """A typical value of each column. On a mesh it is the median of the devices' own."""
    typical = cast(Array, _ninther(jnp, X[_sample_rows(jnp, weights)]))
    if not is_split():
        return typical
    by_device = from_each(jnp.where((weights > 0).any(), typical, jnp.nan))
    return jnp.nanquantile(by_device, 0.5, axis=0, method="lower")


def _sample_rows(xp: ModuleType, weights: Data) -> Data:
    """The indices of 27 evenly spaced rows, shuffled. The heaviest row replaces absent ones."""
    rows = xp.asarray(_SAMPLE_PLACES * len(weights) // 54)
    is_present = weights[rows] > 0
    if xp is np and is_present.all():
        return rows
    return xp.where(is_present, rows, weights.argmax())


def _ninther(xp: ModuleType, sample: Data) -> Data:
    """A cheap near-median of each column of 27 rows: medians of three, taken three times.

    Only precision depends on a centre. One that is a value of the data leaves a constant column
    exactly zero, and unlike the mean it does not follow a sentinel such as 999999.
    """
    while len(sample) > 1:
        a, b, c = sample.reshape(3, -1, sample.shape[1])
        sample = xp.minimum(xp.maximum(c, xp.minimum(a, b)), xp.maximum(a, b))
    return sample[0]
