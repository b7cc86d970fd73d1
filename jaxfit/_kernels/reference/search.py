"""Choosing each node's split from its histograms.

A histogram's last axis holds three weighted sums: of the gradients, of ones and of the hessians.
With sums `G` of gradients and `H` of hessians on each side, a split's gain is the fall in squared
error, `H_left * H_right / (H_left + H_right) * (G_left / H_left - G_right / H_right)**2`. Features
are compared by their penalised gain, `gain_factor * (gain - cardinality_penalty)`.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels.tables import Features, SplitLimits, Splits, rounding_level


class Branches(NamedTuple):
    """The path from the root to each of `k` nodes, which limits the features it may split on."""

    level: Array
    """`(k,)`, the node's depth."""
    feature: Array
    """`(k,)`, the feature of its parent, which it may always split on again."""
    groups: Array | None
    """`(k, g)`: which of the interaction groups hold every feature on the path."""

    @classmethod
    def of_roots(cls, k: int, features: Features) -> Self:
        zeros, groups = jnp.zeros(k, jnp.int32), features.groups
        every_group = None if groups is None else jnp.ones((k, len(groups)), bool)
        return cls(level=zeros, feature=zeros, groups=every_group)

    def take(self, nodes: Array) -> Self:
        return jax.tree.map(lambda field: field[nodes], self)

    def extended(self, nodes: Array, feature: Array, children: Array, features: Features) -> Self:
        """Record that the `(k,)` nodes have split on `feature` into the `(k, 2)` children.

        A child whose index is out of range is dropped.
        """
        parents = self.take(nodes)
        groups = parents.groups
        if groups is not None and features.groups is not None:
            groups &= features.groups.T[feature]
        return jax.tree.map(
            lambda old, new: old.at[children].set(new[:, None], mode="drop"),
            self,
            type(self)(level=parents.level + 1, feature=feature, groups=groups),
        )

    def narrowed(self, features: Features) -> Features:
        """`features`, with the interaction groups folded into each node's own gain factors."""
        factors = features.gain_factors[self.level % len(features.gain_factors)]
        if self.groups is not None and features.groups is not None:
            is_allowed = jnp.arange(factors.shape[1])[None] == self.feature[:, None]
            is_allowed |= (self.groups @ features.groups) | (self.level == 0)[:, None]
            factors = jnp.where(is_allowed, factors, 0)
        return features._replace(gain_factors=factors, groups=None)


class _Candidates(NamedTuple):
    """Every split that one node could make."""

    weights: Array
    """`(p, n_bins)` sums of weights, with a category's levels in the order in which they are
    cut."""
    places: Array | None
    """`(p, n_bins)`: each level's position in that order. None if no feature is categorical."""
    gains: Array
    """`(p, 2, n_bins - 1)`: the gain of each cut, with the missing values sent right and then
    left."""
    cardinality_penalty: Array
    """`(p,)`: how much more a categorical feature gains by chance than a numeric one."""


def best_split(
    histograms: Array, features: Features, limits: SplitLimits, *, n_words: int
) -> tuple[Splits, Array]:
    """The best split of each node, and its gain, from `(nodes, p, n_bins, 3)` histograms.

    A gain of zero means that the node does not split. Node `i` takes row `i % r` of the gain
    factors.
    """
    least = limits.leaf_weight * (1 - rounding_level(histograms.dtype))
    limits = limits._replace(leaf_weight=least)

    def split(histogram: Array, factors: Array) -> tuple[Splits, Array]:
        return _split_node(histogram, features._replace(gain_factors=factors), limits, n_words)

    return jax.vmap(split)(histograms, jnp.resize(features.gain_factors, histograms.shape[:2]))


def shared_split(
    histograms: Array, features: Features, limits: SplitLimits, n_words: int
) -> tuple[Splits, Array]:
    """`best_split` for one level of an oblivious tree, whose nodes share a feature and its cut.

    The gain factors are `(p,)`. For a categorical feature, each node picks its own set of levels.
    """
    rounding = rounding_level(histograms.dtype)
    limits = limits._replace(leaf_weight=limits.leaf_weight * (1 - rounding))
    nodes = jax.vmap(lambda sums: _candidates(sums, features, limits, n_words, repeats_cuts=True))(
        histograms
    )
    gains = nodes.gains.max(axis=2)
    by_sets = jnp.maximum(gains.max(axis=2) - nodes.cardinality_penalty, 0)
    pooled = jnp.where(features.is_categorical[:, None], by_sets.sum(0)[:, None], gains.sum(0))
    penalised_gains = features.gain_factors * pooled.max(axis=1)
    feature = jnp.argmax(penalised_gains >= penalised_gains.max() * (1 - rounding)).astype(
        jnp.int32
    )
    cut = jnp.argmax(pooled[feature] >= pooled[feature].max() * (1 - rounding))
    is_open = features.is_categorical[feature] | (jnp.arange(gains.shape[2]) == cut)

    def split(node: _Candidates) -> tuple[Splits, Array]:
        node = node._replace(gains=node.gains * is_open[None, None])
        penalised_gain = jnp.minimum(
            node.gains[feature].max() - node.cardinality_penalty[feature], penalised_gains.max()
        )
        return _split_on(node, feature, features, penalised_gain > limits.gain, n_words)

    return jax.vmap(split)(nodes)


