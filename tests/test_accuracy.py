"""The defaults, against a known truth."""

import numpy as np
import pandas as pd
import properscoring
import pytest
import torch
from plotnine.data import faithful
from problems import (
    KINDS,
    covered,
    fitted,
    four_shapes,
    nll,
    one_feature,
    quick,
    sloped,
    sloped_model,
)
from scipy import stats
from torch.distributions import constraints

from treeflow_dist import TreeFlow

X_NEW, Y_NEW, TRUTH = sloped(4000, seed=1)
TRUE_NLL = -TRUTH.logpdf(Y_NEW).mean()


def test_a_smooth_truth_is_recovered_and_calibrated():
    assert nll(sloped_model(), X_NEW, Y_NEW) < TRUE_NLL + 0.05
    assert 0.88 < covered(sloped_model()(X_NEW), Y_NEW) < 0.92


def test_the_papers_four_shapes():
    assert nll(fitted("default")[0], *four_shapes(20_000, seed=1)) < 2.04  # the truth has 2.003


@pytest.mark.parametrize(("rows", "margin"), [(30, 0.8), (100, 0.35)])
def test_few_rows(rows, margin):
    model = TreeFlow().fit(*sloped(rows)[:2])
    assert nll(model, X_NEW, Y_NEW) < TRUE_NLL + margin
    assert covered(model(X_NEW), Y_NEW) > 0.8


def test_pure_noise_gives_the_marginal():
    random = np.random.default_rng(0)
    X, y = random.normal(size=(6000, 10)), random.normal(size=6000)
    assert (
        nll(TreeFlow().fit(X[:1000], y[:1000]), X[1000:], y[1000:])
        < 0.02 - stats.norm.logpdf(y[1000:]).mean()
    )


def test_irrelevant_columns():
    random = np.random.default_rng(0)
    X, y, _ = sloped(500)
    model = TreeFlow().fit(np.c_[X, random.integers(0, 3, (500, 200))], y)
    assert nll(model, np.c_[X_NEW, random.integers(0, 3, (4000, 200))], Y_NEW) < TRUE_NLL + 0.25


@pytest.mark.parametrize("outlier", [1e3, -1e30])
def test_one_wild_outlier_spoils_nothing(outlier):
    X, y, _ = sloped(1500)
    y[0] = outlier
    d, clean = TreeFlow().fit(X, y)(X_NEW), sloped_model()(X_NEW)
    assert (clean.log_prob(Y_NEW) - d.log_prob(Y_NEW)).mean() < 0.02
    assert (d.stddev / clean.stddev).mean().item() == pytest.approx(1, abs=0.05)


def test_groups_that_differ_only_in_spread():
    random = np.random.default_rng(0)
    level, sd = random.integers(0, 10, 2000), np.tile([0.3, 3], 5)
    model = TreeFlow().fit(level[:, None], random.normal(0, sd[level]), categorical=[0])
    np.testing.assert_allclose(model(np.arange(10)).stddev, sd, rtol=0.25)


def test_once_seen_ids_get_honest_intervals():
    def table(seed):
        random = np.random.default_rng(seed)
        level = random.integers(0, 6, 1200)
        names = [f"id{seed}-{row}" if k == 5 else "abcde"[k] for row, k in enumerate(level)]
        return (
            pd.DataFrame({"who": names}),
            random.normal(level % 5, np.where(level == 5, 1, 0.2)),
            level == 5,
        )

    model, (X, y, rare) = TreeFlow().fit(*table(0)[:2]), table(1)
    assert 0.84 < covered(model(X[rare]), y[rare]) < 0.96


def test_student_t_tails():
    X, y = one_feature(KINDS["heavy"][1], 20_000, seed=1)
    assert nll(fitted("heavy")[0], X, y) < 0.04 - stats.t(2, X[:, 0]).logpdf(y).mean()


@pytest.mark.parametrize("kind", ["tied", "ratings"])
def test_tied_values_under_the_default_support(kind):
    draw = KINDS[kind][1]
    X, y = one_feature(draw, 2000, seed=1)
    ideal = np.stack([draw(X[:, 0], np.random.default_rng(seed + 9)) for seed in range(300)], 1)
    assert (
        TreeFlow().fit(*one_feature(draw))(X).crps(y).mean()
        < 1.025 * properscoring.crps_ensemble(y, ideal).mean()
    )


