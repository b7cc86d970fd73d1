"""`bin_table`: binning a table that is too large to hold as floats, to keep it at a byte a cell.

The table arrives in blocks of rows, and is read twice. The first pass draws a sample, from which
the bins are found, and the second bins every row. The user's blocks may have any size, so both
passes regroup them into slabs of one size.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias, cast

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
    heaviest_levels_on_host,
    high_cardinality_columns,
    high_cardinality_of,
    level_edges,
    require_codes,
)
from jaxfit._data.precision import Data, FloatPair, as_float_pair, choose_centres, float_dtype
from jaxfit._data.rows import aligned, padded_size, padded_to
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._data.weights import as_weights
from jaxfit._kernels import Bins
from jaxfit._parallel.devices import eagerly, is_resident, is_spread
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import progress_bar

_SLAB_CELLS = 2**20
"""The number of cells that are worked on at once."""
_SAMPLE_CELLS, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2**25, 2**15, 2**20
"""The sample has this many cells, within these limits on its rows."""
_CHECKED_ROWS = 4096
"""The number of rows by which the second pass is compared with the first."""


class BinnedTable(Pytree):
    """The bins of a table, from `bin_table`, to pass as `X` to `fit_boosting`. An immutable pytree.

    Attributes:
        shape: `(n, p)`.
        column_names: the labels of the columns, if the blocks were dataframes, or else None.
    """

    shape: tuple[int, int] = static()
    column_names: tuple[Hashable, ...] | None = static()
    _by_row: Array
    """`Bins.by_row`, padded to `padded_size(n)` rows. The arrays may be NumPy's."""
    _places: Array
    """`Binned.places`, with the same padding."""
    _columns: Binning
    _is_whole: bool = static(default=False)
    """Whether all its floats were in memory at once. If so, there is room for a second copy of the
    bins, by column."""

    @property
    def nbytes(self) -> int:
        """The memory that the rows take, in bytes."""
        return self._by_row[: len(self)].nbytes + self._places[:, : len(self)].nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A BinnedTable holds no values, and serves only as X in fit_boosting. Pass the rows "
            "themselves, a block at a time if they are many."
        )

    def __repr__(self) -> str:
        return f"BinnedTable(shape={self.shape})"

    def _take(self, numbers: np.ndarray) -> Self:
        """The table of the rows with these `(m,)` numbers, under the same binning."""
        padded = np.pad(numbers, (0, padded_size(len(numbers)) - len(numbers))).astype(np.int32)
        by_row, places = _taken(self._by_row, self._places, padded)
        return self._replace(shape=(len(numbers), self.shape[1]), _by_row=by_row, _places=places)


@program()
def _taken(by_row: Array, places: Array, numbers: Data) -> tuple[Array, Array]:
    return by_row[numbers], places[:, numbers]


AnyTable: TypeAlias = Matrix | BinnedTable
"""Any `X` that has been read: a dense array, a CSR array or a `BinnedTable`."""


@in_standard_modes
def bin_table(
    batches: Callable[[], Iterable[object]] | object,
    *,
    categorical: Sequence[int] = (),
    max_bins: int = MAX_BINS,
    progress: bool | None = None,
) -> BinnedTable:
    """Bin a table block by block, for any number of calls of `fit_boosting`.

    The result keeps a byte for each cell. The edges are quantiles of a uniform sample of up to
    2**20 rows, and so do not follow a fit's weights. A category's levels are counted in all rows.

    Args:
        batches: a function that yields blocks of rows of `X`, each an array or a dataframe of shape
            `(any, p)`. It is called twice, and must yield the same rows in the same order. Or `X`
            itself, such as a memory map. Dataframes' columns are matched by name. An array on an
            accelerator is binned there, with edges from all its rows.
        categorical, max_bins: as in `fit_boosting`, which takes them from the result.
        progress: whether to draw progress bars. None draws them for a long pass in a terminal or
            a notebook.

    Raises:
        TypeError, ValueError: if a block cannot be read, if its columns differ from the first
            block's, or if the rows differ between the two calls.
    """
    max_bins = as_size(max_bins, "max_bins", 3, MAX_BINS)
    progress = None if progress is None else as_flag(progress, "progress")
    if isinstance(batches, Array) and is_resident(batches) and not is_spread(batches):
        table = frames.as_table(batches, "X")
        checks.require_rows(table, "X")
        return bin_whole(table, None, categorical, max_bins)
    blocks = _Blocks(batches)

    def read_slabs(stage: str, n_rows: int | None) -> Iterator[np.ndarray]:
        with progress_bar(f"bin_table, {stage}", n_rows, progress, "rows") as bar:
            for slab in _regroup(_check_values(blocks, categorical)):
                yield slab
                bar.update(len(slab))

    with jax.core.eval_context():
        binning, record = _first_pass(read_slabs("sampling", None), categorical, max_bins)
        slabs = record.compare(read_slabs("binning", record.n_rows))
        by_row, places = _second_pass(slabs, record.n_rows, binning)
    return BinnedTable(
        shape=(record.n_rows, blocks.n_columns),
        column_names=blocks.names,
        _by_row=cast(Array, by_row),
        _places=cast(Array, places),
        _columns=binning,
    )


