"""The distribution of several targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from math import inf, log
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..numerics import normal
from ..numerics.peaks import DEPTH, PROMINENCE
from ..numerics.tensors import constant, grid
from .base import RESIDUAL_LIMIT
from .univariate import TreeFlowDistribution

POINTS = 1024
CANDIDATES, ASCENTS, ASCENT_STEPS = 128, 8, 60


@cache
def sobol_scores(targets: int) -> Tensor:
    """Fixed `(POINTS, targets)` normal values whose mean and covariance are exactly standard."""
    with torch.inference_mode(False):
        engine = torch.quasirandom.SobolEngine(targets, scramble=True, seed=0)
        levels = engine.draw(POINTS, dtype=torch.float64)
        z = torch.special.ndtri((levels.mul(POINTS).floor() + 0.5) / POINTS)
        return z @ torch.linalg.cholesky(z.T @ z / POINTS).inverse().T


class JointTreeFlowDistribution(TreeFlowDistribution):
    """A `TreeFlowDistribution` with `event_shape == (targets,)`.

    `log_prob` and sampling are exact. Integrals are averages over 1,024 fixed Sobol points, so they
    are repeatable, and `cdf` is a step function without a gradient.
    """

    support = constraints.real_vector

    def cdf(self, value: Any) -> Tensor:
        """The probability that every target is at most its value."""

        def share(points: Tensor, y: Tensor) -> Tensor:
            below = (points <= y).all(-1).double().mean(0)
            return below.where(~(y + points[0]).isnan().any(-1), torch.nan)

        return self._over_points(share, self._read(value), keeps_event=False)

    def icdf(self, value: Any) -> Tensor:
        """Not defined for several targets."""
        raise NotImplementedError("Several targets have no icdf; interval() works per target.")

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """Not available for several targets."""
        raise NotImplementedError("Censoring is available for one target only.")

    def crps(self, value: Any) -> Tensor:
        """Each target's CRPS, with shape `(..., targets)`."""

        def score(points: Tensor, y: Tensor) -> Tensor:
            ranks = grid(torch.arange(POINTS, device=y.device) + 0.5, y.dim()) / POINTS
            error = y - points.sort(0).values
            return 2 * (error * (ranks - (error < 0).double())).mean(0)

        return self._over_points(score, self._read(value))

    def energy_score(self, value: Any) -> Tensor:
        """`E|Y - value| - E|Y - Y'| / 2` with Euclidean distances: the joint form of the CRPS."""

        def score(points: Tensor, y: Tensor) -> Tensor:
            # Neighbours in the sequence are far from independent, so the pairs are shuffled.
            orders = [np.random.default_rng(seed).permutation(POINTS) for seed in range(32)]
            gaps = sum((points - points[order]).norm(dim=-1).mean(0) for order in orders)
            return (points - y).norm(dim=-1).mean(0) - gaps / (2 * len(orders))

        return self._over_points(score, self._read(value), keeps_event=False)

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
        return self._chunked(lambda d: -d._log_prob(d._points()).mean(0), cost=POINTS)

    def quantiles(self, levels: list[float]) -> Tensor:
        ranks = [min(int(level * POINTS), POINTS - 1) for level in levels]
        return self._over_points(lambda points: points.sort(0).values[ranks])

    def _scores(self, dims: int) -> Tensor:
        scores = sobol_scores(self._target.size).to(self._anchor.device, non_blocking=True)
        return scores.view(POINTS, *[1] * dims, self._target.size)

    def _points(self, dims: int | None = None) -> Tensor:
        return self._from_normal(self._scores(len(self.batch_shape) if dims is None else dims))

    def _over_points(
        self, reduce: Callable[..., Tensor], *values: Tensor, keeps_event: bool = True
    ) -> Tensor:
        def query(d: JointTreeFlowDistribution, *values: Tensor) -> Tensor:
            shape = values[0].shape[:-1] if values else d.batch_shape
            return reduce(d._points(len(shape)).expand(POINTS, *shape, -1), *values)

        return self._chunked(query, *values, cost=POINTS, keeps_event=keeps_event)

    def _log_prob(self, y: Tensor) -> Tensor:
        target, finite = self._target, y.isfinite()
        latent, _ = target.to_latent(self._undo_affine(torch.where(finite, y, 0)))
        whitening = constant(np.linalg.inv(target.spread).T, latent)
        residual = (latent - self._as_event(self._anchor)) @ whitening
        residual = residual.clamp(-RESIDUAL_LIMIT, RESIDUAL_LIMIT).to(self._precision)
        z, log_det = self._law.to_normal(residual)
        log_prob = (normal.log_density(z * target.sharpness).sum(-1) + log_det).double()
        log_prob = log_prob + (target.size * log(target.sharpness) - target.log_unit)
        if self._affine:
            log_prob = log_prob - self._affine[1].log().sum(0)
        return torch.where(finite.all(-1), log_prob, y.detach().clamp(max=-inf).sum(-1))

    def _from_normal(self, z: Tensor) -> Tensor:
        target = self._target
        residual = self._law.from_normal(z.to(self._precision) / target.sharpness).double()
        latent = self._as_event(self._anchor) + residual @ constant(target.spread, residual).T
        return self._apply_affine(target.from_latent(latent))

    def _peaks(self, k: int) -> Tensor:
        count = max(ASCENTS, 2 * k)
        return self._chunked(
            lambda d: d._separate(d._ascend(count), k), cost=CANDIDATES, keeps_event=True
        )

    def _ascend(self, count: int) -> Tensor:
        """Climb from `count` dense, well-spread points, moving in the normal scores."""
        shape = self.batch_shape + self.event_shape
        candidates = self._scores(len(self.batch_shape))[:CANDIDATES].expand(-1, *shape)
        points = self._from_normal(candidates)
        heights = self._log_prob(points).nan_to_num(-inf)
        points, choice, starts = points / points.std(0), heights.argmax(0), []
        room = torch.where(heights > heights.kthvalue(CANDIDATES // 4, 0).values, inf, 0.0)
        for _ in range(count):  # each start is the dense point farthest from those before
            starts.append(_pick(candidates, choice))
            room = room.minimum((points - _pick(points, choice)).norm(dim=-1))
            choice = room.argmax(0)
        with torch.inference_mode(False), torch.enable_grad():
            # Copies, because autograd refuses tensors that were made in inference mode.
            detached = self._with_rows(lambda rows: rows.detach().clone(), self.batch_shape)
            weights = {
                k: v.detach().clone() for k, v in vars(self._law).items() if isinstance(v, Tensor)
            }
            detached._law = replace(self._law, **weights)
            z = torch.stack(starts)
            step, last = torch.full_like(z, 0.1), torch.zeros_like(z)
            for _ in range(ASCENT_STEPS):  # resilient steps need no learning rate
                height = detached._log_prob(detached._from_normal(z.requires_grad_()))
                direction = torch.autograd.grad(height.sum(), z)[0].sign()
                step = (step * torch.where(direction * last < 0, 0.5, 1.15)).clamp(max=0.3)
                z, last = z.detach() + step * direction, direction
        return self._from_normal(z)

    def _separate(self, tops: Tensor, k: int) -> Tensor:
        """The `k` highest tops that a valley parts from every higher one."""
        heights = self._log_prob(tops).nan_to_num(-inf)
        eligible = heights > heights.amax(0) - DEPTH
        along = grid(torch.linspace(0, 1, 12, dtype=tops.dtype, device=tops.device), tops.dim())
        found = []
        for _ in range(k):
            peak = _pick(tops, heights.where(eligible, -inf).argmax(0))
            found.append(peak.where(eligible.any(0).unsqueeze(-1), torch.nan))
            valley = self._log_prob(peak + along * (tops - peak)).amin(0)
            eligible = eligible & (heights - valley > PROMINENCE)
        return torch.stack(found)


def _pick(points: Tensor, index: Tensor) -> Tensor:
    return points.take_along_dim(index[None, ..., None], 0)[0]
