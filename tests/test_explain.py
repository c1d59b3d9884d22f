import subprocess
import sys
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shap
from problems import quick, shop, sloped, sloped_model
from torch.distributions import constraints

from treeflow_dist import CatBoostFeaturizer, TreeFlow, TreeFlowRegressor, explain


@cache
def shop_model():
    X, y = shop(400)
    return quick().fit(X, y), X


def totals(explanation):
    return explanation.values.sum(1) + explanation.base_values


def new(model, X, **options):
    return model(X, cross_fitted=False, **options)


@pytest.mark.parametrize(
    ("of", "summary"),
    [
        ("mean", lambda d: d.mean),
        ("stddev", lambda d: d.stddev),
        (0.9, lambda d: d.icdf(0.9)),
        (lambda d: d.cdf(2.0), lambda d: d.cdf(2.0)),
        (lambda d: d.quantiles([0.1, 0.9]).T, lambda d: d.quantiles([0.1, 0.9]).T),
    ],
)
def test_contributions_add_up_to_the_prediction(of, summary):
    model, X = shop_model()
    found = explain.contributions(model, X[:4], background=X[4:10], of=of, evaluations=100)
    np.testing.assert_allclose(totals(found), summary(new(model, X[:4])), atol=1e-4)
    np.testing.assert_allclose(
        found.base_values[0], summary(new(model, X[4:10])).mean(0), atol=1e-4
    )


def test_contributions_are_the_shapley_values_of_a_product():
    model, X = sloped_model(), sloped(40, seed=1)[0]

    def summary(d):
        return d.icdf(0.5).exp() * d.icdf(0.9)

    exact = shap.KernelExplainer(lambda rows: summary(new(model, rows)).numpy(), X[5:])
    expected = exact.shap_values(X[:5], l1_reg=False, silent=True)  # it lists all 8 subsets
    found = explain.contributions(model, X[:5], background=X[5:], of=summary)
    np.testing.assert_allclose(found.values, expected, atol=0.02 * np.abs(expected).max())


def test_a_column_shows_only_where_it_acts():
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.uniform(-1, 1, (2000, 3)), columns=["moves", "widens", "idle"])
    model = TreeFlow().fit(X, random.normal(2 * X.moves, 0.6 + 0.5 * X.widens))
    mean, stddev = (
        explain.contributions(model, X[:40], background=X, of=of, evaluations=350)
        for of in ("mean", "stddev")
    )
    assert np.abs(mean[:, "moves"].values - 2 * X.moves[:40]).mean() < 0.1
    assert np.abs(stddev[:, "widens"].values - 0.5 * X.widens[:40]).mean() < 0.06
    assert (np.abs(mean.values[:, 1:]).mean(0) < 0.06).all()
    assert (np.abs(stddev.values[:, [0, 2]]).mean(0) < 0.04).all()
    assert mean.base_values[0] == pytest.approx(new(model, X).mean.mean().item(), abs=0.02)


def test_every_container_gives_the_same_explanation():
    model, X = shop_model()
    state = np.random.get_state()[1].copy()

    def values(rows, background):
        return explain.contributions(
            model, rows, background=background, of=0.5, evaluations=50
        ).values

    expected = values(X[:3], X)
    other = pl.from_pandas(X[X.columns[::-1]].assign(extra=1).astype({"town": "category"}))
    np.testing.assert_allclose(values(other[:3], X.convert_dtypes()), expected, atol=1e-5)
    np.testing.assert_allclose(values(X[:3].to_numpy(), other), expected, atol=1e-5)
    np.testing.assert_allclose(values(X.iloc[0], X), expected[:1], atol=1e-5)
    np.testing.assert_array_equal(np.random.get_state()[1], state)


def test_an_unused_column_gets_nothing_and_may_be_absent():
    X, y = shop(200)
    X["name"] = [f"shop-{chr(97 + i // 26)}{chr(97 + i % 26)}" for i in range(200)]
    model, rest = quick().fit(X, y), X.drop(columns="name")
    found = explain.contributions(model, X[:2], background=rest[:2], of=0.5, evaluations=1)
    np.testing.assert_allclose(found[:, "name"].values, 0, atol=1e-6)
    found = explain.contributions(model, rest[:2], background=X[:2], of=0.5, evaluations=1)
    assert found.feature_names == list(rest)


def test_batches_do_not_mix_up_rows():
    X = np.random.default_rng(0).random((100, 150))
    model = quick().fit(X, 5 * X[:, 7] + X[:, 8])
    found = explain.contributions(model, X[:50], background=X[:1], of=0.5, evaluations=1)
    np.testing.assert_allclose(totals(found), new(model, X[:50]).icdf(0.5), atol=1e-4)


