"""The recipe that fits a TreeFlow: describe the data, grow the trees, train the flow, calibrate."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from .. import ranks
from ..data.folds import Folds
from ..data.observations import Observations
from ..data.schema import Schema
from ..data.target import Support, Target, representative
from ..distributions.univariate import TreeFlowDistribution
from ..features.contract import Examples, Features, Featurizer
from ..nn.training import CHECK_ROWS, History, Schedule, some_rows, train
from ..numerics.progress import progress_bar
from ..numerics.robust import robust_scale
from .network import Fitted, Network

MIN_ROWS = 10
MAX_TREE_ROWS = 200_000  # the trees learn from a sample of this size; the flow, from every row
ALIGNMENT = 0.03  # the weight of the members' disagreement in the training loss
MAX_DRIFT = 0.05  # the most that averaging the members may add to the loss

Loss = Literal["log_prob", "crps"]


def check_enough(weight: np.ndarray) -> None:
    if (rows := np.count_nonzero(weight)) < MIN_ROWS:
        raise ValueError(f"Fitting needs at least {MIN_ROWS} rows; got {rows} sample(s).")


def fit_featurizer(
    featurizer: Featurizer,
    support: Support,
    data: Observations,
    folds: Folds,
    categorical: Any,
    members: int,
    seed: int,
    device: torch.device,
    progress: bool | None,
) -> tuple[Featurizer, Fitted]:
    """Learn everything that comes before the networks, from a sample of every rank's rows."""
    rows = np.flatnonzero(data.weight > 0)
    if len(rows) > (limit := MAX_TREE_ROWS // ranks.count()):
        rows = np.sort(np.random.default_rng(seed).choice(rows, limit, replace=False))

    def learn(shards: list[tuple[Observations, Folds]]) -> tuple[Featurizer, Fitted]:
        sample = Observations.concatenate([shard for shard, _ in shards])
        split = Folds.concatenate([shard for _, shard in shards])
        schema = Schema.infer(sample.frame, categorical)
        target = Target.infer(sample.low, sample.high, support, sample.single)
        tame = ~target.is_wild(sample.low, sample.high)
        sample, split = sample[tame], split[tame]
        y, low, high = (
            target.to_latent(torch.from_numpy(each))[0].numpy()
            for each in (representative(sample.low, sample.high), sample.low, sample.high)
        )
        table, fitted = schema.encode(sample.frame), copy.deepcopy(featurizer)
        weight = sample.weight / sample.weight.mean()
        with progress_bar(progress, desc="Trees", total=0) as bar:
            atoms = target.support.has_atoms or bool(target.knots)
            examples = Examples(
                table, y, low, high, weight, split, members, seed, device, bar, atoms
            )
            sizes = fitted.fit(examples)
        tested = np.flatnonzero(split.tested < split.splits)
        tested = np.random.default_rng(seed).permutation(tested)[:CHECK_ROWS]
        with torch.no_grad():
            features = fitted(schema.encode(sample.frame[tested]), split.tested[tested])
        target = target.with_spread(y[tested], features.anchors[:, 0, : target.size].numpy())
        covariates = sample.context.T
        sizes = replace(
            sizes, columns=sizes.columns + len(covariates), targets=target.size, members=members
        )
        context_loc = [float(np.median(each)) for each in covariates]
        return fitted, Fitted(
            schema, target, sizes, context_loc, list(map(robust_scale, covariates))
        )

    return ranks.on_all_shards((data[rows], folds[rows]), learn)


@dataclass(frozen=True)
class _Batch:
    """Rows that are ready for the networks. `weight` is `(members, rows)`."""

    features: Features
    low: Tensor
    high: Tensor | None
    weight: Tensor

    def __getitem__(self, rows: Tensor) -> "_Batch":
        high = None if self.high is None else self.high[rows]
        return _Batch(self.features[rows], self.low[rows], high, self.weight[:, rows])

    def weighted(self, weight: Tensor) -> "_Batch":
        return replace(self, weight=weight)

    def score(self, d: TreeFlowDistribution, loss: Loss = "log_prob") -> Tensor:
        """The weighted mean loss, free of y's units."""
        if loss == "crps":
            target = d._target
            crps = d.crps(self.low) / self.low.new_tensor(np.diag(target.spread) * target.scale)
            losses = crps.mean(-1) if d.event_shape else crps
        elif self.high is None:
            losses = -d.log_prob(self.low)
        else:
            losses = -d.log_prob_between(self.low, self.high)
        return (losses * self.weight).sum() / self.weight.sum().clamp(min=1e-30)


def _prepare(network: Network, data: Observations, fold: np.ndarray | None, loss: Loss) -> _Batch:
    target, device = network._state.target, network._like.device
    if data.low.shape[1] != target.size:
        raise ValueError(f"The validation y has {data.low.shape[1]} columns, not {target.size}.")
    with torch.no_grad():
        features = network._featurize(data.frame, fold)
        features = network._with_context(features, data.context if data.context.size else None)
    wild = target.is_wild(data.low, data.high)
    low, high = (data.low, data.high) if loss == "crps" else target.widen_ties(data.low, data.high)
    if loss == "crps" and (low != high).any():
        raise ValueError("loss='crps' cannot score censored rows.")
    start, end = (torch.from_numpy(each).squeeze(1).to(device) for each in (low, high))
    weight = torch.from_numpy(data.weight / data.weight.mean() * ~wild).to(network._like)
    return _Batch(
        features,
        start,
        None if torch.equal(start, end) else end,
        weight.expand(network._state.sizes.members, -1),
    )


def fit_flow(
    network: Network,
    data: Observations,
    folds: Folds,
    validation: Observations | None,
    loss: Loss,
    max_steps: int | None,
    progress: bool | None,
) -> History:
    """Train the members together, each without its own fold, and calibrate their average."""
    state, device = network._state, network._like.device
    members = state.sizes.members
    own_folds = {network._fingerprint(data.frame): torch.from_numpy(folds.tested)}
    all_folds = ranks.on_all_shards(
        own_folds, lambda shards: {k: v for each in shards for k, v in each.items()}
    )
    # Scores are exact while the flow is being trained, whatever y's own dtype.
    network._fitted = replace(state, target=replace(state.target, single=False))

    rows = _prepare(network, data, folds.tested, loss)
    own = np.arange(folds.splits)[-members:]  # a lone member stops on the last fold, the latest
    learns = folds.trains[:, own] | (validation is not None and members == 1)
    training = rows.weighted(rows.weight * torch.from_numpy(learns.T).to(device))
    tests = rows.weighted(rows.weight * torch.from_numpy(folds.tested == own[:, None]).to(device))
    if validation is not None:
        tests = _prepare(network, validation, None, loss)
    tests = tests[some_rows(tests.weight)]

    def training_loss(rows: Tensor) -> Tensor:
        batch = training[rows]
        d = network._distribution(batch.features, None)
        return batch.score(d, loss) + ALIGNMENT * d._law.disagreement(batch.weight > 0)

    def validation_loss() -> Tensor:
        return tests.score(network._distribution(tests.features, None), loss)

    learnable = some_rows(training.weight, None)
    history = train(
        network,
        training_loss,
        validation_loss,
        learnable,
        _schedule(network, rows.features, len(learnable)),
        max_steps=max_steps,
        progress=progress,
        interruptible=True,
    )
    shares, variance = _combine(network, tests, loss)
    target = replace(state.target, sharpness=variance**-0.5)
    network._fitted = replace(
        state, target=target, folds=all_folds, shares=shares, member_sharpness=variance**-0.5
    )
    return history


def _schedule(network: Network, features: Features, rows: int) -> Schedule:
    if network.featurizer.differentiable:
        return Schedule(rate=0.012, decay=0.02, length=2)
    if not ranks.on_all_shards(bool(features.anchors.any()), any):
        # The networks have the whole mean to learn, and not only what an anchor leaves.
        return Schedule(rate=0.004, decay=0.1, length=2)
    # Weight decay acts as a prior, which more rows outweigh.
    return Schedule(rate=0.008, decay=min(700 / ranks.on_all_shards(rows, sum), 0.7), batch=1)


def _combine(network: Network, tests: _Batch, loss: Loss) -> tuple[list[float], float]:
    """The members' shares in a prediction, and the variance of their normal scores."""
    members = len(tests.weight)
    if members == 1:
        return [1.0], 1.0
    apart = network._distribution(tests.features, None)
    averaged = network._distribution(
        tests.features, tests.weight.new_full((members, 1), 1 / members)
    )
    # Members can drift until their mean is no good. One of them alone is then the better model.
    drifted = ranks.mean(tests.score(averaged, loss) - tests.score(apart, loss)) > MAX_DRIFT
    shares = np.eye(members)[-1] if drifted else np.full(members, 1 / members)
    return shares.tolist(), _best_variance(tests, apart, loss)


def _best_variance(batch: _Batch, d: TreeFlowDistribution, loss: Loss) -> float:
    """The variance that the rows' normal scores really have."""

    def score(variance: float) -> float:
        return float(ranks.mean(batch.score(d.sharpened(variance**-0.5), loss)))

    return float(minimize_scalar(score, bounds=(0.3, 3), options={"xatol": 0.005}).x)
