"""`descend`: gradient descent on any pytree, in one compiled loop.

`descend` checks the user's arguments and calls `minimise`, the loop that `train_huber` shares.
The rest of the file decides which `Status` a descent ends with. That is never decided by comparing
values of the objective, since one huge term would hide the changes of all the others in float32.
Wherever a `point` or a gradient is a vector, it is the parameters' pytree, flattened.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers, as_scalar, as_size
from jaxfit._data.checks import FINITE, NON_NEGATIVE, require, require_representable
from jaxfit._data.precision import Data, as_floating
from jaxfit._descent.problem import Problem
from jaxfit._numerics import differentiable_minimum, norm
from jaxfit._parallel import per_device
from jaxfit._parallel.programs import program, require_no_fork
from jaxfit._parallel.pytree import Pytree, is_traced, is_tracing, static
from jaxfit._status import Status, describe, is_converged, warn_on_failure

Params: TypeAlias = Any
"""A pytree of arrays, whose structure the caller chooses."""

RUNNING = -1
"""The status of a loop that has not ended. No result has it."""
NOISE_ULPS = 64
"""Rounding in a gradient can move a parameter by about this many units in the last place."""
_MAX_STEPS = 2**31 - 1
_MAX_PATH_VALUES = 2**28
_SHORTEST_WINDOW = 16


class Descent(Pytree):
    """The result of `descend`. An immutable pytree.

    Attributes:
        params: the last parameters, with the structure of the starting ones.
        status: why the descent stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        path: None, or with `path=True` a pytree like `params` whose leaves have a leading axis
            of `max_steps + 1`. Entry `i` is the position after `i` steps, and NaN past `n_steps`.
    """

    params: Params
    status: Array
    n_steps: Array
    path: Params

    @property
    def converged(self) -> Array:
        """Whether `params` is a minimum, to within `tol` or as closely as the floats allow."""
        return is_converged(self.status)

    def __repr__(self) -> str:
        return describe("Descent", self.status, n_steps=self.n_steps)


def descend(
    objective: Callable[[Params], Array],
    params: Params,
    optimizer: optax.GradientTransformation,
    *,
    max_steps: ArrayLike,
    tol: ArrayLike = 1e-8,
    path: bool = False,
) -> Descent:
    """Minimise a function with an optax optimizer, in one compiled loop.

    Each step takes the gradient by autodiff and moves, and then stops if that gradient's
    Euclidean norm is below `tol`. The loop also stops once only rounding errors move the
    parameters.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to what `objective` closes over
    are those of the minimum itself, and NaN if none was reached. Outside a transform, a call
    compiles nothing if an earlier one computed the same, even on other arrays of the same shapes.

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
    require_no_fork()
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.sgd(0.1), not {optimizer!r}.")
    params = jax.tree.map_with_path(_as_parameter, params)
    n_params = sum(leaf.size for leaf in jax.tree.leaves(params))
    if n_params == 0:
        raise ValueError("params holds no numbers.")
    stop = as_stopping_rule(max_steps, "max_steps", tol, path, n_params)

    def scalar_objective(params: Params) -> Array:
        value = jnp.asarray(objective(params))
        if value.ndim:
            raise ValueError(
                f"objective must return a scalar, not shape {value.shape}. Take a mean or a sum."
            )
        return value

    problem = None
    if not (is_tracing() or is_traced((params, stop))):
        problem, arrays = Problem.of(scalar_objective, params, optimizer)
    if problem is None or problem.holds_tracers or is_traced(arrays):
        # A program that is kept for later calls must not hold the tracers of this one.
        run = _minimise_per_device if per_device.tracks_varying_axes() else minimise
        compiled = jax.jit(lambda start, stop: run(scalar_objective, start, optimizer, stop))
        result = compiled(params, stop)
    else:
        result = _minimise_problem(problem, arrays, params, stop)
    if not is_traced(result.status) and int(result.status) == Status.INVALID_INPUT:
        raise ValueError(
            "objective has a NaN or infinite gradient at the starting params. "
            "Check its data for missing values, or start elsewhere."
        )
    warn_on_failure(result.status, "descend")
    return result


