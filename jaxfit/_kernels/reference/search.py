"""Choosing each node's least-squares split from its histograms.

A histogram's last axis holds the weighted sums of the gradients, of ones and of the hessians.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.tables import Features, Limits, Splits, rounding_level


def best_split(
    histograms: Array, features: Features, limits: Limits, *, n_words: int
) -> tuple[Splits, Array]:
    """The splits and gains of `(nodes, p, n_bins, 3)` histograms. A gain of zero means none.

    Node `i` takes row `i % r` of the gain factors.
    """
    least = limits.leaf_weight * (1 - rounding_level(histograms.dtype))
    limits = limits._replace(leaf_weight=least)

    def split(histogram: Array, factors: Array) -> tuple[Splits, Array]:
        return _split_node(histogram, features._replace(gain_factors=factors), limits, n_words)

    return jax.vmap(split)(histograms, jnp.resize(features.gain_factors, histograms.shape[:2]))


def shared_split(
    histograms: Array, features: Features, limits: Limits, n_words: int
) -> tuple[Splits, Array]:
    """`best_split` for nodes that must share a feature and its cut, with `(p,)` gain factors."""
    rounding = rounding_level(histograms.dtype)
    limits = limits._replace(leaf_weight=limits.leaf_weight * (1 - rounding))
    nodes = jax.vmap(lambda own: _options(own, features, limits, n_words, True))(histograms)
    gains = nodes.gains.max(axis=2)
    by_sets = jnp.maximum(gains.max(axis=2) - nodes.luck, 0)
    pooled = jnp.where(features.is_categorical[:, None], by_sets.sum(0)[:, None], gains.sum(0))
    merits = features.gain_factors * pooled.max(axis=1)
    feature = jnp.argmax(merits >= merits.max() * (1 - rounding)).astype(jnp.int32)
    cut = jnp.argmax(pooled[feature] >= pooled[feature].max() * (1 - rounding))
    is_open = features.is_categorical[feature] | (jnp.arange(gains.shape[2]) == cut)

    def split(node: _Options) -> tuple[Splits, Array]:
        node = node._replace(gains=node.gains * is_open[None, None])
        merit = jnp.minimum(node.gains[feature].max() - node.luck[feature], merits.max())
        return _split_on(node, feature, features, merit > limits.gain, n_words)

    return jax.vmap(split)(nodes)


class _Options(NamedTuple):
    """The splits that one node could make."""

    weights: Array
    """`(p, n_bins)`, with a category's levels in the order in which they are cut."""
    places: Array | None
    """`(p, n_bins)`: each level's place in that order."""
    gains: Array
    """`(p, 2, n_bins - 1)`."""
    luck: Array
    """`(p,)`, what a feature gains by chance beyond a numeric one."""


def _split_node(
    histogram: Array, features: Features, limits: Limits, n_words: int
) -> tuple[Splits, Array]:
    node = _options(histogram, features, limits, n_words, False)
    merits = features.gain_factors * (node.gains.max(axis=(1, 2)) - node.luck)
    feature = jnp.argmax(merits >= merits.max() * (1 - rounding_level(histogram.dtype)))
    return _split_on(node, feature.astype(jnp.int32), features, merits.max() > limits.gain, n_words)


def _options(
    histogram: Array, features: Features, limits: Limits, n_words: int, repeats_cuts: bool
) -> _Options:
    n_bins, luck, places = histogram.shape[1], jnp.zeros_like(features.gain_factors), None
    if n_words:
        ordered, places = jax.vmap(_order_levels, (0, None))(histogram, limits.leaf_weight)
        histogram = jnp.where(features.is_categorical[:, None, None], ordered, histogram)
        # Each level adds one `noise` to the sum of squares, of which a cut takes 2/pi on average
        # and more when it is the best of many. A numeric feature has about the luck of four levels.
        n_levels = (places < n_bins - 1).sum(axis=1)
        luck = features.is_categorical * limits.noise * jnp.maximum(n_levels - 4, 0)

    gains = jax.vmap(functools.partial(_gains, repeats_cuts=repeats_cuts), (0, 0, None))
    every = gains(histogram, features.monotone, limits.leaf_weight)
    return _Options(histogram[..., 1], places, every, luck)


