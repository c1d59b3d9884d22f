"""Describe a target before the experts see it: its point masses, its warp and its scale."""

from dataclasses import replace

import numpy as np
import torch

from ...data.editing import take
from ...data.observations import Observations
from ...data.scaling import Scaling, Warp
from ...data.ties import Ties
from ...distributions.supports import Bounded, Counts, Real, Support, Tied
from ...numerics.robust import compress, expand, robust_scale
from .pilot import Pilot
from .student import Student, imputed

WARP_ROWS = 1500
WARP_GAIN = 0.08  # what a mild warp must gain; a strong one must gain thrice that
COUNT_KNEE = 2.0  # counts below this stay linear, so that their anchors are means


def typical_rows(weight: np.ndarray) -> np.ndarray:
    """A mask that thins light rows out, for statistics that take no weights."""
    kept = weight >= np.random.default_rng(0).random(len(weight)) * weight.mean()
    return kept if kept.sum() >= 5 else weight > 0


def find_masses(support: Support, data: Observations) -> tuple[Support, list[Ties | None]]:
    """The support with the point masses that the rows show, and each target's ties."""
    low = data.low
    high = data.high
    for column in np.flatnonzero((low == low[0]).all(0) & (high == high[0]).all(0)):
        raise ValueError(f"y is constant: every row has the value {low[0, column]}.")
    ties: list[Ties | None] = [None] * low.shape[1]
    is_scaled = support.link == "log" and bool(data.offset_names)
    if not (support.discrete or is_scaled) and (low == high).all():
        found = [Ties.find(column) for column in low[typical_rows(data.weight)].T]
        # A declared range keeps its link, unless the target is all but a rating.
        free = isinstance(support, Real)
        ties = [each if len(each.values) and (free or each.is_rating) else None for each in found]
    if len(ties) == 1 and ties[0]:
        return Tied(
            support.low, support.high, support.open_low, tuple(ties[0].values.tolist())
        ), ties
    if isinstance(support, Bounded):
        reached = {support.low: high == support.low, support.high: low == support.high}
        atoms = tuple(bound for bound, rows in reached.items() if np.isfinite(bound) and rows.any())
        return replace(support, atoms=atoms), ties
    return support, ties


def fit_scaling(
    low: np.ndarray, high: np.ndarray, weight: np.ndarray, warp: Warp | None, ties: Ties | None
) -> Scaling:
    """The scaling of one target, from bounds that are net of any shift."""
    rows = typical_rows(weight)
    values = imputed(_warped(low[rows], warp), _warped(high[rows], warp), at_random=True)
    if warp:
        # Censored rows may lie far beyond the largest value that was seen.
        largest = np.abs(warp.inverse(torch.from_numpy(values)).numpy()).max()
        ceiling = max(float(largest), 4 * warp.knee)
        values = _warped(warp.inverse(torch.from_numpy(values)).numpy(), Warp(warp.knee, ceiling))
        warp = Warp(warp.knee, _rounded_up(ceiling))
    ordered = np.sort(values)
    middle = ordered[len(ordered) // 2 - 1 : len(ordered) // 2 + 2]
    scaling = Scaling(float(middle.mean()), robust_scale(values), warp)
    return ties.stretch(scaling) if ties else scaling


def choose_warp(
    support: Support,
    low: np.ndarray,
    high: np.ndarray,
    weight: np.ndarray,
    pilot: Pilot,
    count_unit: float,
) -> Warp | None:
    """A log-like warp for a skewed target of one sign, if a pilot's errors are likelier with it.

    Args:
        count_unit: What one count comes to, net of the shift.
    """
    if np.isfinite(support.high):
        return None
    spread_out = typical_rows(weight) & ~(np.isin(low, support.atoms) & (low == high))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(spread_out))[:WARP_ROWS]
    low = low[rows]
    high = high[rows]
    seen = np.concatenate([low[np.isfinite(low)], high[np.isfinite(high)]])
    sizes = np.abs(seen[seen != 0])
    if len(rows) < 10 or not len(sizes) or min((seen < 0).mean(), (seen > 0).mean()) > 0.01:
        return None
    small, middle, large = np.quantile(np.abs(seen), [0.02, 0.5, 0.98])
    if (low == high).all() and large - middle < 1.5 * (middle - small):
        return None
    # Among rare counts a warp would only shrink the rates of short exposures, and bias the means.
    if isinstance(support, Counts) and large <= COUNT_KNEE * count_unit:
        return None
    # A knee below all the rows keeps the law from crossing zero, which a mass there does anyway.
    knees = np.quantile(sizes, [0.9] if 0 in support.atoms else [0.9, 0.002]) / 2
    if isinstance(support, Counts):
        knees = knees.clip(COUNT_KNEE * count_unit)
    pilot = Pilot(take(pilot.table, rows), pilot.folds[rows], pilot.seed)
    warps = [
        None,
        *(Warp(float(knee), 1e6 * float(sizes.max())) for knee in np.unique(knees)[::-1]),
    ]
    # Where most rows are censored they cannot decide, and durations are log-like as a rule.
    margins = WARP_GAIN * (2 * np.mean(low == high) - 1) * np.array([0, 1, 3])
    losses = [_loss(low, high, warp, pilot) + margins[i] for i, warp in enumerate(warps)]
    return warps[int(np.argmin(losses))]


def _loss(low: np.ndarray, high: np.ndarray, warp: Warp | None, pilot: Pilot) -> float:
    start = _warped(low, warp)
    end = _warped(high, warp)
    values = imputed(start, end, at_random=False)
    centre = np.median(values)
    scale = robust_scale(values)
    bounded = compress((values - centre) / scale)
    predicted = pilot.predict(bounded, np.ones(len(values)), trees=25)
    anchors = centre + scale * expand(predicted.clip(bounded.min(), bounded.max()))
    exact = low == high
    log_slope = warp.forward(torch.from_numpy(low[exact]))[1].sum() if warp else 0
    loss = Student.fit(start - anchors, end - anchors).loss - float(log_slope) / len(low)
    # A likelihood favours the small values, but decisions are made in y's own units.
    points = warp.inverse(torch.from_numpy(anchors)).numpy() if warp else anchors
    return loss + 2 * exact.mean() * np.log(np.abs(points - low)[exact].sum() + 1e-100)


def _warped(values: np.ndarray, warp: Warp | None) -> np.ndarray:
    return warp.forward(torch.from_numpy(values))[0].numpy() if warp else values


def _rounded_up(value: float) -> float:
    """The next power of √2, which is no row's own target."""
    return float(2 ** (np.ceil(2 * np.log2(value)) / 2))