@program("problem")
def _minimise_problem(
    problem: Problem, arrays: list[Data], params: Params, stop: "StoppingRule"
) -> Descent:
    return minimise(problem.objective(arrays), params, problem.optimizer, stop)


def _minimise_per_device(
    objective: Callable[[Params], Array],
    params: Params,
    optimizer: optax.GradientTransformation,
    stop: "StoppingRule",
) -> Descent:
    """`minimise` inside a `shard_map`, where the objective and the optimizer may differ by device.

    An objective that is the same on every device, as after `lax.pmean`, gives one shared descent.
    """
    update = optax.with_extra_args_support(optimizer).update

    # One step with a constant objective shows whether, say, the learning rate varies.
    start, zero = per_device.unlabelled(params), jnp.zeros(())
    extras = {"value": zero, "grad": start, "value_fn": lambda _: zero}
    step = jax.jit(lambda: update(start, optimizer.init(start), start, **extras))()
    axes = per_device.varying_axes((params, stop, objective(params), step))

    unlabelled_optimizer = optax.GradientTransformationExtraArgs(
        init=lambda params: per_device.unlabelled(optimizer.init(params)),
        update=lambda *args, **kwargs: per_device.unlabelled(update(*args, **kwargs)),
    )
    return per_device.run_unlabelled(
        lambda objective, params, stop: minimise(objective, params, unlabelled_optimizer, stop),
        axes,
        per_device.as_callback(objective, params, axes),
        params,
        stop,
    )


def _as_parameter(key_path: jax.tree_util.KeyPath, leaf: object) -> Array:
    name = f"params{jax.tree_util.keystr(key_path)}"
    values = as_numbers(leaf, name)
    require(values, name, FINITE)
    require_representable(values, name)
    values = as_floating(values)
    # A Python number is weakly typed, and a loop's carry must keep one type.
    return values.astype(values.dtype)


class StoppingRule(Pytree):
    """When a descent ends, and how much of it is recorded."""

    max_steps: Data
    tol: Data
    recorded_steps: int | None = static()
    """`max_steps` as a Python integer if the path is recorded, and otherwise None."""

    def first_status(self, is_valid: Array) -> Array:
        """The status before any step. `is_valid` says whether the other inputs can be fitted."""
        max_steps = jnp.asarray(self.max_steps)
        is_valid = is_valid & (self.tol >= 0) & (max_steps >= 0)
        return first_that_holds(
            (~is_valid, Status.INVALID_INPUT), (max_steps == 0, Status.MAX_STEPS)
        )


