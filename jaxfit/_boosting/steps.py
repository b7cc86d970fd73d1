"""How far to move each leaf: line searches that see the loss only through autodiff.

They look for a zero of the slope and never compare summed losses, which one huge label would
blind. Nothing here depends on the size of a residual except through the loss, so an outlier
that the loss clips has the same effect at 1e3 as at 1e30.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfit._boosting.leaves import Leaves
from jaxfit._data.precision import rounding_level
from jaxfit._data.weights import relative_weights
from jaxfit._kernels.rows import sum_rows
from jaxfit._numerics import Probe, find_minimum, known, with_value

SEARCHED = "searched"
"""Names what a search found, so that a gradient keeps it and need not search again."""
_FAR_UNITS = 5


class Penalty(NamedTuple):
    """How one output's steps are held back.

    It stops a leaf of weight `W` once its slope has fallen to `l2/(W + l2)` of where it began. For
    squared loss that is the ridge shrinkage `W/(W + l2)`, and it needs no hessian and no units, so
    it serves any loss on the target's scale. On another scale, such as log-odds, that rule would
    push a leaf of one class as far in every round. Such an output has a positive `typical_hessian`,
    and pays `ridge/2 * step**2` instead.
    """

    l2: Array
    typical_hessian: Array
    guarded_weight: Array | None = None
    """The least weight of a leaf, if far steps are to be guarded. Among thousands of light leaves,
    some hold a bare majority of outliers by chance. So one that would move by many units has its
    `l2` raised to about this, which asks for two rows in three. Heavy leaves need no such care."""
    stops_within_error: Array | None = None
    """Whether a leaf stops once its slope is within one standard error of zero. That holds back
    leaves of mixed rows, which noise makes, and hardly those whose rows agree."""

    @property
    def ridge(self) -> Array:
        return self.l2 * self.typical_hessian


class _Lines(NamedTuple):
    """Independent searches: one for each leaf, or one along which all leaves move."""

    leaves: Leaves
    heading: Array
    """Each leaf's step per unit of distance, at most 1 in size."""
    goal: Array
    """The slope at which the penalty stops each leaf."""
    ridge: Array
    is_joint: bool

    def by_line(self, values: Array) -> Array:
        return values.sum(keepdims=True) if self.is_joint else values

    def shifts(self, distance: Array) -> Array:
        return self.leaves.by_row(distance * self.heading)

    def penalised(self, distance: Array, slope: Array, curvature: Array) -> Probe:
        slope = slope - self.goal + self.ridge * distance * self.heading
        curvature = (curvature + self.ridge) * self.heading
        return Probe(self.by_line(self.heading * slope), self.by_line(self.heading * curvature))


def leaf_steps(
    leaves: Leaves, penalty: Penalty, unit: Array, *, is_joint: bool, is_traced: bool
) -> tuple[Array, Array]:
    """The shift of each leaf that minimises the loss, and each leaf's weight.

    If `is_joint`, all move in proportion to their mean gradient. `unit` is a step's likely size.
    Only if `is_traced` can anything ask for derivatives.
    """
    output = leaves.output
    if output.loss.is_least_squares:
        gradients, hessians = output.derivatives()
        slope, weight = leaves.sums(gradients)
        size, curvature = jnp.abs(slope), weight * hessians[0]
    else:
        slope, curvature, size, weight = leaves.in_blocks(first_sums)
    l2 = _guarded_l2(leaves, penalty, unit, slope, weight)
    penalised_weight = jnp.where(weight > 0, weight + l2, 1)
    goal = stopping_slopes(leaves, penalty, slope, size, weight, l2)
    heading = jnp.ones_like(slope)
    if is_joint:
        heading = -slope / penalised_weight
        heading /= lax.stop_gradient(jnp.where(heading.any(), jnp.abs(heading).max(), 1))
    lines = _Lines(leaves, heading, goal, penalty.ridge, is_joint)

    noise = rounding_level(size.dtype) * size * (weight / penalised_weight)
    noise = lines.by_line(jnp.abs(heading) * noise)
    start = lines.penalised(jnp.zeros_like(noise), slope, curvature)
    if output.loss.is_least_squares:
        return heading * -start.slope / jnp.where(start.curvature > 0, start.curvature, 1), weight

    def probe(distance: Array) -> Probe:
        # The loss may close over what is differentiated, so it is its results that are held fixed.
        sums = leaves.in_blocks(
            lambda own: own.fixed_sums(*own.output.derivatives(own.by_row(distance * heading)))
        )
        return lax.stop_gradient(lines.penalised(distance, *sums[:2]))

    # On such a loss, a Newton step misses by at most half its square.
    sure_step = rounding_level(size.dtype) ** 0.5 if output.loss.is_self_concordant else 0
    found = find_minimum(probe, *lax.stop_gradient((start, noise, unit)), sure_step)
    if is_traced:
        found = _with_derivatives(lines, checkpoint_name(found, SEARCHED), unit)
    return heading * found, weight


