"""The increasing map from one target's units to the latent scale that experts and flows work on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..numerics.tensors import constant

SINH_LIMIT = 200.0  # past it sinh is an exponential, and its square still fits float64


@dataclass(frozen=True)
class Warp:
    """`asinh(ceiling / knee * sinh(y / ceiling))`: a logarithm from `knee` up to `ceiling`.

    It is linear nearer to zero, so either sign is possible. It is linear again past the ceiling,
    so a flow's tail is not exponentiated there and every moment stays finite.
    """

    knee: float
    ceiling: float

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The warped values and the log-slope."""
        warped, log_cosh_ratio = _bend(y / self.ceiling, self.ceiling / self.knee)
        return warped, log_cosh_ratio - log(self.knee)

    def inverse(self, warped: Tensor) -> Tensor:
        return _bend(warped, self.knee / self.ceiling)[0] * self.ceiling


def _bend(x: Tensor, gain: float) -> tuple[Tensor, Tensor]:
    """`asinh(gain * sinh(x))`, and its log-slope less `log(gain)`."""
    inner = x.clamp(-SINH_LIMIT, SINH_LIMIT)
    before = inner.sinh()
    after = gain * before
    log_cosh_ratio = (before.square().log1p() - after.square().log1p()) / 2
    return after.asinh() + (x - inner), log_cosh_ratio


@dataclass(frozen=True)
class Scaling:
    """Warp, standardise, and give each tied value a latent interval of its own.

    A flow would have to chase a tie with a spike that moves against the anchor. With an interval,
    the tie is a point mass whose likelihood is an ordinary probability.

    Attributes:
        loc, scale: Python floats, so that casting a module cannot round them.
        knots: Where the piecewise-linear stretch bends, in y's units. A tie is two equal knots.
        latent_knots: Their images.
        centres: For each pair of knots, the latent value that stands for a row between them.
    """

    loc: float
    scale: float
    warp: Warp | None = None
    knots: list[float] = field(default_factory=list)
    latent_knots: list[float] = field(default_factory=list)
    centres: list[float] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Scaling":
        warp = record["warp"] and Warp(**record["warp"])
        return replace(cls(**record), warp=warp)

    @cached_property
    def ties(self) -> tuple[float, ...]:
        return tuple(a for a, b in zip(self.knots[::2], self.knots[1::2], strict=True) if a == b)

    @cached_property
    def unit(self) -> float:
        """The length in y's units of one standard unit, at the median."""
        median = self._restore(torch.zeros((), dtype=torch.float64))
        return float(np.exp(-float(self.standardise(median)[1])))

    def standardise(self, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """Values before the stretch, and the log-slope."""
        warped, log_slope = self.warp.forward(y) if self.warp else (y, 0.0)
        return (warped - self.loc) / self.scale, log_slope - log(self.scale)

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, Tensor | float]:
        """Latent values and the log-slope. A tie maps to its upper end, or where `strict` lower."""
        standard, log_slope = self.standardise(y)
        if not self.knots:
            return standard, log_slope
        piece = self._piece(y)
        start, image, slope, end, jump, _ = constant(self._pieces, y)[:, piece]
        latent = image + (standard - start) * slope + jump * ((y == end) & (strict ^ True))
        return latent, log_slope + slope.log()

    def from_base(self, latent: Tensor) -> Tensor:
        if not self.knots:
            return self._restore(latent)
        piece = torch.bucketize(latent.detach().contiguous(), constant(self.latent_knots, latent))
        start, image, slope, end = constant(self._pieces[:4], latent)[:, piece]
        return torch.where(slope.isinf(), end, self._restore(start + (latent - image) / slope))

    def represent(self, y: Tensor) -> Tensor:
        """One latent value for each y: for a tie, its centre."""
        latent = self.to_base(y)[0]
        if not self.ties:
            return latent
        end, jump, centre = constant(self._pieces[3:], y)[:, self._piece(y)]
        return torch.where((y == end) & (jump > 0), centre, latent)

    def _restore(self, standard: Tensor) -> Tensor:
        warped = standard * self.scale + self.loc
        return self.warp.inverse(warped) if self.warp else warped

    def _piece(self, y: Tensor) -> Tensor:
        return torch.bucketize(y.detach().contiguous(), constant(self.knots, y))

    @cached_property
    def _pieces(self) -> np.ndarray:
        """For each piece: its start in standard and in latent units, its slope, its end in y's
        units, and the length and centre of the tie that follows it.
        """
        standard = self.standardise(torch.tensor(self.knots, dtype=torch.float64))[0].numpy()
        lengths = np.diff(self.latent_knots)
        with np.errstate(divide="ignore"):
            slopes = lengths / np.diff(standard)
        return np.array(
            [
                [standard[0], *standard],
                [self.latent_knots[0], *self.latent_knots],
                [1, *slopes, 1],
                [*self.knots, np.nan],
                [*(lengths * np.isinf(slopes)), 0, 0],
                [*np.repeat(self.centres, 2), 0],
            ]
        )
