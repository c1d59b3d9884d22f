"""TreeFlow on its defaults, its other featurizers, and the defaults less one part at a time."""

from functools import partial

import numpy as np
from catboost import CatBoostRegressor

from treeflow_dist import (
    CatBoostFeaturizer,
    ContextNet,
    ExactFlow,
    NeuroTreeFeaturizer,
    Recipe,
    TreeFlow,
)


def variant(build):
    """A method like those in `peers`, whose forecasts also have an `nll`."""

    def fit(split):
        model = build(split).fit(split.X, split.y, categorical=split.categorical, progress=False)

        def forecast(X, y):
            d = model(X)
            low, high = d.interval(0.9)
            scores = {"crps": d.crps(y), "mean": d.mean, "low": low, "high": high}
            return {name: values.numpy() for name, values in scores.items()} | {"nll": nll(d, y)}

        def nll(d, y):
            if y.ndim > 1:
                return -d.log_prob(y).numpy()
            # The mean density over the recorded value's cell, which no spike can raise.
            low, high = split.cells(y)
            return np.log(high - low) - d.log_prob_between(low, high).numpy()

        return forecast

    return fit


def treeflow(**parts):
    return variant(lambda split: TreeFlow(**parts))


def featurized(**options):
    return variant(lambda split: TreeFlow(CatBoostFeaturizer(**options)))


def softened(split):
    source = CatBoostRegressor(
        iterations=32, depth=4, learning_rate=0.3, allow_writing_files=False, verbose=False
    )
    return TreeFlow(NeuroTreeFeaturizer.from_catboost(source.fit(split.X, split.y)))


ABLATIONS = {
    "every_part": treeflow(),  # run with the others, so that they share one version of the code
    "no_experts": featurized(anchors=False),
    "no_kernel": featurized(kernel=False),
    "no_boosted_trees": featurized(boosted=False),
    "no_smoother": featurized(smooth=False),
    "no_leaves": featurized(trees=0),
    "no_sine_features": treeflow(context_net=partial(ContextNet, waves=0)),
    "one_member": treeflow(flow=lambda targets, context: ExactFlow(targets, context)),
    "one_stage": treeflow(flow=partial(ExactFlow, stages=1)),
    "unaligned_members": treeflow(
        context_net=partial(ContextNet, twins=False), recipe=Recipe(alignment=0)
    ),
    "no_calibration": treeflow(recipe=Recipe(calibrate=False)),
    "no_warp": treeflow(recipe=Recipe(warp=False)),
    "no_widening": treeflow(recipe=Recipe(widen=False)),
    "flow_trained_by_adam": treeflow(recipe=Recipe(max_rotated=0)),
}
VARIANTS = ABLATIONS | {
    "treeflow": treeflow(),
    "neighbours": featurized(neighbours=True),
    "paper": variant(lambda split: TreeFlow.paper()),
    "neurotree": variant(lambda split: TreeFlow(NeuroTreeFeaturizer())),
    "softened": variant(softened),
}
