"""Compiling a function once on a machine, and not once in every process.

JAX's own cache on disk is a setting of the user's, and finds a program only after tracing it, which
for a fit takes longer than the work. So a `CachedProgram` stores whole executables, each under a
key that covers all that it depends on: jaxfit's source, JAX and its settings, the processor, and
the structure, shapes and dtypes of the arguments.

A user's loss or model is not in jaxfit's source. A program that calls one is therefore traced in
every process, and its text joins the key. It is not stored if that function holds an array.
"""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import inspect
import io
import operator
import os
import pickle
import platform
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jaxlib
import numpy as np
import optax
from jax.experimental import serialize_executable
from jax.extend.backend import register_backend_cache
from jax.stages import Compiled, Lowered
from jax.tree_util import PyTreeDef

from jaxfit import _kernels
from jaxfit._parallel import cache_folder
from jaxfit._parallel.hashes import HOLDS_ARRAYS, PLAIN_FORMULA, digest
from jaxfit._parallel.pytree import is_under_transform

_IMPORT_TIME = time.time()
_ONLY_REPORTS = re.compile("_log_|logging|cache|dump|traceback|guard|debug|check|no_tracing|pprint")
"""Matches the names of JAX's settings that change no program."""
_SETTINGS = sorted(name for name in jax.config.values if not _ONLY_REPORTS.search(name))
_modes_of = operator.attrgetter(*(name for name in _SETTINGS if hasattr(jax.config, name)))
"""Reads the settings that a `with` block can change. `jit` too ignores a change to the others."""
_TEXT = "text "
"""Precedes a string in a key, so that it differs from a number or a name that is spelled alike."""
_UNKNOWN = "<not jaxfit's>"
"""Stands in a key for an object whose meaning may differ in another process."""

# JAX 0.12.2 compares an array's default layout by identity, and pickles it by value. The results of
# a loaded program would then have types unlike any other array's, so it is pickled by its name.
_layout = getattr(jax.core.ShapedArray((), np.float32), "layout", None)
if repr(_layout) == "AutoLayout":
    copyreg.pickle(type(_layout), repr)


class _Call(NamedTuple):
    """All that decides which executable a call of one function needs."""

    static: tuple[tuple[str, object], ...]
    structure: PyTreeDef
    """Of the dict of the other arguments, by name."""
    types: tuple[object, ...]
    """The shape and dtype of each of their leaves."""
    modes: tuple[object, ...]


class _Executable(NamedTuple):
    run: Compiled
    """From the leaves of the arguments to those of the results."""
    results: PyTreeDef


