"""The rule `linear_start`: a ridge fit of the booster's own loss, from which its trees go on.

It is boosting with another learner. Each step fits one output's gradients by least squares on the
columns, weighted by the curvatures, and finds its length by a line search. A start need not
converge, so the steps are few, and derivatives go straight through them. `fit_linear` would serve
too, but takes several times as long to compile.
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._boosting.grow import monotone_signs
from jaxfit._boosting.line_search import minimum_along
from jaxfit._boosting.linear_part import REACH, ColumnScales, LinearPart
from jaxfit._boosting.output import Output, residual_scales, scan_outputs
from jaxfit._boosting.regularization import LEAST_CURVATURE, step_unit
from jaxfit._boosting.state import STATE_SPECS, Problem, State, Tables
from jaxfit._data.binned_table import AnyTable, BinnedTable
from jaxfit._data.precision import Data, FloatPair, as_float_pair, rounding_level
from jaxfit._data.rows import Rows, padded_to, place_pair, widened
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import (
    combine_columns,
    combine_rows,
    dot,
    gram,
    invert,
    select_median,
    weighted_sum,
)
from jaxfit._kernels.rows import n_devices
from jaxfit._numerics import Probe
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss

MOST_LINEAR_COLUMNS = 512
"""A step costs their square for each row, which beyond this would rival the cost of the trees."""
_N_STEPS = 8
_TAIL, _FEWEST_IN_TAIL = 0.02, 1.5
"""The bulk of some values leaves out this share of them at either end, and at least so many
rows. That ends in the middle of the second row, so the first has no part in it."""
_LINK_MARGIN = math.log(2)
"""On a link scale, the sum of the terms goes no further than this beyond its bulk."""


class FloatTables(NamedTuple):
    """The tables' own values, padded and placed as their bins are."""

    training: FloatPair
    """`(n, p)`."""
    validation: FloatPair | None
    centres: Data
    is_numeric: Data
    """`(p,)`."""

    @classmethod
    def of(
        cls,
        training: AnyTable,
        validation: AnyTable | None,
        centres: Data,
        bins: Tables,
        mesh: Mesh | None,
    ) -> Self:
        """From the tables that gave these `bins`, and the `centres` of their binning."""
        width, is_padded = len(bins.is_column), len(bins.is_column) > len(centres)

        def placed(table: Any, n_rows: int) -> FloatPair:
            _require_values(table)
            table = table.toarray() if is_sparse(table) else table
            if not is_padded:
                return place_pair(table, mesh, n_rows)
            pair = as_float_pair(table).with_low()
            return jax.tree.map(lambda part: padded_to(part, (n_rows, width)), pair)

        held_out = None
        if validation is not None and bins.validation is not None:
            held_out = placed(validation, bins.validation.places.shape[1])
        return cls(
            training=placed(training, bins.training.places.shape[1]),
            validation=held_out,
            centres=widened(centres, width) if is_padded else centres,
            is_numeric=(bins.is_column > 0) & ~bins.is_categorical,
        )


_TABLE_SPECS = FloatTables(training=ROWS, validation=ROWS, centres=WHOLE, is_numeric=WHOLE)


def _require_values(table: AnyTable) -> None:
    if isinstance(table, BinnedTable):
        raise ValueError(
            "A BinnedTable has lost its values, which linear_start needs. Pass the rows "
            "themselves, or fit with linear_start=False from the first round on."
        )
    if table.shape[1] > MOST_LINEAR_COLUMNS:
        raise ValueError(
            f"linear_start takes up to {MOST_LINEAR_COLUMNS} columns, and X has {table.shape[1]}. "
            "Pass linear_start=False."
        )


@program()
def fit_linear_part(problem: Problem, tables: FloatTables, predictions: Array) -> LinearPart:
    """The linear model that improves most on the `(K, n)` predictions of the best constants."""
    specs = problem.specs, _TABLE_SPECS, STATE_SPECS.predictions
    return over_rows(_fit, problem.mesh, specs, WHOLE)(problem, tables, predictions)


