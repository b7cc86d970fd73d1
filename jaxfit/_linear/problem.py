"""From the checked arguments of a fit to the `Design` that the solver takes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._data.checks import NON_NEGATIVE, NON_NEGATIVE_FINITE, POSITIVE_FINITE
from jaxfit._data.precision import Data
from jaxfit._data.weights import in_typical_weights, relative_weights
from jaxfit._kernels import NORMAL_MAD, Constraints, select_median, weighted_sum
from jaxfit._kernels.rows import all_rows, min_rows
from jaxfit._linear.arguments import Penalty
from jaxfit._linear.columns import Columns, on_device
from jaxfit._linear.design import Design
from jaxfit._linear.labels import Clusters
from jaxfit._linear.solver import Limits
from jaxfit._parallel.mesh import ROWS, WHOLE
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss

_MOST_PARTS = 64


class Training(NamedTuple):
    """The training set as it arrives from the host, which has already taken off the centres."""

    X: Any
    """An array or a CSR table, and then its `Columns`."""
    y: Data
    offset: Data | None
    """None for a residual loss, where the host has taken it from `y`."""
    clusters: Clusters | None
    weights: Data
    counts: Data | None
    weight_factor: Data
    """The three parts of `Weights`."""
    x_centres: Data
    y_centre: Data


TRAINING_SPECS = Training(*[ROWS] * 6, *[WHOLE] * 3)


class Form(NamedTuple):
    """The options that decide a code path."""

    intercept: bool
    is_classical: bool
    """Whether the covariance is."""
    has_l1: bool = False
    """Whether `l1` may be positive."""
    is_wide: bool = False

    @property
    def is_factorised(self) -> bool:
        """Whether the fit ends with the inverse of its whole Gram matrix, for ranks and errors."""
        return not (self.has_l1 or self.is_wide)

    @property
    def by_argument(self) -> dict[str, bool]:
        return {"fit_intercept": self.intercept, "covariance": self.is_classical}


class Frame(NamedTuple):
    """How a `Training` became a `Design`, and what was learned on the way."""

    x_centres: Array
    """`(2, p)`: those that the host took off, and then those of the columns."""
    y_centre: Array
    units: Array
    shift: Array
    """What was taken from the targets."""
    median: Array
    """The median of what is left of them."""
    scale: Array
    valid: Array
    n_rows: Array
    weight_factor: Array
    """From the units of `sample_weight` to those of the design's weights."""


def prepare(
    data: Training, loss: Loss, penalty: Penalty, limits: Limits, intercept: bool
) -> tuple[Design, Frame]:
    """The problem as the solver takes it. Bad values make it trivial, and not `valid`."""
    columns: Any = data.X
    if not isinstance(columns, Columns):
        columns = on_device(columns, data.weights, intercept)
    valid: Any = np.True_
    if loss.is_users or is_traced((data, loss, penalty, limits)):
        valid = _screen(data.y, data.weights, loss, penalty, limits)
    # The table goes round the program, which would copy it in order to return it.
    counts = data.weights if data.counts is None else data.counts
    rest = data._replace(X=columns._replace(values=None), clusters=None, counts=counts)
    shifts = loss.is_residual or loss.is_kinked
    design, frame = _prepare(rest, penalty, valid, shifts, loss.has_identity_link, intercept)
    return design._replace(columns=jax.device_put(columns.values)), frame


@program()
def _screen(y: Any, weights: Any, loss: Loss, penalty: Penalty, limits: Limits) -> Array:
    """The host's checks, for values that it could not see."""
    valid = loss.is_valid() & penalty.is_valid() & NON_NEGATIVE.holds(limits.tol)
    valid &= all_rows((loss.valid_targets.holds(y) & jnp.isfinite(y)) | (weights == 0))
    return valid & all_rows(NON_NEGATIVE_FINITE.holds(weights))


