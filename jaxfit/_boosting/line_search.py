"""How far to move each leaf: line searches that see the loss only through autodiff.

They look for a zero of the slope and never compare summed losses, which one huge label would
blind. Nothing here depends on the size of a residual except through the loss, so an outlier
that the loss clips has the same effect at 1e3 as at 1e30.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfit._boosting.output import Leaves
from jaxfit._data.precision import rounding_level
from jaxfit._data.weights import relative_weights
from jaxfit._kernels import segment_sum
from jaxfit._kernels.rows import sum_rows
from jaxfit._numerics import Probe, find_minimum, known, with_value

SEARCHED = "searched"
"""The name under which a gradient stores what a search found, so that it need not search again."""
_FAR_STEP = 5
"""In scales: `leaf_guard` applies to a leaf whose loss still falls after a step this long."""
_HEAVY_LEAF = 10
"""Chance gives outliers no majority in a leaf of this many times the guard's rows. Leaving such
leaves out saves a large table a pass over its rows."""
_ROWS_PER_CELL = 16
"""With fewer rows than this to a cell, a pass of `_select_kinks` spends its time on the cells."""
_LEAST_CURVATURE = 0.01
"""The floor on a leaf's mean curvature if rows interact, in units of the typical one. A flat leaf
would otherwise set the length of every other's step."""


class LeafPenalty(NamedTuple):
    """How the steps of one tree's leaves are held back.

    On the target's scale, a leaf of weight `W` stops once its slope has fallen to `l2/(W + l2)` of
    where it began. For squared loss that is the ridge shrinkage `W/(W + l2)`, and it needs no
    curvature and no units, so it serves any loss. On a link scale, such as log-odds, that would
    push a leaf of one class equally far in every round. There a leaf pays `ridge/2 * step**2`.
    """

    l2: Array
    typical_curvature: Array
    """Positive on a link scale, and zero on the target's."""
    guard_rows: Array | None = None
    """A leaf that would step far is pulled back as if by this many more rows that are fitted."""
    standard_errors: Array | None = None
    """A leaf stops once its slope is within this many standard errors of zero."""

    @property
    def ridge(self) -> Array:
        return self.l2 * self.typical_curvature


class _Sums(NamedTuple):
    """The weighted sums over each of `L` leaves before it steps. Each is `(L,)`."""

    slope: Array
    curvature: Array
    absolute_slope: Array
    """The sum of the gradients' sizes, which sets the rounding error of `slope`."""
    weight: Array

    @classmethod
    def of(cls, leaves: Leaves) -> Self:
        if leaves.output.loss.is_least_squares:
            gradients, curvatures = leaves.output.derivatives()
            slope, weight = leaves.sums(gradients)
            return cls(slope, weight * curvatures[0], jnp.abs(slope), weight)

        def sums(block: Leaves) -> list[Array]:
            gradients, curvatures = block.output.derivatives()
            return block.sums(gradients, curvatures, jnp.abs(gradients))

        return cls(*sums(leaves) if leaves.output.loss.rows_interact else leaves.in_blocks(sums))


class _Lines(NamedTuple):
    """Independent searches: one for each leaf, or one along which all leaves move together."""

    leaves: Leaves
    direction: Array
    """`(L,)`: each leaf's step per unit of distance, at most 1 in size."""
    stopping_slope: Array
    """`(L,)`: the slope at which the penalty stops each leaf."""
    ridge: Array
    is_joint: bool

    def by_line(self, values: Array) -> Array:
        """The sum of the `(L,)` values over the leaves of each search."""
        return values.sum(keepdims=True) if self.is_joint else values

    def shifts(self, distance: Array) -> Array:
        """How far each row moves if each search goes this `distance`."""
        return self.leaves.by_row(distance * self.direction)

    def penalised(self, distance: Array, slope: Array, curvature: Array) -> Probe:
        """The derivatives along each line, with the penalty, from those of each leaf's loss."""
        slope = slope - self.stopping_slope + self.ridge * distance * self.direction
        curvature = (curvature + self.ridge) * self.direction
        return Probe(self.by_line(self.direction * slope), self.by_line(self.direction * curvature))


def find_steps(
    leaves: Leaves, penalty: LeafPenalty, unit: Array, *, is_joint: bool, is_traced: bool
) -> tuple[Array, Array]:
    """The `(L,)` shifts of the leaves that minimise the penalised loss, and the leaves' weights.

    Args:
        unit: the likely size of a step.
        is_joint: whether all leaves move in proportion to their mean gradient, in one search.
        is_traced: whether anything could ask for the derivatives of the result.
    """
    sums = _Sums.of(leaves)
    search = _interacting_steps if leaves.output.loss.rows_interact else _independent_steps
    return search(leaves, sums, penalty, unit, is_joint, is_traced), sums.weight


