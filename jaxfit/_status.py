"""What a fit tells its user: its `Status`, warnings, a short `repr` and a progress bar.

Compiled code cannot raise, so every fit returns a status. Outside a transform, a failure also gives
a `ConvergenceWarning`.
"""

import enum
import inspect
import sys
import threading
import traceback
import warnings
from typing import Any, TypeGuard

import jax
import numpy as np
from jax import Array
from tqdm import TqdmWarning

from jaxfit._parallel.pytree import is_traced

# In a notebook without ipywidgets, tqdm would warn before it falls back on text.
with warnings.catch_warnings(action="ignore", category=TqdmWarning):
    from tqdm.auto import tqdm


class Status(enum.IntEnum):
    """Why a fit stopped.

    Results hold it as an integer array with one entry per problem. Compare that with a member,
    or read one entry with `Status(int(fit.status)).message`.
    """

    CONVERGED = 0
    PRECISION_LIMIT = 1
    MAX_STEPS = 2
    STALLED = 3
    DIVERGED = 4
    INVALID_INPUT = 5
    COMPLETED = 6
    RANK_DEFICIENT = 7
    UNBOUNDED = 8
    STOPPED_EARLY = 9
    LOST_DIGITS = 10
    NO_BEST_CONSTANT = 11

    @property
    def message(self) -> str:
        """What happened, and what to try next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The gradient fell below the tolerance.",
    Status.PRECISION_LIMIT: (
        "The fit reached the minimum as closely as its floating-point precision allows, before "
        "the gradient fell below the tolerance. Enable jax_enable_x64 for more digits."
    ),
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Allow more steps, raise the learning "
        "rate, or centre and scale the data."
    ),
    Status.STALLED: (
        "The fit stalled short of the minimum: its steps are too small to change the parameters. "
        "Raise the learning rate, or centre and scale the data."
    ),
    Status.DIVERGED: (
        "The fit diverged: its steps overshoot or overflow instead of settling. Lower the "
        "learning rate, or centre and scale the data."
    ),
    Status.INVALID_INPUT: (
        "The data or an option holds a value that cannot be fitted. Call the fit outside jit and "
        "vmap for an error that names it."
    ),
    Status.COMPLETED: "Every requested round was fitted.",
    Status.STOPPED_EARLY: (
        "The fit stopped before its last round, because of patience, a callback or Ctrl-C. The "
        "model is usable, and init= continues it."
    ),
    Status.RANK_DEFICIENT: (
        "The fit is one of many that the floats cannot tell apart, since columns are constant or "
        "depend on one another. Predictions hold for rows like those fitted. Drop such columns, "
        "or set l2."
    ),
    Status.UNBOUNDED: (
        "The loss has no minimum, and falls for ever as a coefficient grows: the columns separate "
        "some rows perfectly, or y holds one class. Set l2, or drop the separating column."
    ),
    Status.LOST_DIGITS: (
        "A column of X has lost its digits: it varies so little beside its size that rounding has "
        "merged its values, as float32 does to Unix times in the arguments of jit. Subtract its "
        "offset before it is rounded, or pass it as a NumPy array of 64 bits. Or some fitted "
        "values, such as a level's, are so large that float32 cannot see the noise. Pass y "
        "in 64 bits."
    ),
    Status.NO_BEST_CONSTANT: (
        "The search for the best constant prediction did not settle, so the trees start from "
        "another. The loss may have no minimum, as when all targets are equal or all are censored "
        "on one side. If it has one, write the loss so that raw predictions of zero lie near it, "
        "or give it a starting_constant."
    ),
}


class ConvergenceWarning(UserWarning):
    """A fit called outside any transform ended without a usable answer."""


def is_converged(status: Array | np.ndarray | int) -> Any:
    """For each entry of `status`, whether the fit reached a minimum, which need not be unique."""
    unique = (status == Status.CONVERGED) | (status == Status.PRECISION_LIMIT)
    return unique | (status == Status.RANK_DEFICIENT)


def warn_on_failure(status: Array, fitter: str, advice: dict[Status, str] | None = None) -> None:
    """Give a `ConvergenceWarning` in the name of `fitter` if it failed and `status` is concrete.

    `advice` replaces the usual messages of some statuses.
    """
    if is_traced(status):
        return
    outcome = Status(int(status))
    if outcome not in (Status.COMPLETED, Status.STOPPED_EARLY) and not is_converged(outcome):
        message = (advice or {}).get(outcome, outcome.message)
        warn(f"{fitter}: {message}", ConvergenceWarning)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Give a warning that points at the user's line, however deep in jaxfit it arises."""
    stack = traceback.walk_stack(inspect.currentframe())
    names = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    depth = next((i for i, name in enumerate(names) if not name.startswith("jaxfit.")), 1)
    warnings.warn(message, category, stacklevel=depth + 1)


def describe(name: str, status: object = None, **values: object) -> str:
    """The `repr` `name(key=value, ...)`. A batched or traced value shows its dtype and shape."""
    parts = [f"{key}={_brief(value)}" for key, value in values.items()]
    if status is not None:
        text = _brief(status)
        if _is_number(status) and status in list(Status):
            text = Status(int(status)).name
        parts.append(f"status={text}")
    return f"{name}({', '.join(parts)})"


def _is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a concrete scalar."""
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        return False
    return not is_traced(value) and np.ndim(value) == 0


def _brief(value: object) -> str:
    if _is_number(value):
        return f"{float(value):.7g}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    return repr(value)


_QUIET_SECONDS = 2.0
"""A progress bar that was not asked for appears only after this long."""


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar.


# tqdm's own lock would fix the start method of `multiprocessing`, which is the user's to set.
_Bar.set_lock(threading.RLock())


def progress_bar(
    name: str, total: int | None, wanted: bool | None, unit: str = "rounds", initial: int = 0
) -> tqdm:
    """A bar on standard error, to be used in a `with`. `total` is None if it is unknown.

    `wanted` is the user's `progress` argument. With None, the bar appears only for long work, and
    only in a terminal or a notebook.
    """
    return _Bar(
        desc=name,
        total=total,
        initial=initial,
        unit=f" {unit}",
        unit_scale=total is None,
        miniters=1,
        delay=0 if wanted else _QUIET_SECONDS,
        disable=not (_is_interactive() if wanted is None else wanted),
    )


def _is_interactive() -> bool:
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
