"""Differentiable decision trees, after Evovest's NeuroTree."""

from collections.abc import Iterator
from itertools import pairwise
from math import log, prod

import torch
from torch import Tensor, nn

MAX_DEPTH = 12
MIN_BLOCK = 2**18  # below this many numbers, joining blocks costs less than a call on each

# A level's nodes in equal runs, each `(nodes, trees, rows)`. Large runs are never copied together.
Blocks = list[Tensor]


class NeuroTree(nn.Module):
    """The mean of complete soft binary trees, from `(..., in_features)` to `(..., out_features)`.

    A node sends the share `sigmoid(sharpness * (w · x + threshold))` of its weight to its upper
    child, where `w` is `tanh(selection)` scaled to unit L1 norm. Nodes are numbered level by level.
    Node `j` of level `l` has the children `j` and `j + 2**l`, so bit `l` of a leaf's index is the
    turn taken at level `l`, as in CatBoost.

    The source is Evovest's article "NeuroTree: a differentiable tree operator for tabular data".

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
        self.in_features = in_features
        self.out_features = out_features
        self.depth = depth
        self.trees = trees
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
        for level, (_, uppers) in enumerate(self._descend(x, forced)):
            lower_values, upper_values = self.values[: 2 ** (level + 1)].chunk(2)
            gains = (upper_values - lower_values).flatten(0, 1).chunk(len(uppers))
            for gain, upper in zip(gains, uppers, strict=True):
                total = torch.addmm(total, gain.T, upper.flatten(0, 1))
        return (total.T / self.trees).reshape(*x.shape[:-1], self.out_features)

    def leaf_weights(self, x: Tensor, forced: Tensor | None = None) -> Tensor:
        """`(..., trees, leaves)` products of the shares along each path. They sum to 1."""
        *_, last_level = self._descend(x, forced)
        weights = torch.cat(_children(*last_level)).permute(2, 1, 0)
        return weights.reshape(*x.shape[:-1], *weights.shape[1:])

    def _descend(self, x: Tensor, forced: Tensor | None) -> Iterator[tuple[Blocks, Blocks]]:
        """For each level, the weight that reaches its nodes and the weight that turns up there."""
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(f"x has shape {tuple(x.shape)}; it must end in {self.in_features}.")
        rows = prod(x.shape[:-1])
        inputs = x.reshape(rows, self.in_features).T
        selection = nn.functional.normalize(self.selection.tanh(), p=1, dim=-1)
        sharpness = self.log_sharpness.exp()[..., None]
        sizes = [2**level * self.trees for level in range(self.depth)]
        slopes = (selection * sharpness).flatten(0, 1).split(sizes)
        offsets = (self.threshold[..., None] * sharpness).flatten(0, 1).split(sizes)
        reaches = [x.new_ones(())]
        uppers: Blocks = []
        for level in range(self.depth):
            if level:
                reaches = _children(reaches, uppers)
                if reaches[0].numel() < MIN_BLOCK:
                    reaches = [torch.cat(reaches)]
            count = len(reaches)
            uppers = []
            for reach, slope, offset in zip(
                reaches, slopes[level].chunk(count), offsets[level].chunk(count), strict=True
            ):
                shares = torch.addmm(offset, slope, inputs).sigmoid_()
                shares = shares.view(2**level // count, self.trees, rows)
                if forced is not None:
                    turns = forced[..., level].reshape(rows, self.trees).T
                    shares = torch.where(turns == 0, shares, turns > 0)
                uppers.append(reach * shares if level else shares)
            yield reaches, uppers


def _children(reaches: Blocks, uppers: Blocks) -> Blocks:
    """The weight that reaches the next level: all lower children, then all upper ones."""
    return [reach - upper for reach, upper in zip(reaches, uppers, strict=True)] + uppers


class StackTree(nn.Module):
    """`layers` NeuroTrees in a row, joined by a residual stream of width `hidden`.

    Examples:
        >>> StackTree(4, 2, depth=3, trees=8)(torch.randn(10, 4)).shape
        torch.Size([10, 2])
    """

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
