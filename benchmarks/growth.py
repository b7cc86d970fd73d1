"""How the time and the memory of a fit grow with its table. Each size has a process of its own."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jaxfit
from benchmarks.jobs import COLUMNS, boost, linear_table, table
from benchmarks.peers import Job
from benchmarks.report import Line, Options, Size, Table, figure
from benchmarks.timing import Target, in_new_process, peak_bytes, seconds, take_turns
from jaxfit import losses

MOST_TIME, MOST_MEMORY = 11, 1.5
FILE_ROWS, MOST_GIGABYTES = 1_000_000, 4
GROWTH = Table(
    "Ten times the table. Memory is the peak's rise beyond the input, for each byte of added input",
    ("Fit", "From", "To"),
    ("Time before", "Time after", "Ratio", "Memory"),
)


def _tenfold(
    name: str, before: tuple[int, int], after: tuple[int, int], options: Options
) -> list[Line]:
    """The compiler takes the same memory at both sizes, and so drops out of their difference."""
    size = Size(before[0], options)
    shapes = (size.rows, before[1]), (size.rows * after[0] // before[0], after[1])
    small, large = (np.array(in_new_process(_cost, name, shape, size)) for shape in shapes)
    ratio, (_, extra, given) = large[0] / small[0], large - small
    texts = ["{:,} x {}".format(*shape) for shape in shapes]
    work, memory = f"`{name}` from {' to '.join(texts)}", extra / given
    targets = [
        Target(f"{work}: {ratio:.1f}x the time", f"at most {MOST_TIME}x", ratio <= MOST_TIME),
        Target(f"{work}: memory of {memory:.2f}", f"at most {MOST_MEMORY}", memory <= MOST_MEMORY),
    ]
    figures = figure(small[0]), figure(large[0]), f"{ratio:.1f}", f"{memory:.2f}"
    return [Line(GROWTH, (f"`{name}`", *texts, *figures), targets)]


def _cost(name: str, shape: tuple[int, int], size: Size) -> tuple[float, int, int]:
    """A warm fit's seconds, the bytes by which fitting raises the peak, and those of the input."""
    X, y = (linear_table if name == "fit_linear" else table)(shape[0], 0, shape[1])
    fit = jaxfit.fit_linear if name == "fit_linear" else partial(boost, Job(size.rounds(100)))
    before = peak_bytes()
    result = take_turns({"jaxfit": partial(fit, X, y)}, lambda _: 0, size.options.repeats)
    return result["jaxfit"].warm, peak_bytes() - before, X.nbytes + y.nbytes


def _files(options: Options) -> list[Line]:
    """A table in files, which is never held as floats."""
    n = 50 * options.rows
    with tempfile.TemporaryDirectory() as folder:
        labels = []
        for i, first in enumerate(range(0, n, FILE_ROWS)):
            X, y = table(min(FILE_ROWS, n - first), i)
            np.save(Path(folder, f"rows{i:04}.npy"), X)
            labels.append(y)
        np.save(Path(folder, "labels.npy"), np.concatenate(labels))
        steps = in_new_process(_from_files, Path(folder))
    title = f"{n:,} x {COLUMNS} in files of {figure(n * COLUMNS * 4 / 1e9)} GB in all"
    heading = Table(title, ("Step",), ("Time", "Peak memory so far, GB"))
    return [
        Line(
            heading,
            (name, figure(spent), f"{peak:.2f}"),
            [Target(f"{name} peaks at {peak:.2f} GB", f"{MOST_GIGABYTES}", peak <= MOST_GIGABYTES)],
        )
        for name, spent, peak in steps
    ]


def _from_files(folder: Path) -> list[tuple[str, float, float]]:
    spent, binned = seconds(
        lambda: jaxfit.bin_table(lambda: map(np.load, sorted(folder.glob("rows*"))))
    )
    steps, y = [("`bin_table`", spent, peak_bytes() / 1e9)], np.load(folder / "labels.npy")
    for loss in losses.Squared(), losses.Huber():
        spent, _ = seconds(partial(jaxfit.fit_boosting, binned, y, loss, n_trees=10))
        steps.append((f"10 rounds of `{type(loss).__name__}()`", spent, peak_bytes() / 1e9))
    return steps


_boosting = partial(_tenfold, "fit_boosting")
ROWS = {
    "boosting-growth": [partial(_boosting, (100_000, COLUMNS), (1_000_000, COLUMNS))],
    "linear-growth": [partial(_tenfold, "fit_linear", (500_000, 20), (5_000_000, 20))],
}
LONG_ROWS = {
    "large-growth": [
        partial(_boosting, (1_000_000, COLUMNS), after)
        for after in [(10_000_000, COLUMNS), (1_000_000, 10 * COLUMNS)]
    ],
    "files": [_files],
}
