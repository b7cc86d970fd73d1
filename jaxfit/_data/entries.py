"""A sparse table's entries, as a compiled program takes them."""

from typing import Self

import numpy as np
from scipy import sparse

from jaxfit._data.precision import Wide, widen
from jaxfit._data.sparse import entry_rows
from jaxfit._jax.pytree import Pytree
from jaxfit._kernels import Pattern


class Entries(Pytree):
    pattern: Pattern
    values: Wide
    """`(m,)`."""

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int, n_entries: int) -> Self:
        """A copy, padded to these sizes."""
        starts = np.pad(table.indptr.astype(np.int32), (0, n_rows - table.shape[0]), "edge")
        spare = 0, n_entries - table.nnz
        columns = np.pad(table.indices.astype(np.int32, copy=False), spare)
        return cls(Pattern(starts, columns), widen(np.pad(table.data, spare)))  # type: ignore[arg-type]


def with_full_columns(table: sparse.csr_array, columns: tuple[int, ...]) -> sparse.csr_array:
    """The same table, in which these columns store their zeros."""
    if not columns:
        return table
    rows, places = np.meshgrid(np.arange(table.shape[0], dtype=np.int32), np.int32(columns))
    cells = np.append(entry_rows(table), rows), np.append(table.indices, places)
    return sparse.csr_array((np.pad(table.data, (0, rows.size)), cells), table.shape)
