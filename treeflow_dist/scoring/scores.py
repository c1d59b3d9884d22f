"""Scores that judge each row by itself."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from ..marginals import Forecast, Marginals, draw, log_prob, pair, pair_censored, uncensored
from ..numerics.levels import checked_level, checked_levels
from ..numerics.tensors import grid


def log_score(forecast: Distribution, y: Any, *, y_upper: Any = None) -> Tensor:
    """The negative log-likelihood: `-log p(y)`, or `-log P(y <= Y <= y_upper)` where censored.

    References:
        Gneiting and Raftery (2007), Strictly proper scoring rules, prediction, and estimation.

    Examples:
        >>> life = torch.distributions.Exponential(0.5)
        >>> log_score(life, [4.0, 4.0], y_upper=[4.0, inf]).numpy().round(3)
        array([2.693, 2.   ])
    """
    if not isinstance(forecast, Distribution):
        raise TypeError("The log score needs a distribution: samples have no density. Use crps.")
    forecast, low, high = pair_censored(forecast, y, y_upper)
    if y_upper is None:
        return -log_prob(forecast, low)
    if hasattr(forecast, "log_prob_between"):
        return -forecast.log_prob_between(low, high)
    # Each branch gets harmless values in the other's rows, which keeps the gradients finite.
    is_censored = low < high
    exact = log_prob(forecast, low.masked_fill(is_censored, torch.nan))
    mass = Marginals.of(forecast).between(
        low.where(is_censored, -inf), high.where(is_censored, inf)
    )
    return -torch.where(is_censored, mass.clamp(min=0).log(), exact)


@uncensored
def crps(forecast: Forecast, y: Any) -> Tensor:
    """The continuous ranked probability score `∫ (cdf(t) - [t >= y])² dt`, for each target.

    It is in y's units. For samples, it is the unbiased estimator.

    References:
        Matheson and Winkler (1976), Scoring rules for continuous probability distributions.

    Examples:
        >>> crps(torch.distributions.Normal(0.0, 1.0), [0.0, 2.0]).numpy().round(4)
        array([0.2337, 1.4528])
    """
    forecast, y = pair(forecast, y)
    while isinstance(forecast, Independent):
        forecast = forecast.base_dist
    if hasattr(forecast, "crps"):
        return forecast.crps(y)
    return Marginals.of(forecast).crps(y, -inf, inf)


@uncensored
def threshold_weighted_crps(
    forecast: Forecast, y: Any, lower: float = -inf, upper: float = inf
) -> Tensor:
    """The part of the CRPS integral between `lower` and `upper`, for judging a tail.

    References:
        Gneiting and Ranjan (2011), Comparing density forecasts using threshold- and
        quantile-weighted scoring rules.

    Examples:
        >>> d = torch.distributions.Normal(0.0, 1.0)
        >>> threshold_weighted_crps(d, [-3.0, 0.0, 2.0], lower=1.0).numpy().round(3)
        array([0.007, 0.007, 0.858])
    """
    if not lower < upper:
        raise ValueError(f"lower must be below upper; got {lower} and {upper}.")
    forecast, y = pair(forecast, y)
    return Marginals.of(forecast).crps(y, lower, upper)


@uncensored
def energy_score(forecast: Forecast, y: Any) -> Tensor:
    """`E|Y - y| - E|Y - Y'| / 2` over y's last dimension: the joint form of the CRPS.

    For samples, it is the unbiased estimator.

    References:
        Gneiting and Raftery (2007), Strictly proper scoring rules, prediction, and estimation.

    Examples:
        >>> energy_score([[[3.0, 4.0]], [[3.0, 4.0]]], [[0.0, 0.0]]).tolist()
        [5.0]
    """
    forecast, y = _pair_vectors(forecast, y)
    if hasattr(forecast, "energy_score"):
        return forecast.energy_score(y)
    errors = (draw(forecast) - y).flatten(1, -2).transpose(0, 1)
    scores = [row.norm(dim=-1).mean() - torch.pdist(row).mean() / 2 for row in errors]
    return torch.stack(scores).view(y.shape[:-1]) if scores else y.sum(-1)


@uncensored
def variogram_score(forecast: Forecast, y: Any, p: float = 0.5) -> Tensor:
    """`Σᵢⱼ (|yᵢ - yⱼ|ᵖ - E|Yᵢ - Yⱼ|ᵖ)²`, which is sensitive to wrong correlations.

    References:
        Scheuerer and Hamill (2015), Variogram-based proper scoring rules for probabilistic
        forecasts of multivariate quantities.

    Examples:
        >>> variogram_score([[[0.0, 0.0]], [[1.0, 1.0]]], [[0.0, 4.0]]).tolist()
        [8.0]
    """
    forecast, y = _pair_vectors(forecast, y)
    samples = draw(forecast)

    def gaps(values: Tensor, target: int) -> Tensor:
        return (values[..., :target] - values[..., target, None]).abs() ** p

    errors = [gaps(y, target) - gaps(samples, target).mean(0) for target in range(y.shape[-1])]
    return 2 * torch.cat(errors, -1).square().sum(-1)


@uncensored
def pinball_score(forecast: Forecast, y: Any, level: float | Sequence[float]) -> Tensor:
    """`(y - q) (level - [y < q])` for the `level` quantile q. Several levels lead the result.

    References:
        Koenker and Bassett (1978), Regression quantiles.

    Examples:
        >>> pinball_score(torch.distributions.Uniform(0.0, 4.0), [2.0, 4.0], 0.75).tolist()
        [0.25, 0.75]
    """
    forecast, y = pair(forecast, y)
    levels = checked_levels(level).to(y)
    error = y - Marginals.of(forecast).quantiles(levels)
    score = error * (grid(levels, y.dim()) - (error < 0).double())
    return score if np.ndim(level) else score[0]


def central_interval(forecast: Forecast, level: float = 0.9) -> tuple[Tensor, Tensor]:
    """`(low, high)` quantiles that hold `level` of the probability between them.

    Examples:
        >>> low, high = central_interval(torch.distributions.Uniform(0.0, 4.0), 0.5)
        >>> float(low), float(high)
        (1.0, 3.0)
    """
    level = checked_level(level)
    if hasattr(forecast, "interval"):
        return forecast.interval(level)
    low, high = Marginals.of(forecast).quantiles([(1 - level) / 2, (1 + level) / 2])
    return low, high


@uncensored
def interval_score(forecast: Forecast, y: Any, level: float = 0.9) -> Tensor:
    """The central interval's width, plus `2 / (1 - level)` times the distance of a miss.

    References:
        Winkler (1972), A decision-theoretic approach to interval estimation.

    Examples:
        >>> interval_score(torch.distributions.Uniform(0.0, 4.0), [2.0, 4.0], 0.5).tolist()
        [2.0, 6.0]
    """
    forecast, y = pair(forecast, y)
    low, high = central_interval(forecast, level)
    miss = (low - y).relu() + (y - high).relu()
    return high - low + 2 / (1 - level) * miss


@uncensored
def coverage(forecast: Forecast, y: Any, level: float = 0.9) -> Tensor:
    """1 where the central interval holds y and 0 elsewhere. Its mean should be near `level`.

    Point masses at the interval's ends raise the mean above `level`; `pit` allows for them.

    Examples:
        >>> coverage(torch.distributions.Normal(0.0, 1.0), [1.0, 2.0]).tolist()
        [1.0, 0.0]
    """
    forecast, y = pair(forecast, y)
    low, high = central_interval(forecast, level)
    is_inside = (low <= y) & (y <= high)
    return is_inside.double().masked_fill(y.isnan() | low.isnan(), torch.nan)


def pit(forecast: Forecast, y: Any, seed: int = 0, *, y_upper: Any = None) -> Tensor:
    """The probability integral transform `cdf(y)`, which is uniform for a calibrated forecast.

    At a point mass it is drawn, with `seed`, from the jump of the `cdf`, and in a censored row from
    the `cdf`'s rise between `y` and `y_upper`. Those draws follow the forecast, so a row tells
    nothing about the shape inside its interval.

    References:
        Dunn and Smyth (1996), Randomized quantile residuals.

    Examples:
        >>> d = torch.distributions.Uniform(0.0, 4.0)
        >>> pit(d, [1.0, 3.0], y_upper=[1.0, inf]).numpy().round(2)
        array([0.25, 0.82])
    """
    forecast, low, high = pair_censored(forecast, y, y_upper)
    marginals = Marginals.of(forecast)
    uniform = low.new_tensor(np.random.default_rng(seed).random(low.shape))
    return torch.lerp(marginals.cdf_below(low), marginals.cdf(high), uniform)


@uncensored
def mode_error(forecast: Forecast, y: Any, k: int = 1) -> Tensor:
    """The distance from y to the nearest of the forecast's `k` highest peaks.

    Examples:
        >>> mode_error(torch.distributions.Normal(1.0, 1.0), [4.0]).numpy().round(2)
        array([3.])
    """
    forecast, y = pair(forecast, y)
    modes = forecast.modes(k)[0] if hasattr(forecast, "modes") else Marginals.of(forecast).modes(k)
    return (modes - y).abs().nan_to_num(inf).amin(0).where(~y.isnan(), torch.nan)


@uncensored
def rmse_at_k(forecast: Forecast, y: Any, k: int = 1) -> Tensor:
    """RMSE@K: the root mean square of `mode_error`, as one number.

    References:
        Wielopolski and Zięba (2023), TreeFlow: going beyond tree-based Gaussian probabilistic
        regression.

    Examples:
        >>> round(rmse_at_k(torch.distributions.Normal(0.0, 1.0), [-1.0, 7.0]).item(), 2)
        5.0
    """
    return mode_error(forecast, y, k).square().nanmean().sqrt()


def by_row(values: Tensor) -> np.ndarray:
    """One number per row: the mean over its targets."""
    return values.reshape(len(values), -1).mean(1).numpy(force=True)


def _pair_vectors(forecast: Forecast, y: Any) -> tuple[Forecast, Tensor]:
    forecast, y = pair(forecast, y)
    if y.dim() < 2:
        raise ValueError(f"This score needs y of shape (rows, targets); got {tuple(y.shape)}.")
    return forecast, y
