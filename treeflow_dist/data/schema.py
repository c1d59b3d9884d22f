"""What each column held at fit, and the encoding of later tables to match."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .frames import Column, Frame
from .parsing import Kind, distinct, infer_kind, level_name, to_numbers, to_times

MIN_LEVEL_ROWS = 3  # rarer levels would only let the model memorise their rows
MAX_LEVELS = 10_000
REMEDY = ", or name the column in fit(categorical=...)"


@dataclass(frozen=True)
class Field:
    """One column of a schema.

    Attributes:
        levels: A category's frequent levels, each as it was first spelled. Code 0 stands for all
            the others, and level `i` has code `i + 1`.
        origin: The time, in Unix seconds, from which a time column is counted.
    """

    name: str
    kind: Kind
    levels: list[str] = field(default_factory=list)
    origin: int = 0

    @classmethod
    def infer(cls, name: str, values: Column, categorical: bool) -> "Field":
        kind = "category" if categorical else infer_kind(name, values)
        if kind == "time":
            first = to_times(f"Column {name!r}", values, REMEDY).min()
            return (
                cls(name, "unused")
                if pd.isna(first)
                else cls(name, kind, origin=int(first.timestamp()))
            )
        if kind == "number":
            empty = np.isnan(to_numbers(f"Column {name!r}", values, REMEDY)).all()
            return cls(name, "unused" if empty else kind)
        positions, uniques = distinct(name, values)
        counts: Counter[str] = Counter()
        spellings: dict[str, str] = {}
        for value, count in zip(uniques, np.bincount(positions), strict=False):
            level = level_name(value)
            counts[level] += count
            spellings.setdefault(level, str(value))
        frequent = [level for level, n in counts.most_common(MAX_LEVELS) if n >= MIN_LEVEL_ROWS]
        return cls(
            name, kind if frequent else "unused", [spellings[level] for level in sorted(frequent)]
        )

    @cached_property
    def _code_of(self) -> dict[str, int]:
        return {level_name(level): code for code, level in enumerate(self.levels, 1)}

    def encode(self, values: Column) -> np.ndarray:
        label = f"Column {self.name!r}"
        if self.kind == "number":
            return to_numbers(label, values, REMEDY)
        if self.kind == "time":
            origin = pd.Timestamp(self.origin, unit="s", tz="UTC")
            return np.asarray((to_times(label, values, REMEDY) - origin) / pd.Timedelta(seconds=1))
        positions, uniques = distinct(self.name, values)
        return np.array([self._code_of.get(level_name(value), 0) for value in uniques])[positions]


@dataclass(frozen=True)
class Table:
    """Rows in the form that featurizers take.

    Attributes:
        numbers: Float64 `(rows, number and time columns)`, with NaN for the missing.
        codes: Int64 `(rows, category columns)`.
        frame: The same rows before encoding, under the schema's names.
    """

    numbers: Tensor
    codes: Tensor
    schema: "Schema"
    frame: Frame

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True)
class Schema:
    fields: list[Field]

    @classmethod
    def infer(cls, frame: Frame, categorical: Sequence[str | int] | None = None) -> "Schema":
        """Learn a schema. `categorical` holds names or positions."""
        names = list(frame.columns)
        declared = set()
        for column in [] if categorical is None else np.ravel(np.array(categorical, dtype=object)):
            if str(column) in names:
                declared.add(str(column))
            elif isinstance(column, int | np.integer) and 0 <= column < len(names):
                declared.add(names[column])
            else:
                raise ValueError(f"categorical names {column!r}, which is not a column of X.")
        return cls([Field.infer(name, frame.columns[name], name in declared) for name in names])

    def to_record(self) -> dict[str, Any]:
        """The schema as a model file holds it."""
        return asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Schema":
        return cls([Field(**each) for each in record["fields"]])

    @cached_property
    def names(self) -> list[str]:
        return [each.name for each in self.fields]

    @cached_property
    def numeric(self) -> list[Field]:
        return [each for each in self.fields if each.kind in ("number", "time")]

    @cached_property
    def categories(self) -> list[Field]:
        return [each for each in self.fields if each.kind == "category"]

    def describe(self) -> pd.DataFrame:
        """How each column is read, indexed by its name."""
        kinds = {"kind": [each.kind for each in self.fields]}
        return pd.DataFrame(kinds, index=pd.Index(self.names, name="column"))

    def encode(self, frame: Frame) -> Table:
        frame = self._match(frame)

        def matrix(fields: list[Field], dtype: type) -> Tensor:
            columns: np.ndarray = np.empty((len(fields), len(frame)), dtype)
            for column, each in zip(columns, fields, strict=True):
                column[:] = each.encode(frame.columns[each.name])
            return torch.from_numpy(columns.T)

        if frame.tensor is None:
            numbers = matrix(self.numeric, np.float64)
        else:
            positions = [self.names.index(each.name) for each in self.numeric]
            numbers = frame.tensor[:, positions].cpu().double()
        return Table(numbers, matrix(self.categories, np.int64), self, frame)

    def _match(self, frame: Frame) -> Frame:
        if not frame.named:
            if len(frame.columns) != len(self.names):
                raise ValueError(
                    f"X has {len(frame.columns)} columns, but the model was fitted on "
                    f"{len(self.names)}."
                )
            columns = dict(zip(self.names, frame.columns.values(), strict=True))
            return Frame(columns, frame.shape, True, frame.tensor)
        if missing := [name for name in self.names if name not in frame.columns]:
            raise ValueError(
                f"X lacks the fitted columns {missing[:10]}; it has {list(frame.columns)[:10]}. "
                "A table's columns are matched by name, and an array's by position."
            )
        return frame
