"""`to_onnx`."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxfit._boosting.model import Ensemble
from jaxfit._descent.line import Line
from jaxfit._linear.curves.model import CurveFit
from jaxfit._linear.model import LinearFit
from jaxfit._model import is_estimator
from jaxfit._parallel.pytree import is_traced

if TYPE_CHECKING:
    import onnx


def to_onnx(model: Any) -> "onnx.ModelProto":
    """A model's `predict` as an ONNX graph, which runs without JAX. Needs the `onnx` extra.

    The input is `X`, of `(n, p)` doubles. An estimator that was fitted on a dataframe has instead
    one `(n, 1)` input for each column, by name: strings with `''` for a gap, or doubles with NaN.
    Booleans are 0 and 1, and times are seconds, since 1970 in UTC. A model that was fitted with
    offsets has a last input, `offset`, of `(n, 1)` doubles, or `(n, K)` for a booster's `K`
    outputs.

    Unlike `predict`, the graph matches levels exactly, as the fit stored them: without stray
    spaces, and in Unicode's composed form. Any other spelling is an unseen level.

    The output is `predictions`: doubles in the shape that `predict` gives. A classifier's outputs
    are `labels` and then `probabilities`. Any of these names that a column has gets an underscore
    after it. ONNX Runtime must be 1.23 or later: earlier ones run out of memory on categories.

    Args:
        model: an `Ensemble`, a `LinearFit`, a `Line`, or a fitted estimator from `jaxfit.sklearn`.

    Raises:
        TypeError, ValueError: for a curve, a batch of fits, a failed fit, a loss with its own
            `inverse_link`, or a column or class that a graph cannot hold. The message names it.
    """
    from jaxfit._io.onnx import build

    if not is_estimator(model):
        _require_exportable(model)
        return build.of_model(model)
    if not type(model).__module__.startswith("jaxfit."):
        raise TypeError(
            f"to_onnx cannot tell how {type(model).__name__}, a subclass, predicts. Export its "
            "model_, or fit the estimator that it derives from."
        )
    _require_exportable(model._fitted_model())
    return build.of_estimator(model)


def _require_exportable(model: Any) -> None:
    if isinstance(model, CurveFit):
        raise TypeError(
            "to_onnx cannot export a CurveFit, whose function is your own code. Use jax.export."
        )
    if not isinstance(model, Ensemble | LinearFit | Line):
        raise TypeError(
            "to_onnx takes an Ensemble, a LinearFit, a Line or an estimator from jaxfit.sklearn, "
            f"not {type(model).__name__}. Of a search, pass its best_estimator_."
        )
    if is_traced(model):
        raise TypeError("to_onnx cannot run under jit, vmap or grad. Return the model first.")
    if model.status.ndim and not getattr(model, "_n_outputs", 0):
        raise ValueError(
            f"to_onnx takes one fit, and this {type(model).__name__} is a batch, as from "
            "fit_groups, fit_path or vmap. Take fit i with jax.tree.map(lambda a: a[i], fits)."
        )
    model._require_all_digits()
    numbers = model._base if isinstance(model, Ensemble) else model.params
    if not all(np.isfinite(np.asarray(own)).all() for own in jax.tree.leaves(numbers)):
        raise ValueError(f"This model predicts NaN, which leaves nothing to export: {model!r}.")
