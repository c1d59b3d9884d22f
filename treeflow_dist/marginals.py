"""One view of any forecast, whether a torch or Pyro distribution or samples: its marginals."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from math import inf
from typing import Any, TypeAlias

import numpy as np
import torch
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from scipy import stats
from torch import Tensor
from torch import distributions as td

from .data.parsing import read_numbers
from .numerics import normal, peaks, quadrature
from .numerics.seeding import seeded
from .numerics.tensors import grid

Forecast: TypeAlias = Any  # a distribution, or samples along the first dimension

DRAWS = 2000  # taken, with a fixed seed, from a distribution that offers nothing better
PIECE = 2**22  # elements that are worked on at a time
SCIPY_TWINS: dict[type, Callable[[Any], tuple[Any, ...]]] = {  # torch gives these no cdf
    td.StudentT: lambda d: (stats.t, d.df, d.loc, d.scale),
    td.Beta: lambda d: (stats.beta, d.concentration1, d.concentration0),
    td.Poisson: lambda d: (stats.poisson, d.rate),
    td.Bernoulli: lambda d: (stats.bernoulli, d.probs),
    td.Binomial: lambda d: (stats.binom, d.total_count, d.probs),
    td.NegativeBinomial: lambda d: (stats.nbinom, d.total_count, 1 - d.probs),
}


def as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, np.ndarray) and values.dtype == np.float64 and values.flags.carray:
        return torch.from_numpy(values)  # samples can be too large to copy
    return values if isinstance(values, Tensor) else torch.from_numpy(read_numbers(name, values))


def unmask(forecast: Forecast) -> tuple[Forecast, Tensor]:
    """A forecast without its Pyro masks, and where they let it count, by batch entry."""
    if isinstance(forecast, MaskedDistribution):
        inner, counts = unmask(forecast.base_dist)
        return inner.expand(forecast.batch_shape), counts & forecast._mask
    if isinstance(forecast, td.Independent):
        inner, counts = unmask(forecast.base_dist)
        dims = forecast.reinterpreted_batch_ndims
        return td.Independent(inner, dims), counts.expand(inner.batch_shape).flatten(-dims).all(-1)
    return forecast, torch.tensor(True)


def pair(forecast: Forecast, y: Any) -> tuple[Forecast, Tensor]:
    """Check that a forecast has y's shape. Masked rows get a NaN observation."""
    y = as_tensor("y", y).double()
    if not isinstance(forecast, td.Distribution):
        samples = as_tensor("forecast", forecast)
        if samples.dim() == 0 or samples.shape[1:] != y.shape or len(samples) < 2:
            raise ValueError(
                f"The samples have shape {tuple(samples.shape)} and y has shape {tuple(y.shape)}. "
                "Samples need y's shape after a first dimension of two or more draws."
            )
        return samples, y.to(samples.device)
    if not forecast.batch_shape and y.dim() == len(forecast.event_shape) + 1:
        forecast = forecast.expand(y.shape[:1])  # one forecast for every row
    shape = forecast.batch_shape + forecast.event_shape
    if shape != y.shape:
        raise ValueError(
            f"The forecast has shape {tuple(shape)}, but y has shape {tuple(y.shape)}."
        )
    forecast, counts = unmask(forecast)
    y = y.to(draw(forecast, 1).device)
    return forecast, y.where(
        counts.view(counts.shape + (1,) * len(forecast.event_shape)).to(y.device), torch.nan
    )


def draw(forecast: Forecast, count: int = DRAWS) -> Tensor:
    """The samples themselves, or repeatable draws that leave the random state alone."""
    if not isinstance(forecast, td.Distribution):
        return as_tensor("forecast", forecast)
    with seeded(0, torch.device("cuda" if torch.cuda.is_initialized() else "cpu")):
        return forecast.sample(torch.Size([count]))


def log_prob(d: td.Distribution, x: Tensor) -> Tensor:
    """`d.log_prob`, but `-inf` outside the support and NaN for NaN, where torch would raise."""
    if hasattr(d, "crps"):
        return d.log_prob(x)
    event = tuple(range(-len(d.event_shape), 0))
    missing = x.isnan().any(event) if event else x.isnan()
    inside = d.support.check(x) & ~missing  # type: ignore[union-attr]
    stand_in = draw(d, 1)[0]
    safe = torch.where(inside.view(inside.shape + (1,) * len(event)), x, stand_in).to(
        stand_in.dtype
    )
    return d.log_prob(safe).where(inside, -inf).where(~missing, torch.nan)


