"""Losses made from the user's functions, and reading a fitter's `loss` argument.

`Residual` and `Custom` make a `Loss` of a function. `as_loss` is what every fitter calls. It checks
a user's loss by tracing it, and finds out by evaluating it whether it has a kink and whether its
rows or its outputs interact.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, Field, field, fields
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr
from jax.typing import ArrayLike

from jaxfit._data.arrays import as_numbers, as_size
from jaxfit._data.checks import FINITE, Range, class_codes
from jaxfit._data.precision import Data, copy_if_numpy, float_dtype, rounding_level
from jaxfit._data.rowwise import is_rowwise
from jaxfit._data.targets import is_range, is_structure, is_vector, with_ranges, working_dtype
from jaxfit._numerics import scrambled
from jaxfit._parallel.hashes import fingerprint
from jaxfit._parallel.programs import program
from jaxfit._parallel.pytree import is_traced, static
from jaxfit.losses import _functions
from jaxfit.losses._base import LINKS, Loss, LossTargets, overrides
from jaxfit.losses._columns import PerColumn

_MOST_JOINT_OUTPUTS = 32
"""A joint step costs as much as `K` gradients, so a loss of more outputs must ask for it."""
_ANY_ROWS = 61
"""The number of rows with which a loss is traced and probed, if it treats each row by itself."""
_SMOOTH_OPERATIONS = {
    *("add", "sub", "mul", "div", "neg", "square", "integer_pow", "dot_general", "reduce_sum"),
    *("exp", "expm1", "log", "log1p", "logistic", "tanh", "cosh", "erf", "lgamma", "digamma"),
    *("slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "concatenate", "jit"),
    "convert_element_type",
}
"""A formula of these JAX primitives alone has no kink, so boosting need not test its rows."""


class Residual(Loss):
    """`s**2 * rho(r/s)`, where `s` is the residuals' robust scale, which the fitter estimates.

    Args:
        rho: an elementwise JAX function of the standardised residuals, with its minimum at zero.
    """

    rho: Callable[[Array], Array] = static()
    _scale: ArrayLike | None = field(default=None, init=False)
    is_residual: ClassVar[bool] = True
    is_users: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.rho) or isinstance(self.rho, Loss):
            raise TypeError(f"rho must be a function of one array of residuals, not {self.rho!r}.")

    def __repr__(self) -> str:
        return f"Residual({_name(self.rho)})"

    def formula(self, predictions: Array, targets: Array) -> Array:
        residuals = targets - predictions
        scale = jnp.asarray(self._scale, residuals.dtype)
        return scale * (scale * self.rho(_functions.ratio(residuals, scale)))

    @property
    def needs_scale(self) -> bool:
        return self._scale is None

    def with_scale(self, scale: ArrayLike) -> Self:
        return self._replace(_scale=scale) if self.needs_scale else self


class Custom(Loss):
    """The user's own loss, with several outputs, a link or constants to differentiate.

    Args:
        fn: `fn(predictions, targets, *params)` gives the `(n,)` losses. Predictions are raw, with
            shape `(n,)`, or `(n, n_outputs)` for several outputs. Targets are `(n,)`: integers for
            the softmax link or a function that only takes integers, and otherwise floats. A
            tuple or dict of arrays arrives as it is. If rows interact, `fn` is
            `fn(predictions, targets, weights, *params)`, and gives their total.
        n_outputs: how many numbers are predicted for each row.
        link: `"identity"`, `"log"`, `"logit"` or `"softmax"`. `predict` applies its inverse.
        params: a tuple of numbers or arrays. New values compile nothing, and `vmap` and `grad`
            reach them.
    """

    fn: Callable[..., Array] = static()
    _: KW_ONLY
    n_outputs: int = static(default=1)
    link: str = static(default="identity")
    params: tuple[Any, ...] = ()
    # Whether `fn` takes integer targets, or None until a fit has found that out.
    _is_for_codes: bool | None = field(default=None, init=False, metadata={"static": True})
    is_users: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.fn) or isinstance(self.fn, Loss):
            raise TypeError(f"fn must be a function of (predictions, targets), not {self.fn!r}.")
        if self.link not in LINKS:
            raise ValueError(f"link must be one of {list(LINKS)}, not {self.link!r}.")
        if not isinstance(self.params, tuple | list):
            raise TypeError(f"params must be a tuple, such as (1.0,), not {self.params!r}.")
        fewest = 2 if self.link == "softmax" else 1
        object.__setattr__(self, "n_outputs", as_size(self.n_outputs, "n_outputs", fewest))
        object.__setattr__(self, "params", tuple(self.params))

    def __repr__(self) -> str:
        return _name(self.fn)

    def formula(self, predictions: Array, targets: LossTargets) -> Array:
        return self._call(predictions, targets)

    def total(self, predictions: Array, targets: LossTargets, weights: Array) -> Array:
        if not self.takes_weights:
            return super().total(predictions, targets, weights)
        return self._call(predictions, targets, weights)

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.n_outputs,) if self.n_outputs > 1 else ()

    @property
    def valid_targets(self) -> Range:
        if self.link == "softmax" and self._is_for_codes is not False:
            return class_codes(self.n_outputs)
        return class_codes() if self._is_for_codes else FINITE

    @property
    def takes_weights(self) -> bool:
        return required_arguments(self.fn) == 3 + len(self.params)

    def _for_fit(self, targets: LossTargets) -> Self:
        raw, weights = _abstract_inputs(self, targets)
        arguments = (raw, targets, weights) if self.takes_weights else (raw, targets)
        return self._replace(_is_for_codes=self._takes_codes(*arguments))

    def _call(self, predictions: Array, targets: LossTargets, *weights: Array) -> Array:
        if self._takes_codes(predictions, targets, *weights):
            targets = targets.astype(jnp.int32)
        return self.fn(predictions, targets, *weights, *self.params)

    def _takes_codes(self, predictions: object, targets: LossTargets, *weights: object) -> bool:
        """Whether `fn` needs integer targets, as it does if it fails on floats.

        Floats are tried first, since the square of an amount could overflow int32.
        """
        if not is_vector(targets):
            return False
        if self.link == "softmax":
            return True
        if self._is_for_codes is not None:
            return self._is_for_codes
        try:
            jax.eval_shape(lambda *a: self.fn(*a, *self.params), predictions, targets, *weights)
        except (TypeError, ValueError, IndexError, AssertionError):
            # If integers are not the cure, the call with them raises the real error again.
            return True
        return False


def _name(function: Callable) -> str:
    return getattr(function, "__name__", type(function).__name__)


def required_arguments(function: Callable) -> int:
    """How many positional arguments of `function` have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return 0
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)


