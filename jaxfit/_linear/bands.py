"""Pointwise confidence bands for a model's predictions, by the delta method.

A raw prediction whose gradient in the estimates is `g` has the variance `v @ middle @ v`, for
`v = g @ root`. The limits are set on the raw scale and then taken through the inverse link, so that
those of a probability stay between 0 and 1.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import sparse

from jaxfit._data.arrays import as_scalar
from jaxfit._data.precision import Data, FloatPair
from jaxfit._data.rows import in_blocks
from jaxfit._data.sparse import is_sparse
from jaxfit._kernels import dot
from jaxfit._linear.predictions import as_rows, less_centres
from jaxfit._linear.significance import critical_value, least_share
from jaxfit._parallel.devices import is_hidden, is_spread
from jaxfit._parallel.mesh import retyped, row_by_row
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import warn
from jaxfit.losses import Distribution, Loss
from jaxfit.losses._base import overrides
from jaxfit.losses._functions import PROBABILITY

if TYPE_CHECKING:
    from jaxfit._linear.estimate import Estimate
    from jaxfit._linear.model import LinearFit

_MOST_CELLS = 2**22
"""The most numbers that the rows in hand may take, where each row needs a matrix of its own."""


def curve_band(
    fit: Estimate, curve: Callable[[Array], Array], offsets: Array | None, level: ArrayLike
) -> Array:
    """The `(n, 2)` limits, for the function from the `(k,)` estimates to `(n,)` raw predictions."""
    factors = jnp.asarray(_critical_values(fit, level))
    gradients, raw = jax.jacfwd(lambda at: (curve(at),) * 2, has_aux=True)(fit._estimates)
    margins = _curve_margins(gradients.reshape(-1, len(factors)), fit._root, fit._middle, factors)
    _warn_if_missing(fit, raw.ravel(), margins)
    return _limits(fit.loss, raw if offsets is None else raw + offsets, margins.reshape(raw.shape))


def linear_band(
    fit: LinearFit,
    table: Data | sparse.csr_array,
    fit_index: Data | None,
    raw: Data,
    level: ArrayLike,
) -> Data:
    """The `(n, 2)` or `(n, K, 2)` limits, for the rows that have these `raw` predictions."""
    loss = fit.loss
    is_mixed = overrides(loss, "inverse_link") and loss.is_users
    if fit._is_joint and is_mixed and not isinstance(loss, Distribution):
        raise TypeError(
            f"confidence_band takes limits through a link, but the inverse_link of {loss!r} may "
            "mix its outputs. Declare a link in its place, or bootstrap."
        )
    factors = _critical_values(fit, level)
    if fit._root.shape[-1]:
        margins = _margins_of_rows(fit, factors, table, fit_index, raw.astype(fit._dtype))
    else:
        margins = jnp.full(raw.shape, jnp.nan, fit._dtype)
    _warn_if_missing(fit, raw, margins)
    # Raw predictions come as NumPy's float64 where float32 would blur them.
    is_float64 = isinstance(raw, np.ndarray) and not is_traced(margins)
    if not is_float64:
        return _limits(loss, cast(Array, raw), margins, are_quantiles=bool(fit._n_outputs))
    with jax.enable_x64(True), jax.core.eval_context():
        return np.asarray(
            _limits(loss, cast(Array, raw), margins, are_quantiles=bool(fit._n_outputs))
        )


def _critical_values(fit: Estimate, level: ArrayLike) -> Data:
    """Student's factor for each of the `(k,)` estimates, or NaN for one that lacks its error."""
    values = critical_value(as_scalar(level, "level", PROBABILITY), fit._test_dof)
    xp = jnp if is_traced((values, fit)) else np
    return xp.where(xp.isnan(xp.asarray(fit._errors)), xp.nan, values).astype(fit._dtype)


def _warn_if_missing(fit: Estimate, raw: Data, margins: Array) -> None:
    """Say why a row that has a prediction has no band."""
    if is_traced((raw, margins)) or not _lacks_margin(raw.astype(margins.dtype), margins):
        return
    reason = fit._why_missing() or (
        "the variance is lost in rounding, as it is with very few clusters, or in a model from a "
        "file before format 8 whose columns lie far from zero"
    )
    warn(f"confidence_band is NaN where {reason}.")


def _lacks_margin(raw: Data, margins: Array) -> bool:
    xp = jnp if is_spread((raw, margins)) else np
    with jax.core.eval_context():
        return bool((xp.isnan(xp.asarray(margins)) & xp.isfinite(xp.asarray(raw))).any())


