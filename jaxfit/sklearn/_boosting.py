"""The boosting estimators."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from jax.sharding import Mesh
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from jaxfit._boosting.keywords import naming_our_keywords
from jaxfit._boosting.metrics import named_score
from jaxfit._boosting.model import Ensemble
from jaxfit._data.arrays import as_size
from jaxfit._data.binned_table import bin_whole
from jaxfit._data.bins import MAX_BINS
from jaxfit._data.samples import FEW_ROWS
from jaxfit._data.sparse import is_sparse
from jaxfit._data.targets import is_structure, is_vector
from jaxfit.losses import Cox, Loss, Ranking
from jaxfit.losses._columns import PerColumn
from jaxfit.sklearn import _classes
from jaxfit.sklearn._auto import choose_loss
from jaxfit.sklearn._base import Given, require_one_process
from jaxfit.sklearn._booster import Booster
from jaxfit.sklearn._intervals import fit_spread
from jaxfit.sklearn._regressor import Regressor, predictions, scaled_residuals


def _with_named_keywords(kind: Any) -> Any:
    kind.__init__ = naming_our_keywords(kind.__init__)
    return kind


@_with_named_keywords
@dataclasses.dataclass(eq=False, repr=False)
class BoostingRegressor(Regressor, Booster):
    """Gradient-boosted trees for amounts: `fit_boosting`.

    Text and categories are split as sets of levels, dates and durations become seconds, and missing
    values need no filling in.

    Args:
        loss: a name such as `"huber"` or `"poisson"`, an object from `jaxfit.losses`, or a JAX
            function `(predictions, targets)` that returns one loss per row. With `"normal"` and
            `"student_t"`, `predict` gives the location. `"auto"` sets gross errors aside and
            predicts the mean of the other rows.
        quantile: the level or levels of `loss="quantile"`. None means the median.
        power: that of `loss="tweedie"`. None means 1.5.
        n_trees: the number of rounds. None lets quick fits on folds choose it, and how the trees
            grow. All rows are then fitted.
        learning_rate: None means 0.1 beside a given `n_trees`, and is otherwise chosen with it.
        max_depth: None means 6 beside a given `n_trees`. Without one, trees deepen as the fit goes,
            up to this or an automatic depth.
        max_leaves, line_search, min_leaf_weight, l2: as in `fit_boosting`.
        max_bins, subsample, colsample, progress: likewise.
        categorical: the labels or positions of columns whose numbers are really categories.
        monotone: 1, -1 or 0 for each column, or a dict of those by label.
        interactions: lists of the labels or positions of columns that may share a branch.
        metric: as in `fit_boosting`. Held-out rows are judged by it in place of the loss.
        patience: stop once this many rounds have not improved on the best, and keep the best.
        validation_fraction: the share of the rows that `patience` holds out to judge by.
        calibration_fraction: the share of the rows to hold out for `predict_interval`.
        warm_start: whether `fit` continues the last model. `n_trees` then counts its rounds too.
        random_state: seeds every random choice. None is a fixed seed.

    Attributes:
        model_: the `Ensemble`.
        learning_rate_: the rate that was given, or chosen.
        outliers_: `(n,)` flags for the training rows that `"auto"` set aside.
    """

    loss: Any = "auto"
    _: dataclasses.KW_ONLY
    quantile: Any = None
    power: float | None = None
    calibration_fraction: float | None = None

    @naming_our_keywords
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        frequency: Any = None,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        X_cal: Any = None,
        y_cal: Any = None,
        sample_weight_cal: Any = None,
        offset_cal: Any = None,
        callback: Callable[[Ensemble], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe or an `(n, p)` array.

        Args:
            y: `(n,)`, `(n, K)` for `K` targets, or a tuple or dict of arrays with `n` rows. The
                pair that `"cox"` or `"ranking"` takes may be two columns, as a search needs.
            sample_weight, frequency, offset, callback, mesh: as in `fit_boosting`.
            checkpoint: likewise, but it holds no model to load. Any pilot fits are run again, and
                then the final fit resumes.
            X_val, y_val, sample_weight_val, offset_val: held-out rows, in place of
                `validation_fraction`. Without `n_trees`, the fit ends once they stop improving.
            X_cal, y_cal, sample_weight_cal, offset_cal: other such rows, in place of
                `calibration_fraction`.
        """
        require_one_process(mesh)
        calibration = Given("cal", X_cal, y_cal, sample_weight_cal, offset_cal)
        given = Given("val", X_val, y_val, sample_weight_val, offset_val)
        loss, rows = self._loss("auto"), self._read(X, y, sample_weight, frequency, offset)
        rows = rows._replace(y=self._amounts(rows.y, rows.counts))
        held = self._calibration_rows(rows, calibration)
        queries = rows.y[1] if isinstance(loss, Ranking) and isinstance(rows.y, tuple) else None
        watched = self._validation_rows((rows.counts > 0) & ~held, given, queries)
        encoding = self._encoding_of(rows.without(held | watched))
        rows = rows._replace(X=self._encode(rows.X, encoding, rows.counts))
        held_out = self._held_out(rows, held, calibration, encoding)
        validation = self._held_out(rows, watched, given, encoding)

        fitted = rows = rows.without(held | watched)
        outliers = np.zeros(len(held), bool)
        if loss == "auto":
            if len(held) > FEW_ROWS and mesh is None and not (is_sparse(rows.X) or self._continues):
                # The search and the fit share one binning, and so one transfer of the table.
                max_bins = as_size(self.max_bins, "max_bins", 3, MAX_BINS)
                table = bin_whole(rows.X, rows.frequency, encoding.categorical, max_bins)
                fitted = rows._replace(X=table)
            shared = {"max_bins": self.max_bins, "categorical": encoding.categorical, "mesh": mesh}
            loss, outliers, validation = choose_loss(fitted, validation, **shared)
            if self._continues:
                loss = type(self.loss_.column_loss)()
        options = {"callback": callback, "checkpoint": checkpoint, "mesh": mesh}
        model, rate = self._boost(fitted.without(outliers), validation, loss, encoding, **options)
        intervals = None
        if held_out is not None:
            residuals = scaled_residuals(model, fitted if rows.offset is None else rows)
            spread = fit_spread(fitted.X, residuals, rows.counts, encoding.categorical)
            intervals = self._calibrated(model, rows, held_out, spread)
        self.model_, self._encoding, self._calibration = model, encoding, intervals
        self.learning_rate_, self.outliers_ = rate, outliers
        return self

    @property
    def loss_(self) -> Loss:
        """The loss that was fitted, which is how `"auto"` reports its choice."""
        return self._fitted_model().loss

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[np.ndarray]:
        """`predict` after each of the `n_iter_` rounds."""
        stages = predictions(self._fitted_model(), self._numbers(X), staged=True, offset=offset)
        return iter(stages[: self.n_iter_])

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """As in `RobustRegressor`, but the concordance for `Cox`, and the NDCG for `Ranking`."""
        if not isinstance(self.loss_, Cox | Ranking):
            return super().score(X, y, sample_weight, offset=offset)
        rows = self._read(X, y, sample_weight)
        name = "concordance" if isinstance(self.loss_, Cox) else "ndcg"
        labels, found = self._amounts(rows.y, rows.counts), self.predict(X, offset=offset)
        return named_score(name, self.loss_, found, labels, rows.total)

    def _amounts(self, labels: Any, weights: np.ndarray, name: str = "y") -> Any:
        if is_structure(labels):
            return labels
        if isinstance(self._loss("auto"), Cox | Ranking) and labels.shape[1:] == (2,):
            return tuple(super()._amounts(labels, weights, name).T)
        return super()._amounts(labels, weights, name)


