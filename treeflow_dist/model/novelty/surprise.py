"""How new a kind of cell is to a fit."""

import numpy as np

from ...data.folds import Folds


def surprise(met: np.ndarray | int, rows: int) -> np.ndarray:
    """From 1 down to 0, as more held-out rows `met` such a cell and taught the flow its spread."""
    enough = 15 + 0.35 * rows**0.5
    return ((1 / (1 + (np.asarray(met) / enough) ** 2) - 0.05) / 0.85).clip(0, 1)


def is_seen(codes: np.ndarray, folds: Folds) -> np.ndarray:
    """For each row, whether its own fold learned from its code."""
    seen = np.stack([np.bincount(codes, each) > 0 for each in folds.trains.T])
    return seen[folds.tested, codes]


def share_seen(codes: np.ndarray, folds: Folds) -> float:
    """The share of tested rows whose code their own fold learned from.

    No input marks the others, so a new code is priced in only as far as it is the rule.
    """
    return float(is_seen(codes, folds)[folds.tested < folds.splits].mean())


def share_inside(numbers: np.ndarray, folds: Folds) -> np.ndarray:
    """For each column, the share of tested rows within the range that their fold learned from."""
    outside = np.zeros(numbers.shape[1])
    for fold in range(folds.splits):
        trains = folds.trains[:, fold, None]
        low = np.fmin.reduce(numbers, where=trains, initial=np.inf)
        high = np.fmax.reduce(numbers, where=trains, initial=-np.inf)
        tested = numbers[folds.tested == fold]
        outside += ((tested < low) | (tested > high)).sum(0)
    return 1 - outside / np.count_nonzero(folds.tested < folds.splits)
