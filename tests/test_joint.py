import copy

import numpy as np
import pytest
import torch
import zuko
from problems import nll, quick
from scipy import stats
from torch.testing import assert_close

from treeflow_dist import NeuroTreeFeaturizer, TreeFlow, TreeFlowDistribution

COVARIANCE = np.array([[1, 1.6], [1.6, 4]])
ROWS = np.array([[-0.5], [0.0], [0.5]])
EXITS = np.array([[-5.0, 0], [0, 5], [5, 0]])


def gaussian(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(-1, 1, (rows, 1))
    return x, x * [2, -3] + random.multivariate_normal([0, 0], COVARIANCE, rows)


@pytest.fixture(scope="module")
def model():
    return TreeFlow().fit(*gaussian(3000))


@pytest.fixture(scope="module")
def roundabout():
    random = np.random.default_rng(0)
    taken = random.choice(3, 3000, p=[0.5, 0.3, 0.2])
    return quick(max_steps=400).fit(random.random((3000, 1)), random.normal(EXITS[taken], 0.5))(
        [[0.5]]
    )


@pytest.fixture(params=["gaussian", "roundabout"])
def d(request, model, roundabout):
    return model(ROWS) if request.param == "gaussian" else roundabout


def test_a_correlated_gaussian_is_recovered(model):
    d, (X, y), truth = (
        model(ROWS),
        gaussian(5000, seed=1),
        stats.multivariate_normal(cov=COVARIANCE),
    )
    assert isinstance(d, TreeFlowDistribution)
    assert (d.batch_shape, d.event_shape) == ((3,), (2,))
    assert nll(model, X, y) < 0.03 - truth.logpdf(y - X * [2, -3]).mean()
    np.testing.assert_allclose(d.mean, ROWS * [2, -3], atol=0.25)
    np.testing.assert_allclose(d.mode, ROWS * [2, -3], atol=0.5)
    np.testing.assert_allclose(d.covariance_matrix, [COVARIANCE] * 3, rtol=0.2)
    np.testing.assert_allclose(d.cdf(ROWS * [2, -3] + 0.5), truth.cdf([0.5, 0.5]), atol=0.05)
    np.testing.assert_allclose(d.entropy(), truth.entropy(), atol=0.15)
    assert d.modes(2)[0][1].isnan().all()


def test_the_roundabout_has_three_modes_and_the_right_shares(roundabout):
    locations, heights = (each[:, 0] for each in roundabout.modes(4))
    np.testing.assert_allclose(locations[locations[:3, 0].argsort()], EXITS, atol=0.4)
    assert locations[0, 0] < -4
    assert locations[3].isnan().all()
    assert (heights[:3].diff() < 0).all()
    np.testing.assert_allclose(
        roundabout.cdf([[[-2.5, 99]], [[2.5, 99]]])[:, 0], [0.5, 0.8], atol=0.04
    )


def test_mass_is_one_and_the_mode_is_its_peak(d):
    axis = torch.linspace(-14, 14, 561).double()
    heights = d.log_prob(torch.cartesian_prod(axis, axis)[:, None])
    np.testing.assert_allclose(heights.exp().sum(0) * 0.05**2, 1, atol=1e-3)
    assert (d.log_prob(d.mode) > heights.amax(0) - 1e-3).all()


def test_sobol_integrals_match_many_draws(d):
    torch.manual_seed(0)
    draws, y = d.sample((200_000,)), d.mean + 0.5
    assert ((d.mean - draws.mean(0)).abs() < 0.01 * d.stddev).all()
    assert_close(d.variance, draws.var(0), rtol=0.03, atol=0)
    assert_close(d.variance, d.covariance_matrix.diagonal(dim1=-2, dim2=-1))
    assert_close(d.cdf(y), (draws <= y).all(-1).double().mean(0), atol=0.01, rtol=0)
    assert_close(
        (draws <= d.interval(0.8)[1]).double().mean(0), torch.full_like(y, 0.9), atol=0.01, rtol=0
    )
    assert_close(
        d.crps(y),
        (draws - y).abs().mean(0) - (draws - draws.roll(1, 0)).abs().mean(0) / 2,
        rtol=0.015,
        atol=0,
    )
    energy = (draws - y).norm(dim=-1).mean(0) - (draws - draws.roll(1, 0)).norm(dim=-1).mean(0) / 2
    assert_close(d.energy_score(y), energy, rtol=0.015, atol=0)


def test_protocol(model):
    d, y = model(ROWS), torch.ones(3, 2).double()
    assert (
        d.expand((5, 3)).crps(y).shape
        == d.rsample((5,)).shape
        == model.members(ROWS).mean.shape
        == (5, 3, 2)
    )
    assert_close(d[1:].log_prob(y[1:]), d.log_prob(y)[1:], atol=1e-5, rtol=0)
    assert_close(d.affine([1, 2], [2, 3]).log_prob([3, 5]), d.log_prob(y) - np.log(6))
    assert_close(
        d.log_prob([[np.nan, 0], [0, np.inf], [np.inf, np.nan]]),
        torch.tensor([np.nan, -np.inf, np.nan]).double(),
        equal_nan=True,
    )
    assert model(ROWS[:0]).mode.shape == model(ROWS[:0]).crps(y[:0]).shape == (0, 2)
    with torch.inference_mode():
        assert_close(model(ROWS).mode, d.mode)
    with pytest.raises(NotImplementedError):
        d.icdf(0.5)
    with pytest.raises(ValueError, match=r"\(3, 1\).*\(3, 2\)"):
        d.log_prob(y[:, :1])


def test_draws_carry_gradients(model):
    model = copy.deepcopy(model).requires_grad_()
    model(ROWS).rsample((4,)).square().sum().backward()
    assert all(weight.grad.abs().sum() > 0 for weight in model.parameters())


def test_sixteen_targets(tmp_path):
    random, covariance = np.random.default_rng(0), 0.3 * np.eye(16) + 0.7
    X, noise = (
        random.normal(size=(2000, 2)),
        random.multivariate_normal(np.zeros(16), covariance, 2000),
    )
    y = X[:, :1] + noise
    quick(max_steps=40).fit(X[:1500], y[:1500]).save(tmp_path / "model")
    model = TreeFlow.load(tmp_path / "model")
    assert (
        nll(model, X[1500:], y[1500:])
        < 0.6 - stats.multivariate_normal(cov=covariance).logpdf(noise[1500:]).mean()
    )
    d = model(X[:2])
    assert (d.log_prob(d.mode) > d.log_prob(d.mean) - 1e-3).all()
    assert d.crps(y[:2]).shape == (2, 16)
    assert d.cdf(y[:2] + 100).tolist() == [1, 1]


@pytest.mark.parametrize(
    "parts",
    [{"flow": zuko.flows.NSF}, {"featurizer": NeuroTreeFeaturizer(trees=4)}],
    ids=["nsf", "neurotree"],
)
def test_other_parts_take_several_targets(parts):
    d = quick(**parts).fit(*gaussian(300))(ROWS[:1])
    axis = torch.linspace(-15, 15, 201).double()
    points = torch.cartesian_prod(axis, axis)[:, None]
    masses = d.log_prob(points).exp() * 0.15**2
    assert masses.sum().item() == pytest.approx(1, abs=5e-3)
    assert_close(d.mean, (masses[..., None] * points).sum(0), atol=0.05, rtol=0)
