"""The one kernel that runs on NumPy's arrays: centring a table and transposing it.

XLA cannot run it, since it would copy the user's table first, and has no float64 unless
`jax_enable_x64` is set. So the reference is in NumPy, and the C++ is called directly.
"""

import ctypes

import numpy as np

from jaxfit._kernels import library
from jaxfit._kernels.choice import is_native

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


def centre_columns(
    table: np.ndarray, weights: np.ndarray, centres: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """Write `(table - centres[0] - centres[1]).T` to `out`, with zeros in the rows of weight zero.

    The first difference is taken before it is rounded to the dtype of `out`.

    Args:
        table: `(n, p)` numbers of any dtype and layout.
        weights: `(n,)`.
        centres: `(2, p)`, in the dtype of `out`.
        out: `(p, n)` floats.

    Returns:
        The `(p,)` largest absolute values that were written. A column with a NaN gives NaN.
    """
    (n, p), built = table.shape, library.load() if is_native() else ""
    if (weights.shape, centres.shape, out.shape) != ((n,), (2, p), (p, n)):
        raise ValueError("centre_columns: a buffer has the wrong shape")
    are_floats = all(array.dtype in _FLOATS and array.flags.aligned for array in (table, out))
    is_writable = out.flags.writeable and out.strides[1] == out.itemsize
    if isinstance(built, str) or not (are_floats and is_writable):
        return reference(table, weights, centres, out)
    weights, centres = (np.require(array, out.dtype, ["C", "A"]) for array in (weights, centres))
    largest = np.empty(p, out.dtype)
    sizes = n, p, *table.strides, out.strides[0], table.itemsize, out.itemsize
    built.jaxfit_centre_columns(
        *(ctypes.c_void_p(array.ctypes.data) for array in (table, weights, centres, out, largest)),
        *map(ctypes.c_int64, sizes),
    )
    return largest


@np.errstate(over="ignore", invalid="ignore")
def reference(
    table: np.ndarray, weights: np.ndarray, centres: np.ndarray, out: np.ndarray
) -> np.ndarray:
    """`centre_columns` in NumPy."""
    np.subtract(table.T, centres[0, :, None], out=out, casting="unsafe", order="C")
    out -= centres[1, :, None]
    out[:, weights == 0] = 0
    return np.maximum(out.max(axis=1), -out.min(axis=1))
