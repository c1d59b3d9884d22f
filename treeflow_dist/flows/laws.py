"""The laws of the default flow, for one target and for several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from ..numerics.hyperbolic import asinh, cosh_from_sinh
from ..numerics.robust import KNEE, compress
from ..numerics.tensors import align, clip, grid, is_eager
from .contract import Law
from .stages import StagedTransform

TAIL_STIFFNESS = 300
BELL_REACH = 4.5  # in spreads: a widened law's far quantiles are pulled in no further

Settle = Callable[[int, list[Tensor]], Tensor]


class _Flow(NamedTuple):
    loc: Tensor
    unit: Tensor
    stages: StagedTransform
    tail: Tensor
    log_slope: Tensor


@dataclass(frozen=True)
class ExactLaw(Law):
    """Shift, scale, compress the tails, run the stages, and weigh the tails.

    A row holds the location, the log-scale, the log of the tail weight, and then the stages' α,
    β, log b and centres.
    """

    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        flow = self._flow(x)
        scaled = (x - flow.loc) / flow.unit
        compressed = KNEE * asinh(scaled)
        if not with_log_det:
            return flow.stages(compressed) * flow.tail, flow.log_slope
        end, log_det = flow.stages.call_and_ladj(compressed)
        return end * flow.tail, log_det + flow.log_slope - cosh_from_sinh(scaled).log()

    def from_normal(self, z: Tensor) -> Tensor:
        flow = self._flow(z)
        compressed = flow.stages.inv(z / flow.tail)
        return torch.addcmul(flow.loc, clip(compressed / KNEE, -60, 60).sinh(), flow.unit)

    def disagreement(self, learns: Tensor) -> Tensor | float:
        # Many sets of stages give one density, and the mean of two of them gives another.
        shape = self.rows[2:]
        consensus = (shape.detach() * (learns / learns.sum(0).clamp(min=1))).sum(1, keepdim=True)
        # The tail weight is an exponent far out, where its noise would smear a rare event.
        log_tail = self.rows[2]
        tail_noise = (log_tail - log_tail.detach().mean()).square()
        return (((shape - consensus).square().sum(0) + TAIL_STIFFNESS * tail_noise) * learns).mean()

    def blurred(self, share: Tensor, far: Tensor) -> "ExactLaw":
        # A stage whose α and β are zero is the identity.
        position, shape, places = self.rows.split([2, 1 + 2 * self._stages, 2 * self._stages])
        kept = 1 - share.to(shape.dtype)
        bell = ExactLaw(torch.cat([position, shape * kept, places]))
        # The body is about to be stretched, and a rare event should stay where it is. So move the
        # knee k of the compression until k sinh(compressed / k) is the reach that does that.
        reach = bell._reach(far)
        wanted = (self._reach(far) * (kept + 1e-12).sqrt()).maximum(reach.clamp(max=BELL_REACH))
        compressed = compress(reach)
        ratio = compressed / KNEE
        for _ in range(6):
            ratio = asinh(ratio * wanted / compressed)
        move = (compressed / KNEE / ratio).log().clamp(-0.8, 1.2)
        return ExactLaw(torch.cat([bell.rows[:1], bell.rows[1:3] + move, bell.rows[3:]]))

    def _reach(self, far: Tensor) -> Tensor:
        """How many of the body's spreads the farther of two scores lies from the median."""
        z = torch.cat([far, far.new_tensor([-1, 0, 1])]).to(self.rows)
        lowest, highest, low, median, high = self.from_normal(grid(z, self.rows.dim() - 1))
        distance = torch.maximum(median - lowest, highest - median)
        return (2 * distance / (high - low + 1e-12)).clamp(1, 1e9)

    @property
    def _stages(self) -> int:
        return (len(self.rows) - 3) // 4

    @cached_property
    def _flows(self) -> dict[tuple[torch.dtype, int], _Flow]:
        return {}

    def _flow(self, like: Tensor) -> _Flow:
        """The rows, made ready for such values. Inference asks again and again, so it is kept."""
        key = like.dtype, like.dim()
        keep = is_eager() and not (self.rows.requires_grad or torch.is_inference_mode_enabled())
        if keep and key in self._flows:
            return self._flows[key]
        rows = align(self.rows.to(like.dtype), like.dim())
        outer, *stages = rows.split([3, *[self._stages] * 4])
        loc, log_scale, log_tail = outer.unbind()
        unit = KNEE * log_scale.exp()
        flow = _Flow(loc, unit, StagedTransform(*stages), log_tail.exp(), log_tail - log_scale)
        if keep:
            self._flows[key] = flow
        return flow


