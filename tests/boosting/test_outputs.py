"""Boosting with several outputs, and with the likelihoods of positive amounts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from boosting_tools import LOGISTIC, N, assert_close, error, fit, fitted, predict, signal, slow
from scipy import special, stats
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from jaxfit import fit_boosting, losses

pytestmark = slow
SOFTMAX, NORMAL = losses.Softmax(3), losses.Normal()
QUANTILES = losses.Quantile([0.4, 0.5, 0.6])


def chances(X):
    return special.softmax(np.column_stack([signal(X), 2 * X[:, 2], np.full(len(X), -1)]), axis=1)


@pytest.fixture
def classes(rng, X):
    return (rng.random((N, 1)) > chances(X).cumsum(axis=1)).sum(axis=1)


def log_loss(truth, predicted):
    return -(truth * np.log(predicted)).sum(axis=1).mean()


def test_softmax_is_as_accurate_as_scikit_learn(X, classes, X_new):
    model = fit(X, classes, SOFTMAX)
    found = predict(model, X_new)
    peer = HistGradientBoostingClassifier(max_depth=6, l2_regularization=1).fit(X, classes)
    assert log_loss(chances(X_new), found) < log_loss(chances(X_new), peer.predict_proba(X_new))
    assert_close(found, special.softmax(model.predict_raw(X_new), axis=1), 1e-6)
    assert_close(special.softmax(model.params["base"]), np.bincount(classes) / N, 1e-5)
    assert_close(model.train_loss[-1], log_loss(np.eye(3)[classes], predict(model, X)))


def test_the_shapes_of_several_outputs(X, classes):
    model = fit(X, classes, SOFTMAX)
    assert jax.tree.map(jnp.shape, model.params) == {"base": (3,), "leaves": (100, 3, 64)}
    stages = model.staged_predict(X)
    assert stages.shape == (100, N, 3)
    assert_close(stages[-1], model.predict(X), 1e-5)
    assert_close(model.feature_importances.sum(), 1, 1e-6)


@pytest.mark.parametrize("present", [[1], [0, 2]])
def test_a_class_that_never_occurs_has_a_tiny_chance(X, present):
    y = np.where(X[:, 0] > 0, present[0], present[-1])
    model = fit(X, y, SOFTMAX)
    assert np.isfinite(model.predict_raw(X)).all()
    absent = np.delete(predict(model, X), present, axis=1)
    # Zero would make the log loss of a fold that lacks a rare class infinite.
    assert 1e-20 < absent.min() <= absent.max() < 1e-4
    assert (predict(model, X).argmax(axis=1) == y).mean() > 0.99


def test_softmax_never_overshoots(X, classes):
    history = fit(X, classes, SOFTMAX, learning_rate=1).train_loss
    assert (np.diff(history) <= 1e-6).all()


@pytest.mark.parametrize("link", ["softmax", "identity"])
def test_a_users_softmax_gets_integer_labels_and_the_same_trees(X, classes, link, float64):
    own = losses.Custom(optax.softmax_cross_entropy_with_integer_labels, n_outputs=3, link=link)
    model = fit(X, classes, own)
    stages = model.staged_predict(X)[:5]
    stages = special.softmax(stages, axis=-1) if link == "identity" else stages
    built_in = fit(X, classes, SOFTMAX)
    assert_close(stages, built_in.staged_predict(X)[:5], 1e-9)
    assert_close(model.train_loss, built_in.train_loss, 1e-9)


def test_a_plain_function_of_log_odds_is_logistic(rng, X, float64):
    y = rng.random(N) < special.expit(signal(X) - 2)
    own, built_in = fit(X, y, optax.sigmoid_binary_cross_entropy), fit(X, y, LOGISTIC)
    assert_close(own.predict(X), built_in.predict_raw(X), 1e-9)


def test_custom_applies_its_link_and_new_params_compile_nothing(rng, X, compilations):
    def scaled_poisson(predictions, targets, factor):
        return jnp.exp(predictions) - factor * targets * predictions

    y = rng.poisson(np.exp(X[:, 0]))
    once = fitted(X, y, losses.Custom(scaled_poisson, link="log", params=(1.0,)))
    compilations.clear()
    twice = fitted(X, y, losses.Custom(scaled_poisson, link="log", params=(np.float64(2),)))
    assert compilations == []
    assert once.sum() == pytest.approx(y.sum(), rel=0.02)
    assert twice.sum() == pytest.approx(2 * y.sum(), rel=0.02)


def test_close_quantiles_never_cross(X, y, X_new):
    model = fit(X, y, QUANTILES)
    assert (np.diff(model.predict_raw(X_new), axis=1) < 0).any()
    assert (np.diff(model.predict(X_new), axis=1) >= 0).all()
    assert (np.diff(model.staged_predict(X_new), axis=2) >= 0).all()
    assert_close((y[:, None] <= predict(model, X)).mean(axis=0), QUANTILES.q, 0.05)


def test_each_of_several_quantiles_is_its_own_fit(X, y):
    together = fit(X, y + 1e3, QUANTILES).predict_raw(X)[:, 0]
    assert_close(together, fit(X, y + 1e3, losses.Quantile(0.4)).predict(X), 1e-3)


def spread(X):
    return np.exp(0.8 * X[:, 2] - 1)


def surprise(predicted, X):
    """The expected negative log-likelihood of new labels."""
    mean, deviation = predicted.T
    squares = ((mean - signal(X)) ** 2 + spread(X) ** 2) / deviation**2
    return (squares / 2 + np.log(deviation)).mean()


@pytest.fixture
def uneven(rng, X):
    return signal(X) + spread(X) * rng.normal(size=N)


def test_normal_learns_the_mean_and_the_spread(X, uneven, X_new):
    model = fit(X, uneven, NORMAL)
    base = model.with_params({**model.params, "leaves": 0 * model.params["leaves"]})
    assert_close(predict(base, X)[0], [uneven.mean(), uneven.std()])
    mean, deviation = predict(model, X).T
    assert_close(model.train_loss[-1], -stats.norm.logpdf(uneven, mean, deviation).mean())

    found = predict(model, X_new)
    assert error(found[:, 0], signal(X_new)) < 0.35
    even = np.column_stack([found[:, 0], np.full(N, np.sqrt((spread(X) ** 2).mean()))])
    assert surprise(found, X_new) < surprise(even, X_new)


def test_normal_finds_the_true_spread_given_enough_rows(rng, X_new):
    X = rng.normal(size=(10 * N, 3))
    model = fit_boosting(X, signal(X) + spread(X) * rng.normal(size=10 * N), NORMAL)
    assert stats.spearmanr(model.predict(X_new)[:, 1], spread(X_new)).statistic > 0.7


@pytest.mark.parametrize("n", [100, N])
def test_normal_intervals_cover_new_rows(rng, X, uneven, X_new, n):
    mean, deviation = predict(fit(X[:n], uneven[:n], NORMAL), X_new).T
    misses = signal(X_new) + spread(X_new) * rng.normal(size=N) - mean
    assert 0.9 < (np.abs(misses) < 1.96 * deviation).mean() < 0.995


@pytest.mark.parametrize("l2", [None, 1])
def test_normal_stays_finite_when_it_overfits(X, uneven, l2):
    assert np.isfinite(fitted(X, uneven, NORMAL, learning_rate=1, l2=l2)).all()


@pytest.mark.parametrize(("factor", "offset"), [(1e6, 0), (1e-6, 0), (1, 100), (1, 1e9)])
def test_normal_follows_the_units(X, uneven, factor, offset):
    plain = np.asarray(fit(X, uneven, NORMAL).staged_predict(X)[5])
    moved = np.asarray(fit(X, uneven * factor + offset, NORMAL).staged_predict(X)[5], np.float64)
    resolution = np.spacing(np.float32(offset))
    assert_close((moved[:, 0] - offset) / factor, plain[:, 0], 1e-4 + resolution)
    assert_close(moved[:, 1] / factor, plain[:, 1])


def test_normal_with_exact_rows(rng, X):
    assert_close(fitted(X, np.full(N, 7.0), NORMAL), np.tile([7, 0], (N, 1)), 1e-12)
    active = X[:, 0] > 0.5
    truth = np.where(active, 10 + 2 * X[:, 1], 0)
    mean = fitted(X, truth + active * 0.1 * rng.normal(size=N), NORMAL)[:, 0]
    assert error(mean[active], truth[active]) < 0.5
    assert error(mean[~active], 0) < 0.1


def test_a_users_normal_is_normal(X, uneven):
    def own(raw, y):
        return ((y - raw[:, 0]) * jnp.exp(-raw[:, 1])) ** 2 / 2 + raw[:, 1]

    y = 100 * uneven + 1000
    mean, log_spread = fit(X, y, losses.Custom(own, n_outputs=2)).staged_predict(X)[5].T
    expected = fit(X, y, NORMAL).staged_predict(X)[5]
    np.testing.assert_allclose(np.column_stack([mean, np.exp(log_spread)]), expected, rtol=1e-4)


AMOUNTS = {
    "gamma": (losses.Gamma(), lambda rng, mean: rng.gamma(2, mean / 2)),
    "poisson": (losses.Poisson(), lambda rng, mean: rng.poisson(mean)),
    "tweedie": (losses.Tweedie(1.5), lambda rng, mean: rng.gamma(rng.poisson(mean), 1)),
}


@pytest.mark.parametrize("name", AMOUNTS)
def test_amounts_with_an_exponential_mean(rng, X, X_new, name):
    loss, draw = AMOUNTS[name]
    y, truth = draw(rng, np.exp(X[:, 0] + X[:, 1])), X_new[:, 0] + X_new[:, 1]
    model = fit(X, y, loss)
    assert (np.diff(model.train_loss) < 0).all()
    assert_close(model.params["base"], np.log(y.mean()))
    peer = HistGradientBoostingRegressor("gamma" if name == "gamma" else "poisson", max_depth=6)
    peer_error = error(np.log(peer.fit(X, y).predict(X_new)), truth)
    assert error(model.predict_raw(X_new), truth) < 1.1 * peer_error

    for factor in 1e6, 1e-6:
        stages = fit(X, y * factor, loss).staged_predict(X)[:5] / factor
        np.testing.assert_allclose(stages, model.staged_predict(X)[:5], rtol=1e-4)


def test_a_users_loss_stays_within_its_domain(rng, X):
    mean = np.exp(1 + signal(X) / 2)
    for y in rng.poisson(mean), mean * rng.lognormal(0, 0.1, N):
        model = fit(X, y, identity_poisson)
        assert np.isfinite(model.train_loss).all()
        assert error(predict(model, X), mean) < 0.3 * mean.mean()


def identity_poisson(predictions, targets):
    return predictions - targets * jnp.log(predictions)


def test_a_high_quantile_learns_that_most_labels_are_zero(X):
    active = X[:, 0] > 0.52
    predictions = fitted(X, np.where(active, 5 + X[:, 1], 0), losses.Quantile([0.5, 0.9, 0.95]))
    assert_close(np.median(predictions[~active], axis=0), 0, 0.1)
