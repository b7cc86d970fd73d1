"""Boosting with the user's own losses, and with those that have a link."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from boosting_tools import (
    ABSOLUTE,
    HUBER,
    LOGISTIC,
    N,
    assert_close,
    error,
    fit,
    fitted,
    predict,
    signal,
    slow,
)
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier

from jaxfit import ConvergenceWarning, Status, losses


def own_squared(predictions, targets):
    return (predictions - targets) ** 2


def own_absolute(predictions, targets):
    return jnp.abs(targets - predictions)


def own_pinball(predictions, targets):
    r = targets - predictions
    return jnp.maximum(0.8 * r, -0.2 * r)


def own_poisson(predictions, targets):
    return jnp.exp(predictions) - targets * predictions


OWN_HUBER = losses.Residual(lambda u: losses.huber(u, 1.345))
COPIES = [
    pytest.param(own_absolute, ABSOLUTE, id="absolute", marks=slow),
    pytest.param(own_squared, losses.Squared(), id="squared", marks=slow),
    pytest.param(own_pinball, losses.Quantile(0.8), id="pinball", marks=slow),
]


@pytest.mark.parametrize(("factor", "offset"), [(1, 1000), (100, 0), (1e-6, 0)])
@pytest.mark.parametrize(("own", "built_in"), COPIES)
def test_a_users_copy_of_a_loss_is_as_accurate(X, y, X_new, own, built_in, factor, offset):
    ours, theirs = (
        (predict(fit(X, y * factor + offset, loss), X_new) - offset) / factor
        for loss in (built_in, own)
    )
    assert error(theirs, signal(X_new)) < 1.1 * error(ours, signal(X_new))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize(("own", "built_in"), COPIES)
def test_a_users_loss_learns_from_tied_labels(X, own, built_in, offset, sign):
    # JAX's `abs` slopes upwards at zero, so an exact row looks like one that is too low or high.
    y = offset + sign * np.digitize(X[:, 0], [0.5, 1.2])
    assert error(fitted(X, y, own), y) < error(fitted(X, y, built_in), y) + 0.01


@pytest.mark.parametrize(
    "loss", [HUBER, pytest.param(optax.huber_loss, marks=slow)], ids=["Huber", "optax"]
)
def test_huber_ignores_shifted_labels(rng, X, y, X_new, loss):
    dirty = y + 1000 * (rng.random(N) < 0.05)
    assert error(predict(fit(X, dirty, loss), X_new), signal(X_new)) < 0.45


@slow
def test_optax_huber_is_huber_with_a_fixed_threshold(X, y):
    ours, theirs = (fit(X, y, loss) for loss in (losses.Huber(1.0), optax.huber_loss))
    assert_close(theirs.staged_predict(X)[:10], ours.staged_predict(X)[:10])
    np.testing.assert_allclose(theirs.train_loss, ours.train_loss, rtol=0.02)


@slow
@pytest.mark.parametrize("typical", [0.3, 1, 60, 5000])
def test_a_users_loss_on_the_log_scale(rng, X, typical):
    log_mean = np.log(typical) + X[:, 0] + X[:, 1]
    y = rng.poisson(np.exp(log_mean))
    model = fit(X, y, own_poisson)
    assert model.params["base"] == pytest.approx(np.log(y.mean()), abs=1e-4)
    assert error(np.exp(predict(model, X)), np.exp(log_mean)) < 0.6 * y.mean()


@slow
def test_a_loss_without_a_minimum_warns(X, y):
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model = fit(X, y, lambda predictions, targets: predictions - targets)
    assert model.status == Status.DIVERGED
    assert np.isnan(predict(model, X)).all()


def test_logistic_with_a_rare_class_is_not_overconfident(rng, X, X_new):
    chance, chance_new = (special.expit(2 * table[:, 0] - 4) for table in (X, X_new))
    y = rng.random(N) < chance

    def log_loss(p):
        return -np.mean(chance_new * np.log(p) + (1 - chance_new) * np.log1p(-p))

    peer = HistGradientBoostingClassifier(max_depth=6, l2_regularization=1).fit(X, y)
    ours = log_loss(predict(fit(X, y, LOGISTIC), X_new))
    assert ours < min(log_loss(y.mean()), 1.05 * log_loss(peer.predict_proba(X_new)[:, 1]))


def test_logistic_gives_probabilities(rng, X, X_new):
    model = fit(X, rng.random(N) < special.expit(signal(X)), LOGISTIC)
    assert_close(model.predict(X_new), special.expit(model.predict_raw(X_new)), 1e-6)
    assert error(predict(model, X_new), special.expit(signal(X_new))) < 0.15


@pytest.mark.parametrize("label", [0, 1])
def test_logistic_with_one_class(X, label):
    model = fit(X, np.full(N, label), LOGISTIC)
    assert np.isfinite(model.predict_raw(X)).all()
    assert_close(predict(model, X), label)


@slow
@pytest.mark.parametrize("learning_rate", [0.1, 1])
def test_logistic_with_separable_classes(X, learning_rate):
    side = np.sign(X[:, 0])
    model = fit(side, side > 0, LOGISTIC, learning_rate=learning_rate, l2=0)
    assert np.isfinite(model.train_loss).all()
    assert_close(predict(model, side), side > 0)


@slow
@pytest.mark.parametrize("typical", [0.3, 1, 60, 5000])
def test_poisson_predicts_the_mean(rng, X, typical):
    mean = typical * np.exp(X[:, 0] + X[:, 1])
    y = rng.poisson(mean)
    model = fit(X, y, losses.Poisson())
    assert model.params["base"] == pytest.approx(np.log(y.mean()), abs=1e-4)
    assert model.train_loss[-1] < model.train_loss[0]
    assert error(predict(model, X), mean) < 0.6 * y.mean()


@slow
@pytest.mark.parametrize("factor", [1, 1e6])
def test_a_residual_copy_of_huber_is_huber_in_any_units(X, y, factor):
    own = fit(X, factor * y, OWN_HUBER).staged_predict(X)[:10]
    assert_close(own / factor, fit(X, y).staged_predict(X)[:10])
