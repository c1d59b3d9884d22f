"""Train a flow for one description of the target, and calibrate it out of fold."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from ... import ranks
from ...distributions.scalar import Scores
from ...distributions.supports import PoissonCounts
from ...flows.calibration import Calibration
from ...flows.zuko_adapter import ZukoLaw
from ...nn.training import History, some_rows
from ..pipeline import Pipeline
from .balance import Balance
from .calibrating import Evidence, fit_calibration, rescaled
from .members import Batch, train_members
from .recipe import Options

MAX_ROWS = 200_000  # that the calibration reads
PIECE = 8192


@dataclass(frozen=True)
class Rows:
    """The same kind of rows in their several roles.

    Attributes:
        training: Weighted for the members that may learn from each.
        tests: Weighted for the member that is tested on each.
        once: The number of leading rows among which no fitted row repeats.
        validation: Rows that the caller gave to stop on.
    """

    training: Batch
    tests: Batch
    once: int
    validation: Batch | None


@dataclass(frozen=True)
class Trained:
    """A finished pipeline.

    Attributes:
        held_out: Rows that it predicts honestly.
    """

    pipeline: Pipeline
    history: History
    held_out: Batch

    def _pieces(self) -> list[Batch]:
        rows = torch.arange(len(self.held_out.low), device=self.held_out.low.device)
        return [self.held_out[piece] for piece in rows.split(PIECE)]

    def evidence(self) -> Evidence:
        """Every rank's held-out rows as scores."""
        scores = [
            self.pipeline.predict(rows.features).flow_scores(
                rows.low, rows.low if rows.high is None else rows.high
            )
            for rows in self._pieces()
        ]
        joined = Scores(*map(torch.cat, zip(*scores, strict=True)))
        own = Evidence.of(joined, self.held_out.weight.amax(0))
        return ranks.on_all_shards(own, Evidence.concatenate)

    def balance(self) -> Balance | None:
        """None where the rows have no one mean: with censoring, or with several targets."""
        rows = self.held_out
        own = None
        if rows.high is None and rows.low.dim() == 1:
            d = self.pipeline.predict(rows.features)
            own = Balance.of(d, rows.low, rows.weight.amax(0))
        return ranks.on_all_shards(own, lambda parts: Balance.total(parts) if all(parts) else None)

    def log_likelihood(self) -> float:
        """Of the held-out rows, over all ranks."""
        total = sum(
            rows.log_likelihood(self.pipeline.predict(rows.features)).clamp(min=-1e4).double()
            @ rows.weight.amax(0).double()
            for rows in self._pieces()
        )
        return ranks.on_all_shards(float(total), sum)

    def total_ratio(self) -> float:
        """The held-out rows' total count over their predicted total."""
        low = self.pipeline.fitted.target.support.low
        totals = np.zeros(2)
        for rows in self._pieces():
            weight = rows.weight.amax(0).double()
            mean = self.pipeline.predict(rows.features).mean
            totals += [float((each - low) @ weight) for each in (rows.low, mean)]
        seen, predicted = ranks.on_all_shards(totals, lambda shards: np.sum(shards, 0))
        return float((seen + 0.5) / (predicted + 0.5))

    def with_target(self, **changes: Any) -> "Trained":
        fitted = self.pipeline.fitted
        fitted = replace(fitted, target=replace(fitted.target, **changes))
        return replace(self, pipeline=replace(self.pipeline, fitted=fitted))


def train_flow(pipeline: Pipeline, rows: Rows, options: Options) -> Trained:
    stopping = rows.validation or rows.tests
    _check_flow(pipeline, rows.training)
    shares, history = train_members(pipeline, rows.training, stopping, options)
    _check_flow(pipeline, rows.training)
    pipeline = replace(pipeline, fitted=replace(pipeline.fitted, shares=shares))
    # A lone member with rows to stop on has learned from all the others.
    if rows.validation and len(shares) == 1:
        return Trained(pipeline, history, rows.validation)
    held_out = rows.tests[some_rows(rows.tests.weight[:, : rows.once], MAX_ROWS)]
    features = replace(held_out.features, held_out=held_out.weight.T > 0)
    return Trained(pipeline, history, replace(held_out, features=features))


@torch.no_grad()
def _check_flow(pipeline: Pipeline, rows: Batch) -> None:
    """Refuse a flow whose range is not the whole line, since its density would not sum to one."""
    pipeline.context_net.eval()
    law = pipeline.distribution(rows.features[:4], None)._law
    if (
        isinstance(law, ZukoLaw)
        and (error := law.round_trip_error(pipeline.fitted.target.size)) > 0.05
    ):
        raise ValueError(
            f"This flow cannot be inverted: a normal score comes back off by {error:.2g}. Use one "
            "that maps onto the whole line, such as zuko.flows.NSF, MAF or CNF."
        )


def calibrated(trained: Trained, rows: Rows, options: Options) -> Trained:
    """With the map that its held-out rows call for."""
    target = trained.pipeline.fitted.target
    if not options.recipe.calibrate:
        return trained.with_target(calibration=Calibration.straight(1.0, target.size))
    # Every rank has the same evidence, and the first fits it, so that all get the same digits.
    findings = trained.evidence(), trained.balance()
    calibration = ranks.on_all_shards(findings, lambda same: fit_calibration(*same[0]))
    if rows.validation and trained.held_out is not rows.validation:
        calibration = rescaled(calibration, replace(trained, held_out=rows.validation).evidence())
    return trained.with_target(calibration=calibration)


def adjusted_poisson(trained: Trained) -> Trained:
    """A mixed Poisson with the spread that suits its held-out rows, and with their total count
    unless a few large rows rule that total.
    """
    some = replace(
        trained, held_out=trained.held_out[torch.arange(min(len(trained.held_out.low), PIECE))]
    )

    def loss(log_gain: float) -> float:
        straight = Calibration.straight(np.exp(log_gain), 1)
        return (log_gain / 0.3) ** 2 / 2 - some.with_target(calibration=straight).log_likelihood()

    best = minimize_scalar(loss, bounds=(-1, 0.5), options={"xatol": 0.02})
    trained = trained.with_target(calibration=Calibration.straight(np.exp(best.x), 1))
    support = trained.pipeline.fitted.target.support
    assert isinstance(support, PoissonCounts)
    if trained.held_out.high is not None:
        return trained
    matched = trained.with_target(support=replace(support, log_gain=np.log(trained.total_ratio())))
    return matched if matched.log_likelihood() > trained.log_likelihood() - 3 else trained
