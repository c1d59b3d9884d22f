# %% [markdown]
# # TreeFlow as a Pyro likelihood
#
# You have a good model of diamond prices. Eight new dealers each show you a handful of stones.
# **Who is expensive, and how sure can you be?** So few rows cannot train a model, but they can
# adjust one. The stones and prices are real; we plant the dealers' markups, so that we can check
# the answer.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from plotnine.data import diamonds
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide

from treeflow_dist import TreeFlow, plots

STEPS = 10 if "QUICK" in os.environ else 300
pyro.set_rng_seed(0)

stones = diamonds.sample(5000, random_state=0)
X, y = stones[["carat", "cut", "color", "clarity"]], torch.tensor(np.log(stones.price.to_numpy()))
model = TreeFlow().fit(X[:4000], y[:4000])

sizes = torch.tensor([2, 2, 3, 5, 8, 12, 20, 40])
dealer = torch.arange(8).repeat_interleave(sizes)
planted = 0.08 * torch.randn(8)
new = slice(4000, 4000 + len(dealer))
asked = y[new] + planted[dealer]

# %% [markdown]
# ## The model
#
# `model(X)` runs the trees and networks once, outside the Pyro program. Inside it, `affine` shifts
# each stone's whole distribution by its dealer's markup. The markups share a prior whose width is
# learned, so that dealers with few stones borrow strength from the others.

# %%
market = model(X[new])


def dealers(asked=None):
    spread = pyro.sample("spread", dist.HalfNormal(0.2))
    with pyro.plate("dealers", 8):
        markup = pyro.sample("markup", dist.Normal(0.0, spread))
    with pyro.plate("stones", len(dealer)):
        pyro.sample("price", market.affine(markup[..., dealer]), obs=asked)


# %% [markdown]
# ## Inference, twice
#
# SVI fits a Gaussian to the posterior, quickly. NUTS draws from the posterior itself.

# %%
guide = autoguide.AutoNormal(dealers, init_loc_fn=autoguide.init_to_mean, init_scale=0.03)
elbo = Trace_ELBO(num_particles=8, vectorize_particles=True, max_plate_nesting=1)
svi = SVI(dealers, guide, pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.997}), elbo)
for _ in range(2 * STEPS):
    svi.step(asked)

mcmc = MCMC(
    NUTS(dealers, max_tree_depth=5, init_strategy=autoguide.init_to_mean),
    STEPS,
    STEPS // 2,
    disable_progbar=True,
)
mcmc.run(asked)

# %%
posteriors = {"SVI": Predictive(guide, num_samples=500)(asked), "NUTS": mcmc.get_samples()}
gaps = asked - market.mean
figure, ax = plt.subplots(figsize=(8, 4), layout="constrained")
for offset, (name, draws) in zip((-0.1, 0.1), posteriors.items(), strict=True):
    low, middle, high = np.quantile(draws["markup"].detach(), [0.05, 0.5, 0.95], axis=0)
    ax.errorbar(np.arange(8) + offset, middle, [middle - low, high - middle], fmt="o", label=name)
ax.plot([gaps[dealer == k].mean() for k in range(8)], "x", color="0.4", label="plain average")
ax.plot(planted, "_", color="black", markersize=30, label="planted")
ax.set_xticks(range(8), sizes.tolist())
ax.set(xlabel="stones seen from the dealer", ylabel="markup (log price)")
ax.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
plt.show()

# %% [markdown]
# The 90% intervals narrow as a dealer shows more stones. With only two or three, the estimate is
# pulled towards zero rather than following the plain average. The likelihood also knows which
# stones have a predictable price, and those count for more.
#
# ## Posterior predictive checks
#
# If the model is adequate, data simulated from it should look like the real data. We check the
# ranks of the real prices among simulated ones, and one statistic that the market model alone
# should fail on: how much the dealers' averages differ.

# %%
simulated = Predictive(dealers, mcmc.get_samples(), parallel=True)()["price"]


def disagreement(prices):
    return torch.stack(
        [(prices - market.mean)[..., dealer == k].mean(-1) for k in range(4, 8)]
    ).std(0)


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
plots.pit_histogram(simulated, asked, bins=5, ax=left)
right.hist(disagreement(market.sample((STEPS,))), 20, alpha=0.6, label="no markups")
right.hist(disagreement(simulated), 20, alpha=0.6, label="with markups")
right.axvline(disagreement(asked), color="black", label="observed")
right.set_xlabel("spread of the four largest dealers' averages")
right.legend(frameon=False)
plt.show()

# %% [markdown]
# **To take away:** let TreeFlow learn the complicated part from many rows, and let Pyro infer the
# small, interpretable part from few. Use rows that the fit has not seen, or
# `featurize(X, cross_fitted=True)` for the ones it has.
