"""A one-line progress bar on standard error."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 2.0
_WIDTH = 30


class ProgressBar:
    """Counts up to `total` rounds.

    With `wanted=None` it appears once a fit has proved long, and only where a person is watching:
    in a terminal or a notebook.
    """

    def __init__(self, name: str, total: int, wanted: bool | None) -> None:
        self._name, self._total, self._began, self._drawn = name, total, 0.0, False
        self._delay = 0.0 if wanted else _QUIET_SECONDS
        self._is_on = _is_watched() if wanted is None else wanted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            print(file=sys.stderr, flush=True)

    def show(self, done: int) -> None:
        """Redraw the bar. The clock starts at the first call, which follows compilation."""
        now = time.perf_counter()
        self._began = self._began or now
        elapsed = now - self._began
        if not self._is_on or not done or elapsed < self._delay:
            return
        bar = "#" * (_WIDTH * done // self._total)
        left = elapsed * (self._total - done) / done
        line = f"{self._name} [{bar:<{_WIDTH}}] {done}/{self._total}, {left:4.0f} s left"
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
        self._drawn = True


def _is_watched() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
