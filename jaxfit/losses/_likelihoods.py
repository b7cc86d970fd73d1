"""The built-in losses that are negative log-likelihoods, up to terms free of the predictions.

In order: classes (`Logistic`, `Softmax`), counts and amounts (`Poisson`, `Gamma`, `Tweedie`), a
location with a scale (`Normal`, `StudentT`), and rows that compete (`Cox`, `Ranking`).
"""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from scipy import special

from jaxfit._data.arrays import as_size
from jaxfit._data.checks import FINITE, NON_NEGATIVE_FINITE, POSITIVE_FINITE, Range, class_codes
from jaxfit._data.precision import Data
from jaxfit._data.targets import ranks
from jaxfit._parallel.pytree import static
from jaxfit.losses import _functions
from jaxfit.losses._base import Loss, LossTargets, Mean, WeightedQuantile, on_host_for_scipy


def scipy_stats() -> ModuleType:
    """`scipy.stats`, which takes too long to import for every user of jaxfit to wait for it."""
    from scipy import stats

    return stats


def _finite_log(mean: Array) -> Array:
    """The logarithm, with 1e-6 in place of 0, so that a class that never occurs starts finite."""
    return jnp.log(jnp.where(mean == 0, 1e-6, mean))


class Logistic(Loss):
    """Binary cross-entropy. Predictions are log-odds, and targets lie in [0, 1]."""

    is_likelihood: ClassVar[bool] = True
    is_self_concordant: ClassVar[bool] = True
    link: ClassVar[str] = "logit"
    predicts_mean: ClassVar[bool] = True
    valid_targets: ClassVar[Range] = Range(lambda y: (y >= 0) & (y <= 1), "in [0, 1] for Logistic")

    def formula(self, predictions: Array, targets: Array) -> Array:
        # On confident predictions `softplus(F) - y*F` cancels to nothing, and so does the second
        # derivative of `softplus` itself.
        positive = predictions > 0
        margin = jnp.where(positive, predictions, -predictions)
        return jnp.log1p(jnp.exp(-margin)) + margin * jnp.where(positive, 1 - targets, targets)

    def best_constant(self, targets: Array, mean: Mean) -> Array:
        # `1 - mean(targets)` would lose a rare class to rounding.
        return _finite_log(mean(targets)) - _finite_log(mean(1 - targets))


