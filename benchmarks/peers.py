"""The other libraries, behind one interface. Each function fits one and returns its forecaster.

A forecaster maps test rows and targets to per-row arrays: `crps`, `mean`, and the ends `low` and
`high` of a 90% interval.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import properscoring
from scipy import stats

from benchmarks import gaussian_peers, quantile_peers

SUBSET_ROWS = 200  # all that Treeffuser is scored on
TREEFFUSER_DRAWS = 100


def with_numbered_dates(X):
    dates = X.select_dtypes("datetime")
    return X.assign(**{name: pd.DatetimeIndex(dates[name]).to_julian_date() for name in dates})


def adapted(fit):
    """Dates become numbers, and several targets get independent models."""

    def fit_each(split):
        split = replace(split, X=with_numbered_dates(split.X))
        fitted = [fit(replace(split, y=column)) for column in np.atleast_2d(split.y.T)]

        def forecast(X, y):
            X = with_numbered_dates(X)
            if y.ndim == 1:
                return fitted[0](X, y)
            parts = [each(X, column) for each, column in zip(fitted, y.T, strict=True)]
            return {key: np.stack([part[key] for part in parts], -1) for key in parts[0]}

        return forecast

    return fit_each


def from_gaussian(fit):
    def fitted(split):
        predict = fit(split)

        def forecast(X, y):
            mean, sd = predict(X)
            low, high = stats.norm.interval(0.9, mean, sd)
            crps = properscoring.crps_gaussian(y, mean, sd)
            return {"crps": crps, "mean": mean, "low": low, "high": high}

        return forecast

    return adapted(fitted)


def from_quantiles(fit):
    def fitted(split):
        predict = fit(split)

        def forecast(X, y):
            quantiles = predict(X, quantile_peers.midpoints(110))  # these include 0.05 and 0.95
            return {
                "crps": properscoring.crps_ensemble(y, quantiles),
                "mean": quantiles.mean(1),
                "low": quantiles[:, 5],
                "high": quantiles[:, -6],
            }

        return forecast

    return adapted(fitted)


@adapted
def treeffuser(split):
    from treeffuser import Treeffuser

    coded, positions = quantile_peers.category_coder(split)
    model = Treeffuser(seed=0)
    model.fit(coded(split.X).astype("f"), split.y.astype("f"), cat_idx=positions or None)

    def forecast(X, y):
        count = TREEFFUSER_DRAWS
        draws = model.sample(coded(X).astype("f"), n_samples=count, seed=0).reshape(count, -1)
        pair_gap = np.abs(draws - draws[:, None]).sum((0, 1)) / (count * (count - 1))
        low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
        crps = np.abs(draws - y).mean(0) - pair_gap / 2  # unbiased, so few draws cost it nothing
        return {"crps": crps, "mean": draws.mean(0), "low": low, "high": high}

    return forecast


quantile_forest = from_quantiles(quantile_peers.quantile_forest)
PEERS = {
    "catboost": from_gaussian(gaussian_peers.catboost),
    "catboost_no_search": from_gaussian(gaussian_peers.catboost_no_search),
    "ngboost": from_gaussian(gaussian_peers.ngboost),
    "ngboost_no_search": from_gaussian(gaussian_peers.ngboost_no_search),
    "quantile_forest": quantile_forest,
    "lightgbm": from_quantiles(quantile_peers.lightgbm),
    "lightgbmlss": from_quantiles(quantile_peers.lightgbmlss),
    "realmlp": from_quantiles(quantile_peers.realmlp),
    "treeffuser": treeffuser,
}
