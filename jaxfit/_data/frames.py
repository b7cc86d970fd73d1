"""The values of one column as numbers or as categories, whatever their dtype."""

import datetime
import decimal
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from jaxfit._data.arrays import as_numbers
from jaxfit._data.checks import require_representable
from jaxfit._data.precision import Data
from jaxfit._data.sparse import as_sparse, is_sparse
from jaxfit._parallel.devices import array_module

KINDS = {
    "number": "numbers",
    "category": "text or categories",
    "date": "dates without a time zone",
    "instant": "dates with a time zone",
    "duration": "durations",
}
"""What a column can hold, by its name in a model file and in words."""

_NUMBER = numbers.Real | decimal.Decimal | np.bool
TIME = datetime.date | datetime.time | datetime.timedelta


class Cells(NamedTuple):
    """The values of one column."""

    name: Any
    present: np.ndarray
    """`(n,)`, false for a missing value."""
    values: np.ndarray
    """Those that are present."""
    is_declared: bool = False
    """Whether the dtype says that they are categories."""
    is_zoned: bool = False
    order: Sequence[Any] = ()
    """The levels as the dtype lists them, if it does."""

    @property
    def are_times(self) -> bool:
        """Times are never categories, whose levels would depend on the unit and the zone."""
        return self.values.dtype.kind in "Mm" or any(isinstance(v, TIME) for v in self.values[:1])

    def quantities(self) -> tuple[str, np.ndarray | None]:
        """The kind, and unless that is a category the `(n,)` floats, with times in seconds."""
        values, is_zoned = self.values, self.is_zoned
        if values.dtype.kind in "OU":
            types = set(map(type, values))
            if not types or any(issubclass(kind, str) for kind in types):
                return "category", None
            values, is_zoned = self._unboxed(types)
        kind = {"M": "instant" if is_zoned else "date", "m": "duration"}.get(values.dtype.kind)
        if kind:
            values = _seconds(values)
        elif values.dtype.kind == "c" or values.ndim > 1:
            raise self._refusal("complex numbers" if values.ndim == 1 else "arrays")
        floats = np.full(len(self.present), np.nan, "f4" if values.dtype == np.float32 else "f8")
        floats[self.present] = values
        return kind or "number", floats

    def categories(self) -> tuple[list[Any], np.ndarray]:
        """The distinct values, with None for a missing one, and each row's place among them."""
        listed = self.values.tolist()
        places = {value: place for place, value in enumerate(dict.fromkeys(listed))}
        index = np.full(len(self.present), len(places))
        index[self.present] = np.fromiter(map(places.__getitem__, listed), int)
        levels = [*map(_level, places), None]
        if any(isinstance(level, str) for level in levels):
            # A reader that works in chunks can leave 101 in some rows and "101" in others.
            levels = [v if isinstance(v, str | None) else str(v).removesuffix(".0") for v in levels]
        return levels, index

    def _unboxed(self, types: set[type]) -> tuple[np.ndarray, bool]:
        """Python objects as an array of their own dtype, and whether they have a time zone."""
        if all(issubclass(kind, _NUMBER) for kind in types):
            return self.values.astype(np.float64), False
        if all(issubclass(kind, datetime.timedelta) for kind in types):
            return self.values.astype("m8[us]"), False
        if types == {datetime.time}:
            day = [datetime.datetime.combine(datetime.date.min, v, None) for v in self.values]
            return np.array(day, "M8[us]") - np.datetime64(datetime.date.min), False
        if all(issubclass(kind, datetime.date) for kind in types):
            zoned = {getattr(value, "tzinfo", None) is not None for value in self.values}
            if zoned == {False}:
                return self.values.astype("M8[us]"), False
            if zoned == {True}:
                in_utc = [v.astimezone(datetime.UTC).replace(tzinfo=None) for v in self.values]
                return np.array(in_utc, "M8[us]"), True
            raise self._refusal("dates both with and without a time zone")
        raise self._refusal(" and ".join(sorted(kind.__name__ for kind in types)) + " objects")

    def _refusal(self, found: str) -> TypeError:
        return TypeError(
            f"Column {self.name!r} of X holds {found}. Drop it, or convert it to numbers, text or "
            "dates of one kind."
        )


