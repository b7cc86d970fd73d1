"""Standard errors for dependent rows, and for losses with a kink."""

import io

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from linear_tools import N, assert_close, errors, problem
from scipy import linalg, stats

from jaxfit import fit_groups, fit_linear, fit_mm, load, losses, save

X, Y = problem()
_rng = np.random.default_rng(1)
CODES, WEIGHTS = _rng.integers(0, 12, N), _rng.uniform(0.5, 2, N)
SCHOOLS = np.char.add("school ", CODES.astype(str))
slow = pytest.mark.slow


def test_classical_clustered_errors_equal_statsmodels(dtype):
    options = {"clusters": SCHOOLS, "covariance": "classical", "sample_weight": WEIGHTS}
    fit = fit_linear(X, Y, losses.Squared(), **options)
    peer = sm.WLS(Y, sm.add_constant(X), WEIGHTS).fit(
        cov_type="cluster", cov_kwds={"groups": CODES}, use_t=True
    )
    slack = 1e-4 if dtype is np.float32 else 1e-9
    assert_close(fit.covariance, peer.cov_params(), slack)
    assert_close(fit.conf_int(), peer.conf_int(), slack)
    rows = np.array([line.split()[-2:] for line in fit.summary().splitlines()[3:7]], float)
    assert_close(rows, np.c_[peer.tvalues, peer.pvalues], 0, 5e-3)
    assert_close(fit.r_squared, peer.rsquared, slack)


def test_default_clustered_errors_are_cr2():
    table = X + 10 * (CODES < 2)[:, None] * [1, 0, 0]
    design = sm.add_constant(table)
    bread, residuals = np.linalg.inv(design.T @ design), sm.OLS(Y, design).fit().resid
    scores = []
    for own in np.arange(12)[:, None] == CODES:
        rest = np.eye(own.sum()) - design[own] @ bread @ design[own].T
        scores.append(bread @ design[own].T @ np.linalg.solve(linalg.sqrtm(rest), residuals[own]))
    fit = fit_linear(table, Y, losses.Squared(), clusters=CODES)
    assert_close(errors(fit), np.linalg.norm(scores, axis=0), 0, 1e-3)


@slow
def test_clusters_count_rows_as_they_are_fitted():
    counts = np.arange(N) % 3 * (CODES > 0)
    fit = fit_linear(X, Y, clusters=np.where(counts, CODES, np.nan), frequency=counts)
    rows = np.arange(N).repeat(counts)
    assert_close(fit.conf_int(), fit_linear(X[rows], Y[rows], clusters=CODES[rows]).conf_int())
    traced = jax.jit(lambda codes: fit_linear(X, Y, clusters=codes, frequency=counts))(
        7 * CODES - 9
    )
    assert_close(traced.conf_int(), fit.conf_int())
    both = fit_groups(X, Y, np.arange(N) % 2, clusters=SCHOOLS)
    assert_close(both.stderr[1], fit_linear(X[1::2], Y[1::2], clusters=CODES[1::2]).stderr)


def test_bad_clusters_are_named():
    for options, words in [
        ({"clusters": ["a"] * N}, "one cluster 'a'.*finer clusters"),
        ({"clusters": CODES, "sample_weight": CODES == 3}, "one cluster 3"),
        ({"clusters": CODES[1:]}, "clusters must have one label for each of 240 rows"),
        ({"clusters": [None, *SCHOOLS[1:]]}, "clusters must hold labels of one kind"),
    ]:
        with pytest.raises(ValueError, match=words):
            fit_linear(X, Y, **options)


def coverage(interval, data, truth):
    low, high = np.moveaxis(np.asarray(jax.lax.map(interval, data)), -1, 0)
    found = ((low < truth) & (high > truth)).mean()
    print(f"coverage {found:.1%}")
    return found


@slow
@pytest.mark.parametrize(
    "loss", [losses.Huber(), losses.Absolute(), losses.Poisson(), "MM"], ids=str
)
def test_clustered_intervals_cover(rng, loss):
    codes = np.arange(300) % 50
    shared, own = rng.normal(size=(2, 1000, 300, 3))
    table, noise = np.split(shared[:, codes] + own, [2], axis=-1)
    y, truth = table.sum(axis=-1) / 4 + noise[..., 0], np.array([0, 0.25, 0.25])
    if isinstance(loss, losses.Poisson):
        y = 1.0 * rng.poisson(np.exp(y - noise[..., 0]) * rng.gamma(4, 0.25, (1000, 50))[:, codes])

    def interval(data):
        fitter = fit_mm if loss == "MM" else lambda *a, **k: fit_linear(*a, loss, **k)
        return fitter(*data, clusters=codes).conf_int()

    n_fits = 400 if loss == "MM" else 1000
    assert 0.93 <= coverage(interval, (table[:n_fits], y[:n_fits]), truth) <= 0.97


UNEQUAL = np.arange(30).repeat([200, 100] + [5] * 28)


