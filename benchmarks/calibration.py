"""Tails and unusual rows beside three peers: python -m benchmarks.calibration --data FOLDER

Each method is fitted to a split, and returns two functions of rows: their `(rows, levels)`
quantiles at `LEVELS`, and their means.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

from benchmarks import gaussian_peers, quantile_peers
from benchmarks.calibration_cases import SECTIONS
from benchmarks.peers import with_numbered_dates
from benchmarks.publish import publish
from treeflow_dist import TreeFlow

RESULTS = Path(__file__).parent / "results" / "calibration.jsonl"
LEVELS = np.array([0.05, 0.95, 0.99, 0.999])
MEAN_ROWS = 4000


def treeflow(split):
    model = TreeFlow(seed=split.seed).fit(split.X, split.y, progress=False)
    return lambda X: model(X).quantiles(LEVELS).numpy().T, lambda X: model(X).mean.numpy()


def quantile_forest(split):
    from quantile_forest import RandomForestQuantileRegressor

    encoder = quantile_peers.numeric_encoder(split)
    model = RandomForestQuantileRegressor(n_jobs=quantile_peers.threads(), random_state=0)
    model.fit(encoder.fit_transform(split.X, split.y), split.y)
    return (
        lambda X: model.predict(encoder.transform(X), quantiles=list(LEVELS)),
        lambda X: model.predict(encoder.transform(X), quantiles="mean"),
    )


def lightgbm(split):
    """A model for each decile and for each scored level. The mean is their quantile function's."""
    known = np.sort([*np.arange(1, 10) / 10, *LEVELS])
    quantiles = quantile_peers.lightgbm(split, known)
    fine = quantile_peers.midpoints(2000)
    return lambda X: quantiles(X, LEVELS), lambda X: quantiles(X, fine).mean(1)


def ngboost(split):
    predict = gaussian_peers.ngboost_no_search(split)
    return lambda X: stats.norm(*predict(X)).ppf(LEVELS[:, None]).T, lambda X: predict(X)[0]


METHODS = {
    "TreeFlow": treeflow,
    "quantile-forest": quantile_forest,
    "LightGBM": lightgbm,
    "NGBoost": ngboost,
}


def measure(method, split):
    if method != "TreeFlow":
        X, X_test = map(with_numbered_dates, (split.X, split.X_test))
        split = replace(split, X=X, X_test=X_test)
    quantiles, mean = METHODS[method](split)
    y = split.y_test
    low, high, far, farthest = quantiles(split.X_test).T
    misses = np.maximum(low - y, 0) + np.maximum(y - high, 0)
    return {
        "coverage": np.mean(misses == 0),
        "interval_score": np.mean(high - low + 20 * misses),
        "above_99": np.mean(y > far),
        "above_999": np.mean(y > farthest),
        "balance": mean(split.X_test[:MEAN_ROWS]).mean() / split.y.mean(),
    }


def run(data, sections, methods, again):
    """Measure what `RESULTS` lacks, and return all results."""
    lines = RESULTS.read_text(encoding="utf-8").splitlines() if RESULTS.exists() else []
    results = {(row["case"], row["method"], row["seed"]): row for row in map(json.loads, lines)}
    cases = {name: case for section in sections for name, case in SECTIONS[section].items()}
    jobs = [(name, m, seed) for name in cases for m in methods for seed in range(cases[name][1])]
    for name, method, seed in tqdm(
        [job for job in jobs if again or job not in results], disable=None
    ):
        figures = measure(method, cases[name][0](data, seed))
        rounded = {key: float(f"{value:.5g}") for key, value in figures.items()}
        results[name, method, seed] = {"case": name, "method": method, "seed": seed} | rounded
        text = "".join(json.dumps(row) + "\n" for row in results.values())
        RESULTS.write_text(text, encoding="utf-8")
    return pd.DataFrame(results.values())


def table(means, cases, cell):
    """A row for each case. `cell` formats one method's figures, given TreeFlow's too."""
    return [
        {"Case": case}
        | {method: cell(means.loc[case, method], means.loc[case, "TreeFlow"]) for method in METHODS}
        for case in cases
    ]


def exceedances(own, _):
    return f"{own.above_99:.1%} / {own.above_999:.2%}"


def balance(own, _):
    return f"{own.balance:.2f} / {own.coverage:.0%}"


def intervals(own, ours):
    return f"{own.coverage:.0%} ({own.interval_score / ours.interval_score:.2f})"


TABLES = {
    "tails": {"exceedances": exceedances, "balance": balance},
    "targets": {"awkward targets": intervals},
    "rows": {"unusual rows": intervals},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds jobs/ and small/")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--again", action="store_true", help="replace these methods' results")
    options = parser.parse_args()
    results = run(options.data, options.sections, options.methods, options.again)
    means = results.groupby(["case", "method"]).mean()
    for section in options.sections:
        if all((case, method) in means.index for case in SECTIONS[section] for method in METHODS):
            for place, cell in TABLES[section].items():
                publish(place, table(means, SECTIONS[section], cell))
