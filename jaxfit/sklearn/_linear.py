"""`RobustRegressor`, the linear estimator.

Its `fit` encodes categories as indicator columns and fills the gaps. It then calls `fit_linear` or
`fit_mm`, through the screen for rows of high leverage and the lasso's cross-validation in `_auto`.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Literal, Self

import jax
import numpy as np
from jax.sharding import Mesh
from sklearn.utils import Tags

from jaxfit._auto.folds import Folding, Split
from jaxfit._auto.gross_errors import announce
from jaxfit._auto.intervals import calibrate
from jaxfit._auto.lasso import choose_lasso
from jaxfit._auto.leverage import ScreenedFit, fit_without_bad_leverage, is_robust
from jaxfit._data.arrays import as_flag
from jaxfit._data.checks import FINITE, first_place, holds_everywhere
from jaxfit._data.dataset import Dataset
from jaxfit._data.frames import Table
from jaxfit._data.precision import loses_digits
from jaxfit._data.sparse import Matrix, entry_rows, is_sparse
from jaxfit._linear.arguments import as_sides, in_order
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.fit import fit_linear
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.mm import fit_mm
from jaxfit._linear.model import LinearFit
from jaxfit._parallel.devices import array_module, crosses_whole
from jaxfit._parallel.mesh import place_rows
from jaxfit.losses import Loss, Quantile
from jaxfit.sklearn._base import (
    HeldOutArguments,
    LossOption,
    Regressor,
    for_final_fit,
    require_one_process,
)
from jaxfit.sklearn._encoding import Encoding


@dataclasses.dataclass(eq=False, repr=False)
class RobustRegressor(Regressor[LinearFit]):
    """A robust linear model, fitted by `fit_linear` or `fit_mm`.

    Text and categories become indicator columns, and dates and durations become seconds. A missing
    number is filled with its column's median, and an added indicator column marks those rows.

    Args:
        loss: a name such as `"huber"` or `"tukey"`, an object from `jaxfit.losses`, or a JAX
            function `(predictions, targets)` that returns one loss per row.
        quantile: the level or levels of `loss="quantile"`. None means the median.
        power: the variance power of `loss="tweedie"`. None means 1.5.
        method: `"m"` fits every row. `"screen"` first sets aside, with a warning, the rows whose
            `X` looks mistyped. Of over 4,096 columns, it looks only at those in which a tenth of
            the rows are not zero. `"auto"` is `"screen"` with a robust loss, and `"m"` with any
            other, such as `"squared"` or `"poisson"`. `"mm"` resists outliers in `X` and `y`
            alike. It always uses Tukey's loss, and takes no penalty, bounds, `max_steps`, `tol` or
            sparse `X`.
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
        numbered = as_clusters(clusters, ("X", rows.X), rows.counts)
        coded = rows = rows._replace(y=self._as_targets(rows.y, rows.counts))
        rows, folding = (
            rows._replace(
                groups=None if numbered is None else np.stack([w.codes for w in numbered[:2]], 1)
            ),
            Folding(),
        )
        if self.calibration_fraction is not None or isinstance(self.l1, str):
            # Copies and dates are found before the indicators, which depend on what is held out.
            codes = Encoding.learn(rows.X, rows.total_weights, self._categorical(rows.X))
            coded = coded._replace(X=codes.encode(rows.X, type(self).__name__, warns=False))
            folding = self._folding(coded, codes)
        drawn = self._calibration_rows(coded, folding, cal_arguments)

        def fit_on(training: Dataset) -> tuple[ScreenedFit, Encoding, Dataset]:
            encoding, encoded = self._learn_and_encode(training, mesh)
            _require_finite(encoded, encoding, rows.counts)
            folds = self._lasso_folds(coded._replace(frequency=training.frequency), folding)
            result = self._fit_screened(training._replace(X=encoded), encoding, folds, mesh)
            return result, encoding, rows._replace(X=encoded)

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

    def _lasso_folds(self, rows: Dataset, folding: Folding) -> list[Split] | None:
        """The folds that `cv`, groups or dates give to `l1="cv"`, or None for random ones."""
        if not isinstance(self.l1, str) or folding.is_default(rows):
            return None
        return folding.splits(rows, self._fold_loss(rows.y), self._generator()) or None

    def _learn_and_encode(self, rows: Dataset, mesh: Mesh | None) -> tuple[Encoding, Matrix]:
        """The encoding of the `rows` that count, and the whole table in that encoding."""
        encoding = Encoding.learn(
            rows.X, rows.total_weights, self._categorical(rows.X), keeps_order=True
        ).with_indicators(as_flag(self.fit_intercept, "fit_intercept"))
        encoded = encoding.encode(rows.X, type(self).__name__, warns=False)
        is_long = crosses_whole(rows.counts) and crosses_whole(encoded)
        if is_long and mesh is None and not loses_digits(encoded):
            # One transfer to the accelerator then serves the screen and every fit. Such a table
            # is not padded, so a shorter one gains more by staying here and sharing its programs.
            encoded = place_rows(encoded, None)
        encoding = encoding.with_fills(encoded, rows.counts)
        return encoding, encoding.filled(encoded)

    def _fit_screened(
        self, rows: Dataset, encoding: Encoding, folds: list[Split] | None, mesh: Mesh | None
    ) -> ScreenedFit:
        """Fit encoded rows. Those that look mistyped are set aside first, if `method` says so."""
        loss, bounds = self._loss(), _bounds_by_position(self.bounds, encoding.labels)
        fit = functools.partial(self._fit_rows, loss=loss, bounds=bounds, folds=folds, mesh=mesh)
        if not (is_robust(loss, rows.n_rows) if self.method == "auto" else self.method == "screen"):
            return ScreenedFit(model=fit(rows), outliers=np.zeros(rows.n_rows, bool))
        if isinstance(loss, Loss) and loss.output_shape and loss.output_quantile_levels is not None:
            # The screen needs one prediction for each row, so several quantiles share the median's.
            median = fit_without_bad_leverage(rows, functools.partial(fit, loss=Quantile(0.5)))
            return median._replace(model=fit(rows.without(median.outliers)))
        return fit_without_bad_leverage(rows, fit)

    def _fit_rows(
        self, rows: Dataset, loss: Loss, bounds: Any, folds: list[Split] | None, mesh: Mesh | None
    ) -> LinearFit:
        """One call of `fit_mm` or `fit_linear`, after choosing the penalty if `l1="cv"`."""
        arguments: dict[str, Any] = rows.weighting | {
            "offset": rows.offset,
            "clusters": rows.groups,
        }
        arguments |= {"covariance": self.covariance, "mesh": mesh}
        if self.method == "mm":
            return fit_mm(
                rows.X, rows.y, key=self._key(), fit_intercept=self.fit_intercept, **arguments
            )
        options = {
            name: getattr(self, name) for name in ("fit_intercept", "l2", "max_steps", "tol")
        }
        options["bounds"] = bounds
        if isinstance(self.l1, str):
            options |= choose_lasso(rows, loss, folds, self._generator(), **options)._asdict()
        else:
            options["l1"] = self.l1
        return fit_linear(rows.X, rows.y, loss, **arguments, **options)

    def summary(self) -> str:
        """A table of the named coefficients, their standard errors, 95% intervals and tests.

        A last line counts the rows that were set aside, if any were.
        """
        text = self._fitted_model().summary()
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
        weights = self._fitted_model().outlier_weights(self._numbers(X), y, offset=offset)
        return np.asarray(weights, np.float64)

    def diagnose(
        self, X: object, y: Any, *, sample_weight: Any = None, offset: Any = None
    ) -> Diagnostics:
        """Each row's `(n,)` standardised residual and robust leverage."""
        model, encoded = self._fitted_model(), self._numbers(X)
        return jax.device_get(
            model.diagnose(encoded, y, sample_weight=sample_weight, offset=offset)
        )

    @property
    def coef_(self) -> np.ndarray:
        """One coefficient for each column that `encode` gives, and a row for each quantile."""
        return np.asarray(self._fitted_model().coef, np.float64)

    @property
    def named_coef_(self) -> dict[Hashable, float]:
        """`coef_` by name. An indicator's name is `"column=level"`."""
        coefficients = self.coef_.T.tolist()
        return dict(zip(self._encoding.labels, coefficients, strict=True))

    @property
    def intercept_(self) -> float | np.ndarray:
        """The raw prediction where every encoded column is 0."""
        model = self._fitted_model()
        # It is computed in float64, so that it agrees with `coef_` on columns far from zero.
        centres, y_centre, base = (
            np.asarray(array, np.float64)
            for array in (model._x_centres, model._y_centre, model._base)
        )
        return _float_or_array(y_centre + base - (centres.sum(axis=-2) * self.coef_).sum(axis=-1))

    @property
    def scale_(self) -> float | np.ndarray:
        """The robust estimate of the noise's standard deviation."""
        return _float_or_array(self._fitted_model().scale)

    @property
    def l1_(self) -> float:
        """The lasso penalty that was given, or chosen."""
        return float(np.asarray(self._fitted_model().l1).max())

    @property
    def n_iter_(self) -> int:
        """The number of the solver's steps."""
        return int(np.asarray(self._fitted_model().n_steps).max())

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

    def _encode(self, table: Table, encoding: Encoding, counts: np.ndarray | None = None) -> Matrix:
        encoded = super()._encode(table, encoding, counts)
        _require_finite(encoded, encoding, counts)
        return encoded


def _float_or_array(values: Any) -> float | np.ndarray:
    """One value as a float, or those of several quantiles as a float64 array."""
    return np.asarray(values, np.float64) if np.ndim(values) else float(values)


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


def _require_finite(X: Any, encoding: Encoding, counts: np.ndarray | None) -> None:
    """Refuse an infinity in an encoded table, and name its column. Rows of count 0 are skipped."""
    if is_sparse(X):
        rows = entry_rows(X)
        is_bad = ~np.isfinite(X.data) & (True if counts is None else counts[rows] > 0)
    elif holds_everywhere(X, FINITE):
        return
    else:
        is_bad = ~array_module(X).isfinite(X) & (True if counts is None else counts[:, None] > 0)
    if is_bad.any():
        place = first_place(is_bad)
        row, column = (rows[place[0]], X.indices[place[0]]) if is_sparse(X) else place
        raise ValueError(
            f"Column {encoding.labels[column]!r} of X is {X[row, column]} in row {row}, which "
            "this linear model cannot use. Replace it, drop the row, or use BoostingRegressor."
        )
