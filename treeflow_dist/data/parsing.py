"""Turn one column into numbers, times or category levels, however its values are spelled."""

import re
import unicodedata
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

from .frames import Column, as_array

Kind: TypeAlias = Literal["number", "time", "category", "unused"]

MISSING = ""
MISSING_SPELLINGS = frozenset(
    {"", "-", "--", "?", ".", "na", "n/a", "#n/a", "n.a.", "<na>", "nan", "nat", "none", "null"}
)
TRUTH_VALUES = {"true": "1", "false": "0"}
NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)")
GROUPED_DIGITS = r"(\d{1,3}(,\d\d)*([.,' ]\d{3})+|\d+)([.,]\d+)?(e[-+]?\d+)?"
FORMATTED_NUMBER = re.compile(rf"[-+(]?[$€£]? ?[-+]?,?{GROUPED_DIGITS} ?[%$€£]?[-)]?")
WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?([a-z°μ/]{1,4}[23]?)")
MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
WORDED_DATE = re.compile(rf"(\d\d?[ -]{MONTH}[ -]|{MONTH} \d\d?,? )\d{{4}}( \d\d?:\d\d(:\d\d)?)?")
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([t ]\d\d:.*)?")
ANY_DATE = re.compile(
    r"(\d{1,2}[-/.]\d{1,2}[-/.]\d{4}|\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}/\d{1,2}/\d\d)([t ].*)?"
)


def tidy(value: Any) -> str:
    """A value as text, without differences of case, spacing or the spelling of missing."""
    text = unicodedata.normalize("NFKC", str(value)).replace("\N{MINUS SIGN}", "-")
    text = " ".join(text.replace("\N{ZERO WIDTH SPACE}", "").split()).casefold()
    return MISSING if text in MISSING_SPELLINGS else text


def level_name(value: Any) -> str:
    """The category that a value stands for: 2, 2.0 and "2" are one."""
    text = tidy(value)
    return TRUTH_VALUES.get(text) or re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def distinct(name: str, values: Column) -> tuple[np.ndarray, list[Any]]:
    """Each row's position in a list of the distinct values, whose last entry is the missing one."""
    try:
        positions, uniques = pd.factorize(values)
    except TypeError as error:
        raise TypeError(f"Column {name!r} must hold single values ({error}).") from None
    return positions % (len(uniques) + 1), [*uniques, MISSING]


def infer_kind(name: str, values: Column) -> Kind:
    """Decide what a column holds. A mostly numeric one is a number, so that strays are reported."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "category"
    if values.dtype.kind in "biufmc":
        return "number"
    if values.dtype.kind == "M":
        return "time"
    positions, uniques = distinct(name, values)
    texts = np.array([tidy(value) for value in uniques], dtype=object)
    present = texts != MISSING
    counts, texts = np.bincount(positions, minlength=len(texts))[present], texts[present]

    def mostly(*patterns: re.Pattern[str]) -> bool:
        matches = np.array([any(p.fullmatch(text) for p in patterns) for text in texts])
        share = counts[matches].sum() / counts.sum()
        few_strays = (~matches).sum() <= 3 < matches.sum() / 3
        return bool(share >= (0.3 if few_strays else 0.8))

    if all(text in TRUTH_VALUES for text in texts):
        return "number"
    if mostly(ANY_DATE, WORDED_DATE):
        return "time"
    # "8GB" and "16GB" make good levels, but "71.3 kg" would silently be pooled as a rare one.
    units = [found[1] for found in map(WITH_UNIT.fullmatch, texts) if found]
    measured = [WITH_UNIT] if len(units) > 20 and len(set(units)) <= 3 else []
    return "number" if mostly(NUMBER, FORMATTED_NUMBER, *measured) else "category"


def to_numbers(label: str, values: Column, remedy: str = "") -> np.ndarray:
    """Float64 values with NaN for the missing. Durations are in seconds."""
    if values.dtype.kind == "m":
        return np.asarray(pd.to_timedelta(values).total_seconds())
    if values.dtype.kind in "biuf":
        if isinstance(values, np.ndarray):
            return values.astype(np.float64, copy=False)
        return values.to_numpy(np.float64, na_value=np.nan)
    positions, uniques = distinct(label, values)
    numbers = np.full(len(uniques), np.nan)
    for i, value in enumerate(uniques):
        text = level_name(value)
        if isinstance(value, pd.Timedelta):
            numbers[i] = value.total_seconds()
        elif NUMBER.fullmatch(text):
            numbers[i] = float(text)
        elif text != MISSING and i in positions:
            cause = "is not a number"
            if FORMATTED_NUMBER.fullmatch(text):
                cause = "has a decimal comma, a thousands separator or a unit"
            raise ValueError(
                f"{label} should hold numbers, but {str(value)!r} {cause}. "
                f"Write plain numbers such as 1234.5{remedy}."
            )
    return numbers[positions]


def to_times(label: str, values: Column, remedy: str = "") -> pd.DatetimeIndex:
    """Times in UTC. One without a zone is taken to be in UTC."""
    if values.dtype.kind == "M":
        return pd.DatetimeIndex(pd.to_datetime(values, utc=True))
    positions, uniques = distinct(label, values)
    texts = [tidy(value).replace("/", "-") for value in uniques]
    clear = [
        text.upper() if ISO_DATE.fullmatch(text) or WORDED_DATE.fullmatch(text) else None
        for text in texts
    ]
    times = pd.to_datetime(clear, utc=True, format="mixed", errors="coerce")
    for i in np.flatnonzero(times.isna()):
        if texts[i] != MISSING:
            raise ValueError(
                f"{label} should hold dates, but {str(uniques[i])!r} is ambiguous or not a date. "
                f"Write YYYY-MM-DD or convert it with pandas.to_datetime{remedy}."
            )
    return times[positions]


def read_numbers(label: str, values: Any) -> np.ndarray:
    """A float64 copy of a target, weight or observation in any container."""
    array = as_array(values)
    return np.array(to_numbers(label, array.reshape(-1)).reshape(array.shape))
