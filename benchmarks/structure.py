"""Offsets, effects, groups and monotone columns: python -m benchmarks.structure --data FOLDER

Name sections after the options to run those alone.
"""

import argparse
from pathlib import Path

import gpboost
import lightgbm
import numpy as np
import pandas as pd
import properscoring
import statsmodels.api as sm
import torch
from scipy import stats
from sklearn.model_selection import KFold, train_test_split
from torch.distributions import constraints

from benchmarks.publish import publish
from treeflow_dist import CatBoostFeaturizer, TreeFlow

COUNTS = constraints.nonnegative_integer
TREES = {"learning_rate": 0.05, "num_leaves": 8, "min_data_in_leaf": 20, "verbose": -1}


def design(X):
    """An intercept, standardised numbers and indicators, for the peers."""
    numbers = pd.get_dummies(X, drop_first=True).astype(float)
    return sm.add_constant((numbers - numbers.mean()) / numbers.std()).to_numpy()


def inside(y, low, high):
    return float(np.mean((np.asarray(low) <= y) & (y <= np.asarray(high))))


def poisson_trees(x, y, exposure, train, test):
    """LightGBM's means, with the number of trees chosen by cross-validation."""
    start = np.log(exposure * y[train].sum() / exposure[train].sum())
    rows = lightgbm.Dataset(x[train], y[train], init_score=start[train], free_raw_data=False)
    settings = TREES | {"objective": "poisson"}
    stop = lightgbm.early_stopping(30, verbose=False)
    curves = lightgbm.cv(settings, rows, 2000, nfold=3, stratified=False, callbacks=[stop])
    trees = lightgbm.train(settings, rows, len(curves["valid poisson-mean"]))
    return np.exp(start[test] + trees.predict(x[test], raw_score=True))


def exposure_split(X, y, exposure, train, test):
    model = TreeFlow(support=COUNTS).fit(X.iloc[train], y[train], exposure=exposure[train])
    d = model(X.iloc[test], exposure=exposure[test])
    doubled = model(X.iloc[test], exposure=2 * exposure[test])
    total = model(X.iloc[train], exposure=exposure[train]).mean.sum()
    x = design(X)
    glm = sm.GLM(y[train], x[train], sm.families.Poisson(), exposure=exposure[train]).fit()
    binomial = sm.NegativeBinomial(y[train], x[train], exposure=exposure[train])
    *slopes, alpha = binomial.fit([*glm.params, 0.1], maxiter=200, disp=False).params
    mean = exposure[test] * np.exp(x[test] @ slopes)
    peers = {
        "Poisson GLM": stats.poisson(glm.predict(x[test], exposure=exposure[test])),
        "Negative binomial GLM": stats.nbinom(1 / alpha, 1 / (1 + alpha * mean)),
        "LightGBM, Poisson": stats.poisson(poisson_trees(x, y, exposure, train, test)),
    }
    return {
        "TreeFlow": -d.log_prob(y[test]).mean().item(),
        **{name: -law.logpmf(y[test]).mean() for name, law in peers.items()},
        "Predicted over fitted total": total.item() / y[train].sum(),
        "Mean at twice the exposure": (doubled.mean / d.mean).mean().item(),
    }


def exposures(read):
    claims = read("claim_counts")
    policies = claims.drop(columns=["ClaimNb", "Exposure"]).assign(Density=np.log(claims.Density))
    deaths = read("melanoma")
    tables = {
        "melanoma": (deaths[["nation", "uvb"]], deaths.deaths, deaths.expected, 5),
        "claim_counts": (policies, claims.ClaimNb, claims.Exposure, 1),
    }
    for name, (X, y, exposure, count) in tables.items():
        splits = list(KFold(5, shuffle=True, random_state=0).split(X))[:count]
        scores = pd.DataFrame(exposure_split(X, y.values, exposure.values, *s) for s in splits)
        yield {"Table": name, **scores.mean().map("{:.4f}".format)}


def grouped_table(size, seed, rows=2000):
    """Twice `size` rows a group, of which the first half is fitted. The noise is skewed."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.uniform(-1, 1, (2 * rows, 4)), columns=list("abcd"))
    group = np.arange(2 * rows) % (rows // size)
    mean = 2 * np.sin(3 * X.a) + 2 * X.b * X.c + random.normal(size=rows // size)[group]
    noise = (random.gamma(2, size=2 * rows) - 2) * 0.6 * np.exp(0.5 * X.d)
    return X, (mean + noise).to_numpy(), group, np.arange(rows), np.arange(rows, 2 * rows)


def mixed_model(x, y, group, train, test):
    """Means and standard deviations, with each effect's posterior variance included."""
    fit = sm.MixedLM(y[train], x[train], group[train]).fit(method="powell")
    means = {label: each.iloc[0] for label, each in fit.random_effects.items()}
    variances = {label: each.iloc[0, 0] for label, each in fit.random_effects_cov.items()}
    labels = pd.Series(group[test])
    variance = labels.map(variances).fillna(np.asarray(fit.cov_re).item()) + fit.scale
    return x[test] @ fit.fe_params + labels.map(means).fillna(0), np.sqrt(variance)


