"""Sparse tables in linear fits, in memory proportional to their number of entries.

`SparseColumns` gives the solver the products that the dense kernels give it, and `SparseRows`
serves predictions. The functions at the end work on SciPy's tables, on the host.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from jaxfit._data.precision import Data, FloatPair, as_float_pair
from jaxfit._data.rows import aligned, padded_size, widened
from jaxfit._data.sparse import entry_rows
from jaxfit._kernels import by_platform, dot
from jaxfit._numerics import known
from jaxfit._parallel.pytree import Pytree, static

_CHUNK_SIZE = 4
_CHUNKS_PER_RUN = 256
_LEAST_BLOCK_CHUNKS = 2048

_Carry = TypeVar("_Carry")


class Chunks(NamedTuple):
    """A table's entries in `c` chunks of four, each within one row or one column.

    A product gathers and sums whole chunks. That is as fast as SciPy, and four times as fast as a
    scatter of single entries. Spare slots hold the value 0.
    """

    values: Array
    """`(4, c)`."""
    indices: Array
    """`(4, c)`, each entry's column if the chunks lie in rows, and otherwise its row."""
    segments: Array
    """`(c,)`, the sum that each chunk is part of, such as its row."""

    def sums(self, vector: Array, n_segments: int) -> Array:
        """For each segment, the sum over its entries of `value * vector[index]`."""
        terms = sum(self.values[i] * _take(vector, self.indices[i]) for i in range(_CHUNK_SIZE))
        return _segment_sum(cast(Array, terms), self.segments, n_segments)


