"""Figures of losses, fits and their progress. Needs the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns those axes. A `model` is one fit, or a
fitted estimator from `jaxfit.sklearn`.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit import losses
from jaxfit._boosting.model import Ensemble
from jaxfit._data import arrays, frames
from jaxfit._data.spelling import printable
from jaxfit._descent.line import Line
from jaxfit._extras import needing
from jaxfit._linear.model import LinearFit
from jaxfit._model import column_labels, inner_model, inner_table, is_estimator

with needing("plot"):
    from matplotlib import dates, pyplot, ticker
    from matplotlib.axes import Axes

__all__ = ["descent", "fit", "importances", "learning_curve", "loss_curves", "outliers", "stages"]

Fitted: TypeAlias = Any
"""A single fit or a fitted estimator. Each function checks that it can draw that kind."""
_Inner: TypeAlias = Line | LinearFit | Ensemble
"""The model itself, or the one inside an estimator."""

_GRID_POINTS = 400


def loss_curves(
    *functions: losses.Loss | Callable[[Array], Array], limit: float = 6.0, ax: Axes | None = None
) -> Axes:
    """Losses against the residual, each with its derivative by autodiff as a dashed line.

    Args:
        functions: residual losses such as `losses.Huber()`, drawn at a scale of 1, or elementwise
            functions of the residual. By default squared, absolute, Huber and Tukey.
        limit: the largest residual to draw.
    """
    functions = functions or (losses.Squared(), losses.Absolute(), losses.Huber(), losses.Tukey())
    curves = [_as_function_of_residual(function) for function in functions]
    ax, residuals = _axes(ax), jnp.linspace(-limit, limit, _GRID_POINTS + 1)
    for function, curve in zip(functions, curves, strict=True):
        values, slopes = jax.jvp(curve, (residuals,), (jnp.ones_like(residuals),))
        (line,) = ax.plot(residuals, values, label=getattr(function, "__name__", repr(function)))
        ax.plot(residuals, slopes, "--", color=line.get_color(), linewidth=1)
    # Squared loss would otherwise flatten all the others.
    low, high = ax.get_ylim()
    ax.set(xlabel="residual", ylabel="loss, and its derivative (dashed)")
    ax.set_ylim(max(low, -limit), min(high, 1.5 * limit))
    ax.legend(loc="lower right")
    return ax


def fit(
    model: Fitted,
    X: object,
    y: ArrayLike,
    *,
    group: object = None,
    offset: ArrayLike | None = None,
    absorb: object = None,
    cutoff: float = 3.0,
    ax: Axes | None = None,
) -> Axes:
    """The rows and a regression's fit, with outliers marked.

    A model of one numeric column is drawn as a curve over it. Otherwise `y` is drawn against the
    predictions.

    Args:
        X, y: `n` rows as the model takes them, and their `(n,)` targets.
        group: after `fit_groups`, the label of the fit to draw. Pass only that group's rows.
        offset, absorb: as in the model's `predict`, if it was fitted with them.
        cutoff: an outlier lies more than this many robust standard deviations from the fit.
    """
    if group is not None or (getattr(model, "groups", None) is not None and model.status.ndim):
        model = _one_group(model, group)
    inner = inner_model(model, (Line, LinearFit, Ensemble), "plot.fit")
    table, targets = _rows(model, inner, X, y)
    predicted = np.asarray(model.predict(X, **_given(offset=offset, absorb=absorb)), np.float64)
    sizes = np.abs(targets - predicted)
    # If most rows are fitted exactly the scale is 0, and a rounding error must not be an outlier.
    rounding = 4 * np.finfo(inner._dtype).eps * np.nanmedian(np.abs(predicted))
    is_outlier = sizes > cutoff * max(np.nanmedian(sizes) / 0.6745, rounding)

    ax = _axes(ax)
    is_shifted = offset is not None or getattr(inner, "_absorbed", None) is not None
    if table.shape[1] == 1 and not (is_shifted or _is_category(model, inner, 0)):
        grid = _grid(table[:, 0])
        x, curve = _label_x_axis(ax, model, inner, X, 0, table[:, 0], grid)
        ax.plot(curve, np.asarray(inner.predict(grid)), label="fit")
    else:
        x, ends = predicted, [np.nanmin(predicted), np.nanmax(predicted)]
        ax.plot(ends, ends, label="fit")
        ax.set_xlabel("prediction")
    ax.scatter(x[~is_outlier], targets[~is_outlier], _marker_area(targets), "0.6", linewidths=0)
    label = f"outliers ({is_outlier.sum()} of {len(targets)})"
    ax.scatter(
        x[is_outlier],
        targets[is_outlier],
        2 * _marker_area(targets),
        "C3",
        linewidths=0,
        label=label,
    )
    ax.set_ylabel(printable(getattr(y, "name", None) or "y"), parse_math=False)
    ax.legend()
    return ax


def outliers(
    model: Fitted,
    X: object,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    absorb: object = None,
    cutoff: float = 2.5,
    ax: Axes | None = None,
) -> Axes:
    """A linear model's standardised residuals against robust leverage, to tell its outliers apart.

    A row with a bad label lies above or below the rest. A row of high leverage, whose `X` is
    unusual, lies to their right. A row that is both may have distorted any fit but that of
    `fit_mm`. The eight most extreme rows are marked with their numbers.

    Args:
        X, y, sample_weight, sigma, offset, absorb: as in the model's `diagnose`.
        cutoff: a residual is large beyond this many robust standard deviations.
    """
    inner_model(model, (LinearFit,), "plot.outliers")
    options = _given(sample_weight=sample_weight, sigma=sigma, offset=offset, absorb=absorb)
    diagnostics = model.diagnose(X, y, **options)
    residuals, leverage = np.asarray(diagnostics.residuals), np.asarray(diagnostics.leverage)
    limit = np.asarray(diagnostics.cutoff)
    is_outlier, has_leverage, ax = np.abs(residuals) > cutoff, leverage > limit, _axes(ax)
    for name, colour, chosen in (
        ("ordinary", "0.6", ~is_outlier & ~has_leverage),
        ("bad label", "C1", is_outlier & ~has_leverage),
        ("high leverage, and agrees", "C0", ~is_outlier & has_leverage),
        ("high leverage, and disagrees", "C3", is_outlier & has_leverage),
    ):
        points, label = (leverage[chosen], residuals[chosen]), f"{name} ({chosen.sum()})"
        ax.scatter(*points, 2 * _marker_area(residuals), colour, linewidths=0, label=label)
    for row in np.argsort(-np.maximum(np.abs(residuals) / cutoff, leverage / limit))[:8]:
        if is_outlier[row] or has_leverage[row]:
            ax.annotate(f" {row}", (leverage[row], residuals[row]), fontsize="small")
    for draw, place in (ax.axhline, cutoff), (ax.axhline, -cutoff), (ax.axvline, float(limit)):
        draw(place, color="0.4", linestyle="--", linewidth=0.8)
    ax.set(xlabel="robust leverage", ylabel="standardised residual")
    ax.legend()
    return ax


def descent(
    line: Line, x: ArrayLike, y: ArrayLike, delta: float | None = None, *, ax: Axes | None = None
) -> Axes:
    """The steps of `train_huber(x, y, ..., path=True)` over the contours of its loss.

    Args:
        line: the result of that call.
        x, y: the data that it was fitted to.
        delta: the threshold of the loss to draw. None means `line.delta`.
    """
    line = inner_model(line, (Line,), "plot.descent")
    if line.path is None:
        raise ValueError("This Line has no path. Fit it with train_huber(..., path=True).")
    threshold = float(line.delta) if delta is None else delta
    table, targets = _rows(line, line, x, y)
    path = np.array(line.path, np.float64)
    path = path[:, np.isfinite(path).all(axis=0)]
    # The grid is centred on the end, so that the contours close around it.
    reach = 1.2 * np.abs(path - path[:, -1:]).max(axis=1)
    slopes, intercepts = path[:, -1:] + np.outer(np.where(reach, reach, 1), np.linspace(-1, 1, 61))
    xs, ys = jnp.asarray(table[:, 0]), jnp.asarray(targets)

    def mean_loss(params: Array) -> Array:
        slope, intercept = params
        return losses.huber(ys - (slope * xs + intercept), threshold).mean()

    points = np.stack(np.meshgrid(slopes, intercepts), axis=-1).reshape(-1, 2)
    surface = np.asarray(jax.lax.map(mean_loss, points)).reshape(len(intercepts), len(slopes))
    ax = _axes(ax)
    contours = ax.contourf(slopes, intercepts, surface, levels=16, cmap="Blues")
    ax.figure.colorbar(contours, ax=ax, label="mean Huber loss")
    ax.plot(*path, ".-", color="C1", label=f"{int(line.n_steps)} steps")
    ax.plot(*path[:, -1], "*", color="C3", markersize=12, label="end")
    ax.set(xlabel="slope", ylabel="intercept")
    ax.legend()
    return ax


def stages(
    model: Fitted,
    X: object,
    y: ArrayLike,
    *,
    column: Hashable = 0,
    rounds: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A booster's predictions along one column, after more and more rounds. Any offset is 0.

    Args:
        X, y: `n` rows as the model takes them, and their `(n,)` targets.
        column: the label or position of a numeric column. Others are held at their median, or
            their commonest level.
        rounds: the counts of rounds to draw. By default five, from the first to the last.
    """
    inner = inner_model(model, (Ensemble,), "plot.stages")
    table, targets = _rows(model, inner, X, y)
    names, n_trees = inner.column_names or (), int(inner.n_trees)
    labels = names if column in names else tuple(range(table.shape[1]))
    place = labels.index(column) if column in labels else None
    if place is None or _is_category(model, inner, place):
        raise ValueError(f"column must name one of the model's numeric columns, not {column!r}.")
    if rounds is None:
        rounds = np.unique(np.geomspace(1, max(n_trees, 1), 5).round().astype(int)).tolist()
    rounds = [arrays.as_size(count, "Each of rounds", 1, n_trees) for count in rounds]

    typical = [
        _typical_value(table[:, j], _is_category(model, inner, j)) for j in range(table.shape[1])
    ]
    grid = np.tile(typical, (_GRID_POINTS, 1))
    grid[:, place] = _grid(table[:, place])
    curves = np.asarray(inner.staged_predict(grid, offset=0 if inner._has_offset else None))
    ax = _axes(ax)
    x, along = _label_x_axis(ax, model, inner, X, place, table[:, place], grid[:, place])
    ax.scatter(x, targets, _marker_area(targets), "0.6", linewidths=0)
    colours = pyplot.get_cmap("viridis")(np.linspace(0.85, 0, len(rounds)))
    for count, colour in zip(rounds, colours, strict=True):
        ax.plot(along, curves[count - 1], color=colour, label=str(count))
    ax.set_ylabel(printable(getattr(y, "name", None) or "y"), parse_math=False)
    ax.legend(title="rounds")
    return ax


