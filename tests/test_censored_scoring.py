"""Scores of censored rows, against SciPy, scikit-survival and the uncensored truth."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import sklearn
import torch
from problems import quick
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sksurv import metrics
from sksurv.util import Surv
from torch.distributions import constraints

from treeflow_dist import calibration, scoring


def life_test(rows, seed=0, whole=False):
    """The true law, the lives, and the bounds on them that a test of random length leaves."""
    random = np.random.default_rng(seed)
    scale = np.exp(random.normal(1.5, 0.5, rows))
    life = scale * random.weibull(2, rows)
    end = random.uniform(1, 12, rows)
    if whole:
        life, end = np.ceil(life), np.ceil(end)
    return (
        dist.Weibull(torch.tensor(scale), 2.0),
        life,
        np.minimum(life, end),
        np.where(life <= end, life, np.inf),
    )


LAW, _, Y, UPPER = life_test(300)
OUTCOMES = Surv.from_arrays(Y == UPPER, Y)
ONE = torch.tensor(1.0, dtype=torch.float64)
LAWS = {
    "normal": (dist.Normal(ONE, 0.5), stats.norm(1, 0.5)),
    "exponential": (dist.Exponential(4 * ONE), stats.expon(scale=0.25)),
    "weibull": (dist.Weibull(ONE, 2), stats.weibull_min(2)),
    "lognormal": (dist.LogNormal(0 * ONE, 0.2), stats.lognorm(0.2)),
    "gamma": (dist.Gamma(2 * ONE, 4), stats.gamma(2, scale=0.25)),
    "inverse gamma": (dist.InverseGamma(20 * ONE, 10), stats.invgamma(20, scale=10)),
    "half normal": (dist.HalfNormal(ONE), stats.halfnorm()),
    "half cauchy": (dist.HalfCauchy(ONE), stats.halfcauchy()),
    "folded": (dist.FoldedDistribution(dist.Normal(ONE, 1)), stats.foldnorm(1)),
    "student": (dist.StudentT(30 * ONE), stats.t(30)),
    "shifted": (
        dist.TransformedDistribution(
            dist.Normal(0 * ONE, 1),
            [dist.transforms.ExpTransform(), dist.transforms.AffineTransform(0.3, 1)],
        ),
        stats.lognorm(1, loc=0.3),
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_log_score_of_every_kind_of_row_also_far_out(name):
    law, truth = LAWS[name]
    low, high = [0.7, 0.7, -np.inf, 0.5, 15, 14, 0.1], [0.7, np.inf, 0.7, 0.9, np.inf, 15, np.inf]
    chances = truth.sf(low) - truth.sf(high)
    chances[0] = truth.pdf(0.7)
    np.testing.assert_allclose(
        scoring.log_score(law, low, y_upper=high), -np.log(chances), rtol=1e-6, atol=1e-12
    )


def test_censored_counts_include_both_ends():
    scores = scoring.log_score(dist.Poisson(3 * ONE), [2, 2, 2], y_upper=[2, 4, np.inf])
    truth = stats.poisson(3)
    expected = [truth.pmf(2), truth.pmf([2, 3, 4]).sum(), truth.sf(1)]
    np.testing.assert_allclose(scores, -np.log(expected))


def test_censored_log_score_has_a_gradient():
    def score(scale):
        return scoring.log_score(dist.Weibull(scale, 2.0), [1.0, 2, 0.5], y_upper=[1, np.inf, 3])

    assert torch.autograd.gradcheck(score, torch.ones(3).double().requires_grad_())


@pytest.mark.parametrize("sampled", [False, True])
def test_censored_pit_is_uniform_only_for_the_truth(sampled):
    law, _, y, upper = life_test(2000, seed=1)
    torch.manual_seed(0)
    wrong = dist.Weibull(law.scale * 0.85, 2.0)
    law, wrong = (each.sample((400,)) if sampled else each for each in (law, wrong))
    assert stats.kstest(scoring.pit(law, y, y_upper=upper), "uniform").pvalue > 1e-3
    assert stats.kstest(scoring.pit(wrong, y, y_upper=upper), "uniform").pvalue < 1e-6
    assert stats.kstest(scoring.pit(law, y), "uniform").pvalue < 1e-6


def test_brier_scores_match_scikit_survival():
    times = np.array([1.5, 2, 4, 7.5])
    survival = stats.weibull_min(2, scale=LAW.scale.numpy()[:, None]).sf(times)
    np.testing.assert_allclose(
        [scoring.brier_score(LAW, Y, time, y_upper=UPPER).mean() for time in times],
        metrics.brier_score(OUTCOMES, OUTCOMES, survival, times)[1],
    )
    np.testing.assert_allclose(
        scoring.integrated_brier_score(LAW, Y, times, y_upper=UPPER).mean(),
        metrics.integrated_brier_score(OUTCOMES, OUTCOMES, survival, times),
    )


@pytest.mark.parametrize("horizon", [None, 3.0])
def test_concordance_matches_scikit_survival(horizon):
    scale = LAW.scale.round() + 1  # tied predictions
    expected = metrics.concordance_index_ipcw(OUTCOMES, OUTCOMES, -scale.numpy(), horizon)[0]
    found = scoring.concordance(dist.Weibull(scale, 2.0), Y, horizon, y_upper=UPPER)
    assert found.item() == pytest.approx(expected)


def test_weighted_scores_estimate_the_uncensored_ones_when_times_tie():
    law, life, y, upper = life_test(40_000, whole=True)
    for time in (3.0, 6.0):
        weighted = scoring.brier_score(law, y, time, y_upper=upper).mean()
        assert weighted == pytest.approx(
            scoring.brier_score(law, life, time).mean().item(), rel=0.015
        )
    weighted = scoring.concordance(law, y, 8.0, y_upper=upper)
    assert weighted == pytest.approx(scoring.concordance(law, life, 8.0).item(), abs=0.003)


def test_brier_weights_reproduce_kaplan_meier_when_times_tie():
    _, _, y, upper = life_test(200, whole=True)
    curve = stats.ecdf(stats.CensoredData.right_censored(y, upper > y)).cdf
    never = dist.Normal(1e3 * ONE, 1)  # its squared error is 1 for an event and 0 otherwise
    for time in (2.0, 5.0, 5.5):
        score = scoring.brier_score(never, y, time, y_upper=upper).mean()
        assert score == pytest.approx(curve.evaluate(time))


def test_a_study_can_be_scored_at_its_end_and_no_later():
    _, life, _, _ = life_test(300)
    y, upper = life.clip(max=5), np.where(life > 5, np.inf, life)
    np.testing.assert_allclose(
        scoring.brier_score(LAW, y, 5.0, y_upper=upper), scoring.brier_score(LAW, life, 5.0)
    )
    with pytest.raises(ValueError, match="No row was followed beyond 5"):
        scoring.brier_score(LAW, y, 5.1, y_upper=upper)


def test_missing_rows_do_not_move_the_weights():
    kept = np.arange(300) % 3 > 0
    masked, rest = LAW.mask(torch.tensor(kept)), dist.Weibull(LAW.scale[kept], 2.0)
    scores = scoring.integrated_brier_score(masked, Y, y_upper=UPPER)
    assert scores[~kept].isnan().all()
    np.testing.assert_allclose(
        scores[kept], scoring.integrated_brier_score(rest, Y[kept], y_upper=UPPER[kept])
    )
    table = scoring.compare({"masked": masked, "whole": LAW}, Y, y_upper=UPPER)
    alone = scoring.compare({"rest": rest}, Y[kept], y_upper=UPPER[kept])
    np.testing.assert_allclose(table, [alone.iloc[0]] * 2, atol=1e-12)


@pytest.mark.parametrize(
    "score",
    [
        scoring.crps,
        scoring.threshold_weighted_crps,
        scoring.energy_score,
        scoring.variogram_score,
        scoring.pinball_score,
        scoring.interval_score,
        scoring.coverage,
        scoring.mode_error,
        scoring.rmse_at_k,
        calibration.conformal_interval,
    ],
)
def test_a_score_that_needs_exact_rows_refuses_censored_ones(score):
    with pytest.raises(ValueError, match=f"{score.__name__} needs exact.*log_score"):
        score(LAW, Y, y_upper=UPPER)


@pytest.mark.parametrize(
    ("upper", "message"),
    [
        (np.isinf(UPPER), "row 0.*must not be below y"),
        (UPPER[:5], r"y_upper has shape \(5,\)"),
        (Y + 1, "on the right only"),
        (pd.Series(UPPER)[::-1], "another order"),
    ],
)
def test_bad_bounds_are_named(upper, message):
    with pytest.raises(ValueError, match=message):
        scoring.brier_score(LAW, pd.Series(Y), 2.0, y_upper=upper)


def test_compare_takes_intervals_by_the_log_score_alone():
    forecasts = {"wrong": dist.Weibull(LAW.scale * 3, 2.0), "right": LAW}
    table = scoring.compare(forecasts, np.floor(Y), y_upper=np.ceil(UPPER))
    assert list(table.index) == ["right", "wrong"]
    assert all(name.startswith("log_score") for name in table)
    with pytest.raises(ValueError, match="samples have no density"):
        scoring.compare({"draws": LAW.sample((9,))}, np.floor(Y), y_upper=np.ceil(UPPER))


def test_the_model_that_knows_of_censoring_wins():
    law, _, y, upper = life_test(3000)
    X = law.scale.numpy()[:, None]
    forecasts = {
        name: quick(support=constraints.positive, max_steps=100).fit(
            X[:1000], y[:1000], y_upper=bounds
        )(X[1000:])
        for name, bounds in {"ignores": None, "knows": upper[:1000]}.items()
    }
    table = scoring.compare(forecasts, y[1000:], y_upper=upper[1000:])
    assert table.index[0] == "knows"
    for score in ("integrated_brier_score", "log_score"):
        assert table.loc["ignores", f"{score}_diff"] > 3 * table.loc["ignores", f"{score}_diff_se"]


class Scaled(BaseEstimator):
    def __init__(self, factor=1.0):
        self.factor = factor

    def fit(self, X, y):
        return self

    def predict_dist(self, X, exposure=1.0):
        return dist.Weibull(torch.tensor(X[:, 0] * self.factor * exposure), 2.0)


def test_metadata_reaches_the_scorers():
    X, weight = LAW.scale.numpy()[:, None], np.arange(300.0) % 4
    truth = stats.weibull_min(2, scale=X[:, 0])
    likelihood = np.where(Y == UPPER, truth.logpdf(Y), truth.logsf(Y))
    expected = [np.average(likelihood[rows], weights=weight[rows]) for _, rows in KFold(2).split(X)]
    with sklearn.config_context(enable_metadata_routing=True):
        scores = cross_validate(
            make_pipeline(FunctionTransformer(), Scaled()),
            X / 2,
            Y,
            cv=2,
            scoring={
                "weighted": scoring.log_scorer,
                "plain": scoring.log_scorer.set_score_request(sample_weight=False),
            },
            params={"y_upper": UPPER, "sample_weight": weight, "exposure": np.full(300, 2.0)},
        )
        search = GridSearchCV(Scaled(), {"factor": [0.8, 1.0, 1.25]}, scoring=scoring.log_scorer)
        assert search.fit(X, Y, y_upper=UPPER).best_params_ == {"factor": 1.0}
        assert search.score(X, Y, y_upper=UPPER) == pytest.approx(likelihood.mean())
        assert search.fit(X, Y).best_params_ == {"factor": 0.8}
    np.testing.assert_allclose(scores["test_weighted"], expected)
    assert scores["test_plain"].mean() == pytest.approx(likelihood.mean())
    with pytest.raises(ValueError, match="crps needs exact"):
        scoring.crps_scorer(Scaled(), X, Y, y_upper=UPPER)
