"""Losses as objects that tell a fitter what it needs beyond the formula."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._core.inputs import (
    FINITE,
    NON_NEGATIVE,
    NON_NEGATIVE_FINITE,
    POSITIVE_FINITE,
    Range,
    as_numbers,
    require,
)
from jaxfit._core.precision import as_floating
from jaxfit._core.pytree import Pytree, is_traced
from jaxfit._core.status import describe
from jaxfit.losses import _functions


class Loss(Pytree):
    """The type of every loss object: an immutable pytree whose constants are leaves."""

    _is_residual: ClassVar[bool] = False
    """Whether the loss depends on `targets - predictions` alone."""
    _has_identity_link: ClassVar[bool] = True
    _is_convex: ClassVar[bool] = True
    _is_kinked: ClassVar[bool] = False
    """Whether the loss is known to be straight on both sides of the target."""
    _is_least_squares: ClassVar[bool] = False
    _targets: ClassVar[Range] = FINITE
    _constants: ClassVar[dict[str, Range]] = {}

    def __post_init__(self) -> None:
        for name, allowed in self._constants.items():
            if getattr(self, name) is None and name == "delta":
                continue
            value: Any = as_numbers(getattr(self, name), name)
            require(value, name, allowed)
            # Python numbers start no backend and adopt the precision of the data.
            plain = value.ndim == 0 and not is_traced(value)
            object.__setattr__(self, name, float(value) if plain else value)

    def __call__(
        self, predictions: ArrayLike, targets: ArrayLike, *, scale: ArrayLike | None = None
    ) -> Array:
        """The loss of each row.

        Args:
            predictions: raw predictions, shape `(n,)` or a scalar.
            targets: shape `(n,)` or a scalar.
            scale: the residuals' robust scale, for a loss that was given no `delta`.
        """
        predictions, targets = as_floating(predictions), as_floating(targets)
        if predictions.ndim and targets.ndim and predictions.shape != targets.shape:
            raise ValueError(
                f"predictions has shape {predictions.shape}, but targets has shape "
                f"{targets.shape}. Give them the same shape."
            )
        if not self._needs_scale:
            return self._evaluate(predictions, targets)
        if scale is None:
            raise ValueError(
                f"{self!r} needs the residuals' scale. Pass scale=, construct it with delta=, "
                "or use a fitted model's .loss."
            )
        require(scale, "scale", NON_NEGATIVE)
        return self._with_scale(scale)._evaluate(predictions, targets)

    def __repr__(self) -> str:
        return describe(type(self).__name__, **self._given())

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        raise NotImplementedError

    def _link(self, mean: Array) -> Array:
        return mean

    def _inverse_link(self, raw: Array) -> Array:
        return raw

    @property
    def _needs_scale(self) -> bool:
        return False

    def _with_scale(self, scale: ArrayLike) -> Self:
        return self

    def _given(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self._constants if vars(self)[name] is not None}

    def _is_valid(self) -> Array:
        checks = [self._constants[name].holds(value) for name, value in self._given().items()]
        return jnp.all(jnp.array(checks, bool))


class _Residual(Loss):
    _is_residual: ClassVar[bool] = True


class Squared(_Residual):
    """`r**2`. Fits the mean, and follows outliers."""

    _is_least_squares: ClassVar[bool] = True

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        return _functions.squared(targets - predictions)


class Absolute(_Residual):
    """`|r|`. Fits the median."""

    _is_kinked: ClassVar[bool] = True

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        return _functions.absolute(targets - predictions)


class Quantile(_Residual):
    """The pinball loss. Fits the `q`-quantile, for `q` strictly between 0 and 1."""

    q: ArrayLike
    _is_kinked: ClassVar[bool] = True
    _constants: ClassVar[dict[str, Range]] = {"q": _functions.PROBABILITY}

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        return _functions.pinball(targets - predictions, self.q)


class _Thresholded(_Residual):
    delta: ArrayLike | None = None
    k: ArrayLike = dataclasses.field(kw_only=True)
    _constants: ClassVar[dict[str, Range]] = {"delta": POSITIVE_FINITE, "k": POSITIVE_FINITE}
    _function: ClassVar[Any]

    def __repr__(self) -> str:
        shown: dict[str, Any] = {"k": self.k} if self.delta is None else {"delta": self.delta}
        return describe(type(self).__name__, **shown)

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        return type(self)._function(targets - predictions, self.delta)

    @property
    def _needs_scale(self) -> bool:
        return self.delta is None

    def _with_scale(self, scale: ArrayLike) -> Self:
        return self._replace(delta=jnp.multiply(self.k, scale)) if self._needs_scale else self


class Huber(_Thresholded):
    """Squared near zero and absolute beyond a threshold, so no row pulls harder than `delta`.

    Args:
        delta: the threshold, in the units of `y`. None means `k` times the residuals' robust
            scale, which the fitter estimates.
        k: the default gives 95% efficiency on normal noise.
    """

    k: ArrayLike = dataclasses.field(default=1.345, kw_only=True)
    _function: ClassVar[Any] = _functions.huber


class PseudoHuber(_Thresholded):
    """A smooth Huber loss. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=1.287, kw_only=True)
    _function: ClassVar[Any] = _functions.pseudo_huber


class LogCosh(_Thresholded):
    """A smooth Huber loss that turns linear sooner. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=1.205, kw_only=True)
    _function: ClassVar[Any] = _functions.log_cosh


class Cauchy(_Thresholded):
    """A non-convex loss under which far rows pull ever less. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=2.385, kw_only=True)
    _function: ClassVar[Any] = _functions.cauchy
    _is_convex: ClassVar[bool] = False


class Tukey(_Thresholded):
    """A non-convex loss that ignores rows beyond `delta`. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=4.685, kw_only=True)
    _function: ClassVar[Any] = _functions.tukey
    _is_convex: ClassVar[bool] = False


class Logistic(Loss):
    """Binary cross-entropy. Predictions are log-odds, and targets lie in [0, 1]."""

    _has_identity_link: ClassVar[bool] = False
    _targets: ClassVar[Range] = Range(lambda y: (y >= 0) & (y <= 1), "in [0, 1] for Logistic")

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        # On confident predictions `softplus(F) - y*F` cancels to nothing, and so does the second
        # derivative of `softplus` itself.
        positive = predictions > 0
        margin = jnp.where(positive, predictions, -predictions)
        return jnp.log1p(jnp.exp(-margin)) + margin * jnp.where(positive, 1 - targets, targets)

    def _link(self, mean: Array) -> Array:
        return jnp.log(mean) - jnp.log1p(-mean)

    def _inverse_link(self, raw: Array) -> Array:
        return jax.nn.sigmoid(raw)


class Poisson(Loss):
    """`exp(F) - y*F`, for counts and rates. Predictions `F` are logarithms of the mean."""

    _has_identity_link: ClassVar[bool] = False
    _targets: ClassVar[Range] = Range(NON_NEGATIVE_FINITE.holds, "in [0, inf) for Poisson")

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        return jnp.exp(predictions) - targets * predictions

    def _link(self, mean: Array) -> Array:
        return jnp.log(mean)

    def _inverse_link(self, raw: Array) -> Array:
        return jnp.exp(raw)
