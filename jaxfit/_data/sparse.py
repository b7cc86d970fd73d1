"""Reading SciPy's sparse matrices, in which an absent entry is zero.

Every format becomes one canonical CSR array here, so that no later stage has to allow for others.
"""

from typing import TypeAlias, TypeGuard

import numpy as np
from scipy import sparse

from jaxfit._data.precision import Data

Matrix: TypeAlias = Data | sparse.csr_array
"""An `(n, p)` table of numbers that has been read: a dense array, or a canonical CSR array."""

_MAX_ENTRIES = 2**31 - 2**27
"""Entries are numbered in int32, with room for padding."""
_MOST_COLUMNS = 2**22
"""A fit takes more only if the table has as many entries, since an empty column costs as much."""


def is_sparse(value: object) -> TypeGuard[sparse.csr_array]:
    """Whether `value` is a SciPy sparse array or matrix, of any format."""
    return isinstance(value, sparse.sparray | sparse.spmatrix)


def as_sparse(value: sparse.sparray | sparse.spmatrix, name: str) -> sparse.csr_array:
    """Convert to an `(n, p)` CSR array with sorted columns, no duplicates and no stored zeros.

    A vector is one column. The result may share the caller's memory, which is never written to.
    """
    if value.ndim not in (1, 2) or value.shape[1:] == (0,):
        raise ValueError(f"{name} must have shape (n,) or (n, p) with p >= 1, not {value.shape}.")
    if value.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {value.dtype}.")
    if value.nnz > _MAX_ENTRIES:
        raise ValueError(f"{name} has {value.nnz:,} entries, and the limit is {_MAX_ENTRIES:,}.")
    table = sparse.csr_array(value if value.ndim == 2 else value.reshape((value.shape[0], 1)))
    if not (table.has_canonical_format and table.data.all()):
        table = table.copy()
        table.sum_duplicates()
        table.eliminate_zeros()
    return table


def require_entries(table: object, n_fitted: int = 0) -> None:
    """Refuse a vast and nearly empty sparse `X`, unless a model has that `n_fitted` columns."""
    if is_sparse(table) and table.shape[1] > max(_MOST_COLUMNS, table.nnz, n_fitted):
        raise ValueError(
            f"X has {table.shape[1]:,} columns and {table.nnz:,} entries. Even an empty column "
            f"takes memory, so the limit is {_MOST_COLUMNS:,} columns, or one for each entry. Hash "
            "into fewer, or keep those in use: X[:, np.unique(X.indices)] for a CSR matrix."
        )


def entry_rows(table: sparse.csr_array) -> np.ndarray:
    """The row of each entry of `table.data`, as `table.indices` is its column."""
    return np.repeat(np.arange(table.shape[0], dtype=np.int32), np.diff(table.indptr))
