"""How far to move each leaf if rows interact, so that no leaf has a search of its own."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxfit._boosting.leaves import Leaves
from jaxfit._boosting.steps import SEARCHED, Penalty, first_sums, stopping_slopes
from jaxfit._data.precision import rounding_level
from jaxfit._numerics import Probe, find_minimum, known, with_value

_LEAST_HESSIAN = 0.01
"""In units of the typical one. A flat leaf would otherwise set the length of every other's step."""


def interacting_steps(
    leaves: Leaves, penalty: Penalty, unit: Array, *, is_joint: bool, is_traced: bool
) -> tuple[Array, Array]:
    """`leaf_steps` from each leaf's Newton step, and one search of the total along them all."""
    slope, curvature, size, weight = first_sums(leaves)
    penalised_weight = jnp.where(weight > 0, weight + penalty.l2, 1)
    goal = stopping_slopes(leaves, penalty, slope, size, weight, penalty.l2)
    bend = jnp.maximum(curvature, _LEAST_HESSIAN * penalty.typical_hessian * weight) + penalty.ridge
    heading = (goal - slope) / jnp.where(bend > 0, bend, penalised_weight)
    if is_joint:
        heading = -slope / penalised_weight
    elif leaves.output.loss.is_self_concordant:
        # The curvature grows at most as `exp(|step|)`, and this is the best step if it does.
        side = jnp.where(heading < 0, -1, 1)
        return side * jnp.log1p(side * heading), weight
    heading /= lax.stop_gradient(jnp.where(heading.any(), jnp.abs(heading).max(), 1))

    def objective(distance: Array) -> Array:
        steps, output = distance * heading, leaves.output
        moved = output.predictions + leaves.by_row(steps)
        total = output.loss.total(moved, output.targets, output.weights)
        return total + (steps * (penalty.ridge / 2 * steps - goal)).sum()

    def probe(distance: Array) -> Probe:
        one = jnp.ones_like(distance)
        return Probe(*jax.jvp(lambda at: jax.jvp(objective, (at,), (one,))[1], (distance,), (one,)))

    def fixed_probe(distance: Array) -> Probe:
        return lax.stop_gradient(probe(distance))

    # Many such losses ignore a common shift, along which slope and curvature are rounding alone.
    blur = 16 * rounding_level(size.dtype)
    noise, flat = blur * (jnp.abs(heading) * size).sum(), blur * (heading**2 * bend).sum()
    start = fixed_probe(jnp.zeros_like(noise))
    found = find_minimum(fixed_probe, start, *lax.stop_gradient((noise, unit)))
    if not is_traced:
        return heading * found, weight
    found = checkpoint_name(found, SEARCHED)

    def newton(distance: Array, _: None) -> tuple[Array, None]:
        slope, curvature = probe(distance)
        change = (slope - lax.stop_gradient(slope)) / jnp.where(curvature > flat, curvature, 1)
        return with_value(found, distance - jnp.where(curvature > flat, change, 0)), None

    return heading * known(found, lax.scan(newton, found, length=2)[0]), weight
