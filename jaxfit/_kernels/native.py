"""The calls into the C++ kernels, with the shapes of their results.

Each function has the signature of its namesake in `reference/`. `cpu/handlers.cc` takes the arrays
in the order in which they are passed here.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape

from jaxfit._kernels.tables import (
    Bins,
    ColumnBins,
    Compact,
    Constraints,
    FactoredStep,
    Features,
    Grown,
    InverseGramFactor,
    RowBins,
    RowTerms,
    SparseBins,
    SplitLimits,
    Splits,
    Thinning,
    TreeCapacity,
)


def bin_edges(values: Array, weights: Array, *, n_bins: int) -> tuple[Array, Array]:
    p, dtype = values.shape[1], values.dtype
    results = Shape((p, n_bins - 1), dtype), Shape((p,), dtype)
    return _call("bin_edges", results, values, weights, n_bins=n_bins)


def bin_values(values: Array, edges: Array, is_categorical: Array | None = None) -> Array:
    bins = Shape(values.shape[::-1], np.uint8)
    sizes = {"n_bins": edges.shape[1] + 1, "has_levels": is_categorical is not None}
    return _call("bin_values", bins, values, edges, is_categorical, **sizes)


def select_median(values: Array, weights: Array) -> tuple[Array, Array]:
    results = Shape((), values.dtype), Shape((2,), values.dtype)
    return _call("select_median", results, values, weights)


def segment_sum(segments: Array, weights: Array, values: list[Array], *, n: int) -> list[Array]:
    sums = [Shape((n,), weights.dtype)] * (len(values) + 1)
    # XLA writes one array from each loop, and stores whatever two loops share. As the parts of a
    # complex number, a gradient and a curvature come from a single pass.
    if len(values) > 1:
        values = [lax.complex(*values[:2]), *values[2:]]
    return _call("segment_sum", sums, segments, weights, values, n_quantities=len(sums) - 1)


def _grow(
    name: str,
    bins: Bins | Compact,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: Array,
    thinning: Thinning | None = None,
    *,
    capacity: TreeCapacity,
    **sizes: int,
) -> Grown:
    m = capacity.n_leaves - 1
    splits, children = _splits(m, sizes["n_words"]), Shape((m, 2), np.int32)
    gains, leaves = Shape((m,), weights.dtype), Shape(weights.shape, np.uint16)
    if thinning is not None and not isinstance(bins, Bins):
        bins, thinning = thinning.merge(bins, sizes["n_bins"]), None
    arguments = thinning, gradients, hessians, weights, features, min_leaf_weight, max_depth
    grown = splits, children, gains, leaves
    flags = {"has_hessians": hessians is not None, "has_groups": features.groups is not None}
    flags["is_thinned"] = thinning is not None
    return Grown(*_call_on(bins, name, grown, arguments, **flags, **vars(capacity), **sizes))


grow_tree = functools.partial(_grow, "grow_tree")
# The C++ calls an oblivious tree symmetric.
grow_oblivious = functools.partial(_grow, "grow_symmetric")


def histogram(bins: Bins, rows: RowTerms, slots: Array, *, n_slots: int, n_bins: int) -> Array:
    sums = Shape((n_slots, len(bins.by_column), n_bins, 3), rows.gradients.dtype)
    return _call("histogram", sums, bins, rows, slots, n_bins=n_bins)


def best_split(
    histograms: Array, features: Features, limits: SplitLimits, *, n_words: int
) -> tuple[Splits, Array]:
    n_slots, _, n_bins, _ = histograms.shape
    results = _splits(n_slots, n_words), Shape((n_slots,), histograms.dtype)
    sizes = {"n_bins": n_bins, "n_words": n_words}
    return _call("best_split", results, histograms, features, limits, **sizes)


def partition(bins: Bins, splits: Splits, slots: Array, *, n_bins: int) -> Array:
    sizes = {"n_bins": n_bins, "n_words": splits.left_levels.shape[-1]}
    return _call("partition", Shape(slots.shape, bool), bins, splits, slots, **sizes)


def predict(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    *,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    sums = Shape((values.shape[1], bins.shape[1]), values.dtype)
    sizes = {"n_bins": n_bins, "n_words": splits.left_levels.shape[-1]}
    return _call_on(bins, "predict", sums, splits, children, values, **sizes)


def predict_values(
    values: Array,
    columns: ColumnBins,
    splits: Splits,
    children: Array,
    leaves: Array,
    n_rounds: Array,
    *,
    capacity: TreeCapacity,
) -> Array:
    sums = Shape((leaves.shape[1], values.shape[0]), leaves.dtype)
    sizes = {"n_bins": columns.edges.shape[1] + 1, "n_words": splits.left_levels.shape[-1]}
    flags = {"has_levels": columns.is_categorical is not None}
    arguments = values, columns, splits, children, leaves, n_rounds
    return _call("predict_values", sums, *arguments, **sizes, **flags)


def shap_values(
    bins: Array,
    splits: Splits,
    children: Array,
    values: Array,
    weights: Array,
    rule: Array,
    counts: Array,
    *,
    n_bins: int,
    depth: int,
) -> Array:
    parts = Shape((values.shape[1], *bins.shape), values.dtype)
    arguments = bins, splits, children, values, weights, rule, counts
    sizes = {"n_bins": n_bins, "n_words": splits.left_levels.shape[-1]}
    return _call("shap_values", parts, *arguments, **sizes)


def combine_columns(columns: Array, coef: Array) -> Array:
    return _call("combine_columns", Shape(columns.shape[1:], columns.dtype), columns, coef)


def combine_rows(columns: Array, weights: Array) -> Array:
    return _call("combine_rows", Shape(columns.shape[:1], columns.dtype), columns, weights)


def maximum(values: Array) -> Array:
    return _call("maximum", Shape((), values.dtype), values)


def gram(columns: Array, weights: Array, basis: Array | None = None) -> Array:
    return _call("gram", Shape(2 * columns.shape[:1], columns.dtype), columns, weights, basis)


def row_lengths(columns: Array, basis: Array, middle: Array) -> Array:
    return _call("row_lengths", Shape(columns.shape[1:], columns.dtype), columns, basis, middle)


def invert(matrix: Array) -> Array:
    return _call("invert", Shape(matrix.shape, matrix.dtype), matrix)


def factorise(columns: Array, weights: Array, ridge: Array, tolerance: Array) -> InverseGramFactor:
    matrix, vector, scalar = (Shape(rank * ridge.shape, ridge.dtype) for rank in (2, 1, 0))
    results = matrix, matrix, vector, scalar, Shape((), np.int32)
    return InverseGramFactor(*_call("factorise", results, columns, weights, ridge, tolerance))


def step_from_factor(
    root: Array, sizes: Array, weight: Array, descent: Array, rounding: Array
) -> FactoredStep:
    scalar = Shape((), root.dtype)
    results = Shape(sizes.shape, root.dtype), scalar, scalar
    return FactoredStep(*_call("step_from_factor", results, root, sizes, weight, descent, rounding))


def minimise_quadratic(
    matrix: Array, descent: Array, start: Array, constraints: Constraints
) -> Array:
    return _call(
        "minimise_quadratic",
        Shape(descent.shape, descent.dtype),
        matrix,
        descent,
        start,
        constraints,
    )


def _call(name: str, results: object, *arguments: object, **attributes: int) -> Any:
    """Call the handler `name` on the arguments' leaves. `results` is a pytree of shapes to fill."""
    shapes, structure = jax.tree.flatten(results)
    # An argument that all lanes of a vmap share is not copied for each.
    call = jax.ffi.ffi_call(f"jaxfit_{name}", shapes, vmap_method="expand_dims")
    numbers = {key: np.int64(value) for key, value in attributes.items()}
    return jax.tree.unflatten(structure, call(*jax.tree.leaves(arguments), **numbers))


def _call_on(
    bins: Array | Bins | Compact, name: str, results: object, *arguments: object, **attributes: int
) -> Any:
    """Like `_call`, for a kernel that has a handler for each layout of `bins`."""
    if isinstance(bins, RowBins):
        name, attributes = f"{name}_of_rows", attributes | {"n_columns": bins.p}
    if isinstance(bins, SparseBins):
        name = f"{name}_of_entries"
    return _call(name, results, bins, *arguments, **attributes)


def _splits(n: int, n_words: int) -> Splits:
    """The shapes of `n` nodes' splits."""
    return jax.eval_shape(lambda: Splits.blank((n,), n_words))
