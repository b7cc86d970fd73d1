"""The fitted curve, and the user's function, parameters and input as the solver needs them.

The user's parameters are any pytree. The solver sees them as one vector of `k` numbers, in the
order of the tree's leaves.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath
from jax.typing import ArrayLike

from jaxfit._data import arrays, checks, frames
from jaxfit._data.arrays import as_numbers
from jaxfit._data.dataset import as_new_offset
from jaxfit._data.precision import Data, copy_if_numpy, float_dtype, host_median, narrow
from jaxfit._data.rowwise import is_rowwise, with_rows_repeated
from jaxfit._linear.arguments import as_sides
from jaxfit._linear.bands import curve_band
from jaxfit._linear.estimate import Estimate
from jaxfit._linear.summary import summary_text
from jaxfit._linear.tangent import with_sound_derivatives
from jaxfit._model import at_own_precision
from jaxfit._parallel.hashes import fingerprint
from jaxfit._parallel.pytree import is_traced, static
from jaxfit._status import Status, describe

PyTree = Any
"""Any nesting of dicts, lists, tuples and registered classes, with arrays as its leaves."""
Structure = Any
"""A `PyTreeDef`, which JAX does not export as a type."""
Curve = Callable[[PyTree, PyTree], Array]
"""The user's `model(params, X)`."""

CURVE_ADVICE = {
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Start nearer, or raise max_steps."
    ),
    Status.STALLED: (
        "The fit stalled short of a minimum. The curve must be smooth in its parameters, and "
        "defined all round the minimum. Start nearer, set bounds, or enable jax_enable_x64."
    ),
    Status.DIVERGED: "A derivative overflowed or was NaN. Start nearer, or set bounds.",
    Status.RANK_DEFICIENT: (
        "Where the fit ended, the rows do not determine every parameter. The curve may be flat "
        "there, or two parameters may have the same effect. Start nearer, or fix a parameter."
    ),
}


