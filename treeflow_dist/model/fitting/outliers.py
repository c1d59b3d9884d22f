"""One row alone is no evidence of a tail of its own."""

from dataclasses import replace

import numpy as np
import torch

from ...data.observations import Observations
from ...distributions.supports import Support

TAIL_ROWS = 20
PLAUSIBLE = 9.0  # a real tail's last gap exceeds this many usual gaps once in 8,000 tables
LEAST_GAP = 0.1


def winsorised(data: Observations, support: Support) -> Observations:
    """Pull each target's farthest value in to where the next ones make it plausible, and lower
    its row's weight by the square of that ratio, so that the wilder it was the less it counts.

    In a power-law tail, the log-ratio of the two farthest distances is exponential, with a mean
    that the next distances estimate (Hill, 1975). A heavy tail so keeps its largest row, a typing
    error is tamed, and two far rows vouch for each other.
    """
    if np.isfinite(support.high):
        return data
    low = data.low.copy()
    high = low if data.high is data.low else data.high.copy()
    weight = data.weight.copy()
    for column in range(low.shape[1]):
        rows = np.flatnonzero((low[:, column] == high[:, column]) & (data.weight > 0))
        if not len(rows):
            continue
        shift = support.shift(torch.from_numpy(data.offset[rows, column]))
        net = shift.to_base(torch.from_numpy(low[rows, column]))[0].numpy()
        median = np.median(net)
        distances = np.abs(net - median)
        reach = _plausible_reach(distances[distances > 0])
        wild = distances > reach
        clipped = net.clip(median - reach, median + reach)
        restored = shift.from_base(torch.from_numpy(clipped)).numpy()
        restored = restored.round() if support.discrete else restored
        low[rows[wild], column] = high[rows[wild], column] = restored[wild]
        weight[rows[wild]] *= (reach / distances[wild]) ** 2
    return replace(data, low=low, high=high, weight=weight)


def _plausible_reach(distances: np.ndarray) -> float:
    """How far the farthest row may lie, judged by the next ones."""
    count = min(TAIL_ROWS, len(distances) // 2)
    if count < 3:
        return np.inf
    _, *next_ones = np.log(np.sort(np.partition(distances, -count)[-count:])[::-1])
    gap = max(np.mean(next_ones[:-1]) - next_ones[-1], LEAST_GAP)
    return float(np.exp(min(next_ones[0] + PLAUSIBLE * gap, 700)))
