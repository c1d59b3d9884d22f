"""The terms that move a row's base law. Experts and flow are fitted net of them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...data.editing import overwrite
from ...data.schema import Table
from ...features import Features
from ..records import to_record, with_arrays
from .covariates import Covariates
from .groups import GroupEffects
from .monotone import MonotoneTerm


@dataclass(frozen=True)
class Structure:
    """What a fit estimated besides the base law.

    Attributes:
        offsets: Which of `offset` and `exposure` the fit was given.
        link_unit: For each target, the usual latent length of one unit on the link scale.
    """

    covariates: Covariates
    offsets: list[str] = field(default_factory=list)
    monotone: list[MonotoneTerm] = field(default_factory=list)
    groups: GroupEffects | None = None
    link_unit: list[float] = field(default_factory=list)

    def hide(self, table: Table) -> Table:
        return hide_columns(table, [term.name for term in self.monotone])

    def with_monotone(self, features: Features, table: Table) -> Features:
        """Add the monotone terms of `table`'s rows, and the variance of any that is unknown."""
        latent_units = {"shift": self.link_unit or 1, "recentre": 1, "tilt": 0}
        for term in self.monotone:
            values, variance = term(table)
            variance = variance * torch.tensor(latent_units[term.moves]).square()
            features = features.adding(**{term.moves: values})
            features = features.adding(variance=variance) if variance.any() else features
        return features

    def to_record(self) -> dict[str, Any]:
        return to_record(self) | {
            "covariates": to_record(self.covariates),
            "monotone": [each.to_record() for each in self.monotone],
            "groups": self.groups and to_record(self.groups),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Structure":
        return cls(
            Covariates(**with_arrays(record["covariates"])),
            record["offsets"],
            list(map(MonotoneTerm.from_record, record["monotone"])),
            record["groups"] and GroupEffects(**with_arrays(record["groups"])),
            record["link_unit"],
        )


def hide_columns(table: Table, names: list[str]) -> Table:
    """The table with some number or time columns made constant, and all that derives from them.

    Blanks stay, for the featurizer to learn from.
    """
    if not names:
        return table
    hidden = [(each.source or each.name) in names for each in table.schema.numeric]
    numbers = table.numbers
    return overwrite(table, numbers.masked_fill(torch.tensor(hidden) & ~numbers.isnan(), 0))
