"""The one split that serves the anchors, the members and early stopping."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold, KFold, check_cv

from .frames import as_array
from .observations import Observations
from .parsing import distinct, level_name

FOLDS, MAX_FOLDS = 5, 20
PROBE_SHARE, MAX_PROBES = 0.1, 2000
MIN_COPIES = 0.25  # the share of rows that repeat an earlier one


@dataclass(frozen=True)
class Folds:
    """Which rows each fold learns from and is tested on.

    Attributes:
        tested: `(rows,)`: the fold that tests each row, or -1 if none does.
        trains: `(rows, folds)`: whether each fold's trees may learn from the row.
        probe: `(rows,)`: whether the row is withheld from the next fold too. Such rows show how
            much better two members are than one.
    """

    tested: np.ndarray
    trains: np.ndarray
    probe: np.ndarray

    @property
    def count(self) -> int:
        return self.trains.shape[1]

    def __getitem__(self, rows: np.ndarray) -> "Folds":
        return Folds(self.tested[rows], self.trains[rows], self.probe[rows])

    @staticmethod
    def concatenate(parts: list["Folds"]) -> "Folds":
        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return Folds(*map(np.concatenate, fields))

    def unseen(self) -> np.ndarray:
        """`(rows, folds)`: whether each fold's member must not learn from the row."""
        own, fold = self.tested[:, None], np.arange(self.count)
        return (own < 0) | (own == fold) | (self.probe[:, None] & ((own + 1) % self.count == fold))


def copies(data: Observations) -> np.ndarray | None:
    """Labels that keep equal rows together, if the table seems oversampled or joined to itself.

    Each row's twin in another fold would make new rows look easier than they are. Fewer copies are
    taken as typical of the rows to come, as are those of a table with few possible rows.
    """
    labels, most = np.zeros(len(data), int), (1 - MIN_COPIES) * len(data)
    counts = []
    for columns in (data.frame.columns.items(), (("y", each) for each in data.low.T)):
        for name, values in columns:
            positions, uniques = distinct(name, values)
            labels = pd.factorize(labels * len(uniques) + positions)[0]
            if labels.max() >= most:
                return None
        counts.append(labels.max() + 1)
    # Where equal features come with differing targets, the copies are chance.
    features, rows = counts
    return labels if features > 0.9 * rows and rows >= max(len(data) / 10, MAX_FOLDS) else None


def make_folds(y: np.ndarray, groups: Any, cv: Any, seed: int, probes: bool = True) -> Folds:
    rows, random = len(y), np.random.default_rng(seed)
    if groups is not None:
        groups = as_array(groups).reshape(-1)
        if len(groups) != rows:
            raise ValueError(f"groups has {len(groups)} values, but X has {rows} rows.")
        positions, uniques = distinct("groups", groups)
        groups = np.unique([level_name(group) for group in uniques], return_inverse=True)[1][
            positions
        ]
        if len(np.unique(groups)) < 2:
            raise ValueError("groups needs at least two groups, so that one can be held out.")
    shuffled = cv is None or isinstance(cv, int)
    if shuffled and groups is None:
        cv = KFold(FOLDS if cv is None else cv, shuffle=True, random_state=seed)
    elif shuffled:
        cv = GroupKFold(min(FOLDS, len(np.unique(groups))) if cv is None else cv)
    tested, trains = np.full(rows, -1, np.int8), []
    for fold, (train, test) in enumerate(check_cv(cv).split(y, y, groups)):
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
    probe = np.zeros(rows, bool)
    if probes and shuffled and groups is None and len(trains) > 2:
        probe = random.random(rows) < min(PROBE_SHARE, MAX_PROBES / rows)
    folds = Folds(tested, np.stack(trains, 1), probe)
    folds.trains[probe] &= ~folds[probe].unseen()
    return folds