class SparseColumns(Pytree):
    """A transposed design matrix `A.T`, of shape `(k, n)`, with its entries held twice.

    Every row stores an entry for the intercept. The methods match those of `Design`.
    """

    by_row: Chunks
    """The segments are rows, and the chunks of a row are adjacent."""
    by_column: Chunks
    """The segments are short runs of a column's chunks, since one long sum would lose digits."""
    run_columns: Array
    """The column of each of those runs."""
    block_pairs: Array | None
    """`(m, 2)` pairs of `(start, lag)`, or None in a matrix-free fit. A Gram matrix multiplies the
    block of `by_row` at `start` with that at `start + lag`. Together the pairs bring every two
    chunks of one row face to face."""
    block_size: int = static()
    """The number of chunks in such a block."""
    shape: tuple[int, int] = static()

    @classmethod
    def of(cls, design: sparse.csc_array, n_rows: int, needs_gram: bool) -> Self:
        """Lay out an `(n, k)` design matrix on the host, padded to `n_rows`."""
        k = design.shape[1]
        by_column, chunks_per_column = _as_chunks(design)
        n_runs = -(-chunks_per_column // _CHUNKS_PER_RUN)
        first_runs = np.repeat(n_runs.cumsum() - n_runs, chunks_per_column)
        runs = _concatenated_ranges(chunks_per_column) // _CHUNKS_PER_RUN + first_runs
        np.asarray(by_column.segments)[: len(runs)] = runs
        run_columns = np.repeat(np.arange(k, dtype=np.int32), n_runs)
        run_columns = widened(run_columns, padded_size(len(run_columns)))
        if needs_gram:
            by_row, block_pairs, block_size = _rows_in_blocks(design.tocsr())
        else:
            by_row, block_pairs, block_size = _as_chunks(design.tocsr())[0], None, 0
        return cls(
            by_row=by_row,
            by_column=by_column,
            run_columns=cast(Array, run_columns),
            block_pairs=cast(Array | None, block_pairs),
            block_size=block_size,
            shape=(k, n_rows),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.by_row.values.dtype

    def combine_columns(self, coef: Array) -> Array:
        """`A @ coef`, shape `(n,)`."""
        return self.by_row.sums(coef, self.shape[1])

    def combine_rows(self, factors: Array) -> Array:
        """`A.T @ factors`, shape `(k,)`."""
        run_sums = self.by_column.sums(factors, len(self.run_columns))
        return _segment_sum(run_sums, self.run_columns, self.shape[0])

    def power_sums(self, factors: Array, power: int) -> Array:
        """`(|A| ** power).T @ factors`, shape `(k,)`."""
        chunks = self.by_column._replace(values=jnp.abs(self.by_column.values) ** power)
        return self._replace(by_column=chunks).combine_rows(factors)

    def only(self, is_chosen: Array) -> Self:
        """This table with zeros in the columns that the `(k,)` flags leave out."""
        by_row, by_column = self.by_row, self.by_column
        row_values = by_row.values * _take(is_chosen, by_row.indices)
        is_chosen_chunk = _take(is_chosen[self.run_columns], by_column.segments)
        return self._replace(
            by_row=by_row._replace(values=row_values),
            by_column=by_column._replace(values=by_column.values * is_chosen_chunk[None]),
        )

    def times_rows(self, factors: Array) -> Self:
        """This table with each row of `A` multiplied by its entry of the `(n,)` factors."""
        by_row, by_column = self.by_row, self.by_column
        row_values = by_row.values * _take(factors, by_row.segments)[None]
        column_values = by_column.values * _take(factors, by_column.indices)
        return self._replace(
            by_row=by_row._replace(values=row_values),
            by_column=by_column._replace(values=column_values),
        )

    def cluster_sums(self, factors: Array, codes: Data, n_slots: int) -> Array:
        """The `(n_slots, k)` sums of `factors[i] * A[i]` over the rows `i` that share a code."""
        chunks = self.by_row
        sums = jnp.zeros((n_slots, self.shape[0]), self.dtype)
        cells = sums.at[_take(codes, chunks.segments)[None], chunks.indices]
        return cells.add(chunks.values * _take(factors, chunks.segments)[None])

    def cluster_products(self, coefs: Array, codes: Data) -> Array:
        """The `(n,)` products `A[i] @ coefs[codes[i]]`, for `(n_slots, k)` coefficients."""
        chunks = self.by_row
        terms = chunks.values * coefs[_take(codes, chunks.segments)[None], chunks.indices]
        return _segment_sum(terms.sum(axis=0), chunks.segments, self.shape[1])

    def gram(self, factors: Array, basis: Array | None = None) -> Array:
        """`Design.gram`, in time proportional to the pairs of entries that share a row.

        `A @ basis` would be dense, so the basis is applied to the Gram matrix of `A` instead. The
        few directions in which that loses digits are then computed again from the table.
        """
        plain = self._plain_gram(factors)
        if basis is None:
            return plain
        rough = dot(basis.T, dot(plain, basis))
        columns, factors, fixed_basis, plain, start = lax.stop_gradient(
            (self, factors, basis, plain, rough)
        )

        def recompute(j: Array, matrix: Array) -> Array:
            fitted = columns.combine_columns(fixed_basis[:, j])
            line = dot(columns.combine_rows(factors * fitted), fixed_basis)
            return matrix.at[j].set(line).at[:, j].set(line)

        return known(_for_each_inaccurate(recompute, start, plain, fixed_basis), rough)

    def row_lengths(self, basis: Array, middle: Array) -> Array:
        """`Design.row_lengths` for a symmetric `middle`. It keeps its digits as `gram` does."""
        rough = self._quadratic_forms(dot(basis, dot(middle, basis.T)))
        columns, basis, middle = lax.stop_gradient((self, basis, middle))
        plain = columns._plain_gram(jnp.ones(self.shape[1], self.dtype))
        accurate = basis * ~_cancellation(plain, basis)[1][None]

        def add_direction(j: Array, lengths: Array) -> Array:
            partner = dot(basis + accurate, middle[j])
            return lengths + columns.combine_columns(basis[:, j]) * columns.combine_columns(partner)

        start = columns._quadratic_forms(dot(accurate, dot(middle, accurate.T)))
        return known(_for_each_inaccurate(add_direction, start, plain, basis), rough)

    def _plain_gram(self, factors: Array) -> Array:
        """`A.T @ diag(factors) @ A`."""
        k = self.shape[0]

        def add(
            carry: tuple[Array, Array], products: Array, cells: Array, rows: Array
        ) -> tuple[Array, Array]:
            # Kahan's summation, over blocks that each start from zero.
            total, error = carry
            terms = products * _take(factors, rows)[None]
            part = _segment_sum(terms.ravel(), cells.ravel(), k * k) - error
            return total + part, ((total + part) - total) - part

        zeros = jnp.zeros(k * k, self.dtype)
        half = self._fold_pairs(add, (zeros, zeros))[0].reshape(k, k)
        return half + half.T

    def _quadratic_forms(self, matrix: Array) -> Array:
        """The `(n,)` values `A[i] @ matrix @ A[i]`."""
        flat = (matrix + matrix.T).ravel()

        def add(forms: Array, products: Array, cells: Array, rows: Array) -> Array:
            return forms.at[rows].add((products * _take(flat, cells)).sum(axis=0))

        return self._fold_pairs(add, jnp.zeros(self.shape[1], self.dtype))

    def _fold_pairs(
        self, add: Callable[[_Carry, Array, Array, Array], _Carry], start: _Carry
    ) -> _Carry:
        """Fold `add(carry, products, cells, rows)` over all unordered pairs of entries in one row.

        `products` are those of the pairs' values, and `cells` their places in a flattened `(k, k)`
        matrix. Both have shape `(16, block_size)`, and `rows` has shape `(block_size,)`.
        """
        size = self.block_size
        padded = jax.tree.map(
            lambda part: jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, 2 * size)]), self.by_row
        )

        def block_at(first: Array) -> Chunks:
            return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, size, -1), padded)

        def step(carry: _Carry, pair: Array) -> tuple[_Carry, None]:
            a, b = block_at(pair[0]), block_at(pair.sum(dtype=pair.dtype))
            # At a lag of 0 a chunk faces itself, and each pair of entries comes in both orders.
            share = (a.segments == b.segments).astype(self.dtype) * jnp.where(pair[1] == 0, 0.5, 1)
            products = (a.values * share[None])[:, None] * b.values[None]
            cells = a.indices[:, None] * self.shape[0] + b.indices[None]
            products, cells = lax.collapse(products, 0, 2), lax.collapse(cells, 0, 2)
            return add(carry, products, cells, a.segments), None

        assert self.block_pairs is not None
        return lax.scan(step, start, self.block_pairs)[0]


