"""Losses: lower-case functions of a residual, and the objects that fitters take."""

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
from jaxfit.losses._objects import (
    Absolute,
    Cauchy,
    Huber,
    LogCosh,
    Logistic,
    Loss,
    Poisson,
    PseudoHuber,
    Quantile,
    Squared,
    Tukey,
)
from jaxfit.losses._user import Residual

__all__ = [
    "Absolute",
    "Cauchy",
    "Huber",
    "LogCosh",
    "Logistic",
    "Loss",
    "Poisson",
    "PseudoHuber",
    "Quantile",
    "Residual",
    "Squared",
    "Tukey",
    "absolute",
    "cauchy",
    "huber",
    "log_cosh",
    "pinball",
    "pseudo_huber",
    "squared",
    "tukey",
]
