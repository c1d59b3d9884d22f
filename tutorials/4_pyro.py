# %% [markdown]
# # TreeFlow as a Pyro likelihood
#
# One table lists diamonds from 24 dealers. **Who is expensive, and how sure can you be?** A price
# depends on the stone in ways that you would rather not write down, so TreeFlow learns that part.
# Pyro infers the dealers' markups from the same rows. The stones and prices are real; we plant the
# markups, so that we can check the answer.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from plotnine.data import diamonds
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from torch.distributions import constraints

from treeflow_dist import TreeFlow, plots

STEPS = 10 if "QUICK" in os.environ else 200
pyro.set_rng_seed(0)

sizes = torch.tensor([2, 5, 10, 25, 60, 150]).repeat_interleave(4)
dealer = torch.arange(24).repeat_interleave(sizes)
planted = 0.1 * torch.randn(24)
stones = diamonds.sample(len(dealer), random_state=0)
X = stones[["carat", "cut", "color", "clarity"]]
price = torch.tensor(stones.price.to_numpy()) * planted[dealer].exp()

# %% [markdown]
# ## The model
#
# With `groups=`, the fit keeps the dealers' differences apart from the noise, and `within_groups`
# is each stone's law at a dealer with no markup. It comes from the fold that never saw that dealer.
#
# A positive target has a log link, so `shift` multiplies a stone's whole distribution by
# `exp(markup)`. The markups share a prior whose width is learned, so that dealers with few stones
# borrow strength from the others.

# %%
model = TreeFlow(support=constraints.positive).fit(X, price, groups=dealer)
market = model.within_groups(X)


def dealers(price=None):
    spread = pyro.sample("spread", dist.HalfNormal(0.2))
    with pyro.plate("dealers", 24):
        markup = pyro.sample("markup", dist.Normal(0.0, spread))
    with pyro.plate("stones", len(dealer)):
        pyro.sample("price", market.shift(markup[..., dealer]), obs=price)


# %% [markdown]
# ## Inference, twice
#
# SVI fits a Gaussian to the posterior, quickly. NUTS draws from the posterior itself.

# %%
guide = autoguide.AutoNormal(dealers, init_loc_fn=autoguide.init_to_mean, init_scale=0.03)
svi = SVI(dealers, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.993}), Trace_ELBO())
for _ in range(2 * STEPS):
    svi.step(price)

kernel = NUTS(
    dealers, max_tree_depth=4, init_strategy=autoguide.init_to_value(values=guide.median())
)
mcmc = MCMC(kernel, STEPS, STEPS // 2, disable_progbar=True)
mcmc.run(price)

spread = mcmc.get_samples()["spread"]
print(f"Spread of the planted markups: {planted.std():.3f}")
print(f"The fit's own estimate:        {model.group_sd:.3f}")
print(f"The posterior:                 {spread.mean():.3f} ± {spread.std():.3f}")

# %% [markdown]
# The table cannot tell a dear market from dear dealers, so we plot each markup against the average
# of all 24.

# %%
posteriors = {"SVI": Predictive(guide, num_samples=STEPS)(price), "NUTS": mcmc.get_samples()}
figure, ax = plt.subplots(figsize=(9, 4), layout="constrained")
for offset, (name, draws) in zip((-0.15, 0.15), posteriors.items(), strict=True):
    markups = draws["markup"].detach() - draws["markup"].detach().mean(1, keepdim=True)
    low, middle, high = np.quantile(markups, [0.05, 0.5, 0.95], axis=0)
    ax.errorbar(np.arange(24) + offset, middle, [middle - low, high - middle], fmt=".", label=name)
ax.plot(planted - planted.mean(), "_", color="black", markersize=16, label="planted")
ax.set_xticks(range(24), sizes.tolist())
ax.set(xlabel="stones from the dealer", ylabel="markup (log price)")
ax.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
plt.show()

# %% [markdown]
# The 90% intervals narrow as a dealer shows more stones. The likelihood also knows which stones
# have a predictable price, and those count for more.
#
# ## Posterior predictive checks
#
# If the model is adequate, data simulated from it should look like the real data. We check the
# ranks of the real prices among simulated ones, and one statistic that a model without markups
# should fail on: how much the dealers' averages differ.

# %%
simulated = Predictive(dealers, mcmc.get_samples(), parallel=True)()["price"]
typical = model(X).icdf(0.5)


def disagreement(prices):
    gaps = (prices / typical).log()
    return torch.stack([gaps[..., dealer == k].mean(-1) for k in range(12, 24)]).std(0)


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
plots.pit_histogram(simulated, price, bins=10, ax=left)
right.hist(disagreement(market.sample((STEPS,))), 20, alpha=0.6, label="no markups")
right.hist(disagreement(simulated), 20, alpha=0.6, label="with markups")
right.axvline(disagreement(price), color="black", label="observed")
right.set_xlabel("spread of the twelve largest dealers' averages")
right.legend(frameon=False)
plt.show()

# %% [markdown]
# **To take away:** let TreeFlow learn the complicated part and Pyro the small, interpretable part,
# from one table. Tell `fit` what your program will add, so that it is not counted twice. The same
# program serves counts, ratings and costs with zeros: only `support=` changes.