def as_loss(loss: object, n_rows: int, targets: LossTargets = None, is_split: bool = False) -> Loss:
    """Read a fitter's `loss` argument as a checked `Loss`, with constants of the working dtype.

    Args:
        loss: a `Loss`, or a function of predictions and targets.
        n_rows: the number of rows with which a user's loss is traced.
        targets: the fit's targets, of which only the form and the dtypes are used. With `(n, K)`
            targets, a loss of one output is applied to each column. None stands for a fit that
            takes nothing but a vector.
        is_split: whether it must also take other numbers of rows: see `as_split_loss`.
    """
    loss = as_loss_object(loss)
    if isinstance(loss, PerColumn):
        return _as_per_column(loss, n_rows, targets, is_split)
    if loss.is_users:
        _require_consistent_facts(loss)
    if targets is None and (loss.takes_weights or not isinstance(loss.valid_targets, Range)):
        raise ValueError(
            f"This fit needs one target and one loss for each row, but {loss!r} takes several "
            "arrays of targets, or the weights of rows that interact. Use fit_linear or "
            "fit_boosting."
        )
    if targets is not None:
        loss._require_form(targets)
        if not (is_structure(targets) or is_vector(targets)):
            if not loss.output_shape:
                per_column = PerColumn(each=loss, n_columns=targets.shape[1])
                return _as_per_column(per_column, n_rows, targets, is_split)
            if not loss.is_users or loss.shifts_with_targets.any():
                raise ValueError(
                    f"y has {targets.shape[1]} columns, but {loss!r} has several outputs for one "
                    "target. Pass y of shape (n,), or use a loss of one output for each column."
                )
    as_given = _abstract_targets(targets, n_rows)
    n_rows, n_probed = (n_rows + 1, 12) if is_split else (n_rows, n_rows)
    abstract = _abstract_targets(targets, n_rows)
    if not loss.is_users:
        return loss._for_fit(abstract)
    leaves = (leaf for leaf in fields(loss) if not leaf.metadata.get("static"))
    loss = loss._replace(**{leaf.name: _read_constant(loss, leaf) for leaf in leaves})
    loss = loss._for_fit(abstract)
    loss = loss._replace(_is_rowwise=_is_rowwise(loss, as_given))
    if loss._is_rowwise:
        # What is found out about it then holds for any number of rows, which share its programs.
        n_rows = n_probed = _ANY_ROWS
        abstract = _abstract_targets(targets, n_rows)
    try:
        loss = loss._replace(_fingerprint=_fingerprint(loss, abstract))
    except (TypeError, ValueError, IndexError):
        _refuse_undeclared_outputs(loss, abstract)
        raise
    # With one output, `predictions[..., 1]` raises nothing: it is the second row's prediction. But
    # such a formula does not mind a prediction too many, though it does need an axis to index.
    minds_rows = loss.takes_weights or not _takes(loss, (n_rows + 1,), abstract)
    if not (minds_rows or _takes(loss, (), abstract)):
        _refuse_undeclared_outputs(loss, abstract)
    return _with_probed_facts(loss, _abstract_targets(targets, n_probed))


