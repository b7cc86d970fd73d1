"""Scores of held-out rows, by name or from the user's function.

Each named metric is a function `(predictions, targets, weights)` of `predict`'s values. `Metric`
applies one inside a fit, where predictions are raw and centred, and rows are padded.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._boosting.output import has_target_per_prediction
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.targets import is_structure, is_vector, narrowed
from jaxfit._kernels.rows import from_each, sum_rows
from jaxfit._parallel.hashes import fingerprint
from jaxfit._parallel.hosts import local_row_numbers, local_span, pooled
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, static
from jaxfit.losses import Loss
from jaxfit.losses._base import LossTargets
from jaxfit.losses._user import required_arguments


def _mean(values: Array, weights: Array) -> Array:
    """The weighted mean over `n` rows, of the plain mean over any columns."""
    values = jnp.where(weights > 0, values.reshape(len(values), -1).mean(axis=1), 0)
    return sum_rows(weights * values) / sum_rows(weights)


def _mse(predictions: Array, targets: Array, weights: Array) -> Array:
    return _mean(jnp.square(targets - predictions), weights)


def _rmse(predictions: Array, targets: Array, weights: Array) -> Array:
    return jnp.sqrt(_mse(predictions, targets, weights))


def _mae(predictions: Array, targets: Array, weights: Array) -> Array:
    return _mean(jnp.abs(targets - predictions), weights)


def _mape(predictions: Array, targets: Array, weights: Array) -> Array:
    return _mean(jnp.abs((targets - predictions) / targets), weights)


def _log_loss(probabilities: Array, targets: Array, weights: Array) -> Array:
    def log(probability: Array) -> Array:
        return jnp.log(jnp.maximum(probability, jnp.finfo(probability.dtype).eps))

    if probabilities.ndim > targets.ndim:
        return _mean(
            -(_indicators(targets, probabilities) * log(probabilities)).sum(axis=1), weights
        )
    return _mean(-targets * log(probabilities) - (1 - targets) * log(1 - probabilities), weights)


def _accuracy(probabilities: Array, targets: Array, weights: Array) -> Array:
    if probabilities.ndim > targets.ndim:
        return _mean((probabilities.argmax(axis=1) == targets).astype(weights.dtype), weights)
    return _mean(jnp.where(probabilities > 0.5, targets, 1 - targets), weights)


def _error(probabilities: Array, targets: Array, weights: Array) -> Array:
    return 1 - _accuracy(probabilities, targets, weights)


def _indicators(targets: Array, scores: Array) -> Array:
    """The targets in the shape of `scores`. Class codes become a column of flags for each class."""
    if scores.ndim == targets.ndim:
        return targets
    return (targets[:, None] == jnp.arange(scores.shape[1])[None]).astype(scores.dtype)


def _keys(scores: Array) -> Array:
    """Integers in the order of the falling scores, which XLA sorts in half the time."""
    whole = np.dtype(f"i{scores.dtype.itemsize}")
    sizes = lax.bitcast_convert_type(jnp.abs(scores), whole)
    return jnp.where(scores < 0, sizes, -sizes)


def _runs(*columns: Array) -> Array:
    """`(n,)` labels from 0, which neighbouring rows share if they are equal in all `columns`."""
    differs = functools.reduce(jnp.logical_or, (column[1:] != column[:-1] for column in columns))
    return jnp.pad(jnp.cumsum(differs), (1, 0))


def _by_class(area: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """A metric from the `area` under a curve.

    `area` takes the weight of the positive and of the negative rows at each score, from the
    highest down. The metric is its mean over the classes or labels that have both kinds of row.
    """

    def of_column(scores: Array, labels: Array, weights: Array) -> Array:
        keys, order = lax.sort_key_val(_keys(scores), jnp.arange(len(scores)), is_stable=False)
        ties = jnp.zeros_like(order).at[order].set(jnp.searchsorted(keys, keys))
        sides = (
            jax.ops.segment_sum(weights * side, ties, len(ties)) for side in (labels, 1 - labels)
        )
        return area(*(side / weights.sum() for side in sides))

    def metric(scores: Array, targets: Array, weights: Array) -> Array:
        labels = _indicators(targets, scores)
        columns = tuple(array.reshape(len(array), -1).T for array in (scores, labels))
        areas = lax.map(lambda pair: of_column(pair[0], pair[1], weights), columns)
        return jnp.where(((labels >= 0) & (labels <= 1)).all(), jnp.nanmean(areas), jnp.nan)

    return metric


def _roc_area(positive: Array, negative: Array) -> Array:
    above = jnp.cumsum(positive) - positive / 2
    return (negative * above).sum() / (positive.sum() * negative.sum())


def _precision_area(positive: Array, negative: Array) -> Array:
    precision = jnp.cumsum(positive) / jnp.cumsum(positive + negative)
    return jnp.where(positive > 0, positive * precision, 0).sum() / positive.sum()


def _ndcg(scores: Array, targets: LossTargets, weights: Array, k: int | None = None) -> Array:
    """The mean NDCG of the queries. Tied scores share their places.

    Queries without a relevant row are left out.
    """
    (relevance, query), n, is_absent = targets, len(scores), weights == 0
    gains = jnp.where(is_absent, 0, jnp.exp2(relevance.astype(scores.dtype)) - 1)

    def by_query(scores: Array) -> tuple[Array, Array, Array]:
        keys = _keys(jnp.where(is_absent, -jnp.inf, scores))
        ids, keys, order = lax.sort((query, keys, jnp.arange(n)), num_keys=2)
        queries, ties = _runs(ids), _runs(ids, keys)
        places = jnp.arange(n) - jnp.searchsorted(queries, queries)
        discounts = (places < (k or n)) / jnp.log2(places.astype(scores.dtype) + 2)
        shared = jax.ops.segment_sum(discounts, ties, n)[ties] / jnp.bincount(ties, length=n)[ties]
        parts = gains[order] * shared, weights[order], (~is_absent[order]).astype(scores.dtype)
        dcg, weight, size = (jax.ops.segment_sum(part, queries, n) for part in parts)
        return dcg, weight, size

    (dcg, weight, size), best = by_query(scores), by_query(gains)[0]
    shares = jnp.where(best > 0, weight / size, 0)
    return jnp.where(best > 0, shares * dcg / best, 0).sum() / shares.sum()


def _concordance(hazards: Array, targets: LossTargets, weights: Array) -> Array:
    """Harrell's concordance index. It visits every pair of rows, a block at a time."""
    time, events = targets[0], targets[1] != 0

    def of_row(row: tuple[Array, Array]) -> tuple[Array, Array]:
        later = jnp.where((time > row[0]) | (time == row[0]) & ~events, weights, 0)
        return (later * ((hazards < row[1]) + (hazards == row[1]) / 2)).sum(), later.sum()

    agreeing, compared = lax.map(of_row, (time, hazards), batch_size=64)
    return (weights * events * agreeing).sum() / (weights * events * compared).sum()


