"""The weighted median, found without sorting."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

NORMAL_MAD = 0.6744897501960817
"""The median absolute value of a standard normal variable."""


def ordered_bits(values: Array) -> Array:
    """Unsigned integers that sort as the floats do, with both zeros equal."""
    unsigned = jnp.dtype(f"uint{8 * values.dtype.itemsize}")
    sign = unsigned.type(1 << (8 * unsigned.itemsize - 1))
    bits = lax.bitcast_convert_type(jnp.where(values == 0, 0, values), unsigned)
    return jnp.where(bits >= sign, ~bits, bits | sign)


def _from_ordered_bits(bits: Array) -> Array:
    width = 8 * bits.dtype.itemsize
    sign = bits.dtype.type(1 << (width - 1))
    return lax.bitcast_convert_type(jnp.where(bits >= sign, bits ^ sign, ~bits), f"float{width}")


def _first(passes: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The smallest float in `[low, high]` that passes, by bisection on its bits."""

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        passed = passes(_from_ordered_bits(middle))
        return jnp.where(passed, low, middle + 1), jnp.where(passed, middle, high)

    bounds = ordered_bits(low), ordered_bits(high)
    return _from_ordered_bits(lax.while_loop(lambda b: b[0] < b[1], halve, bounds)[1])


def weighted_median(values: Array, weights: Array) -> Array:
    """The median of `(n,)` values repeated by `(n,)` weights, whose total must be positive.

    It is the mean of the weighted quantile function over the middle unit of weight, which extends
    the usual median continuously to fractional weights. XLA's CPU sort is some ten times slower
    than these passes.
    """
    present = weights > 0
    window = jnp.minimum(weights.sum(), 1)

    def balance(cut: Array) -> Array:
        # The weight at or below the cut, less that above. Near the median this is small, so it
        # resolves one row where half the total weight would not.
        return jnp.where(values <= cut, weights, -weights).sum()

    def largest(rows: Array) -> Array:
        return jnp.where(present & rows, values, -jnp.inf).max()

    def smallest(rows: Array) -> Array:
        return jnp.where(present & rows, values, jnp.inf).min()

    bottom, top = lax.stop_gradient((smallest(present), largest(present)))
    lower = largest(values <= _first(lambda cut: balance(cut) > -window, bottom, top))
    # With whole weights the window ends on this value or the next, and no second search runs.
    near = lax.stop_gradient(jnp.where(balance(lower) >= window, lower, smallest(values > lower)))
    far = jnp.where(balance(near) >= window, near, top)
    upper = largest(values <= _first(lambda cut: balance(cut) >= window, near, far))

    between = jnp.where(present & (values > lower) & (values < upper), values - lower, 0)
    upper_share = (window - jnp.where(values < upper, weights, -weights).sum()) / 2
    return lower + ((weights * between).sum() + upper_share * (upper - lower)) / window
