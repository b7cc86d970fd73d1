"""The linear fitters."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_key
from jaxfit._data.dataset import holding_own_rows, own_rows
from jaxfit._data.frames import column_names
from jaxfit._data.weights import read_weights
from jaxfit._linear import alerts, core, labels, mm, shell
from jaxfit._linear.groups import fit_buckets, lay_out
from jaxfit._linear.labels import as_clusters
from jaxfit._linear.model import LinearFit
from jaxfit._linear.path import as_steps, fit_along
from jaxfit._linear.summary import ADVICE, MM_ADVICE
from jaxfit._parallel.hosts import pooled, require_agreement
from jaxfit._parallel.mesh import as_mesh, outside_mesh, released, retyped, typed_mesh
from jaxfit._parallel.programs import in_standard_modes
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import ConvergenceWarning, warn
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss, as_split_loss

_ROWS = "X", "y", "sample_weight", "frequency", "offset", "clusters"


@in_standard_modes
def fit_linear(
    X: ArrayLike,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    l1: ArrayLike = 0.0,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[Any, Any] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """Minimise `sum(sample_weight * loss) + l1 * sum(|coef|) + l2/2 * sum(coef**2)`.

    The data needs no scaling. A loss without a `delta` has its scale, `median(|r|) / 0.6745`,
    estimated with the fit. A loss that may not be convex starts from the Huber fit.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to the data, the penalties, the
    bounds and the loss's constants are those of the solution itself, and NaN if it was not reached.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column. A SciPy sparse matrix is never made dense.
            Over 4,096 columns need `l1` or `l2`.
        y: shape `(n,)` or `(n, 1)`.
        loss: a `losses.Loss`, or a JAX function `(predictions, targets)` giving one loss per row.
            `losses.Quantile` with `K` values of `q` gives a batch of `K` fits.
        sample_weight: shape `(n,)`, how much each row matters beside the others. Zero removes it.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        offset: shape `(n,)`, added to the raw prediction, such as the log of an exposure.
        fit_intercept: whether to fit an intercept, which is never penalised.
        covariance: `"robust"` holds whatever the noise's spread depends on. `"classical"` assumes
            one spread, or the likelihood's own, as R and statsmodels do.
        clusters: shape `(n,)`, a label for each row. Errors then allow for any dependence among
            the rows of a cluster. Traced labels must be numbers.
        l1: the lasso penalty, in the units of `X` and `y`. It makes coefficients exactly zero.
        l1_weights: shape `(p,)`, a factor on each coefficient's `l1`. Zero leaves it unpenalised.
        l2: the ridge penalty, in the units of `X` and `y`.
        bounds: `(lower, upper)` on `coef`. Each is None, one number, or shape `(p,)`.
        max_steps: the most Newton steps to take.
        tol: stop once a step would move the fitted values by less than this share of the noise.
            None means 1e-5 in float32 and 1e-10 in float64, but 1e-2 for a loss with a kink on
            over 4,096 columns.
        mesh: split the rows over all the devices of this `jax.sharding.Mesh`, which then exchange
            only small sums. Arrays may be sharded already. If the mesh spans processes and `X` is
            not, each passes its own rows, any number of them. The same rows on all count once.
            A user's loss must treat each row alone, and hold no array of rows.
            `X` must be dense, with up to 4,096 columns.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and NaN coefficients instead.

    Warns:
        ConvergenceWarning: if no minimum was reached. Under a transform, read `.status`.
    """
    return _fit(_linear, dict(locals()))


def _linear(X: Any, y: Any, loss: Any, mesh: Mesh | None, **options: Any) -> alerts.Outcome:
    if mesh is None:
        table = shell.as_table(X)
    else:
        table = shell.as_dense_table(X, "a linear fit on a mesh", "leave out mesh")
    loss = (as_loss if mesh is None else as_split_loss)(loss, table.shape[0])
    shell.require_one_output(loss, takes_quantiles=True)
    penalty, limits, form = shell.as_options(loss, table, **options)
    data = shell.as_training(table, y, loss, **options)
    named = limits._asdict() | penalty._asdict() | form.by_argument
    require_agreement(mesh, table, loss=loss, **named)
    n_rows = shell.n_padded(data, loss)
    if mesh is None:
        ready = shell.with_columns(data, X, n_rows, form.intercept)
        fit = core.fit_one(ready, loss, penalty, limits, form)
    else:
        ready = shell.with_table(data, X, n_rows, mesh)
        fit = released(core.fit_split(ready, loss, penalty, limits, form, mesh))
    return alerts.outcome_of(fit, table, data.weights, form.intercept, mesh, "fit_linear", ADVICE)


@in_standard_modes
def fit_path(
    X: ArrayLike,
    y: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    n_penalties: int = 100,
    min_ratio: ArrayLike | None = None,
    l1: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[Any, Any] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
) -> LinearFit:
    """`fit_linear` for a falling sequence of lasso penalties, each started from the one before.

    Every array of the result has a leading axis of penalties, which are its `.l1`. The first is
    the least that makes every penalised coefficient zero, and the rest fall by equal factors.

    Args:
        X: shape `(n, p)`, dense or sparse, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        n_penalties: how many fits to make.
        min_ratio: the last penalty over the first. None means 1e-3, or 1e-2 if `p >= n`.
        l1: shape `(m,)`, falling penalties of your own in place of those.
        loss, sample_weight, frequency, offset, fit_intercept: as in `fit_linear`.
        l1_weights, l2, bounds, max_steps, tol: likewise.
    """
    return _fit(_path, dict(locals()))


def _path(X: Any, y: Any, loss: Any, mesh: None, l1: Any, **options: Any) -> alerts.Outcome:
    table = shell.as_table(X)
    shell.require_one_output(loss := as_loss(loss, table.shape[0]))
    penalty, limits, form = shell.as_options(loss, table, l1=1.0, **options)
    data = shell.as_training(table, y, loss, **options)
    steps = as_steps(l1, options["n_penalties"], options["min_ratio"], data)
    ready = shell.with_columns(data, X, shell.n_padded(data, loss), form.intercept)
    fit = fit_along(ready, loss, penalty, steps, l1 is None, limits, form)
    return alerts.outcome_of(fit, table, data.weights, form.intercept, None, "fit_path", ADVICE)


@in_standard_modes
def fit_mm(
    X: ArrayLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    key: Array | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """MM regression, which resists bad values of `X` as well as of `y`, in up to half the rows.

    A search among random subsets of the rows finds the fit with the smallest robust scale. A
    bisquare fit at that scale then regains 95% efficiency. The constants are those of R's `lmrob`.

    Works under `jit`, `vmap` and `grad`, and raises and warns, as `fit_linear` does.

    Args:
        X: shape `(n, p)` with `p` up to 256, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        sample_weight: shape `(n,)`, how much each row matters beside the others. Zero removes it.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        offset, fit_intercept, clusters, mesh: as in `fit_linear`.
        covariance: `"classical"` is that of `lmrob`, and `"robust"` corrects it for leverage.
        key: a JAX random key for the subsets. None gives the same ones in every run.
    """
    return _fit(_mm, dict(locals()))


def _mm(X: Any, y: Any, key: Any, mesh: Mesh | None, **options: Any) -> alerts.Outcome:
    table = shell.as_dense_table(X, "MM regression", "use Huber's or Tukey's loss", 256)
    key = as_key(key)
    _, limits, form = shell.as_options(Huber(), table, max_steps=5000, **options)
    data = shell.as_training(table, y, Huber(), **options)
    require_agreement(mesh, table, key=key, **form.by_argument)
    ready = shell.with_table(data, X, len(table), mesh)
    if mesh is None:
        fit = mm.fit_high_breakdown(ready, key, limits, form)
    else:
        fit = released(mm.fit_split(ready, key, limits, form, mesh))
    return alerts.outcome_of(fit, table, data.weights, form.intercept, mesh, "fit_mm", MM_ADVICE)


@in_standard_modes
def fit_groups(
    X: ArrayLike,
    y: ArrayLike,
    groups: ArrayLike,
    loss: Loss | Callable[[Array, Array], Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: ArrayLike | None = None,
    l1: ArrayLike = 0.0,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[Any, Any] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """`fit_linear` on each group of rows, in one call. Groups may have any sizes.

    Every array of the result has a leading axis of groups, in the order of its sorted `.groups`.
    A group with too few distinct rows for its coefficients has `Status.RANK_DEFICIENT`, and one
    that fails spoils no other.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column.
        y: shape `(n,)` or `(n, 1)`.
        groups: shape `(n,)`, each row's label: numbers, text or dates, in any order. It decides
            the shapes, so under a transform it must be concrete.
        loss, sample_weight, frequency, offset, fit_intercept: as in `fit_linear`, for each group.
        covariance, clusters, l1, l1_weights, l2, bounds, max_steps, tol: likewise.
        mesh: share the groups among the devices of this `jax.sharding.Mesh`, in one process.
    """
    return _fit(_groups, dict(locals()))


def _groups(
    X: Any, y: Any, groups: Any, loss: Any, mesh: Mesh | None, **options: Any
) -> alerts.Outcome:
    if mesh is not None and mesh.is_multi_process:
        raise ValueError(
            "mesh spans several processes, and fit_groups keeps each group whole. Give each "
            "process its own groups, and a mesh of its own devices."
        )
    table = shell.as_dense_table(X, "fit_groups", "call fit_linear on each group's rows")
    rows, (names, index) = ("X", table), labels.distinct(groups, len(table))
    shell.require_one_output(loss := as_loss(loss, len(table)))
    penalty, limits, form = shell.as_options(loss, table, **options)
    relative, counts = given = read_weights(options["sample_weight"], options["frequency"], rows)
    weights = counts if relative is None else counts * (relative > 0)
    targets = shell.as_targets(y, options["offset"], rows, weights, loss, form.intercept)
    columns = table, *targets, as_clusters(options["clusters"], rows, weights)
    shell.require_finite(X, table, weights)
    centre_y = form.intercept and loss.is_residual
    laid_out, places = lay_out(columns, given, index, form.intercept, centre_y, mesh)
    fit = fit_buckets(laid_out, places, (loss, penalty, limits), form, mesh)
    fit = fit if mesh is None else released(fit)
    fit = fit._replace(_labels=labels.Labels(names), _group=jnp.arange(len(names), dtype=jnp.int32))
    return alerts.outcome_of_groups(fit, table, weights, index, form.intercept)


def _fit(fitter: Callable[..., alerts.Outcome], arguments: dict[str, Any]) -> LinearFit:
    """What all the fitters do around their work: meshes, precision, warnings and names."""
    mesh, names = as_mesh(arguments.get("mesh"), arguments["X"]), column_names(arguments["X"])
    numbers = {name: value for name, value in arguments.items() if is_traced([value])}
    callers_mesh = None if mesh is None else typed_mesh(list(numbers.values()))
    with outside_mesh(mesh), holding_own_rows(mesh, arguments["X"], numbers):
        given = arguments | retyped(numbers, getattr(mesh, "abstract_mesh", None)) | {"mesh": mesh}
        rows = {name: given[name] for name in _ROWS if name in given}
        outcome = fitter(**given | dict(zip(rows, own_rows(rows, names), strict=True)), names=names)
        needs_float64 = any(pooled(outcome.needs_float64))
    if needs_float64:
        # For columns such as the powers of a year, which differ only beyond float32's digits.
        with jax.enable_x64(True):
            return _fit(fitter, arguments)
    for message in outcome.warnings:
        warn(message, ConvergenceWarning)
    has_offset = arguments["offset"] is not None
    return retyped(outcome.fit, callers_mesh)._replace(_column_names=names, _has_offset=has_offset)