@eagerly
@in_standard_modes
def bin_whole(
    table: Data, frequency: object, categorical: Sequence[int], max_bins: int
) -> BinnedTable:
    """Bin a dense `(n, p)` table in one go on the default device, just as `fit_boosting` would."""
    n, p = table.shape
    counts = as_weights(None, frequency, ("X", table)).total
    checks.require_representable(table, "X", counts)
    categorical = as_categorical(categorical, p)
    require_codes(table, categorical, counts)
    checks.require_no_underflow(table, "X")
    high_cardinality, n_levels = high_cardinality_columns(table, categorical, max_bins - 1)
    centres = choose_centres(table, counts)
    centres[list(categorical)] = 0
    unfitted = Binning.unfitted(centres, categorical, high_cardinality)
    weights = place_rows(counts, None, padded_size(n))
    bins = bin_dense(table, weights, unfitted, max_bins, n_levels, None)
    return BinnedTable(
        shape=(n, p),
        column_names=None,
        _by_row=bins.by_row,
        _places=bins.binned.places,
        _columns=jax.device_get(bins.binning),
        _is_whole=True,
    )


class _Blocks:
    """The user's blocks as arrays, with the first block's columns. Each iteration is a new pass."""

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
        self.names: tuple[Hashable, ...] | None = None
        self.n_columns = 0

    def __iter__(self) -> Iterator[np.ndarray]:
        blocks: Any = self._batches() if callable(self._batches) else [self._batches]
        if hasattr(blocks, "shape") or not isinstance(blocks, Iterable):
            returned = "one table" if hasattr(blocks, "shape") else repr(blocks)
            raise TypeError(f"batches() must yield blocks of rows, but it returned {returned}.")
        for number, block in enumerate(blocks):
            try:
                rows = self._read(block)
                if callable(self._batches) and rows.shape[1] == 1 and np.ndim(block) == 1:
                    raise ValueError(
                        "X is a vector, which could be a row or a column. Yield blocks of shape "
                        "(rows, columns)."
                    )
            except (TypeError, ValueError) as error:
                raise type(error)(f"In block {number}, counting from 0: {error}") from None
            yield rows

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
            these, first = (
                f"the columns {list(labels)}" if labels else "no column names"
                for labels in (names, self.names)
            )
            raise ValueError(f"X has {these}, but the first block has {first}.")
        else:
            rows = frames.as_table(block, "X")
            if rows.shape[1] != self.n_columns:
                raise ValueError(
                    f"X has {rows.shape[1]} columns, but the first block has {self.n_columns}."
                )
        return np.asarray(rows)


