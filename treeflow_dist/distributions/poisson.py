"""Counts as a Poisson whose rate has the flow's law, summed over a fixed set of its quantiles.

Shifting every log-rate multiplies the mean exactly, however small it is. At large rates a Poisson
is narrower than the gap between two quantiles. There it gives way to a rounded log-logistic with
the same mean that is wide enough to fill the gap, so the mixture has no teeth.
"""

from dataclasses import dataclass
from math import inf, log, pi

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..numerics import normal
from ..numerics.tensors import align, clip, constant, grid
from .scalar import ScalarLaw, Scores, impossible

NODE_SCORES = 0.4 * np.arange(-9, 15)
NODE_WEIGHTS = np.exp(-(NODE_SCORES**2) / 2) / np.exp(-(NODE_SCORES**2) / 2).sum()
FILL = 0.44  # a logistic whose scale is this share of the gap leaves a ripple under 1%
MAX_WIDTH = 0.2  # keeps a log-logistic's fourth moment finite
MAX_LOG_RATE = 34.0  # whole numbers up to here are exact in float64


def kernel_widths(log_rates: Tensor) -> Tensor:
    """Each node's logistic scale, from the harmonic mean of the gaps on its two sides."""
    crowding = 1 / (log_rates.diff(dim=0).clamp(min=0) + 1e-6)
    crowding = torch.cat([crowding[:1], (crowding[1:] + crowding[:-1]) / 2, crowding[-1:]])
    return MAX_WIDTH * (FILL / MAX_WIDTH / crowding).tanh()


