"""Losses: lower-case functions of a residual, and the objects that fitters take."""

from jaxfit._data.checks import Range
from jaxfit.losses._base import Loss
from jaxfit.losses._distributions import Distribution
from jaxfit.losses._functions import (
    absolute,
    cauchy,
    huber,
    log_cosh,
    pinball,
    pseudo_huber,
    squared,
    tukey,
)
from jaxfit.losses._likelihoods import (
    Cox,
    Gamma,
    Logistic,
    Normal,
    Poisson,
    Ranking,
    Softmax,
    StudentT,
    Tweedie,
)
from jaxfit.losses._residuals import (
    Absolute,
    Cauchy,
    Huber,
    LogCosh,
    PseudoHuber,
    Quantile,
    Squared,
    Tukey,
)
from jaxfit.losses._user import Custom, Residual

__all__ = [
    "Absolute",
    "Cauchy",
    "Cox",
    "Custom",
    "Distribution",
    "Gamma",
    "Huber",
    "LogCosh",
    "Logistic",
    "Loss",
    "Normal",
    "Poisson",
    "PseudoHuber",
    "Quantile",
    "Range",
    "Ranking",
    "Residual",
    "Softmax",
    "Squared",
    "StudentT",
    "Tukey",
    "Tweedie",
    "absolute",
    "cauchy",
    "huber",
    "log_cosh",
    "pinball",
    "pseudo_huber",
    "squared",
    "tukey",
]
