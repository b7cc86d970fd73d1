"""What `absorb=` adds to a fit, before the solver and after it.

`absorb` gives a design its `Levels`, and replaces each column by its residual from a regression on
them, as in the theorem of Frisch, Waugh and Lovell. The effects remain coefficients of the fit,
since for any loss but the squared one that regression depends on the solution. `fitted_effects`
returns them to the user's columns.
"""

from collections.abc import Sequence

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
    sides = None
    if loss is not None:
        sides = lax.stop_gradient(flat_sides(design, loss))
    is_informative, is_separated, infinite_effects = _set_rows_aside(plain, counts, sides)

    weights = design.weights * ~is_separated
    columns, loadings, is_left = within_levels(
        levels, design.dense_columns, weights, is_informative
    )
    ranks = _ranks(levels.factors, clusters, is_informative)
    absorption = Absorption(
        loadings=loadings,
        takes_column=~is_left,
        is_informative=is_informative,
        infinite_effects=infinite_effects,
        counts=plain.sums(counts),
        n_singletons=weighted_sum(~is_informative & ~is_separated, counts),
        n_separated=weighted_sum(is_separated, counts),
        rank=ranks[0],
        rank_beyond_clusters=ranks[-1],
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


def _set_rows_aside(
    levels: Levels, counts: Array, sides: Array | None
) -> tuple[Array, Array, Array]:
    """Find the singletons, and the rows of levels whose loss falls for ever on one side.

    `sides` are the `(n,)` `flat_sides` of the rows, or None if the loss has none.

    Returns:
        `(n,)` flags for the informative rows and for the separated ones, and `infinite_effects`.
    """

    def one_round(state: tuple[Array, ...]) -> tuple[Array, ...]:
        is_left, is_separated, effects, n_rounds, _ = state
        sizes = levels.sums(is_left * counts)
        is_out = levels.fitted((sizes <= 1).astype(counts.dtype)) > 0
        if sides is not None:
            can_fall, can_rise = (
                levels.sums(is_left * counts * (sides != s)) == 0 for s in (-1, 1)
            )
            signs = can_rise.astype(counts.dtype) - can_fall
            is_beyond = is_left & (levels.fitted(jnp.abs(signs)) > 0)
            is_out, is_separated = is_out | is_beyond, is_separated | is_beyond
            # A row that has gone must keep its side, so a later round's effects are smaller.
            effects += signs * FAR / (1 + n_rounds.astype(counts.dtype))
        is_done = all_rows(~(is_left & is_out)) | (n_rounds >= _MOST_ROUNDS)
        return is_left & ~is_out, is_separated, effects, n_rounds + 1, is_done

    nothing = jnp.zeros(levels.size, counts.dtype)
    start: tuple[Array, ...] = counts > 0, counts < 0, nothing, jnp.int32(0), jnp.bool(False)
    is_left, is_separated, effects, _, _ = lax.while_loop(lambda s: ~s[-1], one_round, start)
    return is_left, is_separated, effects


def _ranks(factors: Sequence[Factor], clusters: Clusters | None, is_present: Array) -> Array:
    """`Absorption.rank`, and after it with clusters, `rank_beyond_clusters`."""
    if clusters is None:
        return rank_of(factors, is_present)[None]
    nested = [[is_nested(f, way, is_present) for way in clusters[:2]] for f in factors]
    is_crossed = ~jnp.array(nested).any(axis=1)

    def rank_among(is_chosen: Array) -> Array:
        chosen = [Factor(f.codes * is_chosen[j], f.n_slots) for j, f in enumerate(factors)]
        return rank_of(chosen, is_present)

    return lax.map(rank_among, jnp.stack([jnp.ones_like(is_crossed), is_crossed]))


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
        sums, infinite = (jnp.broadcast_to(each, values.shape) for each in (sums, infinite))
        centred = (
            jnp.where(sums > 0, values - mean[..., None], 0) / scaling.intercept_unit[..., None]
        )
        values = jnp.where(scaling.is_valid, jnp.where(infinite != 0, infinite, centred), jnp.nan)
        parts.append(FixedEffects(values, counts, _traced_labels=None, _labels=None, name=place))
        intercept += mean
    return intercept, Absorbed(
        effects=tuple(parts),
        rank=absorption.rank + absorption.n_singletons.round().astype(jnp.int32),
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
