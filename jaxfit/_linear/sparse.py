"""The solver's columns for a sparse table, and their products.

The entries are held twice, by row and by column, in chunks of four. A product then gathers and
sums chunks, which is as fast as SciPy's, where a scatter of single entries is four times slower.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxfit._data.precision import Data, FloatPair, as_float_pair, float_dtype
from jaxfit._data.rows import padded_size
from jaxfit._data.sparse import entry_rows
from jaxfit._kernels import by_platform, dot
from jaxfit._linear.columns import Columns
from jaxfit._numerics import known
from jaxfit._parallel.pytree import Pytree, is_traced, static

WIDTH = 4
MOST_COLUMNS = 4096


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


_RUN_CHUNKS = 256
_LEAST_BLOCK = 2048


def column_counts(table: sparse.csr_array, weights: Any = None) -> np.ndarray:
    """`(p,)`: how many rows have an entry in each column, or the total of their `(n,)` weights."""
    each = None if weights is None else np.repeat(weights, np.diff(table.indptr))
    return np.bincount(table.indices, each, table.shape[1])


def less_medians(
    table: sparse.csr_array, present: np.ndarray, is_wanted: bool = True
) -> tuple[Any, np.ndarray]:
    """The `present` rows in float64 less `(p,)` centres, with the others empty; and the centres.

    Only a column that is over half full has a median other than zero. Centring it, as a column of
    years needs, at most doubles its entries, so no product has a centre to cancel.
    """
    table, centres = _in_rows(table, present), np.zeros(table.shape[1])
    full = np.flatnonzero(2 * column_counts(table) > present.sum())
    if not (is_wanted and full.size):
        return table, centres
    block = table[:, full][present].toarray()
    centres[full] = np.quantile(block, 0.5, axis=0, method="lower")
    return table - sparse.csr_array(present[:, None]) @ sparse.csr_array(centres[None]), centres


def _in_rows(table: sparse.csr_array, present: np.ndarray) -> sparse.csr_array:
    table = table.astype(np.float64)
    table.data[~(present[entry_rows(table)] & np.isfinite(table.data))] = 0
    table.eliminate_zeros()
    return table


def as_columns(
    table: sparse.csr_array, weights: Data, intercept: bool, n_rows: int
) -> tuple[Columns, np.ndarray]:
    """The columns, padded to `n_rows`, and the `(p,)` leading part of their centres."""
    (n, p), dtype = table.shape, float_dtype()
    present = np.ones(n, bool) if is_traced(weights) else np.asarray(weights) > 0
    moved, centres = less_medians(table, present, intercept)
    np.maximum.at(largest := np.zeros(p), moved.indices, np.abs(moved.data))
    units: Any = np.where(largest == 0, 1, largest).astype(dtype)
    moved.data /= units[moved.indices]
    design = sparse.hstack([sparse.csr_array(np.ones((n, 1))), moved], "csr", dtype)
    design.data[design.indptr[:-1]] = intercept

    if is_traced(weights) and (bad := entry_rows(table)[~np.isfinite(table.data)]).size:
        units = jnp.where((weights[bad] > 0).any(), jnp.inf, units)
    high = centres.astype(dtype)
    return Columns(_laid_out(design, n_rows), (centres - high).astype(dtype), units), high


def _laid_out(design: sparse.csr_array, n_rows: int) -> SparseColumns:
    k = design.shape[1]
    by_column, counts = _chunks(design.tocsc())
    n_runs = -(-counts // _RUN_CHUNKS)
    owners = _ranges(counts) // _RUN_CHUNKS + np.repeat(n_runs.cumsum() - n_runs, counts)
    by_column.owners[: len(owners)] = owners
    runs = np.repeat(np.arange(k, dtype=np.int32), n_runs)
    runs = np.pad(runs, (0, padded_size(len(runs)) - len(runs)))
    if k > MOST_COLUMNS + 1:
        return SparseColumns(_chunks(design)[0], by_column, runs, None, 0, (k, n_rows))

    # The longest rows go first, so that the rows of a block have much the same number of pairs.
    order = np.argsort(-np.diff(design.indptr), kind="stable")
    by_row, counts = _chunks(design[order])
    by_row.owners[:] = order[by_row.owners]
    # Each block clears and adds a whole matrix, which its pairs must outweigh.
    block = min(max(_LEAST_BLOCK, k * k // 64), len(by_row.owners))
    reaches = np.repeat(counts, counts)[::block]
    meetings = np.c_[np.repeat(np.arange(len(reaches)) * block, reaches), _ranges(reaches)]
    step = max(4, 1 << len(meetings).bit_length() >> 4)
    spare = np.tile([len(by_row.owners), 0], (-len(meetings) % step, 1))
    meetings = np.vstack([meetings, spare]).astype(np.int32)
    return SparseColumns(by_row, by_column, runs, meetings, block, (k, n_rows))


def _chunks(table: Any) -> tuple[Chunks, np.ndarray]:
    """The lines of a CSR or CSC table in a padded number of chunks, and how many each takes."""
    lengths = np.diff(table.indptr).astype(np.int64)
    counts = -(-lengths // WIDTH)
    size = padded_size(int(counts.sum()))
    shifts = (counts.cumsum() - counts) * WIDTH - table.indptr[:-1]
    slots = np.arange(table.nnz) + np.repeat(shifts, lengths)
    values, indices = (np.zeros(size * WIDTH, dtype) for dtype in (table.dtype, np.int32))
    values[slots], indices[slots] = table.data, table.indices
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    values, indices = (own.reshape(size, WIDTH).T.copy() for own in (values, indices))
    return Chunks(values, indices, np.pad(owners, (0, size - len(owners)))), counts


def _ranges(counts: np.ndarray) -> np.ndarray:
    """`arange` of each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def rank(table: sparse.csr_array, present: np.ndarray, intercept: bool) -> int:
    """How many coefficients the `present` rows determine, beyond the rounding of their dtype."""
    moved, _ = less_medians(table, present, intercept)
    # Units that a far row cannot set, and then rows of one size, so that it hides no other.
    sizes = abs(moved).tocsc()
    parts = np.split(sizes.data, sizes.indptr[1:-1])
    units = np.array([np.median(own) if own.size else np.inf for own in parts])
    first = sparse.csr_array(present[:, None] * float(intercept))
    design = sparse.hstack([first, moved.multiply(1 / units)], "csr")
    shrink = 1 / np.maximum(abs(design).max(axis=1).toarray().ravel(), 1)
    design = design.multiply(shrink[:, None]).tocsr()
    values = np.linalg.eigvalsh((design.T @ design).toarray())

    eps = np.finfo(table.dtype if table.dtype.kind == "f" else float).eps
    raw = _in_rows(table, present)
    blur = 4 * float(eps) * raw.data / units[raw.indices] * shrink[entry_rows(raw)]
    # A Gram matrix resolves only half the digits.
    return int((values > blur @ blur + 1e-13 * values[-1]).sum())


