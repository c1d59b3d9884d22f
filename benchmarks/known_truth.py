"""Generated cases with a known answer: python -m benchmarks.known_truth"""

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.peers import quantile_forest
from benchmarks.protocols import Split
from benchmarks.publish import publish
from treeflow_dist import TreeFlow

TEST_ROWS = 4000


def signal(X):
    return 2 * X[0] + np.sin(3 * X[1]) + X[2] * X[3]


def gaussian(X, random):
    return stats.norm(signal(X), 0.5)


def spread_groups(X, random):
    level = random.integers(0, 10, len(X))
    X["group"] = level.astype(str)
    return stats.norm(0, np.where(level % 2, 3, 0.3))


def once_seen(X, random):
    level = random.integers(0, 6, len(X))
    X["group"] = np.where(level == 5, "id" + X.index.astype(str), level.astype(str))
    return stats.norm(level % 5, np.where(level == 5, 1, 0.3))


def quarter_zeros(X, random):
    return np.exp(random.normal(signal(X) / 3, 0.4)) * (random.random(len(X)) > 0.25 + X[4] / 5)


CASES = {  # rows, columns, and the true distribution or, where it has no density, its draws
    "Pure noise": (2000, 10, lambda X, random: stats.norm(np.zeros(len(X)))),
    "100 rows": (100, 5, gaussian),
    "500 irrelevant columns": (2000, 504, gaussian),
    "Groups that differ in spread": (2000, 2, spread_groups),
    "Once-seen IDs": (2000, 2, once_seen),
    "Student-t, 2 degrees": (2000, 5, lambda X, random: stats.t(2, signal(X), 0.5)),
    "No outlier": (1000, 5, gaussian),
    "One wild outlier": (1000, 5, gaussian),
    "A quarter zeros": (2000, 5, quarter_zeros),
    "Five distinct values": (
        2000,
        5,
        lambda X, random: random.binomial(4, stats.norm.cdf(signal(X) / 2)) * 1.0,
    ),
}


def run_case(name, rows, columns, law):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.uniform(-1, 1, (rows + TEST_ROWS, columns)))
    truth = law(X, random)
    has_density = hasattr(truth, "logpdf")
    y = truth.rvs(random_state=random) if has_density else np.asarray(truth)
    if name == "One wild outlier":
        y[0] = 1e9
    X = X.rename(columns=str)
    split = Split(X[:rows], y[:rows], X[rows:], y[rows:], ["group"] if "group" in X else [], 0)
    model = TreeFlow().fit(split.X, split.y, categorical=split.categorical, progress=False)
    d = model(split.X_test)
    forest = quantile_forest(split)(split.X_test, split.y_test)
    gap = ""
    if has_density:
        gap = f"{truth.logpdf(y)[rows:].mean() - d.log_prob(split.y_test).mean():.3f}"
    low, high = d.interval(0.9)
    covered = np.mean((low.numpy() <= split.y_test) & (split.y_test <= high.numpy()))
    return {
        "Case": name,
        "NLL above the truth": gap,
        "90% coverage": f"{covered:.1%}",
        "CRPS": f"{d.crps(split.y_test).mean():.4g}",
        "quantile-forest's CRPS": f"{forest['crps'].mean():.4g}",
    }


def four_shapes(each, seed):
    random = np.random.default_rng(seed)
    y = [
        random.normal(size=each),
        random.exponential(3, each),
        random.normal(random.choice([-10, 10], each)),
        random.gamma(7.5, 1, each),
    ]
    return np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], each, 0), np.concatenate(y)


def synthetic():
    models = {"`TreeFlow()`": TreeFlow(), "`TreeFlow.paper()`": TreeFlow.paper()}
    for name, model in models.items():
        model.fit(*four_shapes(5000, 0), validation=four_shapes(1000, 1), progress=False)
        X, y = four_shapes(50_000, 2)
        yield {
            "Model": name,
            "NLL": f"{-model(X).log_prob(y).mean():.3f}",
        }


if __name__ == "__main__":
    publish("known truth", [run_case(name, *case) for name, case in CASES.items()])
    publish("synthetic", list(synthetic()))
