"""No input may crash a native kernel. CI runs these under the sanitizers too."""

import contextlib

import jax
import numpy as np
import pytest
from kernel_tools import N_BINS, N, P, for_seeds, sound_arguments, spoiled, with_limits

from jaxfit._kernels import TreeCapacity, native

pytestmark = pytest.mark.usefixtures("on_cpu")
HANDLERS = {"grow_oblivious": "grow_symmetric"}
"""The C++ handlers whose names differ from those of their functions in `native`."""
REFUSAL = jax.errors.JaxRuntimeError, ValueError
"""JAX raises the second once a function is compiled and cached."""
SIZES = {
    "bin_edges": {"n_bins": N_BINS},
    "segment_sum": {"n": 5},
    "grow_tree": {"capacity": TreeCapacity(8), "n_bins": N_BINS, "n_words": 2},
    "grow_oblivious": {"capacity": TreeCapacity(8), "n_bins": N_BINS, "n_words": 2},
    "histogram": {"n_slots": 3, "n_bins": N_BINS},
    "best_split": {"n_words": 2},
    "partition": {"n_bins": N_BINS},
    "predict": {"capacity": TreeCapacity(8), "n_bins": N_BINS},
    "shap_values": {"n_bins": N_BINS, "depth": 3},
    "predict_values": {"capacity": TreeCapacity(8)},
}

KERNELS = list(sound_arguments(np.random.default_rng(0), np.float32))


@jax.jit(static_argnums=0)
def run(name, arguments):
    return getattr(native, name)(*arguments, **SIZES.get(name, {}))


@jax.jit
def grow_best_first(*arguments):
    return native.grow_tree(
        *arguments, capacity=TreeCapacity(11, best_first=True), n_bins=N_BINS, n_words=2
    )


@pytest.mark.parametrize("n", [N, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", KERNELS)
@for_seeds(60)
def test_any_values_give_a_result_or_an_error(dtype, name, n, seed):
    rng = np.random.default_rng(seed)
    arguments = sound_arguments(rng, dtype, n)[name]
    before = jax.device_get(run(name, arguments))
    may_refuse = name in ("partition", "predict", "predict_values")
    with contextlib.suppress(*REFUSAL * may_refuse):
        jax.block_until_ready(run(name, jax.tree.map(lambda a: spoiled(rng, a), arguments)))
    jax.tree.map(np.testing.assert_array_equal, run(name, arguments), before)


@pytest.mark.parametrize("n", [3, N])
@for_seeds(60)
def test_any_trees_give_sums_and_shap_values_or_an_error(float64, n, seed):
    rng = np.random.default_rng(seed)
    trees = sound_arguments(rng, np.float64, n)["predict"]
    shap = *trees, trees[-1], np.full((2, 5), 0.3), np.int32([n, P, 1])
    for name, arguments in ("predict", trees), ("shap_values", shap):
        with contextlib.suppress(*REFUSAL):
            jax.block_until_ready(run(name, jax.tree.map(lambda a: spoiled(rng, a), arguments)))


@for_seeds(60)
def test_any_values_give_a_tree_that_grew_best_first(dtype, seed):
    rng = np.random.default_rng(seed)
    arguments = with_limits(rng, sound_arguments(rng, dtype)["grow_tree"], n_groups=2)
    tree = grow_best_first(*jax.tree.map(lambda a: spoiled(rng, a), arguments))
    assert np.max(tree.leaves) <= np.max(~tree.children) < 11


@pytest.mark.parametrize("name", KERNELS)
def test_wrong_shapes_and_dtypes_are_refused(rng, name):
    leaves, structure = jax.tree.flatten(sound_arguments(rng, np.float32)[name])
    for place, leaf in enumerate(leaves):
        for wrong in np.zeros_like(leaf, np.int8), leaf[1:] if leaf.ndim else leaf[None]:
            is_free = (name, place) in [("best_split", 0), ("bin_values", 0), ("histogram", 1)]
            is_free |= place == 0 and name in ("combine_rows", "maximum", "predict_values")
            if is_free and wrong.dtype == leaf.dtype:
                continue  # That axis is what gives the number of nodes, rows or columns.
            arguments = structure.unflatten([*leaves[:place], wrong, *leaves[place + 1 :]])
            with pytest.raises(REFUSAL, match=f"jaxfit_{HANDLERS.get(name, name)}: "):
                jax.block_until_ready(run(name, arguments))


@pytest.mark.parametrize(
    ("field", "value"),
    [("feature", -1), ("feature", P), ("cut", 256), ("child", 0), ("child", 7), ("child", ~8)],
)
def test_a_node_that_points_astray_is_refused(rng, field, value):
    _, splits, children, _ = arguments = sound_arguments(rng, np.float32)["predict"]
    (children if field == "child" else getattr(splits, field))[0, 0, 0] = value
    with pytest.raises(REFUSAL, match="a node points outside its tree or the table"):
        jax.block_until_ready(run("predict", arguments))


@pytest.mark.parametrize(
    "wrong", [{"capacity": TreeCapacity(2**17)}, {"n_bins": 257}, {"n_words": 9}], ids=str
)
def test_sizes_out_of_range_are_refused(rng, wrong):
    arguments = sound_arguments(rng, np.float32)["grow_tree"]
    with pytest.raises(REFUSAL, match="an attribute is out of range"):
        jax.block_until_ready(native.grow_tree(*arguments, **SIZES["grow_tree"] | wrong))
