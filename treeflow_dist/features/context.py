"""Context nets, which turn features into the vector that conditions the flow."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from ..nn.layers import MemberBag, MemberLinear
from .contract import Features, Sizes
from .scaler import squash

EMBEDDING = 16
MAX_WAVES = 64
# The scale of each kind of input beside the columns, and so how fast it is learned.
WAVE_GAIN = 0.15
LEAF_GAIN = 0.5
SKIP_GAIN = 0.3


class ContextNet(nn.Module):
    """The default context net: columns, sine features and embeddings, through an MLP.

    A custom one needs the same `forward`, and the attribute `out_features`.

    Args:
        hidden: The widths of the layers. The last layer is the attribute `last`.
        waves: The most sine features for each column.
        leaf_dropout: The share of trees that each training step leaves out.
        twins: Start all members from the same weights, so that their flows stay fit to average.
        activation: Follows each layer.

    The sine features are those of Gorishniy, Rubachev and Babenko (2022).

    Examples:
        >>> from functools import partial
        >>> model = TreeFlow(context_net=partial(ContextNet, hidden=(128, 128)))
    """

    def __init__(
        self,
        sizes: Sizes,
        hidden: tuple[int, ...] = (64, 64),
        waves: int = 4,
        leaf_dropout: float = 0.5,
        twins: bool = True,
        activation: Callable[[Tensor], Tensor] = silu,
    ) -> None:
        super().__init__()
        self.members = members = sizes.members
        self.activation = activation
        self.leaves = (
            MemberBag(members, sizes.leaves, EMBEDDING, leaf_dropout) if sizes.leaves else None
        )
        self.levels = MemberBag(members, sizes.levels, EMBEDDING, 0) if sizes.levels else None
        numbers = sizes.columns + sizes.anchors
        waves = min(waves, MAX_WAVES // max(numbers, 1))
        bands = 3 ** torch.linspace(0, 2, waves).view(-1, 1, 1)
        self.frequency = nn.Parameter(torch.randn(members, waves, numbers, 1) * bands)
        self.phase = nn.Parameter(torch.rand(members, waves, numbers, 1) * 2 * torch.pi)
        width = (
            numbers * (1 + waves)
            + sizes.learned
            + EMBEDDING * (bool(sizes.leaves) + bool(sizes.levels))
        )
        *early, last = (MemberLinear(members, *size) for size in pairwise([width, *hidden]))
        self.early = nn.ModuleList(early)
        self.last = last
        self.out_features = hidden[-1] + sizes.anchors
        if twins:
            for weight in (self.frequency, self.phase, *(layer.weight for layer in (*early, last))):
                weight.data[1:] = weight.data[0]

    def forward(self, features: Features, anchors: Tensor, learned: Tensor | None) -> Tensor:
        """Return `(members, *rows, out_features)`.

        Args:
            anchors: `(members, *rows, sizes.anchors)`: each member's own.
            learned: `(members, *rows, sizes.learned)` from a differentiable featurizer, or None.
        """
        shape = (self.members, *features.shape)
        numbers = _join(features.columns.expand(*shape, -1), squash(anchors))
        phases = torch.addcmul(self.phase, self.frequency, numbers.flatten(1, -2).mT.unsqueeze(1))
        parts = [numbers, (phases.sin() * WAVE_GAIN).flatten(1, 2).mT.unflatten(1, shape[1:])]
        if self.leaves is not None:
            parts.append(self.leaves(features.leaves) * LEAF_GAIN)
        if self.levels is not None:
            parts.append(self.levels(features.levels))
        x = _join(*parts) if learned is None else _join(*parts, learned)
        for layer in (*self.early, self.last):
            x = self.activation(layer(x))
        if not anchors.shape[-1]:
            return x
        # The anchors skip the layers, so that the flow can shrink them linearly.
        anchors = anchors[(slice(None), *[None] * (x.dim() - anchors.dim()))]
        return _join(x, anchors.expand(*x.shape[:-1], -1) * SKIP_GAIN)


def _join(*parts: Tensor) -> Tensor:
    """Concatenate features, and keep the rows fastest in memory."""
    return torch.cat([part.movedim(-1, 1) for part in parts], 1).movedim(1, -1)


class ShallowContextNet(nn.Module):
    """The paper's context net: one tanh layer on the leaves alone."""

    def __init__(self, sizes: Sizes, out_features: int = 128) -> None:
        super().__init__()
        self.leaves = MemberBag(sizes.members, sizes.leaves, out_features, dropout=0)
        self.bias = nn.Parameter(torch.randn(out_features) / 2)
        self.out_features = out_features

    def forward(self, features: Features, anchors: Tensor, learned: Tensor | None) -> Tensor:
        return (self.leaves(features.leaves) + self.bias).tanh()
