"""The settings of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

Loss = Literal["log_prob", "crps"]


@dataclass(frozen=True)
class Recipe:
    """The steps of a fit that an experiment may want to change. The defaults suit every table.

    Attributes:
        calibrate: Whether to end the flow with a map that is fitted out of fold.
        warp: Whether a skewed target of one sign may get a log-like scale.
        widen: Whether rows unlike the fitted ones get wider laws.
        alignment: The weight of the members' disagreement in the training loss.
        max_rotated: The longest side of a matrix that SOAP rotates. With 0, it is AdamW.
        tree_rows: The featurizer learns from a sample of this size; the flow, from every row.

    Examples:
        >>> model = TreeFlow(recipe=Recipe(calibrate=False))
    """

    calibrate: bool = True
    warp: bool = True
    widen: bool = True
    alignment: float = 0.03
    max_rotated: int = 256
    tree_rows: int = 200_000


@dataclass(frozen=True)
class Options:
    """What the caller of one fit chose.

    Attributes:
        like: A tensor with the networks' dtype and device.
    """

    recipe: Recipe
    seed: int
    like: Tensor
    max_steps: int | None = None
    loss: Loss = "log_prob"
    categorical: Sequence[str | int] | None = None
    monotone: Mapping[Any, int] = field(default_factory=dict)
    progress: bool | None = None
