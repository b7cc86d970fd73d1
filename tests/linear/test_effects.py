"""What a model with absorbed effects does after its fit: predictions, `effects` and `summary`."""

import datetime
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linear_tools import N, assert_close, problem
from scipy import sparse

import jaxfit
from jaxfit import fit_linear, losses

X, NOISY = problem()
FIRMS, YEARS = np.arange(N) // 20, 2000 + np.arange(N) % 5
Y = NOISY - 20 * (np.arange(N) % 10 == 0) + np.sin(FIRMS) + YEARS % 3
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
    firm=[f"firm {code:02}" for code in FIRMS], year=YEARS
)
COLUMNS, LABELS = ["a", "b", "c"], ["firm", "year"]
PEER = sm.OLS(Y, np.c_[X, np.eye(12)[FIRMS], np.eye(5)[YEARS - 2000, 1:]]).fit()
SQUARED = losses.Squared()


def fit_panel(y=Y, loss=SQUARED, **options):
    return fit_linear(FRAME[COLUMNS], y, loss, **{"absorb": FRAME[LABELS]} | options)


def test_predictions_and_tests_are_those_of_the_dummies(dtype):
    fit, atol = fit_panel(covariance="classical"), 1e-4 if dtype is np.float32 else 1e-8
    forms = FRAME, FRAME[LABELS[::-1]], dict(FRAME), (FRAME.firm, YEARS), FRAME[LABELS].to_numpy()
    for absorb in *forms, FRAME.astype({"firm": "category", "year": float}):
        assert_close(fit.predict(FRAME, absorb=absorb), PEER.fittedvalues, atol)
    assert_close(fit.predict(sparse.csr_array(X), absorb=FRAME), PEER.fittedvalues, atol)
    assert_close(fit.diagnose(X, Y, absorb=FRAME).residuals * fit.scale, PEER.resid, atol)

    firms, years = fit.effects["firm"], fit.effects["year"]
    assert (list(firms.labels), list(firms.counts)) == (sorted(set(FRAME.firm)), [20] * 12)
    assert_close(years.values[1:] - years.values[0], PEER.params[-4:], atol)
    assert_close(fit.table()["stderr"][1:], PEER.bse[:3], atol)
    test = fit.wald_test(["a", "c"], [1, 0.5])
    expected = PEER.f_test((np.eye(19)[[0, 2]], [1, 0.5]))
    assert_close([test.p_value, test.df[1]], [expected.pvalue, expected.df_denom], 10 * atol)


def test_an_unseen_or_missing_label_gets_the_average_effect():
    fit = fit_panel()
    labels = {"firm": [" Firm  03", "new", None, np.nan], "year": [2001, 2001, 1999, np.nan]}
    with pytest.warns(UserWarning, match="levels that were not fitted") as caught:
        found = fit.predict(np.zeros((4, 3)), absorb=labels) - fit.intercept
    assert str(caught[0].message).startswith("absorb['firm'] holds")
    assert "['new', None, nan]. Their rows get the average" in str(caught[0].message)
    firm, year = fit.effects["firm"].values[3], fit.effects["year"].values[1]
    assert_close(found, [firm + year, year, 0, 0])
    found = fit.predict(np.zeros((2, 3)), absorb={"firm": "firm 03", "year": 2001})
    assert_close(found - fit.intercept, [firm + year] * 2)


