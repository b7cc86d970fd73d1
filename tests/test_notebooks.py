import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def check_outputs(notebook):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"] == []
    printed = [o.get("text", o.get("data", {}).get("text/plain", "")) for o in outputs]
    assert re.findall(r"(?<![\w.])/\w+/\S+", "".join(map("".join, printed))) == [], "A local path"
    assert any("image/png" in output.get("data", {}) for output in outputs)


@each_notebook
def test_the_stored_outputs_are_of_one_clean_run(path):
    check_outputs(json.loads(path.read_bytes()))


@pytest.mark.slow
@each_notebook
def test_it_runs_without_error_or_warning(path, monkeypatch):
    # These tables are large enough for XLA's optimisations to pay.
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    check_outputs(nbclient.execute(nbformat.read(path, as_version=4)))
