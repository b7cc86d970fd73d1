"""`Graph`, which builds an ONNX graph one operator at a time. Only this module imports `onnx`."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

from jaxfit._extras import needing

with needing("onnx"):
    import onnx
    from onnx import helper, numpy_helper

_ML = "ai.onnx.ml"
# The oldest sets whose trees compute in doubles. The `onnx` package would default to its newest,
# which runtimes take months to follow.
_OPSETS = helper.make_opsetid("", 21), helper.make_opsetid(_ML, 5)

RowShape: TypeAlias = Sequence[int | str]
"""The shape of one row. A name stands for a size that may vary."""


class Graph:
    """Collects inputs, nodes and outputs into `model`. A value in the graph is known by its name.

    `reserved` are the names of the user's columns, which the graph's own names must avoid.
    """

    def __init__(self, reserved: Collection[str]) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "jaxfit", [], []),
            opset_imports=_OPSETS,
            ir_version=helper.find_min_ir_version_for(_OPSETS),
            producer_name="jaxfit",
        )
        self._graph, self._reserved = self.model.graph, {*reserved}
        self._numbers = itertools.count()

    def unreserved(self, name: str) -> str:
        """`name`, followed by as many underscores as it takes not to be reserved."""
        while name in self._reserved:
            name += "_"
        return name

    def input(
        self, name: str, shape: RowShape, dtype: DTypeLike = np.float64, description: str = ""
    ) -> str:
        """Declare an input with any number of rows."""
        self._graph.input.append(_declared(name, shape, dtype, description))
        return name

    def output(self, name: str, value: str, shape: RowShape, dtype: DTypeLike = np.float64) -> None:
        """Declare `value` as the next output."""
        name = self.unreserved(name)
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_declared(name, shape, dtype))

    def apply(
        self, operator: str, *inputs: str | ArrayLike, n_results: int = 1, **attributes: Any
    ) -> str:
        """Add an operator, and return its first result. An input that is no name is a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        results = [self._fresh(operator) for _ in range(n_results)]
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[key] = numpy_helper.from_array(value)
        domain = _ML if operator in ("LabelEncoder", "TreeEnsemble") else None
        self._graph.node.append(
            helper.make_node(operator, names, results, domain=domain, **attributes)
        )
        return results[0]

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, table: str, indices: int | Sequence[int] | np.ndarray) -> str:
        """`table[:, indices]`."""
        return self.apply("Gather", table, np.asarray(indices, np.int64), axis=1)

    def slice(self, table: str, start: int, stop: int, axis: int) -> str:
        """The entries from `start` up to `stop` along an axis."""
        return self.apply("Slice", table, *np.array([[start], [stop], [axis]], np.int64))

    def side_by_side(self, tables: Sequence[str]) -> str:
        """One table with the columns of all these."""
        return self.apply("Concat", *tables, axis=1) if len(tables) > 1 else tables[0]

    def look_up(self, value: str, keys: np.ndarray, results: np.ndarray, default: float) -> str:
        """`results[i]` for each entry that equals `keys[i]`, or else `default`. NaN equals NaN."""
        # ONNX Runtime takes no table without keys.
        if not len(keys):
            keys = np.full(1, "" if keys.dtype.hasobject else 0, keys.dtype)
            results = np.array([default])
        return self.apply(
            "LabelEncoder",
            value,
            keys_tensor=keys,
            values_tensor=results,
            default_tensor=np.array([default], results.dtype),
        )

    def _constant(self, value: ArrayLike) -> str:
        name = self._fresh("constant")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _fresh(self, stem: str) -> str:
        return self.unreserved(f"{stem}_{next(self._numbers)}")


def _declared(
    name: str, shape: RowShape, dtype: DTypeLike, description: str = ""
) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["n", *shape], description)
