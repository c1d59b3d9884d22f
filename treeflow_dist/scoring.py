"""Scores for any forecast. Lower is better, and each function returns one value per row.

A forecast is a torch or Pyro distribution, or samples along the first dimension as `Predictive`
gives them. `y` must have the forecast's shape; only a distribution with no batch dimension is
shared by all rows. Masked rows and missing observations score NaN. A distribution is scored by its
own exact method or its `cdf` where it has one, and otherwise from 2,000 seeded draws.
"""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import Pipeline
from torch import Tensor
from torch.distributions import Distribution, Independent

from .marginals import Forecast, Marginals, as_tensor, draw, log_prob, pair
from .numerics.tensors import grid


def log_score(forecast: Distribution, y: Any) -> Tensor:
    """The negative log-likelihood."""
    if not isinstance(forecast, Distribution):
        raise TypeError("The log score needs a distribution: samples have no density. Use crps.")
    return -log_prob(*pair(forecast, y))


def crps(forecast: Forecast, y: Any) -> Tensor:
    """The continuous ranked probability score, per target. For samples, the unbiased estimator.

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


def threshold_weighted_crps(
    forecast: Forecast, y: Any, lower: float = -inf, upper: float = inf
) -> Tensor:
    """The part of the CRPS integral between `lower` and `upper`, for judging a tail."""
    if not lower < upper:
        raise ValueError(f"lower must be below upper; got {lower} and {upper}.")
    forecast, y = pair(forecast, y)
    return Marginals.of(forecast).crps(y, lower, upper)


def energy_score(forecast: Forecast, y: Any) -> Tensor:
    """The CRPS's joint form, over the last dimension of y. For samples, the unbiased estimator."""
    forecast, y = _pair_vectors(forecast, y)
    if hasattr(forecast, "energy_score"):
        return forecast.energy_score(y)
    errors = (draw(forecast) - y).flatten(1, -2).transpose(0, 1)
    scores = [row.norm(dim=-1).mean() - torch.pdist(row).mean() / 2 for row in errors]
    return torch.stack(scores).view(y.shape[:-1]) if scores else y.sum(-1)


def variogram_score(forecast: Forecast, y: Any, p: float = 0.5) -> Tensor:
    """`Σᵢⱼ (|yᵢ - yⱼ|ᵖ - E|Yᵢ - Yⱼ|ᵖ)²`, which is sensitive to wrong correlations."""
    forecast, y = _pair_vectors(forecast, y)
    samples = draw(forecast)

    def gaps(values: Tensor, target: int) -> Tensor:
        return (values[..., :target] - values[..., target, None]).abs() ** p

    errors = [gaps(y, target) - gaps(samples, target).mean(0) for target in range(y.shape[-1])]
    return 2 * torch.cat(errors, -1).square().sum(-1)


def pinball_score(forecast: Forecast, y: Any, level: float | Sequence[float]) -> Tensor:
    """The quantile loss at `level`. Several levels give a leading dimension."""
    forecast, y = pair(forecast, y)
    levels = checked_levels(level).to(y)
    error = y - Marginals.of(forecast).quantiles(levels)
    score = error * (grid(levels, y.dim()) - (error < 0).double())
    return score if np.ndim(level) else score[0]


def central_interval(forecast: Forecast, level: float = 0.9) -> tuple[Tensor, Tensor]:
    """`(low, high)` quantiles that hold `level` of the probability between them."""
    checked_levels(level)
    if hasattr(forecast, "interval"):
        return forecast.interval(level)
    low, high = Marginals.of(forecast).quantiles([(1 - level) / 2, (1 + level) / 2])
    return low, high


def interval_score(forecast: Forecast, y: Any, level: float = 0.9) -> Tensor:
    """The central interval's width, plus `2 / (1 - level)` times the distance of a miss."""
    forecast, y = pair(forecast, y)
    low, high = central_interval(forecast, level)
    return high - low + 2 / (1 - level) * ((low - y).relu() + (y - high).relu())


def coverage(forecast: Forecast, y: Any, level: float = 0.9) -> Tensor:
    """1 where the central interval holds y and 0 elsewhere. Its mean should be near `level`."""
    forecast, y = pair(forecast, y)
    low, high = central_interval(forecast, level)
    return ((low <= y) & (y <= high)).double().where(~(y.isnan() | low.isnan()), torch.nan)