class CurveFit(Estimate):
    """`model(params, X)`, as returned by `fit_curve`.

    An immutable pytree. After `vmap`, every array has a leading axis of fits.

    Attributes:
        params: the fitted parameters, in the structure of the start.
        scale, loss, status, n_steps, rank, r_squared, deviance, dispersion: as in `LinearFit`.
    """

    params: PyTree
    _model: Curve | None = static()
    _has_offset: bool = static(default=False)
    _entry_signs = "[."

    @property
    @at_own_precision
    def stderr(self) -> PyTree:
        """Standard errors in the structure of `params`. An invalid one is NaN, with a warning."""
        return self._unravelled(self._warn_if_missing())

    @at_own_precision
    def conf_int(self, level: ArrayLike = 0.95) -> PyTree:
        """Confidence limits in the structure of `params`, with a last axis of lower and upper."""
        return self._unravelled(self._confidence_limits(level))

    @at_own_precision
    def predict(self, X: PyTree, *, offset: ArrayLike | None = None) -> Array:
        """`(n,)` predictions on the target's scale. A fit with an `offset` needs one here too."""
        X, raw, offsets = self._on_rows(X, offset)
        if is_traced(self.params):
            raw = self._as_function(X, raw)(self._estimates)
        return self.loss.inverse_link(raw if offsets is None else raw + offsets)

    @at_own_precision
    def confidence_band(
        self, X: PyTree, level: ArrayLike = 0.95, *, offset: ArrayLike | None = None
    ) -> Array:
        """`(n, 2)` lower and upper confidence limits for `predict`, by the delta method.

        They say how well the curve is known at each row, and not where a new target may lie. A row
        that depends on a parameter without a standard error gets NaN, with a warning.
        """
        X, raw, offsets = self._on_rows(X, offset)
        return curve_band(self, self._as_function(X, raw), offsets, level)

    @at_own_precision
    def summary(self) -> str:
        """The parameters, their errors, 95% intervals and tests as text, with notes on the fit."""
        return summary_text(self, CURVE_ADVICE)

    @at_own_precision
    def with_params(self, params: PyTree) -> Self:
        """This model with other `params`. The scale and the errors stay those of the fit."""
        return self._replace(params=arrays.like(params, self.params))

    def with_model(self, model: Curve, like: PyTree = None) -> Self:
        """This fit with the function `model(params, X)`, which a loaded one lacks.

        A file holds dicts, lists and tuples. If `params` had other containers, pass the start of
        the fit as `like`.
        """
        structure: Structure = jax.tree.structure(self.params if like is None else like)
        return self._replace(_model=model, params=structure.unflatten(jax.tree.leaves(self.params)))

    def __repr__(self) -> str:
        return describe("CurveFit", self.status, scale=self.scale)

    @property
    def _names(self) -> list[str]:
        return parameter_names(self.params, self.status.ndim)

    @property
    def _estimates(self) -> Array:
        leaves = jax.tree.leaves(self.params)
        return jnp.concatenate([leaf.reshape(*self.status.shape, -1) for leaf in leaves], axis=-1)

    def _on_rows(self, X: PyTree, offset: object) -> tuple[PyTree, Array, Array | None]:
        """The checked `X`, the function's values there, and the checked offsets."""
        self._require_one_fit()
        if self._model is None:
            raise RuntimeError(
                "A model file holds no code, so this CurveFit lacks its function. Give it back "
                "with fit.with_model(model)."
            )
        X = jax.tree.map(jnp.asarray, as_curve_input(self._model, self.params, X))
        raw = jnp.asarray(self._model(self.params, X))
        offsets = as_new_offset(offset, self._has_offset, jnp.atleast_1d(raw))
        return X, raw, None if offsets is None else narrow(offsets)

    def _as_function(self, X: PyTree, raw: Array) -> Callable[[Array], Array]:
        """The values `raw` at `X` as a function of the `(k,)` estimates, to be differentiated."""
        model = self._model
        assert model is not None
        if raw.ndim != 1 or not raw.size:
            return lambda flat: jnp.asarray(model(self._unravelled(flat), X), flat.dtype)
        curve = FlatCurve.of(model, self.params, X, len(raw))
        return lambda flat: with_sound_derivatives(lambda at: curve(at, X), flat)

    def _unravelled(self, flat: Array) -> PyTree:
        """Split the axis of `k` values into the structure of `params`."""
        (leaves, structure), axis = jax.tree.flatten(self.params), self.status.ndim
        return _unravel(flat, structure, [leaf.shape[axis:] for leaf in leaves], axis)


@dataclasses.dataclass(frozen=True)
class FlatCurve:
    """The user's curve as a function of one `(k,)` vector of parameters.

    It is a static argument of compiled programs. Two are equal if they compute the same, so that a
    new lambda compiles nothing.
    """

    model: Curve = dataclasses.field(compare=False)
    structure: Structure
    shapes: tuple[tuple[int, ...], ...]
    fingerprint: object

    @classmethod
    def of(cls, model: Curve, params: PyTree, X: PyTree, n_rows: int) -> Self:
        """Wrap `model`, after checking that `model(params, X)` gives one number for each row."""
        jaxpr = jax.make_jaxpr(lambda *arguments: jnp.asarray(model(*arguments)))(params, X)
        shape = jaxpr.out_avals[0].shape
        if shape != (n_rows,):
            raise ValueError(
                f"model(params, X) must have one value for each row of y, shape ({n_rows},), not "
                f"{shape}."
            )
        leaves, structure = jax.tree.flatten(params)
        shapes = tuple(leaf.shape for leaf in leaves)
        return cls(model=model, structure=structure, shapes=shapes, fingerprint=fingerprint(jaxpr))

    @property
    def holds_tracers(self) -> bool:
        """Whether the function closes over a value that a transform is tracing."""
        return type(self.fingerprint) is object

    def padded(self, X: PyTree, n_rows: int, n_padded: int) -> "FlatCurve | None":
        """This curve for `n_padded` rows, or None unless it treats each row of `X` by itself."""
        leaves, structure = jax.tree.flatten(X)
        types = tuple(jax.ShapeDtypeStruct(leaf.shape, jax.typeof(leaf).dtype) for leaf in leaves)
        pad = _padded_curve.__wrapped__ if self.holds_tracers else _padded_curve
        return pad(self, structure, types, n_rows, n_padded, float_dtype())

    def unravel(self, flat: Array) -> PyTree:
        """The `(k,)` vector as the user's pytree of parameters."""
        if self.shapes == (flat.shape,):
            return self.structure.unflatten([flat])
        return _unravel(flat, self.structure, self.shapes)

    def __call__(self, flat: Array, X: PyTree) -> Array:
        return jnp.asarray(self.model(self.unravel(flat), X), flat.dtype)


