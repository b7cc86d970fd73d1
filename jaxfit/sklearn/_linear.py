"""The linear estimator."""

import dataclasses
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfit._data.arrays import as_flag
from jaxfit._data.checks import FINITE, first_place, holds_everywhere
from jaxfit._data.frames import Table
from jaxfit._data.precision import loses_digits
from jaxfit._data.sparse import entry_rows, is_sparse
from jaxfit._linear.arguments import as_sides, in_order
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.fit import fit_linear, fit_mm
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.model import LinearFit
from jaxfit._parallel.devices import array_module, crosses_whole
from jaxfit._parallel.mesh import place_rows
from jaxfit.losses import Quantile
from jaxfit.sklearn._base import Dataset, Given, require_one_process
from jaxfit.sklearn._encoding import Encoding
from jaxfit.sklearn._penalty import cross_validated
from jaxfit.sklearn._regressor import Regressor
from jaxfit.sklearn._remote import fit_without_mistyped


@dataclasses.dataclass(eq=False, repr=False)
class RobustRegressor(Regressor):
    """A robust linear model: `fit_linear`, or `fit_mm`.

    Text and categories become indicator columns, and dates and durations become seconds. A missing
    number is filled with its column's median, beside an indicator column.

    Args:
        loss: a name such as `"huber"` or `"tukey"`, an object from `jaxfit.losses`, or a JAX
            function `(predictions, targets)` that returns one loss per row.
        quantile: the level or levels of `loss="quantile"`. None means the median.
        power: that of `loss="tweedie"`. None means 1.5.
        method: `"m"` resists bad labels. `"auto"` first sets aside any rows that have a value far
            from the rest of its column, and disagree with the other rows. `"mm"` resists any bad
            rows, always uses Tukey's loss, and takes no penalty, bounds, `max_steps` or `tol`.
            It refuses a sparse `X`. Of over 4,096 columns, `"auto"` looks at those a tenth full.
        categorical: the labels or positions of columns whose numbers are really categories.
        l1: the lasso penalty of `fit_linear`, or `"cv"` for the one that best predicts held-out
            rows in five folds. That one is on columns scaled to a standard deviation of 1.
        bounds: `(lower, upper)` on `coef_`, or a dict of such pairs by the keys of `named_coef_`.
        fit_intercept, covariance, l2, max_steps, tol: as in `fit_linear`.
        calibration_fraction: the share of the rows to hold out for `predict_interval`.
        random_state: seeds held-out rows, folds and the subsets of `"mm"`. None is a fixed seed.

    Attributes:
        model_: the `LinearFit`, with the standard errors.
        outliers_: `(n,)` flags for the training rows that `"auto"` set aside.
    """

    loss: Any = "huber"
    _: dataclasses.KW_ONLY
    quantile: Any = None
    power: float | None = None
    method: Literal["auto", "m", "mm"] = "auto"
    categorical: Any = ()
    fit_intercept: bool = True
    covariance: Literal["robust", "classical"] = "robust"
    l1: float | Literal["cv"] = 0.0
    l2: float = 0.0
    bounds: Any = None
    max_steps: int = 1000
    tol: float | None = None
    calibration_fraction: float | None = None
    random_state: Any = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        frequency: Any = None,
        offset: Any = None,
        clusters: Any = None,
        X_cal: Any = None,
        y_cal: Any = None,
        sample_weight_cal: Any = None,
        offset_cal: Any = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe, or an `(n, p)` array or sparse matrix, to `(n,)` targets.

        Args:
            sample_weight, frequency, offset, clusters, mesh: as in `fit_linear`.
            X_cal, y_cal, sample_weight_cal, offset_cal: held-out rows for `predict_interval`, in
                place of `calibration_fraction`.
        """
        require_one_process(mesh)
        self._check_method()
        has_intercept = as_flag(self.fit_intercept, "fit_intercept")
        calibration = Given("cal", X_cal, y_cal, sample_weight_cal, offset_cal)
        rows = self._read(X, y, sample_weight, frequency, offset)
        if (given := as_clusters(clusters, ("X", rows.X), rows.counts)) is not None:
            rows = rows._replace(clusters=given.codes)
        table, counts = rows.X, rows.counts
        targets, held = self._amounts(rows.y, counts), self._calibration_rows(rows, calibration)
        fitted = rows.without(held)
        encoding = Encoding.learn(table, fitted.total, self._categorical(table), keeps_order=True)
        encoding = encoding.with_indicators(has_intercept)
        numbers = encoding.encode(table, type(self).__name__, warns=False)
        if mesh is None and crosses_whole(counts) and crosses_whole(numbers):
            # The search and every fit share one transfer, unless the device would round the table.
            # Its rows are not padded, so a shorter table gains more by sharing its programs.
            numbers = numbers if loses_digits(numbers) else place_rows(numbers, None)
        encoding = encoding.with_fills(numbers, fitted.counts)
        rows = rows._replace(X=_finite(encoding.filled(numbers), encoding, counts), y=targets)
        held_out = self._held_out(rows, held, calibration, encoding)

        model, outliers = self._fit(rows.without(held), encoding, mesh)
        self._calibration = held_out and self._calibrated(model, rows, held_out)
        self.model_, self._encoding = model._replace(_column_names=encoding.labels), encoding
        self.outliers_ = outliers
        return self

    def _fit(
        self, rows: Dataset, encoding: Encoding, mesh: Mesh | None
    ) -> tuple[LinearFit, np.ndarray]:
        """The model, and `(n,)` flags for the rows that were set aside."""
        none, loss = np.zeros(len(rows.y), bool), self._loss()
        shared = {name: getattr(self, name) for name in ("fit_intercept", "l2", "max_steps", "tol")}
        shared["bounds"] = _by_position(self.bounds, encoding.labels)

        def fit(own: Dataset, loss: Any = loss) -> LinearFit:
            options = own.weighting | {"offset": own.offset, "clusters": own.clusters}
            options |= {"covariance": self.covariance, "mesh": mesh}
            if self.method == "mm":
                return fit_mm(
                    own.X, own.y, key=self._key(), fit_intercept=self.fit_intercept, **options
                )
            lasso: dict[str, Any] = {"l1": self.l1}
            if isinstance(self.l1, str):
                lasso = cross_validated(own, loss, self._generator(), shared)
            return fit_linear(own.X, own.y, loss, **options, **shared, **lasso)

        if self.method != "auto":
            return fit(rows), none
        if not (isinstance(loss, Quantile) and loss.output_shape):
            return fit_without_mistyped(rows, fit)
        _, outliers = fit_without_mistyped(rows, lambda own: fit(own, Quantile(0.5)))
        return fit(rows.without(outliers)), outliers

    def summary(self) -> str:
        """A table of the named coefficients, their errors, 95% intervals and tests."""
        return self._fitted_model().summary()

    def outlier_weights(self, X: Any, y: Any, *, offset: Any = None) -> np.ndarray:
        """`(n,)`: 1 for an ordinary row, and near 0 for an outlier."""
        weights = self._fitted_model().outlier_weights(self._numbers(X), y, offset=offset)
        return np.asarray(weights, np.float64)

    def diagnose(
        self, X: Any, y: Any, *, sample_weight: Any = None, offset: Any = None
    ) -> Diagnostics:
        """Each row's `(n,)` standardised residual and robust leverage."""
        rows = {"sample_weight": sample_weight, "offset": offset}
        return jax.device_get(self._fitted_model().diagnose(self._numbers(X), y, **rows))

    @property
    def coef_(self) -> np.ndarray:
        """One coefficient for each column that `encode` gives, and a row for each quantile."""
        return np.asarray(self._fitted_model().coef, np.float64)

    @property
    def named_coef_(self) -> dict[Any, float]:
        """`coef_` by name. An indicator's name is `"column=level"`."""
        coefficients = self.coef_.T.tolist()
        return dict(zip(self._encoding.labels, coefficients, strict=True))

    @property
    def intercept_(self) -> Any:
        """The raw prediction where every encoded column is 0."""
        model = self._fitted_model()
        # In float64, so that it agrees with `coef_` on columns far from zero.
        centres, y_centre, base = (
            np.asarray(own, np.float64) for own in (model._x_centres, model._y_centre, model._base)
        )
        return _plain(y_centre + base - (centres.sum(axis=-2) * self.coef_).sum(axis=-1))

    @property
    def scale_(self) -> Any:
        """The robust estimate of the noise's standard deviation."""
        return _plain(self._fitted_model().scale)

    @property
    def l1_(self) -> float:
        """The lasso penalty that was given, or chosen."""
        return float(np.asarray(self._fitted_model().l1).max())

    @property
    def n_iter_(self) -> int:
        """The number of the solver's steps."""
        return int(np.asarray(self._fitted_model().n_steps).max())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.method != "mm"
        return tags

    def _check_method(self) -> None:
        if self.method not in ("auto", "m", "mm"):
            raise ValueError(f"method must be 'auto', 'm' or 'mm', not {self.method!r}.")
        if isinstance(self.l1, str) and self.l1 != "cv":
            raise ValueError(f"l1 must be a number or 'cv', not {self.l1!r}.")
        loss = "tukey" if self.loss == "tukey" else "huber"
        fixed = {"loss": loss, "l1": 0, "l2": 0, "bounds": False, "max_steps": 1000, "tol": None}
        given = self.get_params(deep=False) | {"bounds": self.bounds is not None}
        changed = (name for name, value in fixed.items() if given[name] != value)
        if self.method == "mm" and (name := next(changed, None)):
            raise ValueError(f"method='mm' takes no {name}. Leave it out, or use method='m'.")

    def _encode(
        self, table: Table, encoding: Encoding, weights: np.ndarray | None = None
    ) -> np.ndarray:
        return _finite(super()._encode(table, encoding, weights), encoding, weights)


