import numpy as np
import pandas as pd
import properscoring
import pyro.distributions as dist
import pytest
import scoringrules
import torch
from problems import fitted, quick, sloped
from scipy import integrate, stats
from torch.testing import assert_close

from treeflow_dist import scoring

RANDOM = np.random.default_rng(0)
Y, SAMPLES = RANDOM.normal(size=20), RANDOM.normal(size=(50, 20))
LOC, SCALE = torch.tensor(RANDOM.normal(size=20)), torch.tensor(RANDOM.uniform(0.5, 2, 20))
NORMAL, COUNTS = dist.Normal(LOC, SCALE), RANDOM.poisson(3, 20).astype(float)
PEAKS = torch.tensor([-10.0, 10.0]).double()
MIXTURE = dist.MixtureSameFamily(
    dist.Categorical(torch.tensor([0.6, 0.4])), dist.Normal(PEAKS, 1)
).expand((20,))
GAUSSIAN_CRPS = properscoring.crps_gaussian(Y, LOC, SCALE)
CRPS_CASES = {
    "normal": (NORMAL, Y, GAUSSIAN_CRPS),
    "float32": (torch.distributions.Normal(LOC.float(), SCALE.float()), Y, GAUSSIAN_CRPS),
    "far out": (NORMAL, Y + 500, properscoring.crps_gaussian(Y + 500, LOC, SCALE)),
    "independent": (NORMAL.to_event(1), Y, GAUSSIAN_CRPS),
    "multivariate": (dist.MultivariateNormal(LOC, SCALE.square().diag()), Y, GAUSSIAN_CRPS),
    "decreasing": (
        dist.TransformedDistribution(NORMAL, dist.transforms.AffineTransform(0, -1)),
        -Y,
        GAUSSIAN_CRPS,
    ),
    "lognormal": (
        dist.LogNormal(LOC, 0.5),
        np.exp(Y),
        scoringrules.crps_lognormal(np.exp(Y), LOC.numpy(), 0.5),
    ),
    "student": (
        dist.StudentT(3, LOC, SCALE),
        Y,
        scoringrules.crps_t(Y, 3.0, LOC.numpy(), SCALE.numpy()),
    ),
    "gamma": (dist.Gamma(SCALE + 1, 1), Y, scoringrules.crps_gamma(Y, SCALE.numpy() + 1, 1.0)),
    "poisson": (
        dist.Poisson(3 * SCALE),
        COUNTS,
        scoringrules.crps_poisson(COUNTS, 3 * SCALE.numpy()),
    ),
    "mixture": (
        MIXTURE,
        8 * Y,
        scoringrules.crps_mixnorm(
            8 * Y, *(np.tile(each, (20, 1)) for each in (PEAKS, [1.0, 1], [0.6, 0.4]))
        ),
    ),
    "samples": (SAMPLES, Y, scoringrules.crps_ensemble(Y, SAMPLES.T, estimator="fair")),
}


@pytest.mark.parametrize("case", CRPS_CASES)
def test_crps(case):
    forecast, y, expected = CRPS_CASES[case]
    np.testing.assert_allclose(scoring.crps(forecast, y), expected, rtol=1e-3)


