"""Options, labels, losses and configs as JSON, for the metadata of a model file.

A value that JSON has no form for is written as `{tag: contents}`. An array goes into the archive,
and the JSON holds its name. docs/reference/format.md lists the tags.
"""

import dataclasses
import datetime
import math
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NoReturn, TypeAlias

import jax
import numpy as np

from jaxfit import losses
from jaxfit._boosting.config import BoostingConfig
from jaxfit._parallel.pytree import static
from jaxfit.losses._base import LINKS, overrides
from jaxfit.losses._columns import PerColumn
from jaxfit.losses._distributions import PARAMETER_RANGES

Json: TypeAlias = Any
"""What `json.loads` can return. It comes from a file, so nothing is known until it is checked."""
Metadata: TypeAlias = dict[str, Json]
Arrays: TypeAlias = dict[str, np.ndarray]
"""The arrays of a file, by name."""


class ArraysAndObjects(dict[str, np.ndarray]):
    """The `Arrays` of a file inside a pickle, with the objects that are pickled beside the file.

    Given these, `encode` loses nothing. Whatever would not come back from the file exactly as it
    is, such as a function, joins `objects`, and the JSON holds its index.
    """

    def __init__(self, arrays: Arrays | None = None, objects: Iterable[object] = ()) -> None:
        super().__init__(arrays or {})
        self.objects = list(objects)


def require(holds: object, fault: str) -> None:
    """Refuse a file whose parts disagree. `load` puts the file's name before the `fault`."""
    if not holds:
        raise ValueError(fault)


def encode(value: object, arrays: Arrays) -> Json:
    """`value` as JSON. Its arrays are added to `arrays`."""
    if isinstance(arrays, ArraysAndObjects) and not _comes_back_exactly(value):
        arrays.objects.append(value)
        return {"pickled": len(arrays.objects) - 1}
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
            tag = "datetime" if isinstance(value, datetime.datetime) else "date"
            return {tag: value.isoformat()}
        case np.random.RandomState():
            return {"random_state": encode(value.get_state(), arrays)}
        case losses.Loss():
            return {"loss": _encode_loss(value, arrays)}
        case BoostingConfig():
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {"config": encode_each(fields, arrays)}
    if hasattr(value, "items"):
        return {"dict": encode([list(pair) for pair in value.items()], arrays)}
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        if array.dtype.hasobject:
            return {"objects": encode(array.tolist(), arrays)}
        name = f"value.{len(arrays)}"
        arrays[name] = array
        return {"array": name}
    # A splitter, or a generator of folds, is code too.
    if callable(value) or hasattr(value, "split") or isinstance(value, Iterator):
        return {"function": getattr(value, "__name__", type(value).__name__)}
    raise TypeError(
        f"A model file cannot hold {value!r}, a {type(value).__name__}. Use numbers, text or dates "
        "as labels and options, or use pickle."
    )


def decode(value: Json, arrays: Arrays) -> Any:
    """The inverse of `encode`. The caller checks that the result has the type that it expects."""
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, contents),) = value.items()
    if tag == "loss":
        return _decode_loss(contents, arrays)
    if tag == "config":
        return _decode_config(contents, arrays)
    if tag == "pickled":
        if not isinstance(arrays, ArraysAndObjects):
            raise ValueError("it was taken out of a pickle, which holds the rest of the model")
        return arrays.objects[contents]
    builders: dict[str, Callable[[Any], object]] = {
        "array": arrays.__getitem__,
        "date": datetime.date.fromisoformat,
        "datetime": datetime.datetime.fromisoformat,
        "dict": dict,
        "float": float,
        "function": lambda name: UnsavedFunction(str(name)),
        "objects": lambda items: np.fromiter(items, object),
        "random_state": _random_state,
        "tuple": tuple,
    }
    return builders[tag](decode(contents, arrays))


def encode_each(fields: dict[str, Any], arrays: Arrays) -> Metadata:
    """A JSON object with each of the `fields` encoded under its name."""
    return {name: encode(value, arrays) for name, value in fields.items()}


def decode_each(fields: Metadata, arrays: Arrays) -> dict[str, Any]:
    """The inverse of `encode_each`."""
    return {name: decode(value, arrays) for name, value in fields.items()}


def _comes_back_exactly(value: object) -> bool:
    """Whether `decode` restores this type. The items of a container are asked in their turn."""
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufSUMm" or (value.dtype == object and value.ndim == 1)
    if type(value) in LOSS_CLASSES.values() and isinstance(value, losses.Loss):
        return not value.is_users
    return type(value) in (type(None), bool, int, float, str, list, tuple, dict, BoostingConfig)


def _random_state(state: tuple[Any, ...]) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


