# %% [markdown]
# # Noise, ignorance and noisy features
#
# A wide prediction can mean two things. The outcome may be random (*aleatoric* uncertainty), or the
# model may not know enough (*epistemic* uncertainty). **Would more data help?** Only in the second
# case.
#
# Our data get noisier towards the right, and have a gap on the left.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch

from treeflow_dist import NeuroTreeFeaturizer, TreeFlow, calibration, plots

STEPS = 10 if "QUICK" in os.environ else 300
random = np.random.default_rng(0)


def observe(rows):
    x = random.uniform(-3, 3, rows)
    x = x[(np.abs(x + 1.2) > 0.8) | (random.random(rows) < 0.03)]
    return x, random.normal(np.sin(2 * x), 0.1 + 0.08 * (x + 3))


# %% [markdown]
# A TreeFlow is an ensemble of five members, each fitted without a fifth of the rows. The spread
# that they agree on is aleatoric. Their disagreement about the mean is epistemic.

# %%
along = np.linspace(-2.9, 2.9, 200)
figure, axes = plt.subplots(2, 2, figsize=(10, 6), sharex=True, sharey="row", layout="constrained")
for (top, bottom), rows in zip(axes.T, (200, 4000), strict=True):
    x, y = observe(rows)
    model = TreeFlow().fit(x, y)
    plots.fan(along, model(along), levels=[0.9], ax=top).set_title(f"{len(x)} rows")
    top.scatter(x, y, s=3, color="0.2", alpha=0.4)
    for name, variance in calibration.split_uncertainty(model.members(along))._asdict().items():
        bottom.plot(along, variance.sqrt(), label=name)
    bottom.set(xlabel="x", ylabel="standard deviation")
    bottom.legend(frameon=False)
plt.show()

# %% [markdown]
# More rows leave the noise where it was, and shrink the disagreement. What remains of it is largest
# in the gap. Treat this split as a heuristic: the members share most of their rows, so it
# understates what is unknown, and outside the data's range they can all be wrong together.
#
# ## A third source: the feature itself
#
# A cheap thermometer says that a batch of dough proved at 26 °C, give or take 4. The loaves rose
# poorly. **What was the temperature really?** Answering means running the model backwards, which
# needs a gradient with respect to a feature. Hard trees have none, so we use differentiable ones.

# %%
temperature, hours = random.uniform(10, 36, 3000), random.uniform(1, 3, 3000)
rise = random.normal(hours * 0.5 / (1 + np.exp((24 - temperature) / 3)), 0.08)
bakery = TreeFlow(NeuroTreeFeaturizer(trees=8)).fit(np.c_[temperature, hours], rise)

loaves = torch.tensor([0.30, 0.21, 0.26, 0.35])  # after two hours, at what was really 21 °C


def batch():
    true_temperature = pyro.sample("temperature", dist.Uniform(10.0, 36.0))
    pyro.sample("thermometer", dist.Normal(true_temperature, 4.0), obs=torch.tensor(26.0))
    expected = bakery(torch.stack([true_temperature, torch.tensor(2.0)]))
    with pyro.plate("loaves", len(loaves)):
        pyro.sample("rise", expected, obs=loaves)


pyro.set_rng_seed(0)
mcmc = pyro.infer.MCMC(
    pyro.infer.NUTS(batch, max_tree_depth=4), STEPS, STEPS // 3, disable_progbar=True
)
mcmc.run()

ax = plots.density(dist.Normal(26.0, 4.0), labels=["the thermometer alone"])
plots.density(mcmc.get_samples()["temperature"], 21.0, labels=["with the loaves"], ax=ax)
ax.set_xlabel("temperature (°C)")
plt.show()

# %% [markdown]
# **To take away:** ask where the width comes from before you act on it. Noise calls for better
# features, ignorance for more rows, and a doubtful feature for a prior on it.
