"""Fits across two real processes on loopback, each of which holds only its own rows.

This file is also the program that each process runs. To add a case, add a function to `CASES`,
or to `OWN_CASES`. Last of all the second process dies in the midst of a fit.
"""

import contextlib
import functools
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfit
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

pytestmark = pytest.mark.slow

LOOPBACK = "127.0.0.1"
ROWS_EACH = 40
NEW_ROWS = np.linspace(-1, 1, 15).reshape(5, 3)


def linear(X, y, mesh):
    fit = jaxfit.fit_linear(X, y, mesh=mesh)
    with pytest.raises(ValueError, match="y must be finite"):
        jaxfit.fit_linear(X, jax.numpy.where(y > 15, np.inf, y), mesh=mesh)
    if mesh is not None:
        own = 1.0 + jax.process_index()
        with pytest.raises(ValueError, match=r"different values of loss, l2\."):
            jaxfit.fit_linear(X, y, jaxfit.losses.Huber(own), l2=own, mesh=mesh)
    return fit.coef, fit.scale, fit.stderr, fit.predict(NEW_ROWS), (fit.predict(X) - y).sum()


def boosting(X, y, mesh):
    options = {"n_trees": 300, "max_depth": 2, "subsample": 0.8, "validation": (X, y)}
    model = jaxfit.fit_boosting(X, y, jaxfit.losses.Squared(), mesh=mesh, **options)
    if mesh is not None:
        own = jax.process_index()
        with pytest.raises(ValueError, match=r"different values of key, n_trees\."):
            jaxfit.fit_boosting(X, y, n_trees=5 + own, key=jax.random.key(own), mesh=mesh)
    return model.validation_loss, model.predict(NEW_ROWS), (model.predict(X) - y).sum()


def calibration(X, y, mesh):
    # Random folds would differ, since rows that are split over devices are not sorted for the deal.
    loss, (even, odd) = jaxfit.losses.Quantile(0.7), np.arange(len(y)).reshape(-1, 2).T
    config = jaxfit.tune_boosting(X, y, loss, cv=[(even, odd)], n_trees=3, max_depth=2, mesh=mesh)
    assert config.calibration != 0
    return (config.calibration,)


CASES = [linear, boosting, calibration]
"""Each takes `(X, y, mesh)`, and returns arrays that must equal those of one device."""


