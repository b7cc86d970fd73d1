"""`Pytree`, the base class of jaxfit's immutable objects, and the tests for being traced."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, Self, dataclass_transform

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _OUTSIDE_TRANSFORMS = get_opaque_trace_state()


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that decides a shape or a code path, and so is no leaf of the pytree."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class SameCode:
    """A function that equals any other with its source, whatever variables the two close over.

    It must stand beside a `fingerprint`, which tells them apart by those.
    """

    code: object
    function: Callable = dataclasses.field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Any:
        """Wrap a Python function or a `partial` of one, and leave any other value as it is."""
        inner = value.func if isinstance(value, functools.partial) else value
        return cls(inner.__code__, value) if isinstance(inner, FunctionType) else value


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field)
)
class Pytree:
    """Makes each subclass a frozen dataclass and a pytree node.

    `jax.tree_util.register_dataclass` would give two classes with the same fields equal tree
    structures, and `jit` could then run one's compiled code for the other.
    """

    def __init_subclass__(cls) -> None:
        as_dataclass: Any = dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(as_dataclass)
        static_names = [field.name for field in fields if field.metadata.get("static")]
        leaf_names = [field.name for field in fields if field.name not in static_names]

        names, keys = static_names + leaf_names, list(map(jax.tree_util.GetAttrKey, leaf_names))

        def flatten(node: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            constants = tuple([getattr(node, name) for name in static_names])
            return [getattr(node, name) for name in leaf_names], node._compared(constants)

        def flatten_with_keys(node: Pytree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children, constants = flatten(node)
            return list(zip(keys, children, strict=True)), constants

        def unflatten(constants: Iterable[Any], children: Iterable[Any]) -> Pytree:
            values = [c.function if type(c) is SameCode else c for c in constants]
            return cls._unchecked(dict(zip(names, (*values, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _compared(self, constants: tuple[Any, ...]) -> tuple[Any, ...]:
        """The static fields as `jit` is to compare them. A function may become a `SameCode`."""
        return constants

    @classmethod
    def _unchecked(cls, fields: dict[str, Any]) -> Self:
        """An instance with these fields, made without calling the constructor."""
        # Transforms rebuild nodes around placeholders, which a constructor's checks would refuse.
        node = object.__new__(cls)
        vars(node).update(fields)
        return node

    def _replace(self, **changes: Any) -> Self:
        """A copy in which the named fields have new values."""
        return self._unchecked(vars(self) | changes)


def is_traced(tree: object) -> bool:
    """Whether any leaf is a tracer, whose value a transform such as `jit` hides."""
    return any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def is_under_transform() -> bool:
    """Whether the caller runs inside any of JAX's transforms, even one that computes at once."""
    return get_opaque_trace_state() != _OUTSIDE_TRANSFORMS


def is_tracing() -> bool:
    """Whether `jit` or the like is tracing the caller, even if all its arguments are concrete."""
    return is_under_transform() and is_traced(jax.device_put(0))
