# %% [markdown]
# # Two targets at once
#
# A car enters a roundabout. **Where will it be in five seconds?** You could predict east and north
# separately, but the two are tied together: the car takes one of three exits.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from plotnine.data import penguins
from torch.distributions import Independent, Normal

from treeflow_dist import TreeFlow, plots, scoring

random = np.random.default_rng(0)
lane = random.choice(["inner", "outer"], 4000)
exits = np.array([[1, 0], [0, 1], [-1, 0]])
taken = np.where(
    lane == "outer",
    random.choice(3, 4000, p=[0.6, 0.3, 0.1]),
    random.choice(3, 4000, p=[0.1, 0.3, 0.6]),
)
speed = random.uniform(4, 8, 4000)
position = random.normal(exits[taken] * (speed * random.normal(5, 0.5, 4000))[:, None], 2)

X = pd.DataFrame({"lane": lane, "speed": speed})
joint = TreeFlow().fit(X, position)
east, north = (TreeFlow().fit(X, column) for column in position.T)

# %% [markdown]
# A `y` with two columns gives a joint distribution. Compare its draws with those of two separate
# models.

# %%
torch.manual_seed(0)
car = {"lane": "outer", "speed": 6.0}
d = joint(car)
figure, axes = plt.subplots(1, 3, figsize=(11, 3), sharex=True, sharey=True, layout="constrained")
plots.joint_density(d, names=["east (m)", "north (m)"], ax=axes[0]).set_title("joint density")
axes[1].scatter(*d.sample((600,))[:, 0].T, s=4)
axes[1].set_title("joint draws")
axes[2].scatter(east(car).sample((600,)), north(car).sample((600,)), s=4, color="C1")
axes[2].set_title("separate draws")
plt.show()

print("modes:", d.modes(k=3)[0][:, 0].numpy().round().tolist())
print("mean: ", d.mean[0].numpy().round().tolist())

# %% [markdown]
# The separate models are right about each coordinate, and still put cars in the fields and on the
# island. The mean is off the road as well. The modes are the three exits.
#
# ## A real pair
#
# You know a penguin's mass and sex. **What does its bill look like?** The data are the Palmer
# penguins, collected by Kristen Gorman and the Palmer Station LTER. We withhold the species, which
# ties bill length to bill depth.

# %%
bill = ["bill_length_mm", "bill_depth_mm"]
birds = penguins.dropna(subset=bill).sample(frac=1, random_state=0)
X, y = birds[["body_mass_g", "sex"]], birds[bill]
model = TreeFlow().fit(X[:270], y[:270])

figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), sharex=True, sharey=True, layout="constrained")
for ax, mass in zip(axes, (3800, 4700, 5600), strict=True):
    alike = (X.sex == "male") & ((X.body_mass_g - mass).abs() < 250)
    plots.joint_density(model({"body_mass_g": mass, "sex": "male"}), y[alike], bill, ax=ax)
    ax.set_title(f"males of about {mass:,} g")
plt.show()

# %% [markdown]
# Light males have deep bills of varied length, and heavy ones have long, shallow bills. In between,
# a bird could be of either kind. On held-out birds, how does the joint model compare with
# independent Gaussians that have the very same means and spreads?

# %%
d = model(X[270:])
for name, forecast in {"joint": d, "independent": Independent(Normal(d.mean, d.stddev), 1)}.items():
    log, energy = (
        score(forecast, y[270:]).mean() for score in (scoring.log_score, scoring.energy_score)
    )
    print(f"{name:>12}: log score {log:.2f}, energy score {energy:.2f}")

# %% [markdown]
# **To take away:** model targets together when your question involves them together. Judge that by
# the log score: the energy score, the CRPS's joint form, barely notices dependence.
