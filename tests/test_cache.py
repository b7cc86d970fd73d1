"""Compiled programs on disk: found again, never stale, and costing at most a compilation."""

import dataclasses
import json
import os
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit
from jaxfit import losses
from jaxfit._parallel import cache, cache_folder
from jaxfit._parallel.programs import program
from jaxfit.losses._user import as_loss

VALUES = np.arange(5, dtype=np.float32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXFIT_CACHE_DIR", str(tmp_path / "programs"))
    return tmp_path / "programs"


@pytest.fixture
def in_new_process(compilations):
    """Runs a new `program` of a function, which can know only what is on disk.

    Gives its result, and whether it was compiled.
    """

    def run(function, *arguments):
        compilations.clear()
        result = np.asarray(program()(function)(*arguments))
        return result, any(name.startswith("jit") for name in compilations)

    return run


def cubes(values):
    return values**3 / 7


def row_losses(loss, values):
    return loss.with_scale(1.0)(jnp.zeros_like(values), values)


def is_compiled(in_new_process):
    result, was_compiled = in_new_process(cubes, VALUES)
    np.testing.assert_allclose(result, VALUES**3 / 7, rtol=1e-6)
    return was_compiled


def test_a_program_is_compiled_once_and_keeps_its_bits(folder, in_new_process, dtype):
    values, settings = VALUES.astype(dtype), dict(jax.config.values)
    (first, was_compiled), (second, again) = (in_new_process(cubes, values) for _ in range(2))
    assert (was_compiled, again) == (True, False)
    assert first.tobytes() == second.tobytes() == np.asarray(jax.jit(cubes)(values)).tobytes()
    assert jax.config.values == settings


def test_the_results_of_a_loaded_program_have_ordinary_types(folder):
    compiled, loaded = (program()(cubes)(VALUES) for _ in range(2))
    assert jax.typeof(loaded) == jax.typeof(compiled)
    assert (loaded.sharding, loaded.committed) == (compiled.sharding, compiled.committed)


def test_a_program_that_jaxs_own_cache_holds_is_stored_whole(folder, in_new_process, monkeypatch):
    """The tests run with that cache on. What JAX reads from it loses its code if serialised."""
    assert jax.config.jax_compilation_cache_dir
    for name in "first", "second":
        monkeypatch.setenv("JAXFIT_CACHE_DIR", str(folder / name))
        assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]


def test_an_empty_variable_turns_it_off(tmp_path, monkeypatch, in_new_process):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXFIT_CACHE_DIR", "")
    monkeypatch.chdir(tmp_path)
    assert is_compiled(in_new_process)
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXFIT_CACHE_DIR")
    assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]
    assert len(list((tmp_path / "jaxfit").iterdir())) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(cache, "_source", lambda: "another jaxfit"),
        lambda patch: patch.setattr(jax, "__version__", "9.9"),
        lambda patch: patch.setattr("jaxlib.__version__", "9.9"),
        lambda patch: patch.setattr(cache, "_processor", lambda: "another processor"),
        lambda patch: patch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"),
        lambda patch: patch.setattr("jaxfit._kernels.choice._built", lambda: "Not built."),
    ],
    ids=["jaxfit", "jax", "jaxlib", "processor", "flags", "kernels"],
)
def test_other_software_or_hardware_compiles_anew(folder, in_new_process, monkeypatch, change):
    assert is_compiled(in_new_process)
    change(monkeypatch)
    assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]


def test_jaxs_settings_count_unless_they_only_report(folder, in_new_process):
    assert is_compiled(in_new_process)
    with jax.log_compiles(True):
        assert not is_compiled(in_new_process)
    with jax.default_matmul_precision("bfloat16"):
        assert is_compiled(in_new_process)


def test_another_loss_of_the_same_name_gets_its_own_program(folder, in_new_process):
    def of_power(power):
        return as_loss(lambda predictions, targets: (targets - predictions) ** power, 5)

    for power, is_new in (2, True), (4, True), (2, False):
        result, was_compiled = in_new_process(row_losses, of_power(power), VALUES)
        np.testing.assert_array_equal(result, VALUES**power)
        assert was_compiled == is_new
    for loss, expected in (losses.Squared(), VALUES**2), (losses.Absolute(), VALUES):
        np.testing.assert_array_equal(in_new_process(row_losses, loss, VALUES)[0], expected)


