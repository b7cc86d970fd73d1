"""Random problems for the kernels."""

import functools
import inspect

import numpy as np

from jaxfit._kernels import Bins, ColumnBins, Features, Pattern, SparseBins, Splits, n_words
from jaxfit._kernels.tables import RowTerms, SplitLimits

N, P, N_BINS = 200, 3, 40


def for_seeds(n):
    """Run a test on `n` values of its `seed`. Its shapes stay fixed, so it compiles once."""

    def decorate(test):
        @functools.wraps(test)
        def looped(**arguments):
            for seed in range(n):
                print(f"{seed = }")  # A failure's output then ends with its seed.
                test(**arguments, seed=seed)

        given = inspect.signature(test).parameters.values()
        looped.__signature__ = inspect.Signature([each for each in given if each.name != "seed"])
        return looped

    return decorate


def as_bins(table):
    """From `(n, p)` bin numbers."""
    table = table.astype(np.uint8)
    return Bins(np.pad(table, ((0, 0), (0, -table.shape[1] % 8))), table.T.copy())


def as_sparse_bins(rng, bins, n_bins=N_BINS):
    """Each column leaves out the bin of some row, though not everywhere. The rest is padding."""
    table = bins.by_column.T
    n_used = np.where(table < n_bins - 1, table + 1, 1).max(axis=0).astype(np.uint8)
    absent = table[rng.integers(len(table))]
    rows, columns = np.nonzero((table != absent) | (rng.random(table.shape) < 0.05))
    starts, spare = np.searchsorted(rows, np.arange(len(table) + 1)), (0, table.size - len(rows))
    pattern = Pattern(starts.astype(np.int32), np.pad(columns, spare).astype(np.int32))
    return SparseBins(pattern, np.pad(table[rows, columns], spare), absent, n_used)


def random_table(rng, n, p, n_bins):
    """Bins that are dense, few or mostly one, with or without missing values."""
    table = rng.integers(0, rng.choice([1, 2, min(7, n_bins - 1), n_bins - 1], p), (n, p))
    table *= rng.random((n, p)) < rng.choice([1, 1, 0.1], (1, p))
    return np.where(rng.random((n, p)) < rng.choice([0, 0, 0.2], (1, p)), n_bins - 1, table)


def random_weights(rng, n):
    kinds = np.ones(n), rng.integers(0, 2, n) * 0.3, rng.integers(0, 4, n), rng.uniform(0, 2, n)
    weights = kinds[rng.integers(len(kinds))]
    weights[0] = weights.max() or 1
    return weights


def plain_features(p, dtype):
    return Features(np.ones((1, p), dtype), np.zeros(p, np.int32), np.zeros(p, bool))


def random_growth(rng, n, p, n_bins, dtype, has_hessians):
    """The arguments of `grow_tree`."""
    table, weights = random_table(rng, n, p, n_bins), random_weights(rng, n).astype(dtype)
    effects = rng.normal(size=(p, n_bins)).cumsum(axis=1)[np.arange(p), table].sum(axis=1)
    gradients = (effects + rng.standard_t(3, n)) * 10 ** rng.uniform(-15, 15)
    gradients = np.where(weights > 0, gradients, np.nan).astype(dtype)
    hessians = rng.uniform(0.1, 3, n).astype(dtype) if has_hessians else None
    is_categorical = rng.random(p) < 0.3
    monotone = (rng.choice([-1, 0, 0, 1], p) * ~is_categorical).astype(np.int32)
    factors = rng.choice([0, 0.5, 1, 1, 1], (1, p)).astype(dtype)
    limits = dtype(rng.choice([0, 1, 5.5])), np.int32(99)
    features = Features(factors, monotone, is_categorical)
    return as_bins(table), gradients, hessians, weights, features, *limits


def with_limits(rng, growth, n_groups=None):
    """The same arguments with other factors for each level, a depth, and groups if asked for."""
    *rows, features, least, _ = growth
    p = len(features.monotone)
    factors = rng.choice([0, 0.5, 1, 1], (3, p)).astype(features.gain_factors.dtype)
    groups = None if n_groups is None else rng.random((n_groups, p)) < 0.5
    features = features._replace(gain_factors=factors, groups=groups)
    return *rows, features, least, np.int32(rng.choice([0, 2, 3, 4, 99, 99, 99]))


def random_splits(rng, shape, p, n_bins, has_levels):
    has_set = has_levels & (rng.random(shape) < 0.3)
    levels = rng.integers(0, 2**32, (*shape, n_words(n_bins) * has_levels), np.uint32)
    cut = np.where(has_set, -1, rng.integers(0, n_bins - 1, shape)).astype(np.int32)
    feature, missing_left = rng.integers(0, p, shape, np.int32), rng.random(shape) < 0.5
    return Splits(feature, cut, missing_left, levels * has_set[..., None])


