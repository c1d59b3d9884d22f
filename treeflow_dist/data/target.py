"""The target's support, and the map between its units and the latent scale that flows work on."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from ..numerics.robust import robust_scale
from ..numerics.tensors import constant

MAX_TARGETS = 64
MIN_SPREAD = 1e-3  # of the residuals, in units of the target's scale
WEAK_ANCHOR = 0.6
FEW_VALUES = 16  # a target with no more distinct values than this is all ties
TIE_SHARE = 0.05  # otherwise a tie needs this share of the rows
TIE_WIDTH = 0.01  # of the target's scale, or of the distance to the next tie if that is less
TIE_ROOM = 4.0  # the latent length that all rows would take, were they all tied


@dataclass(frozen=True)
class Support:
    """Where a target can lie. An atom is a point mass on a bound; a bound without one truncates."""

    low: float = -inf
    high: float = inf
    integer: bool = False
    open_low: bool = False
    atom_low: bool = False
    atom_high: bool = False

    @classmethod
    def of(cls, constraint: constraints.Constraint) -> "Support":
        if isinstance(constraint, type(constraints.real)) or constraint is constraints.real_vector:
            return cls()
        discrete = (type(constraints.nonnegative_integer), constraints.integer_interval)
        continuous = (constraints.greater_than, constraints.greater_than_eq, constraints.interval)
        if not isinstance(constraint, discrete + continuous):
            raise ValueError(
                "support must be one of torch.distributions.constraints' real, positive, "
                "nonnegative, interval(a, b), nonnegative_integer and integer_interval(a, b); "
                f"got {constraint!r}."
            )
        low, high = float(constraint.lower_bound), float(getattr(constraint, "upper_bound", inf))
        if not -inf < low < high:
            raise ValueError(f"support needs a finite lower bound below its upper: {constraint}.")
        integer = isinstance(constraint, discrete)
        return cls(low, high, integer, isinstance(constraint, constraints.greater_than))

    @property
    def bounded(self) -> bool:
        return isfinite(self.low)

    @property
    def has_atoms(self) -> bool:
        return self.atom_low or self.atom_high

    @property
    def truncated(self) -> tuple[bool, bool]:
        return self.bounded and not self.atom_low, isfinite(self.high) and not self.atom_high

    def constraint(self, low: Tensor | float, high: Tensor | float) -> constraints.Constraint:
        """This kind of support between the given bounds."""
        if not self.bounded:
            return constraints.real
        if isfinite(self.high):
            between = constraints.integer_interval if self.integer else constraints.interval
            return between(low, high)
        if self.integer:
            return type(constraints.nonnegative_integer)(int(low))
        return (constraints.greater_than if self.open_low else constraints.greater_than_eq)(low)

    def check(self, low: np.ndarray, high: np.ndarray) -> None:
        """Refuse rows of `(rows, 1)` targets that the support cannot have produced."""
        bad = (high < self.low) | (low > self.high) | (self.open_low & (high == self.low))
        if self.integer:
            bad |= np.ceil(low) > np.floor(high)
        if bad.any():
            row = int(bad.argmax())
            support = self.constraint(self.low, self.high)
            raise ValueError(f"y is {low.flat[row]} in row {row}, outside the support {support}.")

    def rounded(self, single: bool) -> "Support":
        """With float32 targets, the bounds as such a target can equal them."""
        low, high = np.array([self.low, self.high], np.float32 if single else np.float64).tolist()
        return replace(self, low=low, high=high)

    def with_atoms(self, low: np.ndarray, high: np.ndarray) -> "Support":
        return replace(
            self,
            atom_low=self.integer or bool((high == self.low).any()),
            atom_high=self.integer or bool((low == self.high).any()),
        )


def representative(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """One finite value for each observed interval."""
    low, high = np.where(np.isinf(low), high, low), np.where(np.isinf(high), low, high)
    return low + (high - low) / 2


@dataclass(frozen=True)
class Target:
    """Standardises y, and stretches the surroundings of heavily tied values.

    A flow would have to chase each tie with a spike that moves against the anchor. Giving the tie a
    latent interval of its own turns that into an ordinary, bounded likelihood.

    Attributes:
        loc, scale: Per target. Python floats, so that casting a module cannot round them.
        fence: Per target, the distance from `loc` past which a training value is a wild outlier.
        knots, latent_knots: The piecewise-linear stretch, in standard and in latent units. Each tie
            lies between two consecutive knots.
        single: Whether y was float32.
        centred: Whether the flow's residuals are taken from the anchors, or from zero.
        spread: The lower-triangular factor of those residuals, in latent units.
        sharpness: Multiplies the normal scores, as an ensemble errs less than its members.
    """

    support: Support
    loc: list[float]
    scale: list[float]
    fence: list[float]
    single: bool = False
    knots: list[float] = field(default_factory=list)
    latent_knots: list[float] = field(default_factory=list)
    spread: list[list[float]] = field(default_factory=list)
    centred: bool = True
    sharpness: float = 1.0

    @classmethod
    def infer(cls, low: np.ndarray, high: np.ndarray, support: Support, single: bool) -> "Target":
        """Learn from `(rows, targets)` bounds, which are equal where a row is not censored."""
        values = representative(low, high)
        loc = np.median(values, axis=0)
        for column in np.flatnonzero(np.ptp(values, axis=0) == 0):
            raise ValueError(f"y is constant: every row has the value {loc[column]}.")
        # Only a few isolated values can be wild. More of them are a real part of the distribution.
        most_wild = np.clip((values != loc).sum(0).min() // 500, 1, 5)
        reach = np.sort(np.abs(values - loc), axis=0)[-1 - most_wild]
        fence = np.where(reach > 0, 5 * reach, inf)
        tame = values[(np.abs(values - loc) <= fence).all(1)]
        scale = [robust_scale(column) for column in tame.T]
        target = cls(
            support.rounded(single).with_atoms(low, high),
            loc.tolist(),
            scale,
            fence.tolist(),
            single,
        )
        if support.bounded or target.size > 1 or (low != high).any():
            return target
        return target._with_ties((tame[:, 0] - loc) / scale)

    def _with_ties(self, standard: np.ndarray) -> "Target":
        ties, counts = np.unique(standard, return_counts=True)
        if len(ties) > min(FEW_VALUES, len(standard) / 8):
            # Rounded values are all frequent. A tie stands out from the values beside it.
            beside = np.convolve(counts, [0.5, 0, 0.5])[1:-1]
            heavy = (counts >= max(TIE_SHARE * len(standard), 10)) & (counts > 5 * beside)
            ties, counts = ties[heavy], counts[heavy]
        if not len(ties):
            return self
        shares = counts / len(standard)
        width = TIE_WIDTH * np.diff(ties).min(initial=1.0)
        knots = (ties[:, None] + [-width / 2, width / 2]).ravel()
        lengths = np.diff(knots) * max(1 - shares.sum(), 0.01)
        lengths[::2] = TIE_ROOM * np.maximum(shares, 0.25 * shares.mean())
        latent = np.concatenate([[0.0], lengths.cumsum()])
        latent -= np.interp(0.0, knots, latent - knots)  # the median stays at zero
        return replace(self, knots=knots.tolist(), latent_knots=latent.tolist())

    def with_spread(self, y: np.ndarray, anchors: np.ndarray) -> "Target":
        """Choose what the flow's values are measured from, given out-of-fold latent anchors."""
        # Clusters at fixed places in the targets' space move against an anchor. A weak one is not
        # worth that, so it remains an input only.
        error_left = np.abs(y - anchors).mean() / np.abs(y - np.median(y, 0)).mean()
        centred = self.size == 1 or error_left < WEAK_ANCHOR
        residuals = y - anchors * centred
        scales = np.array([max(robust_scale(column), MIN_SPREAD) for column in residuals.T])
        clipped = np.clip(residuals / scales, -4, 4)
        correlation = np.cov(clipped.T) + 1e-4 * np.eye(self.size)
        factor = np.linalg.cholesky(correlation) / np.sqrt(correlation.diagonal())[:, None]
        return replace(self, centred=bool(centred), spread=(scales[:, None] * factor).tolist())

    @cached_property
    def log_unit(self) -> float:
        """The log-volume, in y's units, of a unit residual."""
        return float(np.log(self.scale).sum() + np.log(np.diag(self.spread)).sum())

    @property
    def size(self) -> int:
        return len(self.loc)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.single else torch.float64

    @cached_property
    def breaks(self) -> list[float]:
        """Values of y at which the density or mass function jumps."""
        if self.support.integer:
            return [self.support.low + 1, self.support.high]
        return [self.loc[0] + self.scale[0] * knot for knot in self.knots]

    def is_wild(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (np.abs(np.clip(self.loc, low, high) - self.loc) > self.fence).any(1)

    def widen_ties(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replace each tied value by the narrow interval that stands for it."""
        if not self.knots:
            return low, high
        edges = np.array([-inf, *self.breaks, inf])
        cell = np.searchsorted(self.breaks, low)
        tied = (cell % 2 == 1) & (low == high)
        return np.where(tied, edges[cell], low), np.where(tied, edges[cell + 1], high)

    def to_latent(self, y: Tensor) -> tuple[Tensor, Tensor | float]:
        """Float64 latent values, and the log-slope of the stretch alone."""
        loc, scale = self._units(y)
        standard = (y - loc) / scale
        return _stretch(standard, self.knots, self.latent_knots) if self.knots else (standard, 0.0)

    def from_latent(self, latent: Tensor) -> Tensor:
        if self.knots:
            latent, _ = _stretch(latent, self.latent_knots, self.knots)
        loc, scale = self._units(latent)
        return latent * scale + loc

    def _units(self, like: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if self.size == 1:
            return self.loc[0], self.scale[0]
        return constant(self.loc, like), constant(self.scale, like)


def _stretch(x: Tensor, source: list[float], image: list[float]) -> tuple[Tensor, Tensor]:
    """Interpolate between knots, with slope one outside them."""
    slopes = constant([1.0, *(np.diff(image) / np.diff(source)), 1.0], x)
    piece = torch.bucketize(x.detach().contiguous(), constant(source, x))
    start, image_start = constant([[source[0], *source], [image[0], *image]], x)
    return image_start[piece] + (x - start[piece]) * slopes[piece], slopes.log()[piece]
