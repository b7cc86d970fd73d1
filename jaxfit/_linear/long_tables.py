"""Solving for a long table on the host, with most of the steps taken on a few of its rows.

A sample of the rows gives a start. For a loss with a kink, the last steps need only the rows
nearest the fit. Both of these smaller problems have the shape of a small table, and so share its
program. Neither changes the minimum that is found.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._data.rows import SMALL_COLUMNS, SMALL_ROWS, is_small, widened
from jaxfit._kernels import NORMAL_MAD
from jaxfit._linear.arguments import SolverStopping
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.objective import median_scale, weighted_quantile
from jaxfit._linear.solver import (
    Solution,
    Start,
    find_solution,
    start_and_minimise,
)
from jaxfit._linear.sparse import SparseColumns
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.programs import program
from jaxfit._status import is_converged
from jaxfit.losses import Loss

_LEAST_ROWS, _LEAST_ROWS_FOR_KINK = 16 * SMALL_ROWS, 4 * SMALL_ROWS
"""On fewer rows, the smaller problems would take longer than the steps that they save."""
_SAMPLE_TOL = 1e-2
"""The `tol` for a sample, whose own error is larger than this."""
_BAND_ROWS = SMALL_ROWS - 64
"""The rows of a band. The rest of a small table is left for ties, and for two merged rows."""

_Solve = Callable[[Design, SolverStopping, Start | None], Solution]


def find_solution_of_any_length(
    design: Design, scaling: Standardisation, loss: Loss, stopping: SolverStopping
) -> Solution:
    """`find_solution`, by way of the smaller problems where those apply."""
    solver = _solve_long if _is_long(design, loss, stopping) else find_solution
    return solver(design, scaling, loss, stopping)


def _is_long(design: Design, loss: Loss, stopping: SolverStopping) -> bool:
    """Whether `_solve_long` applies.

    Least squares takes two steps anyway. A loss with a link could overflow in a row that the sample
    lacks. The minimum of a loss that is not convex depends on its start, and a user's loss may hold
    an array of rows.
    """
    k, n = design.columns.shape
    if n < (_LEAST_ROWS_FOR_KINK if loss.is_kinked else _LEAST_ROWS):
        return False
    if not loss.is_residual or loss.is_least_squares or not loss.is_convex or loss.is_users:
        return False
    is_plain = design.constraints is None and design.levels is None
    if not is_plain or isinstance(design.columns, SparseColumns):
        return False
    return is_small(SMALL_ROWS, k - 1) and not is_hidden((design, loss, stopping))


def _solve_long(
    design: Design, scaling: Standardisation, loss: Loss, stopping: SolverStopping
) -> Solution:
    """Minimise the loss on a table that `_is_long`."""
    small_scaling = scaling._replace(
        x_centres=_widened(scaling.x_centres, SMALL_COLUMNS),
        units=_widened(scaling.units, SMALL_COLUMNS),
    )

    def solve_small(design: Design, stopping: SolverStopping, start: Start | None) -> Solution:
        return jax.device_get(
            start_and_minimise(design, small_scaling, loss, stopping, None, start)[0]
        )

    def solve_all(stopping: SolverStopping, start: Start) -> Solution:
        return start_and_minimise(design, scaling, loss, stopping, None, start)[0]

    start = _start_from_sample(design, stopping, solve_small)
    if not loss.is_kinked:
        return solve_all(stopping, start)
    # The rough fit must be right to within a small part of the band's width.
    rough_stopping = _loosened(stopping, _BAND_ROWS / len(design.targets) / 5)
    rough = jax.device_get(solve_all(rough_stopping, start._replace(scale=start.scale / 10)))
    rest = stopping._replace(max_steps=np.asarray(stopping.max_steps - rough.n_steps))
    if not is_converged(rough.status) or rough_stopping.tol == stopping.tol:
        return rough
    solution = _solve_in_band(design, rough, rest, solve_small)
    if solution is None:
        solution = solve_all(rest, Start(coef=rough.coef, scale=rough.scale))
    return solution._replace(n_steps=np.asarray(solution.n_steps) + rough.n_steps)


def _start_from_sample(design: Design, stopping: SolverStopping, solve_small: _Solve) -> Start:
    k, n = design.columns.shape
    # Steps of the golden ratio cannot fall in step with periodic data.
    rows = np.sort((np.arange(SMALL_ROWS) * (5**0.5 - 1) / 2 % 1 * n).astype(int))
    sample = _as_small(design, rows)
    sample = sample._replace(ridge=sample.ridge * (SMALL_ROWS / n))
    fit = solve_small(sample, _loosened(stopping, _SAMPLE_TOL), None)
    # What the sample does not determine, it would move away from the solution of least norm.
    has_full_rank = fit.factors.gram.rank >= k - (not sample.has_intercept)
    is_usable = has_full_rank and is_converged(fit.status)
    return Start(coef=fit.coef[:k], scale=fit.residual_scale * is_usable)


class _Band(NamedTuple):
    """The rows nearest to a fit, and the others merged into one row above it and one below."""

    sides: Array
    """`(n,)`: 0 for a row in the band or without weight, and otherwise its residual's sign."""
    columns: Array
    """`(k, 2)`, the weighted mean of the rows on each side."""
    weights: Array
    """`(2,)`, their total weights."""