def _is_rowwise(loss: Loss, targets: LossTargets) -> bool:
    """Whether a row's loss and derivatives depend on no other row, nor on how many there are."""
    if loss.takes_weights or type(loss).rows_interact:
        return False

    def by_row(loss: Loss, rows: tuple[Array, LossTargets]) -> Array:
        (raw, targets), loss = rows, loss.with_scale(1.0)
        # A rule for the derivative may close over arrays that the formula does not.
        values = [*jax.jvp(lambda raw: loss.formula(raw, targets), (raw,), (raw,))]
        values += [getattr(loss, m)(*rows) for m in ("gradient", "hessian") if overrides(loss, m)]
        return functools.reduce(jnp.add, [v.sum(axis=tuple(range(1, v.ndim))) for v in values])

    raw, _ = _abstract_inputs(loss, targets)
    return is_rowwise(by_row, loss, (raw, targets), raw.shape[0])


def _refuse_undeclared_outputs(loss: Loss, targets: LossTargets) -> None:
    """Refuse a loss that declares one output, if its formula takes `(n, K)` predictions."""
    raw, _ = _abstract_inputs(loss, targets)
    cure = "Declare output_shape = (K,)"
    if isinstance(loss, Custom):
        # The targets may have passed for class codes only because the call with floats failed.
        loss, cure = loss._replace(_is_for_codes=None), f"Pass losses.Custom({loss!r}, n_outputs=K)"
    # A square matrix could match the targets along its other axis.
    shapes = [(n, k) for n in raw.shape for k in range(2, 9) if k != n]
    if not loss.output_shape and any(_takes(loss, shape, targets) for shape in shapes):
        raise ValueError(
            f"The loss {loss!r} takes predictions of shape (n, K), but has one output unless it "
            f"says otherwise. {cure}, with its number of outputs for K."
        )


def _takes(loss: Loss, shape: tuple[int, ...], targets: LossTargets) -> bool:
    """Whether raw predictions of this `shape` give a loss for each row, or else one total."""
    _, weights = _abstract_inputs(loss, targets)
    raw, scaled = ShapeDtypeStruct(shape, weights.dtype), loss.with_scale(1.0)
    try:
        if loss.takes_weights:
            return not jax.eval_shape(scaled.total, raw, targets, weights).shape
        return jax.eval_shape(scaled.formula, raw, targets).shape == weights.shape
    except Exception:
        # The user's code may refuse a shape with an error of any kind.
        return False


def as_split_loss(loss: object, n_rows: int, targets: LossTargets = None) -> Loss:
    """`as_loss` for a fit that also calls it with other rows: one device's, or validation rows.

    A loss that works only for exactly `n_rows` rows is refused.
    """
    try:
        return as_loss(loss, n_rows, targets, is_split=True)
    except (TypeError, ValueError, IndexError, AssertionError) as error:
        cause = error
    # If the number of rows was not the cause, this raises the real error.
    checked = as_loss(loss, n_rows, targets)
    raise ValueError(
        f"The loss {checked!r} works on exactly {n_rows} rows, as if it "
        "held an array with an entry for each. mesh= cannot split that, and validation= has other "
        "rows. Pass weights as sample_weight. In fit_boosting, pass any other such array among the "
        "targets, as y=(labels, array), which reaches the loss as it is."
    ) from cause


