"""The Levenberg-Marquardt method for a curve and its scale, in one `while_loop`.

Each step measures the fit as the linear solver would on the curve's tangent, and then tries a
damped move. Whether that helped is summed from each row's own change.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._data import checks
from jaxfit._data.arrays import as_vector
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.weights import as_weights
from jaxfit._linear import shell
from jaxfit._linear.arguments import Penalty, as_sides
from jaxfit._linear.assembly import estimate_fields, on_either, within_bounds
from jaxfit._linear.columns import Columns
from jaxfit._linear.core import needs_convex_start, rough_limits
from jaxfit._linear.curve_model import CurveFit, Formula, as_input, as_params, names_of, ravel
from jaxfit._linear.design import Design
from jaxfit._linear.findings import Findings, findings_at
from jaxfit._linear.implicit import with_derivatives
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.moves import as_metric, newton_move
from jaxfit._linear.objective import LEAST_DAMPING, Objective, Point, Role, as_objective
from jaxfit._linear.problem import Form, Frame, Training, prepare
from jaxfit._linear.scale import Gap, Progress, Rescaled, change_of_psi, rescale
from jaxfit._linear.solver import RUNNING, Limits, Solution, judge, measure, should_reweight
from jaxfit._linear.summary import CURVE_ADVICE
from jaxfit._numerics import norm
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import ConvergenceWarning, Status, warn, warn_on_failure
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

_FIRST_DAMPING, _MOST_DAMPING = 1e-2, 1e15
_LEAST_RATIO = 1e-3

Linearise = Callable[[Array], tuple[Design, Array]]
"""From coefficients to a design whose columns are the curve's derivatives, and its values."""


class _State(NamedTuple):
    solution: Solution
    damping: Array
    growth: Array
    """The factor by which a failure raises the damping. It doubles while they go on."""
    lengths: Array
    """`(k,)`, the largest that the columns have had lately. Damping is in proportion."""
    gap: Gap
    first_force: Array


def solve_curve(
    linearise: Linearise,
    objective: Objective,
    coef: Array,
    scale: Array,
    least: Array,
    limits: Limits,
) -> Solution:
    """Minimise from `coef` and a positive `scale`, which stays above `least`."""
    zero = jnp.zeros_like(scale)
    start = Solution(coef, scale, scale, None, None, jnp.int32(RUNNING), jnp.int32(0))
    step = functools.partial(_step, linearise, objective, least, limits.tol)
    end = lax.while_loop(
        lambda s: (s.solution.status == RUNNING) & (s.solution.n_steps < limits.max_steps),
        # The curve may close over arrays that are being differentiated.
        lambda state: lax.stop_gradient(step(state)),
        _State(start, zero + _FIRST_DAMPING, zero + 2, 0 * coef, Gap.first(scale), zero),
    ).solution
    return end._replace(status=jnp.where(end.status == RUNNING, Status.MAX_STEPS, end.status))


def _step(
    linearise: Linearise, objective: Objective, least: Array, tol: Array, state: _State
) -> _State:
    old, eps = state.solution, jnp.finfo(least.dtype).eps
    design, fitted = linearise(old.coef)
    at = objective.at(old.coef, fitted, old.scale)
    reweights = should_reweight(objective, state.gap, old.n_steps)
    prop = jnp.clip(state.damping / _FIRST_DAMPING, LEAST_DAMPING, 1)
    weights = design.weights * objective.curvatures(at, prop, reweights)
    metric = as_metric(design, weights)

    pull, force = design.total(at.psi), design.sum(jnp.abs(at.psi))
    first_force = jnp.where(old.n_steps == 0, force, state.first_force)
    move = newton_move(design, metric, at.coef, pull, force)
    is_stale, blur = move.length > state.gap.doubt / 3, eps * design.mean(jnp.abs(fitted))
    progress = measure(objective, at, metric, move, (force, first_force), is_stale, tol, blur)
    new = rescale(objective, at, progress, state.gap, least, tol, reweights)
    if objective.role is not Role.UNIT:
        pull += design.total(change_of_psi(objective, at, new.scale, move.length, reweights))

    lengths = jnp.maximum(metric.sizes * jnp.sqrt(metric.weight), state.lengths / 2)
    damped = design._replace(ridge=state.damping * jnp.square(lengths))
    move = newton_move(damped, as_metric(damped, weights), at.coef, pull, force)
    trial = at.coef + move.length * move.direction if move.target is None else move.target
    change = trial - at.coef
    expected = ((pull + damped.ridge * change) * (change / new.scale)).sum() / 2
    ahead, values = linearise(trial)
    ratio = _gain(design, objective, at._replace(scale=new.scale), values) / expected
    if design.constraints is not None:
        # A curve is often infinitely steep on its bound, and there would be no step from there.
        ratio = jnp.where(jnp.isfinite(ahead.columns).all(), ratio, jnp.nan)
    # Rounding in the curve's values hides a smaller gain, and then only the gradient can tell.
    is_blind = expected <= 8 * eps * norm(design.weights * at.psi * (fitted / new.scale))
    is_nearer = progress.distance < state.gap.doubt
    ratio = jnp.where(is_blind & ~jnp.isnan(ratio), jnp.where(is_nearer, 1, 0.2), ratio)
    is_better = ratio > _LEAST_RATIO

    eased = state.damping * jnp.maximum(1 - (2 * ratio - 1) ** 3, 0.1)
    damping = jnp.where(is_better, jnp.maximum(eased, eps**2), state.damping * state.growth)
    status = _judge(at, progress, new, tol, damping > _MOST_DAMPING)
    coef = jnp.where(is_better, trial, at.coef)
    solution = Solution(coef, new.scale, new.spread, None, None, status, old.n_steps + 1)
    growth = jnp.where(is_better, 2, 2 * state.growth)
    return _State(solution, damping, growth, lengths, new.gap, first_force)


