"""One shape for all small tables, so that they share their compiled programs.

Compiling a fit takes a thousand times as long as fitting a small table. So such a table is padded
with rows of weight zero and with columns of zeros, which the native kernels skip. A column of zeros
has no penalty and adds nothing to the rank. Its coefficient stays zero, and the host drops it.
"""

import numpy as np

from jaxfit._data.precision import Data
from jaxfit._data.rows import SMALL_COLUMNS, SMALL_ROWS
from jaxfit._kernels import is_native
from jaxfit._parallel.devices import has_accelerator


def is_small(n_rows: int, n_columns: int) -> bool:
    """Whether a dense table of this size fits in the shared shape, and would cost little there."""
    fits = n_rows <= SMALL_ROWS and n_columns <= SMALL_COLUMNS
    return fits and is_native() and not has_accelerator()


def widened(values: Data, n_columns: int) -> np.ndarray:
    """Pad the last axis of concrete `values` with zeros, to `n_columns`."""
    padded = np.zeros((*values.shape[:-1], n_columns), values.dtype)
    padded[..., : values.shape[-1]] = values
    return padded