def as_loss_object(loss: object) -> Loss:
    """Return a `Loss` unchanged, and wrap a plain function in `Custom`. Refuse anything else."""
    if isinstance(loss, Loss):
        return loss
    name = getattr(loss, "__name__", repr(loss))
    if isinstance(loss, type):
        raise TypeError(f"loss must be an instance. Write {name}() for {name}.")
    if vars(_functions).get(name) is loss:
        raise TypeError(
            f"loss is called with (predictions, targets), but losses.{name} takes a residual. "
            "Pass a loss object, such as losses.Huber() or losses.Residual(rho)."
        )
    if not callable(loss):
        raise TypeError(
            "loss must be an object such as jaxfit.losses.Huber(), or a function of "
            f"(predictions, targets), not {loss!r}."
        )
    return Custom(loss)


def _as_per_column(loss: PerColumn, n_rows: int, targets: LossTargets, is_split: bool) -> Loss:
    """`as_loss` for the loss of each column."""
    if targets is not None and getattr(targets, "shape", ())[1:] != loss.output_shape:
        raise ValueError(f"The loss is {loss!r}, so y must have shape (n, {loss.n_columns}).")
    try:
        each = as_loss(loss.each, n_rows, _abstract_targets(None, n_rows), is_split)
    except (TypeError, ValueError, IndexError) as error:
        error.add_note(
            "A loss of one output gets each column of y by itself. To have it take them together, "
            "pass y as a tuple of arrays."
        )
        raise
    if each.rows_interact:
        raise ValueError(
            f"The rows of {each!r} interact, so it is not fitted to each column of y. Pass the "
            "arrays that it takes together as a tuple, or fit each column on its own."
        )
    return loss._replace(each=each)


def _require_consistent_facts(loss: Loss) -> None:
    """Refuse a subclass whose facts are malformed, or contradict one another."""
    name = type(loss).__name__
    parent: Any = next(b for b in type(loss).__mro__ if b.__module__.startswith("jaxfit."))
    keeps_formula = type(loss).formula is parent.formula and type(loss).total is parent.total
    if parent is not Loss and not keeps_formula:
        raise TypeError(
            f"{name} replaces the formula of {parent.__name__}, whose facts may then be false. "
            "Subclass losses.Loss, and call the other loss in formula()."
        )
    if loss.link not in LINKS:
        raise ValueError(f"link must be one of {list(LINKS)}, not {loss.link!r}.")
    if loss.output_shape != ((loss.n_outputs,) if loss.n_outputs > 1 else ()):
        raise ValueError(f"{name} must declare K > 1 outputs as output_shape = (K,).")
    ranges = jax.tree.leaves(loss.valid_targets, is_leaf=is_range)
    if not ranges or not all(map(is_range, ranges)):
        raise TypeError(
            f"{name}.valid_targets must be a losses.Range(holds, words), or one for each array."
        )
    if overrides(loss, "prepare") and not loss.takes_weights:
        raise TypeError(f"{name}.prepare serves total(), and {name} defines none.")
    if (loss.takes_weights or loss.rows_interact) and loss.needs_scale:
        raise TypeError(
            f"The rows of {name} interact, so it has no residuals to take a scale from."
        )


def _read_constant(loss: Loss, leaf: Field) -> object:
    """Read one field as arrays, with floats in the working dtype, so new ones compile nothing."""
    # A constant called `calibration` is harmless: see `Loss.needs_calibration`.
    if hasattr(Loss, leaf.name) and leaf.name != "calibration":
        raise TypeError(f"{leaf.name} is a fact, not a constant. Leave out its annotation.")

    def as_array(value: object) -> Data:
        array = as_numbers(value, leaf.name)
        is_float = leaf.type in (float, "float") or jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(float_dtype()) if is_float else copy_if_numpy(array)

    return jax.tree.map(as_array, getattr(loss, leaf.name))


def _abstract_targets(targets: LossTargets, n_rows: int) -> LossTargets:
    """The shapes and dtypes in which `n_rows` rows of such targets reach a loss."""
    if not is_structure(targets):
        columns = () if targets is None else targets.shape[1:]
        return ShapeDtypeStruct((n_rows, *columns), float_dtype())
    return jax.tree.map(
        lambda leaf: ShapeDtypeStruct((n_rows, *leaf.shape[1:]), working_dtype(leaf)), targets
    )


