"""Time jaxfit beside its peers, and print Markdown tables and a verdict on each target."""

import argparse
import multiprocessing
import os
import platform
import sys
import time
import traceback
from importlib import metadata

import jax

import jaxfit
from benchmarks import boosting, curves, first_answer, growth, linear, models, panels, peers, sparse
from benchmarks.report import FULL_ROWS, Line, Options

SUITES = {
    "first-answer": first_answer.ROWS,
    "boosting": boosting.ROWS,
    "models": models.ROWS,
    "linear": linear.ROWS,
    "panels": panels.ROWS,
    "curves": curves.ROWS,
    "sparse": sparse.ROWS,
    "growth": growth.ROWS,
}
DEFAULT = list(SUITES)
SUITES["long"] = boosting.LONG_ROWS | sparse.LONG_ROWS | growth.LONG_ROWS
ROWS = {name: row for suite in SUITES.values() for name, row in suite.items()}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    suites = "; ".join(f"{suite} ({', '.join(rows)})" for suite, rows in SUITES.items())
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*ROWS, *SUITES],
        default=DEFAULT,
        metavar="NAME",
        help=f"the suites, or single rows of them, to run. By default all but long: {suites}",
    )
    parser.add_argument(
        "--rows", type=int, default=FULL_ROWS, help="replaces a million rows; every size scales"
    )
    parser.add_argument("--repeats", type=int, default=3, help="warm turns of each fit")
    given = parser.parse_args()
    if given.rows < 1000 or given.repeats < 1:
        parser.error("--rows must be at least 1000, and --repeats at least 1")

    # Every part's process is forked from one that has imported these. jaxfit is not among them,
    # since it must find the part's own folder in JAXFIT_CACHE_DIR.
    multiprocessing.set_forkserver_preload(
        ["jax", "optax", "pandas", "sklearn.linear_model", *peers.MODULES.values()]
    )
    machine = _machine()
    print(machine, flush=True)
    names = dict.fromkeys(row for name in given.only for row in SUITES.get(name, [name]))
    lines, failed = _run(list(names), Options(given.rows, given.repeats))
    print(f"\n# Results\n\n{machine}\n\nTimes are in seconds, with held-out errors in brackets.")
    for table in dict.fromkeys(line.table for line in lines):
        print(f"\n{table.markdown(line for line in lines if line.table == table)}")
    targets = [target for line in lines for target in line.targets]
    print(f"\n# Targets\n\n{sum(target.is_met for target in targets)} of {len(targets)} are met.\n")
    print(*targets, *(f"- {name}: FAILED" for name in failed), sep="\n")
    return 1 if failed else 0


def _machine() -> str:
    present = [name for name in peers.MODULES if peers.is_installed(name)]
    owners = metadata.packages_distributions()
    modules = {"JAX": "jax", "NumPy": "numpy"} | {name: peers.MODULES[name] for name in present}
    versions = (f"{name} {metadata.version(owners[module][0])}" for name, module in modules.items())
    absent = ", ".join(name for name in peers.MODULES if name not in present)
    return (
        f"Python {platform.python_version()}, {', '.join(versions)}\n"
        f"{platform.machine()}, {os.cpu_count()} cores; JAX on {jax.devices()[0].device_kind}\n"
        f"{jaxfit.kernels()}" + (f"\nNot installed, and so left out: {absent}" if absent else "")
    )


def _run(names: list[str], options: Options) -> tuple[list[Line], list[str]]:
    """Print each line as it comes. Returns the lines, and the names of the rows that failed."""
    lines, failed = [], []
    for name in names:
        print(f"\n{name}", flush=True)
        start = time.perf_counter()
        for part in ROWS[name]:
            try:
                found = part(options)
            except Exception:
                traceback.print_exc()
                found = []
                failed.append(name)
            for line in found:
                for text in filter(None, [str(line), line.details, *map(str, line.targets)]):
                    print(f"  {text}", flush=True)
            lines += found
        print(f"  The row took {time.perf_counter() - start:.0f} s.", flush=True)
    return lines, list(dict.fromkeys(failed))


if __name__ == "__main__":
    sys.exit(main())