class _Named(NamedTuple):
    function: Callable[..., Array]
    takes: str
    """What kind of predictions it scores, as a key of `_NEEDS`."""
    higher_is_better: bool = False


_NEEDS = {
    "differences": "one prediction for each target",
    "amounts": "one prediction for each target",
    "probabilities": "probabilities, as from Logistic or Softmax",
    "scores": "one score for each label, or for each class",
    "pairs": "one score for each row, and y as a tuple of two vectors, as Ranking and Cox take it",
}
_NAMED = {
    "rmse": _Named(_rmse, "differences"),
    "mse": _Named(_mse, "differences"),
    "mae": _Named(_mae, "differences"),
    "mape": _Named(_mape, "amounts"),
    "log_loss": _Named(_log_loss, "probabilities"),
    "error": _Named(_error, "probabilities"),
    "accuracy": _Named(_accuracy, "probabilities", True),
    "auc": _Named(_by_class(_roc_area), "scores", True),
    "average_precision": _Named(_by_class(_precision_area), "scores", True),
    "ndcg": _Named(_ndcg, "pairs", True),
    "concordance": _Named(_concordance, "pairs", True),
}


def _named(name: str) -> _Named:
    if cut := re.fullmatch(r"ndcg@([1-9][0-9]*)", name):
        return _NAMED["ndcg"]._replace(function=functools.partial(_ndcg, k=int(cut[1])))
    if name not in _NAMED:
        raise ValueError(
            f"metric must be one of {[*_NAMED, 'ndcg@10']}, or a function of (predictions, "
            f"targets), not {name!r}."
        )
    return _NAMED[name]


