"""Distributions in `BoostingRegressor`, in model files and in ONNX graphs."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxfit
from jaxfit.losses import Distribution
from jaxfit.sklearn import BoostingRegressor

slow = pytest.mark.slow
TRUTHS = {
    "normal": lambda centre, spread: stats.norm(centre, spread),
    "student_t": lambda centre, spread: stats.t(4, centre, spread),
    "lognormal": lambda centre, spread: stats.lognorm(spread / 2, scale=np.exp(centre)),
    "gamma": lambda centre, spread: stats.gamma(4 / spread, scale=np.exp(centre) * spread),
    "negative_binomial": lambda centre, spread: stats.nbinom(
        5 / spread, special.expit(-centre - 3 - np.log(spread))
    ),
    "weibull": lambda centre, spread: stats.weibull_min(2 / spread, scale=1e6 * np.exp(centre)),
    "beta": lambda centre, spread: stats.beta(8 * np.exp(centre) / spread, 8 / spread),
}


def simulated(name, rng, n):
    X = rng.normal(size=(n, 3))
    truth = TRUTHS[name](np.sin(2 * X[:, 0]), np.exp(0.4 * X[:, 1]))
    return X, truth.rvs(random_state=rng)


def coverage(limits, y):
    return np.mean((limits[0] <= y) & (y <= limits[1]))


def served(model, X):
    import onnxruntime

    session = onnxruntime.InferenceSession(jaxfit.to_onnx(model).SerializeToString())
    return session.run(None, {"X": X})[0]


@slow
@pytest.mark.parametrize("name", ["normal", "negative_binomial"])
def test_central_intervals_cover_new_rows_and_survive_files(name, rng, tmp_path):
    (X, y), (X_new, y_new) = simulated(name, rng, 1500), simulated(name, rng, 5000)
    # So many rounds overfit, and without calibration the intervals would be far too narrow.
    model = BoostingRegressor(name, n_trees=100).fit(X, y)
    limits = model.predict_distribution(X_new).interval(0.9)
    assert 0.87 < coverage(limits, y_new) < 0.93
    assert_allclose(model.predict(X_new), model.predict_distribution(X_new).mean(), atol=1e-3)

    jaxfit.save(model, tmp_path / "model.npz")
    for copy in jaxfit.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_array_equal(copy.predict_distribution(X_new).interval(0.9), limits)
    assert_allclose(served(model, X), model.predict(X), rtol=1e-5, atol=1e-5)
    assert_allclose(served(model.model_, X), model.model_.predict(X), rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["weibull", "normal"])
def test_two_columns_are_censored_targets(name, rng):
    (X, y), (X_new, y_new) = simulated(name, rng, 1500), simulated(name, rng, 5000)
    end = rng.permutation(y) + y.std() / 2
    limits = np.c_[np.minimum(y, end), np.where(y > end, np.inf, y)]
    model = BoostingRegressor(name, n_trees=100).fit(X, limits)
    frozen = model.predict_distribution(X_new)
    assert 0.87 < coverage(frozen.interval(0.9), y_new) < 0.93
    times = np.quantile(y, [0.2, 0.8])
    assert_allclose(model.predict_survival(X_new, times).mean(axis=0), [0.8, 0.2], atol=0.04)
    assert_allclose(model.predict(X_new), frozen.median(), rtol=1e-5, atol=1e-5)

    fitted = model.predict_distribution(X)
    expected = np.where(y > end, fitted.logsf(end), fitted.logpdf(y)).mean()
    assert_allclose(model.score(X, limits), expected, rtol=1e-4)
    with pytest.raises(ValueError, match="lower limit is above"):
        model.fit(X, limits[:, ::-1])


@slow
@pytest.mark.parametrize("is_ever_exact", [True, False])
def test_the_default_rounds_beat_a_constant_on_new_rows(is_ever_exact, rng):
    X = rng.normal(size=(6500, 3))
    times = rng.weibull(2, len(X)) * np.exp(X[:, 0] / 2)
    (y, y_new), end = np.split(times, [1500]), rng.uniform(0, 3, 1500)
    early = (y, y) if is_ever_exact else (0, end)
    limits = np.where(y <= end, early[0], end), np.where(y <= end, early[1], np.inf)
    model = jaxfit.fit_boosting(X[:1500], limits, Distribution("weibull"))
    constant = stats.weibull_min(*stats.weibull_min.fit(y, floc=0))
    gains = model.predict_distribution(X[1500:]).logpdf(y_new) - constant.logpdf(y_new)
    # The true model gains 0.35.
    assert gains.mean() > 0.15


@slow
def test_one_parameter_can_be_monotone_in_a_named_column(rng):
    import pandas as pd

    X, y = simulated("normal", rng, 1500)
    model = BoostingRegressor("normal", n_trees=100, monotone=[{"a": 1}, {}])
    model.fit(pd.DataFrame(X, columns=list("abc")), y)
    grid = pd.DataFrame({"a": np.linspace(-3, 3, 50), "b": 0.0, "c": 0.0})
    assert (np.diff(model.predict(grid)) >= 0).all()
    assert model.config_.monotone == ((1, 0, 0), (0, 0, 0))


@slow
def test_a_users_family_is_calibrated_and_predicts_its_own_objects(rng, tmp_path):
    import numpyro.distributions as dist

    (X, y), (X_new, y_new) = simulated("gamma", rng, 1500), simulated("gamma", rng, 5000)
    links = {"concentration": "log", "rate": "log"}
    loss = Distribution(dist.Gamma, links, start={"rate": 1e-6})
    model = BoostingRegressor(loss, n_trees=60, max_depth=3).fit(X, 1e6 * y)
    made = model.predict_distribution(X_new)
    assert isinstance(made, dist.Gamma)
    frozen = stats.gamma(made.concentration, scale=1 / made.rate)
    assert 0.87 < coverage(frozen.interval(0.9), 1e6 * y_new) < 0.93
    assert_allclose(model.predict(X_new), frozen.mean(), rtol=1e-5)
    assert_allclose(model.predict_survival(X_new, [2e6])[:, 0], frozen.sf(2e6), atol=1e-4)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X))

    with pytest.raises(TypeError, match="Save its model_"):
        jaxfit.save(model, tmp_path / "model.npz")
    jaxfit.save(model.model_, tmp_path / "model.npz")
    loaded = jaxfit.load(tmp_path / "model.npz")
    assert_array_equal(loaded.predict(X), model.model_.predict(X))
    with pytest.raises(RuntimeError, match="holds no code"):
        loaded.predict_distribution(X)


def test_a_cox_model_of_an_earlier_release_says_how_to_get_its_curves():
    model = jaxfit.load(Path(__file__).parent / "version6" / "boosting_cox.npz")
    offset = 0 if model._has_offset else None
    with pytest.raises(ValueError, match=r"no baseline hazard.*init=model, n_trees=0"):
        model.predict_survival(np.zeros((2, model._n_columns)), [1.0], offset=offset)
