"""How an estimator turns a table into numbers, and what it remembers in order to do so again.

`Encoding.learn` records each column's kind, and each category's levels. Numbers stay as they are,
and dates and durations become seconds. For a booster a category becomes one column of codes, and a
missing value stays NaN. For a linear model a category becomes indicator columns, or is absorbed if
it has many levels, and a missing number is filled with its column's median.

A model file stores the fields of `Encoding` and `Column` by name, and the ONNX export repeats
`Encoding.encode` as a graph.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from jaxfit._data import spelling
from jaxfit._data.arrays import first_text
from jaxfit._data.checks import FINITE, holds_everywhere
from jaxfit._data.frames import KINDS, Cells, Table
from jaxfit._data.sparse import Matrix, as_sparse, is_sparse
from jaxfit._parallel.devices import array_module, is_resident
from jaxfit._status import warn
from jaxfit.sklearn._text import refuse_numbers_or_dates

_MAX_INDICATORS = 1000
"""A linear model absorbs a category of more levels than this."""
_MAX_DENSE_CELLS, _MAX_CELLS_PER_ENTRY = 2**20, 8
"""A table with indicators is better sparse if it exceeds both of these."""
PLACEHOLDER = "<no columns>"
"""The label of a column of zeros, which a fit needs if all the table's own are absorbed."""
_MIN_ROWS_TO_WARN = 10
"""If this many rows all have new levels, a change of spelling is likelier than chance."""
_MEDIAN_SAMPLE_ROWS = 50_000


