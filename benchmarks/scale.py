"""Time and memory on large generated tables: python -m benchmarks.scale"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.publish import publish
from treeflow_dist import TreeFlow

SHAPES = ["50000x20", "500000x20", "5000000x20", "500000x90"]
QUERIES = ["log_prob", "cdf", "icdf", "mean", "mode", "crps"]


def generate(rows, columns, seed):
    """Every column moves the mean, a few jointly; one sets the spread; the noise is skewed."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns), np.float32)
    slopes = np.cos(np.arange(columns), dtype=np.float32) * (2 / columns) ** 0.5
    mean = X @ slopes + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + (X[:, 3] > 0.5)
    truth = stats.gumbel_r(mean, 0.5 * np.exp(np.tanh(X[:, 4]) / 2))
    return X, truth.rvs(random_state=random), truth


def gigabytes(field):
    line = next(
        line
        for line in Path("/proc/self/status").read_text().splitlines()
        if line.startswith(field)
    )
    return int(line.split()[1]) / 2**20


def fit(rows, columns, path):
    X, y = generate(rows, columns, 0)[:2]
    started = time.perf_counter()
    model = TreeFlow().fit(X, y, progress=False)
    seconds = time.perf_counter() - started
    peak = gigabytes("VmHWM")
    model.save(path)
    X, y, truth = generate(50_000, columns, 1)
    gap = truth.logpdf(y).mean() - model(X).log_prob(y).mean()
    return {
        "Rows × columns": f"{rows:,} × {columns}",
        "Fit (s)": f"{seconds:.0f}",
        "Peak memory with the data (GB)": f"{peak:.2f}",
        "NLL above the truth": f"{gap:.3f}",
    }


def query(path, columns, name):
    model = TreeFlow.load(path)
    X, y = generate(1_000_000, columns, 2)[:2]
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before = gigabytes("VmRSS")
    started = time.perf_counter()
    result = getattr(model(X), name)
    if callable(result):
        result(0.9 if name == "icdf" else y)
    return {
        "Query": f"`model(X).{name}`, {columns} columns",
        "Time (s)": f"{time.perf_counter() - started:.1f}",
        "Peak memory above the data (GB)": f"{gigabytes('VmHWM') - before:.2f}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="rows by columns: 50000x20")
    parser.add_argument("--queries", nargs="*", default=QUERIES, help="put to the last model")
    options = parser.parse_args()
    fits = []
    queries = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh,
    ):
        path = Path(folder) / "last.treeflow"
        for shape in options.shapes:
            rows, columns = map(int, shape.split("x"))
            fits.append(fresh.submit(fit, rows, columns, path).result())
            publish("scale", fits)
        for name in options.queries:
            queries.append(fresh.submit(query, path, columns, name).result())
            publish("million", queries)


if __name__ == "__main__":
    main()