def first_sums(leaves: Leaves) -> list[Array]:
    """Each leaf's slope, curvature, summed size of the gradients, and weight, before it steps."""
    gradients, hessians = leaves.output.derivatives()
    return leaves.sums(gradients, hessians, jnp.abs(gradients))


def stopping_slopes(
    leaves: Leaves, penalty: Penalty, slope: Array, size: Array, weight: Array, l2: Array
) -> Array:
    """Where the penalty stops each leaf, from its `first_sums`."""
    goal = slope * (jnp.where(penalty.ridge > 0, 0, l2) / jnp.where(weight > 0, weight + l2, 1))
    if penalty.stops_within_error is None:
        return goal
    error = _standard_errors(leaves, size.sum() / weight.sum())
    return jnp.where(penalty.stops_within_error, jnp.clip(slope, -error, error), goal)


def _guarded_l2(
    leaves: Leaves, penalty: Penalty, unit: Array, slope: Array, weight: Array
) -> Array:
    """Each leaf's `l2`, as `Penalty.guarded_weight` describes."""
    if penalty.guarded_weight is None or not leaves.output.loss.has_identity_link:
        return penalty.l2
    raised, downhill = (3 * penalty.guarded_weight - weight) / 2, -jnp.sign(slope)

    def far_off(own: Leaves) -> list[Array]:
        return own.fixed_sums(own.output.gradients(own.by_row(downhill * _FAR_UNITS * unit)))

    is_light = (weight > 0) & (raised > penalty.l2)
    remaining = lax.cond(
        is_light.any(), lambda: leaves.in_blocks(far_off)[0], lambda: jnp.zeros_like(slope)
    )
    return jnp.where(is_light & (remaining * downhill < 0), raised, penalty.l2)


def _standard_errors(leaves: Leaves, typical: Array) -> Array:
    """How far each leaf's summed gradient would stray from zero by chance."""
    # The squares would overflow or vanish in extreme units.
    size = lax.stop_gradient(jnp.where(typical > 0, typical, 1))

    def sums(own: Leaves) -> list[Array]:
        weights, counts = own.output.weights, own.output.counts
        squares = jnp.square(jnp.where(weights > 0, own.output.derivatives()[0], 0) / size)
        return own.sums(squares * (1 if counts is None else relative_weights(weights, counts)))

    squares, _ = leaves.in_blocks(sums)
    return jnp.where(squares > 0, size * jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _with_derivatives(lines: _Lines, found: Array, unit: Array) -> Array:
    """`found`, with the derivatives of the condition that stopped each search.

    That is a slope of zero, or else a row's kink, where the two pieces of its loss are equal. A
    search that met neither was level from the start, and stays put.
    """
    leaves, output, eps = lines.leaves, lines.leaves.output, jnp.finfo(found.dtype).eps
    # A flat minimum is entered from a curved side, and that side decides where it begins.
    short = (found + jnp.sign(found) * lax.stop_gradient(unit)) * rounding_level(found.dtype)
    margin = leaves.by_row(jnp.broadcast_to(jnp.maximum(jnp.abs(found), unit), lines.goal.shape))
    margin = lax.stop_gradient(4 * eps * (margin + jnp.abs(output.predictions)))

    (below, bend_below), (above, bend_above) = (
        output.derivatives(lines.shifts(found) + side * margin) for side in (-1, 1)
    )
    explained = 8 * margin * (jnp.abs(bend_below) + jnp.abs(bend_above))
    # A slope near zero may come from terms that cancel, so its error follows the typical slope.
    typical = sum_rows(output.weights * jnp.abs(above)) / jnp.maximum(sum_rows(output.weights), 1)
    jumps = above - below > explained + rounding_level(found.dtype) * (jnp.abs(above) + typical)
    n_jumps, _ = leaves.fixed_sums(jumps.astype(found.dtype))
    at_kink = lines.by_line(jnp.abs(lines.heading) * n_jumps) > 0

    def condition(distance: Array) -> Array:
        shifts = lines.shifts(distance)
        gaps = jnp.where(jumps, output.values(shifts + margin) - output.values(shifts - margin), 0)
        *sums, gap, _ = leaves.sums(*output.derivatives(lines.shifts(distance - short)), gaps)
        smooth = lines.penalised(distance - short, *sums)
        kinked = lines.by_line(lax.stop_gradient(lines.heading) * gap)
        is_curved = smooth.curvature > jnp.finfo(found.dtype).tiny ** 0.75
        return jnp.where(at_kink, kinked, jnp.where(is_curved, smooth.slope, distance))

    def newton(distance: Array, _: None) -> tuple[Array, None]:
        value, slope = jax.jvp(condition, (distance,), (jnp.ones_like(distance),))
        return with_value(found, distance - (value - lax.stop_gradient(value)) / slope), None

    # `lax.custom_root` in a scan has wrong second derivatives on JAX 0.10. Each Newton step doubles
    # the orders that are right, so two of them serve up to the third.
    return known(found, lax.scan(newton, found, length=2)[0])