def test_clustered_intervals_have_the_dof_of_bell_and_mccaffrey():
    codes = np.arange(12).repeat([120, 60] + [6] * 10)
    table = np.c_[X[:, :2], X[codes, 2]]
    design = sm.add_constant(table)
    solver = np.linalg.pinv(design)
    rest = np.eye(N) - design @ solver
    # For each coefficient, the squared error is the sum over clusters of `(effects @ noise)**2`.
    effects = np.stack(
        [
            solver[:, rows] @ np.linalg.solve(linalg.sqrtm(rest[rows][:, rows]), rest[rows])
            for rows in np.arange(12)[:, None] == codes
        ],
        axis=1,
    )
    values = np.linalg.svd(effects, compute_uv=False) ** 2
    dof = values.sum(axis=1) ** 2 / np.square(values).sum(axis=1)
    fit = fit_linear(table, Y, losses.Squared(), clusters=codes)
    margins = np.diff(fit.conf_int())[:, 0] / 2
    assert_close(margins, stats.t.ppf(0.975, dof) * np.linalg.norm(effects @ Y, axis=1), 0, 0.02)
    listed = [float(line.split()[-2]) for line in fit.summary().splitlines()[3:7]]
    assert_close(listed, dof, 0, 0.03)
    save(fit, file := io.BytesIO())
    assert load(io.BytesIO(file.getvalue())).summary() == fit.summary()


@slow
def test_intervals_cover_with_unequal_clusters(rng):
    shared, own = rng.normal(size=(2, 600, 440, 3))
    table, noise = np.split(shared[:, UNEQUAL] + own * [1, 0, 1], [2], axis=-1)

    def interval(data):
        return fit_linear(*data, clusters=UNEQUAL).conf_int()

    limits = np.asarray(jax.lax.map(interval, (table, noise[..., 0])))
    covered = ((limits[..., 0] < 0) & (limits[..., 1] > 0)).mean(axis=0)
    print("coverage", covered)
    # With the exact degrees of freedom, least squares covers 88, 93 and 91% here.
    assert_close(covered, [0.88, 0.93, 0.91], 0.025)


@pytest.mark.parametrize(
    ("column", "missing"),
    [(CODES == 3, [3]), (CODES != 3, [0, 3]), ((CODES == 3) * X[:, 2], [3])],
    ids=["a treated cluster", "an untreated cluster", "an interaction"],
)
def test_a_column_that_varies_in_one_cluster_has_no_error(column, missing):
    fit = fit_linear(np.c_[X[:, :2], column], Y, losses.Squared(), clusters=CODES)
    with pytest.warns(UserWarning, match="varies in only one cluster"):
        assert np.flatnonzero(np.isnan(errors(fit))).tolist() == missing
    assert "varies in only one cluster" in fit.summary()


@slow
def test_quantile_intervals_cover(rng):
    table = rng.uniform(0, 2, (1000, 400, 3))

    def interval(data):
        return fit_linear(*data[:2], losses.Quantile(data[2]), sample_weight=data[3]).conf_int()

    for q, noise, growth, heaviest in [
        (0.5, stats.norm, 0, 1),
        (0.1, stats.norm, 2, 1),
        (0.9, stats.expon, 0, 1),
        (0.5, stats.t(2), 0, 10),
    ]:
        draws = noise.rvs(size=(1000, 400), random_state=rng) - noise.ppf(q)
        y = table.sum(axis=-1) + (1 + growth * table[..., 0]) * draws
        data = table, y, np.full(1000, q), rng.uniform(1, heaviest, y.shape)
        assert 0.93 <= coverage(interval, data, np.array([0, 1, 1, 1])) <= 0.97


@slow
def test_classical_quantile_errors_agree_with_statsmodels_and_theory(rng):
    table, noise = rng.normal(size=(5000, 3)), rng.normal(size=5000)
    fit = fit_linear(table, table[:, 0] + noise, losses.Quantile(0.7), covariance="classical")
    peer = sm.QuantReg(table[:, 0] + noise, sm.add_constant(table)).fit(0.7, vcov="iid")
    assert_close(errors(fit), peer.bse, 0, 0.05)
    assert_close(errors(fit), (0.21 / 5000) ** 0.5 / stats.norm.pdf(stats.norm.ppf(0.7)), 0, 0.1)
    assert_close(fit.r_squared, peer.prsquared)


def test_ties_at_the_fit_give_no_errors_and_say_why():
    fit = fit_linear(X, np.arange(N) % 3, losses.Quantile(0.5))
    with pytest.warns(UserWarning, match="so many rows lie on the fit"):
        assert np.isnan(errors(fit)).all()


def test_several_quantiles_in_one_call():
    qs = [0.25, 0.5, 0.75]
    fits, apart = (
        fit_linear(X, Y, losses.Quantile(qs)),
        [fit_linear(X, Y, losses.Quantile(q)) for q in qs],
    )
    assert_close(fits.conf_int(), [fit.conf_int() for fit in apart])
    each = np.array([fit.predict(100 * X) for fit in apart]).T
    assert (np.diff(each) < 0).any()
    assert_close(fits.predict_raw(100 * X), each, 1e-3)
    assert_close(fits.predict(100 * X), np.sort(each), 1e-3)
    assert fits.summary() == "\n\n".join(fit.summary() for fit in apart)


@slow
def test_several_quantiles_under_transforms(mesh):
    def predict(y, **options):
        return fit_linear(X, y, losses.Quantile([0.27, 0.73]), **options).predict(X[:2])

    assert_close(jax.jit(jax.vmap(predict))(np.stack([Y, 2 * Y]))[1], 2 * predict(Y))
    assert_close(jax.grad(lambda shift: predict(Y + shift).sum())(0.0), 4, 1e-3)
    assert_close(predict(Y, mesh=mesh), predict(Y))
