"""Setting a fit up: from the checked tables to what the rounds work on."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxfit._boosting import arguments, automatic, centring, constants, inputs, stopping, totals
from jaxfit._boosting.metrics import Metric
from jaxfit._boosting.model import Ensemble, Origin
from jaxfit._boosting.options import RANGES, Layout, Settings
from jaxfit._boosting.state import SPECS, Checkpoint, Problem, State, Tables
from jaxfit._boosting.strides import after_round
from jaxfit._data.precision import Data, float_dtype
from jaxfit._data.rows import Rows, padded_size
from jaxfit._data.weights import in_typical_weights
from jaxfit._kernels.rows import all_rows, sum_rows
from jaxfit._parallel.mesh import ROWS, WHOLE, over_rows, place_rows
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit._trees.predict import round_values, with_rounds
from jaxfit._trees.table import Trees
from jaxfit.losses import Loss
from jaxfit.losses._user import are_coupled


class _Start(NamedTuple):
    """The fields of a model that rounds begin from. A new one has only its centre, so far."""

    n_trees: Any
    seed: Any
    origin: Origin
    base: Any = None
    base_remainder: Any = None
    first_scale: Any = None
    scale: Any = None

    def fields(self) -> dict[str, Any]:
        return {k if k == "n_trees" else f"_{k}": v for k, v in self._asdict().items()}


def begin(
    training: tuple[Data, Rows],
    validation: tuple[Data, Rows] | None,
    metric: Metric | None,
    weight_factor: Data,
    loss: Loss,
    settings: Settings,
    init: Ensemble | None,
    key: Array | None,
    layout: Layout,
    n_trees: int,
) -> tuple[Problem, Tables, State, Ensemble]:
    """What the rounds read, their first state, and the model that they extend."""
    if init is None:
        origin = Origin(arguments.as_centre(training[1], loss), None)
        start = _Start(np.int32(0), np.zeros(2, np.uint32), origin)
    else:
        start = _Start(init.n_trees, *(getattr(init, f"_{name}") for name in _Start._fields[1:]))
    if key is not None:
        start = start._replace(seed=jax.random.bits(key, (2,), jnp.uint32))

    def placed(table: Any, rows: Rows) -> Rows:
        # Under a transform the shapes are the caller's. And a user's loss may hold an array with
        # an entry for each row.
        is_exact = isinstance(table, Array) or layout.is_traced or loss.is_users
        rows = rows.placed(layout.mesh, table.shape[0] if is_exact else padded_size(table.shape[0]))
        if layout.is_traced or layout.mesh is not None:
            return rows
        # So that the host's padded copies are gone before `set_up` needs room.
        with jax.core.eval_context():
            return jax.block_until_ready(jax.device_put(rows))

    rows, held_out = placed(*training), validation and placed(*validation)
    weighed = (
        (training[0], rows.sizes),
        validation and held_out and (validation[0], held_out.weights),
    )
    columns = inputs.as_columns(*training, layout)
    tables, columns, has_codes = inputs.as_tables(*weighed, columns, layout)
    given = rows, held_out, weight_factor, loss, settings, start, has_codes, np.int32(n_trees)
    problem, state, start = set_up(given, layout.mesh, layout.is_traced)

    fields = start.fields()
    fields |= {"loss": loss, "_columns": columns, "_monotone": layout.monotone}
    if init is not None:
        for old, trees, n_kept in init._by_stage():
            own = tables if old.equals(columns) else inputs.as_tables(*weighed, old, layout)[0]
            state = replay((trees, n_kept, settings.learning_rate), own, state, layout.mesh)
    if metric is not None and held_out is not None:
        size = len(held_out.weights)
        metric = jax.tree.map(lambda own: place_rows(own, layout.mesh, size), metric)
        problem, state = _with_metric(problem, state, metric, layout.mesh)
        if not (layout.is_traced or is_traced(problem) or problem.valid):
            raise ValueError(
                f"metric={metric.given!r} is undefined on the validation rows. An area needs "
                "labels of 0 and of 1, 'mape' no target of 0, 'ndcg' a relevant row, and "
                "'concordance' an event before another row's time."
            )
    if init is not None:
        if not init._columns.equals(columns):
            blank: Any = np.zeros(init._trees.value.shape[:2] + layout.level_shape, np.uint8)
            fields |= {"_earlier": init._stages, "_trees": init._trees._replace(level_bins=blank)}
        return problem, tables, state, init._replace(**fields)
    sizes = layout.room, layout.n_words, layout.level_shape
    trees = Trees.blank((0, loss.n_outputs), *sizes, np)
    history: dict[str, Any] = {"train_loss": np.zeros(0, float_dtype()), "validation_loss": None}
    status: Any = np.int32(Status.COMPLETED)
    return problem, tables, state, Ensemble(**fields, **history, status=status, _trees=trees)


@program("mesh", "is_traced")
def set_up(given: tuple, mesh: Mesh | None, is_traced: bool) -> tuple[Problem, State, _Start]:
    """Compiled apart from the bins and the rounds, so that it serves any columns and trees."""
    specs = (ROWS, ROWS, *[WHOLE] * 6), (SPECS[Problem], SPECS[State], WHOLE)
    return over_rows(lambda *own: _set_up(*own, is_traced), mesh, *specs)(*given)  # type: ignore[call-arg]


def _set_up(
    training: Rows,
    validation: Rows | None,
    weight_factor: Array,
    loss: Loss,
    settings: Settings,
    start: _Start,
    has_codes: list[Array],
    n_trees: Array,
    is_traced: bool,
) -> tuple[Problem, State, _Start]:
    valid = jnp.bool(True)
    if is_traced:
        numbers = {name: value for name, value in settings._asdict().items() if value is not None}
        flags = [RANGES[name].holds(value) for name, value in numbers.items()]
        flags += [
            centring.is_valid(own, start.origin, loss) for own in (training, validation) if own
        ]
        valid = jnp.array([*flags, *has_codes, loss.is_valid()]).all()
    rows, held_out, origin, median = centring.centred(
        training, validation, start.origin, loss, valid
    )
    unit_loss = loss.with_scale(jnp.ones_like(median))
    if is_traced and loss.is_users and loss.holds_tracers and not loss.rows_interact:
        # The host could not probe it.
        valid &= all_rows(~are_coupled(unit_loss, rows.targets))
    total_weight, shifts = sum_rows(rows.weights), origin.median * loss.shifts_with_targets
    n_rows, factor = sum_rows(rows.sizes), jnp.where(valid, weight_factor, 1)
    given = settings.l2, settings.min_leaf_weight
    l2, least = jax.tree.map(lambda amount: in_typical_weights(amount, factor), given)
    settings = settings._replace(l2=l2, min_leaf_weight=least)
    if least is None:
        sampled = n_rows * (1 if settings.subsample is None else settings.subsample)
        settings = settings._replace(min_leaf_weight=automatic.min_leaf_weight(sampled))
    direct = constants.on_target_scale(unit_loss, rows)

    if start.base is None:
        least = settings.min_leaf_weight
        middle, scale = constants.middle_and_scale(loss, rows, direct, median, least)
        best = constants.best_constants(
            loss.with_scale(scale), rows, direct, middle, scale, is_traced
        )
        base = best + shifts
        remainder = lax.stop_gradient(best - (base - shifts))
        start = _Start(*start[:2], origin, base, remainder, scale, scale)
    first = start.base - shifts + start.base_remainder
    at_start = loss.with_scale(start.first_scale), first, rows, direct
    hessians, links = constants.first_hessians(*at_start), totals.mean_links(*at_start)

    facts = total_weight, n_rows, direct, hessians, links, start.first_scale, start.seed
    problem = Problem(rows, held_out, loss, settings, *facts, start.n_trees + n_trees, valid)
    now = Checkpoint(start.n_trees, start.scale, held_out.at(first) if held_out else None)
    strides = jnp.zeros_like(rows.at(first)) if automatic.has_own_scales(problem) else None
    return problem, State(rows.at(first), now, now, ~jnp.isfinite(first).all(), strides), start


@program("mesh")
def _with_metric(
    problem: Problem, state: State, metric: Metric, mesh: Mesh | None
) -> tuple[Problem, State]:
    """With the score to beat. A named metric that has none is undefined on these rows."""

    def core(problem: Problem, state: State) -> tuple[Array, Array]:
        score = stopping.scored(problem, state.now).score
        assert score is not None
        return score, problem.valid & (
            jnp.isfinite(score) | state.diverged | callable(metric.given)
        )

    problem = problem._replace(metric=metric)
    score, valid = over_rows(core, mesh, (SPECS[Problem], SPECS[State]), WHOLE)(problem, state)
    now = state.now._replace(score=score)
    return problem._replace(valid=valid), state._replace(now=now, kept=now)


@program("mesh")
def replay(rounds: tuple, tables: Tables, state: State, mesh: Mesh | None) -> State:
    """`state` after some rounds, added in order, to have the very bits of their fit.

    `rounds` holds their trees, how many of those were kept, and the learning rate.
    """

    def core(rounds: tuple, tables: Tables, state: State) -> State:
        (trees, n_kept, rate), now = rounds, state.now
        if now.held_out is not None and tables.validation is not None:
            now = now._replace(held_out=with_rounds(now.held_out, trees, tables.validation))

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add(old: State, own: tuple[Trees, Array]) -> tuple[State, None]:
            predictions = old.predictions + round_values(own[0], tables.training)
            strides = after_round(old, predictions, rate)
            strides = jax.tree.map(functools.partial(jnp.where, own[1]), strides, old.strides)
            return old._replace(predictions=predictions, strides=strides), None

        is_kept = jnp.arange(len(trees.value)) < n_kept
        return lax.scan(add, state._replace(now=now, kept=now), (trees, is_kept))[0]

    split = over_rows(core, mesh, (WHOLE, SPECS[Tables], SPECS[State]), SPECS[State])
    return split(rounds, tables, state)