def _margins_of_rows(
    fit: LinearFit, factors: Data, table: Data | sparse.csr_array, fit_index: Data | None, raw: Data
) -> Array:
    """`_linear_margins` for a table: whole if JAX holds it, or else in dense blocks."""
    n, p = table.shape
    if is_sparse(table):
        size = max(_MOST_CELLS // p, 1)
        blocks = (slice(first, first + size) for first in range(0, max(n, 1), size))
        parts = [
            _margins_of_rows(
                fit,
                factors,
                table[b].toarray(),
                None if fit_index is None else fit_index[b],
                raw[b],
            )
            for b in blocks
        ]
        return jnp.concatenate(parts)
    if isinstance(table, Array) or is_hidden((raw, factors, fit_index)) or is_spread(fit):
        return row_by_row(_linear_margins, (fit, factors), (as_rows(table), fit_index, raw))
    return in_blocks(
        lambda *rows: _linear_margins((fit, factors), rows), table, fit_index, np.asarray(raw)
    )


@program()
def _linear_margins(
    model: tuple[LinearFit, Data], new_rows: tuple[FloatPair, Data | None, Array]
) -> Array:
    """Half the width of each row's band, in the shape of the raw predictions.

    For `Softmax` it is in log-odds. `model` is the fit and its `_critical_values`. `new_rows` is
    the table, each row's position in a batch of groups, and the raw predictions.
    """
    X, fit_index, raw = new_rows
    fit, factors = retyped(model, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(_linear_margins, (0, (None, None, 1)), 1)((fit, factors), new_rows)
    p, k = fit._n_columns, fit._errors.shape[-1]

    def of_row(row: tuple[Array, Array, Array, Data | None]) -> Array:
        values, centred, raw, index = row
        root, middle, by_estimate = (
            jnp.asarray(part) if index is None else jnp.asarray(part)[index]
            for part in (fit._root, fit._middle, factors)
        )
        root, by_estimate = root.reshape(-1, p + 1, k), by_estimate.reshape(-1, p + 1)
        loadings = root[:, 0] + jnp.einsum("p,opk->ok", centred, root[:, 1:], precision="highest")
        # A constant column has no error, and does no harm in a row that has its one value.
        is_harmless = (centred == 0)[None] & jnp.isnan(by_estimate[:, 1:])
        is_involved = jnp.pad(
            (values != 0)[None] & ~is_harmless, ((0, 0), (1, 0)), constant_values=1
        )
        factor = _largest(by_estimate, is_involved)
        if fit.loss.link == "softmax" and fit._is_joint:
            loadings -= dot(jax.nn.softmax(_other_classes(raw)), loadings)
            factor = _largest(factor, True)
        return (factor * _deviations(loadings, middle)).reshape(raw.shape)

    rows = X.high, less_centres(fit, X, fit_index), raw, fit_index
    cells_per_row = k * (k // (p + 1) if fit_index is None else k)
    if cells_per_row == k or len(raw) * cells_per_row <= _MOST_CELLS:
        return jax.vmap(of_row)(rows)
    return lax.map(of_row, rows, batch_size=max(_MOST_CELLS // cells_per_row, 1))


@program()
def _curve_margins(gradients: Array, root: Array, middle: Array, factors: Array) -> Array:
    if not root.size:
        return jnp.full(len(gradients), jnp.nan, gradients.dtype)
    return _largest(factors[None], gradients != 0) * _deviations(dot(gradients, root), middle)


def _largest(factors: Array, is_involved: Array | bool) -> Array:
    """The largest critical value among the estimates involved, or NaN if one has none.

    With clusters each estimate has its own degrees of freedom, and a band takes the fewest.
    """
    involved = jnp.where(is_involved, factors, 0)
    return jnp.where(jnp.isnan(involved).any(axis=-1), jnp.nan, involved.max(axis=-1))


def _deviations(loadings: Array, middle: Array) -> Array:
    """`sqrt(v @ middle @ v)` for each row `v`, without overflow. NaN if it is lost in rounding."""
    sizes = lax.stop_gradient(jnp.abs(loadings).max(axis=-1))
    scaled = loadings / jnp.where(sizes == 0, 1, sizes)[:, None]
    variances = (dot(scaled, middle) * scaled).sum(axis=-1)
    terms = (dot(jnp.abs(scaled), jnp.abs(middle)) * jnp.abs(scaled)).sum(axis=-1)
    is_lost = variances < least_share(middle.dtype) * terms
    deviations = sizes * jnp.sqrt(jnp.where((sizes == 0) | is_lost, 1, variances))
    return jnp.where(is_lost, jnp.nan, deviations)


def _other_classes(raw: Array) -> Array:
    """`(..., K, K)`: for each class, the raw predictions with its own set to minus infinity."""
    is_own = jnp.eye(raw.shape[-1], dtype=bool).reshape((1,) * (raw.ndim - 1) + raw.shape[-1:] * 2)
    return jnp.where(is_own, -jnp.inf, raw[..., None, :])


@program("are_quantiles")
def _limits(loss: Loss, raw: Array, margins: Array, are_quantiles: bool = False) -> Array:
    """The lower and upper limits along a new last axis, on the scale of `predict`."""

    def transformed(values: Array) -> Array:
        if are_quantiles:
            # Sorting the limits as `predict` sorts the quantiles keeps each within its own.
            in_order = jnp.sort(jnp.where(jnp.isnan(margins), raw, values), axis=1)
            return jnp.where(jnp.isnan(margins), jnp.nan, in_order)
        return jax.nn.sigmoid(values) if is_softmax else loss.inverse_link(values)

    if is_softmax := loss.link == "softmax" and raw.ndim > 1:
        raw = raw - jax.nn.logsumexp(_other_classes(raw), axis=-1)
    below, above = transformed(raw - margins), transformed(raw + margins)
    # A user's inverse link may fall.
    return jnp.stack([jnp.minimum(below, above), jnp.maximum(below, above)], axis=-1)
