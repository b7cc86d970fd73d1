"""Quick fits on folds of the rows, which choose how the final fit grows and when it ends.

A pilot is the final fit with other weights and numbers, so it shares its bins and its program.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxfit._boosting import automatic
from jaxfit._boosting.calibration import calibrating_shifts, needs_calibration
from jaxfit._boosting.checkpoints import Checkpointer
from jaxfit._boosting.driver import run_in_chunks
from jaxfit._boosting.judging import Fold, Trial, improves
from jaxfit._boosting.loop import run_some
from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.state import Fit, Problem
from jaxfit._data.precision import float_dtype
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import program
from jaxfit._status import progress_bar
from jaxfit.losses import Loss

_NEVER = 2**30


@dataclasses.dataclass
class Pilots:
    """Runs a fit in place of `run_in_chunks`.

    Attributes:
        shares: gives `(k, n)`, the share of each row that each of the first `k` folds holds out.
        chooses_rounds: whether to choose the style and the rounds, of which the fit's are the most.
        chooses_rate: whether to choose that with them. `learning_rate` is set to the one used.
        metric: gives the metric of the rows with `(n,)` weights, if they are judged by one.
    """

    shares: Callable[[int], np.ndarray]
    chooses_rounds: bool
    chooses_rate: bool
    metric: Callable[[Loss, np.ndarray], Metric] | None = None
    learning_rate: float = dataclasses.field(init=False)

    def __call__(self, fit: Fit, checkpointer: Checkpointer | None) -> Ensemble:
        loss, n_rows = fit.problem.loss, float(fit.problem.n_rows)

        def n_folds(n_held: float) -> int:
            return min(math.ceil(n_held * automatic.N_FOLDS / n_rows), automatic.N_FOLDS)

        shares = functools.cache(lambda: self.shares(n_folds(automatic.CALIBRATION_ROWS)))

        def folds(n_held: float) -> list[Fold]:
            wanted = shares()[: n_folds(n_held)]
            return [self._fold(fit, held) for held in wanted if held.any() and held.min() < 1]

        final = fit
        if self.chooses_rounds:
            # Such a loss would still see the rows that a fold holds out.
            is_blind = loss.rows_interact and not loss.takes_weights
            own = [] if is_blind else folds(automatic.PILOT_ROWS)
            final = self._planned(fit, own) if own else _ending(fit, automatic.PLAIN_ROUNDS)
        self.learning_rate = float(str(np.asarray(final.problem.settings.learning_rate)))
        model = run_in_chunks(final._replace(state=fit.state.copy()), checkpointer)
        if not (needs_calibration(loss) and automatic.can_pilot(n_rows)) or fit.start.n_trees:
            return model
        n_rounds = int(model.n_trees)
        problem, held = final.problem, folds(automatic.CALIBRATION_ROWS)
        if self.chooses_rounds and self.learning_rate < automatic.CALIBRATION_RATE:
            n_rounds = math.ceil(n_rounds * self.learning_rate / automatic.CALIBRATION_RATE)
            problem = _at_rate(problem, automatic.CALIBRATION_RATE)
        (trial,) = collections.deque(_trials(fit, problem, held, n_rounds), maxlen=1)
        shifts = _shifts(model.loss, trial, held)
        # Further rounds must not see the shifts, or they would fit them away.
        return model._replace(
            _base=model._base + shifts, _base_remainder=model._base_remainder - shifts
        )

    def _fold(self, fit: Fit, shares: np.ndarray) -> Fold:
        rows, mesh = fit.problem.training, fit.layout.mesh

        def placed(own: np.ndarray) -> Any:
            return place_rows(own, mesh, len(rows.weights))

        metric = self.metric and self.metric(
            fit.problem.loss, np.asarray(rows.weights)[: len(shares)] * shares
        )
        parts = _divided(rows.weights, rows.counts, placed(shares.astype(float_dtype())))
        fitted, held = (rows._replace(weights=own[0], counts=own[1]) for own in parts)
        return Fold(fitted, held, jax.tree.map(placed, metric))

    def _planned(self, fit: Fit, folds: list[Fold]) -> Fit:
        given = float(fit.problem.settings.learning_rate)
        quick = max(automatic.PILOT_RATE, 0 if self.chooses_rate else given)

        def better(best: Trial | None, problem: Problem, margin: float = 0) -> Trial:
            trial = _best_trial(fit, _at_rate(problem, quick), folds)
            if best is None or improves(trial, best, folds, fit.layout.mesh, margin):
                return trial
            return best

        best: Any = functools.reduce(better, automatic.styles(fit), None)
        for change, margin in automatic.variations(fit):
            style = best.problem.style._replace(**change)
            best = better(best, best.problem._replace(style=style), margin)

        distance = automatic.distance(best.n_rounds, quick)
        rate = automatic.learning_rate(distance, fit.problem) if self.chooses_rate else given
        room = 1 if fit.problem.settings.patience is None else automatic.PATIENT_ROOM
        fit = fit._replace(problem=_at_rate(best.problem, rate))
        return _ending(fit, room * math.ceil(distance / rate))


def _ending(fit: Fit, n_trees: int) -> Fit:
    n_trees = min(n_trees, fit.n_trees)
    last_round = _like(fit.problem.last_round, int(fit.start.n_trees) + n_trees)
    return fit._replace(problem=fit.problem._replace(last_round=last_round), n_trees=n_trees)


def _like(old: Array, value: Any) -> Array:
    """A number that is placed as `old` is, so that it compiles nothing."""
    return jax.device_put(np.asarray(value, old.dtype), old.sharding if old.committed else None)


def _at_rate(problem: Problem, rate: float) -> Problem:
    settings = problem.settings._replace(learning_rate=_like(problem.settings.learning_rate, rate))
    return problem._replace(settings=settings)


@program()
def _divided(weights: Array, counts: Array | None, shares: Array) -> Any:
    return [jax.tree.map(own.__mul__, (weights, counts)) for own in (1 - shares, shares)]


def _trials(fit: Fit, problem: Problem, folds: list[Fold], most: int) -> Iterator[Trial]:
    """At the start, and then at ever longer intervals up to `most` rounds."""
    settings = problem.settings
    if settings.patience is not None:
        settings = settings._replace(patience=_like(settings.patience, _NEVER))
    endless = problem._replace(settings=settings, last_round=_like(problem.last_round, _NEVER))
    problems = [endless._replace(training=fold.fitted) for fold in folds]
    first, done, states = int(fit.start.n_trees), 0, [fit.state] * len(folds)
    with progress_bar("pilot", most, fit.progress) as bar:
        yield Trial(problem, states, done)
        while done < most:
            count = np.int32(min(2 + done // 8, 20, most - done))
            results = [
                run_some(own, fit.tables, state.copy(), count, fit.layout)
                for own, state in zip(problems, states, strict=True)
            ]
            states = [state for state, *_ in results]
            if any(np.asarray(is_over) for *_, is_over in results):
                return
            done = int(states[0].now.n_rounds) - first
            bar.update(done - bar.n)
            yield Trial(problem, states, done)


def _best_trial(fit: Fit, problem: Problem, folds: list[Fold]) -> Trial:
    trials = _trials(fit, problem, folds, automatic.MOST_PILOT_ROUNDS)
    best = next(trials)
    for trial in trials:
        if improves(trial, best, folds, fit.layout.mesh):
            best = trial
        elif trial.n_rounds > automatic.last_hope(best.n_rounds):
            break
    return best


def _shifts(loss: Loss, trial: Trial, folds: list[Fold]) -> np.ndarray:
    """The `(K,)` constants that calibrate the predictions for rows that were held out."""
    parts = []
    for state, fold in zip(trial.states, folds, strict=True):
        raw, targets, weights = jax.device_get((state.predictions.T, *fold.held[:2]))
        held = np.flatnonzero(weights > 0)
        parts.append([values[held] for values in (raw, targets, weights)])
    raw, targets, weights = (np.concatenate(own) for own in zip(*parts, strict=True))
    return calibrating_shifts(loss, raw, targets, weights).astype(raw.dtype)
