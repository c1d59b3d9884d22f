"""Cross-fitted point predictions: each fold's CatBoost model, blended with its smoother."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from catboost import CatBoost
from torch import nn

from . import boosters
from .features import Examples, Features, Sizes
from .folds import Folds
from .smoother import Smoother
from .tree_inputs import TreeInputs, expand

MAX_TREES = 700


def training_sets(folds: Folds) -> tuple[np.ndarray, list[int]]:
    """The `(sets, rows)` rows that each anchor learns from, and the sets that serve new rows."""
    if (folds.tested >= 0).all():
        return folds.trains.T, list(range(folds.count))
    # With time-ordered folds the early anchors are stale, so new rows get one that saw every row.
    # Another, at index -1, serves the rows that no fold tests.
    everything = np.ones(len(folds.tested), bool)
    return np.vstack([folds.trains.T, everything, folds.tested >= 0]), [folds.count]


def tree_depth(rows: int) -> int:
    return 6 + (rows > 5_000) + (rows > 12_000)


class Anchors(nn.Module):
    """The trees and smoothers of every fold.

    Attributes:
        blend: Per target, the smoother's share and its usual distance from the trees.
    """

    def __init__(self, targets: int = 1) -> None:
        super().__init__()
        self.boosters: list[CatBoost | None] = []
        self.smoother: Smoother | None = None
        self.blend = np.zeros((2, targets))

    @property
    def targets(self) -> int:
        return self.blend.shape[1]

    @property
    def width(self) -> int:
        return self.targets * (1 if self.smoother is None else 2)

    def fit_trees(self, examples: Examples, inputs: TreeInputs, y: np.ndarray) -> None:
        folds, (trains, _) = examples.folds, training_sets(examples.folds)
        columns = inputs.matrix(0, slice(0)).shape[1]
        settings = {
            "depth": tree_depth(len(y)),
            "learning_rate": float(np.clip(0.06 * (len(y) / 500) ** 0.3, 0.06, 0.15)),
            # Sampling the columns saves time on a large table, and finds only noise on a small one.
            "rsm": float(np.clip(30 / columns, 0.1, 1)) if y.size > 10_000 else 1.0,
            "bootstrap_type": "No",
            "early_stopping_rounds": 30,
        }

        def fit_one(k: int, threads: int) -> CatBoost | None:
            stop, trees = folds.tested == (k if k <= folds.count else -1), MAX_TREES
            if k == folds.count:  # it has no rows to stop on
                latest = self.boosters[k - 1]
                trees = 1 if latest is None else latest.tree_count_
            own = {"iterations": trees, "random_seed": examples.seed + k, "thread_count": threads}
            x = inputs.matrix(k)
            return boosters.boost(x, y, examples.weight, trains[k], stop, **settings, **own)

        # CatBoost's threads scale poorly on small tables, so the folds share the cores instead.
        cores = torch.get_num_threads()
        examples.progress.reset(len(trains))
        with ThreadPoolExecutor(cores) as executor:
            while (done := len(self.boosters)) < len(trains):
                end = min(done + cores, folds.count if done < folds.count else len(trains))
                threads = [cores // (end - done)] * (end - done)
                self.boosters += list(executor.map(fit_one, range(done, end), threads))
                examples.progress.update(end - done)

    def fit_smoother(
        self, examples: Examples, inputs: TreeInputs, y: np.ndarray, features: Features
    ) -> None:
        tested, weight = examples.folds.tested, examples.weight
        trains, _ = training_sets(examples.folds)
        tests = tested == np.arange(len(trains))[:, None]
        columns, levels = features.columns.shape[1], inputs.effects.shape[1]
        self.smoother = Smoother(Sizes(columns, levels, targets=self.targets, members=len(trains)))
        self.smoother.to(examples.device).fit(features, y, trains * weight, tests * weight)
        rough, gap = (each[:, 0] for each in self._opinions(features, inputs, tested))
        share = np.average((y - rough) * gap, 0, weight) / (np.average(gap**2, 0, weight) + 1e-12)
        self.blend = np.stack([share.clip(0, 1), 1.5 * np.abs(gap).mean(0) + 1e-9])
        self.smoother.cpu()

    def forward(
        self, features: Features, inputs: TreeInputs, sets: list[int] | np.ndarray
    ) -> np.ndarray:
        """`(rows, sets, width)` anchors, from a list of sets or an array of each row's own."""
        if not (self.boosters and len(features)):
            return np.zeros((len(features), 1, self.width))
        rough, gap = self._opinions(features, inputs, sets)
        anchors = expand(rough + self.blend[0] * gap)
        if self.smoother is None:
            return anchors
        # The flow sees the gap too: where the two disagree, both are less sure.
        return np.concatenate([anchors, gap / self.blend[1]], -1)

    def _opinions(
        self, features: Features, inputs: TreeInputs, sets: list[int] | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trees' `(rows, sets, targets)` predictions, and the smoother's gap to them."""
        if isinstance(sets, list):
            each = [boosters.predict(self.boosters[k], inputs.pool(k), self.targets) for k in sets]
            rough = np.stack(each, 1)
        else:
            rough = np.zeros((len(sets), 1, self.targets))
            for k in np.unique(sets):
                rows = boosters.pool(inputs.matrix(k, sets == k))
                rough[sets == k, 0] = boosters.predict(self.boosters[k], rows, self.targets)
        if self.smoother is None:
            return rough, np.zeros_like(rough)
        chosen = np.arange(len(rough))[:, None], np.reshape(sets, (-1, rough.shape[1]))
        return rough, self.smoother.predict(features)[chosen] - rough

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "boosters": [boosters.to_tensor(model) for model in self.boosters],
            "smoother": self.smoother and asdict(self.smoother.sizes),
            "blend": self.blend.tolist(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.boosters = [boosters.from_tensor(blob) for blob in state["boosters"]]
        self.smoother = state["smoother"] and Smoother(Sizes(**state["smoother"])).freeze()
        self.blend = np.array(state["blend"])
