import numpy as np
import pandas as pd
import pytest
from problems import shop, sloped
from scipy import special, stats
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from treeflow_dist import (
    CatBoostFeaturizer,
    NeuroTreeClassifier,
    NeuroTreeRegressor,
    TreeFlowRegressor,
    scoring,
)

X, Y, _ = sloped(800)
X_NEW, Y_NEW, TRUTH = sloped(1000, seed=1)
QUICK = TreeFlowRegressor(CatBoostFeaturizer(trees=4, smooth=False), cv=2, max_steps=3)
SMALL = {"trees": 4, "depth": 2, "cv": 2, "max_steps": 60}


def expected_failures(estimator):
    return {"check_sample_weight_equivalence_on_dense_data": "Copies straddle folds."}


@parametrize_with_checks(
    [QUICK, NeuroTreeRegressor(**SMALL), NeuroTreeClassifier(**SMALL)],
    expected_failed_checks=expected_failures,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def regressor():
    return TreeFlowRegressor().fit(X, Y)


def test_methods_agree_with_the_distribution(regressor):
    d = regressor.predict_dist(X_NEW)
    for point, expected in {"mean": d.mean, "median": d.icdf(0.5), "mode": d.mode}.items():
        np.testing.assert_allclose(regressor.predict(X_NEW, point), expected, atol=1e-5)
    np.testing.assert_allclose(
        regressor.predict_interval(X_NEW, 0.8), regressor.predict_quantiles(X_NEW, [0.1, 0.9])
    )
    draws = regressor.sample(X_NEW, 5, random_state=0)
    np.testing.assert_array_equal(draws, regressor.sample(X_NEW, 5, random_state=0))
    assert stats.kstest(d.cdf(draws).flatten(), "uniform").pvalue > 1e-3


def test_permutation_importance_finds_the_feature_that_drives_the_spread(regressor):
    drops = permutation_importance(
        regressor,
        X_NEW,
        Y_NEW,
        scoring={"log": scoring.log_scorer, "r2": "r2"},
        n_repeats=2,
        random_state=0,
    )
    assert drops["log"].importances_mean[2] > 0.05
    assert drops["r2"].importances_mean[2] < 0.01


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), clone(QUICK))
    grid = {
        "treeflowregressor__featurizer": [
            CatBoostFeaturizer(trees=0, anchors=False),
            QUICK.featurizer,
        ]
    }
    search = GridSearchCV(pipeline, grid, scoring=scoring.crps_scorer, cv=2, n_jobs=2).fit(X, Y)
    assert search.best_index_ == 1
    assert -0.45 < scoring.crps_scorer(search, X_NEW, Y_NEW) < -0.25


@pytest.mark.parametrize("loss", ["squared", "absolute", "gaussian"])
def test_neurotree_regression(loss):
    model = NeuroTreeRegressor(loss, trees=8, cv=2).fit(X, Y)
    assert np.abs(model.predict(X_NEW) - TRUTH.mean()).mean() < 0.15
    if loss == "gaussian":
        assert np.abs(model.predict_dist(X_NEW).stddev.numpy() - TRUTH.std()).mean() < 0.1


def test_tweedie_regression_finds_the_mean_of_claims():
    random = np.random.default_rng(0)
    claims = random.gamma(random.poisson(np.exp(X[:, 0])), 100)
    model = NeuroTreeRegressor("tweedie", trees=8, cv=2).fit(X, claims)
    assert np.abs(np.log(model.predict(X_NEW) / 100) - X_NEW[:, 0]).mean() < 0.2
    with pytest.raises(ValueError, match="outside the support"):
        model.fit(X, -claims)


@pytest.mark.parametrize("classes", [2, 3])
def test_neurotree_classification_on_a_real_table(classes):
    def labelled(rows, seed):
        table, _ = shop(rows, seed)
        logits = np.c_[2 * table["size"].fillna(0), 2 * (table.town == "Oslo"), np.zeros(rows)][
            :, :classes
        ]
        labels = (logits + np.random.default_rng(seed).gumbel(size=logits.shape)).argmax(1)
        return table, pd.Series(list("abc"))[labels], special.softmax(logits, 1)

    model = NeuroTreeClassifier(trees=8, cv=3).fit(*labelled(900, 0)[:2])
    table, labels, truth = labelled(2000, 1)
    assert log_loss(labels, model.predict_proba(table)) < log_loss(labels, truth) + 0.04
    assert set(model.predict(table)) <= set("abc")