def brier_score(forecast: Forecast, y: Any, threshold: Any) -> Tensor:
    """The squared error of `P(Y > threshold)`. The threshold is one number or has y's shape."""
    forecast, y = pair(forecast, y)
    threshold = as_tensor("threshold", threshold).to(y)
    if threshold.dim() and threshold.shape != y.shape:
        raise ValueError(
            f"threshold has shape {tuple(threshold.shape)}, but y has shape {tuple(y.shape)}."
        )
    error = Marginals.of(forecast).cdf(threshold) - (y <= threshold).double()
    return error.square().where(~y.isnan(), torch.nan)


def pit(forecast: Forecast, y: Any, seed: int = 0) -> Tensor:
    """The probability integral transform, uniform for a calibrated forecast.

    At a point mass it is drawn, with `seed`, from the jump of the `cdf`.
    """
    forecast, y = pair(forecast, y)
    marginals = Marginals.of(forecast)
    share = y.new_tensor(np.random.default_rng(seed).random(y.shape))
    return torch.lerp(marginals.cdf_below(y), marginals.cdf(y), share)


def mode_error(forecast: Forecast, y: Any, k: int = 1) -> Tensor:
    """The distance from y to the nearest of the forecast's `k` highest peaks."""
    forecast, y = pair(forecast, y)
    modes = forecast.modes(k)[0] if hasattr(forecast, "modes") else Marginals.of(forecast).modes(k)
    return (modes - y).abs().nan_to_num(inf).amin(0).where(~y.isnan(), torch.nan)


def rmse_at_k(forecast: Forecast, y: Any, k: int = 1) -> Tensor:
    """The TreeFlow paper's RMSE@K: the root mean square of `mode_error`, as one number."""
    return mode_error(forecast, y, k).square().nanmean().sqrt()


def compare(forecasts: Mapping[str, Forecast], y: Any, level: float = 0.9) -> pd.DataFrame:
    """A table of mean scores with a row per forecast, the best CRPS first.

    For each of `crps`, `log_score` and `interval_score` it has the mean, its standard error
    (`_se`), the difference from the best forecast (`_diff`) and that paired difference's standard
    error (`_diff_se`); then `coverage`. Rows that any forecast masks, or whose y is missing, are
    left out for all. Samples have no log score.
    """
    if not forecasts:
        raise ValueError("compare needs at least one forecast.")
    pairs = {name: pair(forecast, y) for name, forecast in forecasts.items()}
    kept = np.all([~_by_row(y).isna() for _, y in pairs.values()], 0)

    def scores(score: Any, *options: float) -> pd.DataFrame:
        able = {
            n: p
            for n, p in pairs.items()
            if score is not log_score or isinstance(p[0], Distribution)
        }
        return pd.DataFrame(
            {name: _by_row(score(*each, *options))[kept] for name, each in able.items()}
        )

    table = pd.DataFrame(index=list(forecasts))
    by_score = {
        "crps": scores(crps),
        "log_score": scores(log_score),
        "interval_score": scores(interval_score, level),
    }
    for name, rows in by_score.items():
        if not rows.empty:
            gaps = rows.sub(rows[rows.mean().idxmin()], axis=0)
            for label, values in ((name, rows), (f"{name}_diff", gaps)):
                table[label], table[f"{label}_se"] = (
                    values.mean(skipna=False),
                    values.sem(skipna=False),
                )
    table["coverage"] = scores(coverage, level).mean(skipna=False)
    return table.sort_values("crps")


def crps_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Minus the mean CRPS, for scikit-learn's `scoring=`. The estimator needs `predict_dist`."""
    return -float(np.average(_by_row(crps(_predict_dist(estimator, X), y)), weights=sample_weight))


def log_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """The mean log-likelihood, for scikit-learn's `scoring=`."""
    return -float(
        np.average(_by_row(log_score(_predict_dist(estimator, X), y)), weights=sample_weight)
    )


def checked_levels(level: float | Sequence[float]) -> Tensor:
    levels = torch.tensor(np.ravel(level), dtype=torch.float64)
    if not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"A level must lie between 0 and 1, such as 0.9; got {level}.")
    return levels


def _pair_vectors(forecast: Forecast, y: Any) -> tuple[Forecast, Tensor]:
    forecast, y = pair(forecast, y)
    if y.dim() < 2:
        raise ValueError(f"This score needs y of shape (rows, targets); got {tuple(y.shape)}.")
    return forecast, y


def _by_row(values: Tensor) -> pd.Series:
    return pd.Series(values.reshape(len(values), -1).mean(1).numpy(force=True))


def _predict_dist(estimator: Any, X: Any) -> Distribution:
    if isinstance(estimator, Pipeline):
        return _predict_dist(
            estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X
        )
    if hasattr(estimator, "best_estimator_"):
        return _predict_dist(estimator.best_estimator_, X)
    return estimator.predict_dist(X)
