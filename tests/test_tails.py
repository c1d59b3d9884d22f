"""Rare events, heavy tails, far subgroups, ties and few rows, against a known truth."""

import numpy as np
import pytest
import torch
from problems import covered, lean, normal_table, quick
from scipy import stats
from scipy.integrate import quad
from scipy.optimize import brentq
from torch.distributions import constraints

from treeflow_dist import Recipe, TreeFlow
from treeflow_dist.data.ties import Ties
from treeflow_dist.distributions.scalar import Scores
from treeflow_dist.flows.calibration import POSITIONS, Calibration
from treeflow_dist.model.fitting import calibrating
from treeflow_dist.model.fitting.balance import Balance
from treeflow_dist.model.fitting.calibrating import Evidence, fit_calibration

NORMAL_CRPS = 0.42  # the median for a standard normal that is predicted exactly


def noisy(X, random):
    return random.normal(X[:, 0])


def rarely(size, share):
    return lambda X, random: noisy(X, random) + size * (random.random(len(X)) < share)


def test_the_calibrations_slope_and_inverse_match_quadrature_and_bisection():
    slopes = np.random.default_rng(0).lognormal(0, 0.7, (1, len(POSITIONS)))
    calibration = Calibration(torch.tensor(slopes), torch.tensor([0.2]).double())

    def at(z, part=0):
        return calibration(torch.tensor([z], dtype=torch.float64))[part].item()

    for z in (-7.3, -0.4, 0.05, 2.9):
        rise = quad(at, 0, z, args=(1,), epsabs=1e-6, epsrel=1e-6, limit=200)[0]
        assert at(z) - at(0) == pytest.approx(rise, abs=1e-4)
    for score in (-500.0, -6.0, 0.0, 1.3, 40.0):
        root = brentq(lambda z, score=score: at(z) - score, -1e4, 1e4)
        assert calibration.inverse(torch.tensor([score]).double()).item() == pytest.approx(root)


@pytest.mark.parametrize("law", [stats.norm(), stats.t(4), stats.gumbel_r(-0.4, 0.8)])
def test_the_fitted_map_turns_a_known_law_into_a_normal(law):
    z = torch.tensor(law.ppf((np.arange(20_000) + 0.5) / 20_000))[:, None]
    calibration = fit_calibration(Evidence.of(Scores.untruncated(z, z), torch.ones(len(z))))
    scores = np.linspace(-3, 3, 13)
    mapped = calibration(torch.tensor(law.ppf(stats.norm.cdf(scores))))[0]
    np.testing.assert_allclose(mapped, scores, atol=0.08)


@pytest.mark.parametrize(("size", "share"), [(100, 0.01), (-20, 0.05), (1e6, 0.003)])
def test_a_rare_event_keeps_its_share_and_its_mean(size, share):
    X, y, X_new, y_new = normal_table(rarely(size, share))
    d = lean().fit(X, y)(X_new)
    beyond = d.sf(size / 2) if size > 0 else d.cdf(size / 2)
    assert 1 / 1.5 < beyond.mean() / np.mean(y / size > 0.5) < 1.5
    assert d.mean.mean().item() == pytest.approx(y.mean(), rel=0.2)
    assert 0.87 < covered(d, y_new) < 0.93


def test_it_is_the_calibration_that_finds_a_rare_event():
    X, y, X_new, _ = normal_table(rarely(100, 0.01))
    d = lean(recipe=Recipe(calibrate=False)).fit(X, y)(X_new)
    assert d.sf(50.0).mean() < np.mean(y > 50) / 1.5


def test_a_rare_event_that_depends_on_a_column_raises_those_rows_risk():
    X, y, X_new, _ = normal_table(lambda X, random: rarely(100, 0.06 * (X[:, 1] > 1))(X, random))
    d = lean().fit(X, y)(X_new)
    exposed = X_new[:, 1] > 1
    assert d.sf(20.0)[exposed].mean() > 1.5 * d.sf(20.0)[~exposed].mean()
    assert d.mean.mean().item() == pytest.approx(y.mean(), rel=0.3)


