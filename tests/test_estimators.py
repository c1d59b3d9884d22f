import numpy as np
import pandas as pd
import pytest
import sklearn
from catboost import CatBoostRegressor
from problems import shop, sloped
from scipy import sparse, special, stats
from sklearn.base import clone
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, GroupKFold, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from treeflow_dist import (
    CatBoostFeaturizer,
    NeuroTreeClassifier,
    NeuroTreeFeaturizer,
    NeuroTreeRegressor,
    TreeFlowRegressor,
    scoring,
)

X, Y, _ = sloped(800)
X_NEW, Y_NEW, TRUTH = sloped(1000, seed=1)
QUICK = TreeFlowRegressor(
    CatBoostFeaturizer(trees=4, smooth=False, kernel=False), cv=2, max_steps=3
)
SMALL = {"trees": 4, "depth": 2, "cv": 2, "max_steps": 60}


def expected_failures(estimator):
    reason = "A weight and a repeated row give different random folds."
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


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


EACH = [QUICK, NeuroTreeRegressor(**SMALL), NeuroTreeClassifier(**SMALL)]


def name_of(estimator):
    return type(estimator).__name__


def target_for(estimator):
    return (Y > 0).astype(int) if isinstance(estimator, NeuroTreeClassifier) else Y


class RecordingFolds(GroupKFold):
    calls = []

    def split(self, X, y, groups):
        self.calls.append((len(X), len(groups)))
        return super().split(X, y, groups)


@pytest.mark.parametrize("estimator", EACH, ids=name_of)
def test_groups_are_routed_through_a_search_and_a_pipeline(estimator):
    RecordingFolds.calls.clear()
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = clone(estimator).set_params(cv=RecordingFolds(2), max_steps=1)
        estimator.set_fit_request(groups=True)
        search = GridSearchCV(make_pipeline(StandardScaler(), estimator), {}, cv=GroupKFold(2))
        search.fit(X[:80], target_for(estimator)[:80], groups=np.arange(80) // 10)
    assert RecordingFolds.calls == [(40, 40), (40, 40), (80, 80)]


def test_covariates_are_routed_to_fit_predict_and_score():
    covariate = np.random.default_rng(0).normal(size=(len(X), 1))
    y = 5 * covariate[:, 0] + Y / 10
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), clone(QUICK).set_params(max_steps=100))
        pipeline.fit(X, y, context=covariate)
        assert pipeline.score(X, y, context=covariate) > 0.8
        assert np.corrcoef(pipeline.predict(X, context=-covariate), y)[0, 1] < -0.9
    low, high = pipeline[-1].predict_interval(X[:1], context=[[1.0]])[0]
    assert 0 < low < high < 10


@pytest.mark.parametrize("estimator", EACH, ids=name_of)
def test_masked_sparse_and_dict_inputs_mean_what_they_hold(estimator):
    y = target_for(estimator)
    masked = np.ma.masked_greater(X, 0.8)
    model = clone(estimator).set_params(max_steps=3).fit(masked, y)
    predict = getattr(model, "predict_proba", model.predict)
    np.testing.assert_array_equal(predict(masked), predict(masked.filled(np.nan)))
    np.testing.assert_array_equal(predict(sparse.csc_matrix(X.clip(0))), predict(X.clip(0)))
    np.testing.assert_array_equal(predict({"2": X[:, 2], "1": X[:, 1], "0": X[:, 0]}), predict(X))
    with pytest.raises(ValueError, match="missing|NaN"):
        model.fit(X, np.ma.masked_array(y, X[:, 0] > 0.9))


@pytest.mark.parametrize("estimator", EACH[1:], ids=name_of)
def test_a_reordered_target_is_refused(estimator):
    with pytest.raises(ValueError, match="another order"):
        clone(estimator).fit(pd.DataFrame(X), pd.Series(target_for(estimator))[::-1])


def test_score_matches_targets_by_name():
    y = pd.DataFrame({"a": Y, "b": 100 + X[:, 2] + Y[::-1]})
    model = clone(QUICK).fit(X, y)
    assert model.score(X, y[["b", "a"]]) == model.score(X, y)


def test_numpy_integers_are_as_good_as_ints():
    as_numpy = {name: np.int64(value) for name, value in (SMALL | {"random_state": 3}).items()}
    first = NeuroTreeRegressor(**as_numpy).fit(X, Y)
    second = NeuroTreeRegressor(**SMALL, random_state=3).fit(X, Y)
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


def test_nested_parameters_replace_a_part_and_leave_the_old_one():
    changed = clone(QUICK).set_params(featurizer__depth=2, context_net__hidden=(8,))
    params = clone(changed).get_params()
    assert (params["featurizer__depth"], params["featurizer__trees"]) == (2, 4)
    assert params["context_net__hidden"] == (8,)
    assert changed.fit(X, Y).model_.featurizer.depth == 2
    given = CatBoostFeaturizer()
    other = TreeFlowRegressor().set_params(featurizer__anchors=False, featurizer=given)
    assert other.featurizer.options() == given.options() | {"anchors": False} != given.options()
    with pytest.raises(ValueError, match="no parameter 'dept'"):
        changed.set_params(featurizer__dept=2)


def test_nested_parameters_keep_a_users_own_trees():
    own = CatBoostRegressor(6, depth=2, allow_writing_files=False, verbose=False).fit(X, Y)
    softened = TreeFlowRegressor(NeuroTreeFeaturizer.from_catboost(own))
    assert softened.set_params(featurizer__trees=3).featurizer.source.tree_count_ == 3
    with pytest.raises(ValueError, match="cannot take depth=5"):
        softened.set_params(featurizer__depth=5)


def test_neurotree_follows_a_level_shift_under_time_ordered_folds():
    y = X[:, 0] + 5 * (np.arange(len(X)) > 400)
    cv = TimeSeriesSplit(max_train_size=130)
    model = NeuroTreeRegressor(**SMALL | {"cv": cv, "max_steps": 150}).fit(X, y)
    assert np.abs(model.predict(X_NEW) - X_NEW[:, 0] - 5).mean() < 0.5
