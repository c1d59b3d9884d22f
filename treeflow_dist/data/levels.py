"""Name a value by what it is, and not by how one library's dtype spells it."""

import datetime
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from .frames import Column
from .spelling import MISSING, TRUTH_VALUES, parse_number, parse_time, tidy

MIN_LEVEL_ROWS = 3  # rarer levels would only let the model memorise their rows


def distinct(name: str, values: Column) -> tuple[np.ndarray, list[Any]]:
    """Each row's position in a list of the distinct values, whose last entry is the missing one."""
    if len(values) == 1 and isinstance(values[0], str):  # a lone row needs no hash table
        return np.zeros(1, int), [values[0], MISSING]
    try:
        positions, uniques = pd.factorize(values)
    except (TypeError, NotImplementedError) as error:
        raise TypeError(f"Column {name!r} must hold single values ({error}).") from None
    if isinstance(uniques, pd.Categorical):
        uniques = uniques.categories.array[uniques.codes]
    return positions % (len(uniques) + 1), [*uniques, MISSING]


def as_text(value: Any) -> str:
    """A value as tidy text that is the same in every dtype. Times are in UTC, durations in seconds.

    Examples:
        >>> as_text(np.float32(1_000_001)), as_text(np.datetime64("2024-03-01", "ns"))
        ('1000001', '2024-03-01')
    """
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, bytes):
        return tidy(value.decode(errors="backslashreplace"))
    if isinstance(value, pd.Timedelta):
        value = value.to_timedelta64()
    if isinstance(value, np.timedelta64):
        value = value / np.timedelta64(1, "s")
    elif isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float | np.floating | Decimal) and np.isfinite(float(value)):
        if value == int(value):
            return str(int(value))
        return repr(float(str(value)))
    if isinstance(value, pd.Period):
        value = value.start_time
    if isinstance(value, datetime.date | np.datetime64) and not pd.isna(value):
        time = pd.Timestamp(value)
        return str(time.tz_convert(None) if time.tz else time).removesuffix(" 00:00:00")
    return tidy(value)


def level_name(value: Any) -> str:
    """The category that a value stands for: 2, 2.0 and "2" are one, but "02" is another."""
    text = as_text(value)
    return TRUTH_VALUES.get(text) or re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def level_value(value: Any) -> str:
    """The name that a level has after a trip through any dtype that can hold it.

    Examples:
        >>> level_value("02134"), level_value("1 Mar 2024"), level_value(float(np.float32(0.1)))
        ('2134', '2024-03-01', '0.1')
    """
    name = level_name(value)
    if found := re.fullmatch(r"\+?(-?)0*(\d+)", name):
        return found[1] + found[2]
    if (number := parse_number(name)) is not None:
        is_single = abs(number) < 2**24 and float(np.float32(number)) == number
        return as_text(np.float32(number) if is_single else number)
    time = parse_time(name)
    return name if time is None else as_text(time)


def is_rounded(value: Any) -> bool:
    """Whether a float is too large to tell neighbouring whole numbers apart."""
    if not isinstance(value, float | np.floating):
        return False
    return 2.0 ** (np.finfo(type(value)).nmant + 1) <= abs(float(value)) < np.inf