class Column(NamedTuple):
    """What is known about one column of the training table."""

    name: Any
    """Its label in a dataframe, or its position in an array."""
    kind: str
    """A key of `KINDS`, such as `"number"`, `"category"` or `"date"`."""
    levels: tuple[Any, ...] = ()
    """A category's levels. None stands for a missing value, and comes last."""
    shares: tuple[float, ...] = ()
    """Each level's share of the training weight, in the first fit if a warm start followed."""
    n_dropped: int | None = None
    """None if the levels become codes. Otherwise they become indicator columns, except for the
    first `n_dropped`, which is 0 or 1."""
    spellings: tuple[str, ...] = ()
    """The other ways in which the fit saw its levels written, such as `"Ely "` for `"Ely"`. An ONNX
    graph cannot tidy text, so it looks these up."""
    is_absorbed: bool = False
    """Whether a linear model takes this category through `absorb`, and not as a part of `X`. Its
    labels there are the positions in `levels`."""

    @classmethod
    def learn(cls, cells: Cells, weights: np.ndarray, is_category: bool, keeps_order: bool) -> Self:
        """Describe a column from its rows of positive weight. The flags are `Encoding.learn`'s."""
        if is_category and cells.are_times:
            raise TypeError(
                f"Column {cells.name!r} of X holds dates or durations, which cannot be "
                "categorical. Turn them into numbers or text first."
            )
        is_declared = is_category or cells.is_declared
        if not is_declared or cells.are_times:
            kind, _ = cells.quantities()
            if kind != "category":
                return cls(name=cells.name, kind=kind)

        distinct, index = cells.categories()
        totals: dict[Hashable, float] = {}
        for level, total in zip(distinct, np.bincount(index, weights, len(distinct)), strict=True):
            if total > 0:
                level = spelling.tidied(level)
                totals[level] = totals.get(level, 0) + float(total)
        levels = sorted(totals, key=lambda level: (level is None, level))
        if not is_declared:
            texts = [level for level in levels if isinstance(level, str)]
            refuse_numbers_or_dates(cells.name, texts, int(np.count_nonzero(weights)))
        spelling.warn_about_case(f"Column {cells.name!r} of X", levels)
        if keeps_order and len(cells.order):
            ranks = _declared_ranks(cells)
            levels.sort(key=lambda level: ranks.get(level, len(ranks)))
        shares = np.array([totals[level] for level in levels]) / sum(totals.values())
        column = cls(
            name=cells.name, kind="category", levels=tuple(levels), shares=tuple(shares.tolist())
        )
        return column.with_spellings(distinct)

    def with_new_levels(self, cells: Cells, weights: np.ndarray) -> Self:
        """This category with the new levels of the rows of positive weight. Old codes stay."""
        distinct, index = self._categories(cells)
        is_new = (self.find(distinct) < 0) & (np.bincount(index, weights, len(distinct)) > 0)
        new = sorted({spelling.tidied(v) for v in itertools.compress(distinct, is_new)} - {None})
        end = len(self.levels) - (None in self.levels)
        return self._replace(
            levels=(*self.levels[:end], *new, *self.levels[end:]),
            shares=(*self.shares[:end], *[0.0] * len(new), *self.shares[end:]),
        ).with_spellings(distinct)

    def with_spellings(self, seen: Sequence[Hashable]) -> Self:
        """This column with more `spellings`: those of the values `seen` that match a level."""
        texts = {*self.spellings, *(value for value in seen if isinstance(value, str))}
        others = sorted(texts - set(self.levels))
        return self._replace(spellings=tuple(itertools.compress(others, self.find(others) >= 0)))

    def find(self, values: Sequence[Hashable]) -> np.ndarray:
        """The position in `levels` of each value, however it is spelled, or -1 if it is new."""
        return spelling.matched(values, {level: place for place, level in enumerate(self.levels)})

    def encode(self, cells: Cells, warns: bool) -> np.ndarray:
        """The cells as `(n,)` numbers or codes, or as a table of indicators.

        `warns` says whether to warn about levels that were not fitted.
        """
        if self.kind == "category":
            if self.n_dropped is None:
                return self._as_codes(cells, warns)
            return self.indicators(self.level_codes(cells, warns))
        kind, floats = cells.quantities()
        if kind == self.kind and floats is not None:
            return floats
        # A column with nothing in it has whatever dtype its reader guessed.
        if not cells.present.any():
            return np.full(len(cells.present), np.nan)
        error = self._mismatch(KINDS[kind], KINDS[self.kind])
        if floats is None:
            by_row = np.full(len(cells.present), None)
            by_row[cells.present] = cells.values
            error.args = (f"{error} It holds {first_text(by_row)}.",)
        raise error

    def level_codes(self, cells: Cells, warns: bool) -> np.ndarray:
        """For a linear model: the `(n,)` positions in `levels`. A new level comes after all."""
        distinct, index = self._categories(cells)
        places = {level: place for place, level in enumerate(self.levels)}
        codes = spelling.matched(distinct, places, absent=len(self.levels))[index]
        is_new = codes == len(self.levels)
        if warns and is_new.any():
            examples = [distinct[place] for place in np.unique(index[is_new])[:5]]
            spelling.warn_about_new_levels(f"Column {self.name!r} of X", examples)
        return codes

    def indicators(self, codes: np.ndarray) -> np.ndarray:
        """A column for each level that is not dropped, from the `(n,)` `level_codes`.

        The row of a new level holds the `shares`, which gives it the average level's effect.
        """
        kept = np.arange(len(self.levels))[self.n_dropped :]
        indicators = (codes[:, None] == kept).astype(np.float32)
        indicators[codes == len(self.levels)] = self.shares[self.n_dropped :]
        return indicators

    def sparse_indicators(self, codes: np.ndarray) -> sparse.csr_array:
        """`indicators` as a sparse table."""
        parts = [sparse.eye_array(len(self.levels)), sparse.csr_array([self.shares])]
        by_code = sparse.csr_array(sparse.vstack(parts), dtype=np.float32)
        return by_code[:, self.n_dropped :][codes]

    def describe(self, encoded: np.ndarray) -> list[Any]:
        """A booster's `(n,)` encoded values for display: levels and dates become text again."""
        if self.kind == "category":
            codes = encoded.tolist()
            return ["<other>" if math.isnan(c) else str(self.levels[int(c)]) for c in codes]
        if self.kind in ("date", "instant"):
            return encoded.astype("M8[s]").astype(str).tolist()
        return encoded.tolist()

    def _as_codes(self, cells: Cells, warns: bool) -> np.ndarray:
        """`(n,)` positions in `levels`. A missing value or a new level becomes NaN."""
        distinct, index = self._categories(cells)
        places = {level: place for place, level in enumerate(self.levels) if level is not None}
        codes = spelling.matched(distinct, places, absent=-1)
        if warns and len(cells.values) >= _MIN_ROWS_TO_WARN and (codes < 0).all():
            warn(
                f"Column {self.name!r} of X holds none of the levels that were fitted, so all "
                f"its values, such as {distinct[0]!r}, count as missing."
            )
        return np.where(codes >= 0, codes, np.nan).astype(np.float32)[index]

    def _categories(self, cells: Cells) -> tuple[list[Any], np.ndarray]:
        """`cells.categories()`, once they are known to be comparable with the fitted levels."""
        if cells.are_times:
            raise self._mismatch("dates or durations", KINDS["category"])
        distinct, index = cells.categories()
        new, fitted = _kind_of_levels(distinct), _kind_of_levels(self.levels)
        if new and fitted and new != fitted:
            raise self._mismatch(new, f"categories that were {fitted}")
        return distinct, index

    def _mismatch(self, new: str, fitted: str) -> TypeError:
        return TypeError(
            f"Column {self.name!r} of X holds {new}, but it was fitted with {fitted}. "
            "Convert it, so that its values can be compared."
        )


