"""The one split that serves the anchors, the members and early stopping."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, check_cv

from .frames import Frame
from .matching import group_labels
from .parsing import distinct

FOLDS, MAX_FOLDS = 5, 20
MIN_COPIES = 0.25  # the share of rows that repeat an earlier one


@dataclass(frozen=True)
class Folds:
    """Which rows each fold may learn from. Trees, experts and networks all obey it.

    The splitter's own folds come first. Any further ones serve the rows that it never tests, or
    serve new rows.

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
        tested = np.concatenate([part.tested for part in parts])
        trains = np.concatenate([part.trains for part in parts])
        return replace(parts[0], tested=tested, trains=trains)


def copies(frame: Frame, y: np.ndarray) -> np.ndarray | None:
    """Labels that keep equal rows together, if the table seems oversampled or joined to itself.

    Each row's twin in another fold would make new rows look easier than they are. Fewer copies are
    taken as typical of the rows to come, as are those of a table with few possible rows.
    """
    labels, most = np.zeros(len(y), int), (1 - MIN_COPIES) * len(y)
    counts = []
    for columns in (frame.columns.items(), (("y", each) for each in y.T)):
        for name, values in columns:
            positions, uniques = distinct(name, values)
            labels = pd.factorize(labels * len(uniques) + positions)[0]
            if labels.max() >= most:
                return None
        counts.append(labels.max() + 1)
    # Where equal features come with differing targets, the copies are chance.
    features, rows = counts
    return labels if features > 0.9 * rows and rows >= max(len(y) / 10, MAX_FOLDS) else None


def make_folds(X: Any, frame: Frame, y: np.ndarray, groups: Any, cv: Any, seed: int) -> Folds:
    rows = len(y)
    shuffled = cv is None or isinstance(cv, int | np.integer)
    if groups is None and shuffled:
        groups = copies(frame, y)
    elif groups is not None:
        groups = group_labels(groups, rows)[0]
        if len(np.unique(groups)) < 2:
            raise ValueError("groups needs at least two groups, so that one can be held out.")
    if shuffled and groups is None:
        cv = KFold(FOLDS if cv is None else cv, shuffle=True, random_state=seed)
    elif shuffled:
        cv = GroupKFold(min(FOLDS, len(np.unique(groups))) if cv is None else cv)
    tested, trains = np.full(rows, -1, np.int8), []
    for fold, (train, test) in enumerate(check_cv(cv).split(X, y[:, 0], groups)):
        if fold == MAX_FOLDS:
            raise ValueError(
                f"cv gives more than {MAX_FOLDS} splits, and each needs its own trees."
            )
        trains.append(np.zeros(rows, bool))
        trains[-1][train] = True
        if trains[-1][test].any():
            raise ValueError(f"Split {fold} of cv tests rows that it also trains on.")
        if groups is not None and np.intersect1d(groups[train], groups[test]).size:
            raise ValueError(
                f"Split {fold} of cv divides a group. Use a splitter such as GroupKFold."
            )
        tested[test] = fold
    if len(trains) < 2:
        raise ValueError("cv must give at least two splits. For one, use validation=(X, y).")
    splits = len(trains)
    if (tested >= 0).all():
        return Folds(tested, np.stack(trains, 1), splits, list(range(splits)))
    # With time-ordered folds the early ones are stale, so new rows get one that saw every row.
    trains += [np.ones(rows, bool), tested >= 0]
    tested[tested < 0] = splits + 1
    return Folds(tested, np.stack(trains, 1), splits, [splits])
