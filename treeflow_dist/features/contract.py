"""What a featurizer takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..data.folds import Folds
from ..data.frames import as_index
from ..data.schema import Table
from ..numerics.tensors import broadcast


@dataclass(frozen=True)
class Features:
    """Featurized rows. Index them like a tensor of rows, and pass them to the model in place of X.

    A featurizer gives the first four fields. The model adds the others where they apply.

    Attributes:
        columns: `(*rows, columns)` scaled numbers.
        levels: `(*rows, category columns)` indexes into one list of all category levels.
        leaves: `(*rows, trees)` indexes into one list of all leaves.
        anchors: `(*rows, folds, width)`: a point prediction of each target in latent units, then
            any further inputs that differ by fold. The width may be zero.
        held_out: `(*rows, members)`: marks the member that never saw a row, and so serves it.
        shift: Float64 `(*rows, targets)` shifts on the link scale.
        tilt: `(*rows, 1)` log-odds that move probability off a lower bound, and onto an upper one.
        log_width: `(*rows, targets)`: widens the residual by the part of a group's effect that is
            unknown.
        recentre, variance: `(*rows, targets)` additions to the latent law's centre and variance.

    Examples:
        >>> x = torch.randn(100, 2)
        >>> model = TreeFlow(max_steps=5).fit(x, x.sum(1))
        >>> features = model.featurize(x)
        >>> model(features[10:20]).batch_shape
        torch.Size([10])
    """

    columns: Tensor
    levels: Tensor
    leaves: Tensor
    anchors: Tensor
    held_out: Tensor | None = None
    shift: Tensor | None = None
    tilt: Tensor | None = None
    log_width: Tensor | None = None
    recentre: Tensor | None = None
    variance: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.columns.shape[:-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Features":
        index = as_index(rows)
        kept = len(self.shape)
        return self.map(lambda t: t[(*index, *[slice(None)] * (t.dim() - kept))])

    def __setitem__(self, rows: slice, features: "Features") -> None:
        for name, values in vars(self).items():
            if values is not None:
                values[rows] = getattr(features, name)

    def to(self, device: torch.device | str) -> "Features":
        return self.map(lambda t: t.to(device))

    def cast(self, like: Tensor) -> "Features":
        """On the device of `like`, and with its floating-point type. A shift keeps its digits."""
        cast = self.map(lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None))
        return cast if self.shift is None else replace(cast, shift=self.shift.to(like.device))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Features":
        return Features(**{k: change(v) for k, v in vars(self).items() if v is not None})

    def adding(self, **terms: Tensor) -> "Features":
        """With `(..., targets)` terms added to the fields of their names."""
        totals = {}
        for name, term in terms.items():
            term = term.expand(*self.shape, -1)
            totals[name] = term if (old := getattr(self, name)) is None else old + term
        return replace(self, **totals)

    def with_columns(self, extra: Tensor) -> "Features":
        """With `(..., columns)` more columns, whose leading dimensions broadcast with the rows."""
        shape = broadcast(self.shape, extra.shape[:-1])
        kept = len(self.shape)
        wide = self.map(lambda t: t.expand(*shape, *t.shape[kept:]))
        extra = extra.to(self.columns.dtype).expand(*shape, extra.shape[-1])
        return replace(wide, columns=torch.cat([wide.columns, extra], -1))

    @staticmethod
    def concatenate(parts: Sequence["Features"]) -> "Features":
        """Join vectors of rows. A field that a part lacks is zero, and a lone anchor repeats."""
        if len(parts) == 1:
            return parts[0]
        joined = {}
        for name in vars(parts[0]):
            values = [getattr(part, name) for part in parts]
            if given := [each for each in values if each is not None]:
                shape = broadcast(*(each.shape[1:] for each in given))
                zero = given[0].new_zeros(())
                pairs = zip(parts, values, strict=True)
                joined[name] = torch.cat(
                    [
                        (zero if each is None else each).expand(len(part), *shape)
                        for part, each in pairs
                    ]
                )
        return Features(**joined)


@dataclass(frozen=True)
class Sizes:
    """The sizes with which a context net is built.

    Attributes:
        columns: The width of `Features.columns`, with any covariates from `context=`.
        levels, leaves: The number of distinct indexes of each kind.
        anchors: The width of `Features.anchors`.
        learned: The width of what the featurizer's `refine` adds.
        targets, members: Set by the model.

    Examples:
        >>> Sizes(columns=3, levels=0).anchors
        0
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
        table: Float64 `numbers` and integer category `codes`, each `(rows, columns)`.
        y: `(rows, targets)` finite values in latent units, near zero and of about unit scale. They
            are net of any offset and effects.
        low, high: Bounds on y, which differ, and may be infinite, where a row is censored.
        folds: `folds.trains[:, k]` are the rows that fold `k` may learn from, and `folds.tested`
            is the fold that must predict each row.
        has_atoms: Whether some values of y are known to recur, as counts and zeros do.

    Examples:
        >>> def fold_means(examples):
        ...     return [examples.y[rows].mean(0) for rows in examples.folds.trains.T]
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
    """The first part of a TreeFlow. The model fits a copy, and saves it through `state_dict`.

    Examples:
        >>> class Squashed(Featurizer):
        ...     def fit(self, examples):
        ...         return Sizes(columns=examples.table.numbers.shape[1], levels=0)
        ...
        ...     def forward(self, table, fold=None):
        ...         none = table.codes[:, :0]
        ...         anchors = torch.zeros(len(table), 1, 0)
        ...         return Features(table.numbers.tanh(), none, none, anchors)
        >>> x = torch.randn(100, 2)
        >>> TreeFlow(Squashed(), max_steps=5).fit(x, x.sum(1))(x).batch_shape
        torch.Size([100])
    """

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
