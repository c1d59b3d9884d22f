"""The one split that serves the anchors, the members and early stopping."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import maximum_filter1d
from sklearn.model_selection import KFold, check_cv

from .copies import find_copies, merge
from .frames import Frame
from .matching import group_labels
from .options import whole_number

FOLDS = 5
MAX_FOLDS = 20
INNER_FOLDS = 3  # they predict the rows that a splitter never tests
UNTESTED = -1


@dataclass(frozen=True)
class Folds:
    """Which rows each fold may learn from. Trees, experts and networks all obey it.

    The splitter's own folds come first. Any further ones serve new rows, or the rows that it never
    tests.

    Attributes:
        tested: `(rows,)`: the fold that holds each row out, and so predicts it honestly.
        trains: `(rows, folds)`: whether each fold may learn from the row.
        splits: The number of the splitter's own folds.
        serving: The folds whose experts predict new rows.
    """

    tested: np.ndarray
    trains: np.ndarray
    splits: int
    serving: list[int]

    @property
    def count(self) -> int:
        return self.trains.shape[1]

    @property
    def tests(self) -> np.ndarray:
        """`(rows, folds)`: whether each fold is tested on the row."""
        return self.tested[:, None] == np.arange(self.count)

    def __getitem__(self, rows: np.ndarray) -> "Folds":
        return replace(self, tested=self.tested[rows], trains=self.trains[rows])

    @staticmethod
    def concatenate(parts: list["Folds"]) -> "Folds":
        """The folds of every rank's rows together."""
        if len({(part.splits, part.count) for part in parts}) > 1:
            raise ValueError(
                f"Every rank needs the same folds, but they have {[each.count for each in parts]}. "
                "Pass a cv that splits each rank's rows alike, such as a number of folds that is "
                "no larger than any rank's number of groups."
            )
        tested = np.concatenate([part.tested for part in parts])
        trains = np.concatenate([part.trains for part in parts])
        return replace(parts[0], tested=tested, trains=trains)


@dataclass(frozen=True)
class _Timeline:
    """What a splitter that moves on through time implies beyond its own splits.

    Attributes:
        latest: `(rows,)`: the rows that it would train on to predict those after the last.
        gap: The number of rows that it leaves between training and test.
    """

    latest: np.ndarray
    gap: int

    @classmethod
    def of(cls, trains: np.ndarray, tests: np.ndarray, cv: Any) -> "_Timeline | None":
        """None if some split trains on rows that a later one tests."""
        if (np.logical_or.accumulate(trains, axis=1) & tests).any():
            return None
        forgets = (trains.any(1) & ~trains[:, -1]).any()
        window = getattr(cv, "max_train_size", trains[:, -1].sum() if forgets else None)
        by_time = np.argsort(np.where(tests.any(1), tests.argmax(1), UNTESTED), kind="stable")
        latest = np.zeros(len(trains), bool)
        latest[by_time[-(window or len(trains)) :]] = True
        gap = tests[:, 0].argmax() - np.flatnonzero(trains[:, 0])[-1] - 1
        return cls(latest, max(gap, 0))


def make_folds(X: Any, frame: Frame, y: np.ndarray, groups: Any, cv: Any, seed: int) -> Folds:
    """Split the rows so that groups and copies are held out together.

    Args:
        X, groups: As the caller gave them, which is how a splitter gets them.
        frame: X as it was read.
        y: `(rows, targets)`.
        cv: None, a number of shuffled folds, a scikit-learn splitter, or its splits.
    """
    group = None if groups is None else group_labels(groups, len(y))[0]
    if group is not None and not group.any():
        raise ValueError("groups needs at least two groups, so that one can be held out.")
    copy = find_copies(frame, y)
    together = _together(group, copy)
    if isinstance(cv, str) or not (hasattr(cv, "split") or np.iterable(cv)):
        folds = _shuffled_folds(len(y), together, cv, seed)
        return _without_tested_copies(folds, copy) if together is group else folds

    random = np.random.default_rng(seed)
    splits = check_cv(cv).split(X, y[:, 0] if y.shape[1] == 1 else y, groups)
    trains, tests = _read_splits(splits, len(y), group)
    timeline = _Timeline.of(trains, tests, cv)
    tested = _choose_fold(tests, random)
    if copy is not None:
        # Copies follow one of their number, but never into training that the splitter denies them.
        leader = _leaders(copy, random)
        trains = trains & trains[leader]
        tested = tested[leader]
    folds = Folds(tested, trains, trains.shape[1], list(range(trains.shape[1])))
    if not tests.any(1).all():
        folds = _with_further_folds(folds, together, timeline, random)
    if not folds.trains.any(0).all():
        raise ValueError("cv leaves a fold no rows to learn from. Give it larger training sets.")
    return folds


def _together(group: np.ndarray | None, copy: np.ndarray | None) -> np.ndarray | None:
    """Labels `0, 1, ...` of the rows that no fold should divide."""
    if group is None or copy is None:
        return copy if group is None else group
    merged = merge(group, copy)
    # Copies can chain the groups into too few for even folds.
    is_coarse = merged.max() < MAX_FOLDS or np.bincount(merged).max() > len(merged) / FOLDS
    return group if is_coarse else merged