def learning_curve(model: Fitted, *, ax: Axes | None = None) -> Axes:
    """A booster's mean loss after each round, on the training rows and any validation rows."""
    inner, ax = inner_model(model, (Ensemble,), "plot.learning_curve"), _axes(ax)
    rounds = np.arange(1, int(inner.n_trees) + 1)
    for label, history in ("training", inner.train_loss), ("validation", inner.validation_loss):
        if history is not None:
            ax.plot(rounds, np.asarray(history)[: len(rounds)], label=label)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.set(xlabel="rounds", ylabel="mean loss")
    ax.legend()
    return ax


def importances(model: Fitted, *, top: int = 20, ax: Axes | None = None) -> Axes:
    """A bar for each of a booster's `top` columns, by their shares of the splits' gain."""
    inner = inner_model(model, (Ensemble,), "plot.importances")
    shares = np.asarray(inner.feature_importances)
    order = np.argsort(-shares, kind="stable")[: arrays.as_size(top, "top", 1)][::-1]
    labels, ax = column_labels(inner, len(shares)), _axes(ax)
    ax.barh(np.arange(len(order)), shares[order])
    ax.set_yticks(np.arange(len(order)), [printable(labels[j]) for j in order], parse_math=False)
    ax.set_xlabel("share of the gain")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _given(**options: object) -> dict[str, Any]:
    """The `options` that are not None. Not every model takes them all."""
    return {name: value for name, value in options.items() if value is not None}


