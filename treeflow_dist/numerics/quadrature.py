"""Nodes and weights for integrals over y, placed by each row's own quantiles."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import normal
from .tensors import constant, grid


@dataclass(frozen=True)
class Panels:
    """How finely to divide an integral.

    Attributes:
        quantiles: The number of edges at fixed normal scores, which reach ±8.
        extra: The number of further edges, which go where they are needed most.
        crowding: How much closer the scores lie in the middle than at the ends, as a logarithm.
    """

    quantiles: int
    extra: int
    crowding: float

    @property
    def cost(self) -> int:
        """The evaluations that an integral takes."""
        return 3 * (self.quantiles + self.extra)

    def scores(self, like: Tensor) -> Tensor:
        steps = np.sinh(np.linspace(-self.crowding, self.crowding, self.quantiles))
        return constant(8 * steps / steps[-1], like)

    def refine(self, quantiles: Tensor) -> Tensor:
        """Edges to add to the quantiles at `scores`, which come along the first dimension.

        A panel's error is bounded by its width times its probability, so the edges go where that
        is large. Above all that is the gap between two modes, which the quantiles jump across.
        """
        masses = normal.cdf(self.scores(quantiles)).diff()
        widths = quantiles.diff(dim=0).movedim(0, -1)
        need = (widths.clamp(min=1e-300) * masses).sqrt().contiguous()
        total = need.cumsum(-1)
        marks = (torch.arange(self.extra, device=need.device) + 0.5) / self.extra * total[..., -1:]
        panel = torch.searchsorted(total, marks).clamp(max=len(masses) - 1)
        beyond = (total.gather(-1, panel) - marks) / need.gather(-1, panel)
        ends = quantiles[1:].movedim(0, -1)
        return (ends.gather(-1, panel) - beyond * widths.gather(-1, panel)).movedim(-1, 0)


# The further out an integrand has its weight, the more panels it needs for three digits.
COARSE = Panels(21, 12, 2.0)  # means and the CRPS
FINE = Panels(33, 24, 2.0)  # variances, and sums over whole numbers
FINEST = Panels(81, 24, 1.0)  # a tail alone


def gauss_rule(edges: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Three nodes and weights for each panel between sorted edges.

    With `step` 0 this is the Gauss-Legendre rule. With `step` 1 it is its twin for a sum over the
    midpoints of unit cells, and exact on panels of up to three cells.
    """
    width = edges.diff(dim=0)
    centre = edges[:-1] + width / 2
    if step:
        reach = ((3 * width**2 - 7) / 20).clamp(min=0).sqrt()
        outer = width * (width**2 - 1) / (24 * reach.clamp(min=0.5) ** 2)
    else:
        reach = width * 0.15**0.5
        outer = width * (5 / 18)
    sides = grid(torch.arange(-1, 2, device=edges.device), edges.dim())
    return (centre + sides * reach).flatten(0, 1), torch.cat([outer, width - 2 * outer, outer])