def _split_on(
    node: _Options, feature: Array, features: Features, is_worth: Array, n_words: int
) -> tuple[Splits, Array]:
    gains, weights, places = node.gains[feature], node.weights[feature], node.places
    n_bins, rounding = len(weights), rounding_level(weights.dtype)
    # Few rows often give equal gains, which rounding must not tell apart. Many rows give a smooth
    # peak instead, whose neighbouring cuts really differ in the sixth digit.
    tied = gains >= gains.max() * (1 - rounding * jnp.clip(256 / weights.sum(), 1 / 16, 1))
    cut = jnp.argmax(tied.any(axis=0)).astype(jnp.int32)
    left = jnp.where(jnp.arange(n_bins) <= cut, weights, 0).sum()
    is_heavier = 2 * left >= weights.sum() * (1 - rounding)
    missing_left = jnp.where(weights[-1] > 0, ~tied[0, cut], is_heavier)

    levels = jnp.zeros(0, jnp.uint32)
    if places is not None:
        goes_left = jnp.where(places[feature] == n_bins - 1, missing_left, places[feature] <= cut)
        flags = jnp.pad(goes_left & features.is_categorical[feature], (0, 32 * n_words - n_bins))
        bits = flags.reshape(-1, 32).astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)[None]
        levels = bits.sum(axis=1, dtype=jnp.uint32)
        cut = jnp.where(features.is_categorical[feature], -1, cut)

    gain = jnp.where(is_worth, gains.max(), 0)
    found, blank = Splits(feature, cut, missing_left, levels), Splits.blank((), n_words)
    return jax.tree.map(lambda a, b: jnp.where(gain > 0, a, b), found, blank), gain


def _order_levels(sums: Array, leaf_weight: Array) -> tuple[Array, Array]:
    """A categorical feature's bins in the order of their steps, where the best set is a cut.

    Also gives each bin's new place. Levels that the node lacks go with the missing values.
    """
    (gradients, weights, hessians), (gradient, weight, hessian) = sums[:-1].T, sums.sum(axis=0)
    # Each level is drawn towards the node's mean, so that rare ones do not take the extremes.
    prior = leaf_weight / 2 * hessian / weight
    steps = (hessians * (gradient / hessian) - gradients) / (hessians + prior)
    order = jnp.append(jnp.argsort(jnp.where(weights > 0, steps, jnp.inf)), len(steps))
    return sums[order], jnp.where(sums[:, 1] > 0, jnp.argsort(order), len(steps))


def _gains(sums: Array, direction: Array, leaf_weight: Array, repeats_cuts: bool) -> Array:
    """One feature's gain at each cut, `(2, n_bins - 1)`: missing values right, then left."""
    missing, left = sums[-1:].T, jnp.cumsum(sums[:-1].T, axis=1)
    right = jnp.pad(lax.cumsum(sums[1:-1].T, axis=1, reverse=True), ((0, 0), (0, 1)))
    # Setting the missing values apart is the last cut alone, so that unseen values stay with the
    # other values. They have no place in the order, so no direction binds it.
    is_last = jnp.arange(left.shape[1]) == left.shape[1] - 1

    def gain(left: Array, right: Array, allowed: Array) -> Array:
        # This form of the gain subtracts two means, where the usual one subtracts their squares.
        rise = left[0] / left[2] - right[0] / right[2]
        value = left[2] * (right[2] / (left[2] + right[2])) * jnp.square(rise)
        allowed &= jnp.minimum(left[1], right[1]) >= leaf_weight
        allowed &= (jnp.minimum(left[2], right[2]) > 0) & (is_last | (direction * rise >= 0))
        return jnp.where(allowed, value, 0)

    # A cut after an empty bin repeats the one before it, and could win only by rounding.
    divides = jnp.minimum(left[1] if repeats_cuts else sums[:-1, 1], right[1]) > 0
    return jnp.stack(
        [gain(left, right + missing, divides | is_last), gain(left + missing, right, divides)]
    )


class Branches(NamedTuple):
    """What lies above each of `k` nodes."""

    level: Array
    feature: Array
    """That of its parent, which may always be split on again."""
    groups: Array | None
    """`(k, g)`: which of `Features.groups` hold every feature above it."""

    @classmethod
    def of_roots(cls, k: int, features: Features) -> Self:
        zeros, groups = jnp.zeros(k, jnp.int32), features.groups
        return cls(zeros, zeros, None if groups is None else jnp.ones((k, len(groups)), bool))

    def take(self, nodes: Array) -> Self:
        return jax.tree.map(lambda field: field[nodes], self)

    def extended(self, nodes: Array, feature: Array, children: Array, features: Features) -> Self:
        """Once `(k,)` nodes have split on these features into `(k, 2)` children, if in range."""
        level, _, groups = self.take(nodes)
        if groups is not None and features.groups is not None:
            groups &= features.groups.T[feature]
        return jax.tree.map(
            lambda old, new: old.at[children].set(new[:, None], mode="drop"),
            self,
            type(self)(level + 1, feature, groups),
        )

    def narrowed(self, features: Features) -> Features:
        """With a row of gain factors for each node, and no groups left to heed."""
        factors = features.gain_factors[self.level % len(features.gain_factors)]
        if self.groups is not None and features.groups is not None:
            is_allowed = jnp.arange(factors.shape[1])[None] == self.feature[:, None]
            is_allowed |= (self.groups @ features.groups) | (self.level == 0)[:, None]
            factors = jnp.where(is_allowed, factors, 0)
        return features._replace(gain_factors=factors, groups=None)
