"""Fitting a penalised sparse table by conjugate gradients, where a Gram matrix would take longer.

Forming that matrix takes a product for every two entries of a row, and factorising it about `p**3`
operations, where an iteration takes two for each entry. A penalised fit needs the matrix for
nothing else, since it has no standard errors. The iterations are only a first attempt, whose result
is dropped if it could be inexact.
"""

from typing import cast

import numpy as np

from jaxfit._data.dataset import Dataset
from jaxfit._data.precision import float_dtype
from jaxfit._data.sparse import is_sparse
from jaxfit._linear.arguments import Lasso, Settings
from jaxfit._linear.data import LinearData, placed
from jaxfit._linear.model import LinearFit
from jaxfit._linear.newton import MatrixFreeHessian
from jaxfit._linear.results import fit_statistics, linear_model
from jaxfit._linear.solver import find_solution
from jaxfit._linear.standardise import prepare
from jaxfit._parallel.pytree import is_traced, is_tracing
from jaxfit._status import is_converged

_FEW_COLUMNS = 32
"""The Gram matrix of this many columns costs no more than the iterations would."""
_MOST_STEPS_PER_DIGIT = 2
"""Each of Newton's steps should gain a digit. A fit that needs many more steps has columns that
nearly cancel, and is better factorised."""


def fit_iteratively(data: LinearData, dataset: Dataset, settings: Settings) -> LinearFit | None:
    """The fit of `data`, which is not yet placed, or None if it needs its Gram matrix."""
    settings = _matrix_free(settings, dataset.X.shape[1])
    loss, flags = settings.loss, settings.flags
    design, scaling = prepare(placed(data, dataset, settings, None), settings)
    solution = find_solution(design, scaling, loss, settings.stopping)
    statistics = fit_statistics(design, scaling, loss, solution, None, flags, False)
    # The iterations can miss a direction in which columns nearly cancel. So each coefficient needs
    # a ridge whose curvature is well above rounding, or a lasso whose slope outweighs the loss's
    # in such a direction.
    assert design.constraints is not None
    diagonal = np.asarray(cast(MatrixFreeHessian, solution.hessian).diagonal)
    eps, scale = np.finfo(diagonal.dtype).eps, np.asarray(solution.scale)
    has_curvature = np.asarray(design.ridge) > eps ** (2 / 3) * diagonal
    has_slope = np.asarray(design.constraints.l1) > eps**0.5 * diagonal * scale
    is_resolved = (has_curvature | has_slope)[1:].all()
    if not (is_resolved and is_converged(int(solution.status))):
        return None
    return linear_model(scaling, settings.penalty, statistics, flags)


def is_worth_iterating(data: LinearData, dataset: Dataset, settings: Settings) -> bool:
    """Whether the table is sparse and wide enough, and every coefficient has a concrete penalty.

    A kink slows the iterations down, and the minimum of a loss that is not convex depends on the
    steps that lead to it.
    """
    table, loss, penalty = dataset.X, settings.loss, settings.penalty
    if not is_sparse(table) or settings.flags.is_matrix_free or loss.is_kinked:
        return False
    if (
        settings.flags.varying
        or not loss.is_convex
        or loss.holds_tracers
        or is_traced((data, settings))
        or is_tracing()
    ):
        return False
    l1 = np.zeros(()) if penalty.lasso is None else penalty.lasso.l1 * penalty.lasso.l1_weights
    return table.shape[1] > _FEW_COLUMNS and bool((l1 + penalty.l2 > 0).all())


def _matrix_free(settings: Settings, n_columns: int) -> Settings:
    """These settings for a short fit that forms no Gram matrix, and so must have a `Lasso`."""
    most_steps = np.int32(_MOST_STEPS_PER_DIGIT * np.finfo(float_dtype()).precision)
    max_steps = np.minimum(settings.stopping.max_steps, most_steps)
    return settings._replace(
        penalty=settings.penalty._replace(lasso=settings.penalty.lasso or Lasso.idle(n_columns)),
        stopping=settings.stopping._replace(max_steps=max_steps),
        flags=settings.flags._replace(is_matrix_free=True),
    )
