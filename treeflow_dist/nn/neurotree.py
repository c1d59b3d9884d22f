"""Differentiable decision trees, after Evovest's NeuroTree."""

from itertools import pairwise
from math import log, prod

import torch
from torch import Tensor, nn

MAX_DEPTH = 12


class NeuroTree(nn.Module):
    """The mean of complete soft binary trees, from `(..., in_features)` to `(..., out_features)`.

    A node sends the share `sigmoid(sharpness * (w · x + threshold))` of its weight to its upper
    child, where `w` is `tanh(selection)` scaled to unit L1 norm. Nodes are numbered level by level.
    Node `j` of level `l` has the children `j` and `j + 2**l`, so bit `l` of a leaf's index is the
    turn taken at level `l`, as in CatBoost.

    Attributes:
        selection: `(nodes, trees, in_features)`.
        threshold, log_sharpness: `(nodes, trees)`.
        values: `(leaves, trees, out_features)`.

    Examples:
        >>> network = nn.Sequential(NeuroTree(4, 8, depth=3, trees=16), nn.Linear(8, 1))
        >>> network(torch.randn(10, 5, 4)).shape
        torch.Size([10, 5, 1])
    """

    def __init__(
        self, in_features: int, out_features: int, depth: int = 4, trees: int = 64
    ) -> None:
        super().__init__()
        if min(in_features, out_features, depth, trees) < 1 or depth > MAX_DEPTH:
            raise ValueError(
                f"Sizes must be positive, with a depth of at most {MAX_DEPTH}; got "
                f"{in_features=}, {out_features=}, {depth=}, {trees=}."
            )
        self.in_features, self.out_features = in_features, out_features
        self.depth, self.trees = depth, trees
        nodes = 2**depth - 1
        # Cubing leaves each node a few dominant features, as a hard tree has one.
        self.selection = nn.Parameter(0.1 * torch.randn(nodes, trees, in_features) ** 3)
        self.threshold = nn.Parameter(0.4 * torch.randn(nodes, trees))
        self.log_sharpness = nn.Parameter(torch.full((nodes, trees), log(4)))
        self.values = nn.Parameter(torch.randn(nodes + 1, trees, out_features))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, depth={self.depth}, trees={self.trees}"

    def forward(self, x: Tensor, forced: Tensor | None = None) -> Tensor:
        """Apply the trees.

        Args:
            forced: Optional `(..., trees, depth)` hard turns: 1 for the upper child, -1 for the
                lower, and 0 to let the node decide.
        """
        # Starting from leaf 0, each upward turn swaps one leaf's value for another's. So the sum
        # needs only the weight that turns up at each node, and the leaves' weights are never built.
        total = self.values[0].sum(0)[:, None]
        for upper in self._descend(x, forced)[1]:
            lower_values, upper_values = self.values[: 2 * len(upper)].chunk(2)
            total = torch.addmm(
                total, (upper_values - lower_values).flatten(0, 1).T, upper.flatten(0, 1)
            )
        return (total.T / self.trees).reshape(*x.shape[:-1], self.out_features)

    def leaf_weights(self, x: Tensor, forced: Tensor | None = None) -> Tensor:
        """`(..., trees, leaves)` products of the shares along each path. They sum to 1."""
        reach, (*_, upper) = self._descend(x, forced)
        weights = torch.cat([reach - upper, upper]).permute(2, 1, 0)
        return weights.reshape(*x.shape[:-1], *weights.shape[1:])

    def _descend(self, x: Tensor, forced: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The weight that reaches the last level, and that which turns up at each.

        All are `(nodes, trees, rows)`: with the rows last, a level is one contiguous block.
        """
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; it must end in {self.in_features}.")
        rows = prod(x.shape[:-1])
        selection = nn.functional.normalize(self.selection.tanh(), p=1, dim=-1)
        sharpness = self.log_sharpness.exp()[..., None]
        sizes = [2**level * self.trees for level in range(self.depth)]
        slopes, offsets = (
            (each * sharpness).flatten(0, 1).split(sizes)
            for each in (selection, self.threshold[..., None])
        )
        inputs = x.reshape(rows, self.in_features).T
        reach, uppers = x.new_ones(()), list[Tensor]()
        for level in range(self.depth):
            logits = torch.addmm(offsets[level], slopes[level], inputs)
            shares = logits.sigmoid_().view(2**level, self.trees, rows)
            if forced is not None:
                turns = forced[..., level].reshape(rows, self.trees).T
                shares = torch.where(turns == 0, shares, turns > 0)
            if uppers:
                reach = torch.cat([reach - uppers[-1], uppers[-1]])
            uppers.append(reach * shares if uppers else shares)
        return reach, uppers


class StackTree(nn.Module):
    """`layers` NeuroTrees in a row, joined by a residual stream of width `hidden`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int = 4,
        trees: int = 64,
        hidden: int = 16,
        layers: int = 3,
    ) -> None:
        super().__init__()
        if layers < 1:
            raise ValueError(f"layers must be at least 1; got {layers}.")
        widths = [in_features, *[hidden] * (layers - 1), out_features]
        self.layers = nn.ModuleList(NeuroTree(*pair, depth, trees) for pair in pairwise(widths))

    def forward(self, x: Tensor) -> Tensor:
        for position, layer in enumerate(self.layers):
            x = x + layer(x) if 0 < position < len(self.layers) - 1 else layer(x)
        return x
