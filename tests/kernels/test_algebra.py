"""The kernels for linear fits, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference_kernels import plain_jax

from jaxfit import _kernels
from jaxfit._kernels import Constraints, centring


def run(kernel, *arguments):
    return jax.device_get(jax.jit(lambda *own: kernel(*own))(*arguments))


@pytest.mark.parametrize(
    ("k", "n"),
    [(1, 1), (7, 9001), *(pytest.param(k, 241, marks=pytest.mark.slow) for k in (21, 32))],
)
def test_products(rng, kernels, dtype, k, n):
    shapes = (k, n), n, k, (k, k), (k, k)
    given = [rng.normal(size=shape).astype(dtype) for shape in shapes]

    def products(columns, weights, coef, basis, middle):
        return (
            _kernels.combine_columns(columns, coef),
            _kernels.combine_rows(columns, weights),
            _kernels.gram(columns, weights),
            _kernels.gram(columns, weights, basis),
            _kernels.row_lengths(columns, basis, middle),
            _kernels.invert(middle),
        )

    X, w, coef, basis, middle = (own.astype(float) for own in given)
    Z = basis.T @ X
    exact = coef @ X, X @ w, X * w @ X.T, Z * w @ Z.T, (middle @ Z * Z).sum(axis=0)
    for found, expected in zip(run(products, *given), [*exact, np.linalg.inv(middle)], strict=True):
        assert np.abs(found - expected).max() <= 300 * np.finfo(dtype).eps * np.abs(expected).max()


def test_padding_changes_no_result(rng, kernels, dtype):
    k, n = 5, 700
    columns, weights = rng.normal(size=(k, n)).astype(dtype), rng.random(n).astype(dtype)
    columns[3] = columns[1] - columns[2]

    def results(columns, weights):
        factor = _kernels.factorise(columns, weights, jnp.zeros(len(columns), dtype))
        whitened = _kernels.gram(columns, weights, factor.root)
        inverse = _kernels.invert(whitened + jnp.diag(~factor.kept))
        descent = _kernels.combine_rows(columns, weights**2)
        step = _kernels.step_from_factor(factor, descent, jnp.zeros((), dtype))
        fitted = _kernels.combine_columns(columns, step.direction * step.length)
        lengths = _kernels.row_lengths(columns, factor.root, inverse)
        return factor.rank, _kernels.select_median(fitted, weights), fitted[:n], lengths[:n]

    padded = np.pad(columns, ((0, 28), (0, 1348))), np.pad(weights, (0, 1348))
    rank, median, fitted, lengths = run(results, *padded)
    A = columns[[0, 1, 2, 4]].T.astype(float)
    hat = A @ np.linalg.inv(A.T * weights @ A) @ A.T
    slack = 300 * np.finfo(dtype).eps
    assert rank == 4
    np.testing.assert_allclose(fitted, hat @ weights**2, atol=slack)
    np.testing.assert_allclose(lengths, np.diag(hat), atol=slack)
    np.testing.assert_allclose(median, run(_kernels.select_median, fitted, weights), atol=slack)


def test_the_maximum(rng, kernels, dtype):
    values = rng.normal(size=(3, 301)).astype(dtype)
    values[1] -= 10
    values[2] = -np.inf
    np.testing.assert_array_equal(run(jax.vmap(_kernels.maximum), values), values.max(axis=1))


@pytest.mark.parametrize("given", [np.float32, np.float64, np.int16])
def test_centring_gives_numpys_bits_in_any_layout(rng, dtype, given):
    table = (100 * rng.normal(size=(700, 6))).astype(given)
    weights = (np.arange(700) % 7 > 0).astype(dtype)
    if given is not np.int16:
        table[0, 0], table[1, 1], table[2, 2] = np.nan, np.nan, -np.inf
    layouts = (
        table,
        np.asfortranarray(table),
        table[::-1, ::-2],
        np.broadcast_to(table[5], (700, 6)),
    )
    for X in layouts:
        centres = rng.normal(size=(2, X.shape[1])).astype(dtype)
        found, expected = np.ones((2, X.shape[1], 710), dtype)
        np.testing.assert_array_equal(
            _kernels.centre_columns(X, weights, centres, found[:, 3:703]),
            centring.reference(X, weights, centres, expected[:, 3:703]),
        )
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(ValueError, match="wrong shape"):
        _kernels.centre_columns(X, weights, centres, found)


def test_a_factorisation_inverts_what_the_columns_determine(rng, stages, dtype):
    one, x, z, noise = np.ones(200), *rng.normal(size=(3, 200))
    tables = (
        [one, x, z, noise],
        [one, x, x + noise / 300, z],
        [one, x, z, x - z],
        [one, x, z, 0 * x],
    )
    tables, weights = np.array(tables, dtype), rng.random(200).astype(dtype)
    metrics = run(
        jax.vmap(_kernels.factorise, (0, None, None)), tables, weights, np.zeros(4, dtype)
    )
    assert metrics.root.any(axis=1).sum(axis=1).tolist() == metrics.rank.tolist() == [4, 4, 3, 3]
    slack = 10 * np.finfo(dtype).eps ** (2 / 3)
    for X, root, projector, sizes, total, _ in zip(tables.astype(float), *metrics, strict=True):
        whitened = root.T @ X
        np.testing.assert_allclose(
            whitened * weights @ whitened.T, np.diag(root.any(axis=0)), atol=slack
        )
        np.testing.assert_allclose(projector.T @ X, X, atol=slack)
        np.testing.assert_allclose(sizes**2 * total, X**2 @ weights, rtol=slack)


def test_only_the_collinear_lanes_of_a_vmap_are_decomposed(rng, monkeypatch):
    tables, weights = rng.normal(size=(20, 16, 3, 30)), rng.random((16, 30))
    tables[7, 5, 2] = tables[7, 5, 1]
    decomposed, eigh = [], jnp.linalg.eigh

    def watched(matrix):
        jax.debug.callback(decomposed.append, matrix)
        return eigh(matrix)

    monkeypatch.setattr(jnp.linalg, "eigh", watched)
    lanes = jax.vmap(jax.vmap(_kernels.factorise, (0, 0, None)), (0, None, None))
    with plain_jax():
        ranks = run(lanes, tables, weights, np.zeros(3)).root.any(axis=2).sum(axis=2)
    assert np.argwhere(ranks != 3).tolist() == [[7, 5]]
    # Two for each lane of one batch.
    assert len(decomposed) == 2 * 10


def test_indicators_of_a_rare_first_level_need_no_decomposition(monkeypatch):
    codes = np.append(0, np.arange(2000) % 39 + 1)
    columns = np.r_[np.ones((1, 2001)), codes == np.arange(1, 40)[:, None]].astype(np.float32)
    monkeypatch.setattr(jnp.linalg, "eigh", lambda matrix: (matrix[0] * np.nan, matrix * np.nan))
    factor = run(_kernels.factorise, columns, np.ones(2001, np.float32), np.zeros(40, np.float32))
    whitened = factor.root.T.astype(float) @ columns
    np.testing.assert_allclose(whitened @ whitened.T, np.eye(40), atol=1e-5)


def test_a_decomposition_that_fails_to_converge_is_tried_on_the_transpose(rng, monkeypatch):
    columns, svd, factors = rng.normal(size=(3, 30)), jnp.linalg.svd, iter([np.nan, 1])
    columns[2] = columns[1]
    monkeypatch.setattr(jnp.linalg, "svd", lambda matrix: svd(matrix * next(factors)))
    with plain_jax():
        factor = run(_kernels.factorise, columns, np.ones(30), np.zeros(3))
    whitened = factor.root.T @ columns
    np.testing.assert_allclose(whitened @ whitened.T, np.diag([1, 1, 0]), atol=1e-5)


def test_a_quadratics_minimum_meets_the_conditions_of_optimality(rng, stages, dtype):
    m, k = 30, 25
    X = rng.normal(size=(m, k, 20)) + rng.normal(size=(m, 1, 20))
    matrix, pull = X @ X.mT + np.eye(k) / 10, 20 * rng.normal(size=(m, k))
    lower, upper = (side * rng.choice([0, 0.3, np.inf], (m, k)) for side in (-1, 1))
    l1, start = rng.choice([0, 5, 20], (m, k)), np.clip(rng.normal(size=(m, k)), lower, upper)
    given = matrix, pull, start, l1, lower, upper = [
        own.astype(dtype) for own in (matrix, pull, start, l1, lower, upper)
    ]
    x = run(jax.vmap(_kernels.minimise_quadratic), *given[:3], Constraints(*given[3:]))

    left = pull - (matrix @ (x.astype(float) - start)[..., None])[..., 0]
    up = np.where(x < upper, left - np.where(x >= 0, l1, -l1), 0)
    down = np.where(x > lower, -left - np.where(x <= 0, l1, -l1), 0)
    assert ((lower <= x) & (x <= upper)).all()
    assert np.maximum(up, down).max() < 1e4 * np.finfo(dtype).eps
    assert ((x == 0) & (lower < 0) & (upper > 0)).any()
