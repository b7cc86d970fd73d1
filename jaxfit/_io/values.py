"""Options, labels and losses as JSON. What JSON lacks becomes `{tag: contents}`."""

import dataclasses
import datetime
import math
from collections.abc import Set
from typing import Any, NoReturn

import jax
import numpy as np

from jaxfit import losses
from jaxfit._parallel.pytree import static
from jaxfit.losses._base import LINKS, overrides
from jaxfit.losses._columns import PerColumn

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class UnsavedFunction:
    """Stands for a user's loss function, which a file cannot hold and `predict` never calls."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arguments: Any) -> NoReturn:
        raise RuntimeError(
            f"A model file holds no code, so the loss function {self.name} was not loaded. "
            "The model predicts without it. To fit again, pass the function as loss=."
        )


class UnsavedLoss(losses.Custom):
    """Stands for a user's subclass of `Loss`, with the facts that predictions depend on."""

    shifts: tuple[bool, ...] = static(default=(False,))

    @property
    def shifts_with_targets(self) -> np.ndarray:
        return np.array(self.shifts, bool)


_LOSSES: dict[str, Any] = {
    name: kind
    for name, kind in (vars(losses) | {"UnsavedLoss": UnsavedLoss, "PerColumn": PerColumn}).items()
    if isinstance(kind, type) and losses.Loss in kind.__mro__[1:]
}


def encode(value: Any, arrays: Arrays) -> Any:
    """`value` as JSON. Its arrays are added to `arrays`."""
    if isinstance(value, np.number | np.bool | np.str_):
        value = value.item()
    match value:
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
        case list() | range() | Set():
            return [encode(item, arrays) for item in value]
        case tuple():
            return {"tuple": encode(list(value), arrays)}
        case datetime.date() if not getattr(value, "nanosecond", 0):
            return {
                "datetime" if isinstance(value, datetime.datetime) else "date": value.isoformat()
            }
        case np.random.RandomState():
            return {"random_state": encode(value.get_state(), arrays)}
        case losses.Loss():
            return {"loss": _encode_loss(value, arrays)}
    if hasattr(value, "items"):
        return {"dict": encode([list(pair) for pair in value.items()], arrays)}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return {"objects": encode(array.tolist(), arrays)}
        name = f"value.{len(arrays)}"
        arrays[name] = array
        return {"array": name}
    if callable(value):
        return {"function": getattr(value, "__name__", type(value).__name__)}
    raise TypeError(
        f"A model file cannot hold {value!r}, a {type(value).__name__}. Use numbers, text or dates "
        "as labels and options."
    )


def decode(value: Any, arrays: Arrays) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, contents),) = value.items()
    if tag == "loss":
        return _decode_loss(contents, arrays)
    builders: dict[str, Any] = {
        "array": arrays.__getitem__,
        "date": datetime.date.fromisoformat,
        "datetime": datetime.datetime.fromisoformat,
        "dict": dict,
        "float": float,
        "function": UnsavedFunction,
        "objects": lambda items: np.fromiter(items, object),
        "random_state": _random_state,
        "tuple": tuple,
    }
    return builders[tag](decode(contents, arrays))


def _random_state(state: tuple) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _saved_fields(kind: type) -> dict[str, str]:
    """From each name in a file to the loss's own."""
    names = (f.name for f in dataclasses.fields(kind) if f not in dataclasses.fields(losses.Loss))
    return {name.lstrip("_"): name for name in names}


def _encode_loss(loss: losses.Loss, arrays: Arrays) -> dict[str, Any]:
    if type(loss) not in _LOSSES.values():
        if overrides(loss, "inverse_link"):
            raise TypeError(
                f"A model file holds no code, and {loss!r} predicts through its own inverse_link. "
                "Declare a link in its place, or use pickle."
            )
        function, shifts = UnsavedFunction(repr(loss)), tuple(map(bool, loss.shifts_with_targets))
        loss = UnsavedLoss(function, shifts, n_outputs=loss.n_outputs, link=loss.link)
    fields = {saved: getattr(loss, name) for saved, name in _saved_fields(type(loss)).items()}
    if "params" in fields:
        # Their containers may be the user's own classes.
        fields["params"] = tuple(jax.tree.leaves(fields["params"]))
    return {"name": type(loss).__name__} | {k: encode(v, arrays) for k, v in fields.items()}


def _decode_loss(contents: dict[str, Any], arrays: Arrays) -> losses.Loss:
    kind = _LOSSES[contents["name"]]
    # A constructor would refuse what a fit may leave: a threshold of zero, or a batch of them.
    loss = kind._unchecked({k: decode(contents[s], arrays) for s, k in _saved_fields(kind).items()})
    if loss.link not in LINKS:
        raise ValueError(f"the loss has the unknown link {loss.link!r}")
    if any(np.asarray(leaf).dtype.kind not in "biuf" for leaf in jax.tree.leaves(loss)):
        raise ValueError("the loss has a constant that is no number")
    if kind is PerColumn and loss.each.output_shape:
        raise ValueError("the loss of each column has several outputs")
    if kind is UnsavedLoss and loss.shifts_with_targets.shape != (loss.n_outputs,):
        raise ValueError("the loss's facts disagree on its number of outputs")
    return loss
