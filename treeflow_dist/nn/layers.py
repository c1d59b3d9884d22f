"""Layers that hold every member of an ensemble, so that one operation serves them all."""

from math import ceil

import torch
from torch import Tensor, nn
from torch.nn import functional


class MemberLinear(nn.Module):
    """Independent linear maps from `(members, *rows, in)` to `(members, *rows, out)`.

    The weights may have leading dimensions, as Pyro's priors give them; these broadcast against the
    rows.

    Examples:
        >>> MemberLinear(5, 3, 2)(torch.ones(5, 10, 3)).shape
        torch.Size([5, 10, 2])
    """

    def __init__(self, members: int, in_features: int, out_features: int, gain: float = 1) -> None:
        super().__init__()
        bound = gain / max(in_features, 1) ** 0.5
        self.weight = nn.Parameter(torch.randn(members, out_features, in_features) * bound)
        self.bias = nn.Parameter(torch.zeros(members, out_features))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight  # read once: under a prior, each read may be a new draw
        bias = self.bias
        if weight.dim() > 3 or bias.dim() > 2:
            out = torch.einsum("k...i,...koi->...ko", x, weight) + bias
            return out.movedim(-2, 0)
        # Rows run fastest in the result's memory, which is the layout that the flow reads.
        out = torch.baddbmm(bias.unsqueeze(-1), weight, x.flatten(1, -2).mT)
        return out.mT.unflatten(1, x.shape[1:-1])


class MemberBag(nn.Module):
    """Sums an embedding per index, from `(*rows, slots)` to `(members, *rows, width)`.

    Embeddings start at zero, so an index that training never met adds nothing. Training drops whole
    slots at random.

    Examples:
        >>> MemberBag(5, indexes=9, width=2, dropout=0.5)(torch.tensor([[0, 4, 8]])).shape
        torch.Size([5, 1, 2])
    """

    def __init__(self, members: int, indexes: int, width: int, dropout: float) -> None:
        super().__init__()
        self.shape = (members, width)
        self.dropout = dropout
        self.table = nn.Parameter(torch.zeros(indexes, members * width))

    def forward(self, indexes: Tensor) -> Tensor:
        flat = indexes.flatten(0, -2)
        slots = flat.shape[1]
        if self.training and (kept := ceil(slots * (1 - self.dropout))) < slots:
            flat = flat[:, torch.randperm(slots, device=flat.device)[:kept]]
        sums = functional.embedding_bag(flat.int(), self.table, mode="mean") * slots**0.5
        return sums.view(*indexes.shape[:-1], *self.shape).movedim(-2, 0)
