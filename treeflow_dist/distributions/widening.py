"""Give a flow's law more variance, and blur its shape to match."""

from math import inf

import torch
from torch import Tensor

from ..flows.contract import Law
from ..numerics.sobol import sobol_scores
from ..numerics.tensors import constant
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
    centre, spread = moments(law, target)
    if width is not None:
        centre = centre * width
        spread = spread * width
    total = spread.square() + _before_truncation(variance, target)
    law = law.blurred((variance / total).mean(-1))
    new_centre, new_spread = moments(law, target)
    new_width = total.sqrt() / new_spread
    return law, anchor + centre - new_width * new_centre, new_width


def _before_truncation(variance: Tensor, target: Target) -> Tensor:
    """Two bounds cut a wide bell's tails off, so only a flat law keeps a uniform's variance."""
    support = target.support
    if support.high - support.low == inf or target.has_masses:
        return variance
    bounds = torch.tensor([support.low, support.high], dtype=torch.float64)
    uniform = float(target.scalings[0].to_base(bounds)[0].diff()) ** 2 / 12
    return variance * (1 + 6 * (variance / uniform).clamp(max=1) ** 3)
