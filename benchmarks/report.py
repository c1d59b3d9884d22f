"""Tabulate and plot the accuracy results: python -m benchmarks.report --data FOLDER"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.accuracy import KEY, RESULTS
from benchmarks.protocols import paper_sets
from benchmarks.publish import PAGE, publish
from benchmarks.variants import ABLATIONS

OURS = {"treeflow": "TreeFlow", "neighbours": "With neighbours"}
PEERS = {
    "realmlp": "RealMLP",
    "catboost": "CatBoost",
    "ngboost": "NGBoost",
    "catboost_no_search": "CatBoost, no search",
    "ngboost_no_search": "NGBoost, no search",
    "quantile_forest": "quantile-forest",
    "lightgbm": "LightGBM",
    "lightgbmlss": "LightGBMLSS",
    "treeffuser": "Treeffuser",
}
NAMES = OURS | PEERS | {"released": "TreeFlow 0.1", "neurotree": "`NeuroTreeFeaturizer`"}
# Mean NLL over all splits: the TreeFlow paper's own, and the best in it or in later work.
PUBLISHED = {
    "concrete": (3.02, 2.75),
    "energy": (0.85, 0.37),
    "kin8nm": (-1.03, -1.29),
    "naval": (-5.54, -5.87),
    "power": (2.65, 2.60),
    "protein": (2.02, 1.95),
    "yacht": (0.72, 0.05),
    "avocado": (-0.47, -0.47),
    "bigmart": (-0.08, -0.10),
    "diamonds": (-1.94, -1.94),
    "diamonds2": (-2.14, -2.14),
    "laptop": (-0.74, -0.97),
    "sydney": (-0.66, -0.66),
    "parkinsons": (5.26, 5.26),
    "windturbine": (-2.57, -2.57),
}


class Results:
    def __init__(self, path):
        records = pd.read_json(path, lines=True, dtype={"split": int}, precise_float=True)
        self.records = records.drop_duplicates(KEY, keep="last")

    def table(self, score, small, timed=False):
        """One score, with a row for each set and split, and a column for every known method."""
        records = self.records.reindex(columns=[*KEY, score])
        chosen = records[(records.set.str.startswith("small/") == small) & (records.timed == timed)]
        table = chosen.pivot(index=["set", "split"], columns="method", values=score)
        return table.reindex(columns=[*NAMES, *ABLATIONS]).astype(float)


def number(value, layout):
    return "" if np.isnan(value) else format(value, layout).replace("-", "−")


def geometric_mean(values):
    return np.exp(np.log(values).mean())


def small_crps(results, data):
    """CRPS by table and method. Two columns come from the data folder, which has all tables."""
    crps = results.table("crps", small=True).droplevel("split")
    listed = pd.read_csv(data / "small" / "crps.csv", index_col="table").add_prefix("small/", 0)
    return crps.reindex(listed.index).assign(realmlp=listed.realmlp, released=listed.released)


def fit_times(results, score, timed):
    """Each method's geometric mean, over the tables that all of them were timed on."""
    times = results.table(score, small=True, timed=timed)[[*OURS, *PEERS]].dropna(axis=1, how="all")
    return geometric_mean(times.dropna()).reindex(NAMES)


def small_summary(results, crps):
    relative = geometric_mean(crps.div(crps.realmlp, axis=0))
    coverage = results.table("coverage", small=True)
    cpu = fit_times(results, "fit_cpu_s", timed=False)
    wall = fit_times(results, "fit_s", timed=True)
    for method in relative[list(NAMES)].dropna().sort_values().index:
        pairs = crps[[method, "treeflow"]].dropna().to_numpy()
        wins = f"{(pairs[:, 1] < pairs[:, 0]).sum()} of {len(pairs)}"
        complete = coverage[method].count() == crps[method].count()
        row = {
            "Method": NAMES[method],
            "Tables": crps[method].count(),
            "Relative CRPS": f"{relative[method]:.3f}",
            "TreeFlow's is lower on": wins if len(pairs) and method != "treeflow" else "",
            "90% coverage": number(coverage[method].mean(), ".1%") if complete else "",
            "Fit (CPU s)": number(cpu[method], ".1f"),
        }
        yield row | ({"Fit (wall s)": number(wall[method], ".1f")} if wall.count() else {})


