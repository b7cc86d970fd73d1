"""How models and estimators are pickled, so that later releases can unpickle them.

A pickle of a model or a fitted estimator holds the bytes of its model file. What a file cannot
hold, such as a function of your own, is pickled beside those bytes and put back. The pickle refers
to no class of jaxfit, and only to the four public functions below. There is no need to call them.

Pickles that have been written call these functions, so their names and arguments never change.
"""

import copyreg
import dataclasses
import inspect
import io
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from jaxfit import losses
from jaxfit._boosting.config import BoostingConfig
from jaxfit._io import files, models, values

if TYPE_CHECKING:
    from jaxfit.sklearn._base import Estimator

__all__ = ["load_model", "load_object", "new_estimator", "restore_estimator"]

_Reduction: TypeAlias = tuple[Any, ...]
"""The result of a `__reduce__` method: a function to call, its arguments, and perhaps a state."""

_CLASSES: dict[str, Any] = values.LOSS_CLASSES | {
    "BoostingConfig": BoostingConfig,
    "UnsavedFunction": values.UnsavedFunction,
}
"""The dataclasses that `load_object` builds, by their names in a pickle."""


def load_model(file: bytes, objects: list[object]) -> object:
    """The model or the estimator in a model `file`, with the `objects` that it could not hold."""
    return files.read_model(io.BytesIO(file), "The pickled model", sys.maxsize, objects)


def load_object(name: str, fields: dict[str, object]) -> object:
    """An instance of the class of jaxfit that has this `name`, such as the loss `"Huber"`."""
    kind = _CLASSES[name]
    if kind is BoostingConfig:
        return values.config_from_fields(fields)
    # A constructor would refuse what a fit may leave, such as a threshold of zero.
    instance = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if values.saved_name(field) in fields:
            vars(instance)[field.name] = fields[values.saved_name(field)]
    return instance


def new_estimator(kind: str | type) -> object:
    """A new estimator: one of `jaxfit.sklearn` by its name, or a blank one of a user's subclass."""
    from jaxfit._io import estimators

    return estimators.KINDS[kind]() if isinstance(kind, str) else object.__new__(kind)


def restore_estimator(estimator: Any, saved: dict[str, Any]) -> None:
    """Give the result of `new_estimator` its attributes.

    `saved` holds the `"file"` and the `"objects"` for `load_model`, or None if there is no file,
    the parameters in the file that were `"unset"` on the estimator, and its other `"attributes"`.
    """
    state = {}
    if saved["file"] is not None:
        in_file = vars(load_model(saved["file"], saved["objects"]))
        state = {name: value for name, value in in_file.items() if name not in saved["unset"]}
    estimator.__setstate__(state | saved["attributes"])


def _reduce_model(model: models.SavedModel) -> _Reduction:
    arrays = values.ArraysAndObjects()
    try:
        metadata = files.encode(model, arrays)
    except (TypeError, ValueError):
        # The pytree holds something other than a fit, such as its gradient or its shapes.
        return object.__reduce_ex__(model, 2)  # type: ignore[return-value]
    return load_model, (_as_bytes(metadata, arrays), arrays.objects)


def _reduce_object(instance: Any) -> _Reduction:
    fields = {
        values.saved_name(field): vars(instance)[field.name]
        for field in dataclasses.fields(instance)
        if field.name in vars(instance)
    }
    return load_object, (type(instance).__name__, fields)


def reduce_estimator(estimator: "Estimator") -> _Reduction:
    """The `__reduce__` of every estimator.

    The estimator is made first and filled in afterwards, since its attributes may refer back to it,
    as scikit-learn's metadata routing does. A subclass's `__getstate__` and `__setstate__` are used
    as pickle would use them.
    """
    from jaxfit._io import estimators

    name, base = next(
        (n, kind) for n, kind in estimators.KINDS.items() if isinstance(estimator, kind)
    )
    arguments = (name if type(estimator) is base else type(estimator),)
    state = estimator.__getstate__()
    if not isinstance(state, dict):
        return new_estimator, arguments, state
    saved: dict[str, object] = {
        "file": None,
        "objects": None,
        "unset": [],
        "attributes": dict(state),
    }
    plain, arrays = object.__new__(base), values.ArraysAndObjects()
    vars(plain).update(state)
    try:
        metadata = files.encode(plain, arrays)
    except (AttributeError, TypeError, ValueError):
        # It is not fitted, or the user has replaced its fitted parts with some that do not match.
        pass
    else:
        in_file = vars(files.decode(metadata, arrays))
        saved = {
            "file": _as_bytes(metadata, arrays),
            "objects": arrays.objects,
            "unset": [name for name in metadata["params"] if name not in state],
            "attributes": {name: value for name, value in state.items() if name not in in_file},
        }
    return new_estimator, arguments, saved, None, None, restore_estimator


def _as_bytes(metadata: values.Metadata, arrays: values.Arrays) -> bytes:
    # Compression would slow down every transfer of a model to or from a worker process.
    return files.archive_bytes(metadata, arrays, compress=False)


def _register(kinds: dict[str, Any], reduce: Callable[[Any], _Reduction]) -> None:
    # `copyreg` matches a class exactly, so a user's subclass is pickled under its own name.
    for kind in kinds.values():
        copyreg.pickle(kind, reduce)


_register(models.KINDS, _reduce_model)
_register(_CLASSES, _reduce_object)
# Pickle refers to a function by its `__module__`, as in `Residual(losses.huber)`.
for _, _function in inspect.getmembers(losses, inspect.isfunction):
    _function.__module__ = losses.__name__
