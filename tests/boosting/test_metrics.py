"""`metric=`, against scikit-learn's metrics and plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from boosting_tools import N, assert_close, signal, slow
from scipy import special
from sklearn import metrics

import jaxfit
from jaxfit import Status, fit_boosting, losses
from jaxfit._boosting.metrics import _named

SMALL = {"n_trees": 60, "max_depth": 1, "learning_rate": 1, "l2": 0}
LOGISTIC = losses.Logistic()


def ndcg(y, scores, sample_weight, k=None):
    queries = [y[1] == q for q in np.unique(y[1]) if y[0][y[1] == q].any()]
    each = [metrics.ndcg_score([2 ** y[0][q] - 1], [scores[q]], k=k) for q in queries]
    return np.average(each, weights=[sample_weight[q].mean() for q in queries])


def concordance(y, hazards, sample_weight):
    time, event = y[0], y[1] > 0
    i, j = np.nonzero(event[:, None] & np.less.outer(time + ~event / 2, time + ~event / 2))
    weights = sample_weight[i] * sample_weight[j]
    return np.average(np.sign(hazards[i] - hazards[j]) / 2 + 0.5, weights=weights)


REFERENCES = [
    ("rmse", "amounts", metrics.root_mean_squared_error),
    ("mse", "labels", metrics.mean_squared_error),
    ("mae", "amounts", metrics.mean_absolute_error),
    ("mape", "amounts", metrics.mean_absolute_percentage_error),
    ("log_loss", "binary", metrics.log_loss),
    ("log_loss", "classes", metrics.log_loss),
    ("error", "binary", lambda y, p, **kw: metrics.zero_one_loss(y, p > 0.5, **kw)),
    ("accuracy", "classes", lambda y, p, **kw: metrics.accuracy_score(y, p.argmax(1), **kw)),
    ("auc", "labels", metrics.roc_auc_score),
    ("auc", "classes", lambda y, p, **kw: metrics.roc_auc_score(y, p, multi_class="ovr", **kw)),
    ("average_precision", "binary", metrics.average_precision_score),
    ("ndcg", "pairs", ndcg),
    ("ndcg@3", "pairs", lambda y, p, **kw: ndcg(y, p, k=3, **kw)),
    ("concordance", "pairs", concordance),
]


@pytest.mark.parametrize(("name", "kind", "reference"), REFERENCES)
def test_a_named_metric_with_ties_and_weights(rng, dtype, name, kind, reference):
    levels, weights = rng.integers(-3, 4, (N, 3)), rng.integers(0, 4, N).astype(dtype)
    chances, labels = special.expit(levels), rng.integers(0, 2, (N, 3))
    predictions, y = {
        "amounts": (levels[:, 0], rng.uniform(1, 2, N)),
        "binary": (chances[:, 0], labels[:, 0]),
        "labels": (chances, labels),
        "classes": (special.softmax(levels, axis=1), labels[:, :2].sum(axis=1)),
        "pairs": (levels[:, 0], (labels.sum(axis=1), rng.integers(0, 20, N))),
    }[kind]
    predictions, y = predictions.astype(dtype), y if kind == "pairs" else y.astype(dtype)
    found = jax.jit(_named(name).function)(predictions, y, weights)
    y, predictions, weights = jax.tree.map(lambda own: own[weights > 0], (y, predictions, weights))
    expected = reference(y, predictions, sample_weight=weights)
    assert found == pytest.approx(expected, rel=100 * float(np.finfo(dtype).eps))


@pytest.fixture
def classes(rng, X, X_new):
    y, y_new = (rng.random(N) < special.expit(signal(own)) for own in (X, X_new))
    return {"X": X, "y": y, "loss": LOGISTIC, "validation": (X_new, y_new), "patience": 5} | SMALL


def test_patience_keeps_the_best_auc(classes, tmp_path):
    (X_new, y_new), options = classes["validation"], classes | {"metric": "auc"}
    whole = fit_boosting(**options | {"patience": 60})
    expected = [metrics.roc_auc_score(y_new, own) for own in whole.staged_predict(X_new)]
    assert_close(whole.validation_metric[: whole.n_trees], expected[: whole.n_trees], 1e-6)
    model = fit_boosting(**options)
    assert model.status == Status.STOPPED_EARLY
    assert model.n_trees == np.argmax(expected[: model.n_trees + 5]) + 1
    assert fit_boosting(**options, init=model).n_trees == model.n_trees
    jaxfit.save(model, tmp_path / "model.npz")
    loaded = jaxfit.load(tmp_path / "model.npz")
    np.testing.assert_array_equal(loaded.validation_metric, model.validation_metric)
    with pytest.raises(ValueError, match="'auc' is undefined on the validation rows"):
        fit_boosting(**options | {"validation": (X_new, 0 * y_new)})


def median_ratio(predictions, targets):
    return jnp.median(jnp.abs(predictions / targets - 1))


def test_a_function_sees_what_predict_gives(rng, X, y):
    y, offset = y + 20, rng.normal(size=N)
    options = SMALL | {"offset": offset, "validation": (X[:99], y[:99], None, offset[:99])}
    model = fit_boosting(X, y, losses.Squared(), metric=median_ratio, **options)
    found = model.predict(X[:99], offset=offset[:99])
    assert_close(model.validation_metric[-1], np.median(np.abs(found / y[:99] - 1)), 1e-6)


@slow
def test_differences_keep_their_digits_and_histories_join(X, y):
    options = SMALL | {"n_trees": 3, "validation": (X, y + 1e9)}
    first = fit_boosting(X, y + 1e9, losses.Squared(), **options)
    model = fit_boosting(X, y + 1e9, losses.Squared(), metric="mse", init=first, **options)
    assert first.validation_metric is None
    assert np.isnan(model.validation_metric[:3]).all()
    assert_close(model.validation_metric[3:], model.validation_loss[3:])


@slow
def test_transforms_stop_at_the_same_round(classes):
    def fit(rate):
        model = fit_boosting(**classes | {"metric": "auc", "learning_rate": rate})
        return model.validation_loss[1], model.validation_metric

    slopes, scores = jax.vmap(jax.grad(fit, has_aux=True))(np.ones(1, np.float32))
    assert np.isfinite(slopes).all()
    np.testing.assert_allclose(scores[0], fit(1)[1], rtol=1e-5)


ROWS = np.arange(10.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "auc", "validation": None}, "metric needs held-out rows"),
        ({"metric": "AUC"}, "metric must be one of"),
        ({"metric": 3}, "metric must be a name or a JAX function"),
        ({"metric": "log_loss"}, "needs probabilities"),
        ({"metric": "ndcg"}, "y as a tuple"),
        ({"metric": "mae", "loss": losses.Quantile([0.1, 0.9])}, "one prediction for each target"),
        ({"metric": lambda p, t: p - t}, "must return one number"),
        ({"metric": lambda p, t: np.asarray(p - t).mean()}, "must be written with jax.numpy"),
        ({"metric": median_ratio, "validation": (ROWS, ROWS, ROWS)}, "rows have weights"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_boosting(**{"X": ROWS, "y": ROWS, "validation": (ROWS, ROWS)} | arguments)
