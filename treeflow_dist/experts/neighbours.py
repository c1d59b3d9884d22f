"""What the nearest fitted rows say, as found by fully grown random trees.

Each tree halves the columns' ranks in a random order, the important columns first and most often.
A row's path is then an integer, the tree is a sorted list of paths, and the rows beside a path are
its neighbours. Unlike an exact search, this costs the same in any number of dimensions.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from ..features.contract import Examples
from ..features.scaler import level_offsets
from .base import Expert, Hint, Prediction, Record
from .inputs import Inputs

TREES = 16
REACH = 2  # each tree votes for this many rows on either side of a path
MAX_COLUMNS = 24
BINS = 256
HALVINGS = 12
DEPTH = 52
TIE_BITS = 6  # with the tree's number and its turns above them, these fill a 64-bit path
CHUNK_ROWS = 1024
MIN_REPEATS = 0.05  # the share of rows with exactly the nearest row's target that is worth a hint


class Neighbours(Expert):
    """A weighted mean of the nearest fitted rows' targets. It keeps every one of those targets.

    Its hints are the `nearest` row's target, the neighbours' `spread`, and the trees' `agreement`.
    """

    kind = "neighbours"
    forest: "Forest"

    def fit(self, examples: Examples, inputs: Inputs) -> bool:
        known = examples.folds.trains.T
        if not inputs.encoding.importance.any() or known.sum(1).min() < 2 * REACH:
            return False
        self.forest = Forest.grow(examples, inputs, known)
        if not examples.has_atoms:
            nearest = self.forest.advise(inputs, examples.folds.tested).nearest
            self.essential = bool((nearest == self.forest.y).mean() >= MIN_REPEATS)
        return True

    def predict(self, inputs: Inputs, fold: np.ndarray | None = None) -> Prediction:
        advice = self.forest.advise(inputs, fold)
        hints = {
            "nearest": Hint("location", advice.nearest[:, None]),
            "spread": Hint("spread", advice.spread[:, None]),
            "agreement": Hint("share", advice.agreement[:, None]),
        }
        return Prediction(advice.mean[:, None], hints)

    def to_record(self) -> Record:
        return {"forest": {name: torch.tensor(each) for name, each in vars(self.forest).items()}}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        expert = cls()
        arrays = {name: each.numpy(force=True) for name, each in record["forest"].items()}
        expert.forest = Forest(**arrays)
        return expert


class Advice(NamedTuple):
    """The neighbours' `(rows, targets)` values, and the `(rows, 1)` share of trees that agree."""

    mean: np.ndarray
    nearest: np.ndarray
    spread: np.ndarray
    agreement: np.ndarray


