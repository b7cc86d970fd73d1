"""Dataframes as they come. Most cases need only the encoding, which compiles nothing."""

import datetime
import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from released import FRAME, opened, y
from scipy import sparse

import jaxfit
from jaxfit._data.frames import Table, as_fitted_table, as_table, column_names
from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor
from jaxfit.sklearn._base import as_estimator_table
from jaxfit.sklearn._encoding import Encoding

NAN = np.nan
DAY = datetime.date(1970, 1, 2)
NOON = datetime.datetime(1970, 1, 1, 12)
TOKYO = pd.Series([NOON]).dt.tz_localize("Asia/Tokyo")
POLARS = pl.DataFrame(
    {
        "size": FRAME["size"].to_numpy(),
        "colour": [None if pd.isna(colour) else colour for colour in FRAME["colour"]],
        "at": FRAME["at"].dt.tz_localize(None).to_numpy().astype("M8[ms]"),
    }
).with_columns(pl.col("at").dt.replace_time_zone("UTC"))


def table(column):
    return Table(column.rename("a").to_frame())


def encoded(column, other=None, weights=None):
    weights = np.ones(len(column)) if weights is None else np.array(weights)
    encoding = Encoding.learn(table(column), weights)
    return encoding.encode(table(column if other is None else other), "it")[:, 0]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.Series([2, None, 1], dtype="Int64"), [2, NAN, 1]),
        (pd.Series([2.5, None], dtype="Float32"), [2.5, NAN]),
        (pd.Series([True, None, False], dtype="boolean"), [1, NAN, 0]),
        (pd.Series([True, None, False]), [1, NAN, 0]),
        (pd.Series([decimal.Decimal("1.5"), None, 2]), [1.5, NAN, 2]),
        (pd.Series(["b", None, "a", "b"]), [1, NAN, 0, 1]),
        (pd.Series(["b", pd.NA, "a", NAN], dtype=object), [1, NAN, 0, NAN]),
        (pd.Series(["b", pd.NA, "a"], dtype="string"), [1, NAN, 0]),
        (pd.Series(["b", 3, "a"]), [2, 0, 1]),
        (pd.Series(pd.Categorical([30, None, 10], [30, 20, 10])), [1, NAN, 0]),
        (pd.cut(pd.Series([1, 7, 2]), [0, 5, 9]), [0, 1, 0]),
        (pd.Series([NOON, None]), [43200, NAN]),
        (pd.Series([NOON, None]).dt.tz_localize("Asia/Tokyo"), [3 * 3600, NAN]),
        (pd.Series([DAY, None]), [86400, NAN]),
        (pd.Series([datetime.timedelta(seconds=-1.5), None]), [-1.5, NAN]),
        (pd.Series([None, None]), [NAN, NAN]),
        (pl.Series([2, None, 1]), [2, NAN, 1]),
        (pl.Series([2.5, None, NAN]), [2.5, NAN, NAN]),
        (pl.Series([True, None, False]), [1, NAN, 0]),
        (pl.Series([decimal.Decimal("1.5"), None]), [1.5, NAN]),
        (pl.Series(["b", None, "a"]), [1, NAN, 0]),
        (pl.Series(["b", None, "a"], dtype=pl.Categorical), [1, NAN, 0]),
        (pl.Series(["b", None, "a"], dtype=pl.Enum(["z", "b", "a"])), [1, NAN, 0]),
        (pl.Series([NOON, None]).dt.replace_time_zone("Asia/Tokyo"), [3 * 3600, NAN]),
        (pl.Series([DAY, None]), [86400, NAN]),
        (pl.Series([NOON.time(), None]), [43200, NAN]),
        (pl.Series([datetime.timedelta(seconds=-1.5), None]), [-1.5, NAN]),
        (pl.Series([None, None]), [NAN, NAN]),
    ],
    ids=lambda value: str(getattr(value, "dtype", "")),
)
def test_each_dtype_becomes_its_numbers(column, expected):
    np.testing.assert_array_equal(encoded(column), expected)


