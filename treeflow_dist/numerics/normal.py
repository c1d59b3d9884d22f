"""Standard normal probabilities that stay accurate far into the tails."""

from math import log, pi, sqrt

import torch
from torch import Tensor

FAR = 1e4  # a normal score that stands for infinity and keeps gradients finite


def log_density(z: Tensor) -> Tensor:
    return torch.rsub(z * z, -0.5 * log(2 * pi), alpha=0.5)


def cdf(z: Tensor) -> Tensor:
    return 0.5 * (z * -sqrt(0.5)).erfc()


def log_mass(low: Tensor, high: Tensor) -> Tensor:
    """`log P(low < Z < high)`, taken from the nearer tail."""
    flip = low + high > 0
    low, high = torch.where(flip, -high, low), torch.where(flip, -low, high)
    upper = torch.special.log_ndtr(high)
    ratio = (torch.special.log_ndtr(low) - upper).clamp(max=-1e-150)
    return upper + (-ratio.expm1()).log()


def truncate(z: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The value that has the same rank between `low` and `high` as `z` has on the whole line."""
    mass = log_mass(low, high).exp()
    return score(cdf(low) + mass * cdf(z), cdf(-high) + mass * cdf(-z))


def score(below: Tensor, above: Tensor) -> Tensor:
    """The value with these probabilities on its two sides, taken from the smaller."""
    nearer = torch.special.ndtri(torch.minimum(below, above).clamp(min=1e-300))
    return torch.where(below < above, nearer, -nearer)
