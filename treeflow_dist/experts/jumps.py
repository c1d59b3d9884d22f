"""Steps in a target that dwarf its other variation, such as a surcharge for one small subgroup.

An expert that is right to a percent of such a step is still wrong by many times the noise. So a
small exact tree takes the step out first, and the experts learn what is left.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from sklearn.linear_model import Ridge
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ..features.contract import Examples
from ..numerics.robust import compress
from . import weighted
from .base import Record
from .inputs import Inputs

MAX_ROWS = 20_000
MAX_COLUMNS = 16
MAX_LEAVES = 32
MIN_LEAF_ROWS = 3
BITS_PER_SPLIT = 8  # what a split must tell about the regimes, over all rows
MAX_MISTAKEN = 0.01  # the share of held-out rows that a tree may move wrongly
MAX_BETWEEN = 0.025  # with a larger share of rows on its way, a step is only a steep slope


@dataclass(frozen=True)
class Jumps:
    """For one target, each fold's tree from a row to the level of its regime.

    Attributes:
        columns, borders: `(folds, nodes)`: each node's test on `Inputs.matrix`.
        children: `(folds, nodes, 3)`: the next node for a low, a high and a missing value. A leaf
            is its own child.
        levels: `(folds, nodes)`: the level at each leaf.
    """

    columns: np.ndarray
    borders: np.ndarray
    children: np.ndarray
    levels: np.ndarray

    @classmethod
    def find(
        cls, examples: Examples, inputs: Inputs, target: int, importance: np.ndarray
    ) -> Self | None:
        """The jumps, if there are any that held-out rows confirm.

        Args:
            importance: Of each column of `Inputs.matrix`.
        """
        rows = weighted.sample(examples.weight, MAX_ROWS, np.random.default_rng(examples.seed))
        if len(rows) < 4 * MIN_LEAF_ROWS:
            return None
        columns = np.argsort(-importance, kind="stable")[:MAX_COLUMNS]
        folds = examples.folds[rows]
        y = examples.y[rows, target]
        weight = examples.weight[rows]
        x = inputs.matrix(folds.tested, rows)[:, columns]
        levels = _regimes(x, y, weight)
        while len(levels) > 1 and folds.trains.any(0).all():
            regime = np.abs(y[:, None] - levels).argmin(1)
            trees = []
            for k, trains in enumerate(folds.trains.T):
                tree = DecisionTreeClassifier(
                    criterion="entropy",
                    max_leaf_nodes=MAX_LEAVES,
                    min_samples_leaf=MIN_LEAF_ROWS,
                    ccp_alpha=BITS_PER_SPLIT / len(rows),
                    random_state=0,
                )
                tree.fit(inputs.matrix(k, rows[trains])[:, columns], regime[trains], weight[trains])
                trees.append(_nodes(tree, columns, levels))
            jumps = cls(*map(np.stack, zip(*trees, strict=True)))
            predicted = jumps.predict(inputs, examples.folds.tested)[rows, 0]
            confirmed = _confirmed(levels, predicted, y, weight / weight.mean())
            confirmed[np.bincount(regime, weight).argmax()] = True
            if confirmed.all():
                # Regimes that took in the rows of unconfirmed ones may no longer be apart.
                near = np.abs(y - levels[regime]) < np.diff(levels).max()
                members = [near & (regime == each) for each in np.unique(regime[near])]
                groups = [_Group.of(each, y, weight) for each in members]
                apart = all(_are_apart(*pair, y, weight) for pair in pairwise(groups))
                return jumps if apart and not _is_slope(x, y, weight, levels, predicted) else None
            levels = levels[confirmed]
        return None

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> np.ndarray:
        """`(rows, serving folds or 1)` levels."""

        def descend(k: int, rows: np.ndarray | slice) -> np.ndarray:
            x = inputs.matrix(k, rows)
            node = np.zeros(len(x), int)
            while (self.children[k, node, 0] != node).any():
                value = x[np.arange(len(x)), self.columns[k, node]]
                side = (value > self.borders[k, node]) + 2 * np.isnan(value)
                node = self.children[k, node, side]
            return self.levels[k, node]

        return inputs.by_fold(fold, descend)

    def to_record(self) -> Record:
        return {name: torch.tensor(array) for name, array in vars(self).items()}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(**{name: tensor.numpy(force=True) for name, tensor in record.items()})


def _confirmed(
    levels: np.ndarray, predicted: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """For each level, whether the held-out rows that were sent to it lie near it."""
    gaps = np.diff(levels, prepend=-np.inf, append=np.inf)
    step = np.minimum(gaps[:-1], gaps[1:])
    sent = predicted[:, None] == levels
    miss = np.abs(y - predicted)[:, None] / step
    mostly_near = weight @ (sent & (miss < 1 / 3)) > 0.7 * (weight @ sent) + 0.5
    return mostly_near & (weight @ (sent & (miss > 1 / 2)) < MAX_MISTAKEN * len(y) + 1)


def _is_slope(
    x: np.ndarray, y: np.ndarray, weight: np.ndarray, levels: np.ndarray, predicted: np.ndarray
) -> bool:
    """Whether the trend within the regimes spans most of the steps, as across a gap in a column."""
    near = np.abs(y - predicted) < np.diff(levels).min() / 2
    x = np.nan_to_num(x).astype(float).clip(-100, 100)
    within = x.copy()
    for level in np.unique(predicted[near]):
        rows = near & (predicted == level)
        within[rows] -= np.average(x[rows], 0, weight[rows])
    ridge = Ridge(alpha=weight.mean()).fit(within[near], (y - predicted)[near], weight[near])
    return np.polyfit(predicted, x @ ridge.coef_, 1, w=np.sqrt(weight))[0] > 0.5


def _regimes(x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The centres of groups of a tree's leaves, with a jump from each group to the next.

    Neighbouring groups merge, the closest first, until all are apart. The leaves of an ordinary
    table end as one group.
    """
    tree = DecisionTreeRegressor(
        max_leaf_nodes=MAX_LEAVES,
        # Among more rows, more can lie side by side in a tail by chance.
        min_samples_leaf=int(np.clip(len(y) / 250, MIN_LEAF_ROWS, 6)),
        min_weight_fraction_leaf=1 / len(y),
        random_state=0,
    )
    # Far values count most, or the tree would scatter a rare regime over its ordinary splits.
    low, high = weighted.quantiles(y, weight, [0.1, 0.9])
    excess = y - y.clip(1.5 * low - high / 2, 1.5 * high - low / 2)
    leaf = tree.fit(x, compress(y) / 5 + compress(excess), weight).apply(x)

    groups = [_Group.of(leaf == each, y, weight) for each in np.unique(leaf)]
    groups.sort(key=lambda group: group.median)
    while len(groups) > 1:
        pairs = list(pairwise(groups))
        apart = [_are_apart(*pair, y, weight) for pair in pairs]
        if all(apart):
            break
        distances = [upper.median - lower.median for lower, upper in pairs]
        closest = int(np.where(apart, np.inf, distances).argmin())
        lower, upper = pairs[closest]
        merged = _Group.of(lower.rows | upper.rows, y, weight)
        groups[closest : closest + 2] = [merged._replace(first=lower.first, last=upper.last)]
    # A mean of the middle rows, since the median would be one row's own target.
    inner = [group.rows & (group.low <= y) & (y <= group.high) for group in groups]
    return np.array([np.average(y[rows], weights=weight[rows]) for rows in inner])


