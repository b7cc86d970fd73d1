"""The linear fits beside those of scikit-learn, statsmodels and glum.

jaxfit runs in its default float32, and the peers in float64. All are given float64 tables.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model

import jaxfit
from benchmarks import peers
from benchmarks.jobs import linear_table, log_loss, mean_error
from benchmarks.report import Contest, Size, at_sizes, shape
from jaxfit import losses
from jaxfit.sklearn import RobustRegressor

HELD_OUT = 20_000
GROUP_ROWS, GROUP_COLUMNS = 100, 5
N_PENALTIES = 100


def _regression(
    work: str,
    ours: Callable,
    others: dict[str, Callable],
    size: Size,
    columns: int = 20,
    outliers: bool = True,
) -> Iterator[Contest]:
    """`ours` and the `others` are functions of `(X, y)`. Small tables have three columns."""
    columns = 3 if size.is_small else columns
    X, y = linear_table(size.rows, 0, columns, outliers)
    fits = {name: partial(fit, X, y) for name, fit in others.items()}
    error = partial(mean_error, *linear_table(HELD_OUT, 1, columns, outliers=False))
    yield Contest(work, shape(X), partial(ours, X, y), fits, error)


class _Statsmodels:
    """A fit of statsmodels, which leaves the intercept's column to its user."""

    def __init__(self, fit: Callable, X: np.ndarray, y: np.ndarray) -> None:
        self.params = fit(X, y).params

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.params[0] + X @ self.params[1:]


def _median(size: Size) -> Iterator[Contest]:
    from statsmodels.api import QuantReg, add_constant

    theirs = partial(_Statsmodels, lambda X, y: QuantReg(y, add_constant(X)).fit(0.5))
    ours = partial(jaxfit.fit_linear, loss=losses.Absolute())
    return _regression("The median", ours, {"statsmodels' QuantReg": theirs}, size)


def _mm(size: Size) -> Iterator[Contest]:
    from statsmodels.api import add_constant
    from statsmodels.robust.resistant_linear_model import RLMDetSMM

    theirs = partial(_Statsmodels, lambda X, y: RLMDetSMM(y, add_constant(X)).fit())
    return _regression("`fit_mm`", jaxfit.fit_mm, {"statsmodels' RLMDetSMM": theirs}, size, 10)


def _huber_regressor(X: np.ndarray, y: np.ndarray) -> Any:
    return linear_model.HuberRegressor(alpha=0).fit(X, y)


