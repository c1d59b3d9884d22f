"""The default featurizer: frozen CatBoost trees, and anchors from a blend of experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from catboost import CatBoost

from ..data.options import flag, whole_number
from ..data.schema import Table
from ..experts import boosters
from ..experts.base import Expert
from ..experts.blend import Blend
from ..experts.boosted_trees import BoostedTrees
from ..experts.inputs import Encoding, Inputs
from ..experts.kernel import Kernel, KernelSettings
from ..experts.linear import Linear
from ..experts.neighbours import Neighbours
from ..experts.regressor import Regressor, check_regressors
from ..experts.smoother import Smoother
from ..experts.targets import Link, impute_censored, working_targets
from ..features.contract import Examples, Features, Featurizer, Sizes
from . import wrapped


class CatBoostFeaturizer(Featurizer):
    """Gives each row an anchor and a set of leaves, neither of which later training changes.

    The anchor is a blend of point predictors, the experts. Each is fitted once per fold, so every
    fitted row has an anchor that never saw it. The leaves come from a small CatBoost forest that
    follows the spread as well.

    Args:
        model: A fitted CatBoost model to take the leaves from. Its predictions have seen y, so
            there are no anchors then.
        trees: The most trees in the forest.
        depth: Their depth; by default 4 or 5, by the number of rows.
        anchors: Whether to fit any experts.
        boosted: Whether the experts include boosted trees.
        smooth: Whether they include small networks and a linear model.
        kernel: Whether they include kernel regression.
        neighbours: Whether the model may keep the fitted rows, to consult the nearest ones and to
            centre the kernel on them. It then holds their features and targets.
        experts: Further scikit-learn regressors, which are cloned, fitted per fold and blended in.
            A model with any can be pickled, but not written by `save`.

    Examples:
        >>> from sklearn.linear_model import Ridge
        >>> from treeflow_dist import TreeFlow
        >>> featurizer = CatBoostFeaturizer(smooth=False, kernel=False, experts=[Ridge()])
        >>> x = torch.randn(200, 3)
        >>> model = TreeFlow(featurizer, max_steps=5).fit(x, x.sum(1) + torch.randn(200) / 10)
        >>> max(model.featurizer.expert_weights, key=model.featurizer.expert_weights.get)
        'experts[0]'
    """

    encoding: Encoding
    blend: Blend

    def __init__(
        self,
        model: CatBoost | None = None,
        *,
        trees: int = 32,
        depth: int | None = None,
        anchors: bool = True,
        boosted: bool = True,
        smooth: bool = True,
        kernel: bool = True,
        neighbours: bool = False,
        experts: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        if model is not None:
            wrapped.check_fitted(model)
        self.forest = model
        self.wraps = model is not None
        self.trees = whole_number("trees", trees, minimum=0)
        self.depth = None if depth is None else whole_number("depth", depth, minimum=1)
        self.anchored = flag("anchors", anchors) and model is None
        self.boosted = flag("boosted", boosted)
        self.smooth = flag("smooth", smooth)
        self.kernel = flag("kernel", kernel)
        self.neighbours = flag("neighbours", neighbours)
        self.experts = check_regressors(experts)
        if self.experts and not self.anchored:
            raise ValueError("experts join the anchors, so they need anchors=True and no model.")

    def options(self) -> dict[str, Any]:
        if self.experts:
            raise ValueError(
                "A model file cannot hold the scikit-learn regressors in experts=. Write this "
                "model with pickle or joblib instead."
            )
        return self._plain_options()

    def _plain_options(self) -> dict[str, Any]:
        return {
            "trees": self.trees,
            "depth": self.depth,
            "anchors": self.anchored,
            "boosted": self.boosted,
            "smooth": self.smooth,
            "kernel": self.kernel,
            "neighbours": self.neighbours,
        }

    def unfitted(self) -> Featurizer:
        model = self.forest if self.wraps else None
        return type(self)(model, experts=self.experts, **self._plain_options())

    def new_experts(self) -> list[Expert]:
        """The experts to fit. A subclass may give them other settings."""
        built_in = [
            (self.boosted, BoostedTrees()),
            (self.smooth, Smoother()),
            (self.kernel, Kernel(KernelSettings(keep_rows=self.neighbours))),
            (self.smooth, Linear()),
            (self.neighbours, Neighbours()),
        ]
        own = [Regressor(each, f"experts[{i}]") for i, each in enumerate(self.experts)]
        return [*(expert for wanted, expert in built_in if wanted), *own]

    @property
    def expert_weights(self) -> dict[str, float]:
        """After a fit, the mean weight in the anchor of each expert that was kept."""
        weights = self.blend.weights.swapaxes(0, 1)
        pairs = zip(self.blend.experts, weights, strict=True)
        return {expert.name: float(weight.mean()) for expert, weight in pairs}

    def fit(self, examples: Examples) -> Sizes:
        self.encoding = Encoding.infer(examples)
        inputs = Inputs(examples.table, self.encoding)
        if self.anchored:
            link, working, pilot = working_targets(examples, inputs)
            self._grow_forest(working, inputs)
            importance = np.maximum(inputs.importances(pilot), inputs.importances(self.forest))
            self.encoding = self.encoding.gated(importance)
            inputs = Inputs(examples.table, self.encoding)
            self.blend = Blend.fit(self.new_experts(), link, working, inputs)
        else:
            link = Link.plain(examples.y.shape[1])
            x = inputs.matrix(examples.folds.tested)
            self._grow_forest(impute_censored(link.to_working(examples, inputs), x), inputs)
            self.blend = Blend.empty(link)
        self._index_leaves()
        return Sizes(
            columns=len(self.encoding.shown),
            levels=self.encoding.effects.shape[1],
            leaves=int(self.leaf_offsets[-1]),
            anchors=self.blend.width,
        )

    def _grow_forest(self, examples: Examples, inputs: Inputs) -> None:
        if self.wraps or not self.trees:
            return
        folds = examples.folds
        self.forest = boosters.boost(
            # Were a row's own y in its levels' means, the leaves would hand it to the flow.
            inputs.matrix(folds.tested),
            examples.y,
            examples.weight,
            train=folds.trains[:, folds.splits - 1],
            stop=folds.tested == folds.splits - 1,
            loss_function="RMSEWithUncertainty" if examples.y.shape[1] == 1 else "MultiRMSE",
            iterations=self.trees,
            depth=self.depth or 4 + (len(inputs) > 5_000),
            learning_rate=0.2 if self.anchored else 0.1,
            border_count=64,
            random_seed=examples.seed,
        )

    def forward(self, table: Table, fold: np.ndarray | None = None) -> Features:
        inputs = Inputs(table, self.encoding)
        leaves = np.tile(self.leaf_offsets[:-1], (len(table), 1))
        if self.forest is not None and len(table):
            if self.wraps:
                rows = wrapped.raw_pool(self.forest, table)
            elif fold is None:
                rows = inputs.pool(self.encoding.serving[-1])
            else:
                rows = boosters.pool(inputs.matrix(fold))
            leaves += boosters.leaves(self.forest, rows).astype(leaves.dtype)
        anchors = torch.from_numpy(self.blend.anchors(inputs, fold))
        return replace(inputs.features, leaves=torch.from_numpy(leaves), anchors=anchors)

    def _index_leaves(self) -> None:
        counts = [] if self.forest is None else self.forest.get_tree_leaf_counts().tolist()
        dtype = np.int16 if sum(counts) < 2**15 else np.int32
        self.leaf_offsets = np.cumsum([0, *counts], dtype=dtype)

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding.to_record(),
            "forest": boosters.to_tensor(self.forest),
            "wraps": self.wraps,
            "blend": self.blend.to_record(),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.encoding = Encoding.from_record(state["encoding"])
        self.forest = boosters.from_tensor(state["forest"])
        self.wraps = state["wraps"]
        self.blend = Blend.from_record(state["blend"])
        self._index_leaves()
