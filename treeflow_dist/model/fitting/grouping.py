"""Estimate the groups' effects from the anchors, and show the flow each state of knowledge."""

from dataclasses import dataclass

import numpy as np
import torch

from ... import ranks
from ...data.folds import Folds
from ...data.observations import Observations
from ...distributions.supports import Bounded, Counts
from ...distributions.target import Target
from ..structure.groups import GroupEffects
from .random_effects import RandomEffects
from .responses import Response

MAX_REPEATED_ROWS = 30_000


@dataclass(frozen=True)
class Views:
    """Rows as the flow sees them: each as if its group were new, known from the others, or known
    in full.

    Attributes:
        rows: The fitted row behind each view. The first views hold each row once.
        effects, unknown: `(views, targets)`, as `GroupEffects.apply` takes them.
        within: `(rows, targets)` draws of each row's effect. What they leave has the variance of
            the law within a group, where the posterior means would leave too little.
    """

    rows: np.ndarray
    effects: np.ndarray
    unknown: np.ndarray
    within: np.ndarray


def fit_groups(
    target: Target, data: Observations, folds: Folds, anchors: np.ndarray, shift: np.ndarray
) -> tuple[GroupEffects, Views]:
    """`anchors` and `shift` are `(rows, targets)`. `relative_sd` is left for the caller to set."""
    fits = []
    for column in range(target.size):
        response = Response.of(data, column, target)
        predicted = _on_link_scale(target, anchors[:, column], column, response, shift[:, column])
        fits.append(RandomEffects.fit(response, predicted + shift[:, column], data.group))
    variance = np.array([each.variance for each in fits]) + 1e-300
    means = np.stack([each.means for each in fits], 1)
    variances = np.stack([each.variances for each in fits], 1)
    group_folds = np.zeros(len(means), np.int8)
    group_folds[data.group] = folds.tested
    sd = np.sqrt(variance)
    own = GroupEffects(data.group_names, means, np.sqrt(variances / variance), group_folds, sd, sd)

    random = np.random.default_rng(0)
    noise = random.normal(size=shift.shape)
    within = means[data.group] + np.sqrt(variances[data.group]) * noise
    others, others_variance = np.stack([each.without_own_row() for each in fits], -1)
    effects = np.stack([np.zeros_like(within), others, within])
    unknown = np.stack([np.ones_like(within), np.sqrt(others_variance / variance), 0 * within])
    repeats = 3 if len(data) <= MAX_REPEATED_ROWS else 1
    rows = np.tile(np.arange(len(data)), repeats)
    view = (random.integers(3, size=len(data)) + np.arange(repeats)[:, None]).ravel() % 3
    views = Views(rows, effects[view, rows], unknown[view, rows], within)
    return ranks.on_all_shards(own, _merge), views


def _on_link_scale(
    target: Target, anchors: np.ndarray, column: int, response: Response, shift: np.ndarray
) -> np.ndarray:
    support = target.support
    scaling = target.scalings[column]
    if scaling.ties:
        return anchors * scaling.unit
    y = scaling.from_base(torch.from_numpy(anchors)).numpy()
    if not isinstance(support, Bounded | Counts):
        return y
    margin = 0.05 * max(
        np.median(np.minimum(y - support.low, support.high - y)), 0.01 * scaling.unit
    )
    inside = y.clip(support.low + margin, support.high - margin)
    link = support.to_link(torch.from_numpy(inside), scaling).numpy()
    if not support.atoms:
        return link
    # The anchors also follow the chance of a bound, which no shift changes.
    covariance = np.cov(link, response.start() - shift, aweights=response.weight)
    return link * np.clip(covariance[0, 1] / (covariance[0, 0] + 1e-100), 0, 1)


def _merge(shards: list[GroupEffects]) -> GroupEffects:
    sd = np.sqrt(np.mean([each.sd**2 for each in shards], 0))
    return GroupEffects(
        [name for each in shards for name in each.names],
        np.concatenate([each.means for each in shards]),
        np.concatenate([each.unknown for each in shards]),
        np.concatenate([each.folds for each in shards]),
        sd,
        sd,
    )
