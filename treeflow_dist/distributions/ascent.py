"""Find the peaks of a joint density by climbing in the normal scores."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor

from ..numerics.peaks import DEPTH, PROMINENCE
from ..numerics.tensors import grid

CANDIDATES = 128
ASCENTS = 8
STEPS = 60

Function = Callable[[Tensor], Tensor]


def find_peaks(locate: Function, height: Function, candidates: Tensor, k: int) -> Tensor:
    """The `(k, *batch, targets)` highest peaks, NaN where there are fewer.

    Args:
        locate: The values that normal scores are mapped to.
        height: The log-density of values.
        candidates: `(CANDIDATES, *batch, targets)` scores to choose the starts from.
    """
    with torch.no_grad():
        z = _starts(locate, height, candidates, max(ASCENTS, 2 * k))
    # Resilient steps need no learning rate.
    optimizer = torch.optim.Rprop([z.requires_grad_()], 0.1, (0.5, 1.15), (0, 0.3), maximize=True)
    for _ in range(STEPS):
        with torch.enable_grad():
            z.grad = torch.autograd.grad(height(locate(z)).sum(), z)[0].nan_to_num()
        optimizer.step()
    with torch.no_grad():
        return _separate(height, locate(z), k)


def _starts(locate: Function, height: Function, candidates: Tensor, count: int) -> Tensor:
    """Each start is the dense candidate farthest from those before it."""
    points = locate(candidates)
    heights = height(points).nan_to_num(-inf)
    points = points / points.std(0).clamp(min=1e-100)
    distance = torch.where(heights > heights.kthvalue(CANDIDATES // 4, 0).values, inf, 0.0)
    choice = heights.argmax(0)
    starts = []
    for _ in range(count):
        starts.append(_pick(candidates, choice))
        distance = distance.minimum((points - _pick(points, choice)).norm(dim=-1))
        choice = distance.argmax(0)
    return torch.stack(starts)


def _separate(height: Function, tops: Tensor, k: int) -> Tensor:
    """The `k` highest tops that a valley parts from every higher one."""
    heights = height(tops).nan_to_num(-inf)
    eligible = heights > heights.amax(0) - DEPTH
    along = grid(torch.linspace(0, 1, 12, dtype=tops.dtype, device=tops.device), tops.dim())
    found = []
    for _ in range(k):
        peak = _pick(tops, heights.where(eligible, -inf).argmax(0))
        found.append(peak.where(eligible.any(0).unsqueeze(-1), torch.nan))
        valley = height(peak + along * (tops - peak)).amin(0)
        eligible = eligible & (heights - valley > PROMINENCE)
    return torch.stack(found)


def _pick(points: Tensor, index: Tensor) -> Tensor:
    return points.take_along_dim(index[None, ..., None], 0)[0]