@program("has_identity_link", "intercept")
def _prepare(
    data: Any,
    penalty: Penalty,
    valid: Array,
    shifts: bool,
    has_identity_link: bool,
    intercept: bool,
) -> tuple[Design, Frame]:
    (columns, centres, units), offset = data.X, data.offset
    moved = data.y if offset is None else data.y - offset
    total = weighted_sum(
        jnp.where(jnp.isfinite(moved) | (data.weights == 0), 1, jnp.nan), data.weights
    )
    valid &= POSITIVE_FINITE.holds(total) & jnp.isfinite(units).all()
    # A bad problem is swapped for a trivial one, so that it cannot hold up or spoil a batch.
    present = valid & (data.weights > 0)
    weights, counts, factor = _in_common_measure(data, valid, present)
    targets, moved, offset = jax.tree.map(
        lambda own: jnp.where(present, own, 0), (data.y, moved, offset)
    )

    median, scale = jnp.zeros_like(total), jnp.ones_like(total)
    if has_identity_link:
        median, scale = _median_and_scale(*lax.stop_gradient((moved, weights)), intercept)
    shift, units = jnp.where(shifts, median, 0), jnp.where(valid, units, 1)
    origin = jnp.stack([data.x_centres, centres]), data.y_centre, units, shift, median - shift
    frame = Frame(*origin, scale, valid, weighted_sum(1, counts), factor)
    ridge = in_typical_weights(jnp.where(valid, penalty.l2, 0) / units / units, factor)
    rows = jnp.where(present, moved - shift, 0), targets, weights, counts
    limits = as_constraints(penalty, frame, intercept)
    return Design(columns, *rows, jnp.pad(ridge, (1, 0)), offset, limits), frame


def as_constraints(penalty: Penalty, frame: Frame, intercept: bool) -> Constraints | None:
    """The penalty's `l1` and bounds, for the design's coefficients."""
    if penalty.l1 is None:
        return None
    l1 = jnp.where(frame.valid, penalty.l1 * penalty.l1_weights, 0) / frame.units
    lower, upper = (
        jnp.append(far if intercept else 0, jnp.where(frame.valid, bound * frame.units, far))
        for bound, far in ((penalty.lower, -np.inf), (penalty.upper, np.inf))
    )
    return Constraints(jnp.pad(in_typical_weights(l1, frame.weight_factor), (1, 0)), lower, upper)


def _in_common_measure(data: Any, valid: Array, present: Array) -> tuple[Array, Array, Array]:
    """The design's weights and counts, and the frame's factor."""
    weights, factor = jnp.where(present, data.weights, ~valid), data.weight_factor
    counts = jnp.where(present, data.counts, ~valid)
    measure = _common_measure(relative_weights(weights, counts))
    factor = jnp.minimum(jnp.where(valid, factor, 1) / measure, jnp.finfo(factor.dtype).max)
    return weights / measure, counts, factor


def _common_measure(weights: Array) -> Array:
    """A weight of which all `(n,)` are whole multiples, or else the least that is positive.

    A median spans one unit of weight. In this unit it is that of repeated rows, at any scale.
    """
    least = jnp.maximum(min_rows(jnp.where(weights > 0, weights, jnp.inf)), 1e-3)
    ratios, eps = lax.stop_gradient(weights / least), jnp.finfo(weights.dtype).eps

    def is_too_coarse(parts: Array) -> Array:
        exact = parts * ratios
        return (parts <= _MOST_PARTS) & ~all_rows(jnp.abs(exact - exact.round()) <= 8 * eps * exact)

    parts = lax.while_loop(is_too_coarse, lambda parts: parts + 1, jnp.int32(1))
    return least / jnp.where(parts <= _MOST_PARTS, parts, 1)


def _median_and_scale(targets: Array, weights: Array, centre: bool) -> tuple[Array, Array]:
    """The median, or zero, and a positive scale around it that no outlier can inflate."""

    def one_median(values: Array, wanted: Array) -> tuple[Array, Array]:
        median = jnp.where(wanted, select_median(values, weights), 0)
        return jnp.abs(values - median), median

    # A loop compiles the median once.
    median, deviation = lax.scan(one_median, targets, jnp.array([centre, True]))[1]
    sizes = jnp.abs(targets - median)
    smallest = min_rows(jnp.where((sizes > 0) & (weights > 0), sizes, jnp.inf))
    fallback = jnp.where(jnp.isinf(smallest), 1, smallest)
    return median, jnp.where(deviation > 0, deviation / NORMAL_MAD, fallback)
