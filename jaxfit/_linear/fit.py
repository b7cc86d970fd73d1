"""`fit_linear`, and the parts of it that the other linear fitters share.

`run_fitter` does what surrounds any fit: it reads the `Dataset`, enters the mesh, and gives the
warnings. `fit_one` is the pure core, from placed rows to a model.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._data.dataset import Dataset, holding_own_rows
from jaxfit._data.precision import Data
from jaxfit._data.targets import is_structure
from jaxfit._linear.absorption import absorb, with_labels
from jaxfit._linear.arguments import (
    MOST_COLUMNS,
    Options,
    Settings,
    has_separate_outputs,
    read_settings,
)
from jaxfit._linear.data import (
    DATA_SPECS,
    LinearData,
    centred_data,
    one_quantile,
    placed,
    require_dense,
    require_numeric_table,
)
from jaxfit._linear.faults import (
    CheckedFit,
    check_fit,
    has_lost_targets,
    have_same_faults,
    separated_classes,
    unbounded_advice,
)
from jaxfit._linear.iterative import fit_iteratively, is_worth_iterating
from jaxfit._linear.joint_fit import fit_joint
from jaxfit._linear.labels import LabelledFactor, read_factors
from jaxfit._linear.long_tables import find_solution_of_any_length
from jaxfit._linear.model import LinearFit
from jaxfit._linear.results import fit_statistics, linear_model, without_padding
from jaxfit._linear.standardise import prepare
from jaxfit._linear.summary import LINEAR_ADVICE
from jaxfit._parallel.devices import is_hidden
from jaxfit._parallel.hosts import pooled, require_agreement
from jaxfit._parallel.mesh import (
    WHOLE,
    as_mesh,
    outside_mesh,
    over_rows,
    released,
    retyped,
    typed_mesh,
)
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import ConvergenceWarning, Status, warn
from jaxfit.losses import Huber, Loss
from jaxfit.losses._base import LossTargets
from jaxfit.losses._user import as_loss, as_loss_object, as_split_loss


class RowArguments(NamedTuple):
    """A fitter's arguments that describe the rows, unchecked."""

    X: object
    y: object
    sample_weight: object
    frequency: object
    sigma: object
    offset: object
    clusters: object = None
    absorb: object = None