def _abstract_inputs(loss: Loss, targets: LossTargets) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct]:
    """The shapes and dtypes of the raw predictions and of the weights that go with `targets`."""
    n_rows, dtype = jax.tree.leaves(targets)[0].shape[0], float_dtype()
    return ShapeDtypeStruct((n_rows, *loss.output_shape), dtype), ShapeDtypeStruct((n_rows,), dtype)


def _fingerprint(loss: Loss, targets: LossTargets) -> object:
    """Trace every method that a compiled fit calls, and return the `fingerprint` of the result.

    This checks the shapes that the methods return. And since the fingerprint is a static field of
    the loss, a change to a variable that they read compiles a new program.
    """

    def call_all(raw: Array, weights: Array, targets: LossTargets, loss: Loss) -> object:
        loss = loss.with_scale(1.0)
        ranges = with_ranges(targets, loss.valid_targets)
        checks = [allowed.holds(leaf) for _, leaf, allowed in ranges], loss.is_valid()
        hessian: Array | bool
        if loss.takes_weights:
            targets = loss.prepare(targets)
            values = loss._checked_total(raw, targets, weights)
            gradient, hessian = loss.derivatives(raw, targets, weights)
        else:
            values, gradient = loss(raw, targets), loss.gradient(raw, targets)
            hessian = overrides(loss, "hessian") and loss.hessian(raw, targets)
        if jnp.shape(gradient) != raw.shape:
            raise ValueError(f"gradient must have shape {raw.shape}, not {jnp.shape(gradient)}.")
        guesses = loss.best_constant, loss.starting_constant
        starts = [guess(targets, lambda rows: rows.mean(axis=0)) for guess in guesses]
        return values, gradient, hessian, starts, checks, loss.inverse_link(raw)

    return fingerprint(jax.make_jaxpr(call_all)(*_abstract_inputs(loss, targets), targets, loss))


def _with_probed_facts(loss: Loss, targets: LossTargets) -> Loss:
    """Set `is_kinked`, `rows_interact` and `outputs_interact`, if declared or found by a probe."""
    if loss.takes_weights:
        return loss._replace(rows_interact=True, outputs_interact=False)
    # The first allows tracers, but compiles each operation on constants by itself, which is slow.
    with jax.ensure_compile_time_eval() if loss.holds_tracers else jax.core.eval_context():
        ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), targets)
        # Traced constants give traced answers, which count as False.
        is_kinked, interact = (not is_traced(flag) and bool(flag) for flag in _probe(loss, ones))
        interact |= loss.rows_interact
        is_joint = bool(type(loss).outputs_interact)
        if not is_joint and 1 < loss.n_outputs <= _MOST_JOINT_OUTPUTS:
            # A fit must take the same steps whether or not its constants are traced.
            known = jax.tree.map(lambda c: _stand_in(c) if is_traced(c) else c, loss)
            found = _needs_joint_steps(known, ones)
            is_joint = is_traced(found) or bool(found)
    formula = jax.make_jaxpr(type(loss).formula)(
        loss.with_scale(1.0), _abstract_inputs(loss, targets)[0], targets
    )
    return loss._replace(
        _is_smooth=_operations(formula) <= _SMOOTH_OPERATIONS and not overrides(loss, "gradient"),
        is_kinked=is_kinked or bool(type(loss).is_kinked),
        rows_interact=interact,
        outputs_interact=is_joint and not interact and loss.n_outputs > 1,
    )


def _operations(traced: ClosedJaxpr) -> set[str]:
    """The names of the primitives in a jaxpr, and in the jitted functions that it calls."""
    called = (step.params["jaxpr"] for step in traced.eqns if step.primitive.name == "jit")
    return {step.primitive.name for step in traced.eqns}.union(*map(_operations, called))


def _stand_in(constant: Array) -> np.ndarray:
    """A value that most constants may take: 0.75, or 1 for an integer."""
    is_float = jnp.issubdtype(constant.dtype, jnp.floating)
    return np.full(constant.shape, 0.75 if is_float else 1, constant.dtype)


