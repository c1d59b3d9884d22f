"""The estimated effects of the groups given as `groups=`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ...data.matching import group_labels
from ...features import Features
from ..memory import NEW


@dataclass(frozen=True)
class GroupEffects:
    """Normal effects on the link scale, and what is known of each group's.

    One flow serves new groups, known groups and the law within a group. It is told the share of an
    effect's standard deviation that is still unknown: 1, something between, or 0.

    Attributes:
        means, unknown: `(groups, targets)` posterior means, and those shares.
        folds: The fold that holds out each group. Its effect is measured from that fold's anchors.
        sd: `(targets,)` standard deviations of the effects.
        relative_sd: The same, over the usual residual within a group.
    """

    names: list[str]
    means: np.ndarray
    unknown: np.ndarray
    folds: np.ndarray
    sd: np.ndarray
    relative_sd: np.ndarray

    @cached_property
    def _position(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.names)}

    def find(self, labels: Any, shape: torch.Size) -> np.ndarray:
        """Each row's position among the groups, or `NEW`. One label may serve all rows."""
        codes, names = group_labels(labels, shape.numel() if np.ndim(labels) else 1)
        found = np.array([self._position.get(name, NEW) for name in names], int)[codes]
        return np.broadcast_to(found, shape.numel()).reshape(shape)

    def for_groups(self, features: Features, found: np.ndarray, members: int) -> Features:
        known = (found != NEW)[..., None]
        held_out = known & (self.folds[found][..., None] == np.arange(members))
        own = torch.from_numpy(held_out).to(features.columns.device).expand(*features.shape, -1)
        if features.held_out is not None:
            own = torch.where(own.any(-1, keepdim=True), own, features.held_out)
        return self.apply(
            replace(features, held_out=own),
            np.where(known, self.means[found], 0),
            np.where(known, self.unknown[found], 1),
        )

    def for_all(self, features: Features, unknown: float) -> Features:
        """The same state of knowledge, with no effect, in every row."""
        return self.apply(features, 0 * self.sd, unknown + 0 * self.sd)

    def apply(self, features: Features, effects: np.ndarray, unknown: np.ndarray) -> Features:
        """Shift by `(..., targets)` effects, and widen by as much of them as is unknown."""
        shift, width, share = (
            torch.from_numpy(each).to(features.columns.device)
            for each in (effects, np.hypot(1, unknown * self.relative_sd), unknown)
        )
        features = features.with_columns(2 * share.mean(-1, keepdim=True) - 1)
        return features.adding(shift=shift, log_width=width.log())
