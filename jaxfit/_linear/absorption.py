"""What `absorb=` adds to a fit, before the solver and after it.

`absorb` gives a design its `Levels`, and replaces each column by its residual from a regression on
them, as in the theorem of Frisch, Waugh and Lovell. The effects remain coefficients of the fit,
since for any loss but the squared one that regression depends on the solution. `fitted_effects`
returns them to the user's columns.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._kernels import dot, weighted_sum
from jaxfit._kernels.rows import all_rows
from jaxfit._linear.design import Absorption, Design, Standardisation
from jaxfit._linear.effects import Absorbed, FixedEffects
from jaxfit._linear.labels import Clusters, Factor, LabelledFactor, Labels
from jaxfit._linear.levels import (
    Levels,
    SummedInRuns,
    is_nested,
    rank_of,
    reciprocal,
    within_levels,
)
from jaxfit._linear.objective import FAR, flat_sides
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss

_MOST_ROUNDS = 50
"""Setting rows aside can leave further levels with one row, or with all their rows on one side. The
search for those ends after this many rounds, since a chain of levels could take one for each."""


@program()
def absorb(
    design: Design,
    scaling: Standardisation,
    loss: Loss | None,
    factors: tuple[Factor, ...],
    clusters: Clusters | None,
) -> tuple[Design, Standardisation, Absorption]:
    """Add the effects of the `factors` to a design of one output.

    `loss` shows which levels are separated. With None, none is taken to be.
    """
    is_present = design.weights > 0
    has_labels = [all_rows((factor.codes >= 0) | ~is_present) for factor in factors]
    scaling = scaling._replace(is_valid=scaling.is_valid & jnp.array(has_labels).all())
    levels = Levels(tuple(map(SummedInRuns.of, factors)), design.ones)
    plain, counts = levels._replace(entries=1.0), lax.stop_gradient(design.counts)
    is_separated, infinite_effects = counts < 0, jnp.zeros(levels.size, counts.dtype)
    if loss is not None:
        sides = lax.stop_gradient(flat_sides(design, loss))
        is_separated, infinite_effects = _separated_rows(plain, counts, sides)
    is_informative = _informative_rows(plain, counts * ~is_separated)

    weights = design.weights * ~is_separated
    columns, loadings, is_left = within_levels(
        levels, design.dense_columns, weights, is_informative
    )
    rank, rank_beyond_clusters = ranks_of_effects(levels.factors, clusters, is_informative)
    absorption = Absorption(
        loadings=loadings,
        takes_column=~is_left,
        is_informative=is_informative,
        infinite_effects=infinite_effects,
        counts=plain.sums(counts),
        n_singletons=weighted_sum(~is_informative & ~is_separated, counts),
        n_separated=weighted_sum(is_separated, counts),
        rank=rank,
        rank_beyond_clusters=rank_beyond_clusters,
    )
    # A singleton's residual is zero whatever the noise. If no other row is left, so is the scale.
    counts_for_scale = is_informative | all_rows(~is_informative)
    design = design._replace(
        columns=columns,
        weights=weights,
        counts=design.counts * ~is_separated,
        scale_weights=design.scale_weights * counts_for_scale,
    )
    return design.with_levels(levels), scaling, absorption


def _separated_rows(levels: Levels, counts: Array, sides: Array) -> tuple[Array, Array]:
    """Find the levels whose rows' `(n,)` `flat_sides` all agree, so that their loss falls for ever.

    Returns:
        `(n,)` flags for their rows, and `Absorption.infinite_effects`.
    """

    def find(is_left: Array, n_rounds: Array) -> Array:
        can_fall, can_rise = (levels.sums(is_left * counts * (sides != s)) == 0 for s in (-1, 1))
        # A row that has gone must keep its side, so a later round's effects are smaller.
        return (can_rise.astype(counts.dtype) - can_fall) * FAR / (1 + n_rounds)

    is_left, effects = _peel(levels, counts, find)
    return (counts > 0) & ~is_left, effects


def _informative_rows(levels: Levels, counts: Array) -> Array:
    """`(n,)` flags for the rows that have a count, and are no singletons."""

    def find(is_left: Array, _: Array) -> Array:
        return (levels.sums(is_left * counts) <= 1).astype(counts.dtype)

    return _peel(levels, counts, find)[0]


def _peel(
    levels: Levels, counts: Array, find: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Take away the rows of some levels, round after round, until no more are found.

    `find(is_left, n_rounds)` gives `(L,)` marks, which are zero for the levels that stay.

    Returns:
        `(n,)` flags for the rows that are left, and the sum of the marks.
    """

    def one_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        is_left, all_marks, n_rounds, _ = state
        marks = find(is_left, n_rounds)
        goes = is_left & (levels.fitted(jnp.abs(marks)) > 0)
        is_done = all_rows(~goes) | (n_rounds >= _MOST_ROUNDS)
        return is_left & ~goes, all_marks + marks, n_rounds + 1, is_done

    marks, zero = jnp.zeros(levels.size, counts.dtype), jnp.zeros((), counts.dtype)
    start: tuple[Array, ...] = counts > 0, marks, zero, jnp.bool(False)
    is_left, marks, _, _ = lax.while_loop(lambda state: ~state[-1], one_round, start)
    return is_left, marks


