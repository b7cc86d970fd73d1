"""The estimators' base classes.

`Estimator` reads the arguments of `fit` into a `Dataset`, holds rows out, and encodes new tables
as it did the training one. `Regressor` adds what the two regressors share: losses by name,
predictions in float64, their intervals and their score.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from sklearn.base import BaseEstimator, RegressorMixin, is_classifier
from sklearn.metrics import d2_pinball_score, r2_score
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from jaxfit import losses
from jaxfit._auto.folds import Folding, Split, as_groups, groups_of, in_date_order, units_of
from jaxfit._auto.intervals import Calibration, predict_limits
from jaxfit._auto.predictions import RegressionModel, point_predictions
from jaxfit._boosting.metrics import higher_is_better, named_score
from jaxfit._data import checks, frames
from jaxfit._data.arrays import as_numbers, as_scalar, require_dense
from jaxfit._data.bins import as_categorical
from jaxfit._data.dataset import Dataset
from jaxfit._data.frames import SparseTable, Table, is_frame, require_eager_frame
from jaxfit._data.sparse import Matrix, as_sparse, is_sparse, require_entries
from jaxfit._data.targets import Structure, is_structure, is_vector, read_targets
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._parallel.programs import require_no_fork
from jaxfit._status import warn
from jaxfit.losses import Loss
from jaxfit.losses._functions import PROBABILITY
from jaxfit.pickling import reduce_estimator
from jaxfit.sklearn._encoding import Encoding

Model = TypeVar("Model", bound=RegressionModel)

Labels = np.ndarray | Structure
"""`y` on the host: `(n,)` numbers or text, `(n, K)` numbers, or a tuple or dict of arrays."""
LossOption = str | Loss | Callable[..., jax.Array]
"""A loss as the user gives it: a name, an object or a function."""
_DATE_KINDS = "date", "instant"


class HeldOutArguments(NamedTuple):
    """Held-out rows as `fit` was given them, such as `X_val`, `y_val` and `sample_weight_val`."""

    suffix: str
    """The ending of the arguments' names: `"val"` or `"cal"`."""
    X: object
    y: object
    sample_weight: object
    offset: object

    @classmethod
    def of(
        cls, suffix: str, *, X: object, y: object, sample_weight: object, offset: object
    ) -> Self | None:
        """The arguments together, or None if no rows were given."""
        if X is not None:
            return cls(suffix=suffix, X=X, y=y, sample_weight=sample_weight, offset=offset)
        if y is not None or sample_weight is not None:
            raise ValueError(f"X_{suffix} must be given with its labels and weights.")
        return None


class HeldOut(NamedTuple):
    """The rows by which a fit is judged, for `patience` or for intervals."""

    rows: Dataset
    split: Split | None
    """Flags for those rows among `X`, and for the rows of that fit. None if they came apart."""
    rejoins: bool
    """Whether a final fit follows, which has these rows too."""


def for_final_fit(rows: Dataset, held_out: HeldOut | None) -> Dataset:
    """`rows` without those that are held out for good."""
    if held_out is None or held_out.rejoins or held_out.split is None:
        return rows
    return rows.without(~held_out.split.fitted)


