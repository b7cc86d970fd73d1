"""The training rows as the tree of one output sees them."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_vector
from jaxfit._kernels.rows import sum_rows
from jaxfit._numerics import with_value
from jaxfit.losses import Loss
from jaxfit.losses._base import overrides
from jaxfit.losses._columns import PerColumn


def has_labels(loss: Loss, targets: Any) -> bool:
    """Whether each prediction has a target of its own, to which it could be near or equal."""
    return not loss.rows_interact and (isinstance(loss, PerColumn) or is_vector(targets))


class _Divided(Loss):
    whole: Loss
    divisors: Array

    @property
    def is_users(self) -> bool:
        return self.whole.is_users

    def formula(self, predictions: Array, targets: Array) -> Array:
        return self.whole.formula(predictions, targets) / self.divisors

    def gradient(self, predictions: Array, targets: Array) -> Array:
        return self.whole.gradient(predictions, targets) / self.divisors


class Output(NamedTuple):
    """A loss of one output, as a function of a shift of the `(n,)` predictions."""

    loss: Loss
    predictions: Array
    targets: Any
    weights: Array
    counts: Array | None
    joint: tuple[Array, Array] | None = None
    """If rows interact, the `derivatives`, which are then known only with no shift."""

    @classmethod
    def of(cls, loss: Loss, raw: Array, rows: Rows, index: Array) -> Self:
        """For row `index` of the `(K, n)` predictions."""
        output = cls(*loss.one_output(raw, rows.targets, index), rows.weights, rows.counts)
        if not loss.rows_interact:
            return output
        first, second = output.loss.derivatives(output.predictions, output.targets, rows.weights)
        # Everything that sums them weighs them again.
        per_weight = (rows.weights > 0) / jnp.where(rows.weights > 0, rows.weights, 1)
        return output._replace(joint=(first * per_weight, jnp.maximum(second, 0) * per_weight))

    def settled(self, unit: Array) -> Self:
        """Ready for a search in this `unit`.

        Rows that the last search left beside their kink are put on it, or rounding would decide
        the sign of their gradient. A residual loss starts from zero, since a small step is resolved
        against the residual but lost against the prediction.
        """
        predictions = self.predictions
        if self.may_be_kinked:
            blur = 2 * jnp.finfo(unit.dtype).eps * (unit + jnp.abs(predictions))
            exact = with_value(self.targets, predictions)
            predictions = jnp.where(self.distance_to_kink() <= blur, exact, predictions)
        if not self.loss.is_residual or self.loss.rows_interact:
            return self._replace(predictions=predictions)
        return self._replace(predictions=jnp.zeros_like(unit), targets=self.targets - predictions)

    def over(self, divisors: Array) -> Self:
        """With each row's loss divided by its entry of the `(n,)` divisors."""
        return self._replace(loss=_Divided(self.loss, divisors))

    @property
    def may_be_kinked(self) -> bool:
        if not has_labels(self.loss, self.targets):
            return False
        is_known = self.loss.is_residual or not self.loss.is_users
        return self.loss.is_kinked if is_known else self.loss.has_identity_link

    def distance_to_kink(self) -> Array:
        """How far each prediction is from its target if the loss has a kink there, or else inf."""
        is_kinked = self.loss.is_kinked or self.loss.kinks_at(self.targets)
        return jnp.where(is_kinked, jnp.abs(self.targets - self.predictions), jnp.inf)

    def values(self, shift: Array) -> Array:
        """Each row's loss, once its prediction has moved by `shift`."""
        return self.loss(self.predictions + shift, self.targets)

    def gradients(self, shift: Array) -> Array:
        """The derivatives of `values`."""
        moved = self.predictions + shift
        gradients = self.loss.gradient(moved, self.targets)
        if self.loss.is_residual or not (self.loss.has_identity_link and self.loss.is_users):
            return gradients
        # A gradient can stay finite beyond the loss's domain. A search turns back at NaN.
        gradients = jnp.where(jnp.isnan(self.values(shift)), jnp.nan, gradients)
        if not self.may_be_kinked:
            return jnp.where(self.weights == 0, 0, gradients)
        # At a kink autodiff takes one side, so exact rows would pass for rows on that side, and
        # no split could tell them apart.
        is_on_kink = (moved == self.targets) & self.loss.kinks_at(self.targets)
        return jnp.where(is_on_kink | (self.weights == 0), 0, gradients)

    def derivatives(self, shift: Array | None = None) -> tuple[Array, Array]:
        """The gradients and the hessians, by default with no shift."""
        if self.joint is not None:
            return self.joint
        shift = jnp.zeros_like(self.weights) if shift is None else shift
        if overrides(self.loss, "hessian"):
            return self.gradients(shift), self.loss.hessian(self.predictions + shift, self.targets)
        return jax.jvp(self.gradients, (shift,), (jnp.ones_like(shift),))

    def mean_hessian(self) -> Array:
        total = sum_rows(self.weights * self.derivatives()[1])
        return total / jnp.maximum(sum_rows(self.weights), 1)
