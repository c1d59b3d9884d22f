"""Integrals over one target's law, on panels that follow each row's own quantiles."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Size, Tensor

from ..numerics import quadrature
from ..numerics.normal import FAR
from ..numerics.tensors import constant, grid, sort_first
from .scalar import ScalarLaw

# The cells of an expectation: in each band of scores, so many quantiles and so many even steps.
BANDS = torch.arange(-8, 8, 0.5, dtype=torch.float64, device="cpu")
QUANTILES = 24
STEPS = 8


@dataclass(frozen=True)
class Integrals:
    """Integrals for a batch of laws.

    Attributes:
        like: A float64 tensor with the batch's shape and device.
        atoms: Values that carry a point mass in a law that is otherwise continuous.
        breaks: Values at which the density or mass function jumps.
    """

    law: ScalarLaw
    like: Tensor
    discrete: bool
    atoms: tuple[float, ...]
    breaks: list[float]
    panels: quadrature.Panels

    @torch.no_grad()
    def _rule(self, pivot: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """`(pivot, nodes, weights)`, with a panel edge at the pivot, by default the median."""
        step = float(self.discrete)
        shape = self.like.shape
        scores = self.panels.scores(self.like)
        quantiles = self.law.landmarks(grid(scores, len(shape)))
        pivot = quantiles[len(scores) // 2] if pivot is None else pivot
        breaks = grid(constant(self.breaks, quantiles), len(shape))
        low = quantiles[0]
        high = quantiles[-1] + step
        parts = (pivot[None], quantiles, high[None], self.panels.refine(quantiles), breaks)
        edges = torch.cat([part.expand(len(part), *shape) for part in parts]).clamp(low, high)
        edges = edges.floor() if step else edges
        return edges[0], *quadrature.gauss_rule(_sorted(edges, self.discrete), step)

    def _tail(self, nodes: Tensor, pivot: Tensor) -> Tensor:
        """The probability beyond each node, away from the pivot."""
        return self.law.smooth_tail(nodes, nodes > pivot)

    def crps(self, y: Tensor) -> Tensor:
        finite = y.isfinite()
        safe = torch.where(finite, y, 0)
        pivot, nodes, weights = self._rule(safe)
        inside = (weights * self._tail(nodes, pivot).square()).sum(0)
        # This covers a value past the nodes. Inside them it is zero but carries the gradient.
        rest = (safe - pivot) * (2 * self.law.tail((safe + pivot) / 2) - 1)
        return torch.where(finite, inside + rest, y.detach().abs())

    def moments(self) -> tuple[Tensor, Tensor]:
        median, nodes, weights = self._rule()
        distance = nodes - median
        excess = weights * distance.sign() * self._tail(nodes, median)
        offset = excess.sum(0)
        return median + offset, 2 * (excess * distance).sum(0) - offset.square()

    def as_points(self) -> tuple[Tensor, Tensor]:
        """`(points, masses)`: a law on a few points with the same mean, for a continuous law."""
        _, *rule = self._rule()
        nodes, weights = (each.unflatten(0, (3, -1)).transpose(0, 1).flatten(0, 1) for each in rule)
        # Laid end to end, the weights are intervals that each hold their node.
        start = nodes[:1] - weights[:1] * (0.5 - 0.15**0.5) * 18 / 5
        points = torch.cat([start, start + weights.cumsum(0)])
        beyond = self.law.tail(nodes, True)
        zero = torch.zeros_like(beyond[:1])
        return points, -beyond.diff(dim=0, prepend=zero + 1, append=zero)

    def mean_excess(self, threshold: Tensor) -> Tensor:
        """`E[max(Y - threshold, 0)]`, for a threshold that is one of the law's quantiles."""
        pivot, nodes, weights = self._rule(threshold)
        return (weights * self.law.smooth_tail(nodes, True) * (nodes > pivot)).sum(0)

    def entropy(self) -> Tensor:
        def term(log_prob: Tensor) -> Tensor:
            log_prob = log_prob.clamp(min=-FAR)
            return -log_prob * log_prob.exp()

        _, nodes, weights = self._rule()
        if self.discrete:
            return (weights * term(self.law.smooth_log_prob(nodes - 0.5))).sum(0)
        atoms = grid(constant(self.atoms, nodes), self.like.dim())
        return (weights * term(self.law.log_prob(nodes))).sum(0) + term(
            self.law.log_prob(atoms)
        ).sum(0)

    def cells(self, budget: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Points and their probabilities, `(points, *batch)`, about `budget` numbers at a time.

        The points are fixed and the probabilities carry the gradient, so a function may have kinks
        and jumps. The even steps divide a gap between two modes, which the quantiles leap.
        """
        dims = self.like.dim()
        within = torch.linspace(0, 0.5, QUANTILES + 1, dtype=torch.float64, device="cpu")
        steps = grid(constant(range(1, STEPS), self.like) / STEPS, dims + 1)
        for bands in BANDS.split(max(budget // max(32 * self.like.numel(), 1), 1)):
            scores = (within[:, None] + bands).to(self.like.device, non_blocking=True)
            scores = scores.view(scores.shape + Size([1] * dims))
            with torch.no_grad():
                edges = self.law.landmarks(scores) + self.like
                edges = torch.cat([edges, torch.lerp(edges[0], edges[-1], steps)]).sort(0).values
                edges = edges.floor() if self.discrete else edges
            upper = scores[0] >= 0
            tails = self.law.tail(edges, upper)
            masses = tails.diff(dim=0) * (1 - 2 * upper)
            middles = (edges[1:] + edges[:-1]) / 2
            if self.discrete:
                middles = (middles + 0.5).minimum(edges[1:])
            if self.atoms:
                on_atom = (edges[1:, ..., None] == constant(self.atoms, edges)).any(-1)
                jumps = self.law.log_prob(edges[1:]).exp() * (on_atom & (edges.diff(dim=0) > 0))
                masses = masses - jumps
                yield edges[1:].flatten(0, 1), jumps.flatten(0, 1)
            yield middles.flatten(0, 1), masses.flatten(0, 1)
            if bands[0] == BANDS[0]:
                yield edges[:1, 0], tails[:1, 0]


def _sorted(edges: Tensor, discrete: bool) -> Tensor:
    """Edges in order. Small counts have few distinct ones, and the repeats are dropped."""
    edges = sort_first(edges).contiguous()
    if not (discrete and edges.is_cpu and edges.numel()):
        return edges
    repeats = edges.diff(dim=0, prepend=edges[:1] - 1) == 0
    most = int((~repeats).sum(0).max())
    return torch.where(repeats, edges[-1], edges).sort(0).values[:most]
