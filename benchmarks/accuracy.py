"""Score methods on public tables. Results already in the output file are not run again.

python -m benchmarks.accuracy --data FOLDER
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.peers import PEERS, SUBSET_ROWS
from benchmarks.protocols import load_split, paper_sets, small_sets, split_count

RESULTS = Path(__file__).parent / "results" / "accuracy.jsonl"
KEY = ["method", "set", "split", "timed"]  # a later record replaces an earlier one with its key
LIBRARIES = {"lightgbmlss": "lightgbmlss.model", "realmlp": "pytabkit"}  # where the names differ


def summarise(forecast, y):
    scores = {
        "crps": forecast["crps"].mean(),
        "crps_subset": forecast["crps"][:SUBSET_ROWS].mean(),
        "rmse": np.sqrt(np.mean((forecast["mean"] - y) ** 2)),
        "coverage": np.mean((forecast["low"] <= y) & (y <= forecast["high"])),
    }
    if "nll" in forecast:
        scores["nll"] = forecast["nll"].mean()
    return {key: float(f"{value:.6g}") for key, value in scores.items()}


def fitter(method):
    if method in PEERS:
        return PEERS[method]
    from benchmarks.variants import VARIANTS  # not every peer's environment can import this

    return VARIANTS[method]


def run(options, method, name, index):
    """Append one record. Returns whether that worked, so that one failure spares the rest."""
    try:
        fit = fitter(method)
        split = load_split(options.data, name, index)
        split = split.holdout() if options.validation else split
        wall = time.perf_counter()
        cpu = time.process_time()
        forecaster = fit(split)
        times = {"fit_s": time.perf_counter() - wall, "fit_cpu_s": time.process_time() - cpu}
        rows = slice(SUBSET_ROWS if method == "treeffuser" else None)
        y = split.y_test[rows]
        scores = summarise(forecaster(split.X_test.iloc[rows], y), y)
    except Exception:
        print(f"{method} failed on {name}:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    record = dict(zip(KEY, (method, name, index, options.timed), strict=True)) | scores
    record |= {key: round(value, 2) for key, value in times.items()}
    record |= {"train_rows": len(split.y), "test_rows": len(y)}
    print(json.dumps(record), flush=True)
    with options.out.open("a") as file:
        file.write(json.dumps(record) + "\n")
    return True


def warm_up(methods):
    """Import the libraries before a clock starts."""
    for method in PEERS.keys() & methods:
        importlib.import_module(LIBRARIES.get(method, method.removesuffix("_no_search")))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of Parquet files")
    add("--methods", nargs="+", default=["treeflow", "neighbours"], help="or `ablations` for all")
    add("--sets", nargs="+", default=["small"], help="`small`, `paper`, or names: small/esl, yacht")
    add("--splits", type=int, default=1, help="run at most this many of each set")
    add("--jobs", type=int, default=os.cpu_count(), help="fits at a time, each on one thread")
    add("--timed", action="store_true", help="one fit at a time on every core, for its wall time")
    add("--again", action="store_true", help="replace earlier results")
    add("--validation", action="store_true", help="leave the test rows unseen")
    add("--out", type=Path, default=RESULTS)
    options = parser.parse_args()
    if options.validation and options.out == RESULTS:
        parser.error("--validation needs an --out of its own")
    if "ablations" in options.methods:
        from benchmarks.variants import ABLATIONS

        options.methods = [name for name in options.methods if name != "ablations"] + [*ABLATIONS]
    suites = {"small": small_sets, "paper": paper_sets}
    options.sets = [
        name
        for each in options.sets
        for name in (suites[each](options.data) if each in suites else [each])
    ]
    return options


def main():
    options = parse_options()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.touch()
    records = [] if options.again else map(json.loads, options.out.read_text().splitlines())
    done = {tuple(record[key] for key in KEY) for record in records}
    counts = {name: split_count(options.data, name) for name in options.sets}
    tasks = [
        (method, name, index)
        for index, name, method in product(range(options.splits), options.sets, options.methods)
        if index < counts[name] and (method, name, index, options.timed) not in done
    ]
    threads = str(os.cpu_count() if options.timed else 1)
    for library in ("OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = threads  # read by the workers as they start
    workers = 1 if options.timed else options.jobs
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawn, warm_up, (options.methods,)) as pool:
        futures = [pool.submit(run, options, *task) for task in tasks]
        try:
            failed = sum(not future.result() for future in futures)
        finally:
            pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"{failed} of {len(tasks)} runs failed.")


if __name__ == "__main__":
    main()
