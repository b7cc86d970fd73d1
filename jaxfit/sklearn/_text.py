"""Refusing a text column that really holds numbers or dates.

One stray "?" or a unit after each value makes a CSV reader return a whole column as text. Fitting
that as a category would lose the order of its values, with no sign but a poor fit. The text is
never converted, since "1.234" and "01/02/2024" each have two meanings.

price-parser finds the amounts and currencies, and dateutil the dates.
"""

import datetime
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from dateutil import parser

from jaxfit._extras import needing

_MAX_HARMLESS_LEVELS = 20
"""So few levels are fitted well as categories, whatever they spell, if each has several rows."""
_SAMPLE = 200
_MOST_UNITS = 4
"""A column may mix this many units that follow a space, as in "488 KB" and "12 MB"."""
_MULTIPLES = {"k", "K", "M", "B"}
_FLOAT_DIGITS = 16
_SIGNS = "+-\N{MINUS SIGN}(<>=≤≥~≈. "
_YEARS = range(1500, 2200)
_DEFAULT_DATES = datetime.datetime(2000, 1, 1, 1, 1), datetime.datetime(2004, 3, 3, 3, 3)
"""They differ in every field, which shows the fields that the parser took from the text."""


def refuse_numbers_or_dates(name: Hashable, texts: Sequence[str], n_rows: int) -> None:
    """Refuse a column of `n_rows` if most of its many sorted, distinct `texts` are quantities."""
    if len(texts) <= min(_MAX_HARMLESS_LEVELS, max(n_rows / 2, 5)):
        return
    sample = texts[:: math.ceil(len(texts) / _SAMPLE)]
    # One "007" may be a slip, but about 8% of the US postcodes begin with a zero.
    if sum(map(_is_code, sample)) > max(1, len(sample) / 50):
        return
    units = Counter(filter(None, map(_unit, sample)))
    common = [unit for unit, _ in units.most_common(_MOST_UNITS)]
    usual_units = {"", *common[:1], *(unit for unit in common if unit[0] == " ")}
    if units.keys() <= _MULTIPLES:
        usual_units |= _MULTIPLES

    def is_number(text: str) -> bool:
        # Whole numbers with all sorts of endings are seats, addresses or hexadecimal ids.
        return _unit(text) in usual_units

    tests: list[tuple[str, Callable[[str], bool], str]] = [
        ("numbers", is_number, "Remove any units and separators, and use pandas.to_numeric"),
        ("dates or times", _is_date, "Use pandas.to_datetime"),
    ]
    for kind, parses, cure in tests:
        parsed = [text for text in sample if parses(text)]
        if len(parsed) > len(sample) / 2:
            # Sorting has put any placeholder at one end. Among plain numbers, any other is one.
            ends = [*texts[:_SAMPLE], *texts[-_SAMPLE:]]
            if _is_float(parsed[-1]):
                ends, parses = list(texts), _is_float
            placeholder = next((text for text in ends if not parses(text)), None)
            raise ValueError(
                f"Column {name!r} of X holds {kind} as text, such as {parsed[-1]!r}"
                + ("" if placeholder is None else f", beside {placeholder!r}")
                + f". {cure}, with errors='coerce' for cells that hold none. If they are labels, "
                "name the column in categorical=, or give it a categorical dtype."
            )


def refuse_failed_cells(classes: Sequence[object]) -> None:
    """Refuse a class such as "#DIV/0!" or "?" beside numbers, where it marks a missing label."""
    texts = [label for label in classes if isinstance(label, str)]
    marks = [text for text in texts if text[:1] == "#" or not any(map(str.isalnum, text))]
    if marks and len(texts) - len(marks) == sum(map(_is_float, texts)) > 1:
        raise ValueError(
            f"y holds numbers as text, beside {marks[0]!r}, which would be fitted as a class. Drop "
            "its rows or give them weight 0. If it is a class, give it a name of letters or digits."
        )


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _is_code(text: str) -> bool:
    """Whether `text` is digits that a number would not keep: leading zeros, or too many."""
    digits = text.replace(" ", "")
    is_telephone = digits[:1] == "+" and digits[1:].isdigit() and len(digits) > 10
    is_padded = digits[:1] == "0" and len(digits) > 2
    return is_telephone or (digits.isdigit() and (is_padded or len(digits) > _FLOAT_DIGITS))