def clamped(raw: Tensor, limits: Tensor) -> Tensor:
    """Keep `(parameters, *batch)` outputs where float32 can follow the flow."""
    bound = align(limits, raw.dim() - 1)
    return raw.clamp(-bound, bound)


@dataclass(frozen=True)
class AutoregressiveLaw(Law):
    """An exact law for each target in turn, whose parameters depend on the earlier targets.

    Those enter through a triangular linear map and through one hidden layer. A row holds, in order:
    each target's raw parameters and line of that map, the hidden layer's input from the context,
    and each member's share. The members' hidden layers lie side by side.

    Attributes:
        into_hidden: `(targets, ..., 1, hidden)` weights.
        from_hidden: `(targets, ..., hidden, parameters)` weights.
    """

    into_hidden: Tensor
    from_hidden: Tensor
    limits: Tensor
    cost = 4

    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        conditionals, shifted = self.conditionals(x)
        z, log_det = conditionals.to_normal(shifted)
        return z, log_det.sum(-1)

    def conditionals(self, x: Tensor) -> tuple[ExactLaw, Tensor]:
        """Each target's law given the earlier ones in `x`, and its own value under that law."""
        shifted, rows = self._sweep(x, invert=False)
        return ExactLaw(torch.stack(rows, -1)), shifted

    def from_normal(self, z: Tensor, settle: Settle | None = None) -> Tensor:
        """`settle(i, residuals so far)` may replace the newest before later targets see it."""
        return self._sweep(z, invert=True, settle=settle)[0]

    def disagreement(self, learns: Tensor) -> Tensor | float:
        # Residuals are about standard normal, so random ones probe where it matters.
        x = self.rows.new_empty(learns.shape[-1], len(self.from_hidden)).normal_()
        _, rows = self._sweep(x, invert=False)
        # Errors in one target's law carry into the next, so they weigh more than a lone target's.
        return 3 * sum(ExactLaw(each).disagreement(learns) for each in rows)

    def _sweep(
        self, values: Tensor, invert: bool, settle: Settle | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Residuals less their linear shifts, and each target's law; or residuals from scores."""
        targets = len(self.from_hidden)
        width, size = self.from_hidden.shape[-2:]
        sizes = [targets * size, targets**2, width]
        sizes.append(len(self.rows) - sum(sizes))
        raws, lines, hidden, shares = self.rows.movedim(0, -1).split(sizes, -1)
        shares = shares.repeat_interleave(width // shares.shape[-1], -1)
        lines = lines.unflatten(-1, (targets, targets)).unbind(-1)
        shift = torch.zeros_like(lines[0])
        shape = torch.broadcast_tensors(values, shift)[0].shape[:-1]
        laws = []
        results = list[Tensor]()
        for i, (value, raw) in enumerate(zip(values.unbind(-1), raws.split(size, -1), strict=True)):
            raw = raw + (silu(hidden) * shares) @ self.from_hidden[i]
            rows = clamped(raw.movedim(-1, 0).contiguous(), self.limits)
            if invert:
                value = ExactLaw(rows).from_normal(value) + shift[..., i]
                value = settle(i, [*results, value]) if settle else value
                results.append(value)
            else:
                laws.append(align(rows, len(shape)).expand(size, *shape))
                results.append(value - shift[..., i])
            if i + 1 < targets:
                compressed = compress(value.unsqueeze(-1)).to(hidden.dtype)
                hidden = torch.addcmul(hidden, compressed.clamp(-10, 10), self.into_hidden[i])
                shift = torch.addcmul(shift, compressed, lines[i])
        return torch.stack(results, -1), laws
