"""`tune_boosting`: choosing a booster's config by cross-validation.

A trial is the final fit with other weights and numbers, and a high learning rate. So all trials
and the final fit share one binning of the table and one compiled program. `search_space.py` says
what may be tried.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._auto import search_space
from jaxfit._auto.folds import Folding, Split, generator_of, row_counts
from jaxfit._auto.judging import Fold, Trial, best_by_target, calibration, improves
from jaxfit._boosting.arguments import Arguments, Task, on_own_mesh, read_task
from jaxfit._boosting.config import (
    BoostingConfig,
    as_config,
    listing_fields,
)
from jaxfit._boosting.driver import Watchers, interrupted_with, run_in_chunks, run_some
from jaxfit._boosting.metrics import metric_of_some
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.regularization import can_widen_scales
from jaxfit._boosting.start import prepare, with_linear_start
from jaxfit._boosting.state import Fit, Problem, State, for_rounds
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._data.samples import FEW_ROWS
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.hosts import pooled
from jaxfit._parallel.mesh import place_rows
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import is_traced, is_tracing
from jaxfit._status import progress_bar, warn_on_failure
from jaxfit.losses import Huber, Loss

_FEWEST_ROWS = 30
"""With fewer, a fold would hold too few rows to judge by."""
_TRIAL_ROWS, _CALIBRATION_ROWS = 2000, 10_000
"""Folds are added, up to five, until they hold out this many rows."""
_CALIBRATION_RATE = 0.1
_NEVER = 2**30


@listing_fields
@in_standard_modes
def tune_boosting(
    X: object,
    y: object,
    loss: Loss | Callable[..., Array] = Huber(),
    *,
    groups: ArrayLike | None = None,
    cv: object = None,
    config: BoostingConfig | None = None,
    sample_weight: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    validation: tuple[object, ...] | None = None,
    metric: str | Callable[..., Array] | None = None,
    init: Ensemble | None = None,
    key: Array | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    **fields: Any,
) -> BoostingConfig:
    """Choose a config for `fit_boosting` by cross-validation, as the estimators do.

    It chooses the number of rounds, the learning rate, how the trees grow, and whether there is a
    `linear_start` and a `blend`, but keeps every field that is given. With `n_trees` given it
    searches for nothing. For quantiles and spreads it also finds their `calibration`. It runs on
    the host, so not under `jit`, `vmap` or `grad`.

    Args:
        X, y, loss, sample_weight, frequency, offset, init, key, progress, mesh: as in
            `fit_boosting`. The key also decides the folds.
        groups: shape `(n,)`, a label for each row. Rows with one label stay in one fold. With
            None, copies of a row do.
        cv: a number of folds, a scikit-learn splitter, or pairs of training and held-out row
            numbers. None takes up to five random folds, until they hold out 2,000 rows.
        config, **fields: the fields to keep.
        validation: the held-out rows that the fit will be given. The config then has a `patience`,
            and an `n_trees` of twice the rounds that the folds chose.
        metric: as in `fit_boosting`. The folds are judged by it in place of the loss.

    Returns:
        A config with every automatic value filled in.
    """
    arguments = Arguments(
        X=X,
        y=y,
        loss=loss,
        config=as_config(config, fields, tune_boosting),
        sample_weight=sample_weight,
        frequency=frequency,
        offset=offset,
        groups=groups,
        validation=validation,
        metric=metric,
        init=init,
        key=key,
        mesh=mesh,
    )
    watchers = Watchers(progress=progress).checked()
    with on_own_mesh(arguments) as (arguments, _):
        tuner = _Tuner(read_task(arguments), Folding(cv), watchers.progress)
        fit = tuner.chosen_fit()
        model, n_rounds = fit.start, fit.n_trees
        if tuner.calibrates and fit.problem.config.patience is not None:
            # Only the fit itself can tell at which round it stops.
            n_rounds = int(run_in_chunks(fit._replace(state=fit.state.copy()), watchers).n_trees)
        chosen = tuner.calibrated(model, fit.problem, n_rounds).config
    assert chosen is not None
    return chosen


@in_standard_modes
def fit_tuned(arguments: Arguments, folding: Folding, watchers: Watchers) -> Ensemble:
    """The model that `fit_boosting` gives with the config of `tune_boosting`, from one binning."""
    with on_own_mesh(arguments) as (arguments, _):
        tuner = _Tuner(read_task(arguments), folding, watchers.progress)
        fit = tuner.chosen_fit()
        # The folds that calibrate begin from the same state, whose memory the fit takes over.
        state = fit.state.copy() if tuner.calibrates else fit.state
        model = run_in_chunks(fit._replace(state=state), watchers)
        with interrupted_with(model):
            model = tuner.calibrated(model, fit.problem, int(model.n_trees))
    warn_on_failure(model.status, "fit_boosting")
    return model


class _Tuner:
    """The table of one task, binned once, and the trials that are run on it."""

    def __init__(self, task: Task, folding: Folding, progress: bool | None) -> None:
        if is_traced(task) or task.loss.holds_tracers or is_tracing():
            raise TypeError(
                "Tuning runs on the host, so not under jit, vmap or grad. Tune first, and pass the "
                "config to fit_boosting there."
            )
        self._task, self._folding, self._progress = task, folding, progress
        self._counts = row_counts(task.data)
        self._n_rows = sum(pooled(float(self._counts.sum())))
        has_rows = self._n_rows >= _FEWEST_ROWS or folding.cv is not None
        # Such a loss would still see the rows that a fold holds out.
        has_folds = has_rows and (task.loss.takes_weights or not task.loss.rows_interact)
        self._searches = has_folds and task.config.n_trees is None
        self.calibrates = has_folds and task.loss.needs_calibration and task.init is None
        self.calibrates &= task.config.calibration is None
        if self._searches or self.calibrates or not folding.is_default(task.data):
            self._searches &= bool(self._splits)
            self.calibrates &= bool(self._splits)
        config = (
            search_space.search_limits(task, self._n_rows, folding)
            if self._searches
            else task.config
        )
        self._fit, self._floats = prepare(task._replace(config=config))
        self._starts: dict[tuple[int, bool], State] = {}

    def chosen_fit(self) -> Fit:
        """The final fit, with the best kind of model, and its rounds and rate."""
        if not self._searches:
            return with_linear_start(self._fit, self._floats)
        given, folds = self._task.config, self._folds(_TRIAL_ROWS)
        given_rate = None if given.learning_rate is None else search_space.rate_of(given)
        trial_rate = max(search_space.TRIAL_RATE, given_rate or 0)

        def tried(problem: Problem) -> Trial:
            return self._best_trial(_at_rate(problem, trial_rate), folds)

        def better(best: Trial, trial: Trial) -> Trial:
            return trial if improves(trial, best, folds) else best

        # Trials of classes or labels are much quicker with vector leaves, so they start with those.
        may_share, problem = search_space.may_share_trees(self._task), self._fit.problem
        if may_share and problem.loss.link in ("softmax", "logit"):
            problem = _with_other_leaves(problem)
        kinds = [tried(kind) for kind in self._kinds_of_model(problem)]
        best = functools.reduce(better, kinds)
        if given.cuts_per_tree is None and self._has_many_cuts():
            # Few cuts blur a sharp step in the target, so a trial with every cut looks for one. It
            # must win clearly, since at the final, lower rate few cuts do better than in a trial.
            with_all_cuts = tried(_with_all_cuts(best.problem))
            if improves(with_all_cuts, best, folds, margin=2):
                kinds = [
                    with_all_cuts if kind is best else tried(_with_all_cuts(kind.problem))
                    for kind in kinds
                ]
                best = functools.reduce(better, kinds)
        if may_share:
            best = better(best, tried(_with_other_leaves(best.problem)))
        if given.blend is None and problem.n_models is not None and _are_close(kinds, folds):
            best = better(best, _blended(kinds, given.blend_leaf_weight))
        may_have_line = given.linear_start is None and problem.fits_linear_start
        if may_have_line and self._folding.dates is not None and kinds[0].problem.is_oblivious:
            # A true or a false trend matters too much to be settled along with the kind of tree.
            best = functools.reduce(
                better, (tried(_with_other_start(k.problem)) for k in kinds), best
            )

        most = search_space.most_trial_rounds(best.problem)
        learning = np.array(
            [search_space.total_learning(n, trial_rate, most) for n in np.ravel(best.n_rounds)]
        )
        rate = given_rate or search_space.final_rate(learning.max(), best.problem)
        n_rounds = np.ceil(learning / rate)
        factor = 1 if best.problem.config.patience is None else search_space.PATIENT_FACTOR
        n_trees = min(factor * int(n_rounds.max()), self._fit.n_trees)
        problem = _at_rate(best.problem, rate)
        if search_space.stops_each_target(self._task):
            last = np.where(
                n_rounds < n_rounds.max(), int(self._fit.start.n_trees) + n_rounds, np.inf
            )
            problem = _with_numbers(problem, last_rounds=last)
        return self._final_fit(problem, n_trees)

    def calibrated(self, model: Ensemble, problem: Problem, n_rounds: int) -> Ensemble:
        """`model` with the `calibration` that folds find after `n_rounds` of `problem`, if any."""
        if not self.calibrates:
            return model
        rate, folds = search_space.rate_of(problem.config), self._folds(_CALIBRATION_ROWS)
        if self._searches and rate < _CALIBRATION_RATE:
            # Fewer, longer steps overfit about as much.
            n_rounds = math.ceil(n_rounds * float(f"{rate:.6g}") / _CALIBRATION_RATE)
            problem = _at_rate(problem, _CALIBRATION_RATE)
            if problem.config.last_rounds is not None:
                # There is no `init` here, whose rounds would count too.
                last = np.asarray(problem.config.last_rounds) * rate / _CALIBRATION_RATE
                problem = _with_numbers(problem, last_rounds=last)
        (trial,) = collections.deque(self._trials(problem, folds, n_rounds), maxlen=1)
        return model._calibrated(calibration(problem.loss, trial, folds))

    @functools.cached_property
    def _splits(self) -> list[Split]:
        task = self._task
        return self._folding.splits(
            task.data, task.loss, generator_of(task.seed), _CALIBRATION_ROWS
        )

    def _folds(self, n_held: int) -> list[Fold]:
        splits = self._splits[: self._folding.n_splits(self._task.data, n_held)]
        return [self._fold(split) for split in splits]

    def _fold(self, split: Split) -> Fold:
        task, rows = self._task, self._fit.problem.training

        def placed(values: Data) -> Array:
            return place_rows(values, task.mesh, len(rows.weights))

        def side(shares: np.ndarray) -> Rows:
            weights, counts = _scaled(
                (rows.weights, rows.counts), placed(shares.astype(float_dtype()))
            )
            return rows._replace(weights=weights, counts=counts)

        metric = None
        if task.metric is not None:
            weights, relative = self._counts * split.held, task.data.sample_weight
            if relative is not None and not is_spread(relative):
                weights = weights * np.asarray(relative)
            metric = jax.tree.map(
                placed, metric_of_some(task.metric, task.data.y, task.loss, weights)
            )
        return Fold(side(split.fitted), side(split.held), metric)

    def _kinds_of_model(self, problem: Problem) -> list[Problem]:
        """The problems to try, as far as the given fields leave a choice.

        The first, with a linear start and oblivious trees, suits smooth targets. The second has
        neither, and suits the rest.
        """
        given = self._task.config
        config, loss, capacity = problem.config, problem.loss, problem.config._tree_capacity
        may_be_oblivious = given.oblivious is None and config.interactions is None
        may_be_oblivious &= not capacity.best_first and capacity.depth > 1
        # An oblivious tree holds a histogram for every leaf.
        n_columns = self._task.data.X.shape[1]
        is_small = self._n_rows <= FEW_ROWS and n_columns * capacity.n_leaves <= 2**16
        if given.blend is None and problem.n_models is not None:
            problem = problem._replace(n_models=np.ones_like(problem.n_models))
        choices = []
        if may_be_oblivious and is_small and self._fit.tables.by_row is not None:
            choices.append("is_oblivious")
        if given.linear_start is None and problem.fits_linear_start:
            choices.append("fits_linear_start")
        flags = (np.True_, np.False_) if choices else (np.False_,)
        kinds = [problem._replace(**dict.fromkeys(choices, flag)) for flag in flags]
        # A quantile, or a loss with a fixed threshold, needs more rows to place a leaf.
        allows_light_leaves = loss.predicts_mean or can_widen_scales(loss) or not loss.is_residual
        if given.min_leaf_weight is not None or not allows_light_leaves:
            return kinds
        automatic = float(np.asarray(config.min_leaf_weight))
        rows = [
            search_space.OBLIVIOUS_LEAF_ROWS
            if kind.is_oblivious
            else search_space.DEPTHWISE_LEAF_ROWS
            for kind in kinds
        ]
        return [
            _with_numbers(kind, min_leaf_weight=min(automatic, least))
            for kind, least in zip(kinds, rows, strict=True)
        ]

    def _has_many_cuts(self) -> bool:
        n_bins = np.asarray(self._fit.tables.n_bins)[~self._fit.tables.is_categorical]
        return bool((n_bins > 2 * search_space.FEWEST_CUTS).any())

    def _trials(self, problem: Problem, folds: list[Fold], most: int) -> Iterator[Trial]:
        """The trial of `problem` at its start, and at growing intervals up to `most` rounds."""
        endless = problem._replace(last_round=np.int32(_NEVER))
        if problem.config.patience is not None:
            endless = _with_numbers(endless, patience=_NEVER)
        fit, problems = self._fit, [endless._replace(training=fold.fitted) for fold in folds]
        n_before, n_done = int(fit.start.n_trees), 0
        states = [self._start(place, of_fold) for place, of_fold in enumerate(problems)]
        with progress_bar("tune_boosting", most, self._progress) as bar:
            yield Trial(problem, states, n_done)
            while n_done < most:
                count = np.int32(min(2 + n_done // 8, 20, most - n_done))
                results = [
                    run_some(of_fold, fit.tables, state.copy(), count)
                    for of_fold, state in zip(problems, states, strict=True)
                ]
                states = [state for state, _ in results]
                if any(np.asarray(chunk.is_over) for _, chunk in results):
                    return
                n_done = int(states[0].latest.n_rounds) - n_before
                bar.update(n_done - bar.n)
                yield Trial(problem, states, n_done)

    def _start(self, place: int, problem: Problem) -> State:
        """The state from which the `problem` of the fold at this `place` begins."""
        if not problem.fits_linear_start:
            return self._fit.state
        key = place, bool(problem.n_models == 2)
        if key not in self._starts:
            self._starts[key] = self._with_start_of(problem).state
        return self._starts[key]

    def _with_start_of(self, problem: Problem) -> Fit:
        """The task's fit, with any linear start that `problem` asks for.

        Only what a start reads is taken from `problem`, so that all starts share a program.
        """
        names = "training", "n_models", "fits_linear_start"
        own = self._fit.problem._replace(**{name: getattr(problem, name) for name in names})
        return with_linear_start(self._fit._replace(problem=own), self._floats)

    def _best_trial(self, problem: Problem, folds: list[Fold]) -> Trial:
        """The round at which `problem` predicts the held-out rows best."""
        trials = self._trials(problem, folds, search_space.most_trial_rounds(problem))
        best = next(trials)
        for trial in trials:
            if search_space.stops_each_target(self._task):
                best = best_by_target(trial, best, folds)
            elif improves(trial, best, folds):
                best = trial
            if trial.n_rounds > 1.3 * np.max(best.n_rounds) + 15:
                break
        return best

    def _final_fit(self, problem: Problem, n_trees: int) -> Fit:
        """The fit of all rows for `n_trees` rounds of `problem`, whose config the model records."""
        fit = self._with_start_of(problem)
        limits, is_blend = fit.start._config, bool(problem.n_models == 2)
        assert limits is not None
        config = limits._replace(
            **problem.config._numbers,
            n_trees=n_trees,
            oblivious=bool(problem.is_oblivious),
            vector_leaves=problem.config.vector_leaves,
            linear_start=fit.start._linear is not None,
            blend=is_blend,
        )
        last_round = np.int32(int(fit.start.n_trees) + n_trees)
        problem = problem._replace(config=for_rounds(config), last_round=last_round)
        config = config if is_blend else config._replace(blend_leaf_weight=None)
        return fit._replace(problem=problem, start=fit.start._replace(_config=config))


def _are_close(kinds: list[Trial], folds: list[Fold]) -> bool:
    """Whether there are two kinds of model, and neither has a far lower loss than the other.

    The long steps of a trial are noisy, so a mean of two gains more there than in the final fit.
    That can hide how much a worse model holds a better one back.
    """
    by_loss = [fold._replace(metric=None) for fold in folds]
    pairs = itertools.permutations(kinds, 2)
    return len(kinds) == 2 and not any(improves(*pair, by_loss, margin=3) for pair in pairs)


def _blended(kinds: list[Trial], leaf_weight: ArrayLike | None) -> Trial:
    """The trial of the `blend` of two kinds of model. Its states can be scored, but not continued.

    `leaf_weight` is any `blend_leaf_weight` that was given.
    """
    first, second = kinds
    problem = first.problem._replace(n_models=np.array(2, float_dtype()))
    states = [
        one._replace(predictions=_mean(one.predictions, other.predictions))
        for one, other in zip(first.states, second.states, strict=True)
    ]
    if leaf_weight is None:
        leaf_weight = np.asarray(second.problem.config.min_leaf_weight)
    problem = _with_numbers(problem, blend_leaf_weight=leaf_weight)
    return Trial(problem, states, np.add(first.n_rounds, second.n_rounds) / 2)


def _with_all_cuts(problem: Problem) -> Problem:
    return _with_numbers(problem, cuts_per_tree=search_space.ALL_CUTS)


def _with_other_start(problem: Problem) -> Problem:
    """`problem` with a linear start if it had none, and the reverse."""
    return problem._replace(fits_linear_start=~problem.fits_linear_start)


def _with_other_leaves(problem: Problem) -> Problem:
    """`problem` with `vector_leaves` if it had none, and the reverse."""
    config = problem.config
    return problem._replace(config=config._replace(vector_leaves=not config.vector_leaves))


def _with_numbers(problem: Problem, **numbers: ArrayLike) -> Problem:
    """`problem` with other numbers in its config, in the form that compiles nothing."""
    changes = {name: np.asarray(value, float_dtype()) for name, value in numbers.items()}
    return problem._replace(config=problem.config._replace(**changes))


def _at_rate(problem: Problem, rate: float) -> Problem:
    """`problem` with another `rate_of`. The outputs' rates keep their proportions."""
    rates = np.asarray(problem.config.learning_rate, np.float64)
    return _with_numbers(problem, learning_rate=rate * (rates / rates.max()))


@program()
def _mean(first: Array, second: Array) -> Array:
    return first / 2 + second / 2


@program()
def _scaled(arrays: tuple[Array, Array | None], shares: Array) -> tuple[Array, Array | None]:
    return jax.tree.map(lambda array: array * shares, arrays)
