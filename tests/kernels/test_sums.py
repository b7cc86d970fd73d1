"""Histograms and sums by segment, against NumPy in extended precision."""

import jax
import numpy as np
import pytest
from kernel_tools import as_bins, for_seeds, random_table, random_weights

from jaxfit._kernels import native, segment_sum
from jaxfit._kernels.choice import is_native, reference_of
from jaxfit._kernels.reference import grower
from jaxfit._kernels.tables import RowTerms

slow = pytest.mark.slow
segment_sums = jax.jit(segment_sum, static_argnums=3)


@jax.jit(static_argnums=(3, 4))
def histograms(bins, rows, slots, n_slots, n_bins):
    sizes = {"n_slots": n_slots, "n_bins": n_bins}
    return (native if is_native() else grower).histogram(bins, RowTerms(*rows), slots, **sizes)


def assert_sums(found, cells, terms, quantum=0):
    """Each cell must be right to the rounding of its own rows, bar a `quantum` for each."""
    is_inside, eps = (cells >= 0) & (cells < found.size), np.finfo(found.dtype).eps
    exact, size = np.zeros((2, found.size), np.longdouble)
    np.add.at(exact, cells[is_inside], terms[is_inside])
    np.add.at(size, cells[is_inside], np.abs(terms[is_inside]))
    floor = quantum * np.bincount(cells[is_inside], minlength=found.size)
    assert (np.abs(found.ravel() - exact) <= 16 * eps * size + floor).all()


def check_histograms(table, rows, slots, n_slots, n_bins):
    found = np.asarray(histograms(as_bins(table), rows, slots, n_slots, n_bins))
    gradients, hessians, weights = (values.astype(np.longdouble) for values in rows)
    for j, column in enumerate(table.T):
        for lane, values in enumerate([gradients, 1, hessians]):
            # The native sums are integers, of which the largest possible has 60 bits.
            quantum = is_native() * 2.0**-59 * weights.sum() * np.abs(values).max()
            assert_sums(found[:, j, :, lane], slots * n_bins + column, weights * values, quantum)


@pytest.mark.parametrize(
    ("n", "p", "n_bins"), [(7, 1, 3), pytest.param(9001, 67, 100, marks=slow)], ids=str
)
@for_seeds(5)
def test_histograms(dtype, method, n, p, n_bins, seed):
    rng = np.random.default_rng(seed)
    rows = 1e-20 * rng.normal(size=n), 1e20 * rng.uniform(0.1, 1, n), random_weights(rng, n)
    rows, slots = tuple(values.astype(dtype) for values in rows), rng.integers(-1, 5, n, np.int32)
    check_histograms(random_table(rng, n, p, n_bins), rows, slots, 3, n_bins)


@slow
def test_a_large_root_histogram(rng, method):
    n = 2**19 + 5
    rows = tuple(np.float32([rng.normal(size=n), rng.random(n), rng.random(n)]))
    check_histograms(rng.integers(0, 200, (n, 3)), rows, np.zeros(n, np.int32), 1, 200)


@slow
def test_small_gradients_survive_beside_huge_ones(rng, method):
    table, gradients = rng.integers(1, 256, (9001, 1)), rng.standard_cauchy(9001)
    table[0], gradients[0] = 0, 1e7
    rows = tuple(np.float32([gradients, np.ones(9001), np.ones(9001)]))
    check_histograms(table, rows, np.zeros(9001, np.int32), 1, 256)


@slow
def test_more_rows_in_one_bin_than_float32_counts(method):
    n = 2**24 + 2**20
    # The largest value below a power of two fills every limb.
    ones, gradients = np.ones(n, np.float32), np.full(n, -np.nextafter(np.float32(1), 0))
    bins = as_bins(np.zeros((n, 1), np.uint8))
    found = histograms(bins, (gradients, ones, ones), np.zeros(n, np.int32), 1, 3)[0, 0]
    assert found[:, 1].tolist() == [n, 0, 0]
    np.testing.assert_allclose(found[:, 0], [-n, 0, 0], rtol=1e-6)


@pytest.mark.parametrize("name", [None, "gpu"], ids=["native", "gpu"])
def test_fixed_point_sums_do_not_depend_on_the_order(rng, name):
    table, rows = rng.integers(0, 4, (255, 1)), np.float32(rng.uniform(0, 1, (3, 255)) ** 9)
    with reference_of(name):
        first, second = (
            histograms(as_bins(table[order]), tuple(rows[:, order]), np.zeros(255, int), 1, 256)
            for order in (np.arange(255), rng.permutation(255))
        )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("n_values", range(4))
@for_seeds(5)
def test_segment_sums(dtype, any_method, n_values, seed):
    rng, n = np.random.default_rng(seed), 1003
    segments, weights = rng.integers(0, 9, n, np.uint16), random_weights(rng, n).astype(dtype)
    values = list(rng.standard_cauchy((n_values, n)).astype(dtype))
    found = segment_sums(segments, weights, values, 7)
    for sums, own in zip(found, [*values, 1], strict=True):
        assert_sums(np.asarray(sums), segments, weights.astype(np.longdouble) * own)


def test_segments_do_not_spoil_one_another(rng, any_method):
    values, segments = rng.normal(size=500).astype(np.float32), rng.integers(0, 5, 500, np.uint16)
    values[:3], segments[:3] = [1e30, np.inf, np.nan], [0, 1, 2]
    found, _ = segment_sums(segments, np.ones_like(values), [values], 6)
    np.testing.assert_allclose(found, np.bincount(segments, values, 6), 1e-4)


@pytest.mark.parametrize("n_segments", [1, 7])
@pytest.mark.extended
def test_segment_sums_stay_accurate(rng, any_method, n_segments):
    # Added one at a time, this many equal values lose three digits.
    weights = np.full(1_000_001, 0.1, np.float32)
    segments = rng.integers(0, n_segments, len(weights), np.uint16)
    (found,) = segment_sums(segments, weights, [], n_segments)
    np.testing.assert_allclose(found, np.bincount(segments, weights), rtol=1e-5)


def test_segment_sums_have_derivatives(rng, any_method):
    segments, (weights, values) = rng.integers(0, 3, 20, np.uint16), rng.random((2, 20), np.float32)

    def second(weights, values):
        return segment_sum(segments, weights, [values], 3)[0][1]

    found = jax.jit(jax.grad(second, (0, 1)))(weights, values)
    np.testing.assert_array_equal(found, [values * (segments == 1), weights * (segments == 1)])
