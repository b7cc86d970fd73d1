"""Running the rounds of a `Fit`, and making a model of them.

Under a transform, `run_all` is one `lax.scan`. Otherwise `run_in_chunks` calls a compiled loop from
Python for a second or so at a time, so that the fit can be watched, saved and stopped.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._boosting.checkpoints import Checkpointer, without_rows
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.round import boost_round, is_out_of_patience, rematerialised
from jaxfit._boosting.state import STATE_SPECS, Fit, Problem, Record, State, Tables
from jaxfit._data.arrays import as_flag
from jaxfit._data.precision import float_dtype
from jaxfit._kernels.rows import all_rows, from_each
from jaxfit._model import on_device
from jaxfit._parallel.hosts import together
from jaxfit._parallel.mesh import WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status, progress_bar
from jaxfit._trees.predict import with_rounds
from jaxfit._trees.table import Trees, shared_capacity
from jaxfit.losses import Loss
from jaxfit.losses._baseline import Baseline

_CHUNK_SECONDS = 1.5
"""As long as Ctrl-C may wait, since each chunk pays for fresh pages of XLA's working memory."""
_CHUNK_LEAVES = 2**14
"""The records of a chunk have room for about this many leaves."""
_CALLBACK_ROUNDS = 10


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during `fit_boosting`, or during the `fit` of a boosting estimator.

    Attributes:
        model: an `Ensemble` of the trees so far, which `init=` continues.
        estimator: the estimator, which is fitted with those trees. None after `fit_boosting`.
    """

    estimator: Any = None

    def __init__(self, model: Ensemble) -> None:
        super().__init__(model)
        self.model = model

    def __str__(self) -> str:
        holder = "model" if self.estimator is None else "estimator"
        return (
            f"The {self.model.n_trees} rounds so far are in this exception's .{holder}. At a "
            f"prompt or in a notebook, that is sys.last_value.{holder}."
        )


@contextlib.contextmanager
def interrupted_with(model: Ensemble | None) -> Iterator[None]:
    """A block of further work, in which Ctrl-C gives this `model`, and none of the block's own."""
    try:
        yield
    except KeyboardInterrupt:
        raise (KeyboardInterrupt() if model is None else FitInterrupted(model)) from None


class Watchers(NamedTuple):
    """The ways in which the user follows a fit as it runs."""

    callback: Callable[[Ensemble], object] | None = None
    progress: bool | None = None
    checkpoint: object = None
    checkpoint_holds_model: bool = True

    def checked(self) -> "Watchers":
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of one Ensemble, not {self.callback!r}.")
        progress = None if self.progress is None else as_flag(self.progress, "progress")
        return self._replace(progress=progress)


class RoundsSummary(NamedTuple):
    """How a fit stands after some rounds, in scalars."""

    n_rounds: Array
    n_kept: Array
    scale: Array
    loss: Loss
    """With that scale bound."""
    status: Array

    @classmethod
    def of(cls, problem: Problem, state: State) -> "RoundsSummary":
        # A prediction that has overflowed stays so, and need not be looked for in every round.
        has_diverged = state.has_diverged | ~all_rows(jnp.isfinite(state.predictions))
        is_early = state.latest.n_rounds < problem.last_round
        status = jnp.where(is_early, Status.STOPPED_EARLY, Status.COMPLETED)
        status = jnp.where(problem.has_best_constants, status, Status.NO_BEST_CONSTANT)
        status = jnp.where(has_diverged, Status.DIVERGED, status)
        return cls(
            n_rounds=state.latest.n_rounds,
            n_kept=state.kept.n_rounds,
            scale=state.kept.scale,
            loss=problem.loss.with_scale(state.kept.scale),
            status=jnp.where(problem.is_valid, status, Status.INVALID_INPUT).astype(jnp.int32),
        )


