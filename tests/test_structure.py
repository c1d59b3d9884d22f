"""Offsets, effects and groups, against planted truths."""

from functools import cache

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import covered, fitted, quick
from pyro import infer
from pyro.infer import autoguide
from scipy import special, stats
from torch.distributions import constraints
from torch.testing import assert_close

from treeflow_dist import TreeFlow, TreeFlowRegressor

COUNTS = constraints.nonnegative_integer
# Each draws y from its value on the link scale.
TARGETS = {
    "real": (constraints.real, lambda at, r: at + r.gamma(2, 0.4, len(at))),
    "positive": (constraints.positive, lambda at, r: r.gamma(3, np.exp(at))),
    "zeros": (
        constraints.nonnegative,
        lambda at, r: r.gamma(3, np.exp(at)) * (r.random(len(at)) < 0.6),
    ),
    "share": (constraints.interval(0, 1), lambda at, r: special.expit(r.normal(at, 0.6))),
    "counts": (COUNTS, lambda at, r: r.poisson(3 * np.exp(at))),
    "ratings": (
        constraints.integer_interval(1, 5),
        lambda at, r: r.normal(3 + at, 0.7).round().clip(1, 5),
    ),
    "censored": (constraints.positive, lambda at, r: r.weibull(2, len(at)) * np.exp(at)),
    "two targets": (constraints.real, lambda at, r: r.normal(at[:, None] + [0, 5], [0.5, 0.7])),
}
ROWS = 1200
GROUP = np.arange(ROWS) % 40
DOSE_EFFECT = 0.5
GROUP_SD = 0.4


@cache
def study(kind):
    """A model with every kind of term, its rows, and the groups' planted effects."""
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (ROWS, 2))
    dose = X[:, 0] ** 2 + random.normal(0, 0.6, ROWS)  # confounded, but not linearly
    offset = random.uniform(-0.7, 0.7, ROWS)
    effects = GROUP_SD * stats.zscore(random.normal(size=40))
    support, draw = TARGETS[kind]
    y = draw(offset + DOSE_EFFECT * dose + effects[GROUP] - X[:, 0] ** 2 + X[:, 1] / 2, random)
    upper = None
    if kind == "censored":
        end = random.exponential(2, ROWS)
        upper = np.where(y < end, y, np.inf)
        y = np.minimum(y, end)
    known = {"context": dose, "offset": offset}
    model = quick(support=support, max_steps=60)
    model.fit(X, y, y_upper=upper, groups=GROUP, cv=3, **known)
    return model, X, known, y, upper, effects


def log_likelihood(d, y, upper):
    return d.log_prob(y) if upper is None else d.log_prob_between(y, upper)


@pytest.mark.parametrize("kind", TARGETS)
def test_a_confounded_effect_and_the_groups_spread_are_recovered(kind):
    model = study(kind)[0]
    estimate, error = model.effects.to_numpy().T
    assert (abs(estimate - DOSE_EFFECT) < 3 * error).all()
    assert ((error > 0.015) & (error < 0.05)).all()
    np.testing.assert_allclose(model.group_sd, GROUP_SD, rtol=0.15)


@pytest.mark.parametrize("kind", TARGETS)
def test_known_groups_follow_their_effects_and_others_are_new(kind):
    model, X, *_, effects = study(kind)
    rows = X[:10].repeat(40, 0) / 2, np.zeros(400)
    means = model(*rows, offset=0, groups=GROUP[:400]).mean.reshape(10, 40, -1).mean(0)
    assert stats.spearmanr(means[:, 0], effects).statistic > 0.88
    row = np.zeros((1, 2)), np.zeros(1)
    new = model(*row, offset=0)
    assert_close(model(*row, offset=0, groups="unseen").stddev, new.stddev)
    assert (model.within_groups(*row, offset=0).stddev < new.stddev).all()


@pytest.mark.parametrize("kind", TARGETS)
def test_an_offset_is_a_shift_and_survives_saving(kind, tmp_path):
    model, X, known, y, *_ = study(kind)
    model.save(tmp_path / "model")
    loaded = TreeFlow.load(tmp_path / "model")
    d = model(X, known["context"], offset=0, groups=GROUP)
    delta = known["offset"][:, None] if d.event_shape else known["offset"]
    assert_close(loaded(X, **known, groups=GROUP).log_prob(y), d.shift(delta).log_prob(y))
    pd.testing.assert_frame_equal(loaded.effects, model.effects)
    with pytest.raises(ValueError, match="fitted with offset="):
        loaded(X, known["context"])


