"""From a checked `Task` to a `Fit` that is ready for its first round.

`prepare` bins the tables (`tables`) and finds the best constants (`set_up`). If the fit continues a
model, it replays that model's rounds to recover the training predictions. `with_linear_start` then
adds any linear start (`linear_start`), which tuning fits again for each fold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit import _kernels
from jaxfit._boosting import regularization, tables
from jaxfit._boosting.arguments import Task, in_validation
from jaxfit._boosting.constants import centre_of
from jaxfit._boosting.grow import n_level_words
from jaxfit._boosting.linear_start import FloatTables, fit_linear_part, with_linear_part
from jaxfit._boosting.metrics import Metric, as_labels, as_metric
from jaxfit._boosting.model import Ensemble, Origin
from jaxfit._boosting.round import with_score
from jaxfit._boosting.set_up import SetUpInputs, SetUpResults, StartingPoint, set_up
from jaxfit._boosting.state import (
    STATE_SPECS,
    Fit,
    Problem,
    State,
    Tables,
    for_rounds,
)
from jaxfit._data.bins import Binning
from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import Data, FloatPair, float_dtype
from jaxfit._data.rows import SMALL_ROWS, Rows, is_small
from jaxfit._parallel.hosts import local_row_numbers, pooled
from jaxfit._parallel.mesh import WHOLE, over_rows, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, is_tracing
from jaxfit._status import Status
from jaxfit._trees.predict import round_values, with_rounds
from jaxfit._trees.table import Trees
from jaxfit.losses._baseline import event_times

_LARGE_FIT = 10**7
"""In cells times rounds: from here on the reference kernels cost seconds on a CPU."""


class Placed(NamedTuple):
    """The rows of a task, checked, padded and binned on the devices."""

    inputs: SetUpInputs
    bins: Tables
    binning: Binning
    bins_under: Callable[[Binning], Tables]
    """Gives the bins of the same tables under the binning of an earlier model."""
    metric: Metric | None
    under_transform: bool


def begin(task: Task) -> Fit:
    """Everything that the rounds of `task` need, on the devices."""
    return with_linear_start(*prepare(task))


def prepare(task: Task) -> tuple[Fit, FloatTables | None]:
    """The fit of `task` before any new linear start, and the tables that such a start needs."""
    data, init, mesh = task.data, task.init, task.mesh
    inputs, bins, binning, bins_under, metric, under_transform = place(task)
    ready = set_up(inputs, mesh, under_transform)
    problem, state, start = initial_state(
        ready, binning, bins, data, task.seed, init, mesh, under_transform
    )
    if (
        problem.config.subsample is not None
        and (numbers := local_row_numbers(data.n_rows)) is not None
    ):
        problem = problem._replace(row_numbers=place_rows(numbers - 1, mesh))
    floats = None
    if inputs.config.linear_start:
        held_out = None if task.validation is None else task.validation.X
        floats = FloatTables.of(data.X, held_out, binning.centres, bins, mesh)
    if init is not None:
        if floats is not None and init._linear is not None:
            part = init._linear.with_columns(len(floats.centres))
            state = with_linear_part(state, part, floats, problem.n_models, mesh)
        state = _after_rounds_of(init, problem, state, bins_under)
    if metric is not None:
        problem, state = _with_metric(problem, state, metric)
    times = event_times(task.loss, data.y, len(inputs.training.weights))
    return Fit(problem, bins, state, start, times), floats


def with_linear_start(fit: Fit, floats: FloatTables | None) -> Fit:
    """A fit from `prepare`, with a linear start on its problem's rows if that asks for one."""
    problem, state = fit.problem, fit.state
    if floats is None or not problem.fits_linear_start:
        # The rounds take over the memory of each array, so no two may share it.
        return fit if state.members is None else fit._replace(state=state.copy())
    part = fit_linear_part(problem, floats, state.predictions)
    state = with_linear_part(state, part, floats, problem.n_models, problem.mesh)
    if problem.metric is not None:
        state = _scored(state, _first_score(problem, state)[0])
    start = fit.start._replace(_linear=part.with_columns(fit.start._n_columns))
    return fit._replace(state=state, start=start)


