"""The user's curve, as a function of one vector of parameters."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._data import arrays, checks, frames
from jaxfit._data.arrays import as_numbers
from jaxfit._data.dataset import as_new_offset
from jaxfit._data.precision import Data, float_dtype, narrow, owned
from jaxfit._linear import summary
from jaxfit._linear.summary import Estimate
from jaxfit._model import at_own_precision
from jaxfit._parallel.programs import fingerprint
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import describe


@dataclasses.dataclass(frozen=True)
class Formula:
    """Equal to another if it computes the same, so that a new lambda compiles nothing."""

    model: Callable = dataclasses.field(compare=False)
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    identity: object

    @classmethod
    def of(cls, model: Callable, params: Any, X: Any, n_rows: int) -> Self:
        """After checking that `model(params, X)` gives one number for each row."""
        if not callable(model):
            raise TypeError(f"model must be a JAX function of (params, X), not {model!r}.")
        traced = jax.make_jaxpr(lambda *arguments: jnp.asarray(model(*arguments)))(params, X)
        if (shape := traced.out_avals[0].shape) != (n_rows,):
            raise ValueError(
                f"model(params, X) must have one value for each row of y, shape ({n_rows},), not "
                f"{shape}."
            )
        leaves, structure = jax.tree.flatten(params)
        return cls(model, structure, tuple(leaf.shape for leaf in leaves), fingerprint(traced))

    @property
    def holds_tracers(self) -> bool:
        return type(self.identity) is object

    def unravel(self, flat: Array) -> Any:
        return unravel(flat, self.structure, self.shapes)

    def __call__(self, flat: Array, X: Any) -> Array:
        return jnp.asarray(self.model(self.unravel(flat), X), flat.dtype)


def unravel(flat: Any, structure: Any, shapes: Any, axis: int = 0) -> Any:
    """A pytree whose leaves divide up an `axis` of `flat`."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    pieces = zip(jnp.split(flat, ends[:-1], axis), shapes, strict=True)
    before, after = flat.shape[:axis], flat.shape[axis + 1 :]
    return structure.unflatten(piece.reshape(*before, *shape, *after) for piece, shape in pieces)


def ravel(leaves: list[Any]) -> Data:
    xp: Any = jnp if is_traced(leaves) else np
    return xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in leaves])


def names_of(params: Any) -> list[str]:
    """A name for each number in `params`."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".") + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(leaf.shape)
    ]


def as_params(params: Any) -> Any:
    """A pytree of finite floats."""

    def as_leaf(path: Any, value: Any) -> Data:
        name = f"params{jax.tree_util.keystr(path)}"
        checks.require(array := as_numbers(value, name), name, checks.FINITE)
        checks.require_representable(array, name)
        return array.astype(float_dtype())

    params = jax.tree.map_with_path(as_leaf, params)
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(f"params must hold the numbers to start from, not {params!r}.")
    return params


def as_input(model: Callable, params: Any, X: Any) -> Any:
    """`X` as a pytree of arrays in their own shapes. A dataframe becomes a dict of its numbers."""
    if frames.is_frame(X):
        table = frames.Table(X)
        X = {
            name: X[name]
            for name, is_plain in zip(table.names, table.is_plain, strict=True)
            if is_plain
        }

    def is_list_of_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def as_leaf(path: Any, value: Any) -> Data:
        name = f"X{jax.tree_util.keystr(path)}"
        checks.require_representable(array := as_numbers(value, name), name)
        if isinstance(array, np.ndarray):
            _require_digits(array, name)
        return owned(array)

    leaves, structure = jax.tree.flatten(
        jax.tree.map_with_path(as_leaf, X, is_leaf=is_list_of_numbers)
    )
    # Powers of an int32 overflow without notice, so integers stay so only if they serve as indices.
    for i in (i for i, leaf in enumerate(leaves) if leaf.dtype.kind in "iu"):
        floats = [*leaves[:i], leaves[i].astype(float_dtype()), *leaves[i + 1 :]]
        with contextlib.suppress(TypeError, ValueError, IndexError):
            jax.eval_shape(
                lambda *arguments: model(*arguments), params, jax.tree.unflatten(structure, floats)
            )
            leaves = floats
    return jax.tree.unflatten(structure, leaves)


def _require_digits(array: np.ndarray, name: str) -> None:
    """Refuse values that JAX would wrap or blur, since a curve's input cannot be centred for it."""
    if float_dtype() == np.float64 or array.dtype.itemsize < 4 or not array.size:
        return
    values = array.reshape(len(array) if array.ndim else 1, -1).astype(np.float64)
    values = values[np.isfinite(values).all(axis=1)]
    if not len(values):
        return
    blur = np.median(np.abs(values - values.astype(np.float32)), axis=0)
    spread = np.median(np.abs(values - np.median(values, axis=0)), axis=0)
    wraps = array.dtype.kind == "i" and np.abs(values).max() >= 2**31
    if wraps or ((blur > spread / 1e3) & (spread > 0)).any():
        raise ValueError(
            f"{name} holds values near {np.abs(values).max():.3g}, which 32 bits cannot tell "
            "apart. Subtract their offset, or enable jax_enable_x64."
        )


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
