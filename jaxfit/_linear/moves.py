"""Newton's move for the coefficients, free or constrained, and how far to follow it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxfit._kernels import (
    Constraints,
    Metric,
    dot,
    minimise_quadratic,
    weighted_sum,
)
from jaxfit._linear.design import Design
from jaxfit._linear.objective import Objective, Point
from jaxfit._linear.wide import Curvature, as_curvature, minimise_wide
from jaxfit._numerics import Probe, find_minimum, norm


class Quadratic(NamedTuple):
    """What a constrained fit has in place of a `Metric`: the matrix itself, made definite."""

    matrix: Array
    sizes: Array
    weight: Array


class Move(NamedTuple):
    """Lengths are root mean square changes in the fitted values."""

    direction: Array
    """`(k,)`, of length 1."""
    length: Array
    clear: Array
    """The part of `length` that rounding in the gradient does not explain."""
    target: Any
    """Where a constrained move ends, with its zeros and bounds exact. None for a free one."""


def as_metric(design: Design, weights: Array) -> Metric | Quadratic | Curvature:
    """The curvature of the whole loss, from the rows' `(n,)` weighted ones."""
    if design.constraints is None:
        return design.factorise(weights)
    if design.is_wide:
        return as_curvature(design, weights)
    matrix, weight = design.gram(weights), weighted_sum(1, weights)
    squares, eps = jnp.diag(matrix), jnp.finfo(matrix.dtype).eps
    # This only shortens steps, so the solution does not depend on it.
    prop = 4 * eps * len(matrix) ** 0.5 * jnp.where(squares > 0, squares, _positive(weight))
    sizes = jnp.sqrt(squares / _positive(weight))
    return Quadratic(matrix + jnp.diag(design.ridge + prop), sizes, weight)


def newton_move(
    design: Design,
    metric: Metric | Quadratic | Curvature,
    coef: Array,
    pull: Array,
    force: Array,
    last: Move | None = None,
) -> Move:
    """The move to the minimum of the quadratic. `force` is the sum of the sizes of the pulls.

    A search starts from the `last` move, which was for a like pull.
    """
    weight, blur = _positive(metric.weight), 2 * jnp.finfo(coef.dtype).eps * force
    if isinstance(metric, Metric):
        root = metric.root / jnp.sqrt(weight)
        gradient = dot(pull, root)
        noise = blur * jnp.linalg.norm(metric.sizes[:, None] * root, axis=0)
        length, clear = norm(gradient), norm(jnp.maximum(jnp.abs(gradient) - noise, 0))
        return Move(dot(root, gradient / _positive(length)) * weight, length, clear, None)

    assert design.constraints is not None
    if isinstance(metric, Curvature):
        target = minimise_wide(design, metric, pull, coef, last and last.target)
    else:
        target = minimise_quadratic(metric.matrix, pull, coef, design.constraints)
    size = jnp.abs(target - coef).max()
    change = (target - coef) / _positive(size)
    stretch = jnp.sqrt(_stiffness(design, metric, change) / weight)
    # The kernel passes over a gradient that is NaN, which must still end the fit.
    direction, length = change / _positive(stretch), size * stretch + 0 * pull.sum()
    noise = blur * (metric.sizes * jnp.abs(direction)).sum() / weight
    return Move(direction, length, jnp.maximum(length - noise, 0), target)


def _stiffness(design: Design, metric: Quadratic | Curvature, change: Array) -> Array:
    if isinstance(metric, Quadratic):
        return jnp.abs(dot(change, dot(metric.matrix, change)))
    bent = weighted_sum(jnp.square(design.fitted(change)), metric.weights)
    return bent + (design.ridge * jnp.square(change)).sum()


def follow(
    design: Design, objective: Objective, at: Point, move: Move, longest: Array
) -> tuple[Array, Array]:
    """The coefficients at which the slope along `move` has fallen to a tenth, and the step."""
    moves, penalty = design.fitted(move.direction), design.ridge * move.direction
    limits, unit = design.constraints, jnp.minimum(move.length, 2 * at.scale)
    pushes = design.weights * moves
    rise = 0 if limits is None else _rise_of_l1(limits, at.coef, move)

    def terms(step: Array) -> tuple[Array, Probe]:
        where = at.fitted, step * moves, at.scale
        psi = objective.psi(*where)
        fall = weighted_sum(psi, pushes)
        bend = weighted_sum(objective.hessian(*where) * moves, pushes)
        slope = (penalty * (at.coef + step * move.direction)).sum() + rise - fall
        return psi, Probe(slope, (penalty * move.direction).sum() + bend)

    def probe(step: Array) -> Probe:
        return terms(step)[1]

    psi, start = terms(jnp.zeros_like(at.scale))
    rounding = jnp.finfo(at.scale.dtype).eps * design.sum(jnp.abs(psi * moves))
    noise = jnp.maximum(jnp.abs(start.slope) / 10, rounding)
    if limits is None:
        step = jnp.clip(find_minimum(probe, start, noise, unit), -longest, longest)
        return at.coef + step * move.direction, step

    reach = jnp.minimum(_reach(limits, at.coef, move), longest)
    step = _search_within(probe, start, noise, unit, reach, reach <= 2 * move.length)
    moved = jnp.clip(at.coef + step * move.direction, limits.lower, limits.upper)
    return jnp.where(step == move.length, move.target, moved), step


def _rise_of_l1(limits: Constraints, coef: Array, move: Move) -> Array:
    """The slope of the penalty's chord along `move`, which lies above the penalty itself."""
    return (limits.l1 * (jnp.abs(move.target) - jnp.abs(coef))).sum() / _positive(move.length)


def _reach(limits: Constraints, coef: Array, move: Move) -> Array:
    """How far the move can be stretched before a coefficient meets a bound or changes sign."""
    stop = jnp.where(move.direction > 0, limits.upper, limits.lower)
    room = (stop - move.target) / move.direction
    to_zero = jnp.maximum(-move.target / move.direction, 0)
    is_shrinking = (limits.l1 > 0) & (jnp.sign(coef) * move.direction < 0)
    room = jnp.where(is_shrinking, jnp.minimum(room, to_zero), room)
    return move.length + jnp.where(move.direction == 0, jnp.inf, room).min()


def _search_within(
    probe: Callable[[Array], Probe],
    start: Probe,
    noise: Array,
    unit: Array,
    reach: Array,
    is_near: Array,
) -> Array:
    """A step of up to `reach`. If that is near it is preferred, since it settles a coefficient."""

    def within(step: Array) -> Probe:
        found = probe(jnp.minimum(step, reach))
        is_end = (step >= reach) & (found.slope < 0)
        return Probe(jnp.where(is_end, 0, found.slope), jnp.where(is_end, 1, found.curvature))

    goes_on = is_near & (probe(jnp.where(is_near, reach, 0)).slope <= 3 * noise) & (start.slope < 0)
    start = start._replace(slope=jnp.where(goes_on, 0, jnp.minimum(start.slope, 0)))
    return jnp.where(goes_on, reach, jnp.minimum(find_minimum(within, start, noise, unit), reach))


def _positive(value: Array) -> Array:
    return jnp.where(value > 0, value, 1)