def test_a_rare_event_in_one_of_two_targets():
    def draw(X, random):
        return np.c_[rarely(100, 0.01)(X, random), random.normal(X[:, 1])]

    X, y, X_new, _ = normal_table(draw, new_rows=200)
    d = lean(max_steps=60).fit(X, y)(X_new)
    assert 1 / 1.5 < d.sf([50, -1e9]).mean() / np.mean(y[:, 0] > 50) < 1.5


@pytest.mark.parametrize(
    "noise",
    [stats.pareto(1.5), stats.pareto(2.5), stats.lognorm(1), stats.lognorm(2)],
    ids=range(4),
)
def test_heavy_tails_have_their_far_quantiles_and_their_mean(noise):
    exceeding = []
    for seed in range(2):
        X, y, X_new, _ = normal_table(
            lambda X, random: np.exp(X[:, 0] / 2) * noise.rvs(len(X), random), seed=seed
        )
        d = lean().fit(X, y)(X_new)
        exceeding.append(noise.sf(d.icdf(0.999).numpy() / np.exp(X_new[:, 0] / 2)).mean())
        assert d.mean.mean().item() == pytest.approx(y.mean(), rel=0.1)
        assert d.cdf(0.0).mean() < 0.005
    assert 0.0003 < np.mean(exceeding) < 0.0025


def test_the_largest_row_of_a_very_heavy_tail_is_kept():
    X, y, _, _ = normal_table(lambda X, random: random.lognormal(X[:, 0] / 2, 3))
    y[y.argmax()] = 0.18 * y.sum()
    assert lean().fit(X, y)(X).mean.mean().item() == pytest.approx(y.mean(), rel=0.1)


@pytest.mark.parametrize(
    ("size", "threshold", "is_flag"), [(1000, 1.88, False), (-30, 1.04, False), (1e5, 2.2, True)]
)
def test_a_far_subgroup_is_as_sharp_as_the_other_rows(size, threshold, is_flag):
    X, y, X_new, y_new = normal_table(
        lambda X, random: noisy(X, random) + size * (X[:, 1] > threshold), new_rows=6000
    )
    inside = X_new[:, 1] > threshold
    if is_flag:
        X[:, 1] = X[:, 1] > threshold
        X_new[:, 1] = inside
    d = lean().fit(X, y)(X_new)
    assert d[inside].crps(y_new[inside]).median() < 2 * NORMAL_CRPS
    assert covered(d[inside], y_new[inside]) > 0.8
    margin = 0.05 * np.ptp(y)
    assert y.min() - margin < d.mean.min() < d.mean.max() < y.max() + margin


def test_few_rows_cover_on_average():
    coverage = []
    for seed, rows in enumerate([10, 10, 15, 20, 30, 50, 70, 100]):
        X, y, X_new, y_new = normal_table(noisy, rows, 1000, seed)
        coverage.append(covered(TreeFlow().fit(X, y)(X_new), y_new))
    assert 0.87 < np.mean(coverage) < 0.95


@pytest.mark.parametrize(
    "rounded",
    [lambda y: 10 * y.round().clip(-2, 2), lambda y: np.where(y < 0.3, 0, y).clip(max=2)],
    ids=["grid", "spikes"],
)
def test_repeated_values_are_point_masses(rounded):
    X, y, X_new, y_new = normal_table(lambda X, random: rounded(noisy(X, random)))
    d = lean(max_steps=100).fit(X, y)(X_new)
    torch.manual_seed(0)
    draws = d.sample((10,))
    for value in (0.0, y.max()):
        share = np.mean(y == value)
        assert (draws == value).double().mean().item() == pytest.approx(share, abs=0.03)
        assert d.log_prob(value).exp().mean().item() == pytest.approx(share, abs=0.03)
        assert (d.icdf(0.5) == value).any()
    assert covered(d, y_new) >= 0.87


