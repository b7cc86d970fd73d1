"""What tuning may try on a task, and how the rounds of a trial become those of the final fit."""

import math

import numpy as np

from jaxfit._auto.folds import Folding
from jaxfit._boosting.arguments import Task
from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.linear_start import MOST_LINEAR_COLUMNS
from jaxfit._boosting.state import Problem
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.binning import suits_dense_kernels
from jaxfit._data.samples import FEW_ROWS
from jaxfit._data.sparse import is_sparse
from jaxfit._parallel.hosts import pooled

TRIAL_RATE = 0.3
_MOST_TRIAL_ROUNDS, _MOST_VECTOR_ROUNDS = 200, 500
_FEWEST_SHARING = 4
"""With fewer outputs, `vector_leaves` win too seldom to pay for compiling their trial."""
_FINAL_ROUNDS = 800
_MOST_ROUNDS = 20_000
_PATIENCE = 100
PATIENT_FACTOR = 2
"""Validation rows decide the end of a fit, within this many times the chosen rounds."""
_FIRST_DEPTH, _LAST_DEPTH = 2, 7
"""Beyond depth 7, a tree has too many leaves for the CPU's fastest way to predict."""
FEWEST_CUTS, ALL_CUTS = 12, 256
OBLIVIOUS_LEAF_ROWS, DEPTHWISE_LEAF_ROWS = 3, 8


def search_limits(task: Task, n_rows: float, folding: Folding) -> BoostingConfig:
    """The task's config with the most rounds that tuning may choose, and the rules it adds."""
    config, validates = task.config, task.validation is not None
    n_trees = 1.05 * _FINAL_ROUNDS
    if config.learning_rate is not None:
        rate = rate_of(task.resolved_config)
        may_be_vector = task.resolved_config.vector_leaves or may_share_trees(task)
        most = _MOST_VECTOR_ROUNDS if may_be_vector else _MOST_TRIAL_ROUNDS
        n_trees = total_learning(most, max(TRIAL_RATE, rate), most) / rate
    n_trees = min(math.ceil(n_trees), _MOST_ROUNDS) * (PATIENT_FACTOR if validates else 1)
    is_depthwise = config.max_leaves is None
    may_blend = config.blend is None and _may_blend(task, n_rows, folding)
    automatic = {
        "linear_start": _may_start_linear(task, n_rows, folding),
        "blend": may_blend,
        "blend_leaf_weight": DEPTHWISE_LEAF_ROWS if may_blend else None,
        "max_depth": _LAST_DEPTH if is_depthwise else None,
        "first_depth": _FIRST_DEPTH if is_depthwise and task.init is None else None,
        "cuts_per_tree": max(FEWEST_CUTS, round(n_rows**0.5 / 3)),
        "patience": _PATIENCE if validates else None,
        "last_rounds": math.inf if stops_each_target(task) else None,
    }
    chosen = {name: value for name, value in automatic.items() if getattr(config, name) is None}
    return config.replace(n_trees=n_trees, **chosen)


def _may_start_linear(task: Task, n_rows: float, folding: Folding) -> bool:
    """Whether to try a `linear_start`. A long table needs one only for a trend in its dates."""
    table, config = task.data.X, task.resolved_config
    if isinstance(table, BinnedTable) or (is_sparse(table) and not suits_dense_kernels(table)):
        return False
    is_short = max(n_rows, sum(pooled(task.data.n_rows))) <= FEW_ROWS
    is_possible = len(config.categorical) < table.shape[1] <= MOST_LINEAR_COLUMNS
    return is_possible and config.interactions is None and (is_short or folding.dates is not None)


def _may_blend(task: Task, n_rows: float, folding: Folding) -> bool:
    """Whether to try a `blend`, whose second model would ignore some fields if they were given.

    It would carry on only half of a trend in the dates. And where rows interact, `_are_close` has
    no standard errors to judge by.
    """
    config = task.config
    is_free = not (config.oblivious or config.linear_start) and config.learning_rate is None
    is_suited = folding.dates is None and not task.loss.rows_interact and n_rows <= FEW_ROWS
    return is_free and is_suited and task.init is None


def stops_each_target(task: Task) -> bool:
    """Whether each column of `y` gets its own number of rounds. A metric judges all together."""
    return task.loss.is_per_column and task.metric is None and task.config.last_rounds is None


def may_share_trees(task: Task) -> bool:
    """Whether to try `vector_leaves` on several classes or targets, which have a tree each."""
    loss = task.loss
    has_many = loss.n_outputs >= _FEWEST_SHARING and (loss.is_per_column or loss.link == "softmax")
    return has_many and task.config.vector_leaves is None


def most_trial_rounds(problem: Problem) -> int:
    return _MOST_VECTOR_ROUNDS if problem.config.vector_leaves else _MOST_TRIAL_ROUNDS


def rate_of(config: BoostingConfig) -> float:
    """The config's learning rate, or the largest one of any output."""
    return float(np.max(np.asarray(config.learning_rate)))


def total_learning(n_rounds: int, rate: float, most: int) -> float:
    """Rounds times learning rate for the final fit, from those of the best trial.

    It is 5% more, since the final fit has more rows, or 40% more if the trial ran its `most`.
    """
    return max(n_rounds * rate * (1.4 if n_rounds > 0.9 * most else 1.05), 0.5)


def final_rate(total_learning: float, problem: Problem) -> float:
    """The rate that gives about 800 rounds, since short steps average more random trees."""
    # Many outputs cannot afford as many rounds.
    n_rounds = _FINAL_ROUNDS / max(problem.loss.n_outputs / 2, 1) ** 0.5
    # The rounds that patience waits for must go some way.
    patience = problem.config.patience
    least = 0.01 if patience is None else np.clip(2 / float(np.asarray(patience)), 0.01, 0.1)
    return float(f"{np.clip(total_learning / n_rounds, least, TRIAL_RATE):.2g}")
