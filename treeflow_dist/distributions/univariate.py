"""The distribution that a fitted TreeFlow returns."""

from math import inf, log
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..numerics import normal, peaks, quadrature
from ..numerics.normal import FAR
from ..numerics.tensors import constant, grid
from .base import RESIDUAL_LIMIT, RowDistribution


class TreeFlowDistribution(RowDistribution):
    """Each row's predicted distribution, for use in torch and Pyro wherever `Normal` works.

    Call a fitted `TreeFlow` to get one. Values may be tensors, arrays or data frame columns, and
    broadcast against the batch. No value raises an error: NaN gives NaN, and one that is infinite
    or outside the support has log-probability `-inf`. Only sampling is random.
    """

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support = self._target.support
        if self._affine and support.bounded:
            bounds = constant([support.low, support.high], self._anchor)
            return support.constraint(*map(self._apply_affine, bounds))
        return support.constraint(support.low, support.high)

    def log_prob(self, value: Any) -> Tensor:
        """The log-density, or the log-mass at an integer or a bound that carries a point mass."""
        return self._chunked(type(self)._log_prob, self._read(value), dtype=self._log_dtype(value))

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """The likelihood of a censored observation: `log P(low <= Y <= high)`.

        Either end may be infinite. Where the ends are equal this is `log_prob`, so one call scores
        exact and censored rows together.
        """

        def query(d: TreeFlowDistribution, low: Tensor, high: Tensor) -> Tensor:
            return torch.where(low == high, d._log_prob(low), d._log_mass(low, high))

        ends = self._read(low, "low"), self._read(high, "high")
        return self._chunked(query, *ends, cost=2, dtype=self._log_dtype(low))

    def _log_dtype(self, value: Any) -> torch.dtype | None:
        # Pyro's enumeration cannot mix precisions, so a tensor's is followed as `Normal` would.
        if isinstance(value, Tensor):
            return torch.promote_types(value.dtype, self._law.rows.dtype)
        return None

    def cdf(self, value: Any) -> Tensor:
        """`P(Y <= value)`."""
        return self._chunked(type(self)._cdf, self._read(value))

    def icdf(self, value: Any) -> Tensor:
        """The smallest y at which `cdf` reaches `value`; NaN outside [0, 1]."""

        def query(d: TreeFlowDistribution, level: Tensor) -> Tensor:
            inside = (level > 0) & (level < 1)
            y = d._from_normal(torch.special.ndtri(torch.where(inside, level, 0.5)))
            support = d._target.support
            low, high = (
                d._apply_affine(end).detach() for end in constant([support.low, support.high], y)
            )
            ends = torch.where(level == 0, low, torch.where(level == 1, high, torch.nan))
            return torch.where(inside, y, ends)

        return self._chunked(query, self._read(value))

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """`(low, high)`: the central interval that holds `level` of the probability."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.9; got {level}.")
        low, high = self.quantiles([(1 - level) / 2, (1 + level) / 2])
        return low, high

    def quantiles(self, levels: list[float]) -> Tensor:
        """Each target's quantiles at the same `levels` for every row, along a first dimension."""
        return self.icdf(grid(constant(levels, self._anchor), len(self.batch_shape)))

    def crps(self, value: Any) -> Tensor:
        """The continuous ranked probability score `∫ (cdf(t) - [t >= value])² dt`, in y's units."""

        def query(d: TreeFlowDistribution, y: Tensor) -> Tensor:
            finite = y.isfinite()
            safe = torch.where(finite, y, 0)
            pivot, nodes, weights = d._nodes(safe)
            inside = (weights * d._tail(nodes, nodes > pivot).square()).sum(0)
            # This covers a value past the nodes. Inside them it is zero but carries the gradient.
            rest = (safe - pivot) * (2 * d._cdf((safe + pivot) / 2) - 1)
            return torch.where(finite, inside + rest, y.detach().abs())

        return self._chunked(query, self._read(value), cost=quadrature.COST)

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return self._chunked(lambda d: d._moments()[0], cost=quadrature.COST)

    @property
    def variance(self) -> Tensor:
        """The variance."""
        return self._chunked(lambda d: d._moments()[1], cost=quadrature.COST)

    def entropy(self) -> Tensor:
        """`-E[log_prob(Y)]`, in nats."""

        def query(d: TreeFlowDistribution) -> Tensor:
            def term(log_prob: Tensor) -> Tensor:
                log_prob = log_prob.clamp(min=-FAR)
                return -log_prob * log_prob.exp()

            _, nodes, weights = d._nodes()
            support = d._target.support
            if support.integer:
                return (weights * term(d._log_between(nodes - 1, nodes))).sum(0)
            atoms = [support.low] * support.atom_low + [support.high] * support.atom_high
            on_atoms = sum(term(d._log_prob(atom)) for atom in constant(atoms, nodes))
            return (weights * term(d._log_density(nodes))).sum(0) + on_atoms

        return self._chunked(query, cost=quadrature.COST)

    @property
    def mode(self) -> Tensor:
        """The most probable value. A point mass on a bound is the mode if it holds half or more."""
        return self.modes(1)[0][0]

    @torch.no_grad()
    def modes(self, k: int = 2) -> tuple[Tensor, Tensor]:
        """`(locations, log_densities)` of the `k` highest peaks, highest first and `k` leading.

        A peak counts if it is 1.25 times as high as the valley between it and each higher peak, and
        at least a hundredth as high as the highest. Rows with fewer peaks are filled with NaN.
        """
        if k < 1:
            raise ValueError(f"k must be at least 1; got {k}.")
        locations = self._peaks(k)
        return locations, self.log_prob(locations)

    def _peaks(self, k: int) -> Tensor:
        def query(d: TreeFlowDistribution) -> Tensor:
            support = d._target.support

            def height(y: Tensor) -> Tensor:
                log_prob = d._log_prob(y)
                if support.integer or not support.has_atoms:
                    return log_prob
                if_atom = torch.where(log_prob >= log(0.5), inf, -inf)
                return torch.where(d._on_atom(y), if_atom, log_prob)

            like = d._anchor.new_empty(d.batch_shape)
            found = d._from_normal(peaks.find_peaks(lambda z: height(d._from_normal(z)), like, k))
            if k == 1:
                return found
            heights = height(found).nan_to_num(-inf, inf, -inf)
            return found.gather(0, heights.argsort(dim=0, descending=True, stable=True))

        return self._chunked(query, cost=peaks.COST)

    def _score(
        self, y: Tensor, with_density: bool = False, precise: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The normal score and log-density of a finite y before any bound is applied."""
        target = self._target
        latent, log_slope = target.to_latent(self._undo_affine(y))
        residual = (latent - self._as_event(self._anchor)) / target.spread[0][0]
        residual = residual.clamp(-RESIDUAL_LIMIT, RESIDUAL_LIMIT)
        dtype = torch.float64 if precise else self._precision
        z, log_det = self._law.to_normal(residual.to(dtype), with_density)
        z = z * target.sharpness
        if not with_density:
            return z, z
        if self._affine:
            log_slope = log_slope - self._as_event(self._affine[1]).log()
        log_density = (normal.log_density(z) + log_det).double()
        return z, log_density + (log_slope + log(target.sharpness) - target.log_unit)

    def _limits(self) -> tuple[Tensor, Tensor]:
        """The normal scores between which the support truncates the flow."""
        support = self._target.support
        ends = constant([[support.low, support.high], [-FAR, FAR]], self._anchor).unbind(1)
        low, high = (
            self._score(self._apply_affine(bound))[0].double().clamp(-FAR, FAR)
            if truncated
            else far
            for (bound, far), truncated in zip(ends, support.truncated, strict=True)
        )
        return low, high

    def _bounded_score(self, y: Tensor, from_left: bool = False, precise: bool = False) -> Tensor:
        """The score of `P(Y <= y)`, or with `from_left` of `P(Y < y)`, for any y at all."""
        support, finite = self._target.support, y.isfinite()
        z = self._score(torch.where(finite, y, 0), precise=precise)[0]
        z = torch.where(finite, z.double(), y.detach()).clamp(-FAR, FAR)
        if support.has_atoms:
            z = torch.where(y <= support.low if from_left else y < support.low, -FAR, z)
            z = torch.where(y > support.high if from_left else y >= support.high, FAR, z)
        return z

    def _tail(self, y: Tensor, upper: Tensor | None = None) -> Tensor:
        """`P(Y <= y)`, or `P(Y > y)` where `upper`. An integer's cell ends half a step above it."""
        z = self._bounded_score(y)
        if not any(self._target.support.truncated):
            return normal.cdf(z if upper is None else torch.where(upper, -z, z))
        low, high = self._limits()
        z = torch.maximum(torch.minimum(z, high), low)
        start = low if upper is None else torch.where(upper, z, low)
        end = z if upper is None else torch.where(upper, high, z)
        return (normal.log_mass(start, end) - normal.log_mass(low, high)).exp() * (end > start)

    def _cdf(self, y: Tensor) -> Tensor:
        return self._tail(y.floor() + 0.5 if self._target.support.integer else y)

    def _log_between(self, low: Tensor, high: Tensor) -> Tensor:
        """The log-probability of an interval of the latent, continuous target."""
        start = self._bounded_score(low, from_left=True, precise=True)
        end = self._bounded_score(high, precise=True)
        missing, log_total = start.isnan() | end.isnan(), start.new_zeros(())
        start, end = start.nan_to_num(), end.nan_to_num()
        if any(self._target.support.truncated):
            lowest, highest = self._limits()
            start, end = torch.maximum(start, lowest), torch.minimum(end, highest)
            log_total = normal.log_mass(lowest, highest)
        log_mass = torch.where(start < end, normal.log_mass(start, end) - log_total, -inf)
        return torch.where(missing, torch.nan, log_mass)

    def _log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        if self._target.support.integer:
            low, high = low.ceil() - 0.5, high.floor() + 0.5
        return self._log_between(low, high)

    def _log_density(self, y: Tensor) -> Tensor:
        support, valid = self._target.support, y.isfinite()
        # Substituting before the flow keeps a masked NaN out of every gradient.
        safe = torch.where(valid, y, self._target.loc[0])
        log_density = self._score(safe, with_density=True)[1]
        if support.bounded:
            plain = self._undo_affine(safe)
            below = plain <= support.low if support.open_low else plain < support.low
            valid = valid & ~below & ~(plain > support.high)
            log_density = log_density - normal.log_mass(*self._limits())
        return torch.where(valid, log_density, y.detach().clamp(max=-inf))  # NaN stays NaN

    def _on_atom(self, y: Tensor) -> Tensor:
        support = self._target.support
        return ((y == support.low) & support.atom_low) | ((y == support.high) & support.atom_high)

    def _log_prob(self, y: Tensor) -> Tensor:
        support = self._target.support
        if support.integer:
            return self._log_mass(y, y)
        if support.has_atoms:
            return torch.where(self._on_atom(y), self._log_mass(y, y), self._log_density(y))
        return self._log_density(y)

    def _from_normal(self, z: Tensor) -> Tensor:
        target, support = self._target, self._target.support
        if any(support.truncated):
            z = normal.truncate(z.double(), *self._limits())
        residual = self._law.from_normal(z.to(self._precision) / target.sharpness)
        latent = torch.add(self._as_event(self._anchor), residual, alpha=target.spread[0][0])
        y = target.from_latent(latent)
        if support.integer:
            y = (y - 0.500001).ceil()  # the margin makes icdf(cdf(k)) equal k despite rounding
        if support.bounded:
            inset = 2e-7 * max(abs(support.low), 1e-30) if support.open_low else 0
            y = y.clamp(support.low + inset, support.high) + 0.0  # turns -0 into 0
        return self._apply_affine(y)

    @torch.no_grad()
    def _nodes(self, pivot: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """A quadrature rule over y that has a panel edge at the pivot, by default the median."""
        step = float(self._target.support.integer)
        shape = self.batch_shape if pivot is None else pivot.shape
        scores = quadrature.EDGE_SCORES.to(self._anchor.device, non_blocking=True)
        quantiles = self._from_normal(grid(scores, len(shape)))
        pivot = quantiles[len(scores) // 2] if pivot is None else pivot
        breaks = self._apply_affine(grid(constant(self._target.breaks, quantiles), len(shape)))
        low, high = quantiles[0], quantiles[-1] + step
        parts = (pivot[None], quantiles, high[None], quadrature.refine(quantiles), breaks)
        edges = torch.cat([part.expand(len(part), *shape) for part in parts]).clamp(low, high)
        edges = edges.floor() if step else edges
        return edges[0], *quadrature.gauss_rule(edges.sort(0).values, step)

    def _moments(self) -> tuple[Tensor, Tensor]:
        median, nodes, weights = self._nodes()
        distance = nodes - median
        excess = weights * distance.sign() * self._tail(nodes, distance > 0)
        offset = excess.sum(0)
        return median + offset, 2 * (excess * distance).sum(0) - offset.square()
