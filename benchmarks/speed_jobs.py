"""The jobs that `benchmarks.speed` times, all through the public API.

Each section yields a table's name, a row, a column, and a function that measures that cell in
seconds. Nothing is fitted until such a function is called.
"""

import time
from functools import cache, partial
from statistics import median

import numpy as np
import pandas as pd
import properscoring
import pyro
import pyro.distributions as dist
import torch
import zuko
from plotnine.data import diamonds
from pyro.infer import autoguide
from torch import nn
from torch.distributions import constraints

from benchmarks import quantile_peers
from benchmarks.peers import quantile_forest
from benchmarks.protocols import Split
from benchmarks.quantile_peers import NINETEEN
from benchmarks.scale import generate
from treeflow_dist import CatBoostFeaturizer, NeuroTree, TreeFlow, explain, scoring

SIZES = (2_000, 20_000)  # training rows: a usual table, and ten times it
QUERY_ROWS = 100_000


def timed(job):
    started = time.perf_counter()
    result = job()
    return result, time.perf_counter() - started


def seconds(job):
    """One run of a slow job. A quick one is warmed up, and its median taken over half a second."""
    first = timed(job)[1]
    if first > 1:
        return first
    times = []
    while len(times) < 3 or sum(times) < 0.5:
        times.append(timed(job)[1])
    return median(times)


def in_turns(*jobs):
    """The times of quick jobs that take turns, so that a slow spell of the machine hits all."""
    return np.median([list(map(seconds, jobs)) for _ in range(7)], 0).tolist()


@cache
def stones(rows):
    """Diamonds' log prices. The grades are numbered, so that every library reads one table."""
    table = diamonds.sample(frac=1, random_state=0)
    X = table.drop(columns="price")
    X = X.assign(**{name: X[name].cat.codes for name in ("cut", "color", "clarity")}).astype(float)
    y = np.log10(table.price.to_numpy())
    test = np.random.default_rng(0).integers(rows, len(y), QUERY_ROWS)
    return Split(X[:rows], y[:rows], X.iloc[test], y[test], [], 0)


@cache
def generated(rows):
    X, y, _ = generate(rows, 20, seed=0)
    return Split(pd.DataFrame(X).rename(columns=str), y, None, None, [], 0)


def treeflow(split):
    return TreeFlow().fit(split.X, split.y, progress=False)


def trees_only(split):
    featurizer = CatBoostFeaturizer(smooth=False, kernel=False)
    return TreeFlow(featurizer).fit(split.X, split.y, progress=False)


METHODS = {
    "TreeFlow": treeflow,
    "Trees only": trees_only,
    "quantile-forest": quantile_peers.quantile_forest,
    "LightGBM": quantile_peers.lightgbm,
    "LightGBMLSS": quantile_peers.spline_flow,
}


@cache
def fitted(method, rows, source=stones):
    """A method's model, and the seconds that its fit took."""
    warm_up(method)
    return timed(partial(METHODS[method], source(rows)))


@cache
def warm_up(method):
    METHODS[method](stones(200))


def peers(methods=("TreeFlow", "Trees only", "quantile-forest", "LightGBM")):
    def fit(method, rows):
        return fitted(method, rows)[1]

    def quantiles(method, rows, X):
        model = fitted(method, rows)[0]
        if isinstance(model, TreeFlow):
            return seconds(lambda: model(X).quantiles(NINETEEN))
        return seconds(lambda: model(X, NINETEEN))

    for rows in SIZES:
        X = stones(rows).X_test
        jobs = {
            "fit": fit,
            f"19 quantiles of {len(X):,} rows": partial(quantiles, X=X),
            "19 quantiles of one row, from an array": partial(quantiles, X=X[:1].to_numpy()),
        }
        for name, job in jobs.items():
            for method in methods:
                yield "peers", f"{rows:,} diamonds: {name}", method, partial(job, method, rows)


def lightgbmlss():
    return peers(["LightGBMLSS"])


