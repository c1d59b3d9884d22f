"""The working scale, on which targets are safe for squared error, and the way back from it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from catboost import CatBoost
from scipy.optimize import minimize
from scipy.stats import truncnorm

from ..features.contract import Examples
from ..numerics import normal
from ..numerics.robust import compress, expand
from . import boosters, weighted
from .base import Record
from .inputs import Inputs
from .jumps import Jumps

PILOT_ROWS = 20_000
MARGIN = 0.1  # how far an anchor may leave the range of the targets, as a share of that range


@dataclass(frozen=True)
class Link:
    """Maps latent targets to the working scale: less their jumps, rescaled, and compressed.

    Attributes:
        jumps: For each target, its jumps or None.
        scale: `(targets,)`: the spread of what the jumps leave.
        limits: `(2, targets)`: the least and the greatest prediction on the working scale.
    """

    jumps: list[Jumps | None]
    scale: np.ndarray
    limits: np.ndarray

    @classmethod
    def plain(cls, targets: int) -> Self:
        """Compression alone."""
        return cls([None] * targets, np.ones(targets), np.full((2, targets), [[-np.inf], [np.inf]]))

    def levels(self, inputs: Inputs, fold: np.ndarray | None) -> np.ndarray:
        """`(rows, serving folds or 1, targets)`: what the jumps add."""
        if not any(self.jumps):
            return np.zeros((len(inputs), 1, len(self.jumps)))
        none = np.zeros((len(inputs), 1))
        each = [jumps.predict(inputs, fold) if jumps else none for jumps in self.jumps]
        return np.stack(np.broadcast_arrays(*each), -1)

    def to_working(self, examples: Examples, inputs: Inputs) -> Examples:
        levels = self.levels(inputs, examples.folds.tested)[:, 0]
        latent = (examples.y, examples.low, examples.high)
        y, low, high = (compress((each - levels) / self.scale) for each in latent)
        return replace(examples, y=y, low=low, high=high)

    def to_latent(self, working: np.ndarray, inputs: Inputs, fold: np.ndarray | None) -> np.ndarray:
        return expand(working) * self.scale + self.levels(inputs, fold)

    def to_record(self) -> Record:
        return {
            "jumps": [jumps and jumps.to_record() for jumps in self.jumps],
            "scale": torch.tensor(self.scale),
            "limits": torch.tensor(self.limits),
        }

    @classmethod
    def from_record(cls, record: Record) -> Self:
        jumps = [each and Jumps.from_record(each) for each in record["jumps"]]
        return cls(jumps, record["scale"].numpy(force=True), record["limits"].numpy(force=True))


def working_targets(examples: Examples, inputs: Inputs) -> tuple[Link, Examples, CatBoost | None]:
    """The link, the examples as experts learn them, and the pilot model that was fitted to them."""
    x = inputs.matrix(examples.folds.tested)
    link = Link.plain(examples.y.shape[1])
    working = impute_censored(link.to_working(examples, inputs), x)
    pilot, mean = _pilot(working, x)
    if pilot is not None:
        link = _with_jumps(link, examples, inputs, boosters.importances(pilot))
    if any(link.jumps):
        working = impute_censored(link.to_working(examples, inputs), x)
        pilot, mean = _pilot(working, x)
    clipped = _clip_outliers(working, mean)
    if not np.array_equal(clipped, working.y):
        # The first pilot has chased the outliers a little.
        pilot, mean = _pilot(replace(working, y=clipped), x)
        working = replace(working, y=_clip_outliers(working, mean))
    return replace(link, limits=_limits(working)), working, pilot


def _pilot(examples: Examples, x: np.ndarray) -> tuple[CatBoost | None, np.ndarray]:
    """A cheap model that is too stiff to follow single rows, and its predictions."""
    rows = weighted.sample(examples.weight, PILOT_ROWS, np.random.default_rng(examples.seed))
    y = examples.y
    model = boosters.boost(
        x[rows],
        y[rows],
        examples.weight[rows],
        np.ones(len(rows), bool),
        iterations=50,
        depth=4,
        learning_rate=0.25,
        l2_leaf_reg=10,
        border_count=128 if x.shape[1] < 50 else 32,
        random_seed=examples.seed,
    )
    if model is None:
        return None, np.broadcast_to(np.average(y, 0, examples.weight), y.shape)
    return model, boosters.predict(model, boosters.pool(x), y.shape[1])


def _with_jumps(link: Link, examples: Examples, inputs: Inputs, importance: np.ndarray) -> Link:
    targets = range(examples.y.shape[1])
    link = replace(link, jumps=[Jumps.find(examples, inputs, j, importance) for j in targets])
    left = examples.y - link.levels(inputs, examples.folds.tested)[:, 0]
    low, high = weighted.quantiles(left, examples.weight, [0.1, 0.9])
    rescaled = np.array([jumps is not None for jumps in link.jumps]) & (high > low)
    return replace(link, scale=np.where(rescaled, (high - low) / 2.56, 1))


def _clip_outliers(examples: Examples, mean: np.ndarray) -> np.ndarray:
    """Pull in the targets that are far both from the pilot's `mean` and from most other rows."""
    y = examples.y
    reach = 2.5 * weighted.quantiles(np.abs(y - mean), examples.weight, 0.9)
    low, high = np.transpose([_usual_range(column, examples.weight) for column in y.T])
    return y.clip(np.minimum(mean - reach, low), np.maximum(mean + reach, high))


