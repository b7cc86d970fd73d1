"""A graph under construction, whose values are known by their names."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxfit._extras import needing

with needing("onnx"):
    import onnx
    from onnx import helper, numpy_helper

_ML = "ai.onnx.ml"
# The oldest sets whose trees compute in doubles. The `onnx` package would default to its newest,
# which runtimes take months to follow.
_OPSETS = helper.make_opsetid("", 21), helper.make_opsetid(_ML, 5)

Shape = Sequence[int | str]
"""Of one row. A name stands for a size that may vary."""


class Graph:
    """Collects inputs, nodes and outputs. No name that it makes is one of the `reserved`."""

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
        """`name`, with as many underscores after it as that takes."""
        while name in self._reserved:
            name += "_"
        return name

    def input(self, name: str, shape: Shape, dtype: Any = np.float64, about: str = "") -> str:
        """Declare an input with any number of rows."""
        self._graph.input.append(_declared(name, shape, dtype, about))
        return name

    def output(self, name: str, value: str, shape: Shape, dtype: Any = np.float64) -> None:
        """Declare `value` as the next output."""
        name = self.unreserved(name)
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_declared(name, shape, dtype))

    def apply(self, operator: str, *inputs: Any, n_results: int = 1, **attributes: Any) -> str:
        """An operator's first result. An input that is no name is a constant, as NumPy reads it."""
        names = [own if isinstance(own, str) else self._constant(own) for own in inputs]
        results = [self._fresh(operator) for _ in range(n_results)]
        for key, own in attributes.items():
            attributes[key] = numpy_helper.from_array(own) if isinstance(own, np.ndarray) else own
        domain = _ML if operator in ("LabelEncoder", "TreeEnsemble") else None
        self._graph.node.append(
            helper.make_node(operator, names, results, domain=domain, **attributes)
        )
        return results[0]

    def cast(self, value: str, dtype: Any) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, table: str, places: Any) -> str:
        """`table[:, places]`."""
        return self.apply("Gather", table, np.asarray(places, np.int64), axis=1)

    def side_by_side(self, tables: Sequence[str]) -> str:
        return self.apply("Concat", *tables, axis=1) if len(tables) > 1 else tables[0]

    def look_up(self, value: str, keys: np.ndarray, results: np.ndarray, default: Any) -> str:
        """The result for the key that each entry equals, or else `default`. NaN equals NaN."""
        # ONNX Runtime takes no table without keys.
        if not len(keys):
            keys, results = (
                np.full(1, "" if keys.dtype.hasobject else 0, keys.dtype),
                np.r_[default],
            )
        return self.apply(
            "LabelEncoder",
            value,
            keys_tensor=keys,
            values_tensor=results,
            default_tensor=np.array([default], results.dtype),
        )

    def _constant(self, value: Any) -> str:
        name = self._fresh("constant")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _fresh(self, stem: str) -> str:
        return self.unreserved(f"{stem}_{next(self._numbers)}")


def _declared(name: str, shape: Shape, dtype: Any, about: str = "") -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["n", *shape], about)
