"""What the linear fitters do on the host: checks and precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data import checks, frames
from jaxfit._data.arrays import as_flag, as_scalar, as_size, as_vector
from jaxfit._data.dataset import FINITE_OFFSET as FINITE_OFFSET
from jaxfit._data.dataset import as_offset, require_offset
from jaxfit._data.precision import Data, centred, choose_centres, combine_in_jax, float_dtype
from jaxfit._data.rows import on_host, padded_size
from jaxfit._data.sparse import is_sparse
from jaxfit._data.weights import as_weights
from jaxfit._linear import columns
from jaxfit._linear import sparse as layout
from jaxfit._linear.arguments import Penalty, as_penalty
from jaxfit._linear.design import MOST_COLUMNS
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.problem import Form, Training
from jaxfit._linear.solver import Limits
from jaxfit._parallel.devices import crosses_whole, eagerly, is_hidden, is_resident, is_spread
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit.losses import Loss, Quantile


def as_table(X: Any) -> Any:
    """`X` with shape `(n, p)`, if it has rows. What is sparse stays so."""
    table = on_host(frames.as_any_table(X, "X"))
    checks.require_rows(table, "X")
    checks.require_no_underflow(table, "X")
    return table


def as_dense_table(X: Any, fit: str, otherwise: str, max_columns: int = MOST_COLUMNS) -> Data:
    """`as_table` for a `fit` that needs every cell, and a `(p, p)` solve."""
    if is_sparse(X):
        raise TypeError(f"{fit} takes no sparse X. Pass X.toarray(), or {otherwise}.")
    if (p := (table := as_table(X)).shape[1]) > max_columns:
        raise ValueError(f"X has {p} columns, and the limit of {fit} is {max_columns}.")
    return table


def as_options(
    loss: Loss,
    table: Data,
    *,
    names: Any = None,
    fit_intercept: Any = False,
    covariance: Any = "robust",
    l1: Any = 0.0,
    l1_weights: Any = None,
    l2: Any = 0.0,
    bounds: Any = None,
    max_steps: Any,
    tol: Any = None,
    **rows: Any,
) -> tuple[Penalty, Limits, Form]:
    """Those of a fitter's keywords that are not about `rows`. The numbers may be traced."""
    penalty = as_penalty(loss, table.shape[-1], l2, l1, l1_weights, bounds, names)
    if covariance not in ("robust", "classical"):
        raise ValueError(f"covariance must be 'robust' or 'classical', not {covariance!r}.")
    flags = as_flag(fit_intercept, "fit_intercept"), covariance == "classical", penalty.has_l1
    form = Form(*flags, is_wide=table.shape[-1] > MOST_COLUMNS)
    if not is_traced(max_steps):
        max_steps = np.asarray(as_size(max_steps, "max_steps", 1))
    if tol is None and form.is_wide and loss.is_kinked:
        # Conjugate gradients slow down as the kink sharpens. Here the objective is within about
        # 0.05% of its least, and the rest would take ten to twenty times as long.
        tol = 1e-2
    elif tol is None:
        tol = 1e-5 if float_dtype() == np.float32 else 1e-10
    tol = as_scalar(tol, "tol", checks.NON_NEGATIVE)
    return penalty, Limits(max_steps.astype(np.int32), tol), form


def require_one_output(loss: Loss, takes_quantiles: bool = False) -> None:
    """Refuse a loss that predicts several numbers for each row."""
    if loss.output_shape and not (takes_quantiles and isinstance(loss, Quantile)):
        raise ValueError(
            f"{loss!r} has several outputs, and a linear fit has one. Use fit_boosting, or fit "
            "each output on its own. For several quantiles, use fit_linear with a number as l1."
        )


def as_targets(
    y: ArrayLike, offset: Any, rows_of: tuple[str, Data], weights: Data, loss: Loss, centres: bool
) -> tuple[Data, Data | None]:
    """`y` and `offset` as vectors that can be fitted. A residual loss has only their difference."""
    targets, offset = on_host(as_vector(y, "y", rows_of)), as_offset(offset, rows_of)
    checks.require_targets(targets, loss.valid_targets, weights)
    if offset is not None:
        require_offset(offset, weights)
        with np.errstate(invalid="ignore", over="ignore"):
            if not loss.is_residual:
                offset = offset.astype(float_dtype())
            elif combine_in_jax(targets, offset):
                targets, offset = targets.astype(float_dtype()) - offset.astype(float_dtype()), None
            else:
                targets, offset = np.asarray(targets, float) - np.asarray(offset, float), None
    if loss.has_identity_link and not (centres and loss.is_residual):
        checks.require_resolved(targets, weights)
    return targets, offset


