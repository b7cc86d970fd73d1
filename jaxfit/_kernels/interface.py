"""The kernels of boosting, with what each computes: binning, trees, segment sums and medians.

Each function here picks an implementation, and gives it a derivative if it has one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._kernels import native
from jaxfit._kernels.choice import Kernel, is_native
from jaxfit._kernels.gpu import grower as gpu_grower
from jaxfit._kernels.gpu import passes as gpu_passes
from jaxfit._kernels.platforms import portable
from jaxfit._kernels.reference import grower, predictor, quantiles, shapley, sums
from jaxfit._kernels.rows import total
from jaxfit._kernels.tables import (
    Bins,
    ColumnBins,
    Compact,
    Features,
    Grown,
    Splits,
    Thinning,
    TreeCapacity,
    computed_once,
    with_unlisted_missing,
)


def _merging_first(grow: Callable[..., Grown]) -> Callable[..., Grown]:
    """`grow`, with a `Thinning` or None as a last argument, which the native kernels take too."""

    @functools.wraps(grow)
    def thinned(bins: Bins | Compact, *arguments: Any, **sizes: Any) -> Grown:
        *others, thinning = arguments
        merged = bins if thinning is None else thinning.merge(bins, sizes["n_bins"])
        return grow(merged, *others, **sizes)

    return thinned


def _checking_levels(search: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """`search`, with `is_categorical` as a last argument, which the native kernel takes too."""

    @functools.wraps(search)
    def checked(values: Array, edges: Array, is_categorical: Array | None) -> Array:
        return with_unlisted_missing(search(values, edges), values, edges, is_categorical)

    return checked


_STAGES = grower.Stages(
    histogram=native.histogram, best_split=native.best_split, partition=native.partition
)
_EDGES = Kernel(
    reference=quantiles.bin_edges,
    cpu=native.bin_edges,
    cuda=gpu_passes.bin_edges,
    cpu_on_mesh=quantiles.bin_edges,
)
_BINS = Kernel(
    reference=_checking_levels(quantiles.bin_values),
    cpu=native.bin_values,
    cuda=_checking_levels(gpu_passes.bin_values),
)
_TREE = Kernel(
    reference=_merging_first(grower.grow_tree),
    cpu=native.grow_tree,
    cuda=_merging_first(gpu_grower.grow_tree),
    cpu_on_mesh=_merging_first(functools.partial(grower.grow_tree, stages=_STAGES)),
)
_LEAFWISE_TREE = _TREE._replace(cuda=_merging_first(gpu_grower.grow_best_first))
_OBLIVIOUS_TREE = Kernel(
    reference=_merging_first(grower.grow_oblivious),
    cpu=native.grow_oblivious,
    cuda=_merging_first(gpu_grower.grow_oblivious),
    cpu_on_mesh=_merging_first(grower.grow_oblivious),
)
_PREDICTIONS = Kernel(reference=predictor.predict, cpu=native.predict, cuda=gpu_passes.predict)
_SHAP_VALUES = Kernel(reference=shapley.shap_values, cpu=native.shap_values)
_SUMS = Kernel(reference=sums.segment_sum, cpu=native.segment_sum, cuda=gpu_passes.segment_sum)
_MEDIAN = Kernel(
    reference=quantiles.select_median,
    cpu=native.select_median,
    cuda=gpu_passes.select_median,
    cpu_on_mesh=quantiles.select_median,
)


def bin_edges(values: Array, weights: Array, n_bins: int) -> tuple[Array, Array]:
    """Cut each column of `(n, p)` values at its quantiles under `(n,)` weights.

    A column with fewer than `n_bins` distinct values gets a bin for each. Otherwise a value that
    would fill two bins or more counts as filling one, which leaves more bins for the other values.

    Returns:
        edges: `(p, n_bins - 1)`, midway between neighbouring bins. Unused edges are +inf.
        spreads: `(p,)` robust standard deviations, from the quartiles of the bins' largest values.
    """
    return _EDGES(*lax.stop_gradient((values, weights)), n_bins=n_bins)


def bin_values(values: Array, edges: Array, is_categorical: Array | None = None) -> Array:
    """The `(p, n)` bins of `(n, p)` values: how many of its column's `edges` lie below each.

    NaN goes to the last bin, which is one past the last edge. Here and in `bin_edges`, a subnormal
    value counts as zero. The `(p,)` flags are those of `ColumnBins`.
    """
    return _BINS(*lax.stop_gradient((values, edges, is_categorical)))


def grow_tree(
    bins: Bins | Compact,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: ArrayLike,
    is_oblivious: Array | None = None,
    thinning: Thinning | None = None,
    *,
    capacity: TreeCapacity,
    **sizes: int,
) -> Grown:
    """Grow a tree that fits `-gradients / hessians` by least squares.

    The rows are weighted by `weights * hessians`. Gains that differ only by rounding are tied, and
    then the lowest feature wins, and the lowest bin.

    Args:
        bins: the binned table.
        gradients: `(n,)`.
        hessians: `(n,)`, or None for ones.
        weights: `(n,)`. A row of weight zero is ignored, but still gets a leaf.
        features: how each column may be split.
        min_leaf_weight: the least sum of `weights` in a leaf.
        max_depth: a scalar limit on the depth, which may be traced.
        is_oblivious: a scalar flag, or None for a tree that never is. In an oblivious tree, each
            level takes the one feature and cut that gain most over all its nodes. Each node still
            has its own side for missing values and its own set of a category's levels, and one that
            would gain nothing waits for a later level. It needs a depthwise `capacity`, `Bins` and
            no interaction groups, and holds a whole level's histograms at once.
        thinning: the cuts to choose among, or None for all.
        capacity: the size of the tree. If it is `best_first`, the leaf that gains most splits next,
            until the tree has `n_leaves`. Otherwise the tree grows depthwise.
        sizes: the table's `n_bins`, and the `n_words` of a set of levels.
    """
    arguments = lax.stop_gradient((bins, gradients, hessians, weights, features, min_leaf_weight))
    kernel = _LEAFWISE_TREE if capacity.best_first else _TREE
    if isinstance(bins, Compact):
        kernel = _TREE._replace(cuda=None)
    inputs = *arguments, jnp.asarray(max_depth, jnp.int32), thinning

    def ordinary() -> Grown:
        return kernel(*inputs, capacity=capacity, **sizes)

    def oblivious() -> Grown:
        return _OBLIVIOUS_TREE(*inputs, capacity=capacity, **sizes)

    grown = ordinary() if is_oblivious is None else lax.cond(is_oblivious, oblivious, ordinary)
    if thinning is None:
        return grown
    return grown._replace(splits=thinning.in_original_bins(grown.splits, sizes["n_bins"]))


def predict(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    """The `(K, n)` sums of the leaf `values` that `(p, n)` bins reach in `(rounds, K)` trees.

    Rounds are added in order, except by the reference on an accelerator. It has derivatives in
    `values`.
    """
    kernel = _PREDICTIONS._replace(cuda=None) if isinstance(bins, Compact) else _PREDICTIONS
    return _differentiable(kernel, bins, splits, children, values, n_bins=n_bins, capacity=capacity)


def predict_values(
    values: Array,
    columns: ColumnBins,
    splits: Splits,
    children: Array,
    leaves: Array,
    n_rounds: Array,
    capacity: TreeCapacity,
) -> Array:
    """`predict` for `(n, p)` values that are not yet binned.

    The native kernel bins a block of rows at a time, and only in the columns that the trees use.
    It skips the rounds past the int32 `n_rounds`, which must hold zeros in `leaves`. It has
    derivatives in `leaves`.
    """
    kernel = Kernel(reference=_bin_and_predict, cpu=native.predict_values)
    table = lax.stop_gradient((values, columns))
    return _differentiable(kernel, *table, splits, children, leaves, n_rounds, capacity=capacity)


def _bin_and_predict(
    values: Array,
    columns: ColumnBins,
    splits: Splits,
    children: Array,
    leaves: Array,
    n_rounds: Array,
    *,
    capacity: TreeCapacity,
) -> Array:
    centres, edges, is_categorical = columns
    bins = bin_values(values - centres[None], edges, is_categorical)
    return predict(bins, splits, children, leaves, edges.shape[1] + 1, capacity)


def _differentiable(kernel: Kernel, *arguments: object, **sizes: object) -> Array:
    """Call a kernel, and give its result the derivatives of its reference."""
    if not is_native():
        return kernel(*arguments, **sizes)
    reference, is_portable = functools.partial(kernel.reference, **sizes), portable.value

    @jax.custom_jvp
    def call(*arguments: object) -> Array:
        with portable(is_portable):
            return kernel(*arguments, **sizes)

    @call.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        # The rule may be traced after the caller's settings have lapsed.
        with portable(is_portable), jax.numpy_dtype_promotion("standard"):
            return call(*primals), jax.jvp(reference, primals, tangents)[1]

    return call(*arguments)


def shap_values(
    bins: Array,
    splits: Splits,
    children: Array,
    values: Array,
    weights: Array,
    rule: Array,
    counts: Array,
    n_bins: int,
    depth: int,
) -> Array:
    """The `(K, p, n)` SHAP values of `(rounds, K)` trees for `(p, n)` bins, all in float64.

    At a split on a column that is left out, the branches are averaged by their training weights.

    Args:
        bins: uint8.
        splits: those of the trees.
        children: those of the trees.
        values: the leaves' values.
        weights: the leaves' training weights.
        rule: `(2, q)` points between 0 and 1, and their weights. The values are exact if it
            integrates a polynomial whose degree is one less than the most columns on a branch.
        counts: `(3,)` int32, how many of the rows, the columns and the rounds are not padding. The
            results for padding are meaningless.
        n_bins: that of the table.
        depth: at least the number of splits on the longest branch.
    """
    arguments = bins, splits, children, values, weights, rule, counts
    return _SHAP_VALUES(*arguments, n_bins=n_bins, depth=depth)


def segment_sum(segments: Array, weights: Array, values: Sequence[Array], n: int) -> list[Array]:
    """Weighted sums of up to three `values` over the rows of each of `n` uint16 segments.

    It gives an `(n,)` array for each of `values`, and a last one with the sums of the `weights`. A
    row whose segment is `n` or more is left out. A huge or non-finite value affects only its own
    segment. It has derivatives.
    """
    kernel = _segment_sum if is_native() else sums.segment_sum
    return total(kernel(segments, weights, list(values), n))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _segment_sum(segments: Array, weights: Array, values: list[Array], n: int) -> list[Array]:
    return _SUMS(segments, weights, values, n=n)


@_segment_sum.defjvp
def _(n: int, primals: tuple, tangents: tuple) -> tuple:
    return jax.jvp(functools.partial(sums.segment_sum, primals[0], n=n), primals[1:], tangents[1:])


def select_median(values: Array, weights: Array) -> Array:
    """The weighted median of `(n,)` values, under `(n,)` weights with a positive sum.

    With whole weights it is the usual median of the values, each repeated by its weight. In general
    it is the mean of the weighted quantile function over the middle unit of weight, which is
    continuous in the weights. It has derivatives.
    """
    weights = weights.astype(values.dtype)
    if not is_native():
        return quantiles.select_median(values, weights)[0]
    return _select_median(values, weights)


@jax.custom_jvp
def _select_median(values: Array, weights: Array) -> Array:
    return _MEDIAN(values, weights)[0]


@_select_median.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    values, weights = primals
    primals = computed_once(values), weights
    _, cuts = _MEDIAN(*lax.stop_gradient(primals))
    return jax.jvp(functools.partial(quantiles.median_between, cuts=cuts), primals, tangents)
