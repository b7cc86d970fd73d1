"""The loss as the solver sees it, and the robust scale that is estimated along with the fit.

`psi` is the word of robust statistics for a row's negative gradient. For squared loss it is
proportional to the residual, and Huber's loss clips it at a multiple of the scale. That scale must
equal `median(|residuals|) / 0.6745` at the solution, so every step of the solver moves both the
coefficients and, through `update_scale`, the scale.
"""

import enum
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import NORMAL_MAD, select_median
from jaxfit._kernels.rows import max_rows, min_rows, n_devices, sum_rows
from jaxfit._linear.design import Design
from jaxfit._numerics import known
from jaxfit.losses import Loss

if TYPE_CHECKING:
    from jaxfit._linear.newton import Hessian

LEAST_DAMPING = 1e-5
FAR = 1e4
"""A raw prediction of this size stands for an infinite one, under a link."""
_FREE_SIGN_CHANGES = 10
"""Once the scale has overshot its goal this many times, its updates are shortened."""

RowFunction = Callable[[Array, Array, Array], Array]
"""From `(fitted, shift, scale)` to `(n,)` values at the predictions `fitted + shift`. The two are
passed apart because a small shift would be lost to rounding if it were added to `fitted`."""


class ScaleRole(enum.Enum):
    """What the scale means to a loss."""

    UNIT = enum.auto()
    """The loss does not depend on it. It only gives the line search a typical length."""
    THRESHOLD = enum.auto()
    """It is part of the loss, as in Huber's, and so part of the solution."""
    CRITERION = enum.auto()
    """It is a threshold and also what the fit minimises, as in an S-estimate."""
    SMOOTHING = enum.auto()
    """It is the width over which a kink is rounded off, and shrinks towards zero."""


class Iterate(NamedTuple):
    """The coefficients and the scale at one step, with the `(n,)` values that follow from them."""

    coef: Array
    scale: Array
    fitted: Array
    residuals: Array
    psi: Array


class JointCurvature(NamedTuple):
    """The curvature of a loss whose outputs or rows interact. `joint.py` supplies it."""

    times: Callable[[Array, Array], Array]
    """From the fitted values and a change in them to the change in `-psi`."""
    hessian: Callable[[Iterate, Array], "Hessian"]
    """The Hessian for a Newton step with some damping."""
    factor: Callable[[Iterate, Array], "Hessian"]
    """The undamped and factorised Hessian of the coefficients of the columns that are flagged."""


class Objective(NamedTuple):
    """A loss on given rows, as functions of the `(n,)` fitted values."""

    psi: RowFunction
    """Each row's negative gradient."""
    hessian: RowFunction
    """Each row's second derivative."""
    value: RowFunction | None
    """Each row's loss, divided by the scale so that it cannot overflow. Only a curve needs it."""
    residuals: Callable[[Array], Array]
    residual_scale: Callable[[Array], Array]
    """From the residuals to their robust standard deviation, or in least squares mean size."""
    scale_role: ScaleRole
    is_residual: bool
    is_convex: bool
    aims_at_targets: Array | bool
    """Whether each row's loss is least at its target. If not, `residuals` are all zero."""
    is_quadratic: bool = False
    """Whether it is least squares. Its Hessian is the same everywhere. Without constraints the
    first step reaches the minimum but for rounding, and later ones refine it."""
    joint: JointCurvature | None = None
    """If given, `hessian` is only a diagonal, by which to scale."""

    def at(self, coef: Array, fitted: Array, scale: Array) -> Iterate:
        """The iterate with these coefficients, whose fitted values are `fitted`."""
        psi = self.psi(fitted, jnp.zeros_like(fitted), scale)
        return Iterate(
            coef=coef, scale=scale, fitted=fitted, residuals=self.residuals(fitted), psi=psi
        )

    def hessians(self, at: Iterate) -> Array:
        """The `(n,)` second derivatives."""
        return self.hessian(at.fitted, jnp.zeros_like(at.fitted), at.scale)

    def hessian_times(self, at: Iterate, shift: Array, change: Array) -> Array:
        """The Hessian for the fitted values at `at.fitted + shift`, times an `(n,)` change."""
        if self.joint is not None:
            return self.joint.times(at.fitted + shift, change)
        return self.hessian(at.fitted, shift, at.scale) * change

    def curvatures(
        self, at: Iterate, damping: Array | float = LEAST_DAMPING, is_irls: Array | bool = False
    ) -> Array:
        """The `(n,)` second derivatives, raised where needed to give Newton's method a minimum.

        A robust loss is straight or concave far from its target. So each row gets at least about
        `damping * psi / residual`, a share of its weight in iteratively reweighted least squares
        (IRLS). If `is_irls`, it gets at least that whole weight.
        """
        psi_sizes, residual_sizes = jnp.abs(at.psi), jnp.abs(at.residuals)
        irls = jnp.where(is_irls, psi_sizes / jnp.where(residual_sizes == 0, 1, residual_sizes), 0)
        damped = damping * psi_sizes / jnp.clip(residual_sizes, at.scale, 1e4 * at.scale)
        return jnp.maximum(self.hessians(at), jnp.maximum(irls, damped))