def place(task: Task) -> Placed:
    """Check the values of `task`, and put its rows and their bins on the devices."""
    data, loss, init, mesh, config = (
        task.data,
        task.loss,
        task.init,
        task.mesh,
        task.resolved_config,
    )
    table, categorical = data.X, tuple(config.categorical)
    cardinality = tables.cardinality_of(table, categorical, config.max_bins)
    # The table has no derivative, so tracing it costs no memory for one.
    sizes, inputs = pooled(data.n_rows), task._replace(data=data._replace(X=None))
    row_sizes = tables.table_sizes(table, config.max_bins, mesh)
    n_rows = max(sizes) * len(sizes)
    tables.require_memory(config, loss, n_rows, row_sizes, cardinality, inputs, init, mesh)
    if getattr(table, "nnz", n_rows * table.shape[1]) * (config.n_trees or 0) >= _LARGE_FIT:
        _kernels.warn_if_not_built()

    rows, weight_factor = data.rows(loss)
    tables.require_values(table, categorical, rows.weights)
    held_out, metric = _validation_rows(task, categorical)
    under_transform = is_traced(task) or loss.holds_tracers or bool(metric and metric.holds_tracers)
    binning = tables.begin_binning(table, rows, categorical, config.max_bins, cardinality)
    first = _first_constants(init) if init else StartingPoint(Origin(centre_of(rows, loss), None))

    is_on_host = not isinstance(table, Array) and mesh is None and not under_transform
    is_shared = is_on_host and is_small(*table.shape) and not is_tracing()
    rows = _placed(rows, data, task, under_transform, is_shared)
    training, validation = tables.Source(table, rows.sizes), None
    if task.validation is not None and held_out is not None:
        held_out = _placed(held_out, task.validation, task, under_transform, is_shared)
        validation = tables.Source(task.validation.X, held_out.weights)

    # These options name or count the columns, and are part of the program.
    names_columns = config._signs.any() or config.interactions is not None
    pads_columns = is_shared and not names_columns and bool(config.colsample == 1)

    def bin_tables(binning: Binning) -> tuple[Tables, Binning, list[Array]]:
        return tables.bin_tables(
            training, validation, binning, config, cardinality, mesh, pads_columns
        )

    bins, binning, has_codes = bin_tables(binning)
    return Placed(
        inputs=SetUpInputs(rows, held_out, weight_factor, loss, config, first, has_codes),
        bins=bins,
        binning=binning,
        bins_under=lambda old: bins if old.equals(binning) else bin_tables(old)[0],
        metric=metric,
        under_transform=under_transform,
    )


def _validation_rows(task: Task, categorical: tuple[int, ...]) -> tuple[Rows | None, Metric | None]:
    """The checked validation rows, and the metric that scores them."""
    data = task.validation
    if data is None:
        return None, None
    with in_validation():
        tables.require_shareable(data.X, task.mesh)
        rows = data.rows(task.loss)[0]._replace(counts=None)
        tables.require_values(data.X, categorical, rows.weights)
    if task.metric is None:
        return rows, None
    labels = as_labels(task.metric, task.loss, data.y, rows.weights)
    return rows, as_metric(task.metric, task.loss, labels, data.sample_weight is not None)


