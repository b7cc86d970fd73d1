"""Dealing the rows of a table into the folds of a cross-validation, on the host."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data
from jaxfit._data.samples import FEW_ROWS
from jaxfit._data.sparse import is_sparse
from jaxfit._parallel.devices import array_module, is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit.losses import Loss

N_FOLDS = 5
_RARE_ROWS = 10_000
"""In a long table, chance could leave a fold short of a class with fewer rows than this."""
_CYCLE_ROWS = 5 * 2**16
"""The random pattern of the deal repeats after this many rows, which saves drawing for each."""


class Split(NamedTuple):
    """One fold: the `(n,)` share of each row's copies that is fitted, and that is held out."""

    fitted: np.ndarray
    held: np.ndarray


def generator_of(seed: Data) -> np.random.RandomState:
    """The generator that draws folds for a fit with this `(2,)` seed."""
    return np.random.RandomState(np.asarray(seed)[1])


def row_counts(data: Dataset) -> np.ndarray:
    """`(n,)`: how many rows each stands for, and zero for a row without weight.

    Arrays that are split over devices are not gathered, so each of their rows counts as one.
    """
    counts = np.broadcast_to(1.0, data.n_rows)
    if data.frequency is not None and not is_spread(data.frequency):
        counts = np.asarray(data.frequency, np.float64)
    if data.sample_weight is not None and not is_spread(data.sample_weight):
        counts = counts * np.asarray(data.sample_weight > 0)
    return counts


def dealt_splits(
    data: Dataset,
    loss: Loss,
    generator: np.random.RandomState,
    n_wanted: int = N_FOLDS,
    n_folds: int = N_FOLDS,
) -> list[Split]:
    """The first `n_wanted` of `n_folds` random folds.

    A group stays whole, and so does what the loss keeps together, such as a query. Otherwise each
    fold has its share of every class, and of the copies that a row's `frequency` stands for.
    """
    counts, groups = row_counts(data), _groups_of(data, loss)
    if groups is not None:
        names = np.unique(np.concatenate(pooled(np.unique(groups[counts > 0]))))
        by_group = _deal(np.ones(len(names)), generator, n_wanted, n_folds)
        shares = by_group[:, np.searchsorted(names[:-1], groups)]
    elif (order := _dealing_order(data, loss)) is None:
        shares = _deal(counts, generator, n_wanted, n_folds)
    else:
        in_order = _deal(counts[order], generator, n_wanted, n_folds)
        shares = np.empty_like(in_order)
        shares[:, order] = in_order
    return [Split(~held if held.dtype == bool else 1 - held, held) for held in shares]


def given_splits(
    data: Dataset, loss: Loss, cv: Any, generator: np.random.RandomState
) -> list[Split]:
    """The folds of the `cv` argument: their number, a splitter, or pairs of row numbers."""
    n, groups = data.n_rows, _groups_of(data, loss)
    if isinstance(cv, numbers.Integral) and not isinstance(cv, bool):
        if int(cv) < 2:
            raise ValueError(f"cv must be at least 2 folds, not {cv}.")
        n_folds = min(int(cv), int(sum(pooled(row_counts(data).sum()))))
        return dealt_splits(data, loss, generator, n_folds, n_folds)
    if hasattr(cv, "split") and not isinstance(cv, str):
        # A splitter reads nothing of X but its length.
        cv = cv.split(np.zeros((n, 1)), _on_host(loss.fold_strata(data.y)), groups)
    if isinstance(cv, str) or not isinstance(cv, Iterable):
        raise TypeError(
            "cv must be a number of folds, a scikit-learn splitter, or pairs of training and "
            f"held-out row numbers, not {cv!r}."
        )
    splits = [Split(_flags(training, n), _flags(held, n)) for training, held in cv]
    if not splits:
        raise ValueError("cv gave no folds. If it is a generator, it may have been used up.")
    if len(set(pooled(len(splits)))) > 1:
        raise ValueError("cv must give every process the same number of folds.")
    return splits


def _flags(rows: object, n: int) -> np.ndarray:
    flags = np.zeros(n, bool)
    try:
        flags[np.asarray(rows)] = True
    except IndexError as error:
        raise ValueError(f"cv must give numbers of the {n} rows: {error}.") from None
    return flags


def _on_host(values: Any) -> np.ndarray | None:
    return None if values is None or is_spread(values) else np.asarray(values)


def _groups_of(data: Dataset, loss: Loss) -> np.ndarray | None:
    """The `(n,)` labels of the rows that must share a fold: the user's, or else the loss's."""
    if data.groups is None:
        return _on_host(loss.fold_groups(data.y))
    groups = np.asarray(data.groups, object if isinstance(data.groups, list | tuple) else None)
    if groups.shape != (data.n_rows,):
        raise ValueError(f"groups must have shape ({data.n_rows},), not {groups.shape}.")
    # Text sorts whatever the labels were, and all missing labels make one group.
    return groups.astype(str) if groups.dtype.hasobject else groups


def _dealing_order(data: Dataset, loss: Loss) -> np.ndarray | None:
    """The order in which to deal the rows, or None for that in which they came.

    Rows are sorted by the loss's strata, so that each fold has its share of every class, and then
    by their first three columns, so that the order in which they came hardly matters.
    """
    X, strata = data.X, _on_host(loss.fold_strata(data.y))
    if data.n_rows > FEW_ROWS:
        # Sorting so many rows is slow, and matters only for a rare class. NumPy sorts 16-bit
        # integers in linear time.
        if strata is None or strata.dtype.kind not in "biu":
            return None
        codes = strata.astype(np.uint16)
        sizes = np.bincount(codes)
        return np.argsort(codes, kind="stable") if sizes[sizes > 0].min() < _RARE_ROWS else None
    order = np.arange(data.n_rows)
    if not is_spread(X):
        first = X._by_row[: data.n_rows, :3] if isinstance(X, BinnedTable) else X[:, :3]
        first = first.toarray() if is_sparse(first) else first
        order = np.asarray(array_module(first).lexsort(first.T))
    return order if strata is None else order[np.argsort(strata[order], kind="stable")]


def _deal(
    counts: np.ndarray, generator: np.random.RandomState, n_wanted: int, n_folds: int
) -> np.ndarray:
    """`(n_wanted, n)`: the share of each row's copies that each of the first folds holds.

    The copies are dealt like cards. Each hand gives one to every fold, from a random fold on.
    """
    n_hands = max(_CYCLE_ROWS // n_folds, 1)
    first_folds = generator.randint(n_folds, size=n_hands, dtype=np.min_scalar_type(-n_folds))
    turns = (first_folds[None] + np.arange(n_wanted)[:, None]) % n_folds
    # Whether each fold gets each copy, until the hands repeat.
    is_held = (turns[..., None] == np.arange(n_folds)).reshape(n_wanted, -1)
    if counts.max(initial=0) <= 1:
        shares, is_present = np.zeros((n_wanted, len(counts)), bool), counts > 0
        for fold, pattern in zip(shares, is_held, strict=True):
            fold[is_present] = np.resize(pattern, np.count_nonzero(is_present))
        return shares
    n_cycles, n_left = np.divmod(np.append(0, counts.cumsum()), n_folds * n_hands)
    n_held = n_cycles * n_hands + np.pad(is_held.cumsum(1), ((0, 0), (1, 0)))[:, n_left.astype(int)]
    return np.diff(n_held) / np.maximum(counts, 1)