def as_stopping_rule(
    max_steps: ArrayLike, name: str, tol: ArrayLike, path: bool, n_params: int
) -> StoppingRule:
    """Check the options that every descent has. Errors call the step limit by `name`."""
    tol = as_scalar(tol, "tol", NON_NEGATIVE)
    if is_traced(max_steps) and not path:
        limit = jnp.asarray(max_steps)
        if limit.ndim or not jnp.issubdtype(limit.dtype, jnp.integer):
            raise TypeError(f"{name} must be one integer, not {jax.typeof(limit)}.")
        return StoppingRule(max_steps=limit.astype(jnp.int32), tol=tol, recorded_steps=None)
    if path:
        name = f"With path=True, {name}"
    steps = as_size(max_steps, name, 0, _MAX_PATH_VALUES // n_params if path else _MAX_STEPS)
    return StoppingRule(
        max_steps=np.asarray(steps, np.int32), tol=tol, recorded_steps=steps if path else None
    )


class _DescentState(NamedTuple):
    params: Params
    optimizer_state: optax.OptState
    step: Array
    status: Array
    stall: "_StallDetector"
    oscillation: "_OscillationDetector"


def minimise(
    objective: Callable[[Params], Array],
    params: Params,
    optimizer: optax.GradientTransformation,
    stop: StoppingRule,
    *,
    is_valid: Array | bool = True,
    magnitude: Array | float = 0.0,
    fast_gradient: Callable[[Params], Params] | None = None,
    is_minimum: Callable[[Params], Array] | None = None,
) -> Descent:
    """Descend from `params`, as pure JAX. The keywords are for a caller that knows its objective.

    Args:
        is_valid: whether the data behind the objective can be fitted.
        magnitude: the size of the terms that are summed into an update. Rounding errors are judged
            against it while the parameters themselves are smaller.
        fast_gradient: a quicker equivalent of `jax.grad(objective)`, for use inside the loop.
        is_minimum: says whether parameters that have stopped moving are at the minimum.
    """
    point, unravel = ravel_pytree(params)
    eps = _flat(jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.finfo(leaf.dtype).eps), params))
    optimizer = optax.with_extra_args_support(optimizer)
    max_steps = jnp.asarray(stop.max_steps)

    def advance(state: _DescentState) -> _DescentState:
        value, gradient = jax.value_and_grad(objective)(state.params)
        if fast_gradient is not None:
            gradient = fast_gradient(state.params)
        before = state.params, state.optimizer_state
        update, optimizer_state = optimizer.update(
            gradient,
            state.optimizer_state,
            state.params,
            value=value,
            grad=gradient,
            value_fn=objective,
        )
        moved = optax.apply_updates(state.params, update)
        step, point, flat_gradient = state.step + 1, _flat(moved), _flat(gradient)
        stall = state.stall.after(step, point, _flat(update).astype(point.dtype), eps)
        is_unchanged = jax.tree.map(jnp.array_equal, (moved, optimizer_state), before)
        is_frozen = jnp.array(jax.tree.leaves(is_unchanged)).all()
        has_finite_gradient = jnp.isfinite(flat_gradient).all()
        status = first_that_holds(
            (~has_finite_gradient & (step == 1), Status.INVALID_INPUT),
            (~has_finite_gradient | ~jnp.isfinite(point).all(), Status.DIVERGED),
            (norm(flat_gradient) < stop.tol, Status.CONVERGED),
            (is_frozen | stall.has_stalled, Status.STALLED),
            (step >= max_steps, Status.MAX_STEPS),
        )
        return _DescentState(
            params=moved,
            optimizer_state=optimizer_state,
            step=step,
            status=status,
            stall=stall,
            oscillation=state.oscillation.after(step, max_steps, flat_gradient),
        )

    start = _DescentState(
        params=params,
        optimizer_state=optimizer.init(params),
        step=jnp.int32(0),
        status=stop.first_status(is_valid & jnp.isfinite(point).all()),
        stall=_StallDetector.start(point, magnitude),
        oscillation=_OscillationDetector.start(point),
    )
    end, path = iterate(advance, start, stop.recorded_steps)

    def looks_like_a_minimum(params: Params) -> Array:
        point = _flat(params)
        radius = jnp.sqrt(eps) * jnp.abs(point) + NOISE_ULPS * eps * end.stall.magnitude

        def flat_objective(point: Array) -> Array:
            return objective(unravel(point))

        is_flat = is_stationary(jax.grad(flat_objective), point, radius)
        return is_flat & ~_valley_leads_lower(flat_objective, point, radius)

    is_at_minimum = lax.cond(
        end.status == Status.STALLED,
        is_minimum or looks_like_a_minimum,
        lambda _: False,
        end.params,
    )
    status = first_that_holds(
        (end.status == Status.INVALID_INPUT, Status.INVALID_INPUT),
        # Outside its domain a logarithm is NaN, but has a gradient that can vanish.
        (jnp.isnan(objective(end.params)), Status.DIVERGED),
        (is_at_minimum, Status.PRECISION_LIMIT),
        ((end.status == Status.MAX_STEPS) & end.oscillation.persists, Status.DIVERGED),
        otherwise=end.status,
    )
    solution = nan_unless(status != Status.INVALID_INPUT, end.params)
    solution = differentiable_minimum(objective, solution, is_converged(status))
    return Descent(params=solution, status=status, n_steps=end.step, path=path)


