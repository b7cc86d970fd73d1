"""A table's bins, and what a model remembers of the columns in order to bin new rows."""

import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit import _kernels
from jaxfit._data.checks import Range, class_codes, entry, first_place, holds_everywhere
from jaxfit._data.precision import Data, FloatPair
from jaxfit._data.rows import Entries
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._kernels import Compact, SparseBins, segment_sum
from jaxfit._kernels.rows import min_rows, n_devices
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, is_traced, static

_MOST_LEVELS = 2**15


def as_categorical(categorical: Any, n_columns: int) -> tuple[int, ...]:
    """Distinct column indices from 0, in order."""
    try:
        given = list(() if categorical is None else categorical)
        if any(np.asarray(index).dtype == bool for index in given):
            raise TypeError
        indices = [operator.index(index) for index in given]
    except TypeError:
        raise TypeError(
            f"categorical must be a list of column indices, such as [0, 3], not {categorical!r}."
        ) from None
    if outside := [index for index in indices if not -n_columns <= index < n_columns]:
        raise ValueError(f"categorical names the columns {outside}, but X has {n_columns}.")
    return tuple(sorted({index % n_columns for index in indices}))


def codes(table: Any, categorical: tuple[int, ...]) -> Any:
    """The `(n, c)` categorical columns of a table."""
    return table[:, np.array(categorical, int)]


def are_codes(values: Data) -> Data:
    """Which values are category codes or missing."""
    return class_codes().holds(values) | (values != values)


@eagerly
def require_codes(table: Any, categorical: tuple[int, ...], weights: Data | None = None) -> None:
    """Refuse a concrete value that is no category code, except in a row of weight zero."""
    if is_traced((table, weights)) or not categorical:
        return
    if is_resident(table) and holds_everywhere(table, Range(are_codes, "a code"), categorical):
        return
    given = codes(table, categorical)
    values = given.data if is_sparse(given) else given
    values = values.astype(float) if is_resident(table) else np.asarray(values, np.float64)
    with np.errstate(invalid="ignore"):
        bad = ~are_codes(values)
    if weights is not None and bad.any():
        bad = bad & (weights > 0)[entry_rows(given) if is_sparse(given) else (..., None)]
    if bad.any():
        value = entry(values, place := first_place(bad))
        row, column = (
            (entry_rows(given)[*place], given.indices[*place]) if is_sparse(given) else place
        )
        raise ValueError(
            f"X[{row}, {categorical[column]}] is {value:g}, but a category "
            f"code must be {class_codes().words}. Number the levels from 0, and use NaN for a "
            "missing one, which pandas codes as -1."
        )


def high_cardinality_columns(
    table: Any, categorical: tuple[int, ...], n_bins: int
) -> tuple[tuple[int, ...], int]:
    """The columns that may have more levels than `n_bins`, and room for the levels of any."""

    def most_levels(column: Any) -> int:
        if is_traced(column):
            return len(table)
        if is_spread(column):
            return min(
                len(table), int(jnp.where(are_codes(column) & (column > 0), column, 0).max()) + 1
            )
        if is_sparse(column):
            column = np.pad(column.data, (0, int(column.nnz < column.shape[0])))
        levels = pooled(np.unique(np.asarray(column, np.float64)))
        return int((np.unique(np.concatenate(levels)) >= 0).sum())

    if categorical and is_resident(table) and not is_spread(table):
        with jax.core.eval_context():
            counts = _level_counts(table, categorical).tolist()
        return room_for_levels(dict(zip(categorical, counts, strict=True)), n_bins)
    columns = table.tocsc() if is_sparse(table) and categorical else table
    return room_for_levels({j: most_levels(columns[:, j]) for j in categorical}, n_bins)


@program("categorical")
def _level_counts(table: Array, categorical: tuple[int, ...]) -> Array:
    def count(column: Array) -> Array:
        return (jnp.diff(jnp.sort(jnp.where(column >= 0, column, -1)), prepend=-1) > 0).sum()

    return lax.map(count, codes(table, categorical).T.astype(float))


def room_for_levels(counts: dict[int, int], n_bins: int) -> tuple[tuple[int, ...], int]:
    """`high_cardinality_columns`, from each categorical column's count of levels."""
    high_cardinality = {j: int(count) for j, count in counts.items() if count > n_bins}
    room = (
        min(1 << (max(high_cardinality.values()) - 1).bit_length(), _MOST_LEVELS)
        if high_cardinality
        else 0
    )
    return tuple(high_cardinality), room


def listed_levels(totals: np.ndarray, n_levels: int) -> np.ndarray:
    """`heaviest_levels` on the host, from the total weight of each code from 0."""
    present = np.flatnonzero(totals)
    kept = np.sort(present[np.argsort(-totals[present], kind="stable")[:n_levels]])
    return np.append(kept, np.full(n_levels - len(kept), np.inf))


