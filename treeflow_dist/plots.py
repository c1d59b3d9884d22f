"""Plots of any forecast. Each draws on `ax`, by default a new Axes, and returns it.

Forecasts are as in `treeflow_dist.scoring`. This module needs the `plot` extra.
"""

from collections.abc import Mapping, Sequence
from typing import Any
from warnings import catch_warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.ticker import PercentFormatter
from scipy import stats
from torch import Tensor
from torch.distributions import Distribution

from . import explain, scoring
from .data.frames import as_array
from .data.matching import check_aligned, group_labels
from .marginals import Forecast, Marginals, as_tensor, draw, log_prob, pair_censored
from .marginals.forecasts import target_names
from .numerics.levels import checked_levels
from .numerics.tensors import grid
from .scoring.events import right_censored

BAND: dict[str, Any] = {"color": "0.88", "linewidth": 0, "zorder": 0}


def density(
    forecast: Forecast,
    y: Any = None,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
    *,
    y_upper: Any = None,
) -> Axes:
    """One curve for each row of the forecast, with a dashed line at its observed `y`.

    A censored row's interval is hatched. Point masses in an otherwise continuous law are stems,
    with their probability on a second axis.

    Examples:
        >>> ax = density(torch.distributions.Normal(torch.zeros(2), 1.0), labels=["a", "b"])
    """
    if y is None and y_upper is not None:
        raise ValueError("y_upper needs y, the lower end of each interval.")
    ax = _axes(ax, _name(y, "y"), "density")
    observed: list[Tensor] = []
    if y is not None:
        forecast, *observed = pair_censored(forecast, y, y_upper)
    marginals = Marginals.of(forecast)
    values = _density_points(marginals, observed)
    heights = marginals.log_density(values).exp()
    is_curve = _by_curve(~marginals.is_atom(values))
    marker = "o" if marginals.discrete else ""
    lines = []
    for row, (x, height) in enumerate(zip(_by_curve(values), _by_curve(heights), strict=True)):
        x = x[is_curve[row]]
        height = height[is_curve[row]]
        lines += ax.plot(x, height, marker=marker, markersize=4)
        color = lines[-1].get_color()
        ax.fill_between(x, height, color=color, alpha=0.12, linewidth=0)
        if observed:
            low, high = (_numpy(end).flat[row] for end in observed)
            _mark_observed(ax, x, height, low, high, color)
    if marginals.atoms:
        atoms = torch.stack(marginals.atoms)
        masses = marginals.log_density(atoms).exp()
        for line, where, mass in zip(lines, _by_curve(atoms), _by_curve(masses), strict=True):
            _draw_stems(ax, where, mass, line.get_color())
    if marginals.discrete:
        ax.set_ylabel("probability")
    if labels is not None:
        for line, label in zip(lines, labels, strict=True):
            line.set_label(_literal(label))
        ax.legend(frameon=False)
    ax.set_ylim(bottom=0, auto=None)
    return ax


def _density_points(marginals: Marginals, observed: list[Tensor]) -> Tensor:
    """Even steps, which draw the valleys, among quantiles, which catch the narrow peaks."""
    low, high = marginals.quantiles([0.001, 0.999])
    for end in observed:
        low = low.fmin(end.where(end.isfinite(), low))
        high = high.fmax(end.where(end.isfinite(), high))
    steps = grid(torch.linspace(-0.05, 1.05, 300).to(low), low.dim())
    quantiles = marginals.quantiles(np.linspace(0.005, 0.995, 199))
    values = torch.cat([low + steps * (high - low), quantiles]).sort(0).values
    return values.round() if marginals.discrete else values


def _by_curve(values: Tensor) -> np.ndarray:
    return _numpy(values).reshape(len(values), -1).T


def _mark_observed(
    ax: Axes, x: np.ndarray, height: np.ndarray, low: float, high: float, color: Any
) -> None:
    for end in np.unique([low, high]):
        if np.isfinite(end):
            ax.axvline(end, color=color, linestyle="--", linewidth=1)
    if low < high:
        inside = ((low <= x) & (x <= high)).tolist()
        ax.fill_between(x, height, where=inside, fc="none", ec=color, hatch="//", linewidth=0)


