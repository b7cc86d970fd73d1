"""Running an eager fit from Python, so that it can be watched and stopped."""

import time

import jax
import numpy as np

from jaxfit._boosting.loop import extended, run_some
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.progress import ProgressBar
from jaxfit._boosting.state import Fit, Outcome, Record
from jaxfit._results.model import on_device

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


def run_in_chunks(fit: Fit) -> Ensemble:
    """The model, from compiled chunks of a second or so."""
    problem, tables, state, start, layout, n_trees, callback, progress = fit
    start, done, count = jax.device_get(start), 0, 0
    # One list, so that an interrupt cannot come between a chunk's records and its outcome.
    chunks: list[tuple[Record, Outcome]] = []

    def model_so_far() -> Ensemble:
        records = [record for record, _ in chunks]
        return on_device(extended(start, records, chunks[-1][1], layout, n_trees, np))

    try:
        with ProgressBar("fit_boosting", n_trees, progress) as bar:
            while True:
                began = time.perf_counter()
                state, *results = run_some(problem, tables, state, np.int32(count), layout)
                records, outcome, is_over = jax.device_get(results)
                count = int(outcome.n_rounds - start.n_trees) - done
                chunks.append((jax.tree.map(lambda a, n=count: a[:n].copy(), records), outcome))
                pace, done = _CHUNK_SECONDS / (time.perf_counter() - began), done + count
                bar.show(done)
                is_due = count > 0 and (is_over or done % _CALLBACK_ROUNDS == 0)
                if callback is not None and is_due and _is_true(callback(model_so_far())):
                    break
                if is_over:
                    break
                count = max(1, int(count * min(pace, 64)))
                if callback is not None:
                    count = min(count, _CALLBACK_ROUNDS - done % _CALLBACK_ROUNDS)
        return model_so_far()
    except KeyboardInterrupt:
        if not chunks:
            raise
        raise FitInterrupted(model_so_far()) from None
