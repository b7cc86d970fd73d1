"""`fit_boosting`: check the arguments, set the problem up, and run its rounds."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit import _kernels
from jaxfit._boosting import arguments, inputs, options
from jaxfit._boosting.checkpoints import Checkpointer
from jaxfit._boosting.driver import run_in_chunks
from jaxfit._boosting.keywords import naming_our_keywords
from jaxfit._boosting.loop import run_all
from jaxfit._boosting.memory import require_memory
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import Layout, Settings
from jaxfit._boosting.start import begin
from jaxfit._boosting.state import Fit
from jaxfit._data.arrays import as_flag, as_key, as_size
from jaxfit._data.bins import MAX_BINS, as_categorical
from jaxfit._data.dataset import holding_own_rows, own_rows
from jaxfit._data.frames import as_fitted_table
from jaxfit._data.targets import read_targets
from jaxfit._data.weights import as_weights
from jaxfit._parallel.hosts import holders, own_numbers, pooled, require_agreement, together
from jaxfit._parallel.mesh import as_mesh, outside_mesh, place_rows, retyped, typed_mesh
from jaxfit._parallel.programs import in_standard_modes
from jaxfit._parallel.pytree import is_traced, is_tracing
from jaxfit._status import warn_on_failure
from jaxfit._trees.options import as_interactions, as_room
from jaxfit.losses import Huber, Loss
from jaxfit.losses._user import as_loss, as_split_loss

_LARGE_FIT = 10**7
"""In cells times rounds: from here on the reference kernels cost seconds on a CPU."""


@naming_our_keywords
@in_standard_modes
def fit_boosting(
    X: Any,
    y: Any,
    loss: Loss | Callable[..., Array] = Huber(),
    *,
    n_trees: int = 100,
    learning_rate: ArrayLike = 0.1,
    max_depth: int | None = None,
    max_leaves: int | None = None,
    line_search: Literal["leaf", "tree"] = "leaf",
    min_leaf_weight: ArrayLike | None = None,
    l2: ArrayLike | None = None,
    max_bins: int = MAX_BINS,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    categorical: Sequence[int] = (),
    monotone: Sequence[int] | None = None,
    interactions: Sequence[Sequence[int]] | None = None,
    subsample: ArrayLike = 1.0,
    colsample: ArrayLike = 1.0,
    validation: tuple[Any, ...] | None = None,
    metric: str | Callable[..., Array] | None = None,
    patience: ArrayLike | None = None,
    init: Ensemble | None = None,
    key: Array | None = None,
    callback: Callable[[Ensemble], object] | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    _run: Callable[[Fit, Checkpointer | None], Ensemble] = run_in_chunks,
) -> Ensemble:
    """Fit gradient-boosted trees. Works under `jit`, `vmap` and `grad`, which holds splits fixed.

    The model starts from the constant that minimises the loss. Each round fits a least-squares
    tree to each output's negative gradient, and finds its step by a line search on the loss.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column. NaN is a missing value. It may be a SciPy
            sparse matrix, in which an absent entry is zero, or the result of `bin_table`.
        y: shape `(n,)` or `(n, 1)`. Or `(n, K)`, for `K` targets under a loss of one output, each
            with its own scale. Or a tuple or dict of arrays with `n` rows, which reaches the loss
            as it is.
        loss: an object from `jaxfit.losses`, or a JAX function `(predictions, targets)` that
            returns one loss per row. If rows interact, it is a function
            `(predictions, targets, weights)` that returns their total.
        n_trees: the number of rounds, beyond those of `init`.
        learning_rate: the share of each step that is taken, in (0, 1].
        max_depth: from 1, for stumps, to 16. None means 6. With `max_leaves` it may be larger,
            and None sets no limit.
        max_leaves: grow each tree leaf by leaf, the best gain first, up to this many leaves, from
            2 to 65,536. None grows it level by level.
        line_search: `"leaf"` finds a step for each leaf, and `"tree"` one for the whole tree.
        min_leaf_weight: the least total weight of a leaf. None means an automatic number of rows.
        l2: a penalty in units of row weight. With squared loss it shrinks the step of a leaf of
            weight `W` by `W/(W + l2)`. None means automatic.
        max_bins: bins per column, from 3 to 256, counting the one for missing values.
        sample_weight: shape `(n,)`, how much each row matters beside the others. Zero removes it.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        offset: shape `(n,)` or `(n, K)`, added to the raw predictions. The model's `predict` then
            needs one too.
        categorical: the indices of the columns that hold category codes, whole numbers from 0.
        monotone: for each column, 1 if predictions must not fall as it rises, -1 if they must
            not rise, or 0.
        interactions: lists of column indices. The columns that one branch splits on must all lie
            in one list, so a column in no list is split on only alone, and `[]` gives an additive
            model. It binds this call's trees, and does not carry over from `init`.
        subsample: each row's chance of being used in a round.
        colsample: the share of the columns that each tree may split on.
        validation: held-out rows, `(X, y[, sample_weight[, offset]])`, whose loss is recorded.
        metric: a score of `validation` to record, by which `patience` judges in place of the loss:
            `"rmse"`, `"mse"`, `"mae"`, `"mape"`, `"log_loss"`, `"error"`, `"accuracy"`, `"auc"`,
            `"average_precision"`, `"ndcg"`, `"ndcg@k"` or `"concordance"`. Or a JAX function
            `(predictions, targets[, weights])` of `predict`'s values, for which lower is better.
        patience: stop once this many rounds have not improved on the best for `validation`, and
            keep the best.
        init: a model to continue. Its constraints, key and round count carry over.
        key: a JAX random key for every random choice. None stands for a fixed one.
        callback: called with the model so far, after every tenth round and after the last.
            Returning True stops the fit. Not for use under a transform.
        progress: whether to draw a progress bar. None draws one for a long fit in a terminal or a
            notebook. None is ever drawn under a transform.
        checkpoint: a file that the fit is saved to as it goes, and when it ends or is interrupted.
            The same call then resumes from it, to the bits of an unbroken fit. Another fit's file
            is refused. `jaxfit.load` opens it as the model so far. Not for use under a transform.
        mesh: split the rows over all the devices of this `jax.sharding.Mesh`, as in `fit_linear`.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and NaN predictions instead.
        FitInterrupted: on Ctrl-C. It is a `KeyboardInterrupt` that holds the trees so far.
    """
    devices = as_mesh(mesh, X)
    inputs.require_shareable(X, devices)
    settings = Settings(learning_rate, min_leaf_weight, l2, subsample, colsample, patience)
    given = X, y, sample_weight, frequency, offset, validation, loss, settings, init, key
    callers_mesh = None if devices is None else typed_mesh(given)
    with outside_mesh(devices), holding_own_rows(devices, X, given):
        if devices is not None:
            given = retyped(given, devices.abstract_mesh)
            X, y, sample_weight, frequency, offset, validation, loss, settings, init, key = given
        if line_search not in ("leaf", "tree"):
            raise ValueError(f"line_search must be 'leaf' or 'tree', not {line_search!r}.")
        if validation is None and (patience is not None or metric is not None):
            name = "metric" if patience is None else "patience"
            raise ValueError(f"{name} needs held-out rows to judge by. Pass validation=(X, y).")
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one Ensemble, not {callback!r}.")
        progress = None if progress is None else as_flag(progress, "progress")
        key = None if key is None else as_key(key)
        settings = options.as_settings(settings)

        table, names = arguments.as_table(X, init)
        if holders() is not None:
            rows = {
                "y": y,
                "sample_weight": sample_weight,
                "frequency": frequency,
                "offset": offset,
            }
            table, y, sample_weight, frequency, offset = own_rows({"X": table} | rows, names)
            validation = _own_validation(validation, table.shape[1], names)
        sizes, p = pooled(table.shape[0]), table.shape[1]
        n, n_trees = sum(sizes), as_size(n_trees, "n_trees", 0)
        targets = read_targets(y, ("X", table))
        loss = (as_loss if devices is None and validation is None else as_split_loss)(
            loss, n, targets
        )
        weighings = {"sample_weight": sample_weight, "frequency": frequency}
        arguments.require_weighable(loss, mesh=devices, subsample=settings.subsample, **weighings)
        categorical = as_categorical(categorical, p)
        monotone = init._monotone if monotone is None and init is not None else monotone
        layout = Layout(
            *as_room(max_depth, max_leaves),
            interactions=as_interactions(interactions, p),
            max_bins=as_size(max_bins, "max_bins", 3, MAX_BINS),
            line_search=line_search,
            categorical=categorical,
            high_cardinality=(),
            n_levels=0,
            monotone=options.as_monotone(monotone, p, categorical),
            mesh=devices,
            limits_rows=min_leaf_weight is None,
            validates=validation is not None,
            is_traced=False,
            has_metric=metric is not None,
        )
        if any(layout.monotone) and not loss.rises_with_each_output:
            raise ValueError(f"monotone cannot be kept with {loss!r}, which has several outputs.")
        if init is not None:
            layout = arguments.continuing(init, layout, loss, offset is not None)
        numbers = settings._asdict() | layout._replace(mesh=None)._asdict()
        numbers |= {"metric": metric if isinstance(metric, str) else None, "offset": offset is None}
        numbers["checkpoint"] = checkpoint is None
        require_agreement(devices, table, loss=loss, key=key, init=init, n_trees=n_trees, **numbers)
        layout = inputs.layout_for(table, layout)
        require_memory(layout, n_trees, loss, table, max(sizes) * len(sizes), init, given[1:])
        weights = as_weights(sample_weight, frequency, ("X", table))
        training = table, arguments.as_batch(table, targets, weights, offset, loss, layout)
        held_out, judge = None, None
        if layout.validates:
            held_out, judge = arguments.as_validation(
                validation, metric, (targets, offset), names, loss, layout
            )
        is_hidden = is_traced((training, held_out, settings, init, key)) or loss.holds_tracers
        is_hidden |= judge is not None and judge.holds_tracers
        layout = layout._replace(is_traced=is_hidden)
        if getattr(table, "nnz", n * p) * n_trees >= _LARGE_FIT:
            _kernels.warn_if_not_built()
        checkpointer = None
        if checkpoint is not None:
            if is_hidden or is_tracing():
                raise TypeError(
                    "checkpoint cannot run under jit, vmap or grad. Leave it out there."
                )
            with together(devices) as hosts:
                checkpointer = Checkpointer(checkpoint, hosts, has_model=_run is run_in_chunks)

        problem, tables, state, start = begin(
            training, held_out, judge, weights.factor, loss, settings, init, key, layout, n_trees
        )
        # The host's copies would cost as much memory as the rounds' own.
        del targets, weights, training, held_out
        start = start._replace(_column_names=names, _has_offset=offset is not None)
        if settings.subsample is not None and (places := own_numbers(table.shape[0])) is not None:
            problem = problem._replace(row_numbers=place_rows(places - 1, devices))
        if not is_traced((problem, tables, state)):
            fit = Fit(problem, tables, state, start, layout, n_trees, callback, progress)
            model = _run(fit, checkpointer)
        elif callback is None:
            model = run_all(problem, tables, state, start, layout, n_trees)
        else:
            raise TypeError("callback cannot run under jit, vmap or grad. Leave it out there.")
    warn_on_failure(model.status, "fit_boosting")
    return retyped(model, callers_mesh)


def _own_validation(validation: Any, n_columns: int, names: tuple[Any, ...] | None) -> Any:
    """`own_rows` of the held-out rows, which may be one copy whatever the training rows are."""
    if len(set(pooled(validation is None))) > 1:
        raise ValueError(
            "Only some processes were given validation. One without held-out rows passes arrays "
            "with 0 rows."
        )
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        return validation
    rows = dict(zip(("X", "y", "sample_weight", "offset"), [*validation, None, None], strict=False))
    try:
        return own_rows(rows | {"X": as_fitted_table(rows["X"], n_columns, names)}, names)
    except (TypeError, ValueError) as error:
        raise type(error)(f"In validation, {error}") from None