@pytest.mark.parametrize(
    ("fitted", "given", "expected"),
    [
        (pd.Series(list("abc"), dtype="category"), pd.Series(list("cz")), [2, NAN]),
        (pd.Series(list("abc")), pd.Series(pd.Categorical(list("ca"), list("ca"))), [2, 0]),
        (pd.Series(list("abc")), pl.Series(list("cb"), dtype=pl.Categorical), [2, 1]),
        (pd.Series([10, 20], dtype="category"), pd.Series([20.0, NAN]), [1, NAN]),
        (pd.Series([2**60, 2**60 + 1], dtype="category"), pl.Series([2**60 + 1]), [1]),
        (pd.Series([1.0, 2.0]), pd.Series([20, 10], dtype="category"), [20, 10]),
        (pd.Series(list("ab")), pd.Series([NAN]), [NAN]),
        (pd.Series([NOON]), pl.Series([None]), [NAN]),
        (pd.Series([NOON]), pl.Series([DAY]), [86400]),
        (pd.Series([DAY], dtype="category"), pl.Series([DAY]), [86400]),
        (TOKYO.astype("category"), TOKYO.dt.tz_convert("UTC").astype("category"), [3 * 3600]),
        (pd.Series([101, "101", 102.0, "A1"]), pd.Series(["102", 101, "A1"]), [1, 0, 2]),
    ],
)
def test_values_are_matched_across_dtypes_and_libraries(fitted, given, expected):
    np.testing.assert_array_equal(encoded(fitted, given), expected)


def test_an_instant_has_the_same_bits_in_any_unit_and_zone(rng):
    micros = 1_700_000_000_000_000 + rng.integers(10**13, size=1000)
    times = pd.Series(pd.to_datetime(micros, unit="us", utc=True))
    other = times.dt.as_unit("ns").dt.tz_convert("America/New_York")
    np.testing.assert_array_equal(encoded(times, other), encoded(times))
    np.testing.assert_allclose(encoded(times), micros / 1e6, rtol=1e-15)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "form",
    [
        *(
            "{}.5",
            "$1,0{}",
            "{},5",
            "\u20b9{}",
            "{} %",
            "2015-11-{}",
            "{} Nov 2015",
            "11/{}/2015 3:20 PM",
        ),
        *("2013-01-{}T10:00:00+02:00", "November {}, 2015", "10:{:02}"),
        *("3{}.8 kg", "{}kg", "{} sq ft", "{} m2", "-{}\xb0C", "{}.5e-3", "<{}", "{}\u5186"),
        *("USD 3{}.8", "{} EUR", "R$ 1.0{},50", "1'0{}.5", "1 0{},5", "({}.50)", "1h {}m"),
        *("2023\u5e7408\u6708{:02}\u65e5", "{} ao\xfbt 2023", "{}. M\xe4rz 2023", "{}.08.2023"),
        *("31{} Sq Ft", "USD31{}", "3,{}E+03", "5.{}e+02 mol", "3{}.800.000", "0.{} l/100km"),
        "2020-W{:02}",
    ],
)
def test_numbers_and_dates_held_as_text_are_refused(form):
    column = pd.Series([*map(form.format, range(1, 29)), "?"])
    with pytest.raises(
        ValueError, match=r"'a' of X holds .* as text, such as .*'\?'.*categorical="
    ):
        encoded(column)
    assert len(set(encoded(column.astype("category")))) == len(column)
    assert len(set(encoded(column[:9].repeat(3)))) == 9


@pytest.mark.parametrize("n", [30, 1000])
def test_one_leading_zero_does_not_make_codes_of_numbers(n):
    with pytest.raises(ValueError, match=r"holds numbers as text.*beside '\?'"):
        encoded(pd.Series([*map(str, range(n)), "?", "007"]))


def test_the_one_odd_cell_among_numbers_is_named():
    with pytest.raises(ValueError, match="beside '5,000'"):
        encoded(pd.Series([*map(str, range(1000)), "5,000"]))


@pytest.mark.parametrize(
    "form",
    [
        *("N{}", "T{}", "store {}", "A-{}", "{}th Street", "{:05}", "5-{}", "{} Main St", "E{}.9"),
        *("INV-2023-{}", "555-01{:02}", "10.0.0.{}", "v1.{}", "1234567890123456{:02}", "ID{}"),
        *("1988F{}", "2023-AB-{}", "#{}", "{}.jpg"),
    ],
)
def test_labels_with_digits_are_levels(form):
    assert len(set(encoded(pd.Series(map(form.format, range(1, 29)))))) == 28


