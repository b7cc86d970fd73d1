"""How `fit_boosting`'s compilation, time and memory grow with the problem."""

import itertools

from benchmarks.jobs import COLUMNS, boost, table
from benchmarks.peers import Job
from benchmarks.timing import in_new_process, peak_bytes, seconds, verdict


def run(rows: int, repeats: int) -> None:
    print("\nCompilation at depth 6: the first call in a new process, less the second\n")
    for columns, n_trees in itertools.product((10, 500), (10, 5000)):
        spent = in_new_process(_compilation, min(rows, 10_000), columns, n_trees)
        verdict(f"{columns} features, {n_trees} trees: {spent:.1f} s", "under 5 s", spent < 5)

    print(f"\nTen times the table, {Job()}\n")
    base, _ = in_new_process(_cost, rows, COLUMNS)
    for shape in (10 * rows, COLUMNS), (rows, 10 * COLUMNS):
        (spent, memory), name = in_new_process(_cost, *shape), "{:,} x {}".format(*shape)
        ratio = spent / base
        verdict(f"{name}: {spent:.3g} s, {ratio:.1f}x of {base:.3g} s", "12x", ratio <= 12)
        verdict(f"{name}: peak beyond the input {memory:.2f}x its size", "1.5x", memory <= 1.5)


def _stop(model: object) -> bool:
    """A fit that stops at its first callback has compiled all that the whole fit needs."""
    return True


def _compilation(rows: int, columns: int, n_trees: int) -> float:
    X, y = table(rows, 0, columns)
    job = Job(n_trees, is_robust=True)
    first, second = (seconds(lambda: boost(job, X, y, callback=_stop))[0] for _ in range(2))
    return first - second


def _cost(rows: int, columns: int) -> tuple[float, float]:
    """A warm fit's time, and the process's peak, compiler included, as a share of the input."""
    X, y = table(rows, 0, columns)
    before = peak_bytes()
    boost(Job(), X, y, callback=_stop)
    spent, _ = seconds(lambda: boost(Job(), X, y))
    return spent, (peak_bytes() - before) / (X.nbytes + y.nbytes)
