"""What differs from row to row, besides the flow's own parameters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """Float64 `(targets, *batch)` tensors, laid out like a law's rows.

    Attributes:
        anchor, width: The latent value is `anchor + width * spread @ residual`.
        fixed: What the support precomputed; its first dimension is its own.
        delta: The shift on the link scale.
        tilt: Log-odds that move probability off a lower bound's mass, and onto an upper one's.
        loc, scale: The affine map that is applied last.
    """

    anchor: Tensor
    width: Tensor | None = None
    fixed: Tensor | None = None
    delta: Tensor | None = None
    tilt: Tensor | None = None
    loc: Tensor | None = None
    scale: Tensor | None = None

    def tensors(self) -> list[Tensor]:
        return [each for each in vars(self).values() if each is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Terms":
        return Terms(**{k: change(v) for k, v in vars(self).items() if v is not None})

    @staticmethod
    def concatenate(parts: Sequence["Terms"]) -> "Terms":
        """Join terms that have no affine map along the last batch dimension."""
        joined = {}
        for name, neutral in {"anchor": 0, "width": 1, "fixed": 0, "delta": 0, "tilt": 0}.items():
            values = [getattr(part, name) for part in parts]
            if any(each is not None for each in values):
                filled = [
                    torch.full_like(part.anchor, neutral) if each is None else each
                    for part, each in zip(parts, values, strict=True)
                ]
                joined[name] = torch.cat(filled, -1)
        return Terms(**joined)
