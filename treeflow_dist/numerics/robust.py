"""Scales and tails that outliers cannot spoil."""

from typing import TypeVar

import numpy as np
from torch import Tensor

from . import hyperbolic

Values = TypeVar("Values", np.ndarray, Tensor)

KNEE = 3.0  # values are compressed logarithmically beyond about this many scales


def compress(x: Values) -> Values:
    """Nearly the identity within `KNEE` of zero, and logarithmic beyond."""
    return KNEE * (hyperbolic.asinh(x / KNEE) if isinstance(x, Tensor) else np.arcsinh(x / KNEE))


def expand(x: Values) -> Values:
    """The inverse of `compress`."""
    return KNEE * ((x / KNEE).sinh() if isinstance(x, Tensor) else np.sinh(x / KNEE))


def robust_scale(values: np.ndarray) -> float:
    """About the standard deviation, whatever the outliers and however many values tie."""
    for sample in (values, np.unique(values)):
        low, high = np.quantile(sample, [0.1, 0.9], method="nearest")
        if high > low:
            return float(high - low) / 2.56
    return 1.0