@dataclass(frozen=True)
class MixedPoisson(ScalarLaw):
    """The law of `low` plus a count.

    Attributes:
        log_rates, widths: `(nodes, *batch)`.
        dtype: The precision of the sum over the nodes in `log_prob`.
    """

    log_rates: Tensor
    widths: Tensor
    low: float
    dtype: torch.dtype

    def _kernels(self, dims: int) -> "_Kernels":
        log_rates = clip(align(self.log_rates, dims), -200, MAX_LOG_RATE)
        return _Kernels(log_rates, align(self.widths, dims))

    def log_prob(self, y: Tensor) -> Tensor:
        count = y.detach() - self.low
        return self._log_prob(count, count.nan_to_num().clamp(0, 1e100).floor())

    def smooth_log_prob(self, y: Tensor) -> Tensor:
        count = y.detach() - self.low
        return self._log_prob(count, count.nan_to_num().clamp(-0.4999, 1e100))

    def _log_prob(self, count: Tensor, possible: Tensor) -> Tensor:
        log_prob = self._kernels(count.dim()).log_prob(possible, self.dtype)
        return torch.where(count == possible, log_prob, impossible(count))

    def log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        first = (low.detach() - self.low).ceil().clamp(0, 1e100)
        last = (high.detach() - self.low).floor().clamp(max=1e100)
        valid = first <= last
        start = torch.where(valid, first, 0)
        end = torch.where(valid, last, 0)
        kernels = self._kernels(start.dim())
        rates = kernels.log_rates.exp()
        from_above = _poisson_sf(start - 1, rates) - _poisson_sf(end, rates)
        from_below = _poisson_cdf(end, rates) - _poisson_cdf(start - 1, rates)
        poisson = torch.where(start > rates, from_above, from_below)
        log_poisson = torch.where(poisson > 1e-280, poisson.clamp(min=1e-280).log(), -1e300)
        log_mass = _log_mix(log_poisson, kernels.log_wide_mass(start, end), kernels.wide_odds)
        return torch.where(valid, log_mass, impossible(first + last))

    def tail(self, y: Tensor, upper: Tensor | bool = False) -> Tensor:
        return self.smooth_tail(y.floor() + 0.5, upper)

    def smooth_tail(self, y: Tensor, upper: Tensor | bool) -> Tensor:
        count = (y.detach() - self.low - 0.5).nan_to_num(0).clamp(-1, 1e100)
        kernels = self._kernels(y.dim())
        rates = kernels.log_rates.exp()
        standard = kernels.standardise(count + 0.5)
        if upper is True:
            tail = kernels.mix(_poisson_sf(count, rates), (-standard).sigmoid())
        else:
            tail = kernels.mix(_poisson_cdf(count, rates), standard.sigmoid())
            tail = tail if upper is False else torch.where(upper, 1 - tail, tail)
        return torch.where(y.isnan(), torch.nan, tail.clamp(0, 1))

    @torch.no_grad()
    def quantile(self, z: Tensor) -> Tensor:
        """Gallop away from a guess until the level is bracketed, then bisect."""
        level = normal.cdf(z.double()) * (1 - 1e-12)
        guess = (self.landmarks(z) - self.low).round()
        step = (guess.sqrt() / 2).floor() + 1
        short = torch.full_like(guess, -1)  # the cdf here is below the level
        enough = torch.full_like(guess, inf)
        for _ in range(100):
            reached = self.tail(guess + self.low) >= level
            short = torch.where(reached, short, guess)
            enough = torch.where(reached, guess, enough)
            if z.is_cpu and not (enough - short > 1).any():
                break
            middle = ((short + enough) / 2).ceil()
            guess = torch.where(reached, middle.maximum(guess - step), middle.minimum(guess + step))
            step = 2 * step
        return torch.where(guess.isnan(), torch.nan, enough + self.low)

    def landmarks(self, z: Tensor) -> Tensor:
        """The rate's quantile, plus the Poisson's own spread in the same direction."""
        z = z.double() + torch.zeros_like(self.log_rates[0])
        place = (z - NODE_SCORES[0]) / (NODE_SCORES[1] - NODE_SCORES[0])
        node = place.nan_to_num().floor().clamp(0, len(NODE_SCORES) - 2)
        log_rates = self._kernels(z.dim()).log_rates
        lower, higher = (log_rates.take_along_dim(node.long()[None] + i, 0)[0] for i in (0, 1))
        rate = torch.lerp(lower, higher, place - node).clamp(max=MAX_LOG_RATE).exp()
        return self.low + (rate + z * rate.sqrt() + z.relu().square() / 6).clamp(min=0)

    def draw(self, z: Tensor) -> Tensor:
        node = torch.bucketize(
            normal.cdf(z.double()), constant(NODE_WEIGHTS.cumsum()[:-1], z).double()
        )
        every = self._kernels(z.dim())
        kernels = _Kernels(
            *(each.take_along_dim(node[None], 0)[0] for each in vars(every).values())
        )
        choice, level = torch.rand(2, *z.shape, dtype=torch.float64, device=z.device)
        wide = (kernels.log_medians + kernels.widths * level.logit()).exp().round()
        poisson = torch.poisson(kernels.log_rates.nan_to_num().exp()) + 0 * kernels.log_rates
        return self.low + torch.where(choice < kernels.wide_odds.sigmoid(), wide, poisson)

    def scores(self, low: Tensor, high: Tensor) -> Scores:
        start, end = (
            normal.score(self.tail(y), self.tail(y, True)) for y in (low.ceil() - 1, high)
        )
        return Scores.untruncated(start, end)

    def moments(self) -> tuple[Tensor, Tensor]:
        kernels = self._kernels(0)
        rates = kernels.log_rates.exp()
        mean = kernels.mix(rates, rates)
        angle = pi * kernels.widths
        wide_variance = rates.square() * (angle.tan() / angle - 1) + 1 / 12
        between = (rates - mean).square()
        return self.low + mean, kernels.mix(rates + between, wide_variance + between)


