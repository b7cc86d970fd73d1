"""What the estimators do by default with skewed labels, gross errors, gaps and typed text."""

import pkgutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
from released import FRAME, opened

import jaxfit
from jaxfit import losses
from jaxfit._auto.gross_errors import separated_by_gap
from jaxfit._auto.leverage import find_high_leverage
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

slow = pytest.mark.slow
N = 4000
X, X_NEW = np.random.default_rng(0).normal(size=(2, N, 5))
KINDS = {
    "70% zeros": lambda rng, m: (rng.random(N) < 0.3) * rng.gamma(2, m / 0.6),
    "93% zeros": lambda rng, m: (rng.random(N) < 0.07) * rng.gamma(2, m / 0.14),
    "0 or 1": lambda rng, m: 1.0 * (rng.random(N) < m / 10),
    "low counts": lambda rng, m: 1.0 * rng.poisson(m / 3),
    "lognormal": lambda rng, m: m * rng.lognormal(-0.5, 1, N),
    "normal": lambda rng, m: m + 0.3 * rng.normal(size=N),
}
SPOILS = {
    "clean": lambda y: y,
    "coded": lambda y: np.where(np.arange(N) % 33 == 0, 9999, y),
    "shifted": lambda y: y + 50 * y.std() * (np.arange(N) % 10 == 0),
    "one of 1e9": lambda y: np.r_[1e9, y[1:]],
}


def rmse(predictions, expected):
    return np.sqrt(np.mean(np.square(predictions - expected)))


@slow
@pytest.mark.parametrize("spoil", SPOILS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_default_booster_predicts_the_mean_of_the_sound_rows(rng, kind, spoil):
    mean, expected = (np.exp(table[:, 0] / 2) for table in (X, X_NEW))
    clean = KINDS[kind](rng, mean)
    expected /= {"0 or 1": 10, "low counts": 3}.get(kind, 1)
    y = SPOILS[spoil](clean)
    model, sound = BoostingRegressor().fit(X, y), y == clean
    np.testing.assert_array_equal(model.outliers_, ~sound)
    assert model.predict(X)[sound].sum() == pytest.approx(y[sound].sum(), rel=0.05)
    squared = BoostingRegressor("squared").fit(X, y, frequency=sound)
    assert rmse(model.predict(X_NEW), expected) < 1.05 * rmse(squared.predict(X_NEW), expected)
    assert isinstance(model.loss_, losses.Squared)


@slow
def test_long_even_tails_get_hubers_loss(rng):
    model = BoostingRegressor(n_trees=1).fit(X, 2 * X[:, 0] + rng.standard_t(3, N))
    assert isinstance(model.loss_, losses.Huber)


@slow
@pytest.mark.parametrize("size", [10, 300])
def test_a_real_group_far_from_the_rest_is_no_error(rng, size):
    table = np.c_[X[:, :4], np.arange(N) < size]
    y = 1000 * table[:, 4] + rng.normal(size=N)
    assert BoostingRegressor().fit(table, y).predict(table).sum() == pytest.approx(
        y.sum(), rel=0.05
    )


@slow
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("kind", ["0, 1 or 5", "bounded"])
def test_other_clean_targets_keep_their_total(rng, kind, sign):
    y = rng.choice([0, 1, 5], N, p=[0.7, 0.2, 0.1])
    y = sign * (rng.random(N) * np.exp(X[:, 0]) if kind == "bounded" else y)
    assert BoostingRegressor().fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.02)


@slow
@pytest.mark.parametrize("kind", ["strewn", "a small shift", "rounded heavy tails"])
def test_errors_that_leave_no_gap_do_no_more_harm_than_to_huber(rng, kind):
    y, spoiled = 2 * X[:, 0] + 0.5 * rng.normal(size=N), np.arange(N) % 10 == 0
    y = {
        "strewn": y + spoiled * rng.exponential(50, N),
        "a small shift": y + spoiled * 7,
        "rounded heavy tails": np.round(y + rng.standard_t(1.5, N)),
    }[kind]
    auto, huber = (BoostingRegressor(loss).fit(X, y).predict(X_NEW) for loss in ("auto", "huber"))
    assert rmse(auto, 2 * X_NEW[:, 0]) < 1.1 * rmse(huber, 2 * X_NEW[:, 0])


