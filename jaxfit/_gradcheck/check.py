"""`check_gradients`: a hand-written gradient against autodiff and finite differences.

`probe.py` evaluates the function and sets the tolerances. This module compares, and reports.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxfit._data.arrays import as_numbers
from jaxfit._data.precision import as_floating
from jaxfit._gradcheck.probe import FORWARD, REVERSE, Neighbourhood, make_probe
from jaxfit._parallel.programs import require_no_fork
from jaxfit._parallel.pytree import is_traced

_Tree: TypeAlias = Any
"""A pytree of numbers or arrays, whose structure the user chooses."""

_DIFFERENCES = "finite differences"


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport:
    """The outcome of `check_gradients`. Print it for a table that names the worst element.

    Attributes:
        ok: whether every element passed. It is also the report's truth value.
        worst: the element furthest outside its tolerance, or nearest to it, as a path from the
            point `x`: for example `x['w'][2, 0]`.
    """

    ok: bool
    worst: str
    _table: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._table


class _Verdict(NamedTuple):
    """How the claimed gradient compares with that of one method. Both arrays are `(n,)`."""

    reference: np.ndarray
    """The method's own gradient."""
    excess: np.ndarray
    """The error as a multiple of the tolerance: above 1 is a failure, and NaN is inconclusive."""


# By default a GPU or TPU multiplies matrices in fewer digits than the tolerances allow for.
@jax.default_matmul_precision("highest")
def check_gradients(
    fun: Callable[..., _Tree], grad_fun: Callable[..., _Tree], *args: object
) -> GradientReport:
    """Compare a hand-written gradient with forward mode, reverse mode and finite differences.

    Tolerances are relative and follow the precision. On a kink, or within rounding of one, any
    value between the one-sided derivatives passes. A NaN never does. Matrix products are
    taken at full precision, whatever the device's default.

    Args:
        fun: called as `fun(*args)`. Its outputs, of any shape, are summed.
        grad_fun: called as `grad_fun(*args)`. It returns the gradient of that sum with respect to
            `args[0]`, in the same shapes. An array may stand for a tuple of scalars, or the
            reverse.
        *args: the point, a pytree of numbers, and then anything else that both functions take.

    Returns:
        A report with `.ok`, which prints as a table.
    """
    require_no_fork()
    if not args:
        raise TypeError("args must start with the point: check_gradients(fun, grad_fun, x).")
    if is_traced(args):
        raise TypeError("args must be concrete. Call check_gradients outside jit, vmap and grad.")
    point, rest = jax.tree.map(_as_leaf, args[0]), args[1:]
    flat, unravel = ravel_pytree(point)
    if flat.size == 0:
        raise ValueError("args[0] holds no numbers, which leaves no gradient to check.")
    # An error in `fun` itself is raised here, and not taken for an unsupported mode of autodiff.
    outputs, gradient = fun(point, *rest), grad_fun(point, *rest)
    n_outputs = sum(np.size(leaf) for leaf in jax.tree.leaves(outputs))
    if n_outputs == 0:
        raise TypeError(f"fun must return numbers, not {outputs!r}.")
    claimed = _flatten_like(gradient, point)
    dtype = _precision((point, rest, outputs, gradient))

    def flat_fun(x: Array) -> Array:
        return ravel_pytree(jax.tree.map(as_floating, fun(unravel(x), *rest)))[0]

    # Steps may leave the function's domain or overflow; such samples just count for nothing.
    with np.errstate(all="ignore"), jax.debug_nans(False), jax.debug_infs(False):
        probe, gradients = make_probe(flat_fun, np.asarray(flat), n_outputs)
        neighbourhood = Neighbourhood(probe, np.asarray(flat, np.float64), dtype)
        verdicts = _judge(claimed, gradients, neighbourhood)
    return _report(point, claimed, verdicts, dtype)


