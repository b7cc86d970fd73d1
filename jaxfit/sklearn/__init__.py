"""scikit-learn estimators that take pandas and polars frames as they come.

An estimator is a thin layer. Its `fit` encodes the frame as numbers, makes any
automatic choices, and calls an ordinary fitter, whose result it keeps as `model_`.
"""

from jaxfit._extras import needing

with needing("sklearn"):
    from jaxfit.sklearn._boosting import BoostingClassifier, BoostingRegressor
    from jaxfit.sklearn._linear import LinearClassifier, RobustRegressor

__all__ = ["BoostingClassifier", "BoostingRegressor", "LinearClassifier", "RobustRegressor"]
