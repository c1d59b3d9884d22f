# %% [markdown]
# # Scoring and calibration
#
# Three forecasts each claim to know a diamond's price. **Which is best, and can you trust its
# intervals?** We keep separate rows for fitting, for calibrating and for testing.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from catboost import CatBoostRegressor
from plotnine.data import diamonds
from torch.distributions import Normal

from treeflow_dist import TreeFlow, calibration, plots, scoring

stones = diamonds.sample(9000, random_state=0)
X, y = stones.drop(columns="price"), np.log10(stones.price)
fit, calibrate, test = slice(4000), slice(4000, 5000), slice(5000, None)

treeflow = TreeFlow().fit(X[fit], y[fit])
trees = CatBoostRegressor(
    loss_function="RMSEWithUncertainty",
    cat_features=["cut", "color", "clarity"],
    allow_writing_files=False,
    verbose=False,
).fit(X[fit], y[fit])  # on its defaults, with no early stopping


def catboost(rows):
    mean, variance = torch.tensor(trees.predict(rows)).T
    return Normal(mean, variance.sqrt())


forecasts = {
    "TreeFlow": treeflow(X[test]),
    "CatBoost": catboost(X[test]),
    "naive": Normal(y[fit].mean(), y[fit].std()),  # the same for every stone
}

# %% [markdown]
# ## Proper scores
#
# A score is *proper* if you cannot improve it by claiming more or less certainty than you have. The
# log score is minus the log-density at the outcome, and punishes a surprise without limit. The CRPS
# is in y's units, and for a point forecast it is the absolute error. Try to cheat either of them:

# %%
factors = np.geomspace(0.4, 2.5, 21)
honest = forecasts["TreeFlow"]
centre = honest.mean
figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
for ax, score in zip(axes, (scoring.log_score, scoring.crps), strict=True):
    ax.plot(factors, [score(honest.affine(centre * (1 - k), k), y[test]).mean() for k in factors])
    ax.axvline(1, color="0.5", linestyle=":")
    ax.set(xlabel="claimed spread / predicted spread", ylabel=score.__name__)
plt.show()

# %% [markdown]
# Both are lowest at about the honest spread. `compare` applies them to any forecasts. Differences
# are paired by row, so a `crps_diff` of more than twice its standard error is unlikely to be luck.

# %%
table = scoring.compare(forecasts, y[test])
print(table[["crps", "crps_diff", "crps_diff_se", "log_score", "coverage"]].round(4))

# %% [markdown]
# ## Reading a PIT histogram
#
# The probability integral transform is the forecast's `cdf` at the outcome. If the forecast is
# calibrated, that is uniform, and nearly all bars end inside the grey band.

# %%
figure, axes = plt.subplots(1, 3, figsize=(10, 3.2), sharey=True, layout="constrained")
for ax, (name, forecast) in zip(axes, forecasts.items(), strict=True):
    plots.pit_histogram(forecast, y[test], ax=ax).set_title(name)
plt.show()

# %% [markdown]
# A U means too many surprises: the forecast is too narrow. A hump means too wide, and a slope means
# bias. Note that the naive forecast's coverage above is respectable although it is useless.
# Calibration is necessary, and proper scores also reward being sharp.
#
# ## Conformal intervals
#
# Rows that the model has never seen can repair its intervals. Split-conformal prediction finds the
# quantile levels that would have covered 90% of them. That carries a guarantee for new rows of the
# same kind, however wrong the model is.

# %%
observed = torch.tensor(y[test].to_numpy())
for name, model in {"TreeFlow": treeflow, "CatBoost": catboost}.items():
    own = scoring.central_interval(forecasts[name], 0.9)
    conformal = calibration.conformal_interval(
        model(X[calibrate]), y[calibrate], forecasts[name], 0.9
    )
    for kind, (low, high) in {"own": own, "conformal": conformal}.items():
        covered = ((low <= observed) & (observed <= high)).double().mean()
        print(f"{name}, {kind:>9}: covers {covered:.1%} with mean width {(high - low).mean():.3f}")

# %% [markdown]
# That guarantee is an average over all stones, and can hide a kind that is served badly. The naive
# forecast shows it plainly. With `groups`, the guarantee holds for each kind.

# %%
size = pd.cut(X.carat, [0, 0.5, 1.5, np.inf], labels=["small", "medium", "large"])
naive, covered = forecasts["naive"], {}
for kind, labels in {
    "overall": {},
    "by size": {"groups": size[calibrate], "new_groups": size[test]},
}.items():
    low, high = calibration.conformal_interval(naive, y[calibrate], naive, 0.9, **labels)
    covered[kind] = ((low <= observed) & (observed <= high)).numpy()
print(pd.DataFrame(covered, size[test]).groupby("carat", observed=True).mean().round(2))

# %% [markdown]
# **To take away:** rank forecasts by a proper score and diagnose them by the PIT. Conformal
# prediction fixes coverage, but only a better model makes valid intervals narrower.
