"""What multinomial, distributional and Cox models do after their fit."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linear_tools import N, assert_close, assert_near, problem
from scipy import sparse, special, stats

from jaxfit import fit_linear, losses
from jaxfit.sklearn import LinearClassifier

X, NOISY = problem()
X = X + np.array([0, 5, 0])
DESIGN, FRAME = sm.add_constant(X), pd.DataFrame(X, columns=["a", "b", "c"])
_draw = np.random.default_rng(1)
CLASSES = (X[:, :1] * [0, 0.5, -0.5] + _draw.gumbel(size=(N, 3))).argmax(axis=1)
COUNTS = _draw.negative_binomial(2, 2 / (2 + np.exp(1 + 0.3 * X[:, 0])))
TIMES, EVENTS = _draw.exponential(np.exp(-0.5 * X[:, 0])), _draw.random(N) < 0.8
CLASSICAL = {"covariance": "classical"}


def test_a_multinomial_fit_reports_as_statsmodels_does(dtype):
    fit = fit_linear(FRAME, CLASSES, losses.Softmax(3), **CLASSICAL)
    peer = sm.MNLogit(CLASSES, DESIGN).fit(disp=0, tol=1e-14)
    assert_near(fit.predict(FRAME), peer.predict(), dtype)
    assert_near(fit.predict(sparse.csr_array(X)), peer.predict(), dtype)
    assert_near(np.c_[fit.intercept, fit.coef], np.r_[np.zeros((1, 4)), peer.params.T], dtype, 10)
    assert_near(np.c_[fit.intercept_stderr, fit.stderr][1:], peer.bse.T, dtype)
    assert_near(fit.conf_int()[1:], peer.conf_int(), dtype, 10)
    assert_near(fit.covariance[4:, 4:], peer.cov_params(), dtype, 10)
    table = pd.DataFrame(fit.table())
    assert list(table["output"]) == [0] * 4 + [1] * 4 + [2] * 4
    assert table["p_value"][:4].isna().all()
    assert_near(table["p_value"][4:], peer.pvalues.T.ravel(), dtype, 30)

    estimates, covariance = peer.params.T.ravel(), peer.cov_params()
    for restrictions, matrix in [
        ("b", np.eye(8)[[2, 6]]),
        ({2: ["intercept", "c"]}, np.eye(8)[[4, 7]]),
        (np.eye(12)[[5]] - np.eye(12)[[9]], np.eye(8)[[1]] - np.eye(8)[[5]]),
    ]:
        difference = matrix @ estimates
        expected = difference @ np.linalg.solve(matrix @ covariance @ matrix.T, difference)
        for test in (
            fit.wald_test(restrictions),
            jax.jit(lambda f, r=restrictions: f.wald_test(r))(fit),
        ):
            assert tuple(test.df) == (len(matrix), np.inf)
            assert_near(test.p_value, stats.chi2.sf(expected, len(matrix)), dtype, 30)
    with pytest.raises(ValueError, match=r"\['a for 0'\], which the model holds fixed"):
        fit.wald_test({0: "a"})

    def log_odds(estimates):
        return special.logit(peer.model.predict(estimates.reshape(2, 4).T, DESIGN[:9]))

    steps = 1e-5 * np.eye(8)
    slopes = np.stack([log_odds(estimates + s) - log_odds(estimates - s) for s in steps], -1) / 2e-5
    margins = stats.norm.ppf(0.975) * np.sqrt(((slopes @ covariance) * slopes).sum(axis=-1))
    expected = special.expit(log_odds(estimates)[..., None] + margins[..., None] * [-1, 1])
    assert_near(fit.confidence_band(X[:9]), expected, dtype)


def test_a_negative_binomial_fit_predicts_its_distributions(dtype):
    exposure = X[:, 2] / 4
    loss = losses.Distribution("negative_binomial")
    fit = fit_linear(FRAME, COUNTS, loss, offset=exposure, **CLASSICAL)
    peer = sm.NegativeBinomial(COUNTS, DESIGN, offset=exposure).fit(
        method="newton", disp=0, tol=1e-12, maxiter=99
    )
    mean, alpha = peer.predict(), peer.params[-1]
    for table in X, sparse.csr_array(X):
        assert_near(fit.predict(table, offset=exposure), np.c_[mean, np.full(N, alpha)], dtype)
    assert_near(fit.predict_distribution(X, offset=exposure).var(), mean + alpha * mean**2, dtype)
    margins = np.sqrt(((DESIGN @ peer.cov_params()[:4, :4]) * DESIGN).sum(axis=1, keepdims=True))
    band = fit.confidence_band(X, 0.9, offset=exposure)
    assert_near(band[:, 0], mean[:, None] * np.exp(stats.norm.ppf([0.05, 0.95]) * margins), dtype)
    expected = alpha * np.exp(stats.norm.ppf([0.05, 0.95]) * peer.bse[-1] / alpha)
    assert_near(band[:, 1], np.tile(expected, (N, 1)), dtype)
    assert_near(fit.wald_test("b").p_value, peer.pvalues[2], dtype, 10)
    lines = [line.split(" ")[0] for line in fit.summary().splitlines()[4:12]]
    assert lines == ["log(mean):", "intercept", "a", "b", "c", "", "log(dispersion):", "intercept"]


def test_a_cox_fit_predicts_survival(dtype):
    fit = fit_linear(FRAME, (TIMES, EVENTS), losses.Cox(), **CLASSICAL)
    peer = sm.PHReg(TIMES, X, EVENTS).fit(tol=1e-14)
    hazards = np.exp((X - X.mean(axis=0)) @ peer.params)
    assert_near(fit.predict(X), hazards, dtype)
    assert_near(
        fit.wald_test(["b", "c"]).p_value,
        peer.wald_test(np.eye(3)[1:], scalar=True).pvalue,
        dtype,
        10,
    )
    assert np.isnan(fit.table()["p_value"][0])
    centred = X - X.mean(axis=0)
    margins = np.sqrt(((centred @ peer.cov_params()) * centred).sum(axis=1, keepdims=True))
    expected = hazards[:, None] * np.exp(stats.norm.ppf([0.025, 0.975]) * margins)
    assert_near(fit.confidence_band(X), expected, dtype, 10)
    # Breslow's estimate of the cumulative baseline hazard.
    steps, times = EVENTS / ((TIMES[None] >= TIMES[:, None]) @ hazards), np.array([0.2, 1, 2])
    expected = np.exp(-np.outer(hazards, (times[:, None] >= TIMES) @ steps))
    for curves in (
        fit.predict_survival(X, times),
        jax.jit(type(fit).predict_survival)(fit, X, times),
    ):
        assert_near(curves, expected, dtype, 10)
    text = fit.summary()
    assert "\nintercept" not in text
    assert "partial likelihood" in text
    with pytest.raises(ValueError, match=r"\['intercept'\], which the model holds fixed"):
        fit.wald_test("intercept")
    with pytest.raises(TypeError, match="diagnose needs one residual for each row"):
        fit.diagnose(X, TIMES)


def test_a_classifiers_results_name_its_classes():
    estimator = LinearClassifier(**CLASSICAL).fit(FRAME, np.array(["bus", "car", "foot"])[CLASSES])
    assert "\nClass car, as log-odds against class bus:\nintercept " in estimator.summary()
    assert estimator.table()["output"][::4] == ["bus", "car", "foot"]
    assert estimator.wald_test({"foot": "a"}).p_value == pytest.approx(
        estimator.table()["p_value"][9]
    )
    with pytest.raises(ValueError, match=r"no output 'tram'. It has \['bus'"):
        estimator.wald_test({"tram": "a"})
    with pytest.raises(TypeError, match=r"Softmax.*has several outputs"):
        estimator.model_.outlier_weights(X, CLASSES)
    moved = estimator.model_.with_params(
        jax.tree.map(lambda leaf: 2 * leaf, estimator.model_.params)
    )
    assert_close(moved.predict_raw(X), 2 * estimator.decision_function(FRAME))


def test_a_penalised_softmax_lists_every_class():
    assert fit_linear(FRAME, CLASSES, losses.Softmax(3), l2=1.0).summary().count("\nintercept") == 3


@pytest.mark.slow
def test_a_location_far_from_zero_keeps_its_digits():
    offset = np.c_[X[:, 0], X[:, 2] / 9]
    near, far = (fit_linear(X, NOISY + shift, losses.Normal(), offset=offset) for shift in (0, 1e9))
    for method in "predict", "confidence_band":
        found, expected = (getattr(fit, method)(X, offset=offset) for fit in (far, near))
        assert_close(found[:, 0] - 1e9, expected[:, 0], 1e-3)
        assert_close(found[:, 1], expected[:, 1], 1e-3)
    assert "\nlog(scale):\n" in far.summary()


@pytest.mark.slow
def test_each_output_has_its_own_effects():
    labels = np.arange(N) % 4
    fit = fit_linear(X, CLASSES, losses.Softmax(3), absorb=labels, **CLASSICAL)
    peer = sm.MNLogit(CLASSES, np.c_[X, np.eye(4)[labels]]).fit(disp=0, tol=1e-14)
    assert fit.effects[0].values.shape == (3, 4)
    for found in fit.predict(X, absorb=labels), jax.jit(lambda a: fit.predict(X, absorb=a))(labels):
        assert_close(found, peer.predict())
    assert_close(fit.table()["stderr"].reshape(3, 4)[1:, 1:], peer.bse.T[:, :3])
    assert fit.wald_test("x0").df == (2, np.inf)
    assert "Class 1, as log-odds against class 0:\nx0 " in fit.summary()
