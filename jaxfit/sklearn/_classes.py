"""What the two classifiers share: reading class labels and weights, and predicting classes."""

from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets

from jaxfit._data import checks, spelling
from jaxfit._data.arrays import as_numbers
from jaxfit._data.dataset import Dataset
from jaxfit._data.targets import is_structure
from jaxfit.sklearn._base import Estimator, Model
from jaxfit.sklearn._text import refuse_failed_cells


class Classifier(ClassifierMixin, Estimator[Model]):
    """The base of `BoostingClassifier` and `LinearClassifier`."""

    class_weight: Any
    classes_: np.ndarray

    def decision_function(self, X: object, *, offset: Any = None) -> np.ndarray:
        """The raw predictions: `(n,)` log-odds of the second of two classes, or `(n, K)` logits."""
        raise NotImplementedError

    def predict_proba(self, X: object, *, offset: object = None) -> np.ndarray:
        """`(n, K)` probabilities, in the order of `classes_`."""
        logits = self._logits(X, offset)
        return expit(logits) if self._is_multilabel else softmax(logits, axis=1)

    def predict(self, X: object, *, offset: object = None) -> np.ndarray:
        """The `(n,)` likeliest labels, or `(n, K)` zeros and ones."""
        logits = self._logits(X, offset)
        return (logits > 0).astype(int) if self._is_multilabel else self.classes_[logits.argmax(1)]

    def score(
        self, X: object, y: object, sample_weight: object = None, *, offset: object = None
    ) -> float:
        """The accuracy: the share of the rows whose labels are all predicted correctly."""
        return float(accuracy_score(y, self.predict(X, offset=offset), sample_weight=sample_weight))

    @property
    def _is_multilabel(self) -> bool:
        """Whether `y` had a column of zeros and ones for each of several labels."""
        return self.model_.loss.is_per_column

    def _logits(self, X: object, offset: object) -> np.ndarray:
        """`decision_function` with shape `(n, K)`. The first of two classes has the logit 0."""
        raw = self.decision_function(X, offset=offset)
        return np.column_stack([np.zeros_like(raw), raw]) if raw.ndim == 1 else raw

    def _with_classes(
        self, rows: Dataset, earlier: np.ndarray | None = None
    ) -> tuple[Dataset, np.ndarray, np.ndarray | None]:
        """`rows` with codes for labels and `class_weight` in their weights.

        The sorted classes follow, and their `(K,)` factors on the weights, or None. A warm start
        passes its `earlier` classes.
        """
        classes = _find_classes(rows.y, rows.counts, earlier)
        rows = rows._replace(y=class_codes(rows.y, rows.counts, classes))
        factors = _class_factors(self.class_weight, rows, classes)
        return with_class_factors(rows, factors), classes, factors


_MOST_CLASSES = 1000
_ZERO_OR_ONE = checks.Range(lambda y: (y == 0) | (y == 1), "0 or 1 where it has several columns")


def _find_classes(labels: Any, counts: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """The sorted classes of the rows that count. A warm start keeps its `earlier` classes."""
    if is_structure(labels):
        raise TypeError(
            "y must hold a class in each row. Use BoostingRegressor for a tuple or dict."
        )
    if labels.ndim == 2:
        return np.arange(labels.shape[1])
    if earlier is not None:
        new = labels[(class_codes(labels, counts, earlier) < 0) & (counts > 0)]
        if new.size:
            raise ValueError(f"warm_start cannot add the class {new.tolist()[0]!r} to the model.")
        return earlier
    _require_labels(labels, counts)
    labels = labels if counts.all() else labels[counts > 0]
    if labels.dtype.kind == "O":
        is_text = {isinstance(label, str) for label in labels}
        if len(is_text) > 1:
            raise TypeError("y mixes text with other labels. Convert them to one kind.")
        labels = labels if True in is_text else np.array(labels.tolist())
    classes, _ = spelling.merged(np.unique(labels), "y")
    refuse_failed_cells(classes.tolist())
    if len(classes) > _MOST_CLASSES:
        raise ValueError(
            f"y holds {len(classes):,} classes, and the limit is {_MOST_CLASSES:,}. If y is a "
            "quantity, use BoostingRegressor or RobustRegressor. Otherwise merge the rare classes."
        )
    # scikit-learn warns if most labels are distinct, so it is shown each class twice.
    check_classification_targets(np.repeat(classes, 2))
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes.tolist()[0]!r}, and a classifier needs two.")
    return classes


def _require_labels(labels: np.ndarray, counts: np.ndarray) -> None:
    """Refuse None, NaN or an infinity as the label of a row that counts."""
    if labels.dtype.kind == "f":
        is_missing = ~np.isfinite(labels)
    elif labels.dtype.kind == "O":
        is_missing = np.array([v is None or v != v or v in (np.inf, -np.inf) for v in labels])
    else:
        return
    rows = np.flatnonzero(is_missing & (counts > 0))
    if rows.size:
        raise ValueError(
            f"y must hold a class in every row, but y[{rows[0]}] is {labels[rows[0]]}. Drop the "
            "row, or give it weight 0."
        )


def class_codes(labels: np.ndarray, counts: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The position in `classes` of each of `(n,)` labels, or -1 if it is not among them.

    `(n, K)` labels are checked to be zeros and ones, and are returned as numbers.
    """
    if labels.ndim == 2:
        flags = np.asarray(as_numbers(labels, "y"))
        checks.require(flags, "y", _ZERO_OR_ONE, counts)
        return flags
    if labels.dtype == classes.dtype and labels.dtype.kind in "biuf":
        codes = np.searchsorted(classes[:-1], labels).astype(np.int32)
        codes[classes[codes] != labels] = -1
        return codes
    places = {label: place for place, label in enumerate(classes.tolist())}
    return spelling.matched(labels.tolist(), places)


def _class_factors(class_weight: object, rows: Dataset, classes: np.ndarray) -> np.ndarray | None:
    """The option `class_weight` as `(K,)` factors on the weights. `rows.y` holds codes."""
    if class_weight is None:
        return None
    if rows.y.ndim == 2:
        raise ValueError("class_weight needs one class in each row. Use sample_weight.")
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(rows.y.clip(0), rows.total_weights, len(classes))
        return totals.mean() / np.where(totals > 0, totals, np.inf)
    if not hasattr(class_weight, "items"):
        raise ValueError(
            f"class_weight must be 'balanced' or a dict by class, not {class_weight!r}."
        )
    by_label = dict(class_weight.items())
    labels = np.array(list(by_label), object)
    codes = class_codes(labels, np.ones(len(labels)), classes)
    is_known = codes >= 0
    # A fold of a search may lack a class. So an unknown label is taken for a mistake only if some
    # class of `y` has been left unnamed.
    if not is_known.all() and len(set(codes[is_known])) < len(classes):
        raise ValueError(f"class_weight names {labels[~is_known][0]!r}, which y lacks.")
    values = np.asarray(as_numbers(list(by_label.values()), "class_weight"))
    factors = np.ones(len(classes))
    factors[codes[is_known]] = values[is_known]
    checks.require(factors, "class_weight", checks.NON_NEGATIVE_FINITE)
    if np.count_nonzero(factors) < 2:
        raise ValueError("class_weight leaves one class at most, and a classifier needs two.")
    return factors


def with_class_factors(rows: Dataset, factors: np.ndarray | None) -> Dataset:
    """`rows` with each one's weight multiplied by the factor of its class."""
    if factors is None:
        return rows
    return rows._replace(sample_weight=rows.relative_weights * factors[rows.y]).on_host()
