"""The kernels of linear fits, with what each computes.

A table here is `(k, n)`: `k` columns of `n` rows, stored column by column. Only `gram` and
`row_lengths` have CUDA versions, since XLA's own GPU code is as good for the rest.

The C++ skips the last rows if they have no weight, and the last columns if they are zero. So a
table costs little more for being padded.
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
from jaxfit._kernels.rows import from_each, is_split, total
from jaxfit._kernels.tables import Constraints, FactoredStep, InverseGramFactor, rounding_level

_MOST_MULTIPLIED, _MOST_FACTORED = 256, 33
"""Beyond these numbers of columns, XLA's matrix product and LAPACK are faster than the C++."""


def _differentiable(
    reference: Callable, cpu: Callable, most: float = float("inf"), cuda: Callable | None = None
) -> Callable:
    """A kernel that takes its derivatives from its reference.

    If the first argument is longer than `most`, the reference computes the value too.
    """
    kernel = jax.custom_jvp(lambda *arguments: Kernel(reference, cpu, cuda)(*arguments))
    kernel.defjvp(functools.partial(jax.jvp, reference))

    def call(*arguments: Array) -> Array:
        return (kernel if is_native() and len(arguments[0]) <= most else reference)(*arguments)

    return call


_combine_columns = _differentiable(algebra.combine_columns, native.combine_columns)
_combine_rows = _differentiable(algebra.combine_rows, native.combine_rows)
_gram = _differentiable(algebra.gram, native.gram, _MOST_MULTIPLIED, gpu_passes.gram)
_row_lengths = _differentiable(
    algebra.row_lengths, native.row_lengths, _MOST_MULTIPLIED, gpu_passes.row_lengths
)
_invert = _differentiable(jnp.linalg.inv, native.invert, _MOST_FACTORED)
_MAXIMUM = Kernel(jnp.max, native.maximum)
_STEP = Kernel(algebra.step_from_factor, native.step_from_factor)
_QUADRATIC = Kernel(algebra.minimise_quadratic, native.minimise_quadratic)


def combine_columns(columns: Array, coef: Array) -> Array:
    """The `(n,)` product `coef @ columns`, for finite columns. It has derivatives."""
    return _combine_columns(columns, coef)


def combine_rows(columns: Array, weights: Array) -> Array:
    """The `(k,)` product `columns @ weights`. It has derivatives."""
    return total(_combine_rows(columns, weights))


@jax.jit
def weighted_sum(values: Array | int, weights: Array) -> Array:
    """The sum of `values * weights` over the rows. It has derivatives.

    XLA would compile four loops for such a sum, and has nothing to compile for a kernel. A fit
    takes dozens of these sums, which `jit` traces once.
    """
    column = jnp.broadcast_to(values, (1, len(weights))).astype(weights.dtype)
    return combine_rows(column, weights)[0]


def maximum(values: Array) -> Array:
    """The largest of the `(n,)` floats of the rows. XLA would compile three loops to find it."""
    return from_each(_MAXIMUM(lax.stop_gradient(values))).max(axis=0)


def gram(columns: Array, weights: Array, basis: Array | None = None) -> Array:
    """The `(k, k)` Gram matrix `A @ diag(weights) @ A.T`. It has derivatives.

    `A` is `columns`, or with a `(k, k)` basis, `basis.T @ columns`.
    """
    return total(_gram(columns, weights, *([] if basis is None else [basis])))


def row_lengths(columns: Array, basis: Array, middle: Array) -> Array:
    """For each row `x`, the number `x @ basis @ middle @ basis.T @ x`. It has derivatives."""
    return _row_lengths(columns, basis, middle)


def invert(matrix: Array) -> Array:
    """The inverse of a `(k, k)` matrix. It has derivatives."""
    return _invert(matrix)


def factorise(
    columns: Any, weights: Array, ridge: Array, gram_of: Callable = gram, least: Array | float = 0
) -> InverseGramFactor:
    """Factor the inverse of `gram(columns, weights) + diag(ridge)`, whatever its rank.

    `columns` may be any pytree with a `dtype`, such as a sparse table, if `gram_of` can take it.
    Singular values below rounding level, or below `least` times the largest, count as zero.
    """
    tolerance = jnp.maximum(4 * rounding_level(columns.dtype), least).astype(columns.dtype)
    reference = functools.partial(algebra.factorise, gram=gram_of)
    is_native = gram_of is gram and len(columns) <= _MOST_FACTORED and not is_split()
    arguments = *lax.stop_gradient((columns, weights, ridge)), tolerance
    return Kernel(reference, native.factorise)(*arguments) if is_native else reference(*arguments)


def step_from_factor(factor: InverseGramFactor, descent: Array, rounding: Array) -> FactoredStep:
    """Newton's step for the `(k,)` negative gradient `descent`, where `factor` is the Hessian's.

    The error of an entry of `descent` is `rounding` times its column's size. XLA would compile
    twenty loops for this, which is a sixth of a linear fit's.
    """
    kernel = _STEP if len(descent) <= _MOST_FACTORED else algebra.step_from_factor
    return kernel(*lax.stop_gradient((factor.root, factor.sizes, factor.weight, descent, rounding)))


def minimise_quadratic(
    matrix: Array, descent: Array, start: Array, constraints: Constraints
) -> Array:
    """Minimise `d @ matrix @ d / 2 - descent @ d`, with `d = x - start`, under the constraints.

    `matrix` is positive definite, `descent` is the negative gradient at `start`, and `start` lies
    within the bounds. In the `(k,)` result `x`, zeros and bounds are met exactly.
    """
    return _QUADRATIC(*lax.stop_gradient((matrix, descent, start, constraints)))
