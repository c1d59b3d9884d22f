"""One object for each kind of target. It knows its link, and wraps the latent law to suit.

A user declares `Real`, `Positive`, `Interval`, `Ratings` or `Counts`. A fit may refine that.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from math import inf, isfinite, log
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from ..data.scaling import Scaling
from ..numerics.normal import FAR
from ..numerics.tensors import align, constant, grid
from . import poisson
from .cells import shifted_cells
from .links import Affine, Bijection, IdentityShift, LogitShift, LogShift
from .scalar import Latent, Mapped, ScalarLaw, ScoredLaw
from .wrappers import Censored, Rounded, Truncated, WithAtoms


@dataclass(frozen=True)
class Support(ABC):
    """Where a target can lie.

    Attributes:
        open_low: Whether `low` itself is impossible.
        atoms: The values that carry a point mass in a law that is otherwise continuous.
    """

    low: float = -inf
    high: float = inf
    open_low: bool = False
    atoms: tuple[float, ...] = ()

    link: ClassVar[str] = "identity"
    discrete: ClassVar[bool] = False
    # Masses are differences of nearby probabilities, which float32 cannot resolve.
    needs_double: ClassVar[bool] = True
    cost: ClassVar[int] = 1  # the memory that one value takes, relative to a plain flow
    solves_shift: ClassVar[bool] = False  # whether `precompute` must be repeated after a shift

    @abstractmethod
    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        """The law of y, shifted by `delta`. `fixed` is what `precompute` gave."""

    def precompute(self, latent: Latent, scaling: Scaling, delta: Tensor | None) -> Tensor | None:
        """`(any, *batch)` values that all of a distribution's methods need."""
        return None

    def locate(self, anchor: Tensor, scaling: Scaling) -> Tensor:
        """The latent law's location, given the experts' prediction."""
        return anchor

    def shift(self, delta: Tensor) -> Bijection:
        return IdentityShift(delta)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        """Values on the link scale."""
        return y

    def least(self) -> float:
        """The smallest possible value, also in float32."""
        return self.low + self.open_low * 2e-7 * max(abs(self.low), 1e-30)

    def _shifted(self, latent: Latent, scaling: Scaling, delta: Tensor | None) -> ScoredLaw:
        law = Mapped(latent, scaling)
        return law if delta is None else Mapped(law, self.shift(delta))

    def constraint(self, low: Tensor | float, high: Tensor | float) -> constraints.Constraint:
        """The range of this kind of support, between the given bounds."""
        if isfinite(self.high):
            return constraints.interval(low, high)
        if isfinite(self.low):
            return (constraints.greater_than if self.open_low else constraints.greater_than_eq)(low)
        return constraints.real

    def declared(self) -> constraints.Constraint:
        """The constraint that a user gives for this support."""
        return self.constraint(self.low, self.high)

    def check(self, low: np.ndarray, high: np.ndarray) -> None:
        """Refuse rows of `(rows, targets)` bounds that the support cannot have produced."""
        if isfinite(self.low) and low.shape[1] > 1:
            raise ValueError(f"support needs one target, but y has {low.shape[1]} columns.")
        bad = (high < self.low) | (low > self.high) | (self.open_low & (high == self.low))
        bad |= self.discrete & (np.ceil(low) > np.floor(high))
        if bad.any():
            row = int(bad.argmax())
            raise ValueError(
                f"y is {low.flat[row]} in row {row}, outside the support {self.declared()}."
            )

    def in_precision(self, single: bool) -> Self:
        """With float32 targets, the bounds as such a target can equal them."""
        low, high = np.array([self.low, self.high], np.float32 if single else np.float64).tolist()
        return replace(self, low=low, high=high)

    def to_record(self) -> dict[str, Any]:
        return {"kind": type(self).__name__} | asdict(self)

    @staticmethod
    def from_record(record: dict[str, Any]) -> "Support":
        fields: dict[str, Any] = record | {"atoms": tuple(record["atoms"])}
        return KINDS[fields.pop("kind")](**fields)

    @staticmethod
    def of(constraint: constraints.Constraint) -> "Support":
        if isinstance(constraint, type(constraints.real)) or constraint is constraints.real_vector:
            return Real()
        kinds: dict[type, type[Support]] = {
            constraints.greater_than: Positive,
            constraints.greater_than_eq: Positive,
            constraints.interval: Interval,
            constraints.integer_interval: Ratings,
            type(constraints.nonnegative_integer): Counts,
        }
        if type(constraint) not in kinds:
            raise ValueError(
                "support must be one of torch.distributions.constraints' real, positive, "
                "nonnegative, interval(a, b), nonnegative_integer and integer_interval(a, b); "
                f"got {constraint!r}."
            )
        low = float(getattr(constraint, "lower_bound", -inf))
        high = float(getattr(constraint, "upper_bound", inf))
        if not -inf < low < high:
            raise ValueError(f"support needs a finite lower bound below its upper: {constraint}.")
        kind = kinds[type(constraint)]
        if high == inf:
            kind = Counts if kind.discrete else Positive
        return kind(low, high, isinstance(constraint, constraints.greater_than))


@dataclass(frozen=True)
class Real(Support):
    needs_double = False

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        return self._shifted(latent, scaling, delta)


@dataclass(frozen=True)
class Tied(Support):
    """A target with repeated values. A shift moves the latent law, and the ties stay put."""

    link = "latent"

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        if delta is not None:
            latent = replace(latent, loc=latent.loc + delta / scaling.unit)
        law = Mapped(latent, scaling)
        if not isfinite(self.low):
            return WithAtoms(law, self.atoms)
        limits = law.ends(*constant([self.low, self.high], latent.loc))
        return WithAtoms(Truncated(law, self.least(), self.high, *limits), self.atoms)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        return scaling.to_base(y, strict)[0] * scaling.unit


