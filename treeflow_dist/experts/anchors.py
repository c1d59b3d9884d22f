"""Cross-fitted point predictions: each fold's CatBoost model, blended with two other opinions."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from catboost import CatBoost
from scipy.optimize import nnls
from torch import nn

from ..features.contract import Examples, Features, Sizes
from ..numerics.robust import expand
from . import boosters
from .neighbours import REACH, Advice, Neighbours
from .smoother import Smoother
from .tree_inputs import TreeInputs

MAX_TREES = 700
# Neighbours stay if their share in the blend is this many standard errors above zero, or if this
# share of rows has exactly the nearest row's value of a continuous target.
SIGNIFICANT, MIN_REPEATS = 1.65, 0.05


def booster_settings(rows: int, columns: int) -> dict[str, Any]:
    rate = float(np.clip(0.06 * (rows / 500) ** 0.3, 0.06, 0.25))
    return {
        "iterations": min(int(95 / rate), MAX_TREES),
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


def _best_shares(
    gaps: np.ndarray, errors: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `(opinions, targets)` shares of the gaps that best explain the errors, and the rest."""
    if not len(gaps):
        return np.zeros((0, errors.shape[1])), errors
    root = np.sqrt(weight)[:, None]
    each_target = zip((gaps * root).T, (errors * root).T, strict=True)
    shares = np.stack([nnls(*each)[0] for each in each_target], 1).clip(0, 1)
    return shares, errors - (shares[:, None] * gaps).sum(0)