def as_objective(loss: Loss, design: Design) -> Objective:
    """The objective of a loss that has a second derivative, or that has a kink at its target."""
    if loss.is_kinked:
        return _smoothed_objective(loss, design)
    targets, weights = design.targets, design.weights
    aims_at_targets = loss.aims_at_targets(design.original_targets, weights)
    unit_loss = loss.with_scale(1.0)
    # A step needs these at several points, and `jit` differentiates the formula only once for all.
    gradient, hessian = jax.jit(unit_loss.gradient), jax.jit(unit_loss.hessian)

    def evaluate(
        function: Callable[[Array, Array], Array], fitted: Array, shift: Array, scale: Array
    ) -> Array:
        if loss.needs_scale:
            values = function(jnp.zeros_like(shift), in_scales((targets - fitted) - shift, scale))
        elif loss.is_residual:
            values = function(shift, targets - fitted)
        else:
            values = function(design.raw(fitted) + shift, design.original_targets)
        # An absent row has a residual of zero, where a user's curvature may be infinite.
        is_finite = loss.is_residual and not loss.is_users
        return values if is_finite else jnp.where(weights > 0, values, 0)

    def psi(fitted: Array, shift: Array, scale: Array) -> Array:
        gradients = evaluate(gradient, fitted, shift, scale)
        return gradients * (-scale if loss.needs_scale else -1)

    def value(fitted: Array, shift: Array, scale: Array) -> Array:
        losses = evaluate(unit_loss, fitted, shift, scale)
        return losses * (scale if loss.needs_scale else 1 / scale)

    def residual_scale(residuals: Array) -> Array:
        one = jnp.ones((), residuals.dtype)
        if not loss.has_identity_link:
            return one
        if loss.is_least_squares:
            return design.for_scale().mean(jnp.abs(residuals))
        return jnp.where(aims_at_targets, median_scale(residuals, design.scale_weights), one)

    return Objective(
        psi=psi,
        hessian=functools.partial(evaluate, hessian),
        value=value,
        residuals=lambda fitted: jnp.where(aims_at_targets, targets - fitted, 0),
        residual_scale=residual_scale,
        scale_role=ScaleRole.THRESHOLD if loss.needs_scale else ScaleRole.UNIT,
        is_residual=loss.is_residual,
        is_convex=loss.is_convex,
        aims_at_targets=aims_at_targets,
        is_quadratic=loss.is_least_squares,
    )


def _smoothed_objective(loss: Loss, design: Design) -> Objective:
    """The objective of a loss that is straight on both sides of the target, such as a quantile's.

    Within `scale` of the target a parabola joins the two sides. The minimum is then piecewise
    linear in `scale`, and ends at the true one (Madsen and Nielsen, 1993).
    """
    targets = jnp.zeros_like(design.targets) if loss.is_residual else design.original_targets
    distance, unit_loss = jnp.maximum(jnp.abs(targets), 1), loss.with_scale(1.0)
    # Each row's psi for a positive residual, and for a negative one.
    above, below = (
        jnp.where(design.weights > 0, -unit_loss.gradient(targets + side * distance, targets), 0)
        for side in (-1, 1)
    )

    def psi(fitted: Array, shift: Array, scale: Array) -> Array:
        residuals = (design.targets - fitted) - shift
        is_inside = jnp.abs(residuals) <= scale
        position = jnp.where(is_inside, in_scales(residuals, scale), jnp.sign(residuals))
        return (above + below) / 2 + (above - below) / 2 * position

    def hessian(fitted: Array, shift: Array, scale: Array) -> Array:
        return (jnp.abs((design.targets - fitted) - shift) <= scale) * (above - below) / 2 / scale

    def value(fitted: Array, shift: Array, scale: Array) -> Array:
        position = in_scales((design.targets - fitted) - shift, scale)
        smooth_abs = jnp.where(jnp.abs(position) <= 1, (position**2 + 1) / 2, jnp.abs(position))
        return (above + below) / 2 * position + (above - below) / 2 * smooth_abs

    return Objective(
        psi=psi,
        hessian=hessian,
        value=value,
        residuals=lambda fitted: design.targets - fitted,
        residual_scale=functools.partial(median_scale, weights=design.scale_weights),
        scale_role=ScaleRole.SMOOTHING,
        is_residual=True,
        is_convex=True,
        aims_at_targets=True,
    )


