"""Tabulate and plot the accuracy results: python -m benchmarks.report"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks.accuracy import RESULTS
from benchmarks.publish import PAGE, publish
from benchmarks.variants import ABLATIONS

NAMES = {
    "treeflow": "TreeFlow",
    "catboost": "CatBoost",
    "ngboost": "NGBoost",
    "quantile_forest": "quantile-forest",
    "treeffuser": "Treeffuser",
    "paper": "`paper()`",
}
PEERS = list(NAMES)[1:]
NONE = float("nan")
# NLL: the paper's own, the best published, and our goal. Then the paper's best RMSE.
PUBLISHED = pd.DataFrame.from_dict(
    {
        "concrete": (3.02, 2.75, 2.58, 3.97),
        "energy": (0.85, 0.37, 0.10, 0.35),
        "kin8nm": (-1.03, -1.29, -1.34, 0.09),
        "naval": (-5.54, -5.87, -6.30, 0.00),
        "power": (2.65, 2.60, 2.38, 3.35),
        "protein": (2.02, 1.95, 1.82, 3.92),
        "wine": (NONE, NONE, NONE, 0.60),
        "yacht": (0.72, 0.05, -0.40, 0.50),
        "avocado": (-0.47, -0.47, -0.74, 0.1624),
        "bigmart": (-0.08, -0.10, -0.24, 0.2274),
        "diamonds": (-1.94, -1.94, -2.10, 0.0403),
        "diamonds2": (-2.14, -2.14, -2.28, 0.0398),
        "laptop": (-0.74, -0.97, -1.15, 0.0848),
        "pakwheels": (NONE,) * 4,
        "sydney": (-0.66, -0.66, -0.75, 0.1518),
        "parkinsons": (5.26, 5.26, 4.80, NONE),
        "windturbine": (-2.57, -2.57, -3.80, NONE),
        "scm20d": (NONE,) * 4,
    },
    orient="index",
    columns=["paper", "best", "goal", "rmse"],
)
SETS = list(PUBLISHED.index)
results = pd.read_json(RESULTS, lines=True, dtype={"split": int}).set_index("split")


def runs(method, name, timed=False):
    return results[
        (results.method == method) & (results.set == name) & (results.timed | (not timed))
    ]


def number(value, layout):
    return "" if np.isnan(value) else format(value, layout).replace("-", "−")


def spread(values, layout):
    deviation = f" ± {values.std():{layout.replace('4g', '2g')}}" if values.count() > 1 else ""
    return number(values.mean(), layout) + deviation


def paired(method, name, score):
    """A method's scores and ours, on the splits and rows that both were run on."""
    score = "crps_subset" if (method, score) == ("treeffuser", "crps") else score
    theirs, ours = (
        runs(method, name)[score].dropna().align(runs("treeflow", name)[score], join="inner")
    )
    return theirs.mean(), ours.mean(), len(theirs)


def likelihood(name):
    ours, published = runs("treeflow", name), PUBLISHED.loc[name]
    missed = " (missed)" if ours.nll.mean() > published.goal else ""
    row = {
        "Set": name,
        "Splits": len(ours),
        "TreeFlow": spread(ours.nll, ".3f"),
        "Goal": number(published.goal, ".2f") + missed,
    }
    row |= {
        "Best published": number(published.best, ".2f"),
        "The paper": number(published.paper, ".2f"),
    }
    return row | {
        NAMES[peer]: number(runs(peer, name).nll.mean(), ".2f")
        for peer in ("catboost", "ngboost", "paper")
    }


def crps_ratios():
    return pd.DataFrame(
        {
            peer: {name: np.divide(*paired(peer, name, "crps")[:2]) for name in SETS}
            for peer in PEERS
        }
    )


def crps_table(ratios):
    def cell(ratio, splits):
        return (
            ""
            if np.isnan(ratio)
            else f"{'**' * int(ratio < 1)}{ratio:.3f}{'**' * int(ratio < 1)} ({splits})"
        )

    for name in SETS:
        cells = {
            NAMES[peer]: cell(ratios.loc[name, peer], paired(peer, name, "crps")[2])
            for peer in PEERS
        }
        yield {"Set": name, "TreeFlow's CRPS": spread(runs("treeflow", name).crps, ".4g")} | cells
    yield {"Set": "Geometric mean"} | {
        NAMES[peer]: number(np.exp(np.log(ratios[peer]).mean()), ".3f") for peer in PEERS
    }


def points(name):
    ours = runs("treeflow", name)
    row = {
        "Set": name,
        "RMSE": spread(ours.rmse, ".4g"),
        "The paper's best": number(PUBLISHED.rmse[name], "g"),
    }
    row |= {f"RMSE@{k}": number(ours[f"rmse@{k}"].mean(), ".4g") for k in (1, 2)}
    return row | {NAMES[peer]: number(runs(peer, name).rmse.mean(), ".4g") for peer in PEERS}


def by_method(score, layout, timed=False):
    for name in SETS:
        means = {
            NAMES[method]: number(runs(method, name, timed)[score].mean(), layout)
            for method in NAMES
        }
        yield {"Set": name} | means


