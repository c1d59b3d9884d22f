"""Time and memory on large generated tables: python -m benchmarks.scale"""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.publish import publish
from treeflow_dist import TreeFlow

SHAPES = [(50_000, 20), (500_000, 20), (5_000_000, 20), (500_000, 90)]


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
    seconds, peak = time.perf_counter() - started, gigabytes("VmHWM")
    model.save(path)
    X, y, truth = generate(50_000, columns, 1)
    gap = truth.logpdf(y).mean() - model(X).log_prob(y).mean()
    return {
        "Rows × columns": f"{rows:,} × {columns}",
        "Fit (s)": f"{seconds:.0f}",
        "Peak memory with the data (GB)": f"{peak:.2f}",
        "NLL above the truth": f"{gap:.3f}",
    }


def query(path, name):
    model = TreeFlow.load(path)
    X, y = generate(1_000_000, 90, 2)[:2]
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before, started = gigabytes("VmRSS"), time.perf_counter()
    result = getattr(model(X), name)
    if callable(result):
        result(0.9 if name == "icdf" else y)
    return {
        "Query": f"`model(X).{name}`",
        "Time (s)": f"{time.perf_counter() - started:.1f}",
        "Peak memory above the data (GB)": f"{gigabytes('VmHWM') - before:.2f}",
    }


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh,
    ):
        path, fits, queries = Path(folder) / "last.treeflow", [], []
        for shape in SHAPES:
            fits.append(fresh.submit(fit, *shape, path).result())
            publish("scale", fits)
        for name in ("log_prob", "cdf", "icdf", "mean", "mode", "crps"):
            queries.append(fresh.submit(query, path, name).result())
            publish("million", queries)
