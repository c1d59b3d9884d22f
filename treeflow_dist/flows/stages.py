"""The continuous flow whose ODE has an exact solution.

During stage k, with `u = b (x - c)`, the velocity is `dx/dt = (α tanh u + γ sech u) / b`. Then
`sinh u` obeys a linear ODE, and one unit of time takes it to `exp(α) sinh u + β`.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from math import isfinite, pi
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from zuko.transforms import FreeFormJacobianTransform

from ..numerics import hyperbolic
from ..numerics.tensors import can_read, is_eager

U_LIMIT = 30.0  # past it a stage is a pure shift, and sinh² would soon overflow float32
FEW = 2**14


class _Steps:
    """Each stage as `v ← asinh(gain · sinh(slope · v + offset) + beta)`."""

    def __init__(self, *parameters: Tensor) -> None:
        self.each = list(zip(*(each.unbind() for each in parameters), strict=True))

    def march(self, v: Tensor, guarded: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each stage's output, and its sinh before and after."""
        for slope, offset, gain, beta in self.each:
            u = torch.addcmul(offset, slope, v)
            inner = u.clamp(-U_LIMIT, U_LIMIT) if guarded else u
            before = inner.sinh()
            after = torch.addcmul(beta, gain, before)
            v = (u - inner).add_(hyperbolic.asinh(after)) if guarded else hyperbolic.asinh(after)
            yield v, before, after

    def trace(self, v: Tensor, with_inputs: bool, guarded: bool) -> tuple[Tensor, ...]:
        """The end, then stacks of the stages' inputs, and their sinh and cosh before and after."""
        outputs, before, after = zip(*self.march(v, guarded), strict=True)
        sinh = torch.stack([*before, *after])
        cosh = hyperbolic.cosh_from_sinh(sinh)
        inputs = torch.stack([v, *outputs[:-1]]) if with_inputs else v.new_empty(0)
        return outputs[-1], inputs, sinh, cosh

    def solve(self, v: Tensor, with_log_det: bool, guarded: bool) -> tuple[Tensor, Tensor]:
        """As `_Solve` does, but with nothing to keep, so that the work stays in the cache."""
        log_cosh_ratio = torch.zeros_like(v if with_log_det else self.each[0][0])
        for end, before, after in self.march(v, guarded):  # noqa: B007
            if with_log_det:
                ratio = hyperbolic.cosh_from_sinh(before).div_(hyperbolic.cosh_from_sinh(after))
                log_cosh_ratio = log_cosh_ratio + ratio.log_()
        return end, log_cosh_ratio


def _guarded_if_needed(run: Callable[[bool], tuple[Tensor, ...]], v: Tensor) -> tuple[Tensor, ...]:
    """Only a far outlier overflows, so a few values are first tried without the guard."""
    if v.numel() <= FEW and can_read(v) and isfinite((result := run(False))[0].sum()):
        return result
    return run(True)


class _Solve(torch.autograd.Function):
    """The march and the sum of `log(cosh before / cosh after)`, with one short backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(steps: _Steps | None, v: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        trace = (steps or _Steps(*(each.detach() for each in parameters))).trace
        # Only the parameters' gradients need the inputs, and fixed steps have none.
        end, starts, sinh, cosh = _guarded_if_needed(partial(trace, v.detach(), steps is None), v)
        return end, torch.div(*cosh.chunk(2)).log_().sum(0), starts, sinh, cosh

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *outputs[2:])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        v, *parameters, starts, sinh, cosh = ctx.saved_tensors
        grad_end, grad_log = (
            torch.zeros_like(v) if grad is None else grad for grad in output_grads[:2]
        )
        if torch.is_grad_enabled():  # a second derivative needs the trace to depend on the inputs
            _, starts, sinh, cosh = _Steps(*parameters).trace(v, True, guarded=True)
        slope, _, gain, _ = parameters
        cosh_before, cosh_after = cosh.chunk(2)
        grad_before, grad_after = (sinh / cosh * grad_log).chunk(2)
        jacobian = gain * (cosh_before / cosh_after)
        direct = torch.addcmul(grad_before, grad_after, jacobian, value=-1)
        grads = [grad_end]
        carries = (jacobian * slope).unbind()
        sources = (direct * slope).unbind()
        for carry, source in zip(carries[::-1], sources[::-1], strict=True):
            grads.append(torch.addcmul(source, carry, grads[-1]))
        if not any(ctx.needs_input_grad[2:]):
            return None, grads[-1], None, None, None, None
        grad_outputs = torch.stack(grads[-2::-1])
        grad_u = torch.addcmul(direct, jacobian, grad_outputs)
        grad_beta = (grad_outputs - grad_after) / cosh_after
        return None, grads[-1], grad_u * starts, grad_u, grad_beta * sinh[: len(gain)], grad_beta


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

    @cached_property
    def inv(self) -> "StagedTransform":
        undone = (-self.alpha, -self.beta * (-self.alpha).exp(), self.log_b, self.centre)
        return StagedTransform(*(each.flip(0) for each in undone))

    def _call(self, x: Tensor) -> Tensor:
        return self._solve(x, with_log_det=False)[0]

    def _inverse(self, y: Tensor) -> Tensor:
        return self.inv(y)

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        end, log_cosh_ratio = self._solve(x, with_log_det=True)
        return end, log_cosh_ratio + self._log_gain

    @cached_property
    def _log_gain(self) -> Tensor:
        return self.alpha.sum(0)

    @cached_property
    def _chain(self) -> tuple[tuple[Tensor, ...], Tensor, Tensor]:
        """The parameters of `_Steps`, and the last stage's centre and b."""
        # Leaving one stage's coordinates and entering the next one's is a single affine map.
        b = self.log_b.exp()
        earlier_b, last_b = torch.cat([torch.ones_like(b[:1]), b]).split([len(b), 1])
        centres = torch.cat([torch.zeros_like(b[:1]), self.centre])
        earlier_centre, last_centre = centres.split([len(b), 1])
        offset = b * (earlier_centre - self.centre)
        parameters = b / earlier_b, offset, self.alpha.exp(), self.beta
        return parameters, last_centre.squeeze(0), last_b.squeeze(0)

    @cached_property
    def _fixed_steps(self) -> _Steps | None:
        parameters = self._chain[0]
        is_fixed = is_eager() and not any(each.requires_grad for each in parameters)
        return _Steps(*parameters) if is_fixed else None

    def _solve(self, x: Tensor, with_log_det: bool) -> tuple[Tensor, Tensor]:
        parameters, last_centre, last_b = self._chain
        steps = self._fixed_steps
        x = x if x.shape == last_b.shape else torch.broadcast_tensors(x, last_b)[0]
        if any(each.requires_grad for each in (x, *parameters)) or torch.jit.is_tracing():
            end, log_cosh_ratio, *_ = _Solve.apply(steps, x, *parameters)
        else:
            solve = (steps or _Steps(*parameters)).solve
            end, log_cosh_ratio = _guarded_if_needed(partial(solve, x, with_log_det), x)
        return torch.addcdiv(last_centre, end, last_b), log_cosh_ratio