class Softmax(Loss):
    """Cross-entropy. Predictions are `(n, n_classes)` logits, and targets are codes from 0."""

    n_classes: int = static()
    is_likelihood: ClassVar[bool] = True
    link: ClassVar[str] = "softmax"
    predicts_mean: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_classes", as_size(self.n_classes, "n_classes", 2))

    def __repr__(self) -> str:
        return f"Softmax({self.n_classes})"

    def formula(self, predictions: Array, targets: Array) -> Array:
        shape = jnp.broadcast_shapes(predictions.shape, (*targets.shape, 1))
        # `log_softmax` would store a value for every class, and one is needed.
        logits = predictions - lax.stop_gradient(predictions.max(axis=-1, keepdims=True))
        log_total = jnp.log(jnp.exp(logits).sum(axis=-1))
        classes = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        chosen = classes == jnp.broadcast_to(targets[..., None], shape)
        own = jnp.where(chosen, jnp.broadcast_to(logits, shape), 0).sum(axis=-1)
        return jnp.where(chosen.any(axis=-1), jnp.broadcast_to(log_total, own.shape) - own, jnp.nan)

    def gradient(self, predictions: Array, targets: Array) -> Array:
        if predictions.shape != (*jnp.shape(targets), self.n_classes) or predictions.ndim != 2:
            return super().gradient(predictions, targets)
        # The fitters hold the classes as rows, and XLA is slow to sum along a short last axis.
        logits = predictions.T
        odds = jnp.exp(logits - lax.stop_gradient(logits.max(axis=0, keepdims=True)))
        chosen = jnp.arange(self.n_classes)[:, None] == jnp.asarray(targets)[None]
        return (odds * (1 / odds.sum(axis=0, keepdims=True)) - chosen).T

    def best_constant(self, targets: Array, mean: Mean) -> Array:
        chosen = targets[:, None] == jnp.arange(self.n_classes)[None]
        return _finite_log(mean(chosen.astype(targets.dtype)))

    @property
    def valid_targets(self) -> Range:
        return class_codes(self.n_classes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        # One class against the rest is a logistic loss of `raw[index] - logsumexp(the others)`. So
        # a line search need not read the other classes again.
        def reduce_others(combine: Callable[[Array, Array], Array], start: float) -> Array:
            def step(k: Array, total: Array) -> Array:
                return jnp.where(k == index, total, combine(total, raw[k]))

            # Unrolled, this is one pass over the rows. A reduction would store each (K, n) operand.
            return lax.fori_loop(0, len(raw), step, jnp.full_like(targets, start), unroll=16)

        largest = lax.stop_gradient(reduce_others(jnp.maximum, -np.inf))
        # The class left out may be far larger, and its overflow would spoil a gradient.
        total = reduce_others(lambda total, F: total + jnp.exp(jnp.minimum(F - largest, 1)), 0)
        rest = largest + jnp.log(total)
        return Logistic(), raw[index] - rest, (targets == index).astype(raw.dtype)


class _LogOfMean(Loss):
    """A loss whose raw prediction is the logarithm of the targets' mean."""

    link: ClassVar[str] = "log"
    predicts_mean: ClassVar[bool] = True
    is_self_concordant: ClassVar[bool] = True

    def best_constant(self, targets: Array, mean: Mean) -> Array:
        return _finite_log(mean(targets))


class Poisson(_LogOfMean):
    """`exp(F) - y*F`, for counts and rates. Predictions `F` are logarithms of the mean."""

    is_likelihood: ClassVar[bool] = True
    valid_targets: ClassVar[Range] = Range(NON_NEGATIVE_FINITE.holds, "in [0, inf) for Poisson")

    def formula(self, predictions: Array, targets: Array) -> Array:
        return jnp.exp(predictions) - targets * predictions


class Gamma(_LogOfMean):
    """`y*exp(-F) + F`, for positive amounts. Predictions `F` are logarithms of the mean."""

    valid_targets: ClassVar[Range] = Range(POSITIVE_FINITE.holds, "in (0, inf) for Gamma")
    log_link_variance_power: ClassVar[float] = 2.0

    def formula(self, predictions: Array, targets: Array) -> Array:
        return targets * jnp.exp(-predictions) + predictions


class Tweedie(_LogOfMean):
    """For amounts that are often exactly zero. Predictions are logarithms of the mean.

    Args:
        power: the variance grows as the mean to this power, which lies strictly between
            `Poisson`'s 1 and `Gamma`'s 2.
    """

    power: ArrayLike
    valid_targets: ClassVar[Range] = Range(NON_NEGATIVE_FINITE.holds, "in [0, inf) for Tweedie")
    _constants: ClassVar[dict[str, Range]] = {
        "power": Range(
            lambda p: (p > 1) & (p < 2), "strictly between 1 (use Poisson) and 2 (use Gamma)"
        )
    }

    @property
    def log_link_variance_power(self) -> ArrayLike:
        return self.power

    def formula(self, predictions: Array, targets: Array) -> Array:
        rise, fall = 2 - self.power, self.power - 1
        # A group of zero targets drives its prediction down, until this would overflow.
        falling = jnp.exp(jnp.where(targets > 0, -fall * predictions, 0))
        return jnp.exp(rise * predictions) / rise + targets * falling / fall


class LocationScale(Loss):
    """A distribution whose raw predictions are `(n, 2)`: a location, and the log of a scale.

    A subclass gives the standard form, at location 0 and scale 1, by its loss and its quantiles.
    """

    _floor: ArrayLike = dataclasses.field(default=0.0, init=False)
    """A lower limit on the noise, at the level of rounding. Without it, rows that are fitted
    exactly would drive their scale to zero and the loss to minus infinity."""
    is_likelihood: ClassVar[bool] = True
    output_shape: ClassVar[tuple[int, ...]] = (2,)
    point_shape: ClassVar[tuple[int, ...]] = ()
    shifts_with_targets: ClassVar[np.ndarray] = np.array([True, False])

    def point_prediction(self, predictions: Data) -> Data:
        return predictions[..., 0]

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: WeightedQuantile
    ) -> np.ndarray:
        # Rescale so that the central 90% interval covers 90% of the held-out rows. Matching the
        # variance instead would leave the result to outliers.
        sizes = np.abs(targets - raw[:, 0]) / np.exp(raw[:, 1].astype(np.float64))
        return np.array([0, np.log(quantile(sizes, 0.9) / self._standard_quantile(0.95) or 1)])

    def predictive_distribution(self, raw: Data) -> Any:
        raw = on_host_for_scipy(raw)
        return self._frozen(raw[..., 0], np.exp(raw[..., 1]))

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self._loss_at(predictions[..., 0], predictions[..., 1], targets)

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        loss = _LocationOrScale(whole=self, other=raw[1 - index], is_location=index == 0)
        return loss, raw[index], targets

    def _loss_at(self, location: Array, log_scale: Array, targets: Array) -> Array:
        precision = jnp.exp(-log_scale)
        floor_loss = jnp.square(self._floor * precision) / 2
        return self._standard_loss((targets - location) * precision) + floor_loss + log_scale

    def inverse_link(self, raw: Array) -> Array:
        return jnp.stack([raw[..., 0], jnp.exp(raw[..., 1])], axis=-1)

    def with_scale(self, scale: ArrayLike) -> Self:
        info = jnp.finfo(jnp.result_type(scale))
        return self._replace(
            _floor=jnp.where(jnp.greater(scale, 0), info.eps * scale, info.tiny**0.4)
        )

    def _standard_loss(self, residuals: Array) -> Array:
        """The negative log density at location 0 and scale 1."""
        raise NotImplementedError

    def _standard_quantile(self, level: float) -> float:
        """The quantile at location 0 and scale 1."""
        raise NotImplementedError

    def _frozen(self, location: np.ndarray, scale: np.ndarray) -> Any:
        """The distributions as a frozen one of `scipy.stats`."""
        raise NotImplementedError


