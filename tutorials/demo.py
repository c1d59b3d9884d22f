"""What `make demo` runs: price diamonds, compare with CatBoost, use it in Pyro, and plot."""

import time
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from catboost import CatBoostRegressor
from plotnine.data import diamonds
from sklearn.model_selection import train_test_split

from treeflow_dist import TreeFlow, plots, scoring

table, log_price = diamonds.drop(columns="price"), np.log10(diamonds.price).rename("log10(price)")
X, X_test, y, y_test = train_test_split(table, log_price, test_size=0.2, random_state=0)

started = time.perf_counter()
model = TreeFlow().fit(X, y, progress=True)
print(f"Fitted TreeFlow to {len(X):,} diamonds in {time.perf_counter() - started:.0f} s.")

X_fit, X_stop, y_fit, y_stop = train_test_split(X, y, test_size=0.2, random_state=0)
baseline = CatBoostRegressor(
    loss_function="RMSEWithUncertainty",
    cat_features=["cut", "color", "clarity"],
    one_hot_max_size=16,
    early_stopping_rounds=50,
    allow_writing_files=False,
    verbose=False,
).fit(X_fit, y_fit, eval_set=(X_stop, y_stop))
mean, variance = torch.tensor(baseline.predict(X_test)).T

d = model(X_test)
scores = scoring.compare(
    {"TreeFlow": d, "Gaussian CatBoost": dist.Normal(mean, variance.sqrt())}, y_test
)
names = {"log_score": "NLL", "crps": "CRPS", "coverage": "90% coverage"}
print(
    f"\nOn {len(X_test):,} held-out diamonds:\n{scores[list(names)].rename(columns=names).round(4)}"
)

# A dealer asks 5% more than the market for 40 stones. Can Pyro tell?
market, asked = d[:40], torch.tensor(y_test[:40].to_numpy()) + np.log10(1.05)


def dealer():
    markup = pyro.sample("markup", dist.Normal(0.0, 0.1))
    with pyro.plate("stones", 40):
        pyro.sample("price", market.shift(markup), obs=asked)


pyro.set_rng_seed(0)
mcmc = pyro.infer.MCMC(pyro.infer.NUTS(dealer, max_tree_depth=5), 200, 100, disable_progbar=True)
mcmc.run()
low, middle, high = np.quantile(10 ** mcmc.get_samples()["markup"] - 1, [0.05, 0.5, 0.95])
print(f"\nPyro puts a planted 5% markup at {middle:.1%} (90% interval: {low:.1%} to {high:.1%}).")

labels = [f"{row.carat} ct, {row.color}, {row.clarity}" for row in X_test[:4].itertuples()]
picture = Path("build/densities.png")
picture.parent.mkdir(exist_ok=True)
plots.density(d[:4], y_test[:4], labels).figure.savefig(picture, dpi=150)
print(f"Saved four predicted densities to {picture}.")