@dataclass(frozen=True)
class Bounded(Support):
    """A bound that fitted targets lay on carries a point mass. Any other truncates."""

    def precompute(self, latent: Latent, scaling: Scaling, delta: Tensor | None) -> Tensor:
        bounds = constant([self.low, self.high], latent.loc)
        return torch.stack(Mapped(latent, scaling).ends(*bounds))

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        assert fixed is not None
        at_low, at_high = fixed
        low_atom = self.low in self.atoms
        high_atom = self.high in self.atoms
        lowest = at_low.new_full((), -FAR) if low_atom else at_low
        highest = at_low.new_full((), FAR) if high_atom or self.high == inf else at_high
        law = Truncated(
            self._shifted(latent, scaling, delta), self.least(), self.high, lowest, highest
        )
        if not self.atoms:
            return law
        below, above = torch.special.log_ndtr(torch.stack([at_low, -at_high])) - law.log_total
        ends = (self.low if low_atom else torch.nan, self.high if high_atom else torch.nan)
        return Censored(law, self.atoms, *ends, (below, above))


@dataclass(frozen=True)
class Positive(Bounded):
    link = "log"

    def shift(self, delta: Tensor) -> Bijection:
        return LogShift(delta, self.low)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        return (y - self.low).clamp(min=0).log()


@dataclass(frozen=True)
class Interval(Bounded):
    link = "logit"

    def shift(self, delta: Tensor) -> Bijection:
        return LogitShift(delta, self.low, self.high)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        return ((y - self.low) / (self.high - self.low)).clamp(0, 1).logit()


@dataclass(frozen=True)
class Ratings(Support):
    """An ordinal model: each value is the cell around it of a hidden continuous target."""

    link = "latent"
    discrete = True

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        return Rounded(self._shifted(latent, scaling, delta), self.low, self.high)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        edge = y.ceil() - 0.5 if strict else y.floor() + 0.5
        return torch.where(edge < self.low, -inf, torch.where(edge > self.high, inf, edge))

    def declared(self) -> constraints.Constraint:
        return constraints.integer_interval(int(self.low), int(self.high))


@dataclass(frozen=True)
class Counts(Support):
    """Cells of a hidden continuous target, which suit counts that no Poisson mixture fits.

    Attributes:
        usual_shift: That of a typical fitted row. There the hidden target is simply stretched, and
            the mean at any other shift follows from the mean there.
    """

    usual_shift: float = 0.0

    link = "log"
    discrete = True
    solves_shift = True

    def precompute(self, latent: Latent, scaling: Scaling, delta: Tensor | None) -> Tensor | None:
        if delta is None:
            return None
        return shifted_cells(self._hidden(latent, scaling), self.low, delta - self.usual_shift)

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        hidden = self._hidden(latent, scaling)
        if fixed is not None:
            hidden = Mapped(hidden, Affine(fixed[0], fixed[1], self.low))
        return Rounded(hidden, self.low, self.high)

    def _hidden(self, latent: Latent, scaling: Scaling) -> ScoredLaw:
        usual = constant(self.usual_shift, latent.loc) if self.usual_shift else None
        return self._shifted(latent, scaling, usual)

    def shift(self, delta: Tensor) -> Bijection:
        return LogShift(delta, self.low)

    def to_link(self, y: Tensor, scaling: Scaling, strict: bool = False) -> Tensor:
        return (y - self.low).log()

    def declared(self) -> constraints.Constraint:
        return type(constraints.nonnegative_integer)(int(self.low))


@dataclass(frozen=True)
class PoissonCounts(Counts):
    """A Poisson whose log-rate is the latent value.

    Attributes:
        floor: Predicted rates near and below this are raised smoothly, to stay positive.
        ceiling: Past this rate the link turns linear, so that a tail is not exponentiated.
        log_gain: Added to every log-rate, so that the predicted total matches the fitted one.
    """

    floor: float = 0.1
    ceiling: float = 1.0
    log_gain: float = 0.0

    needs_double = False
    solves_shift = False
    cost = 2 * len(poisson.NODE_SCORES)

    def locate(self, anchor: Tensor, scaling: Scaling) -> Tensor:
        rate = scaling.from_base(anchor) - self.low
        return (self.floor * (softplus(rate / self.floor) + 0.1)).log()

    def precompute(self, latent: Latent, scaling: Scaling, delta: Tensor | None) -> Tensor:
        nodes = latent.quantile(grid(constant(poisson.NODE_SCORES, latent.loc), latent.dims))
        relative = (nodes - log(self.ceiling)).clamp(min=-200)
        log_rates = softplus(relative).log() + (log(self.ceiling) + self.log_gain)
        return torch.cat([log_rates, poisson.kernel_widths(log_rates)])

    def wrap(
        self, latent: Latent, scaling: Scaling, fixed: Tensor | None, delta: Tensor | None
    ) -> ScalarLaw:
        assert fixed is not None
        log_rates, widths = align(fixed, 0 if delta is None else delta.dim()).chunk(2)
        log_rates = log_rates if delta is None else log_rates + delta
        return poisson.MixedPoisson(log_rates, widths, self.low, latent.dtype)


KINDS: dict[str, type[Support]] = {
    kind.__name__: kind for kind in (Real, Tied, Positive, Interval, Ratings, Counts, PoissonCounts)
}