@_with_named_keywords
@dataclasses.dataclass(eq=False, repr=False)
class BoostingClassifier(ClassifierMixin, Booster):
    """Gradient-boosted trees for classes, whose labels may be text, booleans or whole numbers.

    The other options are those of `BoostingRegressor`.

    Args:
        loss: `"log_loss"`, an object from `jaxfit.losses` with the logit or softmax link, or a JAX
            function `(predictions, targets)`. That gets `(n,)` log-odds for two classes and
            otherwise `(n, K)` logits, with each label's position in `classes_`.
        class_weight: a dict of factors on the weights of some classes' rows, or `"balanced"` to
            give every class the same total. Probabilities are then those of the weighted rows.

    Attributes:
        model_: the `Ensemble`.
        learning_rate_: the rate that was given, or chosen.
        classes_: the `(K,)` sorted labels, or the positions of `K` columns of labels.
    """

    loss: Any = "log_loss"
    class_weight: Any = dataclasses.field(default=None, kw_only=True)
    if TYPE_CHECKING:
        classes_: np.ndarray = dataclasses.field(init=False)

    @naming_our_keywords
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        frequency: Any = None,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
        callback: Callable[[Ensemble], object] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        mesh: Mesh | None = None,
    ) -> Self:
        """Fit a dataframe or an `(n, p)` array, as `BoostingRegressor` does.

        `y` holds `(n,)` labels, or `(n, K)` zeros and ones for `K` labels that may come together.
        `offset` is added to `decision_function`.
        """
        require_one_process(mesh)
        given = Given("val", X_val, y_val, sample_weight_val, offset_val)
        rows = self._read(X, y, sample_weight, frequency, offset)
        classes = _classes.distinct(rows.y, rows.counts, self.classes_ if self._continues else None)
        rows = rows._replace(y=_classes.codes(rows.y, rows.counts, classes))
        factors = _classes.class_weights(self.class_weight, rows, classes)
        rows = _classes.weighted(rows, factors)
        spare = rows.counts > 0 if self.patience is None else _classes.spare_rows(rows)
        watched = self._validation_rows(spare, given, None)
        encoding = self._encoding_of(rows.without(watched))
        rows = rows._replace(X=self._encode(rows.X, encoding, rows.counts))
        held = self._held_out(rows, watched, given, encoding)
        if given:
            held = _classes.weighted(_classes.of_known_classes(held, classes), factors)

        loss = _classes.as_loss(self.loss, len(classes) if is_vector(rows.y) else 2)
        options = {"callback": callback, "checkpoint": checkpoint, "mesh": mesh}
        fitted = self._boost(rows.without(watched), held, loss, encoding, **options)
        (self.model_, self.learning_rate_), self.classes_, self._encoding = (
            fitted,
            classes,
            encoding,
        )
        return self

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """`(n,)` log-odds of the second of two classes, or else `(n, K)` logits or log-odds."""
        raw = self._fitted_model().predict_raw(self._numbers(X), offset=offset)
        raw = np.asarray(raw, np.float64)
        return raw[:, 1] - raw[:, 0] if raw.shape[1:] == (2,) and not self._is_multilabel else raw

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """`(n, K)` probabilities, in the order of `classes_`."""
        logits = self._logits(X, offset)
        return expit(logits) if self._is_multilabel else softmax(logits, axis=1)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The `(n,)` likeliest labels, or `(n, K)` zeros and ones."""
        logits = self._logits(X, offset)
        return (logits > 0).astype(int) if self._is_multilabel else self.classes_[logits.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The share of the rows whose labels are all predicted."""
        return float(accuracy_score(y, self.predict(X, offset=offset), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @property
    def _is_multilabel(self) -> bool:
        return isinstance(self.model_.loss, PerColumn)

    def _logits(self, X: Any, offset: Any) -> np.ndarray:
        raw = self.decision_function(X, offset=offset)
        return np.column_stack([np.zeros_like(raw), raw]) if raw.ndim == 1 else raw
