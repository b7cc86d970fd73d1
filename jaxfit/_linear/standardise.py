"""From the placed rows and table to a `Design`: its weights, its targets and its penalties."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.checks import NON_NEGATIVE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.precision import host_median
from jaxfit._data.rows import SMALL_ROWS, widened
from jaxfit._data.weights import in_typical_weights, relative_weights
from jaxfit._kernels import (
    NORMAL_MAD,
    Constraints,
    maximum,
    select_median,
    weighted_sum,
)
from jaxfit._kernels.rows import all_rows, max_rows, min_rows
from jaxfit._linear.arguments import Lasso, LinearPenalty, Settings, SolverStopping
from jaxfit._linear.data import LinearData, ScaledTable, scale_on_device
from jaxfit._linear.design import Design, Standardisation
from jaxfit._linear.sparse import SparseColumns
from jaxfit._parallel.devices import has_accelerator
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss

_MOST_DIVISIONS = 64
"""A common divisor of the weights is sought down to this fraction of the least weight."""
_LEAST_SCALE_ROWS = 100
"""The scale rests on about this many rows or more, or on a quarter of a shorter table."""


class _Weighting(NamedTuple):
    """The fields of these names in a `Design` and in its `Standardisation`."""

    weights: Array
    scale_weights: Array
    counts: Array
    weight_factor: Array
    is_valid: Array


def prepare(data: LinearData, settings: Settings) -> tuple[Design, Standardisation]:
    """Standardise a problem for the solver."""
    loss, fit_intercept, rows = settings.loss, settings.flags.fit_intercept, data.rows
    table, penalty = data.X, settings.penalty
    if not isinstance(table, ScaledTable):
        table = scale_on_device(cast(Array, table), rows.weights, fit_intercept)
    # The table's values go round the programs, which would copy them in order to return them.
    # The counts are filled in, so that outside a transform fits with and without them share these.
    columns, has_counts = table.values, rows.counts is not None
    data = data._replace(X=table._replace(values=None), clusters=None, factors=None)
    is_concrete = not is_traced((data, settings))
    if is_concrete and isinstance(table.units, np.ndarray):
        penalty = _for_each_column(penalty, len(data.x_centres), len(table.units))
        data = data._replace(x_centres=widened(data.x_centres, len(table.units)))
    standardise = _standardise_on_device
    if is_concrete and not loss.is_users and _is_plain(data):
        ones = rows.weights
        # A CPU reads these arrays where they are, and a transfer would only take time.
        if has_accelerator():
            columns, ones = jax.device_put((columns, ones))
        elif len(ones) <= SMALL_ROWS:
            standardise = functools.partial(_standardise, np)
        weighting = _Weighting(
            weights=ones,
            scale_weights=ones,
            counts=ones,
            weight_factor=cast(Array, data.weight_factor),
            is_valid=cast(Array, np.True_),
        )
    else:
        columns, is_valid = jax.device_put(columns), cast(Array, np.True_)
        if loss.is_users or not is_concrete:
            is_valid = _check_traced(
                rows.targets, rows.weights, loss, settings.penalty, settings.stopping
            )
        counted = data._replace(rows=rows._replace(counts=rows.sizes))
        weighting = _weigh(counted, is_valid, may_be_weighted=has_counts or not is_traced(data))
    design, scaling = standardise(
        data._replace(rows=rows._replace(counts=None)),
        weighting,
        penalty,
        can_shift=loss.is_residual or loss.is_kinked,
        has_identity_link=loss.has_identity_link,
        fit_intercept=fit_intercept,
    )
    if data.sigma is not None and columns is not None:
        columns = _times_rows(cast(Array, columns), cast(Array, design.ones))
    design = design._replace(
        columns=cast(Array, columns),
        weights=weighting.weights,
        scale_weights=weighting.scale_weights,
        counts=weighting.counts,
    )
    return design, scaling


def _is_plain(data: LinearData) -> bool:
    """Whether the host can see that `_weigh` would change nothing, and so need not be compiled."""
    rows, units = data.rows, cast(ScaledTable, data.X).units
    if any(part is not None for part in (rows.counts, rows.offsets, data.sigma)):
        return False
    if not all(isinstance(part, np.ndarray) for part in (rows.targets, rows.weights, units)):
        return False
    are_finite = np.isfinite(rows.targets).all() and np.isfinite(np.asarray(units)).all()
    return bool(are_finite and (rows.weights == (rows.weights > 0)).all())


def _for_each_column(penalty: LinearPenalty, n_given: int, n_columns: int) -> LinearPenalty:
    """The penalty with an `l2` for each of `n_columns`. Padding has none, and bounds of zero."""
    lasso = penalty.lasso
    if lasso is not None:
        lasso = Lasso(
            l1=lasso.l1,
            l1_weights=widened(lasso.l1_weights, n_columns),
            lower=widened(lasso.lower, n_columns),
            upper=widened(lasso.upper, n_columns),
        )
    return LinearPenalty(l2=widened(np.full(n_given, penalty.l2), n_columns), lasso=lasso)


@program()
def _times_rows(columns: Array | SparseColumns, factors: Array) -> Array | SparseColumns:
    if isinstance(columns, SparseColumns):
        return columns.times_rows(factors)
    return columns * factors[None]


@program()
def _check_traced(
    targets: Array, weights: Array, loss: Loss, penalty: LinearPenalty, stopping: SolverStopping
) -> Array:
    """Repeat the host's checks on the device, for values that the host could not see."""
    is_valid = loss.is_valid() & penalty.is_valid() & NON_NEGATIVE.holds(stopping.tol)
    is_good_target = loss.valid_targets.holds(targets) & jnp.isfinite(targets)
    is_valid &= all_rows(is_good_target | (weights == 0))
    return is_valid & all_rows(NON_NEGATIVE_FINITE.holds(weights))


