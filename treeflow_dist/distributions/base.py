"""What distributions of one target and of several have in common: shapes, rows and chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Size, Tensor

from ..data.frames import as_index
from ..data.parsing import read_numbers
from ..data.target import Target
from ..flows.exact import Law
from ..numerics.progress import progress_bar
from ..numerics.tensors import broadcast

CHUNK = 2**17  # flow evaluations at a time: they fit in the cache and keep two threads busy
RESIDUAL_LIMIT = 1e15  # its square must not overflow float32


class RowDistribution(TorchDistribution):
    """The law of `shift + stretch * y`, where a flow gives y's latent distance from an anchor.

    Args:
        anchor, shift, stretch: Float64 `(targets, *batch)`, laid out like the law's rows.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        law: Law,
        target: Target,
        anchor: Tensor,
        shift_and_stretch: tuple[Tensor, ...] = (),
        batch_shape: Size | None = None,
    ) -> None:
        self._law, self._target, self._anchor = law, target, anchor
        self._affine = shift_and_stretch
        self.has_rsample = not target.support.has_atoms
        if batch_shape is None:
            batch_shape = broadcast(*(t.shape[1:] for t in (law.rows, anchor, *self._affine)))
        event_shape = Size([target.size] if target.size > 1 else [])
        super().__init__(batch_shape, event_shape, validate_args=False)

    def __repr__(self) -> str:
        batch_shape, event_shape = tuple(self.batch_shape), tuple(self.event_shape)
        return f"{type(self).__name__}({batch_shape=}, {event_shape=})"

    def _with_rows(self, change: Callable[[Tensor], Tensor], batch_shape: Size | None) -> Self:
        law = replace(self._law, rows=change(self._law.rows))
        affine = tuple(map(change, self._affine))
        new = type(self)(law, self._target, change(self._anchor), affine, batch_shape)
        new.has_rsample = self.has_rsample
        return new

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join one model's predictions along the last batch dimension, before any `affine`."""
        if len(parts) == 1:
            return parts[0]
        law = replace(parts[0]._law, rows=torch.cat([part._law.rows for part in parts], -1))
        return cls(law, parts[0]._target, torch.cat([part._anchor for part in parts], -1))

    def sharpened(self, sharpness: float) -> Self:
        """The same flow with another multiplier on its normal scores."""
        target = replace(self._target, sharpness=sharpness)
        return type(self)(self._law, target, self._anchor, self._affine, self.batch_shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        batch_shape = torch.empty(()).expand(self.batch_shape).expand(batch_shape).shape
        return self._with_rows(lambda rows: rows, batch_shape)

    def __getitem__(self, index: Any) -> Self:
        """The distributions of some rows. Indexes work as on a tensor of the batch shape."""

        def select(rows: Tensor) -> Tensor:
            rows = rows.movedim(0, -1).expand(*self.batch_shape, -1)
            return rows[(*as_index(index), slice(None))].movedim(-1, 0).contiguous()

        return self._with_rows(select, None)

    def affine(self, loc: Any = 0.0, scale: Any = 1.0) -> Self:
        """The law of `loc + scale * Y`, with every method kept. Both arguments broadcast.

        A scale that is not positive is refused, or gives NaN if it is a tensor: Pyro's samplers
        must be able to propose one and reject it.
        """
        if self._target.support.has_atoms:
            raise ValueError(
                "A distribution with point masses cannot be shifted or scaled. Let the effect "
                "enter through fit(context=...) and model(X, context=...) instead."
            )
        shift = self._read(loc, "loc", whole_events=False)
        stretch = self._read(scale, "scale", whole_events=False)
        if not isinstance(scale, Tensor) and not (stretch > 0).all():
            raise ValueError(f"scale must be positive; got {scale}.")
        stretch = torch.where(stretch > 0, stretch, torch.nan)
        if self._affine:
            old_shift, old_stretch = map(self._as_event, self._affine)
            shift, stretch = shift + stretch * old_shift, stretch * old_stretch
        affine = tuple(
            each.expand(*each.shape[:-1], *self.event_shape).movedim(-1, 0)
            if self.event_shape
            else each[None]
            for each in (shift, stretch)
        )
        batch_shape = broadcast(self.batch_shape, *(each.shape[1:] for each in affine))
        return type(self)(self._law, self._target, self._anchor, affine, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws of shape `(*sample_shape, *batch_shape, *event_shape)` that carry gradients."""
        if self._target.support.has_atoms:
            raise NotImplementedError("Point masses cannot be reparameterised; use sample().")
        return self._draw(sample_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws without gradients."""
        with torch.no_grad():
            return self._draw(sample_shape)

    def _draw(self, sample_shape: Any) -> Tensor:
        shape = self._extended_shape(
            Size([sample_shape] if isinstance(sample_shape, int) else sample_shape)
        )
        z = torch.randn(shape, dtype=self._law.rows.dtype, device=self._anchor.device)
        return self._chunked(lambda d, z: d._from_normal(z), z, keeps_event=True)

    def _from_normal(self, z: Tensor) -> Tensor:
        """The float64 values that standard normal ones are mapped to."""
        raise NotImplementedError

    @property
    def _precision(self) -> torch.dtype:
        # Masses are differences of nearby probabilities, which float32 cannot resolve.
        return torch.float64 if self._target.support.bounded else self._law.rows.dtype

    def _as_event(self, rows: Tensor) -> Tensor:
        return rows.movedim(0, -1) if self.event_shape else rows.squeeze(0)

    def _undo_affine(self, y: Tensor) -> Tensor:
        if not self._affine:
            return y
        shift, stretch = map(self._as_event, self._affine)
        return (y - shift) / stretch

    def _apply_affine(self, y: Tensor) -> Tensor:
        if not self._affine:
            return y
        shift, stretch = map(self._as_event, self._affine)
        return shift + stretch * y

    def _read(self, value: Any, name: str = "value", whole_events: bool = True) -> Tensor:
        """Any container as a float64 tensor that broadcasts against this distribution."""
        is_tensor = isinstance(value, Tensor)
        value = value if is_tensor else torch.from_numpy(read_numbers(name, value))
        shape = self.batch_shape + self.event_shape
        rows = shape[-1] if shape and not self.event_shape else 1
        column = not is_tensor and rows > 1 and value.shape == (rows, 1)
        short = whole_events and bool(self.event_shape) and value.shape[-1:] != self.event_shape
        sizes = zip(reversed(value.shape), reversed(shape), strict=False)
        if column or short or any(1 != a != b != 1 for a, b in sizes):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the distribution has shape "
                f"{tuple(shape)}. Give one value per row and target."
            )
        return value.to(self._anchor.device, torch.float64, non_blocking=self._anchor.is_cuda)

    def _chunked(
        self,
        query: Callable[..., Tensor],
        *values: Tensor,
        cost: int = 1,
        keeps_event: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Run `query(distribution, *values)` in pieces of bounded size.

        Args:
            cost: Flow evaluations per result.
            keeps_event: Whether the result ends with the event dimension.
            dtype: The result's, if it is not y's.
        """
        event, dtype = self.event_dim, dtype or self._target.dtype
        cost *= self._target.size * self._law.cost
        limit = max(CHUNK * (1 if self._anchor.is_cpu else 64) // cost, 1)
        shape = broadcast(self.batch_shape, *(v.shape[: max(v.dim() - event, 0)] for v in values))
        values = tuple(value.expand(shape + self.event_shape) for value in values)
        if prod(shape) <= limit:
            return query(self, *values).to(dtype)
        whole, batch = None, torch.empty(()).expand(1, *self.batch_shape)
        for block in progress_bar(iterable=_blocks(shape, limit), delay=2):
            part = self._with_rows(partial(_cut, block), _cut(block, batch).shape[1:])
            piece = query(part, *(value[block] for value in values))
            kept = self.event_shape if keeps_event else Size()
            if whole is None:  # a list of small results would pin the freed memory between them
                leading = piece.shape[: piece.dim() - len(shape) - len(kept)]
                whole = piece.new_empty(leading + shape + kept, dtype=dtype)
            whole[(..., *block, *[slice(None)] * len(kept))] = piece
        assert whole is not None
        return whole


def _blocks(shape: Size, limit: int) -> list[tuple[slice, ...]]:
    """Tile a shape with blocks of at most `limit` entries, by dividing its longest sides."""
    steps = list(shape)
    while prod(steps) > limit:
        longest = max(steps)
        steps[steps.index(longest)] = max(limit * longest // prod(steps), 1)
    sides = zip(shape, steps, strict=True)
    return list(
        product(*([slice(i, i + step) for i in range(0, size, step)] for size, step in sides))
    )


def _cut(block: tuple[slice, ...], rows: Tensor) -> Tensor:
    """The part of `(parameters, *batch)` rows that broadcasts to a block."""
    sides = zip(rows.shape[1:], block[len(block) + 1 - rows.dim() :], strict=True)
    return rows[(slice(None), *(side if size > 1 else slice(None) for size, side in sides))]
