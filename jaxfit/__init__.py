"""Robust lines and gradient-boosted trees as pure JAX functions."""

from jaxfit import analytic, losses
from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.model import Ensemble
from jaxfit._core.status import ConvergenceWarning, Status

__all__ = ["ConvergenceWarning", "Ensemble", "Status", "analytic", "fit_boosting", "losses"]
__version__ = "0.1.0"