def _independent_steps(
    leaves: Leaves, sums: _Sums, penalty: LeafPenalty, unit: Array, is_joint: bool, is_traced: bool
) -> Array:
    """The steps for a loss that is a sum over rows, so that each leaf can search by itself."""
    loss, rounding = leaves.output.loss, rounding_level(sums.slope.dtype)
    ignored = _ignored_slopes(leaves, sums, penalty, unit)
    penalised_weight = jnp.where(sums.weight > 0, sums.weight + penalty.l2, 1)
    direction = jnp.ones_like(sums.slope)
    if is_joint:
        direction = _normalised((ignored - sums.slope) / penalised_weight)
    stopping_slope = _stopping_slopes(sums, penalty, ignored)
    lines = _Lines(leaves, direction, stopping_slope, penalty.ridge, is_joint)

    noise = rounding * sums.absolute_slope * (sums.weight / penalised_weight)
    noise = lines.by_line(jnp.abs(direction) * noise)
    start = lines.penalised(jnp.zeros_like(noise), sums.slope, sums.curvature)
    if loss.is_least_squares:
        return direction * -start.slope / jnp.where(start.curvature > 0, start.curvature, 1)

    def probe(distance: Array) -> Probe:
        def moved_sums(block: Leaves) -> list[Array]:
            return block.fixed_sums(*block.output.derivatives(block.by_row(distance * direction)))

        slope, curvature, _ = leaves.in_blocks(moved_sums)
        # The loss may close over what is differentiated, so it is its results that are held fixed.
        return lax.stop_gradient(lines.penalised(distance, slope, curvature))

    # On a self-concordant loss, a Newton step misses by at most half its square.
    sure_step = rounding**0.5 if loss.is_self_concordant else 0
    # A kink that was only found by a probe says nothing of the residuals beyond that probe.
    is_two_lines = type(loss).is_kinked and loss.is_residual
    if is_two_lines and not is_joint and _digit_bits(leaves) > 1:
        distance = _select_kinks(leaves, start.slope, noise)
    else:
        distance = find_minimum(probe, *lax.stop_gradient((start, noise, unit)), sure_step)
    if is_traced:
        distance = _with_derivatives(lines, checkpoint_name(distance, SEARCHED), unit)
    return direction * distance


def _select_kinks(leaves: Leaves, slope: Array, noise: Array) -> Array:
    """What `find_minimum` would find for a piecewise linear loss of the residual, in fewer passes.

    As a leaf moves downhill, its `(L,)` slope jumps at each residual that it reaches. So its step
    is a weighted quantile of those residuals. Radix selection finds that exactly. Each pass over
    the rows settles one digit of its bits, where bisection would gain a single bit.
    """
    output, slope, noise = lax.stop_gradient((leaves.output, slope, noise))
    downhill, n_bits = -jnp.sign(slope), _digit_bits(leaves)
    radix = 2**n_bits
    signs = leaves.by_row(downhill)
    # Read as unsigned integers, the bits of the residuals' sizes sort as the sizes do.
    keys = jnp.abs(output.targets).view(f"uint{8 * slope.dtype.itemsize}")
    # What each row adds to the slope once the step has passed it: zero if it lies behind.
    beyond_kink = output._replace(targets=jnp.zeros_like(signs)).gradients(signs)
    jumps = lax.stop_gradient(signs * (beyond_kink - output.gradients(jnp.zeros_like(signs))))
    digits = jnp.arange(radix, dtype=keys.dtype)[None]

    def settle(so_far: tuple[Array, Array], shift: Array) -> tuple[tuple[Array, Array], None]:
        # The steps' leading digits, and how far each slope must still rise among the rows that
        # share those.
        prefixes, shortfall = so_far
        is_candidate = keys >> shift >> n_bits == leaves.by_row(prefixes)
        cells = (leaves.of_rows << n_bits) + ((keys >> shift) % radix).astype(jnp.uint16)
        weights = jnp.where(is_candidate, output.weights * jumps, 0)
        rises = segment_sum(cells, weights, [], leaves.size * radix)[0].reshape(-1, radix)
        before = jnp.cumsum(rises, axis=1) - rises
        is_reached = (rises > 0) & (before < shortfall[:, None])
        digit = jnp.where(is_reached, digits, 0).max(axis=1)
        shortfall -= jnp.where(is_reached, before, 0).max(axis=1)
        return ((prefixes << n_bits) + digit, shortfall), None

    # The sign's bit is 0 in every key.
    shifts = jnp.arange(0, 8 * keys.dtype.itemsize - 1, n_bits, dtype=keys.dtype)
    start = jnp.zeros(leaves.size, keys.dtype), jnp.abs(slope) - noise
    (bits, _), _ = lax.scan(settle, start, shifts, reverse=True)
    return jnp.where(jnp.isfinite(slope), downhill * bits.view(slope.dtype), jnp.nan)


