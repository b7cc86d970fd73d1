"""The solver's columns for a sparse table, and their products.

The entries are held twice, by row and by column, in chunks of four. A product then gathers and
sums chunks, which is as fast as SciPy's, where a scatter of single entries is four times slower.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import dot
from jaxfit._numerics import known
from jaxfit._parallel.pytree import Pytree, static

WIDTH = 4


class Chunks(NamedTuple):
    """`c` chunks of entries, each within one row or one column. Spare slots hold the value 0."""

    values: Any
    indices: Any
    """Both are `(WIDTH, c)`."""
    owners: Any
    """`(c,)`, the sum that each chunk is part of."""

    def sums(self, vector: Array, n_owners: int) -> Array:
        """Each owner's sum of its values, each times the entry of `vector` at its index."""
        terms = sum(self.values[i] * _take(vector, self.indices[i]) for i in range(WIDTH))
        return _add_up(terms, self.owners, n_owners)


class SparseColumns(Pytree):
    """A `(k, n)` table whose first column is stored in every row."""

    by_row: Chunks
    """A row's chunks lie together."""
    by_column: Chunks
    """Its owners are runs of a column's chunks, since one long running total would lose digits."""
    runs: Any
    """The column of each run."""
    meetings: Any
    """`(m, 2)`: the first of a `block` of `by_row`, and a distance at which some of its chunks
    meet others of their row. Together they list all such pairs. None if there is no Gram matrix."""
    block: int = static()
    shape: tuple[int, int] = static()

    @property
    def dtype(self) -> Any:
        return self.by_row.values.dtype

    def combine_columns(self, coef: Array) -> Array:
        return self.by_row.sums(coef, self.shape[1])

    def combine_rows(self, weights: Array) -> Array:
        return _add_up(self.by_column.sums(weights, len(self.runs)), self.runs, self.shape[0])

    def power_sums(self, weights: Array, power: int) -> Array:
        """`combine_rows` of a power of the entries' sizes."""
        chunks = self.by_column._replace(values=jnp.abs(self.by_column.values) ** power)
        return self._replace(by_column=chunks).combine_rows(weights)

    def only(self, chosen: Array) -> Self:
        """With zeros in place of the columns that the `(k,)` flags leave out."""
        across, down = self.by_row, self.by_column
        return self._replace(
            by_row=across._replace(values=across.values * _take(chosen, across.indices)),
            by_column=down._replace(
                values=down.values * _take(chosen[self.runs], down.owners)[None]
            ),
        )

    def cluster_sums(self, factors: Array, codes: Array, n_slots: int) -> Array:
        """The `(n_slots, k)` sums of the rows with each of the `(n,)` codes, times `factors`."""
        values, indices, rows = self.by_row
        sums = jnp.zeros((n_slots, self.shape[0]), self.dtype)
        return sums.at[_take(codes, rows)[None], indices].add(values * _take(factors, rows)[None])

    def cluster_products(self, coefs: Array, codes: Array) -> Array:
        """Each row's `(n,)` product with the row of `(n_slots, k)` coefs that has its code."""
        values, indices, rows = self.by_row
        terms = (values * coefs[_take(codes, rows)[None], indices]).sum(axis=0)
        return _add_up(terms, rows, self.shape[1])

    def gram(self, weights: Array, basis: Array | None = None) -> Array:
        """As the kernel `gram`, in time proportional to the pairs of entries that share a row."""
        plain = self._plain_gram(weights)
        if basis is None:
            return plain
        rough = dot(basis.T, dot(plain, basis))
        columns, weights, basis, plain, start = lax.stop_gradient(
            (self, weights, basis, plain, rough)
        )

        def redo(j: Array, matrix: Array) -> Array:
            line = dot(columns.combine_rows(weights * columns.combine_columns(basis[:, j])), basis)
            return matrix.at[j].set(line).at[:, j].set(line)

        return known(_for_each_blurred(redo, start, plain, basis), rough)

    def row_lengths(self, basis: Array, middle: Array) -> Array:
        """As the kernel `row_lengths`, for a symmetric `middle`."""
        formula = self._forms(dot(basis, dot(middle, basis.T)))
        columns, basis, middle = lax.stop_gradient((self, basis, middle))
        ones = jnp.ones(self.shape[1], self.dtype)
        plain = columns._plain_gram(ones)
        clear = basis * ~_blurred(plain, basis)[1][None]

        def add(j: Array, lengths: Array) -> Array:
            partner = dot(basis + clear, middle[j])
            return lengths + columns.combine_columns(basis[:, j]) * columns.combine_columns(partner)

        start = columns._forms(dot(clear, dot(middle, clear.T)))
        return known(_for_each_blurred(add, start, plain, basis), formula)

    def _plain_gram(self, weights: Array) -> Array:
        k = self.shape[0]

        def add(sums: tuple[Array, Array], products: Array, cells: Array, rows: Array) -> Any:
            # Kahan's summation, over blocks that each start from zero.
            terms = products * _take(weights, rows)[None]
            part = _add_up(terms.ravel(), cells.ravel(), k * k) - sums[1]
            return sums[0] + part, ((sums[0] + part) - sums[0]) - part

        half = self._over_pairs(add, (jnp.zeros(k * k, self.dtype),) * 2)[0].reshape(k, k)
        return half + half.T

    def _forms(self, matrix: Array) -> Array:
        """Each row's `(n,)` `x @ matrix @ x`."""
        flat = (matrix + matrix.T).ravel()

        def add(forms: Array, products: Array, cells: Array, rows: Array) -> Array:
            return forms.at[rows].add((products * _take(flat, cells)).sum(axis=0))

        return self._over_pairs(add, jnp.zeros(self.shape[1], self.dtype))

    def _over_pairs(self, add: Callable, start: Any) -> Any:
        """Fold `add(state, products, cells, rows)` over one of each two mirrored pairs of entries.

        Products and their cells in a flat `(k, k)` matrix are `(WIDTH**2, block)`.
        """
        padded = jax.tree.map(
            lambda own: jnp.pad(own, [(0, 0)] * (own.ndim - 1) + [(0, 2 * self.block)]), self.by_row
        )

        def block(first: Array) -> Chunks:
            return jax.tree.map(
                lambda a: lax.dynamic_slice_in_dim(a, first, self.block, -1), padded
            )

        def step(state: Any, meeting: Array) -> tuple[Any, None]:
            a, b = block(meeting[0]), block(meeting.sum(dtype=meeting.dtype))
            # Within a chunk, every pair is met in both orders.
            share = (a.owners == b.owners).astype(self.dtype) * jnp.where(meeting[1] == 0, 0.5, 1)
            products = (a.values * share[None])[:, None] * b.values[None]
            cells = a.indices[:, None] * self.shape[0] + b.indices[None]
            return add(
                state, *(lax.collapse(own, 0, 2) for own in (products, cells)), a.owners
            ), None

        return lax.scan(step, start, self.meetings)[0]


def _blurred(plain: Array, basis: Array) -> tuple[Array, Array]:
    """How far the columns cancel in each direction of `basis`, and where `plain` cannot tell."""
    apart = dot(jnp.diag(plain), jnp.square(basis))
    together = jnp.abs((basis * dot(plain, basis)).sum(axis=0))
    is_blurred = apart > together * jnp.finfo(plain.dtype).eps ** (-1 / 3)
    return jnp.where(is_blurred, apart / together, 0), is_blurred


def _for_each_blurred(update: Callable, start: Array, plain: Array, basis: Array) -> Array:
    """Fold `update(j, state)` over the blurred directions, the worst last. Few ever are."""
    cancellation, is_blurred = _blurred(plain, basis)
    order, k = jnp.argsort(cancellation), len(basis)
    first = k - is_blurred.sum(dtype=jnp.int32)
    return lax.fori_loop(first, jnp.int32(k), lambda i, state: update(order[i], state), start)


def _take(vector: Any, indices: Any) -> Array:
    return (
        jnp.asarray(vector).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _add_up(terms: Any, owners: Any, n_owners: int) -> Array:
    return jax.ops.segment_sum(terms, owners, n_owners, mode="promise_in_bounds")
