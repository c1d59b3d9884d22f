"""The last step of every flow: one smooth increasing map of the normal score, for all rows."""

from functools import cache
from typing import Any

import numpy as np
import torch
from scipy.interpolate import BSpline
from torch import Tensor

# Close together where most scores lie, near enough out to 30 to place a rare event within a
# fifth of its size, and reaching past the score of any finite residual.
_OUTWARD = np.concatenate(
    [3 * np.sinh(0.1 * np.arange(1, 14)), 5.7 + 0.6 * np.arange(40), np.geomspace(30, 280, 12)]
)
KNOTS = np.concatenate([-_OUTWARD[::-1], [0], _OUTWARD])
_PADDED = np.pad(KNOTS, 2, "edge")
POSITIONS = (_PADDED[1:-2] + _PADDED[2:-1]) / 2  # where each slope acts most
STARTS = np.append(KNOTS[0], KNOTS)  # of the pieces, the two straight ends included
SUBDIVISIONS = 8
NEWTON_STEPS = 2
_FINE = np.interp(np.arange(0, len(KNOTS) - 0.99, 1 / SUBDIVISIONS), range(len(KNOTS)), KNOTS)


@cache
def _basis() -> np.ndarray:
    """`(4, slopes, pieces)`: the cubic that each slope adds to each piece, from the constant up."""
    spline = BSpline(_PADDED, np.eye(len(POSITIONS)), 2).antiderivative()
    cubics = np.stack([spline(STARTS, order).T / size for order, size in enumerate([1, 1, 2, 6])])
    cubics[0] -= spline(0.0)[:, None]
    cubics[2:, :, [0, -1]] = 0
    return cubics


class Calibration:
    """A cubic spline for each target, whose slope is a quadratic B-spline with positive weights.

    It has two continuous derivatives, so the density keeps a continuous gradient.

    Args:
        slopes: Float64 `(targets, len(POSITIONS))` weights.
        centres: `(targets,)` images of zero.
    """

    def __init__(self, slopes: Tensor, centres: Tensor) -> None:
        self.slopes = slopes
        self.centres = centres
        cubics = slopes @ torch.from_numpy(_basis())
        starts = torch.from_numpy(STARTS).expand_as(cubics[:1])
        self._pieces = torch.cat([starts, cubics[:1] + centres[:, None], cubics[1:]]).flatten(1)
        self._guesses: Tensor | None = None

    @classmethod
    def straight(cls, slope: float, targets: int) -> "Calibration":
        zeros = torch.zeros(targets, len(POSITIONS), dtype=torch.float64)
        return cls(zeros + slope, zeros[:, 0])

    def to_record(self) -> dict[str, Any]:
        # Lists, so that moving or casting a state_dict cannot change them.
        return {"slopes": self.slopes.tolist(), "centres": self.centres.tolist()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Calibration":
        return cls(*(torch.from_numpy(np.array(record[name])) for name in ("slopes", "centres")))

    def scaled(self, gain: float) -> "Calibration":
        return Calibration(self.slopes * gain, self.centres * gain)

    def __call__(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The calibrated scores and the slope. Several targets lie along the last dimension."""
        piece = torch.bucketize(z.detach().contiguous(), _beside(KNOTS, z))
        start, *cubic = self._select(piece, z)
        return _cubic(cubic, z - start)

    def inverse(self, score: Tensor) -> Tensor:
        """Interpolate in a fine table, then refine by Newton's method."""
        if self._guesses is None:
            with torch.no_grad():
                table = self(torch.from_numpy(_FINE)[:, None].expand(-1, len(self.centres)))[0]
            self._guesses = table.T.contiguous()
        images = _beside(self._guesses, score)
        by_target = score.detach().reshape(-1, len(images)).T.contiguous()
        step = torch.searchsorted(images, by_target)
        upper = step.clamp(1, len(_FINE) - 1)
        low = images.gather(1, upper - 1)
        high = images.gather(1, upper)
        share = ((by_target - low) / (high - low).clamp(min=1e-30)).clamp(0, 1)
        points = _beside(_FINE, score)
        z = torch.lerp(points.take(upper - 1), points.take(upper), share).T.reshape(score.shape)
        piece = ((step + SUBDIVISIONS - 1) // SUBDIVISIONS).T.reshape(score.shape)
        start, *cubic = self._select(piece, score)
        offset = z - start
        for _ in range(NEWTON_STEPS + (score.dtype == torch.float64)):
            value, slope = _cubic(cubic, offset)
            offset = offset - (value - score) / slope
        return start + offset

    def _select(self, piece: Tensor, like: Tensor) -> tuple[Tensor, ...]:
        """Each piece's start, and its cubic's four coefficients."""
        if (targets := len(self.centres)) > 1:
            piece = piece + torch.arange(targets, device=piece.device) * len(STARTS)
        flat = piece.flatten()
        table = _beside(self._pieces, like)
        return tuple(each.index_select(0, flat).view(piece.shape) for each in table)


def _beside(values: np.ndarray | Tensor, like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like, non_blocking=True)


def _cubic(terms: list[Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    constant, linear, square, cube = terms
    inner = torch.addcmul(square, cube, x)
    middle = torch.addcmul(linear, inner, x)
    slope = torch.addcmul(middle, torch.addcmul(inner, cube, x), x)
    return torch.addcmul(constant, middle, x), slope
