"""Summaries of weighted rows, in which a row of tiny weight counts for as little."""

import numpy as np


def quantiles(values: np.ndarray, weight: np.ndarray, levels: list[float] | float) -> np.ndarray:
    """Quantiles along the first axis."""
    return np.quantile(values, levels, axis=0, weights=weight, method="inverted_cdf")


def effective_rows(weight: np.ndarray) -> float:
    """The number of equally weighted rows that give a mean as precise."""
    return float(weight.sum() ** 2 / max(weight @ weight, 1e-300))


def sample(weight: np.ndarray, limit: int, random: np.random.Generator) -> np.ndarray:
    """At most `limit` rows of positive weight, the heavier ones more likely, in drawn order."""
    rows = np.flatnonzero(weight > 0)
    return rows[np.argsort(random.exponential(size=len(rows)) / weight[rows])[:limit]]


def thinned(weight: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Rows for a method that takes no weights: a lighter row than usual is kept by chance."""
    usual = weight @ weight / max(weight.sum(), 1e-300)
    return np.flatnonzero(random.random(len(weight)) * usual < weight)