def _unit(text: str) -> str | None:
    """What follows the amount if `text` is a quantity, or "" if no label could look like it.

    A quantity is one amount, after any sign or currency, and before any unit.
    """
    if _is_float(text):
        return ""
    if not any(map(str.isdigit, text)):
        return None
    # Few tables get this far, and the import compiles long patterns.
    with needing("sklearn"):
        from price_parser import Price

    # The parser passes over a percentage, and misreads apostrophes, exponents and "1.000.000".
    text = re.sub(r"'|(?<=\d)[eE][+-]\d+", "", text.replace("%", " "))
    if re.fullmatch(r"\d{1,3}(\.\d{3}){2}", text):
        return ""
    price = Price.fromstring(text)
    if price.amount is None or price.amount_text is None:
        return None
    before, _, unit = text.partition(price.amount_text)
    has_fraction = "." in price.amount_text or "," in price.amount_text
    is_address = len(unit.split()) > 1 and not (unit.islower() or unit.lower().startswith(" sq"))
    is_prefixed = before.rstrip("-").isalpha() and before not in ("USD", "EUR", "GBP")
    is_label = (
        before.replace(price.currency or "", "").strip(_SIGNS)  # "SKU 12"
        or (is_prefixed and not has_fraction)  # "TOP12", though TOP is a currency
        or (unit[:1] in "-._@" and any(map(str.isalpha, unit)))  # "12-A"
        or (is_address and not has_fraction)  # "12 High Street"
        or re.search(r"\d", re.sub(r"m[23]|/\d+[a-z]", "", unit))  # "555-0112", but not "3 m2"
        or text.count(".") > 2  # "192.168.0.100"
    )
    if is_label:
        return None
    return "" if has_fraction else unit


def _is_date(text: str) -> bool:
    """Whether `text` states a time of day, or enough of a date.

    The parser also accepts "May", a score such as "5-2" or a label such as "T12". And it knows only
    English, so "2023年08月25日" reaches it as "2023 08 25", and "25 août 2023" as "25 Jan 2023".
    """
    # It knows no week dates, such as "2020-W06".
    fields, has_words = _date_fields(re.sub(r"-W\d\d$", "-01", text)), any(map(str.isalpha, text))
    # A duration may end like a time of day: "2 days 03:00:00".
    clock = fields or _date_fields(text.rpartition(" ")[2])
    if {"year", "month"} <= fields or {"hour", "minute"} <= clock:
        return True
    if fields or not has_words:
        return has_words and {"month", "day"} <= fields
    numbers = re.findall(r"\d+", text)[:3]
    if [len(number) for number in numbers[1:2]] == [4]:
        numbers = [numbers[0], "Jan", numbers[1]]
    # "INV-2023-12" and "1988F1" are ids, but "2023Q1" and "2023M01" are a quarter and a month.
    letters = "".join(filter(str.isalpha, text))
    is_id = " " not in text and (text[0].isalpha() or letters.isupper()) and letters not in "QM"
    fields = _date_fields(" ".join(numbers)) if 4 in map(len, numbers) and not is_id else set()
    return "year" in fields and len(fields) > 1


def _date_fields(text: str) -> set[str]:
    """The names of the fields that `text` states, if it is a date in `_YEARS` or a time."""
    try:
        a, b = (parser.parse(text, default=default, ignoretz=True) for default in _DEFAULT_DATES)
    except (ValueError, ArithmeticError):
        return set()
    names = ("year", "month", "day", "hour", "minute") if a.year in _YEARS else ()
    return {name for name in names if getattr(a, name) == getattr(b, name)}
