"""Reading `X` from an array, or from a dataframe of pandas, polars, pyarrow or another library.

The fitting functions need numbers, and call `as_table` and its variants. The estimators also take
text, categories and dates, so they go through a `Table` column by column, and get each as `Cells`.
"""

import datetime
import decimal
import functools
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from jaxfit._data.arrays import as_numbers, require_dense
from jaxfit._data.checks import require_representable
from jaxfit._data.precision import Data
from jaxfit._data.sparse import Matrix, as_sparse, is_sparse
from jaxfit._data.spelling import near_misses
from jaxfit._parallel.devices import array_module

KINDS = {
    "number": "numbers",
    "category": "text or categories",
    "date": "dates without a time zone",
    "instant": "dates with a time zone",
    "duration": "durations",
}
"""The kinds of column, from the name in a model file to the words in a message."""

TIME = datetime.date | datetime.time | datetime.timedelta
_NUMBER = numbers.Real | decimal.Decimal | np.bool
_CATEGORICAL_DTYPES = nw.Categorical, nw.Enum
_FEW_CELLS = 256
"""Up to this many cells are read as Python objects sooner than pandas can select or number them."""


def as_table(value: object, name: str) -> Data:
    """Read a dense `(n, p)` array of numbers. A vector is one column."""
    require_eager_frame(value, name)
    frame = value.to_frame() if hasattr(value, "to_frame") else value
    if is_frame(frame):
        table = Table(frame)
        value = _read_numeric_columns(table, range(len(table.names)), name)
    array = as_numbers(value, name)
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise ValueError(f"{name} must have shape (n,) or (n, p) with p >= 1, not {array.shape}.")
    return array[:, None] if array.ndim == 1 else array


def as_any_table(value: object, name: str) -> Matrix:
    """Read an `(n, p)` table of numbers, which stays sparse if it is."""
    return as_sparse(value, name) if is_sparse(value) else as_table(value, name)


def as_fitted_table(value: object, n_columns: int, names: tuple[Hashable, ...] | None) -> Matrix:
    """Read `X` for a model that was fitted on `n_columns` columns, which may have `names`.

    A dataframe's columns are then picked by name, in the fitted order. A sparse table stays sparse.
    """
    if names and is_frame(value):
        frame = Table(value)
        if frame.has_distinct_names:
            absent = [name for name in names if name not in frame.places]
            if absent:
                raise ValueError(
                    f"X lacks the columns {absent}: it has {len(frame.names)} columns, "
                    f"and the model was fitted on {n_columns}.{near_misses(absent, frame.names)}"
                )
            value = _read_numeric_columns(frame, [frame.places[name] for name in names], "X")
    table = as_any_table(value, "X")
    if table.shape[1] != n_columns:
        is_vector = np.ndim(value) == 1  # type: ignore[arg-type]
        hint = " Pass a single row with shape (1, p)." if is_vector else ""
        raise ValueError(
            f"X has {table.shape[1]} columns, but the model was fitted on {n_columns}.{hint}"
        )
    require_representable(table, "X")
    return table


def split_columns(value: Any, name: str) -> tuple[Any, ...]:
    """The `K` columns of an `(n, K)` frame, array or list of rows, each in its own dtype.

    As one array, integer ids beside a column of floats would be rounded to 16 digits.
    """
    require_dense(value, name)
    if is_frame(value):
        table = Table(value)
        return tuple(table.series(place).to_native() for place in range(len(table.names)))
    return tuple(np.asanyarray(value, object if isinstance(value, list) else None).T)


def column_names(value: object) -> tuple[Hashable, ...] | None:
    """The column labels of a dataframe. None if they are not distinct, or it is no dataframe."""
    if not is_frame(value):
        return None
    table = Table(value)
    return tuple(table.names) if table.names and table.has_distinct_names else None


def is_frame(value: object) -> bool:
    """Whether `value` is an eager dataframe of any library."""
    return not isinstance(value, Data) and nw.dependencies.is_into_dataframe(value)