def _placed(rows: Rows, data: Dataset, task: Task, under_transform: bool, is_shared: bool) -> Rows:
    """`rows` padded, and on the devices. `is_shared` asks for the size of all small tables."""
    loss = task.loss
    n_rows = data.padded_size(loss, under_transform)
    # A loss of several outputs, or of rows that interact, would spend too long on so much padding.
    if is_shared and loss._takes_padding and not (loss.output_shape or loss.rows_interact):
        n_rows = max(n_rows, SMALL_ROWS)
    rows = rows.placed(task.mesh, n_rows)
    if is_shared and isinstance(rows.targets, FloatPair):
        rows = rows._replace(targets=rows.targets.with_low())
    if under_transform or task.mesh is not None:
        return rows
    # So that the host's padded copies are gone before `set_up` needs the memory.
    with jax.core.eval_context():
        return jax.block_until_ready(jax.device_put(rows))


def _first_constants(model: Ensemble) -> StartingPoint:
    return StartingPoint(
        origin=model._origin,
        base=model._base,
        base_remainder=model._base_remainder,
        first_scale=model._first_scale,
        scale=model._scale,
        n_rounds=model.n_trees,
    )


def initial_state(
    ready: SetUpResults,
    binning: Binning,
    bins: Tables,
    data: Dataset,
    seed: Data,
    init: Ensemble | None,
    mesh: Mesh | None,
    under_transform: bool,
) -> tuple[Problem, State, Ensemble]:
    """The problem and the state that the rounds begin with, and the model that they extend."""
    config, first, state = ready.config, ready.first, ready.state
    n_rounds = first.n_rounds if is_traced(first.n_rounds) else np.asarray(first.n_rounds)
    problem = Problem(
        config=for_rounds(config),
        loss=ready.loss,
        training=ready.training,
        validation=ready.validation,
        outputs=ready.outputs,
        total_weight=ready.total_weight,
        weight_factor=ready.weight_factor,
        first_scale=first.first_scale,
        seed=seed,
        last_round=n_rounds + np.int32(config.n_trees or 0),
        is_valid=ready.is_valid,
        has_best_constants=ready.has_best_constants,
        is_traced=under_transform,
        mesh=mesh,
        is_oblivious=np.True_ if config.oblivious else None,
        n_models=np.array(2, float_dtype()) if config.blend else None,
        fits_linear_start=np.bool(config.linear_start and init is None),
    )
    if config.blend:
        state = state._replace(members=(state.predictions, state.predictions))
    if not is_traced(config.scale_widening) and config.scale_widening == 0:
        state = state._replace(recent_steps=None)

    fields: dict[str, Any] = {
        "loss": ready.loss,
        "n_trees": first.n_rounds,
        "_base": first.base,
        "_base_remainder": first.base_remainder,
        "_origin": first.origin,
        "_first_scale": first.first_scale,
        "_scale": first.scale,
        "_seed": seed,
        "_columns": binning,
        "_column_names": data.column_names,
        "_monotone": config.monotone,
        "_has_offset": data.offset is not None,
        "_config": config._replace(seed=None),
        "_baseline": None,
    }
    if init is None:
        shape, no_rounds = (0, ready.loss.n_outputs), np.zeros(0, float_dtype())
        fields |= {
            "_trees": Trees.blank(
                shape, config._tree_capacity, n_level_words(config), bins.level_shape, np
            ),
            "_learning_rates": no_rounds,
            "train_loss": no_rounds,
            "validation_loss": None,
            "status": np.int32(Status.COMPLETED),
        }
        return problem, state, Ensemble(**fields)._calibrated(config.calibration)
    if not init._columns.equals(binning):
        level_bins: Any = np.zeros(init._trees.value.shape[:2] + bins.level_shape, np.uint8)
        fields |= {"_earlier": init._stages, "_trees": init._trees._replace(level_bins=level_bins)}
    return problem, state, init._replace(**fields)


def _after_rounds_of(
    model: Ensemble, problem: Problem, state: State, bins_under: Callable[[Binning], Tables]
) -> State:
    """`state` after the rounds of `model`. Each stage reads the bins that it was fitted on."""
    rates, rate = model._learning_rates, problem.config._top_rate
    xp = jnp if is_traced((rates, rate)) or is_tracing() else np
    # Files of early formats do not record the rates.
    rates = xp.where(xp.isnan(rates), rate, rates)
    first: np.int32 | Array = np.int32(0)
    for binning, trees, n_kept in model._by_stage():
        if len(trees.value):
            arguments = trees, rates, first, n_kept, bins_under(binning), state
            state = replay(*arguments, problem.n_models, problem.mesh)
        first = first + n_kept
    return state


