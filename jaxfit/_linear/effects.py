"""Fixed effects as a fitted model holds them."""

from collections.abc import Hashable

from jax import Array

from jaxfit._linear.labels import Labels
from jaxfit._parallel.pytree import Pytree, static


class FixedEffects(Pytree):
    """The effects of the `L` levels of one absorbed column.

    Their weighted mean over the fitted rows is zero, so the average level has the effect 0.
    """

    values: Array
    """`(L,)`, or `(K, L)` for `K` outputs, in the units of the raw predictions. A level without
    rows has 0."""
    counts: Array
    """`(L,)`, how many rows each level had. One with none counts as unseen."""
    _traced_labels: Array | None
    """If the fit's labels were traced, those: sorted, with the last one repeated to length `L`."""
    _labels: Labels | None = static()
    """The `L` labels otherwise."""
    name: Hashable = static()
    """The column's name, or its position among the columns of `absorb`."""


class Absorbed(Pytree):
    """All that `absorb` adds to a linear model."""

    effects: tuple[FixedEffects, ...]
    rank: Array
    """How many of the effects are independent, the intercept among them."""
    n_singletons: Array
    """How many rows an effect of their own fits exactly. They say nothing of the coefficients."""
    n_separated: Array
    """How many rows lie in a level whose best effect is infinite, such as one whose counts are all
    zero. They say nothing of the coefficients either."""
    takes_column: Array
    """`(p,)` flags for the columns of `X` that are a sum of effects, and have the coefficient 0."""
