"""Checking each CUDA kernel on this process's devices, before any fit uses it.

Every kernel has a `KernelTrial`: a small problem whose answer NumPy can give, so that the
reference need not be compiled. A kernel that fails is replaced by its reference, with a warning.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.backend import backends

from jaxfit._kernels.gpu import grower, passes
from jaxfit._kernels.platforms import default_device
from jaxfit._kernels.tables import Bins, Features, Splits, TreeCapacity, rounding_level

_NEEDED_NEXT = {"bin_edges": ("bin_values", "select_median", "segment_sum", "grow_tree")}
"""A fit that finds bin edges goes on to use these kernels. Checking them all at once takes half as
long."""
_COMPILER_OPTIONS = {
    # In a fit the launches are part of a CUDA graph.
    "xla_gpu_graph_min_graph_size": 1,
    # The code that XLA adds around the launches runs only twice, so it is not optimised.
    "xla_backend_optimization_level": 0,
    "xla_gpu_autotune_level": 0,
}
_ROWS, _COLUMNS, _BINS = 9000, 34, 256
"""The size of the trials: enough for several blocks, for two groups of columns, and to fill a
histogram's table."""


class KernelTrial(NamedTuple):
    """`run(*arguments)` must give the `expected` arrays, apart from rounding."""

    run: Callable
    arguments: tuple
    expected: object


def fault(name: str, dtype: np.dtype, platform: str, on_all_devices: bool) -> str | None:
    """Why the kernel that a program is about to use cannot be trusted, or None."""
    return faults((name, *_NEEDED_NEXT.get(name, ())), dtype, platform, on_all_devices)[0]


def faults(
    names: Sequence[str], dtype: np.dtype, platform: str, on_all_devices: bool
) -> list[str | None]:
    """For each named kernel, why it cannot be trusted on the `platform`'s devices, or None.

    An idle GPU is checked only with `on_all_devices`, since JAX would then take most of its memory.
    If there are no such devices, there is nothing to check, and no fault.
    """
    if platform not in backends():
        return [None] * len(names)
    in_use = {default_device()}.union(
        *(array.sharding.device_set for array in jax.live_arrays(platform))
    )
    devices = jax.local_devices(backend=platform)
    if not on_all_devices:
        devices = [device for device in devices if device in in_use] or devices[:1]

    def first_fault(name: str) -> str | None:
        return next(filter(None, (_fault_on(device, name, dtype) for device in devices)), None)

    # The trials run on other threads, where they compile side by side, and are outside this
    # thread's transforms, mesh and modes.
    with ThreadPoolExecutor() as pool:
        return list(pool.map(first_fault, names))


@functools.cache
def _fault_on(device: jax.Device, name: str, dtype: np.dtype) -> str | None:
    """Run a kernel's trial on one device, once per process, and warn if it fails."""
    try:
        if _agrees_on(device, name, dtype):
            return None
        outcome = "gave a wrong answer"
    except Exception as error:
        outcome = "failed: " + str(error).partition("\n")[0].rstrip(".")
    message = f"The CUDA kernel {name}, in {dtype} on {device} ({device.device_kind}), {outcome}."
    warnings.warn(f"{message} jaxfit runs its slower reference in its place.", stacklevel=2)
    return message