@eagerly
def require_finite(X: Any, table: Data, weights: Data) -> None:
    """Refuse a value in `X`, which is `table` as an array, that the working precision lacks."""
    if is_traced((table, weights)):
        return
    if is_sparse(table):
        checks.require(table, "X", checks.FINITE, weights)
        checks.require_representable(table, "X", weights)
        return
    values, counts = (a if is_resident(a) else np.asarray(a) for a in (table, weights))
    if isinstance(values, np.ndarray):
        ends = np.array([values.min(initial=0), values.max(initial=0)], float)
        if np.abs(ends).max() < np.finfo(np.float32).max:
            return
        bad = ~np.isfinite(values) & (counts > 0)[:, None]
    elif checks.holds_everywhere(values, checks.FINITE):
        return
    else:
        bad = _is_unusable(values, counts)
    if bad.any():
        row, column = checks.first_place(bad)
        name = (frames.column_names(X) or range(values.shape[1]))[column]
        value = checks.entry(values, [row, column])
        raise ValueError(
            f"X must be finite, but column {name!r} holds {value} in row {row}. "
            "Fill it in, drop the row, or give the row weight 0."
        )
    checks.require_representable(table, "X", weights)


@program()
def _is_unusable(table: Array, weights: Data) -> Any:
    return ~jnp.isfinite(table) & (weights > 0)[:, None]


def as_training(
    table: Data,
    y: ArrayLike,
    loss: Loss,
    *,
    sample_weight: Any,
    frequency: Any,
    offset: Any,
    fit_intercept: bool,
    clusters: Any = None,
    **options: Any,
) -> Training:
    """Checked rows, and their centres. `table` is left for the caller to narrow."""
    given = as_weights(sample_weight, frequency, ("X", table))
    weights, clusters = given.total, as_clusters(clusters, ("X", table), given.total)
    targets, offset = as_targets(y, offset, ("X", table), weights, loss, fit_intercept)
    x_centres, y_centre = np.zeros(table.shape[1], float_dtype()), np.zeros(1, float_dtype())
    if fit_intercept and not is_sparse(table):
        x_centres = choose_centres(table, weights)
    if fit_intercept and loss.is_residual:
        y_centre = choose_centres(targets[:, None], weights)
    targets = centred(targets[:, None], y_centre)[:, 0]
    return Training(table, targets, offset, clusters, *given, x_centres, y_centre[0])


def n_padded(data: Training, loss: Loss) -> int:
    """How many rows to fit, so that tables of nearly one size share their compiled programs."""
    # Under a transform the shapes are the caller's. And a user's loss may hold an array with an
    # entry for each row.
    is_free = not (is_hidden(data) or loss.is_users or loss.holds_tracers)
    return padded_size(len(data.y)) if is_free else len(data.y)


def with_table(data: Training, X: Any, n_rows: int, mesh: Mesh | None = None) -> Training:
    """`data` with its table checked and narrowed, padded to `n_rows` and shared out over `mesh`."""
    table: Any = data.X
    placed = place_rows(centred(table, np.asarray(data.x_centres)), mesh, n_rows)
    # An accelerator scans its copy in a fraction of the time. The original names any fault.
    is_uploaded = mesh is None and crosses_whole(table)
    if not (is_uploaded and checks.holds_everywhere(placed, checks.FINITE)):
        require_finite(X, table, data.weights)
    return _placed(data, n_rows, mesh)._replace(X=placed)


def with_columns(data: Training, X: Any, n_rows: int, fit_intercept: bool) -> Training:
    """`with_table`, taken on to the solver's columns where the host should do so."""
    if is_sparse(data.X):
        require_finite(X, data.X, data.weights)
        found, centres = layout.as_columns(data.X, data.weights, fit_intercept, n_rows)
        return _placed(data, n_rows, None)._replace(X=found, x_centres=centres)
    is_for_host = isinstance(data.X, np.ndarray) and not crosses_whole(data.X)
    if is_for_host and not (is_traced(data.weights) or is_spread(data.weights)):
        table, weights, centres = map(np.asarray, (data.X, data.weights, data.x_centres))
        found = columns.on_host(table, weights, fit_intercept, centres, n_rows)
        if np.isfinite(np.asarray(found.units)).all():
            return _placed(data, n_rows, None)._replace(X=found)
    return with_table(data, X, n_rows)


def _placed(data: Training, n_rows: int, mesh: Mesh | None) -> Training:
    names = "y", "offset", "clusters", "weights", "counts"
    rows = {name: getattr(data, name) for name in names}
    return data._replace(**jax.tree.map(lambda own: place_rows(own, mesh, n_rows), rows))
