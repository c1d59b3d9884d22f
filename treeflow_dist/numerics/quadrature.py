"""Nodes and weights for integrals over y, placed by each row's own quantiles."""

import torch
from torch import Tensor

from . import normal
from .tensors import grid

EDGE_SCORES = (
    2.2 * torch.linspace(-2, 2, 33, dtype=torch.float64, device="cpu").sinh()
)  # out to z = ±8
EXTRA_EDGES = 24
COST = 3 * (len(EDGE_SCORES) + EXTRA_EDGES)


def refine(quantiles: Tensor) -> Tensor:
    """Edges to add to the quantiles at `EDGE_SCORES`, which come along the first dimension.

    A panel's error is bounded by its width times its probability, so the edges go where that is
    large. Above all that is the gap between two modes, which the quantiles jump across.
    """
    scores = EDGE_SCORES.to(quantiles.device, non_blocking=True)
    masses = normal.cdf(scores).diff()
    widths = quantiles.diff(dim=0).movedim(0, -1)
    need = (widths.clamp(min=1e-300) * masses).sqrt().contiguous()
    total = need.cumsum(-1)
    marks = (torch.arange(EXTRA_EDGES, device=need.device) + 0.5) / EXTRA_EDGES * total[..., -1:]
    panel = torch.searchsorted(total, marks).clamp(max=len(masses) - 1)
    beyond = (total.gather(-1, panel) - marks) / need.gather(-1, panel)
    ends = quantiles[1:].movedim(0, -1)
    return (ends.gather(-1, panel) - beyond * widths.gather(-1, panel)).movedim(-1, 0)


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
        reach, outer = width * 0.15**0.5, width * (5 / 18)
    sides = grid(torch.arange(-1, 2, device=edges.device), edges.dim())
    return (centre + sides * reach).flatten(0, 1), torch.cat([outer, width - 2 * outer, outer])
