"""The fitted curve."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data import arrays
from jaxfit._data.dataset import as_new_offset
from jaxfit._data.precision import narrow
from jaxfit._linear import summary
from jaxfit._linear.curves.formula import as_input, names_of, unravel
from jaxfit._linear.estimate import Estimate
from jaxfit._model import at_own_precision
from jaxfit._parallel.pytree import static
from jaxfit._status import describe


class CurveFit(Estimate):
    """`model(params, X)`, as returned by `fit_curve`.

    An immutable pytree. After `vmap`, every array has a leading axis of fits.

    Attributes:
        params: the fitted parameters, in the structure of the start.
        scale, loss, status, n_steps, rank, r_squared, deviance: as in `LinearFit`.
    """

    params: Any
    _model: Callable | None = static()
    _has_offset: bool = static(default=False)

    @property
    @at_own_precision
    def stderr(self) -> Any:
        """Standard errors in the structure of `params`. An invalid one is NaN, with a warning."""
        return self._unravelled(self._checked(self._errors))

    @at_own_precision
    def conf_int(self, level: ArrayLike = 0.95) -> Any:
        """Confidence limits in the structure of `params`, with a last axis of lower and upper."""
        return self._unravelled(self._limits(self._flat, level))

    @at_own_precision
    def predict(self, X: Any, *, offset: ArrayLike | None = None) -> Array:
        """`(n,)` predictions on the target's scale. A fit with an `offset` needs one here too."""
        self._require_one_fit()
        if self._model is None:
            raise RuntimeError(
                "A model file holds no code, so this CurveFit lacks its function. Give it back "
                "with fit.with_model(model)."
            )
        X = jax.tree.map(jnp.asarray, as_input(self._model, self.params, X))
        raw = jnp.asarray(self._model(self.params, X))
        shift = as_new_offset(offset, self._has_offset, jnp.atleast_1d(raw))
        return self.loss.inverse_link(raw if shift is None else raw + narrow(shift))

    @at_own_precision
    def summary(self) -> str:
        """A table of the parameters, their errors, 95% intervals and tests, with notes."""
        summary.require_one(self)
        names = names_of(self.params)
        return summary.describe_fit(self, names, np.asarray(self._flat), summary.CURVE_ADVICE)

    @at_own_precision
    def with_params(self, params: Any) -> Self:
        """This model with other `params`. The scale and the errors stay those of the fit."""
        return self._replace(params=arrays.like(params, self.params))

    def with_model(self, model: Callable[[Any, Any], Array], like: Any = None) -> Self:
        """This fit with the function `model(params, X)`, which a loaded one lacks.

        A file holds dicts, lists and tuples. If `params` had other containers, pass the start of
        the fit as `like`.
        """
        structure: Any = jax.tree.structure(self.params if like is None else like)
        return self._replace(_model=model, params=structure.unflatten(jax.tree.leaves(self.params)))

    def __repr__(self) -> str:
        return describe("CurveFit", self.status, scale=self.scale)

    @property
    def _flat(self) -> Array:
        leaves = jax.tree.leaves(self.params)
        return jnp.concatenate([leaf.reshape(*self.status.shape, -1) for leaf in leaves], axis=-1)

    def _unravelled(self, flat: Array) -> Any:
        (leaves, structure), axis = jax.tree.flatten(self.params), self.status.ndim
        return unravel(flat, structure, [leaf.shape[axis:] for leaf in leaves], axis)
