"""What the trees see: a numeric matrix, and targets that are safe for squared error."""

from functools import cached_property

import numpy as np
from catboost import CatBoost, Pool
from scipy.stats import truncnorm

from ..data.schema import Table
from ..features.contract import Examples
from ..features.scaler import ColumnScaler, level_indexes, level_offsets
from ..numerics.robust import compress
from . import boosters

PRIOR_ROWS = 5  # a level's mean is shrunk as if this many average rows had joined it


def level_effects(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """`(levels, statistics)` over `rows`: each level's mean targets, and its frequency."""
    levels, count = level_indexes(examples.table).numpy()[rows], level_offsets(examples.table)[-1]
    weight, y = examples.weight[rows], compress(examples.y[rows, :4])

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(levels.ravel(), (values * weight).repeat(levels.shape[1]), count)

    mass = total(np.ones(len(weight)))
    means = [total(column - column.mean()) / (mass + PRIOR_ROWS) for column in y.T]
    return np.stack([*means, mass], 1).astype(np.float32)


class TreeInputs:
    """A table's rows for each fold's trees, which know the levels only from their own rows.

    Args:
        effects: `(folds, levels, statistics)`.
    """

    def __init__(self, table: Table, scaler: ColumnScaler, effects: np.ndarray) -> None:
        self.standard, self.levels = scaler.standardise(table.numbers), level_indexes(table)
        self.effects = effects
        self._pools: dict[int, Pool] = {}

    @cached_property
    def numbers(self) -> np.ndarray:
        # CatBoost refuses a matrix with no columns.
        return (
            self.standard.float().numpy()
            if self.standard.shape[1]
            else np.zeros((len(self.levels), 1), np.float32)
        )

    def matrix(self, fold: int | np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`fold` is one fold, or each row's own."""
        effects = self.effects[np.reshape(fold, (-1, 1)), self.levels.numpy()[rows]]
        return np.concatenate([self.numbers[rows], *effects.transpose(2, 0, 1)], 1)

    def importances(self, model: CatBoost | None) -> np.ndarray:
        """The share in a model's predictions of each number column, then of each category."""
        count, categories = self.standard.shape[1], self.levels.shape[1]
        if model is None:
            return np.zeros(count + categories)
        shares = boosters.importances(model)
        of_levels = shares[self.numbers.shape[1] :].reshape(self.effects.shape[2], categories)
        return np.concatenate([shares[:count], of_levels.sum(0)])

    def pool(self, fold: int) -> Pool:
        fold = fold if self.levels.shape[1] else 0
        if fold not in self._pools:
            self._pools[fold] = boosters.pool(self.matrix(fold))
        return self._pools[fold]


def impute_censored(x: np.ndarray, examples: Examples) -> np.ndarray:
    """Compressed targets, with each censored one at its expectation under a rough Gaussian model.

    Trees that were fitted to the bounds themselves would be biased towards them.
    """
    y, low, high = (compress(each) for each in (examples.y, examples.low, examples.high))
    censored, everything, doubt = low != high, np.ones(len(y), bool), 0.0
    for _ in range(5 if censored.any() else 0):
        model = boosters.boost(
            x, y, examples.weight, everything, iterations=60, depth=4, learning_rate=0.15
        )
        mean = boosters.predict(model, boosters.pool(x), 1)
        sd = np.sqrt(np.mean((y - mean) ** 2) + doubt) + 1e-6
        start, end = (np.clip((bound - mean)[censored] / sd, -8, 8) for bound in (low, high))
        expected = truncnorm.mean(start - 1e-3, end + 1e-3)
        y[censored] = np.clip(mean[censored] + sd * expected, low[censored], high[censored])
        doubt = 0.4 * sd**2 * censored.mean()  # about the variance of a normal's half
    return y
