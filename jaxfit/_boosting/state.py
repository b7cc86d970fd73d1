"""What the rounds of a fit read (`Problem`, `Tables`), carry (`State`) and leave (`Record`)."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.model import Ensemble
from jaxfit._data.bins import Binned
from jaxfit._data.precision import Data
from jaxfit._data.rows import Rows
from jaxfit._data.weights import in_typical_weights
from jaxfit._parallel.mesh import ROWS, ROWS_SECOND, WHOLE
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import Pytree, static
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss


class OutputKinds(NamedTuple):
    """What the start of a fit finds out about each of the loss's `K` outputs."""

    is_on_target_scale: Array
    """`(K,)`: whether it predicts the target itself, unlike its logarithm or its spread."""
    first_curvature: Array
    """`(K,)`: the mean curvature at the best constants, or zero on the target's scale."""
    has_spread: Array
    """Whether the loss has outputs on both scales, like a mean and a spread."""
    mean_link: Array | None
    """`(K,)`: the place among `candidate_links` of the link by which it predicts the mean, or -1.
    None if no output can."""
    loss_spread: Array | None
    """For joint steps, `joint.loss_spread` at the best constants."""


class Problem(Pytree):
    """What every round reads and none changes, apart from the bins."""

    config: BoostingConfig
    """Resolved, and cut down by `for_rounds`."""
    loss: Loss
    training: Rows
    """With centred targets. Rows of weight zero hold a harmless target."""
    validation: Rows | None
    outputs: OutputKinds
    total_weight: Array
    weight_factor: Array
    """It takes a number from the units of `sample_weight` to those of the rows' weights."""
    first_scale: Array
    """The residuals' scale at the best constants: one, or `(K,)` for as many columns of targets."""
    seed: Data
    last_round: ArrayLike
    is_valid: Array
    """Whether the input can be fitted. It is only ever false under a transform."""
    has_best_constants: Array
    """Whether the search for them settled."""
    is_traced: bool = static()
    """Whether a transform hides some input. If not, the host has checked every value and nothing
    can ask for derivatives, which makes a far smaller program."""
    mesh: Mesh | None = static()
    is_oblivious: Array | np.bool | None = None
    """`config.oblivious` as a leaf, so that tuning tries both kinds of tree in one program. None
    leaves oblivious trees out of the program."""
    n_models: Data | None = None
    """Likewise `config.blend`: 2.0 for a blend, or else 1.0. None leaves blends out."""
    fits_linear_start: Array | np.bool = np.False_
    """Whether a new linear start is to be fitted. No round reads it."""
    metric: Metric | None = None
    row_numbers: Array | None = None
    """`(n,)`, for sampling, if padding lies between the rows of several processes."""

    @property
    def min_leaf_weight(self) -> Array:
        """The config's, in the units of the rows' weights."""
        return in_row_units(
            self.config.min_leaf_weight, self.config.min_leaf_unit, self.weight_factor
        )

    @property
    def l2(self) -> Array:
        """The config's as `(K,)`, in the units of the rows' weights."""
        return jnp.ravel(in_row_units(self.config.l2, self.config.l2_unit, self.weight_factor))

    def for_turn(self, n_rounds: Array) -> Self:
        """The problem of that model of a blend whose turn it is after `n_rounds` rounds."""
        if self.n_models is None:
            return self
        config, is_first = self.config, n_rounds % self.n_models.astype(n_rounds.dtype) == 0
        rate = jnp.minimum(jnp.asarray(config.learning_rate) * self.n_models, 1)
        config = config._replace(learning_rate=rate)
        if config.blend_leaf_weight is not None:
            weights = map(jnp.asarray, (config.min_leaf_weight, config.blend_leaf_weight))
            config = config._replace(min_leaf_weight=jnp.where(is_first, *weights))
        is_oblivious = None if self.is_oblivious is None else is_first & self.is_oblivious
        return self._replace(config=config, is_oblivious=is_oblivious)

    @property
    def specs(self) -> Self:
        """How a mesh splits each field."""
        by_row = dict.fromkeys(("training", "validation", "metric", "row_numbers"), ROWS)
        return jax.tree.map(lambda _: WHOLE, self)._replace(**by_row)


def in_row_units(amount: ArrayLike | None, unit: str, weight_factor: Array) -> Array:
    """A resolved `l2` or `min_leaf_weight` in the units of the rows' weights."""
    assert amount is not None
    return jnp.asarray(amount) if unit == "rows" else in_typical_weights(amount, weight_factor)