def _agrees_on(device: jax.Device, name: str, dtype: np.dtype) -> bool:
    run, arguments, expected = TRIALS[name](dtype)
    with (
        jax.default_device(device),
        jax.enable_x64(dtype == np.float64),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        in_graph = jax.jit(run, compiler_options=_COMPILER_OPTIONS)
        # It runs twice, since XLA may not record the CUDA graph on the first run.
        runs = [jax.device_get(in_graph(*arguments)) for _ in range(2)]
    return jax.tree.all(jax.tree.map(_agree, runs, [expected] * 2))


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    size = np.abs(expected[np.isfinite(expected)]).max()
    return np.allclose(actual, expected, rtol=0, atol=rounding_level(actual.dtype) * size)


def _draws(dtype: np.dtype, *shape: int) -> np.ndarray:
    """Normal values, with many ties."""
    return np.random.default_rng(shape).normal(size=shape).round(2).astype(dtype)


def _weights(dtype: np.dtype) -> np.ndarray:
    """Whole numbers, so that no result depends on rounding."""
    return np.random.default_rng(0).integers(0, 3, _ROWS).astype(dtype)


def _bin_edges(dtype: np.dtype) -> KernelTrial:
    """Three columns: distinct values, the same with one frequent value, and few with some NaN."""
    ranks, share = np.random.default_rng(0).permutation(_ROWS), _ROWS // 15
    frequent = np.maximum(ranks, _ROWS - 14 * 100 - 1)
    values = np.stack([ranks, frequent, np.where(ranks % 4, ranks % 4, np.nan)], axis=1)
    closing = share * np.arange(1, 15) - 1, frequent.min() + 100 * np.arange(14), np.arange(1, 3)
    edges = [np.pad(tops + 0.5, (0, 15 - len(tops)), constant_values=np.inf) for tops in closing]
    arguments = values.astype(dtype), np.ones(_ROWS, dtype)
    return KernelTrial(
        lambda *arrays: passes.bin_edges(*arrays, n_bins=16)[0], arguments, np.array(edges)
    )


def _bin_values(dtype: np.dtype) -> KernelTrial:
    values, edges = _draws(dtype, _ROWS, 3), np.sort(_draws(dtype, 3, 15))
    values[::9, 2] = np.nan
    expected = np.array([*map(np.searchsorted, edges, values.T)])
    return KernelTrial(passes.bin_values, (values, edges), expected)


def _select_median(dtype: np.dtype) -> KernelTrial:
    """Medians of many rows and of few, which use different kernels."""
    values, weights = _draws(dtype, _ROWS), _weights(dtype)
    cases = [(values, weights), (values[:300], weights[:300])]
    expected = [np.median(rows.repeat(counts.astype(int))) for rows, counts in cases]
    return KernelTrial(
        lambda cases: [passes.select_median(*case)[0] for case in cases], (cases,), expected
    )


def _segment_sum(dtype: np.dtype) -> KernelTrial:
    segments, weights = np.arange(_ROWS, dtype=np.uint16) % 5, _weights(dtype)
    values = list(_draws(dtype, 3, _ROWS))
    expected = [np.bincount(segments, weights * quantity)[:4] for quantity in (*values, 1)]
    return KernelTrial(
        functools.partial(passes.segment_sum, n=4), (segments, weights, values), expected
    )


def _bins() -> Bins:
    table = np.random.default_rng(0).choice(
        np.array([0, 1, 2, 3, 100, 255], np.uint8), (_ROWS, _COLUMNS)
    )
    by_row: Any = np.pad(table, ((0, 0), (0, -_COLUMNS % 8)))
    by_column: Any = table.T.copy()
    return Bins(by_row=by_row, by_column=by_column)


def _tree(grow: Callable, capacity: TreeCapacity, dtype: np.dtype) -> KernelTrial:
    """A tree that must find three effects, of which the largest is categorical.

    It is grown without and with hessians, each in a `vmap` over equal and unequal weights. A
    leaf-wise tree also finds a fourth, small effect, which it must prune.
    """
    bins, uneven = _bins(), _weights(dtype)
    table: Any = bins.by_column
    sides = table[-1] % 2 == 0, table[0] > 1, table[5] > 2
    targets = (-27 * sides[0] + 9 * sides[1] + 3 * sides[2] + (table[20] > 1) / 4).astype(dtype)
    flags: Any = (
        np.ones((1, _COLUMNS), dtype),
        np.zeros(_COLUMNS, np.int32),
        np.arange(_COLUMNS) == _COLUMNS - 1,
    )
    weights, hessians = np.stack([uneven.clip(max=1), uneven]), 1 + uneven / 4

    def run(bins: Bins, weights: Array, cases: list, *rest: object) -> list:
        def lane(gradients: Array, hessians: Array | None, weights: Array) -> tuple[Array, Array]:
            tree = grow(
                bins,
                gradients,
                hessians,
                weights,
                *rest,
                capacity=capacity,
                n_bins=_BINS,
                n_words=8,
            )
            return tree.leaves, tree.root_gain[0]

        return [jax.vmap(functools.partial(lane, case[0], case[1]))(weights) for case in cases]

    def root_gain(weighted_hessians: np.ndarray) -> float:
        hessian_sums, gradient_sums = (
            np.bincount(sides[0], weighted_hessians),
            np.bincount(sides[0], weighted_hessians * targets),
        )
        return np.sqrt(hessian_sums.prod() / hessian_sums.sum()) * np.ptp(
            gradient_sums / hessian_sums
        )

    leaves = np.stack([4 * sides[0] + 2 * sides[1] + sides[2]] * 2)
    expected = [
        (leaves, np.array([*map(root_gain, weighted_hessians)]))
        for weighted_hessians in (weights, weights * hessians)
    ]
    cases = [(targets, None), (targets * hessians, hessians)]
    return KernelTrial(
        run, (bins, weights, cases, Features(*flags), dtype.type(5), np.int32(4)), expected
    )


def _predict(dtype: np.dtype) -> KernelTrial:
    """Three rounds of two stumps."""
    bins, values, shape = _bins().by_column, _draws(dtype, 3, 2, 2), (3, 2, 1)
    feature, cut = np.random.default_rng(0).integers(0, 4, (2, *shape), np.int32)
    splits = Splits.blank(shape, 0, np)._replace(feature=feature, cut=cut, missing_left=cut > 1)
    children = np.broadcast_to(np.array([~0, ~1], np.int32), (*shape, 2))
    met = bins[feature[..., 0]]
    goes_left = np.where(met == _BINS - 1, cut > 1, met <= cut)
    expected = np.where(goes_left, values[..., :1], values[..., 1:]).sum(axis=0)
    run = functools.partial(passes.predict, n_bins=_BINS, capacity=TreeCapacity(2))
    return KernelTrial(run, (bins, splits, children, values), expected)


def _gram(dtype: np.dtype) -> KernelTrial:
    """The table with the most columns that the kernel takes, which needs the most shared memory."""
    table, weights, basis = _draws(dtype, 32, _ROWS), _weights(dtype), _draws(dtype, 32, 32)
    turned = basis.T.astype(float) @ table
    return KernelTrial(passes.gram, (table, weights, basis), turned * weights @ turned.T)


def _row_lengths(dtype: np.dtype) -> KernelTrial:
    table, (basis, middle) = _draws(dtype, 9, _ROWS), _draws(dtype, 2, 9, 9)
    turned = basis.T.astype(float) @ table
    return KernelTrial(
        passes.row_lengths, (table, basis, middle), (middle @ turned * turned).sum(axis=0)
    )


TRIALS: dict[str, Callable[[np.dtype], KernelTrial]] = {
    "bin_edges": _bin_edges,
    "bin_values": _bin_values,
    "select_median": _select_median,
    "segment_sum": _segment_sum,
    "grow_tree": functools.partial(_tree, grower.grow_tree, TreeCapacity(8)),
    "grow_oblivious": functools.partial(_tree, grower.grow_oblivious, TreeCapacity(8)),
    "grow_best_first": functools.partial(
        _tree, grower.grow_best_first, TreeCapacity(8, best_first=True)
    ),
    "predict": _predict,
    "gram": _gram,
    "row_lengths": _row_lengths,
}
"""The maker of each trial, by the name of the function that launches the kernels."""
