"""The contracts of the kernels for linear fits. A table is `(k, n)`: its columns, by rows.

Only the products with a matrix have a CUDA form. XLA's own code serves for the rest.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import native
from jaxfit._kernels.choice import Kernel, is_native
from jaxfit._kernels.gpu import passes as gpu_passes
from jaxfit._kernels.reference import algebra
from jaxfit._kernels.rows import is_split, total
from jaxfit._kernels.tables import Constraints, Metric, rounding_level

_MOST_MULTIPLIED, _MOST_FACTORED = 256, 32
"""With more columns than these, XLA's matrix product and LAPACK are the faster."""


def _differentiable(
    reference: Callable, cpu: Callable, most: float = float("inf"), cuda: Callable | None = None
) -> Callable:
    """A kernel with its reference's derivatives, for a first argument of up to `most` rows."""
    kernel = jax.custom_jvp(lambda *arguments: Kernel(reference, cpu, cuda)(*arguments))
    kernel.defjvp(functools.partial(jax.jvp, reference))

    def call(*arguments: Any) -> Array:
        return (kernel if is_native() and len(arguments[0]) <= most else reference)(*arguments)

    return call


_combine_columns = _differentiable(algebra.combine_columns, native.combine_columns)
_combine_rows = _differentiable(algebra.combine_rows, native.combine_rows)
_gram = _differentiable(algebra.gram, native.gram, _MOST_MULTIPLIED, gpu_passes.gram)
_row_lengths = _differentiable(
    algebra.row_lengths, native.row_lengths, _MOST_MULTIPLIED, gpu_passes.row_lengths
)
_invert = _differentiable(jnp.linalg.inv, native.invert, _MOST_FACTORED)
_QUADRATIC = Kernel(algebra.minimise_quadratic, native.minimise_quadratic)


def combine_columns(columns: Array, coef: Array) -> Array:
    """The `(n,)` sum of finite columns, each times its entry of `coef`. It has derivatives."""
    return _combine_columns(columns, coef)


def combine_rows(columns: Array, weights: Array) -> Array:
    """The `(k,)` sum of the rows, each times its weight. It has derivatives."""
    return total(_combine_rows(columns, weights))


def weighted_sum(values: Array | int, weights: Array) -> Array:
    """`combine_rows` of one column. XLA would compile four loops for it, and the kernel is none."""
    return combine_rows(jnp.broadcast_to(values, (1, len(weights))).astype(weights.dtype), weights)[
        0
    ]


def gram(columns: Array, weights: Array, basis: Array | None = None) -> Array:
    """The `(k, k)` sum of each row's outer product with itself, times its weight.

    Rows are first taken into the `(k, k)` basis, if there is one. It has derivatives.
    """
    return total(_gram(columns, weights, *([] if basis is None else [basis])))


def row_lengths(columns: Array, basis: Array, middle: Array) -> Array:
    """Each row's `(n,)` squared length under `basis @ middle @ basis.T`. It has derivatives."""
    return _row_lengths(columns, basis, middle)


def invert(matrix: Array) -> Array:
    """The inverse of a `(k, k)` matrix. It has derivatives."""
    return _invert(matrix)


def factorise(columns: Any, weights: Array, ridge: Array, gram_of: Callable = gram) -> Metric:
    """The inverse of `gram(columns, weights) + diag(ridge)`, whatever its rank and conditioning.

    A table that is no array brings its own `gram_of`.
    """
    tolerance = jnp.asarray(4 * rounding_level(columns.dtype), columns.dtype)
    kernel: Any = functools.partial(algebra.factorise, gram=gram_of)
    if gram_of is gram and len(columns) <= _MOST_FACTORED and not is_split():
        kernel = Kernel(kernel, native.factorise)
    return kernel(*lax.stop_gradient((columns, weights, ridge)), tolerance)


def minimise_quadratic(matrix: Array, pull: Array, start: Array, limits: Constraints) -> Array:
    """The `(k,)` x under `limits` that minimises `d @ matrix @ d / 2 - pull @ d`, `d = x - start`.

    `matrix` is positive definite, and `start` lies within the bounds. Zeros and bounds are exact.
    """
    return _QUADRATIC(*lax.stop_gradient((matrix, pull, start, limits)))
