"""Keeping the processes of a fit on several hosts in step.

The host code of such a fit runs inside `together`. There each process may hold only its own rows,
so a fact about all the rows is exchanged with `pooled`. Every process must make the same exchanges
in the same order. An error travels with the next exchange, so that no process waits for ever.
"""

import contextlib
import contextvars
import pickle
import signal
import threading
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxfit._kernels import cuda_faults
from jaxfit._parallel.devices import is_spread
from jaxfit._parallel.hashes import digest
from jaxfit._parallel.pytree import is_traced

_Value = TypeVar("_Value")
_KINDS = KeyboardInterrupt, TypeError, ValueError, OSError, MemoryError
"""The errors that keep their type on the way to other processes. The rest become RuntimeError."""


class Hosts:
    """The processes that share a mesh, and the exchanges among them. Without a mesh there is one.

    Attributes:
        owners: the index of the process that owns each device of the mesh.
        indices: the distinct process indices, in rising order.
        place: this process's position in `indices`.
        is_interrupted: whether Ctrl-C was pressed here, and the others are yet to be told.
        fault: an error that every process already knows of.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        self.mesh = mesh
        self.owners = [] if mesh is None else [device.process_index for device in mesh.devices.flat]
        self.indices = sorted(set(self.owners))
        self.place = self.indices.index(jax.process_index()) if len(self.indices) > 1 else 0
        self.is_interrupted = False
        self.fault: BaseException | None = None

    def pooled(self, value: _Value) -> list[_Value]:
        """The list of every process's `value`, which must be small and able to be pickled.

        If a process has reported an error or was interrupted, this raises on all of them.
        """
        if len(self.indices) < 2:
            return [value]
        values, faults = zip(*self._gathered((value, self._interruption())), strict=True)
        for index, fault in zip(self.indices, faults, strict=True):
            if fault is not None:
                kind, message = fault
                self.fault = kind(f"{message} (On process {index}.)")
                raise self.fault
        return list(values)

    def report(self, error: BaseException) -> None:
        """Make the other processes raise `error` at their next exchange."""
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        self.fault = error
        self._gathered((None, (kind, repr(error) if kind is RuntimeError else str(error))))
        error.add_note(f"(On process {jax.process_index()}.)")

    def placed(self, values: np.ndarray) -> jax.Array:
        """One global array of all the processes' rows, in which each holds its own `values`.

        Rows of zeros pad every device's shard to the same length.
        """
        sizes = zip(self.pooled(len(values)), self.indices, strict=True)
        most = max(-(-size // self.owners.count(index)) for size, index in sizes)
        return self._joined(values, most)

    def _interruption(self) -> tuple[type, str] | None:
        return (KeyboardInterrupt, "The fit was interrupted.") if self.is_interrupted else None

    def _joined(self, values: np.ndarray, rows_each: int) -> jax.Array:
        """A global array whose shards here hold `values`, padded with zeros to `rows_each` rows."""
        assert self.mesh is not None
        devices = [d for d in self.mesh.devices.flat if d.process_index == jax.process_index()]
        shards = []
        for i, device in enumerate(devices):
            shard = np.zeros((rows_each, *values.shape[1:]), values.dtype)
            part = values[i * rows_each : (i + 1) * rows_each]
            shard[: len(part)] = part
            shards.append(jax.device_put(shard, device))
        rows = NamedSharding(self.mesh, PartitionSpec(self.mesh.axis_names))
        shape = (self.mesh.size * rows_each, *values.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, rows, shards)

    def _gathered(self, value: _Value) -> list[_Value]:
        """Every process's `value`, sent as pickled bytes through the devices."""
        # Each process writes its message into its own part of a vector of zeros, and the vectors
        # are summed. A gather would pad every device's message to the length of the longest.
        message = pickle.dumps(value)
        words = np.frombuffer(message + bytes(-len(message) % 4), np.uint32)
        sizes = self._summed(np.array([len(words)], np.uint32), self.place, len(self.indices))
        ends = [0, *sizes.cumsum().tolist()]
        all_words = self._summed(words, ends[self.place], ends[-1])
        return [pickle.loads(part.tobytes()) for part in np.split(all_words, ends[1:-1])]

    def _summed(self, words: np.ndarray, first: int, size: int) -> np.ndarray:
        """The sum over processes of a vector of `size` that holds `words` from index `first`."""
        vector = np.zeros((1, max(1024, 1 << size.bit_length())), np.uint32)
        vector[0, first : first + len(words)] = words
        return np.asarray(_sum(self._joined(vector, 1)))[:size]


