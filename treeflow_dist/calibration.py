"""Intervals with a guarantee, highest-density regions, and the sources of uncertainty.

Forecasts are as in `treeflow_dist.scoring`.
"""

from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .data.matching import check_aligned, group_labels
from .marginals import Forecast, Marginals, pair, uncensored
from .numerics.levels import checked_level
from .numerics.tensors import grid

ABOVE_ANY_DENSITY = 1000  # added to a log-mass; float64 densities end at exp(710)


@uncensored
def conformal_interval(
    calibration: Forecast,
    y: Any,
    forecast: Forecast,
    level: float = 0.9,
    *,
    groups: Any = None,
    new_groups: Any = None,
) -> tuple[Tensor, Tensor]:
    """Split-conformal `(low, high)` for `forecast`: its quantiles, at levels learned from `y`.

    However wrong the model, a new row is covered with probability at least `level`, provided that
    it is exchangeable with the calibration rows and that the model was not fitted on those. With
    `groups`, that holds within each group. Targets are calibrated one by one.

    The guarantee needs `level / (1 - level)` calibration rows, which is 9 for 90%. With fewer in
    a row's group, or none, its interval is infinite.

    Args:
        calibration: The forecast for the calibration rows.
        y: What was observed in those rows.
        forecast: The same model's forecast for the new rows.
        groups: A label for each calibration row. Missing labels form one group.
        new_groups: A label for each new row.

    References:
        Chernozhukov, Wüthrich and Zhu (2021), Distributional conformal prediction.
        Vovk (2012), Conditional validity of inductive conformal predictors.

    Examples:
        >>> d = torch.distributions.Normal(0.0, 1.0)
        >>> y, groups = [-1.0, 0.0, 0.5, -3.0, 1.0, 2.0], ["a", "a", "a", "b", "b", "b"]
        >>> low, high = conformal_interval(d, y, d, 0.75, groups=groups, new_groups=["a", "b", "c"])
        >>> high.numpy().round(2)
        array([ 1.,  3., inf])
    """
    level = checked_level(level)
    check_aligned(None, y=y, groups=groups)
    calibration, y = pair(calibration, y)
    seen = Marginals.of(calibration)
    new = Marginals.of(forecast)
    if y.shape[1:] != new.like.shape[1:]:
        raise ValueError(
            f"y has shape {tuple(y.shape)}, but the forecast has shape {tuple(new.like.shape)}."
        )
    # The probability in y's nearer tail, with any point mass on y.
    tails = torch.minimum(seen.cdf(y), 1 - seen.cdf_below(y))
    if groups is None and new_groups is None:
        tail = _conformal_tails(tails, y.new_zeros(len(y), dtype=torch.long), 1, level)[0]
    else:
        codes, new_codes, count = _group_codes(groups, new_groups, y, new.like)
        tail = _conformal_tails(tails, codes, count, level)[new_codes]
    tail = tail.clamp(max=0.5) * (1 - 1e-6) - 1e-15  # rounding must not shut out a tie
    low, high = (new.quantile(each.clamp(1e-16, 1 - 1e-16)) for each in (tail, 1 - tail))
    return low.where(tail > 0, -inf), high.where(tail > 0, inf)


def _group_codes(
    groups: Any, new_groups: Any, y: Tensor, new_rows: Tensor
) -> tuple[Tensor, Tensor, int]:
    """Both sets of labels as codes, and the number of codes. Unseen labels share the last."""
    if groups is None or new_groups is None:
        raise ValueError("Pass both groups, for the calibration rows, and new_groups.")
    for name, labels, rows in (("groups", groups, y), ("new_groups", new_groups, new_rows)):
        shape = tuple(np.shape(labels))
        if len(shape) != 1 or (rows.dim() and shape[0] != len(rows)):
            raise ValueError(
                f"{name} has shape {shape}, but its forecast has shape {tuple(rows.shape)}. "
                "Give one label per row."
            )
    codes, names = group_labels(groups, len(groups))
    positions, new_names = group_labels(new_groups, len(new_groups))
    code_of = {name: code for code, name in enumerate(names)}
    new_codes = np.array([code_of.get(name, len(names)) for name in new_names], int)[positions]
    return torch.tensor(codes).to(y.device), torch.tensor(new_codes).to(y.device), len(names) + 1