def _seconds(times: np.ndarray) -> np.ndarray:
    # With the whole seconds apart, one instant gives the same bits in any unit.
    whole = times.astype(f"{times.dtype.kind}8[s]")
    return whole.astype(np.int64) + (times - whole) / np.timedelta64(1, "s")


def _level(value: Any) -> Any:
    """A category as a Python number or text, which compare by value and fit in a model file."""
    if isinstance(value, numbers.Integral | np.bool):
        return value if type(value) is bool else int(value)
    if isinstance(value, _NUMBER):
        return float(value) if value == value else None
    return str(value)


_CATEGORIES = nw.Categorical, nw.Enum


def is_frame(value: Any) -> bool:
    """Whether `value` is an eager dataframe of any library."""
    return not isinstance(value, Data) and nw.dependencies.is_into_dataframe(value)


class Table:
    """A dataframe or an `(n, p)` array, whose columns are read by position.

    Reading a column costs as much for one row as for thousands. So the plain ones, whose dtype is
    a number's or a boolean's, are read together, and from pandas directly, in a tenth of the time.
    """

    def __init__(self, X: Any) -> None:
        self.source = X = nw.to_native(X, pass_through=True)
        self.is_frame = not (isinstance(X, Data) or is_sparse(X))
        self._is_pandas = nw.dependencies.is_pandas_dataframe(X)
        if self._is_pandas:
            self.names, self._dtypes = X.columns.tolist(), X.dtypes.tolist()
            self.is_plain = [dtype.kind in "biuf" for dtype in self._dtypes]
        elif self.is_frame:
            self.names, dtypes = self._frame.columns, self._frame.schema.dtypes()
            self.is_plain = [t.is_float() or t.is_integer() or t == nw.Boolean for t in dtypes]
        else:
            self.names, self.is_plain = list(range(X.shape[1])), [X.dtype != object] * X.shape[1]
        self.places = {name: place for place, name in enumerate(self.names)}
        self.has_distinct_names = len(self.places) == len(self.names)

    def __len__(self) -> int:
        return self.source.shape[0]

    @functools.cached_property
    def _frame(self) -> Any:
        # pandas allows a label twice, and narwhals does not.
        if self._is_pandas and not self.has_distinct_names:
            return nw.from_native(self.source.set_axis(range(len(self.names)), axis=1))
        return nw.from_native(self.source)

    def series(self, place: int) -> Any:
        """A frame's column, as narwhals holds it."""
        return self._frame.get_column(self.names[place] if self.has_distinct_names else place)

    def cells(self, place: int) -> Cells:
        """The values of one column."""
        if not self.is_frame:
            column = self.source[:, place]
            column = column.toarray() if is_sparse(column) else np.asarray(column)
            same = column == column if self.is_plain[place] else list(map(_is_present, column))
            return Cells(place, present := np.asarray(same, bool), column[present])
        column = self.series(place)
        gaps = column.to_native().array.isna() if self._is_pandas else column.is_null().to_numpy()
        # With a gap among them, integers would come as floats and lose their last digits.
        values, dtype = (column.drop_nulls() if gaps.any() else column).to_numpy(), column.dtype
        is_zoned = getattr(dtype, "time_zone", None) is not None
        # pandas' own dtype has `categories`, and so has an Enum of any library.
        order = getattr(self._dtypes[place] if self._is_pandas else dtype, "categories", ())
        facts = dtype in _CATEGORIES, is_zoned, order
        return Cells(self.names[place], ~np.asarray(gaps), values, *facts)

    def read(
        self, places: Sequence[int], as_is: Sequence[bool], convert: Callable[[int], Any]
    ) -> np.ndarray:
        """`(n, m)`: the columns at `places` side by side, not copied if they already lie so.

        Plain ones flagged in `as_is` keep their numbers. `convert(i)` gives those of any other
        `places[i]`, with shape `(n,)` or `(n, k)`.
        """
        block = self._block([place for place, flag in zip(places, as_is, strict=True) if flag])
        if all(as_is):
            return block
        taken = iter(block.T[:, None])
        parts = [next(taken) if f else np.atleast_2d(convert(i).T) for i, f in enumerate(as_is)]
        return array_module(block).concatenate(parts).T

    def _block(self, places: list[int]) -> np.ndarray:
        """`(n, len(places))` from plain columns, in their common dtype, with NaN for a gap."""
        if not places:
            return np.empty((len(self), 0))
        is_whole = places == list(range(len(self.names)))
        if not self.is_frame:
            return self.source if is_whole else self.source[:, places]
        if not self._is_pandas:
            block = (self._frame if is_whole else self._frame[:, places]).to_numpy()
            return block.astype(np.float64) if block.dtype.hasobject else block
        frame = self.source if is_whole else self.source.take(places, axis=1)
        dtypes = {self._dtypes[place] for place in places}
        if all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return frame.to_numpy(np.result_type(*dtypes))
        is_single = all(dtype.type is np.float32 for dtype in dtypes)
        return frame.to_numpy(np.float32 if is_single else np.float64, na_value=np.nan)