def for_rounds(config: BoostingConfig) -> BoostingConfig:
    """A resolved `config` less the fields that no round reads, so that they compile nothing new.

    A `subsample` or `colsample` that is known to be 1 becomes None, and is left out of the program.
    """
    shares = {"subsample": config.subsample, "colsample": config.colsample}
    whole = {
        name: None
        for name, share in shares.items()
        if not isinstance(share, jax.core.Tracer) and share == 1
    }
    # What `Tables` says of the columns is in arrays, so tables of any columns share a program.
    columns = {"categorical": (), "monotone": config.monotone if config._signs.any() else None}
    unread = dict.fromkeys(("n_trees", "seed", "calibration"))
    in_problem = dict.fromkeys(("oblivious", "linear_start", "blend"), False)
    return config._replace(**unread, **in_problem, **columns, **whole)


class Tables(Pytree):
    """The bins of the training table, and of any validation table."""

    by_row: Array | None
    """`(n, p)` training bins as histograms read them, unless they are `Compact`."""
    training: Binned
    validation: Binned | None
    n_bins: Data | None
    """`(p,)`: how many bins each column has for its values, if `cuts_per_tree` needs to know."""
    is_column: Data
    """`(p,)` floats: 1, or 0 for the columns that pad a small table."""
    is_categorical: Data
    """`(p,)`."""
    n_words: int = static()
    """How many 32-bit words each split has for the set of levels that it sends left."""
    level_shape: tuple[int, int] = static()
    """The number of high-cardinality columns, and the most levels that any of them may have."""

    @property
    def specs(self) -> Self:
        """How a mesh splits each field."""
        by_row = {"by_row": ROWS, "training": ROWS_SECOND, "validation": ROWS_SECOND}
        return jax.tree.map(lambda _: WHOLE, self)._replace(**by_row)


class Snapshot(NamedTuple):
    """What early stopping remembers of the fit after some round."""

    n_rounds: Array
    scale: Array
    held_out: Array | None
    """`(K, m)` raw predictions for the validation rows."""
    score: Array | None = None
    """Their metric."""


class State(NamedTuple):
    """What one round hands to the next."""

    predictions: Array
    """`(K, n)` raw predictions of the centred targets, with any offsets."""
    recent_steps: Array | None
    """`(K, n)`: the longest recent step of each row's leaves, if `scale_widening` applies."""
    latest: Snapshot
    kept: Snapshot
    """The best round so far with early stopping, and otherwise the latest."""
    has_diverged: Array
    members: tuple[Array, Array] | None = None
    """With `Problem.n_models`, the `predictions` of the model whose turn is next and of the other.
    Those above are their mean. With one model, all three are equal."""

    @property
    def in_turn(self) -> Array:
        """The predictions of the model whose turn is next."""
        return self.predictions if self.members is None else self.members[0]

    def after_turn(self, predictions: Array, n_models: Data | None) -> Self:
        """Once that model has reached these `(K, n)` predictions."""
        if self.members is None or n_models is None:
            return self._replace(predictions=predictions)
        return self.with_members(jnp.where(n_models > 1, self.members[1], predictions), predictions)

    def with_members(self, in_turn: Array, waiting: Array) -> Self:
        """With these `members`, and their mean."""
        return self._replace(predictions=in_turn / 2 + waiting / 2, members=(in_turn, waiting))

    @property
    def by_row(self) -> dict[str, Any]:
        """The fields that have an entry for each training row."""
        return {name: getattr(self, name) for name in ("predictions", "recent_steps", "members")}

    def without_training_rows(self) -> Self:
        """With None for each field of `by_row`."""
        blanks: dict[str, Any] = dict.fromkeys(self.by_row)
        return self._replace(**blanks)

    def copy(self) -> Self:
        """With its own memory for the training rows, which a chunk of rounds takes over."""
        return self._replace(**_copied(self.by_row))


@program()
def _copied(arrays: dict[str, Any]) -> dict[str, Any]:
    return jax.tree.map(jnp.copy, arrays)


_SNAPSHOT_SPECS = Snapshot(n_rounds=WHOLE, scale=WHOLE, held_out=ROWS_SECOND, score=WHOLE)
STATE_SPECS = State(
    predictions=ROWS_SECOND,
    recent_steps=ROWS_SECOND,
    latest=_SNAPSHOT_SPECS,
    kept=_SNAPSHOT_SPECS,
    has_diverged=WHOLE,
    members=ROWS_SECOND,
)
"""How a mesh splits a `State`."""


class Record(NamedTuple):
    """What a round adds to the model. For several rounds, each array has a leading axis."""

    trees: Trees
    train_loss: Array
    validation_loss: Array | None
    validation_metric: Array | None


class Fit(NamedTuple):
    """A fit that is ready for its first round."""

    problem: Problem
    tables: Tables
    state: State
    start: Ensemble
    """The model that the rounds extend, whose config says how many they are."""
    event_times: Array | None = None
    """`(n, 2)`, if the model needs a baseline hazard: see `survival.event_times`."""

    @property
    def n_trees(self) -> int:
        """The number of rounds to fit."""
        assert self.start._config is not None
        assert self.start._config.n_trees is not None
        return self.start._config.n_trees
