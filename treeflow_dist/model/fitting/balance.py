"""Keep the mean that a calibration implies near the mean of the rows.

A likelihood hardly minds where the last thousandth of the probability lies, but a heavy tail's
mean is made of it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...distributions.univariate import TreeFlowDistribution
from ...flows.calibration import KNOTS, Calibration
from ...numerics import normal

EDGES = torch.from_numpy(np.interp(np.arange(0, len(KNOTS) - 0.9, 0.5), range(len(KNOTS)), KNOTS))
PROFILE_ROWS = 1024
SLACK = 0.02  # a relative error that costs nothing
TOLERANCE = 0.02  # a further one that costs half a nat


@dataclass(frozen=True)
class Balance:
    """The mean distances of y from each row's uncalibrated median, downwards and upwards.

    Attributes:
        seen: `(2,)` weighted totals over the rows.
        profile: `(2, cells)` totals of the same, were each row's score in that cell of `EDGES`.
        negligible: A total that matters to nobody. Where every row lies on its median, as ties
            can, the implied totals need only be as small as this.
    """

    seen: Tensor
    profile: Tensor
    rows: int
    negligible: float

    @classmethod
    def of(cls, d: TreeFlowDistribution, y: Tensor, weight: Tensor) -> "Balance":
        """From uncalibrated distributions of rows in a random order."""
        weight = weight.double()
        low, median, high = d.at_scores(y.new_tensor([-1, 0, 1])[:, None])
        some = slice(PROFILE_ROWS // d._law.cost**2)
        values = d[some].at_scores(((EDGES[1:] + EDGES[:-1]) / 2)[:, None].to(y))
        # A few rows give the profile its shape, and all rows give it its size.
        widths = (high - low + (high - low).mean() + 1e-300) * weight
        profile = _sides(values - median[some]) @ weight[some] * (widths.sum() / widths[some].sum())
        negligible = 0.01 * float((y - y.mean()).abs().mean() * weight.mean())
        return cls((_sides(y - median) @ weight).cpu(), profile.cpu(), len(y), negligible)

    @staticmethod
    def total(parts: list["Balance"]) -> "Balance":
        seen = torch.stack([part.seen for part in parts]).sum(0)
        profile = torch.stack([part.profile for part in parts]).sum(0)
        negligible = max(part.negligible for part in parts)
        return Balance(seen, profile, sum(part.rows for part in parts), negligible)

    def penalty(self, calibration: Calibration) -> Tensor:
        scores = calibration(EDGES)[0]
        implied = self.profile @ normal.log_mass(scores[:-1], scores[1:]).exp()
        # The lighter side matters only as far as it moves the mean.
        floor = (self.seen.sum() / 4).clamp(min=self.negligible) + 1e-300
        errors = ((implied + floor) / (self.seen + floor)).log()
        # With few rows the law must be wider than they are.
        return ((errors.abs() - SLACK - 10 / self.rows).relu() / TOLERANCE).square().sum() / 2


def _sides(distances: Tensor) -> Tensor:
    return torch.stack([-distances, distances]).relu()