class SparseTable(Table):
    """The result of `as_sparse`, whose columns stay sparse as they are read."""

    def read(
        self, places: Sequence[int], as_is: Sequence[bool], convert: Callable[[int], Any]
    ) -> sparse.csr_array:
        table = self.source if list(places) == self.names else self.source[:, places]
        parts, first = [], 0
        for i in np.flatnonzero(np.logical_not(as_is)).tolist():
            parts += [table[:, first:i], sparse.csr_array(convert(i).reshape(len(self), -1))]
            first = i + 1
        return as_sparse(sparse.hstack([*parts, table[:, first:]]) if parts else table, "X")


def _is_present(value: Any) -> bool:
    # pandas' missing value compares as neither true nor false.
    same = value is not None and value == value
    return same is True or same is np.True_


def require_whole(value: Any, name: str) -> None:
    """Refuse what is only a step away from a dataframe."""
    if hasattr(value, "collect"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a dict. Pass a dataframe: DataFrame([{name}]) if it is one row, or "
            f"DataFrame({name}) if it holds columns."
        )


def as_table(value: Any, name: str) -> Data:
    """`value` as numbers of shape `(n, p)`. A vector is one column."""
    if is_sparse(value):
        raise TypeError(f"{name} must be dense here. Pass {name}.toarray().")
    require_whole(value, name)
    if is_frame(frame := value.to_frame() if hasattr(value, "to_frame") else value):
        table = Table(frame)
        value = _quantities(table, range(len(table.names)), name)
    array = as_numbers(value, name)
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"{name} must have shape (n,) or (n, p) with p >= 1, not {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def as_any_table(value: Any, name: str) -> Data | sparse.csr_array:
    """`as_table`, or `as_sparse` for what is sparse."""
    return as_sparse(value, name) if is_sparse(value) else as_table(value, name)


def _quantities(table: Table, places: Sequence[int], name: str) -> np.ndarray:
    """A frame's columns at `places`, which must all be amounts of something."""

    def convert(index: int) -> Data:
        column, label = table.series(places[index]), table.names[places[index]]
        try:
            if column.dtype in _CATEGORIES:
                raise TypeError(
                    f"Column {label!r} of {name} holds categories. Replace it with indicator "
                    "columns, or for fit_boosting with its codes, named in categorical=."
                )
            return as_numbers(column.to_native(), f"Column {label!r} of {name}")
        except TypeError as error:
            cure = "The estimators in jaxfit.sklearn take text, categories and dates as they are."
            raise TypeError(f"{error} {cure}") from None

    return table.read(places, [table.is_plain[place] for place in places], convert)


def column_names(value: Any) -> tuple[Any, ...] | None:
    """A dataframe's column labels, if they are distinct."""
    is_named = is_frame(value) and (table := Table(value)).has_distinct_names and table.names
    return tuple(table.names) if is_named else None


def as_fitted_table(value: Any, n_columns: int, names: tuple[Any, ...] | None) -> Any:
    """The `(n, n_columns)` X of a prediction, with a dataframe's columns in their fitted order.

    What is sparse stays so.
    """
    if names and is_frame(value) and (given := Table(value)).has_distinct_names:
        if absent := [name for name in names if name not in given.places]:
            raise ValueError(
                f"X lacks the columns {absent}: it has {len(given.names)} columns, "
                f"and the model was fitted on {n_columns}."
            )
        value = _quantities(given, [given.places[name] for name in names], "X")
    table = as_any_table(value, "X")
    if table.shape[1] != n_columns:
        hint = " Pass a single row with shape (1, p)." if np.ndim(value) == 1 else ""
        raise ValueError(
            f"X has {table.shape[1]} columns, but the model was fitted on {n_columns}.{hint}"
        )
    require_representable(table, "X")
    return table
