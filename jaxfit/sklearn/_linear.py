"""`RobustRegressor` and `LinearClassifier`, the linear estimators.

Each `fit` encodes its table, as `_linear_base.py` describes, and calls `fit_linear`. The regressor
may call `fit_mm` instead, and goes through the screen for rows of high leverage and the lasso's
cross-validation in `_auto`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh
from scipy.special import log_softmax
from sklearn.utils import Tags

from jaxfit._auto.folds import Folding, Split
from jaxfit._auto.gross_errors import announce
from jaxfit._auto.intervals import calibrate
from jaxfit._auto.lasso import choose_lasso
from jaxfit._auto.leverage import ScreenedFit, fit_without_bad_leverage, is_robust
from jaxfit._data.arrays import as_scalar
from jaxfit._data.checks import NON_NEGATIVE_FINITE
from jaxfit._data.dataset import Dataset
from jaxfit._data.targets import is_structure
from jaxfit._linear.arguments import MOST_COLUMNS, as_sides, in_order
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.mm import fit_mm
from jaxfit._linear.model import LinearFit
from jaxfit._status import warn
from jaxfit.losses import Logistic, Loss, Quantile, Softmax
from jaxfit.sklearn._base import (
    HeldOutArguments,
    Labels,
    LossOption,
    Regressor,
    for_final_fit,
    require_one_process,
)
from jaxfit.sklearn._classes import Classifier
from jaxfit.sklearn._encoding import Encoding
from jaxfit.sklearn._linear_base import (
    LinearEstimator,
    float_or_array,
    require_finite,
    with_clusters,
)


@dataclasses.dataclass(eq=False, repr=False)
class RobustRegressor(Regressor[LinearFit], LinearEstimator):
    """A robust linear model, fitted by `fit_linear` or `fit_mm`.

    Text and categories become indicator columns, and dates and durations become seconds. A missing
    number is filled with its column's median, and an added indicator column marks those rows.
    A column of over 1,000 levels is absorbed, as by `fit_linear(absorb=)`: its effects are fitted
    without a penalty, and are in `effects_` and not in `coef_`.

    Args:
        loss: a name such as `"huber"` or `"tukey"`, an object from `jaxfit.losses`, or a JAX
            function `(predictions, targets)` that returns one loss per row.
        quantile: the level or levels of `loss="quantile"`. None means the median.
        power: the variance power of `loss="tweedie"`. None means 1.5.
        method: `"m"` fits every row. `"screen"` first sets aside, with a warning, the rows whose
            `X` looks mistyped. Of over 4,096 columns, it looks only at those in which a tenth of
            the rows are not zero. `"auto"` is `"screen"` with a robust loss, and `"m"` with any
            other, such as `"squared"` or `"poisson"`. `"mm"` resists outliers in `X` and `y`
            alike. It always uses Tukey's loss, and takes no penalty, bounds, `max_steps`, `tol`,
            sparse `X` or column of over 1,000 levels.
        categorical: the labels or positions of columns whose numbers are really categories.
        l1: the lasso penalty of `fit_linear`, or `"cv"` for the one that best predicts held-out
            rows. That penalty applies to columns of standard deviation 1.
        cv: the folds for `l1="cv"` and `calibration_fraction`, as in `BoostingRegressor`.
        bounds: `(lower, upper)` on `coef_`, or a dict of such pairs by the keys of `named_coef_`.
        fit_intercept, covariance, l2, max_steps, tol: as in `fit_linear`.
        calibration_fraction: the share of the rows to hold out for `predict_interval`.
        random_state: seeds held-out rows, folds and the subsets of `"mm"`. None is a fixed seed.

    Attributes:
        model_: the fitted `LinearFit`, which has the standard errors.
        outliers_: `(n,)` flags for the training rows that were set aside.
    """

    loss: LossOption = "huber"
    _: dataclasses.KW_ONLY
    quantile: float | Sequence[float] | None = None
    power: float | None = None
    method: Literal["auto", "m", "screen", "mm"] = "auto"
    categorical: Sequence[Hashable] = ()
    fit_intercept: bool = True
    covariance: Literal["robust", "classical"] = "robust"
    l1: float | Literal["cv"] = 0.0
    cv: Any = None
    l2: float = 0.0
    bounds: object = None
    max_steps: int = 1000
    tol: float | None = None
    calibration_fraction: float | None = None
    random_state: int | np.random.RandomState | None = None

    def fit(
        self,
        X: object,
        y: object,
        sample_weight: object = None,
        *,
        frequency: object = None,
        offset: object = None,
        clusters: object = None,
        groups: object = None,
        X_cal: object = None,
        y_cal: object = None,
        sample_weight_cal: object = None,
        offset_cal: object = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe, or an `(n, p)` array or sparse matrix, to `(n,)` targets.

        Args:
            sample_weight, frequency, offset, clusters, mesh: as in `fit_linear`.
            groups: `(n,)` labels of the rows that must share a fold, as in `BoostingRegressor`.
                Only `clusters` changes the standard errors.
            X_cal, y_cal, sample_weight_cal, offset_cal: held-out rows for `predict_interval`, in
                place of `calibration_fraction`.
        """
        require_one_process(mesh)
        self._check_method()
        cal_arguments = HeldOutArguments.of(
            "cal", X=X_cal, y=y_cal, sample_weight=sample_weight_cal, offset=offset_cal
        )
        rows = self._read(X, y, sample_weight, frequency, offset, groups)
        coded = rows._replace(y=self._as_targets(rows.y, rows.counts))
        rows, folding = with_clusters(coded, clusters), Folding()
        if self.calibration_fraction is not None or isinstance(self.l1, str):
            # Copies and dates are found before the indicators, which depend on what is held out.
            codes = Encoding.learn(rows.X, rows.total_weights, self._categorical(rows.X))
            coded = coded._replace(X=codes.encode(rows.X, type(self).__name__, warns=False))
            folding = self._folding(coded, codes)
        drawn = self._calibration_rows(coded, folding, cal_arguments)

        def fit_on(training: Dataset) -> tuple[ScreenedFit, Encoding, Dataset]:
            encoding, encoded = self._learn_and_encode(training, mesh, self.method != "mm")
            require_finite(encoded.X, encoding, rows.counts)
            folds = self._lasso_folds(coded._replace(frequency=training.frequency), folding)
            result = self._fit_screened(encoded, encoding, folds, mesh)
            return result, encoding, encoded._replace(frequency=rows.frequency)

        result, encoding, encoded = fit_on(training := for_final_fit(rows, drawn))
        announce(training, result.outliers, "their values of X look mistyped", "method='m'")
        calibration = None
        if cal_arguments:
            scored = self._read_held_out(cal_arguments, encoded, encoding)
            calibration = calibrate(result.model, encoded, scored)
        elif drawn and drawn.split:
            judged = result
            if drawn.rejoins:
                # The model has seen the held-out rows, so a twin that has not is scored instead.
                judged, _, encoded = fit_on(rows.without(~drawn.split.fitted))
            calibration = calibrate(judged.model, encoded, encoded.take(drawn.split.held))
        self.model_ = result.model._replace(_column_names=encoding.labels)
        self._encoding, self._calibration, self.outliers_ = encoding, calibration, result.outliers
        return self

    def _read_labels(self, y: Any, table: Any) -> Labels:
        if is_structure(y):
            raise ValueError(
                "y must hold one number for each row. For a tuple or dict of arrays, such as "
                "(time, event), use jaxfit.fit_linear or BoostingRegressor."
            )
        return super()._read_labels(y, table)

    def _lasso_folds(self, rows: Dataset, folding: Folding) -> list[Split] | None:
        """The folds that `cv`, groups or dates give to `l1="cv"`, or None for random ones."""
        if not isinstance(self.l1, str) or folding.is_default(rows):
            return None
        return folding.splits(rows, self._fold_loss(rows.y), self._generator()) or None

    def _fit_screened(
        self, rows: Dataset, encoding: Encoding, folds: list[Split] | None, mesh: Mesh | None
    ) -> ScreenedFit:
        """Fit encoded rows. Those that look mistyped are set aside first, if `method` says so."""
        loss = self._loss()
        fit = functools.partial(
            self._fit_rows, loss=loss, encoding=encoding, folds=folds, mesh=mesh
        )
        if not (is_robust(loss, rows.n_rows) if self.method == "auto" else self.method == "screen"):
            return ScreenedFit(model=fit(rows), outliers=np.zeros(rows.n_rows, bool))
        if isinstance(loss, Loss) and loss.output_shape:
            if loss.output_quantile_levels is None:
                raise ValueError(
                    f"method='screen' judges one prediction for each row, and {loss!r} has several "
                    "outputs. Use method='m'."
                )
            # The screen needs one prediction for each row, so several quantiles share the median's.
            median = fit_without_bad_leverage(rows, functools.partial(fit, loss=Quantile(0.5)))
            return median._replace(model=fit(rows.without(median.outliers)))
        return fit_without_bad_leverage(rows, fit)

    def _fit_rows(
        self,
        rows: Dataset,
        loss: Loss,
        encoding: Encoding,
        folds: list[Split] | None,
        mesh: Mesh | None,
    ) -> LinearFit:
        """One call of `fit_mm` or `fit_linear`, after choosing the penalty if `l1="cv"`."""
        if self.method == "mm":
            return self._fit_mm(rows, encoding, mesh)
        bounds = _bounds_by_position(self.bounds, encoding.labels)
        fit = functools.partial(
            self._fit_linear, encoding=encoding, mesh=mesh, loss=loss, bounds=bounds
        )
        if not isinstance(self.l1, str):
            return fit(rows, l1=self.l1)
        options = self._solver_options(encoding) | {"bounds": bounds}
        return fit(
            rows, **choose_lasso(rows, loss, folds, self._generator(), fit, **options)._asdict()
        )

    def _fit_mm(self, rows: Dataset, encoding: Encoding, mesh: Mesh | None) -> LinearFit:
        if encoding.absorbed:
            column = encoding.absorbed[0]
            raise ValueError(
                f"Column {column.name!r} of X has {len(column.levels)} levels, which are too many "
                "for method='mm'. Drop it, or use loss='tukey' with method='auto'."
            )
        return fit_mm(
            rows.X,
            rows.y,
            **rows.weighting,
            offset=rows.offset,
            clusters=rows.groups,
            fit_intercept=self.fit_intercept,
            covariance=self.covariance,
            key=self._key(),
            mesh=mesh,
        )

    def summary(self) -> str:
        """A table of the named coefficients, their standard errors, 95% intervals and tests.

        A last line counts the rows that were set aside, if any were.
        """
        text = super().summary()
        # The earliest files hold no flags.
        outliers = getattr(self, "outliers_", np.zeros(0, bool))
        if not outliers.any():
            return text
        return (
            f"{text}\n{outliers.sum():,} of {len(outliers):,} rows were set aside as mistyped, and "
            "outliers_ flags them. method='m' fits every row."
        )

    def outlier_weights(self, X: object, y: Any, *, offset: Any = None) -> np.ndarray:
        """The loss's `(n,)` weights: 1 for an ordinary row, and near 0 for an outlier."""
        return np.asarray(self._apply("outlier_weights", X, y, offset=offset), np.float64)

    def diagnose(
        self, X: object, y: Any, *, sample_weight: Any = None, offset: Any = None
    ) -> Diagnostics:
        """Each row's `(n,)` standardised residual and robust leverage."""
        return jax.device_get(
            self._apply("diagnose", X, y, sample_weight=sample_weight, offset=offset)
        )

    @property
    def scale_(self) -> float | np.ndarray:
        """The robust estimate of the noise's standard deviation."""
        return float_or_array(self._fitted_model().scale)

    @property
    def l1_(self) -> float:
        """The lasso penalty that was given, or chosen."""
        return float(np.asarray(self._fitted_model().l1).max())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.method != "mm"
        return tags

    def _check_method(self) -> None:
        """Refuse an unknown `method` or `l1`, and any option that `method="mm"` would ignore."""
        if self.method not in ("auto", "m", "screen", "mm"):
            raise ValueError(f"method must be 'auto', 'm', 'screen' or 'mm', not {self.method!r}.")
        if isinstance(self.l1, str) and self.l1 != "cv":
            raise ValueError(f"l1 must be a number or 'cv', not {self.l1!r}.")
        if self.method != "mm":
            return
        is_changed = {
            "loss": self.loss not in ("huber", "tukey"),
            "l1": self.l1 != 0,
            "l2": self.l2 != 0,
            "bounds": self.bounds is not None,
            "max_steps": self.max_steps != RobustRegressor.max_steps,
            "tol": self.tol is not None,
        }
        for name in is_changed:
            if is_changed[name]:
                raise ValueError(f"method='mm' takes no {name}. Leave it out, or use method='m'.")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LinearClassifier(Classifier[LinearFit], LinearEstimator):
    """Logistic regression for two classes, and multinomial for more, fitted by `fit_linear`.

    The labels may be text, booleans or whole numbers. `X` is encoded as in `RobustRegressor`.

    Unlike scikit-learn's `LogisticRegression` it has no penalty by default, so it has standard
    errors and equals statsmodels' `Logit` and `MNLogit`. If the columns separate a class perfectly
    there is no best fit: a warning names the class, and its probabilities are close to 0 and 1.

    Args:
        categorical: the labels or positions of columns whose numbers are really categories.
        class_weight: a dict of factors on the weights of some classes' rows, or `"balanced"` to
            give every class the same total. Probabilities are then those of the weighted rows.
        l2: the ridge penalty of `fit_linear`, which is `1 / C` in `LogisticRegression`.
        fit_intercept, covariance, l1, max_steps, tol: as in `fit_linear`.

    Attributes:
        model_: the fitted `LinearFit`, which has the standard errors.
        classes_: the `(K,)` sorted labels.
    """

    categorical: Sequence[Hashable] = ()
    class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None
    fit_intercept: bool = True
    covariance: Literal["robust", "classical"] = "robust"
    l1: float = 0.0
    l2: float = 0.0
    max_steps: int = 1000
    tol: float | None = None

    def fit(
        self,
        X: object,
        y: object,
        sample_weight: object = None,
        *,
        frequency: object = None,
        offset: object = None,
        clusters: object = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe, or an `(n, p)` array or sparse matrix, to `(n,)` labels.

        Args:
            sample_weight, frequency, clusters, mesh: as in `fit_linear`.
            offset: `(n,)` for two classes and otherwise `(n, K)`, added to `decision_function`.
        """
        require_one_process(mesh)
        rows, classes, _ = self._with_classes(self._read(X, y, sample_weight, frequency, offset))
        most_columns = np.inf if len(classes) == 2 else MOST_COLUMNS // len(classes)
        has_ridge = as_scalar(self.l2, "l2", NON_NEGATIVE_FINITE) > 0
        encoding, rows = self._learn_and_encode(
            with_clusters(rows, clusters), mesh, most_penalised=most_columns if has_ridge else 0
        )
        require_finite(rows.X, encoding, rows.counts)
        loss = Logistic() if len(classes) == 2 else Softmax(len(classes))
        names = tuple(classes.tolist())
        model = self._fit_linear(rows, encoding, mesh, loss=loss, l1=self.l1, output_names=names)
        if model._absorbed is not None and model._absorbed.n_separated > 0:
            warn(
                f"{float(model._absorbed.n_separated):,.0f} rows lie in levels of "
                f"{[column.name for column in encoding.absorbed]} that hold one class, or lack "
                "one, so their probabilities are 0 and 1. Merge the rare levels, or with two "
                "classes set l2."
            )
        self.model_, self._encoding, self.classes_ = model, encoding, classes
        return self

    def decision_function(self, X: object, *, offset: Any = None) -> np.ndarray:
        """The `(n,)` log-odds of the second of two classes, or the `(n, K)` logits of more."""
        return np.asarray(self._apply("predict_raw", X, offset=offset), np.float64)

    def predict_log_proba(self, X: object, *, offset: object = None) -> np.ndarray:
        """The logarithm of `predict_proba`, which stays finite where that is rounded to zero."""
        return log_softmax(self._logits(X, offset), axis=1)

    @property
    def coef_(self) -> np.ndarray:
        """`(1, p)` for two classes, and otherwise `(K, p)`, for the columns that `encode` gives.

        Without a penalty the first of `K` classes is the reference, and its row is zero.
        """
        return np.atleast_2d(super().coef_)

    @property
    def intercept_(self) -> np.ndarray:
        """`(1,)` or `(K,)`: `decision_function` where every encoded column is 0."""
        return np.atleast_1d(super().intercept_)


def _bounds_by_position(bounds: object, labels: tuple[Hashable, ...]) -> tuple[Any, ...] | None:
    """The option `bounds` as `(lower, upper)`, with each side in the order of `labels`."""
    if bounds is None:
        return None
    if not isinstance(bounds, dict):
        return tuple(in_order(side, "bounds", labels) for side in as_sides(bounds))
    unknown = [name for name in bounds if name not in labels]
    if unknown:
        raise ValueError(f"bounds names {unknown[0]!r}, but the coefficients are {list(labels)}.")
    pairs = [as_sides(bounds.get(name, (None, None))) for name in labels]
    return tuple(zip(*pairs, strict=True))
