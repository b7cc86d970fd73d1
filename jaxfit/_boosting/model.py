"""The fitted booster."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxfit._boosting.trees import Trees, total_value, tree_values
from jaxfit._core.inputs import as_fitted_table, like
from jaxfit._core.precision import Wide, widen
from jaxfit._core.pytree import Pytree, static
from jaxfit._core.status import describe
from jaxfit.losses import Loss


class Ensemble(Pytree):
    """Boosted trees, as returned by `fit_boosting`. An immutable pytree.

    Attributes:
        loss: the training loss. A threshold that was estimated is bound at its last value.
        n_trees: the number of rounds, as an integer array.
        train_loss: `(n_trees,)`, the weighted mean loss after each round. An estimated threshold
            is held at its first value here, so that rounds can be compared.
        status: `Status.COMPLETED`, or why the predictions are NaN.
    """

    loss: Loss
    n_trees: Array
    train_loss: Array
    status: Array
    _trees: Trees
    _base: Array
    """The best constant, relative to `_y_centre`."""
    _y_centre: Array
    _x_centres: Array
    _gains: Array
    """`(p,)`. Each feature's total gain, up to a common factor."""
    _column_names: tuple[Any, ...] | None = static(default=None)

    def predict(self, X: ArrayLike) -> Array:
        """`(n,)` predictions for an `(n, p)` table, on the target's scale.

        For `Logistic` they are the probabilities of class 1.
        """
        return self.loss._inverse_link(self.predict_raw(X))

    def predict_raw(self, X: ArrayLike) -> Array:
        """The `(n,)` sum of the constant and the trees: log-odds for `Logistic`."""
        return _predict_raw(self, self._table(X))

    def staged_predict(self, X: ArrayLike) -> Array:
        """`(n_trees, n)`: row `i` is what `predict` would give after `i + 1` rounds."""
        return _predict_stages(self, self._table(X))

    @property
    def feature_importances(self) -> Array:
        """`(p,)` shares of the splits' total gain. They sum to 1, or are 0 without any split."""
        total = self._gains.sum(axis=-1, keepdims=True)
        return self._gains / jnp.where(total > 0, total, 1)

    @property
    def params(self) -> dict[str, Array]:
        """The trainable floats: a scalar `"base"`, and `"leaves"` of `(n_trees, 2**max_depth)`."""
        return {"base": self._base, "leaves": self._trees.value}

    def with_params(self, params: Any) -> Self:
        """The same splits with other `params`."""
        params = like(params, self.params)
        trees = self._trees._replace(value=params["leaves"])
        return self._replace(_base=params["base"], _trees=trees)

    def __repr__(self) -> str:
        return describe("Ensemble", self.status, loss=self.loss, n_trees=self.n_trees)

    def _table(self, X: ArrayLike) -> Wide:
        if self._base.ndim:
            raise ValueError(
                "This Ensemble holds a batch of fits. Predict with "
                "jax.vmap(lambda model: model.predict(X))(models)."
            )
        return widen(as_fitted_table(X, len(self._x_centres), self._column_names))


@jax.jit
def _predict_raw(model: Ensemble, X: Wide) -> Array:
    return _add_start(model, total_value(model._trees, X.minus(model._x_centres)))


@jax.jit
def _predict_stages(model: Ensemble, X: Wide) -> Array:
    totals = jnp.cumsum(tree_values(model._trees, X.minus(model._x_centres)), axis=0)
    return model.loss._inverse_link(_add_start(model, totals))


def _add_start(model: Ensemble, totals: Array) -> Array:
    # The centre may dwarf the rest, so it comes last.
    return model._y_centre + (model._base + totals)
