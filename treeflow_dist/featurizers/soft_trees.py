"""A featurizer whose trees are trained together with the flow."""

from dataclasses import asdict
from math import log
from typing import Any, Self

import numpy as np
import torch
from catboost import CatBoost
from torch import Tensor, nn

from ..data.options import real_number, whole_number
from ..data.schema import Table
from ..experts import boosters
from ..features.context import EMBEDDING
from ..features.contract import Examples, Features, Featurizer, Sizes
from ..features.scaler import ColumnScaler, level_indexes, level_offsets, squash
from ..nn.layers import MemberBag
from ..nn.neurotree import NeuroTree
from . import wrapped

MAX_SOFTENED_LEAVES = 2048


class NeuroTreeFeaturizer(Featurizer):
    """Differentiable trees, trained end to end, so that `log_prob` has a gradient in X.

    Args:
        trees: The number of trees in each member's `NeuroTree`.
        depth: Their depth.
        width: The number of its outputs.

    Examples:
        >>> x = torch.randn(100, 2)
        >>> model = TreeFlow(NeuroTreeFeaturizer(trees=4), max_steps=5).fit(x, x.sum(1))
        >>> row = torch.zeros(1, 2, requires_grad=True)
        >>> torch.autograd.grad(model(row).log_prob(1.0).sum(), row)[0].shape
        torch.Size([1, 2])
    """

    differentiable = True
    scaler: ColumnScaler
    forests: Any  # a ModuleList with a NeuroTree for each member

    def __init__(self, *, trees: int = 32, depth: int = 4, width: int = 16) -> None:
        super().__init__()
        self.trees = whole_number("trees", trees, minimum=1)
        self.depth = whole_number("depth", depth, minimum=1)
        self.width = whole_number("width", width, minimum=1)
        self.source: CatBoost | None = None
        self.sharpness = 0.0
        self.soft_columns: list[list[int]] = []  # each softened split's place in the table, or -1

    @classmethod
    def from_catboost(
        cls, model: CatBoost, *, trees: int | None = None, sharpness: float = 8.0, width: int = 16
    ) -> Self:
        """Start from a trained model's splits, and go on training them.

        Splits on categories, times and missing values stay hard. Leaf values start afresh, since
        the model's have seen y.

        Args:
            model: A fitted CatBoost model with symmetric trees, its default.
            trees: How many of its first trees to take. By default, as many as have 2,048 leaves.
            sharpness: The splits' starting slope, per standard deviation of their column. As it
                grows, the leaves become exactly the model's.
        """
        wrapped.check_fitted(model)
        if real_number("sharpness", sharpness) <= 0:
            raise ValueError(f"sharpness must be positive; got {sharpness}.")
        depth = max(1, *map(len, wrapped.symmetric_splits(model)))
        count = min(trees or max(MAX_SOFTENED_LEAVES >> depth, 1), model.tree_count_)
        featurizer = cls(trees=count, depth=depth, width=width)
        featurizer.sharpness = float(sharpness)
        featurizer.source = model.copy()
        featurizer.source.shrink(featurizer.trees)
        return featurizer

    def options(self) -> dict[str, Any]:
        return {"trees": self.trees, "depth": self.depth, "width": self.width}

    def unfitted(self) -> Featurizer:
        if self.source is None:
            return super().unfitted()
        return self.from_catboost(
            self.source, trees=self.trees, sharpness=self.sharpness, width=self.width
        )

    def fit(self, examples: Examples) -> Sizes:
        self.scaler = ColumnScaler.infer(examples.table.numbers.numpy())
        levels = int(level_offsets(examples.table)[-1])
        self.targets = examples.y.shape[1]
        self._build(examples.members, levels)
        if self.source is not None:
            self._soften(self.source, examples.table)
        return Sizes(self.scaler.width, levels, anchors=self.targets, learned=self.width)

    def _build(self, members: int, levels: int) -> None:
        self.sizes = [members, levels]
        self.levels = MemberBag(members, levels, EMBEDDING, dropout=0) if levels else None
        inputs = max(self.scaler.width + EMBEDDING * bool(levels), 1)
        self.forests = nn.ModuleList(
            NeuroTree(inputs, self.width, self.depth, self.trees) for _ in range(members)
        )

    @torch.no_grad()
    def _soften(self, source: CatBoost, table: Table) -> None:
        names = wrapped.column_names(source, table)
        numeric = [each.name if each.kind == "number" else None for each in table.schema.numeric]
        place = {numeric[column]: position for position, column in enumerate(self.scaler.kept)}
        first, *others = self.forests
        first.selection.zero_()
        first.log_sharpness.fill_(log(self.sharpness))
        self.soft_columns = [[-1] * self.depth for _ in range(self.trees)]
        for tree, splits in enumerate(wrapped.symmetric_splits(source)):
            for level, split in enumerate(splits):
                if split is None or (position := place.get(names[split[0]])) is None:
                    continue
                nodes = slice(2**level - 1, 2 ** (level + 1) - 1)
                border = (split[1] - self.scaler.loc[position]) / self.scaler.scale[position]
                first.selection[nodes, tree, position] = 2
                first.threshold[nodes, tree] = -squash(torch.tensor(border, dtype=torch.float64))
                self.soft_columns[tree][level] = self.scaler.kept[position]
        for other in others:
            other.load_state_dict(first.state_dict())

    def forward(self, table: Table, fold: np.ndarray | None = None) -> Features:
        """A softened model's `leaves` are its hard turns, `(rows, trees * depth)`."""
        turns = torch.zeros(
            len(table), self.trees * self.depth * bool(self.soft_columns), dtype=torch.int8
        )
        if self.source is not None and len(table):
            leaves = boosters.leaves(self.source, wrapped.raw_pool(self.source, table))
            upper = (leaves[..., None] >> np.arange(self.depth)) & 1
            is_hard = np.pad(
                ~table.numbers.isfinite().numpy(), ((0, 0), (0, 1)), constant_values=True
            )
            turns = (
                torch.from_numpy((2 * upper - 1) * is_hard[:, self.soft_columns])
                .flatten(1)
                .to(turns)
            )
        no_anchors = table.numbers.new_zeros(len(table), 1, self.targets)
        return Features(self.scaler(table.numbers), level_indexes(table), turns, no_anchors)

    def refine(self, features: Features) -> Tensor:
        return torch.stack(
            [
                forest(*inputs)
                for forest, inputs in zip(self.forests, self._inputs(features), strict=True)
            ]
        )

    def leaf_weights(self, features: Features) -> Tensor:
        """`(members, *rows, trees, leaves)`: how each row spreads over each tree's leaves."""
        pairs = zip(self.forests, self._inputs(features), strict=True)
        return torch.stack([forest.leaf_weights(*inputs) for forest, inputs in pairs])

    def _inputs(self, features: Features) -> list[tuple[Tensor, Tensor | None]]:
        x = features.columns[..., : self.scaler.width].expand(
            len(self.forests), *features.shape, -1
        )
        if self.levels is not None:
            x = torch.cat([x, self.levels(features.levels)], -1)
        elif not self.scaler.width:
            x = nn.functional.pad(x, (0, 1))
        forced = (
            features.leaves.unflatten(-1, (self.trees, self.depth)) if self.soft_columns else None
        )
        return [(member, forced) for member in x]

    def get_extra_state(self) -> dict[str, Any]:
        values = {
            name: getattr(self, name) for name in ("sizes", "targets", "sharpness", "soft_columns")
        }
        return {
            "values": values,
            "scaler": asdict(self.scaler),
            "source": boosters.to_tensor(self.source),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        values = state["values"]
        self.sizes = values["sizes"]
        self.targets = values["targets"]
        self.sharpness = values["sharpness"]
        self.soft_columns = values["soft_columns"]
        self.scaler = ColumnScaler(**state["scaler"])
        self.source = boosters.from_tensor(state["source"])
        self._build(*self.sizes)