@pytest.mark.parametrize("units", [(" KB", " MB", " GB"), "KMB"])
def test_amounts_in_several_units_are_refused(units):
    with pytest.raises(ValueError, match="holds numbers as text"):
        encoded(pd.Series([f"{n}{unit}" for n in range(400, 430) for unit in units]))


def test_seats_hashes_and_postcodes_are_levels(rng):
    seats = [f"{row}{letter}" for row in range(1, 31) for letter in "ABCDEF"]
    hashes = [rng.bytes(4).hex() for _ in range(300)]
    streets = [f"{n} {name} st" for n in range(1, 9) for name in "abcdefghijkl"]
    for ids in seats, hashes, streets, [f"{code:05}" for code in range(5000, 99_950, 97)]:
        assert len(set(encoded(pd.Series(ids)))) == len(ids)


def test_spaces_and_unicode_forms_are_merged_and_cases_are_named():
    column = pd.Series(["Orl\xe9ans", "Orle\u0301ans ", "New  York", "New York", "mW", "MW"])
    with pytest.warns(UserWarning, match=r"differ only in case, such as \[\['MW', 'mW'\]\]"):
        found = encoded(column, pd.concat([column, pd.Series(["mw", " mW", "new york"])]))
    np.testing.assert_array_equal(found, [2, 2, 1, 1, 3, 0, NAN, 3, 1])


def test_levels_that_all_changed_their_spelling_draw_a_warning():
    with pytest.warns(UserWarning, match="none of the levels that were fitted.* 'X'"):
        encoded(pd.Series(list("ab")), pd.Series(list("XY" * 5)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.int8, object])
def test_an_array_of_any_numeric_dtype_is_read(dtype):
    np.testing.assert_array_equal(
        as_estimator_table(np.eye(2).astype(dtype), None).source, np.eye(2)
    )


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"a": [True, False], "b": [1.5, 2]}), [[1, 1.5], [0, 2]]),
        (pd.DataFrame({"a": [True, None], "b": [1, 2]}).convert_dtypes(), [[1, 1], [NAN, 2]]),
        (pd.DataFrame({"a": [1, pd.NA], "b": [3, 2**40 + 1]}), [[1, 3], [NAN, 2**40 + 1]]),
        (pd.DataFrame({"a": pd.arrays.SparseArray([NAN, 1]), "b": [3, 4]}), [[NAN, 3], [1, 4]]),
        (pd.DataFrame({("a", 1): [1, 2], ("a", 2): [decimal.Decimal(3), 4]}), [[1, 3], [2, 4]]),
        (pl.DataFrame({"a": [True, None], "b": [False, True]}), [[1, 0], [NAN, 1]]),
        (
            pl.DataFrame(
                [[2**24 + 1, None], [1, 2]], {"a": pl.Int32, "b": pl.Float32}, orient="col"
            ),
            [[2**24 + 1, 1], [NAN, 2]],
        ),
        (pl.DataFrame([[-1], [2**63]], {"a": pl.Int64, "b": pl.UInt64}), [[-1, 2.0**63]]),
        (pl.DataFrame({"a": [decimal.Decimal("1.5"), None], "b": [1, 2]}), [[1.5, 1], [NAN, 2]]),
    ],
)
def test_fits_and_estimators_read_mixed_numbers_alike(frame, expected):
    names = column_names(frame)
    np.testing.assert_array_equal(as_table(frame, "X"), expected)
    np.testing.assert_array_equal(as_fitted_table(frame, 2, names[::-1]), np.fliplr(expected))
    encoding = Encoding.learn(Table(frame), np.ones(len(frame)))
    np.testing.assert_array_equal(encoding.encode(Table(frame), "it"), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_frame_of_one_dtype_is_not_copied(dtype):
    frame = pd.DataFrame(np.ones((5, 3), dtype), columns=list("abc"))
    encoded = Encoding.learn(Table(frame), np.ones(5)).encode(Table(frame), "it")
    for read in as_table(frame, "X"), as_fitted_table(frame, 3, tuple("abc")), encoded:
        assert np.shares_memory(read, frame.to_numpy())


def test_repeated_labels_are_read_by_position_and_refused_by_an_estimator():
    frame = pd.DataFrame([[1, decimal.Decimal(2)]], columns=["a", "a"])
    assert column_names(frame) is None
    np.testing.assert_array_equal(as_fitted_table(frame, 2, ("b", "a")), [[1, 2]])
    with pytest.raises(ValueError, match=r"distinct labels, not \['a', 'a'\]"):
        RobustRegressor().fit(frame, [1])


def test_a_constant_text_column_makes_no_indicator():
    frame = Table(FRAME[["size"]].assign(site="x"))
    assert Encoding.learn(frame, np.ones(len(y))).with_indicators(True).labels == ("size",)


def test_a_level_of_weight_zero_is_not_fitted():
    np.testing.assert_array_equal(encoded(pd.Series(list("abc")), weights=[0, 1, 2]), [NAN, 0, 1])


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (
            pd.Series([1.0]),
            pd.Series(["1"]),
            "holds text or categories, but it was fitted with num",
        ),
        (pd.Series([1.0]), pd.Series(["1", None, "n/a"]), r"'n/a' at position \[2\]"),
        (pd.Series(["1"]), pd.Series([1]), "holds numbers, but .* categories that were text"),
        (pd.Series([NOON]), pd.Series([str(NOON)]), "text .* dates without a time zone"),
        (pd.Series([NOON]), pd.Series([NOON]).dt.tz_localize("UTC"), "with a time zone, but"),
        (pd.Series([NOON]), pd.Series([1.7e9]), "holds numbers, but"),
        (pd.Series(["a"]), TOKYO, "holds dates or durations, but"),
        (pd.Series([1j]), None, "complex numbers"),
        (pd.Series([[1], [2]]), None, "list objects"),
        (pl.Series([[1], [2, 3]]), None, "ndarray objects"),
        (pd.Series(pd.period_range("2020", periods=2, freq="M")), None, "Period objects"),
    ],
)
def test_a_column_that_cannot_be_compared_is_named(fitted, given, message):
    with pytest.raises(TypeError, match=f"Column 'a' of X .*{message}"):
        encoded(fitted, given)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("name", ["robust_regressor", "boosting_regressor"])