@dataclasses.dataclass(frozen=True)
class UnsavedFunction:
    """Stands for a user's function, which a file cannot hold and `predict` never calls."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise RuntimeError(
            f"A model file holds no code, so the loss function {self.name} was not loaded. "
            "predict does not need it, but this call does. To fit again, pass the function as "
            "loss=. To keep it with the model, use pickle."
        )


class UnsavedLoss(losses.Custom):
    """Stands for a user's subclass of `Loss`, with the facts that predictions depend on."""

    shifts: tuple[bool, ...] = static(default=(False,))

    @property
    def shifts_with_targets(self) -> np.ndarray:
        return np.array(self.shifts, bool)


LOSS_CLASSES: dict[str, type[losses.Loss]] = {
    name: kind
    for name, kind in (vars(losses) | {"UnsavedLoss": UnsavedLoss, "PerColumn": PerColumn}).items()
    if isinstance(kind, type) and issubclass(kind, losses.Loss) and kind is not losses.Loss
}
"""The losses that a file can hold, by their names in it."""


def saved_name(field: dataclasses.Field) -> str:
    """The name of a loss's field in a file or a pickle, which has no private names."""
    return field.name.lstrip("_")


def _saved_fields(kind: type[losses.Loss]) -> list[dataclasses.Field]:
    """The fields of a loss, without those that all losses have, which a fit finds out again."""
    return [f for f in dataclasses.fields(kind) if f not in dataclasses.fields(losses.Loss)]


def _encode_loss(loss: losses.Loss, arrays: Arrays) -> Metadata:
    if type(loss) not in LOSS_CLASSES.values():
        if overrides(loss, "inverse_link"):
            raise TypeError(
                f"A model file holds no code, and {loss!r} predicts through its own inverse_link. "
                "Declare a link in its place, or use pickle."
            )
        loss = UnsavedLoss(
            fn=UnsavedFunction(repr(loss)),
            shifts=tuple(map(bool, loss.shifts_with_targets)),
            n_outputs=loss.n_outputs,
            link=loss.link,
        )
    fields = {saved_name(field): getattr(loss, field.name) for field in _saved_fields(type(loss))}
    if "params" in fields:
        # Only the numbers are kept, since their containers may be the user's own classes.
        fields["params"] = tuple(jax.tree.leaves(fields["params"]))
    return {"name": type(loss).__name__} | encode_each(fields, arrays)


def _decode_loss(contents: Metadata, arrays: Arrays) -> losses.Loss:
    kind = LOSS_CLASSES[contents["name"]]
    fields = {f.name: decode(contents[saved_name(f)], arrays) for f in _saved_fields(kind)}
    # A constructor would refuse what a fit may leave: a threshold of zero, or a batch of them.
    loss = kind._unchecked(fields)
    require(loss.link in LINKS, f"the loss has the unknown link {loss.link!r}")
    is_numeric = all(np.asarray(leaf).dtype.kind in "biuf" for leaf in jax.tree.leaves(loss))
    require(is_numeric, "the loss has a constant that is no number")
    if loss.is_per_column:
        require(not loss.column_loss.output_shape, "the loss of each column has several outputs")
    if isinstance(loss, losses.Distribution):
        is_known = all(link in PARAMETER_RANGES for _, link in loss._family.links)
        require(is_known, "a parameter of the loss has an unknown link")
        require((loss.df is None) != (loss.family == "student_t"), "df does not match the family")
    if kind is UnsavedLoss:
        is_alike = loss.shifts_with_targets.shape == (loss.n_outputs,)
        require(is_alike, "the loss's facts disagree on its number of outputs")
    return loss


def config_from_fields(saved: dict[str, Any]) -> BoostingConfig:
    """A config from the fields that some release saved, which need not be those of this one.

    An unknown field is ignored. A rule that the other release lacked is turned off, so that the
    config still describes its fit. The numbers are not checked, as a failed fit's may be invalid.
    """
    options: dict[str, Any] = {}
    numbers: dict[str, Any] = {}
    for field in dataclasses.fields(BoostingConfig):
        value = saved[field.name] if field.name in saved else _off_value(field)
        (options if field.metadata.get("static") else numbers)[field.name] = value
    return BoostingConfig(**options)._replace(**numbers)


def _off_value(field: dataclasses.Field) -> object:
    """The value at which a field of the config does nothing. None would often mean automatic."""
    if "automatic" in field.metadata:
        return 0.0
    return False if field.type == bool | None else field.default


def _decode_config(contents: Metadata, arrays: Arrays) -> BoostingConfig:
    config = config_from_fields(decode_each(contents, arrays))
    for name, number in config._numbers.items():
        is_float = isinstance(number, float | np.ndarray | np.floating | jax.Array)
        require(is_float and np.asarray(number).dtype.kind == "f", f"config.{name} is no float")
    return config
