"""The continuous flow whose ODE has an exact solution.

During stage k, with `u = b (x - c)`, the velocity is `dx/dt = (α tanh u + γ sech u) / b`. Then
`sinh u` obeys a linear ODE, and one unit of time takes it to `exp(α) sinh u + β`.
"""

from collections.abc import Sequence
from math import pi
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from zuko.transforms import FreeFormJacobianTransform

U_LIMIT = 30.0  # past it a stage is a pure shift, and sinh² would soon overflow float32
SMALL = 1024  # below this many elements, the number of operations costs more than their kind


def asinh(x: Tensor) -> Tensor:
    """`torch.asinh`, which is not vectorised on the CPU, from operations that are."""
    if x.requires_grad or x.numel() < SMALL or not x.is_cpu:
        return x.asinh()
    return x.square().add_(1).sqrt_().add_(x.abs()).log_().copysign_(x)


def _sinh(x: Tensor) -> Tensor:
    if x.requires_grad or x.numel() < SMALL or not x.is_cpu:
        return x.sinh()
    grown = x.exp()
    return grown.sub_(grown.reciprocal()).mul_(0.5)


def _march(
    v: Tensor, slope: Tensor, offset: Tensor, gain: Tensor, beta: Tensor, keep: bool
) -> tuple[Tensor, list[Tensor]]:
    """Apply `v ← asinh(gain · sinh(slope · v + offset) + beta)` for each stage in turn.

    With `keep`, also return every stage's input, and its sinh before and after.
    """
    kept = []
    for slope_k, offset_k, gain_k, beta_k in zip(slope, offset, gain, beta, strict=True):
        u = torch.addcmul(offset_k, slope_k, v)
        inner = u.clamp(-U_LIMIT, U_LIMIT)
        before = _sinh(inner)
        after = torch.addcmul(beta_k, gain_k, before)
        if keep:
            kept.append((v, before, after))
        v = (u - inner).add_(asinh(after))
    return v, [torch.stack(stages) for stages in zip(*kept, strict=True)]


def _cosh(sinh: Tensor) -> Tensor:
    return sinh.square().add_(1).sqrt_()


class _Solve(torch.autograd.Function):
    """The march and the sum of `log(cosh before / cosh after)`, with one short backward pass."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        end, (starts, before, after) = _march(*inputs, keep=True)
        cosh_before, cosh_after = _cosh(before), _cosh(after)
        ctx.save_for_backward(*inputs, starts, before, after, cosh_before, cosh_after)
        return end, (cosh_before / cosh_after).log_().sum(0)

    @staticmethod
    def backward(ctx: Any, grad_end: Tensor, grad_log: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, starts, before, after, cosh_before, cosh_after = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative needs these as functions of the inputs
            _, (starts, before, after) = _march(*inputs, keep=True)
            cosh_before, cosh_after = _cosh(before), _cosh(after)
        _, slope, _, gain, _ = inputs
        pull = grad_log * after / cosh_after
        jacobian = gain * cosh_before / cosh_after
        direct = torch.addcmul(grad_log * before / cosh_before, pull, jacobian, value=-1)
        grads = [grad_end]
        for carry, source in reversed([*zip(jacobian * slope, direct * slope, strict=True)]):
            grads.append(torch.addcmul(source, carry, grads[-1]))
        if not any(ctx.needs_input_grad[1:]):
            return grads[-1], None, None, None, None
        grad_outputs = torch.stack(grads[-2::-1])
        grad_u = torch.addcmul(direct, jacobian, grad_outputs)
        grad_beta = (grad_outputs - pull) / cosh_after
        return grads[-1], grad_u * starts, grad_u, grad_beta * before, grad_beta


class StagedTransform(FreeFormJacobianTransform):
    """An elementwise free-form Jacobian transform that needs no numerical solver.

    Args:
        alpha, beta, log_b, centre: Each `(stages, *batch)`, with as many batch dimensions as the
            values to be transformed.
    """

    domain = constraints.real
    codomain = constraints.real
    sign = 1

    def __init__(self, alpha: Tensor, beta: Tensor, log_b: Tensor, centre: Tensor) -> None:
        self.alpha, self.beta, self.log_b, self.centre = alpha, beta, log_b, centre
        super().__init__(_Velocity(alpha, beta, log_b, centre), 0.0, float(len(alpha)))

    @property
    def inv(self) -> "StagedTransform":
        undone = (-self.alpha, -self.beta * (-self.alpha).exp(), self.log_b, self.centre)
        return StagedTransform(*(each.flip(0) for each in undone))

    def _call(self, x: Tensor) -> Tensor:
        return self._solve(x, with_log_det=False)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        return self.inv(y)

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        end, log_cosh_ratio = self._solve(x, with_log_det=True)
        return end, log_cosh_ratio + self.alpha.sum(0)

    def _solve(self, x: Tensor, with_log_det: bool) -> tuple[Tensor, Any]:
        # Leaving one stage's coordinates and entering the next one's is a single affine map.
        b = self.log_b.exp()
        earlier_b, last_b = torch.cat([torch.ones_like(b[:1]), b]).split([len(b), 1])
        earlier_centre, last_centre = torch.cat([torch.zeros_like(b[:1]), self.centre]).split([len(b), 1])
        offset = b * (earlier_centre - self.centre)
        x = x.expand(torch.broadcast_shapes(x.shape, b.shape[1:]))
        inputs = (x, b / earlier_b, offset, self.alpha.exp(), self.beta)
        if with_log_det or any(each.requires_grad for each in inputs):
            end, log_cosh_ratio = _Solve.apply(*inputs)
        else:
            end, log_cosh_ratio = _march(*inputs, keep=False)
        return torch.addcdiv(last_centre.squeeze(0), end, last_b.squeeze(0)), log_cosh_ratio


class _Velocity:
    """The field `f(t, x)`. Each stage fades in and out, so that it is smooth in time too."""

    def __init__(self, *stages: Tensor) -> None:
        self.stages: Sequence[Tensor] = stages

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        stage = min(int(t), len(self.stages[0]) - 1)
        alpha, beta, log_b, centre = (each[stage] for each in self.stages)
        gamma = beta * torch.where(alpha == 0, 1, alpha / alpha.expm1())
        u = log_b.exp() * (x - centre)
        return 2 * (pi * t).sin() ** 2 * (alpha * u.tanh() + gamma / u.cosh()) / log_b.exp()
