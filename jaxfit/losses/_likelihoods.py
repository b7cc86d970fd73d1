"""The loss objects that are negative log-likelihoods, up to terms free of the predictions."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from scipy import special

from jaxfit._data.arrays import as_size
from jaxfit._data.checks import NON_NEGATIVE_FINITE, POSITIVE_FINITE, Range, class_codes
from jaxfit._data.precision import Data
from jaxfit._parallel.pytree import static
from jaxfit.losses import _functions
from jaxfit.losses._base import Loss


def _log(mean: Array) -> Array:
    """What never occurs has its best constant at minus infinity, so it is given a trace."""
    return jnp.log(jnp.where(mean == 0, 1e-6, mean))


class _LogOfMean(Loss):
    link: ClassVar[str] = "log"
    predicts_mean: ClassVar[bool] = True
    is_self_concordant: ClassVar[bool] = True

    def best_constant(self, targets: Array, mean: Callable[[Array], Array]) -> Array:
        return _log(mean(targets))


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

    def best_constant(self, targets: Array, mean: Callable[[Array], Array]) -> Array:
        # `1 - mean(targets)` would lose a rare class to rounding.
        return _log(mean(targets)) - _log(mean(1 - targets))


class Softmax(Loss):
    """Cross-entropy. Predictions are `(n, n_classes)` logits, and targets are codes from 0."""

    n_classes: int = static()
    link: ClassVar[str] = "softmax"
    predicts_mean: ClassVar[bool] = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_classes", as_size(self.n_classes, "n_classes", 2))

    def __repr__(self) -> str:
        return f"Softmax({self.n_classes})"

    def formula(self, predictions: Array, targets: Array) -> Array:
        shape = jnp.broadcast_shapes(predictions.shape, (*targets.shape, 1))
        logs = jnp.broadcast_to(jax.nn.log_softmax(predictions), shape)
        classes = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
        chosen = classes == jnp.broadcast_to(targets[..., None], shape)
        return jnp.where(chosen.any(axis=-1), -jnp.where(chosen, logs, 0).sum(axis=-1), jnp.nan)

    def best_constant(self, targets: Array, mean: Callable[[Array], Array]) -> Array:
        chosen = targets[:, None] == jnp.arange(self.n_classes)[None]
        return _log(mean(chosen.astype(targets.dtype)))

    @property
    def valid_targets(self) -> Range:
        return class_codes(self.n_classes)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.n_classes,)

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        # One class against the rest is logistic, so a line search need not read the other classes.
        def fold(combine: Callable[[Array, Array], Array], start: float) -> Array:
            def step(k: Array, total: Array) -> Array:
                return jnp.where(k == index, total, combine(total, raw[k]))

            # Unrolled, this is one pass over the rows. A reduction would store each (K, n) operand.
            return lax.fori_loop(0, len(raw), step, jnp.full_like(targets, start), unroll=16)

        largest = lax.stop_gradient(fold(jnp.maximum, -np.inf))
        # The class left out may be far larger, and its overflow would spoil a gradient.
        total = fold(lambda total, own: total + jnp.exp(jnp.minimum(own - largest, 1)), 0)
        rest = largest + jnp.log(total)
        return Logistic(), raw[index] - rest, (targets == index).astype(raw.dtype)


class Poisson(_LogOfMean):
    """`exp(F) - y*F`, for counts and rates. Predictions `F` are logarithms of the mean."""

    is_likelihood: ClassVar[bool] = True
    valid_targets: ClassVar[Range] = Range(NON_NEGATIVE_FINITE.holds, "in [0, inf) for Poisson")

    def formula(self, predictions: Array, targets: Array) -> Array:
        return jnp.exp(predictions) - targets * predictions


class Gamma(_LogOfMean):
    """`y*exp(-F) + F`, for positive amounts. Predictions `F` are logarithms of the mean."""

    valid_targets: ClassVar[Range] = Range(POSITIVE_FINITE.holds, "in (0, inf) for Gamma")
    variance_power: ClassVar[float] = 2.0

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
    def variance_power(self) -> ArrayLike:
        return self.power

    def formula(self, predictions: Array, targets: Array) -> Array:
        rise, fall = 2 - self.power, self.power - 1
        # A group of zeros drives its prediction down until this would overflow.
        falling = jnp.exp(jnp.where(targets > 0, -fall * predictions, 0))
        return jnp.exp(rise * predictions) / rise + targets * falling / fall


class LocationScale(Loss):
    """Raw predictions are `(n, 2)`: a location, and the logarithm of a scale."""

    _floor: ArrayLike = dataclasses.field(default=0.0, init=False)
    """Noise that every row is taken to have. Exact rows would drive the loss to minus infinity."""
    output_shape: ClassVar[tuple[int, ...]] = (2,)
    point_shape: ClassVar[tuple[int, ...]] = ()
    shifts_with_targets: ClassVar[np.ndarray] = np.array([True, False])

    def point_prediction(self, predictions: Data) -> Data:
        return predictions[..., 0]

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: Callable[[np.ndarray, float], float]
    ) -> np.ndarray:
        # The central 90% is matched, since outliers would decide a variance.
        sizes = np.abs(targets - raw[:, 0]) / np.exp(raw[:, 1].astype(np.float64))
        return np.array([0, np.log(quantile(sizes, 0.9) / self._unit_quantile(0.95) or 1)])

    def _unit_quantile(self, level: float) -> float:
        """The quantile of the distribution at location 0 and scale 1."""
        raise NotImplementedError

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self._of_pair(predictions[..., 0], predictions[..., 1], targets)

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        return _OneOfPair(self, raw[1 - index], index == 0), raw[index], targets

    def _of_pair(self, location: Array, log_scale: Array, targets: Array) -> Array:
        precision = jnp.exp(-log_scale)
        of_floor = jnp.square(self._floor * precision) / 2
        return self._at_unit_scale((targets - location) * precision) + of_floor + log_scale

    def _at_unit_scale(self, residuals: Array) -> Array:
        raise NotImplementedError

    def inverse_link(self, raw: Array) -> Array:
        return jnp.stack([raw[..., 0], jnp.exp(raw[..., 1])], axis=-1)

    def with_scale(self, scale: ArrayLike) -> Self:
        info = jnp.finfo(jnp.result_type(scale))
        return self._replace(
            _floor=jnp.where(jnp.greater(scale, 0), info.eps * scale, info.tiny**0.4)
        )


class _OneOfPair(Loss):
    """A `LocationScale` as a function of one output, which spares a search the `(n, 2)` arrays."""

    whole: LocationScale
    other: Array
    is_location: Array

    def formula(self, predictions: Array, targets: Array) -> Array:
        pair = predictions, self.other
        location, log_scale = (jnp.where(self.is_location, *own) for own in (pair, pair[::-1]))
        return self.whole._of_pair(location, log_scale, targets)


class Normal(LocationScale):
    """The normal distribution. Raw predictions are `(n, 2)`: the mean, and the log of the spread.

    A model's `predict` gives the mean and the standard deviation.
    """

    predicts_mean: ClassVar[bool] = True

    def _unit_quantile(self, level: float) -> float:
        return special.ndtri(level)

    def _at_unit_scale(self, residuals: Array) -> Array:
        return jnp.square(residuals) / 2 + math.log(2 * math.pi) / 2


class StudentT(LocationScale):
    """Student's t distribution, which is like `Normal` but resists outliers.

    A model's `predict` gives the `(n, 2)` location and scale, as `scipy.stats.t` takes them.

    Args:
        df: the degrees of freedom. Fewer resist a larger share of outliers, up to `1/(df + 1)`.
    """

    df: ArrayLike = 4.0
    _constants: ClassVar[dict[str, Range]] = {"df": POSITIVE_FINITE}

    def _unit_quantile(self, level: float) -> float:
        return special.stdtrit(np.asarray(self.df, float), level)

    def _at_unit_scale(self, residuals: Array) -> Array:
        df = jnp.asarray(self.df, residuals.dtype)
        constant = gammaln(df / 2) - gammaln((df + 1) / 2) + jnp.log(math.pi * df) / 2
        return (df + 1) / df * _functions.cauchy(residuals, jnp.sqrt(df)) + constant
