"""`BoostingRegressor` and `BoostingClassifier`.

Each `fit` reads and encodes its rows, holds some out and settles the loss. The options that they
share, and the call of `fit_boosting`, are in `_booster.py`.
"""

import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jax.sharding import Mesh
from sklearn.utils import Tags

from jaxfit import losses
from jaxfit._auto.folds import Folding
from jaxfit._auto.gross_errors import screen_targets
from jaxfit._auto.intervals import calibrate, fit_spread, scaled_residuals
from jaxfit._auto.predictions import mean_log_likelihood, staged_point_predictions
from jaxfit._boosting.driver import Watchers, interrupted_with
from jaxfit._boosting.keywords import naming_our_keywords
from jaxfit._boosting.model import Ensemble
from jaxfit._data.binned_table import bin_whole
from jaxfit._data.dataset import Dataset
from jaxfit._data.frames import split_columns
from jaxfit._data.samples import FEW_ROWS
from jaxfit._data.sparse import is_sparse
from jaxfit._data.targets import is_structure, is_vector
from jaxfit._status import warn
from jaxfit.losses import Loss
from jaxfit.sklearn._base import (
    HeldOutArguments,
    Labels,
    LossOption,
    Regressor,
    for_final_fit,
    require_one_process,
)
from jaxfit.sklearn._booster import BoostingEstimator
from jaxfit.sklearn._classes import Classifier, class_codes, with_class_factors
from jaxfit.sklearn._encoding import Encoding


def _with_named_keywords(estimator_class: Any) -> Any:
    """Make a constructor answer a keyword of XGBoost or LightGBM with jaxfit's name for it."""
    estimator_class.__init__ = naming_our_keywords(estimator_class.__init__)
    return estimator_class


