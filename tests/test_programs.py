"""What a process keeps compiled."""

import jax
import numpy as np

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
