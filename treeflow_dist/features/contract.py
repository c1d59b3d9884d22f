"""What a featurizer takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data.folds import Folds
from ..data.frames import as_index
from ..data.schema import Table


@dataclass(frozen=True)
class Features:
    """Featurized rows. Index them like a tensor of rows, and pass them to the model in place of X.

    Attributes:
        columns: `(*rows, columns)` scaled numbers.
        levels: `(*rows, category columns)` indexes into one list of all category levels.
        leaves: `(*rows, trees)` indexes into one list of all leaves.
        anchors: `(*rows, folds, width)`: a point prediction of each target in latent units, then
            any further inputs that differ by fold.
    """

    columns: Tensor
    levels: Tensor
    leaves: Tensor
    anchors: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.columns.shape[:-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Features":
        rows, kept = as_index(rows), len(self.shape)
        return self.map(lambda t: t[(*rows, *[slice(None)] * (t.dim() - kept))])

    def to(self, device: torch.device | str) -> "Features":
        return self.map(lambda t: t.to(device))

    def cast(self, like: Tensor) -> "Features":
        """On the device of `like`, and with its floating-point type."""
        return self.map(lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        return Features(*map(change, vars(self).values()))

    @staticmethod
    def concatenate(parts: Sequence["Features"]) -> "Features":
        if len(parts) == 1:
            return parts[0]
        return Features(*map(torch.cat, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class Sizes:
    """The sizes with which a context net is built.

    Attributes:
        columns: The width of `Features.columns`, with any covariates from `context=`.
        levels, leaves: The number of distinct indexes of each kind.
        anchors: The width of `Features.anchors`.
        learned: The width of what the featurizer's `refine` adds.
    """

    columns: int
    levels: int
    leaves: int = 0
    anchors: int = 0
    learned: int = 0
    targets: int = 1
    members: int = 1


@dataclass(frozen=True)
class Examples:
    """What a featurizer may learn from.

    Attributes:
        y: `(rows, targets)` finite values in latent units, near zero and of about unit scale.
        low, high: Bounds on y, which differ, and may be infinite, where a row is censored.
        has_atoms: Whether some values of y are known to recur, as counts and zeros do.
    """

    table: Table
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    weight: np.ndarray
    folds: Folds
    members: int
    seed: int
    device: torch.device
    progress: tqdm
    has_atoms: bool = False


class Featurizer(nn.Module, ABC):
    """The first part of a TreeFlow. The model fits a copy, and saves it through `state_dict`."""

    differentiable = False

    @abstractmethod
    def fit(self, examples: Examples) -> Sizes:
        """Learn from the examples, and return the sizes of the features."""

    @abstractmethod
    def forward(self, table: Table, fold: np.ndarray | None = None) -> Features:
        """Featurize rows, on the CPU. Fitted rows come with the fold that has not seen each."""

    def refine(self, features: Features) -> Tensor | None:
        """Further `(members, *rows, learned)` inputs, trained together with the flow."""
        return None

    def options(self) -> dict[str, Any]:
        """The constructor's keywords, for a model file."""
        return {}

    def unfitted(self) -> "Featurizer":
        """A featurizer that fits as this one did."""
        return type(self)(**self.options())
