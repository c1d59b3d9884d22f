import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import zuko
from catboost import CatBoostRegressor
from problems import covered, fitted, four_shapes, nll, quick, shop, sloped, sloped_model
from scipy import stats
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit
from torch.distributions import constraints
from torch.testing import assert_close

from treeflow_dist import (
    CatBoostFeaturizer,
    ContextNet,
    ExactFlow,
    Features,
    Featurizer,
    Recipe,
    TreeFlow,
)
from treeflow_dist.features import Sizes

X, Y, _ = sloped(200)
X_NEW, Y_NEW, TRUTH = sloped(3000, seed=1)


def test_the_seed_fixes_the_model():
    first, again, other = (
        TreeFlow(seed=seed, max_steps=20).fit(X, Y)(X).mean for seed in (1, 1, 2)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_fitted_model_is_frozen_and_its_arguments_are_untouched():
    featurizer = CatBoostFeaturizer(smooth=False)
    model = quick(featurizer=featurizer).fit(X, Y)
    assert not any(module.training for module in model.modules())
    assert not any(weight.requires_grad for weight in model.parameters())
    assert featurizer.forest is None


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-8), (1e9, 1)])
def test_results_follow_the_units_of_y(shift, scale):
    plain, moved = quick().fit(X, Y)(X), quick().fit(X, shift + scale * Y).float()(X)
    assert_close((moved.mean - shift) / scale, plain.mean, atol=0.01, rtol=0)
    assert_close(
        moved.log_prob(shift + scale * Y) + np.log(scale), plain.log_prob(Y), atol=0.03, rtol=0
    )


def test_results_have_ys_precision():
    assert quick().fit(X, Y.astype("f"))(X).mean.dtype == torch.float32
    assert quick().fit(X.astype("f"), Y[:, None])(X).sample().dtype == torch.float64


def test_early_stopping_keeps_the_best_weights():
    model = quick(flow=zuko.flows.MAF, max_steps=400, recipe=Recipe(calibrate=False))
    model.fit(X, Y, validation=(X_NEW, Y_NEW))
    losses = model.history["validation"]
    assert model.history["step"][-1] < 400
    assert nll(model, X_NEW, Y_NEW) == pytest.approx(min(losses), abs=1e-4)
    assert losses[-1] > min(losses) + 1e-3


def test_validation_takes_the_per_row_keywords():
    held_out = {"X": X_NEW, "y": Y_NEW, "sample_weight": X_NEW[:, 2] > 0}
    model = quick(flow=zuko.flows.MAF, recipe=Recipe(calibrate=False)).fit(
        X, Y, validation=held_out
    )
    kept = X_NEW[:, 2] > 0
    assert nll(model, X_NEW[kept], Y_NEW[kept]) == pytest.approx(
        min(model.history["validation"]), abs=1e-4
    )


def test_weights_tilt_the_distribution():
    random = np.random.default_rng(0)
    high = random.random(1500) < 0.5
    model = TreeFlow().fit(
        random.random((1500, 1)), random.normal(6.0 * high), sample_weight=1 + 3 * high
    )
    assert model(X_NEW[:200, :1] ** 2).cdf(3.0).mean().item() == pytest.approx(0.2, abs=0.04)


def test_intervals_cover_unseen_groups():
    def clinics(count, seed):
        random = np.random.default_rng(seed)
        group = np.arange(count).repeat(8)
        table = pd.DataFrame(
            {
                "trait": random.normal(size=count)[group],
                "x": random.normal(size=len(group)),
                "clinic": [f"c{seed}-{g}" for g in group],
            }
        )
        return table, random.normal(table.x + random.normal(size=count)[group], 0.3)

    table, y = clinics(300, 0)
    model = TreeFlow().fit(table, y, groups=table.clinic)
    table, y = clinics(600, 1)
    assert 0.86 <= covered(model(table), y) <= 0.94


@pytest.mark.parametrize(
    "rows", [np.tile(np.arange(600), 2), np.random.default_rng(0).integers(600, size=600)]
)
def test_copied_rows_do_not_narrow_the_intervals(rows):
    (X, y, _), (X_new, y_new, _) = sloped(600), sloped(2000, seed=1)
    assert 0.86 <= covered(TreeFlow().fit(X[rows], y[rows])(X_new), y_new) <= 0.95