def test_a_loss_that_holds_an_array_is_not_stored(folder, in_new_process):
    secret = np.float32([3.25, 1.5, 9.75, 2.5, 7.125])
    loss = as_loss(lambda predictions, targets: secret * (targets - predictions) ** 2, 5)
    for _ in range(2):
        result, was_compiled = in_new_process(row_losses, loss, VALUES)
        np.testing.assert_array_equal(result, secret * VALUES**2)
        assert was_compiled
    assert not list(folder.glob("*"))


def test_the_users_text_is_not_stored_but_comes_back(folder):
    def doubled(table):
        return {name: 2 * values for name, values in table.items()}

    for _ in range(2):
        assert list(program()(doubled)({"confidential": VALUES})) == ["confidential"]
    (entry,) = folder.iterdir()
    assert b"confidential" not in entry.read_bytes()


def test_a_loss_may_be_an_object_with_slots(folder, in_new_process):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Power:
        power: int

        def __call__(self, predictions, targets):
            return (targets - predictions) ** self.power

    result, _ = in_new_process(row_losses, as_loss(Power(4), 5), VALUES)
    np.testing.assert_array_equal(result, VALUES**4)


def test_callbacks_that_print_alike_share_no_program():
    @dataclasses.dataclass(frozen=True)
    class Constant:
        value: float = dataclasses.field(repr=False)

        def __call__(self):
            return np.float32(self.value)

    def minimum(value):
        def objective(x):
            return (x - jax.pure_callback(Constant(value), jax.ShapeDtypeStruct((), "f4"))) ** 2

        return float(jaxfit.descend(objective, np.float32(0), optax.sgd(0.25), max_steps=99).params)

    assert [minimum(1), minimum(3)] == pytest.approx([1, 3], abs=1e-3)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + bytes([b[-99] ^ 1]) + b[-98:]],
    ids=["empty", "cut short", "one bit"],
)
def test_a_damaged_entry_is_replaced(folder, in_new_process, damage):
    assert is_compiled(in_new_process)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]


def test_a_whole_entry_that_jax_cannot_load_is_replaced(folder, in_new_process):
    assert is_compiled(in_new_process)
    (entry,) = folder.iterdir()
    cache_folder.write(str(folder), entry.stem, b"no program")
    assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]


def test_it_is_private_and_is_not_read_if_others_can_write(folder, in_new_process, monkeypatch):
    assert is_compiled(in_new_process)
    (entry,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, entry)] == [0o700, 0o600]
    for mode in 0o720, 0o702:
        folder.chmod(mode)
        assert is_compiled(in_new_process)
    folder.chmod(0o700)
    assert not is_compiled(in_new_process)
    entry.chmod(0o666)
    assert is_compiled(in_new_process)
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert is_compiled(in_new_process)