def psi_beside_kink(design: Design, objective: Objective) -> tuple[Array, Array]:
    """Each row's `(n,)` psi for a positive residual, and for a negative one."""
    ones = jnp.ones_like(design.targets)
    above, below = (objective.psi(design.targets, side * ones, ones[0]) for side in (-2, 2))
    return above, below


def flat_sides(design: Design, loss: Loss) -> Array:
    """`(n,)`: -1 for a row whose loss falls for ever as its prediction falls, and 1 as it rises.

    A count of zero under Poisson's loss has -1. Any other row, and an absent one, has 0.
    """
    targets, far = design.original_targets, jnp.full_like(design.targets, FAR)
    is_flat_below, is_flat_above = (loss.gradient(raw, targets) == 0 for raw in (-far, far))
    can_be_flat = (design.weights > 0) & ~loss.aims_at_targets(targets, design.weights)
    return can_be_flat * (is_flat_above.astype(far.dtype) - is_flat_below)


def in_scales(residuals: Array, scale: Array) -> Array:
    """`residuals / scale`, clipped so that its square and derivatives are finite in any units."""
    unit = lax.stop_gradient(scale)
    furthest = float(jnp.finfo(residuals.dtype).max) ** 0.45
    clipped = jnp.clip(residuals / unit, -furthest, furthest)
    return known(clipped, clipped / (scale / unit))


def weighted_quantile(values: Array, weights: Array, level: Array) -> Array:
    """The quantile of `(n,)` values, found as their median after adding a heavy row at one end."""
    end = jnp.where(level > 0.5, max_rows(values), min_rows(values))
    end_weight = jnp.abs(2 * level - 1) * sum_rows(weights) / n_devices()
    return select_median(jnp.append(values, end), jnp.append(weights, end_weight))


def median_scale(residuals: Array, weights: Array) -> Array:
    """`median(|r|) / 0.6745`, not centred, as R's `rlm` and statsmodels' RLM take it."""
    return select_median(jnp.abs(residuals), weights) / NORMAL_MAD


class Convergence(NamedTuple):
    """How near a fit is to its minimum at the present scale, in the units of the fitted values."""

    distance: Array
    """The length of Newton's step, which estimates the distance to the minimum."""
    tolerance: Array
    """The distance at which the fit has converged."""
    rounding: Array
    """The rounding error of the fitted values."""
    is_resolved: Array
    """Whether all of `distance` beyond `tolerance` can be put down to rounding."""


class ScaleSearch(NamedTuple):
    """The latest trial in the search for a scale that equals the scale of its own residuals."""

    scale: Array
    gap: Array
    """The residuals' scale less `scale`. The search seeks its root."""
    distance: Array
    """How far the fit still was from its minimum, which is also the uncertainty of `gap`."""
    multiplier: Array
    """The scale was then moved by `multiplier * gap`."""
    n_sign_changes: Array
    """How often `gap` has changed sign so far."""

    @classmethod
    def start(cls, scale: Array) -> Self:
        zero = jnp.zeros_like(scale)
        return cls(
            scale=scale, gap=zero, distance=zero + jnp.inf, multiplier=zero + 1, n_sign_changes=zero
        )


class ScaleUpdate(NamedTuple):
    """The result of `update_scale`."""

    scale: Array
    residual_scale: Array
    """The robust standard deviation of the residuals, or zero if it is below rounding level."""
    remaining: Array
    """How far the scale may still have to move."""
    search: ScaleSearch


