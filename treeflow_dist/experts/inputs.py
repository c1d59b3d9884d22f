"""A table's rows in the forms that experts read: a matrix for trees, and columns for the rest."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from catboost import CatBoost, Pool
from torch import Tensor

from ..data.schema import Table
from ..features.contract import Examples, Features
from ..features.scaler import ColumnScaler, level_indexes, level_offsets
from ..numerics.robust import compress
from . import boosters

PRIOR_ROWS = 5  # a level's mean is shrunk as if this many average rows had joined it
MAX_SHOWN_COLUMNS = 128
MAX_ONE_HOT = 16  # levels of a category; one with more is given by its levels' effects


@dataclass(frozen=True)
class Encoding:
    """Turns a table into `Inputs`.

    Attributes:
        effects: `(folds, levels, statistics)`: each level's mean targets and frequency, among the
            rows that each fold may learn from.
        serving: The folds that predict new rows.
        shown: Those of the scaler's outputs that networks see.
        gates: The factor of each, which is small for a column that seems of no use.
        importance: The share of each number column, then of each category, in a pilot model's
            predictions. Only fitting needs it, so it is not saved.
    """

    scaler: ColumnScaler
    effects: np.ndarray
    serving: list[int]
    shown: np.ndarray
    gates: np.ndarray
    importance: np.ndarray

    @classmethod
    def infer(cls, examples: Examples) -> Self:
        """An encoding that shows every column in full."""
        scaler = ColumnScaler.infer(examples.table.numbers.numpy())
        effects = np.stack([_level_effects(examples, rows) for rows in examples.folds.trains.T])
        serving = list(map(int, examples.folds.serving))
        importance = np.zeros(len(scaler.kept) + examples.table.codes.shape[1])
        shown = np.arange(scaler.width)
        return cls(scaler, effects, serving, shown, np.ones(scaler.width), importance)

    def gated(self, importance: np.ndarray) -> Self:
        """Scale down the columns of little importance, the more so the more columns there are."""
        if not importance.any():
            return self
        kept = len(self.scaler.kept)
        gates = np.full(self.scaler.width, min(8 / max(len(self.scaler.flagged), 1), 1.0))
        gates[:kept] = np.clip(32 * importance[:kept], min(8 / max(kept, 1), 1), 1)
        shown = np.sort(np.argsort(-gates, kind="stable")[:MAX_SHOWN_COLUMNS])
        return replace(self, shown=shown, gates=gates[shown], importance=importance)

    def to_record(self) -> dict[str, Any]:
        return {
            "scaler": asdict(self.scaler),
            "effects": torch.tensor(self.effects),
            "serving": self.serving,
            "shown": torch.tensor(self.shown),
            "gates": torch.tensor(self.gates),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        arrays = {name: record[name].numpy(force=True) for name in ("effects", "shown", "gates")}
        scaler = ColumnScaler(**record["scaler"])
        return cls(scaler, serving=record["serving"], importance=np.zeros(0), **arrays)


def _level_effects(examples: Examples, rows: np.ndarray) -> np.ndarray:
    """`(levels, statistics)` over `rows`: each level's mean targets, and its frequency."""
    levels = level_indexes(examples.table).numpy()[rows]
    count = level_offsets(examples.table)[-1]
    weight = examples.weight[rows]
    y = compress(examples.y[rows, :4])
    y = y - weight @ y / max(weight.sum(), 1e-300)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(levels.ravel(), (values * weight).repeat(levels.shape[1]), count)

    mass = total(np.ones(len(weight)))
    shared = np.bincount(levels.ravel(), minlength=count) > 1  # or the mean is one row's target
    means = [shared * total(column) / (mass + PRIOR_ROWS) for column in y.T]
    return np.stack([*means, mass], 1).astype(np.float32)


class Inputs:
    """Encoded rows. Each form is computed when an expert first asks for it.

    Attributes:
        standard: `(rows, number columns)` standardised numbers, with their missing values.
        levels: `(rows, category columns)` indexes into one list of all levels.
    """

    def __init__(self, table: Table, encoding: Encoding) -> None:
        self.table = table
        self.encoding = encoding
        self.standard = encoding.scaler.standardise(table.numbers)
        self.levels = level_indexes(table)
        self._pools: dict[int, Pool] = {}

    def __len__(self) -> int:
        return len(self.levels)

    @cached_property
    def numbers(self) -> np.ndarray:
        """`standard` in float32, with at least the one column that CatBoost insists on."""
        if not self.standard.shape[1]:
            return np.zeros((len(self), 1), np.float32)
        return self.standard.float().numpy()

    @cached_property
    def columns(self) -> Tensor:
        """The shown columns: bounded numbers, then flags for the missing ones."""
        return self.encoding.scaler(self.table.numbers, self.standard)[:, self.encoding.shown]

    @cached_property
    def features(self) -> Features:
        """The gated columns and the levels, as networks read them."""
        nothing = self.table.codes[:, :0]
        gated = self.columns * torch.from_numpy(self.encoding.gates)
        return Features(gated, self.levels, nothing, nothing)

    def matrix(self, fold: int | np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Numbers, and levels as `fold` knows them. That is one fold, or each row's own."""
        effects = self.encoding.effects[np.reshape(fold, (-1, 1)), self.levels.numpy()[rows]]
        return np.concatenate([self.numbers[rows], *effects.transpose(2, 0, 1)], 1)

    def finite(self, fold: int, rows: np.ndarray | slice) -> np.ndarray:
        """The standardised columns with flags for the missing ones, an indicator for each level of
        a small category, and the fold's effects of a large one's.
        """
        flagged = self.table.numbers.detach().numpy()[:, self.encoding.scaler.flagged]
        parts = [np.nan_to_num(self.numbers[rows]).clip(-1e3, 1e3), np.isnan(flagged[rows])]
        codes = self.table.codes.numpy()[rows]
        levels = self.levels.numpy()[rows]
        for i, category in enumerate(self.table.schema.categories):
            if len(category.levels) <= MAX_ONE_HOT:
                parts.append(codes[:, [i]] == np.arange(len(category.levels)) + 1)
            else:
                parts.append(self.encoding.effects[fold, levels[:, i], :-1])
        return np.concatenate(parts, 1, dtype=float)

    def pool(self, fold: int) -> Pool:
        """Every row's `matrix`, for CatBoost."""
        fold = fold if self.levels.shape[1] else 0
        if fold not in self._pools:
            self._pools[fold] = boosters.pool(self.matrix(fold))
        return self._pools[fold]

    def by_fold(
        self, fold: np.ndarray | None, predict: Callable[[int, np.ndarray | slice], np.ndarray]
    ) -> np.ndarray:
        """Gather `predict(fold, rows)` from every serving fold, or from each row's own."""
        if fold is None:
            return np.stack([predict(k, slice(None)) for k in self.encoding.serving], 1)
        parts = [predict(k, fold == k) for k in np.unique(fold).tolist()]
        return np.concatenate(parts)[np.argsort(fold, kind="stable").argsort(), None]

    def importances(self, model: CatBoost | None) -> np.ndarray:
        """The share in a model's predictions of each number column, then of each category."""
        count = self.standard.shape[1]
        categories = self.levels.shape[1]
        if model is None:
            return np.zeros(count + categories)
        shares = boosters.importances(model)
        statistics = self.encoding.effects.shape[2]
        of_levels = shares[self.numbers.shape[1] :].reshape(statistics, categories)
        return np.concatenate([shares[:count], of_levels.sum(0)])
