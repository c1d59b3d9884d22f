"""Bring a table's numbers and levels into the form that networks take."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.schema import Table
from ..numerics.robust import robust_scale


@dataclass(frozen=True)
class ColumnScaler:
    """Brings numbers to a network's scale, and flags missing ones.

    Attributes:
        kept: The positions of the columns that vary.
        flagged: The positions of those that had missing values.
    """

    kept: list[int]
    loc: list[float]
    scale: list[float]
    flagged: list[int]

    @classmethod
    def infer(cls, numbers: np.ndarray) -> "ColumnScaler":
        present = [column[np.isfinite(column)] for column in numbers.T]
        kept = [i for i, column in enumerate(present) if len(column) and np.ptp(column) > 0]
        loc = [float(np.median(present[i])) for i in kept]
        missing = np.isnan(numbers)
        flagged = np.flatnonzero(missing.any(0) & ~missing.all(0)).tolist()
        return cls(kept, loc, [robust_scale(present[i]) for i in kept], flagged)

    @property
    def width(self) -> int:
        return len(self.kept) + len(self.flagged)

    def standardise(self, numbers: Tensor) -> Tensor:
        """The kept columns with their missing values, centred before any cast can round them."""
        standard = (numbers[:, self.kept] - numbers.new_tensor(self.loc)) / numbers.new_tensor(
            self.scale
        )
        return standard.clamp(-1e30, 1e30)

    def __call__(self, numbers: Tensor, standard: Tensor | None = None) -> Tensor:
        standard = self.standardise(numbers) if standard is None else standard
        return torch.cat([squash(standard.nan_to_num()), numbers[:, self.flagged].isnan()], 1)


def squash(standard: Tensor) -> Tensor:
    """Nearly the identity for ordinary values, and never beyond ±4."""
    return standard * (1 + standard.square() / 16).rsqrt()


def level_indexes(table: Table) -> Tensor:
    """Category codes, offset so that every column's levels have indexes of their own."""
    return (table.codes + torch.from_numpy(level_offsets(table)[:-1])).int()


def level_offsets(table: Table) -> np.ndarray:
    return np.cumsum([0, *(len(each.levels) + 1 for each in table.schema.categories)])
