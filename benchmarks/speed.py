"""Time each part beside its nearest alternative: python -m benchmarks.speed [section ...]"""

import sys
import time
from functools import cache
from statistics import median

import properscoring
import pyro
import pyro.distributions as dist
import torch
import zuko
from plotnine.data import diamonds
from torch import nn

from benchmarks.publish import publish
from treeflow_dist import ExactFlow, NeuroTree, TreeFlow, scoring
from treeflow_dist.data.frames import read_frame
from treeflow_dist.experts import boosters
from treeflow_dist.experts.tree_inputs import TreeInputs
from treeflow_dist.numerics import normal


def seconds(job):
    """The median of at least three runs, after one to warm up."""
    job()
    times = []
    while len(times) < 3 or sum(times) < 1:
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return median(times)


def versus(job, ours, other_name, other, goal):
    ours, other = seconds(ours), seconds(other)
    ratio = f"{other / ours:,.1f}× faster" if ours < other else f"{ours / other:.2f}× its time"
    return {
        "Job": job,
        "Ours (ms)": f"{ours * 1e3:,.2f}",
        "Against": other_name,
        "Its time (ms)": f"{other * 1e3:,.2f}",
        "Ratio": ratio,
        "Goal": goal,
    }


def flows():
    context = torch.randn(10_000, 64)
    y = 2 * torch.randint(2, (10_000,)) - 1 + context[:, 0] / 2 + 0.3 * torch.randn(10_000)
    exact, cnf, one = ExactFlow(1, 64), zuko.flows.CNF(1, 64), torch.ones(1)

    def exact_log_prob(rows):
        z, log_det = exact(context[None, :rows], one).to_normal(y[:rows])
        return normal.log_density(z) + log_det

    def cnf_log_prob(rows):
        return cnf(context[:rows]).log_prob(y[:rows, None])

    def trained(flow, log_prob):
        optimizer = torch.optim.Adam(flow.parameters(), 3e-3, fused=True)
        for _ in range(100):
            optimizer.zero_grad()
            (-log_prob(512).mean()).backward()
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0  # the timed steps must not move the weights
        return lambda: (optimizer.zero_grad(), (-log_prob(512).mean()).backward(), optimizer.step())

    name = "`zuko.flows.CNF(1, 64)`"
    yield versus(
        "Training step, 512 rows",
        trained(exact, exact_log_prob),
        name,
        trained(cnf, cnf_log_prob),
        "150×",
    )
    with torch.no_grad():
        yield versus(
            "`log_prob`, 10,000 rows",
            lambda: exact_log_prob(10_000),
            name,
            lambda: cnf_log_prob(10_000),
            "400×",
        )
        yield versus(
            "100 × 1,000 draws",
            lambda: exact(context[None, :1000], one).from_normal(torch.randn(100, 1000)),
            name,
            lambda: cnf(context[:1000]).sample((100,)),
            "1,000×",
        )


@cache
def priced(**options):
    table = diamonds.sample(frac=1, random_state=0)
    X, y = table.drop(columns="price"), torch.tensor(table.price.to_numpy()).double().log10()
    return TreeFlow(**options).fit(X[:8000], y[:8000], progress=False), X[8000:], y[8000:]


def prediction():
    model, X, y = priced()
    rows = torch.randint(len(y), (100_000,))
    many, observed, trees = X.iloc[rows], y[rows], model.featurizer
    inputs = TreeInputs(model._state.schema.encode(read_frame(many)), trees.scaler, trees.effects)
    matrices = [inputs.matrix(fold) for fold in trees.serving]

    def trees_alone():
        pools = list(map(boosters.pool, matrices))
        boosters.leaves(trees.forest, pools[-1])
        return [
            booster.predict(pool)
            for booster, pool in zip(trees.anchors.boosters, pools, strict=True)
        ]

    yield versus(
        "`model(X).log_prob(y)`, 100,000 rows",
        lambda: model(many).log_prob(observed),
        "its trees alone",
        trees_alone,
        "3× its time",
    )
    row = X[:1]
    yield {
        "Job": "The same, one row",
        "Ours (ms)": f"{seconds(lambda: model(row).log_prob(y[:1])) * 1e3:.2f}",
        "Goal": "2 ms",
    }
    d, y = model(X[:10_000]), y[:10_000]
    for name, job in {
        "crps": lambda: d.crps(y),
        "mean": lambda: d.mean,
        "mode": lambda: d.mode,
        "icdf": lambda: d.icdf(0.9),
    }.items():
        yield versus(
            f"`{name}`, 10,000 rows", job, "1,000 draws a row", lambda: d.sample((1000,)), "faster"
        )


def likelihood():
    def jobs(predict, y):
        def program():
            shift = pyro.sample("shift", dist.Normal(0.0, 1.0))
            with pyro.plate("rows", 1000):
                pyro.sample("y", predict(shift), obs=y)

        pyro.clear_param_store()
        guide = pyro.infer.autoguide.AutoNormal(
            program, init_loc_fn=pyro.infer.autoguide.init_to_mean, init_scale=0.01
        )
        svi = pyro.infer.SVI(program, guide, pyro.optim.Adam({"lr": 0.0}), pyro.infer.Trace_ELBO())
        potential = pyro.infer.mcmc.util.initialize_model(program)[1]
        return svi.step, lambda: pyro.ops.integrator.potential_grad(
            potential, {"shift": torch.tensor(0.01)}
        )

    (model, X, y), (cnf, _, _) = priced(), priced(flow=zuko.flows.CNF, max_steps=100)
    d, y = model(X[:1000]), y[:1000]
    ours, mean = jobs(d.affine, y), d.mean
    for name, predict, goal in (
        ("a zuko CNF", cnf(X[:1000]).affine, "100×"),
        ("`StudentT`", lambda shift: dist.StudentT(5.0, mean + shift, 0.04), ""),
    ):
        for job, mine, other in zip(
            ("SVI step", "NUTS gradient"), ours, jobs(predict, y), strict=True
        ):
            yield versus(f"{job}, 1,000 rows", mine, name, other, goal)


def layers():
    x, dense = (
        torch.randn(2048, 32),
        nn.Sequential(nn.Linear(32, 960), nn.Sigmoid(), nn.Linear(960, 16)),
    )
    ours, other = (
        lambda layer=layer: layer(x).square().sum().backward()
        for layer in (NeuroTree(32, 16, 4, 64), dense)
    )
    yield versus(
        "`NeuroTree(32, 16, 4, 64)`, 2,048 rows, forward and backward",
        ours,
        "a dense pair with 960 units",
        other,
        "1.5× its time",
    )


def scores():
    samples, y = torch.randn(1000, 10_000).double().numpy(), torch.randn(10_000).double().numpy()
    members = samples.T.copy()  # each library gets its own layout
    yield versus(
        "CRPS of 10,000 × 1,000 samples",
        lambda: scoring.crps(samples, y),
        "properscoring with numba",
        lambda: properscoring.crps_ensemble(y, members),
        "as fast",
    )


if __name__ == "__main__":
    for section in sys.argv[1:] or ["flows", "prediction", "likelihood", "layers", "scores"]:
        torch.manual_seed(0)
        publish(section, list(globals()[section]()))
