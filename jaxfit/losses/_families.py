"""The mathematics of each family of distributions that `Distribution` fits.

Throughout, `raw` holds the parameters on the scale of their links along its last axis, and `y` has
the shape of `raw` without that axis.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import log_sigmoid, softplus
from scipy import special

from jaxfit._data.checks import Range
from jaxfit._data.precision import Data
from jaxfit.losses._base import Mean
from jaxfit.losses._functions import log_cosh
from jaxfit.losses._likelihoods import LocationScale, Normal, StudentT, scipy_stats
from jaxfit.losses._special import (
    LOG_ROOT_2PI,
    Tails,
    bounded_exp,
    exp_remainder,
    integrated_tails,
    normal_tails,
    stirling_remainder,
)

_LOG_LOG_2 = math.log(math.log(2))


class Family:
    """A family of distributions. A built-in one has a centre and a spread, in that order.

    Attributes:
        links: the name of each parameter, with its link.
        support: the ends of the interval in which the targets lie. Only counts can equal an end.
        words: that support, as the end of the sentence "y must be ...".
        is_discrete: whether the targets are whole numbers.
        spread_power: the distribution's width is in proportion to the second parameter to this
            power.
    """

    links: tuple[tuple[str, str], ...]
    support: tuple[float, float] = (-math.inf, math.inf)
    words: str = "finite"
    is_discrete: bool = False
    spread_power: float = 1

    def log_density(self, raw: Array, y: Array) -> Array:
        """The log density at `y`, or the log probability of a count."""
        raise NotImplementedError

    def log_tails(self, raw: Array, y: Array) -> Tails:
        """`log P(Y <= y)` and `log P(Y > y)`, for `y` inside the support."""
        raise NotImplementedError

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        """The raw parameters of a distribution with roughly the moments of the `(n,)` targets."""
        raise NotImplementedError

    def frozen(self, raw: np.ndarray) -> Any:
        """The distributions as a frozen one of `scipy.stats`."""
        raise NotImplementedError

    @property
    def valid_targets(self) -> Range:
        """The test of `(n,)` exact targets, and of `(n, 2)` limits."""
        return _valid_targets(*self.support, self.is_discrete, self.words)

    def points(self, lower: Data, upper: Data) -> Data:
        """A value for each pair of limits: their middle, or the one limit that says anything."""
        xp = np if isinstance(lower, np.ndarray) else jnp
        has_lower, has_upper = lower > self.support[0], upper < self.support[1]
        upper = xp.where(has_upper, upper, xp.where(has_lower, lower, 0.5))
        return xp.where(has_lower, lower, upper) / 2 + upper / 2

    def log_probability(self, raw: Array, lower: Array, upper: Array) -> Array:
        """`log P(lower <= Y <= upper)`, or `log_density` where the limits are equal.

        It is the difference of two tails on one side, and the smaller side keeps its digits. If
        those tails are nearly equal the difference cancels, but the midpoint rule is then accurate.
        """
        step, points = int(self.is_discrete), jnp.asarray(self.points(lower, upper))
        is_open = jnp.stack([lower <= self.support[0], upper >= self.support[1]])

        def tails(limit: Array, is_open: Array) -> Tails:
            return self.log_tails(only_where(~is_open, raw), jnp.where(is_open, points, limit))

        below, above = jax.vmap(tails)(jnp.stack([lower - step, upper]), is_open)
        from_lower, to_upper = (
            jnp.where(is_open[0], 0, above[0]),
            jnp.where(is_open[1], 0, below[1]),
        )
        is_above = from_lower < to_upper
        whole = jnp.where(is_above, from_lower, to_upper)
        is_all = jnp.where(is_above, is_open[1], is_open[0])
        gap = jnp.where(is_all, jnp.inf, whole - jnp.where(is_above, above[1], below[0]))

        # At this gap, the midpoint rule's error equals that of the difference's second derivative.
        is_narrow = (gap < jnp.finfo(raw.dtype).eps ** 0.25) & ~is_open.any(axis=0)
        width = jnp.where(is_narrow & (lower < upper), upper - lower + step, 1)
        is_narrow |= lower == upper
        by_tails = whole + jnp.log1p(-jnp.exp(-jnp.where(is_narrow, 1, gap)))
        by_density = self.log_density(only_where(is_narrow, raw), only_where(is_narrow, points))
        return jnp.where(is_narrow, by_density + jnp.log(width), by_tails)


def only_where(is_used: Array, values: Array) -> Array:
    """`values` with derivatives only in the flagged rows, so that a NaN in another stays there."""
    flags = is_used.reshape(is_used.shape + (1,) * (values.ndim - is_used.ndim))
    return jnp.where(flags, values, lax.stop_gradient(values))


# A range's test is a static argument of compiled programs, so a new one would compile again.
@functools.cache
def _valid_targets(low: float, high: float, is_discrete: bool, words: str) -> Range:
    def holds(y: Any) -> Data:
        is_inside = (y > low) & (y < high)
        if is_discrete:
            is_inside = (y >= low) & (y < high) & (abs(y) < np.inf) & (y == y.round())
        if y.ndim < 2:
            return is_inside
        is_limit = is_inside | (y == low) | (y == high) | (abs(y) == np.inf)
        lower, upper = y[:, :1], y[:, 1:]
        has_values = (lower < upper) & (upper > low) & (lower < high)
        return is_limit & (has_values | (lower <= upper) & (is_inside[:, :1] | is_inside[:, 1:]))

    return Range(holds, words)


def _log_of_positive(value: Array) -> Array:
    """The logarithm of a spread or a mean, which is zero if all the targets are."""
    return jnp.log(jnp.where(value > 0, value, jnp.finfo(value.dtype).eps))


def _location_and_log_scale(y: Array, mean: Mean) -> tuple[Array, Array]:
    # The mean absolute deviation cannot overflow. For a normal it is 0.8 standard deviations.
    location = mean(y)
    return location, _log_of_positive(mean(jnp.abs(y - location)) / 0.8)


class OfLocationScale(Family):
    """`"normal"`, whose density and SciPy distribution are those of the loss `Normal`."""

    links = ("location", "identity"), ("scale", "log")

    def __init__(self, loss: LocationScale) -> None:
        self.loss = loss

    def log_density(self, raw: Array, y: Array) -> Array:
        return -self.loss.formula(raw, y)

    def log_tails(self, raw: Array, y: Array) -> Tails:
        return self._standard_tails((y - raw[..., 0]) * jnp.exp(-raw[..., 1]))

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        return _location_and_log_scale(y, mean)

    def frozen(self, raw: np.ndarray) -> Any:
        return self.loss.predictive_distribution(raw)

    def _standard_tails(self, z: Array) -> Tails:
        return normal_tails(z)


class _StudentT(OfLocationScale):
    """`"student_t"`, whose density and SciPy distribution are those of the loss `StudentT`."""

    loss: StudentT

    def _standard_tails(self, z: Array) -> Tails:
        # The density of `x = arcsinh(z / sqrt(df))` is log-concave: a multiple of `cosh(x)**-df`.
        df = jnp.asarray(self.loss.df, z.dtype)
        log_peak = jnp.log(df) / 2 - self.loss._standard_loss(jnp.zeros_like(df))
        x = jnp.arcsinh(z / jnp.sqrt(df))
        return integrated_tails(lambda x, df: -df * log_cosh(x), log_peak, x, df)


class _Positive(Family):
    support, words = (0, math.inf), "positive and finite"


class _LogNormal(_Positive):
    """`log(y)` is normal, with the mean `log(median)` and the standard deviation `sigma`."""

    links = ("median", "log"), ("sigma", "log")
    _of_logs = OfLocationScale(Normal())

    def log_density(self, raw: Array, y: Array) -> Array:
        return self._of_logs.log_density(raw, jnp.log(y)) - jnp.log(y)

    def log_tails(self, raw: Array, y: Array) -> Tails:
        return self._of_logs.log_tails(raw, jnp.log(y))

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        return _location_and_log_scale(jnp.log(y), mean)

    def frozen(self, raw: np.ndarray) -> Any:
        return scipy_stats().lognorm(np.exp(raw[..., 1]), scale=np.exp(raw[..., 0]))


class _Weibull(_Positive):
    """`P(Y > y) = exp(-H)`, with the cumulative hazard `H = log(2) * (y / median)**shape`."""

    links = ("median", "log"), ("shape", "log")
    spread_power = -1

    def log_density(self, raw: Array, y: Array) -> Array:
        log_hazard = self._log_hazard(raw, y)
        return raw[..., 1] - jnp.log(y) + log_hazard - bounded_exp(log_hazard)

    def log_tails(self, raw: Array, y: Array) -> Tails:
        log_hazard = self._log_hazard(raw, y)
        hazard = bounded_exp(log_hazard)
        # The series serves where the hazard itself may have underflowed.
        is_small = hazard < 1e-3
        small, large = jnp.where(is_small, hazard, 0), jnp.where(is_small, 1, hazard)
        series = log_hazard - small / 2 + small**2 / 24
        return jnp.where(is_small, series, jnp.log(-jnp.expm1(-large))), -hazard

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        # `log(y)` has a Gumbel distribution, whose standard deviation is `1.28 / shape`.
        log_median, log_scale = _location_and_log_scale(jnp.log(y), mean)
        # The hazard of one far row must not start at a size that Newton's steps would be slow from.
        log_scale = jnp.maximum(log_scale, self._log_reach(jnp.log(y) - log_median, mean))
        return log_median, math.log(1.28) - log_scale

    def frozen(self, raw: np.ndarray) -> Any:
        shape = np.exp(raw[..., 1])
        return scipy_stats().weibull_min(shape, scale=np.exp(raw[..., 0] - _LOG_LOG_2 / shape))

    def _log_hazard(self, raw: Array, y: Array) -> Array:
        return jnp.exp(raw[..., 1]) * (jnp.log(y) - raw[..., 0]) + _LOG_LOG_2

    def _log_reach(self, deviations: Array, mean: Mean) -> Array:
        """The log of the fourth-power mean of the deviations above zero."""
        return _log_of_positive(mean(jnp.maximum(deviations, 0) ** 4) ** 0.25)


def _gamma_kernel(x: Array, log_shape: Array) -> Array:
    """The log density of `x = log(y / mean)` under a gamma distribution, less that at `x = 0`."""
    return -jnp.exp(log_shape) * exp_remainder(x)


def _gamma_peak(log_shape: Array) -> Array:
    """That log density at `x = 0`: `shape * log(shape) - shape - log(gamma(shape))`."""
    return log_shape / 2 - LOG_ROOT_2PI - stirling_remainder(log_shape)


class _Gamma(_Positive):
    """The gamma distribution, whose variance is `mean**2 / shape`."""

    links = ("mean", "log"), ("shape", "log")
    spread_power = -0.5

    def log_density(self, raw: Array, y: Array) -> Array:
        kernel = _gamma_kernel(jnp.log(y) - raw[..., 0], raw[..., 1])
        return _gamma_peak(raw[..., 1]) + kernel - jnp.log(y)

    def log_tails(self, raw: Array, y: Array) -> Tails:
        x, log_shape = jnp.log(y) - raw[..., 0], raw[..., 1]
        return integrated_tails(_gamma_kernel, _gamma_peak(log_shape), x, log_shape)

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        log_mean = jnp.log(mean(y))
        return log_mean, -_log_of_positive(2 * mean(exp_remainder(jnp.log(y) - log_mean)))

    def frozen(self, raw: np.ndarray) -> Any:
        return scipy_stats().gamma(np.exp(raw[..., 1]), scale=np.exp(raw[..., 0] - raw[..., 1]))


def _beta_kernel(x: Array, log_a: Array, log_b: Array) -> Array:
    """The log density of `x = logit(y) - log(a/b)` under Beta(a, b), less that at `x = 0`."""
    mode = log_a - log_b
    of_a = _gamma_kernel(log_sigmoid(mode + x) - log_sigmoid(mode), log_a)
    return of_a + _gamma_kernel(log_sigmoid(-mode - x) - log_sigmoid(-mode), log_b)


def _beta_peak(log_a: Array, log_b: Array) -> Array:
    """That log density at `x = 0`. Its terms stay small however large `a` or `b` is."""
    of_a, of_b, of_sum = stirling_remainder(jnp.stack([log_a, log_b, jnp.logaddexp(log_a, log_b)]))
    return (log_b + log_sigmoid(log_a - log_b)) / 2 - LOG_ROOT_2PI - of_a - of_b + of_sum


def _beta_tails(log_odds: Array, log_a: Array, log_b: Array) -> Tails:
    x = log_odds - (log_a - log_b)
    return integrated_tails(_beta_kernel, _beta_peak(log_a, log_b), x, log_a, log_b)


class _Beta(Family):
    """Beta(a, b), with `a = mean * precision` and `b = (1 - mean) * precision`."""

    links = ("mean", "logit"), ("precision", "log")
    support, words = (0, 1), "strictly between 0 and 1"
    spread_power = -0.5

    def log_density(self, raw: Array, y: Array) -> Array:
        log_y, log_rest, shapes = jnp.log(y), jnp.log1p(-y), self._log_shapes(raw)
        kernel = _beta_kernel(log_y - log_rest - raw[..., 0], *shapes)
        return _beta_peak(*shapes) + kernel - log_y - log_rest

    def log_tails(self, raw: Array, y: Array) -> Tails:
        return _beta_tails(jnp.log(y) - jnp.log1p(-y), *self._log_shapes(raw))

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        share, rest = mean(y), mean(1 - y)
        # The variance is `share * rest / (precision + 1)`.
        ratio = mean((y - share) / share * ((y - share) / rest))
        return jnp.log(share / rest), _log_of_positive(1 - ratio) - _log_of_positive(ratio)

    def frozen(self, raw: np.ndarray) -> Any:
        shapes = (special.expit(sign * raw[..., 0]) * np.exp(raw[..., 1]) for sign in (1, -1))
        return scipy_stats().beta(*shapes)

    def _log_shapes(self, raw: Array) -> tuple[Array, Array]:
        return raw[..., 1] + log_sigmoid(raw[..., 0]), raw[..., 1] + log_sigmoid(-raw[..., 0])


class _NegativeBinomial(Family):
    """Counts with the variance `mean + dispersion * mean**2`.

    With `r = 1/dispersion` and `p = r/(r + mean)`, `P(Y <= y)` is the CDF of Beta(r, y + 1) at `p`.
    And `y * P(Y = y)` is the density of the log-odds of Beta(r, y) there.
    """

    links = ("mean", "log"), ("dispersion", "log")
    support, words = (0, math.inf), "a whole number from 0 (pass the log of an exposure as offset)"
    is_discrete, spread_power = True, 0.5

    def log_density(self, raw: Array, y: Array) -> Array:
        log_mean, log_r, log_y = raw[..., 0], -raw[..., 1], jnp.log(jnp.where(y > 0, y, 1))
        positive = _beta_peak(log_r, log_y) + _beta_kernel(log_y - log_mean, log_r, log_y) - log_y
        return jnp.where(y > 0, positive, -jnp.exp(log_r) * softplus(log_mean - log_r))

    def log_tails(self, raw: Array, y: Array) -> Tails:
        return _beta_tails(-raw[..., 1] - raw[..., 0], -raw[..., 1], jnp.log1p(y))

    def moment_estimates(self, y: Array, mean: Mean) -> tuple[Array, Array]:
        log_mean = _log_of_positive(mean(y))
        inverse = jnp.exp(-log_mean)
        # Counts that vary no more than Poisson's start with 1% more variance than those have.
        excess = mean(jnp.square(y * inverse - 1)) - inverse
        return log_mean, jnp.log(jnp.maximum(excess, jnp.minimum(inverse, 1) / 100))

    def frozen(self, raw: np.ndarray) -> Any:
        # SciPy takes `p`, which loses the mean's digits as it nears 1. The limit is Poisson's.
        log_r = np.minimum(-raw[..., 1], raw[..., 0] + 18)
        return scipy_stats().nbinom(np.exp(log_r), special.expit(log_r - raw[..., 0]))


FAMILIES: dict[str, Callable[[Any], Family]] = {
    "normal": lambda df: OfLocationScale(Normal()),
    "student_t": lambda df: _StudentT(StudentT()._replace(df=df)),
    "lognormal": lambda df: _LogNormal(),
    "gamma": lambda df: _Gamma(),
    "negative_binomial": lambda df: _NegativeBinomial(),
    "weibull": lambda df: _Weibull(),
    "beta": lambda df: _Beta(),
}
"""Makes each built-in family, given the degrees of freedom that only `"student_t"` has."""
