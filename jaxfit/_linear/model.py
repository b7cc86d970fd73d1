"""The fitted linear model. `predictions.py` has the compiled programs that apply it to rows."""

from collections.abc import Callable, Hashable
from operator import itemgetter
from types import ModuleType
from typing import Any, NamedTuple, Self, cast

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
    is_blurred,
    narrow,
)
from jaxfit._data.rows import on_host
from jaxfit._data.sparse import is_sparse
from jaxfit._data.spelling import printable
from jaxfit._data.weights import read_weights
from jaxfit._linear import predictions
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.bands import linear_band
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.effects import Absorbed, FixedEffects
from jaxfit._linear.estimate import Estimate
from jaxfit._linear.labels import Labels
from jaxfit._linear.predictions import as_rows, in_parts
from jaxfit._linear.sparse import filled_columns
from jaxfit._linear.summary import LINEAR_ADVICE, notes_on_effects, summary_text
from jaxfit._model import at_own_precision, column_labels
from jaxfit._parallel.devices import is_hidden, is_spread
from jaxfit._parallel.mesh import on_mesh_of
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe
from jaxfit.losses._baseline import Baseline, survival_curves
from jaxfit.losses._likelihoods import LocationScale


class _NewRows(NamedTuple):
    """The checked arguments of a prediction."""

    table: Data | sparse.csr_array
    fit_index: Data | None
    """`(n,)`, which fit of a batch of groups each row belongs to. None for a single fit."""
    offset: Data | None
    """The rows' offsets plus their absorbed effects: `(n,)`, or `(n, K)` for `K` outputs."""


