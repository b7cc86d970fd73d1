"""The fitted linear model, and the compiled programs that apply it to rows."""

import functools
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import sparse

from jaxfit._data.arrays import as_vector, like
from jaxfit._data.dataset import as_new_offset, as_offset
from jaxfit._data.frames import as_fitted_table
from jaxfit._data.precision import (
    Data,
    FloatPair,
    as_float_pair,
    centred,
    choose_centres,
    combine_in_jax,
    copy_if_numpy,
    is_blurred,
    narrow,
)
from jaxfit._data.rows import SMALL_COLUMNS, in_blocks, is_small, on_host, padded_to, widened
from jaxfit._data.sparse import is_sparse
from jaxfit._data.weights import read_weights
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.diagnostics import Diagnostics, robust_distances
from jaxfit._linear.effects import Absorbed
from jaxfit._linear.labels import Labels
from jaxfit._linear.sparse import SparseRows, filled_columns, in_one_block
from jaxfit._linear.summary import LINEAR_ADVICE, Estimate, require_single_fit, summary_text
from jaxfit._model import at_own_precision, column_labels
from jaxfit._parallel.devices import is_hidden, is_spread
from jaxfit._parallel.mesh import on_mesh_of, retyped
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe
from jaxfit.losses import Loss
from jaxfit.losses._baseline import Baseline

_Table = FloatPair | SparseRows
"""The `(n, p)` rows to predict, as compiled programs take them."""
_SMALL_BLOCK_ROWS = 1024
"""A small table is predicted in blocks of this many rows, each of which costs about as much to
compute as to send."""
_NOT_FOR_PREDICTIONS = (
    *("_column_names", "_labels", "_method", "_errors", "_root", "_middle", "_error_dofs", "_dof"),
    *("scale", "n_steps", "rank", "r_squared", "deviance", "dispersion", "l1", "_y_spread"),
    *("_positive_scale", "_on_bound", "_penalised", "_group", "_n_rows", "_n_clusters"),
)


class _NewRows(NamedTuple):
    """The checked arguments of a prediction."""

    table: Data | sparse.csr_array
    fit_index: Data | None
    """`(n,)`, which fit of a batch of groups each row belongs to. None for a single fit."""
    offset: Data | None


