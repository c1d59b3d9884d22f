"""The default featurizer: frozen CatBoost trees."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from catboost import CatBoost

from . import boosters
from .features import ColumnScaler, Examples, Features, Featurizer, Sizes, level_offsets
from .schema import Table
from .smoother import Smoother
from .tree_inputs import TreeInputs, expand, impute_censored, level_effects

MAX_ANCHOR_TREES = 700
MAX_SHOWN_COLUMNS = 128


class CatBoostFeaturizer(Featurizer):
    """Frozen trees that give each row an anchor and a set of leaves.

    The anchors are point predictions from one model per fold, so that every fitted row has one
    that never saw it. The leaves come from a small forest that follows the spread as well.

    Args:
        model: A fitted CatBoost model to take the leaves from. Its predictions have seen y, so
            there are no anchors then.
        trees, depth: The size of the forest. By default the depth is 4 to 6, by the number of rows.
        anchors: Whether to train the anchors.
        smooth: Whether to blend each fold's trees with a small network, as far as that helps.
    """

    scaler: ColumnScaler
    effects: np.ndarray  # each fold's description of the category levels
    shown: np.ndarray  # the columns that the networks see
    gates: np.ndarray  # and how loudly
    blend: np.ndarray  # per target: the smoother's share, and its usual distance from the trees

    def __init__(
        self,
        model: CatBoost | None = None,
        *,
        trees: int = 64,
        depth: int | None = None,
        anchors: bool = True,
        smooth: bool = True,
    ) -> None:
        super().__init__()
        if model is not None:
            boosters.check_fitted(model)
        self.forest, self.wraps = model, model is not None
        self.trees, self.depth, self.smooth = trees, depth, smooth
        self.anchored = anchors and model is None
        self.boosters: list[CatBoost | None] = []
        self.smoother: Smoother | None = None

    def options(self) -> dict[str, Any]:
        return {
            "trees": self.trees,
            "depth": self.depth,
            "anchors": self.anchored,
            "smooth": self.smooth,
        }

    def unfitted(self) -> Featurizer:
        return CatBoostFeaturizer(self.forest if self.wraps else None, **self.options())

    def fit(self, examples: Examples) -> Sizes:
        table, folds, (rows, self.targets) = examples.table, examples.folds, examples.y.shape
        trains, self.serving = list(folds.trains.T), list(range(folds.count))
        if (folds.tested < 0).any():
            # With time-ordered folds the early anchors are stale, so new rows get one that saw every
            # row. Another, at index -1, serves the rows that no fold tests.
            trains += [np.ones(rows, bool), folds.tested >= 0]
            self.serving = [folds.count]
        self.scaler = ColumnScaler.infer(table.numbers.numpy())
        self.effects = np.stack([level_effects(examples, each) for each in trains])
        inputs = TreeInputs(table, self.scaler, self.effects)
        # Were a row's own y in its levels' means, the leaves would hand it to the flow.
        honest = inputs.matrix(folds.tested)
        y = impute_censored(honest, examples)
        depth = 6 + (rows > 5_000) + (rows > 12_000)

        if not self.wraps and self.trees:
            self.forest = boosters.boost(
                honest,
                y,
                examples.weight,
                trains[folds.count - 1],
                folds.tested == folds.count - 1,
                loss_function="RMSEWithUncertainty" if self.targets == 1 else "MultiRMSE",
                iterations=self.trees,
                depth=self.depth or depth - 2,
                learning_rate=0.1,
                random_seed=examples.seed,
            )
        self._index_leaves()
        self.boosters, self.smoother, self.blend = [], None, np.zeros((2, self.targets))
        if self.anchored:
            self._fit_boosters(examples, inputs, y, trains, depth)
        self._choose_columns()
        columns, levels = len(self.shown), int(level_offsets(table)[-1])
        if self.anchored and self.smooth:
            self.smoother = Smoother(
                Sizes(columns, levels, targets=self.targets, members=len(trains))
            )
            self._fit_smoother(self.smoother, examples, inputs, y, trains)
        anchors = self.targets * (1 + (self.smoother is not None))
        return Sizes(columns, levels, int(self.leaf_offsets[-1]), anchors)

    def _fit_boosters(
        self,
        examples: Examples,
        inputs: TreeInputs,
        y: np.ndarray,
        trains: list[np.ndarray],
        depth: int,
    ) -> None:
        folds, cores = examples.folds, torch.get_num_threads()
        rate = float(np.clip(0.06 * (len(y) / 500) ** 0.3, 0.06, 0.15))
        share = float(
            np.clip(30 / inputs.matrix(0, slice(0)).shape[1], 0.1, 1)
        )  # of the columns, per split

        def fit_fold(fold: int, threads: int) -> CatBoost | None:
            stop, iterations = (
                folds.tested == (fold if fold <= folds.count else -1),
                MAX_ANCHOR_TREES,
            )
            if fold == folds.count:  # it has no rows to stop on
                latest = self.boosters[fold - 1]
                iterations = 1 if latest is None else latest.tree_count_
            return boosters.boost(
                inputs.matrix(fold),
                y,
                examples.weight,
                trains[fold],
                stop,
                iterations=iterations,
                learning_rate=rate,
                depth=depth,
                bootstrap_type="No",
                rsm=share,
                early_stopping_rounds=30,
                random_seed=examples.seed + fold,
                thread_count=threads,
            )

        # CatBoost's threads scale poorly on small tables, so the folds share the cores instead.
        examples.progress.reset(len(trains))
        with ThreadPoolExecutor(cores) as executor:
            while (done := len(self.boosters)) < len(trains):
                batch = range(
                    done, min(done + cores, folds.count if done < folds.count else len(trains))
                )
                self.boosters += list(
                    executor.map(fit_fold, batch, [cores // len(batch)] * len(batch))
                )
                examples.progress.update(len(batch))

    def _choose_columns(self) -> None:
        """Quieten the columns that the trees found no use for, the more so the more there are."""
        kept, gates = len(self.scaler.kept), np.ones(self.scaler.width)
        for_mean = [
            boosters.importances(model)[:kept] for model in self.boosters if model is not None
        ]
        if kept and for_mean:
            for_spread = 0 if self.forest is None else boosters.importances(self.forest)[:kept]
            gates[:kept] = np.clip(
                32 * np.maximum(np.mean(for_mean, 0), for_spread), min(8 / kept, 1), 1
            )
            gates[kept:] = min(8 / max(len(self.scaler.flagged), 1), 1)
        self.shown = np.sort(
            np.argsort(-gates, kind="stable")[: MAX_SHOWN_COLUMNS if for_mean else None]
        )
        self.gates = gates[self.shown]

    def _fit_smoother(
        self,
        smoother: Smoother,
        examples: Examples,
        inputs: TreeInputs,
        y: np.ndarray,
        trains: list[np.ndarray],
    ) -> None:
        tested, weight = examples.folds.tested, examples.weight
        features = self._plain_features(examples.table, inputs)
        smoother.to(examples.device).fit(
            features,
            y,
            np.stack(trains) * weight,
            (tested == np.arange(len(trains))[:, None]) * weight,
        )
        rough, gap = (each[:, 0] for each in self._opinions(features, inputs, tested))
        share = np.average((y - rough) * gap, 0, weight) / (np.average(gap**2, 0, weight) + 1e-12)
        self.blend = np.stack([share.clip(0, 1), 1.5 * np.abs(gap).mean(0) + 1e-9])
        smoother.cpu()

    def forward(self, table: Table, fold: np.ndarray | None = None) -> Features:
        inputs = TreeInputs(table, self.scaler, self.effects)
        features = self._plain_features(table, inputs)
        leaves = np.tile(self.leaf_offsets[:-1], (len(table), 1))
        if self.forest is not None and len(table):
            if self.wraps:
                rows = boosters.raw_pool(self.forest, table)
            else:
                rows = (
                    inputs.pool(self.serving[-1])
                    if fold is None
                    else boosters.pool(inputs.matrix(fold))
                )
            leaves += boosters.leaves(self.forest, rows).astype(leaves.dtype)
        anchors = np.zeros((len(table), 1, self.targets * (1 + (self.smoother is not None))))
        if self.boosters and len(table):
            rough, gap = self._opinions(features, inputs, fold)
            anchors = expand(rough + self.blend[0] * gap)
            if self.smoother is not None:  # where the two disagree, both are less sure
                anchors = np.concatenate([anchors, gap / self.blend[1]], -1)
        return Features(
            features.columns, features.levels, torch.from_numpy(leaves), torch.from_numpy(anchors)
        )

    def _plain_features(self, table: Table, inputs: TreeInputs) -> Features:
        columns = self.scaler(table.numbers, inputs.standard)[:, self.shown] * torch.from_numpy(
            self.gates
        )
        return Features(columns, inputs.levels, table.codes[:, :0], table.numbers[:, :0])

    def _opinions(
        self, features: Features, inputs: TreeInputs, fold: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The trees' `(rows, folds, targets)` predictions, and the smoother's distance from them."""
        if fold is None:
            rough = np.stack(
                [
                    boosters.predict(self.boosters[k], inputs.pool(k), self.targets)
                    for k in self.serving
                ],
                1,
            )
        else:
            rough = np.zeros((len(fold), 1, self.targets))
            for k in np.unique(fold):
                rows = boosters.pool(inputs.matrix(k, fold == k))
                rough[fold == k, 0] = boosters.predict(self.boosters[k], rows, self.targets)
        if self.smoother is None:
            return rough, np.zeros_like(rough)
        smooth = self.smoother.predict(features)
        return rough, (
            smooth[:, self.serving] if fold is None else smooth[np.arange(len(fold)), fold, None]
        ) - rough

    def _index_leaves(self) -> None:
        counts = [] if self.forest is None else self.forest.get_tree_leaf_counts().tolist()
        self.leaf_offsets = np.cumsum(
            [0, *counts], dtype=np.int16 if sum(counts) < 2**15 else np.int32
        )

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "values": {name: getattr(self, name) for name in ("wraps", "targets", "serving")},
            "arrays": {
                name: torch.tensor(getattr(self, name))
                for name in ("effects", "shown", "gates", "blend")
            },
            "scaler": asdict(self.scaler),
            "smoother": self.smoother and asdict(self.smoother.sizes),
            "trees": [boosters.to_tensor(model) for model in (self.forest, *self.boosters)],
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state["values"], **{name: t.numpy(force=True) for name, t in state["arrays"].items()}
        )
        self.scaler = ColumnScaler(**state["scaler"])
        self.forest, *self.boosters = map(boosters.from_tensor, state["trees"])
        self.smoother = state["smoother"] and Smoother(Sizes(**state["smoother"])).freeze().eval()
        self._index_leaves()