class LinearFit(Estimate):
    """`X @ coef + intercept`, as returned by `fit_linear`, `fit_mm`, `fit_groups` and `fit_path`.

    An immutable pytree. For groups, a path, several quantiles or a `vmap`, every array has a
    leading axis of fits.

    Attributes:
        coef: `(p,)`, or `(K, p)` for a loss of `K` outputs.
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
    _entry_signs = "="

    @property
    @at_own_precision
    def intercept(self) -> Array:
        """The raw prediction where every column is 0: a scalar, or `(K,)` for `K` outputs.

        With absorbed effects it is that of the average level. For `Cox` and `Ranking` it is not
        fitted, and makes the average training row's raw prediction 0.
        """
        return _on_small_arrays(_intercept, self.coef, self._x_centres, self._y_centre, self._base)

    @property
    @at_own_precision
    def effects(self) -> dict[Hashable, FixedEffects]:
        """The effects of each column of `absorb`, by its name or else its position."""
        columns = () if self._absorbed is None else self._absorbed.effects
        return {column.name: column._without_spare_levels() for column in columns}

    @property
    def groups(self) -> np.ndarray | None:
        """After `fit_groups`, the labels: entry `i` names fit `i`. Otherwise None."""
        if self._labels is None:
            return None
        return self._labels.values[slice(None) if is_traced(self._group) else self._group]

    @property
    @at_own_precision
    def stderr(self) -> Array:
        """Standard errors in the shape of `coef`. An invalid one is NaN, and a warning says why."""
        return self._some_errors(slice(1, None))

    @property
    @at_own_precision
    def intercept_stderr(self) -> Array:
        """The standard error of `intercept`. With absorbed effects it is NaN."""
        return self._some_errors(0)

    @at_own_precision
    def conf_int(self, level: ArrayLike = 0.95) -> Array:
        """`(p + 1, 2)` lower and upper confidence limits, intercept first, or `(K, p + 1, 2)`.

        They use Student's t, whose degrees of freedom are the rows less the rank. With `clusters`
        they are Bell and McCaffrey's, or for classical errors the clusters less one. The classical
        errors of a likelihood, such as Poisson's, use the normal.
        """
        limits = self._confidence_limits(level)
        return limits.reshape(*self._base.shape, -1, 2) if self._is_joint else limits

    @at_own_precision
    def predict(
        self,
        X: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Array:
        """`(n,)` predictions on the target's scale, or `(n, K)` for `K` outputs.

        Several quantiles are sorted in each row. `Softmax` gives probabilities, a `Distribution`
        its parameters, and `Cox` the hazard relative to the average training row's.

        Args:
            X: shape `(n, p)`, dense or sparse.
            groups: after `fit_groups`, the `(n,)` labels that say which fit each row belongs to.
            offset: shape `(n,)` or `(n, K)`, or one number, if the model was fitted with one.
            absorb: the rows' labels, if the model was fitted with `absorb`. Named columns are
                picked by name, so this may be a whole dataframe. One label serves all rows. A label
                that is missing or was not fitted gets the average level's effect, with a warning
                unless it is traced.
        """
        return self._evaluate(predictions.predict, X, self._read_rows(X, groups, offset, absorb))

    @at_own_precision
    def predict_raw(
        self,
        X: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Array:
        """`X @ coef.T + intercept`, plus any offset and effects: `predict` before the link.

        That is the log-odds for `Logistic`, and a logarithm for `Poisson`.
        """
        rows = self._read_rows(X, groups, offset, absorb)
        return self._evaluate(predictions.predict_raw, X, rows)

    @at_own_precision
    def confidence_band(
        self,
        X: ArrayLike,
        level: ArrayLike = 0.95,
        *,
        groups: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Data:
        """`(n, 2)` lower and upper confidence limits for `predict`, or `(n, K, 2)` for `K` outputs.

        They say how well each row's mean or quantile is known, and not where a new target may lie.
        They are set before the link, and for `Softmax` on each class's log-odds against the rest.
        A row that depends on a coefficient without a standard error gets NaN, with a warning.
        `groups` and `offset` are those of `predict`. A fit with `absorb` has no band.
        """
        if self._absorbed is not None:
            raise ValueError(
                "confidence_band needs the errors of the absorbed effects, which are not computed. "
                "Test the coefficients with wald_test, or fit the effects as indicator columns."
            )
        rows = self._read_rows(X, groups, offset, absorb)
        raw = self._evaluate(predictions.predict_raw, rows.table, rows)
        band = linear_band(self, rows.table, rows.fit_index, raw, level)
        return on_mesh_of(X, cast(Array, band))

    @at_own_precision
    def predict_distribution(
        self,
        X: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Any:
        """The distributions of the `n` rows' targets, as in `Ensemble.predict_distribution`."""
        raw = self.predict_raw(X, groups, offset=offset, absorb=absorb)
        self._require_one_fit()
        return self.loss.predictive_distribution(raw)

    @at_own_precision
    def predict_survival(
        self,
        X: ArrayLike,
        times: ArrayLike,
        *,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Data:
        """`(n, T)`: the probability that each row's time is later than each of the `(T,)` times.

        It serves `Cox` and the distributions, as `Ensemble.predict_survival` does.
        """
        self._require_one_fit()
        raw = self.predict_raw(X, offset=offset, absorb=absorb)
        return survival_curves(self.loss, self._baseline, raw, times)

    @at_own_precision
    def outlier_weights(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        sigma: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        absorb: object = None,
    ) -> Array:
        """`(n,)` robustness weights: each row's gradient, as a share of that in least squares.

        For a residual `r` that is `psi(r)/r`: 1 for an ordinary row, and near 0 for an outlier. A
        loss that is not a parabola near the target is measured against its gradient at
        `r = scale`, which for absolute and quantile loss gives `min(1, scale/|r|)`. A loss with a
        link discounts no row. A fit with `sigma` needs the rows' `(n,)` sigmas here.
        """
        self._require_residuals("outlier_weights")
        rows = self._read_rows(X, groups, offset, absorb)
        targets, offset_left = self._read_targets(y, rows)
        sigmas = self._read_sigma(sigma, rows)
        weights = predictions.outlier_weights(
            self, as_rows(rows.table), targets, rows.fit_index, offset_left, sigmas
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
        absorb: object = None,
    ) -> Diagnostics:
        """Each row's standardised residual and robust leverage, for `(n, p)` rows and `(n,)` y.

        A fit with `sigma`, an `offset` or `absorb` needs those of the rows here.
        """
        self._require_one_fit()
        self._require_residuals("diagnose")
        rows = self._read_rows(X, None, offset, absorb)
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
        return predictions.diagnose(
            self, as_rows(table), targets, offset_left, sigmas, narrow(weights), dense_part
        )

    @at_own_precision
    def summary(self) -> str:
        """The coefficients, their errors, 95% intervals and tests as text, with notes on the fit.

        It leaves out coefficients that are not fitted, and most levels of a large category.
        `table` has them all.
        """
        if self._n_outputs and not is_traced(self):
            fits = (jax.tree.map(itemgetter(i), self) for i in range(self._n_outputs))
            return "\n\n".join(fit.summary() for fit in fits)
        return summary_text(self, LINEAR_ADVICE)

    @property
    def column_names(self) -> tuple[Hashable, ...] | None:
        """The labels of the `p` columns, if the fit was given a dataframe."""
        return self._column_names

    @property
    def params(self) -> dict[str, Any]:
        """The trainable floats: `"coef"`, and `"base"`, which shifts every raw prediction.

        With `absorb` there are `"effects"` too: a tuple with the values of each of its columns.
        """
        params: dict[str, Any] = {"base": self._base, "coef": self.coef}
        if self._absorbed is not None:
            params["effects"] = tuple(column.values for column in self._absorbed.effects)
        return params

    @at_own_precision
    def with_params(self, params: object) -> Self:
        """This model with other `params`. The scale and the errors stay those of the fit."""
        checked, absorbed = like(params, self.params), self._absorbed
        if absorbed is not None:
            pairs = zip(absorbed.effects, checked["effects"], strict=True)
            absorbed = absorbed._replace(effects=tuple(c._replace(values=v) for c, v in pairs))
        return self._replace(_base=checked["base"], coef=checked["coef"], _absorbed=absorbed)

    def __repr__(self) -> str:
        return describe("LinearFit", self.status, coef=self.coef, scale=self.scale)

    @property
    def _estimates(self) -> Array:
        def joined(intercept: Array, coef: Array) -> Array:
            xp = np if isinstance(coef, np.ndarray) else jnp
            return xp.concatenate([intercept[..., None], coef], -1).reshape(self._errors.shape)

        return _on_small_arrays(joined, self.intercept, self.coef)

    @property
    def _names(self) -> list[str]:
        return ["intercept", *column_labels(self, self._n_columns)]

    @property
    def _outputs(self) -> list[Hashable] | None:
        if not self._is_joint:
            return None
        names = self._output_names or getattr(self.loss, "parameters", None)
        if isinstance(self.loss, LocationScale):
            names = "location", "scale"
        n_outputs = self.coef.shape[-2]
        is_named = isinstance(names, tuple) and len(names) == n_outputs
        return list(names if names and is_named else range(n_outputs))

    @property
    def _is_free(self) -> Data:
        return super()._is_free if self._is_fitted is None else self._is_fitted

    @property
    def _batch_labels(self) -> tuple[str, Any]:
        if self._n_outputs and hasattr(self.loss, "q"):
            return "quantile", self.loss.q if is_traced(self.loss) else np.asarray(self.loss.q)
        if self.status.ndim == 1 and self._labels is not None:
            return "group", self.groups
        return super()._batch_labels

    def _about_origin(self, root: Array) -> Array:
        by_output = root.reshape(*self.status.shape, -1, self._n_columns + 1, root.shape[-1])
        centres = self._x_centres.sum(axis=-2)[..., None, :, None]
        by_output = by_output.at[..., 0, :].subtract((centres * by_output[..., 1:, :]).sum(axis=-2))
        return jnp.where(self._is_free[..., None], by_output.reshape(root.shape), 0)

    def _about_centres(self, xp: ModuleType, matrix: Data) -> tuple[Data, Data]:
        batch, p = self.status.shape, self._n_columns
        centres, coef, base, y_centre = (
            xp.asarray(array, matrix.dtype).reshape(*batch, 1, -1, size)
            for array, size in [
                (self._x_centres, p),
                (self.coef, p),
                (self._base, 1),
                (self._y_centre, 1),
            ]
        )
        by_output = matrix.reshape(*matrix.shape[:-1], -1, p + 1)
        first = by_output[..., :1]
        rest = (by_output[..., 1:] - first * centres[..., :1, :]) - first * centres[..., 1:, :]
        combinations = (first * (y_centre + base)).sum(axis=(-2, -1)) + (rest * coef).sum((-2, -1))
        return xp.concatenate([first, rest], axis=-1).reshape(matrix.shape), combinations

    def _notes(self) -> list[str]:
        notes = [] if self._absorbed is None else notes_on_effects(self._absorbed)
        if self._output_names and not self._is_joint:
            other, predicted = map(printable, self._output_names)
            notes.append(f"The coefficients give the log-odds of {predicted} against {other}.")
        return notes

    def _own_reasons(self, is_missing: np.ndarray) -> dict[str, Any]:
        is_penalised = np.asarray(self._penalised)[..., None]
        reasons = {"l1 or l2 biases the coefficients, so that intervals would miss": is_penalised}
        if self._absorbed is not None:
            taken = np.insert(np.asarray(self._absorbed.takes_column), 0, False, axis=-1)
            taken = np.tile(taken, is_missing.shape[-1] // taken.shape[-1])
            is_named = (taken & is_missing).reshape(-1, self._n_columns + 1).any(axis=0)
            names = [name for name, flag in zip(self._names, is_named, strict=True) if flag]
            reasons[f"the effects absorb a column, as they do {names}"] = taken
        return reasons

    @property
    def _is_joint(self) -> bool:
        """Whether one fit has several outputs, which are the axis of `coef` before the columns."""
        return self.coef.ndim > self.status.ndim + 1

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

    def _some_errors(self, columns: slice | int) -> Array:
        """The errors of these `columns` of each output's `p + 1` coefficients."""

        def chosen(values: Array) -> Array:
            return values.reshape(*self._base.shape, -1)[..., columns]

        is_wanted = np.zeros((*self._base.shape, self._n_columns + 1), bool)
        is_wanted[..., columns] = True
        self._warn_if_missing(is_wanted.reshape(self._errors.shape))
        return _on_small_arrays(chosen, self._errors)

    def _require_residuals(self, method: str) -> None:
        if self._is_joint or self._baseline is not None or self.loss.rows_interact:
            reason = "has several outputs" if self._is_joint else "compares rows with one another"
            raise TypeError(
                f"{method} needs one residual for each row, but {self.loss!r} {reason}. For the "
                "loss of each row, call fit.loss(fit.predict_raw(X), y)."
            )

    def _read_rows(self, X: object, groups: object, offset: object, absorb: object) -> _NewRows:
        table = on_host(as_fitted_table(X, self._n_columns, self._column_names))
        is_grouped = self._labels is not None and self.status.ndim == 1
        n_outputs = self.coef.shape[-2] if self._is_joint else 1
        offsets = as_new_offset(offset, self._has_offset, table, n_outputs)
        if offsets is not None and self._is_joint:
            offsets = self.loss._offsets_by_output(offsets)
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
        if self._absorbed is not None:
            effects = self._absorbed.of_rows(absorb, table.shape[0])
            if offsets is not None:
                offsets = offsets[:, None] if self._n_outputs else offsets
                if combine_in_jax(effects, offsets):
                    effects = effects + narrow(offsets)
                else:
                    effects = np.add(effects, offsets, dtype=np.float64)
            offsets = effects
        elif absorb is not None:
            raise ValueError("This model was fitted without absorb, so leave it out here too.")
        return _NewRows(table=table, fit_index=fit_index, offset=offsets)

    def _read_targets(self, y: object, rows: _NewRows) -> tuple[FloatPair, Array | None]:
        """The targets, and the offset unless it could be taken from them before rounding."""
        targets, offset = as_vector(y, "y", ("X", rows.table)), rows.offset
        is_shift = offset is not None and offset.ndim == 1 and self.loss.is_residual
        if offset is not None and is_shift and not combine_in_jax(targets, offset):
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

    def _evaluate(self, predict: Callable[..., Array], X: object, rows: _NewRows) -> Array:
        """Apply the program `predict` to the rows: whole if JAX holds them, or else in blocks."""
        table, fit_index = rows.table, rows.fit_index
        rounded_offset = None if rows.offset is None else rows.offset.astype(self._dtype)
        if isinstance(table, Array) or is_hidden(rows.offset) or is_traced(self) or is_spread(self):
            return on_mesh_of(X, predict(self, as_rows(table), fit_index, rounded_offset))
        shift, rest = None, rounded_offset
        if self._is_joint and rows.offset is not None:
            is_location = self.loss.shifts_with_targets[None]
            shift = np.where(is_location, rows.offset, 0)
            rest = np.where(is_location, 0, rows.offset).astype(self._dtype)
        elif self.loss.has_identity_link and rows.offset is not None:
            shift, rest = np.asarray(rows.offset), None
        magnitude = np.abs(self._y_centre).reshape(*self.status.shape, -1).max(axis=-1)
        if shift is not None:
            magnitude += np.fmax.reduce(np.abs(shift), axis=None, initial=0).astype(self._dtype)
        if not is_blurred(magnitude, self._y_spread):
            return in_parts(predict, self, table, fit_index, rounded_offset)
        # Float32 would lose the predictions' variation beside their size, so the host adds the
        # large parts, and returns a NumPy array of float64.
        centred_fit, centre = self._less_centre()
        variation = in_parts(predict, centred_fit, table, fit_index, rest)
        values = np.asarray(variation, float) + (centre if fit_index is None else centre[fit_index])
        return values if shift is None else (values.T + shift.T).T


def _on_small_arrays(function: Callable[..., Array], *arrays: Array) -> Array:
    """`function(*arrays)`, by NumPy where it can. JAX would compile for each number of columns."""
    if is_traced(arrays) or any(getattr(array, "committed", False) for array in arrays):
        return function(*arrays)
    with np.errstate(all="ignore"):
        return jax.device_put(np.asarray(function(*map(np.asarray, arrays))))


def _intercept(coef: Array, x_centres: Array, y_centre: Array, base: Array) -> Array:
    by_output = x_centres[..., None, :, :] if coef.ndim == x_centres.ndim else x_centres
    at_centres = (by_output * coef[..., None, :]).sum(axis=-1)
    return (y_centre - at_centres[..., 0]) + (base - at_centres[..., 1])
