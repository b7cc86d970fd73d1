"""What a process keeps compiled, and what a forked one may do."""

import multiprocessing
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxfit
from jaxfit._parallel import programs


def test_a_crowded_process_drops_jaxfits_programs_and_keeps_the_users(monkeypatch, compilations):
    monkeypatch.setattr(programs, "_programs", [])
    ours, users = programs.program()(lambda x: 2 * x), jax.jit(lambda x: x + 1)
    ours(np.ones(1)), users(np.ones(1)), ours(np.ones(2))
    compilations.clear()
    ours(np.ones(1))
    assert compilations == []

    monkeypatch.setattr(programs, "_n_mappings", lambda: 40_000)
    monkeypatch.setattr(programs, "_others_mappings", 0)
    ours(np.ones(3))
    compilations.clear()
    users(np.ones(1))
    assert compilations == []
    # The process is still crowded, by mappings that are not jaxfit's to drop.
    for _ in range(3):
        ours(np.ones(1))
    assert len(compilations) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_use_spawn():
    folder, X = Path(__file__).parent / "workflow" / "version7", np.ones((5000, 3))
    trees, linear = jaxfit.load(folder / "boosting.npz"), jaxfit.load(folder / "linear.npz")
    estimator = jaxfit.load(folder / "boosting_regressor.npz")
    row = pd.DataFrame({"size": [1.0], "colour": "red", "at": pd.Timestamp(0, tz="UTC")})
    calls = [(trees.predict, X), (linear.predict, X), (estimator.predict, row)]
    calls += [(fit, X, X[:, 0]) for fit in (jaxfit.fit_boosting, jaxfit.fit_mm, estimator.fit)]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for function, *arguments in calls:
            with pytest.raises(RuntimeError, match=r"forked after JAX.*'spawn'"):
                pool.apply_async(function, arguments).get(timeout=60)