def run(fit: Fit, watchers: Watchers) -> Ensemble:
    """Fit all the rounds."""
    if not is_traced((fit.problem, fit.tables, fit.state)):
        return run_in_chunks(fit, watchers)
    for name, watcher in ("callback", watchers.callback), ("checkpoint", watchers.checkpoint):
        if watcher is not None:
            raise TypeError(f"{name} cannot run under jit, vmap or grad. Leave it out there.")
    return run_all(fit)


@program()
def run_all(fit: Fit) -> Ensemble:
    """The model, from one loop that can be differentiated."""

    def core(problem: Problem, tables: Tables, state: State) -> tuple[Record, RoundsSummary]:
        @rematerialised
        def advance(state: State, _: None) -> tuple[State, Record]:
            if problem.config.patience is None:
                return boost_round(problem, tables, state)
            return lax.cond(
                is_out_of_patience(problem, state),
                lambda: (state, blank_records((), problem, tables, jnp)),
                lambda: boost_round(problem, tables, state),
            )

        state, records = lax.scan(advance, state, length=fit.n_trees)
        return records, RoundsSummary.of(problem, state)

    specs = fit.problem.specs, fit.tables.specs, STATE_SPECS
    split = over_rows(core, fit.problem.mesh, specs, WHOLE)
    records, summary = split(fit.problem, fit.tables, fit.state)
    return _with_baseline(extended(fit.start, [records], summary, fit.n_trees, jnp), fit)


def _with_baseline(model: Ensemble, fit: Fit) -> Ensemble:
    """The `model` that `fit` has led to, with a baseline hazard if its loss has one."""
    if fit.event_times is None:
        return model
    return model._replace(_baseline=_baseline(model._replace(_config=None), fit))


@program()
def _baseline(model: Ensemble, fit: Fit) -> Baseline:
    # The last state's predictions would include any rounds that early stopping has dropped.
    is_new = jnp.arange(len(model.train_loss)) >= fit.start.n_trees
    trees = model._trees._replace(value=jnp.where(is_new[:, None, None], model._trees.value, 0))
    (raw,) = with_rounds(fit.state.predictions, trees, fit.tables.training)
    assert fit.event_times is not None
    baseline = Baseline.of(fit.problem.loss, raw, fit.problem.training, fit.event_times)
    config = fit.start._config
    return baseline.calibrated(None if config is None else config.calibration)


class Chunk(NamedTuple):
    """What `run_some` gives besides the new state."""

    records: Record
    """They have a fixed length, so that one program serves any number of rounds."""
    summary: RoundsSummary
    is_over: Array


def run_some(
    problem: Problem, tables: Tables, state: State, count: ArrayLike
) -> tuple[State, Chunk]:
    """Fit up to `count` more rounds.

    The new state takes over the memory of the training rows in `state`. Pass `state.copy()` if it
    is needed afterwards.
    """
    return _run_some(problem, tables, state.by_row, state.without_training_rows(), count)


