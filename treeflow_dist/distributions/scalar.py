"""Laws of one target. Each wraps a base, and the innermost is the flow's.

Values are float64, and broadcast against the rows. None raises: NaN gives NaN.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ..flows.calibration import Calibration
from ..flows.contract import Law
from ..numerics import normal
from ..numerics.normal import FAR
from ..numerics.tensors import broadcast, clip, grid
from .links import Bijection

RESIDUAL_LIMIT = 1e15  # its square must not overflow float32


class Scores(NamedTuple):
    """Observations as normal scores: each lies in `[low, high]`, out of `[lowest, highest]`."""

    low: Tensor
    high: Tensor
    lowest: Tensor
    highest: Tensor

    @classmethod
    def untruncated(cls, low: Tensor, high: Tensor) -> "Scores":
        return cls(low, high, torch.full_like(low, -FAR), torch.full_like(low, FAR))


class ScalarLaw(ABC):
    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor:
        """The log-density, or on a point mass its log."""

    @abstractmethod
    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        """`log P(low <= Y <= high)`."""

    @abstractmethod
    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        """`P(Y <= y)`, or `P(Y > y)` where `upper`."""

    @abstractmethod
    def quantile(self, z: Tensor) -> Tensor:
        """The quantile at the level whose normal score is `z`."""

    @abstractmethod
    def scores(self, low: Tensor, high: Tensor) -> Scores:
        """What observations in `[low, high]` say about the flow's scores."""

    def smooth_tail(self, y: Tensor, upper: Tensor | bool) -> Tensor:
        """`tail`, or for whole numbers a smooth curve through its values halfway between them."""
        return self.tail(y, upper)

    def smooth_log_prob(self, y: Tensor) -> Tensor:
        """`log_prob`, or for whole numbers a smooth curve through its values."""
        return self.log_prob(y)

    def draw(self, z: Tensor) -> Tensor:
        """Turn standard normal draws into draws of Y."""
        return self.quantile(z)

    def landmarks(self, z: Tensor) -> Tensor:
        """Values near the quantiles, to divide an integral by."""
        return self.quantile(z)

    def height(self, y: Tensor) -> Tensor:
        """What modes are ranked by. It makes masses and densities comparable."""
        return self.log_prob(y)

    def moments(self) -> tuple[Tensor, Tensor] | None:
        """The mean and variance, if they have a closed form."""
        return None


class ScoredLaw(ScalarLaw):
    """A law whose `cdf` is that of a normal score."""

    @property
    @abstractmethod
    def dims(self) -> int:
        """The number of batch dimensions."""

    @abstractmethod
    def evaluate(
        self, y: Tensor, strict: Tensor | bool = False, with_density: bool = False
    ) -> tuple[Tensor, Tensor]:
        """For a finite y, the score of `P(Y <= y)` or where `strict` of `P(Y < y)`, and the
        log-density (anything, if it is not asked for).
        """

    def score(self, y: Tensor, strict: Tensor | bool = False) -> Tensor:
        # Substituting before the flow keeps a masked NaN out of every gradient.
        finite = y.isfinite()
        z = self.evaluate(torch.where(finite, y, 0), strict)[0]
        return torch.where(finite, z.double(), y.detach()).clamp(-FAR, FAR)

    def ends(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The scores that enclose `[low, high]`, from one pass through the flow."""
        shape = broadcast(low.shape, high.shape, torch.Size([1] * self.dims))
        strict = grid(torch.arange(2, device=low.device) == 0, len(shape))
        start, end = self.score(torch.stack([low.expand(shape), high.expand(shape)]), strict)
        return start, end

    def log_prob(self, y: Tensor) -> Tensor:
        safe = y.nan_to_num(0, 0, 0)
        return torch.where(safe == y, self.evaluate(safe, with_density=True)[1], impossible(y))

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return log_mass_between(*self.ends(low, high))

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        return normal.cdf(self.score(y) * (1 - 2 * upper))

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        return Scores.untruncated(*self.ends(low, high))


def impossible(y: Tensor) -> Tensor:
    """A log-probability of `-inf`, or NaN where y is."""
    return y.detach().clamp(max=-inf)


def log_mass_between(start: Tensor, end: Tensor) -> Tensor:
    """The log-probability between two scores, which may be NaN or out of order."""
    log_mass = normal.log_mass(start.nan_to_num(), end.nan_to_num())
    return torch.where(start < end, log_mass, impossible(start + end))


@dataclass(frozen=True)
class Latent(ScoredLaw):
    """The calibrated law of `loc + scale * residual`.

    Attributes:
        dtype: The precision in which the flow runs.
    """

    law: Law
    calibration: Calibration | None
    loc: Tensor
    scale: Tensor
    dtype: torch.dtype

    @property
    def dims(self) -> int:
        return max(self.law.rows.dim() - 1, self.loc.dim())

    def evaluate(
        self, y: Tensor, strict: Tensor | bool = False, with_density: bool = False
    ) -> tuple[Tensor, Tensor]:
        residual = clip((y - self.loc) / self.scale, -RESIDUAL_LIMIT, RESIDUAL_LIMIT)
        z, log_det = self.law.to_normal(residual.to(self.dtype), with_density)
        if self.calibration:
            z, slope = self.calibration(z)
            log_det = log_det + slope.log() if with_density else log_det
        if not with_density:
            return z, z
        return z, (normal.log_density(z) + log_det).double() - self.scale.log()

    def quantile(self, z: Tensor) -> Tensor:
        z = self.calibration.inverse(z) if self.calibration else z
        return torch.addcmul(self.loc, self.law.from_normal(z.to(self.dtype)).double(), self.scale)


@dataclass(frozen=True)
class Mapped(ScoredLaw):
    """The law of an increasing function of the base."""

    base: ScoredLaw
    bijection: Bijection

    @property
    def dims(self) -> int:
        return self.base.dims

    def evaluate(
        self, y: Tensor, strict: Tensor | bool = False, with_density: bool = False
    ) -> tuple[Tensor, Tensor]:
        x, log_slope = self.bijection.to_base(y, strict)
        z, log_density = self.base.evaluate(x, strict, with_density)
        return z, log_density + log_slope if with_density else z

    def quantile(self, z: Tensor) -> Tensor:
        return self.bijection.from_base(self.base.quantile(z))
