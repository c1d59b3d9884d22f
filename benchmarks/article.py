"""The NeuroTree article's Boston and Titanic comparison: python -m benchmarks.article --data FOLDER

Each of 20 random splits is 70/15/15. Each booster tries a few settings, and its validation rows
choose the one that is tested. NeuroTree runs on its defaults.
"""

import argparse
from pathlib import Path

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import log_loss, mean_squared_error

from benchmarks.publish import publish
from treeflow_dist import NeuroTreeClassifier, NeuroTreeRegressor

GRID = [(depth, rate) for depth in (4, 6) for rate in (0.03, 0.1)]


def neurotree(classify, train, valid):
    yield (NeuroTreeClassifier if classify else NeuroTreeRegressor)().fit(*train)


def cat(classify, train, valid):
    kind = catboost.CatBoostClassifier if classify else catboost.CatBoostRegressor
    for depth, rate in GRID:
        model = kind(
            depth=depth,
            learning_rate=rate,
            early_stopping_rounds=50,
            allow_writing_files=False,
            verbose=False,
        )
        yield model.fit(*train, eval_set=valid)


def xgb(classify, train, valid):
    kind = xgboost.XGBClassifier if classify else xgboost.XGBRegressor
    for depth, rate in GRID:
        model = kind(
            n_estimators=1000,
            max_depth=depth,
            learning_rate=rate,
            subsample=0.8,
            early_stopping_rounds=50,
        )
        yield model.fit(*train, eval_set=[valid], verbose=False)


def lgb(classify, train, valid):
    kind = lightgbm.LGBMClassifier if classify else lightgbm.LGBMRegressor
    for depth, rate in GRID:
        model = kind(
            n_estimators=1000,
            max_depth=depth,
            learning_rate=rate,
            min_child_samples=5,
            early_stopping_round=50,
            verbose=-1,
        )
        yield model.fit(*train, eval_X=valid[0], eval_y=valid[1])


def run(table, target, classify, candidates):
    X, y = table.drop(columns=target), table[target]

    def loss(model, X, y):
        return (
            log_loss(y, model.predict_proba(X))
            if classify
            else mean_squared_error(y, model.predict(X))
        )

    for seed in range(20):
        order = np.random.default_rng(seed).permutation(len(y))
        train, valid, test = (
            (X.iloc[rows], y.iloc[rows])
            for rows in np.split(order, [int(0.7 * len(y)), int(0.85 * len(y))])
        )
        yield loss(
            min(
                candidates(classify, train, valid),
                key=lambda model, valid=valid: loss(model, *valid),
            ),
            *test,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    boston, titanic = (
        pd.read_parquet(parser.parse_args().data / f"{name}.parquet")
        for name in ("boston", "titanic")
    )
    titanic = titanic.assign(
        Sex=(titanic.Sex == "male") * 1,
        NoAge=titanic.Age.isna() * 1,
        Age=titanic.Age.fillna(titanic.Age.median()),
    )
    tasks = {"Boston MSE": (boston, "MEDV", False), "Titanic log loss": (titanic, "Survived", True)}
    rows, reference = [], {}
    for name, candidates in {
        "CatBoost": cat,
        "XGBoost": xgb,
        "LightGBM": lgb,
        "NeuroTree": neurotree,
    }.items():
        row = {"Method": name}
        for label, task in tasks.items():
            losses = pd.Series(run(*task, candidates))
            ratio = losses.mean() / reference.setdefault(label, losses.mean())
            row[label] = f"{losses.mean():.3f} ± {losses.sem():.3f} ({ratio:.2f}×)"
        rows.append(row)
    publish("article", rows)


if __name__ == "__main__":
    main()
