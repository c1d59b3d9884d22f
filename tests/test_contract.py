"""What every one-target distribution must do, whatever its flow, featurizer and support."""

import copy
import pickle

import numpy as np
import properscoring
import pytest
import torch
from problems import VARIANTS, fitted
from scipy import stats
from torch.autograd import forward_ad
from torch.testing import assert_close

from treeflow_dist import TreeFlow, TreeFlowDistribution
from treeflow_dist.numerics.quadrature import Panels

SOLVED = ("cnf", "paper")
SOLVER_TOLERANCE = 5e-3
INTEGER = ("counts", "tight", "ratings")
ATOMS = {"tied": [0.0], "zeros": [0.0], "clipped": [0.0, 1.0], "floored": [0.0]}


@pytest.fixture(params=VARIANTS, scope="module")
def name(request):
    return request.param


@pytest.fixture(scope="module")
def d(name):
    model, rows = fitted(name)
    return model(rows)


@pytest.fixture(scope="module")
def tolerance(name):
    return SOLVER_TOLERANCE if name in SOLVED else 1e-4


@pytest.fixture(scope="module")
def cells(name, d):
    return tabulate(name, d)


def tabulate(name, d):
    """Points and their probabilities from `log_prob` alone: a slow, plain integration rule."""
    if name in INTEGER:
        points = torch.arange(20_000.0).double()[:, None].expand(-1, 4)
        return points, d.log_prob(points).exp()
    count = 1500 if name in SOLVED else 60_000
    levels = torch.special.ndtr(torch.linspace(-7, 7, count).double())
    edges = d.icdf(levels[:, None])
    even = torch.lerp(d.icdf(1e-4), d.icdf(1 - 1e-4), torch.linspace(0, 1, count).double()[:, None])
    edges = torch.cat([edges, even]).sort(0).values
    atoms = torch.tensor(ATOMS.get(name, [])).double()[:, None].expand(-1, 4)
    points = torch.cat([(edges[1:] + edges[:-1]) / 2, atoms])
    return points, d.log_prob(points).exp() * torch.cat([edges.diff(dim=0), torch.ones_like(atoms)])


def test_shapes(d):
    assert type(d) is TreeFlowDistribution
    assert (d.batch_shape, d.event_shape) == ((4,), ())
    assert d.sample((3, 2)).shape == (3, 2, 4)
    assert d.log_prob(1.0).shape == d.entropy().shape == d.stddev.shape == (4,)
    assert d.crps(torch.ones(2, 1)).shape == d.modes(2)[0].shape == (2, 4)


def test_a_shifted_law_is_whole(name, d, tolerance):
    moved = d.shift(torch.tensor([0.7, -0.7, 0.3, -1.5]))
    points, masses = tabulate(name, moved)
    assert_close(masses.sum(0), torch.ones(4).double(), atol=tolerance, rtol=0)
    assert (((points * masses).sum(0) - moved.mean).abs() < 10 * tolerance * moved.stddev).all()
    assert (moved.mean > d.mean).tolist() == [True, False, True, False]


def test_mass_is_one(cells, tolerance):
    assert_close(cells[1].sum(0), torch.ones(4).double(), atol=tolerance, rtol=0)


def test_cdf_accumulates_log_prob(name, d, cells, tolerance):
    points, masses = cells
    y = d.icdf(0.7)
    expected = (masses * (points <= y)).sum(0)
    assert_close(d.cdf(y), expected, atol=tolerance + (4e-3 if name in SOLVED else 1e-4), rtol=0)


def test_cdf_inverts_icdf(name, d, tolerance):
    levels = torch.tensor([1e-6, 0.01, 0.3, 0.5, 0.9, 0.999]).double()[:, None]
    y = d.icdf(levels)
    before = y - 1 if name in INTEGER else y - 1e-9
    assert (d.cdf(y) >= levels - tolerance).all()
    assert (d.cdf(before) <= levels + tolerance).all()


