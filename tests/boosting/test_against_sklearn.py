"""With squared loss and a bin for every value, `fit_boosting` is scikit-learn's exact booster."""

import jax
import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingRegressor

from jaxfit import fit_boosting, losses

slow = pytest.mark.slow


@pytest.mark.parametrize("precision", ["float32", pytest.param("float64", marks=slow)])
@pytest.mark.parametrize(
    ("n", "p", "depth", "n_trees", "min_leaf"),
    [
        pytest.param(1000, 5, 1, 50, 1, id="stumps"),
        pytest.param(3000, 5, 12, 5, 1, id="depth 12", marks=slow),
        # Kernels change their method with the numbers of rows and of columns.
        pytest.param(60_001, 3, 5, 5, 20, id="long", marks=slow),
        pytest.param(4500, 35, 4, 5, 5, id="wide", marks=slow),
        pytest.param(2000, 6, 6, 30, 5, id="depth 6", marks=slow),
        pytest.param(600_000, 2, 8, 2, 20, id="several sums per histogram", marks=slow),
    ],
)
def test_same_training_predictions(rng, n, p, depth, n_trees, min_leaf, precision):
    X = (rng.integers(0, 255, (n, p)) / 64 - 2).astype(precision)
    signal = np.sin(2 * X + np.arange(p)) @ rng.uniform(0.5, 1, p) + X[:, 0] * X[:, -1]
    y = (10 + signal + 0.3 * rng.normal(size=n)).astype(precision)
    shared = {"learning_rate": 0.3, "max_depth": depth}
    theirs = GradientBoostingRegressor(
        n_estimators=n_trees, min_samples_leaf=min_leaf, random_state=0, **shared
    ).fit(X, y)

    with jax.enable_x64(precision == "float64"):
        ours = fit_boosting(
            X, y, losses.Squared(), n_trees=n_trees, min_leaf_weight=min_leaf, l2=0, **shared
        )
        np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=0, atol=1e-4 * y.std())
        np.testing.assert_allclose(ours.train_loss, theirs.train_score_, rtol=1e-4)
