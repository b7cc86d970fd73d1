"""What all fitted models share, and how other code gets at the model inside an estimator.

A model keeps the precision that it was fitted in, whatever `jax_enable_x64` is when it is used.
"""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import jax
import numpy as np

from jaxfit._data.precision import float_dtype
from jaxfit._parallel.programs import in_standard_modes, is_forked
from jaxfit._parallel.pytree import Pytree, is_traced

_Model = TypeVar("_Model", bound="Model")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Tree = TypeVar("_Tree")


class Model(Pytree):
    """The base class of every fitted model. A subclass has a `status` and defines `_dtype`."""

    _is_float64: bool = dataclasses.field(
        default_factory=lambda: float_dtype() == np.float64, kw_only=True, metadata={"static": True}
    )
    """Whether it was fitted in float64. Its arrays cannot say, since JAX may round them."""

    @property
    def _dtype(self) -> np.dtype:
        """The dtype that its floats have now."""
        raise NotImplementedError

    def _require_one_fit(self) -> None:
        """Refuse a batch of models, such as `vmap` of a fit returns."""
        if vars(self)["status"].ndim:
            raise ValueError(
                f"This {type(self).__name__} holds a batch of fits. Use it under vmap, as in "
                "jax.vmap(lambda model: model.predict(X))(models), or take fit i with "
                "jax.tree.map(lambda leaf: leaf[i], models)."
            )

    def _require_all_digits(self) -> None:
        """Refuse a float64 model whose arrays have since been rounded to float32."""
        if self._is_float64 and self._dtype != np.float64:
            raise ValueError(
                f"This {type(self).__name__} was fitted in float64, but its arrays have been "
                f"narrowed to {self._dtype}, as JAX does to NumPy's. Enable jax_enable_x64."
            )

    # `jaxfit.pickling` sends a model through the file format. These serve what no file can hold,
    # such as a model's gradient, and copies, which must work on traced models too.

    def __getstate__(self) -> dict[str, Any]:
        return on_host(vars(self))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(on_device(fields))

    def __copy__(self) -> Self:
        return self._replace()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self._unchecked(on_device(copy.deepcopy(self.__getstate__(), memo)))


def on_host(tree: _Tree) -> _Tree:
    """`tree` with its JAX arrays as NumPy's, which keep float64 whatever `jax_enable_x64` is."""

    def fetched(leaf: object) -> object:
        return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_traced(leaf) else leaf

    return jax.tree.map(fetched, tree)


def on_device(tree: _Tree) -> _Tree:
    """Convert the NumPy arrays of `tree` to JAX arrays, keeping float64 even if it is disabled."""
    # A pool waits for ever for a worker that hangs or raises as it unpickles its task. So a forked
    # one gets the model on the host, and the error comes when it is used.
    if is_forked():
        return tree
    leaves, structure = jax.tree.flatten(tree)
    with jax.enable_x64(True):
        placed = iter(jax.device_put([leaf for leaf in leaves if isinstance(leaf, np.ndarray)]))
    leaves = [next(placed) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def once_per_model(method: Callable[[_Model], _Result]) -> Callable[[_Model], _Result]:
    """Remember a method's result for as long as the model lives. It must not refer to the model.

    It is not kept in the model itself, from which a copy with other fields would inherit it.
    """
    results: weakref.WeakKeyDictionary[_Model, _Result] = weakref.WeakKeyDictionary()

    @functools.wraps(method)
    def call(self: _Model) -> _Result:
        try:
            return results[self]
        except KeyError:
            pass
        result = results[self] = method(self)
        return result

    return call


def at_own_precision(
    method: Callable[Concatenate[_Model, _Arguments], _Result],
) -> Callable[Concatenate[_Model, _Arguments], _Result]:
    """Decorate a model's method to run at the model's precision, whatever JAX's setting is."""

    @functools.wraps(method)
    def call(self: _Model, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        self._require_all_digits()
        if self._dtype == float_dtype():
            return method(self, *args, **kwargs)
        is_float64 = self._dtype == np.float64
        if not is_traced((self, args, kwargs)):
            with jax.enable_x64(is_float64):
                return method(self, *args, **kwargs)
        # A transform fixes the precision of all that it traces. A float32 model can be converted to
        # float64 without loss, but not the other way round.
        if is_float64:
            raise ValueError(
                f"This {type(self).__name__} was fitted in float64, but this transform runs in "
                "float32. Enable jax_enable_x64, or use the model outside jit, vmap and grad."
            )
        return method(jax.tree.map(_to_float64, self), *args, **kwargs)

    return in_standard_modes(call)


def _to_float64(leaf: jax.Array) -> jax.Array:
    return leaf.astype(np.float64) if getattr(leaf, "dtype", None) == np.float32 else leaf


def is_estimator(model: object) -> bool:
    """Whether `model` comes from `jaxfit.sklearn`."""
    return hasattr(model, "_fitted_model")


def inner_model(model: Any, kinds: tuple[type, ...], caller: str) -> Any:
    """Return `model`, or the model inside it if it is a fitted estimator.

    Anything but a single fit of one of `kinds` is refused, in the name of the function `caller`.
    """
    inner = model._fitted_model() if is_estimator(model) else model
    if not isinstance(inner, kinds):
        names = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(
            f"{caller} takes a fitted {names}, or an estimator that holds one, not "
            f"{type(model).__name__}."
        )
    if inner.status.ndim:  # type: ignore[attr-defined]
        raise ValueError(
            f"{caller} takes one fit, and this is a batch. Take fit i with "
            "jax.tree.map(lambda leaf: leaf[i], fits)."
        )
    return inner


def inner_table(model: Any, X: object) -> Any:
    """`X` as the `inner_model` takes it: encoded as numbers, if `model` is an estimator."""
    return model.encode(X) if is_estimator(model) else X


def column_labels(model: object, n_columns: int) -> list[str]:
    """The names of an `inner_model`'s columns as text, or "x0", "x1" and so on if it has none."""
    names = getattr(model, "column_names", None)
    return [str(name) for name in names] if names else [f"x{j}" for j in range(n_columns)]