class CachedProgram:
    """`jitted`, a `jax.jit` of `function`, with its executables kept in the cache's folder.

    `static` and `donated` name arguments, as they did for `jit`. `on_miss` is called whenever an
    executable is not in memory.
    """

    def __init__(
        self,
        function: Callable,
        jitted: Any,
        static: tuple[str, ...],
        donated: tuple[str, ...],
        on_miss: Callable[[], None],
    ) -> None:
        self._function, self._jitted, self._on_miss = function, jitted, on_miss
        self._static, self._donated = static, donated
        self._names = tuple(inspect.signature(function).parameters)
        self._executables: dict[_Call, _Executable] = {}
        self._shortcuts: dict[tuple[object, ...], _Executable] = {}
        """The same executables, by keys that are quicker to make. Several may lead to one."""
        register_backend_cache(self, function.__qualname__)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if not _runs_at_once():
            return self._jitted(*args, **kwargs)
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        static = tuple([(name, arguments.pop(name)) for name in self._static if name in arguments])
        leaves, structure = jax.tree.flatten(arguments)
        modes = _modes_of(jax.config) + _kernels.settings()
        types = [_describer(type(leaf))(leaf) for leaf in leaves]  # type: ignore[arg-type]
        shortcut = static, structure, modes, *types
        executable = self._shortcuts.get(shortcut)
        if executable is None:
            if not all(map(_is_for_default_device, leaves)):
                return self._jitted(*args, **kwargs)
            call = _Call(static, structure, tuple(map(jax.typeof, leaves)), modes)
            if call not in self._executables:
                self._on_miss()
                self._executables[call] = self._load_or_compile(call, leaves)
            executable = self._shortcuts[shortcut] = self._executables[call]
        return executable.results.unflatten(executable.run(*leaves))

    def cache_clear(self) -> None:
        """Drop the executables from memory. `jax.clear_caches` calls this too."""
        self._executables.clear()
        self._shortcuts.clear()
        self._jitted.clear_cache()

    def _load_or_compile(self, call: _Call, leaves: list[object]) -> _Executable:
        folder, words = cache_folder.location(), list(_in_words((call.static, call.structure)))
        is_users = _UNKNOWN in words
        if folder is None or _source() is None or (is_users and not _has_plain_formulas(words)):
            lowered, results = self._lower(call, leaves, "")
            return _Executable(lowered.compile(), results)

        name = f"{self._function.__module__}.{self._function.__qualname__}"
        settings = operator.itemgetter(*_SETTINGS)(jax.config.values), _kernels.settings()
        key = digest(_machine(), name, repr((words, call.types, settings)))
        is_written = cache_folder.prepare(folder)
        # An executable that JAX has read from its own cache on disk is serialised without its
        # machine code, and then fails when it runs. That cache cannot know a new name.
        suffix = f"_{secrets.token_hex(8)}" if is_written else ""
        lower, users_results = functools.cache(lambda: self._lower(call, leaves, suffix)), None
        if is_users:
            lowered, users_results = lower()
            key = digest(key, lowered.as_text().replace(suffix, ""))

        def load() -> _Executable | None:
            return _load(cache_folder.read(folder, key), words, len(leaves), users_results)

        if stored := load():
            return stored
        with cache_folder.turn_to_write(folder, key) if is_written else contextlib.nullcontext():
            if stored := load():
                return stored
            lowered, results = lower()
            executable = _Executable(lowered.compile(), results)
            if is_written and (entry := _entry(executable, words, is_users)):
                cache_folder.write(folder, key, entry)
            return executable

    def _lower(self, call: _Call, leaves: list[object], suffix: str) -> tuple[Lowered, PyTreeDef]:
        """The program from leaves to leaves, and the structure of the function's results."""
        structures = []

        def on_leaves(*leaves: object) -> list[object]:
            arguments = jax.tree.unflatten(call.structure, leaves)
            results, structure = jax.tree.flatten(self._function(**arguments, **dict(call.static)))
            structures.append(structure)
            return results

        on_leaves.__name__ = self._function.__name__ + suffix
        places = jax.tree.unflatten(call.structure, range(len(leaves)))
        donated = jax.tree.leaves([places[name] for name in self._donated])
        lowered = jax.jit(on_leaves, donate_argnums=donated).lower(*leaves)
        return lowered, structures[0]


class _Pickler(pickle.Pickler):
    """Writes each string of a call as its place among the call's `words`, and not as itself.

    The structure of the results may repeat the user's text, such as the names of columns.
    """

    def __init__(self, file: io.BytesIO, words: list[str]) -> None:
        super().__init__(file)
        self._places = {word: place for place, word in enumerate(words)}

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(_TEXT + value) if isinstance(value, str) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, entry: bytes, words: list[str]) -> None:
        super().__init__(io.BytesIO(entry))
        self._words = words

    def persistent_load(self, place: int) -> str:
        return self._words[place].removeprefix(_TEXT)


def _entry(executable: _Executable, words: list[str], is_users: bool) -> bytes | None:
    """The bytes that `_load` reads, or None if JAX cannot serialise this executable."""
    entry = io.BytesIO()
    # JAX refuses with errors of several kinds.
    try:
        code, _, outputs = serialize_executable.serialize(executable.run)
        _Pickler(entry, words).dump((code, outputs, None if is_users else executable.results))
    except Exception:
        return None
    return entry.getvalue()


def _load(
    entry: bytes | None, words: list[str], n_leaves: int, results: PyTreeDef | None
) -> _Executable | None:
    """The executable in an entry of the folder, or None if there is none that JAX can load."""
    if entry is None:
        return None
    try:
        code, outputs, stored_results = _Unpickler(entry, words).load()
        inputs, device = jax.tree.structure(((0,) * n_leaves, {})), _kernels.default_device()
        if b"lapack_" in code:
            # JAX links LAPACK when it first lowers a call to it. Until then, such a call crashes.
            jax.jit(jax.lax.linalg.cholesky).lower(np.eye(2, dtype=np.float32))
        run = serialize_executable.deserialize_and_load(
            code, inputs, outputs, device.client, [device]
        )
    except Exception:
        return None
    return _Executable(run, stored_results if results is None else results)


