"""Rows as points in a space, for an expert that measures distances."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..features.scaler import level_offsets
from .base import Record
from .inputs import Inputs

KNOTS = 32
MAX_CATEGORIES = 20
CODE_WIDTH = 24  # a category with more levels gets random codes of this width, not indicators


@dataclass(frozen=True)
class Coordinates:
    """Gives each shown column its value and its rank, and each level a code.

    Attributes:
        knots, ranks: `(columns, KNOTS)`: a piecewise-linear map to ranks of unit variance.
        categories: The positions of the categories that are used.
        codes: For each of these, the `(levels, width)` codes.
    """

    knots: Tensor
    ranks: Tensor
    categories: list[int]
    codes: list[Tensor]

    @classmethod
    def infer(cls, inputs: Inputs, random: np.random.Generator) -> Self:
        ordered = inputs.columns.T.sort().values.contiguous()
        rows = len(inputs)
        # Each knot is the mean of a run of rows, and so gives no row's value away.
        runs = ordered.tensor_split(max(min(KNOTS, rows // 3), 2), 1)
        knots = torch.stack([run.mean(1) for run in runs], 1)
        below = torch.searchsorted(ordered, knots - 1e-9)
        up_to = torch.searchsorted(ordered, knots + 1e-9)
        ranks = ((below + up_to).double() / (2 * rows) - 0.5) * 12**0.5

        importance = inputs.encoding.importance[inputs.standard.shape[1] :]
        categories = np.sort(np.argsort(-importance, kind="stable")[:MAX_CATEGORIES]).tolist()
        counts = np.diff(level_offsets(inputs.table))[categories].tolist()
        return cls(knots, ranks, categories, [_codes(count, random) for count in counts])

    def __call__(self, inputs: Inputs, rows: np.ndarray) -> Tensor:
        """`(rows, 2, columns)` values and ranks. For a level, both are its code."""
        values = inputs.columns[rows].T.contiguous()
        end = torch.searchsorted(self.knots, values).clamp_(1, self.knots.shape[1] - 1)
        low = self.knots.gather(1, end - 1)
        length = (self.knots.gather(1, end) - low).clamp_(min=1e-12)
        along = ((values - low) / length).clamp_(0, 1)
        ranks = torch.lerp(self.ranks.gather(1, end - 1), self.ranks.gather(1, end), along)
        pairs = zip(self.categories, self.codes, strict=True)
        codes = [codes[inputs.table.codes[rows, i].long()] for i, codes in pairs]
        return torch.stack([torch.cat([each.T, *codes], 1) for each in (values, ranks)], 1)

    def sources(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The input column that each coordinate comes from, and the importance of each of those."""
        encoding = inputs.encoding
        count = inputs.standard.shape[1]
        numbers = np.pad(encoding.importance[:count], (0, len(encoding.scaler.flagged)))
        categories = encoding.importance[count:][self.categories]
        importance = torch.from_numpy(np.concatenate([numbers[encoding.shown], categories]))
        widths = [1] * len(encoding.shown) + [codes.shape[1] for codes in self.codes]
        return torch.from_numpy(np.repeat(np.arange(len(widths)), widths)), importance

    def to_record(self) -> Record:
        return dict(vars(self))


def _codes(count: int, random: np.random.Generator) -> Tensor:
    """Codes about 2 apart. The first, for rare and unseen levels, lies between the others."""
    if count <= CODE_WIDTH + 1:
        return 2**0.5 * torch.eye(count, dtype=torch.float64)[:, 1:]
    codes = torch.from_numpy(random.normal(0, (2 / CODE_WIDTH) ** 0.5, (count, CODE_WIDTH)))
    codes[0] = 0
    return codes