def level_edges(levels: np.ndarray) -> np.ndarray:
    """The `(c, e)` edges that give each of `(c, e)` listed levels a bin of its own."""
    edges = np.full_like(levels, np.inf)
    edges[:, :-1] = np.where(levels[:, 1:] < np.inf, np.arange(levels.shape[1] - 1) + 0.5, np.inf)
    return edges


def heaviest_levels(codes: Array, weights: Array, n_levels: int) -> Array:
    """The heaviest of `(n,)` codes in order, and then +inf. Of equals, the lowest are kept.

    It weighs a window of codes at a time, skipping those that are empty, and so needs no sort.
    """
    width = min(max(2**12, n_levels), 4 * len(codes) * n_devices())
    codes = jnp.where(class_codes().holds(codes) & (weights > 0), codes, jnp.inf)

    def weigh(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        first, levels, totals = state
        cell = jnp.where(codes >= first, jnp.minimum(codes - first, width), width)
        (found,) = segment_sum(cell.astype(jnp.uint16), weights, [], width)
        totals = jnp.append(totals, found)
        totals, kept = lax.top_k(totals, n_levels)
        levels = jnp.append(levels, first + jnp.arange(width, dtype=codes.dtype))[kept]
        return min_rows(jnp.where(codes - first >= width, codes, jnp.inf)), levels, totals

    none = jnp.zeros(n_levels, codes.dtype)
    _, levels, totals = lax.while_loop(
        lambda s: s[0] < jnp.inf, weigh, (min_rows(codes), none, none)
    )
    return jnp.sort(jnp.where(totals > 0, levels, jnp.inf))


def numbered(codes: Array, levels: Array) -> Array:
    """The place of each of `(n,)` codes among the `heaviest_levels`, or else NaN."""
    place = jnp.searchsorted(levels, codes)
    found = (levels.at[place].get(mode="clip") == codes) & jnp.isfinite(codes)
    return jnp.where(found, place.astype(codes.dtype), jnp.nan)


def places_among(given: Array, all_levels: Array) -> Array:
    """The `(w, n)` places of `(n, w)` codes among `(w, L)` levels, or else `L`."""
    if not len(all_levels):
        return jnp.zeros((0, given.shape[0]), jnp.int32)
    numbers = jax.vmap(numbered, (1, 0))(given, all_levels)
    return jnp.where(jnp.isnan(numbers), all_levels.shape[1], numbers).astype(jnp.int32)


class Ragged(Pytree):
    """Stands in for a `(p, width)` array whose rows rise, and end in any number of +inf."""

    values: Any
    """The rows in turn, without those ends. One more +inf keeps it from being empty."""
    starts: Any
    """`(p + 1,)` int32."""
    width: int = static()

    @classmethod
    def of(cls, table: Any) -> Self:
        if isinstance(table, cls):
            return table
        p, width = table.shape
        return cls(table.ravel(), width * jnp.arange(p + 1, dtype=jnp.int32), width)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.starts.shape[:-1], self.starts.shape[-1] - 1, self.width

    @property
    def lengths(self) -> Any:
        return self.starts[1:] - self.starts[:-1]

    def is_sound(self) -> bool:
        """Whether NumPy arrays, with any leading axes, hold what this class describes."""
        size, lengths = self.values.shape[-1], np.diff(self.starts)
        ends = self.starts[..., :1] == 0, self.starts[..., -1:] < size
        if not (lengths.size and np.all(ends) and ((lengths >= 0) & (lengths < self.width)).all()):
            return False
        begins = np.zeros(self.values.shape, bool)
        np.put_along_axis(begins, self.starts, True, -1)
        is_rising = begins[..., 1:] | (self.values[..., :-1] <= self.values[..., 1:])
        return bool(is_rising.all() and not np.isnan(self.values).any())

    def __getitem__(self, index: Any) -> Any:
        """`[rows]`, or `[rows, places]` for two arrays of indices."""
        if not isinstance(index, tuple):
            rows = np.arange(self.shape[0])[index][..., None]
            index = rows, np.arange(self.width).reshape(*[1] * (rows.ndim - 1), -1)
        xp = jnp if any(isinstance(a, Array) for a in jax.tree.leaves((self, index))) else np
        (rows, places), starts = index, xp.asarray(self.starts)
        at = starts[rows] + places
        return xp.where(at < starts[rows + 1], xp.take(self.values, at, mode="clip"), xp.inf)

    def count_below(self, rows: Array, values: Array) -> Array:
        """For each value, how many lie below it in its own row."""
        at, ends = jnp.asarray(self.starts)[rows], jnp.asarray(self.starts)[rows + 1]
        first = at
        for power in reversed(range(self.width.bit_length())):
            after = at + 2**power
            is_below = jnp.take(self.values, after - 1, mode="clip") < values
            at = jnp.where((after <= ends) & is_below, after, at)
        return at - first


MAX_BINS = 256


class Binned(Pytree):
    """`n` rows as trees read them."""

    by_column: Any
    """`(p, n)` bins, or `Compact` ones."""
    places: Any
    """`(w, n)`: each row's place among a wide column's `all_levels`, or else one past them."""
    high_cardinality: tuple[int, ...] = static()
    max_bins: int = static()

    def for_tree(self, level_bins: Array) -> Any:
        """The `(p, n)` bins, for a tree that gave the wide columns' levels these `(w, L)` ones."""
        if not self.high_cardinality:
            return self.by_column
        own = jnp.take_along_axis(level_bins, self.places, 1, "fill", self.max_bins - 1)
        if isinstance(self.by_column, Compact):
            return self.by_column.with_columns(jnp.array(self.high_cardinality), own)
        return self.by_column.at[np.array(self.high_cardinality)].set(own)


class Binning(Pytree):
    """The coordinates of `p` columns, `c` of them categorical.

    Until the training rows have been binned, only the centres are known and the rest are None.
    """

    centres: Any
    """`(p,)`. Zero for a categorical column."""
    levels: Any
    """`(c, max_bins - 1)`. The codes that have a bin of their own, in order, and then +inf."""
    edges: Any
    """`(p, max_bins - 1)`. A centred value is in a bin up to `j` just when it is `<= edges[j]`.
    They are `Ragged` if they come from a sparse table."""
    spreads: Any
    """`(p,)`. The unit of `smoothing`."""
    categorical: tuple[int, ...] = static()
    all_levels: Any = None
    """`(w, L)`, like `levels`, for the `w` columns that are `high_cardinality`."""
    high_cardinality: tuple[int, ...] = static(default=())
    """The categorical columns that may have more levels than bins."""

    def read(self, X: FloatPair) -> Array:
        """`(n, p)` centred values. A category becomes its bin, or NaN if it has none."""
        table = X.minus(self.centres)
        if not self.categorical:
            return table
        numbers = jax.vmap(numbered, (1, 0), 1)(codes(table, self.categorical), self.levels)
        return table.at[:, np.array(self.categorical)].set(numbers)

    def bins(self, X: FloatPair | Entries) -> Binned:
        """The bins of `(n, p)` values. If they are sparse, the wide columns store their zeros."""
        by_column: Any
        if isinstance(X, FloatPair):
            by_column, given = self.bins_of(self.read(X)), codes(X.high, self.high_cardinality)
        else:
            by_column, rows = self._sparse_bins(X), jnp.arange(X.pattern.n_rows)[:, None]
            at = X.pattern.find(
                jnp.array([self.high_cardinality], jnp.int32), rows, len(self.centres)
            )
            given = jnp.take(X.values.high, at, mode="fill", fill_value=0)
        return Binned(
            by_column, places_among(given, self.all_levels), self.high_cardinality, self.max_bins
        )

    def bins_of(self, values: Array) -> Array:
        """The `(p, n)` bins of what `read` gave."""
        if not isinstance(self.edges, Ragged):
            return _kernels.bin_values(values, self.edges)
        return self._searched(jnp.indices(values.shape[::-1], jnp.int32)[0], values.T)

    def _searched(self, columns: Array, values: Array) -> Array:
        bins = Ragged.of(self.edges).count_below(columns, _kernels.flush_subnormals(values))
        return jnp.where(jnp.isnan(values), self.max_bins - 1, bins).astype(jnp.uint8)

    def _sparse_bins(self, X: Entries) -> SparseBins:
        centres, every = jnp.asarray(self.centres), jnp.arange(len(self.centres))
        kinds = np.full(len(centres), -1, np.int32)
        kinds[list(self.categorical)] = range(len(self.categorical))

        def bins(columns: Array, given: FloatPair) -> Array:
            values = given.minus(centres[columns])
            if self.categorical:
                levels, own = Ragged.of(self.levels), jnp.asarray(kinds)[columns]
                place = levels.count_below(own.clip(0), values)
                is_listed = (levels[own.clip(0), place] == values) & jnp.isfinite(values)
                values = jnp.where(own < 0, values, jnp.where(is_listed, place, jnp.nan))
            return self._searched(columns, values)

        n_used = (
            jnp.asarray(Ragged.of(self.edges).lengths + 1)
            .at[np.array(self.high_cardinality, int)]
            .set(MAX_BINS)
        )
        n_used = n_used.clip(max=self.max_bins - 1).astype(jnp.uint8)
        absent = bins(every, FloatPair(jnp.zeros_like(centres), None))
        return SparseBins(X.pattern, bins(X.pattern.columns, X.values), absent, n_used)

    def equals(self, other: "Binning") -> bool:
        """Whether both are known to give every row the same bins."""
        if self is other or is_traced((self, other)):
            return self is other
        own, others = map(jax.tree.flatten, (self, other))
        return own[1:] == others[1:] and all(map(np.array_equal, own[0], others[0]))

    @property
    def n_bins(self) -> np.ndarray:
        """`(p,)`: how many each column has for its values."""
        if isinstance(self.edges, Ragged):
            return jax.device_get(self.edges).lengths + 1
        return np.isfinite(np.asarray(self.edges)).sum(axis=1) + 1

    @property
    def max_bins(self) -> int:
        return self.edges.shape[-1] + 1
