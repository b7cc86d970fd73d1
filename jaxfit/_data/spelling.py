"""Levels, classes and groups as people type them."""

import functools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxfit._status import warn


def tidied(level: Any) -> Any:
    """A level without stray spaces, in Unicode's composed form."""
    if not isinstance(level, str):
        return level
    return " ".join(unicodedata.normalize("NFC", level).split())


def _folded(level: Any) -> Any:
    if not isinstance(level, str):
        return level
    return tidied(unicodedata.normalize("NFKC", level).casefold())


def _by_spelling(levels: Iterable[Any]) -> dict[Any, list[Any]]:
    alike = defaultdict(list)
    for level in levels:
        alike[_folded(level)].append(level)
    return alike


def matched(given: Sequence[Any], places: dict[Any, int], absent: int = -1) -> np.ndarray:
    """Each label's place: that of the exact label, or else of the only one that it could be."""
    alike = functools.cache(lambda: _by_spelling(places))

    def place(label: Any) -> int:
        if label in places or not isinstance(label, str):
            return places.get(label, absent)
        found = alike().get(_folded(label), [])
        found = [known for known in found if tidied(known) == tidied(label)] or found
        return places[found[0]] if len(found) == 1 else absent

    return np.fromiter(map(place, given), np.int32, len(given))


def warn_about_case(holder: str, levels: Sequence[Any]) -> None:
    """They may be one level, such as "Paris" and "paris", or two, such as "mW" and "MW"."""
    if alike := [group for group in _by_spelling(levels).values() if len(group) > 1]:
        warn(
            f"{holder} has labels that differ only in case, such as {alike[:3]}, and "
            "they are fitted apart. If they are the same, give them one spelling."
        )


def merged(labels: np.ndarray, holder: str) -> tuple[np.ndarray, np.ndarray]:
    """Sorted distinct labels less any that respell another, and each one's place among those."""
    if labels.dtype.kind not in "OUT" or not len(labels):
        return labels, np.arange(len(labels))
    given = labels.tolist()
    chosen = {tidied(label): label for label in given}
    chosen |= {label: label for label in given if label in chosen}
    warn_about_case(holder, list(chosen))
    places = {label: place for place, label in enumerate(given)}
    kept, index = np.unique([places[chosen[tidied(label)]] for label in given], return_inverse=True)
    return labels[kept], index
