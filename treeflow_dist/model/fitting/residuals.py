"""Choose what the flow's residuals are measured from, and in what units."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from scipy.optimize import minimize

from ...distributions.supports import PoissonCounts
from ...distributions.target import Target
from ...numerics.robust import robust_scale
from .scales import typical_rows
from .student import imputed, representative

MIN_SPREAD = 1e-5  # of the residuals, in latent units
MAX_ROWS = 20_000


@dataclass(frozen=True)
class Sample:
    """`(rows, targets)` bounds on y with their shifts and out-of-fold anchors, and weights."""

    low: np.ndarray
    high: np.ndarray
    shift: np.ndarray
    anchors: np.ndarray
    weight: np.ndarray

    @staticmethod
    def concatenate(parts: list["Sample"]) -> "Sample":
        return Sample(
            *map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True))
        )

    def typical(self) -> "Sample":
        rows = np.flatnonzero(typical_rows(self.weight))
        rows = np.random.default_rng(0).permutation(rows)[:MAX_ROWS]
        return Sample(*(each[rows] for each in vars(self).values()))


def with_residuals(target: Target, sample: Sample) -> Target:
    """The target, ready for a flow whose residuals start out near standard normal."""
    low, high = (
        target.to_latent(each, sample.shift) - sample.anchors for each in (sample.low, sample.high)
    )
    residuals = np.stack(
        [imputed(*each, at_random=True) for each in zip(low.T, high.T, strict=True)], 1
    )
    # Anchors that were fitted to censored rows are biased towards the bounds.
    offset = np.median(residuals, 0) * (low != high).any(0)
    residuals = residuals - offset
    scales = np.array([max(robust_scale(column), MIN_SPREAD) for column in residuals.T])
    covariance = np.cov(np.clip(residuals / scales, -4, 4).T) + 1e-4 * np.eye(target.size)
    factor = np.linalg.cholesky(covariance) / np.sqrt(covariance.diagonal())[:, None]
    spread = (scales[:, None] * factor).tolist()
    return replace(target, gain=[1.0] * target.size, offset=offset.tolist(), spread=spread)


def as_poisson(target: Target, sample: Sample) -> Target:
    """A count target as a mixed Poisson, started from a negative binomial fit to the anchors."""
    low = target.support.low
    counts = representative(sample.low, sample.high)[:, 0].clip(low).round() - low
    shift = sample.shift[:, 0]
    exposure = np.exp(shift)
    mean = (counts.sum() + 0.5) / exposure.sum()
    largest = np.max((counts + 1) / np.maximum(exposure, np.median(exposure)))
    floor = 0.25 * min(mean, 1 / np.median(exposure))
    support = PoissonCounts(
        low, floor=float(floor), ceiling=float(2 ** np.ceil(np.log2(largest) + 2))
    )
    log_rate = support.locate(torch.from_numpy(sample.anchors), target.scalings[0])[:, 0].numpy()
    centre = np.average(log_rate, weights=np.exp(log_rate) * exposure)

    def loss(parameters: np.ndarray) -> float:
        gain, level, log_sd = parameters
        shape = np.exp(-2 * np.clip(log_sd, -7, 2))
        rate = np.exp((centre + level + gain * (log_rate - centre) + shift).clip(-30, 34))
        prior = (gain - 1) ** 2 + (log_sd + 1) ** 2 / 8
        return prior - stats.nbinom.logpmf(counts, shape, shape / (shape + rate)).sum()

    simplex = np.array([1, 0, -1]) + np.vstack([np.zeros(3), np.diag([-0.1, 0.1, -1])])
    settings = {"initial_simplex": simplex, "xatol": 0.01, "fatol": 0.05}
    gain, level, log_sd = minimize(loss, simplex[0], method="Nelder-Mead", options=settings).x
    # A spread far below the Poisson's own would leave the flow no room to move the rate.
    sd = max(np.log1p(np.exp(2 * log_sd)) ** 0.5, 0.3 / (1 + np.median(counts)) ** 0.5)
    offset = centre * (1 - gain) + level - sd**2 / 2
    return replace(
        target, support=support, gain=[float(gain)], offset=[float(offset)], spread=[[float(sd)]]
    )


def link_units(target: Target, sample: Sample) -> list[float]:
    """For each target, how far one unit of shift usually moves the latent value."""
    if isinstance(target.support, PoissonCounts):
        return [1.0]
    y = representative(sample.low, sample.high)
    moves = (target.to_latent(y, sample.shift - 0.01) - target.to_latent(y, sample.shift)) / 0.01
    return [float(np.median(each[each > 0])) if (each > 0).any() else 1.0 for each in moves.T]