def by_svi(program):
    guide = autoguide.AutoNormal(program, init_loc_fn=autoguide.init_to_mean)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.97})
    svi = infer.SVI(program, guide, optimizer, infer.Trace_ELBO())
    for _ in range(100):
        svi.step()
    return guide.median()["effect"].item()


def by_nuts(program):
    kernel = infer.NUTS(
        program,
        step_size=0.03,
        adapt_step_size=False,
        max_tree_depth=3,
        init_strategy=autoguide.init_to_mean,
    )
    mcmc = infer.MCMC(kernel, 30, 10, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()["effect"].mean().item()


@pytest.mark.parametrize("method", [by_svi, by_nuts])
@pytest.mark.parametrize("kind", ["real", "positive", "zeros", "counts", "ratings", "censored"])
def test_pyro_recovers_the_effect_on_the_fitted_table(kind, method):
    model, X, known, y, upper, _ = study(kind)
    centre = known["context"].mean()
    d = model(X, np.full(ROWS, centre), offset=known["offset"], groups=GROUP)
    dose = torch.tensor(known["context"] - centre)

    def program():
        effect = pyro.sample("effect", dist.Normal(torch.tensor(0.3).double(), 1))
        pyro.factor("y", log_likelihood(d.shift(effect * dose), y, upper).sum())

    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    assert method(program) == pytest.approx(DOSE_EFFECT, abs=0.08)


def exposed_counts(rate, rows, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(-1, 1, (rows, 1))
    exposure = random.uniform(0.2, 2, rows)
    mean = rate * exposure * np.exp(X[:, 0])
    truth = stats.nbinom(5, 5 / (5 + mean))
    return X, truth.rvs(random_state=random), exposure, truth


@pytest.mark.parametrize(("rate", "rows"), [(0.02, 8000), (2, 1500), (5000, 1500)])
def test_counts_with_exposure_are_near_the_truth(rate, rows):
    X, y, exposure, _ = exposed_counts(rate, rows)
    model = quick(support=COUNTS, max_steps=60).fit(X, y, exposure=exposure, cv=3)
    assert model(X, exposure=exposure).mean.sum().item() == pytest.approx(y.sum(), rel=0.02)
    X, y, exposure, truth = exposed_counts(rate, 4000, seed=1)
    best = truth.logpmf(y).mean()
    assert model(X, exposure=exposure).log_prob(y).mean() > best - min(0.03, -0.03 * best)


@pytest.mark.parametrize("kind", ["positive", "zeros", "counts", "tight"])
def test_the_mean_follows_a_shift_from_rare_events_to_large_counts(kind):
    model, rows = fitted(kind)
    d = model(rows)
    wanted = torch.tensor(np.geomspace(0.01, 10_000, 13))[:, None]
    moved = d.shift((wanted / d.mean).log())
    assert_close(moved.mean, wanted.expand(-1, 4), rtol=0.01, atol=0)
    if kind in ("counts", "tight"):  # and that is the mean of the masses
        values = torch.arange(500.0).double()[:, None, None]
        masses = moved[:7].log_prob(values).exp()
        assert_close(masses.sum(0), torch.ones(7, 4).double(), rtol=1e-4, atol=0)
        assert_close((masses * values).sum(0), moved[:7].mean, rtol=0.005, atol=0)


TIGHT = {
    "yes or no": lambda x, r: r.binomial(1, 0.25 + x / 5),
    "without noise": lambda x, r: np.round(4 + 2 * x),
    "even numbers": lambda x, r: 4 + 2 * r.binomial(2, 0.5 + x / 4),
    "large": lambda x, r: r.normal(2000 + 100 * x, 5).round(),
}


@pytest.mark.parametrize("kind", TIGHT)
def test_tight_counts_follow_a_shift_and_every_quantile_rises(kind):
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (800, 1))
    d = quick(support=COUNTS, max_steps=40).fit(X, TIGHT[kind](X[:, 0], random), cv=3)(X[:10])
    assert type(d._target.support).__name__ == "Counts"
    counts = torch.arange(3000.0)[:, None]
    assert_close(d.shift(0.0).cdf(counts), d.cdf(counts))
    wanted = torch.tensor(np.geomspace(0.001, 100_000, 70))[:, None]
    moved = d.shift((wanted / d.mean).log())
    assert_close(moved.mean, wanted.expand(-1, 10), rtol=0.01, atol=0)
    assert (moved.cdf(counts[:30, None]).diff(dim=1) < 1e-6).all()


def test_tight_counts_with_exposure_are_near_the_truth():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (2000, 1))
    trials = random.integers(1, 30, 2000)
    truth = stats.binom(trials, 0.75 + X[:, 0] / 10)
    y = truth.rvs(random_state=random)
    model = quick(support=COUNTS, max_steps=40).fit(X[:800], y[:800], exposure=trials[:800], cv=3)
    d = model(X[800:], exposure=trials[800:])
    assert d.log_prob(y[800:]).mean() > truth.logpmf(y)[800:].mean() - 0.08
    assert_close(model(X[800:], exposure=2 * trials[800:]).mean, 2 * d.mean, rtol=0.01, atol=0)