class Estimator(BaseEstimator, Generic[Model]):
    """The base of all the estimators.

    `fit` sets `model_` and `_encoding` as its last step, so a fit that fails changes nothing.
    """

    model_: Model
    _encoding: Encoding
    categorical: Any
    cv: Any
    random_state: int | np.random.RandomState | None

    def encode(self, X: object) -> Matrix:
        """`X` as the `(n, p)` numbers that `model_` takes, for use in JAX code.

        A sparse `X` gives a CSR array. A column that a linear model absorbs is left out.
        """
        encoded = self._numbers(X)
        if is_sparse(encoded) and not is_sparse(X):
            encoded = encoded.toarray()
        return encoded if is_sparse(encoded) else np.require(encoded, requirements=["WRITEABLE"])

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the `X` that was fitted."""
        check_is_fitted(self)
        return len(self._encoding.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The labels of the fitted columns, if `X` was a dataframe whose labels are all text."""
        check_is_fitted(self)
        names = [column.name for column in self._encoding.columns]
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a dataframe whose labels are all text.")
        return np.array(names, object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_estimator(self)

    def __copy__(self) -> Self:
        # Without this and `__deepcopy__`, a copy would go through the file format as a pickle does.
        twin = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _fitted_model(self) -> Model:
        """`model_`, or scikit-learn's `NotFittedError`."""
        # scikit-learn's check takes as long as reading a row, so it runs only to raise its error.
        if not hasattr(self, "model_"):
            check_is_fitted(self)
        return self.model_

    def _numbers(self, X: object) -> Matrix:
        """The `X` of a prediction, encoded as the training table was."""
        return self._new_rows(X).X

    def _new_rows(self, X: object, offset: Any = None) -> Dataset:
        """The encoded rows of a prediction. They have no targets, and `offset` is unchecked."""
        self._fitted_model()
        table = as_estimator_table(X, self)
        rows = self._encoded(Dataset(X=table, y=None, offset=offset), self._encoding, is_new=True)
        self._encoding.warn_if_names_are_lost(table, type(self).__name__)
        return rows

    def _encoded(self, rows: Dataset, encoding: Encoding, is_new: bool = False) -> Dataset:
        """`rows` with numbers for their `Table`. Those of a prediction warn about new levels."""
        return rows._replace(X=encoding.encode(rows.X, type(self).__name__, warns=is_new))

    def _read(
        self,
        X: object,
        y: object,
        sample_weight: object,
        frequency: object = None,
        offset: object = None,
        groups: object = None,
    ) -> Dataset:
        """The arguments of `fit` as a `Dataset`, whose `X` is a `Table` that is not yet encoded."""
        require_no_fork()
        table: Any = as_estimator_table(X, self)
        checks.require_rows(table, "X")
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        # A classifier may have an offset for each class.
        n_outputs = None if self._is_multi_output or is_classifier(self) else 1
        labels = self._read_labels(y, table)
        rows = Dataset.of_labels(
            table, labels, sample_weight, frequency, offset, n_outputs=n_outputs
        )
        return rows if groups is None else rows._replace(groups=as_groups(groups, rows.n_rows))

    @property
    def _is_multi_output(self) -> bool:
        """Whether `y` may have several columns, or be a tuple or dict of arrays."""
        return self.__sklearn_tags__().target_tags.multi_output

    def _read_labels(self, y: Any, table: Any) -> Labels:
        """`y` on the host, with a row for each of the table's. Text is kept, and a gap is NaN."""
        if self._is_multi_output and is_structure(y):
            return jax.tree.map(np.asarray, read_targets(y, ("X", table)))
        require_dense(y, "y")
        if isinstance(y, np.ma.MaskedArray) and y.mask.any():
            y = as_numbers(y, "y")
        labels = np.asarray(y)
        if labels.dtype.kind == "U" and isinstance(y, list | tuple):
            # NumPy would turn a NaN among the text into more text.
            labels = np.asarray(y, object)
        if labels.dtype.kind == "O" and hasattr(y, "isna"):
            labels = np.where(np.asarray(y.isna()), np.nan, labels)
        if not (self._is_multi_output and labels.ndim == 2 and labels.shape[1] > 1):
            labels = column_or_1d(labels, warn=True)
        if len(labels) != len(table):
            raise ValueError(f"y has {len(labels)} rows, but X has {len(table)}.")
        return labels

    def _categorical(self, table: Table) -> tuple[int, ...]:
        """The positions of the columns that the option `categorical` names."""
        columns = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        if np.iterable(columns):
            columns = [place_of(column, table.names, "categorical") for column in columns]
        return as_categorical(columns, len(table.names))

    def _fold_loss(self, targets: Labels) -> Loss:
        """The loss that says which rows share a fold. A name or a function says nothing."""
        return losses.Squared()

    def _folding(self, rows: Dataset, encoding: Encoding) -> Folding:
        """How to fold the `rows`, whose `X` has a column for each of the `encoding`'s."""
        # The folds are read several times, and a generator gives them only once.
        folding = Folding(list(self.cv) if isinstance(self.cv, Iterator) else self.cv)
        columns = (rows.X[:, place] for place in self._date_places(rows, encoding, folding))
        return folding._replace(
            dates=next((dates for dates in columns if in_date_order(dates[rows.counts > 0])), None)
        )

    def _date_places(self, rows: Dataset, encoding: Encoding, folding: Folding) -> list[int]:
        """The positions of the columns of dates, unless groups or `cv` choose the folds' rows."""
        if groups_of(rows, self._fold_loss(rows.y)) is not None or folding.chooses_rows:
            return []
        return [j for j, column in enumerate(encoding.columns) if column.kind in _DATE_KINDS]

    def _hold_out(
        self, rows: Dataset, folding: Folding, candidates: np.ndarray, option: str
    ) -> HeldOut:
        """Some of the `(n,)` flagged `candidates`. The named `option` is their share.

        The latest rows or a whole group are too much for a model to lack, so those rejoin it.
        """
        share = float(as_scalar(getattr(self, option), option, PROBABILITY))
        loss = self._fold_loss(rows.y)
        split = folding.last_split(rows, loss, candidates, share)
        if split is None:
            is_drawn = self._draw(candidates, units_of(rows, loss), share, option)
            split = Split(fitted=~is_drawn, held=is_drawn)
        split = Split(split.fitted & ~split.held | ~candidates, split.held & candidates)
        return HeldOut(rows.take(split.held), split, rejoins=not folding.is_default(rows))

    def _read_held_out(
        self, arguments: HeldOutArguments, training: Dataset, encoding: Encoding
    ) -> Dataset:
        """The user's held-out rows of positive weight, encoded as the `training` rows are."""
        suffix = arguments.suffix
        if (training.offset is None) != (arguments.offset is None):
            raise ValueError(f"offset and offset_{suffix} must be given together, or not at all.")
        try:
            rows = self._read(
                arguments.X, arguments.y, arguments.sample_weight, offset=arguments.offset
            )
            rows = self._encoded(rows, encoding)
        except (TypeError, ValueError) as error:
            error.args = (f"With X_{suffix} as X and y_{suffix} as y: {error}",)
            raise
        rows = rows.take(rows.counts > 0)
        # Later rows rightly lie outside the range of the dates, and of whatever grows with them.
        if not any(column.kind in _DATE_KINDS for column in encoding.columns):
            _warn_if_untransformed(rows.X, training.X, f"X_{suffix}")
        return rows

    def _draw(
        self, candidates: np.ndarray, units: np.ndarray | None, share: float, option: str
    ) -> np.ndarray:
        """Flags for a random `share` of the flagged `candidates`, or of their whole `units`."""
        index = np.arange(len(candidates))
        if units is not None:
            index = np.unique(units, return_inverse=True)[1]
        places = np.flatnonzero(np.bincount(index, candidates))
        count = round(share * len(places))
        if not 0 < count < len(places):
            raise ValueError(
                f"{option}={share:g} of {len(places)} {'samples' if units is None else 'groups'} "
                "leaves none to hold out or none to fit."
            )
        is_drawn = np.zeros(len(candidates), bool)
        is_drawn[self._generator().permutation(places)[:count]] = True
        return is_drawn[index]

    def _generator(self) -> np.random.RandomState:
        """`random_state` as a NumPy generator. None is the seed 0, so that every fit repeats."""
        return check_random_state(0 if self.random_state is None else self.random_state)

    def _key(self) -> jax.Array | None:
        """`random_state` as a JAX key, or None for a fitter's default."""
        if self.random_state is None:
            return None
        if isinstance(self.random_state, int | np.integer):
            return jax.random.key(self.random_state)
        return jax.random.key(self._generator().randint(2**31))


_NAMED_LOSSES: dict[str, Callable[..., Loss]] = {
    "huber": losses.Huber,
    "pseudo_huber": losses.PseudoHuber,
    "log_cosh": losses.LogCosh,
    "cauchy": losses.Cauchy,
    "tukey": losses.Tukey,
    "squared": losses.Squared,
    "absolute": losses.Absolute,
    "quantile": losses.Quantile,
    "poisson": losses.Poisson,
    "gamma": losses.Gamma,
    "tweedie": losses.Tweedie,
    "normal": losses.Normal,
    "student_t": losses.StudentT,
    **{
        family: functools.partial(losses.Distribution, family)
        for family in ("lognormal", "negative_binomial", "weibull", "beta")
    },
    "cox": losses.Cox,
    "ranking": losses.Ranking,
    "squared_error": losses.Squared,
    "absolute_error": losses.Absolute,
}
_LOSS_CONSTANTS = {"quantile": ("quantile", 0.5), "tweedie": ("power", 1.5)}
"""For each named loss that has a constant: the option that gives the constant, and its default."""


class Regressor(RegressorMixin, Estimator[Model]):
    """The base of `BoostingRegressor` and `RobustRegressor`."""

    loss: LossOption
    calibration_fraction: float | None
    outliers_: np.ndarray
    _calibration: Calibration | None
    # With metadata routing, a search's groups reach `fit` as they reach its splitter, unasked.
    __metadata_request__fit: ClassVar = {"groups": True}

    def predict(self, X: object, *, offset: object = None) -> np.ndarray:
        """`(n,)` float64 predictions, or `(n, K)` for `K` quantiles or targets."""
        rows = self._new_rows(X)
        return point_predictions(self._fitted_model(), rows.X, offset, rows.absorb)

    def predict_interval(
        self, X: object, level: float = 0.9, *, offset: object = None
    ) -> np.ndarray:
        """`(n, 2)` lower and upper limits that hold a share `level` of new targets.

        The fit must have held rows out, by `calibration_fraction` or `X_cal`. The share is an
        average over rows that are drawn like those. The other targets fall equally on each side.
        """
        model = self._fitted_model()
        if self._calibration is None:
            raise ValueError(
                "predict_interval needs rows that the fit did not see. Set "
                "calibration_fraction=0.2, or pass X_cal and y_cal, and fit again."
            )
        as_scalar(level, "level", PROBABILITY)
        return predict_limits(model, self._calibration, self._new_rows(X, offset), float(level))

    def score(
        self, X: object, y: object, sample_weight: object = None, *, offset: object = None
    ) -> float:
        """How well `y` is predicted. Higher is better.

        It is R-squared, or for several quantiles the mean of their pinball D-squared. A loss may
        name a metric instead, as its `default_score_metric`: `Cox` names the concordance, and
        `Ranking` the NDCG. A metric for which lower is better is negated.
        """
        predicted, loss = self.predict(X, offset=offset), self._fitted_model().loss
        metric, levels = loss.default_score_metric, np.asarray(loss.output_quantile_levels)
        if metric is not None:
            rows = self._read(X, y, sample_weight)
            targets = self._as_targets(rows.y, rows.counts)
            value = named_score(metric, loss, predicted, targets, rows.total_weights)
            return value if higher_is_better(metric) else -value
        if predicted.ndim == 1 or levels.ndim == 0:
            return float(r2_score(y, predicted, sample_weight=sample_weight))
        scores = [
            d2_pinball_score(y, column, sample_weight=sample_weight, alpha=level)
            for column, level in zip(predicted.T, levels.tolist(), strict=True)
        ]
        return float(np.mean(scores))

    def _loss(self, *other_names: str) -> Any:
        """The option `loss` with a name turned into its object, unless it is in `other_names`."""
        constants = []
        for name, (option, default) in _LOSS_CONSTANTS.items():
            value = getattr(self, option)
            if isinstance(self.loss, str) and self.loss == name:
                constants.append(default if value is None else value)
            elif value is not None:
                raise ValueError(f"{option} belongs to loss={name!r}, but loss is {self.loss!r}.")
        if not isinstance(self.loss, str) or self.loss in other_names:
            return self.loss
        if self.loss not in _NAMED_LOSSES:
            raise ValueError(
                f"loss must be one of {[*other_names, *_NAMED_LOSSES]}, an object such as "
                f"jaxfit.losses.Huber(2.0), or a function, not {self.loss!r}."
            )
        return _NAMED_LOSSES[self.loss](*constants)

    def _as_targets(self, labels: Labels, counts: np.ndarray, name: str = "y") -> Labels:
        """`labels` as finite numbers. A fitter would not check the rows that are held out."""
        targets = np.asarray(as_numbers(labels, name))
        checks.require(targets, name, checks.FINITE, counts)
        return targets

    def _read_held_out(
        self, arguments: HeldOutArguments, training: Dataset, encoding: Encoding
    ) -> Dataset:
        rows = super()._read_held_out(arguments, training, encoding)
        return rows._replace(y=self._as_targets(rows.y, rows.counts, f"y_{arguments.suffix}"))

    def _loss_for(self, targets: object) -> Any:
        """`_loss("auto")`, for which a tuple of `targets` is the limits of a named distribution."""
        loss = self._loss("auto")
        is_censored = isinstance(self.loss, str) and is_structure(targets)
        if is_censored and self.loss in ("normal", "student_t"):
            return losses.Distribution(self.loss)
        return loss

    def _fold_loss(self, targets: Labels) -> Loss:
        loss = self._loss_for(targets)
        if not isinstance(loss, Loss):
            return super()._fold_loss(targets)
        loss._require_form(targets)
        return loss

    def _calibration_rows(
        self, rows: Dataset, folding: Folding, arguments: HeldOutArguments | None
    ) -> HeldOut | None:
        """The rows that `calibration_fraction` holds out, unless `arguments` give others."""
        if arguments is None and self.calibration_fraction is None:
            return None
        loss = self._loss("auto")
        if (isinstance(loss, Loss) and loss.point_shape) or not is_vector(rows.y):
            raise ValueError(
                "Intervals need one label and one prediction for each row, which "
                f"loss={loss!r} with this y lacks."
            )
        if arguments is not None:
            return None
        return self._hold_out(rows, folding, rows.counts > 0, "calibration_fraction")


def require_one_process(mesh: Mesh | None) -> None:
    """Refuse a mesh of several hosts, each of which would number the levels in its own way."""
    if getattr(mesh, "is_multi_process", False):
        raise ValueError(
            "mesh spans several processes, each of which would learn its own encoding of X and y. "
            "Encode them alike everywhere, and call fit_boosting or fit_linear."
        )


def place_of(column: Any, names: Sequence[Hashable], option: str) -> Any:
    """The position of a `column` that the named `option` gives by label, or else by position.

    A value that is neither is returned as it is, for the fitter to refuse.
    """
    if not isinstance(column, bool | np.bool) and column in names:
        return names.index(column)
    if isinstance(column, str) or (option == "monotone" and column not in range(len(names))):
        raise ValueError(f"{option} names the column {column!r}, which X lacks.")
    return column


def as_estimator_table(X: Any, estimator: Estimator | None) -> Table:
    """`X` as a `Table`. A dataframe or a sparse matrix is kept as it is.

    Anything else becomes an `(n, p)` array of numbers, or of objects if it holds text or times.
    """
    if is_frame(X):
        table = Table(X)
        if not table.names or not table.has_distinct_names:
            raise ValueError(f"X must have columns with distinct labels, not {table.names}.")
        return table
    if is_sparse(X):
        matrix = as_sparse(X, "X")
        require_entries(matrix, getattr(estimator, "n_features_in_", 0))
        return SparseTable(matrix)
    require_eager_frame(X, "X")
    if hasattr(X, "to_frame"):
        raise ValueError(
            "X is a Series, and must be a dataframe. Take one row as frame.iloc[[i]], or one "
            "column as frame[[name]]."
        )
    if isinstance(X, np.ma.MaskedArray):
        X = as_numbers(X, "X")
    elif isinstance(X, np.ndarray | jax.Array) and X.dtype == jax.dtypes.bfloat16:
        X = X.astype(np.float32)
    elif isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.hasobject):
        objects = np.asarray(X, object)
        if objects.ndim == 2 and any(isinstance(v, str | frames.TIME) for v in objects.flat):
            return Table(objects)
    if is_resident(X) and not is_spread(X) and X.ndim == 2 and X.size:
        return Table(as_numbers(X, "X"))
    # On a NumPy array of numbers, check_array would find nothing and take longer than a prediction.
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"):
        X = check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")
    return Table(X.astype(np.float64) if X.dtype.hasobject else X)


def _warn_if_untransformed(held_out: Matrix, training: Matrix, name: str) -> None:
    """Warn if most held-out values lie outside the range of their training columns.

    By default a `Pipeline` passes `X_val` straight to its last step, without scaling it like `X`.
    """
    if is_sparse(held_out) or is_sparse(training):
        return  # Most values are zero in both.
    if is_resident(training):
        low = np.asarray(jnp.nanmin(training, axis=0))
        high = np.asarray(jnp.nanmax(training, axis=0))
    else:
        low, high = np.fmin.reduce(training, axis=0), np.fmax.reduce(training, axis=0)
    if ((held_out < low[None]) | (held_out > high[None])).mean() > 0.5:
        warn(
            f"Most of {name} lies outside the range of X, so it says little about the fit. In a "
            f"Pipeline, route it through the transformers with transform_input=['{name}']."
        )