class _LocationOrScale(Loss):
    """`LocationScale.one_output`. Unlike the default, it builds no `(n, 2)` array at each call."""

    whole: LocationScale
    other: Array
    """`(n,)`: the output that is held fixed."""
    is_location: Array

    def formula(self, predictions: Array, targets: Array) -> Array:
        location = jnp.where(self.is_location, predictions, self.other)
        log_scale = jnp.where(self.is_location, self.other, predictions)
        return self.whole._loss_at(location, log_scale, targets)


class Normal(LocationScale):
    """The normal distribution. Raw predictions are `(n, 2)`: the mean, and the log of the spread.

    A model's `predict` gives the mean and the standard deviation.
    """

    predicts_mean: ClassVar[bool] = True

    def _standard_quantile(self, level: float) -> float:
        return special.ndtri(level)

    def _frozen(self, location: np.ndarray, scale: np.ndarray) -> Any:
        return scipy_stats().norm(location, scale)

    def _standard_loss(self, residuals: Array) -> Array:
        return jnp.square(residuals) / 2 + math.log(2 * math.pi) / 2


class StudentT(LocationScale):
    """Student's t distribution, which is like `Normal` but resists outliers.

    A model's `predict` gives the `(n, 2)` location and scale, as `scipy.stats.t` takes them.

    Args:
        df: the degrees of freedom. Fewer resist a larger share of outliers, up to `1/(df + 1)`.
    """

    df: ArrayLike = 4.0
    _constants: ClassVar[dict[str, Range]] = {"df": POSITIVE_FINITE}

    def _standard_quantile(self, level: float) -> float:
        return special.stdtrit(np.asarray(self.df, float), level)

    def _frozen(self, location: np.ndarray, scale: np.ndarray) -> Any:
        return scipy_stats().t(np.asarray(self.df, float), location, scale)

    def _standard_loss(self, residuals: Array) -> Array:
        df = jnp.asarray(self.df, residuals.dtype)
        constant = gammaln(df / 2) - gammaln((df + 1) / 2) + jnp.log(math.pi * df) / 2
        return (df + 1) / df * _functions.cauchy(residuals, jnp.sqrt(df)) + constant