def higher_is_better(metric: str | Callable[..., Array]) -> bool:
    """Whether a higher score of this `metric` argument is better. For a function it never is."""
    return isinstance(metric, str) and _named(metric).higher_is_better


class Metric(Pytree):
    """A `metric` argument, with the targets that it judges by."""

    argument: str | Callable[..., Array] = static()
    labels: LossTargets
    """The validation targets, neither centred nor prepared."""
    n_rows: int | None = static(default=None)
    """The number of rows before padding, which the user's function must not see."""
    fingerprint: object = static(default=None)
    """What the user's function computes, so that a changed one is compiled again."""
    numbers: Data | None = None
    """The rows' `local_row_numbers`, if padding lies between those of several processes."""

    def __call__(self, loss: Loss, raw: Array, rows: Rows) -> Array:
        """The score of the `(K, m)` centred raw predictions for the validation `rows`."""
        raw, rows, labels = lax.stop_gradient((raw, rows, self.labels))
        weights, named = (
            rows.weights,
            _named(self.argument) if isinstance(self.argument, str) else None,
        )
        if named and named.takes == "differences" and loss.shifts_with_targets.any():
            labels = rows.targets
        elif loss.shifts_with_targets.any():
            centres = loss._as_points(labels) - loss._as_points(rows.targets)
            raw = raw + jnp.asarray(loss._offsets_by_output(centres)).T
        predictions = loss.inverse_link(raw.T if loss.output_shape else raw[0])
        if named:
            predictions = jnp.asarray(loss.point_prediction(predictions))
        inputs = jax.tree.map(
            lambda array: _present(array, weights), (predictions, labels, weights)
        )
        if named is None or named.takes in ("scores", "pairs"):
            inputs = jax.tree.map(self._of_all_rows, inputs)
        if isinstance(self.argument, str):
            score = _named(self.argument).function(*inputs)
        else:
            score = _call(self.argument, *inputs)
        return lax.stop_gradient(jnp.asarray(score, raw.dtype))

    def _of_all_rows(self, local: Array) -> Array:
        """One device's `local` rows joined with the others', in the user's order and unpadded."""
        every = jnp.concatenate(from_each(local))
        if self.numbers is None:
            return every[: self.n_rows]
        numbers = jnp.concatenate(from_each(jnp.asarray(self.numbers)))
        in_order = jnp.zeros_like(every, shape=(len(every) + 1, *local.shape[1:]))
        return in_order.at[numbers].set(every)[1:][: self.n_rows]

    @property
    def holds_tracers(self) -> bool:
        """Whether the function closes over something that a transform hides."""
        return type(self.fingerprint) is object

    def worsening(self, old: Array, new: Array) -> Array:
        """How much worse the `new` score is than the `old`, or zero if they cannot be told apart.

        At zero the loss decides, as it must for a count of errors that has yet to move, or a mean
        that a huge label blinds.
        """
        rise = old - new if higher_is_better(self.argument) else new - old
        is_clear = jnp.abs(rise) > 2 * jnp.finfo(rise.dtype).eps * jnp.abs(old)
        # Any number improves on NaN, which a correlation with the first constant is.
        return jnp.where(jnp.isnan(old) & ~jnp.isnan(new), -1, jnp.where(is_clear, rise, 0))


def _present(values: Data, weights: Data) -> Array:
    """With zeros in the rows of weight zero, which may hold NaN."""
    return jnp.where((weights > 0).reshape(-1, *[1] * (values.ndim - 1)), values, False)


def _call(
    function: Callable[..., Array], predictions: Array, targets: LossTargets, weights: Array
) -> Array:
    return function(predictions, targets, *[weights] * _takes_weights(function))


def _takes_weights(function: Callable[..., Array]) -> bool:
    """Whether it needs a third argument, or has an optional one that is named like a weight."""
    if required_arguments(function) != 2:
        return required_arguments(function) == 3
    third = list(inspect.signature(function).parameters.values())[2:3]
    return any("weight" in p.name and p.kind <= p.POSITIONAL_OR_KEYWORD for p in third)


