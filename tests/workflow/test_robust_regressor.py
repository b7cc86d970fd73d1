"""Offsets, clusters, penalties and quantiles, through `RobustRegressor`."""

import numpy as np
import pandas as pd
import pytest

from jaxfit import fit_linear, losses
from jaxfit.sklearn import RobustRegressor

slow = pytest.mark.slow
_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(_rng.normal(size=(240, 3)), columns=["age", "power", "noise"])
OFFSET, BROKERS = np.log(_rng.uniform(0.5, 4, 240)), _rng.choice(list("abcdefgh"), 240)
CLAIMS = _rng.poisson(np.exp(1 - 0.3 * FRAME["age"] + 0.2 * FRAME["power"] + OFFSET))


def test_offsets_and_clusters_reach_the_fit():
    options = {"offset": OFFSET, "clusters": BROKERS}
    model = RobustRegressor("poisson").fit(FRAME, CLAIMS, **options)
    expected = fit_linear(FRAME, CLAIMS, losses.Poisson(), **options)
    assert model.summary() == expected.summary()
    np.testing.assert_allclose(model.predict(FRAME, offset=OFFSET).sum(), CLAIMS.sum(), rtol=1e-5)
    assert model.score(FRAME, CLAIMS, offset=OFFSET) > 0.6
    with pytest.raises(ValueError, match="pass offset="):
        model.predict(FRAME)


def test_mistyped_rows_and_intervals_allow_for_the_offset(rng):
    y, table = FRAME["age"] + 100 * OFFSET + 0.1 * rng.normal(size=240), FRAME.copy()
    table.loc[7, "age"] = 9999
    model = RobustRegressor(calibration_fraction=0.3, random_state=1)
    model.fit(table, y, offset=100 * OFFSET)
    low, high = model.predict_interval(FRAME, offset=100 * OFFSET).T
    np.testing.assert_allclose(model.coef_, [1, 0, 0], atol=0.03)
    assert 0.8 < ((low < y) & (y < high)).mean() < 0.98
    assert (high - low).max() < 0.5
    with pytest.raises(ValueError, match="offset and offset_cal must be given together"):
        model.fit(FRAME, y, offset=OFFSET, X_cal=FRAME, y_cal=y)


@slow
def test_a_distribution_predicts_its_mean_and_what_it_cannot_do_is_refused(rng):
    y = rng.poisson(np.exp(1 + FRAME["age"] / 2 + OFFSET) * rng.gamma(2, 0.5, 240))
    model = RobustRegressor("negative_binomial").fit(FRAME, y, offset=OFFSET)
    means = np.exp(FRAME @ model.coef_[0] + model.intercept_[0] + OFFSET)
    np.testing.assert_allclose(model.coef_[0], [0.5, 0, 0], atol=0.15)
    np.testing.assert_allclose(model.predict(FRAME, offset=OFFSET), means, rtol=1e-5)
    with pytest.raises(ValueError, match="method='screen' judges one prediction"):
        RobustRegressor("normal", method="screen").fit(FRAME, y)
    with pytest.raises(ValueError, match=r"such as \(time, event\), use jaxfit.fit_linear"):
        RobustRegressor("cox").fit(FRAME, (y, y > 0))


@slow
def test_bounds_by_name():
    model = RobustRegressor("poisson", bounds={"age": (-0.1, None)}).fit(FRAME, CLAIMS)
    assert model.named_coef_["age"] == np.float32(-0.1)
    with pytest.raises(ValueError, match="bounds names 'Age'"):
        RobustRegressor(bounds={"Age": (0, 1)}).fit(FRAME, CLAIMS)


@slow
def test_cross_validation_finds_a_sparse_model_whatever_the_units_and_outliers(rng):
    X, coef = rng.normal(size=(100, 120)), np.r_[2, -2, 1, np.zeros(117)]
    y, units = X @ coef + 0.3 * rng.normal(size=100), np.geomspace(1e-4, 1e4, 120)
    y[::12] += 1e6
    plain, scaled = (RobustRegressor(l1="cv").fit(X * own, y) for own in (1, units))
    assert np.linalg.norm(plain.coef_ - coef) < 0.5
    assert np.count_nonzero(plain.coef_) < 40
    np.testing.assert_allclose(scaled.coef_ * units, plain.coef_, atol=1e-3)
    again = fit_linear(X, y, l1=plain.l1_, l1_weights=X.std(axis=0))
    np.testing.assert_allclose(again.coef, plain.coef_, atol=1e-4)


@slow
def test_one_large_effect_hides_no_others_from_cross_validation(rng):
    X, coef = rng.normal(size=(100, 120)), np.r_[1000, 1, -1, 0.5, np.zeros(116)]
    model = RobustRegressor(l1="cv").fit(X, X @ coef + 0.1 * rng.normal(size=100))
    np.testing.assert_allclose(model.coef_, coef, atol=0.1)


@slow
def test_cross_validation_with_a_link_an_offset_and_clusters():
    model = RobustRegressor("poisson", l1="cv").fit(FRAME, CLAIMS, offset=OFFSET, clusters=BROKERS)
    np.testing.assert_allclose(model.coef_, [-0.3, 0.2, 0], atol=0.07)


@slow
def test_several_quantiles(rng):
    y = FRAME["age"] + rng.normal(size=240)
    model = RobustRegressor(losses.Quantile([0.1, 0.9])).fit(FRAME, y)
    found = model.predict(FRAME)
    np.testing.assert_allclose(found, FRAME @ model.coef_.T + model.intercept_, atol=1e-5)
    np.testing.assert_allclose((y.to_numpy()[:, None] < found).mean(axis=0), [0.1, 0.9], atol=0.02)
    assert 0.2 < model.score(FRAME, y) < 0.4


@slow
def test_intervals_hold_at_small_and_large_exposures(rng):
    x, exposures = rng.normal(size=(6000, 1)), rng.choice([5, 400], 6000)
    y, options = rng.poisson(exposures * np.exp(x[:, 0] / 4)), {"offset": np.log(exposures)}
    model = RobustRegressor("poisson", calibration_fraction=0.3).fit(x, y, **options)
    low, high = model.predict_interval(x, **options).T
    for size in 5, 400:
        assert 0.87 < ((low <= y) & (y <= high))[exposures == size].mean() < 0.93


def test_tables_tests_and_bands_of_a_raw_frame_are_those_of_statsmodels():
    formulas = pytest.importorskip("statsmodels.formula.api")
    frame, y = FRAME[["age"]].assign(broker=BROKERS), FRAME["age"] + FRAME["noise"]
    model = RobustRegressor("squared", covariance="classical").fit(frame, y)
    expected = formulas.ols("y ~ age + broker", frame.assign(y=y)).fit()
    table = pd.DataFrame(model.table(0.9)).set_index("name")
    limits = expected.conf_int(0.1).loc[["age", "broker[T.c]"]]
    np.testing.assert_allclose(
        table.loc[["age", "broker=c"], ["lower", "upper"]], limits, atol=1e-5
    )
    joint = expected.f_test(np.eye(9)[1:8])
    np.testing.assert_allclose(model.wald_test("broker").p_value, joint.pvalue, rtol=1e-4)
    band = expected.get_prediction(frame).conf_int(alpha=0.1)
    np.testing.assert_allclose(model.confidence_band(frame, 0.9), band, atol=1e-5)
