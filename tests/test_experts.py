"""The experts and their blend: precise, robust, honest by fold, and free of the fitted rows."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from problems import shop, sloped
from scipy import stats
from scipy.optimize import minimize
from scipy.spatial import KDTree
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import TimeSeriesSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import ExtraTreeRegressor
from tqdm import tqdm

from treeflow_dist import CatBoostFeaturizer, NeuroTreeFeaturizer, TreeFlow, TreeFlowRegressor
from treeflow_dist.data.folds import make_folds
from treeflow_dist.data.frames import read_frame
from treeflow_dist.data.schema import Schema
from treeflow_dist.experts import blend, covariance, linear, posterior
from treeflow_dist.experts.boosted_trees import BoostedTrees
from treeflow_dist.experts.inputs import Encoding, Inputs
from treeflow_dist.experts.kernel import Kernel, KernelSettings
from treeflow_dist.experts.neighbours import Neighbours
from treeflow_dist.experts.regressor import Regressor
from treeflow_dist.features import Examples
from treeflow_dist.numerics.robust import robust_scale

TREES_ONLY = {"trees": 0, "smooth": False, "kernel": False}
SHORT = KernelSettings(steps=25, batch=100, cell_rows=300, centres=300)


class With(CatBoostFeaturizer):
    def __init__(self, *chosen):
        super().__init__(trees=0)
        self.chosen = chosen

    def new_experts(self):
        return list(self.chosen)


def examples_of(X, y, weight=None, high=None, cv=None):
    y = y.reshape(len(y), -1)
    frame = read_frame(X)
    weight = np.ones(len(y)) if weight is None else weight / weight.mean()
    return Examples(
        table=Schema.infer(frame, None).encode(frame),
        y=y,
        low=y,
        high=y if high is None else high[:, None],
        weight=weight,
        folds=make_folds(X, frame, y, None, cv, 0),
        members=5,
        seed=0,
        device=torch.device("cpu"),
        progress=tqdm(disable=True),
    )


def anchors(featurizer, X, y, new, **options):
    """The anchors of new rows, and the out-of-fold ones of the fitted rows."""
    torch.manual_seed(0)
    examples = examples_of(X, y, **options)
    featurizer.fit(examples)
    table = examples.table.schema.encode(read_frame(new))
    both = (featurizer(table), featurizer(examples.table, examples.folds.tested))
    return [each.anchors[..., : examples.y.shape[1]].mean(1).squeeze(1).numpy() for each in both]


def normals(rows, seed=0):
    """Fitted rows, new rows, noise, and a uniform number for each fitted row."""
    random = np.random.default_rng(seed)
    return *random.normal(size=(2, rows, 3)), random.normal(size=rows), random.random(rows)


def rms(errors):
    return np.sqrt(np.mean(errors**2))


SUBGROUPS = {
    "threshold": lambda X, share: X[:, 1] > stats.norm.isf(share),
    "corner": lambda X, share: (X[:, 1:] > stats.norm.isf(share**0.5)).all(1),
}


@pytest.mark.parametrize("shape", [*SUBGROUPS, "flag"])
@pytest.mark.parametrize(("share", "size"), [(0.01, 1000), (0.03, -12), (0.15, 1e5)])
def test_a_jump_leaves_the_anchor_precise_on_both_sides(shape, share, size):
    X, new, e, _ = normals(2000)
    inside, new_inside = (SUBGROUPS.get(shape, SUBGROUPS["threshold"])(x, share) for x in (X, new))
    if shape == "flag":
        X[:, 1] = inside
        new[:, 1] = new_inside
    y = X[:, 0] + e + size * inside
    scale = robust_scale(y)
    found = anchors(CatBoostFeaturizer(**TREES_ONLY), X, y / scale, new)[0] * scale
    errors = np.abs(found - new[:, 0] - size * new_inside)
    assert np.median(errors[new_inside]) < 0.8
    assert np.median(errors[~new_inside]) < 0.2


@pytest.mark.parametrize(
    "name", ["linear", "stairs", "gapped", "steep", "saturating", "binary", "mixture"]
)
def test_other_wide_gaps_are_no_jumps(name):
    X, new, e, u = normals(2000)
    X[:, 2] += 10 * (X[:, 2] > 1.5)
    y = {
        "stairs": np.floor(20 * stats.norm.cdf(X[:, 1] + X[:, 0] / 30)) / 6 + 3.3 * (X[:, 0] > 0),
        "gapped": X[:, 2] + e / 10,
        "linear": X[:, 0] + e - 1e6 * (u < 0.003),
        "steep": np.exp(X[:, 0]) + e / 100,
        "saturating": np.tanh(5 * (X[:, 0] + X[:, 1])) + e / 100,
        "binary": (X[:, 0] + e / 5 > 0) * 1.0,
        "mixture": e + 100 * (u < 0.08),
    }[name]
    featurizer = With()
    anchors(featurizer, X, y, new)
    assert featurizer.blend.link.jumps == [None]


@pytest.mark.parametrize(
    ("share", "size", "weight"), [(0.01, 100, 1), (0.003, -1e6, 1), (0.2, 1e6, 1e-9)]
)
def test_outliers_do_not_disturb_the_anchor(share, size, weight):
    X, new, e, u = normals(2000)
    y = X[:, 0] + e + size * (u < share)
    featurizer = With(BoostedTrees(), Kernel())
    found, _ = anchors(featurizer, X, y, new, weight=np.where(u < share, weight, 1))
    assert rms(found - new[:, 0]) < 0.12


def test_anchors_stay_near_the_targets_seen():
    X, new, e, _ = normals(500)
    y = np.exp(2 * X[:, 0] + e / 10)
    found, _ = anchors(With(Regressor(LinearRegression(), "line")), X, y, 100 * new)
    assert -0.2 * y.max() < found.min() < found.max() < 1.2 * y.max()


def test_anchors_of_many_noisy_targets_are_not_shrunk():
    X, new, *_ = normals(2000)
    y = 0.9 * X[:, :2].sum(1, keepdims=True) + np.random.default_rng(1).normal(size=(2000, 20))
    found, _ = anchors(With(BoostedTrees(), Kernel(SHORT)), X, y / y.std(), new)
    slopes = np.polyfit(0.9 * new[:, :2].sum(1), found * y.std(), 1)[0]
    np.testing.assert_allclose(slopes, 1, atol=0.1)


def test_heavy_censoring_leaves_the_anchor_above_the_bound():
    X, new, e, _ = normals(2000)
    y = X[:, 0] + e
    bound = np.quantile(y, 0.1)
    high = np.where(y > bound, np.inf, y)
    found, _ = anchors(CatBoostFeaturizer(**TREES_ONLY), X, y.clip(max=bound), new, high=high)
    assert bound + 1 < found.mean() < 1
    assert np.polyfit(new[:, 0], found, 1)[0] > 0.5


def test_few_rows_do_not_flatter_the_out_of_fold_errors():
    gains = []
    for seed in range(12):
        X, new, e, _ = normals(20, seed)
        _, held_out = anchors(With(BoostedTrees(), Kernel(SHORT)), X, e, new)
        gains.append(np.mean(e**2) - np.mean((e - held_out) ** 2))
    assert np.mean(gains) < 0  # nothing can predict noise better than its mean does


@pytest.mark.parametrize(
    "make",
    [
        lambda: Kernel(SHORT),
        lambda: Kernel(replace(SHORT, keep_rows=True)),
        Neighbours,
        lambda: Regressor(KNeighborsRegressor(), "nearest"),
    ],
)
def test_a_fold_learns_nothing_from_rows_that_it_may_not_see(make):
    X, y, _ = sloped(120)
    examples = examples_of(X, y, cv=TimeSeriesSplit(3, gap=10))
    inputs = Inputs(examples.table, Encoding.infer(examples).gated(np.ones(3) / 3))
    folds = examples.folds

    def first_fold(y):
        torch.manual_seed(0)
        expert = make()
        assert expert.fit(replace(examples, y=y), inputs)
        return expert.predict(inputs, folds.tested).location[folds.tested == 0]

    withheld = ~folds.trains[:, :1]
    np.testing.assert_allclose(first_fold(examples.y + withheld), first_fold(examples.y), atol=1e-6)


def test_the_blend_finds_the_best_convex_weights():
    random = np.random.default_rng(0)
    errors = random.choice([-1, 1], (3, 20_000, 1)) * np.array([1, 2, 0])[:, None, None]
    errors[2] = 3 * errors[0]

    def huber(weights):
        left = np.abs(weights @ errors[..., 0])
        return np.where(left < knee, left**2 / 2, knee * (left - knee / 2)).mean()

    found = blend._best_weights(errors, np.ones(20_000))[:, 0]
    knee = np.abs(found @ errors[..., 0]).mean()
    best = minimize(
        huber,
        np.ones(3) / 3,
        bounds=[(0, 1)] * 3,
        constraints={"type": "eq", "fun": lambda weights: weights.sum() - 1},
    )
    np.testing.assert_allclose(found, best.x, atol=0.03)


def test_the_line_is_scikit_learns_ridge_on_each_folds_rows():
    X, _, e, _ = normals(300)
    examples = examples_of(X, X[:, 0] - X[:, 1] + e, weight=np.linspace(0, 2, 300))
    inputs = Inputs(examples.table, Encoding.infer(examples))
    expert = linear.Linear()
    assert expert.fit(examples, inputs)
    found = expert.predict(inputs, examples.folds.tested).location[:, 0]
    for trains, tests in zip(examples.folds.trains.T, examples.folds.tests.T, strict=True):
        ridge = Ridge(linear.PENALTY)
        ridge.fit(inputs.numbers[trains], examples.y[trains, 0], examples.weight[trains])
        np.testing.assert_allclose(found[tests, 0], ridge.predict(inputs.numbers[tests]), atol=1e-4)


def some_covariance():
    torch.manual_seed(0)
    fields = (torch.rand(3), torch.rand(3, 3), torch.randn(3, 2), torch.tensor([0.7, 0.2, 0.1]))
    return covariance.Covariance(*(each.double() for each in fields))


def scikit_matrix(points):
    smooth, rough, straight = (each.numpy() for each in points)
    matern = 0.7 * kernels.Matern(5**0.5, nu=2.5)(smooth)
    exponential = 0.2 * kernels.Matern(1, nu=0.5)(rough).clip(max=np.exp(-covariance.BLUR))
    return matern + exponential + kernels.DotProduct()(straight)


def test_the_kernel_solvers_give_a_gaussian_process_mean():
    k = some_covariance()
    points = k.points(torch.randn(40, 2, 3).double())
    y = torch.randn(40, 1).double()
    matrix = scikit_matrix(points)
    weights = np.array([[0.0] * 10 + [0.5] * 15 + [2.0] * 15])
    lookup = kernels.PairwiseKernel(metric=lambda a, b, gamma: matrix[int(a[0]), int(b[0])])
    rows = np.arange(40.0)[:, None]
    process = GaussianProcessRegressor(lookup, alpha=0.1 / weights[0, 10:], optimizer=None)
    expected = process.fit(rows[10:], y[10:]).predict(rows)
    exact = posterior.solve(k, points, y, weights)
    interpolated = posterior.interpolate(
        k, points, k(points, points) @ exact, torch.ones(1, 40) > 0
    )
    on_rows = posterior.solve_sparse(k, points, y, weights, points, torch.ones(1, 40) > 0)
    for coefficients in (exact, interpolated, on_rows):
        np.testing.assert_allclose(k(points, points) @ coefficients[0, :, 0], expected, atol=1e-4)


def test_few_centres_give_the_fitc_mean():
    k = some_covariance()
    points = k.points(torch.randn(40, 2, 3).double())
    y = torch.randn(30, 1).double()
    matrix = scikit_matrix(points)
    projected = matrix[:, :10] @ np.linalg.solve(matrix[:10, :10], matrix[:10, 10:])
    noise = np.diag(np.diag(matrix[10:, 10:] - projected[10:]) + 0.1)
    expected = projected @ np.linalg.solve(projected[10:] + noise, y.numpy())
    centres, rows = points.take(slice(10)), points.take(slice(10, None))
    found = posterior.solve_sparse(k, rows, y, np.ones((1, 30)), centres, torch.ones(1, 10) > 0)
    np.testing.assert_allclose(k(points, centres) @ found[0], expected, atol=1e-3)


@pytest.mark.parametrize(("noise", "centres"), [(1, 20), (0, 300)])
def test_the_kernel_keeps_few_centres_only_where_noise_hides_the_difference(noise, centres):
    random = np.random.default_rng(0)
    X, new = random.uniform(-2, 2, (2, 1500, 2))
    y = np.sin(X).prod(1) + noise * random.normal(size=1500)
    expert = Kernel(replace(SHORT, exact_rows=500, cell_rows=200, sparse_centres=20))
    anchors(With(expert), X, y, new)
    assert expert.regressions[0].centres.shape[1] == centres


def test_the_written_out_gradient_is_the_marginal_likelihood_s():
    fields = [each[None].requires_grad_() for each in vars(some_covariance()).values()]
    x = torch.randn(1, 30, 2, 3).double()
    y = torch.randn(1, 30, 1).double() / 10  # no residual is large enough to be discounted
    k = covariance.Covariance(*fields)
    loss = covariance._surrogate_loss(k, k.points(x), y, torch.ones(1, 30, dtype=bool))
    found = torch.autograd.grad(loss.sum(), fields)

    smooth, rough, straight = k.points(x).take(0)
    r, s = (
        torch.cdist(each, each, compute_mode="donot_use_mm_for_euclid_dist")
        for each in (smooth, rough)
    )
    a, b, noise = k.variances[0]
    matern = (1 + r + r**2 / 3) * (-r).exp()
    matrix = a * matern + b * (-s.clamp(min=covariance.BLUR)).exp() + straight @ straight.T + 1
    law = torch.distributions.MultivariateNormal(0 * y[0, :, 0], matrix + noise * torch.eye(30))
    expected = torch.autograd.grad(-law.log_prob(y[0, :, 0]), fields)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("keep_rows", [False, True])
def test_the_kernel_follows_a_smooth_function_across_cells(keep_rows):
    X, new = np.random.default_rng(0).uniform(-2, 2, (2, 1500, 2))
    expert = Kernel(replace(SHORT, keep_rows=keep_rows, exact_rows=500, cell_rows=200))
    found, held_out = anchors(With(expert), X, np.sin(2 * X).prod(1), new)
    assert len(expert.regressions[0].means) > 4
    assert rms(found - np.sin(2 * new).prod(1)) < 0.02
    assert rms(held_out - np.sin(2 * X).prod(1)) < 0.02


@pytest.mark.parametrize("keep_rows", [False, True])
def test_the_kernel_survives_equal_rows_without_noise(keep_rows):
    random = np.random.default_rng(0)
    X = random.integers(4, size=(400, 2))
    y = random.normal(size=(4, 4))[X[:, 0], X[:, 1]]
    examples = examples_of(X, y + random.normal(0, 1e-9, 400))
    inputs = Inputs(examples.table, Encoding.infer(examples).gated(np.ones(2) / 2))
    expert = Kernel(KernelSettings(keep_rows=keep_rows, batch=100))
    expert.fit(examples, inputs)
    assert rms(expert.predict(inputs).location[:, 0, 0] - y) < 0.01


@pytest.mark.parametrize("neighbours", [False, True])
def test_only_a_model_with_neighbours_holds_fitted_rows(neighbours, tmp_path):
    X, y, _ = sloped(150)
    featurizer = CatBoostFeaturizer(smooth=False, neighbours=neighbours)
    model = TreeFlow(featurizer, max_steps=1).fit(X, y)
    model.save(tmp_path / "model")
    assert torch.equal(TreeFlow.load(tmp_path / "model")(X + 0.1).mean, model(X + 0.1).mean)

    arrays = safetensors.numpy.load_file(tmp_path / "model").values()
    numbers = np.concatenate([each.ravel() for each in arrays if each.dtype.kind == "f"])
    numbers = numbers[np.isfinite(numbers)]
    runs = KDTree(np.lib.stride_tricks.sliding_window_view(numbers, 3))
    columns = model.featurize(X).columns.numpy()
    assert (runs.query(columns)[0] < 1e-5).mean() == neighbours
    assert (runs.query(X)[0] > 1e-5).all()
    # However the targets were scaled, an array of them would be ordered as they are.
    per_row = [each.ravel() for each in arrays if each.size == len(y) and each.dtype.kind == "f"]
    assert neighbours or not any(abs(stats.spearmanr(each, y)[0]) > 0.5 for each in per_row)


def test_a_regressor_joins_the_blend_and_a_useless_one_costs_nothing():
    X, y = shop(600)
    y = np.stack([y, -y], 1) - [3, -3]
    useless = [DummyRegressor(), ExtraTreeRegressor(max_depth=1)]
    errors = []
    for experts in ([], useless, [Ridge()]):
        featurizer = CatBoostFeaturizer(**TREES_ONLY, experts=experts)
        errors.append(rms(anchors(featurizer, X, y, X)[1] - y))
    assert errors[1] < 1.005 * errors[0]
    assert errors[2] < 0.99 * errors[0]
    assert not hasattr(experts[0], "coef_")


@pytest.mark.parametrize("regressor", [Ridge(), KNeighborsRegressor(20)])
def test_a_regressor_obeys_weights_whether_it_takes_them_or_not(regressor):
    X, new, _, u = normals(1000)
    y = np.where(u < 0.5, X[:, 0], -X[:, 0])
    found, _ = anchors(With(Regressor(regressor, "")), X, y, new, weight=np.where(u < 0.5, 1, 1e-6))
    assert np.polyfit(new[:, 0], found, 1)[0] > 0.7


def test_a_model_with_regressors_is_pickled_and_not_saved(tmp_path):
    X, y = shop(100)
    featurizer = CatBoostFeaturizer(**TREES_ONLY, experts=[Ridge()])
    estimator = clone(TreeFlowRegressor(featurizer, max_steps=1)).fit(X, y)
    model = TreeFlow(featurizer, max_steps=1).fit(X, y)
    with pytest.raises(ValueError, match="pickle"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    for again in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert torch.equal(again(X).mean, model(X).mean)
    assert (pickle.loads(pickle.dumps(estimator)).predict(X) == estimator.predict(X)).all()


@pytest.mark.parametrize("experts", [Ridge(), [Ridge], [LogisticRegression()], ["ridge"]])
def test_experts_must_be_regressors(experts):
    with pytest.raises(TypeError, match="scikit-learn regressor"):
        CatBoostFeaturizer(experts=experts)


@pytest.mark.parametrize(
    "featurizer",
    [
        CatBoostFeaturizer(trees=np.int64(3), depth=np.int32(2), anchors=np.False_),
        NeuroTreeFeaturizer(trees=np.int64(2), depth=np.int8(2), width=np.int64(2)),
    ],
)
def test_numpy_options_are_saved(featurizer, tmp_path):
    X, y, _ = sloped(50)
    TreeFlow(featurizer, max_steps=1).fit(X, y).save(tmp_path / "model")
    assert TreeFlow.load(tmp_path / "model").featurizer.options() == featurizer.options()
