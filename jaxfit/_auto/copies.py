"""Finding the rows of a table that are copies of one another, as after a join or a bootstrap.

A model that has seen one copy predicts the other perfectly, so copies must share a fold. But in a
table with few distinct rows, independent ones are equal by chance, and so will new ones be. Those
must stay apart, or a model would get no credit for learning what they have in common.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data
from jaxfit._data.samples import Sample
from jaxfit._data.sparse import Matrix, is_sparse
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._parallel.programs import program

_FEW_REPEATS = 5
"""If the average row of `X` comes more often than this, new rows will repeat it too."""
_COMMON_SHARE = 0.02
"""Equal rows that make up more of the table than this are a common case, such as an empty row."""
_ODDS_RATIO = 20
"""With copies, equal rows of `X` have equal targets at over this many times the odds of any two."""
_BLOCK_CELLS = 2**16
_SEEDS = 0x243F6A88, 0x85A308D3


def find_copies(data: Dataset, counts: np.ndarray) -> np.ndarray | None:
    """`(n,)`: for a row that has copies, the number of the first of them, and otherwise -1.

    Copies are equal in `X` and in `y`. A row also stands for as many copies as its entry of the
    `(n,)` counts. The result is None if the table has no copies, or is split over devices.
    """
    X = data.X._by_row if isinstance(data.X, BinnedTable) else data.X
    if is_spread((X, data.y)) or not counts.any():
        return None
    targets = [np.asarray(leaf).reshape(len(counts), -1) for leaf in jax.tree.leaves(data.y)]
    # A long table is sorted only if its sample holds copies, as it does if there are many.
    sample = Sample.of(counts)
    rows = np.unique(sample.rows)
    y_keys = _row_keys(np.hstack([leaf[rows] for leaf in targets], dtype=np.float64))
    x_keys = _row_keys(X)[rows] if sample.is_whole else _row_keys(X[rows])
    sets = _sets_of_copies(x_keys, y_keys, counts[rows])
    if sets is not None and not sample.is_whole:
        rows = np.flatnonzero(counts)
        y_keys = _row_keys(np.hstack(targets, dtype=np.float64))
        sets = _sets_of_copies(_row_keys(X)[rows], y_keys[rows], counts[rows])
    if sets is None:
        return None
    firsts = np.full(len(counts), -1)
    firsts[rows] = np.where(sets >= 0, rows[sets], -1)
    return firsts


def _sets_of_copies(
    x_keys: np.ndarray, y_keys: np.ndarray, counts: np.ndarray
) -> np.ndarray | None:
    """`find_copies` for `(m,)` keys of the rows of `X` and `y`, and their positive counts."""

    def equal_rows(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first that has its key, and how many have."""
        _, firsts, index = np.unique(keys, return_index=True, return_inverse=True)
        return firsts[index], np.bincount(index, counts)[index]

    (firsts, n_equal), n = equal_rows(x_keys + np.uint64(3) * y_keys), counts.sum(dtype=np.float64)
    is_copy = (n_equal > 1) & (n_equal <= max(_COMMON_SHARE * n, _FEW_REPEATS))
    if not is_copy.any():
        return None
    (_, n_same_x), (_, n_same_y) = equal_rows(x_keys), equal_rows(y_keys)
    if n > _FEW_REPEATS * round((counts / n_same_x).sum()):
        return None
    # The chance that another row has the same target: one with the same `X`, and any one.
    has_twin = n_same_x > 1
    by_twin = np.average((n_equal - 1)[has_twin] / (n_same_x - 1)[has_twin], 0, counts[has_twin])
    by_any = np.average((n_same_y - 1) / (n - 1), 0, counts)
    if by_twin * (1 - by_any) <= _ODDS_RATIO * by_any * (1 - by_twin):
        return None
    return np.where(is_copy, firsts, -1)


def _row_keys(X: Matrix) -> np.ndarray:
    """A 64-bit hash of each row of a dense or sparse table. One on a device is hashed there."""
    if is_sparse(X):
        words = _as_words(X.data[:, None])
        places = X.indices[:, None] * words.shape[1] + np.arange(words.shape[1])
        hashes = (_mixed(words, places, seed).sum(axis=1, dtype=np.uint32) for seed in _SEEDS)
        totals = (np.pad(part.cumsum(dtype=np.uint32), (1, 0)) for part in hashes)
        high, low = (np.diff(total[X.indptr]) for total in totals)
    elif is_resident(X):
        high, low = jax.device_get(_hashes_on_device(X))
    else:
        table, size = np.asarray(X), max(_BLOCK_CELLS // X.shape[1], 1)
        blocks = (np.ascontiguousarray(table[i : i + size]) for i in range(0, len(table), size))
        high, low = map(np.concatenate, zip(*map(_hashes, blocks), strict=True))
    return high.astype(np.uint64) << np.uint64(32) | low


def _hashes(table: Any) -> list[Any]:
    """Two `(n,)` hashes of 32 bits, which JAX has at either precision."""
    words = _as_words(table)
    places = np.arange(words.shape[1])[None]
    return [_mixed(words, places, seed).sum(axis=1, dtype=np.uint32) for seed in _SEEDS]


@program()
def _hashes_on_device(table: Data) -> list[Array]:
    return _hashes(table)


def _as_words(table: Any) -> Any:
    """The bits of an `(n, p)` table as uint32, with one or more columns for each of its own."""
    return (table.astype(np.float32) if table.dtype.itemsize < 4 else table).view(np.uint32)


def _mixed(words: Any, places: np.ndarray, seed: int) -> Any:
    """A hash of each word and its place in the row. A sum of those is a hash of the row."""

    def scrambled(bits: Any) -> Any:
        for _ in range(2):
            bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x45D9F3B)
        return bits ^ (bits >> np.uint32(16))

    return scrambled(words ^ scrambled(places.astype(np.uint32) + np.uint32(seed)))
