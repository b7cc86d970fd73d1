"""Giving bins to the levels of a category that has more levels than bins, afresh for each tree."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._boosting.options import Layout
from jaxfit._data.rows import Rows
from jaxfit._data.weights import relative_weights
from jaxfit._kernels.rows import max_rows, total

_STANDARD_ERRORS = 3


def group_levels(
    places: Array, rows: Rows, gradients: Array, hessians: Array | None, layout: Layout
) -> Array:
    """The `(w, L)` bins of the levels, from the rows' `(w, n)` places among them.

    The commonest levels fill half the bins. The others share the rest in the order of their steps,
    if they differ by more than chance, and otherwise go with the missing values.
    """
    weights, n_levels, n_bins = rows.weights, layout.level_shape[1], layout.max_bins - 1
    gradients = jnp.where(weights > 0, gradients, 0)
    masses = weights if hessians is None else jnp.where(weights > 0, weights * hessians, 0)
    size = max_rows(jnp.abs(gradients))
    pulls = weights * (gradients / jnp.where(size > 0, size, 1))

    def one_column(place: Array) -> Array:
        def by_level(values: Array) -> Array:
            return total(jnp.zeros(n_levels, values.dtype).at[place].add(values, mode="drop"))

        counts, mass, pull = by_level(rows.sizes), by_level(masses), by_level(pulls)
        is_present = counts > 0
        n_own = jnp.where(is_present.sum() > n_bins, n_bins // 2, n_bins)
        is_own = is_present & (_ranks(-counts) < n_own)
        shares = is_present & ~is_own
        mean = (shares * pull).sum() / jnp.maximum((shares * mass).sum(), 1e-30)
        excess = pull - mean * mass
        squares = by_level(relative_weights(jnp.square(pulls - mean * masses), rows.sizes))

        # This sums the products of two rows of one level, to which a column of ids adds nothing.
        per_mass = shares / jnp.where(shares, mass, 1)
        agreement = (per_mass * (jnp.square(excess) - squares) * (counts > 1)).sum()
        pairs = 1 - 1 / jnp.maximum(counts, 1)
        error = jnp.sqrt(2 * (jnp.square(per_mass * squares) * pairs).sum())
        differ = agreement > _STANDARD_ERRORS * error

        # The mass at which a level's own rows say as much as the spread among levels does.
        noise = (per_mass * squares).sum() / jnp.maximum(shares.sum(), 1)
        prior = noise * (shares * mass * pairs).sum() / jnp.where(differ, agreement, 1)
        order = _ranks(jnp.where(shares, excess / (mass + prior), jnp.inf))
        shared = n_own + order * (n_bins - n_own) // jnp.maximum(shares.sum(), 1)
        bins = jnp.where(is_own, jnp.cumsum(is_own) - 1, jnp.where(shares & differ, shared, n_bins))
        return bins.astype(jnp.uint8)

    return lax.map(one_column, places)


def _ranks(values: Array) -> Array:
    return jnp.zeros(len(values), int).at[jnp.argsort(values)].set(jnp.arange(len(values)))
