"""Rows that are unlike the fitted ones, copies of them, and the fitted rows themselves."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from catboost import CatBoostRegressor
from problems import covered, lean, normal_table
from safetensors import safe_open
from torch.distributions import constraints
from torch.testing import assert_close

from treeflow_dist import CatBoostFeaturizer, NeuroTreeFeaturizer, Recipe, TreeFlow


def steep(X, random):
    return random.normal(2 * X[:, 0], 0.3)


X, Y, X_NEW, Y_NEW = normal_table(steep, 1000, 1000)


def with_first(rows, value):
    return np.c_[np.broadcast_to(value, len(rows)), rows[:, 1:]]


@cache
def fitted(name="default"):
    if name == "neurotree":
        return TreeFlow(NeuroTreeFeaturizer(trees=8), max_steps=150).fit(X, Y)
    if name == "wrapped":
        trees = CatBoostRegressor(60, depth=4, verbose=False, allow_writing_files=False).fit(X, Y)
        return TreeFlow(CatBoostFeaturizer(trees), max_steps=150).fit(X, Y)
    return TreeFlow().fit(X, Y)


@pytest.mark.parametrize("name", ["default", "neurotree", "wrapped"])
def test_a_blank_that_the_fit_never_saw(name):
    assert 0.85 < covered(fitted(name)(with_first(X_NEW, np.nan)), Y_NEW) < 0.95


@pytest.mark.parametrize("blanks", [1, 8, 30])
def test_a_blank_that_the_fit_seldom_saw(blanks):
    model = lean().fit(np.r_[with_first(X[:blanks], np.nan), X[blanks:]], Y)
    assert 0.85 < covered(model(with_first(X_NEW, np.nan)), Y_NEW) < 0.97


def test_without_widening_a_blank_is_sure_and_wrong():
    model = lean(recipe=Recipe(widen=False)).fit(X, Y)
    assert covered(model(with_first(X_NEW, np.nan)), Y_NEW) < 0.5


@pytest.mark.parametrize(
    ("support", "change"),
    [
        (constraints.nonnegative_integer, lambda y: np.exp(2 + y / 2).round()),
        (constraints.integer_interval(1, 20), lambda y: (10 + y).round()),
        (constraints.nonnegative, lambda y: y.clip(0)),
        (constraints.positive, lambda y: np.exp(y / 2)),
        (constraints.interval(0, 1), lambda y: 1 / (1 + np.exp(-y / 2))),
        (constraints.real, lambda y: np.c_[y, X[:, 1] - y + np.sin(1e3 * y)]),
    ],
    ids=["counts", "ratings", "zeros", "positive", "shares", "two"],
)
def test_a_blank_widens_every_kind_of_target(support, change):
    model = lean(support=support, max_steps=80).fit(X, change(Y))
    d = model(with_first(np.c_[X[:400, :2], X_NEW[:400, 2]], np.nan))
    assert 0.83 < covered(d, change(Y)[:400]) < 0.98


def test_a_blank_row_gets_the_marginal_law():
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    quantiles = fitted()(np.full((1, 3), np.nan)).quantiles(levels)[:, 0]
    np.testing.assert_allclose(quantiles, np.quantile(Y, levels), atol=0.2 * Y.std())


def test_a_blank_leaves_a_rare_event_where_it_is():
    y = Y + 100 * (np.arange(len(Y)) % 70 == 0)
    d = lean().fit(X, y)(with_first(X_NEW, np.nan))
    assert 1 / 1.5 < d.sf(50.0).mean() / np.mean(y > 50) < 1.5
    assert d.sf(300.0).mean() < 0.001


@pytest.mark.parametrize("value", [-6.0, 4.0, 8.0])
def test_a_value_past_the_range(value):
    d = fitted()(with_first(X_NEW, value))
    assert covered(d, Y_NEW + 2 * (value - X_NEW[:, 0])) > 0.8


def test_a_row_does_not_depend_on_the_unusual_rows_beside_it():
    rows = np.r_[X_NEW[:2], X[:2], with_first(X_NEW[:3], [np.nan, np.inf, -9])]
    alone = torch.cat([fitted()(row[None]).quantiles([0.05, 0.95]) for row in rows], 1)
    for crowd in (X_NEW[:0], np.tile(X_NEW, (3, 1))):
        together = fitted()(np.r_[rows, crowd])[: len(rows)].quantiles([0.05, 0.95])
        assert_close(together, alone, atol=1e-3, rtol=1e-4)


def test_a_widened_law_is_exact_and_differentiable():
    rows = torch.tensor(with_first(X_NEW[:3], [np.nan, 7, 0]), requires_grad=True)
    d = fitted("neurotree")(rows)
    axis = torch.linspace(-150, 150, 6001).double()[:, None]
    np.testing.assert_allclose(d.log_prob(axis).detach().exp().sum(0) * 0.05, 1, atol=1e-3)
    d.log_prob(1.0).sum().backward()
    assert rows.grad[:, 1:].isfinite().all()
    assert rows.grad[1, 0] != 0


@pytest.mark.parametrize("levels", [4, 8, 40])
def test_an_unseen_level(levels):
    random = np.random.default_rng(levels)
    effects = random.normal(0, 2, levels + 300)

    def table(level):
        x = random.normal(size=len(level))
        return {"x": x, "shop": level.astype(str)}, random.normal(x + effects[level], 0.3)

    model = lean(max_steps=60).fit(*table(random.integers(levels, size=600)))
    X_new, y_new = table(levels + np.arange(300))
    assert covered(model(X_new), y_new) > 0.8


def test_later_times_are_wider_and_earlier_ones_are_not():
    random = np.random.default_rng(0)
    days = pd.date_range("2020-01-01", periods=2400)
    table = pd.DataFrame({"day": days, "x": random.normal(size=2400)})
    y = random.normal(table.x + random.normal(size=40).repeat(60), 0.3)
    later = table.index >= 1600
    between = ~later & (table.index % 5 == 2)
    model = lean().fit(table[~later & ~between], y[~later & ~between])
    assert covered(model(table[later]), y[later]) > 0.8
    assert model(table[between]).stddev.median() < 0.5


@pytest.mark.parametrize(("groups", "size"), [(60, 30), (20, 50), (400, 3)])
def test_new_groups_are_wider_and_known_ones_are_not(groups, size):
    random = np.random.default_rng(0)
    traits = random.normal(size=(groups + 300, 3))
    effects = random.normal(size=groups + 300)

    def table(group):
        rows = np.c_[traits[group], random.normal(size=len(group))]
        return rows, random.normal(rows[:, 0] + rows[:, 3] + effects[group], 0.3)

    model = lean().fit(*table(np.arange(groups).repeat(size)))
    X_new, y_new = table(groups + np.arange(300).repeat(3))
    assert covered(model(X_new), y_new) > 0.8
    variance = model.featurize(table(np.arange(groups))[0]).variance
    assert variance is None or (variance > 0).double().mean() < 0.03


def test_ordinary_rows_lose_nothing_where_values_often_recur():
    """Half of the values are new, and the experts predict those as well as the others."""

    def draw(X, random):
        X[:, 0] = np.resize(random.normal(size=450), len(X))[random.permutation(len(X))]
        return random.normal(3 * X[:, 0] + 0.3 * X[:, 1], 0.05)

    X, y, X_new, y_new = normal_table(draw, 300, 600)
    models = [TreeFlow(recipe=Recipe(widen=widen)).fit(X, y) for widen in (True, False)]
    widened, plain = (model(X_new).crps(y_new).median() for model in models)
    assert widened < 1.01 * plain


@pytest.mark.parametrize(
    "copies", [np.tile([1, 1, 1, 2], 200), np.full(300, 11)], ids=["20%", "11"]
)
def test_copies_do_not_narrow_the_intervals(copies):
    rows = np.arange(len(copies)).repeat(copies)
    assert 0.87 < covered(lean().fit(X[rows], Y[rows])(X_NEW), Y_NEW) < 0.95


def test_copies_do_not_narrow_a_neurotrees_intervals():
    model = TreeFlow(NeuroTreeFeaturizer(trees=8), max_steps=150)
    model.fit(X[:300].repeat(11, 0), Y[:300].repeat(11))
    assert 0.87 < covered(model(X_NEW), Y_NEW) < 0.95


def test_fitted_rows_score_as_new_rows_do():
    X, y, X_new, y_new = normal_table(lambda X, random: random.normal(np.sin(3 * X).sum(1)), 600)
    model = lean().fit(X, y)
    honest = model(X_new).crps(y_new).mean()
    assert 0.95 < model(X).crps(y).mean() / honest < 1.15
    assert model(X, cross_fitted=False).crps(y).mean() < 0.9 * honest


@pytest.mark.parametrize("name", ["default", "neurotree"])
def test_fitted_rows_are_recognised_in_any_company_and_after_load(name, tmp_path):
    expected = fitted(name)(X, cross_fitted=True).mean
    fitted(name).save(tmp_path / "model")
    some = np.random.default_rng(0).permutation(len(X))[:50]
    mixed = TreeFlow.load(tmp_path / "model")(np.r_[X[some], X_NEW[:50]])
    assert_close(mixed.mean[:50], expected[some], atol=1e-4, rtol=0)
    assert (fitted(name)(X[some], cross_fitted=False).mean - expected[some]).abs().mean() > 1e-3


def test_a_default_file_holds_no_rows_own_target_or_features(tmp_path):
    fitted().save(tmp_path / "model")
    with safe_open(tmp_path / "model", "pt") as file:
        tensors = [file.get_tensor(name) for name in file.keys()]  # noqa: SIM118
        text = str(file.metadata())
    text += "".join(
        each.numpy().tobytes().decode("latin1") for each in tensors if each.itemsize == 1
    )
    written = np.array(re.findall(r"-?\d+\.\d{6,}", text), float)
    assert len(written) > 10
    cells = np.c_[X, Y]
    for numbers in [written, *(each.numpy().ravel() for each in tensors)]:
        if numbers.dtype == np.float64:
            assert not np.isin(cells, numbers).any()
        elif numbers.dtype == np.float32:  # many weights can equal a cell or two by chance
            assert np.isin(cells.astype(np.float32), numbers).sum() <= 2 + len(numbers) / 2000
