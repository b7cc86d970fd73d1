"""`table()` and `summary()`: a fit's estimates and tests as columns, and as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jaxfit._data.precision import Data
from jaxfit._data.spelling import printable
from jaxfit._linear.inference import Method
from jaxfit._linear.significance import critical_value, f_tail
from jaxfit._parallel.pytree import is_traced
from jaxfit._status import Status
from jaxfit.losses import Cox, Distribution
from jaxfit.losses._likelihoods import LocationScale

if TYPE_CHECKING:
    from jaxfit._linear.effects import Absorbed
    from jaxfit._linear.estimate import Estimate

LINEAR_ADVICE = {
    Status.MAX_STEPS: (
        "The fit ran out of steps before it converged. Raise max_steps. With a loss of your own, "
        "also check that it is smooth, or straight on both sides of the target."
    ),
    Status.STALLED: (
        "The fit stalled short of the minimum. The loss must be smooth, or straight on both "
        "sides of the target."
    ),
    Status.DIVERGED: "The loss or its derivatives overflowed or were NaN. Check the loss.",
}
"""What to tell the user in place of `Status.message`, which speaks of learning rates."""
_MOST_LEVELS, _FIRST_LEVELS = 12, 5
"""Of a category with more indicators than the first number, `summary` lists the second."""


def table(fit: Estimate, level: Data) -> dict[str, Any]:
    """`Estimate.table`."""
    xp, dtype = (jnp, fit._dtype) if is_traced((fit, level)) else (np, np.dtype(np.float64))
    coef, errors, dof = (xp.asarray(a, dtype) for a in (fit._estimates, fit._errors, fit._test_dof))
    # A coefficient that is not fitted has no test. This form keeps the others' gradients finite.
    has_test = xp.asarray(fit._is_free) & ((errors > 0) | (errors == 0) & (coef != 0))
    with np.errstate(all="ignore"):
        statistic = xp.where(has_test, coef / xp.where(has_test, errors, 1), xp.nan)
        margin = xp.where(errors == 0, 0, critical_value(level, dof) * errors)
        p_value = f_tail(xp.where(has_test, statistic, 1) ** 2, 1, dof)
    numbers = {
        "coef": coef,
        "stderr": errors,
        "statistic": statistic,
        "p_value": xp.where(has_test, p_value, xp.nan),
        "lower": coef - margin,
        "upper": coef + margin,
    }
    names, outputs, columns = fit._names, fit._outputs, {}
    if fit.status.ndim:
        heading, labels = fit._batch_labels
        columns[heading] = labels.repeat(coef.shape[-1])
    if outputs:
        columns["output"] = [output for output in outputs for _ in names] * fit.status.size
    columns["name"] = names * (coef.size // len(names))
    return columns | {heading: values.ravel() for heading, values in numbers.items()}


def summary_text(fit: Estimate, advice: dict[Status, str]) -> str:
    """The text of `summary()`. `advice` words a failed status."""
    if is_traced(fit) or fit.status.ndim:
        raise ValueError(
            "summary() describes one fit, outside any transform. Take fit i of a batch with "
            "jax.tree.map(lambda leaf: leaf[i], fits), or list them all with table()."
        )
    title = f"Loss {fit.loss!r}"
    if fit.loss.has_identity_link and not fit._outputs:
        title += f", scale {float(fit.scale):.6g}"
    if fit._n_clusters is None:
        title += f", {max(round(float(fit._dof), 2), 0):.10g} residual degrees of freedom"
    return "\n".join([title, "", *_table_lines(fit), "", *_notes(fit, advice)])


def _table_lines(fit: Estimate) -> list[str]:
    numbers, dof = table(fit, np.asarray(0.95)), np.asarray(fit._test_dof)
    columns = [
        # The heading, the values, the width, and the significant digits.
        ("estimate", numbers["coef"], 13, 6),
        ("std. error", numbers["stderr"], 13, 6),
        ("2.5%", numbers["lower"], 13, 6),
        ("97.5%", numbers["upper"], 13, 6),
        ("z" if np.isinf(dof).all() else "t", numbers["statistic"], 11, 4),
        ("p-value", numbers["p_value"], 11, 3),
    ]
    if fit._error_dofs is not None and fit._method.is_cr2:
        columns.insert(-1, ("df", np.where(np.isnan(numbers["stderr"]), np.nan, dof), 9, 3))
    names, is_listed = list(map(printable, numbers["name"])), np.asarray(fit._is_free)
    if getattr(fit, "_absorbed", None) is None and not fit.loss.rows_interact:
        # A penalised softmax does not fit its first intercept, but sets it from the others.
        is_listed = is_listed | (numbers["coef"] != 0) & ~np.isnan(numbers["coef"])
    blocks = np.arange(len(names)).reshape(-1, len(fit._names))
    entries: list[int | str] = []
    for heading, rows in zip(_output_headings(fit), blocks, strict=True):
        if is_listed[rows].any():
            entries += [*heading, *_folded(rows[is_listed[rows]].tolist(), names)]
    width = max((len(names[row]) for row in entries if isinstance(row, int)), default=0)

    def line(row: int) -> str:
        cells = (
            f"{'-' if np.isnan(values[row]) else f'{values[row]:.{digits}g}':>{size}}"
            for _, values, size, digits in columns
        )
        return f"{names[row]:<{width}}{''.join(cells)}"

    header = " " * width + "".join(f"{heading:>{size}}" for heading, _, size, _ in columns)
    return [header, *(line(entry) if isinstance(entry, int) else entry for entry in entries)]


def _output_headings(fit: Estimate) -> list[list[str]]:
    """The lines above each output's block of the table, which say what its coefficients predict."""
    if not (outputs := fit._outputs):
        return [[]]
    names, loss = [printable(output) for output in outputs], fit.loss
    if loss.link == "softmax":
        is_reference = not np.asarray(fit._is_free)[: len(fit._names)].any()
        against = f", as log-odds against class {names[0]}" if is_reference else ""
        return [["", f"Class {name}{against}:"] for name in names]
    if isinstance(loss, Distribution):
        links = [link for _, link in loss._family.links]
    elif isinstance(loss, LocationScale):
        links = ["identity", "log"]
    else:
        return [["", f"Output {name}:"] for name in names]
    pairs = zip(names, links, strict=True)
    return [["", f"{name}:" if link == "identity" else f"{link}({name}):"] for name, link in pairs]


