import copy
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import fitted, nll, quick, sloped, sloped_model
from pyro import infer
from pyro.infer import autoguide
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from scipy import stats
from torch.testing import assert_close

from treeflow_dist import NeuroTreeFeaturizer, TreeFlow

X, Y, _ = sloped(60, seed=3)
Y = torch.tensor(Y)
GROUP, PLANTED = torch.arange(60) % 2, torch.tensor([0.8, -0.5]).double()
SHIFTED = Y + PLANTED[GROUP]
ZERO = torch.zeros((), dtype=torch.float64)
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


@pytest.fixture(autouse=True)
def fresh_pyro():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture(scope="module")
def d():
    return sloped_model()(X)


def trace_of(program, *arguments):
    trace = pyro.poutine.trace(program).get_trace(*arguments)
    trace.compute_log_prob()
    return trace


def run_svi(program, guide, steps, rate=0.05, elbo=None):
    optimizer = pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.05 ** (1 / steps)})
    svi = infer.SVI(program, guide, optimizer, elbo or infer.Trace_ELBO())
    return [svi.step() for _ in range(steps)]


def run_nuts(program, draws=400, **options):
    mcmc = infer.MCMC(infer.NUTS(program, **options), draws, 80, disable_progbar=True)
    mcmc.run()
    return mcmc


def grid_posterior(grid, log_density):
    weights = log_density.softmax(0)
    mean = (weights * grid).sum(0)
    return mean, (weights * (grid - mean) ** 2).sum(0).sqrt()


def test_nested_and_subsampled_plates(d):
    features = sloped_model().featurize(X)

    def program():
        with pyro.plate("copies", 3, dim=-2), pyro.plate("rows", 60, subsample_size=15) as rows:
            pyro.sample("y", sloped_model()(features[rows]), obs=Y[rows])

    nodes = trace_of(program).nodes
    rows = nodes["rows"]["value"]
    assert_close(nodes["y"]["log_prob"], 4 * d.log_prob(Y)[rows].expand(3, 15), atol=1e-4, rtol=0)
    assert nodes["y"]["fn"].crps(Y[rows]).shape == (3, 15)


def test_enumeration_and_particles_give_the_exact_evidence(d):
    def program():
        with pyro.plate("rows", 60):
            moved = pyro.sample("moved", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            pyro.sample("y", d.affine(2 * moved), obs=Y.float())

    elbo = infer.TraceEnum_ELBO(max_plate_nesting=1, num_particles=3, vectorize_particles=True)
    evidence = (0.7 * d.log_prob(Y).exp() + 0.3 * d.log_prob(Y - 2).exp()).log().sum()
    assert elbo.loss(program, lambda: None) == pytest.approx(-evidence.item(), rel=1e-5)


def test_parallel_predictive_draws_are_independent(d):
    def program():
        with pyro.plate("rows", 60):
            pyro.sample("y", sloped_model()(X))

    draws = infer.Predictive(program, num_samples=500, parallel=True)()["y"]
    assert stats.kstest(d.cdf(draws).flatten(), "uniform").pvalue > 1e-3


def test_masked_missing_observations_leave_gradients_alone(d):
    seen = torch.arange(60) % 3 > 0
    effect = torch.tensor([0.1, 1.2], requires_grad=True)

    def program():
        with pyro.plate("rows", 60), pyro.poutine.mask(mask=seen):
            pyro.sample("y", d.affine(*effect), obs=Y.where(seen, torch.nan))

    masked, dropped = (
        trace_of(program).log_prob_sum(),
        d[seen].affine(*effect).log_prob(Y[seen]).sum(),
    )
    assert_close(
        [masked, *torch.autograd.grad(masked, effect)],
        [dropped, *torch.autograd.grad(dropped, effect)],
        rtol=1e-5,
        atol=1e-5,
    )


def test_wrappers(d):
    assert_close(d.to_event(1).log_prob(Y), d.log_prob(Y).sum())
    assert_close(d.to_event(1).mode, d.mode)
    logged = dist.TransformedDistribution(d, dist.transforms.ExpTransform())
    assert_close(logged.log_prob(Y.exp()), d.log_prob(Y) - Y)
    mixture = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.25, 0.75]).double()), d[:2])
    weights = mixture.mixture_distribution.probs
    assert_close(mixture.log_prob(Y[0]).exp(), d[:2].log_prob(Y[0]).exp() @ weights)
    assert mixture.sample((5000,)).mean().item() == pytest.approx(mixture.mean.item(), abs=0.1)


