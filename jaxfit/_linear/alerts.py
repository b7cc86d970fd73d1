"""The warnings that a linear fit gives outside a transform."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxfit._data.precision import Data, loses_digits, spaced_rows
from jaxfit._data.sparse import is_sparse
from jaxfit._linear import sparse as layout
from jaxfit._linear.model import LinearFit
from jaxfit._linear.summary import ADVICE
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, is_converged

_SAMPLE_ROWS = 20_000
_LOST_RANK = (
    "the columns of X are too nearly dependent for the working precision, one far row dwarfs the "
    "others, or the loss ignores the rows that tell the columns apart. Centre columns before "
    "taking powers or products of them, drop such a row, or pass float64 columns."
)


class Outcome(NamedTuple):
    fit: LinearFit
    warnings: list[str]
    needs_float64: bool = False
    """Whether to fit again, with all the table's digits."""


def outcome_of(
    fit: LinearFit,
    table: Data,
    weights: Data,
    fit_intercept: bool,
    mesh: Mesh | None,
    fitter: str,
    advice: dict[Status, str],
) -> Outcome:
    """One warning for each way in which the fits of one table failed."""
    if is_traced(fit):
        return Outcome(fit, [])
    failures = [f"{fitter}: {advice.get(own, own.message)}" for own in _failures(fit)]
    return _outcome(fit, failures, _lost_rank(fit, table, weights, fit_intercept, mesh), table)


def outcome_of_groups(
    fit: LinearFit, table: Data, weights: Data, index: np.ndarray, fit_intercept: bool
) -> Outcome:
    """As `outcome_of`, given each row's `(n,)` group."""
    if is_traced(fit):
        return Outcome(fit, [])
    advice = ADVICE | {Status.INVALID_INPUT: "sample_weight is zero in every row."}
    failures = [
        f"fit_groups: {_some(np.asarray(fit.groups), np.asarray(fit.status) == own)} ended as "
        f"{own.name}. {advice.get(own, own.message)}"
        for own in _failures(fit)
    ]
    lost = _groups_lost_rank(fit, table, weights, index, fit_intercept)
    return _outcome(fit, failures, lost, table)


def _failures(fit: LinearFit) -> list[Status]:
    codes = np.unique(np.asarray(fit.status))
    return [Status(code) for code in codes[~is_converged(codes)]]


def _outcome(fit: LinearFit, failures: list[str], lost: str | None, table: Data) -> Outcome:
    return Outcome(fit, [lost, *failures], loses_digits(table)) if lost else Outcome(fit, failures)


def _lost_rank(
    fit: LinearFit, table: Data, weights: Data, fit_intercept: bool, mesh: Mesh | None
) -> str | None:
    """Words about any columns that the user's table tells apart, and the fit could not."""
    if not (np.asarray(fit.status) == Status.RANK_DEFICIENT).any():
        return None
    if mesh is not None and is_spread(table):
        table = _local_sample(table, weights, mesh)
        weights = np.ones(len(table))
    if is_sparse(table):
        rank = layout.rank(table, np.asarray(weights) > 0, fit_intercept)
    else:
        sample = spaced_rows(table, weights, _SAMPLE_ROWS)
        rank = _rank(sample, fit_intercept) if len(sample) else 0
    found = np.asarray(fit.rank).min()
    message = f"Only {found} of {rank} coefficients could be fitted: {_LOST_RANK}"
    return message if rank > found else None


def _groups_lost_rank(
    fit: LinearFit, table: Data, weights: Data, index: np.ndarray, fit_intercept: bool
) -> str | None:
    if not (lost := np.asarray(fit.status) == Status.RANK_DEFICIENT).any():
        return None
    present, found = np.flatnonzero(np.asarray(weights)), np.asarray(fit.rank)
    sizes = np.bincount(index[present], minlength=len(found))
    lost &= sizes > found
    if not lost.any():
        return None
    present = present[lost[index[present]]]
    members = np.split(
        present[np.argsort(index[present], kind="stable")], sizes[lost].cumsum()[:-1]
    )
    members = [rows[:: -(-len(rows) // _SAMPLE_ROWS)] for rows in members]
    # Only the samples of the groups in doubt leave a device, in one transfer.
    values = np.asarray(table[np.concatenate(members)])
    samples = np.split(values, np.cumsum([len(rows) for rows in members[:-1]], dtype=int))
    lost[lost] = [_rank(sample, fit_intercept) for sample in samples] > found[lost]
    message = f"fit_groups: {_some(np.asarray(fit.groups), lost)} lost coefficients: {_LOST_RANK}"
    return message if lost.any() else None


def _local_sample(table: Data, weights: Data, mesh: Mesh) -> np.ndarray:
    """Some of this process's rows that count. Their rank is at most the table's."""
    tables, counts = (place_rows(values, mesh).addressable_shards for values in (table, weights))
    samples = []
    for part, count in zip(tables, counts, strict=True):
        rows = np.flatnonzero(np.asarray(count.data))
        samples.append(np.asarray(part.data[rows[:: 1 + len(rows) * len(tables) // _SAMPLE_ROWS]]))
    return np.concatenate(samples)


def _some(labels: np.ndarray, chosen: np.ndarray) -> str:
    return f"{chosen.sum()} of {len(labels)} groups, such as {labels[chosen][:3].tolist()},"


def _rank(table: np.ndarray, fit_intercept: bool) -> int:
    """How many coefficients these rows determine, beyond the rounding of the table's own dtype."""
    sample = table.astype(np.float64)
    eps = jnp.finfo(table.dtype if jnp.issubdtype(table.dtype, jnp.floating) else float).eps
    blur = 4 * float(eps) * np.abs(sample)
    if fit_intercept:
        sample -= np.median(sample, axis=0)
    # Units that a far row cannot set, and then rows of one size, so that it hides no other.
    sizes = np.sort(np.abs(sample), axis=0)
    middles = np.minimum((len(sizes) + (sizes == 0).sum(axis=0)) // 2, len(sizes) - 1)
    units = sizes[middles, np.arange(sizes.shape[1])]
    units[units == 0] = np.inf
    design = np.c_[np.full(len(sample), float(fit_intercept)), sample / units]
    lengths = np.maximum(np.abs(design).max(axis=1, keepdims=True), 1)
    noise = np.linalg.norm(blur / units / lengths) + 1e-10 * len(sample) ** 0.5
    return int(np.linalg.matrix_rank(design / lengths, tol=noise))
