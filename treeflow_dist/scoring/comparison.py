"""A table that ranks forecasts."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..marginals import Forecast, pair_censored
from .events import concordance, integrated_brier_score, is_right_censored
from .scores import by_row, coverage, crps, interval_score, log_score


def compare(
    forecasts: Mapping[str, Forecast],
    y: Any,
    level: float = 0.9,
    *,
    y_upper: Any = None,
    times: Any = None,
) -> pd.DataFrame:
    """A table of mean scores with a row per forecast, sorted by its first column.

    Each proper score has its mean, the mean's standard error (`_se`), the difference from the best
    forecast (`_diff`) and that paired difference's standard error (`_diff_se`). Rows that any
    forecast masks, or whose y is missing, are left out for all. Samples have no log score.

    | Observations | Proper scores | Last column |
    |---|---|---|
    | Exact | `crps`, `log_score`, `interval_score` | `coverage` |
    | Censored on the right | `integrated_brier_score`, `log_score` | `concordance` |
    | Censored otherwise | `log_score` | |

    Args:
        level: That of the intervals.
        times: Those of `integrated_brier_score`.

    Examples:
        >>> from torch.distributions import Normal
        >>> table = compare({"wide": Normal(0.0, 5.0), "right": Normal(0.0, 1.0)}, [-1.0, 0.0, 1.0])
        >>> table[["crps", "crps_diff", "coverage"]].round(2)
               crps  crps_diff  coverage
        right  0.48       0.00       1.0
        wide   1.22       0.74       1.0
    """
    if not forecasts:
        raise ValueError("compare needs at least one forecast.")
    paired = {name: pair_censored(forecast, y, y_upper) for name, forecast in forecasts.items()}
    dropped = np.any([np.isnan(by_row(low)) for _, low, _ in paired.values()], 0)
    densities = [name for name in forecasts if isinstance(forecasts[name], Distribution)]

    def apply(score: Callable[..., Tensor], name: str) -> Tensor:
        forecast, low, high = paired[name]
        low = low.clone()
        low[torch.from_numpy(dropped)] = torch.nan  # so that all share the censoring weights
        return score(forecast, low, y_upper=None if y_upper is None else high)

    def by_forecast(score: Callable[..., Tensor]) -> pd.DataFrame:
        names = densities if score is log_score else forecasts
        return pd.DataFrame({name: by_row(apply(score, name))[~dropped] for name in names})

    scores: dict[str, Callable[..., Tensor]] = {"log_score": log_score}
    last = {}
    if y_upper is None:
        scores = {"crps": crps, **scores, "interval_score": partial(interval_score, level=level)}
        last["coverage"] = by_forecast(partial(coverage, level=level)).mean(skipna=False)
    elif all(is_right_censored(low, high) for _, low, high in paired.values()):
        scores = {"integrated_brier_score": partial(integrated_brier_score, times=times), **scores}
        last["concordance"] = pd.Series({name: apply(concordance, name).item() for name in paired})
    elif len(densities) < len(forecasts):
        raise ValueError(
            "Rows that are censored on the left or to an interval have only the log score, and "
            "samples have no density. Compare distributions."
        )
    columns: dict[str, pd.Series] = {}
    for label, score in scores.items():
        columns |= _summarise(label, by_forecast(score))
    table = pd.DataFrame(columns | last, index=list(forecasts))
    return table.sort_values(table.columns[0])


def _summarise(label: str, scores: pd.DataFrame) -> dict[str, pd.Series]:
    """The four columns for one score, from its values by row and forecast."""
    if scores.columns.empty:
        return {}
    means = scores.mean(skipna=False)
    differences = scores.sub(scores[means.fillna(np.inf).idxmin()], axis=0)
    return {
        label: means,
        f"{label}_se": scores.sem(skipna=False),
        f"{label}_diff": differences.mean(skipna=False),
        f"{label}_diff_se": differences.sem(skipna=False),
    }
