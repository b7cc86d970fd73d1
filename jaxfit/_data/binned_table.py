"""`bin_table`: a table that is too large to hold as floats, at a byte a cell."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import jax
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array

from jaxfit import _kernels
from jaxfit._data import checks, frames
from jaxfit._data.arrays import as_flag, as_size
from jaxfit._data.binning import bin_dense
from jaxfit._data.bins import (
    MAX_BINS,
    Binning,
    as_categorical,
    high_cardinality_columns,
    level_edges,
    listed_levels,
    require_codes,
    room_for_levels,
)
from jaxfit._data.frames import as_table
from jaxfit._data.precision import Data, FloatPair, as_float_pair, choose_centres, float_dtype
from jaxfit._data.rows import aligned_zeros, padded_size
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._data.weights import as_weights
from jaxfit._kernels import Bins
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import progress_bar

_SLAB_CELLS = 2**20


class Blocks:
    """Iterating gives each block's number, and its `(n, p)` rows in the first block's columns."""

    def __init__(self, batches: Any) -> None:
        is_listed = isinstance(batches, list | tuple) and batches and np.ndim(batches[0]) == 2
        if is_listed or isinstance(batches, Iterator):
            raise TypeError(
                "The blocks are read twice, so pass a function that yields them afresh, such as "
                "lambda: file.iter_batches(), or lambda: blocks for a list."
            )
        if isinstance(batches, str | os.PathLike):
            raise TypeError(
                "bin_table opens no files. Pass a function that yields the blocks, or a memory map."
            )
        self._batches = batches
        self.names: tuple[Any, ...] | None = None
        self.n_columns = 0

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        is_whole = not callable(self._batches)
        blocks = [self._batches] if is_whole else self._batches()
        if hasattr(blocks, "shape") or not isinstance(blocks, Iterable):
            found = "one table" if hasattr(blocks, "shape") else repr(blocks)
            raise TypeError(f"batches() must yield blocks of rows, but it returned {found}.")
        for number, block in enumerate(blocks):
            try:
                rows = self._read(block)
                if not is_whole and rows.shape[1] == 1 and np.ndim(block) == 1:
                    raise ValueError(
                        "X is a vector, which could be a row or a column. Yield blocks of shape "
                        "(rows, columns)."
                    )
            except (TypeError, ValueError) as error:
                raise type(error)(f"In block {number}, counting from 0: {error}") from None
            yield number, rows

    def _read(self, block: Any) -> np.ndarray:
        if is_sparse(block):
            raise TypeError("X is sparse. Pass it to fit_boosting itself, which keeps it so.")
        if is_traced(block):
            raise TypeError("bin_table runs on the host, so not under jit, vmap or grad.")
        if isinstance(block, tuple):
            raise TypeError("X is a tuple. Yield the rows of X alone, and pass y to the fit.")
        if hasattr(block, "__arrow_c_array__") and hasattr(block, "schema"):
            # As an array, Arrow's record batch would lose its names.
            block = nw.from_arrow(block, backend="pyarrow").to_native()
        names = frames.column_names(block)
        if not self.n_columns:
            rows = frames.as_table(block, "X")
            self.names, self.n_columns = names, rows.shape[1]
        elif self.names and set(names or ()) == set(self.names):
            rows = frames.as_fitted_table(block, self.n_columns, self.names)
        elif names or self.names:
            found, first = (
                f"the columns {list(own)}" if own else "no column names"
                for own in (names, self.names)
            )
            raise ValueError(f"X has {found}, but the first block has {first}.")
        elif (rows := frames.as_table(block, "X")).shape[1] != self.n_columns:
            raise ValueError(
                f"X has {rows.shape[1]} columns, but the first block has {self.n_columns}."
            )
        return np.asarray(rows)


def slab_rows(p: int) -> int:
    """How many rows of `p` columns are worked on at once."""
    return max(_SLAB_CELLS // p, 256)


def regrouped(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """The same rows in slabs of `slab_rows`, and then the rest. A source may reuse its memory."""
    parts: list[np.ndarray] = []
    n_held = 0
    for block in blocks:
        size = slab_rows(block.shape[1])
        while len(block) >= (room := size - n_held):
            yield np.concatenate([*parts, block[:room]])
            parts, n_held, block = [], 0, block[room:]
        if len(block):
            parts.append(block.copy())
            n_held += len(block)
    if parts:
        yield np.concatenate(parts)


_SAMPLE_CELLS, _FEWEST_ROWS, _MOST_ROWS = 2**25, 2**15, 2**20
_WITNESSES = 4096


class Survey:
    """A uniform sample of the rows, and how often each category's levels occur in all of them.

    Each row draws by its number, so the sample does not depend on where the blocks end.
    """

    def __init__(self, p: int, categorical: tuple[int, ...]) -> None:
        self.n_rows, self._categorical = 0, categorical
        self._size = int(np.clip(_SAMPLE_CELLS // p, _FEWEST_ROWS, _MOST_ROWS))
        self._generator = np.random.default_rng(0)
        self._sample = np.empty((0, p), bool)
        self._numbers = np.empty(0, np.int64)
        self._counts = [np.zeros(0, np.int64) for _ in categorical]

    def add(self, rows: np.ndarray) -> None:
        """Take in the next rows, whose category codes have been checked."""
        numbers = self.n_rows + np.arange(len(rows))
        self.n_rows += len(rows)
        # Reservoir sampling: row `i` replaces a random one of `i + 1`, if that is in the sample.
        draws = (self._generator.random(len(rows)) * (numbers + 1)).astype(np.int64)
        places = np.where(numbers < self._size, numbers, draws)
        n_kept = min(self.n_rows, self._size)
        dtype = np.result_type(self._sample, rows)
        self._sample = self._sample.astype(dtype, copy=False)
        if n_kept > len(self._numbers):
            # Growing by each slab would copy the sample as many times.
            room = min(4 * n_kept, self._size)
            self._sample = _lengthened(self._sample, room)
            self._numbers = _lengthened(self._numbers, room)
        chosen = np.flatnonzero(places < n_kept)[::-1]
        places, last = np.unique(places[chosen], return_index=True)
        self._sample[places], self._numbers[places] = rows[chosen[last]], numbers[chosen[last]]
        for i, column in enumerate(rows.T[j] for j in self._categorical):
            codes = column[column == column].astype(np.int64)
            self._counts[i] = _lengthened(self._counts[i], codes.max(initial=0) + 1)
            np.add.at(self._counts[i], codes, 1)

    def witnesses(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of some rows and those rows, by which a second pass is known to be alike."""
        some = slice(0, self.n_rows, -(-min(self.n_rows, self._size) // _WITNESSES))
        return self._numbers[some].copy(), self._sample[some].copy()

    def columns(self, max_bins: int) -> Binning:
        """The bins, on the host."""
        sample, dtype = self._sample[: self.n_rows], float_dtype()
        checks.require_no_underflow(sample, "X")
        centres = choose_centres(sample, np.ones(len(sample)))
        centres[list(self._categorical)] = 0
        spare = 0, padded_size(len(sample)) - len(sample)
        weights: Any = np.pad(np.ones(len(sample), dtype), spare)
        width, parts = max(1, _SAMPLE_CELLS // 8 // len(weights)), []
        for own in (slice(j, j + width) for j in range(0, len(centres), width)):
            slab = as_float_pair(np.pad(sample[:, own], (spare, (0, 0))))
            parts.append(jax.device_get(_edges(slab, centres[own], weights, max_bins)))
        edges, spreads = map(np.concatenate, zip(*parts, strict=True))

        def listed(columns: tuple[int, ...], room: int) -> np.ndarray:
            found = [listed_levels(counts[j], room) for j in columns]
            return np.array(found, dtype).reshape(len(columns), room)

        counts = dict(zip(self._categorical, self._counts, strict=True))
        high_cardinality, room = room_for_levels(
            {j: int((c > 0).sum()) for j, c in counts.items()}, max_bins - 1
        )
        levels = listed(self._categorical, max_bins - 1)
        edges[list(self._categorical)] = level_edges(levels)
        return Binning(
            centres,
            levels,
            edges,
            spreads,
            self._categorical,
            listed(high_cardinality, room),
            high_cardinality,
        )


def _lengthened(values: np.ndarray, n: int) -> np.ndarray:
    """With zeros added, up to `n` rows or more."""
    spare = ((0, n - len(values)), *[(0, 0)] * (values.ndim - 1))
    return np.pad(values, spare) if n > len(values) else values


@program("max_bins")
def _edges(slab: FloatPair, centres: Data, weights: Array, max_bins: int) -> tuple[Array, Array]:
    return _kernels.bin_edges(slab.minus(centres), weights, max_bins)


class BinnedTable(Pytree):
    """The bins of a table, from `bin_table`, to pass as `X` to `fit_boosting`. An immutable pytree.

    Attributes:
        shape: `(n, p)`.
        column_names: the labels of the columns, if the blocks were dataframes, or else None.
    """

    shape: tuple[int, int] = static()
    column_names: tuple[Any, ...] | None = static()
    _by_row: Any
    """As in `Bins`, padded to `padded_size(n)` rows."""
    _places: Any
    """As in `Binned`, likewise."""
    _columns: Binning
    _is_whole: bool = static(default=False)
    """Whether its floats were all in memory, which then has room for its bins by column too."""

    @property
    def nbytes(self) -> int:
        """The memory that the rows take."""
        return (self._by_row[: len(self)]).nbytes + self._places[:, : len(self)].nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A BinnedTable holds no values, and serves only as X in fit_boosting. Pass the rows "
            "themselves, a block at a time if they are many."
        )

    def __repr__(self) -> str:
        return f"BinnedTable(shape={self.shape})"


AnyTable: TypeAlias = Matrix | BinnedTable
"""Any `X` that has been read: a dense array, a CSR array or a `BinnedTable`."""


@in_standard_modes
def bin_table(
    batches: Callable[[], Iterable[Any]] | Any,
    *,
    categorical: Sequence[int] = (),
    max_bins: int = MAX_BINS,
    progress: bool | None = None,
) -> BinnedTable:
    """Bin a table block by block, for any number of calls of `fit_boosting`.

    It keeps a byte for each cell. The edges are quantiles of a uniform sample of up to 2**20 rows,
    and so do not follow a fit's weights. A category's levels are counted in all rows.

    Args:
        batches: a function that yields blocks of rows of `X`, each an array or a dataframe of shape
            `(any, p)`. It is called twice, and must yield the same rows in the same order. Or `X`
            itself, such as a memory map. Dataframes' columns are matched by name. An array on an
            accelerator is binned there, with edges from all its rows.
        categorical, max_bins: as in `fit_boosting`, which takes them from the result.
        progress: whether to draw progress bars. None draws them for a long pass in a terminal or
            a notebook.

    Raises:
        TypeError, ValueError: for a block that cannot be read or has other columns than the
            first, by its number, and for rows that differ between the two calls.
    """
    max_bins = as_size(max_bins, "max_bins", 3, MAX_BINS)
    progress = None if progress is None else as_flag(progress, "progress")
    if isinstance(batches, Array) and is_resident(batches) and not is_spread(batches):
        checks.require_rows(table := as_table(batches, "X"), "X")
        return bin_whole(table, None, categorical, max_bins)
    blocks = Blocks(batches)

    def checked() -> Iterator[np.ndarray]:
        for number, block in blocks:
            codes, size = as_categorical(categorical, block.shape[1]), slab_rows(block.shape[1])
            # A block may be a whole memory map.
            for first in range(0, len(block), size):
                try:
                    checks.require_representable(rows := block[first : first + size], "X")
                    require_codes(rows, codes)
                except ValueError as error:
                    start = f", from its row {first:,} on" if first else ""
                    raise ValueError(
                        f"In block {number}, counting from 0{start}: {error}"
                    ) from None
                yield rows

    def slabs(name: str, total: int | None) -> Iterator[np.ndarray]:
        with progress_bar(f"bin_table, {name}", total, progress, "rows") as bar:
            for slab in regrouped(checked()):
                yield slab
                bar.update(len(slab))

    with jax.core.eval_context():
        n, columns, witnesses = _surveyed(slabs("sampling", None), categorical, max_bins)
        by_row, places = _filled(_alike(slabs("binning", n), n, *witnesses), n, columns)
    return BinnedTable((n, blocks.n_columns), blocks.names, by_row, places, columns)


@eagerly
@in_standard_modes
def bin_whole(
    table: Data, frequency: Any, categorical: Sequence[int], max_bins: int
) -> BinnedTable:
    """On the default device, the bins that `fit_boosting` would give a dense `(n, p)` table."""
    (n, p), counts = table.shape, as_weights(None, frequency, ("X", table)).total
    checks.require_representable(table, "X", counts)
    require_codes(table, codes := as_categorical(categorical, p), counts)
    checks.require_no_underflow(table, "X")
    high_cardinality, n_levels = high_cardinality_columns(table, codes, max_bins - 1)
    centres = choose_centres(table, counts)
    centres[list(codes)] = 0
    columns = Binning(centres, None, None, None, codes, high_cardinality=high_cardinality)
    weights = place_rows(counts, None, padded_size(n))
    by_row, binned, columns, _ = bin_dense(table, weights, columns, max_bins, n_levels, None)
    return BinnedTable((n, p), None, by_row, binned.places, jax.device_get(columns), True)


def _surveyed(
    slabs: Iterator[np.ndarray], categorical: Sequence[int], max_bins: int
) -> tuple[int, Binning, tuple[np.ndarray, np.ndarray]]:
    if (first := next(slabs, None)) is None:
        raise ValueError("X has no rows.")
    survey = Survey(first.shape[1], as_categorical(categorical, first.shape[1]))
    for slab in itertools.chain([first], slabs):
        survey.add(slab)
        checks.require_rows(range(survey.n_rows), "X")
    return survey.n_rows, survey.columns(max_bins), survey.witnesses()


def _alike(
    slabs: Iterator[np.ndarray], n: int, numbers: np.ndarray, rows: np.ndarray
) -> Iterator[np.ndarray]:
    """The `slabs`, if they hold `n` rows with these among them. Others would not match `y`."""
    cure = "batches() must yield the same rows in the same order each time it is called"
    end = 0
    for slab in slabs:
        first, end = end, end + len(slab)
        if end > n:
            raise ValueError(f"{cure}, but it gave {n:,} rows and then more.")
        own = (first <= numbers) & (numbers < end)
        if not np.array_equal(slab[numbers[own] - first], rows[own], equal_nan=True):
            raise ValueError(f"{cure}, but the rows from {first:,} to {end - 1:,} differ.")
        yield slab
    if end < n:
        raise ValueError(f"{cure}, but it gave {n:,} rows and then {end:,}.")


def _filled(slabs: Iterator[np.ndarray], n: int, columns: Binning) -> tuple[np.ndarray, np.ndarray]:
    n_rows, p, first = padded_size(n), len(columns.centres), 0
    by_row = aligned_zeros((n_rows, p + -p % 8), np.dtype(np.uint8))
    places = np.zeros((len(columns.high_cardinality), n_rows), np.int32)
    for slab in slabs:
        size, own = len(slab), slice(first, first + len(slab))
        spare = min(slab_rows(p), n_rows) - size
        found = _bins(as_float_pair(np.pad(slab, ((0, spare), (0, 0))) if spare else slab), columns)
        by_row[own], places[:, own] = np.asarray(found[0])[:size], np.asarray(found[1])[:, :size]
        first += size
    return by_row, places


@program()
def _bins(slab: FloatPair, columns: Binning) -> tuple[Array, Array]:
    rows = columns.bins(slab)
    return Bins.of(rows.by_column).by_row, rows.places
