"""What one column held at fit, and the encoding of later values to match."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from . import times
from .frames import Column
from .kinds import Kind, infer_kind
from .levels import MIN_LEVEL_ROWS, distinct, is_rounded, level_name, level_value
from .parsing import common_unit, to_numbers

MAX_LEVELS = 10_000
REMEDY = ", or name the column in fit(categorical=...)"


@dataclass(frozen=True)
class Field:
    """One column of a schema.

    Attributes:
        levels: A category's frequent levels, each as it was first spelled. Code 0 stands for all
            the others, and level `i` has code `i + 1`.
        spellings: The other texts that stood for frequent values, which a user's own trees may
            tell apart.
        unit: The text around each number, such as `"#kg"`.
        limits: What infinities become, in a column that has no other spread.
        origin: The time, in Unix seconds, from which a time column is counted.
        zone, parts: The zone of a time column's calendar, and the features taken from it.
        source: The time column that a calendar feature comes from.
        note: What a user should know of how the column is read.
    """

    name: str
    kind: Kind
    levels: list[str] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)
    unit: str = ""
    limits: list[float] = field(default_factory=list)
    origin: int = 0
    zone: str = "UTC"
    parts: list[times.Part] = field(default_factory=list)
    source: str = ""
    note: str = ""

    @classmethod
    def infer(cls, name: str, values: Column, categorical: bool) -> "Field":
        kind = "category" if categorical else infer_kind(name, values)
        learn = {"number": _number_field, "time": _time_field, "category": _category_field}[kind]
        return learn(cls(name, kind), values)

    @cached_property
    def label(self) -> str:
        return f"Column {self.name!r}"

    @property
    def calendar(self) -> list["Field"]:
        """The features that are derived from a time column."""
        derived = replace(self, kind="calendar", source=self.name, note="")
        return [replace(derived, name=f"{self.name}: {each}", parts=[each]) for each in self.parts]

    def encode(self, values: Column) -> np.ndarray:
        """Numbers, seconds since the origin, or category codes."""
        if self.kind == "number":
            numbers = to_numbers(self.label, values, REMEDY, self.unit)
            return numbers.clip(min(self.limits), max(self.limits)) if self.limits else numbers
        if self.kind == "time":
            return times.to_seconds(self.label, values, self.origin, REMEDY)
        positions, uniques = distinct(self.name, values)
        return np.array([self.code_of(value) for value in uniques])[positions]

    def encode_calendar(self, seconds: np.ndarray) -> list[np.ndarray]:
        """The `calendar` features of a time column, from its own encoding."""
        wall = times.wall_clock(seconds + self.origin, self.zone)
        return [times.calendar_part(part, wall) for part in self.parts]

    def code_of(self, value: Any) -> int:
        """The code of the level that is spelled like the value or, failing that, equals it."""
        if is_rounded(value):
            codes = [code for code, level in self._whole_levels if type(value)(level) == value]
        elif code := self._by_spelling.get(str(value)) or self._by_name.get(level_name(value)):
            return code
        else:
            codes = self._by_value.get(level_value(value), [])
        if len(codes) > 1:
            first, second = (self.levels[code - 1] for code in codes[:2])
            raise ValueError(
                f"{self.label} has {value!r}, which may be the level {first!r} or {second!r}. "
                "Pass the column in the type that it was fitted in."
            )
        return codes[0] if codes else 0

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels, 1)}

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {level_name(level): code for code, level in enumerate(self.levels, 1)}

    @cached_property
    def _by_value(self) -> dict[str, list[int]]:
        codes = defaultdict(list)
        for code, level in enumerate(self.levels, 1):
            codes[level_value(level)].append(code)
        return codes

    @cached_property
    def _whole_levels(self) -> list[tuple[int, float]]:
        named = enumerate(map(level_value, self.levels), 1)
        return [(code, float(name)) for code, name in named if name.removeprefix("-").isdecimal()]


def _unless_uniform(learned: Field, numbers: np.ndarray) -> Field:
    if np.isnan(numbers).all():
        return replace(learned, kind="unused", note="every value is missing")
    if (numbers == numbers[0]).all():
        return replace(learned, kind="unused", note="it is constant")
    return learned


def _number_field(draft: Field, values: Column) -> Field:
    unit = common_unit(draft.label, values, REMEDY)
    numbers = to_numbers(draft.label, values, REMEDY, unit)
    draft = replace(draft, unit=unit, note=f"written as {unit!r}" if unit else "")
    finite = numbers[np.isfinite(numbers)]
    if len(finite) == len(numbers) and not (finite % 1).any() and not unit:
        if len(np.unique(finite)) == len(finite):
            draft = replace(draft, note="unique whole numbers: drop the column if it is an ID")
        elif values.dtype.kind == "O":
            draft = replace(draft, spellings=_padded_codes(draft.name, values))
    if np.isinf(numbers).any() and (finite == finite[:1]).all():
        centre = float(finite[0]) if len(finite) else 0.0
        draft = replace(draft, limits=[centre - 1 - abs(centre), centre + 1 + abs(centre)])
    return _unless_uniform(draft, numbers)


def _padded_codes(name: str, values: Column) -> list[str]:
    """The frequent texts, such as "02134", that their numbers would spell differently."""
    positions, uniques = distinct(name, values)
    frequent = (uniques[i] for i in np.flatnonzero(np.bincount(positions) >= MIN_LEVEL_ROWS))
    padded = [each for each in frequent if isinstance(each, str) and each != level_value(each)]
    return sorted(map(str, padded))[:MAX_LEVELS]


def _time_field(draft: Field, values: Column) -> Field:
    seconds = times.to_seconds(draft.label, values, remedy=REMEDY)
    if np.isnan(seconds).all():
        return _unless_uniform(draft, seconds)
    zone = times.zone_of(draft.label, values)
    parts = times.supported_parts(times.wall_clock(seconds, zone))
    note = f"with {', '.join(parts)} in {zone}" if parts else ""
    draft = replace(draft, origin=int(np.nanmin(seconds)), zone=zone, parts=parts, note=note)
    return _unless_uniform(draft, draft.encode(values))


def _category_field(draft: Field, values: Column) -> Field:
    positions, uniques = distinct(draft.name, values)
    counts: Counter[str] = Counter()
    spellings = defaultdict(list)
    for value, count in zip(uniques, np.bincount(positions).tolist(), strict=False):
        if is_rounded(value):
            raise ValueError(
                f"{draft.label} has the code {value:.0f}, which is too large for its "
                f"{np.dtype(type(value))} to hold exactly. Pass the codes as integers or text."
            )
        name = level_name(value)
        counts[name] += count
        spellings[name].append(str(value) if isinstance(value, str | bool | np.bool_) else name)
    frequent = [name for name, count in counts.most_common(MAX_LEVELS) if count >= MIN_LEVEL_ROWS]
    frequent.sort(key=lambda name: (level_value(name), name))
    draft = replace(
        draft,
        levels=[spellings[name][0] for name in frequent],
        spellings=[each for name in frequent for each in spellings[name][1:]],
    )
    if not frequent:
        reason = f"no value is in {MIN_LEVEL_ROWS} rows, as in an ID or free text"
        return replace(draft, kind="unused", note=reason)
    if len(counts) == 1:
        reason = "it is constant" if frequent[0] else "every value is missing"
        return replace(draft, kind="unused", note=reason)
    notes = []
    if pooled := len(values) - sum(counts[name] for name in frequent):
        notes.append(f"rare levels are pooled in {pooled:,} of {len(values):,} rows")
    if merged := sum(len(spellings[name]) > 1 for name in frequent if name):
        notes.append(f"several spellings are merged in {merged:,} of the levels")
    return replace(draft, note="; ".join(notes))
