"""Fixed, evenly spread normal values."""

from functools import cache

import torch
from torch import Tensor


@cache
def sobol_scores(points: int, targets: int) -> Tensor:
    """`(points, targets)` values whose mean and covariance are exactly standard."""
    with torch.inference_mode(False):
        engine = torch.quasirandom.SobolEngine(targets, scramble=True, seed=0)
        levels = engine.draw(points, dtype=torch.float64)
        z = torch.special.ndtri((levels.mul(points).floor() + 0.5) / points)
        return z @ torch.linalg.cholesky(z.T @ z / points).inverse().T
