"""A user's subclass of `Loss`, in the fitters and in a model file."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from linear_tools import COEF, N, assert_close, coefficients, errors, problem

import jaxfit
from jaxfit import ConvergenceWarning, Status, fit_boosting, fit_linear, losses

slow = pytest.mark.slow
X, Y = problem()
DESIGN = sm.add_constant(X)
COUNTS = np.random.default_rng(3).poisson(np.exp(1 + X @ COEF / 2))
SMALL = {"n_trees": 3, "max_depth": 2}


class Expectile(losses.Loss):
    share: float
    is_residual = True
    is_convex = True

    def formula(self, predictions, targets):
        r = targets - predictions
        return jnp.where(r > 0, self.share, 1 - self.share) * r**2

    def is_valid(self):
        return (self.share > 0) & (self.share < 1)


class Counts(losses.Loss):
    """Poisson's loss, with a formula that autodiff can learn nothing from."""

    link = "log"
    is_likelihood = True
    valid_targets = losses.Range(lambda y: y >= 0, "a count")

    def formula(self, predictions, targets):
        return jax.lax.stop_gradient(jnp.exp(predictions) - targets * predictions)

    def gradient(self, predictions, targets):
        return jnp.exp(predictions) - targets


def expectile(share):
    """The coefficients, by reweighted least squares."""
    weights = np.ones(N)
    for _ in range(50):
        coef = np.linalg.solve(DESIGN.T * weights @ DESIGN, DESIGN.T * weights @ Y)
        weights = np.where(DESIGN @ coef < Y, share, 1 - share)
    return coef


def reloaded(model, folder):
    jaxfit.save(model, folder / "model.npz")
    return jaxfit.load(folder / "model.npz")


def test_it_is_fitted_and_new_constants_compile_nothing(compilations):
    assert_close(coefficients(fit_linear(X, Y, Expectile(0.2))), expectile(0.2))
    compilations.clear()
    model = fit_linear(X, Y, Expectile(np.float64(0.9)))
    assert compilations == []
    assert_close(coefficients(model), expectile(0.9))
    with pytest.warns(ConvergenceWarning):
        assert fit_linear(X, Y, Expectile(2)).status == Status.INVALID_INPUT


@slow
def test_vmap_and_grad_reach_its_constants(float64):
    both = jax.value_and_grad(lambda share: fit_linear(X, Y, Expectile(share)).intercept)
    shares = np.array([0.2, 0.9])
    for share, *found in zip(shares, *jax.jit(jax.vmap(both))(shares), strict=True):
        slope = (expectile(share + 1e-6) - expectile(share - 1e-6))[0] / 2e-6
        assert_close(found, [expectile(share)[0], slope], 1e-6)


@slow
def test_its_gradient_link_and_likelihood_are_honoured(tmp_path):
    model = fit_linear(X, COUNTS, Counts(), covariance="classical")
    expected = sm.GLM(COUNTS, DESIGN, sm.families.Poisson()).fit()
    assert_close(model.predict(X), expected.fittedvalues, 0, rtol=3e-4)
    assert_close(errors(model), expected.bse, 0, rtol=3e-4)
    assert_close(reloaded(model, tmp_path).predict(X), model.predict(X), 0)


@pytest.mark.parametrize("fitter", [fit_linear, fit_boosting])
def test_its_valid_targets_are_enforced(fitter):
    with pytest.raises(ValueError, match=r"y must be a count, but y\[0\] is -1"):
        fitter(X, np.r_[-1, COUNTS[1:]], Counts())


def test_a_file_holds_no_code_and_predicts_the_same(tmp_path):
    model = fit_linear(X, Y + 1e6, Expectile(0.25))
    loaded = reloaded(reloaded(model, tmp_path), tmp_path)
    assert_close(loaded.predict(X), model.predict(X), 0)
    assert loaded.summary() == model.summary()
    with pytest.raises(RuntimeError, match=r"Expectile\(share=0.25\) was not loaded"):
        loaded.loss(Y, Y)


def test_a_loss_that_makes_its_own_predictions_is_not_saved(tmp_path):
    class Rounded(Expectile):
        def inverse_link(self, raw):
            return jnp.round(raw)

    model = fit_linear(X, Y, Expectile(0.25))._replace(loss=Rounded(0.25))
    with pytest.raises(TypeError, match="predicts through its own inverse_link"):
        jaxfit.save(model, tmp_path / "model.npz")


@slow
def test_boosting_takes_it_and_saves_it(tmp_path, compilations):
    y = Y + 1e4
    low = fit_boosting(X, y, Expectile(0.1), **SMALL)
    compilations.clear()
    high = fit_boosting(X, y, Expectile(0.9), **SMALL)
    assert compilations == []
    assert y.min() < low.predict(X).mean() < y.mean() - 1 < y.mean() + 1 < high.predict(X).mean()
    loaded = reloaded(high, tmp_path)
    assert_close(loaded.predict(X), high.predict(X), 0)
    longer = (fit_boosting(X, y, Expectile(0.9), init=m, **SMALL) for m in (loaded, high))
    assert_close(*(model.predict(X) for model in longer), 0)
    with pytest.raises(ValueError, match=r"init was fitted with Expectile.*but loss is Squared"):
        fit_boosting(X, y, losses.Squared(), init=loaded, **SMALL)


@slow
def test_boosting_honours_its_gradient():
    own, built_in = (
        fit_boosting(X, COUNTS, loss, **SMALL) for loss in (Counts(), losses.Poisson())
    )
    assert_close(own.predict(X), built_in.predict(X), 0, rtol=1e-4)


class OpaqueCounts(Counts):
    def gradient(self, predictions, targets):
        return jax.lax.stop_gradient(super().gradient(predictions, targets))

    def hessian(self, predictions, targets):
        return jnp.exp(predictions)


@slow
def test_boosting_takes_a_subclasss_own_hessian():
    own, built_in = (
        fit_boosting(X, COUNTS, f, **SMALL) for f in (OpaqueCounts(), losses.Poisson())
    )
    assert_close(own.predict_raw(X), built_in.predict_raw(X))