def small_tables(crps):
    shown = crps[[*OURS, *PEERS]].dropna(axis=1, how="all")
    for name, row in shown.iterrows():
        ratios = row.drop("realmlp") / row.realmlp
        cells = {NAMES[method]: number(ratio, ".2f") for method, ratio in ratios.items()}
        yield {"Table": name.removeprefix("small/"), "RealMLP's CRPS": f"{row.realmlp:.4g}"} | cells


def realmlp_check(results, crps):
    here = results.table("crps", small=True).droplevel("split").realmlp.dropna()
    for name, score in here.items():
        listed = crps.realmlp[name]
        yield {
            "Table": name.removeprefix("small/"),
            "Here": f"{score:.4g}",
            "Listed": f"{listed:.4g}",
        }


def ablations(results):
    crps = results.table("crps", small=True)
    nll = results.table("nll", small=True)
    for method in list(ABLATIONS)[1:]:
        ratios = (crps[method] / crps.every_part).dropna()
        if len(ratios):
            yield {
                "Variant": method.replace("_", " ").capitalize(),
                "CRPS": number(geometric_mean(ratios) - 1, "+.1%"),
                "NLL": number((nll[method] - nll.every_part).mean(), "+.3f"),
                "Worse CRPS on": f"{(ratios > 1).sum()} of {len(ratios)} tables",
            }


def paper_nll(results, names):
    nll = results.table("nll", small=False)
    for name in names:
        if name in PUBLISHED and name in nll.index:
            runs = nll.loc[name].dropna(subset="treeflow")
            if len(runs):
                own, best = PUBLISHED[name]
                row = {"Set": name, "Splits": len(runs)}
                row |= {OURS[key]: number(runs[key].mean(skipna=False), ".2f") for key in OURS}
                yield row | {"Best published": number(best, ".2f"), "The paper": number(own, ".2f")}


def paper_crps(results, names):
    """Each method's CRPS over the defaults', on the splits and rows that both were run on."""
    crps = results.table("crps", small=False)
    subset = results.table("crps_subset", small=False)
    methods = [method for method in [*OURS, *PEERS][1:] if crps[method].count()]
    for name in names:
        if name not in crps.index or not crps.loc[name].treeflow.count():
            continue
        ours = crps.loc[name].treeflow
        row = {"Set": name, "Splits": ours.count(), "TreeFlow's CRPS": f"{ours.mean():.4g}"}
        for method in methods:
            scores = subset if method == "treeffuser" else crps
            pairs = scores.loc[name][[method, "treeflow"]].dropna()
            fewer = f" ({len(pairs)})" if 0 < len(pairs) < ours.count() else ""
            ratio = pairs[method].mean() / pairs.treeflow.mean()
            row[NAMES[method]] = number(ratio, ".2f") + fewer
        yield row


def plot(results, crps):
    relative = geometric_mean(crps.div(crps.realmlp, axis=0))
    seconds = fit_times(results, "fit_cpu_s", timed=False).dropna()
    figure, ax = plt.subplots(figsize=(7, 4), layout="constrained")
    for method, time in seconds.items():
        point = (time, relative[method])
        colour = "teal" if method in OURS else "0.35"
        ax.scatter(*point, color=colour, s=45)
        offset = (7, -10) if method == "neighbours" else (7, 2)
        ax.annotate(NAMES[method], point, offset, textcoords="offset points", color=colour)
    ax.set(xscale="log", xlabel="CPU seconds to fit", ylabel="CRPS relative to RealMLP's")
    ax.set_xlim(seconds.min() / 1.4, seconds.max() * 2.2)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.margins(y=0.1)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_name("crps.png"), dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of Parquet files")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    results = Results(options.results)
    crps = small_crps(results, options.data)
    names = paper_sets(options.data)
    publish("small", small_summary(results, crps))
    publish("small tables", small_tables(crps))
    publish("realmlp", realmlp_check(results, crps))
    publish("ablations", ablations(results))
    publish("nll", paper_nll(results, names))
    publish("crps", paper_crps(results, names))
    plot(results, crps)


if __name__ == "__main__":
    main()
