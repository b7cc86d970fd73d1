"""A rehearsal of `python -m benchmarks.accelerator`, at a small size. No timing is judged."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
SANITIZER = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift 2; done
case $ACCELERATOR_ROW in
    *"memcheck, float32") "$@" && echo "========= ERROR SUMMARY: 0 errors" ;;
    *"racecheck, float32") echo "========= RACECHECK SUMMARY: 2 hazards displayed" ;;
    *) echo "========= Error: Device not supported." ;;
esac
"""
CRASH = """import os
if os.environ.get("ACCELERATOR_ROW") == "Check in the next process":
    os.kill(os.getpid(), 9)
"""
TESTS = """
def test_passes(cuda): pass
def test_fails(): assert 6 * 7 == 41
def test_lacks_a_package(): raise ModuleNotFoundError(name="polars")
"""


@pytest.fixture
def command(tmp_path):
    """Runs the command, and gives its exit status and its report's other cells by their name."""

    def run(*arguments, python=sys.executable, cwd=ROOT, **variables):
        report = tmp_path / "report.md"
        options = "--rows", "10000", "--seconds", "3600", "--out", report
        variables["PYTEST_ADDOPTS"] = ""
        line = python, "-m", "benchmarks.accelerator", *options, *arguments
        status = subprocess.run(line, cwd=cwd, env=os.environ | variables).returncode
        rows = [row[2:] for row in report.read_text().splitlines() if row.startswith("| ")]
        return status, dict(row.split(" | ", 1) for row in rows)

    return run


def failures(rows):
    return {name for name, cells in rows.items() if "FAILED" in cells}


def test_it_fails_with_no_gpu(command):
    status, rows = command(CUDA_VISIBLE_DEVICES="")
    assert (status, failures(rows)) == (1, {"Device"})


def test_it_fails_on_the_fallback(command):
    status, rows = command("--stand-in", "--only", "linear", JAXFIT_KERNELS="jax")
    assert (status, failures(rows)) == (1, {"Library"})


def test_a_bare_copy_runs_on_the_cuda_kernels_and_a_failing_row_ends_no_other(command, tmp_path):
    copy, tools = tmp_path / "copy", tmp_path / "tools"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "build"))
    (copy / "tests/test_rehearsal.py").write_text(TESTS)
    # This Python has the packages on its path alone, so that no editable install redirects it.
    venv.create(tools, symlinks=True)
    (tools / "sitecustomize.py").write_text(CRASH)
    (tools / "compute-sanitizer").write_text(SANITIZER)
    (tools / "compute-sanitizer").chmod(0o755)
    status, rows = command(
        *("--stand-in", "--only", "build", "check", "demo", "tests", "sanitizer", "linear"),
        *("--tests", "tests/test_rehearsal.py"),
        python=tools / "bin/python",
        cwd=copy,
        PATH=f"{tools}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=f"{tools}{os.pathsep}{sysconfig.get_path('purelib')}",
        # The stand-in needs only the launcher, so optimising the CPU's kernels would be wasted.
        CMAKE_BUILD_TYPE="Unoptimised",
    )
    assert status == 1
    assert failures(rows) == {
        *("Check in the next process: its process", "Tests: the rest", "Tests: failures"),
        "compute-sanitizer racecheck, float32",
    }
    assert (copy / "jaxfit/_kernels/libjaxfit.so").exists()
    for name in "Check at first use, with the PTX to compile", "README's demo", "Diabetes table":
        assert "cuda kernels" in rows[name]
    assert "0 errors" in rows["compute-sanitizer memcheck, float32"]
    assert "1 passed, 0 failed" in rows["Tests: CUDA kernel cases"]
    assert "0 passed, 1 failed, 1 skipped, 0 not reached" in rows["Tests: the rest"]
    assert "6 * 7" in (tmp_path / "report.logs/test-failures.log").read_text()
    assert sum("of the bandwidth" in cells for cells in rows.values()) == 6
    assert "mean slope" in rows["Huber regression, 100,000 x 20"]


def test_every_other_row_is_right_and_has_its_targets(command):
    parts = "boosting", "small-fits", "estimator", "variants", "kernels"
    status, rows = command("--cpu", "--only", *parts)
    assert (status, failures(rows)) == (0, set())
    text = "\n".join(rows.values())
    assert text.count("trees a second") + text.count("it is not installed") == 18
    assert text.count("(at least 7e+10)") == 4
    assert text.count("(at most 0.5 s)") == 2
    assert text.count("the device's speed is") == 2
    assert text.count("matches the CPU") == 20


def test_a_row_that_hangs_is_ended_and_has_failed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.accelerator import figures, runner

    monkeypatch.setenv(figures.FOLDER_VARIABLE, str(tmp_path))
    rows = runner.Runner(tmp_path / "report.md", "", seconds=3600)
    assert not rows.run(runner.Row("Hanging", ("sleep", "3600"), limit=0.1))
    assert rows.run(runner.Row("Next", ("true",), limit=3600))
    rows.deadline = 0
    assert not rows.run(runner.Row("Late", ("true",), limit=3600))
    assert rows.n_failures() == 1
    assert "not reached" in (tmp_path / "report.md").read_text()