def _plain(values: Any) -> Any:
    """A float, or an array for several quantiles."""
    return np.asarray(values, np.float64) if np.ndim(values) else float(values)


def _by_position(bounds: Any, labels: tuple[Any, ...]) -> Any:
    """Bounds that may go by label, as one pair of sides in the order of `labels`."""
    if not isinstance(bounds, dict):
        return (
            None
            if bounds is None
            else tuple(in_order(side, "bounds", labels) for side in as_sides(bounds))
        )
    if unknown := [name for name in bounds if name not in labels]:
        raise ValueError(f"bounds names {unknown[0]!r}, but the coefficients are {list(labels)}.")
    return tuple(zip(*(as_sides(bounds.get(name, (None, None))) for name in labels), strict=True))


def _finite(X: Any, encoding: Encoding, weights: np.ndarray | None) -> np.ndarray:
    if is_sparse(X):
        rows = entry_rows(X)
        bad = ~np.isfinite(X.data) & (True if weights is None else weights[rows] > 0)
    elif holds_everywhere(X, FINITE):
        return X
    else:
        bad = ~array_module(X).isfinite(X) & (True if weights is None else weights[:, None] > 0)
    if bad.any():
        place = first_place(bad)
        row, column = (rows[place[0]], X.indices[place[0]]) if is_sparse(X) else place
        raise ValueError(
            f"Column {encoding.labels[column]!r} of X is {X[row, column]} in row {row}, which "
            "this linear model cannot use. Replace it, drop the row, or use BoostingRegressor."
        )
    return X
