"""Targets with awkward tails, and rows unlike the fitted ones.

A case is a function from the data folder and a seed to a `Split`.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.protocols import Split, load_split


def divided(X, y, is_test, seed):
    text = list(X.select_dtypes(exclude=["number", "bool", "datetime"]))
    is_test = np.asarray(is_test)
    return Split(X[~is_test], y[~is_test], X[is_test], y[is_test], text, seed)


def generated(draw, rows=2000, test_rows=10_000):
    """`draw` makes the targets from three standard normal columns and a generator."""

    def case(data, seed):
        random = np.random.default_rng(seed)
        X = pd.DataFrame(random.normal(size=(rows + test_rows, 3)), columns=["x0", "x1", "x2"])
        return divided(X, np.asarray(draw(X, random)), X.index >= rows, seed)

    return case


def noisy(X, random):
    return random.normal(X.x0)


def rare_shift(X, random):
    return noisy(X, random) + 100 * (random.random(len(X)) < 0.01)


def pareto(shape):
    return lambda X, random: np.exp(X.x0 / 2) * (1 + random.pareto(shape, len(X)))


def log_normal(sd):
    return lambda X, random: random.lognormal(X.x0 / 2, sd)


def subgroup(data, seed):
    """Tested on the 3% of the rows that have a surcharge."""
    split = generated(lambda X, random: noisy(X, random) + 1000 * (X.x1 > 1.88))(data, seed)
    inside = split.X_test.x1 > 1.88
    return replace(split, X_test=split.X_test[inside], y_test=split.y_test[inside])


def claims(data, seed):
    """Seeds 0 and 1 swap the two halves."""
    X = pd.read_parquet(data / "jobs" / "claim_sizes.parquet")
    y = X.pop("ClaimAmount").to_numpy()
    half = np.random.default_rng(seed // 2).permutation(len(y)) % 2
    return divided(X, y, half == seed % 2, seed)


def small(name):
    return lambda data, seed: load_split(data, f"small/{name}", seed)


def whole(data, name):
    X = pd.read_parquet(data / "small" / f"{name}.parquet").drop(columns="is_test")
    return X, X.pop("target").to_numpy(float)


def blank(name, column):
    def case(data, seed):
        split = small(name)(data, seed)
        return replace(split, X_test=split.X_test.assign(**{column: np.nan}))

    return case


def top_tenth(name, column):
    def case(data, seed):
        X, y = whole(data, name)
        return divided(X, y, X[column] > X[column].quantile(0.9), seed)

    return case


def a_third(labels, seed):
    """A mask of the rows that have a third of the labels, and another third for each seed."""
    codes = pd.factorize(labels)[0]
    return np.random.default_rng(0).permutation(codes.max() + 1)[codes] % 3 == seed % 3


def new_occupations(data, seed):
    X, y = whole(data, "socmob")
    # The other count would stand in for the occupation.
    X = X.drop(columns="counts_for_sons_first_occupation")
    return divided(X, y, a_third(X.sons_occupation, seed), seed)


def new_wings(data, seed):
    """The rows of one wing at one angle share their angle, chord and thickness."""
    X, y = whole(data, "airfoil")
    return divided(
        X, y, a_third(X.groupby(["chord_length", "angle_of_attack"]).ngroup(), seed), seed
    )


def new_schools(data, seed):
    X = pd.read_parquet(data / "jobs" / "exam.parquet").drop(columns="student")
    y = X.pop("normexam").to_numpy()
    school = X.pop("school")
    return divided(X, y, a_third(school, seed), seed)


def next_month(data, seed):
    """1,500 half hours from the 7,500 before. Each seed ends 9,000 earlier."""
    X = pd.read_parquet(data / "jobs" / "electricity.parquet")
    X = X.iloc[len(X) - 9000 * (seed + 1) :].head(9000).reset_index(drop=True)
    y = X.pop("Demand").to_numpy()
    local = pd.to_datetime(X.Time, utc=True).dt.tz_convert("Australia/Melbourne").dt
    return divided(X.assign(hour=local.hour, weekday=local.weekday), y, X.index >= 7500, seed)


def copied(name, rows, times):
    def case(data, seed):
        split = small(name)(data, seed)
        kept = np.arange(rows).repeat(times)
        return replace(split, X=split.X.iloc[kept], y=split.y[kept])

    return case


# Each section's cases, with their numbers of seeds.
SECTIONS = {
    "tails": {
        "1% of rows shifted by 100": (generated(rare_shift), 3),
        "Pareto, shape 1.5": (generated(pareto(1.5)), 3),
        "Pareto, shape 2.5": (generated(pareto(2.5)), 3),
        "Log-normal, σ 1": (generated(log_normal(1)), 3),
        "Log-normal, σ 2": (generated(log_normal(2)), 3),
        "`claim_sizes`": (claims, 2),
    },
    "targets": {
        "A subgroup shifted by 1,000": (subgroup, 3),
        "20 rows": (generated(noisy, 20, 1000), 8),
        "Ties: `pol`": (small("pol"), 1),
        "Ties: `socmob`": (small("socmob"), 1),
        "Ties: `esl`": (small("esl"), 1),
    },
    "rows": {
        "Blank: `california`'s income": (blank("california", "MedInc"), 1),
        "Blank: `airfoil`'s frequency": (blank("airfoil", "frequency"), 1),
        "Unseen level: `socmob`'s occupations": (new_occupations, 3),
        "Past the range: `airfoil`'s frequency": (top_tenth("airfoil", "frequency"), 1),
        "Past the range: `diamonds`' carats": (top_tenth("diamonds", "carat"), 1),
        "Later times: `electricity`": (next_month, 3),
        "New groups: `airfoil`'s wings": (new_wings, 3),
        "New groups: `exam`'s schools": (new_schools, 1),
        "Five copies of 300 rows: `california`": (copied("california", 300, 5), 1),
    },
}
