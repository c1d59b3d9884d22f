"""Scores for any forecast. Most give one value per row, and for those lower is better.

A forecast is a torch or Pyro distribution, or samples along the first dimension as `Predictive`
gives them. `y` must have the forecast's shape; only a distribution with no batch dimension is
shared by all rows. Masked rows and missing observations score NaN. A distribution is scored by its
own exact method or its `cdf` where it has one, and otherwise from 2,000 seeded draws.

With `y_upper`, the truth lies in `[y, y_upper]`, as in `TreeFlow.fit`. A score that needs exact
observations refuses it.
"""

from .comparison import compare
from .events import brier_score, concordance, integrated_brier_score
from .scorers import Scorer, crps_scorer, log_scorer
from .scores import (
    central_interval,
    coverage,
    crps,
    energy_score,
    interval_score,
    log_score,
    mode_error,
    pinball_score,
    pit,
    rmse_at_k,
    threshold_weighted_crps,
    variogram_score,
)

__all__ = [
    "Scorer",
    "brier_score",
    "central_interval",
    "compare",
    "concordance",
    "coverage",
    "crps",
    "crps_scorer",
    "energy_score",
    "integrated_brier_score",
    "interval_score",
    "log_score",
    "log_scorer",
    "mode_error",
    "pinball_score",
    "pit",
    "rmse_at_k",
    "threshold_weighted_crps",
    "variogram_score",
]
