"""Decide what a column holds: from its dtype or, for text, from what most of it looks like.

Text that looks like numbers or dates counts as such even if it cannot be read, so that reading it
raises an error. As categories, its values would be pooled as rare and the column lost in silence.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import pandas as pd

from .frames import Column
from .levels import MIN_LEVEL_ROWS, as_text, distinct
from .spelling import (
    CLEAR_DATE,
    CLOCK,
    CURRENCY_SIGNS,
    DIGITS,
    DURATION,
    GROUPED_DIGITS,
    MISSING,
    MONTH,
    MONTH_OR_QUARTER,
    NUMBER,
    TRUTH_VALUES,
    WORDED,
    YEAR_FIRST,
    Quantity,
)

Kind: TypeAlias = Literal["number", "time", "calendar", "category", "unused"]

MOST = 0.8
MAX_SIZES = 20  # so few amounts with a unit, such as "8GB" and "16GB", make good levels
MAX_UNITS = 8

SIGN = f"[{CURRENCY_SIGNS}]"
CURRENCY_CODES = (
    "aed|ars|aud|bdt|bgn|brl|btc|cad|chf|clp|cny|cop|czk|dkk|egp|eur|gbp|ghs|hkd|huf|idr|ils|inr|"
    "isk|jpy|kes|krw|kwd|kzt|lkr|mad|mxn|myr|ngn|nok|nzd|pen|php|pkr|pln|qar|rmb|ron|rub|sar|sek|"
    "sgd|thb|try|twd|tzs|uah|ugx|usd|vnd|xaf|xof|zar|fr|kr|ksh|rm|rp|rs|tk|zł"
)
FORMATTED = re.compile(
    rf"[-+(]?{SIGN}? ?[-+(]?,?{GROUPED_DIGITS.pattern} ?({SIGN}|%)?[-)]?|\d+(:[0-5]\d){{2}}(\.\d+)?"
)
FRACTIONAL = re.compile(r"[-+]?\d*\.\d+")
MONEY = re.compile(
    rf"[-+(]?([a-z]{{0,3}}{SIGN}|({CURRENCY_CODES})\.? ) ?[-+]?{DIGITS}.{{0,20}}"
    rf"|[-+(]?{DIGITS}[a-z ]{{0,4}}{SIGN}.{{0,12}}"
)
# A lone letter that is no common unit, as in "12A", marks a code.
WITH_UNIT = re.compile(
    rf"(?!\d+[acefijnopqrtuz]$)[-+<>~≤≥]? ?{DIGITS}( ?[-–] ?{DIGITS})?"
    r" ?([^\W\d_]|[°'\"%‰′]).{0,24}"
)
WITH_DECIMALS = re.compile(r"(\D{1,12} |[-+<>~≤≥])?[-+]?\d+[.,]\d+( ?[^\W\d_]\D{0,23})?")
ANY_DATE = re.compile(
    rf"(\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d|{YEAR_FIRST}|{WORDED}(?<!\d)\d\d(\d\d)?)"
    r"([t ,].*)?"
)
DATE_OR_CODE = re.compile(
    rf"[0-3]?\d([-.])[0-3]?\d\1\d\d( .*)?|{MONTH}[ -]\d\d?|\d\d?[ -]{MONTH}|\d{{4}}-?w[0-5]\d"
    rf"|[01]?\d/(19|20)\d\d|{YEAR_FIRST}/{YEAR_FIRST}"
)


def infer_kind(name: str, values: Column) -> Kind:
    """Whether a column holds numbers, times or categories."""
    if values.dtype.kind in "biufmc":
        return "number"
    if values.dtype.kind == "M" or isinstance(values.dtype, pd.PeriodDtype):
        return "time"
    positions, uniques = distinct(name, values)
    rows: Counter[str] = Counter()
    for position, count in pd.Series(positions).value_counts(sort=False).items():
        rows[as_text(uniques[position])] += count
    del rows[MISSING]
    if isinstance(values.dtype, pd.CategoricalDtype):
        # The type is taken at its word, unless it only stores values that seldom repeat.
        is_coded = all(text.isdecimal() for text in rows)
        if is_coded or _rare_share(rows) <= MOST:
            return "category"
    return _kind_of_text(rows)


def _kind_of_text(rows: Counter[str]) -> Kind:
    """`rows` counts the rows that hold each text."""
    is_lost = _rare_share(rows) > 1 - MOST
    if all(text in TRUTH_VALUES for text in rows):
        return "number"
    if _mostly(rows, _any_of(CLEAR_DATE, ANY_DATE)) or all(map(MONTH_OR_QUARTER.fullmatch, rows)):
        return "time"
    if _mostly(rows, _any_of(NUMBER, FORMATTED, CLOCK, DURATION)):
        return "number"
    if is_lost and _mostly(rows, _any_of(DATE_OR_CODE, MONTH_OR_QUARTER)):
        return "time"
    # An ID has no fraction, however many other words stand beside it.
    fractions = [count for text, count in rows.items() if FRACTIONAL.fullmatch(text)]
    if len(fractions) > max(len(rows) / 4, 9) and _is_rare(fractions):
        return "number"
    if (is_lost or _is_one_scale(rows)) and _mostly(rows, _has_unit(rows)):
        return "number"
    return "category"


def _rare_share(rows: Counter[str]) -> float:
    return sum(count for count in rows.values() if count < MIN_LEVEL_ROWS) / max(rows.total(), 1)


def _any_of(*patterns: re.Pattern[str]) -> Callable[[str], Any]:
    return lambda text: any(pattern.fullmatch(text) for pattern in patterns)


def _mostly(rows: Counter[str], matches: Callable[[str], Any]) -> bool:
    """Whether most rows match, or most distinct texts do and a few words fill the other rows."""
    matched = [count for text, count in rows.items() if matches(text)]
    has_few_strays = len(matched) >= min(MOST * len(rows), len(rows) - 3) and len(matched) > 9
    share = sum(matched) / rows.total()
    return share >= MOST or (has_few_strays and (share >= 0.3 or _is_rare(matched)))


def _is_rare(counts: list[int]) -> bool:
    return sum(counts) < MIN_LEVEL_ROWS * len(counts)


def _is_one_scale(rows: Counter[str]) -> bool:
    """Whether there are many texts, and all are plain numbers in one unit."""
    quantities = [Quantity.parse(text) for text in rows]
    units = {each.unit if each and NUMBER.fullmatch(each.number) else None for each in quantities}
    return len(rows) > MAX_SIZES and len(units) == 1 and None not in units


def _has_unit(rows: Counter[str]) -> Callable[[str], Any]:
    """A test for quantities. Whole numbers need one of a few units, or IDs would pass too."""
    shapes = {text: re.sub(DIGITS, "#", text) for text in rows if WITH_UNIT.fullmatch(text)}
    common = {shape for shape, _ in Counter(shapes.values()).most_common(MAX_UNITS)}
    is_measured = _any_of(MONEY, WITH_DECIMALS, FORMATTED)
    return lambda text: shapes.get(text) in common or is_measured(text)
