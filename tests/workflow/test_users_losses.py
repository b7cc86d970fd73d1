"""The estimators ask a loss for its facts, so a user's loss gets all that a built-in one gets."""

import jax.numpy as jnp
import numpy as np
import pytest
from released import SMALL, X, x, y
from sklearn.metrics import d2_pinball_score

from jaxfit import losses
from jaxfit._data.checks import FINITE
from jaxfit.sklearn import BoostingRegressor, RobustRegressor

pytestmark = pytest.mark.slow


class MeanAndSpread(losses.Loss):
    output_shape = (2,)
    point_shape = ()

    def formula(self, predictions, targets):
        mean, log_spread = predictions.T
        return log_spread + jnp.square((targets - mean) * jnp.exp(-log_spread)) / 2

    def point_prediction(self, predictions):
        return predictions[..., 0]


class Quartiles(losses.Loss):
    output_shape = (2,)
    output_quantile_levels = (0.25, 0.75)

    def formula(self, predictions, targets):
        residuals, levels = targets[:, None] - predictions, jnp.array([[0.25, 0.75]])
        return jnp.maximum(levels * residuals, (levels - 1) * residuals).sum(axis=1)


class BySite(losses.Loss):
    valid_targets = (FINITE, FINITE)

    def formula(self, predictions, targets):
        return jnp.square(targets[0] - predictions)

    def fold_groups(self, targets):
        return targets[1]


class Amounts(losses.Loss):
    """The gamma deviance."""

    link = "log"
    log_link_variance_power = 2
    default_score_metric = "mae"

    def formula(self, predictions, targets):
        return predictions + targets * jnp.exp(-predictions)


def test_the_point_prediction_is_what_predict_and_intervals_use():
    model = BoostingRegressor(MeanAndSpread(), calibration_fraction=0.25, **SMALL).fit(X, y)
    means = np.asarray(model.model_.predict(X))[:, 0]
    np.testing.assert_allclose(model.predict(X), means, rtol=1e-5, atol=1e-6)
    assert model.predict_interval(X).shape == (len(X), 2)


def test_quantiles_are_scored_by_the_pinball_loss():
    model = BoostingRegressor(Quartiles(), **SMALL).fit(X, y)
    low, high = model.predict(X).T
    expected = (d2_pinball_score(y, low, alpha=0.25) + d2_pinball_score(y, high, alpha=0.75)) / 2
    assert model.score(X, y) == pytest.approx(expected)


def test_columns_become_a_tuple_of_targets_whose_groups_are_held_out_whole():
    # A tenth of the rows could be held out, but a tenth of two sites cannot.
    sites = np.arange(len(x)) % 2
    with pytest.raises(ValueError, match=r"validation_fraction=0\.1 of 2 "):
        BoostingRegressor(BySite(), patience=2, **SMALL).fit(X, np.c_[x, sites])
    model = BoostingRegressor(BySite(), patience=2, validation_fraction=0.5, **SMALL)
    assert np.abs(model.fit(X, np.c_[x, sites]).predict(X) - x).mean() < 0.3


def test_intervals_follow_the_variance_power_and_the_score_is_the_named_metric(rng):
    offset = rng.normal(size=len(x))
    amounts = rng.gamma(5, np.exp(x / 2 + offset) / 5)
    ours, built_in = (
        RobustRegressor(loss, method="m", calibration_fraction=0.25).fit(X, amounts, offset=offset)
        for loss in (Amounts(), "gamma")
    )
    np.testing.assert_allclose(
        ours.predict_interval(X, offset=offset), built_in.predict_interval(X, offset=offset), 1e-3
    )
    errors = np.abs(ours.predict(X, offset=offset) - amounts)
    assert ours.score(X, amounts, offset=offset) == pytest.approx(-errors.mean(), rel=1e-5)
