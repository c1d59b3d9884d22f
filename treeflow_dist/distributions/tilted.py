"""Move probability between a law's bounds and its inside."""

from dataclasses import dataclass
from functools import cached_property
from math import inf, isnan

import torch
from torch import Tensor

from ..numerics import normal
from ..numerics.normal import FAR
from .scalar import Scores
from .wrappers import Censored


@dataclass(frozen=True)
class Tilted(Censored):
    """A censored law whose lower mass is weighted by `exp(-tilt)`, and its upper by `exp(tilt)`.

    The law between the bounds keeps its shape, as in a hurdle model. Every quantile rises with
    `tilt`.
    """

    tilt: Tensor

    @cached_property
    def _masses(self) -> tuple[Tensor, Tensor, Tensor]:
        """The probabilities of the lower bound, the inside and the upper bound, before the tilt."""
        low, high = (
            torch.zeros_like(log_mass) if isnan(bound) else log_mass.exp()
            for bound, log_mass in zip((self.low, self.high), self.log_masses, strict=True)
        )
        return low, (1 - low - high).clamp(min=0), high

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor, Tensor]:
        """What each of those is multiplied by."""
        low, inside, high = self._masses
        odds = self.tilt.clamp(-30, 30).exp()
        total = low / odds + inside + high * odds
        return 1 / (odds * total), 1 / total, odds / total

    def _reweigh(self, tail: Tensor, upper: Tensor | bool, inverse: bool = False) -> Tensor:
        """Turn a tail probability before the tilt into that after it, or back."""
        masses = list(self._masses)
        weights = list(self._weights)
        if inverse:
            masses = [mass * weight for mass, weight in zip(masses, weights, strict=True)]
            weights = [1 / weight for weight in weights]
        upper = torch.as_tensor(upper, device=tail.device)
        near = torch.where(upper, masses[2], masses[0])
        on_near = tail.minimum(near) * torch.where(upper, weights[2], weights[0])
        between = (tail - near).relu().minimum(masses[1]) * weights[1]
        on_far = (tail - near - masses[1]).relu() * torch.where(upper, weights[0], weights[2])
        return (on_near + between + on_far).clamp(max=1)

    def log_prob(self, y: Tensor) -> Tensor:
        low, inside, high = self._weights
        weight = torch.where(y == self.low, low, torch.where(y == self.high, high, inside))
        return super().log_prob(y) + weight.log()

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        start = torch.where(low < self.low, self.low, low)
        end = torch.where(high > self.high, self.high, high)
        parts = torch.broadcast_tensors(
            torch.where((low <= self.low) & (high >= self.low), self.log_masses[0], -inf),
            self.base.log_mass(start, end),
            torch.where((low <= self.high) & (high >= self.high), self.log_masses[1], -inf),
        )
        weighted = [part + each.log() for part, each in zip(parts, self._weights, strict=True)]
        total = torch.stack(weighted).clamp(min=-1e300).logsumexp(0)
        return torch.where(total < -1e299, -inf, total)

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        return self._reweigh(super().tail(y, upper), upper)

    def quantile(self, z: Tensor) -> Tensor:
        z = z.double()
        below = self._reweigh(normal.cdf(z), False, inverse=True)
        above = self._reweigh(normal.cdf(-z), True, inverse=True)
        return super().quantile(normal.score(below, above))

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        def score(y: Tensor) -> Tensor:
            tails = (self._reweigh(self.base.tail(y, upper), upper) for upper in (False, True))
            return torch.where(y.isinf(), y.sign() * FAR, normal.score(*tails))

        return Scores.untruncated(score(self._extend(low, True)), score(self._extend(high, False)))
