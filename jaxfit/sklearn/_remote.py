"""`method="auto"`: setting aside the rows whose `x` is remote, and that the others contradict."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxfit._data.precision import Data, narrow
from jaxfit._data.samples import Sample, quantile
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.model import LinearFit
from jaxfit._parallel.devices import array_module
from jaxfit.sklearn._base import Dataset
from jaxfit.sklearn._detached import detached
from jaxfit.sklearn._regressor import predictions

_SAMPLE_ROWS = 20_000
_REMOTE = 3.5
_ABSURD = 100
"""Both are distances from the middle of a column, in its standard deviations."""
_FEW_ROWS = 5
_LEAST_FULL = 0.1
_BLOCK_CELLS = 2**22


def fit_without_mistyped(
    rows: Dataset, fit: Callable[[Dataset], LinearFit]
) -> tuple[LinearFit, np.ndarray]:
    """The `fit`, and `(n,)` flags for the rows that it was not given."""
    sample = np.flatnonzero(rows.counts > 0)
    if len(sample) > _SAMPLE_ROWS:
        sample = np.random.default_rng(0).choice(sample, _SAMPLE_ROWS, replace=False)
    # A rare column of a wide table has too few values to judge, and harms few rows.
    is_wide = rows.X.shape[1] > MOST_COLUMNS
    columns = _full_columns(rows.X, rows.counts) if is_wide else slice(None)
    search = _remote_sparse_rows if is_sparse(rows.X) else remote_rows
    remote, apart, n_columns = search(rows.X[:, columns], rows.counts, sample)
    # Over many columns, rows that are remote in one or another can be most of the table.
    half = rows.counts.sum() / 2
    remote = apart if is_wide or rows.counts[remote].sum() >= half else remote
    if not 0 < rows.counts[remote].sum() < half:
        return fit(rows), np.zeros_like(remote)

    # A small table keeps its shape, and so its compiled program.
    central = rows.without(remote)
    central = central.where(sample) if len(rows.y) > 5 * _SAMPLE_ROWS else central
    trimmed, central = fit(central), rows.where(sample[~remote[sample]])
    odd = remote.copy()
    odd[remote] = _disagree(trimmed, central, rows.where(remote), apart[remote], columns)
    model = fit(rows.without(odd & apart))
    # The end of an unbroken tail may just be noisier, so it stays unless it moves the fit.
    if (odd & ~apart).any():
        moves = _raw(model, central) - _raw(trimmed, central)
        if central.counts @ moves**2 > (4 + 2 * n_columns) * _noise(trimmed, central) ** 2:
            return fit(rows.without(odd)), odd
    return model, odd & apart


def _full_columns(X: Any, counts: np.ndarray) -> np.ndarray:
    return np.flatnonzero(counts @ (X != 0) >= _LEAST_FULL * counts.sum())


def _remote_sparse_rows(
    X: Any, counts: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """`remote_rows`, in time proportional to the entries."""
    X, full = X.astype(np.result_type(X.dtype, np.float32)), _full_columns(X, counts)
    remote, apart, n_columns = remote_rows(X[:, full].toarray(), counts, sample)
    present, total = np.flatnonzero(counts), counts.sum()
    table = X[present].tocsc()
    for j in np.setdiff1d(np.flatnonzero(np.diff(table.indptr)), full):
        span = slice(*table.indptr[j : j + 2])
        values, own = table.data[span], present[table.indices[span]]
        if np.ptp(np.abs(values)) == 0:
            continue
        # One row stands for all the zeros.
        column, repeats = np.append(values, 0), np.append(counts[own], total - counts[own].sum())
        found = remote_rows(column[:, None], repeats, np.arange(len(column)))
        remote[own] |= found[0][:-1]
        apart[own] |= found[1][:-1]
        n_columns += found[2]
    return remote, apart, n_columns


def remote_rows(
    X: Data, counts: np.ndarray, sample: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows with a remote value, those with a detached one, and how many columns hold any."""
    middles = quantile(drawn := np.asarray(X[sample], np.float64), counts[sample], 0.5)
    distances = np.abs(drawn - middles)
    spreads = quantile(distances, counts[sample], 0.5) / NORMAL_MAD
    # Where one value fills most rows, the others give the unit.
    for j in np.flatnonzero((spreads == 0) & distances.any(axis=0)):
        spreads[j] = 3 * quantile(distances[:, j], counts[sample] * (distances[:, j] > 0), 0.2)
    xp, present = array_module(X), counts > 0
    lowest, highest = _extremes(X if present.all() else X[np.flatnonzero(present)])
    reach = np.maximum(highest - middles, middles - lowest)
    # Sorting every column of a large table would take longer than the fit.
    is_plain = (reach < 2 * _REMOTE * spreads) & ~_pull(distances, counts[sample], spreads)
    remote, apart, n_columns = xp.zeros(len(X), bool), xp.zeros(len(X), bool), 0
    usual = Sample(sample, counts[sample], is_whole=len(sample) < _SAMPLE_ROWS)
    for j in np.flatnonzero(~is_plain & (reach > 0)):
        column = X[:, j].astype(float)
        sizes = xp.where(present, abs(column - middles[j]), 0)
        rows, stand_for, _ = usual.with_tail(sizes, counts, 0.005)
        values, their_sizes = (np.asarray(part[rows], np.float64) for part in (column, sizes))
        found = detached(values, middles[j], stand_for, is_final=False)
        flags = sizes >= their_sizes[found].min(initial=np.inf)
        apart |= flags
        if spreads[j] > 0 and _pull(their_sizes, stand_for, spreads[j]):
            flags = flags | (sizes > _REMOTE * spreads[j])
        remote, n_columns = remote | flags, n_columns + bool(flags.any())
    return np.array(remote), np.array(apart), n_columns


