"""What went wrong with a linear fit, in words that name the column or the class at fault.

This runs on the host, and only looks further into the data once a fit's status shows a fault.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from scipy import sparse

from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, loses_digits, spaced_rows
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._data.targets import is_structure
from jaxfit._linear.arguments import (
    Settings,
)
from jaxfit._linear.data import (
    LinearData,
)
from jaxfit._linear.model import LinearFit
from jaxfit._linear.sparse import sparse_rank
from jaxfit._model import column_labels
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.mesh import (
    place_rows,
)
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, is_converged
from jaxfit.losses import Loss

RANK_SAMPLE_ROWS = 20_000
"""After a rank-deficient fit, the host checks the rank of about this many rows in float64."""
_CANCELLATION_ROWS = 256
LOST_RANK_ADVICE = (
    "the columns of X are too nearly dependent for the working precision, one far row dwarfs the "
    "others, or the loss ignores the rows that tell the columns apart. Centre columns before "
    "taking powers or products of them, drop such a row, or pass float64 columns."
)


class CheckedFit(NamedTuple):
    """A fit, with what the host found wrong with it."""

    fit: LinearFit
    warnings: list[str]
    needs_float64: bool = False
    """Whether rounding the table may have lost it a coefficient, so that it should be refitted."""


def check_fit(
    fit: LinearFit,
    data: LinearData,
    settings: Settings,
    mesh: Mesh | None,
    fitter: str,
    advice: dict[Status, str],
) -> CheckedFit:
    """Word a warning for each way in which the fits of one table failed.

    `data` is from before it was placed, so that its table has all its digits. `fitter` is the name
    that the user called.
    """
    if is_traced(fit.status):
        return CheckedFit(fit=fit, warnings=[])
    warnings = [f"{fitter}: {advice.get(status, status.message)}" for status in failures(fit)]
    is_deficient = Status.RANK_DEFICIENT in np.asarray(fit.status).ravel().tolist()
    statuses, has_float64 = np.asarray(fit.status).ravel(), loses_digits(cast(Data, data.X))
    if fit._absorbed is not None:
        warnings = [f"{fitter}: {text}" for text in absorbed_columns(fit, is_deficient)] + warnings
    if fit._absorbed is not None or settings.flags.varying:
        # The table alone does not show what these fits can determine. A fit in float64 does.
        is_doubtful = is_deficient or (settings.flags.varying and Status.UNBOUNDED in statuses)
        needs_float64 = (has_float64 and bool(is_doubtful)) or _has_cancelled(fit, data, settings)
        return CheckedFit(fit=fit, warnings=warnings, needs_float64=needs_float64)
    if is_deficient:
        table, fitted_rank = cast(Data, data.X), np.asarray(fit.rank).min()
        rank = _table_rank(table, data.rows.weights, settings.flags.fit_intercept, mesh)
        # Columns that really depend on one another are no fault, and the status tells of them.
        if rank > fitted_rank:
            lost = f"Only {fitted_rank} of {rank} coefficients could be fitted: {LOST_RANK_ADVICE}"
            return CheckedFit(
                fit=fit, warnings=[lost, *warnings], needs_float64=loses_digits(table)
            )
    return CheckedFit(fit=fit, warnings=warnings, needs_float64=_has_cancelled(fit, data, settings))


def _has_cancelled(fit: LinearFit, data: LinearData, settings: Settings) -> bool:
    """Whether a fit with `l1` or bounds stopped for want of digits, as its columns nearly cancel.

    Its steps come from the Gram matrix itself, which holds only half the digits of the table. So
    unlike other fits it loses no rank, but stops short of the minimum.
    """
    table = cast(Data, data.X)
    if settings.penalty.lasso is None or is_sparse(table) or is_spread(table) or is_traced(fit):
        return False
    if not loses_digits(table) or Status.PRECISION_LIMIT not in np.asarray(fit.status).ravel():
        return False
    sample = spaced_rows(table, data.rows.weights, _CANCELLATION_ROWS).astype(np.float64)
    coef = np.asarray(fit.coef, np.float64)
    if not len(sample):
        return False
    terms, sums = np.abs(coef) @ sample.std(axis=0), (coef @ sample.T).std(axis=-1)
    return bool((terms * np.finfo(np.float32).eps ** (1 / 3) > sums).any())


def has_lost_targets(fit: LinearFit, dataset: Dataset) -> bool:
    """Whether the fit lacks digits that its targets have, because a few fitted values are huge."""
    if is_traced(fit) or Status.LOST_DIGITS not in np.asarray(fit.status).ravel():
        return False
    # Otherwise the fault may be a column's that came rounded, which float64 would only hide.
    is_swamped = fit._absorbed is not None or (np.asarray(fit.scale) == 0).any()
    return bool(is_swamped and not is_structure(dataset.y) and loses_digits(dataset.y))


def have_same_faults(fit: LinearFit, other: LinearFit) -> bool:
    """Whether both lack a minimum or a coefficient, and in the same way."""
    statuses = np.asarray(fit.status)
    is_faulty = np.isin(statuses, [Status.RANK_DEFICIENT, Status.UNBOUNDED]).any()
    is_same = np.array_equal(statuses, other.status)
    return bool(
        is_faulty
        and is_same
        and (Status.UNBOUNDED in statuses or np.array_equal(fit.rank, other.rank))
    )


def absorbed_columns(fit: LinearFit, is_deficient: bool) -> list[str]:
    """Sentences on the columns whose coefficients the fixed effects leave undetermined."""
    assert fit._absorbed is not None
    names = np.array(column_labels(fit, fit.coef.shape[-1]), object)
    is_taken = np.asarray(fit._absorbed.takes_column).reshape(-1, len(names)).any(axis=0)
    has_none = (
        np.isnan(np.asarray(lax.stop_gradient(fit._errors)))
        .reshape(-1, len(names) + 1)
        .any(axis=0)[1:]
    )
    n_set_aside = np.asarray(fit._absorbed.n_singletons) + np.asarray(fit._absorbed.n_separated)
    if (n_set_aside == np.asarray(lax.stop_gradient(fit._n_rows))).all():
        return [
            "Every row is a singleton, or lies in a level whose targets are all at one extreme, "
            f"so none is left to tell of the columns {names.tolist()}. Absorb coarser levels."
        ]
    sentences = []
    if is_taken.any():
        sentences.append(
            f"The effects absorb the columns {names[is_taken].tolist()}: each is constant within "
            "the levels, or a sum of such columns. Their coefficients are set to 0. Drop them."
        )
    n_lost = len(names) - int(np.min(np.asarray(fit.rank) - np.asarray(fit._absorbed.rank)))
    if is_deficient and n_lost > is_taken.sum():
        sentences.append(
            f"The columns {names[has_none & ~is_taken].tolist()} depend on one another, given the "
            "effects, so their coefficients are not determined. Drop one of them."
        )
    return sentences


def failures(fit: LinearFit) -> list[Status]:
    """The distinct statuses of the fits in a batch that did not converge."""
    codes = sorted(set(np.asarray(fit.status).ravel().tolist()))
    return [Status(code) for code in codes if not is_converged(code)]


def _table_rank(table: Data, weights: Data, fit_intercept: bool, mesh: Mesh | None) -> int:
    """How many coefficients the user's table determines. A sample of rows gives a lower bound."""
    if is_sparse(table):
        return sparse_rank(table, np.asarray(weights) > 0, fit_intercept)
    if mesh is not None and is_spread(table):
        table = _sample_of_own_shards(table, weights, mesh)
        weights = np.ones(len(table))
    sample = spaced_rows(table, weights, RANK_SAMPLE_ROWS)
    return dense_rank(sample, fit_intercept) if len(sample) else 0


