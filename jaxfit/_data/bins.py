"""What bins are: the map from a column's values to one byte each, which is all that trees read.

`Binning` is that map, which a model keeps in order to bin new rows. `Binned` is a table after it.
Of a column's `max_bins` bins, the last holds the missing values.

A numeric column is cut at edges. A categorical column holds codes 0, 1, 2 and so on, and each of
its levels has a bin to itself. A high-cardinality column has more levels than there are bins, so
each tree groups its levels into bins anew, and the table keeps each row's level beside the bins.

In shapes, `p` counts all columns, `c` the categorical ones and `h` the high-cardinality ones. `L`
is the number of levels that each high-cardinality column has room for.
"""

import operator
from types import ModuleType
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit import _kernels
from jaxfit._data.checks import Range, class_codes, entry, first_place, holds_everywhere
from jaxfit._data.precision import Data, FloatPair
from jaxfit._data.rows import Entries
from jaxfit._data.sparse import Matrix, entry_rows, is_sparse
from jaxfit._kernels import ColumnBins, Compact, SparseBins, segment_sum
from jaxfit._kernels.rows import min_rows, n_devices
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, is_traced, static

MAX_BINS = 256
"""A bin's number fits in one byte."""
_MAX_LEVELS = 2**15
"""A high-cardinality column keeps at most this many levels, and the rarer ones count as missing."""


