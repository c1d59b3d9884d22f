"""Find the values of a target that repeat, and make room for them on the latent scale."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.stats import entropy

from .scaling import Scaling

MAX_TIES = 64
MAX_GRID = 40  # with more effective values than this, a target is merely rounded
SPIKE_SHARE = 0.02  # a rarer value cannot move an interval's coverage by more than this
SPIKE_ROOM = 4.0  # the latent length that all rows would take, were they all spikes
OUTER_ROOM = 4.0  # added beyond a tie that no row passes, so that it collects the tail
FLAG_ROOM = 1e6  # the same for a target of two values, which is to take no third
BRIDGE = 1e-3  # the least slope between two ties: no value is quite impossible


@dataclass(frozen=True)
class Ties:
    """Repeated values, in order.

    Attributes:
        spikes: The share of the rows on each value that stands out from those beside it, else 0.
        grid: Whether the target takes few values in all, as ratings do.
        unique_rows: The number of rows on no tie.
        lowest, highest: The smallest and the largest target.
    """

    values: np.ndarray
    spikes: np.ndarray
    grid: bool
    unique_rows: int
    lowest: float
    highest: float

    @classmethod
    def find(cls, y: np.ndarray) -> "Ties":
        values, counts = np.unique(y, return_counts=True)
        window = np.lib.stride_tricks.sliding_window_view(np.pad(counts, 3, "reflect"), 7)
        beside = np.sort(window)[:, 2]
        spike = (counts >= SPIKE_SHARE * len(y)) & (counts > 4 * beside + 3 * beside**0.5)
        rest = counts[~spike]
        effective = np.exp(entropy(rest)) if len(rest) else 0
        # The share of values seen once estimates how often a new row takes a new value.
        grid = effective <= min(2 + 0.9 * len(y) ** 0.5, MAX_GRID) and rest.sum() >= 2 * effective
        tied = spike
        if grid:
            steps = _nearest_gaps(values)
            on_grid = (counts > 1) | (steps < 1.01 * np.median(np.diff(values)))
            tied = on_grid & (np.argsort(-counts, kind="stable").argsort() < MAX_TIES)
        spikes = (counts * spike / len(y))[tied]
        return cls(values[tied], spikes, bool(grid), counts[~tied].sum(), values[0], values[-1])

    @property
    def is_rating(self) -> bool:
        """Whether hardly any row is off a grid of three or more values."""
        return self.grid and len(self.values) > 2 and self.unique_rows <= 2

    def stretch(self, scaling: Scaling) -> Scaling:
        """`scaling`, with an interval for each tie. On a grid that is the cell around the value."""
        if not len(self.values):
            return scaling
        standard = scaling.standardise(torch.from_numpy(self.values))[0].numpy()
        gaps = np.diff(standard)
        cells = _nearest_gaps(standard) if self.grid and len(gaps) else np.zeros(len(standard))
        left_over = (gaps - (cells[1:] + cells[:-1]) / 2).clip(0)
        lengths = np.empty(2 * len(standard) - 1)
        lengths[::2] = (cells + SPIKE_ROOM * self.spikes).clip(BRIDGE)
        lengths[1::2] = BRIDGE * gaps + left_over * min(self.unique_rows / 2, 1)
        latent = np.concatenate([[0.0], lengths.cumsum()])
        centres = (latent[::2] + latent[1::2]) / 2
        origin = np.interp(0.0, standard, centres - standard)  # the median stays near zero
        is_flag = len(self.values) == 2 and not self.unique_rows
        room = FLAG_ROOM if is_flag else OUTER_ROOM
        latent[0] -= room * (self.values[0] == self.lowest)
        latent[-1] += room * (self.values[-1] == self.highest)
        return replace(
            scaling,
            knots=self.values.repeat(2).tolist(),
            latent_knots=(latent - origin).tolist(),
            centres=(centres - origin).tolist(),
        )


def _nearest_gaps(ordered: np.ndarray) -> np.ndarray:
    gaps = np.diff(ordered, prepend=-np.inf, append=np.inf)
    return np.minimum(gaps[1:], gaps[:-1])