def _runs_at_once() -> bool:
    """Whether `jit` would now compile a program and run it, under no transform and on no mesh."""
    if is_under_transform() or jax.config.jax_disable_jit:
        return False
    return jax.sharding.get_abstract_mesh().empty


def _is_for_default_device(leaf: object) -> bool:
    """Whether `leaf` is concrete, and has not been committed to a device or a mesh of its own."""
    if isinstance(leaf, jax.Array):
        return not isinstance(leaf, jax.core.Tracer) and not leaf.committed
    return isinstance(leaf, np.ndarray | np.generic | int | float)


@functools.cache
def _describer(kind: type) -> Callable[[Any], object]:
    """For a class of leaves, a function that tells apart any two that need different programs."""
    if kind is np.ndarray:
        return operator.attrgetter("shape", "dtype")
    if issubclass(kind, jax.core.Tracer) or kind in (bool, int, float, *np.sctypeDict.values()):
        return type
    if hasattr(kind, "weak_type") and hasattr(kind, "committed"):
        return operator.attrgetter("shape", "dtype", "weak_type", "committed")
    return lambda leaf: _is_for_default_device(leaf) and jax.typeof(leaf)


def _in_words(value: Any) -> Iterator[str]:
    """A static value as strings that mean the same in every process, or else as `_UNKNOWN`."""
    if isinstance(value, PyTreeDef):
        yield from _in_words((value.node_data(), value.children()))
    elif isinstance(value, type | FunctionType):
        # A function that is defined within another may hold values that its name does not show.
        is_ours = str(value.__module__).partition(".")[0] in ("jaxfit", "builtins")
        is_ours &= "<" not in value.__qualname__
        yield f"{value.__module__}.{value.__qualname__}" if is_ours else _UNKNOWN
    elif isinstance(value, tuple | list):
        yield from _in_words(type(value))
        yield str(len(value))
        for item in value:
            yield from _in_words(item)
    elif isinstance(value, enum.Enum):
        yield from _in_words((type(value), value.name))
    elif dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        yield from _in_words((type(value), *fields))
    elif isinstance(value, str):
        yield _TEXT + value
    else:
        is_plain = value is None or isinstance(value, int | float | np.generic | np.dtype)
        yield repr(value) if is_plain else _UNKNOWN


def _has_plain_formulas(words: list[str]) -> bool:
    """Whether the user's functions have fingerprints, which show that they hold no arrays."""
    text = " ".join(words)
    return PLAIN_FORMULA in text and HOLDS_ARRAYS not in text


def _machine() -> str:
    """What a program depends on besides its call: the software, the processor and the kernels."""
    device = _kernels.default_device()
    versions = jax.__version__, jaxlib.__version__, optax.__version__, np.__version__, sys.version
    backend = repr(device), device.device_kind, device.client.platform_version
    # A program for a GPU holds only those kernels that passed their checks when it was compiled.
    kernels = _kernels.cuda_faults(on_all_devices=False)
    flags = os.environ.get("XLA_FLAGS"), os.environ.get("PJRT_NPROC")
    return repr((_source(), versions, backend, kernels, flags, _processor()))


@functools.cache
def _source() -> str | None:
    """A hash of jaxfit's source, or None if that is not known, which turns the cache off.

    A frozen install has no source, and an upgrade may replace it under a process that is running.
    """
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    try:
        texts = [path.read_text("utf-8") for path in paths]
        is_as_imported = all(path.stat().st_ctime < _IMPORT_TIME for path in paths)
    except OSError:
        return None
    return digest(*texts) if texts and is_as_imported else None


@functools.cache
def _processor() -> object:
    """The CPU's model and instructions, and the number of its cores that XLA divides loops among.

    Where the system does not list those, the name of the machine stands in for them.
    """
    listing = Path("/proc/cpuinfo")
    if not listing.exists():
        return platform.uname(), os.cpu_count()
    lines = re.findall(r"^(?:model|cpu family|flags|Features|CPU \w+).*", listing.read_text(), re.M)
    return sorted(set(lines)) or platform.uname(), len(os.sched_getaffinity(0))