def goes_left(splits, node, row, n_bins):
    """For one row of bins, at the index `node` of NumPy splits."""
    feature, cut, missing_left, levels = (field[node] for field in splits)
    own = int(row[feature])
    if own == n_bins - 1:
        return bool(missing_left)
    return bool(own <= cut if cut >= 0 else levels[own // 32] >> own % 32 & 1)


def random_children(rng, depth):
    """One tree in breadth-first order, whose branches stop by chance."""
    children, queue = np.full((2**depth - 1, 2), ~0, np.int32), [(0, depth)]
    for node, (first, height) in enumerate(queue):
        for side in 0, 1:
            leaf = first + (side << height - 1)
            children[node, side] = ~leaf
            if height > 1 and rng.random() < 0.8:
                children[node, side] = len(queue)
                queue.append((leaf, height - 1))
    return children


def any_children(rng, n_leaves):
    """One tree of any shape, from a bush to a chain, which may leave nodes to spare."""
    children, queue = np.full((n_leaves - 1, 2), ~0, np.int32), [(0, n_leaves - rng.integers(2))]
    is_chain = rng.random() < 0.5
    for node, (first, end) in enumerate(queue):
        middle = rng.choice([first + 1, end - 1]) if is_chain else rng.integers(first + 1, end)
        for side, span in enumerate([(first, middle), (middle, end)]):
            children[node, side] = ~span[0] if span[1] - span[0] == 1 else len(queue)
            queue += [span] * int(span[1] - span[0] > 1)
    return children


def leaf_of(splits, children, row, n_bins):
    node = 0
    while node >= 0:
        node = children[node, 1 - goes_left(splits, node, row, n_bins)]
    return ~node


def sound_arguments(rng, dtype, n=N):
    """For each kernel, by its name."""
    bins, gradients, hessians, weights, features, least, _ = growth = random_growth(
        rng, n, P, N_BINS, dtype, has_hessians=True
    )
    values, slots = rng.normal(size=(n, P)).astype(dtype), rng.integers(0, 3, n, np.int32)
    trees = random_splits(rng, (1, 1, 7), P, N_BINS, True), random_children(rng, 3)[None, None]
    columns, ones = values.T, np.ones(P, dtype)
    square, leaves = columns @ values, np.ones((1, 1, 8), dtype)
    edges, counts = np.sort(rng.normal(size=(P, N_BINS - 1))).astype(dtype), np.int32([n, P, 1])
    return {
        "combine_columns": (columns, ones),
        "combine_rows": (columns, weights),
        "gram": (columns, weights, square),
        "row_lengths": (columns, square, square),
        "invert": (square,),
        "maximum": (weights,),
        "step_from_factor": (square, ones, weights[0], values[0], np.asarray(1e-5, dtype)),
        "factorise": (columns, weights, ones, np.asarray(1e-5, dtype)),
        "minimise_quadratic": (square, 500 * values[0], 0 * ones, (50 * ones, -ones, ones)),
        "bin_edges": (values, weights),
        "bin_values": (values, edges),
        "select_median": (values[:, 0], weights),
        "segment_sum": (slots.astype(np.uint16), weights, [gradients]),
        "grow_tree": growth,
        "grow_oblivious": growth,
        "histogram": (bins, RowTerms(gradients, hessians, weights), slots),
        "best_split": (rng.random((2, P, N_BINS, 3), dtype), features, SplitLimits(*[least] * 3)),
        "partition": (bins, random_splits(rng, (3,), P, N_BINS, True), slots),
        "predict": (bins.by_column, *trees, leaves),
        "predict_values": (values, ColumnBins(ones, edges, ones > 0), *trees, leaves, counts[2]),
    }


def spoiled(rng, array):
    """With some of its entries replaced by random bits, or by extreme numbers."""
    array = np.asarray(array)
    junk = np.frombuffer(rng.bytes(array.nbytes), array.dtype).reshape(array.shape)
    if array.dtype.kind == "f" and rng.random() < 0.7:
        info = np.finfo(array.dtype)
        extremes = [np.nan, np.inf, -np.inf, info.max, -info.max, info.tiny, 1e-40, 0, -1]
        junk = rng.choice(rng.choice(extremes, 2), array.shape).astype(array.dtype)
    return np.where(rng.random(array.shape) < rng.choice([0, 0, 0.02, 0.5, 1]), junk, array)
