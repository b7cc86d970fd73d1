"""Linear fits with fixed effects: beside pyfixest, and beside `Ridge` on indicator columns.

Both libraries are given the same dataframe, and return coefficients with clustered errors (CR1).
jaxfit is timed in its default float32, and compared digit by digit in float64.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

import jaxfit
from benchmarks import peers
from benchmarks.report import Contest, Line, Options, Size, Table, at_sizes, figure
from benchmarks.timing import Target, in_new_process, peak_bytes, take_turns
from jaxfit import losses
from jaxfit.sklearn import RobustRegressor

COLUMNS = ["x1", "x2", "x3", "x4", "x5"]
SLOPES = np.linspace(-0.2, 0.2, len(COLUMNS))
FULL_ROWS, ROWS_PER_FIRM, N_YEARS = 1_000_000, 20, 100
MOST_DIFFERENCE, MOST_HUBER_TIME, COVERAGE, MOST_MEMORY = 1e-5, 3, (0.93, 0.97), 1.5
CHECKS = Table("Fixed effects: checks", ("Work", "Size", "Measure"), ("Found",))


def panel(
    n_rows: int, n_firms: int, seed: int = 0, noise: str = "normal", n_years: int = N_YEARS
) -> pd.DataFrame:
    """An unbalanced panel whose columns are correlated with both sets of effects.

    Within a firm, the first column and the noise each drift over the years, so errors must be
    clustered. `noise` is `"normal"`, `"heavy"` for Student's t of 2 degrees of freedom, or
    `"counts"`.
    """
    rng = np.random.default_rng(seed)
    firm, year = rng.integers(n_firms, size=n_rows), rng.integers(n_years, size=n_rows)
    effects = rng.normal(0, 0.5, n_firms)[firm] + rng.normal(0, 0.3, n_years)[year]
    drifts = rng.standard_normal((2, n_firms))[:, firm] * (year / n_years - 0.5) * 3
    X = rng.standard_normal((n_rows, len(COLUMNS))) + effects[:, None] / 2
    X[:, 0] += drifts[0]
    raw = X @ SLOPES + effects
    if noise == "counts":
        y = rng.poisson(np.exp(raw + drifts[1] / 4))
    else:
        draws = rng.standard_t(2, n_rows) if noise == "heavy" else rng.standard_normal(n_rows)
        y = raw + drifts[1] + draws
    return pd.DataFrame(X, columns=COLUMNS).assign(firm=firm, year=year, y=y)


def _sized_panel(n_rows: int, noise: str = "normal") -> tuple[pd.DataFrame, str]:
    """A panel of 20 rows a firm, and its description."""
    n_firms = n_rows // ROWS_PER_FIRM
    n_years = min(N_YEARS, n_firms // 4)
    words = f"{n_rows:,} x {len(COLUMNS)}, effects of {n_firms:,} and {n_years} levels"
    return panel(n_rows, n_firms, noise=noise, n_years=n_years), words


def _fit(frame: pd.DataFrame, loss: losses.Loss, covariance: str = "classical") -> jaxfit.LinearFit:
    options = {"absorb": frame[["firm", "year"]], "clusters": frame["firm"]}
    return jaxfit.fit_linear(frame[COLUMNS], frame["y"], loss, covariance=covariance, **options)


def _ours(frame: pd.DataFrame, loss: losses.Loss, covariance: str = "classical") -> np.ndarray:
    """The `(2, p)` coefficients and their errors."""
    fit = _fit(frame, loss, covariance)
    return np.array([fit.coef, fit.stderr])


def _pyfixest(frame: pd.DataFrame, loss: losses.Loss, is_exact: bool = False) -> np.ndarray:
    """As `_ours`, without pyfixest's optional copies. Its tolerances are tight if `is_exact`."""
    import pyfixest

    is_poisson = isinstance(loss, losses.Poisson)
    options = {"vcov": {"CRV1": "firm"}, "copy_data": False, "store_data": False}
    if is_exact:
        options["demeaner"] = pyfixest.MapDemeaner(fixef_tol=1e-10)
        options |= {"iwls_tol": 1e-12, "iwls_maxiter": 100} if is_poisson else {}
    fitter = pyfixest.fepois if is_poisson else pyfixest.feols
    # With the larger factor first, pyfixest 0.60 can take both for nested in the clusters.
    fit = fitter(f"y ~ {' + '.join(COLUMNS)} | year + firm", frame, **options)
    return np.array([fit.coef(), fit.se()])


def _works(size: Size) -> Iterator[tuple[str, losses.Loss, pd.DataFrame, str]]:
    yield "Least squares", losses.Squared(), *_sized_panel(size.rows)
    yield "Poisson", losses.Poisson(), *_sized_panel(size.rows, "counts")


def _speed(size: Size) -> Iterator[Contest]:
    for work, loss, frame, words in _works(size):
        theirs = {}
        if peers.is_installed("pyfixest"):
            # Its first call loads modules for a second, which must not count as a warm turn.
            _pyfixest(_sized_panel(1000, "counts")[0], loss)
            theirs["pyfixest"] = partial(_pyfixest, frame, loss)
        yield Contest(
            f"{work}, clustered",
            words,
            partial(_ours, frame, loss),
            theirs,
            lambda found: np.abs(found[0] - SLOPES).mean(),
            "MAE of slopes",
        )


def _check(work: str, size: str, measure: str, found: str, target: str, is_met: bool) -> Line:
    verdict = Target(f"{work}, {size}: {measure} {found}", target, bool(is_met))
    return Line(CHECKS, (work, size, measure, found), [verdict])


