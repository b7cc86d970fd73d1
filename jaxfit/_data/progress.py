"""When a progress bar is drawn."""

import sys
import threading
import warnings

from tqdm import TqdmWarning

# In a notebook without ipywidgets, tqdm would warn before it falls back on text.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm

_QUIET_SECONDS = 2.0


class _Bar(tqdm):
    monitor_interval = 0  # Its thread would outlive the bar.


# tqdm's own lock would fix the start method of `multiprocessing`, which is the user's to set.
_Bar.set_lock(threading.RLock())


def progress_bar(
    name: str, total: int | None, wanted: bool | None, unit: str = "rounds", initial: int = 0
) -> tqdm:
    """A bar on standard error, to be used in a `with`. `total` is None if it is unknown.

    With `wanted=None` it appears once the work has proved long, and only where a person is
    watching: in a terminal or a notebook.
    """
    return _Bar(
        desc=name,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total is None,
        miniters=1,
        delay=0 if wanted else _QUIET_SECONDS,
        disable=not (_is_watched() if wanted is None else wanted),
    )


def _is_watched() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
