"""Fit the map that makes out-of-fold scores standard normal, far into both tails."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import log

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from ...data.observations import effective_rows
from ...distributions.scalar import Scores
from ...flows.calibration import POSITIONS, Calibration
from ...nn.soap import Uncompiled
from ...numerics import normal
from ...numerics.normal import FAR
from .balance import Balance

TAIL_ROWS = 500  # on each side, these all count; the rows between them are thinned
BODY_ROWS = 3000
# Beyond the last rows the slope stays in this range: lighter would be sure and wrong, and heavier
# would let the mean be made of values that nobody has seen.
FAR_SLOPES = (0.3, 1.0)
MIDDLE = len(POSITIONS) // 2
# The prior's scale for the change of log-slope between neighbours: stiff where the flow has many
# rows to learn from, and loose where it has few.
LOOSENESS = np.minimum(0.05 * (1 + (POSITIONS / 1.5) ** 2), 1)
FREEDOM = 3  # that prior is a Student-t, so that a few sharp bends are cheap
GAIN_SD = 0.5
CENTRE_SD = 0.1


@dataclass(frozen=True)
class Evidence:
    """Float64 `(rows, targets)` scores, and weights that sum to the effective number of rows."""

    scores: Scores
    weight: Tensor

    @classmethod
    def of(cls, scores: Scores, weight: Tensor) -> "Evidence":
        """The rows in order for each target, and thinned."""
        scores = Scores(*(each.double().cpu() for each in scores))
        weight = weight.double().cpu()
        weight = weight * (effective_rows(weight.numpy()) / weight.sum())
        order = (scores.low.clamp(min=-8) + scores.high.clamp(max=8)).argsort(dim=0, stable=True)
        totals = torch.cat([torch.zeros_like(scores.low[:1]), weight[order].cumsum(0)])
        edges = torch.arange(len(order) + 1)
        if len(order) > BODY_ROWS + 2 * TAIL_ROWS:
            body = torch.linspace(TAIL_ROWS, len(order) - TAIL_ROWS, BODY_ROWS).long()
            edges = torch.cat([edges[:TAIL_ROWS], body, edges[-TAIL_ROWS:]])
        kept = order[(edges[1:] + edges[:-1] - 1) // 2]
        return cls(Scores(*(each.gather(0, kept) for each in scores)), totals[edges].diff(dim=0))

    @staticmethod
    def concatenate(parts: list["Evidence"]) -> "Evidence":
        scores = map(torch.cat, zip(*(part.scores for part in parts), strict=True))
        return Evidence(Scores(*scores), torch.cat([part.weight for part in parts]))

    def log_likelihood(self, calibration: Calibration) -> Tensor:
        low, high, lowest, highest = self.scores
        start, slope = calibration(low)
        total = normal.log_density(start) + slope.log()
        if not (exact := low == high).all():
            total = torch.where(exact, total, normal.log_mass(start, calibration(high)[0]))
        if (lowest > -FAR).any() or (highest < FAR).any():
            total = total - normal.log_mass(calibration(lowest)[0], calibration(highest)[0])
        return (total * self.weight).sum()

    def records(self) -> "Evidence":
        """Two further rows, beyond the lowest and the highest: of n + 1 rows, one sets a record."""
        low, high, lowest, highest = self.scores
        counts = self.weight > 0.1 * self.weight.median(0).values.clamp(max=1)
        ends = torch.stack([high.where(counts, FAR).argmin(0), low.where(counts, -FAR).argmax(0)])
        low, high, lowest, highest = (each.gather(0, ends) for each in self.scores)
        low = torch.stack([lowest[0], low[1]])
        high = torch.stack([high[0], highest[1]])
        return Evidence(Scores(low, high, lowest, highest), (low < high).double())


def fit_calibration(evidence: Evidence, balance: Balance | None = None) -> Calibration:
    """Penalised maximum likelihood, shrunk towards a straight map."""
    records = evidence.records()
    positions = torch.from_numpy(POSITIONS)
    outward = torch.arange(len(positions)) >= MIDDLE
    first = records.scores.high[0].clamp(max=-1)
    last = records.scores.low[1].clamp(min=1)
    informed = (positions > 1.1 * first[:, None]) & (positions < 1.1 * last[:, None])
    looseness = torch.from_numpy(LOOSENESS)
    rows = evidence.weight.sum(0)[:, None]
    # Each parameter is scaled by about its posterior's width, which L-BFGS needs to be quick.
    units = (looseness**-2 + 2 * rows * normal.cdf(-positions.abs())).rsqrt() * informed
    outer_units = torch.hstack([GAIN_SD**-2 + 2 * rows, CENTRE_SD**-2 + rows]).rsqrt()

    def accumulate(steps: Tensor) -> Tensor:
        return torch.cat(
            [steps[:, :MIDDLE].flip(1).cumsum(1).flip(1), steps[:, MIDDLE:].cumsum(1)], 1
        )

    # The start already reaches the farthest rows, whose loss would otherwise swamp the first steps.
    start = -(positions.abs() - 3).relu().square().log1p()
    start = start - torch.where(outward, start.roll(1), start.roll(-1))
    steps = (start * informed / units.clamp(min=1e-30)).requires_grad_()
    outer = torch.zeros_like(outer_units, requires_grad=True)

    def build() -> tuple[Calibration, Tensor]:
        changes = steps * units
        log_gain, centre = (outer * outer_units).T
        log_slopes = (log_gain[:, None] + accumulate(changes)).clamp(-12, 6)
        log_slopes = log_slopes.where(informed, log_slopes.clamp(*map(log, FAR_SLOPES)))
        roughness = (FREEDOM + 1) * ((changes / looseness).square() / FREEDOM).log1p().sum()
        penalty = roughness + ((log_gain / GAIN_SD).square() + (centre / CENTRE_SD).square()).sum()
        return Calibration(log_slopes.exp(), centre), penalty / 2

    def loss(balance: Balance | None) -> Tensor:
        calibration, penalty = build()
        total = penalty - evidence.log_likelihood(calibration) - records.log_likelihood(calibration)
        return total + balance.penalty(calibration) if balance else total

    # The likelihood goes first. From a rough start the balance is met by any heavy tail, and the
    # search would end there.
    _minimise(partial(loss, None), [steps, outer])
    if balance:
        _minimise(partial(loss, balance), [steps, outer])
    with torch.no_grad():
        return build()[0]


class _Lbfgs(Uncompiled, torch.optim.LBFGS):
    pass


def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimizer = _Lbfgs(
        parameters,
        max_iter=80,
        tolerance_change=1e-3,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = loss()
        total.backward()
        return total

    start = [each.detach().clone() for each in parameters]
    optimizer.step(closure)
    # A line search that meets an overflow ends in NaN.
    if not all(each.isfinite().all() for each in parameters):
        for each, value in zip(parameters, start, strict=True):
            each.data.copy_(value)


def rescaled(calibration: Calibration, evidence: Evidence) -> Calibration:
    """The same shape, with the overall gain that suits other rows."""

    def loss(log_gain: float) -> float:
        log_likelihood = evidence.log_likelihood(calibration.scaled(np.exp(log_gain)))
        return (log_gain / GAIN_SD) ** 2 / 2 - float(log_likelihood)

    best = minimize_scalar(loss, bounds=(-3, 1), options={"xatol": 0.003})
    return calibration.scaled(np.exp(best.x))


def misfit(evidence: Evidence) -> float:
    """The log-likelihood that a map would gain over leaving the scores as they are."""
    identity = Calibration.straight(1.0, evidence.weight.shape[1])
    return float(
        evidence.log_likelihood(fit_calibration(evidence)) - evidence.log_likelihood(identity)
    )
