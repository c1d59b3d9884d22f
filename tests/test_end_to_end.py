"""An ordinary use raises no warning. This also runs on the oldest and newest dependencies."""

import pytest
import torch
from problems import nll, shop
from torch.testing import assert_close

from treeflow_dist import CatBoostFeaturizer, TreeFlow

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("neighbours", [False, True])
def test_a_table_is_fitted_saved_and_queried(neighbours, tmp_path):
    model = TreeFlow(CatBoostFeaturizer(neighbours=neighbours), max_steps=40)
    model.fit(*shop(400), categorical=["code"]).save(tmp_path / "model")
    X, y = shop(200, seed=1)
    assert nll(model, X, y) < 0.7  # the truth has 0.21, and ignoring X gives 1.9
    d = TreeFlow.load(tmp_path / "model")(X)
    assert_close(d.log_prob(y), model(X).log_prob(y))
    assert torch.stack([d.mean, d.mode, d.crps(y), d.sample()]).isfinite().all()