class Binning(Pytree):
    """The map from the values of `p` columns to their bins. Its arrays may be NumPy's."""

    centres: Array
    """`(p,)`: subtracted from the values before they are rounded. Zero for a categorical column."""
    levels: Array
    """`(c, max_bins - 1)`: the codes that have a bin of their own, sorted and padded with +inf."""
    edges: "Array | Ragged"
    """`(p, max_bins - 1)`, padded with +inf. A centred value is in bin `j` or a lower one exactly
    when it is `<= edges[j]`. A large sparse table has `Ragged` edges, without the padding."""
    spreads: Array
    """`(p,)`: each column's robust standard deviation, which is the unit of `smoothing`."""
    categorical: tuple[int, ...] = static()
    """The indices of the `c` categorical columns."""
    all_levels: Array = None  # type: ignore[assignment]
    """`(h, L)`: like `levels`, but with all the levels of the high-cardinality columns."""
    high_cardinality: tuple[int, ...] = static(default=())
    """The indices of the `h` categorical columns that may have more levels than bins."""

    @classmethod
    def unfitted(
        cls,
        centres: Data | None,
        categorical: tuple[int, ...],
        high_cardinality: tuple[int, ...] = (),
    ) -> Self:
        """What is known before the training rows are binned. All the other arrays are None."""
        unknown = dict.fromkeys(("levels", "edges", "spreads", "all_levels"))
        kinds = {"categorical": categorical, "high_cardinality": high_cardinality}
        return cls._unchecked({"centres": centres, **unknown, **kinds})

    @property
    def max_bins(self) -> int:
        """The most bins that a column can have, including that of the missing values."""
        return self.edges.shape[-1] + 1

    @property
    def n_bins(self) -> np.ndarray:
        """`(p,)`: how many bins each column uses, apart from that of the missing values."""
        if isinstance(self.edges, Ragged):
            return jax.device_get(self.edges).lengths + 1
        return np.isfinite(np.asarray(self.edges)).sum(axis=1) + 1

    @property
    def is_plain(self) -> bool:
        """Whether all trees read the same bins, and the edges are a plain array."""
        return not (self.high_cardinality or isinstance(self.edges, Ragged))

    def bins(self, X: FloatPair | Entries) -> "Binned":
        """Bin `(n, p)` rows. Sparse ones need `with_full_columns` for `high_cardinality`."""
        by_column: Array | SparseBins
        if isinstance(X, FloatPair):
            by_column = self.bins_of(X.minus(self.centres))
            codes = take_columns(X.high, self.high_cardinality)
        else:
            by_column = self._sparse_bins(X)
            rows = jnp.arange(X.pattern.n_rows)[:, None]
            columns = jnp.array([self.high_cardinality], jnp.int32)
            entries = X.pattern.find(columns, rows, len(self.centres))
            codes = jnp.take(X.values.high, entries, mode="fill", fill_value=0)
        return Binned(
            by_column=by_column,
            places=level_places(codes, self.all_levels),
            high_cardinality=self.high_cardinality,
            max_bins=self.max_bins,
        )

    def for_kernel(self, xp: ModuleType = jnp) -> ColumnBins:
        """A binning without `Ragged` edges as the kernels take it, in arrays of the module `xp`."""
        edges, flags = cast(Array, self.edges), None
        if self.categorical:
            flags = np.isin(np.arange(len(edges)), self.categorical)
            edges = xp.where(flags[:, None], xp.asarray(self.levels)[flags.cumsum() - 1], edges)
        return ColumnBins(centres=self.centres, edges=edges, is_categorical=cast(Array, flags))

    @np.errstate(over="ignore", invalid="ignore")
    def centred_on_host(self, X: FloatPair) -> Any:
        """`X.minus(centres)` for NumPy arrays."""
        values = np.subtract(X.high, self.centres)
        return values if X.low is None else values + X.low

    def bins_on_host(self, X: FloatPair) -> "Binned":
        """`bins` for NumPy arrays, which compiles nothing."""
        table = self.centred_on_host(X)
        by_column = np.empty(table.shape[::-1], np.uint8)
        listed = list(self.categorical)
        levels_of = dict(zip(listed, self.levels, strict=True))
        for j, values in enumerate(np.asarray(_kernels.flush_subnormals(table, np)).T):
            bins = np.searchsorted(levels_of[j] if j in levels_of else self.edges[j], values)
            by_column[j] = np.where(np.isnan(values), self.max_bins - 1, bins)
        by_column[listed] = _kernels.with_unlisted_missing(
            by_column[listed], table[:, listed], self.levels, np.ones(len(listed), bool), np
        )
        places = np.empty((len(self.high_cardinality), len(X.high)), np.int32)
        for i, (j, levels) in enumerate(zip(self.high_cardinality, self.all_levels, strict=True)):
            places[i] = np.fmin(index_among(X.high[:, j], levels, np), len(levels))
        arrays: dict[str, Any] = {"by_column": by_column, "places": places}
        return Binned(**arrays, high_cardinality=self.high_cardinality, max_bins=self.max_bins)

    def bins_of(self, values: Array) -> Array:
        """The `(p, n)` bins of `(n, p)` centred values."""
        if isinstance(self.edges, Ragged):
            return self._search(jnp.indices(values.shape[::-1], jnp.int32)[0], values.T)
        _, edges, is_categorical = self.for_kernel()
        return _kernels.bin_values(values, edges, is_categorical)

    def equals(self, other: "Binning") -> bool:
        """Whether both are known to give every row the same bins. Traced arrays are not known."""
        if self is other or is_traced((self, other)):
            return self is other
        structure: object = jax.tree.structure(self)
        if structure != jax.tree.structure(other):
            return False
        return all(map(np.array_equal, jax.tree.leaves(self), jax.tree.leaves(other)))

    def _search(self, columns: Array, values: Array) -> Array:
        """The bin of each of the centred `values`, in the column that `columns` gives for it."""
        if self.categorical:
            # Each column's row in `levels`, or -1 for a numeric column.
            level_rows = np.full(len(self.centres), -1, np.int32)
            level_rows[list(self.categorical)] = range(len(self.categorical))
            levels, rows = Ragged.of(self.levels), jnp.asarray(level_rows)[columns]
            index = levels.count_below(rows.clip(0), values)
            is_listed = (levels[rows.clip(0), index] == values) & jnp.isfinite(values)
            values = jnp.where(rows < 0, values, jnp.where(is_listed, index, jnp.nan))
        bins = Ragged.of(self.edges).count_below(columns, _kernels.flush_subnormals(values))
        return jnp.where(jnp.isnan(values), self.max_bins - 1, bins).astype(jnp.uint8)

    def _sparse_bins(self, X: Entries) -> SparseBins:
        """Bin each entry of a sparse table, and the zero that its absent entries stand for."""
        centres, all_columns = jnp.asarray(self.centres), jnp.arange(len(self.centres))

        def bin_cells(columns: Array, cells: FloatPair) -> Array:
            return self._search(columns, cells.minus(centres[columns]))

        n_used = jnp.asarray(Ragged.of(self.edges).lengths + 1)
        # A tree may put the levels of a high-cardinality column in any bin.
        n_used = n_used.at[np.array(self.high_cardinality, int)].set(MAX_BINS)
        n_used = n_used.clip(max=self.max_bins - 1).astype(jnp.uint8)
        absent = bin_cells(all_columns, FloatPair(high=jnp.zeros_like(centres), low=None))
        bins = bin_cells(X.pattern.columns, X.values)
        return SparseBins(pattern=X.pattern, bins=bins, absent=absent, n_used=n_used)


