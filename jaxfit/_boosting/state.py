"""What the rounds of a fit read, carry and leave behind."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import Layout, Settings
from jaxfit._data.bins import Binned
from jaxfit._data.rows import Rows
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss


class Style(NamedTuple):
    """How the trees grow in a fit that pilots have planned."""

    is_oblivious: Any
    """A flag, or None where they cannot be."""
    kept_cuts: Any
    """`(p,)` uint16: how many of every 256 cuts a tree is offered."""
    gain_factors: Any
    """`(p,)`."""
    first_depth: Any


class Problem(NamedTuple):
    """What every round reads and none changes, apart from the bins."""

    training: Rows
    """Centred. Rows of weight zero hold a harmless target."""
    validation: Rows | None
    loss: Loss
    settings: Settings
    """In the units of the rows' weights."""
    total_weight: Array
    n_rows: Array
    on_target_scale: Array
    """`(K,)`: which outputs predict the target itself, unlike its logarithm or its spread."""
    first_hessians: Array
    """`(K,)`: the mean hessian at the best constants, or zero for those on the target's scale."""
    mean_links: Array | None
    """`(K,)`, from `totals.mean_links`."""
    first_scale: Array
    """One, or `(K,)` for as many columns of targets, as is every scale."""
    seed: Array
    last_round: Array
    valid: Array
    metric: Metric | None = None
    style: Style | None = None
    row_numbers: Array | None = None
    """`(n,)`, for sampling, if padding lies between the rows of several processes."""


class Tables(NamedTuple):
    by_row: Array | None
    """The training rows' bins, as histograms read them, unless they are `Compact`."""
    training: Binned
    validation: Binned | None


class Checkpoint(NamedTuple):
    """The fit after some round."""

    n_rounds: Array
    scale: Array
    held_out: Array | None
    """`(K, m)` raw predictions for the validation rows."""
    score: Array | None = None
    """Their metric."""


class State(NamedTuple):
    predictions: Array
    """`(K, n)`."""
    now: Checkpoint
    kept: Checkpoint
    """The best so far with early stopping, and otherwise the latest."""
    diverged: Array
    strides: Array | None = None
    """`(K, n)`: the longest recent step of each row's leaves, if that widens its threshold."""

    def copy(self) -> "State":
        """With its own memory for the training rows."""
        predictions, strides = jax.tree.map(jnp.copy, (self.predictions, self.strides))
        return self._replace(predictions=predictions, strides=strides)


class Fit(NamedTuple):
    """An eager fit that is ready to run."""

    problem: Problem
    tables: Tables
    state: State
    start: Ensemble
    """The model that its rounds extend."""
    layout: Layout
    n_trees: int
    callback: Callable[[Ensemble], object] | None
    progress: bool | None


class Record(NamedTuple):
    """What a round adds to the model."""

    trees: Trees
    train_loss: Array
    validation_loss: Array
    validation_metric: Array | None


class Outcome(NamedTuple):
    """How a fit stands, in scalars."""

    n_rounds: Array
    n_kept: Array
    scale: Array
    loss: Loss
    """With that scale bound."""
    status: Array


_CHECKPOINT_SPECS = Checkpoint(WHOLE, WHOLE, ROWS_SECOND, WHOLE)
SPECS = {
    Problem: Problem(ROWS, ROWS, *[WHOLE] * 11)._replace(
        metric=ROWS, style=WHOLE, row_numbers=ROWS
    ),
    Tables: Tables(ROWS, ROWS_SECOND, ROWS_SECOND),
    State: State(ROWS_SECOND, _CHECKPOINT_SPECS, _CHECKPOINT_SPECS, WHOLE, ROWS_SECOND),
}
"""How a mesh splits each."""
