"""Links: the scales on which effects add up, and how a law moves along each."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Bijection(Protocol):
    """An increasing map from a law's values to those of its base."""

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, Tensor | float]:
        """The base's values, and the log-slope."""

    def from_base(self, base: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class IdentityShift:
    """`y = base + delta`."""

    delta: Tensor

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, float]:
        return y - self.delta, 0.0

    def from_base(self, base: Tensor) -> Tensor:
        return base + self.delta


@dataclass(frozen=True)
class LogShift:
    """`log(y - low) = log(base - low) + delta`."""

    delta: Tensor
    low: float

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, Tensor]:
        log_slope = -self.delta
        return (y - self.low) * log_slope.exp() + self.low, log_slope

    def from_base(self, base: Tensor) -> Tensor:
        return (base - self.low) * self.delta.exp() + self.low


@dataclass(frozen=True)
class Affine:
    """`y - low = loc + scale * (base - low)`."""

    loc: Tensor
    scale: Tensor
    low: float

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, Tensor]:
        return (y - self.low - self.loc) / self.scale + self.low, -self.scale.log()

    def from_base(self, base: Tensor) -> Tensor:
        return (base - self.low) * self.scale + self.loc + self.low


@dataclass(frozen=True)
class LogitShift:
    """The log-odds of y's place between `low` and `high` are those of the base, plus `delta`."""

    delta: Tensor
    low: float
    high: float

    def to_base(self, y: Tensor, strict: Tensor | bool = False) -> tuple[Tensor, Tensor]:
        base, divisor = self._move(y, -self.delta)
        return base, -self.delta - 2 * divisor.log()

    def from_base(self, base: Tensor) -> Tensor:
        return self._move(base, self.delta)[0]

    def _move(self, y: Tensor, delta: Tensor) -> tuple[Tensor, Tensor]:
        """A ratio, which unlike the logit itself is smooth on the bounds."""
        inside = y.clamp(self.low, self.high)
        share = (inside - self.low) / (self.high - self.low)
        raised = share * delta.exp()
        divisor = 1 - share + raised
        moved = self.low + (self.high - self.low) * raised / divisor
        return torch.where(y == inside, moved, y), divisor
