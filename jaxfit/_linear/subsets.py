"""The search for an S-estimate among exact fits to random subsets of the rows.

It follows Salibian-Barrera and Yohai's Fast-S (2006): improve every candidate a little, and the
best few a lot.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxfit._kernels import Metric, dot, gram, select_median
from jaxfit._kernels.rows import from_each, holds_all_rows, n_devices, sum_rows
from jaxfit._linear.design import Design
from jaxfit._linear.objective import in_scales
from jaxfit._numerics import Probe, find_minimum

S_THRESHOLD = 1.54764
"""With this bisquare, a mean loss of 1/2 gives the standard deviation of normal noise."""

_FINALISTS = 10
_BATCH_CELLS = 2**20


def _room(standardised: Array) -> Array:
    return 1 - jnp.square(jnp.clip(standardised / S_THRESHOLD, -1, 1))


def bounded_loss(standardised: Array) -> Array:
    """The S-estimate's bisquare, which rises from 0 to 1."""
    return 1 - _room(standardised) ** 3


def m_scale(residuals: Array, weights: Array, dof: Array) -> Array:
    """The scale at which `bounded_loss` totals `dof/2`, or 0 if too few rows are inexact."""
    inexact = jnp.where(residuals != 0, lax.stop_gradient(weights), 0)
    goal = jnp.maximum(dof, 1) / 2
    exists = sum_rows(inexact) > goal
    logs = jnp.log(jnp.abs(jnp.where(inexact > 0, lax.stop_gradient(residuals), 1)))
    guess = jnp.exp(sum_rows(inexact * logs) / jnp.where(exists, sum_rows(inexact), jnp.inf))

    def shortfall(log_ratio: Array) -> Array:
        scale = guess * jnp.exp(jnp.clip(log_ratio, -80, 80))
        standardised = in_scales(residuals, scale)
        return jnp.where(exists, goal - sum_rows(weights * bounded_loss(standardised)), log_ratio)

    def search(function: Callable[[Array], Array], zero: Array) -> Array:
        def probe(at: Array) -> Probe:
            return Probe(*jax.jvp(function, (at,), (zero + 1,)))

        return find_minimum(probe, probe(zero), jnp.finfo(zero.dtype).eps ** 0.5 * goal, zero + 1)

    root = lax.custom_root(
        shortfall, jnp.zeros_like(guess), search, lambda linear, y: y / linear(jnp.ones_like(y))
    )
    return jnp.where(exists, guess * jnp.exp(root), 0)


def n_subsets(k: int) -> int:
    """Enough subsets of `k` rows that one is clean, 999 times in 1,000, if 30% of rows are bad."""
    # Past 30 coefficients no affordable number would do, and the central rows must.
    return 500 if k > 30 else min(max(math.ceil(7 / 0.7**k), 500), 5000)


def best_candidate(design: Design, basis: Metric, remoteness: Array, key: Array) -> Array:
    """The `(k,)` coefficients with the smallest `m_scale` that the search finds.

    `remoteness` is each row's distance from the middle of the columns, shape `(n,)`.
    """
    pool_key, subset_key = jax.random.split(key)
    pool, dof = _pool(design, basis, remoteness, pool_key), design.spare_weight(basis.rank)
    with holds_all_rows(True):
        return dot(basis.root, _best_in_pool(*pool, dof, basis.kept, subset_key))