def as_metric(
    metric: str | Callable[..., Array], loss: Loss, labels: LossTargets, is_weighted: bool
) -> Metric:
    """The checked `metric` argument, for validation `labels` of the working dtypes."""
    if isinstance(metric, str):
        if not _suits(takes := _named(metric).takes, loss, labels):
            raise ValueError(
                f"metric={metric!r} needs {_NEEDS[takes]}, and {loss!r} with this y does not give "
                "that. Choose another metric, or pass a function of (predictions, targets)."
            )
        return Metric(metric, labels)
    if not callable(metric):
        raise TypeError(f"metric must be a name or a JAX function, not {metric!r}.")
    if is_weighted and not _takes_weights(metric):
        raise TypeError(
            "The held-out rows have weights, from sample_weight or class_weight, so metric must be "
            "a function of (predictions, targets, weights)."
        )
    n_local = len(jax.tree.leaves(labels)[0])
    n = local_span(n_local)[1]
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct((n, *a.shape[1:]), a.dtype), labels)
    raw, weights = (jax.ShapeDtypeStruct(s, float_dtype()) for s in ((n, *loss.output_shape), (n,)))

    def score(raw: Array, labels: LossTargets, weights: Array, loss: Loss) -> Array:
        return jnp.asarray(_call(metric, loss.inverse_link(raw), labels, weights))

    try:
        traced = jax.make_jaxpr(score)(raw, example, weights, loss)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            f"metric runs in compiled code, so it must be written with jax.numpy, or be one of "
            f"{list(_NAMED)}."
        ) from error
    if shape := traced.out_avals[0].shape:
        raise ValueError(f"metric must return one number, not shape {shape}. Take the mean.")
    return Metric(metric, labels, n, fingerprint(traced), local_row_numbers(n_local))


def as_labels(
    metric: str | Callable[..., Array], loss: Loss, targets: LossTargets, weights: Data
) -> LossTargets:
    """Targets that have been read, in the form and the dtypes that a metric takes."""
    if not is_structure(targets):
        return targets.astype(float_dtype())
    return narrowed(loss._exact_targets(targets) if isinstance(metric, str) else targets, weights)


def metric_of_some(
    metric: str | Callable[..., Array], targets: LossTargets, loss: Loss, weights: np.ndarray
) -> Metric:
    """The metric of a fold, which holds out the rows of positive weight among `(n,)` weights.

    A user's function is shown no other rows.
    """
    labels = as_labels(metric, loss, targets, weights)
    if not callable(metric):
        return as_metric(metric, loss, labels, True)
    all_weights = np.concatenate(pooled(weights))
    places, is_weighted = np.flatnonzero(all_weights), np.ptp(all_weights[all_weights > 0]) > 0
    n_held = np.count_nonzero(weights)
    as_metric(metric, loss, jax.tree.map(lambda array: array[:n_held], labels), is_weighted)

    def of_some(predictions: Array, targets: LossTargets, weights: Array) -> Array:
        return _call(metric, *jax.tree.map(lambda a: a[places], (predictions, targets, weights)))

    return as_metric(of_some, loss, labels, True)


def named_score(
    name: str, loss: Loss, predictions: Data, targets: LossTargets, weights: Data
) -> float:
    """A named metric of concrete predictions."""
    labels, floats = as_labels(name, loss, targets, weights), (predictions, weights / weights.max())
    predictions, weights = (array.astype(float_dtype()) for array in floats)
    return float(_score(name, predictions, labels, weights))


@program("name")
def _score(name: str, predictions: Data, labels: LossTargets, weights: Data) -> Array:
    inputs = jax.tree.map(lambda array: _present(array, weights), (predictions, labels, weights))
    return _named(name).function(*inputs)


def _suits(takes: str, loss: Loss, labels: LossTargets) -> bool:
    """Whether `loss` and these labels give the kind of predictions that a metric `takes`."""
    if takes == "pairs":
        is_pair = isinstance(labels, tuple) and len(labels) == 2 and all(map(is_vector, labels))
        return is_pair and not loss.output_shape
    if is_structure(labels):
        return False
    is_paired = labels.shape[1:] == loss.output_shape
    is_classes = loss.link == "softmax" and has_target_per_prediction(loss, labels)
    if takes == "probabilities":
        return is_classes or (is_paired and loss.link == "logit")
    return is_paired or (is_classes if takes == "scores" else labels.shape[1:] == loss.point_shape)