class SparseRows(Pytree):
    """An `(n, p)` table as a padded list of entries. Spare ones lie in a row past the last."""

    high: Any
    low: Any
    """The values, as in `FloatPair`."""
    rows: Any
    columns: Any
    is_full: Any
    """`(p,)`. These columns list their zeros too, so that each value meets its centre alone."""
    n_rows: int = static()

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int) -> Self:
        """`table`, with `n_rows` or fewer."""
        is_full = 2 * column_counts(table) > table.shape[0]
        full, is_rare = np.flatnonzero(is_full), ~is_full[table.indices]
        block = table[:, full].toarray()
        rows, places = np.indices(block.shape, np.int32).reshape(2, -1)
        size = is_rare.sum() + block.size
        spare = 0, padded_size(int(size)) - size
        return cls(
            *as_float_pair(np.pad(np.append(table.data[is_rare], block), spare)),
            np.pad(np.append(entry_rows(table)[is_rare], rows), spare, constant_values=n_rows),
            np.pad(np.append(table.indices[is_rare], full[places]), spare).astype(np.int32),
            is_full,
            n_rows,
        )

    def centred_products(self, centres: Array, coef: Array, index: Any) -> Array:
        """The `(n,)` products of the rows, less `(2, p)` centres, with `(p,)` coefficients.

        With an `(n,)` index, both have a leading axis of fits, from which each row takes one.
        """
        if index is None:
            centres, coef, index = centres[None], coef[None], jnp.zeros(self.n_rows, jnp.int32)
        fits = jnp.asarray(index).at[self.rows].get(mode="clip")
        own = jnp.where(self.is_full[None, None], centres, 0)
        values = FloatPair(self.high, self.low).minus(own[fits, 0, self.columns])
        terms = (values - own[fits, 1, self.columns]) * coef[fits, self.columns]
        others = ((centres - own) * coef[:, None]).sum(axis=(1, 2))
        terms = by_platform(terms, cpu=lambda terms: terms, gpu=self._run_totals)
        return jax.ops.segment_sum(terms, self.rows, self.n_rows) - others[index]

    def _run_totals(self, terms: Array) -> Array:
        """The sum of each run of one row's entries in its last place, and zeros in the others.

        A GPU's scatter adds in an order that varies. A row has at most two runs, of rare columns
        and of full ones, and the sum of two numbers has the same bits in either order.
        """
        places, is_last = jnp.arange(len(terms)), jnp.diff(self.rows, append=-1) != 0
        starts = lax.cummax(jnp.where(jnp.roll(is_last, 1), places, 0))

        def double(step: Array, sums: Array) -> Array:
            earlier = places - (1 << step)
            return sums + jnp.where(earlier >= starts, sums[jnp.maximum(earlier, 0)], 0)

        return jnp.where(
            is_last, lax.fori_loop(0, len(self.is_full).bit_length(), double, terms), 0
        )


def in_one_block(function: Callable, table: sparse.csr_array, *more: Any) -> Array:
    """As `in_blocks`, for a table whose entries need no bound on their memory."""
    n = table.shape[0]
    size = padded_size(max(n, 1))
    padded = jax.tree.map(lambda own: np.pad(own, (0, size - n)), more)
    # All is known, even if a transform is tracing the caller.
    with jax.core.eval_context():
        return jax.device_put(np.asarray(function(SparseRows.of(table, size), *padded))[:n])


def filled_columns(table: sparse.csr_array, weights: np.ndarray, share: float) -> np.ndarray:
    """Densely, the columns that have entries in `share` or more of the rows' `(n,)` weight.

    After them comes one of zeros, with NaN in any row that is not finite.
    """
    chosen = np.flatnonzero(column_counts(table, weights) >= share * weights.sum())
    block = table[:, chosen].toarray()
    last = np.zeros(table.shape[0], np.float32)
    last[entry_rows(table)[~np.isfinite(table.data)]] = np.nan
    return np.column_stack([block, last])