class LinearFit(Estimate):
    """`X @ coef + intercept`, as returned by `fit_linear`, `fit_mm`, `fit_groups` and `fit_path`.

    An immutable pytree. For groups, a path, several quantiles or a `vmap`, every array has a
    leading axis of fits.

    Attributes:
        coef: `(p,)`.
        scale: the noise's standard deviation, estimated robustly unless the loss is `Squared`.
            It is 0 if over half the rows are fitted exactly, and 1 for a loss with a link. In a
            fit with `sigma` it counts sigmas, and so is near 1 if those are right.
        loss: the training loss, with the fitted scale bound.
        status: why the solver stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        rank: how many coefficients, the intercept among them, the data determines.
        l1: the L1 penalty.
        r_squared: the share of the targets' variation that the fit explains. It is robust unless
            the loss is `Squared` or has a kink, and NaN for a loss with a link.
        deviance: for a loss with a link, twice the loss beyond that of a perfect fit.
        dispersion: for `Gamma` and `Tweedie`, Pearson's estimate of `variance / mean**power`.
            None for a loss without one.
    """

    coef: Array
    l1: Array
    _base: Array
    """The prediction at the centres, relative to `_y_centre`."""
    _y_centre: Array
    """What was taken from 64-bit targets before they were rounded."""
    _y_spread: Array
    """A robust standard deviation of the targets, by which to judge rounding in predictions."""
    _x_centres: Array
    """`(2, p)`. Each column's centre, in two parts that together hold more digits than a float."""
    _penalised: Array
    """Whether a penalty biases the coefficients, so that they have no standard errors."""
    _group: Array
    """The position in `_labels`. As a leaf, it follows its fit when a batch is indexed."""
    _absorbed: Absorbed | None = None
    _is_fitted: Array | None = None
    """For a loss of several outputs, or without an intercept of its own: flags in the shape of
    `_errors`, which are False for each coefficient that the model holds at zero."""
    _baseline: Baseline | None = None
    _output_names: tuple[Hashable, ...] | None = static(default=None)
    """A classifier's classes."""
    _column_names: tuple[Hashable, ...] | None = static(default=None)
    _labels: Labels | None = static(default=None)
    _has_offset: bool = static(default=False)
    _has_sigma: bool = static(default=False)
    _has_outputs: bool = static(default=False)
    """Whether a batch holds the quantiles of one call, which predict together."""

    @property
    @at_own_precision
    def intercept(self) -> Array:
        """The raw prediction where every column is 0."""
        return _on_small_arrays(_intercept, self.coef, self._x_centres, self._y_centre, self._base)

    @property
    def groups(self) -> np.ndarray | None:
        """After `fit_groups`, the labels: entry `i` names fit `i`. Otherwise None."""
        if self._labels is None:
            return None
        return self._labels.values[slice(None) if is_traced(self._group) else self._group]

    @property
    @at_own_precision
    def stderr(self) -> Array:
        """`(p,)` standard errors of `coef`. An invalid one is NaN, and a warning says why."""
        return self._warn_if_missing(_on_small_arrays(lambda errors: errors[..., 1:], self._errors))

    @property
    @at_own_precision
    def intercept_stderr(self) -> Array:
        """The standard error of `intercept`."""
        return self._warn_if_missing(_on_small_arrays(lambda errors: errors[..., 0], self._errors))

    @at_own_precision
    def conf_int(self, level: ArrayLike = 0.95) -> Array:
        """`(p + 1, 2)` lower and upper confidence limits, intercept first.

        They use Student's t, whose degrees of freedom are the rows less the rank. With `clusters`
        they are Bell and McCaffrey's, or for classical errors the clusters less one. The classical
        errors of a likelihood, such as Poisson's, use the normal.
        """
        estimates = jnp.concatenate([self.intercept[..., None], self.coef], -1)
        return self._confidence_limits(estimates, level)

    @at_own_precision
    def predict(
        self, X: ArrayLike, groups: ArrayLike | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """`(n,)` predictions for an `(n, p)` table, dense or sparse, on the target's scale.

        For `K` quantiles they are `(n, K)`, and sorted in each row. After `fit_groups`, the `(n,)`
        labels `groups` say which fit each row belongs to. A fit with an `offset` needs one here.
        """
        return self._evaluate(_predict, X, groups, offset)

    @at_own_precision
    def predict_raw(
        self, X: ArrayLike, groups: ArrayLike | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """`X @ coef + intercept + offset`: log-odds for `Logistic`, a logarithm for `Poisson`."""
        return self._evaluate(_predict_raw, X, groups, offset)

    @at_own_precision
    def outlier_weights(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        sigma: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Array:
        """`(n,)` robustness weights: each row's gradient, as a share of that in least squares.

        For a residual `r` that is `psi(r)/r`: 1 for an ordinary row, and near 0 for an outlier. A
        loss that is not a parabola near the target is measured against its gradient at
        `r = scale`, which for absolute and quantile loss gives `min(1, scale/|r|)`. A loss with a
        link discounts no row. A fit with `sigma` needs the rows' `(n,)` sigmas here.
        """
        rows = self._read_rows(X, groups, offset)
        targets, offset_left = self._read_targets(y, rows)
        sigmas = self._read_sigma(sigma, rows)
        weights = _outlier_weights(
            self, _as_table(rows.table), targets, rows.fit_index, offset_left, sigmas
        )
        return on_mesh_of(X, weights)

    @at_own_precision
    def diagnose(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        sigma: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Diagnostics:
        """Each row's standardised residual and robust leverage, for `(n, p)` rows and `(n,)` y.

        A fit with `sigma` or an `offset` needs those of the rows here.
        """
        self._require_one_fit()
        rows = self._read_rows(X, None, offset)
        table = rows.table
        relative, ones = read_weights(sample_weight, None, ("X", table))
        targets, offset_left = self._read_targets(y, rows)
        weights = ones if relative is None else relative
        dense_part, n_dense = None, table.shape[1]
        if is_sparse(table):
            # Leverage leaves out a column that is zero in half the rows.
            filled = filled_columns(table, np.asarray(weights), 0.49)
            dense_part, n_dense = (
                centred(filled, choose_centres(filled, weights)),
                filled.shape[1] - 1,
            )
        if n_dense > MOST_COLUMNS:
            raise ValueError(
                f"diagnose takes up to {MOST_COLUMNS} dense columns, and X has {n_dense}."
            )
        sigmas = self._read_sigma(sigma, rows)
        return _diagnose(
            self, _as_table(table), targets, offset_left, sigmas, narrow(weights), dense_part
        )

    @at_own_precision
    def summary(self) -> str:
        """A table of the coefficients, their errors, 95% intervals and tests, with notes."""
        if self._n_outputs and not is_traced(self):
            fits = (jax.tree.map(itemgetter(i), self) for i in range(self._n_outputs))
            return "\n\n".join(fit.summary() for fit in fits)
        require_single_fit(self)
        names = ["intercept", *column_labels(self, self._n_columns)]
        return summary_text(self, names, np.append(self.intercept, self.coef), LINEAR_ADVICE)

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels of the `p` columns, if the fit was given a dataframe."""
        return self._column_names

    @property
    def params(self) -> dict[str, Array]:
        """The trainable floats: `"coef"`, and `"base"`, which shifts every raw prediction."""
        return {"base": self._base, "coef": self.coef}

    @at_own_precision
    def with_params(self, params: object) -> Self:
        """This model with other `params`. The scale and the errors stay those of the fit."""
        checked = like(params, self.params)
        return self._replace(_base=checked["base"], coef=checked["coef"])

    def __repr__(self) -> str:
        return describe("LinearFit", self.status, coef=self.coef, scale=self.scale)

    @property
    def _root_of_estimates(self) -> Array:
        at_centres = (self._x_centres.sum(axis=-2)[..., None] * self._root[..., 1:, :]).sum(axis=-2)
        return self._root.at[..., 0, :].subtract(at_centres)

    @property
    def _n_columns(self) -> int:
        return self.coef.shape[-1]

    @property
    def _n_outputs(self) -> int:
        """How many quantiles predict together, or 0 for one prediction in each row."""
        return len(self.status) if self._has_outputs and self.status.ndim == 1 else 0

    def _less_centre(self) -> tuple[Self, np.ndarray]:
        """A model of the targets less their centre, and that centre, to add back in float64."""
        centre = np.asarray(self._y_centre)
        return self._replace(_y_centre=np.zeros_like(centre)), centre

    def _read_rows(self, X: object, groups: object, offset: object) -> _NewRows:
        table = on_host(as_fitted_table(X, self._n_columns, self._column_names))
        is_grouped = self._labels is not None and self._base.ndim == 1
        offsets = as_new_offset(offset, self._has_offset, table)
        if not (is_grouped or self._n_outputs):
            self._require_one_fit()
        if is_grouped and groups is None:
            raise ValueError(
                "This LinearFit holds one fit for each group, so pass each row's label as groups."
            )
        if not is_grouped and groups is not None:
            raise ValueError("groups is for the result of fit_groups, and this is a single fit.")
        fit_index = None
        if is_grouped and self._labels is not None:
            fit_index = self._labels.find(groups, table.shape[0], self._group)
        return _NewRows(table=table, fit_index=fit_index, offset=offsets)

    def _read_targets(self, y: object, rows: _NewRows) -> tuple[FloatPair, Array | None]:
        """The targets, and the offset unless it could be taken from them before rounding."""
        targets, offset = as_vector(y, "y", ("X", rows.table)), rows.offset
        if offset is not None and self.loss.is_residual and not combine_in_jax(targets, offset):
            targets, offset = np.asarray(targets, np.float64) - np.asarray(offset), None
        return as_float_pair(targets), None if offset is None else narrow(offset)

    def _read_sigma(self, sigma: object, rows: _NewRows) -> Data | None:
        if sigma is None and self._has_sigma:
            raise ValueError(
                "This model was fitted with sigma, so it judges each row by its own: pass sigma=."
            )
        if sigma is not None and not self._has_sigma:
            raise ValueError("This model was fitted without sigma, so leave it out here too.")
        sigmas = as_offset(sigma, ("X", rows.table), name="sigma")
        return None if sigmas is None else narrow(sigmas)

    def _evaluate(
        self, predict: Callable[..., Array], X: object, groups: object, offset: object
    ) -> Array:
        """Apply the program `predict` to the rows: whole if JAX holds them, or else in blocks."""
        rows = self._read_rows(X, groups, offset)
        table, fit_index = rows.table, rows.fit_index
        rounded_offset = None if rows.offset is None else rows.offset.astype(self._dtype)
        if isinstance(table, Array) or is_hidden(rows.offset) or is_traced(self) or is_spread(self):
            return on_mesh_of(X, predict(self, _as_table(table), fit_index, rounded_offset))
        magnitude = np.abs(self._y_centre)
        if rounded_offset is not None and self.loss.has_identity_link:
            magnitude += np.fmax.reduce(np.abs(rounded_offset), initial=0)
        if not is_blurred(magnitude, self._y_spread):
            return _in_parts(predict, self, table, fit_index, rounded_offset)
        # Float32 would lose the predictions' variation beside their size, so the host adds the
        # large parts, and returns a NumPy array of float64.
        centred_fit, centre = self._less_centre()
        variation = _in_parts(predict, centred_fit, table, fit_index, None)
        values = np.asarray(variation, float) + (centre if fit_index is None else centre[fit_index])
        return values if rows.offset is None else (values.T + np.asarray(rows.offset)).T


def _on_small_arrays(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, by NumPy where it can. JAX would compile for each number of columns."""
    if is_traced(arrays) or any(getattr(array, "committed", False) for array in arrays):
        return function(*arrays)
    with np.errstate(all="ignore"):
        return jax.device_put(np.asarray(function(*map(np.asarray, arrays))))


def _intercept(coef: Array, x_centres: Array, y_centre: Array, base: Array) -> Array:
    at_centres = (x_centres * coef[..., None, :]).sum(axis=-1)
    return (y_centre - at_centres[..., 0]) + (base - at_centres[..., 1])


def _in_parts(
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
            results.append(
                predict(fit, jax.tree.map(block, pair), None, jax.tree.map(block, offset))
            )
        return jax.device_put(np.concatenate(results)[:n])


def _small_block(values: Data, first: int) -> np.ndarray:
    """The `_SMALL_BLOCK_ROWS` rows from `first` on of a vector, or of a table and its padding."""
    given = np.asarray(values)[first : first + _SMALL_BLOCK_ROWS]
    return padded_to(given, (_SMALL_BLOCK_ROWS, SMALL_COLUMNS)[: given.ndim])


def _as_table(table: Data | sparse.csr_array) -> _Table:
    return (
        SparseRows.of(table, table.shape[0])
        if is_sparse(table)
        else as_float_pair(copy_if_numpy(table))
    )


@program()
def _predict(fit: LinearFit, X: _Table, fit_index: Data | None, offset: Data | None) -> Array:
    raw = _predict_raw(fit, X, fit_index, offset)
    # Sorting quantiles that cross never raises their summed pinball loss.
    return jnp.sort(raw, axis=1) if fit._n_outputs else fit.loss.inverse_link(raw)


@program()
def _predict_raw(fit: LinearFit, X: _Table, fit_index: Data | None, offset: Data | None) -> Array:
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(_predict_raw, (0, None, None, None), 1)(fit, X, fit_index, offset)
    raw = _by_row(fit._y_centre, fit_index) + _raw_less_centre(fit, X, fit_index)
    return raw if offset is None else raw + offset


def _raw_less_centre(fit: LinearFit, X: _Table, fit_index: Data | None) -> Array:
    """The `(n,)` raw predictions less `_y_centre`, without any offset."""
    base = _by_row(fit._base, fit_index)
    if isinstance(X, SparseRows):
        return base + X.centred_products(fit._x_centres, fit.coef, fit_index)
    centres = _by_row(fit._x_centres, fit_index)
    terms = (X.minus(centres[:, 0]) - centres[:, 1]) * _by_row(fit.coef, fit_index)
    return base + terms.sum(axis=1)


def _by_row(field: Array, fit_index: Data | None) -> Array:
    """A field of the model with a leading axis of rows, which for a single fit has length 1."""
    return field[None] if fit_index is None else field.at[fit_index].get(mode="fill")


def _residuals_and_scale(
    fit: LinearFit,
    X: _Table,
    y: FloatPair,
    fit_index: Data | None,
    offset: Data | None,
    sigma: Data | None,
) -> tuple[Array, Array]:
    """The `(n,)` residuals over any `sigma`, and the positive scale to judge them by."""
    residuals = y.minus(_by_row(fit._y_centre, fit_index)) - _raw_less_centre(fit, X, fit_index)
    residuals = residuals if offset is None else residuals - offset
    residuals = residuals if sigma is None else residuals / jnp.where(sigma > 0, sigma, jnp.nan)
    # The exact rows of a fit with scale 0 still differ from it by rounding.
    scale = jnp.where(fit.scale > 0, fit.scale, 4 * fit._positive_scale)
    return residuals, _by_row(scale, fit_index)


@program()
def _diagnose(
    fit: LinearFit,
    X: _Table,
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
    raw = _predict_raw(fit, X, None, offset)
    information = fit.loss.hessian(raw, fit.loss.inverse_link(raw))
    pearson = -fit.loss.gradient(raw, y.high) * jnp.sqrt(weights / information)
    if not fit.loss.is_likelihood:
        pearson /= jnp.sqrt(jnp.nanmean(jnp.where(weights > 0, pearson, jnp.nan) ** 2))
    return Diagnostics(residuals=pearson, leverage=leverage, cutoff=cutoff)


@program()
def _outlier_weights(
    fit: LinearFit,
    X: _Table,
    y: FloatPair,
    fit_index: Data | None,
    offset: Data | None,
    sigma: Data | None,
) -> Array:
    fit = retyped(fit, jax.typeof(X.high).sharding.mesh)
    if fit._n_outputs:
        return jax.vmap(_outlier_weights, (0, None, None, None, None, None), 1)(
            fit, X, y, fit_index, offset, sigma
        )
    residuals, scale = _residuals_and_scale(fit, X, y, fit_index, offset, sigma)
    if fit._method.is_for_kink:
        return scale / jnp.maximum(jnp.abs(residuals), scale)

    loss = jax.tree.map(lambda leaf: _by_row(jnp.asarray(leaf), fit_index), fit.loss)
    targets = jnp.zeros_like(y.high) if loss.is_residual else y.high
    targets = targets if sigma is None else targets / sigma
    psi = -loss.gradient(targets - residuals, targets)
    curvature = _inlier_curvature(loss, targets, jnp.where(residuals < 0, -scale, scale))
    is_tiny = jnp.abs(residuals) <= scale * jnp.where(_by_row(fit.scale, fit_index) > 0, 1e-3, 1)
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
