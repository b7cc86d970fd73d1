"""A long table's leaves are summed in blocks of rows. The reference sums all rows at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit import fit_boosting, losses
from jaxfit._boosting.output import Leaves

slow = pytest.mark.slow
N = 640
_draw = np.random.default_rng(0)
X, WEIGHTS = _draw.normal(size=(N, 3)), _draw.choice([0, 0.5, 1, 3], N)
# The steep group gives Huber's leaves scales of their own.
y = np.sin(2 * X[:, 0]) + 30 * (X[:, 1] > 1) + 0.1 * _draw.standard_t(2, N)


@pytest.fixture
def assert_same_in_blocks(monkeypatch):
    counts, count = [], Leaves._n_blocks

    def counted(leaves):
        counts.append(count(leaves))
        return counts[-1]

    def compare(run, dtype):
        with jax.default_device(jax.devices("cpu")[0]):
            expected = run()
            monkeypatch.setattr("jaxfit._boosting.output._MOST_ROWS_AT_ONCE", 0)
            monkeypatch.setattr(Leaves, "_n_blocks", counted)
            jax.clear_caches()
            found = run()
        assert max(counts) == 32
        # A line search stops within about the square root of the precision.
        tolerance = np.finfo(dtype).eps ** 0.5 * np.abs(expected).max()
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)

    yield compare
    jax.clear_caches()


def fitted(y, loss, **options):
    return fit_boosting(X, y, loss, n_trees=4, max_depth=3, learning_rate=0.5, **options).predict(X)


@slow
def test_huber(assert_same_in_blocks, dtype):
    assert_same_in_blocks(lambda: fitted(y, losses.Huber(), sample_weight=WEIGHTS), dtype)


@slow
@pytest.mark.parametrize(
    ("labels", "loss"),
    [(y, losses.Quantile(0.8)), (y > 0, losses.Logistic())],
    ids=["quantile", "logistic"],
)
def test_other_losses_with_frequencies(assert_same_in_blocks, float64, labels, loss):
    assert_same_in_blocks(lambda: fitted(labels, loss, frequency=2 * WEIGHTS), np.float64)


@slow
def test_a_gradient_on_a_mesh(assert_same_in_blocks, float64, mesh):
    slopes = jax.grad(lambda y: jnp.square(fitted(y, losses.Huber(), mesh=mesh)).mean())
    assert_same_in_blocks(lambda: slopes(y), np.float64)
