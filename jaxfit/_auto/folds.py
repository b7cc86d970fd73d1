"""Dealing the rows of a table into the folds of a cross-validation, on the host.

Held-out rows must be as new to a fit as the rows that it will predict. So groups and copies stay
whole, and a table in date order is held out from its end.
"""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxfit._auto.copies import find_copies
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
_NO_FOLD = "cv, groups or dates leave no fold with both training and held-out rows."


class Split(NamedTuple):
    """One fold: the `(n,)` share of each row's copies that is fitted, and that is held out."""

    fitted: np.ndarray
    held: np.ndarray


class Folding(NamedTuple):
    """How a table's folds are made, besides its `groups`. The default is random folds."""

    cv: Any = None
    """The argument `cv`: a number of folds, a splitter, or pairs of row numbers."""
    dates: np.ndarray | None = None
    """`(n,)`, if the rows are in date order and neither groups nor `cv` choose them."""

    @property
    def chooses_rows(self) -> bool:
        """Whether `cv` says which rows each fold holds, and not only how many folds there are."""
        is_number = isinstance(self.cv, numbers.Integral) and not isinstance(self.cv, bool)
        return not (self.cv is None or is_number)

    def is_default(self, data: Dataset) -> bool:
        """Whether nothing says that the rows depend on one another, or how to fold them."""
        return self.cv is None and self.dates is None and data.groups is None

    def n_splits(self, data: Dataset, n_held: float) -> int | None:
        """How many of the first `splits` hold out `n_held` rows, or None if all are to be used."""
        if self.cv is not None or data.groups is not None:
            return None
        n_parts = N_FOLDS if self.dates is None else 2 * N_FOLDS
        return math.ceil(min(n_held * n_parts / _n_counted(data), N_FOLDS))

    def splits(
        self, data: Dataset, loss: Loss, generator: np.random.RandomState, n_held: float = math.inf
    ) -> list[Split]:
        """The folds that have rows on both sides. By default, enough to hold out `n_held` rows."""
        counts = row_counts(data)
        if self.chooses_rows:
            splits = _given_splits(data, loss, self.cv)
        else:
            if self.cv is not None and self.cv < 2:
                raise ValueError(f"cv must be at least 2 folds, not {self.cv}.")
            n_folds = N_FOLDS if self.cv is None else min(int(self.cv), int(_n_counted(data)))
            n_wanted = self.n_splits(data, n_held) or n_folds
            if self.dates is None:
                splits = dealt_splits(data, loss, generator, n_wanted, n_folds)
            else:
                # All the folds together hold the later half, so that each fits half or more.
                shares = np.arange(1, n_wanted + 1) / (2 * n_folds)
                splits = _latest_splits(self.dates, counts, shares)
        usable = _usable(splits, counts > 0)
        if not usable and (self.cv is not None or data.groups is not None):
            raise ValueError(_NO_FOLD)
        return usable

    def last_split(
        self, data: Dataset, loss: Loss, candidates: np.ndarray, share: float
    ) -> Split | None:
        """One fold with about this `share` of the `(n,)` flagged rows, or None if any will do.

        It holds out the latest rows, or those of as many of the last folds of `cv` as it takes.
        """
        if self.dates is not None:
            splits = _latest_splits(self.dates, candidates, np.array([share]))
        elif self.chooses_rows:
            splits = []
            for fold in reversed(_given_splits(data, loss, self.cv)):
                last = splits[-1] if splits else fold
                splits.append(Split(fitted=last.fitted & fold.fitted, held=last.held | fold.held))
        else:
            return None
        if not (usable := _usable(splits, candidates)):
            raise ValueError(_NO_FOLD)
        return min(usable, key=lambda split: abs(split.held[candidates].mean() - share))


