"""Per-bin sums over the rows of a few nodes: where a fit spends most of its time."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._core.sums import IN_BOUNDS, take

_BLOCK_ROWS = 16_384
_BLOCKS_PER_SUM = 16
_MAX_LANES = 32


def histograms(bins: Array, values: Array, slot: Array, n_slots: int, n_bins: int) -> Array:
    """Sum `values` by slot, feature and bin. The cost follows the rows that have a slot.

    Args:
        bins: `(p, n)` bin numbers.
        values: `(n, c)` quantities to sum.
        slot: `(n,)`. Each row's histogram, or `n_slots` for a row to leave out.

    Returns:
        Shape `(n_slots, p, c, n_bins)`.
    """
    p, n = bins.shape
    block = min(n, max(256, min(_BLOCK_ROWS, n // 16)))
    rows, count = _compact(slot < n_slots, padding=block)
    n_blocks = -(-count // block)
    # XLA's CPU scatter is serial, but independent ones share the cores. Each lane is a scatter
    # to compile, so their number is bounded, and small tables go without.
    n_groups = -(-p // _MAX_LANES) if n > 4096 else p
    n_lanes = -(-p // n_groups)
    empty = jnp.zeros((n_slots * n_bins, values.shape[1]), values.dtype)

    def sum_group(first_feature: Array) -> Array:
        features = [jnp.minimum(first_feature + lane, p - 1) for lane in range(n_lanes)]

        def add_block(index: Array, lanes: list[Array]) -> list[Array]:
            start = _keep_loop_threaded(index, n_blocks) * block
            chosen = lax.dynamic_slice_in_dim(rows, start, block)
            is_real = start + jnp.arange(block) < count
            offset = jnp.where(is_real, take(slot, chosen) * n_bins, 0)
            addends = jnp.where(is_real[:, None], take(values, chosen), 0)
            return [
                lane.at[offset + bins.at[f, chosen].get(**IN_BOUNDS)].add(addends, **IN_BOUNDS)
                for f, lane in zip(features, lanes, strict=True)
            ]

        def add_blocks(index: Array, total: Array) -> Array:
            # Starting afresh bounds the rounding error: a float32 count would stop at 2**24.
            first = index * _BLOCKS_PER_SUM
            last = jnp.minimum(first + _BLOCKS_PER_SUM, n_blocks)
            return total + jnp.stack(lax.fori_loop(first, last, add_block, [empty] * n_lanes))

        n_sums = -(-n_blocks // _BLOCKS_PER_SUM)
        return lax.fori_loop(0, n_sums, add_blocks, jnp.stack([empty] * n_lanes))

    sums = lax.map(sum_group, jnp.arange(n_groups, dtype=jnp.int32) * n_lanes)
    return sums.reshape(-1, n_slots, n_bins, values.shape[1])[:p].transpose(1, 0, 3, 2)


def _keep_loop_threaded(index: Array, limit: Array) -> Array:
    """Return `index`, which is below `limit`, by way of a sort.

    jaxlib 0.12 takes a loop of scatters for a small one and compiles it into a single-threaded
    kernel, which doubles its time on two cores. It leaves alone any loop that holds a sort.
    """
    return lax.sort(jnp.stack([index, limit]))[0]


def _compact(keep: Array, padding: int) -> tuple[Array, Array]:
    """The positions where `keep` holds, followed by other valid positions, and their count."""
    n = len(keep)
    # Counting within 32-bit words leaves a thirty-second of the running sum, which is slow on CPU.
    flags = jnp.pad(keep, (0, -n % 32)).reshape(-1, 32)
    bit = jnp.uint32(1) << jnp.arange(32, dtype=jnp.uint32)[None, :]
    words = jnp.where(flags, bit, 0).sum(axis=1, dtype=jnp.uint32)
    counts = lax.population_count(words)
    within = lax.population_count(words[:, None] & (bit - 1))
    rank = ((jnp.cumsum(counts) - counts)[:, None] + within).astype(jnp.int32).ravel()[:n]
    rows = jnp.zeros(n + padding, jnp.int32)
    rows = rows.at[jnp.where(keep, rank, n)].set(jnp.arange(n, dtype=jnp.int32), **IN_BOUNDS)
    return rows, counts.sum(dtype=jnp.int32)
