"""Running an eager fit from Python, so that it can be watched and stopped."""

import time
from collections.abc import Callable

import numpy as np

from jaxfit._boosting.loop import run_some
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import Layout
from jaxfit._boosting.problem import Problem, State
from jaxfit._boosting.progress import ProgressBar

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


def run_in_chunks(
    fit: tuple[Problem, State, Ensemble],
    layout: Layout,
    label: Callable[[Ensemble], Ensemble],
    callback: Callable[[Ensemble], object] | None,
    progress: bool | None,
) -> Ensemble:
    """Fit every round, in compiled chunks of a second or so.

    `label` completes each model before the user sees it.
    """
    problem, state, draft = fit
    model, first, done, count = None, int(draft.n_trees), 0, 0
    try:
        with ProgressBar(layout.n_trees, progress) as bar:
            while True:
                began = time.perf_counter()
                state, draft, latest, is_over = run_some(
                    problem, state, draft, np.int32(count), layout
                )
                done, model = int(state.now.n_rounds) - first, label(latest)
                pace = _CHUNK_SECONDS / (time.perf_counter() - began)
                bar.show(done)
                is_due = count > 0 and (is_over or done % _CALLBACK_ROUNDS == 0)
                if (callback is not None and is_due and _is_true(callback(model))) or is_over:
                    return model
                count = max(1, int(count * min(pace, 16)))
                if callback is not None:
                    count = min(count, _CALLBACK_ROUNDS - done % _CALLBACK_ROUNDS)
    except KeyboardInterrupt:
        if model is None:
            raise
        raise FitInterrupted(model) from None
