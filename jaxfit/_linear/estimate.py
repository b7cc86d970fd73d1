"""What a fitted linear model and a fitted curve have in common."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_scalar
from jaxfit._linear import summary
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.inference import Method
from jaxfit._linear.student import student_quantile
from jaxfit._model import Model, at_own_precision
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import static
from jaxfit._status import is_converged, warn
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY


class Estimate(Model):
    """`k` estimated numbers, with their errors and the noise's scale."""

    scale: Array
    loss: Loss
    status: Array
    n_steps: Array
    rank: Array
    r_squared: Array
    deviance: Array
    _positive_scale: Array
    """The solver's scale, which stops at rounding level where `scale` is 0."""
    _errors: Array
    """`(k,)` standard errors."""
    _correlation: Array
    """`(k, k)`, or `(0, 0)` if there are no errors."""
    _dof: Array
    _on_bound: Array
    _method: Method = static()

    @property
    def converged(self) -> Array:
        """Whether the fit is a minimum. With `Status.RANK_DEFICIENT` it is one of many."""
        return is_converged(self.status)

    @property
    @at_own_precision
    def covariance(self) -> Array:
        """`(k, k)`, for the `k` rows of `summary` in their order."""
        if (k := self._errors.shape[-1]) > MOST_COLUMNS + 1 and not self._correlation.shape[-1]:
            raise ValueError(f"A penalised fit of {k:,} coefficients has no covariance.")
        errors = self._checked(self._errors)
        correlation = self._correlation if self._correlation.shape[-1] else jnp.nan
        return errors[..., :, None] * correlation * errors[..., None, :]

    @property
    def _dtype(self) -> Any:
        return self.scale.dtype

    @property
    def _test_dof(self) -> Any:
        """Of Student's t. Fisher's information estimates no spread, and so takes the normal."""
        return self._dof + (jnp.inf if self._method is Method.FISHER else 0)

    def _checked(self, errors: Array) -> Array:
        if reason := summary.why_no_errors(self, errors):
            warn(f"Standard errors are NaN where {reason}.")
        return errors

    def _limits(self, values: Array, level: ArrayLike) -> Array:
        """The `(k, 2)` confidence limits of the `(k,)` values."""
        errors, share = self._checked(self._errors), as_scalar(level, "level", PROBABILITY)
        return _intervals(values, errors, self._test_dof, share)


@program()
def _intervals(values: Array, errors: Array, dof: Array, level: Any) -> Array:
    width = student_quantile(level, dof)[..., None] * errors
    return jnp.stack([values - width, values + width], axis=-1)
