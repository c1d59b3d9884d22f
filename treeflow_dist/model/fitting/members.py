"""Train the members together, each without its own fold."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ... import ranks
from ...distributions.base import RowDistribution
from ...distributions.target import Target
from ...features import Features
from ...nn.training import History, Schedule, some_rows, train
from ...numerics.tensors import constant
from ..pipeline import Pipeline
from .recipe import Loss, Options

MAX_DRIFT = 0.05  # the most that averaging the members may add to the loss
EXCEPTIONS = 2.0  # made-up rows, spread over the table
SURPRISING = 10.0  # nats beyond the usual, past which a row's loss grows only logarithmically


@dataclass(frozen=True)
class Batch:
    """Rows that are ready for the networks.

    Attributes:
        high: None if no row is censored.
        weight: `(members, rows)`.
        usual: About each row's loss, were its residual ordinary.
        on_mass: Whether a row's likelihood is the probability of one value.
    """

    features: Features
    low: Tensor
    high: Tensor | None
    weight: Tensor
    usual: Tensor
    on_mass: Tensor

    @classmethod
    def of(
        cls, target: Target, features: Features, low: np.ndarray, high: np.ndarray, weight: Tensor
    ) -> "Batch":
        start, end = (torch.from_numpy(each).to(weight.device) for each in (low, high))
        exact = (start == end).all(1)
        usual = target.usual_loss(start, features.shift) * exact
        upper = None if torch.equal(start, end) else end.squeeze(1)
        on_mass = target.on_mass(start).all(1) & exact
        return cls(features, start.squeeze(1), upper, weight, usual.to(weight), on_mass)

    def __getitem__(self, rows: Tensor) -> "Batch":
        high = None if self.high is None else self.high[rows]
        rest = self.weight[:, rows], self.usual[rows], self.on_mass[rows]
        return Batch(self.features[rows], self.low[rows], high, *rest)

    def log_likelihood(self, d: RowDistribution) -> Tensor:
        return (
            d.log_prob(self.low) if self.high is None else d.log_prob_between(self.low, self.high)
        )

    def loss(self, d: RowDistribution, kind: Loss, exceptions: float = 0) -> Tensor:
        """The weighted mean loss.

        Args:
            exceptions: The share of each row on a point mass that counts as lying elsewhere.
        """
        target = d._target
        if kind == "crps":
            units = np.diag(target.spread) * [each.unit for each in target.scalings]
            crps = d.crps(self.low) / constant(units, self.low)
            losses = crps.mean(-1) if d.event_shape else crps
        else:
            # Far rows are left to the calibration, so that they do not bend every row's flow.
            losses = -self.log_likelihood(d)
            if exceptions and target.has_masses:
                elsewhere = -(-losses.clamp(min=1e-15)).expm1()
                losses = losses - exceptions * self.on_mass * elsewhere.log()
            excess = (losses - (self.usual + SURPRISING)).relu()
            losses = losses - excess + SURPRISING * (excess / SURPRISING).log1p()
        return (losses * self.weight).sum() / self.weight.sum().clamp(min=1e-30)


def train_members(
    pipeline: Pipeline, training: Batch, tests: Batch, options: Options
) -> tuple[list[float], History]:
    """Train the pipeline's networks in place. Returns each member's share, and the history."""
    tests = tests[some_rows(tests.weight)]
    # As in Laplace's rule of succession: a run of equal values does not make the next one certain.
    exceptions = EXCEPTIONS / ranks.on_all_shards(len(training.low), sum)

    def training_loss(rows: Tensor) -> Tensor:
        batch = training[rows]
        d = pipeline.distribution(batch.features, None)
        disagreement = d._law.disagreement(batch.weight > 0)
        return batch.loss(d, options.loss, exceptions) + options.recipe.alignment * disagreement

    def validation_loss() -> Tensor:
        return tests.loss(pipeline.distribution(tests.features, None), options.loss)

    rows = some_rows(training.weight, None)
    schedule = _schedule(pipeline, training.features, len(rows))
    history = train(
        nn.ModuleList([pipeline.featurizer, pipeline.context_net, pipeline.flow]),
        training_loss,
        validation_loss,
        rows,
        schedule._replace(max_rotated=options.recipe.max_rotated),
        max_steps=options.max_steps,
        progress=options.progress,
        interruptible=True,
    )
    members = len(tests.weight)
    even = tests.weight.new_full((members, 1), 1 / members)
    averaged = tests.loss(pipeline.distribution(tests.features, even), options.loss)
    # Members can drift until their mean is no good. One of them alone is then the better model.
    drifted = ranks.mean(averaged - validation_loss()) > MAX_DRIFT
    return (np.eye(members)[-1] if drifted else np.full(members, 1 / members)).tolist(), history


def _schedule(pipeline: Pipeline, features: Features, rows: int) -> Schedule:
    if pipeline.featurizer.differentiable:
        return Schedule(rate=0.012, decay=0.02, length=2)
    if not ranks.on_all_shards(bool(features.anchors.any()), any):
        # The networks have the whole mean to learn, and not only what an anchor leaves.
        return Schedule(rate=0.004, decay=0.1, length=2)
    # Weight decay acts as a prior, which more rows outweigh.
    return Schedule(rate=0.008, decay=min(700 / ranks.on_all_shards(rows, sum), 0.7), batch=1)
