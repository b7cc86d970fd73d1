"""What a fitted linear model and a fitted curve both report: errors, intervals and tests."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_scalar
from jaxfit._data.precision import Data
from jaxfit._kernels import dot
from jaxfit._linear import summary, wald
from jaxfit._linear.arguments import MOST_COLUMNS
from jaxfit._linear.inference import Method
from jaxfit._linear.significance import student_quantile
from jaxfit._model import Model, at_own_precision
from jaxfit._parallel.devices import eagerly
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import Status, is_converged, warn
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY

_NO_FORMULA = {
    Method.NONE: "the file holds none for this loss. Fit the model again",
    Method.INTERACTING: (
        "the loss's rows interact and it takes no weights, or an earlier release saved the fit. "
        "Give the loss an argument for the weights and fit again, or bootstrap"
    ),
}
"""Why a model with one of these methods has no standard errors."""


class Estimate(Model):
    """The base of `LinearFit` and `CurveFit`: `k` estimates, their errors, and the noise's scale.

    `LinearFit` describes the public fields.
    """

    scale: Array
    loss: Loss
    status: Array
    n_steps: Array
    rank: Array
    r_squared: Array
    deviance: Array
    dispersion: Array | None
    _positive_scale: Array
    """The solver's scale, which stops at rounding level where `scale` is 0."""
    _errors: Array
    """`(k,)` standard errors, and NaN where there is no valid one."""
    _root: Array
    _middle: Array
    """Both `(k, k)`, or `(0, 0)` if there are no errors. `_root @ _middle @ _root.T` is the
    covariance, with the prediction at the centres of the columns in place of an intercept. In this
    form it keeps its digits when columns nearly cancel."""
    _n_rows: Array
    """The size of the sample, in which a row counts `frequency` times. NaN if it is not known."""
    _n_clusters: Array | None
    """How many clusters each of the one or two columns of `clusters` has."""
    _dof: Array
    """The residual degrees of freedom: the rows less the rank, or the clusters less one."""
    _error_dofs: Array | None
    """With clusters, the `(k,)` degrees of freedom of each error, and 0 where it has none."""
    _on_bound: Array
    """Whether any estimate lies on its bound."""
    _method: Method = static()
    _entry_signs: ClassVar[str]
    """The characters that may follow a name in the names of its entries, as in `colour=red`."""

    @property
    def converged(self) -> Array:
        """Whether the fit is a minimum. With `Status.RANK_DEFICIENT` it is one of many."""
        return is_converged(self.status)

    @property
    @at_own_precision
    def covariance(self) -> Array:
        """The `(k, k)` covariance of the estimates, in the order in which `table` lists them."""
        k, has_root = self._errors.shape[-1], self._root.shape[-1] > 0
        if k > MOST_COLUMNS + 1 and not has_root:
            raise ValueError(f"A penalised fit of {k:,} coefficients has no covariance.")
        errors = self._warn_if_missing()
        if not has_root:
            return errors[..., :, None] * errors[..., None, :]
        root = self._about_origin(self._root)
        covariance = dot(root, dot(self._middle, root.mT))
        return jnp.where(
            jnp.isnan(errors[..., :, None] + errors[..., None, :]), jnp.nan, covariance
        )

    @at_own_precision
    def table(self, level: ArrayLike = 0.95) -> dict[str, Any]:
        """The estimates and their tests, as a dict of columns that `pandas.DataFrame` takes.

        The columns are `name`, `coef`, `stderr`, `statistic` (`t`, or `z` for a likelihood's
        classical errors), the two-sided `p_value`, and the confidence limits `lower` and `upper`.
        There is a row for each estimate, intercept first. The numbers are NumPy's float64, or JAX
        arrays under a transform, from which `name` cannot be returned.

        Several outputs and the fits of a batch follow one another. They are told apart by further
        columns, which come first: `output`, and `quantile`, `group` or else `fit`, its position.
        """
        self._warn_if_missing()
        table = summary.table if is_traced((self, level)) else eagerly(summary.table)
        return table(self, as_scalar(level, "level", PROBABILITY))

    @at_own_precision
    def wald_test(self, restrictions: object, value: ArrayLike = 0.0) -> wald.WaldTest:
        """Test that some estimates all equal `value`, or that `restrictions @ estimates` does.

        Args:
            restrictions: one or more of the names in `table()`. The name of a category, or of a
                curve's array of parameters, stands for all its entries. With several outputs a name
                stands for that column in each that is fitted, and a dict `{output: names}` picks
                outputs. Or a `(q, k)` matrix, with a column for each row of one fit's `table()`.
            value: one number, or one for each of the `q` restrictions.

        Returns:
            The `F` statistic, its degrees of freedom and the p-value, with the axes of any batch.

        Raises:
            ValueError: if a restriction cannot be tested. The message names it. In a batch the
                result is NaN, with a warning, and under a transform without one.
        """
        is_hidden = is_traced((self, restrictions, value))
        return (wald.wald_test if is_hidden else eagerly(wald.wald_test))(self, restrictions, value)

    # A subclass says what its estimates are.

    @property
    def _estimates(self) -> Array:
        """The `(k,)` estimates, in the order of `_errors`."""
        raise NotImplementedError

    @property
    def _names(self) -> list[str]:
        """The names of one output's estimates."""
        raise NotImplementedError

    @property
    def _outputs(self) -> list[Hashable] | None:
        """The name of each output, if one fit has several."""
        return None

    @property
    def _is_free(self) -> Data:
        """`(k,)` flags, which are False for each estimate that is not fitted by itself."""
        return np.ones(self._errors.shape, bool)

    @property
    def _batch_labels(self) -> tuple[str, Any]:
        """What the fits of a batch are, and a label for each."""
        return "fit", np.arange(self.status.size)

    def _about_origin(self, root: Array) -> Array:
        """`root`, with a row for each estimate."""
        return root

    def _about_centres(self, xp: ModuleType, matrix: Data) -> tuple[Data, Data]:
        """A `(q, k)` matrix as one for the rows of `_root`, and its product with the estimates."""
        return matrix, (matrix * xp.asarray(self._estimates, matrix.dtype)[..., None, :]).sum(-1)

    def _notes(self) -> list[str]:
        """The lines of `summary` that only this kind of model has."""
        return []

    def _own_reasons(self, is_missing: np.ndarray) -> dict[str, Any]:
        """The reasons for missing errors that only this kind of model has, as in `_why_missing`."""
        return {}

    @property
    def _dtype(self) -> np.dtype:
        return self.scale.dtype

    @property
    def _test_dof(self) -> Array:
        """Student's `(k,)` or `(1,)` degrees of freedom: infinite if no variance was estimated."""
        if self._error_dofs is not None:
            return self._error_dofs
        return self._dof[..., None] + (jnp.inf if self._method is Method.FISHER else 0)

    def _warn_if_missing(self, is_wanted: np.ndarray | bool = True) -> Array:
        """Return `_errors`, with a warning that says why if any that `is_wanted` is NaN."""
        if reason := self._why_missing(is_wanted):
            warn(f"Standard errors are NaN where {reason}.")
        return self._errors

    def _why_missing(self, is_wanted: np.ndarray | bool = True) -> str | None:
        """Why errors that are wanted are NaN, or None if none is, or a transform hides them."""
        if self._method in _NO_FORMULA:
            return _NO_FORMULA[self._method]
        if is_traced(self):
            return None
        is_nan = np.isnan(np.asarray(self._errors))
        is_missing = is_nan & is_wanted & np.asarray(self._is_free)
        if not is_missing.any():
            return None
        status, dof = np.asarray(self.status), np.asarray(self._dof)[..., None]
        is_exact = (np.asarray(self.scale) == 0) & is_nan[..., 1:].all(axis=-1)
        is_one_cluster = False if self._error_dofs is None else np.asarray(self._error_dofs) == 0
        applies_to = {
            "the fit did not converge": ~is_converged(status)[..., None],
            **self._own_reasons(is_missing),
            "the rows all lie in one cluster": (dof <= 0) & (self._n_clusters is not None),
            "the rows do not outnumber the coefficients": dof <= 0,
            "over half the rows are exact, so the scale says nothing of the others": (
                is_exact[..., None]
            ),
            "a column varies in only one cluster, or nearly so, and the fit absorbs its noise": (
                is_one_cluster
            ),
            "columns are constant or depend on one another": (
                status[..., None] == Status.RANK_DEFICIENT
            ),
            "a coefficient lies on its bound": np.asarray(self._on_bound)[..., None],
            "so many rows lie on the fit that the noise has no density": self._method.is_for_kink,
            "the loss has no curvature at the fit": True,
        }
        # Each missing error is explained by the first reason that applies to it.
        reasons = []
        for reason, applies in applies_to.items():
            if (is_missing & applies).any():
                reasons.append(reason)
            is_missing = is_missing & np.logical_not(applies)
        return ", or ".join(reasons)

    def _confidence_limits(self, level: ArrayLike) -> Array:
        """The `(k, 2)` lower and upper limits of the `(k,)` estimates."""
        errors, level = self._warn_if_missing(), as_scalar(level, "level", PROBABILITY)
        return _intervals(self._estimates, errors, self._test_dof, level)


@program()
def _intervals(estimates: Array, errors: Array, dof: Array, level: Data) -> Array:
    margin = student_quantile(jnp.asarray(level), dof) * errors
    return jnp.stack([estimates - margin, estimates + margin], axis=-1)
