import itertools

import numpy as np
import pytest
import torch
from catboost import CatBoostRegressor
from problems import nll, shop, sloped
from torch import nn
from torch.testing import assert_close

from treeflow_dist import NeuroTree, NeuroTreeFeaturizer, StackTree, TreeFlow


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return NeuroTree(3, 2, depth=3, trees=4).double()


@pytest.fixture
def x(layer):
    return torch.randn(6, 3).double()


def margin(layer, x, node, tree):
    selection = layer.selection[node, tree].tanh()
    return x @ (selection / selection.abs().sum()) + layer.threshold[node, tree]


def test_against_a_loop_over_nodes(layer, x):
    weights = torch.ones(6, 4, 8).double()
    for tree, leaf, level in itertools.product(range(4), range(8), range(3)):
        node = 2**level - 1 + leaf % 2**level
        share = (layer.log_sharpness[node, tree].exp() * margin(layer, x, node, tree)).sigmoid()
        weights[:, tree, leaf] *= share if leaf >> level & 1 else 1 - share
    assert_close(layer.leaf_weights(x), weights)
    assert_close(layer.leaf_weights(x).sum(-1), torch.ones(6, 4).double())
    assert_close(layer(x), torch.einsum("ntl,lto->no", weights, layer.values) / 4)


def test_the_sharp_limit_is_a_hard_tree_with_finite_gradients(layer, x):
    layer.log_sharpness.data.fill_(30)
    expected = torch.zeros(6, 2).double()
    for row, tree in itertools.product(range(6), range(4)):
        leaf = 0
        for level in range(3):
            leaf += 2**level * int(margin(layer, x[row], 2**level - 1 + leaf, tree) > 0)
        expected[row] += layer.values[leaf, tree] / 4
    assert_close(layer(x), expected)
    grads = torch.autograd.grad(layer(x.requires_grad_()).sum(), [x, *layer.parameters()])
    assert all(grad.isfinite().all() for grad in grads)


def test_a_large_batch_gives_what_its_parts_give():
    torch.manual_seed(0)
    layer, x = NeuroTree(3, 2, depth=4, trees=64).double(), torch.randn(2100, 3).double()
    forced = torch.randint(-1, 2, (2100, 64, 4))
    for method in (layer, layer.leaf_weights):
        parts = map(method, x.split(100), forced.split(100))
        assert_close(method(x, forced), torch.cat(list(parts)))


def test_second_derivatives(layer, x):
    assert torch.autograd.gradgradcheck(layer, x.requires_grad_())


@pytest.mark.parametrize("rows", [(), (0,), (5, 2)])
def test_composes_with_any_leading_dimensions(rows):
    network = nn.Sequential(NeuroTree(3, 4, depth=1, trees=2), nn.Tanh(), StackTree(4, 2, 2, 3))
    assert network(torch.ones(*rows, 3)).shape == (*rows, 2)


def test_a_stack_is_residual():
    stack, x = StackTree(3, 2, depth=2, trees=3, layers=3), torch.randn(5, 3)
    first, middle, last = stack.layers
    assert_close(stack(x), last(first(x) + middle(first(x))))


def test_log_prob_is_differentiable_in_x_and_the_trees_are_trained():
    X, y, _ = sloped(1000)
    model, barely = (
        TreeFlow(NeuroTreeFeaturizer(trees=4), max_steps=steps).fit(X, y) for steps in (150, 1)
    )
    assert (
        model.featurizer.forests[0].threshold - barely.featurizer.forests[0].threshold
    ).abs().max() > 0.02
    X_new, y_new, truth = sloped(2000, seed=1)
    assert nll(model, X_new, y_new) < 0.08 - truth.logpdf(y_new).mean()
    model.double()
    assert torch.autograd.gradcheck(
        lambda x: model(x).log_prob(y[:2]), torch.tensor(X[:2], requires_grad=True)
    )


def test_real_tables():
    model = TreeFlow(NeuroTreeFeaturizer(trees=4), max_steps=150).fit(
        *shop(800), categorical=["code"]
    )
    assert nll(model, *shop(500, seed=1)) < 0.4  # the truth has 0.21


def test_a_softened_catboost_model_has_its_leaves_in_the_sharp_limit(tmp_path):
    table, y = shop(300)
    table = table.drop(columns="day").fillna({"town": "Lima"})
    source = CatBoostRegressor(
        12, depth=4, cat_features=["town"], allow_writing_files=False, verbose=False
    ).fit(table, y)
    TreeFlow(NeuroTreeFeaturizer.from_catboost(source, sharpness=1e12), max_steps=1).fit(
        table, y
    ).save(tmp_path / "model")
    model = TreeFlow.load(tmp_path / "model")
    table["size"] += 0.00013  # off the borders, which the one training step has nudged
    weights = model.featurizer.leaf_weights(model.featurize(table))
    assert (weights.argmax(-1).numpy() == source.calc_leaf_indexes(table)).mean() > 0.99
    assert set(np.unique(weights)) == {0, 1}
    assert {-1, 0} <= set(np.ravel(model.featurizer.soft_columns))
