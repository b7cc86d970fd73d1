"""Reading a table that arrives in blocks of rows, from any source and as often as needed."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxfit._data import tables
from jaxfit._data.sparse import is_sparse
from jaxfit._jax.pytree import is_traced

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
        names = tables.column_names(block)
        if not self.n_columns:
            rows = tables.as_table(block, "X")
            self.names, self.n_columns = names, rows.shape[1]
        elif self.names and set(names or ()) == set(self.names):
            rows = tables.as_fitted_table(block, self.n_columns, self.names)
        elif names or self.names:
            found, first = (
                f"the columns {list(own)}" if own else "no column names"
                for own in (names, self.names)
            )
            raise ValueError(f"X has {found}, but the first block has {first}.")
        elif (rows := tables.as_table(block, "X")).shape[1] != self.n_columns:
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
