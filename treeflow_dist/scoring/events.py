"""Scores of whether and when an event happens, weighted for the rows that censoring has hidden."""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..marginals import Forecast, Marginals, as_tensor, pair_censored
from ..numerics.tensors import grid


def brier_score(forecast: Forecast, y: Any, threshold: Any, *, y_upper: Any = None) -> Tensor:
    """The squared error of `P(Y > threshold)`. The threshold is one number or has y's shape.

    With `y_upper`, a row that was censored before the threshold scores zero, and the others are
    divided by their chance of having been followed so long, so that the mean estimates the score
    without censoring. That chance is the Kaplan-Meier estimate from these rows. Censoring must be
    on the right, and independent of the features and the outcome.

    References:
        Graf, Schmoor, Sauerbrei and Schumacher (1999), Assessment and comparison of prognostic
        classification schemes for survival data.

    Examples:
        >>> d = torch.distributions.Uniform(0.0, 4.0)
        >>> brier_score(d, [1.0, 3.0], 2.0).tolist()
        [0.25, 0.25]
        >>> brier_score(d, [1.0, 3.0], 2.0, y_upper=[inf, 3.0]).tolist()
        [0.0, 0.5]
    """
    forecast, y, high = pair_censored(forecast, y, y_upper)
    threshold = as_tensor("threshold", threshold).to(y)
    if threshold.dim() and threshold.shape != y.shape:
        raise ValueError(
            f"threshold has shape {tuple(threshold.shape)}, but y has shape {tuple(y.shape)}."
        )
    return _brier_score(forecast, y, high, threshold)


def integrated_brier_score(
    forecast: Forecast, y: Any, times: Any = None, *, y_upper: Any = None
) -> Tensor:
    """The average of `brier_score` from the first of `times` to the last, by the trapezoid rule.

    Args:
        times: Increasing thresholds. By default, 50 even steps between the 10% and 90% quantiles
            of `y`: beyond those, few rows are still followed and the weights are unsteady.

    References:
        Graf, Schmoor, Sauerbrei and Schumacher (1999), Assessment and comparison of prognostic
        classification schemes for survival data.

    Examples:
        >>> d = torch.distributions.Uniform(0.0, 4.0)
        >>> integrated_brier_score(d, [0.5, 3.5], [1.0, 2.0, 3.0]).tolist()
        [0.28125, 0.28125]
    """
    forecast, y, high = pair_censored(forecast, y, y_upper)
    if times is None:
        first, last = np.nanquantile(y.numpy(force=True), [0.1, 0.9])
        times = y.new_tensor(np.linspace(first, last, 50))
        weights = torch.ones_like(times[1:])  # defined even if nearly all of y is one value
    else:
        times = as_tensor("times", times).to(y)
        if times.dim() != 1 or len(times) < 2 or not (times.diff() > 0).all():
            raise ValueError(f"times must be two or more increasing values; got {times.tolist()}.")
        weights = times.diff()
    scores = _brier_score(forecast, y, high, grid(times, y.dim()))
    panels = (scores[1:] + scores[:-1]) / 2
    return torch.tensordot(weights / weights.sum(), panels, 1)


