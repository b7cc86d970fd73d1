"""The training rows as one output's tree sees them."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._core.implicit import with_value
from jaxfit.losses import Loss
from jaxfit.losses._pulls import row_pulls


class Rows(NamedTuple):
    """A loss of one output, at the current predictions. Arrays have shape `(n,)`."""

    loss: Loss
    predictions: Array
    targets: Array
    weights: Array

    @classmethod
    def of_output(
        cls, loss: Loss, raw: Array, targets: Array, weights: Array, index: Array
    ) -> Self:
        """For row `index` of the `(K, n)` predictions."""
        return cls(*loss._one_output(raw, targets, index), weights)

    def on_kinks(self, unit: Array) -> Self:
        """With rows put exactly on their kink, if a search in this `unit` has left them beside it.

        Rounding would otherwise decide which way they pull.
        """
        loss, predictions, targets, _ = self
        if (loss._is_residual and not loss._is_kinked) or not loss._has_identity_link:
            return self
        gap = targets - predictions
        is_near = jnp.abs(gap) <= 2 * jnp.finfo(gap.dtype).eps * (unit + jnp.abs(predictions))
        is_near &= loss._is_kinked or _is_kinked(loss, targets)
        exact = with_value(targets, predictions)
        return self._replace(predictions=jnp.where(is_near, exact, predictions))

    def values(self, shift: Array) -> Array:
        """Each row's loss, once its prediction has moved by `shift`."""
        return self.loss(*self._moved(shift))

    def slopes(self, shift: Array) -> Array:
        """The derivatives of `values`."""
        moved, targets = self._moved(shift)
        slopes = -row_pulls(self.loss, moved, targets)
        if self.loss._is_residual or not self.loss._has_identity_link:
            return slopes
        # At a kink autodiff takes one side, so exact rows would pass for rows on that side, and
        # no split could tell them apart.
        return jnp.where((moved == targets) & _is_kinked(self.loss, targets), 0, slopes)

    def derivatives(self, shift: Array) -> tuple[Array, Array]:
        """The first and second derivatives of `values`."""
        return jax.jvp(self.slopes, (shift,), (jnp.ones_like(shift),))

    def mean_curvature(self) -> Array:
        """The weighted mean of the second derivatives."""
        curvatures = self.derivatives(jnp.zeros_like(self.predictions))[1]
        return (self.weights * curvatures).sum() / jnp.maximum(self.weights.sum(), 1)

    def _moved(self, shift: Array) -> tuple[Array, Array]:
        if self.loss._is_residual:
            # A small step is resolved against the residual, but lost against the prediction.
            return shift, self.targets - self.predictions
        return self.predictions + shift, self.targets


def _is_kinked(loss: Loss, targets: Array) -> Array:
    """Whether each row's slope jumps across zero where the prediction equals the target."""
    info = jnp.finfo(targets.dtype)
    nudge = jnp.maximum(jnp.abs(targets) * info.eps, info.tiny**0.5)
    below, above, further = (-row_pulls(loss, targets + k * nudge, targets) for k in (-1, 1, 4))
    # A smooth minimum must keep its curvature. Its slope grows with the distance.
    return (below < 0) & (above > 0) & (further < 1.5 * above)
