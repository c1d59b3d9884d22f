# %% [markdown]
# # Pricing diamonds
#
# You are selling a diamond. **What should you ask for it?** The answer depends on more than its
# typical price. We use 20,000 rows of ggplot2's diamonds table, as shipped with plotnine. Its text
# columns need no preparation.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from plotnine.data import diamonds
from torch.distributions import ExpTransform, TransformedDistribution

from treeflow_dist import TreeFlow, explain, plots, scoring

stones = diamonds.sample(frac=1, random_state=1)
X, log_price = stones[["carat", "cut", "color", "clarity", "depth", "table"]], np.log(stones.price)
X_test, y_test = X[-3000:], log_price[-3000:]
model = TreeFlow().fit(X[:20_000], log_price[:20_000])

# %% [markdown]
# ## Densities, intervals and modes
#
# Prices vary by factors, so we modelled their logarithm. The result is an ordinary torch
# distribution, and torch can turn it back into dollars. Among the stones of about a carat we pick
# three whose price has little, some and much room above its median. Dashed lines are real prices.

# %%
candidates = X_test.query("0.9 <= carat <= 1.1")
room = model(candidates).quantiles([0.5, 0.8]).diff(dim=0)[0].numpy()
shown = candidates.iloc[[np.abs(room - r).argmin() for r in np.linspace(room.min(), room.max(), 3)]]
d, prices = model(shown), stones.price[shown.index]
labels = [f"{row.carat} ct, {row.color}, {row.clarity}" for row in shown.itertuples()]
plots.density(TransformedDistribution(d, ExpTransform()), prices, labels)
plt.show()

low, high = d.interval(0.9)
summary = {"5%": low, "median": d.icdf(0.5), "mode of log price": d.mode, "95%": high}
print(pd.DataFrame({name: values.exp() for name, values in summary.items()}, labels).round())
print(
    f"\n90% intervals hold {scoring.coverage(model(X_test), y_test).mean():.1%} of unseen prices."
)

# %% [markdown]
# ## A decision that needs the whole distribution
#
# Suppose that a buyer's limit is a draw from the stone's price distribution. If you ask more, the
# sale fails and a dealer pays you 95% of the median. Asking more earns more, but less often:

# %%
DEALER = 0.95
asks = torch.linspace(0.9, 1.5, 121).double()[:, None]  # as multiples of the median


def expected_revenue(d):
    sells = d.sf(d.icdf(0.5) + asks.log())
    return sells * asks + (1 - sells) * DEALER


revenue = expected_revenue(d)
figure, ax = plt.subplots(layout="constrained")
ax.plot(asks, revenue, label=labels)
ax.scatter(asks[revenue.argmax(0)], revenue.amax(0), color="black", zorder=3)
ax.set(xlabel="asking price / median", ylabel="expected revenue / median")
ax.legend()
plt.show()
print(
    "Best asking prices, as multiples of the median:", asks[revenue.argmax(0), 0].numpy().round(2)
)

# %% [markdown]
# The more room above the median, the more you should ask: the dealer limits your loss, and a
# generous buyer is likelier. Does that hold up against real prices?

# %%
every = model(X_test)
limit = (torch.tensor(y_test.to_numpy()) - every.icdf(0.5)).exp()
for name, ask in {
    "the median": 1.0,
    "the best price": asks[expected_revenue(every).argmax(0), 0],
}.items():
    print(f"Asking {name} earns {torch.where(limit >= ask, ask, DEALER).mean():.1%} of the median.")

# %% [markdown]
# ## What drives the spread?
#
# Feature importance usually explains the mean. `explain.contributions` shares any summary of the
# distribution out among the columns, so we can ask about the median and the interval's width apart.


# %%
def median_and_width(d):
    low, median, high = d.quantiles([0.05, 0.5, 0.95])
    return torch.stack([median, high - low], -1)


why = explain.contributions(model, X_test[:100], background=X_test, of=median_and_width)
sizes = pd.DataFrame(np.abs(why.values).mean(0), why.feature_names, ["median", "width"])
(sizes / sizes.sum()).sort_values("width").plot.barh(xlabel="share of the contributions")
plt.show()

# %% [markdown]
# **To take away:** weight dominates the price, but how *sure* the price is depends much more evenly
# on the other columns. A decision with unequal costs should use both.
