"""A classifier's labels, and the loss that suits their number."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from jaxfit import losses
from jaxfit._data import checks, spelling
from jaxfit._data.arrays import as_numbers
from jaxfit._data.targets import is_structure
from jaxfit._status import warn
from jaxfit.sklearn._base import Dataset

_FLAG = checks.Range(lambda y: (y == 0) | (y == 1), "0 or 1 where it has several columns")


def distinct(labels: Any, weights: np.ndarray, known: np.ndarray | None) -> np.ndarray:
    """The sorted classes among the rows of positive weight, or else the `known` ones."""
    if is_structure(labels):
        raise TypeError(
            "y must hold a class in each row. Use BoostingRegressor for a tuple or dict."
        )
    if labels.ndim == 2:
        return np.arange(labels.shape[1])
    if known is not None:
        if (new := labels[(codes(labels, weights, known) < 0) & (weights > 0)]).size:
            raise ValueError(f"warm_start cannot add the class {new.tolist()[0]!r} to the model.")
        return known
    if labels.dtype.kind in "fO":
        absent = ~np.isfinite(labels) if labels.dtype.kind == "f" else _are_absent(labels)
        if (rows := np.flatnonzero(absent & (weights > 0))).size:
            raise ValueError(
                f"y must hold a class in every row, but y[{rows[0]}] is {labels[rows[0]]}. Drop "
                "the row, or give it weight 0."
            )
    labels = labels if weights.all() else labels[weights > 0]
    if labels.dtype.kind == "O":
        is_text = {isinstance(label, str) for label in labels}
        if len(is_text) > 1:
            raise TypeError("y mixes text with other labels. Convert them to one kind.")
        labels = labels if True in is_text else np.array(labels.tolist())
    classes, _ = spelling.merged(np.unique(labels), "y")
    check_classification_targets(np.repeat(classes, 2))
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes.tolist()[0]!r}, and a classifier needs two.")
    return classes


def _are_absent(labels: np.ndarray) -> np.ndarray:
    return np.array([v is None or v != v or v in (np.inf, -np.inf) for v in labels.tolist()])


def codes(labels: np.ndarray, weights: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """The position of each of `(n,)` labels in `classes`, or -1. `(n, K)` flags are kept."""
    if labels.ndim == 2:
        checks.require(flags := np.asarray(as_numbers(labels, "y")), "y", _FLAG, weights)
        return flags
    if labels.dtype == classes.dtype and labels.dtype.kind in "biuf":
        found = np.searchsorted(classes[:-1], labels).astype(np.int32)
        found[classes[found] != labels] = -1
        return found
    places = {label: place for place, label in enumerate(classes.tolist())}
    return spelling.matched(labels.tolist(), places)


def of_known_classes(held: Dataset, classes: np.ndarray) -> Dataset:
    """Validation rows with codes for labels. No model could predict a class that it never saw."""
    found = codes(held.y, held.counts, classes)
    if found.ndim == 2 or (found >= 0).all():
        return held._replace(y=found)
    fault = f"y_val holds the class {held.y[found < 0].tolist()[0]!r}, which y lacks"
    if (found < 0).all():
        raise ValueError(f"{fault}, and none that y has.")
    warn(f"{fault}. The {(found < 0).sum()} validation row(s) of such classes are left out.")
    return held._replace(y=found).where(found >= 0)


def spare_rows(rows: Dataset) -> np.ndarray:
    """`(n,)` flags for the rows that may be held out. Every class keeps one to be fitted by."""
    spare, (counted,) = rows.counts > 0, np.nonzero(rows.counts)
    if rows.y.ndim == 1:
        np.minimum.at(firsts := np.full(rows.y.max() + 1, len(spare)), rows.y[counted], counted)
        spare[firsts[firsts < len(spare)]] = False
    return spare


def class_weights(given: Any, rows: Dataset, classes: np.ndarray) -> np.ndarray | None:
    """The `class_weight` option as `(K,)` factors, for rows whose labels are codes."""
    if given is None:
        return None
    if rows.y.ndim == 2:
        raise ValueError("class_weight needs one class in each row. Use sample_weight.")
    if isinstance(given, str) and given == "balanced":
        totals = np.bincount(rows.y.clip(0), rows.total, len(classes))
        return totals.mean() / np.where(totals > 0, totals, np.inf)
    if not hasattr(given, "items"):
        raise ValueError(f"class_weight must be 'balanced' or a dict by class, not {given!r}.")
    labels, values = np.array([label for label, _ in given.items()], object), dict(given).values()
    places, factors = codes(labels, np.ones(len(labels)), classes), np.ones(len(classes))
    # A fold of a search may lack a class, but then all that it has are named.
    if (places < 0).any() and len(set(places) - {-1}) < len(classes):
        raise ValueError(f"class_weight names {labels[places < 0][0]!r}, which y lacks.")
    factors[places[places >= 0]] = np.asarray(as_numbers([*values], "class_weight"))[places >= 0]
    checks.require(factors, "class_weight", checks.NON_NEGATIVE_FINITE)
    if np.count_nonzero(factors) < 2:
        raise ValueError("class_weight leaves one class at most, and a classifier needs two.")
    return factors


def weighted(rows: Dataset, factors: np.ndarray | None) -> Dataset:
    """With the weight of each class's rows multiplied by its factor."""
    if factors is None:
        return rows
    return rows._replace(weights=rows.weights * factors[rows.y]).without(factors[rows.y] == 0)


def as_loss(loss: Any, n: int) -> losses.Loss:
    """The `loss` option for `n` classes, as an object whose predictions are log-odds or logits."""
    if isinstance(loss, str) and loss == "log_loss":
        return losses.Logistic() if n == 2 else losses.Softmax(n)
    if isinstance(loss, losses.Loss):
        form = loss.link, loss.n_outputs
        if form == ("softmax", n) or (form == ("logit", 1) and n == 2):
            return loss
        raise ValueError(
            f"{loss!r} does not give probabilities for the {n} classes in y. A loss needs the "
            "softmax link and an output for each class, or for two classes the logit link."
        )
    if not callable(loss) or isinstance(loss, type):
        raise ValueError(f"loss must be 'log_loss', a Loss object or a function, not {loss!r}.")
    if n == 2:
        return losses.Custom(loss, link="logit")
    return losses.Custom(loss, n_outputs=n, link="softmax")
