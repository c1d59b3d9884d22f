"""What all rows' distributions share."""

from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.scaling import Scaling
from ..flows.calibration import Calibration
from ..numerics.tensors import constant
from .supports import Support


@dataclass(frozen=True)
class Target:
    """Everything between a flow's residual and y that is the same for every row.

    Attributes:
        scalings: One for each target.
        names: The targets' names, if they had any.
        single: Whether y was float32.
        gain, offset: Turn each anchor into the latent value that residuals are measured from.
        spread: The lower-triangular factor of those residuals, in latent units.
        calibration: The map that ends the flow; None while the flow is being trained.
    """

    support: Support
    scalings: list[Scaling]
    names: list[str] | None = None
    single: bool = False
    gain: list[float] = field(default_factory=list)
    offset: list[float] = field(default_factory=list)
    spread: list[list[float]] = field(default_factory=list)
    calibration: Calibration | None = None

    @property
    def size(self) -> int:
        return len(self.scalings)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.single else torch.float64

    @cached_property
    def has_masses(self) -> bool:
        ties = any(each.ties for each in self.scalings)
        return ties or self.support.discrete or bool(self.support.atoms)

    @cached_property
    def latent_sd(self) -> np.ndarray:
        """Each target's usual residual, in latent units."""
        return np.linalg.norm(self.spread, axis=1)

    def locate(self, anchors: Tensor) -> Tensor:
        """The latent locations for float64 `(..., targets)` anchors."""
        located = self.support.locate(anchors, self.scalings[0])
        gain, offset = constant([self.gain, self.offset], anchors)
        return torch.addcmul(offset, gain, located)

    def to_latent(self, y: np.ndarray, shift: np.ndarray) -> np.ndarray:
        """`(rows, targets)` latent values, net of the shift. A tie is at its centre."""
        columns = []
        for scaling, values, delta in zip(self.scalings, *map(_columns, (y, shift)), strict=True):
            if scaling.ties:
                columns.append(scaling.represent(values) - delta / scaling.unit)
            else:
                columns.append(scaling.represent(self.support.shift(delta).to_base(values)[0]))
        return torch.stack(columns, 1).numpy()

    def on_mass(self, y: Tensor) -> Tensor:
        """Which of `(rows, targets)` values carry a point mass."""
        masses = (constant(each.ties or self.support.atoms, y) for each in self.scalings)
        return torch.stack(list(map(torch.isin, y.T, masses)), 1) | self.support.discrete

    def usual_loss(self, y: Tensor, shift: Tensor | None) -> Tensor:
        """For `(rows, targets)` values, the part of `-log_prob` that comes from their units."""
        total = torch.zeros_like(y[:, 0])
        on_mass = self.on_mass(y)
        for column, scaling in enumerate([] if self.support.discrete else self.scalings):
            values = y[:, column].nan_to_num(0, 0, 0)
            log_slope: Tensor | float = 0.0
            if shift is not None and not scaling.ties:
                values, log_slope = self.support.shift(shift[:, column]).to_base(values)
            log_slope = log_slope + scaling.to_base(values)[1]
            total += (np.log(self.spread[column][column]) - log_slope) * ~on_mass[:, column]
        return total

    def to_record(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "support": self.support.to_record(),
            "scalings": list(map(asdict, self.scalings)),
            "calibration": self.calibration and self.calibration.to_record(),
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Target":
        return replace(
            cls(**record),
            support=Support.from_record(record["support"]),
            scalings=list(map(Scaling.from_record, record["scalings"])),
            calibration=Calibration.from_record(record["calibration"]),
        )


def _columns(values: np.ndarray) -> tuple[Tensor, ...]:
    return torch.tensor(values).unbind(1)