def large_fit():
    def fit(method):
        return fitted(method, 100_000, generated)[1]

    for method in ("TreeFlow", "Trees only", "LightGBM"):
        yield "peers", "100,000 × 20 generated: fit", method, partial(fit, method)


def several_targets():
    X, y, _ = generate(3000, 8, seed=0)
    X = pd.DataFrame(X)
    Y = y[:, None] + np.random.default_rng(1).normal(X.iloc[:, :4]).cumsum(1)
    split = Split(X[:2000], Y[:2000], X[2000:], Y[2000:], [], 0)

    def ours():
        model = treeflow(split)
        return seconds(lambda: model(split.X_test).crps(split.y_test))

    def forest():
        return seconds(partial(quantile_forest(split), split.X_test, split.y_test))

    job = "2,000 × 8 generated, 4 targets: CRPS of 1,000 rows"
    yield "peers", job, "TreeFlow", ours
    yield "peers", job, "quantile-forest", forest


def queries():
    split = stones(SIZES[-1])
    row = split.X_test.iloc[0].to_dict()
    jobs = {
        "`log_prob` of 100,000 raw rows": lambda model: model(split.X_test).log_prob(split.y_test),
        "Their `mean`": lambda model: model(split.X_test).mean,
        "Their `crps`": lambda model: model(split.X_test).crps(split.y_test),
        "19 quantiles of one row, from a dict": lambda model: model(row).quantiles(NINETEEN),
    }

    def measure(job):
        return seconds(partial(job, fitted("TreeFlow", SIZES[-1])[0]))

    for name, job in jobs.items():
        yield "queries", name, "TreeFlow", partial(measure, job)


@cache
def solved():
    split = stones(SIZES[0])
    return TreeFlow(flow=zuko.flows.CNF, max_steps=50).fit(split.X, split.y, progress=False)


def flows():
    split = stones(SIZES[0])
    y = torch.tensor(split.y_test[:10_000])
    models = {"TreeFlow": lambda: fitted("TreeFlow", SIZES[0])[0], "zuko's CNF": solved}

    def measure(model, rows, job):
        return seconds(partial(job, model()(split.X_test[:rows])))

    for name, model in models.items():
        log_prob = partial(measure, model, len(y), lambda d: d.log_prob(y))
        draws = partial(measure, model, 1000, lambda d: d.sample((20,)))
        yield "flows", "`log_prob` of 10,000 rows", name, log_prob
        yield "flows", "20 draws for each of 1,000 rows", name, draws


def pyro_jobs(predict, y):
    """An SVI step and a NUTS gradient, for one latent shift."""

    def program():
        shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", predict(shift), obs=y)

    pyro.clear_param_store()
    guide = autoguide.AutoNormal(program, init_loc_fn=autoguide.init_to_mean, init_scale=0.01)
    svi = pyro.infer.SVI(program, guide, pyro.optim.Adam({"lr": 0.0}), pyro.infer.Trace_ELBO())
    svi.step()  # the first one imports torch's compiler
    potential = pyro.infer.mcmc.util.initialize_model(program)[1]
    gradient = partial(pyro.ops.integrator.potential_grad, potential, {"shift": torch.tensor(0.01)})
    return {"SVI step": svi.step, "NUTS gradient": gradient}


