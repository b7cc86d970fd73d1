"""Losses whose rows interact: Cox's, ranking, and the user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from boosting_tools import N, assert_close, signal, slow
from scipy import special
from statsmodels.duration.hazard_regression import PHReg

import jaxfit
from jaxfit import Status, fit_boosting, losses

SMALL = {"n_trees": 30, "max_depth": 1, "learning_rate": 0.5}
COX, RANKING = losses.Cox(), losses.Ranking()


def survival(rng, X):
    """With many ties."""
    return np.ceil(20 * rng.exponential(np.exp(-signal(X) / 2))), rng.random(N) < 0.8


def queries(rng, X):
    """Ragged, shuffled, each with a level of its own, and with ids that int32 would merge."""
    query = rng.geometric(0.05, N)
    return np.digitize(signal(X) + query % 3 + rng.normal(size=N) / 2, [0, 2, 3]), query << 32


def listwise(scores, relevance, query, weights):
    total = 0
    for own in ((query == q) & (weights > 0) for q in np.unique(query)):
        if (gains := weights[own] * (2.0 ** relevance[own] - 1)).any() and own.sum() > 1:
            logs = scores[own] - special.logsumexp(scores[own], b=weights[own])
            total -= weights[own].mean() * gains @ logs / gains.sum()
    return total


def rows(y, chosen):
    return tuple(part[chosen] for part in y)


def test_cox_is_efrons_likelihood(rng, X, dtype):
    (time, event), coef, kept = survival(rng, X), np.array([0.5, -1, 0.2]), rng.random(N) < 0.7
    peer, tolerance = (
        PHReg(time[kept], X[kept], event[kept], ties="efron"),
        float(np.finfo(dtype).eps),
    )

    @jax.jit
    @jax.value_and_grad
    def total(coef):
        return COX(X @ coef + 50, (time + 1e9, event), weights=kept)

    value, slope = total(coef)
    assert value == pytest.approx(-peer.loglike(coef), rel=100 * tolerance)
    assert_close(slope, -peer.score(coef), 1e4 * tolerance)


def test_ranking_is_a_softmax_in_each_query(rng, X, dtype):
    y, weights = queries(rng, X), rng.integers(0, 3, N)
    found = jax.jit(lambda scores: RANKING(scores, y, weights=weights))(100 * X[:, 0])
    expected = listwise(100 * X[:, 0], *y, weights)
    assert found == pytest.approx(expected, rel=100 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("loss", "draw"), [(COX, survival), (RANKING, queries)], ids=["Cox", "Ranking"]
)
def test_a_fit_learns_and_ignores_absent_rows(rng, X, X_new, loss, draw, tmp_path):
    y, y_new, kept = draw(rng, X), draw(rng, X_new), np.arange(N) % 10 > 0
    options = SMALL | {"validation": (X_new, y_new), "patience": 30}
    spoiled = np.where(kept, y[0], np.nan), y[1]
    model = fit_boosting(X, spoiled, loss, sample_weight=kept, **options)
    raw = model.predict_raw(X_new)
    assert np.corrcoef(raw, signal(X_new))[0, 1] > 0.8
    assert_close(model.predict(X_new), np.exp(raw) if loss is COX else raw)
    assert (np.diff(model.train_loss[: model.n_trees]) < 1e-6).all()
    total = jax.jit(lambda raw: loss(raw, y_new))(raw)
    assert_close(model.validation_loss[model.n_trees - 1], total / N)
    dropped = fit_boosting(X[kept], rows(spoiled, kept), loss, **options)
    assert_close(dropped.predict_raw(X_new), raw, 1e-3)
    jaxfit.save(model, tmp_path / "model.npz")
    assert_close(jaxfit.load(tmp_path / "model.npz").predict(X_new), model.predict(X_new), 0)


def breslow(risks, targets, weights):
    time, event = targets
    rivals = (time[None] >= time[:, None]) @ (weights * jnp.exp(risks))
    return (weights * event * (jnp.log(jnp.where(weights > 0, rivals, 1)) - risks)).sum()


def sorted_cox(risks, events):
    return events * (jnp.log(jnp.cumsum(jnp.exp(risks))) - risks)


class Pairwise(losses.Loss):
    def prepare(self, targets):
        relevance, query = targets
        return (relevance[:, None] > relevance[None]) & (query[:, None] == query[None])

    def total(self, predictions, targets, weights):
        return (
            weights
            @ (targets * jax.nn.softplus(predictions[None] - predictions[:, None]))
            @ weights
        )


@slow
@pytest.mark.parametrize(("loss", "search"), [(sorted_cox, "leaf"), (COX, "tree")])
def test_steps_reach_the_maximum_likelihood(float64, rng, loss, search):
    groups = rng.integers(0, 2, N).astype(float)
    time, event = np.sort(rng.exponential(size=N))[::-1], rng.random(N) < 0.8
    groups[: N // 3] = 0
    y, options = event if loss is sorted_cox else (time, event), {"l2": 0, "line_search": search}
    options["standard_errors"] = 0
    model = fit_boosting(groups, y, loss, n_trees=4, max_depth=1, learning_rate=1, **options)
    (expected,) = PHReg(time, groups[:, None], event).fit().params
    assert_close(np.diff(model.predict_raw(np.arange(2.0))), expected, 1e-6)


@slow
def test_a_users_pairwise_loss_ranks_as_well(rng, X, X_new):
    relevance, query = queries(rng, X)
    own, built_in = (
        np.corrcoef(
            fit_boosting(X, (relevance, query >> 32), loss, subsample=0.8, **SMALL).predict(X_new),
            signal(X_new),
        )[0, 1]
        for loss in (Pairwise(), RANKING)
    )
    assert own > built_in - 0.02


@slow
def test_times_in_perfect_order_do_not_diverge(X):
    y, options = (-X[:, 0], np.ones(N)), {"learning_rate": 1, "l2": 0, "n_trees": 300}
    model = fit_boosting(X, y, COX, max_depth=3, **options)
    assert model.train_loss[-1] < model.train_loss[0]
    assert np.corrcoef(model.predict_raw(X), X[:, 0])[0, 1] > 0.9


@slow
@pytest.mark.parametrize("loss", [COX, breslow], ids=["Cox", "own"])
def test_transforms(float64, rng, X, loss):
    y, options = survival(rng, X), SMALL | {"n_trees": 4}
    point, direction = rng.uniform(0.5, 1.5, (2, N)), rng.normal(size=(2, N))

    def score(point, y):
        model = fit_boosting(X, y, loss, sample_weight=point[0], offset=point[1], **options)
        return jnp.square(model.predict_raw(X, offset=0) - signal(X)).mean()

    points = point[None] + np.array([0, 1e-7, np.nan])[:, None, None] * direction
    batched = jax.jit(jax.vmap(jax.value_and_grad(score), (0, None)))
    values, slopes = jax.device_get(batched(points, y))
    assert (slopes[0] * direction).sum() == pytest.approx((values[1] - values[0]) / 1e-7, rel=1e-3)
    assert np.isnan(values[2])


@slow
def test_interaction_that_a_transform_hides_shows_in_the_status(X):
    def status(power):
        return fit_boosting(X, np.ones(N), lambda p, t: sorted_cox(power * p, t), **SMALL).status

    assert jax.jit(status)(1.0) == Status.INVALID_INPUT


ROWS = np.arange(12.0)
EVENTS = ROWS % 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": ROWS}, r"Cox\(\) needs y as a tuple.*a finite time"),
        ({"y": np.c_[ROWS, EVENTS]}, "needs y as a tuple"),
        ({"y": (EVENTS, ROWS)}, r"y\[1\] must be 1 for an event"),
        ({"y": (-ROWS, ROWS), "loss": RANKING}, r"y\[0\] must be a relevance"),
        ({"y": (ROWS, ROWS / 2), "loss": RANKING}, "integer id"),
        ({"frequency": ROWS}, "frequency cannot be used.*Repeat the rows"),
        ({"y": EVENTS, "loss": sorted_cox, "subsample": 0.5}, "weight zero would still act"),
        ({"loss": lambda p, t: sorted_cox(p, t[1]), "sample_weight": ROWS}, "would still act"),
        ({"loss": lambda p, t: sorted_cox(p, t[1]).sum()}, "targets, weights.*return the total"),
        ({"loss": lambda p, t, w: w * p}, "must return one number"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_boosting(**{"X": ROWS, "y": (ROWS, EVENTS), "loss": COX} | arguments)


@pytest.mark.parametrize("loss", [COX, breslow], ids=["Cox", "own"])
def test_a_mesh_is_refused(mesh, loss):
    with pytest.raises(ValueError, match=r"mesh cannot be used.*rows interact"):
        fit_boosting(ROWS, (ROWS, EVENTS), loss, mesh=mesh)
