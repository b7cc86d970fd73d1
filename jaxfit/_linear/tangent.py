"""A curve's derivatives for its parameters, which stay finite where autodiff's do not.

Autodiff multiplies zero by infinity in the rows where part of a curve has saturated. Far from a
logistic's midpoint `exp` overflows, and at a dose of zero a power is infinitely steep. The curve's
value is sound there, but its derivatives are NaN, even those for a baseline that is only added on.
Difference quotients take their place.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit._data.precision import Data
from jaxfit._parallel.per_device import VARYING_FUNCTION, varying_axes

_MOST_FORWARD_PASSES = 256
"""An array that all rows share is differentiated entry by entry, if it has at most this many."""

_RowFunction = Callable[..., Array]
"""From some arrays, of which the first holds the `(k,)` parameters, to one of shape `(..., n)`."""


class TracedCurve(NamedTuple):
    """A curve on its rows. Its values and derivatives are zero in the rows without weight."""

    values: _RowFunction
    """From the parameters and the `constants` to `(n,)` values."""
    jacobian: _RowFunction
    """From the same to `(k, n)` derivatives."""
    constants: Sequence[Array]
    """The arrays of `X`, and all that the curve closes over. A custom derivative must see them."""

    @classmethod
    def of(cls, curve: Callable[[Array], Array], params: Data) -> Self:
        """Trace a `curve` from `(k,)` parameters to `(n,)` values."""
        traced = jax.make_jaxpr(curve)(params)

        @jax.jit
        def values(params: Array, *constants: Array) -> Array:
            return jax.core.eval_jaxpr(traced.jaxpr, constants, params)[0]

        # The trace holds only for parameters that are the same on all devices of a `shard_map`.
        if varying_axes(values(params, *traced.consts)) - varying_axes(params):
            raise TypeError(VARYING_FUNCTION)
        return cls(values, jax.jit(functools.partial(_jacobian, values, 0)), traced.consts)

    def tangent(self, params: Data, is_constant: bool) -> tuple[Array, Array]:
        """The `(n,)` values and `(k, n)` derivatives, differentiable unless `is_constant`."""
        arguments = cast(Array, params), *self.constants
        if not is_constant:
            return _guarded(self.values, *arguments), _guarded(self.jacobian, *arguments)
        arguments = lax.stop_gradient(arguments)
        return self.values(*arguments), self.jacobian(*arguments)


def with_sound_derivatives(curve: Callable[[Array], Array], params: Array) -> Array:
    """The `(n,)` values `curve(params)`, in which a saturated row spoils no gradient."""
    if len(params) > _MOST_FORWARD_PASSES:
        return curve(params)
    traced = TracedCurve.of(curve, params)
    return _guarded(traced.values, params, *traced.constants)


def _jacobian(function: _RowFunction, place: int, *arguments: Array) -> Array:
    """The `(m, ..., n)` derivatives for the `m` entries of the argument at `place`."""
    at = jnp.ravel(arguments[place])
    identity = jnp.eye(len(at), dtype=at.dtype)

    def of_entries(entries: Array) -> Array:
        return _with_argument(function, arguments, place, entries.reshape(arguments[place].shape))

    def slope(along: Array) -> tuple[Array, Array]:
        return jax.jvp(of_entries, (at,), (along,))

    values, slopes = jax.vmap(slope, out_axes=(None, 0))(identity)

    def with_quotients(slopes: Array) -> Array:
        is_known = jnp.isfinite(slopes)
        # An entry near zero needs a step that is large enough to show in the values.
        steepest = jnp.where(is_known, jnp.abs(slopes), 0).reshape(len(at), -1).max(axis=1)
        largest = jnp.where(is_known, 0, jnp.abs(values)[None]).reshape(len(at), -1).max(axis=1)
        sizes = jnp.maximum(jnp.abs(at), jnp.where(steepest > 0, largest / steepest, 0))
        steps = jnp.where(sizes > 0, sizes, 1) * jnp.finfo(at.dtype).eps ** (1 / 3)

        def quotient(along: Array, step: Array) -> Array:
            return (of_entries(at + step * along) - values) / step

        up, down = jax.vmap(jax.vmap(quotient), (None, 0))(identity, jnp.stack([steps, -steps]))
        # On the edge of the curve's domain only one side has a value.
        up, down = jnp.where(jnp.isfinite(up), up, down), jnp.where(jnp.isfinite(down), down, up)
        # A saturated row is flat on at least one side, even if a long step leaves that region.
        mean = jnp.where(jnp.sign(up) == jnp.sign(down), (up + down) / 2, 0)
        return jnp.where(is_known, slopes, jnp.where(jnp.isfinite(mean), mean, 0))

    # This loop runs once or never. Unlike a `cond`, it is skipped under `vmap` if no lane needs it.
    mended = lax.while_loop(lambda slopes: ~jnp.isfinite(slopes).all(), with_quotients, slopes)
    return jnp.where(jnp.isfinite(slopes), slopes, _in_place_of(lax.stop_gradient(mended), slopes))


@jax.custom_jvp
def _in_place_of(quotients: Array, slopes: Array) -> Array:
    """`quotients`, with the derivatives of `slopes`, so that the next order is mended in turn."""
    # JAX 0.10 needs the result batched wherever its tangent is.
    return jnp.where(True, quotients, slopes)


_in_place_of.defjvp(lambda values, changes: (_in_place_of(*values), changes[1]))


def _guarded(function: _RowFunction, *arguments: Array) -> Array:
    """`function(*arguments)`, with derivatives that no saturated row can spoil.

    A backward pass would add one row's NaN to the gradient of all that the rows share. So that is
    differentiated forwards, by `_jacobian`. For an array of the rows' own, such as the doses, a
    saturated row's derivative is zero.
    """

    def derivative(arguments: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Array]:
        result = _guarded(function, *arguments)
        n, total = result.shape[-1], jnp.zeros_like(result)
        for place, change in enumerate(changes):
            if isinstance(change, SymbolicZero) or change.dtype == jax.dtypes.float0:
                continue
            if place == 0 or (n not in change.shape and change.size <= _MOST_FORWARD_PASSES):
                slopes = _guarded(functools.partial(_jacobian, function, place), *arguments)
                total += jnp.tensordot(change.ravel(), slopes, 1, precision="highest")
            else:
                total += _change_by_row(function, arguments, place, change)
        return result, total

    guarded = jax.custom_jvp(lambda *arguments: function(*arguments))
    guarded.defjvp(derivative, symbolic_zeros=True)
    return guarded(*arguments)


def _change_by_row(
    function: _RowFunction, arguments: Sequence[Array], place: int, change: Array
) -> Array:
    """What a `change` of the argument at `place` does to `function`, outside its saturated rows."""

    def slope(along: Array) -> Array:
        varied = functools.partial(_with_argument, function, arguments, place)
        return jax.jvp(varied, (arguments[place],), (along,))[1]

    probe = slope(jnp.ones_like(arguments[place]))
    n = probe.shape[-1]
    is_sound = jnp.isfinite(probe).reshape(-1, n).all(axis=0)
    if n in change.shape:
        change = jnp.where(
            lax.broadcast_in_dim(is_sound, change.shape, [change.shape.index(n)]), change, 0
        )
    return jnp.where(jnp.broadcast_to(is_sound, probe.shape), slope(change), 0)


def _with_argument(
    function: _RowFunction, arguments: Sequence[Array], place: int, argument: Array
) -> Array:
    return function(*arguments[:place], argument, *arguments[place + 1 :])