@slow
def test_errors_among_the_validation_rows_do_not_stop_the_fit(rng):
    y = KINDS["lognormal"](rng, np.exp(X[:, 0]))
    clean, coded = (BoostingRegressor(patience=10).fit(X, t) for t in (y, SPOILS["coded"](y)))
    expected = np.exp(X_NEW[:, 0])
    assert rmse(coded.predict(X_NEW), expected) < 1.15 * rmse(clean.predict(X_NEW), expected)


@pytest.mark.parametrize("n", [100, N])
@pytest.mark.parametrize("tail", ["normal", "lognormal", "exponential", "poisson"])
def test_a_tail_is_hardly_ever_separated_by_a_gap(rng, tail, n):
    samples = 1.0 * getattr(rng, tail)(size=(200, n))
    assert (
        np.mean(
            [separated_by_gap(y, np.median(y), np.ones(n), is_final=True).any() for y in samples]
        )
        < 0.03
    )


def test_indicators_and_counts_have_no_high_leverage(rng):
    table = np.c_[rng.random(N) < 0.01, rng.poisson(0.2, N), rng.integers(1, 6, N), X[:, 0]]
    assert not find_high_leverage(table, np.ones(N), np.arange(N)).is_high.any()


@pytest.fixture
def line(rng):
    return X[:240, :3].copy(), X[:240, :3] @ [1, -2, 0.5] + 0.5 * rng.normal(size=240)


@pytest.mark.parametrize(("value", "count"), [(9999, 1), (-60, 1), (1e30, 1), (9999, 60)])
def test_a_mistyped_x_does_not_move_the_line(line, value, count):
    table, y = line
    expected = jaxfit.fit_linear(table, y, sample_weight=np.arange(240) >= count)
    table[:count, 0] = value
    model = RobustRegressor().fit(table, y)
    np.testing.assert_allclose(model.coef_, expected.coef, atol=1e-5)
    assert np.flatnonzero(model.outliers_).tolist() == list(range(count))


@pytest.mark.parametrize("slip", ["times 100", "zero"])
def test_a_slip_that_leaves_no_gap_does_not_flatten_the_line(rng, line, slip):
    table, y = line
    x = rng.lognormal(size=240) if slip == "times 100" else rng.normal(6, size=240)
    y += x - table[:, 0]
    table[:, 0] = np.where(np.arange(240) < 8, 100 * x if slip == "times 100" else 0, x)
    assert RobustRegressor().fit(table, y).coef_[0] == pytest.approx(1, abs=0.1)


@slow
def test_mistyped_values_are_found_in_a_large_skewed_table(rng):
    table = rng.lognormal(size=(120_000, 3))
    y = table @ [1, -2, 0.5] + rng.normal(size=len(table))
    table[0, 0], table[1:3000, 1] = 1e6, -9999
    model = RobustRegressor().fit(table, y)
    assert np.flatnonzero(model.outliers_).tolist() == list(range(3000))
    np.testing.assert_allclose(model.coef_, [1, -2, 0.5], atol=0.01)


def test_a_code_in_a_column_that_is_mostly_zero_is_found(rng, line):
    table, y = line
    x = (rng.random(240) < 0.1) * rng.gamma(2, 10, 240)
    y += x / 5 - table[:, 0]
    table[:, 0] = np.r_[-999, x[1:]]
    assert RobustRegressor().fit(table, y).coef_[0] == pytest.approx(0.2, abs=0.02)