def boosted_mixed_model(x, y, group, train, test):
    """GPBoost, with the number of trees chosen on a fifth of the fitted rows."""

    def parts(rows):
        return gpboost.Dataset(x[rows], y[rows]), gpboost.GPModel(group_data=group[rows])

    learning, stopping = train_test_split(train, test_size=0.2, random_state=0)
    rows, effects = parts(learning)
    effects.set_prediction_data(group_data_pred=group[stopping])
    trial = gpboost.train(
        TREES,
        rows,
        1000,
        gp_model=effects,
        valid_sets=gpboost.Dataset(x[stopping], y[stopping], reference=rows),
        early_stopping_rounds=20,
        verbose_eval=False,
    )
    rows, effects = parts(train)
    trees = gpboost.train(TREES, rows, trial.best_iteration, gp_model=effects)
    found = trees.predict(x[test], group_data_pred=group[test], predict_var=True)
    return found["response_mean"], np.sqrt(found["response_var"])


def groups_split(X, y, group, train, test):
    model = TreeFlow().fit(X.iloc[train], y[train], groups=group[train])
    d = model(X.iloc[test], groups=group[test])
    peers = {"MixedLM": mixed_model, "GPBoost": boosted_mixed_model}
    laws = {name: peer(design(X), y, group, train, test) for name, peer in peers.items()}
    return {
        "TreeFlow": d.crps(y[test]).mean().item(),
        **{name: properscoring.crps_gaussian(y[test], *law).mean() for name, law in laws.items()},
        "TreeFlow's 90% coverage": inside(y[test], *d.interval(0.9)),
    }


def read_exam(read):
    table = read("exam")
    X = table[["standLRT", "sex", "schavg", "schgend", "vr"]]
    return X, table.normexam.to_numpy(), table.school.to_numpy()


def groups(read):
    X, y, school = read_exam(read)
    splits = KFold(3, shuffle=True, random_state=0).split(X)
    cases = {"exam": [(X, y, school, *split) for split in splits]}
    for size in (2, 20, 200):
        cases[f"Generated, {size} rows a group"] = [grouped_table(size, seed) for seed in range(2)]
    for name, tables in cases.items():
        scores = pd.DataFrame(groups_split(*each) for each in tables)
        yield {"Table": name, **scores.mean().map("{:.4f}".format)}


def group_posterior(log_likelihood, group):
    """The median sd of normal group effects about a free level, and the leave-one-out NLL.

    `log_likelihood` maps `(effects, 1)` shifts to `(effects, rows)`. Everything is summed on grids.
    """
    effects = torch.linspace(-4, 4, 321, dtype=torch.float64)
    rows = log_likelihood(effects[:, None]).T.double()
    label = torch.tensor(pd.factorize(group)[0])
    totals = rows.new_zeros(label.max() + 1, len(effects)).index_add(0, label, rows)
    sds = torch.linspace(0.05, 1.5, 291, dtype=torch.float64)
    levels = torch.linspace(-0.6, 0.6, 61, dtype=torch.float64)
    priors = (-(((effects - levels[:, None, None]) / sds[:, None]) ** 2) / 2).softmax(-1)
    evidence = (priors @ totals.softmax(-1).T).log().sum(-1)
    posterior = evidence.flatten().softmax(0).view_as(evidence)
    median = sds[torch.searchsorted(posterior.sum(0).cumsum(0), 0.5)]
    prior = torch.einsum("ls,lse->e", posterior, priors)
    without_own_row = (totals[label] - rows + prior.log()).log_softmax(-1)
    return median.item(), -(without_own_row + rows).logsumexp(-1).mean().item()