def _fit(problem: Problem, tables: FloatTables, predictions: Array) -> LinearPart:
    loss, rows = problem.loss, problem.training
    scales = _column_scales(tables, rows)
    columns = scales.of_table(tables.training)
    design = jnp.pad(columns, ((1, 0), (0, 0)), constant_values=1)
    # The slopes of `p` columns fit a share `p / n` of the noise. So the ridge grows by that share
    # of a row for each column, which matters only on a wide table.
    l2 = problem.l2 + jnp.square(jnp.count_nonzero(scales.units)) / problem.total_weight

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def sweep(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, ...], None]:
        predictions, coef, scale = carry
        if loss.needs_scale:
            scale = residual_scales(rows, predictions, problem.min_leaf_weight, scale)
        at_scale, units = (
            loss.with_scale(scale),
            step_unit(scale, problem.outputs.is_on_target_scale),
        )

        def of_output(predictions: Array, index: Array, output: Output) -> tuple[Array, Array]:
            shifted = _ShiftedLoss(problem, at_scale, predictions, index, output, units[index])
            new = _improved(shifted, design, coef[index], l2[index])
            return predictions.at[index].add(combine_columns(design, new - coef[index])), new

        return (*scan_outputs(of_output, at_scale, predictions, rows), scale), None

    is_one_step = loss.column_loss.is_least_squares and problem.config.monotone is None
    start = predictions, jnp.zeros((loss.n_outputs, len(design)), design.dtype), problem.first_scale
    (_, coef, _), _ = lax.scan(sweep, start, length=1 if is_one_step else _N_STEPS)

    slopes = coef[:, 1:]
    low, high = _bulk(dot(slopes, columns), rows)
    margin = _half_width(low, high)
    margin = jnp.where(problem.outputs.is_on_target_scale, margin, margin.clip(max=_LINK_MARGIN))
    # In a blend, only one of the models has a linear part.
    share = 1 if problem.n_models is None else 1 / problem.n_models
    variances = share * combine_rows(jnp.square(columns), rows.weights) / problem.total_weight
    return LinearPart(
        columns=scales,
        slopes=share * slopes,
        intercepts=share * coef[:, 0],
        limits=share * jnp.stack([jnp.minimum(low - margin, 0), jnp.maximum(high + margin, 0)]),
        spreads=lax.stop_gradient(jnp.abs(slopes) * jnp.sqrt(variances)[None]),
    )


def _column_scales(tables: FloatTables, rows: Rows) -> ColumnScales:
    """Scales under which each column is clipped half the width of its bulk beyond that bulk."""
    values = tables.training.minus(tables.centres).T
    values = jnp.where(tables.is_numeric[:, None], values, jnp.nan)
    low, high = _bulk(values, rows)
    # From the middle, the reach is one half width to the bulk's end, and one beyond.
    units = 2 / REACH * _half_width(low, high)
    # The reach must not overflow, and a denormal cannot be divided by.
    info = jnp.finfo(units.dtype)
    units = jnp.where((units > info.tiny) & (units < info.max / (2 * REACH)), units, 0)
    scales = ColumnScales(tables.centres, low / 2 + high / 2, units, jnp.zeros_like(units))
    totals, counts = (
        combine_rows(part, rows.weights)
        for part in (scales.of_table(tables.training), (values == values).astype(units.dtype))
    )
    return scales._replace(means=totals / jnp.where(counts > 0, counts, 1))


def _half_width(low: Array, high: Array) -> Array:
    """Half of the bulk's width, which is how far beyond the bulk a value may go."""
    return high / 2 - low / 2


def _bulk(values: Array, rows: Rows) -> Array:
    """The `(2, m)` quantiles at `_TAIL` from either end of the finite ones among `(m, n)` values.

    The kernels find only medians. But of rows that weigh `W` in all, the value with the weight `t`
    beyond it is the median, once an imaginary row that weighs `W - 2*t` has been put at that end.
    """
    largest = jnp.finfo(values.dtype).max / 4

    def quantile(number: Array) -> Array:
        row, sign = values[number % len(values)], jnp.where(number < len(values), -1, 1)
        is_finite = jnp.abs(row) < largest
        weights = jnp.where(is_finite, rows.capped_weights, 0)
        total = weighted_sum(1, weights)
        tail = jnp.maximum(_TAIL * total, _FEWEST_IN_TAIL)
        has_bulk = total > 2 * tail
        # Every device adds its share of that row.
        imaginary = jnp.where(has_bulk, total - 2 * tail, 1) / n_devices()
        median = select_median(
            jnp.append(jnp.where(has_bulk, sign * largest, 0), jnp.where(is_finite, row, 0)),
            jnp.append(imaginary, weights),
        )
        return jnp.where(has_bulk, median, 0)

    return lax.map(quantile, jnp.arange(2 * len(values))).reshape(2, -1)