class Encoding(NamedTuple):
    """What is known about the training table, which is enough to encode any other like it."""

    columns: tuple[Column, ...]
    is_named: bool
    """Whether the table was a dataframe, whose columns have labels."""
    fills: tuple[float, ...] | None = None
    """For a linear model: the number that replaces a missing value in each encoded column."""
    flagged: tuple[int, ...] = ()
    """For a linear model: the encoded columns that had missing values in training. Each gets an
    indicator of those, and these indicators come after all other columns."""

    @classmethod
    def learn(
        cls,
        table: Table,
        weights: np.ndarray,
        categorical: Collection[int] = (),
        keeps_order: bool = False,
    ) -> Self:
        """Describe the rows of `table` that have positive `weights`. Categories become codes.

        `categorical` holds the positions of the columns whose numbers are really categories.
        Levels are sorted. With `keeps_order`, those of a categorical dtype keep its order instead.
        """
        columns = (
            Column.learn(table.cells(place), weights, place in categorical, keeps_order)
            if not table.is_plain[place] or place in categorical
            else Column(name=name, kind="number")
            for place, name in enumerate(table.names)
        )
        return cls(columns=tuple(columns), is_named=table.is_frame)

    def with_new_levels(self, table: Table, weights: np.ndarray, owner: str) -> Self:
        """This encoding with codes for the new levels of `table`, which a booster is to learn."""
        columns = (
            column.with_new_levels(table.cells(place), weights) if column.levels else column
            for column, place in zip(self.columns, self._places_in(table, owner), strict=True)
        )
        return self._replace(columns=tuple(columns))

    def with_indicators(self, has_intercept: bool, may_absorb: bool = True) -> Self:
        """This encoding with indicator columns in place of codes, for a linear model.

        A category's indicators add up to a constant, so its first level is dropped. Without an
        intercept, the first category keeps all its levels and plays that part, unless one is
        absorbed, whose effects do.
        """
        are_absorbed = [may_absorb and len(c.levels) > _MAX_INDICATORS for c in self.columns]
        columns, has_constant = [], has_intercept or any(are_absorbed)
        for column, is_absorbed in zip(self.columns, are_absorbed, strict=True):
            if is_absorbed:
                column = column._replace(is_absorbed=True)
            elif column.kind == "category":
                column = column._replace(n_dropped=int(has_constant))
                has_constant = True
            columns.append(column)
        encoding = self._replace(columns=tuple(columns))
        # A fit needs at least one column, even if it is a constant one.
        return encoding if encoding.width or encoding.absorbed else self.with_indicators(False)

    def with_fills(self, X: Matrix, counts: np.ndarray) -> Self:
        """This encoding with `fills` and `flagged`, learned from the `(n, p)` encoded table.

        `counts` says how many rows each of the `n` stands for.
        """
        if is_sparse(X):
            return self._with_sparse_fills(sparse.csc_array(X[counts > 0]), counts[counts > 0])
        has_gaps = np.zeros(X.shape[1], bool)
        if not holds_everywhere(X, FINITE):
            gaps = array_module(X).isnan(X) & (counts > 0)[:, None]
            has_gaps = np.asarray(gaps.any(axis=0))
        # A column without a missing value may never need its median, so a sample's will do.
        rows = np.flatnonzero(counts > 0)
        sample_rows = rows[:: math.ceil(len(rows) / _MEDIAN_SAMPLE_ROWS)]
        sample, fills = np.asarray(X[sample_rows]), []
        for j, has_gap in enumerate(has_gaps):
            values = np.asarray(X[rows, j]) if has_gap else sample[:, j]
            repeats, is_known = counts[rows if has_gap else sample_rows], np.isfinite(values)
            fills.append(_median(values[is_known], repeats[is_known]) if is_known.any() else 0.0)
        return self._replace(fills=tuple(fills), flagged=tuple(np.flatnonzero(has_gaps).tolist()))

    def _with_sparse_fills(self, X: sparse.csc_array, counts: np.ndarray) -> Self:
        def rows_by_column(entry_flags: np.ndarray) -> np.ndarray:
            return counts @ sparse.csc_array((entry_flags, X.indices, X.indptr), X.shape)

        n_zeros, is_finite = counts.sum() - rows_by_column(X.data != 0), np.isfinite(X.data)
        # Where most values are zero, so is the median.
        fills = np.zeros(X.shape[1])
        for j in np.flatnonzero(rows_by_column(is_finite) >= np.maximum(n_zeros, 1)):
            entries = np.arange(X.indptr[j], X.indptr[j + 1])
            entries = entries[is_finite[entries]]
            values = np.append(X.data[entries], 0)
            repeats = np.append(counts[X.indices[entries]], n_zeros[j])
            fills[j] = _median(values[repeats > 0], repeats[repeats > 0])
        flagged = np.flatnonzero(rows_by_column(np.isnan(X.data)))
        return self._replace(fills=tuple(fills.tolist()), flagged=tuple(flagged.tolist()))

    def encode(
        self, table: Table, owner: str, warns: bool = True, may_be_sparse: bool = False
    ) -> Matrix:
        """`table` as `(n, len(labels))` numbers.

        A dataframe's columns are matched by label, and an array's by position. `owner` is the
        estimator's name, for messages. `warns` says whether to warn about new levels. A sparse
        table stays sparse, and if it `may_be_sparse`, so becomes a large one of many indicators.
        """
        pairs = zip(self.columns, self._places_in(table, owner), strict=True)
        listed = [(column, place) for column, place in pairs if not column.is_absorbed]
        if not self.width:
            return np.zeros((len(table), 1), np.float32)
        columns, places = zip(*listed, strict=True)
        has_indicators = [column.n_dropped is not None for column in columns]
        stays_sparse = any(has_indicators) and (
            is_sparse(table.source) or (may_be_sparse and self._is_better_sparse(table))
        )

        def encode_column(i: int) -> np.ndarray:
            cells = table.cells(places[i])
            if stays_sparse and has_indicators[i]:
                return columns[i].level_codes(cells, warns).astype(np.float32)
            return columns[i].encode(cells, warns)

        as_is = [table.is_plain[p] and columns[i].kind == "number" for i, p in enumerate(places)]
        X = table.read(places, as_is, encode_column)
        # A frame gives float32 or float64, whichever integer or boolean dtypes its columns have.
        if table.is_frame and X.dtype != np.float32:
            X = X.astype(np.float64, copy=False)
        return self.filled(_with_sparse_indicators(X, columns) if stays_sparse else X)

    def _is_better_sparse(self, table: Table) -> bool:
        """Whether the encoded `table` would be large and mostly zeros, and is on the host."""
        is_large = len(table) * self.width > _MAX_DENSE_CELLS
        is_mostly_zeros = self.width > _MAX_CELLS_PER_ENTRY * len(self.columns)
        return is_large and is_mostly_zeros and not (self.absorbed or is_resident(table.source))

    def absorbed_codes(self, table: Table, owner: str, warns: bool = True) -> np.ndarray | None:
        """The `(n, m)` `level_codes` of the `m` absorbed columns, or None. See `encode`."""
        if not self.absorbed:
            return None
        pairs = zip(self.columns, self._places_in(table, owner), strict=True)
        codes = [c.level_codes(table.cells(place), warns) for c, place in pairs if c.is_absorbed]
        return np.stack(codes, axis=1)

    def _places_in(self, table: Table, owner: str) -> list[int]:
        """The position in `table` of each of the `columns`."""
        columns, places = self.columns, list(table.places.values())
        if self.is_named and table.is_frame:
            absent = [column.name for column in columns if column.name not in table.places]
            if absent:
                hint = spelling.near_misses(absent, table.names)
                raise ValueError(
                    f"X lacks the columns {absent}, which {owner} was fitted on.{hint}"
                )
            places = [table.places[column.name] for column in columns]
        elif len(places) != len(columns):
            raise ValueError(
                f"X has {len(places)} features, but {owner} is expecting {len(columns)} "
                "features as input."
            )
        return places

    def filled(self, X: Any) -> Matrix:
        """An encoded table with `fills` for its missing values, followed by their indicators."""
        if self.fills is None:
            return X
        if is_sparse(X):
            gaps = np.isnan(X.data)
            if not (gaps.any() or self.flagged):
                return X
            values = np.where(gaps, np.array(self.fills, X.dtype)[X.indices], X.data)
            complete = sparse.csr_array((values, X.indices, X.indptr), X.shape)
            indicators = sparse.csr_array((gaps, X.indices, X.indptr), X.shape)
            return as_sparse(sparse.hstack([complete, indicators[:, list(self.flagged)]]), "X")
        if not self.flagged and holds_everywhere(X, FINITE):
            return X
        xp = array_module(X)
        gaps, fills = xp.isnan(X), np.array(self.fills, X.dtype)[None]
        return xp.hstack([xp.where(gaps, fills, X), gaps[:, np.array(self.flagged, int)]])

    @property
    def labels(self) -> tuple[Hashable, ...]:
        """The names of the columns that `encode` gives. An indicator's is `"column=level"`."""
        labels: list[Hashable] = [] if self.width else [PLACEHOLDER]
        for column in (column for column in self.columns if not column.is_absorbed):
            name = self.label_of(column)
            if column.n_dropped is None:
                labels.append(name)
            else:
                levels = column.levels[column.n_dropped :]
                labels += [f"{name}={'<missing>' if v is None else v}" for v in levels]
        labels += [f"{labels[place]}=<missing>" for place in self.flagged]
        # A table may already have a column that is named like an indicator.
        counts = Counter(labels)
        return tuple(f"{v} ({place})" if counts[v] > 1 else v for place, v in enumerate(labels))

    def label_of(self, column: Column) -> Hashable:
        """The name of one of the `columns` in a model. An array has "x0", "x1" and so on."""
        return column.name if self.is_named else f"x{column.name}"

    @property
    def width(self) -> int:
        """How many encoded columns the `columns` make, without the flags of missing numbers."""
        return sum(
            1 if column.n_dropped is None else len(column.levels) - column.n_dropped
            for column in self.columns
            if not column.is_absorbed
        )

    @property
    def absorbed(self) -> list[Column]:
        """The categories that a linear model absorbs."""
        return [column for column in self.columns if column.is_absorbed]

    @property
    def categorical(self) -> list[int]:
        """The positions of the categories among the table's columns."""
        return [place for place, column in enumerate(self.columns) if column.kind == "category"]

    def warn_if_names_are_lost(self, table: Table, owner: str) -> None:
        """Warn if only one of `table` and the training table has column names.

        The words are scikit-learn's own, since users filter warnings by them.
        """
        if self.is_named and not table.is_frame:
            if all(isinstance(column.name, str) for column in self.columns):
                warn(
                    f"X does not have valid feature names, but {owner} was fitted with feature "
                    "names"
                )
        elif table.is_frame and not self.is_named and all(isinstance(n, str) for n in table.names):
            warn(f"X has feature names, but {owner} was fitted without feature names")