class Binned(Pytree):
    """The bins of `n` rows, as trees read them."""

    by_column: Array | Compact
    """`(p, n)` uint8, or a `Compact` layout that is indexed in the same way."""
    places: Array
    """`(h, n)`: each row's index in `Binning.all_levels`, or `L` for a missing or unknown level."""
    high_cardinality: tuple[int, ...] = static()
    """As in `Binning`."""
    max_bins: int = static()
    """As in `Binning`."""

    def for_tree(self, level_bins: Array) -> Array | Compact:
        """The `(p, n)` bins for one tree, which groups `all_levels` into `(h, L)` `level_bins`."""
        if not self.high_cardinality:
            return self.by_column
        bins = jnp.take_along_axis(level_bins, self.places, 1, "fill", self.max_bins - 1)
        if isinstance(self.by_column, Compact):
            return self.by_column.with_columns(jnp.array(self.high_cardinality), bins)
        by_column = self.by_column
        # A scatter would move a byte at a time.
        for j, column in zip(self.high_cardinality, bins, strict=True):
            by_column = lax.dynamic_update_index_in_dim(by_column, column, j, axis=0)
        return by_column


class Ragged(Pytree):
    """A `(p, width)` array of sorted rows that are padded with +inf, stored without the padding.

    Most columns of a sparse table have one or two edges, so the padding would be nearly all of it.
    """

    values: Array
    """All the rows, end to end. A final +inf keeps the array from being empty."""
    starts: Array
    """`(p + 1,)` int32: row `j` is `values[starts[j] : starts[j + 1]]`."""
    width: int = static()

    @classmethod
    def of(cls, table: "Array | Ragged") -> "Ragged":
        """View a plain array as a `Ragged` one whose rows keep their padding."""
        if isinstance(table, Ragged):
            return table
        p, width = table.shape
        values = table.ravel()
        return cls(values=values, starts=width * jnp.arange(p + 1, dtype=jnp.int32), width=width)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.starts.shape[:-1], self.starts.shape[-1] - 1, self.width

    @property
    def lengths(self) -> Array:
        """`(p,)`: the number of values that each row stores."""
        return self.starts[1:] - self.starts[:-1]

    def __getitem__(self, index: slice | int | Data | tuple[Data, Data]) -> Any:
        """Index the padded array by `[rows]` or `[rows, positions]`. NumPy in gives NumPy out."""
        if not isinstance(index, tuple):
            chosen = np.arange(self.shape[0])[index][..., None]
            index = chosen, np.arange(self.width).reshape(*[1] * (chosen.ndim - 1), -1)
        xp = jnp if any(isinstance(a, Array) for a in jax.tree.leaves((self, index))) else np
        rows, positions = index
        starts = xp.asarray(self.starts)
        at = starts[rows] + positions
        return xp.where(at < starts[rows + 1], xp.take(self.values, at, mode="clip"), xp.inf)

    def count_below(self, rows: Array, values: Array) -> Array:
        """For each of `values`, how many entries of its row are smaller, by binary search."""
        first, ends = jnp.asarray(self.starts)[rows], jnp.asarray(self.starts)[rows + 1]
        at = first
        for power in reversed(range(self.width.bit_length())):
            after = at + 2**power
            is_below = jnp.take(self.values, after - 1, mode="clip") < values
            at = jnp.where((after <= ends) & is_below, after, at)
        return at - first

    def is_sound(self) -> bool:
        """Whether NumPy arrays from a file, with any leading axes, are as this class describes."""
        size, lengths = self.values.shape[-1], np.diff(self.starts)
        is_inside = np.all((self.starts[..., :1] == 0, self.starts[..., -1:] < size))
        if not (lengths.size and is_inside and ((lengths >= 0) & (lengths < self.width)).all()):
            return False
        begins_row = np.zeros(self.values.shape, bool)
        np.put_along_axis(begins_row, np.asarray(self.starts), True, -1)
        is_sorted = begins_row[..., 1:] | (self.values[..., :-1] <= self.values[..., 1:])
        return bool(is_sorted.all() and not np.isnan(np.asarray(self.values)).any())


