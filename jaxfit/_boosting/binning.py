"""Replacing each value by the number of its quantile bin.

The bin edges come from a radix selection over all rows: exact like a sort, but several times
faster under XLA, and built from sums alone.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._core.precision import rounding_level
from jaxfit._core.quantiles import NORMAL_MAD, ordered_bits
from jaxfit._core.sums import IN_BOUNDS, computed_once, sum_by_group, take


def bin_table(X: Array, weights: Array, max_bins: int) -> tuple[Array, Array, Array]:
    """Bin an `(n, p)` table.

    A column with fewer than `max_bins` distinct values gets a bin for each. Any other is cut at
    its weighted quantiles. NaN goes to bin `max_bins - 1`.

    Returns:
        bins: `(p, n)` uint8, so that the rows of one feature are contiguous.
        edges: `(p, max_bins - 1)`. A value is in a bin up to `j` just when it is `<= edges[j]`.
        spreads: `(p,)`, positive wherever a column has two finite values.
    """
    return lax.map(lambda column: _bin_column(column, weights, max_bins - 1), X.T)


def bin_by_edges(X: Array, edges: Array) -> Array:
    """The `(p, n)` bins of an `(n, p)` table, under the `edges` that `bin_table` gave."""

    def one_column(pair: tuple[Array, Array]) -> Array:
        values, cuts = pair
        bins = jnp.where(jnp.isnan(values), len(cuts), jnp.searchsorted(cuts, values))
        return bins.astype(jnp.uint8)

    return lax.map(one_column, (X.T, edges))


def _bin_column(values: Array, weights: Array, n_bins: int) -> tuple[Array, Array, Array]:
    missing = jnp.isnan(values)
    weights = jnp.where(missing, 0, weights)
    bins = _rank_among_cuts(ordered_bits(values), weights, n_bins)

    counted = jnp.where(weights > 0, bins, n_bins + 1)
    extreme = jnp.full(n_bins + 2, jnp.inf, values.dtype)
    top = (-extreme).at[counted].max(values, **IN_BOUNDS)[:n_bins]
    next_bottom = extreme.at[counted].min(values, **IN_BOUNDS)[1:-1]
    # Between neighbouring floats, or beside an infinity, no midpoint separates the two.
    middle = top / 2 + next_bottom / 2
    edges = jnp.where((top <= middle) & (middle < next_bottom), middle, top)
    is_last = jnp.arange(n_bins) >= jnp.where(weights > 0, bins, 0).max()
    bins = jnp.where(missing, n_bins, bins).astype(jnp.uint8)
    return bins, jnp.where(is_last, jnp.inf, edges), _spread(top)


def _spread(tops: Array) -> Array:
    """A standard deviation from the quartiles of each bin's largest value, which are distinct."""
    finite = jnp.isfinite(tops)
    rank, outer = jnp.cumsum(finite) - 1, (finite.sum() - 1) // 4
    inner = finite & (rank >= outer) & (rank <= rank[-1] - outer)
    low, high = jnp.where(inner, tops, jnp.inf).min(), jnp.where(inner, tops, -jnp.inf).max()
    return jnp.maximum(high / 2 - low / 2, 0) / NORMAL_MAD


def _rank_among_cuts(keys: Array, weights: Array, n_bins: int) -> Array:
    """For each key, how many of the values that close a bin lie below it.

    Each pass reads the keys' next digit. Rows are in ordered groups: group `2*j + 1` holds those
    that match cut `j` in every digit so far, and group `2*j` those between it and the cut before.
    """
    n = len(keys)
    # The result is the same for any digit. Wide ones mean fewer passes, but larger tables.
    digit_bits = 8 if n > 50_000 else 4
    radix, n_passes = 2**digit_bits, 8 * keys.dtype.itemsize // digit_bits
    n_cells = (2 * min(n, n_bins) + 1) * radix
    can_hold_cut = jnp.arange(n_cells) // radix % 2 == 1

    def refine(done: Array, group: Array) -> Array:
        shift = (digit_bits * (n_passes - 1 - done)).astype(keys.dtype)
        cell = group * radix + ((keys >> shift) % radix).astype(jnp.int32)
        mass = sum_by_group(weights, cell, n_cells)
        occupied = mass > 0
        # Once a column shows too many values it stays that way, even if its groups look few.
        few = (occupied.sum() <= n_bins) & ~jnp.any(occupied & ~can_hold_cut)
        is_cut = can_hold_cut & jnp.where(few, occupied, _holds_quantile(mass, n_bins))
        cuts_so_far = jnp.minimum(jnp.cumsum(is_cut, dtype=jnp.int32), min(n, n_bins))
        return take(computed_once(2 * cuts_so_far - is_cut), cell)

    group = lax.fori_loop(0, n_passes, refine, jnp.ones(n, jnp.int32))
    return jnp.minimum(group // 2, n_bins - 1)


def _holds_quantile(mass: Array, n_bins: int) -> Array:
    """Which cells take the running weight past a multiple of `1/n_bins` of the total."""
    running = jnp.cumsum(mass)
    # The margin keeps a quantile that falls exactly on a cell's end in that cell.
    passed = jnp.floor(running / running[-1] * n_bins + rounding_level(mass.dtype) * 8)
    # A parallel running sum may dip by a rounding error, which must not count a quantile twice.
    passed = lax.cummax(jnp.where(mass > 0, passed, 0))
    return jnp.diff(passed, prepend=0) > 0
