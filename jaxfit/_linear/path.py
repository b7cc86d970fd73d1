"""The pure core of `fit_path`: fits for falling L1 penalties, each from the one before."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.arrays import as_scalar, as_size, as_vector
from jaxfit._data.checks import POSITIVE_FINITE, require
from jaxfit._data.precision import float_dtype, narrow
from jaxfit._data.rows import on_host
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.assembly import assemble
from jaxfit._linear.core import checked, find_solution, generous_scale
from jaxfit._linear.design import Design
from jaxfit._linear.findings import conclude
from jaxfit._linear.implicit import with_derivatives
from jaxfit._linear.inference import root_sum_square
from jaxfit._linear.model import LinearFit
from jaxfit._linear.objective import Role, as_objective
from jaxfit._linear.problem import Form, Frame, Training, as_constraints, prepare
from jaxfit._linear.solver import Limits, Solution, solve
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY

_MOST_INFLATION = 1e3
"""Of a coefficient's variance by the other columns. Beyond it a Gram matrix has too few digits."""


def as_steps(l1: Any, n_penalties: Any, min_ratio: Any, data: Any) -> Any:
    """The user's `(m,)` penalties, or else shares of the largest that is of any use."""
    if l1 is not None:
        require(steps := as_vector(l1, "l1"), "l1", POSITIVE_FINITE)
        if not len(steps) or not (is_traced(steps) or (np.diff(steps) <= 0).all()):
            raise ValueError("l1 must hold one or more penalties, from the largest to the least.")
        return steps.astype(float_dtype())
    powers = np.linspace(0, 1, as_size(n_penalties, "n_penalties", 1, 10_000), dtype=float_dtype())
    if min_ratio is None:
        n_rows = (data.weights if data.counts is None else data.counts).sum()
        min_ratio = 1e-3 + 9e-3 * (n_rows <= data.X.shape[1])
    return as_scalar(min_ratio, "min_ratio", PROBABILITY) ** powers


def fit_along(
    data: Training,
    loss: Loss,
    penalty: Penalty,
    steps: Any,
    are_shares: bool,
    limits: Limits,
    form: Form,
) -> LinearFit:
    """A fit for each of the `(m,)` steps, which take the place of `penalty.l1`."""
    design, frame = prepare(data, loss, penalty, limits, form.intercept)
    is_differentiable = is_traced((design, steps)) or loss.holds_tracers
    if loss.is_least_squares and not is_differentiable:
        design = _rotated(design) or design
    barred = _barred(design, penalty)
    empty = find_solution(*lax.stop_gradient((barred, frame, loss)), limits)
    return _walk(
        barred, frame, loss, penalty, (steps, are_shares), limits, empty, form, is_differentiable
    )


def _barred(design: Design, penalty: Penalty) -> Design:
    """Under a penalty that no gradient overcomes."""
    assert design.constraints is not None
    l1 = jnp.pad(penalty.l1_weights > 0, (1, 0)) * (jnp.finfo(design.ridge.dtype).max / 1e4)
    return design._replace(
        constraints=design.constraints._replace(l1=l1.astype(design.ridge.dtype))
    )


@program("form", "is_differentiable")
def _walk(
    barred: Design,
    frame: Frame,
    loss: Loss,
    penalty: Penalty,
    steps: tuple[Array, bool],
    limits: Limits,
    empty: Solution,
    form: Form,
    is_differentiable: bool,
) -> LinearFit:
    restart = lax.stop_gradient(generous_scale(barred, frame, loss))
    largest = _largest_l1(barred, frame, loss, penalty, empty, restart, is_differentiable)
    valid = frame.valid & POSITIVE_FINITE.holds(steps[0]).all()
    frame = frame._replace(valid=valid)

    def fit(last: Solution, l1: Array) -> tuple[Solution, LinearFit]:
        own = penalty._replace(l1=l1)
        design = barred._replace(constraints=as_constraints(own, frame, form.intercept))
        # Nothing has a minimum if the unpenalised columns have none.
        is_empty = (l1 >= largest) | (empty.status == Status.UNBOUNDED)
        allowed = limits._replace(max_steps=jnp.where(is_empty | ~valid, 0, limits.max_steps))
        solution = _continued(*lax.stop_gradient((design, loss, allowed)), last, restart)
        solution = jax.tree.map(functools.partial(jnp.where, is_empty), empty, solution)
        solution = lax.stop_gradient(solution)
        found = conclude(design, frame, loss, solution, None, form, is_differentiable)
        return solution, assemble(frame, own, found, form)

    return lax.scan(fit, empty, steps[0] * jnp.where(steps[1], largest, 1))[1]


