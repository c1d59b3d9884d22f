"""What every expert takes and gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from ..features.contract import Examples
from .inputs import Inputs

Record = dict[str, Any]  # JSON values and tensors, as a model file holds them


class Hint(NamedTuple):
    """Something more that an expert knows about each row, for the context net.

    Attributes:
        kind: How the blend scales it. A location is another guess at each target, a spread is a
            distance from each target, and a share lies between 0 and 1.
        values: `(rows, 1, targets)`, or `(rows, 1, 1)` for a share.
    """

    kind: Literal["location", "spread", "share"]
    values: np.ndarray


@dataclass(frozen=True)
class Prediction:
    """An expert's point prediction, with any hints by name.

    Attributes:
        location: `(rows, 1, targets)`, or `(rows, serving folds, targets)` for new rows if each
            serving fold has its own answer.
    """

    location: np.ndarray
    hints: dict[str, Hint] = field(default_factory=dict)


class Expert(ABC):
    """A point predictor that is fitted once for each fold, on the rows that the fold may see.

    Attributes:
        kind: Names the expert's record in a model file.
        concurrent: Whether it needs only one core, and may be fitted beside another expert.
        draws_from_torch: Whether its fit may use torch's global random numbers.
        essential: Whether its hints are worth keeping even if its location earns no weight.
    """

    kind: ClassVar[str]
    concurrent: ClassVar[bool] = True
    draws_from_torch: ClassVar[bool] = True
    essential: bool = False

    @property
    def name(self) -> str:
        """What the user calls it."""
        return self.kind

    @abstractmethod
    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        """Learn `examples.y`, which is safe for squared error. False if there is too little."""

    @abstractmethod
    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        """Predict new rows, or fitted rows from the `fold` that holds each out."""

    @abstractmethod
    def to_record(self) -> Record:
        """What a model file must hold for `predict` to work."""

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record) -> Self:
        """The inverse of `to_record`."""