def _usual_range(y: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """Holds the median, and most other rows: rare events among equal values are no outliers."""
    median = weighted.quantiles(y[:, None], weight, 0.5).item()
    others = weight * ((y != median) + 1e-12)
    low, high = weighted.quantiles(y[:, None], others, [0.05, 0.95]).ravel()
    return min(low, median), max(high, median)


def _limits(examples: Examples) -> np.ndarray:
    """The targets' range with a margin, rounded outwards so that it gives no target away."""
    rare = 0.01 / len(examples.y)
    low, high = expand(weighted.quantiles(examples.y, examples.weight, [rare, 1 - rare]))
    margin = MARGIN * (high - low)
    return (
        np.stack([np.floor(8 * compress(low - margin)), np.ceil(8 * compress(high + margin))]) / 8
    )


def impute_censored(examples: Examples, x: np.ndarray) -> Examples:
    """Put each censored target at its expectation under a normal law around a pilot's mean.

    Experts that were fitted to the bounds themselves would be biased towards them.
    """
    censored = examples.low != examples.high
    if not censored.any():
        return examples
    mean = np.zeros_like(examples.y)
    for round_ in range(5):
        if round_:
            mean = _pilot(examples, x)[1]
        mean, sd = _fit_normal(examples, mean)
        centre = mean[censored]
        low = examples.low[censored]
        high = examples.high[censored]
        start, end = (np.clip((bound - centre) / sd, -8, 8) for bound in (low, high))
        y = examples.y.copy()
        y[censored] = np.clip(centre + sd * truncnorm.mean(start - 1e-3, end + 1e-3), low, high)
        examples = replace(examples, y=y)
    return examples


def _fit_normal(examples: Examples, guess: np.ndarray) -> tuple[np.ndarray, float]:
    """The most likely mean, linear in `guess`, and standard deviation of censored targets."""
    bounds = np.stack([examples.low, examples.high]).clip(-normal.FAR, normal.FAR)
    exact = torch.from_numpy(examples.low == examples.high)

    def loss(parameters: np.ndarray) -> float:
        shift, slope, log_sd = parameters
        start, end = torch.from_numpy((bounds - shift - slope * guess) / np.exp(log_sd))
        log_prob = (normal.log_density(start) - log_sd).where(exact, normal.log_mass(start, end))
        return -np.average(log_prob.numpy().mean(1), weights=examples.weight)

    # The bounds hold where no row is exact, and the likelihood may have no peak.
    shift, slope, log_sd = minimize(loss, [0, 1, 0], bounds=[(-6, 6), (1, 1.5), (-7, 1.5)]).x
    return shift + slope * guess, np.exp(log_sd)