@pytest.mark.parametrize("labels", [np.arange(N) // 2, np.char.mod("id %d", np.arange(N) // 2)])
def test_a_few_rows_get_the_effects_that_they_get_among_many(labels):
    fit = fit_linear(X, Y, SQUARED, absorb=labels)
    assert_close(fit.predict(X[7:9], absorb=labels[7:9]), fit.predict(X, absorb=labels)[7:9])
    with pytest.warns(UserWarning, match="not fitted"):
        found = fit.predict(0 * X[:2], absorb=[labels[0], None])
    assert_close(found - fit.intercept, [fit.effects[0].values[0], 0])


@pytest.mark.filterwarnings("error")
def test_dates_match_in_any_unit_or_as_objects():
    days = np.datetime64("2020-01-01") + FIRMS.astype("m8[D]")
    fit = fit_linear(X, Y, SQUARED, absorb=(days.astype("M8[ns]"), YEARS))
    for dates in days, days.tolist(), pd.Series(days), list(pd.Series(days)):
        assert_close(fit.predict(X, absorb=(dates, YEARS)), PEER.fittedvalues)
    with pytest.warns(UserWarning, match="not fitted"):
        fit.predict(X[:2], absorb={0: [None, datetime.date(2020, 1, 1)], 1: YEARS[:2]})


@pytest.mark.parametrize(
    ("absorb", "error", "message"),
    [
        (None, ValueError, r"labels for \['firm', 'year'\]: pass absorb="),
        (FRAME.rename(columns={"firm": "Firm"}), ValueError, r"lacks .*'firm'.*It has \['Firm'\]"),
        (YEARS, ValueError, r"has 1 column of labels, but .* \['firm', 'year'\]"),
        (FRAME[:9], ValueError, "one label for each of 240 rows"),
        ((FIRMS, YEARS), TypeError, r"absorb\['firm'\] holds numbers, but it was fitted with text"),
    ],
)
def test_labels_that_do_not_match_the_fit_are_refused(absorb, error, message):
    with pytest.raises(error, match=message):
        fit_panel().predict(X, absorb=absorb)


def test_what_needs_the_errors_of_the_effects_is_refused():
    fit = fit_panel()
    with pytest.raises(ValueError, match="needs the errors of the absorbed effects"):
        fit.confidence_band(X, absorb=FRAME)
    with pytest.raises(ValueError, match="'firm': its effects are absorbed"):
        fit.wald_test("firm")
    with pytest.raises(ValueError, match=r"\['intercept'\].*effects include the intercept"):
        fit.wald_test(np.eye(4))
    with pytest.raises(ValueError, match="fitted without absorb"):
        fit_linear(X, Y, SQUARED).predict(X, absorb=FIRMS)


def test_labels_and_models_may_be_traced():
    fit, labels = fit_panel(absorb=(FIRMS, YEARS)), np.c_[FIRMS, YEARS]

    def predict(fit, X, labels):
        return fit.predict(X, absorb=labels)

    assert_close(jax.jit(predict)(fit, X, labels), PEER.fittedvalues)
    assert_close(jax.jit(predict)(fit, 0 * X, -labels - 1), np.full(N, fit.intercept))
    by_row = jax.vmap(predict, (None, 0, 0))(fit, X[:, None], labels[:, None])
    assert_close(by_row[:, 0], PEER.fittedvalues)
    slopes = jax.grad(lambda p: predict(fit.with_params(p), X, labels).sum())(fit.params)
    assert_close(slopes["effects"][0], np.full(12, 20))
    rows = jax.export.symbolic_shape("n")
    shapes = jax.ShapeDtypeStruct((*rows, 3), "f4"), jax.ShapeDtypeStruct((*rows, 2), "i4")
    exported = jax.export.export(jax.jit(lambda X, labels: predict(fit, X, labels)))(*shapes)
    assert_close(exported.call(np.float32(X[:7]), np.int32(labels[:7])), PEER.fittedvalues[:7])
    with pytest.raises(TypeError, match=r"Traced labels are numbers, but absorb\['firm'\]"):
        jax.jit(predict)(fit_panel(), X, labels)


@pytest.mark.slow
def test_labels_may_be_sharded_on_a_mesh(mesh):
    fit = fit_panel(absorb=(FIRMS, YEARS))
    rows = jax.device_put((X, FIRMS, YEARS), jax.NamedSharding(mesh, jax.P("data")))

    def predict(X, *labels):
        return fit.predict(X, absorb=labels)

    for found in predict(*rows), jax.jit(predict)(*rows):
        assert_close(found, PEER.fittedvalues)


@pytest.mark.slow
def test_a_fit_with_traced_labels_predicts_and_is_saved():
    def fit_and_predict(labels):
        fit = fit_linear(jnp.asarray(X), Y, SQUARED, absorb=labels)
        return fit, fit.predict(X, absorb=labels)

    labels = np.c_[FIRMS / 10, YEARS]
    fit, inside = jax.jit(fit_and_predict)(labels)
    jaxfit.save(fit, file := io.BytesIO())
    loaded = jaxfit.load(io.BytesIO(file.getvalue()))
    for found in inside, loaded.predict(X, absorb=labels):
        assert_close(found, PEER.fittedvalues)
    assert list(loaded.effects[1].labels) == list(range(2000, 2005))
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


@pytest.mark.slow
def test_each_quantile_has_its_own_effects():
    fits = fit_panel(loss=losses.Quantile([0.25, 0.75]), offset=X[:, 0])
    arguments = {"absorb": FRAME, "offset": X[:, 0]}
    raw, weights = fits.predict_raw(X, **arguments), fits.outlier_weights(X, Y, **arguments)
    for i in 0, 1:
        one = jax.tree.map(lambda leaf, i=i: leaf[i], fits)
        assert_close(raw[:, i], one.predict(X, **arguments))
        assert_close(weights[:, i], one.outlier_weights(X, Y, **arguments))


def test_effects_far_from_zero_keep_the_digits_of_the_rest():
    fit = fit_panel(Y + 1e9, offset=X[:, 0])
    assert_close(fit.predict(X, absorb=FRAME, offset=X[:, 0]) - 1e9, PEER.fittedvalues)


@pytest.mark.filterwarnings("ignore:.*absorb")
def test_the_summary_states_the_effects_and_the_rows_set_aside():
    counts = np.random.default_rng(0).poisson(3, N) * (FIRMS != 4)
    labels = FRAME[LABELS].assign(firm=["alone", *FRAME.firm[1:]])
    table = FRAME[COLUMNS].assign(c=YEARS)
    fit = fit_linear(table, counts, losses.Poisson(), absorb=labels, clusters=labels.firm)
    text = fit.summary()
    assert "\nintercept" not in text
    for line in [
        "Sample: 240 rows in 11 clusters.",
        "Absorbed effects: firm (13 levels), year (5 levels)",
        "Set aside: 1 row that an effect fits exactly (singletons), and 20 rows",
        "No standard error is given where the effects absorb a column, as they do ['c'].",
    ]:
        assert line in text, text
    with pytest.raises(ValueError, match=r"cannot test \['c'\].*the effects absorb"):
        fit.wald_test(["a", "c"])
    assert "(HC3 for the columns, and HC2 for the effects)" in fit_panel().summary()
