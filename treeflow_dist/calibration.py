"""Intervals with a guarantee, highest-density regions, and the sources of uncertainty.

Forecasts are as in `treeflow_dist.scoring`.
"""

from math import ceil, inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from .marginals import Forecast, Marginals, pair
from .numerics.tensors import grid
from .scoring import checked_levels

REGION_CELLS = 1000


def conformal_interval(
    calibration: Forecast, y: Any, forecast: Forecast, level: float = 0.9
) -> tuple[Tensor, Tensor]:
    """Split-conformal `(low, high)` for `forecast`: its quantiles, at levels learned from `y`.

    However wrong the model, a new row is covered with probability at least `level`, provided that
    it is exchangeable with the calibration rows and that the model was not fitted on those. With
    too few for the level, the interval is infinite. Targets are calibrated one by one.

    Args:
        calibration: The forecast for the calibration rows.
        y: What was observed in those rows.
        forecast: The same model's forecast for the new rows.
    """
    checked_levels(level)
    calibration, y = pair(calibration, y)
    seen, new = Marginals.of(calibration), Marginals.of(forecast)
    if y.shape[1:] != new.like.shape[1:]:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but the forecast has shape {tuple(new.like.shape)}."
        )
    # The probability in y's nearer tail, with any point mass on y. Zero is the infinite interval.
    tails = torch.minimum(seen.cdf(y), 1 - seen.cdf_below(y))
    tails = torch.cat([torch.zeros_like(tails[:1]), tails]).sort(0).values
    count = (~tails.isnan()).sum(0, keepdim=True)
    rank = count - (count.double() * level - 1e-9).ceil().long()
    tail = tails.gather(0, rank)[0].clamp(max=0.5) * (1 - 1e-6) - 1e-15
    low, high = (new.quantile(each.clamp(1e-16, 1 - 1e-16)) for each in (tail, 1 - tail))
    return low.where(tail > 0, -inf), high.where(tail > 0, inf)


def highest_density_region(forecast: Forecast, level: float = 0.9) -> tuple[Tensor, Tensor]:
    """The smallest set that holds `level` of the probability, to within 0.001 of it.

    Returns:
        `(low, high)`, each `(pieces, rows)`: disjoint intervals from left to right. Rows with fewer
        pieces than others are filled with NaN.
    """
    checked_levels(level)
    marginals = Marginals.of(forecast)
    centres = marginals.quantiles((torch.arange(REGION_CELLS) + 0.5) / REGION_CELLS)
    heights = marginals.log_density(centres)
    inside = (heights >= heights.topk(ceil(level * REGION_CELLS), dim=0).values[-1]).int()
    changes = inside.diff(
        dim=0, prepend=torch.zeros_like(inside[:1]), append=torch.zeros_like(inside[:1])
    )
    borders = grid(torch.arange(REGION_CELLS + 1).to(centres), centres.dim() - 1) / REGION_CELLS
    pieces = int((changes == 1).sum(0).max())

    def ends(change: int) -> Tensor:
        levels = borders.where(changes == change, torch.nan).sort(0).values[:pieces]
        inward = (levels.nan_to_num(0.5) + change * 1e-6).clamp(1e-6, 1 - 1e-6)
        return marginals.quantile(inward).where(~levels.isnan(), torch.nan)

    return ends(1), ends(-1)


class Uncertainty(NamedTuple):
    """Variances that add up to that of the members' mixture."""

    aleatoric: Tensor
    epistemic: Tensor


def split_uncertainty(members: Distribution) -> Uncertainty:
    """Split the variance of `model.members(X)` by the law of total variance.

    The aleatoric part is the members' mean variance, and the epistemic part is the variance of
    their means. This is a heuristic: members share most of their rows, so the epistemic part is
    too small and is best used to rank rows; and trees are flat outside the data's range, so it need
    not grow there.
    """
    if len(members.batch_shape) < 2 or members.batch_shape[0] < 2:
        raise ValueError(
            "Pass model.members(X), with batch shape (two or more members, rows); "
            f"got {tuple(members.batch_shape)}."
        )
    return Uncertainty(members.variance.mean(0), members.mean.var(0, correction=0))
