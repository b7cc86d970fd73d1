"""Losses made from the user's own functions, and what a fitter accepts as `loss=`."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._core.inputs import as_scalar
from jaxfit._core.precision import float_dtype
from jaxfit._core.pytree import is_traced, static
from jaxfit.losses import _functions
from jaxfit.losses._objects import Loss


class UserLoss(Loss):
    """A loss of which nothing is known but what autodiff can find out."""

    _fingerprint: object = dataclasses.field(default=None, init=False, metadata={"static": True})
    """What the function computed when it was passed to a fitter.

    `jit` tells functions apart by identity alone, so it would reuse an old program after a change
    to a variable that the function reads.
    """
    _is_convex: ClassVar[bool] = False

    def _as_of_now(self, n_rows: int) -> Self:
        rows = jax.ShapeDtypeStruct((n_rows,), float_dtype())
        total = jax.value_and_grad(lambda *pair: self(*pair, scale=1.0).sum())
        program = jax.make_jaxpr(total)(rows, rows)
        if is_traced(program.consts):
            return self._replace(_fingerprint=object())
        digest = hashlib.sha256(str(program).encode())
        for constant in program.consts:
            digest.update(np.asarray(constant).tobytes())
        return self._replace(_fingerprint=digest.digest())


class Residual(UserLoss):
    """`s**2 * rho(r/s)`, where `s` is the residuals' robust scale, which the fitter estimates.

    Args:
        rho: an elementwise JAX function of the standardised residuals, least at zero.
    """

    rho: Callable[[Array], Array] = static()
    _scale: ArrayLike | None = dataclasses.field(default=None, init=False)
    _is_residual: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.rho) or isinstance(self.rho, Loss):
            raise TypeError(f"rho must be a function of one array of residuals, not {self.rho!r}.")

    def __repr__(self) -> str:
        return f"Residual({_name(self.rho)})"

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        residuals = targets - predictions
        scale = jnp.asarray(self._scale, residuals.dtype)
        values = self.rho(_functions.ratio(residuals, scale))
        return scale * (scale * _one_per_row(values, residuals.shape))

    @property
    def _needs_scale(self) -> bool:
        return self._scale is None

    def _with_scale(self, scale: ArrayLike) -> Self:
        return self._replace(_scale=scale) if self._needs_scale else self


class _Callable(UserLoss):
    function: Callable[[Array, Array], Array] = static()

    def __repr__(self) -> str:
        return _name(self.function)

    def _evaluate(self, predictions: Array, targets: Array) -> Array:
        shape = jnp.broadcast_shapes(predictions.shape, targets.shape)
        return _one_per_row(self.function(predictions, targets), shape)


def _name(function: Callable) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _one_per_row(values: Array, shape: tuple[int, ...]) -> Array:
    values = jnp.asarray(values)
    if values.shape != shape:
        raise ValueError(
            f"loss must return one value per row, shape {shape}, not {values.shape}. "
            "Leave out any sum or mean."
        )
    return values


def as_loss(loss: Any, n_rows: int) -> Loss:
    """A fitter's `loss` argument as an object with scalar constants of the working dtype."""
    if isinstance(loss, UserLoss):
        return loss._as_of_now(n_rows)
    if isinstance(loss, Loss):
        given = loss._given().items()
        return loss._replace(**{k: as_scalar(v, k, loss._constants[k]) for k, v in given})
    name = getattr(loss, "__name__", repr(loss))
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance. Write {name}() for {name}.")
    if getattr(loss, "__module__", None) == _functions.__name__:
        raise TypeError(
            f"loss is called with (predictions, targets), but losses.{name} takes a residual. "
            "Pass a loss object, such as losses.Huber() or losses.Residual(rho)."
        )
    if not callable(loss):
        raise TypeError(
            "loss must be an object such as jaxfit.losses.Huber(), or a function of "
            f"(predictions, targets), not {loss!r}."
        )
    return _Callable(loss)._as_of_now(n_rows)
