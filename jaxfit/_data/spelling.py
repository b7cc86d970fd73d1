"""Matching the labels of levels, classes and groups that people have typed in different ways.

Labels that differ only in spaces or in Unicode form are the same label. Labels that differ in case
are fitted apart, with a warning, but a new label matches a fitted one in another case if there is
only one such. Labels that are not text are compared as they are.
"""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxfit._status import warn

_Label = TypeVar("_Label")


def tidied(level: _Label) -> _Label | str:
    """Trim and collapse the spaces of a text label, and put it in Unicode's composed form (NFC)."""
    if not isinstance(level, str):
        return level
    return " ".join(unicodedata.normalize("NFC", level).split())


def printable(label: object) -> str:
    """A label as one line of text, with Python's escapes for line breaks and control characters."""
    return "".join(
        c if c.isprintable() or unicodedata.category(c) == "Zs" else repr(c)[1:-1]
        for c in str(label)
    )


def merged(labels: np.ndarray, holder: str) -> tuple[np.ndarray, np.ndarray]:
    """Merge the sorted, distinct `labels` that are equal once `tidied`.

    `holder` names the argument that they came from, for `warn_about_case`.

    Returns:
        The labels that are kept, and for each of `labels` its index among those.
    """
    if labels.dtype.kind not in "OUT" or not len(labels):
        return labels, np.arange(len(labels))
    listed = labels.tolist()
    kept_spelling = {tidied(label): label for label in listed}
    # A spelling that is tidy already is preferred.
    kept_spelling |= {label: label for label in listed if label in kept_spelling}
    warn_about_case(holder, list(kept_spelling))
    positions = {label: position for position, label in enumerate(listed)}
    replacements = [positions[kept_spelling[tidied(label)]] for label in listed]
    kept, index = np.unique(replacements, return_inverse=True)
    return labels[kept], index


def matched(labels: Sequence[Hashable], places: Mapping[Any, int], absent: int = -1) -> np.ndarray:
    """Look each label up in `places`, and give `absent` for one that has no match.

    An exact match comes first, then one that is equal once `tidied`, and then one in another case.
    An inexact match must be the only one of its kind.
    """
    groups = functools.cache(lambda: _group_ignoring_case(places))

    def look_up(label: Hashable) -> int:
        if label in places or not isinstance(label, str):
            return places.get(label, absent)
        candidates = groups().get(_casefolded(label), [])
        candidates = [known for known in candidates if tidied(known) == tidied(label)] or candidates
        return places[candidates[0]] if len(candidates) == 1 else absent

    return np.fromiter(map(look_up, labels), np.int32, len(labels))


def warn_about_case(holder: str, levels: Iterable[Hashable]) -> None:
    """Warn about levels that differ only in case, in the argument or column named `holder`.

    They cannot be merged: "Paris" and "paris" are one level, but "mW" and "MW" are two.
    """
    alike = [group for group in _group_ignoring_case(levels).values() if len(group) > 1]
    if alike:
        warn(
            f"{holder} has labels that differ only in case, such as {alike[:3]}, and "
            "they are fitted apart. If they are the same, give them one spelling."
        )


def warn_about_new_levels(holder: str, examples: list[Any]) -> None:
    """Say what a linear model does with unseen levels, in the argument or column named `holder`."""
    warn(
        f"{holder} holds levels that were not fitted, such as {examples}. Their rows get the "
        "average level's effect."
    )


def near_misses(absent: Sequence[Hashable], present: Iterable[Hashable]) -> str:
    """A sentence on the `present` names that are `absent` ones but for spaces or case, or ""."""
    groups = _group_ignoring_case(present)
    alike = [name for wanted in absent for name in groups.get(_casefolded(wanted), [])]
    return f" It has {alike}, with other spaces or another case. Rename them." if alike else ""


def _group_ignoring_case(levels: Iterable[Hashable]) -> dict[Hashable, list[Hashable]]:
    groups = defaultdict(list)
    for level in levels:
        groups[_casefolded(level)].append(level)
    return groups


def _casefolded(level: Hashable) -> Hashable:
    if not isinstance(level, str):
        return level
    return tidied(unicodedata.normalize("NFKC", level).casefold())
