"""`predict_values` for NumPy's arrays, which calls the C++ directly.

Through XLA, each shape of table and of model would compile a program, the rows would be copied, and
one row would take longer to dispatch than to predict.
"""

import ctypes
import functools
import os
import weakref

import numpy as np

from jaxfit._kernels import library
from jaxfit._kernels.tables import ColumnBins, Splits

_BLOCK_CELLS = 2**23
"""The rows go in blocks of about this many cells. That bounds any copy, and the wait for Ctrl-C."""
_MOST_BINS = 256
_UNSOUND, _OUT_OF_MEMORY = 1, 2


class HostForest:
    """Trees and their binning, as the native kernel keeps them between predictions.

    It gives the same bits as `predict_values`, and centres 64-bit rows. The library must be built.
    """

    def __init__(
        self, columns: ColumnBins, splits: Splits, children: object, leaves: object
    ) -> None:
        self._dtype, (p, n_edges) = np.asarray(leaves).dtype, np.shape(columns.edges)
        n_rounds, n_outputs, n_leaves = np.shape(np.asarray(leaves))
        nodes, n_words = (n_rounds, n_outputs, n_leaves - 1), np.shape(splits.left_levels)[-1]
        flags = np.zeros(p, bool) if columns.is_categorical is None else columns.is_categorical
        # In the order of `HostArrays`.
        arrays = [
            _checked(columns.centres, self._dtype, (p,)),
            _checked(columns.edges, self._dtype, (p, n_edges)),
            _checked(flags, bool, (p,)),
            _checked(splits.feature, np.int32, nodes),
            _checked(splits.cut, np.int32, nodes),
            _checked(splits.missing_left, bool, nodes),
            _checked(splits.left_levels, np.uint32, (*nodes, n_words)),
            _checked(children, np.int32, (*nodes, 2)),
            _checked(leaves, self._dtype, (n_rounds, n_outputs, n_leaves)),
        ]
        if self._dtype.char not in "fd" or n_leaves < 2 or not 0 < n_edges < _MOST_BINS:
            raise ValueError("predict: the trees or the bins are of an unknown kind")
        sizes = p, n_edges + 1, n_words, n_rounds, n_outputs, n_leaves, self._dtype.itemsize
        listed = np.array([*(array.ctypes.data for array in arrays), *sizes], np.uint64)
        self._n_columns, self._n_outputs, self._n_threads = p, n_outputs, _n_threads()
        self._forest = _built().jaxfit_keep_forest(listed.ctypes.data)
        if not self._forest:
            raise MemoryError("predict ran out of memory")
        # Another thread may still be predicting when the process ends.
        weakref.finalize(self, _built().jaxfit_drop_forest, self._forest).atexit = False
        self._arrays = arrays

    def total_value(self, X: np.ndarray) -> np.ndarray:
        """The `(K, n)` sums of the leaf values that `(n, p)` rows of any dtype and layout reach."""
        n, p = X.shape
        if p != self._n_columns:
            raise ValueError("predict: a buffer has the wrong shape")
        sums, size = np.empty((self._n_outputs, n), self._dtype), _BLOCK_CELLS // p + 1
        dtype = self._dtype if X.dtype == self._dtype else np.float64
        for first in range(0, n, size):
            rows = X[first : first + size].astype(dtype, copy=False)
            rows = rows if rows.flags.aligned else rows.copy()
            fault = _built().jaxfit_sum_leaves(
                self._forest,
                rows.ctypes.data,
                len(rows),
                *rows.strides,
                rows.itemsize,
                self._n_threads,
                sums.ctypes.data + first * sums.itemsize,
                n,
            )
            if fault == _UNSOUND:
                raise ValueError("predict: a node points outside its tree or the table")
            if fault == _OUT_OF_MEMORY:
                raise MemoryError("predict ran out of memory")
        return sums


def _checked(values: object, dtype: np.typing.DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    array = np.require(np.asarray(values), dtype, ["C", "A"])
    if array.shape != shape:
        raise ValueError("predict: a buffer has the wrong shape")
    return array


def _n_threads() -> int:
    """As many as XLA has."""
    chosen = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    if chosen.isdigit():
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _built() -> ctypes.CDLL:
    """The library, with the signatures of its functions for a `HostForest`."""
    built, pointer, size = library.load(), ctypes.c_void_p, ctypes.c_int64
    assert not isinstance(built, str)
    built.jaxfit_keep_forest.argtypes, built.jaxfit_keep_forest.restype = [pointer], pointer
    built.jaxfit_drop_forest.argtypes, built.jaxfit_drop_forest.restype = [pointer], None
    built.jaxfit_sum_leaves.argtypes = [pointer, pointer, *[size] * 5, pointer, size]
    return built
