"""What distributions of one target and of several have in common: shapes, rows and chunks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Size, Tensor

from ..data.frames import as_index
from ..data.matching import read_by_name
from ..flows.contract import Law
from ..numerics import chunks
from ..numerics.levels import checked_level
from ..numerics.progress import progress_bar
from ..numerics.tensors import broadcast
from .scalar import Scores
from .target import Target
from .terms import Terms

CHUNK = 2**17  # flow evaluations at a time: they fit in the cache and keep two threads busy


class RowDistribution(TorchDistribution):
    """A flow's law for each row, carried to the target's units."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, law: Law, target: Target, terms: Terms, batch_shape: Size | None = None
    ) -> None:
        self._law = law
        self._target = target
        self._terms = terms
        self.has_rsample = not target.has_masses
        if batch_shape is None:
            batch_shape = broadcast(*(each.shape[1:] for each in (law.rows, *terms.tensors())))
        event_shape = Size([target.size] if target.size > 1 else [])
        super().__init__(batch_shape, event_shape, validate_args=False)

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"

    @classmethod
    def build(cls, law: Law, target: Target, terms: Terms) -> Self:
        """A distribution whose support has done the work that all its shifts can share."""
        return cls(law, target, terms)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join one model's predictions along the last batch dimension, before any `affine`."""
        if len(parts) == 1:
            return parts[0]
        law = replace(parts[0]._law, rows=torch.cat([part._law.rows for part in parts], -1))
        return cls(law, parts[0]._target, Terms.concatenate([part._terms for part in parts]))

    @property
    def target_names(self) -> list[str] | None:
        """The names of the fitted targets, if they had any."""
        return self._target.names

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        if Size(batch_shape) != self.batch_shape:
            batch_shape = torch.empty(()).expand(self.batch_shape).expand(batch_shape).shape
        return self._copy(self._law, self._terms, Size(batch_shape))

    def __getitem__(self, index: Any) -> Self:
        """The distributions of some rows. Indexes work as on a tensor of the batch shape."""

        def select(rows: Tensor) -> Tensor:
            rows = rows.movedim(0, -1).expand(*self.batch_shape, -1)
            return rows[(*as_index(index), slice(None))].movedim(-1, 0).contiguous()

        return self._with_rows(select, None)

    def shift(self, delta: Any) -> Self:
        """The law moved by `delta` on the link scale, with every method kept.

        The link is the identity for a real target, the logarithm for a positive one and for counts,
        and the logit for an interval. For ratings and ties it is the scale of the hidden continuous
        target, in y's units, so their probabilities move and their values stay. `delta` broadcasts,
        and the result is twice differentiable in it.

        Examples:
            >>> x = torch.randn(300, 1)
            >>> model = TreeFlow(support=constraints.nonnegative_integer, max_steps=30)
            >>> d = model.fit(x, torch.poisson(x[:, 0].exp()))(x[:2])
            >>> d.shift(torch.tensor(2.0).log()).mean / d.mean
            tensor([2., 2.])
        """
        terms = self._terms
        delta = self._as_rows(self._read(delta, "delta", whole_events=False))
        if terms.scale is not None and self._target.support.link in ("identity", "latent"):
            delta = self._as_rows(self._as_event(delta) / self._as_event(terms.scale))
        if terms.delta is not None:
            delta = self._as_rows(self._as_event(delta) + self._as_event(terms.delta))
        batch_shape = broadcast(self.batch_shape, delta.shape[1:])
        return self._copy(self._law, replace(terms, delta=delta), batch_shape)

    def affine(self, loc: Any = 0.0, scale: Any = 1.0) -> Self:
        """The law of `loc + scale * Y`, with every method kept. Both arguments broadcast.

        A scale that is not positive is refused, or gives NaN if it is a tensor: Pyro's samplers
        must be able to propose one and reject it. With point masses, both must be fixed numbers.
        """
        is_latent = any(getattr(each, "requires_grad", False) for each in (loc, scale))
        if self._target.has_masses and is_latent:
            raise ValueError(
                "affine would move this distribution's point masses off the observed values, so "
                "its arguments cannot be latent. Use d.shift(delta) instead."
            )
        new_loc = self._read(loc, "loc", whole_events=False)
        new_scale = self._read(scale, "scale", whole_events=False)
        if not isinstance(scale, Tensor) and not (new_scale > 0).all():
            raise ValueError(f"scale must be positive; got {scale}.")
        new_scale = torch.where(new_scale > 0, new_scale, torch.nan)
        if self._terms.scale is not None:
            new_loc = new_loc + new_scale * self._as_event(self._terms.loc)
            new_scale = new_scale * self._as_event(self._terms.scale)
        terms = replace(self._terms, loc=self._as_rows(new_loc), scale=self._as_rows(new_scale))
        batch_shape = broadcast(self.batch_shape, *(each.shape[1:] for each in terms.tensors()))
        return self._copy(self._law, terms, batch_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Draws of shape `(*sample_shape, *batch_shape, *event_shape)` that carry gradients.

        A draw that lands on a tie has no gradient. Declared point masses refuse this method.
        """
        if self._target.has_masses and not any(each.ties for each in self._target.scalings):
            raise NotImplementedError("Point masses cannot be reparameterised; use sample().")
        return self._sample(sample_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Draws without gradients."""
        with torch.no_grad():
            return self._sample(sample_shape)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Each target's quantiles at the same `levels` for every row, along a first dimension."""
        raise NotImplementedError

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """`(low, high)`: the central interval that holds `level` of the probability."""
        level = checked_level(level)
        low, high = self.quantiles([(1 - level) / 2, (1 + level) / 2])
        return low, high

    @property
    def mode(self) -> Tensor:
        """The most probable value. Point masses lead if they hold half of the probability."""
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

    def flow_scores(self, low: Tensor, high: Tensor) -> Scores:
        """What observations in `[low, high]` say about the scores, as `(*batch, targets)`."""
        raise NotImplementedError

    def _peaks(self, k: int) -> Tensor:
        raise NotImplementedError

    def _draw(self, z: Tensor) -> Tensor:
        """Float64 draws, from standard normal ones."""
        raise NotImplementedError

    def _sample(self, sample_shape: Any) -> Tensor:
        sample_shape = Size([sample_shape] if isinstance(sample_shape, int) else sample_shape)
        rows = self._law.rows
        z = torch.randn(self._extended_shape(sample_shape), dtype=rows.dtype, device=rows.device)
        return self._chunked(type(self)._draw, z, keeps_event=True)

    def _copy(self, law: Law, terms: Terms, batch_shape: Size | None) -> Self:
        new = type(self)(law, self._target, terms, batch_shape)
        new.has_rsample = self.has_rsample
        return new

    def _with_rows(self, change: Callable[[Tensor], Tensor], batch_shape: Size | None) -> Self:
        law = replace(self._law, rows=change(self._law.rows))
        return self._copy(law, self._terms.map(change), batch_shape)

    def _as_event(self, rows: Any) -> Tensor:
        return rows.movedim(0, -1) if self.event_shape else rows.squeeze(0)

    def _as_rows(self, values: Tensor) -> Tensor:
        if not self.event_shape:
            return values[None]
        return values.expand(*values.shape[:-1], *self.event_shape).movedim(-1, 0)

    def _nearest_mass(self, y: Tensor) -> Tensor:
        """The nearest values that carry a point mass, before any `affine`."""
        raise NotImplementedError

    def _undo_affine(self, y: Tensor) -> Tensor:
        if self._terms.scale is None:
            return y
        # Substituting first keeps a masked NaN out of the scale's gradient.
        finite = y.isfinite()
        centred = torch.where(finite, y, 0) - self._as_event(self._terms.loc)
        plain = torch.where(finite, centred / self._as_event(self._terms.scale), y.detach())
        if not self._target.has_masses:
            return plain
        mass = self._nearest_mass(plain)
        return torch.where((self._apply_affine(mass) - y).abs() <= 4e-16 * y.abs(), mass, plain)

    def _apply_affine(self, y: Tensor) -> Tensor:
        if self._terms.scale is None:
            return y
        return self._as_event(self._terms.loc) + self._as_event(self._terms.scale) * y

    def _observed(self, value: Any, name: str = "value") -> Tensor:
        """Values of y. One in float32 is on a point mass if the mass rounds to it."""
        y = self._read(value, name)
        if self._target.has_masses and str(getattr(value, "dtype", "")).lower().endswith("float32"):
            mass = self._apply_affine(self._nearest_mass(self._undo_affine(y)))
            return torch.where(mass.float() == y.float(), mass, y)
        return y

    def _log_dtype(self, value: Any) -> torch.dtype | None:
        # Pyro's enumeration cannot mix precisions, so a tensor's is followed as `Normal` would.
        if isinstance(value, Tensor):
            return torch.promote_types(value.dtype, self._law.rows.dtype)
        return None

    def _read(self, value: Any, name: str = "value", whole_events: bool = True) -> Tensor:
        """Any container as a float64 tensor that broadcasts against this distribution."""
        is_tensor = isinstance(value, Tensor)
        if not is_tensor:
            value = torch.from_numpy(read_by_name(name, value, self._target.names))
        shape = self.batch_shape + self.event_shape
        rows = shape[-1] if shape and not self.event_shape else 1
        column = not is_tensor and rows > 1 and value.shape == (rows, 1)
        short = whole_events and bool(self.event_shape) and value.shape[-1:] != self.event_shape
        sizes = zip(reversed(value.shape), reversed(shape), strict=False)
        if column or short or any(1 != a != b != 1 for a, b in sizes):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the distribution has shape "
                f"{tuple(shape)}. Give one value per row and target. To try a grid of values on "
                "every row, put it on a first dimension of its own: grid[:, None]."
            )
        anchor = self._terms.anchor
        return value.to(anchor.device, torch.float64, non_blocking=anchor.is_cuda)

    def _chunked(
        self,
        query: Callable[..., Tensor],
        *values: Tensor,
        cost: int = 1,
        keeps_event: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Run `query(distribution, *values)` in pieces of bounded size.

        Each value reaches the query with all the result's dimensions, though some may have size 1.

        Args:
            cost: Flow evaluations per result.
            keeps_event: Whether the result ends with the event dimension.
            dtype: The result's, if it is not y's.
        """
        event = self.event_dim
        dtype = dtype or self._target.dtype
        cost *= self._target.size * self._law.cost * self._target.support.cost
        limit = max(CHUNK * (1 if self._terms.anchor.is_cpu else 64) // cost, 1)
        shape = broadcast(self.batch_shape, *(v.shape[: max(v.dim() - event, 0)] for v in values))
        values = tuple(v[(None,) * (len(shape) + event - v.dim())] for v in values)
        kept = self.event_shape if keeps_event else Size()

        def full_shape(piece: Tensor) -> Size:
            return piece.shape[: max(piece.dim() - len(shape) - len(kept), 0)] + shape + kept

        if prod(shape) <= limit:
            piece = query(self, *values).to(dtype)
            return piece.expand(full_shape(piece)).contiguous()
        whole = None
        batch = torch.empty(()).expand(1, *self.batch_shape)
        for block in progress_bar(iterable=chunks.blocks(shape, limit), delay=2):
            cut = partial(chunks.cut, block)
            part = self._with_rows(cut, cut(batch).shape[1:])
            piece = query(part, *(self._as_event(cut(self._as_rows(v))) for v in values))
            if whole is None:  # a list of small results would pin the freed memory between them
                whole = piece.new_empty(full_shape(piece), dtype=dtype)
            whole[(..., *block, *[slice(None)] * len(kept))] = piece
        assert whole is not None
        return whole


def nearest(y: Tensor, ordered: Tensor) -> Tensor:
    """The entry of `ordered` that is closest to each y."""
    return ordered[torch.bucketize(y.detach().contiguous(), (ordered[1:] + ordered[:-1]) / 2)]
