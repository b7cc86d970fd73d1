"""What the estimators share."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.validation import check_is_fitted

from jaxfit._data import arrays, checks, frames
from jaxfit._data.bins import as_categorical
from jaxfit._data.dataset import FINITE_OFFSET, as_offset
from jaxfit._data.frames import SparseTable, Table, is_frame, require_whole
from jaxfit._data.sparse import as_sparse, is_sparse
from jaxfit._data.targets import is_structure, read_targets
from jaxfit._data.weights import read_weights
from jaxfit._parallel.devices import is_resident, is_spread
from jaxfit._status import warn
from jaxfit.losses._functions import PROBABILITY
from jaxfit.sklearn._encoding import Encoding


class Dataset(NamedTuple):
    """Rows, with `(n,)` targets, relative weights and counts."""

    X: Any
    """A `Table` at first, and then its encoded numbers."""
    y: Any
    """For a booster also `(n, K)`, or a tuple or dict of arrays."""
    weights: np.ndarray
    counts: np.ndarray
    """Zero for a row that is not to be fitted."""
    offset: Any = None
    clusters: Any = None
    """Each has `n` rows, or is None. Clusters are numbered from 0."""

    @property
    def total(self) -> np.ndarray:
        return self.counts if _are_ones(self.weights) else self.weights * self.counts

    @property
    def frequency(self) -> np.ndarray | None:
        """The counts, or None if a fitter need neither check nor copy them."""
        return None if _are_ones(self.counts) else self.counts

    @property
    def weighting(self) -> dict[str, Any]:
        """As a fitter's arguments."""
        weights = None if _are_ones(self.weights) else self.weights
        return {"sample_weight": weights, "frequency": self.frequency}

    def where(self, chosen: np.ndarray) -> "Dataset":
        """The rows that `(n,)` flags, or their numbers, pick out."""
        rows = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        return jax.tree.map(lambda part: part[rows], self)

    def without(self, flags: np.ndarray) -> "Dataset":
        """The same shapes, in which the flagged rows count for nothing."""
        return self._replace(counts=self.counts * ~flags) if flags.any() else self


def _are_ones(values: np.ndarray) -> bool:
    # The defaults are one number, broadcast.
    return bool(((values[:1] if values.strides == (0,) else values) == 1).all())


class Given(NamedTuple):
    """Held-out rows as `fit` takes them, such as `X_val`, `y_val` and `sample_weight_val`."""

    suffix: str
    X: Any
    y: Any
    weights: Any
    offset: Any = None

    def __bool__(self) -> bool:
        if self.X is None and (self.y is not None or self.weights is not None):
            raise ValueError(f"X_{self.suffix} must be given with its labels and weights.")
        return self.X is not None


