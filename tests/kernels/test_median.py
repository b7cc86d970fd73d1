"""The weighted median, against NumPy."""

import jax
import numpy as np
import pytest
from kernel_tools import for_seeds, random_weights

from jaxfit._kernels import select_median
from jaxfit._kernels.reference.quantiles import ordered_bits

SHAPE = (300, 12)
medians = jax.jit(jax.vmap(select_median))

VALUES = {
    "normal": lambda rng: rng.normal(size=SHAPE),
    "ties": lambda rng: rng.integers(-2, 3, SHAPE),
    "signed zeros": lambda rng: rng.choice([-0.0, 0.0, 1.0, -1.0], SHAPE),
    "many magnitudes": lambda rng: rng.normal(size=SHAPE) * 10 ** rng.uniform(-25, 30, SHAPE),
}


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("most", [1, 3, 1000])
def test_integer_weights_are_repeats(rng, dtype, kernels, kind, most):
    values = VALUES[kind](rng).astype(dtype)
    counts = rng.integers(0, most + 1, SHAPE)
    counts[:, 0] += counts.sum(axis=1) == 0
    repeated = [np.sort(row.repeat(count)) for row, count in zip(values, counts, strict=True)]
    middles = np.array([row[[(len(row) - 1) // 2, len(row) // 2]] for row in repeated])
    values[counts == 0] = rng.choice([np.nan, np.inf, -np.inf], (counts == 0).sum())
    found = medians(values, counts.astype(dtype))
    # The two middle values may nearly cancel, so the rounding is relative to their size.
    rounding = 2 * np.finfo(dtype).eps * np.abs(middles).max(axis=1)
    assert np.all(np.abs(found - middles.mean(axis=1)) <= rounding)


def by_definition(values, weights):
    """The mean of the quantile function over the middle unit of weight."""
    order = np.argsort(values)
    ends = np.concatenate([[0], np.cumsum(weights[order], dtype=np.float64)])
    shares = np.diff(np.clip(ends, ends[-1] / 2 - 0.5, ends[-1] / 2 + 0.5))
    return np.average(values[order], weights=shares)


@pytest.mark.parametrize("kind", ["normal", "ties"])
@pytest.mark.parametrize("largest", [0.05, 0.5, 3])
def test_fractional_weights(rng, dtype, kernels, kind, largest):
    values, weights = VALUES[kind](rng).astype(dtype), rng.uniform(0, largest, SHAPE).astype(dtype)
    expected = list(map(by_definition, values, weights))
    np.testing.assert_allclose(medians(values, weights), expected, atol=50 * np.finfo(dtype).eps)


def test_weights_too_large_to_resolve_one_row(rng, kernels):
    values = np.sort(rng.normal(size=SHAPE).astype(np.float32))
    order = rng.permutation(SHAPE[1])
    weights = np.ones(SHAPE, np.float32) * 10 ** rng.uniform(6, 30, (SHAPE[0], 1))
    found = np.asarray(medians(values[:, order], weights.astype(np.float32)))
    assert np.all((values[:, 5] - 1e-6 <= found) & (found <= values[:, 6] + 1e-6))


def test_derivatives_match_finite_differences(float64, rng, kernels):
    point, direction = rng.uniform(0.1, 0.6, (2, *SHAPE)), rng.normal(size=(2, *SHAPE))
    gradient = jax.jit(jax.grad(lambda point: medians(*point).sum()))(point)
    change = medians(*(point + 1e-8 * direction)) - medians(*(point - 1e-8 * direction))
    np.testing.assert_allclose((gradient * direction).sum(axis=(0, 2)), change / 2e-8, atol=1e-6)


def test_ordered_bits_sort_as_the_floats(dtype):
    info = np.finfo(dtype)
    positive = np.array([info.tiny, 1, 1 + info.eps, info.max, np.inf], dtype)
    bits = np.asarray(ordered_bits(np.concatenate([-positive[::-1], [dtype(0)], positive])))
    assert (bits[:-1] < bits[1:]).all()
    assert ordered_bits(np.array(-0.0, dtype)) == bits[5]


@for_seeds(25)
@pytest.mark.extended
def test_long_columns_whatever_a_sample_of_them_shows(dtype, kernels, seed):
    rng, n = np.random.default_rng(seed), 40_000
    values = rng.normal(size=n).round(rng.choice([0, 2, 9])).astype(dtype)
    values = np.sort(values) if rng.random() < 0.3 else values
    weights = (4 * random_weights(rng, n)).round() / 4
    weights[rng.integers(n)] = rng.choice([1, n // 2, 4 * n])
    found = medians(values[None], weights[None].astype(dtype))
    np.testing.assert_allclose(found, by_definition(values, weights), atol=8 * np.finfo(dtype).eps)
