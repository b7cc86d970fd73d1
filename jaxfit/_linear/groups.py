"""`fit_groups`: one linear model for each group of rows, where groups may have any sizes.

`vmap` needs rectangular arrays. So groups of similar size go into one bucket and are padded to its
largest. A bucket is cut into batches, each of which is fitted by one `vmap`. Where the host holds
the rows, it sends batches of a few fixed shapes, so that a program serves any number of groups.
Otherwise one program loops over the batches.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, centred, float_dtype, loses_digits
from jaxfit._data.rows import Rows, padded_size
from jaxfit._data.weights import ones_for_rows, weigh
from jaxfit._kernels.rows import holds_all_rows
from jaxfit._linear.arguments import Options, Settings, read_settings
from jaxfit._linear.data import (
    MOST_THREADS,
    LinearData,
    checked_rows,
    checked_sigma,
    require_dense,
    require_finite_table,
)
from jaxfit._linear.faults import (
    LOST_RANK_ADVICE,
    RANK_SAMPLE_ROWS,
    CheckedFit,
    dense_rank,
    failures,
)
from jaxfit._linear.fit import RowArguments, fit_one, run_fitter
from jaxfit._linear.labels import Clusters, Labels, as_clusters, encode_labels
from jaxfit._linear.model import LinearFit
from jaxfit._linear.summary import LINEAR_ADVICE
from jaxfit._model import on_host
from jaxfit._parallel.devices import array_module, has_accelerator, is_hidden
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows, place_rows, released
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced, is_tracing
from jaxfit._status import Status
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

_BATCH_ROWS = 2**15
"""A batch of this many rows stays in a CPU's cache, and waits only for its own slowest group."""
_BATCH_PRODUCTS = 2**24
"""The most multiplications in a batch's Gram matrices, so that filling it up costs little."""
_ACCELERATOR_BATCH_CELLS = 2**28
"""An accelerator is fastest on all groups at once, so this only bounds the memory."""
_FREE_PADDING = 2**18
"""Fitting this many more rows takes less time than compiling another shape."""
_Gather = Callable[[np.ndarray, int], LinearData]
"""From an array of groups and a width to their rows. See `_gather`."""
_ADVICE = LINEAR_ADVICE | {Status.INVALID_INPUT: "sample_weight is zero in every row."}


@in_standard_modes
def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    l1: ArrayLike = 0.0,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[object, object] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """`fit_linear` on each group of rows, in one call. Groups may have any sizes.

    Every array of the result has a leading axis of groups, in the order of its sorted `.groups`.
    A group with too few distinct rows for its coefficients has `Status.RANK_DEFICIENT`, and one
    that fails spoils no other.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        groups: shape `(n,)`, each row's label: numbers, text or dates, in any order. It decides
            the shapes, so under a transform it must be concrete.
        loss, sample_weight, frequency, sigma, offset: as in `fit_linear`, for each group.
        fit_intercept, covariance, clusters, l1, l1_weights, l2, bounds, max_steps, tol: likewise.
        mesh: share the groups among the devices of this `jax.sharding.Mesh`, in one process.
    """
    arguments = RowArguments(
        X=X,
        y=y,
        sample_weight=sample_weight,
        frequency=frequency,
        sigma=sigma,
        offset=offset,
        clusters=clusters,
    )
    options = Options(
        loss=loss,
        fit_intercept=fit_intercept,
        covariance=covariance,
        l1=l1,
        l1_weights=l1_weights,
        l2=l2,
        bounds=bounds,
        max_steps=max_steps,
        tol=tol,
    )
    return run_fitter(functools.partial(_fit_groups, groups=groups), arguments, options, mesh)