def ranks_of_effects(
    factors: Sequence[Factor], clusters: Clusters | None, is_present: Array
) -> tuple[Array, Array]:
    """`Absorption.rank` and `Absorption.rank_beyond_clusters`, on the rows that are present."""
    if clusters is None:
        rank = rank_of(factors, is_present)
        return rank, rank
    nested = [[is_nested(f, way, is_present) for way in clusters[:2]] for f in factors]
    is_crossed = ~jnp.array(nested).any(axis=1)

    def rank_among(is_chosen: Array) -> Array:
        # A factor that is not chosen gets one level for all rows, which is the constant.
        chosen = [Factor(f.codes * is_chosen[j], f.n_slots) for j, f in enumerate(factors)]
        return rank_of(chosen, is_present)

    of_all, of_crossed = lax.map(rank_among, jnp.stack([jnp.ones_like(is_crossed), is_crossed]))
    return of_all, of_crossed


def fitted_effects(
    design: Design, scaling: Standardisation, absorption: Absorption, effects: Array
) -> tuple[Array, Absorbed]:
    """The design's intercept, and the model's effects around it.

    `effects` are those of the original columns: `(L,)`, or `(K, L)` for `K` outputs.
    """
    assert design.levels is not None
    levels, parts = design.levels._replace(entries=1.0), []
    weights = levels.sums(design.weights)
    intercept = jnp.zeros(effects.shape[:-1], effects.dtype)
    by_factor = map(
        levels.by_factor, (effects, weights, absorption.infinite_effects, absorption.counts)
    )
    for place, (values, sums, infinite, counts) in enumerate(zip(*by_factor, strict=True)):
        mean = dot(values, sums * reciprocal(sums.sum()))
        has_rows, infinite = (jnp.broadcast_to(a, values.shape) for a in (counts > 0, infinite))
        centred = (
            jnp.where(has_rows, values - mean[..., None], 0) / scaling.intercept_unit[..., None]
        )
        values = jnp.where(scaling.is_valid, jnp.where(infinite != 0, infinite, centred), jnp.nan)
        parts.append(FixedEffects(values, counts, _traced_labels=None, _labels=None, name=place))
        intercept += mean
    return intercept, Absorbed(
        effects=tuple(parts),
        rank=absorption.rank_with_singletons,
        n_singletons=absorption.n_singletons,
        n_separated=absorption.n_separated,
        takes_column=absorption.takes_column[1:],
    )


def with_labels(absorbed: Absorbed, factors: Sequence[LabelledFactor]) -> Absorbed:
    """The same effects under their names and labels, without the spare slots."""

    def labelled(effects: FixedEffects, column: LabelledFactor) -> FixedEffects:
        if not isinstance(column.labels, Labels):
            batch = effects.counts.shape
            return effects._replace(
                name=column.name, _traced_labels=jnp.broadcast_to(column.labels, batch)
            )
        n_levels = len(column.labels.values)

        def trimmed(values: Array) -> Array:
            if is_hidden(values):
                return values[..., :n_levels]
            # JAX would compile a program for each number of levels.
            return jax.device_put(np.asarray(values)[..., :n_levels])

        return jax.tree.map(trimmed, effects)._replace(name=column.name, _labels=column.labels)

    return absorbed._replace(effects=tuple(map(labelled, absorbed.effects, factors)))