def _judge(at: Point, progress: Progress, new: Rescaled, tol: Array, is_stuck: Array) -> Array:
    """A curve's own rounding is unknown, so being stuck this near the minimum is put down to it."""
    is_near = progress.distance <= at.scale / 1e3 + 64 * progress.rounding
    progress = progress._replace(is_resolved=progress.is_resolved | (is_stuck & is_near))
    return judge(at, progress, new, tol, jnp.bool(True), is_stuck, jnp.zeros_like(tol))


def _gain(design: Design, objective: Objective, at: Point, fitted: Array) -> Array:
    """How much lower the loss is at the `(n,)` fitted values, over the scale. NaN if they are."""
    shift = fitted - at.fitted
    before, after = (objective.value(at.fitted, own, at.scale) for own in (0 * shift, shift))
    # A far row's two losses would agree in all their digits.
    is_small = jnp.abs(shift) < jnp.maximum(jnp.abs(at.residuals), at.scale) / 100
    by_slope = objective.psi(at.fitted, shift / 2, at.scale) * (shift / at.scale)
    return design.sum(jnp.where(is_small, by_slope, before - after))


@program("formula")
def tangent(formula: Formula, flat: Any, X: Any, weights: Any) -> tuple[Array, Array]:
    """The curve's `(n,)` values and `(k, n)` derivatives, which are zero in rows without weight."""

    def along(direction: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda at: jnp.where(weights > 0, formula(at, X), 0), (flat,), (direction,))

    values, slopes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(len(flat), dtype=flat.dtype))
    # At a dose of zero, autodiff multiplies zero by infinity where the curve does not move.
    return values, jnp.where(jnp.isnan(slopes), 0, slopes)


@program("formula", "form", "is_differentiable")
def fit_one(
    formula: Formula,
    start: Any,
    data: Training,
    options: tuple[Loss, Penalty, Limits],
    form: Form,
    is_differentiable: bool,
) -> tuple[Frame, Findings]:
    """Fit a curve of `data.X` from the `(k,)` parameters `start`."""
    loss, penalty, limits = options
    if is_differentiable:
        data = data._replace(X=jax.tree.map(functools.partial(_filled, data.weights), data.X))
    values, slopes = lax.stop_gradient(tangent(formula, start, data.X, data.weights))
    units = jnp.where(
        jnp.isfinite(values).all(), _power_of_two(jnp.abs(slopes).max(axis=1)), jnp.nan
    )
    columns = Columns(None, jnp.zeros_like(units), units)
    design, frame = prepare(data._replace(X=columns), loss, penalty, limits, intercept=False)
    ridge, bounds = jax.tree.map(lambda own: own[1:], (design.ridge, design.constraints))
    design = design._replace(ridge=ridge, constraints=bounds)

    def linearise(coef: Array) -> tuple[Design, Array]:
        values, slopes = tangent(formula, coef / frame.units, data.X, data.weights)
        return design._replace(columns=slopes / frame.units[:, None]), values

    limits = limits._replace(max_steps=jnp.where(frame.valid, limits.max_steps, 0))
    fixed = lax.stop_gradient((design, start * frame.units, values, frame.scale, loss, limits))
    solution = _minimise(lambda coef: lax.stop_gradient(linearise(coef)), *fixed)
    objective = as_objective(loss, design)
    if is_differentiable:
        solution = with_derivatives(design, objective, solution, linearise)
    local, fitted = linearise(solution.coef)
    at = objective.at(solution.coef, fitted, solution.scale)
    # R-squared is about the mean, whether or not the curve has a constant term.
    centred = form._replace(intercept=True)
    return frame, findings_at(at, local, objective, frame, loss, solution, data.clusters, centred)


