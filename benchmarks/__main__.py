"""Time jaxfit beside its peers, and print Markdown tables."""

import argparse
import os
import platform
from importlib import metadata

import jax

import jaxfit
from benchmarks import boosting, curves, growth, large, lasso, line, linear, sparse_linear

ROWS = {"line": line.run, "linear": linear.run, "lasso": lasso.run, "curves": curves.run}
LARGE = large.ROWS | {"sparse_linear": sparse_linear.run}
ROWS |= boosting.ROWS | growth.ROWS | LARGE
SUITES = {"boosting": boosting.ROWS, "growth": growth.ROWS, "large": LARGE}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = "; ".join(f"{suite} ({', '.join(rows)})" for suite, rows in SUITES.items())
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*ROWS, *SUITES],
        default=list(ROWS),
        metavar="NAME",
        help=f"the suites, or single rows of them, to run: line; linear; lasso; curves; {suites}",
    )
    parser.add_argument("--rows", type=int, default=1_000_000, help="training rows; all scales")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls of each fit")
    options = parser.parse_args()
    if options.rows < 1000 or options.repeats < 1:
        parser.error("--rows must be at least 1000, and --repeats at least 1")

    owners = metadata.packages_distributions()
    modules = "jax", "numpy", "sklearn", "statsmodels", "glum", "lightgbm", "xgboost", "catboost"
    versions = ", ".join(f"{name} {metadata.version(owners[name][0])}" for name in modules)
    print(f"Python {platform.python_version()}, {versions}")
    print(f"{platform.machine()}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}")
    print(jaxfit.kernels())
    for row in dict.fromkeys(r for name in options.only for r in SUITES.get(name, [name])):
        ROWS[row](options.rows, options.repeats)


main()