def test_time_series_folds_follow_a_level_shift():
    random = np.random.default_rng(0)
    table = np.c_[np.arange(2000), random.normal(size=2000)]
    y = random.normal(table[:, 1] + 3 * (table[:, 0] > 900), 0.5)
    model = TreeFlow().fit(table[:1500], y[:1500], cv=TimeSeriesSplit(4))
    assert np.abs(model(table[1500:]).icdf(0.5).numpy() - y[1500:]).mean() < 0.7
    assert covered(model(table[1500:]), y[1500:]) > 0.85
    assert model.featurize(table[:1500], cross_fitted=True).anchors.isfinite().all()


def test_members_lead_the_batch_shape():
    model = sloped_model()
    members = model.members(X_NEW[:200])
    assert members.batch_shape == (5, 200)
    assert members.mean.std(0).min() > 0
    assert_close(members.mean.mean(0), model(X_NEW[:200]).mean, atol=0.03, rtol=0)


def test_wrapping_a_catboost_model_takes_its_leaves_only(tmp_path):
    table, y = shop(300)
    table = table.drop(columns="day").fillna({"town": "Lima"})
    own = CatBoostRegressor(
        20, depth=3, cat_features=["town", "code"], allow_writing_files=False, verbose=False
    ).fit(table, y)
    TreeFlow(CatBoostFeaturizer(own), max_steps=100).fit(table, y).save(tmp_path / "model")
    model = TreeFlow.load(tmp_path / "model")
    features = model.featurize(table.assign(town=table.town.str.upper(), code=table.code * 1.0))
    np.testing.assert_array_equal(
        features.leaves - model.featurizer.leaf_offsets[:-1], own.calc_leaf_indexes(table)
    )
    assert not features.anchors.any()
    assert np.corrcoef(model(table).mean, y)[0, 1] > 0.8


def test_training_on_crps():
    X, y, _ = sloped(400)
    model = quick(featurizer=CatBoostFeaturizer(anchors=False), max_steps=100).fit(
        X, y, loss="crps"
    )
    assert min(model.history["validation"]) < model.history["validation"][0] / 2
    assert model(X_NEW).crps(Y_NEW).mean() < 1.3 * TRUTH.std().mean() / np.sqrt(np.pi)


def spoiled(values, value):
    return np.where(np.arange(len(values)) == 7, value, values)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        (r"y has shape \(199,\), but X has 200 rows", {"y": Y[1:]}),
        ("y is nan in row 7", {"y": spoiled(Y, np.nan)}),
        ("y is inf in row 7", {"y": spoiled(Y, np.inf)}),
        ("y is constant", {"y": np.ones(200)}),
        ("y should hold numbers, but 'a'", {"y": ["a"] * 200}),
        (
            "-1.0 in row 7: weights must not be negative",
            {"sample_weight": spoiled(np.ones(200), -1)},
        ),
        ("at least 10 rows", {"X": X[:5], "y": Y[:5]}),
        ("between 1 and 64", {"y": np.zeros((200, 65))}),
        ("groups has 3 values", {"groups": [1, 2, 3]}),
        ("divides a group", {"groups": np.arange(200) % 10, "cv": KFold()}),
        ("at least two splits", {"cv": ShuffleSplit(1)}),
        ("categorical names 'nope'", {"categorical": ["nope"]}),
        ("must not be below y", {"y_upper": Y - 1}),
        ("validation has no rows", {"validation": (X[:0], Y[:0])}),
        ("loss must be one of", {"loss": "mse"}),
        ("2 columns, but the model was fitted on 3", {"validation": (X[:, :2], Y)}),
    ],
)
def test_a_failed_refit_names_the_cause_and_loses_nothing(message, arguments):
    model = copy.deepcopy(fitted("maf")[0])
    before = model(X).mean
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": Y} | arguments)
    assert torch.equal(model(X).mean, before)


def test_an_unfitted_model_says_so(tmp_path):
    for use in (lambda m: m(X), lambda m: m.featurize(X), lambda m: m.save(tmp_path / "model")):
        with pytest.raises(RuntimeError, match="not fitted"):
            use(TreeFlow())


