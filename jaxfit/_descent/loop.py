"""The pure core of a descent: one compiled loop, and the verdict on where it ended."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxfit._data.arrays import as_scalar, as_size
from jaxfit._data.checks import NON_NEGATIVE
from jaxfit._data.precision import Data
from jaxfit._descent import watch
from jaxfit._numerics import differentiable_minimum, norm
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import Status, describe, is_converged

_RUNNING = -1
_MAX_STEPS = 2**31 - 1
_MAX_PATH_VALUES = 2**28


class Descent(Pytree):
    """Where `descend` ended. An immutable pytree.

    Attributes:
        params: the last parameters, in the structure of the first.
        status: why it stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        path: None, or with `path=True` a pytree like `params` whose leaves have a leading axis
            of `max_steps + 1`. Entry `i` is the position after `i` steps, and NaN past `n_steps`.
    """

    params: Any
    status: Array
    n_steps: Array
    path: Any

    @property
    def converged(self) -> Array:
        """Whether `params` is a minimum, to the tolerance or to the precision's limit."""
        return is_converged(self.status)

    def __repr__(self) -> str:
        return describe("Descent", self.status, n_steps=self.n_steps)


class Stop(Pytree):
    """When a descent ends, and how much of it is recorded."""

    max_steps: Data
    tol: Data
    recorded_steps: int | None = static()


def as_stop(max_steps: Any, name: str, tol: Any, path: bool, n_params: int) -> Stop:
    """Check the options that every descent has. The step limit's argument is called `name`."""
    tol = as_scalar(tol, "tol", NON_NEGATIVE)
    if is_traced(max_steps) and not path:
        if max_steps.ndim or not jnp.issubdtype(max_steps.dtype, jnp.integer):
            raise TypeError(f"{name} must be one integer, not {jax.typeof(max_steps)}.")
        return Stop(max_steps.astype(jnp.int32), tol, None)
    if path:
        name = f"With path=True, {name}"
    steps = as_size(max_steps, name, 0, _MAX_PATH_VALUES // n_params if path else _MAX_STEPS)
    return Stop(jnp.int32(steps), tol, steps if path else None)


class _State(NamedTuple):
    params: Any
    optimizer: Any
    step: Array
    status: Array
    headway: watch.Headway
    overshoot: watch.Overshoot


def minimise(
    objective: Callable[[Any], Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    stop: Stop,
    *,
    valid: Array | bool = True,
    size: Array | float = 0.0,
    fast_gradient: Callable[[Any], Any] | None = None,
    is_minimum: Callable[[Any], Array] | None = None,
) -> Descent:
    """Descend from `params`. The keywords are for a caller that knows its objective.

    Args:
        valid: whether the objective's own inputs can be fitted.
        size: a magnitude for rounding in the updates, should the parameters be smaller.
        fast_gradient: stands in for `jax.grad(objective)` inside the loop.
        is_minimum: judges parameters that have stopped moving.
    """
    point, unravel = ravel_pytree(params)
    eps = _flat(jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.finfo(leaf.dtype).eps), params))
    optimizer = optax.with_extra_args_support(optimizer)
    max_steps = jnp.asarray(stop.max_steps)

    def advance(state: _State) -> _State:
        value, gradient = jax.value_and_grad(objective)(state.params)
        if fast_gradient is not None:
            gradient = fast_gradient(state.params)
        update, memory = optimizer.update(
            gradient, state.optimizer, state.params, value=value, grad=gradient, value_fn=objective
        )
        moved = optax.apply_updates(state.params, update)
        step, point, slope = state.step + 1, _flat(moved), _flat(gradient)
        headway = state.headway.after(step, point, _flat(update).astype(point.dtype), eps)
        same = jax.tree.map(jnp.array_equal, (moved, memory), (state.params, state.optimizer))
        frozen = jnp.array(jax.tree.leaves(same)).all()
        status = _first_that_holds(
            (~jnp.isfinite(slope).all() & (step == 1), Status.INVALID_INPUT),
            (~jnp.isfinite(slope).all() | ~jnp.isfinite(point).all(), Status.DIVERGED),
            (norm(slope) < stop.tol, Status.CONVERGED),
            (frozen | headway.lost, Status.STALLED),
            (step >= max_steps, Status.MAX_STEPS),
        )
        overshoot = state.overshoot.after(step, max_steps, slope)
        # Derivatives come from the optimality condition, so none may enter the loop.
        return lax.stop_gradient(_State(moved, memory, step, status, headway, overshoot))

    valid = valid & jnp.isfinite(point).all() & (stop.tol >= 0) & (max_steps >= 0)
    status = _first_that_holds((~valid, Status.INVALID_INPUT), (max_steps == 0, Status.MAX_STEPS))
    watchers = watch.Headway.start(point, size), watch.Overshoot.start(point)
    start = _State(params, optimizer.init(params), jnp.int32(0), status, *watchers)
    end, path = _iterate(advance, lax.stop_gradient(start), stop.recorded_steps)

    def looks_stationary(params: Any) -> Array:
        point = _flat(params)
        radius = jnp.sqrt(eps) * jnp.abs(point) + watch.NOISE_ULPS * eps * end.headway.size

        def flat_objective(point: Array) -> Array:
            return objective(unravel(point))

        level = watch.is_stationary(jax.grad(flat_objective), point, radius)
        return level & ~watch.valley_leads_lower(flat_objective, point, radius)

    stalled = end.status == Status.STALLED
    at_rest = lax.cond(stalled, is_minimum or looks_stationary, lambda _: False, end.params)
    status = _first_that_holds(
        (end.status == Status.INVALID_INPUT, Status.INVALID_INPUT),
        # Outside its domain a logarithm is NaN, but has a gradient that can vanish.
        (jnp.isnan(objective(end.params)), Status.DIVERGED),
        (at_rest, Status.PRECISION_LIMIT),
        ((end.status == Status.MAX_STEPS) & end.overshoot.persists, Status.DIVERGED),
        otherwise=end.status,
    )
    found = _blank_unless(status != Status.INVALID_INPUT, end.params)
    found = differentiable_minimum(objective, found, is_converged(status))
    return Descent(found, status, end.step, path)


def _iterate(
    advance: Callable[[_State], _State], start: _State, recorded_steps: int | None
) -> tuple[_State, Any]:
    if recorded_steps is None:
        return lax.while_loop(lambda state: state.status == _RUNNING, advance, start), None

    # Under vmap a while_loop would copy the whole record at every step.
    def record(state: _State, index: Array) -> tuple[_State, Any]:
        position = _blank_unless(state.step == index, state.params)
        return lax.cond(state.status == _RUNNING, advance, lambda same: same, state), position

    return lax.scan(record, start, jnp.arange(recorded_steps + 1, dtype=jnp.int32))


def _first_that_holds(*cases: tuple[Array, int], otherwise: Array | int = _RUNNING) -> Array:
    conditions, statuses = zip(*cases, strict=True)
    return jnp.select(conditions, statuses, otherwise).astype(jnp.int32)


def _flat(tree: Any) -> Array:
    return ravel_pytree(tree)[0]


def _blank_unless(keep: Array, params: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.where(keep, leaf, jnp.nan), params)