def test_shaps_plots_show_the_users_names_and_values():
    model, X = shop_model()
    found = explain.contributions(model, X[:20], of=0.5, evaluations=50)
    assert found.feature_names == list(X)
    assert found[1].data.tolist() == [*X.iloc[1, :4], str(X.day[1].date())]
    for plot in (
        lambda: shap.plots.beeswarm(found, show=False),
        lambda: shap.plots.bar(found, show=False),
        lambda: shap.plots.bar(found[1], show=False),
        lambda: shap.plots.heatmap(found, show=False),
        lambda: shap.plots.scatter(found[:, "size"], color=found, show=False),
        lambda: shap.plots.scatter(found[:, "town"], show=False),
        lambda: shap.plots.force(found[0], matplotlib=True, show=False),
    ):
        plot()
        plt.close("all")
    labels = shap.plots.waterfall(found[1], show=False).figure.axes[0].get_yticklabels()
    assert f"{X.town[1]} = town" in [label.get_text() for label in labels]
    plt.close("all")


def test_other_inputs_are_held_at_each_rows_own():
    X, y, _ = sloped(300)
    context = pd.DataFrame({"price": np.linspace(0, 1, 300)})
    model = quick(max_steps=60).fit(X, y + 5 * context.price, context=context)
    rows = [0, 150, 299]
    given = {"context": context.iloc[rows]}
    found = explain.contributions(model, X[rows], background=X, of=0.5, evaluations=70, **given)
    np.testing.assert_allclose(totals(found), new(model, X[rows], **given).icdf(0.5), atol=1e-4)
    assert (np.diff(found.base_values) > 0).all()
    with pytest.raises(ValueError, match=r"context has shape \(300, 1\), but X has 3 rows"):
        explain.contributions(model, X[rows], context=context)


def test_exposure_and_groups_are_each_rows_own():
    X, _, _ = sloped(300)
    random = np.random.default_rng(0)
    exposure, groups = random.uniform(1, 3, 300), pl.Series(random.choice(list("abcdefghij"), 300))
    y = random.gamma(5, exposure * np.exp(X[:, 0] + (groups < "f").to_numpy()))
    model = quick(support=constraints.positive).fit(X, y, exposure=exposure, groups=groups)

    def explained(exposure):
        given = {"exposure": exposure, "groups": groups[:4]}
        found = explain.contributions(model, X[:4], of=0.5, evaluations=1, **given)
        np.testing.assert_allclose(totals(found), new(model, X[:4], **given).icdf(0.5), rtol=1e-4)
        return found.values

    np.testing.assert_allclose(
        explained(exposure[:4]), exposure[:4, None] * explained(1.0), atol=1e-3
    )


def test_a_regressor_of_several_targets():
    X, y, _ = sloped(200)
    regressor = TreeFlowRegressor(
        CatBoostFeaturizer(trees=8, smooth=False, kernel=False), max_steps=5
    )
    regressor.fit(X, pd.DataFrame({"up": y, "down": X[:, 1] - y}))
    rows = sloped(3, seed=1)[0]
    found = explain.contributions(regressor, rows, evaluations=21)
    assert found.shape == (3, 3, 2)
    assert list(found.output_names) == ["up", "down"]
    np.testing.assert_allclose(totals(found), regressor.predict(rows), atol=1e-6)


def test_quantiles_along_a_column_leave_the_others_alone():
    model, X = shop_model()
    table = explain.quantiles_along(model, X[:5], "town", X.town, [0.1, 0.9])
    assert list(table.index) == ["Lima", "New York", "Oslo"]
    for town, quantiles in table.iterrows():
        expected = new(model, X[:5].assign(town=town)).quantiles([0.1, 0.9]).mean(1)
        np.testing.assert_allclose(quantiles, expected, atol=1e-5)
    sizes = explain.quantiles_along(model, X, 0, max_values=3).index
    assert [sizes[0], sizes[-1], len(sizes)] == [X["size"].min(), X["size"].max(), 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, X: explain.contributions(m, X[:1]), "One row needs background"),
        (lambda m, X: explain.contributions(m, X[:0]), "X has no rows"),
        (lambda m, X: explain.contributions(m, X, of="median"), "a quantile level such as 0.5"),
        (lambda m, X: explain.contributions(m, X, of=95), "between 0 and 1"),
        (lambda m, X: explain.contributions(m, X, of=lambda d: d.icdf(0.5).sum()), "must return"),
        (lambda m, X: explain.contributions(m, X, background=X[["size"]]), "background lacks"),
        (lambda m, X: explain.quantiles_along(m, X[:1], "size"), "One row needs values"),
        (lambda m, X: explain.quantiles_along(m, X, "weight"), "no column 'weight'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*shop_model())


def test_the_package_imports_without_its_extras():
    script = "import sys; sys.modules.update(shap=None, matplotlib=None); import treeflow_dist"
    subprocess.run([sys.executable, "-c", script], check=True)
