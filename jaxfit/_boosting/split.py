"""Choosing a node's least-squares split from its histograms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._core.precision import rounding_level


class Split(NamedTuple):
    """How a node divides its rows. A node that does not split has a gain of zero."""

    feature: Array
    bin: Array
    """The last bin that goes left."""
    missing_left: Array
    left_is_lighter: Array
    gain: Array
    """The fall in the weighted sum of squares."""


class Limits(NamedTuple):
    """What a split must reach."""

    leaf_weight: Array
    row_weight: Array
    """A weight below this is what rounding left of no rows at all."""
    gain: Array


def best_split(histogram: Array, limits: Limits) -> Split:
    """The best split of a node with `(p, 2, n_bins)` sums of weighted targets and of weights.

    Gains that differ by rounding alone tie, and the lowest feature, then the lowest bin, wins.
    """
    best_by_feature = jax.vmap(lambda sums: _gains(sums, limits).max())(histogram)
    best = best_by_feature.max()
    good_enough = best * (1 - rounding_level(best.dtype))
    feature = jnp.argmax(best_by_feature >= good_enough).astype(jnp.int32)

    gains = _gains(histogram[feature], limits)
    tied = gains >= gains.max() * (1 - _cut_tolerance(histogram[feature, 1]))
    last_left = jnp.argmax(tied.any(axis=0)).astype(jnp.int32)

    weights, missing = histogram[feature, 1, :-1], histogram[feature, 1, -1]
    # Left less right, shrunk so that an even split counts as heavier on the left.
    excess = jnp.where(jnp.arange(len(weights)) <= last_left, weights, -weights).sum()
    left_is_heavier = excess >= -limits.row_weight
    missing_left = jnp.where(missing >= limits.row_weight, ~tied[0, last_left], left_is_heavier)
    left_is_lighter = excess + jnp.where(missing_left, missing, -missing) < -limits.row_weight
    gain = jnp.where(best > limits.gain, best, 0)
    return Split(feature, last_left, missing_left, left_is_lighter, gain)


def _cut_tolerance(weights: Array) -> Array:
    """How far apart two cuts of one feature may be in relative gain, and still tie.

    Few rows often give equal gains, which rounding must not tell apart. Many rows give a smooth
    peak instead, whose neighbouring cuts really differ in the sixth digit.
    """
    return rounding_level(weights.dtype) * jnp.clip(256 / weights.sum(), 1 / 16, 1)


def _gains(sums: Array, limits: Limits) -> Array:
    """One feature's gain at each cut, `(2, n_bins - 1)`: missing values right, then left."""
    missing, left = sums[:, -1:], jnp.cumsum(sums[:, :-1], axis=1)
    right = left[:, -1:] - left

    def gain(left: Array, right: Array, allowed: Array) -> Array:
        # This form of the gain subtracts two means, where the usual one subtracts their squares.
        difference = left[0] / left[1] - right[0] / right[1]
        value = left[1] * (right[1] / (left[1] + right[1])) * jnp.square(difference)
        heavy_enough = jnp.minimum(left[1], right[1]) >= limits.leaf_weight
        return jnp.where(allowed & heavy_enough, value, 0)

    # Setting the missing values apart is the last cut alone, so that unseen values stay with the
    # other values.
    is_last = jnp.arange(left.shape[1]) == left.shape[1] - 1
    # A cut after an empty bin repeats the one before it, and could win only by rounding.
    divides = jnp.minimum(sums[1, :-1], right[1]) >= limits.row_weight
    return jnp.stack(
        [gain(left, right + missing, divides | is_last), gain(left + missing, right, divides)]
    )
