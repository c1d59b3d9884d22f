"""Several processes, Dask and CUDA."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster
from problems import VARIANTS, fitted, nll, quick, sloped, sloped_model
from torch.testing import assert_close

from treeflow_dist import TreeFlow
from treeflow_dist.nn.soap import Soap

X, Y, _ = sloped(3000, seed=1)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

RANK_PROGRAM = """
import os, sys
sys.path.insert(0, sys.argv[1])
from problems import TreeFlow, sloped
rank = int(os.environ["RANK"])
X, y, _ = sloped(1500)
mine = (X[:, 0] > 0.2) == rank  # unequal shards, and neither is like the whole
model = TreeFlow().fit(X[mine], y[mine])
model.featurize(X[mine], cross_fitted=True)
model.save(f"rank{rank}")
"""


def test_two_ranks_end_with_one_model_as_good_as_a_single_process(tmp_path):
    (tmp_path / "program.py").write_text(RANK_PROGRAM)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [sys.executable, *launcher, "program.py", Path(__file__).parent],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    first, second = (TreeFlow.load(tmp_path / f"rank{rank}") for rank in range(2))
    assert torch.equal(first(X).log_prob(Y), second(X).log_prob(Y))
    assert nll(first, X, Y) == pytest.approx(nll(sloped_model(), X, Y), abs=0.02)


def test_scoring_parquet_partitions_on_a_dask_cluster(tmp_path):
    table = pd.DataFrame(X, columns=list("abc")).assign(y=Y, town=np.where(Y > 0, "Oslo", "Lima"))
    model = quick().fit(table.drop(columns="y")[:300], Y[:300])
    dd.from_pandas(table, npartitions=3).to_parquet(tmp_path)

    def score(part, model):
        return pd.Series(model(part).crps(part.y), part.index, name="crps")

    cluster = LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster):
        scores = (
            dd.read_parquet(tmp_path).map_partitions(score, model, meta=("crps", float)).compute()
        )
    np.testing.assert_allclose(scores, model(table).crps(Y), rtol=1e-4)


@pytest.mark.parametrize("name", ["default", "tied", "positive", "zeros", "counts", "neurotree"])
def test_queries_never_read_a_value_back(name):
    """Meta tensors hold no data, so a query that would wait for a GPU fails on them."""
    model, rows = fitted(name)
    features = model.featurize(rows)
    d = copy.deepcopy(model).to("meta")(features)
    y = torch.empty(4, device="meta")
    results = d.log_prob(y), d.cdf(y), d.icdf(y), d.crps(y), d.mean, d.mode, d.entropy(), d.sample()
    assert all(result.is_meta and result.shape == (4,) for result in results)


def test_a_training_step_never_reads_a_value_back():
    model = copy.deepcopy(sloped_model())
    features = model.featurize(X[:50])
    model.to("meta").train().requires_grad_()
    optimizer = Soap(model.parameters(), weight_decay=0.1)
    for _ in range(2):  # the second step renews the optimiser's bases
        model(features).log_prob(torch.empty(50, device="meta")).mean().backward()
        assert all(weight.grad.is_meta for weight in model.parameters())
        optimizer.step()


@needs_cuda
@pytest.mark.parametrize("name", VARIANTS)
def test_cuda_agrees_with_the_cpu(name):
    model, rows = fitted(name)
    cpu, cuda = model(rows), copy.deepcopy(model).to("cuda")(rows)
    y = cpu.icdf(0.4)
    for query in ("log_prob", "cdf", "crps"):
        assert_close(getattr(cuda, query)(y).cpu(), getattr(cpu, query)(y), atol=5e-3, rtol=5e-3)


@needs_cuda
def test_fitting_on_cuda():
    model = TreeFlow().fit(*sloped(1500)[:2], device="cuda")
    assert model(X).mean.is_cuda
    assert nll(model, X, Y) == pytest.approx(nll(sloped_model(), X, Y), abs=0.02)


def test_the_defaults_do_not_import_torchs_compiler():
    script = (
        "import sys, torch, treeflow_dist; x = torch.randn(100, 2);"
        "treeflow_dist.TreeFlow(max_steps=2).fit(x, x.sum(1))(x).mean;"
        "assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