def test_mere_rounding_makes_no_ties():
    y = np.random.default_rng(0).normal(0, 30, 2000).round()
    assert not len(Ties.find(y).values)
    assert Ties.find(np.r_[y, np.full(200, 7.0)]).values.tolist() == [7]


def test_a_rare_flag_beside_a_continuous_target():
    def draw(X, random):
        return np.c_[noisy(X, random), random.random(len(X)) < 0.05]

    X, y, X_new, _ = normal_table(draw, new_rows=200)
    torch.manual_seed(0)
    flags = quick(max_steps=40).fit(X, y)(X_new).sample((100,))[..., 1]
    assert (flags == 1).double().mean().item() == pytest.approx(y[:, 1].mean(), rel=0.2)
    assert ((flags == 0) | (flags == 1)).double().mean() > 0.999


def test_twenty_targets_follow_their_common_mean():
    def draw(X, random):
        return random.normal(0.9 * (X[:, :1] + X[:, 1:2]), size=(len(X), 20))

    X, y, X_new, _ = normal_table(draw, 600, 30)
    mean = lean(max_steps=10).fit(X, y)(X_new).mean.mean(1)
    assert 0.9 < np.polyfit(0.9 * (X_new[:, 0] + X_new[:, 1]), mean, 1)[0] < 1.1


@pytest.mark.parametrize(
    "targets", [lambda a, b: [a, b, a + b], lambda a, b: [a, a**2]], ids=["sum", "square"]
)
def test_a_target_that_the_others_determine(targets):
    def draw(X, random):
        return np.stack(targets(*random.normal(X[:, :2]).T), 1)

    X, y, X_new, y_new = normal_table(draw, new_rows=600)
    assert 0.87 < covered(lean(max_steps=60).fit(X, y)(X_new), y_new) < 0.93


@pytest.mark.parametrize("support", [constraints.real, constraints.positive], ids=["real", "log"])
def test_the_tail_goes_on_past_heavy_censoring(support):
    X, y, X_new, _ = normal_table(lambda X, random: random.exponential(np.exp(X[:, 0] / 2)))
    end = np.quantile(y, 0.1)
    model = lean(support=support).fit(X, y.clip(max=end), y_upper=np.where(y > end, np.inf, y))
    assert model(X_new).sf(2 * end).mean() > 0.4


def test_one_overwhelming_weight_is_refused():
    X, y, _, _ = normal_table(noisy)
    with pytest.raises(ValueError, match="effective"):
        lean().fit(X, y, sample_weight=np.r_[1e6, np.ones(1999)])


def test_sentinels_with_a_tiny_weight_do_no_harm():
    X, y, X_new, y_new = normal_table(noisy)
    y[:300] = -9999
    d = lean().fit(X, y, sample_weight=np.where(y == -9999, 1e-9, 1))(X_new)
    assert d.crps(y_new).median() < 1.05 * NORMAL_CRPS
    assert d.stddev.mean() < 1.1
    assert 0.87 < covered(d, y_new) < 0.93


def test_a_balance_of_rows_that_all_lie_on_their_medians_is_easily_met():
    x = np.random.default_rng(0).integers(4, size=(600, 1)).astype(float)
    y = torch.tensor(x[:, 0] ** 2)
    model = lean().fit(x, y)
    d = model(x)
    assert torch.equal(d.icdf(0.5), y)
    balance = Balance.of(d, y, torch.ones(600))
    assert not balance.seen.any()
    # A slope at which about one row in a million would leave its tie.
    scores = d.flow_scores(y, y)
    nearest = torch.minimum(-scores.low, scores.high).min().item()
    assert balance.penalty(Calibration.straight(4.75 / nearest, 1)) < 1
    torch.testing.assert_close(d.mean, y, atol=0.05, rtol=0)


def test_a_search_that_overflows_keeps_its_start():
    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    calibrating._minimise(lambda: (1000 * x).exp().sum(), [x])
    assert x.item() == 1