@pytest.mark.parametrize("kind", ["heavy", "positive"])
def test_as_a_latent_site(kind):
    model, rows = fitted(kind)
    prior = model(rows)[3]

    def program():
        pyro.sample("reading", dist.Normal(pyro.sample("y", prior), 0.3), obs=ZERO + 2)

    guide = autoguide.AutoNormal(program)
    run_svi(
        program,
        guide,
        150,
        0.15,
        infer.Trace_ELBO(16, max_plate_nesting=0, vectorize_particles=True),
    )
    grid = torch.linspace(0.01, 5, 500).double()
    mean, _ = grid_posterior(grid, prior.log_prob(grid) + dist.Normal(grid, 0.3).log_prob(ZERO + 2))
    assert guide.median()["y"].item() == pytest.approx(mean.item(), abs=0.08)


def test_point_masses_are_refused_as_a_latent_site():
    model, rows = fitted("zeros")

    def program():
        pyro.sample("reading", dist.Normal(pyro.sample("y", model(rows)[3]), 0.3), obs=ZERO + 2)

    for start in (autoguide.AutoNormal(program), lambda: run_nuts(program)):
        with pytest.raises((ValueError, NotImplementedError), match="point mass"):
            start()


def test_a_rating_enumerates():
    model, rows = fitted("ratings")
    prior = model(rows)

    def program():
        with pyro.plate("rows", 4):
            rating = pyro.sample("rating", prior, infer={"enumerate": "parallel"})
            pyro.sample("reading", dist.Normal(rating, 0.7), obs=ZERO + 2)

    values = torch.arange(1, 6).double()[:, None]
    evidence = (prior.log_prob(values) + dist.Normal(values, 0.7).log_prob(ZERO + 2)).logsumexp(0)
    loss = infer.TraceEnum_ELBO(max_plate_nesting=1).loss(program, lambda: None)
    assert loss == pytest.approx(-evidence.sum().item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["zeros", "ratings"])
def test_a_latent_affine_on_point_masses_points_to_shift(kind):
    model, rows = fitted(kind)
    with pytest.raises(ValueError, match=r"d\.shift"):
        model(rows).affine(torch.zeros((), requires_grad=True))


def group_effects(d):
    def program():
        with pyro.plate("groups", 2):
            shift = pyro.sample("shift", dist.Normal(ZERO, 10))
        with pyro.plate("rows", 60):
            pyro.sample("y", d.shift(shift[..., GROUP]), obs=SHIFTED)

    return program


def by_svi(program):
    guide = autoguide.AutoNormal(program)
    run_svi(
        program,
        guide,
        250,
        elbo=infer.Trace_ELBO(32, vectorize_particles=True, max_plate_nesting=1),
    )
    return guide.locs.shift, guide.scales.shift


def by_nuts(program):
    draws = run_nuts(program, 700, jit_compile=True).get_samples()["shift"]
    return draws.mean(0), draws.std(0)


def by_laplace(program):
    guide = autoguide.AutoLaplaceApproximation(program, init_loc_fn=autoguide.init_to_mean)
    run_svi(program, guide, 150)
    posterior = guide.laplace_approximation().get_posterior()
    return posterior.mean, posterior.stddev