def update_scale(
    objective: Objective,
    at: Iterate,
    convergence: Convergence,
    last: ScaleSearch,
    least_scale: Array,
    tol: Array,
    is_irls: Array,
) -> ScaleUpdate:
    """Move the scale towards that of the residuals, and keep it above `least_scale`.

    In a step of IRLS the scale moves no further than to the residuals' own. The width of a
    smoothed kink instead shrinks tenfold whenever the fit is near its minimum.
    """
    residual_scale, scale = objective.residual_scale(at.residuals), at.scale
    floor = jnp.maximum(4 * convergence.rounding, least_scale)
    if objective.scale_role is ScaleRole.SMOOTHING:
        floor = jnp.maximum(4 * floor, tol * residual_scale)
        is_near = convergence.is_resolved | (convergence.distance <= scale / 50)
        is_exact = residual_scale < 2 * jnp.minimum(scale, 2 * floor)
        return ScaleUpdate(
            scale=jnp.maximum(jnp.where(is_near, scale / 10, scale), floor),
            residual_scale=jnp.where(is_exact, 0, residual_scale),
            remaining=jnp.where(scale > 2 * floor, jnp.inf, 0),
            search=last._replace(distance=convergence.distance),
        )

    # A constant start can be exact in most rows, which says nothing until the fit has moved.
    is_too_early = (residual_scale == 0) & jnp.isinf(last.distance) & ~convergence.is_resolved
    gap = jnp.where(is_too_early, 0, jnp.maximum(residual_scale, floor) - scale)
    n_sign_changes = last.n_sign_changes + (jnp.sign(gap) * last.gap < 0)
    search = ScaleSearch(
        scale=scale,
        gap=gap,
        distance=convergence.distance,
        multiplier=jnp.ones_like(scale),
        n_sign_changes=n_sign_changes,
    )
    if objective.scale_role is ScaleRole.THRESHOLD:
        # Under a penalty a higher scale can lower the residuals so steeply that updates oscillate.
        is_oscillating = n_sign_changes > _FREE_SIGN_CHANGES
        shortened = jnp.maximum(_FREE_SIGN_CHANGES / n_sign_changes, 0.1) ** 2
        limit = jnp.where(is_oscillating, shortened, jnp.inf)
        limit = jnp.minimum(limit, jnp.where(is_irls, 1, jnp.inf))
        multiplier = _secant_multiplier(search, last, convergence.rounding)
        search = search._replace(multiplier=jnp.minimum(multiplier, limit))
    lowest = jnp.maximum(jnp.minimum(residual_scale, scale / 10), floor)
    remaining = jnp.abs(gap) * jnp.maximum(search.multiplier, 1)
    # One unit of rounding in a coefficient can throw the median residual from one side of the scale
    # to the other for ever. The root then lies between two scales whose fits were both finished.
    are_finished = jnp.maximum(search.distance, last.distance) <= convergence.tolerance
    has_crossed_again = n_sign_changes > jnp.maximum(last.n_sign_changes, _FREE_SIGN_CHANGES)
    bracket = jnp.where(are_finished & has_crossed_again, jnp.abs(scale - last.scale), jnp.inf)
    remaining = jnp.minimum(remaining, bracket)
    is_part_of_loss = objective.scale_role is not ScaleRole.UNIT
    return ScaleUpdate(
        scale=jnp.maximum(scale + search.multiplier * gap, lowest),
        residual_scale=jnp.where(residual_scale < floor, 0, residual_scale),
        remaining=remaining if is_part_of_loss else jnp.zeros_like(remaining),
        search=search,
    )


def _secant_multiplier(now: ScaleSearch, last: ScaleSearch, rounding: Array) -> Array:
    """The multiple of the gap to move the scale by: the secant method's, where it can be trusted.

    Near the breakdown point the scale and the fit chase each other, and a multiplier of 1 would
    take hundreds of steps. The secant is trusted if the gap changed by more than its uncertainty.
    """
    decrease = last.gap - now.gap
    secant = (now.scale - last.scale) / decrease
    uncertainty = 4 * (jnp.maximum(now.distance, last.distance) + rounding)
    is_trusted = uncertainty <= jnp.abs(decrease)
    is_slow = jnp.maximum(uncertainty, 4 * jnp.abs(decrease)) <= jnp.abs(now.gap)
    has_overshot = (jnp.sign(now.gap) != jnp.sign(last.gap)) & (last.gap != 0)
    limit = 4 * jnp.maximum(last.multiplier, 1)
    trusted = jnp.where(secant > 0, jnp.minimum(secant, limit), limit / 2)
    cautious = jnp.where(is_slow, limit / 2, jnp.minimum(1.5 * last.multiplier, 1))
    cautious = jnp.where(has_overshot, jnp.clip(secant, cautious / 4, cautious), cautious)
    return jnp.where(is_trusted, trusted, cautious)


def change_of_psi(
    objective: Objective, at: Iterate, new_scale: Array, distance: Array, is_irls: Array
) -> Array:
    """How a new scale changes each row's `(n,)` psi, for the purpose of the next Newton step.

    If the fit is at its minimum, as a small `distance` shows, the change is linearised. That keeps
    each row on its side of the threshold, so that the step follows the minimum to the new scale.
    """
    change, no_shift = new_scale - at.scale, jnp.zeros_like(at.fitted)
    _, linearised = jax.jvp(lambda s: objective.psi(at.fitted, no_shift, s), (at.scale,), (change,))
    is_at_minimum = (distance <= jnp.abs(change) / 4) & ~is_irls
    is_at_minimum &= objective.scale_role is not ScaleRole.CRITERION
    exact = objective.psi(at.fitted, no_shift, new_scale) - at.psi
    return jnp.where(is_at_minimum, linearised, exact)
