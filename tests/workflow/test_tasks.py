"""Offsets, several targets, survival, ranking and the peers' options, in the estimators."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from released import CLASSES, FRAME, SMALL, X, x, y
from sklearn.metrics import ndcg_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.class_weight import compute_sample_weight

import jaxfit
from jaxfit import losses
from jaxfit._boosting import keywords
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

slow = pytest.mark.slow
QUICK = {"max_depth": 2, "learning_rate": 0.3}


@slow
def test_exposures(rng):
    years = rng.uniform(0.1, 5, len(x))
    claims, known = rng.poisson(years * np.exp(x)), np.log(years)
    model = BoostingRegressor("poisson", **SMALL)
    model.fit(X, claims, offset=known, X_cal=X, y_cal=claims, offset_cal=known)
    expected = jaxfit.fit_boosting(X, claims, losses.Poisson(), offset=known, **SMALL)
    found = model.predict(X, offset=known)
    np.testing.assert_allclose(found, expected.predict(X, offset=known), rtol=1e-5)
    np.testing.assert_allclose([*model.staged_predict(X, offset=known)][-1], found, rtol=1e-5)
    low, high = model.predict_interval(X, offset=known).T
    assert ((low <= claims) & (claims <= high)).mean() > 0.88
    with pytest.raises(ValueError, match="pass offset="):
        model.predict(X)


@slow
def test_an_offset_is_taken_from_the_labels_before_errors_are_sought(rng):
    known = 1e9 + 1e4 * (rng.random(len(y)) < 0.05)
    plain = BoostingRegressor(**SMALL).fit(X, y)
    moved = BoostingRegressor(**SMALL).fit(X, y + known, offset=known)
    np.testing.assert_array_equal(moved.outliers_, plain.outliers_)
    np.testing.assert_allclose(moved.predict(X, offset=known) - known, plain.predict(X), atol=1e-3)


@slow
def test_a_classifier_boosts_on_top_of_other_logits():
    known = 5.0 * (CLASSES[:, None] == np.unique(CLASSES)[None])
    model = BoostingClassifier(**SMALL).fit(X[::-1], CLASSES, offset=known)
    assert model.score(X[::-1], CLASSES, offset=known) == 1


@slow
def test_several_targets_are_fitted_in_their_own_units():
    targets = pd.DataFrame({"y": y, "wave": np.sin(2 * x)})
    plain, scaled = (BoostingRegressor(**QUICK).fit(FRAME, targets * [f, 1]) for f in (1, 2**20))
    np.testing.assert_allclose(scaled.predict(FRAME) / [[2**20, 1]], plain.predict(FRAME), 1e-4)
    assert np.flatnonzero(plain.outliers_)[:2].tolist() == [0, 40]
    assert np.abs(plain.predict(FRAME)[:, 1] - targets.wave).mean() < 0.1


@slow
def test_each_target_gets_its_own_rounds(rng, tmp_path):
    clean = np.sin(3 * x) + x
    targets = np.c_[clean, 10 * rng.normal(size=len(x))]
    model = BoostingRegressor("squared", **QUICK).fit(FRAME, targets)
    found = model.predict(FRAME)
    alone = BoostingRegressor("squared", **QUICK).fit(FRAME, clean).predict(FRAME)
    assert np.std(found[:, 0] - clean) < 1.2 * np.std(alone - clean)
    assert np.std(found[:, 1]) < 2
    jaxfit.save(model, tmp_path / "model")
    refit = BoostingRegressor("squared", config=jaxfit.load(tmp_path / "model").config_)
    np.testing.assert_array_equal(refit.fit(FRAME, targets).predict(FRAME), found)


@slow
def test_labels_that_come_together(tmp_path):
    flags = np.c_[x > 0, y > 2]
    jaxfit.save(BoostingClassifier(**SMALL).fit(X, flags, X_val=X, y_val=flags), tmp_path / "model")
    model = jaxfit.load(tmp_path / "model")
    assert model.predict_proba(X).shape == flags.shape
    # Each output would draw its own factors on the gains.
    config = jaxfit.BoostingConfig(l2=1, gain_jitter=0)
    found = BoostingClassifier(config=config, **SMALL).fit(X, flags).predict_proba(X)
    for own, labels in zip(found.T, flags.T, strict=True):
        alone = BoostingClassifier(config=config, **SMALL).fit(X, labels).predict_proba(X)
        np.testing.assert_allclose(own, alone[:, 1], atol=1e-5)
    assert model.score(X, flags) == (model.predict(X) == flags).all(axis=1).mean()


@slow
def test_survival_as_a_pair_or_as_two_columns(rng):
    time, event = rng.exponential(np.exp(-2 * x)), rng.random(len(x)) < 0.8
    model = BoostingRegressor("cox", **QUICK).fit(FRAME, (time, event))
    hazards, is_pair = model.predict(FRAME), event[:, None] & (time[:, None] < time[None])
    expected = (1 + np.sign(hazards[:, None] - hazards[None])[is_pair].mean()) / 2
    assert model.score(FRAME, (time, event)) == pytest.approx(expected, abs=1e-4)
    assert cross_val_score(model, FRAME, np.c_[time, event], cv=2).min() > 0.7


@slow
def test_ranking_holds_out_whole_queries():
    relevance, query = np.digitize(x, [0, 1]), np.arange(len(x)) % 20
    model = BoostingRegressor("ranking", patience=5, metric="ndcg", **QUICK)
    scores = model.fit(X, (relevance, query)).predict(X)
    assert model.model_._trees.weight[0].sum() == 18 * 12
    expected = ndcg_score(2 ** relevance.reshape(12, 20).T - 1, scores.reshape(12, 20).T)
    assert model.score(X, (relevance, query)) == pytest.approx(expected, abs=1e-4)
    assert expected > 0.95


@slow
def test_long_query_ids_keep_their_digits_beside_float_relevance():
    relevance, query = np.digitize(x, [0, 1]) / 2, np.arange(len(x)) % 20
    model = BoostingRegressor("ranking", patience=5, metric="ndcg", **QUICK)
    expected = model.fit(X, (relevance, query)).predict(X)
    score = model.score(X, (relevance, query))
    frame = pd.DataFrame({"relevance": relevance, "query": 10**17 + query})
    objects = frame.astype(object).to_numpy()
    for labels in frame, frame.convert_dtypes(), pl.from_pandas(frame), objects, objects.tolist():
        np.testing.assert_array_equal(model.fit(X, labels).predict(X), expected)
        assert model.score(X, labels) == score


@slow
def test_a_dict_of_targets_reaches_the_users_loss():
    def censored(predictions, targets):
        r = targets["y"] - predictions
        return jnp.where(targets["at_least"] & (r < 0), 0, r**2)

    targets = {"y": np.minimum(x, 1), "at_least": x > 1}
    model = BoostingRegressor(censored, patience=5, **QUICK).fit(X, targets)
    assert np.abs(model.predict(X) - x)[x < 1].mean() < 0.1


@slow
@pytest.mark.parametrize("given", ["balanced", {"low": 3, "mid": 0.5}])
def test_class_weights_are_row_weights(given):
    found = BoostingClassifier(class_weight=given, l2=2, **SMALL).fit(X, CLASSES)
    weights = compute_sample_weight(given, CLASSES)
    expected = BoostingClassifier(l2=2, **SMALL).fit(X, CLASSES, weights)
    np.testing.assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-5)


@slow
def test_a_validation_row_of_an_unknown_class_is_left_out():
    model = BoostingClassifier(**SMALL)
    expected = model.fit(X, CLASSES, X_val=X[1:], y_val=CLASSES[1:]).validation_score_
    with pytest.warns(UserWarning, match="'new', which y lacks. The 1 validation row"):
        model.fit(X, CLASSES, X_val=X, y_val=["new", *CLASSES[1:]])
    np.testing.assert_array_equal(model.validation_score_, expected)


@slow
@pytest.mark.parametrize(
    ("kind", "labels"), [(BoostingRegressor, y), (BoostingClassifier, CLASSES)]
)
def test_a_warm_start_equals_an_unbroken_fit(kind, labels):
    expected = kind(**SMALL).fit(FRAME, labels)
    model = kind(warm_start=True, **SMALL | {"n_trees": 2}).fit(FRAME, labels)
    model.set_params(n_trees=6).fit(FRAME.iloc[:, ::-1], labels)
    np.testing.assert_array_equal(model.train_score_, expected.train_score_)
    with pytest.raises(ValueError, match="counts the 6 rounds so far"):
        model.set_params(n_trees=5).fit(FRAME, labels)


@slow
def test_a_warm_start_learns_new_levels(tmp_path):
    model = BoostingRegressor("huber", warm_start=True, **SMALL).fit(FRAME, x)
    later = FRAME.replace({"colour": {"red": "amber", "blue": "zinc "}})
    before, shifts = model.predict(later), later["colour"].map({"amber": 5, "zinc ": -5}).fillna(0)
    jaxfit.save(model.set_params(n_trees=18).fit(later, x + shifts), tmp_path / "model")
    stages = list(jaxfit.load(tmp_path / "model").staged_predict(later))
    np.testing.assert_allclose(stages[5], before, atol=1e-6)
    assert np.sqrt(np.mean((stages[-1] - x - shifts) ** 2)) < 0.4


@slow
def test_leaves_and_interactions_by_label():
    model = BoostingRegressor("squared", max_leaves=5, interactions=[["size", "at"]])
    trees = model.fit(FRAME, x * X[:, 1] + x).model_._trees
    assert trees.value.shape[-1] == 5
    flipped = FRAME.assign(colour=FRAME["colour"].to_numpy()[::-1])
    changes = [model.predict(f.assign(size=1)) - model.predict(f) for f in (FRAME, flipped)]
    np.testing.assert_allclose(*changes, atol=1e-5)


@pytest.mark.parametrize("kind", [BoostingRegressor, RobustRegressor])
def test_losses_with_a_constant_have_names(kind):
    assert kind("tweedie")._loss().power == 1.5
    assert kind("tweedie", power=1.2)._loss().power == 1.2
    assert kind("quantile", quantile=0.9)._loss().q == 0.9
    with pytest.raises(ValueError, match="quantile belongs to loss='quantile'"):
        kind(quantile=0.9).fit(X, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BoostingRegressor(n_estimators=5), "no option n_estimators. jaxfit's is n_trees="),
        (lambda: BoostingClassifier().set_params(num_leaves=5), "is max_leaves="),
        (lambda: BoostingClassifier(scale_pos_weight=5), "is class_weight="),
        (lambda: BoostingRegressor().fit(X, y, eval_set=[]), "is X_val= with y_val="),
        (lambda: BoostingRegressor().fit(X, y, early_stopping_rounds=5), "patience=, in the const"),
        (lambda: BoostingRegressor().fit(X, y, qid=y), r"y=\(relevance, query\)"),
        (lambda: jaxfit.fit_boosting(X, y, eval_set=[]), "is validation="),
        (lambda: jaxfit.fit_boosting(X, y, random_state=0), "is key="),
        (lambda: jaxfit.fit_boosting(X, y, colour=0), "unexpected keyword"),
        (lambda: BoostingRegressor().fit(X, (y, y)), "needs a loss that takes it"),
        (lambda: BoostingRegressor("huber", metric="mae", n_trees=5).fit(X, y), "Set patience"),
        (
            lambda: BoostingRegressor().fit(X, y, offset=y, X_val=X, y_val=y),
            "offset and offset_val",
        ),
        (lambda: BoostingClassifier().fit(X, np.c_[x > 0, y]), "0 or 1"),
        (lambda: BoostingClassifier(class_weight={"lo": 2}).fit(X, CLASSES), "names 'lo'"),
        (lambda: BoostingClassifier(class_weight={"low": -2}).fit(X, CLASSES), "not negative"),
        (lambda: BoostingClassifier(interactions=[["sise"]]).fit(FRAME, CLASSES), "'sise'"),
    ],
)
def test_a_mistake_is_answered_with_the_cure(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_manual_maps_the_peers_options_as_the_errors_do():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "peers.md").read_text()
    rows = [line.split("|")[1:-1] for line in page.splitlines() if line.startswith("| `")]
    assert len(rows) > 20
    for ours, *theirs in rows:
        for name in re.findall(r"`(\w+)`", "".join(theirs)):
            if f"`{name}`" not in ours:
                with pytest.raises(TypeError, match=re.findall(r"`(\w+)", ours)[0]):
                    keywords.refuse_peers_keywords([name], (), "It", is_estimator=True)
