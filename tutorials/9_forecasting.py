# %% [markdown]
# # Forecasting: a trend, a backtest and a total
#
# A growing shop wants its daily sales for the next half year, and a range for each week's total.
# We generate four years of sales that follow the weekday and the season. Some weeks are good and
# some bad throughout, for reasons that no column records.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from treeflow_dist import TreeFlow, plots

WEEKS, AHEAD = 208, 26
ORIGINS = [182] if "QUICK" in os.environ else [104, 130, 156, 182]
random = np.random.default_rng(0)
torch.manual_seed(0)

day = np.arange(7 * WEEKS)
week = day // 7
years = pd.Series(day / 365.25, name="years")
angle = 2 * np.pi * years
X = pd.DataFrame({"weekday": day % 7, "summer": -np.cos(angle), "spring": np.sin(angle)})
usual = 200 + 40 * years + 25 * X.summer + 30 * (X.weekday > 4)
sales = (usual + random.normal(0, 10, WEEKS)[week] + random.gamma(4, 5, len(day)) - 20).to_numpy()

# %% [markdown]
# ## A trend
#
# Trees repeat the last level that they saw. Time in `context=` gets a linear effect instead, which
# goes on past the fitted range. `groups=week` tells the fit that a week's days share their luck.


# %%
def fit_until(origin):
    past = week < origin
    model = TreeFlow().fit(X[past], sales[past], context=years[past], groups=week[past])
    return model, (week >= origin) & (week < origin + AHEAD)


backtests = [fit_until(origin) for origin in ORIGINS]
model, future = backtests[-1]
print(model.effects.round(1))  # the truth is 40 a year

with_time = X.assign(years=years)
plain = TreeFlow().fit(with_time[~future], sales[~future], groups=week[~future])
forecasts = {
    "time as a column": plain(with_time[future]),
    "time in context=": model(X[future], years[future]),
}
figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, (name, d) in zip(axes, forecasts.items(), strict=True):
    plots.fan(years[future][::7], d[::7], levels=[0.9], ax=ax)
    ax.plot(years[-700::7], sales[-700::7], ".", color="black", markersize=4)
    ax.set(title=name, ylabel="sales on Mondays")
    print(f"{name}: CRPS {d.crps(sales[future]).mean():.1f}")
plt.show()

# %% [markdown]
# ## A backtest
#
# A random split would let the model see both sides of each test day. So we stop the data at
# several points in time, and score the half year after each.


# %%
def coverage(low, high, observed):
    return np.mean((np.asarray(low) <= observed) & (observed <= np.asarray(high)))


for origin, (model, future) in zip(ORIGINS, backtests, strict=True):
    d = model(X[future], years[future])
    bias = np.mean(d.mean.numpy() - sales[future])
    share = coverage(*d.interval(0.9), sales[future])
    print(f"After week {origin}: bias {bias:+.1f}, and 90% intervals cover {share:.0%} of days")

# %% [markdown]
# ## Why a total needs a shared effect
#
# The days are well covered, so it is tempting to add up their draws. But rows are drawn
# independently, and in their sum good and bad days cancel. In a real week they do not. Draw one
# effect for each week, and `shift` all its days by it.

# %%
totals = {"independent days": [], "one effect a week": []}
observed = []
for model, future in backtests:
    luck = (model.group_sd * torch.randn(500, AHEAD)).repeat_interleave(7, 1)
    independent = model(X[future], years[future]).sample((500,))
    shared = model.within_groups(X[future], years[future]).shift(luck).sample()
    for weekly, draws in zip(totals.values(), (independent, shared), strict=True):
        weekly.append(draws.view(500, AHEAD, 7).sum(-1))
    observed.extend(sales[future].reshape(AHEAD, 7).sum(-1))

figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, (name, weekly) in zip(axes, totals.items(), strict=True):
    low, high = np.quantile(torch.cat(weekly, 1), [0.05, 0.95], axis=0)
    weeks = ORIGINS[0] + np.arange(len(observed))
    ax.fill_between(weeks, low, high, alpha=0.4)
    ax.plot(weeks, observed, ".", color="black", markersize=4)
    share = coverage(low, high, np.array(observed))
    ax.set(title=f"{name}: 90% intervals cover {share:.0%}", xlabel="week", ylabel="weekly sales")
plt.show()

# %% [markdown]
# **To take away:** put time in `context=`, test on the future, and give rows that are added up the
# effect that they share. The intervals assume that the trend goes on; no backtest can promise that.
