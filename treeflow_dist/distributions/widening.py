"""Give a flow's law more variance, and blur its shape to match."""

from dataclasses import replace
from math import inf

import torch
from torch import Tensor

from ..flows.contract import Law
from ..numerics.sobol import sobol_scores
from ..numerics.tensors import align, broadcast, constant
from .target import Target


def moments(law: Law, target: Target) -> tuple[Tensor, Tensor]:
    """The `(*batch, targets)` latent mean and spread of the law's body, from a few fixed points."""
    points = sobol_scores(4 << (target.size - 1).bit_length(), target.size)
    z = target.calibration.inverse(points) if target.calibration else points
    z = z.to(law.rows, non_blocking=True).view(len(z), *[1] * (law.rows.dim() - 1), -1)
    residuals = law.from_normal(z[..., 0])[..., None] if target.size == 1 else law.from_normal(z)
    residuals = residuals.double()
    latent = residuals @ constant(target.spread, residuals).T
    centre = latent.mean(0)
    return centre, ((latent - centre).square().mean(0) + 1e-24).sqrt()


def widen(
    law: Law, target: Target, anchor: Tensor, width: Tensor | None, variance: Tensor
) -> tuple[Law, Tensor, Tensor]:
    """The law, anchor and width that add `variance` to each row and keep its centre.

    Stretching alone would keep a sharp peak, so the shape gives way as the new variance takes over.
    """
    width = torch.ones_like(anchor) if width is None else width
    shape = broadcast(law.rows.shape[1:], *(each.shape[:-1] for each in (anchor, width, variance)))
    anchor, width, variance = (each.expand(*shape, -1) for each in (anchor, width, variance))
    rows = align(law.rows, len(shape)).expand(-1, *shape).clone()
    chosen = (variance > 0).any(-1)  # ordinary rows pay nothing
    if not (chosen.any() or torch.jit.is_tracing()):  # a trace must serve other rows too
        return law, anchor, width

    narrow = replace(law, rows=rows[:, chosen])
    centre, spread = (each * width[chosen] for each in moments(narrow, target))
    added = _before_truncation(variance[chosen], target)
    total = spread.square() + added
    wide = narrow.blurred((added / total).mean(-1), _far_scores(target))
    new_centre, new_spread = moments(wide, target)
    new_width = total.sqrt() / new_spread
    new_anchor = anchor[chosen] + centre - new_width * new_centre
    rows[:, chosen] = wide.rows
    return (
        replace(law, rows=rows),
        anchor.index_put((chosen,), new_anchor),
        width.index_put((chosen,), new_width),
    )


def _far_scores(target: Target) -> Tensor:
    """The flow's scores at the first target's lowest and highest two-thousandth."""
    far = torch.tensor([[-3.3], [3.3]], dtype=torch.float64).expand(-1, target.size)
    return (target.calibration.inverse(far) if target.calibration else far)[:, 0]


def _before_truncation(variance: Tensor, target: Target) -> Tensor:
    """Two bounds cut a wide bell's tails off, so only a flat law keeps a uniform's variance."""
    support = target.support
    if support.high - support.low == inf or target.has_masses:
        return variance
    bounds = torch.tensor([support.low, support.high], dtype=torch.float64)
    uniform = float(target.scalings[0].to_base(bounds)[0].diff()) ** 2 / 12
    return variance * (1 + 6 * (variance / uniform).clamp(max=1) ** 3)