def _filled(weights: Any, leaf: Array) -> Array:
    """Without gaps in the rows that have no weight, where zero times NaN would spoil a gradient."""
    if leaf.shape[:1] != weights.shape:
        return leaf
    is_absent = jnp.expand_dims(weights == 0, range(1, leaf.ndim))
    return jnp.where(is_absent & ~jnp.isfinite(leaf), leaf[weights.argmax()][None], leaf)


def _power_of_two(sizes: Array) -> Array:
    """Units that change no digit of a parameter."""
    return jnp.where(sizes < jnp.inf, jnp.ldexp(jnp.ones_like(sizes), jnp.frexp(sizes)[1]), sizes)


def _minimise(
    linearise: Linearise,
    design: Design,
    coef: Array,
    values: Array,
    size: Array,
    loss: Loss,
    limits: Limits,
) -> Solution:
    """`values` are the curve's at the start, and `size` is that of the targets."""
    objective, n_steps = as_objective(loss, design), jnp.int32(0)
    least = jnp.finfo(size.dtype).eps * size
    residuals = objective.residuals(values)
    scale = objective.spread(residuals)
    scale = jnp.where(scale > 0, scale, size)
    if needs_convex_start(loss):
        huber = as_objective(as_loss(Huber(), 0), design)
        convex = solve_curve(
            linearise, huber, coef, scale, least, rough_limits(design, loss, limits)
        )
        coef, scale, n_steps = convex.coef, convex.scale, convex.n_steps
    limits = limits._replace(max_steps=limits.max_steps - n_steps)
    solution = solve_curve(linearise, objective, coef, scale, least, limits)
    return solution._replace(n_steps=n_steps + solution.n_steps)


@on_either
def assemble(xp: Any, frame: Any, penalty: Penalty, found: Any, form: Form) -> CurveFit:
    """The fit, with one vector as its parameters, and no function."""
    flat, on_bound = within_bounds(xp, found.solution.coef, frame.units, penalty)
    to_user = xp.diag(1 / frame.units)
    fields = estimate_fields(xp, frame, found, to_user, on_bound, xp.zeros_like(on_bound))
    return CurveFit(**fields, params=xp.where(xp.isnan(fields["scale"]), xp.nan, flat), _model=None)


_MOST_PARAMETERS = 4096


