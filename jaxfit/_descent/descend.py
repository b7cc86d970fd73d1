"""The host shell of a descent on the user's own objective."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers, as_scalar, as_size
from jaxfit._data.checks import FINITE, NON_NEGATIVE, require, require_representable
from jaxfit._data.precision import Data, as_floating
from jaxfit._numerics import differentiable_minimum, norm
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import Status, describe, is_converged, warn_on_failure

NOISE_ULPS = 64
"""Rounding in a gradient can move a parameter by about this many units in the last place."""

_SHORTEST_WINDOW = 16


class Headway(NamedTuple):
    """Notices, a window of steps at a time, when only rounding moves the parameters."""

    opened: Array
    """The step at which this window began."""
    anchor: Array
    """The parameters at that step."""
    travelled: Array
    """How far the optimizer has since asked each to move, back and forth."""
    last_pace: Array
    """The mean update in the window before."""
    idle: Array
    """The steps before the first update: a warm-up, or the period of gradient accumulation."""
    size: Array
    """The magnitude against which rounding is judged."""
    lost: Array

    @classmethod
    def start(cls, point: Array, size: Array | float) -> Self:
        size = jnp.maximum(jnp.abs(point).max(), size).astype(point.dtype)
        step, pace = jnp.int32(0), jnp.zeros_like(size)
        return cls(step, point, jnp.zeros_like(point), pace, step, size, jnp.array(False))

    def after(self, step: Array, point: Array, update: Array, eps: Array) -> Self:
        """Take in the `update` that brought step number `step`, from 1, to `point`."""
        idle = self.idle + ((self.idle == step - 1) & ~update.any())
        travelled = self.travelled + jnp.abs(update)
        size = jnp.maximum(self.size, jnp.abs(point).max())
        length = step - self.opened
        # Windows lengthen with the run, so that slow convergence still shows within one.
        closes = length >= _SHORTEST_WINDOW + idle + self.opened // 8

        net = jnp.abs(point - self.anchor)
        in_place = (net <= 2 * eps * jnp.abs(point)) | (net <= travelled / 2)
        tiny = travelled / length <= NOISE_ULPS * eps * size
        # Shrinking updates are still converging, and growing ones are still warming up.
        pace = travelled.max() / length
        steady = (pace >= self.last_pace / 2) & (pace <= self.last_pace * 1.1)
        return self._replace(
            opened=jnp.where(closes, step, self.opened),
            anchor=jnp.where(closes, point, self.anchor),
            travelled=jnp.where(closes, 0, travelled),
            last_pace=jnp.where(closes, pace, self.last_pace),
            idle=idle,
            size=size,
            lost=closes & steady & (in_place & tiny).all(),
        )


class Overshoot(NamedTuple):
    """Notices a run that bounces across the minimum.

    A bounded gradient such as Huber's never overflows, so this is how its divergence looks.
    """

    direction: Array
    """The last gradient, of unit length."""
    reversals: Array
    """How often it swung back in the second half of the run, less how often it did not."""
    first: Array
    """The norm of the first gradient."""
    best: Array
    """The smallest norm in the first half."""
    latest: Array
    """The largest norm in the last quarter."""

    @classmethod
    def start(cls, point: Array) -> Self:
        zero = jnp.zeros((), point.dtype)
        return cls(jnp.zeros_like(point), jnp.int32(0), zero, zero + jnp.inf, zero)

    def after(self, step: Array, max_steps: Array, gradient: Array) -> Self:
        """Take in the `gradient` of step number `step`, from 1."""
        length = norm(gradient)
        direction = gradient / length
        half = max_steps // 2
        late, last = step > half, step > half + (max_steps - half) // 2
        # Far smaller swings than the first gradient are jitter at the bottom, as Adam's are.
        turned = ((direction * self.direction).sum() < -0.5) & (length >= self.first / 1e3)
        return self._replace(
            direction=direction,
            reversals=self.reversals + jnp.where(late, 2 * turned.astype(jnp.int32) - 1, 0),
            first=jnp.where(step == 1, length, self.first),
            best=jnp.where(late, self.best, jnp.minimum(self.best, length)),
            latest=jnp.maximum(self.latest, jnp.where(last, length, 0)),
        )

    @property
    def persists(self) -> Array:
        """Whether most steps bounce, and the bounces do not die down."""
        return (self.reversals > 0) & (self.latest >= 0.95 * self.best)


def is_stationary(gradient: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether each partial derivative at `point` is below what a move of `radius` makes of it.

    That holds beside a minimum, smooth or not, and fails where the steps merely became too small.
    """
    here = gradient(point)
    # Coupled parameters can cancel each other's effect along one direction, but hardly along all.
    mixtures = jax.random.uniform(jax.random.key(0), (2, len(point)), point.dtype, -1, 1)
    directions = jnp.concatenate([-jnp.sign(here)[None], mixtures])
    changes = jax.lax.map(lambda d: jnp.abs(gradient(point + radius * d) - here), directions)
    return (jnp.abs(here) <= changes.max(axis=0)).all()


