"""Softmax over many classes."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxfit import losses
from jaxfit._boosting.output import scan_outputs
from jaxfit._data.rows import Rows
from jaxfit.sklearn import BoostingClassifier


@pytest.mark.parametrize("n_classes", [3, 40])
def test_each_class_sees_the_steps_of_those_before_it(rng, n_classes):
    logits, steps = rng.normal(size=(2, n_classes, 50)).astype(np.float32)
    logits[1, :5] += 200
    codes = rng.integers(n_classes, size=50)
    rows = Rows(codes.astype(np.float32), np.ones(50, np.float32), None)

    def step(raw, index, output):
        return raw.at[index].add(jnp.asarray(steps)[index]), output.derivatives()[0]

    ends, gradients = scan_outputs(step, losses.Softmax(n_classes), jnp.asarray(logits), rows)
    for k in range(n_classes):
        expected = special.softmax(logits.astype(float), axis=0)[k] - (codes == k)
        np.testing.assert_allclose(gradients[k], expected, atol=1e-6)
        logits[k] += steps[k]
    np.testing.assert_array_equal(ends, logits)


def test_thousands_of_classes_are_refused_at_once(rng):
    with pytest.raises(ValueError, match="4,800 classes, and the limit is 1,000"):
        BoostingClassifier().fit(rng.normal(size=(10_000, 2)), np.arange(10_000) % 4800)
