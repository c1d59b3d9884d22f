"""A cheap cross-fitted regression, for choices that must be made before the experts are fitted."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse

from ...data.editing import take
from ...data.folds import Folds
from ...data.schema import Table
from ...experts import boosters
from ...features.scaler import ColumnScaler, level_indexes

MAX_LINEAR = 400  # columns and levels
PENALTIES = np.geomspace(0.3, 1e5, 12)
MAX_TREE_ROWS = 20_000
MIN_GROUPS = 5


def frequent_levels(table: Table) -> tuple[np.ndarray, sparse.csc_array]:
    """The indexes of the most frequent category levels, and their indicators."""
    levels = level_indexes(table).numpy()
    rows = np.arange(len(levels)).repeat(levels.shape[1])
    shape = len(levels), levels.max(initial=-1) + 1
    indicators = sparse.csc_array((np.ones(len(rows), np.float32), (rows, levels.ravel())), shape)
    frequent = np.argsort(-indicators.sum(0), kind="stable")[: MAX_LINEAR // 2]
    return frequent, indicators[:, frequent]


class Pilot:
    """Ridge regression, then a few boosted trees on what it leaves."""

    def __init__(self, table: Table, folds: Folds, seed: int) -> None:
        self.table = table
        self.folds = folds
        self.seed = seed

    @cached_property
    def _numbers(self) -> np.ndarray:
        numbers = self.table.numbers
        scaler = ColumnScaler.infer(numbers.numpy())
        standard = scaler.standardise(numbers).nan_to_num().clamp(-6, 6)
        return torch.cat([standard, numbers[:, scaler.flagged].isnan()], 1).numpy()

    @cached_property
    def _design(self) -> np.ndarray:
        """Numbers, then indicators of the most frequent levels."""
        numbers = self._numbers[:, :MAX_LINEAR].astype(np.float32)
        return np.hstack([numbers, frequent_levels(self.table)[1].toarray()])

    def by_level(self, group: np.ndarray) -> tuple["Pilot", "Pilot | None"]:
        """A pilot on the columns that vary within groups, and one with a row for each group on
        the other columns, if there are any.
        """
        _, first, label = np.unique(group, return_index=True, return_inverse=True)
        numbers = self.table.numbers
        codes = self.table.codes
        repeats = np.arange(len(group)) != first[label]
        if len(first) < MIN_GROUPS or not repeats.any():
            return self, None
        cells = torch.cat([numbers.nan_to_num(np.pi), codes], 1)
        is_same = cells[repeats] == cells[first[label][repeats]]
        # A column that is nearly constant overall is as constant within any groups.
        by_chance = (cells == cells.roll(len(cells) // 2, 0)).double().mean(0)
        outer = (1 - is_same.double().mean(0)) < 0.05 * (1 - by_chance)
        if not outer.any():
            return self, None

        def keeping(kept: torch.Tensor) -> Table:
            of_numbers, of_codes = kept.split([numbers.shape[1], codes.shape[1]])
            return replace(self.table, numbers=numbers.where(of_numbers, 0), codes=codes * of_codes)

        between = Pilot(take(keeping(outer), first), self.folds[first], self.seed)
        return Pilot(keeping(~outer), self.folds, self.seed), between

    def linear(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Out-of-fold `(rows, columns)` predictions by ridge regression."""
        return self._ridge(y, weight)[self.folds.tested, np.arange(len(y))]

    def predict(self, y: np.ndarray, weight: np.ndarray, trees: int = 120) -> np.ndarray:
        """Out-of-fold predictions of one column."""
        loc = np.average(y, weights=weight)
        scale = np.average((y - loc) ** 2, weights=weight) ** 0.5 + 1e-100
        standard = (y[:, None] - loc) / scale
        lines = self._ridge(standard, weight)
        x = np.hstack([self._numbers, self.table.codes.numpy()]).astype(np.float32)
        sampled = np.random.default_rng(self.seed).random(len(y)) < MAX_TREE_ROWS / len(y)
        usable = sampled & (weight > 0)
        predicted = np.zeros(len(y))
        for line, trains, tests in zip(lines, self.folds.trains.T, self.folds.tests.T, strict=True):
            if not tests.any():
                continue
            model = None
            if x.shape[1] and min((trains & usable).sum(), (tests & usable).sum()) >= 5:
                model = boosters.boost(
                    x,
                    standard - line,
                    weight / weight.mean(),
                    trains & usable,
                    tests & usable,
                    iterations=trees,
                    depth=4,
                    learning_rate=0.15 * (120 / trees) ** 0.6,
                    border_count=32,
                    early_stopping_rounds=10,
                    random_strength=0,
                    bootstrap_type="No",
                    random_seed=self.seed,
                )
            rest = 0 if model is None else boosters.predict(model, boosters.pool(x[tests]), 1)
            predicted[tests] = (line[tests] + rest)[:, 0]
        return loc + scale * predicted

    def _ridge(self, y: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """`(folds, rows, columns)` predictions, with the penalty that is best out of fold."""
        x = self._design
        weight = weight / weight.mean()
        errors = np.zeros((len(PENALTIES), y.shape[1]))
        solutions = []
        for trains, tests in zip(self.folds.trains.T, self.folds.tests.T, strict=True):
            own = weight * trains + 1e-100
            centre = (own @ x / own.sum()).astype(np.float32)
            mean = own @ y / own.sum()
            scaled = (x - centre) * np.sqrt(own, dtype=np.float32)[:, None]
            values, vectors = np.linalg.eigh((scaled.T @ scaled).astype(float))
            projected = vectors.T @ (scaled.T @ ((y - mean) * np.sqrt(own)[:, None]))
            slopes = vectors @ (projected / (values.clip(0) + PENALTIES[:, None])[..., None])
            errors += weight[tests] @ np.square((x[tests] - centre) @ slopes + mean - y[tests])
            solutions.append((centre, mean, slopes))
        best = errors.argmin(0), slice(None), np.arange(y.shape[1])
        return np.stack(
            [(x - centre) @ slopes[best].T + mean for centre, mean, slopes in solutions]
        )
