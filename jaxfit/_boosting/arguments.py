"""What a boosting fit checks on the host, apart from its options."""

from typing import Any

import jax
import numpy as np

from jaxfit._boosting import inputs, offsets
from jaxfit._boosting.metrics import Metric, as_labels, as_metric
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import Layout
from jaxfit._data import checks, frames
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.bins import require_codes
from jaxfit._data.dataset import as_offset, require_offset
from jaxfit._data.precision import Data, choose_centres, combine_in_jax, float_dtype
from jaxfit._data.rows import Rows, on_host
from jaxfit._data.targets import is_structure, narrowed, read_targets, with_ranges
from jaxfit._data.weights import Weights, as_weights
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss
from jaxfit.losses._columns import PerColumn


def as_table(X: Any, init: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """The `(n, p)` table and its column names, in the order of any `init`."""
    names = X.column_names if isinstance(X, BinnedTable) else frames.column_names(X)
    if init is not None:
        _require_init(init)
        names = init._column_names or names
    return _read(X, init and init._n_columns, names), names


def _read(X: Any, n_columns: int | None, names: tuple[Any, ...] | None) -> Any:
    if isinstance(X, BinnedTable):
        if n_columns not in (None, X.shape[1]):
            raise ValueError(f"X has {X.shape[1]} columns, but the model has {n_columns}.")
        if names and X.column_names not in (None, names):
            raise ValueError(
                f"X was binned with the columns {list(X.column_names or ())}, but the model has "
                f"{list(names)}. Bin them in that order."
            )
        return X
    if n_columns is None:
        table = frames.as_any_table(X, "X")
    else:
        table = frames.as_fitted_table(X, n_columns, names)
    checks.require_rows(table, "X")
    return on_host(table)


def as_batch(X: Any, targets: Any, given: Weights, offset: Any, loss: Loss, layout: Layout) -> Rows:
    """The checked labels of a checked `(n, p)` table. `targets` are from `read_targets`."""
    rows = Rows(_checked(targets, given.total, loss), given.total, given.counts)
    if not isinstance(X, BinnedTable):
        checks.require_representable(X, "X", rows.weights)
        require_codes(X, layout.categorical, rows.weights)
    if (offset := as_offset(offset, ("X", X), loss.n_outputs)) is None:
        return rows
    require_offset(offset, rows.weights)
    if offset.ndim == 1 and loss.link == "softmax" and not is_traced(offset) and len(offset):
        with jax.core.eval_context():
            if offset.min() != offset.max():
                raise ValueError(
                    "One offset for all classes changes no probability. Give it shape (n, K)."
                )
    is_shift = loss.shifts_with_targets.any()
    if combine_in_jax(rows.targets, offset) if is_shift else is_hidden((rows.targets, offset)):
        rows = rows._replace(offsets=offsets.by_output(offset, loss))
    else:
        high_cardinality = offsets.by_output(np.asarray(offset, np.float64), loss)
        rows = rows._replace(targets=jax.device_get(rows.targets), offsets=high_cardinality)
        rows = offsets.absorbed(rows, loss)
    with np.errstate(over="ignore"):
        return rows._replace(offsets=jax.tree.map(lambda a: a.astype(float_dtype()), rows.offsets))


def _checked(targets: Any, weights: Data, loss: Loss) -> Any:
    is_uncentred = loss.has_identity_link and not loss.shifts_with_targets.any()
    if not is_structure(targets):
        checks.require_targets(targets, loss.valid_targets, weights)
        if is_uncentred:
            checks.require_resolved(targets, weights)
        return targets
    for name, leaf, allowed in with_ranges(targets, loss.valid_targets):
        checks.require(leaf, name, allowed, weights)
        if is_uncentred and loss.is_users and leaf.dtype.kind == "f":
            checks.require_resolved(leaf, weights, name)
    return narrowed(loss._exact(targets), weights)


def as_centre(rows: Rows, loss: Loss) -> Data:
    """The centre of a new model's targets."""
    shape = loss.output_shape if isinstance(loss, PerColumn) else ()
    if not loss.shifts_with_targets.any():
        return np.zeros(shape, float_dtype())
    table = rows.targets if shape else rows.targets[:, None]
    return choose_centres(table, rows.weights).reshape(shape)


def as_validation(
    validation: Any,
    metric: Any,
    like: tuple[Any, Any],
    names: tuple[Any, ...] | None,
    loss: Loss,
    layout: Layout,
) -> tuple[tuple[Data, Rows], Metric | None]:
    """The `validation` and `metric` arguments. `like` are the training rows' targets and offset.

    A dataframe's columns are matched to the training table's.
    """
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        raise TypeError("validation must be one tuple, (X, y[, sample_weight[, offset]]).")
    X, y, sample_weight, offset = [*validation, None, None][:4]
    try:
        inputs.require_shareable(X, layout.mesh)
        table = _read(X, len(layout.monotone), names)
        weights = as_weights(sample_weight, None, ("X", table))._replace(counts=None)
        if _form(targets := read_targets(y, ("X", table))) != _form(like[0]):
            raise ValueError(f"y must be like the training rows', {_form(like[0])} for each row.")
        if (offset is None) != (like[1] is None):
            raise ValueError(
                "the rows need an offset if, and only if, the training rows have one. Pass "
                "validation=(X, y, sample_weight, offset), where sample_weight may be None."
            )
        require_weighable(loss, sample_weight=sample_weight)
        rows = as_batch(table, targets, weights, offset, loss, layout)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In validation, {error}") from None
    if metric is None:
        return (table, rows), None
    labels = as_labels(metric, loss, targets, rows.weights)
    return (table, rows), as_metric(metric, loss, labels, sample_weight is not None)


def _form(targets: Any) -> Any:
    return jax.tree.map(lambda leaf: f"shape {leaf.shape[1:]}", targets)


def require_weighable(loss: Loss, **given: Any) -> None:
    """Refuse those of the `given` arguments that a loss whose rows interact cannot honour."""
    if not loss.rows_interact:
        return
    cures = {
        "mesh": "each device would see only its own. Fit on one device",
        "frequency": "it would not see the copies of a row. Repeat the rows, or use sample_weight",
    }
    if not loss.takes_weights:
        cure = (
            "a row of weight zero would still act on the others. Write the loss as a function of "
            "(predictions, targets, weights) that returns the total. An estimator's held-out "
            "rows are such weights too, unless they are given as X_val"
        )
        cures |= {"sample_weight": cure, "subsample": cure}
    for name, cure in cures.items():
        if given.get(name) is not None:
            raise ValueError(f"{name} cannot be used with {loss!r}, whose rows interact: {cure}.")


def _require_init(init: Any) -> None:
    """Refuse an `init` that is no single, sound model at the working precision."""
    if not isinstance(init, Ensemble):
        raise TypeError(f"init must be an Ensemble from fit_boosting, not {type(init).__name__}.")
    init._require_one_fit()
    if init._base.dtype != float_dtype():
        raise ValueError(
            f"init was fitted in {init._base.dtype}, but JAX now works in {float_dtype()}. "
            "Set jax_enable_x64 as it was."
        )
    if not is_traced(init._base) and not np.isfinite(np.asarray(init._base)).all():
        raise ValueError(f"init predicts NaN, so it cannot be continued: {init!r}.")


def continuing(init: Ensemble, layout: Layout, loss: Loss, has_offset: bool) -> Layout:
    """`layout` with the categories and `max_bins` of `init`, if the two agree."""
    if _kind(old := init.loss) != _kind(loss):
        raise ValueError(
            f"init was fitted with {old!r}, but loss is {loss!r}. Pass the same kind of loss."
        )
    if has_offset != init._has_offset:
        had = "with an offset, so pass" if init._has_offset else "without an offset, so leave out"
        raise ValueError(f"init was fitted {had} offset=.")
    if any(new and new != was for new, was in zip(layout.monotone, init._monotone, strict=True)):
        raise ValueError(
            f"init was fitted with monotone={list(init._monotone)}, and further trees cannot "
            "make it monotone in another way."
        )
    return inputs.binned_as(init._columns, layout, "init")


def _kind(loss: Loss) -> tuple[type, str, tuple[int, ...], bool]:
    return (
        type(loss.column_loss),
        loss.link,
        loss.output_shape,
        isinstance(loss, PerColumn),
    )
