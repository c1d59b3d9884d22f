"""The distribution of several targets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..flows.laws import AutoregressiveLaw
from ..numerics import normal
from ..numerics.levels import checked_level
from ..numerics.sobol import sobol_scores
from ..numerics.tensors import broadcast, constant, grid, sort_first
from . import ascent
from .base import RowDistribution, nearest
from .constraints import WithPointMasses
from .scalar import RESIDUAL_LIMIT, Scores, impossible, log_mass_between
from .univariate import TreeFlowDistribution

POINTS = 1024
CRPS_POINTS = 256  # a mean score over rows needs less precision in each


@TreeFlowDistribution.register
class JointTreeFlowDistribution(RowDistribution):
    """A `TreeFlowDistribution` with `event_shape == (targets,)`.

    `log_prob` and sampling are exact. Integrals are averages over 1,024 fixed Sobol points (256
    for `crps`), so they are repeatable, and `cdf` is a step function without a gradient.

    Examples:
        >>> x = torch.randn(300, 1)
        >>> d = TreeFlow(max_steps=30).fit(x, x + torch.randn(300, 2))(x[:3])
        >>> d.covariance_matrix.shape
        torch.Size([3, 2, 2])
    """

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        hull = constraints.real_vector
        return WithPointMasses(hull) if self._target.has_masses else hull

    def log_prob(self, value: Any) -> Tensor:
        """The joint log-density, in which a target on one of its ties counts by its mass."""
        y = self._observed(value)
        return self._chunked(type(self)._log_prob, y, dtype=self._log_dtype(value))

    def cdf(self, value: Any) -> Tensor:
        """The probability that every target is at most its value."""
        return self._share(torch.le, value)

    def sf(self, value: Any) -> Tensor:
        """The probability that every target is above its value."""
        return self._share(torch.gt, value)

    def hazard(self, value: Any) -> Tensor:
        """Not defined for several targets."""
        raise NotImplementedError("The hazard is available for one target only.")

    def icdf(self, value: Any) -> Tensor:
        """Not defined for several targets."""
        raise NotImplementedError("Several targets have no icdf; interval() works per target.")

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """Not available for several targets."""
        raise NotImplementedError("Censoring is available for one target only.")

    def crps(self, value: Any) -> Tensor:
        """Each target's CRPS, with shape `(..., targets)`."""

        def score(points: Tensor, y: Tensor) -> Tensor:
            ranks = grid(torch.arange(len(points), device=y.device) + 0.5, y.dim()) / len(points)
            error = y - sort_first(points)
            return 2 * (error * (ranks - (error < 0).double())).mean(0)

        return self._over_points(score, self._observed(value), count=CRPS_POINTS)

    def energy_score(self, value: Any) -> Tensor:
        """`E|Y - value| - E|Y - Y'| / 2` with Euclidean distances: the joint form of the CRPS."""

        def score(points: Tensor, y: Tensor) -> Tensor:
            # Neighbours in the sequence are far from independent, so the pairs are shuffled.
            orders = [np.random.default_rng(seed).permutation(POINTS) for seed in range(32)]
            gaps = sum((points - points[order]).norm(dim=-1).mean(0) for order in orders)
            return (points - y).norm(dim=-1).mean(0) - gaps / (2 * len(orders))

        return self._over_points(score, self._observed(value), keeps_event=False)

    @property
    def mean(self) -> Tensor:
        """Each target's expected value."""
        return self._over_points(lambda points: points.mean(0))

    @property
    def variance(self) -> Tensor:
        """Each target's variance."""
        return self._over_points(lambda points: (points - points.mean(0)).square().mean(0))

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance, with shape `(..., targets, targets)`."""

        def covariance(points: Tensor) -> Tensor:
            centred = points - points.mean(0)
            return torch.einsum("s...i,s...j->i...j", centred, centred) / POINTS

        return self._over_points(covariance).movedim(0, -2)

    def entropy(self) -> Tensor:
        """The joint entropy, in nats."""
        return self._chunked(
            lambda d: -d._log_prob(d._draw(d._scores(len(d.batch_shape)))).mean(0), cost=POINTS
        )

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Each target's quantiles at the same `levels` for every row, along a first dimension."""
        ranks = [min(int(level * POINTS), POINTS - 1) for level in levels]
        return self._over_points(lambda points: sort_first(points)[ranks])

    def expectation(self, f: Callable[[Tensor], Tensor]) -> Tensor:
        """`E[f(Y)]`. `f` gets float64 values of shape `(points, *batch_shape, targets)`."""
        scores = self._scores(len(self.batch_shape))
        step = max(2**22 // max(self.batch_shape.numel() * self._target.size, 1), 1)
        total = self._terms.anchor.new_zeros(())
        for z in scores.split(step):
            points = self._chunked(type(self)._draw, z, keeps_event=True, dtype=torch.float64)
            total = total + f(points).double().sum(0)
        return (total / POINTS).to(self._target.dtype)

    def expected_shortfall(self, level: float = 0.99) -> Tensor:
        """Each target's mean over its quantiles above `level`."""
        ranks = np.arange(1, POINTS + 1) - checked_level(level) * POINTS
        weights = constant(ranks.clip(0, 1) / ranks.clip(0, 1).sum(), self._terms.anchor)
        return self._over_points(lambda points: torch.tensordot(weights, sort_first(points), 1))

    def flow_scores(self, low: Tensor, high: Tensor) -> Scores:
        return Scores.untruncated(*self._evaluate(low)[:2])

    def _scores(self, dims: int, count: int = POINTS) -> Tensor:
        size = self._target.size
        scores = sobol_scores(count, size).to(self._terms.anchor.device, non_blocking=True)
        return scores.view(count, *[1] * dims, size)

    def _share(self, compare: Callable[[Tensor, Tensor], Tensor], value: Any) -> Tensor:
        def share(points: Tensor, y: Tensor) -> Tensor:
            inside = compare(points, y).all(-1).double().mean(0)
            return inside.where(~(y + points[0]).isnan().any(-1), torch.nan)

        return self._over_points(share, self._observed(value), keeps_event=False)

    def _over_points(
        self,
        reduce: Callable[..., Tensor],
        *values: Tensor,
        keeps_event: bool = True,
        count: int = POINTS,
    ) -> Tensor:
        def query(d: JointTreeFlowDistribution, *values: Tensor) -> Tensor:
            shape = broadcast(d.batch_shape, *(value.shape[:-1] for value in values))
            return reduce(d._draw(d._scores(len(shape), count)).expand(count, *shape, -1), *values)

        return self._chunked(query, *values, cost=count, keeps_event=keeps_event)

    @property
    def _placement(self) -> tuple[Tensor, Tensor]:
        """Each target's latent location and width."""
        terms = self._terms
        loc = self._as_event(terms.anchor)
        if terms.delta is not None:
            units = constant([each.unit for each in self._target.scalings], loc)
            loc = loc + self._as_event(terms.delta) / units
        return loc, loc.new_ones(loc.shape[-1]) if terms.width is None else self._as_event(
            terms.width
        )

    def _by_target(self, method: str, values: Tensor, *options: Any) -> list[Any]:
        pairs = zip(self._target.scalings, values.unbind(-1), strict=True)
        return [getattr(scaling, method)(value, *options) for scaling, value in pairs]

    def _calibrate(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The final scores, and the log-slope that led to them."""
        if not self._target.calibration:
            return z, torch.zeros_like(z)
        z, slope = self._target.calibration(z)
        return z, slope.log()

    def _evaluate(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scores that enclose each target given the earlier ones, and the log-probability."""
        target = self._target
        y = self._undo_affine(y)
        loc, width = self._placement
        latent = torch.stack(self._by_target("represent", y), -1)
        whitening = constant(np.linalg.inv(target.spread).T, latent)
        residual = (((latent - loc) / width) @ whitening).clamp(-RESIDUAL_LIMIT, RESIDUAL_LIMIT)
        unit = width * constant(np.diag(target.spread), width)
        upper, log_slopes = zip(*self._by_target("to_base", y), strict=True)
        log_slope = torch.stack([each + torch.zeros_like(upper[0]) for each in log_slopes], -1)
        log_slope = log_slope - unit.log()
        if self._terms.scale is not None:
            log_slope = log_slope - self._as_event(self._terms.scale).log()
        if not target.has_masses:
            z, log_det = self._law.to_normal(residual.to(self._law.rows.dtype))
            z, log_gain = self._calibrate(z)
            return z, z, (normal.log_density(z) + log_gain + log_slope).sum(-1) + log_det
        assert isinstance(self._law, AutoregressiveLaw)
        lower = [each for each, _ in self._by_target("to_base", y, True)]
        conditionals, own = self._law.conditionals(residual)
        lower_end, upper_end = ((torch.stack(end, -1) - latent) / unit for end in (lower, upper))
        z, log_det = conditionals.to_normal(torch.stack([own + lower_end, own + upper_end]))
        (start, end), log_gain = self._calibrate(z)
        log_density = normal.log_density(start) + log_gain[0] + log_det[0] + log_slope
        log_prob = torch.where(lower_end < upper_end, log_mass_between(start, end), log_density)
        return start, end, log_prob.sum(-1)

    def _log_prob(self, y: Tensor) -> Tensor:
        finite = y.isfinite()
        log_prob = self._evaluate(torch.where(finite, y, 0))[2]
        return torch.where(finite.all(-1), log_prob, impossible(y).sum(-1))

    def _nearest_mass(self, y: Tensor) -> Tensor:
        pairs = zip(self._target.scalings, y.unbind(-1), strict=True)
        return torch.stack(
            [nearest(one, constant(each.ties, y)) if each.ties else one for each, one in pairs], -1
        )

    def _draw(self, z: Tensor) -> Tensor:
        target = self._target
        z = (target.calibration.inverse(z) if target.calibration else z).to(self._law.rows.dtype)
        loc, width = self._placement
        spread = constant(target.spread, loc)

        def settle(i: int, residuals: list[Tensor]) -> Tensor:
            """Move a draw that fell on a tie to its centre, which is all that `log_prob` knows."""
            scaling = target.scalings[i]
            if not scaling.ties:
                return residuals[i]
            mixed = torch.stack(residuals, -1).double() @ spread[i, : i + 1]
            latent = loc[..., i] + width[..., i] * mixed
            move = scaling.represent(scaling.from_base(latent)) - latent
            return residuals[i] + move / (width[..., i] * spread[i, i])

        if isinstance(self._law, AutoregressiveLaw):
            residual = self._law.from_normal(z, settle)
        else:
            residual = self._law.from_normal(z)
        latent = loc + width * (residual.double() @ spread.T)
        return self._apply_affine(torch.stack(self._by_target("from_base", latent), -1))

    def _peaks(self, k: int) -> Tensor:
        def query(d: JointTreeFlowDistribution) -> Tensor:
            shape = d.batch_shape + d.event_shape
            candidates = d._scores(len(d.batch_shape))[: ascent.CANDIDATES].expand(-1, *shape)
            with torch.inference_mode(False):
                fixed = d._detached()
                return ascent.find_peaks(fixed._draw, fixed._log_prob, candidates.clone(), k)

        return self._chunked(query, cost=ascent.CANDIDATES, keeps_event=True)

    def _detached(self) -> "JointTreeFlowDistribution":
        """A copy, because autograd refuses tensors that were made in inference mode."""
        weights = {
            k: v.detach().clone() for k, v in vars(self._law).items() if isinstance(v, Tensor)
        }
        terms = self._terms.map(lambda each: each.detach().clone())
        return self._copy(replace(self._law, **weights), terms, self.batch_shape)
