"""How far to move each leaf: line searches that see the loss only through autodiff.

They look for a zero of the slope and never compare summed losses, which one huge label would
blind. Nothing here depends on the size of a residual except through the loss, so an outlier
that the loss clips has the same effect at 1e3 as at 1e30.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._core.precision import rounding_level
from jaxfit._core.search import Probe, find_minimum
from jaxfit._core.sums import sum_by_group, take
from jaxfit.losses import Loss

_MAX_RESTARTS = 16


class Rows(NamedTuple):
    """The training rows at the current predictions. Arrays have shape `(n,)`."""

    loss: Loss
    predictions: Array
    targets: Array
    weights: Array

    def slopes(self, shift: Array) -> Array:
        """Each row's derivative of the loss, once its prediction has moved by `shift`."""
        if self.loss._is_residual:
            # A small step is resolved against the residual, but lost against the prediction.
            return _slopes(self.loss, shift, self.targets - self.predictions)
        moved = self.predictions + shift
        slopes = _slopes(self.loss, moved, self.targets)
        if not self.loss._has_identity_link:
            return slopes
        # At a kink autodiff takes one side, so exact rows would pass for rows on that side, and
        # no split could tell them apart.
        on_kink = (moved == self.targets) & _is_kinked(self.loss, self.targets)
        return jnp.where(on_kink, 0, slopes)


def _slopes(loss: Loss, predictions: Array, targets: Array) -> Array:
    return jax.grad(lambda moved: loss(moved, targets).sum())(predictions)


def _is_kinked(loss: Loss, targets: Array) -> Array:
    """Whether each row's slope jumps across zero where the prediction equals the target."""
    info = jnp.finfo(targets.dtype)
    nudge = jnp.maximum(jnp.abs(targets) * info.eps, info.tiny**0.5)
    below, above, further = (_slopes(loss, targets + k * nudge, targets) for k in (-1, 1, 4))
    # A smooth minimum must keep its curvature. Its slope grows with the distance.
    return (below < 0) & (above > 0) & (further < 1.5 * above)


def best_constant(rows: Rows, unit: Array) -> Array:
    """The constant that minimises the loss.

    The predictions all hold one guess at it, and `unit` is the likely error of that guess.
    """
    zero, one_leaf = jnp.zeros((), unit.dtype), jnp.zeros(len(rows.targets), jnp.int32)

    def improve(constant: Array) -> Array:
        here = rows._replace(predictions=jnp.full_like(rows.predictions, constant))
        return constant + leaf_steps(here, one_leaf, 1, zero, unit, "leaf")[0]

    guess = rows.predictions[0]
    if rows.loss._is_residual or not rows.loss._has_identity_link:
        return improve(guess)

    # A function may work on another scale than its targets, such as their logarithm. The guess
    # then overflows, or is so far off that a search ends early: its tolerance follows the slope
    # it began with.
    def is_moving(state: tuple[Array, Array, Array]) -> Array:
        constant, previous, n_searches = state
        return (constant != previous) & (n_searches < _MAX_RESTARTS)

    def restart(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        constant, _, n_searches = state
        found = improve(constant)
        return jnp.where((n_searches == 0) & jnp.isnan(found), 0, found), constant, n_searches + 1

    return lax.while_loop(is_moving, restart, (guess, zero + jnp.nan, jnp.int32(0)))[0]


def leaf_steps(
    rows: Rows, leaf: Array, n_leaves: int, l2: Array, unit: Array, line_search: str
) -> Array:
    """The `(n_leaves,)` shifts that minimise the loss, given each row's `(n,)` leaf.

    With `line_search="leaf"` each leaf moves on its own. With `"tree"` all move in proportion to
    their mean pseudo-residual.

    The penalty stops a leaf of weight `W` once its slope has fallen to `l2/(W + l2)` of where it
    began. For squared loss that is the ridge shrinkage `W/(W + l2)`, and it needs no curvature
    and no units, so it serves any loss on the target's scale. Log-odds have no units, and that
    rule would push a leaf of one class as far in every round, so a loss with a link pays
    `l2/2 * shift**2` instead.
    """
    share, ridge = (l2, 0) if rows.loss._has_identity_link else (0, l2)

    def derivatives(shift: Array) -> list[Array]:
        both = jax.jvp(rows.slopes, (shift,), (jnp.ones_like(shift),))
        return [rows.weights * derivative for derivative in both]

    def by_leaf(columns: list[Array]) -> list[Array]:
        return [sum_by_group(column, leaf, n_leaves) for column in columns]

    slopes, curvatures = derivatives(jnp.zeros_like(rows.predictions))
    slope, curvature, size, weight = by_leaf([slopes, curvatures, jnp.abs(slopes), rows.weights])
    penalised_weight = jnp.where(weight > 0, weight + l2, 1)
    goal = slope * (share / penalised_weight)
    start = Probe(slope - goal, curvature + ridge)
    noise = rounding_level(size.dtype) * size * (weight / penalised_weight)

    def probe(steps: Array) -> Probe:
        slope, curvature = by_leaf(derivatives(take(steps, leaf)))
        return Probe(slope - goal + ridge * steps, curvature + ridge)

    if line_search == "leaf":
        return find_minimum(probe, start, noise, unit)

    tree = -slope / penalised_weight
    tree = tree / jnp.where(tree.any(), jnp.abs(tree).max(), 1)

    def along(leaves: Probe) -> Probe:
        return Probe((tree * leaves.slope).sum(), (tree**2 * leaves.curvature).sum())

    noise = (jnp.abs(tree) * noise).sum()
    return tree * find_minimum(lambda step: along(probe(step * tree)), along(start), noise, unit)
