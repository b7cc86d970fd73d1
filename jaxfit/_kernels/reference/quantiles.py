"""Weighted medians and quantile bins, by radix selection.

Radix selection finds a quantile a few bits at a time. It is exact like a sort, but needs only sums
over the rows, so on a mesh no device needs another's rows.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import platforms
from jaxfit._kernels.platforms import by_platform
from jaxfit._kernels.reference.sums import cell_sums
from jaxfit._kernels.rows import from_each, max_rows, sum_rows, total
from jaxfit._kernels.tables import NORMAL_MAD, computed_once, flush_subnormals, rounding_level

_FREQUENT = 1.999
"""A value is frequent if it would fill this many bins. It is just short of two, so that rounding
does not decide about a value that fills exactly two."""


def select_median(values: Array, weights: Array) -> tuple[Array, Array]:
    """The weighted median, and two cuts at or just past the ends of the middle unit of weight."""
    # A value that was rounded anew could land on the other side of its own cut.
    values = computed_once(values)
    cuts = _find_cuts(*lax.stop_gradient((values, weights)))
    return median_between(values, weights, cuts), cuts


def median_between(values: Array, weights: Array, cuts: Array) -> Array:
    """The median from the cuts of `select_median`, by a formula that can be differentiated."""
    present, window = weights > 0, jnp.minimum(sum_rows(weights), 1)
    lower, upper = (
        max_rows(jnp.where(present & (values <= cut), values, -jnp.inf)) for cut in cuts
    )
    between = jnp.where(present & (values > lower) & (values < upper), values - lower, 0)
    upper_share = (window - sum_rows(jnp.where(values < upper, weights, -weights))) / 2
    return lower + (sum_rows(weights * between) + upper_share * (upper - lower)) / window


def _find_cuts(values: Array, weights: Array) -> Array:
    """The two cuts of `select_median`. Each pass over the rows settles two more bits of both.

    A candidate is judged by the weight below it less the weight above. Near the median that balance
    is small, so it can resolve a single row, where a comparison with half the total weight could
    not.
    """
    keys, window = ordered_bits(values), jnp.minimum(sum_rows(weights), 1)
    goals = jnp.stack([jnp.nextafter(-window, 0), window])[:, None]
    width, digits = 8 * keys.dtype.itemsize, jnp.arange(1, 4, dtype=keys.dtype)[None]

    def settle(cuts: Array, shift: Array) -> tuple[Array, None]:
        is_below = keys[None, None] < (cuts[:, None] + (digits << shift))[..., None]
        signed = jnp.where(is_below, weights[None, None], -weights[None, None])
        balances = total(signed.sum(axis=-1))
        return cuts + ((balances < goals).sum(axis=1, dtype=keys.dtype) << shift), None

    shifts = jnp.arange(0, width, 2, dtype=keys.dtype)
    bits = lax.scan(settle, jnp.zeros(2, keys.dtype), shifts, reverse=True)[0]
    # If the goal is the whole weight, rounding can carry a cut past the first row or the last.
    first, last = (max_rows(jnp.where(weights > 0, k, 0)) for k in (~keys, keys))
    bits, sign = jnp.clip(bits, ~first, last), keys.dtype.type(1 << (width - 1))
    return lax.bitcast_convert_type(jnp.where(bits >= sign, bits ^ sign, ~bits), values.dtype)


def bin_values(values: Array, edges: Array) -> Array:
    """The `(p, n)` bins of `(n, p)` values: how many of its column's edges lie below each."""

    def bisected(edges: Array, columns: Array) -> Array:
        return jax.vmap(jnp.searchsorted)(edges, columns).astype(jnp.uint8)

    # On a GPU this is one fused pass, where a bisection would launch dozens.
    def compared(edges: Array, columns: Array) -> Array:
        return (edges[:, None] < columns[..., None]).sum(axis=-1, dtype=jnp.uint8)

    bins = by_platform(edges, flush_subnormals(values.T), cpu=bisected, gpu=compared)
    return jnp.where(jnp.isnan(values.T), edges.shape[1], bins).astype(jnp.uint8)