def _fit_groups(
    dataset: Dataset, options: Options, mesh: Mesh | None, *, groups: object
) -> CheckedFit:
    if mesh is not None and mesh.is_multi_process:
        raise ValueError(
            "mesh spans several processes, and fit_groups keeps each group whole. Give each "
            "process its own groups, and a mesh of its own devices."
        )
    require_dense(dataset, "fit_groups", "call fit_linear on each group's rows")
    labels, group_codes = encode_labels(groups, dataset.n_rows)
    loss = as_loss(options.loss, dataset.n_rows)
    settings = read_settings(options, loss, dataset.X.shape[1], dataset.column_names)
    rows = _unweighted_rows(dataset, settings)
    clusters = as_clusters(dataset.groups, ("X", dataset.X), rows.weights)
    require_finite_table(dataset, rows.weights)
    dataset = dataset._replace(sigma=checked_sigma(dataset.sigma, loss, rows.weights))
    gather = functools.partial(
        _gather, dataset, rows, clusters, _GroupRows.of(group_codes), settings
    )
    sizes, n_columns = np.bincount(group_codes), dataset.X.shape[1]
    is_for_jax = (
        is_hidden((dataset._replace(groups=None), clusters, settings))
        or loss.holds_tracers
        or is_tracing()
    )
    if mesh is not None or has_accelerator() or is_for_jax:
        padded, positions = _lay_out(gather, sizes, n_columns, mesh)
        fits = _fit_buckets(padded, positions, settings, mesh)
        fits = fits if mesh is None else released(fits)
    else:
        fits = _fit_batch_by_batch(gather, sizes, n_columns, settings)
    codes = jax.device_put(np.arange(len(labels), dtype=np.int32))
    fits = fits._replace(_labels=Labels(labels), _group=codes)
    return _check_fits(fits, dataset.X, rows.weights, group_codes, settings.flags.fit_intercept)


def _unweighted_rows(dataset: Dataset, settings: Settings) -> Rows:
    """The checked rows, with weights that only count them.

    `sample_weight` is relative within each group, so `_gather` applies it.
    """
    if dataset.sample_weight is not None:
        counts = _row_counts(dataset) * (dataset.sample_weight > 0)
        dataset = dataset._replace(sample_weight=None, frequency=counts)
    return checked_rows(dataset, settings.loss, settings.flags.fit_intercept)[0]


def _row_counts(dataset: Dataset) -> Data:
    return ones_for_rows(dataset.X) if dataset.frequency is None else dataset.frequency


def buckets(sizes: np.ndarray) -> list[np.ndarray]:
    """Sort the groups of these sizes into buckets, the largest first, and list each one's members.

    A bucket takes groups until padding them to its first would more than double its rows.
    """
    left = np.argsort(-sizes, kind="stable")
    members = []
    while len(left):
        padded_rows = sizes[left[0]] * np.arange(1, len(left) + 1)
        count = np.count_nonzero(padded_rows <= 2 * sizes[left].cumsum() + _FREE_PADDING)
        members.append(left[:count])
        left = left[count:]
    return members


class _GroupRows(NamedTuple):
    """Which rows each group has."""

    by_group: np.ndarray
    """`(n,)`, the numbers of the rows, sorted by group."""
    starts: np.ndarray
    """Where each group begins in `by_group`."""
    sizes: np.ndarray

    @classmethod
    def of(cls, group_codes: np.ndarray) -> Self:
        sizes, by_group = np.bincount(group_codes), np.argsort(group_codes, kind="stable")
        return cls(by_group=by_group, starts=sizes.cumsum() - sizes, sizes=sizes)


def _fit_batch_by_batch(
    gather: _Gather, sizes: np.ndarray, n_columns: int, settings: Settings
) -> LinearFit:
    """Fit groups that the host holds. Each batch is gathered and fitted by one thread."""
    is_x64, device = jax.config.jax_enable_x64, jax.config.jax_default_device

    # A new thread lacks the settings that its caller made with a context manager.
    @in_standard_modes
    def fit_batch(members: np.ndarray, width: int) -> LinearFit:
        with jax.enable_x64(is_x64), jax.default_device(device):
            return on_host(_fit_batch(gather(members, width), settings))

    parts, positions, n_placed = [], np.empty(len(sizes), np.int32), 0
    for members in buckets(sizes):
        longest = int(sizes[members[0]])
        width = padded_size(longest) if longest > 32 else max(8, 1 << (longest - 1).bit_length())
        n_lanes = max(min(_BATCH_ROWS, _BATCH_PRODUCTS // (n_columns + 1) ** 2) // width, 1)
        # A second, smaller size spares a few groups the work of a whole batch.
        if len(members) <= n_lanes // 16:
            n_lanes //= 16
        positions[members] = n_placed + np.arange(len(members))
        # The last group is repeated to fill the batches.
        batches = np.pad(members, (0, -len(members) % n_lanes), "edge").reshape(-1, n_lanes)
        n_placed += batches.size
        # The first batch compiles the program, which the threads would otherwise each do.
        parts += [fit_batch(batches[0], width)]
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
            parts += pool.map(functools.partial(fit_batch, width=width), batches[1:])
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves)[positions], *parts))