def _best_in_pool(pool: Design, remoteness: Array, dof: Array, kept: Array, key: Array) -> Array:
    # Remote rows are the likeliest to be bad, so half of the subsets avoid them while they can.
    order = jnp.argsort(remoteness)
    weight_within = jnp.zeros_like(remoteness).at[order].set(pool.weights[order].cumsum())
    handicap = jnp.where(weight_within > pool.weights.sum() / 2, 100, 0)

    def candidate(index: Array) -> tuple[Array, Array]:
        order_key, direction_key = jax.random.split(jax.random.fold_in(key, index))
        luck = jax.random.gumbel(order_key, pool.weights.shape, pool.weights.dtype)
        priority = jnp.log(pool.weights) + luck - index % 2 * handicap
        return _improve(pool, dof, _exact_fit(pool, kept, priority, direction_key), 2)

    batch = max(1, min(_BATCH_CELLS // pool.columns.size, 500))
    indices = jnp.arange(-(-n_subsets(len(kept)) // batch) * batch)
    coefs, scales = lax.map(candidate, indices, batch_size=batch)
    finalists = jnp.vstack([coefs[lax.top_k(-scales, _FINALISTS)[1]], _least_absolute(pool)])
    coefs, scales = jax.vmap(lambda coef: _improve(pool, dof, coef, 50))(finalists)
    # Where the subsets' fits are exact, rounding must not prefer one that is so in fewer rows.
    size = select_median(jnp.abs(pool.targets), pool.weights * (pool.targets != 0))
    rounding = jnp.finfo(size.dtype).eps ** 0.5 * jnp.where(size > 0, size, 0)
    return coefs[scales.at[-1].add(rounding).argmin()]


def _pool(design: Design, basis: Metric, remoteness: Array, key: Array) -> tuple[Design, Array]:
    """The rows to search among, in the coordinates of `basis`: all, or a weighted sample.

    On a mesh each device draws from its own rows, and every device gets the whole pool.
    """
    k, n = design.columns.shape
    columns, weights = dot(basis.root.T, design.columns), design.weights
    rows, size = [columns.T, design.targets, remoteness], -(-max(2000, 50 * k) // n_devices())
    if n > size:
        # Sampling by leverage too keeps the few rows of a rare level.
        leverage = weights * jnp.square(columns / remoteness[None]).sum(axis=0)
        chance = weights / sum_rows(weights) + leverage / jnp.maximum(basis.rank, 1)
        drawn = jax.random.choice(key, n, (size,), p=chance)
        shares = jnp.where(chance[drawn] > 0, weights[drawn] / chance[drawn], 0)
        rows = [own[drawn] for own in rows]
        weights = shares * (weights.sum() / jnp.where(shares.any(), shares.sum(), 1))
    table, targets, remoteness, weights = (
        lax.collapse(from_each(own), 0, 2) for own in (*rows, weights)
    )
    return Design(table.T, targets, targets, weights, weights, design.ridge), remoteness


def _exact_fit(design: Design, kept: Array, priority: Array, key: Array) -> Array:
    """Interpolate rows in order of `priority`, passing over any that depend on earlier ones.

    So no subset is singular, however rare a column's non-zero values are.
    """
    k, dtype = len(kept), priority.dtype
    negligible = jnp.finfo(dtype).eps ** 0.5 * jnp.linalg.norm(design.columns, axis=0)

    def add_row(state: tuple[Array, Array], anywhere: Array) -> tuple[tuple[Array, Array], None]:
        # `free` projects onto the directions that leave the rows so far exact.
        coef, free = state
        offers = jnp.where(
            jnp.abs(design.fitted(dot(free, anywhere))) > negligible, priority, -jnp.inf
        )
        best = offers.argmax()
        row = design.columns[:, best]
        direction = dot(free, dot(free, row))
        length = jnp.where(offers[best] > -jnp.inf, jnp.linalg.norm(direction), jnp.inf)
        direction = direction / length
        coef = coef + direction * ((design.targets[best] - dot(coef, row)) / length)
        return (coef, free - jnp.outer(direction, direction)), None

    start = jnp.zeros(k, dtype), jnp.diag(kept.astype(dtype))
    return lax.scan(add_row, start, jax.random.normal(key, (k, k), dtype))[0][0]


def _improve(design: Design, dof: Array, coef: Array, n_steps: int) -> tuple[Array, Array]:
    """`coef` and its scale after steps of reweighted least squares, which never raise it."""

    def step(coef: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        residuals = design.targets - design.fitted(coef)
        scale = m_scale(residuals, design.weights, dof)
        weights = design.weights * jnp.square(_room(residuals / scale))
        scale = jnp.where(jnp.isfinite(residuals).all() & (scale >= 0), scale, jnp.inf)
        return _reweighted(design, coef, residuals, weights), (coef, scale)

    _, (coefs, scales) = lax.scan(step, coef, length=n_steps + 1)
    return coefs[-1], scales[-1]


def _least_absolute(design: Design) -> Array:
    """Nearly the L1 fit. Among many indicators, no random subset is clean in every level."""

    def step(_: Array, coef: Array) -> Array:
        residuals = design.targets - design.fitted(coef)
        least = select_median(jnp.abs(residuals), design.weights) / 10
        weights = design.weights * least / jnp.maximum(jnp.abs(residuals), least)
        return _reweighted(design, coef, residuals, weights)

    return lax.fori_loop(0, 30, step, jnp.zeros(len(design.columns), design.targets.dtype))


def _reweighted(design: Design, coef: Array, residuals: Array, weights: Array) -> Array:
    """The least-squares fit with these `(n,)` weights, given the residuals of `coef`."""
    matrix = gram(design.columns, weights)
    # The rows that are left may not determine every direction.
    jitter = 16 * jnp.finfo(coef.dtype).eps * jnp.trace(matrix)
    factor = lax.linalg.cholesky(matrix + jitter * jnp.eye(len(coef), dtype=coef.dtype))
    moved = coef + cho_solve((factor, True), dot(design.columns, weights * residuals))
    return jnp.where(jnp.isfinite(moved).all(), moved, coef)