def _with_sparse_indicators(X: Matrix, columns: Sequence[Column]) -> sparse.csr_array:
    """Replace the `level_codes` of each category in `X` with its indicators."""
    table, parts, first = sparse.csc_array(X), [], 0
    for j, column in enumerate(columns):
        if column.n_dropped is not None:
            codes = table[:, [j]].toarray()[:, 0].astype(int)
            parts += [table[:, first:j].tocsr(), column.sparse_indicators(codes)]
            first = j + 1
    return as_sparse(sparse.hstack([*parts, table[:, first:].tocsr()]), "X")


def _declared_ranks(cells: Cells) -> dict[Hashable, int]:
    """Each level's place in the order that the column's dtype declares."""
    declared = cells._replace(
        present=np.ones(len(cells.order), bool),
        values=np.array(cells.order, object),
        factorised=None,
    )
    levels, _ = declared.categories()
    return {spelling.tidied(level): rank for rank, level in enumerate(levels)}


def _kind_of_levels(levels: Sequence[Hashable]) -> str | None:
    """`"text"` or `"numbers"`, which a column never mixes, or None if all levels are missing."""
    for level in levels:
        if level is not None:
            return "text" if isinstance(level, str) else "numbers"
    return None


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    """The median that `np.median` would give if each value were repeated by its count."""
    order = np.argsort(values)
    ranks = counts[order].cumsum()
    middle = [np.searchsorted(ranks, ranks[-1] / 2, side) for side in ("left", "right")]
    return float(values[order[middle]].mean(dtype=np.float64))