def agreement(options: Options) -> list[Line]:
    """The largest difference from pyfixest, as a share of the largest value of its kind."""
    if not peers.is_installed("pyfixest"):
        return []
    lines = []
    for work, loss, frame, words in _works(Size(FULL_ROWS, options)):
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            ours, theirs = _ours(frame, loss), _pyfixest(frame, loss, is_exact=True)
        gaps = np.abs(ours - theirs).max(axis=1) / np.abs(theirs).max(axis=1)
        for name, gap in zip(("coefficients", "errors"), gaps, strict=True):
            measure, target = f"{name} differ from pyfixest's by", f"at most {MOST_DIFFERENCE:g}"
            lines.append(_check(work, words, measure, f"{gap:.1e}", target, gap <= MOST_DIFFERENCE))
    return lines


def huber_time(options: Options) -> list[Line]:
    """Huber's loss and least squares on one table, with each kind of clustered errors."""
    frame, words = _sized_panel(Size(FULL_ROWS, options).rows, "heavy")
    lines = []
    for covariance, name in ("classical", "CR1"), ("robust", "CR2"):
        fits = {
            f"jaxfit's {type(loss).__name__}": partial(_ours, frame, loss, covariance)
            for loss in (losses.Huber(), losses.Squared())
        }
        huber, squared = (r.warm for r in take_turns(fits, lambda _: 0, options.repeats).values())
        found = f"{figure(huber / squared)} ({figure(huber)} s over {figure(squared)} s)"
        verdict = f"at most {MOST_HUBER_TIME}", huber <= MOST_HUBER_TIME * squared
        lines.append(_check(f"Huber, {name}", words, "time over least squares'", found, *verdict))
    return lines


def coverage(options: Options) -> list[Line]:
    """How often the default 95% intervals of Huber's slopes hold the truth, in new panels."""
    n_panels, n_rows, lines = Size(FULL_ROWS, options).scaled(400, least=10), 4000, []
    for rows_per_firm in 5, 20:
        n_firms, n_covered = n_rows // rows_per_firm, 0
        for seed in range(n_panels):
            frame = panel(n_rows, n_firms, seed, "heavy", n_years=20)
            lower, upper = np.asarray(_fit(frame, losses.Huber(), "robust").conf_int())[1:].T
            n_covered += np.count_nonzero((lower <= SLOPES) & (upper >= SLOPES))
        share = n_covered / (n_panels * len(SLOPES))
        words = f"{n_panels} panels of {n_rows:,} rows and {n_firms} firms"
        verdict = "{:.0%} to {:.0%}".format(*COVERAGE), COVERAGE[0] <= share <= COVERAGE[1]
        lines.append(_check("Huber", words, "95% intervals cover", f"{share:.1%}", *verdict))
    return lines


def _with_firms_as_text(n_rows: int, n_firms: int) -> tuple[pd.DataFrame, pd.Series]:
    frame = panel(n_rows, n_firms, n_years=1)
    return frame[COLUMNS].assign(firm="firm " + frame["firm"].astype(str)), frame["y"]


def _indicators(size: Size) -> Iterator[Contest]:
    """jaxfit's time includes the encoding and the standard errors, and `Ridge`'s has neither."""
    n_firms = size.rows // 50
    X, y = _with_firms_as_text(size.rows, n_firms)
    dummies = pd.get_dummies(X, dtype=float)
    for loss in "squared", "huber":
        yield Contest(
            f'`RobustRegressor("{loss}")`',
            f"{size.rows:,} rows with {n_firms:,} levels",
            partial(RobustRegressor(loss).fit, X, y),
            {"Ridge on the dummies": partial(Ridge().fit, dummies, y)},
            lambda model: np.abs(y - model.predict(dummies if type(model) is Ridge else X)).mean(),
            "MAE of the fit",
        )


def _memory(work: str, n_rows: int, levels: tuple[int, int], options: Options) -> list[Line]:
    """With rows times levels, the memory would grow as the levels do."""
    size = Size(n_rows, options)
    counts = [size.scaled(count) for count in levels]
    few, many = (in_new_process(_peak, work, size.rows, count) for count in counts)
    words = f"{size.rows:,} rows, from {counts[0]:,} to {counts[1]:,} levels"
    found = f"{figure(many / few)} ({few / 1e6:.0f} MB to {many / 1e6:.0f} MB)"
    verdict = f"at most {MOST_MEMORY}", many <= MOST_MEMORY * few
    return [_check(f"`{work}`", words, "peak memory grows by", found, *verdict)]


def _peak(work: str, n_rows: int, n_firms: int) -> int:
    """The bytes by which a first fit raises the peak of memory, the compiler's included."""
    if work == "fit_linear":
        fit = partial(_ours, panel(n_rows, n_firms), losses.Squared())
    else:
        fit = partial(RobustRegressor("squared").fit, *_with_firms_as_text(n_rows, n_firms))
    before = peak_bytes()
    fit()
    return peak_bytes() - before


_row = partial(at_sizes, "Fixed effects")
ROWS = {
    "fixed-effects": _row(_speed, {2000: 1, FULL_ROWS: 2}),
    "pyfixest-agreement": [partial(in_new_process, agreement)],
    "huber-effects": [partial(in_new_process, huber_time)],
    "huber-coverage": [partial(in_new_process, coverage)],
    "indicators": _row(_indicators, {40_000: 1}),
    "effects-memory": [
        partial(_memory, "fit_linear", FULL_ROWS, (5000, 50_000)),
        partial(_memory, "RobustRegressor", 400_000, (100, 1000)),
    ],
}