@program("may_be_weighted")
def _weigh(data: LinearData, is_valid: Array, may_be_weighted: bool) -> _Weighting:
    """Finish the checks of the data, and find the design's weights."""
    table, rows = cast(ScaledTable, data.X), data.rows
    targets = rows.targets if rows.offsets is None else rows.targets - rows.offsets[:, 0]
    total_weight = weighted_sum(
        jnp.where(jnp.isfinite(targets) | (rows.weights == 0), 1, jnp.nan), rows.weights
    )
    is_valid &= POSITIVE_FINITE.holds(total_weight) & jnp.isfinite(table.units).all()
    if data.sigma is not None:
        is_valid &= all_rows(POSITIVE_FINITE.holds(data.sigma) | (rows.weights == 0))
    # A bad problem is swapped for a trivial one, so that it cannot hold up or spoil a batch.
    is_present = is_valid & (rows.weights > 0)
    weights, counts, weight_factor = _whole_weights(data, is_valid, is_present)
    return _Weighting(
        weights=weights,
        scale_weights=_scale_weights(weights, counts) if may_be_weighted else weights,
        counts=counts,
        weight_factor=weight_factor,
        is_valid=is_valid,
    )


@program("has_identity_link", "fit_intercept")
def _standardise_on_device(
    data: LinearData,
    weighting: _Weighting,
    penalty: LinearPenalty,
    can_shift: bool,
    has_identity_link: bool,
    fit_intercept: bool,
) -> tuple[Design, Standardisation]:
    return _standardise(jnp, data, weighting, penalty, can_shift, has_identity_link, fit_intercept)


