"""Robust linear models and gradient-boosted trees as pure JAX functions."""

import importlib
from types import ModuleType

from jaxfit import analytic, losses, pickling
from jaxfit._auto.tuning import tune_boosting
from jaxfit._boosting.booster import Booster, BoosterState
from jaxfit._boosting.config import BoostingConfig
from jaxfit._boosting.driver import FitInterrupted
from jaxfit._boosting.fit import fit_boosting
from jaxfit._boosting.model import Ensemble
from jaxfit._data.binned_table import BinnedTable, bin_table
from jaxfit._descent.descend import Descent, descend
from jaxfit._descent.line import Line, train_huber
from jaxfit._explain import explain
from jaxfit._gradcheck.check import GradientReport, check_gradients
from jaxfit._io import checkpoints as _checkpoints  # noqa: F401
from jaxfit._io.files import load, save
from jaxfit._io.onnx_export import to_onnx
from jaxfit._kernels import Kernels, kernels
from jaxfit._linear.curve_model import CurveFit
from jaxfit._linear.curves import fit_curve
from jaxfit._linear.diagnostics import Diagnostics
from jaxfit._linear.effects import FixedEffects
from jaxfit._linear.fit import fit_linear
from jaxfit._linear.groups import fit_groups
from jaxfit._linear.mm import fit_mm
from jaxfit._linear.model import LinearFit
from jaxfit._linear.path import fit_path
from jaxfit._linear.wald import WaldTest
from jaxfit._status import ConvergenceWarning, Status

__all__ = [
    "BinnedTable",
    "Booster",
    "BoosterState",
    "BoostingConfig",
    "ConvergenceWarning",
    "CurveFit",
    "Descent",
    "Diagnostics",
    "Ensemble",
    "FitInterrupted",
    "FixedEffects",
    "GradientReport",
    "Kernels",
    "Line",
    "LinearFit",
    "Status",
    "WaldTest",
    "analytic",
    "bin_table",
    "check_gradients",
    "descend",
    "explain",
    "fit_boosting",
    "fit_curve",
    "fit_groups",
    "fit_linear",
    "fit_mm",
    "fit_path",
    "kernels",
    "load",
    "losses",
    "pickling",
    "save",
    "to_onnx",
    "train_huber",
    "tune_boosting",
]
__version__ = "0.1.0"
# A pickle of the exception then refers to it by its public name.
FitInterrupted.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    # These load optional packages or data, and so wait until they are asked for.
    if name in ("datasets", "plot", "sklearn"):
        return importlib.import_module(f"jaxfit.{name}")
    raise AttributeError(f"module 'jaxfit' has no attribute {name!r}")