def _draw_stems(ax: Axes, atoms: np.ndarray, masses: np.ndarray, color: Any) -> None:
    """Stems whose height is a share of the Axes, so that they are not read as densities."""
    is_visible = masses > 0.001
    atoms = atoms[is_visible]
    masses = masses[is_visible]
    style = {"color": color, "transform": ax.get_xaxis_transform()}
    ax.vlines(atoms, 0, masses, **style)
    ax.plot(atoms, masses, "o", markersize=5, clip_on=False, **style)
    if not any(child.get_gid() == "point masses" for child in ax.get_children()):
        axis = ax.inset_axes((1, 0, 0, 1), gid="point masses", xticks=[], ylim=(0, 1))
        axis.set_ylabel("probability of a point mass")
        axis.yaxis.set(ticks_position="right", label_position="right")


def fan(
    x: Any, forecast: Forecast, levels: Sequence[float] = (0.5, 0.8, 0.95), ax: Axes | None = None
) -> Axes:
    """The median and central intervals along a feature whose value in each row is `x`.

    Examples:
        >>> x = torch.linspace(0, 1, 20)
        >>> ax = fan(x, torch.distributions.Normal(x, 0.1 + x))
    """
    ax = _axes(ax, _name(x, "x"), "y")
    marginals = Marginals.of(forecast)
    x, order = _ordered(x, marginals)
    intervals = {
        level: [_numpy(end)[order] for end in scoring.central_interval(forecast, level)]
        for level in levels
    }
    _draw_fan(ax, x, _numpy(marginals.quantiles([0.5]))[0, order], intervals)
    return ax


