"""TreeFlow with its defaults, the paper's architecture, and the recipe less one part at a time."""

import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
from torch import nn

from treeflow_dist import CatBoostFeaturizer, ContextNet, ExactFlow, NeuroTreeFeaturizer, TreeFlow
from treeflow_dist.nn.layers import MemberBag


def variant(build, patches=None):
    def fit(split):
        with patch(*patches) if patches else nullcontext():
            model = build(split).fit(
                split.X, split.y, categorical=split.categorical, progress=False
            )

        def forecast(X, y):
            started = time.perf_counter()
            d = model(X)
            scores = {"nll": -d.log_prob(y), "crps": d.crps(y)}
            seconds = time.perf_counter() - started
            scores |= dict(zip(("low", "high"), d.interval(0.9), strict=True)) | {"mean": d.mean}
            if y.ndim == 1:
                scores["modes"] = d.modes(2)[0]
            return {name: values.numpy() for name, values in scores.items()} | {"seconds": seconds}

        return forecast

    return fit


def treeflow(patches=None, **parts):
    return variant(lambda split: TreeFlow(**parts), patches)


class NoContextNet(nn.Module):
    """Hands the flow a linear map of the features, as if it read them itself."""

    def __init__(self, sizes):
        super().__init__()
        self.leaves = MemberBag(sizes.members, sizes.leaves, 35, dropout=0.5)
        self.out_features = 35 + sizes.columns + sizes.anchors

    def forward(self, features, anchors, learned):
        columns = features.columns.expand(len(anchors), *features.shape, -1)
        return torch.cat([self.leaves(features.leaves), columns, anchors], -1)


def softened(split):
    from catboost import CatBoostRegressor

    source = CatBoostRegressor(
        iterations=32, depth=4, learning_rate=0.3, allow_writing_files=False, verbose=False
    )
    return TreeFlow(NeuroTreeFeaturizer.from_catboost(source.fit(split.X, split.y)))


ABLATIONS = {
    "no_trees": treeflow(featurizer=CatBoostFeaturizer(trees=0, anchors=False)),
    "no_context_net": treeflow(context_net=NoContextNet),
    "no_anchors": treeflow(featurizer=CatBoostFeaturizer(anchors=False)),
    "no_smoother": treeflow(featurizer=CatBoostFeaturizer(smooth=False)),
    "no_neighbours": treeflow(featurizer=CatBoostFeaturizer(neighbours=False)),
    "no_leaves": treeflow(featurizer=CatBoostFeaturizer(trees=0)),
    "no_sine_features": treeflow(("treeflow_dist.features.context.MAX_WAVES", 0)),
    "one_member": treeflow(flow=lambda targets, context: ExactFlow(targets, context)),
    "unaligned_members": treeflow(
        ("treeflow_dist.model.fitting.ALIGNMENT", 0), context_net=partial(ContextNet, twins=False)
    ),
    "one_stage": treeflow(flow=partial(ExactFlow, stages=1)),
    "no_sharpening": treeflow(("treeflow_dist.model.fitting._best_variance", lambda *_: 1.0)),
    "adam": treeflow(("treeflow_dist.nn.soap.MAX_ROTATED", 0)),
}
VARIANTS = ABLATIONS | {
    "treeflow": treeflow(),
    "paper": variant(lambda split: TreeFlow.paper()),
    "neurotree": treeflow(featurizer=NeuroTreeFeaturizer()),
    "softened": variant(softened),
}
