"""Check the probabilities at which quantiles and intervals are asked for."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def checked_levels(levels: Any) -> Tensor:
    """One level or several, as a float64 vector."""
    values = torch.tensor(np.ravel(levels), dtype=torch.float64)
    if not ((values > 0) & (values < 1)).all():
        raise ValueError(f"A level must lie between 0 and 1, such as 0.9; got {levels}.")
    return values


def checked_level(level: Any) -> float:
    """Exactly one level."""
    if np.size(level) != 1:
        raise ValueError(
            f"level must be one number, such as 0.9; got {level}. Call this once for each level, "
            "or pass a list of levels to quantiles()."
        )
    return checked_levels(level).item()
