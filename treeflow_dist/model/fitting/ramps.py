"""The columns named in `monotone=`, as ramps whose weights must not be negative."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...data.matching import match_names
from ...data.schema import Table
from ..novelty.surprise import surprise
from ..structure.monotone import MonotoneTerm


@dataclass(frozen=True)
class Ramps:
    """One column's share of a design matrix.

    Attributes:
        design: `(rows, knots - 1)`: a centred ramp between each two knots, which runs in the
            wanted direction.
        means: What was subtracted from each ramp.
    """

    name: str
    column: int
    sign: int
    knots: np.ndarray
    design: np.ndarray
    means: np.ndarray
    missing: np.ndarray

    @classmethod
    def of(cls, table: Table, name: str, sign: int) -> "Ramps":
        column = [field.name for field in table.schema.numeric].index(name)
        values = table.numbers[:, column].numpy()
        knots = _knots(np.sort(values[np.isfinite(values)]))
        if len(knots) < 2:
            raise ValueError(f"monotone names {name!r}, which is constant. Leave it out.")
        missing = np.isnan(values)
        ramps = sign * ((values[:, None] - knots[:-1]) / np.diff(knots)).clip(0, 1)
        means = ramps[~missing].mean(0)
        return cls(name, column, sign, knots, np.nan_to_num(ramps - means), means, missing)

    def roughness(self) -> np.ndarray:
        """Maps the weights to how much each step differs from the last, beyond a straight line."""
        widths = np.diff(self.knots)
        # Between even steps and even slopes, since a column's tail may be long.
        relative = np.diag((widths / np.median(widths)) ** -0.5)
        return np.diff(relative, axis=0)

    def term(self, weights: np.ndarray) -> MonotoneTerm:
        """`weights` are `(knots - 1, targets)`."""
        variance = (self.design[~self.missing] @ weights).var(0)
        blank_variance = variance * surprise(int(self.missing.sum()), len(self.missing))
        start = -self.means @ weights
        return MonotoneTerm(
            self.name, self.column, self.knots, self.sign * weights, start, blank_variance
        )


def read_monotone(monotone: Mapping[Any, int], table: Table) -> dict[str, int]:
    """The constrained columns by their fitted names. Keys are names or positions."""
    schema = table.schema
    signs = {}
    for key, sign in monotone.items():
        name = match_names([str(key)], schema.names).get(str(key))
        if name is None and isinstance(key, int | np.integer) and 0 <= key < len(schema.names):
            name = schema.names[key]
        if name is None:
            raise ValueError(f"monotone names {key!r}, which is not a column of X.")
        if sign not in (-1, 0, 1):
            raise ValueError(f"monotone gives {sign!r} for {key!r}; use 1 to rise or -1 to fall.")
        field = schema.fields[schema.names.index(name)]
        if sign and field.kind == "unused":
            raise ValueError(f"monotone names {key!r}, which is unused: {field.note}.")
        if sign and field.kind == "category":
            raise ValueError(
                f"monotone names {key!r}, which does not hold numbers or times. Give ordered "
                "levels as numbers."
            )
        if sign:
            signs[name] = int(sign)
    return signs


def _knots(ordered: np.ndarray) -> np.ndarray:
    """Quantiles, which lie closer together in the tails."""
    count = int(np.clip(2 * len(ordered) ** (1 / 3), 6, 40))
    if len(distinct := np.unique(ordered)) <= count:
        return distinct
    levels = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    middles = np.linspace(0, 1, count) / 2 + levels / 2
    # Means of three rows, which are no row's own value unless rows share it.
    near = (1 + middles * (len(ordered) - 3)).astype(int)[:, None] + [-1, 0, 1]
    knots = np.unique(ordered[near].mean(1))
    return knots if len(knots) > 1 else distinct[[0, -1]]
