"""What a linear model says about rows, as compiled programs.

An `index` says which of a batch of fits each row belongs to, or is None for a single fit.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._data.precision import Data, FloatPair
from jaxfit._linear.diagnostics import Diagnostics, robust_distances
from jaxfit._linear.sparse import SparseRows
from jaxfit._parallel.mesh import retyped
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss

if TYPE_CHECKING:
    from jaxfit._linear.model import LinearFit

Rows = FloatPair | SparseRows


def _of_rows(values: Array, index: Data | None) -> Array:
    return values[None] if index is None else values.at[index].get(mode="fill")


def _relative(fit: "LinearFit", X: Rows, index: Data | None) -> Array:
    """Raw predictions less `_y_centre`."""
    if isinstance(X, SparseRows):
        return _of_rows(fit._base, index) + X.centred_products(fit._x_centres, fit.coef, index)
    centres = _of_rows(fit._x_centres, index)
    terms = (X.minus(centres[:, 0]) - centres[:, 1]) * _of_rows(fit.coef, index)
    return _of_rows(fit._base, index) + terms.sum(axis=1)


@program()
def raw(fit: "LinearFit", X: Rows, index: Data | None, offset: Data | None) -> Array:
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(raw, (0, None, None, None), 1)(fit, X, index, offset)
    values = _of_rows(fit._y_centre, index) + _relative(fit, X, index)
    return values if offset is None else values + offset


@program()
def linked(fit: "LinearFit", X: Rows, index: Data | None, offset: Data | None) -> Array:
    values = raw(fit, X, index, offset)
    # Sorting never raises the summed pinball loss.
    return jnp.sort(values, axis=1) if fit._n_outputs else fit.loss.inverse_link(values)


def _residuals(
    fit: "LinearFit", X: Rows, y: FloatPair, index: Data | None, offset: Data | None
) -> tuple[Array, Array]:
    """`(n,)` residuals, and the scale to judge them by."""
    residuals = y.minus(_of_rows(fit._y_centre, index)) - _relative(fit, X, index)
    residuals = residuals if offset is None else residuals - offset
    # Exact rows of a fit with scale 0 still differ from it by rounding.
    return residuals, _of_rows(jnp.where(fit.scale > 0, fit.scale, 4 * fit._positive_scale), index)


@program()
def diagnose(
    fit: "LinearFit", X: Rows, y: FloatPair, offset: Data | None, weights: Any, spread: Any
) -> Diagnostics:
    """Of sparse rows, `spread` holds the centred columns that can have a robust spread."""
    distances = robust_distances(
        X.minus(fit._x_centres[0]) if isinstance(X, FloatPair) else spread, weights
    )
    if fit.loss.has_identity_link:
        residuals, scale = _residuals(fit, X, y, None, offset)
        return Diagnostics(residuals / scale, *distances)
    values = raw(fit, X, None, offset)
    expected = fit.loss.hessian(values, fit.loss.inverse_link(values))
    residuals = -fit.loss.gradient(values, y.high) * jnp.sqrt(weights / expected)
    if not fit.loss.is_likelihood:
        residuals /= jnp.sqrt(jnp.nanmean(jnp.where(weights > 0, residuals, jnp.nan) ** 2))
    return Diagnostics(residuals, *distances)


@program()
def outlier_weights(
    fit: "LinearFit", X: Rows, y: FloatPair, index: Data | None, offset: Data | None
) -> Array:
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(outlier_weights, (0, *[None] * 4), 1)(fit, X, y, index, offset)
    targets, (residuals, scale) = y.high, _residuals(fit, X, y, index, offset)
    if fit._method.is_for_kink:
        return scale / jnp.maximum(jnp.abs(residuals), scale)

    loss = jax.tree.map(lambda leaf: _of_rows(jnp.asarray(leaf), index), fit.loss)
    targets = jnp.zeros_like(targets) if loss.is_residual else targets
    psi = -loss.gradient(targets - residuals, targets)
    curvature = _ordinary_curvature(loss, targets, jnp.where(residuals < 0, -scale, scale))
    near = jnp.abs(residuals) <= scale * jnp.where(_of_rows(fit.scale, index) > 0, 1e-3, 1)
    full = near | (jnp.abs(psi) >= jnp.abs(residuals) * curvature)
    shares = jnp.where(full, 1, psi / jnp.where(full, 1, residuals * curvature))
    counts = loss.aims_at_targets(targets, jnp.ones_like(targets))
    return jnp.where(jnp.isnan(residuals), jnp.nan, jnp.where(counts, shares, 1))


def _ordinary_curvature(loss: Loss, targets: Array, scale: Array) -> Array:
    """`psi(r)/r` on an ordinary row, on the side of the `(n,)` signed scale."""
    if not loss.is_users:
        return loss.hessian(targets, targets)
    # At the target itself a user's loss may bend infinitely, not at all, or as on the other side.
    least = 4 * jnp.finfo(targets.dtype).eps * jnp.abs(targets)
    close = jnp.sign(scale) * jnp.maximum(jnp.abs(scale) / 1e4, least)
    bend = loss.hessian(targets - close, targets)
    is_parabola = jnp.abs(loss.hessian(targets - 2 * close, targets) - bend) < bend / 100
    return jnp.where(is_parabola, bend, -loss.gradient(targets - scale, targets) / scale)
