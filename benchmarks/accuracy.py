"""Score methods on the paper's data sets. Results already in the output file are not run again.

python -m benchmarks.accuracy --data FOLDER
"""

import argparse
import json
import multiprocessing
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.peers import PEERS, SUBSET_ROWS
from benchmarks.protocols import catalogue, load_split, split_count

RESULTS = Path(__file__).parent / "results" / "accuracy.jsonl"


def summarise(forecast, y):
    scores = {
        "crps": forecast["crps"].mean(),
        "crps_subset": forecast["crps"][:SUBSET_ROWS].mean(),
        "rmse": np.sqrt(np.mean((forecast["mean"] - y) ** 2)),
        "coverage": np.mean((forecast["low"] <= y) & (y <= forecast["high"])),
    }
    if "nll" in forecast:
        scores["nll"] = forecast["nll"].mean()
    if "modes" in forecast:
        for k in (1, 2):
            nearest = np.nanmin((forecast["modes"][:k] - y) ** 2, axis=0)
            scores[f"rmse@{k}"] = np.sqrt(nearest.mean())
    return {key: float(f"{value:.6g}") for key, value in scores.items()}


def run(options, method, name, indexes):
    if method in PEERS:
        fit = PEERS[method]
    else:
        from benchmarks.variants import VARIANTS

        fit = VARIANTS[method]
    for index in indexes:
        split = load_split(options.data, name, index)
        split = split.holdout() if options.validation else split
        rows = slice(SUBSET_ROWS if method == "treeffuser" else None)
        started = time.perf_counter()
        forecaster = fit(split)
        fitted = time.perf_counter()
        forecast = forecaster(split.X_test.iloc[rows], split.y_test[rows])
        predict_s = forecast.pop("seconds", time.perf_counter() - fitted)
        record = {"method": method, "set": name, "split": index}
        record |= summarise(forecast, split.y_test[rows]) | {
            "fit_s": round(fitted - started, 2),
            "predict_s": round(predict_s, 4),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            "timed": not options.untimed,
            "train_rows": len(split.y),
            "test_rows": len(split.y_test[rows]),
        }
        print(json.dumps(record), flush=True)
        with options.out.open("a") as file:
            print(json.dumps(record), file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of Parquet files")
    parser.add_argument("--methods", nargs="+", default=["treeflow", *list(PEERS)[:-1]])
    parser.add_argument("--sets", nargs="+", help="default: all")
    parser.add_argument("--splits", type=int, default=20, help="run at most this many per set")
    parser.add_argument("--validation", action="store_true", help="leave the test rows unseen")
    parser.add_argument("--untimed", action="store_true", help="other work shares the machine")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    if options.validation and options.out == RESULTS:
        parser.error("--validation needs an --out of its own")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()
    records = map(json.loads, options.out.read_text().splitlines())
    done = {(record["method"], record["set"], record["split"]) for record in records}
    entries = catalogue(options.data)
    for name in options.sets or [n for n in entries if entries[n]["group"] != "neurotree"]:
        count = min(options.splits, split_count(options.data, name))
        for method in options.methods:
            if indexes := [i for i in range(count) if (method, name, i) not in done]:
                # A process each, so that peak memory belongs to one method and one set.
                worker = multiprocessing.Process(target=run, args=(options, method, name, indexes))
                worker.start()
                worker.join()


if __name__ == "__main__":
    main()