def hierarchies(read):
    X, y, school = read_exam(read)
    mixed = sm.MixedLM(y, design(X), school).fit()
    normal = stats.norm(design(X) @ mixed.fe_params, mixed.scale**0.5)
    cases = [("exam", X, y, school, constraints.real, lambda shift: normal.logpdf(y - shift))]

    table = read("ticks")
    broods = table[["YEAR", "HEIGHT"]].astype({"YEAR": str})
    ticks = table.TICKS.to_numpy()
    effects = gpboost.GPModel(group_data=table.BROOD.to_numpy(), likelihood="poisson")
    effects.fit(ticks, design(broods))
    log_rate = design(broods) @ np.asarray(effects.get_coef())[0]

    def poisson(shift):
        return stats.poisson.logpmf(ticks, np.exp(log_rate + shift))

    cases.append(("ticks", broods, ticks, table.BROOD.to_numpy(), COUNTS, poisson))
    for name, X, y, group, support, peer in cases:
        model = TreeFlow(support=support).fit(X, y, groups=group)
        d = model.within_groups(X)
        sd, nll = group_posterior(lambda shift, d=d, y=y: d.shift(shift).log_prob(y), group)
        peer_sd, peer_nll = group_posterior(lambda s, f=peer: torch.tensor(f(s.numpy())), group)
        yield {
            "Table": name,
            "`group_sd`": f"{model.group_sd:.3f}",
            "Posterior sd": f"{sd:.3f}",
            "The mixed model's": f"{peer_sd:.3f}",
            "Leave-one-out NLL": f"{nll:.4f}",
            "The mixed model's NLL": f"{peer_nll:.4f}",
        }


def totals(read):
    table = read("electricity")[::2]
    time = table.Time.dt.tz_localize("UTC").dt.tz_convert("Australia/Brisbane")
    X = table[["Temperature", "Holiday"]].assign(
        hour=time.dt.hour, weekday=time.dt.weekday, season=time.dt.dayofyear
    )
    day = pd.factorize(time.dt.date)[0]
    y = table.Demand.to_numpy()
    train = time.dt.year == 2013
    test = (time.dt.year == 2014) & (np.bincount(day)[day] == 24)
    model = TreeFlow().fit(X[train], y[train], groups=day[train])
    days = test.sum() // 24
    torch.manual_seed(0)
    effects = (model.group_sd * torch.randn(400, days)).repeat_interleave(24, 1)
    draws = {
        "Independent hours": model(X[test]).sample((400,)),
        "One effect a day": model.within_groups(X[test]).shift(effects).sample(),
    }
    for name, hours in draws.items():
        ends = [
            np.quantile(each, [0.05, 0.95], 0) for each in (hours, hours.view(-1, days, 24).sum(-1))
        ]
        yield {
            "Draws": name,
            "Hours covered": f"{inside(y[test], *ends[0]):.0%}",
            "Daily totals covered": f"{inside(y[test].reshape(days, 24).sum(1), *ends[1]):.0%}",
        }


def effects(read, replicates=30):
    table = read("smoking")
    X = table.drop(columns=["qsmk", "wt82_71"])
    x = np.column_stack([design(X), table.qsmk])
    real = sm.OLS(table.wt82_71.to_numpy(), x).fit()
    found = {"TreeFlow": [], "Least squares": []}
    for seed in range(replicates):
        noise = np.random.default_rng(seed).permutation(real.resid)
        y = x @ np.append(real.params[:-1], 3.4) + noise
        # Effects are estimated before the experts and the flow, which can therefore be tiny.
        model = TreeFlow(CatBoostFeaturizer(trees=1, anchors=False), max_steps=1, seed=seed)
        found["TreeFlow"].append(model.fit(X, y, context=table.qsmk).effects.iloc[0].to_numpy())
        line = sm.OLS(y, x).fit()
        found["Least squares"].append([line.params[-1], line.bse[-1]])
    for name, pairs in found.items():
        estimates, errors = np.transpose(pairs)
        covered = abs(estimates - 3.4) < 1.96 * errors
        yield {
            "Estimator": name,
            "Mean estimate": f"{estimates.mean():.2f}",
            "Its sd": f"{estimates.std(ddof=1):.2f}",
            "Mean standard error": f"{errors.mean():.2f}",
            "95% intervals that cover": f"{covered.sum()} of {replicates}",
        }


def trends(read, replicates=10):
    month = np.arange(216)
    X = pd.DataFrame({"month": month % 12})
    errors, covered = [], []
    for seed in range(replicates):
        mean = 100 + 0.5 * month + 10 * np.sin(month * np.pi / 6)
        y = np.random.default_rng(seed).normal(mean, 4)
        d = TreeFlow().fit(X[:180], y[:180], context=month[:180])(X[180:], month[180:])
        errors.append(np.mean(d.mean.numpy() - mean[180:]) / 4)
        covered.append(inside(y[180:], *d.interval(0.9)))
    bias = f"{np.mean(errors):+.2f} ± {stats.sem(errors):.2f}"
    yield {"Bias, in noise sds": bias, "90% coverage": f"{np.mean(covered):.0%}"}


