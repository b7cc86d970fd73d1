"""Summing rows into cells, for histograms and leaves, by the method that suits each platform.

A CPU scatters floats. A GPU scatters fixed-point integers, so that the order of its additions does
not matter. A TPU multiplies by one-hot matrices.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels.platforms import by_platform

_LIMB_BITS = 15
"""A fixed-point number is held as several integers, its limbs, of this many bits each."""
_ROWS_PER_COPY = 2**15
"""A limb is at most 2**15 in size, so an int32 holds the sum of this many with a bit to spare."""
_MOST_COPIES = 64
_TABLE_CELLS = 2**21
_ONE_HOT_CELLS = 2**20
_LANES = 256


def segment_sum(segments: Array, weights: Array, values: list[Array], n: int) -> list[Array]:
    """The `(n,)` sums by segment of `weights` times each of `values`, and last of `weights`."""
    terms = jnp.stack([*(weights * value for value in values), weights], axis=1)
    sums = by_platform(
        terms,
        segments.astype(jnp.int32),
        cpu=functools.partial(_scattered, n_cells=n),
        gpu=functools.partial(_with_non_finite, _fixed_point_by_cell, n),
        tpu=functools.partial(_with_non_finite, _one_hot, n),
    )
    return list(sums.T)


def cell_sums(values: Array, cells: Array, n_cells: int) -> Array:
    """The `(n_cells, c)` sums of `(n, c)` finite values, for thousands of cells.

    A row whose entry of the `(n,)` cells is `n_cells` or more is left out.
    """
    methods = {"cpu": _scattered, "gpu": _fixed_point, "tpu": _one_hot}
    sized = {name: functools.partial(method, n_cells=n_cells) for name, method in methods.items()}
    return by_platform(values, cells, **sized)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_non_finite(method: Callable, n: int, terms: Array, segments: Array) -> Array:
    """The sums by a `method` that takes only finite terms.

    Infinities and NaNs are added afterwards by a scatter, whose order cannot change their sum.
    """
    is_finite = jnp.isfinite(terms)
    sums = method(jnp.where(is_finite, terms, 0), segments, n)
    spoiled = jnp.where(is_finite.all(axis=1), n, segments)
    return sums.at[spoiled].add(jnp.where(is_finite, 0, terms), mode="drop")


@_with_non_finite.defjvp
def _(method: Callable, n: int, primals: tuple, tangents: tuple) -> tuple:
    return _with_non_finite(method, n, *primals), _scattered(tangents[0], primals[1], n)


def _scattered(values: Array, cells: Array, n_cells: int) -> Array:
    """The sums by floating-point scatters."""
    # A scatter adds one row at a time, so its error grows with the rows and a float32 count stops
    # at 2**24. Each block of rows therefore gets its own sums.
    (n, c), size = values.shape, max(256, 4 * n_cells)
    sums = jnp.zeros((-(-n // size), n_cells, c), values.dtype)
    blocks = jnp.arange(n, dtype=jnp.int32) // size
    return sums.at[blocks, cells].add(values, mode="drop").sum(axis=0)


def _fixed_point(values: Array, cells: Array, n_cells: int) -> Array:
    """The sums by integer scatters, which give the same bits in any order.

    Each value is scaled by its column's largest, and cut into limbs. In float32 they hold 45 bits,
    so a value a million times smaller than the largest keeps all its digits.
    """
    (n, c), n_limbs = values.shape, jnp.finfo(values.dtype).nmant // _LIMB_BITS + 2
    # Neighbouring rows add to different copies of the table, so that they do not all wait for a
    # popular cell.
    n_copies = max(1, min(_MOST_COPIES, _TABLE_CELLS // (n_cells * c * n_limbs), n // n_cells))
    exponent = jnp.frexp(jnp.abs(values).max(axis=0, keepdims=True))[1]

    def sum_block(values: Array, cells: Array) -> Array:
        rest, limbs = jnp.ldexp(values, -exponent), []
        for _ in range(n_limbs):
            limbs.append(jnp.round(rest * 2**_LIMB_BITS))
            rest = rest * 2**_LIMB_BITS - limbs[-1]
        copy = jnp.arange(len(values), dtype=jnp.int32) % n_copies
        table = jnp.zeros((n_copies, n_cells, n_limbs, c), jnp.int32)
        table = table.at[copy, cells].add(jnp.stack(limbs, axis=1).astype(jnp.int32), mode="drop")
        units = 2.0 ** (-_LIMB_BITS * np.arange(1, n_limbs + 1).reshape(1, -1, 1))
        return (table.astype(values.dtype).sum(axis=0) * units.astype(values.dtype)).sum(axis=1)

    sums = _in_blocks(sum_block, values, cells, n_cells, n_copies * _ROWS_PER_COPY)
    return jnp.ldexp(sums, exponent)


def _fixed_point_by_cell(values: Array, cells: Array, n_cells: int) -> Array:
    """`_fixed_point` with a scale for each cell, so a huge value costs other cells no digits."""
    largest = jnp.zeros((n_cells, values.shape[1]), values.dtype)
    exponents = jnp.frexp(largest.at[cells].max(jnp.abs(values), mode="drop"))[1]
    scaled = jnp.where(cells[:, None] < n_cells, jnp.ldexp(values, -exponents[cells]), 0)
    return jnp.ldexp(_fixed_point(scaled, cells, n_cells), exponents)


def _one_hot(values: Array, cells: Array, n_cells: int) -> Array:
    """The sums by matrix products, since a TPU may run a scatter one row at a time.

    Cell `c` is lane `c % 256` of line `c // 256`. One factor marks each row's lane, and the other
    holds the row's values in its line.
    """
    c, n_lines = values.shape[1], -(-n_cells // _LANES)

    def sum_block(values: Array, cells: Array) -> Array:
        # A matrix product may keep one running total, whose error grows, so each takes few rows.
        spare = -len(cells) % _LANES
        values = jnp.pad(values, ((0, spare), (0, 0))).reshape(-1, _LANES, c)
        cells = jnp.pad(cells, (0, spare)).reshape(-1, _LANES)
        lanes = jax.nn.one_hot(cells % _LANES, _LANES, dtype=values.dtype)
        lines = jax.nn.one_hot(cells // _LANES, n_lines, dtype=values.dtype)
        placed = lines[..., None] * values[:, :, None]
        sums = jnp.einsum("bnl,bnkc->bklc", lanes, placed, precision=lax.Precision.HIGHEST)
        return sums.sum(axis=0).reshape(-1, c)[:n_cells]

    size = _LANES * max(1, _ONE_HOT_CELLS // (_LANES + n_lines * c) // _LANES)
    return _in_blocks(sum_block, values, cells, n_cells, size)


def _in_blocks(
    sum_block: Callable[[Array, Array], Array], values: Array, cells: Array, n_cells: int, size: int
) -> Array:
    """The total of `sum_block(values, cells)` over blocks of `size` rows."""
    n, size = len(values), min(size, len(values))

    def add_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # The last block ends at the last row, and so overlaps the one before.
        first = jnp.minimum(index * size, n - size)
        is_new = first + jnp.arange(size) >= index * size
        block = jnp.where(is_new[:, None], lax.dynamic_slice_in_dim(values, first, size), 0)
        # Kahan's sum, because a hundred million rows can make tens of thousands of blocks.
        total, lost = carry
        addend = sum_block(block, lax.dynamic_slice_in_dim(cells, first, size)) + lost
        return total + addend, addend - (total + addend - total)

    zeros = jnp.zeros((n_cells, values.shape[1]), values.dtype)
    return lax.fori_loop(0, -(-n // size), add_block, (zeros, zeros))[0]