@in_standard_modes
def fit_linear(
    X: ArrayLike,
    y: LossTargets,
    loss: Loss | Callable[..., Array] = Huber(),
    *,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    sigma: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    fit_intercept: bool = True,
    covariance: Literal["robust", "classical"] = "robust",
    clusters: object = None,
    absorb: object = None,
    varying: Literal["all"] | Sequence[int | str] | None = None,
    l1: ArrayLike = 0.0,
    l1_weights: ArrayLike | None = None,
    l2: ArrayLike = 0.0,
    bounds: tuple[object, object] | None = None,
    max_steps: ArrayLike = 1000,
    tol: ArrayLike | None = None,
    mesh: Mesh | None = None,
) -> LinearFit:
    """Minimise `sum(sample_weight * loss) + l1 * sum(|coef|) + l2/2 * sum(coef**2)`.

    The data needs no scaling. For a robust loss without a `delta`, the scale of the residuals `r`,
    `median(|r|) / 0.6745`, is estimated together with the coefficients. A loss that may not be
    convex starts from the Huber fit.

    Works under `jit`, `vmap` and `grad`. Derivatives with respect to the data, the penalties, the
    bounds and the loss's constants are those of the solution itself, and NaN if it was not reached.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column. A SciPy sparse matrix is never made dense.
            Over 4,096 columns need `l1` or `l2`.
        y: shape `(n,)` or `(n, 1)`, or the tuple or dict of arrays that the loss takes.
        loss: a `losses.Loss`, or a JAX function `(predictions, targets)` giving one loss per row.
            `losses.Quantile` with `K` values of `q` gives a batch of `K` fits. Any other loss of
            `K` outputs, such as `Softmax(K)`, gives one fit whose `coef` has shape `(K, p)`.
        sample_weight: shape `(n,)`, relative weights of the rows. Zero removes a row.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        sigma: shape `(n,)`, the standard deviation of each row's noise, up to a common factor,
            which `scale` estimates. Each residual is divided by it before the loss sees it, so a
            `delta` counts sigmas. A loss with a link takes none.
        offset: shape `(n,)`, added to the raw prediction, such as the log of an exposure. For
            `K` outputs it may be `(n, K)`.
        fit_intercept: whether to fit an intercept, which is never penalised.
        covariance: `"robust"` gives sandwich errors, which allow for heteroscedastic noise.
            `"classical"` assumes one variance, or the likelihood's own, as R and statsmodels do.
        clusters: shape `(n,)`, a label for each row. Errors then allow for any dependence among
            the rows of a cluster. Traced labels must be numbers. Two columns cluster in two ways:
            pass a dataframe, a dict, a tuple or an `(n, 2)` array.
        absorb: one or several columns of labels, in the same forms. Each level gets a fixed effect,
            which is fitted and not listed among the coefficients. `X` must be dense. The
            intercept is that of the average level, and `predict` needs the labels too.
        varying: which of a loss's outputs depend on `X` and `absorb`: `"all"`, or a list of
            positions or of a `Distribution`'s parameters. The others are constants. None means all
            but the spread of a named `Distribution`.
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
    arguments = RowArguments(
        X=X,
        y=y,
        sample_weight=sample_weight,
        frequency=frequency,
        sigma=sigma,
        offset=offset,
        clusters=clusters,
        absorb=absorb,
    )
    options = Options(
        loss=loss,
        fit_intercept=fit_intercept,
        covariance=covariance,
        l1=l1,
        l1_weights=l1_weights,
        l2=l2,
        bounds=bounds,
        max_steps=max_steps,
        tol=tol,
        varying=varying,
    )
    return run_fitter(fit_dataset, arguments, options, mesh)


def fit_dataset(dataset: Dataset, options: Options, mesh: Mesh | None) -> CheckedFit:
    """The fitter that `fit_linear` gives to `run_fitter`."""
    if mesh is not None:
        require_dense(dataset, "a linear fit on a mesh", "leave out mesh")
    loss, is_joint = _read_loss(dataset, options.loss, mesh)
    n_columns, names = dataset.X.shape[1], dataset.column_names
    settings = read_settings(
        options, loss, n_columns, names, takes_quantiles=True, is_joint=is_joint
    )
    if not (settings.flags.fit_intercept or all(settings.flags.varying)):
        require_dense(dataset, "a fit with a constant output and no intercept", "fit an intercept")
    data, factors = centred_data(dataset, settings), []
    if dataset.absorb is not None:
        factors = _read_absorb(dataset, data, settings)
        data = data._replace(factors=tuple(column.factor for column in factors))
    require_agreement(mesh, dataset.X, **settings.by_argument())
    if mesh is not None:
        fit = released(_fit_on_mesh(placed(data, dataset, settings, mesh), settings, mesh))
    elif is_worth_iterating(data, dataset, settings):
        fit = fit_iteratively(data, dataset, settings) or _without_covariance(
            fit_one(placed(data, dataset, settings, mesh), settings)
        )
    else:
        fit = fit_one(placed(data, dataset, settings, mesh, may_widen=True), settings)
    if fit._absorbed is not None:
        fit = fit._replace(_absorbed=with_labels(fit._absorbed, factors))
    fit = fit._replace(_column_names=names, _output_names=options.output_names)
    causes = separated_classes(fit, dataset, data.rows.weights)
    advice = LINEAR_ADVICE | {Status.UNBOUNDED: " ".join([*causes, unbounded_advice(loss)])}
    return check_fit(fit, data, settings, mesh, "fit_linear", advice)


def _read_loss(dataset: Dataset, argument: object, mesh: Mesh | None) -> tuple[Loss, bool]:
    """The checked loss, and whether its fit is a joint one: see `joint.py`."""
    loss, targets, (n, p) = as_loss_object(argument), dataset.y, dataset.X.shape
    is_separate = has_separate_outputs(loss)
    # `checked_rows` refuses several columns of targets for a loss that takes one.
    has_own_form = is_structure(targets) or loss.takes_weights or loss.output_shape
    form = targets if has_own_form and not is_separate else None
    loss = (as_loss if mesh is None else as_split_loss)(loss, n, form)
    if form is None and not loss.rows_interact:
        return loss, False
    faults = {
        "sigma divides the residuals of one output": dataset.sigma is not None,
        "each device of a mesh would see only its own rows": loss.rows_interact
        and mesh is not None,
        "a row cannot stand for several, as frequency says": (
            loss.rows_interact and dataset.frequency is not None
        ),
        "a loss with a kink must have one output and one target": loss.is_kinked,
        f"it would have {loss.n_outputs * p:,} coefficients, and the limit is {MOST_COLUMNS:,}": (
            loss.n_outputs * p > MOST_COLUMNS
        ),
    }
    for fault, applies in faults.items():
        if applies:
            raise ValueError(f"This linear fit cannot take {loss!r}: {fault}.")
    return loss, True


def _read_absorb(dataset: Dataset, data: LinearData, settings: Settings) -> list[LabelledFactor]:
    require_dense(dataset, "a fit with absorb", "leave out absorb")
    if not settings.flags.fit_intercept:
        raise ValueError(
            "The effects of absorb add up to an intercept, so leave out fit_intercept=False."
        )
    factors = read_factors(dataset.absorb, "absorb", ("X", dataset.X), data.rows.weights)
    if not factors:
        raise ValueError("absorb has no columns. Leave it out.")
    return factors


def _without_covariance(fit: LinearFit) -> LinearFit:
    """A penalised fit in the shapes of one by iterations, so that the two can be stacked."""
    empty = jax.device_put(np.zeros((0, 0), fit.coef.dtype))
    return fit._replace(_root=empty, _middle=empty)


def run_fitter(
    fitter: Callable[[Dataset, Options, Mesh | None], CheckedFit],
    arguments: RowArguments,
    options: Options,
    users_mesh: Mesh | None,
) -> LinearFit:
    """Read the rows, call `fitter(dataset, options, mesh)`, and give its warnings."""
    checked = _run(fitter, arguments, options, users_mesh)
    if checked.needs_float64:
        # Columns such as the powers of a year differ only beyond the digits of float32.
        with jax.enable_x64(True):
            precise = _run(fitter, arguments, options, users_mesh)
        # A fault that is the same at any precision leaves the fit in the dtype that JAX asks for.
        checked = checked if have_same_faults(checked.fit, precise.fit) else precise
    for message in checked.warnings:
        warn(message, ConvergenceWarning)
    return checked.fit


def _run(
    fitter: Callable[[Dataset, Options, Mesh | None], CheckedFit],
    arguments: RowArguments,
    options: Options,
    users_mesh: Mesh | None,
) -> CheckedFit:
    """`run_fitter` at the present precision, with the warnings not yet given."""
    mesh = as_mesh(users_mesh, arguments.X)
    callers_mesh = None if mesh is None else typed_mesh((arguments, options))
    with outside_mesh(mesh), holding_own_rows(mesh, arguments.X, (arguments, options)):
        rows, typed_options = arguments, options
        if mesh is not None and is_traced((arguments, options)):
            rows, typed_options = retyped((arguments, options), mesh.abstract_mesh)
        dataset = Dataset.read(
            rows.X,
            rows.y,
            sample_weight=rows.sample_weight,
            frequency=rows.frequency,
            offset=rows.offset,
            groups=rows.clusters,
            groups_name="clusters",
            sigma=rows.sigma,
            absorb=rows.absorb,
        )
        dataset = dataset._replace(column_names=options.column_names or dataset.column_names)
        require_numeric_table(dataset)
        checked = fitter(dataset, typed_options, mesh)
        needs_float64 = any(pooled(checked.needs_float64 or has_lost_targets(checked.fit, dataset)))
    fit = retyped(checked.fit, callers_mesh)._replace(
        _column_names=dataset.column_names,
        _output_names=options.output_names,
        _has_offset=dataset.offset is not None,
        _has_sigma=dataset.sigma is not None,
    )
    return CheckedFit(fit=fit, warnings=checked.warnings, needs_float64=needs_float64)


def fit_one(data: LinearData, settings: Settings) -> LinearFit:
    """Fit one linear model, or one for each quantile. Bad values give a status and NaN.

    Each stage is a program of its own, so that a new loss or number of rows compiles only the
    stages that it changes.
    """
    if settings.flags.varying:
        return fit_joint(data, settings)
    design, scaling = prepare(data, settings)
    absorption = None
    if data.factors is not None:
        saturable = None if settings.loss.is_residual or settings.loss.is_kinked else settings.loss
        design, scaling, absorption = absorb(
            design, scaling, saturable, data.factors, data.clusters
        )
    is_differentiable = is_traced(design) or settings.loss.holds_tracers

    def fit_loss(loss: Loss) -> LinearFit:
        problem = design, scaling, loss
        if is_differentiable:
            problem = lax.stop_gradient(problem)
        solution = find_solution_of_any_length(*problem, settings.stopping)
        statistics = fit_statistics(
            design,
            scaling,
            loss,
            solution,
            data.clusters,
            settings.flags,
            is_differentiable,
            absorption,
        )
        given_scaling, statistics = without_padding(scaling, statistics, len(data.x_centres))
        return linear_model(given_scaling, settings.penalty, statistics, settings.flags)

    def fit_quantile(level: Data) -> LinearFit:
        return fit_loss(one_quantile(settings.loss, level))

    if not settings.loss.output_shape:
        return fit_loss(settings.loss)
    levels = cast(Data, settings.loss.output_quantile_levels)
    if is_traced(settings.loss):
        fits = lax.map(fit_quantile, levels)
    else:
        each = [fit_quantile(level) for level in levels]
        xp = jnp if is_hidden(each) else np
        fits = jax.device_put(jax.tree.map(lambda *leaves: xp.stack(leaves), *each))
    return fits._replace(_has_outputs=True)


@program("mesh")
def _fit_on_mesh(data: LinearData, settings: Settings, mesh: Mesh) -> LinearFit:
    """`fit_one`, with each device of `mesh` working on its own rows."""
    return over_rows(fit_one, mesh, (DATA_SPECS, WHOLE), WHOLE)(data, settings)
