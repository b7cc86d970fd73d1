"""`LinearClassifier` against statsmodels and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from jaxfit import ConvergenceWarning, fit_linear, losses
from jaxfit.sklearn import LinearClassifier

slow = pytest.mark.slow
_rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"age": _rng.normal(40, 10, 400), "town": _rng.choice([*"abc"], 400)})
DUMMIES = pd.get_dummies(FRAME, drop_first=True, dtype=float).to_numpy()
_logits = (DUMMIES - [40, 0, 0]) @ [[0, 0.05, -0.05], [0, 1, 0], [0, -1, 0.5]]
CLASSES = np.array(["bike", "bus", "car"])
CODES = {K: _rng.gumbel(_logits[:, :K]).argmax(axis=1) for K in (2, 3)}


@pytest.mark.parametrize("K", [2, 3])
def test_a_raw_frame_gives_the_fit_of_statsmodels(K, dtype):
    sm = pytest.importorskip("statsmodels.api")
    model = LinearClassifier(covariance="classical").fit(FRAME, CLASSES[CODES[K]])
    expected = sm.MNLogit(CODES[K], sm.add_constant(DUMMIES)).fit(disp=False, tol=1e-12)
    tolerance, n_outputs = 1e-4 if dtype == np.float32 else 1e-8, 1 if K == 2 else K
    assert model.classes_.tolist() == CLASSES[:K].tolist()
    assert (model.coef_.shape, model.intercept_.shape) == ((n_outputs, 3), (n_outputs,))
    assert list(model.named_coef_) == ["age", "town=b", "town=c"]
    found = np.c_[model.intercept_, model.coef_][1 - K :]
    np.testing.assert_allclose(found, expected.params.T, atol=tolerance)
    errors = np.atleast_2d(model.model_.stderr)[1 - K :]
    np.testing.assert_allclose(errors, expected.bse.T[:, 1:], rtol=tolerance)
    np.testing.assert_allclose(model.predict_proba(FRAME), expected.predict(), atol=tolerance)
    np.testing.assert_allclose(model.predict_log_proba(FRAME), np.log(expected.predict()), 1e-4)
    assert (model.predict(FRAME) == CLASSES[expected.predict().argmax(axis=1)]).all()
    assert "town=b" in model.summary()


@pytest.mark.parametrize("K", [2, 3])
def test_a_ridge_and_class_weights_give_the_fit_of_scikit_learn(K):
    model = LinearClassifier(l2=4, class_weight="balanced").fit(FRAME, CODES[K])
    expected = LogisticRegression(C=0.25, class_weight="balanced", solver="newton-cg", tol=1e-10)
    expected.fit(DUMMIES, CODES[K])
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-3)
    raw = expected.decision_function(DUMMIES)
    np.testing.assert_allclose(model.decision_function(FRAME), raw, atol=1e-3)


@pytest.mark.parametrize("K", [2, 3])
def test_a_separated_class_is_named_and_still_predicted(K):
    labels = np.where(FRAME["age"] > 50, "train", CLASSES[CODES[2] * (K - 2)])
    with pytest.warns(ConvergenceWarning, match="'train'"):
        model = LinearClassifier().fit(FRAME, labels)
    assert np.isfinite(model.predict_log_proba(FRAME)).all()
    assert ((model.predict(FRAME) == "train") == (labels == "train")).all()
    if K == 3:
        is_young = labels != "train"
        others = LinearClassifier().fit(FRAME[is_young], labels[is_young])
        found, expected = (fit.predict_proba(FRAME[is_young])[:, :2] for fit in (model, others))
        np.testing.assert_allclose(found, expected, atol=1e-2)


@slow
@pytest.mark.parametrize("K", [2, 3])
def test_offsets_and_two_columns_of_clusters_reach_the_fit(K, rng):
    offset = rng.normal(size=(400, 3) if K == 3 else 400)
    options = {"offset": offset, "clusters": rng.integers(20, size=(400, 2))}
    model = LinearClassifier().fit(FRAME, CODES[K], **options)
    loss = losses.Logistic() if K == 2 else losses.Softmax(K)
    expected = fit_linear(DUMMIES, CODES[K], loss, **options)
    np.testing.assert_allclose(model.model_.stderr, expected.stderr, rtol=1e-5)
    raw = expected.predict_raw(DUMMIES, offset=offset)
    np.testing.assert_allclose(model.decision_function(FRAME, offset=offset), raw, atol=1e-5)


@pytest.mark.slow
def test_a_ridge_holds_back_the_levels_of_a_column_that_would_be_absorbed(rng):
    shop, x = np.arange(4400) % 1100, rng.normal(size=4400)
    frame = pd.DataFrame({"x": x, "shop": pd.Categorical(shop)})
    y = x + rng.normal(size=1100)[shop] + rng.logistic(size=4400) > 0
    with pytest.warns(UserWarning, match=r"rows lie in levels of \['shop'\] that hold one class"):
        LinearClassifier().fit(frame, y)
    dummies = pd.get_dummies(frame, drop_first=True, dtype=float)
    reference = LogisticRegression(solver="newton-cg", tol=1e-8).fit(dummies, y)
    found = LinearClassifier(l2=1).fit(frame, y).predict_proba(frame)
    np.testing.assert_allclose(found, reference.predict_proba(dummies), atol=1e-3)
