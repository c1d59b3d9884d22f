# %% [markdown]
# # When the model should not be sure
#
# A model earns its narrow intervals on rows like those that it was fitted to. In use it meets
# others: a field is left blank, a new branch opens, next month arrives. We will fit one model to
# simulated deliveries, and see what it says then. For contrast, a second model has its widening
# turned off.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from treeflow_dist import Recipe, TreeFlow, plots

ROWS = 300 if "QUICK" in os.environ else 1500
random = np.random.default_rng(0)
depot_delay = random.normal(0, 6, 200)
roadworks = random.normal(0, 4, 120)  # a delay that changes every week


def deliveries(rows, km=(2, 20), depots=(0, 12), days=(0, 365)):
    distance = random.uniform(*km, rows)
    depot = random.integers(*depots, rows)
    day = random.uniform(*days, rows)
    table = pd.DataFrame(
        {
            "km": distance,
            "depot": [f"depot {each}" for each in depot],
            "sent": pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D"),
        }
    )
    usual = 30 + 2.5 * distance + depot_delay[depot] + roadworks[day.astype(int) // 7]
    return table, random.normal(usual, 1.5)


X, minutes = deliveries(ROWS)
models = {
    "default": TreeFlow().fit(X, minutes),
    "no widening": TreeFlow(recipe=Recipe(widen=False)).fit(X, minutes),
}

# %% [markdown]
# ## One delivery, four ways
#
# Take an ordinary delivery, and change one thing at a time. Each density is as wide as what the
# model no longer knows: distance matters most, then the depot, then the week.

# %%
usual = {"km": 11.0, "depot": "depot 3", "sent": pd.Timestamp("2025-06-07")}
changes = {
    "ordinary": {},
    "next year": {"sent": pd.Timestamp("2026-02-04")},
    "new depot": {"depot": "depot 99"},
    "no distance": {"km": np.nan},
}
rows = pd.DataFrame([usual | change for change in changes.values()])
plots.density(models["default"](rows), labels=list(changes)).set(xlabel="minutes")
plt.show()

# %% [markdown]
# ## Do the intervals hold?
#
# A 90% interval should hold 90% of the deliveries. On ordinary rows the two models agree. On the
# others, the one without widening is sure and wrong.

# %%
X_new, minutes_new = deliveries(ROWS)
cases = {
    "ordinary": (X_new, minutes_new),
    "no distance": (X_new.assign(km=np.nan), minutes_new),
    "new depots": deliveries(ROWS, depots=(12, 200)),
    "longer trips": deliveries(ROWS, km=(22, 30)),
    "next year": deliveries(ROWS, days=(371, 730)),
}


def check(model, table, truth):
    low, high = (end.numpy() for end in model(table).interval(0.9))
    return f"{np.mean((low <= truth) & (truth <= high)):.0%} in {np.mean(high - low):.0f} min"


results = {
    name: {case: check(model, *rows) for case, rows in cases.items()}
    for name, model in models.items()
}
print(pd.DataFrame(results))

# %% [markdown]
# ## Past the range
#
# No fitted trip was longer than 20 km. Beyond that the model cannot know whether the line goes on,
# so its band opens. Widening adds spread, and does not extrapolate: the median still falls behind.

# %%
km = np.linspace(2.5, 32, 150)
trips = pd.DataFrame(usual | {"km": km})
truth = 30 + 2.5 * km + depot_delay[3] + roadworks[usual["sent"].dayofyear // 7]
figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, (name, model) in zip(axes, models.items(), strict=True):
    plots.fan(km, model(trips), levels=[0.5, 0.9], ax=ax)
    ax.plot(km, truth, "k:", label="true mean")
    ax.set(title=name, xlabel="km", ylabel="minutes")
axes[1].legend(frameon=False, loc="upper left")
plt.show()

# %% [markdown]
# ## Rows that it has seen
#
# The opposite danger is a row that the model knows too well. It recognises its fitted rows, and
# answers for each from the fold that never saw it. So the score on the fitted table is near the
# score on new rows. `cross_fitted=False` shows how flattering it would otherwise be.

# %%
model = models["default"]
print(f"CRPS on new rows:        {model(X_new).crps(minutes_new).mean():.2f}")
print(f"on the fitted rows:      {model(X).crps(minutes).mean():.2f}")
print(f"with cross_fitted=False: {model(X, cross_fitted=False).crps(minutes).mean():.2f}")

# %% [markdown]
# **To take away:** a wide interval is an answer. It says that this row is outside the model's
# experience, and by how much that matters. The widths are estimates: when you know that rows come
# in groups or in time order, `groups=` and `cv=` calibrate for that directly. The manual's page on
# [unusual rows](../unusual-rows.md) lists what is not caught.
