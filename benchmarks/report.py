"""What a row of the benchmark measures, and the Markdown that it becomes.

A row is a list of parts, usually one for each size. Each part runs in a new process, so that its
first call finds nothing compiled, and so that a crash ends no other part.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import Result, Target, in_new_process, take_turns

FULL_ROWS = 1_000_000
"""The `--rows` at which every size is as the code writes it."""
SMALL_ROWS = 8192
EQUAL_ERROR = 1.02
"""jaxfit's error counts as equal to a peer's up to this multiple of it."""


class Options(NamedTuple):
    rows: int = FULL_ROWS
    repeats: int = 3


class Size(NamedTuple):
    """One size of a row, scaled by the option `--rows`."""

    full_rows: int
    options: Options

    @property
    def rows(self) -> int:
        return self.scaled(self.full_rows, least=1000)

    @property
    def is_small(self) -> bool:
        return self.full_rows <= SMALL_ROWS

    def scaled(self, count: int, least: int = 2) -> int:
        """`count` in proportion to `--rows`, but scaled down no further than to `least`."""
        return max(min(count, least), count * self.options.rows // FULL_ROWS)

    def rounds(self, count: int) -> int:
        """`count`, or fewer in a trial below 50,000 rows, whose time would go on rounds alone."""
        return min(count, self.scaled(20 * count))


class Table(NamedTuple):
    title: str
    texts: tuple[str, ...]
    """The headings of the columns of text, which come first."""
    figures: tuple[str, ...]

    def markdown(self, lines: Iterable["Line"]) -> str:
        rule = f"|{'---|' * len(self.texts)}{'--:|' * len(self.figures)}"
        header = _as_markdown(self.texts + self.figures)
        return "\n".join([f"## {self.title}", "", header, rule, *map(str, lines)])


class Line(NamedTuple):
    table: Table
    cells: tuple[str, ...]
    targets: list[Target]
    details: str = ""
    """Printed while the run goes on, and left out of the table."""

    def __str__(self) -> str:
        return _as_markdown(self.cells)


Part = Callable[[Options], list[Line]]


class Contest(NamedTuple):
    """One piece of work at one size, for jaxfit and its peers."""

    work: str
    size: str
    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    error: Callable[[Any], float] = lambda _: math.nan
    """From what any of the calls returns to its held-out error."""
    measure: str = "MAE"
    target: float | None = None
    """The least ratio of a peer's time to jaxfit's. None means the row's target for this size."""
    rivals: tuple[str, ...] = ()
    """The peers that the target is for, if not all. The others must only not be faster."""
    loop_share: float = 1
    """The peers run this share of a long loop, and their times are divided by it."""


class Contests(NamedTuple):
    """A part that times the contests that `function` sets up at one size."""

    title: str
    function: Callable[[Size], Iterator[Contest]]
    full_rows: int
    target: float

    def __call__(self, options: Options) -> list[Line]:
        return in_new_process(self.run_here, options)

    def run_here(self, options: Options) -> list[Line]:
        # The held-out error shows what stopping early costs.
        with warnings.catch_warnings(action="ignore"):
            contests = self.function(Size(self.full_rows, options))
            return [self._line(contest, options.repeats) for contest in contests]

    def _line(self, contest: Contest, repeats: int) -> Line:
        peers = take_turns({"jaxfit": contest.ours} | contest.peers, contest.error, repeats)
        ours = peers.pop("jaxfit")
        peers = {n: peer._replace(warm=peer.warm / contest.loop_share) for n, peer in peers.items()}
        size = contest.size
        if contest.loop_share < 1:
            size += f", peer timed on {contest.loop_share:.0%}"
        name, versus = "", ("", "")
        if peers:
            name = _fastest(peers)
            versus = _timed(peers[name]), figure(peers[name].warm / ours.warm)
        measure = "" if math.isnan(ours.error) else contest.measure
        return Line(
            table=Table(
                self.title,
                ("Work", "Size", "Error", "Fastest peer"),
                ("jaxfit's first call", "jaxfit", "Peer", "Ratio"),
            ),
            cells=(contest.work, size, measure, name, figure(ours.first), _timed(ours), *versus),
            targets=list(_targets(contest, contest.target or self.target, ours, peers)),
            details="; ".join(f"{name} {_timed(peer)}" for name, peer in peers.items()),
        )


def at_sizes(
    title: str, function: Callable[[Size], Iterator[Contest]], targets: dict[int, float]
) -> list[Part]:
    """A row of the table `title`. `targets` holds the least ratio for each number of rows."""
    return [Contests(title, function, rows, target) for rows, target in targets.items()]


def _targets(
    contest: Contest, target: float, ours: Result, peers: dict[str, Result]
) -> Iterator[Target]:
    if not peers:
        return
    rivals = {name: peer for name, peer in peers.items() if name.startswith(contest.rivals)}
    # If the fastest peer is a rival, the stricter target replaces that of not being slower.
    for name, least in ({_fastest(peers): 1} | {_fastest(rivals or peers): target}).items():
        ratio, peer = peers[name].warm / ours.warm, peers[name]
        found = f"{contest.work}, {contest.size}: {figure(ratio)}x the speed of {name}"
        is_worse = ours.error > EQUAL_ERROR * peer.error
        if is_worse:
            found += f", but with an error of {ours.error:.4g} against {peer.error:.4g}"
        yield Target(found, f"{least:g}x", ratio >= least and not is_worse)


def _fastest(peers: dict[str, Result]) -> str:
    return min(peers, key=lambda name: peers[name].warm)


def _timed(result: Result) -> str:
    return figure(result.warm) + ("" if math.isnan(result.error) else f" ({result.error:.4g})")


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")


def shape(table: Any) -> str:
    return "{:,} x {:,}".format(*table.shape)


def _as_markdown(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
