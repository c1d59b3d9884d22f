"""The other libraries. Each function fits one and returns its forecaster.

A forecaster maps test rows and targets to per-row arrays. Imports are local because Treeffuser
runs in an environment of its own.
"""

from dataclasses import replace
from functools import wraps

import numpy as np
import properscoring
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import TargetEncoder

SUBSET_ROWS = 200  # all that Treeffuser is scored on
TREEFFUSER_DRAWS = 100


def per_target(fit):
    """Several targets get independent models: their NLLs add."""

    @wraps(fit)
    def fit_each(split):
        if split.y.ndim == 1:
            return fit(split)
        fitted = [fit(replace(split, y=column)) for column in split.y.T]

        def forecast(X, y):
            parts = [each(X, column) for each, column in zip(fitted, y.T, strict=True)]
            joined = {key: np.stack([part[key] for part in parts], -1) for key in parts[0]}
            return joined | ({"nll": joined["nll"].sum(-1)} if "nll" in joined else {})

        return forecast

    return fit_each


def numeric_encoder(split):
    return make_column_transformer(
        (TargetEncoder(target_type="continuous"), split.categorical),
        remainder=SimpleImputer(strategy="constant"),
    )


def gaussian_forecast(y, mean, sd):
    low, high = stats.norm.interval(0.9, mean, sd)
    return {
        "nll": -stats.norm.logpdf(y, mean, sd),
        "crps": properscoring.crps_gaussian(y, mean, sd),
        "mean": mean,
        "modes": mean[None],
        "low": low,
        "high": high,
    }


@per_target
def catboost(split):
    from catboost import CatBoostRegressor

    def filled(X):
        return X.fillna(dict.fromkeys(split.categorical, ""))

    part = split.holdout()
    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        cat_features=split.categorical,
        early_stopping_rounds=50,
        allow_writing_files=False,
        verbose=False,
    ).fit(filled(part.X), part.y, eval_set=(filled(part.X_test), part.y_test))

    def forecast(X, y):
        mean, variance = model.predict(filled(X)).T
        return gaussian_forecast(y, mean, np.sqrt(variance))

    return forecast


@per_target
def ngboost(split):
    from ngboost import NGBRegressor

    part, encoder = split.holdout(), numeric_encoder(split)
    # Its default 500 stages, at the rate that covers its paper's 2,000 stages of 0.01.
    model = NGBRegressor(learning_rate=0.04, random_state=0, verbose=False).fit(
        encoder.fit_transform(part.X, part.y),
        part.y,
        encoder.transform(part.X_test),
        part.y_test,
        early_stopping_rounds=20,
    )

    def forecast(X, y):
        normal = model.pred_dist(encoder.transform(X), max_iter=model.best_val_loss_itr + 1)
        return gaussian_forecast(y, normal.loc, normal.scale)

    return forecast


@per_target
def quantile_forest(split):
    from quantile_forest import RandomForestQuantileRegressor

    encoder = numeric_encoder(split)
    model = RandomForestQuantileRegressor(n_jobs=-1, random_state=0)
    model.fit(encoder.fit_transform(split.X, split.y), split.y)
    levels = (np.arange(110) + 0.5) / 110  # these midpoints include 0.05 and 0.95

    def forecast(X, y):
        quantiles = model.predict(encoder.transform(X), quantiles=list(levels))
        return {
            "crps": properscoring.crps_ensemble(y, quantiles),
            "mean": quantiles.mean(1),
            "low": quantiles[:, 5],
            "high": quantiles[:, -6],
        }

    return forecast


@per_target
def treeffuser(split):
    from treeffuser import Treeffuser

    types = split.X.astype(dict.fromkeys(split.categorical, "category")).dtypes

    def coded(X):
        X = X.astype(types)
        return X.assign(**{name: X[name].cat.codes for name in split.categorical}).to_numpy("f")

    positions = [split.X.columns.get_loc(name) for name in split.categorical]
    model = Treeffuser(seed=0)
    model.fit(coded(split.X), split.y.astype("f"), cat_idx=positions or None)

    def forecast(X, y):
        count = TREEFFUSER_DRAWS
        draws = model.sample(coded(X), n_samples=count, seed=0).reshape(count, -1)
        pair_gap = np.abs(draws - draws[:, None]).sum((0, 1)) / (count * (count - 1))
        low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
        crps = np.abs(draws - y).mean(0) - pair_gap / 2  # unbiased, so few draws cost it nothing
        return {"crps": crps, "mean": draws.mean(0), "low": low, "high": high}

    return forecast


PEERS = {fit.__name__: fit for fit in (catboost, ngboost, quantile_forest, treeffuser)}