def require_eager_frame(value: object, name: str) -> None:
    """Refuse a lazy frame or a dict, and say how to make a dataframe of it."""
    if hasattr(value, "collect"):
        raise TypeError(f"{name} is a lazy frame. Pass {name}.collect().")
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a dict. Pass a dataframe: DataFrame([{name}]) if it is one row, or "
            f"DataFrame({name}) if it holds columns."
        )


def _read_numeric_columns(table: "Table", places: Sequence[int], name: str) -> np.ndarray:
    """Read a dataframe's columns at the positions `places`. Refuse any that is not numeric."""

    def convert(index: int) -> Data:
        column, label = table.series(places[index]), table.names[places[index]]
        try:
            if column.dtype in _CATEGORICAL_DTYPES:
                raise TypeError(
                    f"Column {label!r} of {name} holds categories. Replace it with indicator "
                    "columns, or for fit_boosting with its codes, named in categorical=."
                )
            return as_numbers(column.to_native(), f"Column {label!r} of {name}")
        except TypeError as error:
            cure = "The estimators in jaxfit.sklearn take text, categories and dates as they are."
            raise TypeError(f"{error} {cure}") from None

    return table.read(places, [table.is_plain[place] for place in places], convert)


def label_columns(labels: Any, n_rows: int) -> dict[Hashable, Any]:
    """Split an argument into its columns of labels, by their names or else their positions.

    It may be one column, a dataframe, a dict, a tuple or list of columns, or an `(n, m)` array.
    """
    if isinstance(labels, Mapping):
        return dict(labels)
    if is_frame(labels):
        table = Table(labels)
        return {name: table.series(place).to_native() for name, place in table.places.items()}
    if isinstance(labels, list | tuple):
        if not labels or np.isscalar(labels[0]) or not hasattr(labels[0], "__len__"):
            return {0: labels}
        if len(labels[0]) != n_rows:
            labels = list(zip(*labels, strict=True))
    elif np.ndim(labels) == 2:
        labels = [labels[:, j] for j in range(labels.shape[1])]
    else:
        labels = [labels]
    names = [getattr(column, "name", None) for column in labels]
    is_named = all(names) and len(set(names)) == len(names)
    return dict(zip(names if is_named else range(len(labels)), labels, strict=True))