def _conformal_tails(tails: Tensor, codes: Tensor, groups: int, level: float) -> Tensor:
    """For each group, the order statistic of its `tails` that a new one reaches with `level`."""
    # A zero stands in for each group's new row. Where it is chosen, the interval is infinite.
    tails = torch.cat([tails.new_zeros(groups, *tails.shape[1:]), tails])
    codes = torch.cat([torch.arange(groups, device=codes.device), codes])
    ordered, order = tails.sort(0)
    ordered = ordered.gather(0, codes[order].argsort(dim=0, stable=True))
    sizes = codes.bincount()
    starts = grid(sizes.cumsum(0) - sizes, tails.dim() - 1)
    counts = torch.zeros_like(tails[:groups]).index_add(0, codes, (~tails.isnan()).double())
    ranks = counts - (counts * level - 1e-9).ceil().clamp(min=1)
    return ordered.gather(0, starts + ranks.long())


def highest_density_region(
    forecast: Forecast, level: float = 0.9, *, cells: int = 1000
) -> tuple[Tensor, Tensor]:
    """The smallest set that holds `level` of the probability.

    Point masses in an otherwise continuous law take no room, so they come first, the heaviest
    first. A lone one is a piece whose ends are equal. It is never divided, so the set can hold
    more than `level`.

    Args:
        cells: The law is cut into this many cells of equal probability, and the densest are kept.

    Returns:
        `(low, high)`, each `(pieces, rows)`: disjoint intervals from left to right. Rows with fewer
        pieces than others are filled with NaN.

    References:
        Hyndman (1996), Computing and graphing highest density regions.

    Examples:
        >>> low, high = highest_density_region(torch.distributions.Exponential(1.0))
        >>> low.numpy().round(2), high.numpy().round(2)
        (array([0.]), array([2.3]))
    """
    level = checked_level(level)
    marginals = Marginals.of(forecast)

    def height(x: Tensor) -> Tensor:
        return marginals.log_density(x) + ABOVE_ANY_DENSITY * marginals.is_atom(x)

    centres = marginals.quantiles((np.arange(cells) + 0.5) / cells)
    heights = height(centres)
    lowest = heights.topk(ceil(level * cells), dim=0).values[-1]
    inside = heights >= lowest
    # Neighbours in probability can lie on either side of a gap in y.
    middles = (centres[1:] + centres[:-1]) / 2
    middles = middles.floor() if marginals.discrete else middles
    is_bridged = (height(middles) >= lowest) | (centres[1:] == centres[:-1])
    joined = inside[1:] & inside[:-1] & is_bridged
    edge = torch.zeros_like(inside[:1])
    is_first = inside & ~torch.cat([edge, joined])
    is_last = inside & ~torch.cat([joined, edge])
    pieces = int(is_first.sum(0).max())

    def ends(is_end: Tensor, outward: float) -> Tensor:
        cell = (~is_end).int().argsort(dim=0, stable=True)[:pieces]
        centre = centres.gather(0, cell)
        border = marginals.quantile((cell.double() + 0.5 + outward) / cells)
        # A border that falls far below its cell's height has crossed a gap, or left a point mass.
        is_kept = height(border) >= lowest - (0 if marginals.discrete else 1)
        is_kept &= ~marginals.is_atom(border) & ~marginals.is_atom(centre)
        return border.where(is_kept, centre).where(is_end.gather(0, cell), torch.nan)

    return ends(is_first, -0.499), ends(is_last, 0.499)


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

    References:
        Malinin, Prokhorenkova and Ustimenko (2021), Uncertainty in gradient boosting via ensembles.

    Examples:
        >>> members = torch.distributions.Normal(torch.tensor([[-1.0], [1.0]]), 2.0)
        >>> split_uncertainty(members)
        Uncertainty(aleatoric=tensor([4.]), epistemic=tensor([1.]))
    """
    if len(members.batch_shape) < 2 or members.batch_shape[0] < 2:
        raise ValueError(
            "Pass model.members(X), with batch shape (two or more members, rows); "
            f"got {tuple(members.batch_shape)}."
        )
    return Uncertainty(members.variance.mean(0), members.mean.var(0, correction=0))
