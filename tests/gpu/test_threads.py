"""The kernels with several threads to a block, and several blocks at once.

CI runs this under the thread sanitizer too.
"""

import jax
import numpy as np
import pytest

import jaxfit
from jaxfit._kernels.choice import cuda_on_cpu
from jaxfit._kernels.gpu import check, levels
from jaxfit._kernels.gpu.check import TRIALS

pytestmark = pytest.mark.slow


def assert_same_bits_on_many_threads(driver, work):
    alone = jax.device_get(work())
    driver.stand_in_threads(3, 2)
    try:
        together = jax.device_get(work())
    finally:
        driver.stand_in_threads(1, 1)
    jax.tree.map(np.testing.assert_array_equal, together, alone)


@pytest.mark.parametrize("name", TRIALS)
def test_each_kernel(driver, dtype, name):
    run, arguments, _ = TRIALS[name](np.dtype(dtype))
    compiled = jax.jit(run)
    assert_same_bits_on_many_threads(driver, lambda: compiled(*arguments))


def test_a_whole_fit_with_levels_in_batches(driver, rng, monkeypatch):
    monkeypatch.setattr(levels, "_HISTOGRAM_BYTES", 0)
    monkeypatch.setattr(check, "fault", lambda *_: None)
    X = rng.integers(0, 30, (9000, 3)).astype(np.float32)
    y = X[:, 0] * (X[:, 2] % 3) + rng.standard_t(3, len(X))

    def fitted():
        model = jaxfit.fit_boosting(X, y, n_trees=2, max_depth=5, max_bins=32, categorical=[2])
        return model, model.predict(X)

    with cuda_on_cpu(True):
        assert_same_bits_on_many_threads(driver, fitted)
