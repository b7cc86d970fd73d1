import pytest
from sklearn.utils import estimator_checks

from jaxfit.sklearn import BoostingClassifier, BoostingRegressor, RobustRegressor

pytestmark = pytest.mark.slow

ESTIMATORS = [
    RobustRegressor(),
    BoostingRegressor(n_trees=30, max_depth=3),
    BoostingClassifier(n_trees=30, max_depth=3),
    RobustRegressor(method="mm"),
]
AS_REPEATS = "check_sample_weight_equivalence_on_dense_data"


@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_the_checks_of_scikit_learn(estimator, check, request):
    if check.func.__name__.startswith("check_sample_weight_equivalence"):
        reason = "Here it is frequency that repeats rows, and sample_weight is relative. See below."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError))
    check(estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_frequencies_equal_repeated_rows_in_float64(estimator, float64, monkeypatch):
    fit = type(estimator).fit
    monkeypatch.setattr(
        type(estimator),
        "fit",
        lambda self, X, y, sample_weight: fit(self, X, y, frequency=sample_weight),
    )
    getattr(estimator_checks, AS_REPEATS)(type(estimator).__name__, estimator)
