"""Rows as compiled programs take them, padded so that tables of nearly one size share a program."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from scipy import sparse

from jaxfit._data.precision import Data, FloatPair, as_float_pair
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._kernels import Pattern
from jaxfit._parallel.devices import has_accelerator, is_hidden
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.pytree import Pytree

if TYPE_CHECKING:
    from jaxfit.losses import Loss


class Entries(Pytree):
    pattern: Pattern
    values: FloatPair
    """`(m,)`."""

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int, n_entries: int) -> Self:
        """A copy, padded to these sizes."""
        starts = np.pad(table.indptr.astype(np.int32), (0, n_rows - table.shape[0]), "edge")
        spare = 0, n_entries - table.nnz
        columns = np.pad(table.indices.astype(np.int32, copy=False), spare)
        return cls(Pattern(starts, columns), as_float_pair(np.pad(table.data, spare)))  # type: ignore[arg-type]


def with_full_columns(table: sparse.csr_array, columns: tuple[int, ...]) -> sparse.csr_array:
    """The same table, in which these columns store their zeros."""
    if not columns:
        return table
    rows, places = np.meshgrid(np.arange(table.shape[0], dtype=np.int32), np.int32(columns))
    cells = np.append(entry_rows(table), rows), np.append(table.indices, places)
    return sparse.csr_array((np.pad(table.data, (0, rows.size)), cells), table.shape)


_BLOCK_CELLS = 2**21
_ACCELERATOR_BLOCK_CELLS = 2**24
"""Enough that a transfer outlasts the calls around it. The host pads the last block."""


class Rows(NamedTuple):
    """The labels of `n` rows: training rows, validation rows, or one device's share of either.

    A row of weight zero is absent, which is how rows are padded, sampled and held out.
    """

    targets: Any
    """`(n,)` or `(n, K)`, which are `FloatPair` once placed and plain again once centred. Or a tuple or
    a dict of arrays with `n` rows."""
    weights: Any
    counts: Any = None
    """How many rows of the sample each row is, or None if that is its weight."""
    offsets: Any = None
    """`(n, K)`, to add to the raw predictions."""

    @property
    def sizes(self) -> Any:
        """The `counts`, whether or not they are the weights."""
        return self.weights if self.counts is None else self.counts

    @property
    def tempered(self) -> Any:
        """The weights for a median, which one heavy row must not decide alone."""
        return self.weights if self.counts is None else jnp.minimum(self.weights, 10 * self.counts)

    def where(self, chosen: Array, otherwise: int = 0) -> Self:
        """With the weight of the rows that are not `chosen` replaced."""
        weights, counts = jax.tree.map(lambda own: jnp.where(chosen, own, otherwise), self[1:3])
        return self._replace(weights=weights, counts=counts)

    def placed(self, mesh: Mesh | None, n_rows: int) -> Self:
        """Padded to `n_rows` or more, and shared out over `mesh`."""
        rows = (
            self._replace(targets=as_float_pair(self.targets))
            if hasattr(self.targets, "ndim")
            else self
        )
        return jax.tree.map(lambda own: place_rows(own, mesh, n_rows), rows)

    def less_offsets(self, loss: "Loss") -> Self:
        """The same problem, in which offsets that only shift the targets are taken from them."""
        shift, rest = loss._split_offsets(self.offsets)
        if shift is None:
            return self
        with np.errstate(invalid="ignore", over="ignore"):
            return self._replace(targets=self.targets - shift, offsets=rest)

    def at(self, constants: Array) -> Array:
        """The `(K, n)` raw predictions of a model of `(K,)` constants."""
        raw = jnp.broadcast_to(constants[:, None], (len(constants), len(self.weights)))
        return raw if self.offsets is None else raw + self.offsets.T


def place_pair(values: Data, mesh: Mesh | None, n_rows: int) -> FloatPair:
    """Rows with all their digits, padded to `n_rows` or more and shared out over `mesh`."""
    return jax.tree.map(lambda part: place_rows(part, mesh, n_rows), as_float_pair(values))


def on_host(values: Data) -> Data:
    """`values` as a NumPy array, if that takes no copy."""
    return np.asarray(values) if isinstance(values, Array) and not is_hidden(values) else values


def aligned_zeros(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """Zeros that begin at a cache line, which JAX on a CPU takes without a copy."""
    memory = np.zeros(shape[0] * shape[1] * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def padded_size(n: int) -> int:
    """The next of eight sizes in each doubling, or of two while rows take no time to speak of."""
    step = max(64, min(1 << n.bit_length() >> 2, 1024), 1 << n.bit_length() >> 4)
    return n + -n % step


def in_blocks(function: Callable, X: Any, *more: Any, axis: int = 0) -> Array:
    """`function` of `(n, p)` rows, by blocks of few sizes. `axis` is the rows of its result.

    Any `more` arguments have `n` rows too, or are None. Blocks also bound the memory, and the rows
    have been read in full once this returns.
    """
    (n, p), parts = X.shape, []
    row_size = 8 + X.nnz // max(n, 1) if is_sparse(X) else p
    n_cells, n_ahead = (_ACCELERATOR_BLOCK_CELLS, 1) if has_accelerator() else (_BLOCK_CELLS, 0)
    most = max(n_cells // max(row_size, 1), 256)
    size = 1 << min(max(n - 1, 7).bit_length(), most.bit_length() - 1)
    # All is known, even if a transform is tracing the caller.
    with jax.core.eval_context():
        for first in range(0, max(n, 1), size):
            blocks = (_block(array, first, size) for array in more)
            parts.append(function(_rows(X, first, size), *blocks))
            # An accelerator works on one block while the host fetches the last and sends the next.
            if len(parts) > n_ahead:
                parts[-1 - n_ahead] = np.asarray(parts[-1 - n_ahead])
        parts[-1] = np.asarray(parts[-1])[(slice(None),) * axis + (slice(n - first),)]
        return jax.device_put(np.concatenate(parts, axis))


def _rows(X: Any, first: int, size: int) -> FloatPair | Entries:
    if not is_sparse(X):
        return as_float_pair(_block(X, first, size))
    block = X[first : first + size]
    return Entries.of(block, size, max(256, 1 << block.nnz.bit_length()))


def _block(array: Any, first: int, size: int) -> Any:
    if array is None or len(array := array[first : first + size]) == size:
        return array
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])
