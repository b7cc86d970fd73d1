"""The compiled programs that apply a fitted linear model to rows, and the blocks that they take.

A program takes the model, the rows, each row's position in a batch of groups or None, and its
offset or None. Absorbed effects come as part of the offset.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from jaxfit._data.precision import Data, FloatPair, as_float_pair, copy_if_numpy
from jaxfit._data.rows import SMALL_COLUMNS, in_blocks, is_small, padded_to, widened
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import dot
from jaxfit._linear.diagnostics import Diagnostics, robust_distances
from jaxfit._linear.sparse import SparseRows, in_one_block
from jaxfit._parallel.mesh import retyped
from jaxfit._parallel.programs import program
from jaxfit.losses import Loss

if TYPE_CHECKING:
    from jaxfit._linear.model import LinearFit

NewTable = FloatPair | SparseRows
"""The `(n, p)` rows to predict, as compiled programs take them."""
_SMALL_BLOCK_ROWS = 1024
"""A small table is predicted in blocks of this many rows, each of which costs about as much to
compute as to send."""
_NOT_FOR_PREDICTIONS = (
    *("_column_names", "_labels", "_method", "_errors", "_root", "_middle", "_error_dofs", "_dof"),
    *("scale", "n_steps", "rank", "r_squared", "deviance", "dispersion", "l1", "_y_spread"),
    *("_positive_scale", "_on_bound", "_penalised", "_group", "_n_rows", "_n_clusters"),
    *("_absorbed", "_is_fitted", "_baseline", "_output_names"),
)


def in_parts(
    predict: Callable[..., Array],
    fit: LinearFit,
    table: np.ndarray | sparse.csr_array,
    fit_index: Data | None,
    offset: Data | None,
) -> Array:
    """Apply the program `predict` to a table on the host, in blocks of a few shapes."""
    # What a prediction does not read would make the program depend on the table that was fitted.
    fit = fit._replace(**dict.fromkeys(_NOT_FOR_PREDICTIONS))
    if is_sparse(table):
        if offset is not None and offset.ndim > 1:
            return predict(fit, as_rows(table), fit_index, offset)
        return in_one_block(functools.partial(predict, fit), table, fit_index, offset)
    if fit_index is not None or not is_small(*table.shape):
        return in_blocks(functools.partial(predict, fit), table, fit_index, offset)
    fit = fit._replace(
        coef=widened(fit.coef, SMALL_COLUMNS), _x_centres=widened(fit._x_centres, SMALL_COLUMNS)
    )
    pair, n = as_float_pair(table).with_low(), len(table)
    results = []
    # The inputs are concrete, so compute now, even if a transform is tracing the caller.
    with jax.core.eval_context():
        for first in range(0, max(n, 1), _SMALL_BLOCK_ROWS):
            block = functools.partial(_small_block, first=first)
            rows = jax.tree.map(functools.partial(block, row_shape=(SMALL_COLUMNS,)), pair)
            results.append(predict(fit, rows, None, jax.tree.map(block, offset)))
        return jax.device_put(np.concatenate(results)[:n])


def _small_block(values: Data, first: int, row_shape: tuple[int, ...] = ()) -> np.ndarray:
    """The `_SMALL_BLOCK_ROWS` rows from `first` on, each padded to any `row_shape`."""
    given = np.asarray(values)[first : first + _SMALL_BLOCK_ROWS]
    return padded_to(given, (_SMALL_BLOCK_ROWS, *(row_shape or given.shape[1:])))


def as_rows(table: Data | sparse.csr_array) -> NewTable:
    """A whole table, as a program takes it."""
    return (
        SparseRows.of(table, table.shape[0])
        if is_sparse(table)
        else as_float_pair(copy_if_numpy(table))
    )


@program()
def predict(fit: LinearFit, X: NewTable, fit_index: Data | None, offset: Data | None) -> Array:
    """The `(n,)` or `(n, K)` predictions on the target's scale."""
    raw = predict_raw(fit, X, fit_index, offset)
    # Sorting quantiles that cross never raises their summed pinball loss.
    return jnp.sort(raw, axis=1) if fit._n_outputs else fit.loss.inverse_link(raw)


@program()
def predict_raw(fit: LinearFit, X: NewTable, fit_index: Data | None, offset: Data | None) -> Array:
    """The `(n,)` or `(n, K)` predictions before the link."""
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(predict_raw, (0, None, None, _axis_of_quantiles(offset)), 1)(
            fit, X, fit_index, offset
        )
    raw = by_row(fit._y_centre, fit_index) + _raw_less_centre(fit, X, fit_index)
    return raw if offset is None else raw + offset


def _axis_of_quantiles(offset: Data | None) -> int | None:
    """Quantiles share an `(n,)` offset, but each has its own absorbed effects."""
    return 1 if offset is not None and offset.ndim == 2 else None


def _raw_less_centre(fit: LinearFit, X: NewTable, fit_index: Data | None) -> Array:
    """The `(n,)` or `(n, K)` raw predictions less `_y_centre`, without any offset."""

    def products(coef: Array) -> Array:
        if isinstance(X, SparseRows):
            return X.centred_products(fit._x_centres, coef, fit_index)
        return (less_centres(fit, X, fit_index) * by_row(coef, fit_index)).sum(axis=1)

    base = by_row(fit._base, fit_index)
    if not fit._is_joint:
        return base + products(fit.coef)
    if isinstance(X, FloatPair) and fit_index is None:
        return base + dot(less_centres(fit, X, None), fit.coef.T)
    return base + jax.vmap(products, in_axes=-2, out_axes=1)(fit.coef)


