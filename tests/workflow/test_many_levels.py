"""Columns of many levels in the linear estimators: sparse indicators, and absorbed effects."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from jaxfit import ConvergenceWarning, fit_linear, losses
from jaxfit.sklearn import LinearClassifier, RobustRegressor

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
N, SLOPES = 6000, np.array([1, -0.5])


def panel(n_levels):
    """A frame whose first column is correlated with the effects, and its targets."""
    rng = np.random.default_rng(0)
    codes, effects = rng.permutation(N) % n_levels, rng.normal(size=n_levels)
    X = rng.normal(size=(N, 2)) + effects[codes, None] * [1, 0]
    frame = pd.DataFrame({"price": X[:, 0], "route": [f"r{c:04}" for c in codes], "age": X[:, 1]})
    return frame, X @ SLOPES + effects[codes] + 0.3 * rng.normal(size=N)


FEW, Y_FEW = panel(300)
MANY, Y = panel(1200)
NUMBERS = ["price", "age"]


def within(frame, y):
    """Least squares on the deviations from each route's means, and its fitted values."""
    table = frame[NUMBERS].assign(y=y)
    deviations = (table - table.groupby(frame["route"], dropna=False).transform("mean")).to_numpy()
    slopes = np.linalg.lstsq(deviations[:, :2], deviations[:, 2])[0]
    return slopes, y - deviations[:, 2] + deviations[:, :2] @ slopes


def test_many_indicators_are_least_squares_on_the_dummies_in_little_memory(dtype):
    model = RobustRegressor("squared", covariance="classical").fit(FEW, Y_FEW)
    design = np.c_[np.ones(N), model.encode(FEW)]
    inverse = np.linalg.inv(design.T @ design)
    coef = inverse @ design.T @ Y_FEW
    variance = np.square(Y_FEW - design @ coef).sum() / (N - len(coef))
    tolerance = 2e-5 if dtype == np.float32 else 1e-10
    assert list(model.named_coef_) == ["price", *(f"route=r{c:04}" for c in range(1, 300)), "age"]
    np.testing.assert_allclose(np.r_[model.intercept_, model.coef_], coef, atol=tolerance)
    errors = np.sqrt(np.diag(inverse) * variance)[1:]
    np.testing.assert_allclose(model.model_.stderr, errors, rtol=10 * tolerance)
    np.testing.assert_allclose(model.predict(FEW), design @ coef, atol=tolerance)
    tracemalloc.start()
    model.predict(FEW)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < design.nbytes / 4


@slow
def test_sparse_indicators_give_the_fit_of_dense_ones(monkeypatch):
    frame = FEW.assign(age=FEW["age"].mask(FEW.index % 50 == 0))
    frame.loc[7, "price"] = 9999
    new = frame.assign(route=frame["route"].mask(frame.index < 3, "new"))

    def results():
        with pytest.warns(UserWarning, match="1 of 6,000 rows were set aside"):
            model = RobustRegressor().fit(frame, Y_FEW)
        with pytest.warns(UserWarning, match=r"not fitted, such as \['new'\]"):
            return model.coef_, model.model_.stderr, np.delete(model.predict(new), 7)

    found = results()
    monkeypatch.setattr("jaxfit.sklearn._encoding._MAX_DENSE_CELLS", np.inf)
    for ours, dense in zip(found, results(), strict=True):
        np.testing.assert_allclose(ours, dense, atol=3e-4)


def test_over_a_thousand_levels_are_absorbed_and_a_missing_one_is_a_level(dtype):
    frame = MANY.assign(route=MANY["route"].mask(MANY["route"] < "r0003"))
    model = RobustRegressor("squared").fit(frame, Y)
    slopes, fitted = within(frame, Y)
    tolerance = 2e-5 if dtype == np.float32 else 1e-9
    assert list(model.named_coef_) == NUMBERS
    assert "route" in model.summary()
    np.testing.assert_allclose(model.coef_, slopes, atol=tolerance)
    np.testing.assert_allclose(model.predict(frame), fitted, atol=tolerance)
    effects = model.effects_["route"]
    of_rows = [effects[route if isinstance(route, str) else None] for route in frame["route"]]
    average = model.encode(frame) @ model.coef_ + model.intercept_
    np.testing.assert_allclose(average + of_rows, fitted, atol=tolerance)
    with pytest.warns(UserWarning, match=r"Column 'route' .* such as \['new'\]") as caught:
        np.testing.assert_allclose(model.predict(frame.assign(route="new")), average, atol=1e-5)
    assert len(caught) == 1
    assert abs(np.mean(of_rows)) < 1e-5


@slow
def test_a_frame_of_only_that_column_predicts_each_level_by_its_mean():
    model = RobustRegressor("squared", fit_intercept=False).fit(MANY[["route"]], Y)
    means = pd.Series(Y).groupby(MANY["route"]).transform("mean")
    np.testing.assert_allclose(model.predict(MANY), means, atol=1e-5)
    assert model.named_coef_ == {"<no columns>": 0}


