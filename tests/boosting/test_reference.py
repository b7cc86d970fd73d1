"""`fit_boosting` against the brute-force algorithm in `reference.py`."""

import itertools

import jax
import numpy as np
import pytest
import reference
from scipy import special

from jaxfit import fit_boosting, losses

N = 150
LOSSES = {
    "squared": (losses.Squared(), reference.Squared()),
    "absolute": (losses.Absolute(), reference.Absolute()),
    "huber": (losses.Huber(), reference.Huber()),
    "huber_fixed": (losses.Huber(0.7), reference.Huber(0.7)),
    "logistic": (losses.Logistic(), reference.Logistic()),
}
FORMS = [
    (1, "tree", "float64"),
    (3, "tree", "float32"),
    (3, "leaf", "float32"),
    (3, "leaf", "float64"),
]
# Each entry is one compilation, so the quick run takes few.
QUICK = [("huber", 3, "leaf", "float32")]
MATRIX = [
    pytest.param(name, *form, marks=() if (name, *form) in QUICK else pytest.mark.slow)
    for name, form in itertools.product(LOSSES, FORMS)
]


def table(rng, n):
    X = rng.normal(size=(n, 4))
    X[:, 2] = rng.integers(0, 5, n)
    X[rng.random(n) < 0.2, 1] = np.nan
    return X


def problem(rng, name, dtype):
    X = table(rng, N)
    signal = 2 * np.sin(2 * X[:, 0]) + np.nan_to_num(X[:, 1], nan=1.5) * (X[:, 2] - 1.5)
    y = rng.random(N) < special.expit(signal) if name == "logistic" else signal + 3
    if name != "logistic":
        y = y + 0.5 * rng.standard_t(2, N)
    return X.astype(dtype), y.astype(dtype)


@pytest.mark.parametrize("variant", ["plain", "penalised", "weighted", "with rules"])
@pytest.mark.parametrize(("name", "depth", "line_search", "precision"), MATRIX)
def test_matches_brute_force(rng, name, depth, line_search, precision, variant):
    X, y = problem(rng, name, precision)
    if name == "logistic" and variant == "plain":
        # Without a penalty, a leaf of one class has its minimum at infinity.
        y = 0.05 + 0.9 * y
    counts = rng.integers(0, 4, N) if variant == "weighted" else np.ones(N, int)
    unseen = table(rng, N).astype(precision)
    unseen[:10, 0] = np.nan
    X_new = np.concatenate([X, unseen])
    options = {
        "n_trees": 6,
        "learning_rate": 0.6,
        "max_depth": depth,
        "line_search": line_search,
        "min_leaf_weight": {"plain": 1, "penalised": 8, "weighted": 5, "with rules": 4}[variant],
        "l2": {"plain": 0, "penalised": 2.5, "weighted": 0.3, "with rules": 1}[variant],
    }
    ours, theirs = LOSSES[name]
    has_rules, rows = variant == "with rules", (X.repeat(counts, 0), y.repeat(counts))
    expected = reference.boost(*rows, theirs, X_new, has_rules=has_rules, **options)
    # The reference leaves out the rules that are random, or that only break ties.
    options |= {"gain_jitter": 0, "kink_width": 0}
    if not has_rules:
        options |= {"scale_widening": 0, "leaf_guard": 0, "standard_errors": 0}
    stages = special.expit(expected.stages) if name == "logistic" else expected.stages

    tolerance = {"float32": 2e-5, "float64": 1e-10}[precision]
    close = {"rtol": tolerance, "atol": tolerance}
    with jax.enable_x64(precision == "float64"):
        model = fit_boosting(X, y, ours, frequency=counts, **options)
        assert model.predict(X_new).dtype == precision
        np.testing.assert_allclose(model.staged_predict(X_new), stages, **close)
        np.testing.assert_allclose(model.predict(X_new), stages[-1], **close)
        np.testing.assert_allclose(model.predict_raw(X_new), expected.stages[-1], **close)
        np.testing.assert_allclose(model.train_loss, expected.train_loss, **close)
        np.testing.assert_allclose(model.feature_importances, expected.importances, **close)

        start = model.with_params({**model.params, "leaves": 0 * model.params["leaves"]})
        labels = y.repeat(counts).astype(np.float64)
        best = theirs.constant(labels, reference.scale_of(labels - np.median(labels)))
        np.testing.assert_allclose(start.predict_raw(X_new), best, **close)


@pytest.mark.parametrize(
    "name", ["huber", *(pytest.param(n, marks=pytest.mark.slow) for n in ("squared", "logistic"))]
)
def test_the_default_booster_matches_brute_force(rng, dtype, name):
    X, y = problem(rng, name, dtype)
    if name == "logistic":
        # With one column, the random factors on the gains decide nothing.
        X = X[:, :1]
    else:
        # A light leaf of outliers meets the guard on far steps.
        y[np.argsort(X[:, 3])[:16]] += 40
    ours, theirs = LOSSES[name]
    expected = reference.boost(X, y, theirs, X, n_trees=20)
    stages = special.expit(expected.stages) if name == "logistic" else expected.stages
    tolerance = {np.float32: 2e-5, np.float64: 1e-10}[dtype]
    found = fit_boosting(X, y, ours).staged_predict(X)[:20]
    np.testing.assert_allclose(found, stages, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("line_search", ["leaf", "tree"])
@pytest.mark.parametrize("l2", [0, 1, 50])
def test_l2_shrinks_a_squared_loss_leaf_by_its_weight(float64, rng, l2, line_search):
    group = np.arange(N) % 3
    X, y = np.tile(group[:, None], 4).astype(float), group**2 + rng.normal(size=N)
    weights = rng.uniform(0.5, 1.5, N) * (1 + group)
    options = {"n_trees": 6, "learning_rate": 1, "max_depth": 3, "min_leaf_weight": 1, "l2": l2}
    model = fit_boosting(
        X, y, losses.Squared(), sample_weight=weights, line_search=line_search, **options
    )

    mean, W = np.average(y, weights=weights), np.bincount(group, weights)
    full_steps = np.bincount(group, weights * (y - mean)) / W
    steps = full_steps * W / (W + l2)
    expected = mean + steps - np.average(steps, weights=W)
    np.testing.assert_allclose(model.staged_predict(X)[0], expected[group], rtol=1e-12)


@pytest.mark.parametrize("q", [0.03, 0.5, 0.9])
@pytest.mark.extended
def test_each_leaf_steps_to_the_weighted_quantile_of_its_residuals(rng, dtype, q):
    """The leaves' values span four orders of magnitude, and many are tied."""
    groups, weights = rng.integers(0, 4, 1000), rng.uniform(0.5, 2, 1000)
    y = np.round(rng.standard_t(2, 1000), 1) * 30.0**groups + (groups + 1) * 30.0**groups
    y, options = dtype(y), {"n_trees": 1, "learning_rate": 1, "l2": 0, "leaf_guard": 0}
    model = fit_boosting(
        groups, y, losses.Quantile(q), sample_weight=weights, max_depth=3, **options
    )
    predictions = np.asarray(model.predict(groups))
    # A prediction is the sum of the targets' centre, the best constant and a step.
    start = np.abs(np.quantile(y, [0.5, q], weights=weights, method="inverted_cdf")).sum()
    assert len(np.unique(predictions)) > 1
    for value in np.unique(predictions):
        rows = predictions == value
        expected = np.quantile(y[rows], q, weights=weights[rows], method="inverted_cdf")
        assert abs(value - expected) <= 4 * np.finfo(dtype).eps * (start + abs(expected))
