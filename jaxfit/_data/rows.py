"""Rows in the form that compiled programs take: padded, and placed on their devices.

XLA compiles a program for each shape, so the number of rows is rounded up to one of a few sizes.
A fit pads with rows of weight zero (`Rows`, `padded_size`). A prediction runs block by block
(`in_blocks`). A sparse table has its entries padded too (`Entries`).
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from scipy import sparse

from jaxfit._data.precision import Data, FloatPair, as_float_pair
from jaxfit._data.sparse import Matrix, entry_rows, is_sparse
from jaxfit._kernels import Pattern, skips_padding
from jaxfit._parallel.devices import has_accelerator, is_hidden
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.pytree import Pytree

if TYPE_CHECKING:
    from jaxfit.losses import Loss

_Targets = TypeVar("_Targets")
_Table = TypeVar("_Table")

SMALL_ROWS, SMALL_COLUMNS = 8192, 32
"""A table up to this size is small. All small tables are padded to it, and so share their programs,
which take far longer to compile than to run. The native kernels skip the padding. In a linear fit a
column of zeros has no penalty and adds nothing to the rank, and the host drops its coefficient."""
_BLOCK_CELLS = 2**21
"""The most cells in a block of `in_blocks` on a CPU."""
_ACCELERATOR_BLOCK_CELLS = 2**24
"""The same on an accelerator, where a transfer must be long to outweigh the calls around it."""


class Rows(NamedTuple, Generic[_Targets]):
    """All that a fit knows of `n` rows apart from `X`. They are training or validation rows.

    A row of weight zero is absent, which is how rows are padded, sampled and held out. The arrays
    may be NumPy's until they are `placed`.
    """

    targets: _Targets
    """An `(n,)` or `(n, K)` array, or a tuple or a dict of arrays with `n` rows. `placed` turns a
    single array into a `FloatPair`, which the fit turns back by subtracting a centre."""
    weights: Array
    """`(n,)`: as `Weights.total`."""
    counts: Array | None = None
    """`(n,)`: how many observations each row stands for, or None if that equals its weight."""
    offsets: Array | None = None
    """`(n, K)`: the known part of the raw predictions, or None."""

    @property
    def sizes(self) -> Array:
        """How many observations each row stands for: `counts`, or `weights` in its absence."""
        return self.weights if self.counts is None else self.counts

    @property
    def capped_weights(self) -> Array:
        """The weights capped at 10 typical ones, so that no single row decides a median."""
        return self.weights if self.counts is None else jnp.minimum(self.weights, 10 * self.counts)

    def where(self, chosen: Array, otherwise: int = 0) -> Self:
        """Set the weight and the count of each row that is not `chosen` to `otherwise`."""
        weights = jnp.where(chosen, self.weights, otherwise)
        counts = None if self.counts is None else jnp.where(chosen, self.counts, otherwise)
        return self._replace(weights=weights, counts=counts)

    def placed(self, mesh: Mesh | None, n_rows: int) -> "Rows":
        """Pad to at least `n_rows` rows, and put them on the default device or shard on `mesh`."""
        rows: Rows = self
        if isinstance(self.targets, Data):
            rows = rows._replace(targets=as_float_pair(self.targets))
        return jax.tree.map(lambda array: place_rows(array, mesh, n_rows), rows)

    def less_offsets(self: "Rows", loss: "Loss") -> "Rows":
        """The same problem, with the offsets taken from the targets as far as `loss` allows."""
        shift, rest = loss._split_offsets(self.offsets)
        if shift is None:
            return self
        # Both limits of a censored target move by the same shift.
        shift = shift if shift.ndim == self.targets.ndim else shift[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            return self._replace(targets=self.targets - shift, offsets=cast(Array | None, rest))

    def at(self, constants: Array) -> Array:
        """The `(K, n)` raw predictions of a model that is just `(K,)` constants, plus offsets."""
        raw = jnp.broadcast_to(constants[:, None], (len(constants), len(self.weights)))
        return raw if self.offsets is None else raw + self.offsets.T


def is_small(n_rows: int, n_columns: int) -> bool:
    """Whether a dense table of this size fits in the shared shape, and would cost little there."""
    return n_rows <= SMALL_ROWS and n_columns <= SMALL_COLUMNS and skips_padding()


def widened(values: Data, n_columns: int) -> np.ndarray:
    """Pad the last axis of concrete `values` with zeros, to `n_columns`."""
    return padded_to(values, (*values.shape[:-1], n_columns))


def padded_size(n: int) -> int:
    """Round a number of rows up, so that tables of nearly one size share a compiled program.

    From 8,192 rows on there are eight sizes in each doubling, which wastes at most an eighth of
    the work. Small tables take little time, so they have fewer sizes, down to two in a doubling.
    """
    next_power = 1 << n.bit_length()
    step = max(64, min(next_power // 4, 1024), next_power // 16)
    return n + -n % step


def place_pair(values: Data, mesh: Mesh | None, n_rows: int) -> FloatPair:
    """Pad and place an array as `Rows.placed` does, as a `FloatPair` that keeps its digits."""
    return jax.tree.map(lambda part: place_rows(part, mesh, n_rows), as_float_pair(values))


def on_host(values: _Table) -> _Table | np.ndarray:
    """View a concrete JAX array on one CPU device as a NumPy array. Leave all else as it is."""
    return np.asarray(values) if isinstance(values, Array) and not is_hidden(values) else values


def aligned(shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable = np.zeros) -> np.ndarray:
    """An array that begins at a cache line, so that JAX on a CPU takes it without a copy."""
    memory = allocate(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def padded_to(values: Data, shape: tuple[int, ...]) -> np.ndarray:
    """An `aligned` copy of concrete `values`, in the corner of zeros of this `shape`."""
    padded = aligned(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


class Entries(Pytree):
    """A CSR table with `m` entries, padding included, as a compiled program takes it."""

    pattern: Pattern
    """The row and the column of each entry."""
    values: FloatPair
    """`(m,)`: the value of each entry."""

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int, n_entries: int) -> Self:
        """Copy `table`, padded to these numbers of rows and of entries."""
        row_starts = np.pad(table.indptr.astype(np.int32), (0, n_rows - table.shape[0]), "edge")
        padding = 0, n_entries - table.nnz
        columns = np.pad(table.indices.astype(np.int32, copy=False), padding)
        pattern = Pattern(row_starts=cast(Array, row_starts), columns=cast(Array, columns))
        return cls(pattern=pattern, values=as_float_pair(np.pad(table.data, padding)))


def with_full_columns(table: sparse.csr_array, columns: tuple[int, ...]) -> sparse.csr_array:
    """The same table, with an entry in every row of these columns, even where it is zero."""
    if not columns:
        return table
    new_rows, new_columns = np.meshgrid(
        np.arange(table.shape[0], dtype=np.int32), np.array(columns, np.int32)
    )
    cells = np.append(entry_rows(table), new_rows), np.append(table.indices, new_columns)
    # A new zero is added to any entry that its cell already has.
    return sparse.csr_array((np.pad(table.data, (0, new_rows.size)), cells), table.shape)


def in_blocks(
    function: Callable[..., Array], X: Matrix, *more: Data | None, axis: int = 0
) -> Array:
    """Apply a row-wise `function` to a concrete `(n, p)` table, a block of rows at a time.

    A block's length is a power of two, which bounds both the memory and the number of compiled
    programs. `X` has been read in full when this returns, so the caller may then refill it.

    Args:
        function: takes a block of `X`, as a `FloatPair` or as `Entries`, and a block of each of
            `more`.
        X: the table.
        more: further arrays with `n` rows, or None.
        axis: the axis of the function's result along which the rows lie.
    """
    n, p = X.shape
    cells_per_row = 8 + X.nnz // max(n, 1) if is_sparse(X) else p
    # An accelerator works on one block while the host fetches the last and sends the next.
    n_cells, n_pending = (_ACCELERATOR_BLOCK_CELLS, 1) if has_accelerator() else (_BLOCK_CELLS, 0)
    max_rows = max(n_cells // max(cells_per_row, 1), 256)
    size = 1 << min(max(n - 1, 7).bit_length(), max_rows.bit_length() - 1)
    results: list[Data] = []
    # The inputs are concrete, so compute now, even if a transform is tracing the caller.
    with jax.core.eval_context():
        for first in range(0, max(n, 1), size):
            others = (None if array is None else _block(array, first, size) for array in more)
            results.append(function(_table_block(X, first, size), *others))
            if len(results) > n_pending:
                results[-1 - n_pending] = np.asarray(results[-1 - n_pending])
        without_padding = (slice(None),) * axis + (slice(n - first),)
        results[-1] = np.asarray(results[-1])[without_padding]
        return jax.device_put(np.concatenate(results, axis))


def _table_block(X: Matrix, first: int, size: int) -> FloatPair | Entries:
    if is_sparse(X):
        block = X[first : first + size]
        return Entries.of(block, size, max(256, 1 << block.nnz.bit_length()))
    return as_float_pair(_block(X, first, size))


def _block(array: Data, first: int, size: int) -> Data:
    """The `size` rows from `first` on, padded with zeros past the end."""
    block = array[first : first + size]
    if len(block) == size:
        return block
    return np.concatenate([block, np.zeros((size - len(block), *block.shape[1:]), block.dtype)])