class _Competition(Loss):
    """A loss in which each row competes with a set of rivals: a risk set, or a query.

    It is the sum over the rows of `observed * (log(sum(exp(F) over the rivals)) - F)`. A row's
    gradient is its expected count of wins less the observed one. Replacing each logarithm by its
    tangent gives an upper bound that is a Poisson loss, whose hessian is the expected count.
    `derivatives` returns that bound on the hessian.
    """

    rows_interact = True
    is_self_concordant: ClassVar[bool] = True

    def observed(self, targets: LossTargets, weights: Array) -> Array:
        """The `(n,)` weighted counts of wins: a row's event, or its share of its query's gain."""
        raise NotImplementedError

    def derivatives(
        self, predictions: Array, targets: LossTargets, weights: Array
    ) -> tuple[Array, Array]:
        gradients = jax.grad(self.total)(predictions, targets, weights)
        return gradients, gradients + self.observed(targets, weights)

    def best_constant(self, targets: LossTargets, mean: Mean) -> Array:
        # Adding a constant to every prediction changes nothing.
        return jnp.zeros(())


class _RiskSets(NamedTuple):
    """The targets of `Cox`, sorted so that each risk set is a prefix of `order`."""

    events: Array
    """`(n,)`: whether each row had an event, in the original order."""
    order: Array
    """The rows from the latest time to the earliest. Among equal times, events come last."""
    first: Array
    """For each position in that order, the first position with the same time and outcome."""
    last: Array
    """Likewise, the last such position."""


