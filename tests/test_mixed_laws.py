"""Scores, regions and intervals of a law that has both a density and point masses."""

from functools import cache

import numpy as np
import pytest
import torch
from problems import one_feature, quick
from scipy import stats

from treeflow_dist import calibration, scoring

TIE = -4.1  # far below the other values, and not a float32


def draw(x, random):
    return np.where(random.random(len(x)) < 0.3, TIE, random.normal(2 + x))


@cache
def model(dtype=np.float64):
    X, y = one_feature(draw, 1000)
    return quick(max_steps=60).fit(X, y.astype(dtype))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("moved", ["no", "to zero", "by row"])
def test_pit_is_uniform(dtype, moved):
    X, _ = one_feature(draw, 1500, seed=1)
    d = model(dtype)(X)
    if moved != "no":
        d = d.affine(-d.atoms[0]) if moved == "to zero" else d.affine(X[:, 0], 1.7)
    torch.manual_seed(0)
    assert stats.kstest(scoring.pit(d, d.sample()), "uniform").pvalue > 1e-3


def test_a_tie_in_float32_is_scored_as_the_point_mass():
    d = model()([[0.0]])
    for y in (np.float32([TIE]), torch.tensor([TIE], dtype=torch.float32)):
        assert scoring.log_score(d, y).item() == pytest.approx(-np.log(0.3), abs=0.2)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_point_mass_is_a_piece_of_its_own_and_comes_first(dtype):
    d = model(dtype)([[0.0]]).affine(0.0, 0.01)  # so that densities are far above the mass
    low, high = calibration.highest_density_region(d, 0.8)
    assert len(low) == 2
    assert low[0] == high[0] == d.atoms[0]
    assert d.log_prob_between(low, high).exp().sum().item() == pytest.approx(0.8, abs=0.003)
    low, high = calibration.highest_density_region(d, 0.1)
    assert low.tolist() == high.tolist() == [[d.atoms[0].item()]]


def test_conformal_intervals_reach_the_point_mass():
    X, y = one_feature(draw, 4000, seed=2)
    low, high = calibration.conformal_interval(model()(X[:1000]), y[:1000], model()(X[1000:]), 0.8)
    covered = (low.numpy() <= y[1000:]) & (y[1000:] <= high.numpy())
    assert covered[y[1000:] == TIE].all()
    assert 0.77 < covered.mean() < 0.84
