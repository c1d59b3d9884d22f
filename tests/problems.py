"""Data with a known truth, and models fitted to it once per process."""

from functools import cache, partial

import numpy as np
import pandas as pd
import torch
import zuko
from scipy import stats
from torch.distributions import constraints

from treeflow_dist import CatBoostFeaturizer, NeuroTreeFeaturizer, TreeFlow

CORNERS = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])  # normal, exponential, ±10 mixture, gamma


def four_shapes(each, seed=0):
    """The TreeFlow paper's synthetic problem."""
    random = np.random.default_rng(seed)
    mixture = random.normal(random.choice([-10, 10], each))
    y = [random.normal(size=each), random.exponential(3, each), mixture, random.gamma(7.5, 1, each)]
    return CORNERS.repeat(each, 0), np.concatenate(y)


def sloped(rows, seed=0):
    """Returns X, y and the true distribution: a normal whose mean and spread follow X."""
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (rows, 3))
    truth = stats.norm(3 * X[:, 0] + np.sin(3 * X[:, 1]), 0.5 + 0.25 * X[:, 2])
    return X, truth.rvs(random_state=random), truth


def shop(rows, seed=0):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "size": random.normal(size=rows).round(3),
            "town": random.choice(["Oslo", "New York", "Lima"], rows),
            "code": random.integers(1, 4, rows),
            "open": random.random(rows) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, rows), "D"),
        }
    )
    X.loc[::9, "size"], X.loc[::11, "town"] = np.nan, None
    mean = (
        X["size"].fillna(2) + 2 * (X.town == "Oslo") + (X.code == 2) + X.open + X.day.dt.month / 5
    )
    return X, random.normal(mean, 0.3)


def quick(**options):
    """For tests that need a fitted model more than a good one."""
    options.setdefault("featurizer", CatBoostFeaturizer(trees=8, smooth=False, kernel=False))
    return TreeFlow(**{"max_steps": 20} | options)


def lean(**options):
    """A whole fit, without the two slow experts."""
    return TreeFlow(CatBoostFeaturizer(smooth=False, kernel=False), **options)


def normal_table(draw, rows=2000, new_rows=2000, seed=0):
    """X, y and new rows of each, with three standard normal columns."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows + new_rows, 3))
    y = draw(X, random).astype(float)
    return X[:rows], y[:rows], X[rows:], y[rows:]


def one_feature(draw, rows=2000, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, rows)
    return x[:, None], draw(x, random).astype(float)


KINDS = {
    "heavy": (constraints.real, lambda x, r: x + r.standard_t(2, len(x))),
    "tied": (constraints.real, lambda x, r: np.where(r.random(len(x)) < 0.25, 0, r.normal(2 + x))),
    "positive": (constraints.positive, lambda x, r: r.exponential(np.exp(x))),
    "zeros": (constraints.nonnegative, lambda x, r: r.normal(2 * x).clip(0)),
    "share": (constraints.interval(0, 1), lambda x, r: r.beta(2 + x, 2)),
    "clipped": (constraints.interval(0, 1), lambda x, r: r.normal(0.5 + x / 2, 0.3).clip(0, 1)),
    "floored": (constraints.interval(0, 1), lambda x, r: (r.beta(2 + x, 2) * 1.3 - 0.3).clip(0)),
    "counts": (constraints.nonnegative_integer, lambda x, r: r.poisson(np.exp(3 + 4 * x))),
    "tight": (constraints.nonnegative_integer, lambda x, r: r.binomial(30, 0.7 + x / 4)),
    "skewed": (constraints.real, lambda x, r: r.lognormal(x, 1.2)),
    "ratings": (constraints.integer_interval(1, 5), lambda x, r: 1 + r.binomial(4, 0.5 + x / 3)),
}
PARTS = {
    "neurotree": lambda: TreeFlow(NeuroTreeFeaturizer(trees=8), max_steps=60),
    "cnf": lambda: quick(flow=partial(zuko.flows.CNF, hidden_features=(16,)), max_steps=10),
    "nsf": lambda: quick(flow=zuko.flows.NSF),
    "maf": lambda: quick(flow=zuko.flows.MAF),
    "paper": lambda: TreeFlow.paper(trees=10, context=8, hidden=(8,), blocks=1, max_steps=10),
}
VARIANTS = ["default", *KINDS, *PARTS]


@cache
def fitted(name):
    """A model, and four rows to query it on."""
    if name == "default":
        return TreeFlow().fit(*four_shapes(1500)), CORNERS
    if name in KINDS:
        support, draw = KINDS[name]
        model = quick(support=support, max_steps=150).fit(*one_feature(draw))
        return model, np.array([[-0.9], [-0.3], [0.3], [0.9]])
    X, y, _ = sloped(300)
    return PARTS[name]().fit(X, y), X[:4]


@cache
def sloped_model():
    return TreeFlow().fit(*sloped(1500)[:2])


def nll(model, X, y):
    return -model(X).log_prob(y).mean().item()


def covered(d, y, level=0.9):
    low, high = d.interval(level)
    y = torch.as_tensor(y)
    return ((low <= y) & (y <= high)).double().mean().item()