@np.errstate(over="ignore", invalid="ignore")
def _standardise(
    xp: ModuleType,
    data: LinearData,
    weighting: _Weighting,
    penalty: LinearPenalty,
    can_shift: bool,
    has_identity_link: bool,
    fit_intercept: bool,
) -> tuple[Design, Standardisation]:
    """The rest of `prepare`. `can_shift` says whether the targets may be centred.

    For a short table that `_is_plain`, `xp` is NumPy, which spares the compilation of a program.
    """
    table, rows, is_valid = cast(ScaledTable, data.X), data.rows, weighting.is_valid
    scale_weights, weight_factor = weighting.scale_weights, weighting.weight_factor
    is_present = is_valid & (rows.weights > 0)
    original_targets = xp.where(is_present, rows.targets, 0)
    offset = None if rows.offsets is None else xp.where(is_present, rows.offsets[:, 0], 0)
    targets = original_targets if offset is None else original_targets - offset

    median, scale = xp.zeros_like(weight_factor), xp.ones_like(weight_factor)
    if has_identity_link:
        median, scale = _median_and_scale(xp, targets, scale_weights, fit_intercept)
    shift, units = xp.where(can_shift, median, 0), xp.where(is_valid, table.units, 1)
    scaling = Standardisation(
        x_centres=xp.array([data.x_centres, table.centres]),
        y_centre=cast(Array, data.y_centre),
        units=units,
        y_shift=shift,
        y_median=median - shift,
        y_scale=scale,
        is_valid=is_valid,
        n_rows=weighting.counts.sum() if xp is np else weighted_sum(1, weighting.counts),
        weight_factor=weight_factor,
        intercept_unit=xp.ones_like(scale),
    )
    omitted = cast(Array, None)
    design = Design(
        columns=omitted,
        targets=xp.where(is_present, targets - shift, 0),
        original_targets=original_targets,
        weights=omitted,
        scale_weights=omitted,
        counts=omitted,
        ridge=omitted,
        offset=offset,
    )
    if data.sigma is not None:
        sigma = jnp.where(is_present, data.sigma, jnp.inf)
        design, scaling = _in_sigmas(design, scaling, sigma, scale_weights)
    l2 = xp.where(is_valid, penalty.l2, 0) / scaling.units / scaling.units
    ridge = _after(xp, 0, in_typical_weights(l2, weight_factor, xp))
    constraints = penalty.lasso and as_constraints(xp, penalty.lasso, scaling, fit_intercept)
    return design._replace(ridge=ridge, constraints=constraints), scaling


def _in_sigmas(
    design: Design, scaling: Standardisation, sigma: Array, scale_weights: Array
) -> tuple[Design, Standardisation]:
    """The problem with each row divided by its `(n,)` sigma, which is infinite in an absent row.

    The columns must stay within [-1, 1]. So `prepare` multiplies them by `least / sigma`, which is
    `ones`, and their units take up the rest. `least` is the power of two below the least sigma.
    """
    least = lax.stop_gradient(jnp.where(scaling.is_valid, min_rows(sigma), 1))
    least = jnp.ldexp(jnp.ones_like(least), jnp.frexp(least)[1] - 1)
    sigma = jnp.where(jnp.isinf(sigma), least, sigma)
    deviations = (design.targets - scaling.y_median) / sigma
    _, y_scale = _median_and_scale(jnp, deviations, scale_weights, False)
    # The derivative of a division by `sigma` itself would square it, which can underflow.
    ones = 1 / (sigma / least)
    targets, original_targets, offset = jax.tree.map(
        lambda values: values * ones / least,
        (design.targets, design.original_targets, design.offset),
    )
    design = design._replace(
        targets=targets, original_targets=original_targets, offset=offset, ones=ones
    )
    return design, scaling._replace(
        units=scaling.units / least,
        intercept_unit=1 / least,
        y_median=scaling.y_median / least,
        y_scale=y_scale,
    )


def _scale_weights(weights: Array, counts: Array) -> Array:
    """The `(n,)` weights for estimating the noise: evened out, if a few rows hold much of them.

    A fit passes close to a heavy row whatever its noise, so a weighted median of the residuals
    would be near zero. A row may hold a share `c = max(4 / n, 1 / 100)` of the total. If the
    heaviest holds `h > c`, each weight `w` becomes `s * w + (1 - s) * mean(w)`, with
    `s = (c / h)**2`. Moderate weights stay as they are, and so still act as repeated rows.
    """
    n_rows, total = weighted_sum(1, counts), weighted_sum(1, weights)
    allowed = total / jnp.minimum(n_rows / 4, _LEAST_SCALE_ROWS)
    kept = jnp.square(jnp.minimum(allowed / max_rows(relative_weights(weights, counts)), 1))
    return kept * weights + (1 - kept) * counts * (total / n_rows)


