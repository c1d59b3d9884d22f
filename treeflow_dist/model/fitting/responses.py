"""One target on its link scale, as a generalised linear model sees it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import norm

from ...data.observations import Observations
from ...distributions.supports import Counts, Support, Tied
from ...distributions.target import Target
from ...numerics import normal
from .student import representative

HUBER = 3.0  # standard deviations, past which a row pulls no harder


class Linearised(NamedTuple):
    """Each row's likelihood as a normal one: a working residual and its weighted precision."""

    residual: np.ndarray
    precision: np.ndarray


@dataclass(frozen=True)
class Response(ABC):
    weight: np.ndarray

    @staticmethod
    def of(data: Observations, column: int, target: Target) -> "Response":
        low = data.low[:, column]
        high = data.high[:, column]
        scaling = target.scalings[column]
        support = Tied() if scaling.ties else target.support
        if isinstance(support, Counts):
            return _Counts(data.weight, representative(low, high).clip(support.low) - support.low)
        start = support.to_link(torch.tensor(low), scaling, strict=True).numpy()
        end = support.to_link(torch.tensor(high), scaling).numpy()
        # A mass on a bound is where it is whatever the shift, so it says nothing.
        telling = np.isfinite(start) | np.isfinite(end)
        start = np.where(telling, start, 0)
        end = np.where(telling, end, 0)
        return Intervals(data.weight * telling + 1e-12, start, end)

    @abstractmethod
    def start(self) -> np.ndarray:
        """Finite values that are near the truth."""

    @abstractmethod
    def linearise(self, predicted: np.ndarray, dispersion: float) -> Linearised: ...

    @abstractmethod
    def dispersion(self, predicted: np.ndarray, last: float | None, used: float) -> float:
        """A better dispersion than the `last`, after fitting `used` degrees of freedom."""

    @property
    @abstractmethod
    def max_step(self) -> float:
        """How far a linearisation can be trusted."""


@dataclass(frozen=True)
class Intervals(Response):
    """Normal errors with Huber's tails, and their variance as the dispersion.

    A row is exact, or known to an interval.
    """

    low: np.ndarray
    high: np.ndarray
    max_step = np.inf

    def start(self) -> np.ndarray:
        # The outer cells of a rating are far wider than their rows are spread.
        values = representative(self.low, self.high)
        lowest = self.high.min()
        highest = self.low.max()
        return values.clip(lowest, highest) if lowest < highest else values

    def _moments(self, predicted: np.ndarray, sd: float) -> tuple[np.ndarray, np.ndarray]:
        """Each standardised error's mean given its interval, and the information in that."""
        error = (np.where(self.low == self.high, self.low, predicted) - predicted) / sd
        information = HUBER / np.abs(error).clip(HUBER)
        mean = information * error
        rough = self.low != self.high
        start, end = (
            ((each - predicted)[rough] / sd).clip(-30, 30) for each in (self.low, self.high)
        )
        start = np.minimum(start, 6) - 1e-4
        end = np.maximum(end, -6) + 1e-4
        log_mass = normal.log_mass(torch.from_numpy(start), torch.from_numpy(end)).numpy()
        at_start, at_end = (np.exp(norm.logpdf(each) - log_mass) for each in (start, end))
        mean[rough] = at_start - at_end
        information[rough] = (mean[rough] ** 2 + end * at_end - start * at_start).clip(1e-3, 1)
        return mean, information

    def linearise(self, predicted: np.ndarray, dispersion: float) -> Linearised:
        mean, information = self._moments(predicted, dispersion**0.5)
        residual = dispersion**0.5 * mean / information
        return Linearised(residual, self.weight * information / dispersion)

    def dispersion(self, predicted: np.ndarray, last: float | None, used: float) -> float:
        if last is None:
            return float(np.average((self.start() - predicted) ** 2, weights=self.weight)) + 1e-100
        mean, information = self._moments(predicted, last**0.5)
        freedom = max(self.weight @ information - used, 0.5)
        return last * float(np.clip(self.weight @ mean**2 / freedom, 0.25, 4))


@dataclass(frozen=True)
class _Counts(Response):
    """A log link, and a variance of `mean + dispersion * mean²`."""

    counts: np.ndarray
    max_step = 1.0

    def start(self) -> np.ndarray:
        return np.log(self.counts + np.clip(self.counts.mean(), 1e-6, 0.5))

    def linearise(self, predicted: np.ndarray, dispersion: float) -> Linearised:
        mean = np.exp(predicted.clip(-30, 40))
        return Linearised(self.counts / mean - 1, self.weight * mean / (1 + dispersion * mean))

    def dispersion(self, predicted: np.ndarray, last: float | None, used: float) -> float:
        if last is None:
            return 0.1
        residual, precision = self.linearise(predicted, last)
        # A row that the pilot missed by far must not count as a hundred.
        squares = np.minimum(precision * residual**2, 100 * self.weight)
        excess = squares.sum() - (self.weight.sum() - used)
        return float(np.clip(last + excess / precision.sum(), last / 4, 4 * last + 1e-6))


@dataclass(frozen=True)
class Sides(Response):
    """Whether a row lies on the lower bound (-1), inside (0) or on the upper bound (1).

    Each is more likely than the last by the same log-odds. With a mass on one bound, that is
    logistic regression. With two, the dispersion is the weight of either against the inside.
    """

    side: np.ndarray
    max_step = 1.0

    @classmethod
    def among(cls, data: Observations, support: Support) -> "Sides":
        low = data.low[:, 0]
        high = data.high[:, 0]
        side = (low == support.high).astype(float) - (high == support.low)
        # A censored row that reaches a bound may lie on it or not.
        reaches = np.isin(low.clip(support.low), support.atoms)
        reaches |= np.isin(high.clip(max=support.high), support.atoms)
        return cls(data.weight * (~reaches | (side != 0)) + 1e-12, side)

    def start(self) -> np.ndarray:
        return np.zeros(len(self.side))

    def _chances(self, predicted: np.ndarray, dispersion: float) -> np.ndarray:
        """`(2, rows)` probabilities of the two bounds."""
        sides = np.array([[-1], [1]])
        odds = np.isin(sides, self.side) * dispersion * np.exp(sides * predicted.clip(-12, 12))
        return odds / (1 + odds.sum(0))

    def linearise(self, predicted: np.ndarray, dispersion: float) -> Linearised:
        low, high = self._chances(predicted, dispersion)
        variance = low + high - (high - low) ** 2
        return Linearised((self.side - high + low) / variance, self.weight * variance)

    def dispersion(self, predicted: np.ndarray, last: float | None, used: float) -> float:
        if last is None or np.ptp(self.side) < 2:
            return 1.0
        seen = np.average(self.side != 0, weights=self.weight).clip(1e-6, 1 - 1e-6)
        expected = np.average(self._chances(predicted, last).sum(0), weights=self.weight)
        return float(last * seen / (1 - seen) * (1 - expected) / expected)
