"""Saving a fit as it goes, and taking it up again.

A checkpoint holds the rounds and a few scalars, and nothing for each row: replaying the trees
restores the predictions to the bit. So it is small, and one process can write it alone.
"""

import functools
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._boosting.model import Ensemble
from jaxfit._boosting.start import replay
from jaxfit._boosting.state import Fit, Record, State
from jaxfit._numerics import mixed
from jaxfit._parallel.devices import has_accelerator
from jaxfit._parallel.hosts import Hosts
from jaxfit._parallel.programs import ADDRESS, digest, program

_MOST_HASHED = 2**12
"""The host hashes an array of up to this size itself, even one on an accelerator."""
_REST = 30
"""How many times as long as the last save took the fit runs before the next."""


class Saved(NamedTuple):
    """What a checkpoint holds beside the model so far."""

    identity: dict[str, str]
    n_rounds: int
    leaves: list[np.ndarray]
    """Of the state's `scalars`, and then of the rounds' `Record`."""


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


def scalars(state: State) -> State:
    """`state` without what it has for each row."""
    now, kept = (own._replace(held_out=None) for own in (state.now, state.kept))
    rows: dict[str, Any] = {"predictions": None, "strides": None}
    return state._replace(now=now, kept=kept, **rows)


class Checkpointer:
    """The checkpoint of one fit. Any of its processes may find it, and the first writes it.

    An estimator's has no model to load, since without the encoding it would misread a raw frame.
    """

    def __init__(self, checkpoint: object, hosts: Hosts, *, has_model: bool) -> None:
        self._has_model = has_model
        self._file, self._is_writer = as_file(checkpoint), hosts.place == 0
        self._found = self._file.read()
        if self._is_writer:
            self._file.require_writable()
        self._identity: dict[str, str] = {}
        self._n_saved, self._due = 0, 0.0

    def resumed(self, fit: Fit, hosts: Hosts, like: Record) -> tuple[State, Record | None]:
        """The state that `fit` had reached, and the records of its rounds if it has any."""
        parts = hosts.pooled(_identity(fit))
        self._identity = {name: digest(*(own[name] for own in parts)) for name in parts[0]}
        found, self._found = self._found, None
        for name, own in self._identity.items():
            if found is not None and found.identity.get(name) != own:
                cure = "Delete it, or name another file."
                if self._has_model:
                    cure += " To add rounds to its model, pass init=jaxfit.load(...)."
                raise ValueError(
                    f"{self._file} is the checkpoint of another fit: the two differ in {name}. "
                    f"{cure}"
                )
        self._n_saved = 0 if found is None else found.n_rounds
        furthest = int(np.argmax(hosts.pooled(self._n_saved)))
        found = hosts.pooled(found if hosts.place == furthest else None)[furthest]
        if found is None:
            return fit.state, None
        structure = jax.tree.structure((scalars(fit.state), like))
        reached, records = jax.tree.unflatten(structure, found.leaves)
        return _restored(fit, reached, records), records

    @property
    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def save(self, reached: State, records: list[Record], model: Callable[[int], Ensemble]) -> None:
        """`reached` are the `scalars` after the `records`. `model` takes a number of rounds."""
        n_rounds = sum(len(own.train_loss) for own in records)
        if not self._is_writer or n_rounds <= self._n_saved:
            return
        began = time.perf_counter()
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *records)
        saved = Saved(self._identity, n_rounds, jax.tree.leaves((reached, joined)))
        self._file.write(saved, model(n_rounds) if self._has_model else None)
        self._n_saved, self._due = n_rounds, began + (1 + _REST) * (time.perf_counter() - began)


def _identity(fit: Fit) -> dict[str, str]:
    """Digests of all that decides the rounds, with causes before their effects."""
    problem, start = fit.problem, fit.start
    options = fit.layout, fit.n_trees, problem.seed, problem.settings.learning_rate
    rest = problem, fit.state, start
    parts = {
        "the loss": problem.loss,
        "the rows, their weights, an option, the key or init": (options, problem.settings),
        "X, the weights or init": (fit.tables, start._columns),
        "the labels, the offset, the columns' names, the metric or init": rest,
    }
    return {name: _digest(tree) for name, tree in parts.items()}


def _digest(tree: Any) -> str:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray)]
    others = [leaf for leaf in leaves if not isinstance(leaf, jax.Array | np.ndarray)]
    if has_accelerator():
        arrays = [_checksums(leaf) if leaf.size > _MOST_HASHED else leaf for leaf in arrays]
    # A function has another address in each run. What it computes is in a fingerprint beside it.
    return digest(re.sub(ADDRESS, "", f"{structure}{others}"), *arrays)


@program()
def _checksums(array: Any) -> jax.Array:
    """The shape, and two sums that depend on every bit and its place, made on the device."""
    values = array.astype(jnp.uint8) if array.dtype == bool else array
    words = jax.lax.bitcast_convert_type(values, np.dtype(f"u{min(values.dtype.itemsize, 4)}"))
    bits = mixed(words.astype(jnp.uint32))
    for axis in range(bits.ndim):
        bits = mixed(bits + jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis))
    return jnp.array([*array.shape, bits.sum(), mixed(bits).sum()], jnp.uint32)


def _restored(fit: Fit, reached: State, records: Record) -> State:
    def after(state: State, rounds: slice) -> State:
        trees = jax.tree.map(lambda own: own[rounds], records.trees)
        if not (count := len(trees.value)):
            return state
        given = trees, np.int32(count), fit.problem.settings.learning_rate
        return replay(given, fit.tables, state, fit.layout.mesh)

    n_kept = int(reached.kept.n_rounds) - int(fit.start.n_trees)
    best = after(fit.state, slice(n_kept))
    last = after(best, slice(n_kept, None))
    now = reached.now._replace(held_out=last.now.held_out)
    kept = reached.kept._replace(held_out=best.now.held_out)
    return last._replace(now=now, kept=kept, diverged=reached.diverged)