@pytest.mark.parametrize("method", [by_svi, by_nuts, by_laplace])
def test_group_effects_match_a_grid_posterior(d, method):
    grid = torch.linspace(-2, 2, 2001).double()[:, None]
    mean, sd = grid_posterior(
        grid, d.log_prob(SHIFTED - grid).view(-1, 30, 2).sum(1) - grid**2 / 200
    )
    found_mean, found_sd = method(group_effects(d))
    assert ((found_mean - mean).abs() < 0.4 * sd).all()
    assert ((found_mean - PLANTED).abs() < 3 * sd).all()
    assert_close(found_sd, sd, rtol=0.1, atol=0)


def test_jit_follows_the_rows_and_refuses_raw_features(d):
    model = sloped_model()
    features = model.featurize(X)

    def loss(predict, elbo, argument, y):
        def program(argument, y):
            with pyro.plate("rows", 30):
                pyro.sample("y", predict(argument).affine(pyro.param("shift", ZERO.clone())), obs=y)

        return elbo.differentiable_loss(program, lambda *_: None, argument, y).item()

    elbo = infer.JitTrace_ELBO(ignore_jit_warnings=True)
    for rows in torch.arange(60).chunk(2):
        traced = loss(lambda rows: model(features[rows]), elbo, rows, Y[rows])
        assert traced == pytest.approx(-d.log_prob(Y)[rows].sum().item(), rel=1e-4)
    with pytest.raises(RuntimeError, match="featurize"):
        loss(model, infer.JitTrace_ELBO(ignore_jit_warnings=True), torch.tensor(X[:30]), Y[:30])


def test_censored_rows_as_a_factor(d):
    upper = Y.where(Y < 1, torch.inf)

    def program():
        shift = pyro.sample("shift", dist.Normal(ZERO, 10))
        with pyro.plate("rows", 60):
            pyro.factor("y", d.shift(shift).log_prob_between(Y.clamp(max=1) + 0.7, upper + 0.7))

    guide = autoguide.AutoDelta(program, init_loc_fn=autoguide.init_to_mean)
    run_svi(program, guide, 100)
    assert guide.median()["shift"].item() == pytest.approx(0.7, abs=0.2)


def test_a_latent_covariate_is_recovered_through_context():
    X_fit, y, _ = sloped(1500)
    dose = np.random.default_rng(1).uniform(0, 4, 1500)
    model = quick(max_steps=300).fit(X_fit, y + dose, context=dose)
    features = model.featurize(X)

    def program():
        dose = pyro.sample("dose", dist.Normal(ZERO + 2, 2))
        with pyro.plate("rows", 60):
            pyro.sample("y", model(features, context=dose[..., None]), obs=Y + 3)

    guide = autoguide.AutoNormal(program)
    run_svi(
        program, guide, 100, 0.1, infer.Trace_ELBO(4, vectorize_particles=True, max_plate_nesting=1)
    )
    assert guide.median()["dose"].item() == pytest.approx(3, abs=0.25)
    with pytest.raises(ValueError, match="1 covariates"):
        model(X)


def test_frozen_trees_refuse_a_gradient():
    with pytest.raises(ValueError, match=r"context=.*NeuroTreeFeaturizer"):
        sloped_model()(torch.tensor(X, requires_grad=True))


def test_nuts_recovers_a_missing_feature_through_differentiable_trees():
    model = TreeFlow(NeuroTreeFeaturizer(trees=4, depth=2), max_steps=200).fit(
        *sloped(1500)[:2], cv=2
    )
    known, y = torch.tensor([0.0, -0.5]).double(), torch.tensor([1.1, 1.5, 0.9, 1.3]).double()

    def likelihood(missing):
        return model(torch.cat([missing[..., None, None], known.expand(*missing.shape, 1, 2)], -1))

    def program():
        missing = pyro.sample("missing", dist.Uniform(ZERO - 1, 1))
        with pyro.plate("readings", 4):
            pyro.sample("y", likelihood(missing), obs=y)

    draws = run_nuts(program, 120).get_samples()["missing"]
    grid = torch.linspace(-1, 1, 401).double()
    mean, sd = grid_posterior(grid, likelihood(grid).log_prob(y).sum(-1))
    assert draws.mean().item() == pytest.approx(0.4, abs=0.1)  # the truth: y is 3 times it
    assert abs(draws.mean() - mean) < 0.5 * sd


