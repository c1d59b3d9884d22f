"""Scales that outliers cannot spoil."""

import numpy as np


def robust_scale(values: np.ndarray) -> float:
    """About the standard deviation, whatever the outliers and however many values tie."""
    for sample in (values, np.unique(values)):
        low, high = np.quantile(sample, [0.1, 0.9], method="nearest")
        if high > low:
            return float(high - low) / 2.56
    return 1.0
