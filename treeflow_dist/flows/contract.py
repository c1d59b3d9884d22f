"""What a flow takes and gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import Tensor, nn


@dataclass(frozen=True)
class Law(ABC):
    """Each row's increasing map from a residual to a standard normal value, its score.

    Values have a last dimension only when there are several targets.

    Attributes:
        rows: `(parameters, *batch)`: everything that differs from row to row.
    """

    rows: Tensor
    cost: ClassVar[int] = 1  # the memory that one value takes, relative to the default flow

    @abstractmethod
    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        """The scores, and the log-determinant (anything, if it is not asked for)."""

    @abstractmethod
    def from_normal(self, z: Tensor) -> Tensor:
        """The inverse of `to_normal`."""

    def disagreement(self, learns: Tensor) -> Tensor | float:
        """How far the members are from being fit to average, on the rows that each `learns`."""
        return 0.0

    def blurred(self, share: Tensor, far: Tensor) -> Self:
        """The law with a `share` of its shape given up for a plain bell, if it can do that.

        Args:
            far: A low and a high score, which mark the tails that widening should leave in place.
        """
        return self


class Flow(nn.Module, ABC):
    """Turns the members' contexts into a law."""

    @abstractmethod
    def forward(self, context: Tensor, shares: Tensor | None) -> Law:
        """Return each row's law.

        Args:
            context: `(members, *rows, size)`.
            shares: `(members, *rows)` weights with which the members are averaged, or None to keep
                the members as the first batch dimension.
        """
