"""The rounds of a fit: all in a scan under a transform, or some in a chunk."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._boosting import stopping
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.options import Layout
from jaxfit._boosting.round import boost_once
from jaxfit._boosting.state import SPECS, Outcome, Problem, Record, State, Tables
from jaxfit._boosting.steps import SEARCHED
from jaxfit._data.precision import float_dtype
from jaxfit._kernels.rows import from_each
from jaxfit._parallel.mesh import WHOLE, over_rows
from jaxfit._parallel.programs import program
from jaxfit._status import Status
from jaxfit._trees.table import Trees, shared_capacity

_CHUNK_LEAVES = 2**14


@program("layout", "n_trees")
def run_all(
    problem: Problem, tables: Tables, state: State, start: Ensemble, layout: Layout, n_trees: int
) -> Ensemble:
    """`start` with `n_trees` more rounds, from one loop that can be differentiated."""

    def core(problem: Problem, tables: Tables, state: State) -> tuple[Record, Outcome]:
        # A gradient then keeps only each round's predictions, leaves and steps.
        @functools.partial(
            jax.checkpoint,
            prevent_cse=False,
            policy=jax.checkpoint_policies.save_only_these_names(SEARCHED),
        )
        def advance(state: State, _: None) -> tuple[State, Record]:
            if problem.settings.patience is None:
                return boost_once(problem, tables, state, layout)
            return lax.cond(
                stopping.is_out_of_patience(problem, state),
                lambda: (state, _blank((), problem.loss.n_outputs, layout, jnp)),
                lambda: boost_once(problem, tables, state, layout),
            )

        state, records = lax.scan(advance, state, length=n_trees)
        return records, stopping.outcome(problem, state)

    split = over_rows(core, layout.mesh, tuple(SPECS.values()), WHOLE)
    records, outcome = split(problem, tables, state)
    return extended(start, [records], outcome, layout, n_trees, jnp)


def run_some(
    problem: Problem, tables: Tables, state: State, count: ArrayLike, layout: Layout
) -> tuple[State, Record, Outcome, Array]:
    """Fit up to `count` more rounds, and say whether the fit is over.

    The records have a fixed length, so that one program serves any number of rounds. The
    new state takes over the memory of `state`'s training rows: `State.copy` one that is to last.
    """
    rows, rest = (state.predictions, state.strides), state._replace(predictions=None, strides=None)  # type: ignore[arg-type]
    return _run_some(problem, tables, rows, rest, count, layout)


@program("layout", donated=("rows",))
def _run_some(
    problem: Problem, tables: Tables, rows: tuple, rest: State, count: ArrayLike, layout: Layout
) -> tuple[State, Record, Outcome, Array]:
    state = rest._replace(predictions=rows[0], strides=rows[1])
    n_outputs = problem.loss.n_outputs
    size = n_outputs * (layout.room.n_leaves + len(layout.high_cardinality) * layout.n_levels // 32)
    room = max(1, min(256, _CHUNK_LEAVES // size))

    def core(problem: Problem, tables: Tables, state: State, count: Array) -> tuple:
        # Each process chooses its count by its own clock, and all must stop together.
        first, count = state.now.n_rounds, jnp.minimum(from_each(count).min(), room)

        def is_over(state: State) -> Array:
            is_done = state.now.n_rounds >= problem.last_round
            return is_done | state.diverged | stopping.is_out_of_patience(problem, state)

        def advance(carry: tuple[State, Record]) -> tuple[State, Record]:
            after, record = boost_once(problem, tables, carry[0], layout)
            write = functools.partial(lax.dynamic_update_index_in_dim, axis=0)
            place = (carry[0].now.n_rounds - first).astype(jnp.uint32)
            return after, jax.tree.map(lambda old, new: write(old, new, place), carry[1], record)

        # NumPy's blanks compile faster, but on a mesh they crash the compiler of JAX 0.11.2.
        blank = _blank((room,), n_outputs, layout, np if layout.mesh is None else jnp)
        state, records = lax.while_loop(
            lambda carry: ~is_over(carry[0]) & (carry[0].now.n_rounds < first + count),
            advance,
            (state, blank),
        )
        return state, records, stopping.outcome(problem, state), is_over(state)

    specs = (*SPECS.values(), WHOLE), (SPECS[State], WHOLE, WHOLE, WHOLE)
    return over_rows(core, layout.mesh, *specs)(problem, tables, state, count)


def extended(
    start: Ensemble, records: list[Record], outcome: Outcome, layout: Layout, n_trees: int, xp: Any
) -> Ensemble:
    """`start`, followed by the `records` that are kept, with room for `n_trees` more rounds.

    `xp` is the module of the arrays. NumPy compiles nothing for a new number of rounds.
    """
    room, n_old = shared_capacity(start._trees.capacity, layout.room), len(start.train_loss)
    histories: Any = start.train_loss, start.validation_loss, start.validation_metric
    parts = [Record(start._trees, *histories), *records]
    parts.append(_blank((1,), start.loss.n_outputs, layout, xp))
    parts = [part._replace(trees=part.trees.enlarged(room, xp)) for part in parts]
    rounds = xp.arange(n_old + n_trees)
    is_valid, is_sound = outcome.status != Status.INVALID_INPUT, outcome.status != Status.DIVERGED
    source = xp.where(rounds < start.n_trees, rounds, rounds - start.n_trees + n_old)
    source = xp.where(is_valid & (rounds < outcome.n_kept), source, -1)

    def history(name: str, is_recorded: bool) -> Any:
        if not is_recorded and getattr(start, name) is None:
            return None
        pairs = ((getattr(part, name), part.train_loss) for part in parts)
        return xp.concatenate([like * np.nan if own is None else own for own, like in pairs])[
            source
        ]

    return start._replace(
        loss=outcome.loss,
        n_trees=outcome.n_kept,
        train_loss=history("train_loss", True),
        validation_loss=history("validation_loss", layout.validates),
        validation_metric=history("validation_metric", layout.has_metric),
        status=outcome.status,
        _trees=jax.tree.map(lambda *a: xp.concatenate(a)[source], *(part.trees for part in parts)),
        _base=xp.where(is_valid & is_sound, start._base, np.nan),
        _scale=outcome.scale,
    )


def _blank(shape: tuple[int, ...], n_outputs: int, layout: Layout, xp: Any) -> Record:
    trees = Trees.blank((*shape, n_outputs), layout.room, layout.n_words, layout.level_shape, xp)
    unknown = xp.full(shape, np.nan, float_dtype())
    return Record(trees, unknown, unknown, unknown if layout.has_metric else None)
