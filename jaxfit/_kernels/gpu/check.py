"""Trying a CUDA kernel against its reference on this process's devices, before any fit uses it."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends

from jaxfit._kernels.gpu import columns, grower, sums
from jaxfit._kernels.reference import binning, median, predictor
from jaxfit._kernels.reference import grower as plain_grower
from jaxfit._kernels.reference import sums as plain_sums
from jaxfit._kernels.reference.platforms import default_device
from jaxfit._kernels.tables import Bins, Features, Room, Splits, rounding_level

_ROWS, _COLUMNS, _BINS = 9000, 18, 256
"""Enough for several blocks, two groups of columns, and all the shared memory that any fit uses."""
NAMES = "bin_edges", "bin_values", "select_median", "segment_sum", "grow_tree", "predict"


class _Trial(NamedTuple):
    kernel: Callable
    reference: Callable
    arguments: tuple
    sizes: dict[str, Any]


def _trials(dtype: np.dtype) -> dict[str, _Trial]:
    """Weights are whole and gains far apart, so that rounding decides nothing."""
    rng: Any = np.random.default_rng(0)
    values = rng.normal(size=(_ROWS, 3)).round(2).astype(dtype)
    values[::2, 1], values[::9, 2] = 0, np.nan
    weights = rng.integers(0, 3, _ROWS).astype(dtype)
    table = rng.choice(np.array([0, 1, 2, 3, 100, _BINS - 1], np.uint8), (_ROWS, _COLUMNS))
    rows: Any = np.pad(table, ((0, 0), (0, -_COLUMNS % 8)))
    bins = Bins(rows, table.T.copy())
    effects = 9 * (table[:, -1] % 2 == 1) + 3 * (table[:, 0] > 1) + (table[:, 5] > 2)
    gradients, hessians = (effects + values[:, 0] / 10).astype(dtype), 1 + weights / 4
    is_categorical = np.arange(_COLUMNS) == _COLUMNS - 1
    free: Any = np.ones((1, _COLUMNS), dtype), np.zeros(_COLUMNS, np.int32), is_categorical
    features = Features(*free)
    growth = bins, gradients, hessians, weights, features, dtype.type(5), np.int32(3)
    edges = np.sort(rng.normal(size=(3, 15))).astype(dtype)
    feature, cut = rng.integers(0, [[[[_COLUMNS]]], [[[4]]]], (2, 3, 2, 3), np.int32)
    splits = Splits.blank((3, 2, 3), 0, np)._replace(feature=feature, cut=cut, missing_left=cut > 1)
    children = np.broadcast_to(np.array([[1, 2], [~0, ~1], [~2, ~3]], np.int32), (3, 2, 3, 2))
    trees = bins.by_column, splits, children, rng.normal(size=(3, 2, 4)).astype(dtype)
    terms = table[:, 0].astype(np.uint16), weights, [gradients, hessians]
    trials = (
        _Trial(columns.bin_edges, binning.bin_edges, (values, weights), {"n_bins": 16}),
        _Trial(columns.bin_values, binning.bin_values, (values, edges), {}),
        _Trial(sums.select_median, _median, (values[:, 0], weights), {}),
        _Trial(sums.segment_sum, plain_sums.segment_sum, terms, {"n": 4}),
        _Trial(_trees(grower.grow_tree), _trees(plain_grower.grow_tree), growth, {"n_bins": _BINS}),
        _Trial(columns.predict, predictor.predict, trees, {"n_bins": _BINS, "room": Room(4)}),
    )
    return dict(zip(NAMES, trials, strict=True))


def _trees(grow: Callable) -> Callable:
    """A tree with hessians and a category, and a `vmap` of two with neither."""

    def both(bins: Bins, gradients: Any, hessians: Any, *rest: Any, n_bins: int) -> tuple:
        weights, features, *limits = rest
        sized = functools.partial(grow, n_bins=n_bins)
        numeric = features._replace(is_categorical=jnp.zeros_like(features.is_categorical))

        def plain(own: jax.Array) -> Any:
            return sized(bins, own, None, weights, numeric, *limits, room=Room(4), n_words=0)

        full = sized(bins, gradients, hessians, *rest, room=Room(8), n_words=n_bins // 32)
        return full, jax.vmap(plain)(jnp.stack([gradients, gradients % 3]))

    return both


def _median(values: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The reference's cuts may lie past the ends, so each is moved back to a row's value."""
    found, cuts = median.select_median(values, weights)
    is_before = (weights > 0)[None] & (values[None] <= cuts[:, None])
    return found, jnp.where(is_before, values[None], -np.inf).max(axis=1)


def fault(name: str, dtype: np.dtype, platform: str, on_all_devices: bool) -> str | None:
    """Why a kernel cannot be trusted on the `platform`'s devices, or None.

    An idle GPU is not tried unless asked for, since JAX would then take most of its memory. With no
    such devices at all there is nothing to try, and no fault.
    """
    if platform not in backends():
        return None
    in_use = {default_device()}.union(
        *(own.sharding.device_set for own in jax.live_arrays(platform))
    )
    devices = jax.local_devices(backend=platform)
    if not on_all_devices:
        devices = [device for device in devices if device in in_use] or devices[:1]
    return next(filter(None, (_fault_on(device, name, dtype) for device in devices)), None)


@functools.cache
def _fault_on(device: Any, name: str, dtype: np.dtype) -> str | None:
    # Another thread is outside whatever transform, mesh or mode is tracing this one.
    with ThreadPoolExecutor(1) as pool:
        try:
            if pool.submit(_agrees_on, device, name, dtype).result():
                return None
            outcome = "differed from its reference"
        except Exception as error:
            outcome = "failed: " + str(error).partition("\n")[0].rstrip(".")
    found = f"The CUDA kernel {name}, in {dtype} on {device} ({device.device_kind}), {outcome}."
    warnings.warn(f"{found} jaxfit runs its slower reference in its place.", stacklevel=2)
    return found


_expected: dict[tuple[str, np.dtype], Any] = {}


def _agrees_on(device: Any, name: str, dtype: np.dtype) -> bool:
    kernel, reference, arguments, sizes = _trials(dtype)[name]

    def program(function: Callable, **options: Any) -> Callable:
        return jax.jit(functools.partial(function, **sizes), compiler_options=options)

    with (
        jax.default_device(device),
        jax.enable_x64(dtype == np.float64),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        if (name, dtype) not in _expected:
            _expected[name, dtype] = jax.device_get(program(reference)(*arguments))
        # In a fit the launches are part of a CUDA graph, which XLA may not record on a first run.
        in_graph = program(kernel, xla_gpu_graph_min_graph_size=1)
        runs = [jax.device_get(in_graph(*arguments)) for _ in range(2)]
        return jax.tree.all(jax.tree.map(_agree, runs, [_expected[name, dtype]] * 2))


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    size = np.abs(expected[np.isfinite(expected)]).max()
    return np.allclose(found, expected, rtol=0, atol=rounding_level(expected.dtype) * size)