def bin_edges(values: Array, weights: Array, *, n_bins: int) -> tuple[Array, Array]:
    """The `(p, n_bins - 1)` edges at each column's weighted quantiles, and its `(p,)` spreads."""
    n_edges = n_bins - 1

    def one_column(column: Array) -> tuple[Array, Array]:
        """Cut at the quantiles, and once more with new weights if some value is frequent."""

        def cut(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            n_left, row_weights, _ = state
            bins = _rank_among_cuts(ordered_bits(column), row_weights, n_edges)
            levelled, has_changed = _levelled(column, row_weights, bins, n_edges)
            return (n_left - 1) * has_changed, levelled, bins

        counted = jnp.where(jnp.isnan(column), 0, weights)
        first = jnp.int32(2), counted, jnp.zeros(len(column), jnp.int32)
        bins = lax.while_loop(lambda state: state[0] > 0, cut, first)[2]
        bins = jnp.where(counted > 0, bins, n_bins)
        lowest = jnp.full((n_bins, 3), -jnp.inf, column.dtype)
        extremes = jnp.stack([column, -column, counted], axis=1)
        tops, bottoms, heaviest = (
            from_each(lowest.at[bins].max(extremes, mode="drop")).max(axis=0).T
        )
        top, next_bottom = tops[:-1], -bottoms[1:]
        # Between neighbouring floats, or beside an infinity, no midpoint separates the two.
        middle = flush_subnormals(flush_subnormals(top / 2) + flush_subnormals(next_bottom / 2))
        edges = jnp.where((top <= middle) & (middle < next_bottom), middle, top)
        return jnp.where(heaviest[1:] > 0, edges, jnp.inf), _spread(top)

    return lax.map(lambda column: one_column(flush_subnormals(column)), values.T)


def _rank_among_cuts(keys: Array, weights: Array, n_cuts: int) -> Array:
    """Each row's bin: how many cuts lie below its key, where a cut is the largest key of a bin.

    Each pass reads the next digit of the keys. Rows are in ordered groups: group `2*j + 1` holds
    those that match cut `j` in every digit so far, and group `2*j` those between it and the cut
    before.
    """
    # The result is the same for digits of any size. More bits mean fewer passes, but larger tables.
    digit_bits = 8 if len(keys) > 50_000 else 4
    radix, n_passes = 2**digit_bits, 8 * keys.dtype.itemsize // digit_bits
    n_cells = (2 * n_cuts + 1) * radix
    can_hold_cut = jnp.arange(n_cells) // radix % 2 == 1

    def refine(done: Array, group: Array) -> Array:
        shift = (digit_bits * (n_passes - 1 - done)).astype(keys.dtype)
        cell = group * radix + ((keys >> shift) % radix).astype(jnp.int32)
        cell_weights = total(cell_sums(weights[:, None], cell, n_cells)[:, 0])
        occupied = cell_weights > 0
        # A column with few distinct values gets a cut at each. Once an earlier pass has ruled that
        # out, it stays ruled out, even if the occupied cells are now few.
        has_few_values = (occupied.sum() <= n_cuts) & ~jnp.any(occupied & ~can_hold_cut)
        is_cut = can_hold_cut & jnp.where(
            has_few_values, occupied, _holds_quantile(cell_weights, n_cuts)
        )
        return (2 * jnp.minimum(jnp.cumsum(is_cut, dtype=jnp.int32), n_cuts) - is_cut)[cell]

    group = lax.fori_loop(0, n_passes, refine, jnp.ones(len(keys), jnp.int32))
    return jnp.minimum(group // 2, n_cuts - 1)


def _holds_quantile(weights: Array, n_cuts: int) -> Array:
    """Which cells take the running weight past a multiple of `1/n_cuts` of the total."""
    running = jnp.cumsum(weights)
    # The margin keeps a quantile that falls exactly on a cell's end in that cell.
    passed = jnp.floor(running / running[-1] * n_cuts + rounding_level(weights.dtype) * 8)
    # A parallel running sum may dip by a rounding error, which must not count a quantile twice.
    passed = lax.cummax(jnp.where(weights > 0, jnp.minimum(passed, n_cuts), 0))
    return jnp.diff(passed, prepend=0) > 0


def _levelled(column: Array, weights: Array, bins: Array, n_cuts: int) -> tuple[Array, Array]:
    """The weights with each frequent value cut to one bin's share, and whether there was any."""
    present = jnp.where(weights > 0, column, -jnp.inf)
    tops = from_each(jnp.full(n_cuts, -jnp.inf, column.dtype).at[bins].max(present)).max(axis=0)
    is_top = column == tops[bins]
    parts = jnp.stack([weights * is_top, weights * ~is_top], axis=1)
    on_top, below = total(cell_sums(parts, bins, n_cuts)).T
    is_frequent = on_top >= _FREQUENT * (on_top.sum() + below.sum()) / n_cuts
    fair = (below.sum() + (on_top * ~is_frequent).sum()) / (n_cuts - is_frequent.sum())
    is_frequent &= fair > 0
    return jnp.where(
        is_top & is_frequent[bins], weights / on_top[bins] * fair, weights
    ), is_frequent.any()


def _spread(tops: Array) -> Array:
    """A robust standard deviation, from the interquartile range of the bins' largest values."""
    finite = jnp.isfinite(tops)
    rank, outer = jnp.cumsum(finite) - 1, (finite.sum() - 1) // 4
    inner = finite & (rank >= outer) & (rank <= rank[-1] - outer)
    low, high = jnp.where(inner, tops, jnp.inf).min(), jnp.where(inner, tops, -jnp.inf).max()
    return jnp.maximum(high / 2 - low / 2, 0) / NORMAL_MAD


def ordered_bits(values: Array) -> Array:
    """Unsigned integers that sort as the floats do, with both zeros equal."""
    if values.dtype.itemsize < 8:
        return _ordered_bits(values)
    variants = platforms.Variants(
        shapes=_ordered_bits,
        cpu=_ordered_bits,
        cuda=_ordered_bits,
        tpu=_refuse_float64,
        other=_ordered_bits,
    )
    return platforms.call(variants, values)


def _ordered_bits(values: Array) -> Array:
    unsigned = jnp.dtype(f"uint{8 * values.dtype.itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), unsigned)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def _refuse_float64(values: Array) -> Array:
    raise TypeError(
        "jaxfit cannot take medians or bins in float64 on a TPU, which only imitates that type and "
        "cannot give its bits. Turn jax_enable_x64 off. 64-bit input is still centred exactly."
    )