def test_a_distribution_without_a_cdf_is_scored_by_repeatable_draws():
    angle, state = dist.VonMises(0 * LOC, 100.0), torch.get_rng_state()  # nearly Normal(0, 0.1)
    expected = properscoring.crps_gaussian(Y / 10, 0, 0.1)
    np.testing.assert_allclose(scoring.crps(angle, Y / 10), expected, rtol=0.1)
    assert torch.equal(scoring.crps(angle, Y), scoring.crps(angle, Y))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("forecast", "truth"),
    [
        (dist.HalfNormal(SCALE), stats.halfnorm(scale=SCALE)),
        (dist.HalfCauchy(SCALE), stats.halfcauchy(scale=SCALE)),
        (dist.FoldedDistribution(NORMAL), stats.foldnorm(LOC.abs() / SCALE, scale=SCALE)),
        (dist.InverseGamma(SCALE, 1), stats.invgamma(SCALE)),
        (dist.Gumbel(LOC, SCALE), stats.gumbel_r(LOC, SCALE)),
        (dist.Pareto(SCALE / 4, 2), stats.pareto(2, scale=SCALE / 4)),
        (dist.Kumaraswamy(SCALE, 1), stats.beta(SCALE, 1)),
        (dist.Weibull(SCALE, 2), stats.weibull_min(2, scale=SCALE)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_transformed_laws_are_scored_by_their_cdf(forecast, truth):
    np.testing.assert_allclose(scoring.pit(forecast, Y), truth.cdf(Y), atol=1e-9)
    np.testing.assert_allclose(scoring.central_interval(forecast), truth.interval(0.9), rtol=1e-7)


def test_sample_crps_has_a_gradient():
    samples = torch.tensor(SAMPLES[:5, :3], requires_grad=True)
    assert torch.autograd.gradcheck(lambda samples: scoring.crps(samples, Y[:3]), samples)


@pytest.mark.parametrize("kind", ["default", "zeros", "ratings"])
def test_the_general_route_agrees_with_treeflows_own(kind):
    model, rows = fitted(kind)
    d = model(rows)
    y = d.icdf(0.6)
    assert torch.equal(scoring.crps(d.mask(True).to_event(1), y), d.crps(y))
    parts = scoring.threshold_weighted_crps(d, y, upper=1.5) + scoring.threshold_weighted_crps(
        d, y, lower=1.5
    )
    assert_close(parts, d.crps(y), rtol=1e-3, atol=0)


def test_threshold_weighted_crps():
    expected = scoringrules.twcrps_ensemble(Y, SAMPLES.T, a=0.3, estimator="fair")
    np.testing.assert_allclose(
        scoring.threshold_weighted_crps(SAMPLES, Y, 0.3), expected, atol=1e-9
    )
    integrals = [
        integrate.quad(lambda t, y=y: (stats.norm.cdf(t) - (t > y)) ** 2, 0.3, 9, points=[y])[0]
        for y in Y
    ]
    np.testing.assert_allclose(
        scoring.threshold_weighted_crps(dist.Normal(0.0, 1.0), Y, 0.3), integrals, rtol=1e-4
    )


def test_multivariate_scores():
    y, samples = Y.reshape(5, 4), SAMPLES.reshape(50, 5, 4)
    members = samples.transpose(1, 0, 2)
    np.testing.assert_allclose(
        scoring.energy_score(samples, y), scoringrules.es_ensemble(y, members, estimator="fair")
    )
    np.testing.assert_allclose(
        scoring.variogram_score(samples, y), scoringrules.vs_ensemble(y, members, p=0.5)
    )


def test_quantile_interval_and_exceedance_scores():
    truth = stats.norm(LOC, SCALE)
    low, high = truth.interval(0.8)
    np.testing.assert_allclose(scoring.log_score(NORMAL, Y), -truth.logpdf(Y))
    np.testing.assert_allclose(
        scoring.pinball_score(NORMAL, Y, 0.1), scoringrules.quantile_score(Y, low, 0.1)
    )
    np.testing.assert_allclose(
        scoring.interval_score(NORMAL, Y, 0.8), scoringrules.interval_score(Y, low, high, 0.2)
    )
    np.testing.assert_array_equal(scoring.coverage(NORMAL, Y, 0.8), (low <= Y) & (high >= Y))
    np.testing.assert_allclose(
        scoring.brier_score(NORMAL, Y, 0.5), properscoring.brier_score(Y > 0.5, truth.sf(0.5))
    )
    np.testing.assert_allclose(
        scoring.brier_score(SAMPLES, Y, 0.5), properscoring.threshold_brier_score(Y, SAMPLES.T, 0.5)
    )
    np.testing.assert_array_equal(
        scoring.central_interval(SAMPLES, 0.8),
        np.quantile(SAMPLES, [0.1, 0.9], 0, method="inverted_cdf"),
    )


def test_log_score_outside_the_support_is_infinite():
    assert scoring.log_score(dist.Exponential(1.0), [-1.0, 2.0]).tolist() == [np.inf, 2]


@pytest.mark.parametrize("kind", ["poisson", "zeros", "samples"])
def test_pit_is_uniform_at_point_masses(kind):
    torch.manual_seed(0)
    d = (
        fitted("zeros")[0](np.zeros((2000, 1)))
        if kind == "zeros"
        else dist.Poisson(torch.ones(2000))
    )
    assert (
        stats.kstest(
            scoring.pit(d.sample((300,)) if kind == "samples" else d, d.sample()), "uniform"
        ).pvalue
        > 1e-3
    )


@pytest.mark.parametrize("sampled", [False, True])
def test_rmse_at_k(sampled):
    torch.manual_seed(0)
    forecast, y = MIXTURE.sample((500,)) if sampled else MIXTURE, np.full(20, 11.0)
    assert scoring.rmse_at_k(forecast, y, 1).item() == pytest.approx(21, abs=0.3)
    assert scoring.rmse_at_k(forecast, y, 2).item() == pytest.approx(1, abs=0.3)


ROW_SCORES = [
    scoring.crps,
    scoring.log_score,
    scoring.pit,
    scoring.coverage,
    scoring.interval_score,
    scoring.mode_error,
]


@pytest.mark.parametrize("score", ROW_SCORES)
def test_masked_and_missing_rows_score_nan(score):
    kept = torch.arange(20) % 4 > 0
    expected = score(NORMAL, Y).where(kept, torch.nan)
    assert_close(score(NORMAL.mask(kept), Y), expected, equal_nan=True)
    assert_close(score(NORMAL, np.where(kept, Y, np.nan)), expected, equal_nan=True)


@pytest.mark.parametrize("score", ROW_SCORES)
def test_wrong_shapes_give_both_shapes(score):
    with pytest.raises(ValueError, match=r"\(20,\).*\(20, 1\)"):
        score(NORMAL, Y[:, None])
    with pytest.raises(ValueError, match=r"\(20, 50\).*\(20,\)"):
        scoring.crps(SAMPLES.T, Y)


def test_a_table_of_targets_is_matched_by_name():
    X, y, _ = sloped(200)
    targets = pd.DataFrame({"up": y, "down": 50 + X[:, 1]})
    d = quick(max_steps=5).fit(X, targets)(X[:5])
    ordered, swapped = targets[:5].to_numpy(), targets[:5][["down", "up"]]
    for score in (scoring.log_score, scoring.crps, scoring.coverage):
        assert_close(score(d.mask(True), swapped), score(d, ordered))
    with pytest.raises(ValueError, match=r"lacks the fitted columns \['up'\]"):
        scoring.log_score(d, swapped.rename(columns={"up": "left"}))


def test_compare_pairs_its_differences():
    table = scoring.compare(
        {"wide": dist.Normal(0.0, 4.0), "right": dist.Normal(0.0, 1.0), "samples": SAMPLES + 3}, Y
    )
    gaps = properscoring.crps_gaussian(Y, 0, 4) - properscoring.crps_gaussian(Y, 0, 1)
    assert list(table.index) == ["right", "wide", "samples"]
    np.testing.assert_allclose(
        table.loc["wide", ["crps_diff", "crps_diff_se"]], [gaps.mean(), stats.sem(gaps)], rtol=1e-3
    )
    assert table.loc["right", "log_score"] == pytest.approx(-stats.norm.logpdf(Y).mean())
    assert np.isnan(table.loc["samples", "log_score"])
