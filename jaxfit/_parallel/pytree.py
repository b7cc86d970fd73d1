"""The base class of every immutable object that crosses a JAX transform."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field that decides a shape or a code path, and so belongs to the tree's structure."""
    return dataclasses.field(default=default, metadata={"static": True})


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
        fixed = [field.name for field in fields if field.metadata.get("static")]
        leaves = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Pytree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in leaves]
            return children, tuple(getattr(node, name) for name in fixed)

        def unflatten(constants: Iterable[Any], children: Iterable[Any]) -> Pytree:
            return cls._unchecked(dict(zip(fixed + leaves, (*constants, *children), strict=True)))

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    @classmethod
    def _unchecked(cls, fields: dict[str, Any]) -> Self:
        # Transforms rebuild nodes around placeholders, which a constructor's checks would refuse.
        node = object.__new__(cls)
        vars(node).update(fields)
        return node

    def _replace(self, **changes: Any) -> Self:
        return self._unchecked(vars(self) | changes)


def is_traced(tree: Any) -> bool:
    """Whether any leaf's value is hidden by a transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_tracing() -> bool:
    """Whether `jit` or the like is tracing the caller, even if no argument shows it."""
    return is_traced(jax.device_put(0))
