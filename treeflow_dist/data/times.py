"""Turn one column into times, and times into their places in the calendar."""

import datetime
from collections import Counter
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd

from .frames import Column
from .levels import as_text, distinct
from .spelling import MISSING, parse_time

Part: TypeAlias = Literal["hour", "weekday", "day of year", "date"]

DAY = 86_400
CYCLES: dict[Part, float] = {"hour": DAY, "weekday": 7 * DAY, "day of year": 365.2425 * DAY}
MIN_CYCLES = 1.5  # with fewer, a cycle cannot be told from a trend


def to_seconds(label: str, values: Column, origin: int = 0, remedy: str = "") -> np.ndarray:
    """Seconds since the Unix time `origin`, with NaN for the missing. No zone means UTC."""
    if values.dtype.kind != "M":
        positions, uniques = distinct(label, values)
        times = [_read_time(label, value, remedy) for value in uniques]
        micro = np.array([time.asm8.astype("M8[us]") for time in times])[positions]
        nano = np.array([time.nanosecond for time in times])[positions]
    else:
        if not isinstance(values, np.ndarray):
            values = pd.DatetimeIndex(pd.to_datetime(values, utc=True)).tz_convert(None).to_numpy()
        micro = values.astype("M8[us]")
        nano = values.view(np.int64) % 1000 if values.dtype == "M8[ns]" else 0
    # Microseconds span any history, and give every dtype the same rounding.
    return (micro - np.datetime64(origin, "s")) / np.timedelta64(1, "s") + nano / 1e9


def _read_time(label: str, value: object, remedy: str) -> pd.Timestamp:
    text = as_text(value)
    time = pd.NaT if text == MISSING else parse_time(text)
    if time is None:
        raise ValueError(
            f"{label} should hold dates, but {str(value)!r} is ambiguous or not a date. "
            f"Write YYYY-MM-DD or convert it with pandas.to_datetime{remedy}."
        )
    return time


def zone_of(label: str, values: Column) -> str:
    """The name of a column's time zone or, failing that, its commonest offset from UTC."""
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return "UTC"
    spread = values[:: len(values) // 1000 + 1]
    zones: Counter[str] = Counter()
    for value in distinct(label, spread)[1]:
        time = value if isinstance(value, datetime.datetime) else parse_time(as_text(value))
        if time is not None and time.tzinfo is not None:
            name = getattr(time.tzinfo, "key", None) or getattr(time.tzinfo, "zone", None)
            minutes = round((time.utcoffset() or datetime.timedelta()).total_seconds() / 60)
            zones[name or str(datetime.timezone(datetime.timedelta(minutes=minutes)))] += 1
    return zones.most_common(1)[0][0] if zones else "UTC"


def wall_clock(seconds: np.ndarray, zone: str) -> np.ndarray:
    """Unix times, moved so that UTC shows what the zone's clocks showed."""
    if zone == "UTC":
        return seconds
    whole = np.nan_to_num(seconds).clip(-9e9, 9e9).astype(np.int64).view("M8[s]")
    local = pd.DatetimeIndex(whole, tz="UTC").tz_convert(zone).tz_localize(None).to_numpy()
    return seconds + (local - whole) / np.timedelta64(1, "s")


def calendar_part(part: Part, wall: np.ndarray) -> np.ndarray:
    """The hour with its fraction, the weekday with Monday at 0, or days since 1 January or 1970.

    Years have their mean length, so that a day's number does not jump after a leap day.

    Examples:
        >>> wall = np.array([pd.Timestamp("2024-02-01 06:30").timestamp()])
        >>> [calendar_part(part, wall).item() for part in CYCLES]
        [6.5, 3.0, 30.0]
    """
    if part == "hour":
        return wall % DAY / 3600
    days = np.floor(wall / DAY)
    if part == "weekday":
        return (days + 3) % 7
    return days if part == "date" else np.floor(days % (CYCLES[part] / DAY))


def supported_parts(wall: np.ndarray) -> list[Part]:
    """The cycles that these times run through, and are recorded finely enough to show."""
    wall = wall[np.isfinite(wall)]
    first, last = np.quantile(wall, [0.01, 0.99])  # a placeholder such as 1970 is no span
    days = np.floor(wall / DAY).astype(np.int64).view("M8[D]")
    offsets = (each - each.astype("M8[M]") for each in (days, days + np.timedelta64(1, "D")))
    is_monthly = any(np.ptp(each.view(np.int64)) == 0 for each in offsets)
    varies: dict[Part, bool] = {
        # Midnights that summer time moves by an hour are still only dates.
        "hour": len(np.unique(wall % DAY)) > 2 or np.ptp(wall % DAY) % (DAY - 3600) > 3600,
        "weekday": not is_monthly and np.ptp(calendar_part("weekday", wall)) > 0,
        "day of year": np.ptp(days.astype("M8[M]").view(np.int64) % 12) > 0,
    }
    parts = [each for each in CYCLES if varies[each] and last - first >= MIN_CYCLES * CYCLES[each]]
    # Trees split a time at a few hundred arbitrary moments. A date lets them single out a day.
    return [*parts, "date"] if "hour" in parts and "day of year" not in parts else parts
