"""What one piece of text spells: a missing value, a number, a quantity or a time."""

import re
import unicodedata
from typing import Any, NamedTuple

import pandas as pd

MISSING = ""
MISSING_SPELLINGS = frozenset(
    {"", "-", "--", "?", ".", "na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "none", "null"}
)
TRUTH_VALUES = {"true": "1", "false": "0"}
CURRENCY_SIGNS = "".join(c for c in map(chr, range(0x2100)) if unicodedata.category(c) == "Sc")

# Every pattern is for the whole of a tidied text.
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
GROUPED_DIGITS = re.compile(r"(\d{1,3}(,\d\d)*([.,' ]\d{3})+|\d+)([.,]\d+)?(e[-+]?\d+)?")
DIGITS = r"((?<![^\W\d])\.)?\d([\d.,' ]*\d)?(e[-+]?\d+)?"
QUANTITY = re.compile(rf"(?P<sign>[-+]?)(?P<prefix>\D*?)(?P<digits>[-+]?{DIGITS})(?P<suffix>.*)")
CLOCK = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([ap])m)?")
DURATION = re.compile(r"(-?\d+) days?,? \+?(\d\d?):(\d\d):(\d\d(?:\.\d+)?)")

MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
DAY = r"\d\d?(st|nd|rd|th)?"
WEEKDAY = r"((mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
OFFSET = r"[-+]\d\d:?\d\d"
TIME = rf"((t|,? | at )\d\d?:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)? ?(z|utc|gmt|{OFFSET}|[-+]\d\d)?)?"
YEAR_FIRST = rf"\d{{4}}[-/.](\d\d?|{MONTH})[-/.]\d\d?"
WORDED = rf"{WEEKDAY}({DAY}[ ./-]{{0,2}}{MONTH}|{MONTH}[ /-]{DAY}),?[ /-]?"
CLEAR_DATE = re.compile(rf"({YEAR_FIRST}|{WORDED}(?<!\d)\d{{4}}){TIME}|\d{{8}}t\d{{6}}z?")
MONTH_OR_QUARTER = re.compile(rf"(1[6-9]|2[0-2])\d\d(-(0[1-9]|1[0-2])|-?q[1-4])|{MONTH}[ -]\d{{4}}")


def tidy(value: Any) -> str:
    """A value as text, without differences of case, spacing or the spelling of missing."""
    text = unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-")
    text = " ".join(text.replace("\N{ZERO WIDTH SPACE}", "").split()).casefold()
    return MISSING if text in MISSING_SPELLINGS else text


def parse_number(text: str) -> float | None:
    """A plain number, a truth value, or the seconds in a time of day or a duration.

    Examples:
        >>> [parse_number(text) for text in ("1e3", "true", "1:30 pm", "1 days 00:00:05", "1,5")]
        [1000.0, 1.0, 48600.0, 86405.0, None]
    """
    if NUMBER.fullmatch(text) or text in TRUTH_VALUES:
        return float(TRUTH_VALUES.get(text, text))
    if found := CLOCK.fullmatch(text):
        hours, minutes, seconds, half = found.groups()
        hours = int(hours) % 12 + 12 * (half == "p") if half else int(hours)
        return 3600 * hours + 60 * int(minutes) + float(seconds or 0)
    if found := DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, found.groups())
        return 86400 * days + 3600 * hours + 60 * minutes + seconds
    return None


def parse_time(text: str) -> pd.Timestamp | None:
    """The time, or the start of the month or quarter, if the text can be read in only one way."""
    if not (CLEAR_DATE.fullmatch(text) or MONTH_OR_QUARTER.fullmatch(text)):
        return None
    try:
        return pd.Period(text.upper()).start_time if "q" in text else pd.Timestamp(text.upper())
    except (ValueError, OverflowError):
        return None


class Quantity(NamedTuple):
    """A number as it is written, and the text around it, with `#` in the number's place.

    Examples:
        >>> Quantity.parse("-$243.5k"), Quantity.parse("12 miles")
        (Quantity(number='-243.5', unit='$#k'), Quantity(number='12', unit='#mile'))
    """

    number: str
    unit: str

    @classmethod
    def parse(cls, text: str) -> "Quantity | None":
        if not (found := QUANTITY.fullmatch(text)):
            return None
        singular = re.sub(r"(?<=[a-z]{3})s$", "", found["suffix"].strip())
        return cls(found["sign"] + found["digits"], f"{found['prefix'].strip()}#{singular}")

    @property
    def is_accounting(self) -> bool:
        """Whether brackets or a trailing minus may make the number negative."""
        prefix, suffix = self.unit.split("#", 1)
        return "(" in prefix or prefix.endswith("-") or suffix.endswith("-")


def why_not_a_number(text: str, unit: str = "") -> str:
    """The reason that a text cannot be read in a column of numbers with this unit."""
    quantity = Quantity.parse(text)
    if quantity is None or text.startswith("#") or parse_time(text):
        return "is not a number"
    if quantity.is_accounting:
        return "has brackets or a minus sign that is not in front of its digits"
    if not NUMBER.fullmatch(quantity.number):
        is_grouped = GROUPED_DIGITS.fullmatch(quantity.number.lstrip("-+"))
        return "has a decimal comma or a thousands separator" if is_grouped else "is not a number"
    if unit:
        return f"is not in the column's unit, {unit!r}"
    return "has a unit or other text, which the column as a whole does not"
