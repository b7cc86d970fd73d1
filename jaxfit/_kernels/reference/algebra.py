"""The linear algebra of linear fits: products with a table, its Gram factor, and the lasso's step.

A table is `(k, n)`: `k` columns of `n` rows, where `n` is far the larger.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxfit._kernels.rows import sum_rows
from jaxfit._kernels.tables import Constraints, FactoredStep, InverseGramFactor

_Result = TypeVar("_Result")
_BLOCK_ROWS = 4096
"""Products are summed in blocks of this many rows, which keeps their rounding errors small."""
_SLABS, _LEAST_SLAB_CELLS = 8, 2**22
"""Blocks are multiplied many at a time. A table of over `_LEAST_SLAB_CELLS` cells goes in up to
`_SLABS` such batches, which bounds the size of its temporary copies."""
_LEAST_BATCHES = 32
"""At most 1/32 of the lanes are gathered at once, which bounds the copies of their arguments."""
_MOST_AT_ONCE = 4096
"""Enough to fill a GPU. The workspace of its batched decompositions overflows near two million."""


def dot(a: Array, b: Array) -> Array:
    """`a @ b` in full precision. By default, GPUs and TPUs keep fewer digits than float32 holds."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def norm(vector: Array) -> Array:
    """The Euclidean norm, which is right even if the squares would overflow or underflow."""
    size = jnp.abs(vector).max()
    return size * jnp.sqrt(jnp.square(vector / jnp.where(size > 0, size, 1)).sum())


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
    """`function` of each whole block of the arrays' last axis, stacked, and of the remainder."""
    k, n = arrays[0].shape
    size = min(max(_BLOCK_ROWS, 8 * k), n)

    def block(start: Array) -> Array:
        return function(*(lax.dynamic_slice_in_dim(array, start, size, -1) for array in arrays))

    starts = jnp.arange(n // size) * size
    at_once = max(-(-len(starts) // _SLABS), _LEAST_SLAB_CELLS // (k * size))
    whole = lax.map(block, starts, batch_size=at_once)
    return whole, function(*(array[..., n - n % size :] for array in arrays))


def factorise(
    columns: Array, weights: Array, ridge: Array, tolerance: Array, *, gram: Callable
) -> InverseGramFactor:
    """Factor the inverse Gram matrix by Cholesky, and correct that if it is ill-conditioned.

    The first takes one pass over the columns, and the correction takes another.
    """
    plain = gram(columns, weights)
    total = sum_rows(weights)
    sizes = jnp.sqrt(jnp.diag(plain) / jnp.where(total > 0, total, 1))
    matrix = plain + jnp.diag(ridge)
    root, inflation = _inverse_cholesky(matrix)
    is_well_conditioned = inflation < jnp.finfo(matrix.dtype).eps ** (-1 / 3)

    def correct(
        columns: Array, weights: Array, ridge: Array, *first_pass: Array
    ) -> tuple[Array, Array]:
        def in_basis(basis: Array) -> Array:
            return gram(columns, weights, basis) + dot(basis.T * ridge[None], basis)

        return _second_pass(in_basis, *first_pass)

    by_cholesky = root, _onto_present(matrix)
    arguments = columns, weights, ridge, matrix, root, inflation, tolerance
    root, projector = _where_needed(~is_well_conditioned, correct, arguments, otherwise=by_cholesky)
    rank = root.any(axis=0).sum(dtype=jnp.int32)
    return InverseGramFactor(root=root, projector=projector, sizes=sizes, weight=total, rank=rank)


def _inverse_cholesky(matrix: Array) -> tuple[Array, Array]:
    """A triangular `root` with `root @ root.T` the inverse, and the largest variance inflation.

    An empty column gets zeros. The inflation is huge or infinite if the others are dependent.
    """
    present = jnp.diag(matrix) > 0
    unit = jnp.where(present, lax.rsqrt(jnp.diag(matrix)), 0)
    scaled = unit[:, None] * matrix * unit[None] + jnp.diag(~present)
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = solve_triangular(lax.linalg.cholesky(scaled), identity, lower=True)
    inflations = jnp.square(inverse).sum(axis=0)
    # On a CPU the maximum of many values can pass over a NaN.
    return unit[:, None] * inverse.T, jnp.where(jnp.isnan(inflations), jnp.inf, inflations).max()


def _onto_present(matrix: Array) -> Array:
    """The projector onto the columns that are not empty."""
    return jnp.diag(jnp.diag(matrix) > 0).astype(matrix.dtype)


def _second_pass(
    in_basis: Callable, matrix: Array, root: Array, inflation: Array, tolerance: Array
) -> tuple[Array, Array]:
    """An `InverseGramFactor`'s `root` and `projector`, for an ill-conditioned Gram `matrix`.

    A Gram matrix hides singular values below `sqrt(eps)`. So the columns are whitened with the
    first one, and `in_basis` computes a second, which resolves them down to near `eps`.

    If Cholesky's `root` has kept a third of the digits, the columns have full rank. It then
    whitens them, and a second Cholesky factor corrects it (CholeskyQR2). The indicators of many
    levels are such a case. Otherwise it takes the SVD of the columns, which is ten times as slow.
    """
    eps = jnp.finfo(matrix.dtype).eps
    has_full_rank = inflation < eps ** (-2 / 3)
    to_standard, from_standard = _standardisation(matrix)

    def by_eigenvectors() -> tuple[Array, Array]:
        values, vectors = jnp.linalg.eigh(dot(from_standard.T, dot(matrix, from_standard)))
        lengths = jnp.sqrt(jnp.maximum(values, eps * values[-1]))
        return dot(from_standard, vectors / lengths[None]), vectors * lengths[None]

    whitener, first_factor = lax.cond(has_full_rank, lambda: (root, root), by_eigenvectors)
    whitened = in_basis(whitener)

    def by_cholesky() -> tuple[Array, Array]:
        return dot(root, _inverse_cholesky(whitened)[0]), _onto_present(matrix)

    def by_singular_values() -> tuple[Array, Array]:
        values, turn = jnp.linalg.eigh(whitened)
        factor = dot(turn.T, first_factor.T) * jnp.sqrt(jnp.abs(values))[:, None]
        singular, directions = _right_singular_vectors(factor)
        kept = singular > tolerance * singular[0]
        basis = dot(from_standard, directions.T)
        root = jnp.where(kept[None], basis / singular[None], 0)
        dropped = dot(jnp.where(kept[None], 0, basis), dot(directions, to_standard))
        present = jnp.diag(matrix) > 0
        projector = jnp.eye(len(matrix), dtype=matrix.dtype) - dropped
        return root * present[:, None], projector * (present[:, None] & present[None])

    return lax.cond(has_full_rank, by_cholesky, by_singular_values)


def _right_singular_vectors(matrix: Array) -> tuple[Array, Array]:
    """The falling singular values of a square matrix, and its right singular vectors as rows.

    LAPACK can fail to converge on hundreds of nearly equal values, as indicators have them. That is
    an accident of rounding, so the transpose then gets a turn.
    """

    def by_transpose() -> tuple[Array, Array]:
        vectors, singular, _ = jnp.linalg.svd(matrix.T)
        return singular, vectors.T

    _, singular, directions = jnp.linalg.svd(matrix)
    return lax.cond(jnp.isnan(singular[0]), by_transpose, lambda: (singular, directions))


def _standardisation(matrix: Array) -> tuple[Array, Array]:
    """The matrices that map coefficients to and from those of standardised columns."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    means = (matrix[0] / jnp.where(matrix[0, 0] > 0, matrix[0, 0], 1)).at[0].set(0)
    squares = jnp.diag(matrix)
    # Rounding in a column that is constant where there is weight must not be blown up to a signal.
    spreads = jnp.sqrt(jnp.maximum(squares - means * matrix[0], squares / 100))
    spreads = jnp.where(squares > 0, spreads, 1)
    shift = jnp.outer(identity[0], means)
    return spreads[:, None] * (identity + shift), (identity - shift) / spreads[None]


def _where_needed(
    is_needed: Array, function: Callable[..., _Result], arguments: tuple, otherwise: _Result
) -> _Result:
    """`function(*arguments)` if the scalar `is_needed`, and else `otherwise`.

    Under `vmap`, a `cond` would run the costly function for every lane. This gathers only the lanes
    that need it, a few at a time. It has no derivatives, and `function` must not close over
    anything traced.
    """
    leaves, structure = jax.tree.flatten(arguments)

    def of_leaves(*leaves: Array) -> _Result:
        return function(*jax.tree.unflatten(structure, leaves))

    return _in_lanes(of_leaves, [()] * len(leaves))(is_needed, leaves, otherwise)


def _in_lanes(function: Callable[..., _Result], axes: list[tuple[int, ...]]) -> Callable:
    """`_where_needed` for an array of flags, with one axis for each enclosing `vmap`.

    `axes[i]` lists the axes of the flags along which array `i` is batched. They are its first axes.
    """

    @custom_vmap
    def call(is_needed: Array, arrays: list[Array], otherwise: _Result) -> _Result:
        if not is_needed.ndim:
            return lax.cond(is_needed, lambda: function(*arrays), lambda: otherwise)
        if not is_needed.size:
            return otherwise
        size = min(-(-is_needed.size // _LEAST_BATCHES), _MOST_AT_ONCE)

        def one_lane(lane: tuple[Array, ...]) -> _Result:
            pairs = zip(arrays, axes, strict=True)
            return function(
                *(array[tuple(lane[axis] for axis in varied)] for array, varied in pairs)
            )

        def advance(state: tuple[Array, _Result]) -> tuple[Array, _Result]:
            is_waiting, results = state
            lanes = jnp.nonzero(is_waiting, size=size, fill_value=is_waiting.shape)
            computed = jax.vmap(one_lane)(lanes)
            results = jax.tree.map(
                lambda old, new: old.at[lanes].set(new, mode="drop"), results, computed
            )
            return is_waiting.at[lanes].set(False, mode="drop"), results

        return lax.while_loop(lambda state: state[0].any(), advance, (is_needed, otherwise))[1]

    @call.def_vmap
    def _(
        size: int, are_batched: list, is_needed: Array, arrays: list[Array], otherwise: _Result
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


def step_from_factor(
    root: Array, sizes: Array, weight: Array, descent: Array, rounding: Array
) -> FactoredStep:
    weight = jnp.where(weight > 0, weight, 1)
    root = root / jnp.sqrt(weight)
    whitened = dot(descent, root)
    noise = rounding * jnp.linalg.norm(sizes[:, None] * root, axis=0)
    length = norm(whitened)
    return FactoredStep(
        direction=dot(root, whitened / jnp.where(length > 0, length, 1)) * weight,
        length=length,
        significant_length=norm(jnp.maximum(jnp.abs(whitened) - noise, 0)),
    )


class _ActiveSet(NamedTuple):
    """The state of the active-set method. Every array but the count is `(k,)`."""

    x: Array
    descent: Array
    """The negative gradient of the quadratic at `x`."""
    sign: Array
    """The side of zero that a free coordinate is on, or 0 if it is held."""
    turns_left: Array


def minimise_quadratic(
    matrix: Array, descent: Array, start: Array, constraints: Constraints
) -> Array:
    """Minimise a quadratic with an L1 penalty and bounds, by the active-set method.

    A coordinate is free, or held at a bound or at zero. Each turn moves the free ones towards their
    minimum, as far as the first bound or kink, and holds those that reach one. After a full step it
    frees the held coordinates that most violate the optimality conditions.
    """
    l1, lower, upper = constraints.l1, constraints.lower, constraints.upper
    unit = lax.rsqrt(jnp.diag(matrix))
    scaled = unit[:, None] * matrix * unit[None]

    def turn(state: _ActiveSet) -> _ActiveSet:
        x, descent, sign = state.x, state.descent, state.sign
        free = sign != 0
        factor = lax.linalg.cholesky(scaled * (free[:, None] & free[None]) + jnp.diag(~free))
        move = unit * cho_solve((factor, True), jnp.where(free, unit * (descent - l1 * sign), 0))
        stop = jnp.where(move > 0, upper, lower)
        stop = jnp.where((l1 > 0) & (move * sign < 0) & (stop * sign < 0), 0, stop)
        reach = jnp.where(move == 0, 1, (stop - x) / move)
        share = jnp.clip(reach.min(), 0, 1)
        blocked = (reach <= share) & (share < 1)
        x, descent = jnp.where(blocked, stop, x + share * move), descent - dot(matrix, share * move)

        up = jnp.where(x < upper, descent - jnp.where(x >= 0, l1, -l1), 0)
        down = jnp.where(x > lower, -descent - jnp.where(x <= 0, l1, -l1), 0)
        excess = jnp.maximum(up, down)
        is_real = ~free & (share == 1) & (excess > 4 * jnp.finfo(x.dtype).eps * jnp.abs(descent))
        violation = jnp.where(is_real, excess * unit, 0)
        freed = violation > violation.max() / 2
        sign = jnp.where(freed, jnp.sign(jnp.where(x == 0, up - down, x)), sign * ~blocked)
        turns_left = jnp.where((blocked | freed).any(), state.turns_left - 1, 0)
        return _ActiveSet(x=x, descent=descent, sign=sign, turns_left=turns_left)

    sign = jnp.where(constraints.holds(start), 0, jnp.where(start < 0, -1, 1)).astype(start.dtype)
    first = _ActiveSet(
        x=start, descent=descent, sign=sign, turns_left=jnp.int32(10 * len(start) + 50)
    )
    return lax.while_loop(lambda state: state.turns_left > 0, turn, first).x