class _LoopState(Protocol):
    @property
    def params(self) -> Params: ...
    @property
    def step(self) -> Array: ...
    @property
    def status(self) -> Array: ...


_State = TypeVar("_State", bound=_LoopState)


def iterate(
    advance: Callable[[_State], _State], start: _State, recorded_steps: int | None
) -> tuple[_State, Params]:
    """Call `advance` while the status is `RUNNING`. Returns the last state, and the path or None.

    Neither has derivatives: those of a fit come from its optimality condition, not from its loop.
    """
    start = lax.stop_gradient(start)

    def step(state: _State) -> _State:
        return lax.stop_gradient(advance(state))

    if recorded_steps is None:
        return lax.while_loop(lambda state: state.status == RUNNING, step, start), None

    # This is a scan because, under vmap, a while_loop would copy the whole path at every step.
    def record(state: _State, index: Array) -> tuple[_State, Params]:
        position = nan_unless(state.step == index, state.params)
        return lax.cond(state.status == RUNNING, step, lambda same: same, state), position

    return lax.scan(record, start, jnp.arange(recorded_steps + 1, dtype=jnp.int32))


def first_that_holds(*cases: tuple[Array, int], otherwise: Array | int = RUNNING) -> Array:
    """The status of the first `(condition, status)` pair whose condition is true."""
    conditions, statuses = zip(*cases, strict=True)
    return jnp.select(conditions, statuses, otherwise).astype(jnp.int32)


def nan_unless(keep: Array, params: Params) -> Params:
    """`params` if the scalar `keep` is true, and otherwise NaN in every entry."""
    return jax.tree.map(lambda leaf: jnp.where(keep, leaf, jnp.nan), params)


def _flat(tree: Params) -> Array:
    return ravel_pytree(tree)[0]


class _StallDetector(NamedTuple):
    """Detects that only rounding errors move the parameters, judging a window of steps at a time.

    A window has stalled if its updates are tiny, lead nowhere, and are as large as the last one's.
    """

    window_start: Array
    """The step at which this window began."""
    start_point: Array
    """The parameters at that step."""
    distance: Array
    """For each parameter, the sum of the absolute updates in this window."""
    last_speed: Array
    """The largest mean absolute update of any parameter in the window before."""
    idle_steps: Array
    """The steps before the first update that was not zero, as in a warm-up or when gradients are
    accumulated. Every window is longer by this much."""
    magnitude: Array
    """The largest that any parameter has been, against which rounding errors are judged."""
    has_stalled: Array

    @classmethod
    def start(cls, point: Array, magnitude: Array | float) -> Self:
        magnitude = jnp.maximum(jnp.abs(point).max(), magnitude).astype(point.dtype)
        return cls(
            window_start=jnp.int32(0),
            start_point=point,
            distance=jnp.zeros_like(point),
            last_speed=jnp.zeros_like(magnitude),
            idle_steps=jnp.int32(0),
            magnitude=magnitude,
            has_stalled=jnp.array(False),
        )

    def after(self, step: Array, point: Array, update: Array, eps: Array) -> Self:
        """The detector after step number `step`, counted from 1, whose `update` led to `point`."""
        idle_steps = self.idle_steps + ((self.idle_steps == step - 1) & ~update.any())
        distance = self.distance + jnp.abs(update)
        magnitude = jnp.maximum(self.magnitude, jnp.abs(point).max())
        length = step - self.window_start
        # Windows lengthen with the run, so that slow convergence still shows within one.
        ends = length >= _SHORTEST_WINDOW + idle_steps + self.window_start // 8

        net_move = jnp.abs(point - self.start_point)
        leads_nowhere = (net_move <= 2 * eps * jnp.abs(point)) | (net_move <= distance / 2)
        is_tiny = distance / length <= NOISE_ULPS * eps * magnitude
        # Shrinking updates are still converging, and growing ones are still warming up.
        speed = distance.max() / length
        is_steady = (speed >= self.last_speed / 2) & (speed <= self.last_speed * 1.1)
        return self._replace(
            window_start=jnp.where(ends, step, self.window_start),
            start_point=jnp.where(ends, point, self.start_point),
            distance=jnp.where(ends, 0, distance),
            last_speed=jnp.where(ends, speed, self.last_speed),
            idle_steps=idle_steps,
            magnitude=magnitude,
            has_stalled=ends & is_steady & (leads_nowhere & is_tiny).all(),
        )


