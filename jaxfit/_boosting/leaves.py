"""The training rows in the leaves of one tree, and sums over each leaf."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
from jax import Array, lax

from jaxfit._boosting.output import Output
from jaxfit._kernels import segment_sum
from jaxfit.losses import Loss

_MOST_ROWS_AT_ONCE = 2**22
_N_BLOCKS = 32
"""It divides every padded size."""


class Leaves(NamedTuple):
    """The rows of one output, and their leaves in one tree."""

    output: Output
    of_rows: Array
    """`(n,)` uint16."""
    size: int
    scaled: tuple[Loss, Array, Array] | None = None
    """The arguments of `at_scales`, from which a block of rows finds its own scales."""

    def at_scales(self, loss: Loss, common: Array, widths: Array) -> Self:
        """With `loss` at the `common` scale, plus each leaf's entry of the `(size,)` widths."""
        output = self.output._replace(loss=loss.with_scale(common + self.by_row(widths)))
        return self._replace(output=output, scaled=(loss, common, widths))

    def by_row(self, values: Array) -> Array:
        """Each row's own entry of the leaves' values."""
        return values.at[self.of_rows].get(mode="promise_in_bounds")

    def sums(self, *values: Array) -> list[Array]:
        """Each leaf's weighted sum of each of the `(n,)` values, and last its weight."""
        return segment_sum(self.of_rows, self.output.weights, values, self.size)

    def fixed_sums(self, *values: Array) -> list[Array]:
        """`sums` without derivatives, which would slow them down."""
        weights, values = lax.stop_gradient((self.output.weights, values))
        return segment_sum(self.of_rows, weights, values, self.size)

    def in_blocks(self, sums: Callable[..., list[Array]], *more: Array) -> list[Array]:
        """`sums(self, *more)`, added up over blocks of rows. Any `more` arrays are `(n,)`.

        A kernel reads whole arrays, so what it sums would take as much memory as a table's bins.
        """
        if (n_blocks := self._n_blocks()) == 1:
            return sums(self, *more)
        rows = self.output._replace(loss=self._shared_loss), self.of_rows, more
        arrays, structure = jax.tree.flatten(rows)

        def of_block(blocks: list[Array | None]) -> list[Array]:
            own = [whole if b is None else b for whole, b in zip(arrays, blocks, strict=True)]
            output, of_rows, more = jax.tree.unflatten(structure, own)
            leaves = Leaves(output, of_rows, self.size)
            return sums(leaves if self.scaled is None else leaves.at_scales(*self.scaled), *more)

        split = [a.reshape(n_blocks, -1, *a.shape[1:]) if a.ndim else None for a in arrays]
        # An accelerator would pay for each block's launches.
        return lax.platform_dependent(
            cpu=lambda: [part.sum(axis=0) for part in lax.map(of_block, split)],
            default=lambda: sums(self, *more),
        )

    @property
    def _shared_loss(self) -> Loss:
        return self.output.loss if self.scaled is None else self.scaled[0]

    def _n_blocks(self) -> int:
        n, loss = len(self.of_rows), self._shared_loss
        if n <= _MOST_ROWS_AT_ONCE:
            return 1
        # A loss's own arrays may or may not have an entry for each row.
        has_arrays = loss.is_users or any(own.ndim for own in jax.tree.leaves(loss))
        return 1 if has_arrays else math.gcd(n, _N_BLOCKS)
