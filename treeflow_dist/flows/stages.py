"""The continuous flow whose ODE has an exact solution.

During stage k, with `u = b (x - c)`, the velocity is `dx/dt = (α tanh u + γ sech u) / b`. Then
`sinh u` obeys a linear ODE, and one unit of time takes it to `exp(α) sinh u + β`.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from math import pi
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from zuko.transforms import FreeFormJacobianTransform

from ..numerics import hyperbolic

U_LIMIT = 30.0  # past it a stage is a pure shift, and sinh² would soon overflow float32


def _march(v: Tensor, *stages: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Apply `v ← asinh(gain · sinh(slope · v + offset) + beta)` for each stage in turn.

    Yields each stage's output, its sinh before and after, and the cosh after.
    """
    for slope, offset, gain, beta in zip(*(each.unbind() for each in stages), strict=True):
        u = torch.addcmul(offset, slope, v)
        inner = u.clamp(-U_LIMIT, U_LIMIT)
        before = inner.sinh()
        after = torch.addcmul(beta, gain, before)
        cosh_after = hyperbolic.cosh_from_sinh(after)
        v = (u - inner).add_(hyperbolic.asinh(after, cosh_after))
        yield v, before, after, cosh_after


def _traced(v: Tensor, *stages: Tensor) -> tuple[Tensor, ...]:
    """The end, then stacks of the stages' inputs, and their sinh and cosh before and after."""
    outputs, *rest = zip(*_march(v, *stages), strict=True)
    before, after, cosh_after = map(torch.stack, rest)
    return (
        outputs[-1],
        torch.stack([v, *outputs[:-1]]),
        before,
        after,
        hyperbolic.cosh_from_sinh(before),
        cosh_after,
    )


class _Solve(torch.autograd.Function):
    """The march and the sum of `log(cosh before / cosh after)`, with one short backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> tuple[Tensor, ...]:
        end, *trace = _traced(*(each.detach() for each in inputs))
        return end, (trace[-2] / trace[-1]).log_().sum(0), *trace

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *outputs[2:])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[:5]
        trace = ctx.saved_tensors[5:]
        grad_end, grad_log = (
            torch.zeros_like(inputs[0]) if grad is None else grad for grad in output_grads[:2]
        )
        if torch.is_grad_enabled():  # a second derivative needs the trace to depend on the inputs
            trace = _traced(*inputs)[1:]
        starts, before, after, cosh_before, cosh_after = trace
        _, slope, _, gain, _ = inputs
        grad_cosh = grad_log * after / cosh_after
        jacobian = gain * cosh_before / cosh_after
        direct = torch.addcmul(grad_log * before / cosh_before, grad_cosh, jacobian, value=-1)
        grads = [grad_end]
        carries = (jacobian * slope).unbind()
        sources = (direct * slope).unbind()
        for carry, source in zip(carries[::-1], sources[::-1], strict=True):
            grads.append(torch.addcmul(source, carry, grads[-1]))
        if not any(ctx.needs_input_grad[1:]):
            return grads[-1], None, None, None, None
        grad_outputs = torch.stack(grads[-2::-1])
        grad_u = torch.addcmul(direct, jacobian, grad_outputs)
        grad_beta = (grad_outputs - grad_cosh) / cosh_after
        return grads[-1], grad_u * starts, grad_u, grad_beta * before, grad_beta


# `apply` inspects this on every call, which costs as much as a stage does.
_Solve.forward.__signature__ = inspect.signature(_Solve.forward)  # type: ignore[attr-defined]


def _velocity(
    alpha: Tensor, beta: Tensor, log_b: Tensor, centre: Tensor, t: Tensor, x: Tensor
) -> Tensor:
    """The field `f(t, x)`. Each stage fades in and out, so that it is smooth in time too."""
    k = min(int(t), len(alpha) - 1)
    gamma = beta[k] * torch.where(alpha[k] == 0, 1, alpha[k] / alpha[k].expm1())
    b = log_b[k].exp()
    u = b * (x - centre[k])
    return 2 * (pi * t).sin() ** 2 * (alpha[k] * u.tanh() + gamma / u.cosh()) / b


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
        self.alpha = alpha
        self.beta = beta
        self.log_b = log_b
        self.centre = centre
        super().__init__(partial(_velocity, alpha, beta, log_b, centre), 0.0, float(len(alpha)))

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

    def _solve(self, x: Tensor, with_log_det: bool) -> tuple[Tensor, Tensor]:
        # Leaving one stage's coordinates and entering the next one's is a single affine map.
        b = self.log_b.exp()
        earlier_b, last_b = torch.cat([torch.ones_like(b[:1]), b]).split([len(b), 1])
        centres = torch.cat([torch.zeros_like(b[:1]), self.centre])
        earlier_centre, last_centre = centres.split([len(b), 1])
        offset = b * (earlier_centre - self.centre)
        x = torch.broadcast_tensors(x, last_b.squeeze(0))[0]
        inputs = (x, b / earlier_b, offset, self.alpha.exp(), self.beta)
        if any(each.requires_grad for each in inputs) or torch.jit.is_tracing():
            end, log_cosh_ratio, *_ = _Solve.apply(*inputs)
        else:  # with nothing to keep, the work stays in the cache
            log_cosh_ratio = torch.zeros_like(x if with_log_det else last_b)
            for end, before, _, cosh_after in _march(*inputs):  # noqa: B007
                if with_log_det:
                    log_cosh_ratio += hyperbolic.cosh_from_sinh(before).div_(cosh_after).log_()
        return torch.addcdiv(last_centre.squeeze(0), end, last_b.squeeze(0)), log_cosh_ratio