@_with_named_keywords
@dataclasses.dataclass(eq=False, repr=False)
class BoostingRegressor(Regressor[Ensemble], BoostingEstimator):
    """Gradient-boosted trees for numeric targets, fitted by `fit_boosting`.

    Text and categories are split as sets of levels, dates and durations become seconds, and missing
    values need no filling in.

    Args:
        loss: a name such as `"huber"` or `"poisson"`, an object from `jaxfit.losses`, or a JAX
            function `(predictions, targets)` that returns one loss per row. With `"normal"` and
            `"student_t"`, `predict` gives the location, with `"negative_binomial"` and `"beta"` the
            mean, and with `"lognormal"` and `"weibull"` the median. All six are families of
            `losses.Distribution`. `"auto"` sets gross errors aside and predicts the mean of the
            other rows.
        quantile: the level or levels of `loss="quantile"`. None means the median.
        power: the variance power of `loss="tweedie"`. None means 1.5.
        config: a `BoostingConfig`, such as another estimator's `config_`, to fit with no tuning.
            Each option below that is not None overrides it.
        n_trees: the number of rounds. With None and no `config`, cross-validation chooses it,
            and also how the trees grow, and whether they start from a line. The final model is then
            fitted to all rows.
        learning_rate: with None, it is 0.1 if `n_trees` is given, and is otherwise chosen too.
        max_depth: with None, it is 6 if `n_trees` is given. If that is not given, the trees get
            deeper as the fit goes on, up to `max_depth` or an automatic depth.
        max_leaves, line_search, min_leaf_weight, l2: as in `fit_boosting`.
        max_bins, subsample, colsample, progress: as in `fit_boosting`.
        categorical: the labels or positions of columns whose numbers are really categories.
        monotone: 1 (rising), -1 (falling) or 0 for each column, or a dict of those by label.
            In a list of `K` such lists or dicts, each constrains its own raw output.
        interactions: lists of the labels or positions of columns that may share a branch.
        metric: as in `fit_boosting`. It scores the held-out rows in place of the loss.
        cv: the folds for tuning and for held-out rows: their number, a scikit-learn splitter, or
            pairs of training and held-out row numbers. With None or a number, they keep `groups`
            and copies whole, and a table in date order is held out from its end.
        patience: stop after this many rounds without a better validation score, and keep the
            model of the best round.
        validation_fraction: the share of the rows that `patience` holds out for validation.
        calibration_fraction: the share of the rows to hold out for `predict_interval`.
        warm_start: whether `fit` continues the last model. `n_trees` then counts its rounds too.
        random_state: seeds every random choice. None is a fixed seed.

    Attributes:
        model_: the fitted `Ensemble`.
        config_: the `BoostingConfig` of the fit, with all that tuning chose.
        learning_rate_: the learning rate that was given, or chosen.
        outliers_: `(n,)` flags for the training rows that `"auto"` set aside.
    """

    loss: LossOption = "auto"
    _: dataclasses.KW_ONLY
    quantile: float | Sequence[float] | None = None
    power: float | None = None
    calibration_fraction: float | None = None

    @naming_our_keywords
    def fit(
        self,
        X: object,
        y: object,
        sample_weight: object = None,
        *,
        frequency: object = None,
        offset: object = None,
        groups: object = None,
        X_val: object = None,
        y_val: object = None,
        sample_weight_val: object = None,
        offset_val: object = None,
        X_cal: object = None,
        y_cal: object = None,
        sample_weight_cal: object = None,
        offset_cal: object = None,
        callback: Callable[[Ensemble], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe or an `(n, p)` array.

        Args:
            y: `(n,)`, `(n, K)` for `K` targets, or a tuple or dict of arrays with `n` rows. The
                pair that `"cox"` or `"ranking"` takes may also be an `(n, 2)` array, which
                scikit-learn's searches can split. So may the lower and upper limits of a
                distribution's censored targets.
            sample_weight, frequency, offset, callback, mesh: as in `fit_boosting`.
            groups: `(n,)` labels of the rows that belong together, such as one patient's. A group
                is never on both sides of a fold, and the final fit has them all.
            checkpoint: as in `fit_boosting`, but the file cannot be loaded as a model. To resume,
                call `fit` again: it repeats any cross-validation, and continues the final fit.
            X_val, y_val, sample_weight_val, offset_val: validation rows, in place of
                `validation_fraction`. Without `n_trees`, the fit ends once they stop improving.
                If their dates come after those of `X`, the final fit is trained on them too.
            X_cal, y_cal, sample_weight_cal, offset_cal: held-out rows for `predict_interval`, in
                place of `calibration_fraction`.

        Raises:
            FitInterrupted: on Ctrl-C, once there are trees. The estimator is then fitted with them.
        """
        require_one_process(mesh)
        val_arguments = HeldOutArguments.of(
            "val", X=X_val, y=y_val, sample_weight=sample_weight_val, offset=offset_val
        )
        cal_arguments = HeldOutArguments.of(
            "cal", X=X_cal, y=y_cal, sample_weight=sample_weight_cal, offset=offset_cal
        )
        rows = self._read(X, y, sample_weight, frequency, offset, groups)
        loss, rows = self._loss_for(rows.y), rows._replace(y=self._as_targets(rows.y, rows.counts))
        encoding = self._encoding_of(rows, val_arguments)
        rows = self._encoded(rows, encoding)

        folding = self._folding(rows, encoding)
        drawn = self._calibration_rows(rows, folding, cal_arguments)
        scored = self._read_held_out(cal_arguments, rows, encoding) if cal_arguments else None
        rows = for_final_fit(rows, drawn)
        validation = self._validation_rows(rows, folding, rows.counts > 0, val_arguments, encoding)
        training = rows = for_final_fit(rows, validation)

        outliers = np.zeros(rows.n_rows, bool)
        if loss == "auto":
            if not (val_arguments and validation and validation.rejoins):
                training = self._binned_if_long(rows, encoding, folding, mesh)
            with interrupted_with(None):
                screening = screen_targets(
                    training,
                    validation.rows if validation else None,
                    max_bins=self._base_config.max_bins,
                    categorical=encoding.categorical,
                    mesh=mesh,
                )
            outliers = screening.outliers
            if validation and screening.validation:
                validation = validation._replace(rows=screening.validation)
            # A warm start keeps the earlier kind of loss, without the threshold that it estimated.
            loss = type(self.loss_.column_loss)() if self._continues else screening.loss
        options: dict[str, Any] = {"callback": callback, "checkpoint": checkpoint, "mesh": mesh}
        kept, attributes = training.without(outliers), {"outliers_": outliers, "_calibration": None}
        with self._kept_if_interrupted(encoding, checkpoint, **attributes):
            model = judged = self._boost(kept, validation, loss, encoding, folding, **options)

        calibration, scored = None, drawn.rows if drawn else scored
        with self._kept_if_interrupted(encoding, checkpoint, **attributes), interrupted_with(model):
            if drawn and drawn.rejoins and drawn.split:
                # The model has seen the held-out rows, so a twin that has not is scored instead.
                kept, rows = kept.without(~drawn.split.fitted), rows.without(~drawn.split.fitted)
                config, watchers = self._as_kept(model), Watchers(progress=self.progress)
                judged = self._fit_once(
                    kept, config, watchers, loss=loss, encoding=encoding, mesh=mesh
                )
            if scored is not None:
                # Binned rows are predicted faster, but cannot take an offset.
                residuals = scaled_residuals(judged, training if rows.offset is None else rows)
                spread = fit_spread(training.X, residuals, rows.counts, encoding.categorical)
                calibration = calibrate(judged, rows, scored, spread)
        return self._keep(model, encoding, outliers_=outliers, _calibration=calibration)

    @property
    def loss_(self) -> Loss:
        """The loss that was fitted, which is how `"auto"` reports its choice."""
        return self._fitted_model().loss

    def staged_predict(self, X: object, *, offset: object = None) -> Iterator[np.ndarray]:
        """Yield the result of `predict` after each of the `n_iter_` rounds."""
        stages = staged_point_predictions(self._fitted_model(), self._numbers(X), offset)
        return iter(stages[: self.n_iter_])

    def predict_distribution(self, X: object, *, offset: Any = None) -> Any:
        """The distributions of the `n` rows' targets, as in `Ensemble.predict_distribution`."""
        return self._fitted_model().predict_distribution(self._numbers(X), offset=offset)

    def predict_survival(self, X: object, times: Any, *, offset: Any = None) -> np.ndarray:
        """`(n, T)`: the probability that each row's time is later than each of the `(T,)` times.

        The loss must be `"cox"` or a distribution.
        """
        curves = self._fitted_model().predict_survival(self._numbers(X), times, offset=offset)
        return np.asarray(curves, np.float64)

    def score(
        self, X: object, y: object, sample_weight: object = None, *, offset: object = None
    ) -> float:
        """How well `y` is predicted. Higher is better.

        It is R-squared, or for several quantiles the mean of their pinball D-squared, or for
        censored targets their mean log-likelihood. A loss may name a metric instead, as its
        `default_score_metric`: `Cox` names the concordance, and `Ranking` the NDCG. A metric for
        which lower is better is negated.
        """
        model = self._fitted_model()
        if model.loss._takes_limits and is_structure((rows := self._read(X, y, sample_weight)).y):
            return mean_log_likelihood(model, rows._replace(X=self._numbers(X)), offset)
        return super().score(X, y, sample_weight, offset=offset)

    def _read_labels(self, y: Any, table: Any) -> Labels:
        """For a loss that takes a tuple of `K` arrays, `K` columns are split into that tuple."""
        loss = self._loss_for(([], []))
        if isinstance(loss, Loss) and not is_structure(y):
            ranges = loss.valid_targets
            # A single `Range` is a named tuple, and must not pass for a tuple of ranges.
            n_arrays = len(ranges) if type(ranges) is tuple else 2 if loss._takes_limits else None
            y = split_columns(y, "y") if n_arrays and np.shape(y)[1:] == (n_arrays,) else y
        return super()._read_labels(y, table)

    def _as_targets(self, labels: Any, counts: np.ndarray, name: str = "y") -> Labels:
        return labels if is_structure(labels) else super()._as_targets(labels, counts, name)

    def _binned_if_long(
        self, rows: Dataset, encoding: Encoding, folding: Folding, mesh: Mesh | None
    ) -> Dataset:
        """`rows` with a long dense table binned, so that several fits bin and transfer it once."""
        if rows.n_rows <= FEW_ROWS or mesh is not None or is_sparse(rows.X) or self._continues:
            return rows
        config = self._base_config
        # A linear start needs the values, and tuning tries one for the trend of rows in date order.
        if config.linear_start or (config.n_trees is None and folding.dates is not None):
            return rows
        table = bin_whole(rows.X, rows.frequency, encoding.categorical, config.max_bins)
        return rows._replace(X=table)


@_with_named_keywords
@dataclasses.dataclass(eq=False, repr=False)
class BoostingClassifier(Classifier[Ensemble], BoostingEstimator):
    """Gradient-boosted trees for classes, whose labels may be text, booleans or whole numbers.

    The other options are those of `BoostingRegressor`.

    Args:
        loss: `"log_loss"`, an object from `jaxfit.losses` with the logit or softmax link, or a JAX
            function `(predictions, targets)`. The function's predictions are `(n,)` log-odds for
            two classes, and otherwise `(n, K)` logits. Its targets are positions in `classes_`.
        class_weight: a dict of factors on the weights of some classes' rows, or `"balanced"` to
            give every class the same total. Probabilities are then those of the weighted rows.

    Attributes:
        model_: the fitted `Ensemble`.
        config_: the `BoostingConfig` of the fit, with all that tuning chose.
        learning_rate_: the learning rate that was given, or chosen.
        classes_: the `(K,)` sorted labels, or the positions of `K` columns of labels.
    """

    loss: LossOption = "log_loss"
    _: dataclasses.KW_ONLY
    class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None
    __metadata_request__fit: ClassVar = {"groups": True}

    @naming_our_keywords
    def fit(
        self,
        X: object,
        y: object,
        sample_weight: object = None,
        *,
        frequency: object = None,
        offset: object = None,
        groups: object = None,
        X_val: object = None,
        y_val: object = None,
        sample_weight_val: object = None,
        offset_val: object = None,
        callback: Callable[[Ensemble], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe or an `(n, p)` array, as `BoostingRegressor` does.

        `y` holds `(n,)` labels, or `(n, K)` zeros and ones for `K` labels that may come together.
        `offset` is added to `decision_function`.
        """
        require_one_process(mesh)
        val_arguments = HeldOutArguments.of(
            "val", X=X_val, y=y_val, sample_weight=sample_weight_val, offset=offset_val
        )
        rows = self._read(X, y, sample_weight, frequency, offset, groups)
        rows, classes, factors = self._with_classes(
            rows, self.classes_ if self._continues else None
        )

        encoding = self._encoding_of(rows, val_arguments)
        rows = self._encoded(rows, encoding)
        folding = self._folding(rows, encoding)
        candidates = rows.counts > 0 if self._base_config.patience is None else _spare_rows(rows)
        validation = self._validation_rows(rows, folding, candidates, val_arguments, encoding)
        if val_arguments and validation:
            known = _with_known_classes(validation.rows, classes)
            validation = validation._replace(rows=with_class_factors(known, factors))

        loss = _classification_loss(self.loss, len(classes) if is_vector(rows.y) else 2)
        options: dict[str, Any] = {"callback": callback, "checkpoint": checkpoint, "mesh": mesh}
        training = for_final_fit(rows, validation)
        with self._kept_if_interrupted(encoding, checkpoint, classes_=classes):
            model = self._boost(training, validation, loss, encoding, folding, **options)
        return self._keep(model, encoding, classes_=classes)

    def decision_function(self, X: object, *, offset: Any = None) -> np.ndarray:
        """The raw predictions. With two classes they are the `(n,)` log-odds of the second.

        With `K` classes they are `(n, K)` logits, and with `K` columns of labels each one's
        log-odds.
        """
        model, centre = self._fitted_model()._less_centre()
        raw = model._predict_encoded(self._numbers(X), offset, is_raw=True)
        raw = np.add(raw, centre, dtype=np.float64)
        return raw[:, 1] - raw[:, 0] if raw.shape[1:] == (2,) and not self._is_multilabel else raw

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _with_known_classes(validation: Dataset, classes: np.ndarray) -> Dataset:
    """The validation rows with codes for labels, without those of a class that `y` lacks."""
    codes = class_codes(validation.y, validation.counts, classes)
    is_unknown = codes < 0
    if codes.ndim == 2 or not is_unknown.any():
        return validation._replace(y=codes)
    fault = f"y_val holds the class {validation.y[is_unknown].tolist()[0]!r}, which y lacks"
    if is_unknown.all():
        raise ValueError(f"{fault}, and none that y has.")
    warn(f"{fault}. The {is_unknown.sum()} validation row(s) of such classes are left out.")
    return validation._replace(y=codes).take(~is_unknown)


def _spare_rows(rows: Dataset) -> np.ndarray:
    """`(n,)` flags for the rows that may be held out. Each class keeps its first for training."""
    is_spare, n = rows.counts > 0, rows.n_rows
    if rows.y.ndim == 1:
        present, first_rows = np.flatnonzero(is_spare), np.full(rows.y.max() + 1, n)
        np.minimum.at(first_rows, rows.y[present], present)
        is_spare[first_rows[first_rows < n]] = False
    return is_spare


def _classification_loss(loss: object, n_classes: int) -> Loss:
    """The option `loss` as an object, whose raw predictions are log-odds or logits."""
    if isinstance(loss, str) and loss == "log_loss":
        return losses.Logistic() if n_classes == 2 else losses.Softmax(n_classes)
    if isinstance(loss, Loss):
        gives_logits = loss.link == "softmax" and loss.n_outputs == n_classes
        gives_log_odds = loss.link == "logit" and loss.n_outputs == 1
        if gives_logits or (gives_log_odds and n_classes == 2):
            return loss
        raise ValueError(
            f"{loss!r} does not give probabilities for the {n_classes} classes in y. A loss needs "
            "the softmax link and an output for each class, or for two classes the logit link."
        )
    if not callable(loss) or isinstance(loss, type):
        raise ValueError(f"loss must be 'log_loss', a Loss object or a function, not {loss!r}.")
    if n_classes == 2:
        return losses.Custom(loss, link="logit")
    return losses.Custom(loss, n_outputs=n_classes, link="softmax")
