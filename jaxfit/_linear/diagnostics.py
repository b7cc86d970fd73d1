"""Robust leverage, which tells a row with a bad label from a row with unusual values of `X`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from jaxfit._kernels import NORMAL_MAD, dot, gram, invert, row_lengths, select_median
from jaxfit._linear.objective import weighted_quantile

_CONCENTRATION_STEPS = 15


class Diagnostics(NamedTuple):
    """The result of `LinearFit.diagnose`.

    Attributes:
        residuals: `(n,)`, in robust standard deviations. For a loss with a link they are Pearson
            residuals, which take weights as exposures. If that loss has a free dispersion, they
            are divided by their root mean square.
        leverage: `(n,)`, each row's Mahalanobis distance from the bulk of `X`. The centre and the
            covariance are those of the tightest half of the rows, so outliers cannot mask
            themselves.
        cutoff: the `leverage` that 2.5% of normally distributed rows exceed.
    """

    residuals: Array
    leverage: Array
    cutoff: Array


def robust_distances(X: Array, weights: Array) -> tuple[Array, Array]:
    """The `(n,)` robust distances of `(n, p)` rows, and the cutoff of `Diagnostics`.

    They come from the reweighted minimum covariance determinant (MCD) estimate. A column with one
    value in half its rows, such as an indicator, has no robust spread and is left out. A row that
    is not finite is left out too, and gets NaN.
    """
    is_finite = jnp.isfinite(X).all(axis=1)
    weights = jnp.where(is_finite, weights, 0)
    weights *= (weights > 0).sum() / weights.sum()
    columns, is_used = lax.map(lambda column: _standardised(column, weights), X.T)
    n_used = jnp.maximum(is_used.sum(), 1).astype(X.dtype)
    subset_share = jnp.minimum((1 + (n_used + 1) / weights.sum()) / 2, 1)

    def squares_from(is_chosen: Array) -> tuple[Array, Array]:
        """All rows' squared distances under the chosen rows' covariance; its log determinant."""
        shares = is_chosen * weights / (is_chosen * weights).sum()
        centred = columns - dot(columns, shares)[:, None]
        identity = jnp.eye(len(columns), dtype=X.dtype)
        # Half the rows can lie on a plane, where columns take few values or depend on one another.
        matrix = gram(centred, shares) + jnp.diag(jnp.where(is_used, 1e-4, 1))
        return row_lengths(centred, identity, invert(matrix)), jnp.linalg.slogdet(matrix)[1]

    def concentrate(squares: Array) -> tuple[Array, Array]:
        """Rousseeuw and Van Driessen's (1999) C-steps, each of which refits to the nearest rows."""

        def step(squares: Array, _: None) -> tuple[Array, Array]:
            return squares_from(squares <= weighted_quantile(squares, weights, subset_share))

        squares, log_determinants = lax.scan(step, squares, length=_CONCENTRATION_STEPS)
        return squares, log_determinants[-1]

    def calibrated(squares: Array) -> Array:
        """The squared distances, scaled to have the median that normal rows would."""
        return squares * _chi_square_quantile(0.0, n_used) / select_median(squares, weights)

    # One start takes the columns as uncorrelated, and the other drops only the furthest rows.
    uncorrelated = jnp.square(columns).sum(axis=0)
    is_near = (uncorrelated <= select_median(uncorrelated, weights)) | (uncorrelated <= 4 * n_used)
    starts = jnp.stack([uncorrelated, squares_from(is_near)[0]])
    candidates, log_determinants = lax.map(concentrate, starts)
    cutoff = _chi_square_quantile(1.959964, n_used)
    is_inlier = calibrated(candidates[log_determinants.argmin()]) <= cutoff
    squares = calibrated(squares_from(is_inlier)[0])
    distances = jnp.where(is_used.any(), jnp.sqrt(jnp.maximum(squares, 0)), 0)
    return jnp.where(is_finite, distances, jnp.nan), jnp.sqrt(cutoff)


def _standardised(column: Array, weights: Array) -> tuple[Array, Array]:
    """The column's robust z-scores, and whether it has a spread and over two values."""
    column = jnp.where(weights > 0, column, 0)
    centred = column - select_median(column, weights)
    spread = select_median(jnp.abs(centred), weights) / NORMAL_MAD
    present = jnp.where(weights > 0, column, jnp.nan)
    is_between = (column > jnp.nanmin(present)) & (column < jnp.nanmax(present)) & (weights > 0)
    is_used = (spread > 0) & is_between.any()
    return jnp.where(is_used, jnp.clip(centred / spread, -1e15, 1e15), 0), is_used


def _chi_square_quantile(z: float, dof: Array) -> Array:
    """The quantile of chi-square at the level at which the normal's is `z`, by bisection."""

    def bisect(i: Array, x: Array) -> Array:
        is_too_low = special.gammainc(dof / 2, x / 2) < special.ndtr(z)
        return x + jnp.where(is_too_low, 1, -1) * (dof + 4) * jnp.exp2(-i.astype(dof.dtype))

    return lax.fori_loop(1, 30, bisect, dof + 4)
