"""Boosters that give a normal distribution.

Each function fits one and returns its predictor, from rows to their means and standard deviations.
A search picks the setting, the number of trees and a factor on the standard deviation by the CRPS
of a held-out fifth of the training rows, and the model is then fitted to all of them.
"""

from dataclasses import replace
from itertools import product

import numpy as np
from properscoring import crps_gaussian

from benchmarks.quantile_peers import numeric_encoder, threads

WIDENINGS = np.array([1, 1.2, 1.5, 2, 3])  # boosted to its best mean, either is overconfident


def _searched(split, candidates, refit):
    """`candidates` yields settings, each with its means and deviations for the held-out rows."""
    loc = split.y.mean()
    scale = split.y.std()
    split = replace(split, y=(split.y - loc) / scale)
    part = split.holdout()
    best = (np.inf, None, None)
    for settings, mean, sd in candidates(part):
        scores = crps_gaussian(part.y_test, mean, WIDENINGS[:, None] * sd).mean(1)
        if scores.min() < best[0]:
            best = (scores.min(), settings, WIDENINGS[scores.argmin()])
    _, settings, widening = best
    standardised = refit(split, **settings)

    def predict(X):
        mean, sd = standardised(X)
        return loc + scale * mean, scale * widening * sd

    return predict


def _catboost_rows(split, X):
    return X.fillna(dict.fromkeys(split.categorical, ""))


def _fit_catboost(split, stop_early, **settings):
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(
        loss_function="RMSEWithUncertainty",
        cat_features=split.categorical,
        thread_count=threads(),
        allow_writing_files=False,
        verbose=False,
        **settings,
    )
    held = (_catboost_rows(split, split.X_test), split.y_test) if stop_early else None
    return model.fit(_catboost_rows(split, split.X), split.y, eval_set=held)


def _catboost_predictor(split, model):
    def predict(X):
        mean, variance = model.predict(_catboost_rows(split, X)).T
        return mean, np.sqrt(variance)

    return predict


def catboost(split):
    def candidates(part):
        held = _catboost_rows(part, part.X_test)
        # The likelihood peaks long before the mean has been learnt, so it must not end a run.
        stopping = {"eval_metric": "RMSE", "early_stopping_rounds": 50, "use_best_model": False}
        for depth, rate in product((3, 6), (0.04, 0.12)):
            settings = {"depth": depth, "learning_rate": rate}
            model = _fit_catboost(part, True, **settings, **stopping)
            stages = model.staged_predict(held, "RawFormulaVal", eval_period=10)
            for index, stage in enumerate(stages, 1):
                trees = min(10 * index, model.tree_count_)
                yield settings | {"iterations": trees}, stage[:, 0], np.exp(stage[:, 1])

    def refit(whole, **settings):
        return _catboost_predictor(whole, _fit_catboost(whole, False, **settings))

    return _searched(split, candidates, refit)


def catboost_no_search(split):
    model = _fit_catboost(split.holdout(), True, early_stopping_rounds=50)
    return _catboost_predictor(split, model)


def ngboost(split):
    from ngboost import NGBRegressor
    from sklearn.tree import DecisionTreeRegressor

    def booster(depth, stages):
        return NGBRegressor(
            Base=DecisionTreeRegressor(max_depth=depth, random_state=0),
            n_estimators=stages,
            learning_rate=0.04,
            minibatch_frac=0.5,
            random_state=0,
            verbose=False,
        )

    def candidates(part):
        encoder = numeric_encoder(part)
        rows = encoder.fit_transform(part.X, part.y)
        held = encoder.transform(part.X_test)
        for depth in (3, 5):
            model = booster(depth, 500)
            model.fit(rows, part.y, held, part.y_test, early_stopping_rounds=100)
            for stages, normal in enumerate(model.staged_pred_dist(held), 1):
                yield {"depth": depth, "stages": stages}, normal.loc, normal.scale

    def refit(whole, **settings):
        encoder = numeric_encoder(whole)
        model = booster(**settings).fit(encoder.fit_transform(whole.X, whole.y), whole.y)

        def predict(X):
            normal = model.pred_dist(encoder.transform(X))
            return normal.loc, normal.scale

        return predict

    return _searched(split, candidates, refit)


def ngboost_no_search(split):
    from ngboost import NGBRegressor

    part = split.holdout()
    encoder = numeric_encoder(split)
    # Its default 500 stages, at the rate that covers its paper's 2,000 stages of 0.01.
    model = NGBRegressor(learning_rate=0.04, random_state=0, verbose=False).fit(
        encoder.fit_transform(part.X, part.y),
        part.y,
        encoder.transform(part.X_test),
        part.y_test,
        early_stopping_rounds=20,
    )

    def predict(X):
        normal = model.pred_dist(encoder.transform(X), max_iter=model.best_val_loss_itr + 1)
        return normal.loc, normal.scale

    return predict