class _OscillationDetector(NamedTuple):
    """Detects a run that jumps back and forth across the minimum.

    A bounded gradient such as Huber's never overflows, so this is how its divergence looks.
    """

    direction: Array
    """The last gradient, scaled to unit length."""
    reversals: Array
    """In the second half of the run, the steps that reversed the gradient less all the others."""
    first_norm: Array
    """The norm of the first gradient."""
    least_early_norm: Array
    """The smallest norm in the first half of the run."""
    largest_late_norm: Array
    """The largest norm in its last quarter."""

    @classmethod
    def start(cls, point: Array) -> Self:
        zero = jnp.zeros((), point.dtype)
        return cls(
            direction=jnp.zeros_like(point),
            reversals=jnp.int32(0),
            first_norm=zero,
            least_early_norm=zero + jnp.inf,
            largest_late_norm=zero,
        )

    def after(self, step: Array, max_steps: Array, gradient: Array) -> Self:
        """The detector after step number `step`, counted from 1, which had this `gradient`."""
        length = norm(gradient)
        direction = gradient / length
        half = max_steps // 2
        in_second_half, in_last_quarter = step > half, step > half + (max_steps - half) // 2
        # Reversals far smaller than the first gradient are jitter at the minimum, as Adam's are.
        is_large = length >= self.first_norm / 1e3
        reverses = ((direction * self.direction).sum() < -0.5) & is_large
        vote = jnp.where(in_second_half, 2 * reverses.astype(jnp.int32) - 1, 0)
        least, largest = self.least_early_norm, self.largest_late_norm
        return self._replace(
            direction=direction,
            reversals=self.reversals + vote,
            first_norm=jnp.where(step == 1, length, self.first_norm),
            least_early_norm=jnp.where(in_second_half, least, jnp.minimum(least, length)),
            largest_late_norm=jnp.maximum(largest, jnp.where(in_last_quarter, length, 0)),
        )

    @property
    def persists(self) -> Array:
        """Whether most late steps reverse the gradient, and its norm has not fallen."""
        return (self.reversals > 0) & (self.largest_late_norm >= 0.95 * self.least_early_norm)


def is_stationary(gradient: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether a move of `radius` changes each partial derivative at `point` by more than its size.

    That holds beside a minimum, smooth or not, and fails where the steps merely became too small.
    """
    here = gradient(point)
    # Coupled parameters can cancel each other's effect along one direction, but hardly along all.
    mixtures = jax.random.uniform(jax.random.key(0), (2, len(point)), point.dtype, -1, 1)
    directions = jnp.concatenate([-jnp.sign(here)[None], mixtures])
    changes = lax.map(lambda d: jnp.abs(gradient(point + radius * d) - here), directions)
    return (jnp.abs(here) <= changes.max(axis=0)).all()


def _valley_leads_lower(objective: Callable[[Array], Array], point: Array, radius: Array) -> Array:
    """Whether the objective is clearly lower well beyond `radius`, along Newton's direction.

    The floor of a narrow valley passes `is_stationary`, because its steep walls hide its gentle
    slope. Newton's step points along such a floor, but rounding gives it any length and either
    sign, so many are tried. The values compared here can only deny a minimum, never prove one.
    """
    gradient, hessian = jax.linearize(jax.grad(objective), point)
    step, _ = cg(hessian, gradient / norm(gradient), tol=0, maxiter=min(2 * len(point), 100))
    step /= jnp.abs(step / radius).max()
    lengths = 4 ** jnp.arange(2, 12, dtype=point.dtype)
    values = lax.map(lambda t: objective(point + t * step), jnp.append(lengths, -lengths))
    here = objective(point)
    return (values < here - jnp.finfo(here.dtype).eps ** 0.5 * jnp.abs(here)).any()
