"""The limits on a fit's size. Only shapes are traced, so nothing is allocated."""

import jax
import numpy as np
import pytest

from jaxfit import fit_boosting, fit_linear, train_huber


def shapes(n, p):
    return jax.ShapeDtypeStruct((n, p), "float32"), jax.ShapeDtypeStruct((n,), "float32")


def test_the_limit_is_the_devices_own():
    with pytest.raises(ValueError, match=r"GiB of rows.*the device has \d+\.\d GiB"):
        jax.eval_shape(fit_boosting, *shapes(10**9, 10**4))


@pytest.mark.slow
@pytest.mark.parametrize("wrapped", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_gradient_counts_the_rounds_that_it_keeps(small_device, wrapped):
    @wrapped
    def last_loss(X, y):
        return fit_boosting(X, y, n_trees=500).train_loss[-1]

    assert jax.eval_shape(last_loss, *shapes(10**6, 3)).shape == ()
    with pytest.raises(ValueError, match=r"5\.6 GiB of rounds kept for a gradient"):
        jax.eval_shape(jax.grad(last_loss, 1), *shapes(10**6, 3))


@pytest.mark.parametrize("fit", [fit_boosting, fit_linear, lambda x, y: train_huber(x, y, 1, 1, 1)])
def test_more_rows_than_int32_numbers_are_refused(fit):
    with pytest.raises(ValueError, match="has 2,147,483,648 rows, and the limit is"):
        jax.eval_shape(fit, *shapes(2**31, 1))


@pytest.mark.parametrize("name", ["y", "sample_weight"])
@pytest.mark.slow
def test_jit_around_vmap_may_close_over_a_numpy_array(name):
    X, lanes = np.arange(10.0), np.ones((2, 10))

    def losses_of(lane):
        return fit_boosting(X, **{"y": X, name: lane}, n_trees=1).train_loss

    assert jax.jit(lambda: jax.vmap(losses_of)(lanes)).eval_shape().shape == (2, 1)