def _digit_bits(leaves: Leaves) -> int:
    """How many bits one pass of `_select_kinks` can settle. It numbers its cells in uint16."""
    n_cells = min(len(leaves.of_rows) // _ROWS_PER_CELL, 2**16)
    return min((n_cells // leaves.size).bit_length() - 1, 8)


def _normalised(direction: Array) -> Array:
    """`direction` scaled so that its largest entry is 1 in size, unless all are zero."""
    return direction / lax.stop_gradient(jnp.where(direction.any(), jnp.abs(direction).max(), 1))


def _guard_pulls(leaves: Leaves, sums: _Sums, penalty: LeafPenalty, unit: Array) -> Array:
    """`(L,)`: how hard the imaginary rows of `leaf_guard` pull each leaf back, if it goes far."""
    no_pulls, n_rows = jnp.zeros_like(sums.slope), penalty.guard_rows
    if n_rows is None:
        return no_pulls
    far_step = -jnp.sign(sums.slope) * _FAR_STEP * (unit + leaves.extra_scales)

    def sums_at_far_step(block: Leaves) -> list[Array]:
        output, shift = block.output, block.by_row(far_step)
        fitted = output._replace(targets=jnp.broadcast_to(output.predictions, shift.shape))
        # This is the part of a fitted row's pull that no longer grows with the step: all of it
        # for a loss that clips residuals, and none of it for squared loss.
        pulls = 2 * fitted.gradients(shift) - fitted.gradients(2 * shift)
        return block.sums(output.gradients(shift), pulls)

    def pulls() -> Array:
        slope, pull, _ = leaves.in_blocks(sums_at_far_step)
        pull *= jnp.sign(far_step) * n_rows / jnp.where(is_light, sums.weight, 1)
        return jnp.where(is_light & (slope * far_step < 0) & (pull > 0), pull, 0)

    is_light = (sums.weight > 0) & (sums.weight < _HEAVY_LEAF * n_rows)
    return lax.cond(is_light.any(), pulls, lambda: no_pulls)


def _ignored_slopes(leaves: Leaves, sums: _Sums, penalty: LeafPenalty, unit: Array) -> Array:
    """The part of each leaf's slope that `leaf_guard` or `standard_errors` puts down to chance."""
    margin = _guard_pulls(leaves, sums, penalty, unit)
    if penalty.standard_errors is not None:
        mean_size = sums.absolute_slope.sum() / sums.weight.sum()
        margin += penalty.standard_errors * _standard_errors(leaves, mean_size)
    return jnp.clip(sums.slope, -margin, margin)


def _stopping_slopes(sums: _Sums, penalty: LeafPenalty, ignored: Array) -> Array:
    """The slope at which each leaf stops: the `ignored` part, and what `l2` leaves of the rest."""
    l2 = jnp.where(penalty.typical_curvature > 0, 0, penalty.l2)
    return ignored + (sums.slope - ignored) * (l2 / jnp.where(sums.weight > 0, sums.weight + l2, 1))


def _standard_errors(leaves: Leaves, mean_size: Array) -> Array:
    """`sqrt(sum((weight * gradient)**2))` in each leaf: how far its slope strays by chance."""
    # The squares would overflow or vanish in extreme units.
    unit = lax.stop_gradient(jnp.where(mean_size > 0, mean_size, 1))

    def sums(block: Leaves) -> list[Array]:
        weights, counts = block.output.weights, block.output.counts
        squares = jnp.square(jnp.where(weights > 0, block.output.derivatives()[0], 0) / unit)
        return block.sums(squares * (1 if counts is None else relative_weights(weights, counts)))

    squares, _ = leaves.in_blocks(sums)
    return jnp.where(squares > 0, unit * jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _with_derivatives(lines: _Lines, found: Array, unit: Array) -> Array:
    """The distances that were `found`, with the derivatives of the condition that stopped each.

    That condition is a slope of zero, or else a row's kink, where the two pieces of its loss are
    equal. A search that met neither was level from the start, and stays put.
    """
    leaves, output, info = lines.leaves, lines.leaves.output, jnp.finfo(found.dtype)
    rounding = rounding_level(found.dtype)
    # A flat minimum is entered from a curved side, and that side decides where it begins.
    short = (found + jnp.sign(found) * lax.stop_gradient(unit)) * rounding
    size = jnp.broadcast_to(jnp.maximum(jnp.abs(found), unit), lines.direction.shape)
    margin = lax.stop_gradient(4 * info.eps * (leaves.by_row(size) + jnp.abs(output.predictions)))

    # A row is at its kink if its gradient rises across the margin by more than curvature explains.
    (below, curvature_below), (above, curvature_above) = (
        output.derivatives(lines.shifts(found) + side * margin) for side in (-1, 1)
    )
    explained = 8 * margin * (jnp.abs(curvature_below) + jnp.abs(curvature_above))
    # A slope near zero may come from terms that cancel, so its error follows the typical slope.
    typical = sum_rows(output.weights * jnp.abs(above)) / jnp.maximum(sum_rows(output.weights), 1)
    jumps = above - below > explained + rounding * (jnp.abs(above) + typical)
    n_jumps, _ = leaves.fixed_sums(jumps.astype(found.dtype))
    is_at_kink = lines.by_line(jnp.abs(lines.direction) * n_jumps) > 0

    def condition(distance: Array) -> Array:
        shifts = lines.shifts(distance)
        gaps = jnp.where(jumps, output.values(shifts + margin) - output.values(shifts - margin), 0)
        derivatives = output.derivatives(lines.shifts(distance - short))
        slope, curvature, gap, _ = leaves.sums(*derivatives, gaps)
        smooth = lines.penalised(distance - short, slope, curvature)
        kinked = lines.by_line(lax.stop_gradient(lines.direction) * gap)
        is_curved = smooth.curvature > info.tiny**0.75
        return jnp.where(is_at_kink, kinked, jnp.where(is_curved, smooth.slope, distance))

    def newton(distance: Array, _: None) -> tuple[Array, None]:
        value, slope = jax.jvp(condition, (distance,), (jnp.ones_like(distance),))
        return with_value(found, distance - (value - lax.stop_gradient(value)) / slope), None

    # `lax.custom_root` in a scan has wrong second derivatives on JAX 0.10. Each Newton step doubles
    # the orders that are right, so two of them serve up to the third.
    return known(found, lax.scan(newton, found, length=2)[0])


def _interacting_steps(
    leaves: Leaves, sums: _Sums, penalty: LeafPenalty, unit: Array, is_joint: bool, is_traced: bool
) -> Array:
    """The steps for a loss whose rows interact, where no leaf can search by itself.

    Each leaf's Newton step gives a direction, and one search of the total goes along them all.
    """
    output = leaves.output
    penalised_weight = jnp.where(sums.weight > 0, sums.weight + penalty.l2, 1)
    stopping_slope = _stopping_slopes(sums, penalty, _ignored_slopes(leaves, sums, penalty, unit))
    floor = _LEAST_CURVATURE * penalty.typical_curvature * sums.weight
    curvature = jnp.maximum(sums.curvature, floor) + penalty.ridge
    direction = (stopping_slope - sums.slope) / jnp.where(
        curvature > 0, curvature, penalised_weight
    )
    if is_joint:
        direction = -sums.slope / penalised_weight
    elif output.loss.is_self_concordant:
        # The curvature grows at most as `exp(|step|)`, and this is the best step if it does.
        sign = jnp.where(direction < 0, -1, 1)
        return sign * jnp.log1p(sign * direction)
    direction = _normalised(direction)

    def objective(distance: Array) -> Array:
        steps = distance * direction
        moved = output.predictions + leaves.by_row(steps)
        total = output.loss.total(moved, output.targets, output.weights)
        return total + (steps * (penalty.ridge / 2 * steps - stopping_slope)).sum()

    def probe(distance: Array) -> Probe:
        one = jnp.ones_like(distance)
        return Probe(*jax.jvp(lambda at: jax.jvp(objective, (at,), (one,))[1], (distance,), (one,)))

    # Many such losses ignore a common shift, along which slope and curvature are rounding alone.
    rounding = 16 * rounding_level(curvature.dtype)
    noise = rounding * (jnp.abs(direction) * sums.absolute_slope).sum()
    flat = rounding * (direction**2 * curvature).sum()
    return direction * minimum_along(probe, noise, flat, unit, is_traced)


def minimum_along(
    probe: Callable[[Array], Probe], noise: Array, flat: Array, unit: Array, is_traced: bool
) -> Array:
    """`find_minimum` along one smooth line, with derivatives if it `is_traced`.

    It has none where the curvature is below `flat`.
    """

    def fixed_probe(distance: Array) -> Probe:
        return lax.stop_gradient(probe(distance))

    start = fixed_probe(jnp.zeros_like(noise))
    found = find_minimum(fixed_probe, start, *lax.stop_gradient((noise, unit)))
    if not is_traced:
        return found
    found = checkpoint_name(found, SEARCHED)

    # The derivatives are those of a slope of zero, as in `_with_derivatives`.
    def newton(distance: Array, _: None) -> tuple[Array, None]:
        slope, curvature = probe(distance)
        change = (slope - lax.stop_gradient(slope)) / jnp.where(curvature > flat, curvature, 1)
        return with_value(found, distance - jnp.where(curvature > flat, change, 0)), None

    return known(found, lax.scan(newton, found, length=2)[0])
