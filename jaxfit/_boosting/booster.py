"""`Booster`: boosting a round at a time, inside the user's own training loop."""

import zlib
from collections.abc import Callable, Hashable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._boosting import constants, set_up, start, tables
from jaxfit._boosting.arguments import as_seed, form_of, require_like, require_weighable
from jaxfit._boosting.checkpoints import checksums
from jaxfit._boosting.config import BoostingConfig, as_config, resolve
from jaxfit._boosting.driver import RoundsSummary, blank_records, extended, with_record
from jaxfit._boosting.linear_start import FloatTables
from jaxfit._boosting.model import Ensemble, Origin
from jaxfit._boosting.round import boost_round, rematerialised
from jaxfit._boosting.state import Fit, Problem, Record, State, Tables
from jaxfit._data.binned_table import BinnedTable
from jaxfit._data.bins import Binning, as_categorical
from jaxfit._data.dataset import Dataset, read_table
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import Rows
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.programs import in_standard_modes, program
from jaxfit._parallel.pytree import Pytree, is_traced, static
from jaxfit._status import describe, warn_on_failure
from jaxfit.losses import Huber, Loss
from jaxfit.losses._baseline import Baseline, event_times
from jaxfit.losses._user import as_loss, as_loss_object


class BoosterState(Pytree):
    """What `Booster.step` hands from one round to the next. An immutable pytree.

    Its shapes never change, so it can be the carry of `lax.scan`.
    """

    _problem: Problem
    """That of `init`, with the latest targets and without offsets."""
    _state: State
    _records: Record
    _start: Ensemble
    _offsets: Array
    """`(K, n)`: the offsets that `_state.predictions` include."""
    _filler: Array
    _checksum: Array
    """That of the `Booster` which made it."""
    _form: str = static()
    """`form_of` the targets."""
    _events: tuple[Rows, Array] | None
    """If the loss has a baseline hazard, the rows of the latest step and their `event_times`."""

    @property
    def n_trees(self) -> Array:
        """The number of rounds so far."""
        return self._state.latest.n_rounds

    @property
    @in_standard_modes
    def predictions(self) -> Array:
        """`(n,)` or `(n, K)`: the raw predictions so far for the rows of `X`, less any offset."""
        return _predictions(self)

    def __repr__(self) -> str:
        return describe("BoosterState", n_trees=self.n_trees)