@pytest.mark.parametrize(
    ("kind", "log_likelihood"),
    [
        ("positive", lambda x, y: stats.expon(0, np.exp(x)).logpdf(y)),
        (
            "zeros",
            lambda x, y: np.where(y == 0, stats.norm(2 * x).logcdf(0), stats.norm(2 * x).logpdf(y)),
        ),
        ("share", lambda x, y: stats.beta(2 + x, 2).logpdf(y)),
        ("ratings", lambda x, y: stats.binom(4, 0.5 + x / 3).logpmf(y - 1)),
        ("counts", lambda x, y: stats.poisson(np.exp(3 + 4 * x)).logpmf(y)),
    ],
)
def test_each_kind_of_target_nears_its_true_likelihood(kind, log_likelihood):
    X, y = one_feature(KINDS[kind][1], 5000, seed=1)
    assert nll(fitted(kind)[0], X, y) < 0.08 - log_likelihood(X[:, 0], y).mean()


def test_a_bound_has_a_point_mass_only_if_targets_lie_on_it():
    for kind, expected in {
        "share": (False, False),
        "floored": (True, False),
        "clipped": (True, True),
    }.items():
        d = fitted(kind)[0]([[0.0]])
        assert (d.cdf(0.0).item() > 1e-3, d.cdf(1 - 1e-9).item() < 1 - 1e-3) == expected
        assert d.log_prob([[-0.01], [1.01]]).isneginf().all()


@pytest.mark.parametrize(
    ("support", "value"),
    [
        (constraints.positive, 0.0),
        (constraints.nonnegative, -1.0),
        (constraints.interval(0, 5), 5.5),
        (constraints.nonnegative_integer, 2.5),
        (constraints.integer_interval(1, 5), 6.0),
    ],
)
def test_a_target_outside_the_support_is_refused(support, value):
    y = 1.0 + np.arange(40) % 4
    y[13] = value
    with pytest.raises(ValueError, match=f"y is {value} in row 13, outside"):
        TreeFlow(support=support).fit(X_NEW[:40], y)


def test_censored_rows_recover_the_true_quantiles():
    X, y, _ = sloped(3000)
    limit = np.random.default_rng(5).normal(3 * X[:, 0] + 0.4, 1.2)
    censored = y > limit
    assert 0.35 < censored.mean() < 0.45
    d = TreeFlow().fit(X, np.minimum(y, limit), y_upper=np.where(censored, np.inf, y))(X_NEW)
    for level in (0.1, 0.5, 0.9):
        error = d.icdf(level).numpy() - TRUTH.ppf(level)
        assert abs(error.mean()) < 0.05
        assert np.abs(error).mean() < 0.15


@pytest.mark.parametrize("kind", ["heavy", "positive", "zeros", "counts"])
def test_log_prob_between_is_a_difference_of_the_cdf(kind):
    model, rows = fitted(kind)
    d = model(rows)
    torch.testing.assert_close(
        d.log_prob_between(1.0, 3.0).exp(), d.cdf(3.0) - d.cdf(1 - 1e-9), atol=1e-6, rtol=0
    )
    torch.testing.assert_close(d.log_prob_between(-np.inf, np.inf), torch.zeros(4).double())
    assert torch.equal(d.log_prob_between(2.0, 2.0), d.log_prob(2.0))
    assert d.log_prob_between(1e4, np.inf).isfinite().all()
    assert d.log_prob_between(3.0, 1.0).isneginf().all()
    assert d.log_prob_between(np.nan, 1.0).isnan().all()


def test_rounded_values_get_no_spikes():
    d = TreeFlow().fit(faithful[["eruptions"]], faithful.waiting)({"eruptions": 4.5})
    assert d.log_prob(d.mode).exp() < 0.12  # waits are whole minutes, with a spread of six


def test_float32_targets_can_lie_on_a_bound_that_float32_rounds():
    y = Y_NEW[:200].clip(0.1, 0.3).astype(np.float32)
    d = quick(support=constraints.interval(0.1, 0.3), max_steps=200).fit(X_NEW[:200], y)(
        X_NEW[:200]
    )
    assert d.log_prob(y).isfinite().all()
    assert d.log_prob(y.max()).exp().mean().item() == pytest.approx((y == y.max()).mean(), abs=0.1)
