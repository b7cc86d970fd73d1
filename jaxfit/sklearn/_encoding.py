"""What an estimator remembers of its columns, and how it turns a table into numbers."""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxfit._data import spelling
from jaxfit._data.checks import FINITE, holds_everywhere
from jaxfit._data.frames import KINDS, Cells, Table
from jaxfit._data.sparse import as_sparse, is_sparse
from jaxfit._parallel.devices import array_module
from jaxfit._status import warn
from jaxfit.sklearn._text import refuse_quantities

_MAX_INDICATORS = 1000
_MANY_ROWS = 10
"""If this many rows all have new levels, a change of spelling is likelier than chance."""
_SAMPLE_ROWS = 50_000


class Column(NamedTuple):
    """One column of the training table."""

    name: Any
    """Its label, or for an array its position."""
    kind: str
    levels: tuple[Any, ...] = ()
    """Of a category. None stands for a missing value, and comes last."""
    shares: tuple[float, ...] = ()
    """Each level's share of the training weight."""
    n_dropped: int | None = None
    """None if the levels become codes. Otherwise all but so many become indicator columns."""

    @classmethod
    def learn(cls, cells: Cells, weights: np.ndarray, is_category: bool, keeps_order: bool) -> Self:
        is_declared = is_category or cells.is_declared
        if is_category and cells.are_times:
            raise TypeError(
                f"Column {cells.name!r} of X holds dates or durations, which cannot be "
                "categorical. Turn them into numbers or text first."
            )
        if (not is_declared or cells.are_times) and (kind := cells.quantities()[0]) != "category":
            return cls(cells.name, kind)
        distinct, index = cells.categories()
        totals: dict[Any, float] = {}
        for level, total in zip(distinct, np.bincount(index, weights, len(distinct)), strict=True):
            if total > 0:
                level = spelling.tidied(level)
                totals[level] = totals.get(level, 0) + float(total)
        levels = sorted(totals, key=lambda level: (level is None, level))
        if not is_declared:
            refuse_quantities(cells.name, levels, int(np.count_nonzero(weights)))
        spelling.warn_about_case(f"Column {cells.name!r} of X", levels)
        if keeps_order and len(cells.order):
            listed = cells._replace(
                present=np.ones(len(cells.order), bool), values=np.array(cells.order, object)
            )
            ranks = {
                spelling.tidied(level): rank for rank, level in enumerate(listed.categories()[0])
            }
            levels.sort(key=lambda level: ranks.get(level, len(ranks)))
        shares = np.array([totals[level] for level in levels]) / sum(totals.values())
        return cls(cells.name, "category", tuple(levels), tuple(shares.tolist()))

    def encode(self, cells: Cells, warns: bool, stays_sparse: bool = False) -> Any:
        """`(n,)` numbers or codes, or `(n, levels)` indicators, which may be sparse."""
        if self.kind == "category":
            return self._encode_levels(cells, warns, stays_sparse)
        kind, floats = cells.quantities()
        if kind == self.kind and floats is not None:
            return floats
        # A column with nothing in it has whatever dtype its reader guessed.
        if not cells.present.any():
            return np.full(len(cells.present), np.nan)
        raise self._mismatch(KINDS[kind], KINDS[self.kind])

    def describe(self, encoded: np.ndarray) -> list[Any]:
        """A booster's `(n,)` encoded values as a reader knows them: numbers, or else text."""
        if self.kind == "category":
            return [str(self.levels[int(c)]) if c == c else "<other>" for c in encoded.tolist()]
        if self.kind in ("date", "instant"):
            return encoded.astype("M8[s]").astype(str).tolist()
        return encoded.tolist()

    def _encode_levels(self, cells: Cells, warns: bool, stays_sparse: bool) -> Any:
        if cells.are_times:
            raise self._mismatch("dates or durations", KINDS["category"])
        distinct, index = cells.categories()
        # A column's levels are all text or all numbers, so the first that is present tells.
        firsts = [next((v for v in s if v is not None), None) for s in (distinct, self.levels)]
        given, fitted = ("text" if isinstance(level, str) else "numbers" for level in firsts)
        if given != fitted and None not in firsts:
            raise self._mismatch(given, f"categories that were {fitted}")
        n_levels = len(self.levels)
        places = dict(zip(self.levels, range(n_levels), strict=True))
        if self.n_dropped is None:
            places.pop(None, None)
        found = spelling.matched(distinct, places, absent=n_levels)
        if self.n_dropped is None:
            if warns and len(cells.values) >= _MANY_ROWS and (found == n_levels).all():
                warn(
                    f"Column {self.name!r} of X holds none of the levels that were fitted, so all "
                    f"its values, such as {distinct[0]!r}, count as missing."
                )
            return np.where(found < n_levels, found, np.nan).astype(np.float32)[index]

        codes = found[index]
        if warns and (codes == n_levels).any():
            unseen = [distinct[place] for place in np.unique(index[codes == n_levels])[:5]]
            warn(
                f"Column {self.name!r} of X holds levels that were not fitted, such as {unseen}. "
                "Their rows get the average level's effect."
            )
        if stays_sparse:
            by_code = sparse.vstack([sparse.eye_array(n_levels), sparse.csr_array([self.shares])])
            return sparse.csr_array(by_code, dtype=np.float32)[:, self.n_dropped :][codes]
        indicators = (codes[:, None] == np.arange(self.n_dropped, n_levels)).astype(np.float32)
        indicators[codes == n_levels] = self.shares[self.n_dropped :]
        return indicators

    def _mismatch(self, given: str, fitted: str) -> TypeError:
        return TypeError(
            f"Column {self.name!r} of X holds {given}, but it was fitted with {fitted}. "
            "Convert it, so that its values can be compared."
        )


