"""What a table's columns held at fit, and the encoding of later tables to match."""

from collections.abc import Sequence, Set
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .fields import Field
from .frames import Frame
from .matching import match_names


@dataclass(frozen=True)
class Table:
    """Rows in the form that featurizers take.

    Attributes:
        numbers: Float64 `(rows, number, time and calendar columns)`, with NaN for the missing.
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
    """A field for each column of the fitted table."""

    fields: list[Field]

    @classmethod
    def infer(cls, frame: Frame, categorical: Sequence[str | int] | None = None) -> "Schema":
        """Learn a schema. `categorical` holds names or positions."""
        if isinstance(categorical, Set):
            categorical = list(categorical)
        names = list(frame.columns)
        declared: set[str] = set()
        for column in [] if categorical is None else np.ravel(np.array(categorical, dtype=object)):
            is_position = isinstance(column, int | np.integer) and not isinstance(column, bool)
            if matches := match_names([str(column)], names):
                declared.update(matches.values())
            elif is_position and 0 <= column < len(names):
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
        """A field for each column of `Table.numbers`. Calendar features come last."""
        return self._measured + [derived for each in self._measured for derived in each.calendar]

    @cached_property
    def categories(self) -> list[Field]:
        """A field for each column of `Table.codes`."""
        return [each for each in self.fields if each.kind == "category"]

    @cached_property
    def _measured(self) -> list[Field]:
        return [each for each in self.fields if each.kind in ("number", "time")]

    def describe(self) -> pd.DataFrame:
        """Each column's `kind`, its number of `levels`, and a `note` on anything unusual."""
        levels = [len(each.levels) if each.kind == "category" else None for each in self.fields]
        columns = {
            "kind": [each.kind for each in self.fields],
            "levels": pd.array(levels, "Int64"),
            "note": [each.note for each in self.fields],
        }
        return pd.DataFrame(columns, index=pd.Index(self.names, name="column"))

    def encode(self, frame: Frame) -> Table:
        frame = self._match(frame)
        numbers = np.empty((len(self.numeric), len(frame)))
        filled = len(self._measured)
        for position, each in enumerate(self._measured):
            numbers[position] = each.encode(frame.columns[each.name])
            if each.parts:
                derived = each.encode_calendar(numbers[position])
                numbers[filled : filled + len(derived)] = derived
                filled += len(derived)
        codes = np.empty((len(self.categories), len(frame)), np.int64)
        for position, each in enumerate(self.categories):
            codes[position] = each.encode(frame.columns[each.name])
        matrix = torch.from_numpy(numbers.T)
        if frame.tensor is not None:
            # The values are the encoded ones, and their gradients go to the caller's tensor.
            positions = [self.names.index(each.source or each.name) for each in self.numeric]
            given = frame.tensor[:, positions].cpu().double()
            matrix = torch.where(given == matrix, given, matrix)
        return Table(matrix, torch.from_numpy(codes.T), self, frame)

    def _match(self, frame: Frame) -> Frame:
        """The frame under the fitted names. It may lack columns that are unused."""
        if not frame.named:
            if len(frame.columns) != len(self.names):
                raise ValueError(
                    f"X has {len(frame.columns)} columns, but the model was fitted on "
                    f"{len(self.names)}."
                )
            columns = dict(zip(self.names, frame.columns.values(), strict=True))
            return Frame(columns, frame.shape, True, frame.tensor)
        matches = match_names(self.names, frame.columns)
        used = (each.name for each in self.fields if each.kind != "unused")
        if lacking := [name for name in used if name not in matches]:
            raise ValueError(
                f"X lacks the fitted columns {lacking[:10]}; it has {list(frame.columns)[:10]}. "
                "A table's columns are matched by name, and an array's by position."
            )
        columns = {name: frame.columns[given] for name, given in matches.items()}
        return Frame(frame.columns | columns, frame.shape, True, frame.tensor)