def concordance(
    forecast: Forecast, y: Any, horizon: float | None = None, *, y_upper: Any = None
) -> Tensor:
    """The chance that the forecast puts two rows in the order of their outcomes, as one number.

    Higher is better: 1 is perfect and 0.5 is a guess. It ignores calibration. A pair counts if its
    earlier outcome was observed, and is weighted for censoring as in `brier_score`.

    Args:
        horizon: Count only the pairs whose earlier outcome is at most this, and rank rows by
            `P(Y > horizon)`. By default all pairs count, and rows are ranked by their median.

    References:
        Uno, Cai, Pencina, D'Agostino and Wei (2011), On the C-statistics for evaluating overall
        adequacy of risk prediction procedures with censored survival data.

    Examples:
        >>> d = torch.distributions.Normal(torch.tensor([1.0, 2.0, 4.0, 3.0, 5.0]), 1.0)
        >>> concordance(d, [1.0, 2.0, 3.0, 4.0, 5.0]).item()
        0.9
    """
    forecast, y, high = pair_censored(forecast, y, y_upper)
    if y.dim() != 1:
        raise ValueError(f"concordance needs y of shape (rows,); got {tuple(y.shape)}.")
    censored = right_censored(y, high)
    weight = (~censored) / _chance_followed(y, censored, y).square()
    marginals = Marginals.of(forecast)
    if horizon is None:
        predicted = marginals.quantiles([0.5])[0]
    else:
        predicted = marginals.sf(y.new_tensor(horizon))
        weight = weight * (y <= horizon)
    kept = ~y.isnan()
    if predicted[kept].isnan().any():
        return y.new_tensor(torch.nan)

    # Latest first. A row that is censored at the time of an event has outlasted it.
    lateness = 2 * _dense_ranks(y[kept], tolerance=0) + censored[kept]
    earliness, order = (-lateness).sort()
    later = torch.searchsorted(earliness, earliness)
    ranks = _dense_ranks(predicted[kept], tolerance=1e-12)[order]
    lower = _count_below(ranks, later, ranks)
    lower_or_tied = _count_below(ranks, later, ranks + 1)
    concordant = later - (lower + lower_or_tied).double() / 2
    weight = weight[kept][order]
    return (weight * concordant).sum() / (weight * later).sum()


def is_right_censored(low: Tensor, high: Tensor) -> bool:
    """Whether each row is exact, or known only to lie above a value."""
    return not ((low < high) & (high < inf)).any()


def right_censored(low: Tensor, high: Tensor) -> Tensor:
    """The censored rows, after checking that Kaplan-Meier estimates apply to them."""
    censored = low < high
    if not is_right_censored(low, high):
        raise ValueError(
            "This needs censoring on the right only: y_upper must equal y or be infinite in every "
            "row. For other intervals use log_score or pit."
        )
    if censored.any() and low.dim() != 1:
        raise ValueError(f"With censoring, this needs y of shape (rows,); got {tuple(low.shape)}.")
    return censored


def _brier_score(forecast: Forecast, y: Tensor, high: Tensor, threshold: Tensor) -> Tensor:
    censored = right_censored(y, high)
    happened = (y <= threshold) & ~censored
    score = (Marginals.of(forecast).cdf(threshold) - happened.double()).square()
    if censored.any():
        if not _chance_followed(y, censored, threshold.nan_to_num(-inf)).all():
            raise ValueError(
                f"No row was followed beyond {y[~y.isnan()].max():g}, so the Brier score at "
                f"{threshold.max():g} is unknown. Choose an earlier time."
            )
        is_known = ~censored | (y >= threshold)
        score = score * is_known / _chance_followed(y, censored, y.minimum(threshold))
    return score.where(~y.isnan(), torch.nan)


def _chance_followed(y: Tensor, censored: Tensor, at: Tensor) -> Tensor:
    """The Kaplan-Meier estimate of `P(censoring time >= at)`. At a tie, the event comes first."""
    times, losses = y[censored].unique(return_counts=True)
    ordered = y[~y.isnan()].sort().values
    remaining = len(ordered) - torch.searchsorted(ordered, times, right=True).double()
    chances = torch.cat([y.new_ones(1), (remaining / (remaining + losses)).cumprod(0)])
    return chances[torch.searchsorted(times, at.contiguous())]


def _dense_ranks(values: Tensor, tolerance: float) -> Tensor:
    """Ranks without gaps. Values tie within a relative tolerance, as rounding differs by row."""
    distinct, positions = values.detach().unique(return_inverse=True)
    is_new = ~distinct.isclose(distinct.roll(1), rtol=tolerance, atol=0)
    is_new[:1] = False
    return is_new.cumsum(0)[positions]


def _count_below(ranks: Tensor, ends: Tensor, bounds: Tensor) -> Tensor:
    """For each i, how many of `ranks[:ends[i]]` are below `bounds[i]`, without forming pairs.

    As in a Fenwick tree, a prefix is made of one sorted block for each set bit of its length.
    """
    size = len(ranks)
    positions = torch.arange(size, device=ranks.device)
    counts = torch.zeros_like(ends)
    for bit in range(size.bit_length()):
        keys = ((positions >> bit) * size + ranks).sort().values
        block = (ends >> bit) - 1
        within = torch.searchsorted(keys, block * size + bounds) - block * 2**bit
        counts += within * ((ends >> bit) & 1)
    return counts
