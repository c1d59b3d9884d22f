"""A monotone function of one column, through which alone that column reaches the law."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from ...data.schema import Table
from ...features.scaler import ColumnScaler, level_indexes
from ..records import to_record, with_arrays

# The field of `Features` that a term adds to. No quantile falls when one of these rises.
Moves = Literal["shift", "recentre", "tilt"]


@dataclass(frozen=True)
class Gain:
    """How strongly a term acts in each row: a factor that the other columns set, never negative.

    Attributes:
        base: `(targets,)` intercepts.
        number_weights, level_weights: `(inputs, targets)` and `(levels, targets)`.
    """

    scaler: ColumnScaler
    base: np.ndarray
    number_weights: np.ndarray
    level_weights: np.ndarray

    @staticmethod
    def inputs(scaler: ColumnScaler, table: Table) -> Tensor:
        """The scaled numbers, and their sizes, so that the factor can bend at the median."""
        scaled = scaler(table.numbers)
        return torch.cat([scaled, scaled[:, : len(scaler.kept)].abs()], 1)

    def __call__(self, table: Table) -> Tensor:
        numbers = self.inputs(self.scaler, table) @ torch.from_numpy(self.number_weights)
        levels = torch.from_numpy(self.level_weights)[level_indexes(table)].sum(1)
        return (torch.from_numpy(self.base) + numbers + levels).relu()

    def to_record(self) -> dict[str, Any]:
        return to_record(self) | {"scaler": asdict(self.scaler)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return replace(cls(**with_arrays(record)), scaler=ColumnScaler(**record["scaler"]))


@dataclass(frozen=True)
class MonotoneTerm:
    """A sum of ramps between knots, times a gain. It is flat beyond the knots.

    Attributes:
        column: The position among the table's numbers.
        steps: `(knots - 1, targets)` rises, which all have one sign.
        start: `(targets,)` values at the first knot.
        blank_variance: `(targets,)` variances for a missing cell, whose term is the mean of 0.
        gain: None where the column does not interact with others.
    """

    name: str
    column: int
    knots: np.ndarray
    steps: np.ndarray
    start: np.ndarray
    blank_variance: np.ndarray
    moves: Moves = "shift"
    gain: Gain | None = None

    def __call__(self, table: Table) -> tuple[Tensor, Tensor]:
        """The `(rows, targets)` term, and its variance."""
        values = table.numbers[:, self.column]
        missing = values.isnan()[:, None]
        knots = torch.from_numpy(self.knots)
        inside = values.nan_to_num().clamp(knots[0], knots[-1])
        piece = torch.bucketize(inside.detach().contiguous(), knots[1:-1])
        heights = torch.from_numpy(np.vstack([self.start, self.steps]).cumsum(0))
        share = (inside - knots[piece]) / knots.diff()[piece]
        term = torch.lerp(heights[piece], heights[piece + 1], share[:, None])
        variance = missing * torch.from_numpy(self.blank_variance)
        gain = self.gain(table) if self.gain else 1
        return gain * torch.where(missing, 0, term), gain**2 * variance

    def to_record(self) -> dict[str, Any]:
        return to_record(self) | {"gain": self.gain and self.gain.to_record()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        gain = record["gain"] and Gain.from_record(record["gain"])
        return replace(cls(**with_arrays(record)), gain=gain)
