"""The expert for rough functions: one CatBoost model for each fold."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from catboost import CatBoost

from ..features.contract import Examples
from . import boosters
from .base import Expert, Prediction, Record
from .inputs import Inputs


@dataclass(frozen=True)
class BoostingSettings:
    """The most trees in a booster. CatBoost's other parameters follow the table's shape."""

    max_trees: int = 700

    def parameters(self, rows: int, columns: int) -> dict[str, Any]:
        rate = float(np.clip(0.06 * (rows / 500) ** 0.3, 0.06, 0.25))
        return {
            "iterations": min(int(95 / rate), self.max_trees),
            "depth": 6 + (rows > 5_000) + (rows > 12_000) + (rows > 40_000),
            "learning_rate": rate,
            # A split costs columns times borders. A few columns need fine borders, and many do not.
            "border_count": int(np.clip(800 / columns, 32, 254)),
            # Sampling the columns saves time on a large table, and finds only noise on a small one.
            "rsm": float(np.clip(max(5 / columns, min(0.4, 30 / columns), 2000 / rows), 0.1, 1)),
            "score_function": "L2",
            "random_strength": 0,
            "bootstrap_type": "No",
            "early_stopping_rounds": round(2 / rate) + 5,
        }


class BoostedTrees(Expert):
    """Gradient-boosted symmetric trees.

    Each booster is cut where the other folds' held-out errors were least. Cut at its own least
    error, it would look better on its few held-out rows than it is.
    """

    kind = "boosted_trees"
    draws_from_torch = False

    def __init__(self, settings: BoostingSettings | None = None) -> None:
        self.settings = settings or BoostingSettings()
        self.boosters: list[CatBoost | None] = []
        self.targets = 1
        self.threads = max(torch.get_num_threads() - 1, 1)  # one core is left for the others

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        folds = examples.folds
        self.targets = examples.y.shape[1]
        self.boosters = []
        curves = np.zeros((folds.count, self.settings.max_trees))
        for k in range(folds.count):
            x = inputs.matrix(k)
            stop = folds.tested == k
            parameters = self.settings.parameters(*x.shape)
            if not stop.any():
                parameters["iterations"] = int(curves.sum(0).argmin()) + 1
            booster = boosters.boost(
                x,
                examples.y,
                examples.weight,
                folds.trains[:, k],
                stop,
                errors=(errors := list[float]()),
                use_best_model=False,
                random_seed=examples.seed + k,
                thread_count=self.threads,
                **parameters,
            )
            self.boosters.append(booster)
            if errors:
                padded = np.pad(errors, (0, curves.shape[1] - len(errors)), "edge")
                curves[k] = padded**2 * examples.weight[stop].sum()
        for k, booster in enumerate(self.boosters):
            if booster is not None:
                best = np.delete(curves, k, 0).sum(0).argmin() + 1
                booster.shrink(int(min(best, booster.tree_count_)))
        return any(booster is not None for booster in self.boosters)

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        def predict(k: int, rows: np.ndarray | slice) -> np.ndarray:
            pool = inputs.pool(k) if fold is None else boosters.pool(inputs.matrix(k, rows))
            return boosters.predict(self.boosters[k], pool, self.targets)

        return Prediction(inputs.by_fold(fold, predict))

    def to_record(self) -> Record:
        return {"targets": self.targets, "boosters": list(map(boosters.to_tensor, self.boosters))}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls()
        expert.targets = record["targets"]
        expert.boosters = list(map(boosters.from_tensor, record["boosters"]))
        return expert
