"""Shift counts that are a rounded continuous law, so that their mean follows `exp(delta)`.

Rounding moves a small mean: stretch a hidden 10 ± 1 down to 0.1 ± 0.01, and every count is zero.
So the hidden law is moved along a path on which every quantile rises, until the mean is right.
"""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from ..numerics.quadrature import COARSE
from ..numerics.roots import increasing_root
from ..numerics.tensors import align, can_read, grid
from .integrals import Integrals
from .scalar import ScoredLaw

# Cells are summed one by one up to the first count, and as an integral from the second, where
# rounding is under 1% of a value. In between, one gives way to the other.
SUMMED = 16
INTEGRATED = 64
# The most of a variance that is counting noise. The rest is doubt about the rate.
MAX_NOISE_SHARE = 0.8


def shifted_cells(hidden: ScoredLaw, low: float, delta: Tensor) -> Tensor:
    """`(2, *batch)`: the `loc` and `scale` that give `round(loc + scale * (hidden - low))` a mean
    of `exp(delta)` times that of `round(hidden - low)`. A count below zero is zero.
    """
    cells = _Cells.of(hidden, low, delta)
    mean = cells.mean(delta.new_zeros(()), delta.new_ones(()))
    noise_share = MAX_NOISE_SHARE * mean / torch.hypot(mean, cells.variance)

    def moved(step: Tensor) -> tuple[Tensor, Tensor]:
        """As in a Poisson mixture, noise grows with the mean, and doubt with its square."""
        factor = step.exp()
        scale = (factor * (noise_share + (1 - noise_share) * factor)).sqrt()
        return mean * (factor - scale), scale

    delta = delta.clamp(-60, 60)
    # A mean far below 1 is a tail's chance of reaching the first cell.
    start = delta.maximum((0.4 / mean).log().clamp(max=0))
    step = increasing_root(lambda step: (cells.mean(*moved(step)) / mean).log() - delta, start)
    return torch.stack(moved(step))


@dataclass(frozen=True)
class _Cells:
    """A hidden law, whose values are measured from `low`.

    Attributes:
        points, masses: A stand-in for it, for the part of a mean that is integrated.
        top: A value that it hardly ever passes.
    """

    hidden: ScoredLaw
    low: float
    points: Tensor
    masses: Tensor
    top: Tensor

    @classmethod
    def of(cls, hidden: ScoredLaw, low: float, delta: Tensor) -> "_Cells":
        top = hidden.quantile(delta.new_full((), 6.0)).detach()
        # A great stretch makes counts of what lies just above zero, even in a far tail.
        breaks = [low + each for each in (0, 0.05, 0.2)]
        points, masses = Integrals(hidden, top, False, (), breaks, COARSE).as_points()
        dims = delta.dim()
        return cls(hidden, low, align(points - low, dims), align(masses, dims), top - low)

    @property
    def variance(self) -> Tensor:
        centre = (self.masses * self.points).sum(0)
        return (self.masses * (self.points - centre).square()).sum(0)

    def mean(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The mean of `round(loc + scale * hidden)`."""
        count = INTEGRATED
        if can_read(self.top):  # small counts need few cells
            reach = (loc + scale * self.top).detach().nan_to_num(0, inf, 0).flatten().tolist()
            count = int(min(max([0, *reach]) + 3, count))
        edges = torch.arange(count, dtype=loc.dtype, device=loc.device) + 0.5
        edges = grid(edges, self.points.dim() - 1)
        beyond = self.hidden.tail((edges - loc) / scale + self.low, True)
        along = _along(edges)
        summed = (beyond * (1 - along.square() * (3 - 2 * along))).sum(0)
        # The integral, from zero to each value, of the share that the sum leaves out.
        values = torch.addcmul(loc, scale, self.points)
        along = _along(values)
        rest = (INTEGRATED - SUMMED) * along**3 * (1 - along / 2) + (values - INTEGRATED).relu()
        return summed + (self.masses * rest).sum(0) + 1e-100


def _along(count: Tensor) -> Tensor:
    return ((count - SUMMED) / (INTEGRATED - SUMMED)).clamp(0, 1)
