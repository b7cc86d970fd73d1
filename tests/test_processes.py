"""Fits across two real processes on loopback, each of which holds only its own rows.

This file is also the program that each process runs. To add a case, add a function to `CASES`.
"""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxfit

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


CASES = [linear, boosting]
"""Each takes `(X, y, mesh)`, and returns arrays that must equal those of one device."""


def own_rows(process):
    rng = np.random.default_rng(process)
    X = rng.normal(size=(ROWS_EACH, 3)) + process
    outliers = 20 * (np.arange(ROWS_EACH) % 10 == 0)
    return X, X @ [1, -2, 0.5] + rng.normal(size=ROWS_EACH) + outliers


def run_case(case, X, y, mesh):
    return np.concatenate([np.asarray(result).ravel() for result in case(X, y, mesh)])


def work(process, port, folder):
    # Gloo would listen on the address of the host's name, and JAX has no public option for it.
    from jaxlib import _jax

    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname=LOOPBACK)
    _jax.make_gloo_tcp_collectives = gloo
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        num_processes=2,
        process_id=process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{LOOPBACK}:{port}",
        initialization_timeout=60,
    )
    mesh = jax.make_mesh((4,), ("data",))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    X, y = (jax.make_array_from_process_local_data(rows, part) for part in own_rows(process))
    results = {case.__name__: run_case(case, X, y, mesh) for case in CASES}
    np.savez(Path(folder, f"{process}.npz"), **results)
    jax.distributed.shutdown()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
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
            failed = any(worker.wait(timeout=240) for worker in workers)
        except subprocess.TimeoutExpired:
            failed = True
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert not failed, (folder / "log").read_text()
    return [dict(np.load(folder / f"{i}.npz")) for i in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_fit_of_one_device(case, results, float64):
    X, y = map(np.concatenate, zip(own_rows(0), own_rows(1), strict=True))
    first, second = (result[case.__name__] for result in results)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, run_case(case, X, y, None), 0, 1e-9, equal_nan=False)


if __name__ == "__main__":
    work(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