@dataclass(frozen=True)
class Forest:
    """A forest over binned numbers and category levels.

    Attributes:
        numeric, categorical: The positions of the columns that it splits.
        edges: `(numeric, BINS - 1)` borders of the bins.
        turns: `(bins and levels, trees)`: the bits that each gives to a path.
        paths, rows: Every tree's leaves in order, and the fitted row in each.
        y, weight: Those rows' targets and weights.
        known: `(sets, rows)`: which of them each fold may consult.
    """

    numeric: np.ndarray
    categorical: np.ndarray
    edges: np.ndarray
    turns: np.ndarray
    paths: np.ndarray
    rows: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    known: np.ndarray

    @classmethod
    def grow(cls, examples: Examples, inputs: Inputs, known: np.ndarray) -> Self:
        random = np.random.default_rng(examples.seed)
        count = inputs.standard.shape[1]
        importance = inputs.encoding.importance
        chosen = np.sort(np.argsort(-importance, kind="stable")[:MAX_COLUMNS])
        numeric = chosen[chosen < count]
        categorical = chosen[chosen >= count] - count
        binned = [_bins(inputs.numbers[:, column]) for column in numeric]
        offsets = level_offsets(examples.table)
        first_level = BINS * len(numeric)
        cells = [np.arange(BINS) + BINS * i for i in range(len(numeric))]
        cells += [np.arange(offsets[i], offsets[i + 1]) + first_level for i in categorical]
        turns = np.zeros((first_level + offsets[-1], TREES), np.int64)
        for tree in range(TREES):
            ranks = [(middles + random.random()) / 2 for _, middles in binned]
            # Levels lie in a random order: sorted by their targets, they would carry y.
            ranks += [random.random(len(each)) for each in cells[len(numeric) :]]
            lengths = np.sqrt(importance[chosen]) * 2 ** random.random(len(chosen))
            longest = np.argsort(-np.outer(lengths, 0.5 ** np.arange(HALVINGS)), None, "stable")
            for depth, cut in enumerate(longest[:DEPTH]):
                column, halving = divmod(cut, HALVINGS)
                side = (ranks[column] * 2 ** (halving + 1)).astype(np.int64) % 2
                turns[cells[column], tree] |= side << (TIE_BITS + DEPTH - 1 - depth)
        edges = np.array([edges for edges, _ in binned], np.float32).reshape(-1, BINS - 1)
        y = examples.y.astype(np.float32)
        weight = examples.weight.astype(np.float32).clip(1e-30)
        no_leaves = np.zeros(0, np.int64)
        forest = cls(numeric, categorical, edges, turns, no_leaves, no_leaves, y, weight, known)
        # Equal rows lie in a different order in each tree, so that many of them get a vote.
        paths = forest._paths(inputs, slice(None))
        paths += random.integers(2**TIE_BITS, size=paths.shape)
        order = np.argsort(paths, None, "stable")
        rows = (order % len(y)).astype(np.int32)
        return replace(forest, paths=_pruned(paths.ravel()[order]), rows=rows)

    def advise(self, inputs: Inputs, fold: np.ndarray | None = None) -> Advice:
        """Consult the rows that the serving folds know, or that each row's `fold` knows."""
        if fold is None:
            known = self.known[inputs.encoding.serving].max(0)
            return self._advise(inputs, np.arange(len(inputs)), known)
        asking = [(np.flatnonzero(fold == k), self.known[k]) for k in np.unique(fold)]
        parts = [self._advise(inputs, *each) for each in asking]
        back = np.argsort(fold, kind="stable").argsort()
        return Advice(*(np.concatenate(each)[back] for each in zip(*parts, strict=True)))

    def _advise(self, inputs: Inputs, asking: np.ndarray, known: np.ndarray) -> Advice:
        leaves = slice(None) if known.all() else known[self.rows]
        paths = self.paths[leaves]
        rows = self.rows[leaves]
        places = _search(paths, self._paths(inputs, asking) + 2 ** (TIE_BITS - 1)).T
        size = len(rows) // TREES
        first = np.arange(TREES) * size
        starts = (places - REACH).clip(first, first + size - 2 * REACH)
        windows = np.lib.stride_tricks.sliding_window_view(rows, 2 * REACH)
        chunks = range(0, len(starts), CHUNK_ROWS)
        parts = [self._count(windows[starts[i : i + CHUNK_ROWS]]) for i in chunks]
        return Advice(*map(np.concatenate, zip(*parts, strict=True)))

    def _paths(self, inputs: Inputs, rows: np.ndarray | slice) -> np.ndarray:
        """`(trees, rows)`."""
        bins = _search(self.edges, inputs.numbers[rows].T[self.numeric])
        cells = [each + BINS * i for i, each in enumerate(bins)]
        cells += list(inputs.levels.numpy()[rows].T[self.categorical] + BINS * len(self.numeric))
        paths = np.tile(np.arange(TREES) << (DEPTH + TIE_BITS), (len(cells[0]), 1))
        for each in cells:
            paths += self.turns.take(each, 0)
        return paths.T

    def _count(self, votes: np.ndarray) -> Advice:
        """Weigh the rows in `(rows, trees, window)` votes by about the cube of their count."""
        votes = np.sort(votes.reshape(len(votes), -1))
        place = np.arange(votes.shape[1], dtype=np.int8)
        run_starts = np.diff(votes, prepend=np.int32(-1)).astype(bool) * place
        tally = (place + 1 - np.maximum.accumulate(run_starts, 1)).astype(np.float32)
        weight = (tally**2 * self.weight.take(votes))[:, None]
        y = self.y.take(votes, 0)
        weight /= weight.sum(2, keepdims=True)
        mean = weight @ y
        best = (np.arange(len(y)), weight[:, 0].argmax(1))
        spread = weight @ np.abs(y - mean)
        return Advice(mean[:, 0], y[best], spread[:, 0], tally[best][:, None] / TREES)


def _search(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Unlike NumPy's search, torch's takes a batch and uses every core."""
    return torch.searchsorted(
        *(torch.from_numpy(x).contiguous() for x in (ordered, values))
    ).numpy()


def _bins(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The borders of bins that hold like numbers of rows, and the rank of each bin's middle."""
    ordered = np.sort(values[~np.isnan(values)])
    distinct = np.unique(ordered)
    marks = np.unique(ordered[np.linspace(0, len(ordered) - 1, BINS - 1).astype(int)])[:-1]
    # Missing values sort last, into a bin of their own past the infinite borders.
    edges = np.full(BINS - 1, np.inf, np.float32)
    edges[: len(marks)] = marks / 2 + distinct[distinct.searchsorted(marks) + 1] / 2
    shares = np.bincount(edges.searchsorted(values), minlength=BINS) / len(values)
    return edges, shares.cumsum() - shares / 2


def _pruned(paths: np.ndarray) -> np.ndarray:
    """Sorted paths, each ending where it parts from all others, to tell less about its row."""
    parting = np.frexp(paths[1:] ^ paths[:-1])[1] - 1  # the highest bit that differs
    padded = np.pad(parting.astype(np.int64), 1, constant_values=64)
    unused = np.minimum(padded[1:], padded[:-1]).clip(1)
    pruned = (paths >> unused << unused) + (1 << (unused - 1))
    return np.maximum.accumulate(pruned)
