# %% [markdown]
# # Pricing insurance
#
# An insurer needs a premium for each driver, a rule that it can defend, and enough capital for a
# bad year. We generate the policies, so that we know the truth. Most ran for less than a year, few
# had a claim, and a few claims are very large.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import shap
import torch
from torch.distributions import constraints

from treeflow_dist import TreeFlow, explain

QUICK = "QUICK" in os.environ
POLICIES, YEARS = (1500, 200) if QUICK else (10_000, 2000)
random = np.random.default_rng(0)
torch.manual_seed(0)

X = pd.DataFrame(
    {
        "age": random.integers(18, 85, POLICIES),
        "points": random.binomial(12, random.beta(1, 3, POLICIES)),  # on the driving licence
        "power": random.gamma(9, 10, POLICIES).round(),
        "area": random.choice(["city", "town", "country"], POLICIES),
    }
)
exposure = random.uniform(0.1, 1.3, POLICIES).clip(max=1)
youth = np.exp(-(X.age - 18) / 10)
rate = 0.12 * np.exp(youth + 0.11 * X.points + 0.5 * (X.area == "city"))
claims = random.poisson(rate * exposure)

claimed = X.loc[X.index.repeat(claims)]
sizes = random.lognormal(np.log(12 * claimed.power), 0.9)
true_premium = rate * 12 * X.power * np.exp(0.9**2 / 2)

# %% [markdown]
# ## How often, and how much
#
# One model counts the claims. `exposure=` makes their mean proportional to the time insured.
# `monotone=` guarantees that more penalty points never predict fewer claims. A second model gives
# the size of a claim, and does not see the points, so the premium keeps that guarantee.

# %%
frequency = TreeFlow(support=constraints.nonnegative_integer)
frequency.fit(X, claims, exposure=exposure, monotone={"points": 1})
severity = TreeFlow(support=constraints.positive).fit(claimed.drop(columns="points"), sizes)
print(f"{claims.sum()} claims, and {frequency(X, exposure=exposure).mean.sum():.0f} predicted")

book = X[:1000]  # the policies that renew, each for a full year
counts = frequency(book, exposure=1.0)
costs = severity(book)
premium = counts.mean * costs.mean

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.loglog(true_premium[:1000], premium, ".", markersize=3)
left.axline((300, 300), (1000, 1000), color="black", linewidth=1)
left.set(xlabel="true expected cost", ylabel="pure premium")
for age in (20, 30, 60):
    driver = pd.DataFrame({"age": age, "points": range(13), "power": 90, "area": "town"})
    right.plot(frequency(driver, exposure=1.0).mean, label=f"aged {age}")
right.set(xlabel="penalty points", ylabel="claims a year")
right.legend(frameon=False)
plt.show()

# %% [markdown]
# ## The tail
#
# A reinsurer offers to pay whatever a claim costs above 10,000. `expectation` prices that cover,
# and `expected_shortfall` is the average of the worst claims. Both rest on the few large claims
# that were seen, so they are far less certain than the premium.

# %%
ceded = counts.mean * costs.expectation(lambda cost: (cost - 10_000).relu())
print(f"Expected claims of the book: {premium.sum():,.0f} (truly {true_premium[:1000].sum():,.0f})")
print(f"Of which above 10,000:       {ceded.sum():,.0f}")
print(f"The worst 1% of a policy's claims average {costs.expected_shortfall(0.99).mean():,.0f}")

# %% [markdown]
# Capital depends on the tail of the book's total, which we simulate. A hard winter raises every
# driver's rate at once. One year's table cannot show how much, so we assume a spread of 15%, and
# `shift` all policies by the same draw.


# %%
def yearly_totals(yearly_claims):
    repeats = yearly_claims[yearly_claims > 0].long()
    year, policy = yearly_claims.nonzero().repeat_interleave(repeats, 0).T
    return torch.zeros(YEARS).double().index_add(0, year, costs[policy].sample())


winter = 0.15 * torch.randn(YEARS, 1) - 0.15**2 / 2  # leaves the mean as it is
scenarios = {
    "independent policies": counts.sample((YEARS,)),
    "a shared winter": counts.shift(winter).sample(),
}
figure, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
for name, yearly_claims in scenarios.items():
    totals = yearly_totals(yearly_claims)
    worst = totals.topk(YEARS // 100).values.mean()
    ax.hist(totals, 50, alpha=0.6, label=f"{name}: the worst 1% average {worst:,.0f}")
ax.set(xlabel="the book's claims in a year", ylabel="simulated years")
ax.legend(frameon=False)
plt.show()

# %% [markdown]
# ## Why this premium?
#
# The driver with the most expected claims asks why. `explain.contributions` divides the gap between
# their claim rate and the average driver's among the columns. In truth, engine power sets only the
# size of a claim, so its small share here is the model's error.

# %%
customer = book.iloc[[int(counts.mean.argmax())]]
why = explain.contributions(frequency, customer, background=book, exposure=[1.0])
shap.plots.waterfall(why[0], show=False)
plt.show()

# %% [markdown]
# **To take away:** declare what you know, with `exposure=` and `monotone=`, and let the model learn
# the rest. A large book averages its policies' own luck away, so its tail comes from what they
# share.