@dataclass(frozen=True)
class _Kernels:
    """A Poisson and a wide kernel at each node, along the first dimension."""

    log_rates: Tensor
    widths: Tensor

    @property
    def wide_odds(self) -> Tensor:
        return _wide_odds(self.log_rates, self.widths)

    @property
    def log_medians(self) -> Tensor:
        return self.log_rates + _log_sinc(self.widths)

    def standardise(self, edge: Tensor) -> Tensor:
        return (edge.clamp(min=1e-100).log() - self.log_medians) / self.widths

    def log_wide_mass(self, first: Tensor, last: Tensor) -> Tensor:
        end = self.standardise(last + 0.5)
        span = ((last - first + 1) / (first - 0.5).clamp(min=1e-100)).log1p() / self.widths
        return _log_logistic_mass(end, span)

    def log_prob(self, count: Tensor, dtype: torch.dtype) -> Tensor:
        """The mixture's log-mass. Rates are taken relative to the count, so float32 is enough."""
        unit = count.clamp(min=1)
        log_unit = unit.log()
        relative = (self.log_rates - log_unit).to(dtype)
        widths = self.widths.to(dtype)

        capped = count.clamp(max=1e20)  # no Poisson reaches this far, and float32 would overflow
        rate = unit.clamp(max=1e20)
        at_unit = capped * log_unit - rate - (capped + 1).lgamma()
        edge = ((count + 0.5) / unit).log()
        span = (count - 0.5).clamp(min=1e-100).reciprocal().log1p().clamp(min=1e-30)
        of_count = torch.stack([capped, rate, at_unit, edge, span, log_unit])
        capped, rate, at_unit, edge, span, log_unit = of_count.to(dtype)

        poisson = at_unit.addcmul(capped, relative).addcmul(rate, relative.expm1(), value=-1)
        wide = _log_logistic_mass((edge - _log_sinc(widths) - relative) / widths, span / widths)
        return _log_mix(poisson, wide, _wide_odds(relative + log_unit, widths)).double()

    def mix(self, poisson: Tensor, wide: Tensor) -> Tensor:
        weights = grid(constant(NODE_WEIGHTS, poisson), poisson.dim() - 1)
        odds = self.wide_odds
        return (weights * ((-odds).sigmoid() * poisson + odds.sigmoid() * wide)).sum(0)


def _wide_odds(log_rates: Tensor, widths: Tensor) -> Tensor:
    """The log-odds of the wide kernel: even where a Poisson's spread is 0.7 of the gap."""
    return torch.rsub(widths.log(), -3 * log(2 * FILL**2), alpha=-6).add(log_rates, alpha=3)


def _log_sinc(widths: Tensor) -> Tensor:
    """The log of a log-logistic's median over its mean, within 1e-6 up to `MAX_WIDTH`."""
    square = widths * widths
    inner = torch.rsub(square, pi**4 / 180, alpha=-(pi**6) / 2835)
    return torch.rsub(inner * square, -(pi**2) / 6) * square


def _log_logistic_mass(end: Tensor, span: Tensor) -> Tensor:
    """The log-probability of a standard logistic between `end - span` and `end`."""
    return logsigmoid(end) + logsigmoid(span - end) + (-(-span).expm1()).log()


def _log_mix(poisson: Tensor, wide: Tensor, odds: Tensor) -> Tensor:
    log_weights = grid(constant(np.log(NODE_WEIGHTS), poisson), poisson.dim() - 1)
    log_share = log_weights + logsigmoid(-odds)
    both = torch.stack([poisson, wide + odds]) + log_share
    # As logsumexp does, but without the slow exponentials that underflow.
    peak = both.detach().amax((0, 1))
    return peak + clip(both - peak, -60, 1).exp().sum((0, 1)).log()


def _poisson_cdf(count: Tensor, rate: Tensor) -> Tensor:
    return torch.special.gammaincc(count.clamp(min=0) + 1, rate) * (count > -0.5)


def _poisson_sf(count: Tensor, rate: Tensor) -> Tensor:
    return torch.where(count > -0.5, torch.special.gammainc(count.clamp(min=0) + 1, rate), 1)
