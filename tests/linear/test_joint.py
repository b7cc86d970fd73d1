"""Linear fits of losses with several outputs, several targets, or rows that interact."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from linear_tools import assert_close
from scipy import optimize, sparse, stats
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel

from jaxfit import ConvergenceWarning, Status, fit_linear, losses

N = 300
GROUPS = np.arange(N) // 20
SOFTMAX, COX = losses.Softmax(3), losses.Cox()
NEGATIVE_BINOMIAL = losses.Distribution("negative_binomial")
_rng = np.random.default_rng(0)
Z = _rng.normal(size=(N, 2))
X = Z * [1, 10] + [0, 2000]
SIGNAL = Z @ [0.6, -0.4]
CLASSES = (np.c_[0 * SIGNAL, SIGNAL, Z[:, 1]] + _rng.gumbel(size=(N, 3))).argmax(axis=1)
COUNTS = _rng.negative_binomial(2, 2 / (2 + np.exp(1.5 + SIGNAL)))
TIMES, EVENTS = _rng.exponential(np.exp(-SIGNAL)), _rng.random(N) < 0.7
AMOUNTS = SIGNAL + np.exp(Z[:, 0] / 3) * _rng.normal(size=N)


def estimates(fit):
    return np.c_[fit.intercept, fit.coef].astype(float)


def errors(fit):
    return np.c_[fit.intercept_stderr, fit.stderr].astype(float)


def digits(dtype):
    return 2e-4 if dtype == np.float32 else 1e-6


def minimum(objective, start):
    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(objective))
        return optimize.minimize(both, np.array(start, float), jac=True, tol=1e-11).x


@pytest.mark.parametrize("options", [{"covariance": "classical"}, {}, {"clusters": GROUPS}])
def test_softmax_equals_the_multinomial_of_statsmodels(dtype, options):
    fit = fit_linear(X, CLASSES, SOFTMAX, **options)
    model = sm.MNLogit(CLASSES, sm.add_constant(X))
    reference = model.fit(disp=0)
    covariance = bread = np.linalg.inv(-model.hessian(reference.params.ravel("F")))
    if "covariance" not in options:
        labels = options.get("clusters", np.arange(N))
        sums = np.eye(labels.max() + 1)[labels].T @ model.score_obs(reference.params.ravel("F"))
        correction = len(sums) / (len(sums) - 1) * (N - 1) / (N - 3)
        covariance = correction * bread @ sums.T @ sums @ bread
    assert (fit.status, fit.rank) in ((Status.CONVERGED, 6), (Status.PRECISION_LIMIT, 6))
    assert not (estimates(fit)[0].any())
    assert not (errors(fit)[0].any())
    assert_close(estimates(fit)[1:], reference.params.T, 0, digits(dtype))
    assert_close(errors(fit)[1:].ravel(), np.sqrt(np.diag(covariance)), 0, digits(dtype))
    assert_close(fit.predict(X), reference.predict(), digits(dtype))
    assert_close(fit.deviance, -2 * reference.llf, 0, digits(dtype))


@pytest.mark.parametrize(
    ("penalty", "options"), [({"l2": 20.0}, {}), ({"l1": 20.0}, {"l1_ratio": 1, "solver": "saga"})]
)
def test_a_penalised_softmax_equals_that_of_scikit_learn(dtype, penalty, options):
    weights = 1 + np.arange(N) % 3
    fit = fit_linear(Z, CLASSES, SOFTMAX, sample_weight=weights, **penalty)
    reference = LogisticRegression(C=1 / 20, tol=1e-10, max_iter=10**5, **options)
    reference.fit(Z, CLASSES, weights)
    assert_close(fit.coef, reference.coef_, digits(dtype))
    assert ((fit.coef == 0) == (reference.coef_ == 0)).all()
    assert_close(fit.predict(Z), reference.predict_proba(Z), digits(dtype))


@pytest.mark.slow
def test_a_sparse_table_and_frequencies_give_the_fit_of_repeated_dense_rows():
    table, repeats = Z * (Z > 0), np.arange(N) % 3
    fit = fit_linear(sparse.csr_array(table), CLASSES, SOFTMAX, frequency=repeats)
    reference = fit_linear(table.repeat(repeats, axis=0), CLASSES.repeat(repeats), SOFTMAX)
    assert_close(estimates(fit), estimates(reference))
    assert_close(errors(fit), errors(reference))


def test_the_negative_binomial_equals_that_of_statsmodels(dtype):
    offset = np.linspace(-1, 1, N)
    fit = fit_linear(X, COUNTS, NEGATIVE_BINOMIAL, offset=offset, covariance="classical")
    model = sm.NegativeBinomial(COUNTS, sm.add_constant(X), offset=offset)
    reference = model.fit([80, 0.6, -0.04, 0.8], method="newton", disp=0)
    dispersion = np.exp(fit.intercept[1])
    assert fit.converged
    assert not fit.coef[1].any()
    assert_close([*estimates(fit)[0], dispersion], reference.params, 0, digits(dtype))
    assert_close([*errors(fit)[0], dispersion * errors(fit)[1, 0]], reference.bse, 0, digits(dtype))


@pytest.mark.slow
def test_without_an_intercept_a_spread_keeps_its_constant_and_cox_its_centre():
    own, usual = (
        fit_linear(table, COUNTS, NEGATIVE_BINOMIAL, fit_intercept=table is X)
        for table in (sm.add_constant(X), X)
    )
    assert_close([*own.coef[0], own.intercept[1]], estimates(usual).ravel()[:4], 0, 1e-3)
    assert_close(own.stderr[0], errors(usual)[0], 0, 1e-3)
    own, usual = (fit_linear(X, (TIMES, EVENTS), COX, fit_intercept=flag) for flag in (False, True))
    assert_close(own.predict(X), usual.predict(X))


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_an_ordinal_model_equals_that_of_statsmodels():
    def ordinal(F, y):
        low, high = (jax.nn.sigmoid(F[:, cut] - F[:, 0]) for cut in (1, 2))
        return -jnp.log(jnp.where(y == 0, low, jnp.where(y == 1, high - low, 1 - high)))

    class Ordinal(losses.Loss):
        output_shape, is_likelihood = (3,), True

        def formula(self, F, y):
            return ordinal(F, y)

        def best_constant(self, y, mean):
            return jax.scipy.special.logit(
                jnp.array([0.5, mean(1.0 * (y < 1)), mean(1.0 * (y < 2))])
            )

    grades = np.digitize(AMOUNTS, [-0.5, 0.5])
    fit = fit_linear(Z + 2, grades, Ordinal(), varying=[0], covariance="classical")
    reference = OrderedModel(grades, Z + 2, distr="logit").fit(method="newton", disp=0)
    # The first cut point is the anchor, so the intercept is minus statsmodels' threshold.
    assert_close([*fit.coef[0], -fit.intercept[0]], reference.params[:3], 1e-5)
    assert_close([*fit.stderr[0], fit.intercept_stderr[0]], reference.bse[:3], 0, 1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_level_without_events_is_set_aside():
    options = {"absorb": GROUPS, "covariance": "classical"}
    fit = fit_linear(X, (TIMES, EVENTS & (GROUPS > 0)), COX, **options)
    without = fit_linear(X, (TIMES, EVENTS), COX, sample_weight=GROUPS > 0, **options)
    assert (fit._absorbed.n_separated, fit.rank) == (20, without.rank)
    kept = {"X": X[20:], "absorb": GROUPS[20:]}
    assert_close(fit.predict(**kept), without.predict(**kept), 0, 1e-5)


def test_one_far_row_is_not_taken_for_separation():
    far = np.where((np.arange(N) == CLASSES.argmax())[:, None], [0, 99999], Z)
    fit = fit_linear(far, CLASSES, SOFTMAX, sample_weight=np.ones(N))
    without = fit_linear(Z, CLASSES, SOFTMAX, sample_weight=far[:, 1] < 99999)
    assert_close(fit.coef, without.coef)


def test_cox_equals_that_of_statsmodels(dtype):
    tied = TIMES.round(1)
    fit = fit_linear(X, (tied, EVENTS), COX, covariance="classical")
    reference = sm.PHReg(tied, X, EVENTS, ties="efron").fit()
    assert (fit.converged, fit.rank) == (True, 2)
    assert_close(fit.coef, reference.params, 0, digits(dtype))
    assert_close(fit.stderr, reference.bse, 0, digits(dtype))
    assert_close(fit.predict_raw(X), (X - X.mean(axis=0)) @ reference.params, digits(dtype))


@pytest.mark.usefixtures("float64")
def test_the_sandwich_of_cox_is_that_of_lin_and_wei():
    fit = fit_linear(X, (TIMES, EVENTS), COX, clusters=GROUPS)
    hazards = np.exp(Z @ (fit.coef * np.array([1, 10])))
    shares = (TIMES[None] >= TIMES[EVENTS, None]) * hazards
    shares /= shares.sum(axis=1, keepdims=True)
    deviations = X[None] - (shares @ X)[:, None]
    scores = np.einsum("ei,eij->ij", np.eye(N)[EVENTS] - shares, deviations)
    bread = np.linalg.inv(np.einsum("ei,eij,eik->jk", shares, deviations, deviations))
    sums = scores.reshape(15, 20, 2).sum(axis=1) @ bread
    assert_close(fit.stderr, np.linalg.norm(sums, axis=0) * (15 / 14 * 299 / 298) ** 0.5, 0, 1e-8)
    # Breslow's estimate, for the row at which the relative hazard is 1.
    steps = 1 / ((TIMES[None] >= TIMES[EVENTS, None]) @ np.exp(fit.predict_raw(X)))
    survival = fit.predict_survival(X.mean(axis=0)[None], [1.0])
    assert_close(survival, np.exp(-steps[TIMES[EVENTS] <= 1].sum()), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_a_normal_whose_spread_varies_is_the_same_in_any_units(unit):
    def objective(coef):
        mean, log_scale = coef.reshape(2, 3) @ sm.add_constant(Z).T
        return (((AMOUNTS - mean) / jnp.exp(log_scale)) ** 2 / 2 + log_scale).sum()

    fit = fit_linear(Z, unit * (1e6 + AMOUNTS), losses.Normal())
    expected = minimum(objective, np.zeros(6)).reshape(2, 3)
    assert fit.converged
    assert_close(fit.coef / np.array([[unit], [1]]), expected[:, 1:])
    assert_close(fit.intercept[1] - np.log(unit), expected[1, 0])


@pytest.mark.slow
def test_a_censored_weibull_equals_a_direct_maximum_of_its_likelihood():
    loss = losses.Distribution("weibull")
    fit = fit_linear(Z, (TIMES, np.where(EVENTS, TIMES, np.inf)), loss)

    def objective(coef):
        law = stats.weibull_min(np.exp(coef[3]), scale=np.exp(sm.add_constant(Z) @ coef[:3]))
        return -np.where(EVENTS, law.logpdf(TIMES), law.logsf(TIMES)).sum()

    best = optimize.minimize(objective, np.zeros(4), tol=1e-10)
    assert_close(fit.coef[0], best.x[1:3])
    assert_close(fit.deviance, 2 * best.fun, 0, 1e-5)


@pytest.mark.slow
def test_a_users_outputs_that_interact_are_least_squares_on_their_products(dtype):
    price = 10 + np.sin(np.arange(N))
    demand = AMOUNTS + price * (Z[:, 1] - 2)
    loss = losses.Custom(lambda F, y: (y[0] - F[:, 0] - F[:, 1] * y[1]) ** 2, n_outputs=2)
    fit = fit_linear(Z, (demand, price), loss)
    table = sm.add_constant(Z)
    reference = sm.OLS(demand, np.c_[table, table * price[:, None]]).fit(cov_type="HC0")
    assert_close(estimates(fit).ravel(), reference.params, 10 * digits(dtype))
    assert_close(errors(fit).ravel(), reference.bse * (N / (N - 3)) ** 0.5, 0, 10 * digits(dtype))


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_users_total_and_a_ranking_are_the_conditional_logit_of_statsmodels():
    query = np.arange(N) // 3
    chosen = np.eye(3)[AMOUNTS.reshape(-1, 3).argmax(axis=1)].ravel()

    def total(F, y, weights):
        rivals = jax.ops.segment_sum(weights * jnp.exp(F), y[1], N)[y[1]]
        return (weights * y[0] * (jnp.log(rivals) - F)).sum()

    reference = sm.ConditionalLogit(chosen, Z, groups=query).fit(method="newton", disp=0)
    own = fit_linear(Z, (chosen, query), total, clusters=query)
    ranking = fit_linear(Z, (chosen, query), losses.Ranking())
    assert (own.status, ranking._dof) == (Status.CONVERGED, 99)
    assert_close([own.coef, ranking.coef], [reference.params] * 2, 1e-6)
    assert_close(own.stderr, ranking.stderr, 0, 1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("loss", "y"), [(SOFTMAX, CLASSES), (NEGATIVE_BINOMIAL, COUNTS), (COX, (TIMES, EVENTS))]
)
def test_absorbed_effects_equal_indicator_columns(loss, y):
    table = np.c_[X, np.eye(15)[GROUPS, 1:]]
    fit = fit_linear(X, y, loss, absorb=GROUPS, covariance="classical")
    reference = fit_linear(table, y, loss, covariance="classical")
    assert (fit.status, fit.rank) == (Status.CONVERGED, reference.rank)
    assert_close(fit.stderr, reference.stderr[..., :2], 1e-8)
    assert_close(fit.predict(X, absorb=GROUPS), reference.predict(table), 1e-7)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("loss", "y", "options"),
    [
        (SOFTMAX, CLASSES, lambda step: {"l1": 5 + step, "l2": 5 + 9 * step}),
        (SOFTMAX, CLASSES, lambda step: {"absorb": GROUPS, "offset": step * np.c_[Z, SIGNAL] ** 2}),
        (COX, (TIMES, EVENTS), lambda step: {"sample_weight": 3 + step * SIGNAL}),
    ],
    ids=["penalties", "effects", "weights"],
)
def test_derivatives_equal_finite_differences(loss, y, options):
    def result(step):
        fit = fit_linear(Z + step * np.sin(Z), y, loss, **options(step))
        return jnp.sin(fit.coef).sum() + (0 if "l1" in options(step) else 5 * fit.stderr.sum())

    expected = (result(1e-5) - result(-1e-5)) / 2e-5
    assert_close(jax.grad(result)(0.0), expected, 0, 1e-5)


@pytest.mark.slow
def test_a_bad_class_under_vmap_spoils_only_its_own_fit():
    fits = jax.vmap(lambda y: fit_linear(X, y, SOFTMAX))(np.stack([CLASSES, CLASSES + 1]))
    assert fits.status[1] == Status.INVALID_INPUT
    assert_close(fits.coef[0], fit_linear(X, CLASSES, SOFTMAX).coef)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
def test_a_mesh_gives_the_same_fit_and_gradient(mesh):
    def result(X, mesh):
        fit = fit_linear(X, CLASSES, SOFTMAX, clusters=GROUPS, mesh=mesh)
        return fit.coef[1, 0], fit.stderr

    split, whole = (jax.grad(result, has_aux=True)(Z, where) for where in (mesh, None))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-9), split, whole)


def test_a_separated_class_is_named(dtype):
    frame = pd.DataFrame(Z, columns=["a", "b"])
    cases = {
        r"Class 2 is perfectly separated, in .* \['b'\]": np.where(Z[:, 1] > 1, 2, CLASSES % 2),
        "Class 0 is perfectly separated by several": np.where(SIGNAL > 0.5, 0, 1 + CLASSES % 2),
        "Class 0 has no rows": 1 + CLASSES % 2,
    }
    for message, classes in cases.items():
        with pytest.warns(ConvergenceWarning, match=message):
            assert fit_linear(frame, classes, SOFTMAX).status == Status.UNBOUNDED
    frame["b"] = (CLASSES != 1) & (np.arange(N) < 6)
    with pytest.warns(ConvergenceWarning, match=r"Class 1 is perfectly separated, in .* \['b'\]"):
        fit_linear(frame, CLASSES, SOFTMAX)
    with pytest.warns(ConvergenceWarning, match=r"Class 1 is perfectly separated, in .* \['b'\]"):
        fit_linear(frame, CLASSES == 1, losses.Logistic())


def test_dependent_columns_have_no_errors_and_change_no_prediction(dtype):
    fit = fit_linear(np.c_[X, 3 * X[:, 1]], CLASSES, SOFTMAX)
    reference = fit_linear(X, CLASSES, SOFTMAX)
    assert (fit.status, fit.rank) == (Status.RANK_DEFICIENT, 6)
    assert np.isnan(fit._errors.reshape(3, 4)[1:, 2:]).all()
    assert_close(fit._errors[5::4], reference.stderr[1:, 0], 0, digits(dtype))
    assert_close(fit.predict(np.c_[X, 3 * X[:, 1]]), reference.predict(X), digits(dtype))


@pytest.mark.parametrize(
    ("loss", "y", "options", "message"),
    [
        (NEGATIVE_BINOMIAL, COUNTS, {"varying": ["spread"]}, "varying must be 'all' or some of"),
        (losses.Huber(), AMOUNTS, {"varying": "all"}, "varying chooses among the outputs"),
        (losses.Normal(), AMOUNTS, {"sigma": np.ones(N)}, "sigma divides the residuals"),
        (COX, (TIMES, EVENTS), {"frequency": np.full(N, 2)}, "cannot stand for several"),
        (losses.Softmax(3000), CLASSES, {}, "6,000 coefficients, and the limit is 4,096"),
    ],
)
def test_what_a_joint_fit_cannot_take_is_refused(loss, y, options, message):
    with pytest.raises(ValueError, match=message):
        fit_linear(X, y, loss, **options)
