import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from problems import fitted
from scipy import stats

from treeflow_dist import TreeFlow, calibration, scoring

RANDOM = np.random.default_rng(0)
Y, SAMPLES = RANDOM.normal(size=20), RANDOM.normal(size=(50, 20))
LOC, SCALE = torch.tensor(RANDOM.normal(size=20)), torch.tensor(RANDOM.uniform(0.5, 2, 20))
NORMAL = dist.Normal(LOC, SCALE)


def test_conformal_intervals_keep_their_guarantee_on_a_wrong_model():
    # Each column is a repeat with its own 29 calibration rows: exactly 27 / 30 are covered.
    y, truth = stats.expon(1).rvs((29, 4000), random_state=0), stats.expon(1)
    wrong = dist.Normal(torch.tensor(0.5).double(), 1.5)
    low, high = calibration.conformal_interval(wrong.expand(y.shape), y, wrong.expand((1, 4000)))
    assert (truth.cdf(high) - truth.cdf(low)).mean() == pytest.approx(0.9, abs=0.003)
    assert truth.cdf(scoring.central_interval(wrong)[1]) < 0.87


def test_conformal_intervals_on_counts_and_on_too_few_rows():
    y, wrong = stats.poisson(5).rvs((50, 300), random_state=0), dist.Poisson(torch.tensor(3.0))
    low, high = calibration.conformal_interval(wrong.expand(y.shape), y, wrong.expand((1, 300)))
    assert 0.9 <= (stats.poisson(5).cdf(high) - stats.poisson(5).cdf(low - 1)).mean() < 0.97
    low, high = calibration.conformal_interval(dist.Normal(0.0, 1.0), Y[:8], NORMAL)
    assert low.isneginf().all()
    assert high.isposinf().all()


def test_conformal_intervals_keep_their_guarantee_in_each_group():
    # Each column is a repeat. A group of n rows is covered ceil(0.9 (n + 1)) / (n + 1) of the time.
    sizes, scales = {"narrow": 19, "wide": 9, "odd": 14, "small": 8}, np.array([0.2, 2, 1, 1])
    order = np.random.default_rng(0).permutation(50)
    groups = np.repeat(list(sizes), list(sizes.values()))[order]
    y = stats.norm(0, np.repeat(scales, list(sizes.values()))[order, None]).rvs((50, 4000), 0)
    wrong = dist.Normal(torch.tensor(0.1).double(), 1.5)
    low, high = calibration.conformal_interval(
        wrong.expand(y.shape),
        y,
        wrong.expand((5, 4000)),
        groups=groups,
        new_groups=pd.Categorical([*sizes, "unseen"]),
    )
    truth = stats.norm(0, np.r_[scales, 1][:, None])
    covered = (truth.cdf(high) - truth.cdf(low)).mean(1)
    np.testing.assert_allclose(covered, [0.9, 0.9, 14 / 15, 1, 1], atol=0.005)


def test_a_group_is_calibrated_as_if_it_were_alone():
    y, groups = np.where(np.arange(20) == 4, np.nan, Y), np.arange(20) % 2
    new_groups = [1.0, 0.0, 1.0]
    low, high = calibration.conformal_interval(
        SAMPLES, y, SAMPLES[:, :3], 0.7, groups=groups, new_groups=new_groups
    )
    for row, group in enumerate(new_groups):
        rows = (groups == group) & ~np.isnan(y)
        alone = calibration.conformal_interval(SAMPLES[:, rows], y[rows], SAMPLES[:, [row]], 0.7)
        assert (low[row], high[row]) == alone
    with pytest.raises(ValueError, match="both groups"):
        calibration.conformal_interval(NORMAL, Y, NORMAL, groups=groups)
    with pytest.raises(ValueError, match=r"new_groups has shape \(3,\).*\(20,\)"):
        calibration.conformal_interval(NORMAL, Y, NORMAL, groups=groups, new_groups=new_groups)


def test_a_highest_density_region_leaves_out_a_gap():
    peaks = torch.tensor([0.0, 10.0]).double()
    apart = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), dist.Normal(peaks, 0.01))
    low, high = calibration.highest_density_region(apart, 0.9995)
    np.testing.assert_allclose([low, high], [peaks, peaks], atol=0.05)
    low, high = calibration.highest_density_region(dist.Poisson(torch.tensor(5.5)), 0.8)
    assert (low.tolist(), high.tolist()) == ([3], [8])


def test_highest_density_regions():
    low, high = calibration.highest_density_region(NORMAL)
    np.testing.assert_allclose([low[0], high[0]], stats.norm(LOC, SCALE).interval(0.9), atol=0.03)
    model, rows = fitted("default")
    d = model(rows[[0, 2]])
    low, high = calibration.highest_density_region(d)
    np.testing.assert_allclose((d.cdf(high) - d.cdf(low)).nansum(0), 0.9, atol=0.002)
    np.testing.assert_allclose([low[:, 1], high[:, 1]], [[-11.64, 8.36], [-8.36, 11.64]], atol=0.35)
    assert low[1, 0].isnan()


def test_epistemic_uncertainty_falls_with_the_density_of_data():
    def split(rows):
        random = np.random.default_rng(0)
        x = random.uniform(-3, 3, rows)
        x = x[(np.abs(x) > 1) | (random.random(rows) < 0.04)]
        members = (
            TreeFlow()
            .fit(x, random.normal(np.sin(2 * x), 0.3))
            .members(np.r_[np.linspace(-0.8, 0.8, 50), np.linspace(1.2, 2.8, 50)])
        )
        return calibration.split_uncertainty(members)

    few, many = split(200), split(3000)
    assert many.epistemic.mean() < few.epistemic.mean() / 2
    assert many.epistemic[:50].mean() > 2 * many.epistemic[50:].mean()
    assert many.aleatoric[50:].mean().item() == pytest.approx(0.09, rel=0.2)