def likelihood():
    split = stones(SIZES[0])

    def target(y, kind):
        random = np.random.default_rng(0)
        draws = {
            "real values": y,
            "counts": random.poisson(10 ** (y - 3)),
            "counts tighter than a Poisson's": random.binomial(10, y / 5),
        }
        return draws[kind].astype(float)

    @cache
    def count_model(kind):
        model = TreeFlow(support=constraints.nonnegative_integer)
        return model.fit(split.X, target(split.y, kind), progress=False)

    @cache
    def both(job, rows, kind):
        model = count_model(kind) if "counts" in kind else fitted("TreeFlow", SIZES[0])[0]
        d = model(split.X_test[:rows])
        y = torch.tensor(target(split.y_test[:rows], kind))
        mean = d.mean
        logits = (mean / 10).log()

        def standard(shift):
            if "counts" in kind:
                return dist.NegativeBinomial(10.0, logits=logits + shift)
            return dist.StudentT(5.0, mean + shift, 0.04)

        return in_turns(*(pyro_jobs(each, y)[job] for each in (d.shift, standard)))

    def measure(job, rows, kind, parametric):
        return both(job, rows, kind)[parametric]

    jobs = (("SVI step", 1000), ("NUTS gradient", 1000), ("NUTS gradient", 10_000))
    cases = [(*job, kind) for kind in ("real values", "counts") for job in jobs]
    for job, rows, kind in [*cases, (*jobs[1], "counts tighter than a Poisson's")]:
        name = f"{job}, {rows:,} {kind}"
        for parametric, column in ((False, "`d.shift`"), (True, "Parametric")):
            yield "likelihood", name, column, partial(measure, job, rows, kind, parametric)


def features():
    def plain_fit(rows):
        return fitted("TreeFlow", rows)[1]

    def fit(rows, **options):
        split = stones(rows)
        warm_up("TreeFlow")
        return timed(lambda: TreeFlow().fit(split.X, split.y, progress=False, **options))[1]

    def query(rows, job, X):
        model = fitted("TreeFlow", rows)[0]
        job(model, X[:1])  # shap compiles on its first use
        return seconds(partial(job, model, X))

    def predict(model, X):
        return model(X).icdf(0.9)

    for rows in SIZES:
        X = stones(rows).X_test[: 5 * rows]
        explained = X[: rows // 200]
        why = partial(explain.contributions, background=X[:100], progress=False)
        pairs = {
            f"Fit of {rows:,} rows, `groups=` of 20 rows each": (
                partial(plain_fit, rows),
                partial(fit, rows, groups=np.arange(rows) // 20),
            ),
            f"Fit of {rows:,} rows, `monotone=` in one column": (
                partial(plain_fit, rows),
                partial(fit, rows, monotone={"carat": 1}),
            ),
            f"A quantile of {len(X):,} rows, each with an unforeseen blank": (
                partial(query, rows, predict, X),
                partial(query, rows, predict, X.assign(carat=np.nan)),
            ),
            f"`explain.contributions` to the means of {len(explained):,} rows": (
                partial(query, rows, lambda model, X: model(X).mean, explained),
                partial(query, rows, why, explained),
            ),
        }
        for name, (without, using) in pairs.items():
            yield "features", name, "Without", without
            yield "features", name, "With", using


def parts():
    def layer(build):
        x = torch.randn(2048, 32)
        module = build()
        return seconds(lambda: module(x).square().sum().backward())

    def dense():
        return nn.Sequential(nn.Linear(32, 960), nn.Sigmoid(), nn.Linear(960, 16))

    job = "`NeuroTree(32, 16, 4, 64)`, 2,048 rows, forward and backward; a dense pair of 960 units"
    yield "parts", job, "Ours", partial(layer, partial(NeuroTree, 32, 16, 4, 64))
    yield "parts", job, "The other", partial(layer, dense)

    samples = np.random.default_rng(0).normal(size=(1000, 10_000))
    y = np.zeros(10_000)
    theirs = partial(properscoring.crps_ensemble, y, samples.T.copy())  # in its own layout
    theirs()  # numba compiles
    job = "`scoring.crps` of 10,000 × 1,000 samples; properscoring with numba"
    yield "parts", job, "Ours", partial(seconds, partial(scoring.crps, samples, y))
    yield "parts", job, "The other", partial(seconds, theirs)


DEFAULT = [peers, queries, likelihood, parts, flows, several_targets, features, large_fit]
SECTIONS = {section.__name__: section for section in [*DEFAULT, lightgbmlss]}