def _marker_area(rows: np.ndarray) -> float:
    """The area of a point, small enough that many rows still show their density."""
    return float(np.clip(12_000 / max(len(rows), 1), 1, 12))


def _one_group(fits: Fitted, group: object) -> LinearFit:
    """The fit for the label `group`, out of the result of `fit_groups`."""
    if getattr(fits, "groups", None) is None or not fits.status.ndim:
        raise ValueError("group is for the result of fit_groups, and this is another model.")
    if group is None:
        raise ValueError("This LinearFit holds one fit for each group. Name one with group=.")
    (place,) = fits._labels.find([group], 1, fits._group)
    return jax.tree.map(lambda leaf: leaf[place], fits)


def _as_function_of_residual(
    function: losses.Loss | Callable[[Array], Array],
) -> Callable[[Array], Array]:
    if not isinstance(function, losses.Loss):
        try:
            inspect.signature(function).bind(0)
        except TypeError:
            raise TypeError(
                f"{function!r} is neither a loss object nor a function of the residual alone."
            ) from None
        return function
    if not function.is_residual or function.output_shape:
        raise ValueError(f"{function!r} is no function of one residual, so it has no such curve.")
    return lambda residuals: function(jnp.zeros_like(residuals), residuals, scale=1.0)


def _rows(model: Fitted, inner: _Inner, X: object, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The `(n, p)` table as `inner` takes it and the `(n,)` targets, in float64."""
    if isinstance(inner, Line):
        table = frames.as_fitted_table(X, 1, None)
    elif inner.loss.output_shape or hasattr(model, "classes_"):
        raise ValueError(f"This plot needs one amount for each row, which {inner.loss!r} lacks.")
    else:
        table = frames.as_fitted_table(inner_table(model, X), inner._n_columns, inner.column_names)
    targets = arrays.as_vector(y, "y", ("X", table))
    return np.asarray(table, np.float64), np.asarray(targets, np.float64)


def _column_kind(model: Fitted, place: int) -> str:
    return model._encoding.columns[place].kind if is_estimator(model) else "number"


def _is_category(model: Fitted, inner: _Inner, place: int) -> bool:
    if isinstance(inner, Ensemble):
        return place in inner._columns.categorical
    return _column_kind(model, place) == "category"


def _typical_value(values: np.ndarray, is_category: bool) -> float:
    """A column's most common level or its median, or NaN if it has no values."""
    values = values[np.isfinite(values)]
    if not values.size:
        return np.nan
    levels, counts = np.unique(values, return_counts=True)
    return levels[counts.argmax()] if is_category else float(np.median(values))


def _grid(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    return np.linspace(finite.min(), finite.max(), _GRID_POINTS)


def _label_x_axis(
    ax: Axes, model: Fitted, inner: _Inner, X: object, place: int, *values: np.ndarray
) -> list[np.ndarray]:
    """Label the x axis as column `place`. Returns its encoded `values` to plot: dates as dates."""
    series_name = getattr(X, "name", None) if getattr(X, "ndim", None) == 1 else None
    ax.set_xlabel(
        printable(series_name or column_labels(inner, place + 1)[place]), parse_math=False
    )
    if _column_kind(model, place) not in ("date", "instant"):
        return list(values)
    locator = dates.AutoDateLocator()
    ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    return [(1e6 * seconds).astype("M8[us]") for seconds in values]