def _folded(rows: list[int], names: list[str]) -> Iterator[int | str]:
    """The `rows`, with a line of text in place of most of each long run of `column=level` names."""
    for (column, sign), run in itertools.groupby(rows, lambda row: names[row].partition("=")[:2]):
        levels = list(run)
        if not sign or len(levels) <= _MOST_LEVELS:
            yield from levels
            continue
        yield from levels[:_FIRST_LEVELS]
        yield f"... and {len(levels) - _FIRST_LEVELS:,} more levels of {column}: see table()"


def _counted(number: Any, noun: str) -> str:
    """A count with its noun, such as "1,200 rows"."""
    return f"{round(float(number), 2):,.12g} {noun}{'' if number == 1 else 's'}"


def _notes(fit: Estimate, advice: dict[Status, str]) -> list[str]:
    sample = [] if np.isnan(float(fit._n_rows)) else [_counted(fit._n_rows, "row")]
    if fit._n_clusters is not None:
        sample.append(" and ".join(_counted(n, "cluster") for n in np.asarray(fit._n_clusters)))
    notes = [f"Sample: {' in '.join(sample)}."] * bool(sample) + fit._notes()
    kind = "Pseudo " if fit._method.is_for_kink else "" if fit.loss.is_least_squares else "Robust "
    measures = {f"{kind}R-squared": float(fit.r_squared)}
    if fit._outputs or fit.loss.rows_interact:
        measures["Total loss"] = float(fit.deviance) / 2
    else:
        measures["Deviance"] = float(fit.deviance)
    if fit.dispersion is not None:
        measures["Dispersion"] = float(fit.dispersion)
    notes += [f"{name}: {value:.6g}." for name, value in measures.items() if np.isfinite(value)]
    status = Status(int(fit.status))
    notes.append(f"Status: {status.name} after {_counted(fit.n_steps, 'step')}.")
    if status not in (Status.CONVERGED, Status.PRECISION_LIMIT):
        notes.append(advice.get(status, status.message))
    if (np.isfinite(np.asarray(fit._errors)) & np.asarray(fit._is_free)).any():
        notes.append(f"Standard errors: {_formula(fit)}.")
    if reason := fit._why_missing():
        notes.append(f"No standard error is given where {reason}.")
    if fit.scale == 0:
        notes.append("Over half the rows are fitted exactly, which leaves no noise to measure.")
    return notes


