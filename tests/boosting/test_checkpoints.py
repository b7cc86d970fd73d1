"""`checkpoint=`: a fit that is cut short resumes to the bits of an unbroken one."""

import errno
import itertools
import subprocess
import sys
import tempfile
import textwrap

import jax
import numpy as np
import pytest
from boosting_tools import assert_close, fit, signal, slow
from mutating import mutations, time_limit
from scipy import sparse

import jaxfit
from jaxfit import FitInterrupted, Status, fit_boosting, losses
from jaxfit._boosting import checkpoints
from jaxfit._parallel import hashes
from jaxfit.sklearn import BoostingRegressor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.npz"


def interrupting(n_rounds):
    """After so many rounds of this call. With patience, `n_trees` does not count them."""
    calls = itertools.count(1)

    def callback(_):
        if 10 * next(calls) == n_rounds:
            raise KeyboardInterrupt

    return callback


def assert_same_bits(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_resumes(run, path, *stops, has_model=True):
    """`run` takes `callback` and `checkpoint`. Gives its model."""
    whole, seen = run(), []
    for n_rounds in stops:
        with pytest.raises(FitInterrupted) as stopped:
            run(callback=interrupting(n_rounds), checkpoint=path)
    so_far = jaxfit.load(path) if has_model else stopped.value.model
    assert_same_bits(run(callback=seen.append, checkpoint=path), whole)
    assert seen[0].n_trees == so_far.n_trees, "The fit began again."
    return whole


def test_a_fit_resumes_any_number_of_times(X, y, path):
    seen = []
    whole = assert_resumes(lambda **options: fit(X, y, **options), path, 20, 50)
    assert_same_bits(fit(X, y, callback=seen.append, checkpoint=str(path)), whole)
    assert [so_far.n_trees for so_far in seen] == [100]
    assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_opens_as_the_model_so_far(X, y, path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_REST", -1)
    seen = []
    model = fit(X, y, checkpoint=path, callback=lambda _: seen.append(jaxfit.load(path)))
    assert [so_far.n_trees for so_far in seen] == list(range(10, 101, 10))
    assert_close(seen[2].predict(X), model.staged_predict(X)[29], 1e-5)
    np.testing.assert_array_equal(jaxfit.load(path).predict(X), model.predict(X))


@slow
def test_patience_remembers_a_best_round_before_the_interruption(X, y, X_new, path):
    options = {"learning_rate": 0.8, "subsample": 0.7, "colsample": 0.7, "key": jax.random.key(1)}
    options |= {"validation": (X_new, signal(X_new)), "patience": 40, "metric": "mae"}
    whole = assert_resumes(lambda **more: fit(X, y, **options, **more), path, 40)
    assert 0 < whole.n_trees < 40
    assert whole.status == Status.STOPPED_EARLY
    # And the best round may come after it.
    path.unlink()
    options["learning_rate"] = 0.1
    assert assert_resumes(lambda **more: fit(X, y, **options, **more), path, 20).n_trees > 20


@slow
def test_a_continued_fit_of_several_outputs_and_many_levels_resumes(rng, X, y, path):
    X[:, 2] = rng.integers(0, 40, len(X))
    labels = np.digitize(y + X[:, 2] % 2, [0, 2])
    options = {"loss": losses.Softmax(3), "categorical": [2], "max_bins": 16, "max_leaves": 5}
    options["init"] = fit(X[:300], labels[:300], n_trees=10, **options)
    assert_resumes(lambda **more: fit(X, labels, n_trees=30, **options, **more), path, 20)


@slow
@pytest.mark.parametrize("kind", ["sparse", "binned"])
def test_a_large_kind_of_table_resumes(kind, X, y, path):
    wide = sparse.hstack([X, sparse.eye_array(len(X), 600)])
    table = wide if kind == "sparse" else jaxfit.bin_table(X)
    assert_resumes(lambda **options: fit_boosting(table, y, max_depth=2, **options), path, 20)


@slow
def test_an_estimator_resumes_with_the_settings_that_its_pilots_chose(X, y, path):
    def run(**options):
        return BoostingRegressor(loss="huber").fit(X, y, **options).model_

    assert assert_resumes(run, path, 30, has_model=False).n_trees > 60
    # Without the encoding, its trees would take a frame's levels for codes.
    with pytest.raises(ValueError, match="checkpoint that holds no model"):
        jaxfit.load(path)


@slow
def test_a_killed_fit_resumes_in_another_process(path, request):
    if request.config.getoption("stand_in"):
        pytest.skip("The other process would run on other kernels.")
    # Its own loss lies at another address in each.
    definitions = textwrap.dedent("""
        import functools, signal, sys, jax, numpy as np, jaxfit
        X = np.random.default_rng(0).normal(size=(100, 2))
        def loss(predictions, targets):
            return (predictions - targets) ** 2
        run = functools.partial(jaxfit.fit_boosting, X, X.prod(axis=1), loss, max_depth=2)
    """)
    is_rough = jax.config.read("jax_disable_most_optimizations")
    dying = textwrap.dedent(f"""
        jax.config.update("jax_disable_most_optimizations", {is_rough})
        jaxfit._boosting.start.SMALL_ROWS = {jaxfit._boosting.start.SMALL_ROWS}
        jaxfit._boosting.checkpoints._REST = -1
        die = lambda model: model.n_trees == 50 and signal.raise_signal(signal.SIGKILL)
        run(callback=die, checkpoint=sys.argv[1])
    """)
    command = [sys.executable, "-c", definitions + dying, path]
    assert subprocess.run(command, check=False).returncode == -9
    exec(definitions, names := {})
    seen = []
    assert_same_bits(names["run"](callback=seen.append, checkpoint=path), names["run"]())
    assert seen[0].n_trees == 50


def test_another_fit_is_refused_and_leaves_the_file_alone(X, y, path, monkeypatch):
    # The last rows lie in a block of their own.
    monkeypatch.setattr(hashes, "_BLOCK_BYTES", 1000)
    given = {"X": X, "y": y, "n_trees": 5}
    fit(**given, checkpoint=path)
    before, is_last = path.read_bytes(), np.arange(len(y)) == len(y) - 1
    changes = {"X": X[np.r_[:598, 599, 598]], "y": y[np.r_[:598, 599, 598]], "n_trees": 6}
    changes |= {"learning_rate": 0.2, "loss": losses.Huber(k=2), "key": jax.random.key(1)}
    for name, value in (changes | {"weights": 1.0 - is_last}).items():
        with pytest.raises(ValueError, match="the checkpoint of another fit"):
            fit(**given | {name: value}, checkpoint=path)
    assert path.read_bytes() == before


def test_a_full_disk_costs_neither_the_fit_nor_the_last_checkpoint(X, y, path, monkeypatch):
    def fill_disk(file=None, *_, **__):
        if file:
            file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    def free_disk(so_far):
        if so_far.n_trees == 50:
            monkeypatch.undo()

    with pytest.raises(FitInterrupted):
        fit(X, y, callback=interrupting(20), checkpoint=path)
    monkeypatch.setattr(checkpoints, "_REST", -1)
    monkeypatch.setattr("jaxfit._io.files._write_members", fill_disk)
    monkeypatch.setattr(tempfile, "TemporaryFile", fill_disk)
    for callback, n_saved in (None, 20), (free_disk, 100):
        with pytest.warns(UserWarning, match="No space.*goes on.*from round 20") as warned:
            assert_same_bits(fit(X, y, callback=callback, checkpoint=path), fit(X, y))
        assert len(warned) == 1
        assert jaxfit.load(path).n_trees == n_saved
        assert list(path.parent.iterdir()) == [path]


def test_a_checkpoint_with_any_one_value_changed_is_refused(X, y, path, rng):
    with pytest.raises(FitInterrupted):
        fit(X, y, callback=interrupting(20), checkpoint=path)
    for change, contents in mutations(path.read_bytes(), rng, 110):
        path.write_bytes(contents)
        with time_limit(), pytest.raises(ValueError, match=r"checksum|format|program's"):
            fit(X, y, checkpoint=path)
        assert path.read_bytes() == contents, change


def test_what_cannot_serve_as_a_checkpoint_is_refused(X, y, path):
    with pytest.raises(TypeError, match="must be the path of a file"):
        fit(X, y, checkpoint=True)
    with pytest.raises(FileNotFoundError, match="cannot be written"):
        fit(X, y, checkpoint=path / "fit.npz")
    with pytest.raises(TypeError, match="checkpoint cannot run under jit"):
        jax.eval_shape(lambda: fit_boosting(X, y, checkpoint=path))
    jaxfit.save(fit(X, y, n_trees=1), path)
    for contents in (path.read_bytes(), b"notes"):
        path.write_bytes(contents)
        with pytest.raises(ValueError, match="is no checkpoint"):
            fit(X, y, checkpoint=path)
        assert path.read_bytes() == contents
