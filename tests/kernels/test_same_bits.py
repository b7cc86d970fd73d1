"""The native kernels give the same bits on any number of threads, and at any vector width.

XLA sizes its pool once, so each setting runs this file in a process of its own.
"""

import hashlib
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from kernel_tools import as_sparse_bins, random_growth, with_limits

import jaxfit
from jaxfit import _kernels


def results():
    for seed, (n, p) in enumerate([(150_000, 9), (150_000, 9), (9000, 150), (9000, 150)] * 2):
        rng, dtype = np.random.default_rng(seed), np.float64 if seed == 7 else np.float32
        bins, _, _, weights, *_ = growth = random_growth(rng, n, p, 256, dtype, seed % 2)
        capacity = _kernels.TreeCapacity(64, best_first=seed in (2, 4, 5))
        growth = (*with_limits(rng, growth, 3)[:-1], 99) if seed == 5 else growth
        X = rng.standard_cauchy((n, p)).astype(dtype)
        with jax.enable_x64(dtype is np.float64):
            tree = _kernels.grow_tree(*growth, capacity=capacity, n_bins=256, n_words=8)
            sums = _kernels.segment_sum(tree.leaves, weights, [X[:, 0], X[:, 1]], 64)
            forest = jax.tree.map(lambda a: np.asarray(a)[None, None], (*tree[:2], sums[0]))
            edges = _kernels.bin_edges(X, weights, 256)
            yield tree, sums, edges, _kernels.bin_values(X, edges[0])
            yield _kernels.predict(bins.by_column, *forest, 256, capacity)
            with jax.enable_x64(True):
                values, rule = np.float64(forest[2]), np.array([[0.2, 0.7], [0.5, 0.5]])
                arguments = *forest[:2], values, abs(values), rule, np.int32([n, p, 1])
                parts = np.asarray(_kernels.shap_values(bins.by_column, *arguments, 256, 63))
            yield parts
            entries = as_sparse_bins(rng, bins, 256)
            yield _kernels.grow_tree(entries, *growth[1:], capacity=capacity, n_bins=256, n_words=8)
            yield _kernels.select_median(X[:, 0], weights)
            columns, basis = X.T[:8], X[:8, :8]
            yield _kernels.gram(columns, weights, basis), _kernels.combine_rows(columns, weights)
            yield _kernels.row_lengths(columns, basis, basis)
    X = np.random.default_rng(0).normal(size=(100_000, 8))
    yield jaxfit.fit_boosting(X, np.sin(X).sum(axis=1), n_trees=5).predict(X)


@pytest.mark.slow
@pytest.mark.usefixtures("users_compiler")
def test_native_threads_and_widths_change_no_bit():
    digests = set()
    for n_threads, bits in (1, 512), (2, 128), (13, 256):
        variables = {"PJRT_NPROC": str(n_threads), "JAXFIT_VECTOR_BITS": str(bits)}
        output = subprocess.check_output([sys.executable, __file__], env=os.environ | variables)
        digests.add(output.strip())
    assert [len(digest) for digest in digests] == [64]


if __name__ == "__main__":
    arrays = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(list(results())))
    print(hashlib.sha256(b"".join(arrays)).hexdigest())