def costs(X, random):
    claims = random.random(len(X)) < 1 / (1 + np.exp(-2 * X.a - X.b))
    return claims * random.gamma(2, np.exp(X.a + np.sin(2 * X.b)))


MONOTONE = {
    "Additive": (
        constraints.real,
        lambda X, r: r.normal(2 * np.tanh(3 * X.a) + np.sin(3 * X.b) + X.c, 0.7),
    ),
    "Multiplicative, positive": (
        constraints.positive,
        lambda X, r: r.gamma(4, np.exp(X.a + np.sin(2 * X.b))),
    ),
    "Multiplicative, real": (
        constraints.real,
        lambda X, r: r.gamma(4, np.exp(X.a + np.sin(2 * X.b))),
    ),
    "Interacting": (
        constraints.real,
        lambda X, r: r.normal((1 + X.a) * (1.2 + X.b) + np.sin(3 * X.c), 0.7),
    ),
    "Costs with zeros": (constraints.nonnegative, costs),
    "Counts": (COUNTS, lambda X, r: r.poisson(np.exp(np.tanh(2 * X.a) + np.sin(2 * X.b)))),
}


def monotone_change(support, draw, rows, seed):
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.uniform(-1, 1, (rows + 2000, 4)), columns=list("abcd"))
    X["a"] = 0.8 * X.a + 0.2 * X.c
    y = draw(X, random)
    free, constrained = (
        TreeFlow(support=support).fit(X[:rows], y[:rows], monotone=signs)(X[rows:]).crps(y[rows:])
        for signs in (None, {"a": 1})
    )
    return (constrained.mean() / free.mean() - 1).item()


def monotone(read):
    for name, case in MONOTONE.items():
        row = {"Truth": name}
        for rows, seeds in ((150, 2), (2000, 1)):
            change = np.mean([monotone_change(*case, rows, seed) for seed in range(seeds)])
            row[f"{rows:,} rows"] = f"{change:+.1%}"
        yield row


NOISES = {
    "Normal": lambda r, n: r.normal(size=n),
    "Skewed": lambda r, n: (r.gamma(2, size=n) - 2) / 2**0.5,
    "Two-peaked": lambda r, n: r.normal(r.choice([-0.9, 0.9], n), 0.4),
}


def posterior_interval(log_density, grid):
    return np.interp([0.05, 0.95], log_density.softmax(0).cumsum(0), grid + (grid[1] - grid[0]) / 2)


def planted_intervals(noise, seed, rows=300, planted=0.3):
    """The errors of the ends of 90% intervals for a randomised treatment, on the fitted table."""
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (rows, 2))
    treated = random.permutation(rows) % 2 - 0.5
    y = 2 * X[:, 0] + np.sin(2 * X[:, 1]) + planted * treated + noise(random, rows)
    model = TreeFlow(seed=seed).fit(X, y, context=treated)
    grid = torch.linspace(-0.6, 0.6, 241, dtype=torch.float64) + model.effects.estimate.item()
    shifts = grid[:, None] * torch.tensor(treated)
    d = model(X, context=0 * treated)
    normal = stats.norm(d.mean, np.std(y - model(X, context=treated).mean.numpy()))
    densities = d.shift(shifts).log_prob(y), torch.tensor(normal.logpdf(y - shifts.numpy()))
    return [posterior_interval(each.sum(1), grid) - planted for each in densities]


def posteriors(read, tables=50):
    for place, (name, noise) in enumerate(NOISES.items()):
        seeds = range(place * tables, (place + 1) * tables)
        low, high = np.moveaxis([planted_intervals(noise, seed) for seed in seeds], -1, 0)
        covered = ((low < 0) & (high > 0)).sum(0)
        width = (high - low).mean(0)
        yield {
            "Noise": name,
            "TreeFlow covers": f"{covered[0]} of {tables}",
            "A Normal covers": f"{covered[1]} of {tables}",
            "Width over the Normal's": f"{width[0] / width[1]:.2f}",
        }


SECTIONS = {
    each.__name__: each
    for each in (exposures, groups, hierarchies, totals, effects, trends, monotone, posteriors)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds jobs/*.parquet")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}")
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        rows = SECTIONS[section](
            lambda name: pd.read_parquet(options.data / f"jobs/{name}.parquet")
        )
        publish(f"structure: {section}", list(rows))
