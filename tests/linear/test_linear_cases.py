"""Ordinary input on which linear fits go wrong, in float32 mode with NumPy data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from linear_tools import (
    COEF,
    HUBER,
    N,
    P,
    assert_close,
    coefficients,
    fit,
    pinball_total,
    predict,
    problem,
)

from jaxfit import ConvergenceWarning, Status, fit_curve, fit_linear, fit_mm, losses, train_huber

slow = pytest.mark.slow
X, Y = problem()
QUANTILE = losses.Quantile(0.3)
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 255)
magnitudes = st.floats(-12, 12).map(lambda power: 10.0**power)


def using(loss):
    return lambda X, y, **options: fit(X, y, loss, **options)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(using(HUBER), id="Huber"),
        pytest.param(using(QUANTILE), id="Quantile"),
        pytest.param(using(losses.Tukey()), id="Tukey", marks=slow),
        pytest.param(using(losses.Absolute()), id="Absolute", marks=slow),
        pytest.param(using(losses.PseudoHuber()), id="PseudoHuber", marks=slow),
        pytest.param(using(losses.Cauchy()), id="Cauchy", marks=slow),
        pytest.param(using(losses.LogCosh()), id="LogCosh", marks=slow),
        pytest.param(lambda X, y, **o: fit(X, y, fitter=fit_mm, **o), id="MM", marks=slow),
    ],
)
def robust(request):
    return request.param


@pytest.fixture(scope="module", params=[32, pytest.param(64, marks=slow)], ids="float{}".format)
def bits(request):
    return request.param


def assert_same_minimum(found, model, X, y, bits):
    """Whether the coefficients `found` are those of `model`, which was fitted to `X` and `y`."""
    if bits == 64 or not isinstance(model.loss, losses.Absolute | losses.Quantile):
        assert_close(found, coefficients(model), 3e-4 if bits == 32 else 1e-7)
        return
    # Two corners of a linear program can lie on an edge that is level to seven digits.
    q = float(getattr(model.loss, "q", 0.5))
    totals = [pinball_total(y - c[0] - X @ c[1:], q) for c in (found, coefficients(model))]
    assert_close(*totals, 0, rtol=3e-7)


@seeded
@given(seeds, magnitudes, st.tuples(*[magnitudes] * P), st.floats(-1e6, 1e6))
def test_units_do_not_matter(robust, bits, seed, y_unit, x_units, shift):
    X, y = problem(seed, N - 1)
    with jax.enable_x64(bits == 64):
        plain, moved = robust(X, y), robust((X + shift) * x_units, (y - shift) * y_unit)
        slopes = np.asarray(moved.coef, float) * x_units / y_unit
        assert_same_minimum(np.r_[coefficients(plain)[0], slopes], plain, X, y, bits)
    assert_close(float(moved.scale) / y_unit, plain.scale, 3e-4)


@seeded
@given(seeds)
def test_row_order_does_not_matter(robust, bits, seed):
    X, y = problem(seed, N - 1)
    order = np.random.default_rng(seed).permutation(len(y))
    with jax.enable_x64(bits == 64):
        assert_same_minimum(coefficients(robust(X[order], y[order])), robust(X, y), X, y, bits)


@seeded
@given(seeds)
def test_frequencies_equal_repeated_rows(robust, bits, seed):
    X, y = problem(seed, N // 3)
    counts = np.random.default_rng(seed).integers(0, 4, len(y))
    repeats = X.repeat(counts, 0), y.repeat(counts)
    with jax.enable_x64(bits == 64):
        weighted, repeated = robust(X, y, frequency=counts), robust(*repeats)
        assert_same_minimum(coefficients(weighted), repeated, *repeats, bits)
    assert_close(weighted.scale, repeated.scale, 3e-4)
    np.testing.assert_allclose(weighted._errors, repeated._errors, rtol=1e-3)


def test_equal_weights_that_sum_to_one_are_no_weights(robust):
    weighted, plain = robust(X, Y, weights=np.full(N, 1 / N)), robust(X, Y)
    assert_close(coefficients(weighted), coefficients(plain))
    np.testing.assert_allclose(weighted._errors, plain._errors, rtol=1e-4)


@slow
def test_a_row_of_weight_zero_may_hold_anything():
    padded, plain = fit(X[:50], Y[:50]), fit_linear(X[:50], Y[:50])
    assert_close(coefficients(padded), coefficients(plain))
    assert_close(padded.stderr, plain.stderr)


@pytest.mark.parametrize(("unit", "offset"), [(1e6, 0), (1e-6, 0), (1e-25, 0), (1, 100), (1, 1e9)])
def test_predictions_follow_the_units_of_y(robust, unit, offset):
    expected = predict(robust(X, Y), X) * unit + offset
    assert_close(predict(robust(X, Y * unit + offset), X), expected, 2e-4 * unit)


@pytest.mark.parametrize("kind", [np.float64, np.int64])
@pytest.mark.parametrize("span", [300, 365 * 86400])
@pytest.mark.parametrize("per_second", [1, 10**3, 10**9])
def test_unix_times(robust, per_second, span, kind):
    seconds = np.random.default_rng(0).integers(0, span, N)
    y = Y + 5 * seconds / span
    times = np.c_[(1_700_000_000 + seconds) * per_second, np.round(X[:, :2] * 1e3).astype(int)]
    plain = np.c_[seconds - span / 2, times[:, 1:]]
    model, expected = robust(times.astype(kind), y), robust(plain, y)
    assert_close(predict(model, times.astype(kind)), predict(expected, plain), 3e-4)
    assert_close(model.coef[0] * float(per_second), expected.coef[0], 0, rtol=3e-4)


def test_unix_times_that_were_rounded_first_get_a_status():
    seconds = np.random.default_rng(0).uniform(0, 300, N)
    times = np.c_[1.7e9 + seconds, X[:, :2]]
    with pytest.warns(ConvergenceWarning, match="lost its digits"):
        assert fit_linear(times.astype(np.float32), seconds + Y).status == Status.LOST_DIGITS


@pytest.mark.slow
def test_unix_times_as_arguments_of_jit_get_a_status():
    shares, fit = np.random.default_rng(0).uniform(size=N), jax.jit(fit_linear)
    brief, long = (
        fit(np.c_[1.7e9 + span * shares, X[:, :2]], span * shares + Y) for span in (300, 86400)
    )
    assert (brief.status, brief.converged) == (Status.LOST_DIGITS, False)
    assert long.converged
    assert_close(long.coef[0], 1, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fitter",
    [train_huber, lambda t, y: fit_curve(lambda b, t: b[0] + b[1] * (t - 1.7e9), [0, 2], t, y)],
    ids=["line", "curve"],
)
def test_so_do_those_of_a_line_or_a_curve(fitter):
    shares, fit = np.random.default_rng(0).uniform(size=N), jax.jit(fitter)
    brief, long = (fit(1.7e9 + span * shares, span * shares + Y) for span in (300, 86400))
    assert brief.status == Status.LOST_DIGITS
    assert long.converged


def test_the_size_of_one_wild_label_does_not_matter(robust):
    def with_label(label):
        return coefficients(robust(X, np.r_[label, Y[1:]]))

    for label in 1e9, 1e20, 1e30:
        assert_close(with_label(label), with_label(1e3))


@pytest.mark.parametrize(
    ("x", "y", "intercept", "slope"),
    [
        (np.arange(20.0), np.full(20, 7.0), 7, 0),
        (np.arange(20.0), np.r_[np.full(19, 7.0), 1e30], 7, 0),
        (np.arange(20.0), 3 - 2 * np.arange(20.0), 3, -2),
        (np.arange(1.0, 17), np.r_[1:16, 1000], 0, 1),
        ([2.0], [5.0], 5, 0),
    ],
    ids=["constant", "constant but one", "perfect line", "line but one", "one row"],
)
def test_exact_data_gives_the_exact_answer(robust, x, y, intercept, slope):
    model = robust(x, y)
    assert_close(coefficients(model), [intercept, slope, 0, 0], 1e-4 * abs(slope))
    assert model.scale == 0
    assert model.converged


@pytest.mark.parametrize("twist", ["alone", "tiny noise", "one label of 1e30"])
def test_mostly_zero_targets(robust, twist):
    y = np.where(np.arange(N) % 10 < 3, 10 + X[:, 0], 0)
    y += 1e-6 * X[::-1, 1] * (twist == "tiny noise")
    y[0] = 1e30 if twist == "one label of 1e30" else y[0]
    model = robust(X, y)
    assert model.converged
    assert np.isfinite(predict(model, X)).all()


def test_a_duplicate_or_constant_column_changes_no_prediction(robust):
    plain = predict(robust(X[:, :2], Y), X[:, :2])
    for extra in X[:, 0], 3 - 2 * X[:, 1], X[:, 0] + X[:, 1], np.full(N, 0.1):
        wider = np.c_[X[:, :2], extra]
        model = robust(wider, Y)
        assert (model.status, model.rank) == (Status.RANK_DEFICIENT, 3)
        assert_close(predict(model, wider), plain, 3e-4)


def test_only_undetermined_coefficients_lose_their_errors():
    model = fit(np.c_[X[:, :2], X[:, 1]], Y)
    with pytest.warns(UserWarning, match="depend on one another"):
        errors = np.asarray(model.stderr)
    assert np.isnan(errors[1:]).all()
    assert_close(errors[0], fit(X[:, :2], Y)._errors[1], 0, rtol=1e-3)


def test_more_columns_than_rows(robust):
    model = robust(X[:2], Y[:2])
    assert (model.status, model.rank, model.scale) == (Status.RANK_DEFICIENT, 2, 0)
    assert_close(predict(model, X[:2]), Y[:2], 1e-3)


@slow
def test_weights_equal_repeats_with_twice_as_many_columns_as_rows(rng, float64):
    X, y, counts = rng.random((15, 30)), rng.integers(0, 3, 15), rng.integers(0, 5, 15)
    # Rows of weight zero give both fits one shape.
    rows = np.resize(np.arange(15), counts.sum())
    weighted = fit_linear(X[rows], y[rows], sample_weight=np.pad(counts, (0, len(rows) - 15)))
    repeated = fit_linear(X.repeat(counts, 0), y.repeat(counts))
    assert_close(weighted.predict(X), repeated.predict(X), 1e-9, rtol=1e-7)


def test_columns_a_millionfold_apart_are_all_kept(robust):
    units = np.array([1e-6, 1, 1e6])
    assert_close(robust(X * units, Y).coef * units, COEF, 0.2)


@slow
def test_columns_that_only_float64_tells_apart_are_fitted():
    model = fit(np.c_[X[:, :2], X[:, 1] + 1e-8 * X[:, 2]], Y)
    assert float(np.asarray(model.coef)[2]) * 1e-8 == pytest.approx(
        float(fit(X, Y).coef[2]), abs=1e-4
    )


def test_columns_that_one_far_row_hides_are_not_dropped_in_silence():
    table = X.astype(np.float32)
    table[:, 2] = table[:, 0] + 0.3 * (table[:, 1] + 100)
    assert fit(table, Y).rank == 3
    with pytest.warns(ConvergenceWarning, match="of 4 coefficients.*one far row"):
        fit(np.r_[np.full((1, 3), 1e8), X[1:]].astype(np.float32), Y)


@pytest.mark.parametrize("degree", [2, pytest.param(3, marks=slow)])
def test_powers_of_a_year_give_the_fit_on_centred_powers(degree):
    year, powers = np.linspace(2005, 2020, N)[:, None], np.arange(1, degree + 1)
    y = Y - X @ COEF + 0.01 * (year[:, 0] - 2010) ** degree
    raw, centred = year**powers, (year - 2012) ** powers
    assert_close(predict(fit(raw, y), raw), predict(fit(centred, y), centred), 2e-3)


@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (X, y[:, None]),
        lambda X, y: (X.tolist(), y.tolist()),
        lambda X, y: (X.astype(np.int8), y.astype(np.int16)),
        lambda X, y: (X.astype(bool), y.astype(np.uint8)),
        lambda X, y: (X.astype(jnp.bfloat16), y.astype(jnp.bfloat16)),
        lambda X, y: (np.asfortranarray(X, np.float16), y.astype(object)),
        lambda X, y: (pd.DataFrame(X).astype("Int64"), pd.Series(y, index=range(N, 0, -1))),
        pytest.param(lambda X, y: (jnp.asarray(X), jnp.asarray(y)), marks=slow),
    ],
)
def test_other_containers_and_dtypes(convert):
    table, y = 1.0 * (X > 0), np.round(4 * Y + 40)
    model = fit_linear(*convert(table, y))
    assert_close(coefficients(model), coefficients(fit_linear(table, y)), 1e-3)
    assert_close(model.predict(convert(table, y)[0]), predict(model, table))


def test_dataframe_columns_are_named_and_matched():
    frame = pd.DataFrame(X, columns=["age", "dose", "mass"])
    model = fit_linear(frame, Y)
    assert_close(model.predict(frame[["mass", "age", "dose"]]), model.predict(X), 0)
    assert "dose" in model.summary()
    frame.loc[7, "dose"] = np.nan
    with pytest.raises(ValueError, match="column 'dose' holds nan in row 7"):
        fit_linear(frame, Y)


def spoilt(values, value):
    values = np.array(values, float)
    values[(5, 1)[: values.ndim]] = value
    return values


@pytest.mark.parametrize("fitter", [fit_linear, fit_mm])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoilt(X, np.nan)}, "column 1 holds nan in row 5"),
        ({"X": spoilt(X, -np.inf)}, "column 1 holds -inf in row 5"),
        ({"X": spoilt(X, 1e300)}, "X must lie within the range of float32"),
        ({"X": X * 1e-50}, "too small for float32"),
        ({"y": spoilt(Y, np.nan)}, r"y\[5\] is nan"),
        ({"y": spoilt(Y, np.inf)}, r"y\[5\] is inf"),
        ({"y": Y[1:]}, "y has 239 rows, but X has 240"),
        ({"y": X}, r"y must have shape \(n,\)"),
        ({"X": X[:0], "y": Y[:0]}, "X has no rows"),
        ({"X": np.zeros((N, 5000))}, "5000 columns, and .* limit"),
        ({"sample_weight": spoilt(Y**2, -1)}, r"sample_weight\[5\] is -1"),
        ({"sample_weight": spoilt(Y**2, np.nan)}, r"sample_weight\[5\] is nan"),
        ({"sample_weight": 0 * Y}, "sample_weight is zero in every row"),
        ({"y": Y + 1e9, "fit_intercept": False}, "float32 cannot resolve"),
    ],
)
def test_bad_data_is_named(fitter, change, message):
    with pytest.raises(ValueError, match=message):
        fitter(**{"X": X, "y": Y} | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l2": -1}, "l2 must be"),
        ({"tol": np.nan}, "tol must be"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"fit_intercept": "no"}, "fit_intercept must be True or False"),
        ({"loss": "huber"}, "loss must be an object"),
        ({"loss": losses.Logistic()}, r"in \[0, 1\] for Logistic"),
        ({"loss": losses.Poisson()}, r"in \[0, inf\) for Poisson"),
        ({"loss": losses.Residual(jnp.sum)}, "one value per row"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_linear(X, Y, **options)


def test_the_wrong_number_of_columns_at_predict():
    with pytest.raises(ValueError, match="X has 2 columns, but the model was fitted on 3"):
        fit_linear(X, Y).predict(X[:, :2])


def test_the_model_is_small_to_print_and_survives_pickle():
    model = fit_linear(X, Y)
    assert repr(model).startswith("LinearFit(coef=float32[3], scale=0.")
    assert_close(pickle.loads(pickle.dumps(model)).predict(X), model.predict(X), 0)
    assert_close(model.loss.delta, 1.345 * model.scale)


def test_params_hold_the_trainable_floats():
    model = fit_linear(X, Y)
    moved = model.with_params(model.params | {"base": model.params["base"] + 1})
    assert_close(moved.predict(X), model.predict(X) + 1)
    assert_close(moved.intercept, model.intercept + 1)


def test_new_numbers_compile_nothing(compilations):
    fit_linear(X, Y, losses.Huber(k=2))
    compilations.clear()
    fit_linear(X + 1, Y, losses.Huber(k=1.5), l2=3, tol=1e-3, max_steps=50, sample_weight=Y**2)
    assert compilations == []
