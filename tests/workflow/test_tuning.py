"""What the boosting estimators choose for themselves. The tests share a shape, to compile less."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

import jaxfit
from jaxfit import losses
from jaxfit._auto.folds import dealt_splits
from jaxfit._data.dataset import Dataset
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor

slow = pytest.mark.slow
N = 4000
X, X_NEW = np.random.default_rng(1).normal(size=(2, N, 5))
NOISE, NEW_NOISE = 0.5 * np.random.default_rng(2).normal(size=(2, N))


def signal(X):
    return 2 * X[:, 0] + np.sin(2 * X[:, 1]) + X[:, 2] * X[:, 3]


Y = signal(X) + NOISE


def error(model, X=X_NEW, truth=signal):
    found = np.asarray(model.predict(X)).reshape(len(X), -1)[:, 0]
    return np.sqrt(np.mean(np.square(found - truth(X))))


def held_shares(rows, loss):
    return np.array([split.held for split in dealt_splits(rows, loss, np.random.RandomState(0))])


@pytest.fixture(scope="module")
def chosen():
    return BoostingRegressor("squared").fit(X, Y)


@pytest.mark.parametrize("most", [1, 20, 10**6])
def test_every_counted_row_is_in_one_fold_and_every_fold_has_each_class(rng, most):
    counts, y = 1.0 * rng.integers(0, most + 1, 400), rng.integers(0, 3, 400)
    rows = Dataset(X[:400], y, np.ones(400), counts)
    copies = held_shares(rows, losses.Softmax(3)) * counts
    np.testing.assert_allclose(copies, copies.round(), atol=1e-6)
    np.testing.assert_allclose(copies.sum(axis=0), counts)
    assert np.ptp((copies @ (y[:, None] == np.arange(3)[None])).round(), axis=0).max() <= 2


def test_a_query_is_in_one_fold(rng):
    query = rng.integers(0, 40, 400)
    rows = Dataset(X[:400], (np.ones(400), query), np.ones(400), np.ones(400))
    shares = held_shares(rows, losses.Ranking())
    assert [len(set(query[own > 0])) for own in shares] == [8] * 5


@slow
def test_the_choice_beats_a_hundred_rounds_and_learns_from_all_rows(chosen):
    assert error(chosen) < 0.6 * error(jaxfit.fit_boosting(X, Y, losses.Squared()))
    assert chosen.model_._trees.weight[-1].sum() == N
    assert chosen.n_iter_ == len(chosen.model_.train_loss)
    assert chosen.validation_score_.size == 0
    assert chosen.train_score_[-1] == pytest.approx(-np.mean((chosen.predict(X) - Y) ** 2), 1e-4)


@slow
def test_the_chosen_model_is_explained_saved_and_traced(chosen, tmp_path):
    expected, parts = chosen.predict(X[:8]), jaxfit.explain(chosen, X[:8])
    np.testing.assert_allclose(parts.base_values + parts.values.sum(axis=1), expected, atol=1e-4)
    np.testing.assert_allclose(chosen.model_.predict(X[:8], smoothing=0), expected, atol=1e-4)
    jaxfit.save(chosen, tmp_path / "model")
    loaded = jaxfit.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(X[:8]), expected)
    assert (loaded.learning_rate_, loaded.n_trees) == (chosen.learning_rate_, None)


@slow
def test_noise_is_not_learned_and_a_sharp_step_is():
    assert error(BoostingRegressor("squared").fit(X, NOISE), truth=lambda X: 0) < 0.03

    def step(X):
        return 10.0 * (X[:, 0] > 0.3)

    model = BoostingRegressor("squared").fit(X.round(1), step(X.round(1)) + NOISE)
    assert error(model, X_NEW.round(1), step) < 0.1


@slow
def test_a_nearly_linear_target_is_fitted_nearly_as_well_as_by_a_line():
    def line(X):
        return X @ np.arange(5)

    model = BoostingRegressor("squared").fit(X, line(X) + NOISE)
    assert (model.config_.linear_start, model.config_.blend) == (True, False)
    assert error(model, truth=line) < 0.1


@slow
@pytest.mark.parametrize(("n_rows", "options"), [(N, {}), (110_000, {"learning_rate": 0.3})])
def test_a_trend_in_the_dates_carries_on(n_rows, options, rng):
    days = np.arange(1.2 * n_rows) * 1000 / n_rows
    frame = pd.DataFrame({"date": pd.Timestamp("2020") + pd.to_timedelta(days, "D")})
    frame["x"] = rng.normal(size=len(days))
    truth = days / 100 + np.sin(2 * frame["x"])
    model = BoostingRegressor(**options).fit(frame[:n_rows], rng.normal(truth, 0.3)[:n_rows])
    assert np.abs(model.predict(frame[n_rows:]) - truth[n_rows:]).mean() < 0.15


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_faint_trend_beside_steps_is_not_halved(seed):
    rng, days = np.random.default_rng(seed), np.arange(1000)
    frame = pd.DataFrame(rng.normal(size=(1000, 2)), columns=["x", "w"])
    frame["date"] = pd.Timestamp("2020") + pd.to_timedelta(days, "D")
    y = rng.normal(0.004 * days + 5 * (frame["x"] > 0.5) * (frame["w"] > 0))
    model, last = BoostingRegressor().fit(frame, y), frame["date"].max()
    near, far = (model.predict(frame.assign(date=last + pd.Timedelta(days=d))) for d in (1, 201))
    assert np.median(far - near) == pytest.approx(0.8, rel=0.2)


@slow
def test_a_refit_compiles_nothing_and_follows_the_units(chosen, compilations):
    again = clone(chosen).fit(X * 4, Y * 1024)
    assert compilations == []
    np.testing.assert_allclose(again.predict(X_NEW * 4) / 1024, chosen.predict(X_NEW), atol=1e-5)


@slow
def test_given_numbers_are_obeyed(chosen):
    fast = BoostingRegressor("squared", learning_rate=0.25).fit(X, Y)
    assert fast.learning_rate_ == 0.25
    assert fast.n_iter_ < chosen.n_iter_ / 3
    short = BoostingRegressor("squared", n_trees=7).fit(X, Y)
    expected = jaxfit.fit_boosting(X, Y, losses.Squared(), n_trees=7).predict(X)
    np.testing.assert_allclose(short.predict(X), expected, atol=1e-5)

    options = {"max_depth": 3, "min_leaf_weight": 150, "monotone": [0, 1, 0, 0, 0]}
    bound = BoostingRegressor("squared", **options).fit(X, Y)
    weights = np.asarray(bound.model_._trees.weight)
    assert (weights.shape[-1], weights[weights > 0].min()) == (8, 150)
    along = np.repeat(X_NEW[:40, None], 100, axis=1)
    along[..., 1] = np.linspace(-3, 3, 100)
    assert np.diff(bound.predict(along.reshape(-1, 5)).reshape(40, 100)).min() >= 0


@slow
def test_an_aggregated_table_is_learned_like_its_rows(rng):
    cells = np.indices((4, 4)).reshape(2, -1).T
    y = rng.normal(size=16)
    model = BoostingRegressor("squared").fit(cells, y, frequency=np.full(16, 100))
    np.testing.assert_allclose(model.predict(cells), y, atol=0.01)


@slow
@pytest.mark.parametrize("n_trees", [None, 100])
@pytest.mark.parametrize("spread", [0, 1], ids=["even", "uneven"])
def test_a_quantile_covers_its_share_of_new_rows(n_trees, spread):
    model = BoostingRegressor("quantile", quantile=0.95, n_trees=n_trees)
    model.fit(X, signal(X) + NOISE * np.exp(spread * X[:, 4]))
    above = (model.predict(X_NEW) - signal(X_NEW)) / np.exp(spread * X_NEW[:, 4])
    assert 0.94 < stats.norm.cdf(above / 0.5).mean() < 0.96


@slow
def test_a_normals_mean_is_as_good_as_squared_losss_and_its_spread_is_honest(chosen):
    model = BoostingRegressor("normal").fit(X, Y)
    assert error(model) < 1.1 * error(chosen)
    mean, deviation = np.asarray(model.model_.predict(X_NEW)).T
    assert 0.88 < (abs(signal(X_NEW) + NEW_NOISE - mean) < 1.645 * deviation).mean() < 0.92
    plain = (jaxfit.fit_boosting(X, Y, loss) for loss in (losses.Normal(), losses.Squared()))
    assert np.divide(*map(error, plain)) < 1.1


@slow
def test_student_t_shrugs_off_a_huge_label(dtype):
    clean, spoiled = (jaxfit.fit_boosting(X, y, losses.StudentT()) for y in (Y, np.r_[1e9, Y[1:]]))
    assert max(error(clean), error(spoiled)) < 0.56
    found = stats.t(4, *np.asarray(clean.predict(X), float).T).logpdf(Y).mean()
    assert clean.train_loss[-1] == pytest.approx(-found, rel=1e-4)


@slow
@pytest.mark.parametrize("column", [0, 1])
def test_huber_learns_a_steep_group(column):
    def truth(X):
        return signal(X) + 100 * X[:, 4] * X[:, column]

    old, new = (np.c_[own[:, :4], np.arange(N) < 200] for own in (X, X_NEW))
    y, pair = truth(old) + NOISE, (losses.Huber(), losses.Squared())
    guarded, bare = (jaxfit.fit_boosting(old, y, leaf_guard=guard) for guard in (None, 0))
    assert error(guarded, new, truth) < 1.15 * error(bare, new, truth)
    # Missing the group would leave nearly the whole standard deviation.
    assert error(guarded, new, truth) < 0.28 * truth(new).std()
    huber, squared = (error(BoostingRegressor(loss).fit(old, y), new, truth) for loss in pair)
    assert huber < 1.25 * squared


@slow
def test_huge_labels_within_a_steep_group_stay_harmless(rng):
    table, spoiled = np.c_[X[:, :4], np.arange(N) < 400], rng.random(N) < 0.1
    truth = signal(X) + 100 * table[:, 4] * X[:, 1]
    y = truth + NOISE + 1e9 * spoiled
    for model in jaxfit.fit_boosting(table, y), BoostingRegressor("huber").fit(table, y):
        assert error(model, table, lambda _: truth) < 0.25 * truth.std()


@slow
@pytest.mark.parametrize("share", [0.01, 0.1, 0.2])
def test_hubers_light_leaves_do_not_follow_huge_labels(rng, share):
    model = BoostingRegressor("huber").fit(X, Y + 1e9 * (rng.random(N) < share))
    assert error(model) < 0.3 + 1.5 * share


@slow
def test_a_metric_chooses_the_rounds(rng):
    y = signal(X) + 3 * rng.logistic(size=N) > 0

    def timid(chances, labels):
        assert len(labels) == N / 5
        return jnp.abs(chances - 0.5).mean()

    by_auc, by_function = (BoostingClassifier(metric=own).fit(X, y) for own in ("auc", timid))
    assert by_function.n_iter_ < by_auc.n_iter_ / 4
    assert by_auc.model_._trees.weight[0].sum() == N


@slow
def test_a_metric_that_has_yet_to_move_does_not_end_the_fit():
    model = BoostingClassifier(metric="accuracy", patience=10)
    model.fit(X, Y > 4, X_val=X_NEW, y_val=signal(X_NEW) > 4)
    assert model.score(X_NEW, signal(X_NEW) > 4) > 0.97


@slow
@pytest.mark.parametrize(("metric", "label"), [("mae", 1e9), ("mape", 0)])
def test_the_loss_decides_where_a_metric_is_blind(metric, label):
    y = np.where(np.arange(N) < 10, label, Y + 20)
    model = BoostingRegressor("huber", metric=metric).fit(X, y)
    assert error(model, truth=lambda X: signal(X) + 20) < 0.35


@slow
@pytest.mark.parametrize("factor", [1e-22, 1e22])
def test_tuning_chooses_in_extreme_units(chosen, factor):
    found = clone(chosen).fit(X, Y * factor)
    assert error(found, truth=lambda X: factor * signal(X)) / factor < 1.1 * error(chosen)


@slow
def test_a_warm_start_does_not_undo_a_quantiles_correction():
    model = BoostingRegressor("quantile", quantile=0.95, n_trees=100, warm_start=True).fit(X, Y)
    model.set_params(n_trees=130).fit(X, Y)
    assert stats.norm.cdf((model.predict(X_NEW) - signal(X_NEW)) / 0.5).mean() > 0.93


@slow
def test_given_validation_rows_end_the_fit():
    model = BoostingRegressor("squared").fit(X, Y, X_val=X_NEW, y_val=0.5 * signal(X_NEW))
    assert model.validation_score_.argmax() + 1 == model.n_iter_ < 100


@slow
def test_tuning_runs_on_a_mesh(chosen, mesh):
    model = BoostingRegressor("squared", max_depth=3, learning_rate=0.3, max_bins=32)
    alone, split = (error(model.fit(X[:999], Y[:999], mesh=own)) for own in (None, mesh))
    assert split == pytest.approx(alone, rel=0.1)


@slow
def test_the_chosen_config_repeats_the_fit_everywhere(chosen):
    config, expected = chosen.config_, chosen.predict(X_NEW)
    assert (config.n_trees, config.learning_rate) == (chosen.n_iter_, chosen.learning_rate_)
    assert jaxfit.tune_boosting(X, Y, losses.Squared()) == config
    refit = BoostingRegressor("squared", config=config).fit(X, Y)
    np.testing.assert_array_equal(refit.predict(X_NEW), expected)
    assert refit.config_ == config
    assert refit.set_params(n_trees=5).fit(X, Y).config_ == config.replace(n_trees=5)
    traced = jax.jit(lambda y: jaxfit.fit_boosting(X, y, losses.Squared(), config=config))(Y)
    assert error(traced, truth=chosen.predict) < 0.2 * error(chosen)


@slow
def test_a_config_holds_the_seed_the_calibration_and_the_round_that_validation_chose():
    model = BoostingRegressor("quantile", quantile=0.95, learning_rate=0.3, random_state=7)
    model.fit(X, Y, X_val=X_NEW, y_val=signal(X_NEW) + NEW_NOISE)
    assert (model.config_.n_trees, model.config_.patience) == (model.n_iter_, None)
    assert model.config_.calibration > 0
    refit = jaxfit.fit_boosting(X, Y, losses.Quantile(0.95), config=model.config_)
    np.testing.assert_allclose(refit.predict(X_NEW), model.predict(X_NEW), atol=1e-5)


@slow
def test_a_config_holds_out_the_same_rows_and_can_be_searched():
    model = BoostingRegressor("squared", n_trees=50, patience=3, subsample=0.5, random_state=3)
    refit = BoostingRegressor("squared", config=model.fit(X, Y).config_).fit(X, Y)
    np.testing.assert_array_equal(refit.predict(X), model.predict(X))
    refit.set_params(subsample=1.0, config__total_correction=0).fit(X, Y)
    assert refit.config_ == model.config_.replace(subsample=1, total_correction=0)


@slow
def test_a_config_carries_the_categorical_columns():
    table = np.c_[X[:, :4], np.arange(N) % 9]
    model = BoostingClassifier(categorical=[4], n_trees=5).fit(table, table[:, 4] % 2)
    refit = BoostingClassifier(config=model.config_).fit(table, table[:, 4] % 2)
    np.testing.assert_array_equal(refit.predict_proba(table), model.predict_proba(table))


@slow
@pytest.mark.parametrize("convert", [jaxfit.bin_table, sparse.csr_array])
def test_tuning_takes_binned_and_sparse_tables(chosen, convert):
    config = jaxfit.tune_boosting(convert(X), Y, losses.Squared())
    model = jaxfit.fit_boosting(convert(X), Y, losses.Squared(), config=config)
    assert error(model) < 1.1 * error(chosen)


@slow
@pytest.mark.parametrize("how", ["groups", "number", "splitter", "pairs"])
def test_folds_by_group_do_not_reward_learning_the_groups_by_heart(how):
    groups = np.arange(N) // 20
    table, y = X[groups], NOISE[groups] + NEW_NOISE / 10
    options = {
        "groups": {"groups": [f"shop {group}" for group in groups]},
        "number": {"groups": groups, "cv": 3},
        "splitter": {"groups": groups, "cv": GroupKFold(3)},
        "pairs": {"cv": [(np.arange(3000), np.arange(3000, N))]},
    }[how]
    by_row, by_group = (
        jaxfit.tune_boosting(table, y, losses.Squared(), **o) for o in ({}, options)
    )
    assert by_group.n_trees * by_group.learning_rate < by_row.n_trees * by_row.learning_rate / 10


@slow
def test_tuning_keeps_the_fields_that_are_given():
    given = {"oblivious": False, "cuts_per_tree": 40, "first_depth": 3, "min_leaf_weight": 11}
    given |= {"linear_start": False, "blend": True}
    assert jaxfit.tune_boosting(X, Y, losses.Squared(), blend_leaf_weight=9).blend_leaf_weight == 9
    config = jaxfit.tune_boosting(X, Y, losses.Squared(), **given)
    assert {name: getattr(config, name) for name in given} == given


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "at least 2 folds"),
        ({"cv": "five"}, "cv must be a number of folds"),
        ({"cv": [([0], [N])]}, "cv must give numbers of the 4000 rows"),
        ({"groups": np.zeros(N)}, "no fold with both"),
        ({"groups": np.zeros(9)}, r"groups must have shape \(4000,\)"),
    ],
)
def test_bad_folds_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxfit.tune_boosting(X, Y, **options)


def test_tuning_is_refused_under_a_transform():
    with pytest.raises(TypeError, match="Tune first"):
        jax.jit(lambda y: jaxfit.tune_boosting(X, y))(Y)