class Cox(_Competition):
    """Cox's negative log partial likelihood, with Efron's correction for ties.

    Targets are `(time, event)`, both `(n,)`, where `event` is 1 if it happened at `time` and 0 if
    the row was censored then. Raw predictions are logarithms of the relative hazard.
    """

    is_likelihood: ClassVar[bool] = True
    link: ClassVar[str] = "log"
    default_score_metric: ClassVar[str] = "concordance"
    valid_targets: ClassVar[tuple[Range, Range]] = (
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
        return _RiskSets(events=events, order=order, first=first, last=last)

    def observed(self, targets: _RiskSets, weights: Array) -> Array:
        return weights * targets.events

    def total(self, predictions: Array, targets: _RiskSets, weights: Array) -> Array:
        logs, _ = _bounded_logs(predictions, weights)
        rivals, mean_weight, _ = self._rivals(logs, targets, weights)
        reach = _reach(logs.dtype)
        won = self.observed(targets, weights) * (logs - reach)
        # The higher derivatives of a logarithm take powers of its argument, which could overflow.
        # So could a division by its size, which XLA merges with the first derivative's own.
        log_size = lax.stop_gradient(jnp.log(rivals))
        log_rivals = (log_size - reach) + jnp.log(rivals * jnp.exp(-log_size))
        return (mean_weight * log_rivals - won).sum()

    def survival_curves(self, raw: Data, times: Data) -> Data:
        # A model that has its baseline hazard does not ask.
        raise ValueError(
            "This Cox model holds no baseline hazard, since an earlier release saved it or its fit "
            "had not ended. To add one, call fit_boosting(X, y, losses.Cox(), init=model, "
            "n_trees=0) with the training rows."
        )

    def _rivals(
        self, logs: Array, targets: _RiskSets, weights: Array
    ) -> tuple[Array, Array, Array]:
        """For each event in `order`: the hazard of its risk set, its weight, and if it leads a tie.

        Tied events have their mean weight. A row that is no event has the hazard 1 and no weight.
        """
        order, first, last = targets.order, targets.first, targets.last
        at_risk = _prefix_sums((weights * jnp.exp(logs))[order])
        # Efron's rule: for the `k`-th of `d` tied events, `k/d` of their hazard has left the set.
        observed = self.observed(targets, weights)[order]
        is_event = observed > 0
        counts = _prefix_sums(is_event.astype(jnp.int32))
        n_tied = jnp.maximum(counts[last + 1] - counts[first], 1)
        gone = (counts[:-1] - counts[first]).astype(logs.dtype) / n_tied
        rivals = gone * at_risk[first] + (1 - gone) * at_risk[last + 1]
        mean_weight = jax.ops.segment_sum(observed, first, len(first))[first] / n_tied
        leads = is_event & (gone == 0)
        return jnp.where(is_event, rivals, 1), jnp.where(is_event, mean_weight, 0), leads

    def _event_times(self, targets: tuple[Data, Data]) -> Data:
        return targets[0]

    def _hazard_steps(
        self, predictions: Array, targets: _RiskSets, weights: Array
    ) -> tuple[Array, Array, Array]:
        # Each event adds its weight over the hazard of its risk set. This is Breslow's estimate,
        # with Efron's rule for ties.
        logs, shift = _bounded_logs(predictions, weights)
        rivals, mean_weight, leads = self._rivals(logs, targets, weights)
        hazards = jnp.cumsum((mean_weight / rivals)[::-1])
        log_hazards = jnp.where(hazards > 0, jnp.log(jnp.where(hazards > 0, hazards, 1)), -jnp.inf)
        return targets.order[::-1], leads[::-1], log_hazards + shift

    def _exact_targets(self, targets: LossTargets) -> LossTargets:
        return ranks(targets[0]), targets[1]


def _reach(dtype: np.dtype) -> float:
    """A derivative squares the hazards. Within this of zero, their logarithms leave room for it."""
    return -0.45 * np.log(jnp.finfo(dtype).tiny)


def _bounded_logs(predictions: Array, weights: Array) -> tuple[Array, Array]:
    """The `(n,)` log hazards, shifted and clipped to within `_reach` of zero, and that shift."""
    reach = _reach(predictions.dtype)
    top = lax.stop_gradient(jnp.where(weights > 0, predictions, -jnp.inf).max())
    logs = jnp.maximum(jnp.where(weights > 0, predictions - top, 0), -2 * reach) + reach
    return logs, reach - top


def _prefix_sums(values: Array) -> Array:
    """The `(n + 1,)` sums of the first 0, 1, ..., `n` values."""
    return jnp.pad(jnp.cumsum(values), (1, 0))


class Ranking(_Competition):
    """A listwise loss for NDCG: within each query, the cross-entropy of a softmax.

    Targets are `(relevance, query)`, both `(n,)`. Rows with one integer `query` are ranked against
    one another, wherever they lie. A row's target probability in its query's softmax is in
    proportion to its gain, `2**relevance - 1`. Predictions are scores: the highest ranks first.
    """

    default_score_metric: ClassVar[str] = "ndcg"
    valid_targets: ClassVar[tuple[Range, Range]] = (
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
        # A query counts by the mean weight of its rows, whatever their number, as in NDCG. A query
        # of one row has nothing to rank.
        counts = (gain > 0) & (size > 1)
        return gains * (counts * weight / jnp.where(counts, size * gain, 1))[query]

    def total(self, predictions: Array, targets: tuple[Array, Array], weights: Array) -> Array:
        query, n = targets[1], len(weights)
        scores = lax.stop_gradient(jnp.where(weights > 0, predictions, -jnp.inf))
        logs = jnp.where(weights > 0, predictions - jax.ops.segment_max(scores, query, n)[query], 0)
        rivals = jax.ops.segment_sum(weights * jnp.exp(logs), query, n)[query]
        terms = jnp.log(jnp.where(weights > 0, rivals, 1)) - logs
        return (self.observed(targets, weights) * terms).sum()

    def _exact_targets(self, targets: LossTargets) -> LossTargets:
        return targets[0], ranks(targets[1])
