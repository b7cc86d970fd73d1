"""Whether a user's curve or loss treats each row by itself, so that its rows can be padded.

Trying the function on some numbers would prove nothing, since a parameter of zero can hide a mean
over the rows. So it is traced with a symbolic number of rows, and every operation on that axis must
be one that is known to keep the rows apart. Where in doubt the answer is no, which costs only a
compilation for each number of rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim, symbolic_shape
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxfit._data.precision import Data
from jaxfit._parallel.hashes import inner_jaxprs

_ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp complex conj convert_element_type copy cos cosh digamma div
    eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le
    le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg not or polygamma polynomial pow
    real regularized_incomplete_beta rem round rsqrt select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor zeta
"""
_ALONG_OTHER_AXES = """
    argmax argmin broadcast_in_dim concatenate dot_general dynamic_slice reduce_and reduce_max
    reduce_min reduce_or reduce_prod reduce_sum slice split squeeze stack transpose unstack
"""
"""If one of these acts along the rows, it removes their axis or changes its length."""
_CALLS = "checkpoint", "cond", "custom_jvp_call", "jit", "remat2", "while"
"""These do only what the jaxprs inside them do."""
_KEEP_ROWS_APART = frozenset((_ELEMENTWISE + _ALONG_OTHER_AXES).split())


def is_rowwise(model: Callable[[Any, Any], Array], params: Any, X: Any, n_rows: int) -> bool:
    """Whether each value of `model(params, X)` depends on its own row of `X`, and on no other.

    The rows of a leaf of `X` are its first axis of length `n_rows`, if it has one.
    """

    def with_any_rows(leaf: Data) -> jax.ShapeDtypeStruct:
        shape = list(leaf.shape)
        if n_rows in shape:
            shape[shape.index(n_rows)] = _any_rows()
        return jax.ShapeDtypeStruct(shape, jax.typeof(leaf).dtype)

    try:
        trace = jax.make_jaxpr(lambda *arguments: jnp.asarray(model(*arguments)))
        traced, as_given = trace(params, jax.tree.map(with_any_rows, X)), trace(params, X)
    except Exception:
        # The function holds an array of rows, or needs their number. It may raise anything.
        return False
    # Python may branch on the number of rows, and a symbol equals no number.
    if _arithmetic(traced.jaxpr) != _arithmetic(as_given.jaxpr):
        return False
    return traced.out_avals[0].shape == (_any_rows(),) and _keeps_rows_apart(traced.jaxpr)


def with_rows_repeated(X: Any, n_rows: int, n_padded: int) -> Any:
    """Pad the rows of `X` with copies of the last. Zeros could lie outside the curve's domain."""

    def pad(leaf: Data) -> Data:
        if n_rows not in leaf.shape:
            return leaf
        return np.take(np.asarray(leaf), np.arange(n_padded), leaf.shape.index(n_rows), mode="clip")

    return jax.tree.map(pad, X)


@functools.cache
def _any_rows() -> Any:
    """One symbol serves all calls, so that JAX reuses its traces of `jnp` functions."""
    return symbolic_shape("rows")[0]


def _arithmetic(jaxpr: Jaxpr) -> list[object]:
    """The elementwise operations on floats, with the numbers and the arrays that they are given.

    Indexing is left out, since JAX traces it in another way for a symbolic size.
    """
    steps: list[object] = [v.aval for v in jaxpr.constvars if _is_float(v)]
    for equation in jaxpr.eqns:
        if equation.primitive.name in _ELEMENTWISE.split() and _is_float(equation.outvars[0]):
            numbers = [str(value.val) for value in equation.invars if isinstance(value, Literal)]
            steps.append((equation.primitive.name, numbers))
        for inner in inner_jaxprs(equation):
            steps += _arithmetic(getattr(inner, "jaxpr", inner))
    return steps


def _is_float(variable: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, jnp.floating)


def _keeps_rows_apart(jaxpr: Jaxpr) -> bool:
    return all(
        _is_safe(equation) and all(map(_keeps_rows_apart, inner_jaxprs(equation)))
        for equation in jaxpr.eqns
    )


def _is_safe(equation: JaxprEqn) -> bool:
    """Whether one operation keeps the rows apart, given that any jaxprs inside it do."""
    name = equation.primitive.name
    inputs, outputs = (
        [getattr(variable.aval, "shape", ()) for variable in variables]
        for variables in (equation.invars, equation.outvars)
    )
    if name == "dim_as_value":
        # The number of rows enters a formula, as in `x / x.size`.
        return False
    if name == "scan":
        return not is_symbolic_dim(equation.params["length"])
    if name in _CALLS or not any(map(_symbols, inputs + outputs)):
        return True
    if any(_symbols(shape) != [_any_rows()] for shape in outputs):
        return False
    if name == "gather":
        # Rows may look values up in a table, or have columns picked, but may not pick other rows.
        return not all(map(_symbols, inputs))
    if name == "cumsum":
        return not is_symbolic_dim(inputs[0][equation.params["axis"]])
    if name == "reshape":
        is_in_order = equation.params["dimensions"] is None
        return is_in_order and _size_before_rows(inputs[0]) == _size_before_rows(outputs[0])
    return name in _KEEP_ROWS_APART


def _symbols(shape: tuple[Any, ...]) -> list[Any]:
    return list(filter(is_symbolic_dim, shape))


def _size_before_rows(shape: tuple[Any, ...]) -> int:
    return math.prod(shape[: shape.index(_any_rows())])
