"""Trees and rows on the host, padded so that one compiled program explains all small tables.

The native kernels are told how many rows, columns and rounds are not padding, and never touch the
rest. So padding costs no time, and only address space.
"""

import math
import mmap
from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array

from jaxfit import _kernels
from jaxfit._data.bins import MAX_BINS
from jaxfit._data.precision import Data
from jaxfit._data.rows import SMALL_COLUMNS, SMALL_ROWS
from jaxfit._kernels import Splits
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
