"""Saving a fit as it goes, and taking it up again.

A checkpoint holds the rounds and a few scalars, and nothing for each row: replaying the trees
restores the predictions to the bit. So it is small, and one process can write it alone.
"""

import functools
import re
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._boosting.config import FIELDS
from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.start import replay
from jaxfit._boosting.state import Fit, Record, State
from jaxfit._numerics import mixed
from jaxfit._parallel.devices import has_accelerator
from jaxfit._parallel.hashes import ADDRESS, digest
from jaxfit._parallel.hosts import Hosts
from jaxfit._parallel.programs import program
from jaxfit._status import warn

_MOST_HASHED = 2**12
"""The host hashes an array of up to this size itself, even one on an accelerator."""
_REST = 30
"""Between two saves, the fit runs for this many times as long as the first of them took."""


class Saved(NamedTuple):
    """What a checkpoint holds beside the model so far."""

    identity: dict[str, str]
    """Digests of the fit's arguments, by the words that an error uses for them."""
    n_rounds: int
    leaves: list[np.ndarray]
    """The pytree leaves of the state `without_rows`, and then of the rounds' `Record`."""


class File(Protocol):
    """The place of a checkpoint."""

    def read(self) -> Saved | None:
        """None if there is no such file yet."""

    def require_writable(self) -> None: ...

    def write(self, saved: Saved, model: Ensemble | None) -> None: ...


@functools.singledispatch
def as_file(checkpoint: object) -> File:
    """The `checkpoint` argument. Paths are registered by `_io`, which knows the format."""
    raise TypeError(f"checkpoint must be the path of a file, not {checkpoint!r}.")


def without_rows(state: State) -> State:
    """`state` with None in place of each array that has an entry for each row."""
    latest, kept = state.latest._replace(held_out=None), state.kept._replace(held_out=None)
    return state.without_training_rows()._replace(latest=latest, kept=kept)


class Checkpointer:
    """The checkpoint of one fit. Any of its processes may find it, and the first writes it.

    An estimator's holds no model to load, since without the encoding it would misread a raw frame.
    """

    def __init__(self, checkpoint: object, hosts: Hosts, *, holds_model: bool) -> None:
        self._file, self._hosts, self._holds_model = as_file(checkpoint), hosts, holds_model
        self._saved = self._file.read()
        if hosts.place == 0:
            self._file.require_writable()
        self._identity: dict[str, str] = {}
        self._n_saved, self._due, self._is_failing = 0, 0.0, False

    def resume(self, fit: Fit, no_records: Record) -> tuple[State, Record] | None:
        """The state that `fit` had reached and the records of its rounds, or None if it is new.

        `no_records` are those of zero rounds, for their structure.
        """
        hosts, saved, self._saved = self._hosts, self._saved, None
        by_host = hosts.pooled(_identity(fit))
        self._identity = {name: digest(*(host[name] for host in by_host)) for name in by_host[0]}
        for name, expected in self._identity.items():
            if saved is not None and saved.identity.get(name) != expected:
                cure = "Delete it, or name another file."
                if self._holds_model:
                    cure += " To add rounds to its model, pass init=jaxfit.load(...)."
                raise ValueError(
                    f"{self._file} is the checkpoint of another fit: the two differ in {name}. "
                    f"{cure}"
                )
        self._n_saved = 0 if saved is None else saved.n_rounds
        furthest = int(np.argmax(hosts.pooled(self._n_saved)))
        saved = hosts.pooled(saved if hosts.place == furthest else None)[furthest]
        if saved is None:
            return None
        structure = jax.tree.structure((without_rows(fit.state), no_records))
        reached, records = jax.tree.unflatten(structure, saved.leaves)
        return _restored(fit, reached, records), records

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def save(self, reached: State, records: list[Record], model: Callable[[int], Ensemble]) -> None:
        """Write the `records` and the state `without_rows` that they `reached`.

        `model(n)` gives the model so far, with room for `n` new rounds. A failure to write must not
        cost the trees that the checkpoint is there to protect, so it only warns.
        """
        n_rounds = sum(len(chunk.train_loss) for chunk in records)
        if self._hosts.place != 0 or n_rounds <= self._n_saved:
            return
        began = time.perf_counter()
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *records)
        saved = Saved(self._identity, n_rounds, jax.tree.leaves((reached, joined)))
        try:
            self._file.write(saved, model(n_rounds) if self._holds_model else None)
            self._n_saved, self._is_failing = n_rounds, False
        except OSError as error:
            if not self._is_failing:
                self._is_failing = True
                warn(
                    f"The checkpoint {self._file} could not be written: {error}. The fit goes on "
                    f"and will try again. Until then, it would resume from round {self._n_saved}."
                )
        self._due = began + (1 + _REST) * (time.perf_counter() - began)


def _identity(fit: Fit) -> dict[str, str]:
    """Digests of all that decides the rounds. Causes come first, so that an error names one."""
    problem, start = fit.problem, fit.start
    options = start._config, problem.seed, problem.weight_factor, problem.mesh
    parts = {
        "the release of jaxfit": [State._fields, Record._fields, *FIELDS, *vars(fit.tables)],
        "the loss": problem.loss,
        "the rows, their weights, an option, the key or init": options,
        "X, the weights or init": (fit.tables, start._columns),
        "the labels, the offset, the columns' names, the metric or init": (
            problem,
            fit.state,
            start,
        ),
    }
    return {name: _digest(tree) for name, tree in parts.items()}


def _digest(tree: object) -> str:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
    others = [leaf for leaf in leaves if not isinstance(leaf, jax.Array | np.ndarray)]
    if has_accelerator():
        arrays = [checksums(leaf) if leaf.size > _MOST_HASHED else leaf for leaf in arrays]
    # A function has another address in each run. What it computes is in a fingerprint beside it.
    return digest(re.sub(ADDRESS, "", f"{structure}{others}"), *arrays)


@program()
def checksums(array: jax.Array | np.ndarray) -> jax.Array:
    """The shape, and two sums that depend on every bit and its place, made on the device."""
    values = array.astype(jnp.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(values, np.dtype(f"u{min(values.dtype.itemsize, 4)}"))
    bits = mixed(words.astype(jnp.uint32))
    for axis in range(bits.ndim):
        bits = mixed(bits + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis))
    return jnp.array([*array.shape, bits.sum(), mixed(bits).sum()], jnp.uint32)


def _restored(fit: Fit, reached: State, records: Record) -> State:
    """The state that was `reached`, with its predictions recovered by replaying the `records`."""

    def after(state: State, rounds: slice) -> State:
        some = jax.tree.map(lambda array: array[rounds], records)
        if not len(some.train_loss):
            return state
        first, count, problem = np.int32(0), np.int32(len(some.train_loss)), fit.problem
        rates = np.full(count, problem.config._top_rate)
        arguments = some.trees, rates, first, count, fit.tables, state
        return replay(*arguments, problem.n_models, problem.mesh)

    n_kept = int(reached.kept.n_rounds) - int(fit.start.n_trees)
    best = after(fit.state, slice(n_kept))
    last = after(best, slice(n_kept, None))
    latest = reached.latest._replace(held_out=last.latest.held_out)
    kept = reached.kept._replace(held_out=best.latest.held_out)
    return last._replace(latest=latest, kept=kept, has_diverged=reached.has_diverged)