@slow
def test_a_gap_in_a_mistyped_row_does_not_bring_it_back(line):
    table, y = line
    table[:2, 0], table[0, 1] = 9999, np.nan
    assert RobustRegressor().fit(table, y).coef_[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("loss", ["huber", pytest.param("poisson", marks=slow)])
def test_a_sound_cluster_far_from_the_rest_is_kept(rng, loss):
    for _ in range(5):
        table = rng.random((240, 3)) + np.outer(
            np.arange(240) < 24, [25 if loss == "poisson" else 100, 0, 0]
        )
        mean = table @ [0.05, 1, 0]
        y = rng.poisson(np.exp(mean)) if loss == "poisson" else rng.normal(mean)
        assert RobustRegressor(loss, method="screen").fit(table, y).outliers_.sum() <= 1


def test_a_far_row_that_agrees_is_kept(line):
    table, y = line
    table[0, 0], y[0] = 30, 30 + table[0, 1:] @ [-2, 0.5]
    assert not RobustRegressor().fit(table, y).outliers_.any()


@slow
@pytest.mark.parametrize("library", ["pandas:DataFrame", "polars:DataFrame", "pyarrow:table"])
def test_a_gap_is_filled_with_the_median_beside_an_indicator(line, library, tmp_path):
    library = pkgutil.resolve_name(library)
    (table, y), gaps = line, np.arange(240) % 7 == 0
    holed = np.where(gaps, np.nan, table[:, 0])
    model = RobustRegressor().fit(library({"a": holed, "b": table[:, 1]}), y)
    by_hand = np.c_[np.where(gaps, np.nanmedian(holed), holed), table[:, 1], gaps]
    np.testing.assert_allclose(model.coef_, jaxfit.fit_linear(by_hand, y).coef, atol=1e-5)
    assert "\na=<missing> " in model.summary()
    jaxfit.save(model, tmp_path / "model")
    found = jaxfit.load(tmp_path / "model").encode(library({"b": [np.nan], "a": [np.nan]}))
    np.testing.assert_allclose(found, [[np.nanmedian(holed), np.median(table[:, 1]), 1]])


@slow
@pytest.mark.parametrize("kind", [RobustRegressor, BoostingRegressor])
def test_limits_for_counts_are_not_negative(rng, kind):
    y = rng.poisson(np.exp(X[:, 0] - 1))
    limits = kind(calibration_fraction=0.2).fit(X, y).predict_interval(X)
    assert limits.min() == 0
    assert ((limits[:, 0] <= y) & (y <= limits[:, 1])).mean() > 0.88


@pytest.mark.parametrize("name", ["pandas", "polars"])
def test_the_baseline_is_the_dtypes_first_level(line, name):
    library, doses = pkgutil.resolve_name(name), list("HML") * 80
    if name == "pandas":
        column = pd.Categorical(doses, list("LMH"), ordered=True)
    else:
        column = library.Series(doses, dtype=library.Enum(list("LMH")))
    model = RobustRegressor().fit(library.DataFrame({"x": line[0][:, 0], "dose": column}), line[1])
    assert list(model.named_coef_) == ["x", "dose=M", "dose=H"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["robust_regressor", "boosting_regressor"])
@pytest.mark.parametrize(
    "respell",
    [str.upper, " {}\N{NO-BREAK SPACE}".format, lambda text: unicodedata.normalize("NFD", text)],
    ids=["case", "spaces", "Unicode"],
)
def test_a_level_spelled_otherwise_is_the_same_level(name, respell):
    other = FRAME.assign(colour=FRAME["colour"].map(respell, na_action="ignore"))
    np.testing.assert_array_equal(opened(name).encode(other), opened(name).encode(FRAME))


@slow
def test_a_stray_space_makes_no_new_class_or_group(line):
    table, y = line
    clean = np.where(table[:, 2] > 0, "yes", "no")
    typed = np.where(np.arange(240) % 9 == 0, np.char.add(" ", clean), clean)
    classifiers = [BoostingClassifier(n_trees=3).fit(table, own) for own in (typed, clean)]
    assert classifiers[0].classes_.tolist() == ["no", "yes"]
    np.testing.assert_array_equal(*(model.predict_proba(table) for model in classifiers))
    fits = [(jaxfit.fit_groups(table, y, own), own) for own in (typed, clean)]
    np.testing.assert_array_equal(*(fit.predict(table, own) for fit, own in fits))


def test_a_column_that_is_named_with_other_spaces_or_case_is_pointed_out():
    model, frame = opened("boosting_regressor"), FRAME.rename(columns={"size": " Size"})
    for predict in model.predict, model.model_.predict:
        with pytest.raises(ValueError, match=r"lacks the columns \['size'\].* It has \[' Size'\]"):
            predict(frame)


def test_a_pyarrow_table_is_matched_by_name(line):
    import pyarrow as pa

    table, y = line
    columns = dict(zip("abc", table.T.copy(), strict=True))
    model = jaxfit.fit_linear(pa.table(columns), y)
    np.testing.assert_array_equal(
        model.predict(pa.table(columns).select([2, 0, 1])), model.predict(table)
    )


def test_names_on_one_side_only_draw_scikit_learns_warning(line):
    table, y = line
    frame = pd.DataFrame(table, columns=list("abc"))
    with pytest.warns(UserWarning, match="X does not have valid feature names, but Robust") as seen:
        RobustRegressor().fit(frame, y).predict(table)
    assert seen[0].filename == __file__
    with pytest.warns(UserWarning, match="X has feature names, but RobustRegressor was fitted"):
        RobustRegressor().fit(table, y).predict(frame)
