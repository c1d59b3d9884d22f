"""Measure how much harder later times and new groups are than shuffled folds make them look.

Stand-ins cannot tell, since the trees have memorised whatever those share with their neighbours.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor

from ...data.schema import Table
from ...features import Examples
from ...numerics.hashing import positions, row_keys
from ...numerics.robust import compress
from .surprise import is_seen, share_inside, share_seen

MIN_ROWS = 40
MAX_ROWS = 4000
MAX_CANDIDATES = 2  # of each kind
RUN = 16  # rows that are sampled together in time, so that each keeps its neighbours
SCREENED_ROWS = 50_000

Anchors = Callable[[np.ndarray], np.ndarray | None]  # some fitted rows' out-of-fold predictions


@dataclass(frozen=True)
class Drift:
    """Extra latent variance for rows that are new in some number columns.

    Attributes:
        span: For a time column, the `(2,)` range outside which a row is new.
        keys: Otherwise, sorted hashes of the values that the columns took together.
    """

    columns: list[int]
    variance: np.ndarray
    span: np.ndarray | None = None
    keys: np.ndarray | None = None

    def variance_of(self, table: Table) -> Tensor | None:
        values = table.numbers.detach().numpy()[:, self.columns]
        if self.span is not None:
            # A row with no time may be from any.
            new = ~((self.span[0] <= values[:, 0]) & (values[:, 0] <= self.span[1]))
        else:
            assert self.keys is not None
            new = positions(self.keys, row_keys(values)) < 0
        return torch.from_numpy(np.outer(new, self.variance)) if new.any() else None


def measure_drifts(examples: Examples, anchors: Anchors) -> list[Drift]:
    if len(examples.y) < MIN_ROWS:
        return []
    drifts = [*_over_time(examples, anchors), *_across_groups(examples, anchors)]
    return [drift for drift in drifts if drift.variance.any()]


def _over_time(examples: Examples, anchors: Anchors) -> Iterator[Drift]:
    """For time columns, and for numbers that only rise from row to row, as a counter does."""
    numbers = examples.table.numbers.numpy()
    kinds = np.array([field.kind for field in examples.table.schema.numeric], object)
    rises = (numbers[1:] > numbers[:-1]).sum(0)
    counters = (kinds == "number") & (rises >= 20) & ~(numbers[1:] < numbers[:-1]).any(0)
    for column in [*np.flatnonzero(kinds == "time"), *np.flatnonzero(counters)][:MAX_CANDIDATES]:
        times = numbers[:, column]
        weight = share_inside(times[:, None], examples.folds)[0]
        order = np.argsort(times, kind="stable")[: np.count_nonzero(~np.isnan(times))]
        if not weight or len(order) < MIN_ROWS:
            continue
        rows = order[_sample(np.arange(len(order)) // RUN, examples.seed)]
        cuts = [*np.quantile(times[rows], [0.55, 0.7, 0.85], method="lower"), np.inf]
        block = np.searchsorted(cuts, times[rows])
        splits = [(block < k, block == k) for k in (1, 2, 3)]
        # Half the usual step, so that the span is no row's own time.
        margin = (times[order[-1]] - times[order[0]]) / len(order) / 2
        span = np.array([times[order[0]] - margin, times[order[-1]] + margin])
        variance = _extra_error(examples, anchors, rows, splits, np.arange(len(rows)) // RUN)
        yield Drift([int(column)], weight * variance, span=span)


def _across_groups(examples: Examples, anchors: Anchors) -> Iterator[Drift]:
    """For columns whose values recur, and whose targets jump from one value to the next."""
    numbers = examples.table.numbers.numpy()
    derived = np.array([each.kind == "calendar" for each in examples.table.schema.numeric], bool)
    some = slice(SCREENED_ROWS)
    y = compress(examples.y[some])
    jumps = np.array([_roughness(column, y) for column in numbers[some].T])
    jumps[derived] = 0
    for _ in range(MAX_CANDIDATES):
        if not jumps.any():
            return
        _, first, label = np.unique(
            numbers[:, jumps.argmax()], return_index=True, return_inverse=True
        )
        leaders = numbers[first[label[some]]]
        follows = (numbers[some] == leaders) | (np.isnan(numbers[some]) & np.isnan(leaders))
        columns = np.flatnonzero(follows.all(0) & (leaders != leaders[0]).any(0))
        jumps[columns] = 0
        if weight := share_seen(label, examples.folds):
            rows = np.flatnonzero(_sample(label, examples.seed))
            fold = np.random.default_rng(examples.seed).permutation(len(first))[label[rows]] % 3
            splits = [(fold != k, fold == k) for k in range(3)]
            variance = _extra_error(examples, anchors, rows, splits, label[rows])
            seen = is_seen(label, examples.folds)
            variance = np.minimum(weight * variance, _observed_limit(examples, anchors, rows, seen))
            yield Drift(columns.tolist(), variance, keys=np.unique(row_keys(numbers[:, columns])))


def _observed_limit(
    examples: Examples, anchors: Anchors, rows: np.ndarray, seen: np.ndarray
) -> np.ndarray | float:
    """The most that a new value can add, by the fitted rows whose value was new to their fold.

    Where there are enough of those, they are better evidence than a forest that is far less
    accurate than the experts.
    """
    new = ~seen[rows]
    if new.sum() < MIN_ROWS // 2 or (own := anchors(rows)) is None:
        return np.inf
    squares = np.square(compress(own) - compress(examples.y[rows]))
    margin = squares[new].std(0) / new.sum() ** 0.5
    return (squares[new].mean(0) + margin - squares.mean(0)).clip(0)


def _roughness(column: np.ndarray, y: np.ndarray) -> float:
    """How far the mean targets of adjacent values differ beyond chance, in standard errors."""
    values, label, counts = np.unique(column, return_inverse=True, return_counts=True)
    if not 4 <= len(values) <= 0.9 * len(column):
        return 0.0
    gaps = np.diff(values[np.isfinite(values)])
    if not len(gaps) or gaps.max() < 1.5 * gaps.min():  # a full grid has no room for a new value
        return 0.0
    means = np.stack([np.bincount(label, each) for each in y.T], 1) / counts[:, None]
    spare = len(column) - len(values)
    within = np.square(y - means[label]).sum(0) / spare + 1e-12
    chance = (1 / counts[1:] + 1 / counts[:-1])[:, None] * within
    ratio = (np.diff(means, axis=0) ** 2 / chance).mean(0).max()
    excess = (ratio - 1) / np.sqrt(3 / len(values) + 2 / spare)
    return excess if excess > 3 else 0.0


def _sample(units: np.ndarray, seed: int) -> np.ndarray:
    """A mask of about `MAX_ROWS` rows: whole units where they are small, else a part of each."""
    random = np.random.default_rng(seed)
    count = units.max() + 1
    share = MAX_ROWS / len(units)
    share_of_units = max(share, min(200 / count, 1))
    kept = (random.random(count) < share_of_units)[units]
    return kept & (random.random(len(units)) < share / share_of_units)


def _extra_error(
    examples: Examples,
    anchors: Anchors,
    rows: np.ndarray,
    splits: list[tuple[np.ndarray, np.ndarray]],
    units: np.ndarray,
) -> np.ndarray:
    """The squared error that shuffled folds hide, judged by a forest on `splits` of the rows.

    That is at least what the forest gains from shuffling. The experts may memorise more, up to all
    that the errors of one unit (a group, or a run in time) have in common.
    """
    table = examples.table
    numbers = table.numbers.numpy()[rows]
    ranks = np.stack([np.unique(each, return_inverse=True)[1] for each in numbers.T], 1)
    x = np.hstack([ranks, table.codes.numpy()[rows]]).astype(np.float32)
    y = compress(examples.y[rows])

    def errors_on(splits: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        errors = np.full(y.shape, np.nan)
        for train, test in splits:
            if train.any() and test.any():
                forest = ExtraTreesRegressor(
                    12, min_samples_leaf=2, max_features=min(x.shape[1], 24), random_state=0
                ).fit(x[train], y[train, 0] if y.shape[1] == 1 else y[train])
                errors[test] = forest.predict(x[test]).reshape(-1, y.shape[1]) - y[test]
        return errors

    fold = np.random.default_rng(examples.seed).permutation(len(rows)) % 3
    errors = errors_on(splits)
    tested = ~np.isnan(errors[:, 0])
    if tested.sum() < 2:
        return np.zeros(y.shape[1])
    shuffled = errors_on([(fold != k, fold == k) for k in range(3)])[tested]
    errors = errors[tested]
    totals = np.stack([np.bincount(units[tested], each) for each in errors.T], 1)
    others = np.bincount(units[tested])[units[tested], None] - 1
    shared = _clear_mean(errors * (totals[units[tested]] - errors) / others.clip(1))
    if (own := anchors(rows[tested])) is not None:
        # The median, since a law is as narrow as the errors of the rows that were memorised.
        usual = 1.48 * np.median(np.abs(compress(own) - y[tested]), 0)
        shared = np.minimum(shared, _clear_mean(errors**2 - usual**2))
    return np.maximum(_clear_mean(errors**2 - shuffled**2), shared)


def _clear_mean(values: np.ndarray) -> np.ndarray:
    """Each column's mean: nothing if it is within two standard errors of zero, all if clear."""
    mean = values.mean(0).clip(1e-100)
    return mean * (1 - 4 * values.var(0) / len(values) / mean**2).clip(0)