@program("mesh")
def replay(
    trees: Trees,
    rates: Data,
    first: ArrayLike,
    n_kept: ArrayLike,
    bins: Tables,
    state: State,
    n_models: Data | None,
    mesh: Mesh | None,
) -> State:
    """`state` after the first `n_kept` rounds of `trees`, whose rates begin at `rates[first]`.

    They are added in order, so that the predictions have the very bits of their fit. The trees of
    any further rounds must add nothing.
    """
    rounds = jnp.arange(len(trees.value))
    # A round that was not kept borrows a rate that is finite, for the sake of gradients.
    rates = jnp.where(rounds < n_kept, jnp.take(rates, first + rounds, mode="clip"), 1)

    def core(
        trees: Trees,
        rates: Array,
        n_kept: Array,
        bins: Tables,
        state: State,
        n_models: Array | None,
    ) -> State:
        latest = state.latest
        if latest.held_out is not None and bins.validation is not None:
            latest = latest._replace(held_out=with_rounds(latest.held_out, trees, bins.validation))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add_round(before: State, one_round: tuple[Trees, Array, Array]) -> tuple[State, None]:
            round_trees, rate, is_kept = one_round
            values = round_values(round_trees, bins.training) * (
                1 if n_models is None else n_models
            )
            after = before.after_turn(before.in_turn + values, n_models)
            steps = regularization.recent_steps(before, after.predictions, rate)
            recent_steps, members = jax.tree.map(
                functools.partial(jnp.where, is_kept),
                (steps, after.members),
                (before.recent_steps, before.members),
            )
            return after._replace(recent_steps=recent_steps, members=members), None

        rounds = trees, rates, jnp.arange(len(rates)) < n_kept
        return lax.scan(add_round, state._replace(latest=latest, kept=latest), rounds)[0]

    specs = WHOLE, WHOLE, WHOLE, bins.specs, STATE_SPECS, WHOLE
    return over_rows(core, mesh, specs, STATE_SPECS)(trees, rates, n_kept, bins, state, n_models)


def _with_metric(problem: Problem, state: State, metric: Metric) -> tuple[Problem, State]:
    """The problem with its metric, and the state with the score to beat."""
    assert problem.validation is not None
    n_rows = len(problem.validation.weights)
    metric = jax.tree.map(lambda array: place_rows(array, problem.mesh, n_rows), metric)
    problem = problem._replace(metric=metric)
    score, is_valid = _first_score(problem, state)
    if not (is_traced(is_valid) or is_valid):
        raise ValueError(
            f"metric={metric.argument!r} is undefined on the validation rows. An area needs "
            "labels of 0 and of 1, 'mape' no target of 0, 'ndcg' a relevant row, and "
            "'concordance' an event before another row's time."
        )
    return problem._replace(is_valid=is_valid), _scored(state, score)


def _scored(state: State, score: Array) -> State:
    snapshot = state.latest._replace(score=score)
    return state._replace(latest=snapshot, kept=snapshot)


@program()
def _first_score(problem: Problem, state: State) -> tuple[Array, Array]:
    """The score before any round, and `is_valid`, which is false if a named metric has none."""

    def core(problem: Problem, state: State) -> tuple[Array, Array]:
        score = with_score(problem, state.latest).score
        assert score is not None
        assert problem.metric is not None
        is_defined = jnp.isfinite(score) | state.has_diverged | callable(problem.metric.argument)
        return score, problem.is_valid & is_defined

    return over_rows(core, problem.mesh, (problem.specs, STATE_SPECS), WHOLE)(problem, state)
