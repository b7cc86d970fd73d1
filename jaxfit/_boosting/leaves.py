"""The training rows in the leaves of one tree, and sums over each leaf."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax

from jaxfit._boosting.output import Output
from jaxfit._kernels import default_device, segment_sum

_MOST_ROWS_AT_ONCE = 2**22
_N_BLOCKS = 32
"""It divides every padded size."""


class Leaves(NamedTuple):
    """The rows of one output, and their leaves in one tree."""

    rows: Output
    of_rows: Array
    """`(n,)` uint16."""
    size: int
    scales: Array | None = None
    """`(size,)`, if each leaf has a robust scale of its own, which the rows' loss then lacks."""

    @property
    def output(self) -> Output:
        """The `rows`, each at its leaf's scale."""
        if self.scales is None:
            return self.rows
        return self.rows._replace(loss=self.rows.loss.with_scale(self.by_row(self.scales)))

    def by_row(self, values: Array) -> Array:
        """Each row's own entry of the leaves' values."""
        return values.at[self.of_rows].get(mode="promise_in_bounds")

    def sums(self, *values: Array) -> list[Array]:
        """Each leaf's weighted sum of each of the `(n,)` values, and last its weight."""
        return segment_sum(self.of_rows, self.rows.weights, values, self.size)

    def fixed_sums(self, *values: Array) -> list[Array]:
        """`sums` without derivatives, which would slow them down."""
        weights, values = lax.stop_gradient((self.rows.weights, values))
        return segment_sum(self.of_rows, weights, values, self.size)

    def in_blocks(self, sums: Callable[..., list[Array]], *more: Array) -> list[Array]:
        """`sums(self, *more)`, added up over blocks of rows. Any `more` arrays are `(n,)`.

        A kernel reads whole arrays, so what it sums would take as much memory as a table's bins.
        """
        if (n_blocks := self._n_blocks()) == 1:
            return sums(self, *more)
        arrays, structure = jax.tree.flatten((self.rows, self.of_rows, more))

        def of_block(blocks: list[Array | None]) -> list[Array]:
            own = [whole if b is None else b for whole, b in zip(arrays, blocks, strict=True)]
            rows, of_rows, more = jax.tree.unflatten(structure, own)
            return sums(self._replace(rows=rows, of_rows=of_rows), *more)

        split = [a.reshape(n_blocks, -1, *a.shape[1:]) if a.ndim else None for a in arrays]
        return [part.sum(axis=0) for part in lax.map(of_block, split)]

    def _n_blocks(self) -> int:
        n, loss = len(self.of_rows), self.rows.loss
        # An accelerator would pay for each block's launches.
        if n <= _MOST_ROWS_AT_ONCE or default_device().platform != "cpu":
            return 1
        # A loss's own arrays may or may not have an entry for each row.
        has_arrays = loss.is_users or any(own.ndim for own in jax.tree.leaves(loss))
        return 1 if has_arrays else math.gcd(n, _N_BLOCKS)