@pytest.mark.parametrize("style", ["pyro.module", "PyroModule"])
def test_joint_training_keeps_the_score_and_the_model_still_saves(style, tmp_path):
    model, (X_fit, y_fit, _), held_out = (
        copy.deepcopy(sloped_model()),
        sloped(1500),
        sloped(3000, seed=1)[:2],
    )
    features, y_fit = model.featurize(X_fit), torch.tensor(y_fit)
    before, weight = nll(model, *held_out), model.context_net.last.weight.clone()
    model.context_net.requires_grad_()

    def observe():
        with pyro.plate("rows", 1500, subsample_size=200) as rows:
            pyro.sample("y", model(features[rows]), obs=y_fit[rows])

    class Program(PyroModule):
        def forward(self):
            self.likelihood  # noqa: B018  (reading it registers its weights)
            observe()

    def program():
        pyro.module("context_net", model.context_net)
        observe()

    if style == "PyroModule":
        program = Program()  # noqa: F811
        program.likelihood = model
    run_svi(program, lambda: None, 100, 1e-3)
    assert not torch.equal(model.context_net.last.weight, weight)
    assert nll(model, *held_out) < before + 0.05
    model.save(tmp_path / "model")
    for twin in (TreeFlow.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert nll(twin, *held_out) == pytest.approx(nll(model, *held_out), abs=1e-6)


def test_a_prediction_hides_no_site_of_another_thread():
    model = copy.deepcopy(sloped_model())
    calls = []

    def meanwhile(*_):
        calls.append(f"other {len(calls)}")
        pyro.sample(calls[-1], dist.Normal(0.0, 1.0))

    model.context_net.register_forward_hook(meanwhile)
    nodes = pyro.poutine.trace(lambda: model(X + 100)).get_trace().nodes
    assert len(calls) > 1  # strange rows are looked at more than once
    assert set(calls) <= set(nodes)


def test_strange_rows_leave_no_second_site_for_a_prior():
    model = copy.deepcopy(sloped_model())
    layer = model.context_net.last
    to_pyro_module_(layer)
    layer.weight = PyroSample(dist.Normal(layer.weight.detach(), 0.1).to_event(3))
    assert pyro.poutine.trace(lambda: model(X + 100)).get_trace().stochastic_nodes == ["weight"]


def test_priors_on_the_last_layer(tmp_path):
    model = copy.deepcopy(sloped_model())
    features, layer = model.featurize(X), model.context_net.last
    to_pyro_module_(layer)
    layer.weight = PyroSample(dist.Normal(layer.weight.detach(), 0.1).to_event(3))

    def program():
        d = model(features)  # outside the plate, so that all rows share one draw of the weights
        with pyro.plate("rows", 60):
            pyro.sample("y", d, obs=Y + 0.3)

    nodes = trace_of(pyro.plate("particles", 3, dim=-2)(program)).nodes
    for particle, weight in enumerate(nodes["weight"]["value"]):
        plain = copy.deepcopy(sloped_model())
        plain.context_net.last.weight.copy_(weight[0])
        assert_close(
            nodes["y"]["log_prob"][particle], plain(X).log_prob(Y + 0.3), atol=1e-4, rtol=0
        )
    guide = autoguide.AutoDelta(program, init_loc_fn=autoguide.init_to_mean)
    run_svi(program, guide, 30, 1e-3)
    with pytest.raises(ValueError, match="PyroSample"):
        model.save(tmp_path / "model")
    layer.weight = torch.nn.Parameter(guide.median()["weight"])
    model.save(tmp_path / "model")
    for twin in (TreeFlow.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert nll(twin, X, Y + 0.3) < nll(sloped_model(), X, Y + 0.3) - 0.02