def _continued(
    design: Design, loss: Loss, limits: Limits, last: Solution, restart: Array
) -> Solution:
    objective = as_objective(loss, design)
    scale = last.spread / 10 if objective.role is Role.SMOOTHING else last.scale
    scale = jnp.where(last.spread > 0, scale, restart)
    solution = solve(design, objective, last.coef, scale, limits, nearby=last.metric)
    return checked(design, loss, objective, solution)


def _largest_l1(
    barred: Design,
    frame: Frame,
    loss: Loss,
    penalty: Penalty,
    empty: Solution,
    restart: Array,
    derive: bool,
) -> Array:
    objective, limits = as_objective(loss, barred), barred.constraints
    assert limits is not None
    empty = with_derivatives(barred, objective, empty) if derive else empty
    coef, scale = empty.coef, empty.scale
    if objective.role is Role.THRESHOLD:
        scale = jnp.where(empty.spread > 0, scale, restart)
    pull = barred.pull(objective.at(coef, barred.fitted(coef), scale).psi, coef)
    can_grow = jnp.where(pull > 0, coef < limits.upper, coef > limits.lower)
    weights = penalty.l1_weights
    counts = (can_grow & (pull * coef >= 0))[1:] & (weights > 0)
    sizes = jnp.abs(pull[1:]) * frame.units / jnp.where(counts, weights, 1)
    largest = jnp.where(counts, sizes, 0).max() / frame.weight_factor
    return jnp.where(largest > 0, largest, 1)


def _rotated(design: Design) -> Design | None:
    """The same least-squares problem in `k + 1` rows, or None if that would cost digits."""
    k, n = design.columns.shape
    if n < 4 * k or design.is_wide:
        return None
    matrix, pull = (np.asarray(own, np.float64) for own in _normal_equations(design))
    used = np.diag(matrix) > 0
    matrix = matrix[np.ix_(used, used)]
    unit = np.diag(matrix) ** -0.5
    values, vectors = np.linalg.eigh(unit[:, None] * matrix * unit)
    if not (used.any() and values.min() > 0) or (vectors**2 @ (1 / values)).max() > _MOST_INFLATION:
        return None
    factor, inverse = (vectors * values**0.5) / unit[:, None], (vectors / values**0.5).T * unit

    # Sums of the residuals of a rough fit keep the digits that sums of the targets would lose.
    rough = np.zeros(k, design.ridge.dtype)
    rough[used] = inverse.T @ (inverse @ pull[used])
    pull, size = (np.asarray(own, np.float64) for own in _leftovers(design, rough))
    along = inverse @ pull[used]
    rows = np.zeros((k + 1, k + 1))
    rows[:k, : used.sum()][used] = factor
    rows[k, : used.sum()] = factor.T @ rough[used] + along
    rows[k, k] = np.sqrt(np.maximum(size**2 - along @ along, 0))

    weight, count = (
        float(on_host(rows).sum(dtype=float)) / (k + 1) for rows in (design.weights, design.counts)
    )
    rows /= weight**0.5
    arrays = {"columns": rows[:k], "targets": rows[k], "uncentred": rows[k], "constant": rows[0]}
    arrays |= {"weights": np.full(k + 1, weight), "counts": np.full(k + 1, count)}
    return design._replace(**jax.tree.map(narrow, arrays))


@program()
def _normal_equations(design: Design) -> tuple[Array, Array]:
    return design.gram(design.weights), design.total(design.targets)


@program()
def _leftovers(design: Design, coef: Any) -> tuple[Array, Array]:
    residuals = design.targets - design.fitted(coef)
    return design.total(residuals), root_sum_square(residuals, design.weights)