@pytest.mark.parametrize("support", [constraints.integer_interval(0, 1), constraints.nonnegative])
def test_a_run_of_zeros_does_not_make_the_next_one_certain(support):
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (600, 1))
    y = (random.random(600) < 0.4) * (X[:, 0] > -0.6) * 1.0
    y *= 1 if support.is_discrete else random.gamma(3, size=600)
    chances = TreeFlow(support=support).fit(X, y)(np.linspace(-1, -0.8, 20)[:, None]).sf(0.0)
    assert ((chances > 1e-4) & (chances < 0.05)).all()


def test_exposure_with_validation_and_the_estimator():
    X, y, exposure, _ = exposed_counts(2, 600)
    X_new, y_new, exposure_new, truth = exposed_counts(2, 600, seed=1)
    estimator = TreeFlowRegressor(quick()._parts.featurizer, support=COUNTS, max_steps=30)
    with pytest.raises(ValueError, match="validation needs"):
        estimator.fit(X, y, exposure=exposure, validation=(X_new, y_new))
    validation = {"X": X_new, "y": y_new, "exposure": exposure_new}
    estimator.fit(X, y, exposure=exposure, validation=validation)
    ratio = estimator.predict(X_new, exposure=exposure_new) / truth.mean()
    assert np.abs(np.log(ratio)).mean() < 0.15


def test_a_trend_extrapolates():
    month = np.arange(216)
    mean = 100 + 0.5 * month + 10 * np.sin(month * np.pi / 6)
    y = np.random.default_rng(0).normal(mean, 4)
    X = month[:, None] % 12
    d = quick().fit(X[:180], y[:180], context=month[:180])(X[180:], month[180:])
    assert abs(np.mean(d.mean.numpy() - mean[180:])) < 2
    assert covered(d, y[180:]) >= 0.8


def test_thousands_of_pairs_give_their_spread_and_calibrated_laws():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (9000, 1))
    group = np.arange(9000) % 3000
    y = random.normal(X[:, 0] + random.normal(size=3000)[group], 0.5)
    model = quick(max_steps=60).fit(X[:6000], y[:6000], groups=group[:6000], cv=3)
    assert model.group_sd == pytest.approx(1, abs=0.05)
    d = model(X[6000:], groups=group[6000:])
    assert d.stddev.mean().item() == pytest.approx((0.25 + 1 / 9) ** 0.5, rel=0.05)
    assert covered(d, y[6000:]) == pytest.approx(0.9, abs=0.025)
    assert model.within_groups(X[:100]).stddev.mean().item() == pytest.approx(0.5, rel=0.07)


@pytest.mark.parametrize(
    ("support", "keywords", "message"),
    [
        (constraints.real, {"context": pd.DataFrame({"dose": [1.0] * 50})}, "'dose' is constant"),
        (constraints.real, {"exposure": np.ones(50)}, "needs a log link"),
        (constraints.positive, {"exposure": np.arange(50.0)}, "exposure"),
        (constraints.real, {"offset": np.full(50, np.nan)}, "offset"),
    ],
)
def test_bad_terms_are_refused(support, keywords, message):
    with pytest.raises(ValueError, match=message):
        quick(support=support).fit(np.arange(50.0)[:, None], np.arange(1.0, 51), **keywords)


def test_group_effects_need_groups():
    model, rows = fitted("positive")
    for use in (lambda: model.within_groups(rows), lambda: model(rows, groups=[1, 2, 3, 4])):
        with pytest.raises(ValueError, match="needs group effects"):
            use()


def test_heavy_tails_do_not_swamp_an_effect():
    random = np.random.default_rng(0)
    x, dose = random.normal(size=(2, 500))
    y = x + dose + random.standard_t(1.2, 500)
    estimate, error = quick().fit(x[:, None], y, context=dose).effects.iloc[0]
    assert abs(estimate - 1) < 3 * error < 0.6