@pytest.mark.parametrize("failing", ["os.makedirs", "tempfile.mkstemp", "os.replace"])
def test_a_read_only_or_full_disk_costs_a_compilation(folder, in_new_process, monkeypatch, failing):
    def refuse(*arguments, **options):
        raise OSError("Read-only file system, or no space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(failing, refuse)
        assert [is_compiled(in_new_process) for _ in range(2)] == [True, True]
    assert not list(folder.glob("*"))


def test_a_read_only_folder_is_still_read(folder, in_new_process, monkeypatch):
    assert is_compiled(in_new_process)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert not is_compiled(in_new_process)


def test_a_program_that_another_is_compiling_is_waited_for(folder):
    traced, has_begun = [], threading.Event()

    def slow_cubes(values):
        traced.append(values)
        has_begun.set()
        threading.Event().wait(0.2)
        return cubes(values)

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(program()(slow_cubes), VALUES)
        has_begun.wait()
        np.testing.assert_array_equal(program()(slow_cubes)(VALUES), first.result())
    assert len(traced) == len(list(folder.iterdir())) == 1


def test_a_suspended_process_costs_a_compilation(folder, in_new_process, monkeypatch):
    monkeypatch.setattr(cache_folder, "_MOST_WAIT_SECONDS", 0.05)
    assert is_compiled(in_new_process)
    (entry,) = folder.iterdir()
    entry.unlink()
    with cache_folder.turn_to_write(str(folder), entry.stem):
        assert [is_compiled(in_new_process) for _ in range(2)] == [True, False]


def test_source_that_has_changed_since_the_import_turns_it_off(folder, in_new_process, monkeypatch):
    monkeypatch.setattr(cache, "_IMPORT_TIME", 0)
    monkeypatch.setattr(cache, "_source", cache._source.__wrapped__)
    assert is_compiled(in_new_process)
    assert not folder.exists()


def test_a_program_in_memory_is_found_for_its_types_alone(folder, compilations, monkeypatch):
    doubled = program()(lambda values: values * 2)
    for values in VALUES, VALUES.astype(np.float64), jax.device_put(VALUES):
        np.testing.assert_array_equal(doubled(values), 2 * VALUES)
        monkeypatch.setenv("JAXFIT_CACHE_DIR", "")
    assert len(compilations) == 1
    for values in VALUES[:2], VALUES.astype(np.int32), 1.0, np.float32(1), 1, jnp.asarray(1.0):
        assert jax.typeof(doubled(values)) == jax.typeof(jax.jit(lambda v: v * 2)(values))
    assert doubled(jax.device_put(VALUES, jax.devices()[0])).committed
    with jax.enable_x64(True):
        assert doubled(VALUES.astype(np.float64)).dtype == np.float64


def test_the_least_recently_used_entries_make_room(folder, monkeypatch):
    assert cache_folder.MOST_BYTES < 500 * 10**6
    monkeypatch.setattr(cache_folder, "MOST_BYTES", 10_000)
    assert cache_folder.prepare(str(folder))
    (others := folder / "notes.txt").write_bytes(bytes(20_000))
    os.utime(others, (0, 0))
    for age in range(1, 30):
        cache_folder.write(str(folder), f"key{age}", bytes(900))
        os.utime(next(folder.glob(f"key{age}.*")), (age, age))
        assert cache_folder.read(str(folder), "key1") == bytes(900)
    assert sum(path.stat().st_size for path in folder.glob("key*")) <= 10_000
    assert others.exists()
    is_kept = [cache_folder.read(str(folder), f"key{age}") is not None for age in (2, 29)]
    assert is_kept == [False, True]


FITS = """
import json, sys
import jax, numpy as np, pandas as pd
import jaxfit

compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **details: "backend_compile" in event and compiled.append(details["fun_name"])
)
n, p, dtype = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
rng = np.random.default_rng(n)
X = pd.DataFrame(rng.normal(size=(n, p)).astype(dtype)).add_prefix("confidential")
y = X.to_numpy().sum(axis=1) + 4321
X.iloc[:, -1] = rng.integers(0, 5, n).astype(dtype)
trees = jaxfit.fit_boosting(X, y, n_trees=p, categorical=[p - 1] if n > 1000 else [])
predictions = [np.asarray(model.predict(X)).tolist() for model in (trees, jaxfit.fit_linear(X, y))]
print(json.dumps([compiled, predictions]))
jaxfit.Booster(X, n_trees=2).init(y)
"""


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Small tables share programs on a CPU.")
def test_processes_share_the_programs_of_all_small_tables(folder):
    def fit(*table, cache=str(folder)):
        environment = os.environ | {"JAXFIT_CACHE_DIR": cache}
        command = [sys.executable, "-c", FITS, *map(str, table)]
        return json.loads(subprocess.check_output(command, env=environment))

    with ThreadPoolExecutor(2) as pool:
        (compiled, first), (also, second) = pool.map(lambda _: fit(700, 5, "float64"), range(2))
    # Each program is compiled by whichever process needs it first.
    assert compiled + also
    assert first == second
    compiled, other = fit(5000, 17, "float32")
    assert compiled == []
    assert other == fit(5000, 17, "float32", cache="")[1]
    stored = b"".join(path.read_bytes() for path in folder.iterdir())
    assert b"confidential" not in stored
    assert np.float32(np.random.default_rng(700).normal(size=2)).tobytes() not in stored


CHOLESKY = """
import jax.numpy as jnp, numpy as np
from jaxfit._parallel.programs import program
print(float(program()(jnp.linalg.cholesky)(9 * np.eye(2, dtype="f"))[0, 0]))
"""


@pytest.mark.extended
def test_a_process_may_meet_lapack_first_in_a_loaded_program(folder):
    command = [sys.executable, "-c", CHOLESKY]
    assert [subprocess.check_output(command, text=True).strip() for _ in range(2)] == ["3.0"] * 2
    assert any(folder.iterdir())
