"""Censored survival times beside three standard models: python -m benchmarks.survival --data FOLDER

Each model returns its survival curves, and scikit-survival scores them all.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats
from sklearn.model_selection import train_test_split
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_ipcw, integrated_brier_score
from sksurv.util import Surv
from torch.distributions import constraints
from tqdm import tqdm

from benchmarks.publish import publish
from treeflow_dist import TreeFlow

YEARS = np.linspace(1, 10, 37)
OUTCOMES = ["dtime", "death", "rtime", "recur"]


def treeflow(X, outcomes, X_test, seed):
    y_upper = np.where(outcomes["event"], outcomes["time"], np.inf)
    model = TreeFlow(support=constraints.positive, seed=seed)
    model.fit(X, outcomes["time"], y_upper=y_upper, progress=False)
    return model(X_test).sf(YEARS[:, None]).numpy().T


def treeflow_ignoring_censoring(X, outcomes, X_test, seed):
    return treeflow(X, Surv.from_arrays(np.ones(len(X), bool), outcomes["time"]), X_test, seed)


def designs(X, X_test):
    """Standardised numbers for the peers. Logs of the skewed counts help the linear ones."""
    both = pd.get_dummies(pd.concat([X, X_test]), drop_first=True).astype(float)
    skewed = ["nodes", "pgr", "er"]
    both[skewed] = np.log1p(both[skewed])
    fitted, tested = np.split(both.to_numpy(), [len(X)])
    return [(each - fitted.mean(0)) / fitted.std(0) for each in (fitted, tested)]


def curves(model, X, outcomes, X_test):
    fitted, tested = designs(X, X_test)
    functions = model.fit(fitted, outcomes).predict_survival_function(tested)
    return np.array([function(YEARS) for function in functions])


def cox(X, outcomes, X_test, seed):
    return curves(CoxPHSurvivalAnalysis(ties="efron"), X, outcomes, X_test)


def forest(X, outcomes, X_test, seed):
    model = RandomSurvivalForest(300, min_samples_leaf=15, random_state=seed)
    return curves(model, X, outcomes, X_test)


def weibull(X, outcomes, X_test, seed):
    fitted, tested = designs(X, X_test)

    def law(parameters, rows):
        log_shape, intercept, *slopes = parameters
        return stats.weibull_min(np.exp(log_shape), scale=np.exp(intercept + rows @ slopes))

    def loss(parameters):
        d, time = law(parameters, fitted), outcomes["time"]
        return -np.where(outcomes["event"], d.logpdf(time), d.logsf(time)).mean()

    best = optimize.minimize(loss, np.zeros(fitted.shape[1] + 2))
    assert best.success, best.message
    return law(best.x, tested).sf(YEARS[:, None]).T


MODELS = {
    "TreeFlow": treeflow,
    "Cox": cox,
    "Weibull AFT": weibull,
    "Random survival forest": forest,
    "TreeFlow without `y_upper`": treeflow_ignoring_censoring,
}


def score_split(table, seed):
    outcomes = Surv.from_arrays(table.death == 1, table.dtime / 365.25)
    X, X_test, fitted, tested = train_test_split(
        table.drop(columns=OUTCOMES), outcomes, test_size=0.2, random_state=seed
    )
    for name, model in MODELS.items():
        survival = model(X, fitted, X_test, seed)
        yield {
            "model": name,
            "split": seed,
            "brier": integrated_brier_score(fitted, tested, survival, YEARS),
            "concordance": concordance_index_ipcw(fitted, tested, -survival[:, -1], YEARS[-1])[0],
        }


def summarise(results):
    brier = results.pivot(index="split", columns="model", values="brier")
    concordance = results.groupby("model").concordance.mean()
    for name in MODELS:
        row = {
            "Model": name,
            "Integrated Brier score": f"{brier[name].mean():.4f}",
            "Concordance": f"{concordance[name]:.3f}",
        }
        if name != "TreeFlow":
            gap = brier[name] - brier["TreeFlow"]
            row["Brier score above TreeFlow's"] = f"{gap.mean():+.4f} ± {gap.sem():.4f}"
            row["Splits that TreeFlow wins"] = f"{(gap > 0).sum()} of {len(gap)}"
        yield row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds jobs/rotterdam.parquet")
    parser.add_argument("--splits", type=int, default=10)
    options = parser.parse_args()
    table = pd.read_parquet(options.data / "jobs" / "rotterdam.parquet")
    splits = tqdm(range(options.splits), desc="Splits", disable=None)
    results = pd.DataFrame([row for seed in splits for row in score_split(table, seed)])
    publish("survival", list(summarise(results)))
