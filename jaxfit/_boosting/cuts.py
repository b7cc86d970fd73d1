"""Offering each tree only a few of a column's cuts, evenly spaced from a random start.

The best of a few cuts fits less noise than the best of all, and many trees that cut in different
places add up to a smooth curve.
"""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._kernels import Bins, SparseBins, Splits
from jaxfit._numerics import scrambled


class Thinning(NamedTuple):
    """Bin `b` of each column becomes `(b * kept + phase) // 256`. Both are `(p,)`."""

    kept: Array
    phase: Array
    n_bins: int

    @classmethod
    def drawn(cls, kept: Array, seed: Array, n_bins: int) -> Self:
        draws = scrambled(seed, jnp.arange(len(kept)), np.dtype(np.float32))
        return cls(kept, (256 * draws).astype(jnp.uint16), n_bins)

    def of(self, bins: Bins | SparseBins) -> Bins | SparseBins:
        """The merged bins. Missing values keep theirs."""

        def merged(own: Array, kept: Array, phase: Array) -> Array:
            coarse = (own.astype(jnp.uint16) * kept + phase >> 8).astype(own.dtype)
            return jnp.where(own == self.n_bins - 1, own, coarse)

        if isinstance(bins, SparseBins):
            return bins.mapped(lambda own, j: merged(own, self.kept[j], self.phase[j]))
        # XLA vectorises only a long last axis, so many rows are taken as one.
        (n, width), joined = bins.by_row.shape, math.gcd(len(bins.by_row), 64)
        along = (jnp.tile(jnp.pad(own, (0, width - len(own))), (1, joined)) for own in self[:2])
        by_row = merged(bins.by_row.reshape(-1, joined * width), *along).reshape(n, width)
        return Bins(by_row, merged(bins.by_column, *(own[:, None] for own in self[:2])))

    def undone(self, splits: Splits) -> Splits:
        """Splits of the merged bins, as splits of the original ones."""
        kept, phase = (own[splits.feature].astype(jnp.int32) for own in self[:2])
        cut = jnp.minimum((256 * splits.cut + 255 - phase) // kept, self.n_bins - 2)
        return splits._replace(cut=jnp.where(kept < 256, cut, splits.cut))
