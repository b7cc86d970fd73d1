"""Running an eager fit from Python, so that it can be watched and stopped."""

import time
from typing import NamedTuple

import jax
import numpy as np

from jaxfit._boosting.checkpoints import Checkpointer, scalars
from jaxfit._boosting.loop import extended, run_some
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.state import Fit, Outcome, Record, State
from jaxfit._model import on_device
from jaxfit._parallel.hosts import together
from jaxfit._status import progress_bar

_CHUNK_SECONDS = 1.5
"""As long as Ctrl-C may wait, since each chunk pays for fresh pages of XLA's working memory."""
_CALLBACK_ROUNDS = 10


class FitInterrupted(KeyboardInterrupt):
    """Ctrl-C during `fit_boosting`.

    Attributes:
        model: an `Ensemble` of the trees so far, which `init=` continues.
    """

    def __init__(self, model: Ensemble) -> None:
        super().__init__(model)
        self.model = model

    def __str__(self) -> str:
        return (
            f"The {self.model.n_trees} rounds so far are in this exception's .model. At a prompt "
            "or in a notebook, that is sys.last_value.model."
        )


def _is_true(result: object) -> bool:
    """A callback may end on a call such as `file.write`, whose count is no request to stop."""
    return getattr(result, "dtype", np.dtype(type(result))) == np.bool and bool(result)


class _Chunk(NamedTuple):
    records: Record
    outcome: Outcome
    reached: State
    """Its `scalars`."""
    is_over: bool


def run_in_chunks(fit: Fit, checkpointer: Checkpointer | None = None) -> Ensemble:
    """The model, from compiled chunks of a second or so."""
    problem, tables, state, start, layout, n_trees, callback, progress = fit
    start = jax.device_get(start)
    # One list, so that an interrupt cannot come between a chunk's records and its outcome.
    chunks: list[_Chunk] = []

    def run(state: State, count: int, done: int) -> tuple[State, _Chunk]:
        state, *results = run_some(problem, tables, state, np.int32(count), layout)
        records, outcome, is_over, reached = jax.device_get([*results, scalars(state)])
        count = int(outcome.n_rounds - start.n_trees) - done
        records = jax.tree.map(lambda own: own[:count].copy(), records)
        return state, _Chunk(records, outcome, reached, is_over)

    def so_far(capacity: int) -> Ensemble:
        records = [chunk.records for chunk in chunks]
        return extended(start, records, chunks[-1].outcome, layout, capacity, np)

    def save() -> None:
        if checkpointer is not None:
            checkpointer.save(chunks[-1].reached, [chunk.records for chunk in chunks], so_far)

    def is_stopped(done: int) -> bool:
        is_due = done > 0 and (chunks[-1].is_over or done % _CALLBACK_ROUNDS == 0)
        return callback is not None and is_due and _is_true(callback(on_device(so_far(n_trees))))

    try:
        with together(layout.mesh) as hosts:
            # A chunk of no rounds only compiles, which the bar's clock leaves out.
            state, first = run(state, 0, 0)
            if checkpointer is not None:
                state, records = checkpointer.resumed(
                    fit._replace(state=state), hosts, first.records
                )
                if records is not None:
                    state, first = run(state, 0, len(records.train_loss))
                    first = first._replace(records=records)
            chunks.append(first)
            done, count = len(first.records.train_loss), 1
            with progress_bar("fit_boosting", n_trees, progress, initial=done) as bar:
                try:
                    while not (any(hosts.pooled(is_stopped(done))) or chunks[-1].is_over):
                        if callback is not None:
                            count = min(count, _CALLBACK_ROUNDS - done % _CALLBACK_ROUNDS)
                        began = time.perf_counter()
                        state, chunk = run(state, count, done)
                        chunks.append(chunk)
                        pace = _CHUNK_SECONDS / (time.perf_counter() - began)
                        bar.update(count := len(chunk.records.train_loss))
                        done, count = done + count, max(1, int(count * min(pace, 64)))
                        if checkpointer is not None and checkpointer.is_due:
                            save()
                finally:
                    save()
        return on_device(so_far(n_trees))
    except KeyboardInterrupt:
        if not chunks:
            raise
        raise FitInterrupted(on_device(so_far(n_trees))) from None
