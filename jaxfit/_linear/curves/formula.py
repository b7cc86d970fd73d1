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

from jaxfit._data import checks, frames
from jaxfit._data.arrays import as_numbers
from jaxfit._data.precision import Data, float_dtype, owned
from jaxfit._parallel.programs import fingerprint
from jaxfit._parallel.pytree import is_traced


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
