"""Find the peaks of a batch of densities, searched over normal scores.

There a peak is as wide as its probability, however narrow it is in y.
"""

from collections.abc import Callable
from math import inf, log

import torch
from torch import Tensor

from .tensors import grid

PROMINENCE = log(1.25)  # a peak stands this far above the valley between it and any higher one
DEPTH = log(100)  # and no further than this below the highest
POINTS = 96
RIVALS = 3
ZOOMS = 3
COST = 2 * POINTS


def find_peaks(height: Callable[[Tensor], Tensor], like: Tensor, k: int) -> Tensor:
    """The normal scores `(k, *batch)` of the highest peaks, NaN where there are fewer.

    Args:
        height: The log-density at normal scores of shape `(points, *batch)`.
        like: A tensor with the batch's shape and device.
    """
    scores = torch.linspace(-1.6, 1.6, POINTS, dtype=like.dtype, device=like.device).sinh() * 2
    heights = height(grid(scores, like.dim())).nan_to_num(-inf, inf, -inf)
    gaps = torch.gradient(scores)[0] * 1.02

    def climb(index: Tensor) -> tuple[Tensor, Tensor]:
        best = scores[index]
        reach = gaps[index]
        steps = grid(
            torch.tensor([0, -1, 1, -2, 2, -3, 3]).to(like, non_blocking=True) / 4, index.dim()
        )
        for _ in range(ZOOMS):
            tried = best + reach * steps
            top, winner = height(tried).nan_to_num(-inf, inf, -inf).max(0)
            best = tried.gather(0, winner[None])[0]
            reach = reach / 4
        return best, top

    # The grid can misjudge close rivals, so several are climbed before the highest is chosen.
    floor = torch.full_like(heights[:1], -inf)
    is_top = (heights > torch.cat([floor, heights[:-1]])) & (
        heights >= torch.cat([heights[1:], floor])
    )
    rivals = torch.where(is_top, heights, -inf).topk(RIVALS, dim=0).indices
    found, tops = climb(rivals)
    winner = tops.argmax(0, keepdim=True)
    peaks = [found.gather(0, winner)]
    index = rivals.gather(0, winner)

    positions = grid(torch.arange(POINTS, device=like.device), like.dim())
    eligible = heights > tops.clamp(max=1e30).where(tops < inf, -inf).amax(0) - DEPTH
    for _ in range(k - 1):
        rightward = torch.where(positions >= index, heights, inf).cummin(0).values
        leftward = torch.where(positions <= index, heights, inf).flip(0).cummin(0).values.flip(0)
        eligible = eligible & (heights - torch.minimum(rightward, leftward) > PROMINENCE)
        index = torch.where(eligible, heights, -inf).argmax(0, keepdim=True)
        peaks.append(torch.where(eligible.any(0), climb(index)[0], torch.nan))
    return torch.cat(peaks)