class Estimator(BaseEstimator):
    """All that is fitted is `model_` and `_encoding`, which a fit sets once it has succeeded."""

    model_: Any
    _encoding: Encoding
    categorical: Any
    random_state: Any

    def encode(self, X: Any) -> np.ndarray:
        """`X` as the `(n, p)` numbers that `model_` takes, for use in JAX code.

        A sparse `X` gives a CSR array.
        """
        numbers = self._numbers(X)
        return numbers if is_sparse(numbers) else np.require(numbers, requirements=["WRITEABLE"])

    @property
    def n_features_in_(self) -> int:
        """The number of columns that were fitted."""
        check_is_fitted(self)
        return len(self._encoding.columns)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Their labels, if `X` was a dataframe whose labels are all text."""
        check_is_fitted(self)
        names = [column.name for column in self._encoding.columns]
        if not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a dataframe whose labels are all text.")
        return np.array(names, object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _fitted_model(self) -> Any:
        if not hasattr(self, "model_"):  # The check itself takes as long as reading a row.
            check_is_fitted(self)
        return self.model_

    def _numbers(self, X: Any) -> np.ndarray:
        self._fitted_model()
        numbers = self._encode(table := as_estimator_table(X, self), self._encoding)
        self._encoding.warn_if_names_are_lost(table, type(self).__name__)
        return numbers

    def _encode(
        self, table: Table, encoding: Encoding, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """`weights` are given during a fit, and None for a prediction."""
        return encoding.encode(table, type(self).__name__, warns=weights is None)

    def _read(
        self, X: Any, y: Any, sample_weight: Any, frequency: Any = None, offset: Any = None
    ) -> Dataset:
        """The table and its labels as they are, with their checked weights."""
        table: Any = as_estimator_table(X, self)
        checks.require_rows(table, "X")
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        labels = self._labels(y, table)
        relative, counts = read_weights(sample_weight, frequency, ("X", table))
        weights = ones = np.broadcast_to(1.0, len(table))
        counts = ones if frequency is None else np.asarray(counts, np.float64)
        if relative is not None:
            weights = np.asarray(relative, np.float64)
            counts = counts if weights.all() else counts * (weights > 0)
        if offset is not None:
            n_outputs = (*np.shape(offset), 1, 1)[1] if self._takes_columns else 1
            offset = np.asarray(as_offset(offset, ("X", table), n_outputs), np.float64)
            checks.require(offset, "offset", FINITE_OFFSET, counts)
        return Dataset(table, labels, weights, counts, offset)

    @property
    def _takes_columns(self) -> bool:
        return self.__sklearn_tags__().target_tags.multi_output

    def _labels(self, y: Any, table: Any) -> Any:
        if self._takes_columns and is_structure(y):
            return jax.tree.map(np.asarray, read_targets(y, ("X", table)))
        if isinstance(y, np.ma.MaskedArray) and y.mask.any():
            y = arrays.as_numbers(y, "y")
        labels = np.asarray(y)
        if labels.dtype.kind == "U" and isinstance(y, list | tuple):
            # NumPy would turn a NaN among the text into more text.
            labels = np.asarray(y, object)
        if labels.dtype.kind == "O" and hasattr(y, "isna"):
            labels = np.where(np.asarray(y.isna()), np.nan, labels)
        if not (self._takes_columns and labels.ndim == 2 and labels.shape[1] > 1):
            labels = column_or_1d(labels, warn=True)
        if len(labels) != len(table):
            raise ValueError(f"y has {len(labels)} rows, but X has {len(table)}.")
        return labels

    def _categorical(self, table: Table) -> tuple[int, ...]:
        named = [self.categorical] if isinstance(self.categorical, str) else self.categorical
        if np.iterable(named):
            named = [place_of(column, table.names, "categorical") for column in named]
        return as_categorical(named, len(table.names))

    def _held_out(self, rows: Dataset, drawn: np.ndarray, given: Given, encoding: Encoding) -> Any:
        """The `given` rows of positive weight, or else those `drawn` from `rows`, or else None."""
        if not given:
            return rows.where(drawn) if drawn.any() else None
        if (rows.offset is None) != (given.offset is None):
            raise ValueError(
                f"offset and offset_{given.suffix} must be given together, or not at all."
            )
        try:
            held = self._read(given.X, given.y, given.weights, offset=given.offset)
            held = held._replace(X=self._encode(held.X, encoding, held.counts))
        except (TypeError, ValueError) as error:
            error.args = (f"With X_{given.suffix} as X and y_{given.suffix} as y: {error}",)
            raise
        held = held.where(held.counts > 0)
        _warn_if_untransformed(held.X, rows.X, f"X_{given.suffix}")
        return held

    def _draw(self, candidates: np.ndarray, name: str, kind: str = "samples") -> np.ndarray:
        """`(n,)` flags for a random share of the `candidates`. The option `name` says how many."""
        share = float(arrays.as_scalar(getattr(self, name), name, PROBABILITY))
        rows = np.flatnonzero(candidates)
        if not 0 < (count := round(share * len(rows))) < len(rows):
            raise ValueError(
                f"{name}={share:g} of {len(rows)} {kind} leaves none to hold out or none to fit."
            )
        chosen = np.zeros(len(candidates), bool)
        chosen[self._generator().permutation(rows)[:count]] = True
        return chosen

    def _generator(self) -> np.random.RandomState:
        return check_random_state(0 if self.random_state is None else self.random_state)

    def _key(self) -> jax.Array | None:
        seed = self.random_state
        if seed is not None and not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        return None if seed is None else jax.random.key(seed)


def require_one_process(mesh: Any) -> None:
    """Refuse a mesh of several hosts, on which the same code could mean different levels."""
    if getattr(mesh, "is_multi_process", False):
        raise ValueError(
            "mesh spans several processes, each of which would learn its own encoding of X and y. "
            "Encode them alike everywhere, and call fit_boosting or fit_linear."
        )


def place_of(column: Any, names: Sequence[Any], option: str) -> Any:
    """The position of a column that an option gives by label, or else by position."""
    if not isinstance(column, bool | np.bool) and column in names:
        return names.index(column)
    if isinstance(column, str) or (option == "monotone" and column not in range(len(names))):
        raise ValueError(f"{option} names the column {column!r}, which X lacks.")
    return column


def as_estimator_table(X: Any, estimator: Estimator | None) -> Table:
    """A frame or a sparse matrix as it is. Else `(n, p)` numbers, or objects for text or times."""
    if is_frame(X):
        if not (table := Table(X)).names or not table.has_distinct_names:
            raise ValueError(f"X must have columns with distinct labels, not {table.names}.")
        return table
    if is_sparse(X):
        return SparseTable(as_sparse(X, "X"))
    require_whole(X, "X")
    if hasattr(X, "to_frame"):
        raise ValueError(
            "X is a Series, and must be a dataframe. Take one row as frame.iloc[[i]], or one "
            "column as frame[[name]]."
        )
    if isinstance(X, np.ma.MaskedArray):
        X = arrays.as_numbers(X, "X")
    elif isinstance(X, np.ndarray | jax.Array) and X.dtype == jax.dtypes.bfloat16:
        X = X.astype(np.float32)
    elif isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.dtype.hasobject):
        objects = np.asarray(X, object)
        if objects.ndim == 2 and any(isinstance(v, str | frames.TIME) for v in objects.flat):
            return Table(objects)
    if is_resident(X) and not is_spread(X) and X.ndim == 2 and X.size:
        return Table(arrays.as_numbers(X, "X"))
    # check_array would take longer than predicting a row, and find nothing.
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf"):
        X = check_array(X, ensure_all_finite=False, estimator=estimator, input_name="X")
    return Table(X.astype(np.float64) if X.dtype.hasobject else X)


def _warn_if_untransformed(held_out: np.ndarray, fitted: np.ndarray, name: str) -> None:
    """A `Pipeline` passes held-out rows round its transformers, unless it is told otherwise."""
    # Most entries are zero in both.
    if is_sparse(held_out) or is_sparse(fitted):
        return
    ends: Any = (
        (jnp.nanmin, jnp.nanmax) if is_resident(fitted) else (np.fmin.reduce, np.fmax.reduce)
    )
    low, high = (np.asarray(end(fitted, axis=0))[None] for end in ends)
    outside = (held_out < low) | (held_out > high)
    if outside.mean() > 0.5:
        warn(
            f"Most of {name} lies outside the range of X, so it says little about the fit. In a "
            f"Pipeline, route it through the transformers with transform_input=['{name}']."
        )
