"""Trees and rows on the host, padded so that one compiled program serves all small tables.

The native kernels are told how many rows, columns and rounds are not padding, and never touch the
rest. So padding costs no time, and only address space.
"""

import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jaxfit import _kernels
from jaxfit._data.bins import MAX_BINS, Binning
from jaxfit._data.precision import Data
from jaxfit._data.rows import SMALL_COLUMNS, SMALL_ROWS, aligned
from jaxfit._kernels import ColumnBins, Splits, TreeCapacity
from jaxfit._parallel.devices import eagerly
from jaxfit._parallel.programs import partial_program, program
from jaxfit._trees.table import Trees

_BLOCK_CELLS = 2**21
"""A larger table goes in blocks of about this many cells."""
_TREE_LEAVES, _MODEL_LEAVES = 2**7, 2**19
"""A tree is padded to at least this many leaves, and then a model to at least this many in all."""


class PaddedTrees(NamedTuple):
    """The arrays of `(rounds, K)` trees that the kernels read. Their padding is zeros."""

    splits: Splits
    children: Array
    value: Array

    @classmethod
    def of(cls, trees: Trees) -> Self:
        """Pad trees of NumPy arrays."""
        n_rounds, n_outputs, n_leaves = trees.value.shape
        n_leaves = max(n_leaves, _TREE_LEAVES)
        room = _MODEL_LEAVES // (n_outputs * n_leaves)
        n_rounds = room if n_rounds < room else 1 << n_rounds.bit_length()
        nodes = n_rounds, n_outputs, n_leaves - 1
        feature, cut, missing_left, left_levels = trees.splits
        splits = Splits._make(
            [padded(field, nodes) for field in (feature, cut, missing_left)]
            + [padded(left_levels, (*nodes, _kernels.n_words(MAX_BINS)))]
        )
        return cls(
            splits=splits,
            children=padded(trees.children, (*nodes, 2)),
            value=padded(trees.value, (n_rounds, n_outputs, n_leaves)),
        )


class PaddedStage:
    """Trees and their binning, which `is_plain`, ready to predict for rows on the host."""

    def __init__(self, columns: Binning, trees: Trees) -> None:
        """From NumPy arrays."""
        centres, edges, is_categorical = columns.for_kernel(np)
        widened = np.pad(edges, ((0, 0), (0, MAX_BINS - columns.max_bins)), constant_values=np.inf)
        flags = np.zeros(len(edges), bool) if is_categorical is None else is_categorical
        self._columns = ColumnBins._make([centres, widened, flags])
        self._trees, self._n_rounds = jax.device_put(PaddedTrees.of(trees)), len(trees.value)
        self._programs: dict[tuple[int, int, bool], Callable[..., Array]] = {}

    def total_value(self, X: np.ndarray) -> np.ndarray:
        """The `(K, n)` sums of the leaf values that `(n, p)` rows reach."""
        n, p = X.shape
        size, width = block_shape(n, p)
        # Small tables all go in float64, so that their dtype does not decide the program either.
        is_narrow = n > SMALL_ROWS and X.dtype == self._columns.edges.dtype
        block, totals = aligned((size, width), X.dtype if is_narrow else np.float64, np.empty), []
        with jax.enable_x64(True):
            run = self._programs.get((size, width, is_narrow))
            if run is None:
                run = self._programs[size, width, is_narrow] = self._program(block)
            for first in range(0, max(n, 1), size):
                n_rows = min(size, n - first)
                block[:n_rows, :p] = X[first : first + size]
                sums = run(block, np.array([n_rows, p, self._n_rounds], np.int32))
                totals.append(np.asarray(sums)[:, :n_rows])
        return totals[0] if len(totals) == 1 else np.concatenate(totals, axis=1)

    @eagerly
    def _program(self, block: np.ndarray) -> Callable[..., Array]:
        """`_total_value` of this model, for blocks like this one."""
        columns = jax.tree.map(lambda a: padded(a, (block.shape[1], *a.shape[1:])), self._columns)
        model = jax.device_put(columns), self._trees
        return partial_program(_total_value, model, block, np.zeros(3, np.int32))


def block_shape(n: int, p: int) -> tuple[int, int]:
    """The numbers of rows and columns in each padded block of an `(n, p)` table."""
    if n <= SMALL_ROWS and p <= SMALL_COLUMNS:
        return SMALL_ROWS, SMALL_COLUMNS
    return max(_BLOCK_CELLS // p, 256), p


def padded(array: Data, shape: tuple[int, ...]) -> Any:
    """A copy of `array` in the corner of zeros, which take no memory until they are written.

    It begins at a page, so JAX on a CPU takes it without a copy.
    """
    pages = mmap.mmap(-1, math.prod(shape) * array.dtype.itemsize, access=mmap.ACCESS_COPY)
    result = np.ndarray(shape, array.dtype, pages)
    result[tuple(map(slice, array.shape))] = array
    return result


@program()
def _total_value(model: tuple[ColumnBins, PaddedTrees], values: Array, counts: Array) -> Array:
    columns, trees = model
    capacity = TreeCapacity(trees.value.shape[-1], best_first=True)
    return _kernels.predict_values(values, columns, *trees, counts, capacity)
