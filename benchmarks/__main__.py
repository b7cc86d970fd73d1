"""Time jaxfit beside its peers, and print Markdown tables."""

import argparse
import os
import platform
from importlib import metadata

import jax

from benchmarks import boosting, growth, line, linear

SUITES = {"line": line.run, "linear": linear.run, "boosting": boosting.run, "growth": growth.run}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=SUITES, help="run one suite")
    parser.add_argument("--rows", type=int, default=1_000_000, help="training rows")
    parser.add_argument("--repeats", type=int, default=3, help="warm calls of each fit")
    options = parser.parse_args()

    owners = metadata.packages_distributions()
    modules = "jax", "numpy", "sklearn", "statsmodels", "lightgbm", "xgboost", "catboost"
    versions = ", ".join(f"{name} {metadata.version(owners[name][0])}" for name in modules)
    print(f"Python {platform.python_version()}, {versions}")
    print(f"{platform.machine()}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}")
    for name in [options.only] if options.only else SUITES:
        SUITES[name](options.rows, options.repeats)


main()