class _ShiftedLoss(NamedTuple):
    """One output's loss, as a function of a shift of its predictions."""

    problem: Problem
    loss: Loss
    predictions: Array
    number: Array
    output: Output
    unit: Array

    def gradients(self, shift: Array) -> Array:
        """The `(n,)` gradients. They fade near a kink, as a tree's do, which rounds it off."""
        output, rows = self.output, self.problem.training
        if self.loss.rows_interact:
            moved = self.predictions.at[self.number].add(shift)
            return Output.of(self.loss, moved, rows, self.number).derivatives()[0]
        gradients = output.gradients(shift)
        if output.may_be_kinked:
            distance = output._replace(predictions=output.predictions + shift).distance_to_kink()
            width = jnp.asarray(self.problem.config.kink_width) * self.unit
            is_near = distance < width
            gradients *= jnp.where(is_near, distance, 1) / jnp.where(is_near, width, 1)
        return jnp.where(rows.weights > 0, gradients, 0)

    def derivatives(self) -> tuple[Array, Array]:
        """The `(n,)` gradients and curvatures with no shift. No curvature is negative."""
        if self.loss.rows_interact:
            return self.output.derivatives()
        zeros = jnp.zeros_like(self.output.weights)
        gradients, curvatures = jax.jvp(self.gradients, (zeros,), (zeros + 1,))
        return gradients, jnp.where(curvatures > 0, curvatures, 0)


def _improved(shifted: _ShiftedLoss, design: Array, coef: Array, l2: Array) -> Array:
    """One output's `(1 + p,)` coefficients after a Newton step on its loss plus the ridge.

    The ridge is `l2 * c * sum(slopes**2) / 2`, where `c` is the mean curvature.
    """
    problem, weights, unit = shifted.problem, shifted.output.weights, shifted.unit
    gradients, curvatures = shifted.derivatives()
    mean_size, typical = (
        weighted_sum(values / problem.total_weight, weights)
        for values in (jnp.abs(gradients), curvatures)
    )
    typical = jnp.where(typical > 0, typical, jnp.where(mean_size > 0, mean_size / unit, 1))
    # The least ridge keeps the matrix of columns that repeat one another from being singular.
    rounding = rounding_level(design.dtype)
    least = 16 * rounding * problem.total_weight
    is_slope = jnp.arange(len(coef)) > 0
    ridge = jnp.maximum(l2, least) * is_slope

    # Gradients and curvatures are divided by `typical` throughout, so that units do not matter.
    descent = -combine_rows(design, weights * (gradients / typical)) - ridge * coef
    matrix = gram(design, weights * jnp.maximum(curvatures / typical, LEAST_CURVATURE))
    # Where rows interact, a common shift may leave the loss as it is, and would run off.
    signs, is_free = None, is_slope | (not problem.loss.rows_interact)
    if problem.config.monotone is not None:
        signs = jnp.pad(monotone_signs(problem.config, shifted.number), (1, 0))
        is_free &= (signs == 0) | (signs * coef > 0) | (signs * descent > 0)
    matrix = jnp.where(jnp.outer(is_free, is_free), matrix, 0) + jnp.diag(ridge + ~is_free)
    step = dot(invert(matrix), descent * is_free)

    if not shifted.output.loss.is_least_squares:
        direction = step / unit
        moves = combine_columns(design, direction)

        def slope(distance: Array) -> Array:
            of_loss = weighted_sum(shifted.gradients(distance * moves) / typical * moves, weights)
            return of_loss + (ridge * (coef + distance * direction) * direction).sum()

        def probe(distance: Array) -> Probe:
            return Probe(*jax.jvp(slope, (distance,), (jnp.ones_like(distance),)))

        noise = rounding * weighted_sum(jnp.abs(gradients / typical * moves), weights)
        flat = rounding * weighted_sum(jnp.square(moves), weights)
        step = direction * minimum_along(probe, noise, flat, unit, problem.is_traced)
    coef += jnp.where(jnp.isfinite(step).all(), step, 0)
    return coef if signs is None else jnp.where(signs * coef < 0, 0, coef)


@program("mesh")
def with_linear_part(
    state: State, part: LinearPart, tables: FloatTables, n_models: Data | None, mesh: Mesh | None
) -> State:
    """The `state` of the constants, once a model's linear `part` has been added to them."""

    def core(state: State, part: LinearPart, tables: FloatTables, n_models: Array | None) -> State:
        latest, values = state.latest, part.values(tables.training)
        if latest.held_out is not None and tables.validation is not None:
            latest = latest._replace(held_out=latest.held_out + part.values(tables.validation))
        state = state._replace(latest=latest, kept=latest)
        if n_models is None:
            return state._replace(predictions=state.predictions + values)
        # `part` is the mean's share of what the first model has.
        first = state.predictions + n_models * values
        return state.with_members(first, jnp.where(n_models > 1, state.predictions, first))

    split = over_rows(core, mesh, (STATE_SPECS, WHOLE, _TABLE_SPECS, WHOLE), STATE_SPECS)
    return split(state, part, tables, n_models)