def _without_tested_copies(folds: Folds, copy: np.ndarray | None) -> Folds:
    """Withhold from each fold the copies of its test rows, unless they are most of its rows."""
    if copy is None:
        return folds
    is_tested = np.zeros((copy.max() + 1, folds.count), bool)
    is_tested[copy, folds.tested] = True
    trains = ~is_tested[copy]
    is_enough = (2 * trains.sum(0) >= folds.trains.sum(0)).all()
    return replace(folds, trains=trains) if is_enough else folds


def _shuffled_folds(rows: int, labels: np.ndarray | None, cv: Any, seed: int) -> Folds:
    units = rows if labels is None else labels.max() + 1
    count = min(FOLDS, units) if cv is None else whole_number("cv", cv, minimum=2)
    _check_count(count)
    if count > units:
        raise ValueError(f"cv asks for {count} folds, but there are only {units} rows or groups.")
    if labels is None:
        tested = np.empty(rows, np.int8)
        for fold, (_, test) in enumerate(
            KFold(count, shuffle=True, random_state=seed).split(tested)
        ):
            tested[test] = fold
    else:
        tested = _deal(labels, count, np.random.default_rng(seed))
    return Folds(tested, tested[:, None] != np.arange(count), int(count), list(range(count)))


def _check_count(splits: int) -> None:
    if splits > MAX_FOLDS:
        raise ValueError(f"cv gives more than {MAX_FOLDS} splits, and each needs its own trees.")
    if splits < 2:
        raise ValueError("cv must give at least two splits. For one, use validation=(X, y).")


def _deal(labels: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Each row's fold. Labels are dealt like cards, the largest first, so folds come out even."""
    sizes = np.bincount(labels)
    order = random.permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")]
    rounds = np.tile(np.arange(count), (len(sizes) // count + 1, 1))
    fold = np.empty(len(sizes), np.int8)
    fold[order] = random.permuted(rounds, axis=1).ravel()[: len(sizes)]
    return fold[labels]


def _read_splits(
    splits: Iterable[tuple[Any, Any]], rows: int, group: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """`(rows, splits)` masks of the rows that each split trains on, and of those that it tests."""
    masks = []
    for k, indexes in enumerate(islice(splits, MAX_FOLDS + 1)):
        if not all(map(len, indexes)):
            raise ValueError(f"Split {k} of cv has no rows to train on, or none to test.")
        train, test = np.zeros((2, rows), bool)
        train[indexes[0]] = True
        test[indexes[1]] = True
        if (train & test).any():
            raise ValueError(f"Split {k} of cv tests rows that it also trains on.")
        if group is not None and np.isin(group[test], group[train]).any():
            raise ValueError(f"Split {k} of cv divides a group. Use a splitter such as GroupKFold.")
        masks.append((train, test))
    _check_count(len(masks))
    trains, tests = np.stack(masks, -1)
    return trains, tests


def _choose_fold(tests: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """One of the splits that test each row, at random, so that every split keeps a fair share."""
    draws = random.integers(1, 2**16, tests.shape, np.uint16) * tests
    return np.where(tests.any(1), draws.argmax(1), UNTESTED).astype(np.int8)


def _leaders(labels: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each row, the one random row that stands for its label."""
    order = random.permutation(len(labels))
    leader = np.empty(labels.max() + 1, int)
    leader[labels[order]] = order
    return leader[labels]


def _with_further_folds(
    folds: Folds,
    together: np.ndarray | None,
    timeline: _Timeline | None,
    random: np.random.Generator,
) -> Folds:
    """Add a fold that serves new rows, and folds for the rows that the splitter never tests.

    Those rows are cross-fitted within the training set that holds the fewest tested rows. On a
    timeline it holds none, so that nothing is learned from the future.
    """
    tested = folds.tested.copy()
    untested = tested == UNTESTED
    allowed = folds.trains[:, folds.trains[~untested].sum(0).argmin()]
    labels = np.arange(len(tested))
    if together is not None and len(np.unique(together[allowed])) > 1:
        labels = together

    in_use = untested & np.isin(labels, labels[untested & folds.trains.any(1)])
    units = pd.factorize(labels[in_use])[0]
    blocks = _cut(units, allowed[in_use]) if timeline else _deal(units, INNER_FOLDS, random)
    tested[in_use] = folds.splits + 1 + blocks
    # Rows that no split uses, such as those before a window, would mislead the others' stopping.
    tested[untested & ~in_use] = folds.splits + 1 + INNER_FOLDS

    trains = [*folds.trains.T, timeline.latest if timeline else np.ones(len(tested), bool)]
    for fold in range(folds.splits + 1, max(folds.splits + INNER_FOLDS, tested.max()) + 1):
        held_out = np.isin(labels, labels[tested == fold])
        train = allowed & ~held_out
        spaced = allowed & ~maximum_filter1d(held_out, 2 * timeline.gap + 1 if timeline else 1)
        trains.append(spaced if 2 * spaced.sum() >= train.sum() else train)
    return Folds(tested, np.stack(trains, 1), folds.splits, [folds.splits])


def _cut(labels: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Each row's block, of consecutive labels with about equally many `counted` rows."""
    sizes = np.bincount(labels, counted)
    middles = (sizes.cumsum() - sizes / 2) / max(sizes.sum(), 1)
    return np.minimum(middles * INNER_FOLDS, INNER_FOLDS - 1).astype(np.int8)[labels]