_holders: contextvars.ContextVar[Hosts | None] = contextvars.ContextVar("holders", default=None)


@contextlib.contextmanager
def together(mesh: Mesh | None, has_own_rows: bool = False) -> Iterator[Hosts]:
    """A block that the processes of `mesh` leave together: if one raises, so do all.

    With `has_own_rows`, they are the `row_holders` within it.
    """
    hosts = (mesh is not None and row_holders()) or Hosts(mesh)
    token = _holders.set(hosts if has_own_rows else None)
    try:
        with _deferring_interrupts(hosts):
            yield hosts
            hosts.pooled(None)
    except BaseException as error:
        # After a failed collective operation, the others may be gone, and a report would hang.
        is_cut_off = isinstance(error, jax.errors.JaxRuntimeError) or hosts.is_interrupted
        if len(hosts.indices) > 1 and hosts.fault is None and not is_cut_off:
            hosts.report(error)
        raise
    finally:
        _holders.reset(token)


def require_agreement(mesh: Mesh | None, X: object, /, **arguments: object) -> None:
    """Raise if the named `arguments` differ between processes, which would get different models."""
    # Under a transform nothing is checked: the other processes might not be tracing just now, and
    # this one would wait for them for ever.
    if mesh is None or not mesh.is_multi_process or is_traced((X, arguments)):
        return
    # The CUDA kernels and the reference exchange different sums, so all must use the same ones.
    arguments["jaxfit.kernels()"] = [fault is None for fault in cuda_faults(on_all_devices=True)]
    checksums = {name: _checksum(value) for name, value in arguments.items()}
    by_process = (row_holders() or Hosts(mesh)).pooled(checksums)
    names = [
        name for name in checksums if any(other[name] != checksums[name] for other in by_process)
    ]
    if names:
        raise ValueError(
            f"The processes were given different values of {', '.join(names)}. They fit one "
            "model together, so only their rows may differ."
        )


def row_holders() -> Hosts | None:
    """The processes of the present fit, if each holds only its own rows. Otherwise None."""
    return _holders.get()


def pooled(value: _Value) -> list[_Value]:
    """A fact about this process's rows, and the same from each of the other `row_holders`.

    Where one process holds all the rows, the result is just `[value]`.
    """
    return (row_holders() or Hosts(None)).pooled(value)


def local_span(n_rows: int) -> tuple[int, int]:
    """The number of rows on the `row_holders` before this one, and the number on all of them."""
    sizes = pooled(n_rows)
    return sum(sizes[: (row_holders() or Hosts(None)).place]), sum(sizes)


def local_row_numbers(n_rows: int) -> np.ndarray | None:
    """The `(n,)` numbers of this process's rows among those of all processes, or None if alone.

    They count from 1, so that rows of padding, which hold 0, can be told apart.
    """
    if row_holders() is None:
        return None
    return local_span(n_rows)[0] + np.arange(1, n_rows + 1, dtype=np.int32)


@contextlib.contextmanager
def _deferring_interrupts(hosts: Hosts) -> Iterator[None]:
    """Put off the first Ctrl-C until the next exchange, where every process can raise it.

    Raised at any other time, it would leave the others waiting. A second Ctrl-C acts at once.
    """

    def defer(*_: object) -> None:
        hosts.is_interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    defers = len(hosts.indices) > 1 and threading.current_thread() is threading.main_thread()
    defers = defers and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if defers:
        signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        if defers:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _checksum(value: object) -> str:
    # A global array cannot differ between processes, though their shards of it do.
    leaves = (leaf for leaf in jax.tree.leaves(value) if not is_spread(leaf))
    return digest(type(value).__name__, *leaves)


@jax.jit
def _sum(rows: jax.Array) -> jax.Array:
    return rows.sum(axis=0, dtype=rows.dtype)