def _solve_in_band(
    design: Design, rough: Solution, stopping: SolverStopping, solve_small: _Solve
) -> Solution | None:
    """Finish the `rough` fit of a loss with a kink on its nearest rows, or None if that fails.

    The loss is linear in the rows that stay on one side of the fit, so one row can stand for them
    all. The minimum is the whole table's if none has changed sides (Portnoy and Koenker, 1997).
    """
    band, k = jax.device_get(_find_band(design, rough.coef)), len(rough.coef)
    rows = np.flatnonzero((band.sides == 0) & (np.asarray(design.weights) > 0))
    if len(rows) > SMALL_ROWS - 2 or not rough.residual_scale > 0:
        return None
    small, median = _as_small(design, rows), NORMAL_MAD * rough.residual_scale
    # The merged rows lie at the median distance, which leaves the residuals' scale as it is.
    merged = slice(len(rows), len(rows) + 2)
    cast(np.ndarray, small.columns)[:k, merged] = band.columns
    cast(np.ndarray, small.targets)[merged] = rough.coef @ band.columns + [median, -median]
    cast(np.ndarray, small.weights)[merged] = band.weights
    small = small._replace(scale_weights=small.weights)
    start = Start(coef=_widened(rough.coef, SMALL_COLUMNS + 1), scale=rough.scale)
    fit = solve_small(small, stopping, start)
    coef = fit.coef[:k]
    keeps_sides, residual_scale = jax.device_get(_check_sides(design, band.sides, coef, fit.scale))
    is_near = (np.abs((coef - rough.coef) @ band.columns) < median / 2).all()
    has_rank = min(fit.factors.gram.rank, fit.factors.hessian.rank) == rough.factors.gram.rank
    if not (is_converged(fit.status) and keeps_sides and is_near and has_rank):
        return None
    return rough._replace(
        coef=coef,
        scale=fit.scale,
        residual_scale=residual_scale,
        status=fit.status,
        n_steps=fit.n_steps,
    )


@program()
def _find_band(design: Design, coef: Array) -> _Band:
    residuals, is_present = design.targets - design.fitted(coef), design.weights > 0
    ones = is_present.astype(residuals.dtype)
    share = jnp.minimum(_BAND_ROWS / design._replace(weights=ones).sum(1), 0.25)
    is_outside = is_present & (
        jnp.abs(residuals) > weighted_quantile(jnp.abs(residuals), ones, share)
    )
    sides = jnp.where(is_outside, jnp.sign(residuals), 0)
    members = [(sides == side).astype(residuals.dtype) for side in (1, -1)]
    weights = jnp.stack([design.sum(flags) for flags in members])
    sums = jnp.stack([design.combine_weighted_rows(flags) for flags in members], axis=1)
    return _Band(
        sides=sides, columns=sums / jnp.where(weights > 0, weights, 1)[None], weights=weights
    )


@program()
def _check_sides(design: Design, sides: Array, coef: Array, width: Array) -> tuple[Array, Array]:
    """Whether all rows outside the band lie on their `sides` of the kink, and the robust scale."""
    residuals = design.targets - design.fitted(coef)
    has_crossed = (sides != 0) & ~(sides * residuals > width)
    return design.sum(has_crossed) == 0, median_scale(residuals, design.scale_weights)


def _as_small(design: Design, rows: np.ndarray) -> Design:
    """A copy of these rows of the design, in the shape of a small table."""

    def taken(values: Array) -> Array:
        if np.shape(values)[-1:] != design.targets.shape:
            return values
        return _widened(np.asarray(values).take(rows, axis=-1), SMALL_ROWS)

    small = jax.tree.map(taken, design)
    return small._replace(
        columns=np.pad(small.columns, ((0, SMALL_COLUMNS + 1 - len(design.ridge)), (0, 0))),
        ridge=_widened(design.ridge, SMALL_COLUMNS + 1),
    )


def _loosened(stopping: SolverStopping, tol: float) -> SolverStopping:
    return stopping._replace(tol=np.maximum(np.asarray(stopping.tol), tol))


def _widened(values: Array | np.ndarray, size: int) -> Array:
    return cast(Array, widened(values, size))
