"""Divide a large batch into blocks that fit in the cache."""

from itertools import product
from math import prod

from torch import Size, Tensor

Block = tuple[slice, ...]


def blocks(shape: Size, limit: int) -> list[Block]:
    """Tile a shape with blocks of at most `limit` entries, by dividing its longest sides."""
    steps = list(shape)
    while prod(steps) > limit:
        longest = max(steps)
        steps[steps.index(longest)] = max(limit * longest // prod(steps), 1)
    sides = zip(shape, steps, strict=True)
    return list(
        product(*([slice(i, i + step) for i in range(0, size, step)] for size, step in sides))
    )


def cut(block: Block, rows: Tensor) -> Tensor:
    """The part of `(parameters, *batch)` rows that broadcasts to a block."""
    sides = zip(rows.shape[1:], block[len(block) + 1 - rows.dim() :], strict=True)
    return rows[(slice(None), *(side if size > 1 else slice(None) for size, side in sides))]
