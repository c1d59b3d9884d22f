"""A monotone function of one column, through which alone that column reaches the law."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...data.schema import Table


@dataclass(frozen=True)
class MonotoneTerm:
    """A sum of ramps between knots. It is flat beyond them.

    Attributes:
        column: The position among the table's numbers.
        steps: `(knots - 1, targets)` rises, which all have one sign.
        start: `(targets,)` values at the first knot.
        blank_variance: `(targets,)` variances for a missing cell, whose term is the mean of 0.
    """

    name: str
    column: int
    knots: np.ndarray
    steps: np.ndarray
    start: np.ndarray
    blank_variance: np.ndarray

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
        return torch.where(missing, 0, term), variance