class Table:
    """A dataframe or an `(n, p)` array, whose columns are read by their position, or "place".

    Reading a column costs as much for one row as for thousands. So plain columns are read together,
    and from pandas without narwhals, which takes a tenth of the time.

    Attributes:
        source: the dataframe or the array.
        is_frame: whether it is a dataframe.
        names: the label of each column. An array's labels are 0, 1, 2 and so on.
        places: the position of each label.
        has_distinct_names: whether no label occurs twice.
        is_plain: for each column, whether its dtype is a float, an integer or a boolean.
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

    def read(
        self, places: Sequence[int], as_is: Sequence[bool], convert: Callable[[int], Data]
    ) -> np.ndarray:
        """Put the columns at `places` side by side in one array, without a copy if possible.

        Args:
            places: the positions of the columns.
            as_is: for each of them, whether it is plain and keeps its numbers.
            convert: `convert(i)` gives the `(n,)` or `(n, k)` numbers of any other `places[i]`.
        """
        block = self._read_plain([place for place, flag in zip(places, as_is, strict=True) if flag])
        if all(as_is):
            return block
        plain = iter(block.T[:, None])
        parts = [next(plain) if f else np.atleast_2d(convert(i).T) for i, f in enumerate(as_is)]
        return array_module(block).concatenate(parts).T

    def cells(self, place: int) -> "Cells":
        """Read the values of one column, whatever their dtype."""
        if not self.is_frame:
            column = self.source[:, place]
            column = column.toarray() if is_sparse(column) else np.asarray(column)
            flags = column == column if self.is_plain[place] else list(map(_is_present, column))
            present = np.asarray(flags, bool)
            return Cells(name=place, present=present, values=column[present])
        if self._is_pandas and self._dtypes[place].name in ("category", "str", "string"):
            return self._pandas_labels(place)
        column = self.series(place)
        gaps = column.to_native().array.isna() if self._is_pandas else column.is_null().to_numpy()
        # pandas' own dtype has `categories`, and so has an Enum of any library.
        dtype = self._dtypes[place] if self._is_pandas else column.dtype
        return Cells(
            name=self.names[place],
            present=~np.asarray(gaps),
            # With a missing value among them, integers would come as floats and lose digits.
            values=(column.drop_nulls() if gaps.any() else column).to_numpy(),
            is_declared=column.dtype in _CATEGORICAL_DTYPES,
            is_zoned=getattr(column.dtype, "time_zone", None) is not None,
            order=getattr(dtype, "categories", ()),
        )

    def series(self, place: int) -> nw.Series:
        """One column of a dataframe, as a narwhals series."""
        return self._frame.get_column(self.names[place] if self.has_distinct_names else place)

    def _pandas_labels(self, place: int) -> "Cells":
        """`cells` for pandas' categories and text, which narwhals reads far more slowly."""
        name, dtype = self.names[place], self._dtypes[place]
        is_declared = dtype.name == "category"
        order: Any = dtype.categories if is_declared else ()
        # As objects, dates would lose their nanoseconds.
        if self._objects is not None and not (is_declared and order.dtype.kind in "Mm"):
            present = np.fromiter(map(_is_present, self._objects[:, place]), bool)
            return Cells(name, present, self._objects[present, place], is_declared, order=order)
        column = self.source[name] if self.has_distinct_names else self.source.iloc[:, place]
        index, distinct = column.array.factorize()
        present = index >= 0
        factorised = index, distinct = index[present], np.asarray(distinct)
        return Cells(
            name, present, distinct[index], is_declared, order=order, factorised=factorised
        )

    @functools.cached_property
    def _objects(self) -> np.ndarray | None:
        """All the cells of a pandas frame as Python objects, if there are few."""
        n_rows, n_columns = self.source.shape
        return self.source.to_numpy(object) if n_rows * n_columns <= _FEW_CELLS else None

    @functools.cached_property
    def _frame(self) -> Any:
        # pandas allows a label twice, and narwhals does not.
        if self._is_pandas and not self.has_distinct_names:
            return nw.from_native(self.source.set_axis(range(len(self.names)), axis=1))
        return nw.from_native(self.source)

    def _read_plain(self, places: list[int]) -> np.ndarray:
        """Read plain columns as one array of their common dtype, with NaN for a missing value."""
        if not places:
            return np.empty((len(self), 0))
        is_whole = places == list(range(len(self.names)))
        if not self.is_frame:
            return self.source if is_whole else self.source[:, places]
        if not self._is_pandas:
            block = (self._frame if is_whole else self._frame[:, places]).to_numpy()
            return block.astype(np.float64) if block.dtype.hasobject else block
        dtypes = {self._dtypes[place] for place in places}
        are_numpys = all(isinstance(dtype, np.dtype) for dtype in dtypes)
        if are_numpys and not is_whole and self._objects is not None:
            return self._objects[:, places].astype(np.result_type(*dtypes))
        frame = self.source if is_whole else self.source.take(places, axis=1)
        if are_numpys:
            return frame.to_numpy(np.result_type(*dtypes))
        is_float32 = all(dtype.type is np.float32 for dtype in dtypes)
        return frame.to_numpy(np.float32 if is_float32 else np.float64, na_value=np.nan)


class SparseTable(Table):
    """A `Table` over the result of `as_sparse`. Its `read` gives a sparse table too."""

    def read(
        self, places: Sequence[int], as_is: Sequence[bool], convert: Callable[[int], Data]
    ) -> sparse.csr_array:
        table = self.source if list(places) == self.names else self.source[:, places]
        parts, first = [], 0
        for i in np.flatnonzero(np.logical_not(as_is)).tolist():
            parts += [table[:, first:i], sparse.csr_array(convert(i).reshape(len(self), -1))]
            first = i + 1
        return as_sparse(sparse.hstack([*parts, table[:, first:]]) if parts else table, "X")


def _is_present(value: object) -> bool:
    # NaN is unequal to itself, and pandas' missing value compares as neither true nor false.
    equals_itself = value is not None and value == value
    return equals_itself is True or equals_itself is np.True_


