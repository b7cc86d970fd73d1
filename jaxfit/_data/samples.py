"""Weighted quantiles of long columns on the host, without sorting all their rows.

The automatic choices need medians and tails of tables with many millions of rows. A `Sample` gives
estimates from a bounded number of rows, and `select_quantile` uses one to find an exact answer.
"""

from typing import NamedTuple, Self

import numpy as np

from jaxfit._data.precision import Data

FEW_ROWS = 100_000
"""A table with up to this many rows is not sampled, so that all its statistics are exact."""
_SAMPLE_ROWS = 2**15
"""The size of the sample of a longer table."""
_BRACKET = 0.012
"""The true level of a sample's quantile is within this of the level asked for, with a margin of
over four standard errors."""


class Sample(NamedTuple):
    """`m` rows that stand for all the rows of a table."""

    rows: np.ndarray
    """`(m,)`: their indices in the table."""
    counts: np.ndarray
    """`(m,)`: how many observations each stands for."""
    is_whole: bool = False
    """Whether these are all the rows that have a positive count."""

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        """Sample the rows that have these `(n,)` counts, or take all if there are `FEW_ROWS`."""
        is_present = counts > 0
        n_present = np.count_nonzero(is_present)
        if n_present <= FEW_ROWS:
            rows = np.flatnonzero(is_present)
            return cls(rows=rows, counts=counts[rows], is_whole=True)
        generator, total = np.random.default_rng(0), counts.sum(dtype=np.float64)
        are_equal = total == n_present * float(counts.max())
        if are_equal and 2 * n_present > len(counts):
            rows = np.sort(generator.choice(len(counts), _SAMPLE_ROWS, replace=False))
            rows = rows[is_present[rows]]
        else:
            # A row's chance is in proportion to its count, so that no heavy row is missed.
            ends = counts.cumsum(dtype=np.float64)
            rows = np.searchsorted(ends, np.sort(1 - generator.random(_SAMPLE_ROWS)) * ends[-1])
        return cls(rows=rows, counts=np.full(len(rows), total / len(rows)))

    def with_tail(self, sizes: Data, counts: np.ndarray, share: float = 0.001) -> Self:
        """Add every row of the table whose size is in the top `share`, so as to miss no outlier.

        `sizes` and `counts` are `(n,)`. The other rows are reweighted to keep the total count.
        """
        if self.is_whole:
            return self
        sampled_sizes = np.asarray(sizes[self.rows])
        limit = np.quantile(sampled_sizes, 1 - share)
        tail = np.flatnonzero(np.asarray(sizes > limit))
        tail = tail[counts[tail] > 0]
        is_bulk = sampled_sizes <= limit
        bulk_counts = self.counts[is_bulk]
        bulk_counts = bulk_counts * ((counts.sum() - counts[tail].sum()) / bulk_counts.sum())
        return type(self)(
            rows=np.append(tail, self.rows[is_bulk]), counts=np.append(counts[tail], bulk_counts)
        )


def quantile(values: np.ndarray, counts: np.ndarray, shares: float | list[float]) -> np.ndarray:
    """The quantiles at the levels `shares` along the first axis, weighted by `(n,)` counts."""
    return np.quantile(values, shares, axis=0, weights=counts, method="inverted_cdf")


def select_quantile(values: np.ndarray, counts: np.ndarray, share: float) -> np.ndarray:
    """Exactly `quantile` for one level of `(n,)` values, but in linear time.

    Two quantiles of a sample bracket the answer, and only the values between them are sorted.
    """
    sample = Sample.of(counts)
    if sample.is_whole:
        return quantile(values[sample.rows], sample.counts, share)
    levels = [max(share - _BRACKET, 0), min(share + _BRACKET, 1)]
    bracket = quantile(values[sample.rows], sample.counts, levels)
    low, high = np.where(np.isin(levels, (0, 1)), [-np.inf, np.inf], bracket)
    is_below = values < low
    inside = np.flatnonzero(~is_below & (values <= high))
    rank = share * counts.sum() - np.einsum("i,i", counts, is_below)
    n_inside = counts[inside].sum()
    if not 0 < rank <= n_inside:
        # The bracket has missed the answer, which is rare.
        return quantile(values, counts, share)
    return low if low == high else quantile(values[inside], counts[inside], rank / n_inside)