def _sample_of_own_shards(table: Data, weights: Data, mesh: Mesh) -> np.ndarray:
    """Evenly spaced rows of positive weight from the shards that this process holds."""
    table_shards = place_rows(table, mesh).addressable_shards
    weight_shards = place_rows(weights, mesh).addressable_shards
    samples = []
    for table_shard, weight_shard in zip(table_shards, weight_shards, strict=True):
        rows = np.flatnonzero(np.asarray(weight_shard.data))
        stride = 1 + len(rows) * len(table_shards) // RANK_SAMPLE_ROWS
        samples.append(np.asarray(table_shard.data[rows[::stride]]))
    return np.concatenate(samples)


def dense_rank(table: np.ndarray, fit_intercept: bool) -> int:
    """How many coefficients these rows determine, beyond the rounding of the table's own dtype."""
    sample = table.astype(np.float64)
    eps = jnp.finfo(table.dtype if jnp.issubdtype(table.dtype, jnp.floating) else float).eps
    rounding = 4 * float(eps) * np.abs(sample)
    if fit_intercept:
        sample -= np.median(sample, axis=0)
    # Each column is divided by the median size of its non-zero values, and each row by its largest
    # entry, so that one extreme row cannot hide the others.
    sizes = np.sort(np.abs(sample), axis=0)
    middles = np.minimum((len(sizes) + (sizes == 0).sum(axis=0)) // 2, len(sizes) - 1)
    units = sizes[middles, np.arange(sizes.shape[1])]
    units[units == 0] = np.inf
    design = np.c_[np.full(len(sample), float(fit_intercept)), sample / units]
    row_sizes = np.maximum(np.abs(design).max(axis=1, keepdims=True), 1)
    noise = np.linalg.norm(rounding / units / row_sizes) + 1e-10 * len(sample) ** 0.5
    return int(np.linalg.matrix_rank(design / row_sizes, tol=noise))


def unbounded_advice(loss: Loss) -> str:
    """What to say of a fit whose loss falls for ever."""
    if not loss.output_shape or loss.link == "softmax":
        return Status.UNBOUNDED.message
    return (
        f"{loss!r} has no minimum here, and falls for ever as a coefficient grows. Either the "
        "columns separate some rows perfectly, or the best value of an output is at an end of its "
        "range, as a negative binomial's dispersion is if counts vary no more than Poisson's."
    )


def separated_classes(fit: LinearFit, dataset: Dataset, weights: Data) -> list[str]:
    """Sentences on the classes because of which a fit of `Logistic` or `Softmax` has no minimum."""
    if is_traced(fit) or fit.status.ndim or int(fit.status) != Status.UNBOUNDED:
        return []
    if fit.loss.link not in ("logit", "softmax") or is_structure(dataset.y) or is_spread(dataset.X):
        return []
    rows, n_classes = np.flatnonzero(np.asarray(weights)), max(fit.loss.n_outputs, 2)
    table = dataset.X[rows] if is_sparse(dataset.X) else np.asarray(dataset.X)[rows]
    classes, labels = np.asarray(dataset.y)[rows], fit._output_names or range(n_classes)
    if classes.ndim > 1 or not np.isin(classes, range(n_classes)).all():
        return []
    # If the columns separate a class, they do so without any effects and offsets.
    alone = fit._replace(_absorbed=None, _has_offset=False)
    chances = np.asarray(alone.predict(table)).reshape(len(rows), -1)
    # `Logistic` predicts class 1 alone, and class 0 has the same fault.
    columns, sentences = column_labels(fit, table.shape[1]), []
    for code, chance in zip(range(n_classes - chances.shape[1], n_classes), chances.T, strict=True):
        is_own = classes == code
        if is_own.all() and n_classes == 2:
            return [f"Class {labels[1 - code]!r} has no rows."]
        if not is_own.any():
            sentences.append(f"Class {labels[code]!r} has no rows.")
        elif is_own.all():
            continue
        elif len(places := _separating_columns(table[is_own], table[~is_own])):
            sentences.append(
                f"Class {labels[code]!r} is perfectly separated, in some rows or all, by the "
                f"columns {[columns[place] for place in places[:5]]}."
            )
        elif chance[is_own].min() > chance[~is_own].max():
            sentences.append(
                f"Class {labels[code]!r} is perfectly separated by several columns together."
            )
    return sentences


def _separating_columns(first: Matrix, second: Matrix) -> np.ndarray:
    """The columns that vary, and in which the rows of two tables overlap in one value at most."""
    (low, high), (other_low, other_high) = (
        [
            sparse.coo_array(ends).toarray().ravel()
            for ends in (table.min(axis=0), table.max(axis=0))
        ]
        for table in (first, second)
    )
    varies = np.maximum(high, other_high) > np.minimum(low, other_low)
    return np.flatnonzero(varies & ((high <= other_low) | (other_high <= low)))
