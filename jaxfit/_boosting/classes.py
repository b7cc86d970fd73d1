"""Vector leaves for the softmax, in time and memory that are linear in the number of classes.

Its Hessian for one row is `diag(p) - p p'`. The diagonal gives each leaf's direction, and the exact
curvature along that direction gives the length. Arrays of rows are `(K, n)`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._data.rows import Rows
from jaxfit._kernels import computed_once, segment_sum


class Classes(NamedTuple):
    """The training rows at some logits."""

    probabilities: Array
    rows: Rows

    @classmethod
    def at(cls, logits: Array, rows: Rows) -> Self:
        # XLA makes one kernel of a whole softmax, which on the CPU is several times as slow.
        odds = jnp.exp(logits - computed_once(lax.stop_gradient(logits).max(axis=0))[None])
        return cls(odds / computed_once(odds.sum(axis=0))[None], rows)

    def projected(self, key: Array) -> tuple[Array, Array]:
        """The `(n,)` gradients and curvatures for moving a random half of the classes together."""
        n_classes = len(self.probabilities)
        is_moved = jax.random.permutation(key, n_classes) < n_classes // 2
        chances = jnp.where(is_moved[:, None], self.probabilities, 0).sum(axis=0)
        spread = (self.probabilities * (1 - self.probabilities)).sum(axis=0)
        return chances - is_moved[self.rows.targets.astype(jnp.int32)], spread

    def steps(
        self, of_rows: Array, n_leaves: int, l2: Array, first_curvatures: Array
    ) -> tuple[Array, Array]:
        """The `(K, L)` steps of the leaves in which the rows are, and the leaves' `(L,)` weights.

        `l2` and the mean curvatures at the best constants are `(K,)`, as in `BoostingConfig.l2`.
        """
        weights, labels = self.rows.weights, self.rows.targets

        def of_class(inputs: tuple[Array, Array]) -> list[Array]:
            index, p = inputs
            return segment_sum(of_rows, weights, [p, p - (labels == index), p * (1 - p)], n_leaves)

        by_class = jnp.arange(len(self.probabilities)), self.probabilities
        expected, gradients, curvatures, leaf_weights = lax.map(of_class, by_class)
        tiny = jnp.finfo(weights.dtype).tiny ** 0.25
        latest = curvatures.sum(axis=1) / leaf_weights[0].sum()
        ridges = (l2 * jnp.sqrt(first_curvatures * latest + tiny**2))[:, None] + tiny
        moves = -gradients / (curvatures + ridges)

        # A row's curvature along a move is the variance of that move under its probabilities.
        means = (self.probabilities * moves[:, of_rows]).sum(axis=0)
        squared_means, _ = segment_sum(of_rows, weights, [jnp.square(means)], n_leaves)
        variances = (expected * jnp.square(moves)).sum(axis=0) - squared_means
        curvature = jnp.maximum(variances, 0) + (ridges * jnp.square(moves)).sum(axis=0)
        shares = -(gradients * moves).sum(axis=0) / jnp.where(curvature > 0, curvature, 1)
        # The curvature grows at most as `exp(share * reach)`, and this is the best step if it does.
        reach = moves.max(axis=0) - moves.min(axis=0) + tiny
        return moves * (jnp.log1p(shares * reach) / reach)[None], leaf_weights[0]
