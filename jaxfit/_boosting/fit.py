"""The host shell of a boosting fit: checks, precision and warnings."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._boosting.grow import saved_histograms
from jaxfit._boosting.loop import LEARNING_RATE, Layout, Settings, Training, boost
from jaxfit._boosting.model import Ensemble
from jaxfit._core import inputs
from jaxfit._core.precision import Data, choose_centres, float_dtype, widen
from jaxfit._core.status import warn_on_failure
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss

_MAX_DEPTH = 16
_MAX_GIB = 4


def fit_boosting(
    X: ArrayLike,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    n_trees: int = 100,
    learning_rate: ArrayLike = 0.1,
    max_depth: int = 6,
    line_search: Literal["leaf", "tree"] = "leaf",
    min_leaf_weight: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    max_bins: int = 256,
    sample_weight: ArrayLike | None = None,
) -> Ensemble:
    """Fit gradient-boosted trees. Works under `jit` and `vmap`.

    The model starts from the constant that minimises the loss. Each round fits a least-squares
    tree to the loss's negative gradient, and finds its step by a line search on the loss.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column. NaN is a missing value.
        y: shape `(n,)` or `(n, 1)`.
        loss: an object from `jaxfit.losses`, or a JAX function `(predictions, targets)` that
            returns one loss per row.
        n_trees: the number of rounds.
        learning_rate: the share of each step that is taken, in (0, 1].
        max_depth: from 1, for stumps, to 16.
        line_search: `"leaf"` finds a step for each leaf, and `"tree"` one for the whole tree.
        min_leaf_weight: the least total weight of a leaf. None means automatic.
        l2: a penalty in units of row weight. With squared loss it shrinks the step of a leaf of
            weight `W` by `W/(W + l2)`. With `Logistic` each step costs `l2/2 * step**2`. None
            means automatic.
        max_bins: bins per column, from 3 to 256, counting the one for missing values.
        sample_weight: shape `(n,)`, how many times each row counts. Zero removes a row.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and NaN predictions instead.
    """
    if line_search not in ("leaf", "tree"):
        raise ValueError(f"line_search must be 'leaf' or 'tree', not {line_search!r}.")
    layout = Layout(
        inputs.as_size(n_trees, "n_trees", 0),
        inputs.as_size(max_depth, "max_depth", 1, _MAX_DEPTH),
        inputs.as_size(max_bins, "max_bins", 3, 256),
        line_search,
    )
    settings = Settings(
        inputs.as_scalar(learning_rate, "learning_rate", LEARNING_RATE),
        _optional(min_leaf_weight, "min_leaf_weight"),
        _optional(l2, "l2"),
    )
    table = inputs.as_table(X, "X")
    loss = as_loss(loss, len(table))
    _require_memory(layout, table.shape[1])
    model = boost(_prepare(table, y, sample_weight, loss), loss, settings, layout)
    warn_on_failure(model.status, "fit_boosting")
    return model._replace(_column_names=inputs.column_names(X))


def _optional(value: ArrayLike | None, name: str) -> Data | None:
    return None if value is None else inputs.as_scalar(value, name, inputs.NON_NEGATIVE_FINITE)


def _require_memory(layout: Layout, n_columns: int) -> None:
    histograms = saved_histograms(layout.max_depth) * n_columns * layout.max_bins * 2
    trees = layout.n_trees * (4 * 2**layout.max_depth + n_columns)
    gib = (histograms + trees) * float_dtype().itemsize / 2**30
    if gib > _MAX_GIB:
        raise ValueError(
            f"max_depth={layout.max_depth} with {n_columns} columns and n_trees={layout.n_trees} "
            f"needs {gib:.1f} GiB of histograms and trees, and the limit is {_MAX_GIB} GiB. "
            "Lower max_depth, max_bins or n_trees."
        )


def _prepare(X: Data, y: ArrayLike, sample_weight: ArrayLike | None, loss: Loss) -> Training:
    targets = inputs.as_vector(y, "y", ("X", X))
    inputs.require_rows(X, "X")
    weights = inputs.as_frequencies(sample_weight, ("X", X))
    inputs.require(targets, "y", loss._targets, weights)
    inputs.require_representable(targets, "y", weights)
    inputs.require_representable(X, "X", weights)
    inputs.require_no_underflow(X, "X")
    y_centre = np.zeros(1, float_dtype())
    if loss._is_residual:
        y_centre = choose_centres(targets[:, None], weights)
    return Training(widen(X), widen(targets), weights, choose_centres(X, weights), y_centre[0])
