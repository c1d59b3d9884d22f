"""Wider laws for rows that are unlike the fitted ones."""

from dataclasses import dataclass
from typing import Any

import torch

from ...data.schema import Table
from ...features import Features
from ..records import to_record, with_arrays
from .drift import Drift
from .stand_ins import Predict, StandIns


@dataclass(frozen=True)
class Novelty:
    """What a fit has met, and how much less it knows of everything else."""

    stand_ins: StandIns
    drifts: list[Drift]

    def apply(self, features: Features, table: Table, predict: Predict) -> Features:
        """Add what the new cells of `table`'s rows do to their centres and variances.

        Args:
            features: Of `stand_ins.imputed(table)`.
        """
        if (unknown := self.stand_ins.for_unknown_cells(table, predict)) is not None:
            features = features.adding(recentre=unknown[0], variance=unknown[1])
        # These measure the same thing in several ways, so the largest counts.
        variances = [drift.variance_of(table) for drift in self.drifts]
        variances.append(self.stand_ins.for_far_values(self.stand_ins.imputed(table), predict))
        if found := [each for each in variances if each is not None]:
            features = features.adding(variance=torch.stack(found).amax(0))
        return features

    def to_record(self) -> dict[str, Any]:
        return {"stand_ins": to_record(self.stand_ins), "drifts": list(map(to_record, self.drifts))}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Novelty":
        drifts = [Drift(**with_arrays(each)) for each in record["drifts"]]
        return cls(StandIns(**with_arrays(record["stand_ins"])), drifts)