def _split_node(
    histogram: Array, features: Features, limits: SplitLimits, n_words: int
) -> tuple[Splits, Array]:
    """One node's best split and its gain, from its `(p, n_bins, 3)` histogram."""
    node = _candidates(histogram, features, limits, n_words, repeats_cuts=False)
    penalised_gains = features.gain_factors * (
        node.gains.max(axis=(1, 2)) - node.cardinality_penalty
    )
    feature = jnp.argmax(
        penalised_gains >= penalised_gains.max() * (1 - rounding_level(histogram.dtype))
    )
    return _split_on(
        node, feature.astype(jnp.int32), features, penalised_gains.max() > limits.gain, n_words
    )


def _candidates(
    histogram: Array, features: Features, limits: SplitLimits, n_words: int, repeats_cuts: bool
) -> _Candidates:
    """The gain of every cut of every feature at one node.

    With `repeats_cuts`, a cut after an empty bin counts too, as an oblivious level needs.
    """
    n_bins, cardinality_penalty, places = (
        histogram.shape[1],
        jnp.zeros_like(features.gain_factors),
        None,
    )
    if n_words:
        ordered, places = jax.vmap(_order_levels, (0, None))(histogram, limits.leaf_weight)
        histogram = jnp.where(features.is_categorical[:, None, None], ordered, histogram)
        # Each level adds one `noise` to the sum of squares. A cut takes 2/pi of that on average,
        # and more when it is the best of many. A numeric feature gains by chance about as much as
        # four levels do, so only the levels beyond four are penalised.
        n_levels = (places < n_bins - 1).sum(axis=1)
        cardinality_penalty = features.is_categorical * limits.noise * jnp.maximum(n_levels - 4, 0)

    gains_by_feature = jax.vmap(functools.partial(_gains, repeats_cuts=repeats_cuts), (0, 0, None))
    gains = gains_by_feature(histogram, features.monotone, limits.leaf_weight)
    return _Candidates(
        weights=histogram[..., 1],
        places=places,
        gains=gains,
        cardinality_penalty=cardinality_penalty,
    )


def _split_on(
    node: _Candidates, feature: Array, features: Features, is_worth: Array, n_words: int
) -> tuple[Splits, Array]:
    """The node's best split on this `feature`, and its gain, or a blank if not `is_worth`."""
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
    split = Splits(feature=feature, cut=cut, missing_left=missing_left, left_levels=levels)
    blank = Splits.blank((), n_words)
    return jax.tree.map(lambda a, b: jnp.where(gain > 0, a, b), split, blank), gain


def _order_levels(sums: Array, leaf_weight: Array) -> tuple[Array, Array]:
    """A categorical feature's sums, with its levels sorted by their Newton steps.

    In that order, the best set of levels is a cut. It also gives each level's new position. Levels
    that the node lacks go with the missing values.
    """
    (gradients, weights, hessians), (gradient, weight, hessian) = sums[:-1].T, sums.sum(axis=0)
    # Each level is drawn towards the node's mean, so that rare ones do not take the extremes.
    prior = leaf_weight / 2 * hessian / weight
    steps = (hessians * (gradient / hessian) - gradients) / (hessians + prior)
    order = jnp.append(jnp.argsort(jnp.where(weights > 0, steps, jnp.inf)), len(steps))
    return sums[order], jnp.where(sums[:, 1] > 0, jnp.argsort(order), len(steps))


def _gains(sums: Array, direction: Array, leaf_weight: Array, repeats_cuts: bool) -> Array:
    """One feature's `(2, n_bins - 1)` gains at each cut, with missing values right and then left.

    A cut that breaks the monotone `direction`, or leaves a child under `leaf_weight`, gains zero.
    """
    missing, left = sums[-1:].T, jnp.cumsum(sums[:-1].T, axis=1)
    right = jnp.pad(lax.cumsum(sums[1:-1].T, axis=1, reverse=True), ((0, 0), (0, 1)))
    # Only the last cut may split the missing values from all the rest, so that values unseen in
    # training stay with the other values. A monotone direction does not bind that cut, since
    # missing values have no place in the order.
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
