"""Products with a table of `(k, n)` columns, where `n` is far the larger."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxfit._kernels.rows import sum_rows
from jaxfit._kernels.tables import Constraints, Metric

_BLOCK_ROWS = 4096
"""The rounding errors of a block's products stay small."""
_SLABS, _LEAST_SLAB_CELLS = 8, 2**22
"""Many blocks are taken at once. A large table is cut only to bound its copies."""


def dot(a: Array, b: Array) -> Array:
    """`a @ b` with every digit. The default on GPU and TPU keeps fewer than float32 holds."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def combine_columns(columns: Array, coef: Array) -> Array:
    return dot(coef, columns)


def combine_rows(columns: Array, weights: Array) -> Array:
    # XLA's CPU matrix-vector product keeps one running total, which was off by 1,300 units in the
    # last place on a million sorted rows. Its sums are off by 10.
    return (columns * weights[None]).sum(axis=1)


def gram(columns: Array, weights: Array, basis: Array | None = None) -> Array:
    def block(part: Array, weights: Array) -> Array:
        if basis is not None:
            part = dot(basis.T, part)
        return dot(part * weights[None], part.T)

    if len(weights) <= 2 * _BLOCK_ROWS:
        return block(columns, weights)
    whole, rest = _in_blocks(block, columns, weights)
    return whole.sum(axis=0) + rest


def row_lengths(columns: Array, basis: Array, middle: Array) -> Array:
    def block(part: Array) -> Array:
        turned = dot(basis.T, part)
        return (dot(middle.T, turned) * turned).sum(axis=0)

    if columns.shape[1] <= 2 * _BLOCK_ROWS:
        return block(columns)
    return jnp.append(*_in_blocks(block, columns))


def _in_blocks(function: Callable[..., Array], *arrays: Array) -> tuple[Array, Array]:
    """The stacked results for whole blocks along the arrays' last axis, and that for the rest."""
    k, n = arrays[0].shape
    size = min(max(_BLOCK_ROWS, 8 * k), n)

    def block(start: Array) -> Array:
        return function(*(lax.dynamic_slice_in_dim(own, start, size, -1) for own in arrays))

    starts = jnp.arange(n // size) * size
    at_once = max(-(-len(starts) // _SLABS), _LEAST_SLAB_CELLS // (k * size))
    whole = lax.map(block, starts, batch_size=at_once)
    return whole, function(*(own[..., n - n % size :] for own in arrays))


def factorise(
    columns: Array, weights: Array, ridge: Array, tolerance: Array, *, gram: Callable
) -> Metric:
    """One pass over `(k, n)` columns where they are well conditioned, and two where not."""
    plain = gram(columns, weights)
    total = sum_rows(weights)
    sizes = jnp.sqrt(jnp.diag(plain) / jnp.where(total > 0, total, 1))
    matrix = plain + jnp.diag(ridge)
    present = jnp.diag(matrix) > 0
    unit = jnp.where(present, lax.rsqrt(jnp.diag(matrix)), 0)
    scaled = unit[:, None] * matrix * unit[None] + jnp.diag(~present)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = solve_triangular(lax.linalg.cholesky(scaled), identity, lower=True)
    easy = jnp.square(inverse).sum(axis=0).max() < jnp.finfo(matrix.dtype).eps ** (-1 / 3)

    def reveal(
        columns: Any, weights: Array, ridge: Array, matrix: Array, tolerance: Array
    ) -> tuple:
        def in_basis(basis: Array) -> Array:
            return gram(columns, weights, basis) + dot(basis.T * ridge[None], basis)

        return _reveal_rank(in_basis, matrix, tolerance)

    by_cholesky = unit[:, None] * inverse.T, identity * present[None]
    given = columns, weights, ridge, matrix, tolerance
    root, projector = seldom(~easy, reveal, given, otherwise=by_cholesky)
    return Metric(root, projector, sizes, total)


def _reveal_rank(in_basis: Callable, matrix: Array, tolerance: Array) -> tuple[Array, Array]:
    """The root and the projector, from a singular value decomposition of the columns.

    A Gram matrix hides singular values below `sqrt(eps)`. A second one, of the columns as the
    first whitens them, resolves those down to near `eps`.
    """
    eps = jnp.finfo(matrix.dtype).eps
    to_standard, from_standard = _standardisation(matrix)
    values, vectors = jnp.linalg.eigh(dot(from_standard.T, dot(matrix, from_standard)))
    lengths = jnp.sqrt(jnp.maximum(values, eps * values[-1]))
    values, turn = jnp.linalg.eigh(in_basis(dot(from_standard, vectors / lengths[None])))
    factor = dot(turn.T, (vectors * lengths[None]).T) * jnp.sqrt(jnp.abs(values))[:, None]
    _, singular, directions = jnp.linalg.svd(factor)
    kept = singular > tolerance * singular[0]
    basis = dot(from_standard, directions.T)
    root = jnp.where(kept[None], basis / singular[None], 0)
    dropped = dot(jnp.where(kept[None], 0, basis), dot(directions, to_standard))
    present = jnp.diag(matrix) > 0
    projector = jnp.eye(len(matrix), dtype=matrix.dtype) - dropped
    return root * present[:, None], projector * (present[:, None] & present[None])


def _standardisation(matrix: Array) -> tuple[Array, Array]:
    """Maps of coefficients to and from those on columns of mean 0 and variance 1."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    means = (matrix[0] / jnp.where(matrix[0, 0] > 0, matrix[0, 0], 1)).at[0].set(0)
    squares = jnp.diag(matrix)
    # Rounding in a column that is constant where there is weight must not be blown up to a signal.
    spreads = jnp.sqrt(jnp.maximum(squares - means * matrix[0], squares / 100))
    spreads = jnp.where(squares > 0, spreads, 1)
    shift = jnp.outer(identity[0], means)
    return spreads[:, None] * (identity + shift), (identity - shift) / spreads[None]


_LEAST_BATCHES = 32
"""At most 1/32 of the lanes are gathered at once, which bounds the copies of their arguments."""
_MOST_AT_ONCE = 4096
"""Enough to fill a GPU. The workspace of its batched decompositions overflows near two million."""


def seldom(is_needed: Array, function: Callable, arguments: tuple, otherwise: Any) -> Any:
    """`function(*arguments)` if the scalar `is_needed`, and else `otherwise`. No derivatives.

    Under `vmap`, a `cond` would run the function for every lane, and a loop would if any needed it.
    This gathers the lanes that need it, a few at a time. It must close over nothing traced.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(*leaves: Array) -> Any:
        return function(*jax.tree.unflatten(structure, leaves))

    return _in_lanes(of_leaves, [()] * len(leaves))(is_needed, leaves, otherwise)


def _in_lanes(function: Callable, axes: list[tuple[int, ...]]) -> Callable:
    """`seldom` for flags of any shape. `axes` says with which of their axes each array begins."""

    @custom_vmap
    def call(is_needed: Array, arrays: list[Array], otherwise: Any) -> Any:
        if not is_needed.ndim:
            return lax.cond(is_needed, lambda: function(*arrays), lambda: otherwise)
        if not is_needed.size:
            return otherwise
        size = min(-(-is_needed.size // _LEAST_BATCHES), _MOST_AT_ONCE)

        def one_lane(lane: tuple[Array, ...]) -> Any:
            pairs = zip(arrays, axes, strict=True)
            return function(
                *(array[tuple(lane[axis] for axis in varied)] for array, varied in pairs)
            )

        def advance(state: tuple[Array, Any]) -> tuple[Array, Any]:
            is_waiting, results = state
            lanes = jnp.nonzero(is_waiting, size=size, fill_value=is_waiting.shape)
            found = jax.vmap(one_lane)(lanes)
            results = jax.tree.map(
                lambda old, new: old.at[lanes].set(new, mode="drop"), results, found
            )
            return is_waiting.at[lanes].set(False, mode="drop"), results

        return lax.while_loop(lambda state: state[0].any(), advance, (is_needed, otherwise))[1]

    @call.def_vmap
    def _(
        size: int, are_batched: list, is_needed: Array, arrays: list[Array], otherwise: Any
    ) -> tuple:
        def batched(array: Array, is_batched: bool) -> Array:
            return array if is_batched else jnp.broadcast_to(array, (size, *array.shape))

        is_needed, otherwise = jax.tree.map(batched, [is_needed, otherwise], list(are_batched[::2]))
        pairs = zip(axes, are_batched[1], strict=True)
        outer = [
            (0,) * is_batched + tuple(axis + 1 for axis in varied) for varied, is_batched in pairs
        ]
        results = _in_lanes(function, outer)(is_needed, arrays, otherwise)
        return results, jax.tree.map(lambda _: True, results)

    return call


class _State(NamedTuple):
    x: Array
    pull: Array
    sign: Array
    """The side of zero that a free coordinate is on, or 0 if it is held."""
    turns_left: Array


def minimise_quadratic(matrix: Array, pull: Array, start: Array, limits: Constraints) -> Array:
    l1, lower, upper = limits
    unit = lax.rsqrt(jnp.diag(matrix))
    scaled = unit[:, None] * matrix * unit[None]

    def turn(state: _State) -> _State:
        x, pull, sign, turns_left = state
        free = sign != 0
        factor = lax.linalg.cholesky(scaled * (free[:, None] & free[None]) + jnp.diag(~free))
        move = unit * cho_solve((factor, True), jnp.where(free, unit * (pull - l1 * sign), 0))
        stop = jnp.where(move > 0, upper, lower)
        stop = jnp.where((l1 > 0) & (move * sign < 0) & (stop * sign < 0), 0, stop)
        capacity = jnp.where(move == 0, 1, (stop - x) / move)
        share = jnp.clip(capacity.min(), 0, 1)
        blocked = (capacity <= share) & (share < 1)
        x, pull = jnp.where(blocked, stop, x + share * move), pull - dot(matrix, share * move)

        up = jnp.where(x < upper, pull - jnp.where(x >= 0, l1, -l1), 0)
        down = jnp.where(x > lower, -pull - jnp.where(x <= 0, l1, -l1), 0)
        excess = jnp.maximum(up, down)
        is_real = ~free & (share == 1) & (excess > 4 * jnp.finfo(x.dtype).eps * jnp.abs(pull))
        strain = jnp.where(is_real, excess * unit, 0)
        freed = strain > strain.max() / 2
        sign = jnp.where(freed, jnp.sign(jnp.where(x == 0, up - down, x)), sign * ~blocked)
        return _State(x, pull, sign, jnp.where((blocked | freed).any(), turns_left - 1, 0))

    sign = jnp.where(limits.holds(start), 0, jnp.where(start < 0, -1, 1)).astype(start.dtype)
    first = _State(start, pull, sign, jnp.int32(10 * len(start) + 50))
    return lax.while_loop(lambda state: state.turns_left > 0, turn, first).x
