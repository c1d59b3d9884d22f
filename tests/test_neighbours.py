"""The forest of neighbours: whom it finds, whom it must not, and when a model keeps it."""

import numpy as np
import pandas as pd
import pytest
import torch
from problems import covered, nll, quick
from scipy.spatial import KDTree
from sklearn.linear_model import Ridge

from treeflow_dist import CatBoostFeaturizer, TreeFlow
from treeflow_dist.data.frames import read_frame
from treeflow_dist.experts.inputs import Inputs
from treeflow_dist.experts.neighbours import Neighbours


def repeated(rows, seed, items=300):
    """Rows of a few hundred items, whose targets have nothing to do with their features."""
    catalogue = np.random.default_rng(0).normal(size=(items, 7))
    random = np.random.default_rng(seed)
    item = random.integers(items, size=rows)
    return catalogue[item, :6], random.normal(catalogue[item, 6], 0.1), item


class OnlyNeighbours(CatBoostFeaturizer):
    def new_experts(self):
        return [Neighbours()]


def neighbours_alone():
    return TreeFlow(OnlyNeighbours(trees=0), max_steps=1)


def forest(model):
    return model.featurizer.blend.experts[0].forest


def advice(model, X, fold=None):
    inputs = Inputs(model._state.schema.encode(read_frame(X)), model.featurizer.encoding)
    return forest(model).advise(inputs, fold)


def with_neighbours(wanted=True):
    return CatBoostFeaturizer(trees=8, smooth=False, kernel=False, neighbours=wanted)


@pytest.fixture(scope="module")
def remembering():
    return quick(featurizer=with_neighbours(), max_steps=150).fit(*repeated(900, 1)[:2])


def test_repeated_rows_are_remembered(remembering):
    X, y, _ = repeated(2000, 2)
    without = quick(featurizer=with_neighbours(False), max_steps=150).fit(*repeated(900, 1)[:2])
    assert nll(remembering, X, y) < nll(without, X, y) - 0.2
    assert 0.85 < covered(remembering(X), y) < 0.97


def test_neighbours_are_saved_and_ignore_the_batch(remembering, tmp_path):
    X, y, _ = repeated(1500, 2)
    X[::7, 1], X[::11, 2] = np.nan, np.inf
    remembering.save(tmp_path / "model")
    whole = remembering(X).log_prob(y)
    assert whole.isfinite().all()
    assert torch.equal(TreeFlow.load(tmp_path / "model")(X).log_prob(y), whole)
    torch.testing.assert_close(remembering(X[-1:]).log_prob(y[-1:]), whole[-1:], atol=1e-3, rtol=0)
    assert remembering(X[:0]).mean.shape == (0,)


def test_neighbours_that_earn_no_weight_are_dropped():
    X = np.random.default_rng(0).normal(size=(300, 6))
    featurizer = CatBoostFeaturizer(smooth=False, kernel=False, neighbours=True, experts=[Ridge()])
    model = TreeFlow(featurizer, max_steps=1).fit(X, X.sum(1))
    assert "neighbours" not in model.featurizer.expert_weights


def test_the_nearest_row_is_about_as_near_as_an_exact_search_finds():
    X, new = np.random.default_rng(0).random((2, 2000, 3))
    model = neighbours_alone().fit(X, X.sum(1))
    targets = forest(model).y[:, 0]
    found = KDTree(targets[:, None]).query(advice(model, new).nearest)[1]
    assert np.linalg.norm(X[found] - new, axis=1).mean() < 1.3 * KDTree(X).query(new)[0].mean()


def test_a_fitted_row_never_consults_itself_or_its_group():
    X, y, item = repeated(900, 1)
    model = neighbours_alone().fit(X, y, groups=item)
    fold = forest(model).known.argmin(0)
    targets = forest(model).y[:, 0]

    def found(fold):
        return item[KDTree(targets[:, None]).query(advice(model, X, fold).nearest)[1]]

    assert (found(None) == item).mean() > 0.95
    assert not (found(fold) == item).any()


def test_weights_decide_among_equal_rows_of_categories():
    level = np.tile(np.arange(60), 10)
    X, misleading = pd.DataFrame({"level": [f"level {i}" for i in level]}), np.arange(600) >= 300
    y = np.where(misleading, -level, level) + np.random.default_rng(0).normal(0, 0.03, 600)
    model = neighbours_alone().fit(X, y, sample_weight=np.where(misleading, 1e-6, 1))
    trusted = forest(model).y[:20]
    np.testing.assert_allclose(advice(model, X[:20]).mean, trusted, atol=0.02)