def fan_along(
    model: Any,
    X: Any,
    column: str | int,
    values: Any = None,
    levels: Sequence[float] = (0.5, 0.8, 0.95),
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """The median and central intervals as one column changes and the others stay as they are.

    For several rows, each quantile is their average. Categories get a bar each. The other
    arguments are those of `explain.quantiles_along`.

    Examples:
        >>> from treeflow_dist import TreeFlow
        >>> X = pd.DataFrame(np.random.default_rng(0).random((300, 2)), columns=["dose", "age"])
        >>> model = TreeFlow(max_steps=20).fit(X, X["dose"] * np.sin(np.arange(300)))
        >>> ax = fan_along(model, X[:1], "dose", X["dose"])
    """
    ends = {level: [(1 - level) / 2, (1 + level) / 2] for level in checked_levels(levels).tolist()}
    wanted = [0.5, *(end for both in ends.values() for end in both)]
    table = explain.quantiles_along(model, X, column, values, wanted, **options)
    ax = _axes(ax, str(table.index.name), "y")
    if table.index.dtype.kind in "iufM":
        x = table.index.to_numpy()
    else:
        # Each level is a flat stretch of the fan, with a gap after it.
        centres = np.arange(len(table))
        ax.set_xticks(centres, [_literal(value) for value in table.index])
        x = (centres[:, None] + [-0.35, 0.35, np.nan]).ravel()
        table = table.iloc[centres.repeat(3)]
    intervals = {level: list(table[both].to_numpy().T) for level, both in ends.items()}
    _draw_fan(ax, x, table[0.5].to_numpy(), intervals)
    return ax


def _draw_fan(
    ax: Axes, x: np.ndarray, median: np.ndarray, intervals: Mapping[float, list[np.ndarray]]
) -> None:
    for level in sorted(intervals, reverse=True):
        low, high = intervals[level]
        alpha = 0.55 - 0.42 * level
        ax.fill_between(x, low, high, color="C0", alpha=alpha, linewidth=0, label=f"{level:.0%}")
    if x.dtype.kind == "M":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.plot(x, median, color="C0", label="median")
    ax.legend(frameon=False)


def heatmap(x: Any, forecast: Forecast, ax: Axes | None = None) -> Axes:
    """The density along a feature, each column scaled to its own peak. It shows every mode.

    Examples:
        >>> x = torch.linspace(0, 1, 20)
        >>> ax = heatmap(x, torch.distributions.Normal(x, 0.1 + x))
    """
    ax = _axes(ax, _name(x, "x"), "y")
    marginals = Marginals.of(forecast)
    x, order = _ordered(x, marginals)
    low, high = _numpy(marginals.quantiles([0.002, 0.998]))
    span = high.max() - low.min()
    step = 1 if marginals.discrete and span < 300 else (span or 1) / 300
    centres = low.min() + step * np.arange(round(span / step) + 1)
    edges = np.append(centres - step / 2, centres[-1] + step / 2)
    mass = _numpy(marginals.cdf(marginals.like.new_tensor(edges)[:, None]).diff(dim=0))[:, order]
    # Point masses may saturate the scale. As the peak, one would wash out the rest.
    has_atom = np.histogram([_numpy(atom) for atom in marginals.atoms], edges)[0] > 0
    peak = mass[~has_atom].max(0, initial=1 / len(centres))
    ax.pcolormesh(x, centres, mass / peak, cmap="Blues", vmin=0, vmax=1, rasterized=True)
    return ax


def survival(
    forecast: Forecast, y: Any, *, y_upper: Any = None, groups: Any = None, ax: Axes | None = None
) -> Axes:
    """The rows' mean predicted `P(Y > t)` beside their Kaplan-Meier curve and its 95% band.

    Args:
        y_upper: `y` for an observed event, and infinity for a row that was censored at `y`.
        groups: A label per row, such as a band of predicted risk. Each gets its own pair of curves.

    References:
        Kaplan and Meier (1958), Nonparametric estimation from incomplete observations.

    Examples:
        >>> life = torch.distributions.Exponential(0.5)
        >>> ax = survival(life, [1.0, 2.0, 3.0], y_upper=[1.0, 2.0, np.inf])
    """
    name = _name(y, "time")
    check_aligned(None, y=y, groups=groups)
    forecast, low, high = pair_censored(forecast, y, y_upper)
    times = _numpy(low)
    if times.ndim != 1 or np.isnan(times).all():
        raise ValueError(f"This needs y of shape (rows,) with some values; got {times.shape}.")
    censored = _numpy(right_censored(low, high))
    along = np.linspace(min(np.nanmin(times), 0), np.nanmax(times), 200)
    predicted = _numpy(Marginals.of(forecast).sf(low.new_tensor(along)[:, None]))
    ax = _axes(ax, name, "surviving")
    for number, (label, rows) in enumerate(_split(groups, ~np.isnan(times))):
        color = f"C{number}"
        _draw_kaplan_meier(ax, times[rows], censored[rows], along[0], color)
        ax.plot(along, predicted[:, rows].mean(1), color=color, label=label)
    ax.plot([], [], color="0.3", label="predicted")
    ax.plot([], [], color="0.3", linestyle=":", label="Kaplan\N{EN DASH}Meier")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set_ylim(0, 1.02)
    ax.legend(frameon=False)
    return ax


def _split(groups: Any, kept: np.ndarray) -> list[tuple[str | None, np.ndarray]]:
    """Each group's label as the user wrote it, and its kept rows, in the labels' order."""
    if groups is None:
        return [(None, kept)]
    codes = group_labels(groups, len(kept))[0]
    labels = pd.Index(
        groups if isinstance(groups, pd.Series | pd.Categorical) else as_array(groups)
    )
    firsts = np.unique(codes, return_index=True)[1]
    order = pd.factorize(labels[firsts], sort=True, use_na_sentinel=False)[0].argsort()
    members = [(_literal(labels[firsts[code]]), kept & (codes == code)) for code in order]
    return [(label, rows) for label, rows in members if rows.any()]


def _draw_kaplan_meier(
    ax: Axes, times: np.ndarray, censored: np.ndarray, start: float, color: str
) -> None:
    curve = stats.ecdf(stats.CensoredData.right_censored(times, censored)).sf
    with catch_warnings(action="ignore", category=RuntimeWarning):  # no band where it is 0 or 1
        band = curve.confidence_interval(method="log-log")
    x = np.append(start, curve.quantiles)
    estimate, low, high = (
        np.append(1, each.probabilities) for each in (curve, band.low, band.high)
    )
    ax.fill_between(x, low, high, step="post", color=color, alpha=0.15, linewidth=0)
    ax.step(x, estimate, where="post", color=color, linestyle=":")


def pit_histogram(
    forecast: Forecast, y: Any, bins: int = 10, ax: Axes | None = None, *, y_upper: Any = None
) -> Axes:
    """The PIT's histogram. A calibrated forecast's bars end in the band 95% of the time.

    Examples:
        >>> ax = pit_histogram(torch.distributions.Normal(0.0, 1.0), torch.randn(500))
    """
    values = _pit(forecast, y, y_upper)
    ax = _axes(ax, "probability integral transform", "density")
    counts = stats.binom.interval(0.95, len(values), 1 / bins)
    ax.axhspan(*np.multiply(counts, bins / len(values)), **BAND)
    ax.hist(values, bins, range=(0, 1), density=True, alpha=0.6, edgecolor="white")
    ax.axhline(1, color="0.3", linewidth=1)
    ax.set_xlim(0, 1)
    return ax


def reliability(
    forecast: Forecast,
    y: Any,
    label: str | None = None,
    ax: Axes | None = None,
    *,
    y_upper: Any = None,
) -> Axes:
    """How often y falls below each predicted quantile, with a pointwise 95% sampling band.

    Examples:
        >>> ax = reliability(torch.distributions.Normal(0.0, 1.0), torch.randn(500), "normal")
    """
    values = np.sort(_pit(forecast, y, y_upper))
    ax = _axes(ax, "predicted probability", "observed frequency")
    levels = np.linspace(0, 1, 101)
    counts = stats.binom.interval(0.95, len(values), levels)
    ax.fill_between(levels, *np.divide(counts, len(values)), **BAND)
    ax.plot([0, 1], [0, 1], color="0.3", linewidth=1)
    frequencies = np.searchsorted(values, levels, "right") / len(values)
    ax.plot(levels, frequencies, label=label and _literal(label))
    if label:
        ax.legend(frameon=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), aspect="equal")
    return ax


