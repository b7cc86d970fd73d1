"""The fitted linear model."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_vector, like
from jaxfit._data.dataset import as_new_offset
from jaxfit._data.frames import as_fitted_table
from jaxfit._data.precision import (
    Data,
    as_float_pair,
    centred,
    choose_centres,
    combine_in_jax,
    is_blurred,
    narrow,
    owned,
)
from jaxfit._data.rows import in_blocks, on_host
from jaxfit._data.sparse import is_sparse
from jaxfit._data.weights import read_weights
from jaxfit._linear import predictions, summary
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.labels import Labels
from jaxfit._linear.sparse import SparseRows, filled_columns, in_one_block
from jaxfit._linear.summary import Estimate
from jaxfit._model import at_own_precision, column_labels
from jaxfit._parallel.devices import is_hidden, is_spread
from jaxfit._parallel.mesh import on_mesh_of
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe


class LinearFit(Estimate):
    """`X @ coef + intercept`, as returned by `fit_linear`, `fit_mm`, `fit_groups` and `fit_path`.

    An immutable pytree. For groups, a path, several quantiles or a `vmap`, every array has a
    leading axis of fits.

    Attributes:
        coef: `(p,)`.
        scale: the noise's standard deviation, estimated robustly unless the loss is `Squared`.
            It is 0 if over half the rows are exact, and 1 for a loss with a link.
        loss: the training loss, with the fitted scale bound.
        status: why the solver stopped, as the integer of a `Status`.
        n_steps: the number of steps taken.
        rank: how many coefficients, the intercept among them, the data determines.
        l1: the L1 penalty.
        r_squared: the share of the targets' variation that the fit explains. It is robust unless
            the loss is `Squared` or has a kink, and NaN for a loss with a link.
        deviance: for a loss with a link, twice the loss beyond that of a perfect fit.
    """

    coef: Array
    l1: Array
    _base: Array
    """The prediction at the centres, relative to `_y_centre`."""
    _y_centre: Array
    _y_spread: Array
    _x_centres: Array
    """`(2, p)`. One centre in two parts, which together hold more digits than a float."""
    _penalised: Array
    _group: Array
    """The position in `_labels`. As a leaf, it follows its fit when a batch is indexed."""
    _column_names: tuple[Any, ...] | None = static(default=None)
    _labels: Labels | None = static(default=None)
    _has_offset: bool = static(default=False)
    _has_outputs: bool = static(default=False)
    """Whether a batch holds the quantiles of one call, which predict together."""

    @property
    @at_own_precision
    def intercept(self) -> Array:
        """The raw prediction where every column is 0."""
        moved = (self._x_centres * self.coef[..., None, :]).sum(axis=-1)
        return (self._y_centre - moved[..., 0]) + (self._base - moved[..., 1])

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
        return self._checked(self._errors[..., 1:])

    @property
    @at_own_precision
    def intercept_stderr(self) -> Array:
        """The standard error of `intercept`."""
        return self._checked(self._errors[..., 0])

    @at_own_precision
    def conf_int(self, level: ArrayLike = 0.95) -> Array:
        """`(p + 1, 2)` lower and upper confidence limits, intercept first.

        They use Student's t on the rows less the rank, or on the clusters less one. With Fisher's
        information they use the normal.
        """
        return self._limits(jnp.concatenate([self.intercept[..., None], self.coef], -1), level)

    @at_own_precision
    def predict(
        self, X: ArrayLike, groups: ArrayLike | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """`(n,)` predictions for an `(n, p)` table, dense or sparse, on the target's scale.

        For `K` quantiles they are `(n, K)`, and sorted in each row. After `fit_groups`, the `(n,)`
        labels `groups` say which fit each row belongs to. A fit with an `offset` needs one here.
        """
        return self._on_rows(predictions.linked, X, groups, offset)

    @at_own_precision
    def predict_raw(
        self, X: ArrayLike, groups: ArrayLike | None = None, *, offset: ArrayLike | None = None
    ) -> Array:
        """`X @ coef + intercept + offset`: log-odds for `Logistic`, a logarithm for `Poisson`."""
        return self._on_rows(predictions.raw, X, groups, offset)

    @at_own_precision
    def outlier_weights(
        self,
        X: ArrayLike,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> Array:
        """`(n,)`, each row's `psi(r)/r`: its gradient, as a share of that in least squares.

        That is 1 for an ordinary row and near 0 for an outlier. A loss that is not a parabola
        near the target is measured against its gradient at one `scale`, which for absolute and
        quantile loss gives `min(1, scale/|r|)`. A loss with a link discounts no row.
        """
        table, index, shift = self._rows(X, groups, offset)
        targets, shift = self._targets(y, table, shift)
        found = predictions.outlier_weights(self, _whole(table), targets, index, shift)
        return on_mesh_of(X, found)

    @at_own_precision
    def diagnose(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Diagnostics:
        """Each row's standardised residual and robust leverage, for `(n, p)` rows and `(n,)` y."""
        self._require_one_fit()
        table, _, shift = self._rows(X, None, offset)
        relative, ones = read_weights(sample_weight, None, ("X", table))
        targets, shift = self._targets(y, table, shift)
        weights, spread = ones if relative is None else relative, None
        if is_sparse(table):
            # Leverage leaves out a column that is zero in half the rows.
            filled = filled_columns(table, np.asarray(weights), 0.49)
            spread = centred(filled, choose_centres(filled, weights))
        if (p := (table if spread is None else spread[:, 1:]).shape[1]) > MOST_COLUMNS:
            raise ValueError(f"diagnose takes up to {MOST_COLUMNS} dense columns, and X has {p}.")
        return predictions.diagnose(self, _whole(table), targets, shift, narrow(weights), spread)

    @at_own_precision
    def summary(self) -> str:
        """A table of the coefficients, their errors, 95% intervals and tests, with notes."""
        if self._n_outputs and not is_traced(self):
            fits = (jax.tree.map(itemgetter(i), self) for i in range(self._n_outputs))
            return "\n\n".join(fit.summary() for fit in fits)
        summary.require_one(self)
        names = ["intercept", *column_labels(self, self._n_columns)]
        return summary.describe_fit(self, names, np.append(self.intercept, self.coef))

    @property
    def column_names(self) -> tuple[Any, ...] | None:
        """The labels of the `p` columns, if the fit was given a dataframe."""
        return self._column_names

    @property
    def params(self) -> dict[str, Array]:
        """The trainable floats: `"coef"`, and `"base"`, which shifts every raw prediction."""
        return {"base": self._base, "coef": self.coef}

    @at_own_precision
    def with_params(self, params: Any) -> Self:
        """This model with other `params`. The scale and the errors stay those of the fit."""
        params = like(params, self.params)
        return self._replace(_base=params["base"], coef=params["coef"])

    def __repr__(self) -> str:
        return describe("LinearFit", self.status, coef=self.coef, scale=self.scale)

    @property
    def _n_columns(self) -> int:
        return self.coef.shape[-1]

    @property
    def _n_outputs(self) -> int:
        """How many quantiles predict together, or 0 for one prediction in each row."""
        return len(self.status) if self._has_outputs and self.status.ndim == 1 else 0

    def _less_centre(self) -> tuple[Self, np.ndarray]:
        """A model of the targets less their centre, and that centre, to add at a greater width."""
        centre = np.asarray(self._y_centre)
        return self._replace(_y_centre=np.zeros_like(centre)), centre

    def _rows(self, X: ArrayLike, groups: Any, offset: Any) -> tuple[Data, Data | None, Any]:
        table = on_host(as_fitted_table(X, self._n_columns, self._column_names))
        grouped = self._labels is not None and self._base.ndim == 1
        shift = as_new_offset(offset, self._has_offset, table)
        if not (grouped or self._n_outputs):
            self._require_one_fit()
        if grouped == (groups is None):
            raise ValueError(
                "This LinearFit holds one fit for each group, so pass each row's label as groups."
                if grouped
                else "groups is for the result of fit_groups, and this is a single fit."
            )
        if self._labels is None or not grouped:
            return table, None, shift
        return table, self._labels.find(groups, table.shape[0], self._group), shift

    def _targets(self, y: ArrayLike, table: Data, offset: Any) -> tuple[Any, Any]:
        """The targets, and what could not be taken from them of the offset."""
        targets = as_vector(y, "y", ("X", table))
        if offset is not None and self.loss.is_residual and not combine_in_jax(targets, offset):
            targets, offset = np.asarray(targets, np.float64) - np.asarray(offset), None
        return as_float_pair(targets), None if offset is None else narrow(offset)

    def _on_rows(self, method: Callable, X: ArrayLike, groups: Any, offset: Any) -> Any:
        table, index, shift = self._rows(X, groups, offset)
        narrowed = None if shift is None else shift.astype(self._dtype)
        if isinstance(table, Array) or is_hidden(shift) or is_traced(self) or is_spread(self):
            return on_mesh_of(X, method(self, _whole(table), index, narrowed))
        evaluate = in_one_block if is_sparse(table) else in_blocks
        size = np.abs(self._y_centre)
        if narrowed is not None and self.loss.has_identity_link:
            size += np.fmax.reduce(np.abs(narrowed), initial=0)
        if not is_blurred(size, self._y_spread):
            return evaluate(functools.partial(method, self), table, index, narrowed)
        relative, centre = self._less_centre()
        values = np.asarray(
            evaluate(functools.partial(method, relative), table, index, None), float
        )
        values = values + (centre if index is None else centre[index])
        return values if shift is None else (values.T + np.asarray(shift)).T


def _whole(table: Any) -> predictions.Rows:
    return SparseRows.of(table, table.shape[0]) if is_sparse(table) else as_float_pair(owned(table))
