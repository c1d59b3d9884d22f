"""How new a kind of cell is to a fit."""

import numpy as np

from ...data.folds import Folds


def surprise(met: np.ndarray | int, rows: int) -> np.ndarray:
    """From 1 down to 0, as more held-out rows `met` such a cell and taught the flow its spread."""
    enough = 6 + 0.15 * rows**0.5
    return ((1 / (1 + (np.asarray(met) / enough) ** 2) - 0.05) / 0.95).clip(0, 1)


def count_unseen(codes: np.ndarray, folds: Folds) -> int:
    """The number of rows whose code their own fold never learned from."""
    seen = np.stack([np.bincount(codes, each) > 0 for each in folds.trains.T])
    return int((~seen[folds.tested, codes]).sum())


def count_outside(numbers: np.ndarray, folds: Folds) -> np.ndarray:
    """For each column, the number of rows outside the range that their own fold learned from."""
    counts = np.zeros(numbers.shape[1], int)
    for trains, tests in zip(folds.trains.T, folds.tests.T, strict=True):
        low = np.fmin.reduce(numbers, where=trains[:, None], initial=np.inf)
        high = np.fmax.reduce(numbers, where=trains[:, None], initial=-np.inf)
        tested = numbers[tests]
        counts += ((tested < low) | (tested > high)).sum(0)
    return counts