def _cancellation(plain_gram: Array, basis: Array) -> tuple[Array, Array]:
    """How far the columns cancel in each direction of `basis`, and `(k,)` flags for too far.

    The measure is the direction's squared length if the columns were orthogonal, over its real
    one. It is returned as 0 where it costs less than a third of the digits.
    """
    if_orthogonal = dot(jnp.diag(plain_gram), jnp.square(basis))
    actual = jnp.abs((basis * dot(plain_gram, basis)).sum(axis=0))
    is_inaccurate = if_orthogonal > actual * jnp.finfo(plain_gram.dtype).eps ** (-1 / 3)
    return jnp.where(is_inaccurate, if_orthogonal / actual, 0), is_inaccurate


def _for_each_inaccurate(
    update: Callable[[Array, Array], Array], start: Array, plain_gram: Array, basis: Array
) -> Array:
    """Fold `update(j, carry)` over the directions `j` that cancel too far, the worst one last."""
    cancellation, is_inaccurate = _cancellation(plain_gram, basis)
    order, k = jnp.argsort(cancellation), len(basis)
    first = k - is_inaccurate.sum(dtype=jnp.int32)
    return lax.fori_loop(first, jnp.int32(k), lambda i, carry: update(order[i], carry), start)


def _take(vector: Data, indices: Array) -> Array:
    return (
        jnp.asarray(vector).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def _segment_sum(terms: Array, segments: Array, n_segments: int) -> Array:
    return jax.ops.segment_sum(terms, segments, n_segments, mode="promise_in_bounds")


def _as_chunks(table: sparse.csr_array | sparse.csc_array) -> tuple[Chunks, np.ndarray]:
    """The rows of a CSR table, or the columns of a CSC one, in chunks; and how many each takes."""
    lengths = np.diff(table.indptr).astype(np.int64)
    counts = -(-lengths // _CHUNK_SIZE)
    size = padded_size(int(counts.sum()))
    shifts = (counts.cumsum() - counts) * _CHUNK_SIZE - table.indptr[:-1]
    slots = np.arange(table.nnz) + np.repeat(shifts, lengths)

    def laid_out(entries: np.ndarray, dtype: np.dtype) -> Array:
        by_chunk, by_slot = (
            np.zeros((size, _CHUNK_SIZE), dtype),
            aligned((_CHUNK_SIZE, size), dtype),
        )
        by_chunk.ravel()[slots] = entries
        by_slot[:] = by_chunk.T
        return cast(Array, by_slot)

    chunks = Chunks(
        values=laid_out(table.data, table.dtype),
        indices=laid_out(table.indices, np.dtype(np.int32)),
        segments=cast(Array, widened(np.arange(len(counts), dtype=np.int32).repeat(counts), size)),
    )
    return chunks, counts


def _rows_in_blocks(design: sparse.csr_array) -> tuple[Chunks, np.ndarray, int]:
    """The fields `by_row`, `block_pairs` and `block_size` of `SparseColumns`."""
    # The longest rows go first, so that the rows of a block have much the same number of pairs.
    order = np.argsort(-np.diff(design.indptr), kind="stable")
    by_row, chunks_per_row = _as_chunks(design[order])
    by_row = by_row._replace(segments=cast(Array, order[by_row.segments].astype(np.int32)))
    # Each block clears and adds a whole `(k, k)` matrix, so it needs enough pairs to pay for that.
    k, n_chunks = design.shape[1], len(by_row.segments)
    block_size = min(max(_LEAST_BLOCK_CHUNKS, k * k // 64), n_chunks)
    n_lags = np.repeat(chunks_per_row, chunks_per_row)[::block_size]
    starts = np.repeat(np.arange(len(n_lags)) * block_size, n_lags)
    pairs = np.c_[starts, _concatenated_ranges(n_lags)]
    # Pairs that point past the last chunk add nothing, and pad the list to one of a few lengths.
    multiple = max(4, 1 << len(pairs).bit_length() >> 4)
    padding = np.tile([n_chunks, 0], (-len(pairs) % multiple, 1))
    return by_row, np.vstack([pairs, padding]).astype(np.int32), block_size


def _concatenated_ranges(counts: np.ndarray) -> np.ndarray:
    """`arange(count)` for each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


class SparseRows(Pytree):
    """An `(n, p)` table to predict, as a padded list of entries. Spare ones lie in row `n_rows`."""

    high: Array
    low: Array | None
    """The entries' values, in the two parts of a `FloatPair`."""
    rows: Data
    columns: Data
    is_full: Data
    """`(p,)`, the columns that are over half full. They list their zeros too, so that each value
    has its centre subtracted before it is multiplied, which keeps its digits."""
    n_rows: int = static()

    @classmethod
    def of(cls, table: sparse.csr_array, n_rows: int) -> Self:
        """Lay out a table of at most `n_rows` rows."""
        is_full = 2 * _column_counts(table) > table.shape[0]
        full_columns, is_rare = np.flatnonzero(is_full), ~is_full[table.indices]
        block = table[:, full_columns].toarray()
        block_rows, block_columns = np.indices(block.shape, np.int32).reshape(2, -1)
        rows = np.append(entry_rows(table)[is_rare], block_rows)
        columns = np.append(table.indices[is_rare], full_columns[block_columns])
        padding = 0, padded_size(len(rows)) - len(rows)
        values = as_float_pair(np.pad(np.append(table.data[is_rare], block), padding))
        return cls(
            high=values.high,
            low=values.low,
            rows=np.pad(rows, padding, constant_values=n_rows),
            columns=np.pad(columns, padding).astype(np.int32),
            is_full=is_full,
            n_rows=n_rows,
        )

    def centred_products(self, centres: Array, coef: Array, fit_index: Data | None) -> Array:
        """The `(n,)` values `(X - centres[0] - centres[1]) @ coef`.

        With an `(n,)` `fit_index`, `centres` and `coef` have a leading axis of fits, and each row
        uses the fit that its index names.
        """
        if fit_index is None:
            centres, coef, fit_index = centres[None], coef[None], jnp.zeros(self.n_rows, jnp.int32)
        fits = jnp.asarray(fit_index).at[self.rows].get(mode="clip")
        full_centres = jnp.where(self.is_full[None, None], centres, 0)
        values = FloatPair(high=self.high, low=self.low).minus(full_centres[fits, 0, self.columns])
        terms = (values - full_centres[fits, 1, self.columns]) * coef[fits, self.columns]
        other_centres = ((centres - full_centres) * coef[:, None]).sum(axis=(1, 2))
        terms = by_platform(terms, cpu=lambda terms: terms, gpu=self._run_totals)
        return jax.ops.segment_sum(terms, self.rows, self.n_rows) - other_centres[fit_index]

    def _run_totals(self, terms: Array) -> Array:
        """Sum each run of one row's adjacent entries into its last place, and zero the others.

        A GPU's scatter adds in an order that varies. A row has at most two runs, of rare columns
        and of full ones, and the sum of two numbers has the same bits in either order.
        """
        places, is_last = jnp.arange(len(terms)), jnp.diff(self.rows, append=-1) != 0
        starts = lax.cummax(jnp.where(jnp.roll(is_last, 1), places, 0))

        def double(step: Array, sums: Array) -> Array:
            earlier = places - (1 << step)
            return sums + jnp.where(earlier >= starts, sums[jnp.maximum(earlier, 0)], 0)

        running_sums = lax.fori_loop(0, len(self.is_full).bit_length(), double, terms)
        return jnp.where(is_last, running_sums, 0)


def in_one_block(
    function: Callable[..., Array], table: sparse.csr_array, *vectors: Data | None
) -> Array:
    """Call `function(SparseRows, *vectors)` with the rows padded to one of a few sizes.

    This is `in_blocks` for a sparse table, which is small enough to go in whole.
    """
    n = table.shape[0]
    size = padded_size(max(n, 1))
    padded = jax.tree.map(lambda vector: np.pad(vector, (0, size - n)), vectors)
    # All the values are concrete, even if a transform is tracing the caller.
    with jax.core.eval_context():
        return jax.device_put(np.asarray(function(SparseRows.of(table, size), *padded))[:n])


def less_medians(
    table: sparse.csr_array, is_present: np.ndarray, is_centred: bool = True
) -> tuple[sparse.csc_array, np.ndarray]:
    """The table in float64 less its columns' medians, with absent rows empty; and those medians.

    Only a column that is over half full has a median other than zero. Centring it, as a column of
    years needs, at most doubles its entries. Unless `is_centred`, the medians are taken as zero.
    """
    columns, centres = _present_entries(table, is_present).tocsc(), np.zeros(table.shape[1])
    present = np.flatnonzero(is_present).astype(columns.indices.dtype)
    is_full = 2 * np.diff(columns.indptr) > len(present)
    if not (is_centred and is_full.any()):
        return columns, centres
    block = columns[:, np.flatnonzero(is_full)].toarray()[present]
    centres[is_full] = np.sort(block.T)[:, (len(present) - 1) // 2]
    entries = centres[is_full].repeat(len(present)), np.tile(present, is_full.sum())
    starts = np.concatenate([[0], is_full.cumsum() * len(present)]).astype(present.dtype)
    return columns - sparse.csc_array((*entries, starts), table.shape), centres


def filled_columns(table: sparse.csr_array, weights: np.ndarray, share: float) -> np.ndarray:
    """As a dense table, the columns that have entries in at least `share` of the rows' weight.

    One more column follows them, which is NaN in each row that is not finite and zero elsewhere.
    """
    chosen = np.flatnonzero(_column_counts(table, weights) >= share * weights.sum())
    marks = np.zeros(table.shape[0], np.float32)
    marks[entry_rows(table)[~np.isfinite(table.data)]] = np.nan
    return np.column_stack([table[:, chosen].toarray(), marks])


def sparse_rank(table: sparse.csr_array, is_present: np.ndarray, fit_intercept: bool) -> int:
    """How many coefficients the present rows determine, beyond the rounding of their own dtype."""
    centred, _ = less_medians(table, is_present, fit_intercept)
    # Each column is divided by its median size, and each row by its largest entry, so that one
    # extreme row cannot hide the others.
    sizes = abs(centred)
    by_column = np.split(sizes.data, sizes.indptr[1:-1])
    units = np.array([np.median(column) if column.size else np.inf for column in by_column])
    intercept = sparse.csr_array(is_present[:, None] * float(fit_intercept))
    design = sparse.hstack([intercept, centred.multiply(1 / units)], "csr")
    row_factors = 1 / np.maximum(abs(design).max(axis=1).toarray().ravel(), 1)
    design = design.multiply(row_factors[:, None]).tocsr()
    eigenvalues = np.linalg.eigvalsh((design.T @ design).toarray())

    eps = np.finfo(table.dtype if table.dtype.kind == "f" else float).eps
    raw = _present_entries(table, is_present)
    rounding = 4 * float(eps) * raw.data / units[raw.indices] * row_factors[entry_rows(raw)]
    # A Gram matrix resolves only half the digits.
    return int((eigenvalues > rounding @ rounding + 1e-13 * eigenvalues[-1]).sum())


def _column_counts(table: sparse.csr_array, weights: np.ndarray | None = None) -> np.ndarray:
    """`(p,)`: how many rows have an entry in each column, or the total of their `(n,)` weights."""
    entry_weights = None if weights is None else np.repeat(weights, np.diff(table.indptr))
    return np.bincount(table.indices, entry_weights, table.shape[1])


def _present_entries(table: sparse.csr_array, is_present: np.ndarray) -> sparse.csr_array:
    """The table in float64, with only the finite entries of the present rows."""
    is_finite = np.isfinite(table.data)
    if is_present.all() and is_finite.all():
        return table.astype(np.float64, copy=False)
    table = table.astype(np.float64)
    table.data[~(is_present[entry_rows(table)] & is_finite)] = 0
    table.eliminate_zeros()
    return table