class Cells(NamedTuple):
    """The values of one column of `n` rows, to be read as `quantities` or as `categories`."""

    name: Hashable
    """The column's label."""
    present: np.ndarray
    """`(n,)`: False where the value is missing."""
    values: np.ndarray
    """The values that are present, in any dtype."""
    is_declared: bool = False
    """Whether the column has a categorical dtype."""
    is_zoned: bool = False
    """Whether the column's dtype has a time zone."""
    order: Sequence[Hashable] = ()
    """The levels in the order of a categorical dtype, if it lists them."""
    factorised: tuple[np.ndarray, np.ndarray] | None = None
    """If known: each value's index among the distinct ones, and those, by their first rows."""

    @property
    def are_times(self) -> bool:
        """Whether the values are dates, times or durations.

        Those are never read as categories, since the levels would depend on the unit and the zone.
        """
        return self.values.dtype.kind in "Mm" or any(isinstance(v, TIME) for v in self.values[:1])

    def quantities(self) -> tuple[str, np.ndarray | None]:
        """Read the column as numbers.

        Returns:
            Its key in `KINDS`, and its `(n,)` floats, with NaN for a missing value and with times
            in seconds. Text has the kind "category", and None for the floats.
        """
        values, is_zoned = self.values, self.is_zoned
        if values.dtype.kind in "OU":
            types = set(map(type, values))
            if not types or any(issubclass(kind, str) for kind in types):
                return "category", None
            values, is_zoned = self._from_objects(types)
        kind = {"M": "instant" if is_zoned else "date", "m": "duration"}.get(values.dtype.kind)
        if kind:
            values = _seconds(values)
        elif values.dtype.kind == "c" or values.ndim > 1:
            raise self._unreadable("complex numbers" if values.ndim == 1 else "arrays")
        floats = np.full(len(self.present), np.nan, "f4" if values.dtype == np.float32 else "f8")
        floats[self.present] = values
        return kind or "number", floats

    def categories(self) -> tuple[list[Any], np.ndarray]:
        """Read the column as categories.

        Returns:
            Its levels in the order of their first rows, followed by None for a missing value, and
            each row's `(n,)` index into that list.
        """
        if self.factorised:
            of_values, distinct = self.factorised[0], self.factorised[1].tolist()
        else:
            listed = self.values.tolist()
            distinct = list(dict.fromkeys(listed))
            positions = {value: position for position, value in enumerate(distinct)}
            of_values = np.fromiter(map(positions.__getitem__, listed), int)
        index = np.full(len(self.present), len(distinct))
        index[self.present] = of_values
        levels = [*map(_as_level, distinct), None]
        if any(isinstance(level, str) for level in levels):
            # A CSV reader that works in chunks can leave 101 in some rows and "101" in others.
            levels = [v if isinstance(v, str | None) else str(v).removesuffix(".0") for v in levels]
        return levels, index

    def _from_objects(self, types: set[type]) -> tuple[np.ndarray, bool]:
        """Convert Python objects to NumPy's floats or times, and say if they had a time zone."""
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
            raise self._unreadable("dates both with and without a time zone")
        raise self._unreadable(" and ".join(sorted(kind.__name__ for kind in types)) + " objects")

    def _unreadable(self, contents: str) -> TypeError:
        return TypeError(
            f"Column {self.name!r} of X holds {contents}. Drop it, or convert it to numbers, text "
            "or dates of one kind."
        )


def _seconds(times: np.ndarray) -> np.ndarray:
    """Convert durations to seconds, and dates to seconds since 1970."""
    # The whole seconds are converted apart, so that one instant gives the same bits in any unit.
    whole = times.astype(f"{times.dtype.kind}8[s]")
    return whole.astype(np.int64) + (times - whole) / np.timedelta64(1, "s")


def _as_level(value: object) -> int | float | str | None:
    """Convert a category to a Python number or text, which a model file can hold. NaN is None."""
    if type(value) is str:
        return value
    if isinstance(value, numbers.Integral | np.bool):
        return value if type(value) is bool else int(value)
    if isinstance(value, _NUMBER):
        return float(value) if value == value else None
    return str(value)