def as_categorical(categorical: Any, n_columns: int) -> tuple[int, ...]:
    """Read the argument `categorical` as sorted, distinct indices. Negative ones count back."""
    try:
        listed = list(() if categorical is None else categorical)
        # A boolean mask would pass for the indices 0 and 1.
        if any(np.asarray(index).dtype == bool for index in listed):
            raise TypeError
        indices = [operator.index(index) for index in listed]
    except TypeError:
        raise TypeError(
            f"categorical must be a list of column indices, such as [0, 3], not {categorical!r}."
        ) from None
    outside = [index for index in indices if not -n_columns <= index < n_columns]
    if outside:
        raise ValueError(f"categorical names the columns {outside}, but X has {n_columns}.")
    return tuple(sorted({index % n_columns for index in indices}))


def take_columns(table: Matrix, columns: tuple[int, ...]) -> Any:
    """Some columns of a table, or none, as a table of the same type."""
    return table[:, np.array(columns, int)]


def are_codes(values: Data) -> Data:
    """Whether each value is a category's code or is missing."""
    return class_codes().holds(values) | (values != values)


@eagerly
def require_codes(table: Matrix, categorical: tuple[int, ...], weights: Data | None = None) -> None:
    """Refuse a concrete value in a categorical column that is no code, unless its weight is 0."""
    if is_traced((table, weights)) or not categorical:
        return
    if is_resident(table) and holds_everywhere(table, Range(are_codes, "a code"), categorical):
        return
    codes = take_columns(table, categorical)
    values = codes.data if is_sparse(codes) else codes
    values = values.astype(float) if is_resident(table) else np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        is_bad = ~are_codes(values)
    if weights is not None and is_bad.any():
        rows = entry_rows(codes) if is_sparse(codes) else (..., None)
        is_bad = is_bad & (weights > 0)[rows]
    if not is_bad.any():
        return
    index = first_place(is_bad)
    row, column = (entry_rows(codes)[*index], codes.indices[*index]) if is_sparse(codes) else index
    raise ValueError(
        f"X[{row}, {categorical[column]}] is {entry(values, index):g}, but a category "
        f"code must be {class_codes().words}. Number the levels from 0, and use NaN for a "
        "missing one, which pandas codes as -1."
    )


def high_cardinality_columns(
    table: Matrix, categorical: tuple[int, ...], n_bins: int
) -> tuple[tuple[int, ...], int]:
    """Count the levels of the categorical columns, and return `high_cardinality_of` the counts.

    The counts of a traced or a sharded table are upper bounds.
    """

    def count_levels(column: Matrix) -> int:
        if is_traced(column):
            return len(table)
        if is_spread(column):
            highest = jnp.where(are_codes(column) & (column > 0), column, 0).max()
            return min(len(table), int(highest) + 1)
        if is_sparse(column):
            has_zero = column.nnz < column.shape[0]
            column = np.pad(column.data, (0, int(has_zero)))
        levels = pooled(np.unique(np.asarray(column, np.float64)))
        return int((np.unique(np.concatenate(levels)) >= 0).sum())

    if categorical and is_resident(table) and not is_spread(table):
        with jax.core.eval_context():
            counts = _level_counts(table, categorical).tolist()
        return high_cardinality_of(dict(zip(categorical, counts, strict=True)), n_bins)
    by_column = table.tocsc() if is_sparse(table) and categorical else table
    return high_cardinality_of({j: count_levels(by_column[:, j]) for j in categorical}, n_bins)


