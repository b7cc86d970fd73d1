"""The losses whose rows interact: each row competes with those of a risk set, or of a query."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.checks import FINITE, Range
from jaxfit._data.precision import Data
from jaxfit._data.targets import ranks
from jaxfit.losses._base import Loss


class _Competition(Loss):
    """A sum of `observed * (log(sum(exp(F) of the rivals)) - F)`.

    A row's gradient is then its expected count less the observed one. With the logarithms replaced
    by their tangents the loss lies below Poisson's, whose curvature is that expected count.
    """

    rows_interact = True
    is_self_concordant: ClassVar[bool] = True

    def observed(self, targets: Any, weights: Array) -> Array:
        """The `(n,)` weighted counts that the rows won."""
        raise NotImplementedError

    def derivatives(self, predictions: Array, targets: Any, weights: Array) -> tuple[Array, Array]:
        gradients = jax.grad(self.total)(predictions, targets, weights)
        return gradients, gradients + self.observed(targets, weights)

    def best_constant(self, targets: Any, mean: Any) -> Array:
        return jnp.zeros(())


class _RiskSets(NamedTuple):
    events: Array
    order: Array
    """The rows from the latest time to the earliest. Among equal times, events come last."""
    first: Array
    last: Array
    """For each place in that order, the two ends of its run of one time and one outcome."""


class Cox(_Competition):
    """Cox's negative log partial likelihood, with Efron's correction for ties. For boosting.

    Targets are `(time, event)`, both `(n,)`, where `event` is 1 if it happened at `time` and 0 if
    the row was censored then. Raw predictions are logarithms of the relative hazard.
    """

    link: ClassVar[str] = "log"
    default_metric: ClassVar[str] = "concordance"
    valid_targets: ClassVar[Any] = (
        Range(FINITE.holds, "a finite time"),
        Range(lambda event: (event == 0) | (event == 1), "1 for an event, or 0 if censored"),
    )

    def fold_strata(self, targets: tuple[Data, Data]) -> Data:
        return targets[1]

    def prepare(self, targets: tuple[Array, Array]) -> _RiskSets:
        time, events = targets[0], targets[1] != 0
        places = jnp.arange(len(time), dtype=jnp.int32)
        ordered = lax.sort((time, ~events, places), num_keys=2)
        time, is_censored, order = (part[::-1] for part in ordered)
        ends = (time[1:] != time[:-1]) | (is_censored[1:] != is_censored[:-1])
        first = lax.cummax(jnp.where(jnp.append(True, ends), places, 0))
        last = lax.cummin(jnp.where(jnp.append(ends, True), places, len(time) - 1), reverse=True)
        return _RiskSets(events, order, first, last)

    def observed(self, targets: _RiskSets, weights: Array) -> Array:
        return weights * targets.events

    def total(self, predictions: Array, targets: _RiskSets, weights: Array) -> Array:
        _, order, first, last = targets
        # The hazards are kept where the floats hold their squares, which a derivative takes.
        reach = -0.45 * np.log(jnp.finfo(predictions.dtype).tiny)
        top = lax.stop_gradient(jnp.where(weights > 0, predictions, -jnp.inf).max())
        logs = jnp.maximum(jnp.where(weights > 0, predictions - top, 0), -2 * reach) + reach
        at_risk = _running((weights * jnp.exp(logs))[order])

        # Of `d` tied events, the `k`-th finds `k/d` of their hazard gone from the risk set.
        observed = self.observed(targets, weights)[order]
        counts = _running((observed > 0).astype(jnp.int32))
        n_tied = jnp.maximum(counts[last + 1] - counts[first], 1)
        gone = (counts[:-1] - counts[first]).astype(logs.dtype) / n_tied
        rivals = gone * at_risk[first] + (1 - gone) * at_risk[last + 1]
        mean_weight = jax.ops.segment_sum(observed, first, len(first))[first] / n_tied
        terms = jnp.log(jnp.where(observed > 0, rivals, 1)) - reach
        won = self.observed(targets, weights) * (logs - reach)
        return (jnp.where(observed > 0, mean_weight * terms, 0) - won).sum()

    def _exact(self, targets: Any) -> Any:
        return ranks(targets[0]), targets[1]


def _running(values: Array) -> Array:
    """The `(n + 1,)` sums of the values before each place."""
    return jnp.pad(jnp.cumsum(values), (1, 0))


class Ranking(_Competition):
    """A listwise loss for NDCG: within each query, the cross-entropy of a softmax. For boosting.

    Targets are `(relevance, query)`, both `(n,)`. Rows with one integer `query` are ranked against
    one another, wherever they lie. Each is owed a share of its query's softmax in proportion to its
    gain, `2**relevance - 1`. Predictions are scores, of which the highest ranks first.
    """

    default_metric: ClassVar[str] = "ndcg"
    valid_targets: ClassVar[Any] = (
        Range(lambda relevance: (relevance >= 0) & (relevance <= 31), "a relevance from 0 to 31"),
        Range(lambda query: query % 1 == 0, "a query's integer id"),
    )

    def fold_groups(self, targets: tuple[Data, Data]) -> Data:
        return targets[1]

    def prepare(self, targets: tuple[Array, Array]) -> tuple[Array, Array]:
        relevance, query = targets
        return relevance, jnp.unique(query, return_inverse=True, size=len(query))[1]

    def observed(self, targets: tuple[Array, Array], weights: Array) -> Array:
        relevance, query = targets
        gains = weights * jnp.expm1(np.log(2).item() * relevance.astype(weights.dtype))
        parts = jnp.stack([gains, weights, weights > 0], axis=1)
        gain, weight, size = jax.ops.segment_sum(parts, query, len(query)).T
        # A query counts by the mean weight of its rows, whatever their number, as in NDCG. A row
        # that is alone has nothing to teach.
        counts = (gain > 0) & (size > 1)
        return gains * (counts * weight / jnp.where(counts, size * gain, 1))[query]

    def total(self, predictions: Array, targets: tuple[Array, Array], weights: Array) -> Array:
        query, n = targets[1], len(weights)
        scores = lax.stop_gradient(jnp.where(weights > 0, predictions, -jnp.inf))
        logs = jnp.where(weights > 0, predictions - jax.ops.segment_max(scores, query, n)[query], 0)
        rivals = jax.ops.segment_sum(weights * jnp.exp(logs), query, n)[query]
        terms = jnp.log(jnp.where(weights > 0, rivals, 1)) - logs
        return (self.observed(targets, weights) * terms).sum()

    def _exact(self, targets: Any) -> Any:
        return targets[0], ranks(targets[1])