def ablations():
    names = results[results.method.isin(ABLATIONS)].set.unique()
    for method in ABLATIONS:
        row = {"Variant": method.replace("_", " ")}
        for name in names:
            (nll, our_nll, _), (crps, our_crps, _) = (
                paired(method, name, score) for score in ("nll", "crps")
            )
            row[name] = f"{number(nll - our_nll, '+.3f')} / {number(crps / our_crps - 1, '+.1%')}"
        yield row


def soft_trees():
    for name in SETS:
        if len(cold := runs("neurotree", name)):
            warm = runs("softened", name).nll.reindex(cold.index)
            row = {
                "Set": name,
                "Splits": len(cold),
                "Cold start": spread(cold.nll, ".3f"),
                "`from_catboost`": spread(warm, ".3f"),
            }
            yield row | {
                "Default featurizer": number(paired("neurotree", name, "nll")[1], ".3f"),
                "The paper": number(PUBLISHED.paper[name], ".2f"),
            }


def headline(ratios):
    def total(method, name):
        timed = runs(method, name, timed=True)
        return (
            timed.fit_s
            + timed.predict_s * runs("treeflow", name).test_rows.mean() / timed.test_rows
        ).mean()

    def fit_time(method, name):
        return runs(method, name, timed=True).fit_s.mean()

    nll, best = (
        pd.Series({name: runs("treeflow", name).nll.mean() for name in SETS}),
        ratios.min(axis=1),
    )
    sizes = results[results.method == "treeflow"].groupby("set")[["train_rows", "test_rows"]].max()
    large, sampled = (
        sizes.index[sizes.sum(axis=1) >= 8000],
        results[(results.method == "treeffuser") & results.timed].set.unique(),
    )
    coverage = pd.Series(
        {
            name: runs("treeflow", name).coverage.mean()
            for name in sizes.index[sizes.test_rows >= 500]
        }
    )
    rate = gmean(
        [
            runs("treeffuser", name, timed=True).eval("100 * test_rows / predict_s").mean()
            for name in sampled
        ]
    )
    rated = PUBLISHED.best.count()
    lines = [
        (
            "Sets with NLL below the best published",
            f"{(nll < PUBLISHED.best).sum()} of {rated}",
            "all",
        ),
        ("Sets that reach the NLL goal", f"{(nll <= PUBLISHED.goal).sum()} of {rated}", "all"),
        ("Sets with CRPS below every peer's", f"{(best > 1).sum()} of {len(best)}", "all"),
        ("CRPS below each set's best peer, geometric mean", f"{1 - 1 / gmean(best):.1%}", "5%"),
        ("The same, median", f"{1 - 1 / best.median():.1%}", ""),
        (
            "90% coverage, sets with 500 or more test rows",
            f"{coverage.min():.1%} to {coverage.max():.1%}",
            "88 to 92%",
        ),
        (
            "Fit time over NGBoost's, sets of 8,000 or more rows",
            f"{gmean([fit_time('treeflow', n) / fit_time('ngboost', n) for n in large]):.2f}",
            "0.5",
        ),
        (
            "Fit and CRPS, times faster than Treeffuser",
            f"{gmean([total('treeffuser', n) / total('treeflow', n) for n in sampled]):.1f}",
            "20",
        ),
        ("Treeffuser's draws a second", f"{rate:,.0f}", ""),
    ]
    return pd.DataFrame(lines, columns=["Measure", "Result", "Goal"])


def plot(ratios):
    figure, ax = plt.subplots(figsize=(8, 6), layout="constrained")
    for peer, marker in zip(PEERS, "os^Dx", strict=True):
        ax.scatter(
            ratios[peer].clip(upper=2.5),
            range(len(SETS)),
            marker=marker,
            alpha=0.8,
            label=NAMES[peer].strip("`"),
        )
    ax.axvline(1, color="black", linewidth=1)
    ax.set(
        xscale="log",
        xlabel="peer's CRPS / TreeFlow's (left of the line, the peer wins)",
        ylim=(len(SETS), -1),
    )
    ax.set_xticks([0.8, 1, 1.25, 1.5, 2, 2.5], ["0.8", "1", "1.25", "1.5", "2", "2.5 or more"])
    ax.set_yticks(range(len(SETS)), SETS)
    ax.minorticks_off()
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(PAGE.with_name("crps.png"), dpi=120)


if __name__ == "__main__":
    ratios = crps_ratios()
    publish("headline", headline(ratios))
    publish("nll", map(likelihood, SETS))
    publish("crps", crps_table(ratios))
    publish("rmse", map(points, SETS))
    publish("coverage", by_method("coverage", ".1%"))
    publish("fit", by_method("fit_s", ".1f", timed=True))
    publish("predict", by_method("predict_s", ".2f", timed=True))
    publish("memory", by_method("peak_mb", ",.0f"))
    publish("ablations", ablations())
    publish("soft trees", soft_trees())
    plot(ratios)
