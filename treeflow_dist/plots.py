"""Plots of any forecast. Each draws on `ax`, by default a new Axes, and returns it.

Forecasts are as in `treeflow_dist.scoring`. This module needs the `plot` extra.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution

from . import scoring
from .marginals import Forecast, Marginals, as_tensor, draw, log_prob, pair

BAND: dict[str, Any] = {"color": "0.88", "linewidth": 0, "zorder": 0}


def density(
    forecast: Forecast, y: Any = None, labels: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """One curve for each row of the forecast, with a dashed line at its observed `y`."""
    ax = _axes(ax, _name(y, "y"), "density")
    if y is not None:
        forecast, y = pair(forecast, y)
    marginals = Marginals.of(forecast)
    low, high = marginals.quantiles([0.001, 0.999])
    if y is not None:
        low, high = low.fmin(y), high.fmax(y)
    # Even steps draw the valleys, and quantiles catch the narrow peaks.
    steps = torch.linspace(-0.05, 1.05, 300).to(low).view(-1, *[1] * low.dim())
    values = (
        torch.cat([low + steps * (high - low), marginals.quantiles(np.linspace(0.005, 0.995, 199))])
        .sort(0)
        .values
    )
    values = values.round() if marginals.discrete else values
    curves = zip(
        *(
            _numpy(each).reshape(len(values), -1).T
            for each in (values, marginals.log_density(values).exp())
        ),
        strict=True,
    )
    lines = []
    for row, (x, height) in enumerate(curves):
        lines += ax.plot(x, height, marker="o" if marginals.discrete else "", markersize=4)
        ax.fill_between(x, height, color=lines[-1].get_color(), alpha=0.12, linewidth=0)
        if y is not None:
            ax.axvline(
                _numpy(y).flat[row], color=lines[-1].get_color(), linestyle="--", linewidth=1
            )
    if marginals.discrete:
        ax.set_ylabel("probability")
    if labels is not None:
        for line, label in zip(lines, labels, strict=True):
            line.set_label(_literal(label))
        ax.legend(frameon=False)
    ax.set_ylim(bottom=0, auto=None)
    return ax


def fan(
    x: Any, forecast: Forecast, levels: Sequence[float] = (0.5, 0.8, 0.95), ax: Axes | None = None
) -> Axes:
    """The median and central intervals along a feature whose value in each row is `x`."""
    ax = _axes(ax, _name(x, "x"), "y")
    marginals = Marginals.of(forecast)
    x, order = _ordered(x, marginals)
    for level in sorted(levels, reverse=True):
        low, high = (_numpy(end)[order] for end in scoring.central_interval(forecast, level))
        ax.fill_between(
            x, low, high, color="C0", alpha=0.55 - 0.42 * level, linewidth=0, label=f"{level:.0%}"
        )
    ax.plot(x, _numpy(marginals.quantiles([0.5]))[0, order], color="C0", label="median")
    ax.legend(frameon=False)
    return ax


def heatmap(x: Any, forecast: Forecast, ax: Axes | None = None) -> Axes:
    """The density along a feature, each column scaled to its own peak. It shows every mode."""
    ax = _axes(ax, _name(x, "x"), "y")
    marginals = Marginals.of(forecast)
    x, order = _ordered(x, marginals)
    low, high = _numpy(marginals.quantiles([0.002, 0.998]))
    edges = np.linspace(low.min(), high.max(), 301)
    if marginals.discrete and high.max() - low.min() < 300:
        edges = np.arange(low.min() - 0.5, high.max() + 1)
    mass = _numpy(marginals.cdf(marginals.like.new_tensor(edges)[:, None]).diff(dim=0))[:, order]
    ax.pcolormesh(
        x, (edges[1:] + edges[:-1]) / 2, mass / mass.max(0), cmap="Blues", vmin=0, rasterized=True
    )
    return ax


def pit_histogram(forecast: Forecast, y: Any, bins: int = 10, ax: Axes | None = None) -> Axes:
    """The PIT's histogram. A calibrated forecast's bars end in the band 95% of the time."""
    ax = _axes(ax, "probability integral transform", "density")
    values = _pit(forecast, y)
    ax.axhspan(
        *np.multiply(stats.binom.interval(0.95, len(values), 1 / bins), bins / len(values)), **BAND
    )
    ax.hist(values, bins, range=(0, 1), density=True, alpha=0.6, edgecolor="white")
    ax.axhline(1, color="0.3", linewidth=1)
    ax.set_xlim(0, 1)
    return ax


def reliability(
    forecast: Forecast, y: Any, label: str | None = None, ax: Axes | None = None
) -> Axes:
    """How often y falls below each predicted quantile, with a pointwise 95% sampling band."""
    ax = _axes(ax, "predicted probability", "observed frequency")
    values, levels = np.sort(_pit(forecast, y)), np.linspace(0, 1, 101)
    ax.fill_between(
        levels, *np.divide(stats.binom.interval(0.95, len(values), levels), len(values)), **BAND
    )
    ax.plot([0, 1], [0, 1], color="0.3", linewidth=1)
    ax.plot(
        levels,
        np.searchsorted(values, levels, "right") / len(values),
        label=label and _literal(label),
    )
    if label:
        ax.legend(frameon=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return ax


def joint_density(
    forecast: Forecast, y: Any = None, names: Sequence[str] = ("y₁", "y₂"), ax: Axes | None = None
) -> Axes:
    """One row's density over two targets, shaded by the regions that hold 50, 80 and 95% of it."""
    samples = draw(forecast)
    if samples[0].numel() != 2 or samples.shape[-1] != 2:
        raise ValueError(
            f"This needs one row with two targets; got shape {tuple(samples.shape[1:])}."
        )
    ax, points = _axes(ax, *names), _numpy(samples).reshape(-1, 2)
    low, high = np.quantile(points, [0.003, 0.997], axis=0)
    mesh = np.stack(
        np.meshgrid(*np.linspace(low - (high - low) / 8, high + (high - low) / 8, 200).T), -1
    )

    def height(at: np.ndarray) -> np.ndarray:
        if isinstance(forecast, Distribution):
            return _numpy(
                log_prob(forecast, samples.new_tensor(at).view(-1, *samples.shape[1:]))
            ).ravel()
        return stats.gaussian_kde(points.T).logpdf(at.reshape(-1, 2).T)

    heights = height(mesh).reshape(200, 200).clip(-1e9)
    levels = [*np.quantile(height(points), [0.05, 0.2, 0.5]), heights.max() + 1]
    ax.contourf(
        mesh[..., 0], mesh[..., 1], heights, levels, colors=plt.get_cmap("Blues")([0.25, 0.5, 0.8])
    )
    if y is not None:
        first, second = _numpy(as_tensor("y", y)).reshape(-1, 2).T
        ax.scatter(first, second, color="C1", s=14, label="observed")
        ax.legend(frameon=False)
    return ax