def test_moments_and_entropy(d, cells, tolerance):
    points, masses = cells
    mean = (points * masses).sum(0)
    variance = ((points - mean).square() * masses).sum(0)
    assert ((d.mean - mean).abs() < 10 * tolerance * variance.sqrt()).all()
    assert_close(d.variance, variance, rtol=20 * tolerance, atol=0)
    entropy = -(masses * d.log_prob(points).clamp(min=-1e4)).sum(0)
    assert_close(d.entropy(), entropy, atol=50 * tolerance, rtol=0)


@pytest.mark.parametrize("offset", [0.0, 0.7, -300.0, 3000.0])
def test_crps_matches_properscoring(name, d, offset):
    y = d.icdf(0.4) + offset
    scores = d.crps(y)
    for row in range(4):
        single, observed = d[row], y[row].item()
        if name in INTEGER:
            values = np.arange(20_000.0)
            expected = properscoring.crps_ensemble(observed, values, single.log_prob(values).exp())
        else:
            # A table of the cdf spares the quadrature thousands of calls, and float32's jitter.
            knots = single.icdf(torch.special.ndtr(torch.linspace(-6, 6, 4001).double()))
            knots = np.unique(
                [
                    *knots,
                    *np.linspace(knots[700], knots[-700], 4001),
                    knots[0] - 1e-9,
                    knots[-1] - 1e-9,
                ]
            )
            table = single.cdf(knots).numpy()
            borders = np.unique([*knots[:: len(knots) // 12], *knots[:2], *knots[-2:], observed])
            expected = sum(
                piece_of_crps(observed, knots, table, *ends)
                for ends in zip(borders, borders[1:], strict=False)
            )
        assert scores[row].item() == pytest.approx(
            expected, rel=SOLVER_TOLERANCE if name in SOLVED else 1e-3
        )


def piece_of_crps(y, knots, table, low, high):
    """The integral between two borders: the CRPS of the forecast and y, both clipped to them."""

    def clipped_cdf(x):
        return 0.0 if x <= low else 1.0 if x >= high else np.interp(x, knots, table)

    return properscoring.crps_quadrature(np.clip(y, low, high), clipped_cdf, low, high, tol=1e-2)


def test_mode_is_the_global_maximum(name, d, cells, tolerance):
    points, masses = cells
    heights, on_atom = d.log_prob(points), torch.zeros(4, dtype=torch.bool)
    for atom in ATOMS.get(name, []):
        heights[points == atom] = -torch.inf
        dominant = d.log_prob(atom).exp() >= 0.5
        assert torch.equal(d.mode == atom, dominant)
        on_atom |= dominant
    assert (d.log_prob(d.mode) >= heights.amax(0) - 10 * tolerance)[~on_atom].all()


def test_samples_fit_the_cdf(name, d):
    torch.manual_seed(0)
    draws = d.sample((3000,))
    assert d.support.check(draws).all()
    ranks = torch.lerp(d.cdf(draws - 1e-9), d.cdf(draws), torch.rand_like(draws))
    assert stats.kstest(ranks.numpy(), "uniform").pvalue.min() > 1e-4


def test_has_rsample_tells_the_truth(name, d):
    assert d.has_rsample == (name not in (*INTEGER, *ATOMS))
    if not d.has_rsample:
        with pytest.raises(ValueError, match="shift"):
            d.affine(torch.ones((), requires_grad=True))
    if not d.has_rsample and name != "tied":
        with pytest.raises(NotImplementedError):
            d.rsample()


def queries(d, y):
    return d.log_prob(y), d.cdf(y), d.crps(y), d.icdf(0.3), d.mean


def test_a_row_ignores_its_batch(name, d, tolerance):
    model, rows = fitted(name)
    y = d.icdf(0.6)
    crowd = model(np.tile(rows, (3 if name in SOLVED else 600, 1)))
    among_many = [each[1] for each in queries(crowd, y.repeat(crowd.batch_shape[0] // 4))]
    alone = [each[0] for each in queries(model(rows[1:2]), y[1:2])]
    assert_close(alone, among_many, atol=tolerance, rtol=tolerance)


def test_queries_are_not_random(d):
    state = torch.get_rng_state()
    assert_close(queries(d, 1.0), queries(d, 1.0), atol=0, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_values_that_are_not_finite(d):
    y = torch.tensor([torch.nan, torch.inf, -torch.inf, 1.0]).double()
    expected = torch.tensor(
        [[torch.nan, -torch.inf, -torch.inf], [torch.nan, 1, 0], [torch.nan, torch.inf, torch.inf]]
    )
    results = torch.stack([d.log_prob(y), d.cdf(y), d.crps(y)])
    assert_close(results[:, :3], expected.double(), equal_nan=True)
    assert not results[:, 3].isnan().any()
    assert not d.log_prob(1e300).isnan().any()
    assert d.icdf(torch.tensor([torch.nan, -0.1, 1.1, torch.nan])).isnan().all()


def test_no_rows(name):
    model, rows = fitted(name)
    d = model(rows[:0])
    for result in (*queries(d, torch.empty(0)), d.mode, d.variance, d.entropy(), d.sample()):
        assert result.shape == (0,)
    assert model(rows).sample((0,)).shape == (0, 4)


def test_expand_and_index(d, tolerance):
    wide = d.expand([3, 4])
    assert type(wide) is TreeFlowDistribution
    assert wide.sample().shape == wide.mean.shape == (3, 4)
    assert_close(wide.crps(1.0)[2], d.crps(1.0), atol=tolerance, rtol=tolerance)
    assert_close(wide[1, [3, 0]].cdf(1.0), d.cdf(1.0)[[3, 0]], atol=tolerance, rtol=0)


def test_affine(name, d, tolerance):
    moved, y = d.affine(1.0, 2.0).affine(4.0, 1.5), d.icdf(0.3)
    spread_out = ~torch.isin(y, torch.tensor(ATOMS.get(name, []))) & (name not in INTEGER)
    log_prob = d.log_prob(y) - np.log(3) * spread_out
    expected = (log_prob, d.cdf(y), 3 * d.crps(y), 5.5 + 3 * y, 5.5 + 3 * d.mean)
    assert_close(queries(moved, 5.5 + 3 * y), expected, atol=tolerance, rtol=tolerance)
    assert moved.support.check(moved.sample((50,))).all()
    tenths = d.affine(0.7, 0.1)  # these do not survive division exactly
    assert tenths.log_prob(tenths.sample((20,))).isfinite().all()


def test_risk_measures_match_brute_force(name, d, cells, tolerance):
    points, masses = cells
    limit = d.icdf(0.9)
    premium = ((points - limit).relu() * masses).sum(0)
    slack = {"rtol": max(5e-3, 10 * tolerance), "atol": 1e-6}
    assert_close(d.expectation(lambda y: (y - limit).relu()), premium, **slack)
    assert_close(
        d.expectation(torch.cos), (points.cos() * masses).sum(0), atol=slack["rtol"], rtol=0
    )
    assert_close(d.expected_shortfall(0.9) - limit, premium / 0.1, **slack)
    assert_close(d.sf(limit), 1 - d.cdf(limit), atol=tolerance, rtol=0)
    reached = 1 - d.cdf(limit - 1e-9)
    assert_close(d.hazard(limit), d.log_prob(limit).exp() / reached, **slack)


def test_a_shift_is_twice_differentiable(name):
    if name in SOLVED:
        pytest.skip("a solver refuses second derivatives")
    model, rows = fitted(name)
    d = copy.deepcopy(model).double()(rows)
    y = d.icdf(0.6)
    delta = torch.tensor([0.21, -0.13, 0.08, 0.3]).double().requires_grad_()

    def results(delta):
        moved = d.shift(delta)
        return moved.log_prob(y), moved.cdf(y), moved.log_prob_between(y, np.inf)

    assert torch.autograd.gradcheck(results, delta)
    assert torch.autograd.gradgradcheck(results, delta)
    assert_close(d.shift(0.5).shift(-0.5).log_prob(y), d.log_prob(y))
    assert d.shift(torch.zeros(3, 1)).crps(y).shape == (3, 4)
    expected = torch.autograd.grad(results(delta)[0].sum(), delta)[0]
    assert_close(torch.func.grad(lambda each: d.shift(each).log_prob(y).sum())(delta), expected)


@pytest.mark.parametrize("name", ["default", "positive", "counts", "tight"])
def test_a_distribution_serves_every_autograd_mode_in_turn(name):
    model, rows = fitted(name)
    d = model(np.repeat(rows, 100, 0))
    y = d.icdf(0.6)
    with torch.inference_mode():
        d.shift(0.2).log_prob(y)
    delta = torch.full((400,), 0.2, dtype=torch.float64, requires_grad=True)
    for _ in range(2):
        (expected,) = torch.autograd.grad(d.shift(delta).log_prob(y).sum(), delta)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(delta.detach(), torch.ones_like(delta))
        found = forward_ad.unpack_dual(d.shift(dual).log_prob(y)).tangent
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("query", ["log_prob", "cdf", "crps", "mean", "icdf", "rsample"])
def test_gradients_match_finite_differences_in_eval_mode(name, query):
    if name in INTEGER and query in ("icdf", "rsample") or name in ATOMS and query == "rsample":
        pytest.skip("a step function")
    model, rows = fitted(name)
    model = copy.deepcopy(model).double().requires_grad_()
    features, weights = model.featurize(rows), list(model.flow.parameters())
    y = model(features).icdf(0.8).detach()

    def total():
        torch.manual_seed(0)
        result = getattr(model(features), query)
        arguments = {"icdf": [0.8], "rsample": []}.get(query, [y])
        return (result if query == "mean" else result(*arguments)).sum()

    grads = torch.autograd.grad(total(), weights)
    norm = torch.cat([grad.flatten() for grad in grads]).norm()
    step, ends = 1e-3 if name in SOLVED else 1e-5, []
    with torch.no_grad():
        for move in (step, -2 * step):
            torch._foreach_add_(weights, grads, alpha=move / norm.item())
            ends.append(total())
    assert ((ends[0] - ends[1]) / (2 * step)).item() == pytest.approx(norm.item(), rel=2e-2)


def test_second_derivative_is_right_or_refused(name):
    if name in INTEGER:
        pytest.skip("a step function")
    model, rows = fitted(name)
    d = copy.deepcopy(model).double()(rows[2:3])
    y = (d.icdf(0.85) + 1e-3).requires_grad_()
    if name in SOLVED:
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.functional.hessian(d.log_prob, y)
    else:
        expected = (d.log_prob(y + 1e-4) - 2 * d.log_prob(y) + d.log_prob(y - 1e-4)) / 1e-8
        assert torch.autograd.functional.hessian(d.log_prob, y).item() == pytest.approx(
            expected.item(), rel=1e-3, abs=1e-4
        )


def test_inference_mode(name, d):
    model, rows = fitted(name)
    with torch.inference_mode():
        results = queries(model(rows), 1.0)
    assert_close(results, queries(d, 1.0))


def test_copies_give_identical_results(name, d, tmp_path):
    model, rows = fitted(name)
    model.save(tmp_path / "model")
    for twin in (
        TreeFlow.load(tmp_path / "model"),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model).to("cpu"),
    ):
        assert_close(queries(twin(rows), 1.0), queries(d, 1.0), atol=0, rtol=0)


def test_both_peaks_of_the_mixture_and_one_of_the_normal():
    model, rows = fitted("default")
    locations, heights = model(rows).modes(3)
    assert_close(
        locations[:2, 2].sort().values, torch.tensor([-10.0, 10.0]).double(), atol=0.5, rtol=0
    )
    assert heights[0, 2] >= heights[1, 2]
    assert locations[0, 0].abs() < 0.4
    assert locations[1:, 0].isnan().all()
    assert locations[2, 2].isnan()


@pytest.mark.parametrize("kind", ["heavy", "skewed", "positive", "zeros", "tight"])
def test_moments_stay_put_when_the_range_doubles(kind, monkeypatch):
    model, rows = fitted(kind)
    d = model(rows)
    before = d.mean, d.stddev
    monkeypatch.setattr(Panels, "scores", lambda _, like: torch.linspace(-16, 16, 129).double())
    assert_close((d.mean, d.stddev), before, rtol=2e-3, atol=1e-3)
