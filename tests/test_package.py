import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from jaxfit import datasets

ROOT = Path(__file__).parents[1]
LARGE_FIT = """
import warnings, jaxfit, numpy as np
warnings.simplefilter("error", UserWarning)
try:
    jaxfit.fit_boosting(np.ones((10_000, 10)), np.ones(10_000))
except UserWarning as warning:
    print(warning)
"""


def run(*command, cwd=ROOT, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import os, sys, jax
before = dict(os.environ), dict(jax.config.values)
import jaxfit
jaxfit.losses.Huber(2), jaxfit.losses.Quantile(0.3)
assert before == (dict(os.environ), dict(jax.config.values))
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
optional = {"matplotlib", "onnx", "pandas", "polars", "shap", "sklearn"}
print(len(jax.devices("cpu")), *optional & set(sys.modules))
"""
    assert run(sys.executable, "-c", program).split() == ["3"]


def test_a_missing_extra_says_how_to_install_it():
    program = """
import sys
sys.modules.update(matplotlib=None, onnx=None, shap=None, sklearn=None)
import jaxfit
file = "tests/workflow/version1/robust_regressor.npz"
for use in "plot", "sklearn", "explain(0, 0)", "load(file)", "to_onnx(0)":
    try:
        eval("jaxfit." + use)
    except ImportError as error:
        print(str(error).split("`")[1])
"""
    packages = "matplotlib", "scikit-learn", "shap", "scikit-learn", "onnx"
    assert run(sys.executable, "-c", program).splitlines() == [f"pip install {p}" for p in packages]


def test_the_tables_give_their_published_least_squares_fits():
    np.testing.assert_allclose(np.polyfit(*datasets.engel(), 1), [0.485178, 147.4754], rtol=1e-6)
    panel = datasets.gapminder()
    assert (len(set(panel["country"])), panel["life_expectancy"].shape) == (142, (1704,))
    X, y = datasets.stackloss()
    coefficients = np.linalg.lstsq(np.c_[np.ones(21), X], y)[0]
    np.testing.assert_allclose(coefficients, [-39.9197, 0.7156, 1.2953, -0.1521], atol=5e-5)


def check_demo(output, kernels="native"):
    def error(fit, labels):
        (row,) = (r for r in output.splitlines() if r.startswith(f"  {fit:<26}{labels}"))
        return float(row.split(labels)[1].split()[0])

    assert f"(cpu), with {kernels} kernels. " in output
    assert "Gradient check passed" in output
    constant = error("a constant, for scale", "clean")
    for fit in "squared loss", "textbook stumps, squared":
        assert error(fit, "clean") < 0.6 * constant < error(fit, "outliers")
    for fit in "Huber loss", "defaults, Huber":
        assert max(error(fit, "clean"), error(fit, "outliers")) < 0.6 * constant


@pytest.mark.slow
@pytest.mark.usefixtures("users_compiler")
@pytest.mark.parametrize("route", ["a wheel from a git URL", "a folder with no compiler"])
def test_the_demo_runs_installed_and_outside_the_checkout(tmp_path, route):
    source, site = tmp_path / "source", tmp_path / "site"
    unwanted = shutil.ignore_patterns(".git", ".venv*", ".*_cache", "*.so")
    shutil.copytree(ROOT, source, ignore=unwanted)
    pip, variables = (sys.executable, "-m", "pip"), {}
    if "wheel" in route:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
            run(*git, *arguments, cwd=source)
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
        (package,) = tmp_path.glob("jaxfit_robust-*-py3-none-*.whl")
    else:
        package, variables = source, {"CXX": str(tmp_path / "absent")}
    run(*pip, "install", "--no-deps", "--target", site, package, **variables)

    # Without the site module, an editable install cannot put its own files first.
    python, folders = (sys.executable, "-S"), [str(site), sysconfig.get_path("purelib")]
    outside = {"cwd": tmp_path, "PYTHONPATH": os.pathsep.join(folders)}
    location = run(*python, "-c", "import jaxfit; print(jaxfit.__file__)", **outside)
    assert Path(location.strip()).parent == site / "jaxfit"
    assert (site / "jaxfit" / "py.typed").exists()
    assert list(site.glob("jaxfit_robust-*/licenses/LICENSE"))
    check_demo(
        run(*python, "-W", "error::UserWarning", "-m", "jaxfit.demo", **outside),
        "jax" if variables else "native",
    )
    if variables:
        output = run(*python, "-c", LARGE_FIT, **outside)
        assert "were not built with this install. Install a C++17 compiler" in output
