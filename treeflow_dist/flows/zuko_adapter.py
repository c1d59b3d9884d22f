"""Stock zuko flows and the paper's own, made safe to serve as laws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from typing import Any

import torch
import zuko
from torch import Tensor, nn
from zuko.transforms import FreeFormJacobianTransform

from ..numerics.tensors import grid
from .contract import Flow, Law

MAX_EVALUATIONS = 20_000  # zuko's solver has no limit of its own, and never ends on NaN


class _OnceDifferentiable(torch.autograd.Function):
    """Raises where zuko's solver would silently leave its part out of a second derivative."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A numerically solved flow has no second derivative. Use the default flow."
            )
        return grad


def _limited(velocity: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    evaluations = count()

    def counted(t: Tensor, x: Tensor) -> Tensor:
        if next(evaluations) > MAX_EVALUATIONS:
            raise FloatingPointError("The flow's ODE solver gave up: its weights have diverged.")
        return velocity(t, x)

    return counted


@dataclass(frozen=True)
class ZukoLaw(Law):
    """A zuko flow at given contexts, which are the law's rows."""

    flow: nn.Module
    scalar: bool
    cost = 8

    def to_normal(self, x: Tensor, with_log_det: bool = True) -> tuple[Tensor, Tensor]:
        if with_log_det:
            z, log_det = self._run(x, lambda transform, x: transform.call_and_ladj(x))
            return z, log_det
        z, *_ = self._run(x, lambda transform, x: (transform(x),))
        return z, z

    def from_normal(self, z: Tensor) -> Tensor:
        return self._run(z, lambda transform, z: (transform.inv(z),))[0]

    def round_trip_error(self, targets: int) -> float:
        """The most by which ordinary scores differ after going there and back."""
        z = grid(torch.linspace(-4, 4, 5).to(self.rows), self.rows.dim() - 1)
        z = z if self.scalar else z[..., None].expand(*z.shape, targets)
        return float((self.to_normal(self.from_normal(z), False)[0] - z).abs().nan_to_num().max())

    def _run(self, x: Tensor, apply: Callable[[Any, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        x = x.unsqueeze(-1) if self.scalar else x
        x, context = zuko.utils.broadcast(x.to(self.rows.dtype), self.rows.movedim(0, -1), ignore=1)
        valid = x.isfinite().all(-1, keepdim=True) & context.isfinite().all(-1, keepdim=True)
        grad_enabled = torch.is_grad_enabled()
        # The solver takes its trace with autograd, which inference mode forbids.
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            x, context = (torch.where(valid.clone(), each, 0) for each in (x, context))
            transform = self.flow(context).transform
            parts = getattr(transform, "transforms", [transform])
            solved = [part for part in parts if isinstance(part, FreeFormJacobianTransform)]
            for part in solved:
                part.f = _limited(part.f)
            results = apply(transform, x) if x.numel() else (x, x.sum(-1))
        if solved:
            results = [_OnceDifferentiable.apply(result) for result in results]
        values = torch.where(valid, results[0], torch.nan)
        return [values.squeeze(-1) if self.scalar else values, *results[1:]]


class ZukoFlow(Flow):
    """Adapts a zuko flow with a standard normal base. It has one member."""

    def __init__(self, flow: nn.Module, features: int) -> None:
        super().__init__()
        base = getattr(getattr(flow, "base", None), "f", None)
        if base is not zuko.distributions.DiagNormal:
            raise TypeError(
                "flow must build a zuko flow with a standard normal base, such as zuko.flows.CNF, "
                f"NSF or MAF; got {type(flow).__name__}."
            )
        self.flow = flow
        self.features = features

    def train(self, mode: bool = True) -> "ZukoFlow":
        super().train(mode)
        for module in self.modules():
            if isinstance(module, zuko.flows.FFJTransform):
                module.training = True  # in eval mode zuko hides its weights from autograd
        return self

    def forward(self, context: Tensor, shares: Tensor | None = None) -> Law:
        rows = context if shares is None else (context * shares.unsqueeze(-1)).sum(0)
        return ZukoLaw(rows.movedim(-1, 0), self.flow, self.features == 1)


class _GatedBlock(zuko.lazy.LazyTransform):
    """A CNF block of tanh layers, each gated and shifted by the time and the context."""

    def __init__(self, features: int, context: int, hidden: Sequence[int]) -> None:
        super().__init__()
        sizes = list(pairwise([features, *hidden, features]))
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.widths = [2 * width for _, width in sizes]
        self.from_context = nn.Linear(context, sum(self.widths))
        self.from_time = nn.Parameter(torch.zeros(sum(self.widths)))

    def velocity(self, t: Tensor, x: Tensor, controls: Tensor) -> Tensor:
        by_layer = (controls + t * self.from_time).split(self.widths, -1)
        for depth, (layer, control) in enumerate(zip(self.layers, by_layer, strict=True)):
            gate, shift = control.chunk(2, -1)
            x = torch.addcmul(shift, layer(x.tanh() if depth else x), gate.sigmoid())
        return x

    def forward(self, context: Tensor) -> FreeFormJacobianTransform:
        controls = self.from_context(context)
        phi = (controls, self.from_time, *self.layers.parameters())
        velocity = partial(self.velocity, controls=controls)
        return FreeFormJacobianTransform(velocity, phi=phi, atol=1e-5, rtol=1e-5)


class PaperFlow(zuko.lazy.Flow):
    """The TreeFlow paper's conditional CNF, on zuko's adaptive solver."""

    def __init__(
        self, features: int, context: int, hidden: Sequence[int] = (16, 16), blocks: int = 2
    ) -> None:
        base = zuko.lazy.UnconditionalDistribution(
            zuko.distributions.DiagNormal, torch.zeros(features), torch.ones(features), buffer=True
        )
        super().__init__([_GatedBlock(features, context, hidden) for _ in range(blocks)], base)
