"""Each kernel's contract, and its derivative if it has one."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._kernels import native
from jaxfit._kernels.choice import Kernel, is_native
from jaxfit._kernels.gpu import grower as gpu_grower
from jaxfit._kernels.gpu import passes as gpu_passes
from jaxfit._kernels.reference import grower, predictor, quantiles, sums
from jaxfit._kernels.rows import total
from jaxfit._kernels.tables import Bins, Compact, Features, Grown, Splits, TreeCapacity

_STAGES = grower.Stages(native.histogram, native.best_split, native.partition)
_EDGES = Kernel(quantiles.bin_edges, native.bin_edges, gpu_passes.bin_edges, quantiles.bin_edges)
_BINS = Kernel(quantiles.bin_values, native.bin_values, gpu_passes.bin_values)
_TREE = Kernel(
    grower.grow_tree,
    native.grow_tree,
    gpu_grower.grow_tree,
    functools.partial(grower.grow_tree, stages=_STAGES),
)
_SYMMETRIC_TREE = Kernel(
    grower.grow_symmetric,
    native.grow_symmetric,
    gpu_grower.grow_symmetric,
    grower.grow_symmetric,
)
_PREDICTIONS = Kernel(predictor.predict, native.predict, gpu_passes.predict)
_SUMS = Kernel(sums.segment_sum, native.segment_sum, gpu_passes.segment_sum)
_MEDIAN = Kernel(
    quantiles.select_median, native.select_median, gpu_passes.select_median, quantiles.select_median
)


def bin_edges(values: Array, weights: Array, n_bins: int) -> tuple[Array, Array]:
    """Cut each column of `(n, p)` values at its quantiles under `(n,)` weights.

    A column with fewer than `n_bins` distinct values gets a bin for each. Otherwise a value that
    would fill two bins or more counts as filling one, which leaves the rest to the others.

    Returns:
        edges: `(p, n_bins - 1)`, midway between bins and then +inf.
        spreads: `(p,)` standard deviations, from the quartiles of the bins' largest values.
    """
    return _EDGES(*lax.stop_gradient((values, weights)), n_bins=n_bins)


def bin_values(values: Array, edges: Array) -> Array:
    """The `(p, n)` bins of `(n, p)` values: how many of its column's `edges` lie below each.

    NaN goes to the last bin, which is one past the last edge. Here and in `bin_edges`, a subnormal
    value counts as zero.
    """
    return _BINS(*lax.stop_gradient((values, edges)))


def grow_tree(
    bins: Bins | Compact,
    gradients: Array,
    hessians: Array | None,
    weights: Array,
    features: Features,
    min_leaf_weight: Array,
    max_depth: ArrayLike,
    is_oblivious: Array | None = None,
    *,
    capacity: TreeCapacity,
    **sizes: int,
) -> Grown:
    """Fit `-gradients / hessians` by least squares, with the weights `weights * hessians`.

    All three are `(n,)`, and None stands for hessians of 1. No branch has more splits than the
    scalar `max_depth`, or than the `capacity` allows. If that is `best_first`, the leaf that gains most
    splits next, until the room is full. Gains that differ by rounding alone tie, and the lowest
    feature, then the lowest bin, wins. `sizes` are the table's `n_bins`, and the `n_words` of a set
    of levels.

    If the scalar `is_oblivious`, each level takes the one feature and cut that gain most over all
    its nodes. Each node has its own side for missing values, and its own set of a category's
    levels. One that gains nothing waits for a later level. The room must not be `best_first`,
    nor the bins `Compact`, and the `features` must have no groups. It holds the histograms of a
    whole level at once.
    """
    arguments = lax.stop_gradient((bins, gradients, hessians, weights, features, min_leaf_weight))
    kernel = _TREE._replace(cuda=gpu_grower.grow_best_first) if capacity.best_first else _TREE
    if isinstance(bins, Compact):
        kernel = _TREE._replace(cuda=None)
    given = *arguments, jnp.asarray(max_depth, jnp.int32)

    def free() -> Grown:
        return kernel(*given, capacity=capacity, **sizes)

    if is_oblivious is None:
        return free()
    return lax.cond(is_oblivious, lambda: _SYMMETRIC_TREE(*given, capacity=capacity, **sizes), free)


def predict(
    bins: Array | Compact,
    splits: Splits,
    children: Array,
    values: Array,
    n_bins: int,
    capacity: TreeCapacity,
) -> Array:
    """The `(K, n)` sums of the leaves that `(p, n)` bins reach in `(rounds, K)` trees.

    Rounds are added in order, except by an accelerator's reference. Within `plain_jax` it has
    derivatives for the `values`.
    """
    kernel = _PREDICTIONS._replace(cuda=None) if isinstance(bins, Compact) else _PREDICTIONS
    return kernel(bins, splits, children, values, n_bins=n_bins, capacity=capacity)


def segment_sum(segments: Array, weights: Array, values: Sequence[Array], n: int) -> list[Array]:
    """The `(n,)` sums by uint16 segment of `weights` times each of `values`, and last of `weights`.

    It takes up to three `values`, and has derivatives. No segment affects another's sums, whatever
    it holds, and a row whose segment is `n` or more is left out.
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
    """The median of `(n,)` values repeated by `(n,)` weights, whose total must be positive.

    It is the mean of the weighted quantile function over the middle unit of weight, which extends
    the usual median continuously to fractional weights. It has derivatives.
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
    _, cuts = _MEDIAN(*lax.stop_gradient(primals))
    return jax.jvp(functools.partial(quantiles.median_between, cuts=cuts), primals, tangents)