def _generalised(has_classes: bool, size: Size) -> Iterator[Contest]:
    columns = 3 if size.is_small else 20

    def draw(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(seed)
        X = rng.standard_normal((rows, columns))
        raw = X @ np.linspace(-1, 1, columns) / columns**0.5
        return X, 1 * (rng.logistic(3 * raw) > 0) if has_classes else rng.poisson(np.exp(raw))

    X, y = draw(size.rows, 0)
    if has_classes:
        loss, error, measure = losses.Logistic(), log_loss, "Log loss"
        newton = linear_model.LogisticRegression(C=np.inf, solver="newton-cholesky")
    else:
        loss, error, measure = losses.Poisson(), mean_error, "MAE"
        newton = linear_model.PoissonRegressor(alpha=0, solver="newton-cholesky")
    yield Contest(
        type(loss).__name__,
        shape(X),
        partial(jaxfit.fit_linear, X, y, loss),
        {"scikit-learn's Newton solver": partial(newton.fit, X, y)},
        partial(error, *draw(HELD_OUT, 1)),
        measure,
    )


def _multinomial(size: Size) -> Iterator[Contest]:
    """Neither library has a penalty. Each of scikit-learn's solvers has its default tolerance."""
    columns = 3 if size.is_small else 30
    for n_classes in (3,) if size.is_small else (3, 5, 10):
        rng = np.random.default_rng(0)
        slopes = 2 * rng.standard_normal((columns, n_classes)) / columns**0.5
        X, X_new = (rng.standard_normal((rows, columns)) for rows in (size.rows, HELD_OUT))
        y, y_new = (rng.gumbel(table @ slopes).argmax(axis=1) for table in (X, X_new))
        solvers = {"L-BFGS": "lbfgs", "Newton solver": "newton-cholesky"}
        models = {
            name: linear_model.LogisticRegression(C=np.inf, solver=solver)
            for name, solver in solvers.items()
        }
        yield Contest(
            f"Multinomial, {n_classes} classes",
            shape(X),
            partial(jaxfit.fit_linear, X, y, losses.Softmax(n_classes)),
            {f"scikit-learn's {name}": partial(model.fit, X, y) for name, model in models.items()},
            partial(log_loss, X_new, y_new),
            "Log loss",
        )


def _groups(size: Size) -> Iterator[Contest]:
    rng, n_groups = np.random.default_rng(0), size.rows // GROUP_ROWS
    n_looped = min(n_groups, 200)
    X = rng.standard_normal((2, n_groups, GROUP_ROWS, GROUP_COLUMNS))
    slopes = rng.standard_normal((n_groups, GROUP_COLUMNS, 1))
    (X, X_new), (y, y_new) = X, (X @ slopes)[..., 0] + rng.standard_normal(X.shape[:-1])
    y[:, ::10] += 50
    labels = np.arange(n_groups).repeat(GROUP_ROWS)

    def together() -> np.ndarray:
        fits = jaxfit.fit_groups(X.reshape(-1, GROUP_COLUMNS), y.ravel(), labels)
        return np.column_stack([fits.intercept, fits.coef])

    def loop() -> np.ndarray:
        fits = map(_huber_regressor, X[:n_looped], y[:n_looped])
        return np.array([np.append(fit.intercept_, fit.coef_) for fit in fits])

    def error(coef: np.ndarray) -> float:
        fitted = coef[:n_looped, :1] + (X_new[:n_looped] @ coef[:n_looped, 1:, None])[..., 0]
        return np.abs(y_new[:n_looped] - fitted).mean()

    yield Contest(
        "`fit_groups`",
        f"{n_groups:,} of {shape(X[0])}",
        together,
        {"a loop of HuberRegressor": loop},
        error,
        loop_share=n_looped / n_groups,
    )


def _path(is_poisson: bool, size: Size) -> Iterator[Contest]:
    """Lasso paths on the same penalties. The error is that of the middle penalty's slopes."""
    rng, n, columns = np.random.default_rng(0), size.rows, 30 if size.is_small else 100
    X, X_new = rng.standard_normal((2, n, columns)) + rng.standard_normal((2, n, 1)) / 2
    truth = np.pad(rng.standard_normal(20) / 8, (0, columns - 20))
    raw, loss = X @ truth, losses.Poisson() if is_poisson else losses.Squared()
    y = 1.0 * rng.poisson(np.exp(raw)) if is_poisson else raw + rng.standard_normal(n) / 2
    alphas = np.abs((y - y.mean()) @ X).max() / n * np.geomspace(1, 1e-3, N_PENALTIES)

    def with_sklearn() -> np.ndarray:
        return linear_model.lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=alphas)[1].T

    def with_glum() -> np.ndarray:
        from glum import GeneralizedLinearRegressor

        options = {"l1_ratio": 1, "alpha": list(alphas), "alpha_search": True}
        return GeneralizedLinearRegressor(family="poisson", **options).fit(X, y).coef_path_

    name, theirs = ("glum", with_glum) if is_poisson else ("scikit-learn", with_sklearn)
    yield Contest(
        f"`fit_path` of {N_PENALTIES} penalties, {type(loss).__name__}",
        shape(X),
        lambda: np.asarray(jaxfit.fit_path(X, y, loss, n_penalties=N_PENALTIES).coef),
        {name: theirs} if peers.is_installed(name) else {},
        lambda path: np.abs(X_new @ (path[N_PENALTIES // 2] - truth)).mean(),
    )


_row = partial(at_sizes, "Linear models")
_HUBER = {"HuberRegressor": _huber_regressor}
_least_squares = partial(
    _regression,
    "Least squares",
    partial(jaxfit.fit_linear, loss=losses.Squared()),
    {"Ridge": linear_model.Ridge().fit},
    columns=30,
    outliers=False,
)
_estimator = partial(_regression, "`RobustRegressor()`", RobustRegressor().fit, _HUBER)

ROWS = {
    "least-squares": _row(_least_squares, {100: 1, 500_000: 3}),
    "linear-huber": _row(
        partial(_regression, "Huber", jaxfit.fit_linear, _HUBER), {100: 3, 1_000_000: 10}
    ),
    "linear-logistic": _row(partial(_generalised, True), {1000: 1, 100_000: 3}),
    "linear-poisson": _row(partial(_generalised, False), {1000: 1, 100_000: 1}),
    "multinomial": _row(_multinomial, {1000: 1, 100_000: 1}),
    "median": _row(_median, {1000: 1, 100_000: 20}),
    "mm": _row(_mm, {1000: 1, 20_000: 1}),
    "robust-regressor": _row(_estimator, {1000: 1, 100_000: 1}),
    "groups": _row(_groups, {2000: 1, 1_000_000: 100}),
    "path": _row(partial(_path, False), {1000: 1, 100_000: 1}),
    "poisson-path": _row(partial(_path, True), {1000: 1, 20_000: 1}),
}