def less_centres(fit: LinearFit, X: FloatPair, fit_index: Data | None) -> Array:
    """The `(n, p)` dense rows less the centres of the fit's columns."""
    centres = by_row(fit._x_centres, fit_index)
    return X.minus(centres[:, 0]) - centres[:, 1]


def by_row(field: Array, fit_index: Data | None) -> Array:
    """A field of the model with a leading axis of rows, which for a single fit has length 1."""
    return field[None] if fit_index is None else field.at[fit_index].get(mode="fill")


def _residuals_and_scale(
    fit: LinearFit,
    X: NewTable,
    y: FloatPair,
    fit_index: Data | None,
    offset: Data | None,
    sigma: Data | None,
) -> tuple[Array, Array]:
    """The `(n,)` residuals over any `sigma`, and the positive scale to judge them by."""
    residuals = y.minus(by_row(fit._y_centre, fit_index)) - _raw_less_centre(fit, X, fit_index)
    residuals = residuals if offset is None else residuals - offset
    residuals = residuals if sigma is None else residuals / jnp.where(sigma > 0, sigma, jnp.nan)
    # The exact rows of a fit with scale 0 still differ from it by rounding.
    scale = jnp.where(fit.scale > 0, fit.scale, 4 * fit._positive_scale)
    return residuals, by_row(scale, fit_index)


@program()
def diagnose(
    fit: LinearFit,
    X: NewTable,
    y: FloatPair,
    offset: Data | None,
    sigma: Data | None,
    weights: Array,
    dense_part: Data | None,
) -> Diagnostics:
    """For sparse rows, `dense_part` holds the centred columns that can have a robust spread."""
    columns = X.minus(fit._x_centres[0]) if isinstance(X, FloatPair) else jnp.asarray(dense_part)
    leverage, cutoff = robust_distances(columns, weights)
    if fit.loss.has_identity_link:
        residuals, scale = _residuals_and_scale(fit, X, y, None, offset, sigma)
        return Diagnostics(residuals=residuals / scale, leverage=leverage, cutoff=cutoff)
    raw = predict_raw(fit, X, None, offset)
    information = fit.loss.hessian(raw, fit.loss.inverse_link(raw))
    pearson = -fit.loss.gradient(raw, y.high) * jnp.sqrt(weights / information)
    if not fit.loss.is_likelihood:
        pearson /= jnp.sqrt(jnp.nanmean(jnp.where(weights > 0, pearson, jnp.nan) ** 2))
    return Diagnostics(residuals=pearson, leverage=leverage, cutoff=cutoff)


@program()
def outlier_weights(
    fit: LinearFit,
    X: NewTable,
    y: FloatPair,
    fit_index: Data | None,
    offset: Data | None,
    sigma: Data | None,
) -> Array:
    """`LinearFit.outlier_weights`."""
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        axes = 0, None, None, None, _axis_of_quantiles(offset), None
        return jax.vmap(outlier_weights, axes, 1)(fit, X, y, fit_index, offset, sigma)
    residuals, scale = _residuals_and_scale(fit, X, y, fit_index, offset, sigma)
    if fit._method.is_for_kink:
        return scale / jnp.maximum(jnp.abs(residuals), scale)

    loss = jax.tree.map(lambda leaf: by_row(jnp.asarray(leaf), fit_index), fit.loss)
    targets = jnp.zeros_like(y.high) if loss.is_residual else y.high
    targets = targets if sigma is None else targets / sigma
    psi = -loss.gradient(targets - residuals, targets)
    curvature = _inlier_curvature(loss, targets, jnp.where(residuals < 0, -scale, scale))
    is_tiny = jnp.abs(residuals) <= scale * jnp.where(by_row(fit.scale, fit_index) > 0, 1e-3, 1)
    is_inlier = is_tiny | (jnp.abs(psi) >= jnp.abs(residuals) * curvature)
    weights = jnp.where(is_inlier, 1, psi / jnp.where(is_inlier, 1, residuals * curvature))
    has_residuals = loss.aims_at_targets(targets, jnp.ones_like(targets))
    return jnp.where(jnp.isnan(residuals), jnp.nan, jnp.where(has_residuals, weights, 1))


def _inlier_curvature(loss: Loss, targets: Array, signed_scale: Array) -> Array:
    """`psi(r)/r` for an ordinary residual `r` with the sign of the `(n,)` `signed_scale`."""
    if not loss.is_users:
        return loss.hessian(targets, targets)
    # At the target itself a user's loss may have an infinite second derivative, none, or that of
    # the other side. So it is probed a little way off.
    least = 4 * jnp.finfo(targets.dtype).eps * jnp.abs(targets)
    small = jnp.sign(signed_scale) * jnp.maximum(jnp.abs(signed_scale) / 1e4, least)
    curvature = loss.hessian(targets - small, targets)
    is_parabola = jnp.abs(loss.hessian(targets - 2 * small, targets) - curvature) < curvature / 100
    at_one_scale = -loss.gradient(targets - signed_scale, targets) / signed_scale
    return jnp.where(is_parabola, curvature, at_one_scale)
