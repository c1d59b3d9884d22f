import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from problems import fitted, quick, shop
from scipy import stats
from sksurv.nonparametric import kaplan_meier_estimator
from torch.distributions import Exponential, MultivariateNormal, Normal

from treeflow_dist import explain, plots

X = torch.linspace(2, -2, 30).double()


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def test_density_draws_the_pdf_and_keeps_labels_as_text(ax):
    y = pd.Series([0.5], name=r"cost $\nope$")
    assert plots.density(Normal(X[:1], 1), y, labels=[r"_from $1 to $\2"], ax=ax) is ax
    curve, observed = ax.lines
    np.testing.assert_allclose(curve.get_ydata(), stats.norm(2).pdf(curve.get_xdata()))
    assert observed.get_xdata()[0] == 0.5
    assert len(ax.get_legend().get_texts()) == 1


def test_fan_sorts_the_rows(ax):
    plots.fan(X, Normal(3 * X, 1), ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[X.flip(0), 3 * X.flip(0)], atol=1e-9)
    with pytest.raises(ValueError, match=r"\(5,\).*\(30,\)"):
        plots.fan(X[:5], Normal(X, 1), ax=ax)


def test_heatmap_peaks_follow_the_mean(ax):
    mesh = plots.heatmap(X, Normal(X, 0.2), ax=ax).collections[0]
    peaks = mesh.get_coordinates()[mesh.get_array().argmax(0), 0, 1]
    np.testing.assert_allclose(peaks, X.flip(0), atol=0.03)


def test_calibration_plots_show_a_forecast_that_is_too_narrow(ax):
    y = np.random.default_rng(0).normal(0, 2, 2000)
    plots.pit_histogram(Normal(0.0, 1.0), y, ax=ax)
    band, first_bar = ax.patches[:2]
    assert band.get_y() < 1 < band.get_y() + band.get_height() < first_bar.get_height()
    curve = plots.reliability(Normal(0.0, 1.0), y, ax=ax).lines[-1].get_xydata()[1:-1]
    np.testing.assert_allclose(
        curve[:, 1], stats.norm.cdf(stats.norm.ppf(curve[:, 0]) / 2), atol=0.03
    )


@pytest.mark.parametrize("sampled", [False, True])
def test_joint_density_outlines_the_central_half(ax, sampled):
    torch.manual_seed(0)
    d = MultivariateNormal(torch.zeros(2), torch.eye(2))
    contours = plots.joint_density(d.sample((1000,)) if sampled else d, [0, 0], ax=ax).collections[
        0
    ]
    radius = np.linalg.norm(contours.get_paths()[-1].vertices, axis=1).mean()
    assert radius == pytest.approx(stats.rayleigh.median(), abs=0.1)


def test_calibration_plots_allow_for_censoring(ax):
    life = np.random.default_rng(0).exponential(1, 4000)
    y, upper = life.clip(max=1), np.where(life > 1, np.inf, life)
    plots.pit_histogram(Exponential(1.0), y, y_upper=upper, ax=ax)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches[1:]], 1, atol=0.15)
    curve = plots.reliability(Exponential(1.0), y, y_upper=upper, ax=ax).lines[-1]
    np.testing.assert_allclose(curve.get_ydata(), curve.get_xdata(), atol=0.03)


def test_density_hatches_a_censored_interval(ax):
    hatched = plots.density(Normal(0.0, 1.0), [1.0], y_upper=[np.inf], ax=ax).collections[-1]
    x = hatched.get_paths()[0].vertices[:, 0]
    assert 1 <= x.min() < 1.05 < 3 < x.max()


def test_density_draws_a_point_mass_as_a_stem_and_not_in_the_curve(ax):
    model, rows = fitted("tied")
    d = model(rows[:1])
    curve, stem = plots.density(d, ax=ax).lines
    mass = d.log_prob(0.0).exp().item()
    np.testing.assert_allclose(stem.get_xydata(), [[0, mass]])
    area = np.trapezoid(curve.get_ydata(), curve.get_xdata())
    assert area == pytest.approx(1 - mass, abs=0.005)
    assert 0 not in curve.get_xdata()


def test_survival_draws_each_group_beside_kaplan_meier(ax):
    random = np.random.default_rng(0)
    rate, died = np.tile([2.0, 0.5], 50), random.random(100) < 0.7
    y, groups = random.exponential(1 / rate).round(1), np.tile([r"b $\nope$", "_a"], 50)
    upper = np.where(died, y, np.inf)
    plots.survival(Exponential(torch.tensor(rate)), y, y_upper=upper, groups=groups, ax=ax)
    observed, predicted = (line.get_xydata() for line in ax.lines[:2])  # "_a" sorts first
    np.testing.assert_allclose(observed[1:].T, kaplan_meier_estimator(died[1::2], y[1::2]))
    np.testing.assert_allclose(predicted[:, 1], np.exp(-0.5 * predicted[:, 0]))
    assert len(ax.get_legend().get_texts()) == 4
    with pytest.raises(ValueError, match="on the right only"):
        plots.survival(Exponential(1.0), y, y_upper=y + 1, ax=ax)


def test_fan_along_draws_numbers_times_and_categories(ax):
    rows, y = shop(200)
    rows["town"] = rows.town.replace("Lima", r"$\nope$")
    model = quick().fit(rows, y)
    for column, step in {"size": 1, "day": 1, "town": 3}.items():
        ax.clear()
        median = plots.fan_along(model, rows, column, ax=ax).lines[0].get_ydata()
        np.testing.assert_allclose(
            median[::step], explain.quantiles_along(model, rows, column)[0.5], atol=1e-5
        )
        ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()][1:] == ["New York", "Oslo"]


def test_history_marks_the_best_step(ax):
    plots.history({"step": [1, 2, 3], "train": [3, 2, 1], "validation": [3, 1, 2]}, ax=ax)
    assert ax.lines[-1].get_xdata()[0] == 2
