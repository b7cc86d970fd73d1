"""scikit-learn's own checks of an estimator, run on the defaults that a user gets."""

import pytest
from sklearn.utils import estimator_checks

from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, LinearClassifier, RobustRegressor

# Most of the checks' classes can be told apart perfectly, which an unpenalised fit reports.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* perfectly separated")]

ESTIMATORS = [
    BoostingRegressor(),
    BoostingClassifier(),
    RobustRegressor(),
    RobustRegressor(method="mm"),
    LinearClassifier(),
]
WEIGHTS_AS_REPEATS = "check_sample_weight_equivalence"
"""The start of the names of the checks that take a weight of 3 for three identical rows."""


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_the_checks_of_scikit_learn(estimator, check, request):
    if check.func.__name__.startswith(WEIGHTS_AS_REPEATS):
        reason = "sample_weight is relative. The next test runs this check with frequency instead."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
    check(estimator)


@pytest.mark.parametrize(
    ("estimator", "kind"),
    [
        (estimator, kind)
        for estimator in ESTIMATORS
        for kind in ("dense", "sparse")
        if kind == "dense" or estimator.__sklearn_tags__().input_tags.sparse
    ],
    ids=str,
)
def test_frequencies_equal_repeated_rows_in_float64(estimator, kind, float64, monkeypatch):
    fit = type(estimator).fit
    monkeypatch.setattr(
        type(estimator),
        "fit",
        lambda self, X, y, sample_weight: fit(self, X, y, frequency=sample_weight),
    )
    check = getattr(estimator_checks, f"{WEIGHTS_AS_REPEATS}_on_{kind}_data")
    check(type(estimator).__name__, estimator)