def test_wrong_parts_are_refused():
    with pytest.raises(TypeError, match="class or function"):
        TreeFlow(flow=zuko.flows.CNF(1, 4))
    with pytest.raises(ValueError, match="support must be one of"):
        TreeFlow(support=constraints.simplex)


class Faulty(ContextNet):
    """Does `fault` to its output from the 45th training step on."""

    calls = 0

    def forward(self, *inputs):
        self.calls += self.training
        output = super().forward(*inputs)
        return self.fault(output) if self.training and self.calls >= 45 else output


def test_ctrl_c_leaves_the_best_weights_so_far():
    class Interrupted(Faulty):
        def fault(self, output):
            raise KeyboardInterrupt

    with pytest.warns(UserWarning, match="interrupted"):
        model = quick(context_net=Interrupted, max_steps=500).fit(X, Y)
    assert model.history["step"][-1] == 31  # the last check before the 45th step
    assert nll(model, X_NEW, Y_NEW) < 1.3


@pytest.mark.parametrize("flow", [None, zuko.flows.MAF])
def test_a_loss_that_is_not_finite_raises(flow):
    class Broken(Faulty):
        def fault(self, output):
            return output * torch.nan

    with pytest.raises(FloatingPointError, match="finite"):
        quick(context_net=Broken, flow=flow, max_steps=500).fit(X, Y)


def test_a_diverged_solver_gives_up(monkeypatch):
    model, rows = fitted("cnf")
    model = copy.deepcopy(model)
    next(model.flow.parameters()).fill_(torch.nan)
    monkeypatch.setattr("treeflow_dist.flows.zuko_adapter.MAX_EVALUATIONS", 200)
    with pytest.raises(FloatingPointError, match="gave up"):
        model(rows).log_prob(0.0)


def test_threads_can_share_a_model():
    model = sloped_model()

    def score(start):
        return model(X_NEW[start::8]).crps(Y_NEW[start::8])

    with ThreadPoolExecutor(4) as executor:
        assert_close(list(executor.map(score, range(8))), [score(start) for start in range(8)])