@program()
def _needs_joint_steps(loss: Loss, ones: LossTargets) -> Array:
    """Whether one output's gradient depends on another output, apart from two harmless cases.

    Those are the logits of classes, and a location that is best at the target whatever the other
    outputs are, such as a normal's mean. Both are fitted well by a tree for each output.
    """
    loss, (abstract, _) = loss.with_scale(1.0), _abstract_inputs(loss, ones)
    n_outputs, dtype = loss.n_outputs, abstract.dtype

    def varied(seed: int, like: Array | ShapeDtypeStruct) -> Array:
        draws = scrambled(jnp.arange(like.size).reshape(like.shape), seed, dtype)
        is_float = jnp.issubdtype(like.dtype, jnp.floating)
        return (0.1 + 0.8 * draws if is_float else draws > 0.5).astype(like.dtype)

    leaves, structure = jax.tree.flatten(ones)
    # Some likelihoods treat a target of zero apart. Others have no value there, which says nothing.
    with_zeros = [varied(*pair).at[::5].set(0) for pair in enumerate(leaves)]
    targets = jax.tree.unflatten(structure, with_zeros)
    raw, outputs = varied(len(leaves), abstract), jnp.arange(n_outputs)[None]
    values, shifted = loss(raw, targets), loss(raw + 0.5, targets)
    is_defined = jnp.isfinite(values)
    is_level = jnp.abs(shifted - values) <= rounding_level(dtype) * jnp.abs(values)

    def of_output(index: Array) -> tuple[Array, Array]:
        is_free = outputs == index
        is_own, is_other = is_defined[:, None] & is_free, is_defined[:, None] & ~is_free
        centres = targets[:, None] if is_vector(ones) else raw
        places = jnp.stack(jnp.broadcast_arrays(centres - 1 / 64, centres + 1 / 64, raw + 1))
        below, above, far = jax.lax.map(
            lambda place: loss.gradient(jnp.where(is_free, place, raw), targets), places
        )
        is_location = ((below < 0) & (above > 0) | ~is_own).all() & is_vector(ones)
        return ((far != above) & is_other).any(), is_location

    moves_others, is_location = jax.lax.map(of_output, outputs[0])
    has_logits = (is_level | ~is_defined).all()
    return (moves_others.any() & ~has_logits & ~is_location.any()) | ~is_defined.any()


@program()
def _probe(loss: Loss, ones: LossTargets) -> tuple[Array, Array]:
    """Whether the loss is linear on each side of the target, and whether its rows interact.

    `ones` are targets of the right form, filled with ones.
    """
    scaled, is_linear = loss.with_scale(1.0), jnp.bool(False)
    if is_vector(ones) and not (loss.output_shape or type(loss).is_kinked):
        slack = rounding_level(ones.dtype)
        jumps = jax.vmap(lambda far: scaled._gradient_jumps(ones, 1e-6, far, 1 - slack, 1 + slack))
        is_linear = jumps(np.array([1e-2, 0.9, 1e4], ones.dtype)).all()

    # A ranking loss may only couple rows that agree in one array of the targets and differ in
    # another. So array `j` holds bit `j % 3` of the row's number, added to `lowest`.
    def varied_targets(lowest: int) -> LossTargets:
        leaves, structure = jax.tree.flatten(ones)
        varied = []
        for j, leaf in enumerate(leaves):
            bits = (jnp.arange(len(leaves[0])) >> (j % 3)) & 1
            varied.append((lowest + jnp.broadcast_to(bits, leaf.T.shape).T).astype(leaf.dtype))
        return jax.tree.unflatten(structure, varied)

    trials = (0,) if is_vector(ones) else (0, 1)
    return is_linear, jnp.array([are_coupled(scaled, varied_targets(i)) for i in trials]).any()


def are_coupled(loss: Loss, targets: LossTargets) -> Array:
    """Whether moving every third row's prediction changes the gradient of any other row."""
    raw, _ = _abstract_inputs(loss, targets)
    shape, dtype = raw.shape, raw.dtype
    moved = (jax.lax.broadcasted_iota(jnp.int32, shape, 0) % 3 == 0).astype(dtype)
    # A softmax would not notice if all its outputs moved by the same amount.
    moves = moved * (1 + jax.lax.broadcasted_iota(dtype, shape, 1)) if shape[1:] else moved
    half = jnp.full(shape, 0.5, dtype)
    _, change = jax.jvp(lambda raw: loss.gradient(raw, targets), (half,), (moves,))
    return (jnp.abs(change) * (1 - moved) > 0).any()
