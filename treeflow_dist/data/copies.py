"""Find rows that are copies of one another, as oversampling or a faulty join makes them.

A row whose copy lies in another fold is not held out at all. Equal rows that chance explains are
different: new rows will repeat them just as often, so they stay apart.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .frames import Column, Frame
from .levels import distinct

MAX_SHARE = 0.1  # a row that makes up more of the table is a common one, and not a copy
MAX_VARIANTS = 3  # values that more distinct rows share do not single out a row


def find_copies(frame: Frame, y: np.ndarray) -> np.ndarray | None:
    """A label per row that its copies share, or None if there are none.

    Rows are copies if they are equal, IDs apart, and their features or their targets are so
    particular that chance does not explain it.

    Args:
        y: `(rows, targets)`.
    """
    targets = [np.ascontiguousarray(column, dtype=np.float64) for column in y.T]
    by_targets = _label(targets, len(y))
    if by_targets.max() + 1 == len(y):
        return None
    features = [_comparable(name, values) for name, values in frame.columns.items()]
    informative = [column for column in features if column is not None]
    by_features = _label(informative, len(y))
    by_both = pd.factorize(by_features * len(y) + by_targets)[0]
    if by_both.max() + 1 == len(y):
        return None
    labels = merge(
        _singled_out(informative, by_features, by_targets, by_both),
        _singled_out(targets, by_targets, by_features, by_both),
    )
    labels = merge(labels, _tied_exactly(informative, targets[0], by_features, by_both))
    return None if labels.max() + 1 == len(y) else labels


def merge(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Labels `0, 1, ...` under which rows are together if a chain of either label joins them."""
    offset = first.max() + 1
    size = offset + second.max() + 1
    links = coo_array((np.ones(len(first), bool), (first, offset + second)), shape=(size, size))
    return pd.factorize(connected_components(links, directed=False)[1][first])[0]


def _comparable(name: str, values: Column) -> np.ndarray | None:
    """A column as numbers that are equal where its values are, or None for an ID."""
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    if values.dtype.kind == "f":
        numbers = np.asarray(values) if is_numeric else values.to_numpy(float, na_value=np.nan)
        if (np.floor(numbers) < numbers).any():
            return numbers
    positions, uniques = distinct(name, values)
    present = np.count_nonzero(positions < len(uniques) - 1)
    if len(uniques) - 1 > 0.9 * present:
        return None
    return values if is_numeric else positions


def _label(columns: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """Labels `0, 1, ...` that equal rows share."""
    hashes = np.zeros(rows, np.uint64)
    for column in columns:
        if column.dtype.kind == "f":
            column = np.where(np.isnan(column), np.nan, column + 0.0)  # one NaN, and one zero
        hashes = pd.util.hash_array(hashes) + pd.util.hash_array(column)
    return pd.factorize(hashes)[0]


def _singled_out(
    columns: list[np.ndarray], cell: np.ndarray, rest: np.ndarray, whole: np.ndarray
) -> np.ndarray:
    """Labels that join the rows of each cell whose repeats are copies.

    Args:
        columns: One part of the table: its features, or its targets.
        cell, rest, whole: Labels of the rows that are equal in that part, the other, and both.
    """
    rows = len(cell)
    apart = np.arange(rows)
    sizes = np.bincount(cell)
    cell_of_whole = np.empty(whole.max() + 1, int)
    cell_of_whole[whole] = cell
    variants = np.bincount(cell_of_whole)

    # Rows that share a cell by chance tend to differ in the rest. Copies never do.
    agreement = np.square(np.bincount(rest) / rows).sum()
    mixed_by_chance = (1 - agreement ** (sizes[sizes > 1] - 1)).sum()
    if 2 * np.count_nonzero(variants > 1) >= mixed_by_chance:
        return apart

    suspect = (variants < sizes) & (variants <= MAX_VARIANTS) & (sizes <= max(MAX_SHARE * rows, 2))
    copied = _too_many(columns, sizes[cell], suspect[cell])
    return np.where(copied, rows + cell, apart)


def _tied_exactly(
    features: list[np.ndarray], y: np.ndarray, cell: np.ndarray, whole: np.ndarray
) -> np.ndarray:
    """Labels that join equal rows, if equal features far more often tie in y than nearly tie.

    This finds copies where features and targets both recur, as with prices of a few products.

    Args:
        cell, whole: Labels of the rows that are equal in their features, and in everything.
    """
    rows = len(y)
    rank = pd.factorize(y, sort=True)[0]
    totals = np.bincount(rank)
    is_fine = totals <= MAX_SHARE * rows / 2
    width = len(totals) + 1
    keys, counts = np.unique(cell * width + rank, return_counts=True)

    # Count the pairs of rows whose targets are equal or adjacent, within a cell and across cells.
    counts = counts * is_fine[keys % width].astype(float)
    totals = totals * is_fine.astype(float)
    equal = counts @ (counts - 1)
    adjacent = (counts[:-1] * counts[1:]) @ (np.diff(keys) == 1)
    equal_across = totals @ totals - counts @ counts
    adjacent_across = totals[:-1] @ totals[1:] - adjacent
    if equal * adjacent_across <= 3 * (adjacent + 1) * equal_across:
        return np.arange(rows)

    sizes = np.bincount(whole)[whole]
    suspect = is_fine[rank] & (sizes > 1)
    is_mixed = sizes < np.bincount(cell)[cell]
    # Where few cells hold several targets, the features may simply determine y.
    copied = suspect if is_mixed.mean() > 0.5 else _too_many(features, sizes, suspect)
    return np.where(copied, rows + whole, np.arange(rows))


def _too_many(columns: list[np.ndarray], sizes: np.ndarray, suspect: np.ndarray) -> np.ndarray:
    """The suspect rows whose values recur far more often than independent columns would."""
    expected = np.full(len(sizes), float(len(sizes)))
    for column in columns:
        if expected[suspect].max(initial=0) < 0.5:
            break
        expected *= _chance_of_value(column)
    return suspect & (2 * expected < sizes - 1)


def _chance_of_value(column: np.ndarray) -> np.ndarray:
    """How likely a new row is to have each row's value.

    That is the value's share of the rows, less for a column that leaves most of its grid empty.
    """
    positions, uniques = pd.factorize(column, use_na_sentinel=False)
    shares = np.bincount(positions)[positions] / len(column)
    gaps = np.diff(np.unique(uniques[np.isfinite(uniques)].astype(float)))
    return shares * (gaps.min() / gaps.mean() if len(gaps) else 1)