def _lay_out(
    gather: _Gather, sizes: np.ndarray, n_columns: int, mesh: Mesh | None
) -> tuple[list[LinearData], np.ndarray]:
    """The data of each bucket, and each group's position among the groups of all buckets.

    Every array of a bucket has the leading axes `(batches, groups)`. Each device of a `mesh` gets
    whole batches.
    """
    batch_rows = _ACCELERATOR_BATCH_CELLS // (n_columns + 8) if has_accelerator() else _BATCH_ROWS
    padded, positions, n_placed = [], np.empty(len(sizes), np.int32), 0
    for members in buckets(sizes):
        width = sizes[members[0]]
        n_batches = -(-len(members) // max(1, batch_rows // width))
        n_batches += -n_batches % (1 if mesh is None else mesh.size)
        positions[members] = n_placed + np.arange(len(members))
        # The last group is repeated to fill the batches.
        batches = np.pad(members, (0, -len(members) % n_batches), "edge").reshape(n_batches, -1)
        n_placed += batches.size
        bucket = gather(batches, width)
        if mesh is not None:
            bucket = jax.tree.map(lambda values: place_rows(values, mesh), bucket)
        padded.append(bucket)
    return padded, positions


def _gather(
    dataset: Dataset,
    rows: Rows,
    clusters: Clusters | None,
    group_rows: _GroupRows,
    settings: Settings,
    members: np.ndarray,
    width: int,
) -> LinearData:
    """The groups in the array `members`, each padded to `width`, and weighted and centred alone."""
    sizes, places = group_rows.sizes[members][..., None], np.arange(width)
    # A group's last row is repeated to fill its width.
    indices = group_rows.by_group[
        group_rows.starts[members][..., None] + np.minimum(places, sizes - 1)
    ]
    is_real = places < sizes
    fit_intercept = settings.flags.fit_intercept
    relative, offsets, clusters, sigma = jax.tree.map(
        lambda values: values[indices],
        (dataset.sample_weight, rows.offsets, clusters, dataset.sigma),
    )
    weights = weigh(relative, _row_counts(dataset)[indices] * is_real)
    table, x_centres = _less_centres(dataset.X.take(indices, axis=0), weights.total, fit_intercept)
    targets, y_centres = _less_centres(
        rows.targets[indices][..., None], weights.total, fit_intercept and settings.loss.is_residual
    )
    return LinearData(
        X=table,
        rows=Rows(
            targets=targets[..., 0], weights=weights.total, counts=weights.counts, offsets=offsets
        ),
        # Each group numbers its own clusters, so their total must not make a new program.
        clusters=clusters and tuple(way._replace(n_slots=0) for way in clusters),
        weight_factor=weights.factor,
        x_centres=x_centres,
        y_centre=y_centres[..., 0],
        sigma=sigma,
    )


def _less_centres(tables: Data, weights: Data, is_centred: bool) -> tuple[Data, np.ndarray]:
    """Round `(..., n, p)` tables to the working precision, each less its own `(..., p)` centres.

    Groups may lie years apart and each span minutes, so that no shared centre would keep their
    digits. The centres are zero unless `is_centred` and rounding would lose digits.
    """
    centres = np.zeros((*tables.shape[:-2], 1, tables.shape[-1]), float_dtype())
    if is_centred and loses_digits(tables):
        xp = array_module(tables)
        is_present = np.ones(weights.shape, bool) if is_traced(weights) else xp.asarray(weights) > 0
        with np.errstate(over="ignore"):
            columns = xp.swapaxes(tables.astype(np.float32), -1, -2).copy()
        ordered = xp.sort(xp.where(is_present[..., None, :], columns, np.nan))
        middle = xp.isfinite(ordered).sum(axis=-1, keepdims=True) // 2
        medians = xp.swapaxes(xp.take_along_axis(ordered, middle, axis=-1), -1, -2)
        centres = xp.where(xp.isfinite(medians), medians, 0)
    return centred(tables, centres), centres[..., 0, :]


@program()
def _fit_batch(batch: LinearData, settings: Settings) -> LinearFit:
    """One fit for each group along the first axis of `batch`."""

    def fit_group(data: LinearData) -> LinearFit:
        clusters = data.clusters and tuple(way.renumbered() for way in data.clusters)
        return fit_one(data._replace(clusters=clusters), settings)

    return jax.vmap(fit_group)(batch)


@program("mesh")
def _fit_buckets(
    padded: list[LinearData], positions: Data, settings: Settings, mesh: Mesh | None
) -> LinearFit:
    """The pure core: a batch of one fit for each group, in the order of their labels."""

    def fit_bucket(bucket: LinearData, settings: Settings) -> LinearFit:
        # The devices share out groups and not rows, so no sum over rows may cross them.
        with holds_all_rows(True):
            return lax.map(lambda batch: _fit_batch(batch, settings), bucket)

    def in_order(*leaves: Array) -> Array:
        return jnp.concatenate([lax.collapse(leaf, 0, 2) for leaf in leaves])[positions]

    fit_on_devices = over_rows(fit_bucket, mesh, (ROWS, WHOLE), ROWS)
    return jax.tree.map(in_order, *(fit_on_devices(bucket, settings) for bucket in padded))


def _check_fits(
    fits: LinearFit, table: Data, weights: Data, group_codes: np.ndarray, fit_intercept: bool
) -> CheckedFit:
    """Word a warning for each way in which some groups failed, with examples of their labels."""
    if is_traced(fits):
        return CheckedFit(fit=fits, warnings=[])

    def examples(is_chosen: np.ndarray) -> str:
        labels = np.asarray(fits.groups)
        first = labels[is_chosen][:3].tolist()
        return f"fit_groups: {is_chosen.sum()} of {len(labels)} groups, such as {first},"

    warnings = [
        f"{examples(np.asarray(fits.status) == status)} ended as {status.name}. "
        f"{_ADVICE.get(status, status.message)}"
        for status in failures(fits)
    ]
    has_lost_rank = _has_lost_rank(fits, table, weights, group_codes, fit_intercept)
    if not has_lost_rank.any():
        return CheckedFit(fit=fits, warnings=warnings)
    lost = f"{examples(has_lost_rank)} lost coefficients: {LOST_RANK_ADVICE}"
    return CheckedFit(fit=fits, warnings=[lost, *warnings], needs_float64=loses_digits(table))


def _has_lost_rank(
    fits: LinearFit, table: Data, weights: Data, group_codes: np.ndarray, fit_intercept: bool
) -> np.ndarray:
    """For each group, whether its rows determine more coefficients than its fit could."""
    is_suspect = np.asarray(fits.status) == Status.RANK_DEFICIENT
    if not is_suspect.any():
        return is_suspect
    present, fitted_ranks = np.flatnonzero(np.asarray(weights)), np.asarray(fits.rank)
    sizes = np.bincount(group_codes[present], minlength=len(fitted_ranks))
    is_suspect &= sizes > fitted_ranks
    if not is_suspect.any():
        return is_suspect
    present = present[is_suspect[group_codes[present]]]
    in_order = present[np.argsort(group_codes[present], kind="stable")]
    by_group = np.split(in_order, sizes[is_suspect].cumsum()[:-1])
    sampled = [rows[:: -(-len(rows) // RANK_SAMPLE_ROWS)] for rows in by_group]
    # Only the samples of the suspect groups leave a device, in one transfer.
    values = np.asarray(table[np.concatenate(sampled)])
    samples = np.split(values, np.cumsum([len(rows) for rows in sampled[:-1]], dtype=int))
    true_ranks = [dense_rank(sample, fit_intercept) for sample in samples]
    has_lost_rank = np.zeros_like(is_suspect)
    has_lost_rank[is_suspect] = true_ranks > fitted_ranks[is_suspect]
    return has_lost_rank
