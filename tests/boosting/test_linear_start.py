"""The rules `linear_start` and `blend`: their values, their safety, and what works beside them."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from boosting_tools import HUBER, LOGISTIC, N, assert_close, error, slow
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge

import jaxfit
from jaxfit import fit_boosting, losses

SQUARED, SLOPES = losses.Squared(), np.array([2.0, -1.0, 0.5])
LINE = {"linear_start": True, "n_trees": 0}
BOTH = {"linear_start": True, "blend": True, "n_trees": 20, "max_depth": 3}


@pytest.fixture
def X(rng):
    """No value lies beyond the reach of its column, and no sum beyond its limits."""
    return rng.uniform(-1, 1, (N, 3))


def in_quarters(X):
    """Each column in quarters of its bulk. With 600 rows, that leaves out 12 at either end."""
    low, high = np.quantile(X, [0.02, 0.98], axis=0, method="averaged_inverted_cdf")
    return 4 * X / (high - low)


def test_with_squared_loss_it_is_a_ridge_regression(X, y, dtype):
    model = fit_boosting(X, y, SQUARED, l2=40, **LINE)
    expected = Ridge(40 + 3**2 / N).fit(in_quarters(X), y).predict(in_quarters(X))
    assert_close(model.predict(X), expected, 1e-4 if dtype is np.float32 else 1e-9)


@slow
def test_with_logistic_loss_it_is_a_penalised_logistic_regression(X, rng, dtype):
    labels = rng.logistic(size=N) < X @ SLOPES / 6
    found = np.asarray(fit_boosting(X, labels, LOGISTIC, l2=40, **LINE).predict(X))
    penalty = (40 + 3**2 / N) * np.mean(found * (1 - found))
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10)
    reference.fit(in_quarters(X), labels, sample_weight=np.full(N, 1 / penalty))
    assert_close(found, reference.predict_proba(in_quarters(X))[:, 1], 1e-5)


@slow
def test_with_cox_loss_it_has_the_slopes_of_statsmodels(X, rng):
    times, events = rng.exponential(np.exp(-X @ SLOPES / 5)), rng.random(N) < 0.8
    raw = fit_boosting(X, (times, events), losses.Cox(), l2=0, **LINE).predict_raw(np.eye(4, 3) / 2)
    assert_close(2 * (raw[:3] - raw[3]), sm.PHReg(times, X, events).fit().params, 2e-3)


@slow
@pytest.mark.parametrize("loss", [HUBER, losses.Absolute(), lambda F, y: jnp.hypot(1, F - y)])
def test_a_robust_loss_shields_it_from_huge_labels(X, rng, loss):
    y = X @ SLOPES + 0.1 * rng.normal(size=N) + rng.choice([-1e9, 0, 1e9], N, p=[0.05, 0.9, 0.05])
    assert error(fit_boosting(X, y, loss, **LINE).predict(X), X @ SLOPES) < 0.06


@slow
def test_each_class_gets_its_own_line(X, rng):
    logits = X / 2
    classes = (logits + rng.gumbel(size=(N, 3))).argmax(axis=1)
    found = fit_boosting(X, classes, losses.Softmax(3), l2=0, **LINE).predict(X)
    assert_close(found, sm.MNLogit(classes, sm.add_constant(X)).fit(disp=0).predict(), 2e-3)


@pytest.mark.parametrize("far", [1e3, -1e30, np.inf])
def test_a_far_value_stays_near_the_labels_even_where_columns_cancel(X, far):
    X[:, 1] = 20 * X[:, 0]
    X[:, 2] += X[:, 1]
    y = X[:, 2] - X[:, 1]
    model = fit_boosting(X, y, SQUARED, l2=0, **LINE)
    assert error(model.predict(X), y) < 0.1 * np.abs(y).mean()
    for column in [1], [2], [0, 1, 2]:
        typed = X.copy()
        typed[:, column] = far
        assert np.abs(model.predict(typed)).max() < 2


def test_a_few_far_values_in_the_fit_hardly_move_the_line(X):
    typed = X.copy()
    typed[:2, 0], typed[2, 1], typed[3:60, 2] = 1e12, -np.inf, np.nan
    model = fit_boosting(typed, X @ SLOPES, SQUARED, **LINE)
    assert error(model.predict(X), X @ SLOPES) < 0.05
    with_gap, at_mean = model.predict([[0, 0, np.nan], [0, 0, np.nanmean(typed[:, 2])]])
    assert with_gap == pytest.approx(at_mean, abs=1e-5)


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e-25, 1e25), (1e25, 1e-25)])
@slow
def test_units_do_not_matter(X, y, x_unit, y_unit):
    usual, scaled = fit_boosting(X, y, **BOTH), fit_boosting(X * x_unit, y * y_unit, **BOTH)
    assert error(scaled.predict(X * x_unit) / y_unit, usual.predict(X)) < 0.01
    assert_close(scaled.feature_importances, usual.feature_importances, 0.01)


def test_a_trend_in_timestamps_carries_on(X):
    X[:, 0] = 1.8e9 + np.arange(N)
    model = fit_boosting(X, np.arange(N), SQUARED, **LINE)
    assert_close(model.predict([[1.8e9 + 800, 0, 0]]), 800, 5)


@slow
def test_constraints_and_categories_hold(X, rng):
    X[:, 2] = rng.integers(4, size=N)
    model = fit_boosting(X, X @ SLOPES, SQUARED, monotone=[1, 1, 0], categorical=[2], **LINE)
    expected = Ridge(3 + 2**2 / N).fit(in_quarters(X)[:, :1], X @ SLOPES)
    assert_close(model.predict(X), expected.predict(in_quarters(X)[:, :1]))


@slow
def test_a_blend_is_the_mean_of_its_two_models(X, y):
    # Neither kind of tree draws random numbers here.
    shared = {"max_depth": 3, "retry_stalled_trees": False}
    first = {"linear_start": True, "oblivious": True, "min_leaf_weight": 5}
    blend = fit_boosting(
        X, y, SQUARED, n_trees=20, blend=True, blend_leaf_weight=50, **first, **shared
    )
    one, other = (
        fit_boosting(X, y, SQUARED, n_trees=10, learning_rate=0.2, **own, **shared).predict(X)
        for own in (first, {"min_leaf_weight": 50})
    )
    assert_close(blend.predict(X), (one + other) / 2)
    assert_close(blend.train_loss[-1], np.mean((blend.predict(X) - y) ** 2))


@slow
def test_every_way_to_fit_gives_one_model(X, y, tmp_path):
    expected = fit_boosting(X, y, **BOTH).predict(X)
    begun = fit_boosting(X, y, **BOTH | {"n_trees": 7})
    continued = fit_boosting(X, y, config=begun.config, n_trees=13, init=begun)
    np.testing.assert_array_equal(continued.predict(X), expected)
    fit_boosting(X, y, checkpoint=tmp_path / "fit", callback=lambda _: True, **BOTH)
    resumed = fit_boosting(X, y, checkpoint=tmp_path / "fit", **BOTH)
    np.testing.assert_array_equal(resumed.predict(X), expected)

    booster = jaxfit.Booster(X, **BOTH)
    state = jax.lax.fori_loop(0, 20, lambda _, state: booster.step(state, y), booster.init(y))
    assert_close(booster.finish(state).predict(X), state.predictions)
    assert error(state.predictions, expected) < 0.01
    assert error(fit_boosting(sparse.csr_array(X), y, **BOTH).predict(X), expected) < 0.01


@slow
def test_every_way_to_predict_gives_one_answer(X, y, rng, tmp_path):
    model = fit_boosting(X, y, validation=(X[:50], y[:50]), metric="mae", **BOTH)
    assert_close(model.validation_metric[-1], error(model.predict(X[:50]), y[:50]))
    rows = rng.choice([0, 0, 0.3, -0.7, 50, np.nan], (N, 3))
    expected = model.predict(rows)
    assert_close(jax.jit(model.predict)(rows), expected, 1e-5)
    assert_close(model.predict(sparse.csr_array(rows)), expected, 1e-5)
    assert_close(model.staged_predict(rows)[-1], expected, 1e-5)
    parts = jaxfit.explain(model, rows)
    assert_close(parts.base_values + parts.values.sum(axis=1), expected, 1e-5)
    jaxfit.save(model, tmp_path / "model")
    loaded = jaxfit.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(rows), expected)
    assert loaded.config == model.config


def test_its_shap_values_are_those_of_the_definition(X, y):
    model = fit_boosting(X, y, SQUARED, **LINE)

    def worth(known):
        return np.mean(np.asarray(model.predict(np.where(np.isin(range(3), known), X[0], X))))

    expected = np.zeros(3)
    for order in itertools.permutations(range(3)):
        expected[list(order)] += np.diff([worth(order[:k]) for k in range(4)]) / math.factorial(3)
    assert_close(jaxfit.explain(model, X[:1]).values[0], expected, 1e-5)


@slow
@pytest.mark.parametrize("blend", [False, True])
def test_importances_are_shares_of_the_variance_whichever_part_explains_it(X, blend):
    terms = np.c_[2 * X[:, 0], np.cos(np.pi * X[:, 1]), 0 * X[:, 2]]
    model = fit_boosting(X, terms.sum(axis=1), SQUARED, **BOTH | {"n_trees": 60, "blend": blend})
    assert_close(model.feature_importances, terms.var(axis=0) / terms.var(axis=0).sum(), 0.03)


def test_predict_has_the_slopes_as_its_gradient(X):
    model = fit_boosting(X, X @ SLOPES, SQUARED, l2=0, **LINE)
    gradients = jax.grad(lambda rows: model.predict(rows).sum())(jnp.array([[0.1, np.nan, 1e9]]))
    assert_close(gradients[0], [2, 0, 0], 1e-3)


@slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("loss", [SQUARED, HUBER, losses.Poisson()], ids=repr)
def test_the_gradient_of_a_fit_equals_finite_differences(X, y, rng, loss):
    X[0, 0] = np.nan

    @jax.jit
    def score(point):
        labels, weights, l2 = point
        options = BOTH | {"n_trees": 2, "max_depth": 1}
        model = fit_boosting(X, labels, loss, sample_weight=weights, l2=l2, **options)
        return jnp.sin(model.predict(X[:20])).sum()

    point = np.exp(y / 3), rng.uniform(0.5, 2, N), np.array(5.0)
    direction = [rng.normal(size=part.shape) for part in point]
    above, below = (
        score(tuple(part + step * way for part, way in zip(point, direction, strict=True)))
        for step in (1e-6, -1e-6)
    )
    slope = sum(map(jnp.vdot, jax.grad(score)(point), direction))
    assert slope == pytest.approx((above - below) / 2e-6, rel=1e-4)


@slow
def test_a_bad_lane_of_a_vmap_spoils_no_other(X, y):
    lanes = np.stack([y, np.where(np.arange(N) == 0, np.nan, y)])
    good, bad = jax.vmap(lambda y: fit_boosting(X, y, **BOTH).predict(X))(lanes)
    assert error(good, fit_boosting(X, y, **BOTH).predict(X)) < 0.01
    assert np.isnan(bad).all()


@slow
def test_a_mesh_gives_the_same_model(X, y, mesh):
    alone, split = (fit_boosting(X, y, mesh=own, **BOTH).predict(X) for own in (None, mesh))
    assert error(split, alone) < 0.01


def test_what_cannot_have_one_is_refused(X, y):
    with pytest.raises(ValueError, match="BinnedTable has lost its values"):
        fit_boosting(jaxfit.bin_table(X), y, **LINE)
    with pytest.raises(ValueError, match="which interactions would forbid"):
        fit_boosting(X, y, interactions=[], **LINE)
    with pytest.raises(ValueError, match="up to 512 columns"):
        fit_boosting(np.zeros((9, 513)), y[:9], **LINE)


def test_a_model_that_is_continued_keeps_its_start(X, y):
    for has_line in False, True:
        model = fit_boosting(X, y, SQUARED, n_trees=0, linear_start=has_line)
        again = fit_boosting(X, y, SQUARED, n_trees=0, linear_start=not has_line, init=model)
        assert again.config.linear_start == has_line
        np.testing.assert_array_equal(again.predict(X), model.predict(X))