@program(donated=("by_row",))
def _run_some(
    problem: Problem,
    tables: Tables,
    by_row: dict[str, Any],
    rest: State,
    count: ArrayLike,
) -> tuple[State, Chunk]:
    n_columns, n_levels = tables.level_shape
    tree_size = problem.config._tree_capacity.n_leaves + n_columns * n_levels // 32
    # Rounds with vector leaves are so quick that the calls between short chunks would show.
    room = _CHUNK_LEAVES * (4 if problem.config.vector_leaves else 1)
    most = max(1, min(256, room // (problem.loss.n_outputs * tree_size)))

    def core(problem: Problem, tables: Tables, state: State, count: Array) -> tuple[State, Chunk]:
        # Each process chooses its count by its own clock, and all must stop together.
        first = state.latest.n_rounds
        end = first + jnp.minimum(from_each(count).min(), most)

        def is_over(state: State) -> Array:
            is_done = state.latest.n_rounds >= problem.last_round
            return is_done | state.has_diverged | is_out_of_patience(problem, state)

        def goes_on(carry: tuple[State, Record]) -> Array:
            state, _ = carry
            return ~is_over(state) & (state.latest.n_rounds < end)

        def advance(carry: tuple[State, Record]) -> tuple[State, Record]:
            state, records = carry
            after, record = boost_round(problem, tables, state)
            return after, with_record(records, record, state.latest.n_rounds - first)

        # NumPy's blanks compile faster, but on a mesh they crash the compiler of JAX 0.11.2.
        blank = blank_records((most,), problem, tables, np if problem.mesh is None else jnp)
        state, records = lax.while_loop(goes_on, advance, (state, blank))
        return state, Chunk(records, RoundsSummary.of(problem, state), is_over(state))

    state = rest._replace(**by_row)
    specs = problem.specs, tables.specs, STATE_SPECS, WHOLE
    return over_rows(core, problem.mesh, specs, (STATE_SPECS, WHOLE))(problem, tables, state, count)


def run_in_chunks(fit: Fit, watchers: Watchers) -> Ensemble:
    """The model, from chunks of rounds between which the `watchers` have their turn."""
    callback, checkpointer, start = watchers.callback, None, jax.device_get(fit.start)
    # One list, so that an interrupt cannot come between a chunk's records and its state.
    history: list[tuple[Chunk, State]] = []

    def advance(state: State, count: int, n_done: int) -> tuple[State, tuple[Chunk, State]]:
        state, chunk = run_some(fit.problem, fit.tables, state, np.int32(count))
        chunk, reached = jax.device_get((chunk, without_rows(state)))
        n_new = int(chunk.summary.n_rounds - start.n_trees) - n_done
        records = jax.tree.map(lambda array: array[:n_new].copy(), chunk.records)
        return state, (chunk._replace(records=records), reached)

    def model_so_far(capacity: int = fit.n_trees) -> Ensemble:
        records, (last, _) = [chunk.records for chunk, _ in history], history[-1]
        return extended(start, records, last.summary, capacity, np)

    def save() -> None:
        if checkpointer is not None:
            records, (_, reached) = [chunk.records for chunk, _ in history], history[-1]
            checkpointer.save(reached, records, model_so_far)

    def is_over() -> bool:
        return bool(history[-1][0].is_over)

    def is_stopped(n_done: int) -> bool:
        is_due = n_done > 0 and (is_over() or n_done % _CALLBACK_ROUNDS == 0)
        return callback is not None and is_due and _is_true(callback(on_device(model_so_far())))

    try:
        with together(fit.problem.mesh) as hosts:
            if watchers.checkpoint is not None:
                holds_model = watchers.checkpoint_holds_model
                checkpointer = Checkpointer(watchers.checkpoint, hosts, holds_model=holds_model)
            # A chunk of no rounds only compiles, which the bar's clock leaves out.
            # It takes over the memory of its state, which a baseline hazard needs again.
            first = fit.state if fit.event_times is None else fit.state.copy()
            state, (chunk, reached) = advance(first, 0, 0)
            saved = checkpointer and checkpointer.resume(fit._replace(state=state), chunk.records)
            if saved:
                state, records = saved
                state, (chunk, reached) = advance(state, 0, len(records.train_loss))
                chunk = chunk._replace(records=records)
            history.append((chunk, reached))
            n_done, count = len(chunk.records.train_loss), 1
            with progress_bar(
                "fit_boosting", fit.n_trees, watchers.progress, initial=n_done
            ) as bar:
                try:
                    while not (any(hosts.pooled(is_stopped(n_done))) or is_over()):
                        if callback is not None:
                            count = min(count, _CALLBACK_ROUNDS - n_done % _CALLBACK_ROUNDS)
                        began = time.perf_counter()
                        state, (chunk, reached) = advance(state, count, n_done)
                        history.append((chunk, reached))
                        growth = min(_CHUNK_SECONDS / (time.perf_counter() - began), 64)
                        n_new = len(chunk.records.train_loss)
                        bar.update(n_new)
                        n_done, count = n_done + n_new, max(1, int(n_new * growth))
                        if checkpointer is not None and checkpointer.is_due:
                            save()
                finally:
                    save()
        return _with_baseline(on_device(model_so_far()), fit)
    except KeyboardInterrupt:
        if not history:
            raise
        raise FitInterrupted(on_device(model_so_far())) from None


def _is_true(result: object) -> bool:
    """A callback may end on a call such as `file.write`, whose count is no request to stop."""
    return getattr(result, "dtype", np.dtype(type(result))) == np.bool and bool(result)


def blank_records(
    shape: tuple[int, ...], problem: Problem, tables: Tables, xp: ModuleType
) -> Record:
    """Records of rounds that were not fitted, as arrays of the module `xp`."""
    config, trees_shape = problem.config, (*shape, problem.loss.n_outputs)
    unknown = xp.full(shape, np.nan, float_dtype())
    return Record(
        trees=Trees.blank(
            trees_shape, config._tree_capacity, tables.n_words, tables.level_shape, xp
        ),
        train_loss=unknown,
        validation_loss=None if problem.validation is None else unknown,
        validation_metric=None if problem.metric is None else unknown,
    )


def with_record(records: Record, record: Record, index: Array) -> Record:
    """`records`, with that of one round written at `index`."""
    write = functools.partial(
        lax.dynamic_update_index_in_dim, index=index.astype(jnp.uint32), axis=0
    )
    return jax.tree.map(write, records, record)


def extended(
    start: Ensemble, records: list[Record], summary: RoundsSummary, n_trees: int, xp: ModuleType
) -> Ensemble:
    """`start`, followed by those of the `records` that are kept, with room for `n_trees` of them.

    `xp` is the module of the arrays. NumPy compiles nothing for a new number of rounds.
    """
    new, n_old = records[0].trees, len(start.train_loss)
    capacity = shared_capacity(start._trees.capacity, new.capacity)
    n_words = start._trees.n_words
    blank = Trees.blank((1, start.loss.n_outputs), capacity, n_words, new.level_bins.shape[2:], xp)

    def as_stored(trees: Trees) -> Trees:
        # The rounds of a small table have room for sets of levels even if it has no categories.
        splits = trees.splits._replace(left_levels=trees.splits.left_levels[..., :n_words])
        return trees._replace(splits=splits).enlarged(capacity, xp)

    trees = [as_stored(part) for part in (start._trees, *(record.trees for record in records))]
    # Where each round of the result comes from: the kept rounds of `start`, then the new ones, and
    # -1 for the blank at the end.
    rounds, is_valid = xp.arange(n_old + n_trees), summary.status != Status.INVALID_INPUT
    source = xp.where(rounds < start.n_trees, rounds, rounds - start.n_trees + n_old)
    source = xp.where(is_valid & (rounds < summary.n_kept), source, -1)

    assert start._config is not None
    new_rates = xp.full(sum(len(r.train_loss) for r in records), start._config._top_rate)
    rates = xp.concatenate([start._learning_rates, new_rates, xp.full(1, np.nan, float_dtype())])

    def history(old: Array | None, name: str) -> Array | None:
        parts = [old, *(getattr(record, name) for record in records)]
        if all(part is None for part in parts):
            return None
        lengths = [n_old, *(len(record.train_loss) for record in records), 1]
        filled = [
            xp.full(length, np.nan, float_dtype()) if part is None else part
            for part, length in zip([*parts, None], lengths, strict=True)
        ]
        return xp.concatenate(filled)[source]

    return start._replace(
        loss=summary.loss,
        n_trees=summary.n_kept,
        train_loss=history(start.train_loss, "train_loss"),
        validation_loss=history(start.validation_loss, "validation_loss"),
        validation_metric=history(start.validation_metric, "validation_metric"),
        status=summary.status,
        _learning_rates=rates[source],
        _trees=jax.tree.map(lambda *parts: xp.concatenate(parts)[source], *trees, blank),
        _base=xp.where(is_valid & (summary.status != Status.DIVERGED), start._base, np.nan),
        _scale=summary.scale,
    )
