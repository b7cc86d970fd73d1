"""Newton's move for a penalised table that is too wide for a Gram matrix.

The quadratic is minimised by conjugate gradients, through products with the table alone.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._kernels import weighted_sum
from jaxfit._linear.design import Design

_MOST_TURNS = 200
_REDUCTION = 0.05
"""Of the gradient. The quadratic is itself only a guess, so the next step does the rest."""


class Curvature(NamedTuple):
    """What a wide fit has in place of a `Metric`: the rows' weights in the Gram matrix."""

    weights: Array
    """`(n,)`."""
    diagonal: Array
    """`(k,)` and positive: the matrix's, once the intercept follows the other coefficients."""
    sizes: Array
    """`(k,)` mean sizes. Unlike root mean squares, they add up to the size of a sparse row."""
    weight: Array


def as_curvature(design: Design, weights: Array) -> Curvature:
    """From the rows' `(n,)` weighted curvatures."""
    weight = weighted_sum(1, weights)
    total = jnp.where(weight > 0, weight, 1)
    squares, sums = design.power_sums(weights, 2), design.combine_rows(weights)
    spreads = squares - design.has_intercept * sums * (sums / total)
    diagonal = jnp.maximum(spreads, squares / 1e3) + design.ridge
    sizes = design.power_sums(weights, 1) / total
    return Curvature(weights, jnp.where(diagonal > 0, diagonal, total), sizes, weight)


class _State(NamedTuple):
    x: Array
    pull: Array
    step: Array
    """The last change in `x`, or zeros to start afresh."""
    bent: Array
    """The matrix times `step`."""
    n_turns: Array


def minimise_wide(
    design: Design, metric: Curvature, pull: Array, coef: Array, start: Array | None
) -> Array:
    """Nearly `minimise_quadratic` around `coef`, from any earlier answer as `start`.

    Each turn follows a conjugate direction, and stops coefficients at zero and at their bounds.
    While none is stopped, this is the linear method. The intercept is eliminated, which centres
    the columns without filling them in.
    """
    assert design.constraints is not None
    l1, lower, upper = design.constraints
    total = jnp.where(metric.weight > 0, metric.weight, 1)
    means = design.has_intercept * design.combine_rows(metric.weights) / total
    # This only shortens steps, where no row bends.
    ridge = design.ridge + 4 * jnp.finfo(coef.dtype).eps * metric.diagonal

    def moves_of(change: Array) -> Array:
        return design.fitted(change) - (means * change).sum()

    def bend(change: Array, moves: Array) -> Array:
        return design.combine_rows(metric.weights * moves).at[0].set(0) + ridge * change

    def stiffness(change: Array, moves: Array) -> Array:
        return weighted_sum(moves, metric.weights * moves) + (ridge * change * change).sum()

    def downhill(x: Array, pull: Array) -> Array:
        """Minus the least subgradient."""
        up = jnp.where(x < upper, pull - jnp.where(x >= 0, l1, -l1), 0)
        down = jnp.where(x > lower, -pull - jnp.where(x <= 0, l1, -l1), 0)
        return jnp.maximum(up, 0) - jnp.maximum(down, 0)

    def strain(x: Array, pull: Array) -> Array:
        return (jnp.square(downhill(x, pull)) / metric.diagonal).sum()

    def turn(state: _State) -> _State:
        x, force = state.x, downhill(state.x, state.pull)
        is_held, plain = design.constraints.holds(x), force / metric.diagonal  # type: ignore[union-attr]
        memory = -_ratio((plain * state.bent).sum(), (state.step * state.bent).sum())
        direction = plain + jnp.maximum(memory, 0) * state.step
        direction = jnp.where(is_held & (jnp.sign(direction) != jnp.sign(force)), 0, direction)
        moves = moves_of(direction)
        length = jnp.maximum(_ratio((force * direction).sum(), stiffness(direction, moves)), 0)

        aim = x + length * direction
        end = jnp.clip(jnp.where((l1 > 0) & (jnp.sign(x) * aim < 0), 0, aim), lower, upper)
        is_cut = (end != aim).any()
        step = jnp.where(end != aim, end - x, length * direction)
        moves = lax.cond(is_cut, lambda: moves_of(step), lambda: length * moves)
        share = jnp.clip(_ratio((force * step).sum(), stiffness(step, moves)), 0, 2)
        # Up to twice the best step still descends, and only a whole one leaves exact zeros.
        share = jnp.where(share > 0.6, 1, share)
        step, bent = share * step, share * bend(step, moves)
        x = jnp.where(share == 1, end, x + step)
        return _State(x, state.pull - bent, step, bent, state.n_turns + 1)

    reduced = (pull - means * pull[0]).at[0].set(0)
    goal, zeros = _REDUCTION**2 * strain(coef, reduced), jnp.zeros_like(coef)
    x = coef if start is None else start.at[0].set(coef[0])
    if start is not None:
        reduced -= bend(x - coef, moves_of(x - coef))
    x = lax.while_loop(
        lambda state: (state.n_turns < _MOST_TURNS) & (strain(state.x, state.pull) > goal),
        turn,
        _State(x, reduced, zeros, zeros, jnp.int32(0)),
    ).x
    return x.at[0].add(design.has_intercept * pull[0] / total - (means * (x - coef)).sum())


def _ratio(above: Array, below: Array) -> Array:
    return jnp.where(below > 0, above / below, 0)