class Anchors(nn.Module):
    """The trees and smoothers of every fold, and the neighbours that they share.

    Attributes:
        shares: `(opinions, targets)`: how far to go from the trees towards each other opinion.
        scales: `(opinions + 1, targets)`: their usual distances from the trees, then the blend's
            from y.
    """

    def __init__(self, targets: int = 1) -> None:
        super().__init__()
        self.boosters: list[CatBoost | None] = []
        self.smoother: Smoother | None = None
        self.neighbours: Neighbours | None = None
        self.shares, self.scales = np.zeros((0, targets)), np.ones((1, targets))

    @property
    def targets(self) -> int:
        return self.shares.shape[1]

    @property
    def width(self) -> int:
        advice = 0 if self.neighbours is None else 2 * self.targets + 1
        return self.targets * (1 + len(self.shares)) + advice

    def fit_lead(self, examples: Examples, inputs: TreeInputs, y: np.ndarray) -> CatBoost | None:
        """Grow the last fold's booster, which tells the other parts what columns matter."""
        self.boosters = [None] * examples.folds.count
        examples.progress.reset(len(self.boosters))
        return self._grow(examples, inputs, y, examples.folds.splits - 1, torch.get_num_threads())

    @contextmanager
    def boosting(self, examples: Examples, inputs: TreeInputs, y: np.ndarray) -> Iterator[None]:
        """Grow the other boosters while the caller uses one core, all that a small net needs."""
        cores, worker = torch.get_num_threads(), ThreadPoolExecutor(1)
        others = [k for k in range(len(self.boosters)) if k != examples.folds.splits - 1]
        free = max(cores - 1, 1)
        try:
            torch.set_num_threads(1)
            grown = worker.map(lambda k: self._grow(examples, inputs, y, k, free), others)
            yield
            free = cores
            list(grown)
        finally:
            torch.set_num_threads(cores)
            worker.shutdown(cancel_futures=True)

    def _grow(
        self, examples: Examples, inputs: TreeInputs, y: np.ndarray, k: int, threads: int
    ) -> CatBoost | None:
        folds, x = examples.folds, inputs.matrix(k)
        train, stop = folds.trains[:, k], folds.tested == k
        settings = booster_settings(*x.shape)
        settings |= {"random_seed": examples.seed + k, "thread_count": threads}
        if not stop.any():  # it has no rows to stop on
            settings["iterations"] = getattr(self.boosters[folds.splits - 1], "tree_count_", 1)
        self.boosters[k] = boosters.boost(x, y, examples.weight, train, stop, **settings)
        examples.progress.update()
        return self.boosters[k]

    def fit_smoother(
        self, examples: Examples, y: np.ndarray, features: Features, levels: int
    ) -> None:
        trains = examples.folds.trains.T
        tests = examples.folds.tested == np.arange(len(trains))[:, None]
        sizes = Sizes(features.columns.shape[1], levels, targets=self.targets, members=len(trains))
        self.smoother = Smoother(sizes).to(examples.device)
        self.smoother.fit(features, y, trains * examples.weight, tests * examples.weight)
        self.smoother.cpu()

    def fit_neighbours(
        self, examples: Examples, inputs: TreeInputs, y: np.ndarray, importance: np.ndarray
    ) -> None:
        trains = examples.folds.trains.T
        if importance.any() and trains.sum(1).min() >= 2 * REACH:
            self.neighbours = Neighbours.grow(examples, inputs, y, importance, trains)

    def blend(
        self, examples: Examples, inputs: TreeInputs, y: np.ndarray, features: Features
    ) -> None:
        """Weigh the opinions by their held-out errors, and drop neighbours that tell nothing."""
        rough, gaps, advice = self._opinions(features, inputs, examples.folds.tested)
        errors, gaps = y - rough[:, 0], gaps[:, :, 0]
        shares, left = _best_shares(gaps, errors, examples.weight)
        if advice is not None:
            pull = gaps[-1] * examples.weight[:, None]
            doubt = np.linalg.norm(pull * left, axis=0) / ((pull * gaps[-1]).sum(0) + 1e-30)
            repeats = 0 if examples.has_atoms else (advice.nearest == y.astype(np.float32)).mean()
            if (shares[-1] <= SIGNIFICANT * doubt).all() and repeats < MIN_REPEATS:
                self.neighbours, gaps = None, gaps[:-1]
                shares, left = _best_shares(gaps, errors, examples.weight)
        self.shares, self.scales = shares, 1.5 * np.abs([*gaps, left]).mean(1) + 1e-9

    def forward(
        self, features: Features, inputs: TreeInputs, sets: list[int] | np.ndarray
    ) -> np.ndarray:
        """`(rows, sets, width)` anchors, from a list of sets or an array of each row's own."""
        if not (self.boosters and len(features)):
            return np.zeros((len(features), 1, self.width))
        rough, gaps, advice = self._opinions(features, inputs, sets)
        blend = rough + (self.shares[:, None, None] * gaps).sum(0)
        # The flow sees the gaps too: where the opinions differ, all are less sure.
        parts = [expand(blend), *(gaps / self.scales[:-1, None, None])]
        if advice is not None:
            doubts = [np.log(advice.spread / self.scales[-1] + 0.1), 4 * advice.agreement - 2]
            parts.append((advice.nearest[:, None] - blend) / self.scales[-1])
            parts.append(np.concatenate(doubts, 1)[:, None].repeat(rough.shape[1], 1))
        return np.concatenate(parts, -1)

    def _opinions(
        self, features: Features, inputs: TreeInputs, sets: list[int] | np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Advice | None]:
        """The trees' `(rows, sets, targets)` predictions, and the others' gaps to them."""
        if isinstance(sets, list):
            each = [boosters.predict(self.boosters[k], inputs.pool(k), self.targets) for k in sets]
            rough = np.stack(each, 1)
        else:
            rough = np.zeros((len(sets), 1, self.targets))
            for k in np.unique(sets):
                rows = boosters.pool(inputs.matrix(k, sets == k))
                rough[sets == k, 0] = boosters.predict(self.boosters[k], rows, self.targets)
        gaps, advice = [], None
        if self.smoother is not None:
            chosen = np.arange(len(rough))[:, None], np.reshape(sets, (-1, rough.shape[1]))
            gaps.append(self.smoother.predict(features)[chosen] - rough)
        if self.neighbours is not None:
            advice = self.neighbours.advise(inputs, None if isinstance(sets, list) else sets)
            gaps.append(advice.mean[:, None] - rough)
        return rough, np.reshape(gaps, (len(gaps), *rough.shape)), advice

    def get_extra_state(self) -> dict[str, Any]:
        forest = self.neighbours and {k: torch.tensor(v) for k, v in vars(self.neighbours).items()}
        return {
            "boosters": [boosters.to_tensor(model) for model in self.boosters],
            "smoother": self.smoother and asdict(self.smoother.sizes),
            "neighbours": forest,
            "shares": torch.tensor(self.shares),
            "scales": torch.tensor(self.scales),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.boosters = [boosters.from_tensor(blob) for blob in state["boosters"]]
        self.smoother = state["smoother"] and Smoother(Sizes(**state["smoother"])).freeze()
        self.neighbours = state["neighbours"] and Neighbours(
            **{name: each.numpy(force=True) for name, each in state["neighbours"].items()}
        )
        self.shares, self.scales = (state[name].numpy(force=True) for name in ("shares", "scales"))
