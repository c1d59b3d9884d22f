"""Short hashes of rows of numbers. They are saved in model files, so they must never change."""

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def row_keys(cells: np.ndarray) -> np.ndarray:
    """An int32 for each row. Fractions count at float32's precision, which survives a CSV file."""
    with np.errstate(over="ignore"):
        rounded = np.where(cells == np.rint(cells), cells, cells.astype(np.float32))
    rounded[np.isnan(rounded)] = np.pi
    bits = (rounded + 0.0).view(np.uint64)  # the sum turns -0 into 0
    bits += np.arange(1, cells.shape[1] + 1, dtype=np.uint64) * _GOLDEN
    return (_mix(_mix(bits).sum(1)) >> np.uint64(32)).astype(np.uint32).view(np.int32)


def positions(ordered: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's position among sorted ones, or -1."""
    if not len(ordered):
        return np.full(len(keys), -1)
    found = ordered.searchsorted(keys).clip(max=len(ordered) - 1)
    return np.where(ordered[found] == keys, found, -1)


def _mix(bits: np.ndarray) -> np.ndarray:
    for _ in range(2):
        bits ^= bits >> np.uint64(32)
        bits *= _GOLDEN
    return bits
