"""Fitting several targets at once, with a loss of one output applied to each column of `y`.

Users never construct `PerColumn`. `as_loss` wraps their loss in it when `y` has shape `(n, K)`.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._parallel.pytree import static
from jaxfit.losses._base import Loss, Mean, WeightedQuantile


def _of_each(fact: str) -> Any:
    """A property that reads `fact` from the loss of each column."""
    return property(lambda self: getattr(self.each, fact))


class PerColumn(Loss):
    """The sum of `each` over the `K` columns of `(n, K)` targets, each at its own scale."""

    each: Loss
    n_columns: int = static()
    scale: Array | None = dataclasses.field(default=None, init=False)
    """`(K,)`: the robust scale of each column's residuals, once a fit has estimated it."""

    is_residual = _of_each("is_residual")
    predicts_mean = _of_each("predicts_mean")
    is_users = _of_each("is_users")
    holds_tracers = _of_each("holds_tracers")
    valid_targets = _of_each("valid_targets")
    rises_with_each_output = _of_each("rises_with_each_output")
    link = _of_each("link")
    needs_calibration = _of_each("needs_calibration")
    log_link_variance_power = _of_each("log_link_variance_power")
    default_score_metric = _of_each("default_score_metric")
    is_per_column = True

    def __repr__(self) -> str:
        return f"{self.each!r} on {self.n_columns} columns"

    @property
    def column_loss(self) -> Loss:
        return self.each

    def calibration(
        self, raw: np.ndarray, targets: np.ndarray, quantile: WeightedQuantile
    ) -> np.ndarray:
        columns = zip(raw.T, targets.T, strict=True)
        return np.concatenate([self.each.calibration(F[:, None], y, quantile) for F, y in columns])

    def formula(self, predictions: Array, targets: Array) -> Array:
        columns = jax.vmap(lambda index, *pair: self._column(index)(*pair), (0, -1, -1))
        return columns(jnp.arange(self.n_columns), predictions, targets).sum(axis=0)

    def best_constant(self, targets: Array, mean: Mean) -> Array | None:
        def of_column(index: Array, column: Array) -> Array | None:
            return self._column(index).best_constant(column, mean)

        return jax.vmap(of_column, (0, 1))(jnp.arange(self.n_columns), targets)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.n_columns,)

    @property
    def shifts_with_targets(self) -> np.ndarray:
        return np.tile(self.each.shifts_with_targets, self.n_columns)

    def one_output(self, raw: Array, targets: Array, index: Array) -> tuple[Loss, Array, Array]:
        return self._column(index), raw[index], targets[:, index]

    def inverse_link(self, raw: Array) -> Array:
        return self.each.inverse_link(raw)

    @property
    def needs_scale(self) -> bool:
        return self.each.needs_scale and self.scale is None

    def with_scale(self, scale: ArrayLike) -> Self:
        if self.scale is not None:
            return self
        return self._replace(scale=jnp.broadcast_to(scale, self.output_shape))

    def is_valid(self) -> Array:
        return self.each.is_valid()

    def _shapes_match(self, rows: tuple[int, ...], targets: tuple[int, ...]) -> bool:
        return targets == (*rows, self.n_columns)

    def _column(self, index: Array) -> Loss:
        """The loss of one column, at that column's scale."""
        return self.each if self.scale is None else self.each.with_scale(self.scale[index])