def _extremes(X: Data) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each column."""
    (n, p), ends = X.shape, X
    if isinstance(X, np.ndarray) and X.flags.c_contiguous and n > _SAMPLE_ROWS:
        # NumPy is slow to reduce short rows, so 64 of them are first laid side by side.
        long_rows = X[: n - n % 64].reshape(n // 64, 64 * p)
        ends = np.vstack([np.stack([long_rows.min(0), long_rows.max(0)]).reshape(128, p), X[-64:]])
    return np.asarray(ends.min(axis=0)), np.asarray(ends.max(axis=0))


def _pull(distances: np.ndarray, counts: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Whether the remote values hold enough of a column's sum of squares to move its slope."""
    squares = np.square(distances)
    return counts @ (squares * (distances > _REMOTE * spreads)) > counts @ squares / 10


def _extrapolations(central: Dataset, far: Any, columns: Any) -> tuple[np.ndarray, ...]:
    """How far each row of `far` lies from the `central` ones, along these `columns`.

    Gives the `(n,)` variance of its prediction for a noise of 1, its largest standardised value,
    and whether it leaves the space that they span.
    """
    near = central.X[:, columns]
    n, p = near.shape
    middles = sum(block.sum(axis=0) for block, _ in _blocks(near)) / n
    units = np.sqrt(sum(np.square(block - middles).sum(axis=0) for block, _ in _blocks(near)) / n)
    units, roots = np.where(units > 0, units, 1), np.sqrt(central.counts)[:, None]
    blocks = ((block - middles) / units * roots[span] for block, span in _blocks(near))
    if p > max(n, MOST_COLUMNS):
        axes, lengths, _ = np.linalg.svd(np.vstack(list(blocks)).T, full_matrices=False)
        sizes = lengths**2
    else:
        sizes, axes = np.linalg.eigh(sum(block.T @ block for block in blocks))
    is_known = sizes > 1e-10 * sizes.max()
    sizes, axes = sizes[is_known], axes[:, is_known]

    def measure(beyond: np.ndarray) -> tuple[np.ndarray, ...]:
        squares, whole = np.square(beyond @ axes), np.square(beyond).sum(axis=1)
        is_new = whole - squares.sum(axis=1) > 1e-6 * whole
        return squares @ (1 / sizes), np.abs(beyond).max(axis=1), is_new

    parts = (measure((block - middles) / units) for block, _ in _blocks(far[:, columns]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _blocks(X: Any) -> Iterator[tuple[np.ndarray, slice]]:
    """A few rows at a time in float64, and which they are."""
    step = max(_BLOCK_CELLS // X.shape[1], 1)
    for first in range(0, X.shape[0], step):
        block = X[span := slice(first, first + step)]
        yield np.asarray(block.toarray() if is_sparse(block) else block, np.float64), span


def _disagree(
    model: LinearFit, central: Dataset, far: Dataset, apart: np.ndarray, columns: Any
) -> np.ndarray:
    """Which `far` rows lie off a `model` of the `central` ones, even allowing for its errors."""
    variances, furthest, is_new = _extrapolations(central, far.X, columns)
    errors = _noise(model, central) * np.sqrt(variances)
    # A wild code would excuse any label, and then set the slope by itself.
    is_wild = (furthest > _ABSURD) & (len(np.unique(furthest[furthest > _ABSURD])) < _FEW_ROWS)
    errors[is_wild | (apart & (far.counts @ apart < _FEW_ROWS))] = 0
    # Nothing contradicts the rows of a level that has no others.
    is_new &= ~is_wild
    errors[is_new & (far.counts @ is_new >= _FEW_ROWS)] = np.inf

    raw = _raw(model, far)
    if model.loss.has_identity_link:
        return ~(np.abs(far.y - raw) <= 3 * (errors + _noise(model, central)))
    nearest = np.clip(
        np.asarray(model.loss.apply_link(narrow(far.y))), raw - 3 * errors, raw + 3 * errors
    )
    pulls, bends = _derivatives(model, nearest, far.y)
    usual_pulls, usual_bends = _derivatives(model, _raw(model, central), central.y)
    limits = 3 * np.sqrt(bends * np.square(usual_pulls).sum() / usual_bends.sum())
    return ~(np.isfinite(pulls) & (np.abs(pulls) <= limits)) & np.isfinite(errors)


def _noise(model: LinearFit, rows: Dataset) -> float:
    """The standard deviation of one row, on the scale of the raw predictions."""
    if model.loss.has_identity_link:
        return float(model.scale)
    pulls, bends = _derivatives(model, _raw(model, rows), rows.y)
    return np.sqrt(np.square(pulls).mean()) / bends.mean()


def _derivatives(model: LinearFit, raw: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    pair = narrow(np.asarray(raw)), narrow(y)
    return [np.asarray(of(*pair), float) for of in (model.loss.gradient, model.loss.hessian)]


def _raw(model: LinearFit, rows: Dataset) -> np.ndarray:
    if model.loss.has_identity_link:
        return predictions(model, rows.X, offset=rows.offset)
    return np.asarray(model.predict_raw(rows.X, offset=rows.offset), np.float64)
