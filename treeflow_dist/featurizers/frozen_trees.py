"""The default featurizer: frozen CatBoost trees."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from catboost import CatBoost

from ..data.schema import Table
from ..experts import boosters
from ..experts.anchors import Anchors
from ..experts.tree_inputs import TreeInputs, impute_censored, level_effects
from ..features.contract import Examples, Features, Featurizer, Sizes
from ..features.scaler import ColumnScaler
from . import wrapped

MAX_SHOWN_COLUMNS = 128


class CatBoostFeaturizer(Featurizer):
    """Frozen trees that give each row an anchor and a set of leaves.

    The anchors are point predictions from one model per fold, so that every fitted row has one
    that never saw it. The leaves come from a small forest that follows the spread as well.

    Args:
        model: A fitted CatBoost model to take the leaves from. Its predictions have seen y, so
            there are no anchors then.
        trees: The most trees in the forest.
        depth: Their depth; by default 4 or 5, by the number of rows.
        anchors: Whether to train the anchors.
        smooth: Whether to blend each fold's trees with a small network, as far as that helps.
        neighbours: Whether to consult the nearest fitted rows too, if that helps. The model then
            holds their targets, and ranges of their features.
    """

    scaler: ColumnScaler
    effects: np.ndarray  # each fold's description of the category levels
    shown: np.ndarray  # the columns that the networks see
    gates: np.ndarray  # and how loudly

    def __init__(
        self,
        model: CatBoost | None = None,
        *,
        trees: int = 32,
        depth: int | None = None,
        anchors: bool = True,
        smooth: bool = True,
        neighbours: bool = True,
    ) -> None:
        super().__init__()
        if model is not None:
            wrapped.check_fitted(model)
        self.forest, self.wraps = model, model is not None
        self.trees, self.depth, self.smooth, self.neighbours = trees, depth, smooth, neighbours
        self.anchored = anchors and model is None
        self.anchors = Anchors()

    def options(self) -> dict[str, Any]:
        return {
            "trees": self.trees,
            "depth": self.depth,
            "anchors": self.anchored,
            "smooth": self.smooth,
            "neighbours": self.neighbours,
        }

    def unfitted(self) -> Featurizer:
        return CatBoostFeaturizer(self.forest if self.wraps else None, **self.options())

    def fit(self, examples: Examples) -> Sizes:
        table, folds, targets = examples.table, examples.folds, examples.y.shape[1]
        trains, self.serving = folds.trains.T, folds.serving
        self.scaler = ColumnScaler.infer(table.numbers.numpy())
        self.effects = np.stack([level_effects(examples, rows) for rows in trains])
        inputs = TreeInputs(table, self.scaler, self.effects)
        # Were a row's own y in its levels' means, the leaves would hand it to the flow.
        honest = inputs.matrix(folds.tested)
        y = impute_censored(honest, examples)
        self.anchors = Anchors(targets)
        if not self.wraps and self.trees:
            self.forest = boosters.boost(
                honest,
                y,
                examples.weight,
                train=trains[folds.splits - 1],
                stop=folds.tested == folds.splits - 1,
                loss_function="RMSEWithUncertainty" if targets == 1 else "MultiRMSE",
                iterations=self.trees,
                depth=self.depth or 4 + (len(y) > 5_000),
                learning_rate=0.2 if self.anchored else 0.1,
                border_count=64,
                random_seed=examples.seed,
            )
        self._index_leaves()
        if self.anchored:
            self._fit_anchors(examples, inputs, y)
        else:
            self._choose_columns(None)
        levels, leaves = self.effects.shape[1], int(self.leaf_offsets[-1])
        return Sizes(len(self.shown), levels, leaves, self.anchors.width)

    def _fit_anchors(self, examples: Examples, inputs: TreeInputs, y: np.ndarray) -> None:
        lead = self.anchors.fit_lead(examples, inputs, y)
        importance, for_spread = inputs.importances(lead), inputs.importances(self.forest)
        self._choose_columns(None if lead is None else np.maximum(importance, for_spread))
        features = self._plain_features(examples.table, inputs)
        with self.anchors.boosting(examples, inputs, y):
            if self.smooth:
                self.anchors.fit_smoother(examples, y, features, self.effects.shape[1])
            if self.neighbours:
                self.anchors.fit_neighbours(examples, inputs, y, importance)
        self.anchors.blend(examples, inputs, y, features)

    def forward(self, table: Table, fold: np.ndarray | None = None) -> Features:
        inputs = TreeInputs(table, self.scaler, self.effects)
        leaves = np.tile(self.leaf_offsets[:-1], (len(table), 1))
        if self.forest is not None and len(table):
            if self.wraps:
                rows = wrapped.raw_pool(self.forest, table)
            elif fold is None:
                rows = inputs.pool(self.serving[-1])
            else:
                rows = boosters.pool(inputs.matrix(fold))
            leaves += boosters.leaves(self.forest, rows).astype(leaves.dtype)
        features = self._plain_features(table, inputs)
        anchors = self.anchors(features, inputs, self.serving if fold is None else fold)
        return replace(features, leaves=torch.from_numpy(leaves), anchors=torch.from_numpy(anchors))

    def _plain_features(self, table: Table, inputs: TreeInputs) -> Features:
        columns = self.scaler(table.numbers, inputs.standard)[:, self.shown]
        nothing = table.codes[:, :0]
        return Features(columns * torch.from_numpy(self.gates), inputs.levels, nothing, nothing)

    def _choose_columns(self, importance: np.ndarray | None) -> None:
        """Quieten the columns that the trees found no use for, the more so the more there are."""
        kept, gates = len(self.scaler.kept), np.ones(self.scaler.width)
        if kept and importance is not None:
            gates[:kept] = np.clip(32 * importance[:kept], min(8 / kept, 1), 1)
            gates[kept:] = min(8 / max(len(self.scaler.flagged), 1), 1)
        loudest = np.argsort(-gates, kind="stable")
        self.shown = np.sort(loudest if importance is None else loudest[:MAX_SHOWN_COLUMNS])
        self.gates = gates[self.shown]

    def _index_leaves(self) -> None:
        counts = [] if self.forest is None else self.forest.get_tree_leaf_counts().tolist()
        dtype = np.int16 if sum(counts) < 2**15 else np.int32
        self.leaf_offsets = np.cumsum([0, *counts], dtype=dtype)

    def get_extra_state(self) -> dict[str, Any]:
        arrays = {name: torch.tensor(getattr(self, name)) for name in ("effects", "shown", "gates")}
        return arrays | {
            "wraps": self.wraps,
            "serving": self.serving,
            "scaler": asdict(self.scaler),
            "forest": boosters.to_tensor(self.forest),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name in ("effects", "shown", "gates"):
            setattr(self, name, state[name].numpy(force=True))
        self.wraps, self.serving = state["wraps"], state["serving"]
        self.scaler = ColumnScaler(**state["scaler"])
        self.forest = boosters.from_tensor(state["forest"])
        self._index_leaves()
