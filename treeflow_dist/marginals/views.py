"""Elementwise queries of a forecast, answered from its cdf or from samples."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as td
from zuko.utils import bisection

from ..numerics import normal, peaks, quadrature
from ..numerics.tensors import grid
from .forecasts import Forecast, draw, log_prob, to_double
from .tails import tail

PIECE = 2**22  # elements that are worked on at a time


class Marginals(ABC):
    """Each row's and target's own law. Arguments broadcast against `like`.

    Attributes:
        like: Float64 zeros with the forecast's shape and device.
        discrete: Whether the values are integers.
        atoms: The values that carry a point mass in a law that is otherwise continuous,
            each with the shape of `like`.
    """

    like: Tensor
    discrete = False
    atoms: tuple[Tensor, ...] = ()

    @staticmethod
    def of(forecast: Forecast) -> "Marginals":
        d = forecast
        while isinstance(d, MaskedDistribution | td.Independent):
            d = d.base_dist
        if isinstance(d, td.MultivariateNormal | td.LowRankMultivariateNormal):
            d = td.Normal(d.mean, d.stddev)
        if isinstance(d, td.Distribution) and not d.event_shape:
            with suppress(NotImplementedError):
                return _Exact(d)
        return _Sampled(draw(d))

    @abstractmethod
    def cdf(self, x: Tensor) -> Tensor: ...

    def sf(self, x: Tensor) -> Tensor:
        """`P(Y > x)`."""
        return 1 - self.cdf(x)

    @abstractmethod
    def quantile(self, level: Tensor) -> Tensor: ...

    @abstractmethod
    def log_density(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        """The CRPS integral between two thresholds."""

    def cdf_below(self, x: Tensor) -> Tensor:
        """`P(Y < x)`."""
        below = self.cdf(self._just_below(x))
        if not self.atoms:
            return below
        # Rounding can undo the step below an atom, as when the law is moved.
        without_mass = (self.cdf(x) - self.log_density(x).exp()).clamp(min=0)
        return torch.where(self.is_atom(x), without_mass, below)

    def between(self, low: Tensor, high: Tensor) -> Tensor:
        """`P(low <= Y <= high)`, taken from the nearer tail so that a small one stays accurate."""
        low = self._just_below(low)
        below = self.cdf(low)
        return torch.where(below < 0.5, self.cdf(high) - below, self.sf(low) - self.sf(high))

    def _just_below(self, x: Tensor) -> Tensor:
        return x.ceil() - 1 if self.discrete else x - x.abs() * 1e-15 - 1e-300

    def is_atom(self, x: Tensor) -> Tensor:
        found = torch.zeros_like(x + self.like, dtype=torch.bool)
        for atom in self.atoms:
            found |= x == atom
        return found

    def quantiles(self, levels: Any) -> Tensor:
        """Quantiles at the same levels for every row, along a new first dimension."""
        levels = torch.as_tensor(levels, dtype=torch.float64).to(self.like)
        return self.quantile(grid(levels, self.like.dim()))

    def _sweep(self, z: Tensor) -> Tensor:
        """Values that run through the forecast's range as normal scores run through theirs."""
        return self.quantile(normal.cdf(z))

    def modes(self, k: int) -> Tensor:
        def locate(z: Tensor) -> Tensor:
            return self._sweep(z.nan_to_num()).where(~z.isnan(), torch.nan)

        return locate(peaks.find_peaks(lambda z: self.log_density(locate(z)), self.like, k))