def _check_values(blocks: _Blocks, categorical: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the blocks' rows once their values have passed the checks."""
    for number, block in enumerate(blocks):
        columns, size = as_categorical(categorical, block.shape[1]), _slab_rows(block.shape[1])
        # A block may be a whole memory map, so it is checked a slab at a time.
        for first in range(0, len(block), size):
            rows = block[first : first + size]
            try:
                checks.require_representable(rows, "X")
                require_codes(rows, columns)
            except ValueError as error:
                start = f", from its row {first:,} on" if first else ""
                raise ValueError(f"In block {number}, counting from 0{start}: {error}") from None
            yield rows


def _regroup(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the same rows in slabs of `_slab_rows` rows, of which the last may be shorter."""
    parts: list[np.ndarray] = []
    n_held = 0
    for block in blocks:
        size = _slab_rows(block.shape[1])
        while n_held + len(block) >= size:
            n_taken = size - n_held
            yield np.concatenate([*parts, block[:n_taken]])
            parts, n_held, block = [], 0, block[n_taken:]
        if len(block):
            # The source may reuse this memory for its next block.
            parts.append(block.copy())
            n_held += len(block)
    if parts:
        yield np.concatenate(parts) if len(parts) > 1 else parts[0]


def _slab_rows(p: int) -> int:
    return max(_SLAB_CELLS // p, 256)


class _Record(NamedTuple):
    """What the first pass saw. If the second saw other rows, they would not match `y`."""

    n_rows: int
    indices: np.ndarray
    """The indices of a few rows."""
    rows: np.ndarray
    """Their values."""

    def compare(self, slabs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the slabs of the second pass, and raise as soon as they disagree with the first."""
        rule = "batches() must yield the same rows in the same order each time it is called"
        end = 0
        for slab in slabs:
            first, end = end, end + len(slab)
            if end > self.n_rows:
                raise ValueError(f"{rule}, but it gave {self.n_rows:,} rows and then more.")
            is_inside = (first <= self.indices) & (self.indices < end)
            rows, before = slab.take(self.indices[is_inside] - first, 0), self.rows[is_inside]
            if not ((rows == before) | (rows != rows) & (before != before)).all():
                raise ValueError(f"{rule}, but the rows from {first:,} to {end - 1:,} differ.")
            yield slab
        if end < self.n_rows:
            raise ValueError(f"{rule}, but it gave {self.n_rows:,} rows and then {end:,}.")


def _first_pass(
    slabs: Iterator[np.ndarray], categorical: Sequence[int], max_bins: int
) -> tuple[Binning, _Record]:
    first = next(slabs, None)
    if first is None:
        raise ValueError("X has no rows.")
    reservoir = _Reservoir(first.shape[1], as_categorical(categorical, first.shape[1]))
    for slab in itertools.chain([first], slabs):
        reservoir.add(slab)
        checks.require_rows(range(reservoir.n_rows), "X")
    return reservoir.binning(max_bins), reservoir.record()


class _Reservoir:
    """A uniform sample of the rows so far, and the exact count of each level of each category.

    There is one random draw for each row, so the sample does not depend on where the blocks end.
    """

    def __init__(self, p: int, categorical: tuple[int, ...]) -> None:
        self.n_rows = 0
        self._size = int(np.clip(_SAMPLE_CELLS // p, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))
        self._generator = np.random.default_rng(0)
        # Booleans give way to the dtype of any rows that are added.
        self._sample = np.empty((0, p), bool)
        self._indices = np.empty(0, np.int64)
        self._level_counts = {j: np.zeros(0, np.int64) for j in categorical}

    def add(self, rows: np.ndarray) -> None:
        """Take in the next rows, whose category codes have been checked."""
        indices = self.n_rows + np.arange(len(rows))
        self.n_rows += len(rows)
        # Once the sample is full, row `i` draws one of `i + 1` slots, and is kept if that exists.
        draws = (self._generator.random(len(rows)) * (indices + 1)).astype(np.int64)
        slots = np.where(indices < self._size, indices, draws)
        n_kept = min(self.n_rows, self._size)
        self._sample = self._sample.astype(np.result_type(self._sample, rows), copy=False)
        if n_kept > len(self._indices):
            # Growing by one slab at a time would copy the sample for each slab.
            capacity = min(max(n_kept, 4 * len(self._indices)), self._size)
            self._sample = _pad_rows(self._sample, capacity)
            self._indices = _pad_rows(self._indices, capacity)
        if self.n_rows <= self._size:
            filled = slice(self.n_rows - len(rows), self.n_rows)
            self._sample[filled], self._indices[filled] = rows, indices
        else:
            # Of the rows that drew the same slot, the last one wins.
            chosen = np.flatnonzero(slots < n_kept)[::-1]
            slots, winners = np.unique(slots[chosen], return_index=True)
            chosen = chosen[winners]
            self._sample[slots], self._indices[slots] = rows[chosen], indices[chosen]

        for j, counts in self._level_counts.items():
            column = rows[:, j]
            codes = column[column == column].astype(np.int64)
            self._level_counts[j] = _pad_rows(counts, codes.max(initial=0) + 1)
            np.add.at(self._level_counts[j], codes, 1)

    def record(self) -> _Record:
        """A few of the sample's rows, with which to compare the second pass."""
        step = -(-min(self.n_rows, self._size) // _CHECKED_ROWS)
        some = slice(0, self.n_rows, step)
        return _Record(
            n_rows=self.n_rows, indices=self._indices[some].copy(), rows=self._sample[some].copy()
        )

    def binning(self, max_bins: int) -> Binning:
        """Find the edges from the sample and the levels from their counts, as NumPy arrays."""
        sample, categorical = self._sample[: self.n_rows], tuple(self._level_counts)
        checks.require_no_underflow(sample, "X")
        centres = choose_centres(sample, np.ones(len(sample)))
        centres[list(categorical)] = 0
        weights = _pad_rows(np.ones(len(sample), float_dtype()), padded_size(len(sample)))
        # A few columns at a time, so that the kernel's copies stay small beside the sample.
        width, parts = max(1, _SAMPLE_CELLS // 8 // len(weights)), []
        for first in range(0, len(centres), width):
            span = slice(first, first + width)
            values = as_float_pair(_pad_rows(sample[:, span], len(weights)))
            parts.append(jax.device_get(_edges(values, centres[span], weights, max_bins)))
        edges, spreads = map(np.concatenate, zip(*parts, strict=True))

        n_present = {j: int((counts > 0).sum()) for j, counts in self._level_counts.items()}
        high_cardinality, n_levels = high_cardinality_of(n_present, max_bins - 1)
        levels = self._levels(categorical, max_bins - 1)
        edges[list(categorical)] = level_edges(levels)
        return Binning.unfitted(centres, categorical, high_cardinality)._replace(
            levels=levels,
            edges=edges,
            spreads=spreads,
            all_levels=self._levels(high_cardinality, n_levels),
        )

    def _levels(self, columns: tuple[int, ...], n_levels: int) -> np.ndarray:
        levels = [heaviest_levels_on_host(self._level_counts[j], n_levels) for j in columns]
        return np.array(levels, float_dtype()).reshape(len(columns), n_levels)


def _pad_rows(values: np.ndarray, n: int) -> np.ndarray:
    """Append rows of zeros, if there are fewer than `n` rows."""
    return padded_to(values, (n, *values.shape[1:])) if n > len(values) else values


@program("max_bins")
def _edges(values: FloatPair, centres: Data, weights: Data, max_bins: int) -> tuple[Array, Array]:
    return _kernels.bin_edges(values.minus(centres), cast(Array, weights), max_bins)


def _second_pass(
    slabs: Iterator[np.ndarray], n: int, binning: Binning
) -> tuple[np.ndarray, np.ndarray]:
    """Bin all `n` rows. Return `BinnedTable._by_row` and `BinnedTable._places`."""
    n_padded, p = padded_size(n), len(binning.centres)
    by_row = aligned((n_padded, p + -p % 8), np.dtype(np.uint8))
    places = np.zeros((len(binning.high_cardinality), n_padded), np.int32)
    first = 0
    for slab in slabs:
        size = len(slab)
        # The last slab is padded like the others, so that all share one compiled program.
        values = as_float_pair(_pad_rows(slab, min(_slab_rows(p), n_padded)))
        slab_by_row, slab_places = _bins(values, binning)
        by_row[first : first + size] = np.asarray(slab_by_row)[:size]
        places[:, first : first + size] = np.asarray(slab_places)[:, :size]
        first += size
    return by_row, places


@program()
def _bins(slab: FloatPair, binning: Binning) -> tuple[Array, Array]:
    binned = binning.bins(slab)
    return Bins.of(cast(Array, binned.by_column)).by_row, binned.places
