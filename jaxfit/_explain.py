"""`explain`: a booster's SHAP values, in the form that the `shap` package plots."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxfit._boosting.model import Ensemble
from jaxfit._data import frames
from jaxfit._data.precision import as_float_pair
from jaxfit._data.sparse import is_sparse
from jaxfit._extras import needing
from jaxfit._model import at_own_precision, column_labels, inner_model, inner_table, is_estimator
from jaxfit._parallel.pytree import is_traced
from jaxfit._trees.shapley import contributions, expected_values

if TYPE_CHECKING:
    import shap


def explain(model: Any, X: object, *, offset: ArrayLike | None = None) -> "shap.Explanation":
    """SHAP values of a booster's raw predictions, for use with `shap.plots`.

    For each row, `base_values` plus the sum of `values` over the columns is `predict_raw`. Both
    are float64: `(n,)` and `(n, p)`, with a last axis of `K` for a loss with `K` outputs. These are
    the values that `shap` calls `tree_path_dependent`: at a split on a column that is left out, the
    two branches are averaged by their training weights. A `linear_start` adds each column's term,
    less its mean in the training rows. In a row so far out that the sum of those is clipped, they
    shrink in proportion. Needs the `shap` extra.

    Args:
        model: an `Ensemble`, or a fitted `BoostingRegressor` or `BoostingClassifier`.
        X: `n` rows, as the model's `predict` takes them.
        offset: as `predict` takes it, if the model was fitted with one. It is in `base_values`.

    Raises:
        TypeError, ValueError: for a model that is not a booster, a batch of fits, a failed fit, or
            a call under a transform.
    """
    with needing("shap"):
        import shap

    ensemble = inner_model(model, (Ensemble,), "explain")
    if is_traced((ensemble, X, offset)):
        raise TypeError("explain runs on the host, so not under jit, vmap or grad.")
    if not np.isfinite(np.asarray(ensemble._base)).all():
        raise ValueError(f"This model predicts NaN, which leaves nothing to explain: {ensemble!r}.")
    p, names = ensemble._n_columns, ensemble.column_names
    table = frames.as_fitted_table(inner_table(model, X), p, names)
    # The SHAP values are a dense `(n, p)` array anyway.
    table = table.toarray() if is_sparse(table) else np.asarray(table)
    offsets = ensemble._offsets(offset, table)
    base, values = _contributions(ensemble, table)
    base = np.tile(base, (len(table), 1)) + (0 if offsets is None else np.asarray(offsets))
    outputs = ensemble.loss.output_shape
    display_data, classes = None, getattr(model, "classes_", None)
    if is_estimator(model):
        pairs = zip(model._encoding.columns, table.T, strict=True)
        display_data = np.array([column.describe(encoded) for column, encoded in pairs], object).T
    return shap.Explanation(
        values.reshape(len(table), p, *outputs),
        base.reshape(len(table), *outputs),
        data=table,
        display_data=display_data,
        output_names=[*map(str, classes)] if outputs and classes is not None else None,
        feature_names=column_labels(ensemble, p),
    )


@at_own_precision
def _contributions(model: Ensemble, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `(K,)` mean raw prediction, and the `(n, p, K)` contributions."""
    rows = as_float_pair(np.asarray(model._table(table)))
    _, y_centre = model._less_centre()
    means, values = np.asarray(model._base, np.float64) + y_centre, np.zeros(())
    for binning, trees in model._stages_on_host():
        means = means + expected_values(trees)
        values = values + contributions(trees, binning.bins_on_host(rows))
    if model._linear is not None:
        linear = model._linear.on_host()
        means, values = means + linear.intercepts, values + linear.contributions(table)
    return means, values.T