def _judge(
    claimed: np.ndarray, gradients: dict[str, np.ndarray], neighbourhood: Neighbourhood
) -> dict[str, _Verdict]:
    """The verdict of each mode of autodiff in `gradients`, and of finite differences."""
    below, above = neighbourhood.tolerances()

    def excess(reference: np.ndarray, tolerance: float) -> np.ndarray:
        allowed = tolerance * np.abs(reference) + np.where(claimed < reference, below, above)
        ratio = np.where(claimed == reference, 0, np.abs(claimed - reference) / allowed)
        return np.where(np.isnan(ratio), np.inf, ratio)

    verdicts = {
        name: _Verdict(reference=gradient, excess=excess(gradient, neighbourhood.eps**0.5))
        for name, gradient in gradients.items()
    }
    difference = neighbourhood.finite_difference(claimed)
    # Autodiff can return a number where the function has none, as for `log(-1)`.
    inconclusive = np.isnan(difference) & ~np.isnan(neighbourhood.centre.value)
    mismatch = np.where(inconclusive, np.nan, excess(difference, 3 * neighbourhood.trusted_error))
    return verdicts | {_DIFFERENCES: _Verdict(reference=difference, excess=mismatch)}


def _as_leaf(leaf: object) -> Array:
    array = as_floating(as_numbers(leaf, "args[0]"))
    # Half precision has too few digits to tell a wrong gradient from a rounded one.
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _precision(tree: _Tree) -> np.dtype:
    """The check's precision: float32 if any array in `tree` is that narrow, or else float64."""
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype")]
    narrow = any(jnp.issubdtype(d, jnp.floating) and d.itemsize < 8 for d in dtypes)
    return np.dtype(np.float32 if narrow else np.float64)


def _flatten_like(gradient: _Tree, point: _Tree) -> np.ndarray:
    """The elements of `gradient` in the order of those of `point`, as float64."""
    structure: _Tree = jax.tree.structure(point)
    wanted, returned = jax.tree.map(np.shape, point), jax.tree.map(np.shape, gradient)
    message = f"grad_fun must return the shapes of args[0], {wanted}, not {returned}."
    if type(point) in (tuple, list) and not isinstance(gradient, dict) and np.iterable(gradient):
        gradient = type(point)(gradient)
    try:
        parts = [as_numbers(part, "the gradient") for part in structure.flatten_up_to(gradient)]
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if [part.shape for part in parts] != [leaf.shape for leaf in jax.tree.leaves(point)]:
        raise ValueError(message)
    return np.concatenate([np.asarray(part, np.float64).ravel() for part in parts])


def _locate(point: _Tree, position: int) -> tuple[str, float]:
    """The name and the value of the element at a flat position."""
    leaves = jax.tree.leaves_with_path(point)
    starts = np.cumsum([0] + [leaf.size for _, leaf in leaves])
    which = np.searchsorted(starts, position, side="right") - 1
    path, leaf = leaves[which]
    index = [int(i) for i in np.unravel_index(position - starts[which], leaf.shape)]
    return f"x{jax.tree_util.keystr(path)}{index or ''}", np.asarray(leaf)[tuple(index)]


def _report(
    point: _Tree, claimed: np.ndarray, verdicts: dict[str, _Verdict], dtype: np.dtype
) -> GradientReport:
    overall = np.nanmax([verdict.excess for verdict in verdicts.values()], axis=0)
    worst, failures = int(overall.argmax()), int((overall > 1).sum())
    name, value = _locate(point, worst)
    digits = np.finfo(dtype).precision + 1
    lines = [
        f"Gradient check {'FAILED' if failures else 'passed'}: "
        f"{failures} of {claimed.size} elements disagree ({dtype}).",
        f"Worst element: {name} = {value!s}",
        f"  {'method':<20}{'gradient':>24}  disagree",
        f"  {'grad_fun':<20}{claimed[worst]:>24.{digits}g}",
    ]
    for method in FORWARD, REVERSE, _DIFFERENCES:
        if method not in verdicts:
            lines.append(f"  {method:<20}{'unavailable':>24}")
            continue
        reference, excess = verdicts[method].reference, verdicts[method].excess
        judged = ~np.isnan(excess)
        shown = f"{reference[worst]:.{digits}g}" if judged[worst] else "inconclusive"
        lines.append(f"  {method:<20}{shown:>24}  {(excess > 1).sum()} of {judged.sum()}")
    return GradientReport(ok=failures == 0, worst=name, _table="\n".join(lines))