def joint_density(
    forecast: Forecast, y: Any = None, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """One row's density over two targets, shaded by the regions that hold 50, 80 and 95% of it.

    Examples:
        >>> d = torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> ax = joint_density(d, [0.5, 1.0], names=["height", "weight"])
    """
    samples = draw(forecast)
    if samples[0].numel() != 2 or samples.shape[-1] != 2:
        raise ValueError(
            f"This needs one row with two targets; got shape {tuple(samples.shape[1:])}."
        )
    fitted_names = target_names(forecast)
    ax = _axes(ax, *((fitted_names or ("y₁", "y₂")) if names is None else names))
    points = _numpy(samples).reshape(-1, 2)
    low, high = np.quantile(points, [0.003, 0.997], axis=0)
    margin = (high - low) / 8
    mesh = np.stack(np.meshgrid(*np.linspace(low - margin, high + margin, 200).T), -1)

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
        first, second = _numpy(as_tensor("y", y, fitted_names)).reshape(-1, 2).T
        ax.scatter(first, second, color="C1", s=14, label="observed")
        ax.legend(frameon=False)
    return ax


def history(model: Any, ax: Axes | None = None) -> Axes:
    """The training and validation loss of a fitted model or its `history`, and the step kept.

    Examples:
        >>> ax = history({"step": [1, 2, 3], "train": [3, 2, 1], "validation": [3, 1, 2]})
    """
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


def _pit(forecast: Forecast, y: Any, y_upper: Any) -> np.ndarray:
    values = _numpy(scoring.pit(forecast, y, y_upper=y_upper)).ravel()
    return values[~np.isnan(values)].clip(0, 1)
