"""`fit_boosting`: check the arguments, set the fit up, and run its rounds."""

import os
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._boosting.arguments import Arguments, on_own_mesh, read_task
from jaxfit._boosting.config import BoostingConfig, as_config, listing_fields
from jaxfit._boosting.driver import Watchers, run
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.start import begin
from jaxfit._parallel.mesh import retyped
from jaxfit._parallel.programs import in_standard_modes
from jaxfit._status import warn_on_failure
from jaxfit.losses import Huber, Loss


@listing_fields
@in_standard_modes
def fit_boosting(
    X: object,
    y: object,
    loss: Loss | Callable[..., Array] = Huber(),
    *,
    config: BoostingConfig | None = None,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    validation: tuple[object, ...] | None = None,
    metric: str | Callable[..., Array] | None = None,
    init: Ensemble | None = None,
    key: Array | None = None,
    callback: Callable[[Ensemble], object] | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    **fields: Any,
) -> Ensemble:
    """Fit gradient-boosted trees. Works under `jit`, `vmap` and `grad`, which holds splits fixed.

    The model starts from the constant that minimises the loss, or from a `linear_start`. Each round
    fits a least-squares tree to each output's negative gradient, and finds its step by a line
    search on the loss.

    Args:
        X: shape `(n, p)`, or `(n,)` for one column. NaN is a missing value. It may be a SciPy
            sparse matrix, in which an absent entry is zero, or the result of `bin_table`.
        y: shape `(n,)` or `(n, 1)`. Or `(n, K)`, for `K` targets under a loss of one output, each
            with its own scale. Or a tuple or dict of arrays with `n` rows, which reaches the loss
            as it is.
        loss: an object from `jaxfit.losses`, or a JAX function `(predictions, targets)` that
            returns one loss per row. If rows interact, it is a function
            `(predictions, targets, weights)` that returns their total.
        config: the options and rules of the fit, such as those that `tune_boosting` chose. None
            means 100 rounds of depth 6 at a learning rate of 0.1.
        sample_weight: shape `(n,)`, how much each row matters beside the others. Zero removes it.
        frequency: shape `(n,)`, how many identical rows each row stands for.
        offset: shape `(n,)` or `(n, K)`, added to the raw predictions. The model's `predict` then
            needs one too.
        validation: held-out rows, `(X, y[, sample_weight[, offset]])`, whose loss is recorded, and
            by which `patience` judges.
        metric: a score of `validation` to record, by which `patience` judges in place of the loss:
            `"rmse"`, `"mse"`, `"mae"`, `"mape"`, `"log_loss"`, `"error"`, `"accuracy"`, `"auc"`,
            `"average_precision"`, `"ndcg"`, `"ndcg@k"` or `"concordance"`. Or a JAX function
            `(predictions, targets[, weights])` of `predict`'s values, for which lower is better.
        init: a model to continue. Its `max_bins`, `categorical`, `monotone` and seed carry over.
        key: a JAX random key for every random choice, in place of the config's `seed`.
        callback: called with the model so far, after every tenth round and after the last.
            Returning True stops the fit. Not for use under a transform.
        progress: whether to draw a progress bar. None draws one for a long fit in a terminal or a
            notebook. No bar is drawn under a transform.
        checkpoint: a file that the fit is saved to as it goes, and when it ends or is interrupted.
            The same call then resumes from it, and gives exactly the model of an unbroken fit.
            Another fit's file is refused. `jaxfit.load` opens it as the model so far. Not for use
            under a transform.
        mesh: split the rows over all the devices of this `jax.sharding.Mesh`, as in `fit_linear`.
        **fields: any field of `BoostingConfig`, which overrides `config`. The usual ones are
            `n_trees`, `learning_rate`, `max_depth`, `max_leaves`, `min_leaf_weight`, `l2`,
            `categorical`, `monotone`, `interactions`, `subsample`, `colsample` and `patience`.

    Raises:
        TypeError, ValueError: for input that cannot be fitted. Under a transform, bad values
            give `Status.INVALID_INPUT` and NaN predictions instead.
        FitInterrupted: on Ctrl-C. It is a `KeyboardInterrupt` that holds the trees so far.
    """
    arguments = Arguments(
        X=X,
        y=y,
        loss=loss,
        config=as_config(config, fields, fit_boosting),
        sample_weight=sample_weight,
        frequency=frequency,
        offset=offset,
        validation=validation,
        metric=metric,
        init=init,
        key=key,
        checkpoint=checkpoint,
        mesh=mesh,
    )
    if validation is None and metric is not None:
        raise ValueError("metric needs held-out rows to judge by. Pass validation=(X, y).")
    return fit_as_given(arguments, Watchers(callback, progress, checkpoint).checked())


@in_standard_modes
def fit_as_given(arguments: Arguments, watchers: Watchers) -> Ensemble:
    """The model of the arguments' config, with no tuning."""
    with on_own_mesh(arguments) as (arguments, callers_mesh):
        model = run(begin(read_task(arguments)), watchers)
    warn_on_failure(model.status, "fit_boosting")
    return retyped(model, callers_mesh)