@functools.lru_cache(maxsize=64)
def _padded_curve(
    curve: FlatCurve,
    structure: Structure,
    types: tuple[jax.ShapeDtypeStruct, ...],
    n_rows: int,
    n_padded: int,
    dtype: np.dtype,
) -> FlatCurve | None:
    """`FlatCurve.padded`, which is remembered since its traces take longer than a small fit.

    The result holds the traced formula and not the user's function, whose variables may change.
    """
    params = curve.structure.unflatten(np.zeros(shape, dtype) for shape in curve.shapes)
    X = structure.unflatten(np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in types)
    if not is_rowwise(curve.model, params, X, n_rows):
        return None
    X = with_rows_repeated(X, n_rows, n_padded)
    formula = jax.make_jaxpr(lambda *arguments: jnp.asarray(curve.model(*arguments)))(params, X)
    # The user may write to the arrays that the function closes over.
    constants = [c if is_traced(c) else np.array(c) for c in formula.consts]

    def model(params: PyTree, X: PyTree) -> Array:
        return jax.core.eval_jaxpr(formula.jaxpr, constants, *jax.tree.leaves((params, X)))[0]

    return dataclasses.replace(curve, model=model, fingerprint=fingerprint(formula))


def ravel(leaves: Sequence[object]) -> Data:
    """The numbers of all the leaves, as one vector."""
    xp = jnp if is_traced(leaves) else np
    return xp.concatenate([xp.ravel(xp.asarray(leaf)) for leaf in leaves])


def _unravel(
    flat: Array, structure: Structure, shapes: Sequence[tuple[int, ...]], axis: int = 0
) -> PyTree:
    """Split an `axis` of `flat` into the leaves of a pytree, which have these `shapes` there."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    pieces = zip(jnp.split(flat, ends[:-1], axis), shapes, strict=True)
    before, after = flat.shape[:axis], flat.shape[axis + 1 :]
    return structure.unflatten(piece.reshape(*before, *shape, *after) for piece, shape in pieces)


def parameter_names(params: PyTree, n_batch_axes: int = 0) -> list[str]:
    """A name for each number in one fit's `params`, such as `rate` or `peak.width[1]`."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".") + (str(list(index)) if index else "")
        for path, leaf in jax.tree.leaves_with_path(params)
        for index in np.ndindex(leaf.shape[n_batch_axes:])
    ]


def as_params(params: object) -> PyTree:
    """Read the argument `params` as a pytree of finite floats at the working precision."""

    def as_leaf(path: KeyPath, value: object) -> Data:
        name = f"params{jax.tree_util.keystr(path)}"
        array = as_numbers(value, name)
        checks.require(array, name, checks.FINITE)
        checks.require_representable(array, name)
        return array.astype(float_dtype())

    params = jax.tree.map_with_path(as_leaf, params)
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(f"params must hold the numbers to start from, not {params!r}.")
    return params


def flat_bounds(bounds: object, params: PyTree) -> tuple[Data, Data]:
    """Read the argument `bounds` as `(k,)` lower and upper bounds, in the order of `ravel`."""
    lower, upper = as_sides(bounds)
    return ravel(_bound_leaves(lower, params, -np.inf)), ravel(_bound_leaves(upper, params, np.inf))


