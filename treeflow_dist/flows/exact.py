"""The default flow: modules that turn a context into a law, and the laws that they return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import log
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..nn.layers import MemberLinear
from ..numerics.hyperbolic import asinh
from ..numerics.robust import KNEE, compress
from .stages import StagedTransform

SCALE_BOUND, TAIL_BOUND, ALPHA_BOUND, SHARPNESS_BOUND = 8.0, 1.0, 5.0, 3.5
BETA_BOUND, POSITION_BOUND = 1e3, 1e4


@dataclass(frozen=True)
class Law(ABC):
    """Each row's increasing map from a residual to a standard normal value.

    Values have a last dimension only when there are several targets.

    Attributes:
        rows: `(parameters, *batch)`: everything that differs from row to row.
    """

    rows: Tensor
    cost: ClassVar[int] = 1  # the memory that one value takes, relative to the default flow

    @abstractmethod
    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        """The normal values, and the log-determinant (anything, if it is not asked for)."""

    @abstractmethod
    def from_normal(self, z: Tensor) -> Tensor:
        """The inverse of `to_normal`."""

    def disagreement(self, learns: Tensor) -> Tensor | float:
        """How far the members are from being fit to average, on the rows that each `learns`."""
        return 0.0


@dataclass(frozen=True)
class ExactLaw(Law):
    """Shift, scale, compress the tails, run the stages, and weigh the tails."""

    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        loc, log_scale, log_tail, stages = self._parts(x)
        scaled = (x - loc) * (-log(KNEE) - log_scale).exp()
        compressed = KNEE * asinh(scaled)
        if not with_log_det:
            return stages(compressed) * log_tail.exp(), log_tail
        end, log_det = stages.call_and_ladj(compressed)
        log_det = torch.sub(log_det + (log_tail - log_scale), scaled.square().log1p(), alpha=0.5)
        return end * log_tail.exp(), log_det

    def from_normal(self, z: Tensor) -> Tensor:
        loc, log_scale, log_tail, stages = self._parts(z)
        compressed = stages.inv(z * (-log_tail).exp())
        scaled = (compressed / KNEE).clamp(-60, 60).sinh()
        return torch.addcmul(loc, scaled, (log_scale + log(KNEE)).exp())

    def disagreement(self, learns: Tensor) -> Tensor | float:
        # Many sets of stages give one density, and the mean of two of them gives another.
        shape = self.rows[2:]
        consensus = (shape.detach() * (learns / learns.sum(0).clamp(min=1))).sum(1, keepdim=True)
        return ((shape - consensus).square().sum(0) * learns).mean()

    def _parts(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor, StagedTransform]:
        rows = self.rows.to(like.dtype)
        if like.dim() >= rows.dim():
            rows = rows[(slice(None), *[None] * (like.dim() + 1 - rows.dim()))]
        count = (len(rows) - 3) // 4
        outer, *stages = rows.split([3, count, count, count, count])
        loc, log_scale, log_tail = outer.unbind()
        return loc, log_scale, log_tail, StagedTransform(*stages)


def _bounded(raw: Tensor, limits: Tensor) -> Tensor:
    """Keep `(parameters, *batch)` outputs where float32 can follow the flow."""
    bound = limits.view(-1, *[1] * (raw.dim() - 1))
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
        shifted, rows = self._sweep(x, invert=False)
        z, log_det = ExactLaw(torch.stack(rows, -1)).to_normal(shifted)
        return z, log_det.sum(-1)

    def from_normal(self, z: Tensor) -> Tensor:
        return self._sweep(z, invert=True)[0]

    def disagreement(self, learns: Tensor) -> Tensor | float:
        # Residuals are about standard normal, so random ones probe where it matters.
        x = self.rows.new_empty(learns.shape[-1], len(self.from_hidden)).normal_()
        _, rows = self._sweep(x, invert=False)
        # Errors in one target's law carry into the next, so they weigh more than a lone target's.
        return 3 * sum(ExactLaw(each).disagreement(learns) for each in rows)

    def _sweep(self, values: Tensor, invert: bool) -> tuple[Tensor, list[Tensor]]:
        """Residuals less their linear shifts, and each target's law; or residuals from scores."""
        targets, width, size = len(self.from_hidden), *self.from_hidden.shape[-2:]
        values = torch.broadcast_tensors(values, self.rows[0, ..., None])[0]
        shape = values.shape[:-1]
        sizes = [targets * size, targets**2, width]
        sizes.append(len(self.rows) - sum(sizes))
        raws, lines, hidden, shares = self.rows.movedim(0, -1).split(sizes, -1)
        shares = shares.repeat_interleave(width // shares.shape[-1], -1)
        lines = lines.unflatten(-1, (targets, targets)).unbind(-1)
        shift = torch.zeros_like(values)
        laws, results = [], []
        for i, (value, raw) in enumerate(zip(values.unbind(-1), raws.split(size, -1), strict=True)):
            raw = raw + (silu(hidden) * shares) @ self.from_hidden[i]
            rows = _bounded(raw.movedim(-1, 0).contiguous(), self.limits)
            if invert:
                value = ExactLaw(rows).from_normal(value) + shift[..., i]
                results.append(value)
            else:
                laws.append(rows.movedim(0, -1).expand(*shape, size).movedim(-1, 0))
                results.append(value - shift[..., i])
            if i + 1 < targets:
                tamed = compress(value.unsqueeze(-1))
                hidden = torch.addcmul(hidden, tamed.clamp(-10, 10), self.into_hidden[i])
                shift = torch.addcmul(shift, tamed, lines[i])
        return torch.stack(results, -1), laws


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


class ExactFlow(Flow):
    """The default flow: a continuous normalizing flow that is solved in closed form.

    Members are combined by averaging their parameters, so an ensemble is still one exact flow.

    Args:
        features: The number of targets.
        context: The size of the context.
        members: The size of the ensemble.
        stages: The number of tanh neurons that act one after another.
        hidden: With several targets, the width of the layer that ties each to the earlier ones.
    """

    limits: Tensor

    def __init__(
        self, features: int, context: int, members: int = 1, stages: int = 8, hidden: int = 64
    ) -> None:
        super().__init__()
        # Centres cover the normal's quantiles in a scattered order, and the map starts as identity.
        order = (torch.arange(stages) * 0.618 + 0.3).frac().argsort().argsort()
        start = torch.zeros(3 + 4 * stages)
        start[-2 * stages : -stages] = log(1.5)
        start[-stages:] = torch.special.ndtri((order + 0.5) / stages)
        bounds = [POSITION_BOUND, SCALE_BOUND, TAIL_BOUND]
        for bound in (ALPHA_BOUND, BETA_BOUND, SHARPNESS_BOUND, POSITION_BOUND):
            bounds += [bound] * stages
        self.register_buffer("limits", torch.tensor(bounds))
        self.features, size = features, len(start)
        if features == 1:
            self.head = MemberLinear(members, context, size, gain=0)
        else:
            self.head = MemberLinear(members, context, features * (size + features), gain=0)
            self.hidden = MemberLinear(members, context, hidden)
            self.into_hidden = nn.Parameter(
                torch.randn(features, 1, 1, hidden).repeat(1, members, 1, 1) / features**0.5
            )
            self.hidden.weight.data[1:] = self.hidden.weight.data[0]
            self.out_weight = nn.Parameter(torch.zeros(features, members, hidden, size))
        self.head.bias.data[:, : features * size] = start.repeat(features)

    def forward(self, context: Tensor, shares: Tensor | None = None) -> Law:
        raw = self.head(context).movedim(-1, 0)
        if shares is not None:
            shares = shares[(slice(None), *[None] * (raw.dim() - 1 - shares.dim()))]
            raw = raw.squeeze(1) if shares.numel() == 1 else (raw * shares).sum(1)
        if self.features == 1:
            return ExactLaw(_bounded(raw, self.limits))
        hidden = self.hidden(context).movedim(-1, 0)
        # Copies, so that the law does not change when the weights do.
        into_hidden, from_hidden = self.into_hidden.clone(), self.out_weight.clone()
        if shares is None:
            shares = torch.ones_like(raw[:1])
        else:
            hidden = hidden.transpose(0, 1).flatten(0, 1)
            into_hidden, from_hidden = into_hidden.flatten(1), from_hidden.flatten(1, 2)
        parts = [part.expand(-1, *raw.shape[1:]) for part in (raw, hidden, shares)]
        return AutoregressiveLaw(torch.cat(parts), into_hidden, from_hidden, self.limits)