def in_date_order(dates: np.ndarray) -> bool:
    """Whether `(n,)` dates rise, or fall, through the table. NaN is a missing date.

    Each fifth of the rows must follow the one before, apart from a tenth at either end, so that
    late entries and mistyped dates do not hide the order.
    """
    known = dates[~np.isnan(dates)]
    if len(known) < max(len(dates) / 2, 2 * N_FOLDS):
        return False
    parts = np.array([np.quantile(p, [0.1, 0.5, 0.9]) for p in np.array_split(known, N_FOLDS)])
    # With one date for half of the table, there would be no later rows to hold out.
    return any(
        (np.diff(ordered.ravel()) >= 0).all() and (np.diff(ordered[::2, 1]) > 0).all()
        for ordered in (parts, parts[::-1])
    )


def units_of(data: Dataset, loss: Loss) -> np.ndarray | None:
    """`(n,)` labels of the groups, or else of the copies, that are held out together, or None."""
    groups = groups_of(data, loss)
    if groups is not None or (firsts := find_copies(data, row_counts(data))) is None:
        return groups
    return np.where(firsts >= 0, firsts, np.arange(data.n_rows))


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

    A group stays whole, and so does what the loss keeps together, such as a query. Otherwise
    copies stay together, and each fold has its share of every class. Where equal rows are no
    copies, each fold also has its share of those that a row's `frequency` stands for.
    """
    counts, groups = row_counts(data), groups_of(data, loss)
    if groups is not None:
        names = np.unique(np.concatenate(pooled(np.unique(groups[counts > 0]))))
        by_group = _deal(np.ones(len(names)), generator, n_wanted, n_folds)
        shares = by_group[:, np.searchsorted(names[:-1], groups)]
    else:
        if (firsts := find_copies(data, counts)) is not None:
            # The first copy is dealt as one row, and the others follow it.
            counts = np.where(firsts >= 0, firsts == np.arange(len(firsts)), counts)
        if (order := _dealing_order(data, loss)) is None:
            shares = _deal(counts, generator, n_wanted, n_folds)
        else:
            in_order = _deal(counts[order], generator, n_wanted, n_folds)
            shares = np.empty_like(in_order)
            shares[:, order] = in_order
        if firsts is not None:
            shares = np.where(firsts >= 0, shares[:, firsts], shares)
    return [Split(~held if held.dtype == bool else 1 - held, held) for held in shares]


def _n_counted(data: Dataset) -> float:
    return sum(pooled(float(row_counts(data).sum())))


def _usable(splits: list[Split], is_present: np.ndarray) -> list[Split]:
    """The folds that have some of the `(n,)` flagged rows on each side."""
    return [
        split
        for split in splits
        if all(any(pooled(bool(np.logical_and(side, is_present).any()))) for side in split)
    ]


def _latest_splits(dates: np.ndarray, counts: np.ndarray, shares: np.ndarray) -> list[Split]:
    """Folds of whole dates, the latest first, each of which fits only the rows before its own.

    `shares` holds the share of the rows that lie in each fold or after it. A row without a date is
    always fitted.
    """
    starts = np.nanquantile(dates[counts > 0], 1 - shares, method="higher")
    return [
        Split(fitted=~(dates >= start), held=(dates >= start) & (dates < end))
        for start, end in zip(starts, [np.inf, *starts], strict=False)
    ]


def _given_splits(data: Dataset, loss: Loss, cv: Any) -> list[Split]:
    """The folds of a splitter, or of pairs of row numbers."""
    n, groups = data.n_rows, groups_of(data, loss)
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


def groups_of(data: Dataset, loss: Loss) -> np.ndarray | None:
    """The `(n,)` labels of the rows that must share a fold: the user's, or else the loss's."""
    if data.groups is None:
        return _on_host(loss.fold_groups(data.y))
    return as_groups(data.groups, data.n_rows)


def as_groups(labels: object, n_rows: int) -> np.ndarray:
    """The argument `groups` as `(n,)` labels that can be sorted."""
    groups = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if groups.shape != (n_rows,):
        raise ValueError(f"groups must have shape ({n_rows},), not {groups.shape}.")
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
