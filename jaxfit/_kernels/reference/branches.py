"""Which features a node may split on, given the splits above it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._kernels.tables import Features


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