@program("categorical")
def _level_counts(table: Data, categorical: tuple[int, ...]) -> Array:
    def count(column: Array) -> Array:
        return (jnp.diff(jnp.sort(jnp.where(column >= 0, column, -1)), prepend=-1) > 0).sum()

    return lax.map(count, take_columns(table, categorical).T.astype(float))


def high_cardinality_of(counts: dict[int, int], n_bins: int) -> tuple[tuple[int, ...], int]:
    """The columns whose count of levels exceeds `n_bins`, and `L`, the room for their levels.

    `L` is a power of two, so that similar tables share a compiled program.
    """
    columns = tuple(j for j, count in counts.items() if count > n_bins)
    if not columns:
        return (), 0
    most = int(max(counts.values()))
    return columns, min(1 << (most - 1).bit_length(), _MAX_LEVELS)


def heaviest_levels(codes: Array, weights: Array, n_levels: int) -> Array:
    """The `n_levels` of `(n,)` codes with the most weight, sorted and padded with +inf.

    Ties go to the lower code. The rows may be sharded, so they are not sorted. A loop sums the
    weights of one window of consecutive codes at a time, and skips windows that are empty.
    """
    width = min(max(2**12, n_levels), 4 * len(codes) * n_devices())
    codes = jnp.where(class_codes().holds(codes) & (weights > 0), codes, jnp.inf)

    def has_codes_left(state: tuple[Array, Array, Array]) -> Array:
        first, _, _ = state
        return first < jnp.inf

    def add_window(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, levels, totals = state
        slots = jnp.where(codes >= first, jnp.minimum(codes - first, width), width)
        (window_totals,) = segment_sum(slots.astype(jnp.uint16), weights, [], width)
        totals, kept = lax.top_k(jnp.append(totals, window_totals), n_levels)
        levels = jnp.append(levels, first + jnp.arange(width, dtype=codes.dtype))[kept]
        return min_rows(jnp.where(codes - first >= width, codes, jnp.inf)), levels, totals

    zeros = jnp.zeros(n_levels, codes.dtype)
    _, levels, totals = lax.while_loop(has_codes_left, add_window, (min_rows(codes), zeros, zeros))
    return jnp.sort(jnp.where(totals > 0, levels, jnp.inf))


def heaviest_levels_on_host(totals: np.ndarray, n_levels: int) -> np.ndarray:
    """`heaviest_levels` in NumPy, where `totals[code]` is the weight of each code."""
    present = np.flatnonzero(totals)
    kept = np.sort(present[np.argsort(-totals[present], kind="stable")[:n_levels]])
    return np.append(kept, np.full(n_levels - len(kept), np.inf))


def level_edges(levels: Data, xp: ModuleType = np) -> Any:
    """The edges 0.5, 1.5 and so on, which put the `i`-th of a column's `levels` in bin `i`."""
    has_next = xp.pad(levels[:, 1:] < np.inf, ((0, 0), (0, 1)))
    return xp.where(has_next, np.arange(0.5, levels.shape[1], dtype=levels.dtype)[None], np.inf)


def level_places(codes: Array, all_levels: Array) -> Array:
    """`Binned.places` for `(n, h)` codes and `(h, L)` levels."""
    if not len(all_levels):
        return jnp.zeros((0, codes.shape[0]), jnp.int32)
    indices = jax.vmap(index_among, (1, 0))(codes, all_levels)
    return jnp.where(jnp.isnan(indices), all_levels.shape[1], indices).astype(jnp.int32)


def index_among(codes: Data, levels: Data, xp: ModuleType = jnp) -> Array:
    """The index of each of `(n,)` codes in the sorted `levels`, as a float, or else NaN."""
    index = xp.searchsorted(levels, codes)
    is_listed = (levels.take(index, mode="clip") == codes) & xp.isfinite(codes)
    return xp.where(is_listed, index.astype(codes.dtype), xp.nan)