def as_constraints(
    xp: ModuleType, lasso: Lasso, scaling: Standardisation, fit_intercept: bool
) -> Constraints:
    """The L1 penalty and the bounds for the design's `(k,)` coefficients.

    The intercept is never penalised. In a fit without one, its bounds hold it at zero.
    """

    def scaled_bound(bound: Array, unbounded: float) -> Array:
        slopes = xp.where(scaling.is_valid, bound * scaling.units, unbounded)
        return _after(xp, unbounded if fit_intercept else 0, slopes)

    l1 = xp.where(scaling.is_valid, lasso.l1 * lasso.l1_weights, 0) / scaling.units
    return Constraints(
        l1=_after(xp, 0, in_typical_weights(l1, scaling.weight_factor, xp)),
        lower=scaled_bound(cast(Array, lasso.lower), -np.inf),
        upper=scaled_bound(cast(Array, lasso.upper), np.inf),
    )


def _after(xp: ModuleType, of_intercept: float, of_slopes: Array) -> Array:
    """`(k,)` values from the intercept's and the `(p,)` slopes'."""
    return xp.concatenate([xp.array([of_intercept], of_slopes.dtype), of_slopes])


def _whole_weights(
    data: LinearData, is_valid: Array, is_present: Array
) -> tuple[Array, Array, Array]:
    """The design's weights and counts, and the new weight factor. A bad problem gets ones."""
    weights = jnp.where(is_present, data.rows.weights, ~is_valid)
    counts = jnp.where(is_present, data.rows.sizes, ~is_valid)
    divisor = _common_divisor(relative_weights(weights, counts))
    largest = jnp.finfo(data.weight_factor.dtype).max
    weight_factor = jnp.minimum(jnp.where(is_valid, data.weight_factor, 1) / divisor, largest)
    return weights / divisor, counts, weight_factor


def _common_divisor(weights: Array) -> Array:
    """A number of which all `(n,)` weights are whole multiples, or else the least positive weight.

    The weighted median averages over one unit of weight. In this unit it equals the median of
    repeated rows, whatever number all the weights were multiplied by.
    """
    least = jnp.maximum(min_rows(jnp.where(weights > 0, weights, jnp.inf)), 1e-3)
    ratios, eps = lax.stop_gradient(weights / least), jnp.finfo(weights.dtype).eps

    def is_too_coarse(n_parts: Array) -> Array:
        multiples = n_parts * ratios
        are_whole = all_rows(jnp.abs(multiples - multiples.round()) <= 8 * eps * multiples)
        return (n_parts <= _MOST_DIVISIONS) & ~are_whole

    n_parts = lax.while_loop(is_too_coarse, lambda n_parts: n_parts + 1, jnp.int32(1))
    return least / jnp.where(n_parts <= _MOST_DIVISIONS, n_parts, 1)


def _median_and_scale(
    xp: ModuleType, targets: Array, weights: Array, is_centred: bool
) -> tuple[Array, Array]:
    """The median of the targets, or zero unless `is_centred`, and a positive scale around it.

    The scale is the median absolute deviation over 0.6745. If ties make that zero, it is the least
    deviation that is not. Neither has derivatives. NumPy takes only weights of 0 and 1.
    """
    if xp is np:
        targets, weights = targets[weights > 0], weights[weights > 0]
        median_of, largest = cast(list[Callable[[Array], Array]], [host_median, np.max])
    else:
        targets, weights = lax.stop_gradient((targets, weights))
        median_of, largest = functools.partial(select_median, weights=weights), maximum
    median = median_of(targets) if is_centred else xp.zeros((), targets.dtype)
    # XLA takes a subnormal number for zero.
    deviations, tiny = xp.abs(targets - median), xp.finfo(targets.dtype).tiny
    median_deviation = median_of(deviations)
    least = -largest(xp.where((deviations >= tiny) & (weights > 0), -deviations, -xp.inf))
    fallback = xp.where(xp.isinf(least), 1, least)
    return median, xp.where(median_deviation >= tiny, median_deviation / NORMAL_MAD, fallback)