def test_the_same_rows_held_otherwise_give_the_same_predictions(name):
    model = opened(name)
    colours = pd.CategoricalDtype(sorted({*FRAME["colour"].dropna(), "unused"}, reverse=True))
    for frame in (
        FRAME[["at", "size", "colour"]].assign(extra="ignored"),
        FRAME.astype({"colour": colours, "size": "Float64"}).set_index(FRAME.index[::-1]),
        FRAME.assign(at=FRAME["at"].dt.as_unit("ns").dt.tz_convert("Asia/Kolkata")),
        POLARS,
        FRAME.to_numpy(),
        FRAME.convert_dtypes().to_numpy().tolist(),
    ):
        np.testing.assert_array_equal(model.predict(frame), model.predict(FRAME), strict=True)
    with pytest.raises(ValueError, match=r"lacks the columns \['colour'\]"):
        model.predict(POLARS.drop("colour"))


def test_a_linear_model_gives_an_unseen_level_the_average_effect():
    model = opened("robust_regressor")
    _, _, levels, shares, *_ = model._encoding.columns[1]
    each = model.encode(FRAME.iloc[[0] * len(levels)].assign(colour=levels))
    with pytest.warns(UserWarning, match=r"'colour' .* not fitted, such as \['pink'\]"):
        unseen = model.encode(FRAME[:1].assign(colour="pink"))
    np.testing.assert_allclose(unseen[0], shares @ each, rtol=1e-6)


def test_names_reach_coefficients_summaries_and_importances():
    linear, trees = opened("robust_regressor"), opened("boosting_regressor")
    indicators = [f"colour={level}" for level in ("green", "grey", "grün", "red", "<missing>")]
    assert list(linear.named_coef_) == ["size", *indicators, "at"]
    assert all(f"\n{name} " in linear.summary() for name in linear.named_coef_)
    assert linear.named_coef_["at"] == pytest.approx(0.01, rel=0.1)
    assert list(trees.feature_names_in_) == list(FRAME)
    assert next(iter(trees.named_importances_)) == "size"