def _cdf(d: Any, x: Tensor) -> Tensor:
    """`d.cdf` on the whole line. Raises NotImplementedError if there is none."""
    if hasattr(d, "crps"):
        return d.cdf(x).double()
    if isinstance(d, td.MixtureSameFamily):
        weights = d.mixture_distribution.probs.double()
        return (_cdf(d.component_distribution, x[..., None]) * weights).sum(-1) / weights.sum(-1)
    for kind, twin in SCIPY_TWINS.items():
        if isinstance(d, kind):
            family, *arguments = twin(d)
            return x.new_tensor(
                family.cdf(*(each.double().numpy(force=True) for each in (x, *arguments)))
            )
    low, high = getattr(d.support, "lower_bound", -inf), getattr(d.support, "upper_bound", inf)
    inside = (x > low) & (x < high)
    if isinstance(d, td.TransformedDistribution):
        base, sign = x, 1
        for transform in reversed(d.transforms):
            base, sign = transform.inv(base), sign * transform.sign
        value = 0.5 + sign * (_cdf(d.base_dist, base) - 0.5)
    else:
        value = d.cdf(torch.where(inside, x, draw(d, 1)[0]))
    return torch.where(inside, value, (x >= high).double()).where(~x.isnan(), torch.nan)


class Marginals(ABC):
    """Elementwise queries. Arguments broadcast against `like`, which has the forecast's shape."""

    like: Tensor
    discrete = False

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

    @abstractmethod
    def quantile(self, level: Tensor) -> Tensor: ...

    @abstractmethod
    def log_density(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        """The CRPS integral between two thresholds."""

    def cdf_below(self, x: Tensor) -> Tensor:
        """`P(Y < x)`."""
        return self.cdf(x.ceil() - 1 if self.discrete else x - x.abs() * 1e-15 - 1e-300)

    def quantiles(self, levels: Any) -> Tensor:
        """Quantiles at the same levels for every row, along a new first dimension."""
        return self.quantile(
            grid(torch.as_tensor(levels, dtype=torch.float64).to(self.like), self.like.dim())
        )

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
        self.cdf(self.like)

    def cdf(self, x: Tensor) -> Tensor:
        return _cdf(self.d, x + self.like)

    def log_density(self, x: Tensor) -> Tensor:
        return log_prob(self.d, x + self.like).double()

    def quantile(self, level: Tensor) -> Tensor:
        level = level + self.like
        if not isinstance(self.d, td.TransformedDistribution):  # its icdf ignores a decreasing map
            with suppress(NotImplementedError):
                return self.d.icdf(level).double()
        position, step = torch.zeros_like(level), 40.0
        for _ in range(56):  # bisection in asinh(x) needs no bracket
            position, step = (
                torch.where(self.cdf(position.sinh()) < level, position + step, position - step),
                step / 2,
            )
        return position.sinh().round() if self.discrete else position.sinh()

    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        y = y.clamp(lower, upper)
        with torch.no_grad():
            quantiles = self.quantiles(normal.cdf(quadrature.EDGE_SCORES).clamp(1e-9, 1 - 1e-9))
            span = float((quantiles[-1] - quantiles[0]).max()) if y.numel() else 0
            edges = torch.cat([quantiles, quadrature.refine(quantiles)])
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
        return self._along_last(
            x, lambda x: torch.searchsorted(self.ordered, x, right=True).double()
        ) / len(self.samples)

    def quantile(self, level: Tensor) -> Tensor:
        count = len(self.samples)
        return self._along_last(
            level,
            lambda q: self.ordered.gather(
                -1, ((q.nan_to_num() * count - 1e-9).ceil().long() - 1).clamp(0, count - 1)
            ),
        )

    def log_density(self, x: Tensor) -> Tensor:
        """A Gaussian kernel estimate with Scott's bandwidth."""
        count = len(self.samples)
        width = (self.ordered.std(-1, keepdim=True) * count**-0.2).clamp(min=1e-100)

        def estimate(points: Tensor) -> Tensor:
            kernels = (
                normal.log_density((point - self.ordered) / width) for point in points.split(1, -1)
            )
            return (
                torch.stack([kernel.logsumexp(-1) for kernel in kernels], -1)
                - (width * count).log()
            )

        return self._along_last(x, estimate)

    def crps(self, y: Tensor, lower: float, upper: float) -> Tensor:
        count = len(self.samples)
        # The mean gap between distinct samples is a weighted sum of the sorted ones.
        weights = torch.arange(1 - count, count, 2).to(y) / (count * (count - 1))
        wants_grad = torch.is_grad_enabled()

        def score(samples: Tensor, y: Tensor) -> Tensor:
            with torch.set_grad_enabled(wants_grad):
                if (lower, upper) != (-inf, inf):
                    samples, y = samples.clamp(lower, upper), y.clamp(lower, upper)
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
