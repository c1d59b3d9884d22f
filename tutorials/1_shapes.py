# %% [markdown]
# # Why one number is not enough
#
# A regression model answers "what will y be?" with one number. A Gaussian model adds a second, the
# spread. **When do those two numbers mislead, and what should you ask for instead?**
#
# ## Four shapes
#
# We start where the truth is known. Two binary features pick one of four distributions, as in
# Figure 2 of the TreeFlow paper.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from plotnine.data import faithful
from sklearn.model_selection import PredefinedSplit
from torch.distributions import Normal

from treeflow_dist import TreeFlow, calibration, plots

random = np.random.default_rng(0)
draws = {
    "normal": random.normal(0, 1, 3000),
    "exponential": random.exponential(3, 3000),
    "two peaks": random.normal(random.choice([-10, 10], 3000), 1),
    "gamma": random.gamma(7.5, 1, 3000),
}
corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
model = TreeFlow().fit(corners.repeat(3000, axis=0), np.concatenate(list(draws.values())))

# %% [markdown]
# Calling the model returns a distribution for each row. Here is each one beside the data, and
# beside the best Gaussian there is.

# %%
d = model(corners)
figure, axes = plt.subplots(2, 2, figsize=(9, 6), layout="constrained")
for row, (ax, (name, values)) in enumerate(zip(axes.flat, draws.items(), strict=True)):
    ax.hist(values, 60, density=True, color="0.85")
    plots.density(d[row], labels=["TreeFlow"], ax=ax)
    plots.density(Normal(values.mean(), values.std()), labels=["best Gaussian"], ax=ax)
    ax.set_title(name)
plt.show()

# %% [markdown]
# The Gaussian gives the exponential negative values that never occur. With two peaks it is most
# confident at zero, the one place where there are no data. The mean has the same fault, so ask for
# the modes instead:

# %%
print(f"mean:  {d.mean[2]:.1f}")
print("modes:", d.modes(k=2)[0][:, 2].numpy().round(1))

# %% [markdown]
# ## When will Old Faithful erupt?
#
# You have just missed an eruption of this geyser and nobody timed it. How long is the wait? And
# how does the answer change if someone did time it? The table has 272 eruptions and ships
# with plotnine.
#
# A missing value is information like any other, so we show the model each eruption twice: with its
# duration, and with a blank. The two copies share a fold, so that neither gives the other away.

# %%
both = pd.concat([faithful, faithful.assign(eruptions=np.nan)])
folds = PredefinedSplit(both.index % 5)
geyser = TreeFlow().fit(both[["eruptions"]], both.waiting, cv=folds)

cases = geyser({"eruptions": [np.nan, 2.0, 4.5]})
ax = plots.density(cases, labels=["not timed", "lasted 2 minutes", "lasted 4.5 minutes"])
ax.set_xlabel("minutes until the next eruption")
plt.show()

# %% [markdown]
# Short eruptions are followed by short waits and long ones by long waits. Not knowing which it was
# leaves two likely answers, and the average wait lies between them. The most likely 75% of the
# outcomes makes this concrete:

# %%
low, high = calibration.highest_density_region(cases[0], level=0.75)
print(f"mean wait: {cases.mean[0]:.0f} minutes")
print("likeliest 75%:", " or ".join(f"{a:.0f} to {b:.0f}" for a, b in zip(low, high, strict=True)))

# %% [markdown]
# Any other question is one call away. Is there time for an hour's lunch?

# %%
chance = cases.sf(60.0)
for case, p in zip(["not timed", "short", "long"], chance, strict=True):
    print(f"{case:>10}: {p:.0%} chance that you are back in time")

# %% [markdown]
# **To take away:** a mean and a spread describe one shape. Predict the distribution, and then
# choose the summary that your question needs.