class _Exact(Marginals):
    def __init__(self, d: Any) -> None:
        self.like = torch.zeros_like(draw(d, 1)[0], dtype=torch.float64)
        self.d = d.base_dist if isinstance(d, ExpandedDistribution) else d
        self.discrete = d.support.is_discrete
        self.atoms = tuple(atom + self.like for atom in getattr(self.d, "atoms", ()))
        self.cdf(self.like)  # raises NotImplementedError if there is none

    def cdf(self, x: Tensor) -> Tensor:
        return tail(self.d, x + self.like, upper=False)

    def sf(self, x: Tensor) -> Tensor:
        return tail(self.d, x + self.like, upper=True)

    def log_density(self, x: Tensor) -> Tensor:
        return log_prob(self.d, x + self.like).double()

    def quantile(self, level: Tensor) -> Tensor:
        level = level + self.like
        if not isinstance(self.d, td.TransformedDistribution):  # its icdf ignores a decreasing map
            with suppress(NotImplementedError):
                return to_double(self.d, self.d.icdf(level))
        # One bracket in asinh(x) holds every scale, out to 1e34.
        x = bisection(lambda u: self.cdf(u.sinh()), level, -80.0, 80.0, n=56).sinh()
        return x.round() if self.discrete else x

    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        y = y.clamp(lower, upper)
        with torch.no_grad():
            quantiles = self.quantiles(
                normal.cdf(quadrature.FINE.scores(self.like)).clamp(1e-9, 1 - 1e-9)
            )
            span = float((quantiles[-1] - quantiles[0]).max()) if y.numel() else 0
            edges = torch.cat([quantiles, quadrature.FINE.refine(quantiles)])
            if self.discrete and span < 2000:
                edges = quantiles[0] + grid(torch.arange(span + 1, device=y.device), y.dim())
        finite = y.nan_to_num(0, 0, 0)
        edges = torch.cat([edges.clamp(lower, upper), finite[None]]).sort(0).values
        nodes, weights = quadrature.gauss_rule(edges, 0)
        step = max(PIECE // max(y.numel(), 1), 1)
        pieces = zip(nodes.split(step), weights.split(step), strict=True)
        total = sum((w * (self.cdf(x) - (x > finite).double()).square()).sum(0) for x, w in pieces)
        return torch.where(y.isfinite(), total, y.abs())


class _Sampled(Marginals):
    def __init__(self, samples: Tensor) -> None:
        self.samples = samples
        self.like = torch.zeros_like(samples[0], dtype=torch.float64)

    @cached_property
    def ordered(self) -> Tensor:
        return _sort(self.samples.movedim(0, -1).double())

    def _sweep(self, z: Tensor) -> Tensor:
        # Even steps: no sample lies in the valley between two peaks.
        return torch.lerp(self.ordered[..., 0], self.ordered[..., -1], normal.cdf(z))

    def _along_last(self, values: Tensor, query: Callable[[Tensor], Tensor]) -> Tensor:
        values = values + self.like
        result = query(values.reshape(-1, *self.like.shape).movedim(0, -1).contiguous())
        spoiled = values.isnan() | self.ordered[..., -1].isnan()
        return result.movedim(-1, 0).reshape(values.shape).where(~spoiled, torch.nan)

    def cdf(self, x: Tensor) -> Tensor:
        def count_at_most(points: Tensor) -> Tensor:
            return torch.searchsorted(self.ordered, points, right=True).double()

        return self._along_last(x, count_at_most) / len(self.samples)

    def quantile(self, level: Tensor) -> Tensor:
        count = len(self.samples)

        def order_statistic(levels: Tensor) -> Tensor:
            rank = (levels.nan_to_num() * count - 1e-9).ceil().long()
            return self.ordered.gather(-1, rank.clamp(1, count) - 1)

        return self._along_last(level, order_statistic)

    def log_density(self, x: Tensor) -> Tensor:
        """A Gaussian kernel estimate with Scott's bandwidth."""
        count = len(self.samples)
        width = (self.ordered.std(-1, keepdim=True) * count**-0.2).clamp(min=1e-100)

        def estimate(points: Tensor) -> Tensor:
            log_sums = [
                normal.log_density((point - self.ordered) / width).logsumexp(-1)
                for point in points.split(1, -1)
            ]
            return torch.stack(log_sums, -1) - (width * count).log()

        return self._along_last(x, estimate)

    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        count = len(self.samples)
        # The mean gap between distinct samples is a weighted sum of the sorted ones.
        weights = torch.arange(1 - count, count, 2).to(y) / (count * (count - 1))
        wants_grad = torch.is_grad_enabled()

        def score(samples: Tensor, y: Tensor) -> Tensor:
            with torch.set_grad_enabled(wants_grad):
                if (lower, upper) != (-inf, inf):
                    samples = samples.clamp(lower, upper)
                    y = y.clamp(lower, upper)
                errors = _sort((samples - y).T)
                return (errors.abs().mean(-1) - errors @ weights).where(~y.isinf(), inf)

        rows = max(2**15 // count, 1)  # small enough for the cache, and for torch to use one thread
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            parts = executor.map(
                score,
                self.samples.reshape(count, y.numel()).split(rows, 1),
                y.reshape(-1).split(rows),
            )
            return torch.cat(list(parts)).view(y.shape)


def _sort(values: Tensor) -> Tensor:
    if values.requires_grad or not values.is_cpu:
        return values.contiguous().sort(-1).values
    ordered = np.array(values.numpy(), order="C")  # NumPy's sort is vectorised, and torch's is not
    ordered.sort()
    return torch.from_numpy(ordered)