def test_chunks_do_not_change_results(monkeypatch):
    def results():
        d = sloped_model()(X).affine(torch.arange(3.0)[:, None], 2.0)
        return (
            d.log_prob(torch.arange(7.0)[:, None, None]),
            d.crps(Y),
            d.modes(2)[1],
            sloped_model().members(X).mean,
        )

    whole = results()
    for name, size in (
        ("model.pipeline.TABLE_CELLS", 32 * 70),
        ("model.pipeline.NETWORK_ROWS", 30),
        ("distributions.base.CHUNK", 500),
    ):
        monkeypatch.setattr(f"treeflow_dist.{name}", size)
    assert_close(results(), whole, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_the_flow_learns_from_rows_beyond_the_trees_sample():
    model = quick(max_steps=300, recipe=Recipe(tree_rows=100)).fit(*sloped(3000, seed=2)[:2])
    assert nll(model, X_NEW, Y_NEW) < -TRUTH.logpdf(Y_NEW).mean() + 0.1


def test_members_that_cannot_be_averaged_leave_one_to_serve():
    model = quick(
        context_net=partial(ContextNet, twins=False),
        flow=scrambled,
        max_steps=200,
        recipe=Recipe(alignment=0),
    )
    model.fit(*four_shapes(500))
    X, y = four_shapes(1000, seed=1)
    assert nll(model, X, y) < 0.05 - model.members(X).log_prob(y).mean(1).min()
    assert max(model._state.shares) == 1


def scrambled(targets, context, members):
    """A flow whose members each put their stages in another place."""
    flow = ExactFlow(targets, context, members)
    flow.head.bias.data[:, -8:] = 2 * torch.randn(members, 8)
    return flow


class ColumnsOnly(Featurizer):
    """Written from the manual alone: it gives no anchors, and leaves their size at its default."""

    def fit(self, examples):
        return Sizes(columns=examples.table.numbers.shape[1], levels=0)

    def forward(self, table, fold=None):
        none = table.codes[:, :0]
        return Features(table.numbers, none, none, torch.zeros(len(table), 1, 0))


class OneLayer(torch.nn.Module):
    out_features = 32

    def __init__(self, sizes):
        super().__init__()
        self.members = sizes.members
        self.layer = torch.nn.Linear(sizes.columns, self.out_features)

    def forward(self, features, anchors, learned):
        return self.layer(features.columns).tanh().expand(self.members, *features.shape, -1)


@pytest.mark.parametrize(
    "parts",
    [
        {"featurizer": ColumnsOnly()},
        {"context_net": OneLayer},
        {"flow": lambda targets, context: zuko.flows.NSF(targets, context, transforms=1)},
    ],
    ids=lambda parts: next(iter(parts)),
)
def test_a_custom_part_learns_and_reloads(parts, tmp_path):
    model = quick(**parts, max_steps=150).fit(*sloped(600)[:2])
    assert nll(model, X_NEW, Y_NEW) < 0.25 - TRUTH.logpdf(Y_NEW).mean()
    model.save(tmp_path / "model")
    assert torch.equal(TreeFlow.load(tmp_path / "model", **parts)(X).mean, model(X).mean)


def test_a_flow_factory_with_open_keywords_gets_every_member():
    model = quick(flow=lambda *sizes, **options: ExactFlow(*sizes, stages=2, **options)).fit(X, Y)
    assert model.members(X).batch_shape == (5, 200)


def test_a_flow_that_cannot_be_inverted_is_refused():
    with pytest.raises(ValueError, match="cannot be inverted"):
        quick(flow=zuko.flows.NAF).fit(X, Y)


def test_numpy_integers_work_as_options(tmp_path):
    def fit(number):
        parts = {"featurizer": CatBoostFeaturizer(depth=number(3), smooth=False, kernel=False)}
        parts["flow"] = partial(ExactFlow, stages=number(2))
        return TreeFlow(**parts, max_steps=number(5), seed=number(1)).fit(X, Y, cv=number(3))

    fit(np.int64).save(tmp_path / "model")
    assert torch.equal(TreeFlow.load(tmp_path / "model")(X_NEW).mean, fit(int)(X_NEW).mean)


def test_named_targets_and_covariates_are_matched_by_name():
    y = pd.DataFrame({"low": Y, "high": 100 + X[:, 0] - Y})
    context = pd.DataFrame({"dose": X[:, 1] ** 2, "age": 50 * X[:, 2] ** 3})
    turned = {"X": X, "y": y[["high", "low"]], "context": context[["age", "dose"]]}
    straight = {"X": X, "y": y, "context": context}
    model, other = (
        quick().fit(X, y, context=context, validation=each) for each in (straight, turned)
    )
    assert torch.equal(
        model(X, context).log_prob(y), other(X, turned["context"]).log_prob(turned["y"])
    )


@pytest.mark.parametrize("argument", ["y", "sample_weight", "groups", "context", "offset"])
def test_a_reordered_index_is_refused(argument):
    arguments = {"y": Y, argument: pd.Series(1.0 + np.arange(200) % 7)[::-1]}
    with pytest.raises(ValueError, match=f"index of {argument}.*Align"):
        quick().fit(pd.DataFrame(X), **arguments)


def test_common_slips_are_told_what_to_pass():
    d = sloped_model()(X)
    with pytest.raises(ValueError, match=r"one number.*quantiles\(\)"):
        d.interval([0.8, 0.9])
    with pytest.raises(ValueError, match=r"grid\[:, None\]"):
        d.cdf(np.linspace(0, 1, 50))
    for sets in ([(X, Y)], [(X, Y), (X, Y)]):
        with pytest.raises(TypeError, match=r"validation=\(X, y\)"):
            quick().fit(X, Y, validation=sets)


def test_the_survival_function_keeps_its_digits_far_out():
    for name in ("default", "positive", "skewed", "zeros"):
        model, rows = fitted(name)
        d = copy.deepcopy(model).double()(rows)
        far = d.at_scores(torch.tensor(stats.norm.isf(1e-12)))
        np.testing.assert_allclose(d.sf(far), 1e-12, rtol=1e-5)
