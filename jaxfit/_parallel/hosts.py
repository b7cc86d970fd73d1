"""Checking that the processes of a fit across hosts were all given the same arguments."""

import contextlib
import contextvars
import pickle
import signal
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfit._kernels import cuda_faults
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.programs import digest
from jaxfit._parallel.pytree import is_traced

_Value = TypeVar("_Value")
_KINDS = KeyboardInterrupt, TypeError, ValueError, OSError, MemoryError
"""The errors that keep their type on the way to other processes."""


class Hosts:
    """The processes of a mesh, in the order of their indices. Without a mesh, this one alone."""

    def __init__(self, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self.owners = [] if mesh is None else [device.process_index for device in mesh.devices.flat]
        self.indices = sorted(set(self.owners))
        self.place = self.indices.index(jax.process_index()) if len(self.indices) > 1 else 0
        self.is_interrupted = False
        self.fault: BaseException | None = None
        """An error that every process knows of."""

    def pooled(self, value: _Value) -> list[_Value]:
        """Every process's small `value`."""
        if len(self.indices) < 2:
            return [value]
        values, faults = zip(*self._gathered((value, self._interruption())), strict=True)
        for index, fault in zip(self.indices, faults, strict=True):
            if fault is not None:
                self.fault = fault[0](f"{fault[1]} (On process {index}.)")
                raise self.fault
        return list(values)

    def report(self, error: BaseException) -> None:
        """Make the others raise `error` at their next exchange."""
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        self.fault = error
        self._gathered((None, (kind, repr(error) if kind is RuntimeError else str(error))))
        error.add_note(f"(On process {jax.process_index()}.)")

    def placed(self, values: np.ndarray) -> jax.Array:
        """A global array in which each process's devices hold its `values`, and then zeros."""
        sizes = zip(self.pooled(len(values)), self.indices, strict=True)
        most = max(-(-size // self.owners.count(index)) for size, index in sizes)
        return self._joined(values, most)

    def _interruption(self) -> tuple[type, str] | None:
        return (KeyboardInterrupt, "The fit was interrupted.") if self.is_interrupted else None

    def _joined(self, values: np.ndarray, rows_each: int) -> jax.Array:
        assert self.mesh is not None
        own = [d for d in self.mesh.devices.flat if d.process_index == jax.process_index()]
        shards = []
        for i, device in enumerate(own):
            shard = np.zeros((rows_each, *values.shape[1:]), values.dtype)
            part = values[i * rows_each : (i + 1) * rows_each]
            shard[: len(part)] = part
            shards.append(jax.device_put(shard, device))
        rows = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        shape = (self.mesh.size * rows_each, *values.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, rows, shards)

    def _gathered(self, value: Any) -> list[Any]:
        # A sum, to which each adds its own stretch, is as long as the messages together. A gather
        # would be the longest of them times the number of devices.
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 4), np.uint32)
        sizes = self._summed(np.uint32([len(words)]), self.place, len(self.indices))
        ends = [0, *sizes.cumsum().tolist()]
        every = self._summed(words, ends[self.place], ends[-1])
        return [pickle.loads(part.tobytes()) for part in np.split(every, ends[1:-1])]

    def _summed(self, words: np.ndarray, first: int, size: int) -> np.ndarray:
        own = np.zeros((1, max(1024, 1 << size.bit_length())), np.uint32)
        own[0, first : first + len(words)] = words
        return np.asarray(_sum(self._joined(own, 1)))[:size]


@jax.jit
def _sum(rows: jax.Array) -> jax.Array:
    return rows.sum(axis=0, dtype=rows.dtype)


_holders: contextvars.ContextVar[Hosts | None] = contextvars.ContextVar("holders", default=None)


def holders() -> Hosts | None:
    """The processes, while the host arrays of a fit hold only each one's own rows."""
    return _holders.get()


def pooled(value: _Value) -> list[_Value]:
    """A fact about some rows, from each of their `holders`. Usually that is just `[value]`."""
    return (holders() or Hosts(None)).pooled(value)


def own_span(n_rows: int) -> tuple[int, int]:
    """How many of the `holders`' rows come before this one's `n_rows`, and how many there are."""
    sizes = pooled(n_rows)
    return sum(sizes[: (holders() or Hosts(None)).place]), sum(sizes)


def own_numbers(n_rows: int) -> np.ndarray | None:
    """Among `holders`, the `(n,)` places of this one's rows. They count from 1, as padding is 0."""
    if holders() is None:
        return None
    return own_span(n_rows)[0] + np.arange(1, n_rows + 1, dtype=np.int32)


@contextlib.contextmanager
def together(mesh: Mesh | None, has_own_rows: bool = False) -> Iterator[Hosts]:
    """A block that the processes of `mesh` leave together: if one raises, so do all."""
    hosts = (mesh is not None and holders()) or Hosts(mesh)
    token = _holders.set(hosts if has_own_rows else None)
    try:
        with _deferring_interrupts(hosts):
            yield hosts
            hosts.pooled(None)
    except BaseException as error:
        # After a failed collective there may be nobody to tell.
        is_cut_off = isinstance(error, jax.errors.JaxRuntimeError) or hosts.is_interrupted
        if len(hosts.indices) > 1 and hosts.fault is None and not is_cut_off:
            hosts.report(error)
        raise
    finally:
        _holders.reset(token)


@contextlib.contextmanager
def _deferring_interrupts(hosts: Hosts) -> Iterator[None]:
    """The first Ctrl-C waits for an exchange. At any other time it would leave the rest waiting."""

    def defer(*_: object) -> None:
        hosts.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_ours = len(hosts.indices) > 1 and threading.current_thread() is threading.main_thread()
    if is_ours := is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def require_agreement(mesh: Mesh | None, X: Any, /, **arguments: Any) -> None:
    """Refuse `arguments` that differ between processes, each of which would get its own model."""
    # Only some processes may be tracing, and they would wait for the others for ever.
    if mesh is None or not mesh.is_multi_process or is_traced((X, arguments)):
        return
    # CUDA kernels exchange other sums than the reference, on which a process may fall back.
    arguments["jaxfit.kernels()"] = [fault is None for fault in cuda_faults(on_all_devices=True)]
    own = {name: _checksum(value) for name, value in arguments.items()}
    every = (holders() or Hosts(mesh)).pooled(own)
    if names := [name for name in own if any(other[name] != own[name] for other in every)]:
        raise ValueError(
            f"The processes were given different values of {', '.join(names)}. They fit one "
            "model together, so only their rows may differ."
        )


def _checksum(value: Any) -> str:
    # A global array is one value already.
    leaves = (leaf for leaf in jax.tree.leaves(value) if not is_spread(leaf))
    return digest(type(value).__name__, *leaves)
