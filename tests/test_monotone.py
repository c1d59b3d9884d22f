"""Monotone constraints hold exactly, and cost little where they are true."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import quick
from scipy import special
from torch.distributions import constraints
from torch.testing import assert_close

from treeflow_dist import TreeFlow

COUNTS = constraints.nonnegative_integer
UNIT = constraints.interval(0, 1)
TARGETS = {
    "real": (constraints.real, lambda at, r: r.normal(at, 0.5)),
    "skewed": (constraints.real, lambda at, r: r.lognormal(at, 0.5)),
    "tied": (constraints.real, lambda at, r: r.normal(at + 3) * (r.random(len(at)) < 0.7)),
    "positive": (constraints.positive, lambda at, r: r.exponential(np.exp(at))),
    "zeros": (constraints.nonnegative, lambda at, r: r.normal(at).clip(0)),
    "share": (UNIT, lambda at, r: special.expit(r.normal(at))),
    "clipped": (UNIT, lambda at, r: r.normal(0.5 + at / 4, 0.3).clip(0, 1)),
    "counts": (COUNTS, lambda at, r: r.poisson(np.exp(r.normal(2 + 1.5 * at, 0.3)))),
    "tight": (COUNTS, lambda at, r: r.binomial(30, special.expit(2 + at / 3))),
    "ratings": (
        constraints.integer_interval(1, 5),
        lambda at, r: 1 + r.binomial(4, special.expit(at)),
    ),
    "two targets": (constraints.real, lambda at, r: r.normal(at[:, None] * [1, 2])),
}
SIGNS = {"up": 1, "down": -1}
LEVELS = [0.001, 0.05, 0.3, 0.5, 0.7, 0.95, 0.999]


def table(rows, random):
    X = pd.DataFrame(random.uniform(-1, 1, (rows, 3)), columns=["up", "down", "free"])
    return X.assign(town=random.choice(["Oslo", "Lima"], rows))


@cache
def constrained(kind):
    """A model of a truth that interacts, and that breaks the constraints in places."""
    random = np.random.default_rng(0)
    X = table(500, random)
    rise = X.up + 0.3 * np.sin(8 * X.up)
    at = rise * (1 + X.free + (X.town == "Oslo")) / 1.5 - X.down**3 + X.free / 2
    support, draw = TARGETS[kind]
    y = draw(at.to_numpy(), random)
    return quick(support=support, max_steps=30).fit(X, y, monotone=SIGNS, cv=3), X, y


NUMBERS = st.floats(-1.2, 1.2) | st.floats(-1e9, 1e9)
EDITS = st.fixed_dictionaries(
    {},
    optional={
        "up": NUMBERS | st.just(np.nan),
        "down": NUMBERS | st.just(np.nan),
        "free": NUMBERS | st.just(np.nan),
        "town": st.sampled_from(["Oslo", "Lima", "Pune", None]),
    },
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", TARGETS)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 499), EDITS, st.sampled_from(list(SIGNS)), st.lists(NUMBERS, max_size=4))
def test_no_row_has_a_violation(kind, row, edits, column, values):
    model, X, _ = constrained(kind)
    # The row's own value is among them, so that a fitted row meets its edited twins.
    path = np.sort([X[column][row], *values, *np.linspace(-1, 1, 9)])[:: SIGNS[column]]
    d = model(X.iloc[[row] * len(path)].assign(**edits | {column: path.copy()}))
    summaries = torch.cat([d.quantiles(LEVELS), d.mean[None]])
    rounding = 1e-6 * (1 + summaries[:, 1:].abs())
    assert (summaries.diff(dim=1) >= -rounding).all()


@pytest.mark.parametrize("kind", TARGETS)
def test_both_columns_act_and_survive_saving(kind, tmp_path):
    model, X, y = constrained(kind)
    ends = pd.DataFrame({"up": [-1, 1, 1], "down": [1, 1, -1], "free": 0.5, "town": "Oslo"})
    assert (model(ends).mean.diff(dim=0) > 0.05).all()
    model.save(tmp_path / "model")
    assert_close(TreeFlow.load(tmp_path / "model")(X).log_prob(y), model(X).log_prob(y))


@pytest.mark.parametrize("kind", ["zeros", "clipped"])
def test_masses_that_follow_a_column_leave_a_proper_law(kind):
    model, X, _ = constrained(kind)
    d = model(X[:5].assign(up=np.linspace(-1, 1, 5), down=0, free=0.5, town="Oslo")).shift(0.2)
    zero = d.log_prob(0.0).exp()
    assert zero[0] > 3 * zero[-1]
    assert_close(d.cdf(0.0), zero)
    grid = torch.linspace(1e-9, 0.8, 2001).double()[:, None]
    inside = torch.trapezoid(d.log_prob(grid).exp(), grid, dim=0)
    assert_close(d.cdf(0.8), zero + inside, atol=1e-4, rtol=0)
    assert_close(d.log_prob_between(0.0, 0.8).exp(), d.cdf(0.8))
    assert_close(d.log_prob_between(0.8, np.inf).exp(), d.sf(0.8))
    assert_close(d.sf(0.8), 1 - d.cdf(0.8))
    assert_close(d.icdf(d.cdf(0.4)), torch.full((5,), 0.4).double(), atol=1e-5, rtol=0)
    torch.manual_seed(0)
    draws = d.sample((20_000,))
    assert_close((draws == 0).double().mean(0), zero, atol=0.012, rtol=0)
    assert_close(draws.mean(0), d.mean, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("support", "draw"),
    [
        (constraints.real, lambda a, b, r: r.gamma(4, np.exp(a + b))),
        (constraints.real, lambda a, b, r: r.normal(2 * a * (1 + b), 0.5)),
        (
            constraints.nonnegative,
            lambda a, b, r: r.gamma(2, np.exp(b)) * (r.logistic(size=len(a)) < 3 * a),
        ),
    ],
    ids=["multiplies", "interacts", "sets the chance of zero"],
)
def test_a_true_constraint_costs_under_two_percent(support, draw):
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (3500, 2))
    y = draw(*X.T, random)
    free, bound = (
        quick(support=support, max_steps=100).fit(X[:1500], y[:1500], monotone=signs, cv=3)
        for signs in (None, {0: 1})
    )
    assert bound(X[1500:]).crps(y[1500:]).mean() < 1.02 * free(X[1500:]).crps(y[1500:]).mean()


def test_a_time_column_can_be_constrained():
    random = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=400)
    y = np.arange(400) / 100 + (days.weekday > 4) + random.normal(0, 0.3, 400)
    X = pd.DataFrame({"day": days})
    means = quick().fit(X, y, monotone={"day": 1})(X).mean
    assert means.diff().min() > -1e-6
    assert means[-1] - means[0] == pytest.approx(4, abs=0.5)


@pytest.mark.parametrize(
    ("monotone", "message"),
    [
        ({"height": 1}, "'height', which is not a column"),
        ({"up": 2}, "use 1 to rise"),
        ({"town": 1}, "'town', which does not hold numbers"),
        ({"one": 1}, "'one', which is unused"),
    ],
)
def test_bad_constraints_are_refused(monotone, message):
    X = table(50, np.random.default_rng(0)).assign(one=1.0)
    with pytest.raises(ValueError, match=message):
        quick().fit(X, X.up, monotone=monotone)


def test_one_zero_does_not_make_zeros_likely():
    random = np.random.default_rng(0)
    X = random.uniform(-1, 1, (400, 2))
    y = random.lognormal(X[:, 0], 0.3) * (X[:, 0] > X[:, 0].min())
    model = quick(support=constraints.nonnegative).fit(X, y, monotone={0: 1})
    assert model(X).cdf(0.0).max() < 0.2