class Booster(Pytree):
    """Boosts a round at a time, on targets and offsets that may change. An immutable pytree.

    `init` finds the best constant, each `step` adds a round, and `finish` gives the model. All work
    under `jit`, `vmap` and `grad`, which holds the splits fixed. With the same targets at every
    step, the model is that of `fit_boosting`, unless rows of weight zero move that fit's bins.

    Args:
        X: shape `(n, p)`, dense, sparse or from `bin_table`, on one device. It is binned here,
            once, and every row counts equally towards the edges.
        loss: as in `fit_boosting`.
        config: the options and rules. Its `n_trees` is the most steps that a state has room for.
        **fields: any field of `BoostingConfig`, which overrides `config`.

    Attributes:
        loss: the loss, as an object.
        config: the config, with the `fields` applied.
    """

    loss: Loss
    config: BoostingConfig
    _tables: Tables
    _floats: FloatTables | None
    _binning: Binning
    _has_codes: list[Array]
    _checksum: Array
    """Of the bins, the loss and the config, by which a step knows another booster's state."""
    _shape: tuple[int, int] = static()
    _sizes: tuple[int, int] = static()
    """The `table_sizes` of `X`."""
    _column_names: tuple[Hashable, ...] | None = static()

    @in_standard_modes
    def __init__(
        self,
        X: Any,
        loss: Loss | Callable[..., Array] = Huber(),
        config: BoostingConfig | None = None,
        **fields: Any,
    ) -> None:
        config = as_config(config, fields, Booster)
        if config.patience is not None:
            raise ValueError(
                "A Booster has no held-out rows for patience to judge by. Pass patience=None, and "
                "stop stepping when you choose."
            )
        if is_spread(X) and not X.is_fully_replicated:
            raise ValueError("X is sharded, and a Booster works on one device. Use fit_boosting.")
        table, names = read_table(X)
        if isinstance(table, BinnedTable):
            config = tables.binned_like(config, table._columns, "bin_table")
        categorical = as_categorical(config.categorical, table.shape[1])
        tables.require_values(table, categorical, None)
        cardinality = tables.cardinality_of(table, categorical, config.max_bins)
        equal = Rows(targets=None, weights=cast(Array, np.ones(table.shape[0], float_dtype())))
        binning = tables.begin_binning(table, equal, categorical, config.max_bins, cardinality)
        source = tables.Source(table, equal.weights)
        bins, binning, has_codes = tables.bin_tables(
            source, None, binning, config, cardinality, None
        )
        loss, floats = as_loss_object(loss), None
        if config.linear_start:
            floats = FloatTables.of(table, None, binning.centres, bins, None)
        kind = zlib.crc32(f"{type(loss).__name__}{jax.tree.structure(config)}".encode())
        vars(self).update(
            _checksum=_checksum((bins.training, loss, config, np.uint32(kind))),
            loss=loss,
            config=config,
            _tables=bins,
            _floats=floats,
            _binning=binning,
            _has_codes=has_codes,
            _shape=table.shape,
            _sizes=tables.table_sizes(table, config.max_bins, None),
            _column_names=names,
        )

    @in_standard_modes
    def init(
        self,
        y: object,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        key: Array | None = None,
    ) -> BoosterState:
        """The state before any round, which predicts the best constant, or any `linear_start`.

        Args:
            y: shape `(n,)`, or any other form that `fit_boosting` takes. The targets of later
                steps should be of about this size, since the automatic values are chosen here.
            sample_weight: shape `(n,)`.
            offset: shape `(n,)` or `(n, K)`, added to the raw predictions. If there is one here,
                every `step` and the model's `predict` need one. If not, it is optional.
            key: a JAX random key, in place of the config's `seed`. Each round derives its own.
        """
        (n_rows, n_columns), data = self._shape, self._read(y, sample_weight, offset)
        loss = as_loss(self.loss, n_rows, data.y)
        require_weighable(loss, data, self.config)
        config = resolve(self.config, n_columns, loss)
        cardinality = tables.Cardinality(
            self._binning.high_cardinality, self._tables.level_shape[1]
        )
        tables.require_memory(config, loss, n_rows, self._sizes, cardinality, (data, loss, config))
        rows, weight_factor = data.rows(loss)
        first = set_up.StartingPoint(Origin(constants.centre_of(rows, loss), None))
        given = set_up.SetUpInputs(
            rows.placed(None, n_rows), None, weight_factor, loss, config, first, self._has_codes
        )
        # Any later step may be traced, whether or not this call is.
        ready, seed = set_up.set_up(given, None, under_transform=True), as_seed(key, config, None)
        problem, state, model = start.initial_state(
            ready, self._binning, self._tables, data, seed, None, None, under_transform=True
        )
        fit = start.with_linear_start(Fit(problem, self._tables, state, model), self._floats)
        state, model = fit.state, fit.start._replace(_has_offset=model._has_offset or None)
        times = event_times(loss, data.y, n_rows)
        return _first_state(self, problem, state, model, ready.filler, times, form_of(data.y))

    @in_standard_modes
    def step(
        self,
        state: BoosterState,
        y: object,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> BoosterState:
        """The state after one more round, which fits the current residuals of these targets.

        Args:
            state: from `init` or an earlier `step`.
            y: in the form that `init` was given.
            sample_weight: shape `(n,)`, for this round alone. None stands for those of `init`.
            offset: shape `(n,)` or `(n, K)`, such as the output of another model.

        Raises:
            TypeError, ValueError: for input that cannot be fitted, for another booster's state,
                and for a step beyond `config.n_trees`. Under a transform, those give a model with
                `Status.INVALID_INPUT` and NaN predictions instead.
        """
        self._require_own(state)
        problem, capacity = state._problem, len(state._records.train_loss)
        if not capacity or not (is_traced(state.n_trees) or np.asarray(state.n_trees) < capacity):
            raise ValueError(
                f"The state has room for n_trees={capacity} rounds, and is full. Call finish, or "
                "start again with a larger n_trees."
            )
        if offset is None and state._start._has_offset:
            raise ValueError("init was given an offset, so every step needs one. For none, pass 0.")
        data = self._read(y, sample_weight, offset)
        require_like(data.y, state._form, "that of init")
        require_weighable(problem.loss, data, self.config)
        if sample_weight is not None:
            rows, factor = data.rows(problem.loss)
        else:
            # As frequencies, the weights of `init` are not scaled a second time.
            rows, _ = data._replace(frequency=problem.training.weights).rows(problem.loss)
            rows, factor = rows._replace(counts=problem.training.counts), problem.weight_factor
        rows, times = rows.placed(None, data.n_rows), event_times(problem.loss, data.y, data.n_rows)
        return _step(self._tables, self._checksum, state, rows, factor, times)

    @in_standard_modes
    def finish(self, state: BoosterState) -> Ensemble:
        """The model of the rounds so far. With fewer than `n_trees`, it has `STOPPED_EARLY`."""
        self._require_own(state)
        model = _finish(state)
        warn_on_failure(model.status, "Booster")
        return model

    def __repr__(self) -> str:
        return describe("Booster", shape=self._shape, loss=self.loss, config=self.config)

    def _read(
        self, y: object, sample_weight: ArrayLike | None, offset: ArrayLike | None
    ) -> Dataset:
        # The bins stand for the table, of which only the number of rows is read.
        rows = np.empty((self._shape[0], 0))
        data = Dataset.of_table(rows, y, sample_weight, offset=offset)
        return data._replace(column_names=self._column_names)

    def _require_own(self, state: object) -> None:
        if not isinstance(state, BoosterState):
            raise TypeError(f"state must come from init or step, not be {type(state).__name__}.")
        if state.n_trees.ndim:
            raise ValueError("state holds a batch of fits. Use it under jax.vmap.")
        pair = state._checksum, self._checksum
        is_foreign = not is_traced(pair) and not np.array_equal(*pair)
        if is_foreign or (state._offsets.shape[1], state._start._n_columns) != self._shape:
            raise ValueError("state comes from a Booster of another table, loss or config.")


@program()
def _checksum(tree: object) -> Array:
    """One number that depends on every array in `tree`."""
    arrays = jax.lax.stop_gradient(jax.tree.leaves(tree))
    return checksums(jnp.concatenate([checksums(jnp.ravel(array)) for array in arrays]))[-1]


@program("form")
def _first_state(
    booster: Booster,
    problem: Problem,
    state: State,
    model: Ensemble,
    filler: Array,
    times: Array | None,
    form: str,
) -> BoosterState:
    assert model._config is not None
    assert model._config.n_trees is not None
    return BoosterState(
        _problem=problem._replace(training=problem.training._replace(offsets=None)),
        _state=state,
        _records=blank_records((model._config.n_trees,), problem, booster._tables, jnp),
        _start=model,
        _offsets=_offsets_of(problem.training, state),
        _filler=filler,
        _checksum=booster._checksum,
        _form=form,
        _events=_events_of(problem.training, times),
    )


@program()
@rematerialised
def _step(
    bins: Tables,
    checksum: Array,
    before: BoosterState,
    rows: Rows,
    weight_factor: Data,
    times: Array | None,
) -> BoosterState:
    problem, state, origin = before._problem, before._state, before._start._origin
    has_room = state.latest.n_rounds < problem.last_round
    is_valid = problem.is_valid & has_room & (checksum == before._checksum)
    is_valid &= constants.can_fit(rows, origin, problem.loss)
    rows = constants.usable(rows, origin, problem.loss, is_valid)
    rows = constants.centred(rows, origin, problem.loss, before._filler)
    # The difference is exactly zero where an offset has not changed.
    offsets = _offsets_of(rows, state)
    predictions, members = jax.tree.map(
        lambda raw: raw + (offsets - before._offsets), (state.predictions, state.members)
    )
    state = state._replace(predictions=predictions, members=members)
    if problem.loss.needs_scale:
        # The last scale is a cap on the next only for the same targets. Constant ones would
        # otherwise leave it at zero for good.
        have_changed = (rows.targets != problem.training.targets).any()
        scale = jnp.where(have_changed, jnp.inf, state.latest.scale)
        state = state._replace(latest=state.latest._replace(scale=scale))
        targets = jax.lax.stop_gradient(rows.targets)
        problem = problem._replace(training=problem.training._replace(targets=targets))
    this_round = problem._replace(
        training=rows,
        total_weight=rows.weights.sum(),
        weight_factor=jnp.where(is_valid, weight_factor, 1),
    )
    state, record = boost_round(this_round, bins, state)
    return before._replace(
        _problem=problem._replace(is_valid=is_valid),
        _state=state,
        _records=with_record(before._records, record, before.n_trees),
        _offsets=offsets,
        _events=_events_of(rows, times),
    )


def _events_of(rows: Rows, times: Array | None) -> tuple[Rows, Array] | None:
    return None if times is None else (Rows(rows.targets, rows.weights), times)


def _offsets_of(rows: Rows, state: State) -> Array:
    return jnp.zeros_like(state.predictions) if rows.offsets is None else rows.offsets.T


@program()
def _predictions(state: BoosterState) -> Array:
    origin, loss = state._start._origin, state._problem.loss
    centre, median = (part * loss.shifts_with_targets for part in (origin.centre, origin.median))
    raw = centre[:, None] + (median[:, None] + (state._state.predictions - state._offsets))
    if (config := state._start._config) is not None and config.calibration is not None:
        raw += jnp.reshape(config.calibration, (-1, 1))
    raw = jnp.where(state._problem.is_valid, raw, jnp.nan)
    return raw.T if loss.output_shape else raw[0]


@program()
def _finish(state: BoosterState) -> Ensemble:
    capacity, summary = (
        len(state._records.train_loss),
        RoundsSummary.of(state._problem, state._state),
    )
    summary = summary._replace(n_kept=jnp.minimum(summary.n_kept, capacity))
    model = extended(state._start, [state._records], summary, capacity, jnp)
    if state._events is None:
        return model
    baseline = Baseline.of(state._problem.loss, state._state.predictions[0], *state._events)
    return model._replace(
        _baseline=baseline.calibrated(None if model._config is None else model._config.calibration)
    )
