# %% [markdown]
# # Zeros, counts and censoring
#
# Many targets are not free to take any value. Tell the model with `support=`, and its answers
# respect that. The data here are simulated, so we can draw the truth beside each answer.

# %%
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from torch.distributions import constraints

from treeflow_dist import TreeFlow, plots, scoring

random = np.random.default_rng(0)

# %% [markdown]
# ## Will it rain, and how much?
#
# Rain is exactly zero on most days and skewed on the rest. With `nonnegative`, the zeros in the
# data become a point mass, and one distribution answers both questions.


# %%
def chance_of_rain(humidity):
    return stats.norm.cdf((humidity - 70) / 15)


humidity = random.uniform(30, 100, 4000)
rain = random.gamma(1.5, humidity / 20) * (random.random(4000) < chance_of_rain(humidity))
weather = TreeFlow(support=constraints.nonnegative).fit(humidity, rain)

along = np.linspace(31, 99, 100)
d = weather(along)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
left.plot(along, d.sf(0.0), label="predicted")
left.plot(along, chance_of_rain(along), "k:", label="true")
left.set(xlabel="humidity (%)", ylabel="chance of rain")
left.legend(frameon=False)
plots.fan(along, d, ax=right).set(xlabel="humidity (%)", ylabel="rain (mm)")
plt.show()

# %% [markdown]
# ## How many should we stock?
#
# Sales are whole numbers, and more variable than a Poisson model allows. With
# `nonnegative_integer`, `log_prob` is a true probability and quantiles are whole numbers.


# %%
def demand(price):
    return stats.nbinom(3, 3 / (3 + 40 / price**1.5))


price = random.uniform(2, 10, 4000)
shop = TreeFlow(support=constraints.nonnegative_integer).fit(
    price, demand(price).rvs(random_state=0)
)

d = shop([3.0, 8.0])
ax = plots.density(d, labels=["price 3", "price 8"])
ax.plot(demand(np.array([3.0, 8.0])).pmf(np.arange(30)[:, None]), "k:")
ax.set(xlabel="units sold (dotted: the truth)", xlim=(-0.5, 30))
plt.show()
print("Stock that meets demand on 95% of days:", d.icdf(0.95).tolist())
print("True answer:", demand(np.array([3.0, 8.0])).ppf(0.95).tolist())

# %% [markdown]
# ## How long will it last?
#
# A life test ends before every part has failed. For the survivors you know only that their life is
# *at least* what you saw. Treating that as the life itself makes every part look worse than it is.
# `y_upper` says that the truth lies between `y` and an upper bound, here infinity.


# %%
def life(load):
    return stats.weibull_min(2.5, scale=12 - 8 * load)


def life_test(parts):
    load = random.uniform(0, 1, parts)
    failure = life(load).rvs(random_state=random)
    end_of_test = random.uniform(2, 16, parts)
    return load, np.minimum(failure, end_of_test), np.where(failure > end_of_test, np.inf, failure)


load, seen, upper = life_test(4000)
print(f"{np.isinf(upper).mean():.0%} of the parts outlived their test.")

naive = TreeFlow(support=constraints.positive).fit(load, seen)
aware = TreeFlow(support=constraints.positive).fit(load, seen, y_upper=upper)

along = np.linspace(0.02, 0.98, 100)
ax = plots.fan(along, aware(along), levels=[0.8])
ax.plot(along, naive(along).icdf(0.5), "C1", label="median, ignoring censoring")
ax.plot(
    along, life(along).ppf([[0.1], [0.5], [0.9]]).T, "k:", label=["true 10, 50 and 90%", None, None]
)
ax.set(xlabel="load", ylabel="life (years)")
ax.legend(frameon=False)
plt.show()

# %% [markdown]
# With real parts there is no true line to draw, and the test rows are censored too. The scores need
# `y_upper` as much as the fit does. Without it they prefer the model that is wrong:

# %%
load, seen, upper = life_test(2000)
forecasts = {"ignores censoring": naive(load), "knows of it": aware(load)}
print("Without y_upper:", scoring.compare(forecasts, seen).index[0])
table = scoring.compare(forecasts, seen, y_upper=upper)
print(table[["integrated_brier_score", "log_score", "concordance"]].round(3))

# %% [markdown]
# Concordance cannot tell them apart, since both rank the parts by load. The Kaplan-Meier curve,
# which allows for censoring and needs no model, shows where the first goes wrong.

# %%
figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
groups = np.where(load < 0.5, "light load", "heavy load")
for ax, (name, forecast) in zip(axes, forecasts.items(), strict=True):
    plots.survival(forecast, seen, y_upper=upper, groups=groups, ax=ax)
    ax.set(title=name, xlabel="years")
plt.show()

# %% [markdown]
# **To take away:** all three cases are one idea. A zero, a count and a survivor each have a
# probability where other values have a density, and the model is fitted to that probability.
# `d.log_prob_between(low, high)` gives you the same quantity, for Pyro or a loss of your own.
