"""The distribution of one target."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf, isfinite
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import constraints

from ..flows.contract import Law
from ..numerics import peaks
from ..numerics.levels import checked_level
from ..numerics.quadrature import COARSE, FINE, FINEST, Panels
from ..numerics.tensors import broadcast, constant, grid
from .base import CHUNK, RowDistribution, nearest
from .constraints import WithPointMasses
from .integrals import Integrals
from .scalar import Latent, ScalarLaw, Scores
from .target import Target
from .terms import Terms
from .tilted import Tilted


class TreeFlowDistribution(RowDistribution):
    """Each row's predicted distribution, for use in torch and Pyro wherever `Normal` works.

    Call a fitted `TreeFlow` to get one. Values may be tensors, arrays or data frame columns, and
    broadcast against the batch. No value raises an error: NaN gives NaN, and one that is infinite
    or outside the support has log-probability `-inf`. Only sampling is random.

    Examples:
        >>> x = torch.linspace(0, 1, 300)[:, None]
        >>> d = TreeFlow(max_steps=30).fit(x, 10 * x[:, 0] + torch.randn(300))([[0.2], [0.8]])
        >>> d.cdf(d.icdf(0.9))
        tensor([0.9000, 0.9000])
    """

    @classmethod
    def build(cls, law: Law, target: Target, terms: Terms) -> Self:
        return cls(law, target, terms)._precomputed()

    def shift(self, delta: Any) -> Self:
        moved = super().shift(delta)
        return moved._precomputed() if self._target.support.solves_shift else moved

    def _precomputed(self) -> Self:
        support = self._target.support

        def query(d: TreeFlowDistribution) -> Any:
            return support.precompute(d._latent(), d._target.scalings[0], d._delta)

        is_costly = support.solves_shift and self._delta is not None
        fixed = (
            self._chunked(query, cost=COARSE.cost, dtype=torch.float64)
            if is_costly
            else query(self)
        )
        return self._copy(self._law, replace(self._terms, fixed=fixed), self.batch_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support = self._target.support
        hull = support.declared()
        if self._terms.scale is not None:
            bounds = constant([support.low, support.high], self._terms.anchor)
            hull = support.constraint(*map(self._apply_affine, bounds))
        return WithPointMasses(hull) if self._target.has_masses and not hull.is_discrete else hull

    @property
    def atoms(self) -> tuple[Any, ...]:
        """The values that carry a point mass in a law that is otherwise continuous."""
        atoms = self._target.support.atoms
        if self._terms.scale is None:
            return atoms
        return tuple(map(self._apply_affine, constant(atoms, self._terms.anchor)))

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        support = self._target.support
        return support.discrete and isfinite(support.high) and self._terms.scale is None

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value of a bounded integer target, along a first dimension."""
        if not self.has_enumerate_support:
            raise NotImplementedError("Only support=integer_interval(a, b) can be enumerated.")
        support = self._target.support
        rows = self._law.rows
        values = torch.arange(support.low, support.high + 1, device=rows.device)
        values = grid(values.to(self._target.dtype), len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    def log_prob(self, value: Any) -> Tensor:
        """The log-density, or the log-mass at a value that carries a point mass."""
        y = self._observed(value)
        return self._chunked(type(self)._log_prob, y, dtype=self._log_dtype(value))

    def log_prob_between(self, low: Any, high: Any) -> Tensor:
        """The likelihood of a censored observation: `log P(low <= Y <= high)`.

        Either end may be infinite. Where the ends are equal this is `log_prob`, so one call scores
        exact and censored rows together.
        """

        def query(d: TreeFlowDistribution, low: Tensor, high: Tensor) -> Tensor:
            return torch.where(low == high, d._log_prob(low), d._log_mass(low, high))

        ends = self._observed(low, "low"), self._observed(high, "high")
        return self._chunked(query, *ends, cost=3, dtype=self._log_dtype(low))

    def cdf(self, value: Any) -> Tensor:
        """`P(Y <= value)`."""
        return self._chunked(
            lambda d, y: d._scalar().tail(d._undo_affine(y)), self._observed(value)
        )

    def sf(self, value: Any) -> Tensor:
        """The survival function `P(Y > value)`, which keeps its relative accuracy far out."""
        return self._chunked(
            lambda d, y: d._scalar(precise=True).tail(d._undo_affine(y), True),
            self._observed(value),
        )

    def hazard(self, value: Any) -> Tensor:
        """The density, or on a point mass its probability, given that Y is at least `value`."""

        def query(d: TreeFlowDistribution, y: Tensor) -> Tensor:
            log_prob = d._log_prob(y, precise=True)
            log_reached = d._log_mass(y, torch.full_like(y, inf))
            return (log_prob - log_reached.clamp(min=-1e300)).exp()

        return self._chunked(query, self._observed(value), cost=3)

    def icdf(self, value: Any) -> Tensor:
        """The smallest y at which `cdf` reaches `value`; NaN outside [0, 1]."""

        def query(d: TreeFlowDistribution, level: Tensor) -> Tensor:
            inside = (level > 0) & (level < 1)
            y = d._scalar().quantile(torch.special.ndtri(torch.where(inside, level, 0.5)))
            support = d._target.support
            low, high = constant([support.low, support.high], y)
            ends = torch.where(level == 0, low, torch.where(level == 1, high, torch.nan))
            return d._apply_affine(torch.where(inside, y, ends))

        return self._chunked(query, self._read(value))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """The quantiles at the same `levels` for every row, along a first dimension."""
        return self.icdf(grid(constant(levels, self._terms.anchor), len(self.batch_shape)))

    def crps(self, value: Any) -> Tensor:
        """The continuous ranked probability score `∫ (cdf(t) - [t >= value])² dt`, in y's units."""

        def query(d: TreeFlowDistribution, y: Tensor) -> Tensor:
            return d._integrals(COARSE, y).crps(d._undo_affine(y)) * d._scale

        return self._chunked(query, self._observed(value), cost=COARSE.cost)

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        return self._moment(COARSE, lambda d, mean, _: d._apply_affine(mean))

    @property
    def variance(self) -> Tensor:
        """The variance."""
        return self._moment(FINE, lambda d, _, variance: variance * d._scale**2)

    def entropy(self) -> Tensor:
        """`-E[log_prob(Y)]`, in nats."""

        def query(d: TreeFlowDistribution) -> Tensor:
            entropy = d._integrals(FINE).entropy()
            if d._terms.scale is None or d._target.support.discrete:
                return entropy
            atoms = grid(constant(d._target.support.atoms, entropy), entropy.dim())
            spread_out = 1 - d._scalar().log_prob(atoms).exp().sum(0)
            return entropy + spread_out * d._as_event(d._terms.scale).log()

        return self._chunked(query, cost=FINE.cost)

    def expectation(self, f: Callable[[Tensor], Tensor]) -> Tensor:
        """`E[f(Y)]`, from about a thousand cells a row. `f` may have kinks and jumps.

        Args:
            f: An elementwise function. It gets float64 values of shape `(points, *batch_shape)`,
                so it may use tensors that hold one number for each row.

        Examples:
            >>> x = torch.randn(300, 1)
            >>> d = TreeFlow(max_steps=30).fit(x, x[:, 0] + torch.randn(300))(x[:2])
            >>> d.expectation(lambda y: (y - 1).relu()).shape  # a stop-loss premium
            torch.Size([2])
        """
        total = self._terms.anchor.new_zeros(())
        for points, masses in self._integrals(FINE).cells(CHUNK // self._target.support.cost):
            total = total + (masses * f(self._apply_affine(points))).sum(0)
        return total.to(self._target.dtype)

    def expected_shortfall(self, level: float = 0.99) -> Tensor:
        """The mean of the quantiles above `level`: the average loss in the worst cases.

        This is the definition of Acerbi and Tasche (2002), which also holds with point masses.
        """
        level = checked_level(level)

        def query(d: TreeFlowDistribution, z: Tensor) -> Tensor:
            # The result is stationary in the quantile, which so needs no gradient.
            quantile = d._scalar().quantile(z).detach()
            return d._apply_affine(
                quantile + d._integrals(FINEST).mean_excess(quantile) / (1 - level)
            )

        z = torch.special.ndtri(constant(level, self._terms.anchor))
        return self._chunked(query, z, cost=FINEST.cost)

    def at_scores(self, z: Tensor) -> Tensor:
        """The quantiles at levels that are given as normal scores, however far out."""
        return self._chunked(lambda d, z: d._apply_affine(d._scalar().quantile(z)), z)

    def flow_scores(self, low: Tensor, high: Tensor) -> Scores:
        return Scores(*(each[..., None] for each in self._scalar(precise=True).scores(low, high)))

    @property
    def _scale(self) -> Tensor | float:
        return 1.0 if self._terms.scale is None else self._as_event(self._terms.scale)

    @property
    def _delta(self) -> Tensor | None:
        return None if self._terms.delta is None else self._terms.delta[0]

    def _latent(self, precise: bool = False) -> Latent:
        target = self._target
        terms = self._terms
        spread = target.spread[0][0]
        scale = constant(spread, terms.anchor) if terms.width is None else terms.width[0] * spread
        dtype = torch.float64 if precise or target.support.needs_double else self._law.rows.dtype
        return Latent(self._law, target.calibration, terms.anchor[0], scale, dtype)

    def _scalar(self, precise: bool = False) -> ScalarLaw:
        """The law before any `affine`."""
        target = self._target
        law = target.support.wrap(
            self._latent(precise), target.scalings[0], self._terms.fixed, self._delta
        )
        return law if self._terms.tilt is None else Tilted(**vars(law), tilt=self._terms.tilt[0])

    def _integrals(self, panels: Panels, *values: Tensor) -> Integrals:
        support = self._target.support
        shape = broadcast(self.batch_shape, *(each.shape for each in values))
        like = self._terms.anchor.new_zeros(()).expand(shape)
        knots = sorted(set(self._target.scalings[0].knots))
        breaks = [support.low + 1, support.high] if support.discrete else knots
        panels = FINE if support.discrete and panels is COARSE else panels
        return Integrals(self._scalar(), like, support.discrete, support.atoms, breaks, panels)

    def _moment(
        self, panels: Panels, choose: Callable[["TreeFlowDistribution", Tensor, Tensor], Tensor]
    ) -> Tensor:
        def query(d: TreeFlowDistribution) -> Tensor:
            return choose(d, *(d._scalar().moments() or d._integrals(panels).moments()))

        return self._chunked(query, cost=max(panels.cost // self._target.support.cost**2, 1))

    def _log_prob(self, y: Tensor, precise: bool = False) -> Tensor:
        y = self._undo_affine(y)
        log_prob = self._scalar(precise).log_prob(y)
        if self._terms.scale is None:
            return log_prob
        log_scale = self._terms.scale[0].log()
        if self._target.has_masses:
            log_scale = log_scale * (self._nearest_mass(y) != y)
        return log_prob - log_scale

    def _log_mass(self, low: Tensor, high: Tensor) -> Tensor:
        return self._scalar(precise=True).log_mass(self._undo_affine(low), self._undo_affine(high))

    def _nearest_mass(self, y: Tensor) -> Tensor:
        support = self._target.support
        return y.round() if support.discrete else nearest(y, constant(support.atoms, y))

    def _draw(self, z: Tensor) -> Tensor:
        return self._apply_affine(self._scalar().draw(z))

    def _peaks(self, k: int) -> Tensor:
        def query(d: TreeFlowDistribution) -> Tensor:
            law = d._scalar()

            def locate(z: Tensor) -> Tensor:
                return law.landmarks(z).round() if d._target.support.discrete else law.landmarks(z)

            like = d._terms.anchor.new_empty(d.batch_shape)
            found = locate(peaks.find_peaks(lambda z: law.height(locate(z)), like, k))
            if k > 1:
                heights = law.height(found).nan_to_num(-inf, inf, -inf)
                found = found.gather(0, heights.argsort(dim=0, descending=True, stable=True))
            return d._apply_affine(found)

        return self._chunked(query, cost=peaks.COST)
