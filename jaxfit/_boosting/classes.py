"""Vector leaves for classes and for labels, in time and memory that are linear in their number.

Each leaf takes one Newton step, of a length that is safe without a line search. Arrays of rows are
`(K, n)`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._boosting.state import Problem
from jaxfit._data.rows import Rows
from jaxfit._kernels import computed_once, segment_sum


class Classes(NamedTuple):
    """The training rows at the logits of a softmax, whose Hessian is `diag(p) - p p'`.

    The diagonal gives each leaf's direction, and the exact curvature along that gives the length.
    """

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

    def steps(self, problem: Problem, of_rows: Array, n_leaves: int) -> tuple[Array, Array]:
        """The `(K, L)` steps of the leaves in which the rows are, and their `(L,)` weights."""
        weights, labels = self.rows.weights, self.rows.targets

        def of_class(inputs: tuple[Array, Array]) -> list[Array]:
            index, p = inputs
            return segment_sum(of_rows, weights, [p, p - (labels == index), p * (1 - p)], n_leaves)

        by_class = jnp.arange(len(self.probabilities)), self.probabilities
        expected, gradients, curvatures, leaf_weights = lax.map(of_class, by_class)
        ridges = _ridges(problem, curvatures, leaf_weights[0])
        moves = -gradients / (curvatures + ridges)

        # A row's curvature along a move is the variance of that move under its probabilities.
        means = (self.probabilities * moves[:, of_rows]).sum(axis=0)
        squared_means, _ = segment_sum(of_rows, weights, [jnp.square(means)], n_leaves)
        variances = (expected * jnp.square(moves)).sum(axis=0) - squared_means
        curvature = jnp.maximum(variances, 0) + (ridges * jnp.square(moves)).sum(axis=0)
        shares = -(gradients * moves).sum(axis=0) / jnp.where(curvature > 0, curvature, 1)
        # The curvature grows at most as `exp(share * reach)`, and this is the best step if it does.
        reach = moves.max(axis=0) - moves.min(axis=0) + _tiny(moves)
        return moves * (jnp.log1p(shares * reach) / reach)[None], leaf_weights[0]


class Labels(NamedTuple):
    """The training rows at the log-odds of `K` labels, of which a row may have any number."""

    gradients: Array
    curvatures: Array
    rows: Rows

    @classmethod
    def at(cls, log_odds: Array, rows: Rows) -> Self:
        probabilities = jax.nn.sigmoid(log_odds)
        return cls(probabilities - rows.targets.T, probabilities * (1 - probabilities), rows)

    def projected(self, key: Array) -> tuple[Array, Array]:
        """The `(n,)` gradients and curvatures along a random direction."""
        draws = jax.random.normal(key, (len(self.gradients), 1), jnp.float32)
        return (draws * self.gradients).sum(axis=0), (draws**2 * self.curvatures).sum(axis=0)

    def steps(self, problem: Problem, of_rows: Array, n_leaves: int) -> tuple[Array, Array]:
        """As `Classes.steps`."""
        gradients, curvatures, leaf_weights = lax.map(
            lambda pair: segment_sum(of_rows, self.rows.weights, pair, n_leaves),
            (self.gradients, self.curvatures),
        )
        moves = -gradients / (curvatures + _ridges(problem, curvatures, leaf_weights[0]))
        # The curvature grows at most as `exp(|step|)`, and this is the best step if it does.
        signs = jnp.where(moves < 0, -1, 1)
        return signs * jnp.log1p(signs * moves), leaf_weights[0]


def _ridges(problem: Problem, curvatures: Array, weights: Array) -> Array:
    """The `(K, 1)` terms `l2 * c` of `BoostingConfig.l2`, from the leaves' `(K, L)` curvatures."""
    tiny, latest = _tiny(weights), curvatures.sum(axis=1) / weights.sum()
    typical = jnp.sqrt(problem.outputs.first_curvature * latest + tiny**2)
    return (problem.l2 * typical)[:, None] + tiny


def _tiny(like: Array) -> np.floating:
    """A positive number that is too small to matter, and safe to divide by."""
    return jnp.finfo(like.dtype).tiny ** 0.25