def valley_leads_lower(objective: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether the objective is clearly lower well beyond `radius`, along Newton's direction.

    The floor of a narrow valley passes `is_stationary`, because the walls swamp its slope. Rounding
    leaves Newton's step pointing along such a floor, but with any length and either sign.
    """
    gradient, hessian = jax.linearize(jax.grad(objective), point)
    step, _ = cg(hessian, gradient / norm(gradient), tol=0, maxiter=min(2 * len(point), 100))
    step /= jnp.abs(step / radius).max()
    lengths = 4 ** jnp.arange(2, 12, dtype=point.dtype)
    values = jax.lax.map(lambda t: objective(point + t * step), jnp.append(lengths, -lengths))
    here = objective(point)
    return (values < here - jnp.finfo(here.dtype).eps ** 0.5 * jnp.abs(here)).any()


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
    headway: Headway
    overshoot: Overshoot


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
    watchers = Headway.start(point, size), Overshoot.start(point)
    start = _State(params, optimizer.init(params), jnp.int32(0), status, *watchers)
    end, path = _iterate(advance, lax.stop_gradient(start), stop.recorded_steps)

    def looks_stationary(params: Any) -> Array:
        point = _flat(params)
        radius = jnp.sqrt(eps) * jnp.abs(point) + NOISE_ULPS * eps * end.headway.size

        def flat_objective(point: Array) -> Array:
            return objective(unravel(point))

        level = is_stationary(jax.grad(flat_objective), point, radius)
        return level & ~valley_leads_lower(flat_objective, point, radius)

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


def descend(
    objective: Callable[[Any], Array],
    params: Any,
    optimizer: optax.GradientTransformation,
    *,
    max_steps: ArrayLike,
    tol: ArrayLike = 1e-8,
    path: bool = False,
) -> Descent:
    """Minimise a function with an optax optimizer, in one compiled loop.

    Each step takes the gradient by autodiff and moves, and then stops if that gradient's
    Euclidean norm is below `tol`. The loop also stops when rounding leaves it no headway.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to what `objective` closes over
    are those of the minimum itself, and NaN if none was reached. Every call outside `jit`
    compiles afresh, since the closure may have changed: put repeated calls in a jitted function.

    Args:
        objective: a JAX function from `params` to a scalar.
        params: where to start. Any pytree of real arrays or numbers.
        optimizer: such as `optax.sgd(0.1)`, `optax.adam(0.01)` or `optax.lbfgs()`.
        max_steps: the most steps to take.
        tol: the gradient norm below which to stop.
        path: whether to record every position, which needs a concrete `max_steps`.

    Warns:
        ConvergenceWarning: if no minimum was reached. Under a transform, read `.status`.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.sgd(0.1), not {optimizer!r}.")
    params = jax.tree.map_with_path(_as_parameter, params)
    n_params = sum(leaf.size for leaf in jax.tree.leaves(params))
    if n_params == 0:
        raise ValueError("params holds no numbers.")
    stop = as_stop(max_steps, "max_steps", tol, path, n_params)

    def scalar_objective(params: Any) -> Array:
        value = jnp.asarray(objective(params))
        if value.ndim:
            raise ValueError(
                f"objective must return a scalar, not shape {value.shape}. Take a mean or a sum."
            )
        return value

    result = jax.jit(lambda start, stop: minimise(scalar_objective, start, optimizer, stop))(
        params, stop
    )
    if not is_traced(result.status) and result.status == Status.INVALID_INPUT:
        raise ValueError(
            "objective has a NaN or infinite gradient at the starting params. "
            "Check its data for missing values, or start elsewhere."
        )
    warn_on_failure(result.status, "descend")
    return result


def _as_parameter(where: Any, leaf: Any) -> Array:
    name = f"params{jax.tree_util.keystr(where)}"
    values = as_numbers(leaf, name)
    require(values, name, FINITE)
    require_representable(values, name)
    values = as_floating(values)
    # A Python number's dtype is provisional, and would change on its way round the loop.
    return values.astype(values.dtype)
