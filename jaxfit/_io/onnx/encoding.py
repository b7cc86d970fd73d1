"""An estimator's inputs, and its `encode` as a graph."""

from collections import Counter

import numpy as np

from jaxfit._io.onnx.graph import Graph
from jaxfit.sklearn._encoding import Column, Encoding

_ABOUT = {
    "number": "A number, or NaN for a gap. A boolean is 0 or 1.",
    "date": "Seconds since 1970, as if the date were in UTC, or NaN for a gap.",
    "instant": "Seconds since 1970 in UTC, or NaN for a gap.",
    "duration": "Seconds, or NaN for a gap.",
    "category": "A level as a number, or NaN for a gap.",
    "text": "A level in the case that was fitted, with no stray spaces, or '' for a gap.",
}


def input_names(encoding: Encoding) -> list[str]:
    """A name for each column, or none if the table is one array of numbers."""
    if not encoding.is_named:
        has_text = any(_is_text(encoding.columns[j], encoding) for j in encoding.categorical)
        return [f"x{column.name}" for column in encoding.columns] if has_text else []
    names = [str(column.name) for column in encoding.columns]
    if clashes := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise ValueError(
            f"to_onnx cannot name an input {clashes[0]!r}: the columns' labels, as text, must "
            "differ and not be empty. Rename the column, and fit again."
        )
    return names


def encoded(graph: Graph, encoding: Encoding, names: list[str]) -> str:
    """Declare the inputs that have these `input_names`, and give the table that `model_` takes."""
    blocks = _of_inputs(graph, encoding, names) if names else _of_array(graph, encoding)
    table = graph.side_by_side(blocks)
    if encoding.fills is None:
        return table
    gaps = graph.apply("IsNaN", table)
    table = graph.apply("Where", gaps, np.array(encoding.fills, np.float64), table)
    if not encoding.flagged:
        return table
    return graph.side_by_side([table, graph.cast(graph.columns(gaps, encoding.flagged), "f8")])


def _of_inputs(graph: Graph, encoding: Encoding, names: list[str]) -> list[str]:
    blocks = []
    for name, column in zip(names, encoding.columns, strict=True):
        is_text = _is_text(column, encoding)
        about = _ABOUT["text" if is_text else column.kind]
        value = graph.input(name, [1], object if is_text else np.float64, about)
        blocks.append(_levels(graph, value, column, is_text) if column.levels else value)
    return blocks


def _of_array(graph: Graph, encoding: Encoding) -> list[str]:
    """The numbers between two categories pass as one block, however many they are."""
    X, blocks, first = graph.input("X", [p := len(encoding.columns)]), [], 0
    for place in [*encoding.categorical, p]:
        if first < place:
            blocks.append(graph.apply("Slice", X, *np.array([[first], [place], [1]], np.int64)))
        if place < p:
            blocks.append(_levels(graph, graph.columns(X, [place]), encoding.columns[place], False))
        first = place + 1
    return blocks


def _is_text(column: Column, encoding: Encoding) -> bool:
    # The levels are all text or all numbers. A frame's category that held only gaps counts as text.
    is_blank = encoding.is_named and column.levels == (None,)
    return is_blank or any(isinstance(level, str) for level in column.levels[:1])


def _levels(graph: Graph, value: str, column: Column, is_text: bool) -> str:
    """The `(n, 1)` codes of a category, or its `(n, levels)` indicators."""
    keys = _keys(column, is_text)
    if column.n_dropped is None:
        keys = keys[: len(keys) - (column.levels[-1] is None)]
    codes = graph.look_up(value, keys, np.arange(len(keys), dtype=np.float64), np.nan)
    if column.n_dropped is None:
        return codes
    kept = np.arange(column.n_dropped, len(keys))
    indicators = graph.cast(graph.apply("Equal", codes, kept.astype(np.float64)), np.float64)
    shares = np.array(column.shares, np.float32)[kept].astype(np.float64)
    return graph.apply("Where", graph.apply("IsNaN", codes), shares, indicators)


def _keys(column: Column, is_text: bool) -> np.ndarray:
    """Each level as the graph is given it."""
    if is_text:
        if "" in column.levels and None in column.levels:
            raise ValueError(
                f"Column {column.name!r} was fitted with both gaps and blank text, but a graph "
                "takes '' for a gap. Replace the blanks, with None or a word, and fit again."
            )
        return np.array([level or "" for level in column.levels], object)
    if rounded := [level for level in column.levels if level is not None and float(level) != level]:
        raise ValueError(
            f"Column {column.name!r} has the level {rounded[0]}, which a graph's doubles cannot "
            "hold. Convert the column to text, and fit again."
        )
    return np.array(column.levels, np.float64)