@in_standard_modes
def fit_curve(
    model: Callable[[Any, Any], Array],
    params: Any,
    X: Any,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    bounds: tuple[Any, Any] | None = None,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> CurveFit:
    """Fit `model(params, X)` to `y`, with the scale and the standard errors of `fit_linear`.

    The result is the minimum nearest to the start. Works under `jit`, `vmap` and `grad`, with the
    derivatives of the solution itself, which also reach arrays that `model` closes over.

    Args:
        model: a JAX function with forward-mode derivatives, which gives `(n,)` raw predictions.
        params: where to start: any pytree of up to 4,096 numbers.
        X: any pytree of arrays, which reaches `model` neither centred nor reshaped. A dataframe
            reaches it as a dict of its numeric columns, and integers as floats unless they index.
        y: shape `(n,)` or `(n, 1)`.
        bounds: `(lower, upper)`. Each is None, one number, or a pytree like `params`, in which a
            dict may leave keys out. A start outside them is moved onto them.
        loss, sample_weight, frequency, offset: as in `fit_linear`.
        covariance, clusters, max_steps, tol: likewise.

    Raises:
        TypeError, ValueError: for input that cannot be fitted, such as a curve that is NaN at its
            start. Under a transform, bad values give `Status.INVALID_INPUT` instead.

    Warns:
        ConvergenceWarning: if no single minimum was reached. Under a transform, read `.status`.
    """
    params, rows = as_params(params), ("y", as_vector(y, "y"))
    X = as_input(model, params, X)
    checks.require_rows(rows[1], "y")
    formula, start = Formula.of(model, params, X, len(rows[1])), ravel(jax.tree.leaves(params))
    if (k := len(start)) > _MOST_PARAMETERS:
        raise ValueError(f"params has {k} numbers, and the limit is {_MOST_PARAMETERS}.")
    shell.require_one_output(loss := as_loss(loss, len(rows[1])))
    if bounds is not None:
        lower, upper = as_sides(bounds)
        bounds = _side(lower, params, -np.inf), _side(upper, params, np.inf)
    penalty, limits, form = shell.as_options(
        loss,
        start,
        names=names_of(params),
        covariance=covariance,
        bounds=bounds,
        max_steps=max_steps,
        tol=tol,
    )
    if bounds is not None:
        start = (jnp if is_traced((start, penalty)) else np).clip(start, *penalty[-2:])

    weights, dtype = as_weights(sample_weight, frequency, rows), float_dtype()
    targets, shift = shell.as_targets(y, offset, rows, weights.total, loss, centres=False)
    weights = weights._replace(total=place_rows(weights.total, None))
    columns = X, targets.astype(dtype), shift, as_clusters(clusters, rows, weights.total)
    data = Training(*columns, *weights, np.zeros(k, dtype), np.zeros((), dtype))
    options = loss, penalty, limits
    is_hidden = is_traced((start, data, options)) or loss.holds_tracers or formula.holds_tracers
    frame, found = fit_one(formula, start, data, options, form, is_hidden)
    fit = assemble(frame, penalty, found, form)
    fit = fit._replace(
        params=formula.unravel(fit.params), _model=model, _has_offset=offset is not None
    )
    if not is_traced(fit.status):
        _report(fit.status, formula, start, data)
    return fit


def _side(given: Any, params: Any, far: float) -> Data:
    """One side of the bounds, with an entry for each parameter."""

    def filled(bound: Any, part: Any) -> list[Any]:
        leaves = jax.tree.leaves(part)
        if bound is None or np.isscalar(bound) or getattr(bound, "shape", None) == ():
            xp: Any = jnp if is_traced(bound) else np
            return [xp.full(leaf.shape, far if bound is None else bound) for leaf in leaves]
        if hasattr(part, "shape") and np.shape(bound) == part.shape:
            return [bound if hasattr(bound, "shape") else [far if b is None else b for b in bound]]
        parts = {} if hasattr(part, "shape") else _children(part)
        in_order = _is_positional(bound, part)
        given = dict(zip(parts, bound, strict=True)) if in_order else _children(bound)
        is_short = isinstance(bound, list | tuple) and len(given) < len(parts)
        if is_short or not (parts and given.keys() <= parts.keys()):
            raise ValueError(
                f"Each side of bounds must be None, one number, or a pytree like params. "
                f"{bound!r} does not match {jax.tree.map(np.shape, part)!r}."
            )
        pairs = ((given.get(name), own) for name, own in parts.items())
        return [entry for pair in pairs for entry in filled(*pair)]

    return ravel(filled(given, params))


def _is_positional(bound: Any, part: Any) -> bool:
    """Whether `bound` lists an entry for each item of a container that has an order of its own."""
    is_list = type(bound) in (list, tuple) or hasattr(bound, "shape")
    return is_list and isinstance(part, list | tuple) and len(bound) == len(part)


def _children(node: Any) -> dict[str, Any]:
    """By their keys, attributes or positions, as text."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in found}


def _report(status: Array, formula: Formula, start: Data, data: Training) -> None:
    """Raise or warn about a fit that failed."""
    if int(status) == Status.INVALID_INPUT:
        values, slopes = tangent(formula, start, data.X, data.weights)
        name = "model(params, X)"
        if jnp.isfinite(values).all():
            # On a CPU the maximum of many values can pass over a NaN, and a sum cannot.
            name, values = f"The derivative of {name}", jnp.abs(slopes / len(slopes)).sum(axis=0)
        if (bad := ~jnp.isfinite(values)).any():
            row = int(bad.argmax())
            raise ValueError(
                f"{name} is {float(values[row])} in row {row} at the start. Start from other "
                "params, or if that row of X is missing a value, drop it or give it weight 0."
            )
    if int(status) == Status.RANK_DEFICIENT:
        warn(f"fit_curve: {CURVE_ADVICE[Status.RANK_DEFICIENT]}", ConvergenceWarning)
    warn_on_failure(status, "fit_curve", CURVE_ADVICE)