def table():
    """106 rows, sorted so that neither process's stand for all. The last column holds codes."""
    rng = np.random.default_rng(2)
    X = np.c_[np.sort(rng.normal(size=106)), rng.normal(size=106), np.arange(106) // 6]
    y = X @ [1, -2, 0] + X[:, 2] % 3 + rng.standard_t(2, 106)
    return X, y, rng.integers(0, 4, 106) * np.linspace(1, 30, 106)


def shares(mesh, cut, end, *arrays):
    """The first process has the rows up to `cut`, and the second those from there to `end`."""
    own = slice(end) if mesh is None else [slice(cut), slice(cut, end)][jax.process_index()]
    return [array[own] for array in arrays]


def own_linear(mesh):
    X, y, weights = table()
    # Some clusters lie on both processes, and some on one.
    clusters = np.array([f"school {i // 20 + i % 2}" for i in range(106)])
    columns = X, y, weights, np.arange(106) % 3, np.sin(y), clusters

    def fit(X, y, *more):
        rows = dict(zip(("sample_weight", "frequency", "offset", "clusters"), more, strict=True))
        fit = jaxfit.fit_linear(X, y, mesh=mesh, **rows)
        return np.r_[fit.coef, fit.intercept, fit.scale, fit.stderr]

    uneven, one_empty = shares(mesh, 27, 80, *columns), shares(mesh, 0, 53, *columns)
    return fit(*uneven), fit(*one_empty), fit(*columns)


def own_mm(mesh):
    X, y = shares(mesh, 53, 80, *table()[:2])
    fit = jaxfit.fit_mm(X[:, :2], y, mesh=mesh)
    return fit.coef, fit.scale


def own_line(mesh):
    X, y = shares(mesh, 27, 80, *table()[:2])
    line = jaxfit.train_huber(X[:, 1], y, 1.0, 0.5, 1000, mesh=mesh)
    return line.slope, line.intercept


def own_timestamps(mesh):
    """In float32, which needs one centre for all. The second process holds integers."""
    X, y, _ = table()
    X, y = shares(mesh, 27, 80, np.round(10 * X) + 1.7e9, y + 1e9)
    X = X.astype(int) if jax.process_index() else X
    with jax.enable_x64(False):
        fit = jaxfit.fit_linear(X, y, jaxfit.losses.Squared(), mesh=mesh)
        return fit.coef, fit.predict(10 * NEW_ROWS + 1.7e9) - 1e9


def in_order(predictions, targets):
    """A metric that would notice any padding, and rows that have changed places."""
    return (jax.numpy.abs(predictions - targets) * np.linspace(1, 2, 26)).mean()


def boosted(mesh, cut=27, end=80, **options):
    X, y, weights = table()
    held_out = np.arange(106) % 4 == 3
    validation = shares(mesh, 21, 26, X[held_out], y[held_out])
    X, y, weights = shares(mesh, cut, end, X[~held_out], y[~held_out], weights[~held_out])
    options = {"n_trees": 60, "patience": 25, "validation": validation} | options
    options |= {"max_depth": 2, "max_bins": 16, "categorical": [2], "subsample": 0.8}
    return jaxfit.fit_boosting(X, y, sample_weight=weights, metric=in_order, mesh=mesh, **options)


def own_boosting(mesh):
    models = boosted(mesh), boosted(mesh, 0, 53)
    assert all(model.n_trees > 5 for model in models)
    parts = [(m.validation_metric, m.train_loss, m.predict(table()[0])) for m in models]
    return [np.nan_to_num(own) for part in parts for own in part]


def own_tuning(mesh):
    """Some groups lie on both processes."""
    X, y, groups = shares(mesh, 27, 80, *table()[:2], np.arange(106) % 13)
    # A line alone would leave the trees nothing to learn.
    y = y + 10 * (X[:, 1] > 0) * X[:, 1]
    # Each sum over processes is slow, and squared loss takes the fewest.
    options = {"max_depth": 2, "learning_rate": 0.5, "min_leaf_weight": 3, "mesh": mesh}
    config = jaxfit.tune_boosting(X, y, jaxfit.losses.Squared(), groups=groups, cv=2, **options)
    assert config.n_trees > 1
    return config.n_trees, config.oblivious, config.linear_start, config.cuts_per_tree


OWN_CASES = {
    own_tuning: 1e-9,
    own_boosting: 1e-9,
    own_line: 1e-9,
    own_timestamps: 1e-4,
    own_linear: 1e-9,
    own_mm: 1e-8,
}
"""As `CASES`, with their tolerances, but each takes `mesh` and passes host arrays."""


def refusals(mesh):
    """Each fault is on the second process alone."""
    (X, y), is_second = shares(mesh, 27, 80, *table()[:2]), jax.process_index() == 1
    gap = np.where(is_second & (np.arange(len(y)) == 3), np.nan, y)
    for fitter in (jaxfit.fit_linear, jaxfit.fit_mm, jaxfit.fit_boosting):
        with pytest.raises(ValueError, match=r"(?s)y\[3\] is nan.*On process 1"):
            fitter(X, gap, mesh=mesh)
    with pytest.raises(ValueError, match=r"(?s)y\[3\] is nan.*On process 1"):
        jaxfit.train_huber(X[:, 0], gap, 1.0, 0.5, 1000, mesh=mesh)
    with pytest.raises(ValueError, match=r"(?s)column 0 holds nan in row 3.*On process 1"):
        jaxfit.fit_linear(X + gap[:, None], y, mesh=mesh)
    with pytest.raises(ValueError, match=r"(?s)In validation, y must be finite.*On process 1"):
        jaxfit.fit_boosting(X, y, validation=(X, gap), mesh=mesh)
    with pytest.raises(ValueError, match=r"3 column\(s\) on process 0, but 2 column"):
        jaxfit.fit_boosting(X[:, is_second:], y, mesh=mesh)
    with pytest.raises(ValueError, match="sample_weight has None on process 0"):
        jaxfit.fit_linear(X, y, sample_weight=y**2 if is_second else None, mesh=mesh)
    with pytest.raises(ValueError, match="Only some processes were given validation"):
        jaxfit.fit_boosting(X, y, validation=(X, y) if is_second else None, mesh=mesh)
    with pytest.raises(ValueError, match="X has no rows"):
        jaxfit.fit_linear(X[:0], y[:0], mesh=mesh)
    with pytest.raises(ValueError, match="pass the global arrays as arguments"):
        jax.jit(lambda: jaxfit.fit_linear(X, y, mesh=mesh).coef)()
    for estimator in (BoostingRegressor, BoostingClassifier, RobustRegressor):
        with pytest.raises(ValueError, match="its own encoding"):
            estimator().fit(X, y > 0, mesh=mesh)


def watching(mesh, folder):
    """What happens on the second process stops both, and a checkpoint takes both up again."""
    process, whole = jax.process_index(), boosted(mesh)
    # As on hosts that share no disk.
    path = Path(folder, f"checkpoint {process}")

    def on_second(n_rounds, action):
        calls = itertools.count(1)
        return (lambda _: 10 * next(calls) == n_rounds and action()) if process else None

    assert boosted(mesh, callback=on_second(10, lambda: True)).n_trees <= 10 < whole.n_trees
    with pytest.raises(OSError, match="On process 1"):
        boosted(mesh, callback=on_second(10, Path(folder, "absent").read_text), checkpoint=path)
    assert path.exists() == (process == 0)
    ctrl_c = functools.partial(signal.raise_signal, signal.SIGINT)
    with pytest.raises(jaxfit.FitInterrupted):
        boosted(mesh, callback=on_second(20, ctrl_c), checkpoint=path)
    seen = []
    resumed = boosted(mesh, callback=seen.append, checkpoint=path)
    assert seen[0].n_trees > 10
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    with pytest.raises(ValueError, match="the checkpoint of another fit"):
        boosted(mesh, 26, 79, checkpoint=path)


def own_rows(process):
    rng = np.random.default_rng(process)
    X = rng.normal(size=(ROWS_EACH, 3)) + process
    outliers = 20 * (np.arange(ROWS_EACH) % 10 == 0)
    return X, X @ [1, -2, 0.5] + rng.normal(size=ROWS_EACH) + outliers


def run_case(case, *arguments):
    return np.concatenate([np.asarray(result).ravel() for result in case(*arguments)])


def work(process, port, folder):
    # Gloo would listen on the address of the host's name, and JAX has no public option for it.
    from jaxlib import _jax

    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    _jax.make_gloo_tcp_collectives = gloo
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    # As on hosts that share no disk, each process compiles for itself.
    jax.config.update("jax_enable_compilation_cache", False)
    # A shell's background jobs ignore the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        initialization_timeout=300,
        heartbeat_timeout_seconds=20,
    )
    mesh = jax.make_mesh((4,), ("data",))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    X, y = (jax.make_array_from_process_local_data(rows, part) for part in own_rows(process))
    refusals(mesh)
    watching(mesh, folder)
    results = {case.__name__: run_case(case, mesh) for case in OWN_CASES}
    results |= {case.__name__: run_case(case, X, y, mesh) for case in CASES}
    np.savez(Path(folder, f"{process}.npz"), **results)

    calls = itertools.count(1)

    def die(_):
        if process == 1 and next(calls) == 2:
            signal.raise_signal(signal.SIGKILL)

    boosted(mesh, callback=die, checkpoint=Path(folder, "last"))


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """The folder of the two processes, and their exit codes, or None for one that hung."""
    folder = tmp_path_factory.mktemp("processes")
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(jaxfit.__file__).parents[1])}
    with (folder / "log").open("w") as log:
        commands = ([sys.executable, __file__, str(i), str(port), folder] for i in range(2))
        workers = [subprocess.Popen(c, env=environment, stdout=log, stderr=log) for c in commands]
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                workers[1].wait(timeout=1800)
                workers[0].wait(timeout=300)
            codes = [worker.poll() for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    return folder, codes


@pytest.fixture(scope="module")
def results(ended):
    paths = [ended[0] / f"{i}.npz" for i in range(2)]
    assert all(path.exists() for path in paths), (ended[0] / "log").read_text()
    return [dict(np.load(path)) for path in paths]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_fit_of_one_device(case, results, float64):
    X, y = map(np.concatenate, zip(own_rows(0), own_rows(1), strict=True))
    first, second = (result[case.__name__] for result in results)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, run_case(case, X, y, None), 0, 1e-9, equal_nan=False)


@pytest.mark.parametrize("case", OWN_CASES)
def test_processes_may_hold_any_number_of_rows(case, results, float64):
    first, second = (result[case.__name__] for result in results)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, run_case(case, None), 0, OWN_CASES[case], equal_nan=False)


def test_when_a_process_dies_the_other_fails_and_leaves_a_checkpoint(ended, results):
    folder, (survivor, killed) = ended
    assert killed == -signal.SIGKILL
    assert survivor not in (0, None), (folder / "log").read_text()
    assert 0 < jaxfit.load(folder / "last").n_trees <= 20


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