def history(model: Any, ax: Axes | None = None) -> Axes:
    """The training and validation loss of a fitted model or its `history`, and the step kept."""
    losses = model if isinstance(model, Mapping) else model.history
    ax = _axes(ax, "step", "loss")
    for name in ("train", "validation"):
        ax.plot(losses["step"], losses[name], label=name)
    ax.axvline(
        losses["step"][np.nanargmin(losses["validation"])], color="0.3", linestyle=":", label="kept"
    )
    ax.legend(frameon=False)
    return ax


def _axes(ax: Axes | None, x: str, y: str) -> Axes:
    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=_literal(x), ylabel=_literal(y))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _literal(text: Any) -> str:
    """Keep Matplotlib from reading text as mathematics, or from hiding it in a legend."""
    text = str(text).replace("$", r"\$")
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def _name(values: Any, default: str) -> str:
    return getattr(values, "name", None) or default if not isinstance(values, Tensor) else default


def _numpy(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)


def _ordered(x: Any, marginals: Marginals) -> tuple[np.ndarray, np.ndarray]:
    x = _numpy(x) if isinstance(x, Tensor) else np.asarray(x)
    if x.ndim != 1 or x.shape != marginals.like.shape:
        raise ValueError(
            f"x has shape {x.shape}, but the forecast has shape {tuple(marginals.like.shape)}."
        )
    order = np.argsort(x)
    return x[order], order


def _pit(forecast: Forecast, y: Any) -> np.ndarray:
    values = _numpy(scoring.pit(forecast, y)).ravel()
    return values[~np.isnan(values)].clip(0, 1)
