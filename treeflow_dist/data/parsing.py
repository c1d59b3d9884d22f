"""Turn one column into numbers, however its values are spelled."""

import re
from collections import Counter
from typing import Any

import numpy as np

from .frames import Column, as_array
from .levels import as_text, distinct
from .spelling import MISSING, NUMBER, Quantity, parse_number, why_not_a_number


def to_numbers(label: str, values: Column, remedy: str = "", unit: str = "") -> np.ndarray:
    """Float64 values with NaN for the missing. Durations and times of day are in seconds.

    Args:
        label, remedy: The start and the end of an error's message.
        unit: The text that every number must come with, as `Quantity` writes it.
    """
    if values.dtype.kind == "m" and not unit:
        return np.asarray(values) / np.timedelta64(1, "s")
    if values.dtype.kind in "biuf" and not unit:
        if isinstance(values, np.ndarray):
            return values.astype(np.float64, copy=False)
        return values.to_numpy(np.float64, na_value=np.nan)
    positions, uniques = distinct(label, values)
    numbers = np.full(len(uniques), np.nan)
    for i, value in enumerate(uniques):
        if (text := as_text(value)) == MISSING:
            continue
        number = _in_unit(text, unit) if unit else parse_number(text)
        if number is None:
            raise ValueError(
                f"{label} should hold numbers, but {str(value)!r} {why_not_a_number(text, unit)}. "
                f"Write numbers such as {(unit or '#').replace('#', '1234.5', 1)}{remedy}."
            )
        numbers[i] = number
    return numbers[positions]


def _in_unit(text: str, unit: str) -> float | None:
    quantity = Quantity.parse(text)
    if quantity and quantity.unit == unit and NUMBER.fullmatch(quantity.number):
        return float(quantity.number)
    return None


def common_unit(label: str, values: Column, remedy: str = "") -> str:
    """The unit in which most of a column's distinct texts are written, or "" if there is none."""
    if values.dtype.kind != "O":
        return ""
    texts = [text for text in map(as_text, distinct(label, values)[1]) if text != MISSING]
    written = [Quantity.parse(text) for text in texts if parse_number(text) is None]
    units = Counter(each.unit for each in written if each and not each.is_accounting)
    del units["#"]
    if not units or 2 * max(units.values()) <= len(texts):
        return ""
    dotted = [each.number for each in written if each and "." in each.number]
    if dotted and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", number) for number in dotted):
        raise ValueError(
            f"{label} has amounts such as {dotted[0]}, whose dot may be a decimal point or a "
            f"thousands separator. Write plain numbers such as 1234.5{remedy}."
        )
    return units.most_common(1)[0][0]


def read_numbers(label: str, values: Any) -> np.ndarray:
    """A float64 copy of a target, weight or observation in any container."""
    array = as_array(values)
    return np.array(to_numbers(label, array.reshape(-1)).reshape(array.shape))