def _bound_leaves(bound: PyTree, params: PyTree, unbounded: float) -> list[object]:
    """One side of the bounds for each leaf of `params`. What it leaves out is `unbounded`."""
    if bound is None or np.isscalar(bound) or getattr(bound, "shape", None) == ():
        xp, value = jnp if is_traced(bound) else np, unbounded if bound is None else bound
        return [xp.full(leaf.shape, value) for leaf in jax.tree.leaves(params)]
    is_leaf = hasattr(params, "shape")
    if is_leaf and np.shape(bound) == params.shape:
        if hasattr(bound, "shape"):
            return [bound]
        return [[unbounded if entry is None else entry for entry in bound]]
    children = {} if is_leaf else _children(params)
    if _is_positional(bound, params):
        child_bounds = dict(zip(children, bound, strict=True))
    else:
        child_bounds = _children(bound)
    is_too_short = isinstance(bound, list | tuple) and len(child_bounds) < len(children)
    if is_too_short or not (children and child_bounds.keys() <= children.keys()):
        raise ValueError(
            f"Each side of bounds must be None, one number, or a pytree like params. "
            f"{bound!r} does not match {jax.tree.map(np.shape, params)!r}."
        )
    return [
        leaf
        for name, child in children.items()
        for leaf in _bound_leaves(child_bounds.get(name), child, unbounded)
    ]


def _is_positional(bound: PyTree, params: PyTree) -> bool:
    """Whether `params` is a list or a tuple, and `bound` lists one entry for each of its items."""
    is_sequence = type(bound) in (list, tuple) or hasattr(bound, "shape")
    return is_sequence and isinstance(params, list | tuple) and len(bound) == len(params)


def _children(node: PyTree) -> dict[str, PyTree]:
    """The direct children of a pytree, by their keys, attributes or positions as text."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def as_curve_input(model: Curve, params: PyTree, X: PyTree) -> PyTree:
    """Read `X` as a pytree of arrays in their own shapes. A dataframe becomes a dict of columns."""
    if frames.is_frame(X):
        table = frames.Table(X)
        X = {
            name: X[name]
            for name, is_plain in zip(table.names, table.is_plain, strict=True)
            if is_plain
        }

    def is_list_of_numbers(node: object) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def as_leaf(path: KeyPath, value: object) -> Data:
        name = f"X{jax.tree_util.keystr(path)}"
        array = as_numbers(value, name)
        checks.require_representable(array, name)
        if isinstance(array, np.ndarray):
            _require_digits(array, name)
        return copy_if_numpy(array)

    leaves, structure = jax.tree.flatten(
        jax.tree.map_with_path(as_leaf, X, is_leaf=is_list_of_numbers)
    )
    # Powers of an int32 overflow without notice. So integers become floats, unless the model then
    # fails, as it does if they serve as indices.
    for i in [i for i, leaf in enumerate(leaves) if leaf.dtype.kind in "iu"]:
        trial = [*leaves[:i], leaves[i].astype(float_dtype()), *leaves[i + 1 :]]
        with contextlib.suppress(TypeError, ValueError, IndexError):
            jax.eval_shape(
                lambda *arguments: model(*arguments), params, jax.tree.unflatten(structure, trial)
            )
            leaves = trial
    return jax.tree.unflatten(structure, leaves)


def _require_digits(array: np.ndarray, name: str) -> None:
    """Refuse values that 32 bits would wrap or blur, since a curve's input cannot be centred."""
    if float_dtype() == np.float64 or array.dtype.itemsize < 4 or not array.size:
        return
    values = array.reshape(len(array) if array.ndim else 1, -1).astype(np.float64)
    values = values[np.isfinite(values).all(axis=1)]
    if not len(values):
        return
    rounding = host_median(np.abs(values - values.astype(np.float32)))
    spread = host_median(np.abs(values - host_median(values)))
    wraps = array.dtype.kind == "i" and np.abs(values).max() >= 2**31
    if wraps or ((rounding > spread / 1e3) & (spread > 0)).any():
        raise ValueError(
            f"{name} holds values near {np.abs(values).max():.3g}, which 32 bits cannot tell "
            "apart. Subtract their offset, or enable jax_enable_x64."
        )