def notes_on_effects(absorbed: Absorbed) -> list[str]:
    """The lines of `summary` on absorbed effects, and on the rows that they set aside."""
    columns = [
        f"{f'column {place}' if column.name == place else printable(column.name)} "
        f"({_counted(np.count_nonzero(np.asarray(column.counts)), 'level')})"
        for place, column in enumerate(absorbed.effects)
    ]
    notes = [
        f"Absorbed effects: {', '.join(columns)}. With the intercept, they use "
        f"{_counted(absorbed.rank, 'degree')} of freedom."
    ]
    set_aside = {
        "that an effect fits exactly (singletons)": absorbed.n_singletons,
        "in levels whose best effect is infinite (separated)": absorbed.n_separated,
    }
    parts = [f"{_counted(n, 'row')} {words}" for words, n in set_aside.items() if n > 0]
    return notes + [f"Set aside: {', and '.join(parts)}."] * bool(parts)


def _formula(fit: Estimate) -> str:
    """The standard errors' formula, by the name that it has for this loss."""
    loss, method = fit.loss, fit._method
    if fit._n_clusters is not None:
        words = "clustered" if len(fit._n_clusters) == 1 else "clustered in two ways"
        words += ", by Powell's sandwich" * method.is_for_kink
        if method.is_cr2:
            return f"{words}, with a correction for leverage (CR2) and Bell and McCaffrey's df"
        return f"{words} (CR1), with {_counted(fit._dof, 'degree')} of freedom"
    match method:
        case Method.HC3 if not loss.is_least_squares:
            fault = "heteroscedasticity" if loss.has_identity_link else "a misspecified variance"
            return f"robust to {fault}, by the sandwich formula with a correction for leverage"
        case Method.HC3 if getattr(fit, "_absorbed", None) is not None:
            return "robust to heteroscedasticity (HC3 for the columns, and HC2 for the effects)"
        case Method.HC3:
            return "robust to heteroscedasticity (HC3)"
        case Method.H1:
            name = "classical" if loss.is_least_squares else "classical (Huber's H1)"
            return f"{name}, which assume noise of one spread in all rows"
        case Method.FISHER:
            likelihood = "partial likelihood" if isinstance(loss, Cox) else "likelihood"
            return f"classical, from the {likelihood}'s observed information"
        case Method.DISPERSION:
            return "classical, from the Fisher information and Pearson's dispersion"
        case Method.SANDWICH if isinstance(loss, Cox):
            return "robust, by Lin and Wei's sandwich formula"
        case Method.MM:
            return "robust, by the sandwich formula with the uncertainty of the scale"
        case Method.POWELL:
            return "Powell's sandwich, with a kernel estimate of the noise's density in each row"
        case Method.DENSITY:
            return "classical, from a kernel estimate of one density of the noise for all rows"
    return "robust, by the sandwich formula"