class _Group(NamedTuple):
    """Leaves' rows, their outer deciles and median, and the medians of the outermost leaves."""

    rows: np.ndarray
    low: float
    median: float
    high: float
    first: float
    last: float

    @classmethod
    def of(cls, rows: np.ndarray, y: np.ndarray, weight: np.ndarray) -> "_Group":
        low, median, high = weighted.quantiles(y[rows], weight[rows], [0.1, 0.5, 0.9])
        return cls(rows, low, median, high, median, median)

    @property
    def width(self) -> float:
        return self.high - self.low


def _are_apart(lower: _Group, upper: _Group, y: np.ndarray, weight: np.ndarray) -> bool:
    """Whether the step between two groups is wide, abrupt, and has hardly a row on its way."""
    step = upper.median - lower.median
    if not (lower.width and upper.width):
        return False  # a single value is a point mass, which needs no precise anchor
    wide = upper.low - lower.high > max(lower.width, upper.width) / 2
    if not wide or upper.first - lower.last < step / 3:
        return False
    # The way is the step's middle fifth, and more of it where the groups' own tails do not reach.
    start = np.clip(lower.high + lower.width, *(lower.median + step * np.array([0.2, 0.4])))
    end = np.clip(upper.low - upper.width, *(lower.median + step * np.array([0.6, 0.8])))
    return weight @ ((start < y) & (y < end)) < MAX_BETWEEN * weight.sum()


def _nodes(
    classifier: DecisionTreeClassifier, columns: np.ndarray, levels: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The fields of `Jumps` for one tree, padded to the size of the largest."""
    tree = classifier.tree_
    missing = np.where(tree.missing_go_to_left, tree.children_left, tree.children_right)
    children = np.stack([tree.children_left, tree.children_right, missing], 1)
    children = np.where(children < 0, np.arange(tree.node_count)[:, None], children)
    level = levels[classifier.classes_[tree.value[:, 0].argmax(1)]]
    padded = np.arange(2 * MAX_LEAVES - 1).clip(max=tree.node_count - 1)
    fields = (columns[tree.feature.clip(0)], tree.threshold, children, level)
    return tuple(field[padded] for field in fields)
