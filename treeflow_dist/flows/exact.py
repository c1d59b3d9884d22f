"""The default flow."""

from math import log

import torch
from torch import Tensor, nn

from ..nn.layers import MemberLinear
from ..numerics.tensors import align
from .contract import Flow, Law
from .laws import AutoregressiveLaw, ExactLaw, clamped

# The largest size of each kind of parameter.
OUTER_LIMITS = (1e4, 8.0, 1.0)  # the location, the log-scale and the log of the tail weight
STAGE_LIMITS = (5.0, 1e3, 3.5, 1e4)  # α, β, log b and the centre


class ExactFlow(Flow):
    """The default flow: a continuous normalizing flow that is solved in closed form.

    Members are combined by averaging their parameters, so an ensemble is still one exact flow.
    Each stage is a sinh-arcsinh map (Jones and Pewsey, 2009) with a centre and width of its own.

    Args:
        features: The number of targets.
        context: The size of the context.
        members: The size of the ensemble.
        stages: The number of tanh neurons that act one after another.
        hidden: With several targets, the width of the layer that ties each to the earlier ones.

    Examples:
        >>> law = ExactFlow(1, context=4)(torch.randn(1, 3, 4), torch.ones(1))
        >>> law.from_normal(torch.zeros(3)).shape
        torch.Size([3])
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
        limits = [*OUTER_LIMITS, *(limit for limit in STAGE_LIMITS for _ in range(stages))]
        self.register_buffer("limits", torch.tensor(limits))
        self.features = features
        size = len(start)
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
            shares = align(shares, raw.dim() - 2)
            raw = raw.squeeze(1) if shares.numel() == 1 else (raw * shares).sum(1)
        if self.features == 1:
            return ExactLaw(clamped(raw, self.limits))
        hidden = self.hidden(context).movedim(-1, 0)
        # Copies, so that the law does not change when the weights do.
        into_hidden = self.into_hidden.clone()
        from_hidden = self.out_weight.clone()
        if shares is None:
            shares = torch.ones_like(raw[:1])
        else:
            hidden = hidden.transpose(0, 1).flatten(0, 1)
            into_hidden = into_hidden.flatten(1)
            from_hidden = from_hidden.flatten(1, 2)
        parts = [part.expand(-1, *raw.shape[1:]) for part in (raw, hidden, shares)]
        return AutoregressiveLaw(torch.cat(parts), into_hidden, from_hidden, self.limits)