def test_what_cannot_be_absorbed_is_refused_with_the_cause():
    ids = [f"order-{row % 5800:x}x" for row in range(N)]
    with pytest.raises(ValueError, match=r"'route' of X has 5800 levels in 6000 rows.* an id"):
        RobustRegressor().fit(MANY.assign(route=ids), Y)
    with pytest.raises(ValueError, match="'route' of X holds numbers as text"):
        LinearClassifier().fit(MANY.assign(route=MANY["route"].str.replace("r", "1.")), Y > 0)
    with pytest.raises(ValueError, match=r"'route' of X has 1200 levels.* method='mm'"):
        RobustRegressor(method="mm").fit(MANY, Y)


@slow
def test_a_column_that_the_effects_absorb_is_named():
    with pytest.warns(ConvergenceWarning, match=r"absorb the columns \['is_long=yes'\]"):
        RobustRegressor("squared").fit(
            MANY.assign(is_long=np.where(MANY["route"] < "r0600", "yes", "no")), Y
        )


@slow
def test_the_screen_offsets_clusters_and_diagnostics_allow_for_the_effects(rng):
    frame, offset = MANY.copy(), rng.normal(size=N)
    frame.loc[7, "age"], y = 9999, Y + offset
    clusters = MANY[["route"]].assign(month=rng.integers(30, size=N))
    with pytest.warns(UserWarning, match="1 of 6,000 rows were set aside"):
        model = RobustRegressor().fit(frame, y, offset=offset, clusters=clusters)
    options = {"absorb": MANY["route"], "offset": offset}
    expected = fit_linear(MANY[NUMBERS], y, frequency=MANY.index != 7, clusters=clusters, **options)
    assert np.flatnonzero(model.outliers_).tolist() == [7]
    np.testing.assert_allclose(model.model_.conf_int()[1:], expected.conf_int()[1:], rtol=1e-4)
    weights = expected.outlier_weights(MANY[NUMBERS], y, **options)
    np.testing.assert_allclose(model.outlier_weights(MANY, y, offset=offset), weights, atol=1e-3)
    residuals = expected.diagnose(MANY[NUMBERS], y, **options).residuals
    np.testing.assert_allclose(model.diagnose(MANY, y, offset=offset)[0], residuals, atol=1e-3)


@slow
def test_intervals_cover_new_rows_of_the_fitted_levels():
    model = RobustRegressor("squared", calibration_fraction=0.2).fit(MANY[:5000], Y[:5000])
    is_known = MANY["route"].isin(model.effects_["route"]) & (MANY.index >= 5000)
    low, high = model.predict_interval(MANY[is_known]).T
    assert 0.85 < ((low < Y[is_known]) & (Y[is_known] < high)).mean() < 0.94
    assert (high - low).max() < 1.5


@slow
def test_cross_validation_keeps_the_slopes_that_matter_within_the_levels(rng):
    # Between the routes this column predicts well, and within them it is noise.
    means = pd.Series(Y).groupby(MANY["route"]).transform("mean")
    frame = MANY.assign(proxy=means + 0.5 * rng.normal(size=N))
    model = RobustRegressor("squared", l1="cv").fit(frame, Y)
    np.testing.assert_allclose(model.coef_, [*SLOPES, 0], atol=0.03)


@slow
def test_several_quantiles_have_effects_of_their_own():
    model = RobustRegressor("quantile", quantile=[0.3, 0.7]).fit(MANY, Y)
    expected = fit_linear(MANY[NUMBERS], Y, losses.Quantile([0.3, 0.7]), absorb=MANY["route"])
    np.testing.assert_allclose(model.coef_, [SLOPES, SLOPES], atol=0.03)
    predicted = expected.predict(MANY[NUMBERS], absorb=MANY["route"])
    np.testing.assert_allclose(model.predict(MANY), predicted, atol=1e-4)


@slow
def test_the_classifier_absorbs_too(rng):
    is_high = rng.logistic(Y / 2) > 0
    with pytest.warns(UserWarning, match="hold one class"):
        model = LinearClassifier().fit(MANY, is_high)
    shares = pd.DataFrame({"fitted": model.predict_proba(MANY)[:, 1], "seen": is_high})
    by_route = shares.groupby(MANY["route"]).mean()
    np.testing.assert_allclose(by_route["fitted"], by_route["seen"], atol=1e-4)


@slow
def test_a_sparse_table_gets_indicators_for_any_number_of_levels():
    table = sparse.csr_array(np.c_[MANY[NUMBERS], MANY["route"].str[1:].astype(int)])
    model = RobustRegressor("squared", categorical=[2]).fit(table, Y)
    assert model.coef_.shape == (1201,)
    np.testing.assert_allclose(model.predict(table), within(MANY, Y)[1], atol=1e-4)
