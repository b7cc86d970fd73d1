"""The built-in losses that depend only on the residual `r = targets - predictions`.

Each wraps a function of `_functions` in a `Loss`, which adds its constants and its facts.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers
from jaxfit._data.checks import POSITIVE_FINITE, Range
from jaxfit._data.precision import float_dtype
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import describe
from jaxfit.losses import _functions
from jaxfit.losses._base import Loss, LossTargets, Mean, WeightedQuantile


class _OfResidual(Loss):
    is_residual: ClassVar[bool] = True


class Squared(_OfResidual):
    """`r**2`. Fits the mean, and follows outliers."""

    is_least_squares: ClassVar[bool] = True
    predicts_mean: ClassVar[bool] = True

    def formula(self, predictions: Array, targets: Array) -> Array:
        return _functions.squared(targets - predictions)

    def best_constant(self, targets: Array, mean: Mean) -> Array:
        return mean(targets)


class Absolute(_OfResidual):
    """`|r|`. Fits the median."""

    is_kinked = True

    def formula(self, predictions: Array, targets: Array) -> Array:
        return _functions.absolute(targets - predictions)


class Quantile(_OfResidual):
    """The pinball loss. Fits the `q`-quantile, for `q` strictly between 0 and 1.

    Boosting also takes `K` increasing values of `q`. Predictions then have shape `(n, K)`, and the
    loss of a row is the sum over its quantiles.
    """

    q: ArrayLike
    _fitted_shape: tuple[int, ...] | None = dataclasses.field(
        default=None, init=False, metadata={"static": True}
    )
    """The shape of `q` in one fit. A batch of fits adds an axis to `q`, but adds no outputs."""
    is_kinked = True
    _constants: ClassVar[dict[str, Range]] = {"q": _functions.PROBABILITY}

    def formula(self, predictions: Array, targets: Array) -> Array:
        if not self.output_shape:
            return _functions.pinball(targets - predictions, self.q)
        targets, predictions = (
            jnp.broadcast_to(array, jnp.broadcast_shapes(predictions.shape, (*targets.shape, 1)))
            for array in (targets[..., None], predictions)
        )
        q = jnp.broadcast_to(self.q, targets.shape)
        return _functions.pinball(targets - predictions, q).sum(axis=-1)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return np.shape(self.q) if self._fitted_shape is None else self._fitted_shape

    @property
    def rises_with_each_output(self) -> bool:
        return True

    @property
    def output_quantile_levels(self) -> ArrayLike:
        return self.q

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: WeightedQuantile
    ) -> np.ndarray:
        # After this shift, the share `q` of the held-out targets lies at or below the prediction.
        residuals, levels = targets[:, None] - raw, np.asarray(self.q, float).ravel()
        return np.array([quantile(r, q) for r, q in zip(residuals.T, levels, strict=True)])

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        return self._replace(q=jnp.ravel(self.q)[index], _fitted_shape=()), raw[index], targets

    def inverse_link(self, raw: Array) -> Array:
        # Sorting keeps the quantiles from crossing, and never raises the summed pinball loss.
        return jnp.sort(raw, axis=-1) if self.output_shape else raw

    def _for_fit(self, targets: LossTargets) -> Self:
        q = as_numbers(self.q, "q")
        q = (q if is_traced(q) else np.asarray(q)).astype(float_dtype())
        if q.ndim > 1 or q.size == 0 or not (is_traced(q) or (np.diff(q.ravel()) > 0).all()):
            raise ValueError(f"q must be one number or a list of increasing ones, not {self.q}.")
        return self._replace(q=q, _fitted_shape=q.shape)

    def is_valid(self) -> Array:
        return super().is_valid() & (jnp.diff(jnp.ravel(self.q)) > 0).all()


class _Thresholded(_OfResidual):
    """A loss `_function(r, delta)`, where `delta` defaults to `k` times the residuals' scale."""

    delta: ArrayLike | None = None
    k: ArrayLike = dataclasses.field(kw_only=True)
    _constants: ClassVar[dict[str, Range]] = {"delta": POSITIVE_FINITE, "k": POSITIVE_FINITE}
    _function: ClassVar[Callable[..., Array]]

    def __repr__(self) -> str:
        if self.delta is None:
            return describe(type(self).__name__, k=self.k)
        return describe(type(self).__name__, delta=self.delta)

    def formula(self, predictions: Array, targets: Array) -> Array:
        return type(self)._function(targets - predictions, self.delta)

    @property
    def needs_scale(self) -> bool:
        return self.delta is None

    def with_scale(self, scale: ArrayLike) -> Self:
        return self._replace(delta=jnp.multiply(self.k, scale)) if self.needs_scale else self


class Huber(_Thresholded):
    """Squared near zero and absolute beyond a threshold, so no gradient exceeds `delta`.

    Args:
        delta: the threshold, in the units of `y`. None means `k` times the residuals' robust
            scale, which the fitter estimates.
        k: the default gives 95% efficiency on normal noise.
    """

    k: ArrayLike = dataclasses.field(default=1.345, kw_only=True)
    _function = _functions.huber


class PseudoHuber(_Thresholded):
    """A smooth Huber loss. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=1.287, kw_only=True)
    _function = _functions.pseudo_huber


class LogCosh(_Thresholded):
    """A smooth Huber loss that turns linear sooner. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=1.205, kw_only=True)
    _function = _functions.log_cosh


class Cauchy(_Thresholded):
    """A non-convex loss whose gradient fades for outliers. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=2.385, kw_only=True)
    _function = _functions.cauchy
    is_convex: ClassVar[bool] = False


class Tukey(_Thresholded):
    """A non-convex loss that ignores rows beyond `delta`. `delta` and `k` are as in `Huber`."""

    k: ArrayLike = dataclasses.field(default=4.685, kw_only=True)
    _function = _functions.tukey
    is_convex: ClassVar[bool] = False