@pytest.mark.parametrize(
    ("estimator", "X", "labels", "message"),
    [
        (RobustRegressor(), FRAME, FRAME["colour"], "y holds text"),
        (BoostingRegressor(), POLARS, POLARS["colour"], "y holds text"),
        (RobustRegressor(), FRAME, pl.Series([*map(str, y[1:]), "#DIV/0!"]), r"0!' at.*\[239\]"),
        (BoostingClassifier(), FRAME, sparse.eye_array(240, 3), r"sparse. Pass y.toarray\(\)"),
        (BoostingRegressor("cox"), FRAME, sparse.eye_array(240, 2), r"Pass y.toarray\(\)"),
        (BoostingRegressor(), FRAME, pd.Series([1, None] * 120, dtype="Int64"), r"y\[1\] is nan"),
        (BoostingRegressor(calibration_fraction=0.9), FRAME, np.append(y[1:], NAN), r"y\[239\]"),
        (BoostingClassifier(), FRAME, pd.Series([True, None] * 120, dtype="boolean"), r"y\[1\]"),
        (BoostingClassifier(), FRAME, ["a", "b", NAN] * 80, r"y\[2\] is nan"),
        (BoostingClassifier(), FRAME, [*"01" * 119, "1", "#DIV/0!"], "beside '#DIV/0!'.* Drop"),
        (BoostingClassifier(), FRAME, ["a", 1] * 120, "mixes text"),
        (BoostingClassifier(), FRAME, y, "continuous"),
        (RobustRegressor(), POLARS.with_columns(size=np.inf), y, "'size' of X is inf"),
        (
            RobustRegressor(),
            pd.DataFrame({"id": map(hex, range(1001))}),
            range(1001),
            "1001 levels",
        ),
        (RobustRegressor(), POLARS.lazy(), y, "eager|collect"),
        (RobustRegressor(), dict(FRAME), y, "X is a dict"),
        (BoostingRegressor(), FRAME.iloc[0], y, r"X is a Series.*iloc\[\[i\]\]"),
        (RobustRegressor(), FRAME[:0], y[:0], "no rows"),
        (RobustRegressor(), FRAME, y[:5], "y has 5 rows, but X has 240"),
        (BoostingRegressor(categorical=["color"]), FRAME, y, "'color', which X lacks"),
        (BoostingRegressor(monotone={"sizes": 1}), FRAME, y, "'sizes', which X lacks"),
    ],
)
def test_bad_input_names_its_cause(estimator, X, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        estimator.fit(X, labels)
    assert not hasattr(estimator, "model_")


@pytest.mark.parametrize("fit", [jaxfit.fit_linear, jaxfit.fit_mm, jaxfit.fit_boosting])
@pytest.mark.parametrize(
    "frame",
    [
        FRAME[["size", "colour"]],
        FRAME[["size", "colour"]].astype({"colour": "category"}),
        FRAME[["size", "at"]],
        POLARS["size", "colour"],
        POLARS["size", "colour"].cast({"colour": pl.Categorical}),
        POLARS["size", "at"],
        POLARS["size", "at"].cast({"at": pl.Date}),
    ],
)
def test_a_functional_fit_points_to_the_estimators(fit, frame):
    with pytest.raises(TypeError, match=f"Column '{frame.columns[1]}' .* jaxfit.sklearn"):
        fit(frame, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"]),
        np.array([False, True]),
        np.array([-7, 2**40]),
        pd.array([False, True], "boolean"),
        pd.array([3, 9], "Int64"),
        pd.Categorical(["b", "a"], ["z", "b", "a"]),
        pl.Series(["no", "yes"], dtype=pl.Categorical),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_class_labels_come_back_as_given(labels):
    given = labels[(FRAME["size"] > 0).to_numpy().astype(int)]
    predicted = BoostingClassifier(n_trees=20).fit(FRAME, given).predict(FRAME)
    expected = np.asarray(given).tolist()
    assert predicted.tolist() == expected
    assert type(predicted.tolist()[0]) is type(expected[0])
