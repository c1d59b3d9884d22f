"""Wrappers that give a continuous law bounds, point masses or whole values."""

from dataclasses import dataclass
from math import inf, log

import torch
from torch import Tensor

from ..numerics import normal
from ..numerics.normal import FAR
from ..numerics.tensors import constant, grid
from .scalar import ScalarLaw, ScoredLaw, Scores, impossible, log_mass_between


@dataclass(frozen=True)
class Truncated(ScalarLaw):
    """The base, given that it lies between two values.

    Attributes:
        low, high: The least and the greatest possible value.
        lowest, highest: The scores outside which the base is cut off.
    """

    base: ScoredLaw
    low: float
    high: float
    lowest: Tensor
    highest: Tensor

    @property
    def log_total(self) -> Tensor:
        return normal.log_mass(self.lowest, self.highest)

    def _inside(self, z: Tensor) -> Tensor:
        return z.clamp(self.lowest, self.highest)

    def log_prob(self, y: Tensor) -> Tensor:
        inside = (y >= self.low) & (y <= self.high)
        return torch.where(inside, self.base.log_prob(y) - self.log_total, impossible(y))

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return log_mass_between(*self.scores(low, high)[:2]) - self.log_total

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        z = self._inside(self.base.score(y))
        upper = torch.as_tensor(upper, device=z.device)
        start = torch.where(upper, z, self.lowest)
        end = torch.where(upper, self.highest, z)
        return (normal.log_mass(start, end) - self.log_total).exp() * (end > start)

    def quantile(self, z: Tensor) -> Tensor:
        y = self.base.quantile(normal.truncate(z.double(), self.lowest, self.highest))
        return y.clamp(self.low, self.high) + 0.0  # turns -0 into 0

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        start, end = map(self._inside, self.base.ends(low, high))
        return Scores(*torch.broadcast_tensors(start, end, self.lowest, self.highest))


@dataclass(frozen=True)
class WithAtoms(ScalarLaw):
    """A base whose quantiles stay on some values for a while, so that those are point masses."""

    base: ScalarLaw
    atoms: tuple[float, ...]

    def on_atom(self, y: Tensor) -> Tensor:
        return (y[..., None] == constant(self.atoms, y)).any(-1)

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.where(self.on_atom(y), self.log_mass(y, y), self.base.log_prob(y))

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return self.base.log_mass(low, high)

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        return self.base.tail(y, upper)

    def quantile(self, z: Tensor) -> Tensor:
        return self.base.quantile(z)

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        return self.base.scores(low, high)

    def height(self, y: Tensor) -> Tensor:
        """Modes are among the atoms if those hold half of the probability, else off them."""
        atoms = grid(constant(self.atoms, y), y.dim())
        atoms_lead = self.log_mass(atoms, atoms).logsumexp(0) >= log(0.5)
        return torch.where(self.on_atom(y) == atoms_lead, self.log_prob(y), -inf)


@dataclass(frozen=True)
class Censored(WithAtoms):
    """Whatever the base puts beyond a bound becomes a point mass on that bound.

    Attributes:
        low, high: The bounds that carry a mass; NaN for one that does not.
        log_masses: Each row's masses there.
    """

    low: float
    high: float
    log_masses: tuple[Tensor, Tensor]

    def log_prob(self, y: Tensor) -> Tensor:
        log_prob = torch.where(y == self.low, self.log_masses[0], self.base.log_prob(y))
        return torch.where(y == self.high, self.log_masses[1], log_prob)

    def _extend(self, y: Tensor, strict: bool) -> Tensor:
        """The base's value that has as much probability below it."""
        y = torch.where(y <= self.low if strict else y < self.low, -inf, y)
        return torch.where(y > self.high if strict else y >= self.high, inf, y)

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return self.base.log_mass(self._extend(low, True), self._extend(high, False))

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        return self.base.tail(self._extend(y, False), upper)

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        return self.base.scores(self._extend(low, True), self._extend(high, False))

    def height(self, y: Tensor) -> Tensor:
        """A bound is the mode if it holds half of the probability, and otherwise no peak."""
        log_prob = self.log_prob(y)
        return torch.where(self.on_atom(y), torch.where(log_prob >= log(0.5), inf, -inf), log_prob)


@dataclass(frozen=True)
class Rounded(ScoredLaw):
    """The base, rounded to the nearest whole number from `low` to `high`."""

    base: ScoredLaw
    low: float
    high: float

    @property
    def dims(self) -> int:
        return self.base.dims

    def evaluate(
        self, y: Tensor, strict: Tensor | bool = False, with_density: bool = False
    ) -> tuple[Tensor, Tensor]:
        whole = y.floor()
        z = self._edge_score(whole + 0.5 - ((whole == y) & strict).to(y.dtype))
        return z, z

    def _edge_score(self, edge: Tensor) -> Tensor:
        z = self.base.score(edge)
        return torch.where(edge < self.low, -FAR, torch.where(edge > self.high, FAR, z))

    def smooth_tail(self, y: Tensor, upper: Tensor | bool) -> Tensor:
        return normal.cdf(self._edge_score(y) * (1 - 2 * upper))

    def smooth_log_prob(self, y: Tensor) -> Tensor:
        return log_mass_between(self._edge_score(y - 0.5), self._edge_score(y + 0.5))

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_mass(y, y)

    def quantile(self, z: Tensor) -> Tensor:
        # The margin makes icdf(cdf(k)) equal k despite rounding.
        return (self.base.quantile(z) - 0.500001).ceil().clamp(self.low, self.high) + 0.0