class Encoding(NamedTuple):
    """The columns of a training table."""

    columns: tuple[Column, ...]
    is_named: bool
    fills: tuple[float, ...] | None = None
    """For a linear model: what stands in for a gap in each encoded column."""
    flagged: tuple[int, ...] = ()
    """The encoded columns that had gaps. Each gets an indicator of them, after all the others."""

    @classmethod
    def learn(
        cls,
        table: Table,
        weights: np.ndarray,
        categorical: Collection[int] = (),
        keeps_order: bool = False,
    ) -> Self:
        """From the rows of positive weight. `categorical` names categories that are numbers.

        Levels are sorted, unless it `keeps_order` and their dtype has one.
        """
        columns = (
            Column.learn(table.cells(place), weights, place in categorical, keeps_order)
            if not table.is_plain[place] or place in categorical
            else Column(name, "number")
            for place, name in enumerate(table.names)
        )
        return cls(tuple(columns), table.is_frame)

    def with_indicators(self, has_intercept: bool) -> Self:
        """For a linear model: a column for each level but the first, which the intercept takes."""
        columns = []
        for column in self.columns:
            if len(column.levels) > _MAX_INDICATORS:
                raise ValueError(
                    f"Column {column.name!r} of X has {len(column.levels)} levels, and a linear "
                    f"model's limit is {_MAX_INDICATORS}. Drop it, convert it if it holds numbers "
                    "or dates as text, or use BoostingRegressor or jaxfit.fit_groups."
                )
            if column.kind == "category":
                column = column._replace(n_dropped=int(has_intercept))
                has_intercept = True
            columns.append(column)
        encoding = self._replace(columns=tuple(columns))
        # A fit needs a column, if only a constant one.
        return encoding if encoding.labels else self.with_indicators(False)

    def with_fills(self, X: Any, counts: np.ndarray) -> Self:
        """For a linear model, given the `(n, p)` encoded rows and how many each stands for."""
        if is_sparse(X):
            return self._with_sparse_fills(X[counts > 0].tocsc(), counts[counts > 0])
        rows, fills, has_gaps = np.flatnonzero(counts > 0), [], np.zeros(X.shape[1], bool)
        if not holds_everywhere(X, FINITE):
            gaps = array_module(X).isnan(X) & (counts > 0)[:, None]
            has_gaps = np.asarray(gaps.any(axis=0))
        # A column without a gap may never need its median, so a sample's will do.
        sample = np.asarray(X[drawn := rows[:: -(-len(rows) // _SAMPLE_ROWS)]])
        for j, has_gap in enumerate(has_gaps):
            values = np.asarray(X[rows, j]) if has_gap else sample[:, j]
            values, repeats = (
                values[known := np.isfinite(values)],
                counts[rows if has_gap else drawn],
            )
            fills.append(_median(values, repeats[known]) if len(values) else 0.0)
        return self._replace(fills=tuple(fills), flagged=tuple(np.flatnonzero(has_gaps).tolist()))

    def _with_sparse_fills(self, X: sparse.csc_array, counts: np.ndarray) -> Self:
        def totals(flags: np.ndarray) -> np.ndarray:
            return counts @ sparse.csc_array((flags, X.indices, X.indptr), X.shape)

        n_zeros, fills = counts.sum() - totals(X.data != 0), np.zeros(X.shape[1])
        # Where most values are zero, so is the median.
        for j in np.flatnonzero(totals(is_finite := np.isfinite(X.data)) >= np.maximum(n_zeros, 1)):
            own = np.arange(X.indptr[j], X.indptr[j + 1])
            own = own[is_finite[own]]
            values, repeats = (
                np.append(X.data[own], 0),
                np.append(counts[X.indices[own]], n_zeros[j]),
            )
            fills[j] = _median(values[repeats > 0], repeats[repeats > 0])
        flagged = np.flatnonzero(totals(np.isnan(X.data)))
        return self._replace(fills=tuple(fills.tolist()), flagged=tuple(flagged.tolist()))

    def filled(self, X: Any) -> Any:
        """Encoded rows with any `fills` in their gaps, and the indicators of those."""
        if self.fills is not None and is_sparse(X):
            if not ((gaps := np.isnan(X.data)).any() or self.flagged):
                return X
            values = np.where(gaps, np.array(self.fills, X.dtype)[X.indices], X.data)
            whole, flags = (
                sparse.csr_array((v, X.indices, X.indptr), X.shape) for v in (values, gaps)
            )
            return as_sparse(sparse.hstack([whole, flags[:, list(self.flagged)]]), "X")
        if self.fills is None or (not self.flagged and holds_everywhere(X, FINITE)):
            return X
        xp = array_module(X)
        gaps, fills = xp.isnan(X), np.array(self.fills, X.dtype)[None]
        return xp.hstack([xp.where(gaps, fills, X), gaps[:, np.array(self.flagged, int)]])

    @property
    def labels(self) -> tuple[Any, ...]:
        """The names of the columns that `encode` gives."""
        labels = []
        for column in self.columns:
            name = column.name if self.is_named else f"x{column.name}"
            if column.n_dropped is None:
                labels.append(name)
            else:
                levels = column.levels[column.n_dropped :]
                labels += [f"{name}={'<missing>' if v is None else v}" for v in levels]
        labels += [f"{labels[place]}=<missing>" for place in self.flagged]
        # A table may already have a column named like an indicator.
        counts = Counter(labels)
        return tuple(f"{v} ({place})" if counts[v] > 1 else v for place, v in enumerate(labels))

    @property
    def categorical(self) -> list[int]:
        return [place for place, column in enumerate(self.columns) if column.kind == "category"]

    def encode(self, table: Table, owner: str, warns: bool = True) -> np.ndarray:
        """`(n, len(labels))` numbers. Frames are matched by label, and arrays by position."""
        columns, places = self.columns, list(table.places.values())
        if self.is_named and table.is_frame:
            if absent := [column.name for column in columns if column.name not in table.places]:
                raise ValueError(f"X lacks the columns {absent}, which {owner} was fitted on.")
            places = [table.places[column.name] for column in columns]
        elif len(places) != len(columns):
            raise ValueError(
                f"X has {len(places)} features, but {owner} is expecting {len(columns)} "
                "features as input."
            )
        as_is = [table.is_plain[p] and columns[i].kind == "number" for i, p in enumerate(places)]
        options = warns, is_sparse(table.source)
        X = table.read(places, as_is, lambda i: columns[i].encode(table.cells(places[i]), *options))
        is_mixed = table.is_frame and X.dtype != np.float32
        return self.filled(X.astype(np.float64, copy=False) if is_mixed else X)

    def warn_if_names_are_lost(self, table: Table, owner: str) -> None:
        """In scikit-learn's words, since users filter for them."""
        if self.is_named and not table.is_frame:
            if all(isinstance(column.name, str) for column in self.columns):
                warn(
                    f"X does not have valid feature names, but {owner} was fitted with feature "
                    "names"
                )
        elif table.is_frame and not self.is_named and all(isinstance(n, str) for n in table.names):
            warn(f"X has feature names, but {owner} was fitted without feature names")


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    order = np.argsort(values)
    ranks = counts[order].cumsum()
    middle = [np.searchsorted(ranks, ranks[-1] / 2, side) for side in ("left", "right")]
    return float(values[order[middle]].mean(dtype=np.float64))
