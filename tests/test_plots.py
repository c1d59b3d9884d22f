import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal, Normal

from treeflow_dist import plots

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


def test_history_marks_the_best_step(ax):
    plots.history({"step": [1, 2, 3], "train": [3, 2, 1], "validation": [3, 1, 2]}, ax=ax)
    assert ax.lines[-1].get_xdata()[0] == 2
